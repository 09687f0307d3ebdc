"""The "flat" stored form of a list column: one array of values, and each cell's length.

It applies to cells that are all similar arrays, or all lists of numbers.
"""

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
    """Return the form of the cells ("lists" or "arrays"), their values, and their lengths.

    Return None if the flat form would lose information.
    """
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
    """Concatenate host arrays that differ only in length and need no grad, or return None."""
    first = cells[0]
    # Arrays in shared memory or in a file are sent by reference, so that writes to them are seen.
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
    """Concatenate lists of only floats or only ints into an ndarray, or return None.

    Ints get the narrowest signed dtype that holds them all.
    """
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
    """Rebuild the cells from a result of `flatten_cells`. Raise ValueError if it is damaged."""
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
        # Unlike `split`, this gives each part its own version counter, as a separate tensor has.
        return list(torch.unsafe_split_with_sizes(values, np.diff(offsets).tolist()))
    items = values.tolist() if form == "lists" else values
    return [items[start:stop] for start, stop in pairwise(offsets)]
