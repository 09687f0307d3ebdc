"""Views, copies and partly shared results: telling them apart, and copying on write.

A view joins its source's `ViewGroup`. A partly shared result starts a group that has borrowed some
memory, and that lists its levels so that it can move them all. Whichever side writes first, the
borrower moves, so a source never loses its arrays.
"""

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from .._arrays.backend import Array, is_bytewise, is_numeric
from .._arrays.buffer_pool import outgoing_buffer
from .._arrays.mapped import is_external
from .._arrays.memory import AddressRanges
from .._arrays.packing import (
    DeferredArray,
    copy_to_buffers,
    copy_with_overlaps,
    is_movable,
    is_on_host,
)
from .._arrays.torch_private import never_compiled
from .commit import assign_all
from .errors import add_path
from .kind import (
    COPY,
    KINDS,
    PARTIAL_VIEW,
    STORED,
    UNCHANGED,
    VIEW,
    Visit,
    Wanted,
    arrays_in,
    backing_arrays,
    holds_rows,
    map_inside,
)
from .node import Groups, N, Node, as_view, groups_of, set_groups
from .view_groups import ViewGroup, WeakIdSet
from .walk import batch_arrays, leaves, nodes, rebuild, replace_leaves


def convert(
    node: N, fn: Callable[[Any], Any], wanted: Wanted = is_numeric, in_rows: Wanted | None = None
) -> N:
    """Apply `fn` to each array, those in lists and constants too. Results are trusted.

    Outside constants, `in_rows` takes the place of `wanted`.
    """
    visit = Visit(fn, wanted)
    row_visit = visit if in_rows is None else Visit(fn, in_rows)

    def on_leaf(value: object) -> object:
        return map_inside(value, row_visit if KINDS[type(value)].has_rows else visit)

    return track_sharing(rebuild(node, on_leaf, fn), node, row_visit)


def with_arrays(node: N, arrays: Iterable[Array], wanted: Wanted, *, as_copy: bool = False) -> N:
    """New levels, with `arrays` in the places of those that `batch_arrays` listed."""
    remaining = iter(arrays)
    visit = Visit(lambda _: next(remaining), wanted)

    def on_leaf(value: object) -> object:
        new = map_inside(value, visit)
        return copy_if_unchanged(new, value) if as_copy else new

    return rebuild(node, on_leaf, visit.fn if wanted is is_bytewise else None)


def copy_if_unchanged(new: object, old: object) -> object:
    """For a result whose arrays are all new: `new`, or a copy if it was only carried along."""
    return STORED[type(old)].lazy_copy(old, None) if new is old else new


def track_sharing(
    result: N,
    source: Node,
    visit: Visit | None = None,
    *,
    may_be_view: bool = True,
    fresh: Container[int] = (),
) -> N:
    """Make `result`, which has the keys of `source`, a view, a copy or partly shared.

    `convert` turns one row's object in `source` into that in `result`, if any function does.
    `fresh` has the ids of values that are known to share nothing.
    """
    pairs, found = [(source, result)], set()
    carried = []  # what is not fresh: its level's entries, its key, and what it came from
    for old_node, node in pairs:  # which grows to hold every level
        data = node._data
        for key, old in old_node._data.items():
            if isinstance(old, Node):
                pairs.append((old, data[key]))
            elif fresh and id(data[key]) in fresh:
                found.add(COPY)
            else:
                found.add(sharing := STORED[type(old)].sharing(old, data[key]))
                if sharing != COPY:
                    carried.append((data, key, old))
    groups: Groups = ()
    if may_be_view and found <= {VIEW, UNCHANGED}:
        links = [
            (data, key, STORED[type(old)].as_view_of(old, data[key], visit))
            for data, key, old in carried
            if data[key] is not old
        ]
        if all(linked is not None for _, _, linked in links):
            assign_all(links)
            for old_node, node in pairs:
                as_view(node, old_node)
            return result
    # Compiled code can keep no records, so there the result is a copy.
    borrowed: list[Array] | None = (
        [] if found & {VIEW, PARTIAL_VIEW} and not is_compiling() else None
    )
    for data, key, _ in carried:
        data[key] = STORED[type(data[key])].lazy_copy(data[key], borrowed)
    if borrowed:
        groups = (_borrower(borrowed, {g for node, _ in pairs for g in groups_of(node)}),)
    for _, node in pairs:
        set_groups(node, groups)
    return result


def _borrower(borrowed: list[Array], lenders: set[ViewGroup]) -> ViewGroup:
    group = ViewGroup()
    group.borrowed, group.nodes = AddressRanges(borrowed), WeakIdSet()
    group.is_seen_outside = any(map(is_external, borrowed))
    group.add_reference(lenders)
    for lender in lenders:
        lender.has_lazy_copies = True
    return group


def copy_before_writing(node: Node) -> ViewGroup:
    """Make `node` copy its arrays before it writes to them, since they are another library's."""
    group = _borrower(
        [array for _, value in leaves(node) for array in backing_arrays(value)], set()
    )
    for _, inner in nodes(node):
        set_groups(inner, (*inner._groups, group))
    return group


def as_view_of_all(result: N, sources: Iterable[Node]) -> N:
    """For a result whose own levels hold leaves from any level of `sources`."""
    if not is_dynamo_compiling():
        groups = tuple(
            {g for node in sources for _, inner in nodes(node) for g in groups_of(inner)}
        )
        for _, inner in nodes(result):
            set_groups(inner, groups)
    return result


def before_write(node: Node, key: str) -> Any:
    """The value under `key`, once a write to it can reach only the level's own views."""
    for group in node._groups:
        if group.has_lazy_copies or group.borrowed is not None:
            never_compiled(_copy_on_write)(group, node, key)
    return node._data[key]


def _copy_on_write(group: ViewGroup, node: Node, key: str) -> None:
    if group.borrowed is not None:
        _stop_borrowing(group, group.borrowed, backing_arrays(node._data[key]))
    for other in (group.refs or ()) if group.has_lazy_copies else ():
        if other is not group and other.borrowed is not None:
            _unshare(other, other.borrowed)
            other.borrowed = other.nodes = None
            if not other.has_lazy_copies:
                other.drop_references()
    group.has_lazy_copies = False


def _stop_borrowing(group: ViewGroup, borrowed: AddressRanges, arrays: list[Array]) -> None:
    written, rest = borrowed.split({borrowed.find(array) for array in arrays})
    if written.starts:
        _unshare(group, written)
    group.borrowed, group.nodes = (rest, group.nodes) if rest.starts else (None, None)


def _unshare(group: ViewGroup, memory: AddressRanges) -> None:
    """Give the group's levels copies of their arrays in `memory`."""
    places = [
        (node._data, key, value)
        for node in group.nodes or ()
        if group in node._groups
        for key, value in node._data.items()
        if not isinstance(value, Node)
    ]
    with torch.inference_mode(False), torch.enable_grad():  # as in copy_unseen
        arrays = [array for _, _, value in places for array in backing_arrays(value)]
        moving = {id(a): a for a in arrays if is_movable(a) and memory.overlaps(a)}
        copies = dict(zip(moving, copy_with_overlaps([*moving.values()]), strict=True))
        new = iter([copies.get(id(array)) for array in arrays])

        def move(array: Array) -> Array:
            return array if (copy := next(new)) is None else copy

        assign_all(
            [(data, key, STORED[type(v)].map_backing_arrays(v, move)) for data, key, v in places]
        )


def freeze_process_local(node: Node) -> None:
    """Refuse row writes to Python objects, which others who see the arrays would not see."""
    replace_leaves(
        node, [STORED[type(value)].freeze_process_local(value) for _, value in leaves(node)]
    )


def compute_deferred(node: N) -> N:
    """Compute the pending leaves, if there are any, into shared buffers with all the others."""

    def is_sent(value: object) -> bool:
        return isinstance(value, DeferredArray) or is_on_host(value)

    if not any(isinstance(value, DeferredArray) for _, value in leaves(node)):
        return node
    return with_arrays(node, copy_to_buffers(batch_arrays(node, is_sent), outgoing_buffer), is_sent)


def prepare_in_place(node: Node, wanted: Wanted) -> None:
    """Before the `wanted` arrays change in place, see that only views of `node` share them."""
    for key, value in node._data.items():
        try:
            if isinstance(value, Node):
                prepare_in_place(value, wanted)
            elif (
                wanted(value)
                or any(map(wanted, backing_arrays(value)))
                or (holds_rows(value) and arrays_in(value, wanted))
            ):
                STORED[type(value)].ensure_unique_cells(before_write(node, key))
        except ValueError as error:
            raise add_path(error, key) from None


def has_views(node: Node) -> bool:
    """Whether any level outside `node` is in one of its groups."""
    held = [
        (inner, list(map(weakref.ref, inner.__dict__.pop("_groups", ()))))
        for _, inner in nodes(node)
    ]
    for inner, refs in held:
        inner.__dict__["_groups"] = tuple(group for ref in refs if (group := ref()) is not None)
    return any(inner._groups for inner, _ in held)
