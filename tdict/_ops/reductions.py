"""`reduce`: sums, means and other reductions over batch dimensions."""

from collections.abc import Sequence

from torch import Size

from .._arrays.accumulate import REDUCTIONS, Reduction
from .._arrays.backend import Array
from .._arrays.reduce_dense import reduce_array
from .._tree.coerce import batch_dim, require_rows, unpack_sizes
from .._tree.errors import check_choice
from .._tree.node import N
from .._tree.stored_kind import STORED
from .._tree.values import describe, holds_rows
from .._tree.walk import rebuild


def as_numbers(value: object) -> Array:
    """Return the rows of a leaf as one numeric array, or raise TypeError if that is impossible."""
    array = STORED[type(value)].as_array(value)
    if array is None and STORED[type(value)].is_ragged:
        raise TypeError(
            f"a batch cannot reduce rows of different lengths, got {describe(value)}. Leave it out "
            "with exclude(). For one result per row, Ragged.reduce takes rows of numbers, as in "
            'Ragged(batch[key]).reduce("sum")'
        )
    if array is None:
        raise TypeError(
            f"only numbers can be reduced, got {describe(value)}. Leave it out with exclude()"
        )
    return array


def reduce(node: N, op: Reduction, dim: int | Sequence[int] | None) -> N:
    """Return `node` reduced by `op` over the batch dimensions `dim`, or over all if it is None.

    Constants are kept.
    """
    check_choice("op", op, REDUCTIONS)
    require_rows(node)
    shape = node._shape
    if dim is None:
        dims = tuple(range(len(shape)))
    else:
        dims = tuple([batch_dim(node, d) for d in unpack_sizes([dim])])
        if not dims or len(set(dims)) != len(dims):
            raise ValueError(f"expected one or more distinct batch dimensions, got {dim}")
    if op in ("min", "max") and any(shape[d] == 0 for d in dims):
        raise ValueError(f"cannot take the {op} of no rows: the batch size is {tuple(shape)}")
    kept = Size([size for d, size in enumerate(shape) if d not in dims])

    def on_array(array: Array) -> Array:
        return reduce_array(array, op, dims)

    def on_leaf(value: object) -> object:
        return on_array(as_numbers(value)) if holds_rows(value) else value

    return rebuild(node, on_leaf, on_array, shape=kept)
