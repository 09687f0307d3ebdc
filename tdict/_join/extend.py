"""`append` and `extend`, which add rows to a batch in place.

An empty batch takes its contents from a join. Any other batch grows, and the new rows are then
filled by a row write.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Size

from .._arrays.backend import is_numeric, to_library_of, to_tensor
from .._arrays.dtypes import dtype_name, is_number, torch_dtype
from .._kinds.arrays import wider_dtype
from .._kinds.column_storage import Column
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._kinds.ragged.kind import as_ragged
from .._ops.growth import check_not_nested, grow
from .._ops.write import plan_write
from .._tree.casting import is_guess, mark_guess, moves_large_numbers
from .._tree.coerce import as_batch, is_empty_batch, require_rows
from .._tree.commit import commit
from .._tree.node import NO_ROWS, Node, Path, is_nested, replace_contents
from .._tree.stored_kind import STORED
from .._tree.values import describe, entries_of, has_keys, is_none, unbox, unwrap
from .._tree.walk import MISSING, lookup, shallow_copy
from .names import entries_in
from .stacking import cat, stack


def _start_with(node: Node, rows: Node, sample: object = None) -> None:
    """Give the empty batch `node` the contents of `rows`. `sample` is their first, if stacked."""
    check_not_nested(node)
    replace_contents(node, rows)
    node.__dict__["_number_paths"] = {at for at, v in entries_in(sample) if is_number(unbox(v))}


def _as_declared(node: Node, value: object) -> object:
    """Return new rows or a sample, with `Const` around the fields that `node` declares so."""
    return value if node._schema is None else node._schema.with_constants(value)


def _add_rows(node: Node, value: object, count: int | None = None) -> None:
    """Add a batch of `count` rows, or else one sample. If it does not fit, promote and retry."""

    def fill(grown: Node, first: int) -> None:
        index = first if count is None else slice(first, None)
        commit(plan_write(grown, index, value, lengths="new"))

    added = 1 if count is None else count
    try:
        grow(node, added, fill)
    except (TypeError, ValueError):
        promoted = shallow_copy(node, is_nested(node))
        if not _promote_entries(promoted, value, node._number_paths):
            raise
        grow(promoted, added, fill)
        replace_contents(node, promoted)


def _promote_entries(node: Node, value: object, numbers: Collection[Path], path: Path = ()) -> bool:
    """Convert the entries whose type was only a guess, so that they can take `value`.

    As in a join, rows that are None or empty do not decide an entry's type. Guessed floats widen,
    and so do the entries at the paths in `numbers`. `node`, which lies at `path`, is changed in
    place. Return whether any entry was converted.
    """
    changed, shape = False, value._shape if isinstance(value, Node) else NO_ROWS
    for key, new in entries_of(value).items():
        old = node._data.get(key, MISSING)
        if isinstance(old, Node):
            changed |= has_keys(new) and _promote_entries(old, new, numbers, (*path, key))
        elif (wider := _widened(old, new, shape, (*path, key) in numbers)) is not None:
            entry = {key: wider}
            node._data.update(entry if node._schema is None else node._schema.coerce(node, entry))
            changed = True
        elif old is not MISSING and not is_none(new) and (node._schema is None or is_none(old)):
            promoted = STORED[type(old)].promote_empty(old, node._shape, new, shape)
            if promoted is not None:
                node._data[key], changed = promoted, True
    return changed


def _widened(old: object, new: object, new_shape: Size, began_as_number: bool) -> object:
    """Return the entry `old` in a wider dtype that holds `new`, or None if it must stay."""
    ours = access.storage_of(old) if isinstance(old, Ragged) else old
    if not (is_numeric(ours) and (began_as_number or is_guess(ours))):
        return None
    theirs = unbox(new)
    try:
        if isinstance(old, Ragged):
            ours, theirs = access.packed(old)[0], as_ragged(theirs, new_shape).values
        elif is_number(theirs) or isinstance(theirs, (list, Column)):
            theirs = Ragged([[unwrap(theirs)]]).values  # in the dtype that a join would give
    except (TypeError, ValueError):  # the write's own error says what is wrong
        return None
    if not is_numeric(theirs):
        return None
    dtype = wider_dtype(ours, theirs, torch_dtype(theirs.dtype))
    if dtype == torch_dtype(ours.dtype) or moves_large_numbers(ours, dtype):
        return None
    wider = to_library_of(ours, mark_guess(to_tensor(ours).to(dtype), guessed=True))
    return old.with_values(wider) if isinstance(old, Ragged) else wider


def _holds_doubles(entry: object) -> bool:
    return is_numeric(entry) and dtype_name(entry.dtype) == "float64"


def append(node: Node, sample: object) -> None:
    """Add `sample` to `node` as its last row. An empty batch takes the sample's structure."""
    if not has_keys(sample):
        raise TypeError(
            f"expected a sample to append, as a batch or mapping, got {describe(sample)}"
        )
    if is_empty_batch(node):
        _start_with(node, stack([_as_declared(node, sample)]), sample)
    else:
        _add_rows(node, sample)


def extend(node: Node, rows: Iterable[object]) -> None:
    """Add `rows`, which is a batch, a mapping or an iterable of samples, to the end of `node`."""
    samples: list[object] = []
    if not has_keys(rows) or type(rows) is tuple:
        samples = [_as_declared(node, sample) for sample in rows]
        if not samples:
            return
        # The entries keep all the digits that they can hold, as in `append`.
        plain = [path for path, item in entries_in(samples[0]) if type(unbox(item)) in (int, float)]
        exact = {path: torch.float64 for path in plain if _holds_doubles(lookup(node, path))}
        batch = stack(samples, dtype=exact or None)
    elif is_empty_batch(batch := as_batch(_as_declared(node, rows))):
        return
    count = require_rows(batch)
    if is_empty_batch(node):
        _start_with(node, batch if samples else cat([batch]), *samples[:1])
    else:
        _add_rows(node, batch, count)
