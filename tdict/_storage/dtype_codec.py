"""Converting NumPy dtypes to plain data and back, and arrays to bytes."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Array, Ndarray
from .._arrays.dtypes import NUMPY_DTYPES, DType, dtype_name
from .._tree.errors import MAX_DEPTH, too_deep

# np.dtype parses a small language. Only the part that tdict writes is accepted from stored data.
_SIMPLE: Final = re.compile(r"[<>|][biufcSUVMm]\d{1,9}(\[\d{0,9}[a-zA-Z]{1,2}\])?")

TORCH_BY_NAME: Final = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not dtype_name(dtype).startswith("q")
}


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """Return `dtype` as a string or as nested lists, which `parse_dtype` reads."""
    if dtype.subdtype:
        return ["subarray", describe_dtype(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields = [[n, describe_dtype(dtype.fields[n][0]), dtype.fields[n][1]] for n in dtype.names]
    return ["fields", fields, dtype.itemsize]


def parse_dtype(description: Any, depth: int = 0) -> np.dtype[Any]:
    """Return the dtype for a result of `describe_dtype`, which may come from a damaged file.

    Dtypes that hold objects are refused.
    """
    if type(description) is str and (simple := _parse_simple(description)) is not None:
        return simple
    if depth > MAX_DEPTH:
        raise too_deep()
    match description:
        case ["subarray", base, list(shape)]:
            return np.dtype((parse_dtype(base, depth + 1), tuple(shape)))
        case ["fields", list(fields), int(itemsize)]:
            names, formats, offsets = zip(*fields, strict=True) if fields else ((), (), ())
            parsed = [parse_dtype(part, depth + 1) for part in formats]
            layout = {"names": names, "formats": parsed, "offsets": offsets, "itemsize": itemsize}
            return np.dtype(layout)  # type: ignore[call-overload, no-any-return]
    raise ValueError(f"{str(description)[:40]!r} is not a known NumPy dtype")


@lru_cache(maxsize=256)
def _parse_simple(description: str) -> np.dtype[Any] | None:
    return np.dtype(description) if _SIMPLE.fullmatch(description) else None


def array_over(data: Any, dtype: DType, shape: Sequence[int]) -> Array:
    """Return an array that views the bytes `data`. It is a tensor if `dtype` is torch's."""
    if not isinstance(dtype, torch.dtype):
        return np.ndarray(shape, dtype, data)
    if not len(data):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=dtype)
    return flat if len(shape) == 1 else flat.resize_(shape)


def raw_bytes(array: Array) -> Ndarray:
    """Return the values of `array` in C order, as a flat uint8 ndarray.

    The result shares the memory of a contiguous array on the CPU.
    """
    if not array.nbytes:
        return np.empty(0, np.uint8)
    if isinstance(array, Tensor):
        if array.dtype in NUMPY_DTYPES:
            return array.numpy(force=True).ravel().view(np.uint8)
        dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return np.ascontiguousarray(array).ravel().view(np.uint8)
