"""apply and apply_."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Size, Tensor

from .._core.admit import admit, as_batch
from .._core.casting import cast_like
from .._core.convert import Passenger, is_passenger, seat_passengers
from .._core.errors import locate
from .._core.kinds import ARRAYS, COLUMN, CONST, KINDS, NUMBER, OBJECT, describe, expose, holds_rows
from .._core.memory import check_writable
from .._core.node import NESTED, Column, Entries, N, Node, Path, build
from .._core.objects import is_numeric_array, map_inside
from .._ops.commit import overwrite

Only = type | tuple[type, ...] | None


class _Mapper:
    with_path = False
    shape: Size | None = None  # the batch size of the result, if it is a new one
    picks_type = False
    wanted: Callable[[Any], bool] = staticmethod(is_numeric_array)

    def __init__(self, fn: Callable[..., Any], passengers: list[Passenger]) -> None:
        self.fn, self.passengers = fn, passengers

    def map_level(self, node: N, others: Sequence[Node], path: Path, role: Any) -> N:
        shape = node._shape if self.shape is None else self.shape
        for position, other in enumerate(others, 1):
            _check_pairing(node, other, position)
        data: Entries = {}
        for key, value in node._data.items():
            try:
                paired: list[Any] = [other._data.get(key, value) for other in others]
                if isinstance(value, Node):
                    data[key] = self.map_level(value, paired, (*path, key), value._role or NESTED)
                else:
                    self.map_leaf(data, key, value, paired, shape, (*path, key))
            except Exception as error:
                locate(error, key)
                raise
        return build(type(node), data, shape, role)

    def map_leaf(
        self, data: Entries, key: str, value: Any, others: Sequence[Any], shape: Size, path: Path
    ) -> None:
        fn = partial(self.fn, path) if self.with_path else self.fn
        kind, exposed = KINDS[type(value)], expose(value)
        others = [expose(other) for other in others]
        if kind == CONST:
            is_picked = self.picks_type and self.wanted(exposed)
            data[key] = type(value)(fn(exposed, *others)) if is_picked else value
            return
        if self.wanted(exposed):
            data[key] = _checked(fn(exposed, *others), exposed, shape)
            return
        inside = value if kind in ARRAYS else exposed
        mapped = map_inside(inside, fn, self.wanted, others)
        result = value if mapped is inside else Column(mapped) if kind == COLUMN else mapped
        data[key] = result if self.shape is None else admit(result, shape)
        if is_passenger(value, self.wanted):
            self.passengers.append((data, key, value, len(shape)))


def _map_simply(node: N, fn: Callable[..., Any], passengers: list[Passenger], role: Any) -> N:
    """`map_level` for a function of one array and no options, with the array case inline."""
    shape = node._shape
    rows = shape[0] if len(shape) == 1 else None
    data = node._data.copy()
    for key, value in data.items():
        try:
            cls = type(value)
            if cls is Tensor or (cls is ndarray and value.dtype.kind in "biufc"):
                data[key] = result = fn(value)
                if type(result) is not cls or not (size := result.shape) or size[0] != rows:
                    data[key] = _checked(result, value, shape)
            elif isinstance(value, Node):
                data[key] = _map_simply(value, fn, passengers, value._role or NESTED)
            else:
                _Mapper(fn, passengers).map_leaf(data, key, value, (), shape, ())
        except Exception as error:
            locate(error, key)
            raise
    return build(type(node), data, shape, role)


def _checked(result: Any, source: Any, shape: Size) -> Any:
    if isinstance(result, np.generic) and isinstance(source, np.ndarray):
        result = np.asarray(result)
    if shape and KINDS[type(result)] in (NUMBER, OBJECT):
        raise (ValueError if KINDS[type(result)] == NUMBER else TypeError)(
            f"expected the function to return rows for batch size {tuple(shape)}, got "
            f"{describe(result)}. Return an array, or pass batch_size=()"
        )
    if KINDS[type(result)] in ARRAYS and result.shape[: len(shape)] != shape:
        raise ValueError(
            f"expected the function to return a shape that starts with {tuple(shape)}, got "
            f"{describe(result)}. Pass the new batch_size= to apply"
        )
    return admit(result, shape)


def _check_pairing(node: Node, other: Any, position: int) -> None:
    if not isinstance(other, Node):
        raise TypeError(f"expected a nested batch in argument {position}, got {describe(other)}")
    if node._data.keys() == other._data.keys():
        return
    for key, value in (*node._data.items(), *other._data.items()):
        if (key in node._data) != (key in other._data) and holds_rows(value):
            problem = (
                "lacks this key" if key in node._data else "has this key, but the batch does not"
            )
            message = f"argument {position} {problem}. Give both the same keys with select()"
            raise locate(KeyError(message), key)


def apply(
    node: N,
    fn: Callable[..., Any],
    others: Sequence[Any] = (),
    shape: Size | None = None,
    with_path: bool = False,
    only: Only = None,
) -> N:
    passengers: list[Passenger] = []
    if others or with_path or only is not None or shape is not None:
        mapper = _Mapper(fn, passengers)
        mapper.shape, mapper.with_path = shape, with_path
        if only is not None:
            mapper.picks_type, mapper.wanted = True, lambda value: isinstance(value, only)
        result = mapper.map_level(node, list(map(as_batch, others)), (), None)
    else:
        result = _map_simply(node, fn, passengers, None)
    if passengers:
        seat_passengers(node, result, passengers)
    return result


def apply_in_place(
    node: Node, fn: Callable[..., Any], others: Sequence[Any], with_path: bool, only: Only
) -> None:
    targets, sources = [], []

    def note(*arguments: Any) -> Any:
        target = arguments[with_path]
        if KINDS[type(target)] not in ARRAYS:
            raise TypeError(f"only arrays can be written into, not {describe(target)}. Use apply()")
        check_writable(target)
        # The graph may save fn's input, which the write would then spoil.
        keeps = any(getattr(value, "requires_grad", False) for value in arguments)
        given = (
            target.clone()
            if keeps and isinstance(target, Tensor) and torch.is_grad_enabled()
            else target
        )
        result = fn(*arguments[:with_path], given, *arguments[with_path + 1 :])
        if result is not target:
            source = cast_like(result, target)
            if source.shape != target.shape:
                raise ValueError(
                    f"expected the function to return shape {tuple(target.shape)}, got "
                    f"{tuple(source.shape)}. Use apply() to change shapes"
                )
            targets.append(target)
            sources.append(source)
        return target

    apply(node, note, others, None, with_path, only)
    overwrite(targets, sources)
