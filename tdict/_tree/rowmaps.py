"""Row maps: which rows an operation takes, in a form that every kind can apply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Final

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from .._arrays.backend import Array, Ndarray, to_device, to_ndarray, to_tensor
from .._arrays.dtypes import SIGNED_DTYPES

ALL: Final = slice(None)


class RowMap(ABC):
    """An operation on rows: it maps a value's leading dimensions from `source` to `shape`.

    A subclass says what happens to a tensor and to an ndarray. Other kinds apply that to their own
    arrays, or ask for `positions`.

    Attributes:
        source: The batch size before.
        shape: The batch size after.
        is_view: The results share memory with the source.
        has_copied: A kind could not make a view, and copied. The result is then a lazy copy.
    """

    source: Size
    shape: Size
    is_view = False
    has_copied = False

    @abstractmethod
    def tensor(self, tensor: Tensor) -> Tensor:
        """Return the chosen rows of a tensor."""

    @abstractmethod
    def array(self, array: Ndarray) -> Ndarray:
        """Return the chosen rows of an ndarray."""

    def metadata(self, array: Ndarray) -> Ndarray:
        """Do as `array` does, for bookkeeping such as offsets, which even a view may copy."""
        return self.array(array)

    def coordinates(self) -> list[Ndarray]:
        """Return, for each source dimension, the index that each row of the result comes from."""
        grids = np.indices(tuple(self.source), np.int64, sparse=True)
        return [self.array(np.broadcast_to(grid, self.source)).reshape(-1) for grid in grids]

    def positions(self) -> Sequence[int]:
        """Return the position in the source of each row of the result."""
        flat = np.zeros(self.shape.numel(), np.int64)
        for size, axis in zip(self.source, self.coordinates(), strict=True):
            flat = flat * size + axis
        return flat.tolist()


def expand_positions(positions: Sequence[int], width: int) -> Sequence[int]:
    """Return the positions of the cells of some rows, where each row has `width` cells.

    expand_positions([0, 2], 3) == [0, 1, 2, 6, 7, 8]
    """
    if width == 1:
        return positions
    if isinstance(positions, range) and positions.step == 1:
        return range(positions.start * width, positions.stop * width)
    return [position * width + part for position in positions for part in range(width)]


class View(RowMap):
    """An int or a forward slice on the first dimension. `head` is what it leaves of that one."""

    is_view = True

    def __init__(self, source: Size, index: int | slice, head: Size) -> None:
        self.source = source
        self.shape = head if len(source) == 1 else head + source[1:]
        self.index = index

    def tensor(self, tensor: Tensor) -> Tensor:
        return tensor[self.index]

    def array(self, array: Ndarray) -> Ndarray:
        return array[self.index, ...]

    def positions(self) -> Sequence[int]:
        rows = range(self.source[0])[self.index]
        rows = rows if isinstance(rows, range) else range(rows, rows + 1)
        return rows if len(self.source) == 1 else expand_positions(rows, prod(self.source[1:]))


class Gather(RowMap):
    """Rows of the first dimension, picked by a tensor or an ndarray of int64 row numbers.

    A `trusted` ndarray is tdict's own, so torch can view it without any checks.

    Attributes:
        readable: The row numbers are on the host, in range and not negative. It is False if they
            are on a device or being traced.
        _tensor: The row numbers as a tensor. Each form is made when a leaf first needs it.
        _host: The row numbers as an ndarray.
        _on_device: The row numbers on the device of the last leaf that needed them there.
    """

    _tensor: Tensor | None = None
    _host: Ndarray | None = None
    _on_device: Tensor | None = None
    readable = True

    def __init__(self, source: Size, rows: Array, *, trusted: bool = False) -> None:
        self.source = source
        if isinstance(rows, np.ndarray):
            self._host, head = rows, Size(rows.shape)
            self._tensor = torch.from_numpy(rows) if trusted else None
        else:
            self._tensor, head = rows, rows.shape
        self.shape = head if len(source) == 1 else head + source[1:]

    @property
    def rows(self) -> Tensor:
        """The row numbers as a tensor."""
        if self._tensor is None:
            self._tensor = to_tensor(self.host_rows())
        return self._tensor

    def host_rows(self) -> Ndarray:
        """Return the row numbers as an ndarray, counted from zero. This may wait for a device."""
        if self._host is None:
            rows, size = self.rows.numpy(force=True), self.source[0]
            if not self.readable and rows.size and not -size <= rows.min() <= rows.max() < size:
                raise IndexError(f"index out of range for {size} rows. Use {-size} to {size - 1}")
            self._host = rows if self.readable else rows % max(size, 1)
        return self._host

    def tensor(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in SIGNED_DTYPES and not tensor.requires_grad:
            return self.tensor(tensor.view(SIGNED_DTYPES[tensor.dtype])).view(tensor.dtype)
        if tensor.is_cpu and self.readable:
            # This is much faster than indexing, but takes no negative rows.
            return tensor.index_select(0, self.rows if self._tensor is None else self._tensor)
        if tensor.is_cpu and not (self.rows.is_cpu or is_compiling()):
            return tensor.index_select(0, to_tensor(self.host_rows()))
        if self._on_device is None or self._on_device.device != tensor.device:
            self._on_device = to_device(self.rows, tensor.device)
        return tensor[self._on_device]

    def array(self, array: Ndarray) -> Ndarray:
        rows = self.host_rows()
        # take is three times as fast, but first copies all of an array that is not contiguous.
        flags = array.flags
        return array.take(rows, 0) if flags.c_contiguous and flags.aligned else array[rows]

    def positions(self) -> Sequence[int]:
        rows = (self.rows if self._host is None and self.rows.is_cpu else self.host_rows()).tolist()
        return rows if len(self.source) == 1 else expand_positions(rows, prod(self.source[1:]))


class Selection(RowMap):
    """Any index, as three steps: a view, some flips, and a gather by integer arrays.

    NumPy and torch place dimensions differently when ints and arrays share one index. With the ints
    in a step of their own, the two agree.

    Attributes:
        basic: The first step's index, of ints, forward slices and None.
        flips: The dimensions that the second step reverses, as torch has no backward slices.
        advanced: The third step's index, of tensors and full slices. It is empty if there are no
            tensors.
    """

    def __init__(
        self,
        source: Size,
        basic: Sequence[int | slice | None],
        flips: Sequence[int],
        advanced: Sequence[Tensor | slice],
    ) -> None:
        self.source = source
        self.basic = tuple(basic)
        self.flips = tuple(flips)
        gathers = any(isinstance(part, Tensor) for part in advanced)
        self.advanced = tuple(advanced) if gathers else ()
        self.is_view = not (gathers or flips)
        self._by_device: dict[torch.device, tuple[Tensor | slice, ...]] = {}
        viewed = torch.empty((), device="cpu").expand(source)[self.basic].shape
        self.shape = gathered_shape(viewed, self.advanced) if gathers else viewed

    def tensor(self, tensor: Tensor) -> Tensor:
        if not self.is_view and tensor.dtype in SIGNED_DTYPES and not tensor.requires_grad:
            return self.tensor(tensor.view(SIGNED_DTYPES[tensor.dtype])).view(tensor.dtype)
        tensor = tensor[self.basic]
        if self.flips:
            tensor = tensor.flip(self.flips)
        return tensor[self._advanced_on(tensor.device)] if self.advanced else tensor

    def _advanced_on(self, device: torch.device) -> tuple[Tensor | slice, ...]:
        if device not in self._by_device:
            parts = [to_device(p, device) if isinstance(p, Tensor) else p for p in self.advanced]
            self._by_device[device] = tuple(parts)
        return self._by_device[device]

    def array(self, array: Ndarray) -> Ndarray:
        array = array[(*self.basic, ...)]
        if self.flips:
            array = np.flip(array, self.flips)
        if self.advanced:
            parts = self._advanced_on(torch.device("cpu"))
            return array[tuple(to_ndarray(p) if isinstance(p, Tensor) else p for p in parts)]
        return array.copy() if self.flips else array


class FlatGather(RowMap):
    """Index arrays of any shape for the leading dimensions, turned into one flat index.

    This is a fast path for what `Selection` does. Its constructor raises ValueError unless the
    arrays broadcast together, and count from zero within range.

    Attributes:
        _parts: The index arrays, as ndarrays.
        _flat: The positions in the leading dimensions.
        _head: The shape that replaces those dimensions.
    """

    def __init__(self, source: Size, parts: Sequence[Ndarray]) -> None:
        flat = np.asarray(np.ravel_multi_index(tuple(parts), source[: len(parts)]))
        self._parts, self._flat, self._head = parts, flat, flat.shape
        self._flat_tensor = torch.from_numpy(flat.reshape(-1))
        self.source, self.shape = source, Size(flat.shape) + source[len(parts) :]

    def tensor(self, tensor: Tensor) -> Tensor:
        count = len(self._parts)
        is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype not in SIGNED_DTYPES
        if not (is_plain and (count == 1 or tensor.is_contiguous())):
            return Selection(self.source, (), (), list(map(to_tensor, self._parts))).tensor(tensor)
        picked = tensor.flatten(0, count - 1).index_select(0, self._flat_tensor)
        return picked if len(self._head) == 1 else picked.view(*self._head, *picked.shape[1:])

    def array(self, array: Ndarray) -> Ndarray:
        if not (type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned):
            return array[tuple(self._parts)]
        count = len(self._parts)
        rows = array.reshape(prod(array.shape[:count]), *array.shape[count:])
        return rows.take(self._flat, 0)

    def positions(self) -> Sequence[int]:
        return expand_positions(self._flat.ravel().tolist(), prod(self.source[len(self._parts) :]))


def gathered_shape(viewed: Size, advanced: Sequence[Tensor | slice]) -> Size:
    """Return the shape that indexing a tensor of shape `viewed` by `advanced` gives."""
    arrays = {dim: part for dim, part in enumerate(advanced) if isinstance(part, Tensor)}
    try:
        gathered = torch.broadcast_tensors(*arrays.values())[0].shape
    except RuntimeError:
        raise IndexError(
            f"index arrays of shapes {[tuple(array.shape) for array in arrays.values()]} cannot be "
            "broadcast together. Give them the same length"
        ) from None
    kept = [size for dim, size in enumerate(viewed) if dim not in arrays]
    # The gathered dimensions stay in their place if they are neighbours, and otherwise come first.
    first, last = min(arrays), max(arrays)
    at = first if last - first == len(arrays) - 1 else 0
    return Size([*kept[:at], *gathered, *kept[at:]])
