"""Lists nested once per batch dimension."""

from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from .kinds import KINDS, LIST, describe

VIEW_LOCK: Final = (
    "this batch shares its arrays with the one it was taken from but has its own copy of this "
    "list, so the write would put that batch's rows out of step. Write through the original "
    "(batch[index] = value), or clone() this one first"
)
ALIAS_LOCK: Final = (
    "several rows are one and the same list, as [[x] * n] * m makes them, so the write would "
    "reach them all. Build each row separately, or clone() the batch first"
)
PROCESS_LOCK: Final = (
    "the arrays live in shared memory or in a file, which a list column cannot be written "
    "through to. Leave it out with batch.at[index].update(...), store it as a NumPy string "
    "array, or clone() the batch first"
)


def innermost_lists(rows: Any, shape: Sequence[int]) -> list[Any]:
    """The lists that hold the cells. Raises unless `rows` is nested as `shape` says."""
    level = [rows]
    for dim, size in enumerate(shape):
        if dim:
            level = list(chain.from_iterable(level))
        for item in level:
            if KINDS[type(item)] != LIST or len(item) != size:
                nesting = f" at depth {dim + 1}" if len(shape) > 1 else ""
                raise ValueError(
                    f"expected a list of {size}{nesting} for batch size {tuple(shape)}, got "
                    f"{describe(item)}. Give one item per row, or wrap a value that is the same "
                    "for all rows in Const"
                )
    return level


def nested_shape(rows: Any, ndim: int) -> tuple[int, ...]:
    """The sizes of the leading dimensions, `ndim` at most, in which `rows` is regular."""
    shape: list[int] = []
    level = [rows]
    for dim in range(ndim):
        if dim:
            level = list(chain.from_iterable(level))
        if not level or any(KINDS[type(x)] != LIST or len(x) != len(level[0]) for x in level):
            break
        shape.append(len(level[0]))
    return tuple(shape)


def cells_of(rows: Any, ndim: int) -> list[Any]:
    cells = [rows]
    for _ in range(ndim):
        cells = list(chain.from_iterable(cells))
    return cells


def nest(cells: list[Any], shape: Sequence[int]) -> Any:
    """The reverse of `cells_of`."""
    if not shape:
        return cells[0]
    for dim in range(len(shape) - 1, 0, -1):
        size = shape[dim]
        cells = [cells[i * size : (i + 1) * size] for i in range(prod(shape[:dim]))]
    return cells


def filled(cell: Any, shape: Sequence[int]) -> Any:
    return nest([cell] * prod(shape), shape)


def copy_lists(rows: Any, ndim: int) -> Any:
    """New lists over the same cells."""
    if ndim <= 1:
        return list(rows) if ndim else rows
    return [copy_lists(row, ndim - 1) for row in rows]


def pick(rows: Any, position: Sequence[int]) -> Any:
    for i in position:
        rows = rows[i]
    return rows


def object_array(cells: Sequence[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Unlike np.array, it never looks inside a cell."""
    return np.fromiter(cells, dtype=object, count=len(cells)).reshape(shape)
