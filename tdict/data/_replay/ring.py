"""Where a replay buffer's rows lie, and which of them are still stored.

Each environment's steps are numbered from 0, and each has a ring of `length` rows. The rings are
interleaved, so that one step of all environments is one run of *slots*:

    row id = step * envs + environment
    slot   = row id % capacity

A row's id is never used again, so it also tells whether the row has been overwritten.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Final, TypeAlias

import numpy as np
import torch

from ..._arrays.backend import Ndarray
from ..._ops.sampling import Random, check_generator

# Random numbers on the host, from a torch or a NumPy generator.


def integers(generator: Random, high: int, count: int) -> Ndarray:
    """Return `count` integers, drawn uniformly from 0 to `high - 1`."""
    # torch.randint takes 32 random bits modulo `high`, which favours low numbers in a large buffer.
    return (fractions(generator, count) * high).astype(np.int64)


def fractions(generator: Random, count: int) -> Ndarray:
    """Return `count` floats, drawn uniformly from 0 up to but not including 1."""
    if generator is None:
        return torch.rand(count, dtype=torch.float64, device="cpu").numpy()
    if isinstance(generator, np.random.Generator):
        return generator.random(count)
    check_generator(generator)
    device = generator.device
    if device.type == "mps":  # it has no float64, so it only seeds a generator on the host
        seed = torch.randint(2**31, (2,), generator=generator, device=device)
        return np.random.default_rng(seed.tolist()).random(count)
    drawn = torch.rand(count, generator=generator, dtype=torch.float64, device=device)
    return drawn.numpy(force=True)


# A number for each environment, or one int if it is the same for all.
PerEnv: TypeAlias = int | Ndarray


class Ring:
    """The counters of a replay buffer.

    Attributes:
        length: The most rows that each environment keeps.
        envs: The number of environments.
        capacity: The number of slots.
        counts: How many steps each environment has added so far. It is an int until one is skipped.
            An array here is replaced, and never changed in place.
    """

    def __init__(self, length: int, envs: int, counts: PerEnv = 0) -> None:
        self.length, self.envs, self.capacity = length, envs, length * envs
        self.counts = counts
        self._every_env = np.arange(envs)

    def __len__(self) -> int:
        if isinstance(self.counts, int):
            return min(self.counts, self.length) * self.envs
        return int(self.sizes().sum())

    def count_of_each(self) -> Ndarray:
        """Return `counts` as an array."""
        return np.full(self.envs, self.counts)

    def sizes(self) -> Ndarray:
        """Return how many rows each environment has stored."""
        return np.asarray(np.minimum(self.count_of_each(), self.length))

    def slots_of(self, steps: PerEnv) -> Ndarray:
        """Return the slots of `steps`, whose last dimension is broadcast over the environments."""
        return steps % self.length * self.envs + self._every_env

    def slots_since(self, earlier: PerEnv) -> Ndarray:
        """Return the slots of the stored rows that came after `counts` was `earlier`.

        They are ordered by environment, and then from oldest to newest.
        """
        counts = self.counts
        if isinstance(counts, int) and isinstance(earlier, int):
            first = max(earlier, counts - self.length)
            ids = np.arange(first * self.envs, counts * self.envs)
            return (ids % self.capacity).reshape(-1, self.envs).T.reshape(-1)
        firsts = np.maximum(earlier, self.count_of_each() - self.length)
        steps = firsts + np.arange((counts - firsts).max())[:, None]
        return np.asarray(self.slots_of(steps).T[(steps < counts).T])

    def draw(self, count: int, generator: Random) -> Ndarray:
        """Return the slots of `count` stored rows, drawn uniformly. There must be some."""
        stored = len(self)
        drawn = integers(generator, stored, count)
        if stored == self.capacity or isinstance(self.counts, int):
            return drawn
        sizes = self.sizes()
        if sizes.min() == sizes.max():  # as with an int, which is how a loaded buffer counts these
            return drawn
        ends = sizes.cumsum()
        envs = ends.searchsorted(drawn, "right")
        return np.asarray((drawn - (ends - sizes)[envs]) * self.envs + envs)

    def _counts_at(self, slots: Ndarray) -> PerEnv:
        """Return the count of the environment of each slot or row id."""
        return self.counts if isinstance(self.counts, int) else self.counts[slots % self.envs]

    def rows_after(self, slots: Ndarray) -> Ndarray:
        """Return how many newer rows its environment has, for the row in each slot."""
        places = slots if self.envs == 1 else slots // self.envs
        return np.asarray((self._counts_at(slots) - 1 - places) % self.length)

    def rows_before(self, slots: Ndarray) -> Ndarray:
        """Return how many older rows are stored for each slot. It is negative for an empty one."""
        counts = self._counts_at(slots)
        stored = (
            min(counts, self.length) if isinstance(counts, int) else np.minimum(counts, self.length)
        )
        return np.asarray(stored - 1 - self.rows_after(slots))

    def ids_of(self, slots: Ndarray) -> Ndarray:
        """Return the id of the row in each slot."""
        last_id = self._counts_at(slots) * self.envs - 1
        return np.asarray(slots + (last_id - slots) // self.capacity * self.capacity)

    def ages_of(self, ids: Ndarray) -> Ndarray:
        """Return how many steps ago each row id was added, which is 0 for the newest.

        The row has been overwritten if that is `length` or more, and is yet to come if it is
        negative.
        """
        return np.asarray(self._counts_at(ids) - 1 - ids // self.envs)


# Drawing sequences of a fixed length, uniformly from those that lie within one episode.
#
# A sequence is known by its last row. Rows are drawn at random, and kept if enough rows of their
# episode come before them. When few are kept, the draws go only to the *blocks* of slots that have
# such a row. So a call never has to look at every row.

_BLOCK: Final = 256
# The most rows that one pass works on, which bounds the temporary arrays.
_ROWS_AT_ONCE: Final = 1 << 16
_MOST_DEPTH: Final = np.iinfo(np.int32).max


class Sequences:
    """An index of how far each row lies into its episode. It lags behind until `catch_up`.

    Attributes:
        _depths: By slot, how many earlier rows the episode has. Some may since be overwritten.
        _deepest: By block, the largest of its `_depths`.
        _indexed: The ring's `counts` at the last `catch_up`.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring, blocks = ring, -(-ring.capacity // _BLOCK)
        self._depths = np.zeros(blocks * _BLOCK, np.int32)
        self._deepest = np.zeros(blocks, np.int32)
        self._indexed: PerEnv = 0

    def catch_up(self, is_last: Callable[[Ndarray], Ndarray]) -> None:
        """Index the new rows. `is_last` says whether the rows in some slots end an episode."""
        ring, depths = self._ring, self._depths
        if ring.counts is self._indexed:
            return
        counts = ring.count_of_each()
        oldest = np.maximum(counts - ring.length, 0)
        firsts = np.maximum(self._indexed, oldest)
        most, at_once = (counts - firsts).max(), max(_ROWS_AT_ONCE // ring.envs, 1)
        for start in range(0, most, at_once):
            # An environment with fewer new rows repeats its newest.
            new = np.arange(start, min(start + at_once, most))[:, None]
            steps = np.minimum(firsts + new, counts - 1)
            slots, previous = ring.slots_of(steps), ring.slots_of(steps - 1)
            is_first = is_last(previous) | (steps <= oldest)
            carried = steps[0] - 1 - depths[previous[0]]
            episode_starts = np.maximum.accumulate(np.where(is_first, steps, carried), 0)
            depths[slots] = np.minimum(steps - episode_starts, _MOST_DEPTH)
            blocks = np.unique(slots // _BLOCK)
            self._deepest[blocks] = depths.reshape(-1, _BLOCK)[blocks].max(1)
        self._indexed = ring.counts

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
        runs = np.minimum(self._depths[slots], self._ring.rows_before(slots)) + 1
        return np.where(slots < self._ring.capacity, runs, 0)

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
