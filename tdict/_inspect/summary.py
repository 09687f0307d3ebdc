"""Measuring each entry of a batch for `summarize`. `report` lays out the results."""

import dataclasses
import operator
import sys
from collections.abc import Iterable, Iterator
from math import inf, prod
from typing import Any, Final

import numpy as np

from .._arrays.backend import Array, Ndarray, is_array, is_masked, is_numeric, is_tensor
from .._arrays.mapped import is_file_backed
from .._kinds.ragged.array import Ragged
from .._tree.errors import MAX_DEPTH, add_path, too_deep
from .._tree.kind import KINDS
from .._tree.node import ATOMIC, Node, Path
from .._tree.values import arrays_in, describe, summary
from .reading import (
    Block,
    RaggedReader,
    array_blocks,
    contents,
    is_sparse,
    members,
    nonzeros,
    view_at,
    why_unreadable,
)
from .report import PREVIEW_WIDTH, Entry, Summary
from .text import preview

# The bytes that one summary reads from mapped files, shared equally among the mapped entries.
MAPPED_BUDGET: Final = 128 << 20


@dataclasses.dataclass
class _Scan:
    """Walks through the value of one entry, and adds what it finds to `entry`.

    Attributes:
        row_dims: The number of batch dimensions if the entry is one array or `Ragged`, and else 0.
        numbers: The Python numbers that were found. They are measured together at the end.
        mapped: The blocks of each array in a mapped file, with the bytes of one element. They are
            read at the end, when the share that may be read is known.
        mapped_bytes: The size of all those blocks.
    """

    entry: Entry
    row_dims: int = 0
    numbers: list[Any] = dataclasses.field(default_factory=list)
    mapped: list[tuple[Iterable[Block], int]] = dataclasses.field(default_factory=list)
    mapped_bytes: int = 0

    def value(self, value: Any, ndim: int, depth: int = 0) -> None:
        """Add any value. `ndim` counts the batch dimensions that it still has."""
        if depth > 2 * MAX_DEPTH:
            raise too_deep()
        value = value if type(value) in ATOMIC else contents(value)
        if isinstance(value, Ragged):
            self._ragged(value)
        elif is_array(value):
            self._array(value, ndim, depth)
        elif type(value) not in ATOMIC and (inside := members(value)) is not None:
            for member in inside.values():
                self.value(member, ndim - 1, depth + 1)
        elif isinstance(value, (int, float, complex)) or (
            isinstance(value, np.generic) and value.dtype.kind in "biufc"
        ):
            self.numbers.append(value.item() if isinstance(value, np.generic) else value)
        else:
            for array in () if type(value) in ATOMIC else arrays_in(value):  # as in a custom kind
                self._array(array, -1, depth)
        if ndim == 0 and depth:  # a cell of a column
            self.entry.holds[_type_of_cell(value)] = None
            if value is None:
                self.entry.notes["has None"] = None
            if isinstance(value, (str, bytes, list, tuple)) or (is_array(value) and value.ndim):
                self._lengths(len(value), len(value))

    def _lengths(self, shortest: int, longest: int) -> None:
        low, high = self.entry.lengths or (shortest, longest)
        self.entry.lengths = min(low, shortest), max(high, longest)

    def _array(self, array: Any, ndim: int, depth: int) -> None:
        self.entry.nbytes += prod(array.shape) * array.itemsize
        if is_tensor(array):
            self.entry.devices[str(array.device)] = None
        if reason := why_unreadable(array):
            self.entry.notes[f"not read, because {reason}"] = None
        elif is_sparse(array):
            self.entry.notes["sparse; its size is given as if it were dense"] = None
            values = nonzeros(array)[1]
            self._measure(values)
            if zeros := prod(array.shape) - len(values):
                self.entry.stats.add(0, 0, 0, zeros)
        elif is_numeric(array):
            self._blocks(array_blocks(array), array, prod(array.shape))
        elif array.dtype.kind == "O":
            for cell in array.flat:
                self.value(cell, min(ndim - array.ndim, 0) if ndim > 0 else -1, depth + 1)
        elif array.dtype.names:
            before = self.entry.nbytes
            for name in array.dtype.names:
                self._array(array[name], -1, depth + 1)
            self.entry.nbytes = before
        elif array.dtype.kind in "SUT" and not (depth or hasattr(array.dtype, "na_object")):
            self._blocks(array_blocks(array), array, array.size)

    def _ragged(self, rows: Any) -> None:
        reader, size = RaggedReader(rows), 0
        for _, lengths in reader.lengths():
            self._lengths(int(lengths.min()), int(lengths.max()))
            size += int(lengths.sum()) * reader.width
        if isinstance(reader.empty_row, str):
            self.entry.nbytes += size
            return
        self._array(reader.empty_row, -1, 0)  # records the device
        self.entry.nbytes += size * reader.empty_row.itemsize
        if size and not why_unreadable(reader.empty_row):
            self._blocks(reader.blocks(), reader.first_values(), size)

    def _blocks(self, blocks: Iterable[Block], source: Array, size: int) -> None:
        """Measure the `size` elements of `blocks` now, unless `source` lies in a mapped file."""
        if is_file_backed(source):
            self.mapped.append((blocks, source.itemsize))
            self.mapped_bytes += size * source.itemsize
        else:
            for block in blocks:
                self._measure_block(block)

    def _measure_block(self, block: Block) -> None:
        """Measure `block`, and record the row of its first NaN or infinity."""
        entry, values = self.entry, block.read()
        before = entry.stats.nans + entry.stats.infs
        self._measure(values)
        if self.row_dims and entry.stats.nans + entry.stats.infs > before:
            index: Any = np.unravel_index(np.isfinite(values).argmin(), values.shape)
            row = block.locate(index)[: self.row_dims]
            entry.first_nonfinite = min(row, entry.first_nonfinite or row)

    def finish(self, budget: float) -> None:
        """Measure the numbers, and about `budget` bytes of evenly spaced mapped blocks."""
        if integers := [number for number in self.numbers if isinstance(number, int)]:
            total = sum(integers)  # exact, as the minimum and the maximum are
            is_huge = abs(total) > sys.float_info.max
            mean = (inf if total > 0 else -inf) if is_huge else total / len(integers)
            self.entry.stats.add(int(min(integers)), mean, int(max(integers)), len(integers))
        self._measure(np.array([n for n in self.numbers if not isinstance(n, int)]))
        seen = read = 0
        for blocks, itemsize in self.mapped:
            for block in blocks:
                if read <= seen * (budget / self.mapped_bytes) or budget >= self.mapped_bytes:
                    self._measure_block(block)
                    read += block.size * itemsize
                seen += block.size * itemsize
        self.entry.share_read = read / seen if seen else 1.0

    def _measure(self, values: Ndarray) -> None:
        """Add the elements of one block to the statistics, or for strings to the lengths."""
        values = np.ma.compressed(values) if is_masked(values) else values
        stats = self.entry.stats
        if values.size and values.dtype.kind in "SUT":
            lengths = np.char.str_len(values)
            self._lengths(int(lengths.min()), int(lengths.max()))
            return
        if values.dtype.kind in "fc" and not (finite := np.isfinite(values)).all():
            nans = int(np.count_nonzero(np.isnan(values)))
            stats.nans += nans
            stats.infs += values.size - int(np.count_nonzero(finite)) - nans
            values = values[finite]
        if not values.size:
            return
        with np.errstate(all="ignore"):
            if values.dtype.kind == "c":
                self.entry.notes["min, mean and max are of the absolute values"] = None
                values = np.abs(values.astype(np.complex128))
            mean = float(values.mean(dtype=np.float64))
            if not np.isfinite(mean):  # the sum overflowed
                mean = float((values / values.size).sum())
        stats.add(values.min().item() + 0, mean, values.max().item() + 0, values.size)


def _type_of_cell(cell: Any) -> str:
    """Return the type of a column's cell, such as "str", or for an array its dtype, as "f32"."""
    if is_array(cell):
        return summary(cell).partition("[")[0]
    return "None" if cell is None else type(cell).__name__


def _entries(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node, object]]:
    """Yield the path, the parent and the value of each leaf, and of each empty nested batch."""
    for key, value in node._data.items():
        if isinstance(value, Node) and value._data:
            yield from _entries(value, (*path, key))
        else:
            yield (*path, key), node, value


def _first_rows(node: Node, value: object, count: int) -> list[str]:
    """Return the start of each of the first `count` rows of an entry, or of a constant's value."""
    if isinstance(value, Node):
        return []
    if not (node._shape and KINDS[type(value)].has_rows):
        return [preview(value, PREVIEW_WIDTH)][:count]
    rows = [np.unravel_index(i, node._shape) for i in range(min(count, prod(node._shape)))]
    if is_array(value) and why_unreadable(value):
        return []
    return [preview(view_at(value, node._shape, tuple(map(int, i))), PREVIEW_WIDTH) for i in rows]


def summarize(batch: Node, rows: int, read_all: bool) -> Summary:
    """Return the report on `batch`. The arguments are those of `NestedBatch.summarize`."""
    if isinstance(rows, bool) or not hasattr(rows, "__index__"):
        raise TypeError(f"expected an integer for rows, got {describe(rows)}")
    if rows < 0:
        raise ValueError(f"expected rows to be 0 or more, got {rows}")
    scans = []
    for path, node, value in _entries(batch):
        try:
            form = "empty batch" if isinstance(value, Node) else summary(value)
            scan = _Scan(Entry(path, form, _first_rows(node, value, operator.index(rows))))
            ndim = len(node._shape) if KINDS[type(value)].has_rows else -1
            if is_numeric(value) or isinstance(value, Ragged):
                scan.row_dims = ndim
            scan.value(value, ndim)
        except Exception as error:
            add_path(error, *path)
            raise
        scans.append(scan)
    mapped = sum(bool(scan.mapped_bytes) for scan in scans)
    for scan in scans:
        scan.finish(inf if read_all else MAPPED_BUDGET / max(mapped, 1))
    title = f"{type(batch).__name__}(batch_size={list(batch._shape)})"
    return Summary(title, [scan.entry for scan in scans])
