"""Reading rows by index.

`view_rows` and `gather_rows` are fast paths for the commonest indices. They do what `move_rows`
does, but handle tensors and ndarrays inline.
"""

from typing import Any, Final

import numpy as np
from numpy import ndarray
from torch import Size, Tensor, int64
from torch import bool as torch_bool
from torch.compiler import is_dynamo_compiling

from .._arrays.torch_private import is_traced
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._tree.errors import add_path
from .._tree.index import parse_index
from .._tree.node import NO_ROWS, N, Node, build_like
from .._tree.rowmaps import FlatGather, Gather, RowMap, View
from .._tree.sharing import track_sharing
from .._tree.stored_kind import STORED
from .._tree.walk import move_rows

_new = object.__new__
_BOUNDS: Final = (int, type(None))
_INT64: Final = np.dtype(np.int64)


def take(node: N, index: Any) -> N:
    """Return the rows `node[index]`, for any index that a tensor accepts.

    Integers and forward slices give a view. Index arrays and masks give a copy.
    """
    shape, cls = node._shape, type(index)
    if not shape or is_dynamo_compiling():
        return rearrange(node, parse_index(node, index))
    if cls is int and -shape[0] <= index < shape[0]:
        head = NO_ROWS
    elif (
        cls is slice
        and index.step is None
        and type(index.start) in _BOUNDS
        and type(index.stop) in _BOUNDS
        and type(shape[0]) is int
    ):
        head = Size((len(range(shape[0])[index]),))
    else:
        if (rows := _unchecked_gather(node, index)) is not None:
            try:
                return gather_rows(node, rows)
            except (IndexError, RuntimeError):
                pass  # negative rows, or an error that the general path explains better
        return rearrange(node, _flat_gather(shape, index) or parse_index(node, index))
    try:
        view = view_rows(node, index, head)
    except RuntimeError:  # a sparse tensor
        return rearrange(node, parse_index(node, index))
    view.__dict__["_nested"] = False
    return view


def _unchecked_gather(node: Node, index: Any) -> Gather | None:
    """Return a gather for `index` without checking its range, or None to use the general path.

    Indexing the first leaf then makes the check. So that leaf must be a non-empty array on the
    host, or a `Ragged`.
    """
    first: Any = node
    while isinstance(first, Node):
        first = next(iter(first._data.values()), None)
    first = access.row_starts(first) if isinstance(first, Ragged) else first
    if not (type(first) is ndarray or (type(first) is Tensor and first.is_cpu)) or 0 in first.shape:
        return None
    cls = type(index)
    if cls is Tensor and index.is_cpu:
        if index.dtype is int64:
            return Gather(node._shape, index) if index.ndim == 1 else None
        if index.dtype is torch_bool and index.shape == (node._shape[0],):
            return Gather(node._shape, index.nonzero(as_tuple=True)[0])
    elif cls is ndarray or (cls is list and index and type(index[0]) is int):
        try:
            rows = np.asarray(index)
        except ValueError:
            return None
        if rows.ndim == 1 and rows.dtype is _INT64:
            return Gather(node._shape, rows)
    return None


def _flat_gather(shape: Size, index: Any) -> FlatGather | None:
    """Return a gather if `index` is one or more int64 arrays on the host, and otherwise None."""
    parts = []
    for part in index if type(index) is tuple else (index,):
        if type(part) is Tensor and part.dtype is int64 and part.is_cpu and not is_traced():
            part = part.clone().numpy()  # or the user's tensor could no longer be resized
        if not (type(part) is ndarray and part.dtype is _INT64 and part.ndim):
            return None
        parts.append(part)
    try:
        return FlatGather(shape, parts) if 0 < len(parts) <= len(shape) else None
    except (ValueError, TypeError):  # negative rows, or an error that the general path explains
        return None


def rearrange(node: N, rows: RowMap) -> N:
    """Apply the row map `rows` to every leaf, and return the resulting batch.

    If `rows` is a view but had to copy some leaves, the result's sharing is worked out again.
    """
    result = move_rows(node, rows)
    return track_sharing(result, node) if rows.is_view and rows.has_copied else result


def view_rows(node: N, index: int | slice, head: Size) -> N:
    """Return a view of the rows at `index`, which the caller has checked.

    `head` is what `index` leaves of the first dimension: `()` for an integer, and `(n,)` for a
    slice. The result keeps the default `_nested = True`, which forbids resizing, so the caller must
    clear that on the top node. RuntimeError means that a leaf has no view, and that the caller
    should use the general path.
    """
    cls, state = type(node), node.__dict__
    shape, groups = state["_shape"], state.get("_groups", ())
    if len(groups) != 1 or groups[0].nodes is not None or cls._is_struct:
        rows = View(shape, index, head)
        moved = move_rows(node, rows, nested=True)
        if rows.has_copied:
            raise RuntimeError("not a view")  # `take` then uses the general path
        return moved
    data = node._data.copy()
    for key, value in data.items():
        try:
            if type(value) is Tensor:
                data[key] = value[index]
            elif type(value) is ndarray:
                data[key] = value[index, ...]
            elif isinstance(value, Node):
                data[key] = view_rows(value, index, head)
            else:
                data[key] = STORED[type(value)].take(value, View(shape, index, head))
        except Exception as error:
            add_path(error, key)
            raise
    view = _new(cls)
    state = view.__dict__
    state["_data"] = data
    state["_shape"] = head if len(shape) == 1 else head + shape[1:]
    state["_groups"] = groups
    return view


def gather_rows(node: N, rows: Gather, nested: bool = False) -> N:
    """Return a copy of the rows that `rows` picks. `nested` marks it as an entry of a batch."""
    shape, source = node._shape, rows.source
    index = None
    data = node._data.copy()
    for key, value in data.items():
        try:
            cls = type(value)
            if cls is Tensor and value.is_cpu:
                if index is None:
                    index = rows.rows
                data[key] = value.index_select(0, index)
            elif cls is ndarray:
                data[key] = rows.array(value)
            elif isinstance(value, Node):
                data[key] = gather_rows(value, rows, True)  # noqa: FBT003
            else:
                data[key] = STORED[cls].take(value, rows)
        except Exception as error:
            add_path(error, key)
            raise
    has_more = len(shape) > len(source)
    return build_like(
        node, data, rows.shape + shape[len(source) :] if has_more else rows.shape, nested
    )
