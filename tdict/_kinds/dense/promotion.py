"""Joining arrays and numbers into one array, of a dtype that holds them all."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..._arrays.backend import (
    ARRAY_TYPES,
    Array,
    Ndarray,
    device_of,
    is_array,
    is_masked,
    is_numeric,
    to_device,
    to_tensor,
)
from ..._arrays.dtypes import (
    FLOAT,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    DType,
    family,
    is_number,
    is_number_type,
    number_family,
    numbers_dtype,
    torch_dtype,
)
from ..._tree.errors import first_mismatch
from ..._tree.kind import Join
from ..._tree.rounding import moves_large_numbers, numbers_to_tensor


def join_dense(values: Sequence[Any], types: set[type], join: Join) -> Array | None:
    """Join values into one array. Return None unless all are arrays, numbers or NumPy scalars."""
    if all(issubclass(cls, ARRAY_TYPES) for cls in types):
        return join_arrays(values, types, join)
    others = [cls for cls in types if not is_number_type(cls)]
    if not others or all(is_number(value) or is_numeric(value) for value in values):
        return stack_numbers(values, types, join)
    if all(issubclass(cls, (np.generic, np.ndarray)) for cls in types):
        return join_arrays([np.asarray(value) for value in values], {np.ndarray}, join)
    return None


def common_dtype(arrays: Sequence[Array], join: Join, ignore_empty: bool = False) -> DType:
    """Return the dtype that holds the values of all `arrays`.

    Args:
        arrays: All tensors, or all ndarrays.
        join: Words the error message.
        ignore_empty: Leave out arrays with no elements, whose dtype may be a guess.

    Raises:
        TypeError: The dtypes are of different groups, such as integers and floats, or no dtype in
            their group holds them all.
    """
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return arrays[0].dtype
    counted = [i for i, a in enumerate(arrays) if not (ignore_empty and 0 in a.shape)] or [0]
    dtypes = {arrays[i].dtype for i in counted}
    groups = [_dtype_group(arrays[i].dtype) for i in counted]
    odd = first_mismatch(groups) if len(set(groups)) > 1 else None
    if odd is None:
        dtype = _promote(dtypes)
        if dtype is not None and _dtype_group(dtype) == groups[0]:  # uint64 and int64 make a float
            return dtype
        odd = first_mismatch([arrays[i].dtype for i in counted])
    raise TypeError(
        f"expected dtypes of one kind, but {join.mismatch(arrays, counted[odd], counted[0])}. "
        "Convert them to one dtype first"
    )


def _dtype_group(dtype: DType) -> object:
    """Return a key that is equal for dtypes that a join may mix.

    Booleans mix with integers, and floats with complex numbers. Any other dtype mixes only with
    those of the same NumPy `kind`.
    """
    kind = family(dtype)
    return getattr(dtype, "kind", None) if kind is None else kind >= FLOAT


def _promote(dtypes: Collection[Any]) -> DType | None:
    """Return the promotion of `dtypes`, which are of one library, or None if there is none."""
    try:
        if all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return np.result_type(*dtypes)
        if all(family(dtype) < FLOAT for dtype in dtypes):  # type: ignore[operator]
            # Unlike torch, NumPy can promote uint16, uint32 and uint64.
            return TORCH_DTYPES[np.result_type(*[NUMPY_DTYPES[dtype] for dtype in dtypes])]
        return cast(torch.dtype, functools.reduce(torch.promote_types, dtypes))
    except (TypeError, RuntimeError):
        return None


def wider_dtype(old: Array, new: Array, natural: torch.dtype) -> torch.dtype:
    """Return the dtype for an entry whose dtype was a guess, once the `new` numbers do not fit.

    `old` has the entry's numbers. `natural` is the dtype that `new` would get on their own.
    """
    dtype = torch_dtype(old.dtype)
    is_higher = cast(int, family(natural)) > cast(int, family(dtype))
    dtype = natural if is_higher else torch_dtype(_promote({dtype, natural}) or dtype)
    if moves_large_numbers(old, dtype) or moves_large_numbers(new, dtype):
        return torch.promote_types(dtype, torch.float64)
    return dtype


def to_common_library(
    arrays: Sequence[Array], types: Collection[type], noun: str
) -> Sequence[Array]:
    """Return `arrays` unchanged if none is a tensor, and otherwise as tensors on one device.

    `types` is the set of their types, and `noun` is what an error calls an item. Only ndarrays are
    moved: tensors on different devices raise ValueError.
    """
    if not any(issubclass(cls, Tensor) for cls in types):
        return arrays
    first = next(i for i, array in enumerate(arrays) if isinstance(array, Tensor))
    device = device_of(arrays[first])
    for i, array in enumerate(arrays):
        if isinstance(array, Tensor) and array.device != device:
            raise ValueError(
                f"expected one device, but {noun} {first} is on {device} and {noun} {i} is on "
                f"{array.device}. Move them with to()"
            )
    return [a if isinstance(a, Tensor) else to_device(to_tensor(a), device) for a in arrays]


def join_arrays(arrays: Sequence[Any], types: Collection[type], join: Join) -> Array:
    """Stack or concatenate `arrays` in their common dtype. Any tensor makes the result a tensor."""
    arrays, dim, stacks = to_common_library(arrays, types, join.noun), join.dim, join.stacks
    dtype = common_dtype(arrays, join)
    try:
        if isinstance(arrays[0], Tensor):
            tensors = [to_tensor(array).to(torch_dtype(dtype)) for array in arrays]
            return torch.stack(tensors, dim) if stacks else torch.cat(tensors, dim)
        return _join_ndarrays(arrays, types, dtype, dim, stacks)
    except (RuntimeError, ValueError):
        shapes = [a.shape if stacks else (*a.shape[:dim], *a.shape[dim + 1 :]) for a in arrays]
        if all(shape == shapes[0] for shape in shapes):
            raise
        raise ValueError(
            f"expected equal shapes, but {join.mismatch(arrays, first_mismatch(shapes))}. "
            + (
                "NestedBatch.collate pads unequal shapes, or keeps them as a list"
                if stacks
                else "Pass pad= to cat, or collate their rows"
            )
        ) from None


def _join_ndarrays(
    arrays: Sequence[Any], types: Collection[type], dtype: Any, dim: int, stacks: bool
) -> Ndarray:
    if types != {np.ndarray} and any(map(is_masked, arrays)):
        return (np.ma.stack if stacks else np.ma.concatenate)(arrays, dim)
    if not stacks:
        return np.concatenate(arrays, dim, dtype=dtype)
    if dim == 0 and dtype.kind in "biufc":
        return np.array(arrays, dtype)  # three times as fast as np.stack
    return np.stack(arrays, dim, dtype=dtype)


def stack_numbers(values: Sequence[Any], types: set[type], join: Join) -> Array:
    """Stack numbers, among which there may be 0-d arrays.

    The result is an ndarray if all the values come from NumPy, and otherwise a tensor.
    """
    number_types = {cls for cls in types if is_number_type(cls)}
    is_numpy = all(issubclass(cls, (np.generic, np.ndarray)) for cls in types)
    if number_types == types:
        if is_numpy and len(types) == 1:
            return np.array(values)
        joined = numbers_to_tensor(values, types)
        return joined.numpy() if is_numpy else joined
    arrays = [value for value in values if is_array(value)]
    for i, value in enumerate(values):
        if is_array(value) and (value.ndim or family(value.dtype) is None):
            number = next(j for j, other in enumerate(values) if type(other) in number_types)
            raise ValueError(
                f"expected equal shapes, but {join.mismatch(values, i, number)}. "
                "NestedBatch.collate keeps unequal shapes as a list"
            )
    tensors = [to_tensor(array) for array in to_common_library(arrays, types, join.noun)]
    dtype = torch_dtype(common_dtype(tensors, join))
    top = max(map(number_family, number_types))
    if family(dtype) < top:  # type: ignore[operator]
        dtype = numbers_dtype(number_types)
    elif family(dtype) == top and (top < FLOAT or not number_types <= {bool, int, float, complex}):
        dtype = torch_dtype(_promote({dtype, numbers_dtype(number_types)}) or dtype)
    if any(moves_large_numbers(tensor, dtype) for tensor in tensors):
        dtype = torch.promote_types(dtype, torch.float64)
    numbers = [value for value in values if type(value) in number_types]
    converted = numbers_to_tensor(numbers, number_types, dtype)
    dtype = converted.dtype
    scalars, rest = iter(to_device(converted, tensors[0].device)), iter(tensors)
    joined = torch.stack([next(rest if is_array(value) else scalars).to(dtype) for value in values])
    return joined.numpy() if is_numpy else joined
