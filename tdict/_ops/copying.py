"""Copies that share nothing, and copies that share all but a few leaves."""

import copy
from typing import Any

import numpy as np
from torch import Tensor

from .._core.admit import entries_of
from .._core.columns import copy_lists
from .._core.errors import MAX_DEPTH, locate, too_deep
from .._core.kinds import ARRAY, ATOMIC, BATCH, KINDS, MAPPING, expose
from .._core.node import NESTED, Column, N, Node, build, copy_levels
from .._core.objects import is_flat_list, open_up, refill
from .._ops.write import write_rows

Memo = dict[int, Any]


def clone(node: N, role: Any = None, memo: Memo | None = None, depth: int = 0) -> N:
    """With deepcopy's `memo`, parameters stay parameters and what is in it is not copied again."""
    data = node._data.copy()
    for key, value in data.items():
        try:
            if type(value) is Tensor and memo is None:
                data[key] = value.clone()
            elif isinstance(value, Node):
                data[key] = clone(value, value._role or NESTED, memo, depth)
            elif type(value) is np.ndarray and memo is None and not value.dtype.hasobject:
                data[key] = value.copy("K")
            else:
                data[key] = _clone_value(value, memo, depth)
        except Exception as error:
            locate(error, key)
            raise
    return build(type(node), data, node._shape, role)


def _clone_value(value: Any, memo: Memo | None, depth: int) -> Any:
    if type(value) in ATOMIC:
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, Tensor):
        return copy.deepcopy(value, memo) if _is_deep_copied(value, memo) else value.clone()
    if is_flat_list(value):
        return value.copy()
    if isinstance(value, Node):
        return clone(value, value._role, memo, depth + 1)
    contents = open_up(value)
    if contents is None:
        return value.copy("K") if KINDS[type(value)] == ARRAY else copy.deepcopy(value, memo)
    if KINDS[type(value)] == MAPPING and not isinstance(value, dict):
        return copy.deepcopy(value, memo)  # it may hold more than its items
    return refill(
        value, {key: _clone_value(item, memo, depth + 1) for key, item in contents.items()}
    )


def _is_deep_copied(tensor: Tensor, memo: Memo | None) -> bool:
    # Otherwise clone is better: deepcopy copies all the storage behind a view, and refuses a graph.
    return memo is not None and (id(tensor) in memo or (tensor.requires_grad and tensor.is_leaf))


def deep_copy(node: N, memo: Memo) -> N:
    kept = {key for key, value in node._data.items() if _is_kept(expose(value), memo)}
    rest = {key: value for key, value in node._data.items() if key not in kept}
    copied = clone(build(type(node), rest, node._shape), None, memo)._data
    data = {key: copied.get(key, value) for key, value in node._data.items()}
    result = build(type(node), data, node._shape)
    # Lightning casts a dataclass by copying it with its fields kept, and then assigning each. As
    # in any rebuild by a framework, those assignments may change dtypes.
    result.__dict__["_rebuilding"] = kept
    return result


def _is_kept(value: Any, memo: Memo) -> bool:
    return id(value) in memo and memo[id(value)] is value


def with_rows(node: N, index: Any, values: Any) -> N:
    result = copy_levels(node)
    _copy_named_leaves(result, values)
    write_rows(result, index, values, partial=True)
    return result


def _copy_named_leaves(level: Node, values: Any) -> None:
    data = level._data
    # What is not a mapping names every member of a tuple, or else is refused by the write.
    given = entries_of(values) if KINDS[type(values)] in (BATCH, MAPPING) else dict.fromkeys(data)
    for key in given.keys() & data.keys():
        value = data[key]
        if isinstance(value, Node):
            _copy_named_leaves(value, given[key])
        elif isinstance(value, Column):
            data[key] = Column(copy_lists(value.rows, len(level._shape)))
        elif isinstance(value, Tensor):
            data[key] = value.clone()
        elif isinstance(value, np.ndarray):
            data[key] = value.copy()
