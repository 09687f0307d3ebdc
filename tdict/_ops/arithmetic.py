"""`+`, `-`, `*`, `/`, `abs` and `lerp_`, applied to every numeric array of a batch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import (
    Array,
    copy_array,
    is_array,
    is_numeric,
    is_tensor,
    to_library_of,
    to_tensor,
)
from .._arrays.dtypes import BOOL, FLOAT, INTEGER, family, is_number, number_family
from .._arrays.memory import FREED, is_freed
from .._tree.casting import cast_like
from .._tree.coerce import as_batch
from .._tree.errors import add_path
from .._tree.node import Entries, N, Node, build_like
from .._tree.sharing import prepare_in_place
from .._tree.stored_kind import STORED
from .._tree.values import (
    arrays_in,
    describe,
    holds_rows,
    is_mapping,
    read_table_column,
    same,
    unwrap,
)
from .._tree.walk import MISSING, leaves, lookup, rebuild, replace_leaves
from .apply import apply_in_place, map_to_copy
from .direct_arithmetic import Operator, combine_directly, lerp_directly, scale_directly
from .write import write_rows


def _unsuitable(array: Array, problem: str) -> TypeError:
    # An array of no dimensions may stand for a sample's number, which apply() does not reach.
    call = (
        "batch = batch.apply(lambda x: x * 1.0)" if array.ndim else "batch[key] = batch[key] * 1.0"
    )
    return TypeError(
        f"this entry {problem}. Leave it out with select() or exclude(). Or, unless it must stay "
        f"a module's own tensor, convert it to floats first: {call}"
    )


def _counterpart(array: Array, other: object) -> Array:
    """Return `other` in the library and on the device of `array`, whose shape it must have."""
    if not is_numeric(other):
        raise TypeError(f"expected a numeric operand, got {describe(other)}")
    if other.shape != array.shape:
        raise ValueError(
            f"expected an operand of shape {tuple(array.shape)}, got {describe(other)}. To "
            "broadcast, use apply()"
        )
    if is_freed(other):  # torch would crash
        raise ValueError(FREED)
    return to_library_of(array, other)


def _combine(op: Operator, array: Array, other: Any, reflected: bool = False) -> object:
    """Return `op(array, other)`, or `op(other, array)` if `reflected`.

    `other` is a number, or an array of the same shape. Raise if `array` is boolean, or if it holds
    integers and the result would not.
    """
    if is_number(other):
        theirs: int | None = number_family(type(other))
    else:
        other = _counterpart(array, other)
        theirs = family(other.dtype)
    ours = family(array.dtype)
    if ours == BOOL or (ours == INTEGER and (op is operator.truediv or (theirs or 0) >= FLOAT)):
        problem = "is boolean" if ours == BOOL else f"would turn from {array.dtype} to floating"
        raise _unsuitable(array, problem)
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
    if isinstance(other, Node):
        if other._shape == node._shape and combine_directly(op, node, other):
            return node
    elif scale_directly(op, node, other.item() if isinstance(other, np.generic) else other):
        return node
    operand = _as_operand(_numbers_as_arrays(node), other)
    if operand is NotImplemented:
        return cast(N, NotImplemented)
    if isinstance(operand, Node):
        _update(node, lambda a, b: _combine(op, a, b), [operand])
    else:
        _update(node, lambda a: _combine(op, a, operand), [])
    return node


def negate(node: N) -> N:
    """Return `-node` as a new batch. Raise for an unsigned entry, which would wrap round."""

    def on_array(array: Array) -> object:
        if not _is_signed(array):
            raise _unsuitable(array, f"has dtype {array.dtype}, which holds no negative numbers")
        return -array

    return map_to_copy(_numbers_as_arrays(node), on_array)


def absolute(node: N) -> N:
    """Return `abs(node)` as a new batch."""
    return map_to_copy(
        _numbers_as_arrays(node), lambda a: abs(a) if _is_signed(a) else copy_array(a)
    )


def _is_signed(array: Array) -> bool:
    return array.dtype.is_signed if is_tensor(array) else array.dtype.kind not in "bu"


def lerp_in_place(node: Node, other: object, weight: object) -> None:
    """Write `node + weight * (other - node)` into `node`.

    `other` is a batch or a mapping. `weight` is any operand that `calculate` takes.
    """
    if not is_mapping(other):
        raise TypeError(f"expected a batch or a mapping to move towards, got {describe(other)}")
    other = as_batch(other, node._shape)
    if other._shape == node._shape and lerp_directly(node, other, weight):
        return
    numeric = _numbers_as_arrays(node)
    ends, weights = cast(Node, _as_operand(numeric, other)), _as_operand(numeric, weight)
    if isinstance(weights, Node):
        _update(node, _lerp, [ends, weights])
    elif isinstance(weights, (int, float)):
        _update(node, lambda start, end: _lerp(start, end, weights), [ends])
    else:
        raise TypeError(
            f"expected a real number, one weight per row or a batch, got {describe(weight)}"
        )


def _lerp(start: Array, end: object, weight: Any) -> Tensor:
    """Return `torch.lerp` of arrays of any library, computed in the widest of their dtypes."""
    if cast(int, family(start.dtype)) < FLOAT:
        raise _unsuitable(start, f"would turn from {start.dtype} to floating")
    first = to_tensor(start)
    last = to_tensor(_counterpart(first, end))
    dtype = torch.promote_types(first.dtype, last.dtype)
    if not is_number(weight):
        weight = to_tensor(_counterpart(first, weight))
        dtype = torch.promote_types(dtype, weight.dtype)
        weight = weight.to(dtype)
    return torch.lerp(first.to(dtype), last.to(dtype), weight)


def _update(node: Node, fn: Callable[..., object], operands: Sequence[Node]) -> None:
    """Write into each array of `node` what `fn` gives for it and its counterparts in `operands`."""
    if not node._shape:
        prepare_in_place(node, is_numeric)
    target = _numbers_as_arrays(node)
    for operand in operands:
        _check_constants(target, operand)
    apply_in_place(target, fn, operands, is_arithmetic=True)
    if target is not node:
        _store_numbers(node, target)


def _store_numbers(sample: Node, computed: Node) -> None:
    """Store in `sample` the results for its Python numbers, which `computed` holds as arrays."""
    numbers = [(path, new) for path, new in leaves(computed) if new is not lookup(sample, path)]
    if not any(arrays_in(value) for _, value in leaves(sample) if holds_rows(value)):
        # As with `total += n` on a number, other references keep the old values.
        return replace_leaves(sample, [value for _, value in leaves(computed)])
    for path, array in numbers:
        write_rows(sample, (), array, path=path)
