"""The entries of the shard that a writer is filling. Each *column* holds its rows as bytes.

A column does not know how many rows count. The writer says where each new row goes, and counts it
only once every column has taken it. So a refused row leaves bytes that the next one overwrites.
"""

import struct
from abc import ABC, abstractmethod
from array import array
from contextlib import suppress
from math import hypot, prod
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from ..._arrays.backend import Array, Ndarray, is_array, is_numeric, is_tensor, to_ndarray
from ..._arrays.dtypes import FLOAT, NUMPY_DTYPES, DType, family, is_number
from ..._arrays.lossless import FLOAT32_LIMIT
from ..._arrays.segments import offsets_of
from ..._kinds.ragged import access
from ..._kinds.ragged.array import AnyRagged, Ragged, from_dense, from_offsets, from_rows
from ..._kinds.ragged.storage import TEXT
from ..._kinds.ragged.unpacked import row_join
from ..._storage.dtype_codec import array_over, raw_bytes
from ..._storage.saving import JsonEncoder, JsonLines, to_json
from ..._tree.casting import cast_as_asked, cast_like
from ..._tree.kind import Visit
from ..._tree.node import Path
from ..._tree.values import describe, map_inside

# One entry of some rows: an array or a `Ragged` with the rows in front, or a list of cells.
Rows = Array | AnyRagged | list[Any]

_STRUCT_CODES: Final = {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "f4": "f", "f8": "d"}
_STRUCT_CODES.update({"u1": "B", "u2": "H", "u4": "I", "u8": "Q"})


class Checked(NamedTuple):
    """Rows as a column stores them: their bytes, and the offset at which each row starts."""

    data: Ndarray
    offsets: Ndarray


def cells_of(rows: Rows) -> list[Any]:
    """Return a Python value or an array for each of `rows`."""
    return rows.tolist() if is_array(rows) and not is_numeric(rows) else list(rows)


def _joined(rows: list[bytes]) -> Checked:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Checked(np.frombuffer(b"".join(rows), np.uint8), offsets_of(lengths))


class Column(ABC):
    """One entry of the shard, whose rows may differ in size.

    Attributes:
        path: The entry's path.
        _data: The rows' bytes. The memory is used again for the next shard.
        _offsets: Where each row starts in `_data`, and then where the last one ends.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._data, self._offsets = path, bytearray(), array("q", [0])

    @abstractmethod
    def check(self, rows: Rows) -> Checked:
        """Return `rows` in this column's form, or raise."""

    @abstractmethod
    def first(self, count: int) -> object:
        """Return the first `count` rows as an entry of a batch, which may share their memory."""

    def row_bytes(self, value: Any) -> bytes:
        """Return one row in this column's form, or raise."""
        return self.check([value]).data.tobytes()

    def filler(self, value: object) -> object:
        """Return the row that a fill value stands for."""
        return value

    def put_one(self, row: int, value: object) -> int:
        """Check `value` and store it as `row`. Return the bytes that it takes in a shard."""
        data, start = self.row_bytes(value), self._offsets[row]
        self._data[start : start + len(data)] = data
        del self._offsets[row + 1 :]
        self._offsets.append(start + len(data))
        return len(data) + 8

    def put(self, row: int, rows: Checked, start: int, stop: int) -> None:
        """Store the checked rows from `start` to `stop`, as `row` and those after it."""
        offsets, at = rows.offsets[start : stop + 1], self._offsets[row]
        _write(self._data, at, rows.data[offsets[0] : offsets[-1]])
        del self._offsets[row + 1 :]
        self._offsets.frombytes((offsets[1:] + (at - offsets[0])).tobytes())

    def total_bytes(self, rows: Checked) -> Ndarray:
        """Return the bytes that the first 0, 1, 2 and so on of `rows` take in a shard."""
        return rows.offsets + 8 * np.arange(len(rows.offsets))

    def _first_rows(self, count: int) -> Checked:
        offsets = np.array(self._offsets[: count + 1], np.int64)
        return Checked(np.frombuffer(self._data, np.uint8, offsets[-1]), offsets)


def _write(memory: bytearray, at: int, data: Ndarray) -> None:
    """Copy `data` to `at`, growing `memory`. A slice assignment would copy it twice."""
    fitting = max(min(len(memory) - at, len(data)), 0)
    with memoryview(memory) as view:
        view[at : at + fitting] = data.data[:fitting]
    memory += data.data[fitting:]


class TextColumn(Column):
    """A string for each row."""

    def check(self, rows: Rows) -> Checked:
        if isinstance(rows, Ragged) and access.is_text(rows):
            values, offsets = access.packed(rows)
            return Checked(raw_bytes(values), offsets)
        return _joined(list(map(self.row_bytes, cells_of(rows))))

    def row_bytes(self, value: Any) -> bytes:
        if not isinstance(value, str):
            raise TypeError(
                f"expected a string, as in the earlier rows, got {describe(value)}. Convert it, or "
                "name the key in as_list"
            )
        return value.encode(errors="surrogatepass")

    def first(self, count: int) -> AnyRagged:
        data, offsets = self._first_rows(count)
        return from_offsets(data.view(TEXT), offsets, Size([count]))


class ObjectColumn(Column):
    """A Python object for each row, which is kept as a line of JSON."""

    def check(self, rows: Rows) -> Checked:
        return _joined(list(map(self.row_bytes, cells_of(rows))))

    def row_bytes(self, value: Any) -> bytes:
        encoder = JsonEncoder()
        manifest = encoder.value(value, self.path, 3)
        if encoder.arrays:
            raise TypeError(
                "a shard cannot hold arrays inside Python objects, or arrays that differ in more "
                "than their length. Convert them with tolist(), or store them flat under "
                "as_ragged, with their shapes in another entry"
            )
        return (to_json(manifest) + ",\n").encode()

    def first(self, count: int) -> JsonLines:
        return JsonLines(self._first_rows(count).data)


class NumberColumn(Column):
    """What dense and ragged arrays have in common.

    Attributes:
        model: An array with no rows or elements, which gives the library, dtype and other sizes.
        _asked: The dtype that `dtype=` names for the entry, or None.
        _exact: The ndarray dtype that is stored as it is, or None.
        _code: The `struct` code that packs Python numbers, or None.
    """

    def __init__(self, path: Path, model: Array, asked: DType | None) -> None:
        super().__init__(path)
        self.model, self._asked, self.shape = model, asked, tuple(model.shape[1:])
        self._item_bytes = prod(self.shape) * model.itemsize
        self._exact = NUMPY_DTYPES.get(model.dtype) if is_tensor(model) else model.dtype
        is_native = self._exact is not None and self._exact.isnative and not self.shape
        self._code = _STRUCT_CODES.get(self._exact.str[1:]) if is_native and self._exact else None

    def _packed(self, numbers: list[Any]) -> bytes | None:
        """Return Python numbers as bytes if that is sure to give what `_cast` does, else None."""
        if self._code and (not numbers or type(numbers[0]) in (int, float)):
            with suppress(struct.error, TypeError, OverflowError):
                if self._code != "f" or hypot(*numbers) < FLOAT32_LIMIT:
                    return struct.pack(f"{len(numbers)}{self._code}", *numbers)
        return None

    def _cast(self, values: Array) -> Ndarray:
        """Return the bytes of `values` in this column's dtype."""
        values = values.detach() if is_tensor(values) else values
        if self._asked is not None:
            return raw_bytes(cast_as_asked(values, self._asked))
        if self._exact is not None and values.dtype is self._exact:
            return raw_bytes(values)
        try:
            return raw_bytes(cast_like(values, self.model, self.path))
        except TypeError:
            key = ".".join(self.path)
            if is_numeric(values):
                found, fix = str(values.dtype), f"dtype={{{key!r}: torch.float64}}"
            else:
                found, fix = (
                    describe(values.tolist()[0] if values.ndim else values),
                    f"as_list={key!r}",
                )
            raise TypeError(
                f"expected {self.model.dtype}, as in the earlier rows, got {found}. Convert the "
                f"value, or write the corpus with {fix}"
            ) from None

    def _as_array(self, data: Ndarray, count: int) -> Array:
        return array_over(data, self.model.dtype, (count, *self.shape))


class RaggedColumn(NumberColumn):
    """Sequences of numbers, which may differ in length."""

    def check(self, rows: Rows) -> Checked:
        if is_numeric(rows) and rows.ndim > 1:
            rows = from_dense(rows, 1)
        elif not isinstance(rows, Ragged):
            is_wide = self._asked is not None or family(self.model.dtype) == FLOAT
            cells = cells_of(rows)
            try:
                rows = from_rows(
                    cells, join=row_join(len(cells), torch.float64 if is_wide else None)
                )
            except (TypeError, ValueError) as error:
                raise type(error)(
                    "expected lists of numbers, as the earlier rows were such lists or empty. To "
                    f"store other values, write the corpus with as_list={'.'.join(self.path)!r}"
                ) from error
        values, offsets = access.packed(rows)
        if len(values) and (access.is_text(rows) or values.shape[1:] != self.shape):
            raise ValueError(
                f"expected sequences of numbers whose elements have the shape {self.shape}, got "
                f"{describe(rows)}. If more than their length varies, name the key in as_list"
            )
        data = self._cast(values) if len(values) else np.zeros(0, np.uint8)
        return Checked(data, offsets * self._item_bytes)

    def row_bytes(self, value: Any) -> bytes:
        if type(value) is list and (data := self._packed(value)) is not None:
            return data
        if type(value) in (np.ndarray, Tensor) and value.ndim and value.shape[1:] == self.shape:
            return self._cast(value).tobytes()
        return super().row_bytes(value)

    def filler(self, value: object) -> object:
        return [] if is_number(value) else value  # as in a stack, since a number has no length

    def first(self, count: int) -> AnyRagged:
        data, offsets = self._first_rows(count)
        offsets //= max(self._item_bytes, 1)
        return from_offsets(self._as_array(data, int(offsets[-1])), offsets, Size([count]))


class DenseColumn(NumberColumn):
    """Numbers, or arrays of one shape. All rows have one size, so there are no offsets."""

    def check(self, rows: Rows) -> Checked:
        if not is_array(rows) or rows.dtype == object:
            rows = self._stacked(cells_of(rows))
        self._check_shape(rows.shape[1:])
        return Checked(self._cast(rows), np.arange(len(rows) + 1) * self._item_bytes)

    def _stacked(self, cells: list[Any]) -> Ndarray:
        cells = map_inside(cells, Visit(to_ndarray, is_tensor))
        try:
            return np.asarray(cells)
        except ValueError:
            for cell in cells:
                self._check_shape(np.shape(cell))
            raise

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise ValueError(
                f"expected the shape {self.shape}, as in the earlier rows, got {tuple(shape)}. If "
                f"its first dimension varies, give the writer as_ragged={'.'.join(self.path)!r}"
                + ", and drop the dimension of size 1 in front"
                * (shape[:1] == self.shape[:1] == (1,))
            )

    def row_bytes(self, value: Any) -> bytes:
        if type(value) in (np.ndarray, Tensor) and value.shape == self.shape:
            return self._cast(value).tobytes()
        return self._packed([value]) or super().row_bytes(value)

    def filler(self, value: object) -> object:
        return np.full(self.shape, value) if self.shape and is_number(value) else value

    def put_one(self, row: int, value: object) -> int:
        size = self._item_bytes
        self._data[row * size : (row + 1) * size] = self.row_bytes(value)
        return size

    def put(self, row: int, rows: Checked, start: int, stop: int) -> None:
        size = self._item_bytes
        _write(self._data, row * size, rows.data[start * size : stop * size])

    def total_bytes(self, rows: Checked) -> Ndarray:
        return rows.offsets

    def first(self, count: int) -> Array:
        return self._as_array(np.frombuffer(self._data, np.uint8, count * self._item_bytes), count)
