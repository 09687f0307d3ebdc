"""A replay buffer's stores, in a tree with the keys of its samples.

A step's small entries lie side by side, as one *record*. So a step is added by one copy, and a
sampled row costs one or two cache misses, however many entries it has. Large entries, such as
frames, have arrays of their own.

    records   [ action | obs          | reward | done ]   slot 0
              [ action | obs          | reward | done ]   slot 1
"""

from collections.abc import Iterator
from functools import reduce
from math import prod
from typing import Any, Final

import numpy as np
import torch
from torch import Size, Tensor

from ..._arrays.backend import Ndarray, is_numeric, is_tensor
from ..._arrays.dtypes import NUMPY_DTYPES, torch_dtype
from ..._kinds.constant import Const
from ..._kinds.ragged import access
from ..._kinds.ragged.array import Ragged
from ..._ops.windows import find_end
from ..._tree.errors import add_path, suggest
from ..._tree.node import Node, Path, build_like
from ..._tree.values import describe, entries_of, has_keys, is_mapping
from ..._tree.walk import find, leaves, rebuild, replace_leaves
from ..._tree.write_plan import Assignment
from .memory import Memory
from .object_stores import ConstantStore, ObjectStore, RaggedStore, TextStore
from .settings import Settings
from .stores import DenseStore, FieldStore, Store, bits_dtype, with_opaque_fields
from .template import Template

# An entry with more bytes in a row is not in the records, since it would be copied twice on adding.
_MOST_IN_RECORD: Final = 2048


class Layout:
    """The allocated stores of a buffer.

    Attributes:
        tree: Nodes like those of a sample, with a `Store` in place of each leaf.
        records: The records, as one structured ndarray. It is None if no entry is in them.
        _field_names: By path, the field of `records` that holds the entry.
        is_all_dense: No entry holds objects, ragged rows or a constant.
    """

    def __init__(self, template: Template, settings: Settings, memory: Memory) -> None:
        self._settings, self._memory = settings, memory
        entries, device = dict(leaves(template.batch)), memory.device or "cpu"
        if not entries:
            raise ValueError("the step has no entries. Pass a dict such as {'obs': obs, ...}")
        models = {
            path: torch.empty(value.shape, dtype=torch_dtype(value.dtype), device=device)
            for path, value in entries.items()
            if is_numeric(value)
        }
        self.is_all_dense = len(models) == len(entries)
        self._field_names, record = _record_dtype(models if memory.device is None else {})
        self.records = memory.ndarray((settings.capacity,), record) if self._field_names else None
        self._opaque = None if self.records is None else with_opaque_fields(self.records)
        self.tree = rebuild(template.batch, lambda leaf: leaf)
        stores = [self._new_store(path, value, models.get(path)) for path, value in entries.items()]
        for store in stores:
            store.is_guess = store.path in template.guesses
        replace_leaves(self.tree, stores)
        for path in settings.ends:
            _check_is_flag(find_end(self.tree, path), path)

    def _new_store(self, path: Path, value: Any, model: Tensor | None) -> Store:
        capacity, memory = self._settings.capacity, self._memory
        if model is not None:
            if self.records is not None and path in self._field_names:
                name = self._field_names[path]
                dense: DenseStore = FieldStore(path, model, self.records, name, memory)
            else:
                dense = DenseStore.allocate(path, model, capacity, memory)
            dense.is_numpy = not is_tensor(value)
            return dense
        if isinstance(value, Const):
            return ConstantStore(path, value)
        if not isinstance(value, Ragged):
            return ObjectStore(path, capacity)
        return (
            TextStore(path, capacity)
            if access.is_text(value)
            else RaggedStore(path, capacity, value)
        )

    def guesses(self) -> set[Path]:
        """Return the paths of the entries whose dtype may still change."""
        return {path for path, store in leaves(self.tree) if store.is_guess}

    def check(
        self, value: object, lead: Size, used: int
    ) -> tuple[list[tuple[Store, Any]], list[Assignment]]:
        """Check a step or a batch of steps, whose entries start with `lead`. Nothing changes.

        Return each store with its new rows. Also return the assignments that replace the stores
        whose guessed dtype these rows settle. Those copy the `used` slots.
        """
        checked, replacements = [], []
        for parent, store, new in _pairs(self.tree, value, ()):
            try:
                if store.is_guess:
                    old, store = store, store.settled(new, lead, self._settings.dtype, used)
                    replacements += [(parent._data, store.path[-1], store)] * (store is not old)
                checked.append((store, store.check(new, lead)))
            except Exception as error:
                add_path(error, *store.path)
                raise
        return checked, replacements

    def is_last(self, slots: Ndarray) -> Ndarray:
        """Return whether an episode ends after the row in each slot."""
        flags = [find(self.tree, path).flags(slots) for path in self._settings.ends]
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
    return build_like(entry, data, Size(slots.shape), nested)


def _record_dtype(models: dict[Path, Tensor]) -> tuple[dict[Path, str], np.dtype[Any]]:
    """Return the field name of each small entry, and the dtype of a record.

    Wide dtypes come first, so there are no gaps. Fields of one dtype are adjacent.
    """
    fields = {
        path: (NUMPY_DTYPES[bits_dtype(model.dtype)], tuple(model.shape[1:]))
        for path, model in models.items()
        if 0 < prod(model.shape[1:]) * model.itemsize <= _MOST_IN_RECORD
    }
    order = sorted(fields, key=lambda path: (-fields[path][0].itemsize, fields[path][0].char))
    names = {path: f"f{i}" for i, path in enumerate(order)}
    packed = np.dtype([(names[path], *fields[path]) for path in order])
    widest = fields[order[0]][0].itemsize if order else 1
    formats = [fields[path] for path in order]
    size = packed.itemsize + -packed.itemsize % widest
    return names, np.dtype({"names": list(names.values()), "formats": formats, "itemsize": size})


def _check_is_flag(store: object, path: Path) -> None:
    if not isinstance(store, DenseStore) or prod(store.shape) != 1:
        found = f"shape {store.shape}" if isinstance(store, DenseStore) else "no numbers"
        message = (
            f"ends needs one flag for each row, and this entry's rows have {found}. For a vector "
            "environment, pass envs="
        )
        raise add_path(ValueError(message), *path)


def _pairs(node: Node, value: Any, path: Path) -> Iterator[tuple[Node, Store, object]]:
    """Yield each store under `node`, between its parent and its part of `value`."""
    if node._is_struct and type(value) is list:
        value = tuple(value)
    if not (has_keys(value) if node._is_struct else is_mapping(value)):
        message = f"expected a mapping with the keys {list(node._data)}, got {describe(value)}"
        raise add_path(TypeError(message), *path)
    entries = entries_of(value)
    varies = f". If the keys vary, pass as_list={'.'.join(path)!r} to the buffer" if path else ""
    for key in entries.keys() - node._data.keys():
        message = (
            f"the buffer has no such key, as its first step had none. {suggest(key, node._data)}"
        )
        raise add_path(KeyError(message + varies), *path, key)
    for key, entry in node._data.items():
        if key not in entries:
            if isinstance(entry, ConstantStore):
                continue
            message = "the step lacks this key, which the buffer has. Give every step the same keys"
            raise add_path(KeyError(message + varies), *path, key)
        if isinstance(entry, Node):
            yield from _pairs(entry, entries[key], (*path, key))
        else:
            yield node, entry, entries[key]
