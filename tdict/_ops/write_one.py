"""The commonest write, one row whose values need no conversion, in as few calls as possible.

It only recognises writes that are sure to succeed. All else is left to `write`.
"""

import itertools
from typing import Final

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.dtypes import TORCH_DTYPES
from .._arrays.mapped import file_at, file_of
from .._arrays.torch_private import copy_each
from .._kinds.cells import Column
from .._tree.commit import CHEAP_TO_COPY, assign_all
from .._tree.kind import expose, holds_rows
from .._tree.node import ATOMIC, Node
from .._tree.write import Assignment

# By dtype, the Python numbers that are stored as they are: their type, and a bound on their size.
_NUMBERS: Final[dict[object, tuple[type[float], float]]] = {
    dtype: rule
    for name, rule in {
        "float32": (float, 2**24),
        "float64": (float, float("inf")),
        "int64": (int, 2**63),
        "bool": (bool, 2),
    }.items()
    for dtype in (getattr(torch, name), np.dtype(name))
}


def write_one_row(node: Node, index: int, value: object) -> bool:
    """Whether the row was written. If not, nothing was."""
    shape = node._shape
    if is_dynamo_compiling() or not (shape and -shape[0] <= index < shape[0]):
        return False
    views: list[Tensor] = []
    tensors: list[Tensor] = []
    others: list[Assignment] = []
    try:
        if not _pair_up(node, index, value, views, tensors, others):
            return False
        if tensors:
            storages = set(map(Tensor.untyped_storage, tensors))
            written = views + [t for t, _, _ in others if type(t) is Tensor] if others else views
            # A resizable storage owns its memory, and has never lent it to NumPy.
            owned = all(map(torch.UntypedStorage.resizable, storages))
            if not (owned and storages.isdisjoint(map(Tensor.untyped_storage, written))):
                if sum([tensor.nbytes for tensor in tensors]) > CHEAP_TO_COPY:
                    return False
                tensors = [tensor.clone() for tensor in tensors]
    except (LookupError, ValueError, RuntimeError):  # a missing key, a refusal, or no storage
        return False
    try:
        if tensors:
            copy_each(views, tensors)
        for holder, place, cell in others:
            holder[place] = cell
    except KeyboardInterrupt:  # finish first, or the row would be left half new
        assign_all([*zip(views, itertools.repeat(...), tensors), *others])
        raise
    return True


def _pair_up(
    node: Node,
    index: int,
    value: object,
    views: list[Tensor],
    tensors: list[Tensor],
    others: list[Assignment],
) -> bool:
    given = value if type(value) is dict or not isinstance(value, Node) else value._data
    data = node._data
    if type(given) is not dict or len(given) != len(data):
        return False
    for group in node._groups:
        if group.has_lent or group.borrowed is not None:
            return False
    for key, target in data.items():
        source = given[key]
        cls = type(target)
        if cls is Tensor:
            if target.requires_grad or target.is_inference() or not target.is_contiguous():
                return False
            if file_at(target.data_ptr()) is not None:
                return False
            if (
                type(source) is ndarray
                and source.dtype in TORCH_DTYPES
                and source.nbytes < CHEAP_TO_COPY
            ):
                source = torch.from_numpy(source.copy())
            view = target[index]
            if type(source) is Tensor:
                is_alike = source.dtype is view.dtype and source.shape == view.shape
                if not (is_alike and source.is_cpu) or source.requires_grad:
                    return False
                views.append(view)
                tensors.append(source)
                continue
        elif cls is ndarray:
            if not target.flags.carray or (target.base is not None and file_of(target)):
                return False
            if type(source) is ndarray:
                dtype = source.dtype
                if (
                    dtype is not target.dtype
                    or source.shape != target.shape[1:]
                    or dtype.hasobject
                    or source.nbytes > CHEAP_TO_COPY
                ):
                    return False
                others.append((target, index, source.copy()))  # in case it overlaps the batch
                continue
        elif isinstance(target, Node):
            if not _pair_up(target, index, source, views, tensors, others):
                return False
            continue
        elif isinstance(target, Column) and len(target.shape) == 1:
            cell = source if type(source) in ATOMIC else expose(source)
            if type(cell) not in ATOMIC and given is not value:
                return False
            others += target.plan((index % target.shape[0],), (cell,))
            continue
        elif source is target and not holds_rows(target):
            continue
        else:
            return False
        number, bound = _NUMBERS[target.dtype]
        if not (type(source) is number and abs(source) < bound and target.ndim == 1):
            return False
        others.append((target, index, source))
    return True
