"""The packed layout, shared by pack(), DataLoader workers, collectives and files.

Arrays lie in C order, back to back, those with the widest elements first. So each is aligned to
its element size with no padding between, which is what the safetensors format demands.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .dtypes import TORCH_DTYPES, DType
from .libraries import (
    Array,
    Ndarray,
    copy_unseen,
    device_of,
    is_bytewise,
    is_masked,
    is_tensor,
)
from .memory import Spans, address, byte_strides, has_address, is_contiguous, owner
from .torch_private import new_shared_storage

# An array without its data: a torch or NumPy dtype, and a shape.
Form = tuple[DType, Sequence[int]]

# A smaller result is simply computed, and copied when it leaves a worker.
_WORTH_DEFERRING: Final = 1 << 16


@dataclasses.dataclass(eq=False, repr=False)
class Pending:
    """A large result, not computed until its place in a worker's shared buffer is known."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Callable[[Tensor], object]
    as_ndarray: bool = False


def is_packable(value: object) -> bool:
    return is_bytewise(value) and has_address(value) and not is_masked(value)


def is_on_host(value: object) -> bool:
    return is_packable(value) and getattr(value, "is_cpu", True)


def is_worth_deferring(inputs: Sequence[Array], shape: Sequence[int]) -> bool:
    return prod(shape) * inputs[0].itemsize >= _WORTH_DEFERRING and all(
        (type(array) is np.ndarray and array.dtype in TORCH_DTYPES)
        or (type(array) is Tensor and is_on_host(array) and not array.requires_grad)
        for array in inputs
    )


def form_of(array: Array | Pending) -> Form:
    return array.dtype, tuple(array.shape)


def nbytes_of(form: Form) -> int:
    return int(form[0].itemsize) * prod(form[1])


def alignment(dtype: DType) -> int:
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

    def __init__(self, storage: UntypedStorage, host: Ndarray | None = None) -> None:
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

    def cut(self, form: Form, offset: int, strides: Sequence[int] | None = None) -> Array:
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
            return cast(Tensor, tensor.set_(self.storage, offset // size, shape))  # type: ignore[call-overload]
        return tensor.set_(self.storage, offset // size, shape, [s // size for s in strides])

    def fill(self, arrays: Sequence[Array | Pending], offsets: Sequence[int]) -> list[Array]:
        """Copy each array to its offset, and return the copies."""
        copies = []
        for array, offset in zip(arrays, offsets, strict=True):
            copy = self.cut((array.dtype, array.shape), offset)
            if isinstance(copy, np.ndarray):
                copy[...] = array
            elif isinstance(array, Pending):
                array.fill(copy)
                copy = self.cut(form_of(copy.numpy()), offset) if array.as_ndarray else copy
            else:
                copy.copy_(cast(Tensor, array))
            copies.append(copy)
        return copies


def copy_to_shared_memory(arrays: Sequence[Array], chosen: Callable[[Array], bool]) -> list[Array]:
    """`arrays`, with the `chosen` ones replaced by copies in one new shared buffer."""
    places = [i for i, array in enumerate(arrays) if chosen(array)]
    return copy_to_buffer(arrays, places, lambda size: Buffer(new_shared_storage(max(size, 1))))


def copy_to_buffer(
    arrays: Sequence[Array], places: Sequence[int], allocate: Callable[[int], Buffer]
) -> list[Array]:
    """`arrays`, with those at `places` replaced by copies in one buffer from `allocate`."""
    members = [arrays[i] for i in places]
    offsets, total = lay_out([form_of(array) for array in members])
    copies = (
        dict(zip(places, allocate(total).fill(members, offsets), strict=True)) if places else {}
    )
    return [copies.get(i, array) for i, array in enumerate(arrays)]


def is_movable(array: Array) -> bool:
    """Whether `copy_with_overlaps` can stand a copy in for it."""
    if isinstance(array, Tensor):
        return has_address(array) and not (array.is_conj() or array.is_neg())
    return is_packable(array)


def copy_with_overlaps(arrays: Sequence[Array]) -> list[Array]:
    """Copies that overlap one another exactly as `arrays` do. None of them may be empty."""
    spans, blocks = Spans(arrays), defaultdict[Any, list[Array]](list)
    for array in arrays:
        blocks[spans.find(array)].append(array)
    copies = {}
    for i, members in blocks.items():
        if len(members) == 1 and is_contiguous(members[0]):
            copies[id(members[0])] = copy_unseen(members[0])
            continue
        start = spans.starts[i] // 16 * 16  # so that each stays as well aligned as it was
        for_numpy = not all(map(is_tensor, members))
        buffer = Buffer.allocate(spans.stops[i] - start, device_of(members[0]), for_numpy=for_numpy)
        for array in members:
            strides = byte_strides(array)
            copy = copies[id(array)] = buffer.cut(form_of(array), address(array) - start, strides)
            once = (*[slice(None if step else 1) for step in strides], ...)  # it may be expanded
            copy[once] = array[once]  # type: ignore[assignment]
    return [copies[id(array)] for array in arrays]


def _block_of(array: Array) -> UntypedStorage | Ndarray | None:
    """The storage, or the ndarray of bytes, that `array` is only a part of."""
    holder = owner(array) if isinstance(array, np.ndarray) else array
    if type(holder) is Tensor and has_address(holder):
        block = holder.untyped_storage()
        return block if block.nbytes() > array.nbytes and not holder.requires_grad else None
    if type(holder) is np.ndarray and holder.dtype == np.uint8 and holder.ndim == 1:
        return holder if holder is not array and holder.flags.writeable else None
    return None


def packed_groups(arrays: Sequence[Array]) -> list[tuple[Tensor, list[tuple[int, int]]]]:
    """Each buffer that is mostly made up of separate `arrays`, with their positions and offsets.

    It is read from the arrays themselves, so it stays true when entries are replaced or dropped.
    """
    blocks: dict[int, tuple[UntypedStorage | Ndarray, list[tuple[int, int]]]] = {}
    for i, array in enumerate(arrays):
        block = _block_of(array)
        if block is not None and array.nbytes and is_contiguous(array) and is_movable(array):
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
