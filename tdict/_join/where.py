"""`where`, which takes each row from one of two batches."""

import torch

from .._arrays.backend import allocate_like, is_array, to_tensor
from .._arrays.dtypes import BOOL, family, is_number
from .._ops.apply import map_to_copy
from .._ops.shapes import expand
from .._ops.take import take
from .._tree.casting import fill_value
from .._tree.coerce import as_batch
from .._tree.node import NO_ROWS, N, Node, build_like
from .._tree.values import describe, read_table_column
from .stacking import stack


def where(node: N, condition: object, other: object) -> N:
    """Return a copy with the rows of `node` where `condition` is true, and of `other` elsewhere.

    `condition` has one boolean for each row. `other` is a batch, a sample for all rows, or a
    number.
    """
    shape, condition = node._shape, read_table_column(condition)
    flags = (
        to_tensor(condition) if is_array(condition) else torch.as_tensor(condition, device="cpu")
    )
    if family(flags.dtype) != BOOL:
        raise TypeError(f"expected a boolean condition, got {describe(condition)}")
    if flags.shape != shape:
        raise ValueError(
            f"expected one flag per row, shape {tuple(shape)}, got {describe(condition)}"
        )
    if is_number(other):
        number = other
        other = map_to_copy(node, lambda a: allocate_like(a, a.shape, fill_value(number, a.dtype)))
    if not isinstance(other, Node):
        has_rows = as_batch(other)._shape == shape[:1]
        other = as_batch(other, shape if has_rows else NO_ROWS)
    if not other._shape:
        other = expand(other, list(shape))
    # Picking from a stack of the two gives every kind of value the checks of a join.
    both = stack([node, other])
    ranges = [torch.arange(n, device=flags.device) for n in shape]
    grid = torch.meshgrid(*ranges, indexing="ij") if shape else ()
    picked = take(both, ((~flags).long(), *grid))
    return _with_classes_of(node, picked)


def _with_classes_of(model: N, node: Node) -> N:
    """Return `node` rebuilt with the class that `model` has at each path."""
    data = {
        key: _with_classes_of(model._data[key], value)
        if isinstance(value, Node) and isinstance(model._data[key], Node)
        else value
        for key, value in node._data.items()
    }
    return build_like(model, data, node._shape, node._nested)
