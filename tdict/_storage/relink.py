"""Restoring what batches in one pickle share.

Pickle brings a tensor that two batches hold back as one tensor, but it brings their lists and
ndarrays back as two. A row write to one batch would then reach only some entries of the other.
"""

import weakref
from collections.abc import Sequence
from typing import Final

from .._arrays.backend import Array, is_tensor
from .._arrays.memory import has_address
from .._arrays.ownership import allocation_of
from .._tree.copy_on_write import start_lazy_copy
from .._tree.node import Node, SharedRefs, groups_of, set_groups
from .._tree.sharing import as_view_of_all
from .._tree.stored_kind import STORED, backing_arrays
from .._tree.values import arrays_in, holds_rows
from .._tree.walk import leaves, nodes, replace_leaves

# By `_memory_id`, the batch that was unpickled with that memory first.
_LOADED: Final["weakref.WeakValueDictionary[int, Node]"] = weakref.WeakValueDictionary()


def relink(node: Node, tensors: Sequence[Array]) -> None:
    """Make a newly unpickled batch a view or a lazy copy of earlier batches that share `tensors`.

    `node` becomes a view if one side holds all of the other's entries with rows, as after `select`.
    """
    ids = list(map(_memory_id, tensors))
    candidates = {id(other): other for i in ids if (other := _LOADED.get(i)) is not None}
    ours = _ids_in(node) if candidates else set()
    # A candidate may share no rows: its id may have been reused, or the tensor may be a constant.
    earlier = [other for other in candidates.values() if ours & _ids_in(other)]
    if earlier:
        sources = [other for other in earlier if _lies_within(node, _ids_in(other))][:1]
        if sources:
            as_view_of_all(node, sources)
            return
        if all(_lies_within(other, ours) for other in earlier):
            as_view_of_all(node, earlier)
        else:
            ids = list(ours - _make_lazy_copy(node, earlier))
    _LOADED.update(dict.fromkeys(ids, node))


def _memory_id(array: Array) -> int:
    return id(allocation_of(array) if has_address(array) else array)


def _ids_of(leaf: object) -> set[int]:
    """Return the memory ids of a leaf's backing arrays, or else of the tensors in its cells."""
    arrays = (backing_arrays(leaf) or arrays_in(leaf, is_tensor)) if holds_rows(leaf) else ()
    return set(map(_memory_id, arrays))


def _ids_in(node: Node) -> set[int]:
    return {i for _, leaf in leaves(node) for i in _ids_of(leaf)}


def _lies_within(node: Node, ids: set[int]) -> bool:
    """Return whether a row write to `node` goes only into the memory with these `ids`."""
    return all(backing_arrays(v) and _ids_of(v) <= ids for _, v in leaves(node) if holds_rows(v))


def _make_lazy_copy(node: Node, sources: Sequence[Node]) -> set[int]:
    """Make `node` copy on write what it shares with `sources`. Return the ids of their memory."""
    theirs = {i for source in sources for i in _ids_in(source)}
    columns = [v for source in sources for _, v in leaves(source) if isinstance(v, SharedRefs)]
    shared: list[Array] = []

    def lazy_copy(leaf: object) -> object:
        if not _ids_of(leaf) & theirs:
            return leaf
        if isinstance(leaf, SharedRefs):  # a list column whose cells hold the sources' tensors
            leaf.add_reference(columns)
        return STORED[type(leaf)].lazy_copy(leaf, shared)

    replace_leaves(node, [lazy_copy(leaf) for _, leaf in leaves(node)])
    groups = {g for source in sources for _, inner in nodes(source) for g in groups_of(inner)}
    group = start_lazy_copy(shared, groups)
    for _, inner in nodes(node):
        set_groups(inner, (group,))
    return theirs
