"""Fast paths for joining arrays that are alike.

A fast path takes `(values, dim, stacks)`. It stacks along `dim` if `stacks` is true, and otherwise
concatenates. It returns None to hand the values to the general path, which also explains errors.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import numpy as np
from numpy import ndarray
from torch import Tensor, cat, stack
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Ndarray, to_tensor
from .._arrays.dtypes import torch_dtype
from .._arrays.packing import DeferredArray, is_worth_deferring


def join_tensors(tensors: list[Tensor], dim: int, stacks: bool) -> Tensor | None:
    """Join `tensors`. Return None if torch refuses, or promotes any to a float or complex dtype."""
    try:
        joined = stack(tensors, dim) if stacks else cat(tensors, dim) if dim else cat(tensors)
    except (TypeError, RuntimeError, IndexError):
        return None
    dtype = joined.dtype
    if dtype.is_floating_point or dtype.is_complex:
        for tensor in tensors:  # torch silently turns integers into floats
            if tensor.dtype is not dtype:
                return None
    return joined


def join_ndarrays(arrays: Sequence[Ndarray], dim: int, stacks: bool) -> Ndarray | None:
    """Join plain ndarrays of one numeric dtype along dimension 0. Otherwise return None."""
    dtype = arrays[0].dtype
    if dim or dtype.kind not in "biufc":
        return None
    for array in arrays:
        if type(array) is not ndarray or array.dtype is not dtype:
            return None
    try:
        return np.array(arrays, dtype) if stacks else np.concatenate(arrays, dtype=dtype)
    except ValueError:
        return None


def stack_as_tensor(arrays: Sequence[Ndarray], dim: int, stacks: bool) -> Tensor | None:
    """Return the result of `join_ndarrays` as a tensor, or None if there is no result."""
    joined = join_ndarrays(arrays, dim, stacks)
    return None if joined is None else to_tensor(joined)


def deferred_stack(arrays: Sequence[Any], *, to_torch: bool) -> DeferredArray | None:
    """Return a deferred stack of `arrays`, or None if they differ or are not worth deferring.

    A DataLoader worker uses this to stack large arrays straight into its shared buffer, which does
    not exist yet. With `to_torch`, ndarrays become a tensor.
    """
    first = arrays[0]
    shape = (len(arrays), *first.shape)
    if not is_worth_deferring(arrays, shape) or any(
        (type(a), a.dtype, a.shape) != (type(first), first.dtype, first.shape) for a in arrays
    ):
        return None
    if isinstance(first, Tensor):
        return DeferredArray(shape, first.dtype, lambda out: stack(list(arrays), out=out))
    dtype = torch_dtype(first.dtype)
    return DeferredArray(shape, dtype, lambda out: np.stack(arrays, out=out.numpy()), not to_torch)


FastPaths = Mapping[type, Callable[[Any, int, bool], object]]

FAST_PATHS: Final[FastPaths] = {Tensor: join_tensors, ndarray: join_ndarrays}
IN_WORKER: Final[FastPaths] = {
    Tensor: lambda tensors, *how: (
        deferred_stack(tensors, to_torch=True) or join_tensors(tensors, *how)
    ),
    ndarray: lambda arrays, *how: deferred_stack(arrays, to_torch=False),
}


def fast_paths_for(in_worker: bool) -> FastPaths:
    """Return the fast paths, by the type of the first value. There are none while compiling.

    The fast paths for a DataLoader worker defer large stacks. They can only stack along dimension
    0.
    """
    return {} if is_dynamo_compiling() else IN_WORKER if in_worker else FAST_PATHS
