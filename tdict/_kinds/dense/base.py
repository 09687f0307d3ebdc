"""What the kinds of tensors and of ndarrays have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeGuard, cast

import numpy as np
from torch import Size, Tensor

from ..._arrays.backend import (
    ARRAY_TYPES,
    A,
    Array,
    Ndarray,
    allocate_like,
    clone_keeping_grad,
    expand_trailing,
    is_array,
    is_numeric,
)
from ..._arrays.dtypes import DType, dtype_name
from ..._arrays.memory import check_writable, is_expanded, may_overlap, shared_storage
from ..._arrays.packing import is_movable
from ..._tree.casting import cast_like
from ..._tree.kind import KINDS, NOT_A_BATCH, Join, Visit
from ..._tree.rounding import is_guess, mark_guess
from ..._tree.stored_kind import COPY, UNCHANGED, VIEW, Fill, Sharing, StoredKind
from ..._tree.values import describe, holds_rows, map_inside, unwrap
from ..._tree.write_plan import Write
from .promotion import join_dense

_ABBREVIATIONS: Final = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def short_form(dtype: DType, shape: Sequence[object]) -> str:
    """Return a dtype and a shape as `repr` shows them, such as "f32[4, 3]"."""
    name = dtype_name(dtype)
    family_name = name.rstrip("0123456789").partition("8_")[0]
    return f"{_ABBREVIATIONS.get(family_name, family_name)}{name[len(family_name) :]}{list(shape)}"


class DenseKind(StoredKind[A]):
    """The base of the kinds of tensors and ndarrays, whose shapes start with the batch size."""

    def coerce(self, value: A, shape: Size, depth: int) -> object:
        if value.shape[: len(shape)] != shape:
            raise ValueError(
                f"expected a shape that starts with the batch size {tuple(shape)}, got "
                f"{describe(value)}. Fix the shape or batch_size, or wrap a value that is the "
                "same for all rows in Const"
            )
        return value

    def count_rows(self, value: A, depth: int) -> int:
        size = value.shape
        return size[0] if size else NOT_A_BATCH

    def describe(self, value: A) -> str:
        usual: dict[type, str] = {Tensor: "a tensor", np.ndarray: "an ndarray"}
        noun = usual.get(type(value), f"a {type(value).__name__}")
        return f"{noun} of shape {tuple(value.shape)} and dtype {value.dtype}"

    def is_like(self, other: object, value: A) -> TypeGuard[A]:
        """Return whether `other` is an array with the kind, shape and dtype of `value`."""
        is_alike = is_array(other) and (value.shape, value.dtype) == (other.shape, other.dtype)
        return is_alike and KINDS[type(other)] is self

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        return join_dense(values, types, join)

    def plan_write(self, value: A, new: object, write: Write) -> None:
        check_writable(value)
        if isinstance(new, ARRAY_TYPES):
            write.add_array(value, cast_like(new, value))
        else:
            write.add_array(value, cast_like(unwrap(new), value), not holds_rows(new))

    def blank(self, value: A, ndim: int, shape: Size, fill: Fill) -> object:
        number = fill(value.dtype) if is_numeric(value) else 0
        blank: Any = allocate_like(value, (*shape, *value.shape[ndim:]), number)
        return mark_guess(blank, is_guess(value))

    def reserve(self, value: A, capacity: int) -> A:
        reserve: Any = allocate_like(value, (capacity, *value.shape[1:]))
        reserve[: len(value)] = value
        return cast(A, mark_guess(reserve, is_guess(value)))

    def first_rows(self, reserve: A, count: int) -> A:
        return cast(A, reserve[:count])

    def as_array(self, value: A) -> Array | None:
        return value if is_numeric(value) else None

    def lengths(self, value: A, shape: Size) -> Ndarray | None:
        return np.full(shape, value.shape[len(shape)]) if value.ndim > len(shape) else None

    def sharing(self, value: A, result: object) -> Sharing:
        if result is value:
            return VIEW if is_numeric(value) else UNCHANGED
        if not is_array(result):
            return COPY
        return VIEW if may_overlap(value, result) else UNCHANGED if 0 in result.shape else COPY

    def lazy_copy(self, value: A, shared: list[Array] | None) -> object:
        # An expanded array's rows share memory, but the rows of a copy must be independent.
        if shared is None or not is_movable(value) or not value.nbytes or is_expanded(value):
            return clone_keeping_grad(value)
        if shared_storage(value) is not None:  # another process would write without telling us
            return clone_keeping_grad(value)
        shared.append(value)
        return value

    def map_backing_arrays(self, value: A, fn: Callable[[Array], Array]) -> object:
        return fn(value)


def broadcast_to_cells(
    cells: Iterable[object], shape: Sequence[int], weights: Tensor
) -> list[object]:
    """Return the cells, with each numeric array replaced by its row's weight in the same shape.

    `cells` is in C order, and `shape` is the batch size that it fills.
    """

    def broadcast(cell: object, weight: Tensor) -> object:
        visit = Visit(lambda array: expand_trailing(weight, array.shape), is_numeric)
        return map_inside(cell, visit)

    return list(map(broadcast, cells, expand_trailing(weights, shape).reshape(-1)))


def lengths_of_cells(cells: Iterable[Any], shape: Size) -> Ndarray | None:
    """Return the length of each cell in an array of `shape`, or None if some cell has none."""
    try:
        return np.fromiter(map(len, cells), np.int64).reshape(shape)
    except TypeError:
        return None
