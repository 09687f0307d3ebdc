"""Priorities, in a binary sum tree that draws a whole minibatch at once."""

from math import log
from typing import Final

import numpy as np

from ..._arrays import kernels
from ..._arrays.backend import Ndarray
from ..._ops.sampling import Random
from ..._tree.commit import assign_all
from .ring import PerEnv, Ring, fractions

# Any number of weights up to this size have a finite sum.
MOST_WEIGHT: Final = 1e280


class Priorities:
    """The weight of each slot, which is `priority ** alpha`, or 0 if the slot is empty.

    New rows get their weights in `catch_up`.

    Attributes:
        highest: The highest priority so far, which new rows get. It starts at 1.
        weights: The tree's leaves, by slot.
        _tree: The sum tree, as `kernels` describes it.
        _indexed: The ring's `counts` at the last `catch_up`.
    """

    def __init__(self, ring: Ring, alpha: float) -> None:
        self._ring, self._alpha, self.highest = ring, alpha, 1.0
        self._tree = np.zeros(2 << (ring.capacity - 1).bit_length())
        self.weights = self._tree[len(self._tree) // 2 :]
        self._indexed: PerEnv = 0

    def __setitem__(self, slots: Ndarray, weights: Ndarray) -> None:
        """Set the weights of `slots`. As an assignment, this is not left half done by Ctrl-C."""
        kernels.set_weights(self._tree, slots, weights)

    def restore(self, weights: Ndarray, highest: float) -> None:
        """Set the weights of the first slots, for the rows that the ring already counts."""
        self[np.arange(len(weights))], self.highest = np.array(weights, np.float64), highest
        self._indexed = self._ring.counts

    def catch_up(self) -> None:
        """Give the highest priority so far to the rows that were added since the last call."""
        if (counts := self._ring.counts) is not self._indexed:
            new_slots = self._ring.slots_since(self._indexed)
            self[new_slots] = np.full(len(new_slots), self.highest**self._alpha)
            self._indexed = counts

    def update(self, ids: Ndarray, priorities: Ndarray) -> None:
        """Set the `priorities` of the rows with these `ids`, unless they have been overwritten."""
        ring, most = self._ring, priorities.item(priorities.argmax())  # or NaN, if there is one
        if not (priorities.item(priorities.argmin()) >= 0 and most < np.inf):
            at = int(np.argmin((priorities >= 0) & np.isfinite(priorities)))
            raise ValueError(
                f"expected priorities that are finite and not negative, got {priorities[at]} at "
                f"position {at}. Pass errors.abs(), and check the errors for NaN"
            )
        if most > 1 and self._alpha * log(most) > log(MOST_WEIGHT):
            raise ValueError(f"the priority {most} is too large to add up. Clamp the priorities")
        if not ring.surely_has(ids) and not (is_stored := ring.are_stored(ids)).all():
            ids, priorities = ids[is_stored], priorities[is_stored]
            most = float(priorities.max(initial=0))
        self.catch_up()
        weights = (self, ids % ring.capacity, priorities**self._alpha)
        assign_all([weights, (vars(self), "highest", max(self.highest, most))])

    def draw(self, count: int, generator: Random) -> tuple[Ndarray, Ndarray]:
        """Return `count` slots, drawn in proportion to their weights, and those weights."""
        self.catch_up()
        if not (total := self._tree.item(1)) > 0:
            raise ValueError(
                "every stored row has the priority 0, so none can be drawn. Add a small number to "
                "the priorities, as in errors.abs() + 1e-6"
            )
        slots = np.empty(count, np.int64)
        kernels.find_slots(self._tree, fractions(generator, count) * total, slots)
        return slots, self.weights[slots]
