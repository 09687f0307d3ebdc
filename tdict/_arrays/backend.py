"""Functions that treat tensors and ndarrays alike, and conversions between the two."""

from collections.abc import Sequence
from itertools import product
from typing import Any, Final, TypeGuard, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling
from typing_extensions import TypeIs

from .dtypes import NUMPY_DTYPES, torch_dtype
from .torch_private import is_pinned, is_traced

Ndarray = NDArray[Any]
Array = Tensor | Ndarray
A = TypeVar("A", bound=Array)

_CPU: Final = torch.device("cpu")
ARRAY_TYPES: Final = (Tensor, np.ndarray)


def is_array(value: object) -> TypeIs[Array]:
    """Return whether `value` is a tensor or an ndarray."""
    return isinstance(value, ARRAY_TYPES)


def is_tensor(value: object) -> TypeIs[Tensor]:
    """Return whether `value` is a tensor."""
    return isinstance(value, Tensor)


def is_numeric(value: object) -> TypeGuard[Array]:
    """Return whether `value` is a tensor, or an ndarray of numbers or booleans."""
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def is_bytewise(value: object) -> TypeGuard[Array]:
    """Return whether `value` is an array whose bytes are its values, not pointers to objects."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "T" and not value.dtype.hasobject
    return isinstance(value, Tensor)


def has_dims(value: object) -> bool:
    """Return whether `value` has an `ndim` of at least 1."""
    return bool(getattr(value, "ndim", 0))


def device_of(array: Array) -> torch.device:
    """Return the device of `array`. An ndarray is on the CPU."""
    return array.device if isinstance(array, Tensor) else _CPU


def copy_array(array: A) -> A:
    """Return a copy of `array`, in the same library."""
    return cast(A, array.clone() if isinstance(array, Tensor) else array.copy("K"))


def clone_keeping_grad(array: A) -> A:
    """Return a copy that keeps its autograd graph, even under `no_grad` or inference mode.

    Use this for a copy that replaces the original without the user asking for it.
    """
    if not isinstance(array, Tensor) or is_compiling() or torch.is_grad_enabled():
        return copy_array(array)
    with torch.inference_mode(mode=False), torch.enable_grad():
        return copy_array(array)


def detach_array(array: A) -> A:
    """Return a tensor outside the autograd graph, or an ndarray as it is."""
    return cast(A, array.detach()) if isinstance(array, Tensor) else array


def is_differentiated(tensor: Tensor) -> bool:
    """Return whether `tensor` needs a gradient or has a tangent, which its bytes do not carry."""
    return tensor.requires_grad or unpack_dual(tensor).tangent is not None


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `tensor.to(device, dtype)`, without blocking where that is safe.

    It is safe from unpinned CPU memory to CUDA, because CUDA copies the data before returning.
    """
    is_staged = (
        device.type == "cuda" and tensor.is_cpu and not (is_compiling() or is_pinned(tensor))
    )
    if is_staged and dtype is not None:
        tensor = tensor.to(dtype)  # a non-blocking copy would cast on the device
    return tensor.to(device, dtype, is_staged)


def to_library_of(model: Array, array: Array) -> Array:
    """Return `array` as a tensor on `model`'s device, or as an ndarray if `model` is one."""
    if isinstance(model, Tensor):
        return to_device(to_tensor(array), model.device)
    return to_ndarray(array)


def owner(array: Array) -> object:
    """Return the tensor, ndarray or buffer at the end of an ndarray's chain of bases.

    A tensor is returned as it is.
    """
    holder: object = array
    while isinstance(holder, np.ndarray) and holder.base is not None:
        holder = holder.base
    return holder


def is_masked(array: object) -> bool:
    """Return whether `array` is a NumPy masked array."""
    # The first test keeps numpy.ma, which is slow to import, out of the usual case.
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


def check_unmasked(value: object) -> None:
    """Raise TypeError for a masked array, before a conversion that would show what it hides."""
    if isinstance(value, np.ndarray) and is_masked(value):
        raise TypeError("the mask of this masked array would be lost. Call filled() on it first")


def check_supported(device: torch.device | None, dtype: torch.dtype) -> None:
    """Raise TypeError if `device` has no such `dtype`."""
    if dtype in (torch.float64, torch.complex128) and device is not None and device.type == "mps":
        raise TypeError(
            f'MPS has no {dtype}. Pass dtype=torch.float32, as in to("mps", torch.float32). That '
            "casts the floating entries, so narrow complex ones yourself"
        )


def is_plain_strided(tensor: Tensor) -> bool:
    """Return whether `tensor` is fully described by its dtype, shape, strides and bytes."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def to_tensor(array: Array) -> Tensor:
    """Return `array` as a tensor, which shares its memory if possible.

    Read-only, reversed, byte-swapped and unaligned ndarrays are copied, since torch cannot view
    them. A masked array, or a dtype that torch lacks, raises TypeError.
    """
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(array)
    if type(array) is not np.ndarray:
        check_unmasked(array)
    native = NUMPY_DTYPES[torch_dtype(array.dtype)]
    if array.dtype is not native and array.dtype.isnative:
        array = array.view(native)  # NumPy has two classes for some dtypes, and torch takes one
    try:
        return view_as_tensor(array)
    except ValueError:
        return torch.from_numpy(np.array(array, dtype=native, order="C"))


def view_as_tensor(array: Ndarray) -> Tensor:
    """Return a tensor over the memory of `array`. Raise ValueError if torch cannot view it."""
    if not array.flags.behaved:
        raise ValueError("the ndarray is read-only or unaligned")
    tensor = torch.from_numpy(array)
    holder = None if array.base is None else owner(array)
    # torch sends shared memory, and keeps a pinned block alive during a queued copy, only through
    # the original storage.
    storage = holder.untyped_storage() if isinstance(holder, Tensor) and array.size else None
    if storage is not None and (storage.is_shared() or is_pinned(cast(Tensor, holder))):
        offset = (tensor.data_ptr() - storage.data_ptr()) // tensor.itemsize
        return tensor.set_(storage, offset, tensor.shape, tensor.stride())
    return tensor


def to_ndarray(array: Array) -> Ndarray:
    """Return `array` as an ndarray, which shares the memory of a CPU tensor if possible.

    A dtype that NumPy lacks, such as bfloat16, is converted exactly to float32 or complex64.
    """
    if not isinstance(array, Tensor):
        return array
    if array.is_meta:
        raise ValueError("a tensor on the meta device has no values to read")
    if array.dtype not in NUMPY_DTYPES:
        array = array.to(torch.complex64 if array.is_complex() else torch.float32)
    return array.numpy(force=True)


class _Export(list[Tensor]):
    """Hands a tensor to `np.from_dlpack`, without the slow checks of `Tensor.__dlpack__`."""

    def __dlpack__(self, **options: object) -> object:
        return torch.to_dlpack(self[0])  # type: ignore[attr-defined]


def host_view(array: object) -> Ndarray | None:
    """Return an ndarray from which to read a plain, contiguous array on the host, or else None.

    This is how a tensor reaches a kernel. A tensor with more to it than its bytes gives None.
    """
    if is_compiling():
        return None
    if type(array) is Tensor and not (array.requires_grad or is_traced()):
        try:
            if not (storage := array.untyped_storage()).resizable():
                array = array.numpy()  # which makes the checks below by itself
            elif array.is_neg() or array.is_conj() or not storage.nbytes():
                return None
            elif array.is_cpu and array.dtype in NUMPY_DTYPES:
                # `numpy()` would stop the storage from ever being resized, as FSDP does.
                array = np.from_dlpack(_Export([array]))  # type: ignore[arg-type]
        except (RuntimeError, TypeError, BufferError):
            return None
    return array if type(array) is np.ndarray and array.flags.c_contiguous else None


def allocate_like(array: Array, shape: Sequence[int], fill: complex = 0) -> Array:
    """Return a new array of `shape`, with the library, dtype and device of `array`.

    Its elements are `fill`, or None in an ndarray of objects.
    """
    if isinstance(array, Tensor):
        return array.new_full(shape, fill) if fill else array.new_zeros(shape)
    if array.dtype.kind == "O":
        return np.full(shape, None, object)
    result: Ndarray = (np.ma.zeros if is_masked(array) else np.zeros)(tuple(shape), array.dtype)
    if fill:
        result[...] = fill
    return result


def object_array(cells: Sequence[object], shape: Sequence[int]) -> Ndarray:
    """Return an ndarray of objects. Unlike `np.array`, this never looks inside a cell."""
    return np.fromiter(cells, dtype=object, count=len(cells)).reshape(shape)


def rows_of(array: Any, shape: Sequence[int]) -> list[object]:
    """Return a view of each row, in C order. `shape` is the array's leading dimensions."""
    return [array[(*at, ...)] for at in product(*map(range, shape))]


def expand_trailing(weights: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a view of `weights`, expanded to `shape` by adding trailing dimensions."""
    return weights[(..., *[None] * (len(shape) - weights.ndim))].expand(shape)
