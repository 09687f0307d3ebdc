"""Cutting a batch into views."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from .._core.admit import as_int, batch_dim
from .._core.kinds import CONST, KINDS, TENSOR, has_dims
from .._core.node import NESTED, NO_ROWS, N, Node, build
from .._core.rearrange import move
from .selection import ALL, View
from .shapes import permute
from .take import take


def unbind(node: N, dim: int) -> list[N]:
    dim = batch_dim(node, dim)
    if dim:
        node = permute(node, [dim, *(d for d in range(len(node._shape)) if d != dim)])
    return _unbind_first(node, None)


def _unbind_first(node: N, role: Any) -> list[N]:
    count, rest = node._shape[0], node._shape[1:]
    data = node._data
    rows = [data.copy() for _ in range(count)]
    for key, value in data.items():
        parts: Any
        if type(value) is Tensor or KINDS[type(value)] == TENSOR:
            parts = value.unbind()
        elif isinstance(value, Node):
            parts = _unbind_first(value, value._role or NESTED)
        elif type(value) is np.ndarray:
            parts = value if value.ndim > 1 else [value[i, ...] for i in range(count)]
        elif KINDS[type(value)] == CONST:
            continue
        else:
            parts = [move(value, View(node._shape, i, NO_ROWS), NO_ROWS) for i in range(count)]
        for row, part in zip(rows, parts, strict=True):
            row[key] = part
    cls = type(node)
    return [build(cls, row, rest, role) for row in rows]


def split(node: N, size_or_sizes: Any, dim: int) -> list[N]:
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
    total = node._shape[batch_dim(node, dim)]
    if as_int(count) < 1:
        raise ValueError(f"the number of chunks must be positive, got {count}")
    return split(node, -(-total // count) if total else [0] * count, dim)


def cut(node: N, edges: Sequence[int], dim: int = 0) -> list[N]:
    spans = [slice(edges[i], edges[i + 1]) for i in range(len(edges) - 1)]
    return [take(node, (*[ALL] * dim, span) if dim else span) for span in spans]
