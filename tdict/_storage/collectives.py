"""`torch.distributed` operations on whole batches.

The number of calls to the backend does not grow with the number of leaves. `src` and `dst` are
global ranks. A `group` of None means all ranks.
"""

import math
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Final, Literal

import torch
import torch.distributed as dist
from torch import Size, Tensor

from .._arrays.backend import Array, device_of, is_numeric, is_tensor, to_tensor
from .._arrays.dtypes import INTEGER, dtype_name, family, torch_dtype
from .._arrays.packing import (
    Buffer,
    aligned,
    bytes_of,
    form_of,
    group_by_size,
    is_packable,
    lay_out,
)
from .._arrays.reductions import HOW_TO_WIDEN, from_ordered, is_integral, result_dtype, to_ordered
from .._join.stacking import cat, stack
from .._ops.arithmetic import as_numbers
from .._ops.shapes import tensor_split
from .._tree.casting import cast_like
from .._tree.coerce import as_batch
from .._tree.errors import AtKey, add_path, check_choice
from .._tree.node import NO_ROWS, Node, Path
from .._tree.values import arrays_in, holds_rows, same, unwrap
from .._tree.walk import clone_tree, leaves, lookup, rebuild
from .manifest import Decoder, Encoder, raw_bytes

# A batch as one tensor of bytes, for `torch.distributed`.
#
# The packed arrays come first, in sections. A section holds arrays of similar size from one type of
# device. Pickled metadata follows: the manifest, the arrays that cannot be packed, and the layout
# of the sections. If the sender failed, the metadata is an exception instead.

_CPU = torch.device("cpu")


class Message:
    """The bytes of one batch, uninitialized until they are encoded or received.

    `capacity` is the least number of bytes to allocate, for collectives that need equal lengths.

    Attributes:
        sizes: The bytes in the arrays and in the metadata. A receiver needs these before the data.
        buffer: The memory of the message.
        data: The same memory as a uint8 tensor.
    """

    def __init__(self, sizes: list[int], device: torch.device, capacity: int = 0) -> None:
        self.sizes = sizes
        self.buffer = Buffer.allocate(max(sum(sizes), capacity), device, for_numpy=device == _CPU)
        self.data = bytes_of(self.buffer.storage)

    def padded_to(self, capacity: int) -> Tensor:
        """Return the bytes, padded to the `capacity` that a collective needs from every rank."""
        if len(self.data) == capacity:
            return self.data
        return torch.cat([self.data, self.data.new_zeros(capacity - len(self.data))])

    def decode(self) -> Node:
        """Return the batch, or raise the error that the sender reported."""
        start, length = self.sizes
        metadata = pickle.loads(self.data[start : start + length].cpu().numpy().data)
        if isinstance(metadata, Exception):
            raise metadata
        tree, arrays, sections = metadata
        for device_type, first, size, slots in sections:
            if device_type == self.data.device.type and 2 * size > len(self.data) - length:
                buffer = self.buffer
            else:  # a copy, so that this section does not keep the whole message alive
                for_numpy = device_type == "cpu"
                buffer = Buffer.allocate(size, torch.device(device_type), for_numpy=for_numpy)
                bytes_of(buffer.storage).copy_(self.data[first : first + size])
                first = 0
            for i, form, offset in slots:
                arrays[i] = buffer.cut(form, first + offset)
        return Decoder(arrays.__getitem__).node(tree)


def check_not_sharded(node: Node) -> None:
    """Raise TypeError for a `DTensor` of which this rank has only a part."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return

    def is_part(value: Any) -> bool:
        if not isinstance(value, module.DTensor):
            return False
        places = zip(value.placements, value.device_mesh.shape, strict=True)
        return any(ranks > 1 and not placement.is_replicate() for placement, ranks in places)

    for path, leaf in leaves(node):
        if arrays_in(leaf, is_part):
            message = (
                "this rank has only a part of the DTensor. Send its full_tensor(), which all ranks "
                "must call, or its to_local()"
            )
            raise add_path(TypeError(message), *path)


def encode_message(node: Node, device: torch.device) -> Message:
    """Return a message on `device` that holds a copy of `node`."""
    encoder = Encoder()
    tree, arrays = encoder.node(node), encoder.arrays
    others = [None if is_packable(array) else array for array in arrays]
    if any(array is not None for array in others):
        check_not_sharded(node)
    sections, end = [], 0
    for device_type, members in _group_into_sections(arrays):
        offsets, size = lay_out(arrays[i].nbytes for i in members)
        slots = [(i, form_of(arrays[i]), at) for i, at in zip(members, offsets, strict=True)]
        sections.append((device_type, end, size, slots))
        end += aligned(size)
    message = _with_metadata((tree, others, sections), end, device)
    with torch.no_grad():
        for _, first, _, slots in sections:
            for i, _, offset in slots:
                is_ready = device == _CPU or is_tensor(arrays[i])
                source = arrays[i] if is_ready else to_tensor(raw_bytes(arrays[i]))
                message.buffer.put(source, first + offset)
    return message


def _group_into_sections(arrays: list[Array]) -> Iterator[tuple[str, list[int]]]:
    """Yield a type of device, and the positions of packable arrays of similar size on it."""
    types = {i: device_of(array).type for i, array in enumerate(arrays) if is_packable(array)}
    for device_type in dict.fromkeys(types.values()):
        members = [i for i in types if types[i] == device_type]
        for group in group_by_size([arrays[i].nbytes for i in members]):
            yield device_type, [members[j] for j in group]


def _with_metadata(metadata: object, start: int, device: torch.device) -> Message:
    """Return a message with `start` uninitialized bytes for arrays, followed by `metadata`."""
    text = bytearray(pickle.dumps(metadata, pickle.HIGHEST_PROTOCOL))
    message = Message([start, len(text)], device)
    message.data[start:] = torch.frombuffer(text, dtype=torch.uint8)
    return message


def encode_or_report(
    batches: Callable[[], list[Node]], count: int, device: torch.device
) -> tuple[list[Message], bool]:
    """Return a message for each batch in `batches()`, and whether encoding succeeded.

    On failure, return `count` messages that hold the error and name this rank. The caller sends
    these as usual, so that the other ranks raise instead of waiting forever.
    """
    try:
        return [encode_message(batch, device) for batch in batches()], True
    except Exception as error:
        is_type_error = isinstance(error, (TypeError, AttributeError, pickle.PicklingError))
        report = (TypeError if is_type_error else ValueError)(f"on rank {dist.get_rank()}: {error}")
        return [_with_metadata(report, 0, device)] * count, False


# The form in which `all_reduce` sends an array, so that the backend's arithmetic is exact.
#
# Backends have no uint64, let integer sums wrap, and may drop a NaN from a minimum or a maximum.

_HALF: Final = 32
_LOW_BITS: Final = (1 << _HALF) - 1


def _is_split(dtype: torch.dtype, op: str) -> bool:
    """Return whether the high and the low halves of each integer are added up separately."""
    return op in ("sum", "mean") and dtype in (torch.int64, torch.uint64)


def _has_nan_flags(dtype: torch.dtype, op: str) -> bool:
    """Return whether the values are followed by a number for each, which is 0 unless it is NaN."""
    return op in ("min", "max") and dtype.is_floating_point


def to_wire(tensor: Tensor, op: str) -> Tensor:
    """Return a flat int64, float32, float64 or complex128 tensor that the backend can reduce."""
    flat, dtype = tensor.reshape(-1), tensor.dtype
    if _is_split(dtype, op):
        bits = flat.view(torch.int64)
        high = bits >> _HALF
        return torch.cat([high if dtype == torch.int64 else high & _LOW_BITS, bits & _LOW_BITS])
    if is_integral(dtype):
        return to_ordered(flat) if dtype == torch.uint64 else flat.long()
    if dtype.is_complex:
        return flat.to(torch.complex128)
    flat = flat if dtype == torch.float64 else flat.float()
    if _has_nan_flags(dtype, op):
        return torch.cat([flat, flat.isnan().to(flat.dtype) * (1 if op == "max" else -1)])
    return flat


def from_wire(total: Tensor, dtype: torch.dtype, op: str, count: int) -> Tensor:
    """Return the flat result of `op`, given the reduced wire form of `count` tensors of `dtype`.

    A sum of 64-bit integers that does not fit `dtype` raises ValueError.
    """
    if _has_nan_flags(dtype, op):
        values, flags = total.tensor_split(2)
        return values.masked_fill(flags != 0, math.nan)
    if not _is_split(dtype, op):
        if op == "mean":
            return (total.double() if is_integral(dtype) else total) / count
        return from_ordered(total, dtype) if dtype == torch.uint64 else total
    high, low = total.tensor_split(2)
    high, low = high + (low >> _HALF), low & _LOW_BITS
    if op == "mean":
        return (high.double() * (1 << _HALF) + low) / count
    limits = torch.iinfo(dtype)
    if ((high < limits.min >> _HALF) | (high > limits.max >> _HALF)).any():
        raise ValueError(
            f"the sum over the ranks does not fit dtype {dtype_name(dtype)}. Take the mean, or "
            f"sum floats. {HOW_TO_WIDEN}"
        )
    return (high << _HALF | low).view(dtype)


Group = Any  # a ProcessGroup or None. Some builds of torch lack the class.
ReduceOp = Literal["sum", "mean", "min", "max"]
_REDUCE_OPS: Final = {"sum": "SUM", "mean": "SUM", "min": "MIN", "max": "MAX"}


def wire_device(backend: str) -> torch.device:
    """Return the device on which `backend` needs its buffers.

    Every rank must make the same choice, so the choice does not depend on the data. `backend` is
    one name, or one for each device, as in "cpu:gloo,cuda:nccl".
    """
    by_device = [pair.partition(":")[0] for pair in backend.split(",") if ":" in pair]
    supported = by_device or dist.Backend.backend_capability.get(backend)
    types = ["cuda"] if "nccl" in backend else supported
    if not types or "cpu" in types:
        return torch.device("cpu")
    return torch.device(types[0], torch.get_device_module(types[0]).current_device())


def _device_for(group: Group) -> torch.device:
    """Return the device for the buffers of `group`. Raise if this rank is not in the group."""
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group. Call this only on its ranks")
    backend = str(dist.get_backend(group))
    return wire_device(dist.get_backend_config(group) if backend == "undefined" else backend)


def _size_tensor(values: Sequence[object], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=device)


def _transfer(batch: object, src: int, move: Callable[[Tensor], object], group: Group) -> Node:
    """Send or receive one batch, and return it. Only the sender, rank `src`, reads `batch`.

    `move(tensor)` sends or fills a tensor. It is called for the sizes, and then for the data. If
    the sender cannot encode the batch, both sides raise the error.
    """
    device = _device_for(group)
    if dist.get_rank() == src:
        (message,), is_encoded = encode_or_report(lambda: [as_batch(batch)], 1, device)
        move(_size_tensor(message.sizes, device))
        move(message.data)
        return as_batch(batch) if is_encoded else message.decode()
    sizes = _size_tensor([0, 0], device)
    move(sizes)
    message = Message(sizes.tolist(), device)
    move(message.data)
    return message.decode()


def broadcast(batch: object, src: int, group: Group) -> Node:
    """Return the batch of rank `src` on every rank. Other ranks' `batch` is ignored."""
    return _transfer(batch, src, lambda tensor: dist.broadcast(tensor, src, group), group)


def send(batch: Node, dst: int, group: Group) -> None:
    """Send `batch` to rank `dst`, which must call `recv`."""
    _transfer(batch, dist.get_rank(), lambda tensor: dist.send(tensor, dst, group), group)


def recv(src: int, group: Group) -> Node:
    """Return the batch that rank `src` sends."""
    return _transfer(None, src, lambda tensor: dist.recv(tensor, src, group), group)


def _has_no_data(node: Node) -> bool:
    """Return whether `node` has no rows, or is a `NestedBatch()`, which has no keys either."""
    return node._shape[0] == 0 if node._shape else not node._data


def _with_no_rows(node: Node) -> Node:
    """Return `node`, which has no data, with a batch dimension."""
    return node if node._shape else as_batch({}, Size([0]))


def _shares(batch: object, count: int) -> list[Node]:
    """Return `count` parts of a batch's rows, or the batches in a list of that many."""
    if type(batch) is list:
        if len(batch) != count:
            raise ValueError(
                f"expected a list with one batch for each of {count} ranks, got {len(batch)}"
            )
        return list(map(as_batch, batch))
    node = as_batch(batch)
    check_not_sharded(node)
    return tensor_split(_with_no_rows(node) if _has_no_data(node) else node, count, 0)


def scatter(batch: object, src: int, group: Group) -> Node:
    """Split the rows of rank `src`'s batch among the ranks, and return this rank's share."""
    device, count = _device_for(group), dist.get_world_size(group)
    messages: list[Message] = []
    if dist.get_rank() == src:
        messages, _ = encode_or_report(lambda: _shares(batch, count), count, device)
    table = _size_tensor([message.sizes for message in messages] or [[0, 0]] * count, device)
    dist.broadcast(table, src, group)
    sizes = table.tolist()
    capacity = max(map(sum, sizes))
    local = Message(sizes[dist.get_rank(group)], device, capacity)
    padded = [message.padded_to(capacity) for message in messages]
    dist.scatter(local.data, padded or None, src, group)
    return local.decode()


def _gather_batches(make: Callable[[], Node], group: Group) -> list[Node]:
    """Return every rank's `make()`. If one rank cannot make or encode its batch, all raise."""
    device, count = _device_for(group), dist.get_world_size(group)
    (local,), _ = encode_or_report(lambda: [make()], 1, device)
    table = [_size_tensor([0, 0], device) for _ in range(count)]
    dist.all_gather(table, _size_tensor(local.sizes, device), group)
    sizes = torch.stack(table).tolist()
    capacity = max(map(sum, sizes))
    messages = [Message(size, device, capacity) for size in sizes]
    dist.all_gather([message.data for message in messages], local.padded_to(capacity), group)
    return [message.decode() for message in messages]


def _structure(node: Node, skipped_dims: int) -> dict[Path, str]:
    """Describe each leaf's dtype and shape by path, without the first `skipped_dims` sizes."""
    forms = {path: _show_form(v, skipped_dims) for path, v in leaves(node) if is_numeric(v)}
    return {path: forms.get(path, "objects") for path, _ in leaves(node)}


def _show_form(array: Array, skipped_dims: int = 0) -> str:
    unit = " per row" if skipped_dims else ""
    return f"dtype {array.dtype} and shape {tuple(array.shape[skipped_dims:])}{unit}"


def _check_agreement(by_rank: Mapping[int, Mapping[Path, object]]) -> None:
    """Raise ValueError unless all ranks have the same paths, with the same descriptions."""
    for (first, ours), (rank, theirs) in pairwise(by_rank.items()):
        for path in (*ours, *theirs):
            one, other = ours.get(path, "no such key"), theirs.get(path, "no such key")
            if not same(one, other):
                message = (
                    f"the ranks must agree on the structure, but rank {first} has {one} and rank "
                    f"{rank} has {other}. Give every rank the same keys, dtypes and shapes"
                )
                raise add_path(ValueError(message), *path)


def _information(node: Node) -> tuple[int, int, int]:
    """Return a key that is greatest for the empty batch that says most about the structure."""
    values = [value for _, value in leaves(node)]
    return len(values), sum(value.ndim for value in values if is_numeric(value)), len(node._shape)


def all_gather(node: Node, group: Group) -> Node:
    """Return the rows of all ranks, concatenated in rank order. Samples are stacked."""
    batches = _gather_batches(lambda: node, group)
    # A rank with no data could only guess its keys and dtypes, so they need not agree.
    known = {rank: batch for rank, batch in enumerate(batches) if not _has_no_data(batch)}
    if not known:
        return _with_no_rows(max(batches, key=_information))
    has_rows = any(batch._shape for batch in known.values())
    _check_agreement({rank: _structure(batch, has_rows) for rank, batch in known.items()})
    return (cat if has_rows else stack)(list(known.values()))


def _arrays_to_reduce(node: Node) -> dict[Path, Array]:
    """Return the leaves with rows as numbers, sorted by path so that all ranks use one order."""
    arrays = {}
    for path, value in sorted(leaves(node), key=lambda pair: pair[0]):
        with AtKey(*path):
            if holds_rows(value):
                arrays[path] = as_numbers(value)
    return arrays


def _ranks_with_data(node: Node, op: str, group: Group) -> tuple[list[int], set[Path]]:
    """Return the ranks in `group` that have data, after checking that they can be reduced.

    Also return the paths at which some rank has a Python float that needs `float64`.
    """

    def summary() -> Node:
        check_choice("op", op, list(_REDUCE_OPS))
        check_not_sharded(node)
        facts: dict[Path, object] = {}
        widened = []
        if not _has_no_data(node):
            arrays = _arrays_to_reduce(node)
            for path, array in arrays.items():
                if array.dtype is torch.float64 and not is_numeric(unwrap(lookup(node, path))):
                    arrays[path] = to_tensor(array).to(torch.get_default_dtype())
                    widened.append(path)
            facts |= {path: _show_form(array) for path, array in arrays.items()}
            facts |= {p: ("the constant", unwrap(v)) for p, v in leaves(node) if not holds_rows(v)}
            facts[()] = f"batch size {tuple(node._shape)}"
        return as_batch({"facts": [{(): f"op={op!r}"}, facts, widened]}, NO_ROWS)

    summaries = [unwrap(batch._data["facts"]) for batch in _gather_batches(summary, group)]
    _check_agreement({rank: ops for rank, (ops, _, _) in enumerate(summaries)})
    structures = {rank: facts for rank, (_, facts, _) in enumerate(summaries) if facts}
    _check_agreement(structures)
    return list(structures), {path for _, _, widened in summaries for path in widened}


def all_reduce(node: Node, op: ReduceOp, group: Group) -> Node:
    """Return a new batch in which each element is reduced by `op` over the ranks that have data.

    Those ranks must agree on the batch size, keys, dtypes, shapes and constants, and all ranks on
    `op`. If they do not, every rank raises.
    """
    ranks, widened = _ranks_with_data(node, op, group)
    is_idle = _has_no_data(node)
    if not ranks:
        return rebuild(clone_tree(node), lambda leaf: _empty_result(leaf, op))
    if len(ranks) < dist.get_world_size(group):
        # A rank with no data learns the structure from one that has some. Repeating that rank's
        # values changes no minimum or maximum.
        source = ranks[0] if group is None else dist.get_global_rank(group, ranks[0])
        borrowed = broadcast(node, source, group)
        node = borrowed if is_idle else node
    device, arrays = _device_for(group), _arrays_to_reduce(node)
    arrays |= {path: to_tensor(arrays[path]).double() for path in widened}
    by_dtype: dict[torch.dtype, dict[Path, Tensor]] = {}
    for path, array in arrays.items():
        tensor = to_wire(to_tensor(array).detach().to(device), op)
        by_dtype.setdefault(tensor.dtype, {})[path] = tensor
    totals: dict[Path, Tensor] = {}
    for tensors in by_dtype.values():
        flat = torch.cat(list(tensors.values()))
        if is_idle and op in ("sum", "mean"):
            flat.zero_()
        dist.all_reduce(flat, getattr(dist.ReduceOp, _REDUCE_OPS[op]), group)
        totals.update(zip(tensors, flat.split([t.numel() for t in tensors.values()]), strict=True))
    result = rebuild(node, lambda value: value)
    for path, array in arrays.items():
        with AtKey(*path):
            total = from_wire(totals[path], torch_dtype(array.dtype), op, len(ranks))
            lookup(result, path[:-1])._data[path[-1]] = _as_result(total, array, op)
    return result


def _empty_result(leaf: object, op: str) -> object:
    """Return a leaf that has no rows, in the dtype that reducing it would give."""
    if not is_numeric(leaf):
        return leaf
    tensor = to_tensor(leaf).detach()
    return _as_result(from_wire(to_wire(tensor, op), tensor.dtype, op, 1), leaf, op)


def _as_result(total: Tensor, like: Array, op: str) -> Array:
    """Return a copy of the flat `total` with the shape, library, device and dtype of `like`.

    A sum or a mean has the dtype that `reduce` gives, except that a sum of integers keeps theirs.
    """
    total = total.view(like.shape).clone()
    dtype = result_dtype(like, op)
    if dtype == torch_dtype(like.dtype) or (op == "sum" and family(like.dtype) == INTEGER):
        return cast_like(total, like)
    return total.to(like.device, dtype) if isinstance(like, Tensor) else total.cpu().numpy()
