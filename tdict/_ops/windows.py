"""Windows in time: the one rule behind `take_windows` and a replay buffer's `offsets`.

A window holds the rows at some offsets from a *base* row. An offset that would leave the base row's
episode, or the data, is clamped to the first or last row that it can reach:

    row          0  1  2  3  4  5
    is last      .  .  x  .  .  .
    base row 1, offsets [-2, -1, 0, 1, 2]   ->   rows [0, 0, 1, 2, 2], mask [F, T, T, T, F]
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, Final, TypeAlias

import numpy as np
import torch
from torch import Size

from .._arrays.backend import (
    Array,
    Ndarray,
    is_array,
    is_numeric,
    is_tensor,
    to_library_of,
    to_ndarray,
)
from .._tree.coerce import (
    MAX_OBJECTS,
    as_path,
    check_sizes,
    coerce,
    require_rows,
    with_batch_size,
)
from .._tree.errors import AtKey, add_path, show_path
from .._tree.index import index_arrays
from .._tree.node import Node, Path, build_like, untyped
from .._tree.values import (
    arrays_in,
    as_ndarray,
    describe,
    has_keys,
    holds_rows,
    unwrap,
)
from .._tree.walk import MISSING, batch_arrays, find, lookup
from .take import take

Key: TypeAlias = str | tuple[str, ...]
Steps: TypeAlias = int | Sequence[int] | Array
Offsets: TypeAlias = Steps | Mapping[Any, Steps]
Ends: TypeAlias = Key | Iterable[Key] | None
# Parsed offsets: an int adds no dimension to its entry, and a tuple adds one.
_Steps: TypeAlias = int | tuple[int, ...]

# Further than any data reaches, and small enough to add to a row number.
FAR: Final = 1 << 60
# Up to this many steps, the rows between a base row and an offset are simply all looked at.
_NEAR: Final = 16
# The most rows of a batch that one pass looks at for borders, which bounds the temporary arrays.
_ROWS_AT_ONCE: Final = 1 << 12


class Timeline(ABC):
    """Base rows in some data whose first dimension is time, and how to read the rows near them.

    Attributes:
        rows: The positions of the base rows. Their shape is the batch size of the result.
        stride: How far apart the positions of two consecutive steps are.
        total: The number of positions. After the last comes the first, as in a ring.
    """

    rows: Ndarray
    stride: int
    total: int

    @abstractmethod
    def rows_after(self) -> Ndarray:
        """Return, for each base row, how many later rows the data has."""

    @abstractmethod
    def rows_before(self) -> Ndarray:
        """Return, for each base row, how many earlier rows the data has."""

    @abstractmethod
    def is_last(self, positions: Ndarray) -> Ndarray:
        """Return whether an episode ends after each of these rows."""

    @abstractmethod
    def far_reach(self, span: int, *, backwards: bool) -> Ndarray:
        """Return each base row's distance to the first or last row of its episode.

        Any larger number will do where that distance exceeds `span`, or leads out of the data.
        """

    @abstractmethod
    def read(self, entry: Any, positions: Ndarray) -> object:
        """Return a copy of these rows of one `entry` of the data, in the form that is stored."""


def as_paths(ends: Ends) -> list[Path]:
    """Return an `ends` argument, which is one key or path or a list of them, as paths."""
    keys = () if ends is None else [ends] if isinstance(ends, (str, tuple)) and ends else ends
    return [as_path(key) for key in keys]


def find_end(node: Node, path: Path) -> object:
    """Return the entry at a `path` of `ends`, or raise KeyError."""
    if lookup(node, path) is MISSING and len(path) > 1 and all(key in node._data for key in path):
        raise KeyError(f"no key {show_path(path)}. A tuple is a path, so write ends={list(path)}")
    return find(node, path)


def _as_steps(steps: object) -> _Steps:
    if type(steps) is int:
        return steps
    if type(steps) is range:
        check_sizes("offsets", [len(steps[: MAX_OBJECTS + 1])], MAX_OBJECTS)
        return tuple(steps)
    array = to_ndarray(steps) if is_array(steps) else as_ndarray(steps)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"expected an int or a sequence of ints for the offsets, got {describe(steps)}. "
            "Offsets count rows, not seconds: write, for example, 2 or range(-3, 1)"
        )
    return tuple(array.tolist()) if array.ndim else int(array)


def _parse(node: Node, offsets: Offsets) -> dict[Path, _Steps]:
    """Return the checked offsets by path. The empty path stands for all entries."""
    if not isinstance(offsets, Mapping):
        return {(): _as_steps(offsets)}
    by_path = {}
    for key, steps in offsets.items():
        path = as_path(key)
        find(node, path)  # raises for a key that the data lacks
        with AtKey(*path):
            by_path[path] = _as_steps(steps)
    for path in by_path:
        if len(path) > 1 and any(path[:depth] in by_path for depth in range(1, len(path))):
            message = (
                "the offsets also name a nested batch around this entry. Name its keys instead"
            )
            raise add_path(ValueError(message), *path)
    return by_path


@lru_cache(maxsize=64)
def _as_column(steps: _Steps, dims: int) -> Ndarray:
    """Return `steps` as an array that broadcasts against base rows of `dims` dimensions.

    The steps are in front, so that NumPy's inner loops run over the many base rows.
    """
    if isinstance(steps, int):
        return np.asarray(min(max(steps, -FAR), FAR))
    return np.array(steps, np.int64).reshape(-1, *[1] * dims)


def _moved(timeline: Timeline, steps: Ndarray) -> Ndarray:
    """Return the positions that lie `steps` after the base rows."""
    distances = steps if timeline.stride == 1 else steps * timeline.stride
    return np.asarray((timeline.rows + distances) % timeline.total)


def _reach(timeline: Timeline, span: int, *, backwards: bool) -> Ndarray:
    """Return how many steps each base row can go in one direction. Past `span`, it may be any."""
    if not timeline.rows.size:
        return timeline.rows
    limit = timeline.rows_before() if backwards else timeline.rows_after()
    span = min(span, timeline.total // timeline.stride)
    if span > _NEAR:
        return np.asarray(np.minimum(timeline.far_reach(span, backwards=backwards), limit))
    distances = _as_column(tuple(range(span)), limit.ndim)
    # Going forwards, a last row is the final one to take. Going backwards, it is the first not to.
    is_border = timeline.is_last(_moved(timeline, ~distances if backwards else distances))
    if not np.count_nonzero(is_border):
        return limit
    return np.asarray(np.minimum(np.minimum.reduce(np.where(is_border, distances, span)), limit))


def shifted(timeline: Timeline, offsets: Ndarray) -> Ndarray:
    """Return `offsets`, of which each base row has its own, after clamping."""
    if (least := int(offsets.min(initial=0))) < 0:
        offsets = np.maximum(offsets, -_reach(timeline, -least, backwards=True))
    if (most := int(offsets.max(initial=0))) > 0:
        offsets = np.minimum(offsets, _reach(timeline, most, backwards=False))
    return offsets


def _locate(
    timeline: Timeline, wanted: Iterable[_Steps]
) -> dict[_Steps, tuple[Ndarray, Ndarray | None]]:
    """Return the clamped positions for each of the `wanted` offsets, and a mask for each tuple."""
    distinct, dims = set(wanted), timeline.rows.ndim
    every = [0]
    for steps in distinct:
        every += [steps] if isinstance(steps, int) else steps
    low = -_reach(timeline, -min(every), backwards=True) if min(every) else None
    high = _reach(timeline, max(every), backwards=False) if max(every) else None
    located: dict[_Steps, tuple[Ndarray, Ndarray | None]] = {0: (timeline.rows, None)}
    for steps in distinct - {0}:
        clamped = asked = _as_column(steps, dims)
        clamped = clamped if low is None else np.maximum(clamped, low)
        clamped = clamped if high is None else np.minimum(clamped, high)
        positions = _moved(timeline, clamped)
        if isinstance(steps, int):
            located[steps] = positions, None
        else:
            mask = np.equal(clamped, asked, out=np.empty(positions.shape, bool))
            order = (*range(1, positions.ndim), 0)
            located[steps] = positions.transpose(order).copy(), mask.transpose(order).copy()
    return located


def read_windows(node: Node, offsets: Offsets, timeline: Timeline) -> Node:
    """Return the windows at `offsets` from the base rows, with their masks.

    `node` has the keys of the data, and its entries are passed to `timeline.read`. A batch that
    gains a mask is a plain `NestedBatch`, since it no longer fits a typed class.
    """
    by_path = _parse(node, offsets)
    located = _locate(timeline, by_path.values())
    if () not in by_path:
        return _assemble(node, (), {path: located[n] for path, n in by_path.items()}, timeline)
    positions, mask = located[by_path[()]]
    data = {key: timeline.read(entry, positions) for key, entry in node._data.items()}
    result = build_like(node, data, Size(positions.shape))
    if mask is None:
        return result
    if "mask" in data:
        raise _mask_is_taken(("mask",))
    return untyped({**data, "mask": _beside(result, mask)}, result._shape)


def _assemble(
    node: Node, path: Path, windows: dict[Path, tuple[Ndarray, Ndarray | None]], timeline: Timeline
) -> Node:
    """Return the node at `path`, with `windows` for the entries that they name."""
    shape, data, has_masks = Size(timeline.rows.shape), {}, False
    parents = {named[len(path)] for named in windows if named[: len(path)] == path}
    for key, entry in node._data.items():
        if key not in parents:
            data[key] = timeline.read(entry, timeline.rows)
        elif (window := windows.get((*path, key))) is None:
            data[key] = _assemble(entry, (*path, key), windows, timeline)
        elif window[1] is None:
            data[key] = timeline.read(entry, window[0])
        else:
            if (name := f"{key}_mask") in node._data:
                raise _mask_is_taken((*path, name))
            data[key] = _under(timeline.read(entry, window[0]), shape)
            data[name], has_masks = _beside(data[key], window[1]), True
    return (
        untyped(data, shape, bool(path)) if has_masks else build_like(node, data, shape, bool(path))
    )


def _mask_is_taken(path: Path) -> ValueError:
    message = "the windows need this key for their mask, and the data has it. Rename that entry"
    return add_path(ValueError(message), *path)


def _under(value: object, shape: Size) -> object:
    """Return `value`, whose last batch dimension is the window, as an entry of size `shape`."""
    if isinstance(value, Node):
        return with_batch_size(value, shape, 2) if value._is_struct else value
    return value if is_array(value) else coerce(value, shape)


def _beside(value: object, mask: Ndarray) -> Array:
    """Return `mask` in the library and on the device of the first numbers in `value`."""
    if is_numeric(value):
        is_on_host = is_tensor(value) and value.is_cpu
        return torch.from_numpy(mask) if is_on_host else to_library_of(value, mask)
    arrays = batch_arrays(value) if isinstance(value, Node) else arrays_in(value)
    return to_library_of(arrays[0], mask) if arrays else torch.from_numpy(mask)


def take_rows(stored: object, shape: Size, index: object) -> object:
    """Return the rows at `index` of a stored value whose batch size is `shape`."""
    return take(untyped({"": stored}, shape), index)._data[""]


# `take_windows`, which applies the rule for windows to a batch.


class BatchTimeline(Timeline):
    """Base rows of a batch.

    Attributes:
        _node: The batch.
        _ends: The entries whose flags end an episode, by path.
        _episode: The entry that names each row's episode, by path. It is empty if there is none.
    """

    def __init__(self, node: Node, rows: object, ends: Ends, episode: Key | None) -> None:
        if ends is None and episode is None:
            raise ValueError(
                'windows need to know where episodes end. Pass, say, ends="done" or episode="id", '
                "or ends=[] if all the data is one episode"
            )
        require_rows(node)
        self._node = node
        self.rows = np.asarray(
            np.ravel_multi_index(index_arrays(node, rows), [n or 1 for n in node._shape])
        )
        self.stride, self.total = prod(node._shape[1:]) or 1, prod(node._shape) or 1
        self._ends = {path: find_end(node, path) for path in as_paths(ends)}
        paths = [] if episode is None else [as_path(episode)]
        self._episode = {path: find(node, path) for path in paths}

    def rows_before(self) -> Ndarray:
        return np.asarray(self.rows // self.stride)

    def rows_after(self) -> Ndarray:
        return np.asarray(self._node._shape[0] - 1 - self.rows // self.stride)

    def read(self, entry: object, positions: Ndarray) -> object:
        shape = self._node._shape
        index = np.unravel_index(positions, shape) if len(shape) > 1 else (positions,)
        if not positions.ndim:  # an index with no dimensions would give a view
            return take_rows(self.read(entry, positions[None]), Size([1]), 0)
        return take_rows(entry, shape, index if len(index) > 1 else positions)

    def far_reach(self, span: int, *, backwards: bool) -> Ndarray:
        if not (self._ends or self._episode):
            return np.full(self.rows.shape, span)
        # Lay the timelines of all lanes on one line, in the direction of the search.
        steps, sign = self.total // self.stride, -1 if backwards else 1
        on_line = self.rows % self.stride * steps + self.rows // self.stride
        starts, inverse = np.unique(sign * on_line, return_inverse=True)
        # Each base row searches only up to the next, so no row is looked at twice.
        sizes = np.minimum(np.diff(starts, append=FAR), span)
        stops, nearest = sizes.cumsum(), np.full(len(starts), FAR)
        for first in range(0, stops[-1], _ROWS_AT_ONCE):
            items = np.arange(first, min(first + _ROWS_AT_ONCE, stops[-1]))
            owners = stops.searchsorted(items, "right")
            places = starts[owners] + items - (stops[owners] - sizes[owners])
            lanes, times = np.divmod((~places if backwards else places) % self.total, steps)
            is_border = self.is_last(times * self.stride + lanes)
            np.minimum.at(nearest, owners[is_border], places[is_border])
        nearest = np.minimum.accumulate(nearest[::-1])[::-1]
        return np.asarray((nearest - starts)[inverse]).reshape(self.rows.shape)

    def is_last(self, positions: Ndarray) -> Ndarray:
        flags = np.zeros(positions.shape, bool)
        for path, entry in self._ends.items():
            ends = self._one_per_row(path, entry, positions)
            if ends.dtype.kind not in "biuf" or ((ends != 0) & (ends != 1)).any():
                message = f"expected flags, got {describe(ends)}. For ids, pass episode="
                raise add_path(TypeError(message), *path)
            flags |= ends != 0
        for path, entry in self._episode.items():
            pairs = np.stack([positions, (positions + self.stride) % self.total])
            now, following = self._one_per_row(path, entry, pairs)
            if now.dtype == bool:
                raise add_path(TypeError("expected ids, got flags. Pass them as ends="), *path)
            flags |= now != following
        return flags

    def _one_per_row(self, path: Path, entry: object, positions: Ndarray) -> Ndarray:
        """Return the values of `entry` at `positions`, on the host and in the same shape."""
        if holds_rows(entry) and not has_keys(entry):
            picked = unwrap(self.read(entry, positions.reshape(-1)))
            values = to_ndarray(picked) if is_array(picked) else np.array(list(picked))
            if values.size == positions.size:
                return values.reshape(positions.shape)
        message = (
            f"expected one value for each row of batch size {tuple(self._node._shape)}, got "
            f"{describe(entry)}. Name an entry that has one, or call with_batch_size first"
        )
        raise add_path(ValueError(message), *path)


def take_windows(
    node: Node, rows: object, offsets: Offsets, ends: Ends, episode: Key | None
) -> Node:
    """Return the windows at `offsets` from `rows`, as `NestedBatch.take_windows` describes."""
    return read_windows(node, offsets, BatchTimeline(node, rows, ends, episode))
