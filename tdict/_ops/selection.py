"""Parsing an index, once, into a form that tensors, ndarrays and lists all read alike."""

from collections.abc import Sequence
from itertools import product
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size, SymInt, Tensor
from torch.compiler import is_dynamo_compiling

from .._core.admit import as_int, require_rows
from .._core.arrays import BOOL, INTEGER, SIGNED_TWINS, family, to_ndarray, to_tensor
from .._core.columns import VIEW_LOCK, copy_lists, innermost_lists
from .._core.kinds import describe
from .._core.node import NO_ROWS, Column, Node
from .._core.rearrange import RowOp
from .._core.torch_private import is_transformed

ALL: Final = slice(None)
_is_compiling = torch.compiler.is_compiling


class View(RowOp):
    """An int or a forward slice on the first dimension."""

    is_view = True

    def __init__(self, source: Size, index: int | slice, head: Size) -> None:
        self.source = source
        self.shape = head + source[1:]
        self.index = index

    def tensor(self, tensor: Tensor) -> Tensor:
        return tensor[self.index]

    def array(self, array: NDArray[Any]) -> NDArray[Any]:
        return array[self.index, ...]

    def positions(self) -> Sequence[Sequence[int]]:
        rows = range(self.source[0])[self.index]
        firsts = [rows] if isinstance(rows, int) else rows
        return list(product(firsts, *map(range, self.source[1:])))

    def column(self, column: Column, extra: Size) -> Column:
        rows = _checked_rows(column, self.source)[self.index]
        # With more dimensions the innermost lists are shared, and writes go through.
        is_copy = len(self.source) + len(extra) == 1
        return Column(rows, column.lock or (VIEW_LOCK if is_copy else None))


class Gather(RowOp):
    """Rows of the first dimension, by a tensor or an ndarray of int64 row numbers."""

    # Each form of the row numbers is made when a leaf first needs it.
    _tensor: Tensor | None = None
    _host: NDArray[np.int64] | None = None
    _on_device: Tensor | None = None
    # False for row numbers on a device or being traced, whose values nothing may look at.
    readable = True

    def __init__(self, source: Size, rows: Any) -> None:
        self.source = source
        if type(rows) is np.ndarray:
            self._host, head = rows, Size(rows.shape)
        else:
            self._tensor, head = rows, rows.shape
        self.shape = head if len(source) == 1 else head + source[1:]

    @property
    def rows(self) -> Tensor:
        if self._tensor is None:
            self._tensor = to_tensor(self.host_rows())
        return self._tensor

    def host_rows(self) -> NDArray[np.int64]:
        if self._host is None:
            self._host = self.rows.numpy(force=True)
        return self._host

    def tensor(self, tensor: Tensor) -> Any:
        if _needs_twin(tensor):
            return self.tensor(tensor.view(SIGNED_TWINS[tensor.dtype])).view(tensor.dtype)
        if tensor.is_cpu and self.readable:
            return tensor.index_select(0, self.rows)  # much faster, but takes no negative rows
        if self._on_device is None or self._on_device.device != tensor.device:
            self._on_device = self.rows.to(tensor.device)
        return tensor[self._on_device]

    def array(self, array: NDArray[Any]) -> Any:
        rows = self.host_rows() if self._host is None else self._host
        # take is three times as fast, but first copies all of an array that is not contiguous.
        flags = array.flags
        return array.take(rows, 0) if flags.c_contiguous and flags.aligned else array[rows]

    def column(self, column: Column, extra: Size) -> Column:
        rows = _checked_rows(column, self.source)
        picked = [rows[i] for i in (self.rows if self._host is None else self._host).tolist()]
        depth = len(self.source) + len(extra)
        return Column(picked if depth == 1 else copy_lists(picked, depth))

    def positions(self) -> Sequence[Sequence[int]]:
        return list(product(self.rows.tolist(), *map(range, self.source[1:])))


class Selection(RowOp):
    """Any index, as three steps: a view, some flips, and a gather by integer arrays.

    NumPy and torch place dimensions differently when ints and arrays share one index. With the
    ints in a step of their own, the two agree.
    """

    def __init__(
        self, source: Size, basic: Sequence[Any], flips: Sequence[int], advanced: Sequence[Any]
    ) -> None:
        self.source = source
        self.basic = tuple(basic)
        self.flips = tuple(flips)
        gathers = any(isinstance(part, Tensor) for part in advanced)
        self.advanced = tuple(advanced) if gathers else ()
        self.is_view = not (gathers or flips)
        viewed = torch.empty((), device="cpu").expand(source)[self.basic].shape
        self.shape = _gathered_shape(viewed, self.advanced) if gathers else viewed

    def tensor(self, tensor: Tensor) -> Tensor:
        if not self.is_view and _needs_twin(tensor):
            return self.tensor(tensor.view(SIGNED_TWINS[tensor.dtype])).view(tensor.dtype)
        tensor = tensor[self.basic]
        if self.flips:
            tensor = tensor.flip(self.flips)
        if not self.advanced:
            return tensor
        return tensor[
            tuple(p.to(tensor.device) if isinstance(p, Tensor) else p for p in self.advanced)
        ]

    def array(self, array: NDArray[Any]) -> Any:
        array = array[(*self.basic, ...)]
        if self.flips:
            array = np.flip(array, self.flips)
        if self.advanced:
            return array[
                tuple(to_ndarray(p) if isinstance(p, Tensor) else p for p in self.advanced)
            ]
        return array.copy() if self.flips else array


def _needs_twin(tensor: Tensor) -> bool:
    return tensor.dtype in SIGNED_TWINS and not tensor.requires_grad


def _checked_rows(column: Column, shape: Size) -> Any:
    # The user may hold the list, and may have changed its length.
    if len(column.rows) != shape[0]:
        innermost_lists(column.rows, shape)
    return column.rows


def _gathered_shape(viewed: Size, advanced: Sequence[Any]) -> Size:
    dims = [dim for dim, part in enumerate(advanced) if isinstance(part, Tensor)]
    shapes = [advanced[dim].shape for dim in dims]
    gathered = shapes[0]
    if any(shape != gathered for shape in shapes):
        try:
            gathered = torch.broadcast_tensors(*[advanced[dim] for dim in dims])[0].shape
        except RuntimeError:
            raise IndexError(
                f"index arrays of shapes {[tuple(shape) for shape in shapes]} cannot be "
                "broadcast together. Give them the same length"
            ) from None
    kept = [size for dim, size in enumerate(viewed) if dim not in dims]
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    return Size([*kept[:at], *gathered, *kept[at:]])


def out_of_range(index: int, shape: Size, dim: int = 0) -> IndexError:
    size = shape[dim]
    fix = f"Use {-size} to {size - 1}" if size else "That dimension is empty"
    return IndexError(
        f"index {index} is out of range for dimension {dim} of batch size {tuple(shape)}. {fix}"
    )


def slice_head(index: slice, size: int) -> Size:
    """The shape that a forward slice leaves of one dimension."""
    # range() would fix a symbolic size, and so compile again for each new one.
    if (
        is_dynamo_compiling()
        or type(size) is not int
        or type(index.stop) is SymInt
        or type(index.start) is SymInt
    ):
        return torch.empty(size, device="meta")[index].shape
    return Size((len(range(size)[index]),))


def parse_index(node: Node, index: Any) -> View | Gather | Selection:
    shape = node._shape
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
    if shape and type(part) is int:
        if not -shape[0] <= part < shape[0]:
            raise out_of_range(part, shape)
        return View(shape, part, NO_ROWS)
    if shape and type(part) is slice and (part.step is None or part.step > 0):
        return View(shape, part, slice_head(part, shape[0]))
    return _parse_parts(node, [part])


def _is_readable(rows: Tensor) -> bool:
    """Whether its values can be checked without waiting for a device or breaking a graph."""
    return not _is_compiling() and rows.is_cpu and not is_transformed(rows)


def _normalise(part: Any) -> Any:
    """An int, a slice of ints, None, Ellipsis, or a tensor of int64 or bool."""
    if isinstance(part, Tensor):
        if part.dtype == torch.int64 and part.ndim:
            return part
    elif part is None or part is ...:
        return part
    elif isinstance(part, (bool, np.bool_)):
        return torch.tensor(bool(part), device="cpu")
    elif isinstance(part, (list, tuple, range, np.ndarray)):
        part = _index_tensor(part)
    else:
        return _normalise_basic(part)
    kind = family(part.dtype)
    if kind == BOOL:
        return part
    if kind != INTEGER:
        raise _bad_index(part)
    if part.dtype == torch.uint8 and part.ndim:
        raise TypeError(
            "a uint8 index is a mask to torch but row numbers to NumPy. Convert it to bool or int64"
        )
    return part.long() if part.ndim else part.item()


def _normalise_basic(part: Any) -> Any:
    try:
        if not isinstance(part, slice):
            return as_int(part)
        bounds = [None if n is None else as_int(n) for n in (part.start, part.stop, part.step)]
    except TypeError:
        raise _bad_index(part) from None
    if bounds[2] == 0:
        raise ValueError("a slice step cannot be zero")
    return slice(*bounds)


def _index_tensor(part: Any) -> Tensor:
    if not isinstance(part, np.ndarray):
        if not part:
            return torch.empty(0, dtype=torch.int64, device="cpu")
        if torch.compiler.is_dynamo_compiling():
            return torch.tensor(part, device="cpu")
    try:
        array = np.asarray(part)
    except ValueError:
        raise _bad_index(part) from None
    if array.dtype.kind not in "biu":
        raise _bad_index(part)
    if array.dtype == np.uint64:
        array = np.asarray(np.minimum(array, np.uint64(2**63 - 1)))  # or it would turn negative
    return to_tensor(array)


def _bad_index(part: Any) -> TypeError:
    return TypeError(
        f"cannot index a batch with {describe(part)}. Pick an entry with a string or a tuple of "
        "strings, several with select(), and rows with ints, slices, integer arrays or masks"
    )


def _in_range(rows: Tensor, shape: Size, dim: int) -> Tensor:
    if not rows.numel():
        return rows
    least, most = torch.aminmax(rows)
    low, high, size = least.item(), most.item(), shape[dim]
    if high >= size or low < -size:
        raise out_of_range(int(high if high >= size else low), shape, dim)
    return rows % size if low < 0 else rows


def _mask_rows(mask: Tensor, shape: Size, dim: int) -> tuple[Tensor, ...]:
    expected = shape[dim : dim + mask.ndim]
    if mask.shape != expected:
        raise IndexError(
            f"expected a mask of shape {tuple(expected)} for batch size {tuple(shape)}, got "
            f"{tuple(mask.shape)}. Give one flag per row"
        )
    return mask.nonzero(as_tuple=True)


def _dims_used(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.ndim
    return 0 if part is None or part is ... else 1


def _parse_parts(node: Node, parts: list[Any]) -> Selection:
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
    basic: list[Any] = []
    flips: list[int] = []
    advanced: list[Any] = []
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
