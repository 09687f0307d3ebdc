"""Copy on write: a *lazy copy* borrows arrays from its source until either side is written to.

Whichever side writes, it is the lazy copy that gets new arrays. So a source never loses the
tensors that the user gave it. The copy takes all that it borrowed at once, so only the first write
has to look at every entry.
"""

from collections.abc import Collection, Iterable, Sequence
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import UntypedStorage
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Array, Ndarray, is_array, is_tensor
from .._arrays.memory import AddressRanges
from .._arrays.packing import bytes_of, copy_with_overlaps, is_movable
from .._arrays.torch_private import never_compiled, untraced_attribute
from .commit import assign_all
from .node import Node, ViewGroup, living, set_groups
from .stored_kind import STORED, backing_arrays


def allocation_of(array: Array) -> UntypedStorage | Ndarray:
    """Return the storage or the ndarray that `array`, and every view of it, keeps alive."""
    while isinstance(array, np.ndarray) and is_array(array.base):
        array = array.base
    return array.untyped_storage() if is_tensor(array) else array


def borrow(group: ViewGroup, arrays: Iterable[Array]) -> None:
    """Make `group` a lazy copy, which must copy `arrays` before it is written to."""
    if group.nodes is None:
        group.nodes, group.borrowed = WeakValueDictionary(), WeakValueDictionary()
    for allocation in map(allocation_of, arrays):
        group.borrowed[id(allocation)] = allocation


def start_lazy_copy(borrowed: Iterable[Array], sources: Collection[ViewGroup]) -> ViewGroup:
    """Return the group for a new lazy copy that has `borrowed` some arrays of the `sources`."""
    group = ViewGroup()
    borrow(group, borrowed)
    # The largest family takes in the others, so that a long chain of copies costs linear time.
    families = [source.family for source in sources if source.family is not None]
    family = max(families, key=len) if families else WeakValueDictionary()
    relatives = [member for other in families if other is not family for member in living(other)]
    for member in (group, *sources, *relatives):
        member.family = family
        family[id(member)] = member
    for source in sources:
        source.has_lazy_copies = True
    return group


def is_shared(group: ViewGroup) -> bool:
    """Return whether a write through `group` has to call `copy_on_write` first."""
    if group.has_lazy_copies and len(group.family or ()) < 2:  # they have all been freed
        group.has_lazy_copies = False
    return group.has_lazy_copies or group.nodes is not None


ViewGroup.is_shared = untraced_attribute(is_shared)


def copy_on_write(written: Sequence[Node]) -> None:
    """Make sure that a write to the entries of the `written` nodes reaches only their own views.

    This may replace the entries' values, so read those afterwards.
    """
    for node in written:
        for group in node._groups:
            if group.is_shared if is_dynamo_compiling() else is_shared(group):
                return never_compiled(_end_sharing)(written)


def _end_sharing(written: Sequence[Node]) -> None:
    for node in written:  # a view that is older than the loan is not yet among its group's nodes
        set_groups(node, node._groups)
    for group in {group for node in written for group in node._groups}:
        affected = living(group.family) if group.has_lazy_copies else [group]
        for member in affected:
            if member.nodes is not None:
                _copy_borrowed(member)
        for member in affected:
            if member.family is not None:
                del member.family[id(member)]
            member.family, member.has_lazy_copies = None, False


def borrowed_among(group: ViewGroup, arrays: Iterable[Array]) -> list[Array]:
    """Return those of `arrays` that lie in memory which the lazy copy `group` has borrowed."""
    blocks = [a if isinstance(a, np.ndarray) else bytes_of(a) for a in living(group.borrowed)]
    memory = AddressRanges(blocks)
    distinct = {id(array): array for array in arrays}
    return [array for array in distinct.values() if is_movable(array) and memory.overlaps(array)]


def _copy_borrowed(group: ViewGroup) -> None:
    """Give a lazy copy and its views arrays of their own, which overlap as the old ones did."""
    places = [
        (node._data, key, leaf)
        for node in living(group.nodes)
        if group in node._groups  # it leaves the group when it grows
        for key, leaf in node._data.items()
        if not isinstance(leaf, Node)
    ]
    with torch.inference_mode(mode=False), torch.enable_grad():  # so copies keep their graphs
        arrays = [array for _, _, leaf in places for array in backing_arrays(leaf)]
        borrowed = borrowed_among(group, arrays)
        copies = dict(zip(map(id, borrowed), copy_with_overlaps(borrowed), strict=True))
        # By position, since a leaf may make a new view of its storage each time it is asked.
        replacements = iter([copies.get(id(array)) for array in arrays])

        def replace(array: Array) -> Array:
            copy = next(replacements)
            return array if copy is None else copy

        new = [(d, key, STORED[type(v)].map_backing_arrays(v, replace)) for d, key, v in places]
    assign_all(new)
    group.nodes = None
