"""Reading rows by index."""

from typing import Final

import numpy as np
from numpy import ndarray
from torch import Size, Tensor, int64
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import is_array
from .._arrays.torch_private import is_traced
from .._tree.index import parse_index
from .._tree.node import N
from .._tree.rowmaps import FlatGather, RowMap
from .._tree.sharing import track_sharing
from .._tree.walk import move_rows

_INT64: Final = np.dtype(np.int64)


def take(node: N, index: object) -> N:
    """Return the rows `node[index]`, for any index that a tensor accepts.

    Integers and forward slices give a view. Index arrays and masks give a copy.
    """
    is_several = type(index) is tuple or (is_array(index) and index.ndim > 1)
    rows = _flat_gather(node._shape, index) if is_several and not is_dynamo_compiling() else None
    return rearrange(node, rows or parse_index(node, index))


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
