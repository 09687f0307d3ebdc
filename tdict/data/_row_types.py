"""The types that an entry can have. Each checks new rows, and brings them to one form.

| Type | Checked rows |
| --- | --- |
| `Dense` | an array of either library, with the entry's dtype |
| `Sequences`, `Text` | `Packed` bytes |
| `Objects`, `Undecided` | a list of cells, which are not copied |
| `Constant` | None |
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from math import hypot, prod
from typing import Any, Final, Literal, NamedTuple, TypeGuard, TypeVar, cast

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import (
    Array,
    Ndarray,
    check_unmasked,
    detach_array,
    is_array,
    is_numeric,
    is_tensor,
    to_ndarray,
)
from .._arrays.dtypes import BOUNDS, FLOAT32_LIMIT, NUMPY_DTYPES, DType, is_number
from .._arrays.torch_private import is_jagged
from .._join.stacking import stack
from .._kinds.column_storage import LIST_TYPES, nest
from .._kinds.constant import Const
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, Ragged, from_dense, from_offsets, from_rows
from .._kinds.ragged.storage import TEXT
from .._kinds.ragged.unpacked import row_join
from .._ops.growth import new_zeros
from .._ops.shapes import reshape
from .._ops.take import take
from .._storage.manifest import array_over, raw_bytes
from .._tree.casting import cast_as_asked, cast_like, moves_large_numbers
from .._tree.coerce import as_batch, coerce
from .._tree.errors import MAX_DEPTH, AtKey, too_deep
from .._tree.kind import Visit
from .._tree.node import ATOMIC, Node, Path, Struct, untyped
from .._tree.structs import is_struct, struct_type, unflatten_struct
from .._tree.values import (
    check_lists,
    clone_value,
    describe,
    entries_of,
    has_keys,
    holds_rows,
    map_inside,
    same,
    types_of,
    unwrap,
)
from .._tree.walk import unbind_first

# Splitting the value that a user gave for one entry into its rows.
#
# `lead` is the shape of the rows that are being added: `()` for one row, `(n,)` for several, and
# `(T, envs)` for several steps of several environments. A *cell* is the value of one row.

# One entry of some rows: an array or a `Ragged` with one batch dimension, or a list of cells.
Rows = Array | AnyRagged | list[Any]


def rows_of(value: object, lead: Size) -> Rows:
    """Return `value` with one dimension of rows. Numbers that are in an array stay in one."""
    check_unmasked(whole := unwrap(value))
    if not lead and _is_packed(whole):
        return whole[None]
    if lead and holds_rows(value):
        whole = Ragged(whole) if is_jagged(whole) else whole
        if isinstance(whole, Ragged) and access.batch_size_of(whole) == lead:
            return access.flatten_rows(whole)
        if _is_packed(whole) and whole.shape[: len(lead)] == lead:
            return whole.reshape(prod(lead), *whole.shape[len(lead) :])
    return cells_of(value, lead, is_leaf=True)


def _is_packed(value: object) -> TypeGuard[Array]:
    """Return whether `value` is a dense array of anything but strings and objects."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUST"
    return is_tensor(value) and not value.is_nested


def cells_of(value: Any, lead: Size, depth: int = 0, is_leaf: bool = False) -> list[object]:
    """Return the cell of each row, in C order.

    A dict or a structure, such as a vector environment's `info`, is split member by member. If
    the entry `is_leaf`, and so holds numbers or text, a tuple has one item for each row.
    """
    if not lead or value is None or not holds_rows(value):
        return [_as_cell(value)] * prod(lead)
    if isinstance(value, Node) and value._shape[:1] == lead[:1]:
        parts: Any = [_as_cell(row) for row in unbind_first(value)]
    elif has_keys(value := unwrap(value)) and not (
        (is_leaf and type(value) is tuple) or _is_tuple_of_rows(value, lead[0])
    ):
        return _split_members(value, lead, depth)
    else:
        parts = value.unbind() if is_jagged(value) else value
    has_rows = isinstance(parts, (*LIST_TYPES, tuple, Ragged)) or (is_array(parts) and parts.ndim)
    if not has_rows or len(parts) != lead[0]:
        raise _lead_error(value, lead)
    if len(lead) == 1:
        is_strings = isinstance(parts, np.ndarray) and not _is_packed(parts) and parts.ndim == 1
        return parts.tolist() if is_strings else list(parts)
    try:
        return [cell for part in parts for cell in cells_of(part, lead[1:], depth, is_leaf)]
    except ValueError:
        raise _lead_error(value, lead) from None


def _as_cell(value: object) -> object:
    """Return a stored value as the user would write it, with dicts in place of plain batches."""
    if type(value) is Node._untyped and not value._shape:
        return {key: _as_cell(member) for key, member in value._data.items()}
    return unwrap(value)


def _is_tuple_of_scalars(value: object) -> bool:
    """Return whether `value` is a plain tuple whose members cannot have rows of their own."""
    return type(value) is tuple and all(
        type(member) in ATOMIC or getattr(member, "ndim", None) == 0 for member in value
    )


def form_of_tuple(value: object, lead: Size) -> Literal["scalars", "sequences"] | None:
    """Return what `value` has for each row, if it is a tuple that cannot be a structure.

    Gymnasium batches a `Text` space as `("a", "b")`, and a `Sequence` space as `((1, 2), (7,))`.
    """
    if isinstance(value, Struct) and 0 < len(value._shape) < len(lead) and value._shape[0]:
        value = unwrap(take(value, 0))  # such steps, stacked
    if not lead or type(value) is not tuple:
        return None
    if _is_tuple_of_scalars(value):
        return "scalars"
    is_nested = all(map(_is_tuple_of_scalars, value))
    has_text = is_nested and any(isinstance(item, str) for member in value for item in member)
    return "sequences" if is_nested and not has_text else None


def _is_tuple_of_rows(value: object, count: int) -> bool:
    """Return whether `value` is a tuple with an item for each of `count` rows, and no structure.

    Gymnasium batches its `Text` and `Sequence` spaces that way, so the items are all of one type.
    """
    if type(value) is not tuple or len(value) != count:
        return False
    if all(map(is_array, value)):
        raise TypeError(
            f"a tuple of {count} arrays may hold one for each row, or be a structure whose members "
            "have rows. Pass a list for the first, or a dict for the second"
        )
    return len(types_of(value)) == 1 or _is_tuple_of_scalars(value)


def _split_members(value: object, lead: Size, depth: int) -> list[object]:
    """Return a dict or a structure like `value` for each row."""
    if depth > MAX_DEPTH:
        raise too_deep()
    members = {}
    for key, member in (value if isinstance(value, dict) else entries_of(value)).items():
        with AtKey(str(key)):
            members[key] = cells_of(member, lead, depth + 1)
    rows = [{key: cells[i] for key, cells in members.items()} for i in range(prod(lead))]
    if is_struct(value):
        return [unflatten_struct(struct_type(value), row) for row in rows]
    return list(rows)


def _lead_error(value: object, lead: Size) -> ValueError:
    return ValueError(
        f"expected a value for each row, with the shape {tuple(lead)} in front, got "
        f"{describe(value)}. Check the buffer's envs=, name a tuple of sequences in as_ragged, or "
        "wrap a value that all rows share in Const"
    )


V = TypeVar("V")

_ARRAYS: Final = (Tensor, np.ndarray, Ragged)
_STRUCT_CODES: Final = {np.dtype(code): code for code in "bhiqBHIQfd"}


class Packed(NamedTuple):
    """Rows of bytes, back to back. Row `i` is `data[offsets[i]:offsets[i + 1]]`."""

    data: bytes | bytearray | memoryview
    offsets: Sequence[int] | Ndarray

    @classmethod
    def of(cls, rows: Sequence[bytes]) -> "Packed":
        """Return `rows`, joined."""
        return cls(bytearray().join(rows), [0, *accumulate(map(len, rows))])


CheckedRows = Array | Packed | list[object] | None


class EntryType(ABC):
    """What one entry holds. It never changes: a wider type replaces it.

    Attributes:
        is_guess: Whether the type was guessed, so that later rows may widen it.
    """

    is_guess = False

    @abstractmethod
    def check(self, value: object, lead: Size) -> CheckedRows:
        """Return the rows of `value`, which start with the shape `lead`, or raise."""

    @abstractmethod
    def entry(self, rows: Any, size: Size) -> object:
        """Return checked `rows` as an entry of a batch of that `size`. It may share them."""

    def without_rows(self) -> object:
        """Return an entry of this type, for a batch of size `(0,)`."""
        return self.entry(Packed.of([]), Size([0]))

    def filler(self, value: object) -> object:
        """Return the cell that `fill=` gives a row: 0 for a row of two numbers gives `[0, 0]`."""
        return value


def detached_copy(value: V) -> V:
    """Return a deep copy of a Python object, with its tensors detached."""
    if type(value) in ATOMIC:
        return value
    return cast(V, clone_value(map_inside(value, Visit(detach_array, is_tensor))))


class Constant(EntryType):
    """A value that is the same for all rows, and is stored once."""

    def __init__(self, value: Const[object]) -> None:
        self.value = detached_copy(value)

    def check(self, value: object, lead: Size) -> None:
        if not same(self.value.value, unwrap(value)):
            raise ValueError(
                f"expected {describe(self.value)}, which all rows share, got {describe(value)}. "
                "If it varies, give it a value for each row from the first, without Const"
            )

    def entry(self, rows: object, size: Size) -> object:
        return clone_value(self.value)


class Objects(EntryType):
    """Any Python object for each row."""

    def check(self, value: object, lead: Size) -> list[object]:
        return cells_of(value, lead)

    def entry(self, rows: list[object], size: Size) -> object:
        return coerce(nest(rows, size), size)

    def without_rows(self) -> object:
        return self.entry([], Size([0]))


class Grouped(Objects):
    """Ragged rows or objects in a nested batch with extra dimensions, so that a row has several.

    Attributes:
        _blank: One blank row of the entry, as a batch with the extra dimensions.
    """

    def __init__(self, example: object, shape: Size) -> None:
        self._blank = new_zeros(untyped({"": example}, shape), shape[1:])

    def check(self, value: object, lead: Size) -> list[object]:
        cells = cells_of(value, lead)
        self.entry(cells, Size([len(cells)]))
        return cells

    def entry(self, rows: list[object], size: Size) -> object:
        blank = self._blank
        parts = [blank if cell is None else as_batch({"": cell}, blank._shape) for cell in rows]
        joined = take(stack([blank, *parts]), slice(1, None))
        return reshape(joined, [*size, *blank._shape])._data[""]


class Undecided(Objects):
    """An entry whose rows so far are all empty lists or None, and so say nothing about its type.

    Attributes:
        is_ragged: Whether the rows may differ in length, once there are any.
        is_filled: Whether a row may be None.
    """

    is_guess = True

    def __init__(self, *, is_ragged: bool, is_filled: bool) -> None:
        self.is_ragged, self.is_filled = is_ragged, is_filled

    def check(self, value: object, lead: Size) -> list[object]:
        rows = rows_of(value, lead)
        if are_blank(rows):
            cells: list[object] = [None if cell is None else [] for cell in rows]
            if self.is_filled or None not in cells:
                return cells
        # The checker then decides the type, or refuses None.
        raise TypeError(  # in a new step, the checker then decides the type, or refuses None
            "this entry has had only empty rows, so its type is unknown. Give the first step an "
            "empty array of the right dtype, such as torch.zeros(0)"
        )

    def entry(self, rows: list[object], size: Size) -> AnyRagged:
        return from_rows([[]] * len(rows), size)


def is_blank(cell: object) -> bool:
    """Return whether `cell` is None or an empty list."""
    return cell is None or (isinstance(cell, (list, tuple)) and not cell)


def are_blank(rows: Rows) -> bool:
    """Return whether `rows` say nothing about their type. A `Ragged` of empty lists is int64."""
    if isinstance(rows, Ragged):
        values = access.storage_of(rows)
        is_guess = values.dtype is torch.int64 and values.ndim == 1
        return is_guess and not access.lengths_of(rows).any()
    return isinstance(rows, list) and all(map(is_blank, rows))


class Text(EntryType):
    """A string for each row, which is read as `Ragged` text."""

    def check(self, value: object, lead: Size) -> Packed:
        if type(value) is str and not lead:
            return Packed(data := value.encode(errors="surrogatepass"), (0, len(data)))
        rows = rows_of(value, lead)
        if isinstance(rows, Ragged) and access.is_text(rows):
            values, offsets = access.packed(rows)
            return Packed(raw_bytes(values).data, offsets)
        for cell in rows:
            if not isinstance(cell, str):
                raise TypeError(
                    f"expected a string, as in the earlier rows, got {describe(cell)}. Convert it, "
                    "or name the key in as_list"
                )
        return Packed.of([cell.encode(errors="surrogatepass") for cell in rows])

    def entry(self, rows: Packed, size: Size) -> AnyRagged:
        return from_offsets(np.frombuffer(rows.data, TEXT), np.array(rows.offsets, np.int64), size)

    def filler(self, value: object) -> object:
        return "" if is_number(value) or value == [] else value


class Numbers(EntryType):
    """What dense and ragged arrays have in common.

    Attributes:
        key: The entry's dotted path, for messages.
        dtype: The dtype. Its library is that of the entry, when it is read.
        shape: The shape of a dense row, or of one element of a ragged row.
        is_asked: Whether the user named the dtype, so that whole floats may become integers.
        item_bytes: The size of an array of that `shape`.
        _numpy_dtype: NumPy's equivalent of the dtype, or None.
    """

    def __init__(
        self, path: Path, dtype: DType, shape: Sequence[int], *, is_guess: bool, is_asked: bool
    ) -> None:
        self.key, self.dtype, self.shape = ".".join(path), dtype, tuple(shape)
        self.is_guess, self.is_asked = is_guess, is_asked
        self.item_bytes = prod(shape) * dtype.itemsize
        self._numpy_dtype = NUMPY_DTYPES.get(dtype) if isinstance(dtype, torch.dtype) else dtype

    @abstractmethod
    def numbers_in(self, value: object, lead: Size) -> Array:
        """Return the numbers in the rows of `value`, not yet cast. Check only their shape."""

    def _cast(self, values: Array) -> Array:
        """Return `values` in the entry's dtype, on the device where they are."""
        values = values.detach() if is_tensor(values) else values
        if type(values) is np.ndarray and values.dtype is self._numpy_dtype:
            return values
        if self.is_asked and is_numeric(values):
            return cast_as_asked(values, self.dtype)
        if self.is_guess and moves_large_numbers(values, self.dtype):
            raise ValueError(
                f"{self.dtype}, the dtype of the earlier rows, cannot hold these large numbers "
                f"exactly. {self._advice()}"
            )
        if is_tensor(values) and isinstance(self.dtype, torch.dtype):
            target: Array = torch.empty(0, dtype=self.dtype, device=values.device)
        else:
            target = array_over(b"", self._numpy_dtype or self.dtype, [0])
        try:
            return cast_like(values, target)
        except TypeError:
            found = values.dtype if is_numeric(values) else describe(to_ndarray(values).flat[0])
            fix = self._advice() if is_numeric(values) else self._list_advice()
            raise TypeError(
                f"expected {self.dtype}, as in the earlier rows, got {found}. {fix}"
            ) from None

    def _advice(self) -> str:
        option = f"dtype={{{self.key!r}: torch.float64}}"
        return f"Convert the value, give the first row a wider dtype, or pass {option}"

    def _list_advice(self) -> str:
        return f"Convert the value, or pass as_list={self.key!r}"


class Dense(Numbers):
    """A number for each row, or arrays of one shape."""

    def check(self, value: object, lead: Size) -> Array:
        if type(value) is np.ndarray and value.dtype is self._numpy_dtype:
            if value.shape == (*lead, *self.shape):
                return value.reshape(prod(lead), *self.shape)
        elif not (lead or self.shape) and self._holds_exactly(value):
            return np.array([value], self._numpy_dtype)
        return self._cast(self.numbers_in(value, lead))

    def _holds_exactly(self, number: Any) -> bool:
        low, high = BOUNDS.get(self._numpy_dtype, {}).get(type(number), (1, 0))  # type: ignore[arg-type]
        return low <= high and bool(low <= number <= high)

    def numbers_in(self, value: object, lead: Size) -> Array:
        rows = rows_of(value, lead)
        array = rows if is_array(rows) else stacked(list(rows), self.key)
        if (found := tuple(array.shape[1:])) != self.shape:
            if not lead and found[1:] == self.shape:
                fix = "For several rows, call extend. If its length varies, pass"
            elif found[:1] == self.shape[:1] == (1,):
                fix = "If its length varies, drop the dimension of size 1 in front, and pass"
            else:
                fix = "If its length varies, pass"
            option = "as_ragged" if found and found[1:] == self.shape[1:] else "as_list"
            raise ValueError(
                f"expected rows of shape {self.shape}, as the earlier rows have, got {found}. "
                f"{fix} {option}={self.key!r}"
            )
        return array

    def entry(self, rows: Packed, size: Size) -> Array:
        return array_over(rows.data, self.dtype, (*size, *self.shape))

    def filler(self, value: object) -> object:
        return np.full(self.shape, value) if self.shape and is_number(value) else value


def stacked(cells: Sequence[object], key: str) -> Ndarray:
    """Return `cells` as one ndarray, in which Python's numbers are exact. Errors name `key`."""
    cells = map_inside(cells, Visit(_as_plain_ndarray, lambda v: isinstance(v, _ARRAYS)))
    try:
        return np.asarray(cells)
    except ValueError:
        raise ValueError(
            f"expected rows of one shape, got {describe(cells[0] if len(cells) == 1 else cells)}. "
            f"If only their length varies, pass as_ragged={key!r}, and otherwise as_list={key!r}"
        ) from None


def _as_plain_ndarray(array: Array | AnyRagged) -> object:
    check_unmasked(array)
    if isinstance(array, Ragged):
        raise TypeError(f"expected a dense array, got {describe(array)}. Name the key in as_list")
    return array.tolist() if array.dtype == object else to_ndarray(array)


class Sequences(Numbers):
    """Sequences of numbers, which may differ in length.

    In `Packed` rows an element takes at least one byte, so that rows such as `zeros(3, 0)` keep
    their length.
    """

    def check(self, value: object, lead: Size) -> Packed:
        if type(value) is list and not lead and (data := self._pack_quickly(value)) is not None:
            return Packed(data, (0, len(data)))
        values, offsets = self._values_and_offsets(value, lead)
        if not (self.item_bytes and len(values)):
            return Packed(bytes(len(values)), offsets)
        return Packed(raw_bytes(self._cast(values)).data, offsets * self.item_bytes)

    def _pack_quickly(self, numbers: list[float]) -> bytes | None:
        """Return Python numbers as bytes if that is sure to give what `_cast` does, else None."""
        code = None if self.shape else _STRUCT_CODES.get(self._numpy_dtype)  # type: ignore[arg-type]
        if code and (not numbers or type(numbers[0]) in (int, float)):
            with suppress(struct.error, TypeError, OverflowError):
                if code not in "fd" or hypot(*numbers) < FLOAT32_LIMIT:
                    return struct.pack(f"{len(numbers)}{code}", *numbers)
        return None

    def numbers_in(self, value: object, lead: Size) -> Array:
        return self._values_and_offsets(value, lead)[0]

    def _values_and_offsets(self, value: object, lead: Size) -> tuple[Array, Ndarray]:
        if type(value) in (np.ndarray, Tensor) and is_numeric(value) and value.ndim and not lead:
            values, offsets = value, np.array([0, len(value)])
        else:
            rows = rows_of(value, lead)
            try:
                values, offsets = access.packed(as_ragged(rows))
            except TypeError as error:
                check_lists(rows)  # which has a better message
                raise TypeError(
                    "expected sequences of numbers, as the earlier rows were such sequences or "
                    f"empty, got {describe(value)} of other items, or of several shapes. "
                    + self._list_advice()
                ) from error
        if len(values) and (not is_numeric(values) or values.shape[1:] != self.shape):
            raise ValueError(
                f"expected sequences of numbers whose elements have the shape {self.shape}, got "
                f"{describe(value)}. If more than their length varies, pass "
                f"as_list={self.key!r} in place of as_ragged"
            )
        return values, offsets

    def entry(self, rows: Packed, size: Size) -> AnyRagged:
        offsets = np.array(rows.offsets, np.int64) // max(self.item_bytes, 1)
        data = rows.data if self.item_bytes else b""
        values = array_over(data, self.dtype, (int(offsets[-1]), *self.shape))
        return from_offsets(values, offsets, size)

    def filler(self, value: object) -> object:
        return [] if is_number(value) else value  # as in a stack, since a number has no length


def as_ragged(rows: Rows) -> AnyRagged:
    """Return a result of `rows_of` as a `Ragged`, in which Python's numbers are exact."""
    if isinstance(rows, Ragged):
        return rows
    if is_numeric(rows) and rows.ndim > 1:
        return from_dense(rows, 1)
    # A stack makes a tuple of numbers a structure, whose rows are tuples of arrays.
    cells = [
        stacked(list(row), "") if type(row) is tuple and row and is_array(row[0]) else row
        for row in rows
    ]
    return from_rows(cells, join=row_join(len(rows), torch.float64))
