"""Sample objects: the numbers, lists and other Python objects in a batch of size `()`.

Such an object is boxed as a column with no dimensions, so that a write to it shows in the sample's
views. Unlike a row of a list column, a sample object may become an array in a join.
"""

from collections.abc import Callable

import numpy as np
from torch import Size

from ..._arrays.backend import Array, copy_array, is_array, is_numeric
from ..._arrays.dtypes import is_number
from ..._tree.coerce import coerce, common_rows
from ..._tree.kind import register
from ..._tree.node import NO_ROWS
from ..._tree.rounding import numbers_to_tensor
from ..._tree.rowmaps import RowMap
from ..._tree.stored_kind import STORED, Fill
from ..._tree.values import describe
from ..constant import NONE, Implied
from .kind import ColumnKind
from .storage import Column, SampleObject, SampleObjectView


def coerce_object(value: object, shape: Size) -> object:
    """Return the stored form of a Python object in a node of batch size `shape`.

    None is always a constant. Any other object is boxed in a sample, and is otherwise an implied
    constant.
    """
    if value is None:
        return NONE
    return Implied(value) if shape else SampleObject(value, NO_ROWS)


class SampleObjectKind(ColumnKind):
    """The kind of a sample object.

    An operation that gives the sample rows, such as `unsqueeze`, turns a number into an array and
    most other objects into a list column.
    """

    tags = ()
    is_boxed = True
    is_list = False
    column_class, view_class = SampleObject, SampleObjectView

    def coerce(self, value: Column, shape: Size, depth: int) -> object:
        return coerce(value.rows, shape, depth) if shape else value

    def count_rows(self, value: Column, depth: int) -> int:
        return common_rows([value.rows], depth)

    def describe(self, value: Column) -> str:
        return describe(value.rows)

    def unbox(self, value: Column) -> object:
        return value.rows

    def as_array(self, value: Column) -> Array | None:
        """Return a number as a 0-d array, with the library and dtype that `stack` would use."""
        item = value.rows
        if not is_number(item):
            return item if is_numeric(item) else None
        if isinstance(item, np.generic):
            return np.asarray(item)
        return numbers_to_tensor([item], [type(item)])[0]

    def _array_or_self(self, value: Column) -> object:
        """Return a number, NumPy scalar or numeric array as an array. Otherwise return `value`."""
        item = value.rows
        array = np.asarray(item) if isinstance(item, np.generic) else self.as_array(value)
        return value if array is None else array

    def take(self, value: Column, rows: RowMap) -> object:
        if not rows.shape:
            return value if rows.is_view else self.lazy_copy(value, None)
        array = self._array_or_self(value)
        if not is_array(array):
            return super().take(value, rows)
        rows.has_copied = True
        return STORED[type(array)].take(copy_array(array), rows)

    def blank(self, value: Column, ndim: int, shape: Size, fill: Fill) -> object:
        if not shape:
            return self.lazy_copy(value, None)
        array = self._array_or_self(value)
        return STORED[type(array) if is_array(array) else Column].blank(array, ndim, shape, fill)

    def freeze_process_local(self, value: Column) -> object:
        return value

    def encode(self, value: Column, encode: Callable[..., object]) -> object:
        return encode(value.rows)


register(SampleObjectKind(), SampleObject, SampleObjectView)
