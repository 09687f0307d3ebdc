"""What tensors and ndarrays have in common as entries, and how they are joined."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Final, TypeGuard, cast

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import (
    ARRAY_TYPES,
    A,
    Array,
    Ndarray,
    allocate_like,
    clone_keeping_grad,
    device_of,
    expand_trailing,
    is_array,
    is_masked,
    is_numeric,
    to_device,
    to_tensor,
)
from .._arrays.dtypes import (
    FLOAT,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    DType,
    dtype_name,
    family,
    is_number,
    is_number_type,
    number_family,
    numbers_dtype,
    torch_dtype,
)
from .._arrays.memory import check_writable, is_expanded, may_overlap, shared_storage
from .._arrays.packing import is_movable
from .._tree.casting import cast_like, is_guess, mark_guess, moves_large_numbers, numbers_to_tensor
from .._tree.errors import first_mismatch
from .._tree.kind import KINDS, NOT_A_BATCH, Join, Visit
from .._tree.stored_kind import COPY, UNCHANGED, VIEW, Fill, Sharing, StoredKind, Write
from .._tree.values import describe, holds_rows, map_inside, unwrap


def join_dense(values: Sequence[Any], types: set[type], join: Join) -> Array | None:
    """Join values into one array. Return None unless all are arrays, numbers or NumPy scalars."""
    if all(issubclass(cls, ARRAY_TYPES) for cls in types):
        return join_arrays(values, types, join)
    if all(map(is_number_type, types)) or all(is_number(v) or is_numeric(v) for v in values):
        return stack_numbers(values, types, join)
    if all(issubclass(cls, (np.generic, np.ndarray)) for cls in types):
        return join_arrays([np.asarray(value) for value in values], {np.ndarray}, join)
    return None


def common_dtype(arrays: Sequence[Array], join: Join, ignore_empty: bool = False) -> DType:
    """Return the dtype that holds the values of all `arrays`.

    Args:
        arrays: All tensors, or all ndarrays.
        join: Words the error message.
        ignore_empty: Leave out arrays with no elements, whose dtype may be a guess.

    Raises:
        TypeError: The dtypes are of different groups, such as integers and floats, or no dtype in
            their group holds them all.
    """
    if len({array.dtype for array in arrays}) == 1:
        return arrays[0].dtype
    counted = [i for i, a in enumerate(arrays) if not (ignore_empty and 0 in a.shape)] or [0]
    dtypes = [arrays[i].dtype for i in counted]
    groups = list(map(_dtype_group, dtypes))
    is_one_group = len(set(groups)) == 1
    dtype = _promote(set(dtypes)) if is_one_group else None
    if dtype is not None and _dtype_group(dtype) == groups[0]:  # uint64 and int64 make a float
        return dtype
    odd = first_mismatch(dtypes if is_one_group else groups)
    raise TypeError(
        f"expected dtypes of one kind, but {join.mismatch(arrays, counted[odd], counted[0])}. "
        "Convert them to one dtype first"
    )


def _dtype_group(dtype: DType) -> object:
    """Return a key that is equal for dtypes that a join may mix.

    Booleans mix with integers, and floats with complex numbers. Any other dtype mixes only with
    those of the same NumPy `kind`.
    """
    kind = family(dtype)
    return getattr(dtype, "kind", None) if kind is None else kind >= FLOAT


def _promote(dtypes: Collection[Any]) -> DType | None:
    """Return the promotion of `dtypes`, which are of one library, or None if there is none."""
    try:
        if all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return np.result_type(*dtypes)
        if all(family(dtype) < FLOAT for dtype in dtypes):  # type: ignore[operator]
            # Unlike torch, NumPy can promote uint16, uint32 and uint64.
            return TORCH_DTYPES[np.result_type(*[NUMPY_DTYPES[dtype] for dtype in dtypes])]
        return cast(torch.dtype, functools.reduce(torch.promote_types, dtypes))
    except (TypeError, RuntimeError):
        return None


def wider_dtype(old: Array, new: Array, natural: torch.dtype) -> torch.dtype:
    """Return the dtype for an entry whose dtype was a guess, once the `new` numbers do not fit.

    `old` has the entry's numbers. `natural` is the dtype that `new` would get on their own.
    """
    dtype = torch_dtype(old.dtype)
    is_higher = cast(int, family(natural)) > cast(int, family(dtype))
    dtype = natural if is_higher else torch_dtype(_promote({dtype, natural}) or dtype)
    if moves_large_numbers(old, dtype) or moves_large_numbers(new, dtype):
        return torch.promote_types(dtype, torch.float64)
    return dtype


def to_common_library(
    arrays: Sequence[Array], types: Collection[type], noun: str
) -> Sequence[Array]:
    """Return `arrays` unchanged if none is a tensor, and otherwise as tensors on one device.

    `types` is the set of their types, and `noun` is what an error calls an item. Only ndarrays are
    moved: tensors on different devices raise ValueError.
    """
    if not any(issubclass(cls, Tensor) for cls in types):
        return arrays
    first = next(i for i, array in enumerate(arrays) if isinstance(array, Tensor))
    device = device_of(arrays[first])
    for i, array in enumerate(arrays):
        if isinstance(array, Tensor) and array.device != device:
            raise ValueError(
                f"expected one device, but {noun} {first} is on {device} and {noun} {i} is on "
                f"{array.device}. Move them with to()"
            )
    return [a if isinstance(a, Tensor) else to_device(to_tensor(a), device) for a in arrays]


def join_arrays(arrays: Sequence[Any], types: Collection[type], join: Join) -> Array:
    """Stack or concatenate `arrays` in their common dtype. Any tensor makes the result a tensor."""
    arrays, dim, stacks = to_common_library(arrays, types, join.noun), join.dim, join.stacks
    dtype: Any = common_dtype(arrays, join)
    try:
        if isinstance(arrays[0], Tensor):
            tensors = [to_tensor(array).to(dtype) for array in arrays]
            return torch.stack(tensors, dim) if stacks else torch.cat(tensors, dim)
        if types != {np.ndarray} and any(map(is_masked, arrays)):
            return (np.ma.stack if stacks else np.ma.concatenate)(arrays, dim)
        if stacks and dim == 0 and dtype.kind in "biufc":
            return np.array(arrays, dtype)  # three times as fast as np.stack
        return (np.stack if stacks else np.concatenate)(arrays, dim, dtype=dtype)
    except (RuntimeError, ValueError):
        shapes = [a.shape if stacks else (*a.shape[:dim], *a.shape[dim + 1 :]) for a in arrays]
        if all(shape == shapes[0] for shape in shapes):
            raise
    for_stack = "NestedBatch.collate pads unequal shapes, or keeps them as a list"
    fix = for_stack if stacks else "Pass pad= to cat, or collate their rows"
    odd = first_mismatch(shapes)
    raise ValueError(f"expected equal shapes, but {join.mismatch(arrays, odd)}. {fix}")


def stack_numbers(values: Sequence[Any], types: set[type], join: Join) -> Array:
    """Stack numbers, among which there may be 0-d arrays.

    The result is an ndarray if all the values come from NumPy, and otherwise a tensor.
    """
    number_types = {cls for cls in types if is_number_type(cls)}
    is_numpy = all(issubclass(cls, (np.generic, np.ndarray)) for cls in types)
    if number_types == types:
        if is_numpy and len(types) == 1:
            return np.array(values)
        joined = numbers_to_tensor(values, types)
        return joined.numpy() if is_numpy else joined
    arrays = [value for value in values if is_array(value)]
    for i, value in enumerate(values):
        if is_array(value) and (value.ndim or family(value.dtype) is None):
            number = next(j for j, other in enumerate(values) if type(other) in number_types)
            raise ValueError(
                f"expected equal shapes, but {join.mismatch(values, i, number)}. "
                "NestedBatch.collate keeps unequal shapes as a list"
            )
    tensors = [to_tensor(array) for array in to_common_library(arrays, types, join.noun)]
    dtype = torch_dtype(common_dtype(tensors, join))
    top = max(map(number_family, number_types))
    if family(dtype) < top:  # type: ignore[operator]
        dtype = numbers_dtype(number_types)
    elif family(dtype) == top and (top < FLOAT or not number_types <= {bool, int, float, complex}):
        dtype = torch_dtype(_promote({dtype, numbers_dtype(number_types)}) or dtype)
    if any(moves_large_numbers(tensor, dtype) for tensor in tensors):
        dtype = torch.promote_types(dtype, torch.float64)
    numbers = [value for value in values if type(value) in number_types]
    converted = numbers_to_tensor(numbers, number_types, dtype)
    dtype = converted.dtype
    scalars, rest = iter(to_device(converted, tensors[0].device)), iter(tensors)
    joined = torch.stack([next(rest if is_array(value) else scalars).to(dtype) for value in values])
    return joined.numpy() if is_numpy else joined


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
        try:
            size = value.shape
        except RuntimeError:  # a strided nested tensor has no shape
            return cast(Tensor, value).size(0)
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
        blank = allocate_like(value, (*shape, *value.shape[ndim:]), number)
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
        if may_overlap(value, result):
            return VIEW
        return UNCHANGED if 0 in result.shape else COPY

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
