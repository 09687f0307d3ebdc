"""The stores that hold a Python object for each row, and the one for a constant."""

from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from math import prod
from typing import Any, cast

import numpy as np
import torch
from torch import Size, Tensor

from ..._arrays.backend import (
    Ndarray,
    detach_array,
    is_array,
    is_numeric,
    is_tensor,
    object_array,
)
from ..._arrays.dtypes import torch_dtype
from ..._arrays.segments import offsets_of
from ..._arrays.torch_private import is_jagged
from ..._kinds.column.nested_lists import nest
from ..._kinds.constant import Const
from ..._kinds.ragged import access
from ..._kinds.ragged.array import AnyRagged, Ragged, from_offsets, from_rows
from ..._tree.casting import cast_like
from ..._tree.coerce import coerce
from ..._tree.errors import add_path
from ..._tree.kind import Visit
from ..._tree.node import ATOMIC, Path
from ..._tree.structs import is_struct, struct_type, unflatten_struct
from ..._tree.values import (
    clone_value,
    describe,
    entries_of,
    has_keys,
    map_inside,
    same,
    unwrap,
)
from ..._tree.write_plan import Assignment
from .stores import Store, as_array, host_bits, lead_error


def detached_copy(value: object) -> object:
    """Return a deep copy of a Python object, with its tensors detached."""
    if type(value) in ATOMIC:
        return value
    return clone_value(map_inside(value, Visit(detach_array, is_tensor)))


def _as_ragged(value: object) -> Any:
    """Return a jagged tensor as a `Ragged`, and any other value as the user sees it."""
    value = unwrap(value)
    return Ragged(value) if is_jagged(value) else value


def cells_of(value: Any, lead: Size) -> list[Any]:
    """Return the part of `value` that belongs to each row, in C order.

    A dict or a tuple, such as a vector environment's `info`, is split member by member.
    """
    if isinstance(value, Const):
        return [value.value] * prod(lead)
    if not lead:
        return [unwrap(value)]
    if has_keys(value):
        members = {}
        for key, member in (value if type(value) is dict else entries_of(value)).items():
            try:
                members[key] = cells_of(member, lead)
            except ValueError as error:
                raise add_path(error, str(key)) from None
        rows = [{key: cells[i] for key, cells in members.items()} for i in range(prod(lead))]
        return [unflatten_struct(struct_type(value), r) for r in rows] if is_struct(value) else rows
    value = _as_ragged(value)
    has_rows = isinstance(value, (list, Ragged)) or (is_array(value) and value.ndim)
    if not has_rows or len(value) != lead[0]:
        raise lead_error(value, lead)
    if len(lead) == 1:
        return list(value)
    try:
        return [cell for part in value for cell in cells_of(part, lead[1:])]
    except ValueError:
        raise lead_error(value, lead) from None


class ObjectStore(Store):
    """A Python object for each row. Objects are copied on the way in and on the way out.

    Attributes:
        cells: An ndarray of objects, with a cell for each slot.
    """

    blank: object = None

    def __init__(self, path: Path, capacity: int) -> None:
        self.path, self.cells = path, np.empty(capacity, object)
        self.cells.fill(self.blank)

    def check(self, value: Any, lead: Size) -> Ndarray:
        return _flat([detached_copy(cell) for cell in cells_of(value, lead)])

    def assignment(self, slots: Ndarray, rows: Ndarray) -> Assignment:
        return self.cells, slots, rows

    def read(self, slots: Ndarray) -> Any:
        cells = [clone_value(cell) for cell in self.cells[slots.reshape(-1)].tolist()]
        return coerce(nest(cells, Size(slots.shape)), Size(slots.shape))


def _flat(cells: Sequence[object]) -> Ndarray:
    return object_array(cells, [len(cells)])


class TextStore(ObjectStore):
    """A string for each row, which is read as `Ragged` text."""

    blank = ""

    def check(self, value: Any, lead: Size) -> Ndarray:
        cells = cells_of(value, lead)
        for cell in cells:
            if not isinstance(cell, str):
                raise TypeError(f"expected a string, got {describe(cell)}. Convert it with str()")
        return _flat(cells)

    def read(self, slots: Ndarray) -> AnyRagged:
        if not slots.size:
            return Ragged.from_lengths(np.zeros(0, np.uint8), np.zeros_like(slots), text=True)
        return from_rows(self.cells[slots.reshape(-1)].tolist(), Size(slots.shape))


class RaggedStore(ObjectStore):
    """Arrays that differ in length. Each row is a `bytes`, so replacing one touches no other.

    Attributes:
        model: A tensor with no elements, which has the dtype and the trailing shape.
        is_numpy: A typed class wants ndarrays as the rows.
    """

    blank = b""

    def __init__(self, path: Path, capacity: int, like: AnyRagged) -> None:
        super().__init__(path, capacity)
        self.model, self.is_numpy = _no_elements(like), not is_tensor(access.storage_of(like))

    def check(self, value: Any, lead: Size) -> Ndarray:
        whole = _as_ragged(value)
        if isinstance(whole, Ragged) and access.batch_size_of(whole) == lead:
            data, offsets = self._as_bytes(whole.values), access.packed(whole)[1]
            edges = (offsets * (len(data) // max(offsets[-1], 1))).tolist()
            return _flat([data[start:stop] for start, stop in pairwise(edges)])
        return _flat([self._as_bytes(cell) for cell in cells_of(value, lead)])

    def _as_bytes(self, row: Any) -> bytes:
        row = as_array(list(row) if type(row) is tuple else detach_array(row))
        if is_numeric(row) and row.ndim and not len(row):
            return b""
        if (
            self.is_guess
            or not is_numeric(row)
            or not row.ndim
            or row.shape[1:] != self.model.shape[1:]
        ):
            raise ValueError(
                f"expected a sequence of elements of shape {tuple(self.model.shape[1:])}, got "
                f"{describe(row)}. If more than its length varies, name it in as_list instead"
            )
        return host_bits(cast(Tensor, cast_like(row, self.model, self.path))).tobytes()

    def read(self, slots: Ndarray) -> AnyRagged:
        cells, trailing = self.cells[slots.reshape(-1)].tolist(), self.model.shape[1:]
        sizes = np.fromiter(map(len, cells), np.int64, len(cells))
        offsets = offsets_of(sizes // max(prod(trailing) * self.model.itemsize, 1))
        bits = np.frombuffer(bytearray().join(cells), host_bits(self.model).dtype)
        bits = bits.reshape(offsets[-1], *trailing)
        values = bits if self.is_numpy else torch.from_numpy(bits).view(self.model.dtype)
        return from_offsets(values, offsets, Size(slots.shape))

    def settled(self, value: Any, lead: Size, dtype: torch.dtype | None, used: int) -> Store:
        model = ragged_model(value, lead, dtype)
        if model is None:
            return self
        if access.is_text(model):
            return TextStore(self.path, len(self.cells))
        store = copy(self)
        store.model, store.is_guess = _no_elements(model), False
        return store


def _no_elements(rows: AnyRagged) -> Tensor:
    """Return an empty tensor on the host, with the dtype and the trailing shape of `rows`."""
    values = access.storage_of(rows)
    return torch.empty((0, *values.shape[1:]), dtype=torch_dtype(values.dtype), device="cpu")


def ragged_model(value: Any, lead: Size, dtype: torch.dtype | None) -> AnyRagged | None:
    """Return a `Ragged` of no rows like those of `value`, or None if they are all empty lists."""
    rows = _as_ragged(value)
    if not isinstance(rows, Ragged):
        cells = cells_of(value, lead)
        if all(isinstance(cell, (list, tuple)) and not cell for cell in cells):
            return None
        rows = Ragged(cells)
    if access.is_text(rows):
        return Ragged([""])[:0]
    values = _no_elements(rows)
    is_cast = dtype is not None and values.is_floating_point()
    return from_offsets(values.to(dtype) if is_cast else values, np.zeros(1, np.int64), Size([0]))


class ConstantStore(Store):
    """A value that is the same for all rows, and is stored once.

    Attributes:
        value: The value, in its `Const`.
    """

    def __init__(self, path: Path, value: Const[object]) -> None:
        self.path, self.value = path, value

    def check(self, value: Any, lead: Size) -> Ndarray:
        if not same(self.value.value, unwrap(value)):
            raise ValueError(
                f"expected {describe(self.value)}, which all rows share, got {describe(value)}. "
                "If it varies, do not wrap it in Const, and give it a value in the first step"
            )
        return np.empty(prod(lead), "V0")

    def assignment(self, slots: Ndarray, rows: Ndarray) -> Assignment:
        return vars(self), "value", self.value

    def read(self, slots: Ndarray) -> object:
        return clone_value(self.value)
