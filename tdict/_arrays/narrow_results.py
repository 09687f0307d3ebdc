"""Finding the results of reductions that their dtype is too narrow for."""

import math
from collections.abc import Callable
from typing import Final

import numpy as np
import torch
from torch import Tensor

from .accumulate import HOW_TO_WIDEN, is_readable
from .backend import Array, to_ndarray

OVERFLOWED_SUM: Final = f"the sum does not fit float16, and is infinite. {HOW_TO_WIDEN}"
ROUNDED_MEAN: Final = (
    f"the mean of a Ragged of integers is float32, which rounds means this large. {HOW_TO_WIDEN}"
)
_EXACT_IN_FLOAT32: Final = 1 << 24


def _largest(array: Array) -> float:
    """Return the largest absolute value that is not NaN, without making a temporary array."""
    values = np.asarray(to_ndarray(array))
    return float(
        max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0))
    )


def has_overflowed(sums: Array, means: Callable[[], Array]) -> bool:
    """Return whether one of the float16 `sums` is infinite although its terms are all finite.

    `means` returns the means of the same terms. Sums on a device or in a trace are not read.
    """
    if isinstance(sums, Tensor):
        if sums.dtype is not torch.float16 or torch.compiler.is_compiling():
            return False
        if type(sums) is not Tensor or sums.layout != torch.strided or not is_readable(sums):
            return False
    elif sums.dtype.char != "e":
        return False
    if _largest(sums) < math.inf:
        return False
    return bool((np.isinf(to_ndarray(sums)) & np.isfinite(to_ndarray(means()))).any())


def is_rounded_mean(values: Array, means: Array) -> bool:
    """Return whether the float32 `means` of an integer ndarray may be off by 1 or more.

    NumPy's own mean would be float64, so its users do not expect that.
    """
    if isinstance(values, Tensor) or values.dtype.kind not in "iu":
        return False
    return means.dtype == np.float32 and _largest(means) > _EXACT_IN_FLOAT32
