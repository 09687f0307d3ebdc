"""Planning an epoch: an order of the rows, and the edges at which it is cut into minibatches.

The plan does not depend on the number of ranks. Rank `r` of `n` takes minibatches `r`, `r + n` and
so on, so after any whole step the ranks have together seen the start of the order:

    order    7 2 | 5 0 3 | 1 | 8 4 | 6 9
    rank      0      1     0    1    0 | 1      the last minibatch is split, to fill the last step
"""

import heapq
from array import array
from typing import Final, NamedTuple

import numpy as np

from ..._arrays.backend import Ndarray
from ..._arrays.segments import element_index, offsets_of

# Rows are cut this many at a time, which bounds the temporary arrays.
_BLOCK: Final = 1 << 18
# With padding, the rows for about this many minibatches are sorted by length together.
_POOL: Final = 200


class Plan(NamedTuple):
    """An epoch. Minibatch `i` is `order[edges[i]:edges[i + 1]]`."""

    order: Ndarray
    edges: Ndarray


def random_state(seed: int, epoch: int) -> np.random.RandomState:
    """Return the epoch's generator. NumPy promises the same numbers forever only for this class."""
    return np.random.RandomState([seed % 2**32, seed // 2**32 % 2**32, epoch % 2**32])


def row_order(count: int, random: np.random.RandomState | None) -> Ndarray:
    """Return the row numbers, shuffled unless `random` is None."""
    order = np.arange(count, dtype=np.uint32 if count <= 2**32 else np.int64)
    if random is not None:
        random.shuffle(order)
    return order


def cut_by_rows(order: Ndarray, size: int) -> Plan:
    """Return minibatches of `size` rows. The last may have fewer."""
    return Plan(order, np.append(np.arange(0, len(order), size), len(order)))


def _follow(nexts: Ndarray, edges: "array[int]") -> None:
    """Cut a block that starts at the last of `edges`, and add the ends of its minibatches.

    A minibatch that starts at row `i` of the block ends before row `nexts[i]`.
    """
    ends, start, at, count = nexts.data, edges[-1], 0, len(nexts)
    while at < count:
        at = ends[at]
        edges.append(start + at)


def cut_by_total(order: Ndarray, lengths: Ndarray, size: int) -> Plan:
    """Return minibatches of consecutive rows, each with as many as have `size` elements in all."""
    edges = array("q", [0])
    while (start := edges[-1]) < len(order):
        offsets = offsets_of(lengths[order[start : start + _BLOCK]])
        _follow(offsets.searchsorted(offsets[:-1] + min(size, offsets[-1]), "right") - 1, edges)
        if edges[-1] < len(order) and edges[-2] > start:
            edges.pop()  # the block's last minibatch may have room for rows of the next block
    return Plan(order, np.frombuffer(edges, np.int64))


def cut_by_longest(
    order: Ndarray, lengths: Ndarray, size: int, random: np.random.RandomState | None
) -> Plan:
    """Return minibatches of rows of similar length, which pad to at most `size` elements."""
    edges = array("q", [0])
    typical_rows = size * len(order) // max(int(lengths.sum(dtype=np.int64)), 1)
    pool_rows = min(_POOL * max(typical_rows, 1), _BLOCK)
    for start in range(0, len(order), pool_rows):
        pool = order[start : start + pool_rows]
        pool[:] = pool[(-lengths[pool].astype(np.int64)).argsort(kind="stable")]
        fitting = min(size, 2**62) // np.maximum(lengths[pool], 1).astype(np.int64)
        _follow(np.minimum(np.arange(len(pool)) + fitting, len(pool)), edges)
    cuts = np.frombuffer(edges, np.int64)
    if random is None or not len(order):
        return Plan(order, cuts)
    shuffled = random.permutation(len(cuts) - 1)  # or each pool would run from long to short
    return _rearranged(Plan(order, cuts), shuffled)


def _rearranged(plan: Plan, minibatches: Ndarray) -> Plan:
    """Return a plan that has the `minibatches` of `plan` in that order."""
    order, edges = np.empty_like(plan.order), offsets_of(np.diff(plan.edges)[minibatches])
    step = max(_BLOCK * len(minibatches) // len(order), 1)
    for start in range(0, len(minibatches), step):
        part = minibatches[start : start + step]
        starts = plan.edges[part]
        offsets = edges[start : start + step + 1]
        order[offsets[0] : offsets[-1]] = plan.order[element_index(starts, offsets - offsets[0])]
    return Plan(order, edges)


def edges_for_ranks(edges: Ndarray, origin: int, ranks: int, *, drop_last: bool) -> Ndarray:
    """Return the edges from the position `origin` on, for a whole number of steps of all `ranks`.

    With `drop_last`, an incomplete last step is left out. Otherwise minibatches are split.
    """
    edges = np.append(origin, edges[edges.searchsorted(origin, "right") :])
    count = len(edges) - 1
    if drop_last:
        return edges[: count - count % ranks + 1]
    missing = -count % ranks
    if edges[-1] - origin < count + missing:
        raise ValueError(
            f"{edges[-1] - origin} rows cannot give each of {ranks} ranks {-(-count // ranks)} "
            "minibatches without repeating a row. Raise the size, use fewer ranks, or pass "
            "drop_last=True. If this is the end of a resumed epoch, go on to the next epoch"
        )
    # Halve the largest among the last minibatches that have several rows.
    largest = [
        (int(edges[i] - edges[i + 1]), int(edges[i]))
        for i in np.flatnonzero(np.diff(edges) > 1)[-ranks:]
    ]
    heapq.heapify(largest)
    cuts = []
    for _ in range(missing):
        negative_rows, start = heapq.heappop(largest)
        half = -negative_rows // 2
        cuts.append(start + half)
        heapq.heappush(largest, (-half, start))
        heapq.heappush(largest, (negative_rows + half, start + half))
    return np.insert(edges, edges.searchsorted(sorted(cuts)), sorted(cuts)) if cuts else edges
