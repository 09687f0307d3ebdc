"""Rollouts, growth, arithmetic and a compiled step."""

import torch
from tensordict import TensorDict

from tdict import NestedBatch

from .data import ROWS, mapped, nested, wide
from .timing import OURS, Job

TD = "TensorDict"


def _appends(count):
    step = {**mapped(lambda x: x[0], nested(1)), "name": "step"}

    def run():
        for _ in range(100_000 // count):
            batch = NestedBatch()
            for _ in range(count):
                batch.append(step)

    return run


def jobs():
    plain = nested()
    ours, td = NestedBatch(plain), TensorDict(plain, [ROWS])
    large = NestedBatch(wide(1200), reward=plain["reward"])
    contenders = {
        OURS: lambda: ours.at[7]["reward"],
        TD: lambda: td[7]["reward"],
        "tdict on 1,200 leaves": lambda: large.at[7]["reward"],
    }
    yield Job('`b.at[i]["reward"]`', contenders)
    yield Job("`reshape`", {OURS: lambda: ours.reshape(16, 16), TD: lambda: td.reshape(16, 16)})

    # Zeros, so that halving again and again never reaches slow subnormal numbers.
    floats = mapped(lambda x: torch.zeros(x.shape), plain)
    a, b = NestedBatch(floats), TensorDict(floats, [ROWS])
    yield Job("`b + b`", {OURS: lambda: a + a, TD: lambda: b + b})
    yield Job("`b *= 0.5`", {OURS: lambda: a.__imul__(0.5), TD: lambda: b.__imul__(0.5)})

    rollout = nested(4096)
    steps, td_steps = NestedBatch(rollout), TensorDict(rollout, [4096])
    contenders = {
        OURS: lambda: list(steps.minibatches(256, shuffle=True)),
        TD: lambda: [td_steps[rows] for rows in torch.randperm(4096).split(256)],
    }
    yield Job("a shuffled epoch of `minibatches`, 4,096 rows", contenders)
    contenders = {OURS: _appends(100_000), "up to 10,000 rows": _appends(10_000)}
    yield Job(
        "`append`, up to 100,000 rows",
        contenders,
        per=100_000,
        rounds=3,
    )


def compiled():
    def trainer(batch):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4)
        )
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)

        def loss_of(batch):
            logits = model(torch.cat([batch["obs"]["pos"], batch["obs"]["vel"]], -1))
            return (
                (logits - batch["policy"]["logits"]).square().sum(-1) * batch["reward"].abs()
            ).mean()

        loss = torch.compile(loss_of, fullgraph=True)

        def train():
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()

        return train

    plain = nested()
    batches = {OURS: NestedBatch(plain), "plain dict": plain, TD: TensorDict(plain, [ROWS])}
    contenders = {name: trainer(batch) for name, batch in batches.items()}
    yield Job("a compiled training step", contenders)
