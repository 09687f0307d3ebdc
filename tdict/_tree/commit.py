"""Committing a planned write, so that it acts as if all its assignments happened at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arrays.backend import (
    Array,
    copy_array,
    device_of,
    expand_trailing,
    is_tensor,
    to_library_of,
    to_tensor,
)
from .._arrays.dtypes import SIGNED_DTYPES
from .._arrays.memory import AddressRanges, allocation_id, has_address
from .._arrays.segments import take_elements
from .._arrays.torch_private import is_transformed
from .rowmaps import Gather, Selection, View
from .stored_kind import Assignment, Write
from .values import same

# Takes the rows of a value, and returns those that are to be written.
Keep = Callable[[Array], Array]


def rows_to_write(
    rows: Gather | Selection, targets: Sequence[Array]
) -> tuple[list[Tensor], Keep | None]:
    """Return the row numbers to write in each batch dimension, and a function for the values.

    The function picks the rows of a value that belong to those numbers. It is None if all do.
    If the index names a row twice, the last value must win in every leaf. Left to itself, torch may
    pick another for each leaf, which would mix rows.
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
        ranges = [torch.arange(size, device=device) for size in rows.source]
        grids = torch.meshgrid(*ranges, indexing="ij")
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


# Below this many bytes, copying a source costs less than finding out whether it has to be copied.
_CHEAP_TO_COPY: Final = 1 << 15


def commit(write: Write) -> None:
    """Carry out `write`. Every check that can fail comes before the first lasting change."""
    rows, targets = write.rows, write.targets
    sources, may_conflict = _copy_overlapping_sources(write.sources, targets)
    if isinstance(rows, View):
        steps = _into_view((rows.index,), targets, sources)
    elif isinstance(rows, Selection) and rows.is_view:
        steps = _into_view(rows.basic, targets, sources)
    elif not write.shape.numel():
        return
    elif rows.source:
        steps = _scatter(rows, targets, sources)
    else:  # sample[True], whose one row is the sample itself
        steps = _into_view((None,) * len(write.shape), targets, sources)
    if not is_compiling() and len(set(map(id, write.lists))) < len(write.lists):
        _check_cells_agree(write.assignments)
    if may_conflict and AddressRanges(targets).has_overlaps:
        _check_no_conflict(steps)
    scattered = [target for target, _, _ in write.scatters]
    if len(scattered) > 1 and AddressRanges(scattered).has_overlaps:
        _check_no_conflict(write.scatters)
    assign_all([*steps, *write.scatters, *write.assignments])


def assign_all(assignments: Sequence[Assignment]) -> None:
    """Run `holder[index] = value` for each assignment. Ctrl-C does not stop it half way."""
    try:
        for holder, index, value in assignments:
            holder[index] = value
    except KeyboardInterrupt:  # finish first, or a row would be left half new
        for holder, index, value in assignments:
            holder[index] = value
        raise


_CONFLICT: Final = (
    "two entries share an array or a list, or overlap as from_rollout makes them, and this write "
    "would give one element two values. clone() the batch first"
)


def _check_cells_agree(assignments: Sequence[Assignment]) -> None:
    """Raise if two assignments put different objects in the same cell of a list."""
    first: dict[tuple[int, int], object] = {}
    for holder, index, new in assignments:
        is_cell = type(holder) is not dict
        if is_cell and not same(first.setdefault((id(holder), index), new), new):
            raise ValueError(_CONFLICT)


def _check_no_conflict(steps: Sequence[Assignment]) -> None:
    """Raise if `steps` give one element two values, through targets that overlap.

    This makes the assignments, reads them back, and then restores the old values.
    """
    with torch.no_grad():
        before = [(target, index, copy_array(target[index])) for target, index, _ in steps]
        try:
            assign_all(steps)
            for target, index, source in steps:
                expected = copy_array(target[index])
                expected[...] = source
                if not same(expected, copy_array(target[index])):
                    raise ValueError(_CONFLICT)
        finally:
            assign_all(before)


def _copy_overlapping_sources(
    sources: list[Array], targets: list[Array]
) -> tuple[list[Array], bool]:
    """Copy each source that a write to `targets` might change before it is read.

    Return the sources to use, and whether the targets might overlap one another.
    """
    if is_compiling():
        return [copy_array(source) for source in sources], False
    blocks, written, safe = set(map(allocation_id, targets)), None, []
    for source in sources:
        block = allocation_id(source)
        if block is None or block in blocks or None in blocks:
            is_large = has_address(source) and source.nbytes > _CHEAP_TO_COPY
            written = written or (AddressRanges(targets) if is_large else None)
            if not is_large or written is None or written.unaddressed or written.overlaps(source):
                source = copy_array(source)
        safe.append(source)
    return safe, len(targets) > 1 and (None in blocks or len(blocks) < len(targets))


def _into_view(
    index: tuple[object, ...], targets: list[Array], sources: list[Array]
) -> list[Assignment]:
    """Return the assignments for an index of ints and slices."""
    whole: Any = (*index, ...)  # so that NumPy reads a source as rows, and never as one element
    bare = index[0] if len(index) == 1 else index  # torch parses this faster than a tuple
    return [(t, bare if is_tensor(t) else whole, s) for t, s in zip(targets, sources, strict=True)]


def _scatter(
    rows: Gather | Selection, targets: list[Array], sources: list[Array]
) -> list[Assignment]:
    """Return the assignments for an index that has arrays, masks or backward slices."""
    axes, kept = rows_to_write(rows, targets)
    steps: list[Assignment] = []
    indices: dict[object, tuple[object, ...]] = {}
    for target, source in zip(targets, sources, strict=True):
        if isinstance(target, Tensor) and target.dtype in SIGNED_DTYPES:
            signed = SIGNED_DTYPES[target.dtype]
            target, source = target.view(signed), to_tensor(source).view(signed)
        if source.ndim > target.ndim - len(rows.source):
            if isinstance(rows, Selection):
                source = source.reshape((rows.shape.numel(), *target.shape[len(axes) :]))
            source = source if kept is None else kept(source)
        place = target.device if is_tensor(target) else None
        if place not in indices:
            indices[place] = (*[to_library_of(target, axis) for axis in axes], ...)
        steps.append((target, indices[place], source))
    return steps
