"""Converting Python cells and ndarrays to Arrow arrays, with no change to any value.

Arrow guesses a type from some of the cells, and then forces the others into it: beside a date, a
datetime loses its time. So this module chooses the type, from all the cells. Cells of one *family*,
such as integers or lists, make one Arrow type. Cells of several families make a union.
"""

import datetime as dt
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from math import prod
from typing import Any, Final

import numpy as np

from .._arrays.backend import Ndarray, is_masked
from .._tree.errors import short_repr
from .._tree.kind import library_class
from .arrow_to_cells import NAT, MapCell, UnionList, UnionStruct
from .arrow_types import CONVERSION_ERRORS, MAX_OFFSET, arrow

# Cells of one family, with None for each null.
Cells = Sequence[Any]

# A subclass comes before its base: a bool is an int, and NumPy's timedelta is one of its integers.
_FAMILIES: Final[tuple[tuple[str, tuple[type, ...]], ...]] = (
    ("bool", (bool, np.bool_)),
    ("duration", (dt.timedelta, np.timedelta64)),
    ("int", (int, np.integer)),
    ("float", (float, np.float16, np.float32)),
    ("decimal", (Decimal,)),
    ("str", (str,)),
    ("bytes", (bytes, bytearray, memoryview)),
    ("datetime", (dt.datetime, np.datetime64)),
    ("date", (dt.date,)),
    ("map", (MapCell,)),
    ("list", (list, tuple, set, frozenset, np.ndarray)),
    ("union struct", (UnionStruct,)),
    ("dict", (dict,)),
)
# In the order of preference for a column of times.
_NANOSECONDS: Final = {"us": 10**3, "ns": 1, "ms": 10**6, "s": 10**9}
_EPOCH: Final = dt.datetime(1970, 1, 1)
_UTC_EPOCH: Final = _EPOCH.replace(tzinfo=dt.timezone.utc)
_DAY_UNITS: Final = ("Y", "M", "W", "D")


def from_cells(cells: Cells) -> Any:
    """Return an Arrow array that holds the value of every cell. None, NaT and NA are nulls.

    Integers join floats or decimals if that type holds them exactly. Tuples and sets become lists.
    A key that a dict lacks is a null. Times with a zone keep their instant, in the first one's
    zone.

    Raises:
        TypeError: Arrow has no type for a cell, or one list mixes families.
        ValueError: A value is out of the range of Arrow's types.
    """
    return _from_cells(cells, ())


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


@lru_cache(maxsize=256)
def _family_of_class(cls: type) -> Hashable:
    """Return the name of the family of `cls`, None for a null, or else `cls` itself."""
    if cls is type(None) or library_class(cls, ("pandas.NaTType", "pandas.NAType")):
        return None
    interval: object = arrow().MonthDayNano
    if cls is interval:  # a tuple, but not a list
        return cls
    return next((name for name, bases in _FAMILIES if issubclass(cls, bases)), cls)


def _family(cell: Any) -> Hashable:
    """Return the family of `cell`, which for a few classes depends on the value."""
    family: Hashable = _family_of_class(cell.__class__)
    if isinstance(cell, (np.datetime64, np.timedelta64)):
        is_date = family == "datetime" and np.datetime_data(cell.dtype)[0] in _DAY_UNITS
        return None if np.isnat(cell) else "date" if is_date else family
    if family == "datetime" and cell.utcoffset() is not None:
        return "datetime with a zone"
    return ("dict", *cell) if family == "union struct" else family


def _from_cells(cells: Cells, lists: Cells) -> Any:
    """Implement `from_cells`. If the cells are the items of lists, `lists` are those lists."""
    classes = set(map(type, cells)) - {type(None)}
    families = set(map(_family_of_class, classes))
    if len(families) == 1 and families.isdisjoint((None, "datetime", "duration", "union struct")):
        return _of_family(families.pop(), cells, classes)
    labels = list(map(_family, cells))
    cells = [None if label is None else cell for cell, label in zip(cells, labels, strict=True)]
    families = set(labels) - {None}
    if not families:
        return arrow().nulls(len(cells))
    if len(families) == 1:
        return _of_family(families.pop(), cells, classes)
    if families == {"int", "decimal"}:
        return _decimals(cells)
    if families == {"int", "float"} and all(
        _is_exact_as_float(int(cell))
        for cell, label in zip(cells, labels, strict=True)
        if label == "int"
    ):
        return _floats(cells)
    if families == {"map", "list"} and all(map(_holds_pairs, cells)):
        return _maps(cells)
    for items in lists:
        _check_not_mixed(items)
    return _union(cells, labels)


def _of_family(family: Hashable, cells: Cells, classes: set[type]) -> Any:
    """Convert cells that are all of `family`. `classes` has their classes."""
    if family in ("int", "float") and all(issubclass(cls, np.generic) for cls in classes):
        dtype = np.result_type(*classes)
        if family == "float" or dtype.kind != "f":  # uint64 and int64 promote to float64
            values = np.array([0 if cell is None else cell for cell in cells], dtype)
            return arrow().array(values, mask=_nulls(cells))
    if family == "int":
        return _integers(cells if classes == {int} else _converted(int, cells))
    if family == "float" and classes == {float}:
        return arrow().array(cells, arrow().float64())
    return _CONVERTERS.get(family[0] if isinstance(family, tuple) else family, _checked)(cells)


def _converted(convert: Callable[[Any], object], cells: Cells) -> Cells:
    return [None if cell is None else convert(cell) for cell in cells]


def _nulls(cells: Cells) -> Ndarray:
    return np.array([cell is None for cell in cells], bool)


def _mask(cells: Cells) -> Any:
    """Return the `mask` argument of Arrow's `from_arrays` for `cells`."""
    nulls = _nulls(cells)
    return arrow().array(nulls) if nulls.any() else None


def _checked(cells: Cells) -> Any:
    """Let Arrow convert cells of one class, such as UUIDs, and check that they read back equal."""
    first = next(cell for cell in cells if cell is not None)
    problem = f"Arrow has no type that keeps {type(first).__name__} values as they are"
    try:
        array = arrow().array(cells)
    except CONVERSION_ERRORS:
        raise TypeError(problem) from None
    if not isinstance(first, arrow().Scalar) and array.to_pylist() != list(cells):
        raise TypeError(problem)
    return array


def _integers(cells: Cells) -> Any:
    pa = arrow()
    for dtype in (pa.int64(), pa.uint64()):
        try:
            return pa.array(cells, dtype)
        except (OverflowError, pa.ArrowInvalid):
            continue
    return _decimals(cells)


def _is_exact_as_float(number: int) -> bool:
    return number.bit_length() < 1024 and float(number) == number


def _floats(cells: Cells) -> Any:
    return arrow().array(_converted(float, cells), arrow().float64())


def _decimals(cells: Cells) -> Any:
    """Convert decimals and integers to a type with enough digits on each side of the point."""
    cells = _converted(lambda c: c if isinstance(c, Decimal) else Decimal(int(c)), cells)
    whole = scale = 0
    for cell in cells:
        if cell is not None:
            _, digits, exponent = cell.as_tuple()
            if not cell.is_finite():
                raise ValueError(f"Arrow's decimals are finite, and a cell is {cell}")
            whole, scale = max(whole, len(digits) + exponent), max(scale, -exponent)
    pa, precision = arrow(), whole + scale
    if precision > 76:
        raise ValueError(f"the numbers need {precision} digits, and Arrow's decimals have 76")
    return pa.array(cells, (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale))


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
    elif unit not in _NANOSECONDS:
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    result = times.astype(f"{kind}8[{unit}]", copy=False)
    is_changed = result.astype(times.dtype, copy=False) != times
    if unit == "D":  # Arrow counts days in 32 bits
        is_changed |= abs(result.astype(np.int64)) >= 2**31
    if (is_changed & ~np.isnat(times)).any():
        raise ValueError(f"Arrow's times lack the range or the precision for this {times.dtype}")
    return result


def _in_nanoseconds(cell: Any) -> int:
    """Return a duration, or the time since the epoch, as a number of nanoseconds."""
    cell = getattr(cell, "asm8", cell)  # pandas' times give their whole value as NumPy's
    if isinstance(cell, (np.datetime64, np.timedelta64)):
        if np.datetime_data(cell.dtype) != ("ns", 1):
            cell = _in_arrow_unit(cell)
        return int(cell.astype(np.int64)) * _NANOSECONDS[np.datetime_data(cell.dtype)[0]]
    if isinstance(cell, dt.datetime):
        cell = cell - (_EPOCH if cell.utcoffset() is None else _UTC_EPOCH)
    return int(cell // dt.timedelta(microseconds=1)) * 1000


def _times(cells: Cells, type_in: Callable[[str], Any]) -> Any:
    """Convert to `type_in(unit)`, for the first unit that counts every cell exactly in 64 bits."""
    counts = _converted(_in_nanoseconds, cells)
    present = [count for count in counts if count is not None]
    largest = max(map(abs, present))
    for unit, step in _NANOSECONDS.items():
        if largest // step < -NAT and not any(count % step for count in present):
            return arrow().array([count and count // step for count in counts], type_in(unit))
    raise ValueError("no unit of time has both the range and the precision for these times")


def _timestamps(cells: Cells) -> Any:
    pa, first = arrow(), next(cell for cell in cells if cell is not None)
    zone = pa.scalar(first).type.tz if _family(first) == "datetime with a zone" else None
    if set(map(type, cells)) <= {dt.datetime, type(None)}:
        return pa.array(cells, pa.timestamp("us", zone))
    return _times(cells, lambda unit: pa.timestamp(unit, zone))


def _dates(cells: Cells) -> Any:
    if any(isinstance(cell, np.datetime64) for cell in cells):
        return from_ndarray(np.array(cells, "M8[D]"))
    return arrow().array(cells, arrow().date32())


def _offsets(cells: Cells) -> Ndarray:
    lengths = [0 if cell is None else len(cell) for cell in cells]
    return np.cumsum(np.fromiter(chain([0], lengths), np.int64, len(cells) + 1))


def _holds_pairs(cell: Any) -> bool:
    """Return whether `cell` could be a row of a map: None, or a list of `(key, value)` tuples."""
    return cell is None or (
        isinstance(cell, list)
        and all(type(pair) is tuple and len(pair) == 2 and pair[0] is not None for pair in cell)
    )


def _lists(cells: Cells) -> Any:
    """Convert to a list array, or to a map if the lists hold pairs of two different classes."""
    pa, present = arrow(), [cell for cell in cells if cell is not None]
    if all(map(_holds_pairs, present)):
        firsts = [cell[0] for cell in present if cell]
        if firsts and all(type(key) is not type(item) for key, item in firsts):
            return _maps(cells)
    items = _items(present)
    offsets = _offsets(cells)
    if len(items) > MAX_OFFSET:
        return pa.LargeListArray.from_arrays(offsets, items, mask=_mask(cells))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), items, mask=_mask(cells))


def _items(lists: Cells) -> Any:
    """Return the items of all of `lists`, which may be ndarrays, as one Arrow array."""
    classes = set(map(type, lists))
    if any(issubclass(cls, np.ndarray) for cls in classes):
        if {getattr(cell, "ndim", 1) for cell in lists} != {1}:
            raise TypeError("an array in a cell must have one dimension")
        has_one_dtype = classes == {np.ndarray} and len({array.dtype for array in lists}) == 1
        if has_one_dtype and lists[0].dtype != object:
            return from_ndarray(np.concatenate(lists))
        lists = list(map(_items_of, lists))
    return _from_cells(list(chain.from_iterable(lists)), lists)


def _items_of(cell: Any) -> Any:
    return [None if item is np.ma.masked else item for item in cell] if is_masked(cell) else cell


def _check_not_mixed(items: Any) -> None:
    """Raise if one list mixes families. That is more likely a mistake than a list of unions."""
    if not isinstance(items, UnionList):
        families = set(map(_family, items)) - {None}
        if len(families) > 1 and families != {"int", "float"}:
            raise TypeError(f"the items of {short_repr(items)} are of different types")


def _maps(cells: Cells) -> Any:
    pa = arrow()
    if not all(map(_holds_pairs, cells)):
        raise TypeError("a map holds (key, value) tuples, and no key is None")
    pairs = [pair for cell in cells for pair in cell or ()]
    keys = from_cells([key for key, _ in pairs]) if pairs else pa.array([], pa.string())
    # A null offset marks a null row, and the last offset ends the last row.
    offsets = pa.array(_offsets(cells), pa.int32(), mask=np.append(_nulls(cells), False))
    return pa.MapArray.from_arrays(offsets, keys, from_cells([item for _, item in pairs]))


def _structs(cells: Cells) -> Any:
    pa = arrow()
    names = list(dict.fromkeys(chain.from_iterable(filter(None, cells))))
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"the keys of a struct are strings, and a dict has the key {name!r}")
    if not names:
        return pa.array(cells, pa.struct([]))
    fields = [from_cells([cell.get(name) if cell else None for cell in cells]) for name in names]
    return pa.StructArray.from_arrays(fields, names, mask=_mask(cells))


def _union(cells: Cells, labels: Sequence[Hashable]) -> Any:
    """Convert to a dense union with one member for each label. The first member has the nulls."""
    pa = arrow()
    families = dict.fromkeys(label for label in labels if label is not None)
    code_of = {family: code for code, family in enumerate(families)}
    members: list[list[object]] = [[] for _ in families]
    codes, offsets = [code_of.get(label, 0) for label in labels], []
    for cell, code in zip(cells, codes, strict=True):
        offsets.append(len(members[code]))
        members[code].append(cell)
    return pa.UnionArray.from_dense(
        pa.array(codes, pa.int8()), pa.array(offsets, pa.int32()), list(map(from_cells, members))
    )


_CONVERTERS: Final[dict[Hashable, Callable[[Cells], Any]]] = {
    "bool": lambda cells: arrow().array(cells, arrow().bool_()),
    "float": _floats,
    "decimal": _decimals,
    "str": lambda cells: _strings(cells, "string"),
    "bytes": lambda cells: _strings(_converted(bytes, cells), "binary"),
    "datetime": _timestamps,
    "datetime with a zone": _timestamps,
    "date": _dates,
    "duration": lambda cells: _times(cells, arrow().duration),
    "list": _lists,
    "map": _maps,
    "dict": _structs,
}
