"""reduce."""

from collections.abc import Sequence
from typing import Any, Final, Literal

import numpy as np
import torch
from torch import Size, Tensor

from .._core.admit import batch_dim, require_rows
from .._core.arrays import numbers_to_tensor
from .._core.columns import cells_of
from .._core.errors import check_choice
from .._core.kinds import KINDS, NUMBER, describe, is_numeric
from .._core.node import Column, N
from .._core.rearrange import RowOp, rearrange
from .._ops.shapes import unpack_sizes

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
