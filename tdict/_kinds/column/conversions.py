"""The conversions that a view of a list column applies to cells that are written later.

After `view = batch.numpy()`, a tensor that is written to `batch` must show as an ndarray in `view`.
"""

from collections.abc import Sequence
from types import FunctionType

from ..._arrays.backend import detach_array
from ..._tree.kind import Visit
from ..._tree.values import map_inside

# In order, each conversion and how many times in a row it was applied.
Conversions = tuple[tuple[Visit, int], ...]


def add_conversion(conversions: Conversions, visit: Visit) -> Conversions:
    """Return `conversions` followed by `visit`. Repeating the last one takes no more memory."""
    last, times = conversions[-1]
    if _identity(last.fn) != _identity(visit.fn):
        return (*conversions, (visit, 1))
    return (*conversions[:-1], (last, 1 if visit.fn is detach_array else times + 1))


def _identity(fn: object) -> object:
    """Return a value that is equal for the lambdas that one line of a loop makes."""
    if not isinstance(fn, FunctionType) or fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__:
        return id(fn)
    return fn.__code__, id(fn.__globals__)


def convert_cells(cells: Sequence[object], conversions: Conversions) -> Sequence[object]:
    """Return `cells` with `conversions` applied to the arrays in them."""
    for visit, times in conversions:
        for _ in range(times):
            cells = [map_inside(cell, visit) for cell in cells]
    return cells
