"""Fast paths for arithmetic in place, which write straight into the tensors, with no temporaries.

They run only if no write can fail, or change another tensor that takes part.
"""

import operator
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from .._arrays.mapped import file_at, has_mapped_files
from .._arrays.memory import LOW_ADDRESS, has_borrowed, is_borrowed, is_freed
from .._arrays.torch_private import is_traced, lerp_each
from .._tree.copy_on_write import is_shared
from .._tree.node import Node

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
