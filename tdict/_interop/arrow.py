"""Reading Arrow data as cells, an ndarray or a `Ragged`, with no change to any value."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Final, TypeAlias, TypeGuard

import numpy as np
from torch import Size

from .._arrays.backend import Ndarray, object_array
from .._kinds.ragged.array import AnyRagged, Ragged, from_offsets
from .._kinds.ragged.storage import TEXT
from .._tree.errors import require


class _LazyPyarrow:
    """Stands for the optional module `pyarrow`, which it imports on first use."""

    def __getattr__(self, name: str) -> object:
        return vars(self).setdefault(name, getattr(require("pyarrow", "tables"), name))


if TYPE_CHECKING:
    import pyarrow

    pa = pyarrow
else:
    pa = _LazyPyarrow()

ArrowArray: TypeAlias = "pa.Array[Any]"
ArrowColumn: TypeAlias = "ArrowArray | pa.ChunkedArray[Any]"

# The built-in classes from which Arrow's errors of conversion derive.
CONVERSION_ERRORS: Final = (TypeError, ValueError, OverflowError, NotImplementedError)
_NAT: Final = np.iinfo(np.int64).min
# Python's `time` counts microseconds, and its `date` days. These are those steps in Arrow's units.
_PYTHON_STEPS: Final = {"time64[ns]": 1000, "date64[ms]": 86_400_000}


class MapCell(list[tuple[object, object]]):
    """The `(key, value)` pairs of an Arrow map. A plain list of pairs may be a list of lists."""

    __slots__ = ()


# Pickles from 0.3 name these classes for the cells of unions.
UnionList, UnionStruct = list, dict


def is_list(dtype: pa.DataType) -> TypeGuard[pa.ListType[pa.DataType]]:
    """Return whether `dtype` is an Arrow type for lists that may differ in length."""
    return str(dtype).startswith(("list<", "large_list<", "list_view<", "large_list_view<"))


def holds_numbers(dtype: pa.DataType) -> bool:
    """Return whether an Arrow type is integer, floating or boolean, or nested lists of those."""
    if is_list(dtype) or pa.types.is_fixed_size_list(dtype):
        return holds_numbers(dtype.value_type)
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_boolean(dtype)


def chunks_of(column: ArrowColumn) -> list[Any]:
    """Return the chunks of an Arrow column, of which there is at least one."""
    return getattr(column, "chunks", [column]) or [pa.nulls(0, column.type)]


def _joined(chunks: list[ArrowArray]) -> ArrowArray:
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def grouped(flat: ArrowArray, shape: Sequence[int]) -> ArrowArray:
    """Nest `flat` in fixed-size lists, one for each of `shape[1:]`."""
    for dim in range(len(shape) - 1, 0, -1):
        list_type = pa.list_(flat.type, shape[dim])
        flat = pa.Array.from_buffers(list_type, prod(shape[:dim]), [None], children=[flat])
    return flat


def take_rows(column: ArrowColumn, rows: Ndarray) -> ArrowColumn:
    """Return the `rows` of a column, in that order.

    Arrow's `take` first joins all the chunks, which fails if they have more than 2 GB of strings,
    or more categories than their index type can count. This joins only the rows that are asked for,
    and where those do not fit in one array either, takes each half of them separately.
    """
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    try:
        return _take(chunks_of(column), rows) if len(rows) else column[:0]
    except (pa.ArrowInvalid, pa.ArrowCapacityError, NotImplementedError):
        if len(rows) == 1:  # Arrow cannot take rows of some types, but can slice any
            return column.slice(int(rows[0]), 1)
    halves = [take_rows(column, half) for half in np.array_split(rows, 2)]
    return pa.chunked_array([chunk for half in halves for chunk in chunks_of(half)])


def _take(chunks: list[ArrowArray], rows: Ndarray) -> ArrowArray:
    if len(chunks) == 1:
        return chunks[0].take(rows)
    ascending, places = np.unique(rows, return_inverse=True)
    starts = np.cumsum([0, *map(len, chunks)])
    parts = np.split(ascending, np.searchsorted(ascending, starts[1:-1]))
    taken = [chunks[i].take(part - starts[i]) for i, part in enumerate(parts) if len(part)]
    return _joined(taken).take(places)


def to_cells(column: ArrowColumn) -> list[object]:
    """Return the cells of a column. Raise ValueError for a time that Python cannot hold exactly."""
    is_plain = not any(map(_needs_care, _types_in(column.type)))
    cells: list[object] = []
    try:
        for chunk in chunks_of(column):
            cells += _plain_cells(chunk) if is_plain else map(_cell, chunk)
    except OverflowError:
        raise _lost_time(column.type) from None
    return cells


def _lost_time(dtype: pa.DataType) -> ValueError:
    return ValueError(
        f"a time of type {dtype} is too fine, too early or too late for Python, or would be read "
        "as NaT. Cast the times to int64, or drop the column"
    )


def _types_in(dtype: pa.DataType) -> Iterator[pa.DataType]:
    """Yield `dtype` and every type that is nested in it."""
    yield dtype
    if isinstance(dtype, pa.BaseExtensionType):
        yield from _types_in(dtype.storage_type)
    elif pa.types.is_dictionary(dtype):
        yield from _types_in(dtype.value_type)
    for i in range(dtype.num_fields):
        yield from _types_in(dtype.field(i).type)


def _needs_care(dtype: pa.DataType) -> bool:
    """Return whether `to_pylist` could lose a value of `dtype`, or the way back to Arrow.

    It cuts some times short, flattens tensors, leaves JSON as text, and makes lists of maps.
    """
    is_fine_time = pa.types.is_date64(dtype) or getattr(dtype, "unit", None) == "ns"
    return is_fine_time or isinstance(dtype, (pa.MapType, pa.JsonType, pa.FixedShapeTensorType))


def _plain_cells(array: ArrowArray) -> list[object]:
    """Return `array.to_pylist()`, in which the rows of one category share one object."""
    if not isinstance(array, pa.DictionaryArray):
        return array.to_pylist()
    names = [*array.dictionary.to_pylist(), None]
    codes = array.indices.cast(pa.int64()).fill_null(len(names) - 1).to_numpy()
    return list(object_array(names, [len(names)])[codes])


def _cell(scalar: Any) -> object:
    """Return an Arrow scalar as a Python object."""
    dtype = scalar.type
    if not scalar.is_valid:
        return None
    if isinstance(dtype, pa.JsonType):
        return json.loads(scalar.value.as_py())
    if isinstance(dtype, pa.FixedShapeTensorType):
        stored = object_array(to_cells(scalar.value.values), (1, *dtype.shape))
        return _permuted(stored, dtype).tolist()[0]
    if isinstance(scalar, (pa.DictionaryScalar, pa.RunEndEncodedScalar, pa.UnionScalar)):
        return _cell(scalar.value)
    if isinstance(scalar, pa.ExtensionScalar) and any(map(_needs_care, _types_in(dtype))):
        return _cell(scalar.value)
    if pa.types.is_map(dtype):
        return MapCell((_cell(pair[0]), _cell(pair[1])) for pair in scalar.values)
    if isinstance(scalar, pa.ListScalar) and scalar.values is not None:
        return to_cells(scalar.values)
    if pa.types.is_struct(dtype):
        if len(set(dtype.names)) < dtype.num_fields:
            raise ValueError(f"{dtype} repeats a field's name. Rename the field")
        return {name: _cell(scalar[name]) for name in dtype.names}
    if pa.types.is_temporal(dtype) and not pa.types.is_interval(dtype):
        is_cut_short = scalar.value % _PYTHON_STEPS.get(str(dtype), 1)
        if is_cut_short or scalar.value == _NAT:
            raise _lost_time(dtype)
    return scalar.as_py()


def may_be_array(dtype: pa.DataType) -> bool:
    """Return whether Arrow data of `dtype` with no nulls is dense, or lists of dense values."""
    return _may_be_dense(dtype.value_type if is_list(dtype) else dtype)


def as_one_array(column: ArrowColumn) -> ArrowColumn:
    """Return a column that may become an ndarray or a `Ragged` as one array that Arrow can fill.

    Any other column keeps its chunks. Joining those could overflow the offsets of their strings,
    or the indices of their categories.
    """
    dtype, chunks = column.type, chunks_of(column)
    if not may_be_array(dtype):
        return column
    is_one_plain_list = pa.types.is_list(dtype) and len(chunks) == 1
    if is_list(dtype) and not (is_one_plain_list or pa.types.is_large_list(dtype)):
        chunks = list(map(_as_large_list, chunks))
    array = _joined(chunks)
    if array.null_count and isinstance(dtype, pa.FixedShapeTensorType):
        return _as_nested_lists(array)
    return array


def to_array(column: Any) -> Ndarray | AnyRagged | None:
    """Return a result of `as_one_array` as an ndarray or a `Ragged`, or else return None."""
    if _may_be_dense(column.type):
        return _dense(column)
    if column.null_count or not (may_be_array(column.type) and holds_numbers(column.type)):
        return None
    values, lengths = _dense(column.flatten()), column.value_lengths().to_numpy()
    return None if values is None else Ragged.from_lengths(values, lengths)


def to_text(column: ArrowColumn, fill: object) -> AnyRagged:
    """Return Arrow strings, or categories of strings, as a `Ragged` with `fill` for each null.

    It shares the bytes of a single chunk.
    """
    array = _joined(list(map(_as_large_string, chunks_of(column))))
    if array.null_count:
        if not isinstance(fill, str):
            row = array.is_null().to_pylist().index(True)
            raise ValueError(
                f'row {row} is missing, and ragged text has no None. Pass fill={{key: ""}}'
            )
        array = array.fill_null(fill)
    _, offsets, data = array.buffers()
    edges = np.zeros(1, np.int64)
    if offsets and len(array):
        edges = np.frombuffer(memoryview(offsets), np.int64)[array.offset :][: len(array) + 1]
    values = np.frombuffer(memoryview(data or b"").toreadonly(), TEXT)[edges[0] : edges[-1]]
    return from_offsets(values, edges - edges[0], Size([len(array)]))


def _as_large_string(array: ArrowArray) -> ArrowArray:
    """Return strings with 64-bit offsets. The text of a plain string array is not copied."""
    if isinstance(array, pa.DictionaryArray):
        return _as_large_string(array.dictionary).take(array.indices)
    return array.cast(pa.large_string())


def _as_large_list(array: Any) -> ArrowArray:
    """Return lists or list views as lists with 64-bit offsets."""
    offsets = np.append(0, array.value_lengths().fill_null(0).to_numpy().cumsum(dtype=np.int64))
    mask = array.is_null() if array.null_count else None
    return pa.LargeListArray.from_arrays(pa.array(offsets, pa.int64()), array.flatten(), mask=mask)


def _as_nested_lists(tensors: Any) -> ArrowArray:
    """Return Arrow tensors as fixed-size lists, nested in the order of their permutation."""
    storage, dtype, count = tensors.storage, tensors.type, len(tensors)
    places = np.arange(count * prod(dtype.shape)) + storage.offset * prod(dtype.shape)
    places = _permuted(places.reshape(count, *dtype.shape), dtype)
    rows = grouped(storage.values.take(places.ravel()), places.shape)
    return rows.take(pa.array(np.arange(count), pa.int64(), mask=np.asarray(tensors.is_null())))


def _permuted(rows: Ndarray, dtype: pa.DataType) -> Ndarray:
    """Return tensors that have their stored shape in the order of dimensions that `dtype` gives."""
    order = getattr(dtype, "permutation", None)
    return rows.transpose(0, *[dim + 1 for dim in order]) if order else rows


def _shape_of(dtype: pa.DataType) -> Sequence[int] | None:
    """Return the stored shape of a fixed-size list, a tensor or an `Array2D` of datasets."""
    if pa.types.is_fixed_size_list(dtype):
        return [dtype.list_size]
    shape = getattr(dtype, "shape", None)
    return None if shape is None or None in shape else shape


def _may_be_dense(dtype: pa.DataType) -> bool:
    """Return whether an Arrow array of `dtype` makes an ndarray, if it has no nulls."""
    if (shape := _shape_of(dtype)) is None:
        is_naive_time = pa.types.is_timestamp(dtype) and dtype.tz is None
        return is_naive_time or (holds_numbers(dtype) and not is_list(dtype))
    inner = getattr(dtype, "storage_type", dtype)
    for _ in range(1 if isinstance(dtype, pa.FixedShapeTensorType) else len(shape)):
        inner = inner.field(0).type
    return _may_be_dense(inner)


def _dense(array: Any) -> Ndarray | None:
    """Return an array whose type `_may_be_dense` as an ndarray, or None if nulls rule that out."""
    dtype, count = array.type, len(array)
    if array.null_count and not pa.types.is_floating(dtype):
        return None
    if (shape := _shape_of(dtype)) is None:
        values: Ndarray = array.to_numpy(zero_copy_only=False)
        if pa.types.is_timestamp(dtype) and np.isnat(values).any():
            raise _lost_time(dtype)
        return values
    array = getattr(array, "storage", array)
    for _ in range(1 if isinstance(dtype, pa.FixedShapeTensorType) else len(shape)):
        array = array.flatten()
    inner = _dense(array)
    if inner is None or len(inner) != count * prod(shape):
        return None
    return _permuted(inner.reshape(count, *shape, *inner.shape[1:]), dtype)
