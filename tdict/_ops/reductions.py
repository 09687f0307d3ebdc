"""`reduce`: sums, means and other reductions over batch dimensions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Size

from .._arrays.backend import Array, is_tensor
from .._arrays.segments import REDUCTIONS, Reduction
from .._tree.coerce import batch_dim, require_rows, unpack_sizes
from .._tree.errors import check_choice
from .._tree.node import N
from .._tree.stored_kind import STORED
from .._tree.values import describe, holds_rows
from .._tree.walk import rebuild


def as_numbers(value: object) -> Array:
    """Return the rows of a leaf as one numeric array, or raise TypeError if that is impossible."""
    array = STORED[type(value)].as_array(value)
    if array is None:
        raise TypeError(
            f"only numbers can be reduced, got {describe(value)}. Leave it out with exclude()"
        )
    return array


def _reduce_array(array: Array, op: str, dims: tuple[int, ...]) -> object:
    """Reduce `array` over `dims`. Both libraries' `std` has Bessel's correction."""
    name = {"min": "amin", "max": "amax"}.get(op, op)
    if not is_tensor(array):
        options = {"ddof": 1} if op == "std" else {}  # torch's default
        return np.asanyarray(getattr(np, name)(array, dims, **options))
    if op in ("mean", "std") and not (array.is_floating_point() or array.is_complex()):
        array = array.to(torch.get_default_dtype())
    result = getattr(torch, name)(array, dims)
    return result.bool() if op in ("any", "all") else result


def reduce(node: N, op: Reduction, dim: int | Sequence[int] | None) -> N:
    """Return `node` reduced by `op` over the batch dimensions `dim`, or over all if it is None.

    Constants are kept.
    """
    check_choice("op", op, REDUCTIONS)
    require_rows(node)
    shape = node._shape
    requested = range(len(shape)) if dim is None else unpack_sizes([dim])
    dims = tuple(batch_dim(node, d) for d in requested)
    if not dims or len(set(dims)) != len(dims):
        raise ValueError(f"expected one or more distinct batch dimensions, got {dim}")
    if op in ("min", "max") and any(shape[d] == 0 for d in dims):
        raise ValueError(f"cannot take the {op} of no rows: the batch size is {tuple(shape)}")
    kept = Size([size for d, size in enumerate(shape) if d not in dims])
    return rebuild(
        node, lambda v: _reduce_array(as_numbers(v), op, dims) if holds_rows(v) else v, shape=kept
    )
