"""Reducing a tensor or an ndarray over some dimensions, precisely and in bounded memory.

Large arrays of both libraries go through the same code, block by block. Small ones stay in their
library, since converting would take longer than reducing.
"""

from collections.abc import Callable, Iterable
from functools import cache, reduce
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .accumulate import (
    SAFE_IN_FLOAT,
    SUM_LIMIT,
    checked_sum,
    differences,
    from_ordered,
    is_integral,
    magnitude,
    may_overflow,
    overflow_error,
    result_dtype,
    squared,
    to_ordered,
    widest_dtype,
)
from .backend import Array, Ndarray, to_tensor
from .blocks import BLOCK_SIZE, can_split, iter_blocks
from .dtypes import torch_dtype

Dims = tuple[int, ...]

_TORCH: Final[dict[str, Callable[..., Tensor]]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "std": torch.std,
    "min": torch.amin,
    "max": torch.amax,
    "any": torch.any,
    "all": torch.all,
}
# The reductions that never round, and the functions that combine two of their results.
_EXACT: Final[dict[str, tuple[Callable[[Tensor, Tensor], Tensor], np.ufunc]]] = {
    "min": (torch.minimum, np.minimum),
    "max": (torch.maximum, np.maximum),
    "any": (torch.logical_or, np.logical_or),
    "all": (torch.logical_and, np.logical_and),
}
_FLOATS: Final = {torch.float32, torch.float64}
_HALVES: Final = {torch.float16, torch.bfloat16}
_NARROW: Final = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32}
_ORDERED: Final = _FLOATS | _HALVES | _NARROW | {torch.int64}
# By reduction, the dtypes for which torch's own function is right on a small tensor.
_TRUSTED: Final = {
    "sum": _FLOATS | _NARROW | {torch.bfloat16},
    "mean": _FLOATS | _HALVES,
    "std": _FLOATS | _HALVES,
    "min": _ORDERED,
    "max": _ORDERED,
    "any": _ORDERED - {torch.uint8},  # for uint8, torch's result is uint8
    "all": _ORDERED - {torch.uint8},
}
# This many float32 terms can be added one by one with an error of a few roundings.
_FEW_TERMS: Final = 256
# A kernel launch costs more than a call on the host, so blocks on a device are larger.
_DEVICE_BLOCK_SIZE: Final = 1 << 24


def reduce_array(array: Array, op: str, dims: Dims) -> Array:
    """Reduce `array` over `dims` by one of `REDUCTIONS`. "std" has Bessel's correction.

    An integer sum that does not fit 64 bits raises ValueError.
    """
    if not isinstance(array, Tensor):
        return _reduce_ndarray(array, op, dims)
    if not is_compiling():
        size = array.numel()
        if size <= BLOCK_SIZE and array.is_cpu:
            # Over one dimension torch adds pairwise. Over several it may add term by term.
            is_precise = len(dims) == 1 or op in _EXACT or _sums_precisely(array, dims)
            if is_precise and array.dtype in _TRUSTED[op]:
                return _TORCH[op](array, dims)
        elif size > (BLOCK_SIZE if array.is_cpu else _DEVICE_BLOCK_SIZE) and can_split(array):
            result = array.new_empty(_kept(array, dims), dtype=result_dtype(array, op))
            reduce_in_blocks(array, op, dims, result)
            return result
    return _reduce_whole(array, op, dims)


def _count(array: Array, dims: Dims) -> int:
    """Return the number of terms in each element of the result."""
    shape = array.shape
    return shape[dims[0]] if len(dims) == 1 else prod([shape[dim] for dim in dims])


def _kept(array: Array, dims: Dims) -> list[int]:
    """Return the shape of the result."""
    return [size for dim, size in enumerate(array.shape) if dim not in dims]


def _first(array: Any, dims: Dims) -> Any:
    """Return a view of the first term of each reduction, with all dimensions kept."""
    return array[tuple([slice(1 if dim in dims else None) for dim in range(max(dims) + 1)])]


def _sums_precisely(tensor: Tensor, dims: Dims) -> bool:
    """Return whether torch merges the several `dims` into one, or has few terms to add."""
    if tensor.is_contiguous() and max(dims) - min(dims) < len(dims):
        return True
    return tensor.dtype not in _HALVES and _count(tensor, dims) <= _FEW_TERMS


def _working_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype to accumulate in. Devices add floats in a tree, where 32 bits are enough."""
    if tensor.is_cpu or tensor.itemsize >= 8 or not tensor.is_floating_point():
        return widest_dtype(tensor)
    return torch.float32


def _reduce_whole(tensor: Tensor, op: str, dims: Dims) -> Tensor:
    """Reduce `tensor` in one piece, with operations that can be traced and differentiated."""
    dtype = result_dtype(tensor, op)
    if tensor.layout != torch.strided:
        return _TORCH[op](tensor.to(dtype) if op == "sum" else tensor, dims)
    if op in _EXACT:
        return _exact([tensor], op, dims, dtype)
    if op == "sum" and is_integral(tensor.dtype):
        if not may_overflow(tensor, _count(tensor, dims)):
            return tensor.sum(dims)
        return _checked_total([tensor], dims, dtype)
    wide = _working_dtype(tensor)
    if op != "std" or (is_integral(tensor.dtype) and magnitude(tensor) <= SAFE_IN_FLOAT):
        terms = tensor.to(wide)
    else:
        terms = differences(tensor, _first(tensor, dims).detach(), wide)
    return _TORCH[op](terms, dims).to(dtype)


def reduce_in_blocks(array: Array, op: str, dims: Dims, out: Any) -> None:
    """Reduce `array`, which is not empty, into `out`. Temporary arrays have a block's size."""
    dtype, count = torch_dtype(out.dtype), _count(array, dims)
    size = BLOCK_SIZE if getattr(array, "is_cpu", True) else _DEVICE_BLOCK_SIZE
    for place, views in iter_blocks(array, dims, size):
        blocks = map(to_tensor, views)
        if op in _EXACT:
            part = _exact(blocks, op, dims, dtype)
        elif op == "std":
            part = _std(blocks, dims)
        elif not is_integral(dtype):
            part = reduce(torch.add, (b.to(_working_dtype(b)).sum(dims) for b in blocks))
            part = part / count if op == "mean" else part
        elif count << 8 * array.itemsize < SUM_LIMIT:
            part = reduce(torch.add, (block.sum(dims) for block in blocks))
        else:
            part = _checked_total(blocks, dims, dtype)
        out[place] = part if isinstance(out, Tensor) else part.to(dtype).numpy()


def _exact(blocks: Iterable[Tensor], op: str, dims: Dims, dtype: torch.dtype) -> Tensor:
    """Return the "min", "max", "any" or "all" of `blocks` together, in `dtype`."""
    prepare = Tensor.bool if op in ("any", "all") else to_ordered
    parts = (_TORCH[op](prepare(block), dims) for block in blocks)
    result = next(parts)
    for part in parts:
        result = _EXACT[op][0](result, part)
    return from_ordered(result, dtype)


def _checked_total(blocks: Iterable[Tensor], dims: Dims, dtype: torch.dtype) -> Tensor:
    """Return the sum of integer `blocks` in the 64-bit `dtype`, or raise if it does not fit."""
    wrapped: Any = 0
    estimate: Any = 0
    for block in blocks:
        wrapped = wrapped + block.long().sum(dims)
        estimate = estimate + block.to(widest_dtype(block)).sum(dims)
    return checked_sum(wrapped, estimate, dtype)


def _std(blocks: Iterable[Tensor], dims: Dims) -> Tensor:
    """Return the standard deviation of `blocks` together, reading each once.

    Each block gives a mean and a sum of squared deviations, which are merged into the running ones.
    Terms are measured from the first one, so that a large offset costs no precision.
    """
    count, origin = 0, None
    mean: Any = 0
    squares: Any = 0
    for block in blocks:
        origin = _first(block, dims) if origin is None else origin
        terms = differences(block, origin, _working_dtype(block))
        added, center = _count(block, dims), terms.mean(dims, keepdim=True)
        step, share = center.squeeze(dims) - mean, added / (count + added)
        within = squared(terms.sub_(center)).sum(dims)
        squares = squares + within + squared(step) * (count * share)
        mean, count = mean + step * share, count + added
    return torch.sqrt(squares / (count - 1))


def _reduce_ndarray(array: Ndarray, op: str, dims: Dims) -> Ndarray:
    """Do as `reduce_array` does, for an ndarray."""
    is_plain = type(array) is np.ndarray or type(array) is np.memmap
    if op in _EXACT:  # NumPy makes no temporary array for these
        function = _EXACT[op][1].reduce if is_plain else getattr(np, op)
        return cast(Ndarray, np.asanyarray(function(array, dims)))
    dtype, wide = _numpy_dtypes(array.dtype, op)
    count = _count(array, dims)
    if not (is_plain and array.size and wide.char in "dD"):
        return _reduce_unusual(array, op, dims)
    is_huge = array.dtype.kind in "iu" and op != "mean" and _has_huge_integers(array)
    if array.size > BLOCK_SIZE or is_huge or (op == "std" and count == 1):
        result = np.empty(_kept(array, dims), dtype)
        reduce_in_blocks(array, op, dims, result)
        return result
    if op == "std":
        terms = np.subtract(array, _first(array, dims), dtype=wide)
        terms -= np.add.reduce(terms, dims, keepdims=True) / count
        terms = np.abs(terms) if wide.kind == "c" else terms
        return np.asarray(np.sqrt(np.add.reduce(terms * terms, dims) / (count - 1)), dtype)
    is_enough = dtype.kind in "iu" or (count <= _FEW_TERMS and dtype.itemsize >= 4)
    total = np.add.reduce(array, dims, dtype if is_enough else wide)
    return np.asarray(total if op == "sum" else total / count, dtype)


@cache
def _numpy_dtypes(dtype: np.dtype[Any], op: str) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return the dtype of the result of `op`, and the floating one to accumulate in."""
    terms = np.zeros(1, np.float32 if op == "sum" and dtype.char == "e" else dtype)
    return getattr(np, op)(terms).dtype, np.promote_types(dtype, np.float64)


def _has_huge_integers(array: Ndarray) -> bool:
    """Return whether a small array has integers that may overflow a sum, or round in a std."""
    if array.itemsize < 8 or array.size > BLOCK_SIZE:
        return False
    return bool(max(array.item(array.argmax()), -array.item(array.argmin())) > SAFE_IN_FLOAT)


def _reduce_unusual(array: Ndarray, op: str, dims: Dims) -> Ndarray:
    """Return the sum, mean or std of an empty array, a subclass, or a dtype that torch lacks."""
    dtype, wide = _numpy_dtypes(array.dtype, op)
    options = {"ddof": 1} if op == "std" else {}
    result: Ndarray = np.asanyarray(getattr(np, op)(array, dims, wide, **options))
    if dtype.kind not in "iu":
        return (result if dtype.kind == "c" else result.real).astype(dtype)
    total: Ndarray = np.asanyarray(array.sum(dims))
    if np.any(abs(total - result) >= float(SUM_LIMIT)):
        raise overflow_error(dtype)
    return total
