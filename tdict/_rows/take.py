"""Reading rows. The loops for the commonest indices spell out the plain array case."""

from typing import Any

import numpy as np
from torch import Size, Tensor

from .._core.errors import locate
from .._core.node import NESTED, NO_ROWS, N, Node, build
from .._core.rearrange import move, rearrange
from .selection import Gather, View, parse_index, slice_head


def take(node: N, index: Any) -> N:
    shape = node._shape
    if shape:
        cls = type(index)
        if cls is int:
            if -shape[0] <= index < shape[0]:
                return view_rows(node, index, NO_ROWS)
        elif cls is slice and index.step is None:
            start, stop = index.start, index.stop
            if (type(start) is int or start is None) and (type(stop) is int or stop is None):
                return view_rows(node, index, slice_head(index, shape[0]))
    op = parse_index(node, index)
    if isinstance(op, Gather) and op.checked:
        return gather_rows(node, op)
    return rearrange(node, op)


def view_rows(node: N, index: int | slice, head: Size, role: Any = None) -> N:
    """`head` is what the index leaves of the first dimension. The index is trusted."""
    shape = node._shape
    data: dict[str, Any] = {}
    for key, value in node._data.items():
        try:
            cls = type(value)
            if cls is Tensor:
                data[key] = value[index]
            elif cls is np.ndarray:
                data[key] = value[index, ...]
            elif isinstance(value, Node):
                data[key] = view_rows(value, index, head, value._role or NESTED)
            else:
                data[key] = move(value, View(shape, index, head), NO_ROWS)
        except Exception as error:
            locate(error, key)
            raise
    return build(type(node), data, head if len(shape) == 1 else head + shape[1:], role)


def gather_rows(node: N, op: Gather, role: Any = None) -> N:
    shape = node._shape
    extra = NO_ROWS if len(shape) == len(op.source) else shape[len(op.source) :]
    rows = op.rows
    data: dict[str, Any] = {}
    for key, value in node._data.items():
        try:
            cls = type(value)
            if cls is Tensor and value.is_cpu:
                try:
                    data[key] = value.index_select(0, rows)
                except RuntimeError:  # perhaps a dtype that it lacks
                    data[key] = op.tensor(value)
            elif cls is np.ndarray:
                data[key] = op.array(value)
            elif isinstance(value, Node):
                data[key] = gather_rows(value, op, value._role or NESTED)
            else:
                data[key] = move(value, op, extra)
        except Exception as error:
            locate(error, key)
            raise
    return build(type(node), data, op.shape + extra if extra else op.shape, role)
