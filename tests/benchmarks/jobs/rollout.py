"""An on-policy cycle: store a rollout, and draw epochs of shuffled minibatches of tensors.

Each contender takes the steps, and returns the function to time. Libraries that store NumPy arrays
are given their steps as NumPy arrays.
"""

import cpprb
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import RolloutBuffer, RolloutBufferSamples
from tensordict import TensorDict
from tianshou.data import Batch

from tdict import NestedBatch

from ..timing import BY_HAND, OURS, Job

ENVS, EPOCHS, MINIBATCH = 16, 4, 256


def _as_ndarrays(steps):
    return [{key: leaf.numpy() for key, leaf in step.items()} for step in steps]


def _tdict_epochs(rollout):
    flat = rollout.flatten()
    return [part for _ in range(EPOCHS) for part in flat.minibatches(MINIBATCH, shuffle=True)]


def tdict_stacked(steps):
    return lambda: _tdict_epochs(NestedBatch.stack(steps).with_batch_size((len(steps), ENVS)))


def tdict_written(steps):
    rollout = NestedBatch(steps[0], ()).new_zeros(len(steps)).with_batch_size((len(steps), ENVS))

    def run():
        for t, step in enumerate(steps):
            rollout[t] = step
        return _tdict_epochs(rollout)

    return run


def _tensordict_epochs(rollout):
    flat = rollout.reshape(-1)
    orders = (torch.randperm(len(flat)) for _ in range(EPOCHS))
    return [flat[rows] for order in orders for rows in order.split(MINIBATCH)]


def tensordict_stacked(steps):
    return lambda: _tensordict_epochs(torch.stack([TensorDict(step, [ENVS]) for step in steps]))


def tensordict_split(steps):
    def run():
        flat = torch.stack([TensorDict(step, [ENVS]) for step in steps]).reshape(-1)
        epochs = (flat[torch.randperm(len(flat))] for _ in range(EPOCHS))
        return [part for epoch in epochs for part in epoch.split(MINIBATCH)]

    return run


def tensordict_written(steps):
    rollout = TensorDict(steps[0], [ENVS]).expand(len(steps), ENVS).clone()

    def run():
        for t, step in enumerate(steps):
            rollout[t] = TensorDict(step, [ENVS])
        return _tensordict_epochs(rollout)

    return run


def stable_baselines(steps):
    spaces = (Box(-np.inf, np.inf, steps[0][key].shape[1:]) for key in ("obs", "action"))
    buffer = RolloutBuffer(len(steps), *spaces, device="cpu", n_envs=ENVS)
    arguments = [
        (
            *(step[key].numpy() for key in ("obs", "action", "reward", "done")),
            step["value"],
            step["log_prob"],
        )
        for step in steps
    ]

    def run():
        buffer.reset()
        for step in arguments:
            buffer.add(*step)
        return [part for _ in range(EPOCHS) for part in buffer.get(MINIBATCH)]

    return run


def with_cpprb(steps):
    steps, count = _as_ndarrays(steps), len(steps) * ENVS
    layout = {key: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for key, x in steps[0].items()}
    buffer = cpprb.ReplayBuffer(count, layout)

    def run():
        buffer.clear()
        for step in steps:
            buffer.add(**step)
        epochs = (buffer.get_all_transitions(shuffle=True) for _ in range(EPOCHS))
        return [
            {key: torch.from_numpy(x[start : start + MINIBATCH]) for key, x in epoch.items()}
            for epoch in epochs
            for start in range(0, count, MINIBATCH)
        ]

    return run


def with_tianshou(steps):
    steps = _as_ndarrays(steps)

    def run():
        flat = Batch.cat(steps)
        return [
            {key: torch.from_numpy(x) for key, x in part.items()}
            for _ in range(EPOCHS)
            for part in flat.split(MINIBATCH, shuffle=True)
        ]

    return run


def by_hand(steps):
    random = np.random.default_rng(0)

    def run():
        flat = {key: torch.cat([step[key] for step in steps]).numpy() for key in steps[0]}
        orders = (random.permutation(len(steps) * ENVS) for _ in range(EPOCHS))
        return [
            {key: torch.from_numpy(x.take(rows, 0)) for key, x in flat.items()}
            for order in orders
            for rows in order.reshape(-1, MINIBATCH)
        ]

    return run


PEERS = {
    "tdict, by row writes": tdict_written,
    "TensorDict": tensordict_stacked,
    "TensorDict, by `split`": tensordict_split,
    "TensorDict, by row writes": tensordict_written,
    "stable-baselines3": stable_baselines,
    "cpprb": with_cpprb,
    "tianshou": with_tianshou,
    BY_HAND: by_hand,
}


def _check(minibatches, steps):
    """Assert that each epoch has every row once, in a shuffled order."""
    keys = list(steps[0])
    if isinstance(minibatches[0], RolloutBufferSamples):
        # Its last two entries are advantages and returns, in place of "reward" and "done".
        keys = ["obs", "action", "value", "log_prob"]
        minibatches = [dict(zip(keys, part[:4], strict=True)) for part in minibatches]

    def as_matrix(parts):
        return torch.column_stack([torch.cat([part[key] for part in parts]) for key in keys])

    assert {len(part["obs"]) for part in minibatches} == {MINIBATCH}
    expected = as_matrix(steps).tolist()
    for epoch in as_matrix(minibatches).unflatten(0, (EPOCHS, -1)).tolist():
        assert epoch != expected
        assert sorted(epoch) == sorted(expected)


def on_policy(scale, peers):
    steps = [
        {
            "obs": torch.randn(ENVS, 17),
            "action": torch.randn(ENVS, 6),
            **{key: torch.randn(ENVS) for key in ("log_prob", "value", "reward")},
            "done": torch.rand(ENVS) < 0.01,
        }
        for _ in range(128 * scale)
    ]
    makers = {OURS: tdict_stacked} | (PEERS if peers else {})
    contenders = {name: make(steps) for name, make in makers.items()}
    for run in contenders.values():
        _check(run(), steps)
    return Job("an on-policy cycle", contenders)
