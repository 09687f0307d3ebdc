"""What a `cat` ignores of an item with zero rows, whose keys and types may be only a guess."""

from collections.abc import Sequence
from itertools import compress

from torch import Size
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import is_array
from .._tree.coerce import as_batch
from .._tree.kind import KINDS
from .._tree.stored_kind import StoredKind
from .._tree.values import has_keys, holds_rows, is_none


def have_rows(shapes: Sequence[Size], dim: int) -> list[bool] | None:
    """Return whether each batch size has rows along `dim`. Return None if all or none do."""
    if is_dynamo_compiling() or all(map(all, shapes)):
        return None
    flags = [bool(shape[dim]) for shape in shapes]
    return flags if any(flags) and not all(flags) else None


def _is_list(value: object) -> bool:
    kind = KINDS[type(value)]
    return isinstance(kind, StoredKind) and kind.is_list


def that_matter(values: Sequence[object], shapes: Sequence[Size], dim: int) -> list[bool] | None:
    """Return whether to join each of one key's `values`. Return None to join them all.

    None or an empty list in an item with zero rows would make a list column of the other items'
    rows, and so is left out. An empty list stays beside arrays whose rows have dimensions, because
    a loop may start from such a list in order to collect rows of different shapes.
    """
    has_rows = have_rows(shapes, dim)
    if has_rows is None:
        return None
    wants_no_list = all(
        value.ndim == len(shape)
        if is_array(value)
        else has_keys(value) or (holds_rows(value) and not _is_list(value))
        for value, shape in compress(zip(values, shapes, strict=True), has_rows)
    )
    kept = [
        flag or not (is_none(value) or (wants_no_list and _is_list(value)))
        for value, flag in zip(values, has_rows, strict=True)
    ]
    return None if all(kept) else kept


def without_rowless(items: Sequence[object], dim: int) -> Sequence[object]:
    """Return `items` without those that have zero rows along `dim`.

    If none has rows, keep the one with the most keys.
    """
    if is_dynamo_compiling() or not (items and type(dim) is int and all(map(has_keys, items))):
        return items
    batches = [as_batch(item) for item in items]
    is_rowless = [batch._shape[dim:][:1] == (0,) for batch in batches]
    model = max(range(len(items)), key=lambda i: (not is_rowless[i], len(batches[i]._data)))
    return [item for i, item in enumerate(items) if i == model or not is_rowless[i]]
