"""A batch as one tensor of bytes, for `torch.distributed`.

The packed arrays come first, in sections. A section holds arrays of similar size from one type of
device. Pickled metadata follows: the manifest, the arrays that cannot be packed, and the layout of
the sections. If the sender failed, the metadata is an exception instead.
"""

import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arrays.backend import device_of, is_tensor, to_tensor
from .._arrays.packing import (
    Buffer,
    aligned,
    bytes_of,
    form_of,
    group_by_size,
    is_packable,
    lay_out,
)
from .._tree.errors import add_path
from .._tree.node import Node
from .._tree.values import arrays_in
from .._tree.walk import leaves
from .dtype_codec import raw_bytes
from .manifest import Decoder, Encoder

_CPU = torch.device("cpu")


class Message:
    """The bytes of one batch, uninitialized until they are encoded or received.

    `capacity` is the least number of bytes to allocate, for collectives that need equal lengths.

    Attributes:
        sizes: The bytes in the arrays and in the metadata. A receiver needs these before the data.
        buffer: The memory of the message.
        data: The same memory as a uint8 tensor.
    """

    def __init__(self, sizes: list[int], device: torch.device, capacity: int = 0) -> None:
        self.sizes = sizes
        self.buffer = Buffer.allocate(max(sum(sizes), capacity), device, for_numpy=device == _CPU)
        self.data = bytes_of(self.buffer.storage)

    def padded_to(self, capacity: int) -> Tensor:
        """Return the bytes, padded to the `capacity` that a collective needs from every rank."""
        if len(self.data) == capacity:
            return self.data
        return torch.cat([self.data, self.data.new_zeros(capacity - len(self.data))])

    def decode(self) -> Node:
        """Return the batch, or raise the error that the sender reported."""
        start, length = self.sizes
        metadata = pickle.loads(self.data[start : start + length].cpu().numpy().data)
        if isinstance(metadata, Exception):
            raise metadata
        tree, arrays, sections = metadata
        for device_type, first, size, slots in sections:
            if device_type == self.data.device.type and 2 * size > len(self.data) - length:
                buffer = self.buffer
            else:  # a copy, so that this section does not keep the whole message alive
                for_numpy = device_type == "cpu"
                buffer = Buffer.allocate(size, torch.device(device_type), for_numpy=for_numpy)
                bytes_of(buffer.storage).copy_(self.data[first : first + size])
                first = 0
            for i, form, offset in slots:
                arrays[i] = buffer.cut(form, first + offset)
        return Decoder(arrays.__getitem__).node(tree)


def check_not_sharded(node: Node) -> None:
    """Raise TypeError for a `DTensor` of which this rank has only a part."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return

    def is_part(value: Any) -> bool:
        if not isinstance(value, module.DTensor):
            return False
        places = zip(value.placements, value.device_mesh.shape, strict=True)
        return any(ranks > 1 and not placement.is_replicate() for placement, ranks in places)

    for path, leaf in leaves(node):
        if arrays_in(leaf, is_part):
            message = (
                "this rank has only a part of the DTensor. Send its full_tensor(), which all ranks "
                "must call, or its to_local()"
            )
            raise add_path(TypeError(message), *path)


def encode_message(node: Node, device: torch.device) -> Message:
    """Return a message on `device` that holds a copy of `node`."""
    encoder = Encoder()
    tree = encoder.node(node)
    arrays = encoder.arrays
    if not all(map(is_packable, arrays)):
        check_not_sharded(node)
    by_device: dict[str, list[int]] = {}
    for i, array in enumerate(arrays):
        if is_packable(array):
            by_device.setdefault(device_of(array).type, []).append(i)
    sections, end = [], 0
    for device_type, members in by_device.items():
        for group in group_by_size([arrays[i].nbytes for i in members]):
            chosen = [members[j] for j in group]
            offsets, size = lay_out([arrays[i].nbytes for i in chosen])
            slots = [(i, form_of(arrays[i]), at) for i, at in zip(chosen, offsets, strict=True)]
            sections.append((device_type, end, size, slots))
            end += aligned(size)
    others = [None if is_packable(array) else array for array in arrays]
    message = _with_metadata((tree, others, sections), end, device)
    with torch.no_grad():
        for _, first, _, slots in sections:
            for i, _, offset in slots:
                is_ready = device == _CPU or is_tensor(arrays[i])
                source = arrays[i] if is_ready else to_tensor(raw_bytes(arrays[i]))
                message.buffer.put(source, first + offset)
    return message


def _with_metadata(metadata: object, start: int, device: torch.device) -> Message:
    """Return a message with `start` uninitialized bytes for arrays, followed by `metadata`."""
    text = bytearray(pickle.dumps(metadata, pickle.HIGHEST_PROTOCOL))
    message = Message([start, len(text)], device)
    message.data[start:] = torch.frombuffer(text, dtype=torch.uint8)
    return message


def encode_or_report(
    batches: Callable[[], list[Node]], count: int, device: torch.device, rank: int
) -> tuple[list[Message], bool]:
    """Return a message for each batch in `batches()`, and whether encoding succeeded.

    On failure, return `count` messages that hold the error and name `rank`. The caller sends these
    as usual, so that the other ranks raise instead of waiting forever.
    """
    try:
        return [encode_message(batch, device) for batch in batches()], True
    except Exception as error:
        is_type_error = isinstance(error, (TypeError, AttributeError, pickle.PicklingError))
        report = (TypeError if is_type_error else ValueError)(f"on rank {rank}: {error}")
        return [_with_metadata(report, 0, device)] * count, False
