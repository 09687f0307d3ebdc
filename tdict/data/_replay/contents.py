"""The rows of a replay buffer with their indexes, and the writes that add to them.

A write is planned and then committed, as in a batch. It changes only the stores and the ring's
`counts`. The indexes of sequences and priorities catch up from those two later, so an interrupted
or repeated catch-up does no harm.
"""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray, is_array, to_library_of, to_ndarray
from ..._ops.windows import Timeline
from ..._tree.commit import assign_all
from ..._tree.errors import show_path, show_some
from ..._tree.node import Node, Path
from ..._tree.values import describe, is_mapping
from ..._tree.walk import find
from ..._tree.write_plan import Assignment
from .layout import Layout, read_rows
from .memory import Memory
from .priorities import Priorities
from .ring import PerEnv, Ring
from .sequences import Sequences
from .settings import Settings
from .staging import Stager
from .stores import Store
from .template import Template, infer_template

# `add` lets the indexes lag by about this many rows, which bounds the work of the next sample.
_MOST_UNINDEXED: Final = 1 << 14


class Contents:
    """Everything in a buffer that changes. The caller holds the buffer's lock.

    Attributes:
        settings: The buffer's options.
        ring: The counters.
        layout: The stores, or None until the first step or `like` has fixed them.
        sequences: The index for `length=`.
        priorities: The priorities, or None without `alpha`.
        typed_class: The class that the first step is to be checked against, if `like` named one.
        _new_memory: Makes the `Memory` for a layout.
        _stager: The fast path of `add`. It is None if there are no records, or until it is needed.
        _adds_left: How many more steps `add` takes before it lets the indexes catch up.
    """

    def __init__(self, settings: Settings, new_memory: Callable[[], Memory]) -> None:
        self.settings, self._new_memory = settings, new_memory
        self.ring = Ring(settings.capacity // (settings.envs or 1), settings.envs or 1)
        self.layout: Layout | None = None
        self.sequences = Sequences(self.ring)
        self.priorities = None if settings.alpha is None else Priorities(self.ring, settings.alpha)
        self.typed_class: type[Node] | None = None
        self._stager: Stager | None = None
        self._adds_left = 0

    @property
    def used(self) -> int:
        """The number of slots up to the last step that any environment has stored."""
        return int(self.ring.sizes().max()) * self.ring.envs

    def allocate(self, template: Template) -> Layout:
        """Return new stores for `template`, which the caller may make this buffer's."""
        return Layout(template, self.settings, self._new_memory())

    def add(self, step: object, where: object) -> None:
        """Store one step of each environment that `where` picks."""
        ring, stager = self.ring, self._stager
        counts = ring.counts
        picked = None if where is None else self._picked(where, self.settings.step_shape)
        if stager is None or (rows := stager.stage(step)) is None:
            rows, writes = self._check(step, self.settings.step_shape)
        elif picked is None and type(counts) is int:
            writes = [(stager.records_by_step, counts % ring.length, stager.staged_step)]
        else:
            rows, writes = [(stager, stager.staged_records), *rows], []
        if rows:
            slots = ring.slots_of(counts)
            writes += _assignments(rows, slots, None if picked is None else np.flatnonzero(picked))
        writes.append((vars(ring), "counts", counts + (1 if picked is None else picked)))
        assign_all(writes)
        self._adds_left -= 1
        if self._adds_left < 0:
            self.catch_up()

    def _picked(self, where: Any, lead: Size) -> Ndarray | None:
        """Return `where` as a flat flag for each row of `lead`, or None if it picks them all."""
        flags = to_ndarray(where) if is_array(where) else np.asarray(where)
        if flags.dtype != bool:
            raise TypeError(
                f"where takes a bool for each environment, got {describe(where)}. Write, for "
                "example, where=~was_reset with a boolean array"
            )
        if flags.shape != lead:
            raise ValueError(
                f"where takes a bool for each environment, of shape {tuple(lead)}, got "
                f"{describe(where)}. Check the buffer's envs={self.settings.envs}"
            )
        return None if np.count_nonzero(flags) == flags.size else flags.reshape(-1)

    def extend(self, steps: object, count: int, where: object) -> None:
        """Store those of `count` steps that `where` picks. Of too many, only the last are kept."""
        ring, lead = self.ring, Size([count, *self.settings.step_shape])
        picked = None if where is None else self._picked(where, lead)
        rows, writes = self._check(steps, lead)
        if picked is None:
            dropped = max(count - ring.length, 0)
            slots = ring.slots_of(ring.counts + np.arange(dropped, count)[:, None]).reshape(-1)
            kept = [(store, new[dropped * ring.envs :]) for store, new in rows]
            writes += _assignments(kept, slots, None)
            counts: PerEnv = ring.counts + count
        else:
            so_far = picked.reshape(count, ring.envs).cumsum(0)
            slots = ring.slots_of(ring.counts + so_far - 1).reshape(-1)
            is_kept = picked & (so_far[-1] - so_far < ring.length).reshape(-1)
            writes += _assignments(rows, slots, np.flatnonzero(is_kept))
            counts = ring.counts + so_far[-1]
        assign_all([*writes, (vars(ring), "counts", counts)])
        self.catch_up()

    def end_episodes(self, path: Path) -> None:
        """Set the flag at `path` in each environment's newest row.

        No index changes, since a row's flag is first read when the next row is indexed.
        """
        if path not in self.settings.ends:
            known = show_some(map(show_path, self.settings.ends))
            raise KeyError(f"{show_path(path)} is not one of the buffer's ends, which are: {known}")
        if self.layout is not None:
            store, ring = find(self.layout.tree, path), self.ring
            slots = ring.slots_of(ring.counts - 1)[ring.sizes() > 0]
            flags = store.check(np.ones((len(slots), *store.shape), bool), Size(slots.shape))
            assign_all([store.assignment(slots, flags)])

    def _check(self, value: object, lead: Size) -> tuple[list[tuple[Any, Any]], list[Assignment]]:
        """Return each store with its new rows, and the assignments that install any new stores."""
        if not is_mapping(value):
            raise TypeError(
                f"expected a dict or a batch of the step's entries, got {describe(value)}"
            )
        layout = self.layout or self.allocate(
            infer_template(value, lead, self.settings, self.typed_class)
        )
        rows, writes = layout.check(value, lead, self.used)
        if writes or layout is not self.layout:
            state = vars(self)
            writes += [
                (state, "layout", layout),
                (state, "_stager", None),
                (state, "_adds_left", 0),
            ]
        return rows, writes

    def catch_up(self) -> None:
        """Bring the indexes and the fast path up to date with the stores."""
        if (layout := self.layout) is None:
            return
        if self._stager is None and layout.records is not None:
            self._stager = Stager(layout, layout.records, self.settings.step_shape)
        self.sequences.catch_up(layout.is_last)
        if self.priorities is not None:
            self.priorities.catch_up()
        self._adds_left = max(_MOST_UNINDEXED // self.ring.envs, 16)


def _assignments(
    rows: list[tuple[Store | Stager, Any]], slots: Ndarray, picked: Ndarray | None
) -> list[Assignment]:
    """Return the assignments that put each store's rows in `slots`, or only the `picked` ones."""
    if picked is None:
        return [store.assignment(slots, new) for store, new in rows]
    slots = slots[picked]
    return [store.assignment(slots, new[to_library_of(new, picked)]) for store, new in rows]


class BufferTimeline(Timeline):
    """Base rows of a buffer, whose positions are slots."""

    def __init__(self, ring: Ring, layout: Layout, slots: Ndarray) -> None:
        self.rows, self.stride, self.total = slots, ring.envs, ring.capacity
        self._ring, self._layout, self._records = ring, layout, layout.records_in(slots)

    def rows_after(self) -> Ndarray:
        return self._ring.rows_after(self.rows)

    def rows_before(self) -> Ndarray:
        return self._ring.rows_before(self.rows)

    def is_last(self, positions: Ndarray) -> Ndarray:
        return self._layout.is_last(positions)

    def read(self, entry: Node | Store, positions: Ndarray) -> Any:
        return read_rows(entry, positions, self._records if positions is self.rows else None)
