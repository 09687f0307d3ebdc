"""A host tensor's memory as NumPy and Python see it, since they write a row far sooner than torch.

An alias goes by address. `Tensor.numpy()` would keep the tensor from being resized or shared in
place, and would dangle just the same. So it may be used only while its tensor has the same address
and form.
"""

import ctypes
import struct
import weakref

import numpy as np
from torch import Tensor, float32

from .dtypes import NUMPY_DTYPES
from .lossless import BOUNDS
from .mapped import file_at
from .memory import has_address


class Alias:
    def __init__(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())  # swap_tensors forbids one to a tensor
        self.end = _end_of(tensor)
        self.address = tensor.data_ptr()
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.row_shape, self.row_size = tuple(tensor.shape[1:]), tensor.nbytes // len(tensor)
        self.row_type = ctypes.c_char * self.row_size
        self.bytes = np.asarray(_RawMemory(self.address, tensor.nbytes)).data
        # For a dtype that NumPy lacks, no value will match the one that stands in.
        dtype = NUMPY_DTYPES.get(tensor.dtype, np.dtype(f"V{tensor.itemsize}"))
        self.array = np.frombuffer(self.bytes, dtype).reshape(tensor.shape)
        self.bounds = {} if self.row_shape else BOUNDS.get(dtype, {})
        # The bytes of a row from its numbers. For a short one, that beats a NumPy cast.
        is_short = tensor.dtype is float32 and tensor.ndim == 2 and self.row_size <= 128
        self.pack = struct.Struct(f"{tensor.shape[1]}f").pack if is_short else None


class _RawMemory:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def alias_of(tensor: Tensor) -> Alias | None:
    """None unless writing the bytes is all that there is to writing the tensor."""
    is_plain = has_address(tensor) and tensor.is_cpu and tensor.is_contiguous() and tensor.numel()
    if not is_plain or tensor.requires_grad or tensor.is_inference() or tensor.is_complex():
        return None
    is_allocated = _end_of(tensor) <= tensor.untyped_storage().nbytes()
    is_special = tensor.is_neg() or file_at(tensor.data_ptr())
    return Alias(tensor) if is_allocated and not is_special else None


def _end_of(tensor: Tensor) -> int:
    """Return how many bytes the storage of a contiguous tensor must have."""
    return int(tensor.storage_offset()) * tensor.itemsize + tensor.nbytes
