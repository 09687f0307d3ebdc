"""where: each row from one of two batches."""

from typing import Any

import torch

from .._core.admit import as_batch
from .._core.arrays import BOOL, allocate_like, family, to_tensor
from .._core.casting import fill_value
from .._core.kinds import ARRAYS, BATCH, KINDS, NUMBER, describe
from .._core.node import NO_ROWS, N, Node, build
from .._ops.apply import apply
from .._ops.shapes import expand
from .._ops.take import take
from .stacking import stack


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
