"""Reading any value as one of four things: an array, ragged rows, a container or a plain object.

Arrays and ragged rows are read in blocks, so that memory use does not grow with their size.
The functions at the end show the start of a value as one line of text.
"""

import unicodedata
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, Final, NamedTuple, TypeGuard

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
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, Ragged
from .._tree.coerce import coerce
from .._tree.index import parse_index
from .._tree.kind import KINDS
from .._tree.node import NO_ROWS, Node, untyped
from .._tree.stored_kind import STORED
from .._tree.structs import flatten_struct, is_registered, struct_type
from .._tree.values import is_mapping, summary, unwrap

Index = tuple[int, ...]

INEXACT: Final = (float, complex, np.inexact)
_LENGTHS_AT_ONCE: Final = 1 << 16


def contents(value: object) -> object:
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
    if isinstance(kind := KINDS[type(value)], Container):
        return kind.flatten(value)
    return flatten_struct(value) if is_registered(type(value)) else None


def python_number(value: object) -> object:
    """Convert a NumPy number, which would round a large integer to compare it with a float."""
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufc" else value


def view_at(value: object, shape: Size, index: object) -> Any:
    """Return the rows at `index` of a stored value, whose batch dimensions start with `shape`."""
    return STORED[type(value)].take(value, parse_index(untyped({}, shape), index))


def why_unreadable(array: Array) -> str | None:
    """Return why the values of `array` cannot be read, or None if they can."""
    if not is_tensor(array):
        return None
    if array.is_meta:
        return "it is on the meta device"
    if is_freed(array):
        return "its storage was freed"
    if type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"it is a {type(array).__name__}"
    if array.is_mkldnn or dtype_name(array.dtype).startswith(("float4", "bits")):
        return f"torch cannot convert {array.dtype} in the layout {array.layout}"
    return None


def is_sparse(array: object) -> TypeGuard[Tensor]:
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


class Block(NamedTuple):
    """A part of an array or of ragged rows, which has not been read yet.

    Attributes:
        size: The number of elements.
        read: Returns the elements as an ndarray.
        locate: Converts an index into that ndarray to a position in the whole value.
    """

    size: int
    read: Callable[[], Ndarray]
    locate: Callable[[Index], Index]


def array_blocks(array: Array, like: Array | None = None) -> Iterator[Block]:
    """Cut a strided array into blocks. Pass `like` to cut it where that array is cut."""
    for place, _ in iter_blocks(array if like is None else like, (), BLOCK_SIZE):
        part = array[place] if place else array
        yield Block(prod(part.shape), partial(on_host, part), partial(_shift, place))


def _shift(place: Sequence[slice], index: Index) -> Index:
    return tuple(cut.start + i for cut, i in zip(place, index, strict=True))


def unravel(position: int | np.intp, shape: Sequence[int]) -> Index:
    """Return `np.unravel_index` as Python ints."""
    return tuple(map(int, np.unravel_index(position, shape)))


class RaggedReader:
    """Reads ragged rows a few at a time. It numbers them as if they had one batch dimension.

    Attributes:
        shape: The batch size of the rows.
        flat: The rows, with one batch dimension.
        form: The batch size and the type of the rows. Only rows of one form can be compared.
        storage: The array that the rows are cut from. Its first dimension is the ragged one.
        ragged_dim: Which dimension of a row the user sees as the ragged one.
        width: The number of elements for each unit of a row's length.
    """

    def __init__(self, rows: AnyRagged) -> None:
        self.shape, self.storage = access.batch_size_of(rows), access.storage_of(rows)
        self.is_text, self.ragged_dim = access.is_text(rows), access.jagged_dim(rows) or 0
        self.width = prod(self.storage.shape[1:])
        self.flat = access.flatten_rows(rows)
        row_type = (is_tensor(self.storage), self.storage.dtype, self.storage.shape[1:])
        self.form = (self.shape, str if self.is_text else row_type)
        self._block_length = max(BLOCK_SIZE // max(self.width, 1), 1)

    def _run(self, first: int, count: int) -> AnyRagged:
        """Return a view of `count` rows. Unlike indexing, this never makes a jagged tensor."""
        run: AnyRagged = view_at(self.flat, Size([len(self.flat)]), slice(first, first + count))
        return run

    def lengths(self) -> Iterator[tuple[int, Ndarray]]:
        """Yield the number of the first row and the lengths, for many rows at a time."""
        for first in range(0, len(self.flat), _LENGTHS_AT_ONCE):
            yield first, access.lengths_of(self._run(first, _LENGTHS_AT_ONCE))

    def blocks(self) -> Iterator[Block]:
        """Cut the values into blocks. Rows of equal lengths are cut at the same places."""
        for first, lengths in self.lengths():
            ends, start = lengths.cumsum(), 0
            while start < len(ends):  # take the rows that fit one block, or else a single row
                end_of_block = ends[start] - lengths[start] + self._block_length
                stop = max(int(np.searchsorted(ends, end_of_block, "right")), start + 1)
                yield from self._blocks_of_run(first + start, lengths[start:stop])
                start = stop

    def _blocks_of_run(self, first: int, lengths: Ndarray) -> Iterator[Block]:
        """Yield the blocks of a run of rows. Only a very long row needs several."""
        run, total = self._run(first, len(lengths)), int(lengths.sum())

        def read(start: int) -> Ndarray:
            return on_host(run.values[start : start + self._block_length])

        def locate(start: int, index: Index) -> Index:
            element, inside = start + index[0], list(index[1:])
            row = int(np.searchsorted(lengths.cumsum(), element, "right"))
            inside.insert(self.ragged_dim, element - int(lengths[:row].sum()))
            return (*unravel(first + row, self.shape), *inside)

        for start in range(0, total, self._block_length):
            size = min(self._block_length, total - start) * self.width
            yield Block(size, partial(read, start), partial(locate, start))


def printable(text: str) -> str:
    """Return `text` with newlines and other control characters written as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def width_of(text: str) -> int:
    """Return the columns that `text` takes. A CJK character takes two, and an accent none."""
    visible = [char for char in text if unicodedata.category(char) not in ("Mn", "Me")]
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def clip(text: str, width: int) -> str:
    """Return `text`, cut to end with "..." if it takes more than `width` columns."""
    if width_of(text) <= width:
        return text
    columns_used = list(accumulate(map(width_of, text)))
    return text[: bisect(columns_used, width - len("..."))] + "..."


def show_number(number: object) -> str:
    """Return an integer in full, and another number with four significant digits."""
    return f"{number:.4g}" if isinstance(number, INEXACT) else str(number)


def preview(value: object, width: int) -> str:
    """Return the start of `value` in at most `width` columns. Only that start is read."""
    return clip(printable(_start_of(contents(value), width)), width)


def _start_of(value: object, width: int) -> str:
    """Return the text of `value`, which may be incomplete after `width` characters."""
    if is_array(value) and why_unreadable(value):
        return summary(value)
    if is_array(value) and not value.ndim:
        return preview(on_host(value).tolist(), width)
    if is_array(value) or isinstance(value, Ragged):
        rows = value.detach().to_sparse_coo() if is_sparse(value) else value
        return _listed("[", (("", rows[i]) for i in range(len(rows))), "]", width)
    if (inside := members(value)) is not None:
        cls = struct_type(value)
        if KINDS[cls] is KINDS[list] or cls is tuple:
            opening, closing = "()" if cls is tuple else "[]"
            return _listed(opening, (("", item) for item in inside.values()), closing, width)
        name = "" if is_mapping(value) else cls.__name__
        return _listed(name + "{", ((f"{k!r}: ", v) for k, v in inside.items()), "}", width)
    if isinstance(value, (str, bytes)):
        return repr(value[:width])
    try:
        is_scalar = isinstance(value, (*INEXACT, np.generic))
        return show_number(value) if is_scalar else repr(value)[: width + 1]
    except Exception:  # a broken object is a reason to look at a batch
        return f"<{type(value).__name__}>"


def _listed(opening: str, items: Iterable[tuple[str, object]], closing: str, width: int) -> str:
    """Return as many `items` as fill `width`, each after its label, between two brackets."""
    text, separator = opening, ""
    for label, item in items:
        text += separator + label
        if len(text) >= width:
            return text + "..."
        text += _start_of(contents(item), width - len(text))
        separator = ", "
    return text + closing
