"""What a dataset computes from many rows, a few at a time: lengths, statistics and windows."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Final

import numpy as np
from torch import Size

from ..._arrays.backend import Array, Ndarray, allocate_like
from ..._arrays.reductions import Reduction, write_reduced
from ..._inspect.summary import MAPPED_BUDGET, Summary, summarize_runs
from ..._join.collate import collate
from ..._ops import arithmetic
from ..._ops.sampling import entry_lengths
from ..._ops.shapes import reshape
from ..._ops.windows import BatchTimeline, Ends, Key, Offsets, read_windows, take_rows
from ..._tree.errors import AtKey
from ..._tree.kind import NO_KINDS
from ..._tree.node import Node, Path, untyped
from ..._tree.stored_kind import STORED
from ..._tree.values import describe, holds_rows
from ..._tree.walk import find, leaves, rebuild
from .._row_checker import with_leaves
from .readers import DenseReader, RaggedReader
from .selection import ROWS_AT_ONCE, Requests, Rows, Stored, blocks_of
from .table import Table

_BLOCK_BYTES: Final = 1 << 21
# A transform may make its rows much larger than they are on disk, so its blocks have few rows.
_TRANSFORMED_AT_ONCE: Final = 64


def join_samples(samples: Sequence[object], size: Sequence[int]) -> Node:
    """Return transformed `samples` as a batch of this size."""
    batch = collate(samples, {}, NO_KINDS) if samples else untyped({}, Size([0]))
    return batch if len(size) == 1 else reshape(batch, [*size, *batch._shape[1:]])


def read_rows(table: Table, rows: Rows) -> Node:
    """Return `rows` as one batch, after any transform."""
    if not table.layers:
        return table.stored(rows)
    numbers = np.asarray(rows, np.int64)
    return join_samples(table.samples(numbers.ravel()), numbers.shape)


def _row_bytes(entries: Sequence[Stored]) -> float:
    """Return the mean size of a row on disk."""
    return sum(entry.reader.nbytes / entry.selection.chain.rows for entry in entries)


def _block_rows(entries: Sequence[Stored]) -> int:
    return min(int(_BLOCK_BYTES / (_row_bytes(entries) + 1)) + 1, ROWS_AT_ONCE)


def lengths_in_blocks(table: Table, path: Path) -> Iterator[Ndarray]:
    """Yield the length of the stored entry at `path` in each row, a few rows at a time."""
    entry = find(table.tree, path) if table.count or table.tree._data else None
    if isinstance(entry, Node):
        entry_lengths(entry, entry._shape, path)  # raises
    if entry is not None:
        reads_values = not isinstance(entry.reader, (DenseReader, RaggedReader))
        for rows in blocks_of(table.count, _block_rows([entry] * reads_values)):
            yield entry.reader.lengths(Requests(rows)[entry.selection])


def reduce(table: Table, op: Reduction, dim: int | Sequence[int] | None) -> Node:
    """Return what `reduce` gives for a batch of all the rows. It reads one entry at a time."""
    first = read_rows(table, range(min(table.count, 1)))
    shape = Size([table.count, *first._shape[1:]])
    if 0 not in (dims := arithmetic.reduced_dims(untyped({}, shape), op, dim)):
        raise ValueError(
            "a dataset reduces its rows, so dim must include 0. Reduce data[:] instead"
        )
    if not table.count:
        return arithmetic.reduce(first, op, dims)
    models, zeros = {}, {}
    for path, value in leaves(first):
        if holds_rows(value):
            with AtKey(*path):
                models[path] = model = _as_numbers(value)
            zeros[path] = allocate_like(model, (2, *model.shape[1:]), 0)
    result = arithmetic.reduce(with_leaves(first, zeros, 2), op, dims)  # for its shapes and dtypes
    for path, model in models.items():
        with AtKey(*path):
            terms = prod(shape[d] for d in dims)
            write_reduced(_blocks(table, path, model), op, dims, terms, find(result, path))
    return result


def _as_numbers(value: object) -> Array:
    if (array := STORED[type(value)].as_array(value)) is None:
        raise TypeError(
            f"only dense numbers can be reduced, got {describe(value)}. Choose other entries with "
            "ShardedDataset(data, keys=[...]). A writer stores arrays as dense, and lists as ragged"
        )
    return array


def _blocks(table: Table, path: Path, model: Array) -> Iterator[Array]:
    """Yield the numbers at `path`, a few rows at a time. They must be like the row in `model`."""
    size = min(_BLOCK_BYTES // (model.nbytes + 1) + 1, ROWS_AT_ONCE)
    entry = None if table.layers else find(table.tree, path)
    for rows in blocks_of(table.count, size if entry else min(size, _TRANSFORMED_AT_ONCE)):
        value = Requests(rows).entry(entry) if entry else find(read_rows(table, rows), path)
        block = _as_numbers(value)
        if (block.dtype, block.shape[1:]) != (model.dtype, model.shape[1:]):
            raise TypeError(
                f"expected rows like the first, {describe(model)}, but those from {rows[0]} are "
                f"{describe(block)}. Give all rows one dtype and shape"
            )
        yield block


def summarize(table: Table, title: str, rows: int, *, read_all: bool) -> Summary:
    """Return the report on the stored entries, from evenly spaced runs of rows."""
    entries = [entry for _, entry in leaves(table.tree)]
    blocks = list(blocks_of(table.count, _block_rows(entries))) or [range(0)]
    step = 1 if read_all else int(_row_bytes(entries) * table.count / MAPPED_BUDGET) + 1
    runs = ((block.start, table.stored(block)) for block in blocks[::step])
    return summarize_runs(title, table.count, runs, rows)


class _DatasetTimeline(BatchTimeline):
    """Base rows of a dataset. A leaf is `Stored`, or else is its path in a transformed sample.

    Attributes:
        _table: The dataset.
        _requests: By the id of an array of positions, its rows. Entries often share their offsets.
        _samples: By row, each sample that has been transformed. So all its entries belong together,
            although a transform may be random.
    """

    def __init__(self, table: Table, rows: object, ends: Ends, episode: Key | None) -> None:
        super().__init__(table.tree, rows, ends, episode)
        self._table = table
        self._requests: dict[int, tuple[Ndarray, Requests]] = {}
        self._samples: dict[int, object] = {}

    def transformed(self, rows: Ndarray) -> Node:
        """Return the transformed `rows`, as a batch of their shape."""
        numbers = rows.ravel().tolist()
        new = sorted({*numbers} - self._samples.keys())
        self._samples.update(zip(new, self._table.samples(np.array(new, np.int64)), strict=True))
        return join_samples([self._samples[row] for row in numbers], rows.shape)

    def read(self, entry: object, positions: Ndarray) -> object:
        if self.stride == 1 and positions.ndim and len(self._node._shape) == 1:
            return self._whole_rows(entry, positions)
        steps, lanes = np.divmod(positions, self.stride)
        extra = self._node._shape[1:]
        index = (
            np.arange(steps.size).reshape(steps.shape),
            *np.unravel_index(lanes, (1, *extra))[1:],
        )
        return take_rows(self._whole_rows(entry, steps.ravel()), Size([steps.size, *extra]), index)

    def _whole_rows(self, entry: object, rows: Ndarray) -> object:
        if id(rows) not in self._requests:
            self._requests[id(rows)] = rows, Requests(rows)
        requests = self._requests[id(rows)][1]

        def read(leaf: Stored | Path) -> object:
            if isinstance(leaf, Stored):
                return requests.entry(leaf)
            return find(self.transformed(rows), leaf)

        if isinstance(entry, Node):
            return rebuild(entry, read, shape=requests.size + entry._shape[1:], nested=True)
        return read(entry)  # type: ignore[arg-type]


def take_windows(
    table: Table, rows: object, offsets: Offsets, ends: Ends, episode: Key | None
) -> Node:
    """Return what `take_windows` gives for a batch of all the rows."""
    timeline, tree = _DatasetTimeline(table, rows, ends, episode), table.tree
    if table.layers:
        first = timeline.transformed(np.append(timeline.rows, 0)[:1] // timeline.stride)
        tree = with_leaves(first, {path: path for path, _ in leaves(first)}, table.count)
    return read_windows(tree, offsets, timeline)
