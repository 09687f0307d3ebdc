"""Padding ragged arrays and lists of numbers into one tensor."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from math import prod
from operator import attrgetter
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from .._arrays.dtypes import INTEGER, NUMPY_DTYPES, family, is_number_type, torch_dtype
from .._arrays.layout import is_worth_deferring
from .._arrays.libraries import (
    ARRAY_TYPES,
    Ndarray,
    is_array,
    is_numeric,
    numbers_to_tensor,
    to_tensor,
)
from .._kinds.lists import LIST_TYPES
from .._kinds.promotion import common_dtype, one_library
from .._tree.errors import MAX_DEPTH, too_deep
from .._tree.kind import Join, types_of

# From this many elements a sample, one copy each is faster than a cat and a masked write.
_LARGE_SAMPLE: Final = 1024


class Ragged:
    """The numeric values that the samples hold under one key."""

    lengths: list[int]  # of each sample's first dimension
    longest: tuple[int, ...]  # in each dimension
    is_regular: bool
    dtype: torch.dtype | None  # None if there is not one number to tell it by
    device: torch.device

    def write(self, out: Tensor, left: bool) -> None:
        """Copy the values into `out`, which is already filled with the padding."""
        raise NotImplementedError

    def can_defer(self, shape: Sequence[int]) -> bool:
        raise NotImplementedError


def real_places(lengths: Sequence[int], width: int, left: bool) -> Ndarray:
    """A mask of shape (len(lengths), width) that is true on data."""
    narrow: Any = np.int16 if width < 2**15 else np.int64
    steps = np.arange(width, dtype=narrow)
    steps = steps[::-1].copy() if left else steps
    places: Ndarray = steps < np.fromiter(lengths, narrow, len(lengths))[:, None]
    return places


class RaggedArrays(Ragged):
    def __init__(self, arrays: Sequence[Any], shapes: list[Any], dtype: Any) -> None:
        self.arrays, self.shapes = arrays, shapes
        self.dtype = torch_dtype(dtype)
        first = arrays[0]
        self.device = first.device if isinstance(first, Tensor) else torch.device("cpu")
        distinct = set(shapes)
        ndim = max(map(len, distinct))
        full = [shape for shape in distinct if len(shape) == ndim]
        self.longest = tuple(map(max, zip(*full, strict=True)))
        self.lengths = [shape[0] for shape in shapes]
        self.is_regular = len(distinct) == 1
        self._ragged_within = any(tuple(shape)[1:] != self.longest[1:] for shape in distinct)

    def write(self, out: Tensor, left: bool) -> None:
        if self._ragged_within or (out.is_cpu and prod(self.longest) >= _LARGE_SAMPLE):
            self._write_each(out, left)
            return
        # For one-byte dtypes the mask is as large as the data, so quarters keep the peak down.
        step = -(-len(out) // 4) if out.itemsize == 1 else len(out)
        for start in range(0, len(out), step):
            arrays = self.arrays[start : start + step]
            if isinstance(arrays[0], Tensor):
                flat = torch.cat(arrays)  # type: ignore[arg-type]
            else:
                flat = to_tensor(np.concatenate(arrays))
            places = real_places(self.lengths[start : start + step], out.shape[1], left)
            scatter(out[start : start + step], places, flat.to(out.dtype))

    def can_defer(self, shape: Sequence[int]) -> bool:
        return is_worth_deferring(self.arrays, shape)

    def _write_each(self, out: Tensor, left: bool) -> None:
        sizes = out.shape[1:]
        for i, (array, shape) in enumerate(zip(self.arrays, self.shapes, strict=True)):
            if 0 not in shape:
                spans = [
                    slice(size - n, size) if left else slice(n)
                    for n, size in zip(shape, sizes, strict=True)
                ]
                out[(i, *spans)] = to_tensor(array)


def scatter(out: Tensor, places: Ndarray, flat: Tensor) -> None:
    if out.is_cpu and not flat.requires_grad and not out.requires_grad:
        if out.dtype not in NUMPY_DTYPES:
            bits = getattr(torch, f"int{8 * out.itemsize}")
            out, flat = out.view(bits), flat.view(bits)
        out.numpy()[places] = flat.numpy(force=True)  # NumPy copies whole runs of a mask at once
    else:
        mask = torch.from_numpy(places).to(out.device)
        out.masked_scatter_(mask.view(*mask.shape, *[1] * (out.ndim - mask.ndim)), flat)


class RaggedLists(Ragged):
    """Sequences of numbers, or of lists or arrays, to any depth: their lengths and their items."""

    def __init__(self, levels: list[list[int]], inner: "Tensor | RaggedArrays") -> None:
        self.levels, self.inner = levels, inner
        self.lengths = levels[0]
        self.longest = tuple(max(lengths) for lengths in levels)
        self.is_regular = all(lengths.count(lengths[0]) == len(lengths) for lengths in levels)
        self.dtype, self.device = inner.dtype, inner.device
        if isinstance(inner, RaggedArrays):
            self.longest += inner.longest
            self.is_regular = False  # lists of arrays stay lists unless padding is asked for
        elif not inner.numel():
            self.dtype = None

    def write(self, out: Tensor, left: bool) -> None:
        places = real_places(self.levels[0], out.shape[1], left)
        for dim, lengths in enumerate(self.levels[1:], 2):
            deeper = np.zeros((*places.shape, out.shape[dim]), bool)
            deeper[places] = real_places(lengths, out.shape[dim], left)
            places = deeper
        flat = self.inner
        if isinstance(flat, RaggedArrays):
            if not out.numel():
                return
            filler = out.reshape(-1)[0].clone()
            padded = filler.expand(len(flat.arrays), *flat.longest).contiguous()
            flat.write(padded, left)
            flat = padded
        if flat.numel():
            scatter(out, places, flat)

    def can_defer(self, shape: Sequence[int]) -> bool:
        inner = self.inner
        return is_worth_deferring([inner] if isinstance(inner, Tensor) else inner.arrays, shape)


def as_ragged(values: Sequence[Any], types: set[type], join: Join) -> Ragged | None:
    """None unless the values are numeric, with the same number of dimensions, one or more."""
    if types == {Tensor} and (vectors := _from_short_vectors(values)) is not None:
        return vectors
    if _all_are(types, ARRAY_TYPES):
        return _from_arrays(values, types, join)
    if _all_are(types, LIST_TYPES):
        return _from_lists(values, join)
    if not _all_are(types, (*ARRAY_TYPES, *LIST_TYPES)):
        return None
    arrays = [value if is_array(value) else _as_array(value, join) for value in values]
    return None if any(a is None for a in arrays) else _from_arrays(arrays, types_of(arrays), join)


def _all_are(types: set[type], bases: tuple[type, ...]) -> bool:
    return all(issubclass(cls, bases) for cls in types)


def _from_short_vectors(tensors: Any) -> RaggedLists | None:
    """Token ids, the usual case. One cat checks their ranks and devices faster than Python can."""
    if tensors[0].ndim != 1 or tensors[0].itemsize == 1:
        return None
    lengths = list(map(Tensor.numel, tensors))
    if 0 in lengths or max(lengths) >= _LARGE_SAMPLE:
        return None
    try:
        flat = torch.cat(tensors)
    except RuntimeError:
        return None
    is_exact = family(flat.dtype) == INTEGER or all(t.dtype is flat.dtype for t in tensors)
    return RaggedLists([lengths], flat) if is_exact else None


def _as_array(numbers: Any, join: Join) -> Tensor | None:
    ragged = _from_lists([numbers], join)
    return as_regular(ragged)[0] if isinstance(ragged, RaggedLists) and ragged.is_regular else None


def as_regular(ragged: RaggedLists) -> Tensor:
    assert isinstance(ragged.inner, Tensor)
    return ragged.inner.view(len(ragged.lengths), *ragged.longest)


def _from_arrays(arrays: Sequence[Any], types: set[type], join: Join) -> RaggedArrays | None:
    if types != {Tensor} and not all(map(is_numeric, arrays)):
        return None
    shapes = [array.shape for array in arrays]
    distinct = set(shapes)
    # An empty list has lost its other dimensions, as in a picture with no boxes.
    ranks = {len(shape) for shape in distinct if shape != (0,)}
    if len(ranks) > 1 or 0 in ranks:
        return None
    if types != {Tensor} or not all(map(attrgetter("is_cpu"), arrays)):
        arrays = one_library(arrays, types, join.noun)
    if not all(issubclass(cls, Tensor) or cls is np.ndarray for cls in types):
        arrays = [to_tensor(array) for array in arrays]
    dtype = common_dtype(arrays, join, ignore_empty=True)
    if any(0 in shape for shape in distinct):  # their own dtype must not sway the cat
        arrays = [to_tensor(array).to(torch_dtype(dtype)) for array in arrays]
    return RaggedArrays(arrays, shapes, dtype)


def _from_lists(lists: Sequence[Any], join: Join) -> RaggedLists | None:
    levels: list[list[int]] = []
    while len(levels) <= MAX_DEPTH:
        levels.append(list(map(len, lists)))
        integers = _as_integers(lists, levels[-1])
        if integers is not None:
            return RaggedLists(levels, integers)
        types = set(map(type, chain.from_iterable(lists)))
        if not types:
            return RaggedLists(levels, torch.empty(0))
        if all(map(is_number_type, types)):
            return RaggedLists(levels, numbers_to_tensor(_Chained(lists, sum(levels[-1])), types))
        items = list(chain.from_iterable(lists))
        if _all_are(types, ARRAY_TYPES):
            inner = _from_arrays(items, types, join)
            return None if inner is None else RaggedLists(levels, inner)
        if not _all_are(types - {tuple}, LIST_TYPES):
            return None
        lists = items
    raise too_deep()


class _Chained(Sequence[Any]):
    """Several lists as one, without the memory of a list of them all."""

    def __init__(self, lists: Sequence[Any], total: int) -> None:
        self._lists, self._total = lists, total

    def __len__(self) -> int:
        return self._total

    def __iter__(self) -> Any:
        return chain.from_iterable(self._lists)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def _as_integers(lists: Sequence[Any], lengths: list[int]) -> Tensor | None:
    """Token ids, the usual case. struct converts them fastest, and refuses all but integers."""
    if type(next(chain.from_iterable(lists), None)) is not int:
        return None
    flat = np.empty(sum(lengths), np.int64)
    memory, offset = flat.data, 0
    with suppress(struct.error, TypeError):
        for numbers, length in zip(lists, lengths, strict=True):
            struct.pack_into(f"{length}q", memory, offset, *numbers)
            offset += 8 * length
        return torch.from_numpy(flat)
    return None
