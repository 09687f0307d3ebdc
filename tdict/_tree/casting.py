"""Casting a value to the dtype of an array, with no loss beyond the rounding of floats.

A float dtype that tdict picked for Python numbers is a *guess*. The mark for that is on the
tensor's storage, so views have it too. A guess never rounds a large number, as a chosen dtype may.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arrays.backend import (
    A,
    Array,
    Ndarray,
    is_array,
    is_masked,
    to_device,
    to_ndarray,
    to_tensor,
)
from .._arrays.dtypes import (
    BOOL,
    COMPLEX,
    FLOAT,
    FLOAT32_LIMIT,
    INTEGER,
    NUMPY_DTYPES,
    DType,
    dtype_name,
    family,
    is_number,
    numbers_dtype,
    torch_dtype,
)
from .._arrays.memory import FREED, has_address, is_freed
from .._arrays.reductions import is_violated
from .kind import Visit
from .values import check_lists, describe, map_inside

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
        for number in numbers:
            if isinstance(number, (int, np.integer)) and float(number) != int(number):
                raise ValueError(
                    f"the integer {number} is beside floats, and float64 would round it. Make them "
                    "all integers, or convert it with float()"
                )
    if wide is dtype or moves_large_numbers(exact, dtype):
        return torch.from_numpy(exact)
    check_overflow(exact, dtype)
    return torch.from_numpy(exact).to(dtype)


def _is_moved_by_float32(number: float) -> bool:
    """Do as `moves_large_numbers` does for one Python number, in a way that dynamo can trace."""
    if type(number) not in (int, float) or not FLOAT32_LIMIT <= abs(number) < math.inf:
        return False
    return bool(math.frexp(number)[0] * FLOAT32_LIMIT % 1)


def _read(numbers: Sequence[complex], dtype: torch.dtype) -> Ndarray:
    try:
        return np.fromiter(numbers, NUMPY_DTYPES[dtype], len(numbers))
    except OverflowError:
        raise ValueError(
            f"the integer {max(numbers, key=abs)} does not fit {dtype}. Store it as a string, or "
            "keep the values as a list"
        ) from None


def _limits(dtype: DType) -> tuple[int, int]:
    """Return the least and the greatest value of a boolean or integer dtype."""
    if family(dtype) == BOOL:
        return 0, 1
    info = torch.iinfo(dtype) if isinstance(dtype, torch.dtype) else np.iinfo(dtype)
    return info.min, info.max


def _check_range(low: int, high: int, dtype: DType) -> None:
    least, most = _limits(dtype)
    if low < least or high > most:
        raise ValueError(
            f"the integer {low if low < least else high} does not fit dtype {dtype}, which holds "
            f"{least} to {most}. Use a wider dtype for the entry"
        )


def _check_integers(source: Array, dtype: DType) -> None:
    """Raise if some integer in `source` does not fit `dtype`."""
    (low, high), (least, most) = _limits(source.dtype), _limits(dtype)
    has_values = 0 not in source.shape and not getattr(source, "is_meta", False)
    if (low < least or high > most) and has_values:
        host = to_ndarray(source)
        _check_range(int(host.min()), int(host.max()), dtype)


def _does_not_fit(value: object, dtype: DType) -> TypeError:
    return TypeError(
        f"expected values that fit dtype {dtype}, got {describe(value)}. Convert the value "
        "first, or replace the whole entry with one of another dtype"
    )


def cast_like(value: object, target: Array) -> Array:
    """Return `value` as an array of the same library, dtype and device as `target`.

    Raise if that would change a value by more than a float's rounding.
    """
    dtype = target.dtype
    if is_freed(value):  # torch would crash
        raise ValueError(FREED)
    if type(value) is np.ndarray and value.dtype is dtype:
        return value
    if not (is_masked(target) and is_array(value)):
        check_lists(value)
    wanted = family(dtype)
    plain = value
    if type(value) is int and wanted is not None:
        if wanted <= INTEGER:
            _check_range(value, value, dtype)
        elif value.bit_length() >= 64:  # NumPy would hold it as an object
            plain = float(value)
    source = value if is_array(value) else _as_ndarray(plain, dtype)
    if wanted is None:
        return _cast_non_numeric(value, to_ndarray(source), cast(Ndarray, target).dtype)
    found = family(source.dtype)
    if found is None or (found >= FLOAT and found > wanted and 0 not in source.shape):
        raise _does_not_fit(value, dtype)
    if found == INTEGER and wanted <= INTEGER:
        _check_integers(source, dtype)
    elif wanted >= FLOAT and source.dtype is not dtype:
        if is_guess(target) and moves_large_numbers(source, dtype):
            fix = "Replace the entry with entry.to(torch.float64) first"
            raise ValueError(
                f"the entry got dtype {dtype} from Python numbers, and that would round this large "
                f"one. {'Convert it to a float first' if dtype == torch.float64 else fix}"
            )
        check_overflow(source, dtype)
    if isinstance(target, Tensor):
        return to_device(to_tensor(source), target.device, target.dtype)
    return to_ndarray(source).astype(target.dtype, copy=False)


def cast_as_asked(array: Array, dtype: DType) -> Array:
    """Return `array` in a dtype that the user named.

    This is less strict than `cast_like`: whole floats may become integers.
    """
    found, wanted = family(array.dtype), cast(int, family(dtype))
    if found is None or (found == COMPLEX and wanted != COMPLEX):
        raise _does_not_fit(array, dtype)
    if found == FLOAT and wanted <= INTEGER and 0 not in array.shape:
        host = to_ndarray(array)
        if (broken := host[~np.isfinite(host) | (host != np.trunc(host))]).size:
            raise ValueError(
                f"dtype {dtype} cannot hold {broken[0]}. Round it first, or ask for a float"
            )
        _check_range(int(host.min()), int(host.max()), dtype)
    elif found == INTEGER and wanted <= INTEGER:
        _check_integers(array, dtype)
    elif wanted >= FLOAT:
        check_overflow(array, dtype)
    if isinstance(array, Tensor) or isinstance(dtype, torch.dtype):
        return to_tensor(array).to(torch_dtype(dtype))
    return array.astype(dtype, copy=False)


def settle_guess(value: object, accepts: Callable[[DType], bool]) -> object:
    """Return `value` with its guesses as a chosen `float32`, if a field `accepts` no wider."""

    def settle(guess: Tensor) -> Tensor:
        return mark_guess(cast(Tensor, cast_as_asked(guess, torch.float32)), guessed=False)

    # No tensor is marked in compiled code.
    if is_compiling() or accepts(np.dtype(np.float64)) or not accepts(np.dtype(np.float32)):
        return value
    return map_inside(value, Visit(settle, is_guess))


def _as_ndarray(value: object, dtype: Any) -> Ndarray:
    """Return a Python value as an ndarray, for casting to `dtype` afterwards."""
    try:
        if getattr(dtype, "names", None):
            return np.asarray(value, dtype)
        array = np.asarray(value)
    except (ValueError, RuntimeError):
        raise _does_not_fit(value, dtype) from None
    if array.dtype.kind in "US" and type(value) not in (str, bytes):
        # NumPy turns the numbers in a mixed list into text, and an enum into its name.
        text, cells = str if array.dtype.kind == "U" else bytes, np.asarray(value, object).ravel()
        if not all(isinstance(cell, text) for cell in cells):
            raise _does_not_fit(value, dtype)
        return np.array([cell[:] for cell in cells], text).reshape(array.shape)
    return array


def _as_time(cell: Any, dtype: np.dtype[Any]) -> object:
    """Convert a `datetime` or pandas time to NumPy's. NumPy itself drops pandas' nanoseconds."""
    if cell != cell:
        return dtype.type("NaT", "us")
    is_pandas = hasattr(cell, "asm8") and getattr(cell, "tzinfo", None) is None
    return dtype.type(cell.asm8) if is_pandas else dtype.type(cell, "us")


def _cast_non_numeric(value: object, source: Ndarray, dtype: np.dtype[np.generic]) -> Ndarray:
    """Cast text or times to `dtype`, and raise if any would be cut short."""
    if source.dtype == dtype or not source.size:
        return source.astype(dtype, copy=False)
    kinds = source.dtype.kind + dtype.kind
    if kinds in ("OM", "Om") and all(hasattr(cell, "resolution") for cell in source.flat):
        source = np.array([_as_time(cell, dtype) for cell in source.flat]).reshape(source.shape)
    elif kinds not in ("UU", "UT", "TU", "TT", "SS", "MM", "mm"):
        raise _does_not_fit(value, dtype)
    result = source.astype(dtype)
    lost = (result.astype(source.dtype) != source) & (source == source)
    if lost.any():
        raise ValueError(
            f"{str(source[lost].flat[0])!r} does not fit dtype {dtype} and would be cut short. "
            "Use a wider dtype for the entry, or a list"
        )
    return result


def fill_value(value: object, dtype: DType, noun: str = "fill value") -> Any:
    """Return `value` as a Python number, or raise if `dtype` cannot hold it. Errors say `noun`."""
    if type(value) is int and not value:
        return 0
    if not is_number(value):
        raise TypeError(f"expected a number to fill with, got {describe(value)}")
    number: Any = value.item() if isinstance(value, np.generic) else value
    wanted = family(dtype)
    if wanted is not None and wanted <= INTEGER:
        least, most = _limits(dtype)
        fits = not isinstance(number, complex) and least <= number <= most and number % 1 == 0
        number = int(number) if fits else number
    else:
        info = torch.finfo(dtype) if isinstance(dtype, torch.dtype) else np.finfo(dtype)
        fits = not float(info.max) < abs(number) < float("inf")
        fits = fits and (wanted != FLOAT or not isinstance(number, complex))
    if not fits:
        wider = "complex128" if isinstance(number, complex) else "float64"
        if wanted in (BOOL, INTEGER) and isinstance(number, int) and abs(number) < 2**63:
            wider = "int64"
        raise ValueError(
            f"dtype {dtype_name(dtype)} cannot hold the {noun} {value!r}. Choose a value that "
            f"fits, or convert the data first: for a tensor or a Ragged, write x.to(torch.{wider})"
        )
    return number
