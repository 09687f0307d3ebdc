"""Shape operations on the batch dimensions. Each is a reshape, permute, expand or gather."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import cast

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Array, Ndarray, has_dims, is_tensor
from .._arrays.dtypes import INTEGER, family
from .._arrays.segments import as_bits
from .._tree.coerce import (
    MAX_OBJECTS,
    as_dim,
    as_int,
    as_size,
    batch_dim,
    check_sizes,
    unpack_sizes,
)
from .._tree.node import N, Node
from .._tree.rowmaps import ALL, RowMap
from .._tree.values import check_lists, describe
from .._tree.walk import clone_tree, unbind_first
from .take import rearrange, take


@dataclass
class _ArrayMap(RowMap):
    """A row map that calls one function on tensors and another on ndarrays.

    Unlike a gather, it needs no index, which would have to be uploaded to a GPU.
    """

    source: Size
    shape: Size
    on_tensor: Callable[[Tensor], Tensor]
    on_ndarray: Callable[[Ndarray], Ndarray]
    is_view: bool = False

    def tensor(self, tensor: Tensor) -> Tensor:
        if self.is_view:
            return self.on_tensor(tensor)
        bits = as_bits(tensor)
        result = self.on_tensor(bits).contiguous()
        return result if bits is tensor else result.view(tensor.dtype)

    def array(self, array: Ndarray) -> Ndarray:
        result = self.on_ndarray(array)
        return result if self.is_view or result.flags.c_contiguous else result.copy()


class _Reshape(RowMap):
    """A row map that keeps the rows in C order, and gives them another batch size.

    Attributes:
        _ndim: The number of batch dimensions of the source.
        _must_view: Whether to raise, and not copy, if an array's strides allow no view.
    """

    is_view = True

    def __init__(self, source: Size, shape: Sequence[int], must_view: bool) -> None:
        self.source, self.shape = source, Size(shape)
        self._ndim, self._must_view = len(source), must_view

    def tensor(self, tensor: Tensor) -> Tensor:
        sizes = (*self.shape, *tuple(tensor.shape)[self._ndim :])
        if is_dynamo_compiling() and not self._must_view:
            return tensor.reshape(sizes)
        try:
            return tensor.view(*sizes) if sizes else tensor.view(())  # unpacked sizes parse faster
        except RuntimeError:
            self._note_copy()
            return tensor.reshape(sizes)

    def array(self, array: Ndarray) -> Ndarray:
        result = self.metadata(array)
        if not array.flags.c_contiguous and not np.may_share_memory(result, array):
            self._note_copy()
        return result

    def metadata(self, array: Ndarray) -> Ndarray:
        return array.reshape((*self.shape, *array.shape[self._ndim :]))

    def _note_copy(self) -> None:
        if self._must_view:
            raise ValueError(
                f"its strides allow no view as {tuple(self.shape)}. Use reshape()"
            ) from None
        self.has_copied = True

    def positions(self) -> Sequence[int]:
        return range(prod(self.source))


def infer_sizes(sizes: list[int], old: Sequence[int]) -> list[int]:
    """Return `sizes` with any -1 worked out. Raise unless they hold as many rows as `old`."""
    total = prod(old)
    if not total:  # then any size would fit beside a 0
        check_sizes("shape", sizes)
    known = prod([size for size in sizes if size != -1])
    result = sizes
    if len([size for size in sizes if size == -1]) == 1 and known > 0:
        result = [total // known if size == -1 else size for size in sizes]
    if prod(result) != total or any(size < 0 for size in result):
        raise ValueError(
            f"cannot reshape batch dimensions {tuple(old)}, which hold {total} rows, to "
            f"{tuple(sizes)}. Give sizes whose product is {total}, with at most one -1"
        )
    return result


def reshape(node: N, sizes: list[int], *, must_view: bool = False) -> N:
    """Return the rows of `node` with the batch size `sizes`, in which one size may be -1.

    An array whose strides allow no view is copied, or raises ValueError if `must_view`.
    """
    return rearrange(node, _Reshape(node._shape, infer_sizes(sizes, node._shape), must_view))


def flatten(node: N, start: int, end: int) -> N:
    """Return `node` with the batch dimensions from `start` to `end`, both included, merged."""
    shape = list(node._shape) or [1]
    start, end = as_dim(start, len(shape)), as_dim(end, len(shape))
    if start > end:
        raise ValueError(f"start_dim ({start}) cannot come after end_dim ({end})")
    return reshape(node, [*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]])


def permute(node: N, dims: list[int]) -> N:
    """Return a view with the batch dimensions in the order `dims`."""
    ndim = len(node._shape)
    order = [as_dim(dim, ndim) for dim in dims]
    if sorted(order) != list(range(ndim)):
        raise ValueError(f"expected each of the {ndim} batch dimensions once, got {tuple(dims)}")

    def on_tensor(tensor: Tensor) -> Tensor:
        return tensor.permute((*order, *range(ndim, tensor.ndim)))

    def on_ndarray(array: Ndarray) -> Ndarray:
        return array.transpose((*order, *range(ndim, array.ndim)))

    shape = Size([node._shape[dim] for dim in order])
    return rearrange(node, _ArrayMap(node._shape, shape, on_tensor, on_ndarray, is_view=True))


def transpose(node: N, first: int, second: int) -> N:
    """Return a view with the batch dimensions `first` and `second` swapped."""
    order = list(range(len(node._shape)))
    first, second = batch_dim(node, first), batch_dim(node, second)
    order[first], order[second] = second, first
    return permute(node, order)


def expand(node: N, sizes: list[int]) -> N:
    """Return a view that is broadcast to the batch size `sizes`, in which -1 keeps a size."""
    old = node._shape
    added = len(sizes) - len(old)
    new, old_sizes = sizes, [1] * added + list(old)
    if added >= 0:
        new = [old_sizes[d] if n == -1 and d >= added else n for d, n in enumerate(sizes)]
    if added < 0 or any(n < 0 or was not in (1, n) for was, n in zip(old_sizes, new, strict=True)):
        raise ValueError(
            f"cannot expand batch size {tuple(old)} to {tuple(sizes)}. Only dimensions of size 1 "
            "can grow, and new ones go in front; repeat() tiles the others"
        )
    check_sizes("sizes", new)

    def on_tensor(tensor: Tensor) -> Tensor:
        return tensor.expand((*new, *tensor.shape[len(old) :]))

    def on_ndarray(array: Ndarray) -> Ndarray:
        return np.broadcast_to(array, (*new, *array.shape[len(old) :]), subok=True)

    return rearrange(node, _ArrayMap(old, Size(new), on_tensor, on_ndarray, is_view=True))


def repeat(node: N, counts: list[int]) -> N:
    """Return a copy with the rows tiled `counts[d]` times along each dimension `d`.

    Extra counts add batch dimensions in front, as in `Tensor.repeat`.
    """
    ndim = len(counts)
    check_sizes("repeats", [*counts, *node._shape])
    if ndim < len(node._shape) or any(count < 0 for count in counts):
        raise ValueError(
            f"expected a count of 0 or more for each dimension of {tuple(node._shape)}, got "
            f"{tuple(counts)}"
        )
    if ndim > len(node._shape):
        node = reshape(node, [*[1] * (ndim - len(node._shape)), *node._shape])
    if not ndim:
        return take(node, ())

    def tiles(array: Array) -> list[int]:
        return [*counts, *[1] * (array.ndim - ndim)]

    source = node._shape
    shape = Size([size * count for size, count in zip(source, counts, strict=True)])
    rows = _ArrayMap(source, shape, lambda t: t.repeat(tiles(t)), lambda a: np.tile(a, tiles(a)))
    return rearrange(node, rows)


def repeat_interleave(node: N, repeats: int | Sequence[int] | Tensor, dim: int | None) -> N:
    """Return a copy with each row along `dim` repeated next to itself.

    `repeats` is one count for all rows, or a count for each. If `dim` is None, the batch is
    flattened first.
    """
    if dim is None:
        node, dim = node if len(node._shape) == 1 else flatten(node, 0, -1), 0
    dim = batch_dim(node, dim)
    size = node._shape[dim]
    if type(repeats) is int and repeats >= 0:
        count, axis = repeats, dim
        check_sizes("repeats", [count, *node._shape])
        copies = _ArrayMap(
            node._shape,
            Size([n * count if d == axis else n for d, n in enumerate(node._shape)]),
            lambda tensor: tensor.repeat_interleave(count, axis),
            lambda array: array.repeat(count, axis),
        )
        return rearrange(node, copies)
    check_lists(repeats)
    each = repeats.tolist() if hasattr(repeats, "tolist") else repeats
    check_sizes("repeats", [max(each, default=0) if isinstance(each, Sequence) else each])
    counts = torch.as_tensor(repeats, device="cpu")
    if family(counts.dtype) != INTEGER and counts.numel():
        raise TypeError(f"expected integer counts, got {describe(repeats)}")
    if counts.shape not in ((), (1,), (size,)) or bool((counts < 0).any()):
        raise ValueError(f"expected one count or {size}, none negative, got {describe(repeats)}")
    rows = torch.arange(size, device="cpu").repeat_interleave(counts.long())
    return take(node, (*[ALL] * dim, rows) if dim else rows)


def gather(node: N, dim: int, index: Array) -> N:
    """Return the rows that `index` picks along `dim`, as `torch.gather` picks elements."""
    dim, shape = batch_dim(node, dim), node._shape
    rows = index if is_tensor(index) else torch.as_tensor(index, device="cpu")
    if family(rows.dtype) != INTEGER:
        raise TypeError(f"expected an integer index, got {describe(index)}")
    if rows.ndim != len(shape) or any(n > shape[d] for d, n in enumerate(rows.shape) if d != dim):
        raise ValueError(
            f"expected an index with the dimensions of batch size {tuple(shape)}, and no larger "
            f"outside dimension {dim}, got shape {tuple(rows.shape)}"
        )
    axes = [torch.arange(size, device=rows.device) for size in rows.shape]
    parts = list(torch.meshgrid(*axes, indexing="ij"))
    parts[dim] = rows.long()
    return take(node, tuple(parts))


# Cutting a batch into views.


def unbind(node: N, dim: int) -> list[N]:
    """Return a view of each row along the batch dimension `dim`, without that dimension."""
    dim = batch_dim(node, dim)
    if dim:
        node = permute(node, [dim, *(d for d in range(len(node._shape)) if d != dim)])
    return unbind_first(node)


def split(node: N, size_or_sizes: int | Sequence[int], dim: int) -> list[N]:
    """Return views along `dim`, of one size or of each size in a sequence, as in `torch.split`."""
    dim = batch_dim(node, dim)
    total = node._shape[dim]
    if isinstance(size_or_sizes, Sequence) or has_dims(size_or_sizes):
        sizes = [as_int(size) for size in cast(Sequence[int], size_or_sizes)]
        if sum(sizes) != total or any(size < 0 for size in sizes):
            raise ValueError(f"expected sizes that add up to the {total} rows, got {sizes}")
        edges = [0, *accumulate(sizes)]
    else:
        size = as_int(size_or_sizes)
        if size < 0 or (total and not size):
            raise ValueError(f"the size of a split must be positive, got {size}")
        edges = [*range(0, total, size), total] if total else [0, 0]
    return cut(node, edges, dim)


def cut(node: N, edges: Sequence[int], dim: int = 0) -> list[N]:
    """Return a view of the rows between each two consecutive `edges` along `dim`.

    `dim` must not be negative.
    """
    spans = [slice(edges[i], edges[i + 1]) for i in range(len(edges) - 1)]
    return [take(node, (*[ALL] * dim, span) if dim else span) for span in spans]


def tensor_split(node: N, parts_or_edges: int | Sequence[int] | Tensor, dim: int) -> list[N]:
    """Return views along `dim`, as in `torch.tensor_split`.

    An integer gives that many parts, whose sizes differ by one row at most. A sequence gives the
    rows to cut at.
    """
    dim = batch_dim(node, dim)
    if isinstance(parts_or_edges, Sequence) or has_dims(parts_or_edges):
        edges = cast(Sequence[int], parts_or_edges)
        return cut(node, [0, *map(as_int, edges), node._shape[dim]], dim)
    count = as_size(parts_or_edges, "indices_or_sections", 1, MAX_OBJECTS)
    each, spare = divmod(node._shape[dim], count)
    return cut(node, [i * each + min(i, spare) for i in range(count + 1)], dim)


# The shape operations that exist only as torch functions. The arguments have torch's names.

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
    rows = _ArrayMap(shape, shape, lambda t: t.flip(axes), lambda a: np.flip(a, axes).copy())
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
    rows = _ArrayMap(shape, shape, lambda t: t.roll(steps, axes), lambda a: np.roll(a, steps, axes))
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
