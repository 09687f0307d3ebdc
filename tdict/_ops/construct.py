"""The constructor's work."""

from collections.abc import Mapping
from typing import Any

from .._core.admit import (
    admit_entries,
    as_shape,
    entries_of,
    infer_shape,
    resize_levels,
)
from .._core.kinds import BATCH, KINDS, MAPPING, RECORD, describe
from .._core.node import Entries, Node, become, copy_levels


def as_entries(data: Any) -> Entries:
    """The entries of whatever `dict` would take, or of a namedtuple or dataclass."""
    kind = KINDS[type(data)]
    if kind in (BATCH, MAPPING) or (kind == RECORD and type(data) is not tuple):
        return entries_of(data)
    try:
        pairs = dict(data)
    except (TypeError, ValueError):
        raise TypeError(
            f"expected a mapping or an iterable of (key, value) pairs, got {describe(data)}. To "
            "join samples, use NestedBatch.stack"
        ) from None
    return entries_of(pairs)


def construct(node: Node, data: Any, batch_size: Any, entries: Entries, origin: str) -> None:
    shape = None if batch_size is None else as_shape(batch_size)
    schema: Any = node._schema
    given: Mapping[Any, Any] = entries
    if isinstance(data, Node):
        if shape is None and schema is not None and not isinstance(data, type(node)):
            shape = schema.exact_shape(data._data)
        source = copy_levels(data) if shape is None else resize_levels(data, shape)
        given, shape = {**source._data, **entries}, source._shape
    elif data is not None:
        # A plain dict's keys are checked along with its values.
        given = data if type(data) is dict and schema is None else as_entries(data)
        given = {**given, **entries} if entries else given
    if schema is not None:
        schema.fill(node, given, shape, origin)
        return
    if shape is None:
        shape = infer_shape(given.values())
    become(node, admit_entries(given, shape), shape)
