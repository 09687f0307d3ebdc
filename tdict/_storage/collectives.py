"""`torch.distributed` operations on whole batches.

The number of calls to the backend does not grow with the number of leaves. `src` and `dst` are
global ranks. A `group` of None means all ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from .._arrays.backend import Array, is_numeric, to_tensor
from .._arrays.dtypes import BOOL, COMPLEX, FLOAT, INTEGER, family
from .._join.stacking import cat, stack
from .._ops.reductions import as_numbers
from .._ops.split import tensor_split
from .._tree.casting import cast_like
from .._tree.coerce import as_batch
from .._tree.errors import add_path, check_choice
from .._tree.node import NO_ROWS, N, Node, Path
from .._tree.values import holds_rows, same, unwrap
from .._tree.walk import leaves, lookup, rebuild
from .messages import Message, encode_or_report

Group = Any  # a ProcessGroup or None. Some builds of torch lack the class.
ReduceOp = Literal["sum", "mean", "min", "max"]
_REDUCE_OPS: Final = {"sum": "SUM", "mean": "SUM", "min": "MIN", "max": "MAX"}


def wire_device(backend: str) -> torch.device:
    """Return the device on which `backend` needs its buffers.

    Every rank must make the same choice, so the choice does not depend on the data. `backend` is
    one name, or one for each device, as in "cpu:gloo,cuda:nccl".
    """
    by_device = [pair.partition(":")[0] for pair in backend.split(",") if ":" in pair]
    types = (
        ["cuda"] if "nccl" in backend else by_device or dist.Backend.backend_capability.get(backend)
    )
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


def _transfer(
    batch: object, move: Callable[[Tensor], object], group: Group, *, is_sender: bool
) -> Node:
    """Send or receive one batch, and return it. Only the sender reads `batch`.

    `move(tensor)` sends or fills a tensor. It is called for the sizes, and then for the data. If
    the sender cannot encode the batch, both sides raise the error.
    """
    device = _device_for(group)
    if is_sender:
        rank = dist.get_rank()
        (message,), is_encoded = encode_or_report(lambda: [as_batch(batch)], 1, device, rank)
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
    is_sender = dist.get_rank() == src
    return _transfer(batch, lambda t: dist.broadcast(t, src, group), group, is_sender=is_sender)


def send(batch: Node, dst: int, group: Group) -> None:
    """Send `batch` to rank `dst`, which must call `recv`."""
    _transfer(batch, lambda tensor: dist.send(tensor, dst, group), group, is_sender=True)


def recv(src: int, group: Group) -> Node:
    """Return the batch that rank `src` sends."""
    return _transfer(None, lambda tensor: dist.recv(tensor, src, group), group, is_sender=False)


def scatter(batch: object, src: int, group: Group) -> Node:
    """Split the rows of rank `src`'s batch among the ranks, and return this rank's share."""
    device, count = _device_for(group), dist.get_world_size(group)
    messages: list[Message] = []
    if dist.get_rank() == src:
        messages, _ = encode_or_report(
            lambda: tensor_split(as_batch(batch), count, 0), count, device, src
        )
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
    (local,), _ = encode_or_report(lambda: [make()], 1, device, dist.get_rank())
    table = [_size_tensor([0, 0], device) for _ in range(count)]
    dist.all_gather(table, _size_tensor(local.sizes, device), group)
    sizes = torch.stack(table).tolist()
    capacity = max(map(sum, sizes))
    messages = [Message(size, device, capacity) for size in sizes]
    dist.all_gather([message.data for message in messages], local.padded_to(capacity), group)
    return [message.decode() for message in messages]


def _structure(node: Node, skipped_dims: int) -> dict[Path, str]:
    """Describe each leaf's dtype and shape by path, without the first `skipped_dims` sizes."""
    return {
        path: f"dtype {value.dtype} and shape {tuple(value.shape[skipped_dims:])}"
        + " per row" * skipped_dims
        if is_numeric(value)
        else "objects"
        for path, value in leaves(node)
    }


def _check_agreement(by_rank: Mapping[int, Mapping[Path, object]]) -> None:
    """Raise ValueError unless all ranks have the same paths, with the same descriptions."""
    (first, ours), *others = by_rank.items()
    for rank, theirs in others:
        for path in (*ours, *theirs):
            one, other = ours.get(path, "no such key"), theirs.get(path, "no such key")
            if not same(one, other):
                message = (
                    f"the ranks must agree on the structure, but rank {first} has {one} and rank "
                    f"{rank} has {other}. Give every rank the same keys, dtypes and shapes"
                )
                raise add_path(ValueError(message), *path)


def all_gather(node: Node, group: Group) -> Node:
    """Return the rows of all ranks, concatenated in rank order. Samples are stacked."""
    batches = _gather_batches(lambda: node, group)
    # A rank with no rows may have no keys either. Such a rank is left out.
    known = {rank: b for rank, b in enumerate(batches) if b._data or any(b._shape)}
    known = known or {0: batches[0]}
    has_rows = any(batch._shape for batch in known.values())
    _check_agreement({rank: _structure(batch, has_rows) for rank, batch in known.items()})
    return (cat if has_rows else stack)(list(known.values()))


def _arrays_to_reduce(node: Node, op: str) -> dict[Path, Array]:
    """Return the leaves with rows as numbers, sorted by path so that all ranks use one order."""
    check_choice("op", op, list(_REDUCE_OPS))
    arrays = {}
    for path, value in sorted(leaves(node), key=lambda pair: pair[0]):
        try:
            if holds_rows(value):
                arrays[path] = as_numbers(value)
        except TypeError as error:
            raise add_path(error, *path) from None
    return arrays


def _wire_dtype(tensor: Tensor) -> torch.dtype:
    """Return the wide dtype in which `tensor` is sent and reduced."""
    dtype_family = family(tensor.dtype)
    if dtype_family == COMPLEX:
        return torch.complex128
    if dtype_family == FLOAT:
        return torch.float64 if tensor.itemsize == 8 else torch.float32
    return torch.int64


def all_reduce(node: N, op: ReduceOp, group: Group) -> N:
    """Return a new batch in which each element is reduced over all ranks by `op`.

    The ranks must agree on `op`, the batch size, keys, dtypes, shapes and constants. If they do
    not, every rank raises.
    """

    def summary() -> Node:
        facts: dict[Path, object] = {
            p: f"dtype {a.dtype} and shape {tuple(a.shape)}"
            for p, a in _arrays_to_reduce(node, op).items()
        }
        facts |= {p: ("the constant", unwrap(v)) for p, v in leaves(node) if not holds_rows(v)}
        facts[()] = f"op={op!r} and batch size {tuple(node._shape)}"
        return as_batch({"facts": [facts]}, NO_ROWS)

    summaries = _gather_batches(summary, group)
    _check_agreement(
        {rank: unwrap(batch._data["facts"])[0] for rank, batch in enumerate(summaries)}
    )
    device, arrays = _device_for(group), _arrays_to_reduce(node, op)
    by_dtype: dict[torch.dtype, dict[Path, Tensor]] = {}
    for path, array in arrays.items():
        tensor = to_tensor(array).detach()
        by_dtype.setdefault(_wire_dtype(tensor), {})[path] = tensor
    totals: dict[Path, Tensor] = {}
    for dtype, tensors in by_dtype.items():
        flat = torch.cat([tensor.to(device, dtype).reshape(-1) for tensor in tensors.values()])
        dist.all_reduce(flat, getattr(dist.ReduceOp, _REDUCE_OPS[op]), group)
        flat = flat / len(summaries) if op == "mean" else flat
        totals.update(zip(tensors, flat.split([t.numel() for t in tensors.values()]), strict=True))
    result = rebuild(node, lambda value: value)
    for path, array in arrays.items():
        try:
            lookup(result, path[:-1])._data[path[-1]] = _as_result(totals[path], array, op)
        except ValueError as error:
            raise add_path(error, *path) from None
    return result


def _as_result(total: Tensor, like: Array, op: str) -> Array:
    """Return a copy of the flat `total` with the shape, library, device and dtype of `like`.

    A mean of integers or booleans, and a sum of booleans, keep the dtype of `total` instead.
    """
    total = total.view(like.shape).clone()
    dtype_family = family(like.dtype)
    is_fractional = op == "mean" and dtype_family in (BOOL, INTEGER)
    if is_fractional or (op == "sum" and dtype_family == BOOL):
        return total.to(like.device) if isinstance(like, Tensor) else total.cpu().numpy()
    return cast_like(total, like)
