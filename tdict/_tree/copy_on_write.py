"""Copy on write: a lazy copy shares arrays with its source until either side is written to.

Whichever side writes, it is the lazy copy that gets new arrays. So a source never loses the
tensors that the user gave it. docs/architecture.md has a diagram.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Array
from .._arrays.memory import AddressRanges
from .._arrays.ownership import allocation_of, is_owned_elsewhere, ranges_of
from .._arrays.packing import copy_with_overlaps, is_movable
from .._arrays.torch_private import never_compiled, untraced_attribute
from .commit import assign_all
from .node import Entries, Node, ViewGroup, WeakIdSet, set_groups
from .stored_kind import STORED, backing_arrays

# An entry that is about to be written to, as its node and its key.
Target = tuple[Node, str]


def start_lazy_copy(shared: Iterable[Array], sources: Collection[ViewGroup]) -> ViewGroup:
    """Return the group for a new lazy copy that has the `shared` arrays of the `sources`."""
    group = ViewGroup()
    add_shared_arrays(group, shared)
    group.add_reference(sources)
    for source in sources:
        source.has_lazy_copies = True
        group.has_other_owner |= source.has_other_owner
    return group


def add_shared_arrays(group: ViewGroup, arrays: Iterable[Array]) -> None:
    """Make `group` a lazy copy, which must copy `arrays` before it writes to them."""
    if group.shared_allocations is None:
        group.shared_allocations, group.nodes = WeakIdSet(), WeakIdSet()
    for array in arrays:
        group.shared_allocations.add(allocation_of(array))


def is_lazy_copy(group: ViewGroup) -> bool:
    """Return whether `group` has memory that something else is still using.

    A lazy copy whose source is gone becomes an ordinary group here, and keeps its arrays.
    """
    if group.shared_allocations and not (group.has_other_owner or group.has_references()):
        group.has_other_owner = is_owned_elsewhere(_shared_arrays(group))
    if not (group.shared_allocations and (group.has_other_owner or group.has_references())):
        group.shared_allocations = group.nodes = None
    return group.nodes is not None


def is_shared(group: ViewGroup) -> bool:
    """Return whether a write through `group` has to call `copy_on_write` first.

    Like `is_lazy_copy`, this also clears flags that are out of date, so later calls are quick.
    """
    group.has_lazy_copies &= group.has_references()
    return group.has_lazy_copies or is_lazy_copy(group)


ViewGroup.is_shared = untraced_attribute(is_shared)


def copy_on_write(targets: Sequence[Target]) -> None:
    """Make sure that a write to `targets` reaches only their own views.

    This may replace their values, so read those afterwards. Pass all the targets of a write in one
    call, because each call may look at every entry.
    """
    is_traced = is_dynamo_compiling()
    for node, _ in targets:
        for group in node._groups:
            if group.is_shared if is_traced else group.has_lazy_copies or group.nodes is not None:
                return never_compiled(_unshare_targets)(targets)


def _unshare_targets(targets: Sequence[Target]) -> None:
    by_group = defaultdict[ViewGroup, list[Target]](list)
    for target in targets:
        for group in target[0]._groups:
            by_group[group].append(target)
    for group, written in by_group.items():
        if is_lazy_copy(group):
            _unshare(group, written)
        if group.has_lazy_copies:
            others = [other for other in group.refs or () if other is not group]
            for other in others:
                if other.nodes is not None:
                    _unshare(other)
            # If this group is still a lazy copy, the others are still its sources.
            for other in others if group.nodes is None else ():
                other.has_lazy_copies = False
                other.drop_references()
            group.has_lazy_copies = False
        if group.nodes is None:
            group.drop_references()


def _leaves_of(group: ViewGroup) -> list[tuple[Entries, str, object]]:
    """Return each leaf in a lazy copy and its views, after the dict and the key that hold it."""
    data = [node._data for node in group.nodes or () if group in node._groups]
    return [(d, key, leaf) for d in data for key, leaf in d.items() if not isinstance(leaf, Node)]


def _only_shared(group: ViewGroup, arrays: Iterable[Array]) -> list[Array]:
    ranges = ranges_of(group.shared_allocations or ())
    return list({id(a): a for a in arrays if is_movable(a) and ranges.overlaps(a)}.values())


def _shared_arrays(group: ViewGroup) -> list[Array]:
    return _only_shared(group, [a for *_, leaf in _leaves_of(group) for a in backing_arrays(leaf)])


def _unshare(group: ViewGroup, targets: Sequence[Target] | None = None) -> None:
    """Give a lazy copy its own arrays for `targets`, or for all its entries."""
    written = [a for node, key in targets or () for a in backing_arrays(node._data[key])]
    if targets is not None and not (written := _only_shared(group, written)):
        return
    for node, _ in targets or ():  # a view may have been given a shared entry after it was made
        set_groups(node, node._groups)
    with torch.inference_mode(mode=False), torch.enable_grad():  # so copies keep their graphs
        leaves = _leaves_of(group)
        arrays = [array for *_, leaf in leaves for array in backing_arrays(leaf)]
        moving, staying = _only_shared(group, arrays), []
        if targets is not None:
            # Arrays that overlap, as a view and its source do, must move together.
            ranges = AddressRanges(moving)
            hit = set(map(ranges.find, written))
            staying = [array for array in moving if ranges.find(array) not in hit]
            moving = [array for array in moving if ranges.find(array) in hit]
        copies = dict(zip(map(id, moving), copy_with_overlaps(moving), strict=True))
        new = iter([copies.get(id(array)) for array in arrays])

        def move(array: Array) -> Array:
            return array if (copy := next(new)) is None else copy

        assign_all([(d, key, STORED[type(v)].map_backing_arrays(v, move)) for d, key, v in leaves])
    if not staying:
        group.shared_allocations = group.nodes = None
