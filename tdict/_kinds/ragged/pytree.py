"""`Ragged` as a pytree node, whose one child is its values."""

import dataclasses
import json
from collections.abc import Iterable

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray, is_array
from ..._arrays.segments import offsets_of
from .array import AnyRagged, Ragged
from .jagged_array import blank_jagged


@dataclasses.dataclass(eq=False)
class RaggedContext:
    """What a pytree keeps of a `Ragged` besides its values.

    Two contexts are equal if their batch sizes and their rows' lengths are equal.

    Attributes:
        blank: An instance with no rows, which records the class and a `Jagged`'s ragged dimension.
        offsets: The offsets of the packed rows.
        shape: The batch size.
    """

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
    """Return the packed values as the only child, and the context that rebuilds the rows."""
    values = rows._packed()[0]
    return [values], RaggedContext(rows._new_like(), offsets_of(rows._lengths()), rows._size)


def unflatten_ragged(children: Iterable[object], context: RaggedContext) -> object:
    """Rebuild the rows around the only child.

    A tree map may have replaced the values by anything. Return the child itself unless it is an
    array of the original length.
    """
    (values,) = children
    if is_array(values) and values.shape[:1] == (context.offsets[-1],):
        return context.blank._with_packed(values, context.offsets, context.shape)
    return values


def dump_ragged_context(context: RaggedContext) -> str:
    """Return `context` as JSON, for `torch.export.save`."""
    lengths = np.diff(context.offsets).tolist()
    state = {"version": 1, "shape": context.shape, "lengths": lengths, "dim": context.blank._dim}
    return json.dumps(state)


def load_ragged_context(text: str) -> RaggedContext:
    """Return the context that `dump_ragged_context` wrote as `text`."""
    state = json.loads(text)
    blank = object.__new__(Ragged) if state["dim"] is None else blank_jagged(state["dim"])
    offsets = offsets_of(np.array(state["lengths"], np.int64))
    return RaggedContext(blank, offsets, Size(state["shape"]))
