"""The kinds of list columns, which hold an object for each row, and of a sample's objects."""

import sys
import weakref
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from math import prod
from operator import attrgetter
from typing import Any, ClassVar, Final, cast

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import (
    Array,
    Ndarray,
    copy_array,
    is_array,
    is_numeric,
    is_tensor,
    rows_of,
)
from .._arrays.dtypes import is_number, is_number_type
from .._arrays.mapped import is_external
from .._arrays.packing import is_on_host
from .._arrays.torch_private import first_size
from .._tree.casting import numbers_to_tensor
from .._tree.coerce import coerce, common_rows
from .._tree.errors import short_repr
from .._tree.kind import KINDS, NOT_A_BATCH, Join, Memo, Visit, register
from .._tree.node import ATOMIC, NO_ROWS
from .._tree.rowmaps import RowMap, View, expand_positions
from .._tree.stored_kind import (
    COPY,
    PARTIAL_VIEW,
    STORED,
    UNCHANGED,
    Fill,
    Sharing,
    StoredKind,
    Write,
)
from .._tree.values import (
    arrays_in,
    clone_value,
    copy_arrays_in,
    describe,
    holds_rows,
    map_inside,
    same,
    summary,
    types_of,
    unwrap,
)
from .arrays import broadcast_to_cells, lengths_of_cells
from .column_storage import (
    LIST_TYPES,
    Column,
    ColumnView,
    DeferredCopy,
    FirstRows,
    Nested,
    Regrouped,
    SampleObject,
    StoredColumn,
    checked_cells,
    copy_column,
    copy_lists,
    filled,
    innermost_lists,
    join_lists,
    nest,
)
from .constant import NONE, Implied
from .ragged.array import checked_offsets


def flatten_cells(cells: list[Any]) -> tuple[str, Array, Ndarray] | None:
    """Return the form of the cells ("lists" or "arrays"), their values, and their lengths.

    This *flat* form is how cells are stored if they are all similar arrays, or all lists of
    numbers. Return None if it would lose information.
    """
    types = types_of(cells)
    if types not in ({list}, {Tensor}, {np.ndarray}):
        return None
    form = "lists" if types == {list} else "arrays"
    values = _concatenate_lists(cells) if form == "lists" else _concatenate_arrays(cells)
    if values is None:
        return None
    sizes = map(first_size if types == {Tensor} else len, cells)
    return form, values, np.fromiter(sizes, np.int64, len(cells))


def _concatenate_arrays(cells: list[Any]) -> Array | None:
    """Concatenate host arrays that differ only in length and need no grad, or return None."""
    first = cells[0]
    # Arrays in shared memory or in a file are sent by reference, so that writes to them are seen.
    if not (is_numeric(first) and first.ndim and is_on_host(first)) or is_external(first):
        return None
    traits = ("dtype", "ndim", "requires_grad", "is_cpu", "layout", "is_nested")
    traits_of = attrgetter(*traits) if is_tensor(first) else attrgetter("dtype", "ndim")
    if getattr(first, "requires_grad", False) or len(set(map(traits_of, cells))) > 1:
        return None
    if first.ndim > 1 and len({cell.shape[1:] for cell in cells}) > 1:
        return None
    return torch.cat(cells) if is_tensor(first) else np.concatenate(cells, dtype=first.dtype)


def _concatenate_lists(cells: list[list[object]]) -> Array | None:
    """Concatenate lists of only floats or only ints into an ndarray, or return None.

    Ints get the narrowest signed dtype that holds them all.
    """
    types = types_of(chain.from_iterable(cells))
    if types not in ({int}, {float}):
        return None
    try:
        values = np.fromiter(chain.from_iterable(cells), np.int64 if types == {int} else np.float64)
    except OverflowError:
        return None
    if types == {float}:
        return values
    low, high = values.min(), values.max()
    narrowest = next(t for t in "bhiq" if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
    return values.astype(narrowest)


def unflatten_cells(form: object, values: object, lengths: object) -> list[object]:
    """Rebuild the cells from a result of `flatten_cells`. Raise ValueError if it is damaged."""
    has_lengths = isinstance(lengths, np.ndarray) and (lengths.dtype, lengths.ndim) == (np.int64, 1)
    if not (has_lengths and is_numeric(values) and values.ndim):
        raise ValueError("a flat column needs an array of values and an array of int64 lengths")
    if form != "arrays" and (form != "lists" or values.ndim > 1):
        raise ValueError("a flat column holds arrays or lists of numbers")
    offsets = checked_offsets(cast(Ndarray, lengths), len(values)).tolist()
    if form == "arrays" and is_tensor(values):
        # Unlike `split`, this gives each part its own version counter, as a separate tensor has.
        return list(torch.unsafe_split_with_sizes(values, np.diff(offsets).tolist()))
    items = values.tolist() if form == "lists" else values
    return [items[start:stop] for start, stop in pairwise(offsets)]


_IN_ONE_PROCESS: Final = (
    "the arrays live in shared memory or in a file, which a list column cannot be written "
    "through to. Leave it out with batch.at[index].update(...), store it as a NumPy string "
    "array, or clone() the batch first"
)


# Each column that the user has read, by the id of its list. Frameworks and `NestedBatch(**batch)`
# pass such lists back in. Reusing the column then keeps its views in step with it.
_COLUMNS_BY_LIST_ID: Final["weakref.WeakValueDictionary[int, Column]"] = (
    weakref.WeakValueDictionary()
)


def coerce_list(rows: Nested, shape: Size) -> Column:
    """Check that `rows` is nested as `shape`, and return a column over those very lists.

    If the user read `rows` from a column of the same shape, return that column.
    """
    innermost_lists(rows, shape)
    known = None if is_dynamo_compiling() else _COLUMNS_BY_LIST_ID.get(id(rows))
    if known is not None and known.shape == shape and known.rows is rows:
        return known
    return Column(rows, shape)


class ColumnKind(StoredKind[Column]):
    """The kind of a `Column`, and of its views and proxies.

    Attributes:
        column_class: The class of a copied or converted column. `SampleObjectKind` overrides it.
    """

    tags: tuple[str, ...] = ("column", "flat")
    is_list = True
    column_class: ClassVar[type[Column]] = Column

    def coerce(self, value: Column, shape: Size, depth: int) -> object:
        """Return `value`, or a `Regrouped` proxy if the batch size has changed."""
        if shape == value.shape:
            if shape and type(value) is Column:  # a column from a file has not been checked yet
                innermost_lists(value.rows, shape)
            return value
        if type(value) is Regrouped:
            return self.coerce(value.base, shape, depth)
        Column(value.rows, shape).peek()  # checks the lists against the new shape
        return Regrouped(value, shape)

    def count_rows(self, value: Column, depth: int) -> int:
        return value.shape[0] if value.shape else NOT_A_BATCH

    def unwrap(self, value: Column) -> object:
        """Return the column's list, and record it so that `coerce_list` can recognise it."""
        rows = value.rows
        if value.shape and not is_dynamo_compiling():
            _COLUMNS_BY_LIST_ID[id(rows)] = value
        return rows

    def describe(self, value: Column) -> str:
        return f"a list column ({short_repr(value.rows)})"

    def summary(self, value: Column) -> str:
        return f"list{list(value.shape)}" if value.shape else summary(value.rows)

    def take(self, value: Column, rows: RowMap) -> object:
        positions, shape = rows.positions(), rows.shape
        if len(value.shape) > len(rows.source):
            extra = value.shape[len(rows.source) :]
            positions, shape = expand_positions(positions, prod(extra)), shape + extra
        if rows.is_view:
            return value.view(positions, shape, rows.index if isinstance(rows, View) else None)
        return Column(nest(value.get(positions), shape), shape)

    def plan_write(self, value: Column, new: object, write: Write) -> None:
        extra = value.shape[write.ndim :]
        cells = _cells_for(new, extra, write)
        if write.from_batch or (is_array(new) and (write.shape or extra)):
            cells = list(map(copy_arrays_in, cells))
        positions = expand_positions(write.rows.positions(), prod(extra))
        if not write.rows.is_view:  # a row may be named twice, and then the last value wins
            last = dict(zip(positions, cells, strict=True))
            positions, cells = list(last), list(last.values())
        write.assignments += value.plan(positions, cells)
        write.lists.append(value.root._rows)

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        return join_as_column(join)

    def to_rows(self, value: Column, shape: Size) -> object:
        return value.snapshot()

    def map_inside(
        self, value: Column, visit: Visit, others: Sequence[object], depth: int
    ) -> object:
        rows = value.peek()
        mapped = map_inside(rows, visit, list(map(unwrap, others)), depth)
        if mapped is rows:
            return value
        if len(value.shape) > 1:  # inner lists in which nothing changed are still the source's
            mapped = copy_lists(mapped, len(value.shape))
        return self.column_class(mapped, value.shape)

    def clone(self, value: Column, memo: Memo | None, depth: int) -> Column:
        return self.column_class(clone_value(value.peek(), memo, depth), value.shape)

    def equal(self, value: Column, other: object, depth: int) -> bool:
        return same(value.rows, unwrap(other), depth)

    def blank(self, value: Column, ndim: int, shape: Size, fill: Fill) -> object:
        shape = shape + value.shape[ndim:]
        return Column(filled(None, shape), shape)

    def reserve(self, value: Column, capacity: int) -> Column:
        """Return a copy of the lists. `capacity` is not needed, since a list grows by itself."""
        return Column(value.snapshot(), value.shape)

    def first_rows(self, reserve: Column, count: int) -> Column:
        """Grow or shrink `reserve` in place to `count` rows, and return a proxy for them."""
        shape, added = Size((count, *reserve.shape[1:])), count - reserve.shape[0]
        if added > 0:
            reserve.checked_rows()
        # A list that the user still holds must not grow, and only its reference count shows that.
        # Copying the list after every read would make a loop that appends and reads quadratic.
        if _list_refcount(reserve) > _UNSHARED_REFCOUNT:
            reserve._rows = reserve._rows.copy()
        blanks = filled(None, (max(added, 0), *shape[1:]))
        reserve._rows[min(count, reserve.shape[0]) :] = blanks
        reserve.shape = shape
        return FirstRows(reserve, shape)

    def as_array(self, value: Column) -> Array | None:
        cells = value.cells()
        types = types_of(cells)
        if types and all(map(is_number_type, types)):
            return numbers_to_tensor(cells, types).view(value.shape)
        return None

    def lengths(self, value: Column, shape: Size) -> Ndarray | None:
        return lengths_of_cells(value.cells(), shape)

    def broadcast_rows(self, value: Column, weights: Tensor) -> object:
        if not arrays_in(value):
            return value
        cells = broadcast_to_cells(value.cells(), value.shape, weights)
        return Column(nest(cells, value.shape), value.shape)

    def sharing(self, value: Column, result: object) -> Sharing:
        if isinstance(result, Column):
            return UNCHANGED if result is value or result.root is value.root else COPY
        # `apply` makes an entry of the array in a single row's cell, which the list still holds.
        return PARTIAL_VIEW if is_array(result) and not value.shape else COPY

    def lazy_copy(self, value: Column, shared: list[Array] | None) -> object:
        return copy_column(value, self.column_class)

    def map_backing_arrays(self, value: Column, fn: Callable[[Array], Array]) -> Column:
        return value

    def freeze_process_local(self, value: Column) -> object:
        value.root.read_only_reason = _IN_ONE_PROCESS
        return value

    def has_writable_cells(self, value: Column) -> bool:
        return bool(value.shape) and not value.root.read_only_reason

    def encode(self, value: Column, encode: Callable[..., object]) -> object:
        flat = flatten_cells(value.cells()) if value.shape else None
        if flat is None:
            return ["column", encode(value.peek(), is_bulky=True)]
        return ["flat", *[encode(part) for part in flat]]

    def decode(self, tag: str, parts: list[object], shape: Size) -> Column:
        if tag == "stored":  # no manifest has this tag. The one part is a function.
            return StoredColumn(cast(Callable[[int], object], parts[0]), shape)
        if tag == "column":
            (rows,) = parts
            return Column(rows, shape)
        cells = unflatten_cells(*parts)
        if len(cells) != prod(shape) or not (cells and shape):
            raise ValueError(f"a flat column has {len(cells)} rows in batch size {tuple(shape)}")
        return Column(nest(cells, shape), shape)


def _list_refcount(column: Column) -> int:
    """Return the reference count of the column's outer list."""
    return sys.getrefcount(column._rows)


_UNSHARED_REFCOUNT: Final = _list_refcount(Column([], NO_ROWS))


def _cells_for(new: object, extra: Size, write: Write) -> list[object]:
    """Return the object to store in each cell that `write` selects, in C order.

    Args:
        new: The value that is written: one object for all cells, or a list or an array of rows.
        extra: The column's batch dimensions after those that the write indexes.
        write: The plan so far, whose arrays show whether `new` belongs to one sample.
    """
    shape = write.shape + extra
    needs_snapshot = write.from_batch and not is_array(new)
    value = KINDS[type(new)].to_rows(new, NO_ROWS) if needs_snapshot else unwrap(new)
    if not shape:
        return [value]
    if is_array(new) and value is new:
        if not is_numeric(new):
            value = new.tolist()
        elif not write.is_sample:
            # Rows of ragged data whose shapes happened to agree, so `collate` stacked them.
            coerce(new, shape)
            return rows_of(new, shape)
    if not (holds_rows(new) and isinstance(value, LIST_TYPES)) or (write.is_sample and not extra):
        return [value] * prod(shape)
    if write.is_sample:
        return checked_cells(value, extra) * prod(write.shape)
    return checked_cells(value, shape)


def join_as_column(join: Join) -> Column:
    """Join `join.originals`, which may be of any kinds, as one list column."""
    values = join.originals
    if join.from_batches or any(join.shapes):
        pairs = zip(values, join.shapes, strict=True)
        rows = [KINDS[type(value)].to_rows(value, shape) for value, shape in pairs]
    else:
        rows = list(values) if ATOMIC.issuperset(map(type, values)) else list(map(unwrap, values))
    return Column(join_lists(rows, join.dim, join.stacks), join.shape)


register(ColumnKind(), Column, StoredColumn, ColumnView, FirstRows, DeferredCopy, Regrouped)


# Sample objects: the numbers, lists and other Python objects in a batch of size `()`.
#
# Such an object is boxed as a column with no dimensions, so that a write to it shows in the
# sample's views. Unlike a row of a list column, a sample object may become an array in a join.


def coerce_object(value: object, shape: Size) -> object:
    """Return the stored form of a Python object in a node of batch size `shape`.

    None is always a constant. Any other object is boxed in a sample, and is otherwise an implied
    constant.
    """
    if value is None:
        return NONE
    return Implied(value) if shape else SampleObject(value, NO_ROWS)


class SampleObjectKind(ColumnKind):
    """The kind of a sample object.

    An operation that gives the sample rows, such as `unsqueeze`, turns a number into an array and
    most other objects into a list column.
    """

    tags = ()
    is_boxed = True
    is_list = False
    column_class = SampleObject

    def coerce(self, value: Column, shape: Size, depth: int) -> object:
        return coerce(value.rows, shape, depth) if shape else value

    def count_rows(self, value: Column, depth: int) -> int:
        return common_rows([value.rows], depth)

    def describe(self, value: Column) -> str:
        return describe(value.rows)

    def unbox(self, value: Column) -> object:
        return value.rows

    def as_array(self, value: Column) -> Array | None:
        """Return a number as a 0-d array, with the library and dtype that `stack` would use."""
        item = value.rows
        if not is_number(item):
            return copy_array(item) if is_numeric(item) else None  # the caller may write to it
        if isinstance(item, np.generic):
            return np.asarray(item)
        return numbers_to_tensor([item], [type(item)])[0]

    def _array_or_self(self, value: Column) -> object:
        """Return a number, NumPy scalar or numeric array as an array. Otherwise return `value`."""
        item = value.rows
        array = np.asarray(item) if isinstance(item, np.generic) else self.as_array(value)
        return value if array is None else array

    def take(self, value: Column, rows: RowMap) -> object:
        if not rows.shape:
            return value if rows.is_view else self.lazy_copy(value, None)
        array = self._array_or_self(value)
        if not is_array(array):
            return super().take(value, rows)
        rows.has_copied = True
        return STORED[type(array)].take(copy_array(array), rows)

    def blank(self, value: Column, ndim: int, shape: Size, fill: Fill) -> object:
        if not shape:
            return self.lazy_copy(value, None)
        array = self._array_or_self(value)
        return STORED[type(array) if is_array(array) else Column].blank(array, ndim, shape, fill)

    def freeze_process_local(self, value: Column) -> object:
        """Lock an object that holds arrays, which `+=` would replace in this process only."""
        return super().freeze_process_local(value) if arrays_in(value) else value

    def encode(self, value: Column, encode: Callable[..., object]) -> object:
        return encode(value.rows)


register(SampleObjectKind(), SampleObject)
