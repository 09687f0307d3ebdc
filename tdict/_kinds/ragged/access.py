"""What the rest of the package may ask of a `Ragged`.

Users hold `Ragged` objects, so a method without an underscore would be public for ever. These
functions are the package's own interface. Only this folder touches the private members.
"""

from collections.abc import Callable
from typing import Any

from torch import Size

from ..._arrays.backend import Array, Ndarray
from .array import AnyRagged, Ragged


def batch_size_of(rows: AnyRagged) -> Size:
    """Return the batch dimensions of `rows`."""
    return rows._size


def storage_of(rows: AnyRagged) -> Array:
    """Return the array that the rows are cut from, for its dtype, device and trailing shape.

    Unless the rows are packed, it may also hold other rows.
    """
    return rows._values


def bounds_of(rows: AnyRagged) -> tuple[Ndarray, Ndarray]:
    """Return where each row starts and stops in the storage."""
    return rows._bounds()


def lengths_of(rows: AnyRagged) -> Ndarray:
    """Return each row's length, on the host."""
    return rows._lengths()


def is_text(rows: AnyRagged) -> bool:
    """Return whether the rows are strings."""
    return rows._is_text


def jagged_dim(rows: AnyRagged) -> int | None:
    """Return which dimension of a jagged tensor's rows is ragged, or None for a plain `Ragged`."""
    return rows._dim


def as_plain(rows: AnyRagged) -> AnyRagged:
    """Return a stored jagged tensor as a plain `Ragged`, and a plain one as it is."""
    return rows._as_plain()


def packed(rows: AnyRagged) -> tuple[Array, Ndarray]:
    """Return the rows back to back, copied only if need be, and the offsets into them."""
    return rows._packed()


def flatten_rows(rows: AnyRagged) -> AnyRagged:
    """Return a view of `rows` with one batch dimension."""
    return rows._view(rows._starts.reshape(-1), rows._stops.reshape(-1))


def row_starts(rows: AnyRagged) -> Ndarray:
    """Return where each row starts in the storage. A gather indexes this array first."""
    return rows._starts


def supply_padding(pad: Callable[[AnyRagged, Any, Any], object]) -> None:
    """Make `Ragged.to_padded` call `pad(rows, value, options)`. This layer cannot import it."""
    Ragged._pad = pad
