"""Reducing each of many segments: rows of unequal length that lie in one array."""

import math
from itertools import pairwise
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from .accumulate import (
    SAFE_IN_FLOAT,
    checked_sum,
    differences,
    from_ordered,
    is_integral,
    magnitude,
    may_overflow,
    result_dtype,
    squared,
    to_ordered,
    widest_dtype,
)
from .backend import Array, Ndarray, expand_trailing, to_device, to_library_of, to_tensor
from .blocks import BLOCK_SIZE
from .dtypes import NUMPY_DTYPES
from .reduce_dense import reduce_in_blocks
from .segments import Segments, offsets_of, take_elements
from .torch_private import is_traced

# A row with more elements than this is reduced faster alone, as a dense array.
_LONG_ROW: Final = 1 << 13
_OF_EMPTY_ROW: Final = {"sum": 0, "mean": math.nan, "std": math.nan, "any": False, "all": True}


def reduce_segments(values: Tensor, lengths: Ndarray, op: str) -> Tensor:
    """Reduce each row of `values` along the first dimension. The rows lie back to back.

    `op` is one of `REDUCTIONS`, and the result has its `result_dtype`. Temporary arrays are several
    times as large as `values`.
    """
    sizes = to_device(torch.from_numpy(lengths), values.device)
    size, *trailing = values.shape
    rows = torch.repeat_interleave(sizes, output_size=size)
    shape, dtype = (len(lengths), *trailing), result_dtype(values, op)

    def total(terms: Tensor) -> Tensor:
        return terms.new_zeros(shape).index_add(0, rows, terms)

    if op in ("any", "all"):
        hits = total(values.bool().long())
        return hits.bool() if op == "any" else hits == expand_trailing(sizes, shape)
    if op in ("min", "max"):
        terms = to_ordered(values)
        # torch gives part of the gradient to a starting value that ties. Nothing ties with NaN.
        start = terms.new_full(shape, math.nan if terms.is_floating_point() else 0)
        index = expand_trailing(rows, terms.shape) if trailing else rows
        extremes = start.scatter_reduce(0, index, terms, f"a{op}", include_self=False)
        return from_ordered(extremes, dtype)
    # The terms are added one by one, so a long row needs more precision than the result has.
    wide = widest_dtype(values)
    if op == "sum":
        if not is_integral(dtype):
            return total(values.to(wide)).to(dtype)
        if not may_overflow(values, size):
            return total(values.long())
        return checked_sum(total(values.long()), total(values.to(wide)), dtype)
    if op == "std" and is_integral(values.dtype) and magnitude(values) > SAFE_IN_FLOAT:
        firsts = take_elements(values, offsets_of(lengths)[:-1].repeat(lengths))
        terms = differences(values, to_tensor(firsts), wide)
    else:
        terms = values.to(wide)
    counts = expand_trailing(sizes, shape) if trailing else sizes
    means = total(terms) / counts
    if op == "mean":
        return means.to(dtype)
    deviations = terms - means.index_select(0, rows)
    # The deviations add up to the rounding error of the mean, which a large offset makes matter.
    if values.dtype == wide:
        deviations = deviations - (total(deviations) / counts).index_select(0, rows)
    variance = total(squared(deviations)) / (counts - 1).clamp(min=0)
    if not (variance.requires_grad or torch.compiler.is_compiling() or is_traced()):
        return variance.sqrt().to(dtype)
    is_constant = variance == 0  # sqrt's gradient is infinite here, but torch.std's is zero
    return variance.masked_fill(is_constant, 1).sqrt().masked_fill(is_constant, 0).to(dtype)


def allocate_result(values: Array, count: int, op: str) -> Array:
    """Return an uninitialized array for the reductions of `count` rows of `values`."""
    shape, dtype = (count, *values.shape[1:]), result_dtype(values, op)
    if isinstance(values, Tensor):
        return values.new_empty(shape, dtype=dtype)
    return np.empty(shape, NUMPY_DTYPES[dtype])


def reduce_segments_in_blocks(
    values: Array, starts: Ndarray, stops: Ndarray, op: str, out: Any
) -> None:
    """Reduce each `values[starts[i]:stops[i]]` into `out[i]`, with temporaries of a block's size.

    Short rows are reduced many at a time. A long row is reduced alone, and may span many blocks.
    """
    lengths = stops - starts
    costs = np.maximum(lengths, 1) * math.prod(values.shape[1:])
    is_long = costs > _LONG_ROW
    long_rows, ends = np.flatnonzero(is_long), np.where(is_long, 0, costs).cumsum()
    full_blocks = ends.searchsorted(np.arange(BLOCK_SIZE, ends[-1], BLOCK_SIZE))
    edges = np.unique(np.concatenate([[0, len(starts)], full_blocks, long_rows, long_rows + 1]))
    for a, b in pairwise(edges.tolist()):
        run = values[int(starts[a]) : int(stops[b - 1])]
        if not is_long[a]:
            if not np.array_equal(starts[a + 1 : b], stops[a : b - 1]):
                run = Segments(starts[a:b], stops[a:b]).gather(values)
            out[a:b] = to_library_of(out, reduce_segments(to_tensor(run), lengths[a:b], op))
        elif lengths[a]:
            reduce_in_blocks(run, op, (0,), out[a, ...])
        else:
            out[a] = _OF_EMPTY_ROW[op]
