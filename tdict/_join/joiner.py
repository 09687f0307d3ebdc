"""The walk that every join shares. It matches keys and nodes, and the kinds join the leaves.

Samples that are mappings are walked as they are, without first making a batch of each.
"""

from collections import UserList
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import chain, compress
from typing import Any, Final, Literal

import numpy as np
from numpy import ndarray
from torch import Size, Tensor, cat, stack
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Ndarray, is_array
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
from .._tree.kind import KINDS, NO_KINDS, NOT_A_BATCH, DeclaredKinds, Join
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
    join_values,
    types_of,
    unbox,
    unwrap,
)
from .._tree.walk import leaves, rebuild
from .options import Casts, Dtypes, Fills, FillValues, Layout
from .pad_options import NO_PADS, Pads

Shapes = Sequence[Size]

# What a `cat` ignores of an item with zero rows, whose keys and types may be only a guess.


def have_rows(shapes: Shapes, dim: int) -> list[bool] | None:
    """Return whether each batch size has rows along `dim`. Return None if all or none do."""
    if is_dynamo_compiling() or all(map(all, shapes)):
        return None
    flags = [bool(shape[dim]) for shape in shapes]
    return flags if any(flags) and not all(flags) else None


def _is_list(value: object) -> bool:
    kind = KINDS[type(value)]
    return isinstance(kind, StoredKind) and kind.is_list


def _may_be_list(value: object, shape: Size) -> bool:
    if is_array(value):
        return value.ndim != len(shape)
    return not has_keys(value) and (_is_list(value) or not holds_rows(value))


def that_matter(values: Sequence[object], shapes: Shapes, dim: int) -> list[bool] | None:
    """Return whether to join each of one key's `values`. Return None to join them all.

    None or an empty list in an item with zero rows would make a list column of the other items'
    rows, and so is left out. An empty list stays beside arrays whose rows have dimensions, because
    a loop may start from such a list in order to collect rows of different shapes.
    """
    if (has_rows := have_rows(shapes, dim)) is None:
        return None
    needs_list = any(compress(map(_may_be_list, values, shapes), has_rows))
    kept = [
        flag or not (is_none(value) or (_is_list(value) and not needs_list))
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
        joined = stack(tensors, dim) if stacks else cat(tensors, dim)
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


FastPaths = Mapping[type, Callable[[Any, int, bool], object]]

FAST_PATHS: Final[FastPaths] = {Tensor: join_tensors, ndarray: join_ndarrays}

# What a join does with constants that differ.
Constants = Literal["same", "column"]


def listed(items: Iterable[object]) -> Sequence[object]:
    """Return `items` as a list. Raise TypeError for a single batch, dict or tensor."""
    if isinstance(items, (Node, dict, Tensor)):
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
    return [b if b._shape or constants == "same" else _with_scalars_as_columns(b) for b in batches]


def _with_scalars_as_columns(sample: Node) -> Node:
    """Return `sample` with the batch size of its other entries, and its scalars as list columns.

    Otherwise one scalar, such as a model's loss or an episode's return, would force the batch size
    of the whole item to be `()`.
    """

    def is_scalar(value: object) -> bool:
        return common_rows([value], 1) == NOT_A_BATCH

    shape = infer_shape([value for _, value in leaves(sample) if not is_scalar(value)])
    if shape:
        sample = rebuild(sample, lambda v: filled(unwrap(v), shape) if is_scalar(v) else v)
    return with_batch_size(sample, shape)


def check_names(names: Sequence[str] | None) -> None:
    """Raise unless the `names=` option is None, or distinct keys in a definite order."""
    if names is None:
        return
    if not isinstance(names, Sized) or (isinstance(names, (set, frozenset)) and len(names) > 1):
        raise TypeError(f"expected names to be a list of keys, in order, got {names!r}")
    if isinstance(names, str) or len(set(names)) != len(names):
        raise ValueError(f"expected names to be a sequence of distinct keys, got {names!r}")


KeyMode = Literal["same", "intersect", "union"]
_STRINGS: Final = frozenset((str,))


def as_sample_entries(entries: Entries, shape: Size) -> Entries:
    """Undo the batch size that a sample got by inference.

    That mistook a sequence's length for a number of rows, and a name beside it for a constant.
    """
    if not shape:
        return entries
    return {k: v if isinstance(v, Node) else as_sample_value(v) for k, v in entries.items()}


class Joiner:
    """Walks the items of a join together, key by key. `join_nodes` is the entry point.

    A subclass overrides `are_nodes` and `join_leaves` to combine values in its own way.

    In all methods, `shapes` has the batch size of each item's node, `shape` is the batch size of
    the joined node, and `types` is the set of the nodes' types.

    Attributes:
        dim: The batch dimension to join along.
        stacks: True to add that dimension, and False to concatenate along it.
        key_mode: What to do with a key that only some items have: raise ("same"), drop it
            ("intersect"), or put None in the other items ("union").
        fill_values: The `fill=` option, or None.
        casts: The `dtype=` option, or None.
        declared: By path, the kind that a typed class wants the join to make.
        pads: The padding options, which only a subclass acts on.
        fast_paths: The fast path to try first, by the type of the first value. If this is empty,
            the walk skips its fast path for nodes too.
        noun: What an error calls an item.
        takes_samples: Whether each item counts as one sample, whatever batch size it has.
        from_batches: Whether any node so far has been a batch, and not a plain mapping.
    """

    noun = "item"
    takes_samples = from_batches = False

    def __init__(
        self,
        dim: int,
        stacks: bool,
        key_mode: KeyMode = "same",
        fill: Fills = None,
        dtype: Dtypes = None,
        declared: DeclaredKinds = NO_KINDS,
        pads: Pads | None = None,
    ) -> None:
        check_choice("key_mode", key_mode, ("same", "intersect", "union"))
        self.dim, self.stacks, self.key_mode = dim, stacks, key_mode
        self.declared, self.pads = declared, pads or NO_PADS
        self.fill_values = None if fill is None else FillValues(fill)
        self.casts = None if dtype is None else Casts(dtype)
        has_options = self.fill_values or self.casts or declared or self.pads.is_set
        self.fast_paths: FastPaths = {} if has_options or is_dynamo_compiling() else FAST_PATHS

    def is_ragged(self, path: Path) -> bool:
        """Return whether the entry at `path` is asked to be a `Ragged`."""
        return path in self.declared

    def layout_of(self, path: Path) -> Layout:
        """Return whether the entry at `path` is asked to be padded, ragged or neither."""
        return "padded" if self.pads.named(path) else "ragged" if self.is_ragged(path) else None

    def are_nodes(self, values: Sequence[object], types: set[type], path: Path) -> bool:
        """Return whether to join `values` key by key, and not as leaves."""
        return all(KINDS[cls].has_keys for cls in types)

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Return the stored value that joins `values`."""
        kind = self.declared.get(join.path)
        joined = None if kind is None else kind.join(list(map(unbox, values)), types, join)
        return join_values(values, types, join) if joined is None else joined

    def resolve_names(self, items: Sequence[object]) -> None:
        """Find the entries that `fill=` and `dtype=` name in `items`, or raise KeyError."""
        for option in (self.fill_values, self.casts):
            if option is not None:
                option.resolve(items)
                option.check(items, self.may_lack)

    def may_lack(self, path: Path) -> bool:
        """Return whether `key_mode`, `fill=` or `pad=` lets all items lack the entry at `path`."""
        is_filled = self.fill_values is not None and self.fill_values.touches(path)
        return is_filled or self.key_mode != "same" or self.pads.is_optional(path)

    def join(self, values: Sequence[object], shapes: Shapes, shape: Size, path: Path) -> object:
        """Fill, cast and join the `values` that the items hold at `path`, by the general path."""
        if not self.stacks and (kept := that_matter(values, shapes, self.dim)):
            with suppress(TypeError, ValueError):  # an error must number all of the items
                return self.join([*compress(values, kept)], [*compress(shapes, kept)], shape, path)
        casts, filled = self.casts, None
        if self.fill_values is not None:
            # Cast first, because a filled value takes its dtype from the other items.
            if casts is not None and not any(map(has_keys, values)):
                values = casts.cast(values, shapes, path, self.noun)
            values, filled = self.fill_values.fill(values, shapes, path, self.layout_of(path))
        types = types_of(values)
        if self.are_nodes(values, types, path):
            return self.join_nodes(values, types, path, shapes)
        if casts is not None:
            values = casts.cast(values, shapes, path, self.noun)
            types = types_of(values)
        join = Join(self.dim, self.stacks, self.noun, shapes, shape, self.from_batches, values)
        join.path, join.filled = path, filled
        return self.join_leaves(values, types, join)

    def join_nodes(
        self, nodes: Sequence[object], types: set[type], path: Path = (), outer: Shapes = ()
    ) -> Node:
        """Join batches, mappings or structures key by key, and return the new node.

        The result keeps the items' class if they are batches of one class with the same keys.

        Args:
            nodes: One node from each item.
            types: The set of their types.
            path: The path of the nodes in their items.
            outer: The batch size of each node's parent, or nothing for the items themselves.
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
        return build(cls, data, shape, bool(outer))

    def unpack(self, nodes: Sequence[Any], types: set[type]) -> tuple[Sequence[Entries], Shapes]:
        """Return the entries of each node, and the batch size of each node.

        With `takes_samples`, every batch size is `()`, and the entries are converted to
        match.
        """
        no_rows = [NO_ROWS] * len(nodes)
        if types == {dict} and all(type(key) is str for key in nodes[0]):
            return nodes, no_rows
        self.from_batches = self.from_batches or any(issubclass(cls, Node) for cls in types)
        entries = [node._data if isinstance(node, Node) else entries_of(node) for node in nodes]
        shapes = [node._shape if isinstance(node, Node) else NO_ROWS for node in nodes]
        if not (self.takes_samples and any(shapes)):
            return entries, shapes
        return list(map(as_sample_entries, entries, shapes)), no_rows

    def _joined_shape(self, shapes: Shapes) -> Size:
        """Return the batch size of the result. Raise ValueError if `shapes` cannot be joined."""
        first, dim = shapes[0], self.dim
        if is_dynamo_compiling() or shapes.count(first) != len(shapes):
            rest = shapes if self.stacks else [(len(s), s[:dim], s[dim + 1 :]) for s in shapes]
            if any(each != rest[0] for each in rest):
                odd = first_mismatch(rest)
                found = f"item 0 has {tuple(first)} and item {odd} has {tuple(shapes[odd])}"
                raise ValueError(
                    f"expected equal batch sizes, but {found}. Build samples with batch_size=(), "
                    "and join unequal lengths with cat, pad_stack or collate"
                    if self.stacks
                    else f"expected batch sizes that differ only in dimension {dim}, but {found}. "
                    "Reshape or pad them"
                )
        if self.stacks:
            return Size((*first[:dim], len(shapes), *first[dim:]))
        return Size((*first[:dim], sum([shape[dim] for shape in shapes]), *first[dim + 1 :]))

    def _join_entries(
        self, entries: Sequence[Entries], shapes: Shapes, shape: Size, path: Path, cls: type[Node]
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
        fast_paths, dim, stacks = self.fast_paths, self.dim, self.stacks
        for key, values in data.items():
            try:
                if (fast_path := fast_paths.get(type(values[0]))) is not None:
                    joined = fast_path(values, dim, stacks)
                else:
                    joined = self._join_alike(values, shapes, shape, (*path, key))
                if joined is None:
                    joined = self.join(values, shapes, shape, (*path, key))
                    if cls._schema is not None:
                        cls._schema.check_joined(key, values, joined)
                data[key] = joined
            except Exception as error:
                add_path(error, key)
                raise
        return data

    def _join_alike(
        self, nodes: Sequence[Any], shapes: Shapes, shape: Size, path: Path
    ) -> Node | None:
        """Join `nodes` by a fast path, or return None if they need `join_nodes`.

        The nodes must be dicts or batches of one class, with the same keys and no extra batch
        dimensions.
        """
        if not self.fast_paths or len(path) >= MAX_DEPTH:
            return None
        first, cls = nodes[0], type(nodes[0])
        if cls is dict and _STRINGS.issuperset(map(type, first)):
            entries, cls = [node for node in nodes if type(node) is dict], Node._untyped
        elif isinstance(first, Node) and not (cls._is_struct or self.takes_samples):
            has_extra_dims = first._shape != shapes[0]
            entries = [] if has_extra_dims else [node._data for node in nodes if type(node) is cls]
            self.from_batches = True
        else:
            return None
        if len(entries) != len(nodes):
            return None
        data = self._join_entries(entries, shapes, shape, path, cls)
        return None if data is None else build(cls, data, shape, nested=True)

    def _check_structs(self, nodes: Sequence[object], entries: Sequence[Entries]) -> None:
        """Raise ValueError unless all `nodes` are structures of one type with the same members."""
        first, size = struct_type(nodes[0]), len(entries[0])
        for i, node in enumerate(nodes):
            cls = struct_type(node)
            alike = is_struct(node) and same_struct_type(first, cls)
            if (i and not alike) or entries[i].keys() != entries[0].keys():
                odd = sorted(entries[i].keys() ^ entries[0].keys())
                members = f", and only one has {show_some(map(repr, odd))}" if alike and odd else ""
                raise ValueError(
                    f"expected one structure in all {self.noun}s, but {self.noun} 0 has a "
                    f"{first.__name__} of {size} and {self.noun} {i} has a {cls.__name__} of "
                    f"{len(entries[i])}{members}. Make them alike, or use lists for ragged data"
                )

    def _match_keys(self, nodes: Sequence[Entries], shapes: Shapes, path: Path) -> list[Entries]:
        """Return each item's entries with one common set of keys, by `key_mode` and `fill=`.

        A missing value becomes None here, and `join` fills it later.
        """
        entries, fills = list(map(entries_of, nodes)), self.fill_values or FillValues(None)
        named = fills.keys_under(path)
        matched: list[Entries] = [{} for _ in entries]
        may_skip = self.key_mode == "intersect" and not self.stacks
        has_rows = have_rows(shapes, self.dim) if may_skip else None
        for key in dict.fromkeys(chain(*entries, named)):
            present = [key in node for node in entries]
            is_filled = fills.matches((*path, key))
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
