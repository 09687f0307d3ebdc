"""The rows of a replay buffer with their indexes, and the writes that add to them.

A write is planned and then committed, as in a batch. It changes only the stores and the ring's
`counts`. The indexes of episodes and priorities catch up from those two later, so an interrupted
or repeated catch-up does no harm.
"""

from typing import Final, NamedTuple, cast

import numpy as np
from torch import Size

from ..._arrays import kernels
from ..._arrays.backend import Array, Ndarray, host_view, is_array, to_library_of, to_ndarray
from ..._arrays.dtypes import NUMPY_DTYPES
from ..._ops.windows import Timeline
from ..._tree.commit import assign_all
from ..._tree.errors import show_path, show_some
from ..._tree.node import Node, Path
from ..._tree.stored_kind import Assignment
from ..._tree.values import describe, entries_of, is_mapping, unbox
from ..._tree.walk import leaves, rebuild
from ..._typed.rules import as_class
from .._row_checker import RowChecker
from .._row_types import Rows, Undecided
from .episodes import Episodes
from .layout import Fields, Layout, check_ends, read_rows
from .memory import Memory
from .priorities import Priorities
from .ring import PerEnv, Ring
from .settings import Settings
from .stores import DenseStore, FieldStore, Store

# `add` lets the indexes lag by about this many rows, which bounds the work of the next sample.
_MOST_UNINDEXED: Final = 1 << 14
# With `next_of`, the lag also keeps repeats: at most one row in this many, and this many in all.
_REPEATS_KEPT: Final = 200
_MOST_REPEATS: Final = 256


# Stores, each with its new rows. A `StepPacker` stands for all the stores in the records.
NewRows = list[tuple["Store | StepPacker", Array]]


class _Plan(NamedTuple):
    """By key, an entry's place in the scratch records if it has one, and its store or its plan."""

    places: dict[str, memoryview | None]
    entries: "dict[str, Store | _Plan]"


class StepPacker:
    """The fast path of `add`, which packs a step into scratch records, one for each environment.

    It takes only steps that change no type. `RowChecker` handles all others, and words all errors.

    Attributes:
        packed: The scratch records. Each is one opaque item, which NumPy copies whole.
        packed_step: The same memory as one item.
        records_by_step: The buffer's records, with one such item for each step.
    """

    def __init__(self, layout: Layout, lead: Size) -> None:
        self._lead, self._scratch = lead, np.zeros(lead.numel(), layout.records.dtype)
        one_record, one_step = f"V{self._scratch.itemsize}", f"V{self._scratch.nbytes}"
        self.packed, self._records = self._scratch.view(one_record), layout.records.view(one_record)
        self.packed_step = self._scratch.view(one_step).reshape(())
        self.records_by_step = layout.records.view(one_step)
        self._plan = self._plan_for(layout.tree)

    def _plan_for(self, node: Node) -> _Plan:
        plan = _Plan(dict.fromkeys(node._data), {})
        for key, store in node._data.items():
            plan.entries[key] = self._plan_for(store) if isinstance(store, Node) else store
            if isinstance(store, FieldStore) and store.dtype in NUMPY_DTYPES:
                plan.places[key] = self._scratch[store.name].reshape(self._lead + store.shape).data
        return plan

    def pack(self, step: object) -> NewRows | None:
        """Put `step` in `packed`, and return its other entries. None means the general path."""
        try:
            return self._pack(self._plan, step) if type(step) is dict or is_mapping(step) else None
        except (LookupError, TypeError, ValueError, OverflowError):
            return None

    def _pack(self, plan: _Plan, entries: object) -> NewRows:
        step = entries if type(entries) is dict else entries_of(entries)
        rows: NewRows = []
        for key in kernels.pack_step(plan.places, step):  # tensors, nested entries and objects
            value, entry, place = step[key], plan.entries[key], plan.places[key]
            if isinstance(entry, _Plan):
                rows += self._pack(entry, value)
            elif place is None or kernels.pack_step({key: place}, {key: host_view(unbox(value))}):
                checked = entry.type.check(value, self._lead)
                rows += [] if checked is None else [(entry, entry.prepare(checked))]
        return rows

    def assignment(self, slots: Ndarray, rows: Array) -> Assignment:
        """Return the assignment that puts `rows` of `packed` in `slots`."""
        return self._records, slots, rows


class Contents:
    """Everything in a buffer that changes. The caller holds the buffer's lock.

    Attributes:
        settings: The buffer's options.
        ring: The counters.
        layout: The stores, or None until the first step or `like` has fixed them.
        episodes: The index for `length=` and for far offsets.
        priorities: The priorities, or None without `alpha`.
        typed_class: The class that the first step is to be checked against, if `like` named one.
        checker: Checks new rows.
        memory: Where the stores are allocated.
        _packer: The fast path of `add`. It is None if there are no records, or until it is needed.
        _adds_left: How many more steps `add` takes before it lets the indexes catch up.
        _compared: The ring's `counts` when `next_of` last dropped the repeats.
    """

    def __init__(self, settings: Settings, memory: Memory) -> None:
        self.settings, self.memory = settings, memory
        options = settings.as_list, settings.as_ragged, settings.fill, settings.dtype
        self.checker = RowChecker(*options, for_shards=False, ends=settings.ends or ())
        self.ring = Ring(settings.capacity // (settings.envs or 1), settings.envs or 1)
        self.layout: Layout | None = None
        self.episodes = Episodes(self.ring)
        self.priorities = None if settings.alpha is None else Priorities(self.ring, settings.alpha)
        self.typed_class: type[Node] | None = None
        self._packer: StepPacker | None = None
        self._adds_left = 0
        self._compared: PerEnv = 0

    @property
    def used(self) -> int:
        """The number of slots up to the last step that any environment has stored."""
        return int(self.ring.sizes().max()) * self.ring.envs

    def fixed_layout(self) -> Layout:
        """Return the layout, or raise if the buffer has yet to get its first step."""
        if self.layout is None:
            raise IndexError("the buffer is empty, so no row has had any id. Add steps first")
        return self.layout

    def types_for(self, first: object, lead: Size) -> Node:
        """Return the keys and types that the `first` rows fix, with those of a typed class."""
        if self.settings.ends == [("terminated",)] and "truncated" in entries_of(first):
            raise ValueError('truncation ends episodes too. Pass ends=["terminated", "truncated"]')
        cls = self.typed_class or (type(first) if isinstance(first, Node) else Node._untyped)
        if cls._schema is None:
            return as_class(cls, self.checker.tree_for(first, lead), "joined")
        types = self.checker.tree_for(cls._schema.with_constants(first), lead, cls)
        undecided = {path for path, entry in leaves(types) if isinstance(entry, Undecided)}
        no_rows = rebuild(types, lambda entry: entry.without_rows())
        return self.checker.tree_like(as_class(cls, no_rows, "joined"), undecided)

    def allocate(self, types: Node) -> Layout:
        """Return new stores for `types`, which the caller may make this buffer's."""
        check_ends(types, self.settings.ends or [])
        return Layout(types, self.settings, self.memory)

    def add(self, step: object, where: object) -> None:
        """Store one step of each environment that `where` picks."""
        ring, packer = self.ring, self._packer
        counts = ring.counts
        picked = None if where is None else self._picked(where, self.settings.step_shape)
        if packer is None or (rows := packer.pack(step)) is None:
            rows, writes = self._check(step, self.settings.step_shape)
        elif picked is None and type(counts) is int:
            writes = [(packer.records_by_step, counts % ring.length, packer.packed_step)]
        else:
            rows, writes = [(packer, packer.packed), *rows], []
        if rows:
            slots = ring.slots_of(counts)
            writes += assignments(rows, slots, None if picked is None else np.flatnonzero(picked))
        writes.append((ring.__dict__, "counts", counts + (1 if picked is None else picked)))
        assign_all(writes)
        self._adds_left -= 1
        if self._adds_left < 0:
            self.catch_up()

    def _picked(self, where: object, lead: Size) -> Ndarray | None:
        """Return `where` as a flat flag for each row of `lead`, or None if it picks them all."""
        flags = to_ndarray(where) if is_array(where) else np.asarray(where)
        if flags.dtype != bool:
            raise TypeError(
                f"where takes a bool for each environment, got {describe(where)} of {flags.dtype}. "
                "Write, for example, where=~was_reset, or where=np.arange(envs) == env for one"
            )
        if flags.shape != lead:
            raise ValueError(
                f"where takes a bool for each environment, of shape {tuple(lead)}, got "
                f"{describe(where)}. Check the buffer's envs={self.settings.envs}"
            )
        return None if np.count_nonzero(flags) == flags.size else flags.reshape(-1)

    def extend(self, steps: object, lead: Size, where: object, env: int | None) -> Ndarray:
        """Store the rows that `where` picks, and return their ids. Of too many, the last are kept.

        The entries of `steps` start with the shape `lead`. They are for `env`, or else for all.
        """
        ring = self.ring
        picked = None if where is None else self._picked(where, lead)
        rows, writes = self._check(steps, lead)
        envs, counts = np.arange(ring.envs) if env is None else [env], ring.count_of_each()
        is_added = np.ones((lead[0], len(envs)), bool) if picked is None else picked
        is_added = is_added.reshape(lead[0], len(envs))
        so_far = is_added.cumsum(0)
        ids = (counts[envs] + so_far - 1) * ring.envs + envs
        is_kept = is_added & (so_far[-1] - so_far < ring.length)
        kept = None if is_kept.all() else np.flatnonzero(is_kept)
        writes += assignments(rows, ids.reshape(-1) % ring.capacity, kept)
        counts[envs] += so_far[-1]
        after = int(counts[0]) if (counts == counts[0]).all() else counts
        assign_all([*writes, (vars(ring), "counts", after)])
        self.catch_up()
        return np.where(is_added, ids, -1).reshape(lead)

    def end_episodes(self, path: Path, where: object) -> None:
        """Set the flag at `path` in the newest row of each environment that `where` picks.

        No index changes, since a row's flag is first read when the next row is indexed.
        """
        if path not in (ends := self.settings.ends or []):
            known = show_some(map(show_path, ends))
            raise KeyError(f"{show_path(path)} is not one of the buffer's ends, which are: {known}")
        picked = None if where is None else self._picked(where, self.settings.step_shape)
        if self.layout is not None:
            store, ring = cast(DenseStore, self.layout.stores[path]), self.ring
            slots = ring.slots_of(ring.counts - 1)[(ring.sizes() > 0) & (picked is None or picked)]
            flags = store.type.check(np.ones((len(slots), *store.shape), bool), Size(slots.shape))
            assign_all([store.assignment(slots, store.prepare(flags))])

    def _check(self, value: object, lead: Size) -> tuple[NewRows, list[Assignment]]:
        """Return each store with its new rows, and the assignments that install any new stores."""
        if not is_mapping(value):
            raise TypeError(
                f"expected a dict or a batch of the step's entries, got {describe(value)}"
            )
        layout = self.layout
        if layout is None:
            checked = self.checker.check(self.types_for(value, lead), value, lead, None)
            layout = self.allocate(checked.tree)
        else:
            checked = self.checker.check(layout.types, value, lead, self._earlier)
            if not checked.converted:
                return [*layout.prepare(checked)], []
            layout = layout.converted(checked, self._earlier)
        changes = {"layout": layout, "_packer": None, "_adds_left": 0, "_compared": 0}
        return [*layout.prepare(checked)], [(vars(self), *change) for change in changes.items()]

    def _earlier(self, path: Path) -> Rows:
        """Return the entry at `path` for all slots in use. An empty slot repeats a stored row."""
        assert self.layout is not None
        slots = np.arange(self.used)
        if len(slots):
            is_stored = self.ring.rows_before(slots) >= 0
            slots = np.where(is_stored, slots, is_stored.argmax())
        return cast(Rows, self.layout.stores[path].read(slots))

    def catch_up(self) -> None:
        """Bring the indexes and the fast path up to date with the stores."""
        if (layout := self.layout) is None:
            return
        # An object entry would take a None as it is, where it is to be filled.
        may_pack = layout.is_all_dense or not self.settings.fill
        if self._packer is None and len(layout.records) and may_pack:
            self._packer = StepPacker(layout, self.settings.step_shape)
        self.episodes.catch_up(layout.is_last)
        if self.priorities is not None:
            self.priorities.catch_up()
        ring = self.ring
        self._adds_left = max(_MOST_UNINDEXED // ring.envs, 16)
        if layout.successors:
            layout.drop_repeats(ring.slots_since(self._compared), ring)
            self._compared = ring.counts
            self._adds_left = min(ring.length // _REPEATS_KEPT, _MOST_REPEATS // ring.envs)


def assignments(rows: NewRows, slots: Ndarray, picked: Ndarray | None) -> list[Assignment]:
    """Return the assignments that put each store's rows in `slots`, or only the `picked` ones."""
    if picked is None:
        return [store.assignment(slots, new) for store, new in rows]
    slots = slots[picked]
    return [store.assignment(slots, new[to_library_of(new, picked)]) for store, new in rows]


class BufferTimeline(Timeline):
    """Base rows of a buffer, whose positions are slots."""

    def __init__(self, contents: Contents, layout: Layout, slots: Ndarray) -> None:
        self._ring, self._episodes, self._layout = contents.ring, contents.episodes, layout
        self.rows, self.stride, self.total = slots, self._ring.envs, self._ring.capacity
        self._fields: Fields = {}

    def far_reach(self, span: int, *, backwards: bool) -> Ndarray:
        self._episodes.catch_up(self._layout.is_last)
        return self._episodes.reach(self.rows, backwards=backwards)

    def rows_after(self) -> Ndarray:
        return self._ring.rows_after(self.rows)

    def rows_before(self) -> Ndarray:
        return self._ring.rows_before(self.rows)

    def is_last(self, positions: Ndarray) -> Ndarray:
        return self._layout.is_last(positions)

    def read(self, entry: Node | Store, positions: Ndarray) -> object:
        if positions is not self.rows:
            return read_rows(entry, positions, {})
        self._fields = self._fields or self._layout.fields_in(positions)
        return read_rows(entry, positions, self._fields)
