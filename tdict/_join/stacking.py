"""`stack`, `cat`, `pad_stack`, `where` and the hook for torch's `default_collate`."""

from collections import UserList
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from torch import Size
from torch.utils.data import get_worker_info

from .._arrays.backend import allocate_like, is_array, is_tensor, to_device, to_tensor
from .._arrays.dtypes import BOOL, DType, family, is_number
from .._ops.apply import map_to_copy
from .._ops.growth import new_zeros
from .._ops.keys import exclude
from .._ops.rows import GatheredRows
from .._ops.shapes import expand, reshape
from .._ops.take import take
from .._tree.casting import fill_value
from .._tree.coerce import as_batch, as_dim, batch_dim, is_empty_batch, require_rows
from .._tree.errors import add_path, check_choice, missing_key
from .._tree.kind import KINDS, NO_KINDS, DeclaredKinds, Join
from .._tree.node import NO_ROWS, N, Node, Path, build, build_like, untyped
from .._tree.sharing import compute_deferred
from .._tree.values import (
    describe,
    holds_rows,
    join_values,
    read_table_column,
    same,
    types_of,
    unbox,
)
from .._tree.walk import batch_arrays, unbind_first
from .joiner import (
    KEY_MODES,
    Constants,
    CustomCollates,
    Joiner,
    KeyMode,
    as_batches,
    as_samples,
    fast_paths_for,
    listed,
    without_rowless,
)
from .options import Dtypes, Fills, Layout
from .pad_kernels import sequence_mask
from .pad_options import Pads
from .padding import as_flags, cat_padded

# `stack`, `cat` and the hook for torch's `default_collate`, with their join policies.


class DefaultPolicy:
    """The `JoinPolicy` that leaves every decision to the kinds.

    Attributes:
        lists_as_tuples: Whether to join lists position by position, as tuples are joined.
        declared: By path, the kind that a typed class wants the join to make.
    """

    takes_samples = False

    def __init__(
        self,
        dim: int,
        stacks: bool,
        lists_as_tuples: bool = False,
        declared: DeclaredKinds = NO_KINDS,
    ) -> None:
        self.dim, self.stacks, self.lists_as_tuples = dim, stacks, lists_as_tuples
        self.declared = declared
        self.fast_paths = {} if declared else fast_paths_for(in_worker=False)

    def layout_of(self, path: Path) -> Layout:
        return "ragged" if path in self.declared else None

    def as_nodes(
        self, values: Sequence[object], types: set[type], path: Path
    ) -> Sequence[object] | None:
        if self.lists_as_tuples:
            values = [
                tuple(v) if isinstance(v, (list, UserList)) else v for v in map(unbox, values)
            ]
            types = types_of(values)
        return values if all(KINDS[cls].has_keys for cls in types) else None

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        kind = self.declared.get(join.path)
        joined = None if kind is None else kind.join(list(map(unbox, values)), types, join)
        return join_values(values, types, join) if joined is None else joined


class _PaddingPolicy(DefaultPolicy):
    """The policy for a `cat` that pads, or that lets constants differ.

    Attributes:
        pads: The padding options.
        constants: With "column", constants that differ become a list column.
    """

    def __init__(self, dim: int, declared: DeclaredKinds, pads: Pads, constants: Constants) -> None:
        super().__init__(dim, stacks=False, declared=declared)
        self.pads, self.constants = pads, constants
        self.fast_paths = {} if pads.is_set else self.fast_paths

    def layout_of(self, path: Path) -> Layout:
        return "padded" if self.pads.named(path) else super().layout_of(path)

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        is_padded = self.pads.named(join.path) or (
            self.pads.others and join.path not in self.declared
        )
        if is_padded and (padded := cat_padded(values, self.pads, join)) is not None:
            return padded
        are_constants = self.constants == "column" and not any(map(holds_rows, values))
        if are_constants and not all(same(value, values[0]) for value in values):
            return KINDS[list].join(values, types, join)
        return super().join_leaves(values, types, join)


class _DefaultCollatePolicy(DefaultPolicy):
    """The policy for a stack that torch's `default_collate` asks for.

    Attributes:
        custom: The collate functions that the user has registered with torch.
        in_worker: Whether this is a DataLoader worker, where large arrays are deferred.
    """

    def __init__(self) -> None:
        super().__init__(0, stacks=True)
        self.custom, self.in_worker = CustomCollates(), get_worker_info() is not None
        self.fast_paths = {} if self.custom.overrides_fast_paths else fast_paths_for(self.in_worker)

    def as_nodes(
        self, values: Sequence[object], types: set[type], path: Path
    ) -> Sequence[object] | None:
        return None if self.custom.find(values) else super().as_nodes(values, types, path)

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        joined = self.custom.join(values, join)
        return super().join_leaves(values, types, join) if joined is None else joined


def stack(
    items: Iterable[object],
    dim: int = 0,
    key_mode: KeyMode = "same",
    list_as_tuple: bool = False,
    names: Sequence[str] | None = None,
    fill: Fills = None,
    dtype: Dtypes = None,
    declared: DeclaredKinds = NO_KINDS,
) -> Node:
    """Join `items` along a new batch dimension. `NestedBatch.stack` explains the options.

    `declared` has, by path, the kind that a typed class wants. The unchanged `GatheredRows` of a
    batch may give that batch itself, without a copy.
    """
    policy = DefaultPolicy(0, stacks=True, lists_as_tuples=list_as_tuple, declared=declared)
    joiner = Joiner(policy, key_mode, fill, dtype)
    if type(items) is GatheredRows and dim == 0 and fill is None and dtype is None:
        whole = items._unchanged_batch()
        if whole is not None:
            return cast(Node, whole)
    samples, types = as_samples(listed(items), names)
    first = samples[0]
    if len(types) > 1:
        first = next((sample for sample in samples if isinstance(sample, Node)), first)
        if isinstance(first, Node) and first._shape:
            samples = [as_batch(sample, first._shape) for sample in samples]
            types = types_of(samples)
    policy.dim = as_dim(dim, len(first._shape) + 1 if isinstance(first, Node) else 1)
    joiner.resolve_names(samples)
    return joiner.join_nodes(samples, types)


def cat(
    items: Iterable[object],
    dim: int = 0,
    key_mode: KeyMode = "same",
    fill: Fills = None,
    declared: DeclaredKinds = NO_KINDS,
    pads: Pads | None = None,
    constants: Constants = "same",
) -> Node:
    """Join `items` along an existing batch dimension. `NestedBatch.cat` explains the options.

    `declared` has, by path, the kind that a typed class wants. `pads` has the padding options.
    """
    batches = listed(items)
    try:
        return _cat(batches, dim, key_mode, fill, declared, pads, constants)
    except (TypeError, ValueError):
        kept = without_rowless(batches, dim)
        if len(kept) == len(batches):
            raise
        if pads is not None:
            pads.forget_results()
        with suppress(TypeError, ValueError):  # the first error numbers the items rightly
            return _cat(kept, dim, key_mode, fill, declared, pads, constants)
        raise


def _cat(
    batches: Sequence[Any],
    dim: int,
    key_mode: KeyMode,
    fill: Fills,
    declared: DeclaredKinds,
    pads: Pads | None,
    constants: Constants,
) -> Node:
    """Concatenate `batches`, which must all fit one another unless they are empty."""
    types = types_of(batches)
    are_batches = len(types) == 1 and isinstance(batches[0], Node)
    if not (are_batches and all(batch._shape and batch._data for batch in batches)):
        batches = as_batches(batches, constants) if batches else []
        # Skip empty batches, because a loop that accumulates often starts from NestedBatch().
        batches = [batch for batch in batches if not is_empty_batch(batch)]
        if not batches:
            check_choice("key_mode", key_mode, KEY_MODES)
            return build(types.pop() if are_batches else Node._untyped, {}, Size((0,)))
        for batch in batches:
            require_rows(batch)
        types = types_of(batches)
    dim = batch_dim(batches[0], dim)
    check_choice("constants", constants, ("same", "column"))
    if pads is None and constants == "same":
        policy = DefaultPolicy(dim, stacks=False, declared=declared)
    else:
        policy = _PaddingPolicy(dim, declared, pads or Pads(None), constants)
    joiner = Joiner(policy, key_mode, fill)
    joiner.resolve_names(batches)
    if pads is not None:
        pads.resolve_names(batches, len(batches[0]._shape), joiner.may_lack)
    joined = joiner.join_nodes(batches, types)
    return joined if pads is None else pads.finish(joined)


def default_collate(samples: Sequence[object], *, collate_fn_map: object = None) -> Node:
    """Stack `samples` for torch's `default_collate`, using any custom collate functions.

    torch passes `collate_fn_map`, which is ignored. Custom functions come from its default map, and
    are not used if the samples differ in type.
    """
    policy = _DefaultCollatePolicy()
    is_whole = type(samples) is GatheredRows and not policy.custom.affects(samples[0])
    if is_whole or len(types := types_of(samples)) > 1:
        return stack(samples)
    joined = Joiner(policy).join_nodes(listed(samples), types)
    return compute_deferred(joined) if policy.in_worker else joined


# `where`, which takes each row from one of two batches.


def where(node: N, condition: object, other: object) -> N:
    """Return a copy with the rows of `node` where `condition` is true, and of `other` elsewhere.

    `condition` has one boolean for each row. `other` is a batch, a sample for all rows, or a
    number.
    """
    shape, condition = node._shape, read_table_column(condition)
    flags = (
        to_tensor(condition) if is_array(condition) else torch.as_tensor(condition, device="cpu")
    )
    if family(flags.dtype) != BOOL:
        raise TypeError(f"expected a boolean condition, got {describe(condition)}")
    if flags.shape != shape:
        raise ValueError(
            f"expected one flag per row, shape {tuple(shape)}, got {describe(condition)}"
        )
    if is_number(other):
        number = other
        other = map_to_copy(node, lambda a: allocate_like(a, a.shape, fill_value(number, a.dtype)))
    if not isinstance(other, Node):
        has_rows = as_batch(other)._shape == shape[:1]
        other = as_batch(other, shape if has_rows else NO_ROWS)
    if not other._shape:
        other = expand(other, list(shape))
    # Picking from a stack of the two gives every kind of value the checks of a join.
    both = stack([node, other])
    ranges = [torch.arange(n, device=flags.device) for n in shape]
    grid = torch.meshgrid(*ranges, indexing="ij") if shape else ()
    picked = take(both, ((~flags).long(), *grid))
    return _with_classes_of(node, picked)


def _with_classes_of(model: N, node: Node) -> N:
    """Return `node` rebuilt with the class that `model` has at each path."""
    data = {
        key: _with_classes_of(model._data[key], value)
        if isinstance(value, Node) and isinstance(model._data[key], Node)
        else value
        for key, value in node._data.items()
    }
    return build_like(model, data, node._shape, node._nested)


# `pad_stack`, which pads and stacks whole batches of unequal length, and its inverse.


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
