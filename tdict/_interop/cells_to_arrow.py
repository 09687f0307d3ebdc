"""Converting Python cells and ndarrays to Arrow arrays, with no change to any value.

Arrow guesses a type from some of the cells, and then forces the others into it: beside a date, a
datetime loses its time. So what it converts is read back and compared. Cells that no Arrow type
holds exactly go into Arrow's JSON type, if JSON holds them.
"""

import datetime as dt
import json
from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any, Final

import numpy as np

from .._arrays.backend import Ndarray
from .._tree.errors import short_repr
from .._tree.kind import library_class
from .arrow_to_cells import MapCell, to_cells
from .arrow_types import CONVERSION_ERRORS, MAX_OFFSET, arrow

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
