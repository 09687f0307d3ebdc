"""The public `Ragged`, and the functions that build one.

This docstring describes the private representation, since the class's docstring is for users.
The *storage* is one array, `_values`. Row `i` is `_values[_starts[i]:_stops[i]]`, and `_starts`
and `_stops` are the *bounds*. A view shares the storage, and has other bounds:

                                    _values       _starts    _stops     _offsets
    a = Ragged([[5, 6], [7], [8]])  [5, 6, 7, 8]  [0, 2, 3]  [2, 3, 4]  [0, 2, 3, 4]
    a[::2]                          the same      [0, 3]     [2, 4]     None

Rows are *contiguous* if each starts where the previous one stops. They are *packed* if they also
cover the whole storage.

Invariants:
    - The bounds are int64 ndarrays of shape `_size`. They stay on the host wherever the storage
      is, so indexing never waits for a device.
    - If `_offsets` is set, the rows are packed. The reverse need not hold.
    - Bounds and offsets may be shared with other objects, so operations do not change them in
      place. Only a `GrowableRagged` writes to its own.
    - If `_is_checked` is False, the bounds lie in a mapped file that may be damaged or may change.
      `_bounds()` then checks them on each read.
    - Text is UTF-8, in an ndarray of dtype `TEXT`.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any, Final, Generic, NoReturn, cast, overload

import numpy as np
import torch
from torch import Size, Tensor
from typing_extensions import TypeVar

from ..._arrays.accumulate import REDUCTIONS, Reduction
from ..._arrays.backend import (
    Array,
    Ndarray,
    is_array,
    is_numeric,
    to_device,
    to_library_of,
    to_ndarray,
    to_tensor,
)
from ..._arrays.blocks import BLOCK_SIZE, can_split
from ..._arrays.reduce_segments import allocate_result, reduce_segments, reduce_segments_in_blocks
from ..._arrays.segments import Segments, element_index, offsets_of
from ..._arrays.torch_private import new_jagged
from ..._tree.coerce import coerce
from ..._tree.errors import check_choice
from ..._tree.index import parse_index
from ..._tree.kind import Join
from ..._tree.node import NO_ROWS, untyped
from ..._tree.rowmaps import RowMap
from ..._tree.stored_kind import STORED
from ..._tree.values import describe, read_table_column, same, summary, types_of, unwrap
from ..column.nested_lists import nest
from .unpacked import UnpackedRagged, as_unpacked, row_join

# The type of one row: a tensor, an ndarray or a string.
R = TypeVar("R", default=Tensor)
L = TypeVar("L", Tensor, Ndarray)

# The dtype of text. It is not numeric, so `to`, `apply` and arithmetic skip text.
TEXT: Final = np.dtype("S1")
# `reduce` reads the bounds of this many rows at a time. A row needs about ten int64 temporaries.
_ROWS_AT_ONCE: Final = 1 << 16


class _ArrayField:
    """A descriptor for type checkers: an array of the rows' library, or an ndarray for text."""

    if TYPE_CHECKING:

        @overload
        def __get__(self, ragged: Ragged[str], owner: object = None) -> Ndarray: ...
        @overload
        def __get__(self, ragged: Ragged[R], owner: object = None) -> R: ...
        def __get__(self, ragged: object, owner: object = None) -> object: ...


class Ragged(Generic[R]):
    """Rows of different lengths, held in one array.

    All rows share a dtype and a trailing shape, and differ only in their first dimension, which is
    their *length*. A row may be empty. The *values* are the elements of all rows, back to back.
    Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `rows` is a list or other iterable of tensors, ndarrays, lists of numbers or strings, which are
    copied. It may also be one dense array, a jagged tensor or another `Ragged`, whose memory is
    shared where possible. The values are an ndarray if the rows are ndarrays or strings, and
    otherwise a tensor. Strings are held as UTF-8, so their lengths count bytes.

    A `Ragged` takes any index that a batch takes. An index that picks a single row gives that row,
    as an array or a string.

    >>> ids = Ragged([[5, 6, 7], [8]])
    >>> ids.values, ids.lengths, ids.offsets
    (tensor([5, 6, 7, 8]), tensor([3, 1]), tensor([0, 3, 4]))
    >>> NestedBatch(ids=ids, reward=torch.ones(2))[[1, 0]]["ids"].values
    tensor([8, 5, 6, 7])

    Attributes:
        values: The elements of all rows, back to back.
        lengths: The length of each row.
        offsets: Where each row starts in `values`, followed by the total length.
        max_length: The length of the longest row.
    """

    # The module's docstring defines these terms, and states the invariants.
    _values: Array  # the storage, which views share
    _starts: Ndarray
    _stops: Ndarray
    _size: Size  # the batch size
    _offsets: Ndarray | None = None  # set only if the rows are packed
    _is_checked = True  # False if the bounds lie in a mapped file, and must be checked on each read
    _read_only_reason: str | None = None  # why row writes are refused
    _dim: int | None = None  # the ragged dimension of a `Jagged`
    _would_share = False  # the conversion that made this gave a view, perhaps of a gathered copy
    _reserve: Any = None  # the `GrowableRagged` whose first rows these are

    @overload
    def __init__(self: Ragged[Tensor], rows: Tensor | Iterable[Tensor]) -> None: ...
    @overload
    def __init__(self: Ragged[Ndarray], rows: Iterable[Ndarray]) -> None: ...
    @overload
    def __init__(self: Ragged[str], rows: Iterable[str]) -> None: ...
    @overload
    def __init__(self: Ragged[Tensor], rows: Iterable[Sequence[object]]) -> None: ...
    def __init__(self, rows: Iterable[object]) -> None:
        rows = read_table_column(rows)
        if isinstance(rows, (str, bytes, Mapping)) or not isinstance(rows, Iterable):
            raise TypeError(
                f"expected a list of rows, got {describe(rows)}. Put one row in a list, or pick "
                "one key of a mapping"
            )
        stored = coerce(rows, NO_ROWS) if isinstance(rows, (Tensor, Ragged)) else rows
        if isinstance(stored, Ragged):
            source = stored._as_plain()
        elif is_numeric(stored) and stored.ndim > 1:
            source = from_dense(stored, 1)
        else:
            source = from_rows(rows if isinstance(rows, list) else list(rows))
        vars(self).update(vars(source))

    @staticmethod
    def from_lengths(values: L, lengths: Tensor | Ndarray | Sequence[int]) -> Ragged[L]:
        """Split `values` along its first dimension into rows of these `lengths`, without a copy.

        The lengths must add up to `len(values)`. If `lengths` has several dimensions, they become
        the batch dimensions.
        """
        if not (is_numeric(values) and values.ndim):
            raise TypeError(f"expected an array of numbers for the values, got {describe(values)}")
        sizes = to_ndarray(lengths) if is_array(lengths) else np.asarray(lengths)
        if not sizes.ndim or (sizes.size and sizes.dtype.kind not in "iu"):
            raise TypeError(f"expected an integer length for each row, got {describe(lengths)}")
        return from_offsets(values, checked_offsets(sizes, len(values)), Size(sizes.shape))

    if TYPE_CHECKING:
        values = _ArrayField()
        lengths = _ArrayField()
        offsets = _ArrayField()
    else:

        @property
        def values(self) -> Array:
            """The elements of all rows, back to back. Text is given as uint8.

            This is a view, unless the rows come from a view that skips or reorders rows. Each read
            then makes a copy.
            """
            values = self._values if self._offsets is not None else self._packed()[0]
            return values.view(np.uint8) if self._is_text else values

        @property
        def lengths(self) -> Array:
            """The length of each row, as int64 on the device of the values."""
            return self._to_values_device(self._lengths())

        @property
        def offsets(self) -> Array:
            """Where each row starts in `values`, followed by where the last row ends."""
            return self._to_values_device(offsets_of(self._lengths()))

    @property
    def max_length(self) -> int:
        """The length of the longest row, or 0 with no rows. Reading it never waits for a GPU."""
        return int(self._lengths().max(initial=0))

    @overload
    def positions(self: Ragged[str]) -> Ndarray: ...
    @overload
    def positions(self) -> R: ...
    def positions(self) -> object:
        """Return, for each element of `values`, its index within its row."""
        offsets = offsets_of(self._lengths())
        return self._to_values_device(element_index(np.zeros(len(offsets) - 1, np.int64), offsets))

    def with_values(self, values: L) -> Ragged[L]:
        """Return rows of the same lengths over other `values`, which are not copied.

        `values` must be as long as `self.values`, and may have any numeric dtype and trailing
        shape.
        """
        offsets = self._offsets if self._offsets is not None else offsets_of(self._lengths())
        if not (is_numeric(values) and values.ndim and len(values) == offsets[-1]):
            raise ValueError(
                f"expected an array of {offsets[-1]} elements, one for each in the rows, got "
                f"{describe(values)}. For other lengths, use Ragged.from_lengths"
            )
        return self._with_packed(values, offsets)._as_plain()

    def reduce(self, op: Reduction) -> R:
        """Return the "sum", "mean", "std", "min", "max", "any" or "all" of each row.

        The trailing shape is kept. An empty row has the sum 0 and the mean NaN, and makes "min"
        and "max" raise ValueError.
        """
        check_choice("op", op, REDUCTIONS)
        if not self._is_text and self._needs_blocks():
            return cast(R, self._reduce_in_blocks(op))
        values, lengths = self._numbers("reduced"), self._lengths().reshape(-1)
        _check_not_empty(lengths, op, 0)
        result = reduce_segments(to_tensor(values), lengths, op)
        if len(self._size) != 1:
            result = result.reshape((*self._size, *values.shape[1:]))
        return cast(R, result if isinstance(values, Tensor) else to_ndarray(result))

    def _needs_blocks(self) -> bool:
        """Return whether the rows are too large to reduce at once, and may be split.

        Rows on a device are not split, since each block would upload its own index.
        """
        if torch.compiler.is_compiling():
            return False
        storage, count = self._values, self._starts.size
        if count <= _ROWS_AT_ONCE:
            length, *trailing = storage.shape
            length = length if self._offsets is not None else int(self._lengths().sum())
            if max(length, count) * prod(trailing) <= BLOCK_SIZE:
                return False
        return getattr(storage, "is_cpu", True) and can_split(storage)

    def _reduce_in_blocks(self, op: Reduction) -> Array:
        """Do as `reduce` does, without an array as large as the values or the bounds."""
        out = allocate_result(self._values, self._starts.size, op)
        for first in range(0, len(out), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            starts, stops = self._view(self._starts.flat[rows], self._stops.flat[rows])._bounds()
            _check_not_empty(stops - starts, op, first)
            reduce_segments_in_blocks(self._values, starts, stops, op, out[rows])
        return out.reshape((*self._size, *out.shape[1:]))

    def to_jagged(self) -> Tensor:
        """Return the rows as a torch jagged tensor over `values`.

        The rows must be numeric, and have exactly one batch dimension.
        """
        if len(self._size) != 1:
            raise ValueError(
                f"a jagged tensor has one batch dimension, and this has {tuple(self._size)}. "
                "flatten() the batch first"
            )
        return wrap_jagged(to_tensor(self._numbers("a jagged tensor")), self._lengths())

    def tolist(self) -> list[Any]:
        """Return the rows as plain Python lists, or as strings."""
        values = self._packed()[0]
        items: Any = to_ndarray(values).tobytes() if self._is_text else values.tolist()
        rows = [items[a:b] for a, b in pairwise(offsets_of(self._lengths()).tolist())]
        rows = list(map(_decode, rows)) if self._is_text else rows
        return cast(list[Any], nest(rows, self._size))

    def __len__(self) -> int:
        return self._size[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> R: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: object) -> Ragged[R]: ...
    def __getitem__(self, index: object) -> object:
        """Return a single row as an array or a string, or several rows as a `Ragged`."""
        rows = parse_index(untyped({}, self._size), index)
        return unwrap(STORED[Ragged].take(self, rows))

    def __eq__(self, other: object) -> bool:
        """Return whether the lengths, dtypes and values all match. NaN equals NaN."""
        if not isinstance(other, Ragged):
            return NotImplemented
        is_alike = np.array_equal(self._lengths(), other._lengths())
        return is_alike and same(self._packed()[0], other._packed()[0])

    def __repr__(self) -> str:
        return summary(self)

    def __getstate__(self) -> object:
        return untyped({"rows": self}, NO_ROWS).__getstate__()

    def __setstate__(self, state: object) -> None:
        batch: Any = untyped({}, NO_ROWS)
        batch.__setstate__(state)
        vars(self).update(vars(batch._data["rows"]))

    __array_ufunc__ = None

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Ragged is not one array. Use its values, or batch.to_padded()")

    @property
    def _is_text(self) -> bool:
        return isinstance(self._values, np.ndarray) and self._values.dtype == TEXT

    def _numbers(self, use: str) -> Array:
        """Return the packed values. For text, raise an error that says they cannot be `use`."""
        if self._is_text:
            raise TypeError(f"only numbers can be {use}, and these rows are text")
        return self._packed()[0]

    def _to_values_device(self, array: Ndarray) -> Array:
        """Convert a host array to the library and the device of the storage."""
        return to_library_of(self._values, array)

    def _bounds(self) -> tuple[Ndarray, Ndarray]:
        """Return the starts and the stops of the rows, checked if they come from a mapped file.

        Every read of the storage goes through these, so no read can be out of bounds.
        """
        starts, stops = self._starts, self._stops
        if not self._is_checked:
            starts, stops = starts.copy(), stops.copy()  # the file may change after the check
            first, last = starts.view(np.uint64), stops.view(np.uint64)  # negatives become huge
            if np.count_nonzero((first > last) | (last > self._values.shape[0])):
                raise ValueError("the file is damaged: a ragged row's offsets are out of order")
        return starts, stops

    def _lengths(self) -> Ndarray:
        starts, stops = self._bounds()
        return np.asarray(stops - starts)

    def _contiguous_offsets(self) -> Ndarray | None:
        """Return the rows' offsets in the storage if they are contiguous, and otherwise None."""
        starts, stops = self._bounds()
        starts, stops = starts.ravel(), stops.ravel()
        if starts[1:].tobytes() != stops[:-1].tobytes():
            return None
        return np.concatenate((starts[:1], stops)) if len(starts) else np.zeros(1, np.int64)

    def _packed(self) -> tuple[Array, Ndarray]:
        """Return the rows back to back, and their offsets. Only non-contiguous rows are copied."""
        if self._offsets is not None:
            return self._values, self._offsets
        offsets = self._contiguous_offsets()
        if offsets is None:
            return self._gathered()
        return self._values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0]

    def _gathered(self, rows: RowMap | None = None) -> tuple[Array, Ndarray]:
        """Return a copy of the rows, back to back, and the offsets into it.

        A batch's entries often have the same lengths, so the element index is cached on `rows`.
        """
        segments = rows and rows.segments
        if not (segments and segments.fits(self._starts, self._stops, self._values.shape[0])):
            segments = Segments(*self._bounds())
        if rows is not None:
            rows.segments = segments
        return segments.gather(self._values), segments.offsets

    def _new_like(self) -> Ragged[Any]:
        """Return an instance with no rows set yet. `Jagged` keeps its class and its `_dim`."""
        return object.__new__(Ragged)

    def _as_plain(self) -> Ragged[Any]:
        """Return the same rows as a `Ragged` that is not a `Jagged`."""
        return self

    def _view(self, starts: Ndarray, stops: Ndarray, values: Array | None = None) -> Ragged[Any]:
        """Return a view with these bounds, over the same storage or over `values`."""
        view = self._new_like()
        view._values = self._values if values is None else values
        view._starts, view._stops, view._size = starts, stops, Size(starts.shape)
        view._is_checked, view._read_only_reason = self._is_checked, self._read_only_reason
        return view

    def _with_packed(
        self, values: Array, offsets: Ndarray, shape: Size | None = None
    ) -> Ragged[Any]:
        """Return packed rows like these, over `values`. `shape` defaults to this batch size."""
        shape = self._size if shape is None else shape
        result = from_offsets(values, offsets, shape, self._new_like())
        result._is_checked = self._is_checked or offsets is not self._offsets
        return result

    def _row(self) -> object:
        """Return the only row, as an array or a string. The batch size must be `()`."""
        start, stop = self._bounds()
        row = self._values[int(start) : int(stop)]
        return _decode(to_ndarray(row).tobytes()) if self._is_text else row


AnyRagged = Ragged[Any]


def _check_not_empty(lengths: Ndarray, op: str, first_row: int) -> None:
    """Raise if `op` has no value for one of these rows, which are numbered from `first_row`."""
    if op in ("min", "max") and not lengths.all():
        row = first_row + lengths.argmin()
        raise ValueError(f"row {row} is empty, and has no {op}. Leave such rows out")


def _decode(text: bytes) -> str:
    return text.decode(errors="surrogatepass")


def checked_offsets(lengths: Ndarray, total: int) -> Ndarray:
    """Return the offsets for `lengths`. Raise ValueError unless they split `total` elements."""
    if lengths.size and (lengths.min() < 0 or lengths.max() > total):
        odd = lengths.min() if lengths.min() < 0 else lengths.max()
        raise ValueError(f"expected lengths from 0 to the {total} values, got {odd}")
    offsets = offsets_of(lengths.astype(np.int64, copy=False))
    if offsets[-1] != total or offsets.min() < 0:  # a sum that overflows turns negative first
        raise ValueError(f"expected lengths that add up to the {total} values, got {offsets[-1]}")
    return offsets


def from_offsets(
    values: Array, offsets: Ndarray, shape: Size, into: AnyRagged | None = None
) -> AnyRagged:
    """Return packed rows over `values`, with no check and no copy.

    Args:
        values: The storage.
        offsets: A flat int64 array from 0 to `len(values)`, with one more item than there are rows.
        shape: The batch size.
        into: An instance from `_new_like` to fill in, in place of a new plain `Ragged`.
    """
    ragged: AnyRagged = object.__new__(Ragged) if into is None else into
    ragged._values, ragged._offsets, ragged._size = values, offsets, shape
    ragged._starts, ragged._stops = offsets[:-1], offsets[1:]
    if len(shape) != 1:
        ragged._starts, ragged._stops = ragged._starts.reshape(shape), ragged._stops.reshape(shape)
    return ragged


def from_dense(array: Array, ndim: int) -> AnyRagged:
    """Return the rows of a dense array, which has `ndim` batch dimensions, as a `Ragged`.

    The result shares the array's memory if `reshape` can.
    """
    shape, length = Size(array.shape[:ndim]), array.shape[ndim]
    values = array.reshape((prod(shape) * length, *array.shape[ndim + 1 :]))
    return from_offsets(values, np.arange(prod(shape) + 1) * length, shape)


def from_rows(
    rows: Sequence[Any], shape: Size | None = None, join: Join | None = None
) -> AnyRagged:
    """Copy `rows`, which are all strings or all numeric sequences, into a `Ragged`.

    Args:
        rows: A flat sequence, in C order.
        shape: The batch size. The default is `(len(rows),)`.
        join: Supplies the wording of errors, and the dtype for Python floats.
    """
    types, join = types_of(rows), join or row_join(len(rows))
    shape = Size([len(rows)]) if shape is None else shape
    if not rows:
        return from_offsets(_empty_values(), np.zeros(1, np.int64), shape)
    if all(issubclass(cls, str) for cls in types):
        encoded = [row.encode(errors="surrogatepass") for row in rows]
        lengths = np.fromiter(map(len, encoded), np.int64, len(rows))
        text = np.frombuffer(bytearray().join(encoded), TEXT)
        return from_offsets(text, offsets_of(lengths), shape)
    unpacked = as_unpacked(rows, types, join)
    if unpacked is None or not unpacked.ragged_dims <= {0}:
        raise _not_ragged_error(rows, join)
    return from_unpacked(unpacked, shape)


def from_unpacked(rows: UnpackedRagged, shape: Size) -> AnyRagged:
    """Pack `rows`, which may differ only in length, into a `Ragged` of batch size `shape`."""
    values = _empty_values() if rows.dtype is None and len(rows.longest) == 1 else rows.packed()
    return from_offsets(values, offsets_of(rows.lengths), shape)


def _empty_values() -> Tensor:
    """Return the storage for rows that hold no number from which to infer a dtype.

    Token ids are the best guess, so it is int64. A join ignores the dtype of such rows.
    """
    return torch.empty(0, dtype=torch.int64, device="cpu")


def _not_ragged_error(rows: Sequence[object], join: Join) -> Exception:
    """Return an error that names the row that keeps `rows` from being a `Ragged`."""
    alone = [as_unpacked([row], {type(row)}, join) for row in rows]
    shapes = [None if each is None or each.ragged_dims else each.longest[1:] for each in alone]
    forms = ["text" if isinstance(row, str) else shapes[i] for i, row in enumerate(rows)]
    rule = (
        "ragged rows are all strings, or all arrays or lists of numbers that differ only in length"
    )
    if None in forms:
        odd = forms.index(None)
        inside = ", whose items are not numbers of one shape" * isinstance(rows[odd], (list, tuple))
        return TypeError(
            f"{rule}, but {join.noun} {odd} has {describe(rows[odd])}{inside}. Fix it, or keep a "
            "list"
        )
    counted = [
        i for i, unpacked in enumerate(alone) if unpacked is None or unpacked.longest != (0,)
    ]
    odd = next(
        (i for i in counted if forms[i] != forms[counted[0]]),
        alone.index(next(filter(None, alone))),
    )
    return ValueError(
        f"{rule}. Here {join.mismatch(rows, odd, counted[0])}. Put the dimension that differs "
        "first, pad them, or keep a list"
    )


# torch treats jagged tensors as different shapes unless they share one offsets tensor. So rows of
# equal lengths get the same tensor for as long as it lives, and two entries can still be added.
_JAGGED_OFFSETS: Final[weakref.WeakValueDictionary[object, Tensor]] = weakref.WeakValueDictionary()


def wrap_jagged(
    values: Tensor, lengths: Ndarray, dim: int = 0, offsets: Tensor | None = None
) -> Tensor:
    """Return a torch jagged tensor over packed `values`.

    Args:
        values: The rows back to back, with the ragged dimension first.
        lengths: The length of each row.
        dim: Which dimension of a row is to be the ragged one.
        offsets: The offsets tensor to use. By default, rows of equal lengths share a cached one.
    """
    if offsets is None:
        key = values.device, lengths.tobytes()
        offsets = _JAGGED_OFFSETS.get(key)
        if offsets is None:
            with torch.inference_mode(mode=False):  # a later backward pass may save the offsets
                on_host = torch.from_numpy(offsets_of(lengths))
                offsets = _JAGGED_OFFSETS[key] = to_device(on_host, values.device)
    values = values.movedim(0, dim) if dim else values
    if values.is_cpu and not values.requires_grad:
        return new_jagged(values, offsets, dim + 1)
    longest = int(lengths.max(initial=0))  # saves attention from waiting for the GPU to find it
    shortest = int(lengths.min(initial=longest))
    return torch.nested.nested_tensor_from_jagged(values, offsets, None, dim + 1, shortest, longest)
