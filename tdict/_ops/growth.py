"""Allocating rows, and growing the first dimension in place."""

import operator
from collections.abc import Callable, Iterable
from itertools import compress
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Size
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import is_tensor
from .._arrays.mapped import is_file_backed
from .._arrays.memory import has_address, shared_storage
from .._tree.coerce import as_size, require_rows
from .._tree.errors import add_path
from .._tree.node import Entries, N, Node, is_nested, replace_contents
from .._tree.stored_kind import STORED, CapacityError, Fill, backing_arrays
from .._tree.walk import leaves, rebuild
from .take import take
from .write import write_one_row


def new_zeros(node: N, shape: Size, fill: Fill = lambda dtype: 0) -> N:
    """Return blank rows with the structure of `node` and the batch size `shape`.

    `fill(dtype)` gives the number that the arrays hold.
    """
    ndim = len(node._shape)
    return rebuild(node, lambda v: STORED[type(v)].blank(v, ndim, shape, fill), shape=shape)


def _reserve_for(node: N, capacity: int) -> N:
    """Return a private copy of `node` with space for `capacity` rows."""
    shape = Size((capacity, *node._shape[1:]))
    return rebuild(node, lambda v: STORED[type(v)].reserve(v, capacity), shape=shape)


def _first_rows(reserve: N, count: int) -> N:
    """Return a view of the first `count` rows of `reserve`, and resize its lists to match."""

    def first(value: object) -> object:
        return STORED[type(value)].first_rows(value, count)

    shape = Size((count, *reserve._shape[1:]))
    return rebuild(reserve, first, itemgetter(slice(count)), shape=shape, is_view=True)


def _snapshot(node: Node, found: list[object]) -> list[object]:
    """Append all keys and values of `node`, at any depth, to `found`, and return `found`."""
    data = node._data
    found += data
    found += data.values()
    for value in data.values():
        if isinstance(value, Node):
            _snapshot(value, found)
    return found


def _layouts(tensors: Iterable[Any]) -> list[object]:
    """Return each tensor's address, strides, contiguity and dtype. Compiled code gets `[]`."""
    if is_dynamo_compiling():
        return []
    return [(t.data_ptr(), t.stride(), t.is_contiguous(), t.dtype) for t in tensors]


class GrowthBuffer:
    """The reserve of a batch that has grown, and the views of it that the batch last had.

    The batch is a view of the reserve's first rows. The buffer is valid until one of the batch's
    entries is added, removed, replaced or given other memory.

    Attributes:
        reserve: The private batch that holds the rows, and space for more.
        capacity: The number of rows that fit in `reserve`.
        lists: The list columns of `reserve`, which have to be lengthened for each new row.
        snapshot: The keys and values that were last handed out, as `_snapshot` lists them.
        cached_view: The entries that `entries` has made since the last row was added, if any.
        _is_tensor: For each item of a snapshot, whether it is a tensor with an address.
        _tensors: The reserve's tensors at those places.
        _layouts: The layouts of `_tensors` when they were last looked at.
    """

    def __init__(self, reserve: Node) -> None:
        self.reserve, self.capacity = reserve, reserve._shape[0]
        self.lists = [value for _, value in leaves(reserve) if STORED[type(value)].is_list]
        self.snapshot: list[object] = []
        self.cached_view: Entries | None = None
        stored = _snapshot(reserve, [])
        self._is_tensor = [is_tensor(value) and has_address(value) for value in stored]
        self._tensors = list(compress(stored, self._is_tensor))
        self._layouts: list[object] = []

    def entries(self, count: int) -> Entries:
        """Return the batch's entries as views of `count` rows. They are cached until it grows."""
        if self.cached_view is not None:
            return self.cached_view
        if not torch.is_grad_enabled():  # or the views would refuse later writes that have a graph
            with torch.inference_mode(mode=False), torch.enable_grad():
                return self.entries(count)
        rows = _first_rows(self.reserve, count)
        self.snapshot, self.cached_view = _snapshot(rows, []), rows._data
        return rows._data

    def is_valid_for(self, node: Node) -> bool:
        """Return whether the entries of `node` are still the views that were last handed out."""
        now = _snapshot(node, [])
        if len(now) != len(self.snapshot) or not all(map(operator.is_, now, self.snapshot)):
            return False
        # `.data =` and `set_` change a tensor but keep its identity, so layouts are compared too.
        # `share_memory_` moves a view and the reserve together, so a mismatch is checked again.
        layouts = _layouts(compress(now, self._is_tensor))
        if layouts != self._layouts:
            self._layouts = _layouts(self._tensors)
        return layouts == self._layouts


def append_to_buffer(node: Node, sample: object) -> bool:
    """Append `sample` on the fast path, into the reserve. Return whether the row was added.

    Making longer views costs more than the write. So this removes `node._data`, and the next read
    makes the views through `GrowthBuffer.entries`.
    """
    state = node.__dict__
    buffer: GrowthBuffer | None = state.get("_growth_buffer")
    if buffer is None or state["_nested"] or "_parents" in state or is_dynamo_compiling():
        return False
    shape = state["_shape"]
    count = shape[0]
    was_read = "_data" in state or buffer.cached_view is not None
    if count == buffer.capacity or (was_read and not buffer.is_valid_for(node)):
        return False
    try:
        for column in buffer.lists:
            STORED[type(column)].first_rows(column, count + 1)
        if not write_one_row(buffer.reserve, count, sample):
            _first_rows(buffer.reserve, count)  # takes the new row off the lists
            return False
        buffer.cached_view = None
        state.pop("_data", None)
        state["_shape"] = Size((count + 1, *shape[1:]) if len(shape) > 1 else (count + 1,))
    except KeyboardInterrupt:
        _first_rows(buffer.reserve, node._shape[0])
        drop_growth_buffer(node)  # a spare row may no longer be blank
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
    if node._nested or node._parents:
        check_not_nested(node)
    buffer = drop_growth_buffer(node)
    if buffer is None or total > buffer.capacity or not buffer.is_valid_for(node):
        _check_private(node)
        buffer = GrowthBuffer(_reserve_for(node, max(total, 2 * count)))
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
    buffer.snapshot, buffer.cached_view = _snapshot(node, []), None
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
    replace_contents(node, _first_rows(_reserve_for(take(node, slice(count)), count), count))
    drop_growth_buffer(node)
