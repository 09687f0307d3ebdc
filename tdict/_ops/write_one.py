"""The fast path for the commonest write: one row, as an environment or a model gives it.

It makes as few calls as possible, and takes only writes that are sure to succeed. All other writes
go to the general path in `write.py`.
"""

import weakref
from math import hypot
from typing import Any, Final

import numpy as np
from numpy import ndarray, vdot
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.aliases import Alias, alias_of
from .._arrays.backend import Array, Ndarray, is_array
from .._arrays.lossless import BOUNDS, FLOAT32_LIMIT, LOSSLESS_CASTS
from .._arrays.mapped import file_of, has_mapped_files
from .._arrays.memory import LOW_ADDRESS, AddressRanges, has_borrowed, is_borrowed, is_freed
from .._arrays.torch_private import increment_version, is_traced
from .._kinds.column.storage import Column
from .._tree.commit import assign_all
from .._tree.copy_on_write import is_shared
from .._tree.node import ATOMIC, Node
from .._tree.values import holds_rows, unwrap
from .._tree.write_plan import Assignment

# A source may lie in the batch. Up to this many bytes it is copied, and above, checked for overlap.
_MOST_COPIED: Final = 1 << 17
_FLOAT32: Final = np.dtype(np.float32)
_FLOAT64: Final = np.dtype(np.float64)


def write_one_row(node: Node, index: int, value: object, is_private: bool = False) -> bool:
    """Try `node[index] = value`, and return whether it was written. If not, no data has changed.

    `is_private` says that users have only views of the leaves, as with a reserve. They then cannot
    have changed a leaf's shape, dtype or strides, so those checks are skipped.
    """
    shape = node._shape
    if (
        is_dynamo_compiling()
        or not (shape and -(count := shape[0]) <= index < count)
        or is_traced()
    ):
        return False
    aliased: list[Tensor] = []
    uncopied: list[Array] = []
    assignments: list[Assignment] = []
    targets: list[object] = []
    try:
        if not _plan(
            node, index % count, value, is_private, assignments, targets, aliased, uncopied
        ):
            return False
    except (LookupError, ValueError, RuntimeError, ArithmeticError):  # the general path reports it
        return False
    if not (is_private or _are_separate(node, targets)):
        return False
    if uncopied:
        written = AddressRanges(
            [*aliased, *[holder for holder, _, _ in assignments if is_array(holder)]]
        )
        if any(map(written.overlaps, uncopied)):
            return False
    if aliased:
        increment_version(aliased)
    assign_all(assignments)
    return True


def _plan(
    node: Node,
    index: int,
    value: Any,
    is_private: bool,
    assignments: list[Assignment],
    targets: list[object],
    aliased: list[Tensor],
    uncopied: list[Array],
) -> bool:
    """Plan the write of one row, and return False if it needs the general path.

    This is one long loop, since a call for each leaf would cost a tenth of the write.

    Args:
        node: The batch or nested batch to write into.
        index: The row's number, which is not negative.
        value: The row's new entries.
        is_private: As in `write_one_row`.
        assignments: Gets the assignments that make up the write.
        targets: Gets an ndarray over each array, and the root of each list column.
        aliased: Gets the tensors written through aliases, whose version counters must be raised.
        uncopied: Gets the sources that were too large to copy, which must not overlap a target.
    """
    sources = value if type(value) is dict or not isinstance(value, Node) else value._data
    data, aliases, has_files = node._data, None, has_mapped_files() or has_borrowed()
    if type(sources) is not dict or len(sources) != len(data):
        return False
    for group in node._groups:
        if (group.has_lazy_copies or group.nodes is not None) and is_shared(group):
            return False
    for key, target in data.items():
        source = sources[key]
        cls, source_cls = type(target), type(source)
        if cls is Tensor:
            if aliases is None:
                aliases = node._aliases or node.__dict__.setdefault("_aliases", {})
            alias: Alias | None = aliases.get(key)
            if (
                alias is None
                or alias.address != target.data_ptr()
                or (storage := alias.storage()) is None
                or len(storage) < alias.end  # its bytes, and quicker than `nbytes()`
                or target.requires_grad
                or not (
                    is_private
                    or (
                        alias.shape == target.shape
                        and alias.dtype is target.dtype
                        and target.is_contiguous()
                    )
                )
            ):
                alias = aliases[key] = alias_of(target)
                if alias is None:
                    return False
            targets.append(alias.array)
            if source_cls is Tensor:
                if not (
                    source.dtype is alias.dtype
                    and source.shape == alias.row_shape
                    and source.is_cpu
                    and source.is_contiguous()
                    and not (source.requires_grad or source.is_neg())
                    and (address := source.data_ptr())
                    and (address > LOW_ADDRESS or not is_freed(source))
                ):
                    return False
                if (size := alias.row_size) > _MOST_COPIED:
                    uncopied.append(source)
                    assignments.append((target, index, source))
                    continue
                copy = alias.row_type.from_address(address).raw
                assignments.append((alias.bytes, slice(start := index * size, start + size), copy))
            elif source_cls is not ndarray:
                low, high = alias.bounds[source_cls]
                if not low <= source <= high:
                    return False
                assignments.append((alias.array, index, source))
            elif source.shape != alias.row_shape:
                return False
            elif alias.pack and source.dtype is _FLOAT64:
                numbers, size = source.tolist(), alias.row_size
                if not hypot(*numbers) < FLOAT32_LIMIT:
                    return False
                copy = alias.pack(*numbers)
                assignments.append((alias.bytes, slice(start := index * size, start + size), copy))
            else:
                assignments.append((alias.array, index, _cast(source, alias.array.dtype, uncopied)))
            aliased.append(target)
        elif cls is ndarray:
            if not target.flags.carray or (has_files and _is_special(node, key, target)):
                return False
            if source_cls is ndarray and source.shape == target.shape[1:]:
                dtype = target.dtype
                is_as_is = (
                    source.dtype is dtype and source.nbytes <= _MOST_COPIED and not dtype.hasobject
                )
                source = source.copy() if is_as_is else _cast(source, dtype, uncopied)
            else:
                low, high = BOUNDS[target.dtype][source_cls]
                if target.ndim > 1 or not low <= source <= high:
                    return False
            targets.append(target)
            assignments.append((target, index, source))
        elif isinstance(target, Node):
            if not _plan(
                target, index, source, is_private, assignments, targets, aliased, uncopied
            ):
                return False
        elif isinstance(target, Column) and len(target.shape) == 1:
            cell = source if source_cls in ATOMIC else unwrap(source)
            if type(cell) not in ATOMIC and sources is not value:
                return False
            targets.append(target.root)
            assignments += target.plan((index,), (cell,))
        elif source is not target or holds_rows(target):
            return False
    return True


def _are_separate(node: Node, targets: list[object]) -> bool:
    """Return whether no two `targets` share memory or a list. `node` remembers a yes."""
    ids = list(map(id, targets))
    if ids != node._separate[0]:
        lists = [id(target._rows) for target in targets if isinstance(target, Column)]
        arrays = [target for target in targets if isinstance(target, ndarray)]
        if len(set(lists)) < len(lists) or AddressRanges(arrays).has_overlaps:
            return False
        # A freed target's id may be used again, so its weak reference then clears the record.
        refs = [weakref.ref(target, lambda _: ids.clear()) for target in targets]
        node.__dict__["_separate"] = ids, refs
    return True


def _cast(source: Ndarray, dtype: np.dtype[Any], uncopied: list[Array]) -> Ndarray:
    """Return a copy of `source` in `dtype`, or raise ValueError to use the general path.

    A large source that needs no cast is not copied, but appended to `uncopied` and returned.
    """
    source_dtype = source.dtype
    if source_dtype is dtype and not source_dtype.hasobject:
        if source.nbytes <= _MOST_COPIED:
            return source.copy()
        uncopied.append(source)
        return source
    if (
        vdot(source, source) < FLOAT32_LIMIT * FLOAT32_LIMIT
        if source_dtype is _FLOAT64 and dtype is _FLOAT32
        else (source_dtype, dtype) in LOSSLESS_CASTS
    ):
        return source.astype(dtype)
    raise ValueError("the cast needs a closer look")


def _is_special(node: Node, key: str, array: Ndarray) -> bool:
    """Return whether `array`, the entry `key` of `node`, is mapped from a file or borrowed.

    An ndarray is slow to give its address, so `node` remembers the arrays that are neither.
    """
    known = node.__dict__.setdefault("_in_memory", {})
    if key not in known or known[key]() is not array:
        if file_of(array) or is_borrowed(array):
            return True
        known[key] = weakref.ref(array)
    return False
