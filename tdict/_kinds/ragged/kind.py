"""The kind of `Ragged`: how a batch indexes, joins, writes, grows and stores ragged rows.

The docstring of `storage` defines *storage*, *bounds*, *contiguous* and *packed*.
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import chain
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor

from ..._arrays.backend import (
    Array,
    Ndarray,
    allocate_like,
    clone_keeping_grad,
    copy_array,
    device_of,
    expand_trailing,
    is_array,
    is_numeric,
    is_tensor,
    to_device,
    to_library_of,
)
from ..._arrays.dtypes import FLOAT, family
from ..._arrays.mapped import is_external, is_file_backed
from ..._arrays.memory import check_writable, is_expanded, may_overlap
from ..._arrays.segments import (
    OUT_OF_ORDER,
    as_bits,
    concatenate,
    element_index,
    offsets_of,
    take_elements,
)
from ..._arrays.torch_private import is_jagged, is_jagged_type
from ..._tree.casting import cast_like, is_guess, mark_guess
from ..._tree.coerce import coerce
from ..._tree.errors import first_mismatch
from ..._tree.kind import KINDS, NOT_A_BATCH, Join, Kind, Memo, Visit, register
from ..._tree.node import NO_ROWS
from ..._tree.rowmaps import RowMap
from ..._tree.stored_kind import (
    STORED,
    UNCHANGED,
    VIEW,
    CapacityError,
    Fill,
    Sharing,
    StoredKind,
    Write,
)
from ..._tree.values import (
    check_lists,
    clone_value,
    describe,
    holds_rows,
    is_none,
    map_inside,
    summary,
    types_of,
    unbox,
    unwrap,
)
from ..arrays import join_arrays
from ..column_storage import Column, checked_cells
from .array import AnyRagged, Ragged, from_dense, from_rows
from .jagged import Jagged, blank_rows, from_jagged
from .storage import TEXT, check_same_lengths, first_row
from .unpacked import row_join

_IN_ONE_PROCESS: Final = (
    "the other entries are shared with another process, which has its own copy of these rows. "
    "Send rows that lie in one run, such as a slice, or clone() this batch first"
)
_EXPANDED: Final = "they are expanded, so several are one. clone() the batch first"


class GrowableRagged(Ragged[Any]):
    """The reserve of a ragged entry, with spare space for both rows and elements.

    It has no bounds, and cannot be read as a `Ragged`. `RaggedKind.first_rows` makes views of the
    rows in use, and `_plan_growth` writes new rows after them.

    Invariants:
        - `_size[0]` is the capacity, and not the number of rows in use.
        - The rows in use are contiguous from the start of `_values`. Their offsets are
          `_offset_buffer[: _row_count + 1]`.
        - `_values` may be replaced by a larger array only while there is at most one view. An
          earlier view would keep the old array, and stop seeing writes.

    Attributes:
        _offset_buffer: The offsets, with space for as many rows as `_size` has.
        _row_count: The number of rows in use, over all batch dimensions.
        _view_count: How many views `first_rows` has made.
        _template: An instance with no rows, which gives the views their class and `_dim`.
    """

    _offset_buffer: Ndarray
    _row_count: int
    _view_count = 0
    _template: AnyRagged


def as_ragged(value: object, shape: Size, join: Join | None = None) -> AnyRagged:
    """Return the rows of any value as a `Ragged`, which may share memory with the value.

    `shape` is the batch size of the node that holds `value`. A constant is repeated for each row.
    `join` supplies the wording of errors, and the dtype for Python floats.
    """
    if isinstance(value, Ragged):
        return value
    if is_jagged(value):
        return as_ragged(coerce(value, shape), shape, join)
    if is_numeric(value) and value.ndim > len(shape):
        return from_dense(value, len(shape))
    if isinstance(value, Column):
        return from_rows(value.cells(), value.shape, join)
    if not holds_rows(value):
        return from_rows([unwrap(value)] * prod(shape), shape, join)
    rows = value.tolist() if isinstance(value, np.ndarray) and not is_numeric(value) else value
    if is_array(rows):
        raise TypeError(f"expected a sequence in each row, got {describe(value)}. Keep it dense")
    return from_rows(checked_cells(rows, shape), shape, join)


def join_ragged(values: Sequence[object], join: Join) -> AnyRagged:
    """Stack or concatenate `values`, which may also be dense or lists, as new ragged rows.

    The first `Ragged` or jagged tensor among the values decides which of the two the result is.
    """
    ragged = (value for value in values if isinstance(value, Ragged) or is_jagged(value))
    model = next((coerce(value, NO_ROWS) for value in ragged), None)
    if model is None and not any(join.shapes):
        return from_rows(list(map(unwrap, values)), join.shape, join)
    parts = []
    for i, (value, shape) in enumerate(zip(values, join.shapes, strict=True)):
        try:
            parts.append(_match_jagged_dim(model, as_ragged(value, shape, join), value))
        except (TypeError, ValueError) as error:
            raise type(error)(f"in {join.noun} {i}, {error}") from None
    model, dim = parts[0] if model is None else model, join.dim
    rest = [(p._size if join.stacks else (*p._size[:dim], *p._size[dim + 1 :])) for p in parts]
    if rest.count(rest[0]) != len(rest):
        raise ValueError(f"expected equal shapes, but {join.mismatch(parts, first_mismatch(rest))}")
    combine = np.stack if join.stacks else np.concatenate
    lengths = [part._lengths() for part in parts]
    elements, sizes = _concatenate(parts, join), combine(lengths, dim)
    joined = model._with_packed(elements, offsets_of(sizes), Size(sizes.shape))
    if not dim:
        return joined
    # The elements lie item by item, so gather them into the order of the joined rows.
    firsts = offsets_of(np.array([each.sum() for each in lengths]))
    pairs = zip(lengths, firsts, strict=False)
    starts = combine([(offsets_of(n)[:-1] + first).reshape(n.shape) for n, first in pairs], dim)
    return compact(joined._view(starts, starts + sizes))


def _match_jagged_dim(model: AnyRagged | None, rows: AnyRagged, source: object) -> AnyRagged:
    """Return `rows`, with the ragged dimension of a dense tensor chosen as in `model`.

    `rows` is `as_ragged(source)`, which takes each row's first dimension to be the ragged one.
    That is wrong if `model` is a jagged tensor that is ragged in a later dimension.
    """
    if model is not None and model._dim and is_tensor(source) and not is_jagged(source):
        ndim = len(rows._size)
        return from_dense(source.movedim(ndim + model._dim, ndim), ndim)
    return rows


def _concatenate(parts: list[AnyRagged], join: Join) -> Array:
    """Concatenate the packed values of `parts`, in a common dtype.

    Arrays with no elements are ignored, since their dtype may be a guess.
    """
    arrays = [part._packed()[0] for part in parts]
    full = [i for i, array in enumerate(arrays) if array.shape[0]]
    full = full or [max(range(len(arrays)), key=lambda i: arrays[i].ndim)]
    forms = [(arrays[i].shape[1:], parts[i]._is_text) for i in full]
    if forms.count(forms[0]) != len(forms):
        odd = join.mismatch(parts, full[first_mismatch(forms)], full[0])
        raise ValueError(f"expected rows that differ only in length, but {odd}. Pad them first")
    kept = [arrays[i] for i in full]
    if len({(type(array), array.dtype, device_of(array)) for array in kept}) == 1:
        return concatenate(kept)
    return join_arrays(kept, types_of(kept), dataclasses.replace(join, dim=0, stacks=False))


def compact(view: AnyRagged) -> AnyRagged:
    """Return a packed copy of the rows of `view`."""
    return view._with_packed(*view._gathered())


class RaggedKind(StoredKind[AnyRagged]):
    """The kind of a `Ragged`.

    Taking rows applies the row map to the bounds. A view stops there, and shares the storage. A
    copy then gathers the elements.
    """

    tags: tuple[str, ...] = ("ragged",)
    is_ragged = True

    def coerce(self, value: AnyRagged, shape: Size, depth: int) -> object:
        if value._size[: len(shape)] == shape:
            return value
        if not value._size:  # a single row, whose leading dimensions become the batch size
            return coerce(value._row(), shape, depth)
        raise ValueError(
            f"expected ragged rows for batch size {tuple(shape)}, got {describe(value)}. Give it "
            "one row for each, or wrap a value that is the same for all rows in Const"
        )

    def count_rows(self, value: AnyRagged, depth: int) -> int:
        return value._size[0] if value._size else NOT_A_BATCH

    def unwrap(self, value: AnyRagged) -> object:
        return value if value._size else value._row()

    def describe(self, value: AnyRagged) -> str:
        return self.summary(value)

    def summary(self, value: AnyRagged) -> str:
        values = value._values
        sizes = ", ".join(map(str, (*value._size, "*", *values.shape[1:])))
        if value._is_text:
            return f"Ragged(str[{sizes}])"
        dtype, _, notes = summary(values).partition(str(list(values.shape)))
        return f"Ragged({dtype}[{sizes}]{notes})"

    def take(self, value: AnyRagged, rows: RowMap) -> AnyRagged:
        if not rows.is_view:
            return value._copy_of(rows)
        return value._view(rows.metadata(value._starts), rows.metadata(value._stops))

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Join as ragged rows. Return None if any value or cell is None, which needs a list."""
        cells = chain(values, *[value.cells() for value in values if isinstance(value, Column)])
        return None if any(map(is_none, cells)) else join_ragged(values, join)

    def map_inside(
        self, value: AnyRagged, visit: Visit, others: Sequence[object], depth: int
    ) -> object:
        """Apply `visit` once to the packed values, or to each string if it wants strings."""
        if value._is_text and not visit.wants_only_arrays and visit.wanted(""):
            texts = [as_ragged(each, value._size).tolist() for each in (value, *others)]
            cells = [checked_cells(each, value._size) for each in texts]
            return from_rows([visit.fn(*row) for row in zip(*cells, strict=True)], value._size)
        if not visit.wanted(value._values):
            return value
        values, offsets = value._packed()
        mapped = map_inside(values, visit, [_paired(value, other) for other in others], depth)
        if mapped is values:
            return value
        if not (is_array(mapped) and mapped.shape[:1] == values.shape[:1]):
            raise ValueError(
                f"expected the function to return one result for each of the {len(values)} values "
                f"of the ragged rows, got {describe(mapped)}. For one result per row, use "
                "Ragged.reduce"
            )
        result = value._with_packed(mapped, offsets)
        # If `_packed` gathered a copy, `sharing` could not tell later that `fn` made a view.
        result._would_share = value._offsets is None and may_overlap(values, mapped)
        return result

    def clone(self, value: AnyRagged, memo: Memo | None, depth: int) -> AnyRagged:
        if value._offsets is None or not value._is_checked:
            return self.lazy_copy(value, None)
        return value._with_packed(cast(Array, clone_value(value._values, memo)), value._offsets)

    def equal(self, value: AnyRagged, other: object, depth: int) -> bool:
        return isinstance(other, Ragged) and value == other

    def plan_write(self, value: AnyRagged, new: object, write: Write) -> None:
        """Plan a write in one of three ways, which `write.lengths` chooses.

        With "same", the elements are overwritten in place, so each row must keep its length. With
        "any", other lengths replace the storage. With "new", the rows go at the end of a reserve.
        """
        target = value._view(write.rows.metadata(value._starts), write.rows.metadata(value._stops))
        source = _rows_for(target, new, write)
        values, lengths = source._packed()[0], source._lengths()
        like = value._values
        if not len(values):
            values = like[:0]
        elif values.shape[1:] != like.shape[1:] or source._is_text != value._is_text:
            raise ValueError(f"expected rows like those of {describe(value)}, got {describe(new)}")
        values = cast_like(values, like)
        if write.lengths == "new":
            return _plan_growth(value, values, lengths, write)
        expected = target._lengths()
        if write.lengths == "any" and not np.array_equal(lengths, expected):
            return _plan_replacement(value, values, lengths, write)
        repeats = value._offsets is None and is_expanded(value._starts) and value._lengths().any()
        if reason := value._read_only_reason or (repeats and _EXPANDED):
            raise ValueError(f"cannot write in place to these ragged rows: {reason}")
        check_writable(like)
        if (lengths != expected).any():
            odd = first_row(np.asarray(lengths != expected))[1]
            raise ValueError(
                f"expected a row of length {expected[odd]}, got one of {lengths[odd]}. A ragged "
                "row is written in place, so for another length use batch = "
                "batch.with_rows(index, values)"
            )
        index = element_index(target._bounds()[0].reshape(-1), offsets_of(lengths))
        if not write.rows.is_view:  # a row may be named twice, and then the last value wins
            index, last = np.unique(index[::-1], return_index=True)
            values = take_elements(values, len(values) - 1 - last)
        bits = copy_array(as_bits(values))
        write.scatters.append((as_bits(like), to_library_of(like, index), bits))

    def blank(self, value: AnyRagged, ndim: int, shape: Size, fill: Fill) -> AnyRagged:
        shape = shape + value._size[ndim:]
        values: Any = allocate_like(value._values, (0, *value._values.shape[1:]))
        mark_guess(values, is_guess(value._values))
        return value._with_packed(values, np.zeros(prod(shape) + 1, np.int64), shape)

    def reserve(self, value: AnyRagged, capacity: int) -> AnyRagged:
        values, offsets = value._packed()
        reserve = object.__new__(GrowableRagged)
        reserve._template, reserve._row_count = value._new_like(), len(offsets) - 1
        reserve._size = Size((capacity, *value._size[1:]))
        reserve._values = STORED[type(values)].reserve(values, 2 * len(values))
        reserve._offset_buffer = STORED[np.ndarray].reserve(offsets, prod(reserve._size) + 1)
        return reserve

    def first_rows(self, reserve: AnyRagged, count: int) -> AnyRagged:
        assert isinstance(reserve, GrowableRagged)
        shape = Size((count, *reserve._size[1:]))
        offsets, old_count = reserve._offset_buffer[: prod(shape) + 1], reserve._row_count
        offsets[old_count + 1 :] = reserve._offset_buffer[old_count]  # the new rows start empty
        reserve._row_count = prod(shape)
        reserve._view_count += 1
        starts, stops = offsets[:-1].reshape(shape), offsets[1:].reshape(shape)
        view = reserve._template._view(starts, stops, reserve._values)
        view._reserve = reserve
        return view

    def promote_empty(self, value: AnyRagged, shape: Size, new: object, new_shape: Size) -> object:
        """Give empty rows the dtype and trailing shape of `new`, if their dtype may be a guess."""
        values = value._values
        may_be_guess = is_tensor(values) and (values.dtype, values.ndim) == (torch.int64, 1)
        if not may_be_guess or value._lengths().any():
            return None
        rows = as_ragged(new if isinstance(new, Ragged) else unbox(new), new_shape)
        return self.blank(rows, len(rows._size), value._size, lambda _: 0)

    def lengths(self, value: AnyRagged, shape: Size) -> Ndarray:
        return value._lengths()

    def broadcast_rows(self, value: AnyRagged, weights: Tensor) -> object:
        if value._is_text:
            return value
        lengths = value._lengths()
        rows = torch.from_numpy(np.arange(lengths.size).repeat(lengths.reshape(-1)))
        each = expand_trailing(weights, value._size).reshape(-1)[to_device(rows, weights.device)]
        elements = expand_trailing(each, (len(each), *value._values.shape[1:]))
        return value._with_packed(elements, offsets_of(lengths))

    def map_backing_arrays(self, value: AnyRagged, fn: Callable[[Array], Array]) -> AnyRagged:
        """Apply `fn` to the span of the storage that holds these rows, which may be small."""
        if value._offsets is not None:
            mapped = fn(value._values)
            return value if mapped is value._values else value._with_packed(mapped, value._offsets)
        starts, stops = value._bounds()
        first = int(starts.min()) if starts.size else 0
        mapped = fn(part := value._values[first : int(stops.max(initial=0))])
        if mapped is part:
            return value
        return value._view(np.asarray(starts - first), np.asarray(stops - first), mapped)

    def sharing(self, value: AnyRagged, result: object) -> Sharing:
        if result is value:
            return UNCHANGED if value._is_text else VIEW
        return VIEW if _would_share(result) else super().sharing(value, result)

    def as_view_of(self, value: AnyRagged, result: object, visit: Visit | None) -> object:
        if not _would_share(result) or value._contiguous_offsets() is not None:
            return result
        return visit and self.map_backing_arrays(value, lambda array: map_inside(array, visit))

    def lazy_copy(self, value: AnyRagged, shared: list[Array] | None) -> AnyRagged:
        if value._offsets is None and value._contiguous_offsets() is None:
            with torch.enable_grad():
                return compact(value)
        if shared is not None and value._reserve is None:
            return cast(AnyRagged, super().lazy_copy(value, shared))
        offsets = value._offsets
        if offsets is None or not value._is_checked:
            offsets = offsets_of(value._lengths())
        return value._with_packed(clone_keeping_grad(value._packed()[0]), offsets)

    def freeze_process_local(self, value: AnyRagged) -> AnyRagged:
        if len(value._values) and not is_external(value._values):
            value = value._view(value._starts, value._stops)
            value._read_only_reason = _IN_ONE_PROCESS
        return value

    def encode(self, value: AnyRagged, encode: Callable[..., object]) -> object:
        values, offsets = value._packed()
        form = "text" if value._is_text else value._dim
        if isinstance(values, np.ndarray) and form == "text":
            values = values.view(np.uint8)
        return ["ragged", form, encode(value._size), encode(values), encode(offsets)]

    def as_scattered(self, value: AnyRagged, least_bytes: int) -> tuple[Any, ...] | None:
        values = value._values
        if value._offsets is not None or value._read_only_reason or not len(values):
            return None
        if value._lengths().sum() * (values.nbytes // len(values)) < least_bytes:
            return None
        return values, _from_bounds, value._starts, value._stops, value._dim

    def decode(self, tag: str, parts: list[object], shape: Size) -> AnyRagged:
        form, size, values, offsets = cast(tuple[object, Size, Array, Ndarray], parts)
        is_valid_size = isinstance(size, Size) and min((0, *size)) == 0 and len(size) <= 32
        has_arrays = is_numeric(values) and values.ndim and isinstance(offsets, np.ndarray)
        if not (is_valid_size and has_arrays):
            raise ValueError("ragged rows need a shape, an array of values and an array of offsets")
        if offsets.dtype != np.int64 or offsets.shape != (prod(size) + 1,):
            raise ValueError("ragged rows need one more int64 offset than there are rows")
        if offsets.item(0) or offsets.item(-1) != values.shape[0]:
            raise ValueError(f"ragged rows' lengths do not add up to their {len(values)} values")
        is_text = form == "text" and isinstance(values, np.ndarray)
        if is_text and values.dtype == np.uint8 and values.ndim == 1:
            values, form = values.view(TEXT), None
        if not (form is None or (type(form) is int and 0 <= form < values.ndim)):
            raise ValueError(f"{str(form)[:20]!r} is not a known form of ragged rows")
        ragged = blank_rows(form)._set_packed(values, offsets, size)
        if offsets.base is not None and is_file_backed(offsets):
            ragged._is_checked = False
        elif np.count_nonzero(ragged._starts > ragged._stops):
            raise ValueError(OUT_OF_ORDER)
        return ragged


def _from_bounds(values: Array, starts: Ndarray, stops: Ndarray, dim: int | None) -> AnyRagged:
    """Return the rows of `values` between these bounds, as `as_scattered` took them apart."""
    rows = blank_rows(dim)._view(starts, stops, values)
    rows._is_checked = False  # the bounds may lie in a mapped file
    return rows


def _would_share(result: object) -> bool:
    """Return whether `result` is a `Ragged` whose conversion made a view of its input."""
    return isinstance(result, Ragged) and result._would_share


def _paired(value: AnyRagged, other: object) -> Array:
    """Return the packed values of `other`, which must have the same lengths as `value`."""
    rows = _match_jagged_dim(value, as_ragged(other, value._size), other)
    check_same_lengths(value, rows, "the other operand")
    return rows._packed()[0]


def _rows_for(target: AnyRagged, new: object, write: Write) -> AnyRagged:
    """Return `new` as ragged rows, with one row for each row of `target`.

    If `new` is one sample, it is broadcast to all the rows. `write.filled` records that, unless
    `new` is a constant.
    """
    shape, extra = target._size, target._size[len(write.shape) :]
    source = coerce(new, NO_ROWS) if is_jagged(new) or isinstance(new, Ragged) else unbox(new)
    if isinstance(source, Ragged | Column):
        ndim = len(source._size if isinstance(source, Ragged) else source.shape)
    else:
        check_lists(unwrap(source))
        ndim = max(_depth(unwrap(source)) - (0 if target._is_text else target._values.ndim), 0)
        # Empty lists hide how deep `source` is, so go by what the other entries turned out to be.
        if write.saw_rows and not write.saw_sample and holds_rows(source) and not is_array(source):
            ndim = max(ndim, len(shape))
    fills = len(shape) > len(extra) >= ndim and not (write.only_rows and holds_rows(source))
    floats = torch.float64 if family(target._values.dtype) == FLOAT else None
    wanted = extra if fills else shape
    rows = _match_jagged_dim(target, as_ragged(source, wanted, row_join(0, floats)), source)
    if rows._size != wanted:
        raise ValueError(f"expected ragged rows of shape {tuple(shape)}, got {describe(new)}")
    if not fills:
        write.saw_ragged_rows |= len(shape) > len(extra)
        return rows
    if holds_rows(source):
        write.record_fill(is_number=False)
    return rows._view(*[np.broadcast_to(bound, shape) for bound in rows._bounds()])


def _depth(value: object) -> int:
    """Return the number of dimensions of nested lists or an array, going by one item per list."""
    if isinstance(value, (list, tuple)):
        informative = (item for item in value if not isinstance(item, list) or item)
        return 1 + _depth(next(informative, value[0] if value else None))
    return getattr(value, "ndim", 0)


def _plan_growth(value: AnyRagged, values: Array, lengths: Ndarray, write: Write) -> None:
    """Plan writing packed `values` as the last rows of the reserve that `value` is a view of.

    Raises:
        CapacityError: The elements do not fit, and earlier views still use the reserve's storage.
    """
    reserve = cast(GrowableRagged, value._reserve)
    first = reserve._row_count - lengths.size
    offsets = offsets_of(lengths) + reserve._offset_buffer[first]
    start, stop = int(offsets[0]), int(offsets[-1])
    if stop > len(reserve._values):
        if reserve._view_count > 1:
            raise CapacityError
        kind = STORED[type(reserve._values)]
        value._values = reserve._values = kind.reserve(reserve._values[:start], 2 * stop)
    write.assignments += [
        (reserve._values, slice(start, stop), values),
        (reserve._offset_buffer, slice(first, first + len(offsets)), offsets),
    ]


def _plan_replacement(value: AnyRagged, values: Array, lengths: Ndarray, write: Write) -> None:
    """Plan a write that changes lengths, by giving `value` a new storage and new bounds.

    Views of `value` would not follow, so `value` must be a copy that nothing else holds yet.
    """
    starts, stops = (np.array(bound) for bound in value._bounds())
    chosen = write.rows.metadata(np.arange(starts.size).reshape(starts.shape)).reshape(-1)
    offsets = offsets_of(lengths) + len(value._values)
    starts.reshape(-1)[chosen], stops.reshape(-1)[chosen] = offsets[:-1], offsets[1:]
    state = vars(compact(value._view(starts, stops, concatenate([value._values, values]))))
    state = {name: getattr(type(value), name, None) for name in vars(value)} | state
    write.assignments += [(vars(value), name, part) for name, part in state.items()]


register(RaggedKind(), Ragged, GrowableRagged)


# The kinds of torch's jagged tensors, as they are passed in and as they are stored.


class JaggedKind(RaggedKind):
    """The kind of a stored `Jagged`. It acts as a `Ragged`, but is read as a jagged tensor."""

    tags = ()

    def unwrap(self, value: AnyRagged) -> object:
        return cast(Jagged, value).as_torch()

    def unbox(self, value: AnyRagged) -> object:
        return self.unwrap(value) if len(value._size) == 1 else value

    def summary(self, value: AnyRagged) -> str:
        return super().summary(value).replace("Ragged", "jagged")


class JaggedTensorKind(Kind[Tensor]):
    """The kind of a jagged tensor that the user passes in, or that lies in a cell or a constant."""

    is_ragged = True

    def coerce(self, value: Tensor, shape: Size, depth: int) -> object:
        return coerce(from_jagged(value), shape, depth)

    def count_rows(self, value: Tensor, depth: int) -> int:
        return value.shape[0]

    def describe(self, value: Tensor) -> str:
        return f"a jagged tensor of shape {tuple(value.shape)} and dtype {value.dtype}"

    def clone(self, value: Tensor, memo: Memo | None, depth: int) -> Tensor:
        return value.clone()

    def equal(self, value: Tensor, other: object, depth: int) -> bool:
        if not is_jagged(other):
            return False
        ours, theirs = from_jagged(value), from_jagged(cast(Tensor, other))
        return ours._dim == theirs._dim and ours == theirs

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        return KINDS[Jagged].join(values, types, join)


register(JaggedKind(), Jagged)
KINDS.overrides.append((is_jagged_type, JaggedTensorKind()))
