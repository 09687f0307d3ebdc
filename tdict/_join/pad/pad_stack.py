"""`pad_stack`, which pads and stacks whole batches of unequal length, and its inverse."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Size

from ..._arrays.backend import is_tensor, to_device
from ..._arrays.dtypes import BOOL, DType, family
from ..._ops.growth import new_zeros
from ..._ops.keys import exclude
from ..._ops.shapes import reshape
from ..._ops.take import take
from ..._tree.casting import fill_value
from ..._tree.coerce import is_empty_batch, require_rows
from ..._tree.errors import add_path, missing_key
from ..._tree.node import Node, untyped
from ..._tree.walk import batch_arrays, unbind_first
from ..samples import Constants, as_batches, listed
from ..stacking import cat
from .convert import as_flags
from .masks import sequence_mask


def pad_stack(
    items: Iterable[object], value: complex, mask_key: str | None, constants: Constants
) -> Node:
    """Pad the batches in `items` to the longest one's length, and stack them.

    Args:
        items: Batches or mappings that differ in their first batch dimension.
        value: The pad value for numeric arrays. Boolean arrays get False.
        mask_key: The key for a mask that is true on the real rows, or None for no mask.
        constants: What to do with constants that differ, as in `cat`.
    """
    batches = as_batches(listed(items), constants)
    lengths = [0 if is_empty_batch(batch) else require_rows(batch) for batch in batches]
    is_data = sequence_mask(np.array(lengths), max(lengths), left=False)

    def fill(dtype: DType) -> complex:
        return 0 if family(dtype) == BOOL else fill_value(value, dtype)

    # Append one row of padding, so that a single `take` can read both the data and the padding.
    joined = cat(batches, constants=constants)
    joined = cat([joined, new_zeros(joined, Size((1, *joined._shape[1:])), fill)])
    rows = np.full(is_data.shape, sum(lengths))
    rows[is_data] = np.arange(sum(lengths))
    padded = reshape(take(joined, rows.reshape(-1)), [*is_data.shape, *joined._shape[1:]])
    if mask_key is None:
        return padded
    if mask_key in padded._data:
        raise ValueError(f"the key {mask_key!r} is taken. Pass another mask_key")
    device = next((a.device for a in batch_arrays(padded) if is_tensor(a)), torch.device("cpu"))
    mask = to_device(torch.from_numpy(is_data), device)
    mask = mask.view(*mask.shape, *[1] * (len(padded._shape) - 2)).expand(padded._shape)
    return untyped({**padded._data, mask_key: mask.contiguous()}, padded._shape)


def unpad(node: Node, mask_key: str) -> list[Node]:
    """Return the batches that `pad_stack` joined, without their padding or the mask."""
    if mask_key not in node._data:
        raise missing_key((mask_key,), node._data)
    flags, shape = as_flags(node, (mask_key,)), node._shape
    if len(shape) < 2 or flags.shape != shape:
        message = (
            f"expected a mask with the batch size, of two or more dimensions, as pad_stack "
            f"makes. Got shape {flags.shape} in batch size {tuple(shape)}. To strip the padding "
            f"that collate adds, use to_ragged(mask={mask_key!r})"
        )
        raise add_path(ValueError(message), mask_key)
    steps = flags.any(axis=tuple(range(2, flags.ndim)))
    rest = exclude(node, [mask_key])
    sequences = []
    for row, real in zip(unbind_first(rest), np.asarray(steps), strict=True):
        length = int(real.sum())
        sequences.append(take(row, slice(length) if real[:length].all() else real))
    return sequences
