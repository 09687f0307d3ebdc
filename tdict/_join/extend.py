"""append and extend: a join for an empty batch, and row writes into spare room after that."""

from typing import Any

from .._core.admit import as_batch, require_rows
from .._core.kinds import KINDS, LEVELS, describe
from .._core.node import Node, become
from .._rows.growth import check_top_level, grow
from .._rows.take import take
from .stacking import cat, stack


def _is_blank(node: Node) -> bool:
    return not node._data and tuple(node._shape) in ((), (0,))


def _start_with(node: Node, rows: Node) -> None:
    check_top_level(node)
    become(node, rows._data, rows._shape)


def append(node: Node, sample: Any) -> None:
    if KINDS[type(sample)] not in LEVELS:
        raise TypeError(
            f"expected a sample to append, as a batch or mapping, got {describe(sample)}"
        )
    if _is_blank(node):
        _start_with(node, stack([sample]))
    else:
        grow(node, 1, sample, one_row=True)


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
        grow(node, count, take(batch, slice(None)))
