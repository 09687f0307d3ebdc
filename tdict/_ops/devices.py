"""Where and how the arrays lie: packed, pinned, contiguous or detached."""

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
    arrays = chain.from_iterable(backing_arrays(v) or arrays_in(v) for _, v in leaves(node))
    devices = set(map(attrgetter("device"), filter(is_tensor, arrays)))
    return devices.pop() if len(devices) == 1 else None


def move_buffers(node: N, move: Callable[[Tensor, list[Place]], list[Array] | None]) -> N:
    """Move each buffer that the leaves are packed in as one block of bytes.

    `move` gets the bytes and its arrays' places, and gives the new arrays, or None to leave them.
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
    return convert(node, lambda array: fn(array) if is_tensor(array) else array)


def contiguous(node: N) -> N:
    def make(array: Array) -> Array:
        if is_tensor(array):
            return array.contiguous()
        return array if is_contiguous(array) else array.copy()

    return convert(node, make, is_bytewise)


def pin_memory(node: N) -> N:
    def pin(data: Tensor, places: list[Place]) -> list[Array]:
        buffer = Buffer(data.pin_memory().untyped_storage())
        return [buffer.cut(form_of(array), offset) for array, offset in places]

    return on_tensors(move_buffers(node, pin), Tensor.pin_memory)


def pack(node: N) -> N:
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
    if is_compiling():  # which cannot see that the results share their memory
        return rebuild(node, partial(map_inside, visit=Visit(Tensor.detach, is_tensor)))
    return convert(node, detach_array)
