"""Reaching the arrays inside the Python objects of a list column or a constant."""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np

from .columns import object_array
from .errors import MAX_DEPTH, too_deep
from .kinds import (
    ARRAY,
    ARRAYS,
    ATOMIC,
    BATCH,
    COLUMN,
    CONST,
    KINDS,
    LIST,
    MAPPING,
    RECORD,
    STRUCT,
    describe,
    expose,
    is_numeric,
)
from .node import NESTED, Column, build
from .structs import assemble, members_of


def open_up(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or position. None for anything else."""
    kind = KINDS[type(value)]
    if kind == LIST:
        return dict(enumerate(value))
    if kind == MAPPING:
        return dict(value.items())
    if kind == RECORD:
        return members_of(value)
    if kind in (BATCH, STRUCT):
        return dict(value._data)
    if kind in (COLUMN, CONST):
        return {0: expose(value)}
    if kind == ARRAY and value.dtype.kind == "O":
        return dict(enumerate(value.flat))
    return None


def refill(original: Any, contents: dict[Any, Any]) -> Any:
    """A container like `original` that holds `contents`. The reverse of `open_up`."""
    kind = KINDS[type(original)]
    if type(original) is list:
        return list(contents.values())
    if kind == LIST:
        result = copy.copy(original)
        result[:] = contents.values()
        return result
    if kind == MAPPING:
        if type(original) is dict or not isinstance(original, MutableMapping):
            return contents
        # A copy of any other mapping may share the dict that it keeps its items in.
        known = isinstance(original, dict) or hasattr(original, "__copy__")
        result = copy.copy(original) if known else {}
        for key, value in contents.items():
            result[key] = value
        return result
    if kind == RECORD:
        return assemble(type(original), contents)
    if kind in (BATCH, STRUCT):
        return build(type(original), contents, original._shape, original._role or NESTED)
    if kind == COLUMN:
        return Column(contents[0])
    if kind == CONST:
        return type(original)(contents[0])
    return object_array(list(contents.values()), original.shape)


def is_flat_list(value: Any) -> bool:
    return type(value) is list and ATOMIC.issuperset(map(type, value))


def is_array(value: Any) -> bool:
    return KINDS[type(value)] in ARRAYS


def is_numeric_array(value: Any) -> bool:
    return KINDS[type(value)] in ARRAYS and is_numeric(value)


def is_plain_array(value: Any) -> bool:
    """Any array whose bytes are its values."""
    kind = KINDS[type(value)]
    return kind in ARRAYS and (
        kind != ARRAY or (value.dtype.kind not in "OT" and not value.dtype.hasobject)
    )


def map_inside(
    value: Any,
    fn: Callable[..., Any],
    wanted: Callable[[Any], bool] = is_numeric_array,
    others: Sequence[Any] = (),
    depth: int = 0,
) -> Any:
    """`value` with `fn` applied to all that is `wanted` in it, or itself if nothing changed."""
    if wanted(value):
        result = fn(value, *others)
        lost_array = isinstance(result, np.generic) and isinstance(value, np.ndarray)
        return np.asarray(result) if lost_array else result
    if wanted in (is_numeric_array, is_plain_array, is_array) and is_flat_list(value):
        return value
    contents = None if type(value) in ATOMIC else open_up(value)
    if contents is None:
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    paired = [open_up(other) or {} for other in others]
    changed = False
    for key, item in contents.items():
        if any(len(other) != len(contents) or key not in other for other in paired):
            raise ValueError(
                f"cannot pair {describe(value)} with {', '.join(map(describe, others))}. "
                "Give the rows the same structure"
            )
        contents[key] = map_inside(item, fn, wanted, [other[key] for other in paired], depth + 1)
        changed = changed or contents[key] is not item
    return refill(value, contents) if changed else value
