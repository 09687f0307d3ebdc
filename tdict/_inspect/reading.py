"""Reading any value as one of four things: an array, ragged rows, a container or a plain object.

Arrays and ragged rows are read in blocks, so that memory use does not grow with their size.
"""

import dataclasses
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import Array, Ndarray, is_array, is_tensor, to_ndarray
from .._arrays.dtypes import dtype_name
from .._arrays.memory import is_freed
from .._arrays.reductions import BLOCK_SIZE, iter_blocks
from .._arrays.torch_private import is_jagged
from .._kinds.column_storage import Column
from .._kinds.containers import Container
from .._kinds.ragged.array import AnyRagged, Ragged
from .._tree.coerce import coerce
from .._tree.index import parse_index
from .._tree.kind import KINDS
from .._tree.node import NO_ROWS, Node, untyped
from .._tree.stored_kind import STORED
from .._tree.structs import flatten_struct, is_registered, struct_type
from .._tree.values import is_mapping, summary, unwrap

# Reading any value as one of four things: an array, ragged rows, a container or a plain object.

Position = tuple[Any, ...]  # the keys and indices that lead to a value

_LENGTHS_AT_ONCE: Final = 1 << 16


def contents(value: Any) -> Any:
    """Return `value` without the wrappers of constants and columns, in a form that can be read."""
    if isinstance(value, Node):
        return value
    if is_jagged(value):
        return coerce(value, NO_ROWS)
    if isinstance(value, Ragged):
        return KINDS[Ragged].unwrap(value)  # unlike its own kind, this leaves a `Jagged` as it is
    if is_tensor(value):
        return list(value.unbind()) if value.is_nested else value
    if isinstance(value, (np.ndarray, np.void)) and value.dtype.names:
        return np.asanyarray(value)  # one record is read as an array too, field by field
    inner = value.peek() if isinstance(value, Column) else unwrap(value)
    return value if inner is value else contents(inner)


def members(value: object) -> dict[Any, object] | None:
    """Return the members of a list, mapping, structure or distribution, and otherwise None."""
    kind = KINDS[type(value)]
    if isinstance(kind, Container):
        return kind.flatten(value)
    return flatten_struct(value) if is_registered(type(value)) else None


def view_at(value: object, shape: Size, index: object) -> Any:
    """Return the rows at `index` of a stored value, whose batch dimensions start with `shape`."""
    return STORED[type(value)].take(value, parse_index(untyped({}, shape), index))


def why_unreadable(array: Array) -> str | None:
    """Return why the values of `array` cannot be read, or None if they can."""
    if not is_tensor(array):
        return None
    if array.is_meta:
        return "it is on the meta device"
    if array.is_mkldnn:
        return "it has the MKLDNN layout"
    if is_freed(array):
        return "its storage was freed"
    if type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"it is a {type(array).__name__}"
    if dtype_name(array.dtype).startswith(("float4", "bits")):
        return f"torch cannot convert {dtype_name(array.dtype)}"
    return None


def is_sparse(array: object) -> bool:
    """Return whether `array` is a sparse tensor, in any layout."""
    return is_tensor(array) and array.layout != torch.strided


def on_host(array: Array) -> Ndarray:
    """Return all the values of `array` as an ndarray, in a dtype that holds them exactly."""
    if not is_tensor(array):
        return array
    return to_ndarray(array.dequantize() if array.is_quantized else array.detach().to_dense())


def nonzeros(tensor: Tensor) -> tuple[Ndarray, Ndarray]:
    """Return the indices and the values of a sparse tensor's nonzero elements, one row for each."""
    coo = tensor.detach().cpu().to_sparse_coo().coalesce()
    values = to_ndarray(coo.values())
    stored, *dense = np.nonzero(values)
    return np.column_stack([to_ndarray(coo.indices()).T[stored], *dense]), values[values != 0]


@dataclasses.dataclass
class Block:
    """A part of an array or of ragged rows, which has not been read yet.

    Attributes:
        size: The number of elements.
        read: Returns the elements as an ndarray.
        locate: Converts an index into that ndarray to a position in the whole value.
    """

    size: int
    read: Callable[[], Ndarray]
    locate: Callable[[Sequence[int]], Position]


def array_blocks(array: Array, like: Array | None = None) -> Iterator[Block]:
    """Cut a strided array into blocks. Pass `like` to cut it where that array is cut."""
    for place, _ in iter_blocks(array if like is None else like, (), BLOCK_SIZE):
        part = array[place] if place else array
        yield Block(prod(part.shape), partial(on_host, part), partial(_shift, place))


def _shift(place: Sequence[slice], index: Sequence[int]) -> Position:
    return tuple(cut.start + int(i) for cut, i in zip(place, index, strict=True))


class RaggedReader:
    """Reads ragged rows a few at a time.

    Attributes:
        shape: The batch size of the rows.
        empty_row: A row of length 0, which shows the dtype, the device and the other dimensions.
            It is a string if the rows are text.
        width: The number of elements for each unit of a row's length.
    """

    def __init__(self, rows: AnyRagged) -> None:
        self._rows = rows
        self.shape = Size((len(rows), *self._lengths(0, 0).shape[1:]))
        blank = STORED[type(rows)].blank(rows, len(self.shape), NO_ROWS, lambda dtype: 0)
        self.empty_row: Array | str = contents(blank)
        sizes = [0] if isinstance(self.empty_row, str) else list(self.empty_row.shape)
        self._ragged_dim = sizes.index(0)
        del sizes[self._ragged_dim]
        self.width = prod(sizes)
        self._limit = max(BLOCK_SIZE // max(self.width, 1), 1)  # the total length of a block

    def slice(self, start: int, stop: int) -> AnyRagged:
        """Return a view of a range of the first dimension."""
        part: AnyRagged = view_at(self._rows, Size([len(self._rows)]), slice(start, stop))
        return part

    def _lengths(self, start: int, stop: int) -> Ndarray:
        return np.asarray(STORED[Ragged].lengths(self.slice(start, stop), NO_ROWS))

    def row(self, index: Position) -> object:
        """Return the row at `index`, as an array or a string."""
        return contents(view_at(self._rows, self.shape, index))

    def first_values(self) -> Array:
        """Return a view of the values of the first row that has any. There must be such a row."""
        first, lengths = next(run for run in self.lengths() if run[1].any())
        outer, *others = map(int, np.unravel_index((lengths > 0).argmax(), lengths.shape))
        return cast(Array, self.row((first + outer, *others)))

    def lengths(self) -> Iterator[tuple[int, Ndarray]]:
        """Yield the lengths of a run of rows at a time, after the index of the run's first row."""
        step = max(_LENGTHS_AT_ONCE // max(prod(self.shape[1:]), 1), 1)
        for start in range(0, self.shape[0] if prod(self.shape) else 0, step):
            yield start, self._lengths(start, start + step)

    def runs(self) -> Iterator[tuple[int, Ndarray]]:
        """Yield as `lengths` does, but runs whose values fit one block, or else single rows."""
        for first, lengths in self.lengths():
            ends, start = lengths.reshape(len(lengths), -1).sum(1).cumsum(), 0
            while start < len(ends):
                done = int(ends[start - 1]) if start else 0
                stop = max(int(np.searchsorted(ends, done + self._limit, "right")), start + 1)
                yield first + start, lengths[start:stop]
                start = stop

    def blocks(self) -> Iterator[Block]:
        """Cut the values into blocks. Rows of equal lengths are cut at the same places."""
        for first, lengths in self.runs():
            yield from self._blocks_of(first, lengths, self._limit)

    def _blocks_of(self, first: int, lengths: Ndarray, limit: int) -> Iterator[Block]:
        """Yield the blocks of one run. Only a very long row needs several."""
        rows, total = self.slice(first, first + len(lengths)), int(lengths.sum())

        def read(start: int) -> Ndarray:
            return on_host(rows.values[start : start + limit])

        def locate(start: int, index: Sequence[int]) -> Position:
            ends, element = lengths.cumsum(), start + int(index[0])
            row = int(np.searchsorted(ends, element, "right"))
            outer, *others = map(int, np.unravel_index(row, lengths.shape))
            inside = list(map(int, index[1:]))
            inside.insert(self._ragged_dim, element - int(ends[row] - lengths.flat[row]))
            return (first + outer, *others, *inside)

        for start in range(0, total if self.width else 0, limit):
            size = min(limit, total - start) * self.width
            yield Block(size, partial(read, start), partial(locate, start))


# Values as short text on one line, measured in the columns of a terminal.

_MOST_ITEMS: Final = 6


def printable(text: str) -> str:
    """Return `text` with newlines and other control characters written as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _char_width(char: str) -> int:
    if char == "\ufe0f":  # makes the narrow character before it a wide emoji
        return 1
    if unicodedata.category(char) in ("Mn", "Me"):  # an accent, drawn over another character
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def width_of(text: str) -> int:
    """Return the number of columns that printable `text` takes. A CJK character takes two."""
    return sum(map(_char_width, text))


def clip(chars: Iterable[str], width: int) -> str:
    """Join `chars`, and end with "..." if they exceed `width` columns. The rest is not read."""
    text, used, kept = "", 0, 0
    for char in chars:
        text, used = text + char, used + _char_width(char)
        if used > width or len(text) > 4 * width:  # accents take no columns
            return text[:kept] + "..."
        kept += used <= width - 3
    return text


def show_number(number: Any) -> str:
    """Return an integer in full, and another number with four significant digits."""
    return str(number) if isinstance(number, (int, np.integer, np.bool_)) else f"{number:.4g}"


def preview(value: object, width: int) -> str:
    """Return the start of `value` in at most `width` columns. Only that start is read."""
    return clip((char for piece in _pieces(value, width) for char in printable(piece)), width)


def _pieces(value: Any, width: int) -> Iterator[str]:
    """Yield the text of `value` piece by piece, so that the caller can stop at any point."""
    value = contents(value)
    if is_array(value) and why_unreadable(value):
        yield summary(value)
    elif isinstance(value, np.ndarray) and value.dtype.names and not value.ndim:
        yield str(value)
    elif is_array(value) and not value.ndim:
        yield from _pieces(None if value is np.ma.masked else on_host(value)[()], width)
    elif is_array(value) or isinstance(value, Ragged):
        yield from _listed("[", (("", item) for item in _first_items(value)), "]", width)
    elif (inside := members(value)) is not None:
        cls = struct_type(value)
        if KINDS[cls] is KINDS[list] or cls is tuple:
            start, end = "()" if cls is tuple else "[]"
            yield from _listed(start, (("", item) for item in inside.values()), end, width)
        elif is_mapping(value):
            yield from _listed("{", ((f"{k!r}: ", v) for k, v in inside.items()), "}", width)
        else:
            named = ((f"{name}=", item) for name, item in inside.items())
            yield from _listed(f"{cls.__name__}(", named, ")", width)
    elif isinstance(value, (str, bytes)):
        yield repr(value[:width])
    elif isinstance(value, (float, complex, np.inexact)):
        yield show_number(value)
    else:
        try:
            yield (str(value) if isinstance(value, np.generic) else repr(value))[: width + 1]
        except Exception:  # a broken object is a reason to look at a batch
            yield f"<{type(value).__name__}>"


def _first_items(array: Any) -> Iterator[object]:
    """Yield the first items of an array or of ragged rows, along the first dimension."""
    if is_tensor(array) and is_sparse(array):
        array = array.detach().cpu().to_sparse_coo()
        for dim, size in enumerate(array.shape):
            array = torch.narrow_copy(array, dim, 0, min(size, _MOST_ITEMS + 1))
        array = on_host(array)
    return (array[i] for i in range(len(array)))


def _listed(start: str, items: Iterable[tuple[str, object]], end: str, width: int) -> Iterator[str]:
    """Yield the first few `items`, each after its label, between `start` and `end`."""
    yield start
    for i, (label, item) in enumerate(islice(items, _MOST_ITEMS + 1)):
        yield ", " * bool(i)
        if i == _MOST_ITEMS:
            yield "..."
        else:
            yield label
            yield from _pieces(item, width)
    yield end
