"""Reducing dense arrays and segments, precisely and in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise, product
from math import prod
from typing import Any, Final, Literal, cast

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from .backend import A, Array, Ndarray, expand_trailing, to_device, to_library_of, to_tensor
from .dtypes import NUMPY_DTYPES, SIGNED_DTYPES, dtype_name, torch_dtype
from .memory import byte_strides, has_address
from .segments import as_bits, gather_segments
from .torch_private import assert_later, is_traced, unwrap_transforms

# The dtypes that reductions work in, and the care that 64-bit integers need.

Reduction = Literal["sum", "mean", "std", "min", "max", "any", "all"]
REDUCTIONS: Final = ("sum", "mean", "std", "min", "max", "any", "all")

# torch cannot compare these.
_UNSIGNED: Final = (torch.uint16, torch.uint32, torch.uint64)
SUM_LIMIT: Final = 1 << 63
_LARGEST_HALF: Final = torch.finfo(torch.float16).max
HOW_TO_WIDEN: Final = (
    "To convert an entry x to float64, write x.double() for a tensor, and np.array(x, float) "
    "otherwise. For a Ragged, convert x.values and pass the result to x.with_values"
)


def is_integral(dtype: torch.dtype) -> bool:
    """Return whether `dtype` holds integers or booleans."""
    return not (dtype.is_floating_point or dtype.is_complex)


def result_dtype(array: Array, op: str) -> torch.dtype:
    """Return the dtype of `array` reduced by `op`: torch's, unless that is too narrow for it."""
    dtype = torch_dtype(array.dtype)
    if op in _EXACT:
        return dtype if op in ("min", "max") else torch.bool
    if is_integral(dtype):
        widest = widest_dtype(array) if isinstance(array, Tensor) else torch.float64
        return torch.int64 if op == "sum" else widest
    if op == "sum" and torch.finfo(dtype).max <= _LARGEST_HALF:
        return torch.complex64 if dtype.is_complex else torch.float32
    return dtype.to_real() if op == "std" and dtype.is_complex else dtype


def widest_dtype(tensor: Tensor) -> torch.dtype:
    """Return the most precise floating or complex dtype that the device of `tensor` has."""
    if tensor.is_complex():
        return torch.complex64 if tensor.is_mps else torch.complex128
    return torch.float32 if tensor.is_mps else torch.float64


def to_ordered(tensor: Tensor) -> Tensor:
    """Return `tensor` in a dtype that torch can compare, with its elements in the same order."""
    if tensor.dtype in _UNSIGNED:
        signed = SIGNED_DTYPES[tensor.dtype]
        return tensor.view(signed) ^ torch.iinfo(signed).min
    return tensor.float() if tensor.dtype in SIGNED_DTYPES and not tensor.is_complex() else tensor


def from_ordered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Reverse `to_ordered`, whose argument had `dtype`."""
    if dtype in _UNSIGNED:
        return (tensor ^ torch.iinfo(tensor.dtype).min).view(dtype)
    return tensor.to(dtype)


def may_overflow(integers: Array, count: int) -> bool:
    """Return whether a sum of `count` of these integers may not fit int64."""
    if is_compiling():  # comparing `count` would limit a dynamic size
        return integers.itemsize == 8
    return bool(count * 256**integers.itemsize >= SUM_LIMIT)


def squared(tensor: Tensor) -> Tensor:
    """Return the square of each element's absolute value."""
    return (tensor.abs() if tensor.is_complex() else tensor).square()


def differences(tensor: Tensor, origin: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor - origin` in the floating `dtype`, even for integers that `dtype` rounds."""
    rounded = tensor.to(dtype) - origin.to(dtype)
    if not (is_integral(tensor.dtype) and tensor.itemsize == 8):
        return rounded
    wrapped = tensor.long() - origin.long()
    return torch.where(rounded.abs() < SUM_LIMIT / 2, wrapped.to(dtype), rounded)


def overflow_error(dtype: object) -> ValueError:
    """Return the error for an integer sum that `dtype` cannot hold."""
    fix = f"Take the mean, or sum floats. {HOW_TO_WIDEN}"
    return ValueError(f"the sum does not fit dtype {dtype}. {fix}")


def is_violated(condition: Tensor, message: str) -> bool:
    """Return whether `condition` is false anywhere, so that the caller can raise.

    Compiled code and CUDA instead assert it with `message` when they reach it, so nothing waits.
    """
    holds = condition.all()
    if is_compiling() or (has_address(holds) and (holds.is_cuda or is_traced())):
        assert_later(holds, message)
        return False
    holds = unwrap_transforms(holds)
    return type(holds) is Tensor and not holds.is_meta and not holds.all()


def checked_sum(wrapped: Tensor, estimate: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the int64 sums `wrapped` in the 64-bit `dtype`, and raise if any has overflowed.

    `estimate` has the same sums, added up as floats.
    """
    total = wrapped.to(dtype)
    fits = (total.to(estimate.dtype) - estimate).abs() < float(SUM_LIMIT)
    if is_violated(fits, "an integer sum does not fit 64 bits. Convert with x.double() first"):
        raise overflow_error(dtype_name(dtype))
    return total


# Reading a large array in blocks, so that temporary arrays stay small.

# Elements in a block. As float64, they take 2 MB.
BLOCK_SIZE: Final = 1 << 18
# Merging a block's result costs several passes over it, so a block reduces this many terms.
_MIN_TERMS: Final = 16


def can_split(array: A) -> bool:
    """Return whether `array` may be read in blocks.

    A tracer would record every block, and autograd would make a full-size gradient for each.
    """
    if not isinstance(array, Tensor):
        return True
    needs_grad = array.requires_grad and is_grad_enabled()
    return has_address(array) and not (needs_grad or is_traced())


def iter_blocks(
    array: A, dims: Sequence[int], size: int
) -> Iterator[tuple[tuple[slice, ...], Iterator[A]]]:
    """Cut `array` into views of at most `size` elements, grouped for a reduction over `dims`.

    Yield an index into the result, which lacks `dims`, and the blocks that this part of the result
    depends on. Blocks keep all dimensions, and are as compact in memory as the strides allow.

        for place, blocks in iter_blocks(array, [0], BLOCK_SIZE):
            result[place] = sum(block.sum(0) for block in blocks)

    An empty array has no blocks.
    """
    shape, strides = array.shape, byte_strides(array)
    if 0 in shape:
        return
    cuts: dict[int, list[slice]] = {}
    for dim in sorted(range(len(shape)), key=lambda dim: abs(strides[dim])):
        terms_left = prod([shape[other] for other in dims if other not in cuts])
        room = size if dim in dims else max(size // min(terms_left, _MIN_TERMS), 1)
        step = min(shape[dim], room)
        cuts[dim] = [slice(start, start + step) for start in range(0, shape[dim], step)]
        size //= step
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    for place in product(*[cuts[dim] for dim in kept]):
        chosen = cuts | {dim: [cut] for dim, cut in zip(kept, place, strict=True)}
        indices = product(*[chosen[dim] for dim in range(len(shape))])
        yield place, (cast(A, array[index]) for index in indices)


# Reducing a tensor or an ndarray over some dimensions, precisely and in bounded memory.
#
# Large arrays of both libraries go through the same code, block by block.

Dims = tuple[int, ...]

_TORCH: Final[dict[str, Callable[..., Tensor]]] = {
    op: getattr(torch, f"a{op}" if op in ("min", "max") else op) for op in REDUCTIONS
}
# The reductions that never round, and the functions that combine two of their results.
_EXACT: Final[dict[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "any": torch.logical_or,
    "all": torch.logical_and,
}
# A kernel launch costs more than a call on the host, so blocks on a device are larger.
_DEVICE_BLOCK_SIZE: Final = 1 << 24


def reduce_array(array: Array, op: str, dims: Dims) -> Array:
    """Reduce `array` over `dims` by one of `REDUCTIONS`. "std" has Bessel's correction.

    An integer sum that does not fit 64 bits raises ValueError.
    """
    if not isinstance(array, Tensor):
        return _reduce_ndarray(array, op, dims)
    if is_compiling():
        return _reduce_whole(array, op, dims)
    if array.numel() <= _block_size(array) and _adds_pairwise(array, dims):
        return _TORCH[op](array, dims)
    if array.numel() > _block_size(array) and can_split(array):
        out: Tensor = allocate_result(array, _kept(array, dims), op)
        return reduce_in_blocks(array, op, dims, out)
    return _reduce_whole(array, op, dims)


def allocate_result(array: Array, shape: Sequence[int], op: str) -> Any:
    """Return an uninitialized array of `shape`, for reductions of `array` by `op`."""
    if isinstance(array, Tensor):
        return array.new_empty(shape, dtype=result_dtype(array, op))
    return np.empty(shape, NUMPY_DTYPES[result_dtype(array, op)])


def _count(array: Array, dims: Dims) -> int:
    """Return the number of terms in each element of the result."""
    return prod([array.shape[dim] for dim in dims])


def _kept(array: Array, dims: Dims) -> list[int]:
    """Return the shape of the result."""
    return [size for dim, size in enumerate(array.shape) if dim not in dims]


def _first(array: Tensor, dims: Dims) -> Tensor:
    """Return a view of the first term of each reduction, with all dimensions kept."""
    return array[tuple([slice(1 if dim in dims else None) for dim in range(max(dims) + 1)])]


def _block_size(array: Array) -> int:
    return BLOCK_SIZE if getattr(array, "is_cpu", True) else _DEVICE_BLOCK_SIZE


def _adds_pairwise(tensor: Tensor, dims: Dims) -> bool:
    """Return whether torch's own reduction is precise. Over several runs it adds term by term."""
    is_one_run = len(dims) == 1 or (tensor.is_contiguous() and max(dims) - min(dims) < len(dims))
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and is_one_run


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
        return _integer_sum([tensor], dims, dtype, _count(tensor, dims))
    wide = _working_dtype(tensor)
    if op == "std":
        tensor = differences(tensor, _first(tensor, dims).detach(), wide)
    return _TORCH[op](tensor.to(wide), dims).to(dtype)


def reduce_in_blocks(array: Array, op: str, dims: Dims, out: A) -> A:
    """Reduce `array`, which is not empty, into `out`, with temporaries of a block's size."""
    for place, blocks in iter_blocks(array, dims, _block_size(array)):
        write_reduced(blocks, op, dims, _count(array, dims), cast(Any, out)[(*place, ...)])
    return out


def write_reduced(arrays: Iterable[Array], op: str, dims: Dims, count: int, out: Any) -> None:
    """Reduce one or more blocks together into `out`. Each of its elements has `count` terms."""
    dtype, blocks = torch_dtype(out.dtype), map(to_tensor, arrays)
    if op in _EXACT:
        result = _exact(blocks, op, dims, dtype)
    elif op == "std":
        result = _std(blocks, dims)
    elif is_integral(dtype):
        result = _integer_sum(blocks, dims, dtype, count)
    else:
        result = reduce(torch.add, (block.to(_working_dtype(block)).sum(dims) for block in blocks))
        result = result / count if op == "mean" else result
    out[...] = result if isinstance(out, Tensor) else result.to(dtype).numpy()


def _exact(blocks: Iterable[Tensor], op: str, dims: Dims, dtype: torch.dtype) -> Tensor:
    """Return the "min", "max", "any" or "all" of `blocks` together, in `dtype`."""
    prepare = Tensor.bool if op in ("any", "all") else to_ordered
    parts = (_TORCH[op](prepare(block), dims) for block in blocks)
    return from_ordered(reduce(_EXACT[op], parts), dtype)


def _integer_sum(blocks: Iterable[Tensor], dims: Dims, dtype: torch.dtype, count: int) -> Tensor:
    """Return the sum of integer `blocks`, of `count` terms. Raise unless it fits 64-bit `dtype`."""
    wrapped = estimate = cast(Tensor, 0)
    for block in blocks:
        wrapped = wrapped + block.long().sum(dims)
        if checks := may_overflow(block, count):
            estimate = estimate + block.to(widest_dtype(block)).sum(dims)
    return checked_sum(wrapped, estimate, dtype) if checks else wrapped


def _std(blocks: Iterable[Tensor], dims: Dims) -> Tensor:
    """Return the standard deviation of `blocks` together, reading each once.

    Each block gives a mean and a sum of squared deviations, which are merged into the running ones.
    Terms are measured from the first one, so that a large offset costs no precision.
    """
    count, origin = 0, None
    mean = squares = cast(Tensor, 0)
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
    if op in _EXACT:  # NumPy makes no temporary array for these
        return cast(Ndarray, np.asanyarray(getattr(np, op)(array, dims)))
    term = np.zeros(1, np.float32 if op == "sum" and array.dtype.char == "e" else array.dtype)
    dtype, wide = getattr(np, op)(term).dtype, np.promote_types(array.dtype, np.float64)
    fits_torch = type(array) in (np.ndarray, np.memmap) and wide.char in "dD"
    if fits_torch and array.size and (op == "std" or array.size > BLOCK_SIZE):
        return reduce_in_blocks(array, op, dims, np.empty(_kept(array, dims), dtype))
    options = {"ddof": 1} if op == "std" else {}
    result: Ndarray = np.asanyarray(getattr(np, op)(array, dims, wide, **options))
    if dtype.kind not in "iu":
        return (result if dtype.kind == "c" else result.real).astype(dtype)
    total: Ndarray = np.asanyarray(array.sum(dims))
    if np.any(abs(total - result) >= float(SUM_LIMIT)):
        raise overflow_error(dtype)
    return total


# Reducing each of many segments: rows of unequal length that lie in one array.

# A row with more elements than this is reduced faster alone, as a dense array.
_LONG_ROW: Final = 1 << 13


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
        index = expand_trailing(rows, terms.shape)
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
    if op == "std":  # measured from each row's first term, a large offset costs no precision
        firsts = as_bits(values.detach())[(sizes.cumsum(0) - sizes)[rows]].view(values.dtype)
        terms = differences(values, firsts, wide)
    else:
        terms = values.to(wide)
    counts = expand_trailing(sizes, shape)
    means = total(terms) / counts
    if op == "mean":
        return means.to(dtype)
    deviations = terms - means.index_select(0, rows)
    variance = total(squared(deviations)) / (counts - 1).clamp(min=0)
    is_constant = variance == 0  # sqrt's gradient is infinite here, but torch.std's is zero
    return variance.masked_fill(is_constant, 1).sqrt().masked_fill(is_constant, 0).to(dtype)


def reduce_segments_in_blocks(
    values: Array, starts: Ndarray, stops: Ndarray, op: str, out: Any
) -> None:
    """Reduce each `values[starts[i]:stops[i]]` into `out[i]`, with temporaries of a block's size.

    Short rows are reduced many at a time. A long row is reduced alone, and may span many blocks.
    """
    lengths = stops - starts
    costs = np.maximum(lengths, 1) * prod(values.shape[1:])
    is_long = (costs > _LONG_ROW) & (lengths > 0)
    long_rows, ends = np.flatnonzero(is_long), np.where(is_long, 0, costs).cumsum()
    full_blocks = ends.searchsorted(np.arange(BLOCK_SIZE, ends[-1], BLOCK_SIZE))
    edges = np.unique(np.concatenate([[0, len(starts)], full_blocks, long_rows, long_rows + 1]))
    for a, b in pairwise(edges.tolist()):
        run = values[int(starts[a]) : int(stops[b - 1])]
        if is_long[a]:
            reduce_in_blocks(run, op, (0,), out[a, ...])
            continue
        if not np.array_equal(starts[a + 1 : b], stops[a : b - 1]):
            run = gather_segments(values, starts[a:b], stops[a:b])[0]
        out[a:b] = to_library_of(out, reduce_segments(to_tensor(run), lengths[a:b], op))
