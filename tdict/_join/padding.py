"""Padding whole entries: `to_padded`, `to_ragged` and `cat(pad=...)`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, TypeGuard, cast

import numpy as np
from torch import Size, Tensor
from torch.compiler import is_compiling

from .._arrays.backend import (
    Array,
    Ndarray,
    allocate_like,
    is_array,
    is_numeric,
    is_tensor,
    to_library_of,
    to_ndarray,
)
from .._arrays.dtypes import NUMPY_DTYPES
from .._arrays.segments import offsets_of, pad_segments, take_elements
from .._kinds.column import join_as_column
from .._kinds.column_storage import Column
from .._kinds.dense import has_subclass
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, PadKeywords, Ragged, from_offsets, from_unpacked
from .._kinds.ragged.kind import as_ragged, join_ragged
from .._kinds.ragged.unpacked import as_unpacked, row_join
from .._ops.keys import exclude
from .._tree.casting import fill_value, is_guess
from .._tree.coerce import as_path, stands_for_any_keys
from .._tree.errors import add_path, suggest
from .._tree.kind import Join
from .._tree.node import Node, Path, untyped
from .._tree.sharing import track_sharing
from .._tree.values import as_ndarray, describe, holds_rows, is_mapping, is_none, types_of, unbox
from .._tree.walk import find, rebuild_with
from .pad_kernels import (
    cannot_pad,
    check_dim_is_named,
    pad_entry,
)
from .pad_options import Pad, PadRule, Pads

# The dtypes whose padding needs no more than `fill_value`. Booleans ignore a bare pad value.
_PLAIN_DTYPES: Final = {d for pair in NUMPY_DTYPES.items() if pair[1].kind in "iuf" for d in pair}


def _replace(node: Node, convert: Callable[[Path, Size, object], object], copies: bool) -> Node:
    """Return a plain batch with the leaves of `node` converted.

    A nested batch loses its class if any leaf under it changes.

    Args:
        node: The batch to convert.
        convert: Gets a leaf's path, the batch size of its node, and the leaf. Returns the new leaf,
            or None to keep the old one.
        copies: True if `convert` never returns a view.
    """

    def on_leaf(path: Path, parent: Node, value: object, _: object) -> object:
        if (new := convert(path, parent._shape, value)) is not None:
            made[path] = new
        return made.get(path, value)

    made: dict[Path, object] = {}
    result = rebuild_with(node, (), on_leaf)
    for path in {leaf[:depth] for leaf in made for depth in range(1, len(leaf))}:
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
    mask_path = () if mask_key is None else as_path(mask_key)
    flags = as_flags(node, mask_path) if mask_path else None
    if flags is not None and flags.ndim != len(find(node, mask_path[:-1])._shape) + 1:
        message = f"expected a mask with one dimension after the batch size, got {flags.shape}"
        raise add_path(ValueError(message), *mask_path)
    stripped: list[Path] = []

    def convert(path: Path, shape: Size, value: object) -> object:
        is_named = path in paths
        is_chosen = not paths or any(path[: len(named)] == named for named in paths)
        if not is_chosen or (path == mask_path and not is_named):
            return None
        if isinstance(value, Ragged):
            return access.as_plain(value) if is_named or not access.jagged_dim(value) else None
        cells = _cells_of(value, shape)
        rows = as_unpacked(cells, types_of(cells), row_join(len(cells))) if cells else None
        if flags is not None:
            if rows is not None and not rows.ragged_dims and rows.longest[0] == flags.shape[-1]:
                value = rows.packed().reshape((*shape, *rows.longest))  # padded lists
            if is_numeric(value) and value.shape[: flags.ndim] == flags.shape:
                stripped.append(path)
                return _strip(value, flags)
            if is_numeric(value) and is_named:
                wanted = f"a shape that starts with the mask's, {flags.shape}"
                raise ValueError(f"expected {wanted}, got {describe(value)}")
        if rows is not None and rows.ragged_dims <= {0}:
            return from_unpacked(rows, shape)
        if is_named and not holds_rows(value):
            raise TypeError(f"expected rows, got {describe(value)}. Leave it out")
        return as_ragged(unbox(value), shape) if is_named else None

    result = _replace(node, convert, copies=False)
    return exclude(result, [mask_path]) if stripped and mask_path not in paths else result


def as_flags(node: Node, path: Path) -> Ndarray:
    """Return the mask at `path` as a boolean ndarray. It must hold booleans, or only 0 and 1."""
    array = mask = find(node, path)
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
        if is_numeric(value):  # once it is a `Ragged`, its first dimension counts as named
            check_dim_is_named(rule, value.ndim - len(shape))
        return _pad_ragged(as_ragged(value, shape), pads, join)

    return pads.finish(_replace(node, convert, copies=True))


def pad_plainly(node: Node, value: object) -> Node | None:
    """Do as `to_padded` does with a bare pad value, on a fast path for a flat minibatch.

    Return None unless each entry is ragged rows of numbers, or a tensor with a number for each row.
    """
    if type(value) not in (int, float) or len(node._shape) != 1 or is_compiling():
        return None
    data, made = dict(node._data), set()
    for key, rows in data.items():
        if type(rows) is Tensor and rows.ndim == 1:
            continue
        if (
            type(rows) is not Ragged
            or (values := access.storage_of(rows)).dtype not in _PLAIN_DTYPES
        ):
            return None
        try:
            (starts, stops), fill = access.bounds_of(rows), fill_value(value, values.dtype)
        except ValueError:  # the general path names the key
            return None
        if (
            starts.ndim != 1
            or not len(starts)
            or is_guess(values)
            or (value and key.endswith("mask"))
        ):
            return None
        lengths = stops - starts
        data[key] = pad_segments(values, starts, stops, lengths.item(lengths.argmax()), fill)
        made.add(id(data[key]))
    result = untyped(data, node._shape)
    return result if len(made) == len(data) else track_sharing(result, node, copied=made)


def _pad_ragged(rows: AnyRagged, pads: Pads, join: Join) -> object:
    """Return `rows` padded to an array of their own library, or None if no rule applies."""
    padded = pad_entry(rows, pads, join)
    return to_library_of(access.storage_of(rows), padded) if is_tensor(padded) else None


def _ragged_to_padded(rows: AnyRagged, value: object, options: Mapping[str, Any]) -> object:
    """Do the work of `Ragged.to_padded`."""
    for name in options.keys() - {field.name for field in dataclasses.fields(Pad)}:
        known = suggest(name, ["value", *PadKeywords.__annotations__], "options")
        raise TypeError(f"Ragged.to_padded has no option {name!r}. {known}")
    pad = value if isinstance(value, Pad) else Pad(cast(complex, value))
    pad = dataclasses.replace(pad, **options)
    if pad.mask:
        raise TypeError(
            "Ragged.to_padded returns one array. For a mask too, write "
            "NestedBatch(ids=rows).to_padded(mask=True)"
        )
    if access.is_text(rows):
        raise TypeError("text cannot be padded. Tokenise it first")
    pads = Pads(pad)
    cast(PadRule, pads.others).is_named = True  # so that booleans get `value` too, and not False
    return _pad_ragged(rows, pads, row_join(0))


access.supply_padding(_ragged_to_padded)


def cat_padded(values: Sequence[object], pads: Pads, join: Join) -> object:
    """Concatenate one key's `values` with their rows padded, and record any mask in `pads`.

    `pads` must have a rule for `join.path`. Return None if the entry is not to be padded.
    """
    rule, ndim = cast(PadRule, pads.named(join.path) or pads.others), len(join.shape)
    if all(map(is_none, values)) or not (rule.is_named or any(map(holds_rows, values))):
        return None
    blocks = [value for value in values if is_numeric(value) and value.ndim > ndim]
    are_dense = len(blocks) == len(values)
    are_objects = [holds_one_object_per_row(value, join.shape) for value in values]
    if not (rule.is_named or are_dense or any(are_objects)) and all(map(is_array, values)):
        return None
    by_row = dataclasses.replace(join, noun="row", filled=_filled_rows(join))
    if all(isinstance(value, Ragged) for value in values):
        return pad_entry(join_ragged(values, join), pads, by_row)
    differ_only_in_length = are_dense and len({block.shape[ndim + 1 :] for block in blocks}) == 1
    if differ_only_in_length and join.shape.numel() and not has_subclass(types_of(blocks)):
        # As a `Ragged`, they need no work for each row.
        check_dim_is_named(rule, blocks[0].ndim - ndim)
        return _pad_ragged(join_ragged(values, join), pads, by_row)
    cells = join_as_column(join).cells()
    if are_dense and not cells:  # a stand-in row keeps the shape, the dtype and the device
        cells = [allocate_like(blocks[0], blocks[0].shape[ndim:])]
    if not rule.is_named and all(type(cell) is tuple for cell in cells):
        return None
    padded = pad_entry(cells, pads, by_row)
    if padded is None and are_dense:
        raise cannot_pad(cells, by_row)
    return like_object_array(padded, cells) if are_dense or all(are_objects) else padded


def _filled_rows(join: Join) -> dict[int, complex]:
    """Return `join.filled` keyed by the position of each joined row, and not by item."""
    if not (filled := join.filled):
        return {}
    items = np.concatenate([np.full(shape, i) for i, shape in enumerate(join.shapes)], join.dim)
    return {row: filled[i] for row, i in enumerate(items.ravel().tolist()) if i in filled}
