"""The shape operations that exist only as torch functions. The arguments have torch's names."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .._arrays.backend import is_tensor
from .._arrays.dtypes import INTEGER, family
from .._tree.coerce import as_int, batch_dim, unpack_sizes
from .._tree.node import N, Node
from .._tree.rowmaps import ALL
from .._tree.values import describe
from .._tree.walk import clone_tree
from .array_map import ArrayMap
from .shapes import expand, permute, repeat, reshape, transpose
from .split import cut
from .take import rearrange, take

Ints = int | Sequence[int]


def _distinct_dims(node: Node, dims: Ints) -> list[int]:
    found = [batch_dim(node, dim) for dim in unpack_sizes([dims])]
    if len(set(found)) < len(found):
        raise ValueError(f"expected distinct batch dimensions, got {dims}")
    return found


def flip(input: N, dims: Ints) -> N:
    """Return a copy with the rows reversed along each of `dims`."""
    shape, axes = input._shape, tuple(_distinct_dims(input, dims))
    if not shape:
        return clone_tree(input)
    rows = ArrayMap(shape, shape, lambda t: t.flip(axes), lambda a: np.flip(a, axes).copy())
    return rearrange(input, rows)


def roll(input: N, shifts: Ints, dims: Ints | None = None) -> N:
    """Return a copy with the rows rotated by `shifts` along `dims`.

    Without `dims`, the rows are rotated as if the batch were flattened.
    """
    if dims is None or dims == ():
        return reshape(roll(reshape(input, [-1]), shifts, 0), list(input._shape))
    steps, requested = unpack_sizes([shifts]), unpack_sizes([dims])
    if len(steps) != len(requested):
        raise ValueError(f"expected one shift for each of the dimensions {dims}, got {shifts}")
    shape, axes = input._shape, [batch_dim(input, dim) for dim in requested]
    if not axes:
        return flip(input, ())
    rows = ArrayMap(shape, shape, lambda t: t.roll(steps, axes), lambda a: np.roll(a, steps, axes))
    return rearrange(input, rows)


def narrow(input: N, dim: int, start: int, length: int) -> N:
    """Return a view of `length` rows along `dim`, beginning at `start`."""
    dim, start, length = batch_dim(input, dim), as_int(start), as_int(length)
    size = input._shape[dim]
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise IndexError(
            f"cannot take {length} rows from row {start}: dimension {dim} has {size}. Ask for fewer"
        )
    return cut(input, [first, first + length], dim)[0]


def movedim(input: N, source: Ints, destination: Ints) -> N:
    """Return a view with the batch dimensions `source` moved to the positions `destination`."""
    old, new = _distinct_dims(input, source), _distinct_dims(input, destination)
    if len(old) != len(new):
        raise ValueError(f"expected one destination for each of {source}, got {destination}")
    order = [dim for dim in range(len(input._shape)) if dim not in old]
    for place, dim in sorted(zip(new, old, strict=True)):
        order.insert(place, dim)
    return permute(input, order)


def swapaxes(input: N, axis0: int, axis1: int) -> N:
    """Return a view with two batch dimensions swapped."""
    return transpose(input, axis0, axis1)


def tile(input: N, dims: Ints) -> N:
    """Return a copy tiled as by `repeat`. Leading dimensions that `dims` omits get a count of 1."""
    counts = unpack_sizes([dims])
    return repeat(input, [1] * (len(input._shape) - len(counts)) + counts)


def broadcast_to(input: N, size: Ints) -> N:
    """Return a view that is expanded to the batch size `size`."""
    return expand(input, unpack_sizes([size]))


def index_select(input: N, dim: int, index: Tensor) -> N:
    """Return a copy of the rows along `dim` whose numbers are in `index`."""
    if not is_tensor(index) or index.ndim > 1 or family(index.dtype) != INTEGER:
        raise TypeError(f"expected a vector of row numbers, got {describe(index)}")
    return take(input, (*[ALL] * batch_dim(input, dim), index.reshape(-1)))
