"""The four arithmetic operators, on every numeric array."""

import operator
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from .._core.arrays import BOOL, FLOAT, INTEGER, family, number_family, to_ndarray, to_tensor
from .._core.casting import cast_like
from .._core.columns import cells_of, nest
from .._core.convert import arrays_in
from .._core.equality import same
from .._core.errors import locate
from .._core.kinds import ARRAYS, BATCH, KINDS, NUMBER, describe, expose, stored_leaves
from .._core.node import NESTED, Column, Const, Entries, N, Node, build, take_leaves
from .._core.objects import is_numeric_array, map_inside
from .._core.rearrange import with_row_form
from .._ops.commit import has_open_files
from .apply import apply, apply_in_place
from .keys import MISSING, lookup

Operator = Callable[[Any, Any], Any]

_IN_PLACE: Final[dict[Operator, Operator]] = {
    operator.add: Tensor.add_,
    operator.sub: Tensor.sub_,
    operator.mul: Tensor.mul_,
    operator.truediv: Tensor.div_,
}
# The dtypes that torch computes in as they are, so a number may be rounded to them beforehand.
_FULL_FLOATS: Final = (torch.float32, torch.float64)


def _combine(op: Operator, reflected: bool, array: Any, other: Any) -> Any:
    if KINDS[type(other)] == NUMBER:
        theirs: int | None = number_family(type(other))
    elif is_numeric_array(other):
        theirs = family(other.dtype)
        if other.shape != array.shape:
            raise ValueError(
                f"expected an operand of shape {tuple(array.shape)}, got {describe(other)}. To "
                "broadcast, use apply()"
            )
        other = (
            to_tensor(other).to(array.device) if isinstance(array, Tensor) else to_ndarray(other)
        )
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
    if isinstance(array, np.ndarray) and type(other) in (int, float):
        other = array.dtype.type(other)  # or NumPy 1 would widen an array of no dimensions
    return op(other, array) if reflected else op(array, other)


def _per_row(node: Node, weights: Any, role: Any = None) -> Node:
    """A batch like `node` in which each element of every array is the weight of its row."""

    def spread(weight: Any, shape: Any) -> Any:
        weight = weight.reshape((*weight.shape, *[1] * (len(shape) - weight.ndim)))
        return weight.expand(shape)

    def inside(value: Any, weight: Any) -> Any:
        return map_inside(value, lambda array: spread(weight, array.shape))

    data: Entries = {}
    for key, value in node._data.items():
        if isinstance(value, Node):
            data[key] = _per_row(value, weights, value._role or NESTED)
        elif isinstance(value, Column) and arrays_in(build(Node, {key: value}, node._shape)):
            flat = spread(weights, node._shape).reshape(-1)
            pairs = zip(flat, cells_of(value.rows, len(node._shape)), strict=True)
            cells = [inside(cell, weight) for weight, cell in pairs]
            data[key] = Column(nest(cells, node._shape))
        elif KINDS[type(value)] in ARRAYS or not node._shape:
            data[key] = inside(value, weights)
        else:
            data[key] = value
    return build(type(node), data, node._shape, role)


def _numbers_as_arrays(node: N) -> N:
    """A sample's numbers take part as they would after a stack, as in a sum of metrics."""
    if node._shape:
        return node
    data = dict(node._data)
    for key, value in data.items():
        if isinstance(value, Node):
            data[key] = _numbers_as_arrays(value)
        elif KINDS[type(value)] == NUMBER:
            data[key] = with_row_form(value, NUMBER)
    return build(type(node), data, node._shape, node._role)


def _check_constants(node: Node, other: Node) -> None:
    for path, ours in stored_leaves(node):
        theirs = lookup(other, path)
        if (
            isinstance(ours, Const)
            and theirs is not MISSING
            and not same(ours._value, expose(theirs))
        ):
            message = f"expected {describe(ours)} in both operands, got {describe(theirs)}"
            raise locate(ValueError(f"{message}. Leave it out with exclude()"), *path)


def _as_operand(node: Node, other: Any) -> Any:
    """A number, a batch to pair by key, or NotImplemented."""
    kind, shape = KINDS[type(other)], node._shape
    if kind == NUMBER:
        return other.item() if isinstance(other, np.generic) else other
    if kind == BATCH:
        if other._shape != shape:
            raise ValueError(
                f"expected an operand of batch size {tuple(shape)}, got {tuple(other._shape)}. To "
                "use one sample for every row, pass sample.expand(batch.batch_size)"
            )
        return _numbers_as_arrays(other)
    if kind not in ARRAYS:
        return NotImplemented
    if other.shape not in (shape, ()):
        raise ValueError(
            f"expected one value per row, shape {tuple(shape)}, got {describe(other)}. To "
            "broadcast some other way, use apply()"
        )
    return _per_row(node, to_tensor(other))


def _pair_floats(op: Operator, node: N, other: Node, role: Any = None) -> N | None:
    """The result if both batches hold only float tensors, alike in keys and shapes."""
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
            data[key] = _pair_floats(op, value, paired, value._role or NESTED)
            if data[key] is None:
                return None
        else:
            return None
    return build(type(node), data, node._shape, role)


def _may_pair(value: Tensor, paired: Tensor) -> bool:
    return value.is_floating_point() and (
        (value.is_cpu and paired.is_cpu) or value.device == paired.device
    )


def calculate(op: Operator, node: N, other: Any, *, reflected: bool = False) -> N:
    node = _numbers_as_arrays(node)
    operand = _as_operand(node, other)
    if operand is NotImplemented:
        return NotImplemented  # type: ignore[no-any-return]
    if not isinstance(operand, Node):
        return apply(node, lambda array: _combine(op, reflected, array, operand))
    result = None if reflected else _pair_floats(op, node, operand)
    if result is not None:
        return result
    _check_constants(node, operand)
    return apply(node, lambda array, paired: _combine(op, reflected, array, paired), [operand])


def calculate_in_place(op: Operator, node: N, other: Any) -> N:
    target = _numbers_as_arrays(node)
    operand = _as_operand(target, other)
    if operand is NotImplemented:
        return NotImplemented  # type: ignore[no-any-return]
    if isinstance(operand, Node):
        _check_constants(target, operand)
        apply_in_place(target, lambda a, b: _combine(op, False, a, b), [operand], False, None)
    elif not _scale_directly(op, target, operand):
        apply_in_place(target, lambda a: _combine(op, False, a, operand), (), False, None)
    if target is not node:
        take_leaves(node, target)
    return node


def _scale_directly(op: Operator, node: Node, number: Any) -> bool:
    """Skip the temporaries if no write can fail or touch another leaf. Says whether it did."""
    if (
        type(number) not in (int, float)
        or abs(number) > 2**53
        or torch.compiler.is_compiling()
        or has_open_files()
    ):
        return False
    tensors: list[Tensor] = []
    if not _collect_plain_floats(node, tensors):
        return False
    end = 0
    try:
        spans = sorted([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors])
    except RuntimeError:  # sparse, or wrapped by vmap
        return False
    for start, size in spans:
        if start < end:
            return False
        end = start + size
    # Wrapping the number costs torch as much as the arithmetic, so it is done once.
    wrapped = {
        dtype: torch.scalar_tensor(number, dtype=dtype, device="cpu")
        for dtype in {t.dtype for t in tensors}
    }
    write = _IN_PLACE[op]
    for tensor in tensors:
        write(tensor, wrapped[tensor.dtype])
    return True


def _collect_plain_floats(node: Node, found: list[Tensor]) -> bool:
    for value in node._data.values():
        if type(value) is Tensor:
            if value.dtype not in _FULL_FLOATS or value.requires_grad or value.is_inference():
                return False
            if value.layout != torch.strided or not value.is_contiguous():
                return False
            found.append(value)
        elif not (isinstance(value, Node) and _collect_plain_floats(value, found)):
            return False
    return True
