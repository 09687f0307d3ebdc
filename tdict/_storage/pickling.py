"""The state of a pickled batch.

The state adds only types that `torch.load(weights_only=True)` accepts to the user's own objects.

From protocol 4 on, plain arrays are stored as their bytes. Otherwise tensors are stored as tensors.
Pickle brings one that two batches hold back as one tensor, but their lists and ndarrays as
two. A row write to one batch would then reach only some entries of the other. So the first batch
to be loaded keeps such a tensor, and later ones copy it. Only a module's tensors stay shared.
"""

from functools import partial
from pickle import PickleBuffer
from typing import Final, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Array, Ndarray, host_view, is_plain_strided
from .._arrays.dtypes import NUMPY_DTYPES, SIGNED_DTYPES, DType, dtype_name
from .._arrays.memory import has_address, is_expanded
from .._arrays.packing import is_on_host
from .._tree.copy_on_write import allocation_of, borrowed_among
from .._tree.node import Node, is_from_module, replace_contents
from .._tree.sharing import share_with_module
from .._tree.stored_kind import STORED
from .._tree.walk import find, nodes
from .manifest import (
    PICKLE_VERSION,
    TORCH_BY_NAME,
    Decoder,
    Encoder,
    Manifest,
    array_over,
    describe_dtype,
    parse_dtype,
    raw_bytes,
)

# The tags of the arrays that are stored as their bytes.
BYTE_FORMS: Final = ("tensor bytes", "ndarray bytes")
_DTYPE_NAMES: Final = {dtype: name for name, dtype in TORCH_BY_NAME.items()}
# By id, the memory of the tensors that unpickled batches have taken as their entries.
_TAKEN: Final = WeakValueDictionary[int, object]()


def get_state(node: Node, protocol: int = 2) -> dict[str, Manifest]:
    """Return the format version, manifest and arrays of `node`, for a pickle of `protocol`."""
    encoder = Encoder()
    tree = encoder.node(node)
    arrays, all_nodes = encoder.arrays, list(nodes(node))
    module_paths = [path for path, inner in all_nodes if is_from_module(inner)]
    # What a lazy copy has borrowed may be pickled beside it, as a part of a module for example.
    for group in {g for _, inner in all_nodes for g in inner._groups if g.nodes is not None}:
        borrowed = set(map(id, borrowed_among(group, arrays)))
        arrays = [_copy(a) if isinstance(a, Tensor) and id(a) in borrowed else a for a in arrays]
    # Tensors pickle slowly. Only modules and torch.save, with its protocol 2, need them as tensors.
    if protocol >= 4 and not module_paths:
        stored = [store_bytes(array, protocol) for array in arrays]
    else:
        stored = list(map(_store, arrays))
    return {"version": PICKLE_VERSION, "tree": tree, "arrays": stored, "modules": module_paths}


def check_version(state: dict[str, Manifest]) -> None:
    """Raise ValueError if a later release pickled `state`."""
    if state["version"] > PICKLE_VERSION:
        raise ValueError(
            f"this batch was pickled in format version {state['version']}, and this release of "
            f"tdict reads up to {PICKLE_VERSION}. Upgrade tdict"
        )


def set_state(node: Node, state: dict[str, Manifest]) -> None:
    """Fill `node` from a result of `get_state`."""
    check_version(state)
    arrays = list(map(restore, state["arrays"]))
    replace_contents(node, Decoder(arrays.__getitem__).node(state["tree"]))
    for path in state.get("modules", ()):
        share_with_module(find(node, path))
    if {type(stored) for stored in state["arrays"]} - {list}:  # some are stored as tensors
        _take_tensors(node)


def _take_tensors(node: Node) -> None:
    """Record the tensors of a new batch in `_TAKEN`, and copy those that are there already."""
    taken: dict[int, object] = {}

    def take(array: Array, *, may_share: bool) -> Array:
        if not isinstance(array, Tensor):
            return array
        memory = allocation_of(array) if has_address(array) else array
        taken[id(memory)] = memory
        return _copy(array) if id(memory) in _TAKEN and not may_share else array

    for _, inner in nodes(node):
        on_array = partial(take, may_share=is_from_module(inner))
        for key, leaf in inner._data.items():
            if not isinstance(leaf, Node):
                inner._data[key] = STORED[type(leaf)].map_backing_arrays(leaf, on_array)
    _TAKEN.update(taken)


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


def store_bytes(array: Array, protocol: int) -> Manifest:
    """Return `array` as a tagged list that holds bytes. Use `_store` if bytes would lose state."""
    if not isinstance(array, Tensor):
        form, dtype, data = "ndarray bytes", describe_dtype(array.dtype), raw_bytes(array)
    elif array.__dict__ or (found := host_bytes(array)) is None:
        return _store(array)
    else:
        form, dtype, data = "tensor bytes", _DTYPE_NAMES[array.dtype], found
    payload = PickleBuffer(data) if protocol > 4 else data.tobytes()  # type: ignore[arg-type]
    return [form, dtype, [*array.shape], payload]


def host_bytes(tensor: Tensor) -> Ndarray | None:
    """Return a contiguous ndarray with the bytes of a plain tensor on the host, or else None."""
    if (view := host_view(tensor)) is not None:
        return view
    is_plain = type(tensor) is Tensor and not tensor.requires_grad and is_on_host(tensor)
    return raw_bytes(tensor.clone()) if is_plain else None  # so that its storage stays resizable


def _compact(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy if it is expanded or uses only part of its storage.

    A pickled view would take its whole storage along. An expanded tensor would come back with its
    rows still sharing memory.
    """
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    fills_storage = 0 < tensor.untyped_storage().nbytes() <= tensor.nbytes
    return tensor if fills_storage and not is_expanded(tensor) else _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    """Return a copy with no graph, which is a parameter or requires grad if `tensor` does."""
    copy = tensor.detach().clone()
    if is_plain_strided(tensor) and isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def dtype_of(stored: Manifest) -> DType:
    """Return the dtype of an array that is stored as bytes."""
    return TORCH_BY_NAME[stored[1]] if stored[0] == "tensor bytes" else parse_dtype(stored[1])


def restore(stored: Manifest) -> Array:
    """Return the array for a result of `_store` or `store_bytes`. It owns its memory."""
    if type(stored) is not list:
        return cast(Tensor, stored)
    if stored[0] == "bits":
        return cast(Tensor, stored[2]).view(TORCH_BY_NAME[stored[1]])
    form, dtype, shape, data = stored
    if form == "tensor bytes":
        if (plain := NUMPY_DTYPES.get(TORCH_BY_NAME[dtype])) is None:
            return array_over(bytearray(data), TORCH_BY_NAME[dtype], shape)
        return torch.from_numpy(np.ndarray(shape, plain, data).copy())
    # map_location may have moved a tensor of bytes.
    data = data.cpu().numpy() if form == "ndarray" else data
    return np.ndarray(shape, parse_dtype(dtype), data).copy()
