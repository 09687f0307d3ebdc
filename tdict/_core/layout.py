"""The packed layout, shared by pack(), DataLoader workers, collectives and files.

Arrays lie in C order, back to back, those with the widest elements first. So each is aligned to
its element size with no padding between, which is what the safetensors format demands.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from .arrays import Array, is_dense, is_masked
from .kinds import Pending
from .memory import address, has_address, is_contiguous, owner
from .objects import is_plain_array

# An array without its data: a torch or NumPy dtype, and a shape.
Form = tuple[Any, Sequence[int]]


def is_packable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_dense(value) and has_address(value)
    return is_plain_array(value) and not is_masked(value)


def form_of(array: Any) -> Form:
    return array.dtype, tuple(array.shape)


def nbytes_of(form: Form) -> int:
    return int(form[0].itemsize) * prod(form[1])


def alignment(dtype: Any) -> int:
    # The largest power of two that divides the element size, which may be odd for text.
    return min(int(dtype.itemsize & -dtype.itemsize), 16)


def lay_out(forms: Sequence[Form]) -> tuple[list[int], int]:
    """The offset of each array, and the size of them all, in bytes."""
    offsets = [0] * len(forms)
    total = 0
    widths = [-alignment(dtype) for dtype, _ in forms]
    for i in sorted(range(len(forms)), key=widths.__getitem__):
        offsets[i] = total
        total += nbytes_of(forms[i])
    return offsets, total


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Buffer:
    """One block of memory that arrays are cut from."""

    def __init__(self, storage: UntypedStorage, host: NDArray[Any] | None = None) -> None:
        self.storage = storage
        self._device = storage.device
        self._host = host

    @classmethod
    def allocate(cls, nbytes: int, device: torch.device, *, for_numpy: bool = False) -> "Buffer":
        if not for_numpy:
            return cls(UntypedStorage(nbytes, device=device))
        # share_memory_() frees a storage's old memory. If NumPy owns it, its views stay valid.
        host = np.empty(nbytes, np.uint8)
        return cls(torch.from_numpy(host).untyped_storage(), host)

    def cut(self, form: Form, offset: int, strides: Sequence[int] | None = None) -> Any:
        """The array at `offset`. Both it and `strides` are in bytes."""
        dtype, shape = form
        if not isinstance(dtype, torch.dtype):
            if self._host is None:
                self._host = bytes_of(self.storage).numpy()
            return np.ndarray(shape, dtype, self._host, offset, strides)
        # Views of one tensor would share a version counter, so that a write to one leaf broke
        # backward through another. Tensors set onto one storage do not.
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        size = dtype.itemsize
        if strides is None:
            return tensor.set_(self.storage, offset // size, shape)  # type: ignore[call-overload]
        return tensor.set_(self.storage, offset // size, shape, [s // size for s in strides])

    def fill(self, arrays: Sequence[Any], offsets: Sequence[int]) -> list[Array]:
        """Copy each array to its offset, and return the copies."""
        copies = []
        for array, offset in zip(arrays, offsets, strict=True):
            copy = self.cut((array.dtype, array.shape), offset)
            if isinstance(array, Tensor):
                copy.copy_(array)
            elif isinstance(array, Pending):
                array.fill(copy)
                copy = self.cut(form_of(copy.numpy()), offset) if array.as_ndarray else copy
            else:
                copy[...] = array
            copies.append(copy)
        return copies


def _block_of(array: Any) -> Any:
    """The storage, or the ndarray of bytes, that `array` is only a part of."""
    holder = owner(array) if isinstance(array, np.ndarray) else array
    if type(holder) is Tensor and has_address(holder):
        block = holder.untyped_storage()
        return block if block.nbytes() > array.nbytes and not holder.requires_grad else None
    is_bytes = type(holder) is np.ndarray and holder.dtype == np.uint8 and holder.ndim == 1
    return holder if is_bytes and holder is not array and holder.flags.writeable else None


def packed_groups(arrays: Sequence[Any]) -> list[tuple[Tensor, list[tuple[int, int]]]]:
    """Each buffer that is mostly made up of separate `arrays`, with their positions and offsets.

    It is read from the arrays themselves, so it stays true when entries are replaced or dropped.
    """
    blocks: dict[int, tuple[Any, list[tuple[int, int]]]] = {}
    for i, array in enumerate(arrays):
        block = _block_of(array)
        if block is not None and array.nbytes and is_contiguous(array) and is_packable(array):
            if isinstance(array, Tensor) and (array.is_conj() or array.is_neg()):
                continue
            start = address(block) if isinstance(block, np.ndarray) else block.data_ptr()
            known, members = blocks.setdefault(start, (block, []))
            if isinstance(known, np.ndarray):
                blocks[start] = block, members
            members.append((i, address(array) - start))
    groups = []
    for block, members in blocks.values():
        data = torch.from_numpy(block) if isinstance(block, np.ndarray) else bytes_of(block)
        end = used = 0
        for i, offset in sorted(members, key=lambda member: member[1]):
            if offset < end or offset % alignment(arrays[i].dtype):
                break
            end, used = offset + arrays[i].nbytes, used + arrays[i].nbytes
        else:
            if len(members) > 1 and end <= len(data) <= 2 * used:
                groups.append((data, members))
    return groups
