"""Converting a batch to an Arrow table."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from torch import Size

from .._arrays.backend import Ndarray, is_array, to_ndarray
from .._kinds.column.nested_lists import LIST_TYPES, is_flat_list
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._tree.coerce import require_rows
from .._tree.errors import add_path
from .._tree.node import ATOMIC, Node
from .._tree.values import describe, entries_of, has_keys, holds_rows, unwrap
from .table_sources import arrow


def to_table(node: Node) -> Any:
    """Return a copy of `node`, which must have one batch dimension, as a `pyarrow.Table`.

    Nested batches become struct columns, and constants are repeated for each row.
    """
    count = require_rows(node)
    if len(node._shape) > 1:
        raise ValueError(
            f"a table has one dimension, and the batch size is {tuple(node._shape)}. flatten() it "
            "first"
        )
    columns = _columns(node, count)
    return arrow().table(columns or {"": arrow().nulls(count)}).select(list(columns))


def _columns(node: Node, count: int) -> dict[str, Any]:
    """Return an Arrow array of `count` rows for each entry of `node`."""
    columns = {}
    for key, value in node._data.items():
        try:
            columns[key] = _column(value, count)
        except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
            if isinstance(value, Node):
                raise add_path(error, key) from None
            message = (
                f"a table cannot hold {describe(value)} ({error}). "
                "Convert it, or leave it out with exclude()"
            )
            raise add_path(TypeError(message), key) from None
    return columns


def _column(value: object, count: int) -> Any:
    pa = arrow()
    if isinstance(value, Node):
        return _struct(_columns(value, count), count)
    if not holds_rows(value):
        return pa.repeat(pa.scalar(_plain(unwrap(value))), count)
    if isinstance(value, Ragged):
        values, offsets = access.packed(access.as_plain(value))
        if access.is_text(value):
            buffers = [
                None,
                pa.py_buffer(offsets.copy()),
                pa.py_buffer(to_ndarray(values).tobytes()),
            ]
            rows = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
            rows.validate(full=True)
        else:
            rows = pa.LargeListArray.from_arrays(offsets.copy(), _dense(to_ndarray(values)))
        return _grouped(rows, access.batch_size_of(value))
    return _dense(to_ndarray(value)) if is_array(value) else _of_cells(unwrap(value))


def _of_cells(cells: Sequence[Any]) -> Any:
    """Return `cells` as an Arrow array.

    Maps and times with nanoseconds get an explicit type. Arrow never infers a map, and would cut
    the nanoseconds off.
    """
    pa = arrow()
    pairs = [pair for cell in cells if type(cell) is list for pair in cell[:1]]
    if pairs and all(
        type(pair) is tuple and len(pair) == 2 and type(pair[0]) is not type(pair[1])
        for pair in pairs
    ):
        keys, items = zip(*[pair for cell in cells for pair in cell or ()], strict=True)
        return pa.array(cells, pa.map_(pa.array(keys).type, pa.array(items).type))
    array = pa.array(plain := _plain(cells))
    if getattr(array.type, "unit", None) == "us" and any(
        getattr(c, "nanosecond", 0) or getattr(c, "nanoseconds", 0) for c in cells
    ):
        is_time = pa.types.is_timestamp(array.type)
        return pa.array(plain, pa.timestamp("ns", array.type.tz) if is_time else pa.duration("ns"))
    return array


def _struct(members: dict[str, Any], count: int) -> Any:
    pa = arrow()
    if not members:
        return pa.array([{}] * count, pa.struct([]))
    return pa.StructArray.from_arrays(list(members.values()), list(members))


def _dense(array: Ndarray) -> Any:
    """Return `array` as an Arrow array. It is a copy, since Arrow's arrays must never change."""
    if array.dtype.names:
        return _struct({name: _dense(array[name]) for name in array.dtype.names}, len(array))
    flat = array.flatten()
    cells = (
        _plain(flat.tolist())
        if flat.dtype.kind in "OT"
        else flat.astype(flat.dtype.newbyteorder("="), copy=False)
    )
    return _grouped(arrow().array(cells), array.shape)


def _grouped(flat: Any, shape: Sequence[int]) -> Any:
    """Nest the Arrow array `flat` in fixed-size lists, one for each of `shape[1:]`."""
    pa = arrow()
    for dim in range(len(shape) - 1, 0, -1):
        list_type = pa.list_(flat.type, shape[dim])
        flat = pa.Array.from_buffers(list_type, prod(shape[:dim]), [None], children=[flat])
    return flat


def _plain(value: Any) -> Any:
    """Return `value` converted, at any depth, to the Python and NumPy types that Arrow reads."""
    if type(value) in ATOMIC or is_flat_list(value):
        return value
    if isinstance(value, np.datetime64) and not isinstance(value.item(), int):
        return value.item()  # Arrow cannot mix NumPy's datetimes with Python's
    if is_array(value):
        array = to_ndarray(value)
        if array.ndim == 1:
            return array.copy()
        return _plain(list(array) if array.ndim else array[()])
    if isinstance(value, (*LIST_TYPES, Ragged)) or type(value) in (tuple, Size):
        return [_plain(item) for item in value]
    if has_keys(value):
        return {key: _plain(unwrap(item)) for key, item in entries_of(value).items()}
    return value
