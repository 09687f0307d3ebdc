"""Moving rows. An operation says what it does to an array, and the other kinds follow from that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Size, Tensor

from .arrays import numbers_to_tensor
from .columns import VIEW_LOCK, copy_lists, nest, pick
from .errors import locate
from .kinds import ARRAY, COLUMN, CONST, KINDS, NUMBER, TENSOR
from .node import NESTED, Column, N, Node, build


class RowOp:
    """Takes the leading dimensions of a value from the batch size `source` to `shape`."""

    source: Size
    shape: Size
    is_view = False

    def tensor(self, tensor: Tensor) -> Any:
        raise NotImplementedError

    def array(self, array: NDArray[Any]) -> Any:
        raise NotImplementedError

    def column(self, column: Column, extra: Size) -> Column:
        """`extra` is the batch dimensions that the column's level has beyond `source`."""
        cells = [copy_lists(pick(column.rows, at), len(extra)) for at in self.positions()]
        return Column(nest(cells, self.shape), VIEW_LOCK if self.is_view else None)

    def coordinates(self) -> list[NDArray[np.int64]]:
        """For each source dimension, where each row of the result comes from."""
        grids = np.indices(tuple(self.source), np.int64, sparse=True)
        return [self.array(np.broadcast_to(grid, self.source)).reshape(-1) for grid in grids]

    def positions(self) -> Sequence[Sequence[int]]:
        if not self.source:
            return [()] * self.shape.numel()
        return list(zip(*[axis.tolist() for axis in self.coordinates()], strict=True))


def rearrange(node: N, op: RowOp, role: Any = None) -> N:
    extra = node._shape[len(op.source) :]
    on_tensor = op.tensor
    data = {}
    for key, value in node._data.items():
        try:
            data[key] = on_tensor(value) if type(value) is Tensor else move(value, op, extra)
        except Exception as error:
            locate(error, key)
            raise
    return build(type(node), data, op.shape + extra if extra else op.shape, role)


def move(value: Any, op: RowOp, extra: Size) -> Any:
    """Apply `op` to one stored value."""
    if isinstance(value, Node):
        return rearrange(value, op, value._role or NESTED)
    kind = KINDS[type(value)]
    if kind == TENSOR:
        return op.tensor(value)
    if kind == ARRAY:
        return op.array(value)
    if kind == COLUMN:
        return op.column(value, extra)
    if kind == CONST or not op.shape:
        return value
    return move(with_row_form(value, kind), op, extra)


def with_row_form(value: Any, kind: str) -> Any:
    """A sample's own object, in the form that `stack` would give it."""
    if isinstance(value, np.generic):
        return np.asarray(value)
    if kind == NUMBER:
        return numbers_to_tensor([value], [type(value)])[0]
    return Column(value)
