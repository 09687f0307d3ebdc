"""The walk that every join shares. It matches keys and nodes, and a policy joins the leaves.

Samples that are mappings are walked as they are, without first making a batch of each.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, compress
from typing import Any, Final, Literal, Protocol

import torch
from torch import Size

from .._tree.coerce import as_sample_value, coerce
from .._tree.errors import MAX_DEPTH, add_path, check_choice, first_mismatch, show_some, too_deep
from .._tree.kind import KINDS, Join
from .._tree.node import NO_ROWS, Entries, Node, Path, Struct, build
from .._tree.structs import build_struct, is_struct, same_struct_type, struct_type
from .._tree.values import entries_of, has_keys, types_of
from .._tree.walk import MISSING
from .casts import Casts, Dtypes
from .fast_paths import FastPaths
from .fill import Fills, FillValues, Layout
from .rowless import have_rows, that_matter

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
