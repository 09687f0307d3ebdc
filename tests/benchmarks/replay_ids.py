"""Replay by row id: Rainbow's data path, hindsight goals, stored states and lanes."""

import gc
import itertools

import cpprb
import numpy as np
import psutil
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from tensordict import TensorDict
from tianshou import data as tianshou
from torchrl import data as torchrl

from tdict.data import ReplayBuffer

from .timing import BY_HAND, OURS, Job, table

EPISODE, GAMMA = 1000, 0.99
DISCOUNTS = GAMMA ** np.arange(3, dtype=np.float32)


def atari_steps():
    """One episode. Pixel (0, 0) counts its frames."""
    frames = np.random.default_rng(0).integers(256, size=(EPISODE + 1, 84, 84), dtype=np.uint8)
    frames[:, 0, 0] = np.arange(EPISODE + 1) % 250
    return [
        {
            "obs": frames[t],
            "act": 0,
            "rew": 1.0,
            "next_obs": frames[t + 1],
            "done": t == EPISODE - 1,
        }
        for t in range(EPISODE)
    ]


class Tdict:
    def __init__(self, size):
        self.buffer = ReplayBuffer(size, ends="done", next_of={"next_obs": "obs"})
        self.add, self.discounts = self.buffer.add, torch.from_numpy(DISCOUNTS)

    def native(self, steps):
        return steps

    def sample(self):
        ids = self.buffer.sample_ids(32)
        batch = self.buffer.take_windows(ids, {"obs": range(-3, 1), "rew": range(3)})
        last = self.buffer.take_windows(self.buffer.shift(ids, 2)[0], {"obs": range(-2, 2)})
        next_stack = last["obs"]
        next_stack[:, -1] = last["next_obs"]
        return batch["obs"], (batch["rew"] * batch["rew_mask"]) @ self.discounts, next_stack


class Tianshou:
    """As in its Atari examples. It has no true final frames, and repeats the one before."""

    def __init__(self, size):
        self.buffer = tianshou.ReplayBuffer(size, stack_num=4, ignore_obs_next=True)
        self.add = self.buffer.add

    def native(self, steps):
        return [
            tianshou.Batch(obs=s["obs"], act=0, rew=1.0, terminated=s["done"], truncated=False)
            for s in steps
        ]

    def sample(self):
        buffer = self.buffer
        rows = [buffer.sample_indices(32)]
        for _ in range(3):
            rows.append(buffer.next(rows[-1]))
        is_real = np.diff(rows[:3], axis=0, prepend=-1) != 0
        rewards = DISCOUNTS @ (buffer.rew[np.array(rows[:3])] * is_real)
        found = buffer.get(rows[0], "obs"), rewards, buffer.get(rows[3], "obs")
        return tuple(map(torch.from_numpy, found))


class Cpprb:
    """Its n-step option raises together with `next_of`, so this stores both stacks."""

    def __init__(self, size):
        stack = {"shape": (84, 84, 4), "dtype": np.uint8}
        layout = {"obs": stack, "next_obs": stack, "act": {}, "rew": {}, "done": {}}
        n_step = {"size": 3, "gamma": GAMMA, "rew": "rew", "next": "next_obs"}
        self.buffer = cpprb.ReplayBuffer(size, layout, Nstep=n_step)

    def native(self, steps):
        frames = np.stack([steps[0]["obs"]] * 4 + [step["next_obs"] for step in steps], -1)
        stacks = [frames[..., t : t + 4].copy() for t in range(len(steps) + 1)]
        return [s | {"obs": stacks[t], "next_obs": stacks[t + 1]} for t, s in enumerate(steps)]

    def add(self, step):
        self.buffer.add(**step)
        if step["done"]:
            self.buffer.on_episode_end()

    def sample(self):
        batch = self.buffer.sample(32)
        obs, next_obs = (
            torch.from_numpy(batch[k]).permute(0, 3, 1, 2) for k in ("obs", "next_obs")
        )
        return obs, torch.from_numpy(batch["rew"])[:, 0], next_obs


class CpprbCompressed(Cpprb):
    """Each frame once, with no n-step returns."""

    def __init__(self, size):
        layout = {
            "obs": {"shape": (84, 84, 4), "dtype": np.uint8},
            "act": {},
            "rew": {},
            "done": {},
        }
        self.buffer = cpprb.ReplayBuffer(size, layout, next_of="obs", stack_compress="obs")


def rainbow(size=20_000):
    contenders = {}
    for name, kind in {OURS: Tdict, "tianshou": Tianshou, "cpprb": Cpprb}.items():
        ring = kind(size)
        steps = itertools.cycle(ring.native(atari_steps()))
        for _ in range(size):
            ring.add(next(steps))
        obs, rewards, next_obs = ring.sample()
        moved = (next_obs[:, -1, 0, 0].long() - obs[:, -1, 0, 0]) % 250
        assert obs.shape == next_obs.shape == (32, 4, 84, 84)
        assert moved.median() == 3 and abs(rewards.median() - DISCOUNTS.sum()) < 1e-5
        contenders[name] = lambda r=ring, steps=steps: (r.add(next(steps)), r.sample())
    return Job("add one, and sample 32 stacks with 3-step returns and next stacks", contenders)


class Goals:
    """What `HerReplayBuffer` needs of a vector environment."""

    def env_method(self, name, achieved, desired, infos, indices):
        return [(achieved == desired).all(1).astype(np.float32)]


def hindsight(episode, size=50_000):
    t = np.arange(size + 1, dtype=np.float32)[:, None].repeat(3, 1)
    done, zeros = np.arange(size) % episode == episode - 1, np.zeros((size, 3), np.float32)
    ours = ReplayBuffer(size + 1, ends="done")
    columns = {"obs": t[:-1], "achieved": t[:-1], "goal": zeros, "act": zeros, "done": done}
    ours.extend(columns | {"next_obs": t[1:], "next_achieved": t[1:]})
    box = spaces.Box(-np.inf, np.inf, (3,))
    space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
    theirs = HerReplayBuffer(size + 1, space, box, Goals(), "cpu", n_sampled_goal=10**9)
    theirs.her_ratio = 1
    for i in range(size):
        obs, next_obs = (
            {"observation": x, "achieved_goal": x, "desired_goal": zeros[:1]}
            for x in (t[i : i + 1], t[i + 1 : i + 2])
        )
        theirs.add(obs, next_obs, zeros[:1], zeros[0, :1], done[i : i + 1], [{}])

    def relabel():
        ids = ours.sample_ids(256)
        left = ours.shift(ids, size)[1]
        later = ours.shift(ids, (torch.rand(256) * (left + 1)).long())[0]
        batch = ours[ids]
        batch["goal"] = ours.at[later]["next_achieved"]
        batch["reward"] = (batch["next_achieved"] == batch["goal"]).all(1).float()
        return batch["obs"], batch["goal"]

    def stable_baselines():
        obs = theirs.sample(256).observations
        return obs["observation"], obs["desired_goal"]

    contenders = {OURS: relabel, "stable-baselines3": stable_baselines}
    for obs, goal in (sample() for sample in contenders.values()):
        assert len(obs) == 256 and (goal > obs).all()
        assert torch.equal(obs // episode, (goal - 1) // episode)
    return Job(f"256 hindsight goals, in episodes of {episode:,} steps", contenders)


def write_back(size=100_000, width=512):
    data = {"obs": torch.zeros(size, 17), "hidden": torch.zeros(size, width)}
    ours, plain = ReplayBuffer(size), np.zeros((size, width), np.float32)
    ours.extend(data)
    theirs = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(size))
    theirs.extend(TensorDict(data, [size]))
    ids = torch.randperm(size // 40)[:32, None] * 40 + torch.arange(40)
    hidden = torch.randn(32, 40, width)

    def write():
        ours.at[ids]["hidden"] = hidden

    def with_torchrl():
        theirs[ids.view(-1)] = TensorDict(hidden=hidden.view(-1, width), batch_size=[32 * 40])

    def by_hand():
        plain[ids.numpy()] = hidden.numpy()

    contenders = {OURS: write, "torchrl": with_torchrl, BY_HAND: by_hand}
    for each in contenders.values():
        each()
    assert torch.equal(ours[ids]["hidden"], hidden)
    assert torch.equal(theirs[ids.view(-1)]["hidden"], hidden.view(-1, width))
    return Job(f"write back 32 by 40 states of {width} floats", contenders)


def lanes():
    rollout = {"obs": np.ones((50, 17), np.float32), "done": np.arange(50) == 20}

    def extending(envs):
        buffer = ReplayBuffer(100_000, envs=envs, ends="done", alpha=0.6)
        lane = itertools.cycle(range(envs))
        return lambda: buffer.extend(rollout, env=next(lane))

    contenders = {OURS: extending(4), "tdict with 256 environments": extending(256)}
    return Job("`extend(env=)` of 50 steps, with 4 environments", contenders)


def jobs():
    yield rainbow()
    yield from map(hindsight, (50, 1000))
    yield write_back()
    yield lanes()


def memory(size=50_000):
    def row(name, kind, final_frames):
        steps = kind(1).native(atari_steps())
        gc.collect()
        before = psutil.Process().memory_info().rss
        ring = kind(size)
        for step in itertools.islice(itertools.cycle(steps), size):
            ring.add(step)
        held = psutil.Process().memory_info().rss - before
        return [name, f"{held / (size * 84 * 84):.3f}", final_frames]

    kinds = [(OURS, Tdict, "yes"), ("tianshou", Tianshou, "no"), ("cpprb", CpprbCompressed, "yes")]
    header = ["Library", "Memory over the frames' own size", "True final frames"]
    return table(header, itertools.starmap(row, kinds))
