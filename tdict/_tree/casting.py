"""Casting a value to the dtype of an array, with no loss beyond the rounding of floats."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Array, Ndarray, is_array, is_masked, to_device, to_ndarray, to_tensor
from .._arrays.dtypes import (
    BOOL,
    COMPLEX,
    FLOAT,
    INTEGER,
    DType,
    dtype_name,
    family,
    is_number,
    torch_dtype,
)
from .._arrays.memory import FREED, is_freed
from .kind import Visit
from .rounding import check_overflow, is_guess, mark_guess, moves_large_numbers
from .values import check_lists, describe, map_inside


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
    if found == INTEGER and wanted <= INTEGER:
        _check_integers(array, dtype)
    elif found == FLOAT and wanted <= INTEGER and 0 not in array.shape:
        host = to_ndarray(array)
        is_whole = np.isfinite(host) & (host == np.trunc(host))
        if not is_whole.all():
            raise ValueError(
                f"dtype {dtype} cannot hold {host[~is_whole][0]}. Round it first, or ask for a "
                "float"
            )
        _check_range(int(host.min()), int(host.max()), dtype)
    elif wanted >= FLOAT:
        check_overflow(array, dtype)
    if isinstance(array, Tensor) or isinstance(dtype, torch.dtype):
        return to_tensor(array).to(torch_dtype(dtype))
    return array.astype(dtype, copy=False)


def settle_guess(value: object, accepts: Callable[[DType], bool]) -> object:
    """Return `value` with its guesses as a chosen `float32`, if a field `accepts` no wider."""

    def settle(guess: Tensor) -> Tensor:
        return mark_guess(cast(Tensor, cast_as_asked(guess, torch.float32)), guessed=False)

    if torch.compiler.is_compiling():  # no tensor is marked there
        return value
    if accepts(np.dtype(np.float64)) or not accepts(np.dtype(np.float32)):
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


def _cast_non_numeric(value: object, source: Ndarray, dtype: np.dtype[Any]) -> Ndarray:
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
