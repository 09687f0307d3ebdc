"""Windows in time: the one rule behind `take_windows` and a replay buffer's `offsets`.

A window holds the rows at some offsets from a *base* row. An offset that would leave the base row's
episode, or the data, is clamped to the first or last row that it can reach:

    row          0  1  2  3  4  5
    is last      .  .  x  .  .  .
    base row 1, offsets [-2, -1, 0, 1, 2]   ->   rows [0, 0, 1, 2, 2], mask [F, T, T, T, F]
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    as_int,
    as_path,
    check_sizes,
    coerce,
    coerce_node,
    common_rows,
    require_rows,
    with_batch_size,
)
from .._tree.errors import MAX_DEPTH, AtKey, add_path, show_path, too_deep
from .._tree.index import index_arrays
from .._tree.node import Entries, Node, Path, build_like, untyped
from .._tree.sharing import as_view_of_all
from .._tree.structs import build_struct, is_struct, struct_type
from .._tree.values import (
    arrays_in,
    as_ndarray,
    describe,
    entries_of,
    has_keys,
    holds_rows,
    is_mapping,
    unwrap,
)
from .._tree.walk import MISSING, batch_arrays, find, lookup, shallow_copy
from .take import take

Key: TypeAlias = str | tuple[str, ...]
Steps: TypeAlias = int | Sequence[int] | Array
Offsets: TypeAlias = Steps | Mapping[Any, Steps]
Ends: TypeAlias = Key | Iterable[Key] | None
# Parsed offsets: an int adds no dimension to its entry, and a tuple adds one.
_Steps: TypeAlias = int | tuple[int, ...]

# Further than any data reaches, and small enough to add to a row number.
_FAR: Final = 1 << 60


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
        return np.asarray(min(max(steps, -_FAR), _FAR))
    return np.array(steps, np.int64).reshape(-1, *[1] * dims)


def _moved(timeline: Timeline, steps: Ndarray) -> Ndarray:
    """Return the positions that lie `steps` after the base rows."""
    distances = steps if timeline.stride == 1 else steps * timeline.stride
    return np.asarray((timeline.rows + distances) % timeline.total)


def _reach(timeline: Timeline, span: int, *, backwards: bool) -> Ndarray:
    """Return how many steps each base row can go in one direction, looking `span` steps far."""
    if not timeline.rows.size:
        return timeline.rows
    limit = timeline.rows_before() if backwards else timeline.rows_after()
    span = min(span, timeline.total // timeline.stride)
    distances = np.arange(span).reshape(-1, *[1] * limit.ndim)
    # Going forwards, a last row is the final one to take. Going backwards, it is the first not to.
    is_border = timeline.is_last(_moved(timeline, ~distances if backwards else distances))
    return np.asarray(np.minimum(np.minimum.reduce(np.where(is_border, distances, span)), limit))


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


# Pairing each step of a rollout with its successor.


def _row_count(value: object) -> int | None:
    """Return the number of rows of `value`, or None if it has no count to compare.

    That is the case for a constant, and for any value with keys except a batch that has rows.
    """
    if has_keys(value) and not (isinstance(value, Node) and value._shape and holds_rows(value)):
        return None
    count = common_rows([value], 1)
    return count if count >= 0 else None


def _row_counts(node: object, path: Path) -> Iterator[tuple[Path, int]]:
    """Yield the path and row count of each entry, looking inside those that have no count."""
    if len(path) >= MAX_DEPTH:
        raise add_path(too_deep(), *path)
    for key, value in entries_of(node).items():
        count = _row_count(value)
        if count is not None:
            yield (*path, key), count
        elif has_keys(value):
            yield from _row_counts(value, (*path, key))


def from_rollout(data: object, length: int | None, next_key: str | None) -> Node:
    """Return a batch of `length` steps, from entries that have `length` rows or one more.

    An entry with one more row is split into two overlapping views. The view without the last row
    keeps the key. The view without the first row goes under `next_key`, or is dropped if `next_key`
    is None. `length` defaults to the fewest rows of any entry.
    """
    if not has_keys(data):
        raise TypeError(f"expected a mapping of arrays, got {describe(data)}")
    counts = list(_row_counts(data, ()))
    if length is None and not counts:
        raise ValueError(
            "no entry has rows. Pass arrays or lists with one row per step, or length="
        )
    steps = min(count for _, count in counts) if length is None else as_int(length)
    for path, count in counts:
        if count - steps not in (0, 1) or steps < 0:
            shortest = show_path(min(counts, key=lambda pair: pair[1])[0])
            origin = f" ({shortest} has {steps})" if length is None else ""
            message = f"expected {steps} or {steps + 1} rows{origin}, got {count}. Trim it first"
            raise add_path(ValueError(message), *path)
    now, following = _split_steps(data, steps)
    if following and next_key is not None:
        if next_key in now:
            raise ValueError(f"the key {next_key!r} is taken. Pass another next_key")
        now[next_key] = following
    result = shallow_copy(coerce_node(Node._untyped, now, Size((steps,))))
    return as_view_of_all(result, _batches_in(data))


def _split_steps(node: object, steps: int) -> tuple[Entries, Entries]:
    """Return the entries for the steps, and the entries for the successors of those steps."""
    now: Entries = {}
    following: Entries = {}
    for key, value in entries_of(node).items():
        count = _row_count(value)
        if count == steps + 1:
            stored = coerce(value, Size([count]))
            now[key] = _take_rows(stored, Size([count]), slice(steps))
            following[key] = _take_rows(stored, Size([count]), slice(1, None))
        elif count is None and has_keys(value):
            inner, inner_following = _split_steps(value, steps)
            now[key] = _same_container(value, inner, steps)
            if inner_following:
                is_full = all(k in inner_following or not _has_rows(v) for k, v in inner.items())
                following[key] = (
                    _same_container(value, {**inner, **inner_following}, steps)
                    if is_full and is_struct(value)
                    else inner_following
                )
        else:
            now[key] = value
    return now, following


def _has_rows(value: object) -> bool:
    return any(_row_counts({"": value}, ()))


def _take_rows(stored: object, shape: Size, index: object) -> object:
    """Return the rows at `index` of a stored value whose batch size is `shape`."""
    return take(untyped({"": stored}, shape), index)._data[""]


def _same_container(original: object, entries: Entries, steps: int) -> object:
    """Return `entries` as a structure of the type of `original`, or as they are for a mapping."""
    if is_mapping(original):
        return entries
    node = coerce_node(Node._untyped, entries, Size((steps,)))
    return build_struct(struct_type(original), node._data, node._shape)


def _batches_in(node: object) -> Iterator[Node]:
    """Yield the outermost batches in `node`, which may be `node` itself."""
    if isinstance(node, Node):
        yield node
    elif has_keys(node):
        for value in entries_of(node).values():
            yield from _batches_in(value)


# `take_windows`, which applies the rule for windows to a batch.


class _BatchTimeline(Timeline):
    """Base rows of a batch.

    Attributes:
        _node: The batch.
        _ends: The entries whose flags end an episode, by path.
        _episode: The entry that names each row's episode, by path. It is empty if there is none.
    """

    def __init__(self, node: Node, rows: object, ends: Ends, episode: Key | None) -> None:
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
            return _take_rows(self.read(entry, positions[None]), Size([1]), 0)
        return _take_rows(entry, shape, index if len(index) > 1 else positions)

    def is_last(self, positions: Ndarray) -> Ndarray:
        flags = np.zeros(positions.shape, bool)
        for path, entry in self._ends.items():
            ends = self._one_per_row(path, entry, positions)
            if ends.dtype.kind not in "biuf" or ((ends != 0) & (ends != 1)).any():
                message = f"expected flags, got {describe(unwrap(entry))}. For ids, pass episode="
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
    if ends is None and episode is None:
        raise ValueError(
            'windows need to know where episodes end. Pass, say, ends="done" or episode="id", or '
            "ends=[] if all the data is one episode"
        )
    return read_windows(node, offsets, _BatchTimeline(node, rows, ends, episode))
