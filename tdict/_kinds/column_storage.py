"""Where a list column keeps its cells: in the user's own lists, or as a view of another column.

Here, `rows` is the nested lists of a column, and `cells` is a flat list of the objects in them.
A position is the number of a cell when all batch dimensions are counted in C order:

    column = Column([["a", "b"], ["c", "d"]], Size([2, 2]))
    column.cells()   # ["a", "b", "c", "d"]
    column.get([2])  # ["c"]

A Python list cannot be a view of another list. So `ColumnView` has lists of its own, and keeps them
in step with its root. A proxy has no lists, and forwards to another column.

A cell may itself be a list, so only the batch size says where the nesting ends.
"""

import dataclasses
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any, Final

from torch import Size
from torch.compiler import is_dynamo_compiling

from .._tree.commit import assign_all
from .._tree.node import ATOMIC, T
from .._tree.rowmaps import expand_positions
from .._tree.stored_kind import Assignment
from .._tree.values import describe

LIST_TYPES: Final = (list, UserList)
# As deep as the batch size says, so with no dimensions left it is the cell itself.
Nested = Any


def innermost_lists(rows: Nested, shape: Sequence[int]) -> list[Nested]:
    """Return the lists that hold the cells. Raise ValueError unless `rows` is nested as `shape`."""
    lists = [rows]
    for dim, size in enumerate(shape):
        if dim:
            lists = list(chain.from_iterable(lists))
        for item in lists:
            if not isinstance(item, LIST_TYPES) or len(item) != size:
                nesting = f" at depth {dim + 1}" if len(shape) > 1 else ""
                raise ValueError(
                    f"expected a list of {size}{nesting} for batch size {tuple(shape)}, got "
                    f"{describe(item)}. Give one item per row, or wrap a value that is the same "
                    "for all rows in Const"
                )
    return lists


def nested_shape(rows: Nested, ndim: int) -> tuple[int, ...]:
    """Return the sizes of up to `ndim` leading dimensions in which `rows` is rectangular."""
    shape: list[int] = []
    lists = [rows]
    for dim in range(ndim):
        if dim:
            lists = list(chain.from_iterable(lists))
        sizes = {len(item) if isinstance(item, LIST_TYPES) else -1 for item in lists}
        if len(sizes) != 1 or -1 in sizes:
            break
        shape += sizes
    return tuple(shape)


def nest(cells: list[Nested], shape: Sequence[int]) -> Nested:
    """Arrange a flat list of cells as `shape`. This is the reverse of `checked_cells`.

    With one dimension the result is `cells` itself, and with none it is the one cell.
    """
    if len(shape) < 2:
        return cells if shape else cells[0]
    for dim in range(len(shape) - 1, 0, -1):
        size = shape[dim]
        cells = [cells[i * size : (i + 1) * size] for i in range(prod(shape[:dim]))]
    return cells


def filled(cell: object, shape: Sequence[int]) -> Nested:
    """Return lists nested as `shape`, in which every cell is the same object, `cell`."""
    return nest([cell] * prod(shape), shape)


def copy_lists(rows: Nested, ndim: int) -> Nested:
    """Copy the outer `ndim` dimensions of `rows`. The cells are not copied."""
    if ndim <= 1:
        return list(rows) if ndim else rows
    return [copy_lists(row, ndim - 1) for row in rows]


def checked_cells(rows: Nested, shape: Sequence[int]) -> list[object]:
    """Return the cells in a new flat list. Raise ValueError unless `rows` is nested as `shape`."""
    return list(chain.from_iterable(innermost_lists(rows, shape))) if shape else [rows]


def locate_cells(
    rows: Nested, shape: Sequence[int], positions: Sequence[int]
) -> Iterator[tuple[Nested, int]]:
    """Return, for each position, the innermost list that holds the cell and its index there."""
    holders, offsets = [rows] * len(positions), positions
    for dim in range(1, len(shape)):
        width = prod(shape[dim:])
        holders = [holder[i // width] for holder, i in zip(holders, offsets, strict=True)]
        offsets = [i % width for i in offsets]
    return zip(holders, offsets, strict=True)


def join_lists(lists: Sequence[Nested], dim: int, stacks: bool) -> Nested:
    """Stack nested lists along `dim`, or concatenate them if `stacks` is False."""
    if dim:
        return [join_lists(rows, dim - 1, stacks) for rows in zip(*lists, strict=True)]
    return list(lists if stacks else chain.from_iterable(lists))


def is_flat_list(value: object) -> bool:
    """Return whether `value` is a plain list of `ATOMIC` objects, such as numbers and strings."""
    return type(value) is list and ATOMIC.issuperset(map(type, value))


_ALIASED: Final = (
    "several rows are one and the same list, as [[x] * n] * m makes them, so the write would "
    "reach them all. Build each row separately, or clone() the batch first"
)
_EXPANDED: Final = "it is expanded, so several of its rows are one. clone() the batch first"


def _write_error(reason: str) -> ValueError:
    """Return the error for a row write that a list column cannot accept."""
    return ValueError(f"cannot write in place to this list column: {reason}")


class Column:
    """One Python object for each row, in lists that are nested once per batch dimension.

    A plain `Column` is a *root*: it holds the real lists, which may be the very lists that the
    user passed in. A column with shape `()` holds one bare cell, and no list.

    A gather, a join or a copy makes a new root, whose lists hold the same cell objects.

    Invariants:
        - `_rows` is nested as `shape` says. The user holds the lists too and may resize them, so
          reads and writes check this again.
        - A row write to a view or a proxy ends in the root's `plan`, and changes `last_write`.
        - An array in a cell is never changed in place, since other lists may hold it.

    Attributes:
        shape: The batch dimensions.
        _rows: The nested lists, or the one cell if `shape` is `()`.
        copy_source: Set while a `DeferredCopy` reads these lists. The next write first moves a
            snapshot into it, so that the write does not reach the copy.
        last_write: A token that each write to a root replaces, so that views can tell when they
            are out of date. It is None until the first write.
        read_only_reason: Why row writes are refused, or None. Only the root's value is used.
        has_distinct_lists: The first write has checked that no two rows are the same inner list.
    """

    shape: Size
    _rows: Nested
    copy_source: "CopySource | None" = None
    last_write: object = None
    read_only_reason: str | None = None
    has_distinct_lists = False

    def __init__(self, rows: Nested, shape: Size) -> None:
        self._rows = rows
        self.shape = shape

    @property
    def root(self) -> "Column":
        """The column that holds the real lists, and that row writes end in."""
        return self

    @property
    def rows(self) -> Nested:
        """The lists that the user reads, and may then change."""
        return self._rows

    def peek(self) -> Nested:
        """Return the lists, checked against `shape`. The caller must not change them."""
        if len(self.shape) > 1:
            innermost_lists(self._rows, self.shape)
        return self.checked_rows()

    def cells(self) -> list[object]:
        """Return all the cells in a new flat list, in C order."""
        return checked_cells(self.peek(), self.shape)

    def snapshot(self) -> Nested:
        """Return new nested lists that hold the same cells."""
        return copy_lists(self.peek(), len(self.shape))

    def checked_rows(self) -> Nested:
        """Return `_rows` after checking only the outer list's length, which takes constant time."""
        rows = self._rows
        if self.shape and len(rows) != self.shape[0]:  # the user may have resized the list
            innermost_lists(rows, self.shape)
        return rows

    def get(self, positions: Sequence[int]) -> list[object]:
        """Return the cells at `positions`, in a new flat list."""
        rows, shape = self.checked_rows(), self.shape
        if not shape:
            return [rows] * len(positions)
        if len(shape) == 1:
            return list(_pick(rows, positions))
        return [holder[i] for holder, i in locate_cells(rows, shape, positions)]

    def view(
        self, positions: Sequence[int], shape: Size, index: int | slice | None = None
    ) -> "ColumnView":
        """Return a view of the cells at `positions`, nested as `shape`.

        Pass `index` as well if that index of the first dimension selects the same rows.
        """
        return ColumnView(self, positions, self._lists_at(positions, shape, index), shape)

    def _lists_at(self, positions: Sequence[int], shape: Size, index: int | slice | None) -> Nested:
        """Return the lists for a new view. The arguments are those of `view`."""
        # A view shares the inner lists if it can, so that even a direct edit of them shows.
        if index is None or len(self.shape) < 2:
            return nest(self.get(positions), shape)
        return self.checked_rows()[index]

    def plan(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        """Return the assignments that write `cells` at `positions`. No cell changes yet.

        Raises:
            ValueError: The column is read-only, or several of its rows are the same list.
        """
        if self.read_only_reason:
            raise _write_error(self.read_only_reason)
        if len(self.shape) > 1 and not self.has_distinct_lists:
            lists = innermost_lists(self._rows, self.shape)
            if not is_dynamo_compiling() and len(set(map(id, lists))) < len(lists):
                raise _write_error(_ALIASED)
            self.has_distinct_lists = True
        return [*self._assignments(positions, cells), (self.__dict__, "last_write", [])]

    def _assignments(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        """Return the assignments that put `cells` in this column's own lists, and no others."""
        if not self.shape:
            return [(self.__dict__, "_rows", cell) for cell in cells]
        if self.copy_source is not None:
            self.copy_source.column = Column(copy_lists(self._rows, len(self.shape)), self.shape)
            self.copy_source = None
        rows = self.checked_rows()
        if len(self.shape) == 1:
            return [(rows, i, cell) for i, cell in zip(positions, cells, strict=True)]
        places = list(locate_cells(rows, self.shape, positions))
        for holder, i in places:
            holder[i]  # fails now, not midway, if the user shortened an inner list
        return [(holder, i, cell) for (holder, i), cell in zip(places, cells, strict=True)]


_UNREAD: Final = object()


class StoredColumn(Column):
    """A root with one batch dimension, which reads each cell from a mapped file on first use.

    Attributes:
        _read: Returns the cell at a position. It is None once no cell is `_UNREAD`.
    """

    def __init__(self, read: Callable[[int], object], shape: Size) -> None:
        super().__init__([_UNREAD] * shape[0], shape)
        self._read: Callable[[int], object] | None = read

    def get(self, positions: Sequence[int]) -> list[object]:
        if (read := self._read) is not None:
            for position in positions:
                if self._rows[position] is _UNREAD:
                    self._rows[position] = read(position)
        return super().get(positions)

    def peek(self) -> Nested:
        if self._read is not None:
            self.get(range(self.shape[0]))
            self._read = None
        return super().peek()

    @property
    def rows(self) -> Nested:
        return self.peek()


@dataclasses.dataclass
class CopySource:
    """Where the `DeferredCopy` objects of one column will read their cells.

    Attributes:
        column: The original column until it is written to, and then a snapshot from before that.
    """

    column: Column


class ColumnView(Column):
    """A view of some cells of another column, which is its *base*.

    The view has lists of its own, because the user must get a real list. A write goes to the base
    and to those lists. Writes made through other columns are pulled in at the next read, which is
    called a *sync*.

    Invariants:
        - Cell `i` is cell `positions[i]` of `base`, as of the last sync. The
          exception is an object that the user has put directly into the view's list. That object
          stays until its row is written.
        - The view is up to date if its `last_write` is the root's.

    Attributes:
        base: The column that is viewed. It need not be the root.
        positions: For each cell of the view, its position in `base`.
        synced: The cells of `base`, as of the last sync. A sync replaces only the
            cells that differ from these, which preserves the user's direct edits. It is None
            until the user reads the list, unless the view inherits this record.
        last_write: The root's token at the last full sync.
        has_distinct_lists: The first write has checked that `positions` has no repeats.
    """

    base: Column
    positions: Sequence[int]
    synced: list[object] | None = None

    def __init__(self, base: Column, positions: Sequence[int], rows: Nested, shape: Size) -> None:
        self.base, self.positions, self._rows, self.shape = base, positions, rows, shape
        self._root = base.root
        self.last_write = self._root.last_write

    @property
    def root(self) -> Column:
        return self._root

    @property
    def rows(self) -> Nested:
        self._sync()
        if self.synced is None and self.shape and not is_dynamo_compiling():
            self.synced = self.cells()
        return self._rows

    def peek(self) -> Nested:
        self._sync()
        return super().peek()

    def _plan_sync(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        """Return the assignments that show these cells of `base` at `positions` in the view."""
        assignments = self._assignments(positions, cells)
        synced = () if self.synced is None else zip(positions, cells, strict=True)
        return assignments + [(self.synced, i, cell) for i, cell in synced]

    def _sync(self, positions: Sequence[int] | None = None) -> None:
        """Pull in the root's writes since the last sync, at `positions` or everywhere."""
        last_write = self._root.last_write
        if self.last_write is not last_write:
            wanted = range(len(self.positions)) if positions is None else positions
            current = zip(wanted, self.base.get(_pick(self.positions, wanted)), strict=True)
            synced = self.synced
            new = {i: cell for i, cell in current if synced is None or cell is not synced[i]}
            assign_all(self._plan_sync(list(new), list(new.values())))
            self.last_write = last_write if positions is None else self.last_write

    def get(self, positions: Sequence[int]) -> list[object]:
        self._sync(positions)
        return super().get(positions)

    def view(
        self, positions: Sequence[int], shape: Size, index: int | slice | None = None
    ) -> "ColumnView":
        self._sync(positions)
        in_base = _pick(self.positions, positions)
        view = ColumnView(self.base, in_base, self._lists_at(positions, shape, index), shape)
        if self.synced is not None:
            view.synced = list(_pick(self.synced, positions))
        return view

    def plan(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        if type(self.positions) is not range and not self.has_distinct_lists:
            if len(set(self.positions)) < len(self.positions):
                raise _write_error(_EXPANDED)
            self.has_distinct_lists = True
        in_base = _pick(self.positions, positions)
        return self.base.plan(in_base, cells) + self._plan_sync(positions, cells)


def _pick(items: Sequence[T], positions: Sequence[int]) -> Sequence[T]:
    """Return the `items` at `positions`, by a slice if `positions` is a range."""
    if type(positions) is range:
        return items[positions.start : positions.stop : positions.step]
    return [items[i] for i in positions]


class SampleObject(Column):
    """The box around a sample's Python object: a column of shape `()`. See `coerce_object`."""


class _Proxy(Column):
    """A column that forwards all reads and writes to `source`.

    A proxy has no `_rows`. Its own `shape` is set on creation, and never changes.

    Attributes:
        base: The column that the proxy was made from. A `DeferredCopy` has none.
    """

    def __init__(self, base: Column, shape: Size) -> None:
        self.base, self.shape = base, shape

    @property
    def source(self) -> Column:
        """The column that reads and writes go to. A subclass may make it on first use."""
        return self.base

    @property
    def root(self) -> Column:
        return self.source.root

    @property
    def rows(self) -> Nested:
        return self.source.rows

    def peek(self) -> Nested:
        return self.source.peek()

    def get(self, positions: Sequence[int]) -> list[object]:
        return self.source.get(positions)

    def view(
        self, positions: Sequence[int], shape: Size, index: int | slice | None = None
    ) -> ColumnView:
        return self.source.view(positions, shape, index)

    def plan(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        return self.source.plan(positions, cells)


class FirstRows(_Proxy):
    """The column of a batch that has grown: the first rows of its reserve, which is `base`.

    While the reserve has exactly these rows, the proxy uses the reserve's own list, so an append
    need not copy it. If the proxy is used after the reserve has grown again, it switches to a view.

    Attributes:
        _view: That view, once it has been needed.
    """

    _view: Column | None = None

    @property
    def source(self) -> Column:
        if self._view is None and self.shape != self.base.shape:
            self._view = self.base.view(range(prod(self.shape)), self.shape)
        return self._view or self.base


class DeferredCopy(_Proxy):
    """A copy of a column that compiled code asked for, and that is made on first use.

    Copying the list inside compiled code would make the compiler guard on every string in it.

    Attributes:
        _copy_source: Holds the cells as they were when the copy was asked for.
        _copy: The real copy, once it has been made.
    """

    _copy: Column | None = None

    def __init__(self, copy_source: CopySource, shape: Size) -> None:
        self._copy_source, self.shape = copy_source, shape

    @property
    def source(self) -> Column:
        if self._copy is None:
            rows = self._copy_source.column._rows[: self.shape[0]]  # a reserve may have grown
            self._copy = Column(copy_lists(rows, len(self.shape)), self.shape)
        return self._copy

    def peek(self) -> Nested:
        is_deferred = self._copy is None and is_dynamo_compiling()
        return self._copy_source.column._rows if is_deferred else super().peek()


def copy_column(column: Column, cls: type[Column]) -> Column:
    """Return a column of class `cls` with new lists and the same cells.

    Compiled code gets a `DeferredCopy` where that is possible.
    """
    if not is_dynamo_compiling() or not column.shape or type(column) is Regrouped:
        return cls(column.snapshot(), column.shape)
    if type(column) is DeferredCopy and column._copy is None:
        return DeferredCopy(column._copy_source, column.shape)
    column = column.source if isinstance(column, _Proxy) else column
    column.peek()  # brings a view up to date
    column.copy_source = column.copy_source or CopySource(column)
    return DeferredCopy(column.copy_source, column.shape)


class Regrouped(_Proxy):
    """The lists of `base`, with more or fewer of their dimensions counted as batch dimensions.

    `with_batch_size` makes these. For example, `[[1, 2], [3, 4]]` has four cells under the shape
    `(2, 2)`. Under `(2,)` it has two cells, which are lists.

    The same lists fit both `shape` and `base.shape`, and `base` is never a `Regrouped`.
    """

    def view(
        self, positions: Sequence[int], shape: Size, index: int | slice | None = None
    ) -> ColumnView:
        return Column.view(self, positions, shape)

    def peek(self) -> Nested:
        return nest(self.get(range(prod(self.shape))), self.shape)

    def get(self, positions: Sequence[int]) -> list[object]:
        # The base changes its inner lists in place, so they are copied before they serve as cells.
        depth = max(len(self.base.shape) - len(self.shape), 0)
        return [copy_lists(cell, depth) for cell in Column(self.rows, self.shape).get(positions)]

    def plan(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        base, inner = self.base, self.base.shape[len(self.shape) :]
        if inner:
            parts = [part for cell in cells for part in checked_cells(cell, inner)]
            return base.plan(expand_positions(positions, prod(inner)), parts)
        # The inner lists are cells of the base, which a copy may share. Replace them whole.
        inner = self.shape[len(base.shape) :]
        width = prod(inner)
        outer = list({position // width for position in positions})
        rows = dict(zip(outer, [checked_cells(row, inner) for row in base.get(outer)], strict=True))
        for position, cell in zip(positions, cells, strict=True):
            rows[position // width][position % width] = cell
        return base.plan(outer, [nest(row, inner) for row in rows.values()])
