"""The commonest write, one row as an environment or a model gives it, in as few calls as possible.

It only recognises writes that are sure to succeed. All else is left to `write`.
"""

from typing import Any, Final

import numpy as np
from numpy import ndarray, vdot
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.aliases import Alias, alias_of
from .._arrays.libraries import Array, is_array
from .._arrays.mapped import file_of
from .._arrays.memory import Spans
from .._arrays.torch_private import is_watched, note_written
from .._kinds.cells import Column
from .._tree.commit import assign_all
from .._tree.kind import expose, holds_rows
from .._tree.node import ATOMIC, Node
from .._tree.write import Assignment

# Values are copied before any is written, in case they lie in the batch. Larger ones are looked up.
_MOST_COPIED: Final = 1 << 17
_FLOAT32: Final = np.dtype(np.float32)
_FLOAT64: Final = np.dtype(np.float64)
_INFINITY: Final = float("inf")
# Below this, float32 moves no number by 1.
_EXACT: Final = 2.0**24


def _bounds(dtype: np.dtype[Any]) -> dict[type, tuple[float, float]]:
    """By the type of a number, the range in which `dtype` takes it with no error or warning."""
    types: list[type] = [bool, np.bool_, int, np.int64, np.int32]
    if dtype.kind == "b":
        return dict.fromkeys(types[:2], (0, 1))
    if dtype.kind != "f":
        return dict.fromkeys(types, (np.iinfo(dtype).min, np.iinfo(dtype).max))
    floats = (-_EXACT, _EXACT) if dtype == _FLOAT32 else (-_INFINITY, _INFINITY)
    return dict.fromkeys(types, (-_EXACT, _EXACT)) | dict.fromkeys(
        (float, np.float64, np.float32), floats
    )


_BOUNDS: Final = {np.dtype(code): _bounds(np.dtype(code)) for code in "?Bbhiqfd"}
# The pairs of dtypes in which the second holds every value of the first.
_WIDENINGS: Final = {
    (a, b) for a in _BOUNDS for b in _BOUNDS if np.can_cast(a, b) and a.itemsize < b.itemsize
}


def write_one_row(node: Node, index: int, value: object) -> bool:
    """Whether the row was written. If not, nothing was."""
    shape = node._shape
    if is_dynamo_compiling() or not (shape and -shape[0] <= index < shape[0]) or is_watched():
        return False
    aliased: list[Tensor] = []
    uncopied: list[Array] = []
    assignments: list[Assignment] = []
    try:
        if not _plan(node, index % shape[0], value, assignments, aliased, uncopied):
            return False
    except (LookupError, ValueError, RuntimeError, ArithmeticError):  # which `write` words better
        return False
    if uncopied:
        written = Spans([*aliased, *[holder for holder, _, _ in assignments if is_array(holder)]])
        if any(map(written.overlaps, uncopied)):
            return False
    if aliased:
        note_written(aliased)
    assign_all(assignments)
    return True


def _plan(
    node: Node,
    index: int,
    value: Any,
    assignments: list[Assignment],
    aliased: list[Tensor],
    uncopied: list[Array],
) -> bool:
    given = value if type(value) is dict or not isinstance(value, Node) else value._data
    state, data = node.__dict__, node._data
    if type(given) is not dict or len(given) != len(data):
        return False
    for group in state.get("_groups", ()):
        if group.has_lent or group.borrowed is not None:
            return False
    aliases: dict[str, Alias | None] = state.get("_aliases") or state.setdefault("_aliases", {})
    for key, target in data.items():
        source = given[key]
        cls = type(target)
        if cls is Tensor:
            alias = aliases.get(key)
            if (
                alias is None
                or target is not alias.tensor()
                or alias.address != target.data_ptr()
                or alias.shape != target.shape
                or alias.dtype is not target.dtype
                or target.requires_grad
                or not target.is_contiguous()
            ):
                alias = aliases[key] = alias_of(target)
                if alias is None:
                    return False
            if type(source) is Tensor:
                if not (
                    source.dtype is alias.dtype
                    and source.shape == alias.row_shape
                    and source.is_cpu
                    and source.is_contiguous()
                    and not (source.requires_grad or source.is_neg())
                    and (address := source.data_ptr())
                ):
                    return False
                if (size := alias.row_size) > _MOST_COPIED:
                    uncopied.append(source)
                    assignments.append((target, index, source))
                else:
                    aliased.append(target)
                    copy = alias.row_type.from_address(address).raw
                    assignments.append(
                        (alias.bytes, slice(index * size, index * size + size), copy)
                    )
                continue
            aliased.append(target)
            target, row_shape = alias.array, alias.row_shape
        elif cls is ndarray:
            if not target.flags.carray or (target.base is not None and file_of(target)):
                return False
            row_shape = target.shape[1:]
        elif isinstance(target, Node):
            if not _plan(target, index, source, assignments, aliased, uncopied):
                return False
            continue
        elif isinstance(target, Column) and len(target.shape) == 1:
            cell = source if type(source) in ATOMIC else expose(source)
            if type(cell) not in ATOMIC and given is not value:
                return False
            assignments += target.plan((index,), (cell,))
            continue
        elif source is target and not holds_rows(target):
            continue
        else:
            return False

        dtype = target.dtype
        if type(source) is ndarray:
            if source.shape != row_shape:
                return False
            own = source.dtype
            if own is _FLOAT64 and dtype is _FLOAT32:
                if not vdot(source, source) < _EXACT * _EXACT:
                    return False
            elif (own is not dtype or own.hasobject) and (own, dtype) not in _WIDENINGS:
                return False
            if own is dtype and source.nbytes > _MOST_COPIED:
                uncopied.append(source)
            else:
                source = source.astype(dtype)
        else:
            low, high = _BOUNDS[dtype][type(source)]
            if row_shape or not low <= source <= high:
                return False
        assignments.append((target, index, source))
    return True
