"""Allocating rows, and growing the first dimension in place."""

import operator
from collections.abc import Callable
from operator import itemgetter

from torch import Size

from .._arrays.mapped import is_file_backed
from .._arrays.memory import shared_storage
from .._tree.admit import as_int, require_rows
from .._tree.errors import locate
from .._tree.kind import STORED, Fill, own_arrays
from .._tree.node import N, Node, is_nested, replace_contents
from .._tree.walk import leaves, rebuild
from .._tree.write import OutOfRoom
from .take import take


def new_zeros(node: N, shape: Size, fill: Fill = lambda dtype: 0) -> N:
    ndim = len(node._shape)
    return rebuild(node, lambda v: STORED[type(v)].blank(v, ndim, shape, fill), shape=shape)


def _reserve_for(node: N, capacity: int) -> N:
    """Private storage with room for `capacity` rows. A batch that has grown is a view of it."""
    shape = Size((capacity, *node._shape[1:]))
    return rebuild(node, lambda v: STORED[type(v)].reserve(v, capacity), shape=shape)


def _first_rows(reserve: N, count: int) -> N:
    def first(value: object) -> object:
        return STORED[type(value)].first_rows(value, count)

    shape = Size((count, *reserve._shape[1:]))
    return rebuild(reserve, first, itemgetter(slice(count)), None, shape, True)


def _entries(node: Node, found: list[object]) -> list[object]:
    data = node._data
    found += data
    found += data.values()
    for value in data.values():
        if isinstance(value, Node):
            _entries(value, found)
    return found


def check_top_level(node: Node) -> None:
    if is_nested(node):
        raise ValueError(
            "cannot resize a batch that is nested in another, whose other entries would keep "
            "their length. Resize the outer batch, or a copy() of this one"
        )


def _check_private(node: Node) -> None:
    for path, value in leaves(node):
        if any(shared_storage(a) is not None or is_file_backed(a) for a in own_arrays(value)):
            message = (
                "cannot resize a batch in shared memory or in a file, which would be left "
                "behind. Resize a clone(), or allocate all the rows first and write into them"
            )
            raise locate(ValueError(message), *path)


def grow(node: Node, added: int, fill: Callable[[Node, int], None] | None = None) -> None:
    """Add rows of zeros. `fill` gets the longer batch first, and its first new row's number."""
    count = require_rows(node)
    total = count + added
    if node._nested or node._holders:
        check_top_level(node)
    # With the reserve are the entries as last handed out. It serves until one of them changes.
    reserve, shown = node.__dict__.pop("_reserve", (None, []))
    now = _entries(node, [])
    if (
        reserve is None
        or total > reserve._shape[0]
        or len(now) != len(shown)
        or not all(map(operator.is_, now, shown))
    ):
        _check_private(node)
        reserve, shown = _reserve_for(node, max(total, 2 * count)), []
    try:
        grown = _first_rows(reserve, total)
        if fill is not None:
            fill(grown, count)
        replace_contents(node, grown)
    except OutOfRoom:
        _first_rows(reserve, count)
        return grow(node, added, fill)  # now that it has no reserve
    except BaseException as error:
        if node._shape[0] == count:
            _first_rows(reserve, count)  # takes the new rows off the lists
        if isinstance(error, Exception):  # nothing was written, so the spare rows are still blank
            node.__dict__["_reserve"] = reserve, shown
        raise
    node.__dict__["_reserve"] = reserve, _entries(node, [])


def forget_reserve(node: Node) -> None:
    node.__dict__.pop("_reserve", None)


def resize(node: Node, count: int) -> None:
    count, current = as_int(count), require_rows(node)
    if count < 0:
        raise ValueError(f"the number of rows cannot be negative, got {count}")
    if count >= current:
        return grow(node, count - current)
    check_top_level(node)
    _check_private(node)
    # New storage, so that later rows never overwrite what earlier views still show.
    replace_contents(node, _first_rows(_reserve_for(take(node, slice(count)), count), count))
    forget_reserve(node)
