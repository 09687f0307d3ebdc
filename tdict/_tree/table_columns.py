"""What a level remembers of the values it was given, and what it says of those it cannot index."""

import operator
from typing import Any

from torch import Size
from torch.compiler import is_dynamo_compiling

from .copy_on_write import borrow_from_outside
from .errors import warn
from .kind import KINDS, holds_rows
from .node import NO_ROWS, Node, Path, groups_of, set_groups, untyped


class Given:
    """Another library's column. Reading its key gives it back, for as long as that is true."""

    def __init__(self, original: object, stored: object) -> None:
        self.original, self.parts = original, _parts_of(stored)
        self.loan = borrow_from_outside(untyped({"": stored}, NO_ROWS))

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


def read(level: Node, key: str) -> Any:
    """What the user gets for a key."""
    value = level._data[key]
    given = level._given and level._given.get(key)
    return given.original if given and given.stands_for(value) else KINDS[type(value)].expose(value)


def note_given(level: Node, path: Path, value: object, stored: object, shape: Size) -> None:
    """For a `value` that `level` is to hold in another form, as `stored`."""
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
    elif kind.is_foreign:
        given = level.__dict__["_given"] = {**(level._given or {})}
        old, given[path[-1]] = given.get(path[-1]), Given(value, stored)
        kept = [group for group in groups_of(level) if old is None or group is not old.loan]
        set_groups(level, (*kept, given[path[-1]].loan))
