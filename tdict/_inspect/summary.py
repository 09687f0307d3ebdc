"""Showing a batch: its `repr`, and the report of `summarize` for a terminal or a notebook."""

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from math import inf, prod
from typing import Final

import numpy as np

from .._arrays.backend import Array, Ndarray, is_array, is_masked, is_numeric, is_tensor
from .._arrays.mapped import is_file_backed
from .._kinds.ragged.array import Ragged
from .._tree.coerce import as_size
from .._tree.errors import MAX_DEPTH, AtKey, show_path, show_some, too_deep
from .._tree.kind import KINDS
from .._tree.node import ATOMIC, Node, Path, Struct
from .._tree.values import arrays_in, describe, holds_rows, summary
from .._tree.walk import find
from .reading import (
    Block,
    Index,
    RaggedReader,
    array_blocks,
    clip,
    contents,
    is_sparse,
    members,
    nonzeros,
    preview,
    printable,
    python_number,
    show_number,
    unravel,
    view_at,
    why_unreadable,
    width_of,
)

WIDTH: Final = 100  # of a table, in the columns of a terminal
# The bytes that one summary reads from mapped files, shared equally among the mapped entries.
MAPPED_BUDGET: Final = 128 << 20

_MOST_ENTRIES: Final = 40  # in a `repr`, and under one heading of a table
_ROWS_WIDTH: Final = 72  # shared among an entry's first rows
_LEAST_ROW_WIDTH: Final = 12
_GAP: Final = "  "
_MEASURES: Final = ("size", "min", "mean", "max", "NaN", "inf")
_COLUMNS: Final = ("key", "type", *_MEASURES, "lengths", "first rows")

Cells = dict[str, str]  # one entry's text in each of the `_COLUMNS`


def as_text(node: Node, parent: Node | None = None, indent: str = "  ") -> str:
    """Return the `repr` of `node`. It reads no array's data, so it never waits for a device.

    `parent` is the node that holds `node`, and `indent` goes before each entry's line.
    """
    lines, entries = [_title(node, parent)], list(node._data.items())
    shown = entries if len(entries) <= _MOST_ENTRIES + 1 else entries[:_MOST_ENTRIES]
    for key, value in shown:
        label = key if key.isprintable() and key.strip() else repr(key)
        text = as_text(value, node, indent + "  ") if isinstance(value, Node) else summary(value)
        space = "" if text.startswith("\n") else " "
        lines.append(f"{indent}{label}:{space}{text}")
    if hidden := len(entries) - len(shown):
        lines.append(f"{indent}... and {hidden} more")
    return "\n".join(lines)


def _title(node: Node, parent: Node | None = None) -> str:
    """Return the heading of a node. A plain nested batch of its parent's size has none."""
    if isinstance(node, Struct):
        return node._type.__name__
    if parent is None or node._shape != parent._shape:
        return f"{type(node).__name__}(batch_size={list(node._shape)})"
    return "" if type(node) is Node._untyped and node._data else type(node).__name__


class Entry:
    """Walks through the value of one entry, and records what it finds.

    The dicts are sets that keep their order.

    Attributes:
        row_dims: The number of batch dimensions if the entry is one array or `Ragged`, and else 0.
        count: The number of finite numbers. `low`, `mean` and `high` are their statistics.
        nbytes: The size of the arrays and the bytes in the entry.
        lengths: The shortest and the longest length of its rows, if they have lengths.
        cell_types: The types of its cells, if it is a column of objects.
        numbers: The Python numbers that were found. `finish` measures them together.
        mapped: The blocks of each array in a mapped file, with the bytes of one element. `finish`
            reads them, when the share that may be read is known.
        mapped_bytes: The size of all those blocks.
        share_read: The fraction of them that the statistics cover.
        first_nonfinite: The index of the first row that has a NaN or an infinity, if that is known.
    """

    def __init__(self, path: Path, node: Node, value: object, rows: int) -> None:
        self.path = path
        self.form = "empty batch" if isinstance(value, Node) else summary(value)
        self.first_rows = _first_rows(node, value, rows)
        self.low = self.mean = self.high = 0.0
        self.count = self.nans = self.infs = self.nbytes = self.mapped_bytes = 0
        self.share_read = 1.0
        self.lengths: tuple[int, ...] = ()
        self.first_nonfinite: Index = ()
        self.cell_types: dict[str, None] = {}
        self.devices: dict[str, None] = {}
        self.notes: dict[str, None] = {}
        self.numbers: list[complex] = []
        self.mapped: list[tuple[Iterable[Block], int]] = []
        ndim = len(node._shape) if KINDS[type(value)].has_rows else 0
        self.row_dims = ndim if is_numeric(value) or isinstance(value, Ragged) else 0
        self._ndim, self._first_row = ndim, 0
        self._add(value, ndim, 0)

    def add_rows(self, value: object, first_row: int) -> None:
        """Add more rows of the entry, which are numbered from `first_row`."""
        self.finish(inf)
        self._first_row = first_row
        if self._ndim:
            self._add(value, self._ndim, 0)

    def _add(self, value: object, ndim: int, depth: int) -> None:
        """Add any value. `ndim` counts the batch dimensions that it still has."""
        if depth > 2 * MAX_DEPTH:
            raise too_deep()
        value = value if type(value) in ATOMIC else contents(value)
        if isinstance(number := python_number(value), (int, float, complex)):
            self.numbers.append(number)
        elif isinstance(value, Ragged):
            self._add_ragged(RaggedReader(value))
        elif is_array(value):
            self.nbytes += prod(value.shape) * value.itemsize
            self._add_array(value, ndim, depth)
        elif type(value) is bytes:
            self.nbytes += len(value)
        elif type(value) not in ATOMIC:
            # A custom kind has no members, but may have arrays.
            inside = members(value)
            for member in arrays_in(value) if inside is None else inside.values():
                self._add(member, -1 if inside is None else ndim - 1, depth + 1)
        if ndim == 0 and depth:
            self._add_cell(value)

    def _add_cell(self, cell: object) -> None:
        """Record the type and the length of one cell of a column."""
        name = summary(cell).partition("[")[0] if is_array(cell) else type(cell).__name__
        self.cell_types["None" if cell is None else name] = None
        if cell is None:
            self.notes["has None"] = None
        if isinstance(cell, (str, bytes, list, tuple)) or (is_array(cell) and cell.ndim):
            self._add_lengths(len(cell))

    def _add_finite(self, low: float, mean: float, high: float, count: int) -> None:
        """Include `count` more finite numbers, which have this minimum, mean and maximum."""
        if self.count:
            low, high = min(low, self.low), max(high, self.high)
        share = count / (self.count + count)
        self.low, self.high, self.count = low, high, self.count + count
        self.mean = self.mean * (1 - share) + mean * share

    def _add_lengths(self, *lengths: int) -> None:
        known = self.lengths + lengths
        self.lengths = min(known), max(known)

    def _check_readable(self, array: Array) -> bool:
        """Record the device of `array`. If its values cannot be read, note why and return False."""
        if is_tensor(array):
            self.devices[str(array.device)] = None
        if reason := why_unreadable(array):
            self.notes[f"not read, because {reason}"] = None
        return reason is None

    def _add_array(self, array: Array, ndim: int, depth: int) -> None:
        if not self._check_readable(array):
            return
        if is_sparse(array):
            self.notes["sparse; its size is given as if it were dense"] = None
            values = nonzeros(array)[1]
            self._measure(values)
            if zeros := prod(array.shape) - len(values):
                self._add_finite(0, 0, 0, zeros)
        elif not isinstance(array, np.ndarray) or is_numeric(array) or _is_text(array, depth):
            self._add_blocks(array_blocks(array), array, prod(array.shape))
        elif array.dtype.kind == "O":
            for cell in array.flat:
                self._add(cell, min(ndim - array.ndim, 0) if ndim > 0 else -1, depth + 1)
        else:
            for name in array.dtype.names or ():
                self._add_array(array[name], -1, depth + 1)

    def _add_ragged(self, reader: RaggedReader) -> None:
        size = 0
        for _, lengths in reader.lengths():
            self._add_lengths(int(lengths.min()), int(lengths.max()))
            size += int(lengths.sum()) * reader.width
        self.nbytes += size * reader.storage.itemsize
        if not reader.is_text and self._check_readable(reader.storage):
            self._add_blocks(reader.blocks(), reader.storage, size)

    def _add_blocks(self, blocks: Iterable[Block], source: Array, size: int) -> None:
        """Measure the `size` elements of `blocks` now, unless `source` lies in a mapped file."""
        if size and is_file_backed(source):
            self.mapped.append((blocks, source.itemsize))
            self.mapped_bytes += size * source.itemsize
        else:
            for block in blocks:
                self._measure(block.read(), block.locate)

    def finish(self, budget: float) -> None:
        """Measure the numbers, and about `budget` bytes of evenly spaced mapped blocks."""
        if integers := [int(number) for number in self.numbers if isinstance(number, int)]:
            total = sum(integers)  # exact, as the minimum and the maximum are
            is_huge = abs(total) > sys.float_info.max
            mean = (inf if total > 0 else -inf) if is_huge else total / len(integers)
            self._add_finite(min(integers), mean, max(integers), len(integers))
        self._measure(np.array([n for n in self.numbers if not isinstance(n, int)]))
        self.numbers, seen, read = [], 0, 0
        for blocks, itemsize in self.mapped:
            for block in blocks:
                if read <= seen * min(budget / self.mapped_bytes, 1):
                    self._measure(block.read(), block.locate)
                    read += block.size * itemsize
                seen += block.size * itemsize
        self.share_read = read / seen if seen else 1.0

    def _measure(self, block: Ndarray, locate: Callable[[Index], Index] | None = None) -> None:
        """Add the elements of `block` to the statistics, or for strings to the lengths.

        `locate` is that of a `Block`, and finds the row of the first NaN or infinity.
        """
        values = np.ma.compressed(block) if is_masked(block) else block
        if values.dtype.kind in "fc" and not (finite := np.isfinite(values)).all():
            nans = int(np.count_nonzero(np.isnan(values)))
            self.nans += nans
            self.infs += values.size - int(np.count_nonzero(finite)) - nans
            values = values[finite]
            if locate is not None:
                row = locate(unravel(np.isfinite(block).argmin(), block.shape))[: self.row_dims]
                row = row and (self._first_row + row[0], *row[1:])
                self.first_nonfinite = min(row, self.first_nonfinite or row)
        if not values.size:
            return
        if values.dtype.kind in "SUT":
            lengths = np.char.str_len(values)
            self._add_lengths(int(lengths.min()), int(lengths.max()))
            return
        with np.errstate(all="ignore"):
            if values.dtype.kind == "c":
                self.notes["min, mean and max are of the absolute values"] = None
                values = np.abs(values.astype(np.complex128))
            mean = float(values.mean(dtype=np.float64))
            if not np.isfinite(mean):  # the sum overflowed
                mean = float((values / values.size).sum())
        # Adding 0 makes a bool an int, and -0.0 a plain zero.
        self._add_finite(values.min().item() + 0, mean, values.max().item() + 0, values.size)

    def cells(self) -> Cells:
        """Return the entry's row of the table. Each of the first rows is on a line of its own."""
        key = ".".join(self.path)
        is_plain = all(part and part.strip() == part for part in self.path)
        key = key if is_plain and show_path(self.path) == repr(key) else show_path(self.path)
        form = [self.form, f"of {show_some(self.cell_types)}"] if self.cell_types else [self.form]
        form += [device for device in self.devices if f" {device}" not in self.form]
        texts = [
            printable(key if self.share_read == 1 else f"{key} *"),
            printable(" ".join(form)),
            _show_bytes(self.nbytes) if self.nbytes else "",
            *(_short(n) if self.count else "" for n in (self.low, self.mean, self.high)),
            *(f"{n:,}" if n or self.count else "" for n in (self.nans, self.infs)),
            " to ".join(map(str, dict.fromkeys(self.lengths))),
            "\n".join(self.first_rows),
        ]
        return dict(zip(_COLUMNS, texts, strict=True))


def _is_text(array: Ndarray, depth: int) -> bool:
    """Return whether `array` is a whole entry of strings, none of which can be missing."""
    return array.dtype.kind in "SUT" and not depth and not hasattr(array.dtype, "na_object")


def _first_rows(node: Node, value: object, count: int) -> list[str]:
    """Return the start of each of the first `count` rows of an entry, or of a constant's value."""
    if isinstance(value, Node) or not (node._shape and KINDS[type(value)].has_rows):
        return [preview(value, _ROWS_WIDTH)][:count]
    count = 0 if is_array(value) and why_unreadable(value) else min(count, prod(node._shape))
    rows = [view_at(value, node._shape, unravel(i, node._shape)) for i in range(count)]
    return [preview(row, max(_ROWS_WIDTH // count, _LEAST_ROW_WIDTH)) for row in rows]


def _short(number: float) -> str:
    """Return a statistic in at most 11 columns."""
    if abs(number) > sys.float_info.max:  # a Python int can be
        return ">1e308" if number > 0 else "<-1e308"
    return show_number(number if abs(number) < 1e10 else float(number))


def _show_bytes(count: float) -> str:
    """Return a size such as "96 B" or "1.25 GB"."""
    units = ["B", "kB", "MB", "GB", "TB", "PB", "EB"]
    while count >= 999.5 and units[1:]:
        count, units = count / 1000, units[1:]
    return f"{count:.3g} {units[0]}"


def _notes(entries: Iterable[Entry]) -> list[str]:
    """Return the lines below the table. Each names the entries that it is about."""
    keys_by_note = defaultdict(list)
    for entry in entries:
        key, row = show_path(entry.path), entry.first_nonfinite
        if entry.nans or entry.infs:
            where = f" (first in row {row[0] if len(row) == 1 else row})" if row else ""
            keys_by_note["has NaN or infinity"].append(key + where)
        if entry.share_read < 1:
            percent = min(entry.share_read * 100, 99)
            note = f"only a sample of the rows was read (*), {percent:.2g}% of the data"
            keys_by_note[f"{note}. Pass read_all=True to read every row"].append(key)
        for note in entry.notes:
            keys_by_note[note].append(key)
    return [printable(f"{show_some(keys)}: {note}") for note, keys in keys_by_note.items()]


@dataclasses.dataclass(repr=False)
class Summary:
    """A report on the entries of a batch. Print it, or let a notebook display it.

    It holds only text, and so does not keep the batch alive.
    """

    _heading: str
    _rows: list[Cells]
    _notes: list[str]

    def __repr__(self) -> str:
        detailed = [row for row in self._rows if row["lengths"] or row["first rows"]]
        measures = _tables(("key", "type", *_MEASURES), self._rows)
        details = _tables(("key", "lengths", "first rows"), detailed)
        return "\n\n".join([self._heading, *measures, *details, "\n".join(self._notes)]).rstrip()

    def _repr_html_(self) -> str:
        head = "".join(_html_cell("th", column, column) for column in _COLUMNS)
        rows = ["".join(_html_cell("td", *cell) for cell in row.items()) for row in self._rows]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        notes = "".join(f"<div>{escape(note)}</div>" for note in self._notes)
        # The classes stop Jupyter from typesetting text between dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font:12px/1.5 monospace;'
            f'text-align:left;overflow-x:auto"><b>{escape(self._heading)}</b>{notes}'
            '<table style="border-collapse:collapse;table-layout:auto;font:inherit;color:inherit">'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
        )


def _html_cell(tag: str, column: str, text: str) -> str:
    """Return a `th` or `td` element. Its colours are translucent, to suit a dark theme too."""
    style = "padding:.2em .6em;vertical-align:top;border-bottom:1px solid rgba(128,128,128,.3)"
    style += f";white-space:pre;text-align:{'right' if column in _MEASURES else 'left'}"
    if tag == "td" and column in ("NaN", "inf") and text not in ("", "0"):
        style += ";background:rgba(255,60,60,.35);font-weight:bold"
    return f'<{tag} style="{style}">{escape(text)}</{tag}>'


def _tables(columns: Sequence[str], rows: list[Cells]) -> Iterator[str]:
    """Yield `rows` as text tables of `_MOST_ENTRIES` rows each, which line up and fit `WIDTH`."""
    texts = [[row[name].replace("\n", " | ") for name in columns] for row in rows]
    widths = [min(max(map(width_of, cells)), WIDTH) for cells in zip(columns, *texts, strict=True)]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > WIDTH:
        widths[widths.index(max(widths))] -= 1
    for start in range(0, len(texts), _MOST_ENTRIES):
        table = [columns, *texts[start : start + _MOST_ENTRIES]]
        yield "\n".join(_lay_out(columns, cells, widths) for cells in table)


def _lay_out(columns: Sequence[str], cells: Sequence[str], widths: list[int]) -> str:
    """Return one row of a table. After a cell that is too wide, the row goes on in a new line."""
    lines, end = [""], 0
    for column, text, width in zip(columns, cells, widths, strict=True):
        padding = " " * (width - width_of(text))
        lines[-1] += (padding + text if column in _MEASURES else text + padding) + _GAP
        end += width + len(_GAP)
        if width_of(text) > width:
            lines.append(" " * end)
    return "\n".join(clip(line.rstrip(), WIDTH) for line in lines if line.strip())


def _leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node, object]]:
    """Yield the path, the parent and the value of each leaf, and of each empty nested batch."""
    for key, value in node._data.items():
        if isinstance(value, Node) and value._data:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), node, value


def _entries(batch: Node, rows: int) -> list[Entry]:
    if not hasattr(rows, "__index__"):
        raise TypeError(f"expected an integer for rows, got {describe(rows)}")
    rows, entries = as_size(rows, "rows"), []
    for path, node, value in _leaves(batch):
        with AtKey(*path):
            entries.append(Entry(path, node, value, rows))
    return entries


def _report(title: str, entries: list[Entry]) -> Summary:
    count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
    heading = f"{title}: {count}, {_show_bytes(sum(entry.nbytes for entry in entries))}"
    return Summary(printable(heading), [entry.cells() for entry in entries], _notes(entries))


def summarize(batch: Node, rows: int, read_all: bool) -> Summary:
    """Return the report on `batch`. The arguments are those of `NestedBatch.summarize`."""
    entries = _entries(batch, rows)
    mapped_entries = sum(1 for entry in entries if entry.mapped)
    for entry in entries:
        entry.finish(inf if read_all else MAPPED_BUDGET / max(mapped_entries, 1))
    return _report(_title(batch), entries)


def summarize_runs(title: str, total: int, runs: Iterator[tuple[int, Node]], rows: int) -> Summary:
    """Return the report on `total` rows, from runs of them that each come after their first row."""
    _, first = next(runs)
    entries, read = _entries(first, rows), first._shape[0]
    for first_row, batch in runs:
        read += batch._shape[0]
        for entry in entries:
            entry.add_rows(find(batch, entry.path), first_row)
    for entry in entries:
        entry.finish(inf)
        if read and holds_rows(find(first, entry.path)):
            entry.form = entry.form.replace(f"[{first._shape[0]}", f"[{total}", 1)
            entry.share_read, entry.nbytes = read / total, entry.nbytes * total // read
    return _report(title, entries)
