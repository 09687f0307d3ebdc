"""`take_windows`, which applies the rule in `windows.py` to a batch."""

from math import prod
from typing import Any

import numpy as np
from torch import Size

from .._arrays.backend import Ndarray, is_array, to_ndarray
from .._tree.coerce import as_path, require_rows
from .._tree.errors import add_path
from .._tree.index import index_arrays
from .._tree.node import Node, Path, untyped
from .._tree.values import describe, has_keys, holds_rows, unwrap
from .._tree.walk import find
from .take import take
from .windows import Ends, Key, Offsets, Timeline, as_paths, find_end, read_windows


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

    def read(self, entry: object, positions: Ndarray) -> Any:
        shape = self._node._shape
        index = np.unravel_index(positions, shape) if len(shape) > 1 else (positions,)
        if positions.ndim:
            return take(untyped({"": entry}, shape), index if len(index) > 1 else positions)._data[
                ""
            ]
        # An index with no dimensions would give a view.
        return take(untyped({"": self.read(entry, positions[None])}, Size([1])), 0)._data[""]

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
