"""Joining the arrays, numbers, lists and constants that the items hold under one key."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size, Tensor

from .._core.arrays import (
    FLOAT,
    INTEGER,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Array,
    family,
    is_masked,
    number_family,
    numbers_dtype,
    numbers_to_tensor,
    to_tensor,
)
from .._core.columns import copy_lists, filled
from .._core.equality import same
from .._core.kinds import ARRAYS, COLUMN, CONST, KINDS, describe, expose
from .._core.node import Node
from .._ops.split import unbind
from .walk import first_unlike


def mismatch(values: Sequence[Any], odd: int, noun: str, usual: int = 0) -> str:
    return (
        f"{noun} {usual} has {describe(values[usual])} but {noun} {odd} has {describe(values[odd])}"
    )


def common_dtype(arrays: Sequence[Any], noun: str, ignore_empty: bool = False) -> Any:
    """The dtype that holds all the arrays' values. They are all tensors, or all ndarrays."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return arrays[0].dtype
    counted = [i for i, a in enumerate(arrays) if not (ignore_empty and 0 in a.shape)] or [0]
    dtypes = {arrays[i].dtype for i in counted}
    groups = [_dtype_group(arrays[i].dtype) for i in counted]
    odd = first_unlike(groups) if len(set(groups)) > 1 else None
    if odd is None:
        dtype = _promote(dtypes)
        if dtype is not None and _dtype_group(dtype) == groups[0]:  # uint64 and int64 make a float
            return dtype
        odd = first_unlike([arrays[i].dtype for i in counted])
    raise TypeError(
        f"expected dtypes of one kind, but {mismatch(arrays, counted[odd], noun, counted[0])}. "
        "Convert them to one dtype first"
    )


def _dtype_group(dtype: Any) -> Any:
    kind = family(dtype)
    return dtype.kind if kind is None else kind >= FLOAT


def _promote(dtypes: Collection[Any]) -> Any:
    try:
        if all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return np.result_type(*dtypes)
        if all(family(dtype) < FLOAT for dtype in dtypes):  # type: ignore[operator]
            # NumPy knows the wide unsigned integers too.
            return TORCH_DTYPES[np.result_type(*[NUMPY_DTYPES[dtype] for dtype in dtypes])]
        return reduce(torch.promote_types, dtypes)
    except (TypeError, RuntimeError):
        return None


def one_library(arrays: Sequence[Any], types: Collection[type], noun: str) -> Sequence[Any]:
    """All ndarrays if they all are, and else all tensors on one device."""
    if not any(issubclass(cls, Tensor) for cls in types):
        return arrays
    first = next(i for i, array in enumerate(arrays) if isinstance(array, Tensor))
    device = arrays[first].device
    for i, array in enumerate(arrays):
        if isinstance(array, Tensor) and array.device != device:
            raise ValueError(
                f"expected one device, but {noun} {first} is on {device} and {noun} {i} is on "
                f"{array.device}. Move them with to()"
            )
    return [a if isinstance(a, Tensor) else to_tensor(a).to(device) for a in arrays]


def join_arrays(
    arrays: Sequence[Any], types: Collection[type], dim: int, noun: str, *, stacks: bool
) -> Array:
    arrays = one_library(arrays, types, noun)
    dtype = common_dtype(arrays, noun)
    try:
        if isinstance(arrays[0], Tensor):
            tensors = [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in arrays]
            return torch.stack(tensors, dim) if stacks else torch.cat(tensors, dim)
        return _join_ndarrays(arrays, types, dtype, dim, stacks)
    except (RuntimeError, ValueError):
        shapes = [a.shape if stacks else (*a.shape[:dim], *a.shape[dim + 1 :]) for a in arrays]
        if all(shape == shapes[0] for shape in shapes):
            raise
        raise ValueError(
            f"expected equal shapes, but {mismatch(arrays, first_unlike(shapes), noun)}. "
            "NestedBatch.collate pads unequal shapes, or keeps them as a list"
        ) from None


def _join_ndarrays(
    arrays: Sequence[Any], types: Collection[type], dtype: Any, dim: int, stacks: bool
) -> NDArray[Any]:
    if types != {np.ndarray} and any(map(is_masked, arrays)):
        return (np.ma.stack if stacks else np.ma.concatenate)(arrays, dim)
    if not stacks:
        return np.concatenate(arrays, dim, dtype=dtype)
    if dim == 0 and dtype.kind in "biufc":
        return np.array(arrays, dtype)  # three times as fast as np.stack
    return np.stack(arrays, dim, dtype=dtype)


def stack_numbers(values: Sequence[Any], types: set[type], noun: str) -> Array:
    """Stack numbers, among which there may be arrays of no dimensions."""
    number_types = {cls for cls in types if KINDS[cls] not in ARRAYS}
    is_numpy = all(issubclass(cls, (np.generic, np.ndarray)) for cls in types)
    if number_types == types:
        if is_numpy and len(types) == 1:
            return np.array(values)
        joined = numbers_to_tensor(values, types)
        return joined.numpy() if is_numpy else joined
    arrays = [value for value in values if KINDS[type(value)] in ARRAYS]
    for i, value in enumerate(values):
        if KINDS[type(value)] in ARRAYS and (value.ndim or family(value.dtype) is None):
            number = next(j for j, other in enumerate(values) if type(other) in number_types)
            raise ValueError(
                f"expected equal shapes, but {mismatch(values, i, noun, number)}. "
                "NestedBatch.collate keeps unequal shapes as a list"
            )
    tensors = [to_tensor(array) for array in one_library(arrays, types, noun)]
    dtype = common_dtype(tensors, noun)
    top = max(map(number_family, number_types))
    if family(dtype) < top:  # type: ignore[operator]
        dtype = numbers_dtype(number_types)
    elif family(dtype) == top and (top < FLOAT or not number_types <= {bool, int, float, complex}):
        dtype = _promote({dtype, numbers_dtype(number_types)}) or dtype
    if family(dtype) == INTEGER:
        numbers = [value for value in values if type(value) in number_types]
        numbers_to_tensor(numbers, number_types)  # raises if one is too large
    rest = iter(tensors)
    device = tensors[0].device
    joined = torch.stack(
        [
            next(rest).to(dtype)
            if KINDS[type(value)] in ARRAYS
            else torch.tensor(
                value.item() if isinstance(value, np.generic) else value, dtype=dtype, device=device
            )
            for value in values
        ]
    )
    return joined.numpy() if is_numpy else joined


def join_constants(values: Sequence[Any], noun: str) -> Any:
    first = values[0]
    for i, value in enumerate(values):
        if value is not first and not same(expose(first), expose(value)):
            raise ValueError(
                f"a constant must be the same in all {noun}s, but {mismatch(values, i, noun)}. If "
                "it differs by row, build each sample with batch_size=(), or give each batch a "
                "list with one item per row. Or drop it with exclude()"
            )
    return first


def as_rows(value: Any, shape: Size) -> Any:
    """Any stored value of a level with batch size `shape`, as the rows of a list column."""
    kind = KINDS[type(value)]
    if not shape:
        return expose(value)
    if kind == COLUMN:
        return copy_lists(value.rows, len(shape))
    if kind == CONST:
        return filled(value._value, shape)
    if isinstance(value, Node):
        rows: Sequence[Any] = unbind(value, 0)
        for row in rows:
            row.__dict__["_role"] = value._role
    else:
        rows = [value[i, ...] for i in range(len(value))]
    return [as_rows(row, shape[1:]) for row in rows]


def stack_lists(lists: Sequence[Any], dim: int) -> Any:
    if dim == 0:
        return list(lists)
    return [stack_lists(rows, dim - 1) for rows in zip(*lists, strict=True)]


def cat_lists(lists: Sequence[Any], dim: int) -> Any:
    if dim == 0:
        return [row for rows in lists for row in rows]
    return [cat_lists(rows, dim - 1) for rows in zip(*lists, strict=True)]
