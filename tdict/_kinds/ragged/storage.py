"""The private representation of a `Ragged`.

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

from typing import Final, cast

import numpy as np
import torch
from torch import Size
from typing_extensions import Self

from ..._arrays.backend import Array, Ndarray, is_tensor, to_ndarray
from ..._arrays.segments import check_bounds, gather_in_graph, gather_segments, offsets_of
from ..._arrays.torch_private import is_jagged
from ..._tree.coerce import coerce
from ..._tree.kind import KINDS
from ..._tree.node import NO_ROWS
from ..._tree.rowmaps import RowMap

# The dtype of text. It is not numeric, so `to`, `apply` and arithmetic skip text.
TEXT: Final = np.dtype("S1")
ONE_BOOL: Final = (
    "got one bool, which is what a == b and a != b give for two Ragged. To compare their elements, "
    "write torch.eq(a, b) or torch.ne(a, b)"
)


def decode_text(text: bytes) -> str:
    """Return the string that one row of text holds."""
    return text.decode(errors="surrogatepass")


class RaggedStorage:
    """The base class of `Ragged`, with its private state. Every instance is a `Ragged`."""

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
    _reserve: RaggedStorage | None = None  # the `GrowableRagged` whose first rows these are
    _is_elementwise = False  # an operator made this, so it has no truth value

    @property
    def _is_text(self) -> bool:
        return isinstance(self._values, np.ndarray) and self._values.dtype == TEXT

    def _numbers(self, use: str) -> Array:
        """Return the packed values. For text, raise an error that says they cannot be `use`."""
        if self._is_text:
            raise TypeError(f"only numbers can be {use}, and these rows are text")
        return self._packed()[0]

    def _bounds(self) -> tuple[Ndarray, Ndarray]:
        """Return the starts and the stops of the rows, checked if they come from a mapped file.

        Every read of the storage goes through these, so no read can be out of bounds.
        """
        starts, stops = self._starts, self._stops
        if not self._is_checked:
            starts, stops = starts.copy(), stops.copy()  # the file may change after the check
            check_bounds(starts, stops, self._values.shape[0])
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
        if torch.compiler.is_dynamo_compiling() and isinstance(self._values, torch.Tensor):
            return gather_in_graph(self._values, *self._bounds())
        offsets = self._contiguous_offsets()
        if offsets is None:
            return self._gathered()
        first, last = offsets.item(0), offsets.item(-1)
        return self._values[first:last], offsets - first

    def _packed_offsets(self) -> Ndarray:
        """Return the offsets that `_packed` would, without reading the storage."""
        return offsets_of(self._lengths()) if self._offsets is None else self._offsets

    def _gathered(self) -> tuple[Array, Ndarray]:
        """Return a copy of the rows, back to back, and the offsets into it."""
        return gather_segments(self._values, *self._bounds())

    def _copy_of(self, rows: RowMap) -> Self:
        """Return a packed copy of the rows that `rows` picks. The gather checks their bounds."""
        starts, stops = rows.metadata(self._starts), rows.metadata(self._stops)
        values, offsets = gather_segments(self._values, starts, stops)
        return self._new_like()._set_packed(values, offsets, Size(starts.shape))

    def _new_like(self) -> Self:
        """Return an instance with no rows set yet. `Jagged` keeps its class and its `_dim`."""
        raise NotImplementedError

    def _as_plain(self) -> Self:
        """Return the same rows as a `Ragged` that is not a `Jagged`."""
        return self

    def _view(self, starts: Ndarray, stops: Ndarray, values: Array | None = None) -> Self:
        """Return a view with these bounds, over the same storage or over `values`."""
        view = self._new_like()
        view._values = self._values if values is None else values
        view._starts, view._stops, view._size = starts, stops, Size(starts.shape)
        view._is_checked, view._read_only_reason = self._is_checked, self._read_only_reason
        return view

    def _set_packed(self, values: Array, offsets: Ndarray, shape: Size) -> Self:
        """Fill in a new instance with packed rows of batch size `shape`, and return it."""
        self._values, self._offsets, self._size = values, offsets, shape
        self._starts, self._stops = offsets[:-1], offsets[1:]
        if len(shape) != 1:
            self._starts, self._stops = self._starts.reshape(shape), self._stops.reshape(shape)
        return self

    def _with_packed(self, values: Array, offsets: Ndarray, shape: Size | None = None) -> Self:
        """Return packed rows like these, over `values`. `shape` defaults to this batch size."""
        shape = self._size if shape is None else shape
        result = self._new_like()._set_packed(values, offsets, shape)
        result._is_checked = self._is_checked or offsets is not self._offsets
        return result

    def _row(self) -> object:
        """Return the only row, as an array or a string. The batch size must be `()`."""
        start, stop = self._bounds()
        row = self._values[int(start) : int(stop)]
        return decode_text(to_ndarray(row).tobytes()) if self._is_text else row


# Checking what is combined with a `Ragged`: other rows, or one value for each row.


def as_rows(value: object) -> RaggedStorage | None:
    """Return a `Ragged` or a jagged tensor as a plain `Ragged`, and anything else as None."""
    if is_jagged(value) if is_tensor(value) else KINDS[type(value)].is_ragged:
        return cast(RaggedStorage, coerce(value, NO_ROWS))._as_plain()
    return None


def first_row(flags: Ndarray) -> tuple[str, tuple[int, ...]]:
    """Return the name and the index of the first row whose flag is true."""
    index = tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))
    return f"row {index[0] if len(index) == 1 else index}" if index else "the row", index


def check_batch_size(size: Size, other: tuple[int, ...], noun: str) -> None:
    """Raise ValueError unless `other`, the batch size of what `noun` names, is `size`."""
    if size != other:
        is_flat = len(size) == len(other) == 1
        missing = f", so row {min(size[0], other[0])} has no partner" if is_flat else ""
        raise ValueError(
            f"expected {noun} to have rows for batch size {tuple(size)}, got {tuple(other)}"
            f"{missing}. Select the same rows from both"
        )


def check_same_lengths(rows: RaggedStorage, other: RaggedStorage, noun: str) -> None:
    """Raise ValueError, naming the first row that differs, unless the lengths are all equal."""
    check_batch_size(rows._size, other._size, noun)
    if rows._offsets is not None and rows._offsets is other._offsets:
        return
    ours, theirs = rows._lengths(), other._lengths()
    if (differs := np.asarray(ours != theirs)).any():
        name, at = first_row(differs)
        raise ValueError(
            f"expected {noun} to have the same lengths, but {name} has {ours[at]} elements and in "
            f"{noun} it has {theirs[at]}. Cut both alike with slice_rows"
        )
