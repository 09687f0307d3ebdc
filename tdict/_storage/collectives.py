"""`torch.distributed` operations on whole batches.

The number of calls to the backend does not grow with the number of leaves. `src` and `dst` are
global ranks. A `group` of None means all ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Literal

import torch
import torch.distributed as dist
from torch import Size, Tensor

from .._arrays.accumulate import result_dtype
from .._arrays.backend import Array, is_numeric, to_tensor
from .._arrays.dtypes import INTEGER, family, torch_dtype
from .._join.stacking import cat, stack
from .._ops.reductions import as_numbers
from .._ops.split import tensor_split
from .._tree.casting import cast_like
from .._tree.coerce import as_batch
from .._tree.errors import add_path, check_choice
from .._tree.node import NO_ROWS, Node, Path
from .._tree.values import holds_rows, same, unwrap
from .._tree.walk import clone_tree, leaves, lookup, rebuild
from .messages import Message, check_not_sharded, encode_or_report
from .reduce_wire import from_wire, to_wire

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


def _has_no_data(node: Node) -> bool:
    """Return whether `node` has no rows, or is a `NestedBatch()`, which has no keys either."""
    return node._shape[0] == 0 if node._shape else not node._data


def _with_no_rows(node: Node) -> Node:
    """Return `node`, which has no data, with a batch dimension."""
    return node if node._shape else as_batch({}, Size([0]))


def _shares(batch: Any, count: int) -> list[Node]:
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
        messages, _ = encode_or_report(lambda: _shares(batch, count), count, device, src)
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
        try:
            if holds_rows(value):
                arrays[path] = as_numbers(value)
        except TypeError as error:
            raise add_path(error, *path) from None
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
            facts |= {p: f"dtype {a.dtype} and shape {tuple(a.shape)}" for p, a in arrays.items()}
            facts |= {p: ("the constant", unwrap(v)) for p, v in leaves(node) if not holds_rows(v)}
            facts[()] = f"batch size {tuple(node._shape)}"
        return as_batch({"facts": [{(): f"op={op!r}"}, facts, widened]}, NO_ROWS)

    summaries = [unwrap(batch._data["facts"]) for batch in _gather_batches(summary, group)]
    _check_agreement({rank: ops for rank, (ops, _, _) in enumerate(summaries)})
    structures = {rank: facts for rank, (_, facts, _) in enumerate(summaries) if facts}
    if structures:
        _check_agreement(structures)
    return list(structures), {path for _, _, widened in summaries for path in widened}


def all_reduce(node: Node, op: ReduceOp, group: Group) -> Node:
    """Return a new batch in which each element is reduced by `op` over the ranks that have data.

    Those ranks must agree on the batch size, keys, dtypes, shapes and constants, and all ranks on
    `op`. If they do not, every rank raises.
    """
    (ranks, widened), is_idle = _ranks_with_data(node, op, group), _has_no_data(node)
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
        try:
            total = from_wire(totals[path], torch_dtype(array.dtype), op, len(ranks))
            lookup(result, path[:-1])._data[path[-1]] = _as_result(total, array, op)
        except ValueError as error:
            raise add_path(error, *path) from None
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
