"""Devices: using memory on another stream, and moving objects that have a `to` method."""

import copy
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .torch_private import inner_tensors

# Using device memory on another stream than the one that allocated it.
#
# That takes two steps. The other stream must wait until the data has been written. And torch's
# allocator must hear of the use, or it would hand the memory out again while that stream reads it.

# By cached tensor, the stream that uploaded it, and an event that follows the upload.
_UPLOADS: Final = WeakIdKeyDictionary()


def record_tensor(tensor: Tensor, stream: torch.Stream) -> None:
    """Tell the allocator that `stream` uses `tensor`, unless that is on the host.

    Unlike `Tensor.record_stream`, this takes sparse and nested tensors, and reaches tangents.
    """
    if tensor.is_cpu or tensor.device.type != stream.device.type:
        return
    parts = inner_tensors(tensor)
    if not parts:
        tensor.record_stream(stream)
        tangent = unpack_dual(tensor).tangent
        parts = [] if tangent is None else [tangent]
    for part in parts:
        record_tensor(part, stream)


def await_upload(tensor: Tensor) -> Tensor:
    """Return `tensor`, made safe to use on the current stream. The host never waits.

    The first call for a tensor must come right after its upload, on the same stream.
    """
    # A graph capture may not wait for outside events, and begins by waiting for all streams.
    if tensor.is_cuda and not (is_compiling() or torch.cuda.is_current_stream_capturing()):
        stream = torch.cuda.current_stream(tensor.device)
        if tensor not in _UPLOADS:
            _UPLOADS[tensor] = stream, stream.record_event()
        origin, uploaded = _UPLOADS[tensor]
        if stream != origin:
            stream.wait_event(uploaded)
            tensor.record_stream(stream)
    return tensor


# Moving objects that have a `to` method, such as graphs, to a device.


class _MoveInsteadOfCopy(TorchFunctionMode):
    """A mode in which `copy.deepcopy` calls `move` on each tensor instead of copying it.

    Attributes:
        move: Returns a tensor on the target device.
        has_moved: Whether `move` has returned a different tensor at least once.
    """

    def __init__(self, move: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.move, self.has_moved = move, False

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (Tensor.__deepcopy__, Tensor.clone):  # a parameter clones its data
            return func(*args, **(kwargs or {}))
        moved = self.move(args[0])
        self.has_moved = self.has_moved or moved is not args[0]
        return moved


def move_object(value: Any, device: object, move: Callable[[Tensor], Tensor]) -> object:
    """Return `value` on `device`, and leave the original unchanged.

    Many `to` methods work in place, so `to` is called on a deep copy whose tensors went through
    `move`. If `move` changes no tensor, return `value` itself.
    """
    with _MoveInsteadOfCopy(move) as mode:
        copied = copy.deepcopy(value)
    if not mode.has_moved:
        return value
    moved = copied.to(device)
    return copied if moved is None else moved
