"""The operators `+`, `-`, `*` and `/`, applied to every numeric array of a batch."""

import operator
from collections.abc import Callable
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Array, is_array, is_numeric, is_tensor, to_library_of, to_tensor
from .._arrays.dtypes import BOOL, FLOAT, INTEGER, family, is_number, number_family
from .._arrays.mapped import file_at
from .._arrays.memory import LOW_ADDRESS, is_freed
from .._tree.casting import cast_like
from .._tree.copy_on_write import is_shared
from .._tree.errors import add_path
from .._tree.node import Entries, N, Node, build_like
from .._tree.sharing import prepare_in_place
from .._tree.stored_kind import STORED
from .._tree.values import arrays_in, describe, holds_rows, read_table_column, same, unwrap
from .._tree.walk import MISSING, leaves, lookup, rebuild, replace_leaves
from .apply import apply_in_place, map_to_copy
from .write import write_rows

Operator = Callable[[Any, Any], Any]

_IN_PLACE: Final[dict[Operator, Operator]] = {
    operator.add: Tensor.add_,
    operator.sub: Tensor.sub_,
    operator.mul: Tensor.mul_,
    operator.truediv: Tensor.div_,
}
# torch computes in these dtypes without widening, so a number may be rounded to them beforehand.
_FULL_FLOATS: Final = (torch.float32, torch.float64)


def _combine(op: Operator, array: Array, other: Any, reflected: bool = False) -> object:
    """Return `op(array, other)`, or `op(other, array)` if `reflected`.

    `other` is a number, or an array of the same shape. Raise if `array` is boolean, or if it holds
    integers and the result would not.
    """
    if is_number(other):
        theirs: int | None = number_family(type(other))
    elif is_numeric(other):
        theirs = family(other.dtype)
        if other.shape != array.shape:
            raise ValueError(
                f"expected an operand of shape {tuple(array.shape)}, got {describe(other)}. To "
                "broadcast, use apply()"
            )
        other = to_library_of(array, other)
    else:
        raise TypeError(f"expected a numeric operand, got {describe(other)}")
    ours = family(array.dtype)
    if ours == BOOL or (ours == INTEGER and (op is operator.truediv or (theirs or 0) >= FLOAT)):
        problem = "is boolean" if ours == BOOL else f"would turn from {array.dtype} to floating"
        raise TypeError(
            f"this entry {problem}. Leave it out with select() or exclude(), or convert it first"
        )
    if ours == INTEGER and type(other) is int:
        cast_like(other, array)  # raises where torch would wrap the number round
    if not is_tensor(array) and type(other) in (int, float):
        other = array.dtype.type(other)  # or NumPy 1 would widen an array of no dimensions
    return op(other, array) if reflected else op(array, other)


def _per_row(node: Node, weights: Tensor) -> Node:
    """Return a batch like `node` in which each element of every array is the weight of its row."""
    return rebuild(node, lambda value: STORED[type(value)].broadcast_rows(value, weights))


def _numbers_as_arrays(node: N) -> N:
    """Return `node`, with its Python numbers as arrays if it is a sample.

    The numbers then take part in arithmetic as they would after a stack, as in a sum of metrics.
    """
    return node if node._shape else rebuild(node, _number_as_array, is_view=True)


def _number_as_array(value: object) -> object:
    kind = STORED[type(value)]
    return array if kind.is_boxed and (array := kind.as_array(value)) is not None else value


def _check_constants(node: Node, other: Node) -> None:
    """Raise if `other` has a different value at the path of any constant of `node`."""
    for path, ours in leaves(node):
        theirs = lookup(other, path)
        if (
            not holds_rows(ours)
            and theirs is not MISSING
            and not same(unwrap(ours), unwrap(theirs))
        ):
            message = f"expected {describe(ours)} in both operands, got {describe(theirs)}"
            raise add_path(ValueError(f"{message}. Leave it out with exclude()"), *path)


def _as_operand(node: Node, other: object) -> object:
    """Return `other` as a number or as a batch to pair by key, or else return NotImplemented."""
    shape, other = node._shape, read_table_column(other)
    if is_number(other):
        return other.item() if isinstance(other, np.generic) else other
    if isinstance(other, Node):
        if other._shape != shape:
            raise ValueError(
                f"expected an operand of batch size {tuple(shape)}, got {tuple(other._shape)}. To "
                "use one sample for every row, pass sample.expand(batch.batch_size)"
            )
        return _numbers_as_arrays(other)
    if not is_array(other):
        return NotImplemented
    if other.shape not in (shape, ()):
        raise ValueError(
            f"expected one value per row, shape {tuple(shape)}, got {describe(other)}. To "
            "broadcast some other way, use apply()"
        )
    return _per_row(node, to_tensor(other))


def _pair_floats(op: Operator, node: N, other: Node, nested: bool = False) -> N | None:
    """Return `op` of two batches on the fast path, or None to use the general path.

    The batches must hold only tensors, with matching keys, shapes and devices. The tensors of
    `node` must be floating.
    """
    theirs = other._data
    if len(theirs) != len(node._data):
        return None
    data: Entries = {}
    for key, value in node._data.items():
        paired = theirs.get(key)
        if type(value) is Tensor is type(paired):
            if value.shape != paired.shape or not _may_pair(value, paired):
                return None
            data[key] = op(value, paired)
        elif isinstance(value, Node) and isinstance(paired, Node):
            data[key] = _pair_floats(op, value, paired, nested=True)
            if data[key] is None:
                return None
        else:
            return None
    return build_like(node, data, node._shape, nested)


def _may_pair(value: Tensor, paired: Tensor) -> bool:
    return value.is_floating_point() and (
        (value.is_cpu and paired.is_cpu) or value.device == paired.device
    )


def calculate(op: Operator, node: N, other: object, *, reflected: bool = False) -> N:
    """Return `op(node, other)` as a new batch, or `op(other, node)` if `reflected`.

    `other` is a number, a batch of the same size, or an array with one value per row or one in all.
    For any other type, return NotImplemented.
    """
    node = _numbers_as_arrays(node)
    operand = _as_operand(node, other)
    if operand is NotImplemented:
        return cast(N, NotImplemented)
    if not isinstance(operand, Node):
        return map_to_copy(node, lambda array: _combine(op, array, operand, reflected))
    result = None if reflected else _pair_floats(op, node, operand)
    if result is not None:
        return result
    _check_constants(node, operand)
    return map_to_copy(node, lambda a, b: _combine(op, a, b, reflected), [operand])


def calculate_in_place(op: Operator, node: N, other: object) -> N:
    """Write `op(node, other)` into `node` and return `node`. `other` is as in `calculate`."""
    operand = _as_operand(_numbers_as_arrays(node), other)
    if operand is NotImplemented:
        return cast(N, NotImplemented)
    if not node._shape:
        prepare_in_place(node, is_numeric)
    target = _numbers_as_arrays(node)
    if isinstance(operand, Node):
        _check_constants(target, operand)
        apply_in_place(target, lambda a, b: _combine(op, a, b), [operand], is_arithmetic=True)
    elif not _scale_directly(op, target, operand):
        apply_in_place(target, lambda a: _combine(op, a, operand), is_arithmetic=True)
    if target is not node:
        _store_numbers(node, target)
    return node


def _store_numbers(sample: Node, computed: Node) -> None:
    """Store in `sample` the results for its Python numbers, which `computed` holds as arrays."""
    numbers = [(path, new) for path, new in leaves(computed) if new is not lookup(sample, path)]
    if not any(arrays_in(value) for _, value in leaves(sample) if holds_rows(value)):
        # As with `total += n` on a number, other references keep the old values.
        return replace_leaves(sample, [value for _, value in leaves(computed)])
    for path, array in numbers:
        write_rows(sample, (), array, path=path)


def _scale_directly(op: Operator, node: Node, number: object) -> bool:
    """Apply `op` with `number` in place, without temporaries, and return whether that was done.

    This fast path runs only if no write can fail or touch another leaf.
    """
    if (
        not isinstance(number, (int, float))
        or isinstance(number, bool)
        or abs(number) > 2**53
        or torch.compiler.is_compiling()
    ):
        return False
    tensors: list[Tensor] = []
    if not _collect_floats(node, tensors):
        return False
    end = 0
    try:
        spans = sorted([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors])
    except RuntimeError:  # sparse, or wrapped by vmap
        return False
    if spans and spans[0][0] < LOW_ADDRESS and any(map(is_freed, tensors)):
        return False
    for start, size in spans:
        if start < end or file_at(start) is not None:
            return False
        end = start + size
    # Making a tensor of the number costs as much as the arithmetic, so it is done once per dtype.
    dtypes = [tensor.dtype for tensor in tensors]
    wrapped = {d: torch.scalar_tensor(number, dtype=d, device="cpu") for d in set(dtypes)}
    list(map(_IN_PLACE[op], tensors, map(wrapped.get, dtypes)))  # Ctrl-C cannot split this
    return True


def _collect_floats(node: Node, found: list[Tensor]) -> bool:
    """Append the leaves to `found`, and return whether all suit `_scale_directly`."""
    for group in node._groups:
        if (group.has_lazy_copies or group.nodes is not None) and is_shared(group):
            return False
    for value in node._data.values():
        if type(value) is Tensor:
            if value.dtype not in _FULL_FLOATS or value.requires_grad or value.is_inference():
                return False
            if value.layout != torch.strided or not value.is_contiguous():
                return False
            found.append(value)
        elif not (isinstance(value, Node) and _collect_floats(value, found)):
            return False
    return True
