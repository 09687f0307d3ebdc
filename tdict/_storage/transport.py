"""Sending a batch to another local process, with as few file descriptors as possible."""

import os
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils.data import get_worker_info

from .._arrays.backend import Array, Ndarray, copy_array
from .._arrays.buffer_pool import outgoing_buffer
from .._arrays.mapped import MappedFile, changed_pages, file_of, map_file
from .._arrays.memory import address, address_range, byte_strides, is_contiguous, shared_storage
from .._arrays.packing import Buffer, allocate_slots, form_of, is_on_host
from .._tree.node import Node
from .._tree.sharing import freeze_process_local
from .manifest import Decoder, Encoder, Manifest

Reduced = tuple[Callable[..., object], tuple[object, ...]]

# Fewer bytes than this are cheaper to copy than to share.
_SMALL: Final = 1 << 16


def reduce_batch(node: Node) -> Reduced:
    """Return the function and arguments that rebuild `node` in another process.

    This is a reducer for `ForkingPickler`. Arrays in shared memory or in a mapped file generally go
    by reference. Other plain CPU arrays are copied into new buffers, and torch sends the rest.
    """
    encoder = Encoder()
    tree = encoder.node(node)
    arrays = encoder.arrays
    locations = [_reference(array) for array in arrays]
    is_seen_by_sender = get_worker_info() is None and any(
        location and location[0] != "torch" and getattr(location[1], "writes_through", True)
        for location in locations
    )
    to_copy = [i for i, location in enumerate(locations) if location is None]
    slots = allocate_slots([arrays[i].nbytes for i in to_copy], _buffer_to_send)
    for i, (buffer, offset) in zip(to_copy, slots, strict=True):
        buffer.put(arrays[i], offset)
        block = buffer.memory if isinstance(buffer, _InlineBuffer) else buffer.storage
        locations[i] = ("copy", block, form_of(arrays[i]), offset, None)
    return _receive, (tree, locations, is_seen_by_sender)


class _InlineBuffer(Buffer):
    """A buffer whose bytes are pickled with the batch, so that it needs no file descriptor.

    Attributes:
        memory: The bytes.
    """

    def __init__(self, nbytes: int) -> None:
        self.memory = bytearray(max(nbytes, 1))
        super().__init__(*_views_of(self.memory))


def _buffer_to_send(nbytes: int) -> Buffer:
    spawning = context.get_spawning_popen()
    # A dataset may be a list of thousands of samples, and each would cost a descriptor.
    if not nbytes or (spawning is not None and nbytes < _SMALL):
        return _InlineBuffer(nbytes)
    buffer = outgoing_buffer(nbytes)
    if spawning is not None:  # the child inherits the descriptor later, so it must stay open
        vars(spawning).setdefault("_tdict_buffers", []).append(buffer)
    return buffer


def _incoming_buffer(block: bytearray | UntypedStorage) -> Buffer:
    if not isinstance(block, bytearray):
        return Buffer(block)
    buffer = Buffer.allocate(len(block), torch.device("cpu"), for_numpy=True)  # for alignment
    buffer.put(np.frombuffer(block, np.uint8), 0)
    return buffer


def _views_of(
    memory: Any, start: int = 0, stop: int | None = None
) -> tuple[UntypedStorage, Ndarray]:
    """Return a storage and a uint8 ndarray that both view `memory[start:stop]`."""
    host = np.frombuffer(memory, np.uint8)[start:stop]
    return torch.from_numpy(host).untyped_storage(), host


def _reference(array: Array) -> tuple[Any, ...] | None:
    """Return where the receiver finds `array`, or None if it has to be copied.

    The tuple starts with a tag: "torch" for a tensor that torch's reducer sends, "buffer" for
    shared memory, or "file" for a mapped file. For a private mapping, it includes the changed
    pages.
    """
    if isinstance(array, Tensor):
        if not is_on_host(array) or array.requires_grad or type(array) is not Tensor:
            return "torch", array
        if array.is_conj() or array.is_neg():
            return None
    if not array.nbytes:
        return None
    storage, file = shared_storage(array), file_of(array)
    if storage is None and file is None:
        return None
    strides = None if is_contiguous(array) else byte_strides(array)
    if storage is not None:
        return "buffer", storage, form_of(array), address(array) - storage.data_ptr(), strides
    assert file is not None
    start, stop = address_range(array)
    changes = {} if file.writes_through else changed_pages(file, start, stop)
    if changes is None or (array.nbytes < _SMALL and not file.writes_through):
        return None
    extent = start - file.start, stop - file.start
    return "file", file, form_of(array), address(array) - start, strides, extent, changes


def _receive(tree: Manifest, locations: list[tuple[Any, ...]], is_seen_by_sender: bool) -> Node:
    """Rebuild the batch that `reduce_batch` sent.

    `is_seen_by_sender` means that the sender sees writes to some arrays. Entries that cannot be
    shared, such as list columns, are then made read-only.
    """
    buffers: dict[int, Buffer] = {}
    arrays = []
    for tag, block, *rest in locations:
        if tag == "torch":
            arrays.append(block)
        elif tag == "file":
            *location, extent, changes = rest
            for offset, page in changes.items():
                block[offset : offset + len(page)] = page
            arrays.append(Buffer(*_views_of(block, *extent)).cut(*location))
        else:
            if id(block) not in buffers:
                buffers[id(block)] = _incoming_buffer(block)
            array = buffers[id(block)].cut(*rest)
            # The sender does not see this buffer, so its arrays must not look like shared memory.
            arrays.append(copy_array(array) if tag == "copy" and is_seen_by_sender else array)
    node = Decoder(arrays.__getitem__).node(tree)
    if is_seen_by_sender:
        freeze_process_local(node)
    return node


def reduce_mapped_file(file: MappedFile) -> Reduced:
    """Return the function and arguments that map `file` again in another process.

    The file goes by descriptor, since its path may by now name a newer file. Windows cannot send a
    descriptor, so there the receiver opens the path and checks that it is the same file.
    """
    handle = reduction.DupFd(file.descriptor) if hasattr(reduction, "DupFd") else None
    return _map_again, (handle, file.path, os.fstat(file.descriptor), file.writes_through)


def _map_again(handle: Any, path: str, status: os.stat_result, writes_through: bool) -> MappedFile:
    with open(handle.detach() if handle else path, "r+b" if writes_through else "rb") as file:
        if not os.path.samestat(status, os.fstat(file.fileno())):
            raise ValueError(f"{path!r} was replaced after it was mapped. Load it again")
        return map_file(file.fileno(), path, writes_through)
