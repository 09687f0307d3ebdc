"""Dividing rows into parts of nearly equal total length, as for the ranks of a training step."""

import heapq
from typing import Final

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Ndarray, is_numeric
from .._tree.coerce import MAX_OBJECTS, as_size, require_rows
from .._tree.errors import add_path
from .._tree.node import Node, Path
from .._tree.walk import find
from .sampling import row_lengths

# After the greedy pass, rows are swapped at most this many times for each part.
_SWAPS_PER_PART: Final = 8


def balance_rows(node: Node, count: int, by: Path, equal_rows: bool) -> list[Tensor]:
    """Return the row numbers of `count` parts, each in ascending order."""
    count = as_size(count, "n, the number of parts,", 1, MAX_OBJECTS)
    require_rows(node)
    lengths = row_lengths(node, by)
    if is_numeric(find(node, by)):
        message = (
            "this entry is dense, so all rows are equally long. To count without the padding, call "
            "to_ragged(mask=...) first. For equal numbers of rows, use chunk"
        )
        raise add_path(TypeError(message), *by)
    parts = _longest_first(lengths, count, equal_rows)
    totals = np.array([lengths[part].sum() for part in parts])
    for _ in range(_SWAPS_PER_PART * count):
        heavy, *others = (-totals).argsort(kind="stable").tolist()
        if not any(_swap(lengths, parts, totals, heavy, light) for light in others[:-9:-1]):
            break
    return [torch.from_numpy(np.sort(part)) for part in parts]


def _longest_first(lengths: Ndarray, count: int, equal_rows: bool) -> list[Ndarray]:
    """Give each row, from the longest on, to the lightest part.

    With `equal_rows`, only the parts with the fewest rows may take it.
    """
    parts: list[list[int]] = [[] for _ in range(count)]
    heap = [(0, 0, 0, i) for i in range(count)]
    order = (-lengths).argsort(kind="stable")
    for row, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        _, total, rows, i = heap[0]
        parts[i].append(row)
        heapq.heapreplace(heap, ((rows + 1) * equal_rows, total + length, rows + 1, i))
    return [np.array(part, np.int64) for part in parts]


def _swap(lengths: Ndarray, parts: list[Ndarray], totals: Ndarray, heavy: int, light: int) -> bool:
    """Swap the two rows that bring two parts closest together. Return False if none helps."""
    gap, ours, theirs = totals[heavy] - totals[light], parts[heavy], parts[light]
    if gap < 2 or not len(theirs):
        return False
    theirs[:] = theirs[lengths[theirs].argsort(kind="stable")]
    above = lengths[theirs].searchsorted(lengths[ours] - gap / 2)
    partners = np.stack([above - 1, above]).clip(0, len(theirs) - 1)
    moved = lengths[ours] - lengths[theirs[partners]]
    side, i = np.unravel_index(abs(gap - 2 * moved).argmin(), moved.shape)
    if not 0 < moved[side, i] < gap:
        return False
    j = partners[side, i]
    ours[i], theirs[j] = theirs[j], ours[i]
    totals[heavy] -= moved[side, i]
    totals[light] += moved[side, i]
    return True
