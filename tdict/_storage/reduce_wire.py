"""The form in which `all_reduce` sends an array, so that the backend's arithmetic is exact.

Backends have no uint64, let integer sums wrap, and may drop a NaN from a minimum or a maximum.
"""

import math
from typing import Final

import torch
from torch import Tensor

from .._arrays.accumulate import HOW_TO_WIDEN, from_ordered, is_integral, to_ordered
from .._arrays.dtypes import dtype_name

_HALF: Final = 32
_LOW_BITS: Final = (1 << _HALF) - 1


def _is_split(dtype: torch.dtype, op: str) -> bool:
    """Return whether the high and the low halves of each integer are added up separately."""
    return op in ("sum", "mean") and dtype in (torch.int64, torch.uint64)


def _has_nan_flags(dtype: torch.dtype, op: str) -> bool:
    """Return whether the values are followed by a number for each, which is 0 unless it is NaN."""
    return op in ("min", "max") and dtype.is_floating_point


def to_wire(tensor: Tensor, op: str) -> Tensor:
    """Return a flat int64, float32, float64 or complex128 tensor that the backend can reduce."""
    flat, dtype = tensor.reshape(-1), tensor.dtype
    if _is_split(dtype, op):
        bits = flat.view(torch.int64)
        high = bits >> _HALF
        return torch.cat([high if dtype == torch.int64 else high & _LOW_BITS, bits & _LOW_BITS])
    if is_integral(dtype):
        return to_ordered(flat) if dtype == torch.uint64 else flat.long()
    if dtype.is_complex:
        return flat.to(torch.complex128)
    flat = flat if dtype == torch.float64 else flat.float()
    if _has_nan_flags(dtype, op):
        return torch.cat([flat, flat.isnan().to(flat.dtype) * (1 if op == "max" else -1)])
    return flat


def from_wire(total: Tensor, dtype: torch.dtype, op: str, count: int) -> Tensor:
    """Return the flat result of `op`, given the reduced wire form of `count` tensors of `dtype`.

    A sum of 64-bit integers that does not fit `dtype` raises ValueError.
    """
    if _has_nan_flags(dtype, op):
        values, flags = total.tensor_split(2)
        return values.masked_fill(flags != 0, math.nan)
    if not _is_split(dtype, op):
        if dtype == torch.uint64:
            return from_ordered(total, dtype)
        if op == "mean":
            return (total.double() if is_integral(dtype) else total) / count
        return total
    high, low = total.tensor_split(2)
    high, low = high + (low >> _HALF), low & _LOW_BITS
    if op == "mean":
        return (high.double() * (1 << _HALF) + low) / count
    limits = torch.iinfo(dtype)
    if ((high < limits.min >> _HALF) | (high > limits.max >> _HALF)).any():
        raise ValueError(
            f"the sum over the ranks does not fit dtype {dtype_name(dtype)}. Take the mean, or "
            f"sum floats. {HOW_TO_WIDEN}"
        )
    return (high << _HALF | low).view(dtype)
