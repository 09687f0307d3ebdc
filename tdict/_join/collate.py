"""collate: a stack that pads, filters, and falls back to lists."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from .._core.admit import entries_of
from .._core.arrays import default_dtype, number_family, to_tensor
from .._core.casting import fill_value
from .._core.errors import locate, show_path, suggest
from .._core.kinds import (
    ARRAYS,
    COLUMN,
    CONST,
    KINDS,
    LEVELS,
    LIST,
    NUMBER,
    RECORD,
    STRUCT,
    Pending,
    describe,
    expose,
    has_dims,
    is_none,
    is_numeric,
    stored_leaves,
)
from .._core.node import NESTED, NONE, Column, Entries, Implied, Node, Path, build
from .._core.sharing import settle_in_shared_memory
from .._core.structs import Struct
from .._ops.rows import GatheredRows
from .._ops.split import unbind
from .leaves import join_arrays, join_constants, mismatch, stack_numbers
from .options import Options
from .padding import Ragged, RaggedLists, as_ragged, as_regular, real_places
from .stacking import listed
from .walk import as_samples, first_unlike, types_of
from .workers import WorkerStacker


def collate(samples: Iterable[Any], options: Options) -> Node:
    collater = _Collater(options)
    whole = samples._untouched() if type(samples) is GatheredRows else None
    if whole is not None and len(whole._shape) == 1 and whole._shape[0]:
        batch = collater.recollate(options.filter(whole) if options.filters else whole, (), None)
    else:
        items, types = as_samples(listed(samples), options.names)
        if options.filters:
            items = [options.filter(item) for item in items]
            types = types_of(items)
        batch = collater.join_level(items, types)
    for path in options.pad_by_key:
        if path not in collater.padded:
            known = [".".join(leaf) for leaf, _ in stored_leaves(batch)]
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
    return build(Node._plain, data, level._shape, level._role)


class _Collater(WorkerStacker):
    noun = "sample"
    takes_samples = True

    def __init__(self, options: Options) -> None:
        super().__init__(options.key_mode)
        self.options = options
        is_plain = not (options.pad_by_key or options.as_list.is_given) and options.pad_all is None
        self.shortcuts = {Tensor: self.shortcuts[Tensor]} if is_plain and self.shortcuts else {}
        self.padded: set[Path] = set()
        self.masks: list[tuple[Path, Tensor]] = []

    def joined_shape(self, shapes: list[Size]) -> Size:
        return Size((len(shapes),))

    def unpack(
        self, levels: Sequence[Any], types: set[type]
    ) -> tuple[Sequence[Entries], list[Size]]:
        entries, shapes = super().unpack(levels, types)
        if types != {dict} and any(shapes):
            # Inference took a sequence's length for a batch size, and its name for a constant.
            entries = [
                {k: v._value if shape and type(v) is Implied else v for k, v in level.items()}
                for level, shape in zip(entries, shapes, strict=True)
            ]
        return entries, shapes

    def _pad_key(self, path: Path) -> Path | None:
        by_key = self.options.pad_by_key
        dotted = (".".join(path),)
        return path if path in by_key else dotted if dotted in by_key else None

    def _is_plain_stack(self, path: Path) -> bool:
        options = self.options
        return options.pad_all is None and not (
            self._pad_key(path) or options.as_list.matches(path)
        )

    def is_level(self, values: Sequence[Any], kinds: Collection[str], path: Path) -> bool:
        if not LEVELS.issuperset(kinds) or self.options.as_list.matches(path):
            return False
        if {STRUCT, RECORD}.isdisjoint(kinds):
            return True
        # Tuples of unequal length are sequences, not structure.
        return not self._pad_key(path) and len({len(entries_of(value)) for value in values}) == 1

    def recollate(self, level: Node, path: Path, role: Any) -> Node:
        """Collate the rows of a batch, leaving whole what a stack would only put back."""
        data: Entries = {}
        shape = level._shape[:1]
        for key, value in level._data.items():
            where = (*path, key)
            try:
                if isinstance(value, Node) and self.is_level([value], [KINDS[type(value)]], where):
                    data[key] = self.recollate(value, where, value._role or NESTED)
                elif (
                    KINDS[type(value)] in ARRAYS
                    and is_numeric(value)
                    and self._is_plain_stack(where)
                ):
                    data[key] = to_tensor(value)
                else:
                    rows = unbind(build(Node._plain, {key: value}, level._shape), 0)
                    entries, shapes = self.unpack(rows, {Node._plain})
                    data[key] = self.join([row[key] for row in entries], shapes, where)
            except Exception as error:
                locate(error, key)
                raise
        return build(type(level), data, shape, role)

    def join_leaves(
        self, values: Sequence[Any], types: set[type], shapes: list[Size], path: Path
    ) -> Any:
        kinds = {KINDS[cls] for cls in types}
        pad_key = self._pad_key(path)
        if pad_key:
            self.padded.add(pad_key)
        if self.options.as_list.matches(path):
            return Column([expose(value) for value in values])
        if CONST in kinds or type(None) in types:
            nones = sum(map(is_none, values))
            if nones == len(values):
                return NONE
            if kinds == {CONST} and not nones and not pad_key:
                return join_constants(values, self.noun)
        if kinds & {COLUMN, CONST, STRUCT, RECORD} or not all(
            map(is_numeric, values) if np.ndarray in types else ()
        ):
            values = [expose(value) for value in values]
            types = types_of(values)
        return self._join_objects(values, types, path, pad_key)

    def _join_objects(
        self, values: Sequence[Any], types: set[type], path: Path, pad_key: Path | None
    ) -> Any:
        options = self.options
        kinds = {KINDS[cls] for cls in types}
        pads = pad_key is not None or options.pad_all is not None
        if kinds <= ARRAYS | {NUMBER} and not pad_key:
            if NUMBER in kinds and (len(kinds) == 1 or not any(map(has_dims, values))):
                return to_tensor(stack_numbers(values, types, self.noun))
            may_stack = NUMBER not in kinds and not (pads and has_dims(values[0]))
            if may_stack and (joined := self._stack_equal(values, types)) is not None:
                return joined
        if tuple in types:
            pads = pad_key is not None  # tuples of one length are structure, so pad=0 skips all
            sequences = [list(value) if type(value) is tuple else value for value in values]
            ragged = as_ragged(sequences, types_of(sequences), self.noun)
        elif pads or LIST in kinds:
            ragged = as_ragged(values, types, self.noun)
        else:
            ragged = None
        if ragged is not None and pads:
            fill = options.pad_by_key[pad_key] if pad_key else options.pad_all
            return self._pad(ragged, fill, path, by_key=pad_key is not None)
        if pad_key:
            raise self._cannot_pad(values)
        if ragged is not None and ragged.is_regular and ragged.dtype is not None:
            if isinstance(ragged, RaggedLists):
                return as_regular(ragged)
            return self._pad(ragged, 0, None, by_key=False)
        if not options.keeps_ragged:
            self._check_not_ragged(values, kinds, ragged)
        return Column(list(values))

    def _stack_equal(self, arrays: Sequence[Any], types: set[type]) -> Any:
        """None if the shapes differ or the arrays hold no numbers."""
        if not is_numeric(arrays[0]) or len({array.shape for array in arrays}) > 1:
            return None
        deferred = self.defer(arrays, to_torch=True)
        return deferred or to_tensor(join_arrays(arrays, types, 0, self.noun, stacks=True))

    def _pad(self, ragged: Ragged, given: Any, path: Path | None, *, by_key: bool) -> Any:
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

    def _cannot_pad(self, values: Sequence[Any]) -> ValueError:
        alone = [as_ragged([value], {type(value)}, self.noun) for value in values]
        ranks = [0 if r is None else len(r.longest) for r in alone]
        if 0 in ranks:
            problem = f"sample {ranks.index(0)} has {describe(values[ranks.index(0)])}"
        else:
            problem = mismatch(values, first_unlike(ranks) if len(set(ranks)) > 1 else 0, self.noun)
        return ValueError(
            "padding needs arrays or lists of numbers with the same number of dimensions, one or "
            f"more, but {problem}. Fix that sample, or take the key out of pad"
        )

    def _check_not_ragged(
        self, values: Sequence[Any], kinds: set[str], ragged: Ragged | None
    ) -> None:
        if ragged is None and not kinds <= ARRAYS | {NUMBER}:
            return
        outlines = [_outline(value) for value in values]
        is_ragged_within = (
            isinstance(ragged, RaggedLists)
            and not ragged.is_regular
            and isinstance(ragged.inner, Tensor)
        )
        if outlines.count(outlines[0]) != len(outlines):
            problem = mismatch(values, first_unlike(outlines), self.noun)
        elif is_ragged_within:
            problem = "the lists inside sample 0 differ in length"
        else:
            return
        raise ValueError(
            f'ragged="error" needs equal shapes, but {problem}. Pad this key, or name it in as_list'
        )


def _outline(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_outline(item) for item in value]
    return tuple(getattr(value, "shape", ()))
