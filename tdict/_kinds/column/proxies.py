"""List columns that have no lists of their own, and forward to another column."""

from collections.abc import Sequence
from math import prod

from torch import Size
from torch.compiler import is_dynamo_compiling

from ..._tree.rowmaps import expand_positions
from ..._tree.write_plan import Assignment
from .nested_lists import Nested, checked_cells, copy_lists, nest
from .storage import Column, ColumnView, CopySource, derived_column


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

    def checked_rows(self) -> Nested:
        return self.source.checked_rows()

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
            self._copy = derived_column(copy_lists(rows, len(self.shape)), self.shape, [])
        return self._copy

    def peek(self) -> Nested:
        is_deferred = self._copy is None and is_dynamo_compiling()
        return self._copy_source.column._rows if is_deferred else super().peek()


def copy_column(column: Column, cls: type[Column]) -> Column:
    """Return a column of class `cls` with new lists and the same cells.

    Compiled code gets a `DeferredCopy` where that is possible.
    """
    if not is_dynamo_compiling() or not column.shape or type(column) is Regrouped:
        return derived_column(column.snapshot(), column.shape, [column], cls)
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
