"""Replay buffers: write a step, append a step, and an off-policy loop.

Every ring buffer starts full, so that no contender is timed while it touches fresh pages.
"""

import cpprb
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict
from tianshou import data as tianshou
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tdict import NestedBatch
from tdict.data import ReplayBuffer

from ..timing import BY_HAND, OURS, Job

STEPS, SAMPLE = 1000, 256


def env_steps():
    """Return steps as Gymnasium's HalfCheetah gives them: float64 ndarrays and Python numbers."""
    random = np.random.default_rng(0)
    return [
        {
            "obs": random.normal(size=17),
            "act": random.normal(size=6),
            "rew": float(random.normal()),
            "terminated": i % 200 == 99,
            "truncated": i % 200 == 199,
            "obs_next": random.normal(size=17),
        }
        for i in range(STEPS)
    ]


def as_columns(steps, size):
    """Return one float32 or bool ndarray for each key, repeating `steps` up to `size` rows."""
    columns = {}
    for key, first in steps[0].items():
        column = np.array([step[key] for step in steps], bool if type(first) is bool else "float32")
        columns[key] = np.resize(column, (size, *column.shape[1:]))
    return columns


def as_tensors(arrays):
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


class Ring:
    """A ring buffer, built full from `columns`, whose next write goes to row 0.

    `add` and `sample` are timed. `sample` returns tensors, as a learner needs them.
    """

    def native_step(self, step):
        """Return `step` in the form in which this library's users have it. This is not timed."""
        return step

    def sampled_columns(self):
        """Return a sample under the keys of a step."""
        return self.sample()

    def stored_columns(self):
        """Return the stored rows under the keys of a step."""
        return self.buffer


class Tdict(Ring):
    def __init__(self, columns, size, **options):
        self.buffer = ReplayBuffer(size, ends=["terminated", "truncated"], **options)
        self.buffer.extend(columns)

    def add(self, step):
        self.buffer.add(step)

    def sample(self):
        return self.buffer.sample(SAMPLE)

    def stored_columns(self):
        return self.buffer.to_batch()[-STEPS:]


class ByHand(Ring):
    def __init__(self, columns, size):
        self.buffer, self.size, self.row = columns, size, 0
        self.random = np.random.default_rng(0)

    def add(self, step):
        row = self.row
        for key, array in self.buffer.items():
            array[row] = step[key]
        self.row = (row + 1) % self.size

    def sample(self):
        rows = self.random.integers(self.size, size=SAMPLE)
        return {key: torch.from_numpy(array.take(rows, 0)) for key, array in self.buffer.items()}


class StableBaselines(Ring):
    def __init__(self, columns, size):
        spaces = (Box(-np.inf, np.inf, columns[key].shape[1:]) for key in ("obs", "act"))
        self.buffer = buffer = sb3.ReplayBuffer(size, *spaces, device="cpu")
        buffer.observations[:, 0] = columns["obs"]
        buffer.next_observations[:, 0] = columns["obs_next"]
        buffer.actions[:, 0] = columns["act"]
        buffer.rewards[:, 0] = columns["rew"]
        buffer.dones[:, 0] = columns["terminated"] | columns["truncated"]
        buffer.timeouts[:, 0] = columns["truncated"]
        buffer.full = True

    def native_step(self, step):
        """Return the arguments of `add`, as a `VecEnv` of one environment gives them."""
        return (
            *(step[key][None] for key in ("obs", "obs_next", "act")),
            np.array([step["rew"]], np.float32),
            np.array([step["terminated"] or step["truncated"]]),
            [{"TimeLimit.truncated": step["truncated"]}],
        )

    def add(self, step):
        self.buffer.add(*step)

    def sample(self):
        return self.buffer.sample(SAMPLE)

    def sampled_columns(self):
        sample = self.sample()  # which has no entry for "truncated"
        return {
            "obs": sample.observations,
            "act": sample.actions,
            "rew": sample.rewards,
            "terminated": sample.dones,
            "obs_next": sample.next_observations,
        }

    def stored_columns(self):
        return {
            "obs": self.buffer.observations,
            "act": self.buffer.actions,
            "rew": self.buffer.rewards,
            "terminated": self.buffer.dones - self.buffer.timeouts,
            "truncated": self.buffer.timeouts,
            "obs_next": self.buffer.next_observations,
        }


class Cpprb(Ring):
    def __init__(self, columns, size):
        layout = {key: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for key, x in columns.items()}
        self.buffer = cpprb.ReplayBuffer(size, layout)
        self.buffer.add(**columns)

    def add(self, step):
        self.buffer.add(**step)

    def sample(self):
        return as_tensors(self.buffer.sample(SAMPLE))

    def stored_columns(self):
        return self.buffer.get_all_transitions()


class Tianshou(Ring):
    def __init__(self, columns, size):
        done = columns["terminated"] | columns["truncated"]
        self.buffer, self.keys = tianshou.ReplayBuffer.from_data(**columns, done=done), [*columns]

    def add(self, step):
        self.buffer.add(tianshou.Batch(step))

    def sample(self):
        batch, _ = self.buffer.sample(SAMPLE)
        return {key: torch.from_numpy(batch[key]) for key in self.keys}

    def stored_columns(self):
        return self.buffer[np.arange(STEPS)]


class Torchrl(Ring):
    def __init__(self, columns, size):
        self.buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(size))
        self.buffer.extend(TensorDict(as_tensors(columns), [size]))

    def add(self, step):
        self.buffer.add(TensorDict(step, []))

    def sample(self):
        return self.buffer.sample(SAMPLE)

    def stored_columns(self):
        return self.buffer[:STEPS]


PEERS = {
    "stable-baselines3": StableBaselines,
    "cpprb": Cpprb,
    "tianshou": Tianshou,
    "torchrl": Torchrl,
    BY_HAND: ByHand,
}


def _check_rows(actual, expected):
    """Assert that `actual` starts with the rows of `expected`."""
    for key, column in expected.items():
        assert np.array_equal(np.asarray(actual[key][: len(column)]).ravel(), column.ravel()), key


def check_sample(sample, steps):
    """Assert that each row of `sample` is one whole step, which its reward identifies."""
    by_reward = {np.float32(step["rew"]): step for step in steps}
    drawn = [by_reward[reward] for reward in sample["rew"].numpy().ravel()]
    assert len(drawn) == SAMPLE
    expected = as_columns(drawn, SAMPLE)
    if "truncated" not in sample:
        del expected["truncated"]
    _check_rows(sample, expected)


def _rings(kinds, size):
    """Yield the name, the checked buffer and the steps for each class in `kinds`."""
    steps = env_steps()
    for name, kind in kinds.items():
        ring = kind(as_columns(steps[::-1], size), size)  # reversed, so that a lost write shows
        native_steps = [ring.native_step(step) for step in steps]
        _adding(ring, native_steps)()
        _check_rows(ring.stored_columns(), as_columns(steps, STEPS))
        check_sample(ring.sampled_columns(), steps)
        yield name, ring, native_steps


def _adding(ring, steps):
    def run():
        for step in steps:
            ring.add(step)

    return run


def adding_and_sampling(ring, steps):
    def run():
        for step in steps:
            ring.add(step)
            ring.sample()

    return run


def write_a_step(scale, peers):
    rings = _rings({OURS: Tdict} | (PEERS if peers else {}), 1_000_000 * scale)
    contenders = {name: _adding(ring, steps[:200]) for name, ring, steps in rings}
    return Job("add a step", contenders, per=200)


def off_policy(scale, peers):
    rings = _rings({OURS: Tdict} | (PEERS if peers else {}), 1_000_000 * scale)
    contenders = {name: adding_and_sampling(ring, steps[:50]) for name, ring, steps in rings}
    return Job("an off-policy loop", contenders, per=50)


def append_a_step(scale, peers):
    """tdict and the hand-written code grow. The libraries cannot, and are given the final size."""
    repeats = 10 * scale
    steps = env_steps() * repeats
    empty = as_columns(steps[:1], 0)

    def ours():
        batch = NestedBatch(as_tensors(empty))
        for step in steps:
            batch.append(step)
        return dict(batch)

    def by_hand():
        arrays, capacity = empty, 0
        for row, step in enumerate(steps):
            if row == capacity:
                capacity = max(16, 2 * capacity)
                arrays = {key: _grown(array, capacity) for key, array in arrays.items()}
            for key, array in arrays.items():
                array[row] = step[key]
        return {key: torch.from_numpy(array[: len(steps)]) for key, array in arrays.items()}

    contenders = {OURS: ours} | ({BY_HAND: by_hand} if peers else {})
    for grow in contenders.values():
        _check_rows(grow(), as_columns(steps[:STEPS], len(steps)))
    if peers:
        libraries = {name: kind for name, kind in PEERS.items() if name != BY_HAND}
        for name, ring, native_steps in _rings(libraries, len(steps)):
            contenders[name] = _adding(ring, native_steps * repeats)
    return Job("`append` a step", contenders, per=len(steps), rounds=7)


def _grown(array, capacity):
    grown = np.empty((capacity, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
