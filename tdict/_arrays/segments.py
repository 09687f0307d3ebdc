"""Gathering and padding segments: rows of unequal length that lie in one array.

Lengths and offsets are always ndarrays, even if the values are on another device.
"""

from collections.abc import Sequence
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.compiler import is_compiling

from . import kernels
from .backend import A, Array, Ndarray, expand_trailing, host_view, to_device, to_tensor
from .dtypes import SIGNED_DTYPES

OUT_OF_ORDER: Final = "the file is damaged: a ragged row's offsets are out of order"
# Above this mean row length, one slice per row is faster than an index of every element.
_LONG_ROW: Final = 512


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


def check_bounds(starts: Ndarray, stops: Ndarray, size: int) -> None:
    """Raise ValueError unless the rows lie in an array of `size` elements."""
    if np.count_nonzero(kernels.are_outside(starts, stops, size)):
        raise ValueError(OUT_OF_ORDER)


def gather_segments(values: A, starts: Ndarray, stops: Ndarray) -> tuple[A, Ndarray]:
    """Return a copy of the rows `values[start:stop]`, back to back, and the offsets into it."""
    if starts.ndim != 1:
        starts, stops = starts.reshape(-1), stops.reshape(-1)
    if (source := host_view(values)) is not None:
        offsets = np.empty(len(starts) + 1, np.int64)
        if (total := kernels.measure_rows(starts, stops, len(source), offsets)) < 0:
            raise ValueError(OUT_OF_ORDER)
        out = np.empty((total, *source.shape[1:]), source.dtype)
        kernels.pack_rows(source, starts, stops, out)
        return cast(A, out if source is values else from_numpy(out)), offsets
    check_bounds(starts, stops, len(values))
    offsets = offsets_of(stops - starts)
    # In autograd, each slice would cost one full-size gradient.
    if offsets[-1] > _LONG_ROW * len(starts) and not getattr(values, "requires_grad", False):
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        return cast(A, concatenate([values[start:stop] for start, stop in spans])), offsets
    return cast(A, take_elements(values, element_index(starts, offsets))), offsets


def pad_segments(
    values: A, starts: Ndarray, stops: Ndarray, width: int, fill: complex, *, left: bool = False
) -> A:
    """Return the rows `values[start:stop]`, each padded to `width` on its right or `left`."""
    if (source := host_view(values)) is not None:
        out = np.empty((len(starts), width, *source.shape[1:]), source.dtype)
        kernels.pad_rows(source, starts, stops, np.array(fill, source.dtype), left, out)
        return cast(A, out if source is values else from_numpy(out))
    are_packed = np.array_equal(np.append(starts, len(values)), np.append(0, stops))
    flat = to_tensor(values if are_packed else gather_segments(values, starts, stops)[0])
    padded = flat.new_full((len(starts), width, *flat.shape[1:]), fill)
    is_data = to_device(from_numpy(kernels.sequence_mask(stops - starts, width, left)), flat.device)
    as_bits(padded).masked_scatter_(expand_trailing(is_data, padded.shape), as_bits(flat))
    return cast(A, padded if isinstance(values, Tensor) else padded.numpy())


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
