"""An index of a replay buffer's episodes, for far offsets and for drawing sequences.

A sequence is known by its last row. Rows are drawn at random, and kept if enough rows of their
episode come before them. When few are kept, the draws go only to the *blocks* of slots that have
such a row. So a call never has to look at every row.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Final

import numpy as np

from ..._arrays.backend import Ndarray
from ..._ops.sampling import Random
from .ring import PerEnv, Ring, integers, runs

_BLOCK: Final = 256
# The most rows that one pass works on, which bounds the temporary arrays.
_ROWS_AT_ONCE: Final = 1 << 16
_MOST_DEPTH: Final = np.iinfo(np.int32).max


class Episodes:
    """Where each row lies in its episode. The index lags behind until `catch_up`.

    Attributes:
        _depths: By slot, how many earlier rows the episode has. Some may since be overwritten.
        _remaining: By slot, how many later rows it has. That is filled in when the next episode
            begins, and is `_MOST_DEPTH` until then.
        _deepest: By block, the largest of its `_depths`.
        _indexed: The ring's `counts` at the last `catch_up`.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring, blocks = ring, -(-ring.capacity // _BLOCK)
        self._depths = np.zeros(blocks * _BLOCK, np.int32)
        self._remaining = np.zeros(ring.capacity, np.int32)
        self._deepest = np.zeros(blocks, np.int32)
        self._indexed: PerEnv = 0

    def catch_up(self, is_last: Callable[[Ndarray], Ndarray]) -> None:
        """Index the new rows. `is_last` says whether the rows in some slots end an episode."""
        if (counts := self._ring.counts) is not self._indexed:
            slots = self._ring.slots_since(self._indexed)
            for start in range(0, len(slots), _ROWS_AT_ONCE):
                self._index(slots[start : start + _ROWS_AT_ONCE], is_last)
            self._indexed = counts

    def _index(self, slots: Ndarray, is_last: Callable[[Ndarray], Ndarray]) -> None:
        """Index `slots`, which are ordered by environment and then from oldest to newest."""
        ring, depths, places = self._ring, self._depths, np.arange(len(slots))
        previous, has_previous = (slots - ring.envs) % ring.capacity, ring.rows_before(slots) > 0
        follows_end = has_previous & is_last(previous)
        continues = has_previous & ~follows_end
        # Depths count on from a *head*: a row that begins an episode, or follows an indexed row.
        is_head = ~continues
        is_head[1:] |= previous[1:] != slots[:-1]
        heads = np.maximum.accumulate(np.where(is_head, places, 0))
        new_depths = places - heads + (depths[previous[heads]] + np.int64(1)) * continues[heads]
        depths[slots] = np.minimum(new_depths, _MOST_DEPTH)
        self._remaining[slots] = _MOST_DEPTH
        blocks = np.unique(slots // _BLOCK)
        self._deepest[blocks] = depths.reshape(-1, _BLOCK)[blocks].max(1)
        if len(lasts := previous[follows_end]):
            episodes, back = runs(self._run_lengths(lasts))
            self._remaining[(lasts[episodes] - back * ring.envs) % ring.capacity] = back

    def reach(self, slots: Ndarray, *, backwards: bool) -> Ndarray:
        """Return how far each row is from its episode's first or last row, stored or not."""
        return np.asarray((self._depths if backwards else self._remaining)[slots])

    def draw(self, count: int, length: int, generator: Random) -> Ndarray:
        """Return the slots of `count` sequences, with the shape `(count, length)`."""
        ring, tries = self._ring, 2 * count + 16
        lasts = self._that_fit(ring.draw(tries, generator), length)
        if len(lasts) < max(count, 1):
            blocks = self._blocks_that_fit(length)
            if not len(blocks):
                raise ValueError(
                    f"no stored episode has {length} rows, as the longest has {self._longest()}. "
                    "Lower the length, add more steps first, or pass offsets=range(length), "
                    "which pads short episodes and gives a mask"
                )
            while len(lasts) < count:
                tries = min(4 * tries, _ROWS_AT_ONCE)
                block, place = np.divmod(integers(generator, len(blocks) * _BLOCK, tries), _BLOCK)
                lasts = np.append(lasts, self._that_fit(blocks[block] * _BLOCK + place, length))
        return (lasts[:count, None] + np.arange(1 - length, 1) * ring.envs) % ring.capacity

    def _run_lengths(self, slots: Ndarray) -> Ndarray:
        """Return the length of the longest sequence that ends at each slot, or 0 if it is empty."""
        lengths = np.minimum(self._depths[slots], self._ring.rows_before(slots)) + 1
        return np.where(slots < self._ring.capacity, lengths, 0)

    def _that_fit(self, slots: Ndarray, length: int) -> Ndarray:
        return slots[self._run_lengths(slots) >= length]

    def _blocks_that_fit(self, length: int) -> Ndarray:
        """Return the blocks in which some sequence of `length` rows ends."""
        ring, fits = self._ring, self._deepest >= min(length - 1, _MOST_DEPTH)
        if length > ring.length or not fits.any():
            return np.zeros(0, np.int64)
        # The depths of the oldest rows may count rows that are gone, so those blocks are read.
        oldest = ring.count_of_each() - ring.sizes()
        doubtful = np.unique(ring.slots_of(oldest + np.arange(length - 1)[:, None]) // _BLOCK)
        doubtful = doubtful[fits[doubtful]]
        fits[doubtful] = self._longest_in(doubtful) >= length
        return np.flatnonzero(fits)

    def _longest_in(self, blocks: Ndarray) -> Ndarray:
        return np.asarray(self._run_lengths(blocks[:, None] * _BLOCK + np.arange(_BLOCK)).max(1))

    def _longest(self) -> int:
        """Return the most stored rows that any episode has."""
        lengths = range(1, int(self._deepest.max()) + 2)
        return bisect_left(lengths, True, key=lambda n: not len(self._blocks_that_fit(n)))  # noqa: FBT003
