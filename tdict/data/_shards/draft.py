"""The shard that a writer is filling."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray
from ..._tree.node import Node, Path
from ..._tree.walk import leaves, rebuild
from .._row_types.checker import Checked, with_leaves
from .._row_types.entry_types import Constant, Packed
from .columns import Column

# New rows as bytes, each entry's beside its column.
PackedRows = list[tuple[Column, Packed]]


class Draft(NamedTuple):
    """The rows that are not written yet.

    Columns change in place, but only past the rows that count. So a draft stays as it was when a
    method returns another.

    Attributes:
        tree: The keys and types, for `RowChecker`.
        columns: By path, each entry but the constants.
        rows: The number of rows.
        nbytes: Their size in a shard.
    """

    tree: Node
    columns: dict[Path, Column]
    rows: int = 0
    nbytes: int = 0

    @classmethod
    def empty(cls, tree: Node) -> Draft:
        """Return a draft with no rows."""
        entries = [(path, entry) for path, entry in leaves(tree) if type(entry) is not Constant]
        return cls(tree, {path: Column(path, entry) for path, entry in entries})

    def read(self, path: Path) -> object:
        """Return a copy of the rows of one entry."""
        return self.columns[path].read(self.rows)

    def converted(self, checked: Checked) -> tuple[Draft, PackedRows]:
        """Return the same rows in the types of `checked`, and its new rows as bytes."""
        draft, columns = self, self.columns
        if checked.converted:
            types, columns = dict(leaves(checked.tree)), dict(columns)
            for path, earlier in checked.converted.items():
                columns[path] = column = Column(path, types[path])
                if self.rows:
                    column.put(0, column.pack(earlier), 0, self.rows)
            nbytes = sum(column.nbytes(self.rows) for column in columns.values())
            draft = Draft(checked.tree, columns, self.rows, nbytes)
        rows = checked.rows
        return draft, [
            (each, each.pack(rows[path])) for path, each in columns.items() if path in rows
        ]

    def sizes(self, packed: PackedRows, count: int) -> Ndarray:
        """Return the bytes that the first 0, 1, 2 and so on of `count` new rows take in a shard."""
        sizes = np.zeros(count + 1, np.int64)
        for column, rows in packed:
            sizes += column.sizes(rows, count)
        return sizes

    def with_rows(self, packed: PackedRows, start: int, stop: int) -> Draft:
        """Return a draft that also has the new rows from `start` to `stop`."""
        total, nbytes = self.rows + stop - start, 0
        for column, rows in packed:
            column.put(self.rows, rows, start, stop)
            nbytes += column.nbytes(total)
        return Draft(self.tree, self.columns, total, nbytes)

    def with_row(self, packed: PackedRows) -> Draft:
        """Return a draft that also has the one new row."""
        nbytes = sum([column.put_one(self.rows, rows) for column, rows in packed])
        return Draft(self.tree, self.columns, self.rows + 1, nbytes)

    def as_shard(self) -> Node:
        """Return the batch to save. No entry may be `Undecided`."""
        rows = {path: column.first(self.rows) for path, column in self.columns.items()}
        return rebuild(
            with_leaves(self.tree, rows),
            lambda leaf: leaf.value if type(leaf) is Constant else leaf,
            shape=Size([self.rows]),
        )
