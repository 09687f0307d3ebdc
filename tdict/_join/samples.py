"""Checking the items of a join, and converting them to batches and mappings."""

from collections import UserList
from collections.abc import Iterable, Sequence, Sized
from typing import Literal

from .._arrays.backend import is_tensor
from .._kinds.column.nested_lists import filled
from .._tree.coerce import as_batch, common_rows, infer_shape, with_batch_size
from .._tree.kind import KINDS, NOT_A_BATCH
from .._tree.node import Node
from .._tree.values import describe, entries_of, has_keys, is_mapping, types_of, unwrap
from .._tree.walk import leaves, rebuild

# What a join does with constants that differ.
Constants = Literal["same", "column"]


def listed(items: Iterable[object]) -> Sequence[object]:
    """Return `items` as a list or tuple. Raise TypeError for a single batch, dict or tensor."""
    if type(items) is list or type(items) is tuple:
        return items
    if isinstance(items, (Node, dict)) or is_tensor(items):
        raise TypeError(
            f"expected an iterable of batches or samples, got one {type(items).__name__}. Put it "
            "in a list, or pass batch.rows"
        )
    return list(items)


def as_samples(
    items: Sequence[object], names: Sequence[str] | None
) -> tuple[Sequence[object], set[type]]:
    """Return `items` as batches and mappings, and the set of their types.

    A namedtuple or dataclass becomes a dict of its members. With `names`, a list or tuple becomes a
    dict with those keys. Raise ValueError if there are no items.
    """
    if not items:
        raise ValueError("cannot join no items. Pass at least one, or use new_zeros(0) on a sample")
    types = types_of(items)
    if names is None and all(KINDS[cls].is_mapping for cls in types):
        return items, types
    check_names(names)
    samples = [_as_sample(item, i, names) for i, item in enumerate(items)]
    return samples, types_of(samples)


def _as_sample(item: object, position: int, names: Sequence[str] | None) -> object:
    if is_mapping(item):
        return item
    if names is not None and isinstance(item, (list, tuple, UserList)):
        if len(item) != len(names):
            raise ValueError(
                f"expected {len(names)} values, for names {list(names)}, but item {position} has "
                f"{len(item)}. Give one name for each value"
            )
        return dict(zip(names, item, strict=True))
    if has_keys(item) and type(item) is not tuple:
        return entries_of(item)
    raise TypeError(
        f"expected batches, mappings, namedtuples or dataclasses, but item {position} is "
        f"{describe(item)}. Plain tuples need names=[...] for their keys"
    )


def as_batches(items: Sequence[object], constants: Constants) -> list[Node]:
    """Return each of `items` as a batch, with an inferred batch size if it was not one.

    With `constants="column"`, a scalar beside entries with rows is repeated for each row.
    """
    batches = [as_batch(item) for item in as_samples(items, None)[0]]
    return [
        b if b._shape or constants != "column" else _with_scalars_as_columns(b) for b in batches
    ]


def _with_scalars_as_columns(sample: Node) -> Node:
    """Return `sample` with the batch size of its other entries, and its scalars as list columns.

    Otherwise one scalar, such as a model's loss or an episode's return, would force the batch size
    of the whole item to be `()`.
    """

    def is_scalar(value: object) -> bool:
        return common_rows([value], 1) == NOT_A_BATCH

    shape = infer_shape([value for _, value in leaves(sample) if not is_scalar(value)])
    with_columns = rebuild(
        sample, lambda v: filled(unwrap(v), shape) if shape and is_scalar(v) else v
    )
    return with_batch_size(with_columns, shape)


def check_names(names: Sequence[str] | None) -> None:
    """Raise unless the `names=` option is None, or distinct keys in a definite order."""
    if names is None:
        return
    if not isinstance(names, Sized) or (isinstance(names, (set, frozenset)) and len(names) > 1):
        raise TypeError(f"expected names to be a list of keys, in order, got {names!r}")
    if isinstance(names, str) or len(set(names)) != len(names):
        raise ValueError(f"expected names to be a sequence of distinct keys, got {names!r}")
