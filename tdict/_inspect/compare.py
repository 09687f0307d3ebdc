"""Comparing two batches as `==` does, but with a tolerance for floating and complex numbers."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from math import inf
from numbers import Real
from os.path import commonprefix
from typing import Final, cast

import numpy as np
from torch import Tensor

from .._arrays.backend import Array, Ndarray, is_array, is_masked, is_tensor
from .._kinds.column_storage import LIST_TYPES
from .._kinds.ragged.array import AnyRagged, Ragged
from .._tree.coerce import as_batch
from .._tree.errors import MAX_DEPTH, AtKey, show_path, too_deep
from .._tree.kind import KINDS
from .._tree.node import Node, Path
from .._tree.structs import same_struct_type, struct_type
from .._tree.values import describe, is_mapping, same, types_of
from .reading import (
    INEXACT,
    Block,
    Index,
    RaggedReader,
    array_blocks,
    contents,
    is_sparse,
    members,
    nonzeros,
    preview,
    printable,
    python_number,
    show_number,
    unravel,
    why_unreadable,
)

Position = tuple[object, ...]  # the keys and indices that lead to a value

_VALUE_WIDTH: Final = 40
_SHARED_CHARS: Final = 10  # how much of two strings is shown before the place where they differ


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

    def values(self, a: object, b: object, at: Position) -> Differences:
        """Compare two values of any kinds."""
        if len(at) > 2 * MAX_DEPTH:
            raise too_deep()
        a, b = contents(a), contents(b)
        if is_array(a) and is_array(b):
            yield from self._arrays(a, b, at)
        elif isinstance(a, Ragged) and isinstance(b, Ragged):
            yield from self._ragged(a, b, at)
        elif isinstance(a, LIST_TYPES) and isinstance(b, LIST_TYPES):
            yield from self._lists(a, b, at)
        elif _is_same_container(a, b):
            yield from self._containers(a, b, at)
        elif isinstance(a, INEXACT) and isinstance(b, INEXACT):
            if python_number(a) != python_number(b):  # NumPy is slow on one number
                yield from self._elements(np.asarray(a), np.asarray(b), at)
        elif isinstance(a, Node) or not same(python_number(a), python_number(b)):
            yield _unequal(a, b, at)  # a node that gets here has another type than `b`

    def _lists(self, a: Sequence[object], b: Sequence[object], at: Position) -> Differences:
        if len(a) != len(b):
            yield Difference(at, f"length {len(a)} vs {len(b)}")
        elif types_of(a) | types_of(b) == {float}:
            yield from self._elements(np.array(a), np.array(b), at)
        else:
            for i, (ours, theirs) in enumerate(zip(a, b, strict=True)):
                yield from self.values(ours, theirs, (*at, i))

    def _containers(self, a: object, b: object, at: Position) -> Differences:
        if isinstance(a, Node) and isinstance(b, Node) and a._shape != b._shape:
            yield Difference(at, f"batch size {tuple(a._shape)} vs {tuple(b._shape)}")
            return
        have_rows = isinstance(a, Node) and isinstance(b, Node) and bool(a._shape)
        ours, theirs = members(a) or {}, members(b) or {}
        for key, value in ours.items():
            if key not in theirs:
                yield Difference((*at, key), "the other batch lacks it")
            elif have_rows and KINDS[type(value)].has_rows != KINDS[type(theirs[key])].has_rows:
                yield Difference((*at, key), f"{describe(value)} vs {describe(theirs[key])}")
            else:
                with AtKey(str(key)) if isinstance(a, Node) else AtKey():
                    yield from self.values(value, theirs[key], (*at, key))
        for key in theirs:
            if key not in ours:
                yield Difference((*at, key), "only the other batch has it")

    def _arrays(self, a: Array, b: Array, at: Position) -> Differences:
        if (is_tensor(a), a.shape, a.dtype) != (is_tensor(b), b.shape, b.dtype):
            yield Difference(at, f"{describe(a)} vs {describe(b)}")
        elif is_tensor(a) and is_tensor(b) and (a.is_meta or b.is_meta):
            if a.is_meta != b.is_meta:
                yield Difference(at, f"device {a.device} vs {b.device}")
        elif reason := why_unreadable(a) or why_unreadable(b):
            raise ValueError(
                f"cannot read a tensor's values, because {reason}. Convert it to a plain tensor "
                "with apply(), or exclude() it"
            )
        elif is_sparse(a) and is_sparse(b):
            yield from self._sparse(a, b, at)
        elif isinstance(a, np.ndarray) and a.dtype.names:
            end = len(at) + a.ndim  # the field's name goes after the record's index
            for name in a.dtype.names:
                for found in self._arrays(a[name], np.asanyarray(b)[name], at):
                    yield dataclasses.replace(found, at=(*found.at[:end], name, *found.at[end:]))
        elif a.dtype == object:
            for index in np.ndindex(*a.shape):
                yield from self.values(_element(a, index), _element(b, index), (*at, *index))
        else:
            a, b = (side.to_dense() if is_sparse(side) else side for side in (a, b))
            yield from self._blocks(array_blocks(a), array_blocks(b, like=a), at)

    def _sparse(self, a: Tensor, b: Tensor, at: Position) -> Differences:
        """Compare the elements that are nonzero in either tensor."""
        (our_indices, x), (their_indices, y) = nonzeros(a), nonzeros(b)
        all_indices = np.concatenate([our_indices, their_indices])
        indices, slots = np.unique(all_indices, axis=0, return_inverse=True)
        ours, theirs = np.zeros((2, len(indices)), x.dtype)
        ours[slots.flat[: len(x)]], theirs[slots.flat[len(x) :]] = x, y
        return self._elements(ours, theirs, at, lambda slot: tuple(indices[slot].tolist()))

    def _ragged(self, a: AnyRagged, b: AnyRagged, at: Position) -> Differences:
        ours, theirs = RaggedReader(a), RaggedReader(b)
        if ours.form != theirs.form:
            yield Difference(at, f"{describe(a)} vs {describe(b)}")
        elif ours.ragged_dim != theirs.ragged_dim:
            yield Difference(at, "another dimension is ragged")
        elif lengths := list(_different_lengths(ours, theirs, at)):
            yield from lengths  # the values do not line up
        elif why_unreadable(ours.storage) or why_unreadable(theirs.storage):
            yield from self._arrays(ours.storage[:0], theirs.storage[:0], at)
        elif not ours.is_text:
            yield from self._blocks(ours.blocks(), theirs.blocks(), at)
        elif any(self._blocks(ours.blocks(), theirs.blocks(), at)):  # name strings, not bytes
            for row, (x, y) in enumerate(zip(ours.flat, theirs.flat, strict=True)):
                yield from self.values(x, y, (*at, *unravel(row, ours.shape)))

    def _blocks(self, a: Iterable[Block], b: Iterable[Block], at: Position) -> Differences:
        for ours, theirs in zip(a, b, strict=True):
            yield from self._elements(ours.read(), theirs.read(), at, ours.locate)

    def _elements(
        self, x: Ndarray, y: Ndarray, at: Position, locate: Callable[[Index], Index] = tuple
    ) -> Differences:
        """Compare two small ndarrays of one shape, and yield only the worst pair of elements.

        `locate` converts an index into them to an index into the value at `at`.
        """
        errors = self._errors(np.asarray(x).reshape(-1), np.asarray(y).reshape(-1))
        if is_masked(x) or is_masked(y):
            hidden, other = np.ma.getmaskarray(x).reshape(-1), np.ma.getmaskarray(y).reshape(-1)
            errors = np.where(hidden != other, inf, np.where(hidden, 0, errors))
        if count := int(np.count_nonzero(errors)):
            index, error = unravel(errors.argmax(), x.shape), errors.max().item()
            found = _unequal(_element(x, index), _element(y, index), (*at, *locate(index)))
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
        gaps = np.abs(x - y)
        if count := int(np.count_nonzero(gaps)):
            i = int(gaps.argmax())
            a, b = (preview(side.flat[first + i], _VALUE_WIDTH) for side in (ours, theirs))
            text = f"length {x[i]} vs {y[i]}: {a} vs {b}"
            yield Difference((*at, *unravel(first + i, ours.shape)), text, int(gaps[i]), count)


def _element(array: Array, index: Index) -> object:
    """Return one element of `array`, or None if it is masked."""
    return None if (element := array[index]) is np.ma.masked else element


def _is_same_container(a: object, b: object) -> bool:
    """Return whether both are mappings, or both are structures of one type."""
    if is_mapping(a) or is_mapping(b):
        return is_mapping(a) and is_mapping(b)
    return members(a) is not None and same_struct_type(struct_type(a), struct_type(b))


def _unequal(a: object, b: object, at: Position) -> Difference:
    """Return the difference between two values that are known to differ."""
    if isinstance(a, str) and isinstance(b, str):
        skipped = len(commonprefix([a, b])) - _SHARED_CHARS  # noqa: RUF071
        if skipped > _SHARED_CHARS:
            a, b = "..." + a[skipped:], "..." + b[skipped:]
    x, y = python_number(a), python_number(b)
    error = abs(x - y) if type(x) is int and type(y) is int else inf
    return Difference(at, f"{_show(a)} vs {_show(b)}", error)


def _show(value: object) -> str:
    """Return one side of a difference. A number has all the digits that its dtype holds."""
    if is_array(value) or isinstance(value, Ragged) or members(value) is not None:
        return describe(value)
    return str(value) if isinstance(value, INEXACT) else preview(value, _VALUE_WIDTH)


def _entry_at(batch: Node, at: Position) -> tuple[Path, int]:
    """Return the path of the entry that `at` lies in, and its number of batch dimensions."""
    path: Path = ()
    parent, value = batch, cast(object, batch)
    while isinstance(value, Node) and len(path) < len(at):
        path += (str(at[len(path)]),)
        parent, value = value, value._data.get(path[-1])
    return path, len(parent._shape) if KINDS[type(value)].has_rows else 0


def _line(path: Path, ndim: int, differences: Differences) -> str:
    """Return one entry's line of the message, such as "'x': in row 1 at [0]: 2.0 vs 2.5"."""
    worst = next(differences)
    count = worst.count
    for found in differences:
        worst = found if found.error > worst.error else worst
        count += found.count
    where = f"{count:,} differences, the worst" if count > 1 else ""
    if row := worst.at[len(path) : len(path) + ndim]:
        where += f" in row {row[0] if len(row) == 1 else row}"
    if inside := worst.at[len(path) + ndim :]:
        where += f" at {list(inside)}"
    parts = [show_path(path) if path else "", where.strip(), worst.text]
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
