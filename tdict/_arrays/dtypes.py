"""The dtypes of torch and NumPy, those that Python numbers get, and the casts that lose nothing."""

from collections.abc import Collection
from math import inf
from typing import Any, Final, TypeGuard, cast

import numpy as np
import torch

DType = torch.dtype | np.dtype[Any]

NUMBER_TYPES: Final = (int, float, complex, np.number, np.bool_, torch.SymInt, torch.SymFloat)

# The families, in order. Each can represent the values of the families before it.
BOOL: Final = 0
INTEGER: Final = 1
FLOAT: Final = 2
COMPLEX: Final = 3
_FAMILIES: Final = {"b": BOOL, "i": INTEGER, "u": INTEGER, "f": FLOAT, "c": COMPLEX}

_COMMON_CODES: Final = "?BHIQbhiqefdFD"  # bool, unsigned, signed, float, complex
TORCH_DTYPES: Final[dict[object, torch.dtype]] = {
    np.dtype(name): getattr(torch, name) for name in [np.dtype(c).name for c in _COMMON_CODES]
}
NUMPY_DTYPES: Final = cast(dict[object, np.dtype[Any]], {t: n for n, t in TORCH_DTYPES.items()})

# torch cannot flip, scatter or pickle its newer dtypes, so their bits are viewed as these integers.
SIGNED_DTYPES: Final = {
    dtype: getattr(torch, f"int{8 * dtype.itemsize}")
    for name, dtype in vars(torch).items()
    if name.startswith(("uint16", "uint32", "uint64", "float8_", "float4_", "complex32"))
}


def family(dtype: DType) -> int | None:
    """Return `BOOL`, `INTEGER`, `FLOAT` or `COMPLEX`, or None if `dtype` holds no numbers."""
    if not isinstance(dtype, torch.dtype):
        return _FAMILIES.get(dtype.kind)
    if dtype.is_floating_point:
        return FLOAT
    return COMPLEX if dtype.is_complex else BOOL if dtype == torch.bool else INTEGER


def number_family(cls: type) -> int:
    """Return the family of a Python or NumPy number type. Any other type counts as `FLOAT`."""
    if issubclass(cls, (bool, np.bool_)):
        return BOOL
    if issubclass(cls, (int, np.integer)):
        return INTEGER
    return COMPLEX if issubclass(cls, (complex, np.complexfloating)) else FLOAT


def default_dtype(kind: int) -> torch.dtype:
    """Return the dtype that `torch.tensor` gives to Python numbers of the family `kind`."""
    if kind < FLOAT:
        return torch.int64 if kind == INTEGER else torch.bool
    real = torch.get_default_dtype()
    if kind == FLOAT:
        return real
    return torch.complex128 if real == torch.float64 else torch.complex64


def dtype_name(dtype: DType) -> str:
    """Return the name of `dtype` without its library, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def torch_dtype(dtype: DType) -> torch.dtype:
    """Return torch's equivalent of `dtype`, ignoring byte order. Raise TypeError if it has none."""
    if isinstance(dtype, torch.dtype):
        return dtype
    found = TORCH_DTYPES.get(dtype) or TORCH_DTYPES.get(dtype.newbyteorder("="))
    if found is None:
        raise TypeError(f"torch has no dtype for an ndarray of {dtype}. Convert it with astype()")
    return found


def numbers_dtype(types: Collection[type]) -> torch.dtype:
    """Return the dtype for a tensor that holds numbers of all these `types`.

    The highest family decides. Its NumPy scalars set the dtype if there are any, and otherwise
    `torch.tensor`'s default applies. A Python int among integers always gives int64.
    """
    top = max(map(number_family, types))
    exact = [np.dtype(t) for t in types if issubclass(t, np.generic) and number_family(t) == top]
    if not exact or (top == INTEGER and int in types):
        return default_dtype(top)
    dtype = torch_dtype(np.result_type(*exact))
    return dtype if family(dtype) == top else torch.int64


def is_number_type(cls: type) -> bool:
    """Return whether `cls` is a Python, NumPy or symbolic number type.

    `np.timedelta64` does not count, although NumPy derives it from its integers.
    """
    return cls is not np.timedelta64 and issubclass(cls, NUMBER_TYPES)


def is_number(value: object) -> TypeGuard[complex]:
    """Return whether `value` is a Python, NumPy or symbolic number."""
    return is_number_type(type(value))


# Below this magnitude, rounding to float32 changes a number by less than 1.
FLOAT32_LIMIT: Final = 2.0**24
# By the type of a number, the range in which it is safe to write to some dtype.
Bounds = dict[type, tuple[float, float]]


def _bounds(dtype: np.dtype[Any]) -> Bounds:
    types: list[type] = [bool, np.bool_, int, np.int64, np.int32]
    if dtype.kind == "b":
        return dict.fromkeys(types[:2], (0, 1))
    if dtype.kind != "f":
        return dict.fromkeys(types, (np.iinfo(dtype).min, np.iinfo(dtype).max))
    whole = (-FLOAT32_LIMIT, FLOAT32_LIMIT)
    floats = whole if dtype == np.float32 else (-inf, inf)
    return dict.fromkeys(types, whole) | dict.fromkeys((float, np.float64, np.float32), floats)


BOUNDS: Final = {np.dtype(code): _bounds(np.dtype(code)) for code in "?Bbhiqfd"}
# Pairs of a dtype and a wider one that NumPy casts it to safely.
LOSSLESS_CASTS: Final = {
    (a, b) for a in BOUNDS for b in BOUNDS if np.can_cast(a, b) and a.itemsize < b.itemsize
}
