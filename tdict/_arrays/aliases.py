"""Aliases: NumPy views of a CPU tensor's memory, which write one row much faster than torch.

An alias is made from the tensor's address, so it is valid only while the tensor keeps its address,
dtype, shape and strides. `Tensor.numpy()` would dangle in the same way, and would also keep the
tensor from being resized or moved to shared memory in place.
"""

import ctypes
import struct
import weakref

import numpy as np
from torch import Tensor, float32

from .dtypes import BOUNDS, NUMPY_DTYPES
from .memory import has_address, is_borrowed


class Alias:
    """Views of a contiguous CPU tensor's memory, and the facts that show whether they are valid.

    Attributes:
        storage: A weak reference to the tensor's storage.
        end: The number of bytes that the storage must still have.
        address: The tensor's address when the alias was made.
        shape: The tensor's shape at that time.
        dtype: The tensor's dtype at that time.
        row_shape: The shape without its first dimension.
        row_size: The number of bytes in one row.
        row_type: A ctypes array type of `row_size` bytes, for reading a row from an address.
        bytes: The memory as a writable memoryview of bytes.
        array: The memory as an ndarray of the tensor's shape.
        bounds: By type of number, the range that is safe to write. Empty unless rows are scalars.
        pack: Converts a row's numbers to bytes, faster than a NumPy cast. None unless the rows are
            short float32 vectors.
    """

    def __init__(self, tensor: Tensor) -> None:
        # A weak reference to the tensor itself would make `swap_tensors` fail.
        self.storage = weakref.ref(tensor.untyped_storage())
        self.end = _end_of(tensor)
        self.address = tensor.data_ptr()
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.row_shape, self.row_size = tuple(tensor.shape[1:]), tensor.nbytes // len(tensor)
        self.row_type = ctypes.c_char * self.row_size
        self.bytes = np.asarray(_RawMemory(self.address, tensor.nbytes)).data
        # A dtype that NumPy lacks becomes a void dtype, so that no numeric value matches it.
        dtype = NUMPY_DTYPES.get(tensor.dtype, np.dtype(f"V{tensor.itemsize}"))
        self.array = np.frombuffer(self.bytes, dtype).reshape(tensor.shape)
        self.bounds = {} if self.row_shape else BOUNDS.get(dtype, {})
        is_short = tensor.dtype is float32 and tensor.ndim == 2 and self.row_size <= 128
        self.pack = struct.Struct(f"{tensor.shape[1]}f").pack if is_short else None


class _RawMemory:
    """A range of addresses that `np.asarray` reads as writable bytes. It owns no memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def alias_of(tensor: Tensor) -> Alias | None:
    """Return an alias of `tensor`, or None if a write to it involves more than its bytes.

    For example, autograd may have to record the write, or a mapped file may need disk space first.
    """
    is_plain = has_address(tensor) and tensor.is_cpu and tensor.is_contiguous() and tensor.numel()
    if not is_plain or tensor.requires_grad or tensor.is_inference() or tensor.is_complex():
        return None
    is_allocated = _end_of(tensor) <= tensor.untyped_storage().nbytes()
    is_special = tensor.is_neg() or is_borrowed(tensor)
    return Alias(tensor) if is_allocated and not is_special else None


def _end_of(tensor: Tensor) -> int:
    """Return how many bytes the storage of a contiguous tensor must have."""
    return int(tensor.storage_offset()) * tensor.itemsize + tensor.nbytes
