"""Replacing every array in a batch by one with the same rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .columns import VIEW_LOCK, copy_lists
from .errors import locate
from .kinds import ARRAYS, KINDS, is_numeric
from .memory import may_overlap
from .node import NESTED, Column, Entries, N, Node, build
from .objects import is_numeric_array, map_inside

# A list column or non-numeric ndarray in a result: its level's entries and key, the value it had
# in the source, and the level's number of batch dimensions.
Passenger = tuple[Entries, str, Any, int]


def convert(
    node: N, fn: Callable[[Any], Any], wanted: Callable[[Any], bool] = is_numeric_array
) -> N:
    """Apply `fn` to each array, those in list columns and constants too. Results are trusted."""
    passengers: list[Passenger] = []
    result = _convert(node, fn, wanted, passengers, None)
    if passengers:
        seat_passengers(node, result, passengers)
    return result


def _convert(
    node: N,
    fn: Callable[[Any], Any],
    wanted: Callable[[Any], bool],
    passengers: list[Passenger],
    role: Any,
) -> N:
    data: Entries = {}
    for key, value in node._data.items():
        try:
            if type(value) is Tensor:
                data[key] = fn(value)
            elif isinstance(value, Node):
                data[key] = _convert(value, fn, wanted, passengers, value._role or NESTED)
            else:
                data[key] = map_inside(value, fn, wanted)
                if is_passenger(value, wanted):
                    passengers.append((data, key, value, len(node._shape)))
        except Exception as error:
            locate(error, key)
            raise
    return build(type(node), data, node._shape, role)


def is_passenger(value: Any, wanted: Callable[[Any], bool]) -> bool:
    return type(value) is Column or not (is_numeric(value) or wanted(value))


def seat_passengers(source: Node, result: Node, passengers: list[Passenger]) -> None:
    """Share the lists and text arrays if the result shares other arrays, and else copy them.

    A row write on the result then never reaches the source's names and misses its tensors.
    """
    if torch.compiler.is_compiling():
        return
    shares = _shares_arrays(source, result, {id(value) for _, _, value, _ in passengers})
    for data, key, original, ndim in passengers:
        value = data[key]
        if type(value) is Column and not (shares and value is original):
            data[key] = Column(copy_lists(value.rows, ndim), VIEW_LOCK if shares else None)
        elif value is original and isinstance(value, np.ndarray) and not shares:
            data[key] = value.copy()


def _shares_arrays(source: Node, result: Node, skipped: set[int]) -> bool:
    for key, value in source._data.items():
        new = result._data[key]
        if isinstance(value, Node):
            if _shares_arrays(value, new, skipped):
                return True
        elif KINDS[type(value)] in ARRAYS and id(value) not in skipped and may_overlap(value, new):
            return True
    return False


def arrays_in(node: Node, wanted: Callable[[Any], bool] = is_numeric_array) -> list[Any]:
    """The arrays that `convert` would visit, in the same order."""
    found: list[Any] = []

    def note(array: Any) -> Any:
        found.append(array)
        return array

    for key, value in node._data.items():
        try:
            if type(value) is Tensor:
                found.append(value)
            elif isinstance(value, Node):
                found += arrays_in(value, wanted)
            else:
                map_inside(value, note, wanted)
        except ValueError as error:
            locate(error, key)
            raise
    return found


def replace_arrays(node: N, arrays: list[Any], wanted: Callable[[Any], bool]) -> N:
    """Put `arrays` in the places of those that `arrays_in` listed."""
    remaining = iter(arrays)
    return convert(node, lambda _: next(remaining), wanted)
