"""`stack`, `cat`, `pad_stack`, `where` and the hook for torch's `default_collate`."""

from collections import UserList
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import (
    allocate_like,
    expand_trailing,
    is_array,
    is_tensor,
    to_device,
    to_tensor,
)
from .._arrays.dtypes import BOOL, DType, family, is_number
from .._arrays.kernels import sequence_mask
from .._arrays.torch_private import COLLATES
from .._ops.apply import map_to_copy
from .._ops.growth import new_zeros
from .._ops.keys import exclude
from .._ops.rows import GatheredRows
from .._ops.shapes import expand, reshape
from .._ops.take import take
from .._tree.casting import fill_value
from .._tree.coerce import as_batch, as_dim, batch_dim, coerce, is_empty_batch, require_rows
from .._tree.errors import add_path, check_choice
from .._tree.kind import KINDS, NO_KINDS, DeclaredKinds, Join
from .._tree.node import NO_ROWS, N, Node, Path, build, build_like, untyped
from .._tree.values import (
    describe,
    holds_rows,
    read_table_column,
    same,
    types_of,
    unbox,
    unwrap,
)
from .._tree.walk import batch_arrays, nodes, unbind_first
from .joiner import (
    Constants,
    Joiner,
    KeyMode,
    Shapes,
    as_batches,
    as_samples,
    listed,
    without_rowless,
)
from .options import Dtypes, Fills
from .pad_options import NO_PADS, Pads
from .padding import as_flags, cat_padded


def _is_custom(collate: object) -> bool:
    """Return whether a collate function is the user's, and not torch's or tdict's."""
    return not str(getattr(collate, "__module__", "")).startswith(("torch.utils.data.", "tdict."))


class _TupleJoiner(Joiner):
    """Stacks lists position by position, as tuples are stacked."""

    def are_nodes(self, values: Sequence[object], types: set[type], path: Path) -> bool:
        return super().are_nodes(values, types_of(map(_list_as_tuple, values)), path)

    def join_nodes(
        self, nodes: Sequence[object], types: set[type], path: Path = (), outer: Shapes = ()
    ) -> Node:
        nodes = list(map(_list_as_tuple, nodes))
        return super().join_nodes(nodes, types_of(nodes), path, outer)


def _list_as_tuple(value: object) -> object:
    item = unbox(value)
    return tuple(item) if isinstance(item, (list, UserList)) else item


class _CatJoiner(Joiner):
    """Concatenates, and pads. With `constants="column"`, constants that differ become a list."""

    constants: Constants = "same"

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        pads, path = self.pads, join.path
        is_padded = pads.named(path) or (pads.others and not self.is_ragged(path))
        if is_padded and (padded := cat_padded(values, pads, join)) is not None:
            return padded
        are_constants = self.constants == "column" and not any(map(holds_rows, values))
        if are_constants and not all(same(value, values[0]) for value in values):
            return KINDS[list].join(values, types, join)
        return super().join_leaves(values, types, join)


class LoaderJoiner(Joiner):
    """Stacks samples for a DataLoader, as torch's `default_collate` asks.

    Attributes:
        custom: By type, the functions that users have put in torch's `default_collate_fn_map`.
        has_custom_arrays: Whether one is for a type that the fast paths would join.
    """

    def __init__(
        self, key_mode: KeyMode, fill: Fills, dtype: Dtypes, declared: DeclaredKinds, pads: Pads
    ) -> None:
        super().__init__(0, True, key_mode, fill, dtype, declared, pads)  # noqa: FBT003
        self.custom = {cls: collate for cls, collate in COLLATES.items() if _is_custom(collate)}
        self.has_custom_arrays = not self.custom.keys().isdisjoint((Tensor, np.ndarray, dict))
        if self.has_custom_arrays:
            self.fast_paths = {}

    def find_custom(self, values: Sequence[object]) -> Callable[..., object] | None:
        """Return the function for the first value's nearest registered class, if it fits all."""
        classes = type(unwrap(values[0])).__mro__ if self.custom else ()
        base = next((cls for cls in classes if cls in self.custom), None)
        if base is None or not all(isinstance(unwrap(value), base) for value in values):
            return None
        return self.custom[base]

    def join_by_custom(self, values: Sequence[object], join: Join) -> object:
        """Join `values` by their custom function. Return None if there is none, or for rows."""
        collate = self.find_custom(values)
        if collate is None or any(join.shapes):
            return None
        return coerce(collate(list(map(unwrap, values)), collate_fn_map=COLLATES), join.shape)

    def are_nodes(self, values: Sequence[object], types: set[type], path: Path) -> bool:
        """Return False for values with a custom function, even if they have keys."""
        return super().are_nodes(values, types, path) and not self.find_custom(values)

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Try the custom function first."""
        joined = self.join_by_custom(values, join)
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
    joiner_class = _TupleJoiner if list_as_tuple else Joiner
    joiner = joiner_class(0, True, key_mode, fill, dtype, declared)  # noqa: FBT003
    is_plain = type(items) is GatheredRows and dim == 0 and fill is None and dtype is None
    if is_plain and (whole := cast(GatheredRows[Node], items)._unchanged_batch()) is not None:
        return whole
    samples, types = as_samples(listed(items), names)
    shape = next((sample._shape for sample in samples if isinstance(sample, Node)), NO_ROWS)
    if shape and len(types) > 1:  # mappings take the batch size of the batches beside them
        samples = [as_batch(sample, shape) for sample in samples]
        types = types_of(samples)
    joiner.dim = as_dim(dim, len(shape) + 1)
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
    check_choice("constants", constants, ("same", "column"))
    joiner = _CatJoiner(dim, False, key_mode, fill, None, declared, pads)  # noqa: FBT003
    joiner.constants, batches = constants, listed(items)
    try:
        return _cat(batches, joiner)
    except (TypeError, ValueError):
        if len(kept := without_rowless(batches, dim)) < len(batches):
            joiner.pads.masks.clear()
            with suppress(TypeError, ValueError):  # the first error numbers the items rightly
                return _cat(kept, joiner)
        raise


def _cat(batches: Sequence[Any], joiner: _CatJoiner) -> Node:
    """Concatenate `batches`, which must all fit one another unless they are empty."""
    types = types_of(batches)
    are_batches = len(types) == 1 and isinstance(batches[0], Node)
    if not (are_batches and all(batch._shape and batch._data for batch in batches)):
        batches = as_batches(batches, joiner.constants) if batches else []
        # Skip empty batches, because a loop that accumulates often starts from NestedBatch().
        batches = [batch for batch in batches if not is_empty_batch(batch)]
        if not batches:
            return build(types.pop() if are_batches else Node._untyped, {}, Size((0,)))
        for batch in batches:
            require_rows(batch)
        types = types_of(batches)
    joiner.dim = batch_dim(batches[0], joiner.dim)
    joiner.resolve_names(batches)
    joiner.pads.resolve_names(batches, len(batches[0]._shape), joiner.may_lack)
    return joiner.pads.finish(joiner.join_nodes(batches, types))


def default_collate(samples: Sequence[object], *, collate_fn_map: object = None) -> Node:
    """Stack `samples` for torch's `default_collate`, using any custom collate functions.

    torch passes `collate_fn_map`, which is ignored. Custom functions come from its default map, and
    are not used if the samples differ in type.
    """
    joiner = LoaderJoiner("same", None, None, NO_KINDS, NO_PADS)
    if type(samples) is GatheredRows and not joiner.has_custom_arrays:
        values = (value for _, node in nodes(samples[0]) for value in node._data.values())
        if not (joiner.custom and any(joiner.find_custom([v]) for v in values if not is_array(v))):
            return stack(samples)
    if len(types := types_of(samples)) > 1:
        return stack(samples)
    return joiner.join_nodes(listed(samples), types)


def where(node: N, condition: object, other: object) -> N:
    """Return a copy with the rows of `node` where `condition` is true, and of `other` elsewhere.

    `condition` has one boolean for each row. `other` is a batch, a sample for all rows, or a
    number.
    """
    shape, condition = node._shape, read_table_column(condition)
    flags = to_tensor(condition) if is_array(condition) else torch.tensor(condition, device="cpu")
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
    return _with_classes_of(node, take(both, ((~flags).long(), *grid)))


def _with_classes_of(model: N, node: Node) -> N:
    """Return `node` rebuilt with the class that `model` has at each path."""
    data = dict(node._data)
    for key, value in data.items():
        if isinstance(value, Node) and isinstance(model._data[key], Node):
            data[key] = _with_classes_of(model._data[key], value)
    return build_like(model, data, node._shape, node._nested)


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
    mask = expand_trailing(to_device(torch.from_numpy(is_data), device), padded._shape)
    return untyped({**padded._data, mask_key: mask.contiguous()}, padded._shape)


def unpad(node: Node, mask_key: str) -> list[Node]:
    """Return the batches that `pad_stack` joined, without their padding or the mask."""
    flags, shape = as_flags(node, (mask_key,)), node._shape
    if len(shape) < 2 or flags.shape != shape:
        message = (
            f"expected a mask with the batch size, of two or more dimensions, as pad_stack "
            f"makes. Got shape {flags.shape} in batch size {tuple(shape)}. To strip the padding "
            f"that collate adds, use to_ragged(mask={mask_key!r})"
        )
        raise add_path(ValueError(message), mask_key)
    steps = flags.any(axis=tuple(range(2, flags.ndim)))
    sequences = []
    for row, real in zip(unbind_first(exclude(node, [mask_key])), np.asarray(steps), strict=True):
        length = int(real.sum())
        sequences.append(take(row, slice(length) if real[:length].all() else real))
    return sequences
