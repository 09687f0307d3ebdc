"""stack and cat."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

import numpy as np
import torch
from numpy import ndarray
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._core.admit import as_batch, as_dim, batch_dim, require_rows
from .._core.kinds import (
    ARRAY,
    ARRAYS,
    BATCH,
    COLUMN,
    CONST,
    KINDS,
    LEVELS,
    LIST,
    NUMBER,
    OBJECT,
    is_none,
    is_numeric,
)
from .._core.node import NONE, Column, Node, Path
from .._ops.rows import GatheredRows
from .leaves import (
    as_rows,
    cat_lists,
    join_arrays,
    join_constants,
    mismatch,
    stack_lists,
    stack_numbers,
)
from .walk import Joiner, KeyMode, all_alike, as_samples, first_unlike, types_of

_NUMERIC: Final = ARRAYS | {NUMBER}
_OBJECTS: Final = frozenset((NUMBER, LIST, OBJECT, CONST))


class _AlongDim(Joiner):
    stacks: bool

    def __init__(self, key_mode: KeyMode, dim: int) -> None:
        super().__init__(key_mode)
        self.dim = dim
        if not is_dynamo_compiling():
            self.shortcuts = _SHORTCUTS

    def join_tensors(self, tensors: list[Any]) -> Any:
        try:
            joined = (torch.stack if self.stacks else torch.cat)(tensors, self.dim)
        except (TypeError, RuntimeError, IndexError):
            return None  # join_leaves copes, or says what is wrong
        dtype = joined.dtype
        if dtype.is_floating_point or dtype.is_complex:
            for tensor in tensors:  # torch turns integers into floats without a word
                if tensor.dtype is not dtype:
                    return None
        return joined

    def join_ndarrays(self, arrays: list[Any]) -> Any:
        dtype = arrays[0].dtype
        if self.dim or dtype.kind not in "biufc":
            return None
        for array in arrays:
            if type(array) is not ndarray or array.dtype is not dtype:
                return None
        try:
            return np.array(arrays, dtype) if self.stacks else np.concatenate(arrays, dtype=dtype)
        except ValueError:
            return None

    def join_leaves(
        self, values: Sequence[Any], types: set[type], shapes: list[Size], path: Path
    ) -> Any:
        kinds = {KINDS[cls] for cls in types}
        if kinds <= ARRAYS:
            return join_arrays(values, types, self.dim, self.noun, stacks=self.stacks)
        if kinds <= _NUMERIC and all(map(is_numeric, values) if ARRAY in kinds else ()):
            return stack_numbers(values, types, self.noun)
        if all(issubclass(cls, (np.generic, np.ndarray)) for cls in types):
            arrays = [np.asarray(value) for value in values]
            return join_arrays(arrays, {np.ndarray}, self.dim, self.noun, stacks=True)
        nones = sum(map(is_none, values)) if CONST in kinds or type(None) in types else 0
        if nones == len(values):
            return NONE
        if kinds == {CONST} and not nones:
            return join_constants(values, self.noun)
        if not (nones or COLUMN in kinds or kinds <= _OBJECTS):
            self._check_all_objects(values)
        rows = [as_rows(value, shape) for value, shape in zip(values, shapes, strict=True)]
        return Column((stack_lists if self.stacks else cat_lists)(rows, self.dim))

    def _check_all_objects(self, values: Sequence[Any]) -> None:
        if not all(_is_object(value) for value in values):
            groups = [(_is_object(v), KINDS[type(v)] in LEVELS) for v in values]
            raise TypeError(
                f"expected one kind, but {mismatch(values, first_unlike(groups), self.noun)}. "
                "Make them alike, or use NestedBatch.collate to keep them as a list"
            )


_SHORTCUTS: Final = {Tensor: _AlongDim.join_tensors, ndarray: _AlongDim.join_ndarrays}


def _is_object(value: Any) -> bool:
    kind = KINDS[type(value)]
    return kind in _OBJECTS or (kind == ARRAY and not value.ndim and not is_numeric(value))


class Stacker(_AlongDim):
    stacks = True

    def joined_shape(self, shapes: list[Size]) -> Size:
        first = shapes[0]
        if not all_alike(shapes):
            odd = first_unlike(shapes)
            raise ValueError(
                f"expected equal batch sizes, but item 0 has {tuple(first)} and item {odd} has "
                f"{tuple(shapes[odd])}. Build samples with batch_size=(), and join unequal "
                "lengths with cat, pad_stack or collate"
            )
        return Size((*first[: self.dim], len(shapes), *first[self.dim :]))


class _ListsAsTuples(Stacker):
    def join(self, values: Sequence[Any], shapes: list[Size], path: Path) -> Any:
        tuples = [tuple(value) if KINDS[type(value)] == LIST else value for value in values]
        return super().join(tuples, shapes, path)


class _Concatenator(_AlongDim):
    stacks = False

    def joined_shape(self, shapes: list[Size]) -> Size:
        first, dim = shapes[0], self.dim
        if not all_alike(shapes):
            others = [(len(shape), *shape[:dim], *shape[dim + 1 :]) for shape in shapes]
            if not all_alike(others):
                odd = first_unlike(others)
                raise ValueError(
                    f"expected batch sizes that differ only in dimension {dim}, but item 0 has "
                    f"{tuple(first)} and item {odd} has {tuple(shapes[odd])}. Reshape or pad them"
                )
        return Size((*first[:dim], sum([shape[dim] for shape in shapes]), *first[dim + 1 :]))


def listed(items: Iterable[Any]) -> Sequence[Any]:
    if type(items) is list or type(items) is tuple:
        return items
    if KINDS[type(items)] == BATCH or isinstance(items, (dict, Tensor)):
        raise TypeError(
            f"expected an iterable of batches or samples, got one {type(items).__name__}. Put it "
            "in a list, or pass batch.rows"
        )
    return list(items)


def stack(
    items: Iterable[Any],
    dim: int = 0,
    key_mode: KeyMode = "same",
    list_as_tuple: bool = False,
    names: Sequence[str] | None = None,
) -> Node:
    stacker = (_ListsAsTuples if list_as_tuple else Stacker)(key_mode, 0)
    if type(items) is GatheredRows and dim == 0 and (whole := items._untouched()) is not None:
        return whole  # type: ignore[no-any-return]
    samples, types = as_samples(listed(items), names)
    first = samples[0]
    if len(types) > 1:
        first = next((sample for sample in samples if isinstance(sample, Node)), first)
        if isinstance(first, Node) and first._shape:
            samples = [as_batch(sample, first._shape) for sample in samples]
            types = types_of(samples)
    stacker.dim = as_dim(dim, len(first._shape) + 1 if isinstance(first, Node) else 1)
    return stacker.join_level(samples, types)


def cat(items: Iterable[Any], dim: int = 0, key_mode: KeyMode = "same") -> Node:
    batches = listed(items)
    types = types_of(batches)
    are_batches = len(types) == 1 and isinstance(batches[0], Node)
    if not (are_batches and all(batch._shape for batch in batches)):
        batches = [as_batch(item) for item in as_samples(batches, None)[0]]
        # NestedBatch() is the natural start for a loop that accumulates.
        batches = [batch for batch in batches if batch._data or batch._shape] or batches
        for batch in batches:
            require_rows(batch)
        types = types_of(batches)
    concatenator = _Concatenator(key_mode, batch_dim(batches[0], dim))
    return concatenator.join_level(batches, types)
