"""Showing a batch: its `repr`, and the measurements of `summarize`, as text and as HTML."""

import dataclasses
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from math import inf, prod
from typing import Any, Final

import numpy as np

from .._arrays.backend import Array, Ndarray, is_array, is_masked, is_numeric, is_tensor
from .._arrays.mapped import is_file_backed
from .._kinds.ragged.array import Ragged
from .._tree.errors import MAX_DEPTH, add_path, show_path, show_some, too_deep
from .._tree.kind import KINDS
from .._tree.node import ATOMIC, Node, Path, Struct
from .._tree.values import arrays_in, describe, summary
from .reading import (
    Block,
    RaggedReader,
    array_blocks,
    clip,
    contents,
    is_sparse,
    members,
    nonzeros,
    preview,
    printable,
    show_number,
    view_at,
    why_unreadable,
    width_of,
)

# What `summarize` returns, laid out as text for a terminal and as HTML for a notebook.

WIDTH: Final = 100
PREVIEW_WIDTH: Final = 60  # of one row's values, before the table cuts them further
_KEY_WIDTH: Final = 32
_HEADING_EVERY: Final = 40
_MEASURES: Final = ("size", "min", "mean", "max", "NaN", "inf")


@dataclasses.dataclass
class Stats:
    """The minimum, mean, maximum and `count` of the finite numbers, and counts of the others."""

    low: float = 0
    mean: float = 0
    high: float = 0
    count: int = 0
    nans: int = 0
    infs: int = 0

    def add(self, low: float, mean: float, high: float, count: int) -> None:
        """Include `count` more finite numbers, which have this minimum, mean and maximum."""
        if self.count:
            low, high = min(low, self.low), max(high, self.high)
        share = count / (self.count + count)
        self.low, self.high, self.count = low, high, self.count + count
        self.mean = self.mean * (1 - share) + mean * share


@dataclasses.dataclass
class Entry:
    """What is known about one entry. The dicts are sets that keep their order.

    Attributes:
        form: The type, dtype and shape, as `repr` shows them.
        first_rows: The start of each of the first rows, as text.
        nbytes: The size of the arrays in the entry.
        lengths: The shortest and the longest length of its rows, if they have lengths.
        holds: The types of its cells, if it is a column of objects.
        share_read: The fraction of its mapped data that the statistics cover.
        first_nonfinite: The index of the first row that has a NaN or an infinity, if that is known.
    """

    path: Path
    form: str
    first_rows: list[str]
    stats: Stats = dataclasses.field(default_factory=Stats)
    nbytes: int = 0
    lengths: tuple[int, int] | None = None
    holds: dict[str, None] = dataclasses.field(default_factory=dict)
    devices: dict[str, None] = dataclasses.field(default_factory=dict)
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    share_read: float = 1.0
    first_nonfinite: tuple[int, ...] = ()

    def cells(self) -> list[str]:
        """Return the text for the key, the type, each of `_MEASURES` and the lengths."""
        key = ".".join(self.path)
        is_plain = all(part.strip() == part != "" for part in self.path)
        key = key if is_plain and show_path(self.path) == repr(key) else show_path(self.path)
        form = [self.form, *(["of", show_some(self.holds)] if self.holds else [])]
        form += [device for device in self.devices if f" {device}" not in self.form]
        stats = self.stats
        numbers = [_short(n) if stats.count else "" for n in (stats.low, stats.mean, stats.high)]
        counts = [f"{n:,}" if n or stats.count else "" for n in (stats.nans, stats.infs)]
        lengths = " to ".join(map(str, dict.fromkeys(self.lengths or ())))
        size = _show_bytes(self.nbytes) if self.nbytes else ""
        key += " *" * (self.share_read < 1)
        return [printable(key), printable(" ".join(form)), size, *numbers, *counts, lengths]


@dataclasses.dataclass(repr=False)
class Summary:
    """A report on the entries of a batch. Print it, or let a notebook display it.

    It holds only text and numbers, and so does not keep the batch alive.
    """

    _title: str
    _entries: list[Entry]

    def _heading(self) -> str:
        count, size = len(self._entries), _show_bytes(sum(e.nbytes for e in self._entries))
        return printable(f"{self._title}: {count} {'entry' if count == 1 else 'entries'}, {size}")

    def _notes(self) -> list[str]:
        """Return the lines below the table. Each names the entries that it is about."""
        notes: dict[str, list[str]] = {}
        for entry in self._entries:
            key, row, found = clip(show_path(entry.path), WIDTH // 2), entry.first_nonfinite, []
            if entry.stats.nans or entry.stats.infs:
                where = f" (first in row {row if row[1:] else row[0]})" if row else ""
                notes.setdefault("has NaN or infinity", []).append(key + where)
            if entry.share_read < 1:
                share = f"{entry.share_read * 100:.2g}" if entry.share_read < 0.99 else "99"
                found.append(
                    f"only a sample of the rows was read (*), {share}% of the mapped data. "
                    "Pass read_all=True to read every row"
                )
            for note in (*found, *entry.notes):
                notes.setdefault(note, []).append(key)
        return [printable(f"{show_some(keys)}: {note}") for note, keys in notes.items()]

    def __repr__(self) -> str:
        cells = [entry.cells() for entry in self._entries]
        lines = [clip(self._heading(), WIDTH)]
        if not cells:
            return lines[0]
        heading = ["key", "type", *_MEASURES]
        widths = [max(width_of(row[i]) for row in (heading, *cells)) for i in range(len(heading))]
        room = WIDTH - sum(width + 2 for width in widths[2:]) - 2
        limit = min(_KEY_WIDTH, max(room - widths[1], room // 2))
        widths[0] = max(w for row in (heading, *cells) if (w := width_of(row[0])) <= limit)
        widths[1] = min(widths[1], room - widths[0])
        lines += _table(heading, [row[:-1] for row in cells], widths)

        length_width = max(width_of(text) for text in ("lengths", *(row[-1] for row in cells)))
        room = WIDTH - widths[0] - length_width - 4
        details = [
            [row[0], row[-1], _side_by_side(entry.first_rows, room)]
            for entry, row in zip(self._entries, cells, strict=True)
            if entry.first_rows or entry.lengths
        ]
        lines += _table(["key", "lengths", "first rows"], details, [widths[0], length_width, room])
        notes = [line for note in self._notes() for line in _wrap(note)]
        return "\n".join([*lines, *[""] * bool(notes), *notes])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        # Colours are inherited or translucent, so that they suit a light and a dark theme.
        names = ["key", "type", *_MEASURES, "lengths", "first rows"]
        rows = ["".join(_html_cell("th", name, escape(name)) for name in names)]
        for entry in self._entries:
            cells = [escape(clip(text, WIDTH)) for text in entry.cells()]
            cells.append("<br>".join(map(escape, entry.first_rows)))
            rows.append("".join(map(_html_cell, ["td"] * len(names), names, cells)))
        head, *body = [f"<tr>{row}</tr>" for row in rows]
        for i in range(_HEADING_EVERY, len(body), _HEADING_EVERY):
            body[i] = head + body[i]
        notes = "".join(f"<div>{escape(note)}</div>" for note in self._notes())
        # The classes stop Jupyter from typesetting text between dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font:12px/1.5 monospace;'
            f'text-align:left"><b>{escape(self._heading())}</b>{notes}'
            '<div style="overflow-x:auto;margin-top:.5em">'
            '<table style="border-collapse:collapse;table-layout:auto;font:inherit;color:inherit">'
            f"<thead>{head}</thead><tbody>{''.join(body)}</tbody></table></div></div>"
        )


def _html_cell(tag: str, column: str, html: str) -> str:
    """Return a `th` or `td` element for `column`. `html` must already be escaped."""
    style = "padding:.2em .6em;vertical-align:top;border-bottom:1px solid rgba(128,128,128,.3)"
    style += f";text-align:{'right' if column in _MEASURES else 'left'}"
    if column in ("key", "type") and width_of(html) > _KEY_WIDTH:
        style += f";white-space:pre-wrap;overflow-wrap:anywhere;min-width:{_KEY_WIDTH}ch"
    else:
        style += ";white-space:pre"
    if tag == "td" and column in ("NaN", "inf") and html not in ("", "0"):
        style += ";background:rgba(255,60,60,.35);font-weight:bold"
    return f'<{tag} style="{style}">{html}</{tag}>'


def _table(heading: list[str], rows: list[list[str]], widths: list[int]) -> Iterator[str]:
    """Yield the lines of a text table. A cell that is too wide ends its line, and is not cut."""
    for start in range(0, len(rows), _HEADING_EVERY):
        yield ""
        for row in (heading, *rows[start : start + _HEADING_EVERY]):
            line, end = "", 0
            for name, text, width in zip(heading, row, widths, strict=True):
                gap, end = " " * (width - width_of(text)), end + width + 2
                line += gap + text if name in _MEASURES else text + gap
                if width_of(text) > width:
                    yield clip(line, WIDTH)
                    line = " " * (end - 2)
                line += "  "
            if line.strip():
                yield line.rstrip()


def _side_by_side(texts: Sequence[str], width: int) -> str:
    """Join the first rows in `width` columns. Short ones leave their room to the long ones."""
    share = width
    while share > 12 and sum(min(width_of(text), share) + 3 for text in texts) - 3 > width:
        share -= 1
    return clip(" | ".join(clip(text, share) for text in texts), width)


def _wrap(text: str) -> list[str]:
    """Break `text` at spaces into lines that fit. Unlike `textwrap`, this counts columns."""
    first, *words = text.split(" ")
    lines = [first]
    for word in words:
        if width_of(f"{lines[-1]} {word}") > WIDTH:
            lines.append(" ")
        lines[-1] += f" {word}"
    return lines


def _short(number: float) -> str:
    """Return a statistic in at most 11 columns."""
    if abs(number) > sys.float_info.max:  # a Python int can be
        return ">1e308" if number > 0 else "<-1e308"
    return show_number(number if abs(number) < 1e10 else float(number))


def _show_bytes(count: float) -> str:
    """Return a size such as "96 B" or "1.25 GB"."""
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} EB"


# A batch as text and as HTML. Neither reads an array's data, so neither waits for a device.

_MOST_ENTRIES: Final = 40
_OPEN_DEPTH: Final = 2


def _title(node: Node, parent: Node | None) -> str:
    """Return the heading of a node. A plain nested batch of its parent's size has none."""
    if isinstance(node, Struct):
        return node._type.__name__
    if parent is None or node._shape != parent._shape:
        return f"{type(node).__name__}(batch_size={list(node._shape)})"
    return "" if type(node) is Node._untyped and node._data else type(node).__name__


def _shown(node: Node) -> tuple[list[tuple[str, object]], int]:
    """Return the entries to display, with printable keys, and the number that are left out."""
    count = len(node._data) if len(node._data) <= _MOST_ENTRIES + 1 else _MOST_ENTRIES
    entries = [
        (key if key.isprintable() and key.strip() else repr(key), value)
        for key, value in list(node._data.items())[:count]
    ]
    return entries, len(node._data) - len(entries)


def as_text(node: Node, parent: Node | None = None, indent: str = "  ") -> str:
    """Return the `repr` of `node`: a heading, and a line for each entry.

    `parent` is the node that holds `node`, and `indent` goes before each entry's line.
    """
    lines = [_title(node, parent)]
    entries, hidden = _shown(node)
    for key, value in entries:
        text = as_text(value, node, indent + "  ") if isinstance(value, Node) else summary(value)
        lines.append(f"{indent}{key}:{' ' * (not text.startswith(chr(10)))}{text}")
    if hidden:
        lines.append(f"{indent}... and {hidden} more")
    return "\n".join(lines)


def as_html(node: Node) -> str:
    """Return `node` as a collapsible HTML tree, for notebooks."""
    style = "font-family:monospace;line-height:1.5;text-align:left"
    return f'<div style="{style}">{_details(node, None, "", 0)}</div>'


def _details(node: Node, parent: Node | None, label: str, depth: int) -> str:
    """Return the `<details>` element for one node. `label` is HTML that goes before its heading."""
    entries, hidden = _shown(node)
    rows = []
    for key, value in entries:
        name = f"<b>{escape(key)}</b> "
        if isinstance(value, Node):
            rows.append(_details(value, node, name, depth + 1))
        else:
            text = f'<span style="opacity:.7">{escape(summary(value))}</span>'
            rows.append(f'<div style="margin-left:1.1em">{name}{text}</div>')
    if hidden:
        rows.append(f'<div style="margin-left:1.1em">... and {hidden} more</div>')
    return (
        f"<details{' open' * (depth < _OPEN_DEPTH)}>"
        '<summary style="cursor:pointer;display:list-item">'
        f"{label}{escape(_title(node, parent))}</summary>"
        f'<div style="margin-left:1.1em">{"".join(rows)}</div></details>'
    )


# Measuring each entry of a batch for `summarize`. `report` lays out the results.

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
