"""Which block of memory an array lies in, and whether anything but a batch is using that block."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .backend import MAPPED_STORAGES, Array, Ndarray, is_array, is_tensor, owner
from .mapped import is_external
from .memory import AddressRanges
from .packing import bytes_of
from .torch_private import has_other_tensors

Allocation = UntypedStorage | Ndarray


def allocation_of(array: Array) -> Allocation:
    """Return the storage or the ndarray that `array`, and every view of it, keeps alive."""
    while isinstance(array, np.ndarray) and is_array(array.base):
        array = array.base
    return array.untyped_storage() if is_tensor(array) else array


def ranges_of(allocations: Iterable[Allocation]) -> AddressRanges:
    """Return the addresses at which `allocations` lie now."""
    return AddressRanges([a if isinstance(a, np.ndarray) else bytes_of(a) for a in allocations])


def is_owned_elsewhere(arrays: Iterable[Array]) -> bool:
    """Return whether there is a sign that more than `arrays` depend on their memory.

    The signs are a file, shared memory, an array that refuses writes, a parameter, and another
    tensor on the same storage, which is what a module's `state_dict()` leaves.
    """
    by_storage = defaultdict[UntypedStorage, list[Tensor]](list)
    for array in arrays:
        if is_external(array) or not (is_tensor(array) or array.flags.writeable):
            return True
        if is_tensor(tensor := owner(array)):
            is_weight = isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf)
            if is_weight or tensor.is_inference() or tensor.untyped_storage() in MAPPED_STORAGES:
                return True
            by_storage[tensor.untyped_storage()].append(tensor)
    return any(map(has_other_tensors, by_storage.values()))
