"""A list column of like arrays, or of lists of numbers, as values and lengths for storage."""

from itertools import chain, pairwise
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays.backend import Array, Ndarray, is_numeric, is_tensor
from ..._arrays.mapped import is_external
from ..._arrays.packing import is_on_host
from ..._arrays.torch_private import first_size
from ..._tree.values import types_of
from ..ragged.array import checked_offsets


def flatten_cells(cells: list[Any]) -> tuple[str, Array, Ndarray] | None:
    """What the cells are, their values and their lengths. None unless that loses nothing."""
    types = types_of(cells)
    if types not in ({list}, {Tensor}, {np.ndarray}):
        return None
    form = "lists" if types == {list} else "arrays"
    values = _concatenate_lists(cells) if form == "lists" else _concatenate_arrays(cells)
    if values is None:
        return None
    sizes = map(first_size if types == {Tensor} else len, cells)
    return form, values, np.fromiter(sizes, np.int64, len(cells))


def _concatenate_arrays(cells: list[Any]) -> Array | None:
    first = cells[0]
    # Those in shared memory or in a file are sent by reference, so that writes to them are seen.
    if not (is_numeric(first) and first.ndim and is_on_host(first)) or is_external(first):
        return None
    traits = ("dtype", "ndim", "requires_grad", "is_cpu", "layout", "is_nested")
    for trait in traits if is_tensor(first) else traits[:2]:
        if countOf(map(attrgetter(trait), cells), getattr(first, trait)) < len(cells):
            return None
    if getattr(first, "requires_grad", False) or (
        first.ndim > 1 and len({c.shape[1:] for c in cells}) > 1
    ):
        return None
    return torch.cat(cells) if is_tensor(first) else np.concatenate(cells, dtype=first.dtype)


def _concatenate_lists(cells: list[list[object]]) -> Array | None:
    if type(next(chain.from_iterable(cells), None)) not in (int, float):
        return None
    types = types_of(chain.from_iterable(cells))
    if len(types) > 1:
        return None
    try:
        values = np.fromiter(chain.from_iterable(cells), np.int64 if types == {int} else np.float64)
    except OverflowError:
        return None
    if types == {float}:
        return values
    low, high = values.min(), values.max()
    narrowest = next(t for t in "bhiq" if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
    return values.astype(narrowest)


def unflatten_cells(form: object, values: object, lengths: object) -> list[Any]:
    if not (is_numeric(values) and values.ndim and isinstance(lengths, np.ndarray)):
        raise ValueError("a flat column needs an array of values and an array of lengths")
    if (
        form not in ("lists", "arrays")
        or (form == "lists" and values.ndim > 1)
        or (lengths.dtype, lengths.ndim) != (np.int64, 1)
    ):
        raise ValueError(
            "a flat column holds arrays or lists of numbers, with an int64 length each"
        )
    offsets = checked_offsets(lengths, len(values)).tolist()
    if form == "arrays" and is_tensor(values):
        # Unlike split, it gives each its own version counter, so they are as good as any tensor.
        return list(torch.unsafe_split_with_sizes(values, np.diff(offsets).tolist()))
    items = values.tolist() if form == "lists" else values
    return [items[start:stop] for start, stop in pairwise(offsets)]
