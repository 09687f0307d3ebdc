"""Reading, setting and reorganising entries by key."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Size

from .._arrays.backend import is_array
from .._tree.coerce import as_path, check_nesting, coerce, coerce_entries, stands_for_any_keys
from .._tree.errors import MAX_DEPTH, add_path, show_path, too_deep
from .._tree.node import Entries, Node, Path, Struct, add_parent, as_view, untyped
from .._tree.sharing import as_view_of_all
from .._tree.stored_kind import STORED
from .._tree.structs import unflatten_struct
from .._tree.values import describe, entries_of, is_mapping, unwrap
from .._tree.walk import MISSING, find, lookup, shallow_copy
from .rebuilt import constants_in, wrap_constants


def is_key(key: object) -> bool:
    """Return whether `key` is meant to name an entry, as opposed to indexing rows."""
    return isinstance(key, str) or (isinstance(key, tuple) and any(isinstance(k, str) for k in key))


def contains(node: Node, key: object) -> bool:
    """Return whether `key` is the key or path of an entry. Any other object gives False."""
    parts = key if isinstance(key, tuple) else (key,)
    is_path = bool(parts) and all(isinstance(part, str) for part in parts)
    return is_path and lookup(node, as_path(key)) is not MISSING


def get(node: Node, path: Path) -> Any:
    """Return what the user sees of the entry at `path`, or raise KeyError."""
    return unwrap(find(node, path))


def _coerced(node: Node, entries: Entries, path: Path) -> Entries:
    """Check new `entries` for `node`, which lies at `path`, and return the forms to store."""
    try:
        if node._schema is None:
            data = coerce_entries(node, entries, node._shape, len(path) + 1)
        else:
            data = node._schema.coerce(node, entries)
    except Exception as error:
        add_path(error, *path)
        raise
    for key, stored in data.items():
        if isinstance(stored, Node):
            try:
                check_nesting(stored, len(path) + 2, node)
            except ValueError as error:
                raise add_path(error, *path, key) from None
        if isinstance(node, Struct) and key not in node._data:
            message = f"a {node._type.__name__} cannot gain members. Replace it whole"
            raise add_path(KeyError(message), *path, key)
    return data


def _store(node: Node, entries: Entries) -> None:
    """Put the coerced `entries` in `node`, and release the nested batches that they replace."""
    replaced = [node._data.get(key) for key in entries]
    node._data.update(entries)
    for old in replaced:
        _release(old, node)
    unwrap(node)  # brings a dataclass instance that the user holds up to date


def _release(value: object, node: Node) -> None:
    """Mark `value`, if it is a node that has been taken out of `node`, as no longer nested."""
    if isinstance(value, Node):
        value.__dict__["_nested"] = False
        add_parent(value, node)  # `node` may still hold it under another key


def assign(node: Node, path: Path, value: object) -> None:
    """Set the entry at `path`, creating any nested batches that are missing on the way."""
    is_plain = len(path) == 1 and node._schema is None and not node._is_struct
    if is_plain and is_array(value) and not isinstance(node._data.get(path[0]), Node):
        return node._data.update(coerce_entries(node, {path[0]: value}, node._shape))
    if len(path) > MAX_DEPTH:
        raise add_path(too_deep(), *path)
    parent, depth = node, 0
    while depth < len(path) - 1 and path[depth] in parent._data:
        inner = parent._data[path[depth]]
        depth += 1
        if not isinstance(inner, Node):
            raise TypeError(
                f"cannot set {show_path(path)}: {show_path(path[:depth])} is {describe(inner)}, "
                "not a nested batch. Delete or replace that entry first"
            )
        parent = inner
    for key in reversed(path[depth + 1 :]):
        value = {key: value}
    _store(parent, _coerced(parent, {path[depth]: value}, path[:depth]))


def update(node: Node, sources: Iterable[object]) -> None:
    """Set the entries of each of `sources` in turn, merging mappings into existing nodes.

    An error leaves `node` unchanged. Several sources are first tried on a shallow copy, which also
    finds the errors that arise between them.
    """
    sources = list(sources)
    for target in (shallow_copy(node), node) if len(sources) > 1 else (node,):
        for source in sources:
            for parent, entries in _merges(target, source, ()):
                _store(parent, entries)


def merged(node: Node, other: object, *, reflected: bool = False) -> Node:
    """Return `node | other`, or `other | node` if `reflected`, as a view with the size of `node`.

    The entries of the right operand are set as in `update`. A typed batch keeps its class unless
    it gains keys.
    """
    sources = [shallow_copy(s) if isinstance(s, Node) else s for s in (node, other)]
    left, right = reversed(sources) if reflected else sources
    is_kept = not reflected and _has_fields_for(node, entries_of(other))
    result = shallow_copy(node) if is_kept else untyped({}, node._shape)
    if not is_kept:
        update(result, [left])
        result = shallow_copy(result)  # or the next update would reach batches inside a dict
    update(result, [right])
    return as_view_of_all(shallow_copy(result), [s for s in sources if isinstance(s, Node)])


def _has_fields_for(node: Node, entries: Entries) -> bool:
    return node._schema is None or entries.keys() <= node._schema.fields.keys()


def _merges(node: Node, source: object, path: Path) -> list[tuple[Node, Entries]]:
    """Plan an update from `source`: return each node to change, with its coerced new entries."""
    merges, replaced = [], {}
    for key, value in entries_of(source).items():
        old = node._data.get(key)
        if isinstance(old, Node) and is_mapping(value):
            merges += _merges(old, value, (*path, key))
        else:
            replaced[key] = value
    return [*merges, (node, _coerced(node, replaced, path))]


def remove(node: Node, path: Path) -> object:
    """Remove the entry at `path`, and return what the user sees of it."""
    value, parent = find(node, path), lookup(node, path[:-1])
    if isinstance(parent, Struct):
        raise TypeError(f"cannot remove {show_path(path)} from its {parent._type.__name__}")
    if parent._schema is not None:
        parent._schema.check_removal(path[-1])
    unwrapped = unwrap(value)  # before the removal, since it may raise
    del parent._data[path[-1]]
    _release(value, parent)
    return unwrapped


def _copy_if_node(value: object) -> object:
    return shallow_copy(value, nested=True) if isinstance(value, Node) else value


def _path_tree(node: Node, keys: Iterable[object], strict: bool) -> Entries:
    """Return the paths in `keys` as nested dicts, with None at the end of each path.

    A path that `node` lacks raises KeyError if `strict`, and is skipped otherwise. A batch with
    zero rows and no keys, such as a `cat` of nothing, stands for any keys and so never raises.
    """
    strict = strict and not stands_for_any_keys(node)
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
    """Return an untyped view with only the keys and paths in `keys`.

    Unless `strict`, keys that do not exist are ignored.
    """
    return _select(node, _path_tree(node, keys, strict))


def _select(node: Node, tree: Entries, nested: bool = False) -> Node:
    data = {}
    for key, branch in tree.items():
        value = node._data[key]
        data[key] = _copy_if_node(value) if branch is None else _select(value, branch, nested=True)
    return as_view(untyped(data, node._shape, nested), node)


def exclude(node: Node, keys: Iterable[object], strict: bool = True) -> Node:
    """Return an untyped view without the keys and paths in `keys`.

    Unless `strict`, keys that do not exist are ignored.
    """
    return _exclude(node, _path_tree(node, keys, strict))


def _exclude(node: Node, tree: Entries, nested: bool = False) -> Node:
    data = {}
    for key, value in node._data.items():
        if key not in tree:
            data[key] = _copy_if_node(value)
        elif tree[key] is not None:
            data[key] = _exclude(value, tree[key], nested=True)
    return as_view(untyped(data, node._shape, nested), node)


def _collision(path: Path) -> ValueError:
    return ValueError(
        f"two entries would collide at the key {show_path(path)}. Rename or exclude one of them"
    )


def _insert(root: Node, path: Path, value: object) -> None:
    """Add an entry to `root`, a result that the user does not have yet. Raise on a collision."""
    if len(path) > MAX_DEPTH:
        raise add_path(too_deep(), *path)
    node = root
    for depth, key in enumerate(path[:-1], 1):
        inner = node._data.get(key, MISSING)
        if inner is not MISSING and not is_mapping(inner):
            raise _collision(path[:depth])
        data, shape = ({}, node._shape) if inner is MISSING else (inner._data, inner._shape)
        node._data[key] = node = untyped(data, shape, nested=True)
    if path[-1] in node._data:
        raise _collision(path)
    try:
        node._data[path[-1]] = coerce(_copy_if_node(value), node._shape, len(path))
    except ValueError as error:
        add_path(error, *path)
        raise


def rename(node: Node, mapping: Mapping[Any, object]) -> Node:
    """Return an untyped view with entries moved, all at once, from old keys or paths to new."""
    moves = {as_path(old): as_path(new) for old, new in mapping.items()}
    for old in moves:
        if any(old[:depth] in moves for depth in range(1, len(old))):
            raise ValueError(
                f"cannot rename both {show_path(old)} and a batch that holds it at once"
            )
    result = exclude(node, moves)
    if stands_for_any_keys(node):
        return result
    for old, new in moves.items():
        _insert(result, new, find(node, old))
    for parent in {old[:-1] for old, new in moves.items() if old[:-1] == new[:-1]}:
        # An entry that stays in its node keeps its place in the order.
        renamed = lookup(result, parent)
        order = [moves.get((*parent, key), (key,))[-1] for key in lookup(node, parent)._data]
        ordered = {key: renamed._data[key] for key in order if key in renamed._data}
        renamed.__dict__["_data"] = {**ordered, **renamed._data}
    return as_view_of_all(result, [node])


def _check_separator(sep: str) -> None:
    if not isinstance(sep, str) or not sep:
        raise ValueError(f"sep must be a string of one character or more, got {sep!r}")


def flatten_keys(node: Node, sep: str) -> Node:
    """Return an untyped view whose keys are the paths of `node`, joined by `sep`.

    Structures and empty nested batches stay whole.
    """
    _check_separator(sep)
    data: Entries = {}

    def visit(parent: Node, prefix: str) -> None:
        for key, value in parent._data.items():
            if is_mapping(value) and value._data:
                visit(value, prefix + key + sep)
            elif prefix + key in data:
                raise _collision((prefix + key,))
            else:
                data[prefix + key] = _copy_if_node(value)

    visit(node, "")
    return as_view_of_all(untyped(data, node._shape), [node])


def unflatten_keys(node: Node, sep: str) -> Node:
    """Return an untyped view in which each top-level key is split at `sep` into a path."""
    _check_separator(sep)
    result = untyped({}, node._shape)
    for key, value in node._data.items():
        _insert(result, tuple(key.split(sep)), value)
    return as_view_of_all(result, [node])


def to_dict(node: Node) -> Entries:
    """Return `node` as nested dicts over the same leaves, with structures in the user's types."""
    return {key: _to_dict_value(value, node._shape) for key, value in node._data.items()}


def _to_dict_value(value: object, shape: Size) -> object:
    if isinstance(value, Struct):
        members = unflatten_struct(value._type, to_dict(value))
        return wrap_constants(members, constants_in(value, shape))
    if isinstance(value, Node):
        return to_dict(value)
    return STORED[type(value)].to_dict_value(value, shape)
