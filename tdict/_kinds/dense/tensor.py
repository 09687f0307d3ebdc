"""The kind of torch tensors. Jagged tensors are in `ragged`."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Size, Tensor

from ..._arrays.backend import is_tensor
from ..._arrays.sparse import take_sparse
from ..._tree.kind import NOT_A_BATCH, Join, Memo, register
from ..._tree.rowmaps import RowMap
from ..column.kind import join_as_column
from .base import DenseKind, short_form
from .subclasses import has_subclass, restore_subclass, would_lose_attributes


class TensorKind(DenseKind[Tensor]):
    """The kind of a strided or sparse tensor. Taking rows of a sparse tensor always copies."""

    def coerce(self, value: Tensor, shape: Size, depth: int) -> object:
        if shape and value.is_nested:
            raise TypeError("this nested tensor has no shape. Make it with layout=torch.jagged")
        return super().coerce(value, shape, depth) if shape else value

    def count_rows(self, value: Tensor, depth: int) -> int:
        try:
            size = value.shape
        except RuntimeError:  # a strided nested tensor has no shape
            return value.size(0)
        return size[0] if size else NOT_A_BATCH

    def summary(self, value: Tensor) -> str:
        place = f" {value.device}" * (not value.is_cpu)
        return short_form(value.dtype, value.shape) + place + " grad" * value.requires_grad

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
