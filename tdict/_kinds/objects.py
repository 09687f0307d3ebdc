"""Numbers, None and the objects that tdict does not look inside, before they are stored."""

from collections.abc import Sequence, Set
from enum import Enum
from typing import Final

import numpy as np
import torch
from torch import Size

from .._arrays.dtypes import NUMBER_TYPES
from .._tree.errors import not_rows
from .._tree.kind import KINDS, NOT_A_BATCH, Join, Kind, register
from .._tree.node import ATOMIC
from .._tree.structs import REGISTERED_STRUCTS
from .._tree.values import same
from .column.sample_object import coerce_object
from .constant import Const
from .dense.promotion import join_dense

# These have a length, but never one item for each row.
_SINGLE_VALUES: Final = (str, bytes, bytearray, Size, Set, type, Enum, np.generic, np.dtype)


class ObjectKind(Kind[object]):
    """The kind of None, strings, and any object that has no other kind.

    Beside entries with rows, such an object is stored as an implied constant, unless it could be
    meant as rows. In a sample it is stored as a sample object. None is always a constant.
    """

    def coerce(self, value: object, shape: Size, depth: int) -> object:
        if shape and self.is_collection(value):
            fix = (
                "write list(value). For a table, use NestedBatch.from_table(value), and for a "
                "class that holds arrays, NestedBatch.register_type"
            )
            raise not_rows(type(value), fix)
        return coerce_object(value, shape)

    def is_collection(self, value: object) -> bool:
        if type(value) in ATOMIC or isinstance(value, _SINGLE_VALUES):
            return False
        has_items = hasattr(type(value), "__len__") or hasattr(type(value), "__next__")
        return has_items or issubclass(type(value), tuple(REGISTERED_STRUCTS))

    def describe(self, value: object) -> str:
        return "None" if value is None else super().describe(value)

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        if type(None) in types:
            return KINDS[Const].join(values, types, join)
        return join_dense(values, types, join)

    def equal(self, value: object, other: object, depth: int) -> bool:
        if not isinstance(KINDS[type(other)], ObjectKind):
            return False
        if isinstance(value, np.void):  # a record with one NaN is unequal to itself as a whole
            return same(np.asarray(value), np.asarray(other), depth + 1)
        try:
            return bool(value == other) or bool(value != value and other != other)
        except (TypeError, ValueError, RuntimeError):  # an element-wise ==, as a DataFrame has
            return hasattr(value, "equals") and bool(value.equals(other))


class NumberKind(ObjectKind):
    """The kind of a Python or NumPy number. A number makes the inferred batch size `()`."""

    def count_rows(self, value: object, depth: int) -> int:
        return NOT_A_BATCH


OBJECT: Final = ObjectKind()
register(NumberKind(), bool, *NUMBER_TYPES)
register(OBJECT, str, bytes, type(None), torch.Size, np.timedelta64)
KINDS.other = OBJECT
