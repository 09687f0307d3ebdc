"""Moving a batch: between devices, dtypes, libraries and kinds of host memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arrays import FLOAT, NUMPY_DTYPES, TORCH_DTYPES, family, to_tensor
from .._core.convert import arrays_in, convert, replace_arrays
from .._core.kinds import describe
from .._core.layout import Buffer, form_of, is_packable, lay_out, packed_groups
from .._core.mapped import file_of
from .._core.memory import is_contiguous, shared_storage
from .._core.node import N, Node, take_leaves
from .._core.objects import is_plain_array
from .._core.sharing import copy_to_shared_memory, is_on_host, lock_objects
from .._ops.growth import forget_reserve

CPU = torch.device("cpu")


def common_device(node: Node) -> torch.device | None:
    devices = {array.device for array in arrays_in(node) if isinstance(array, Tensor)}
    return devices.pop() if len(devices) == 1 else None


def _parse_to(args: Sequence[Any], device: Any, dtype: Any) -> tuple[Any, Any, list[bool]]:
    flags = []
    for arg in args:
        if isinstance(arg, bool):
            flags.append(arg)
        elif isinstance(arg, Tensor) and device is None and dtype is None:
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
    args: Sequence[Any],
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
    options = {"copy": True} if copy else {}

    def may_queue(source: torch.device) -> bool:
        """Copies between the host and CUDA are all queued, and waited for once at the end."""
        if non_blocking or not is_eager or {source.type, device.type} != {"cpu", "cuda"}:
            return non_blocking
        to_wait_for.add(source if source.type == "cuda" else device)
        return True

    def move(array: Any) -> Any:
        is_float = dtype is not None and family(array.dtype) == FLOAT
        if not isinstance(array, Tensor):
            if device is None and (not is_float or dtype in NUMPY_DTYPES):
                return array.astype(NUMPY_DTYPES[dtype] if is_float else array.dtype, copy=copy)
            array = to_tensor(array)
        if memory_format is not None:
            array = _in_format(array, memory_format)
        queued = device is not None and may_queue(array.device)
        return array.to(device, dtype if is_float else None, queued, **options)

    def move_buffer(data: Tensor) -> Tensor | None:
        stays = data.device.type == device.type and device.index in (None, data.device.index)
        return None if stays else data.to(device, non_blocking=may_queue(data.device))

    # A queued copy to the host cannot be read yet, so no cast may follow a buffer there.
    only_moves = dtype is None and memory_format is None and not copy
    if is_eager and device is not None and (only_moves or device.type == "cuda"):
        node = move_buffers(node, move_buffer, to_torch=True)
    result = convert(node, move)
    for gpu in to_wait_for:
        torch.cuda.current_stream(gpu).synchronize()
    return result


def move_buffers(node: N, move: Callable[[Tensor], Tensor | None], *, to_torch: bool) -> N:
    """Move each buffer that the leaves are packed in as one block of bytes."""
    arrays = arrays_in(node, is_plain_array)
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
    return replace_arrays(node, arrays, is_plain_array) if changed else node


def _in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    # As in Module.to, a format for images or volumes leaves other tensors alone.
    ndim = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format, tensor.ndim)
    if ndim != tensor.ndim or memory_format == torch.preserve_format:
        return tensor
    return tensor.contiguous(memory_format=memory_format)


def on_tensors(node: N, fn: Callable[[Tensor], Any]) -> N:
    return convert(node, lambda array: fn(array) if isinstance(array, Tensor) else array)


def contiguous(node: N) -> N:
    def make(array: Any) -> Any:
        if isinstance(array, Tensor):
            return array.contiguous()
        return array if is_contiguous(array) else array.copy()

    return convert(node, make, is_plain_array)


def pin_memory(node: N) -> N:
    return on_tensors(move_buffers(node, Tensor.pin_memory, to_torch=False), Tensor.pin_memory)


def pack(node: N) -> N:
    arrays = arrays_in(node, is_plain_array)
    by_device: dict[torch.device, list[int]] = {}
    for i, array in enumerate(arrays):
        if is_packable(array):
            by_device.setdefault(array.device if isinstance(array, Tensor) else CPU, []).append(i)
    for device, places in by_device.items():
        members = [arrays[i] for i in places]
        offsets, total = lay_out([form_of(array) for array in members])
        for_numpy = not all(isinstance(array, Tensor) for array in members)
        copies = Buffer.allocate(total, device, for_numpy=for_numpy).fill(members, offsets)
        for i, copy in zip(places, copies, strict=True):
            arrays[i] = copy
    return replace_arrays(node, arrays, is_plain_array)


def share_memory(node: Node) -> None:
    arrays = arrays_in(node, is_plain_array)
    # Tensors move in place, as in torch. An ndarray cannot, so its entry gets a shared copy.
    for data, members in packed_groups(arrays):
        buffer = Buffer(data.share_memory_().untyped_storage())
        for i, offset in members:
            if isinstance(arrays[i], np.ndarray):
                arrays[i] = buffer.cut(form_of(arrays[i]), offset)
    for array in arrays:
        if isinstance(array, Tensor) and array.is_cpu and file_of(array) is None:
            array.share_memory_()

    def is_private(array: Any) -> bool:
        return is_on_host(array) and shared_storage(array) is None and file_of(array) is None

    take_leaves(
        node, replace_arrays(node, copy_to_shared_memory(arrays, is_private), is_plain_array)
    )
    lock_objects(node)
    forget_reserve(node)
