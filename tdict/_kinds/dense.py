"""The kinds of tensors and ndarrays: entries whose rows all have one shape."""

import copy
from collections.abc import Collection, Iterable, Sequence
from math import prod
from typing import cast

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import (
    Ndarray,
    check_unmasked,
    is_numeric,
    is_tensor,
    object_array,
)
from .._arrays.memory import check_writable
from .._arrays.packing import is_packable
from .._tree.errors import short_repr
from .._tree.kind import KINDS, Join, Memo, Visit, register
from .._tree.rowmaps import RowMap
from .._tree.stored_kind import Write
from .._tree.values import (
    clone_value,
    copy_arrays_in,
    holds_rows,
    same,
    types_of,
    unwrap,
)
from .arrays import DenseKind, broadcast_to_cells, lengths_of_cells, short_form
from .column import join_as_column
from .column_storage import LIST_TYPES, checked_cells


class NdarrayKind(DenseKind[Ndarray]):
    """The kind of an ndarray. The elements of an array of objects are treated as cells."""

    def coerce(self, value: Ndarray, shape: Size, depth: int) -> object:
        if type(value) is np.matrix:
            raise TypeError("a row of an np.matrix is a matrix again. Convert it with np.asarray")
        return super().coerce(value, shape, depth)

    def unwrap(self, value: Ndarray) -> object:
        """Return the array, or its one element if it is 0-d and not numeric."""
        return value if value.ndim or is_numeric(value) else value[()]

    def summary(self, value: Ndarray) -> str:
        element = self.unwrap(value)
        if element is not value:
            return short_repr(element)
        return f"{short_form(value.dtype, value.shape)} numpy"

    def take(self, value: Ndarray, rows: RowMap) -> Ndarray:
        return rows.array(value)

    def unbind(self, value: Ndarray, shape: Size) -> Iterable[object]:
        return [value[i, ...] for i in range(shape[0])]

    def map_inside(
        self, value: Ndarray, visit: Visit, others: Sequence[object], depth: int
    ) -> object:
        if value.dtype.kind != "O":
            return value
        cells = list(value.flat)
        paired = [list(other.flat) if isinstance(other, np.ndarray) else other for other in others]
        paired = paired if value.ndim else [[other] for other in others]
        mapped = KINDS[list].map_inside(cells, visit, paired, depth)
        return value if mapped is cells else object_array(cast(list[object], mapped), value.shape)

    def clone(self, value: Ndarray, memo: Memo | None, depth: int) -> Ndarray:
        if value.dtype.kind != "O":
            return value.copy("K")
        cells = [clone_value(cell, memo, depth + 1) for cell in value.flat]
        return object_array(cells, value.shape)

    def equal(self, value: Ndarray, other: object, depth: int) -> bool:
        if not self.is_like(other, value):
            return False
        if value.dtype.kind == "O":
            return same(list(value.flat), list(other.flat), depth)
        if value.dtype.names:
            return all(same(value[name], other[name]) for name in value.dtype.names)
        matches = (value == other) | ((value != value) & (other != other))  # NaN equals NaN
        has_same_mask = np.array_equal(np.ma.getmaskarray(value), np.ma.getmaskarray(other))
        return has_same_mask and bool(np.all(np.ma.filled(matches, fill_value=True)))

    def plan_write(self, value: Ndarray, new: object, write: Write) -> None:
        if value.dtype.kind != "O":
            return super().plan_write(value, new, write)
        check_writable(value)
        cells = _as_objects(new, (*write.shape, *value.shape[write.ndim :]))
        source = cast(Ndarray, copy_arrays_in(cells)) if write.from_batch else cells
        write.add_array(value, source, not holds_rows(new))

    def lengths(self, value: Ndarray, shape: Size) -> Ndarray | None:
        if value.dtype.kind == "O" and value.ndim == len(shape):
            return lengths_of_cells(value.flat, shape)
        return super().lengths(value, shape)

    def broadcast_rows(self, value: Ndarray, weights: Tensor) -> object:
        if value.dtype.kind != "O":
            return super().broadcast_rows(value, weights)
        return object_array(broadcast_to_cells(value.flat, value.shape, weights), value.shape)

    def freeze_process_local(self, value: Ndarray) -> Ndarray:
        if not is_packable(value):
            value = value.view()
            value.flags.writeable = False
        return value


def _as_objects(new: object, shape: tuple[int, ...]) -> Ndarray:
    """Return `new` as an array of objects to write to cells of `shape`. One object gives 0-d."""
    if isinstance(new, np.ndarray) and (new.dtype.kind == "O" or shape):
        check_unmasked(new)
        return new.astype(object, copy=False)
    value = unwrap(new)
    if shape and isinstance(value, LIST_TYPES) and holds_rows(new):
        return object_array(checked_cells(value, shape), shape)
    return object_array([value], ())


register(NdarrayKind(), np.ndarray)


# Tensor subclasses in a join, where torch would drop their type or their attributes.


def has_subclass(types: Collection[type]) -> bool:
    """Return whether `types` has a tensor subclass that a join must take care to preserve.

    `Parameter` does not count. Nor do wrappers such as DTensor and FakeTensor, which build their
    own results through `__torch_dispatch__`.
    """
    return any(
        issubclass(cls, Tensor)
        and cls is not Tensor
        and not issubclass(cls, torch.nn.Parameter)
        and cls.__torch_dispatch__ is Tensor.__torch_dispatch__
        for cls in types
    )


def would_lose_attributes(values: Sequence[object]) -> bool:
    """Return whether `torch.stack` would drop the instance attributes of a tensor subclass.

    Only the first value that has such attributes is tested.
    """
    for value in values:
        if is_tensor(value) and has_subclass([type(value)]) and vars(value):
            return not vars(value).keys() <= vars(torch.stack([value])).keys()
    return False


def restore_subclass(joined: Tensor, values: Sequence[object]) -> Tensor:
    """Return `joined` with the tensor subclass and the instance attributes of `values`.

    If torch has already kept both, return `joined` itself. Otherwise the values must agree.
    """
    tensors = [value for value in values if is_tensor(value) and has_subclass([type(value)])]
    first = tensors[0]
    if type(joined) is type(first) and vars(first).keys() <= vars(joined).keys():
        return joined
    if len(types_of(tensors)) > 1 or not all(same(vars(t), vars(first)) for t in tensors):
        raise ValueError(
            f"the {type(first).__name__} values differ in their type or attributes, which one "
            "tensor cannot hold. Keep them in a list, or convert them with "
            "as_subclass(torch.Tensor)"
        )
    result = joined.as_subclass(type(first))
    vars(result).update(vars(first))
    return result


# Taking rows of sparse tensors, for which torch offers only a gather along one dimension.


def take_sparse(tensor: Tensor, ndim: int, positions: Sequence[int], shape: Size) -> Tensor:
    """Return the rows at `positions`, with `shape` in place of the first `ndim` dimensions.

    Positions count the rows of those dimensions in C order. A CSR or CSC tensor keeps its layout if
    the result has two sparse dimensions. A single row with no sparse dimension left is dense. Any
    other result is a COO tensor.
    """
    coo = tensor.to_sparse_coo().coalesce()
    if coo.sparse_dim() < ndim:
        coo = coo.to_dense().to_sparse(ndim)
    index, trailing = coo.indices(), coo.shape[ndim:]
    rows = index.new_zeros(index.shape[1])
    for size, axis in zip(coo.shape[:ndim], index, strict=False):
        rows = rows * size + axis
    flat = _build([rows, *index[ndim:]], coo.values(), (prod(coo.shape[:ndim]), *trailing))
    wanted = torch.tensor(positions, dtype=torch.int64, device=coo.device)
    picked = flat.index_select(0, wanted).coalesce()
    index = picked.indices()
    axes = list(torch.unravel_index(index[0], [max(size, 1) for size in shape])) if shape else []
    if not axes and len(index) == 1:  # one row, with no sparse dimension left
        return picked.to_dense()[0]
    result = _build([*axes, *index[1:]], picked.values(), (*shape, *trailing)).coalesce()
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc) and result.sparse_dim() == 2:
        return result.to_sparse(layout=tensor.layout)
    return result


def _build(axes: list[Tensor], values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(torch.stack(axes), values, tuple(shape), check_invariants=False)


class TensorKind(DenseKind[Tensor]):
    """The kind of a strided or sparse tensor. Taking rows of a sparse tensor always copies."""

    def coerce(self, value: Tensor, shape: Size, depth: int) -> object:
        if shape and value.is_nested:
            raise TypeError("this nested tensor has no shape. Make it with layout=torch.jagged")
        return super().coerce(value, shape, depth) if shape else value

    def summary(self, value: Tensor) -> str:
        place = "" if value.is_cpu else f" {value.device}"
        grad = " grad" if value.requires_grad else ""
        return short_form(value.dtype, value.shape) + place + grad

    def take(self, value: Tensor, rows: RowMap) -> Tensor:
        if value.layout == torch.strided:
            return rows.tensor(value)
        rows.has_copied = True
        return take_sparse(value, len(rows.source), rows.positions(), rows.shape)

    def unbind(self, value: Tensor, shape: Size) -> Iterable[object]:
        return value.unbind() if value.layout == torch.strided else super().unbind(value, shape)

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Join the tensors and keep their subclass.

        Samples become a list column if stacking would drop the attributes of their tensors.
        """
        if not has_subclass(types):
            return super().join(values, types, join)
        if not any(join.shapes) and would_lose_attributes(values):
            return join_as_column(join)
        joined = super().join(values, types, join)
        return restore_subclass(joined, values) if is_tensor(joined) else joined

    def clone(self, value: Tensor, memo: Memo | None, depth: int) -> Tensor:
        # Avoid deepcopy if possible: it copies all the storage behind a view, and refuses a graph.
        if memo is not None and (id(value) in memo or (value.requires_grad and value.is_leaf)):
            return copy.deepcopy(value, memo)
        return value.clone()

    def equal(self, value: Tensor, other: object, depth: int) -> bool:
        return self.is_like(other, value) and _same_tensors(value, other)


def _same_tensors(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors of one shape and dtype, on any devices. NaN equals NaN.

    A meta tensor equals only another meta tensor.
    """
    if first.is_meta or second.is_meta:
        return first.is_meta and second.is_meta
    first, second = first.to_dense(), second.to_dense().to(first.device)
    if first.dtype == torch.complex32:
        first, second = first.to(torch.complex64), second.to(torch.complex64)
    elif first.is_floating_point() and first.itemsize == 1:
        first, second = first.float(), second.float()
    if torch.equal(first, second):
        return True
    inexact = first.is_floating_point() or first.is_complex()
    return inexact and bool(((first == second) | (first.isnan() & second.isnan())).all())


register(TensorKind(), Tensor, torch.nn.Parameter)
