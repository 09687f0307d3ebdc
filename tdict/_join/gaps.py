"""`fill`: what an item gets where it lacks a key, or has None."""

from collections.abc import Mapping, Sequence, Sized
from functools import partial
from typing import Any

from torch import Size

from .._arrays.dtypes import is_number, numbers_dtype
from .._arrays.libraries import is_numeric
from .._ops.shapes import expand
from .._tree.admit import admit, as_batch, as_path
from .._tree.casting import fill_value
from .._tree.kind import (
    KINDS,
    STORED,
    StoredKind,
    Visit,
    as_item,
    clone_value,
    describe,
    expose,
    holds_rows,
    is_mapping,
    is_none,
    map_inside,
    types_of,
)
from .._tree.node import NO_ROWS, Node, Path
from .._tree.walk import MISSING, rebuild

Fills = Mapping[Any, object] | None


class Gaps:
    def __init__(self, fill: Fills) -> None:
        if fill is not None and not is_mapping(fill):
            raise TypeError(
                f"fill takes values by key, as in fill={{'reward': 0}}, got {describe(fill)}"
            )
        self.by_path = {as_path(key): value for key, value in (fill or {}).items()}

    def value_for(self, path: Path) -> object:
        """That of the path, or of the nearest level above it. Else MISSING."""
        above = (path[:depth] for depth in range(len(path), 0, -1))
        return next((self.by_path[p] for p in above if p in self.by_path), MISSING)

    def keys_under(self, path: Path) -> list[str]:
        """The keys of the level at `path` that are named, or that lead to a name."""
        return [p[len(path)] for p in self.by_path if p[: len(path)] == path != p]

    def fill(
        self, values: Sequence[object], shapes: Sequence[Size], path: Path
    ) -> Sequence[object]:
        value = self.value_for(path)
        gaps = [is_none(as_item(v)) for v in values]
        if value is MISSING or not any(gaps):
            return values
        models = [
            admit(v, shape) for v, shape, gap in zip(values, shapes, gaps, strict=True) if not gap
        ]
        ndim = len(shapes[0])
        fillers = {
            shape: _filler(value, models, ndim, shape, path in self.by_path)
            for shape in set(shapes)
        }
        return [
            clone_value(fillers[shape]) if gap else v
            for v, shape, gap in zip(values, shapes, gaps, strict=True)
        ]


def _filler(value: object, models: list[object], ndim: int, shape: Size, is_named: bool) -> object:
    """`value` for all the rows of `shape`, in the form of the other items' `models`."""
    model = models[0] if models else None
    if isinstance(model, Node):  # its own entries are filled in turn
        gap = admit(None, shape)
        own = shape + model._shape[ndim:]
        return rebuild(
            model, lambda leaf: gap if holds_rows(leaf) else leaf, shape=own, nested=True
        )
    kind = KINDS[type(model)]
    if isinstance(kind, StoredKind) and kind.joins_first:  # its rows may be of any length
        is_empty = is_number(value) or (isinstance(value, Sized) and not len(value))
        if is_empty:
            return kind.blank(model, ndim, shape, partial(fill_value, 0))
    items = list(map(as_item, models))
    if is_number(value) and items:
        if is_numeric(items[0]):
            return STORED[type(items[0])].blank(items[0], ndim, shape, partial(fill_value, value))
        if all(map(is_number, items)):
            number = fill_value(value, numbers_dtype(types_of(items)))
            return type(items[0])(number) if len(types_of(items)) == 1 else number  # type: ignore[call-arg]
        if isinstance(items[0], list) and items[0]:
            return map_inside(items[0], Visit(lambda _: value, is_number, False))
        if not is_named and not ndim and not is_number(expose(model)):
            return None  # a level's number is not meant for its strings
    return expand(as_batch({"": value}, NO_ROWS), list(shape))._data[""] if shape else value
