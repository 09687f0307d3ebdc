"""Reading rows. The loops for the commonest indices spell out the plain array case."""

from typing import Any, Final

import numpy as np
from numpy import ndarray
from torch import Size, Tensor, int64
from torch import bool as torch_bool
from torch.compiler import is_dynamo_compiling

from .._core.errors import locate
from .._core.node import NESTED, NO_ROWS, N, Node, build
from .._core.rearrange import move, rearrange
from .selection import Gather, View, parse_index, slice_head

_INT64: Final = np.dtype(np.int64)


def take(node: N, index: Any) -> N:
    shape = node._shape
    if shape:
        cls = type(index)
        if cls is int:
            if -shape[0] <= index < shape[0]:
                return view_rows(node, index, NO_ROWS, None)
        elif cls is slice:
            start, stop = index.start, index.stop
            is_plain = (type(start) is int or start is None) and (type(stop) is int or stop is None)
            if is_plain and index.step is None:
                return view_rows(node, index, slice_head(index, shape[0]), None)
        elif not is_dynamo_compiling() and (op := _hopeful_gather(node, index)) is not None:
            try:
                return gather_rows(node, op, None)
            except (IndexError, RuntimeError):
                pass  # negative rows, or an error that the full parse words better
    return rearrange(node, parse_index(node, index))


def _hopeful_gather(node: Node, index: Any) -> Gather | None:
    """A gather that leaves the range check to the first leaf, if that leaf will make one."""
    first: Any = node
    while isinstance(first, Node):
        first = next(iter(first._data.values()), None)
    if not (type(first) is ndarray or (type(first) is Tensor and first.is_cpu)) or 0 in first.shape:
        return None
    cls = type(index)
    if cls is Tensor and index.is_cpu:
        if index.dtype is int64:
            return Gather(node._shape, index) if index.ndim == 1 else None
        if index.dtype is torch_bool and index.shape == (node._shape[0],):
            return Gather(node._shape, index.nonzero(as_tuple=True)[0])
    elif cls is ndarray or (cls is list and index and type(index[0]) is int):
        try:
            rows = np.asarray(index)
        except ValueError:
            return None
        if rows.ndim == 1 and rows.dtype is _INT64:
            return Gather(node._shape, rows)
    return None


def view_rows(node: N, index: int | slice, head: Size, role: Any) -> N:
    """`head` is what the index leaves of the first dimension. The index is trusted."""
    shape = node._shape
    data = node._data.copy()
    for key, value in data.items():
        try:
            if type(value) is Tensor:
                data[key] = value[index]
            elif isinstance(value, Node):
                data[key] = view_rows(value, index, head, value._role or NESTED)
            elif type(value) is ndarray:
                data[key] = value[index, ...]
            else:
                data[key] = move(value, View(shape, index, head), NO_ROWS)
        except Exception as error:
            locate(error, key)
            raise
    return build(type(node), data, head if len(shape) == 1 else head + shape[1:], role)


def gather_rows(node: N, op: Gather, role: Any) -> N:
    shape, source = node._shape, op.source
    extra = NO_ROWS if len(shape) == len(source) else shape[len(source) :]
    rows = None
    data = node._data.copy()
    for key, value in data.items():
        try:
            if type(value) is Tensor and value.is_cpu:
                if rows is None:
                    rows = op.rows
                data[key] = value.index_select(0, rows)
            elif isinstance(value, Node):
                data[key] = gather_rows(value, op, value._role or NESTED)
            elif type(value) is ndarray:
                data[key] = op.array(value)
            else:
                data[key] = move(value, op, extra)
        except Exception as error:
            locate(error, key)
            raise
    return build(type(node), data, op.shape + extra if extra else op.shape, role)
