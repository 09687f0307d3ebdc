"""Converting a batch, its cells and its ndarrays to Arrow, with no change to any value.

Arrow guesses a type from some of the cells, and then forces the others into it: beside a date, a
datetime loses its time. So what it converts is read back and compared. Cells that no Arrow type
holds exactly go into Arrow's JSON type, if JSON holds them.
"""

from __future__ import annotations

import datetime as dt
import json
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, Final

import numpy as np
from torch import Size

from .._arrays.backend import Ndarray, is_array, to_ndarray
from .._kinds.column_storage import LIST_TYPES, is_flat_list
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._tree.coerce import require_rows
from .._tree.errors import add_path, short_repr, too_deep
from .._tree.kind import library_class
from .._tree.node import ATOMIC, Node
from .._tree.values import describe, entries_of, has_keys, holds_rows, unwrap
from .arrow import CONVERSION_ERRORS, ArrowArray, MapCell, grouped, pa, to_cells

Cells = Sequence[Any]

# Strings, bytes and lists have 32-bit offsets, unless their type is "large".
MAX_OFFSET: Final = 2**31 - 2
_LISTS: Final = frozenset((list, tuple, MapCell, np.ndarray))
_NULLS: Final = ("pandas.NaTType", "pandas.NAType", "numpy.MaskedConstant")


def to_table(node: Node) -> pa.Table:
    """Return a copy of `node`, which must have one batch dimension, as a table.

    Nested batches become struct columns, and constants are repeated for each row.
    """
    count = require_rows(node)
    if len(node._shape) > 1:
        raise ValueError(f"a table has one dimension, not {tuple(node._shape)}. flatten() it first")
    columns = _columns(node, count)
    return pa.table(columns or {"": pa.nulls(count)}).select(list(columns))


def _columns(node: Node, count: int) -> dict[str, ArrowArray]:
    """Return an Arrow array of `count` rows for each entry of `node`."""
    columns = {}
    for key, value in node._data.items():
        try:
            columns[key] = _column(value, count)
        except RecursionError:
            raise add_path(too_deep(), key) from None
        except CONVERSION_ERRORS as error:
            if isinstance(value, Node):
                raise add_path(error, key) from None
            problem = f"a table cannot hold {describe(value)} ({error})"
            fix = "Convert it, or leave it out with exclude()"
            raise add_path(TypeError(f"{problem}. {fix}"), key) from None
    return columns


def _column(value: object, count: int) -> ArrowArray:
    if isinstance(value, Node):
        return _struct_of(_columns(value, count), count)
    if not holds_rows(value):
        return from_cells([unwrap(value)]).take(np.zeros(count, np.int32))
    if not isinstance(value, Ragged):
        return from_ndarray(to_ndarray(value)) if is_array(value) else from_cells(unwrap(value))
    values, offsets = access.packed(access.as_plain(value))
    edges = pa.array(offsets.copy(), pa.int64())
    if access.is_text(value):
        buffers = [None, edges.buffers()[1], pa.py_buffer(to_ndarray(values).tobytes())]
        rows: ArrowArray = pa.Array.from_buffers(pa.large_string(), len(edges) - 1, buffers)
        rows.validate(full=True)
    else:
        rows = pa.LargeListArray.from_arrays(edges, from_ndarray(to_ndarray(values)))
    return grouped(rows, access.batch_size_of(value))


def from_ndarray(array: Ndarray) -> ArrowArray:
    """Return a copy of `array` as an Arrow array. Its further dimensions are fixed-size lists."""
    if array.dtype.names:
        fields = {name: from_ndarray(array[name]) for name in array.dtype.names}
        return _struct_of(fields, len(array))
    flat, kind = array.flatten(), array.dtype.kind
    if kind in "US":  # Arrow would end each of these at its first NUL
        values = _strings(flat.tolist(), are_text=kind == "U")
    elif kind in "OT":
        values = from_cells(flat.tolist())
    else:
        flat = flat.astype(flat.dtype.newbyteorder("="), copy=False)
        values = pa.array(_in_arrow_unit(flat) if kind in "mM" else flat)
    return grouped(values, array.shape)


def _in_arrow_unit(times: Ndarray) -> Ndarray:
    """Return NumPy's datetimes or timedeltas in a unit that Arrow has. Raise if that is lossy."""
    unit, kind = np.datetime_data(times.dtype)[0], times.dtype.kind
    if kind == "M" and unit in ("Y", "M", "W", "D"):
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


def from_cells(cells: object) -> ArrowArray:
    """Return an Arrow array that holds the value of every cell. None, NaT and NA are nulls.

    Tuples and sets become lists. Times with a zone keep their instant, in the first one's zone.
    Raise TypeError or ValueError if neither an Arrow type nor JSON holds the cells.
    """
    values = plain(cells)
    try:
        return typed_array(values)
    except CONVERSION_ERRORS as error:
        to_json = partial(json.dumps, ensure_ascii=False, allow_nan=False)
        try:
            texts = [None if value is None else to_json(_json_value(value)) for value in values]
        except (TypeError, ValueError) as json_error:
            raise TypeError(f"{error}, and JSON does not serve: {json_error}") from None
    storage = _strings(texts, are_text=True)
    return pa.json_(storage.type).wrap_array(storage)


def plain(value: object) -> Any:
    """Return `value` in the containers that `typed_array` reads, and with None for each null.

    Those are lists, tuples, dicts with string keys, and ndarrays of one dimension.
    """
    if type(value) in ATOMIC or is_flat_list(value) or type(value) is pa.MonthDayNano:
        return value
    if type(value) is MapCell or type(value) is tuple:
        return type(value)(map(plain, value))
    if isinstance(value, (*LIST_TYPES, set, frozenset, Ragged, Size)):
        return list(map(plain, value))
    if isinstance(value, pa.Scalar):
        return to_cells(pa.array([value]))[0]
    if library_class(type(value), _NULLS):
        return None
    if is_array(value):
        array = to_ndarray(value)
        if type(array) is np.ndarray and array.ndim == 1 and array.dtype != object:
            return array
        return plain(list(array) if array.ndim else array[()])
    if not has_keys(value):
        return value
    entries = value if type(value) is dict else entries_of(value)
    if not all(isinstance(key, str) for key in entries):
        raise TypeError("a dict in a table must have strings as keys")
    return {key: plain(unwrap(item)) for key, item in entries.items()}


def _python_value(cell: object) -> object:
    """Return a scalar of NumPy as Python's, and any other cell as it is."""
    if isinstance(cell, (np.datetime64, np.timedelta64)):  # item() gives nanoseconds as an int
        return to_cells(from_ndarray(np.array([cell])))[0]
    if isinstance(cell, (np.longdouble, np.clongdouble)):
        raise TypeError(f"Arrow has no {cell.dtype}")
    return cell.item() if isinstance(cell, np.generic) else cell


def _json_value(cell: Any) -> object:
    """Return a `plain` cell in the types that JSON gives back unchanged, or raise TypeError."""
    if type(cell) is dict:
        return {key: _json_value(item) for key, item in cell.items()}
    if type(cell) in _LISTS:
        return list(map(_json_value, cell))
    if not isinstance(value := _python_value(cell), str | int | float | None):
        raise TypeError(f"it cannot hold {short_repr(cell)}")
    return value


def typed_array(cells: Cells) -> ArrowArray:
    """Convert `plain` cells as `from_cells` does, but raise where that would turn to JSON."""
    classes = set(map(type, cells))
    if not classes:
        return pa.nulls(0)
    if type(None) in classes:
        is_null = np.array([cell is None for cell in cells])
        present = typed_array([cell for cell in cells if cell is not None])
        return present.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))
    if classes == {dict}:
        names = cells[0].keys()
        if any(cell.keys() != names for cell in cells):
            raise TypeError("the dicts of a struct must all have the same keys")
        fields = {name: typed_array([cell[name] for cell in cells]) for name in names}
        return _struct_of(fields, len(cells))
    if classes <= _LISTS:
        return _lists(cells)
    if classes in ({str}, {bytes}):
        return _strings(cells, are_text=str in classes)
    if classes in ({int}, {float}, {bool}):
        return pa.array(cells, pa.uint64() if int in classes and max(cells) >= 2**63 else None)
    if not any(issubclass(cls, np.generic) for cls in classes):
        return _read_back(cells)
    if _have_one_dtype(cells, np.generic):
        return from_ndarray(np.array(cells))
    return typed_array(list(map(_python_value, cells)))


def _have_one_dtype(cells: Cells, cls: type[np.generic | Ndarray]) -> bool:
    return all(isinstance(cell, cls) for cell in cells) and len({c.dtype for c in cells}) == 1


def _read_back(cells: Cells) -> ArrowArray:
    """Let Arrow convert cells that are not null, and check that they read back the same."""
    array: ArrowArray = pa.array(cells)
    if pa.types.is_duration(array.type) and any(getattr(c, "nanoseconds", 0) for c in cells):
        array = pa.array(cells, pa.duration("ns"))
    elif pa.types.is_timestamp(array.type) and any(getattr(c, "nanosecond", 0) for c in cells):
        array = pa.array(cells, pa.timestamp("ns", array.type.tz))
    if not all(map(_is_same, cells, array.to_pylist())):
        names = sorted({type(cell).__name__ for cell in cells})
        raise TypeError(f"no Arrow type keeps {' and '.join(names)}")
    return array


def _is_same(cell: Any, read: Any) -> bool:
    if isinstance(cell, dt.datetime) and cell.tzinfo and getattr(read, "tzinfo", None):
        # `==` is unreliable in the hour that a clock repeats.
        cell, read = cell.astimezone(dt.timezone.utc), read.astimezone(dt.timezone.utc)
    is_equal = cell == read or (cell != cell and read != read)
    return bool(is_equal) and isinstance(cell, bool) == isinstance(read, bool)


def _struct_of(fields: dict[str, ArrowArray], count: int) -> ArrowArray:
    if not fields:
        return pa.array([{}] * count, pa.struct([]))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _strings(cells: Cells, *, are_text: bool) -> ArrowArray:
    """Convert strings or bytes to Arrow's type for them, or to its large form if need be."""
    small, large = (pa.utf8(), pa.large_utf8()) if are_text else (pa.binary(), pa.large_binary())
    array: ArrowArray = pa.array(cells, large)
    return array if array.nbytes > MAX_OFFSET else array.cast(small)


def _lists(cells: Cells) -> ArrowArray:
    """Convert to a list array, or to a map if the lists are the `(key, value)` pairs of one."""
    offsets = pa.array(np.cumsum([0, *map(len, cells)]), pa.int64())
    if _have_one_dtype(cells, np.ndarray):
        values = from_ndarray(np.concatenate(cells))
    elif _is_map(cells, items := list(chain.from_iterable(cells))):
        keys = typed_array([key for key, _ in items]) if items else pa.array([], pa.string())
        return pa.MapArray.from_arrays(offsets, keys, typed_array([item for _, item in items]))
    else:
        values = typed_array(items)
    cls = pa.LargeListArray if len(values) > MAX_OFFSET else pa.ListArray
    return cls.from_arrays(offsets, values)  # type: ignore[call-overload]  # Arrow casts offsets


def _is_map(cells: Cells, items: Cells) -> bool:
    """Return whether the `items` of all `cells` are pairs that came from a map, or look like it."""
    if not all(type(item) is tuple and len(item) == 2 and item[0] is not None for item in items):
        return False
    is_mixed = bool(items) and all(type(key) is not type(item) for key, item in items)
    return is_mixed or any(type(cell) is MapCell for cell in cells)
