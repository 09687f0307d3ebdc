"""Deciding whether the result of a conversion is a view, a copy or a lazy copy, and recording it.

A view joins its source's `ViewGroup`. A result that shares only some arrays becomes a lazy copy,
in a new group. `copy_on_write` then keeps a write to either side from reaching the other.
"""

from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from .._arrays.backend import Array, is_bytewise, is_numeric, to_ndarray, view_as_tensor
from .._arrays.packing import (
    is_movable,
)
from .commit import assign_all
from .copy_on_write import borrow, copy_on_write, start_lazy_copy
from .kind import KINDS, Visit, Wanted
from .node import (
    NO_ROWS,
    Entries,
    Groups,
    N,
    Node,
    as_view,
    groups_of,
    set_groups,
    untyped,
)
from .stored_kind import COPY, PARTIAL_VIEW, STORED, UNCHANGED, VIEW, backing_arrays
from .values import map_inside
from .walk import leaves, nodes, rebuild, replace_leaves


def convert(
    node: N, fn: Callable[[Any], Any], wanted: Wanted = is_numeric, in_rows: Wanted | None = None
) -> N:
    """Return `node` with `fn` applied to each array, and record what the result shares with it.

    `fn` also gets the arrays inside lists and constants. Its results are not checked, so it must
    keep the rows. `wanted` picks the arrays. If `in_rows` is given, it picks them outside
    constants.
    """
    visit = Visit(fn, wanted)
    row_visit = visit if in_rows is None else Visit(fn, in_rows)

    def on_leaf(value: object) -> object:
        return map_inside(value, row_visit if KINDS[type(value)].has_rows else visit)

    return track_sharing(rebuild(node, on_leaf, fn), node, row_visit)


def switch_library(node: N, fn: Callable[[Array], Array]) -> N:
    """Do as `convert` does for `to_tensor` or `to_ndarray`, quickly if all leaves give views."""

    def refuse(leaf: object) -> object:
        raise TypeError("only `convert` can tell what this leaf shares")

    on_tensor, on_ndarray = (Tensor.numpy, None) if fn is to_ndarray else (None, view_as_tensor)
    if not is_compiling():
        with suppress(TypeError, ValueError, RuntimeError):
            return rebuild(node, refuse, on_tensor, on_ndarray, is_view=True)
    return convert(node, fn)


def with_arrays(node: N, arrays: Iterable[Array], wanted: Wanted, *, as_copy: bool = False) -> N:
    """Return new nodes in which `arrays` replace those that `batch_arrays(node, wanted)` listed.

    With `as_copy`, leaves that hold no such array are copied too. No sharing is recorded.
    """
    remaining = iter(arrays)
    visit = Visit(lambda _: next(remaining), wanted)

    def on_leaf(value: object) -> object:
        new = map_inside(value, visit)
        return copy_if_unchanged(new, value) if as_copy else new

    return rebuild(node, on_leaf, visit.fn if wanted is is_bytewise else None)


def copy_if_unchanged(new: object, old: object) -> object:
    """Return `new`, or a copy of `old` if a conversion passed that leaf through unchanged."""
    return STORED[type(old)].lazy_copy(old, None) if new is old else new


def track_sharing(
    result: N,
    source: Node,
    visit: Visit | None = None,
    *,
    may_be_view: bool = True,
    copied: Container[int] = (),
) -> N:
    """Find out what `result` shares with `source`, and make it a view, a copy or a lazy copy.

    Args:
        result: New nodes that have all the keys of `source`. They are changed in place, and
            returned.
        source: The batch that `result` was computed from.
        visit: The conversion that made `result`, if it can be applied to any array. A
            ragged view that skips rows applies it to its whole storage.
        may_be_view: False makes the result a lazy copy even if it shares everything.
        copied: The ids of the values in `result` that are known to share nothing.
    """
    pairs = [(source, result)]
    found = set()
    linked: list[tuple[Entries, str, object]] = []  # where each such value is, and its original
    for old_node, node in pairs:  # the loop appends the nested nodes to `pairs`
        data = node._data
        for key, old in old_node._data.items():
            new = data[key]
            if isinstance(old, Node):
                pairs.append((old, new))
                continue
            sharing = COPY if copied and id(new) in copied else STORED[type(old)].sharing(old, new)
            found.add(sharing)
            if sharing != COPY:
                linked.append((data, key, old))
    if may_be_view and found <= {VIEW, UNCHANGED} and _link_as_views(linked, visit):
        for old_node, node in pairs:
            as_view(node, old_node)
        return result
    # Compiled code can keep no records, so there the result borrows nothing.
    may_borrow = bool(found & {VIEW, PARTIAL_VIEW}) and not is_compiling()
    borrowed: list[Array] | None = [] if may_borrow else None
    for data, key, _ in linked:
        data[key] = STORED[type(data[key])].lazy_copy(data[key], borrowed)
    groups: Groups = ()
    if borrowed:
        groups = (start_lazy_copy(borrowed, {g for node, _ in pairs for g in groups_of(node)}),)
    for _, node in pairs:
        set_groups(node, groups)
    return result


def _link_as_views(linked: list[tuple[Entries, str, object]], visit: Visit | None) -> bool:
    """Make each value a view of its original. If any cannot be, change none and return False."""
    views = [
        (data, key, STORED[type(old)].as_view_of(old, data[key], visit))
        for data, key, old in linked
        if data[key] is not old
    ]
    if any(view is None for _, _, view in views):
        return False
    assign_all(views)
    return True


def share_with_table(node: Node, values: Iterable[object]) -> None:
    """Make `node` copy the arrays of its `values` before its first write: a table owns them."""
    holder = untyped({str(i): value for i, value in enumerate(values)}, NO_ROWS)
    arrays = [a for _, leaf in leaves(holder) for a in backing_arrays(leaf) if is_movable(a)]
    if arrays:
        group = groups_of(node)[0]
        borrow(group, arrays)
        for inner in (node, *[inner for path, inner in nodes(holder) if path]):
            set_groups(inner, tuple(dict.fromkeys((*inner._groups, group))))


def share_with_module(node: N) -> N:
    """Record that a module owns the tensors of `node`, so that a pickle keeps them its own."""
    for group in groups_of(node):
        group.is_module = True
    return node


def as_view_of_all(result: N, sources: Iterable[Node]) -> N:
    """Record every node of `result` as a view of every node of `sources`, and return it.

    This is for results whose leaves have moved between nodes, as in `flatten_keys`.
    """
    groups = [g for node in sources for _, inner in nodes(node) for g in groups_of(inner)]
    distinct = tuple(dict.fromkeys(groups))
    for _, inner in nodes(result):
        set_groups(inner, distinct)
    return result


def freeze_process_local(node: Node) -> None:
    """Make the Python objects of `node` read-only, as other processes would not see a write."""
    frozen = [STORED[type(value)].freeze_process_local(value) for _, value in leaves(node)]
    replace_leaves(node, frozen)


def prepare_in_place(node: Node) -> None:
    """Make sure that only views of `node` share its arrays, which are about to change."""
    copy_on_write([inner for _, inner in nodes(node)])
