"""Choosing an entry's type from its first rows, and a wider one when later rows do not fit.

A dtype is a *guess* if it came from plain numbers, or is `int64` in a batch, which a join may have
made from such numbers. An array in a single row states its dtype.
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size

from ..._arrays.backend import Array, is_array, is_numeric, is_tensor
from ..._arrays.dtypes import (
    FLOAT,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    DType,
    family,
    is_number_type,
    numbers_dtype,
    torch_dtype,
)
from ..._kinds.column.nested_lists import LIST_TYPES
from ..._kinds.constant import Const
from ..._kinds.dense.promotion import wider_dtype
from ..._kinds.ragged import access
from ..._kinds.ragged.array import Ragged
from ..._tree.errors import MAX_DEPTH, add_path
from ..._tree.node import NO_ROWS, Path
from ..._tree.rounding import moves_large_numbers
from ..._tree.values import check_lists, describe, types_of
from .entry_types import (
    Constant,
    Dense,
    EntryType,
    Numbers,
    Objects,
    Sequences,
    Text,
    Undecided,
    are_blank,
    as_ragged,
    stacked,
)
from .splitting import Rows, rows_of


class Hints(NamedTuple):
    """What the options say about one entry. `RowChecker` explains them."""

    path: Path
    for_shards: bool
    is_ragged: bool
    dtype: DType | None
    floats: torch.dtype | None
    is_filled: bool
    may_widen: bool


def type_for(rows: Rows, hints: Hints, *, is_batch: bool) -> EntryType:
    """Return the type that the first `rows` of an entry call for."""
    check_lists(rows)
    may_vary = hints.is_ragged or hints.for_shards
    if are_blank(rows) and (may_vary or isinstance(rows, Ragged)):
        return Undecided(
            is_ragged=hints.is_ragged or not hints.for_shards, is_filled=hints.is_filled
        )
    if _are_strings(rows):
        return Text() if may_vary or isinstance(rows, Ragged) else Objects()
    if isinstance(rows, Ragged) or hints.is_ragged:
        return _numbers(Sequences, _values_of_sequences(rows, hints), rows, hints, is_batch)
    if isinstance(rows, list) and hints.for_shards and all(map(_is_sequence, rows)):
        try:
            return _numbers(Sequences, access.storage_of(as_ragged(rows)), rows, hints, is_batch)
        except (TypeError, ValueError):
            return Objects()
    if isinstance(rows, list) and not _starts_with_number(rows):
        return Objects()
    array = rows if is_array(rows) else stacked(rows, hints.path)
    if is_tensor(array) or array.dtype.newbyteorder("=") in TORCH_DTYPES:
        return _numbers(Dense, array, rows, hints, is_batch)
    if hints.for_shards and array.dtype.kind not in "OUST" and not array.dtype.hasobject:
        native = array.dtype.newbyteorder("=")  # such as a time or a record
        return _of_dtype(Dense, native, array.shape[1:], hints, is_guess=False)
    return Objects()


def _are_strings(rows: Rows) -> bool:
    if isinstance(rows, Ragged):
        return access.is_text(rows)
    return isinstance(rows, list) and all(issubclass(cls, str) for cls in types_of(rows))


def _is_sequence(cell: object) -> bool:
    return isinstance(cell, (*LIST_TYPES, tuple)) or (is_array(cell) and cell.ndim > 0)


def _starts_with_number(cells: list[Any]) -> bool:
    """Return whether the first item inside `cells` is a number, an array or a NumPy scalar."""
    first: Any = cells
    for _ in range(MAX_DEPTH):
        first = first[0] if isinstance(first, LIST_TYPES) and first else first
    return is_number_type(type(first)) or is_array(first) or isinstance(first, np.generic)


def _values_of_sequences(rows: Rows, hints: Hints) -> Array:
    try:
        return access.storage_of(as_ragged(rows))
    except TypeError as error:
        raise TypeError(
            f"as_ragged needs strings, or sequences of numbers that differ only in length, got "
            f"{describe(rows[0])}. Pass as_list={'.'.join(hints.path)!r} in its place"
        ) from error


def _plain_types(rows: Rows) -> set[type]:
    """Return the types of the numbers in nested lists, or nothing if there are arrays inside."""
    items: Any = rows if isinstance(rows, list) else []
    while (types := types_of(items)) and all(issubclass(t, (*LIST_TYPES, tuple)) for t in types):
        items = list(chain.from_iterable(items))
    return types if all(map(is_number_type, types)) else set()


def _natural_dtype(values: Array, plain_types: set[type]) -> torch.dtype:
    """Return the dtype that a join gives to `values`, which were read from these types."""
    dtype = numbers_dtype(plain_types) if plain_types else torch_dtype(values.dtype)
    if plain_types and moves_large_numbers(values, dtype):
        return torch.promote_types(dtype, torch.float64)
    return dtype


def _numbers(
    cls: type[Numbers], values: Array, rows: Rows, hints: Hints, is_batch: bool
) -> Numbers:
    """Return a type of class `cls` for `rows`, whose numbers are `values`."""
    plain_types = _plain_types(rows)
    natural = _natural_dtype(values, plain_types)
    is_numpy = not is_tensor(values) and all(issubclass(t, np.generic) for t in plain_types)
    dtype = NUMPY_DTYPES[natural] if is_numpy and hints.for_shards else natural
    is_guess = bool(plain_types) or (is_batch and natural is torch.int64)
    return _of_dtype(cls, dtype, values.shape[1:], hints, is_guess=is_guess)


def _of_dtype(
    cls: type[Numbers], dtype: DType, shape: tuple[int, ...], hints: Hints, *, is_guess: bool
) -> Numbers:
    """Return a type of class `cls`, with `dtype` unless the options ask for another."""
    if (asked := _asked(dtype, hints)) is not None:
        return cls(hints.path, asked, shape, is_guess=False, is_asked=True)
    return cls(hints.path, dtype, shape, is_guess=is_guess and hints.may_widen, is_asked=False)


def _asked(dtype: DType, hints: Hints) -> DType | None:
    """Return the dtype that the options give to values of `dtype`, or None."""
    if family(dtype) is None:
        return None
    return hints.floats if hints.dtype is None and family(dtype) == FLOAT else hints.dtype


def default_type(example: object, hints: Hints) -> EntryType:
    """Return the type for an entry that has had no value, like `example` if that has a type."""
    entry = type_for(rows_of(example, NO_ROWS), hints, is_batch=False)
    if not isinstance(entry, Undecided):
        return entry
    if example is None:
        return Objects()
    return _of_dtype(Sequences, torch.int64, (), hints, is_guess=False)


def stored_type(entry: object, hints: Hints, *, is_guess: bool) -> EntryType:
    """Return the type of the rows in `entry`, a leaf of a batch that was stored earlier."""
    if isinstance(entry, Const):
        return Constant(entry)
    if isinstance(entry, Ragged) and access.is_text(entry):
        return Text()
    if isinstance(entry, Ragged) and is_guess and not hints.for_shards and are_blank(entry):
        return Undecided(is_ragged=True, is_filled=hints.is_filled)
    values = access.storage_of(entry) if isinstance(entry, Ragged) else entry
    if not is_array(values):
        return Objects()
    cls = Sequences if isinstance(entry, Ragged) else Dense
    dtype, asked = values.dtype, _asked(values.dtype, hints)
    if hints.dtype is not None and asked is not None and torch_dtype(asked) != torch_dtype(dtype):
        message = f"the rows so far hold {dtype}, not {asked}. Resume with the same options"
        raise add_path(ValueError(message), *hints.path)
    return cls(hints.path, dtype, values.shape[1:], is_guess=is_guess, is_asked=asked is not None)


def widened(entry: Numbers, old: Any, new: object, lead: Size, hints: Hints) -> Numbers | None:
    """Return a type like `entry` that holds its `old` rows and the `new` ones, or None."""
    values = entry.numbers_in(new, lead)
    if not is_numeric(values):
        return None
    natural = _natural_dtype(values, _plain_types(rows_of(new, lead)))
    wider = wider_dtype(access.packed(old)[0] if isinstance(old, Ragged) else old, values, natural)
    if wider == torch_dtype(entry.dtype):
        return None
    dtype = wider if isinstance(entry.dtype, torch.dtype) else NUMPY_DTYPES.get(wider, wider)
    return _of_dtype(type(entry), dtype, entry.shape, hints, is_guess=True)
