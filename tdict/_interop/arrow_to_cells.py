"""Converting Arrow data to Python cells, with no change to any value.

Arrow's own `to_pylist` serves for most types. It cuts some times short, flattens tensors and leaves
JSON as text, so those are read one scalar at a time.
"""

import json
from typing import Any, Final

import numpy as np

from .._arrays.backend import object_array
from .arrow_types import arrow, chunks_of, is_tensor_type, types_in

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
