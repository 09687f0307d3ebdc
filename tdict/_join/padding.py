"""Padding whole entries: `to_padded`, `to_ragged` and `cat(pad=...)`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from math import prod
from typing import Any, Final, TypeGuard, cast

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from .._arrays.backend import (
    Array,
    Ndarray,
    device_of,
    is_array,
    is_numeric,
    is_tensor,
    to_library_of,
    to_ndarray,
)
from .._arrays.dtypes import NUMPY_DTYPES, torch_dtype
from .._arrays.segments import offsets_of, take_elements
from .._kinds.arrays import common_dtype, to_common_library
from .._kinds.column import join_as_column
from .._kinds.column_storage import Column
from .._kinds.dense import has_subclass, restore_subclass
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, PadKeywords, Ragged, from_offsets, from_unpacked
from .._kinds.ragged.kind import as_ragged, join_ragged
from .._kinds.ragged.unpacked import as_unpacked, row_join
from .._ops.keys import exclude
from .._tree.casting import fill_value
from .._tree.coerce import as_path, stands_for_any_keys
from .._tree.errors import add_path, first_mismatch, suggest
from .._tree.kind import Join
from .._tree.node import Node, Path, untyped
from .._tree.rowmaps import ALL
from .._tree.sharing import track_sharing
from .._tree.values import as_ndarray, describe, holds_rows, is_mapping, is_none, types_of, unbox
from .._tree.walk import find, rebuild_with
from .pad_kernels import (
    check_dim_is_named,
    check_dims,
    cut_row,
    dims_in,
    pad_entry,
    pad_value,
    padded_sizes,
    write_padded,
)
from .pad_options import Pad, PadRule, Pads

# `to_ragged` and `to_padded`, which convert between lists, `Ragged` and padded arrays.

# The dtypes whose padding needs no more than `fill_value`. Booleans ignore a bare pad value.
_PLAIN_DTYPES: Final = {d for pair in NUMPY_DTYPES.items() if pair[1].kind in "iuf" for d in pair}


def _replace(node: Node, convert: Callable[[Path, Size, Any], object], copies: bool) -> Node:
    """Return a plain batch with the leaves of `node` converted.

    A nested batch loses its class if any leaf under it changes.

    Args:
        node: The batch to convert.
        convert: Gets a leaf's path, the batch size of its node, and the leaf. Returns the new leaf,
            or None to keep the old one.
        copies: True if `convert` never returns a view.
    """

    def on_leaf(path: Path, parent: Node, value: object, _: object) -> object:
        new = convert(path, parent._shape, value)
        if new is None:
            return value
        made[path] = new
        return new

    made: dict[Path, object] = {}
    result = rebuild_with(node, (), on_leaf)
    changed = {path[:depth] for path in made for depth in range(1, len(path))}
    for path in changed:
        if is_mapping(parent := find(result, path)):
            plain = untyped(parent._data, parent._shape, nested=True)
            find(result, path[:-1])._data[path[-1]] = plain
    copied_ids = set(map(id, made.values())) if copies else ()
    return track_sharing(untyped(result._data, result._shape), node, copied=copied_ids)


def holds_one_object_per_row(value: object, shape: Size) -> TypeGuard[Ndarray]:
    """Return whether `value` is an ndarray of objects with the dimensions of the batch size.

    Ray Data and pandas hold ragged rows that way, so such an entry is padded like a list column.
    """
    return isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim == len(shape)


def like_object_array(padded: object, cells: Iterable[object]) -> object:
    """Return the padded `cells` of an ndarray as an ndarray again, unless they are tensors."""
    return to_ndarray(padded) if is_tensor(padded) and not any(map(is_tensor, cells)) else padded


def _cells_of(value: object, shape: Size) -> Sequence[object] | None:
    """Return the cells of a list column or an ndarray of objects, and None for other values."""
    if holds_one_object_per_row(value, shape):
        return list(value.flat)
    return value.cells() if isinstance(value, Column) else None


def to_ragged(node: Node, keys: Sequence[object], mask_key: object) -> Node:
    """Return a plain batch with entries of `node` converted to `Ragged`.

    Args:
        node: The batch to convert.
        keys: The keys or paths to convert. If there are none, all suitable entries are converted.
        mask_key: The key of a mask that is true on data, or None. Entries whose shape starts with
            the mask's shape lose their padding. The mask is then dropped, unless `keys` names it.
    """
    paths = [as_path(key) for key in keys]
    if stands_for_any_keys(node):
        return untyped({}, node._shape)
    for path in paths:
        find(node, path)
    mask_path = None if mask_key is None else as_path(mask_key)
    flags = None if mask_path is None else as_flags(node, mask_path)
    mask_shape = None if mask_path is None else find(node, mask_path[:-1])._shape
    if flags is not None and flags.ndim != len(mask_shape or ()) + 1:
        message = (
            f"expected a mask with one dimension after the batch size, got shape {flags.shape}"
        )
        raise add_path(ValueError(message), *mask_path or ())

    stripped: list[Path] = []

    def convert(path: Path, shape: Size, value: object) -> object:
        is_named = path in paths
        if (paths and not any(path[: len(p)] == p for p in paths)) or (
            path == mask_path and not is_named
        ):
            return None
        if isinstance(value, Ragged):
            return access.as_plain(value) if is_named or not access.jagged_dim(value) else None
        cells = _cells_of(value, shape)
        if flags is not None and cells:
            lists = as_unpacked(cells, types_of(cells), row_join(len(cells)))
            if lists is not None and not lists.ragged_dims and lists.longest[0] == flags.shape[-1]:
                value = lists.packed().reshape((*shape, *lists.longest))  # padded lists
        if flags is not None and is_numeric(value):
            if value.shape[: flags.ndim] == flags.shape:
                stripped.append(path)
                return _strip(value, flags)
            if is_named:
                raise ValueError(
                    f"expected a shape that starts with the mask's, {flags.shape}, got "
                    f"{describe(value)}"
                )
        elif is_named:
            if not holds_rows(value):
                raise TypeError(f"expected rows, got {describe(value)}. Leave it out")
            return as_ragged(unbox(value), shape)
        elif cells:
            unpacked = as_unpacked(cells, types_of(cells), row_join(len(cells)))
            if unpacked is not None and unpacked.ragged_dims <= {0}:
                return from_unpacked(unpacked, shape)
        return None

    result = _replace(node, convert, copies=False)
    return exclude(result, [mask_path]) if stripped and mask_path not in paths else result


def as_flags(node: Node, path: Path) -> Ndarray:
    """Return the mask at `path` as a boolean ndarray. It must hold booleans, or only 0 and 1."""
    mask = find(node, path)
    array = mask
    with suppress(ValueError):
        if isinstance(mask, Column):  # tokenizers return masks as lists
            array = as_ndarray(mask.rows)
        elif holds_one_object_per_row(mask, find(node, path[:-1])._shape):
            array = as_ndarray(mask.tolist())
    flags = to_ndarray(array) if is_numeric(array) else None
    if flags is None or (flags.dtype != bool and not ((flags == 0) | (flags == 1)).all()):
        message = f"expected a dense mask of booleans, or of 0 and 1, got {describe(mask)}"
        raise add_path(ValueError(message), *path)
    return flags.astype(bool, copy=False)


def _strip(array: Array, flags: Ndarray) -> AnyRagged:
    """Return the elements of `array` where `flags` is true, ragged in the last dim of `flags`."""
    flat = array.reshape((flags.size, *array.shape[flags.ndim :]))
    values = take_elements(flat, np.flatnonzero(flags))
    return from_offsets(values, offsets_of(np.asarray(flags.sum(-1))), Size(flags.shape[:-1]))


def to_padded(node: Node, pads: Pads) -> Node:
    """Return a plain batch with the entries of `node` padded as `pads` asks, and any masks.

    A rule for all keys pads `Ragged` entries, and cells that are numeric sequences. A dense entry
    is padded only if `pads` names it.
    """
    if stands_for_any_keys(node):
        return untyped({}, node._shape)
    pads.resolve_names([node], len(node._shape))

    def convert(path: Path, shape: Size, value: object) -> object:
        join = Join(0, True, "row", (), shape, False, (), path=path)  # noqa: FBT003
        if isinstance(value, Ragged):
            return _pad_ragged(value, pads, join)
        rule = pads.named(path)
        if (cells := _cells_of(value, shape)) is not None:
            may_pad = rule or not all(type(cell) is tuple for cell in cells)
            padded = pad_entry(cells, pads, join) if may_pad else None
            return like_object_array(padded, cells) if is_array(value) else padded
        if rule is None or is_none(value):
            return None
        rows = as_ragged(value, shape)
        if is_numeric(value):  # once it is a `Ragged`, its first dimension counts as named
            check_dim_is_named(rule, value.ndim - len(shape))
        padded = pad_entry(rows, pads, join)
        return to_library_of(value, padded) if is_array(value) and is_tensor(padded) else padded

    return pads.finish(_replace(node, convert, copies=True))


def pad_gathered(node: Node, value: object) -> Node | None:
    """Do as `to_padded` does with a bare pad value, on a fast path for a new minibatch.

    Return None unless each entry is wide rows of numbers, or a tensor with one number for each row.
    """
    if type(value) not in (int, float) or len(node._shape) != 1 or is_compiling():
        return None
    data, made = dict(node._data), set()
    for key, rows in data.items():
        if type(rows) is Tensor and rows.ndim == 1:
            continue
        wide = access.wide_rows(rows) if type(rows) is Ragged else None
        if wide is None or (dtype := wide.values.dtype) not in _PLAIN_DTYPES:
            return None
        try:
            data[key] = padded = wide.padded(fill_value(value, dtype))
        except ValueError:  # the general path names the key
            return None
        if padded is None:
            return None
        made.add(id(padded))
    result = untyped(data, node._shape)
    return result if len(made) == len(data) else track_sharing(result, node, copied=made)


def _pad_ragged(rows: AnyRagged, pads: Pads, join: Join) -> object:
    """Return `rows` padded to an array of their own library, or None if no rule applies."""
    padded = pad_entry(rows, pads, join)
    values = wide.values if (wide := access.wide_rows(rows)) else access.storage_of(rows)
    is_numpy = is_tensor(padded) and not is_tensor(values)
    return to_ndarray(cast(Array, padded)) if is_numpy else padded


def _ragged_to_padded(rows: AnyRagged, value: Any, options: dict[str, Any]) -> object:
    """Do the work of `Ragged.to_padded`."""
    for name in options.keys() - {field.name for field in dataclasses.fields(Pad)}:
        known = suggest(name, ["value", *PadKeywords.__annotations__], "options")
        raise TypeError(f"Ragged.to_padded has no option {name!r}. {known}")
    pad = dataclasses.replace(value, **options) if isinstance(value, Pad) else Pad(value, **options)
    if pad.mask:
        raise TypeError(
            "Ragged.to_padded returns one array. For a mask too, write "
            "NestedBatch(ids=rows).to_padded(mask=True)"
        )
    if access.is_text(rows):
        raise TypeError("text cannot be padded. Tokenise it first")
    shape = access.batch_size_of(rows)
    join = Join(0, True, "row", (), shape, False, ())  # noqa: FBT003
    pads = Pads(pad)
    cast(PadRule, pads.others).is_named = True  # so that booleans get `value` too, and not False
    return _pad_ragged(rows, pads, join)


access.supply_padding(_ragged_to_padded)


# `cat(pad=...)`: concatenating one entry of batches whose rows differ in width.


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
