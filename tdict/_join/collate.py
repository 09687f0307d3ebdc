"""`collate`: a stack that can filter keys and pad, and that falls back to list columns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Final, Literal, TypeVar, cast

from numpy import ndarray
from torch import Size, Tensor

from .._arrays.backend import ARRAY_TYPES, Ndarray, has_dims, is_numeric, is_tensor, to_tensor
from .._arrays.dtypes import is_number_type
from .._kinds.arrays import join_arrays, stack_numbers
from .._kinds.column import join_as_column
from .._kinds.column_storage import LIST_TYPES, Column
from .._kinds.constant import Const, Implied
from .._kinds.dense import has_subclass, restore_subclass, would_lose_attributes
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, Ragged
from .._kinds.ragged.kind import join_ragged
from .._kinds.ragged.unpacked import UnpackedLists, UnpackedRagged, as_unpacked
from .._ops.rows import GatheredRows
from .._tree.casting import fill_value
from .._tree.coerce import with_batch_size
from .._tree.errors import (
    AtKey,
    add_path,
    check_choice,
    first_mismatch,
    show_path,
    show_some,
    suggest,
)
from .._tree.kind import KINDS, NO_KINDS, DeclaredKinds, Join, Visit
from .._tree.node import Entries, Node, Path, build_like, untyped
from .._tree.stored_kind import StoredKind
from .._tree.values import (
    entries_of,
    is_none,
    join_values,
    map_inside,
    same,
    types_of,
    unbox,
    unwrap,
)
from .._tree.walk import leaves, unbind_first
from .joiner import (
    KeyMode,
    as_samples,
    check_names,
    join_ndarrays,
    listed,
)
from .names import NameList, Selector, filter_keys
from .options import Dtypes, Fills
from .pad_kernels import pad_entry, pad_rows
from .pad_options import Padding, PadOptions, PadRule, Pads
from .stacking import LoaderJoiner

S = TypeVar("S")


class CollateOptions(PadOptions, total=False):
    """The types of the keywords of `NestedBatch.collate`, whose docstring explains them."""

    pad: Padding
    key_mode: KeyMode
    fill: Fills
    dtype: Dtypes
    include: NameList
    exclude: NameList
    as_list: NameList
    as_ragged: NameList
    ragged: Literal["list", "error"]
    names: Sequence[str] | None


def check_options(options: CollateOptions) -> dict[str, Any]:
    """Check `options`, and return a copy that can be reused, with iterators made into lists."""
    kept = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
    _Collator(cast(CollateOptions, kept), NO_KINDS)
    return kept


_PADDED_LIST: Final = "both pad and as_list name this key. Take it out of one of them"
# Rows of equal shape are stacked by padding them with this rule, which adds nothing to them.
_NO_PADDING: Final = PadRule(0, is_named=False)


def collate(samples: Iterable[object], options: CollateOptions, declared: DeclaredKinds) -> Node:
    """Join `samples` into a batch with one row for each, as `NestedBatch.collate` describes.

    The unchanged `GatheredRows` of a batch are collated without being split into samples first.
    `declared` has the paths that a typed class declares as `Ragged`.
    """
    collator = _Collator(options, declared)
    may_be_whole = collator.fill_values is None and not collator.has_custom_arrays
    whole = samples._unchanged_batch() if type(samples) is GatheredRows and may_be_whole else None
    if whole is not None and len(whole._shape) == 1 and whole._shape[0]:
        items: Sequence[object] = [whole]
        batch = collator.recollate(collator.select([whole], ndim=1)[0], ())
    else:
        items, types = as_samples(listed(samples), options.get("names"))
        kept = collator.select(items, ndim=0)
        batch = collator.join_nodes(kept, types if kept is items else types_of(kept))
    batch = collator.pads.finish(batch)
    return _with_extra_dims(batch, items[0]) if isinstance(items[0], Node) else batch


def _with_extra_dims(batch: Node, sample: Node) -> Node:
    """Give each nested batch of `batch` the extra batch dimensions that it has in `sample`.

    Their sizes are those of its arrays, which may have been padded. If its entries do not agree on
    them, as when they are lists of unequal rows, it gets none.
    """
    for key, model in sample._data.items():
        nested = batch._data.get(key)
        if not (isinstance(model, Node) and isinstance(nested, Node)):
            continue
        if extra := model._shape[len(sample._shape) :]:
            ndim, data = len(batch._shape) + len(extra), dict(nested._data)
            for name, value in model._data.items():
                cells = unwrap(data.get(name)) if type(value) is Implied else None
                if isinstance(cells, list) and all(same(cell, value.value) for cell in cells):
                    data[name] = value  # a list that only repeats the constant
            sizes = (value.shape[:ndim] for _, value in leaves(nested) if is_numeric(value))
            with suppress(ValueError):
                flat = build_like(nested, data, nested._shape, nested=True)
                shape = Size(next(sizes, batch._shape + extra))
                batch._data[key] = nested = with_batch_size(flat, shape, 2)
        _with_extra_dims(nested, model)
    return batch


def _stack_as_tensor(arrays: Sequence[Ndarray], dim: int, stacks: bool) -> Tensor | None:
    """Do as `join_ndarrays` does, but give a tensor."""
    joined = join_ndarrays(arrays, dim, stacks)
    return None if joined is None else to_tensor(joined)


class _Collator(LoaderJoiner):
    """One call of `collate`. It makes tensors where it can, and list columns where it cannot.

    Attributes:
        keeps_ragged: Whether unequal shapes become a list column. Otherwise they raise.
        include: The entries to keep.
        exclude: The entries to drop, even if `include` matches them.
        as_list: The entries that must become list columns.
        as_ragged: The entries that must become `Ragged`.
    """

    noun, takes_samples = "sample", True

    def __init__(self, options: CollateOptions, declared: DeclaredKinds) -> None:
        for name in options.keys() - CollateOptions.__annotations__.keys():
            known = suggest(name, CollateOptions.__annotations__, "options")
            raise TypeError(f"collate has no option {name!r}. {known}")
        check_choice("ragged", options.get("ragged", "list"), ("list", "error"))
        check_names(options.get("names"))
        side, multiple = options.get("pad_side"), options.get("pad_to_multiple_of")
        pads = Pads(options.get("pad"), side, multiple, options.get("mask", False))
        key_mode = options.get("key_mode", "same")
        super().__init__(key_mode, options.get("fill"), options.get("dtype"), declared, pads)
        for path, asked in self.casts.by_path.items() if self.casts else ():
            if rule := pads.named(path):
                with AtKey(*path):
                    fill_value(rule.value, asked)
        self.keeps_ragged = options.get("ragged") != "error"
        self.include = Selector("include", options.get("include"))
        self.exclude = Selector("exclude", options.get("exclude"))
        self.as_list = Selector("as_list", options.get("as_list"))
        self.as_ragged = Selector("as_ragged", options.get("as_ragged"))
        if self.as_list.is_set or self.as_ragged.is_set:
            self.fast_paths = {}
        if self.fast_paths:
            self.fast_paths = {**self.fast_paths, ndarray: _stack_as_tensor}

    def select(self, samples: Sequence[S], ndim: int) -> Sequence[S]:
        """Find the entries that the options name, and drop those that the filters leave out.

        `ndim` is 1 if the samples are the rows of the one batch in `samples`, and otherwise 0.
        Return the same sequence if neither `include` nor `exclude` is set.
        """
        include, exclude = self.include, self.exclude
        self.pads.names.resolve(samples)
        self.resolve_names(samples)
        for selector in (include, self.as_list, self.as_ragged, exclude):
            if selector.by_path:
                selector.resolve(samples)
                selector.check(samples, (lambda _: True) if selector is exclude else self.may_lack)
        for path, rule in self.pads.names.by_path.items():
            self._check_is_padded(path, rule.required)
        self.pads.resolve_names(samples, ndim, self.may_lack)
        if not (include.is_set or exclude.is_set):
            return samples
        kept = [filter_keys(sample, include, exclude) for sample in samples]
        if (include.patterns or exclude.patterns) and not any(map(entries_of, kept)):
            raise ValueError(
                "include and exclude leave no keys. A pattern is matched from the start of the "
                f"dotted path. The keys are: {show_some(map(repr, entries_of(samples[0])))}"
            )
        return cast(Sequence[S], kept)

    def _check_is_padded(self, path: Path, is_required: bool) -> None:
        """Raise if another option would keep the entry at `path` from being padded."""
        above = [path[:depth] for depth in range(1, len(path) + 1)]
        if any(map(self.as_list.matches, above)):
            raise add_path(ValueError(_PADDED_LIST), *path)
        is_included = any(map(self.include.matches, above)) or self.include.keys_under(path)
        is_left_out = self.include.is_set and not is_included
        if is_required and (is_left_out or any(map(self.exclude.matches, above))):
            raise KeyError(
                f"pad names {show_path(path)}, but include or exclude drops it. Take it out of "
                "pad, or use Pad(required=False)"
            )

    def is_ragged(self, path: Path) -> bool:
        return path in self.declared or self.as_ragged.matches(path)

    def _is_named_by_option(self, path: Path) -> bool:
        """Return whether `pad`, `as_ragged`, `as_list` or a `Ragged` field names `path`."""
        return bool(self.layout_of(path)) or self.as_list.matches(path)

    def are_nodes(self, values: Sequence[object], types: set[type], path: Path) -> bool:
        if not super().are_nodes(values, types, path) or self.as_list.matches(path):
            return False
        if all(KINDS[cls].is_mapping for cls in types):
            return True
        # Tuples of unequal length are sequences, and so are joined as leaves.
        is_sequence = self.pads.named(path) or (types == {tuple} and self.is_ragged(path))
        return not is_sequence and len({len(entries_of(value)) for value in values}) == 1

    def recollate(self, node: Node, path: Path) -> Node:
        """Collate the rows of `node`, which is at `path` in a batch with one batch dimension.

        Numeric arrays and `Ragged` entries are handled whole where the options allow that. Other
        entries are split into rows and joined again.
        """
        data: Entries = {}
        shape = node._shape[:1]
        for key, value in node._data.items():
            where = (*path, key)
            with AtKey(key):
                if self.casts is not None and (is_numeric(value) or isinstance(value, Ragged)):
                    (value,) = self.casts.cast([value], [shape], where, "minibatch")
                # A pad value for all keys does not apply to an entry with one number per row.
                only_stacks = is_numeric(value) and (self.pads.others is None or value.ndim == 1)
                if isinstance(value, Node) and self.are_nodes([value], {type(value)}, where):
                    data[key] = self.recollate(value, where)
                elif only_stacks and not self._is_named_by_option(where):
                    data[key] = to_tensor(value)
                elif isinstance(value, Ragged) and not self.as_list.matches(where):
                    join = Join(0, True, self.noun, (), shape, True, (), path=where)  # noqa: FBT003
                    data[key] = self._from_ragged(value, join)
                else:
                    rows = unbind_first(untyped({key: value}, node._shape))
                    entries, shapes = self.unpack(rows, {Node._untyped})
                    data[key] = self.join([row[key] for row in entries], shapes, shape, where)
        return build_like(node, data, shape, bool(path))

    def _from_ragged(self, rows: AnyRagged, join: Join) -> object:
        """Return ragged `rows` padded if the options ask for that, or else as a `Ragged`."""
        stays = self.layout_of(join.path) == "ragged"
        if not stays and (padded := pad_entry(rows, self.pads, join)) is not None:
            return padded
        return map_inside(access.as_plain(rows) if stays else rows, Visit(to_tensor, is_numeric))

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Join one key's values in the first way that applies.

        The order is: `as_list`, a custom collate function, a constant, a `Ragged` that was asked
        for, a kind that joins itself, and `_join_objects`.
        """
        path = join.path
        is_padded = self.pads.named(path)
        if self.as_list.matches(path):
            if is_padded:
                raise ValueError(_PADDED_LIST)
            return join_as_column(join)
        may_be_custom = self.custom and not self._is_named_by_option(path)
        if may_be_custom and (custom := self.join_by_custom(values, join)) is not None:
            return custom
        has_constants = type(None) in types or not all(KINDS[cls].has_rows for cls in types)
        may_be_constant = has_constants and (not is_padded or all(map(is_none, values)))
        if may_be_constant and (constant := KINDS[Const].join(values, types, join)) is not None:
            return constant
        if self.is_ragged(path) and not is_padded:
            return self._from_ragged(join_ragged(list(map(unbox, values)), join), join)
        if any(map(_joins_itself, types)):
            joined = join_values(values, types, join)
            if isinstance(joined, Ragged):
                return self._from_ragged(joined, join)
            if not is_padded:
                return joined
        has_objects = ndarray in types and not all(map(is_numeric, values))
        if join.from_batches or has_objects or any(issubclass(cls, Const) for cls in types):
            values = list(map(unwrap, values))
            types = types_of(values)
        return self._join_objects(values, types, join)

    def _join_objects(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Stack or pad plain Python objects and arrays, or else make a list column of them."""
        is_named = self.pads.named(join.path) is not None
        if not is_named and has_subclass(types) and would_lose_attributes(values):
            return join_as_column(join)
        # Tuples of equal length are structures. To match, a pad value for all keys skips any tuple.
        pads = is_named or (self.pads.others is not None and tuple not in types)
        numbers = {cls for cls in types if is_number_type(cls)}
        is_dense = all(issubclass(cls, ARRAY_TYPES) for cls in types - numbers)
        if is_dense and not is_named:
            if numbers and (numbers == types or not any(map(has_dims, values))):
                return to_tensor(stack_numbers(values, types, join))
            may_stack = not numbers and not (pads and has_dims(values[0]))
            if may_stack and (joined := self._stack_equal(values, types, join)) is not None:
                return joined
        if pads and (padded := pad_entry(values, self.pads, join)) is not None:
            return padded
        has_lists = any(issubclass(cls, (*LIST_TYPES, tuple)) for cls in types)
        rows = as_unpacked(values, types, join) if has_lists and not pads else None
        if rows is not None and rows.is_regular and rows.dtype is not None:
            if isinstance(rows, UnpackedLists):
                return rows.regular()
            return pad_rows(rows, _NO_PADDING, join)[0]
        if not self.keeps_ragged and (is_dense or rows is not None):
            _check_not_ragged(values, rows, join)
        return join_as_column(join)

    def _stack_equal(self, arrays: Sequence[Any], types: set[type], join: Join) -> object:
        """Stack `arrays` as a tensor. Return None if they differ in shape or are not numeric."""
        if not is_numeric(arrays[0]) or len({array.shape for array in arrays}) > 1:
            return None
        joined = to_tensor(join_arrays(arrays, types, join))
        return restore_subclass(joined, arrays) if has_subclass(types) else joined


def _joins_itself(cls: type) -> bool:
    """Return whether values of `cls` are joined by their kind, as in a stack."""
    is_collated = issubclass(cls, (*ARRAY_TYPES, Column, Const))
    return KINDS[cls].is_ragged or (isinstance(KINDS[cls], StoredKind) and not is_collated)


def _check_not_ragged(values: Sequence[object], rows: UnpackedRagged | None, join: Join) -> None:
    """Raise ValueError if shapes differ between or within `values`, for `ragged="error"`."""
    shapes = [_nested_shapes(value) for value in values]
    if shapes.count(shapes[0]) != len(shapes):
        problem = join.mismatch(values, first_mismatch(shapes))
    elif isinstance(rows, UnpackedLists) and not rows.is_regular and is_tensor(rows.inner):
        problem = "the lists inside sample 0 differ in length"
    else:
        return
    fix = "Pad this key, or name it in as_list"
    raise ValueError(f'ragged="error" needs equal shapes, but {problem}. {fix}')


def _nested_shapes(value: object) -> object:
    """Return the shape of `value`, or for a list or tuple, a list of its members' shapes."""
    if isinstance(value, (list, tuple)):
        return [_nested_shapes(item) for item in value]
    return tuple(getattr(value, "shape", ()))
