"""Functions on lists that are nested once per batch dimension.

A *cell* is what the innermost lists hold for one row. A cell may itself be a list, so only the
batch size says where the nesting ends.
"""

from collections import UserList
from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any, Final

from ..._tree.node import ATOMIC
from ..._tree.values import describe

LIST_TYPES: Final = (list, UserList)
# As deep as the batch size says, so with no dimensions left it is the cell itself.
Nested = Any


def innermost_lists(rows: Nested, shape: Sequence[int]) -> list[Nested]:
    """Return the lists that hold the cells. Raise ValueError unless `rows` is nested as `shape`."""
    lists = [rows]
    for dim, size in enumerate(shape):
        if dim:
            lists = list(chain.from_iterable(lists))
        for item in lists:
            if not isinstance(item, LIST_TYPES) or len(item) != size:
                nesting = f" at depth {dim + 1}" if len(shape) > 1 else ""
                raise ValueError(
                    f"expected a list of {size}{nesting} for batch size {tuple(shape)}, got "
                    f"{describe(item)}. Give one item per row, or wrap a value that is the same "
                    "for all rows in Const"
                )
    return lists


def nested_shape(rows: Nested, ndim: int) -> tuple[int, ...]:
    """Return the sizes of up to `ndim` leading dimensions in which `rows` is rectangular."""
    shape: list[int] = []
    lists = [rows]
    for dim in range(ndim):
        if dim:
            lists = list(chain.from_iterable(lists))
        if not lists or any(
            not isinstance(x, LIST_TYPES) or len(x) != len(lists[0]) for x in lists
        ):
            break
        shape.append(len(lists[0]))
    return tuple(shape)


def nest(cells: list[Nested], shape: Sequence[int]) -> Nested:
    """Arrange a flat list of cells as `shape`. This is the reverse of `checked_cells`.

    With one dimension the result is `cells` itself, and with none it is the one cell.
    """
    if len(shape) < 2:
        return cells if shape else cells[0]
    for dim in range(len(shape) - 1, 0, -1):
        size = shape[dim]
        cells = [cells[i * size : (i + 1) * size] for i in range(prod(shape[:dim]))]
    return cells


def filled(cell: object, shape: Sequence[int]) -> Nested:
    """Return lists nested as `shape`, in which every cell is the same object, `cell`."""
    return nest([cell] * prod(shape), shape)


def copy_lists(rows: Nested, ndim: int) -> Nested:
    """Copy the outer `ndim` dimensions of `rows`. The cells are not copied."""
    if ndim <= 1:
        return list(rows) if ndim else rows
    return [copy_lists(row, ndim - 1) for row in rows]


def checked_cells(rows: Nested, shape: Sequence[int]) -> list[object]:
    """Return the cells in a new flat list. Raise ValueError unless `rows` is nested as `shape`."""
    if len(shape) == 1 and type(rows) is list and len(rows) == shape[0]:
        return rows.copy()
    return list(chain.from_iterable(innermost_lists(rows, shape))) if shape else [rows]


def locate_cells(
    rows: Nested, shape: Sequence[int], positions: Sequence[int]
) -> Iterator[tuple[Nested, int]]:
    """Return, for each position, the innermost list that holds the cell and its index there."""
    holders, offsets = [rows] * len(positions), positions
    for dim in range(1, len(shape)):
        width = prod(shape[dim:])
        holders = [holder[i // width] for holder, i in zip(holders, offsets, strict=True)]
        offsets = [i % width for i in offsets]
    return zip(holders, offsets, strict=True)


def join_lists(lists: Sequence[Nested], dim: int, stacks: bool) -> Nested:
    """Stack nested lists along `dim`, or concatenate them if `stacks` is False."""
    if dim:
        return [join_lists(rows, dim - 1, stacks) for rows in zip(*lists, strict=True)]
    return list(lists if stacks else chain.from_iterable(lists))


def is_flat_list(value: object) -> bool:
    """Return whether `value` is a plain list of `ATOMIC` objects, such as numbers and strings."""
    return type(value) is list and ATOMIC.issuperset(map(type, value))
