"""The kind of a table column that is used as a value in a batch."""

import copy
from typing import Any

from torch import Size

from .._kinds.objects import ObjectKind
from .._tree.coerce import coerce
from .._tree.kind import KINDS, library_class
from .from_table import TableReader
from .table_sources import COLUMNS, PANDAS_COLUMNS, plain_form


class TableColumnKind(ObjectKind):
    """The kind of pandas, polars, Arrow and datasets columns.

    Beside rows, a column is stored as `from_table` would convert it. In a sample it is an ordinary
    object.
    """

    is_foreign = True

    def read_table_column(self, value: object) -> object:
        return TableReader().column(plain_form(value), ())

    def coerce(self, value: Any, shape: Size, depth: int) -> object:
        if not shape:
            return super().coerce(value, shape, depth)
        if len(value) != shape[0]:
            raise ValueError(
                f"expected {shape[0]} rows, got a column of {len(value)}. Give it the batch's "
                "rows. If it is the same for all rows, write Const(value)"
            )
        is_editable = library_class(type(value), PANDAS_COLUMNS)
        column = copy.deepcopy(value) if is_editable else value
        return coerce(self.read_table_column(column), shape, depth)


KINDS.overrides.append((lambda cls: bool(library_class(cls, COLUMNS)), TableColumnKind()))
