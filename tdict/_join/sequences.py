"""Padding whole batches of unequal length into one, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size, Tensor

from .._core.admit import as_batch, require_rows
from .._core.arrays import BOOL, allocate_like, family, to_ndarray
from .._core.casting import fill_value
from .._core.columns import filled
from .._core.convert import arrays_in
from .._core.errors import locate, missing_key
from .._core.kinds import ARRAYS, KINDS, describe
from .._core.node import Column, Node, build
from .._core.rearrange import RowOp, rearrange
from .._ops.split import unbind
from .._ops.take import take
from .padding import real_places, scatter
from .stacking import cat, listed
from .walk import as_samples


class _Spread(RowOp):
    """Deals the rows of a concatenation out into padded sequences."""

    def __init__(self, source: Size, lengths: list[int], value: Any) -> None:
        self.places = real_places(lengths, max(lengths), left=False)
        self.source = source
        self.shape = Size((*self.places.shape, *source[1:]))
        self._lengths, self._value = lengths, value

    def _allocate(self, array: Any) -> Any:
        has_numbers = family(array.dtype) not in (None, BOOL)
        fill = fill_value(self._value, array.dtype) if has_numbers else 0
        return allocate_like(array, (*self.places.shape, *array.shape[1:]), fill)

    def tensor(self, tensor: Tensor) -> Any:
        result = self._allocate(tensor)
        scatter(result, self.places, tensor)
        return result

    def array(self, array: NDArray[Any]) -> Any:
        result = self._allocate(array)
        result[self.places] = array
        return result

    def column(self, column: Column, extra: Size) -> Column:
        rows, start = [], 0
        for length in self._lengths:
            padding = filled(None, (self.shape[1] - length, *self.shape[2:], *extra))
            rows.append(column.rows[start : start + length] + padding)
            start += length
        return Column(rows)


def pad_stack(items: Iterable[Any], value: Any, mask_key: str | None) -> Node:
    batches = [as_batch(item) for item in as_samples(listed(items), None)[0]]
    lengths = [require_rows(batch) for batch in batches]
    joined = cat(batches)
    spread = _Spread(joined._shape, lengths, value)
    padded = rearrange(joined, spread)
    if mask_key is None:
        return padded
    if mask_key in padded._data:
        raise ValueError(f"the key {mask_key!r} is taken. Pass another mask_key")
    device = next((a.device for a in arrays_in(padded) if isinstance(a, Tensor)), "cpu")
    mask = torch.from_numpy(spread.places).to(device)
    mask = mask.view(*mask.shape, *[1] * (len(padded._shape) - 2)).expand(padded._shape)
    return build(Node._plain, {**padded._data, mask_key: mask.contiguous()}, padded._shape)


def unpad(node: Node, mask_key: str) -> list[Node]:
    if mask_key not in node._data:
        raise missing_key((mask_key,), node._data)
    mask, shape = node._data[mask_key], node._shape
    is_mask = KINDS[type(mask)] in ARRAYS and family(mask.dtype) == BOOL
    if not is_mask or len(shape) < 2 or mask.shape != shape:
        message = (
            f"expected a boolean mask with the batch size, of two or more dimensions, as pad_stack "
            f"makes. Got {describe(mask)} in batch size {tuple(shape)}"
        )
        raise locate(ValueError(message), mask_key)
    flags = to_ndarray(mask)
    steps = flags.any(axis=tuple(range(2, flags.ndim)))
    rest = build(Node._plain, {k: v for k, v in node._data.items() if k != mask_key}, shape)
    sequences = []
    for row, real in zip(unbind(rest, 0), np.asarray(steps), strict=True):
        length = int(real.sum())
        sequences.append(take(row, slice(length) if real[:length].all() else real))
    return sequences
