"""Sending a batch to another local process, with as few file descriptors as possible."""

import os
from collections.abc import Callable, Sequence
from multiprocessing import context, reduction
from typing import Any, Final, NamedTuple, cast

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
from .._arrays.packing import Buffer, Form, allocate_slots, form_of, is_on_host, nbytes_of
from .._tree.node import Node, Path
from .._tree.sharing import freeze_process_local
from .._tree.stored_kind import STORED
from . import parcels
from .manifest import Decoder, Encoder, Manifest, raw_bytes
from .pickling import host_bytes

Reduced = tuple[Callable[..., object], tuple[object, ...]]

# Fewer bytes than this are cheaper to copy than to share.
_SMALL: Final = 1 << 16


class _Place(NamedTuple):
    """Where the receiver finds an array.

    Attributes:
        block: Shared memory, a mapped file, or an ndarray of bytes that is pickled with the batch.
        form: The array's dtype and shape.
        offset: The place of its first element in `block`, or in `extent`, in bytes.
        strides: Its strides in bytes, or None if it is contiguous.
        extent: For a file, the range of bytes that the array lies in.
        changes: For a private mapping, the pages that differ from the file, by their offsets.
    """

    block: UntypedStorage | MappedFile | Ndarray
    form: Form
    offset: int
    strides: Sequence[int] | None = None
    extent: slice = slice(None)
    changes: dict[int, bytes] | None = None


def reduce_batch(node: Node) -> Reduced:
    """Return the function and arguments that rebuild `node` in another process.

    This is a reducer for `ForkingPickler`. Arrays in shared memory or in a mapped file generally go
    by reference. Other plain CPU arrays are copied into new buffers, and torch sends the rest.
    """
    if get_worker_info() is not None:
        return _reduce_in_worker(node)
    spawning = context.get_spawning_popen()
    # A new process is given a dataset, and should map its files as a forked one would.
    foreign = vars(spawning).setdefault("_tdict_files", ForeignMappings()) if spawning else None
    encoder = Encoder() if foreign is None else _DatasetEncoder(foreign)
    tree, arrays = encoder.node(node), encoder.arrays
    places = [_reference(array, foreign) for array in arrays]
    blocks = [place.block for place in places if isinstance(place, _Place)]
    is_seen_by_sender = any(getattr(b, "writes_through", True) for b in blocks)
    copied = [i for i, place in enumerate(places) if place is None]
    # Shared memory is lost if the sender exits first, and a dict of ndarrays would not be.
    is_inline = not (spawning or any(isinstance(arrays[i], Tensor) for i in copied))
    allocate = _private_buffer if is_inline else _buffer_to_send
    slots = allocate_slots([arrays[i].nbytes for i in copied], allocate)
    for i, (buffer, offset) in zip(copied, slots, strict=True):
        buffer.put(arrays[i], offset)
        block = buffer.storage if buffer.storage.is_shared() else buffer.host()
        places[i] = _Place(block, form_of(arrays[i]), offset)
    return _receive, (tree, places, copied, is_seen_by_sender)


def _reduce_in_worker(node: Node) -> Reduced:
    """Do as `reduce_batch` does, so that the receiver gets a private, packed copy."""
    encoder = Encoder()
    tree, arrays = encoder.node(node), encoder.arrays
    parts = [host_bytes(a) if isinstance(a, Tensor) else a for a in arrays]
    items = [a if part is None else form_of(a) for a, part in zip(arrays, parts, strict=True)]
    parcel = parcels.send([raw_bytes(part) for part in parts if part is not None])
    return _receive_from_worker, (tree, items, parcel)


def _receive_from_worker(
    tree: Manifest, items: list[Form | Tensor], parcel: parcels.Parcel
) -> Node:
    """Rebuild a worker's batch. `items` has the form of each array that lies in `parcel`."""
    sizes = [nbytes_of(item) for item in items if not isinstance(item, Tensor)]
    slots = allocate_slots(sizes, _private_buffer)
    targets = [b.host()[at : at + size] for (b, at), size in zip(slots, sizes, strict=True)]
    parcels.receive(parcel, targets)
    remaining = iter(slots)

    def as_array(form: Form) -> Array:
        buffer, offset = next(remaining)
        return buffer.cut(form, offset)

    arrays = [item if isinstance(item, Tensor) else as_array(item) for item in items]
    return Decoder(arrays.__getitem__).node(tree)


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
        place = parts and _reference(parts[0], self._foreign)
        if not parts or not isinstance(getattr(place, "block", None), MappedFile):
            return super().entry(value, path, depth)
        return ["scattered", *[self.value(part, path, depth) for part in parts]]


class _DatasetDecoder(Decoder):
    """A decoder that also reads what `_DatasetEncoder` adds."""

    def entry(self, manifest: Manifest, shape: Size, depth: int) -> object:
        if type(manifest) is list and manifest[0] == "scattered":
            storage, rebuild, *rest = (self.value(part, depth) for part in manifest[1:])
            return cast(Callable[..., object], rebuild)(storage, *rest)
        return super().entry(manifest, shape, depth)


def _private_buffer(nbytes: int) -> Buffer:
    """Return a buffer whose bytes are pickled with the batch, and so need no file descriptor."""
    return Buffer.allocate(max(nbytes, 1), torch.device("cpu"), for_numpy=True)


def _buffer_to_send(nbytes: int) -> Buffer:
    spawning = context.get_spawning_popen()
    # A dataset may be a list of thousands of samples, and each would cost a descriptor.
    if not nbytes or (spawning is not None and nbytes < _SMALL):
        return _private_buffer(nbytes)
    buffer = Buffer.shared(nbytes)
    if spawning is not None:  # the child inherits the descriptor later, so it must stay open
        vars(spawning).setdefault("_tdict_buffers", []).append(buffer)
    return buffer


def _reference(array: Array, foreign: ForeignMappings | None) -> _Place | Tensor | None:
    """Return where the receiver finds `array`, or None if it has to be copied.

    A tensor that torch's reducer sends is returned as it is. `foreign` finds the files that other
    code has mapped, if those are to count.
    """
    if isinstance(array, Tensor):
        if not is_on_host(array) or array.requires_grad or type(array) is not Tensor:
            return array
        if array.is_conj() or array.is_neg():
            return None
    if not array.nbytes:
        return None
    storage, file = shared_storage(array), file_of(array)
    may_be_foreign = array.nbytes >= _SMALL and foreign is not None and allocation_id(array) is None
    if storage is None and file is None and not may_be_foreign:
        return None
    form, strides = form_of(array), None if is_contiguous(array) else byte_strides(array)
    if storage is not None:
        return _Place(storage, form, address(array) - storage.data_ptr(), strides)
    start, stop = address_range(array)
    if file is not None:
        first = start - file.start
        changes = {} if file.writes_through else changed_pages(file, start, stop)
        if changes is None or (array.nbytes < _SMALL and not file.writes_through):
            return None
    elif foreign is not None and (found := foreign.find(start, stop)):
        (file, first), changes = found, {}
    else:
        return None
    extent = slice(first, first + stop - start)
    return _Place(file, form, address(array) - start, strides, extent, changes)


def _receive(
    tree: Manifest, places: list[_Place | Tensor], copied: list[int], is_seen_by_sender: bool
) -> Node:
    """Rebuild the batch that `reduce_batch` sent. `copied` has the positions of its copies.

    `is_seen_by_sender` means that the sender sees writes to some arrays. Entries that cannot be
    shared, such as list columns, are then made read-only.
    """
    buffers: dict[int, Buffer] = {}
    arrays = [place if isinstance(place, Tensor) else _cut(place, buffers) for place in places]
    if is_seen_by_sender:
        for i in copied:  # the sender does not see these, so they must not look like shared memory
            arrays[i] = copy_array(arrays[i])
    node = _DatasetDecoder(arrays.__getitem__).node(tree)
    if is_seen_by_sender:
        freeze_process_local(node)
    return node


def _cut(place: _Place, buffers: dict[int, Buffer]) -> Array:
    """Return the array at `place`. `buffers` remembers the blocks met so far, by their ids."""
    block = place.block
    buffer = buffers.get(id(block))
    if isinstance(block, MappedFile):
        for offset, page in (place.changes or {}).items():
            block[offset : offset + len(page)] = page
        host = np.frombuffer(block, np.uint8)[place.extent]
        buffer = Buffer(torch.from_numpy(host).untyped_storage(), host)
    elif buffer is None and isinstance(block, UntypedStorage):
        buffer = buffers[id(block)] = Buffer(block)
    elif buffer is None:
        buffer = buffers[id(block)] = _private_buffer(len(block))  # for alignment
        buffer.host()[:] = block
    return buffer.cut(place.form, place.offset, place.strides)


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
