"""FSDP2 and DDP on two gloo ranks must reach the losses that they reach with dicts."""

import dataclasses
from typing import Annotated

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tdict import Const, NestedBatch, Ragged, Spec

from ..support.ranks import run_on_ranks


class Typed(NestedBatch):
    x: Annotated[Tensor, Spec(4, dtype=torch.float32)]
    inner: NestedBatch
    classes: object


@dataclasses.dataclass
class Decorated(Typed):
    pass


class OwnInit(NestedBatch):
    def __init__(self, entries):
        super().__init__(entries)


def _ragged(y):
    return Ragged.from_lengths(torch.cat([y[:1], y]), [1] * (len(y) + 1))[1:]


# How to make a container, and how to put `y` in it and get it out again.
FORMS = {
    "dict": (dict, lambda y: y, lambda y: y),
    "plain": (NestedBatch, lambda y: y, lambda y: y),
    "typed": (Typed, lambda y: y, lambda y: y),
    "decorated": (Decorated, lambda y: y, lambda y: y),
    "own init": (OwnInit, lambda y: y, lambda y: y),
    "list": (NestedBatch, list, torch.stack),
    "ragged": (NestedBatch, _ragged, lambda y: y.values),
    "distribution": (NestedBatch, lambda y: torch.distributions.Normal(y, 1), lambda y: y.loc),
}


def pack(form, x, y):
    make, wrap, _ = FORMS[form]
    return make({"x": x, "inner": {"y": wrap(y)}, "classes": Const(["a", "b", "c"])})


class Block(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.first, self.second = form, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, batch):
        assert type(batch) is FORMS[self.form][0]
        y = FORMS[self.form][2](batch["inner"]["y"])
        return pack(self.form, self.first(batch["x"]).detach(), self.second(y + batch["x"]))


def fsdp(model, **options):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def ddp(model, **options):
    for block in model:
        block.first.requires_grad_(bool(options))
    return DistributedDataParallel(model, **options)


WRAPPERS = [
    fsdp,
    lambda model: fsdp(
        model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
    ),
    ddp,
    lambda model: ddp(model, find_unused_parameters=True),
]


def losses(form, wrap, rank):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(Block(form), Block(form)))
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    x, y = torch.randn(2, 2, 8, 4)[rank]
    for _ in range(3):
        loss = FORMS[form][2](model(pack(form, x, y))["inner"]["y"]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def train(rank, count):
    for i, wrap in enumerate(WRAPPERS):
        expected = losses("dict", wrap, rank)
        assert expected[2] < expected[0]
        for form in FORMS:
            assert losses(form, wrap, rank) == expected, (i, form)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older FSDP2 cannot shard on the CPU")
def test_sharded_training_reaches_the_same_losses(tmp_path):
    run_on_ranks(train, 2, tmp_path)
