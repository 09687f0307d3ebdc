"""The plan of a row write. The kinds fill it in, and nothing changes until it is committed."""

from typing import Any, Literal

from .._arrays.backend import Array
from .node import Path
from .rowmaps import Gather, Selection, View

# The parts of a `holder[index] = value` that is known to succeed.
Assignment = tuple[Any, Any, Any]
Lengths = Literal["same", "any", "new"]


class CapacityError(Exception):
    """New rows do not fit a reserve. `append` catches this, and makes a larger reserve."""


class Write:
    """The assignments that one row write consists of.

    Attributes:
        rows: The rows to write.
        shape: The batch size of those rows.
        ndim: The number of batch dimensions of the batch that is written to.
        targets: The arrays to write to, at `rows`.
        sources: The new data for each of `targets`.
        scatters: Assignments to arrays, for which a kind has worked out its own index.
        assignments: Assignments to Python lists and dicts.
        lists: The outer list of each list column that is written to. Two entries may share one.
        lengths: What a write may do to the lengths of ragged rows. "same" keeps them. "any" may
            change them, as the target is a copy that nobody else holds yet. "new" sets them, as the
            rows are the last ones of a reserve.
        only_rows: The value is a batch with rows, so none of its entries may be broadcast.
        saw_rows: Some array of the value had one row for each selected row.
        saw_ragged_rows: The same, for a ragged entry.
        saw_sample: Some array of the value was a single row, to be broadcast.
        filled: The path of such an array, unless it was marked as a constant.
        filled_by_array: The same, for a row that is more than one number.
        path: The path of the entry that is being planned.
        from_batch: That entry's new value comes out of a batch, so arrays in its cells must be
            copied.
    """

    only_rows = from_batch = saw_rows = saw_ragged_rows = saw_sample = False
    lengths: Lengths = "same"
    path: Path = ()
    filled: Path | None = None
    filled_by_array: Path | None = None

    def __init__(self, rows: View | Gather | Selection) -> None:
        self.rows, self.shape, self.ndim = rows, rows.shape, len(rows.source)
        self.targets: list[Array] = []
        self.sources: list[Array] = []
        self.scatters: list[Assignment] = []
        self.assignments: list[Assignment] = []
        self.lists: list[object] = []

    @property
    def is_sample(self) -> bool:
        """Whether the arrays that were planned so far show that the value is one sample."""
        return self.saw_sample and not (self.saw_rows or self.only_rows)

    def record_fill(self, *, is_number: bool) -> None:
        """Record that one row of the current entry is broadcast to all the selected rows."""
        self.filled = self.path
        self.filled_by_array = self.filled_by_array if is_number else self.path

    def add_scatter(self, target: Array, index: Array, source: Array) -> None:
        """Plan `target[index] = source`. `source` must be a copy: nothing checks for overlap."""
        self.scatters.append((target, index, source))

    def add_array(self, target: Array, source: Array, is_constant: bool = False) -> None:
        """Plan to write `source` to the selected rows of `target`, or raise if its shape is wrong.

        `source` must already have the library and the dtype of `target`.
        """
        trailing = tuple(target.shape[self.ndim :])
        full = (*self.shape, *trailing)
        if source.shape == full:
            self.saw_rows = True
        elif source.shape == trailing and (is_constant or not self.only_rows):
            self.saw_sample = True
            if not is_constant:
                self.record_fill(is_number=not trailing)
        else:
            may_fill = bool(self.shape) and not self.only_rows
            or_sample = f", or {trailing} to fill them all" * may_fill
            fix = (
                ". A batch fills several rows only if it has batch_size=(). To repeat one with "
                f"fewer dimensions, write value.expand({tuple(self.shape)})"
            ) * self.only_rows
            is_sequence = trailing and source.ndim in (len(full), len(trailing))
            ragged = ". Rows that differ in length need a Ragged entry" * bool(is_sequence)
            raise ValueError(
                f"expected shape {full} for the selected rows{or_sample}, got "
                f"{tuple(source.shape)}{fix}. Reshape the value, or select other rows{ragged}"
            )
        self.targets.append(target)
        self.sources.append(source)
