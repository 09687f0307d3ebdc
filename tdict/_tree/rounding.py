"""Converting Python numbers to tensors, and checking that a narrower float holds a value.

A float dtype that tdict picked for Python numbers is a *guess*. The mark for that is on the
tensor's storage, so views have it too. A guess never rounds a large number, as a chosen dtype may.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor

from .._arrays.accumulate import is_readable, is_violated
from .._arrays.backend import A, Array, Ndarray, to_ndarray, to_tensor
from .._arrays.dtypes import BOOL, FLOAT, NUMPY_DTYPES, DType, family, numbers_dtype, torch_dtype
from .._arrays.lossless import FLOAT32_LIMIT
from .._arrays.memory import has_address

# Above this magnitude, float64 skips integers.
_FLOAT64_LIMIT: Final = 2.0**53


def is_guess(array: object) -> bool:
    """Return whether `array` is a tensor whose floating dtype is a guess."""
    is_plain = type(array) is Tensor and has_address(array)
    return is_plain and getattr(cast(Tensor, array).untyped_storage(), "_tdict_guess", False)


def mark_guess(array: A, guessed: bool) -> A:
    """Record whether the dtype of `array` is a guess, and return `array`."""
    tensor: object = array
    if type(tensor) is Tensor and tensor.is_floating_point() and has_address(tensor):
        vars(tensor.untyped_storage())["_tdict_guess"] = guessed
    return array


def _is_below(values: Ndarray, limit: float) -> bool:
    """Return True if all the floats in `values` are surely below `limit` in size.

    It compares the sum of squares, which is the quickest test that NumPy has. NaN gives False.
    """
    return float(np.vdot(values, values).real) < limit * limit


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


def _overflow_limit(dtype: DType) -> float:
    """Return the least magnitude that `dtype` cannot hold, even after rounding."""
    kind = family(dtype)
    if kind is None or kind < FLOAT:
        return 2.0 ** (8 * dtype.itemsize)
    info = torch.finfo(dtype) if isinstance(dtype, torch.dtype) else np.finfo(dtype)
    largest = float(info.max)
    half_step = math.ldexp(float(info.eps), math.frexp(largest)[1] - 2)
    return largest + half_step


def check_overflow(source: Array, dtype: DType) -> None:
    """Raise ValueError if a finite number in `source` is too large for the floating `dtype`."""
    if source.dtype is dtype or (limit := _overflow_limit(dtype)) >= _overflow_limit(source.dtype):
        return
    if not isinstance(source, Tensor):
        source = np.ma.filled(source, 0).astype(complex if source.dtype.kind == "c" else float)
        if _is_below(source, limit):
            return
    values = to_tensor(source).detach()
    if values.layout != torch.strided or not values.numel():
        return
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    elif values.dtype != torch.float64:
        values = values.float()
    if not torch.compiler.is_compiling() and is_readable(values):
        low, high = values.aminmax()
        if -limit < low.item() and high.item() < limit:
            return
    problem = f"a number does not fit dtype {dtype}. Clamp it, or give the entry a wider dtype"
    if is_violated(values.nan_to_num(0, 0, 0).abs() < limit, problem):
        raise ValueError(problem)


def numbers_to_tensor(
    numbers: Sequence[Any], types: Collection[type], dtype: torch.dtype | None = None
) -> Tensor:
    """Return `numbers` as a 1-D tensor of `dtype`, or of 64-bit floats if it would move large ones.

    `types` is the set of their types, from which `dtype` is inferred by default.
    """
    if dtype is None:
        is_plain = not any(issubclass(cls, np.floating) for cls in types)
        return mark_guess(numbers_to_tensor(numbers, types, numbers_dtype(types)), is_plain)
    is_inexact = dtype.is_floating_point or dtype.is_complex
    wide = (torch.complex128 if dtype.is_complex else torch.float64) if is_inexact else dtype
    if torch.compiler.is_dynamo_compiling():
        needs_wide = is_inexact and any(map(_is_moved_by_float32, numbers))
        return torch.tensor(numbers, dtype=wide if needs_wide else dtype)
    if dtype == torch.int64 and np.uint64 in types:
        numbers = [int(number) for number in numbers]  # NumPy would wrap its own scalars round
    if dtype == torch.float32:  # the usual case, which needs no wider copy
        with np.errstate(over="ignore"):
            if _is_below(narrow := _read(numbers, dtype), FLOAT32_LIMIT / 2):
                return torch.from_numpy(narrow)
    exact = _read(numbers, wide)
    if is_inexact and not _is_below(exact, _FLOAT64_LIMIT):
        _check_integers_are_exact(numbers)
    if wide is dtype or moves_large_numbers(exact, dtype):
        return torch.from_numpy(exact)
    check_overflow(exact, dtype)
    return torch.from_numpy(exact).to(dtype)


def _is_moved_by_float32(number: Any) -> bool:
    """Do as `moves_large_numbers` does for one Python number, in a way that dynamo can trace."""
    if type(number) not in (int, float) or not FLOAT32_LIMIT <= abs(number) < math.inf:
        return False
    return bool(math.frexp(number)[0] * FLOAT32_LIMIT % 1)


def _check_integers_are_exact(numbers: Sequence[Any]) -> None:
    for number in numbers:
        if isinstance(number, (int, np.integer)) and float(number) != int(number):
            raise ValueError(
                f"the integer {number} is beside floats, and float64 would round it. Make them all "
                "integers, or convert it with float()"
            )


def _read(numbers: Sequence[Any], dtype: torch.dtype) -> Ndarray:
    try:
        return np.fromiter(numbers, NUMPY_DTYPES[dtype], len(numbers))
    except OverflowError:
        raise ValueError(
            f"the integer {max(numbers, key=abs)} does not fit {dtype}. Store it as a string, or "
            "keep the values as a list"
        ) from None
