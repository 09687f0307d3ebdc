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

from ..._arrays.backend import Ndarray
from ..._arrays.dtypes import NUMPY_DTYPES, torch_dtype
from ..._ops.windows import find_end
from ..._tree.commit import assign_all
from ..._tree.errors import add_path
from ..._tree.node import Node, Path, build_like
from ..._tree.walk import leaves, rebuild
from .._row_types.checker import Checked, with_leaves
from .._row_types.entry_types import Constant, Dense, EntryType
from .memory import Memory
from .settings import Settings
from .stores import (
    CellStore,
    ConstantStore,
    DenseStore,
    FieldStore,
    Store,
    bits_dtype,
    with_opaque_fields,
)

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
        if isinstance(entry, Dense):
            return DenseStore.allocate(entry, self._settings.capacity, self._memory)
        if isinstance(entry, Constant):
            return ConstantStore(entry)
        return CellStore(entry, self._settings.capacity)

    def converted(self, checked: Checked) -> Layout:
        """Return a layout with the same rows, and new stores for the types that have widened."""
        layout, types = copy(self), dict(leaves(checked.tree))
        layout.types, layout.stores = checked.tree, dict(self.stores)
        for path, rows in checked.converted.items():
            layout.stores[path] = store = self._new_store(types[path])
            if rows is not None and (stored := store.prepare(rows)) is not None:
                assign_all([store.assignment(np.arange(len(stored)), stored)])
        layout.tree = with_leaves(checked.tree, layout.stores)
        return layout

    def prepare(self, checked: Checked) -> list[tuple[Store, Any]]:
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


def _record_dtype(entries: dict[Path, Dense]) -> tuple[dict[Path, str], np.dtype[Any]]:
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
