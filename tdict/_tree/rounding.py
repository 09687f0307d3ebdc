"""Python numbers as tensors, and the check that a narrower float still holds a value."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Ndarray, to_tensor
from .._arrays.dtypes import COMPLEX, NUMPY_DTYPES, DType, family, numbers_dtype, torch_dtype
from .errors import warn
from .node import Path


@cache
def _safe_square(dtype: DType) -> float:
    """The square of the size below which rounding moves no value by 1."""
    info = torch.finfo(dtype) if isinstance(dtype, torch.dtype) else np.finfo(dtype)
    return min(2 / float(info.eps), float(info.max)) ** 2


def _is_small(values: Ndarray, dtype: DType) -> bool:
    """The quickest test that NumPy has. NaN fails it."""
    return bool(np.vdot(values, values).real < _safe_square(dtype))


def check_rounding(exact: Ndarray, dtype: DType, path: Path, *, warns: bool = True) -> None:
    """Raise if `dtype` would make a value infinite, and warn if it would move one by 1 or more."""
    if dtype.itemsize >= exact.itemsize and family(dtype) == family(exact.dtype):
        return
    wide = exact if exact.dtype.kind in "fc" else exact.astype(np.float64)
    if _is_small(wide, dtype):
        return
    finite = to_tensor(wide[np.isfinite(wide)])
    rounded = finite.to(torch_dtype(dtype)).to(
        torch.complex128 if family(dtype) == COMPLEX else finite.dtype
    )
    fix = "Give the entry a wider dtype. stack and collate take dtype={key: torch.float64}"
    if not rounded.isfinite().all():
        worst = finite[~rounded.isfinite()][0].item()
        raise ValueError(f"the number {worst} does not fit dtype {dtype}. {fix}")
    if warns and ((rounded - finite).abs() >= 1).any():
        warn(f"rounding to {dtype} moves some values by 1 or more. {fix}", path)


def warn_of_overflow(source: Tensor, dtype: DType, path: Path) -> None:
    """For floats that are narrow already. No error, since a mask of -1e9 may be meant as -inf."""
    most = torch.finfo(torch_dtype(dtype)).max
    if source.numel() and source.detach().nan_to_num(0, 0, 0).abs_().max().item() > most:
        warn(
            f"some values do not fit dtype {dtype}. Clamp them, or give the entry a wider dtype",
            path,
        )


def numbers_to_tensor(
    numbers: Sequence[Any],
    types: Collection[type],
    dtype: torch.dtype | None = None,
    path: Path = (),
) -> Tensor:
    dtype = dtype or numbers_dtype(types)
    if torch.compiler.is_dynamo_compiling():
        return torch.tensor(numbers, dtype=dtype)
    if dtype == torch.int64 and np.uint64 in types:
        numbers = [int(number) for number in numbers]  # NumPy would wrap its own scalars round
    if dtype == torch.float32:  # the usual case, which needs no wider copy
        with np.errstate(over="ignore"):
            if _is_small(narrow := _read(numbers, dtype), dtype):
                return torch.from_numpy(narrow)
    wide = (
        torch.float64
        if dtype.is_floating_point
        else torch.complex128
        if dtype.is_complex
        else dtype
    )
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
