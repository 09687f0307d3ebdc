"""Gathering segments: rows of unequal length that lie in one array.

Lengths and offsets are always ndarrays, even if the values are on another device.
"""

import threading
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.compiler import is_compiling

from .backend import A, Array, Ndarray, to_device
from .dtypes import NUMPY_DTYPES, SIGNED_DTYPES
from .torch_private import is_traced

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
        ours = self.starts.tobytes(), self.stops.tobytes()
        is_same = ours == (starts.tobytes(), stops.tobytes())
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


# A gather of short ragged rows that copies each row whole, instead of element by element.
#
# NumPy copies pieces of one size quickly. So each row is first copied at the width of the longest,
# with whatever follows it in the source. From these *wide rows*, either form is one more step:
#
#     wide rows   a a a x      padded   a a a 0      packed   a a a b c c c c
#                 b x x x               b 0 0 0
#                 c c c c               c c c c
#
# The wide rows are a private copy, so that step can wait until it is known which form is wanted.

# Beyond these, an index of elements or a slice for each row is faster.
_MOST_WASTE: Final = 3  # the wide rows' size over the packed size
_MOST_ROW_BYTES: Final = 1 << 13
# More wide rows than this are packed at once, in parts that stay in the processor's cache.
_MOST_WAITING: Final = 1 << 19
_PACKED_AT_ONCE: Final = 1 << 18


def pieces(array: Ndarray, width: int) -> Ndarray:
    """Return a view whose item `i` is the bytes of `array[i : i + width]`."""
    step = array.nbytes // len(array)
    return np.ndarray(len(array) - width + 1, _bytes_dtype(width * step), array, 0, (step,))


@lru_cache(maxsize=1024)
def _bytes_dtype(size: int) -> np.dtype[np.void]:
    return np.dtype(f"V{size}")


@lru_cache(maxsize=256)
def _bit_masks(width: int, itemsize: int) -> Ndarray:
    """Return pieces of `width` integers. Piece `i` has all bits set in all but its last `i`."""
    return pieces(np.repeat(np.array([-1, 0], f"i{itemsize}"), width), width)


def on_host(values: Array) -> Ndarray | None:
    """Return an ndarray over `values` if they are plain and contiguous, and otherwise None."""
    if type(values) is Tensor:
        if values.requires_grad or not values.is_cpu or values.dtype not in NUMPY_DTYPES:
            return None
        if values.is_neg() or values.is_conj():
            return None
        try:  # `numpy()` would stop the storage from being resized, or moved to shared memory
            is_resizable = values.untyped_storage().resizable()
            values = np.from_dlpack(values) if is_resizable else values.numpy()
        except (RuntimeError, BufferError):
            return None
    is_plain = type(values) is np.ndarray and values.flags.c_contiguous and values.size
    return values if is_plain else None  # type: ignore[return-value]


class WideRows:
    """Gathered rows that may not have been packed yet.

    Attributes:
        values: The array that `pack` fills. Until then, only its form means anything.
        segments: The rows' places in the source and in `values`.
        _room: The memory of `values`, with room for one more wide row.
        _rows: The wide rows, or None once they have been packed.
        _lock: Keeps a second thread from reading `values` while they are half packed.
    """

    _rows: Ndarray | None

    def __init__(self, source: Ndarray, segments: Segments, *, as_tensor: bool) -> None:
        starts, width, total = segments.starts, segments.width, segments.total
        self.segments, self._rows, self._lock = segments, None, threading.Lock()
        self._room = np.empty((total + width, *source.shape[1:]), source.dtype)
        self.values: Array = from_numpy(self._room[:total]) if as_tensor else self._room[:total]
        row_bytes = width * source.nbytes // len(source)
        if row_bytes * len(starts) <= _MOST_WAITING:
            self._rows = _read(source, starts, width)
            return
        step = _PACKED_AT_ONCE // row_bytes
        for first in range(0, len(starts), step):
            self._pack(_read(source, starts[first : first + step], width), first)

    def _pack(self, rows: Ndarray, first: int) -> None:
        # NumPy assigns in order, so each row overwrites the excess of the one before.
        places = self.segments.offsets[first : first + len(rows)]
        pieces(self._room, self.segments.width)[places] = rows

    def pack(self) -> Array:
        """Return the rows back to back."""
        with self._lock:
            if self._rows is not None:
                self._pack(self._rows, 0)
                self._rows = None
        return self.values

    def padded(self, fill: complex) -> Array | None:
        """Return rows of numbers, padded on the right. Return None if they have been packed."""
        rows, dtype, segments = self._rows, self._room.dtype, self.segments
        if rows is None or self._room.ndim > 1 or dtype.itemsize > 8 or dtype.kind not in "biufc":
            return None
        bits = f"i{dtype.itemsize}"
        masks = _bit_masks(segments.width, dtype.itemsize)
        out = masks[segments.width - segments.lengths].view(bits)
        if type(fill) is int and not fill:
            out &= rows.view(bits)
        else:
            fill_bits = np.array(fill, dtype).view(bits)
            out &= rows.view(bits) ^ fill_bits
            out ^= fill_bits
        padded = np.ndarray((len(rows), segments.width), dtype, out)
        return padded if type(self.values) is np.ndarray else from_numpy(padded)


def _read(source: Ndarray, starts: Ndarray, width: int) -> Ndarray:
    """Return `width` elements of `source` from each of `starts`, and anything past its end."""
    last = len(source) - width
    if starts.item(starts.argmax()) <= last:
        return pieces(source, width)[starts]
    rows, late = pieces(source, width)[np.minimum(starts, last)], np.flatnonzero(starts > last)
    end_twice = np.concatenate([source[last:]] * 2, dtype=source.dtype)
    rows[late] = pieces(end_twice, width)[starts[late] - last]
    return rows


def gather_wide(values: Array, segments: Segments, *, as_tensor: bool = False) -> WideRows | None:
    """Return a copy of these rows of `values`, or None if another way of gathering suits them.

    The copy is in the library of `values`, or with `as_tensor` in torch.
    """
    if is_compiling() or is_traced() or not segments.total:
        return None
    elements = segments.width * len(segments.starts)
    if elements > _MOST_WASTE * segments.total or (source := on_host(values)) is None:
        return None
    if segments.width * source.nbytes > _MOST_ROW_BYTES * len(source):
        return None
    return WideRows(source, segments, as_tensor=as_tensor or source is not values)
