"""Cutting a batch into views."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from .._arrays.backend import has_dims
from .._tree.coerce import MAX_OBJECTS, as_int, as_size, batch_dim
from .._tree.node import N
from .._tree.rowmaps import ALL
from .._tree.walk import unbind_first
from .shapes import permute
from .take import take


def unbind(node: N, dim: int) -> list[N]:
    """Return a view of each row along the batch dimension `dim`, without that dimension."""
    dim = batch_dim(node, dim)
    if dim:
        node = permute(node, [dim, *(d for d in range(len(node._shape)) if d != dim)])
    return unbind_first(node)


def split(node: N, size_or_sizes: Any, dim: int) -> list[N]:
    """Return views along `dim`, of one size or of each size in a sequence, as in `torch.split`."""
    dim = batch_dim(node, dim)
    total = node._shape[dim]
    if isinstance(size_or_sizes, Sequence) or has_dims(size_or_sizes):
        sizes = [as_int(size) for size in size_or_sizes]
        if sum(sizes) != total or any(size < 0 for size in sizes):
            raise ValueError(f"expected sizes that add up to the {total} rows, got {sizes}")
        edges = [0, *accumulate(sizes)]
    else:
        size = as_int(size_or_sizes)
        if size < 0 or (total and not size):
            raise ValueError(f"the size of a split must be positive, got {size}")
        edges = [*range(0, total, size), total] if total else [0, 0]
    return cut(node, edges, dim)


def chunk(node: N, count: int, dim: int) -> list[N]:
    """Return at most `count` views along `dim`, all of one size but perhaps the last."""
    total = node._shape[batch_dim(node, dim)]
    count = as_size(count, "n, the number of chunks,", 1, MAX_OBJECTS)
    return split(node, -(-total // count) if total else [0] * count, dim)


def cut(node: N, edges: Sequence[int], dim: int = 0) -> list[N]:
    """Return a view of the rows between each two consecutive `edges` along `dim`.

    `dim` must not be negative.
    """
    spans = [slice(edges[i], edges[i + 1]) for i in range(len(edges) - 1)]
    return [take(node, (*[ALL] * dim, span) if dim else span) for span in spans]


def tensor_split(node: N, parts_or_edges: Any, dim: int) -> list[N]:
    """Return views along `dim`, as in `torch.tensor_split`.

    An integer gives that many parts, whose sizes differ by one row at most. A sequence gives the
    rows to cut at.
    """
    dim = batch_dim(node, dim)
    if isinstance(parts_or_edges, Sequence) or has_dims(parts_or_edges):
        return cut(node, [0, *map(as_int, parts_or_edges), node._shape[dim]], dim)
    count = as_size(parts_or_edges, "indices_or_sections", 1, MAX_OBJECTS)
    each, spare = divmod(node._shape[dim], count)
    return cut(node, [i * each + min(i, spare) for i in range(count + 1)], dim)
