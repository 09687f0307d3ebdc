"""collate: a stack that pads, filters, and falls back to lists."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.utils.data import get_worker_info

from .._arrays.dtypes import default_dtype, is_number_type, number_family
from .._arrays.layout import Pending
from .._arrays.libraries import ARRAY_TYPES, has_dims, is_numeric, to_tensor
from .._kinds.cells import Column
from .._kinds.column import collect
from .._kinds.constant import Const
from .._kinds.lists import LIST_TYPES
from .._kinds.promotion import join_arrays, stack_numbers
from .._ops.rows import GatheredRows
from .._tree.casting import fill_value
from .._tree.errors import first_unlike, locate, show_path, suggest
from .._tree.kind import (
    KINDS,
    Join,
    StoredKind,
    describe,
    entries_of,
    expose,
    is_none,
    join_values,
    types_of,
)
from .._tree.node import Entries, Node, Path, Struct, build_like, untyped
from .._tree.sharing import settle_in_shared_memory
from .._tree.walk import leaves, unbind_first
from .options import Options
from .padding import Ragged, RaggedLists, as_ragged, as_regular, real_places
from .samples import as_samples, listed
from .shortcuts import Shortcuts, shortcuts_for, stack_as_tensor, stack_later
from .walk import Walk

_COLLATED: Final = (*ARRAY_TYPES, Column, Const)


def collate(samples: Iterable[object], options: Options) -> Node:
    collater = _Collater(options)
    walk = Walk(collater, options.key_mode, options.fill)
    whole = samples._untouched() if type(samples) is GatheredRows and options.fill is None else None
    if whole is not None and len(whole._shape) == 1 and whole._shape[0]:
        batch = collater.recollate(walk, options.filter(whole) if options.filters else whole, ())
    else:
        items, types = as_samples(listed(samples), options.names)
        if options.filters:
            items = [options.filter(item) for item in items]
            types = types_of(items)
        batch = walk.join_level(items, types)
    for path in options.pad_by_key:
        if path not in collater.padded:
            known = [".".join(leaf) for leaf, _ in leaves(batch)]
            raise KeyError(
                f"pad names {show_path(path)}, which is not an array or list in any sample. "
                + suggest(".".join(path), known)
            )
    for path, mask in collater.masks:
        batch = _with_mask(batch, path, mask)
    return settle_in_shared_memory(batch) if collater.in_worker else batch


def _with_mask(level: Node, path: Path, mask: Tensor) -> Node:
    data = dict(level._data)
    if len(path) > 1 and not isinstance(data[path[0]], Struct):
        try:
            data[path[0]] = _with_mask(data[path[0]], path[1:], mask)
        except ValueError as error:
            raise locate(error, path[0]) from None
    else:  # a tuple has no room, so the mask of a member goes beside it
        key = "_".join((*path, "mask"))
        if key in data:
            message = "mask=True would overwrite this entry. Exclude it, or leave mask off"
            raise locate(ValueError(message), key)
        data[key] = mask
    return untyped(data, level._shape, level._nested)


class _Collater:
    """The policy that makes tensors where it can, and lists where it cannot."""

    dim, stacks, takes_samples = 0, True, True

    def __init__(self, options: Options) -> None:
        self.options = options
        self.in_worker = get_worker_info() is not None
        quick = shortcuts_for(self.in_worker)
        only_stacks = (
            not (options.pad_by_key or options.as_list.is_given) and options.pad_all is None
        )
        self.shortcuts: Shortcuts = {Tensor: quick[Tensor]} if only_stacks and quick else {}
        if self.shortcuts and not self.in_worker:
            self.shortcuts = {**self.shortcuts, ndarray: stack_as_tensor}
        self.padded: set[Path] = set()
        self.masks: list[tuple[Path, Tensor]] = []

    def _pad_key(self, path: Path) -> Path | None:
        by_key = self.options.pad_by_key
        dotted = (".".join(path),)
        return path if path in by_key else dotted if dotted in by_key else None

    def _only_stacks(self, path: Path) -> bool:
        options = self.options
        return options.pad_all is None and not (
            self._pad_key(path) or options.as_list.matches(path)
        )

    def as_levels(
        self, values: Sequence[object], types: set[type], path: Path
    ) -> Sequence[object] | None:
        if not all(KINDS[cls].has_keys for cls in types) or self.options.as_list.matches(path):
            return None
        if all(KINDS[cls].is_mapping for cls in types):
            return values
        # Tuples of unequal length are sequences, not structure.
        is_structure = not self._pad_key(path) and len({len(entries_of(v)) for v in values}) == 1
        return values if is_structure else None

    def recollate(self, walk: Walk, level: Node, path: Path) -> Node:
        """Collate the rows of a batch, leaving whole what a stack would only put back."""
        data: Entries = {}
        shape = level._shape[:1]
        for key, value in level._data.items():
            where = (*path, key)
            try:
                if isinstance(value, Node) and self.as_levels([value], {type(value)}, where):
                    data[key] = self.recollate(walk, value, where)
                elif is_numeric(value) and self._only_stacks(where):
                    data[key] = to_tensor(value)
                else:
                    rows = unbind_first(untyped({key: value}, level._shape))
                    entries, shapes = walk.unpack(rows, {Node._untyped})
                    data[key] = walk.join([row[key] for row in entries], shapes, shape, where)
            except Exception as error:
                locate(error, key)
                raise
        return build_like(level, data, shape, bool(path))

    def join_leaves(
        self, values: Sequence[object], types: set[type], join: Join, path: Path
    ) -> object:
        pad_key = self._pad_key(path)
        if pad_key:
            self.padded.add(pad_key)
        if self.options.as_list.matches(path):
            return collect(join)
        if any(
            isinstance(KINDS[cls], StoredKind) and not issubclass(cls, _COLLATED) for cls in types
        ):
            return join_values(values, types, join)  # a kind that joins as it does in a stack
        if type(None) in types or not all(KINDS[cls].has_rows for cls in types):
            constant = (
                None
                if pad_key and not all(map(is_none, values))
                else KINDS[Const].join(values, types, join)
            )
            if constant is not None:
                return constant
        if (
            join.from_batches
            or any(issubclass(cls, Const) for cls in types)
            or (np.ndarray in types and not all(map(is_numeric, values)))
        ):
            values = list(map(expose, values))
            types = types_of(values)
        return self._join_objects(values, types, join, path)

    def _join_objects(
        self, values: Sequence[object], types: set[type], join: Join, path: Path
    ) -> object:
        options, pad_key = self.options, self._pad_key(path)
        numbers = {cls for cls in types if is_number_type(cls)}
        is_dense = all(issubclass(cls, ARRAY_TYPES) for cls in types - numbers)
        pads = pad_key is not None or options.pad_all is not None
        if is_dense and not pad_key:
            if numbers and (numbers == types or not any(map(has_dims, values))):
                return to_tensor(stack_numbers(values, types, join))
            may_stack = not numbers and not (pads and has_dims(values[0]))
            if may_stack and (joined := self._stack_equal(values, types, join)) is not None:
                return joined
        if tuple in types:
            pads = pad_key is not None  # tuples of one length are structure, so pad=0 skips all
            sequences = [list(value) if type(value) is tuple else value for value in values]
            ragged = as_ragged(sequences, types_of(sequences), join)
        elif pads or any(issubclass(cls, LIST_TYPES) for cls in types):
            ragged = as_ragged(values, types, join)
        else:
            ragged = None
        if ragged is not None and pads:
            fill = options.pad_by_key[pad_key] if pad_key else options.pad_all
            return self._pad(ragged, fill, path, by_key=pad_key is not None)
        if pad_key:
            raise self._cannot_pad(values, join)
        if ragged is not None and ragged.is_regular and ragged.dtype is not None:
            if isinstance(ragged, RaggedLists):
                return as_regular(ragged)
            return self._pad(ragged, 0, None, by_key=False)
        if not options.keeps_ragged and (is_dense or ragged is not None):
            self._check_not_ragged(values, ragged, join)
        return collect(join)

    def _stack_equal(self, arrays: Sequence[Any], types: set[type], join: Join) -> object:
        """None if the shapes differ or the arrays hold no numbers."""
        if not is_numeric(arrays[0]) or len({array.shape for array in arrays}) > 1:
            return None
        deferred = self.in_worker and stack_later(arrays, to_torch=True)
        return deferred or to_tensor(join_arrays(arrays, types, join))

    def _pad(self, ragged: Ragged, given: object, path: Path | None, *, by_key: bool) -> object:
        options = self.options
        dtype = ragged.dtype or default_dtype(number_family(type(given)))
        fill = fill_value(False if dtype == torch.bool and not by_key else given, dtype)
        width = ragged.longest[0] + (-ragged.longest[0] % options.multiple if by_key else 0)
        shape = (len(ragged.lengths), width, *ragged.longest[1:])
        if options.mask and path is not None:
            places = real_places(ragged.lengths, width, options.left)
            self.masks.append((path, torch.from_numpy(places).to(ragged.device)))

        def write(out: Tensor) -> Tensor:
            ragged.write(out.fill_(fill), options.left)
            return out

        if self.in_worker and ragged.can_defer(shape):
            return Pending(shape, dtype, write)
        return write(torch.empty(shape, dtype=dtype, device=ragged.device))

    def _cannot_pad(self, values: Sequence[object], join: Join) -> ValueError:
        alone = [as_ragged([value], {type(value)}, join) for value in values]
        ranks = [0 if r is None else len(r.longest) for r in alone]
        if 0 in ranks:
            problem = f"sample {ranks.index(0)} has {describe(values[ranks.index(0)])}"
        else:
            problem = join.mismatch(values, first_unlike(ranks) if len(set(ranks)) > 1 else 0)
        return ValueError(
            "padding needs arrays or lists of numbers with the same number of dimensions, one or "
            f"more, but {problem}. Fix that sample, or take the key out of pad"
        )

    def _check_not_ragged(
        self, values: Sequence[object], ragged: Ragged | None, join: Join
    ) -> None:
        outlines = [_outline(value) for value in values]
        is_ragged_within = (
            isinstance(ragged, RaggedLists)
            and not ragged.is_regular
            and isinstance(ragged.inner, Tensor)
        )
        if outlines.count(outlines[0]) != len(outlines):
            problem = join.mismatch(values, first_unlike(outlines))
        elif is_ragged_within:
            problem = "the lists inside sample 0 differ in length"
        else:
            return
        raise ValueError(
            f'ragged="error" needs equal shapes, but {problem}. Pad this key, or name it in as_list'
        )


def _outline(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [_outline(item) for item in value]
    return tuple(getattr(value, "shape", ()))
