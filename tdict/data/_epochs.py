"""Planning an epoch: an order of the rows, and the edges at which it is cut into minibatches.

The plan does not depend on the number of ranks. Rank `r` of `n` takes minibatches `r`, `r + n` and
so on, so after any whole step the ranks have together seen the start of the order:

    order    7 2 | 5 0 3 | 1 | 8 4 | 6 9
    rank      0      1     0    1    0 | 1      the last minibatch is split, to fill the last step

With a budget of elements, the number of minibatches depends on the order. So one number near the
top of the range is fixed for all epochs. An order that needs fewer has its last minibatches split,
and one that needs more is drawn again.
"""

import heapq
import math
import zlib
from array import array
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Final, NamedTuple

import numpy as np

from .._arrays.backend import Ndarray, copy_array, is_array, to_ndarray
from .._arrays.packing import is_packable
from .._arrays.segments import element_index, offsets_of
from .._ops.rows import Rows
from .._ops.sampling import check_lengths, row_lengths
from .._ops.take import take
from .._storage.manifest import raw_bytes
from .._tree.coerce import as_batch, as_path, is_empty_batch, require_rows
from .._tree.node import Node
from .._tree.values import arrays_in, as_ndarray, describe, is_mapping, read_table_column, unwrap
from .._tree.walk import leaves, unbind_first
from ._shards.dataset import ShardedDataset
from ._shards.scanning import lengths_in_blocks
from ._shards.table import Table

# Rows are cut this many at a time, which bounds the temporary arrays.
_BLOCK: Final = 1 << 18
# With padding, the rows for about this many minibatches are sorted by length together.
_POOL: Final = 200
# The number of minibatches is fixed by planning up to this many epochs, with this many rows in all.
_TRIAL_EPOCHS: Final = 16
_TRIAL_ROWS: Final = 1 << 17


class Plan(NamedTuple):
    """An epoch. Minibatch `i` is `order[edges[i]:edges[i + 1]]`."""

    order: Ndarray
    edges: Ndarray


class Position(NamedTuple):
    """A place in an epoch. It is the same on all ranks.

    Attributes:
        epoch: The epoch.
        origin: How far into the epoch's order the run with this number of ranks began.
        steps: The minibatches that each rank has taken since.
        world_size: That number of ranks.
        fitted: Whether the epoch is fitted to the fixed number of minibatches. One that was begun
            with a state of version 1 is not.
    """

    epoch: int
    origin: int = 0
    steps: int = 0
    world_size: int = 1
    fitted: bool = True


@dataclass
class Planner:
    """Plans any epoch from the sampler's options and the rows' lengths, and keeps the latest."""

    rows: int
    size: int
    by: str | None
    padded: bool
    shuffle: bool
    seed: int
    drop_last: bool
    checksum: int
    lengths: Ndarray | None

    def __post_init__(self) -> None:
        self._drawn: dict[tuple[int, int], Plan] = {}
        self._attempts: dict[int, int] = {}  # by epoch, the draw that fits

    def _draw(self, epoch: int, attempt: int = 0) -> Plan:
        if (epoch, attempt) not in self._drawn:
            self._drawn.clear()  # so that two epochs are not in memory at once
            words = [self.seed % 2**32, self.seed // 2**32 % 2**32, epoch % 2**32]
            # NumPy promises the same numbers forever only for this class.
            random = np.random.RandomState([*words, attempt] if attempt else words)
            self._drawn[epoch, attempt] = self._cut(random if self.shuffle else None)
        return self._drawn[epoch, attempt]

    def _cut(self, random: np.random.RandomState | None) -> Plan:
        order: Ndarray = np.arange(self.rows, dtype=np.uint32 if self.rows <= 2**32 else np.int64)
        if random is not None:
            random.shuffle(order)
        size = min(self.size, 2**62)
        if self.lengths is None:
            end = self.rows - self.rows % size if self.drop_last else self.rows
            return Plan(order, np.append(np.arange(0, end, size), end))
        if self.padded:
            return _cut_by_longest(order, self.lengths, size, random)
        edges = _cut_by_total(order, self.lengths, size)
        if self.drop_last and self.rows:
            room_in_last = size - int(self.lengths[order[edges[-2] :]].sum())
            edges = edges[:-1] if room_in_last >= int(self.lengths.max(initial=1)) else edges
        return Plan(order, edges)

    @cached_property
    def _count(self) -> int:
        """The number of minibatches in every epoch, before it is evened out among the ranks."""
        if self.lengths is None:
            return self.rows // self.size if self.drop_last else -(-self.rows // self.size)
        if not (self.shuffle and self.rows):
            return len(self._draw(0).edges) - 1
        trials = min(max(_TRIAL_ROWS // self.rows, 1), _TRIAL_EPOCHS)
        trial_edges = (self._draw(epoch).edges for epoch in range(trials))
        count, rows = max((len(edges) - 1, int(edges[-1])) for edges in trial_edges)
        # Few trials need a margin. The count varies by at most about the root of the unused room.
        unused = max(count - int(self.lengths.sum(dtype=np.int64)) // self.size - 1, 0)
        return count + min(math.isqrt(unused) // trials, (rows - count) // 2)

    def _fitted(self, epoch: int) -> Plan:
        """Return the epoch's first draw that can be split into the fixed number of minibatches."""
        count, attempt = self._count, self._attempts.get(epoch, 0)
        while not len(edges := self._draw(epoch, attempt).edges) - 1 <= count <= edges[-1]:
            attempt += 1
        self._attempts[epoch] = attempt
        return self._draw(epoch, attempt)

    def steps(self, ranks: int) -> int:
        """Return the number of steps that each of `ranks` takes in a whole epoch."""
        return self._steps_for(self._count, self.rows, ranks)

    def _steps_for(self, minibatches: int, rows: int, ranks: int) -> int:
        steps = minibatches // ranks if self.drop_last else -(-minibatches // ranks)
        if rows < steps * ranks:
            raise ValueError(
                f"{rows} rows cannot give each of {ranks} ranks {steps} minibatches without "
                "repeating a row. Raise the size, use fewer ranks, or pass drop_last=True. If "
                "this is the end of a resumed epoch, go on to the next epoch"
            )
        return steps

    def plan(self, position: Position) -> Plan:
        """Return the minibatches from the `position`'s origin on, in whole steps of its ranks."""
        epoch, origin, _, ranks, fitted = position
        order, edges = self._fitted(epoch) if fitted else self._draw(epoch)
        edges = np.append(origin, edges[edges.searchsorted(origin, "right") :])
        minibatches = self._count if fitted and not origin else len(edges) - 1
        count = ranks * self._steps_for(minibatches, int(edges[-1]) - origin, ranks)
        return Plan(order, _split(edges[: count + 1], count, ranks))

    def steps_left(self, position: Position) -> int:
        """Return the number of steps between `position` and the end of its epoch."""
        return (len(self.plan(position).edges) - 1) // position.world_size - position.steps

    def for_ranks(self, position: Position, ranks: int) -> Position:
        """Return the same place in the epoch, for a run with this number of `ranks`."""
        if position.world_size == ranks:
            return position
        edges, taken = self.plan(position).edges, position.steps * position.world_size
        origin = self.rows if taken == len(edges) - 1 else int(edges[taken])
        return position._replace(origin=origin, steps=0, world_size=ranks)


def _follow(nexts: Ndarray, edges: "array[int]") -> None:
    """Cut a block that starts at the last of `edges`, and add the ends of its minibatches.

    A minibatch that starts at row `i` of the block ends before row `nexts[i]`.
    """
    ends, start, at, count = nexts.data, edges[-1], 0, len(nexts)
    while at < count:
        at = ends[at]
        edges.append(start + at)


def _cut_by_total(order: Ndarray, lengths: Ndarray, size: int) -> Ndarray:
    """Return the edges of runs of rows, each with as many as have `size` elements in all."""
    edges = array("q", [0])
    while (start := edges[-1]) < len(order):
        offsets = offsets_of(lengths[order[start : start + _BLOCK]])
        _follow(offsets.searchsorted(offsets[:-1] + min(size, offsets[-1]), "right") - 1, edges)
        if edges[-1] < len(order) and edges[-2] > start:
            edges.pop()  # the block's last minibatch may have room for rows of the next block
    return np.frombuffer(edges, np.int64)


def _cut_by_longest(
    order: Ndarray, lengths: Ndarray, size: int, random: np.random.RandomState | None
) -> Plan:
    """Return minibatches of rows of similar length, which pad to at most `size` elements."""
    edges = array("q", [0])
    typical_rows = size * len(order) // max(int(lengths.sum(dtype=np.int64)), 1)
    pool_rows = min(_POOL * max(typical_rows, 1), _BLOCK)
    for start in range(0, len(order), pool_rows):
        pool = order[start : start + pool_rows]
        pool[:] = pool[(-lengths[pool].astype(np.int64)).argsort(kind="stable")]
        fitting = size // np.maximum(lengths[pool], 1).astype(np.int64)
        _follow(np.minimum(np.arange(len(pool)) + fitting, len(pool)), edges)
    cuts = np.frombuffer(edges, np.int64)
    if random is None or not len(order):
        return Plan(order, cuts)
    shuffled = random.permutation(len(cuts) - 1)  # or each pool would run from long to short
    rearranged, new_cuts = np.empty_like(order), offsets_of(np.diff(cuts)[shuffled])
    step = max(_BLOCK * len(shuffled) // len(order), 1)
    for start in range(0, len(shuffled), step):
        starts, offsets = cuts[shuffled[start : start + step]], new_cuts[start : start + step + 1]
        rearranged[offsets[0] : offsets[-1]] = order[element_index(starts, offsets - offsets[0])]
    return Plan(rearranged, new_cuts)


def _split(edges: Ndarray, count: int, ranks: int) -> Ndarray:
    """Return `edges`, with as many more as make `count` minibatches."""
    missing = count - (len(edges) - 1)
    if not missing:
        return edges
    # Halve the largest among the last minibatches that have several rows.
    halvable = np.flatnonzero(np.diff(edges) > 1)[-max(ranks, missing) :]
    largest = [(int(edges[i] - edges[i + 1]), int(edges[i])) for i in halvable]
    heapq.heapify(largest)
    cuts = []
    for _ in range(missing):
        negative_rows, start = heapq.heappop(largest)
        half = -negative_rows // 2
        cuts.append(start + half)
        heapq.heappush(largest, (-half, start))
        heapq.heappush(largest, (negative_rows + half, start + half))
    return np.insert(edges, edges.searchsorted(sorted(cuts)), sorted(cuts))


# What a sampler needs to know about its data: the rows' lengths, and a checksum.

# The checksum covers this many rows, evenly spaced.
_ROWS_IN_CHECKSUM: Final = 16
# The order of this many rows takes 512 GiB on each rank.
_MOST_ROWS: Final = 1 << 36


class DataFacts:
    """Facts about a batch, its `rows`, a `ShardedDataset`, or any other dataset with a length.

    Attributes:
        count: The number of rows.
        by: What the lengths are of, in words, or None without `by`.
        lengths: Each row's length, or None without `by`.
        checksum: A number that is very unlikely to be the same for other data.
    """

    by: str | None = None
    lengths: Ndarray | None = None

    def __init__(self, data: object, by: object, size: int) -> None:
        data = data._batch if isinstance(data, Rows) else data
        data = as_batch(data) if is_mapping(data) else data
        if not isinstance(data, Sized):
            raise TypeError(f"expected a batch or a dataset with a length, got {describe(data)}")
        if isinstance(data, Node):
            self.count = 0 if is_empty_batch(data) else require_rows(data)
        else:
            self.count = _MOST_ROWS + 1
            with suppress(OverflowError):
                self.count = len(data)
        if self.count > _MOST_ROWS:
            raise ValueError(f"a sampler plans at most {_MOST_ROWS} rows. Take a part at a time")
        source = data._table if isinstance(data, ShardedDataset) else data
        if by is not None:
            self.by, self.lengths = _lengths(source, self.count, by, size)
        self.checksum = zlib.crc32(b"" if self.lengths is None else self.lengths.data)
        if isinstance(source, (Node, Table)) and self.count:
            # The stored rows are read, since a transform may return something else each time.
            rows = np.arange(_ROWS_IN_CHECKSUM) * (self.count - 1) // (_ROWS_IN_CHECKSUM - 1)
            rows = np.unique(rows)
            batch = take(source, rows) if isinstance(source, Node) else source.stored(rows)
            for sample in unbind_first(batch):
                self.checksum = _checksum(sample, self.checksum)
        if isinstance(source, Table):
            self.checksum = source.checksum(self.checksum)


def _lengths(data: object, count: int, by: object, size: int) -> tuple[str, Ndarray]:
    """Return a name for the sampler's `by`, and each row's length, which must fit `size`."""
    keys = by if isinstance(by, list) else [by]
    paths = [as_path(key) for key in keys if isinstance(key, (str, tuple))]
    if not paths or len(paths) < len(keys):
        paths, parts = [], [_given_lengths(by, count)]
    elif isinstance(data, Table):
        parts = [lengths_in_blocks(data, path) for path in paths]
    elif isinstance(data, Node):
        parts = [_given_lengths(row_lengths(data, path), count) for path in paths if count]
    else:
        raise TypeError(
            f"a key in by= needs a batch or a ShardedDataset, got {describe(data)}. Pass an array "
            "with each row's length instead"
        )
    lengths = np.zeros(count, np.uint32 if size < 2**32 else np.int64)
    for blocks in parts:
        start = 0
        for block in blocks:
            totals = lengths[start : start + len(block)] + block
            check_lengths(totals, size, paths[0] if len(paths) == 1 else (), start)
            lengths[start : start + len(block)] = totals
            start += len(block)
    return " + ".join(map(".".join, paths)) or "an array", lengths


def _given_lengths(by: object, count: int) -> Iterator[Ndarray]:
    by = read_table_column(by)
    lengths = to_ndarray(by) if is_array(by) else as_ndarray(by)
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise TypeError(
            f"by= takes a key, a list of keys or an int for each row, got {describe(by)}"
        )
    if len(lengths) != count or lengths.min(initial=0) < 0 or lengths.max(initial=0) >= 2**62:
        raise ValueError(
            f"by= needs a length from 0 up for each of the {count} rows, got {len(lengths)} from "
            f"{lengths.min(initial=0)} to {lengths.max(initial=0)}"
        )
    return (lengths[start : start + _BLOCK].astype(np.int64) for start in range(0, count, _BLOCK))


def _checksum(sample: Node, checksum: int) -> int:
    """Return `checksum`, extended by the arrays and the strings in `sample`."""
    for _, leaf in sorted(leaves(sample), key=lambda pair: pair[0]):
        value = unwrap(leaf)
        if isinstance(value, str):
            checksum = zlib.crc32(value.encode(errors="surrogatepass"), checksum)
        for part in arrays_in(value, is_packable):
            checksum = zlib.crc32(raw_bytes(copy_array(part)).data, checksum)
    return checksum
