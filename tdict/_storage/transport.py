"""Sending a batch to another local process, with as few file descriptors as possible."""

import os
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor, UntypedStorage
from torch.utils.data import get_worker_info

from .._arrays.backend import Array, Ndarray, copy_array
from .._arrays.mapped import ForeignMappings, MappedFile, changed_pages, file_of, map_file
from .._arrays.memory import (
    address,
    address_range,
    allocation_id,
    byte_strides,
    is_contiguous,
    shared_storage,
)
from .._arrays.packing import Buffer, allocate_slots, form_of, is_on_host, outgoing_buffer
from .._tree.node import Node, Path
from .._tree.sharing import freeze_process_local
from .._tree.stored_kind import STORED
from .manifest import Decoder, Encoder, Manifest

Reduced = tuple[Callable[..., object], tuple[object, ...]]

# Fewer bytes than this are cheaper to copy than to share.
_SMALL: Final = 1 << 16


def reduce_batch(node: Node) -> Reduced:
    """Return the function and arguments that rebuild `node` in another process.

    This is a reducer for `ForkingPickler`. Arrays in shared memory or in a mapped file generally go
    by reference. Other plain CPU arrays are copied into new buffers, and torch sends the rest.
    """
    spawning = context.get_spawning_popen()
    # A new process is given a dataset, and should map its files as a forked one would.
    foreign = (
        None if spawning is None else vars(spawning).setdefault("_tdict_files", ForeignMappings())
    )
    encoder = Encoder() if foreign is None else _DatasetEncoder(foreign)
    tree = encoder.node(node)
    arrays, is_worker = encoder.arrays, get_worker_info() is not None
    locations = [_reference(array, foreign) for array in arrays]
    is_seen_by_sender = not is_worker and any(
        location and location[0] != "torch" and getattr(location[1], "writes_through", True)
        for location in locations
    )
    to_copy = [i for i, location in enumerate(locations) if location is None]
    # Shared memory is lost if the sender exits first, and a dict of ndarrays would not be.
    is_inline = not (is_worker or spawning or any(isinstance(arrays[i], Tensor) for i in to_copy))
    allocate = _InlineBuffer if is_inline else _buffer_to_send
    slots = allocate_slots([arrays[i].nbytes for i in to_copy], allocate)
    for i, (buffer, offset) in zip(to_copy, slots, strict=True):
        buffer.put(arrays[i], offset)
        block = buffer.memory if isinstance(buffer, _InlineBuffer) else buffer.storage
        locations[i] = ("copy", block, form_of(arrays[i]), offset, None)
    return _receive, (tree, locations, is_seen_by_sender)


class _DatasetEncoder(Encoder):
    """An encoder that does not gather the scattered ragged rows of a file, but sends their bounds.

    Attributes:
        _foreign: Finds the files that other code has mapped.
    """

    def __init__(self, foreign: ForeignMappings) -> None:
        super().__init__()
        self._foreign = foreign

    def entry(self, value: object, path: Path, depth: int) -> Manifest:
        parts = None if isinstance(value, Node) else STORED[type(value)].as_scattered(value, _SMALL)
        if parts is None or (_reference(parts[0], self._foreign) or (None,))[0] != "file":
            return super().entry(value, path, depth)
        return ["scattered", *[self.value(part, path, depth) for part in parts]]


class _DatasetDecoder(Decoder):
    """A decoder that also reads what `_DatasetEncoder` adds."""

    def entry(self, manifest: Manifest, shape: Size, depth: int) -> object:
        if type(manifest) is list and manifest[0] == "scattered":
            storage, rebuild, *rest = (self.value(part, depth) for part in manifest[1:])
            return cast(Callable[..., object], rebuild)(storage, *rest)
        return super().entry(manifest, shape, depth)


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


def _reference(array: Array, foreign: ForeignMappings | None) -> tuple[Any, ...] | None:
    """Return where the receiver finds `array`, or None if it has to be copied.

    The tuple starts with a tag: "torch" for a tensor that torch's reducer sends, "buffer" for
    shared memory, or "file" for a mapped file. For a private mapping, it includes the changed
    pages. `foreign` finds the files that other code has mapped, if those are to count.
    """
    if isinstance(array, Tensor):
        if not is_on_host(array) or array.requires_grad or type(array) is not Tensor:
            return "torch", array
        if array.is_conj() or array.is_neg():
            return None
    if not array.nbytes:
        return None
    storage, file = shared_storage(array), file_of(array)
    may_be_foreign = array.nbytes >= _SMALL and foreign is not None and allocation_id(array) is None
    if storage is None and file is None and not may_be_foreign:
        return None
    strides = None if is_contiguous(array) else byte_strides(array)
    if storage is not None:
        return "buffer", storage, form_of(array), address(array) - storage.data_ptr(), strides
    start, stop = address_range(array)
    if file is None:
        if foreign is None or (found := foreign.find(start, stop)) is None:
            return None
        extent = found[1], found[1] + stop - start
        return "file", found[0], form_of(array), address(array) - start, strides, extent, {}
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
    node = _DatasetDecoder(arrays.__getitem__).node(tree)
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
