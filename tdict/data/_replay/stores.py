"""How a replay buffer stores each type of entry. A *store* holds one entry, with a row per slot.

Adding has two steps, so that a refused step changes nothing. `prepare` turns checked rows into the
stored form, and `assignment` then says where they go.
"""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, cast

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
from ..._tree.values import clone_value
from ..._tree.write_plan import Assignment
from .._row_types.entry_types import (
    Constant,
    Dense,
    EntryType,
    Objects,
    Packed,
    detached_copy,
)
from .memory import Memory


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
    def prepare(self, rows: Any) -> Array | None:
        """Return rows that the type has checked as an array to store, or None if there is none."""

    def assignment(self, slots: Ndarray, rows: Any) -> Assignment:
        """Return the assignment that puts `rows`, from `prepare`, in `slots`."""
        raise NotImplementedError

    @abstractmethod
    def read(self, slots: Ndarray) -> Any:
        """Return a copy of the rows in `slots`, as an entry of a batch of size `slots.shape`."""

    def first(self, count: int) -> Any:
        """Return the first `count` slots as an entry of a batch, without a copy where possible."""
        return self.read(np.arange(count))


class ConstantStore(Store):
    """A constant, which its type holds."""

    def __init__(self, entry_type: Constant) -> None:
        self.type = entry_type

    def prepare(self, rows: None) -> None:
        return None

    def read(self, slots: Ndarray) -> object:
        return self.type.entry(None, Size(slots.shape))


class CellStore(Store):
    """A Python object for each row. A ragged row or a string is kept as `bytes`.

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

    def assignment(self, slots: Ndarray, rows: Ndarray) -> Assignment:
        return self._reaching(slots), slots, rows

    def read(self, slots: Ndarray) -> object:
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

    def __init__(self, entry_type: Dense, array: Array, memory: Memory) -> None:
        self.type, self.array, self._memory = entry_type, array, memory
        self.dtype, self.shape = torch_dtype(entry_type.dtype), entry_type.shape
        self._is_numpy = self.dtype is not entry_type.dtype
        self._has_bits = bits_dtype(self.dtype) is not self.dtype

    @classmethod
    def allocate(cls, entry_type: Dense, capacity: int, memory: Memory) -> "DenseStore":
        """Return a store with an array of its own."""
        shape, dtype = (capacity, *entry_type.shape), torch_dtype(entry_type.dtype)
        if memory.device is None:
            return cls(entry_type, memory.ndarray(shape, NUMPY_DTYPES[bits_dtype(dtype)]), memory)
        # torch cannot index all of its dtypes, so the device holds those as integers too.
        return cls(entry_type, memory.tensor(shape, SIGNED_DTYPES.get(dtype, dtype)), memory)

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
    opaque: np.dtype[Any] = np.dtype(cast(Any, {**layout, "itemsize": records.itemsize}))
    return records.view(opaque)
