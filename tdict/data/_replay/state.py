"""A replay buffer's contents as a dict, and as the batch in its file. docs/formats.md has both."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size

from ..._arrays.backend import Array, to_ndarray
from ..._ops.take import take
from ..._tree.commit import assign_all
from ..._tree.node import Node, Path, untyped
from ..._tree.values import unwrap
from ..._tree.walk import clone_tree, find
from ..._typed.rules import as_class
from .._row_checker import with_leaves
from .contents import Contents
from .layout import leaf_sources
from .memory import Memory
from .priorities import MOST_WEIGHT
from .settings import Settings, settings_from_plain

VERSION: Final = 2
HEADER: Final = "replay_buffer"
# Rows are copied back in this many at a time, which bounds the temporary arrays.
_ROWS_AT_ONCE: Final = 1 << 12


def get_state(contents: Contents, *, copies: bool) -> dict[str, object]:
    """Return the state of `contents`. Unless it `copies`, the arrays are views of the storage."""
    contents.catch_up()
    layout, priorities, used = contents.layout, contents.priorities, contents.used
    stores = {} if layout is None else layout.stores
    header = {
        "version": VERSION,
        "settings": contents.settings.to_plain(),
        "guesses": sorted(list(path) for path, store in stores.items() if store.type.is_guess),
    }
    state: dict[str, object] = {
        HEADER: header,
        "counts": torch.from_numpy(contents.ring.count_of_each()),
    }
    if layout is not None:
        state["rows"] = clone_tree(layout.first(used)) if copies else layout.first(used)
    if layout is not None and layout.successors:
        header["successors"] = [list(path) for path in layout.successors]
        kept = (store.own_rows(np.arange(used)) for store in layout.successors.values())
        state["kept"] = {
            str(i): untyped({"slots": torch.from_numpy(slots), "rows": rows}, Size(slots.shape))
            for i, (slots, rows) in enumerate(kept)
        }
    if priorities is not None:
        header["highest_priority"] = priorities.highest
        state["weights"] = torch.from_numpy(priorities.weights[:used].copy())
    return state


def from_state(
    state: Mapping[str, Any],
    memory: Memory,
    cls: type[Node] | None,
    source: str,
    settings: Settings | None = None,
) -> Contents:
    """Return new contents for a result of `get_state`, which may be damaged.

    `cls` is a typed class for the rows. `source` says in errors where the state came from.
    `settings` are those of the buffer that is to take the contents, if it exists already.
    """
    if not isinstance(state, Mapping) or HEADER not in state:
        raise ValueError(
            f"{source} is not a saved replay buffer. To fill a buffer from a batch, call extend"
        )
    with _damage_reported(source):
        header = unwrap(state[HEADER])
        is_newer = header["version"] > VERSION
    if is_newer:
        raise ValueError(f"{source} is from a later release of tdict. Upgrade tdict")
    with _damage_reported(source):
        stored = settings_from_plain(header["settings"])
    contents = Contents(stored if settings is None else _matched(settings, stored), memory)
    contents.typed_class = cls
    with _damage_reported(source):
        _restore_counts(contents, state)
        if contents.priorities is not None:
            _restore_priorities(contents, state["weights"], header["highest_priority"])
        guesses = set(map(tuple, header["guesses"]))
        kept = {
            tuple(path): state["kept"][str(i)]
            for i, path in enumerate(header.get("successors", ()))
        }
        rows = _with_sources(state["rows"], kept, stored) if kept else state.get("rows")
    if rows is not None:
        rows = as_class(cls or type(rows), rows, "joined")
        with _damage_reported(source):
            _restore_rows(contents, rows, guesses, kept)
    return contents


def _matched(ours: Settings, stored: Settings) -> Settings:
    """Return the settings after a state is loaded, or raise if they cannot hold it."""
    if not (ours.ends or stored.ends):  # neither has borders, but one may not have said so
        stored = replace(stored, ends=stored.ends if ours.ends is None else ours.ends)
        ours = replace(ours, ends=stored.ends)
    stored = replace(stored, next_of=stored.next_of or ours.next_of, fill=ours.fill or stored.fill)
    for name in ("capacity", "envs", "ends", "alpha", "dtype", "next_of"):
        here, there = getattr(ours, name), getattr(stored, name)
        if here != there:
            raise ValueError(
                f"the state is of a buffer with {name}={there}, and this one has {here}. "
                "Make the buffer with the same options"
            )
    return replace(ours, fill=stored.fill) if ours.as_list or ours.as_ragged else stored


@contextmanager
def _damage_reported(source: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        found = f"{type(error).__name__}: {error}"
        raise ValueError(f"{source} is damaged ({found}). Use an earlier copy") from error


def _restore_counts(contents: Contents, state: Mapping[str, Any]) -> None:
    counts, ring = to_ndarray(state["counts"]).copy(), contents.ring
    is_plausible = counts.dtype == np.int64 and counts.shape == (ring.envs,)
    if not (is_plausible and counts.min() >= 0 and counts.max() < 2**62 // ring.envs):
        raise ValueError("the counts of steps are impossible")
    ring.counts = int(counts[0]) if (counts == counts[0]).all() else counts
    if (state["rows"]._shape if "rows" in state else (0,)) != (contents.used,):
        raise ValueError("the rows do not match the counts of steps")


def _restore_priorities(contents: Contents, stored: Array, highest: float) -> None:
    assert contents.priorities is not None
    weights, is_empty = to_ndarray(stored), contents.ring.rows_before(np.arange(contents.used)) < 0
    is_valid = (weights >= 0) & (weights <= np.where(is_empty, 0, 2 * MOST_WEIGHT))  # with rounding
    if weights.shape != is_empty.shape or not (is_valid.all() and 1 <= highest < math.inf):
        raise ValueError("the priorities are impossible")
    contents.priorities.restore(weights, float(highest))


def _with_sources(rows: Node, paths: Iterable[Path], settings: Settings) -> Node:
    """Return `rows` with the source's entry at each of `paths`, to stand for its type."""
    sources = leaf_sources(rows, settings.next_of)
    return with_leaves(rows, {path: find(rows, sources[path]) for path in paths}, rows._shape[0])


def _restore_rows(
    contents: Contents, rows: Node, guesses: set[Path], kept: dict[Path, Mapping[str, Array]]
) -> None:
    """Store `rows`. For the entries in `kept`, that has the only rows that are not repeats."""
    contents.layout = layout = contents.allocate(contents.checker.tree_like(rows, guesses))
    for start in range(0, contents.used, _ROWS_AT_ONCE):
        part = take(rows, slice(start, start + _ROWS_AT_ONCE))
        slots = np.arange(start, start + part._shape[0])
        checked = contents.checker.check(layout.types, part, Size(slots.shape), None)
        checked.rows.update(dict.fromkeys(kept))
        assign_all([store.assignment(slots, new) for store, new in layout.prepare(checked)])
        if len(kept) < len(layout.successors):  # as they come, so that they never take much memory
            layout.drop_repeats(slots, contents.ring)
    newest = contents.ring.slots_of(contents.ring.counts - 1)[contents.ring.sizes() > 0]
    for path, own in kept.items():
        store, slots = layout.successors[path], to_ndarray(own["slots"])
        is_in_range = ((slots >= 0) & (slots < contents.used)).all()
        if not (is_in_range and np.isin(newest, slots).all()):
            raise ValueError("the rows of next_of are impossible")
        new = store.type.check(own["rows"], Size(slots.shape))
        assign_all([store.assignment(slots, store.prepare(cast(Any, new)))])
    contents.catch_up()
