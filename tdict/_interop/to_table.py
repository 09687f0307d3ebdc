"""Converting a batch to an Arrow table."""

from typing import Any

import numpy as np
from torch import Size

from .._arrays.backend import is_array, to_ndarray
from .._kinds.column_storage import LIST_TYPES, is_flat_list
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._tree.coerce import require_rows
from .._tree.errors import add_path, too_deep
from .._tree.node import ATOMIC, Node
from .._tree.values import describe, entries_of, has_keys, holds_rows, unwrap
from .arrow import CONVERSION_ERRORS, MapCell, arrow, from_cells, from_ndarray, grouped, struct_of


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
        except RecursionError:
            raise add_path(too_deep(), key) from None
        except CONVERSION_ERRORS as error:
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
        return struct_of(_columns(value, count), count)
    if not holds_rows(value):
        return from_cells([_plain(unwrap(value))]).take(np.zeros(count, np.int32))
    if isinstance(value, Ragged):
        values, offsets = access.packed(access.as_plain(value))
        if access.is_text(value):
            text = to_ndarray(values).tobytes()
            buffers = [None, pa.py_buffer(offsets.copy()), pa.py_buffer(text)]
            rows = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
            rows.validate(full=True)
        else:
            rows = pa.LargeListArray.from_arrays(offsets.copy(), from_ndarray(to_ndarray(values)))
        return grouped(rows, access.batch_size_of(value))
    if not is_array(value):
        return from_cells(_plain(unwrap(value)))
    array = to_ndarray(value)
    if array.dtype == object:
        return grouped(from_cells(_plain(array.ravel().tolist())), array.shape)
    return from_ndarray(array)


def _plain(value: Any) -> Any:
    """Return `value` with its tensors, batches and structures as the types that `from_cells` reads.

    Those are ndarrays of one dimension, lists and dicts.
    """
    cls = type(value)
    if cls in ATOMIC or is_flat_list(value):
        return value
    if is_array(value):
        array = to_ndarray(value)
        if array.ndim == 1 and array.dtype != object:
            return array
        if array.ndim:
            return _plain(list(array))
        return None if (item := array[()]) is np.ma.masked else _plain(item)
    if cls in (MapCell, tuple):
        return cls(map(_plain, value))
    if isinstance(value, (*LIST_TYPES, Ragged, Size)):
        return list(map(_plain, value))
    if cls is dict:
        return {key: _plain(unwrap(item)) for key, item in value.items()}
    if has_keys(value) and cls is not arrow().MonthDayNano:
        return {key: _plain(unwrap(item)) for key, item in entries_of(value).items()}
    return value
