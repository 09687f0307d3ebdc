"""The public `ReplayBuffer`: its signatures, docstrings and argument handling."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Final, Generic, cast, overload

import numpy as np
import torch
from torch import Size, Tensor
from typing_extensions import Self, TypeVar

from ..._arrays.backend import Array, Ndarray, is_array, to_device, to_ndarray
from ..._arrays.dtypes import is_number
from ..._batch import NestedBatch
from ..._join.filters import Patterns
from ..._ops.sampling import Random
from ..._ops.windows import Ends, Key, Offsets, read_windows
from ..._storage import saving
from ..._storage.saving import FilePath
from ..._tree.coerce import as_batch, as_path, require_rows
from ..._tree.node import NO_ROWS, Device, Node
from ..._tree.values import describe, entries_of, is_mapping, unwrap
from .._arguments import at_least, batch_class
from .contents import BufferTimeline, Contents
from .layout import Layout, read_rows
from .memory import Memory, OneProcessLock, ScratchFile, check_replaceable
from .priorities import Priorities
from .settings import checked_settings, exponent
from .state import from_state, get_state, state_as_batch
from .template import infer_template

B = TypeVar("B", bound=NestedBatch, default=NestedBatch)


class ReplayBuffer(Generic[B]):
    """A ring of an agent's latest steps, from which it samples rows, windows and sequences.

    `capacity` counts the rows of all environments together, and each gets an equal share. With
    `envs`, each entry of a step starts with that many values. `ends` names the entries that are
    true in an episode's last row. `alpha` turns on priorities.

    The first step fixes the keys, shapes and dtypes, unless `like` gives one environment's step or
    a typed class. `dtype` casts the floating entries. `as_list` and `as_ragged` take regular
    expressions, as in `collate`, for the entries whose keys or lengths vary.

    `device` keeps the arrays on a GPU. `path` keeps them in a mapped scratch file, which is deleted
    with the buffer. Any thread may add or sample.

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
        dtype: torch.dtype | None = None,
        like: type[B] | B | Mapping[str, Any] | None = None,
        as_list: Patterns = None,
        as_ragged: Patterns = None,
        device: Device | None = None,
        path: FilePath | None = None,
    ) -> None:
        settings = checked_settings(capacity, envs, ends, alpha, dtype, as_list, as_ragged)
        self._place(device, path)
        self._contents = contents = Contents(settings, self._memory_maker())
        if isinstance(like, type):
            contents.typed_class = batch_class(like, "like")
            blank = None
            with suppress(TypeError, ValueError):  # the first step supplies what the specs lack
                blank = like.zeros(0)
            if blank is not None:
                contents.layout = contents.allocate(infer_template(blank, Size([0]), settings))
        elif is_mapping(like) and not hasattr(like, "spaces"):  # a Gymnasium space is no step
            contents.layout = contents.allocate(infer_template(like, NO_ROWS, settings))
        elif like is not None:
            raise TypeError(f"like takes one step or a typed class, got {describe(like)}")

    def _place(self, device: Device | None, path: FilePath | None) -> None:
        """Check and record where the storage goes, and make the lock."""
        device = None if device is None else torch.empty(0, device=device).device
        self._device = None if device is None or device.type == "cpu" else device
        if path is not None:
            if self._device is not None:
                raise ValueError("pass either device or path. Move the samples with to(device)")
            check_replaceable(path)
        self._path = None if path is None else os.path.abspath(path)
        self._lock: AbstractContextManager[object] = (
            threading.RLock() if path is None else OneProcessLock()
        )

    def _memory_maker(self) -> Callable[[], Memory]:
        return (
            partial(Memory, self._device)
            if self._path is None
            else partial(ScratchFile, self._path)
        )

    @property
    def capacity(self) -> int:
        """The most rows that the buffer holds. It was rounded down to a multiple of `envs`."""
        return self._contents.settings.capacity

    def __len__(self) -> int:
        """Return the number of stored rows, over all environments."""
        return len(self._contents.ring)

    def __repr__(self) -> str:
        envs = self._contents.settings.envs
        return f"ReplayBuffer({len(self)} of {self.capacity} rows{f', envs={envs}' * bool(envs)})"

    def add(
        self, step: Mapping[str, Any], *, where: Array | Sequence[bool] | bool | None = None
    ) -> None:
        """Store a copy of one step, or with `envs` of one step of each environment.

        `where` has a bool for each environment, and skips those for which it is false. The step is
        checked as a row write is. If any entry is refused, nothing is stored.
        """
        with self._lock:
            self._contents.add(step, where)

    def extend(self, steps: Mapping[str, Any], *, where: Array | None = None) -> None:
        """Store a copy of `steps`, a batch of size `(T,)` or with `envs` of size `(T, envs)`.

        This gives the same buffer as `T` calls of `add`. `where` has a bool for each of the rows.
        """
        count = _count_steps(steps, self._contents.settings.step_shape)
        if count:
            with self._lock:
                self._contents.extend(steps, count, where)

    def end_episodes(self, key: Key) -> None:
        """Set the entry `key`, which is one of `ends`, to true in each environment's newest row.

        Call it when the next steps will not continue these episodes, as after a resume.
        """
        with self._lock:
            self._contents.end_episodes(as_path(key))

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
        """Return a copy of `n` rows, drawn uniformly and with replacement.

        With `length`, draw `n` sequences of that many rows, each within one episode. The batch size
        is then `(n, length)`. `offsets` takes some entries from earlier or later rows, as in
        `NestedBatch.take_windows`. `generator` is a torch or NumPy generator; the default is
        torch's global one.
        """
        n = n if type(n) is int and n >= 0 else at_least(0, n, "n")
        with self._lock:
            contents = self._contents
            layout = _layout_with_rows(contents)
            if length is None:
                slots = contents.ring.draw(n, generator)
            else:
                contents.sequences.catch_up(layout.is_last)
                slots = contents.sequences.draw(n, at_least(1, length, "length"), generator)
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
        """Return `n` rows drawn in proportion to `priority ** alpha`, their index and their weight.

        The index is for `update_priorities`. The weight is `probability ** -beta`, divided by the
        largest in this minibatch. `offsets` and `generator` are as in `sample`.
        """
        n, beta = at_least(0, n, "n"), exponent(beta, "beta")
        with self._lock:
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
        """Set the `priorities` of the rows at an `index` that `sample_prioritized` returned.

        A row that has been overwritten since is skipped. If a row comes twice, its last priority
        counts. A negative or non-finite priority raises ValueError, and none is set.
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
        with self._lock:
            tree = _priorities_of(self._contents)
            if ids.size:
                tree.update(ids.astype(np.int64).ravel(), values.astype(np.float64).ravel())

    def to_batch(self) -> B:
        """Return a copy of all rows, oldest first, one environment after another."""
        with self._lock:
            layout, ring = self._contents.layout, self._contents.ring
            if layout is None:
                return cast(B, NestedBatch(batch_size=0))
            return cast(B, self._read(layout, ring.slots_since(0), None))

    def _read(self, layout: Layout, slots: Ndarray, offsets: Offsets | None) -> NestedBatch:
        if offsets is None:
            rows = read_rows(layout.tree, slots, layout.records_in(slots), nested=False)
        else:
            timeline = BufferTimeline(self._contents.ring, layout, slots)
            rows = read_windows(layout.tree, offsets, timeline)
        batch: NestedBatch = rows
        return batch if self._device is None or layout.is_all_dense else batch.to(self._device)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the rows, the priorities and the options, for `load_state_dict`."""
        with self._lock:
            return get_state(self._contents, copies=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the contents by those of `state`, or raise and keep them.

        The state's buffer must have had the same `capacity`, `envs`, `ends` and `alpha`.
        """
        with self._lock:
            ours = self._contents
            loaded = from_state(state, self._memory_maker(), ours.typed_class, "the state")
            for name in ("capacity", "envs", "ends", "alpha"):
                here, there = (getattr(each.settings, name) for each in (ours, loaded))
                if here != there:
                    raise ValueError(
                        f"the state is of a buffer with {name}={there}, and this one has {here}. "
                        "Make the buffer with the same options"
                    )
            self._contents = loaded

    def save(self, file: FilePath) -> None:
        """Write one safetensors file. An existing file is replaced only once the write is done."""
        with self._lock:
            saving.save(state_as_batch(get_state(self._contents, copies=False)), file)

    @classmethod
    def load(
        cls,
        file: FilePath,
        *,
        like: type[B] | None = None,
        device: Device | None = None,
        path: FilePath | None = None,
    ) -> Self:
        """Return the buffer that `save` wrote to `file`, which is not changed or kept open.

        A file names no class, so pass a typed class as `like` again. `device` and `path` say where
        the rows are to be kept, as in the constructor.
        """
        buffer = object.__new__(cls)
        buffer._place(device, path)
        state, source = NestedBatch.load(file, mmap=True), f"the file {os.fspath(file)!r}"
        typed_class = None if like is None else batch_class(like, "like")
        buffer._contents = from_state(state, buffer._memory_maker(), typed_class, source)
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key not in _PRIVATE}
        place = {"device": self._device, "like": self._contents.typed_class}
        return {"contents": self.state_dict(), **place, "attributes": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])  # those of a subclass
        self._place(state["device"], None)
        new_memory = self._memory_maker()
        self._contents = from_state(state["contents"], new_memory, state["like"], "the pickle")


# `typing` adds the last of these to the result of `ReplayBuffer[Step](...)`.
_PRIVATE: Final = ("_contents", "_device", "_path", "_lock", "__orig_class__")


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


def _count_steps(steps: Any, step_shape: Size) -> int:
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
