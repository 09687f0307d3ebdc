"""Entries that were given as pandas, polars or Arrow columns.

Such an entry is stored as arrays or lists. Reading its key returns the user's own column, until the
entry is written to.
"""

import operator
from typing import Any

from torch import Size
from torch.compiler import is_dynamo_compiling

from .errors import warn
from .kind import KINDS
from .node import Node, Path
from .sharing import share_with_table
from .values import holds_rows, is_table_column


class TableColumn:
    """The table column that an entry was made from.

    Attributes:
        original: The user's column.
        parts: The stored value that was made from it, and all the values nested in that.
    """

    def __init__(self, original: object, stored: object) -> None:
        self.original, self.parts = original, _parts_of(stored)

    def stands_for(self, stored: object) -> bool:
        """Return whether `stored` is still the unchanged value that was made from the column."""
        # A write to an array shows as a new object, because it is copied first.
        parts = _parts_of(stored)
        return (
            len(parts) == len(self.parts)
            and all(map(operator.is_, parts, self.parts))
            and all(getattr(part, "last_write", None) is None for part in parts)
        )


def _parts_of(stored: object) -> list[object]:
    members = stored._data.values() if isinstance(stored, Node) else ()
    return [stored, *(part for member in members for part in _parts_of(member))]


def read_entry(node: Node, key: str) -> Any:
    """Return what `node[key]` gives the user: the original table column, or the unwrapped value."""
    value = node._data[key]
    column = node._table_columns and node._table_columns.get(key)
    if column and column.stands_for(value):
        return column.original
    return KINDS[type(value)].unwrap(value)


def record_original(node: Node, path: Path, value: object, stored: object, shape: Size) -> None:
    """Record `value` if it is a table column that `node` is about to hold as `stored`.

    If `value` became a constant although it looks like rows, warn.
    """
    kind = KINDS[type(value)]
    if not shape or is_dynamo_compiling():
        return
    if not holds_rows(stored):
        if fix := kind.looks_like_rows(value, shape[0]):
            warn(
                f"this {type(value).__name__} looks like rows, but is kept as a constant, so "
                f"indexing leaves it as it is. {fix}, or wrap it in Const",
                path,
            )
    elif is_table_column(value):
        vars(node).setdefault("_table_columns", {})[path[-1]] = TableColumn(value, stored)
        share_with_table(node, [stored])
