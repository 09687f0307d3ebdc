"""Whole jobs, each written as the peer's own documentation would, and checked to agree."""

import itertools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from tianshou.data import Batch, ReplayBuffer
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tdict import NestedBatch

from .ragged import as_dataset, as_jagged, as_ragged, entries, padded
from .scale import cost
from .timing import FLOOR, OURS, Job, table

TD = "TensorDict"


def env_steps(count):
    """As Gymnasium's HalfCheetah gives them: float64 ndarrays and Python numbers."""
    random = np.random.default_rng(0)
    return [
        {
            "obs": random.normal(size=17),
            "act": random.normal(size=6),
            "rew": float(random.normal()),
            "terminated": i % 100 == 99,
            "truncated": False,
            "obs_next": random.normal(size=17),
        }
        for i in range(count)
    ]


def float32_buffer(step, size):
    return NestedBatch.stack([step]).to("cpu", torch.float32)[0].new_zeros(size)


class Buffers:
    """Three ring buffers. tianshou's holds float64 ndarrays, which spares it the conversion."""

    def __init__(self, size):
        self.size, self.steps, self.turns = size, env_steps(1000), itertools.count()
        self.ours = float32_buffer(self.steps[0], size)
        self.tianshou = ReplayBuffer(size)
        self.torchrl = TensorDictReplayBuffer(storage=LazyTensorStorage(size))
        self.adders = {OURS: self.add, "tianshou": self.add_tianshou, "torchrl": self.add_torchrl}
        for add, step in itertools.product(self.adders.values(), self.steps):
            add(step)
        self.check(self.ours)

    def add(self, step):
        self.ours[next(self.turns) % self.size] = step

    def add_tianshou(self, step):
        self.tianshou.add(Batch(step))

    def add_torchrl(self, step):
        self.torchrl.add(TensorDict(step, []))

    def check(self, batch):
        for key, leaf in batch[:1000].items():
            for theirs in (self.tianshou[np.arange(1000)], self.torchrl[:1000]):
                assert torch.equal(leaf, torch.as_tensor(theirs[key]).to(leaf.dtype).view_as(leaf))

    def fill(self):
        rows = torch.arange(self.size) % 1000
        self.ours[:] = self.ours[rows]
        self.torchrl.extend(self.torchrl[:1000].exclude("index")[rows[1000:]])
        columns = {
            key: leaf[rows]
            for key, leaf in self.tianshou[np.arange(1000)].items()
            if key in (*self.ours, "done")
        }
        self.tianshou = ReplayBuffer.from_data(**columns)
        self.check(self.ours[-1000:])


def _each(function, items):
    def run():
        for item in items:
            function(item)

    return run


def write_a_step(scale):
    buffers = Buffers(100_000 * scale)
    contenders = {name: _each(add, buffers.steps[:200]) for name, add in buffers.adders.items()}
    return Job("write a step", contenders, per=200)


def append_a_step(scale):
    buffers, count = Buffers(10_000 * scale), 10_000 * scale
    steps = buffers.steps * (count // 1000)

    def grow():
        batch = float32_buffer(steps[0], 0)
        for step in steps:
            batch.append(step)
        return batch["rew"], batch

    buffers.check(grow()[1])
    contenders = {name: _each(add, steps) for name, add in buffers.adders.items()} | {OURS: grow}
    return Job("`append` a step", contenders, per=count, rounds=5)


def off_policy(scale):
    buffers = Buffers(1_000_000 * scale)
    buffers.fill()
    samplers = {
        OURS: lambda: buffers.ours.sample_rows(256),
        "tianshou": lambda: buffers.tianshou.sample(256)[0],
        "torchrl": lambda: buffers.torchrl.sample(256),
    }
    known = {np.float32(step["rew"]): np.float32(step["obs"][0]) for step in buffers.steps}
    for sample in (sampler() for sampler in samplers.values()):
        pairs = zip(np.float32(sample["rew"]).ravel(), np.float32(sample["obs"][:, 0]), strict=True)
        assert [known[reward] == obs for reward, obs in pairs] == [True] * 256

    def loop(add, sample):
        return _each(lambda step: (add(step), sample()), buffers.steps[:50])

    contenders = {name: loop(buffers.adders[name], samplers[name]) for name in samplers}
    leaves = dict(buffers.ours.clone())
    arrays = {key: leaf.numpy() for key, leaf in leaves.items()}

    def bare_add(step):
        row = next(buffers.turns) % buffers.size
        for key, array in arrays.items():
            array[row] = step[key]

    def bare_sample():
        rows = torch.randint(buffers.size, (256,))
        return {key: leaf.index_select(0, rows) for key, leaf in leaves.items()}

    contenders[FLOOR] = loop(bare_add, bare_sample)
    return Job("an off-policy loop", contenders, per=50)


def on_policy(scale):
    length, envs = 128 * scale, 16
    steps = [
        {
            "obs": torch.randn(envs, 17),
            "action": torch.randn(envs, 6),
            **{key: torch.randn(envs) for key in ("log_prob", "value", "reward")},
            "done": torch.rand(envs) < 0.01,
        }
        for _ in range(length)
    ]
    rollout = NestedBatch(steps[0], ()).new_zeros(length).with_batch_size((length, envs))
    td_rollout = TensorDict(steps[0], [envs]).expand(length, envs).clone()

    def our_epochs(batch):
        flat = batch.flatten()
        return [part for _ in range(4) for part in flat.minibatches(256, shuffle=True)]

    def our_stack():
        return our_epochs(NestedBatch.stack(steps).with_batch_size((length, envs)))

    def our_writes():
        for t, step in enumerate(steps):
            rollout[t] = step
        return our_epochs(rollout)

    def epochs(td):
        flat = td.reshape(-1)
        return [flat[rows] for _ in range(4) for rows in torch.randperm(len(flat)).split(256)]

    def written():
        for t, step in enumerate(steps):
            td_rollout[t] = TensorDict(step, [envs])
        return epochs(td_rollout)

    def stacked():
        return epochs(torch.stack([TensorDict(step, [envs]) for step in steps]))

    contenders = {
        OURS: our_stack,
        TD: stacked,
        "tdict, by row writes": our_writes,
        "TensorDict, by row writes": written,
    }
    results = [(torch.manual_seed(0), run())[1] for run in contenders.values()]
    assert all(results[0] == list(map(NestedBatch, result)) for result in results[1:])
    return Job("an on-policy cycle", contenders)


def post_training(scale):
    """Prompts are repeated 4 times, ordered by length, sent in shards, and joined."""
    count = 256 * scale
    lengths, values = entries(count)
    reward, order = torch.randn(count), lengths.repeat_interleave(4).argsort()
    ours = NestedBatch(as_ragged(lengths, values), reward=reward)
    td = TensorDict({**as_jagged(lengths, values), "reward": reward}, [count])

    def flow(repeated, shards):
        return torch.cat([pickle.loads(pickle.dumps(shard)) for shard in shards(repeated[order])])

    def theirs():
        # torch has no repeat_interleave for a jagged tensor.
        repeated = td[torch.arange(count).repeat_interleave(4)]
        return flow(repeated, lambda batch: batch.chunk(8))

    contenders = {OURS: lambda: flow(ours.repeat_interleave(4), lambda b: b.chunk(8)), TD: theirs}
    assert contenders[OURS]() == NestedBatch(theirs()).to_ragged()
    return Job("post-training data flow", contenders, rounds=15)


def corpus_epoch(scale):
    folder = tempfile.TemporaryDirectory()
    lengths, values = entries(50_000 * scale)
    as_ragged(lengths, values).save(Path(folder.name, "corpus"))
    corpus = NestedBatch.load(Path(folder.name, "corpus"), mmap=True)
    dataset = as_dataset(lengths, values, Path(folder.name, "dataset"))

    def ours():
        return (part.to_padded(0) for part in corpus.minibatches(256, shuffle=True))

    def theirs():
        return map(padded, dataset.shuffle(keep_in_memory=True).iter(256))

    def as_rows(parts):
        """Each row's length and sum, in any order."""
        return sorted(
            x for p in parts for x in (p["ids"].sum(1) + (p["logp"] != 0).sum(1) * 2**32).tolist()
        )

    def drain(epoch, keep=folder):
        return lambda: sum(1 for _ in epoch())

    assert as_rows(ours()) == as_rows(theirs())
    return Job(
        "a padded epoch over a mapped corpus",
        {OURS: drain(ours), "`datasets`": drain(theirs)},
        rounds=3,
    )


JOBS = [write_a_step, append_a_step, off_policy, on_policy, post_training, corpus_epoch]


def jobs():
    return (make(1) for make in JOBS)


def larger():
    def cell(job):
        return cost(job.contenders[OURS], job.per)

    rows = [[(job := make(1)).name, cell(job), cell(make(10))] for make in JOBS]
    return table(["Job", "As above", "Ten times the size"], rows)
