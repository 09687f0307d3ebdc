"""Tables of the casts that need at most a check of the values' range.

Attributes:
    FLOAT32_LIMIT: Below this magnitude, rounding to float32 changes a number by less than 1.
    BOUNDS: By target dtype, and then by the type of a number, the range that is safe to write.
    LOSSLESS_CASTS: Pairs of a dtype and a wider one that NumPy casts it to safely.
"""

from math import inf
from typing import Any, Final

import numpy as np

FLOAT32_LIMIT: Final = 2.0**24
Bounds = dict[type, tuple[float, float]]


def _bounds(dtype: np.dtype[Any]) -> Bounds:
    types: list[type] = [bool, np.bool_, int, np.int64, np.int32]
    if dtype.kind == "b":
        return dict.fromkeys(types[:2], (0, 1))
    if dtype.kind != "f":
        return dict.fromkeys(types, (np.iinfo(dtype).min, np.iinfo(dtype).max))
    whole = (-FLOAT32_LIMIT, FLOAT32_LIMIT)
    floats = whole if dtype == np.float32 else (-inf, inf)
    return dict.fromkeys(types, whole) | dict.fromkeys((float, np.float64, np.float32), floats)


BOUNDS: Final = {np.dtype(code): _bounds(np.dtype(code)) for code in "?Bbhiqfd"}
LOSSLESS_CASTS: Final = {
    (a, b) for a in BOUNDS for b in BOUNDS if np.can_cast(a, b) and a.itemsize < b.itemsize
}
