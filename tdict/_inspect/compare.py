"""Comparing two batches as `==` does, but with a tolerance for floating and complex numbers."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from math import inf
from numbers import Real
from typing import Any, Final, cast

import numpy as np

from .._arrays.backend import Array, Ndarray, is_array, is_masked, is_tensor
from .._kinds.ragged.array import Ragged
from .._tree.coerce import as_batch
from .._tree.errors import MAX_DEPTH, add_path, show_path, too_deep
from .._tree.kind import KINDS
from .._tree.node import Node, Path
from .._tree.structs import same_struct_type, struct_type
from .._tree.values import describe, is_mapping, same, types_of
from .reading import (
    Block,
    Position,
    RaggedReader,
    array_blocks,
    contents,
    is_sparse,
    members,
    nonzeros,
    preview,
    printable,
    show_number,
    why_unreadable,
)

_INEXACT: Final = (float, complex, np.inexact)
_EXACT: Final = frozenset((str, bytes, int, bool, type(None)))
_VALUE_WIDTH: Final = 40


@dataclasses.dataclass
class Difference:
    """One place where two batches differ.

    Attributes:
        at: The keys of the entry, then the row, and then the position inside the row.
        text: What each side has there.
        error: How far apart two numbers or lengths are. It is infinite for anything else.
        count: The number of differences that this one is the worst of.
    """

    at: Position
    text: str
    error: float = inf
    count: int = 1


Differences = Iterator[Difference]


@dataclasses.dataclass
class Comparison:
    """Finds where two values differ. Each method takes the two values, and their position `at`."""

    rtol: float
    atol: float
    equal_nan: bool

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if not isinstance(value, (int, float, Real)):
                raise TypeError(f"expected a number for {name}, got {describe(value)}")
            if not value >= 0:
                raise ValueError(f"expected {name} to be 0 or more, got {value}")

    def batches(self, batch: Node, other: object) -> Differences:
        """Compare a batch with another, or with a mapping that is read with the same batch size."""
        if not is_mapping(other):
            raise TypeError(
                f"expected a batch or a mapping to compare with, got {describe(other)}. To compare "
                "one entry, use torch.allclose(batch[key], tensor)"
            )
        size = KINDS[type(other)].foreign_batch_size(other)
        try:
            other = as_batch(other, batch._shape if size is None else size)
        except (TypeError, ValueError) as error:
            return iter([Difference((), f"the mapping does not fit this batch: {error}")])
        return self.values(batch, other, ())

    def values(self, a: Any, b: Any, at: Position) -> Differences:
        """Compare two values of any kinds."""
        if len(at) > 2 * MAX_DEPTH:
            raise too_deep()
        a, b = contents(a), contents(b)
        if is_array(a) and is_array(b):
            yield from self._arrays(a, b, at)
        elif isinstance(a, Ragged) and isinstance(b, Ragged):
            yield from self._ragged(a, b, at)
        elif (types := _item_types(a, b)) == {float}:
            yield from self._elements(np.array(a), np.array(b), at)
        elif types and types <= _EXACT and a == b:
            return
        elif _is_same_container(a, b):
            yield from self._containers(a, b, at)
        elif isinstance(a, _INEXACT) and isinstance(b, _INEXACT):
            if _python_number(a) != _python_number(b):  # NumPy is slow on one number
                yield from self._elements(np.asarray(a), np.asarray(b), at)
        elif isinstance(a, Node) or not same(_python_number(a), _python_number(b)):
            yield _unequal(a, b, at)  # a node that gets here has another type than `b`

    def _containers(self, a: object, b: object, at: Position) -> Differences:
        ours, theirs = members(a) or {}, members(b) or {}
        are_nodes = False
        if isinstance(a, Node) and isinstance(b, Node):
            if a._shape != b._shape:
                yield Difference(at, f"batch size {tuple(a._shape)} vs {tuple(b._shape)}")
                return
            are_nodes = bool(a._shape)
        elif KINDS[type(a)] is KINDS[list] and len(ours) != len(theirs):
            yield Difference(at, f"length {len(ours)} vs {len(theirs)}")
            return
        for key, value in ours.items():
            if key not in theirs:
                yield Difference((*at, key), "the other batch lacks it")
            elif are_nodes and KINDS[type(value)].has_rows != KINDS[type(theirs[key])].has_rows:
                yield Difference((*at, key), f"{describe(value)} vs {describe(theirs[key])}")
            else:
                try:
                    yield from self.values(value, theirs[key], (*at, key))
                except Exception as error:
                    if isinstance(a, Node):
                        add_path(error, key)
                    raise
        for key in theirs:
            if key not in ours:
                yield Difference((*at, key), "only the other batch has it")

    def _arrays(self, a: Any, b: Any, at: Position) -> Differences:
        if not _is_same_form(a, b):
            yield Difference(at, f"{describe(a)} vs {describe(b)}")
        elif is_tensor(a) and (a.is_meta or b.is_meta):
            if a.is_meta != b.is_meta:
                yield Difference(at, f"device {a.device} vs {b.device}")
        elif reason := why_unreadable(a) or why_unreadable(b):
            raise ValueError(
                f"cannot read a tensor's values, because {reason}. Convert it to a plain tensor "
                "with apply(), or exclude() it"
            )
        elif is_sparse(a) and is_sparse(b):
            yield from self._blocks([_sparse_blocks(a, b)], at)
        else:
            a, b = (side.to_dense() if is_sparse(side) else side for side in (a, b))
            yield from self._blocks(zip(array_blocks(a), array_blocks(b, a), strict=True), at)

    def _ragged(self, a: Any, b: Any, at: Position) -> Differences:
        ours, theirs = RaggedReader(a), RaggedReader(b)
        if ours.shape != theirs.shape or not _is_same_form(ours.empty_row, theirs.empty_row):
            is_clear = describe(a) != describe(b)
            text = f"{describe(a)} vs {describe(b)}" if is_clear else "another dimension is ragged"
            yield Difference(at, text)
        elif lengths := list(_different_lengths(ours, theirs, at)):
            yield from lengths  # the values do not line up
        elif isinstance(ours.empty_row, str):
            for first, run in ours.runs():
                strings = [side.slice(first, first + len(run)).tolist() for side in (ours, theirs)]
                for found in self.values(strings[0], strings[1], ()):
                    yield dataclasses.replace(found, at=(*at, first + found.at[0], *found.at[1:]))
        elif why_unreadable(ours.empty_row) or why_unreadable(cast(Array, theirs.empty_row)):
            yield from self._arrays(ours.empty_row, theirs.empty_row, at)
        else:
            yield from self._blocks(zip(ours.blocks(), theirs.blocks(), strict=True), at)

    def _blocks(self, pairs: Iterable[Sequence[Block]], at: Position) -> Differences:
        for ours, theirs in pairs:
            x, y = ours.read(), theirs.read()
            for found in self._elements(x, y, at):
                index, inside = found.at[len(at) :][: x.ndim], found.at[len(at) + x.ndim :]
                yield dataclasses.replace(found, at=(*at, *ours.locate(index), *inside))

    def _elements(self, x: Ndarray, y: Ndarray, at: Position) -> Differences:
        """Compare two small ndarrays of one shape, and yield only the worst pair of numbers."""
        if x.dtype.names:
            for name in x.dtype.names:
                for found in self._elements(x[name], y[name], at):
                    end = len(at) + x.ndim
                    yield dataclasses.replace(found, at=(*found.at[:end], name, *found.at[end:]))
            return
        if x.dtype.kind == "O":
            for index in np.ndindex(x.shape):
                yield from self.values(_element(x, index), _element(y, index), (*at, *index))
            return
        errors = self._errors(np.asarray(x).reshape(-1), np.asarray(y).reshape(-1))
        if is_masked(x) or is_masked(y):
            hidden, other = np.ma.getmaskarray(x).reshape(-1), np.ma.getmaskarray(y).reshape(-1)
            errors = np.where(hidden != other, inf, np.where(hidden, 0, errors))
        if count := int(np.count_nonzero(errors)):
            index = tuple(map(int, np.unravel_index(errors.argmax(), x.shape)))
            found = _unequal(_element(x, index), _element(y, index), (*at, *index))
            error = errors.max().item()
            gap = f" (off by {show_number(error)})" if error < inf else ""
            yield Difference(found.at, found.text + gap, error, count)

    def _errors(self, x: Ndarray, y: Ndarray) -> Ndarray:
        """Return how far apart each pair of elements is, or 0 where the two are close."""
        if x.dtype.kind in "iu":  # unsigned subtraction is exact, even for the two ends of int64
            high, low = np.maximum(x, y).astype(np.uint64), np.minimum(x, y).astype(np.uint64)
            return np.asarray(high - low)
        if x.dtype.kind not in "fc":
            return np.where((x == y) | ((x != x) & (y != y)), 0, inf)  # NaT is like NaN
        if (x == y).all():
            return np.zeros(len(x), np.uint8)
        wide = np.result_type(x, y, np.float64)
        with np.errstate(all="ignore"):
            x, y = x.astype(wide), y.astype(wide)
            errors = np.abs(x - y)
            close = (x == y) | (np.isfinite(errors) & (errors <= self.atol + self.rtol * np.abs(y)))
        if self.equal_nan:
            close |= np.isnan(x) & np.isnan(y)
        return np.where(close, 0, np.where(np.isnan(errors), inf, errors))


def _different_lengths(ours: RaggedReader, theirs: RaggedReader, at: Position) -> Differences:
    """Yield the row whose length differs most, for each run of rows in which any does."""
    for (first, x), (_, y) in zip(ours.lengths(), theirs.lengths(), strict=True):
        if count := int(np.count_nonzero(x != y)):
            index = np.unravel_index(np.abs(x - y).argmax(), x.shape)
            row = (first + int(index[0]), *map(int, index[1:]))
            shown = [preview(side.row(row), _VALUE_WIDTH // 2) for side in (ours, theirs)]
            text = f"length {x[index]} vs {y[index]}: {' vs '.join(shown)}"
            yield Difference((*at, *row), text, abs(int(x[index] - y[index])), count)


def _element(array: Ndarray, index: Position) -> object:
    """Return one element of `array`, or None if it is masked."""
    return None if (element := array[index]) is np.ma.masked else element


def _python_number(value: object) -> object:
    """Convert a NumPy number, which would round a large integer to compare it with a float."""
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "iufc" else value


def _item_types(a: object, b: object) -> set[type] | None:
    """Return the types of the items of two lists of one length, and None for any other values."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return types_of(a) | types_of(b)
    return None


def _is_same_form(a: Array | str, b: Array | str) -> bool:
    """Return whether both are strings, or both are arrays of one library, shape and dtype."""
    if isinstance(a, str) or isinstance(b, str):
        return type(a) is type(b)
    return is_tensor(a) == is_tensor(b) and (a.shape, a.dtype) == (b.shape, b.dtype)


def _is_same_container(a: object, b: object) -> bool:
    """Return whether both are lists, both are mappings, or both are structures of one type."""
    if members(a) is None or members(b) is None:
        return False
    if is_mapping(a) or is_mapping(b):
        return is_mapping(a) and is_mapping(b)
    are_lists = KINDS[type(a)] is KINDS[type(b)] is KINDS[list]
    return are_lists or same_struct_type(struct_type(a), struct_type(b))


def _sparse_blocks(a: Any, b: Any) -> list[Block]:
    """Return a block for each sparse tensor, of the elements that are nonzero in either."""
    (ours, x), (theirs, y) = nonzeros(a), nonzeros(b)
    index, inverse = np.unique(np.concatenate([ours, theirs]), axis=0, return_inverse=True)
    both, slots = np.zeros((2, len(index)), x.dtype), inverse.reshape(-1)
    both[0, slots[: len(x)]], both[1, slots[len(x) :]] = x, y
    return [Block(len(index), side.view, lambda i: tuple(index[i[0]].tolist())) for side in both]


def _unequal(a: Any, b: Any, at: Position) -> Difference:
    """Return the difference between two values that are known to differ."""
    if isinstance(a, str) and isinstance(b, str):
        equal = sum(1 for _ in takewhile(bool, map(operator.eq, a, b)))
        skipped = equal - 10  # so that long strings show where they differ
        a, b = ("..." + a[skipped:], "..." + b[skipped:]) if skipped > 10 else (a, b)
    texts = [_show(side, with_type=struct_type(a) is not struct_type(b)) for side in (a, b)]
    x, y = _python_number(a), _python_number(b)
    error = abs(x - y) if type(x) is int and type(y) is int else inf
    return Difference(at, " vs ".join(texts), error)


def _show(value: object, with_type: bool) -> str:
    """Return one side of a difference. A number has all the digits that its dtype holds."""
    if with_type and (is_array(value) or isinstance(value, Ragged) or members(value) is not None):
        return describe(value)
    return str(value) if isinstance(value, _INEXACT) else preview(value, _VALUE_WIDTH)


def _entry_at(batch: Node, at: Position) -> tuple[Path, int]:
    """Return the path of the entry that `at` lies in, and its number of batch dimensions."""
    value: object = batch
    depth = ndim = 0
    while isinstance(value, Node) and depth < len(at):
        ndim, value, depth = len(value._shape), value._data.get(at[depth]), depth + 1
    return tuple(map(str, at[:depth])), ndim * KINDS[type(value)].has_rows


def _line(path: Path, ndim: int, differences: Differences) -> str:
    """Return the line of `assert_close`'s message that reports one entry."""
    worst = next(differences)
    count = worst.count
    for found in differences:
        worst, count = found if found.error > worst.error else worst, count + found.count
    row, inside = worst.at[len(path) :][:ndim], worst.at[len(path) + ndim :]
    places = [f"in row {row[0] if len(row) == 1 else row}"] * bool(row)
    places += [f"at {list(inside)}"] * bool(inside)
    where = " ".join([f"{count:,} differences, the worst"] * (count > 1) + places)
    parts = [show_path(path) if path else "", where, worst.text]
    return "  " + printable(": ".join(filter(None, parts)))


def allclose(batch: Node, other: object, rtol: float, atol: float, equal_nan: bool) -> bool:
    """Return whether `batch` and `other` have no difference. Stop reading at the first one."""
    return next(Comparison(rtol, atol, equal_nan).batches(batch, other), None) is None


def assert_close(batch: Node, other: object, rtol: float, atol: float, equal_nan: bool) -> None:
    """Raise AssertionError, with a line for each entry in which `batch` and `other` differ."""
    __tracebackhide__ = True  # pytest then shows the user's line
    differences = Comparison(rtol, atol, equal_nan).batches(batch, other)
    entries = groupby(differences, lambda found: _entry_at(batch, found.at))
    lines = [_line(path, ndim, group) for (path, ndim), group in entries]
    if any(line.endswith(": nan vs nan") for line in lines):
        lines.append("To count NaN as equal to NaN, pass equal_nan=True")
    if lines:
        options = f"rtol={rtol}, atol={atol}, equal_nan={equal_nan}"
        raise AssertionError("\n".join([f"the batches differ ({options}):", *lines]))
