"""Batches in shared memory, and building one straight in the buffer that leaves a worker."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Final

import numpy as np
from torch import Tensor

from .arrays import TORCH_DTYPES
from .columns import PROCESS_LOCK
from .convert import arrays_in, replace_arrays
from .kinds import Pending, stored_leaves
from .layout import Buffer, form_of, is_packable, lay_out
from .node import Column, N, Node
from .objects import is_plain_array
from .torch_private import new_shared_storage

# A smaller leaf is simply computed, and copied when the batch is sent.
_LARGE: Final = 1 << 16


def is_worth_deferring(inputs: Sequence[Any], shape: Sequence[int]) -> bool:
    return prod(shape) * inputs[0].itemsize >= _LARGE and all(
        (type(array) is np.ndarray and array.dtype in TORCH_DTYPES)
        or (type(array) is Tensor and is_on_host(array) and not array.requires_grad)
        for array in inputs
    )


def is_on_host(value: Any) -> bool:
    return is_packable(value) and getattr(value, "is_cpu", True)


def settle_in_shared_memory(node: N) -> N:
    """Compute the pending leaves, if there are any, into one shared buffer with all the others."""
    if not any(isinstance(value, Pending) for _, value in stored_leaves(node)):
        return node
    arrays = arrays_in(node, is_plain_array)
    return replace_arrays(node, copy_to_shared_memory(arrays, is_on_host), is_plain_array)


def copy_to_shared_memory(arrays: Sequence[Any], chosen: Callable[[Any], bool]) -> list[Any]:
    """`arrays`, with the `chosen` ones replaced by copies in one new shared buffer."""
    result = list(arrays)
    places = [i for i, array in enumerate(arrays) if chosen(array)]
    offsets, total = lay_out([form_of(arrays[i]) for i in places])
    if places:
        buffer = Buffer(new_shared_storage(max(total, 1)))
        for i, copy in zip(places, buffer.fill([arrays[i] for i in places], offsets), strict=True):
            result[i] = copy
    return result


def lock_objects(node: Node) -> None:
    """Refuse row writes to Python objects, which others who see the arrays would not see."""
    data = node._data
    for key, value in data.items():
        if isinstance(value, Node):
            lock_objects(value)
        elif isinstance(value, Column):
            data[key] = Column(value.rows, PROCESS_LOCK)
        elif isinstance(value, np.ndarray) and not is_packable(value):
            data[key] = value.view()
            data[key].flags.writeable = False
