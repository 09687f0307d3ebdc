"""Writes whose index names a row twice.

The last value must win in every leaf. Left to itself, torch may pick another for each leaf, which
would mix rows.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arrays.backend import Array, device_of, expand_trailing, is_tensor, to_tensor
from .._arrays.segments import take_elements
from .._arrays.torch_private import is_transformed
from .rowmaps import Gather, Selection

# Takes the rows of a value, and returns those that are to be written.
Keep = Callable[[Array], Array]


def rows_to_write(
    rows: Gather | Selection, targets: Sequence[Array]
) -> tuple[list[Tensor], Keep | None]:
    """Return the row numbers to write in each batch dimension, and a function for the values.

    The function picks the rows of a value that belong to those numbers. It is None if all do.
    """
    if isinstance(rows, Gather) and (is_compiling() or is_transformed(rows.rows)):
        return [rows.rows], None
    parts = [rows.rows] if isinstance(rows, Gather) else filter(is_tensor, rows.advanced)
    device = next((part.device for part in parts if not part.is_cpu), None)
    if device is not None and all(device_of(target) == device for target in targets):
        return _on_device(rows, device)
    axes = [rows.host_rows()] if isinstance(rows, Gather) else rows.coordinates()
    flat = axes[0] if len(axes) == 1 else np.ravel_multi_index(tuple(axes), tuple(rows.source))
    ordered = np.sort(flat)
    if not (ordered[1:] == ordered[:-1]).any():
        return [to_tensor(axis) for axis in axes], None
    kept = len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1]
    return [to_tensor(axis[kept]) for axis in axes], partial(take_elements, index=kept)


def _on_device(rows: Gather | Selection, device: torch.device) -> tuple[list[Tensor], Keep]:
    """Do as `rows_to_write` does, without waiting for the device.

    Counting the duplicates would wait. So they stay in the index, and each gets the last value.
    """
    if isinstance(rows, Gather):
        axes = [rows.rows]
    else:
        grids = torch.meshgrid(
            *[torch.arange(n, device=device) for n in rows.source], indexing="ij"
        )
        axes = [rows.tensor(grid).reshape(-1) for grid in grids]
    flat = torch.zeros_like(axes[0])
    for axis, size in zip(axes, rows.source, strict=False):
        flat = flat * size + torch.where(axis < 0, axis + size, axis)
    ordered, order = flat.sort(stable=True)
    last = order[torch.searchsorted(ordered, flat, right=True) - 1]

    def keep(value: Array) -> Array:
        chosen = to_tensor(value)[last]
        if not chosen.requires_grad:
            return chosen
        is_last = expand_trailing(last == torch.arange(len(last), device=device), chosen.shape)
        return torch.where(is_last, chosen, chosen.detach())  # so its gradient counts once

    return axes, keep
