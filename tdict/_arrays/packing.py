"""Packing many arrays into few buffers, for `pack()`, DataLoader workers and collectives.

Each array lies in C order, and is as well aligned as if it had been allocated alone. Only arrays of
similar size share a buffer, since any one array keeps the whole buffer alive.
"""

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
    is_differentiated,
    is_masked,
    is_numeric,
    is_tensor,
    owner,
)
from .dtypes import DType
from .memory import AddressRanges, address, byte_strides, has_address, is_contiguous
from .torch_private import new_shared_storage

Form = tuple[DType, Sequence[int]]  # an array's dtype and shape, without its data

# The alignment of offsets. Buffers start at a multiple of 64 on the host, and of 512 on a GPU.
ALIGNMENT: Final = 256
_HOST_ALIGNMENT: Final = 64
# Arrays are of similar size if they are all small, or within this ratio.
_SMALL: Final = 1 << 14
_SIZE_RATIO: Final = 4


def is_packable(value: object) -> bool:
    """Return whether `value` is a bytewise array that has an address and no mask."""
    return is_bytewise(value) and has_address(value) and not is_masked(value)


def is_on_host(value: object) -> bool:
    """Return whether `value` is a packable array in CPU memory."""
    return is_packable(value) and getattr(value, "is_cpu", True)


def form_of(array: Array) -> Form:
    """Return the dtype and shape of `array`."""
    return array.dtype, tuple(array.shape)


def nbytes_of(form: Form) -> int:
    """Return the number of bytes in an array of this dtype and shape."""
    return int(form[0].itemsize) * prod(form[1])


def aligned(size: int) -> int:
    """Round `size` up to a multiple of `ALIGNMENT`."""
    return size + -size % ALIGNMENT


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Return an aligned offset in one buffer for each of `sizes`, and the total in bytes."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(aligned(end))
        end = offsets[-1] + size
    return offsets, end


def group_by_size(sizes: Sequence[int]) -> list[list[int]]:
    """Group the indices of similar `sizes`, which may share a buffer. The smallest come first."""
    groups: list[list[int]] = []
    limit = -1
    for i in sorted(range(len(sizes)), key=sizes.__getitem__):
        if sizes[i] > limit:
            groups.append([])
            limit = _SMALL if sizes[i] <= _SMALL else _SIZE_RATIO * sizes[i]
        groups[-1].append(i)
    return groups


def bytes_of(storage: UntypedStorage) -> Tensor:
    """Return a uint8 tensor that views the whole of `storage`."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Buffer:
    """One block of memory in which tensors and ndarrays are placed at byte offsets.

    Attributes:
        storage: The memory.
        _device: The device of `storage`.
        _host: The same memory as an ndarray of bytes. If not passed in, it is made on first use.
    """

    def __init__(self, storage: UntypedStorage, host: Ndarray | None = None) -> None:
        self.storage = storage
        self._device = storage.device
        self._host = host

    @classmethod
    def allocate(cls, nbytes: int, device: torch.device, *, for_numpy: bool = False) -> "Buffer":
        """Return an uninitialized buffer. With `for_numpy`, NumPy allocates it on the CPU."""
        if not for_numpy:
            return cls(UntypedStorage(nbytes, device=device))
        memory = np.empty(nbytes + _HOST_ALIGNMENT, np.uint8)
        memory = memory[-address(memory) % _HOST_ALIGNMENT :][:nbytes]
        # Tensor.share_memory_() frees a storage's memory, so the ndarrays use a second storage.
        return cls(torch.from_numpy(memory).untyped_storage(), torch.from_numpy(memory).numpy())

    @classmethod
    def shared(cls, nbytes: int) -> "Buffer":
        """Return a new buffer in shared memory."""
        return cls(new_shared_storage(max(nbytes, 1)))

    def host(self) -> Ndarray:
        """Return the memory as an ndarray of bytes."""
        if self._host is None:
            self._host = bytes_of(self.storage).numpy()
        return self._host

    def cut(self, form: Form, offset: int, strides: Sequence[int] | None = None) -> Array:
        """Return an array of `form` that views the memory at `offset`.

        The dtype decides between a tensor and an ndarray. `offset` and `strides` are in bytes.
        Without `strides`, the array is contiguous.
        """
        dtype, shape = form
        if not isinstance(dtype, torch.dtype):
            return np.ndarray(shape, dtype, self.host(), offset, strides)
        # Views of one tensor would share a version counter, so a write to one leaf would break
        # backward through another. Tensors that are `set_` onto one storage have separate counters.
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        size = dtype.itemsize
        if strides is None:
            return cast(Tensor, tensor.set_(self.storage, offset // size, shape))  # type: ignore[call-overload]
        return tensor.set_(self.storage, offset // size, shape, [s // size for s in strides])

    def put(self, array: Array, offset: int) -> Array:
        """Copy `array` to `offset`, and return the copy."""
        copy = self.cut(form_of(array), offset)
        if isinstance(copy, np.ndarray):
            copy[...] = array
        else:
            copy.copy_(cast(Tensor, array))
        return copy


Allocate = Callable[[int], Buffer]


def allocate_slots(sizes: Sequence[int], allocate: Allocate) -> list[tuple[Buffer, int]]:
    """Return a buffer and an offset for each of `sizes`. Similar sizes share a buffer.

    `allocate(nbytes)` makes each buffer.
    """
    slots = {}
    for group in group_by_size(sizes):
        offsets, total = lay_out([sizes[i] for i in group])
        buffer = allocate(total)
        slots.update({i: (buffer, offset) for i, offset in zip(group, offsets, strict=True)})
    return [slots[i] for i in range(len(sizes))]


def is_movable(array: Array) -> bool:
    """Return whether `copy_with_overlaps` can make a copy that fully replaces `array`."""
    if isinstance(array, Tensor):
        return has_address(array) and not (array.is_conj() or array.is_neg())
    return is_packable(array)


def copy_with_overlaps(arrays: Sequence[Array], allocate: Allocate | None = None) -> list[Array]:
    """Return copies that overlap one another exactly as `arrays` do. No array may be empty.

    With `allocate`, the copies are packed into the buffers that it makes. Without it, copies that
    do not overlap get separate allocations.
    """
    spans, blocks = AddressRanges(arrays), defaultdict[Any, list[Array]](list)
    for array in arrays:
        blocks[spans.find(array)].append(array)
    starts = {i: spans.starts[i] // 16 * 16 for i in blocks}  # to keep each array's alignment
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
            # An expanded array repeats its elements, and each may be written only once.
            distinct = (*[slice(None if step else 1) for step in strides], ...)
            copy[distinct] = array[distinct]  # type: ignore[assignment]
            copies[id(array)] = copy
    return [copies[id(array)] for array in arrays]


def packed_groups(arrays: Sequence[Array]) -> list[tuple[Tensor, dict[int, int]]]:
    """Find the buffers that are mostly filled by two or more of `arrays`, without overlaps.

    This examines the arrays themselves, so it stays right after entries are replaced or dropped.

    Returns:
        For each buffer, its bytes and a dict from an index in `arrays` to that array's byte offset.
    """
    blocks: dict[tuple[torch.device, int], tuple[UntypedStorage, dict[int, int]]] = {}
    for i, array in enumerate(arrays):
        holder = owner(array)
        if type(holder) is Tensor and has_address(holder) and not is_differentiated(holder):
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
