"""Arithmetic and reductions, applied to every numeric array of a batch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeGuard, cast

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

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
from .._arrays.memory import FREED, can_write_directly, is_freed
from .._arrays.reductions import REDUCTIONS, Reduction, reduce_array
from .._arrays.torch_private import is_traced, lerp_each
from .._tree.casting import cast_like
from .._tree.coerce import as_batch, batch_dim, require_rows, unpack_sizes
from .._tree.copy_on_write import is_shared
from .._tree.errors import add_path, check_choice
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
from .shapes import expand
from .write import write_rows

# Fast paths for arithmetic in place, which write straight into the tensors, with no temporaries.
#
# They run only if no write can fail, or change another tensor that takes part.

Operator = Callable[[Any, Any], Any]

_IN_PLACE: Final[dict[Operator, Operator]] = {
    operator.add: Tensor.add_,
    operator.sub: Tensor.sub_,
    operator.mul: Tensor.mul_,
    operator.truediv: Tensor.div_,
}
# torch computes in these dtypes without widening, so a number may be rounded to them beforehand.
_FULL_FLOATS: Final = {torch.float32, torch.float64}
_FLOATS: Final = {*_FULL_FLOATS, torch.bfloat16, torch.float16}
_LARGEST_EXACT: Final = 2**53  # a float64 holds every integer up to this


def scale_directly(op: Operator, node: Node, number: object) -> bool:
    """Apply `op` with `number` in place, and return whether that was done."""
    if not isinstance(number, (int, float)) or type(number) is bool or abs(number) > _LARGEST_EXACT:
        return False
    tensors, _ = _direct_operands(node, node)
    dtypes = [tensor.dtype for tensor in tensors]
    if not (tensors and _FULL_FLOATS.issuperset(dtypes)):
        return False
    # Making a tensor of the number costs as much as the arithmetic, so it is done once per dtype.
    wrapped = {d: torch.scalar_tensor(number, dtype=d, device="cpu") for d in set(dtypes)}
    list(map(_IN_PLACE[op], tensors, map(wrapped.get, dtypes)))  # Ctrl-C cannot split this
    return True


def combine_directly(op: Operator, node: Node, other: Node) -> bool:
    """Apply `op` with the leaves of `other` in place, and return whether that was done."""
    targets, operands = _direct_operands(node, other)
    list(map(_IN_PLACE[op], targets, operands))  # Ctrl-C cannot split this
    return bool(targets)


def lerp_directly(node: Node, other: Node, weight: object) -> bool:
    """Move `node` towards `other` by `weight` in one call, and return whether that was done."""
    if not isinstance(weight, (int, float)) or not 0 <= weight <= 1:
        return False  # a large weight may overflow only some of the dtypes
    starts, ends = _direct_operands(node, other)
    if starts:
        lerp_each(starts, ends, float(weight))
    return bool(starts)


def _direct_operands(node: Node, other: Node) -> tuple[list[Tensor], list[Tensor]]:
    """Return the leaves of both batches, paired by key, or none unless all suit a fast path."""
    if is_compiling() or is_traced() or other._shape != node._shape:
        return [], []
    targets, operands, has_graph = [], [], torch.is_grad_enabled()
    pairs = [(node, other)]
    for ours, theirs in pairs:  # the list grows as nested batches are found
        if len(theirs._data) != len(ours._data) or any(map(is_shared, ours._groups)):
            return [], []
        for key, target in ours._data.items():
            operand: Any = theirs._data.get(key)
            if isinstance(target, Node) and isinstance(operand, Node):
                pairs.append((target, operand))
            elif (
                _is_gapless(target)
                and target.dtype in _FLOATS
                and (operand is target or _is_alike(target, operand))
                and not (has_graph and (target.requires_grad or operand.requires_grad))
                and not target.is_inference()
            ):
                targets.append(target)
                operands.append(operand)
            else:
                return [], []
    is_safe = can_write_directly(targets, () if other is node else operands)
    return (targets, operands) if is_safe else ([], [])


def _is_alike(target: Tensor, operand: object) -> bool:
    return _is_gapless(operand) and target.dtype is operand.dtype and _line_up(target, operand)


def _line_up(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have one shape and one device."""
    is_on_host = first.is_cpu and second.is_cpu
    return first.shape == second.shape and (is_on_host or first.device == second.device)


def _is_gapless(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a plain tensor that fills `nbytes` bytes from its address on."""
    if type(value) is not Tensor and type(value) is not Parameter:
        return False
    if value.layout is not torch.strided or value.is_nested:
        return False
    return value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last)


def as_numbers(value: object) -> Array:
    """Return the rows of a leaf as one numeric array, or raise TypeError if that is impossible."""
    array = STORED[type(value)].as_array(value)
    if array is None and STORED[type(value)].is_ragged:
        raise TypeError(
            f"a batch cannot reduce rows of different lengths, got {describe(value)}. Leave it out "
            "with exclude(). For one result per row, Ragged.reduce takes rows of numbers, as in "
            'Ragged(batch[key]).reduce("sum")'
        )
    if array is None:
        raise TypeError(
            f"only numbers can be reduced, got {describe(value)}. Leave it out with exclude()"
        )
    return array


def reduced_dims(node: Node, op: Reduction, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """Check the arguments of `reduce`, and return the dimensions to reduce."""
    check_choice("op", op, REDUCTIONS)
    require_rows(node)
    shape = node._shape
    if dim is None:
        dims = tuple(range(len(shape)))
    else:
        dims = tuple([batch_dim(node, d) for d in unpack_sizes([dim])])
        if not dims or len(set(dims)) != len(dims):
            raise ValueError(f"expected one or more distinct batch dimensions, got {dim}")
    if op in ("min", "max") and any(shape[d] == 0 for d in dims):
        raise ValueError(f"cannot take the {op} of no rows: the batch size is {tuple(shape)}")
    return dims


def reduce(node: N, op: Reduction, dim: int | Sequence[int] | None) -> N:
    """Return `node` reduced by `op` over the batch dimensions `dim`, or over all if it is None.

    Constants are kept.
    """
    dims = reduced_dims(node, op, dim)
    kept = Size([size for d, size in enumerate(node._shape) if d not in dims])

    def on_array(array: Array) -> Array:
        return reduce_array(array, op, dims)

    def on_leaf(value: object) -> object:
        return on_array(as_numbers(value)) if holds_rows(value) else value

    return rebuild(node, on_leaf, on_array, shape=kept)


def _unsuitable(array: Array, problem: str) -> TypeError:
    # An array of no dimensions may stand for a sample's number, which apply() does not reach.
    whole = "batch = batch.apply(lambda x: x * 1.0)"
    call = whole if array.ndim else "batch[key] = batch[key] * 1.0"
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


def _combine(op: Operator, array: Array, other: object, reflected: bool = False) -> object:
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


def _numbers_as_arrays(node: N) -> N:
    """Return `node`, with its Python numbers as arrays if it is a sample.

    The numbers then take part in arithmetic as they would after a stack, as in a sum of metrics.
    """

    def as_array(value: object) -> object:
        kind = STORED[type(value)]
        return array if kind.is_boxed and (array := kind.as_array(value)) is not None else value

    return node if node._shape else rebuild(node, as_array, is_view=True)


def _check_constants(node: Node, other: Node) -> None:
    """Raise if `other` has a different value at the path of any constant of `node`."""
    for path, ours in leaves(node):
        theirs = lookup(other, path)
        is_constant_of_both = not holds_rows(ours) and theirs is not MISSING
        if is_constant_of_both and not same(unwrap(ours), unwrap(theirs)):
            message = f"expected {describe(ours)} in both operands, got {describe(theirs)}"
            raise add_path(ValueError(f"{message}. Leave it out with exclude()"), *path)


def _for_every_row(sample: N, shape: Size) -> N:
    """Return a batch of size `()` as an operand for batches of size `shape`."""
    sample = _numbers_as_arrays(sample)
    return expand(sample, list(shape)) if shape else sample


def _as_operand(node: Node, other: object) -> object:
    """Return `other` as a number or as a batch to pair by key, or else return NotImplemented."""
    shape, other = node._shape, read_table_column(other)
    if is_number(other):
        return other.item() if isinstance(other, np.generic) else other
    if isinstance(other, Node):
        if other._shape not in (shape, ()):
            raise ValueError(
                f"expected an operand of batch size {tuple(shape)}, or () for one that applies to "
                f"every row, got {tuple(other._shape)}. To broadcast it, call expand"
            )
        return other if shape and other._shape else _for_every_row(other, shape)
    if not is_array(other):
        return NotImplemented
    if other.shape not in (shape, ()):
        raise ValueError(
            f"expected one value per row, shape {tuple(shape)}, got {describe(other)}. To "
            "broadcast some other way, use apply()"
        )
    weights = to_tensor(other)
    return rebuild(node, lambda value: STORED[type(value)].broadcast_rows(value, weights))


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
            if not (value.is_floating_point() and _line_up(value, paired)):
                return None
            data[key] = op(value, paired)
        elif isinstance(value, Node) and isinstance(paired, Node):
            data[key] = _pair_floats(op, value, paired, nested=True)
            if data[key] is None:
                return None
        else:
            return None
    return build_like(node, data, node._shape, nested)


def calculate(op: Operator, node: N, other: object, *, reflected: bool = False) -> N:
    """Return `op(node, other)` as a new batch, or `op(other, node)` if `reflected`.

    `other` is a number, a batch of the same size or of size `()`, or an array with one value per
    row or one in all. For any other type, return NotImplemented.
    """
    if not node._shape:
        node = _for_every_row(node, other._shape if isinstance(other, Node) else node._shape)
    operand = _as_operand(node, other)
    if operand is NotImplemented:
        return cast(N, NotImplemented)
    if not isinstance(operand, Node):
        return map_to_copy(node, lambda array: _combine(op, array, operand, reflected))
    if not reflected and (result := _pair_floats(op, node, operand)) is not None:
        return result
    _check_constants(node, operand)
    return map_to_copy(node, lambda a, b: _combine(op, a, b, reflected), [operand])


def calculate_in_place(op: Operator, node: N, other: object) -> N:
    """Write `op(node, other)` into `node` and return `node`. `other` is as in `calculate`."""
    if isinstance(other, Node):
        if combine_directly(op, node, other):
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
    if lerp_directly(node, other, weight):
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


def _lerp(start: Array, end: object, weight: object) -> Tensor:
    """Return `torch.lerp` of arrays of any library, computed in the widest of their dtypes."""
    if cast(int, family(start.dtype)) < FLOAT:
        raise _unsuitable(start, f"would turn from {start.dtype} to floating")
    first = to_tensor(start)
    last = to_tensor(_counterpart(first, end))
    dtype = torch.promote_types(first.dtype, last.dtype)
    if isinstance(weight, (int, float)):
        return torch.lerp(first.to(dtype), last.to(dtype), weight)
    weights = to_tensor(_counterpart(first, weight))
    dtype = torch.promote_types(dtype, weights.dtype)
    return torch.lerp(first.to(dtype), last.to(dtype), weights.to(dtype))


def _update(node: Node, fn: Callable[..., object], operands: Sequence[Node]) -> None:
    """Write into each array of `node` what `fn` gives for it and its counterparts in `operands`."""
    if not node._shape:
        prepare_in_place(node)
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
