"""The kind of a table column that is used as a value in a batch."""

from typing import Any

from torch import Size

from .._kinds.objects import ObjectKind
from .._tree.coerce import coerce
from .._tree.kind import KINDS, library_class
from .from_table import TableReader
from .table_sources import COLUMNS, plain_form


class TableColumnKind(ObjectKind):
    """The kind of pandas, polars, Arrow and datasets columns.

    A column with the batch's number of rows is stored as `from_table` would convert it. Any other
    column, and any column in a sample, is treated as an ordinary object.
    """

    is_foreign = True

    def read_table_column(self, value: object) -> object:
        return TableReader().column(plain_form(value), ())

    def coerce(self, value: Any, shape: Size, depth: int) -> object:
        if not shape or len(value) != shape[0]:
            return super().coerce(value, shape, depth)
        return coerce(self.read_table_column(value), shape, depth)

    def looks_like_rows(self, value: Any, count: int) -> str | None:
        return f"It has {len(value)} rows and the batch has {count}: give them the same rows"


KINDS.overrides.append((lambda cls: bool(library_class(cls, COLUMNS)), TableColumnKind()))
