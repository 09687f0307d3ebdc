"""How a replay buffer stores each type of entry. A *store* holds one entry, with a row per slot.

Adding has two steps, so that a refused step changes nothing. `check` turns the user's value into
rows, and may raise. `assignment` then says where they go.

`lead` is the shape of the rows being added: `()` or `(envs,)` for a step, and `(T,)` or `(T, envs)`
for several.
"""

from abc import ABC, abstractmethod
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor, from_numpy

from ..._arrays.backend import (
    Array,
    Ndarray,
    detach_array,
    is_numeric,
    is_tensor,
    to_ndarray,
)
from ..._arrays.dtypes import FLOAT, NUMPY_DTYPES, SIGNED_DTYPES, family
from ..._kinds.constant import Const
from ..._kinds.ragged.array import Ragged
from ..._tree.casting import cast_like
from ..._tree.commit import assign_all
from ..._tree.kind import Visit
from ..._tree.node import Path
from ..._tree.values import (
    describe,
    map_inside,
    unwrap,
)
from ..._tree.write_plan import Assignment
from .memory import Memory

_VARIES: Final = "Reshape it, or if its shape varies, name it in as_ragged or as_list"


def bits_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return `dtype` if NumPy has it, and otherwise the integer dtype of the same size."""
    return dtype if dtype in NUMPY_DTYPES else getattr(torch, f"int{8 * dtype.itemsize}")


def host_bits(tensor: Tensor) -> Ndarray:
    """Return `tensor` as an ndarray of its `bits_dtype`."""
    return to_ndarray(tensor.detach().view(bits_dtype(tensor.dtype)))


def lead_error(value: object, lead: Size) -> ValueError:
    """Return the error for a `value` that lacks the leading dimensions `lead`."""
    return ValueError(
        f"expected a value for each row, with the shape {tuple(lead)} in front, got "
        f"{describe(value)}. Check the buffer's envs=, or wrap a value that all rows share in Const"
    )


class Store(ABC):
    """One entry of a replay buffer.

    Attributes:
        path: The entry's path, for warnings.
        is_guess: The dtype was guessed from a Python int or an empty list, and may still change.
    """

    path: Path
    is_guess = False

    @abstractmethod
    def check(self, value: Any, lead: Size) -> Any:
        """Return `value` as flat rows that are ready to be stored, or raise."""

    @abstractmethod
    def assignment(self, slots: Ndarray, rows: Any) -> Assignment:
        """Return the assignment that puts `rows`, from `check`, in `slots`."""

    @abstractmethod
    def read(self, slots: Ndarray) -> Any:
        """Return a copy of the rows in `slots`, as an entry of a batch of size `slots.shape`."""

    def first(self, count: int) -> Any:
        """Return the first `count` slots as an entry of a batch, without a copy where possible."""
        return self.read(np.arange(count))

    def settled(self, value: Any, lead: Size, dtype: torch.dtype | None, used: int) -> "Store":
        """Return a store with the same rows whose guessed dtype can also hold `value`.

        `dtype` is the buffer's floating dtype, and `used` is the number of slots in use.
        """
        return self


class DenseStore(Store):
    """Arrays of one shape and dtype.

    Attributes:
        model: A tensor with no rows, which has the entry's dtype, shape and device.
        is_numpy: A typed class wants the entry as an ndarray.
        array: The rows. On the host, it is an ndarray of `bits_dtype`, which may be a strided view
            of the records.
    """

    def __init__(self, path: Path, model: Tensor, array: Array, memory: Memory) -> None:
        self.path, self.model, self.array, self._memory = path, model, array, memory
        self.shape, self.is_numpy = tuple(model.shape[1:]), False
        self._has_bits = bits_dtype(model.dtype) is not model.dtype
        self._exact = NUMPY_DTYPES.get(model.dtype) if isinstance(array, np.ndarray) else None

    @classmethod
    def allocate(cls, path: Path, model: Tensor, capacity: int, memory: Memory) -> "DenseStore":
        """Return a store with an array of its own."""
        shape = (capacity, *model.shape[1:])
        if memory.device is None:
            return cls(path, model, memory.ndarray(shape, host_bits(model).dtype), memory)
        # torch cannot index all of its dtypes, so the device holds those as integers too.
        return cls(
            path, model, memory.tensor(shape, SIGNED_DTYPES.get(model.dtype, model.dtype)), memory
        )

    def check(self, value: Any, lead: Size) -> Array:
        if (
            type(value) is np.ndarray
            and value.dtype is self._exact
            and value.shape == lead + self.shape
        ):
            return value.reshape(prod(lead), *self.shape)
        is_shared = isinstance(value, Const)
        value = detach_array(unwrap(value))
        if isinstance(value, Ragged):
            raise TypeError(
                f"expected rows of shape {self.shape}, got {describe(value)}. {_VARIES}"
            )
        try:
            rows = cast(Tensor, cast_like(as_array(value), self.model, self.path))
        except TypeError:
            raise TypeError(
                f"expected numbers that fit dtype {self.model.dtype}, got {describe(value)}. "
                "Convert the value, or give the first step the dtype that you want"
            ) from None
        rows = rows.expand(*lead, *rows.shape) if is_shared else rows
        if rows.shape[: len(lead)] != lead:
            raise lead_error(value, lead)
        if rows.shape != (shape := (*lead, *self.shape)):
            fix = "For several steps, call extend" if rows.shape[1:] == shape else _VARIES
            raise ValueError(f"expected shape {shape}, got {describe(value)}. {fix}")
        rows = rows.reshape(prod(lead), *self.shape)
        if isinstance(self.array, Tensor):
            return rows.resolve_conj().view(self.array.dtype)
        return host_bits(rows.resolve_conj())

    def assignment(self, slots: Ndarray, rows: Array) -> Assignment:
        return self.array, self._memory.upload(slots) if is_tensor(self.array) else slots, rows

    def read(self, slots: Ndarray) -> Array:
        if isinstance(self.array, np.ndarray):
            return self._as_entry(self.array.take(slots, 0))
        return self.array[self._memory.upload(slots)].view(self.model.dtype)

    def first(self, count: int) -> Array:
        rows = self.array[:count]
        return rows.view(self.model.dtype) if is_tensor(rows) else self._as_entry(rows)

    def flags(self, slots: Ndarray) -> Ndarray:
        """Return whether the one number in each of these slots is true, on the host."""
        if isinstance(self.array, np.ndarray) and not (self._has_bits or self.shape):
            return self.array[slots].astype(bool, copy=False)
        return to_ndarray(self.read(slots)).reshape(slots.shape).astype(bool)

    def _as_entry(self, rows: Ndarray) -> Array:
        if self.is_numpy:
            return rows
        return from_numpy(rows).view(self.model.dtype) if self._has_bits else from_numpy(rows)

    def settled(self, value: Any, lead: Size, dtype: torch.dtype | None, used: int) -> Store:
        numbers = as_array(unwrap(value))
        if not (is_numeric(numbers) and family(numbers.dtype) == FLOAT and 0 not in numbers.shape):
            return self
        model = self.model.to(dtype or torch.get_default_dtype())
        store = DenseStore.allocate(self.path, model, len(self.array), self._memory)
        slots, rows = np.arange(used), store.check(self.first(used), Size([used]))
        assign_all([store.assignment(slots, rows)])
        return store


class FieldStore(DenseStore):
    """Small arrays on the host, which are one field of the buffer's records.

    Attributes:
        name: The name of the field.
        _opaque: The same rows, each as one item. NumPy copies those faster than strided numbers.
    """

    def __init__(
        self, path: Path, model: Tensor, records: Ndarray, name: str, memory: Memory
    ) -> None:
        super().__init__(path, model, records[name], memory)
        self.name, self._opaque = name, with_opaque_fields(records)[name]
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


def as_array(value: Any) -> Any:
    """Return a list of numbers or arrays as one ndarray, and any other value as it is."""
    if not isinstance(value, (list, float)):
        return value
    try:
        return np.asarray(map_inside(value, Visit(to_ndarray, is_tensor)))
    except ValueError:
        raise ValueError(f"expected rows of one shape, got {describe(value)}. {_VARIES}") from None
