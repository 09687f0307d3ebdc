"""Whether two values hold the same data."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .arrays import is_masked
from .errors import MAX_DEPTH, too_deep
from .kinds import ARRAYS, BATCH, CONST, KINDS, MAPPING, RECORD, TENSOR, expose
from .node import Node
from .objects import is_flat_list, open_up
from .structs import same_struct_type


def same_batches(first: Node, second: Node, depth: int = 0) -> bool:
    if first._shape != second._shape or first._data.keys() != second._data.keys():
        return False
    for key, value in first._data.items():
        other = second._data[key]
        # One row's object and a constant are alike in a sample, but not once there are rows.
        if first._shape and (KINDS[type(value)] == CONST) != (KINDS[type(other)] == CONST):
            return False
        if not same(expose(value), expose(other), depth + 1):
            return False
    return True


def same(first: Any, second: Any, depth: int = 0) -> bool:
    if first is second:
        return True
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    kind, other_kind = KINDS[type(first)], KINDS[type(second)]
    if kind == other_kind == BATCH:
        return same_batches(first, second, depth)
    if kind in ARRAYS or other_kind in ARRAYS:
        if kind != other_kind or first.shape != second.shape or first.dtype != second.dtype:
            return False
        if kind == TENSOR:
            return _same_tensors(first, second)
        if first.dtype.kind != "O":
            return _same_ndarrays(first, second)
    if is_flat_list(first) and is_flat_list(second) and first == second:
        return True
    contents, other_contents = open_up(first), open_up(second)
    if contents is None or other_contents is None:
        return contents is other_contents and _same_objects(first, second)
    if kind != other_kind and {kind, other_kind} != {BATCH, MAPPING}:
        return False
    if kind == RECORD and not same_struct_type(type(first), type(second)):
        return False
    return contents.keys() == other_contents.keys() and all(
        same(expose(item), expose(other_contents[key]), depth + 1) for key, item in contents.items()
    )


def _same_objects(first: Any, second: Any) -> bool:
    try:
        return bool(first == second) or bool(first != first and second != second)
    except (TypeError, ValueError, RuntimeError):  # an element-wise ==, as a DataFrame has
        return hasattr(first, "equals") and bool(first.equals(second))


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


def _same_ndarrays(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.dtype.names:
        return all(same(first[name], second[name]) for name in first.dtype.names)
    if (is_masked(first) or is_masked(second)) and not np.array_equal(
        np.ma.getmaskarray(first), np.ma.getmaskarray(second)
    ):
        return False
    matches = (first == second) | ((first != first) & (second != second))
    return bool(np.all(np.ma.filled(matches, True) if is_masked(matches) else matches))
