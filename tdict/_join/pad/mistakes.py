"""Warnings for padding that succeeded, but is probably not what the user meant."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, Final, NamedTuple

import numpy as np

from ..._arrays.backend import Ndarray, has_dims, is_numeric, to_ndarray
from ..._arrays.dtypes import BOOL, INTEGER, family
from ..._arrays.packing import is_on_host
from ..._tree.errors import show_path, warn
from ..._tree.node import Node, Path
from ..._tree.stored_kind import STORED
from ..._tree.walk import leaves, lookup
from .masks import sequence_mask

FLAG_TYPES: Final = (bool, np.bool_)


class Placement(NamedTuple):
    """Where the data lies in the rows of a padded entry.

    Attributes:
        lengths: The number of real elements in each row, in the shape of the batch size.
        width: The length of a padded row.
        left: Whether the padding comes before the data.
    """

    lengths: Ndarray
    width: int
    left: bool


def _as_flags(value: Any) -> Ndarray | None:
    """Return an array on the host as booleans, if it holds only 0 and 1. Otherwise return None."""
    if not (is_numeric(value) and is_on_host(value)):
        return None
    numbers = to_ndarray(value)
    flags = numbers.astype(bool)
    return flags if (flags == numbers).all() else None


def warn_of_flag_as_value(batch: Node, key: Path, flag: bool) -> None:
    """Warn that `pad={key: flag}` is a pad value and not a switch, unless the entry is a mask."""
    for path, value in leaves(batch):
        if ".".join(path) != ".".join(key) or not is_numeric(value) or not is_on_host(value):
            continue
        if family(value.dtype) != BOOL and _as_flags(value) is None:
            warn(
                f"pad takes the value to fill with, so {flag} pads with {flag:d}. Pass a number, "
                "or leave the key out of pad for no padding",
                path,
            )


def has_sequences(batch: Node, path: Path) -> bool:
    """Return whether the rows of the entry at `path` look like something that can be padded."""
    value = lookup(batch, path)
    kind, shape = STORED[type(value)], lookup(batch, path[:-1])._shape
    if not kind.is_list:
        return kind.is_ragged or (is_numeric(value) and value.ndim > len(shape))
    cells: Any = [kind.to_rows(value, shape)]
    for _ in shape:
        cells = chain.from_iterable(cells)
    return any(isinstance(cell, (list, tuple)) or has_dims(cell) for cell in cells)


def warn_of_skipped_multiple(
    multiple: int, named: Mapping[Path, Ndarray], unnamed: Mapping[Path, Ndarray]
) -> None:
    """Warn of each sequence that `pad_to_multiple_of` skipped because only `...` covers its key.

    `named` and `unnamed` have the row lengths of the padded entries. An entry counts as a sequence
    if its lengths vary, or are those of a named entry. Any other may well have a fixed size.
    """
    for path, lengths in unnamed.items():
        longest = lengths.max(initial=0)
        is_like_named = any(np.array_equal(lengths, other) for other in named.values())
        if longest % multiple and (is_like_named or lengths.min() < longest):
            warn(
                "pad_to_multiple_of applies only to the keys that pad names, and not to those "
                "under `...`. Name this key in pad too. To leave it unrounded, name it with "
                "Pad(multiple_of=1)",
                path,
            )


def warn_of_stale_mask(batch: Node, path: Path, padded: Mapping[Path, Placement]) -> None:
    """Warn if an entry beside the one at `path` is the mask of an earlier padding of its rows.

    `padded` has all the entries that were just padded from a `Ragged`. Entries on a GPU are not
    read, since that would wait for it.
    """
    parent, (lengths, width, left) = lookup(batch, path[:-1]), padded[path]
    shapes = {key: value.shape for key, value in parent._data.items() if is_numeric(value)}
    for key, shape in shapes.items():
        if len(shape) != lengths.ndim + 1 or (*path[:-1], key) in padded or not lengths.ndim:
            continue
        old, old_width = parent._data[key], shape[-1]
        if old_width < lengths.max(initial=0) or shape[:-1] != lengths.shape:
            continue
        flags = _as_flags(old) if family(old.dtype) in (BOOL, INTEGER) else None
        if flags is None or not np.array_equal(flags.sum(-1), lengths):
            continue
        sides = [s for s in (False, True) if (flags == sequence_mask(lengths, old_width, s)).all()]
        if old_width == width:
            is_stale = left not in sides
        else:  # it may still be the mask of another entry, or not be a mask at all
            users = [other for other in shapes.values() if other[: len(shape)] == shape]
            is_stale = bool(sides) and len(users) == 1
        if is_stale:
            warn(
                f"this looks like the mask of an earlier padding of {show_path(path)}, and does "
                f"not match the new one. Exclude it, and make it again with Pad(mask={key!r})",
                (*path[:-1], key),
            )
