"""The state in a pickle. It holds only what torch.load(weights_only=True) accepts."""

from typing import Final, cast

import numpy as np
import torch
from torch import Tensor

from .._arrays.dtypes import SIGNED_TWINS, dtype_name
from .._arrays.libraries import Array, is_dense
from .._arrays.memory import is_expanded
from .._tree.node import Node, replace_contents
from .dtypes import TORCH_BY_NAME, describe_dtype, parse_dtype, raw_bytes
from .outline import Decoder, Encoder, Outline

VERSION: Final = 1


def get_state(node: Node) -> dict[str, Outline]:
    encoder = Encoder()
    tree = encoder.level(node)
    return {"version": VERSION, "tree": tree, "arrays": [_store(a) for a in encoder.arrays]}


def set_state(node: Node, state: dict[str, Outline]) -> None:
    if state["version"] > VERSION:
        raise ValueError(
            f"this batch was pickled in format version {state['version']}, and this release of "
            f"tdict reads up to {VERSION}. Upgrade tdict"
        )
    arrays = [_restore(array) for array in state["arrays"]]
    loaded = Decoder(arrays.__getitem__).level(state["tree"])
    replace_contents(node, loaded)


def _store(array: Array) -> Outline:
    if isinstance(array, Tensor):
        if is_dense(array) and array.dtype in SIGNED_TWINS:
            bits = array.detach().resolve_conj().view(SIGNED_TWINS[array.dtype])
            return ["bits", dtype_name(array.dtype), bits.clone()]
        return _compact(array)
    # A copy: a tensor may share this memory, and torch.save refuses one address with two dtypes.
    return [
        "ndarray",
        describe_dtype(array.dtype),
        list(array.shape),
        torch.tensor(raw_bytes(array)),
    ]


def _compact(tensor: Tensor) -> Tensor:
    """A view would take all the storage behind it along, or come back with its rows still one."""
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    if not is_strided or (
        0 < tensor.untyped_storage().nbytes() <= tensor.nbytes and not is_expanded(tensor)
    ):
        return tensor
    copy = tensor.detach().clone()
    if is_dense(tensor) and isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def _restore(stored: Outline) -> Array:
    if isinstance(stored, Tensor):
        return stored
    if stored[0] == "bits":
        return cast(Tensor, stored[2]).view(TORCH_BY_NAME[stored[1]])
    _, dtype, shape, data = stored
    array = np.empty(shape, parse_dtype(dtype))
    raw_bytes(array)[:] = data.cpu().numpy()  # map_location may have moved the bytes
    return array
