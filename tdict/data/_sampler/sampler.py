"""The public `MinibatchSampler`, which keeps track of where in an epoch its ranks are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from typing import Any, Final, NamedTuple

import torch.distributed as dist
from torch.utils.data import Sampler
from typing_extensions import Self

from ..._arrays.backend import Ndarray
from ..._arrays.torch_private import is_called_by_prefetching_loader, steps_that_torchdata_will_skip
from ..._batch import Key
from ..._tree.coerce import as_int, as_path
from ..._tree.errors import warn
from .._arguments import at_least
from . import plan
from .source import DataFacts

_VERSION: Final = 1


class _Position(NamedTuple):
    """A place in an epoch. It is the same on all ranks.

    Attributes:
        epoch: The epoch.
        origin: How far into the epoch's order the run with this number of ranks began.
        steps: The minibatches that each rank has taken since.
    """

    epoch: int
    origin: int = 0
    steps: int = 0


class MinibatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that divides each epoch's rows among ranks, and can resume in an epoch.

    In an epoch, each row comes exactly once over all ranks, and all ranks take the same number of
    steps. To even out the last step, the sampler splits minibatches. Call `set_epoch` before each
    epoch, or every epoch has the same order.

    Every rank plans the whole epoch. The plan takes 4 bytes a row, 4 more with `by`, and 16 bytes a
    minibatch.

    Lightning and accelerate would divide the minibatches among the ranks a second time. Pass
    `use_distributed_sampler=False` to Lightning's `Trainer`. With accelerate, leave the loader out
    of `prepare`.

    Args:
        data: A batch, its `rows`, or a `ShardedDataset`. Without `by`, any dataset with a length.
        size: The most rows in a minibatch. With `by`, the most elements.
        by: The key of an entry whose rows have lengths, such as ragged token ids. `size` then
            limits the sum of those lengths.
        padded: Whether `size` also counts padding, and so limits the number of rows times the
            longest length. Rows of similar length then go together, even without `shuffle`.
        shuffle: Whether each epoch has its own random order.
        seed: The seed for the order. All ranks must use the same seed.
        drop_last: Whether to leave out a last step that is not full, instead of splitting
            minibatches.
        rank: This process's rank. The default comes from `torch.distributed`, or is 0.
        world_size: The number of ranks. The default comes from `torch.distributed`, or is 1. Pass
            `rank` and `world_size` if only some ranks divide the data, as with tensor parallelism.

    Raises:
        ValueError: A row is longer than `size`, `padded` is set without `by`, or `rank` is not less
            than `world_size`.
        KeyError: `data` has no entry `by`.
        TypeError: The rows of that entry have no length, or `by` is set for another kind of
            dataset.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> data = NestedBatch(ids=Ragged([[1, 2, 3], [4], [5, 6], [7, 8]]))
        >>> sampler = MinibatchSampler(data, 4, by="ids", shuffle=False)
        >>> [batch["ids"].tolist() for batch in DataLoader(data.rows, batch_sampler=sampler)]
        [[[1, 2, 3], [4]], [[5, 6], [7, 8]]]
    """

    def __init__(
        self,
        data: Sized,
        size: int,
        *,
        by: Key | None = None,
        padded: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._size, self._seed = at_least(1, size, "size"), as_int(seed)
        self._by = None if by is None else as_path(by)
        if padded and by is None:
            raise ValueError("padded=True groups rows by their length. Name the entry with by=")
        self._padded, self._shuffle, self._drop_last = bool(padded), bool(shuffle), bool(drop_last)
        self._rank = None if rank is None else at_least(0, rank, "rank")
        self._world_size = None if world_size is None else at_least(1, world_size, "world_size")
        if world_size is not None and rank is not None:
            self._place()
        self._data = DataFacts(data, self._by, self._size)
        self._epoch = 0
        self._is_epoch_new = False  # `set_epoch` was called, and no pass has begun since
        self._resume: _Position | None = None  # where the next pass starts, if in its epoch
        self._start = self._reached = _Position(0)  # those of the latest pass
        self._is_read_ahead = False  # a DataLoader takes minibatches before the loop asks for them
        self._plan: tuple[int, plan.Plan] | None = None
        self._edges: tuple[tuple[int, int, int], Ndarray] | None = None

    def _place(self) -> tuple[int, int]:
        """Return the rank and the world size. A framework may set them up after making this."""
        is_set_up = dist.is_available() and dist.is_initialized()
        ranks = self._world_size or (dist.get_world_size() if is_set_up else 1)
        if self._rank is None and ranks > 1 and not is_set_up:
            raise ValueError(f"world_size is {ranks}, but the rank is unknown. Pass rank= too")
        rank = self._rank if self._rank is not None else dist.get_rank() if ranks > 1 else 0
        if rank >= ranks:
            raise ValueError(f"rank must be less than world_size, which is {ranks}, got {rank}")
        return rank, ranks

    def _plan_of(self, epoch: int) -> plan.Plan:
        if self._plan is None or self._plan[0] != epoch:
            self._plan = self._edges = None  # so that two epochs are not in memory at once
            random = plan.random_state(self._seed, epoch) if self._shuffle else None
            order, lengths = plan.row_order(self._data.count, random), self._data.lengths
            if lengths is None:
                whole = len(order) - len(order) % self._size
                made = plan.cut_by_rows(order[:whole] if self._drop_last else order, self._size)
            elif self._padded:
                made = plan.cut_by_longest(order, lengths, self._size, random)
            else:
                made = plan.cut_by_total(order, lengths, self._size)
                made = self._without_short_last(made, lengths) if self._drop_last else made
            self._plan = epoch, made
        return self._plan[1]

    def _without_short_last(self, made: plan.Plan, lengths: Ndarray) -> plan.Plan:
        """Return `made` without its last minibatch, if that has room for the longest row."""
        total = lengths[made.order[made.edges[-2] :]].sum() if len(made.order) else self._size
        is_short = int(total) + int(lengths.max(initial=1)) <= self._size
        return plan.Plan(made.order, made.edges[:-1]) if is_short else made

    def _edges_from(self, position: _Position, ranks: int) -> Ndarray:
        """Return the edges of the minibatches of all `ranks`, from the `position`'s origin on."""
        key = position.epoch, position.origin, ranks
        if self._edges is None or self._edges[0] != key:
            edges = self._plan_of(position.epoch).edges
            evened = plan.edges_for_ranks(edges, position.origin, ranks, drop_last=self._drop_last)
            self._edges = key, evened
        return self._edges[1]

    def _position(self) -> _Position:
        """Return where the next pass will start, or else how far the latest has come."""
        if self._resume is not None and self._resume.epoch == self._epoch:
            return self._resume
        return _Position(self._epoch) if self._is_epoch_new else self._reached

    def __len__(self) -> int:
        """Return the number of steps in the current epoch.

        With `by`, the number may differ between epochs.

        Returns:
            The steps that each rank takes, including those that a resume skips. After a resume
            under a different number of ranks, the count starts at the resumed position.

        Raises:
            ValueError: There are too few rows to give all ranks the same number of steps.

        Example:
            >>> len(MinibatchSampler(range(100), 10, rank=0, world_size=2))
            5
        """
        ranks = self._place()[1]
        return (len(self._edges_from(self._position(), ranks)) - 1) // ranks

    def __iter__(self) -> Iterator[list[int]]:
        """Iterate over this rank's minibatches in the current epoch.

        Yields:
            The row numbers of each minibatch, as a list.

        Raises:
            ValueError: There are too few rows to give all ranks the same number of steps. Raise
                `size`, use fewer ranks, or pass `drop_last=True`.

        Example:
            >>> for rank in range(2):
            ...     print(*MinibatchSampler(range(5), 2, shuffle=False, rank=rank, world_size=2))
            [0] [2, 3]
            [1] [4]
        """
        # A DataLoader makes iterators that it never uses, so nothing happens until the first step.
        (rank, ranks), start = self._place(), self._resume
        start = (
            start if start is not None and start.epoch == self._epoch else _Position(self._epoch)
        )
        order, edges = self._plan_of(start.epoch).order, self._edges_from(start, ranks)
        self._start = self._reached = start
        self._resume, self._is_epoch_new = None, False
        self._is_read_ahead = is_called_by_prefetching_loader()
        for step in range(start.steps, (len(edges) - 1) // ranks):
            i, self._reached = step * ranks + rank, _Position(start.epoch, start.origin, step + 1)
            yield order[edges[i] : edges[i + 1]].tolist()

    def set_epoch(self, epoch: int, skip: int = 0) -> None:
        """Choose the epoch for the next pass over the sampler.

        Call this method before each epoch, or every epoch has the same order. After
        `load_state_dict`, setting the state's own epoch keeps the loaded position.

        Args:
            epoch: The epoch's number, from 0.
            skip: The number of steps to leave out at the start of the next pass. Use it to resume
                under the same number of ranks.

        Raises:
            ValueError: An argument is negative, or the epoch has fewer than `skip` steps.

        Example:
            >>> sampler = MinibatchSampler(range(6), 2)
            >>> sampler.set_epoch(3)
            >>> whole = list(sampler)
            >>> sampler.set_epoch(3, skip=1)
            >>> list(sampler) == whole[1:]
            True
        """
        epoch, skip = at_least(0, epoch, "epoch"), at_least(0, skip, "skip")
        if skip:
            ranks = self._place()[1]
            steps = (len(self._edges_from(_Position(epoch), ranks)) - 1) // ranks
            if skip > steps:
                raise ValueError(
                    f"cannot skip {skip} steps, as epoch {epoch} has {steps}. Count the steps from "
                    "the start of the epoch"
                )
            self._resume = _Position(epoch, 0, skip)
        self._epoch, self._is_epoch_new = epoch, True

    @property
    def sampler(self) -> Self:
        """This sampler itself, since Lightning calls `set_epoch` on a batch sampler's `sampler`.

        Example:
            >>> sampler = MinibatchSampler(range(6), 2)
            >>> sampler.sampler is sampler
            True
        """
        return self

    def _settings(self) -> dict[str, Any]:
        """Return everything that the plan of an epoch depends on."""
        return {
            "rows": self._data.count,
            "size": self._size,
            "by": self._by and ".".join(self._by),
            "padded": self._padded,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "drop_last": self._drop_last,
            "checksum": self._data.checksum,
        }

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Return the position after the last minibatch that was taken.

        A `DataLoader` with workers takes minibatches before your loop needs them, so the sampler
        is ahead of the loop. In that case, pass `steps` or use torchdata's `StatefulDataLoader`.
        Otherwise the call warns, since the state would skip minibatches.

        Args:
            steps: The number of steps that your current `for` loop has finished. The default is
                the number of minibatches that the sampler has yielded.

        Returns:
            A small dict for `load_state_dict`, which is the same on all ranks. The epoch is under
            the key `"epoch"`.

        Raises:
            ValueError: `steps` is more than the current pass has yielded.

        Example:
            >>> sampler = MinibatchSampler(range(6), 2, shuffle=False)
            >>> list(sampler)  # a loader has taken all three, but the loop has finished only one
            [[0, 1], [2, 3], [4, 5]]
            >>> sampler.load_state_dict(sampler.state_dict(steps=1))
            >>> list(sampler)
            [[2, 3], [4, 5]]
        """
        position = self._position()
        if steps is not None:
            start = self._start if position is self._reached else position
            if at_least(0, steps, "steps") > position.steps - start.steps:
                raise ValueError(
                    f"steps is {steps}, but this pass has yielded {position.steps - start.steps} "
                    "minibatches. Count from the start of the `for` loop"
                )
            position = start._replace(steps=start.steps + steps)
        elif self._is_read_ahead and position is self._reached and position.steps < len(self):
            warn(
                "the DataLoader's workers have taken minibatches that your loop has not seen, and "
                "this state skips them. Call state_dict(steps=...), or use StatefulDataLoader"
            )
        place = {**position._asdict(), "world_size": self._place()[1]}
        return {"version": _VERSION, **self._settings(), **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield the rest of the epoch in `state`.

        The number of ranks may differ from when the state was saved. The remaining rows still come
        once each. The position applies only to the next pass, so do not use up that pass to look
        at a batch.

        Args:
            state: A result of `state_dict`, from any rank.

        Raises:
            ValueError: The state is from other data or other options, is damaged, or is from a
                later release of tdict. Also if the number of ranks has changed, and a
                `StatefulDataLoader` saved the state between two of its snapshots.

        Example:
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
        self._check_state(state)
        position = _Position(state["epoch"], state["origin"], state["steps"])
        edges, taken = self._edges_from(position, state["world_size"]), state["world_size"]
        taken *= position.steps
        if not 0 <= taken < len(edges):
            raise ValueError("the state is damaged: its place is outside the epoch")
        is_over = taken == len(edges) - 1
        if state["world_size"] != self._place()[1]:
            if steps_that_torchdata_will_skip():
                raise ValueError(
                    "the loader's state is from between two snapshots, so it needs the same number "
                    "of ranks. Save at a multiple of snapshot_every_n_steps"
                )
            position = _Position(position.epoch, self._data.count if is_over else int(edges[taken]))
        # StatefulDataLoader loads the state only once the loop has set the next epoch.
        if not (is_over and self._is_epoch_new and self._epoch > position.epoch):
            self._epoch = position.epoch
        self._resume = position

    def _check_state(self, state: Mapping[str, Any]) -> None:
        needed = {"version", *self._settings(), *_Position._fields, "world_size"}
        if isinstance(state, Mapping) and state.get("version", 0) > _VERSION:
            raise ValueError("the state is from a later release of tdict. Upgrade tdict")
        if not (isinstance(state, Mapping) and needed <= state.keys()):
            raise ValueError("this is not a sampler's state. Pass the result of its state_dict()")
        for name, ours in self._settings().items():
            if state[name] == ours:
                continue
            if name in ("rows", "checksum"):
                raise ValueError(
                    f"the state is from other data, whose {state['rows']} rows differ from these "
                    f"{self._data.count}. Open the same data, or start an epoch with set_epoch"
                )
            raise ValueError(
                f"the state is of a sampler with {name}={state[name]!r}, and this one has "
                f"{ours!r}. Make the sampler with the same options"
            )
