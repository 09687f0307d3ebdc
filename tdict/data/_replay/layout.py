"""A replay buffer's stores, in a tree with the keys of its samples.

A step's small entries lie side by side, as one *record*. So a step is added by one copy, and a
sampled row costs one or two cache misses, however many entries it has. Large entries, such as
frames, have arrays of their own.

    records   [ action | obs          | reward | done ]   slot 0
              [ action | obs          | reward | done ]   slot 1
"""

from __future__ import annotations

from copy import copy
from functools import reduce
from math import prod
from typing import Any, Final, cast

import numpy as np
from torch import Size

from ..._arrays import kernels
from ..._arrays.backend import (
    Array,
    Ndarray,
)
from ..._arrays.dtypes import NUMPY_DTYPES, SIGNED_DTYPES, torch_dtype
from ..._kinds.constant import NONE
from ..._ops.windows import find_end
from ..._tree.commit import assign_all
from ..._tree.errors import add_path, show_path
from ..._tree.node import Node, Path, build_like
from ..._tree.walk import find, leaves, rebuild
from .._row_checker import Checked, Earlier, with_leaves
from .._row_types import Dense, EntryType, Numbers, Text
from .memory import Memory
from .ring import Ring
from .settings import Settings
from .stores import (
    CellStore,
    DenseStore,
    FieldStore,
    NextStore,
    Store,
    bits_dtype,
)

# An entry with more bytes in a row is not in the records, since it would be copied twice on adding.
_MOST_IN_RECORD: Final = 2048
# Rows are compared this many at a time, which bounds the temporary arrays.
_ROWS_AT_ONCE: Final = 256

Fields = dict[FieldStore, Ndarray]


class Layout:
    """The allocated stores of a buffer.

    Attributes:
        types: The keys and types, for `RowChecker`.
        stores: The store of each entry, by path.
        tree: Nodes like those of a sample, with a store in place of each leaf.
        records: The records, as one structured ndarray. It is empty if no entry is in them.
        is_all_dense: No entry holds objects, ragged rows or a constant.
        successors: The stores that `next_of` saves memory in, by path.
        _sources: By the path of each leaf that `next_of` names, the path of its source.
    """

    def __init__(self, types: Node, settings: Settings, memory: Memory) -> None:
        self.types, self._settings, self._memory = types, settings, memory
        entries = dict(leaves(types))
        dense = {path: entry for path, entry in entries.items() if isinstance(entry, Dense)}
        self.is_all_dense = len(dense) == len(entries)
        self._sources = leaf_sources(types, settings.next_of)
        whole = {path: entry for path, entry in dense.items() if path not in self._sources}
        names, record = _record_dtype(whole if memory.device is None else {})
        self.records = records = memory.ndarray((settings.capacity if names else 0,), record)
        fields = {
            path: FieldStore(dense[path], records, name, memory) for path, name in names.items()
        }
        self.stores: dict[Path, Store] = dict(fields)
        self._fields, self._starts = [*fields.values()], [field.start for field in fields.values()]
        self._bytes = np.ndarray((len(records), record.itemsize), np.uint8, records)
        self._add_stores({path: entry for path, entry in entries.items() if path not in names})

    def _add_stores(self, entries: dict[Path, EntryType]) -> None:
        """Give each of `entries` a new store."""
        for path in sorted(entries, key=self._sources.__contains__):  # sources come first
            source = self.stores[self._sources[path]] if path in self._sources else None
            if source is not None and _have_same_bytes(entries[path], source.type):
                self.stores[path] = NextStore(entries[path], source, self._settings)
            else:
                self.stores[path] = self._new_store(entries[path])
        self.tree = with_leaves(self.types, self.stores)
        self.successors = {p: s for p, s in self.stores.items() if isinstance(s, NextStore)}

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

    def converted(self, checked: Checked, earlier: Earlier) -> Layout:
        """Return a layout with the same rows, and new stores for the types that have widened."""
        changed = dict(checked.converted)
        for path, store in self.successors.items():
            if self._sources[path] in changed and path not in changed:  # it reads the old store
                old = earlier(path)
                rows = store.type.check(old, Size([len(old)])) if len(old) else None
                changed[path] = store.type, rows
        layout = copy(self)
        layout.types, layout.stores = checked.tree, dict(self.stores)
        layout._add_stores({path: entry for path, (entry, _) in changed.items()})
        for path, (_, rows) in changed.items():
            if rows is not None:
                stored = layout.stores[path].prepare(rows)
                assign_all([layout.stores[path].assignment(np.arange(len(stored)), stored)])
        return layout

    def drop_repeats(self, slots: Ndarray, ring: Ring) -> None:
        """Free what the new rows in `slots` repeat of the `next_of` entries before them."""
        for store in self.successors.values():
            for start in range(0, len(slots), _ROWS_AT_ONCE):
                part = slots[start : start + _ROWS_AT_ONCE]
                store.drop_repeats(part, ring.rows_before(part) > 0)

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

    def fields_in(self, slots: Ndarray) -> Fields:
        """Return a copy of each field of the records in `slots`, for `read_rows`."""
        fields = {store: np.empty(slots.shape, store.row_dtype) for store in self._fields}
        if fields:
            kernels.gather_records(self._bytes, slots.ravel(), self._starts, [*fields.values()])
        return fields

    def first(self, count: int) -> Node:
        """Return the first `count` slots as a batch of views, with None for the `successors`."""

        def rows_of(store: Store) -> object:
            return NONE if isinstance(store, NextStore) else store.first(count)

        return rebuild(self.tree, rows_of, shape=Size([count]))


def leaf_sources(types: Node, next_of: dict[Path, Path]) -> dict[Path, Path]:
    """Return the path of the source of each leaf that `next_of` names. Raise if it has none."""
    sources = {}
    for path, source in next_of.items():
        entry = find(types, path)
        for tail, leaf in leaves(entry) if isinstance(entry, Node) else [((), entry)]:
            theirs = find(types, source + tail)
            are_dense = isinstance(leaf, Dense) and isinstance(theirs, Dense)
            if isinstance(theirs, Node) or (are_dense and leaf.shape != theirs.shape):
                message = (
                    f"next_of needs the keys and shapes of {show_path(source + tail)} here. Pair "
                    "it with the entry whose next value it is, or leave it out of next_of"
                )
                raise add_path(ValueError(message), *path, *tail)
            sources[path + tail] = source + tail
    return sources


def _have_same_bytes(first: EntryType, second: EntryType) -> bool:
    """Return whether the same bytes mean the same row in both types."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Numbers) and isinstance(second, Numbers):
        return first.dtype is second.dtype and first.shape == second.shape and first.item_bytes > 0
    return isinstance(first, Text)


def read_rows(entry: Node | Store, slots: Ndarray, fields: Fields, nested: bool = True) -> Any:
    """Return a copy of the rows in `slots`, for a store or a tree of stores.

    `fields` is `Layout.fields_in(slots)`, or is empty to gather each field by itself.
    """
    if type(entry) is FieldStore and fields:
        return entry.as_entry(fields[entry])
    if not isinstance(entry, Node):
        return entry.read(slots)
    data = {key: read_rows(inner, slots, fields) for key, inner in entry._data.items()}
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
