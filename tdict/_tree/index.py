"""Parsing a user's index into a row map, which all the leaves then share."""

from collections.abc import Sequence
from types import EllipsisType
from typing import cast

import numpy as np
import torch
from torch import Size, SymInt, Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._arrays.backend import Ndarray, to_ndarray, to_tensor
from .._arrays.dtypes import BOOL, INTEGER, family
from .._arrays.torch_private import is_transformed
from .coerce import as_int, require_rows
from .node import NO_ROWS, Node
from .rowmaps import ALL, Gather, Selection, View, gathered_shape
from .values import check_lists, describe, is_table_column, read_table_column

# One dimension of an index. A tensor holds int64 or bool.
Part = int | slice | EllipsisType | Tensor | None


def out_of_range(index: int, shape: Size, dim: int = 0) -> IndexError:
    """Return the error for an `index` that is outside dimension `dim` of the batch size `shape`."""
    size = shape[dim]
    fix = f"Use {-size} to {size - 1}" if size else "That dimension is empty"
    return IndexError(
        f"index {index} is out of range for dimension {dim} of batch size {tuple(shape)}. {fix}"
    )


def slice_head(index: slice, size: int) -> Size:
    """Return `(n,)`, where `n` is the number of rows that a forward slice takes out of `size`."""
    # range() would fix a symbolic size, and so compile again for each new one.
    if is_dynamo_compiling() or SymInt in (type(size), type(index.start), type(index.stop)):
        return torch.empty(size, device="meta")[index].shape
    return Size((len(range(size)[index]),))


def parse_index(node: Node, index: object) -> View | Gather | Selection:
    """Check `index` against the batch size of `node`, and return its row map."""
    shape = node._shape
    if shape and (type(index) is bool or (type(index) is tuple and bool in map(type, index))):
        raise TypeError(
            "the index is one bool, which comparing a whole list or Ragged gives. For one flag per "
            "row, write np.asarray(batch[key]) != value, or for two Ragged [x == y for x, y in "
            "zip(a.tolist(), b.tolist())]. To add a dimension, index with None"
        )
    if type(index) is tuple and len(index) != 1:
        return _parse_parts(node, [_normalise(part) for part in index])
    part = _normalise(index[0] if type(index) is tuple else index)
    if shape and isinstance(part, Tensor) and part.ndim == 1:
        if part.dtype == torch.bool:
            (part,) = _mask_rows(part, shape, 0)
        elif _is_readable(part):
            part = _in_range(part, shape, 0)
        gather = Gather(shape, part)
        gather.readable = _is_readable(part)
        return gather
    if shape and type(part) is int and -shape[0] <= part < shape[0]:
        return View(shape, part, NO_ROWS)
    if shape and type(part) is slice and (part.step is None or part.step > 0):
        return View(shape, part, slice_head(part, shape[0]))
    return _parse_parts(node, [part])


def index_arrays(node: Node, index: object) -> tuple[Ndarray, ...]:
    """Return `index` as checked row numbers on the host, with one array for each batch dimension.

    `index` has an int, an integer array or a mask for each dimension, or one slice.
    """
    shape, arrays = node._shape, list[Tensor]()
    is_flat_list = type(index) is list and index and type(index[0]) is int
    if len(shape) == 1 and (is_flat_list or type(index) in (int, np.ndarray)):
        rows = np.asarray(index)
        is_plain = rows.dtype == np.int64 and rows.size
        if is_plain and rows.view(np.uint64).max() < shape[0]:  # negatives become huge
            return (rows,)
    parts = [_normalise(part) for part in (index if type(index) is tuple else (index,))]
    if sum(map(_dims_used, parts)) != len(shape) or (len(parts) > 1 and slice in map(type, parts)):
        raise IndexError(
            f"expected an array of row numbers for each dimension of batch size {tuple(shape)}, "
            f"got {describe(index)}. For two dimensions, pass a tuple such as (steps, envs)"
        )
    for part in parts:
        if isinstance(part, slice):
            part = _index_tensor(range(shape[0])[part])
        elif isinstance(part, int):
            part = torch.tensor(part, device="cpu")
        elif not isinstance(part, Tensor) or not part.ndim:
            raise _bad_index(part)
        if part.dtype == torch.bool:
            arrays += _mask_rows(part.cpu(), shape, len(arrays))
        else:
            arrays.append(_in_range(part.cpu(), shape, len(arrays)))
    gathered_shape(shape, arrays)  # raises unless they can be broadcast
    return tuple(map(to_ndarray, arrays))


def _is_readable(rows: Tensor) -> bool:
    """Return whether the values can be read without waiting for a device or breaking a graph."""
    return not is_compiling() and rows.is_cpu and not is_transformed(rows)


def _normalise(part: object) -> Part:
    """Convert one dimension of an index to a `Part`."""
    if isinstance(part, Tensor):
        if part.dtype == torch.int64 and part.ndim:
            return part
    elif part is None or part is ...:
        return part
    elif isinstance(part, (bool, np.bool_)):
        return torch.tensor(bool(part), device="cpu")
    elif isinstance(part, (list, tuple, range, np.ndarray)):
        part = _index_tensor(part)
    elif not isinstance(part, (int, slice)) and is_table_column(part):
        rows = read_table_column(part)
        if isinstance(rows, list) and None in rows:
            raise ValueError(
                f"row {rows.index(None)} of the index is missing. Fill or drop its nulls first"
            )
        part = _index_tensor(rows)
    else:
        return _normalise_basic(part)
    found = family(part.dtype)
    if found == BOOL:
        return part
    if found != INTEGER:
        raise _bad_index(part)
    if part.dtype == torch.uint8 and part.ndim:
        raise TypeError(
            "a uint8 index is a mask to torch but row numbers to NumPy. Convert it to bool or int64"
        )
    return part.long() if part.ndim else cast(int, part.item())


def _normalise_basic(part: object) -> int | slice:
    try:
        if not isinstance(part, slice):
            return as_int(part)
        bounds = [None if n is None else as_int(n) for n in (part.start, part.stop, part.step)]
    except TypeError:
        raise _bad_index(part) from None
    if bounds[2] == 0:
        raise ValueError("a slice step cannot be zero")
    return slice(*bounds)


def _index_tensor(part: Sequence[object] | Ndarray) -> Tensor:
    if not isinstance(part, np.ndarray) and (not part or is_dynamo_compiling()):
        return torch.tensor(part, dtype=None if part else torch.int64, device="cpu")
    check_lists(part)
    try:
        array = np.asarray(part)
    except ValueError:
        raise _bad_index(part) from None
    if array.dtype.kind not in "biu":
        raise _bad_index(part)
    if array.dtype == np.uint64:
        array = np.asarray(np.minimum(array, np.uint64(2**63 - 1)))  # or it would turn negative
    return to_tensor(array)


def _bad_index(part: object) -> TypeError:
    return TypeError(
        f"cannot index a batch with {describe(part)}. Pick an entry with a string or a tuple of "
        "strings, several with select(), and rows with ints, slices, integer arrays or masks"
    )


def _in_range(rows: Tensor, shape: Size, dim: int) -> Tensor:
    """Check row numbers against dimension `dim`, and return them counted from zero."""
    if not rows.numel():
        return rows
    least, most = torch.aminmax(rows)
    low, high, size = least.item(), most.item(), shape[dim]
    if high >= size or low < -size:
        raise out_of_range(int(high if high >= size else low), shape, dim)
    return rows % size if low < 0 else rows


def _mask_rows(mask: Tensor, shape: Size, dim: int) -> tuple[Tensor, ...]:
    """Return row numbers for each dimension of a mask that starts at dimension `dim`."""
    expected = shape[dim : dim + mask.ndim]
    if mask.shape != expected:
        raise IndexError(
            f"expected a mask of shape {tuple(expected)} for batch size {tuple(shape)}, got "
            f"{tuple(mask.shape)}. Give one flag per row"
        )
    return mask.nonzero(as_tuple=True)


def _dims_used(part: Part) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.ndim
    return 0 if part is None or part is ... else 1


def _parse_parts(node: Node, parts: list[Part]) -> Selection:
    """Return the row map for any index. `Selection` explains its three steps."""
    shape = node._shape
    used = sum(_dims_used(part) for part in parts)
    if used > len(shape):
        require_rows(node)
        raise IndexError(
            f"the index has {used} dimensions, but the batch size is {tuple(shape)}. An index "
            "never reaches past the batch dimensions: index the entry itself, or use apply()"
        )
    if sum(part is ... for part in parts) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    basic: list[int | slice | None] = []
    flips: list[int] = []
    advanced: list[Tensor | slice] = []
    dim = 0
    for part in parts:
        width = len(shape) - used if part is ... else _dims_used(part)
        if part is ...:
            basic += [ALL] * width
            advanced += [ALL] * width
        elif part is None:
            basic.append(None)
            advanced.append(ALL)
        elif isinstance(part, slice):
            if part.step is not None and part.step < 0:
                flips.append(len(advanced))
                rows = range(shape[dim])[part][::-1]
                part = slice(rows.start, rows.stop, rows.step) if rows else slice(0, 0)
            basic.append(part)
            advanced.append(ALL)
        elif not isinstance(part, Tensor):
            if not -shape[dim] <= part < shape[dim]:
                raise out_of_range(part, shape, dim)
            basic.append(part)
        elif part.dtype != torch.bool:
            basic.append(ALL)
            advanced.append(_in_range(part, shape, dim) if _is_readable(part) else part)
        elif width:
            basic += [ALL] * width
            advanced += _mask_rows(part, shape, dim)
        else:  # a lone True or False adds a dimension, of one row or of none
            basic.append(None)
            advanced.append(torch.zeros(int(part), dtype=torch.int64, device="cpu"))
        dim += width
    return Selection(shape, basic, flips, advanced)
