"""`collate`: a stack that can filter keys and pad, and that falls back to list columns."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Final, cast

import numpy as np
from numpy import ndarray
from torch import Size, Tensor
from torch.utils.data import get_worker_info

from .._arrays.backend import ARRAY_TYPES, has_dims, is_numeric, is_tensor, to_tensor
from .._arrays.dtypes import is_number_type
from .._kinds.column.kind import join_as_column
from .._kinds.column.nested_lists import LIST_TYPES
from .._kinds.column.storage import Column
from .._kinds.constant import Const, Implied
from .._kinds.dense.promotion import join_arrays, stack_numbers
from .._kinds.dense.subclasses import has_subclass, restore_subclass, would_lose_attributes
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, Ragged
from .._kinds.ragged.kind import join_ragged
from .._kinds.ragged.unpacked import UnpackedLists, UnpackedRagged, as_unpacked
from .._ops.rows import GatheredRows
from .._tree.coerce import with_batch_size
from .._tree.errors import add_path, first_mismatch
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
from .collate_options import Options
from .custom import CustomCollates
from .fast_paths import FastPaths, deferred_stack, fast_paths_for, stack_as_tensor
from .fill import Layout
from .joiner import Joiner
from .pad.kernels import pad_entry, pad_rows
from .pad.options import PadRule, Pads
from .samples import as_samples, listed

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
