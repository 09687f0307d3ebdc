"""Tensors."""

import copy
from collections.abc import Iterable

import torch
from torch import Size, Tensor

from .._tree.kind import Memo, register
from .._tree.rowmaps import RowMap
from .dense import DenseKind, short_form


class TensorKind(DenseKind[Tensor]):
    def summary(self, value: Tensor) -> str:
        place = f" {value.device}" * (not value.is_cpu)
        return short_form(value.dtype, value.shape) + place + " grad" * value.requires_grad

    def take(self, value: Tensor, rows: RowMap) -> Tensor:
        return rows.tensor(value)

    def unbind(self, value: Tensor, shape: Size) -> Iterable[object]:
        return value.unbind()

    def clone(self, value: Tensor, memo: Memo | None, depth: int) -> Tensor:
        # Only then: deepcopy copies all the storage behind a view, and refuses a graph.
        if memo is not None and (id(value) in memo or (value.requires_grad and value.is_leaf)):
            return copy.deepcopy(value, memo)
        return value.clone()

    def equal(self, value: Tensor, other: object, depth: int) -> bool:
        return self.is_like(other, value) and _same_tensors(value, other)


def _same_tensors(first: Tensor, second: Tensor) -> bool:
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
