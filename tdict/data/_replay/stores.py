"""How a replay buffer stores each type of entry. A *store* holds one entry, with a row per slot.

Adding has two steps, so that a refused step changes nothing. `prepare` turns checked rows into the
stored form, and `assignment` then says where they go.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from itertools import pairwise
from types import NoneType
from typing import Any, cast

import numpy as np
import torch
from torch import Size, Tensor, from_numpy

from ..._arrays import kernels
from ..._arrays.backend import (
    Array,
    Ndarray,
    is_tensor,
    object_array,
    to_device,
    to_library_of,
    to_ndarray,
    to_tensor,
)
from ..._arrays.dtypes import NUMPY_DTYPES, torch_dtype
from ..._storage.manifest import raw_bytes
from ..._tree.stored_kind import Assignment
from ..._tree.values import clone_value
from .._row_types import Constant, Dense, EntryType, Objects, Packed, detached_copy
from .memory import Memory
from .settings import Settings


def bits_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return `dtype` if NumPy has it, and otherwise the integer dtype of the same size."""
    return dtype if dtype in NUMPY_DTYPES else getattr(torch, f"int{8 * dtype.itemsize}")


class Store(ABC):
    """One entry of a replay buffer.

    Attributes:
        type: The entry's type.
    """

    type: EntryType

    @abstractmethod
    def prepare(self, rows: Any) -> Array:
        """Return rows that the type has checked as an array to store."""

    @abstractmethod
    def assignment(self, slots: Ndarray, rows: Array) -> Assignment:
        """Return the assignment that puts `rows`, from `prepare`, in `slots`."""

    @abstractmethod
    def read(self, slots: Ndarray) -> object:
        """Return a copy of the rows in `slots`, as an entry of a batch of size `slots.shape`."""

    def first(self, count: int) -> object:
        """Return the first `count` slots as an entry of a batch, without a copy where possible."""
        return self.read(np.arange(count))


class CellStore(Store):
    """A Python object for each row. A ragged row or a string is kept as `bytes`.

    A constant has no rows to store, so its cells stay empty.

    Objects are copied on the way in and on the way out.

    Attributes:
        _cells: An ndarray of objects, which grows to the slots in use. An empty slot has None.
    """

    def __init__(self, entry_type: EntryType, capacity: int) -> None:
        self.type, self._capacity, self._cells = entry_type, capacity, np.empty(0, object)

    def prepare(self, rows: Packed | list[object]) -> Ndarray:
        if isinstance(rows, Packed):
            data, edges = memoryview(rows.data), np.asarray(rows.offsets).tolist()
            cells: list[object] = [bytes(data[start:stop]) for start, stop in pairwise(edges)]
        else:
            cells = [detached_copy(cell) for cell in rows]
        return object_array(cells, [len(cells)])

    def reaching(self, slots: Ndarray) -> Ndarray:
        """Return the cells, after growing them to include `slots`."""
        size = len(self._cells)
        if size < self._capacity and (needed := int(slots.max(initial=-1)) + 1) > size:
            added = min(max(needed, 2 * size), self._capacity) - size
            self._cells = np.concatenate([self._cells, np.empty(added, object)])
        return self._cells

    def assignment(self, slots: Ndarray, rows: Array) -> Assignment:
        return self.reaching(slots), slots, rows

    def read(self, slots: Ndarray) -> object:
        if isinstance(self.type, Constant):
            return self.type.without_rows()
        cells, size = self.reaching(slots)[slots.reshape(-1)].tolist(), Size(slots.shape)
        if isinstance(self.type, Objects):
            return self.type.entry([clone_value(cell) for cell in cells], size)
        return self.type.entry(Packed.of([cell or b"" for cell in cells]), size)


class DenseStore(Store):
    """Arrays of one shape and dtype.

    Attributes:
        dtype: The entry's dtype.
        shape: The shape of a row.
        array: The rows. On the host, it is an ndarray of `bits_dtype`, which may be a strided view
            of the records.
        _is_numpy: A typed class wants the entry as an ndarray.
    """

    type: Dense

    def __init__(self, entry_type: Dense, array: Array, memory: Memory) -> None:
        self.type, self.array, self._memory = entry_type, array, memory
        self.dtype, self.shape = torch_dtype(entry_type.dtype), entry_type.shape
        self._is_numpy = self.dtype is not entry_type.dtype
        self._has_bits = bits_dtype(self.dtype) is not self.dtype

    def prepare(self, rows: Array) -> Array:
        if isinstance(self.array, Tensor):
            on_device = to_device(to_tensor(rows), self.array.device)
            return on_device.resolve_conj().view(self.array.dtype)
        if is_tensor(rows):
            return to_ndarray(rows.resolve_conj().view(bits_dtype(self.dtype)))
        return rows

    def assignment(self, slots: Ndarray, rows: Array) -> Assignment:
        return self.array, self._memory.upload(slots) if is_tensor(self.array) else slots, rows

    def gather(self, slots: Ndarray) -> Array:
        """Return a copy of the rows in `slots`, in the form of `prepare`."""
        if isinstance(self.array, np.ndarray):
            return self.array.take(slots, 0)
        return self.array[self._memory.upload(slots)]

    def read(self, slots: Ndarray) -> Array:
        return self.as_entry(self.gather(slots))

    def first(self, count: int) -> Array:
        return self.as_entry(self.array[:count])

    def flags(self, slots: Ndarray) -> Ndarray:
        """Return whether the one number in each of these slots is true, on the host."""
        if isinstance(self.array, np.ndarray) and not (self._has_bits or self.shape):
            return self.array[slots].astype(bool, copy=False)
        return to_ndarray(self.read(slots)).reshape(slots.shape).astype(bool)

    def as_entry(self, rows: Array) -> Array:
        """Return rows in the form of `prepare` as an entry of a batch, without a copy."""
        if not isinstance(rows, np.ndarray):
            return rows.view(self.dtype)
        if self._is_numpy:
            return rows
        return from_numpy(rows).view(self.dtype) if self._has_bits else from_numpy(rows)


class FieldStore(DenseStore):
    """Small arrays on the host, which are one field of the buffer's records.

    Attributes:
        name: The name of the field.
        start: Where the field begins in a record, in bytes.
        row_dtype: The field's dtype, which has the shape of a row.
        _bytes: The records, as rows of bytes.
    """

    def __init__(self, entry_type: Dense, records: Ndarray, name: str, memory: Memory) -> None:
        super().__init__(entry_type, records[name], memory)
        self.name, self._bytes = name, records.view(np.uint8).reshape(len(records), -1)
        self.row_dtype, self.start = dict(records.dtype.fields or {})[name][:2]

    def gather(self, slots: Ndarray) -> Array:
        rows = np.empty(slots.shape, self.row_dtype)
        kernels.gather_records(self._bytes, slots.ravel(), [self.start], [rows])
        return rows


class NextStore(CellStore):
    """An entry of `next_of`, which in most rows repeats its source's entry of the next row.

    A row's cell has its bytes, until `drop_repeats` finds that the next row has the same. The cell
    is then None. The next row is overwritten later than this one, so it can always be read.

    Attributes:
        source: The store of the source, which has the same type.
    """

    def __init__(self, entry_type: EntryType, source: Store, settings: Settings) -> None:
        super().__init__(entry_type, settings.capacity)
        self.source, self._envs = cast(DenseStore | CellStore, source), settings.envs or 1

    def prepare(self, rows: Array | Packed | list[object]) -> Ndarray:
        if isinstance(rows, (Packed, list)):
            return super().prepare(rows)
        # The cells begin as views of one copy, which is freed whole once the repeats are dropped.
        return object_array(list(self._bytes_by_row(rows).copy()), [len(rows)])

    def _bytes_by_row(self, rows: Array) -> Ndarray:
        return raw_bytes(rows).reshape(len(rows), cast(Dense, self.type).item_bytes)

    def drop_repeats(self, slots: Ndarray, has_previous: Ndarray) -> None:
        """Empty the cell of the row before each of the new rows in `slots`, if it is a repeat."""
        cells = self.reaching(slots)
        if isinstance(self.source, DenseStore):
            sources = self._bytes_by_row(self.source.gather(slots))
        else:
            sources = self.source.reaching(slots)[slots]
        for slot, follows, source in zip(slots.tolist(), has_previous, sources, strict=True):
            if cells[slot] is not None:
                cells[slot] = bytes(cells[slot])
            previous = (slot - self._envs) % self._capacity
            cell = cells[previous] if follows and previous < len(cells) else None
            if cell is not None and bytes(cell) == bytes(source):
                cells[previous] = None

    def own_rows(self, slots: Ndarray) -> tuple[Ndarray, object]:
        """Return the places in `slots` of the rows that have cells, and those rows as an entry."""
        cells = self.reaching(slots)[slots].tolist()
        places = [i for i, cell in enumerate(cells) if cell is not None]
        rows = self.type.entry(Packed.of([cells[i] for i in places]), Size([len(places)]))
        return np.array(places, np.int64), rows

    def read(self, slots: Ndarray) -> object:
        flat = slots.reshape(-1)
        following, cells = (flat + self._envs) % self._capacity, self.reaching(flat)[flat].tolist()
        if isinstance(self.source, CellStore):
            theirs = self.source.reaching(following)[following]
            chosen = [(b or b"") if a is None else a for a, b in zip(cells, theirs, strict=True)]
            return self.type.entry(Packed.of(chosen), Size(slots.shape))
        rows: Any = self.source.gather(following)
        if set(map(type, cells)) - {NoneType}:
            places, own = self.own_rows(flat)
            rows[to_library_of(rows, places)] = self.source.prepare(cast(Array, own))
        return self.source.as_entry(rows.reshape(*slots.shape, *self.source.shape))
