"""Operations on how a batch's arrays are stored: pack, pin, make contiguous and detach."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arrays.backend import Array, copy_array, detach_array, device_of, is_bytewise, is_tensor
from .._arrays.memory import is_contiguous
from .._arrays.packing import Buffer, copy_to_buffers, form_of, is_packable, packed_groups
from .._tree.kind import Visit
from .._tree.node import N, Node
from .._tree.sharing import convert, track_sharing, with_arrays
from .._tree.stored_kind import backing_arrays
from .._tree.values import arrays_in, map_inside
from .._tree.walk import batch_arrays, leaves, rebuild

# An array, and its offset in a buffer.
Place = tuple[Array, int]


def common_device(node: Node) -> torch.device | None:
    """Return the device of all the tensors, or None if they differ or there are no tensors."""
    arrays = chain.from_iterable(backing_arrays(v) or arrays_in(v) for _, v in leaves(node))
    devices = set(map(attrgetter("device"), filter(is_tensor, arrays)))
    return devices.pop() if len(devices) == 1 else None


def move_buffers(node: N, move: Callable[[Tensor, list[Place]], list[Array] | None]) -> N:
    """Return `node` with each buffer that its leaves are packed in moved as one block of bytes.

    `move` gets a buffer's bytes, and the arrays in it with their offsets. It returns the new
    arrays, or None to leave that buffer alone. If no buffer moves, the result is `node` itself.
    """
    arrays = batch_arrays(node, is_bytewise)
    moved: dict[int, Array] = {}
    for data, offsets in packed_groups(arrays):
        new = move(data, [(arrays[i], offset) for i, offset in offsets.items()])
        moved.update(zip(offsets, new or (), strict=False))
    if not moved:
        return node
    replaced = [moved.get(i, array) for i, array in enumerate(arrays)]
    return track_sharing(with_arrays(node, replaced, is_bytewise), node)


def on_tensors(node: N, fn: Callable[[Tensor], Tensor]) -> N:
    """Return `node` with `fn` applied to each tensor. Ndarrays stay as they are."""
    return convert(node, lambda array: fn(array) if is_tensor(array) else array)


def contiguous(node: N) -> N:
    """Return `node` with every array in C order. Only arrays in another order are copied."""

    def make(array: Array) -> Array:
        if is_tensor(array):
            return array.contiguous()
        return array if is_contiguous(array) else array.copy()

    return convert(node, make, is_bytewise)


def pin_memory(node: N) -> N:
    """Return `node` with its tensors in page-locked memory. A packed buffer is pinned whole."""

    def pin(data: Tensor, places: list[Place]) -> list[Array]:
        buffer = Buffer(data.pin_memory().untyped_storage())
        return [buffer.cut(form_of(array), offset) for array, offset in places]

    return on_tensors(move_buffers(node, pin), Tensor.pin_memory)


def pack(node: N) -> N:
    """Return a copy of `node` in which arrays of one device and of similar size share a buffer.

    An array that cannot be packed, such as a sparse tensor, is copied separately.
    """
    arrays = batch_arrays(node, is_bytewise)
    by_device: dict[torch.device, list[int]] = {}
    for i, array in enumerate(arrays):
        if is_packable(array):
            by_device.setdefault(device_of(array), []).append(i)
        else:
            arrays[i] = copy_array(array)
    for device, indices in by_device.items():
        for_numpy = not all(is_tensor(arrays[i]) for i in indices)
        allocate = partial(Buffer.allocate, device=device, for_numpy=for_numpy)
        copies = copy_to_buffers([arrays[i] for i in indices], allocate)
        for i, copy in zip(indices, copies, strict=True):
            arrays[i] = copy
    return with_arrays(node, arrays, is_bytewise, as_copy=True)


def detach(node: N) -> N:
    """Return `node` with its tensors detached from the autograd graph, sharing their memory."""
    if is_compiling():  # the compiler cannot see that the results share the inputs' memory
        return rebuild(node, partial(map_inside, visit=Visit(Tensor.detach, is_tensor)))
    return convert(node, detach_array)
