"""Splitting the value that a user gave for one entry into its rows.

`lead` is the shape of the rows that are being added: `()` for one row, `(n,)` for several, and
`(T, envs)` for several steps of several environments. A *cell* is the value of one row.
"""

from math import prod
from typing import Any, Literal, TypeGuard

import numpy as np
from torch import Size

from ..._arrays.backend import Array, check_unmasked, is_array, is_tensor
from ..._arrays.torch_private import is_jagged
from ..._kinds.column.nested_lists import LIST_TYPES
from ..._kinds.ragged import access
from ..._kinds.ragged.array import AnyRagged, Ragged
from ..._ops.take import take
from ..._tree.errors import MAX_DEPTH, add_path, too_deep
from ..._tree.node import ATOMIC, Node, Struct
from ..._tree.structs import is_struct, struct_type, unflatten_struct
from ..._tree.values import describe, entries_of, has_keys, holds_rows, types_of, unwrap
from ..._tree.walk import unbind_first

# One entry of some rows: an array or a `Ragged` with one batch dimension, or a list of cells.
Rows = Array | AnyRagged | list[Any]


def rows_of(value: object, lead: Size) -> Rows:
    """Return `value` with one dimension of rows. Numbers that are in an array stay in one."""
    check_unmasked(whole := unwrap(value))
    if not lead and _is_packed(whole):
        return whole[None]
    if lead and holds_rows(value):
        whole = Ragged(whole) if is_jagged(whole) else whole
        if isinstance(whole, Ragged) and access.batch_size_of(whole) == lead:
            return access.flatten_rows(whole)
        if _is_packed(whole) and whole.shape[: len(lead)] == lead:
            return whole.reshape(prod(lead), *whole.shape[len(lead) :])
    return cells_of(value, lead, is_leaf=True)


def _is_packed(value: object) -> TypeGuard[Array]:
    """Return whether `value` is a dense array of anything but strings and objects."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUST"
    return is_tensor(value) and not value.is_nested


def cells_of(value: Any, lead: Size, depth: int = 0, is_leaf: bool = False) -> list[Any]:
    """Return the cell of each row, in C order.

    A dict or a structure, such as a vector environment's `info`, is split member by member. If
    the entry `is_leaf`, and so holds numbers or text, a tuple has one item for each row.
    """
    if not lead or value is None or not holds_rows(value):
        return [_as_cell(value)] * prod(lead)
    if isinstance(value, Node) and value._shape[:1] == lead[:1]:
        parts: Any = [_as_cell(row) for row in unbind_first(value)]
    elif has_keys(value := unwrap(value)) and not (
        (is_leaf and type(value) is tuple) or _is_tuple_of_rows(value, lead[0])
    ):
        return _split_members(value, lead, depth)
    else:
        parts = value.unbind() if is_jagged(value) else value
    has_rows = isinstance(parts, (*LIST_TYPES, tuple, Ragged)) or (is_array(parts) and parts.ndim)
    if not has_rows or len(parts) != lead[0]:
        raise _lead_error(value, lead)
    if len(lead) == 1:
        is_strings = isinstance(parts, np.ndarray) and not _is_packed(parts) and parts.ndim == 1
        return parts.tolist() if is_strings else list(parts)
    try:
        return [cell for part in parts for cell in cells_of(part, lead[1:], depth, is_leaf)]
    except ValueError:
        raise _lead_error(value, lead) from None


def _as_cell(value: object) -> object:
    """Return a stored value as the user would write it, with dicts in place of plain batches."""
    if type(value) is Node._untyped and not value._shape:
        return {key: _as_cell(member) for key, member in value._data.items()}
    return unwrap(value)


def _is_tuple_of_scalars(value: object) -> bool:
    """Return whether `value` is a plain tuple whose members cannot have rows of their own."""
    return type(value) is tuple and all(
        type(member) in ATOMIC or getattr(member, "ndim", None) == 0 for member in value
    )


def form_of_tuple(value: object, lead: Size) -> Literal["scalars", "sequences"] | None:
    """Return what `value` has for each row, if it is a tuple that cannot be a structure.

    Gymnasium batches a `Text` space as `("a", "b")`, and a `Sequence` space as `((1, 2), (7,))`.
    """
    if isinstance(value, Struct) and 0 < len(value._shape) < len(lead) and value._shape[0]:
        value = unwrap(take(value, 0))  # such steps, stacked
    if not lead or type(value) is not tuple:
        return None
    if _is_tuple_of_scalars(value):
        return "scalars"
    is_nested = all(map(_is_tuple_of_scalars, value))
    has_text = is_nested and any(isinstance(item, str) for member in value for item in member)
    return "sequences" if is_nested and not has_text else None


def _is_tuple_of_rows(value: object, count: int) -> bool:
    """Return whether `value` is a tuple with an item for each of `count` rows, and no structure.

    Gymnasium batches its `Text` and `Sequence` spaces that way, so the items are all of one type.
    """
    if type(value) is not tuple or len(value) != count:
        return False
    if all(map(is_array, value)):
        raise TypeError(
            f"a tuple of {count} arrays may hold one for each row, or be a structure whose members "
            "have rows. Pass a list for the first, or a dict for the second"
        )
    return len(types_of(value)) == 1 or _is_tuple_of_scalars(value)


def _split_members(value: Any, lead: Size, depth: int) -> list[object]:
    """Return a dict or a structure like `value` for each row."""
    if depth > MAX_DEPTH:
        raise too_deep()
    members = {}
    for key, member in (value if isinstance(value, dict) else entries_of(value)).items():
        try:
            members[key] = cells_of(member, lead, depth + 1)
        except ValueError as error:
            raise add_path(error, str(key)) from None
    rows = [{key: cells[i] for key, cells in members.items()} for i in range(prod(lead))]
    if is_struct(value):
        return [unflatten_struct(struct_type(value), row) for row in rows]
    return list(rows)


def _lead_error(value: object, lead: Size) -> ValueError:
    return ValueError(
        f"expected a value for each row, with the shape {tuple(lead)} in front, got "
        f"{describe(value)}. Check the buffer's envs=, name a tuple of sequences in as_ragged, or "
        "wrap a value that all rows share in Const"
    )
