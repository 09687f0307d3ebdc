"""Remembering the host data that small device tensors were made from.

`slice_rows(start=prompt.lengths)` hands back a tensor that tdict has just uploaded. Reading it from
the device would wait for all the work that is queued there.
"""

from typing import Final

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from .backend import Array, Ndarray, to_library_of, to_ndarray
from .torch_private import version_of

# By device tensor, the host array and the tensor's version at the upload.
_HOST_COPIES: Final = WeakIdKeyDictionary()


def upload_and_remember(model: Array, array: Ndarray) -> Array:
    """Return `to_library_of(model, array)`. The caller must not change `array` afterwards."""
    if not isinstance(model, Tensor) or model.is_cpu or is_compiling():
        return to_library_of(model, array)
    with torch.inference_mode(mode=False):  # an inference tensor does not count its changes
        tensor = to_library_of(model, array)
    _HOST_COPIES[tensor] = array, version_of(tensor)
    return tensor


def read_on_host(array: Array) -> Ndarray:
    """Return `array` as an ndarray, without a wait if it is an unchanged remembered upload."""
    if isinstance(array, Tensor) and not array.is_cpu and array in _HOST_COPIES:
        host, version = _HOST_COPIES[array]
        if version == version_of(array):
            return to_ndarray(host)
    return to_ndarray(array)
