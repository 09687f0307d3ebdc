"""The public `MinibatchSampler`, which keeps track of where in an epoch its ranks are."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, fields
from typing import Any, Final

import torch.distributed as dist
from torch.utils.data import Sampler
from typing_extensions import Self

from .._arrays import torch_private
from .._arrays.backend import Array
from .._arrays.torch_private import calling_frame
from .._batch import Key
from .._tree.coerce import as_int
from ._arguments import at_least
from ._epochs import DataFacts, Planner, Position

_VERSION: Final = 2
# Everything that the plan of an epoch depends on. The checksum stands for the lengths.
_SETTINGS: Final = [field.name for field in fields(Planner) if field.name != "lengths"]
_Position = Position  # pickles from 0.3 have this name


@dataclass
class _Pass:
    """How far one iteration over the sampler has come, in steps from its `start`."""

    start: Position
    length: int | None = None
    fetched: int = 0
    received: int = 0  # by the loop
    thread: int | None = None  # the one that fetches
    is_out_of_order: bool = False
    is_finished: bool = False


class MinibatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that divides each epoch's rows among ranks, and can resume in an epoch.

    In an epoch, each row comes exactly once over all ranks, and all ranks take the same number of
    steps, which is the same in every epoch. To reach it, the sampler splits an epoch's last
    minibatches. A finished pass moves on to the next epoch, which has another order.

    The sampler follows a `DataLoader`, a `StatefulDataLoader`, Lightning, accelerate and the
    Hugging Face `Trainer`. On several ranks, Lightning asks for `use_distributed_sampler=False`.

    Every rank plans the whole epoch. The plan takes 4 bytes a row, 4 more with `by`, and 16 bytes a
    minibatch.

    Args:
        data: A batch, its `rows`, a `ShardedDataset`, or any other dataset with a length.
        size: The most rows in a minibatch. With `by`, the most elements.
        by: Each row's length, of which `size` then limits the sum. It is the key of a stored entry
            such as ragged token ids, a list of keys whose lengths are added, or an array.
        padded: Whether `size` also counts padding, and so limits the number of rows times the
            longest length. Rows of similar length then go together, even without `shuffle`. Several
            keys in `by` count as one sequence, which is joined before it is padded.
        shuffle: Whether each epoch has its own random order.
        seed: The seed for the order. All ranks must use the same seed.
        drop_last: Whether to leave out a last step that is not full, instead of splitting
            minibatches.
        rank: This process's rank. The default comes from `torch.distributed`, or is 0.
        world_size: The number of ranks. The default comes from `torch.distributed`, or is 1. Pass
            `rank` and `world_size` if only some ranks divide the data, as with tensor parallelism.

    Raises:
        ValueError: A row is longer than `size`, `padded` is set without `by`, `rank` is not less
            than `world_size`, or there are over 2**36 rows.
        KeyError: `data` has no entry `by`.
        TypeError: The rows of that entry have no length, or `by` is a key for another kind of
            dataset.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> data = NestedBatch(ids=Ragged([[1, 2, 3], [4], [5, 6], [7, 8]]))
        >>> sampler = MinibatchSampler(data, 4, by="ids", shuffle=False)
        >>> [batch["ids"].tolist() for batch in DataLoader(data.rows, batch_sampler=sampler)]
        [[[1, 2, 3], [4]], [[5, 6], [7, 8]]]
    """

    _was_epoch_set = False

    def __init__(
        self,
        data: Sized,
        size: int,
        *,
        by: Key | Sequence[Key] | Sequence[int] | Array | None = None,
        padded: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        size, seed = at_least(1, size, "size"), as_int(seed)
        if padded and by is None:
            raise ValueError("padded=True groups rows by their length. Name the entry with by=")
        self._rank = None if rank is None else at_least(0, rank, "rank")
        self._world_size = None if world_size is None else at_least(1, world_size, "world_size")
        if world_size is not None and rank is not None:
            self._place()
        facts = DataFacts(data, by, size)
        options = size, facts.by, bool(padded), bool(shuffle), seed, bool(drop_last)
        self._planner = Planner(facts.count, *options, facts.checksum, facts.lengths)
        self._epoch = 0  # that of the next pass
        self._resume: Position | None = None  # where the next pass starts, if in its epoch
        self._latest: _Pass | None = None

    def _place(self) -> tuple[range, int]:
        """Return the ranks to yield for, and the world size. Both may be set up late."""
        if shard := calling_frame("BatchSamplerShard", "__len__", "_iter_with_no_split"):
            ranks = shard["self"].num_processes  # accelerate picks out this rank's minibatches
            return range(ranks), ranks
        is_set_up = dist.is_available() and dist.is_initialized()
        ranks = self._world_size or (dist.get_world_size() if is_set_up else 1)
        if self._rank is None and ranks > 1 and not is_set_up:
            raise ValueError(f"world_size is {ranks}, but the rank is unknown. Pass rank= too")
        rank = self._rank if self._rank is not None else dist.get_rank() if ranks > 1 else 0
        if rank >= ranks:
            raise ValueError(f"rank must be less than world_size, which is {ranks}, got {rank}")
        return range(rank, rank + 1), ranks

    def _next_start(self) -> Position:
        if self._resume is not None and self._resume.epoch == self._epoch:
            return self._resume
        return Position(self._epoch, world_size=self._place()[1])

    def __len__(self) -> int:
        """Return the number of steps in an epoch, which is the same for all epochs.

        Returns:
            The steps that each rank takes, including those that a resume skips.

        Raises:
            ValueError: There are too few rows to give all ranks the same number of steps.

        Examples:
            >>> len(MinibatchSampler(range(100), 10, rank=0, world_size=2))
            5
        """
        served, ranks = self._place()
        return self._planner.steps(ranks) * len(served)

    def __iter__(self) -> Iterator[list[int]]:
        """Iterate over this rank's minibatches in the current epoch.

        Once the loop has received the last minibatch, the next pass is over the next epoch. After
        a `break`, or a look at one minibatch, the next pass starts where this one did.

        Returns:
            An iterator over the row numbers of each minibatch, as a list.

        Raises:
            ValueError: There are too few rows to give all ranks the same number of steps. Raise
                `size`, use fewer ranks, or pass `drop_last=True`.

        Examples:
            >>> for rank in range(2):
            ...     print(*MinibatchSampler(range(5), 2, shuffle=False, rank=rank, world_size=2))
            [0] [2, 3]
            [1] [4]
        """
        self._latest = None
        progress = torch_private.lightning_progress()
        return self._minibatches(self._start_for_lightning(*progress) if progress else None)

    def _start_for_lightning(self, epoch: int, steps: int) -> Position:
        """Return where to start, given that Lightning will ask for all but `steps` minibatches."""
        ranks, length = self._place()[1], max(len(self), 1)
        is_loaded = self._next_start() is self._resume
        if not (is_loaded and (steps or self._epoch == epoch)):
            # Beside a longer loader, Lightning goes through this one several times in an epoch.
            passes = max(steps - 1, 0) // length
            return Position(epoch + passes, 0, steps - passes * length, ranks)
        start = self._planner.for_ranks(self._next_start(), ranks)
        is_usual_plan = start.fitted and not start.origin
        if not is_usual_plan and self._planner.steps_left(start) > length - steps:
            raise ValueError(
                "Lightning would end the resumed epoch before all its rows have come. Resume with "
                "the devices= and num_nodes= of the saved run, or from the end of an epoch"
            )
        return start

    def _minibatches(self, start: Position | None) -> Iterator[list[int]]:
        # A DataLoader makes iterators that it never uses, so nothing happens until the first step.
        served, ranks = self._place()
        if calling_frame("DataLoaderDispatcher", "__iter__"):
            raise ValueError("accelerate would cut up the minibatches. Pass dispatch_batches=False")
        prepared = calling_frame("DataLoaderShard", "__iter__").get("self")
        if prepared is not None:  # its `set_epoch` does not get through `skip_first_batches`
            self._epoch = max(self._epoch, prepared.iteration)
        held_back = int(prepared is not None)  # accelerate reads one minibatch ahead
        start = self._planner.for_ranks(start or self._next_start(), ranks)
        self._check_skipping(start)
        order, edges = self._planner.plan(start)
        steps = range(start.steps, (len(edges) - 1) // ranks)
        this = _Pass(start, len(steps), thread=threading.get_ident())
        this.is_out_of_order = torch_private.is_loader_out_of_order()

        is_replay = torch_private.torchdata_loading()[0] > 0

        def count_received(ahead: int) -> None:
            self._latest, this.received = this, max(this.fetched - ahead - held_back, 0)
            # Some loops never ask for more than `len`. But to take just one is only to look.
            if this.received == len(steps) and (len(steps) > 1 or is_replay):
                finish()

        def finish() -> None:
            if not this.is_finished and self._epoch == start.epoch:
                self._epoch, self._resume = start.epoch + 1, None
            this.received, this.is_finished = len(steps), True

        has_workers = torch_private.watch_workers(count_received, finish)
        for step in steps:
            self._latest, this.fetched = this, this.fetched + 1
            if not has_workers:
                count_received(ahead=0)
            for rank in served:
                i = step * ranks + rank
                yield order[edges[i] : edges[i + 1]].tolist()
        if not has_workers:
            finish()

    def _check_skipping(self, start: Position) -> None:
        """Raise if accelerate's `skip_first_batches` is calling, and would skip the wrong rows."""
        skipper = calling_frame("SkipBatchSampler", "__iter__").get("self")
        if skipper is None or not skipper.skip_batches:
            return
        if start.steps or start.origin:
            raise ValueError("the sampler has resumed already. Leave out skip_first_batches")
        is_epoch_known = self._was_epoch_set or start.epoch or calling_frame("Trainer", "train")
        if self._planner.shuffle and not is_epoch_known:
            raise ValueError(
                "the epoch to resume is unknown. Call sampler.set_epoch(epoch) before "
                "skip_first_batches"
            )

    def set_epoch(self, epoch: int, skip: int = 0) -> None:
        """Choose the epoch for the next pass over the sampler.

        A finished pass moves on by itself. Call this method if your loop leaves epochs early, or
        if only some ranks made a pass. After `load_state_dict`, setting the state's own epoch keeps
        the loaded position.

        Args:
            epoch: The epoch's number, from 0.
            skip: The number of steps to leave out at the start of the next pass. Use it to resume
                under the same number of ranks.

        Raises:
            ValueError: An argument is negative, or the epoch has fewer than `skip` steps.

        Examples:
            >>> sampler = MinibatchSampler(range(6), 2)
            >>> sampler.set_epoch(3)
            >>> whole = list(sampler)
            >>> sampler.set_epoch(3, skip=1)
            >>> list(sampler) == whole[1:]
            True
        """
        epoch, skip = at_least(0, epoch, "epoch"), at_least(0, skip, "skip")
        if calling_frame("DataLoaderShard", "__iter__"):
            return  # accelerate passes on its own count, which starts at 0 in a resumed run
        if skip:
            ranks = self._place()[1]
            if skip > (steps := self._planner.steps(ranks)):
                raise ValueError(
                    f"cannot skip {skip} steps, as epoch {epoch} has {steps}. Count the steps from "
                    "the start of the epoch"
                )
            self._resume = Position(epoch, 0, skip, ranks)
        self._epoch, self._latest, self._was_epoch_set = epoch, None, True

    @property
    def sampler(self) -> Self:
        """This sampler itself, since Lightning calls `set_epoch` on a batch sampler's `sampler`.

        Examples:
            >>> sampler = MinibatchSampler(range(6), 2)
            >>> sampler.sampler is sampler
            True
        """
        return self

    @property
    def batch_sampler(self) -> Self:
        """This sampler itself, since the Hugging Face `Trainer` looks here to call `set_epoch`.

        Examples:
            >>> sampler = MinibatchSampler(range(6), 2)
            >>> sampler.batch_sampler is sampler
            True
        """
        return self

    def _settings(self) -> dict[str, object]:
        return {name: getattr(self._planner, name) for name in _SETTINGS}

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Return the position after the last minibatch that your loop has received.

        Minibatches that a `DataLoader`'s workers or accelerate have fetched ahead do not count.
        After an epoch's last minibatch, the position is the start of the next epoch.

        Args:
            steps: The number of steps that the latest `for` loop has finished. Pass it if your own
                code fetches ahead.

        Returns:
            A small dict for `load_state_dict`, which is the same on all ranks. The epoch is under
            the key `"epoch"`.

        Raises:
            ValueError: `steps` is more than the latest pass has yielded. Or `steps` is needed,
                since another thread fetches the minibatches, or the loader has `in_order=False`.

        Examples:
            >>> sampler = MinibatchSampler(range(6), 2, shuffle=False)
            >>> list(sampler)  # a queue has taken all three, but the loop has finished only one
            [[0, 1], [2, 3], [4, 5]]
            >>> sampler.load_state_dict(sampler.state_dict(steps=1))
            >>> list(sampler)
            [[2, 3], [4, 5]]
        """
        latest = self._latest or _Pass(self._next_start())
        is_for_torchdata = torch_private.is_torchdata_saving()
        is_in_other_thread = latest.thread not in (None, threading.get_ident())
        if steps is not None:
            steps = at_least(0, steps, "steps")
            if steps > latest.fetched:
                raise ValueError(
                    f"steps is {steps}, but this pass has yielded {latest.fetched} minibatches. "
                    "Count from the start of the `for` loop"
                )
        elif is_for_torchdata:
            steps = latest.fetched
        elif is_in_other_thread or (latest.is_out_of_order and not latest.is_finished):
            raise ValueError(
                "the sampler cannot tell which minibatches your loop has received. Call "
                "state_dict(steps=...) with their number, and leave the loader at in_order=True"
            )
        else:
            steps = latest.received
        position = latest.start._replace(steps=latest.start.steps + steps)
        if steps == latest.length and not is_for_torchdata:
            position = Position(position.epoch + 1, world_size=position.world_size)
        return {"version": _VERSION, **self._settings(), **position._asdict()}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass yield the rest of the epoch in `state`.

        The number of ranks may differ from when the state was saved. The remaining rows still come
        once each. The position holds until a pass finishes, so you may look at a minibatch first.

        Args:
            state: A result of `state_dict`, from any rank.

        Raises:
            ValueError: The state is from other data or other options, is damaged, or is from a
                later release of tdict. Also if the number of ranks has changed, and a
                `StatefulDataLoader` saved the state between two of its snapshots.

        Examples:
            >>> sampler = MinibatchSampler(range(6), 2, shuffle=False)
            >>> next(iter(sampler))
            [0, 1]
            >>> for rank in range(2):
            ...     resumed = MinibatchSampler(range(6), 2, shuffle=False, rank=rank, world_size=2)
            ...     resumed.load_state_dict(sampler.state_dict())
            ...     print(*resumed)
            [2, 3]
            [4, 5]
        """
        position = self._position_in(state)
        steps_left = self._planner.steps_left(position)
        if steps_left < 0:
            raise ValueError("the state is damaged: its place is outside the epoch")
        epoch = position.epoch
        steps_to_skip, has_loop_ended = torch_private.torchdata_loading()
        if steps_to_skip and position.world_size != self._place()[1]:
            raise ValueError(
                "the loader's state is from between two snapshots, so it needs the same number "
                "of ranks. Save at a multiple of snapshot_every_n_steps"
            )
        if has_loop_ended is not None and not steps_left:
            epoch = max(self._epoch, epoch + has_loop_ended)  # torchdata loads after `set_epoch`
        if not (position.origin or position.steps):
            # The epoch before is over, so a loop that sets it again has nothing left to do in it.
            position = Position(epoch - 1, self._planner.rows)
        self._epoch, self._resume, self._latest = epoch, position, None

    def _position_in(self, state: Mapping[str, Any]) -> Position:
        """Return the position in `state`, or raise if the state is not one of this sampler."""
        version = state.get("version") if isinstance(state, Mapping) else None
        version = version if isinstance(version, int) else 0
        if version > _VERSION:
            raise ValueError("the state is from a later release of tdict. Upgrade tdict")
        state = {**state, "fitted": False} if version == 1 else state
        if version < 1 or not {*_SETTINGS, *Position._fields} <= state.keys():
            raise ValueError("this is not a sampler's state. Pass the result of its state_dict()")
        for name, ours in self._settings().items():
            if state[name] == ours:
                continue
            if name in ("rows", "checksum"):
                raise ValueError(
                    f"the state is from other data ({state['rows']} rows, and here "
                    f"{self._planner.rows}). Open the same rows, and seed any random split"
                )
            raise ValueError(
                f"the state is of a sampler with {name}={state[name]!r}, and this one has "
                f"{ours!r}. Make the sampler with the same options"
            )
        position = Position(*(state[name] for name in Position._fields))
        is_typed = list(map(type, position)) == [int, int, int, int, bool]
        is_counted = is_typed and min(position) >= 0 and position.world_size > 0
        if not is_counted or position.origin > self._planner.rows:
            raise ValueError(f"the state is damaged: no epoch has the place {position._asdict()}")
        return position

    def __getstate__(self) -> dict[str, object]:
        latest = self._latest
        return vars(self) | {
            "_planner": self._settings() | {"lengths": self._planner.lengths},
            "_resume": self._resume and tuple(self._resume),
            "_latest": latest and (tuple(latest.start), latest.length, latest.received),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_planner" in state else _upgraded(state))
        planner, resume, latest = (vars(self)[name] for name in ("_planner", "_resume", "_latest"))
        self._planner, self._resume = Planner(**planner), resume and Position(*resume)
        if latest:
            start, length, received = latest
            self._latest = _Pass(Position(*start), length, received, received)


def _upgraded(old: dict[str, Any]) -> dict[str, object]:
    """Return what `__getstate__` gives for the sampler that 0.3 pickled with these attributes."""
    facts, resume, start = old.pop("_data"), old["_resume"], old.pop("_start")
    planner = {name: old.pop(f"_{name}") for name in _SETTINGS if f"_{name}" in old}
    planner |= {"rows": facts.count, "checksum": facts.checksum, "lengths": facts.lengths}
    planner["by"] = planner["by"] and ".".join(planner["by"])
    _, edges = old.pop("_plan"), old.pop("_edges")  # the latter is cached under the world size
    place = old["_world_size"] or (edges[0][2] if edges else 1), False
    received = old.pop("_reached").steps - start.steps
    is_under_way = received and not resume and not old.pop("_is_epoch_new")
    latest = ((*start[:3], *place), None, received) if is_under_way else None
    resume = resume and (*resume[:3], *place)
    return old | {"_planner": planner, "_resume": resume, "_latest": latest}
