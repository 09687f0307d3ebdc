"""The dtypes that reductions work in, and the care that 64-bit integers need."""

from typing import Final, Literal

import torch
from torch import Tensor

from .backend import Array
from .dtypes import SIGNED_DTYPES, dtype_name, torch_dtype
from .memory import has_address
from .torch_private import assert_later, is_traced, is_transformed, unwrap_transforms

Reduction = Literal["sum", "mean", "std", "min", "max", "any", "all"]
REDUCTIONS: Final = ("sum", "mean", "std", "min", "max", "any", "all")

# torch cannot compare these.
_UNSIGNED: Final = (torch.uint16, torch.uint32, torch.uint64)
# Integers below this are exact in float64, with digits to spare for their mean.
SAFE_IN_FLOAT: Final = 1 << 32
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
    if op in ("any", "all"):
        return torch.bool
    if op in ("min", "max"):
        return dtype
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
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def is_readable(tensor: Tensor) -> bool:
    """Return whether the values can be read without waiting for a device or breaking a trace."""
    return tensor.is_cpu and has_address(tensor) and not is_traced()


def magnitude(integers: Tensor) -> int:
    """Return a bound on the absolute values. Only int64 on the host is read for a tight one."""
    if integers.dtype != torch.int64 or not is_readable(integers):
        return 1 << 8 * integers.itemsize
    if not integers.numel():
        return 0
    low, high = integers.aminmax()
    return max(-int(low), int(high))


def may_overflow(integers: Tensor, count: int) -> bool:
    """Return whether a sum of `count` of these integers may not fit int64."""
    if torch.compiler.is_compiling():  # comparing `count` would limit a dynamic size
        return integers.itemsize == 8
    return magnitude(integers) * count >= SUM_LIMIT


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
    return ValueError(
        f"the sum does not fit dtype {dtype}. Take the mean, or sum floats. {HOW_TO_WIDEN}"
    )


def is_violated(condition: Tensor, message: str) -> bool:
    """Return whether `condition` is false anywhere, so that the caller can raise.

    Compiled code and CUDA instead assert it with `message` when they reach it, so nothing waits.
    """
    holds = condition.all()
    if torch.compiler.is_compiling() or (has_address(holds) and (holds.is_cuda or is_traced())):
        assert_later(holds, message)
        return False
    if is_transformed(holds):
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
