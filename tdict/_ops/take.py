"""Reading rows by index. The commonest indices get their row map without `parse_index`."""

from typing import Final

import numpy as np
from numpy import ndarray
from torch import Size, Tensor, int64
from torch import bool as torch_bool
from torch.compiler import is_dynamo_compiling

from .._arrays.torch_private import is_traced
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._tree.index import parse_index
from .._tree.node import NO_ROWS, N, Node
from .._tree.rowmaps import FlatGather, Gather, RowMap, View
from .._tree.sharing import track_sharing
from .._tree.walk import move_rows

_BOUNDS: Final = (int, type(None))
_INT64: Final = np.dtype(np.int64)


def take(node: N, index: object) -> N:
    """Return the rows `node[index]`, for any index that a tensor accepts.

    Integers and forward slices give a view. Index arrays and masks give a copy.
    """
    shape = node._shape
    if not shape or is_dynamo_compiling():
        return rearrange(node, parse_index(node, index))
    if type(index) is int and -shape[0] <= index < shape[0]:
        return rearrange(node, View(shape, index, NO_ROWS))
    if type(index) is slice and index.step is None and type(shape[0]) is int:
        if type(index.start) in _BOUNDS and type(index.stop) in _BOUNDS:
            count = len(range(shape[0])[index])
            return rearrange(node, View(shape, index, Size((count,))))
    elif (rows := _unchecked_gather(node, index)) is not None:
        try:
            return move_rows(node, rows)
        except (IndexError, RuntimeError):
            pass  # negative rows, or an error that the general path explains better
    return rearrange(node, _flat_gather(shape, index) or parse_index(node, index))


def _unchecked_gather(node: Node, index: object) -> Gather | None:
    """Return a gather for `index` without checking its range, or None to use the general path.

    Indexing the first leaf then makes the check. So that leaf must be a non-empty array on the
    host, or a `Ragged`.
    """
    first: object = node
    while isinstance(first, Node):
        first = next(iter(first._data.values()), None)
    first = access.row_starts(first) if isinstance(first, Ragged) else first
    if not (type(first) is ndarray or (type(first) is Tensor and first.is_cpu)) or 0 in first.shape:
        return None
    if type(index) is Tensor and index.is_cpu:
        if index.dtype is int64:
            return Gather(node._shape, index) if index.ndim == 1 else None
        if index.dtype is torch_bool and index.shape == (node._shape[0],):
            return Gather(node._shape, index.nonzero(as_tuple=True)[0])
    elif type(index) is ndarray or (type(index) is list and index and type(index[0]) is int):
        try:
            rows = np.asarray(index)
        except ValueError:
            return None
        if rows.ndim == 1 and rows.dtype is _INT64:
            return Gather(node._shape, rows)
    return None


def _flat_gather(shape: Size, index: object) -> FlatGather | None:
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
