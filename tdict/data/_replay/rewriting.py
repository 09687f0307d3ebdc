"""`ReplayBuffer.at`, which changes entries of rows that are stored already."""

from collections.abc import Callable
from typing import Final, NoReturn, cast

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray, is_array, to_ndarray
from ..._arrays.dtypes import NUMPY_DTYPES
from ..._ops.windows import take_rows
from ..._ops.write import RowProxy, write_rows
from ..._tree.commit import assign_all
from ..._tree.errors import AtKey, add_path
from ..._tree.node import Node, Path, untyped
from ..._tree.values import as_ndarray, describe, entries_of, is_mapping, unwrap
from ..._tree.walk import find, leaves
from .contents import Contents, NewRows, assignments
from .layout import read_rows
from .memory import Access
from .settings import overlap
from .stores import DenseStore, Store

_IN_ENDS: Final = "ends names this entry, so it cannot change. To end an episode, call end_episodes"
_IN_NEXT_OF: Final = (
    "next_of names this entry, so it cannot change. Change it in the sampled batch, or make the "
    "buffer with a next_of that leaves it out"
)


def as_ints(value: object, name: str = "ids") -> Ndarray:
    """Return a copy of the ints in `value`, the argument called `name`, as int64 on the host."""
    array = to_ndarray(value) if is_array(value) else as_ndarray(value)
    if array.size and array.dtype.kind not in "iu":
        fix = "Convert floats with long(). To read all rows, call to_batch()"
        raise TypeError(f"expected ints for the {name}, got {describe(value)}. {fix}")
    is_unsigned = array.dtype == np.uint64  # whose largest values would wrap round
    return np.array(np.minimum(array, np.uint64(2**63 - 1)) if is_unsigned else array, np.int64)


class BufferAt:
    """The value of `buffer.at`. Indexing it with ids gives a `BufferRows`."""

    def __init__(self, contents: Callable[[], Contents], access: Access) -> None:
        self.contents, self.access = contents, access

    def __getitem__(self, ids: object) -> "BufferRows":
        return BufferRows(self, as_ints(ids), ())

    def __setitem__(self, ids: object, rows: object) -> None:
        self[ids]._write((), rows, partial=False)

    def __iter__(self) -> NoReturn:
        raise TypeError("buffer.at cannot be iterated. Use buffer.to_batch().rows")


class BufferRows(RowProxy):
    """The value of `buffer.at[ids]`: a mapping that reads and writes entries of those rows."""

    _at: BufferAt
    _place: tuple[Node, Ndarray, Path]

    def __init__(self, at: BufferAt, ids: Ndarray, path: Path) -> None:
        super().__init__(at.contents().fixed_layout().tree, ids, path)
        self.__dict__["_at"] = at

    def __getitem__(self, key: object) -> object:
        ids, path = self._place[1], self._full_path(key)
        with self._at.access.reading:
            contents = self._at.contents()
            entry = cast(Node | Store, find(contents.fixed_layout().tree, path))
            if isinstance(entry, Node):
                return BufferRows(self._at, ids, path)
            return unwrap(_read(entry, contents.ring.locate(ids)))

    def _write(self, path: Path, value: object, *, partial: bool) -> None:
        with self._at.access.writing:
            _rewrite(self._at.contents(), self._place[1], path, value, partial)


def _read(entry: Node | Store, slots: Ndarray) -> object:
    """Return a copy of the rows in `slots`, which may be one slot with no dimensions."""
    if slots.ndim:
        return read_rows(entry, slots, {})
    return take_rows(read_rows(entry, slots[None], {}), Size([1]), 0)


def _rewrite(contents: Contents, ids: Ndarray, path: Path, value: object, partial: bool) -> None:
    """Write `value` to the entry at `path`, in those rows that are still stored, or raise."""
    tree, settings = contents.fixed_layout().tree, contents.settings
    is_stored, slots = contents.ring.are_stored(ids), np.asarray(ids % settings.capacity)
    fixed = dict.fromkeys([*settings.next_of, *settings.next_of.values()], _IN_NEXT_OF)
    fixed |= dict.fromkeys(settings.ends or (), _IN_ENDS)
    rows: NewRows = []
    for where, new in _parts(tree, path, value) if partial else [(path, value)]:
        entry = cast(Node | Store, find(tree, where))
        for refused, message in fixed.items():
            if overlap(where, refused):
                raise add_path(ValueError(message), *refused)
        rows += _new_rows(entry, where, slots, new)
    picked = np.flatnonzero(is_stored)
    if contents.memory.device is not None:  # torch would let any value of a repeated row win
        newest_first = picked[::-1]
        picked = newest_first[np.unique(slots.flat[newest_first], return_index=True)[1]]
    assign_all(assignments(rows, slots.reshape(-1), None if len(picked) == ids.size else picked))


def _parts(tree: Node, path: Path, value: object) -> list[tuple[Path, object]]:
    """Return the path and the new value of each entry that an update at `path` names."""
    if not (is_mapping(value) and isinstance(find(tree, path), Node)):
        return [(path, value)]
    members = entries_of(value).items()
    return [part for key, member in members for part in _parts(tree, (*path, key), member)]


def _new_rows(entry: Node | Store, path: Path, slots: Ndarray, value: object) -> NewRows:
    """Return each store under `entry` with its rows, once `value` has been written to them."""
    size = Size(slots.shape)
    if not (isinstance(entry, DenseStore) and _is_exact(entry, size, value)):
        # A copy of the rows takes the write, so the rules and the errors are those of a batch.
        rows = _read(entry, slots)
        for key in reversed(path):
            rows = untyped({key: rows}, size)
        write_rows(cast(Node, rows), ..., value, path=path, lengths="any")
        value = find(cast(Node, rows), path)
    found: NewRows = []
    for tail, store in leaves(entry) if isinstance(entry, Node) else [((), entry)]:
        with AtKey(*path, *tail):
            checked = store.type.check(find(cast(Node, value), tail) if tail else value, size)
        found += [] if checked is None else [(store, store.prepare(checked))]
    return found


def _is_exact(store: DenseStore, size: Size, value: object) -> bool:
    """Return whether `value` is an array that needs neither a cast nor broadcasting."""
    if not is_array(value) or value.shape != (*size, *store.shape):
        return False
    return value.dtype is store.dtype or value.dtype is NUMPY_DTYPES.get(store.dtype)
