"""Converting Python numbers to tensors, and checking that a narrower float holds a value."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Array, Ndarray, to_ndarray, to_tensor
from .._arrays.dtypes import (
    BOOL,
    COMPLEX,
    FLOAT,
    NUMPY_DTYPES,
    DType,
    family,
    numbers_dtype,
    torch_dtype,
)
from .._arrays.lossless import FLOAT32_LIMIT
from .errors import warn
from .node import Path


@cache
def _safe_square(dtype: DType) -> float:
    """Return the square of the magnitude below which rounding to `dtype` moves no value by 1."""
    info = torch.finfo(dtype) if isinstance(dtype, torch.dtype) else np.finfo(dtype)
    return min(2 / float(info.eps), float(info.max)) ** 2


def _is_small(values: Ndarray, dtype: DType) -> bool:
    """Return True if all `values` surely round to `dtype` well. False means "look closer".

    It compares the sum of squares, which is the quickest test that NumPy has. NaN gives False.
    """
    return bool(np.vdot(values, values).real < _safe_square(dtype))


def moves_large_numbers(values: Array, dtype: DType) -> bool:
    """Return whether the floating `dtype` would round one of `values` that is 2^24 or more in size.

    Such a number is a count, an id or a timestamp, whose last digits matter.
    """
    found, wanted = family(values.dtype), family(dtype)
    if wanted is None or wanted < FLOAT or found is None or not BOOL < found <= wanted:
        return False
    if found >= FLOAT and values.itemsize <= dtype.itemsize:
        return False
    exact = to_ndarray(values)
    large = exact[np.isfinite(exact) & (np.abs(exact) >= FLOAT32_LIMIT)]
    return bool(large.size) and to_tensor(large).to(torch_dtype(dtype)).tolist() != large.tolist()


def check_rounding(exact: Ndarray, dtype: DType, path: Path, *, warns: bool = True) -> None:
    """Raise if `dtype` would make a value infinite, and warn if it would move one by 1 or more."""
    if dtype.itemsize >= exact.itemsize and family(dtype) == family(exact.dtype):
        return
    wide = exact if exact.dtype.kind in "fc" else exact.astype(np.float64)
    if _is_small(wide, dtype):
        return
    finite = to_tensor(wide[np.isfinite(wide)])
    compared_as = torch.complex128 if family(dtype) == COMPLEX else finite.dtype
    rounded = finite.to(torch_dtype(dtype)).to(compared_as)
    fix = "Give the entry a wider dtype. stack and collate take dtype={key: torch.float64}"
    if not rounded.isfinite().all():
        worst = finite[~rounded.isfinite()][0].item()
        raise ValueError(f"the number {worst} does not fit dtype {dtype}. {fix}")
    if warns and ((rounded - finite).abs() >= 1).any():
        warn(f"rounding to {dtype} moves some values by 1 or more. {fix}", path)


def warn_of_overflow(source: Tensor, dtype: DType, path: Path) -> None:
    """Warn if casting floats of at most 32 bits to `dtype` would make some infinite.

    This is no error, because a mask of -1e9 may well be meant as -inf.
    """
    most = torch.finfo(torch_dtype(dtype)).max
    if source.numel() and source.detach().nan_to_num(0, 0, 0).abs_().max().item() > most:
        fix = "Clamp them, or give the entry a wider dtype"
        warn(f"some values do not fit dtype {dtype}. {fix}", path)


def numbers_to_tensor(
    numbers: Sequence[Any],
    types: Collection[type],
    dtype: torch.dtype | None = None,
    path: Path = (),
) -> Tensor:
    """Return `numbers` as a 1-D tensor, and raise or warn as `check_rounding` does.

    `types` is the set of their types, from which `dtype` is inferred by default.
    """
    dtype = dtype or numbers_dtype(types)
    if torch.compiler.is_dynamo_compiling():
        return torch.tensor(numbers, dtype=dtype)
    if dtype == torch.int64 and np.uint64 in types:
        numbers = [int(number) for number in numbers]  # NumPy would wrap its own scalars round
    if dtype == torch.float32:  # the usual case, which needs no wider copy
        with np.errstate(over="ignore"):
            if _is_small(narrow := _read(numbers, dtype), dtype):
                return torch.from_numpy(narrow)
    is_inexact = dtype.is_floating_point or dtype.is_complex
    wide = (torch.complex128 if dtype.is_complex else torch.float64) if is_inexact else dtype
    exact = _read(numbers, wide)
    if wide is dtype:
        return torch.from_numpy(exact)
    check_rounding(exact, dtype, path)
    return torch.from_numpy(exact).to(dtype)


def _read(numbers: Sequence[Any], dtype: torch.dtype) -> Ndarray:
    try:
        return np.fromiter(numbers, NUMPY_DTYPES[dtype], len(numbers))
    except OverflowError:
        raise ValueError(
            f"the integer {max(numbers, key=abs)} does not fit {dtype}. Store it as a string, or "
            "keep the values as a list"
        ) from None
