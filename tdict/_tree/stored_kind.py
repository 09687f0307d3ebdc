"""`StoredKind`, the operations on a leaf, and `Write`, the plan that they fill in for a write."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial
from typing import Any, Final, Literal, cast

from torch import Size, Tensor

from .._arrays.backend import Array, Ndarray, expand_trailing, is_numeric
from .._arrays.dtypes import DType
from .kind import KINDS, Kind, V, Visit
from .node import NO_ROWS, Node, Path
from .rowmaps import Gather, RowMap, Selection, View
from .values import append_to, clone_value, map_inside, unwrap

# The parts of a `holder[index] = value` that is known to succeed.
Assignment = tuple[Any, Any, Any]
Lengths = Literal["same", "any", "new"]


class CapacityError(Exception):
    """New rows do not fit a reserve. `append` catches this, and makes a larger reserve."""


class Write:
    """The assignments that one row write consists of. Nothing changes until it is committed.

    Attributes:
        rows: The rows to write.
        shape: The batch size of those rows.
        ndim: The number of batch dimensions of the batch that is written to.
        targets: The arrays to write to, at `rows`.
        sources: The new data for each of `targets`.
        scatters: Assignments to arrays, for which a kind has worked out its own index. Their
            sources must be copies, as nothing checks them for overlap.
        assignments: Assignments to Python lists and dicts.
        lists: The outer list of each list column that is written to. Two entries may share one.
        lengths: What a write may do to the lengths of ragged rows. "same" keeps them. "any" may
            change them, as the target is a copy that nobody else holds yet. "new" sets them, as the
            rows are the last ones of a reserve.
        only_rows: The value is a batch with rows, so none of its entries may be broadcast.
        saw_rows: Some array of the value had one row for each selected row.
        saw_ragged_rows: The same, for a ragged entry.
        saw_sample: Some array of the value was a single row, to be broadcast.
        filled: The path of such an array, unless it was marked as a constant.
        filled_by_array: The same, for a row that is more than one number.
        path: The path of the entry that is being planned.
        from_batch: That entry's new value comes out of a batch, so arrays in its cells must be
            copied.
    """

    only_rows = from_batch = saw_rows = saw_ragged_rows = saw_sample = False
    lengths: Lengths = "same"
    path: Path = ()
    filled: Path | None = None
    filled_by_array: Path | None = None

    def __init__(self, rows: View | Gather | Selection) -> None:
        self.rows, self.shape, self.ndim = rows, rows.shape, len(rows.source)
        self.targets: list[Array] = []
        self.sources: list[Array] = []
        self.scatters: list[Assignment] = []
        self.assignments: list[Assignment] = []
        self.lists: list[object] = []

    @property
    def is_sample(self) -> bool:
        """Whether the arrays that were planned so far show that the value is one sample."""
        return self.saw_sample and not (self.saw_rows or self.only_rows)

    def record_fill(self, *, is_number: bool) -> None:
        """Record that one row of the current entry is broadcast to all the selected rows."""
        self.filled = self.path
        self.filled_by_array = self.filled_by_array if is_number else self.path

    def add_array(self, target: Array, source: Array, is_constant: bool = False) -> None:
        """Plan to write `source` to the selected rows of `target`, or raise if its shape is wrong.

        `source` must already have the library and the dtype of `target`.
        """
        trailing = tuple(target.shape[self.ndim :])
        if source.shape == (*self.shape, *trailing):
            self.saw_rows = True
        elif source.shape == trailing and (is_constant or not self.only_rows):
            self.saw_sample = True
            if not is_constant:
                self.record_fill(is_number=not trailing)
        else:
            raise ValueError(self._wrong_shape(tuple(source.shape), trailing))
        self.targets.append(target)
        self.sources.append(source)

    def _wrong_shape(self, found: tuple[int, ...], trailing: tuple[int, ...]) -> str:
        """Return the message for a value of shape `found`, where one row has shape `trailing`."""
        full = (*self.shape, *trailing)
        or_sample = f", or {trailing} to fill them all" if self.shape and not self.only_rows else ""
        message = f"expected shape {full} for the selected rows{or_sample}, got {found}"
        if self.only_rows:
            message += (
                ". A batch fills several rows only if it has batch_size=(). To repeat one with "
                f"fewer dimensions, write value.expand({tuple(self.shape)})"
            )
        message += ". Reshape the value, or select other rows"
        if trailing and len(found) in (len(full), len(trailing)):
            message += ". Rows that differ in length need a Ragged entry"
        return message


Fill = Callable[[DType], complex]  # gives the number that new rows of a numeric dtype hold


class Sharing(IntEnum):
    """How much memory a converted value shares with its source.

    Attributes:
        VIEW: All of it.
        PARTIAL_VIEW: Some of it.
        COPY: None of it.
        UNCHANGED: There was nothing to convert, as in a list of strings. Such a value suits both
            a view and a copy, so the batch's other entries decide.
    """

    VIEW, PARTIAL_VIEW, COPY, UNCHANGED = range(4)


# A global is faster to look up than an enum's member, which matters in the loop of `apply`.
VIEW, PARTIAL_VIEW, COPY, UNCHANGED = Sharing


class StoredKind(Kind[V]):
    """The further operations on a leaf: a value that a node stores, other than a nested node.

    Attributes:
        tags: The tags that `encode` writes and `decode` reads.
        is_list: The user reads the value as a list. On a write, a list may mean one row's object
            or those of several rows, so such entries are planned after the arrays.
    """

    tags: tuple[str, ...] = ()
    is_list = False

    def __init__(self) -> None:
        TAGGED.update(dict.fromkeys(self.tags, self))

    # Reading and writing rows

    @abstractmethod
    def take(self, value: V, rows: RowMap) -> object:
        """Return the rows that `rows` picks: a view if `rows.is_view`, and otherwise a copy."""

    def unbind(self, value: V, shape: Size) -> Iterable[object]:
        """Return a view of each row of the first dimension."""
        return [self.take(value, View(shape, i, NO_ROWS)) for i in range(shape[0])]

    def to_rows(self, value: V, shape: Size) -> object:
        """Return a clone of each row, in lists that are nested as `shape`."""
        if not shape:
            return unwrap(clone_value(value))
        return [STORED[type(row)].to_rows(row, shape[1:]) for row in self.unbind(value, shape)]

    @abstractmethod
    def plan_write(self, value: V, new: object, write: Write) -> None:
        """Check and cast `new`, and add to `write` the assignments that put it in `write.rows`.

        This must not change `value`, because another entry may still refuse the write.
        """

    # Allocating and growing

    @abstractmethod
    def blank(self, value: V, ndim: int, shape: Size, fill: Fill) -> object:
        """Return a new value like `value`, with `shape` in place of its first `ndim` dimensions.

        Numbers are set to `fill(dtype)`, objects to None, and ragged rows are empty.
        """

    @abstractmethod
    def reserve(self, value: V, capacity: int) -> V:
        """Return a copy of `value` with space for `capacity` rows, for `append` to write into."""

    @abstractmethod
    def first_rows(self, reserve: V, count: int) -> V:
        """Return a view of the first `count` rows of a result of `reserve`. New rows are blank."""

    def promote_empty(self, value: V, shape: Size, new: object, new_shape: Size) -> object:
        """Return `value` in a type that can also hold `new`, if all its rows are None or empty.

        Otherwise return None. `append` tries this after a failed write. `new_shape` is the batch
        size that `new` comes with.
        """
        return None

    # Numbers

    def as_array(self, value: V) -> Array | None:
        """Return all the rows as one numeric array, or None if they are not numbers."""
        return None

    def lengths(self, value: V, shape: Size) -> Ndarray | None:
        """Return the number of elements in each row, or None if rows are not sequences."""
        return None

    def broadcast_rows(self, value: V, weights: Tensor) -> object:
        """Return a value like `value` in which every element of row `i` is `weights[i]`."""
        visit = Visit(lambda array: expand_trailing(weights, array.shape), is_numeric)
        return map_inside(value, visit)

    # Constants

    def for_sample(self, value: V) -> object:
        """Return the value to store when a batch is reinterpreted as one sample.

        A string beside rows is an implied constant, but in a sample it is ordinary data.
        """
        return value

    # Sharing, which docs/architecture.md explains

    @abstractmethod
    def map_backing_arrays(self, value: V, fn: Callable[[Array], Array]) -> object:
        """Return `value` with `fn` applied to each array that a row write goes into.

        Unlike `map_inside`, this skips arrays inside cells, and never gathers rows.
        """

    def sharing(self, value: V, result: object) -> Sharing:
        """Return how much memory `result`, a conversion of `value`, shares with it."""
        pairs = zip(backing_arrays(value), backing_arrays(result), strict=False)
        found = {STORED[type(old)].sharing(old, new) for old, new in pairs} - {UNCHANGED}
        return PARTIAL_VIEW if len(found) > 1 else next(iter(found), UNCHANGED)

    def as_view_of(self, value: V, result: V, visit: Visit | None) -> object:
        """Wrap `result` as a view of `value`, so that row writes show on both sides.

        `visit` is the conversion that made `result`, if it can be applied to any array. Return None
        if a view is impossible; the caller then copies.
        """
        return result

    def lazy_copy(self, value: V, shared: list[Array] | None) -> object:
        """Return a copy of `value` that no row write to `value` reaches.

        If `shared` is a list, a backing array may be appended to it in place of being copied. The
        caller then copies that array before the first write. With None, all is copied now.
        """
        return self.map_backing_arrays(
            value, lambda array: cast(Array, STORED[type(array)].lazy_copy(array, shared))
        )

    def freeze_process_local(self, value: V) -> object:
        """Return `value`, made read-only if it cannot live in shared memory or in a file.

        A row write would otherwise reach other processes in some entries, and not in this one.
        """
        return value

    def has_writable_cells(self, value: V) -> bool:
        """Return whether `value` has Python rows that `freeze_process_local` has not locked."""
        return False

    # Storing

    def encode(self, value: V, encode: Callable[..., object]) -> object:
        """Return the value's manifest, `[tag, *parts]`.

        `encode(part)` gives the manifest of an array or a Python object. With `is_bulky=True`, a
        file keeps the part outside its header.
        """
        return encode(value)

    def as_scattered(self, value: V, least_bytes: int) -> tuple[Any, ...] | None:
        """Return how to send rows that `encode` would gather, if they have `least_bytes` or more.

        The result is `(storage, rebuild, *parts)`, and `rebuild(storage, *parts)` gives the value.
        """
        return None

    def decode(self, tag: str, parts: list[object], shape: Size) -> V:
        """Rebuild a value from its decoded `parts`. They may come from a damaged file."""
        raise NotImplementedError


# `KINDS`, typed for values that are known to be leaves.
STORED: Final = cast("dict[type, StoredKind[Any]]", KINDS)
TAGGED: Final[dict[str, StoredKind[Any]]] = {}


def backing_arrays(value: object) -> list[Array]:
    """Return the arrays that a row write to a leaf goes into. A node has none."""
    found: list[Array] = []
    if not isinstance(value, Node):
        STORED[type(value)].map_backing_arrays(value, partial(append_to, found))
    return found
