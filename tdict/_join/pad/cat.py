"""`cat(pad=...)`: concatenating one entry of batches whose rows differ in width."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import cast

import numpy as np
import torch

from ..._arrays.backend import Array, device_of, is_array, is_numeric, to_library_of
from ..._arrays.dtypes import torch_dtype
from ..._kinds.column.kind import join_as_column
from ..._kinds.dense.promotion import common_dtype, to_common_library
from ..._kinds.dense.subclasses import has_subclass, restore_subclass
from ..._kinds.ragged.array import Ragged
from ..._kinds.ragged.kind import join_ragged
from ..._tree.casting import fill_value
from ..._tree.errors import first_mismatch
from ..._tree.kind import Join
from ..._tree.rowmaps import ALL
from ..._tree.values import holds_rows, is_none, types_of
from .convert import holds_one_object_per_row, like_object_array
from .kernels import check_dims, cut_row, dims_in, pad_entry, pad_value, padded_sizes, write_padded
from .options import PadRule, Pads


def cat_padded(values: Sequence[object], pads: Pads, join: Join) -> object:
    """Concatenate one key's `values` with their rows padded, and record any mask in `pads`.

    `pads` must have a rule for `join.path`. Return None if the entry is not to be padded.
    """
    rule = cast(PadRule, pads.named(join.path) or pads.others)
    ndim = len(join.shape)
    if all(map(is_none, values)) or not (rule.is_named or any(map(holds_rows, values))):
        return None
    if all(is_numeric(value) and value.ndim > ndim for value in values):
        return _cat_blocks(cast(Sequence[Array], values), rule, pads, join)
    are_objects = [holds_one_object_per_row(value, join.shape) for value in values]
    if not (rule.is_named or any(are_objects)) and all(map(is_array, values)):
        return None
    # Some values are lists or ragged, so join their rows first, and then pad row by row.
    are_ragged = all(isinstance(value, Ragged) for value in values)
    rows = join_ragged(values, join) if are_ragged else join_as_column(join).cells()
    if not rule.is_named and not are_ragged and all(type(row) is tuple for row in rows):
        return None
    by_row = dataclasses.replace(join, noun="row", filled=_filled_rows(join))
    padded = pad_entry(rows, pads, by_row) if prod(join.shape) or rule.is_named else None
    return like_object_array(padded, rows) if all(are_objects) else padded


def _filled_rows(join: Join) -> dict[int, complex]:
    """Return `join.filled` keyed by the position of each joined row, and not by item."""
    filled = join.filled or {}
    items = np.concatenate([np.full(shape, i) for i, shape in enumerate(join.shapes)], join.dim)
    return {row: filled[i] for row, i in enumerate(items.ravel().tolist()) if i in filled}


def _cat_blocks(blocks: Sequence[Array], rule: PadRule, pads: Pads, join: Join) -> Array:
    """Concatenate and pad dense arrays, one from each item.

    All the rows of an item have the same shape, so each item is written in a single copy.
    """
    ndim, types, originals = len(join.shape), types_of(blocks), blocks
    blocks = to_common_library(blocks, types, join.noun)
    nonempty = [i for i, shape in enumerate(join.shapes) if prod(shape)] or [0]
    ranks = [blocks[i].ndim - ndim for i in nonempty]
    if len(set(ranks)) > 1:
        odd = join.mismatch(blocks, nonempty[first_mismatch(ranks)], nonempty[0])
        raise ValueError(f"padding needs the same number of dimensions, but {odd}. Reshape them")
    dims = [ndim + dim for dim in dims_in(rule, ranks[0])]
    if rule.truncate:
        lengths = dict(zip(dims, rule.lengths, strict=True))
        blocks = [cast(Array, cut_row(block, lengths, rule.truncate)) for block in blocks]
    by_dim = list(zip(*[blocks[i].shape[ndim:] for i in nonempty], strict=True))

    def differ(dim: int) -> str:
        odd, sizes = first_mismatch(by_dim[dim]), by_dim[dim]
        return (
            f"the rows of item {nonempty[0]} have size {sizes[0]} "
            f"and those of item {nonempty[odd]} have {sizes[odd]}"
        )

    def longest_in(dim: int) -> str:
        return f"{join.noun} {nonempty[by_dim[dim].index(max(by_dim[dim]))]}"

    ragged_dims = {dim for dim, sizes in enumerate(by_dim) if len(set(sizes)) > 1}
    longest = tuple(map(max, by_dim))
    check_dims(ragged_dims, len(longest), rule, differ)
    shape = (*join.shape, *padded_sizes(longest, rule, longest_in))
    dtype = torch_dtype(common_dtype(blocks, join, ignore_empty=True))
    out = torch.empty(shape, dtype=dtype, device=device_of(blocks[0]))
    spanned = [*range(ndim), *sorted(dims)]
    mask = out.new_zeros([shape[d] * bool(rule.mask) for d in spanned], dtype=torch.bool)
    edges = [0, *accumulate(size[join.dim] for size in join.shapes)]
    for i in nonempty:
        rows = (*[ALL] * join.dim, slice(edges[i], edges[i + 1]))
        if join.filled and i in join.filled:
            out[rows] = fill_value(join.filled[i], dtype)
            continue
        write_padded(out[rows], blocks[i], pad_value(rule, dtype), rule.left)
        if rule.mask:
            real = mask.new_ones(()).expand([blocks[i].shape[d] for d in spanned])
            write_padded(mask[rows], real, None, rule.left)
    if rule.mask:
        pads.masks.append((join.path, rule.mask, mask))
    if has_subclass(types):
        return restore_subclass(out, originals)
    return to_library_of(blocks[0], out)
