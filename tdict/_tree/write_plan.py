"""The plan of a row write. The kinds fill it in, and nothing changes until it is committed."""

from typing import Any, Literal

from .._arrays.backend import Array
from .node import Path
from .rowmaps import Gather, Selection, View

# `holder[index] = value`, known to succeed.
Assignment = tuple[Any, Any, Any]
Lengths = Literal["same", "any", "new"]


class CapacityError(Exception):
    """From a plan for new rows that do not fit a reserve. Growth then makes a larger one."""


class Write:
    """The assignments that one write comes to."""

    only_rows = False  # the value is a batch, so no entry of it may fill several rows
    from_batch = False  # the entry in hand is some batch's own, and must stay apart from it
    # For kinds whose rows have lengths: whether a write must keep those. In "any" the target is a
    # copy that nobody else holds yet, and in "new" the rows are the last ones of a reserve.
    lengths: Lengths = "same"
    saw_rows = False
    saw_sample = False
    path: Path = ()  # of the entry in hand
    filled: Path | None = None  # of an entry whose one row, not marked as constant, fills them all

    def __init__(self, rows: View | Gather | Selection) -> None:
        self.rows, self.shape, self.ndim = rows, rows.shape, len(rows.source)
        self.targets: list[Array] = []
        self.sources: list[Array] = []
        self.scatters: list[Assignment] = []
        self.assignments: list[Assignment] = []
        self.lists: list[object] = []  # that they go to in the end, one for each entry

    @property
    def is_sample(self) -> bool:
        """Whether the arrays so far say that the value is one sample."""
        return self.saw_sample and not (self.saw_rows or self.only_rows)

    def add_scatter(self, target: Array, index: Array, source: Array) -> None:
        """For a kind that works out its own index. `source` must be a copy."""
        self.scatters.append((target, index, source))

    def add_array(self, target: Array, source: Array, is_constant: bool = False) -> None:
        """`source` has the library and dtype of `target`."""
        trailing = tuple(target.shape[self.ndim :])
        full = (*self.shape, *trailing)
        if source.shape == full:
            self.saw_rows = True
        elif source.shape == trailing and (is_constant or not self.only_rows):
            self.saw_sample = True
            self.filled = self.filled if is_constant else self.path
        else:
            or_sample = f", or {trailing} to fill them all" * bool(
                self.shape and not self.only_rows
            )
            fix = ". A batch fills several rows only if it has batch_size=()" * self.only_rows
            is_sequence = trailing and source.ndim in (len(full), len(trailing))
            ragged = ". Rows that differ in length need a Ragged entry" * bool(is_sequence)
            raise ValueError(
                f"expected shape {full} for the selected rows{or_sample}, got "
                f"{tuple(source.shape)}{fix}. Reshape the value, or select other rows{ragged}"
            )
        self.targets.append(target)
        self.sources.append(source)
