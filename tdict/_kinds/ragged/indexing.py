"""Indexing a `Ragged`: its rows, and with one more index, the elements inside them.

All positions are worked out on the host, from the bounds. Only a mask has to be read from a device.
"""

from collections.abc import Sequence
from typing import Final

import numpy as np
from torch import Size

from ..._arrays.backend import Array, Ndarray, has_dims, is_array, to_ndarray
from ..._arrays.dtypes import BOOL, family
from ..._arrays.segments import element_index, offsets_of, take_elements
from ..._arrays.torch_private import outside_graphs
from ..._tree.index import parse_index
from ..._tree.node import untyped
from ..._tree.rowmaps import ALL
from ..._tree.stored_kind import STORED
from ..._tree.values import as_ndarray, describe, unwrap
from .storage import (
    ONE_BOOL,
    RaggedStorage,
    as_rows,
    check_batch_size,
    check_same_lengths,
    first_row,
)

# Longer than any row, and small enough that sums of such numbers do not overflow.
_FAR: Final = 1 << 61


def get_item(rows: RaggedStorage, index: object) -> object:
    """Return `rows[index]`, as `Ragged.__getitem__` describes."""
    parts = index if type(index) is tuple else (index,)
    if (mask := as_rows(index)) is not None:
        return _masked(rows._as_plain(), mask)
    if bool in map(type, parts):
        raise TypeError(f"expected rows or a mask as the index, {ONE_BOOL}")
    if len(parts) > 1:
        index = parts = _expand_ellipsis(parts, len(rows._size) + rows._values.ndim)
    extra = sum(map(_dims_used, parts)) - len(rows._size)
    if extra <= 0 or not rows._size:
        return unwrap(STORED[type(rows)].take(rows, parse_index(untyped({}, rows._size), index)))
    return _inside_rows(rows, parts, extra)


@outside_graphs
def _inside_rows(rows: RaggedStorage, parts: tuple[object, ...], extra: int) -> object:
    """Return `rows[parts]`, where `parts` uses `extra` more dimensions than the batch size has."""
    *outer, inner = parts[:-1] if parts[-1] is ... else parts
    if extra > 1 or _dims_used(inner) != 1 or any(as_rows(part) is not None for part in parts):
        raise IndexError(
            f"after its batch size {tuple(rows._size)}, a Ragged takes one int, slice or integer "
            "array. Write rows[mask] for a mask that is a Ragged, and rows.with_values("
            "rows.values[:, i]) for a trailing dimension"
        )
    row_map = parse_index(untyped({}, rows._size), tuple(outer))
    rows = rows._as_plain()
    picked = rows._view(row_map.metadata(rows._starts), row_map.metadata(rows._stops))
    if isinstance(inner, slice):
        sliced = slice_rows(picked, inner.start, inner.stop, inner.step)
        is_copy = row_map.is_view or sliced._values is not rows._values
        return unwrap(sliced if is_copy else sliced._with_packed(*sliced._gathered()))
    positions = _integers(inner, "a position in a row")
    has_arrays = any(has_dims(part) or isinstance(part, Sequence) for part in outer)
    if has_arrays and positions.ndim and any(isinstance(part, slice) for part in outer):
        raise IndexError("an index of slices and several arrays is ambiguous. Index in two steps")
    return _elements_at(picked, positions, pairs_up=has_arrays)


def _dims_used(part: object) -> int:
    """Return how many dimensions one part of an index uses up."""
    if part is None or part is ... or isinstance(part, (bool, np.bool_)):
        return 0
    if isinstance(part, list) and part and type(part[0]) is not int:
        part = as_ndarray(part, object if isinstance(part[0], slice) else None)
    return part.ndim if is_array(part) and family(part.dtype) == BOOL else 1


def _expand_ellipsis(parts: tuple[object, ...], ndim: int) -> tuple[object, ...]:
    """Spell out `...` as a tensor of `ndim` dimensions would: `(..., -1)` becomes `(:, -1)`."""
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    skipped = ndim - sum(map(_dims_used, parts))
    after = list(parts[at + 1 :])
    while after and isinstance(after[-1], slice) and after[-1] == ALL:
        after.pop()
    return (*parts[:at], *[ALL] * skipped, *after) if after else parts[: at + 1]


def _integers(value: object, noun: str) -> Ndarray:
    """Return an int, or a list or array of ints, as an int64 ndarray on the host."""
    if isinstance(value, int):
        return np.asarray(min(max(value, -_FAR), _FAR))
    array = to_ndarray(value) if is_array(value) else as_ndarray(value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(
            f"expected ints for {noun}, got {describe(value)}. To keep elements by a mask, make "
            "the mask a Ragged, and write rows[mask]"
        )
    array = np.minimum(array, np.uint64(_FAR)) if array.dtype == np.uint64 else array
    return np.asarray(array, np.int64)


def _check_not_text(rows: RaggedStorage) -> None:
    if rows._is_text:
        raise TypeError(
            "text is held as UTF-8 bytes, so an index inside a row could cut a character. Slice "
            "the strings instead: Ragged([text[:10] for text in rows.tolist()])"
        )


@outside_graphs
def slice_rows(
    rows: RaggedStorage, start: object, stop: object, step: object = None
) -> RaggedStorage:
    """Return `row[start:stop:step]` of each row. `start` and `stop` may have one int per row.

    The result is a view if the step is 1, and otherwise a copy.
    """
    _check_not_text(rows)
    stride = 1 if step is None else int(_integers(step, "the step"))
    if not stride:
        raise ValueError("a slice step cannot be zero")
    starts, stops = rows._bounds()
    lengths = stops - starts
    low, high = (0, lengths) if stride > 0 else (-1, lengths - 1)

    def position(bound: object, name: str, default: Ndarray | int) -> Ndarray | int:
        if bound is None:
            return default
        numbers = _integers(bound, name)
        if numbers.ndim:
            check_batch_size(rows._size, numbers.shape, name)
        if np.count_nonzero(numbers < 0):
            numbers = np.maximum(np.where(numbers < 0, numbers + lengths, numbers), low)
        return np.asarray(np.minimum(numbers, high))

    first = position(start, "start", low if stride > 0 else high)
    last = position(stop, "stop", high if stride > 0 else low)
    if stride == 1:
        stops = stops.copy() if stop is None else starts + np.maximum(first, last)
        view = rows._view(np.asarray(starts + first), np.asarray(stops))
        view._is_checked = True
        return view
    counts = np.asarray(np.maximum(-((first - last) // stride), 0)).reshape(-1)
    offsets = offsets_of(counts)
    index = element_index(np.zeros(len(counts), np.int64), offsets) * stride
    index += np.reshape(starts + first, -1).repeat(counts)
    return rows._with_packed(take_elements(rows._values, index), offsets)


def _elements_at(rows: RaggedStorage, positions: Ndarray, *, pairs_up: bool) -> Array:
    """Return a dense array of the elements at `positions`, which may count from a row's end.

    With `pairs_up`, the positions are broadcast against the rows, as two index arrays of a tensor
    are. Otherwise each row gives all of them.
    """
    _check_not_text(rows)
    starts, stops = rows._bounds()
    fix = "Leave such rows out, or use a slice"
    if not pairs_up and positions.ndim == 1 and positions.shape == rows._size:
        fix = (
            "rows[:, positions] takes all the positions from every row. For one position per row, "
            "write rows[torch.arange(len(rows)), positions]"
        )
    new_dims = (...,) if pairs_up else (..., *[None] * positions.ndim)
    try:
        starts, stops, positions = np.broadcast_arrays(starts[new_dims], stops[new_dims], positions)
    except ValueError:
        raise IndexError(
            f"cannot pair positions of shape {positions.shape} with rows of shape "
            f"{tuple(rows._size)}. Give one position for each row"
        ) from None
    index = np.where(positions < 0, stops, starts) + positions
    if (is_outside := np.asarray((index < starts) | (index >= stops))).any():
        at = first_row(is_outside)[1]
        inner_dims = tuple(range(len(rows._size), is_outside.ndim))
        name = first_row(np.asarray(is_outside.any(inner_dims)))[0]
        raise IndexError(
            f"position {positions[at]} is out of range for {name}, which has "
            f"{stops[at] - starts[at]} elements. {fix}"
        )
    elements = take_elements(rows._values, np.reshape(index, -1))
    return elements.reshape(Size(positions.shape) + rows._values.shape[1:])


@outside_graphs
def _masked(rows: RaggedStorage, mask: RaggedStorage) -> RaggedStorage:
    """Return a copy of the elements where `mask` is true. Every row stays, though it may empty."""
    _check_not_text(rows)
    flags = mask._packed()[0]
    if flags.ndim > 1 or (family(flags.dtype) != BOOL and len(flags)):
        raise TypeError(
            f"expected a mask with one boolean for each element, got {describe(mask)}. For a mask "
            "of 0 and 1, write rows[mask != 0]"
        )
    check_same_lengths(rows, mask, "the mask")
    values, offsets = rows._packed()
    kept = np.flatnonzero(to_ndarray(flags))
    return rows._with_packed(take_elements(values, kept), kept.searchsorted(offsets))
