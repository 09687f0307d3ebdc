"""Converting between Arrow data and cells, ndarrays or a `Ragged`, with no change to any value."""

import datetime as dt
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any, Final, cast

import numpy as np
from torch import Size

from .._arrays.backend import Ndarray, object_array
from .._kinds.ragged.array import AnyRagged, Ragged, from_offsets
from .._kinds.ragged.storage import TEXT
from .._tree.errors import require, short_repr
from .._tree.kind import library_class

# Importing pyarrow, and the questions about Arrow types that the table modules share.

# The built-in classes from which Arrow's errors of conversion derive.
CONVERSION_ERRORS: Final = (TypeError, ValueError, OverflowError, NotImplementedError)
# Strings, bytes and lists have 32-bit offsets, unless their type is "large".
MAX_OFFSET: Final = 2**31 - 2


def arrow() -> Any:
    """Import and return pyarrow, or raise an error that names the extra to install."""
    return require("pyarrow", "tables")


def chunks_of(column: Any) -> list[Any]:
    """Return the chunks of an Arrow column. A plain array is its own one chunk."""
    return getattr(column, "chunks", [column])


def is_list(dtype: Any) -> bool:
    """Return whether `dtype` is an Arrow type for lists that may differ in length."""
    return str(dtype).startswith(("list<", "large_list<", "list_view<", "large_list_view<"))


def is_text(dtype: Any) -> bool:
    """Return whether `dtype` is one of Arrow's three types for strings."""
    return str(dtype) in ("string", "large_string", "string_view")


def is_tensor_type(dtype: Any) -> bool:
    """Return whether `dtype` is Arrow's extension type for tensors of a fixed shape."""
    return isinstance(dtype, arrow().FixedShapeTensorType)


def holds_numbers(dtype: Any) -> bool:
    """Return whether an Arrow type is integer, floating or boolean, or nested lists of those."""
    types = arrow().types
    if is_list(dtype) or types.is_fixed_size_list(dtype):
        return holds_numbers(dtype.value_type)
    return bool(types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype))


def types_in(dtype: Any) -> Iterator[Any]:
    """Yield `dtype` and every type that is nested in it."""
    yield dtype
    if isinstance(dtype, arrow().BaseExtensionType):
        yield from types_in(dtype.storage_type)
    elif arrow().types.is_dictionary(dtype):
        yield from types_in(dtype.value_type)
    else:
        for i in range(dtype.num_fields):
            yield from types_in(dtype.field(i).type)


# Selecting rows from a chunked Arrow column that may not fit in one array.
#
# Arrow's `take` first joins all the chunks. That fails if they have more than 2 GB of strings, or
# more categories than their index type can count, however few rows are asked for.


def take_rows(column: Any, rows: Ndarray) -> Any:
    """Return the `rows` of a chunked array, in that order, as a chunked array."""
    pa = arrow()
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    try:
        chunks = _take_in_blocks(column.chunks, rows) if len(rows) else []
    except NotImplementedError:  # Arrow cannot take rows of some types, but can slice any
        chunks = [chunk for row in rows.tolist() for chunk in column.slice(row, 1).chunks]
    return pa.chunked_array(chunks, column.type)


def _take_in_blocks(chunks: list[Any], rows: Ndarray) -> list[Any]:
    """Return `rows` as one array if they fit in one, and otherwise split them in halves."""
    pa = arrow()
    try:
        return [_take(chunks, rows)]
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        if len(rows) == 1:
            raise
    half = len(rows) // 2
    return _take_in_blocks(chunks, rows[:half]) + _take_in_blocks(chunks, rows[half:])


def _take(chunks: list[Any], rows: Ndarray) -> Any:
    """Take the rows from each chunk, join only those, and put them in the order of `rows`."""
    if len(chunks) == 1:
        return chunks[0].take(rows)
    order = np.argsort(rows)
    ascending, starts = rows[order], np.cumsum([0, *map(len, chunks)])
    parts = np.split(ascending, np.searchsorted(ascending, starts[1:-1]))
    taken = [
        chunk.take(part - start)
        for chunk, part, start in zip(chunks, parts, starts[:-1], strict=True)
        if len(part)
    ]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return arrow().concat_arrays(taken).take(places)


# Converting Arrow data to Python cells, with no change to any value.
#
# Arrow's own `to_pylist` serves for most types. It cuts some times short, flattens tensors and
# leaves JSON as text, so those are read one scalar at a time.

NAT: Final = np.iinfo(np.int64).min
_MS_PER_DAY: Final = 86_400_000


class MapCell(list[tuple[object, object]]):
    """The `(key, value)` pairs of an Arrow map. A plain list of pairs may be a list of lists."""

    __slots__ = ()


# Pickles from 0.3 name these classes for the cells of unions.
UnionList, UnionStruct = list, dict


def to_cells(column: Any) -> list[object]:
    """Return the cells of an Arrow array, which may have chunks.

    Raise ValueError for a value that no Python object holds exactly.
    """
    dtype = column.type
    if len(chunks := chunks_of(column)) != 1:
        return [cell for chunk in chunks for cell in to_cells(chunk)]
    (array,) = chunks
    try:
        if not _needs_care(dtype):
            return _categories(array) if arrow().types.is_dictionary(dtype) else array.to_pylist()
        return list(map(_cell, array))
    except OverflowError as error:
        raise ValueError(
            f"a value of type {dtype} is out of the range of Python's times ({error}). "
            "Cast the times to integers, or drop the column"
        ) from None


def check_not_nat(lowest: int | None, dtype: Any) -> None:
    """Raise if `lowest`, a time as an integer, is the one that NumPy and pandas read as missing."""
    if lowest == NAT:
        raise ValueError(
            f"the lowest value of {dtype} would be read as NaT. Make it null, or cast the times "
            "to int64"
        )


def _categories(array: Any) -> list[object]:
    """Return an Arrow dictionary array as a list. Rows of one category share one object."""
    names = [*array.dictionary.to_pylist(), None]
    codes = array.indices.cast("int64").fill_null(len(names) - 1).to_numpy()
    return object_array(names, [len(names)])[codes].tolist()  # type: ignore[no-any-return]


def _needs_care(dtype: Any) -> bool:
    """Return whether `to_pylist` could lose a value of `dtype`, or the way back to Arrow."""
    types = arrow().types
    return any(
        types.is_map(inner)
        or isinstance(inner, arrow().JsonType)
        or types.is_date64(inner)
        or getattr(inner, "unit", None) == "ns"
        or is_tensor_type(inner)
        for inner in types_in(dtype)
    )


def _cell(scalar: Any) -> object:
    """Return an Arrow scalar as a Python object."""
    pa, dtype = arrow(), scalar.type
    if not scalar.is_valid:
        return None
    match scalar:
        case pa.JsonScalar():
            return json.loads(scalar.value.as_py())
        case pa.FixedShapeTensorScalar():
            stored = object_array(to_cells(scalar.value.values), dtype.shape)
            return stored.transpose(dtype.permutation or range(stored.ndim)).tolist()
        case pa.ExtensionScalar() if _needs_care(dtype):
            return _cell(scalar.value)
        case pa.DictionaryScalar() | pa.RunEndEncodedScalar() | pa.UnionScalar():
            return _cell(scalar.value)
        case pa.MapScalar():
            return MapCell((_cell(pair[0]), _cell(pair[1])) for pair in scalar.values)
        case pa.ListScalar():
            return to_cells(scalar.values)
        case pa.StructScalar():
            fields = {field.name: _cell(scalar[i]) for i, field in enumerate(dtype)}
            if len(fields) < dtype.num_fields:
                raise ValueError(f"{dtype} repeats a field's name. Rename the field")
            return fields
        case pa.Time64Scalar() if dtype.unit == "ns" and scalar.value % 1000:
            raise ValueError(
                "a time of day has nanoseconds, which datetime.time cannot hold. Cast the times to "
                "int64, or cut them short with cast(pa.time64('us'), safe=False)"
            )
        case pa.Date64Scalar() if scalar.value % _MS_PER_DAY:
            raise ValueError("a date64 is not a whole day. Cast the dates to pa.timestamp('ms')")
        case pa.TimestampScalar() | pa.DurationScalar():
            check_not_nat(scalar.value, dtype)
    return scalar.as_py()


# Converting Python cells and ndarrays to Arrow arrays, with no change to any value.
#
# Arrow guesses a type from some of the cells, and then forces the others into it: beside a date, a
# datetime loses its time. So what it converts is read back and compared. Cells that no Arrow type
# holds exactly go into Arrow's JSON type, if JSON holds them.

Cells = Sequence[Any]

_LISTS: Final = (list, tuple, set, frozenset, np.ndarray)
_NULLS: Final = (
    "builtins.NoneType",
    "pandas.NaTType",
    "pandas.NAType",
    "numpy.MaskedConstant",
)
_DAY_UNITS: Final = ("Y", "M", "W", "D")


def from_cells(cells: Cells) -> Any:
    """Return an Arrow array that holds the value of every cell. None, NaT and NA are nulls.

    Tuples and sets become lists. Times with a zone keep their instant, in the first one's zone.
    Raise TypeError or ValueError if neither an Arrow type nor JSON holds the cells.
    """
    try:
        return typed_array(cells)
    except CONVERSION_ERRORS as error:
        try:
            texts = [
                None if value is None else json.dumps(value, ensure_ascii=False, allow_nan=False)
                for value in map(_json_value, cells)
            ]
        except (TypeError, ValueError) as json_error:
            raise TypeError(f"{error}, and JSON does not serve: {json_error}") from None
    storage = _strings(texts, "string")
    return arrow().json_(storage.type).wrap_array(storage)


def typed_array(cells: Cells) -> Any:
    """Convert as `from_cells` does, but raise where that would turn to JSON."""
    pa, classes = arrow(), set(map(type, cells))
    if nulls := {cls for cls in classes if library_class(cls, _NULLS)}:
        is_null = np.array([type(cell) in nulls for cell in cells])
        present = typed_array([cell for cell in cells if type(cell) not in nulls])
        return present.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))
    if not classes:
        return pa.nulls(0)
    if all(issubclass(cls, dict) for cls in classes):
        return _structs(cells)
    if all(issubclass(cls, _LISTS) and cls is not pa.MonthDayNano for cls in classes):
        return _lists(cells)
    if any(issubclass(cls, (np.generic, pa.Scalar)) for cls in classes):
        if _have_one_dtype(cells, np.generic):
            return from_ndarray(np.array(cells))
        return typed_array(list(map(_python_value, cells)))
    if classes in ({str}, {bytes}):
        return _strings(cells, "string" if str in classes else "binary")
    return _scalars(cells, classes)


def from_ndarray(array: Ndarray) -> Any:
    """Return a copy of `array` as an Arrow array. Its further dimensions are fixed-size lists."""
    if array.dtype.names:
        fields = {name: from_ndarray(array[name]) for name in array.dtype.names}
        return struct_of(fields, len(array))
    flat, kind = array.flatten(), array.dtype.kind
    if kind in "US":  # Arrow would end each of these at its first NUL
        values = _strings(flat.tolist(), "string" if kind == "U" else "binary")
    elif kind in "OT":
        values = from_cells(flat.tolist())
    else:
        flat = flat.astype(flat.dtype.newbyteorder("="), copy=False)
        values = arrow().array(_in_arrow_unit(flat) if kind in "mM" else flat)
    return grouped(values, array.shape)


def grouped(flat: Any, shape: Sequence[int]) -> Any:
    """Nest the Arrow array `flat` in fixed-size lists, one for each of `shape[1:]`."""
    pa = arrow()
    for dim in range(len(shape) - 1, 0, -1):
        list_type = pa.list_(flat.type, shape[dim])
        flat = pa.Array.from_buffers(list_type, prod(shape[:dim]), [None], children=[flat])
    return flat


def struct_of(fields: dict[str, Any], count: int) -> Any:
    """Return a struct array of `count` rows, whose fields are the Arrow arrays in `fields`."""
    pa = arrow()
    if not fields:
        return pa.array([{}] * count, pa.struct([]))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _strings(cells: Cells, name: str) -> Any:
    """Convert to the Arrow type `name`, "string" or "binary", or to its large form if need be."""
    array = arrow().array(cells, f"large_{name}")
    return array if array.nbytes > MAX_OFFSET else array.cast(name)


def _in_arrow_unit(times: Any) -> Any:
    """Return NumPy's datetimes or timedeltas in a unit that Arrow has. Raise if that is lossy."""
    unit, kind = np.datetime_data(times.dtype)[0], times.dtype.kind
    if kind == "M" and unit in _DAY_UNITS:
        unit = "D"
    elif unit in ("Y", "M"):
        raise ValueError(f"{times.dtype} is not a fixed length of time")
    elif unit not in ("s", "ms", "us", "ns"):
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    result = times.astype(f"{kind}8[{unit}]", copy=False)
    is_changed = result.astype(times.dtype, copy=False) != times
    if unit == "D":  # Arrow counts days in 32 bits
        is_changed |= abs(result.astype(np.int64)) >= 2**31
    if (is_changed & ~np.isnat(times)).any():
        raise ValueError(f"Arrow's times lack the range or the precision for this {times.dtype}")
    return result


def _have_one_dtype(cells: Cells, cls: type[np.generic | Ndarray]) -> bool:
    return all(isinstance(cell, cls) for cell in cells) and len({c.dtype for c in cells}) == 1


def _python_value(cell: Any) -> object:
    """Return a scalar of NumPy or Arrow as Python's, and any other cell as it is."""
    if isinstance(cell, (np.datetime64, np.timedelta64)):  # item() gives nanoseconds as an int
        return to_cells(from_ndarray(np.array([cell])))[0]
    if isinstance(cell, arrow().Scalar):
        return to_cells(arrow().repeat(cell, 1))[0]
    if isinstance(cell, (np.longdouble, np.clongdouble)):
        raise TypeError(f"Arrow has no {cell.dtype}")
    return cell.item() if isinstance(cell, np.generic) else cell


def _scalars(cells: Cells, classes: set[type]) -> Any:
    """Let Arrow convert cells that are not null, and check that they read back the same."""
    pa = arrow()
    problem = TypeError(f"no Arrow type keeps {' and '.join(sorted(c.__name__ for c in classes))}")
    has_containers = any(issubclass(c, (dict, *_LISTS)) for c in classes - {pa.MonthDayNano})
    if len(classes) > 1 and (bool in classes or has_containers):  # True == 1 would pass the check
        raise problem
    dtype = pa.uint64() if classes == {int} and max(cells) >= 2**63 else None
    if classes in ({int}, {float}, {bool}):
        return pa.array(cells, dtype)
    array = pa.array(cells)
    is_span = pa.types.is_duration(array.type)
    if any(getattr(cell, "nanoseconds" if is_span else "nanosecond", 0) for cell in cells):
        zone = getattr(array.type, "tz", None)
        array = pa.array(cells, pa.duration("ns") if is_span else pa.timestamp("ns", zone))
    if not all(map(_is_same, cells, array.to_pylist())):
        raise problem
    return array


def _is_same(cell: Any, read: Any) -> bool:
    if isinstance(cell, dt.datetime) and cell.tzinfo and getattr(read, "tzinfo", None):
        # `==` is unreliable in the hour that a clock repeats.
        return bool(cell.astimezone(dt.timezone.utc) == read.astimezone(dt.timezone.utc))
    return bool(cell == read or (cell != cell and read != read))


def _structs(cells: Cells) -> Any:
    names = cells[0].keys()
    if any(cell.keys() != names for cell in cells) or not all(isinstance(n, str) for n in names):
        raise TypeError("the dicts of a struct must all have the same strings as keys")
    return struct_of({n: typed_array([cell[n] for cell in cells]) for n in names}, len(cells))


def _lists(cells: Cells) -> Any:
    """Convert to a list array, or to a map if the lists are the `(key, value)` pairs of one."""
    pa, offsets = arrow(), np.cumsum([0, *map(len, cells)])
    if _have_one_dtype(cells, np.ndarray) and {(type(c), c.ndim) for c in cells} == {
        (np.ndarray, 1)
    }:
        flat = np.concatenate(cells)
        values = typed_array(flat.tolist()) if flat.dtype == object else from_ndarray(flat)
    else:
        items = list(chain.from_iterable(cells))
        if all(type(item) is tuple and len(item) == 2 and item[0] is not None for item in items):
            is_mixed = bool(items) and all(type(key) is not type(item) for key, item in items)
            if is_mixed or any(type(cell) is MapCell for cell in cells):
                keys = typed_array([key for key, _ in items]) if items else pa.array([], "string")
                return pa.MapArray.from_arrays(offsets, keys, typed_array([v for _, v in items]))
        values = typed_array(items)
    return (pa.LargeListArray if len(values) > MAX_OFFSET else pa.ListArray).from_arrays(
        offsets, values
    )


def _json_value(cell: Any) -> object:
    """Return `cell` in the types that JSON gives back unchanged, or raise TypeError."""
    if cell is None or isinstance(cell, (str, int, float)):
        return cell
    if isinstance(cell, dict) and all(isinstance(key, str) for key in cell):
        return {key: _json_value(item) for key, item in cell.items()}
    if isinstance(cell, _LISTS) and type(cell) is not arrow().MonthDayNano:
        return list(map(_json_value, cell))
    if isinstance(cell, (np.generic, arrow().Scalar)):
        return _json_value(_python_value(cell))
    if library_class(type(cell), _NULLS):
        return None
    raise TypeError(f"it cannot hold {short_repr(cell)}")


# Converting Arrow data to an ndarray or a `Ragged`, over the same memory if possible.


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
