"""The kind of list columns, which hold one Python object for each row.

`storage` and `proxies` define the stored classes.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import ClassVar, Final

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from ..._arrays.backend import Array, Ndarray, is_array, is_bytewise, is_numeric, rows_of
from ..._arrays.dtypes import is_number_type
from ..._arrays.memory import may_overlap
from ..._tree.coerce import coerce
from ..._tree.errors import short_repr
from ..._tree.kind import KINDS, NOT_A_BATCH, Join, Memo, Visit, register
from ..._tree.node import ATOMIC, NO_ROWS
from ..._tree.rounding import numbers_to_tensor
from ..._tree.rowmaps import RowMap, View, expand_positions
from ..._tree.stored_kind import COPY, UNCHANGED, VIEW, Fill, Sharing, StoredKind
from ..._tree.values import (
    arrays_in,
    clone_value,
    copy_arrays_in,
    holds_rows,
    map_inside,
    same,
    summary,
    types_of,
    unwrap,
)
from ..._tree.write_plan import Write
from ..dense.base import broadcast_to_cells, lengths_of_cells
from .conversions import add_conversion
from .encoding import flatten_cells, unflatten_cells
from .nested_lists import (
    LIST_TYPES,
    Nested,
    checked_cells,
    copy_lists,
    filled,
    innermost_lists,
    is_flat_list,
    join_lists,
    nest,
)
from .proxies import DeferredCopy, FirstRows, Regrouped, copy_column
from .storage import Column, ColumnView, SampleObjectView, derived_column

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
        view_class: The class of a view that `as_view_of` makes.
    """

    tags: tuple[str, ...] = ("column", "flat")
    is_list = True
    column_class: ClassVar[type[Column]] = Column
    view_class: ClassVar[type[ColumnView]] = ColumnView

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
        if value.shape and not is_dynamo_compiling() and value.read_list_id != id(rows):
            _COLUMNS_BY_LIST_ID[id(rows)], value.read_list_id = value, id(rows)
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
        return derived_column(nest(value.get(positions), shape), shape, (value,))

    def unbind(self, value: Column, shape: Size) -> Iterable[object]:
        if len(value.shape) > 1:
            return super().unbind(value, shape)
        return [value.view(range(i, i + 1), NO_ROWS) for i in range(shape[0])]

    def plan_write(self, value: Column, new: object, write: Write) -> None:
        extra = value.shape[write.ndim :]
        cells = _cells_for(new, extra, write)
        if write.from_batch or (is_array(new) and (write.shape or extra)):
            cells = cells if is_flat_list(cells) else list(map(copy_arrays_in, cells))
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
        result = self.column_class(mapped, value.shape)
        result.owns_cells = value.root.owns_cells and not value.root.written_positions
        if not is_dynamo_compiling():
            result.add_reference([value.root])
        return result

    def clone(self, value: Column, memo: Memo | None, depth: int) -> Column:
        return self.column_class(clone_value(value.peek(), memo, depth), value.shape)

    def equal(self, value: Column, other: object, depth: int) -> bool:
        return same(value.rows, unwrap(other), depth)

    def blank(self, value: Column, ndim: int, shape: Size, fill: Fill) -> object:
        shape = shape + value.shape[ndim:]
        return Column(filled(None, shape), shape)

    def reserve(self, value: Column, capacity: int) -> Column:
        """Return a copy of the lists. `capacity` is not needed, since a list grows by itself."""
        return derived_column(value.snapshot(), value.shape, (value,))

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
        if not isinstance(result, Column):  # `apply` unboxes the array in a single row's cell
            return VIEW if not value.shape and _is_same_memory(value.peek(), result) else COPY
        if result is value or result.root is value.root:
            return UNCHANGED
        return VIEW if all(map(_is_same_memory, value.cells(), result.cells())) else COPY

    def as_view_of(self, value: Column, result: object, visit: Visit | None) -> object:
        if isinstance(result, Column) and result.root is value.root:
            return result
        if visit is None:
            return None
        cls = self.view_class if isinstance(result, Column) else SampleObjectView
        view = cls(value, range(prod(value.shape)), unwrap(result), value.shape)
        view.synced, view.conversions = value.cells(), ((visit, 1),)
        if isinstance(value, ColumnView) and value.conversions:
            # Follow the same base, or `batch = batch.detach()` in a loop would keep every step.
            view.base, view.positions = value.base, value.positions
            view.synced = value.synced and value.synced.copy()
            view.conversions = add_conversion(value.conversions, visit)
        return view

    def lazy_copy(self, value: Column, shared: list[Array] | None) -> object:
        return copy_column(value, self.column_class)

    def map_backing_arrays(self, value: Column, fn: Callable[[Array], Array]) -> Column:
        return value

    def ensure_unique_cells(self, value: Column) -> None:
        value.ensure_unique_cells()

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
        if tag == "flat":
            cells = unflatten_cells(*parts)
            if len(cells) != prod(shape) or not (cells and shape):
                raise ValueError(
                    f"a flat column has {len(cells)} rows in batch size {tuple(shape)}"
                )
            return Column(nest(cells, shape), shape)
        (rows,) = parts
        column, arrays = Column(rows, shape), arrays_in(rows, is_bytewise)
        column.owns_cells = len(set(map(id, arrays))) == len(arrays)  # pickle keeps repeats shared
        return column


def _list_refcount(column: Column) -> int:
    """Return the reference count of the column's outer list."""
    return sys.getrefcount(column._rows)


_UNSHARED_REFCOUNT: Final = _list_refcount(Column([], NO_ROWS))


def _is_same_memory(old: object, new: object) -> bool:
    """Return whether two cells are one object, or hold arrays that may overlap pair by pair."""
    if old is new:
        return True
    ours, theirs = arrays_in(old), arrays_in(new)
    pairs = zip(ours, theirs, strict=False)
    return 0 < len(ours) == len(theirs) and all(0 in a.shape or may_overlap(a, b) for a, b in pairs)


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
    values, sources = join.originals, []
    if not (join.from_batches or any(join.shapes)):
        rows = list(values) if ATOMIC.issuperset(map(type, values)) else list(map(unwrap, values))
    else:
        rows = []
        for value, shape in zip(values, join.shapes, strict=True):
            if isinstance(value, Column):
                rows.append(value.snapshot() if value.shape else value.peek())
                sources += [value] * (type(rows[-1]) not in ATOMIC)
            else:
                rows.append(KINDS[type(value)].to_rows(value, shape))
    return derived_column(join_lists(rows, join.dim, join.stacks), join.shape, sources)


register(ColumnKind(), Column, ColumnView, FirstRows, DeferredCopy, Regrouped)
