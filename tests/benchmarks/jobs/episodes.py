"""Replay that knows about episodes: vector environments, priorities, returns, sequences, frames."""

import gc
import tracemalloc

import cpprb
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict
from tianshou import data as tianshou
from tianshou.algorithm import Algorithm
from torchrl import data as torchrl

from tdict import NestedBatch
from tdict.data import ReplayBuffer

from ..timing import BY_HAND, OURS, Job, measure, show_time, table
from . import replay
from .replay import SAMPLE, STEPS, adding_and_sampling, as_columns, as_tensors, env_steps

ENDS, ALPHA, BETA, GAMMA = ["terminated", "truncated"], 0.6, 0.4, 0.99


def vector_step(scale, peers, envs=16):
    size, every = 1_000_000 * scale, env_steps()
    steps = [
        {key: np.array([step[key] for step in every[i : i + envs]]) for key in every[0]}
        for i in range(0, STEPS - envs, envs)
    ]
    buffer = ReplayBuffer(size, envs=envs, ends=ENDS, dtype=torch.float32)
    spaces = (Box(-np.inf, np.inf, every[0][key].shape) for key in ("obs", "act"))
    theirs = sb3.ReplayBuffer(size, *spaces, device="cpu", n_envs=envs)
    native = [
        (s["obs"], s["obs_next"], s["act"], s["rew"], s["terminated"] | s["truncated"], infos)
        for s in steps
        for infos in [[{"TimeLimit.truncated": flag} for flag in s["truncated"].tolist()]]
    ]

    def ours():
        for step in steps:
            buffer.add(step)

    def stable_baselines():
        for step in native:
            theirs.add(*step)

    contenders = {OURS: ours} | ({"stable-baselines3": stable_baselines} if peers else {})
    for add in contenders.values():
        add()
    stored = buffer.to_batch().reshape(envs, -1).transpose(0, 1)
    assert not peers or np.array_equal(stored["obs"], theirs.observations[: len(steps)])
    for add in contenders.values():  # touch every page
        for _ in range(size // envs // len(steps)):
            add()
    return Job(f"add a step of {envs} environments", contenders, per=len(steps))


class Prioritized:
    """`sample` draws rows with their weights, and then gives them new priorities."""

    errors = torch.rand(SAMPLE, generator=torch.Generator().manual_seed(0)) + 0.01

    def sample(self):
        batch, index, weight = self.draw()
        assert weight.shape == (SAMPLE,)
        self.update(index, self.errors)
        return batch


class TdictPrioritized(Prioritized, replay.Tdict):
    def __init__(self, columns, size):
        super().__init__(columns, size, alpha=ALPHA)
        self.update = self.buffer.update_priorities

    def draw(self):
        return self.buffer.sample_prioritized(SAMPLE, beta=BETA)


class CpprbPrioritized(Prioritized, replay.Cpprb):
    def __init__(self, columns, size):
        self.buffer = cpprb.PrioritizedReplayBuffer(size, cpprb_layout(columns), alpha=ALPHA)
        self.buffer.add(**columns)

    def draw(self):
        batch = self.buffer.sample(SAMPLE, BETA)
        index, weight = batch.pop("indexes"), batch.pop("weights")
        return as_tensors(batch), index, torch.from_numpy(weight)

    def update(self, index, errors):
        self.buffer.update_priorities(index, errors.numpy())


class TianshouPrioritized(Prioritized, replay.Tianshou):
    def __init__(self, columns, size):
        super().__init__(columns, size)
        plain, self.buffer = self.buffer, tianshou.PrioritizedReplayBuffer(size, ALPHA, BETA)
        self.buffer.update(plain)
        self.update = self.buffer.update_weight

    def draw(self):
        batch, index = self.buffer.sample(SAMPLE)
        return (
            as_tensors({key: batch[key] for key in self.keys}),
            index,
            torch.from_numpy(batch.weight),
        )


class ByHandPrioritized(Prioritized, replay.ByHand):
    """The usual binary sum tree, searched and updated for the whole minibatch at once."""

    def __init__(self, columns, size):
        super().__init__(columns, size)
        self.depth, self.highest = (size - 1).bit_length(), 1.0
        self.first = 1 << self.depth
        self.tree = np.zeros(2 * self.first)
        self.set(np.arange(size), 1.0)

    def set(self, rows, weights):
        nodes = rows + self.first
        self.tree[nodes] = weights
        for _ in range(self.depth):
            nodes = nodes >> 1
            self.tree[nodes] = self.tree[2 * nodes] + self.tree[2 * nodes + 1]

    def add(self, step):
        self.set(self.row, self.highest**ALPHA)
        super().add(step)

    def draw(self):
        left, nodes = self.random.random(SAMPLE) * self.tree[1], np.ones(SAMPLE, np.int64)
        for _ in range(self.depth):
            nodes *= 2
            on_left = self.tree[nodes]
            goes_right = left >= on_left
            left -= on_left * goes_right
            nodes += goes_right
        rows, weight = nodes - self.first, self.tree[nodes] ** -BETA
        batch = as_tensors({key: array.take(rows, 0) for key, array in self.buffer.items()})
        return batch, rows, torch.from_numpy((weight / weight.max()).astype(np.float32))

    def update(self, index, errors):
        self.highest = max(self.highest, errors.numpy().max())
        self.set(index, errors.numpy() ** ALPHA)


def cpprb_layout(columns):
    return {key: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for key, x in columns.items()}


def _loop(name, kinds, size, check):
    steps, contenders = env_steps(), {}
    for library, kind in kinds.items():
        ring = kind(as_columns(steps, size), size)
        check(ring.sample(), steps)
        contenders[library] = adding_and_sampling(ring, list(map(ring.native_step, steps[:50])))
    return Job(name, contenders, per=50)


def prioritized(scale, peers):
    others = {
        "cpprb": CpprbPrioritized,
        "tianshou": TianshouPrioritized,
        BY_HAND: ByHandPrioritized,
    }
    kinds = {OURS: TdictPrioritized} | (others if peers else {})
    return _loop("prioritized replay", kinds, 1_000_000 * scale, replay.check_sample)


class TdictReturns(replay.Tdict):
    """`sample` gives rows with their 3-step returns, and the observations to bootstrap from."""

    offsets = {"rew": range(3), "obs_next": 2, "terminated": 2}  # noqa: RUF012
    discounts = GAMMA ** torch.arange(3.0)

    def sample(self):
        batch = self.buffer.sample(SAMPLE, offsets=self.offsets)
        return batch["obs"], (batch["rew"] * batch["rew_mask"]) @ self.discounts, batch["obs_next"]


class CpprbReturns(replay.Cpprb):
    """cpprb adds up the rewards as steps arrive. It has one flag for an episode's end."""

    def __init__(self, columns, size):
        columns = self.native_step(columns)
        n_step = {"size": 3, "gamma": GAMMA, "rew": "rew", "next": "obs_next"}
        self.buffer = cpprb.ReplayBuffer(size, cpprb_layout(columns), Nstep=n_step)
        for start in range(0, size, 100):
            self.buffer.add(**{key: x[start : start + 100] for key, x in columns.items()})
            self.buffer.on_episode_end()

    def native_step(self, step):
        kept = {key: value for key, value in step.items() if key not in ENDS}
        return kept | {"done": step["terminated"] | step["truncated"]}

    def sample(self):
        batch = super().sample()
        return batch["obs"], batch["rew"], batch["obs_next"]


class TianshouReturns(replay.Tianshou):
    def sample(self):
        batch, index = self.buffer.sample(SAMPLE)
        found = []

        def no_value(buffer, last):
            found.append(torch.from_numpy(buffer.obs_next[last]))
            return torch.zeros(SAMPLE)

        Algorithm.compute_nstep_return(batch, self.buffer, index, no_value, GAMMA, 3)
        return torch.from_numpy(batch.obs), batch.returns, found[0]


class StableBaselinesReturns(replay.StableBaselines):
    def __init__(self, columns, size):
        super().__init__(columns, size)
        plain, spaces = self.buffer, (self.buffer.observation_space, self.buffer.action_space)
        self.buffer = sb3.NStepReplayBuffer(size, *spaces, device="cpu", n_steps=3, gamma=GAMMA)
        vars(self.buffer).update(vars(plain))

    def sample(self):
        batch = super().sample()
        return batch.observations, batch.rewards, batch.next_observations


def _check_returns(sample, steps):
    """Check the rows that are 3 steps or more from an episode's end."""
    places = {np.float32(step["obs"][0]): i for i, step in enumerate(steps)}
    for obs, total, following in zip(*sample, strict=True):
        if (i := places[obs[0].numpy()[()]]) % 100 < 97:
            expected = sum(GAMMA**k * steps[i + k]["rew"] for k in range(3))
            assert abs(total.item() - expected) < 1e-5
            assert following[0] == np.float32(steps[i + 2]["obs_next"][0])


def n_step_returns(scale, peers):
    others = {
        "cpprb": CpprbReturns,
        "tianshou": TianshouReturns,
        "stable-baselines3": StableBaselinesReturns,
    }
    kinds = {OURS: TdictReturns} | (others if peers else {})
    return _loop("add one, and sample 3-step returns", kinds, 1_000_000 * scale, _check_returns)


def sequences(scale, peers, count=32, length=50):
    size = 1_000_000 * scale
    columns = as_columns(env_steps(), size)
    columns["t"] = np.arange(size)
    buffer = replay.Tdict(columns, size).buffer
    contenders = {OURS: lambda: buffer.sample(count, length=length)}
    if peers:
        done, random = columns["terminated"] | columns["truncated"], np.random.default_rng(0)
        sampler = torchrl.SliceSampler(
            slice_len=length, end_key="done", cache_values=True, truncated_key=None
        )
        theirs = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(size), sampler=sampler)
        theirs.extend(TensorDict(as_tensors(columns | {"done": done[:, None]}), [size]))

        def by_hand():
            rows = np.empty((0, length), np.int64)
            while len(rows) < count:
                drawn = random.integers(size - length + 1, size=(3 * count, 1)) + np.arange(length)
                rows = np.concatenate([rows, drawn[~done[drawn[:, :-1]].any(1)]])
            return as_tensors({key: x.take(rows[:count], 0) for key, x in columns.items()})

        contenders["torchrl"] = lambda: theirs.sample(count * length).view(count, length)
        contenders[BY_HAND] = by_hand
    for sample in contenders.values():
        t = sample()["t"]
        assert t.shape == (count, length) and (t.diff() == 1).all()
        assert (t[:, 0] // 100 == t[:, -1] // 100).all()
    return Job("sequence sampling", contenders)


def frame_stacks(scale, peers, count=32):
    """Each frame is stored once. Pixel (0, 0) counts the steps."""
    size = 100_000 * scale
    frames = np.random.default_rng(0).integers(256, size=(1000, 84, 84), dtype=np.uint8)
    frames[:, 0, 0] = np.arange(1000) % 250
    rest = {"act": np.zeros(1000, np.int64), "rew": np.zeros(1000, np.float32)}
    rest["done"] = np.arange(1000) == 999
    buffer, offsets = ReplayBuffer(size, ends="done"), {"obs": range(-3, 1)}
    for _ in range(size // 1000):
        buffer.extend({"obs": frames, **rest})
    contenders = {OURS: lambda: buffer.sample(count, offsets=offsets)["obs"]}
    if peers:
        stacks = frames[np.maximum(np.arange(1000)[:, None] + np.arange(-3, 1), 0)]
        columns = {"obs": stacks.transpose(0, 2, 3, 1), **rest}  # cpprb stacks on the last axis
        theirs = cpprb.ReplayBuffer(size, cpprb_layout(columns), stack_compress="obs")
        for _ in range(size // 1000):
            theirs.add(**columns)
            theirs.on_episode_end()
        contenders["cpprb"] = lambda: as_tensors(theirs.sample(count))["obs"].permute(0, 3, 1, 2)
    for sample in contenders.values():
        steps = sample()[:, :, 0, 0].long().diff() % 250
        assert steps.shape == (count, 3) and steps.max() == 1
    return Job(f"{count} stacks of 84x84 frames, from {size:,}", contenders)


def _gathers():
    frames = NestedBatch(obs=torch.ones(10_000, 84, 84, dtype=torch.uint8), rew=torch.ones(10_000))
    rows, by_env = torch.randint(10_000, (32, 4)), frames.view(1250, 8)
    flat, steps, envs = rows.view(-1), rows // 8, rows % 8
    contenders = {
        OURS: lambda: frames[rows],
        "tdict, by two index arrays": lambda: by_env[steps, envs],
        "tdict, by a flat index": lambda: frames[flat],
    }
    return Job("`batch[index]` of 32 by 4 frames", contenders)


def jobs():
    for make in (vector_step, n_step_returns, frame_stacks, replay.append_a_step):
        yield make(scale=1, peers=True)
    yield _gathers()


def scale():
    def row(size):
        columns = as_columns(env_steps(), size)
        tracemalloc.start()
        ring = TdictPrioritized(columns, size)
        ring.sample()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        data, buffer, step = sum(x.nbytes for x in columns.values()), ring.buffer, env_steps()[0]

        def after_add(call):
            job = measure(Job("", {OURS: lambda: (buffer.add(step), call())}, rounds=11))
            return show_time(job.seconds[OURS])

        calls = [
            lambda: buffer.sample(SAMPLE),
            ring.sample,
            lambda: buffer.sample(32, length=50),
        ]
        return [f"{size:,}", f"{data // size} B", f"{held / size:.0f} B", *map(after_add, calls)]

    header = ["Rows", "Data per row", "Held per row", "Sample 256", "Prioritized", "32 sequences"]
    return table(header, map(row, (100_000, 1_000_000, 10_000_000)))
