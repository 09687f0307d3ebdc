"""The state of a pickled batch.

The state adds only types that `torch.load(weights_only=True)` accepts to the user's own objects.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Array, is_plain_strided
from .._arrays.dtypes import SIGNED_DTYPES, dtype_name
from .._arrays.memory import is_expanded
from .._arrays.packing import is_on_host
from .._tree.node import Node, replace_contents
from .dtype_codec import TORCH_BY_NAME, describe_dtype, parse_dtype, raw_bytes
from .manifest import VERSION, Decoder, Encoder, Manifest
from .relink import relink


def get_state(node: Node, protocol: int = 2) -> dict[str, Manifest]:
    """Return the format version, manifest and arrays of `node`, for a pickle of `protocol`."""
    encoder = Encoder()
    tree = encoder.node(node)
    # Tensors pickle slowly. Only torch.save needs them as tensors, and it uses protocol 2.
    store = _store_bytes if encoder.version > 1 and protocol > 3 else _store
    return {"version": encoder.version, "tree": tree, "arrays": list(map(store, encoder.arrays))}


def set_state(node: Node, state: dict[str, Manifest]) -> None:
    """Fill `node` from a result of `get_state`, and relink it to batches that share its tensors."""
    if state["version"] > VERSION:
        raise ValueError(
            f"this batch was pickled in format version {state['version']}, and this release of "
            f"tdict reads up to {VERSION}. Upgrade tdict"
        )
    arrays = [_restore(array) for array in state["arrays"]]
    loaded = Decoder(arrays.__getitem__).node(state["tree"])
    replace_contents(node, loaded)
    relink(node, [array for array in state["arrays"] if isinstance(array, Tensor)])


def _store(array: Array) -> Manifest:
    """Return `array` as a tensor, or as a tagged list that holds a tensor."""
    if isinstance(array, Tensor):
        if is_plain_strided(array) and array.dtype in SIGNED_DTYPES:
            bits = array.detach().resolve_conj().view(SIGNED_DTYPES[array.dtype])
            return ["bits", dtype_name(array.dtype), bits.clone()]
        return _compact(array)
    # Copied, since a tensor may share this memory, and torch.save refuses two dtypes at an address.
    data = torch.tensor(raw_bytes(array), device="cpu")
    return ["ndarray", describe_dtype(array.dtype), list(array.shape), data]


def _store_bytes(array: Array) -> Manifest:
    """Return `array` as a tagged list that holds bytes. Use `_store` if bytes would lose state."""
    if not isinstance(array, Tensor):
        dtype = describe_dtype(array.dtype)
        return ["ndarray bytes", dtype, list(array.shape), raw_bytes(array).tobytes()]
    if type(array) is not Tensor or array.requires_grad or not is_on_host(array) or vars(array):
        return _store(array)
    return ["tensor bytes", dtype_name(array.dtype), list(array.shape), raw_bytes(array).tobytes()]


def _compact(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy if it is expanded or uses only part of its storage.

    A pickled view would take its whole storage along. An expanded tensor would come back with its
    rows still sharing memory.
    """
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    if not is_strided or (
        0 < tensor.untyped_storage().nbytes() <= tensor.nbytes and not is_expanded(tensor)
    ):
        return tensor
    copy = tensor.detach().clone()
    if is_plain_strided(tensor) and isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def _restore(stored: Manifest) -> Array:
    """Return the array for a result of `_store` or `_store_bytes`."""
    if isinstance(stored, Tensor):
        return stored
    if stored[0] == "bits":
        return cast(Tensor, stored[2]).view(TORCH_BY_NAME[stored[1]])
    form, dtype, shape, data = stored
    if form != "tensor bytes":
        array = np.empty(shape, parse_dtype(dtype))
        # map_location may have moved a tensor of bytes.
        raw_bytes(array)[:] = (
            data.cpu().numpy() if form == "ndarray" else np.frombuffer(data, np.uint8)
        )
        return array
    if not data:
        return torch.empty(shape, dtype=TORCH_BY_NAME[dtype], device="cpu")
    flat = torch.frombuffer(bytearray(data), dtype=TORCH_BY_NAME[dtype])
    return flat if len(shape) == 1 else flat.view(shape)
