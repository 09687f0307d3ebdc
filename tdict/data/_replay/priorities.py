"""Priorities, in a sum tree that draws a whole minibatch at once.

Each node holds the sum of its 16 children. That is wider than the usual two, since each level
costs a few NumPy calls, whatever its width.
"""

from itertools import pairwise
from math import log
from typing import Final

import numpy as np

from ..._arrays.backend import Ndarray
from ..._ops.sampling import Random
from ..._tree.commit import assign_all
from .ring import PerEnv, Ring, fractions

_WIDTH: Final = 16
# The top level has at most this many nodes, and is searched through its running sum.
_MOST_ON_TOP: Final = 1024
# A product with this vector adds up a node's children, several times faster than `sum(1)`.
_SUM: Final = np.ones(_WIDTH)
# A product with this matrix gives, for each child, the sum of the children before it.
_SUM_BEFORE: Final = np.tril(np.ones((_WIDTH, _WIDTH)), -1)
# Any number of weights up to this size have a finite sum.
MOST_WEIGHT: Final = 1e280


class Priorities:
    """The weight of each slot, which is `priority ** alpha`, or 0 if the slot is empty.

    New rows get their weights in `catch_up`, and the sums above them follow when they are needed.

    Attributes:
        highest: The highest priority so far, which new rows get. It starts at 1.
        weights: The tree's leaves, by slot.
        _levels: The leaves, and then each level of sums.
        _stale: Slots whose ancestors have not been added up since their weights changed.
        _indexed: The ring's `counts` at the last `catch_up`.
    """

    def __init__(self, ring: Ring, alpha: float) -> None:
        self._ring, self._alpha, self.highest = ring, alpha, 1.0
        top, depth = ring.capacity, 0
        while top > _MOST_ON_TOP:
            top, depth = -(-top // _WIDTH), depth + 1
        self._levels = [np.zeros(top * _WIDTH**level) for level in range(depth, -1, -1)]
        self.weights = self._levels[0]
        self._stale: list[Ndarray] = []
        self._indexed: PerEnv = 0

    def restore(self, weights: Ndarray, highest: float) -> None:
        """Set the weights of the first slots, for the rows that the ring already counts."""
        self._set(np.arange(len(weights)), weights, highest)
        self._indexed = self._ring.counts

    def catch_up(self) -> None:
        """Give the highest priority so far to the rows that were added since the last call."""
        if (counts := self._ring.counts) is not self._indexed:
            new_slots = self._ring.slots_since(self._indexed)
            self._set(new_slots, self.highest**self._alpha, self.highest)
            self._indexed = counts

    def update(self, ids: Ndarray, priorities: Ndarray) -> None:
        """Set the `priorities` of the rows with these `ids`, unless they have been overwritten."""
        ring, most = self._ring, float(priorities.max())
        if not (priorities.min() >= 0 and most < np.inf):
            at = int(np.argmin((priorities >= 0) & np.isfinite(priorities)))
            raise ValueError(
                f"expected priorities that are finite and not negative, got {priorities[at]} at "
                f"position {at}. Pass errors.abs(), and check the errors for NaN"
            )
        if most > 1 and self._alpha * log(most) > log(MOST_WEIGHT):
            raise ValueError(f"the priority {most} is too large to add up. Clamp the priorities")
        if not (is_stored := ring.are_stored(ids)).all():
            ids, priorities = ids[is_stored], priorities[is_stored]
            most = float(priorities.max(initial=0))
        self.catch_up()
        self._set(ids % ring.capacity, priorities**self._alpha, max(self.highest, most))

    def _set(self, slots: Ndarray, weights: Ndarray | float, highest: float) -> None:
        self._stale.append(slots)
        assign_all([(self.weights, slots, weights), (vars(self), "highest", highest)])
        if len(self._stale) > 3 or len(slots) > _MOST_ON_TOP:
            self._add_up()

    def _add_up(self) -> None:
        """Recompute each stale sum from its children. Adding differences would let sums drift."""
        if not self._stale:
            return
        nodes = np.concatenate(self._stale)
        for children, sums in pairwise(self._levels):
            if len(nodes) > len(sums):
                sums[:] = children.reshape(-1, _WIDTH) @ _SUM
            else:
                nodes = nodes // _WIDTH
                sums[nodes] = children.reshape(-1, _WIDTH).take(nodes, 0) @ _SUM
        self._stale = []

    def draw(self, count: int, generator: Random) -> tuple[Ndarray, Ndarray]:
        """Return `count` slots, drawn in proportion to their weights, and those weights."""
        self.catch_up()
        self._add_up()
        slots = self._descend(fractions(generator, count))
        weights = self.weights[slots]
        # Rounding can carry a draw just past a node's last child that has any weight.
        while not weights.all():
            empty = np.flatnonzero(weights == 0)
            slots[empty] = self._descend(fractions(generator, len(empty)))
            weights = self.weights[slots]
        return slots, weights

    def _descend(self, shares: Ndarray) -> Ndarray:
        """Return the slots at these `shares` of the way through the total weight."""
        *lower, top = self._levels
        sums = np.zeros(len(top) + 1)
        top.cumsum(out=sums[1:])
        if not sums[-1] > 0:
            raise ValueError(
                "every stored row has the priority 0, so none can be drawn. Add a small number to "
                "the priorities, as in errors.abs() + 1e-6"
            )
        left = shares * sums[-1]
        nodes = sums[1:-1].searchsorted(left, "right")
        left -= sums[nodes]
        draws = np.arange(len(shares))
        for level in reversed(lower):
            before = _SUM_BEFORE @ level.reshape(-1, _WIDTH).take(nodes, 0).T
            child = np.add.reduce(before[1:] <= left, 0, np.int8)
            left -= before[child, draws]
            nodes = nodes * _WIDTH + child
        return np.asarray(nodes)
