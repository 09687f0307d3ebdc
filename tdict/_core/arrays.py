"""Conversions between tensors, ndarrays and Python numbers."""

from collections.abc import Collection, Sequence
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = Tensor | NDArray[Any]

# Each family of dtypes can stand for the values of those before it.
BOOL: Final = 0
INTEGER: Final = 1
FLOAT: Final = 2
COMPLEX: Final = 3
_FAMILIES: Final = {"b": BOOL, "i": INTEGER, "u": INTEGER, "f": FLOAT, "c": COMPLEX}

_SHARED_NAMES: Final = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
NUMPY_DTYPES: Final = {getattr(torch, name): np.dtype(name) for name in _SHARED_NAMES}
TORCH_DTYPES: Final = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}

# torch cannot flip, scatter or pickle its newer dtypes, but it can the same bits as integers.
SIGNED_TWINS: Final = {
    dtype: getattr(torch, f"int{8 * dtype.itemsize}")
    for name, dtype in vars(torch).items()
    if name.startswith(("uint16", "uint32", "uint64", "float8_", "float4_", "complex32"))
}


def family(dtype: Any) -> int | None:
    """None for a dtype that holds no numbers."""
    if not isinstance(dtype, torch.dtype):
        return _FAMILIES.get(dtype.kind)
    if dtype.is_floating_point:
        return FLOAT
    return COMPLEX if dtype.is_complex else BOOL if dtype == torch.bool else INTEGER


def number_family(cls: type) -> int:
    if issubclass(cls, (bool, np.bool_)):
        return BOOL
    if issubclass(cls, (int, np.integer)):
        return INTEGER
    return COMPLEX if issubclass(cls, (complex, np.complexfloating)) else FLOAT


def default_dtype(kind: int) -> torch.dtype:
    """The dtype that torch.tensor gives to Python numbers of a family."""
    if kind < FLOAT:
        return torch.int64 if kind == INTEGER else torch.bool
    real = torch.get_default_dtype()
    if kind == FLOAT:
        return real
    return torch.complex128 if real == torch.float64 else torch.complex64


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    found = TORCH_DTYPES.get(dtype) or TORCH_DTYPES.get(dtype.newbyteorder("="))
    if found is None:
        raise TypeError(f"torch has no dtype for an ndarray of {dtype}. Convert it with astype()")
    return found  # type: ignore[no-any-return]


def is_masked(array: Any) -> bool:
    # The first test keeps numpy.ma, which is slow to import, out of the usual case.
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


def to_tensor(array: Array) -> Tensor:
    """Shares memory unless torch cannot: read-only, reversed, byte-swapped or unaligned data."""
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(array)
    if is_masked(array):
        raise TypeError("a tensor cannot hold the mask of a masked array. Call filled() on it")
    native = NUMPY_DTYPES[torch_dtype(array.dtype)]
    flags = array.flags
    regular = flags.c_contiguous and 1 not in array.shape and array.size
    if not (
        flags.writeable
        and flags.aligned
        and array.dtype.isnative
        and (regular or all(s >= 0 and s % array.itemsize == 0 for s in array.strides))
    ):
        array = np.array(array, dtype=native, order="C")
    return torch.from_numpy(array if array.dtype is native else array.view(native))


def to_ndarray(array: Array) -> NDArray[Any]:
    """Shares memory with a CPU tensor. Floats that NumPy lacks, such as bfloat16, widen exactly."""
    if not isinstance(array, Tensor):
        return array
    if array.is_meta:
        raise ValueError("a tensor on the meta device has no values to read")
    if array.dtype not in NUMPY_DTYPES:
        array = array.to(torch.complex64 if array.is_complex() else torch.float32)
    return array.numpy(force=True)


def numbers_dtype(types: Collection[type]) -> torch.dtype:
    """Python numbers follow torch.tensor, and defer to NumPy scalars of their own family."""
    top = max(map(number_family, types))
    exact = [np.dtype(t) for t in types if issubclass(t, np.generic) and number_family(t) == top]
    if not exact or (top == INTEGER and int in types):
        return default_dtype(top)
    dtype = torch_dtype(np.result_type(*exact))
    return dtype if family(dtype) == top else torch.int64


def numbers_to_tensor(numbers: Sequence[Any], types: Collection[type]) -> Tensor:
    dtype = numbers_dtype(types)
    if torch.compiler.is_dynamo_compiling() or dtype not in NUMPY_DTYPES:
        return torch.tensor(numbers, dtype=dtype)
    if dtype == torch.int64 and np.uint64 in types:
        numbers = [int(number) for number in numbers]  # NumPy would wrap its own scalars round
    try:
        return torch.from_numpy(np.fromiter(numbers, NUMPY_DTYPES[dtype], len(numbers)))
    except OverflowError:
        raise ValueError(
            f"the integer {max(numbers, key=abs)} does not fit {dtype}. Store it as a string, or "
            "keep the values as a list"
        ) from None


def allocate_like(array: Any, shape: Sequence[int], fill: Any = 0) -> Any:
    if isinstance(array, Tensor):
        return array.new_full(shape, fill) if fill else array.new_zeros(shape)
    if array.dtype.kind == "O":
        return np.full(shape, None, object)
    zeros = np.ma.zeros if is_masked(array) else np.zeros
    result = zeros(shape, array.dtype)
    if fill:
        result[...] = fill
    return result


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is fully described by its dtype, its shape and the bytes it points at."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )
