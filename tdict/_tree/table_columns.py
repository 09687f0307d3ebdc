"""What a level remembers of the values it was given, and what it says of those it cannot index."""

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
    """Another library's column. Reading its key gives it back, for as long as that is true."""

    def __init__(self, original: object, stored: object) -> None:
        self.original, self.parts = original, _parts_of(stored)

    def stands_for(self, stored: object) -> bool:
        # A write to an array replaces it by a copy first.
        parts = _parts_of(stored)
        return (
            len(parts) == len(self.parts)
            and all(map(operator.is_, parts, self.parts))
            and all(getattr(part, "last_write", None) is None for part in parts)
        )


def _parts_of(stored: object) -> list[object]:
    members = stored._data.values() if isinstance(stored, Node) else ()
    return [stored, *(part for member in members for part in _parts_of(member))]


def read(node: Node, key: str) -> Any:
    """What the user gets for a key."""
    value = node._data[key]
    given = node._table_columns and node._table_columns.get(key)
    return given.original if given and given.stands_for(value) else KINDS[type(value)].unwrap(value)


def record_original(node: Node, path: Path, value: object, stored: object, shape: Size) -> None:
    """For a `value` that `node` is to hold in another form, as `stored`."""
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
