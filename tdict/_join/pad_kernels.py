"""The code that sizes and fills padded arrays, for samples, batches and ragged rows.

`pad_entry` is the entry point. Throughout, `left` puts the padding before the data, and dimensions
are counted in one row, without the batch dimensions.
"""

from collections.abc import Sequence
from math import prod
from typing import Final, cast

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import (
    Array,
    Ndarray,
    is_array,
    is_tensor,
    to_device,
    to_tensor,
)
from .._arrays.dtypes import default_dtype, number_family
from .._arrays.kernels import sequence_mask
from .._arrays.segments import offsets_of, pad_segments
from .._kinds.column_storage import LIST_TYPES
from .._kinds.dense import has_subclass, restore_subclass, would_lose_attributes
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, Ragged
from .._kinds.ragged.unpacked import (
    LARGE_SAMPLE,
    UnpackedArrays,
    UnpackedLists,
    UnpackedRagged,
    as_unpacked,
)
from .._tree.casting import fill_value, is_guess, mark_guess
from .._tree.errors import first_mismatch
from .._tree.kind import Join
from .._tree.node import Path
from .._tree.stored_kind import STORED
from .._tree.values import describe, types_of, unwrap
from .pad_options import FLAG_TYPES, PadRule, Pads, Side

# A row with this many elements is filled only where it has no data, which halves the writing.
_LARGE_ROW: Final = 16 * LARGE_SAMPLE


def _nested_mask(lengths_by_depth: list[Ndarray], sizes: Sequence[int], left: bool) -> Ndarray:
    """Return a mask that is true on the data of nested lists that are padded to `sizes`."""
    is_data = sequence_mask(lengths_by_depth[0], sizes[0], left)
    for lengths, size in zip(lengths_by_depth[1:], sizes[1:], strict=False):
        deeper = np.zeros((*is_data.shape, size), bool)
        deeper[is_data] = sequence_mask(lengths, size, left)
        is_data = deeper
    return is_data


def _unpack(rows: Sequence[object] | AnyRagged, rule: PadRule, join: Join) -> UnpackedRagged | None:
    """Return `rows` unpacked, and truncated if `rule` asks for that.

    Return None if the rows are not sequences of numbers with the same number of dimensions.
    """
    no_lengths = np.zeros(0, np.int64)
    if isinstance(rows, Ragged):
        if access.is_text(rows):
            return None
        if not access.jagged_dim(rows) and rule.dims in ((0,), (-access.storage_of(rows).ndim,)):
            return _unpack_ragged(rows, rule)
        if not len(flat := access.flatten_rows(rows)):
            return UnpackedLists([no_lengths], to_tensor(access.packed(flat)[0]))
        rows = list(map(unwrap, STORED[type(flat)].unbind(flat, access.batch_size_of(flat))))
    if rule.truncate and min(rule.dims) >= 0:
        lengths = dict(zip(rule.dims, rule.lengths, strict=True))
        rows = [_cut_row(row, lengths, rule.truncate) for row in rows]
    unpacked = as_unpacked(rows, types_of(rows), join)
    if isinstance(unpacked, UnpackedLists) and unpacked.dtype is None:
        # Lists that are all empty do not show how deep they go, so believe the rule.
        missing = max(max(rule.dims) + 1, -min(rule.dims)) - len(unpacked.longest)
        unpacked = UnpackedLists(unpacked.lengths_by_depth + [no_lengths] * missing)
    if unpacked is not None and rule.truncate and min(rule.dims) < 0:
        return _unpack(rows, rule.replace(dims=_dims_in(rule, len(unpacked.longest))), join)
    return unpacked


def _unpack_ragged(rows: AnyRagged, rule: PadRule) -> UnpackedLists:
    if rule.truncate:
        (length,), is_right = rule.lengths, rule.truncate == "right"
        keeps_start = is_right or not length  # a start of -0 would keep the whole row
        rows = rows.slice_rows(stop=length) if keeps_start else rows.slice_rows(start=-length)
    return UnpackedLists([access.lengths_of(rows).ravel()], to_tensor(access.packed(rows)[0]))


def _cut_row(row: object, lengths: dict[int, int], side: Side, dim: int = 0) -> object:
    """Return an array or nested lists, cut on `side` to at most `lengths`.

    `lengths` has the limit by dimension. `dim` is the number of the first dimension of `row`, which
    is above 0 in the recursion. Any other value is returned as it is.
    """

    def span(dim: int, size: int) -> slice:
        length = lengths.get(dim, size)
        return slice(length) if side == "right" else slice(max(size - length, 0), None)

    if is_array(row):
        spans = tuple(span(dim + inner, size) for inner, size in enumerate(row.shape))
        return row[spans] if spans else row
    if not isinstance(row, (*LIST_TYPES, tuple)) or dim > max(lengths):
        return row
    kept = row[span(dim, len(row))]
    if dim == max(lengths):
        return kept
    return [_cut_row(item, lengths, side, dim + 1) for item in kept]


def _dims_in(rule: PadRule, ndim: int) -> tuple[int, ...]:
    """Return `rule.dims` as non-negative dimensions of a row that has `ndim` of them."""
    dims = tuple(dim % ndim for dim in rule.dims if -ndim <= dim < ndim)
    if len(set(dims)) < len(rule.dims):
        raise ValueError(
            f"Pad(dim={rule.dims}) does not fit samples of {ndim} dimensions. It counts in one "
            "sample, without the batch dimension"
        )
    return dims


def _padded_sizes(rows: UnpackedRagged, rule: PadRule, noun: str) -> list[int]:
    """Return the shape of one padded row. Raise ValueError if a row exceeds `rule.lengths`."""
    sizes = list(rows.longest)
    for i, dim in enumerate(_dims_in(rule, len(sizes))):
        if rule.lengths and sizes[dim] > rule.lengths[i]:
            raise ValueError(
                f"{noun} {_sizes_in(rows, dim).argmax()} has size {sizes[dim]} in dimension {dim}, "
                f'and the length to pad to is {rule.lengths[i]}. Raise it, or pass truncate="right"'
                ' or "left"'
            )
        sizes[dim] = rule.lengths[i] if rule.lengths else sizes[dim]
        sizes[dim] += -sizes[dim] % rule.multiples[i] if rule.multiples else 0
    return sizes


def _sizes_in(rows: UnpackedRagged, dim: int) -> Ndarray:
    """Return each row's size in `dim`, which is the largest size if the row's lists differ."""
    outer = rows.lengths_by_depth if isinstance(rows, UnpackedLists) else []
    inner = rows.inner if isinstance(rows, UnpackedLists) else rows
    if dim < len(outer):
        sizes = outer[dim]
    elif isinstance(inner, UnpackedArrays):  # an empty list lacks the later dimensions
        at = dim - len(outer)
        sizes = np.array([shape[at] if at < len(shape) else 0 for shape in inner.shapes])
    else:
        return np.full(len(rows.lengths), rows.longest[dim])
    for lengths in reversed(outer[:dim]):
        sizes = np.array([part.max(initial=0) for part in np.split(sizes, lengths.cumsum()[:-1])])
    return sizes


def check_dim_is_named(rule: PadRule, ndim: int) -> None:
    """Raise if a mask or a size is asked for, and a row has several dimensions to choose from."""
    needs_dim = rule.mask or rule.lengths or max(rule.multiples, default=1) > 1
    if needs_dim and rule.assumes_dim and ndim > 1:
        raise ValueError(
            f"a mask, a length or a multiple needs dim, since a sample has {ndim} dimensions. Give "
            f"this key Pad({rule.value}, dim=...), with dim=0 for a sequence of boxes, frames or "
            "other items, dim=-1 for (channels, time), dim=(-2, -1) for (channels, height, width), "
            "or dim=(0, 1) for (height, width, channels)"
        )


def _check_dims(rows: UnpackedRagged, rule: PadRule, noun: str) -> None:
    """Raise ValueError unless `rule` says how to pad every dimension in which `rows` differ."""
    ndim = len(rows.longest)
    check_dim_is_named(rule, ndim)
    asked = set(_dims_in(rule, ndim))
    if rule.grows_all or rows.ragged_dims <= asked:
        return
    sizes = _sizes_in(rows, dim := min(rows.ragged_dims - asked))
    problem = f"the lists inside a {noun} differ"
    if odd := int((sizes != sizes[0]).argmax()):
        problem = f"{noun} 0 has size {sizes[0]} and {noun} {odd} has {sizes[odd]}"
    meant = rows.ragged_dims if rule.assumes_dim else rows.ragged_dims | asked
    dims = tuple(sorted(each - ndim for each in meant))
    value = f"{rule.value}, " if rule.value else ""
    raise ValueError(
        f"only dim {rule.dims} is to be padded, but {problem} in dimension {dim}. Make them alike, "
        f"or pad with Pad({value}dim={dims if len(dims) > 1 else dims[0]})"
    )


def _pad_value(rule: PadRule, dtype: torch.dtype, path: Path) -> complex:
    """Return the pad value as a number of `dtype`. A rule for all keys pads bools with False."""
    if rule.grows_all and isinstance(rule.value, FLAG_TYPES) and dtype != torch.bool:
        raise TypeError(
            f"pad takes the value to fill with, and {rule.value} suits only booleans. Pass a "
            "number, such as 0, or leave the key out of pad for no padding"
        )
    is_false = dtype == torch.bool and not rule.is_named
    if rule.value and not (rule.is_named or is_false) and "".join(path).endswith("mask"):
        raise ValueError(f"the pad value {rule.value} would go into this mask too. Give pad by key")
    return cast(complex, fill_value(False if is_false else rule.value, dtype))


def pad_rows(rows: UnpackedRagged, rule: PadRule, join: Join) -> tuple[Tensor, Tensor | None]:
    """Return `rows` padded into one tensor, and their mask, which is None unless `rule` asks.

    A row in `join.filled` holds its fill value throughout, and its mask is false.
    """
    _check_dims(rows, rule, join.noun)
    sizes, filled = _padded_sizes(rows, rule, join.noun), join.filled or {}
    dtype = rows.dtype or default_dtype(number_family(type(rule.value)))
    padded = _padded(rows, sizes, dtype, _pad_value(rule, dtype, join.path), rule.left)
    for row, number in filled.items():
        padded[row] = fill_value(number, dtype)
    mark_guess(padded, is_guess(rows if isinstance(rows, UnpackedArrays) else rows.inner))
    return padded, _mask(rows, rule, sizes, list(filled)) if rule.mask else None


def _mask(rows: UnpackedRagged, rule: PadRule, sizes: list[int], filled: list[int]) -> Tensor:
    """Return the mask of `rows`, which are padded to `sizes`. The `filled` rows have no data."""
    dims, left = sorted(_dims_in(rule, len(sizes))), rule.left
    are_leading = dims == list(range(len(dims)))
    if isinstance(rows, UnpackedLists) and are_leading and len(dims) <= len(rows.lengths_by_depth):
        is_data = _nested_mask(rows.lengths_by_depth[: len(dims)], sizes, left)
    else:
        is_data = sequence_mask(_sizes_in(rows, dims[0]), sizes[dims[0]], left)
        for dim in dims[1:]:
            along = sequence_mask(_sizes_in(rows, dim), sizes[dim], left)
            is_data = is_data[..., None] & np.expand_dims(along, tuple(range(1, is_data.ndim)))
    is_data[filled] = False
    return to_device(torch.from_numpy(is_data), rows.device)


def _padded(
    rows: UnpackedRagged, sizes: Sequence[int], dtype: torch.dtype, fill: complex, left: bool
) -> Tensor:
    """Return `rows` in one tensor, in which each has the shape `sizes`."""
    if isinstance(rows, UnpackedArrays):
        is_one_dim = rows.ragged_dims <= {0} and tuple(sizes[1:]) == rows.longest[1:]
        if not is_one_dim or (rows.device.type == "cpu" and prod(rows.longest) >= LARGE_SAMPLE):
            out = torch.empty((len(rows.arrays), *sizes), dtype=dtype, device=rows.device)
            _write_each(rows.arrays, out, fill, left)
            return out
        rows = UnpackedLists([rows.lengths], to_tensor(rows.packed()).to(dtype))
    flat, trailing = rows.inner, tuple(sizes[len(rows.lengths_by_depth) :])
    if is_tensor(flat) and not len(flat):
        flat = flat.reshape(0, *trailing).to(dtype)
    elif is_tensor(flat) and flat.shape[1:] != trailing:
        flat = UnpackedArrays(flat.unbind())
    if isinstance(flat, UnpackedArrays):
        flat = _padded(flat, trailing, dtype, fill, left)
    # The innermost lists are padded first. They are then the elements of the lists around them.
    for lengths, width in reversed([*zip(rows.lengths_by_depth, sizes, strict=False)]):
        offsets = offsets_of(lengths)
        flat = pad_segments(flat, offsets[:-1], offsets[1:], width, fill, left=left)
    return flat


def _write_each(arrays: Sequence[Array], out: Tensor, fill: complex, left: bool) -> None:
    """Copy each array into a corner of its row of `out`, and write `fill` to the rest."""
    fills_each = prod(out.shape[1:]) >= _LARGE_ROW
    if not fills_each:
        out.fill_(fill)
    for i, array in enumerate(arrays):
        place = out[i]
        for dim, (used, size) in enumerate(zip(array.shape, place.shape, strict=False)):
            if used < size:
                if fills_each:
                    place.narrow(dim, 0 if left else used, size - used).fill_(fill)
                place = place.narrow(dim, size - used if left else 0, used)
        if 0 not in array.shape:
            place.copy_(to_tensor(array))


def cannot_pad(values: Sequence[object] | AnyRagged, join: Join) -> ValueError:
    """Return the error for `values` that cannot be padded, naming the first one at fault."""
    if isinstance(values, Ragged):
        return ValueError("text cannot be padded. Tokenise it, or take the key out of pad")
    alone = [as_unpacked([value], {type(value)}, join) for value in values]
    ranks = [0 if rows is None else len(rows.longest) for rows in alone]
    if 0 in ranks:
        problem = f"{join.noun} {ranks.index(0)} has {describe(values[ranks.index(0)])}"
    else:
        problem = join.mismatch(values, first_mismatch(ranks) if len(set(ranks)) > 1 else 0)
    return ValueError(
        "padding needs arrays or lists of numbers with the same number of dimensions, one or "
        f"more, but {problem}. Fix that {join.noun}, give fill= for None, or take the key out of "
        "pad"
    )


def pad_entry(rows: Sequence[object] | AnyRagged, pads: Pads, join: Join) -> object:
    """Pad the rows of the entry at `join.path`, and record any mask in `pads`.

    Args:
        rows: A `Ragged`, or one object for each position in `join.shape`. If that has no
            positions, there may be one stand-in, which gives the result its form.
        pads: The padding options.
        join: The join that the rows belong to.

    Returns:
        The padded tensor, or None if the rows are to be left as they are. That is so if no rule
        applies, or if the rows cannot be padded and `pads` does not name their key.

    Raises:
        ValueError: The rows do not fit the rule, or they are named and cannot be padded.
    """
    if (rule := pads.named(join.path) or pads.others) is None:
        return None
    if isinstance(rows, Ragged) and not access.jagged_dim(rows):
        rule = rule.replace(assumes_dim=False)  # the ragged dimension is meant
    samples = () if isinstance(rows, Ragged) else rows
    is_subclass = has_subclass(types_of(samples))
    if is_subclass and not rule.is_named and would_lose_attributes(samples):
        return None
    # A list that is cut to nothing loses its depth and dtype, so keep one element until the end.
    cuts_to_nothing = rule.truncate is not None and 0 in rule.lengths
    pad_by = rule.replace(lengths=[max(n, 1) for n in rule.lengths]) if cuts_to_nothing else rule
    if (unpacked := _unpack(rows, pad_by, join)) is None:
        if rule.is_named:
            raise cannot_pad(rows, join)
        return None
    shape = access.batch_size_of(rows) if isinstance(rows, Ragged) else join.shape
    result, mask = pad_rows(unpacked, pad_by, join)
    if not prod(shape):
        result, mask = result[:0], None if mask is None else mask[:0]
    if cuts_to_nothing:
        result, mask = _emptied(result, mask, rule)
    if mask is not None:
        pads.masks.append((join.path, rule.mask, mask.view((*shape, *mask.shape[1:]))))
    padded = result if len(shape) == 1 else result.view((*shape, *result.shape[1:]))
    return restore_subclass(padded, samples) if is_subclass else padded


def _emptied(padded: Tensor, mask: Tensor | None, rule: PadRule) -> tuple[Tensor, Tensor | None]:
    """Return padded rows and their mask, cut to size 0 wherever `rule.lengths` is 0."""
    lengths = sorted(zip(_dims_in(rule, padded.ndim - 1), rule.lengths, strict=True))
    for dim_in_mask, (dim, length) in enumerate(lengths):
        if not length:
            padded = padded.narrow_copy(1 + dim, 0, 0)
            mask = None if mask is None else mask.narrow_copy(1 + dim_in_mask, 0, 0)
    return padded, mask
