"""Allocating rows, and growing the first dimension in place."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Size, Tensor

from .._core.admit import as_int, require_rows
from .._core.arrays import allocate_like
from .._core.columns import copy_lists, filled
from .._core.errors import locate
from .._core.kinds import ARRAYS, KINDS, stored_leaves
from .._core.mapped import is_file_backed
from .._core.memory import shared_storage
from .._core.node import NESTED, Column, N, Node, become, build
from .._core.rearrange import RowOp, rearrange
from .take import take
from .write import write_rows


class Zeros(RowOp):
    def __init__(self, source: Size, shape: Size) -> None:
        self.source = source
        self.shape = shape

    def tensor(self, tensor: Tensor) -> Any:
        return allocate_like(tensor, self.shape + tensor.shape[len(self.source) :])

    def array(self, array: NDArray[Any]) -> Any:
        return allocate_like(array, (*self.shape, *array.shape[len(self.source) :]))

    def column(self, column: Column, extra: Size) -> Column:
        return Column(filled(None, self.shape + extra))


def new_zeros(node: N, shape: Size) -> N:
    return rearrange(node, Zeros(node._shape, shape))


class _Reallocate(Zeros):
    """Private arrays with room for `capacity` rows. Lists grow by themselves, and get no room."""

    def __init__(self, source: Size, capacity: int) -> None:
        super().__init__(source, Size((capacity, *source[1:])))

    def tensor(self, tensor: Tensor) -> Any:
        result = super().tensor(tensor)
        result[: len(tensor)] = tensor
        return result

    def array(self, array: NDArray[Any]) -> Any:
        result = super().array(array)
        result[: len(array)] = array
        return result

    def column(self, column: Column, extra: Size) -> Column:
        return Column(copy_lists(column.rows, len(self.source) + len(extra)))


class _Reserve:
    """The storage of a batch that has grown. The batch's arrays are views of its first rows."""

    def __init__(self, store: Node) -> None:
        self.store = store
        self.columns = _columns(store)
        # The batch's values as last handed out, and how many references its lists had then.
        self.entries: list[Any] = []
        self.holders: list[int] = []

    def count_holders(self) -> list[int]:
        return [
            sys.getrefcount(held) for column, _ in self.columns for held in (column, column.rows)
        ]

    def still_serves(self, node: Node) -> bool:
        """Not once an entry has changed, or a list is held by someone who must not see it grow."""
        if self.columns and self.count_holders() != self.holders:
            return False
        now = _entries(node, [])
        return len(now) == len(self.entries) and all(map(operator.is_, now, self.entries))


def _entries(node: Node, found: list[Any]) -> list[Any]:
    for key, value in node._data.items():
        found += (key, value)
        if isinstance(value, Node):
            _entries(value, found)
    return found


def _columns(node: Node) -> list[tuple[Column, Size]]:
    """Each list column, with the shape of one of its rows."""
    found = []
    for value in node._data.values():
        if isinstance(value, Node):
            found += _columns(value)
        elif isinstance(value, Column):
            found.append((value, node._shape[1:]))
    return found


def _first_rows(store: N, count: int, role: Any = None) -> N:
    data = store._data.copy()
    for key, value in data.items():
        if type(value) is Tensor or KINDS[type(value)] in ARRAYS:
            data[key] = value[:count]
        elif isinstance(value, Node):
            data[key] = _first_rows(value, count, value._role or NESTED)
    return build(type(store), data, Size((count, *store._shape[1:])), role)


def check_top_level(node: Node) -> None:
    if node._role is not None:
        raise ValueError(
            "cannot resize a batch that is nested in another, whose other entries would keep "
            "their length. Resize the outer batch, or a copy() of this one"
        )


def _check_private(node: Node) -> None:
    check_top_level(node)
    for path, value in stored_leaves(node):
        if isinstance(value, (Tensor, np.ndarray)) and (
            shared_storage(value) is not None or is_file_backed(value)
        ):
            message = (
                "cannot resize a batch in shared memory or in a file, which would be left "
                "behind. Resize a clone(), or allocate all the rows first and write into them"
            )
            raise locate(ValueError(message), *path)


def grow(node: Node, added: int, value: Any = None, *, one_row: bool = False) -> None:
    """Add rows that hold `value`, or zeros."""
    count = require_rows(node)
    total = count + added
    reserve: _Reserve | None = node.__dict__.get("_reserve")
    if (
        reserve is None
        or node._role
        or total > reserve.store._shape[0]
        or not reserve.still_serves(node)
    ):
        _check_private(node)
        reserve = _Reserve(rearrange(node, _Reallocate(node._shape, max(total, 2 * count))))
    _set_list_lengths(reserve.columns, total)
    if value is not None:
        try:
            write_rows(reserve.store, count if one_row else slice(count, total), value)
        except BaseException:
            _set_list_lengths(reserve.columns, count)
            raise
    _show(node, reserve, total)
    node.__dict__["_reserve"] = reserve
    reserve.holders = reserve.count_holders()


def _show(node: Node, reserve: _Reserve, count: int) -> None:
    grown = _first_rows(reserve.store, count)
    become(node, grown._data, grown._shape)
    reserve.entries = _entries(node, [])


def _set_list_lengths(columns: Sequence[tuple[Column, Size]], count: int) -> None:
    for column, row_shape in columns:
        del column.rows[count:]
        column.rows += filled(None, (count - len(column.rows), *row_shape))


def forget_reserve(node: Node) -> None:
    node.__dict__.pop("_reserve", None)


def resize(node: Node, count: int) -> None:
    count, current = as_int(count), require_rows(node)
    if count < 0:
        raise ValueError(f"the number of rows cannot be negative, got {count}")
    if count >= current:
        grow(node, count - current)
        return
    _check_private(node)
    # New storage, so that later rows never overwrite what earlier views still show.
    kept = take(node, slice(count))
    kept = rearrange(kept, _Reallocate(kept._shape, count))
    become(node, kept._data, kept._shape)
    forget_reserve(node)
