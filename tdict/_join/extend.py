"""`append` and `extend`, which add rows to a batch in place.

An empty batch takes its contents from a join. Any other batch grows, and the new rows are then
filled by a row write.
"""

from collections.abc import Callable, Iterable

from .._ops.growth import check_not_nested, grow
from .._ops.write import plan_write, write_rows
from .._tree.coerce import as_batch, is_empty_batch, require_rows
from .._tree.commit import commit
from .._tree.errors import warn
from .._tree.node import NO_ROWS, Node, is_nested, replace_contents
from .._tree.stored_kind import STORED
from .._tree.values import describe, entries_of, has_keys, is_none
from .._tree.walk import MISSING, shallow_copy
from .stacking import cat, stack


def _start_with(node: Node, rows: Node) -> None:
    """Give the empty batch `node` the contents of `rows`."""
    check_not_nested(node)
    replace_contents(node, rows)


def _add_rows(node: Node, count: int, value: object, fill: Callable[[Node, int], None]) -> None:
    """Grow `node` by `count` rows, and retry with promoted entries if the new rows do not fit.

    Args:
        node: The batch to grow.
        count: The number of new rows.
        value: The sample or batch that is being added.
        fill: Writes `value`. It gets the grown node and the index of the first new row.
    """
    try:
        grow(node, count, fill)
    except (TypeError, ValueError):
        promoted = shallow_copy(node, is_nested(node))
        if not _promote_empty_entries(promoted, value):
            raise
        grow(promoted, count, fill)
        replace_contents(node, promoted)


def _promote_empty_entries(node: Node, value: object) -> bool:
    """Convert the entries whose rows are all None or empty, so that they can take `value`.

    As in a join, such rows do not decide an entry's type. `node` is changed in place. Return
    whether any entry was converted.
    """
    changed, shape = False, value._shape if isinstance(value, Node) else NO_ROWS
    for key, new in entries_of(value).items():
        old = node._data.get(key, MISSING)
        if isinstance(old, Node):
            changed |= has_keys(new) and _promote_empty_entries(old, new)
        elif old is not MISSING and not is_none(new) and (node._schema is None or is_none(old)):
            promoted = STORED[type(old)].promote_empty(old, node._shape, new, shape)
            if promoted is not None:
                node._data[key], changed = promoted, True
    return changed


def append(node: Node, sample: object) -> None:
    """Add `sample` to `node` as its last row. An empty batch takes the sample's structure."""

    def write_one(grown: Node, row: int) -> None:
        if len(grown._shape) == 1:
            return write_rows(grown, row, sample, lengths="new")
        write = plan_write(grown, row, sample, lengths="new")
        if write.filled is not None and write.shape.numel() > 1:
            warn(
                f"the new row has shape {tuple(write.shape)}, and one value fills it all. Give a "
                "value for each place, or wrap this one in Const",
                write.filled,
            )
        commit(write)

    if not has_keys(sample):
        raise TypeError(
            f"expected a sample to append, as a batch or mapping, got {describe(sample)}"
        )
    if is_empty_batch(node):
        _start_with(node, stack([sample]))
    else:
        _add_rows(node, 1, sample, write_one)


def extend(node: Node, rows: Iterable[object]) -> None:
    """Add `rows`, which is a batch, a mapping or an iterable of samples, to the end of `node`."""

    def write_all(grown: Node, start: int) -> None:
        write_rows(grown, slice(start, None), batch, lengths="new")

    if not has_keys(rows) or type(rows) is tuple:
        samples = list(rows)
        if not samples:
            return
        batch = stack(samples)
    elif is_empty_batch(batch := as_batch(rows)):
        return
    count = require_rows(batch)
    if is_empty_batch(node):
        _start_with(node, cat([batch]))
    else:
        _add_rows(node, count, batch, write_all)
