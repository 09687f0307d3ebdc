"""Gathering segments: rows of unequal length that lie in one array.

Lengths and offsets are always ndarrays, even if the values are on another device.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .backend import A, Array, Ndarray, to_device
from .dtypes import SIGNED_DTYPES

# Above this mean row length, one slice per row is faster than an index of every element.
_LONG_ROW: Final = 512
# An index takes 8 bytes per element, so a large gather indexes about this many at a time.
_BLOCK: Final = 1 << 18


def offsets_of(lengths: Ndarray) -> Ndarray:
    """Return where each row starts if the rows lie back to back, followed by the total length."""
    offsets = np.zeros(lengths.size + 1, np.int64)
    if is_compiling():  # `accumulate` is quicker, but cannot be traced
        lengths.cumsum(out=offsets[1:])
    else:
        np.add.accumulate(lengths.ravel(), out=offsets[1:], dtype=np.int64)
    return offsets


def element_index(starts: Ndarray, offsets: Ndarray) -> Ndarray:
    """Return the index of elements that moves rows which begin at `starts` to `offsets`.

    For example, starts `[5, 0]` and offsets `[0, 2, 5]` give `[5, 6, 0, 1, 2]`.
    """
    index = (starts - offsets[:-1]).repeat(offsets[1:] - offsets[:-1])
    index += np.arange(len(index))
    return cast(Ndarray, index)


def as_bits(array: A) -> A:
    """Return `array` viewed as signed integers, if torch cannot index its dtype.

    Other arrays, and tensors that require a gradient, are returned as they are.
    """
    if isinstance(array, Tensor) and array.dtype in SIGNED_DTYPES and not array.requires_grad:
        return cast(A, array.view(SIGNED_DTYPES[array.dtype]))
    return array


def concatenate(parts: Sequence[Any]) -> Array:
    """Concatenate tensors, or ndarrays, along their first dimension."""
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


class Segments:
    """A choice of rows to copy back to back. Arrays with the same row bounds can share one.

    Attributes:
        starts: Where each row begins in the source.
        stops: Where each row ends in the source.
        lengths: The length of each row.
        offsets: Where each row begins in the result, followed by the total length.
        total: The sum of the lengths.
        width: The greatest length.
        _index: The cached result of `element_index`.
    """

    def __init__(self, starts: Ndarray, stops: Ndarray) -> None:
        self.starts, self.stops = starts.reshape(-1), stops.reshape(-1)
        self.lengths = lengths = self.stops - self.starts
        self.offsets = offsets_of(lengths)
        self.total: int = self.offsets.item(-1)
        self.width: int = lengths.item(lengths.argmax()) if self.total else 0
        self._index: Ndarray | None = None

    def fits(self, starts: Ndarray, stops: Ndarray, size: int) -> bool:
        """Return whether `starts` and `stops` are these rows, and lie within `size` elements."""
        is_same = (
            self.starts.tobytes() == starts.tobytes() and self.stops.tobytes() == stops.tobytes()
        )
        return is_same and (not stops.size or self.stops.item(self.stops.argmax()) <= size)

    def gather(self, values: Array) -> Array:
        """Return a new array that holds these rows of `values`, back to back."""
        starts, offsets, total = self.starts, self.offsets, self.total
        # In autograd, each slice or block would cost one full-size gradient.
        has_grad = isinstance(values, Tensor) and values.requires_grad
        if total > _LONG_ROW * len(starts) and not has_grad:
            spans = zip(starts.tolist(), self.stops.tolist(), strict=True)
            return concatenate([values[start:stop] for start, stop in spans])
        # On a device, each block would cost one transfer.
        if total <= _BLOCK or has_grad or (isinstance(values, Tensor) and not values.is_cpu):
            if self._index is None:
                self._index = element_index(starts, offsets)
            return take_elements(values, self._index)
        edges = [*offsets.searchsorted(range(0, total, _BLOCK)), len(starts)]
        indices = (
            element_index(starts[a:b], offsets[a : b + 1] - offsets[a]) for a, b in pairwise(edges)
        )
        return concatenate([take_elements(values, index) for index in indices])


def gather_in_graph(values: Tensor, starts: Ndarray, stops: Ndarray) -> tuple[Tensor, Ndarray]:
    """Return the rows back to back, and their offsets, with no branch on the bounds' values."""
    lengths = (stops - starts).reshape(-1)
    offsets = offsets_of(lengths)
    shifts = torch.from_numpy(starts.reshape(-1) - offsets[:-1])
    index = shifts.repeat_interleave(torch.from_numpy(lengths))
    index = index + torch.arange(index.shape[0])
    return values.index_select(0, index.to(values.device)), offsets


def take_elements(values: Array, index: Ndarray) -> Array:
    """Return `values[index]`, for any dtype and device."""
    if not isinstance(values, Tensor):
        return values.take(index, 0) if values.flags.carray else values[index]
    bits, rows = as_bits(values), torch.from_numpy(index)
    picked = bits.index_select(0, rows if values.is_cpu else to_device(rows, values.device))
    return picked if bits is values else picked.view(values.dtype)
