"""A batch as one tensor of bytes, for torch.distributed: the packed arrays, then a pickled note."""

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arrays.layout import Buffer, bytes_of, form_of, is_packable, lay_out
from .._arrays.libraries import device_of
from .._tree.node import Node
from .dtypes import raw_bytes
from .outline import Decoder, Encoder

_CPU = torch.device("cpu")


class Parcel:
    """`sizes` is the bytes of the arrays and of the note. The receiver needs them first."""

    def __init__(self, sizes: list[int], device: torch.device, room: int = 0) -> None:
        self.sizes = sizes
        self.buffer = Buffer.allocate(max(sum(sizes), room), device, for_numpy=device == _CPU)
        self.data = bytes_of(self.buffer.storage)

    def with_room(self, room: int) -> Tensor:
        """The bytes, padded to the length that a collective needs from every rank."""
        if len(self.data) == room:
            return self.data
        return torch.cat([self.data, self.data.new_zeros(room - len(self.data))])

    def open(self) -> Node:
        """The batch, or the error that its sender met."""
        start, length = self.sizes
        note = pickle.loads(self.data[start : start + length].cpu().numpy().data)
        if isinstance(note, Exception):
            raise note
        tree, places = note
        buffers = {self.data.device.type: self.buffer}

        def array(position: int) -> Any:
            if len(places[position]) == 1:
                return places[position][0]
            form, offset, device_type = places[position]
            if device_type not in buffers:
                buffers[device_type] = Buffer(self.data.to(device_type).untyped_storage())
            return buffers[device_type].cut(form, offset)

        return Decoder(array).level(tree)


def wrap(node: Node, device: torch.device) -> Parcel:
    encoder = Encoder()
    tree = encoder.level(node)
    arrays = encoder.arrays
    packed = [i for i, array in enumerate(arrays) if is_packable(array)]
    forms = [form_of(arrays[i]) for i in packed]
    offsets, total = lay_out(forms)
    places: list[tuple[object, ...]] = [(array,) for array in arrays]
    for i, form, offset in zip(packed, forms, offsets, strict=True):
        places[i] = (form, offset, device_of(arrays[i]).type)
    parcel = _with_note((tree, places), total, device)
    members = [arrays[i] for i in packed]
    if device != _CPU:
        members = [a if isinstance(a, Tensor) else torch.tensor(raw_bytes(a)) for a in members]
    with torch.no_grad():
        parcel.buffer.fill(members, offsets)
    return parcel


def _with_note(note: object, start: int, device: torch.device) -> Parcel:
    text = bytearray(pickle.dumps(note, pickle.HIGHEST_PROTOCOL))
    parcel = Parcel([start, len(text)], device)
    parcel.data[start:] = torch.frombuffer(text, dtype=torch.uint8)
    return parcel


def wrap_or_report(
    batches: Callable[[], list[Node]], count: int, device: torch.device, rank: int
) -> tuple[list[Parcel], bool]:
    """Parcels of the batches, and True. On failure, parcels of the error, so that no rank waits."""
    try:
        return [wrap(batch, device) for batch in batches()], True
    except Exception as error:
        is_type_error = isinstance(error, (TypeError, AttributeError, pickle.PicklingError))
        report = (TypeError if is_type_error else ValueError)(f"on rank {rank}: {error}")
        return [_with_note(report, 0, device)] * count, False
