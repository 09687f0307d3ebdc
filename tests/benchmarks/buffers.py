"""Rollouts, growth, arithmetic and a compiled step."""

import copy
from functools import partial

import torch
from tensordict import TensorDict

from tdict import NestedBatch

from .data import ROWS, flat, mapped, nested, wide
from .timing import FLOOR, OURS, Job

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

    yield from _parameters()
    yield from _conversions()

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


def _parameters():
    """A critic of SAC's size, and a small Transformer."""
    layers = [torch.nn.Linear(*sizes) for sizes in ((23, 256), (256, 256), (256, 1))]
    block = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    nets = {
        "an MLP": torch.nn.Sequential(*layers),
        "a Transformer": torch.nn.TransformerEncoder(block, 4),
    }
    for name, net in nets.items():
        held = {
            library: [from_module(copy.deepcopy(net)) for _ in range(2)]
            for library, from_module in {
                OURS: NestedBatch.from_module,
                TD: TensorDict.from_module,
            }.items()
        }
        calls = {
            "`lerp_`": lambda a, b: a.lerp_(b, 0.005),
            "`+=`": lambda a, b: a.__iadd__(b),
            "`*= 1.0`": lambda a, b: a.__imul__(1.0),
        }
        for call, function in calls.items():
            contenders = {
                lib: partial(torch.no_grad()(function), *pair) for lib, pair in held.items()
            }
            yield Job(f"{call} on the parameters of {name}", contenders)


def _conversions():
    tensors = nested()
    arrays = mapped(lambda x: x.clone().numpy(), tensors)
    for name, tree, convert in (
        ("numpy", tensors, torch.Tensor.numpy),
        ("to_torch", arrays, torch.from_numpy),
    ):
        leaves = flat(tree)
        contenders = {
            OURS: getattr(NestedBatch(tree), name),
            FLOOR: lambda leaves=leaves, f=convert: {key: f(x) for key, x in leaves.items()},
        }
        yield Job(f"`{name}()`", contenders)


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
