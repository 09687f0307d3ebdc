"""Converting Arrow data to an ndarray or a `Ragged`, over the same memory if possible."""

from math import prod
from typing import Any, cast

import numpy as np
from torch import Size

from .._arrays.backend import Ndarray
from .._kinds.ragged.array import AnyRagged, Ragged, from_offsets
from .._kinds.ragged.storage import TEXT
from .arrow_to_cells import check_not_nat
from .arrow_types import arrow, chunks_of, holds_numbers, is_list, is_tensor_type
from .cells_to_arrow import grouped


def may_be_array(dtype: Any) -> bool:
    """Return whether Arrow data of `dtype` with no nulls is dense, or lists of dense values."""
    return _may_be_dense(dtype.value_type if is_list(dtype) else dtype)


def as_one_array(column: Any) -> Any:
    """Return a column that may become an ndarray or a `Ragged` as one array that Arrow can fill.

    Any other column keeps its chunks. Joining those could overflow the offsets of their strings,
    or the indices of their categories.
    """
    pa, dtype = arrow(), column.type
    if not may_be_array(dtype):
        return column
    chunks = chunks_of(column) or [pa.nulls(0, dtype)]
    is_view = pa.types.is_list_view(dtype) or pa.types.is_large_list_view(dtype)
    if is_view or (pa.types.is_list(dtype) and len(chunks) > 1):
        chunks = list(map(_as_large_list, chunks))
    array = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    return _as_nested_lists(array) if array.null_count and is_tensor_type(dtype) else array


def to_array(column: Any) -> Ndarray | AnyRagged | None:
    """Return a result of `as_one_array` as an ndarray or a `Ragged`, or else return None."""
    if not may_be_array(column.type):
        return None
    if not is_list(column.type):
        return _dense(column)
    if column.null_count or not holds_numbers(column.type):
        return None
    values = _dense(column.flatten())
    if values is None:
        return None
    return Ragged.from_lengths(values, column.value_lengths().to_numpy())


def to_text(column: Any, fill: str | None) -> AnyRagged:
    """Return Arrow strings, or categories of strings, as a `Ragged` with `fill` for each null.

    It shares the bytes of a single chunk.
    """
    pa = arrow()
    chunks = list(map(_as_large_string, chunks_of(column)))
    array = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [pa.nulls(0, pa.utf8())])
    if array.null_count and fill is None:
        row = array.is_null().index(True).as_py()
        raise ValueError(
            f'row {row} is missing, and ragged text has no None. Pass fill={{key: ""}}'
        )
    if array.null_count:
        array = array.fill_null(fill)
    _, offsets, data = array.buffers()
    edges = np.zeros(1, np.int64)
    if len(array):
        edges = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    values = np.frombuffer(memoryview(data or b"").toreadonly(), TEXT)[edges[0] : edges[-1]]
    return from_offsets(values, edges - edges[0], Size([len(array)]))


def _as_large_string(array: Any) -> Any:
    """Return strings with 64-bit offsets. The text of a plain string array is not copied."""
    if arrow().types.is_dictionary(array.type):
        return _as_large_string(array.dictionary).take(array.indices)
    return array.cast(arrow().large_string())


def _as_large_list(array: Any) -> Any:
    """Return lists or list views as lists with 64-bit offsets."""
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(array.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    mask = array.is_null() if array.null_count else None
    return arrow().LargeListArray.from_arrays(offsets, array.flatten(), mask=mask)


def _as_nested_lists(tensors: Any) -> Any:
    """Return Arrow tensors as fixed-size lists, nested in the order of their permutation."""
    storage, dtype, count = tensors.storage, tensors.type, len(tensors)
    places = np.arange(count * prod(dtype.shape)) + storage.offset * prod(dtype.shape)
    places = _permuted(places.reshape(count, *dtype.shape), dtype)
    rows = grouped(storage.values.take(places.ravel()), places.shape)
    is_null = tensors.is_null().to_numpy(zero_copy_only=False)
    return rows.take(arrow().array(np.arange(count), mask=is_null))


def _permuted(rows: Ndarray, dtype: Any) -> Ndarray:
    """Return tensors that have their stored shape in the order of dimensions that `dtype` gives."""
    order = getattr(dtype, "permutation", None)
    return rows.transpose(0, *[dim + 1 for dim in order]) if order else rows


def _shape_of(dtype: Any) -> tuple[int, ...] | None:
    """Return the stored shape of a fixed-size list, a tensor or an `Array2D` of datasets."""
    is_fixed = arrow().types.is_fixed_size_list(dtype)
    shape = (dtype.list_size,) if is_fixed else getattr(dtype, "shape", None)
    return None if shape is None or None in shape else tuple(shape)


def _may_be_dense(dtype: Any) -> bool:
    """Return whether an Arrow array of `dtype` makes an ndarray, if it has no nulls."""
    types = arrow().types
    if (shape := _shape_of(dtype)) is not None:
        inner = getattr(dtype, "storage_type", dtype)
        for _ in range(1 if is_tensor_type(dtype) else len(shape)):
            inner = inner.value_type
        return _may_be_dense(inner)
    is_naive_time = types.is_timestamp(dtype) and dtype.tz is None
    return is_naive_time or (holds_numbers(dtype) and not is_list(dtype))


def _dense(array: Any) -> Ndarray | None:
    """Return an array whose type `_may_be_dense` as an ndarray, or None if nulls rule that out."""
    types, dtype = arrow().types, array.type
    if array.null_count and not types.is_floating(dtype):
        return None
    if (shape := _shape_of(dtype)) is None:
        values = cast(Ndarray, array.to_numpy(zero_copy_only=False))
        if types.is_timestamp(dtype) and len(values):
            check_not_nat(values.view(np.int64).min(), dtype)
        return values
    array, count = getattr(array, "storage", array), len(array)
    for _ in range(1 if is_tensor_type(dtype) else len(shape)):
        array = array.flatten()
    inner = _dense(array)
    if inner is None or len(inner) != count * prod(shape):
        return None
    return _permuted(inner.reshape(count, *shape, *inner.shape[1:]), dtype)
