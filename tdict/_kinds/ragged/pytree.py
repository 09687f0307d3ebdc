"""`Ragged` as a pytree node, whose one child is its values."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray, is_array
from ..._arrays.segments import offsets_of
from .array import AnyRagged


@dataclasses.dataclass(eq=False)
class RaggedContext:
    """The rows' places. The values are the one child."""

    blank: AnyRagged
    offsets: Ndarray
    shape: Size

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, RaggedContext)
            and self.shape == other.shape
            and np.array_equal(self.offsets, other.offsets)
        )

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"rows of lengths {np.diff(self.offsets)}"


def flatten_ragged(rows: AnyRagged) -> tuple[list[object], RaggedContext]:
    values = rows._packed()[0]
    return [values], RaggedContext(rows._new_like(), offsets_of(rows._lengths()), rows._size)


def unflatten_ragged(children: Iterable[object], context: RaggedContext) -> object:
    """What no longer has one element for each of the rows' stands by itself."""
    (values,) = children
    if is_array(values) and values.shape[:1] == (context.offsets[-1],):
        return context.blank._with_packed(values, context.offsets, context.shape)
    return values
