"""`Ragged.cat`: joining more rows, joining rows end to end, or joining their elements."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor

from ..._arrays.backend import (
    Array,
    Ndarray,
    allocate_like,
    is_numeric,
    is_tensor,
    to_ndarray,
)
from ..._arrays.dtypes import NUMPY_DTYPES, is_number, torch_dtype
from ..._arrays.segments import concatenate, element_index, offsets_of, take_elements
from ..._arrays.torch_private import is_traced, outside_graphs
from ..._tree.casting import fill_value
from ..._tree.coerce import as_int
from ..._tree.kind import Join
from ..._tree.stored_kind import STORED
from ..._tree.values import describe, types_of
from ..dense.promotion import common_dtype, join_arrays, to_common_library
from .operands import as_rows, check_batch_size, check_same_lengths
from .storage import TEXT, RaggedStorage

# Each part costs a pass over the result's mask, so with more parts one gather is faster.
_MOST_MASKED: Final = 8


@outside_graphs
def cat(items: Sequence[Any], dim: int) -> RaggedStorage:
    """Join `items` along `dim`, as `Ragged.cat` describes. At least one must be ragged."""
    items = [item if (rows := as_rows(item)) is None else rows for item in items]
    ragged = [item for item in items if as_rows(item) is not None]
    # Rows with no elements may have a guessed dtype and trailing shape.
    model: RaggedStorage = max(ragged, key=lambda rows: (len(rows._values) > 0, rows._values.ndim))
    ndim, dim = len(model._size), as_int(dim)
    rank = ndim + model._values.ndim
    if not -rank <= dim < rank:
        raise IndexError(
            f"dim {dim} is out of range. Use 0 to join more rows, or {ndim} to join row by row"
        )
    dim %= rank
    if dim == ndim:
        return _cat_row_by_row(items, model)
    for i, item in enumerate(items):
        if as_rows(item) is None and not (dim < ndim and is_numeric(item) and item.ndim > ndim):
            raise TypeError(
                f"expected rows in item {i}, got {describe(item)}. To add it to every row, pass "
                f"dim={ndim}"
            )
    if dim < ndim:
        sizes = [Size(item.shape[:ndim]) if is_numeric(item) else item._size for item in items]
        join = _join(items, dim, sizes)
        return cast(RaggedStorage, STORED[type(model)].join(items, types_of(items), join))
    for i, item in enumerate(items):
        check_same_lengths(model, item, f"item {i}")
    arrays = [item._packed()[0] for item in items]
    values = join_arrays(arrays, types_of(arrays), _join(items, dim - ndim))
    return model._with_packed(values, offsets_of(model._lengths()))


def _join(items: Sequence[object], dim: int, sizes: Sequence[Size] = ()) -> Join:
    return Join(dim, False, "item", sizes, Size(), True, items)  # noqa: FBT003


def _cat_row_by_row(items: Sequence[Any], model: RaggedStorage) -> RaggedStorage:
    """Return rows in which row `i` is row `i` of each item in turn."""
    count, trailing = prod(model._size), model._values.shape[1:]
    parts = [_values_and_lengths(item, i, model) for i, item in enumerate(items)]
    lengths = np.empty((count, len(items)), np.int64)
    for i, (_, each) in enumerate(parts):
        lengths[:, i] = each
    values = [part for part, _ in parts]
    arrays = [model._values[:0] if is_number(part) else part for part in values]
    join = _join(items, 0)
    arrays = list(to_common_library(arrays, types_of(arrays), join.noun))
    dtype: Any = common_dtype(arrays, join, ignore_empty=True)
    for i, (part, array) in enumerate(zip(values, arrays, strict=True)):
        if array.dtype != dtype:
            array = array.to(torch_dtype(dtype)) if is_tensor(array) else array.astype(dtype)
        if is_number(part):
            array = allocate_like(array, (count, *trailing), fill_value(part, dtype, "number"))
        arrays[i] = array if len(array) else array.reshape((0, *trailing))
    offsets = offsets_of(lengths.reshape(-1))
    if len(arrays) <= _MOST_MASKED and not trailing and all(map(_is_plain_host_array, arrays)):
        joined = _interleave_by_masks(arrays, lengths)
    else:
        joined = _interleave_by_index(arrays, lengths, offsets)
    return model._with_packed(joined, np.ascontiguousarray(offsets[:: len(items)]))


def _values_and_lengths(
    item: Any, position: int, model: RaggedStorage
) -> tuple[Any, Ndarray | int]:
    """Return one item's elements back to back, or the number that it is, and its rows' lengths."""
    size, trailing, noun = model._size, model._values.shape[1:], f"item {position}"
    rows, count = as_rows(item), prod(model._size)
    if model._is_text and isinstance(item, str):
        text = item.encode(errors="surrogatepass")
        return np.frombuffer(text * count, TEXT), len(text)
    if rows is not None:
        check_batch_size(size, rows._size, noun)
        values, lengths = rows._packed()[0], rows._lengths().reshape(-1)
        if not len(values):
            return model._values[:0], lengths
        if values.shape[1:] == trailing and rows._is_text == model._is_text:
            return values, lengths
    elif not model._is_text:
        if is_number(item):
            return item, 1
        if is_numeric(item) and not item.ndim:
            item = (
                item.expand(*size, 1, *trailing)
                if is_tensor(item)
                else np.broadcast_to(item, (*size, 1, *trailing))
            )
        if is_numeric(item) and item.ndim > len(size) and item.shape[len(size) + 1 :] == trailing:
            check_batch_size(size, tuple(item.shape[: len(size)]), noun)
            width = item.shape[len(size)]
            return item.reshape((count * width, *trailing)), width
    wanted = "a string" if model._is_text else "a number"
    fix = (
        "Join text only with text"
        if model._is_text
        else "To add several numbers to every row, pass them one by one, as in [rows, *suffix]. A "
        "dense array needs a dimension for the length: for one element per row, write x[:, None]"
    )
    raise (TypeError if rows is None and not is_numeric(item) else ValueError)(
        f"expected {wanted} or rows like {describe(model)} in {noun}, got {describe(item)}. {fix}"
    )


def _is_plain_host_array(array: Array) -> bool:
    """Return whether NumPy can copy `array` with nothing lost, such as a gradient."""
    if type(array) is not Tensor:
        return type(array) is np.ndarray
    is_seen = array.requires_grad or torch.compiler.is_compiling() or is_traced()
    return array.is_cpu and array.dtype in NUMPY_DTYPES and not is_seen


def _interleave_by_masks(arrays: Sequence[Array], lengths: Ndarray) -> Array:
    """Do as `_interleave_by_index` does, but faster: NumPy copies a mask's runs whole."""
    parts = np.tile(np.arange(len(arrays), dtype=np.uint8), len(lengths))
    part_of_element = parts.repeat(lengths.reshape(-1))
    joined = np.empty(len(part_of_element), to_ndarray(arrays[0]).dtype)
    for i, array in enumerate(arrays):
        joined[part_of_element == i] = to_ndarray(array)
    return torch.from_numpy(joined) if is_tensor(arrays[0]) else joined


def _interleave_by_index(arrays: Sequence[Array], lengths: Ndarray, offsets: Ndarray) -> Array:
    """Return the first row of each array, then the second row of each, and so on.

    `lengths` has a row for each ragged row and a column for each array. `offsets` is its running
    total, in C order.
    """
    starts = offsets_of(lengths.T.reshape(-1))[:-1].reshape(lengths.T.shape).T
    return take_elements(concatenate(arrays), element_index(starts.reshape(-1), offsets))
