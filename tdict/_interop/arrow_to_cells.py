"""Converting Arrow data to Python cells, with no change to any value.

Arrow's own `to_pylist` cuts some times short, and gives the same Python types for several Arrow
types. Where the way back would be ambiguous, a cell is an instance of a subclass defined here.
"""

from collections.abc import Callable
from typing import Any, Final

import numpy as np

from .._arrays.backend import object_array
from .arrow_types import arrow, chunks_of, is_list, is_tensor_type, types_in

NAT: Final = np.iinfo(np.int64).min
_MS_PER_DAY: Final = 86_400_000
_Reader = Callable[[Any], object]


class MapCell(list[tuple[object, object]]):
    """The `(key, value)` pairs of an Arrow map. A plain list of pairs may be a list of lists."""

    __slots__ = ()


class UnionList(list[object]):
    """An Arrow list of union values. Unlike a plain list, it may mix types in `to_table`."""

    __slots__ = ()


class UnionStruct(dict[str, object]):
    """An Arrow struct inside a union. `to_table` does not give it the keys of its neighbours."""

    __slots__ = ()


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
        return list(map(_reader(dtype, in_union=False), array))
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
        or types.is_union(inner)
        or types.is_date64(inner)
        or getattr(inner, "unit", None) == "ns"
        or is_tensor_type(inner)
        for inner in types_in(dtype)
    )


def _reader(dtype: Any, *, in_union: bool) -> _Reader:
    """Return a function that converts an Arrow scalar of `dtype`, or a null, to a cell."""
    read = _valid_reader(dtype, in_union=in_union)
    return lambda scalar: read(scalar) if scalar.is_valid else None


def _valid_reader(dtype: Any, *, in_union: bool) -> _Reader:
    """Return a function that converts an Arrow scalar of `dtype` that is not null to a cell."""
    pa = arrow()
    types = pa.types

    def inner(child: Any) -> _Reader:
        return _reader(child, in_union=in_union)

    if not _needs_care(dtype) and not (in_union and any(map(types.is_struct, types_in(dtype)))):
        return lambda scalar: scalar.as_py()
    if is_tensor_type(dtype):
        read = inner(dtype.value_type)
        return lambda scalar: (
            object_array(list(map(read, scalar.value.values)), dtype.shape)
            .transpose(dtype.permutation or range(len(dtype.shape)))
            .tolist()
        )
    if isinstance(dtype, pa.BaseExtensionType):
        read = inner(dtype.storage_type)
        return lambda scalar: read(scalar.value)
    if types.is_dictionary(dtype) or types.is_run_end_encoded(dtype):
        read = inner(dtype.value_type)
        return lambda scalar: read(scalar.value)
    if types.is_union(dtype):
        readers = {
            code: _reader(field.type, in_union=True)
            for code, field in zip(dtype.type_codes, dtype, strict=True)
        }
        return lambda scalar: readers[scalar.type_code](scalar.value)
    if types.is_map(dtype):
        key, item = inner(dtype.key_type), inner(dtype.item_type)
        return lambda scalar: MapCell((key(pair[0]), item(pair[1])) for pair in scalar.values)
    if types.is_struct(dtype):
        fields = {field.name: inner(field.type) for field in dtype}
        if len(fields) < dtype.num_fields:
            raise ValueError(f"{dtype} repeats a field's name. Rename the field")
        struct = UnionStruct if in_union else dict
        return lambda scalar: struct({name: read(scalar[name]) for name, read in fields.items()})
    if is_list(dtype) or types.is_fixed_size_list(dtype):
        read = inner(dtype.value_type)
        cls = UnionList if any(map(types.is_union, types_in(dtype))) else list
        return lambda scalar: cls(map(read, scalar.values))
    if types.is_time64(dtype):
        return _time_of_day
    return _date if types.is_date64(dtype) else _nanoseconds


def _time_of_day(scalar: Any) -> object:
    if scalar.value % 1000:
        raise ValueError(
            "a time of day has nanoseconds, which datetime.time cannot hold. Cast the times to "
            "int64, or cut them short with cast(pa.time64('us'), safe=False)"
        )
    return scalar.as_py()


def _date(scalar: Any) -> object:
    if scalar.value % _MS_PER_DAY:
        raise ValueError("a date64 is not a whole day. Cast the dates to pa.timestamp('ms')")
    return scalar.as_py()


def _nanoseconds(scalar: Any) -> object:
    """Return a timestamp or a duration in nanoseconds as pandas' object for it."""
    check_not_nat(scalar.value, scalar.type)
    return scalar.as_py()
