"""Functions on a value of any kind. Most of them look up its `Kind`, and call that."""

from __future__ import annotations

from collections import UserList
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._arrays.backend import (
    A,
    Array,
    Ndarray,
    check_unmasked,
    copy_array,
    is_bytewise,
    is_numeric,
)
from .errors import MAX_DEPTH, too_deep
from .kind import KINDS, Join, Memo, Visit, Wanted
from .node import ATOMIC, Entries, Node


def unwrap(value: object) -> Any:
    """Return what the user sees of a stored value."""
    return KINDS[type(value)].unwrap(value)


def unbox(value: object) -> object:
    """Return a sample's object without its box, or a jagged tensor in torch's form."""
    return KINDS[type(value)].unbox(value)


def is_table_column(value: object) -> bool:
    """Return whether `value` is a pandas, polars or Arrow column."""
    return (kind := KINDS[type(value)]).is_foreign and not kind.has_keys


def read_table_column(value: object) -> Any:
    """Convert a table's column as `from_table` would. Return any other value as it is."""
    return KINDS[type(value)].read_table_column(value)


def describe(value: object) -> str:
    """Return a phrase that names `value` in an error message."""
    return KINDS[type(value)].describe(value)


def summary(value: object) -> str:
    """Return the line that shows `value` in a batch's `repr`."""
    return KINDS[type(value)].summary(value)


def entries_of(value: object) -> Entries:
    """Return the entries of a node, mapping or structure. The caller must not change the dict."""
    return KINDS[type(value)].entries(value)


def has_keys(value: object) -> bool:
    """Return whether `value` is a node, or would be stored as one."""
    return KINDS[type(value)].has_keys


def is_mapping(value: object) -> bool:
    """Return whether `value` is a batch or a mapping, as opposed to a structure or a leaf."""
    return KINDS[type(value)].is_mapping


def is_numeric_or_moves(value: object) -> bool:
    """Return whether `value` is a numeric array, or an unknown object with a `to` method."""
    return is_numeric(value) or (KINDS[type(value)] is KINDS.other and hasattr(type(value), "to"))


def is_none(value: object) -> bool:
    """Return whether `value` is None, bare or as a constant."""
    return value is None or (not holds_rows(value) and unwrap(value) is None)


def holds_rows(value: object) -> bool:
    """Return False for a constant, and for a node that holds only constants."""
    if isinstance(value, Node):
        return any(holds_rows(member) for member in value._data.values())
    return KINDS[type(value)].has_rows


def same(first: object, second: object, depth: int = 0) -> bool:
    """Return whether two values of any kinds hold equal data. NaN equals NaN."""
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    return first is second or KINDS[type(first)].equal(first, second, depth)


def clone_value(value: object, memo: Memo | None = None, depth: int = 0) -> object:
    """Return a deep copy of a value of any kind."""
    if depth > MAX_DEPTH:
        raise too_deep()
    return value if type(value) in ATOMIC else KINDS[type(value)].clone(value, memo, depth)


def check_lists(value: object, depth: int = 0) -> None:
    """Raise if `value`, or a list or tuple inside it, contains itself or is a masked array.

    NumPy drops such masks, and follows every branch of a cycle until memory runs out.
    """
    check_unmasked(value)
    if isinstance(value, (list, tuple, UserList)) and not ATOMIC.issuperset(map(type, value)):
        if depth > MAX_DEPTH:
            raise too_deep()
        for item in value:
            check_lists(item, depth + 1)


def as_ndarray(value: object, dtype: DTypeLike | None = None) -> Ndarray:
    """Return `np.asarray` of a user's value, after `check_lists`."""
    check_lists(value)
    return np.asarray(value, dtype)


def map_inside(value: object, visit: Visit, others: Sequence[object] = (), depth: int = 0) -> Any:
    """Apply `visit.fn` to `value` if it is wanted, and otherwise to the wanted values inside it.

    Return `value` itself if nothing changed.
    """
    if visit.wanted(value):
        result = visit.fn(value, *others)
        lost_array = isinstance(result, np.generic) and isinstance(value, np.ndarray)
        return np.asarray(result) if lost_array else result
    if depth > MAX_DEPTH:
        raise too_deep()
    return KINDS[type(value)].map_inside(value, visit, others, depth)


def append_to(found: list[A], array: A) -> A:
    """Append `array` to `found` and return it, so that a map can collect arrays."""
    found.append(array)
    return array


def arrays_in(value: object, wanted: Wanted = is_numeric) -> list[Array]:
    """Return the arrays that `map_inside` would visit, in the same order."""
    found: list[Array] = []
    map_inside(value, Visit(partial(append_to, found), wanted))
    return found


def copy_arrays_in(value: object) -> object:
    """Return `value` with a copy of each array inside it. Other objects are not copied."""
    return value if type(value) in ATOMIC else map_inside(value, Visit(copy_array, is_bytewise))


def join_values(values: Sequence[object], types: set[type], join: Join) -> object:
    """Join `values` by the first of their kinds that accepts them, or else as a list column."""
    if any(KINDS[cls].is_boxed for cls in types):
        values = list(map(unbox, values))
        types = types_of(values)
    for cls in sorted(types, key=lambda cls: not KINDS[cls].is_ragged):
        if (joined := KINDS[cls].join(values, types, join)) is not None:
            return joined
    return KINDS[list].join(values, types, join)


def types_of(values: Iterable[object]) -> set[type]:
    """Return the set of the values' exact types."""
    return set(map(type, values))
