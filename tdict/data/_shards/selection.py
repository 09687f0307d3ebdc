"""The one form of a subset, a mix and a join of datasets.

A *chain* is some sources, such as shards, end to end. A *selection* picks rows of a chain. A
dataset is a tree in which each leaf has a selection, which its neighbours usually share:

    subset   picks from each selection's row numbers
    cat      chains the distinct shards of all the datasets, and joins their row numbers
    |        puts the leaves of two trees in one

No result refers to the datasets that it was made from, so a read costs the same at any depth.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, Final, Generic, Protocol, TypeVar

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray, is_array, to_ndarray
from ..._arrays.segments import offsets_of
from ..._tree.errors import add_path
from ..._tree.index import index_arrays
from ..._tree.node import Node, Path, build_like, untyped
from ..._tree.values import as_ndarray, describe, read_table_column
from ..._tree.walk import find, leaves, rebuild
from .._row_checker import with_leaves
from .readers import Arena, Reader, Request, ShardFile, arena_for, reader_for

# Row numbers are worked on this many at a time, which bounds the temporary arrays.
ROWS_AT_ONCE: Final = 1 << 16
# Rows that are read in order get read-ahead if they lie in runs of about this many.
_LONG_RUN: Final = 64

Rows = range | Ndarray


class Source(Protocol):
    """Something that has rows. Sources with one `identity` have the same rows."""

    @property
    def rows(self) -> int: ...
    @property
    def identity(self) -> Hashable: ...


S = TypeVar("S", bound=Source)


class Chain(Generic[S]):
    """Sources end to end. The rows of source `i` are numbered from `edges[i]`."""

    def __init__(self, sources: Sequence[S]) -> None:
        self.sources = sources
        self.edges = offsets_of(np.array([source.rows for source in sources], np.int64))
        self.rows, self._ends = int(self.edges[-1]), self.edges[1:]

    def locate(self, rows: Ndarray) -> tuple[Ndarray, Ndarray]:
        """Return the number of each row's source, and the row's number within it."""
        numbers = self._ends.searchsorted(rows, "right")
        return numbers, rows - self.edges[numbers]


class Shards(Chain[ShardFile]):
    """A chain of shards.

    Attributes:
        readers: By path, those of the entries that are read from these shards.
    """

    def __init__(self, sources: Sequence[ShardFile]) -> None:
        super().__init__(sources)
        self.readers: dict[Path, Reader] = {}

    @cached_property
    def arena(self) -> Arena | None:
        """Where the shards are mapped, or None if they cannot be."""
        return arena_for(self.sources)

    def request(self, rows: Ndarray, *, is_in_order: bool) -> Request:
        """Return the request for `rows`. Long runs are not mapped, so that they get read-ahead."""
        size, flat = Size(rows.shape), rows.ravel()
        shards, firsts = self.locate(flat)
        if is_in_order:
            starts = np.flatnonzero((np.diff(flat, prepend=-2) != 1) | (firsts == 0))
            if len(starts) <= len(flat) // _LONG_RUN + 2:
                counts = np.diff(starts, append=len(flat))
                return Request(self.sources, None, shards[starts], firsts[starts], counts, size)
        arena = self.arena if self.arena is not None and self.arena.map(shards) else None
        return Request(self.sources, arena, shards, firsts, None, size)


C = TypeVar("C", bound=Chain[Any])


class Selection(Generic[C]):
    """Rows of a chain, in any order and with repeats.

    Attributes:
        chain: The chain.
        rows: Their numbers in it. An array takes 4 bytes a row if it can.
        is_whole: Whether they are all its rows, in order.
    """

    def __init__(self, chain: C, rows: Rows | None = None) -> None:
        self.chain, self.rows = chain, range(chain.rows) if rows is None else rows
        self.is_whole = isinstance(self.rows, range) and self.rows == range(chain.rows)

    def at(self, index: Rows) -> Ndarray:
        """Return the chain's numbers for these of the selected rows, which must exist."""
        index = np.arange(index.start, index.stop, index.step) if type(index) is range else index
        if isinstance(self.rows, range):
            numbers = index if self.is_whole else self.rows.start + self.rows.step * index
            return np.asarray(numbers)
        return self.rows.take(index).astype(np.int64)

    def blocks(self) -> Iterator[Ndarray]:
        """Yield the chain's numbers for all the selected rows, a few at a time."""
        return map(self.at, blocks_of(len(self.rows)))

    def subset(self, index: slice | Ndarray) -> Selection[C]:
        """Return the selection for a result of `as_index`."""
        if isinstance(index, slice):
            return Selection(self.chain, self.rows[index])
        parts = (index[block.start : block.stop] for block in blocks_of(len(index)))
        count = len(self.rows)
        if index.dtype == bool:
            blocks = (rows[mask] for rows, mask in zip(self.blocks(), parts, strict=True))
        else:
            blocks = (self.at(part.astype(np.int64) % count) for part in parts)
        return _packed(self.chain, blocks, size_of(index, count))


def blocks_of(count: int, size: int = ROWS_AT_ONCE) -> Iterator[range]:
    """Yield the first `count` row numbers, `size` at a time."""
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def joined(blocks: Iterable[Ndarray], count: int, dtype: type[np.integer[Any]]) -> Ndarray:
    """Return the `count` numbers in `blocks` as one array, without holding them twice."""
    numbers, start = np.empty(count, dtype), 0
    for block in blocks:
        numbers[start : start + len(block)] = block
        start += len(block)
    return numbers


def _packed(chain: C, blocks: Iterable[Ndarray], count: int) -> Selection[C]:
    return Selection(chain, joined(blocks, count, np.uint32 if chain.rows <= 2**32 else np.int64))


def concatenate(parts: Sequence[Selection[C]]) -> Selection[C]:
    """Return the rows of all `parts`, over a chain that has each of their sources once."""
    distinct = {source.identity: source for part in parts for source in part.chain.sources}
    chain, count = type(parts[0].chain)([*distinct.values()]), sum(len(p.rows) for p in parts)
    if count == chain.rows and all(part.is_whole for part in parts):
        return Selection(chain)
    first_rows = dict(zip(distinct, chain.edges.tolist(), strict=False))

    def renumbered(part: Selection[C]) -> Iterator[Ndarray]:
        starts = np.array([first_rows[source.identity] for source in part.chain.sources], np.int64)
        located = map(part.chain.locate, part.blocks())
        return (starts[numbers] + within for numbers, within in located)

    return _packed(chain, (block for part in parts for block in renumbered(part)), count)


def as_index(index: object, count: int) -> slice | Ndarray:
    """Return the argument of `subset` as a slice, a mask or row numbers, checked and not copied."""
    if isinstance(index, range):
        as_index([*index[:1], *index[-1:]], count)
        index = np.arange(index.start, index.stop, index.step)
    if isinstance(index, slice):
        return index
    index = read_table_column(index)
    rows = to_ndarray(index) if is_array(index) else as_ndarray(index)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise TypeError(
            f"expected a slice, row numbers or a flag for each row, got {describe(index)}. To "
            'filter, write [test(row) for row in ShardedDataset(data, keys=["key"])]'
        )
    if rows.dtype == bool and len(rows) != count:
        raise IndexError(f"expected a flag for each of the {count} rows, got {len(rows)} flags")
    if rows.dtype != bool and rows.size:
        for row in (int(rows.min()), int(rows.max())):
            if not -count <= row < count:
                raise IndexError(f"row {row} is out of range for a dataset of {count} rows")
    return rows


def size_of(index: slice | Ndarray, count: int) -> int:
    """Return how many of `count` rows a result of `as_index` picks."""
    if isinstance(index, slice):
        return len(range(count)[index])
    return int(np.count_nonzero(index)) if index.dtype == bool else len(index)


def row_numbers(index: object, count: int) -> Ndarray:
    """Return an index of any shape as checked row numbers, counted from 0."""
    if isinstance(index, str):
        raise TypeError(f"a dataset is indexed by rows. For an entry, write data[:][{index!r}]")
    return index_arrays(untyped({}, Size([count])), index)[0]


# Trees whose leaves are `Stored`. The batch size of such a tree is that of the whole dataset.


class Stored:
    """One entry of a dataset."""

    def __init__(self, selection: Selection[Shards], reader: Reader) -> None:
        self.selection, self.reader, self.description = selection, reader, reader.description

    @classmethod
    def at(cls, path: Path, selection: Selection[Shards]) -> Stored:
        """Return the entry at `path` in the shards of `selection`."""
        shards = selection.chain
        if path not in shards.readers:
            shards.readers[path] = reader_for(path, shards.sources)
        return cls(selection, shards.readers[path])

    def __repr__(self) -> str:
        return self.description


class Requests(dict[Selection[Shards], Request]):
    """For some rows of a dataset, the request of each selection. It is made on first use."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.size = Size([len(rows)] if isinstance(rows, range) else rows.shape)

    def __missing__(self, selection: Selection[Shards]) -> Request:
        rows, is_in_order = selection.at(self.rows), type(self.rows) is range
        self[selection] = request = selection.chain.request(rows, is_in_order=is_in_order)
        return request

    def entry(self, stored: Stored) -> object:
        """Return a copy of the rows of one entry."""
        return stored.reader.read(self[stored.selection])

    def batch(self, tree: Node) -> Node:
        """Return a copy of the rows of all the entries in `tree`."""
        return rebuild(tree, self.entry, shape=self.size + tree._shape[1:])


def concatenate_trees(trees: Sequence[Node]) -> Node:
    """Return the rows of all `trees`, with the entries of the first."""
    concatenated, new = cache(concatenate), {}
    for path, _ in leaves(trees[0]):
        parts = tuple(find(tree, path).selection for tree in trees)
        new[path] = Stored.at(path, concatenated(parts))
    return with_leaves(trees[0], new, sum(tree._shape[0] for tree in trees))


def merge_trees(left: Node, right: Node, path: Path = ()) -> Node:
    """Return the entries of both trees. Nested batches are merged, and otherwise `right` wins."""
    if left._shape != right._shape:
        message = (
            f"| adds entries to the same rows, but the left dataset has batch size "
            f"{tuple(left._shape)} and the right has {tuple(right._shape)}. Write one row for "
            "each, in the same order, or take the same subset of both"
        )
        raise add_path(ValueError(message), *path)
    data = left._data | right._data
    for key in left._data.keys() & right._data.keys():
        pair = left._data[key], right._data[key]
        if all(isinstance(side, Node) and not side._is_struct for side in pair):
            data[key] = merge_trees(*pair, (*path, key))
    return build_like(left, data, left._shape, nested=bool(path))
