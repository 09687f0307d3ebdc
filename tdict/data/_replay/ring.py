"""Where a replay buffer's rows lie, and which of them are still stored.

Each environment's steps are numbered from 0, and each has a ring of `length` rows. The rings are
interleaved, so that one step of all environments is one run of *slots*:

    row id = step * envs + environment
    slot   = row id % capacity

A row's id is never used again, so it also tells whether the row has been overwritten.
"""

from typing import TypeAlias

import numpy as np
import torch

from ..._arrays.backend import Ndarray
from ..._ops.sampling import Random, check_generator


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


def runs(sizes: Ndarray) -> tuple[Ndarray, Ndarray]:
    """Return the run and the place in it of each item: `[2, 1]` gives `[0, 0, 1], [0, 1, 0]`."""
    owners = np.arange(len(sizes)).repeat(sizes)
    return owners, np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]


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
        envs, later = runs(counts - firsts)
        return np.asarray((firsts[envs] + later) % self.length * self.envs + envs)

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

    def are_stored(self, ids: Ndarray) -> Ndarray:
        """Return whether each row is still stored. Raise IndexError for an id that no row had."""
        ages = self._counts_at(ids) - 1 - ids // self.envs  # 0 for an environment's newest row
        if (lowest := np.minimum(ages, ids)).min(initial=0) < 0:
            raise IndexError(
                f"no row has had the id {ids.flat[lowest.argmin()]}. Pass the ids, or the index, "
                "that this buffer returned. Those from extend are -1 where it skipped a row"
            )
        return np.asarray(ages < self.length)

    def surely_has(self, ids: Ndarray) -> bool:
        """Return True if a quick test shows that all these rows are stored."""
        if not (isinstance(self.counts, int) and ids.size):
            return False
        stop = self.counts * self.envs  # the stored ids are one range
        lowest, highest = ids.item(ids.argmin()), ids.item(ids.argmax())
        return bool(max(stop - self.capacity, 0) <= lowest and highest < stop)

    def locate(self, ids: Ndarray) -> Ndarray:
        """Return the slot of each row id, or raise IndexError unless all are stored."""
        if not self.surely_has(ids) and not (is_stored := self.are_stored(ids)).all():
            raise IndexError(
                f"the row with the id {ids.flat[is_stored.argmin()]} has been overwritten. Read "
                "rows before more steps are added, or draw new ids"
            )
        return np.asarray(ids % self.capacity)
