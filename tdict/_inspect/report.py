"""What `summarize` returns, laid out as text for a terminal and as HTML for a notebook."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, Final

from .._tree.errors import show_path, show_some
from .._tree.node import Path
from .text import clip, printable, show_number, width_of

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
