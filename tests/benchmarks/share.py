"""The share of a training step on the CPU that tdict's calls take."""

import time
from itertools import cycle, pairwise

import torch
from torch import nn

from tdict import NestedBatch
from tdict.data import ReplayBuffer

from .jobs.replay import as_columns, env_steps
from .ragged import as_ragged, entries
from .timing import show_time, table


def _mlp(*sizes):
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _learning(model, loss_of):
    optimizer = torch.optim.Adam(model.parameters())

    def learn(batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()

    return learn


def _critics(width, **options):
    buffer, steps = ReplayBuffer(1_000_000, **options), cycle(env_steps())
    buffer.extend(as_columns(env_steps(), 1_000_000))
    critics, errors = nn.ModuleList([_mlp(23, width, width, 1) for _ in range(2)]), torch.rand(256)

    def values(obs, act):
        return torch.cat([critic(torch.cat([obs, act], 1)) for critic in critics], 1)

    def loss_of(batch):
        with torch.no_grad():
            target = batch["rew"] + 0.99 * values(batch["obs_next"], batch["act"]).amin(1)
        return (values(batch["obs"], batch["act"]) - target[:, None]).square().mean()

    def data():
        buffer.add(next(steps))
        if not options:
            return buffer.sample(256)
        batch, ids, _ = buffer.sample_prioritized(256)
        buffer.update_priorities(ids, errors)
        return batch

    return data, _learning(critics, loss_of)


def _forever(epoch):
    return (part for _ in cycle([0]) for part in epoch()).__next__


def _policy():
    steps = [{"obs": torch.randn(16, 17), "act": torch.randn(16, 6)} for _ in range(128)]
    policy = _mlp(17, 64, 64, 6)
    data = _forever(lambda: NestedBatch.cat(steps).minibatches(256, shuffle=True))
    return data, _learning(policy, lambda b: (policy(b["obs"]) - b["act"]).square().mean())


def _transformer():
    corpus, layer = (
        as_ragged(*entries(50_000)),
        nn.TransformerEncoderLayer(128, 4, 512, batch_first=True),
    )
    model = nn.Sequential(nn.Embedding(30_000, 128), nn.TransformerEncoder(layer, 2))
    data = _forever(lambda: (m.to_padded(0) for m in corpus.minibatches(32, shuffle=True)))
    return data, _learning(model, lambda b: (model(b["ids"])[..., 0] - b["logp"]).square().mean())


def shares():
    def row(name, data, learn, count):
        times = []
        for _ in range(count + 8):
            start, batch, middle = time.perf_counter(), data(), time.perf_counter()
            learn(batch)
            times.append((middle - start, time.perf_counter() - start))
        ours, whole = map(sum, zip(*times[8:], strict=True))
        return [name, show_time(whole / count), f"{ours / whole:.1%}"]

    rows = [
        row("two critics of 64 by 64, with priorities", *_critics(64, alpha=0.6), 400),
        row("two critics of 256 by 256, with uniform replay", *_critics(256), 400),
        row("a policy of 64 by 64, on a rollout's minibatches", *_policy(), 400),
        row("a Transformer of two layers, on 32 padded rows", *_transformer(), 16),
    ]
    return table(["Training step", "Time", "tdict's share"], rows)
