"""reduce and where."""

from collections.abc import Sequence
from typing import Any, Final, Literal

import numpy as np
import torch
from torch import Size, Tensor

from .._core.admit import as_batch, batch_dim, require_rows
from .._core.arrays import BOOL, allocate_like, family, numbers_to_tensor, to_tensor
from .._core.casting import fill_value
from .._core.columns import cells_of
from .._core.errors import check_choice
from .._core.kinds import ARRAYS, BATCH, KINDS, NUMBER, describe, is_numeric
from .._core.node import NO_ROWS, Column, N, Node, build
from .._core.rearrange import RowOp, rearrange
from .._join.stacking import stack
from .._rows.shapes import expand, unpack_sizes
from .._rows.take import take
from .mapping import apply

Reduction = Literal["sum", "mean", "std", "min", "max", "any", "all"]
_REDUCTIONS: Final = ("sum", "mean", "std", "min", "max", "any", "all")


def cannot_reduce(value: Any) -> TypeError:
    return TypeError(
        f"only numbers can be reduced, got {describe(value)}. Leave it out with exclude()"
    )


class _Reduce(RowOp):
    def __init__(self, source: Size, op: str, dims: tuple[int, ...]) -> None:
        self.source = source
        self.shape = Size([size for dim, size in enumerate(source) if dim not in dims])
        self._name, self._dims = {"min": "amin", "max": "amax"}.get(op, op), dims

    def tensor(self, tensor: Tensor) -> Any:
        if self._name in ("mean", "std") and not (
            tensor.is_floating_point() or tensor.is_complex()
        ):
            tensor = tensor.to(torch.get_default_dtype())
        result = getattr(torch, self._name)(tensor, self._dims)
        return result.bool() if self._name in ("any", "all") else result

    def array(self, array: Any) -> Any:
        if not is_numeric(array):
            raise cannot_reduce(array)
        options = {"ddof": 1} if self._name == "std" else {}  # as torch has it
        return np.asanyarray(getattr(np, self._name)(array, self._dims, **options))

    def column(self, column: Column, extra: Size) -> Any:
        shape = self.source + extra
        cells = cells_of(column.rows, len(shape))
        types = set(map(type, cells))
        if {KINDS[cls] for cls in types} != {NUMBER}:
            raise cannot_reduce(column)
        return self.tensor(numbers_to_tensor(cells, types).view(shape))


def reduce(node: N, op: Reduction, dim: int | Sequence[int] | None) -> N:
    check_choice("op", op, _REDUCTIONS)
    require_rows(node)
    shape = node._shape
    given = range(len(shape)) if dim is None else unpack_sizes([dim])
    dims = tuple(batch_dim(node, d) for d in given)
    if not dims or len(set(dims)) != len(dims):
        raise ValueError(f"expected one or more distinct batch dimensions, got {dim}")
    if op in ("min", "max") and any(shape[d] == 0 for d in dims):
        raise ValueError(f"cannot take the {op} of no rows: the batch size is {tuple(shape)}")
    return rearrange(node, _Reduce(shape, op, dims))


def where(node: N, condition: Any, other: Any) -> N:
    shape = node._shape
    flags = to_tensor(condition) if KINDS[type(condition)] in ARRAYS else torch.as_tensor(condition)
    if family(flags.dtype) != BOOL:
        raise TypeError(f"expected a boolean condition, got {describe(condition)}")
    if flags.shape != shape:
        raise ValueError(
            f"expected one flag per row, shape {tuple(shape)}, got {describe(condition)}"
        )
    if KINDS[type(other)] == NUMBER:
        number = other
        other = apply(node, lambda a: allocate_like(a, a.shape, fill_value(number, a.dtype)))
    if KINDS[type(other)] != BATCH:
        has_rows = as_batch(other)._shape == shape[:1]
        other = as_batch(other, shape if has_rows else NO_ROWS)
    if not other._shape:
        other = expand(other, list(shape))
    # Picking from a stack of the two gives every kind of value the checks of a join.
    both = stack([node, other])
    grid = (
        torch.meshgrid(*[torch.arange(n, device=flags.device) for n in shape], indexing="ij")
        if shape
        else ()
    )
    picked = take(both, ((~flags).long(), *grid))
    return _with_classes_of(node, picked)


def _with_classes_of(model: N, node: Node) -> N:
    data = {
        key: _with_classes_of(model._data[key], value)
        if isinstance(value, Node) and isinstance(model._data[key], Node)
        else value
        for key, value in node._data.items()
    }
    return build(type(model), data, node._shape, node._role)
