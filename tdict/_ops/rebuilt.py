"""Keeping the batch size and the constants through `type(batch)(dict(batch))`.

Lightning, accelerate and the Trainer rebuild a batch that way, and only the keys come through
untouched. So where the values alone would be read wrongly, the keys carry what is missing.
"""

import codecs
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Size
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import is_array
from .._arrays.torch_private import run_while_compiling
from .._kinds.column.nested_lists import nested_shape
from .._kinds.constant import Const
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._tree.coerce import coerce_node, common_rows
from .._tree.errors import MAX_DEPTH
from .._tree.node import Entries, Node, Struct
from .._tree.stored_kind import STORED
from .._tree.structs import flatten_struct, is_struct, unflatten_struct
from .._tree.values import entries_of, has_keys, holds_rows, unwrap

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


def _source_key(name: str, **attributes: object) -> SourceKey:
    if is_dynamo_compiling():
        known: SourceKey = getattr(_CompiledKeys, _add_compiled_key(name, attributes))
        return known
    key = SourceKey(name)
    vars(key).update(attributes)
    return key


@run_while_compiling
def _add_compiled_key(name: str, attributes: Entries) -> str:
    """Put a key in `_CompiledKeys`, and return the identifier that it has there."""
    identifier = "key_" + repr((name, attributes)).encode().hex()
    if not hasattr(_CompiledKeys, identifier):
        key = SourceKey(name)
        vars(key).update(attributes)
        setattr(_CompiledKeys, identifier, key)
    return identifier


def keys_of(node: Node) -> Iterable[str]:
    """Return the keys of `node`: plain strings if its values are enough to build it again."""
    data, shape = node._data, node._shape
    constants = {}
    has_rows = False
    for key, value in data.items():
        if not isinstance(value, (Const, Node)):
            has_rows = True
            continue
        has_rows = has_rows or holds_rows(value)
        if found := constants_in(value, shape):
            constants[key] = found
    is_inferred = len(shape) == 1 and has_rows if shape else common_rows(data.values(), 1) < 0
    if is_inferred and not constants:
        return data
    batch_ndim = None if is_inferred else len(shape)
    bare_shape = () if has_rows else tuple(map(operator.index, shape))
    return [
        _source_key(
            key,
            batch_ndim=batch_ndim,
            bare_shape=bare_shape,
            ndim=_ndim(unwrap(value)),
            constants=constants.get(key, False),
        )
        for key, value in data.items()
    ]


def constants_in(stored: object, shape: Size) -> Constants:
    """Return where reading the entry `stored` drops a `Const` that the constructor needs."""
    if isinstance(stored, Struct):
        if stored._type is tuple and not holds_rows(stored):
            return dict.fromkeys(stored._data, True)
        members = {name: constants_in(member, shape) for name, member in stored._data.items()}
        return {name: found for name, found in members.items() if found}
    is_constant = isinstance(stored, Const)
    return is_constant and isinstance(STORED[Const].to_dict_value(stored, shape), Const)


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


def restore(values: Mapping[Any, object]) -> tuple[Entries, Size | None]:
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
