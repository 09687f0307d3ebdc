"""Flushing a mapped batch, which first checks that its file holds all that the batch does."""

import os

from .._arrays.backend import is_bytewise, is_tensor
from .._arrays.disk import sync
from .._arrays.mapped import file_of
from .._arrays.memory import address
from .._tree.errors import show_path
from .._tree.node import Node, Path
from .._tree.stored_kind import STORED, backing_arrays
from .._tree.values import arrays_in, same, unwrap
from .._tree.walk import leaves, nodes


def record_file_entries(batch: Node) -> None:
    """Note what a batch that was just opened with `mmap="r+"` holds, for `flush` to compare."""
    for _, node in nodes(batch):
        node.__dict__["_file_entries"] = dict(leaves(node))


def flush(node: Node) -> None:
    """Wait until the writes to a batch that was loaded with `mmap="r+"` are on the disk.

    Raise ValueError if the batch has data but writes to no file, if its entries are not those of
    the file, or if a file has been replaced or deleted.
    """
    entries = dict(leaves(node))
    by_leaf = [backing_arrays(leaf) or arrays_in(leaf, is_bytewise) for leaf in entries.values()]
    arrays = [array for found in by_leaf for array in found if array.nbytes]
    files = {id(file): file for file in map(file_of, arrays) if file and file.writes_through}
    opened = node.__dict__.get("_file_entries")
    if arrays and not files and opened is None:
        raise ValueError('this batch writes to no file. Open one with mmap="r+", or use save()')
    for file in files.values():
        if not os.fstat(file.descriptor).st_nlink:
            raise ValueError(
                "the file was replaced or deleted after this batch was opened, so writes no "
                "longer reach it. save() the batch, and load it again"
            )
        file.flush()
        sync(file.descriptor)  # on Windows and macOS, flush() stops short of the disk
    changed = [path for path, leaf in entries.items() if _is_only_in_memory(leaf)]
    changed += [] if opened is None else _changed_paths(opened, entries)
    if changed:
        raise ValueError(
            f"{show_path(changed[0])} was added, replaced or deleted after the file was opened, "
            "and the file does not follow that. save() the batch, and load it again. To fill an "
            "entry that the file has, write batch.at[:][key] = value"
        )


def _is_only_in_memory(leaf: object) -> bool:
    """Return whether `leaf` has rows that lie in no file, and were not read from one."""
    if STORED[type(leaf)].has_writable_cells(leaf):
        return True
    files = [file_of(a) for a in backing_arrays(leaf) if is_bytewise(a) and a.nbytes]
    return not all(file and file.writes_through for file in files)


def _changed_paths(old: dict[Path, object], new: dict[Path, object]) -> list[Path]:
    return [p for p in old | new if p not in old or p not in new or not _is_same(old[p], new[p])]


def _is_same(old: object, new: object) -> bool:
    """Return whether two leaves are the same memory, or else equal Python objects."""
    if old is new:
        return True
    places = _places(old), _places(new)
    return places[0] == places[1] and (bool(places[0]) or same(unwrap(old), unwrap(new)))


def _places(leaf: object) -> list[object]:
    """Return where the rows of a dense leaf lie. Any other leaf gives an empty list."""
    if not is_bytewise(leaf):
        return []
    return [
        address(leaf),
        leaf.shape,
        leaf.dtype,
        leaf.stride() if is_tensor(leaf) else leaf.strides,
    ]
