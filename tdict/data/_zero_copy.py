"""`ZeroCopy`, which pickles a batch so that the receiver uses the buffers that it is given."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Generic, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeVar

from .._arrays.backend import Array
from .._arrays.memory import address, mark_borrowed
from .._batch import NestedBatch
from .._storage.header import alignment
from .._storage.manifest import PICKLE_VERSION, Decoder, Encoder, Manifest, array_over
from .._storage.pickling import BYTE_FORMS, check_version, dtype_of, restore, store_bytes
from .._tree.coerce import as_batch
from .._tree.node import Node
from .._tree.sharing import share_with_table
from .._tree.values import describe, is_mapping

B = TypeVar("B", bound=Mapping[str, object], default=NestedBatch)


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


class ZeroCopy(Generic[B]):
    """A wrapper that lets a pickled batch arrive without a copy of its arrays.

    Send `ZeroCopy(batch)` in place of `batch`. The receiver gets a batch of the same class, whose
    arrays lie in the buffers that carried them. That needs pickle's out-of-band buffers, which Ray
    uses: write `ray.put(ZeroCopy(batch))`, or return `ZeroCopy(result)` from an actor.

    - A write through the received batch, as in `batch.at[0]["x"] = 0` or `batch *= 2`, copies the
      arrays first. So the buffers stay as they were.
    - **Never write straight into a received tensor**, as in `batch["x"] += 1`, `batch["x"][0] = 0`
      or `batch.apply(torch.relu_)`. torch has no read-only tensors, so that changes the buffer for
      every reader. `clone()` the batch first. Received ndarrays are read-only.
    - Only dense and ragged entries use the buffers. Arrays in list columns and in constants are
      copied. So is an array whose buffer is not aligned for its dtype.

    Args:
        batch: A batch, or a mapping to convert to one.

    Raises:
        TypeError: `batch` is not a mapping. For a list of batches, wrap each batch.

    Examples:
        >>> import pickle
        >>> batch, buffers = NestedBatch(x=torch.ones(2)), []
        >>> sent = pickle.dumps(ZeroCopy(batch), protocol=5, buffer_callback=buffers.append)
        >>> received = pickle.loads(sent, buffers=buffers)
        >>> received["x"].data_ptr() == batch["x"].data_ptr()
        True
        >>> received *= 2
        >>> received["x"], batch["x"]
        (tensor([2., 2.]), tensor([1., 1.]))
    """

    def __init__(self, batch: B) -> None:
        if not is_mapping(batch):
            raise TypeError(f"expected a batch, got {describe(batch)}. Wrap each batch by itself")
        self._batch = as_batch(batch)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        encoder = Encoder()
        tree = encoder.node(self._batch)
        arrays = [store_bytes(array, int(protocol)) for array in encoder.arrays]
        return ZeroCopy._receive, ({"version": PICKLE_VERSION, "tree": tree, "arrays": arrays},)

    @classmethod
    def _receive(cls, state: dict[str, Manifest]) -> Node:
        """Return the batch for a pickled `state`. Pickles name this method, so it must stay.

        The state is that of an ordinary pickle, but the batch *borrows* its buffers.
        """
        check_version(state)
        _spend_torchs_warning()
        in_rows = set(_backing_positions(state["tree"]))
        arrays = [(_borrow if i in in_rows else restore)(a) for i, a in enumerate(state["arrays"])]
        node = Decoder(arrays.__getitem__).node(state["tree"])
        share_with_table(node, node._data.values())
        return node
