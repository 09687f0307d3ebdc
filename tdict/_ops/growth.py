"""Allocating rows, and growing the first dimension in place."""

import operator
from collections.abc import Callable, Iterable
from itertools import compress
from math import prod
from operator import itemgetter
from typing import Any, Final, TypeGuard, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Ndarray, is_array, is_tensor
from .._arrays.dtypes import BOUNDS, NUMPY_DTYPES, Bounds
from .._arrays.mapped import is_file_backed
from .._arrays.memory import has_address, is_freed, shared_storage
from .._arrays.torch_private import is_traced
from .._tree.casting import is_guess, mark_guess
from .._tree.coerce import as_size, require_rows
from .._tree.commit import assign_all
from .._tree.errors import add_path
from .._tree.node import Entries, N, Node, groups_of, is_nested, replace_contents
from .._tree.stored_kind import STORED, CapacityError, Fill, backing_arrays
from .._tree.walk import leaves, rebuild
from .take import take
from .write import NOT_SIMPLE, as_row, is_simple_tensor, plan_cell

# A reserve has room for at least this many rows, if they take no more than this many bytes.
_FIRST_ROWS: Final = 64
_FIRST_BYTES: Final = 1 << 16

# A memoryview of integers refuses NumPy's booleans.
_SCALAR_BOUNDS: Final = {
    dtype: {cls: bounds[cls] for cls in bounds if cls is not np.bool_ or dtype.kind not in "iu"}
    for dtype, bounds in BOUNDS.items()
}

# How `append` writes an entry: its key, and its stored value or a nested batch's slots. A numeric
# array on the host adds its ndarray and dtype, and a flat memoryview, which is the quickest to
# write. Last come the width of rows that are vectors, and the bounds for rows that are numbers.
_Slot = tuple[str, object, Any, object, Any, int, Bounds]


def new_zeros(node: N, shape: Size, fill: Fill = lambda dtype: 0) -> N:
    """Return blank rows with the structure of `node` and the batch size `shape`.

    `fill(dtype)` gives the number that the arrays hold.
    """
    ndim = len(node._shape)
    return rebuild(node, lambda v: STORED[type(v)].blank(v, ndim, shape, fill), shape=shape)


def _first_rows(reserve: N, count: int) -> N:
    """Return a view of the first `count` rows of `reserve`, and resize its lists to match."""

    def first(value: object) -> object:
        return STORED[type(value)].first_rows(value, count)

    shape = Size((count, *reserve._shape[1:]))
    return rebuild(reserve, first, itemgetter(slice(count)), shape=shape, is_view=True)


def _snapshot(node: Node) -> list[object]:
    """Return all keys and values of `node`, at any depth."""
    found = [*node._data, *node._data.values()]
    for value in node._data.values():
        if isinstance(value, Node):
            found += _snapshot(value)
    return found


def _layouts(tensors: Iterable[object]) -> list[object]:
    """Return each tensor's address, strides, contiguity and dtype. Compiled code gets `[]`."""
    if is_dynamo_compiling():
        return []
    return [(t.data_ptr(), t.stride(), t.is_contiguous(), t.dtype) for t in tensors if is_tensor(t)]


def _suits_numpy(value: object) -> TypeGuard[Tensor]:
    if type(value) is not Tensor:
        return False
    return value.is_cpu and value.layout is torch.strided and value.dtype in NUMPY_DTYPES


def _write_spare_row(slots: list[_Slot], row: int, sample: object) -> None:
    """Write `sample` to a row of a reserve, or raise one of `NOT_SIMPLE`.

    No view shows the row yet. So unlike a row write, this writes each value as it is checked.
    """
    sources = sample if type(sample) is dict or not isinstance(sample, Node) else sample._data
    if type(sources) is not dict or len(sources) != len(slots):
        raise ValueError("the keys differ")
    for key, target, array, dtype, flat, width, bounds in slots:
        source = sources[key]
        if width and type(source) is ndarray and source.dtype is dtype:
            flat[row * width : (row + 1) * width] = source  # this checks the shape
        elif (limits := bounds.get(type(source))) and limits[0] <= source <= limits[1]:
            flat[row] = source
        elif type(target) is list:
            _write_spare_row(target, row, source)
        elif array is None:
            if STORED[type(target)].is_list:
                STORED[type(target)].first_rows(target, row + 1)
            assign_all(plan_cell(target, row, source, from_batch=sources is not sample))
        elif type(target) is Tensor and type(source) is Tensor:
            is_alike = source.dtype is target.dtype and source.shape == array.shape[1:]
            if not (is_alike and is_simple_tensor(source)) or is_traced() or is_freed(source):
                raise ValueError("the tensor needs a closer look")
            if source.ndim:
                target[row] = source
            else:
                array[row] = source.item()
        elif type(source) is ndarray and source.dtype is dtype and source.shape == array.shape[1:]:
            array[row] = source
        else:
            array[row] = as_row(source, array.dtype, array.shape[1:])


class GrowthBuffer:
    """The reserve of a batch that has grown, and the views of it that the batch last had.

    The batch is a view of the reserve's first rows. The buffer is valid until one of the batch's
    entries is added, removed, replaced or given other memory. The reserve's CPU tensors are made
    from ndarrays, because NumPy writes a row many times faster than torch.

    Attributes:
        reserve: The private batch that holds the rows, and blank space for more.
        groups: The view groups of `reserve`, to which the batch belongs.
        row_shape: The batch size of one row.
        slots: How to write each entry of `reserve`.
        capacity: The number of rows that fit in `reserve`.
        snapshot: The keys and values that were last handed out, as `_snapshot` lists them.
        cached_view: The entries that `entries` has made since the last row was added, if any.
        _ndarrays: By the id of a numeric host array of the reserve, the ndarray that holds it.
        addresses: The tensors among those arrays, each with the address that it began at.
    """

    def __init__(self, node: Node, capacity: int) -> None:
        self.capacity, self.row_shape = capacity, tuple(node._shape[1:])
        self.snapshot: list[object] = []
        self.cached_view: Entries | None = None
        self._ndarrays: dict[int, Ndarray] = {}
        self.addresses: list[tuple[Tensor, int]] = []
        self.reserve = rebuild(node, self._reserve_leaf, shape=Size((capacity, *self.row_shape)))
        self.groups = groups_of(self.reserve)
        self.slots = self._slots_of(self.reserve)

    def _reserve_leaf(self, value: object) -> object:
        """Return a copy of a leaf with room for `capacity` rows."""
        if type(value) is ndarray and not is_dynamo_compiling() and value.dtype in BOUNDS:
            array = np.zeros((self.capacity, *value.shape[1:]), value.dtype)
            array[: len(value)] = value
            self._ndarrays[id(array)] = array
            return array
        if is_dynamo_compiling() or not _suits_numpy(value) or is_traced():
            return STORED[type(value)].reserve(value, self.capacity)
        count, *row_shape = value.shape
        array = np.zeros((self.capacity, *row_shape), NUMPY_DTYPES[value.dtype])
        tensor = torch.from_numpy(array)
        tensor[:count] = value
        self._ndarrays[id(tensor)] = array
        self.addresses.append((tensor, tensor.data_ptr()))
        return mark_guess(tensor, is_guess(value)) if value.is_floating_point() else tensor

    def entries(self, count: int) -> Entries:
        """Return the batch's entries as views of `count` rows. They are cached until it grows."""
        if self.cached_view is not None:
            return self.cached_view
        if not torch.is_grad_enabled():  # or the views would refuse later writes that have a graph
            with torch.inference_mode(mode=False), torch.enable_grad():
                return self.entries(count)
        rows = _first_rows(self.reserve, count)
        self.snapshot, self.cached_view = _snapshot(rows), rows._data
        return rows._data

    def is_valid_for(self, node: Node) -> bool:
        """Return whether the entries of `node` are still the views that were last handed out."""
        now = _snapshot(node)
        if len(now) != len(self.snapshot) or not all(map(operator.is_, now, self.snapshot)):
            return False
        # `.data =` and `set_` change a tensor but keep its identity, so layouts are compared too.
        stored = _snapshot(self.reserve)
        has_layout = [is_tensor(value) and has_address(value) for value in stored]
        return _layouts(compress(now, has_layout)) == _layouts(compress(stored, has_layout))

    def _slots_of(self, node: Node) -> list[_Slot]:
        slots: list[_Slot] = []
        for key, value in node._data.items():
            if (array := self._ndarrays.get(id(value))) is not None:
                bounds = _SCALAR_BOUNDS.get(array.dtype, {}) if array.ndim == 1 else {}
                width = array.shape[1] if array.ndim == 2 and array.dtype in BOUNDS else 0
                slots.append((key, value, array, array.dtype, array.ravel().data, width, bounds))
            else:
                target = self._slots_of(value) if isinstance(value, Node) else value
                slots.append((key, target, None, None, None, 0, {}))
        return slots

    def clear_spare_row(self, row: int) -> None:
        """Undo a `_write_spare_row` that did not finish."""
        for array in self._ndarrays.values():
            array[row] = 0
        _first_rows(self.reserve, row)  # takes the row off the lists


def _new_buffer(node: Node, total: int) -> GrowthBuffer:
    """Return a buffer with the rows of `node`, and room for twice as many, or `total` if more."""
    _check_private(node)
    count = node._shape[0]
    capacity = max(total, 2 * count, 1)
    if capacity < _FIRST_ROWS and not is_dynamo_compiling():
        arrays = [value for _, value in leaves(node) if is_array(value)]
        row_bytes = sum([prod(array.shape[1:]) * array.itemsize for array in arrays])
        if row_bytes * _FIRST_ROWS <= _FIRST_BYTES:
            capacity = _FIRST_ROWS
    return GrowthBuffer(node, capacity)


def _buffer_with_room(node: Node) -> GrowthBuffer | None:
    """Return a buffer that has a spare row for `node`, or None to use the general path."""
    buffer: GrowthBuffer | None = node._growth_buffer
    if node._nested or not node._shape:
        return None
    count = node._shape[0]
    if buffer is None:  # an empty batch takes its keys from the sample
        return _new_buffer(node, count + 1) if node._data else None
    was_read = "_data" in node.__dict__ or buffer.cached_view is not None
    # A tensor leaves its ndarray when a view of it goes to shared memory.
    has_moved = any(tensor.data_ptr() != address for tensor, address in buffer.addresses)
    if has_moved or (was_read and not buffer.is_valid_for(node)):
        return None
    if count < buffer.capacity:
        return buffer
    return GrowthBuffer(node if was_read else buffer.reserve, 2 * count)


def append_to_buffer(node: Node, sample: object) -> bool:
    """Append `sample` on the fast path, into the reserve. Return whether the row was added.

    Making longer views costs more than the write. So this removes `node._data`, and the next read
    makes the views through `GrowthBuffer.entries`.
    """
    state = node.__dict__
    if "_parents" in state or is_dynamo_compiling():
        return False
    buffer: GrowthBuffer | None = state.get("_growth_buffer")
    count = shape[0] if (shape := state["_shape"]) else 0
    # Usually the last call was an append too, and no view of the reserve has ever been made.
    may_change = buffer is None or buffer.snapshot or count == buffer.capacity
    buffer = _buffer_with_room(node) if may_change else buffer
    if buffer is None:
        return False
    try:
        _write_spare_row(buffer.slots, count, sample)
        if may_change:
            state["_growth_buffer"], buffer.cached_view = buffer, None
            state["_groups"] = buffer.groups
            state.pop("_data", None)
        state["_shape"] = Size((count + 1,) + buffer.row_shape)  # noqa: RUF005  (unpacking is slower)
    except NOT_SIMPLE:
        buffer.clear_spare_row(count)
        return False
    except BaseException:  # such as Ctrl-C
        if state["_shape"] is shape:
            buffer.clear_spare_row(count)
        drop_growth_buffer(node)
        raise
    return True


def check_not_nested(node: Node) -> None:
    """Raise ValueError if `node` is an entry of another batch, and so must not be resized."""
    if is_nested(node):
        raise ValueError(
            "cannot resize a batch that is nested in another, whose other entries would keep "
            "their length. Resize the outer batch, or a copy() of this one"
        )


def _check_private(node: Node) -> None:
    """Raise ValueError if any backing array is in shared memory or in a file."""
    for path, value in leaves(node):
        if any(shared_storage(a) is not None or is_file_backed(a) for a in backing_arrays(value)):
            message = (
                "cannot resize a batch in shared memory or in a file, which would be left "
                "behind. Resize a clone(), or allocate all the rows first and write into them"
            )
            raise add_path(ValueError(message), *path)


def grow(node: Node, added: int, fill: Callable[[Node, int], None] | None = None) -> None:
    """Add `added` blank rows to `node` in place. A new reserve has at least twice the old rows.

    `fill(grown, first)` may write the new rows. It gets the longer batch and the number of its
    first new row. `node` changes only after `fill` has returned.
    """
    count = require_rows(node)
    total = count + added
    check_not_nested(node)
    buffer = drop_growth_buffer(node)
    if buffer is None or total > buffer.capacity or not buffer.is_valid_for(node):
        buffer = _new_buffer(node, total)
    try:
        grown = _first_rows(buffer.reserve, total)
        if fill is not None:
            fill(grown, count)
        replace_contents(node, grown)
    except CapacityError:
        _first_rows(buffer.reserve, count)
        return grow(node, added, fill)  # the buffer is gone, so this makes a new reserve
    except BaseException as error:
        if node._shape[0] == count:
            _first_rows(buffer.reserve, count)  # takes the new rows off the lists
        if isinstance(error, Exception) and buffer.snapshot:  # the spare rows are still blank
            node.__dict__["_growth_buffer"] = buffer
        raise
    buffer.snapshot, buffer.cached_view = _snapshot(node), None
    node.__dict__["_growth_buffer"] = buffer


def drop_growth_buffer(node: Node) -> GrowthBuffer | None:
    """Remove the growth buffer from `node` and return it, or return None if there is none."""
    node._data  # noqa: B018  (the entries may still have to be made from the buffer)
    return cast("GrowthBuffer | None", node.__dict__.pop("_growth_buffer", None))


def resize(node: Node, count: int) -> None:
    """Set the number of rows to `count` in place, by adding blank rows or dropping the last."""
    count, current = as_size(count, "n, the number of rows,"), require_rows(node)
    if count >= current:
        return grow(node, count - current)
    check_not_nested(node)
    _check_private(node)
    # New storage, so that later rows never overwrite what earlier views still show.
    kept = GrowthBuffer(take(node, slice(count)), count).reserve
    replace_contents(node, _first_rows(kept, count))
    drop_growth_buffer(node)
