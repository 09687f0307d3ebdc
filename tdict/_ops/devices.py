"""Moving a batch: between devices, dtypes, libraries and kinds of host memory."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arrays.dtypes import FLOAT, NUMPY_DTYPES, TORCH_DTYPES, family
from .._arrays.layout import (
    Buffer,
    copy_to_buffer,
    copy_to_shared_memory,
    form_of,
    is_on_host,
    is_packable,
    packed_groups,
)
from .._arrays.libraries import (
    Array,
    copy_array,
    device_of,
    is_array,
    is_bytewise,
    is_tensor,
    to_tensor,
)
from .._arrays.mapped import file_of
from .._arrays.memory import Spans, is_contiguous, shared_storage
from .._arrays.movable import move_object
from .._ops.growth import forget_reserve
from .._tree.kind import Visit, arrays_in, describe, is_numeric_or_moves, map_inside, own_arrays
from .._tree.node import N, Node, set_groups
from .._tree.sharing import claim_leaves, confine, convert, has_views, relate, with_arrays
from .._tree.walk import batch_arrays, find, leaves, levels, rebuild, replace_leaves


def common_device(node: Node) -> torch.device | None:
    arrays = chain.from_iterable(own_arrays(v) or arrays_in(v) for _, v in leaves(node))
    devices = set(map(attrgetter("device"), filter(is_tensor, arrays)))
    return devices.pop() if len(devices) == 1 else None


def _parse_to(args: Sequence[object], device: Any, dtype: Any) -> tuple[Any, Any, list[bool]]:
    flags = []
    for arg in args:
        if isinstance(arg, bool):
            flags.append(arg)
        elif is_tensor(arg) and device is None and dtype is None:
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, torch.dtype) and dtype is None:
            dtype = arg
        elif isinstance(arg, (str, int, torch.device)) and device is None:
            device = arg
        elif arg is not None:
            raise TypeError(
                f"to() takes one device and one dtype, or a tensor, got {describe(arg)}"
            )
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"to() casts floating entries to a floating dtype, got {dtype}. To cast every entry, "
            "use batch.apply(lambda x: x.to(dtype))"
        )
    return None if device is None else torch.device(device), dtype, flags


def to(
    node: N,
    args: Sequence[object],
    device: Any = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = None,
) -> N:
    device, dtype, flags = _parse_to(args, device, dtype)
    non_blocking, copy = (*flags, *(non_blocking, copy)[len(flags) :])
    is_eager = not torch.compiler.is_compiling()
    to_wait_for: set[torch.device] = set()

    def may_queue(source: torch.device) -> bool:
        """Copies between the host and CUDA are all queued, and waited for once at the end."""
        if non_blocking or not is_eager or {source.type, device.type} != {"cpu", "cuda"}:
            return non_blocking
        to_wait_for.add(source if source.type == "cuda" else device)
        return True

    def move(array: Any) -> Any:
        if stays_on_host and is_tensor(array) and array.is_cpu:
            return array
        if not is_array(array):
            return move_object(array, device, move)
        is_float = dtype is not None and family(array.dtype) == FLOAT
        if not is_tensor(array):
            if device is None and (not is_float or dtype in NUMPY_DTYPES):
                return array.astype(NUMPY_DTYPES[dtype] if is_float else array.dtype, copy=copy)
            array = to_tensor(array)
        if memory_format is not None:
            array = _in_format(array, memory_format)
        queued = device is not None and may_queue(array.device)
        return array.to(device, dtype if is_float else None, queued, copy)

    def move_buffer(data: Tensor) -> Tensor | None:
        stays = data.device.type == device.type and device.index in (None, data.device.index)
        return None if stays else data.to(device, non_blocking=may_queue(data.device))

    # A queued copy to the host cannot be read yet, so no cast may follow a buffer there.
    only_moves = dtype is None and memory_format is None and not copy
    stays_on_host = only_moves and device is not None and device.type == "cpu"
    may_be_packed = is_eager and device is not None and (only_moves or device.type == "cuda")
    if may_be_packed and (device.type != "cpu" or not _is_on_host(node)):
        node = move_buffers(node, move_buffer, to_torch=True)
    result = convert(
        node, move, in_rows=is_numeric_or_moves if device is not None and is_eager else None
    )
    for gpu in to_wait_for:
        torch.cuda.current_stream(gpu).synchronize()
    return result


def _is_on_host(node: Node) -> bool:
    """Going by its dense entries, which is enough to say whether it came packed from a device."""
    return all(
        _is_on_host(value) if isinstance(value, Node) else getattr(value, "is_cpu", True)
        for value in node._data.values()
    )


def move_buffers(node: N, move: Callable[[Tensor], Tensor | None], *, to_torch: bool) -> N:
    """Move each buffer that the leaves are packed in as one block of bytes."""
    arrays = batch_arrays(node, is_bytewise)
    changed = False
    for data, members in packed_groups(arrays):
        moved = move(data)
        if moved is None:
            continue
        buffer = Buffer(moved.untyped_storage())
        for i, offset in members:
            dtype, shape = form_of(arrays[i])
            dtype = TORCH_DTYPES.get(dtype, dtype) if to_torch else dtype
            # NumPy cannot see a device, nor a copy to the host that is still under way.
            if isinstance(dtype, torch.dtype) or not to_torch:
                arrays[i], changed = buffer.cut((dtype, shape), offset), True
    return relate(with_arrays(node, arrays, is_bytewise), node) if changed else node


def _in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    # As in Module.to, a format for images or volumes leaves other tensors alone.
    ndim = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format, tensor.ndim)
    if ndim != tensor.ndim or memory_format == torch.preserve_format:
        return tensor
    return tensor.contiguous(memory_format=memory_format)


def on_tensors(node: N, fn: Callable[[Tensor], Tensor]) -> N:
    return convert(node, lambda array: fn(array) if is_tensor(array) else array)


def contiguous(node: N) -> N:
    def make(array: Array) -> Array:
        if is_tensor(array):
            return array.contiguous()
        return array if is_contiguous(array) else array.copy()

    return convert(node, make, is_bytewise)


def pin_memory(node: N) -> N:
    return on_tensors(move_buffers(node, Tensor.pin_memory, to_torch=False), Tensor.pin_memory)


def pack(node: N) -> N:
    arrays = batch_arrays(node, is_bytewise)
    by_device: dict[torch.device, list[int]] = {}
    for i, array in enumerate(arrays):
        if is_packable(array):
            by_device.setdefault(device_of(array), []).append(i)
        else:
            arrays[i] = copy_array(array)
    for device, places in by_device.items():
        for_numpy = not all(is_tensor(arrays[i]) for i in places)
        arrays = copy_to_buffer(
            arrays, places, partial(Buffer.allocate, device=device, for_numpy=for_numpy)
        )
    return with_arrays(node, arrays, is_bytewise, as_copy=True)


def share_memory(node: Node) -> None:
    def is_private(array: Array) -> bool:
        return is_on_host(array) and shared_storage(array) is None and file_of(array) is None

    claim_leaves(node, is_bytewise)
    forget_reserve(node)
    arrays = batch_arrays(node, is_bytewise)
    # Tensors move in place, as in torch. An ndarray cannot, so its entry gets a shared copy. That
    # would tear the views taken so far, so then the batch leaves them with all the old arrays.
    # So would the rows of a view that had to be gathered.
    homes = Spans([array for _, value in leaves(node) for array in own_arrays(value)])
    gathered = [
        a
        for _, v in leaves(node)
        if own_arrays(v) and not is_array(v)
        for a in arrays_in(v, is_bytewise)
        if len(a) and not homes.overlaps(a)
    ]
    leaves_views = bool(
        gathered or any(is_private(a) and not is_tensor(a) for a in arrays)
    ) and has_views(node)
    for data, members in () if leaves_views else packed_groups(arrays):
        buffer = Buffer(data.share_memory_().untyped_storage())
        for i, offset in members:
            arrays[i] = (
                arrays[i] if is_tensor(arrays[i]) else buffer.cut(form_of(arrays[i]), offset)
            )
    for array in () if leaves_views else arrays:
        if is_tensor(array) and array.is_cpu and file_of(array) is None:
            array.share_memory_()
    moved = with_arrays(node, copy_to_shared_memory(arrays, is_private), is_bytewise)
    if leaves_views:
        moved = relate(moved, node, may_be_view=False)
        for path, level in levels(moved):
            set_groups(find(node, path), level._groups)
    replace_leaves(node, [value for _, value in leaves(moved)])
    confine(node)


def detach(node: N) -> N:
    if is_compiling():  # which cannot see that the results share their memory
        return rebuild(node, partial(map_inside, visit=Visit(Tensor.detach, is_tensor)))
    return on_tensors(node, Tensor.detach)
