"""Checking what is combined with a `Ragged`: other rows, or one value for each row."""

from typing import cast

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray, is_tensor
from ..._arrays.torch_private import is_jagged
from ..._tree.coerce import coerce
from ..._tree.kind import KINDS
from ..._tree.node import NO_ROWS
from .storage import RaggedStorage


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
        missing = (
            f", so row {min(size[0], other[0])} has no partner"
            if len(size) == len(other) == 1
            else ""
        )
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
