"""append and extend: a join for an empty batch, and row writes into spare room after that."""

from typing import Any

from .._core.admit import as_batch, entries_of, require_rows
from .._core.columns import filled
from .._core.kinds import KINDS, LEVELS, describe, is_none
from .._core.node import Column, Node, become, copy_levels
from .._ops.growth import check_top_level, grow
from .._ops.take import take
from .stacking import cat, stack


def _is_blank(node: Node) -> bool:
    return not node._data and tuple(node._shape) in ((), (0,))


def _start_with(node: Node, rows: Node) -> None:
    check_top_level(node)
    become(node, rows._data, rows._shape)


def _add_rows(node: Node, count: int, value: Any, *, one_row: bool) -> None:
    try:
        grow(node, count, value, one_row=one_row)
    except ValueError:
        widened = copy_levels(node, node._role)
        if not _give_nones_rows(widened, value):
            raise
        grow(widened, count, value, one_row=one_row)
        become(node, widened._data, widened._shape)


def _give_nones_rows(level: Node, value: Any) -> bool:
    """As in a join, an entry that has been None in all rows so far becomes a list column."""
    changed = False
    for key, new in entries_of(value).items():
        old = level._data.get(key, new)
        if isinstance(old, Node) and KINDS[type(new)] in LEVELS:
            changed |= _give_nones_rows(old, new)
        elif is_none(old) and not is_none(new):
            level._data[key] = Column(filled(None, level._shape))
            changed = True
    return changed


def append(node: Node, sample: Any) -> None:
    if KINDS[type(sample)] not in LEVELS:
        raise TypeError(
            f"expected a sample to append, as a batch or mapping, got {describe(sample)}"
        )
    if _is_blank(node):
        _start_with(node, stack([sample]))
    else:
        _add_rows(node, 1, sample, one_row=True)


def extend(node: Node, rows: Any) -> None:
    if KINDS[type(rows)] not in LEVELS or type(rows) is tuple:
        samples = list(rows)
        if not samples:
            return
        rows = stack(samples)
    batch = as_batch(rows)
    if _is_blank(batch):
        return
    count = require_rows(batch)
    if _is_blank(node):
        _start_with(node, cat([batch]))
    else:
        # The batch's own lists grow before they are written to, so it cannot be its own source.
        _add_rows(node, count, take(batch, slice(None)), one_row=False)
