"""stack and cat."""

from collections import UserList
from collections.abc import Iterable, Sequence
from typing import cast

from torch.utils.data import get_worker_info

from .._ops.rows import GatheredRows
from .._tree.admit import as_batch, as_dim, batch_dim, require_rows
from .._tree.kind import (
    KINDS,
    NO_KINDS,
    DeclaredKinds,
    Join,
    as_item,
    join_values,
    types_of,
)
from .._tree.node import Node, Path
from .._tree.sharing import settle_in_shared_memory
from .gaps import Fills
from .samples import as_samples, listed
from .shortcuts import shortcuts_for
from .walk import KeyMode, Walk


class _Along:
    """The policy that leaves every decision to the kinds."""

    takes_samples = False

    def __init__(
        self,
        dim: int,
        stacks: bool,
        lists_as_tuples: bool = False,
        in_worker: bool = False,
        declared: DeclaredKinds = NO_KINDS,
    ) -> None:
        self.dim, self.stacks, self.lists_as_tuples = dim, stacks, lists_as_tuples
        self.declared = declared
        self.shortcuts = {} if declared else shortcuts_for(in_worker)

    def as_levels(
        self, values: Sequence[object], types: set[type], path: Path
    ) -> Sequence[object] | None:
        if self.lists_as_tuples:
            values = [
                tuple(v) if isinstance(v, (list, UserList)) else v for v in map(as_item, values)
            ]
            types = types_of(values)
        return values if all(KINDS[cls].has_keys for cls in types) else None

    def join_leaves(
        self, values: Sequence[object], types: set[type], join: Join, path: Path
    ) -> object:
        kind = self.declared.get(path)
        joined = None if kind is None else kind.join(list(map(as_item, values)), types, join)
        return join_values(values, types, join) if joined is None else joined


def stack(
    items: Iterable[object],
    dim: int = 0,
    key_mode: KeyMode = "same",
    list_as_tuple: bool = False,
    names: Sequence[str] | None = None,
    fill: Fills = None,
    declared: DeclaredKinds = NO_KINDS,
) -> Node:
    policy = _Along(0, True, list_as_tuple, False, declared)
    walk = Walk(policy, key_mode, fill)
    if (
        type(items) is GatheredRows
        and dim == 0
        and fill is None
        and (whole := items._untouched()) is not None
    ):
        return cast(Node, whole)
    samples, types = as_samples(listed(items), names)
    first = samples[0]
    if len(types) > 1:
        first = next((sample for sample in samples if isinstance(sample, Node)), first)
        if isinstance(first, Node) and first._shape:
            samples = [as_batch(sample, first._shape) for sample in samples]
            types = types_of(samples)
    policy.dim = as_dim(dim, len(first._shape) + 1 if isinstance(first, Node) else 1)
    return walk.join_level(samples, types)


def cat(
    items: Iterable[object],
    dim: int = 0,
    key_mode: KeyMode = "same",
    fill: Fills = None,
    declared: DeclaredKinds = NO_KINDS,
) -> Node:
    batches = cast(Sequence[Node], listed(items))
    types = types_of(batches)
    are_batches = len(types) == 1 and isinstance(batches[0], Node)
    if not (are_batches and all(batch._shape for batch in batches)):
        batches = [as_batch(item) for item in as_samples(batches, None)[0]]
        # NestedBatch() is the natural start for a loop that accumulates.
        batches = [batch for batch in batches if batch._data or batch._shape] or batches
        for batch in batches:
            require_rows(batch)
        types = types_of(batches)
    return Walk(
        _Along(batch_dim(batches[0], dim), False, False, False, declared), key_mode, fill
    ).join_level(batches, types)


def default_collate(samples: Sequence[object], *, collate_fn_map: object = None) -> Node:
    """What torch's default_collate calls for batches."""
    if get_worker_info() is None or type(samples) is GatheredRows or len(types_of(samples)) > 1:
        return stack(samples)
    joined = Walk(_Along(0, True, in_worker=True)).join_level(samples, types_of(samples))
    return settle_in_shared_memory(joined)
