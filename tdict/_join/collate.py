"""`collate`: a stack that can filter keys and pad, and that falls back to list columns."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Final, Literal, TypeVar, cast

import numpy as np
from numpy import ndarray
from torch import Size, Tensor
from torch.utils.data import get_worker_info

from .._arrays.backend import ARRAY_TYPES, has_dims, is_numeric, is_tensor, to_tensor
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
from .._tree.errors import add_path, check_choice, first_mismatch, show_path, show_some, suggest
from .._tree.kind import KINDS, Join, Visit
from .._tree.node import Entries, Node, Path, build_like, untyped
from .._tree.sharing import compute_deferred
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
    KEY_MODES,
    CustomCollates,
    FastPaths,
    Joiner,
    KeyMode,
    as_samples,
    check_names,
    deferred_stack,
    fast_paths_for,
    listed,
    stack_as_tensor,
)
from .names import NameList, Selector, filter_keys
from .options import Casts, Dtypes, Fills, FillValues, Layout
from .pad_kernels import pad_entry, pad_rows
from .pad_options import Padding, PadOptions, PadRule, Pads, Side

# The options of `collate`, as keyword types and in checked form.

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


class Options:
    """The options of one call of `collate`, checked. `pads` has state, so do not reuse them.

    Attributes:
        pads: The four padding options.
        key_mode: What to do with a key that only some samples have.
        names: The keys for samples that are plain tuples.
        dtype: The `dtype=` option as the user passed it.
        fill: The `fill=` option as the user passed it.
        keeps_ragged: Whether unequal shapes become a list column. Otherwise they raise.
        include: The entries to keep.
        exclude: The entries to drop, even if `include` matches them.
        as_list: The entries that must become list columns.
        as_ragged: The entries that must become `Ragged`.
    """

    def __init__(
        self,
        *,
        pad: Padding = None,
        pad_side: Side | None = None,
        pad_to_multiple_of: int | None = None,
        mask: bool | str = False,
        key_mode: KeyMode = "same",
        fill: Fills = None,
        dtype: Dtypes = None,
        include: NameList = None,
        exclude: NameList = None,
        as_list: NameList = None,
        as_ragged: NameList = None,
        ragged: str = "list",
        names: Sequence[str] | None = None,
        **unknown: object,
    ) -> None:
        for name in unknown:
            known = suggest(name, CollateOptions.__annotations__, "options")
            raise TypeError(f"collate has no option {name!r}. {known}")
        check_choice("ragged", ragged, ("list", "error"))
        check_choice("key_mode", key_mode, KEY_MODES)
        self.pads = Pads(pad, pad_side, pad_to_multiple_of, mask)
        check_names(names)
        self.key_mode, self.names, self.dtype = key_mode, names, dtype
        for path, asked in () if dtype is None else Casts(dtype).by_path.items():
            if rule := self.pads.named(path):
                try:
                    fill_value(rule.value, asked)
                except ValueError as error:
                    raise add_path(error, *path) from None
        FillValues(fill)
        self.fill = fill
        self.keeps_ragged = ragged == "list"
        self.include = Selector("include", include)
        self.exclude = Selector("exclude", exclude)
        self.as_list = Selector("as_list", as_list)
        self.as_ragged = Selector("as_ragged", as_ragged)

    @staticmethod
    def check(options: CollateOptions) -> dict[str, Any]:
        """Check `options`, and return a copy that can be reused, with iterators made into lists."""
        kept = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        Options(**kept)  # type: ignore[arg-type]
        return kept

    def resolve_names(self, samples: Sequence[object], ndim: int, joiner: Joiner) -> None:
        """Find the entries that all the options name in `samples`, or raise.

        `ndim` is 1 if the samples are the rows of the one batch in `samples`, and otherwise 0.
        """
        pads = self.pads
        pads.names.resolve(samples)
        joiner.resolve_names(samples, pads.is_optional)
        for selector in (self.include, self.as_list, self.as_ragged):
            if selector.by_path:
                selector.resolve(samples)
                selector.check(
                    samples, lambda path: pads.is_optional(path) or joiner.may_lack(path)
                )
        self.exclude.resolve(samples)
        self.exclude.check(samples, lambda _: True)
        for path, rule in pads.names.by_path.items():
            self._check_is_padded(path, rule.required)
        pads.resolve_names(samples, ndim, joiner.may_lack)

    def _check_is_padded(self, path: Path, is_required: bool) -> None:
        """Raise if another option would keep the entry at `path` from being padded."""
        above = [path[:depth] for depth in range(1, len(path) + 1)]
        if any(map(self.as_list.matches, above)):
            message = "both pad and as_list name this key. Take it out of one of them"
            raise add_path(ValueError(message), *path)
        is_included = any(map(self.include.matches, above)) or self.include.keys_under(path)
        is_dropped = any(map(self.exclude.matches, above)) or (
            self.include.is_set and not is_included
        )
        if is_dropped and is_required:
            raise KeyError(
                f"pad names {show_path(path)}, but include or exclude drops it. Take it out of "
                "pad, or use Pad(required=False)"
            )

    def filter(self, samples: Sequence[S]) -> Sequence[S]:
        """Return `samples` without the entries that `include` and `exclude` drop.

        Return the same sequence if neither option is set.
        """
        include, exclude = self.include, self.exclude
        if not (include.is_set or exclude.is_set):
            return samples
        kept = [filter_keys(sample, include, exclude) for sample in samples]
        if (include.patterns or exclude.patterns) and not any(map(entries_of, kept)):
            raise ValueError(
                "include and exclude leave no keys. A pattern is matched from the start of the "
                f"dotted path. The keys are: {show_some(map(repr, entries_of(samples[0])))}"
            )
        return cast(Sequence[S], kept)


# `collate`: a stack that can filter keys and pad, and that falls back to list columns.

# `_CollatePolicy` joins these stored types itself. Others are joined by their kinds, as in a stack.
_COLLATED: Final = (*ARRAY_TYPES, Column, Const)
# Rows of equal shape are stacked by padding them with this rule, which adds nothing to them.
_NO_PADDING: Final = cast(PadRule, Pads(0).others)


def collate(
    samples: Iterable[object], options: Options, ragged_paths: Collection[Path] = ()
) -> Node:
    """Join `samples` into a batch with one row for each, as `NestedBatch.collate` describes.

    Args:
        samples: The samples. The unchanged `GatheredRows` of a batch are collated without being
            split into samples first.
        options: The options of this call.
        ragged_paths: The paths that a typed class declares as `Ragged`.
    """
    policy = _CollatePolicy(options, ragged_paths)
    joiner = Joiner(policy, options.key_mode, options.fill, options.dtype)
    may_be_whole = options.fill is None and not policy.custom.overrides_fast_paths
    whole = samples._unchanged_batch() if type(samples) is GatheredRows and may_be_whole else None
    if whole is not None and len(whole._shape) == 1 and whole._shape[0]:
        items: Sequence[object] = [whole]
        options.resolve_names(items, 1, joiner)
        batch = policy.recollate(joiner, options.filter([whole])[0], ())
    else:
        items, types = as_samples(listed(samples), options.names)
        options.resolve_names(items, 0, joiner)
        kept = options.filter(items)
        batch = joiner.join_nodes(kept, types if kept is items else types_of(kept))
    batch = options.pads.finish(batch)
    batch = compute_deferred(batch) if policy.in_worker else batch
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
                if type(value) is Implied and name in data and _is_only(data[name], value):
                    data[name] = value
            sizes = (value.shape[:ndim] for _, value in leaves(nested) if is_numeric(value))
            with suppress(ValueError):
                flat = build_like(nested, data, nested._shape, nested=True)
                batch._data[key] = nested = with_batch_size(
                    flat, Size(next(sizes, batch._shape + extra)), 2
                )
        _with_extra_dims(nested, model)
    return batch


def _is_only(column: object, constant: Implied) -> bool:
    """Return whether `column` is a list that only repeats `constant`."""
    cells = unwrap(column)
    return isinstance(cells, list) and all(same(cell, constant.value) for cell in cells)


class _CollatePolicy:
    """The `JoinPolicy` that makes tensors where it can, and list columns where it cannot.

    Attributes:
        options: The options of this call.
        pads: The padding options among them.
        ragged_paths: The paths that a typed class declares as `Ragged`.
        in_worker: Whether this is a DataLoader worker, where large arrays are deferred.
        custom: The collate functions that the user has registered with torch.
    """

    dim, stacks, takes_samples = 0, True, True

    def __init__(self, options: Options, ragged_paths: Collection[Path]) -> None:
        self.options, self.pads, self.ragged_paths = options, options.pads, ragged_paths
        self.in_worker, self.custom = get_worker_info() is not None, CustomCollates()
        fast_paths = fast_paths_for(self.in_worker)
        self.fast_paths: FastPaths = {}
        has_options = self.pads.is_set or options.as_list.is_set or options.as_ragged.is_set
        if fast_paths and not (has_options or ragged_paths or self.custom.overrides_fast_paths):
            self.fast_paths = (
                {Tensor: fast_paths[Tensor]}
                if self.in_worker
                else {**fast_paths, ndarray: stack_as_tensor}
            )

    def _is_ragged(self, path: Path) -> bool:
        return path in self.ragged_paths or self.options.as_ragged.matches(path)

    def layout_of(self, path: Path) -> Layout:
        return "padded" if self.pads.named(path) else "ragged" if self._is_ragged(path) else None

    def _is_named_by_option(self, path: Path) -> bool:
        """Return whether `pad`, `as_ragged`, `as_list` or a `Ragged` field names `path`."""
        return bool(self.layout_of(path)) or self.options.as_list.matches(path)

    def _only_stacks(self, value: object, path: Path) -> bool:
        """Return whether collating the rows of a batch's entry would only stack them again.

        A pad value for all keys does not apply to an entry with one number per row.
        """
        is_dense = is_numeric(value) and (self.pads.others is None or value.ndim == 1)
        return is_dense and not self._is_named_by_option(path)

    def as_nodes(
        self, values: Sequence[object], types: set[type], path: Path
    ) -> Sequence[object] | None:
        if not all(KINDS[cls].has_keys for cls in types) or self.options.as_list.matches(path):
            return None
        if self.custom.find(values):
            return None
        if all(KINDS[cls].is_mapping for cls in types):
            return values
        # Tuples of unequal length are sequences, and so are joined as leaves.
        is_sequence = self.pads.named(path) or (types == {tuple} and self._is_ragged(path))
        is_structure = not is_sequence and len({len(entries_of(v)) for v in values}) == 1
        return values if is_structure else None

    def recollate(self, joiner: Joiner, node: Node, path: Path) -> Node:
        """Collate the rows of `node`, which is at `path` in a batch with one batch dimension.

        Numeric arrays and `Ragged` entries are handled whole where the options allow that. Other
        entries are split into rows and joined again.
        """
        data: Entries = {}
        shape, noun = node._shape[:1], joiner.noun
        for key, value in node._data.items():
            where = (*path, key)
            try:
                if joiner.casts is not None and (is_numeric(value) or isinstance(value, Ragged)):
                    (value,) = joiner.casts.cast([value], [shape], where, "minibatch")
                if isinstance(value, Node) and self.as_nodes([value], {type(value)}, where):
                    data[key] = self.recollate(joiner, value, where)
                elif self._only_stacks(value, where):
                    data[key] = to_tensor(value)
                elif isinstance(value, Ragged) and not self.options.as_list.matches(where):
                    join = Join(0, True, noun, (), shape, True, (), path=where)  # noqa: FBT003
                    data[key] = self._from_ragged(value, join)
                else:
                    rows = unbind_first(untyped({key: value}, node._shape))
                    entries, shapes = joiner.unpack(rows, {Node._untyped})
                    data[key] = joiner.join([row[key] for row in entries], shapes, shape, where)
            except Exception as error:
                add_path(error, key)
                raise
        return build_like(node, data, shape, bool(path))

    def _from_ragged(self, rows: AnyRagged, join: Join) -> object:
        """Return ragged `rows` padded if the options ask for that, or else as a `Ragged`."""
        stays = self.layout_of(join.path) == "ragged"
        padded = None if stays else pad_entry(rows, self.pads, join, self.in_worker)
        if padded is not None:
            return padded
        return map_inside(access.as_plain(rows) if stays else rows, Visit(to_tensor, is_numeric))

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Join one key's values in the first way that applies.

        The order is: `as_list`, a custom collate function, a constant, a `Ragged` that was asked
        for, the join of a kind that is not in `_COLLATED`, and `_join_objects`.
        """
        path = join.path
        is_padded = self.pads.named(path)
        if self.options.as_list.matches(path):
            if is_padded:
                raise ValueError("both pad and as_list name this key. Take it out of one of them")
            return join_as_column(join)
        may_be_custom = self.custom.by_type and not self._is_named_by_option(path)
        if may_be_custom and (custom := self.custom.join(values, join)) is not None:
            return custom
        has_constants = type(None) in types or not all(KINDS[cls].has_rows for cls in types)
        if has_constants and (not is_padded or all(map(is_none, values))):
            constant = KINDS[Const].join(values, types, join)
            if constant is not None:
                return constant
        if self._is_ragged(path) and not is_padded:
            return self._from_ragged(join_ragged(list(map(unbox, values)), join), join)
        if any(
            KINDS[cls].is_ragged
            or (isinstance(KINDS[cls], StoredKind) and not issubclass(cls, _COLLATED))
            for cls in types
        ):
            joined = join_values(values, types, join)
            if isinstance(joined, Ragged):
                return self._from_ragged(joined, join)
            if not is_padded:
                return joined
        if (
            join.from_batches
            or any(issubclass(cls, Const) for cls in types)
            or (np.ndarray in types and not all(map(is_numeric, values)))
        ):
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
        if pads and (padded := pad_entry(values, self.pads, join, self.in_worker)) is not None:
            return padded
        has_lists = any(issubclass(cls, (*LIST_TYPES, tuple)) for cls in types)
        rows = as_unpacked(values, types, join) if has_lists and not pads else None
        if rows is not None and rows.is_regular and rows.dtype is not None:
            if isinstance(rows, UnpackedLists):
                return rows.regular()
            return pad_rows(rows, _NO_PADDING, join, self.in_worker)[0]
        if not self.options.keeps_ragged and (is_dense or rows is not None):
            _check_not_ragged(values, rows, join)
        return join_as_column(join)

    def _stack_equal(self, arrays: Sequence[Any], types: set[type], join: Join) -> object:
        """Stack `arrays` as a tensor. Return None if they differ in shape or are not numeric."""
        if not is_numeric(arrays[0]) or len({array.shape for array in arrays}) > 1:
            return None
        deferred = self.in_worker and deferred_stack(arrays, to_torch=True)
        if deferred:
            return deferred
        joined = to_tensor(join_arrays(arrays, types, join))
        return restore_subclass(joined, arrays) if has_subclass(types) else joined


def _check_not_ragged(values: Sequence[object], rows: UnpackedRagged | None, join: Join) -> None:
    """Raise ValueError if shapes differ between or within `values`, for `ragged="error"`."""
    shapes = [_nested_shapes(value) for value in values]
    if shapes.count(shapes[0]) != len(shapes):
        problem = join.mismatch(values, first_mismatch(shapes))
    elif isinstance(rows, UnpackedLists) and not rows.is_regular and is_tensor(rows.inner):
        problem = "the lists inside sample 0 differ in length"
    else:
        return
    raise ValueError(
        f'ragged="error" needs equal shapes, but {problem}. Pad this key, or name it in as_list'
    )


def _nested_shapes(value: object) -> object:
    """Return the shape of `value`, or for a list or tuple, a list of its members' shapes."""
    if isinstance(value, (list, tuple)):
        return [_nested_shapes(item) for item in value]
    return tuple(getattr(value, "shape", ()))
