"""Pickling a batch so that its rows arrive as views of the buffers that carried them.

The state is that of an ordinary pickle. Only the receiver differs: it *borrows* the buffers, and
copies an entry before it writes to it.
"""

import warnings
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Array
from .._arrays.memory import address, mark_borrowed
from .._tree.node import Node
from .._tree.sharing import share_with_table
from .dtype_codec import array_over
from .header import alignment
from .manifest import PICKLE_VERSION, Decoder, Encoder, Manifest
from .pickling import BYTE_FORMS, check_version, dtype_of, restore, store_bytes


def get_state(node: Node, protocol: int) -> dict[str, Manifest]:
    """Return the state of `node`, with all its plain arrays as bytes."""
    encoder = Encoder()
    tree = encoder.node(node)
    arrays = [store_bytes(array, protocol) for array in encoder.arrays]
    return {"version": PICKLE_VERSION, "tree": tree, "arrays": arrays}


def from_state(state: dict[str, Manifest]) -> Node:
    """Return the batch for a result of `get_state`."""
    check_version(state)
    _spend_torchs_warning()
    in_rows = set(_backing_positions(state["tree"]))
    arrays = [(_borrow if i in in_rows else restore)(a) for i, a in enumerate(state["arrays"])]
    node = Decoder(arrays.__getitem__).node(state["tree"])
    share_with_table(node, node._data.values())
    return node


def _backing_positions(manifest: Manifest) -> Iterator[int]:
    """Yield the positions of dense and ragged entries. Copy on write protects no other arrays."""
    match manifest:
        case ["array", position]:
            yield position
        case ["ragged", _, _, ["array", values], ["array", offsets]]:
            yield from (values, offsets)
        case ["batch" | "struct", _, _, entries]:
            for entry in entries.values():
                yield from _backing_positions(entry)


def _borrow(stored: Manifest) -> Array:
    """Return an array over the buffer in `stored`, or a copy if the buffer cannot be used."""
    if isinstance(stored, Tensor) or stored[0] not in BYTE_FORMS:
        return restore(stored)
    data = np.frombuffer(memoryview(stored[3]).toreadonly(), np.uint8)
    dtype = dtype_of(stored)
    if not len(data) or address(data) % alignment(dtype):
        return restore(stored)
    array = array_over(data, dtype, stored[2])
    if isinstance(array, Tensor):
        mark_borrowed(array)
    return array


@cache
def _spend_torchs_warning() -> None:
    """Draw the warning about read-only buffers, which torch gives once in a process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.frombuffer(b"0", dtype=torch.uint8)
