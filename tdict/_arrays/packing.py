"""Many arrays in few buffers, for pack(), DataLoader workers and collectives.

Arrays lie in C order, each as well aligned as one with its own allocation. Only those of like size
share a buffer, since any one of them keeps all of it alive.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .backend import (
    Array,
    Ndarray,
    clone_keeping_grad,
    device_of,
    is_bytewise,
    is_masked,
    is_numeric,
    is_tensor,
    owner,
)
from .dtypes import TORCH_DTYPES, DType
from .memory import AddressRanges, address, byte_strides, has_address, is_contiguous
from .torch_private import new_shared_storage

# An array without its data: a torch or NumPy dtype, and a shape.
Form = tuple[DType, Sequence[int]]

# Of offsets. Buffers start at a multiple of 64 on the host, and of 512 on a GPU.
ALIGNMENT: Final = 256
_HOST_ALIGNMENT: Final = 64
# Arrays are of like size if they are all small, or within this ratio.
_SMALL: Final = 1 << 14
_SIZE_RATIO: Final = 4
# A smaller result is simply computed, and copied when it leaves a worker.
_MIN_DEFERRED_BYTES: Final = 1 << 16


@dataclasses.dataclass(eq=False, repr=False)
class DeferredArray:
    """A large result, not computed until its place in a worker's shared buffer is known."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Callable[[Tensor], object]
    as_ndarray: bool = False

    @property
    def nbytes(self) -> int:
        return nbytes_of(form_of(self))


def is_packable(value: object) -> bool:
    return is_bytewise(value) and has_address(value) and not is_masked(value)


def is_on_host(value: object) -> bool:
    return is_packable(value) and getattr(value, "is_cpu", True)


def is_worth_deferring(inputs: Sequence[Array], shape: Sequence[int]) -> bool:
    return prod(shape) * inputs[0].itemsize >= _MIN_DEFERRED_BYTES and all(
        (type(array) is np.ndarray and array.dtype in TORCH_DTYPES)
        or (type(array) is Tensor and is_on_host(array) and not array.requires_grad)
        for array in inputs
    )


def form_of(array: Array | DeferredArray) -> Form:
    return array.dtype, tuple(array.shape)


def nbytes_of(form: Form) -> int:
    return int(form[0].itemsize) * prod(form[1])


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """The offset of each array in one buffer, and the buffer's size, in bytes."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(aligned(end))
        end = offsets[-1] + size
    return offsets, end


def by_size(sizes: Sequence[int]) -> list[list[int]]:
    """The positions of the arrays that may share a buffer, from the smallest to the largest."""
    groups: list[list[int]] = []
    limit = -1
    for i in sorted(range(len(sizes)), key=sizes.__getitem__):
        if sizes[i] > limit:
            groups.append([])
            limit = _SMALL if sizes[i] <= _SMALL else _SIZE_RATIO * sizes[i]
        groups[-1].append(i)
    return groups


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
        memory = np.empty(nbytes + _HOST_ALIGNMENT, np.uint8)
        memory = memory[-address(memory) % _HOST_ALIGNMENT :][:nbytes]
        # Tensor.share_memory_() frees a storage's memory, so the ndarrays hang on one of their own.
        return cls(torch.from_numpy(memory).untyped_storage(), torch.from_numpy(memory).numpy())

    @classmethod
    def shared(cls, nbytes: int) -> "Buffer":
        return cls(new_shared_storage(max(nbytes, 1)))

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

    def put(self, array: Array | DeferredArray, offset: int) -> Array:
        """Copy the array to `offset`, and return the copy."""
        copy = self.cut((array.dtype, array.shape), offset)
        if isinstance(copy, np.ndarray):
            copy[...] = array
        elif isinstance(array, DeferredArray):
            array.fill(copy)
            return self.cut(form_of(copy.numpy()), offset) if array.as_ndarray else copy
        else:
            copy.copy_(cast(Tensor, array))
        return copy


Allocate = Callable[[int], Buffer]


def allocate_slots(sizes: Sequence[int], allocate: Allocate) -> list[tuple[Buffer, int]]:
    """A new buffer and an offset in it for each size."""
    slots = {}
    for group in by_size(sizes):
        offsets, total = lay_out([sizes[i] for i in group])
        buffer = allocate(total)
        slots.update({i: (buffer, offset) for i, offset in zip(group, offsets, strict=True)})
    return [slots[i] for i in range(len(sizes))]


def copy_to_buffers(arrays: Sequence[Array], allocate: Allocate) -> list[Array]:
    slots = allocate_slots([array.nbytes for array in arrays], allocate)
    return [buffer.put(a, offset) for a, (buffer, offset) in zip(arrays, slots, strict=True)]


def is_movable(array: Array) -> bool:
    """Whether `copy_with_overlaps` can stand a copy in for it."""
    if isinstance(array, Tensor):
        return has_address(array) and not (array.is_conj() or array.is_neg())
    return is_packable(array)


def copy_with_overlaps(arrays: Sequence[Array], allocate: Allocate | None = None) -> list[Array]:
    """Copies that overlap one another exactly as `arrays` do. None of them may be empty.

    Without `allocate`, those that do not overlap share nothing.
    """
    spans, blocks = AddressRanges(arrays), defaultdict[Any, list[Array]](list)
    for array in arrays:
        blocks[spans.find(array)].append(array)
    starts = {i: spans.starts[i] // 16 * 16 for i in blocks}  # so each stays as well aligned
    sizes = [spans.stops[i] - start for i, start in starts.items()]
    slots = iter(allocate_slots(sizes, allocate)) if allocate else None
    copies = {}
    for (i, members), size in zip(blocks.items(), sizes, strict=True):
        first = members[0]
        if slots is not None:
            buffer, offset = next(slots)
        elif len(members) == 1 and is_contiguous(first):
            copies[id(first)] = clone_keeping_grad(first)
            continue
        else:
            for_numpy = not all(map(is_tensor, members))
            buffer, offset = Buffer.allocate(size, device_of(first), for_numpy=for_numpy), 0
        for array in members:
            strides = byte_strides(array)
            copy = buffer.cut(form_of(array), offset + address(array) - starts[i], strides)
            distinct = (
                *[slice(None if step else 1) for step in strides],
                ...,
            )  # it may be expanded
            copy[distinct] = array[distinct]  # type: ignore[assignment]
            copies[id(array)] = copy
    return [copies[id(array)] for array in arrays]


def packed_groups(arrays: Sequence[Array]) -> list[tuple[Tensor, dict[int, int]]]:
    """Each buffer that is mostly made up of separate `arrays`, with their offsets by position.

    It is read from the arrays themselves, so it stays true when entries are replaced or dropped.
    """
    blocks: dict[tuple[torch.device, int], tuple[UntypedStorage, dict[int, int]]] = {}
    for i, array in enumerate(arrays):
        holder = owner(array)
        if type(holder) is Tensor and not holder.requires_grad and has_address(holder):
            storage = holder.untyped_storage()
            if 0 < array.nbytes < storage.nbytes() and is_contiguous(array) and is_movable(array):
                start = storage.data_ptr()
                _, offsets = blocks.setdefault((holder.device, start), (storage, {}))
                offsets[i] = address(array) - start
    groups = []
    for storage, offsets in blocks.values():
        end = used = 0
        for i in sorted(offsets, key=offsets.__getitem__):
            if offsets[i] < end or (is_numeric(arrays[i]) and offsets[i] % arrays[i].itemsize):
                break
            end, used = offsets[i] + arrays[i].nbytes, used + aligned(arrays[i].nbytes)
        else:
            if len(offsets) > 1 and end <= storage.nbytes() <= 2 * used:
                groups.append((bytes_of(storage), offsets))
    return groups
