"""`from_rollout`, which pairs each step of a rollout with its successor."""

from collections.abc import Iterator

from torch import Size

from .._tree.coerce import (
    as_int,
    coerce,
    coerce_node,
    common_rows,
)
from .._tree.errors import MAX_DEPTH, add_path, show_path, too_deep
from .._tree.node import Entries, Node, Path
from .._tree.sharing import as_view_of_all
from .._tree.structs import build_struct, is_struct, struct_type
from .._tree.values import (
    describe,
    entries_of,
    has_keys,
    holds_rows,
    is_mapping,
)
from .._tree.walk import shallow_copy
from .windows import take_rows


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
            now[key] = take_rows(stored, Size([count]), slice(steps))
            following[key] = take_rows(stored, Size([count]), slice(1, None))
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
