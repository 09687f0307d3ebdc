"""Reading, setting and reorganising entries by key, and the keys that a batch hands out."""

import codecs
import operator
import sys
from collections.abc import Iterable, Mapping
from opcode import opname
from typing import Any, Final

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import is_array
from .._arrays.torch_private import run_while_compiling
from .._kinds.column_storage import nested_shape
from .._kinds.constant import Const
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._tree.coerce import (
    as_path,
    check_nesting,
    coerce,
    coerce_entries,
    coerce_node,
    common_rows,
    stands_for_any_keys,
)
from .._tree.errors import MAX_DEPTH, AtKey, add_path, show_path, too_deep
from .._tree.kind import ANY_LENGTH, KINDS
from .._tree.node import Entries, Node, Path, Struct, add_parent, as_view, untyped
from .._tree.sharing import as_view_of_all
from .._tree.structs import flatten_struct, is_struct, unflatten_struct
from .._tree.values import describe, entries_of, has_keys, holds_rows, is_mapping, unwrap
from .._tree.walk import MISSING, find, lookup, shallow_copy

# Keeping the batch size and the constants through `type(batch)(dict(batch))`.
#
# Lightning, accelerate and the Trainer rebuild a batch that way, and only the keys come through
# untouched. So where the values alone would be read wrongly, the keys carry what is missing.

# True for a constant. For a structure, the same for each of its members that has one.
Constants = bool | dict[str, "Constants"]


class SourceKey(str):
    """A key that remembers the batch that it came from. It holds none of the data.

    Attributes:
        batch_ndim: The number of batch dimensions, or None if the constructor would infer it.
        bare_shape: The batch size if no entry has rows to show it, and otherwise `()`.
        ndim: The value's number of dimensions. A value with another number is new data.
        constants: The constants in the value that would be read as data without their `Const`.
    """

    batch_ndim: int | None
    bare_shape: tuple[int, ...]
    ndim: int
    constants: Constants

    def __reduce__(self) -> tuple[object, ...]:
        # Of the functions that `torch.load(weights_only=True)` allows, only this can return a str.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


class _CompiledKeys:
    """Holds the keys that compiled code has asked for, since it cannot return one that it made."""


def _new_key(name: str, attributes: Entries) -> SourceKey:
    key = SourceKey(name)
    vars(key).update(attributes)
    return key


def _source_key(name: str, **attributes: object) -> SourceKey:
    if is_dynamo_compiling():
        known: SourceKey = getattr(_CompiledKeys, _add_compiled_key(name, attributes))
        return known
    return _new_key(name, attributes)


@run_while_compiling
def _add_compiled_key(name: str, attributes: Entries) -> str:
    """Put a key in `_CompiledKeys`, and return the identifier that it has there."""
    identifier = "key_" + repr((name, attributes)).encode().hex()
    if not hasattr(_CompiledKeys, identifier):
        setattr(_CompiledKeys, identifier, _new_key(name, attributes))
    return identifier


def keys_of(node: Node) -> Iterable[str]:
    """Return the keys of `node`: plain strings if its values are enough to build it again."""
    data, shape = node._data, node._shape
    constants, has_rows = {}, False
    for key, value in data.items():
        if type(value) is Tensor or not isinstance(value, (Const, Node)):
            has_rows = True
        else:
            has_rows = has_rows or holds_rows(value)
            if found := constants_in(value, shape):
                constants[key] = found
    is_inferred = len(shape) == 1 and has_rows if shape else common_rows(data.values(), 1) < 0
    if is_inferred and not constants:
        return data
    layout = {
        "batch_ndim": None if is_inferred else len(shape),
        "bare_shape": () if has_rows else tuple(map(operator.index, shape)),
    }
    return [
        _source_key(key, ndim=_ndim(unwrap(value)), constants=constants.get(key, False), **layout)
        for key, value in data.items()
    ]


def constants_in(stored: object, shape: Size) -> Constants:
    """Return where reading the entry `stored` drops a `Const` that the constructor needs."""
    if isinstance(stored, Struct):
        if stored._type is tuple and not holds_rows(stored):
            return dict.fromkeys(stored._data, True)
        members = {name: constants_in(member, shape) for name, member in stored._data.items()}
        return {name: found for name, found in members.items() if found}
    if not isinstance(stored, Const) or (item := stored.value) is None:
        return False
    kind = KINDS[type(item)]
    return not shape or kind.is_collection(item) or kind.count_rows(item, 1) != ANY_LENGTH


def wrap_constants(value: object, constants: Constants) -> object:
    """Return `value` with `Const` put back where `constants_in` found it."""
    if not constants or isinstance(value, (Const, Struct)):
        return value
    if constants is True:
        return Const(value)
    if not is_struct(value):
        return value
    members = flatten_struct(value).items()
    wrapped = {name: wrap_constants(member, constants.get(name, False)) for name, member in members}
    return unflatten_struct(type(value), wrapped)


def _ndim(value: object) -> int:
    """Return the number of dimensions of an array, a batch, or lists of them."""
    depth = 0
    while isinstance(value, (list, tuple)) and depth < MAX_DEPTH:
        value, depth = value[0] if value else None, depth + 1
    ndim = getattr(value, "ndim", 0)
    return depth + ndim if isinstance(ndim, int) else depth


def restore(values: Mapping[str, object]) -> tuple[Entries, Size | None]:
    """Return `values` with their constants wrapped again, and the batch size if the keys know it.

    Only the number of batch dimensions is remembered. Their sizes may change, as in a gather.
    """
    entries, layouts = {}, set()
    for key, value in values.items():
        if type(key) is SourceKey:
            is_alike = key.ndim == _ndim(unwrap(value))
            layouts.add((key.batch_ndim if is_alike else None, key.bare_shape))
            entries[str(key)] = wrap_constants(value, is_alike and key.constants)
        else:
            entries[key] = value
    batch_ndim, bare_shape = layouts.pop() if len(layouts) == 1 else (None, ())
    if batch_ndim is None:
        return entries, None
    shape = Size(bare_shape or _leading_sizes(entries, batch_ndim))
    try:
        coerce_node(Node._untyped, entries, shape)
    except ValueError:
        return entries, None
    return entries, shape if len(shape) == batch_ndim else None


def _leading_sizes(value: object, ndim: int) -> tuple[int, ...]:
    """Return the first `ndim` sizes of an array or list in `value`, or as many as it has."""
    if isinstance(value, Node):
        return tuple(value._shape[:ndim])
    if is_array(value):
        return tuple(value.shape[:ndim])
    if isinstance(value, Ragged):
        return tuple(access.batch_size_of(value)[:ndim])
    if has_keys(value):
        found = [_leading_sizes(member, ndim) for member in entries_of(value).values()]
        return max(found, key=len) if found else ()
    return nested_shape(value, ndim)


# Refusing to change the keys of a batch that nothing holds, as in `batch[0]["x"] = 1`.
#
# Such a batch shows by its reference count, which the method that changes it compares with the
# numbers below. They are fixed, since measuring them on import would go wrong under a debugger. A
# debugger only adds references, so it can hide a lost write, but never make one up.

# By Python version, `sys.getrefcount(self)` for a temporary: first in the method that a statement
# runs, such as `__setitem__`, and then in a method that is called by name.
_COUNTS: Final = {
    (3, 10): (3, 3),
    (3, 11): (3, 2),
    (3, 12): (3, 2),
    (3, 13): (3, 2),
    (3, 14): (2, 1),
}
IN_STATEMENT, IN_CALL = _COUNTS.get(sys.version_info[:2], (0, 0))


def refuse_if_lost(node: Node, path: tuple[str, ...] = (), value: object = MISSING) -> None:
    """Raise if the caller's caller is changing `node`, which has a temporary's reference count.

    `path` names the entry that a statement sets to `value`, or deletes. A call has no path.
    """
    frame = sys._getframe(1).f_back
    if frame is None:
        return
    # Since Python 3.14, reading a local variable does not count as a reference.
    if sys.version_info >= (3, 14) and id(node) in map(id, frame.f_locals.values()):
        node.__dict__["_is_kept"] = True
        return
    # The counts do not hold for `row.__setitem__(...)`, or for arguments that come from a tuple.
    instruction = opname[frame.f_code.co_code[frame.f_lasti]]
    if instruction == "CALL_FUNCTION_EX" or (path and not instruction.startswith(("STORE", "DEL"))):
        return
    # The code that torch.compile writes around a graph break drops variables early.
    if any(name.startswith("__resume_at") for name in frame.f_code.co_names):
        return
    # `batch[0]["x"] += 1` has already written through the view, and only stores the entry back.
    if node._groups and value is not MISSING and unwrap(lookup(node, path)) is value:
        return
    raise TypeError(
        "this changes the keys of a temporary batch, such as batch[index], so the change would be "
        "lost. To change those rows, write batch.at[index][key] = value, or "
        "batch.at[index].update(...). To add or remove a key, use the whole batch, or keep the "
        "rows in a variable first"
    )


# Reading, setting and reorganising entries by key.


def is_key(key: object) -> bool:
    """Return whether `key` is meant to name an entry, as opposed to indexing rows."""
    return isinstance(key, str) or (isinstance(key, tuple) and any(isinstance(k, str) for k in key))


def _coerced(node: Node, entries: Entries, path: Path) -> Entries:
    """Check new `entries` for `node`, which lies at `path`, and return the forms to store."""
    with AtKey(*path):
        if node._schema is None:
            data = coerce_entries(node, entries, node._shape, len(path) + 1)
        else:
            data = node._schema.coerce(node, entries)
    for key, stored in data.items():
        if isinstance(stored, Node):
            with AtKey(*path, key):
                check_nesting(stored, len(path) + 2, node)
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


def update(node: Node, *sources: object) -> None:
    """Set the entries of each of `sources` in turn, merging mappings into existing nodes.

    An error leaves `node` unchanged. Several sources are first tried on a shallow copy, which also
    finds the errors that arise between them.
    """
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
    has_fields = node._schema is None or entries_of(other).keys() <= node._schema.fields.keys()
    if has_fields and not reflected:
        result = shallow_copy(node)
    else:
        update(result := untyped({}, node._shape), left)
        result = shallow_copy(result)  # or the next update would reach batches inside a dict
    update(result, right)
    return as_view_of_all(shallow_copy(result), [s for s in sources if isinstance(s, Node)])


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
        branch: Entries | None = tree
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
    with AtKey(*path):
        node._data[path[-1]] = coerce(_copy_if_node(value), node._shape, len(path))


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
    return Const(unwrap(value)) if constants_in(value, shape) else unwrap(value)
