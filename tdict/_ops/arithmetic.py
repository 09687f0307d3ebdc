"""Arithmetic and reductions, applied to every numeric array of a batch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Final, cast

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
from .._arrays.mapped import file_at, has_mapped_files
from .._arrays.memory import FREED, LOW_ADDRESS, has_borrowed, is_borrowed, is_freed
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
_FULL_FLOATS: Final = (torch.float32, torch.float64)
_FLOATS: Final = (*_FULL_FLOATS, torch.bfloat16, torch.float16)
_PLAIN_TYPES: Final = (Tensor, Parameter)


def scale_directly(op: Operator, node: Node, number: object) -> bool:
    """Apply `op` with `number` in place, and return whether that was done."""
    if (
        not isinstance(number, (int, float))
        or isinstance(number, bool)
        or abs(number) > 2**53
        or is_compiling()
    ):
        return False
    tensors: list[Tensor] = []
    if not (_collect_floats(node, tensors) and _are_separate(tensors)):
        return False
    # Making a tensor of the number costs as much as the arithmetic, so it is done once per dtype.
    dtypes = [tensor.dtype for tensor in tensors]
    wrapped = {d: torch.scalar_tensor(number, dtype=d, device="cpu") for d in set(dtypes)}
    list(map(_IN_PLACE[op], tensors, map(wrapped.get, dtypes)))  # Ctrl-C cannot split this
    return True


def combine_directly(op: Operator, node: Node, other: Node) -> bool:
    """Apply `op` with the leaves of `other` in place, and return whether that was done."""
    if (pairs := _separate_pairs(node, other)) is not None:
        list(map(_IN_PLACE[op], *pairs))  # Ctrl-C cannot split this
    return pairs is not None


def lerp_directly(node: Node, other: Node, weight: object) -> bool:
    """Move `node` towards `other` by `weight` in one call, and return whether that was done."""
    if not isinstance(weight, (int, float)) or not 0 <= weight <= 1:
        return False  # a large weight may overflow only some of the dtypes
    if (pairs := _separate_pairs(node, other)) is not None:
        lerp_each(*pairs, float(weight))
    return pairs is not None


def _separate_pairs(node: Node, other: Node) -> tuple[list[Tensor], list[Tensor]] | None:
    """Return the leaves of both batches, if they pair up and can be combined in place."""
    if is_compiling() or is_traced():
        return None
    starts: list[Tensor] = []
    ends: list[Tensor] = []
    is_paired = _collect_pairs(node, other, starts, ends)
    return (starts, ends) if is_paired and starts and _are_separate(starts + ends) else None


def _needs_copy_on_write(node: Node) -> bool:
    for group in node._groups:
        if (group.has_lazy_copies or group.nodes is not None) and is_shared(group):
            return True
    return False


def _are_separate(tensors: list[Tensor]) -> bool:
    """Return whether gapless `tensors` lie in live memory, apart, and outside mapped files."""
    try:
        spans = sorted([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors])
    except RuntimeError:  # sparse, or wrapped by vmap
        return False
    if spans and spans[0][0] < LOW_ADDRESS and any(map(is_freed, tensors)):
        return False
    if has_borrowed() and any(map(is_borrowed, tensors)):
        return False
    end, has_files = 0, has_mapped_files()
    for start, size in spans:
        if start < end or (has_files and file_at(start) is not None):
            return False
        end = start + size
    return True


def _collect_floats(node: Node, found: list[Tensor]) -> bool:
    """Append the leaves to `found`, and return whether all suit `scale_directly`."""
    if _needs_copy_on_write(node):
        return False
    has_graph = torch.is_grad_enabled()
    for value in node._data.values():
        if _is_gapless(value):
            if value.dtype not in _FULL_FLOATS or value.is_inference():
                return False
            if has_graph and value.requires_grad:
                return False
            found.append(value)
        elif not (isinstance(value, Node) and _collect_floats(value, found)):
            return False
    return True


def _collect_pairs(node: Node, other: Node, starts: list[Tensor], ends: list[Tensor]) -> bool:
    """Append the leaves of both, paired by key, and return whether all can be combined."""
    theirs, has_graph = other._data, torch.is_grad_enabled()
    if len(theirs) != len(node._data) or _needs_copy_on_write(node):
        return False
    for key, start in node._data.items():
        end: Any = theirs.get(key)
        if isinstance(start, Node):
            if not (isinstance(end, Node) and _collect_pairs(start, end, starts, ends)):
                return False
        elif (
            _is_gapless(start)
            and _is_gapless(end)
            and start.dtype is end.dtype in _FLOATS
            and start.shape == end.shape
            and ((start.is_cpu and end.is_cpu) or start.device == end.device)
            and not (has_graph and (start.requires_grad or end.requires_grad))
            and not start.is_inference()
        ):
            starts.append(start)
            ends.append(end)
        else:
            return False
    return True


def _is_gapless(value: Any) -> bool:
    """Return whether `value` is a plain tensor that fills `nbytes` bytes from its address on."""
    if type(value) not in _PLAIN_TYPES or value.layout is not torch.strided or value.is_nested:
        return False
    is_gapless: bool = value.is_contiguous()
    return is_gapless or value.is_contiguous(memory_format=torch.channels_last)


# `reduce`: sums, means and other reductions over batch dimensions.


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


def reduce(node: N, op: Reduction, dim: int | Sequence[int] | None) -> N:
    """Return `node` reduced by `op` over the batch dimensions `dim`, or over all if it is None.

    Constants are kept.
    """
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
    kept = Size([size for d, size in enumerate(shape) if d not in dims])

    def on_array(array: Array) -> Array:
        return reduce_array(array, op, dims)

    def on_leaf(value: object) -> object:
        return on_array(as_numbers(value)) if holds_rows(value) else value

    return rebuild(node, on_leaf, on_array, shape=kept)


# `+`, `-`, `*`, `/`, `abs` and `lerp_`, applied to every numeric array of a batch.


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
