"""How a replay buffer stores each type of entry. A *store* holds one entry, with a row per slot.

Adding has two steps, so that a refused step changes nothing. `prepare` turns checked rows into the
stored form, and `assignment` then says where they go.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from copy import copy
from functools import reduce
from itertools import pairwise
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor, from_numpy

from ..._arrays.backend import (
    Array,
    Ndarray,
    is_tensor,
    object_array,
    to_device,
    to_ndarray,
    to_tensor,
)
from ..._arrays.dtypes import NUMPY_DTYPES, SIGNED_DTYPES, torch_dtype
from ..._ops.windows import find_end
from ..._tree.commit import assign_all
from ..._tree.errors import add_path
from ..._tree.node import Node, Path, build_like
from ..._tree.stored_kind import Assignment
from ..._tree.values import clone_value
from ..._tree.walk import leaves, rebuild
from .._row_checker import Checked, with_leaves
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

    def _reaching(self, slots: Ndarray) -> Ndarray:
        """Return the cells, after growing them to include `slots`."""
        size = len(self._cells)
        if size < self._capacity and (needed := int(slots.max(initial=-1)) + 1) > size:
            added = min(max(needed, 2 * size), self._capacity) - size
            self._cells = np.concatenate([self._cells, np.empty(added, object)])
        return self._cells

    def assignment(self, slots: Ndarray, rows: Array) -> Assignment:
        return self._reaching(slots), slots, rows

    def read(self, slots: Ndarray) -> object:
        if isinstance(self.type, Constant):
            return self.type.without_rows()
        cells, size = self._reaching(slots)[slots.reshape(-1)].tolist(), Size(slots.shape)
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

    def read(self, slots: Ndarray) -> Array:
        if isinstance(self.array, np.ndarray):
            return self._as_entry(self.array.take(slots, 0))
        return self.array[self._memory.upload(slots)].view(self.dtype)

    def first(self, count: int) -> Array:
        rows = self.array[:count]
        return rows.view(self.dtype) if is_tensor(rows) else self._as_entry(rows)

    def flags(self, slots: Ndarray) -> Ndarray:
        """Return whether the one number in each of these slots is true, on the host."""
        if isinstance(self.array, np.ndarray) and not (self._has_bits or self.shape):
            return self.array[slots].astype(bool, copy=False)
        return to_ndarray(self.read(slots)).reshape(slots.shape).astype(bool)

    def _as_entry(self, rows: Ndarray) -> Array:
        if self._is_numpy:
            return rows
        return from_numpy(rows).view(self.dtype) if self._has_bits else from_numpy(rows)


class FieldStore(DenseStore):
    """Small arrays on the host, which are one field of the buffer's records.

    Attributes:
        name: The name of the field.
        _opaque: The same rows, each as one item. NumPy copies those faster than strided numbers.
    """

    def __init__(
        self, entry_type: Dense, records: Ndarray, opaque: Ndarray, name: str, memory: Memory
    ) -> None:
        super().__init__(entry_type, records[name], memory)
        self.name, self._opaque = name, opaque[name]
        self._row_dtype = records.dtype[name]

    def read(self, slots: Ndarray) -> Array:
        return self.as_rows(self._opaque[slots])

    def as_rows(self, items: Ndarray) -> Array:
        """Return this field of some `with_opaque_fields` records as an entry, without a copy."""
        return self._as_entry(items.view(self._row_dtype) if self.shape else items)


def with_opaque_fields(records: Ndarray) -> Ndarray:
    """Return a view of `records` in which each field that has a shape is one item of bytes."""
    fields = dict(records.dtype.fields or {})
    formats = [f"V{dtype.itemsize}" if dtype.shape else dtype for dtype, *_ in fields.values()]
    offsets = [field[1] for field in fields.values()]
    layout = {"names": [*fields], "formats": formats, "offsets": offsets}
    opaque: np.dtype[np.void] = np.dtype(cast(Any, {**layout, "itemsize": records.itemsize}))
    return records.view(opaque)


# A replay buffer's stores, in a tree with the keys of its samples.
#
# A step's small entries lie side by side, as one *record*. So a step is added by one copy, and a
# sampled row costs one or two cache misses, however many entries it has. Large entries, such as
# frames, have arrays of their own.
#
#     records   [ action | obs          | reward | done ]   slot 0
#               [ action | obs          | reward | done ]   slot 1

# An entry with more bytes in a row is not in the records, since it would be copied twice on adding.
_MOST_IN_RECORD: Final = 2048


class Layout:
    """The allocated stores of a buffer.

    Attributes:
        types: The keys and types, for `RowChecker`.
        stores: The store of each entry, by path.
        tree: Nodes like those of a sample, with a store in place of each leaf.
        records: The records, as one structured ndarray. It is None if no entry is in them.
        is_all_dense: No entry holds objects, ragged rows or a constant.
    """

    def __init__(self, types: Node, settings: Settings, memory: Memory) -> None:
        self.types, self._settings, self._memory = types, settings, memory
        entries = dict(leaves(types))
        dense = {path: entry for path, entry in entries.items() if isinstance(entry, Dense)}
        self.is_all_dense = len(dense) == len(entries)
        names, record = _record_dtype(dense if memory.device is None else {})
        self.records = self._opaque = None
        self.stores: dict[Path, Store] = {}
        if names:
            self.records = records = memory.ndarray((settings.capacity,), record)
            self._opaque = opaque = with_opaque_fields(records)
            for path, name in names.items():
                self.stores[path] = FieldStore(dense[path], records, opaque, name, memory)
        for path, entry in entries.items():
            if path not in names:
                self.stores[path] = self._new_store(entry)
        self.tree = with_leaves(types, self.stores)

    def _new_store(self, entry: EntryType) -> Store:
        """Return a store with an array of its own."""
        capacity, memory = self._settings.capacity, self._memory
        if not isinstance(entry, Dense):
            return CellStore(entry, capacity)
        shape, dtype = (capacity, *entry.shape), torch_dtype(entry.dtype)
        if memory.device is None:
            return DenseStore(entry, memory.ndarray(shape, NUMPY_DTYPES[bits_dtype(dtype)]), memory)
        # torch cannot index all of its dtypes, so the device holds those as integers too.
        return DenseStore(entry, memory.tensor(shape, SIGNED_DTYPES.get(dtype, dtype)), memory)

    def converted(self, checked: Checked) -> Layout:
        """Return a layout with the same rows, and new stores for the types that have widened."""
        layout = copy(self)
        layout.types, layout.stores = checked.tree, dict(self.stores)
        for path, (entry, rows) in checked.converted.items():
            layout.stores[path] = store = self._new_store(entry)
            if rows is not None:
                stored = store.prepare(rows)
                assign_all([store.assignment(np.arange(len(stored)), stored)])
        layout.tree = with_leaves(checked.tree, layout.stores)
        return layout

    def prepare(self, checked: Checked) -> list[tuple[Store, Array]]:
        """Return each store that has new rows in `checked`, with those rows."""
        stores = [(self.stores[path], rows) for path, rows in checked.rows.items()]
        return [(store, store.prepare(rows)) for store, rows in stores if rows is not None]

    def is_last(self, slots: Ndarray) -> Ndarray:
        """Return whether an episode ends after the row in each slot."""
        flags = [
            cast(DenseStore, self.stores[path]).flags(slots) for path in self._settings.ends or ()
        ]
        return reduce(np.logical_or, flags) if flags else np.zeros(slots.shape, bool)

    def records_in(self, slots: Ndarray) -> Ndarray | None:
        """Return a copy of the records in `slots`, for `read_rows`."""
        return None if self._opaque is None else self._opaque.take(slots)

    def first(self, count: int) -> Node:
        """Return the first `count` slots as a batch, whose arrays are views of the storage."""
        return rebuild(self.tree, lambda store: store.first(count), shape=Size([count]))


def read_rows(
    entry: Node | Store, slots: Ndarray, records: Ndarray | None, nested: bool = True
) -> Any:
    """Return a copy of the rows in `slots`, for a store or a tree of stores.

    `records` is `Layout.records_in(slots)`, or None to gather each field by itself.
    """
    if type(entry) is FieldStore and records is not None:
        return entry.as_rows(records[entry.name].copy())
    if not isinstance(entry, Node):
        return entry.read(slots)
    data = {key: read_rows(inner, slots, records) for key, inner in entry._data.items()}
    shape = slots.shape + entry._shape[1:] if nested and len(entry._shape) > 1 else slots.shape
    return build_like(entry, data, Size(shape), nested)


def _record_dtype(entries: dict[Path, Dense]) -> tuple[dict[Path, str], np.dtype[np.void]]:
    """Return the field name of each small entry, and the dtype of a record.

    Wide dtypes come first, so there are no gaps. Fields of one dtype are adjacent.
    """
    fields = {
        path: (NUMPY_DTYPES[bits_dtype(torch_dtype(entry.dtype))], entry.shape)
        for path, entry in entries.items()
        if 0 < entry.item_bytes <= _MOST_IN_RECORD
    }
    order = sorted(fields, key=lambda path: (-fields[path][0].itemsize, fields[path][0].char))
    names = {path: f"f{i}" for i, path in enumerate(order)}
    packed = np.dtype([(names[path], *fields[path]) for path in order])
    widest = fields[order[0]][0].itemsize if order else 1
    formats = [fields[path] for path in order]
    size = packed.itemsize + -packed.itemsize % widest
    return names, np.dtype({"names": list(names.values()), "formats": formats, "itemsize": size})


def check_ends(types: Node, ends: list[Path]) -> None:
    """Raise unless each of `ends` names an entry with one flag for each row."""
    for path in ends:
        entry = find_end(types, path)
        if not isinstance(entry, Dense) or prod(entry.shape) != 1:
            found = f"shape {entry.shape}" if isinstance(entry, Dense) else "no numbers"
            message = (
                f"ends needs one flag for each row, and this entry's rows have {found}. For a "
                "vector environment, pass envs="
            )
            raise add_path(ValueError(message), *path)
