"""The public `ReplayBuffer`: its signatures, docstrings and argument handling."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, Final, Generic, TypeAlias, cast, overload

import numpy as np
import torch
from torch import Size, Tensor
from typing_extensions import Self, TypeVar

from ..._arrays.backend import Array, Ndarray, is_array, to_device, to_ndarray
from ..._arrays.dtypes import is_number
from ..._batch import NestedBatch
from ..._join.names import NameList
from ..._join.options import Dtypes, Fills
from ..._kinds.constant import Const
from ..._kinds.ragged.array import ClassOnly
from ..._ops.sampling import Random
from ..._ops.windows import FAR, Ends, Key, Offsets, read_windows, shifted
from ..._storage import saving
from ..._storage.saving import FilePath, check_local
from ..._tree.coerce import as_batch, as_path, require_rows
from ..._tree.node import NO_ROWS, Device, Node
from ..._tree.values import describe, entries_of, is_mapping, unwrap
from .._arguments import at_least, batch_class
from .contents import BufferTimeline, Contents
from .layout import Layout, read_rows
from .memory import Access, Memory, ScratchFile
from .priorities import Priorities
from .rewriting import BufferAt, as_ints
from .settings import MOST_ROWS, Settings, checked_settings, exponent
from .state import HEADER, from_state, get_state

B = TypeVar("B", bound=NestedBatch, default=NestedBatch)
Ids: TypeAlias = int | np.integer[Any] | Array | Sequence[Any]


class ReplayBuffer(Generic[B]):
    """A store of an agent's latest steps, from which to sample rows, windows and sequences.

    When the buffer is full, a new step overwrites the oldest. The first step fixes the keys, shapes
    and dtypes, unless you pass `like`. Numbers and numeric ndarrays are sampled as tensors.

    - Python floats are stored as `float32`. An entry that began with plain numbers, such as a
      reward of `0`, widens when a later one does not fit. So does an `int64` entry from `extend`.
    - By default the rows are in RAM, and memory is taken as rows arrive. Ragged rows, strings and
      objects stay in RAM even with `device` or `path`.
    - A row costs about 8 bytes beyond its data, and 16 more with priorities.
    - Each row has an *id*, which no other row ever gets, and which survives `save` and `load`.
    - Any thread may add or sample. A child process can sample the rows that it started with, and
      gets RuntimeError if it changes the buffer. So actors send their steps to the parent.
    - Pickling copies the rows. The copy of a buffer with `path` is in RAM.

    Args:
        capacity: The most rows to keep, over all environments, up to 2^32. It is rounded down to a
            multiple of `envs`, and each environment gets an equal share.
        envs: The number of environments, up to 2^24. Each entry of a step then starts with that
            many values. Leave it out for one environment.
        ends: The key of the entry that is true in an episode's last row, or a list of such keys.
            A tuple is one path. `offsets` and `length` need it: `ends=[]` says that there are none.
            `"terminated"` alone is refused if the steps also have `"truncated"`.
        alpha: Turns on priorities. `sample_prioritized` draws a row in proportion to
            `priority ** alpha`.
        dtype: The torch dtype in which to store all floating entries, or a mapping from keys to
            dtypes.
        fill: What to store where a step lacks a key or has None, as in `NestedBatch.collate`.
        next_of: Saves memory, and changes no result. With `{"next_obs": "obs"}`, a row keeps its
            `next_obs` only if that differs from the next row's `obs`, or there is no next row yet.
            It takes nested batches too. A pair must have the same dtype, and hold arrays, ragged
            rows or text, or else it is stored in full. What is kept stays in RAM. With `device`,
            adding waits for the GPU, since the rows are compared on the host.
        like: One environment's step, or a typed class, which fixes the keys, shapes and dtypes. The
            first step supplies what the class's specs leave open. Samples have that class, unless
            they gain a mask.
        as_list: The entries that hold any Python object, such as an `info` dict whose keys vary.
            They are named as in `collate`. With `envs`, each member of that dict has a value for
            each environment, and each row gets its own dict.
        as_ragged: The entries whose lengths vary.
        device: The device on which to keep the arrays and return the samples. Row numbers are drawn
            on the host. `offsets`, `length` and `update_priorities` read from a GPU, and so wait
            for it.
        path: A scratch file in which to keep the arrays, for a buffer larger than memory. The file
            is mapped, and is deleted with the buffer. To keep the rows, call `save`. A forked
            process cannot use such a buffer. It needs Linux or macOS.

    Raises:
        ValueError: `capacity` is too small for one row of each environment, `alpha` is negative,
            `next_of` pairs entries that overlap, or both a GPU and `path` are given.
        TypeError: `capacity` or `envs` is not an int, `dtype` is not a floating dtype of torch, or
            `like` is not a step or a typed class.
        FileExistsError: `path` exists, and is neither an empty file nor an earlier scratch file.
        FileNotFoundError: The folder of `path` does not exist.

    Examples:
        >>> buffer = ReplayBuffer(1000, ends="done")
        >>> for t in range(5):
        ...     buffer.add({"obs": np.full(4, t), "reward": 1.0, "done": t == 4})
        >>> len(buffer), buffer.sample(32)["obs"].shape
        (5, torch.Size([32, 4]))
    """

    def __init__(
        self,
        capacity: int,
        *,
        envs: int | None = None,
        ends: Ends = None,
        alpha: float | None = None,
        dtype: torch.dtype | Dtypes = None,
        fill: Fills = None,
        next_of: Mapping[Any, Key] | None = None,
        like: type[B] | B | Mapping[str, object] | None = None,
        as_list: NameList = None,
        as_ragged: NameList = None,
        device: Device | None = None,
        path: FilePath | None = None,
    ) -> None:
        settings = checked_settings(
            capacity, envs, ends, alpha, dtype, as_list, as_ragged, fill, next_of
        )
        self._place(device, path)
        self._contents = contents = Contents(settings, self._new_memory())
        if isinstance(like, type):
            contents.typed_class = batch_class(like, "like")
            blank = None
            with suppress(TypeError, ValueError):  # the first step supplies what the specs lack
                blank = like.zeros(0)
            if blank is not None:
                contents.layout = contents.allocate(contents.types_for(blank, Size([0])))
        elif is_mapping(like) and not hasattr(like, "spaces"):  # a Gymnasium space is no step
            contents.layout = contents.allocate(contents.types_for(like, NO_ROWS))
        elif like is not None:
            raise TypeError(f"like takes one step or a typed class, got {describe(like)}")
        contents.memory.claim()

    def _place(self, device: Device | None, path: FilePath | None) -> None:
        """Check and record where the storage goes, and make the lock."""
        device = None if device is None else torch.empty(0, device=device).device
        self._device = None if device is None or device.type == "cpu" else device
        if path is not None:
            if self._device is not None:
                raise ValueError("pass either device or path. Move the samples with to(device)")
            check_local(path)
        self._path = None if path is None else os.path.realpath(path)
        self._access = Access(has_file=path is not None)

    def _new_memory(self) -> Memory:
        return Memory(self._device) if self._path is None else ScratchFile(self._path)

    def _restore(
        self,
        state: Mapping[str, object],
        cls: type[Node] | None,
        source: str,
        settings: Settings | None = None,
    ) -> None:
        contents = from_state(state, self._new_memory(), cls, source, settings)
        contents.memory.claim()
        self._contents = contents

    @property
    def capacity(self) -> int:
        """The most rows that the buffer holds, which is a multiple of `envs`.

        Examples:
            >>> ReplayBuffer(1000, envs=16).capacity
            992
        """
        return self._contents.settings.capacity

    def __len__(self) -> int:
        """Return the number of stored rows.

        Returns:
            The rows of all environments together, which are at most `capacity`.

        Examples:
            >>> buffer = ReplayBuffer(1000, envs=4)
            >>> buffer.add({"reward": np.ones(4)})
            >>> len(buffer)
            4
        """
        return len(self._contents.ring)

    def __repr__(self) -> str:
        envs = self._contents.settings.envs
        return f"ReplayBuffer({len(self)} of {self.capacity} rows{f', envs={envs}' * bool(envs)})"

    def add(
        self, step: Mapping[str, object], *, where: Array | Sequence[bool] | bool | None = None
    ) -> None:
        """Store a copy of one step.

        The copy is detached, and the environment may reuse its arrays. The step is checked as a
        row write is. If any entry is refused, nothing is stored.

        Args:
            step: A dict or a batch. With `envs`, each entry has one value for each environment.
            where: One bool for each environment. An environment is skipped where it is false, as
                for the step that Gymnasium spends on a reset. Skipping does not end an episode.

        Raises:
            KeyError: The step's keys differ from the buffer's, or it lacks one of `ends`.
            ValueError: An entry or `where` has the wrong shape.
            TypeError: A value does not fit its entry's dtype, or `where` is not boolean.
            OSError: The disk has no space for the file at `path`.

        Examples:
            >>> buffer = ReplayBuffer(100, envs=2)
            >>> buffer.add({"obs": np.array([1, 10])})
            >>> buffer.add({"obs": np.array([2, 20])}, where=[True, False])
            >>> buffer.to_batch()["obs"]
            tensor([ 1,  2, 10])
        """
        with self._access.writing:
            self._contents.add(step, where)

    def extend(
        self, steps: Mapping[str, object], *, where: Array | None = None, env: int | None = None
    ) -> Tensor:
        """Store a copy of `T` consecutive steps.

        The result is the same as after `T` calls of `add`. If any entry is refused, nothing is
        stored.

        Args:
            steps: A batch or a dict, whose entries start with the shape `(T,)`, or with `envs` the
                shape `(T, envs)`. For a list of steps, pass `NestedBatch.stack(steps)`.
            where: A boolean array of that same shape. A row is skipped where it is false.
            env: The one environment that these steps belong to. Their shape is then `(T,)`. They
                continue that environment's episode, whatever was added to the others since.

        Returns:
            The id of each row, in that shape, or -1 where it was skipped.

        Raises:
            KeyError: The keys differ from the buffer's.
            ValueError: `steps` is a single step, an entry or `where` has the wrong shape, or the
                buffer has no such `env`.
            TypeError: `steps` is not a mapping, a value does not fit its entry's dtype, or `where`
                is not boolean.

        Examples:
            >>> buffer = ReplayBuffer(100, envs=2)
            >>> ids = buffer.extend({"obs": torch.arange(3)}, env=1)
            >>> buffer[ids]["obs"]
            tensor([0, 1, 2])
        """
        settings = self._contents.settings
        env = None if env is None else at_least(0, env, "env", (settings.envs or 1) - 1)
        step_shape = settings.step_shape if env is None else NO_ROWS
        lead = Size([_count_steps(steps, step_shape), *step_shape])
        if not lead[0]:
            return torch.zeros(lead, dtype=torch.int64, device="cpu")
        with self._access.writing:
            return torch.from_numpy(self._contents.extend(steps, lead, where, env))

    def end_episodes(self, key: Key, *, where: Array | Sequence[bool] | bool | None = None) -> None:
        """End the current episode of every environment, or of some.

        Call this method when the next steps will not continue the stored episodes, as after a
        resume, or when an actor has restarted. Otherwise a window would run from the old episode
        into the new one.

        Args:
            key: The entry to set to true in each environment's newest row.
            where: One bool for each environment. Only those that are true end their episodes.

        Raises:
            KeyError: `key` is not one of the buffer's `ends`.
            ValueError: `where` has the wrong shape.
            TypeError: `where` is not boolean.

        Examples:
            >>> buffer = ReplayBuffer(100, envs=2, ends="truncated")
            >>> buffer.add({"truncated": np.array([False, False])})
            >>> buffer.end_episodes("truncated", where=[False, True])
            >>> buffer.to_batch()["truncated"]
            tensor([False,  True])
        """
        with self._access.writing:
            self._contents.end_episodes(as_path(key), where)

    def sample_ids(self, n: int, *, generator: Random = None) -> Tensor:
        """Draw the ids of `n` rows, uniformly and with replacement.

        For the same generator state, these are the rows that `sample` draws.

        Args:
            n: The number of rows.
            generator: A torch or NumPy generator. The default is torch's global one.

        Returns:
            An `int64` tensor on the host, like the index that `sample_prioritized` returns.

        Raises:
            ValueError: The buffer is empty.

        Examples:
            >>> buffer = ReplayBuffer(100)
            >>> buffer.add({"obs": 7})
            >>> buffer[buffer.sample_ids(2)]["obs"]
            tensor([7, 7])
        """
        n = at_least(0, n, "n", MOST_ROWS)
        with self._access.reading:
            ring = self._contents.ring
            _layout_with_rows(self._contents)
            return torch.from_numpy(ring.ids_of(ring.draw(n, generator)))

    def __getitem__(self, ids: Ids) -> B:
        """Return a copy of the rows that have these ids.

        Args:
            ids: An int, or ints in any shape. They are ids and not positions, so none is negative.

        Returns:
            A batch whose size is the shape of `ids`.

        Raises:
            IndexError: A row has been overwritten, or no row has had such an id.
            TypeError: `ids` does not hold integers.

        Examples:
            >>> buffer = ReplayBuffer(100)
            >>> ids = buffer.extend({"obs": torch.arange(10, 14)})
            >>> buffer[ids.view(2, 2)]["obs"].tolist()
            [[10, 11], [12, 13]]
        """
        return cast(B, self._read_ids(ids, None))

    # Python would otherwise take ids for positions, and stop silently at an overwritten one.
    __iter__ = __reversed__ = None

    def take_windows(self, ids: Ids, offsets: Offsets) -> NestedBatch:
        """Return windows in time around the rows that have these ids.

        Args:
            ids: The base rows, as in `buffer[ids]`.
            offsets: The offsets for all entries, or by key, as in `sample`.

        Returns:
            A copy of the rows with their masks, as `sample` gives it.

        Raises:
            IndexError: A row has been overwritten, or no row has had such an id.
            KeyError: `offsets` names a key that the buffer lacks.
            ValueError: The buffer has no `ends`.

        Examples:
            >>> buffer = ReplayBuffer(100, ends=[])
            >>> ids = buffer.extend({"obs": torch.arange(10, 14)})
            >>> buffer.take_windows(ids[[0, 3]], {"obs": [-1, 0]})["obs"].tolist()
            [[10, 10], [12, 13]]
        """
        return self._read_ids(ids, offsets)

    def _read_ids(self, ids: Ids, offsets: Offsets | None) -> NestedBatch:
        asked = as_ints(ids)
        with self._access.reading:
            layout, slots = self._contents.fixed_layout(), self._contents.ring.locate(asked)
            batch = self._read(layout, np.atleast_1d(slots), offsets)
        return batch if slots.ndim else batch[0]

    def shift(self, ids: Ids, offset: Ids) -> tuple[Tensor, Tensor]:
        """Return the ids of the rows that lie `offset` steps later in the same episodes.

        An offset is clamped as in `take_windows`. The cost does not depend on its size, so a huge
        offset finds the last stored row of each episode.

        Args:
            ids: The rows to start from, as in `buffer[ids]`.
            offset: An int, or one for each id. A negative one goes back. An array has as many
                dimensions as `ids`, and those of size 1 are broadcast.

        Returns:
            A tuple `(ids, moved)` of `int64` tensors on the host. `moved` is the offset after
            clamping, so it is negative for a move back.

        Raises:
            IndexError: A row has been overwritten, or no row has had such an id.
            ValueError: The shape of `offset` does not fit, or the buffer has no `ends`.
            TypeError: `ids` or `offset` does not hold integers.

        Examples:
            >>> buffer = ReplayBuffer(100, ends="done")
            >>> ids = buffer.extend({"t": torch.arange(4), "done": torch.tensor([0, 0, 1, 0]) > 0})
            >>> later, moved = buffer.shift(ids, 2)
            >>> buffer[later]["t"], moved
            (tensor([2, 2, 2, 3]), tensor([2, 1, 0, 0]))
        """
        starts = as_ints(ids)
        steps = as_ints(min(max(offset, -FAR), FAR) if type(offset) is int else offset, "offset")
        sizes = zip(steps.shape, starts.shape, strict=False)
        if steps.ndim not in (0, starts.ndim) or any(a != b and 1 not in (a, b) for a, b in sizes):
            raise ValueError(
                f"expected one offset, or one for each id, of shape {starts.shape}, got "
                f"{describe(offset)}. For several offsets from each id, pass ids[:, None] and "
                "offsets[None]"
            )
        with self._access.reading:
            contents = self._contents
            _require_ends(contents)
            timeline = BufferTimeline(
                contents, contents.fixed_layout(), contents.ring.locate(starts)
            )
            moved = shifted(timeline, steps + np.zeros_like(starts))
        later = starts + moved * timeline.stride
        return torch.from_numpy(np.asarray(later)), torch.from_numpy(np.asarray(moved))

    @property
    def at(self) -> BufferAt:
        """A proxy whose `at[ids][key] = value` changes one entry of stored rows.

        `at[ids].update(...)` changes several. A write is checked as in `NestedBatch.at`, except
        that ragged rows may change their lengths. If it raises, nothing changes. A row that has
        been overwritten is skipped, and if an id comes twice, its last value counts. The entries
        that `ends` and `next_of` name cannot be changed. Reading gives a copy.

        Examples:
            >>> buffer = ReplayBuffer(100)
            >>> ids = buffer.extend({"hidden": torch.zeros(3)})
            >>> buffer.at[ids[1:]]["hidden"] = torch.tensor([5.0, 6.0])
            >>> buffer[ids]["hidden"]
            tensor([0., 5., 6.])
        """
        return BufferAt(lambda: self._contents, self._access)

    @overload
    def sample(
        self, n: int, *, length: int | None = None, offsets: None = None, generator: Random = None
    ) -> B: ...
    @overload
    def sample(
        self, n: int, *, length: int | None = None, offsets: Offsets, generator: Random = None
    ) -> NestedBatch: ...
    def sample(
        self,
        n: int,
        *,
        length: int | None = None,
        offsets: Offsets | None = None,
        generator: Random = None,
    ) -> NestedBatch:
        """Draw `n` rows or sequences, uniformly and with replacement.

        Args:
            n: The number of rows or sequences.
            length: Draws sequences of this many rows, each wholly inside one episode. To use
                shorter episodes too, pass `offsets=range(length)` instead. That repeats an
                episode's last row, and adds the entry `"mask"`.
            offsets: Takes entries from earlier or later rows, as in `NestedBatch.take_windows`. An
                offset is clamped at the ends of its episode, at the newest step, and at the oldest
                step that is still stored. The mask is false where an offset was clamped.
            generator: A torch or NumPy generator. The default is torch's global one.

        Returns:
            A copy of the rows, with batch size `(n,)`, or `(n, length)` for sequences. Offsets
            without keys add one more batch dimension.

        Raises:
            ValueError: The buffer is empty, or no stored episode has `length` rows. Also if it has
                no `ends`, and `length` or `offsets` is given.
            KeyError: `offsets` names a key that the buffer lacks.

        Examples:
            >>> buffer = ReplayBuffer(100, ends="done")
            >>> for t in range(6):
            ...     buffer.add({"obs": np.full(4, t), "reward": 1.0, "done": t % 3 == 2})
            >>> buffer.sample(32, length=3).batch_size
            torch.Size([32, 3])
            >>> buffer.sample(32, offsets={"reward": range(3)})
            NestedBatch(batch_size=[32])
              obs: i64[32, 4]
              reward: f32[32, 3]
              reward_mask: bool[32, 3]
              done: bool[32]
        """
        n = n if type(n) is int and 0 <= n <= MOST_ROWS else at_least(0, n, "n", MOST_ROWS)
        with self._access.reading:
            contents = self._contents
            layout = _layout_with_rows(contents)
            if length is None:
                slots = contents.ring.draw(n, generator)
            else:
                _require_ends(contents)
                contents.episodes.catch_up(layout.is_last)
                slots = contents.episodes.draw(n, at_least(1, length, "length"), generator)
            return self._read(layout, slots, offsets)

    @overload
    def sample_prioritized(
        self, n: int, *, beta: float = 0.4, offsets: None = None, generator: Random = None
    ) -> tuple[B, Tensor, Tensor]: ...
    @overload
    def sample_prioritized(
        self, n: int, *, beta: float = 0.4, offsets: Offsets, generator: Random = None
    ) -> tuple[NestedBatch, Tensor, Tensor]: ...
    def sample_prioritized(
        self, n: int, *, beta: float = 0.4, offsets: Offsets | None = None, generator: Random = None
    ) -> tuple[NestedBatch, Tensor, Tensor]:
        """Draw `n` rows in proportion to `priority ** alpha`, with replacement.

        A new row gets the highest priority so far, which starts at 1. For sequences, pass
        `offsets=range(length)`.

        Args:
            n: The number of rows.
            beta: How far the weights correct for the priorities. 0 is not at all, and 1 is fully.
            offsets: Takes entries from earlier or later rows, as in `sample`.
            generator: A torch or NumPy generator. The default is torch's global one.

        Returns:
            A tuple `(batch, index, weight)`. `batch` is a copy of the rows. `index` is a tensor on
            the host with their ids, for `update_priorities`. `weight` is each row's
            `probability ** -beta`, divided by the largest in this minibatch. Multiply each row's
            loss by its weight.

        Raises:
            ValueError: The buffer has no `alpha`, is empty, or has only priorities of 0. Also if
                `beta` is negative.

        Examples:
            >>> buffer = ReplayBuffer(100, alpha=0.6)
            >>> ids = buffer.extend({"obs": torch.randn(10, 4)})
            >>> batch, index, weight = buffer.sample_prioritized(3)
            >>> batch["obs"].shape, weight
            (torch.Size([3, 4]), tensor([1., 1., 1.]))
        """
        n, beta = at_least(0, n, "n", MOST_ROWS), exponent(beta, "beta")
        with self._access.reading:
            contents = self._contents
            priorities, layout = _priorities_of(contents), _layout_with_rows(contents)
            slots, shares = priorities.draw(n, generator)
            batch, index = self._read(layout, slots, offsets), contents.ring.ids_of(slots)
        weight = torch.from_numpy(
            ((shares.min(initial=np.inf) / shares) ** beta).astype(np.float32)
        )
        weight = weight if self._device is None else to_device(weight, self._device)
        return batch, torch.from_numpy(index), weight

    def update_priorities(
        self, index: Array | Sequence[int], priorities: Array | Sequence[float]
    ) -> None:
        """Set the priorities of rows that `sample_prioritized` drew.

        A row that has been overwritten since is skipped, so a learner may lag behind its actors.
        If a row comes twice, its last priority counts. If the call raises, no priority is set.

        Args:
            index: The index that `sample_prioritized` returned, or a part of it.
            priorities: One number for each row, such as `errors.abs() + 1e-6`. A row with the
                priority 0 is not drawn again, unless `alpha` is 0.

        Raises:
            ValueError: The buffer has no `alpha`, the two shapes differ, or a priority is negative,
                not finite or too large to add up.
            TypeError: `index` does not hold integers, or `priorities` does not hold numbers.
            IndexError: No row of this buffer has ever had such an index.

        Examples:
            >>> buffer = ReplayBuffer(100, alpha=0.6)
            >>> ids = buffer.extend({"obs": torch.arange(2)})
            >>> batch, index, weight = buffer.sample_prioritized(64)
            >>> buffer.update_priorities(index, batch["obs"].float())  # the first row gets 0
            >>> buffer.sample_prioritized(4)[0]["obs"]
            tensor([1, 1, 1, 1])
        """
        ids, values = (to_ndarray(x) if is_array(x) else np.asarray(x) for x in (index, priorities))
        if ids.size and (ids.dtype.kind not in "iu" or values.dtype.kind not in "iuf"):
            raise TypeError(
                f"expected an index of ints and then numbers, got {describe(index)} and "
                f"{describe(priorities)}. Pass the index from sample_prioritized first"
            )
        if ids.shape != values.shape and ids.squeeze().shape != values.squeeze().shape:
            raise ValueError(
                f"expected one priority for each row, of shape {ids.shape}, got "
                f"{describe(priorities)}. Reduce its other dimensions, as in errors.abs().mean(1)"
            )
        with self._access.writing:
            tree = _priorities_of(self._contents)
            if ids.size:
                tree.update(
                    ids.astype(np.int64, copy=False).ravel(), values.astype(np.float64).ravel()
                )

    def to_batch(self) -> B:
        """Return a copy of all stored rows.

        Returns:
            A batch of size `(len(buffer),)`. It has the first environment's rows from oldest to
            newest, then the second environment's, and so on. No flag marks the borders between
            environments, so take windows from the buffer, and not from this batch.

        Examples:
            >>> buffer = ReplayBuffer(100, envs=2)
            >>> ids = buffer.extend({"obs": torch.tensor([[1, 10], [2, 20]])})
            >>> buffer.to_batch()["obs"]
            tensor([ 1,  2, 10, 20])
        """
        with self._access.reading:
            layout, ring = self._contents.layout, self._contents.ring
            if layout is None:
                return cast(B, NestedBatch(batch_size=0))
            return cast(B, self._read(layout, ring.slots_since(0), None))

    def _read(self, layout: Layout, slots: Ndarray, offsets: Offsets | None) -> NestedBatch:
        if offsets is None:
            rows = read_rows(layout.tree, slots, layout.fields_in(slots), nested=False)
        else:
            _require_ends(self._contents)
            timeline = BufferTimeline(self._contents, layout, slots)
            rows = read_windows(layout.tree, offsets, timeline)
        batch: NestedBatch = rows
        return batch if self._device is None or layout.is_all_dense else batch.to(self._device)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the rows, the priorities and the options.

        The copy is in memory. For a large buffer, use `save`, which makes no copy.

        Returns:
            A dict for `load_state_dict`, which can be part of a `torch.save` checkpoint.

        Examples:
            >>> buffer = ReplayBuffer(100)
            >>> buffer.add({"reward": 1.0})
            >>> torch.save({"step": 1, "replay": buffer.state_dict()}, "checkpoint.pt")
        """
        with self._access.reading:
            return get_state(self._contents, copies=True)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Replace the buffer's contents by those of `state`.

        The buffer keeps its own `device` or `path`. If the call raises, the contents are unchanged.

        Args:
            state: A result of `state_dict`.

        Raises:
            ValueError: The state's buffer had a different `capacity`, `envs`, `ends`, `alpha` or
                `dtype`, or had another `next_of`. Also if `state` is not a buffer's, is damaged, or
                is from a later release.

        Examples:
            >>> buffer, resumed = ReplayBuffer(100), ReplayBuffer(100)
            >>> buffer.add({"reward": 1.0})
            >>> resumed.load_state_dict(buffer.state_dict())
            >>> resumed.to_batch()["reward"]
            tensor([1.])
        """
        with self._access.writing:
            self._restore(state, self._contents.typed_class, "the state", self._contents.settings)

    def save(self, file: FilePath) -> None:
        """Write the rows, the priorities and the options to one safetensors file.

        Args:
            file: The path to write. An existing file is replaced only once the write is done.

        Raises:
            TypeError: An entry holds an object that a file cannot store, as in `NestedBatch.save`.
                Pickle the buffer instead.

        Examples:
            >>> buffer = ReplayBuffer(100)
            >>> buffer.add({"reward": 1.0})
            >>> buffer.save("replay.safetensors")
            >>> ReplayBuffer.load("replay.safetensors")
            ReplayBuffer(1 of 100 rows)
        """
        with self._access.reading:
            state = get_state(self._contents, copies=False)
            saving.save(as_batch({**state, HEADER: Const(state[HEADER])}, NO_ROWS), file)

    @classmethod
    def load(
        cls,
        file: FilePath,
        *,
        like: type[B] | None = None,
        device: Device | None = None,
        path: FilePath | None = None,
    ) -> Self:
        """Read a buffer that `save` wrote.

        With the same generator state, the new buffer gives the same samples as the saved one. If
        the environments start again, call `end_episodes` before you add steps.

        Args:
            file: The saved file. It is not changed or kept open.
            like: The typed class of the samples. A file names no class, so pass it again.
            device: The device on which to keep the arrays, as in the constructor.
            path: The scratch file in which to keep the arrays, as in the constructor.

        Returns:
            A new buffer with the saved rows, priorities and options.

        Raises:
            FileNotFoundError: `file` does not exist.
            ValueError: `file` is not a saved buffer, is damaged, or is from a later release of
                tdict.

        Examples:
            >>> buffer = ReplayBuffer(100)
            >>> ids = buffer.extend({"obs": torch.arange(3)})
            >>> buffer.save("replay.safetensors")
            >>> ReplayBuffer.load("replay.safetensors").to_batch()["obs"]
            tensor([0, 1, 2])
        """
        buffer = object.__new__(cls)
        buffer._place(device, path)
        state, source = NestedBatch.load(file, mmap=True), f"the file {os.fspath(file)!r}"
        typed_class = None if like is None else batch_class(like, "like")
        buffer._restore(state, typed_class, source)
        return buffer

    if not TYPE_CHECKING:
        load = ClassOnly(load, "load returns a new buffer. Write buffer = {0}.load(file)")

    def __getstate__(self) -> dict[str, object]:
        own = {key: value for key, value in vars(self).items() if key not in _PRIVATE}
        place = {"device": self._device, "like": self._contents.typed_class}
        state: dict[str, object] = {"contents": self.state_dict(), **place, "attributes": own}
        if get_spawning_popen() is None:
            return state
        # The child is to be like a forked one. As bytes, the rows need no shared memory.
        return state | {"contents": pickle.dumps(state["contents"], pickle.HIGHEST_PROTOCOL)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])  # those of a subclass
        self._place(state["device"], None)
        is_child = isinstance(contents := state["contents"], bytes)
        self._restore(pickle.loads(contents) if is_child else contents, state["like"], "the pickle")
        if is_child:
            self._access.restrict_to_child()


# `typing` adds the last of these to the result of `ReplayBuffer[Step](...)`.
_PRIVATE: Final = ("_contents", "_device", "_path", "_access", "__orig_class__")


def _require_ends(contents: Contents) -> None:
    if contents.settings.ends is None:
        raise ValueError(
            "offsets, length and shift need to know where episodes end. Make the buffer with, "
            'say, ends=["terminated", "truncated"], or with ends=[] if they never do'
        )


def _layout_with_rows(contents: Contents) -> Layout:
    if contents.layout is None or not len(contents.ring):
        raise ValueError(
            "cannot sample from an empty buffer. Add steps first, and check len(buffer)"
        )
    return contents.layout


def _priorities_of(contents: Contents) -> Priorities:
    if contents.priorities is None:
        raise ValueError("this buffer has no priorities. Make it with ReplayBuffer(..., alpha=0.6)")
    return contents.priorities


def _count_steps(steps: object, step_shape: Size) -> int:
    """Return the `T` of a batch or mapping that was passed to `extend`."""
    size = f"({', '.join(map(str, ['T', *step_shape]))}{',' * (not step_shape)})"
    if not is_mapping(steps):
        raise TypeError(
            f"expected a batch of size {size}, got {describe(steps)}. For a list of steps, pass "
            "NestedBatch.stack(steps)"
        )
    if isinstance(steps, Node) and steps._shape:
        if steps._shape[1:] not in (NO_ROWS, step_shape):
            raise ValueError(
                f"expected a batch of size {size}, got {tuple(steps._shape)}. Put time first, and "
                "give the buffer the number of environments as envs="
            )
        return steps._shape[0]
    if not entries_of(steps):
        return 0
    batch = as_batch(steps)
    if not batch._shape and any(is_number(unwrap(value)) for value in batch._data.values()):
        raise ValueError(f"expected a batch of size {size}, got numbers. For one step, call add")
    return require_rows(batch)
