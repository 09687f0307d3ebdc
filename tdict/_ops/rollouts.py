"""Pairing each step of a rollout with its successor."""

from collections.abc import Iterator
from typing import Any

from torch import Size

from .._core.admit import admit_entries, as_int, build_struct, entries_of
from .._core.columns import VIEW_LOCK
from .._core.errors import MAX_DEPTH, locate, show_path, too_deep
from .._core.kinds import ARRAYS, BATCH, KINDS, LEVELS, LIST, MAPPING, describe, holds_rows
from .._core.node import Column, Entries, Node, Path, build
from .._core.structs import Struct
from .take import take


def _row_count(value: Any) -> int | None:
    kind = KINDS[type(value)]
    if kind in ARRAYS:
        return len(value) if value.ndim else None
    if isinstance(value, Node):
        return value._shape[0] if value._shape and holds_rows(value) else None
    if isinstance(value, Column):
        return _row_count(value.rows)
    return len(value) if kind == LIST else None


def _row_counts(level: Any, path: Path) -> Iterator[tuple[Path, int]]:
    if len(path) >= MAX_DEPTH:
        raise locate(too_deep(), *path)
    for key, value in entries_of(level).items():
        count = _row_count(value)
        if count is not None:
            yield (*path, key), count
        elif KINDS[type(value)] in LEVELS:
            yield from _row_counts(value, (*path, key))


def from_rollout(data: Any, length: int | None, next_key: str | None) -> Node:
    if KINDS[type(data)] not in LEVELS:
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
            raise locate(ValueError(message), *path)
    now, following = _split_steps(data, steps)
    if following and next_key is not None:
        if next_key in now:
            raise ValueError(f"the key {next_key!r} is taken. Pass another next_key")
        now[next_key] = following
    return build(Node._plain, admit_entries(now, Size((steps,))), Size((steps,)))


def _split_steps(level: Any, steps: int) -> tuple[Entries, Entries]:
    now: Entries = {}
    following: Entries = {}
    for key, value in entries_of(level).items():
        count = _row_count(value)
        if count == steps + 1:
            now[key], following[key] = _part(value, slice(steps)), _part(value, slice(1, None))
        elif count is None and KINDS[type(value)] in LEVELS:
            inner, inner_following = _split_steps(value, steps)
            now[key] = _same_container(value, inner, steps)
            if inner_following:
                whole = all(k in inner_following or not _has_rows(v) for k, v in inner.items())
                is_struct = KINDS[type(value)] not in (MAPPING, BATCH)
                following[key] = (
                    _same_container(value, {**inner, **inner_following}, steps)
                    if whole and is_struct
                    else inner_following
                )
        else:
            now[key] = value
    return now, following


def _has_rows(value: Any) -> bool:
    return any(_row_counts({"": value}, ()))


def _part(value: Any, rows: slice) -> Any:
    if isinstance(value, Node):
        part = take(value, rows)
        return build(type(part), part._data, part._shape, value._role)
    if KINDS[type(value)] in ARRAYS:
        return value[rows]
    return Column((value.rows if isinstance(value, Column) else value)[rows], VIEW_LOCK)


def _same_container(original: Any, entries: Entries, steps: int) -> Any:
    kind = KINDS[type(original)]
    if kind in (MAPPING, BATCH):
        return entries
    cls = original._role if isinstance(original, Struct) else type(original)
    return build_struct(cls, admit_entries(entries, Size((steps,))), Size((steps,)))
