"""Where a list column keeps its cells: in the user's own lists, or as a view of another column."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Final

from torch import Size
from torch.compiler import is_dynamo_compiling

from ..._arrays.backend import clone_keeping_grad, is_bytewise, is_numeric, to_library_of
from ..._arrays.memory import AddressRanges
from ..._tree.commit import assign_all
from ..._tree.kind import Visit
from ..._tree.node import ATOMIC
from ..._tree.values import arrays_in, clone_arrays_keeping_grad, map_inside
from ..._tree.view_groups import SharedRefs, T
from ..._tree.write_plan import Assignment
from .conversions import Conversions, convert_cells
from .nested_lists import Nested, checked_cells, copy_lists, innermost_lists, locate_cells, nest

_ALIASED: Final = (
    "several rows are one and the same list, as [[x] * n] * m makes them, so the write would "
    "reach them all. Build each row separately, or clone() the batch first"
)
_EXPANDED: Final = "it is expanded, so several of its rows are one. clone() the batch first"


def _write_error(reason: str) -> ValueError:
    return ValueError(f"cannot write in place to this list column: {reason}")


class Column(SharedRefs):
    """One object for each row. Its kin are the columns that may hold the same objects."""

    read_list_id = 0  # the id of the list that the user last read
    # Copies that compiled code has promised, and that a write must not reach. See `DeferredCopy`.
    copy_source: "CopySource | None" = None
    # The rest is read only from the root, which is the column that holds the real lists.
    last_write: object = None  # changes with each write, so that a view knows when to look again
    read_only_reason: str | None = None
    has_distinct_lists = False  # checked at the first write
    # The arrays in the cells may be changed in place only if they came with the list: not those
    # of a gather or a join, nor those that row writes have stored at the positions in `stored`.
    owns_cells = True
    written_positions: set[int] | None = None

    def __init__(self, rows: Nested, shape: Size) -> None:
        self._rows = rows
        self.shape = shape

    @property
    def root(self) -> "Column":
        return self

    @property
    def rows(self) -> Nested:
        """The list that the user reads."""
        return self._rows

    def peek(self) -> Nested:
        """The same, checked, for a caller who will not change it."""
        if len(self.shape) > 1:
            innermost_lists(self._rows, self.shape)
        return self.checked_rows()

    def cells(self) -> list[object]:
        return checked_cells(self.peek(), self.shape)

    def snapshot(self) -> Nested:
        """New lists over the same cells."""
        return copy_lists(self.peek(), len(self.shape))

    def checked_rows(self) -> Nested:
        rows = self._rows
        if self.shape and len(rows) != self.shape[0]:  # the user holds the list too
            innermost_lists(rows, self.shape)
        return rows

    def get(self, positions: Sequence[int]) -> list[object]:
        rows, shape = self.checked_rows(), self.shape
        if not shape:
            return [rows] * len(positions)
        if len(shape) == 1:
            cells = _pick(rows, positions)
            return cells if type(cells) is list else list(cells)
        if positions == range(prod(shape)):
            return checked_cells(rows, shape)
        return [holder[i] for holder, i in locate_cells(rows, shape, positions)]

    def view(
        self, positions: Sequence[int], shape: Size, index: int | slice | None = None
    ) -> "ColumnView":
        """`index` is the same rows, if an index of the first dimension gives them."""
        return ColumnView(self, positions, self._lists_at(positions, shape, index), shape)

    def _lists_at(self, positions: Sequence[int], shape: Size, index: int | slice | None) -> Nested:
        # Where it can, a view has the very inner lists, so that even a direct write to one shows.
        if index is None or len(self.shape) < 2:
            return nest(self.get(positions), shape)
        return self.checked_rows()[index]

    def plan(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        """What a row write comes to."""
        if self.read_only_reason:
            raise _write_error(self.read_only_reason)
        if len(self.shape) > 1 and not self.has_distinct_lists:
            lists = innermost_lists(self._rows, self.shape)
            if not is_dynamo_compiling() and len(set(map(id, lists))) < len(lists):
                raise _write_error(_ALIASED)
            self.has_distinct_lists = True
        if self.owns_cells and not ATOMIC.issuperset(map(type, cells)):
            self.written_positions = self.written_positions or set()
            self.written_positions.update(positions)
        return [*self._assignments(positions, cells), (self.__dict__, "last_write", [])]

    def _assignments(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        if not self.shape:
            return [(self.__dict__, "_rows", cell) for cell in cells]
        if self.copy_source is not None:
            self.copy_source.column = Column(copy_lists(self._rows, len(self.shape)), self.shape)
            self.copy_source = None
        rows = self.checked_rows()
        if len(self.shape) == 1 and len(positions) == 1:
            return [(rows, positions[0], cells[0])]
        if len(self.shape) == 1 and type(positions) is range:
            return [(rows, slice(positions.start, positions.stop, positions.step), cells)]
        found: list[Assignment] = []
        for (holder, i), cell in zip(
            locate_cells(self._rows, self.shape, positions), cells, strict=True
        ):
            holder[i]  # fails now, not midway, if the user shortened an inner list
            found.append((holder, i, cell))
        return found

    def ensure_unique_cells(self) -> None:
        """See that the arrays in these cells are in no other column's."""
        root = self.root
        if not arrays_in(self.peek(), is_bytewise):
            return
        if not root.owns_cells:
            root._replace(clone_arrays_keeping_grad)
            root.drop_references()
        elif root.written_positions:
            root._replace(clone_arrays_keeping_grad, list(root.written_positions))
        root.owns_cells, root.written_positions = True, None
        others = [other for other in root.refs or () if other is not root]
        if others:
            # Those who took the cells give way, so that the user's own arrays stay in the batch.
            unshares_all = sum(prod(other.shape) for other in others) >= prod(root.shape)
            memory = AddressRanges(arrays_in((root if unshares_all else self).peek(), is_bytewise))
            visit = Visit(lambda a: clone_keeping_grad(a) if memory.overlaps(a) else a, is_bytewise)
            for other in others:
                other._replace(lambda cell: map_inside(cell, visit))
            if unshares_all:
                root.drop_references()

    def _replace(
        self, fn: Callable[[object], object], positions: Sequence[int] | None = None
    ) -> None:
        positions = range(prod(self.shape)) if positions is None else positions
        assign_all(self._assignments(positions, list(map(fn, self.get(positions)))))
        self.last_write = []


@dataclasses.dataclass
class CopySource:
    column: Column


def derived_column(
    rows: Nested, shape: Size, sources: Iterable[Column], cls: type[Column] = Column
) -> Column:
    column = cls(rows, shape)
    column.owns_cells = False
    if not is_dynamo_compiling():
        column.add_reference([source.root for source in sources])
    return column


class ColumnView(Column):
    """The cells at `positions` in `base`, in lists of its own that follow the writes to `base`."""

    # Once the user has had the list: the cells of `base` that it has taken in. Whatever else is
    # in the list, the user put there, and it stays until its row is written.
    synced: list[object] | None = None
    conversions: Conversions = ()

    def __init__(self, base: Column, positions: Sequence[int], rows: Nested, shape: Size) -> None:
        self.base, self.positions, self._rows, self.shape = base, positions, rows, shape
        self._root = root = base.root
        self.last_write = root.last_write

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

    def _in_base(self, positions: Sequence[int]) -> Sequence[int]:
        return _pick(self.positions, positions)

    def _plan_sync(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        """What puts cells of `base` in the list."""
        assignments = self._assignments(positions, convert_cells(cells, self.conversions))
        synced = () if self.synced is None else zip(positions, cells, strict=True)
        return assignments + [(self.synced, i, cell) for i, cell in synced]

    def _sync(self, positions: Sequence[int] | None = None) -> None:
        last_write = self._root.last_write
        if self.last_write is not last_write:
            wanted = range(len(self.positions)) if positions is None else positions
            current = zip(wanted, self.base.get(self._in_base(wanted)), strict=True)
            new = {
                i: cell for i, cell in current if self.synced is None or cell is not self.synced[i]
            }
            assign_all(self._plan_sync(list(new), list(new.values())))
            self.last_write = last_write if positions is None else self.last_write

    def get(self, positions: Sequence[int]) -> list[object]:
        self._sync(positions)
        return super().get(positions)

    def view(
        self, positions: Sequence[int], shape: Size, index: int | slice | None = None
    ) -> "ColumnView":
        self._sync(positions)
        in_base = self._in_base(positions)
        view = ColumnView(self.base, in_base, self._lists_at(positions, shape, index), shape)
        if self.synced is not None:
            view.synced, view.conversions = list(_pick(self.synced, positions)), self.conversions
        return view

    def plan(self, positions: Sequence[int], cells: Sequence[object]) -> list[Assignment]:
        if type(self.positions) is not range and not self.has_distinct_lists:
            if len(set(self.positions)) < len(self.positions):
                raise _write_error(_EXPANDED)
            self.has_distinct_lists = True
        in_base = self._in_base(positions)
        if self.conversions:  # the base keeps to its own library
            cells = list(map(_match_library, self.base.get(in_base), cells))
        return self.base.plan(in_base, cells) + self._plan_sync(positions, cells)


def _pick(items: Sequence[T], positions: Sequence[int]) -> Sequence[T]:
    if type(positions) is range:
        return items[positions.start : positions.stop : positions.step]
    return [items[i] for i in positions]


def _match_library(old: object, new: object) -> object:
    return to_library_of(old, new) if is_numeric(old) and is_numeric(new) else new


class SampleObject(Column):
    """A sample's own object. See `own`."""


class SampleObjectView(ColumnView):
    pass
