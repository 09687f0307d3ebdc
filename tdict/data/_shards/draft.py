"""The shard that a writer is filling."""

from __future__ import annotations

from array import array
from typing import Final, NamedTuple, cast

import numpy as np
from torch import Size

from ..._arrays.backend import Array, Ndarray
from ..._storage.loading import RecordDecoder
from ..._storage.manifest import raw_bytes
from ..._storage.saving import RecordEncoder, Records
from ..._tree.errors import AtKey
from ..._tree.node import Node, Path
from ..._tree.values import clone_value
from ..._tree.walk import leaves
from .._row_checker import Checked, with_leaves
from .._row_types import CheckedRows, Constant, Dense, EntryType, Grouped, Objects, Packed, Rows

# The entries of the shard that a writer is filling. Each *column* holds its rows as bytes.
#
# A column does not know how many rows count. The writer says where each new row goes, and counts it
# only once every column has taken it. So a refused row leaves bytes that the next one overwrites.

_OFFSET_BYTES: Final = 8


class Column:
    """One entry of the shard.

    Attributes:
        path: The entry's path.
        type: The entry's type.
        _row_bytes: The size of every row of a dense entry, which needs no offsets. Otherwise None.
        _data: The rows' bytes. The memory is used again for the next shard.
        _offsets: Where each row starts in `_data`, and then where the last one ends.
    """

    def __init__(self, path: Path, entry_type: EntryType) -> None:
        self.path, self.type = path, entry_type
        self._row_bytes = entry_type.item_bytes if isinstance(entry_type, Dense) else None
        self._data, self._offsets = bytearray(), array("q", [0])

    def pack(self, rows: CheckedRows) -> Packed:
        """Return checked `rows` as bytes. Raise TypeError if a file cannot store them."""
        if not isinstance(rows, (list, Packed)):
            return Packed(raw_bytes(cast(Array, rows)).data, ())
        if not isinstance(rows, list):
            return rows
        encoder = RecordEncoder()
        with AtKey(*self.path):
            return Packed.of([encoder.record(cell, self.path) for cell in rows])

    def sizes(self, rows: Packed, count: int) -> Ndarray:
        """Return the bytes that the first 0, 1, 2 and so on of `count` rows take in a shard."""
        if self._row_bytes is not None:
            return self._row_bytes * np.arange(count + 1)
        offsets: Ndarray = np.asarray(rows.offsets)
        return offsets + np.arange(count + 1) * _OFFSET_BYTES

    def nbytes(self, count: int) -> int:
        """Return the bytes that the first `count` stored rows take in a shard."""
        if self._row_bytes is not None:
            return self._row_bytes * count
        return self._offsets[count] + _OFFSET_BYTES * count

    def put(self, row: int, rows: Packed, start: int, stop: int) -> None:
        """Store the `rows` from `start` to `stop`, as `row` and those after it."""
        if (size := self._row_bytes) is not None:
            return self._write(row * size, memoryview(rows.data)[start * size : stop * size])
        at, first, last = self._offsets[row], rows.offsets[start], rows.offsets[stop]
        self._write(at, memoryview(rows.data)[first:last])
        del self._offsets[row + 1 :]
        ends = np.array(rows.offsets[start + 1 : stop + 1], np.int64) + (at - first)
        self._offsets.frombytes(ends.tobytes())

    def put_one(self, row: int, rows: Packed) -> int:
        """Store the one row in `rows` as `row`. Return `nbytes` of the rows up to there."""
        data = rows.data
        start = self._offsets[row] if self._row_bytes is None else row * self._row_bytes
        stop = start + len(data)
        self._data[start:stop] = data
        if self._row_bytes is not None:
            return stop
        del self._offsets[row + 1 :]
        self._offsets.append(stop)
        return stop + _OFFSET_BYTES * (row + 1)

    def _write(self, at: int, data: memoryview) -> None:
        """Copy `data` to `at`, growing the memory. A slice assignment would copy it twice."""
        if fitting := min(len(self._data) - at, len(data)):
            with memoryview(self._data) as view:
                view[at : at + fitting] = data[:fitting]
        self._data += data[fitting:]

    def first(self, count: int) -> object:
        """Return the first `count` rows in the form that `save` takes, over the column's memory."""
        offsets = np.array(self._offsets[: count + 1], np.int64)
        end = offsets[-1] if self._row_bytes is None else self._row_bytes * count
        data = np.frombuffer(self._data, np.uint8, end)
        if isinstance(self.type, Grouped):
            return self.type.entry(RecordDecoder().cells(data, offsets), Size([count]))
        if isinstance(self.type, Objects):
            return Records(data, offsets)
        return self.type.entry(Packed(data.data, offsets), Size([count]))

    def read(self, count: int) -> Rows:
        """Return a copy of the first `count` rows."""
        rows = self.first(count)
        if type(rows) is Records:
            return RecordDecoder().cells(*rows)
        return cast(Rows, clone_value(rows))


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

    def read(self, path: Path) -> Rows:
        """Return a copy of the rows of one entry."""
        return self.columns[path].read(self.rows)

    def converted(self, checked: Checked) -> tuple[Draft, PackedRows]:
        """Return the same rows in the types of `checked`, and its new rows as bytes."""
        draft, columns = self, self.columns
        if checked.converted:
            columns = dict(columns)
            for path, (entry, earlier) in checked.converted.items():
                columns[path] = column = Column(path, entry)
                if self.rows:
                    column.put(0, column.pack(earlier), 0, self.rows)
            nbytes = sum(column.nbytes(self.rows) for column in columns.values())
            draft = Draft(checked.tree, columns, self.rows, nbytes)
        new = [(column, checked.rows.get(path)) for path, column in columns.items()]
        return draft, [(column, column.pack(rows)) for column, rows in new if rows is not None]

    def sizes(self, packed: PackedRows, count: int) -> Ndarray:
        """Return the bytes that the first 0, 1, 2 and so on of `count` new rows take in a shard."""
        return sum((c.sizes(rows, count) for c, rows in packed), np.zeros(count + 1, np.int64))

    def with_rows(self, packed: PackedRows, start: int, stop: int) -> Draft:
        """Return a draft that also has the new rows from `start` to `stop`."""
        for column, rows in packed:
            column.put(self.rows, rows, start, stop)
        total = self.rows + stop - start
        return self._replace(rows=total, nbytes=sum(column.nbytes(total) for column, _ in packed))

    def with_row(self, packed: PackedRows) -> Draft:
        """Return a draft that also has the one new row."""
        nbytes = sum([column.put_one(self.rows, rows) for column, rows in packed])
        return Draft(self.tree, self.columns, self.rows + 1, nbytes)

    def as_shard(self) -> Node:
        """Return the batch to save. No entry may be `Undecided`."""
        rows = {path: column.first(self.rows) for path, column in self.columns.items()}
        constants = {path: e.value for path, e in leaves(self.tree) if type(e) is Constant}
        return with_leaves(self.tree, rows | constants, self.rows)
