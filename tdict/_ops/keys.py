"""Reading, setting and reorganising entries by key."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Size

from .._tree.coerce import admit, admit_entries, as_path, check_levels
from .._tree.copy_on_write import as_view_of_all
from .._tree.errors import MAX_DEPTH, locate, show_path, too_deep
from .._tree.kind import STORED, describe, entries_of, expose, is_mapping
from .._tree.node import Entries, Node, Path, Struct, as_view, note_holder, untyped
from .._tree.structs import assemble
from .._tree.table_columns import read
from .._tree.walk import MISSING, copy_levels, find, lookup


def is_key(key: object) -> bool:
    """Whether `key` is meant for an entry, and not for rows."""
    return isinstance(key, str) or (isinstance(key, tuple) and any(isinstance(k, str) for k in key))


def contains(node: Node, key: object) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    is_path = bool(parts) and all(isinstance(part, str) for part in parts)
    return is_path and lookup(node, as_path(key)) is not MISSING


def get(node: Node, path: Path) -> Any:
    find(node, path)
    return read(lookup(node, path[:-1]), path[-1])


def _admitted(level: Node, given: Entries, path: Path) -> Entries:
    """The stored forms of new entries for `level`, which lies at `path`."""
    try:
        if level._schema is None:
            data = admit_entries(level, given, level._shape, len(path) + 1, path)
        else:
            data = level._schema.admit(level, given)
    except Exception as error:
        locate(error, *path)
        raise
    for key, stored in data.items():
        if isinstance(stored, Node):
            try:
                check_levels(stored, len(path) + 2, level)
            except ValueError as error:
                raise locate(error, *path, key) from None
        if isinstance(level, Struct) and key not in level._data:
            message = f"a {level._type.__name__} cannot gain members. Replace it whole"
            raise locate(KeyError(message), *path, key)
    return data


def _store(level: Node, entries: Entries) -> None:
    replaced = [level._data.get(key) for key in entries]
    level._data.update(entries)
    for old in replaced:
        _release(old, level)
    expose(level)  # brings a dataclass instance that the user holds up to date


def _release(value: object, level: Node) -> None:
    """A level that has left its batch is a batch of its own."""
    if isinstance(value, Node):
        value.__dict__["_nested"] = False
        note_holder(value, level)  # in case it is there under another key


def assign(node: Node, path: Path, value: object) -> None:
    if len(path) > MAX_DEPTH:
        raise locate(too_deep(), *path)
    level, depth = node, 0
    while depth < len(path) - 1 and path[depth] in level._data:
        inner = level._data[path[depth]]
        depth += 1
        if not isinstance(inner, Node):
            raise TypeError(
                f"cannot set {show_path(path)}: {show_path(path[:depth])} is {describe(inner)}, "
                "not a nested batch. Delete or replace that entry first"
            )
        level = inner
    for key in reversed(path[depth + 1 :]):
        value = {key: value}
    _store(level, _admitted(level, {path[depth]: value}, path[:depth]))


def update(node: Node, sources: Iterable[object]) -> None:
    # A rehearsal on a copy finds every error, even between sources, before anything changes.
    sources = list(sources)
    for target in (copy_levels(node), node) if len(sources) > 1 else (node,):
        for source in sources:
            for level, entries in _merges(target, source, ()):
                _store(level, entries)


def _merges(level: Node, source: object, path: Path) -> list[tuple[Node, Entries]]:
    merges, replaced = [], {}
    for key, value in entries_of(source).items():
        old = level._data.get(key)
        if isinstance(old, Node) and is_mapping(value):
            merges += _merges(old, value, (*path, key))
        else:
            replaced[key] = value
    return [*merges, (level, _admitted(level, replaced, path))]


def remove(node: Node, path: Path) -> object:
    value, level = find(node, path), lookup(node, path[:-1])
    if isinstance(level, Struct):
        raise TypeError(f"cannot remove {show_path(path)} from its {level._type.__name__}")
    exposed = read(level, path[-1])  # first, since it may raise
    del level._data[path[-1]]
    _release(value, level)
    return exposed


def _own_levels(value: object) -> object:
    return copy_levels(value, True) if isinstance(value, Node) else value


def _tree_of(node: Node, keys: Iterable[object], strict: bool) -> Entries:
    """The paths as nested dicts, with None where one ends."""
    tree: Entries = {}
    for key in keys:
        path = as_path(key)
        if (find if strict else lookup)(node, path) is MISSING:
            continue
        branch: Any = tree
        for part in path[:-1]:
            branch = None if branch is None else branch.setdefault(part, {})
        if branch is not None:
            branch[path[-1]] = None
    return tree


def select(node: Node, keys: Iterable[object], strict: bool = True) -> Node:
    return _select(node, _tree_of(node, keys, strict), False)


def _select(node: Node, tree: Entries, nested: bool) -> Node:
    data = {
        key: _own_levels(node._data[key]) if sub is None else _select(node._data[key], sub, True)
        for key, sub in tree.items()
    }
    return as_view(untyped(data, node._shape, nested), node)


def exclude(node: Node, keys: Iterable[object], strict: bool = True) -> Node:
    return _exclude(node, _tree_of(node, keys, strict), False)


def _exclude(node: Node, tree: Entries, nested: bool) -> Node:
    data = {}
    for key, value in node._data.items():
        if key not in tree:
            data[key] = _own_levels(value)
        elif tree[key] is not None:
            data[key] = _exclude(value, tree[key], True)
    return as_view(untyped(data, node._shape, nested), node)


def _collision(path: Path) -> ValueError:
    return ValueError(
        f"two entries would collide at the key {show_path(path)}. Rename or exclude one of them"
    )


def _place(root: Node, path: Path, value: object) -> None:
    """Add an entry to a batch whose levels nobody else holds yet."""
    if len(path) > MAX_DEPTH:
        raise locate(too_deep(), *path)
    level = root
    for depth, key in enumerate(path[:-1], 1):
        inner = level._data.get(key, MISSING)
        if inner is not MISSING and not is_mapping(inner):
            raise _collision(path[:depth])
        data, shape = ({}, level._shape) if inner is MISSING else (inner._data, inner._shape)
        level._data[key] = level = untyped(data, shape, True)
    if path[-1] in level._data:
        raise _collision(path)
    try:
        level._data[path[-1]] = admit(_own_levels(value), level._shape, len(path))
    except ValueError as error:
        locate(error, *path)
        raise


def rename(node: Node, mapping: Mapping[Any, object]) -> Node:
    moves = {as_path(old): as_path(new) for old, new in mapping.items()}
    for old in moves:
        if any(old[:depth] in moves for depth in range(1, len(old))):
            raise ValueError(f"cannot rename both {show_path(old)} and a level above it at once")
    result = exclude(node, moves)
    for old, new in moves.items():
        _place(result, new, find(node, old))
    for parent in {old[:-1] for old, new in moves.items() if old[:-1] == new[:-1]}:
        # An entry that stays in its level keeps its place in the order.
        level = lookup(result, parent)
        order = [moves.get((*parent, key), (key,))[-1] for key in lookup(node, parent)._data]
        ordered = {key: level._data[key] for key in order if key in level._data}
        level.__dict__["_data"] = {**ordered, **level._data}
    return as_view_of_all(result, [node])


def _check_separator(sep: str) -> None:
    if not isinstance(sep, str) or not sep:
        raise ValueError(f"sep must be a string of one character or more, got {sep!r}")


def flatten_keys(node: Node, sep: str) -> Node:
    _check_separator(sep)
    data: Entries = {}

    def visit(level: Node, prefix: str) -> None:
        for key, value in level._data.items():
            if is_mapping(value) and value._data:
                visit(value, prefix + key + sep)
            elif prefix + key in data:
                raise _collision((prefix + key,))
            else:
                data[prefix + key] = _own_levels(value)

    visit(node, "")
    return as_view_of_all(untyped(data, node._shape), [node])


def unflatten_keys(node: Node, sep: str) -> Node:
    _check_separator(sep)
    result = untyped({}, node._shape)
    for key, value in node._data.items():
        _place(result, tuple(key.split(sep)), value)
    return as_view_of_all(result, [node])


def to_dict(node: Node) -> Entries:
    entries = {key: _as_given(value, node._shape) for key, value in node._data.items()}
    given = (node._given or {}).items()
    return entries | {k: g.original for k, g in given if g.stands_for(node._data.get(k))}


def _as_given(value: object, shape: Size) -> object:
    if isinstance(value, Struct):
        return assemble(value._type, to_dict(value))
    return to_dict(value) if isinstance(value, Node) else STORED[type(value)].as_given(value, shape)
