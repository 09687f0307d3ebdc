"""The walk that every join shares. It matches keys and nodes, and a policy joins the leaves.

Samples that are mappings are walked as they are, without first making a batch of each.
"""

from collections import UserList
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import chain, compress
from typing import Any, Final, Literal, Protocol

import numpy as np
import torch
from numpy import ndarray
from torch import Size, Tensor, cat, stack
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Ndarray, is_array, is_tensor, to_tensor
from .._arrays.dtypes import torch_dtype
from .._arrays.packing import DeferredArray, is_worth_deferring
from .._arrays.torch_private import COLLATES
from .._kinds.column_storage import filled
from .._tree.coerce import (
    as_batch,
    as_sample_value,
    coerce,
    common_rows,
    infer_shape,
    with_batch_size,
)
from .._tree.errors import MAX_DEPTH, add_path, check_choice, first_mismatch, show_some, too_deep
from .._tree.kind import KINDS, NOT_A_BATCH, Join
from .._tree.node import NO_ROWS, Entries, Node, Path, Struct, build
from .._tree.stored_kind import StoredKind
from .._tree.structs import build_struct, is_struct, same_struct_type, struct_type
from .._tree.values import (
    describe,
    entries_of,
    has_keys,
    holds_rows,
    is_mapping,
    is_none,
    types_of,
    unwrap,
)
from .._tree.walk import MISSING, leaves, nodes, rebuild
from .options import Casts, Dtypes, Fills, FillValues, Layout

# What a `cat` ignores of an item with zero rows, whose keys and types may be only a guess.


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


# Fast paths for joining arrays that are alike.
#
# A fast path takes `(values, dim, stacks)`. It stacks along `dim` if `stacks` is true, and
# otherwise concatenates. It returns None to hand the values to the general path, which also
# explains errors.


def join_tensors(tensors: list[Tensor], dim: int, stacks: bool) -> Tensor | None:
    """Join `tensors`. Return None if torch refuses, or promotes any to a float or complex dtype."""
    try:
        joined = stack(tensors, dim) if stacks else cat(tensors, dim) if dim else cat(tensors)
    except (TypeError, RuntimeError, IndexError):
        return None
    dtype = joined.dtype
    if dtype.is_floating_point or dtype.is_complex:
        for tensor in tensors:  # torch silently turns integers into floats
            if tensor.dtype is not dtype:
                return None
    return joined


def join_ndarrays(arrays: Sequence[Ndarray], dim: int, stacks: bool) -> Ndarray | None:
    """Join plain ndarrays of one numeric dtype along dimension 0. Otherwise return None."""
    dtype = arrays[0].dtype
    if dim or dtype.kind not in "biufc":
        return None
    for array in arrays:
        if type(array) is not ndarray or array.dtype is not dtype:
            return None
    try:
        return np.array(arrays, dtype) if stacks else np.concatenate(arrays, dtype=dtype)
    except ValueError:
        return None


def stack_as_tensor(arrays: Sequence[Ndarray], dim: int, stacks: bool) -> Tensor | None:
    """Return the result of `join_ndarrays` as a tensor, or None if there is no result."""
    joined = join_ndarrays(arrays, dim, stacks)
    return None if joined is None else to_tensor(joined)


def deferred_stack(arrays: Sequence[Any], *, to_torch: bool) -> DeferredArray | None:
    """Return a deferred stack of `arrays`, or None if they differ or are not worth deferring.

    A DataLoader worker uses this to stack large arrays straight into its shared buffer, which does
    not exist yet. With `to_torch`, ndarrays become a tensor.
    """
    first = arrays[0]
    shape = (len(arrays), *first.shape)
    if not is_worth_deferring(arrays, shape) or any(
        (type(a), a.dtype, a.shape) != (type(first), first.dtype, first.shape) for a in arrays
    ):
        return None
    if isinstance(first, Tensor):
        return DeferredArray(shape, first.dtype, lambda out: stack(list(arrays), out=out))
    dtype = torch_dtype(first.dtype)
    return DeferredArray(shape, dtype, lambda out: np.stack(arrays, out=out.numpy()), not to_torch)


FastPaths = Mapping[type, Callable[[Any, int, bool], object]]

FAST_PATHS: Final[FastPaths] = {Tensor: join_tensors, ndarray: join_ndarrays}
IN_WORKER: Final[FastPaths] = {
    Tensor: lambda tensors, *how: (
        deferred_stack(tensors, to_torch=True) or join_tensors(tensors, *how)
    ),
    ndarray: lambda arrays, *how: deferred_stack(arrays, to_torch=False),
}


def fast_paths_for(in_worker: bool) -> FastPaths:
    """Return the fast paths, by the type of the first value. There are none while compiling.

    The fast paths for a DataLoader worker defer large stacks. They can only stack along dimension
    0.
    """
    return {} if is_dynamo_compiling() else IN_WORKER if in_worker else FAST_PATHS


# Checking the items of a join, and converting them to batches and mappings.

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


# The functions that users and libraries have put in torch's `default_collate_fn_map`.


class CustomCollates:
    """The functions now in `default_collate_fn_map`, other than torch's and tdict's.

    Attributes:
        by_type: The functions, by the type that each is registered for.
        overrides_fast_paths: Whether there is a function for `Tensor`, `ndarray` or `dict`. The
            fast paths join those types, so they must then be turned off.
    """

    def __init__(self) -> None:
        self.by_type = {
            cls: collate
            for cls, collate in COLLATES.items()
            if not str(getattr(collate, "__module__", "")).startswith(
                ("torch.utils.data.", "tdict.")
            )
        }
        self.overrides_fast_paths = not self.by_type.keys().isdisjoint((Tensor, np.ndarray, dict))

    def find(self, values: Sequence[object]) -> Callable[..., object] | None:
        """Return the function for the first value's nearest registered class.

        Return None if there is no such class, or if another value is not an instance of it.
        """
        if not self.by_type:
            return None
        cls = type(unwrap(values[0]))
        base = next((base for base in cls.__mro__ if base in self.by_type), None)
        if base is None or not all(isinstance(unwrap(value), base) for value in values):
            return None
        return self.by_type[base]

    def affects(self, sample: Node) -> bool:
        """Return whether a custom function may apply to any value in `sample`, at any depth."""
        values = (v for _, node in nodes(sample) for v in node._data.values())
        return self.overrides_fast_paths or (
            bool(self.by_type) and any(self.find([v]) for v in values if not is_array(v))
        )

    def join(self, values: Sequence[object], join: Join) -> object:
        """Join `values` with their custom function, and coerce the result.

        Return None if there is no function, or if the items have batch dimensions.
        """
        collate = self.find(values)
        if collate is None or any(join.shapes):
            return None
        return coerce(collate(list(map(unwrap, values)), collate_fn_map=COLLATES), join.shape)


# The walk that every join shares. It matches keys and nodes, and a policy joins the leaves.

KeyMode = Literal["same", "intersect", "union"]
KEY_MODES: Final = ("same", "intersect", "union")
_STRINGS: Final = frozenset((str,))


class JoinPolicy(Protocol):
    """The part of a join that decides how the values under one key are combined.

    Attributes:
        dim: The batch dimension to join along.
        stacks: True to add that dimension, and False to concatenate along it.
        takes_samples: Whether each item counts as one sample, whatever batch size it has.
        fast_paths: The fast path to try first, by the type of the first value. If this is empty,
            the walk skips its fast path for nodes too.
    """

    dim: int
    stacks: bool
    takes_samples: bool
    fast_paths: FastPaths

    def layout_of(self, path: Path) -> Layout:
        """Return whether the entry at `path` is asked to be padded, ragged or neither."""

    def as_nodes(
        self, values: Sequence[object], types: set[type], path: Path
    ) -> Sequence[object] | None:
        """Return `values`, perhaps converted, to join them key by key. Return None for leaves."""

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Return the stored value that joins `values`. `types` is the set of their types."""


def all_alike(shapes: Sequence[object]) -> bool:
    """Return whether all of `shapes` are equal. There must be at least one."""
    if torch.compiler.is_dynamo_compiling():
        return all(shape == shapes[0] for shape in shapes)
    return shapes.count(shapes[0]) == len(shapes)


class Joiner:
    """Walks the items of a join together, key by key. `join_nodes` is the entry point.

    In all methods, `shapes` has the batch size of each item's node, `shape` is the batch size of
    the joined node, and `types` is the set of the nodes' types.

    Attributes:
        policy: Joins the leaves.
        key_mode: What to do with a key that only some items have: raise ("same"), drop it
            ("intersect"), or put None in the other items ("union").
        noun: What an error calls an item.
        fill_values: The `fill=` option, or None.
        casts: The `dtype=` option, or None.
        fast_paths: The policy's fast paths, or none if `fill=` or `dtype=` is set.
        from_batches: Whether any node so far has been a batch, and not a plain mapping.
    """

    from_batches = False

    def __init__(
        self,
        policy: JoinPolicy,
        key_mode: KeyMode = "same",
        fill: Fills = None,
        dtype: Dtypes = None,
    ) -> None:
        check_choice("key_mode", key_mode, KEY_MODES)
        self.policy, self.key_mode = policy, key_mode
        self.noun = "sample" if policy.takes_samples else "item"
        self.fill_values = None if fill is None else FillValues(fill)
        self.casts = None if dtype is None else Casts(dtype)
        self.fast_paths = policy.fast_paths if fill is None and dtype is None else {}

    def resolve_names(
        self, items: Sequence[object], may_be_absent: Callable[[Path], bool] = lambda _: False
    ) -> None:
        """Find the entries that `fill=` and `dtype=` name in `items`, or raise KeyError.

        `may_be_absent` picks the paths that another option lets all items lack.
        """
        if self.fill_values is not None:
            self.fill_values.resolve(items)
            self.fill_values.check(items, lambda _: True)
        if self.casts is not None:
            self.casts.resolve(items)
            self.casts.check(items, lambda path: may_be_absent(path) or self.may_lack(path))

    def may_lack(self, path: Path) -> bool:
        """Return whether `key_mode` or `fill=` lets all items lack the entry at `path`."""
        fills = self.fill_values
        is_filled = fills is not None and (fills.matches(path) or bool(fills.keys_under(path)))
        return is_filled or self.key_mode != "same"

    def join(self, values: Sequence[object], shapes: list[Size], shape: Size, path: Path) -> object:
        """Fill, cast and join the `values` that the items hold at `path`, by the general path."""
        policy, casts, filled = self.policy, self.casts, None
        if not policy.stacks and (kept := that_matter(values, shapes, policy.dim)):
            with suppress(TypeError, ValueError):  # an error must number all of the items
                return self.join([*compress(values, kept)], [*compress(shapes, kept)], shape, path)
        if self.fill_values is not None:
            # Cast first, because a filled value takes its dtype from the other items.
            if casts is not None and not any(map(has_keys, values)):
                values = casts.cast(values, shapes, path, self.noun)
            values, filled = self.fill_values.fill(values, shapes, path, policy.layout_of(path))
        types = types_of(values)
        if (nodes := policy.as_nodes(values, types, path)) is not None:
            node_types = types if nodes is values else types_of(nodes)
            return self.join_nodes(nodes, node_types, path, shapes)
        if casts is not None:
            values = casts.cast(values, shapes, path, self.noun)
            types = types_of(values)
        join = Join(
            policy.dim,
            policy.stacks,
            self.noun,
            shapes,
            shape,
            self.from_batches,
            values,
            None,
            path,
            filled,
        )
        return policy.join_leaves(values, types, join)

    def join_nodes(
        self,
        nodes: Sequence[Any],
        types: set[type],
        path: Path = (),
        outer: list[Size] | None = None,
    ) -> Node:
        """Join batches, mappings or structures key by key, and return the new node.

        The result keeps the items' class if they are batches of one class with the same keys.

        Args:
            nodes: One node from each item.
            types: The set of their types.
            path: The path of the nodes in their items.
            outer: The batch size of each node's parent, or None for the items themselves.
        """
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        entries, shapes = self.unpack(nodes, types)
        if outer and len(outer[0]) in map(len, shapes):
            shapes = outer  # a node keeps extra batch dimensions only if it has them in all items
        first, shape = nodes[0], self._joined_shape(shapes)
        if not all(KINDS[cls].is_mapping for cls in types):
            self._check_structs(nodes, entries)
            data = self._join_entries(entries, shapes, shape, path, Struct)
            return build_struct(struct_type(first), data or {}, shape)
        cls = type(first) if len(types) == 1 and isinstance(first, Node) else Node._untyped
        data = None if self.fill_values else self._join_entries(entries, shapes, shape, path, cls)
        if data is None:
            matched = self._match_keys(entries, shapes, path)
            if not (self.fill_values and all(node.keys() == matched[0].keys() for node in entries)):
                cls = Node._untyped
            data = self._join_entries(matched, shapes, shape, path, cls) or {}
        return build(cls, data, shape, outer is not None)

    def unpack(
        self, nodes: Sequence[Any], types: set[type]
    ) -> tuple[Sequence[Entries], list[Size]]:
        """Return the entries of each node, and the batch size of each node.

        If the policy takes samples, every batch size is `()`, and the entries are converted to
        match.
        """
        no_rows = [NO_ROWS] * len(nodes)
        if types == {dict} and all(type(key) is str for key in nodes[0]):
            return nodes, no_rows
        are_nodes = [issubclass(cls, Node) for cls in types]
        self.from_batches = self.from_batches or any(are_nodes)
        if all(are_nodes):
            entries, shapes = [node._data for node in nodes], [node._shape for node in nodes]
        else:
            entries = list(map(entries_of, nodes))
            shapes = [node._shape if isinstance(node, Node) else NO_ROWS for node in nodes]
        if not (self.policy.takes_samples and any(shapes)):
            return entries, shapes
        # These samples got a batch size by inference, which mistook a sequence's length for a
        # number of rows, and a value beside it, such as a name, for a constant. Undo that.
        return [
            {
                k: v if isinstance(v, Node) or not shape else as_sample_value(v)
                for k, v in node.items()
            }
            for node, shape in zip(entries, shapes, strict=True)
        ], no_rows

    def _joined_shape(self, shapes: list[Size]) -> Size:
        """Return the batch size of the result. Raise ValueError if `shapes` cannot be joined."""
        first, dim, stacks = shapes[0], self.policy.dim, self.policy.stacks
        if not all_alike(shapes):
            rest = [(len(s), *s) if stacks else (len(s), *s[:dim], *s[dim + 1 :]) for s in shapes]
            if not all_alike(rest):
                odd = first_mismatch(rest)
                found = f"item 0 has {tuple(first)} and item {odd} has {tuple(shapes[odd])}"
                raise ValueError(
                    f"expected equal batch sizes, but {found}. Build samples with batch_size=(), "
                    "and join unequal lengths with cat, pad_stack or collate"
                    if stacks
                    else f"expected batch sizes that differ only in dimension {dim}, but {found}. "
                    "Reshape or pad them"
                )
        if stacks:
            return Size((*first[:dim], len(shapes), *first[dim:]))
        return Size((*first[:dim], sum([shape[dim] for shape in shapes]), *first[dim + 1 :]))

    def _join_entries(
        self,
        entries: Sequence[Entries],
        shapes: list[Size],
        shape: Size,
        path: Path,
        cls: type[Node],
    ) -> Entries | None:
        """Join the items' entries for a node of class `cls`. Return None if their keys differ.

        This is the hot loop of every join.
        """
        data = entries[0].copy()
        if sum(map(len, entries)) != len(data) * len(entries):
            return None
        try:
            for key in data:
                data[key] = [node[key] for node in entries]
        except KeyError:
            return None
        fast_paths, dim, stacks = self.fast_paths, self.policy.dim, self.policy.stacks
        for key, values in data.items():
            try:
                first = type(values[0])
                if first in fast_paths:
                    joined = fast_paths[first](values, dim, stacks)
                elif fast_paths:
                    joined = self.join_alike(values, shapes, shape, (*path, key))
                else:
                    joined = None
                if joined is None:
                    joined = self.join(values, shapes, shape, (*path, key))
                    if cls._schema is not None:
                        cls._schema.check_joined(key, values, joined)
                data[key] = joined
            except Exception as error:
                add_path(error, key)
                raise
        return data

    def join_alike(
        self, nodes: Sequence[Any], shapes: list[Size], shape: Size, path: Path
    ) -> Node | None:
        """Join `nodes` by a fast path, or return None if they need `join_nodes`.

        The nodes must be dicts or batches of one class, with the same keys and no extra batch
        dimensions.
        """
        first = nodes[0]
        cls = type(first)
        if cls is dict and _STRINGS.issuperset(map(type, first)):
            entries, cls = [node for node in nodes if type(node) is dict], Node._untyped
        elif (
            isinstance(first, Node)
            and not (cls._is_struct or self.policy.takes_samples)
            and first._shape == shapes[0]
        ):
            entries = [node._data for node in nodes if type(node) is cls]
            self.from_batches = True
        else:
            return None
        if len(entries) != len(nodes) or len(path) >= MAX_DEPTH:
            return None
        data = self._join_entries(entries, shapes, shape, path, cls)
        return None if data is None else build(cls, data, shape, path != ())

    def _check_structs(self, nodes: Sequence[object], entries: Sequence[Entries]) -> None:
        """Raise ValueError unless all `nodes` are structures of one type with the same members."""
        first, size = struct_type(nodes[0]), len(entries[0])
        for i, node in enumerate(nodes):
            cls = struct_type(node)
            alike = is_struct(node) and same_struct_type(first, cls)
            if (i and not alike) or entries[i].keys() != entries[0].keys():
                odd = sorted(entries[i].keys() ^ entries[0].keys())
                members = f", and only one has {show_some(map(repr, odd))}" * bool(alike and odd)
                raise ValueError(
                    f"expected one structure in all {self.noun}s, but {self.noun} 0 has a "
                    f"{first.__name__} of {size} and {self.noun} {i} has a {cls.__name__} of "
                    f"{len(entries[i])}{members}. Make them alike, or use lists for ragged data"
                )

    def _match_keys(
        self, nodes: Sequence[Entries], shapes: list[Size], path: Path
    ) -> list[Entries]:
        """Return each item's entries with one common set of keys, by `key_mode` and `fill=`.

        A missing value becomes None here, and `join` fills it later.
        """
        entries, fill_values = list(map(entries_of, nodes)), self.fill_values
        named = fill_values.keys_under(path) if fill_values else []
        matched: list[Entries] = [{} for _ in entries]
        may_skip = self.key_mode == "intersect" and not self.policy.stacks
        has_rows = have_rows(shapes, self.policy.dim) if may_skip else None
        for key in dict.fromkeys(chain(*entries, named)):
            present = [key in node for node in entries]
            is_filled = (
                fill_values is not None and fill_values.value_for((*path, key)) is not MISSING
            )
            is_common = all(present if has_rows is None else compress(present, has_rows))
            if self.key_mode == "union" or is_common or is_filled or key in named:
                is_node = key in named and not is_filled  # `fill=` names a path under this key
                for node, kept, shape in zip(entries, matched, shapes, strict=True):
                    kept[key] = node[key] if key in node else coerce({} if is_node else None, shape)
            elif self.key_mode == "same":
                name = (*path, key) if path else key
                message = (
                    f"{self.noun} {present.index(True)} has this key but {self.noun} "
                    f"{present.index(False)} does not. Give them the same keys, or pass "
                    f'key_mode="intersect" or "union", or fill={{{name!r}: value}}'
                )
                raise add_path(KeyMismatchError(message), key)
        return matched


class KeyMismatchError(ValueError, KeyError):
    """The items of a join differ in their keys.

    One caller sees that as a wrong structure and another as a missing key, so this is both errors.
    """

    __str__ = BaseException.__str__
