"""Using device memory on another stream than the one that allocated it.

That takes two steps. The other stream must wait until the data has been written. And torch's
allocator must hear of the use, or it would hand the memory out again while that stream reads it.
"""

from typing import Final

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from .torch_private import inner_tensors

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


def note_upload(tensor: Tensor) -> Tensor:
    """Return `tensor`, just uploaded on the current stream, made ready for `await_upload`."""
    if _is_eager_cuda(tensor):
        stream = torch.cuda.current_stream(tensor.device)
        _UPLOADS[tensor] = stream, stream.record_event()
    return tensor


def await_upload(tensor: Tensor) -> None:
    """Make a tensor from `note_upload` safe to use on the current stream. The host never waits."""
    if _is_eager_cuda(tensor) and tensor in _UPLOADS:
        origin, uploaded = _UPLOADS[tensor]
        stream = torch.cuda.current_stream(tensor.device)
        if stream != origin:
            stream.wait_event(uploaded)
            tensor.record_stream(stream)


def _is_eager_cuda(tensor: Tensor) -> bool:
    # A graph capture may not wait for outside events, and begins by waiting for all streams.
    return tensor.is_cuda and not (is_compiling() or torch.cuda.is_current_stream_capturing())
