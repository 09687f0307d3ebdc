"""Typed batches, beside untyped ones and TensorClass."""

from typing import Annotated

import torch
from tensordict import TensorClass
from torch import Tensor

from tdict import NestedBatch, Spec

from .data import ROWS, nested
from .timing import OURS, Job


def _classes(base):
    class State(base):
        pos: Annotated[Tensor, Spec(8, dtype=torch.float32)]
        vel: Annotated[Tensor, Spec(8, dtype=torch.float32)]
        id: Tensor

    class Policy(base):
        action: Annotated[Tensor, Spec(dtype=int)]
        logits: Tensor

    class Info(base):
        step: Tensor
        cost: Tensor

    class Step(base):
        obs: State
        next: State
        policy: Policy
        info: Info
        reward: Tensor
        done: Tensor

    def build(data):
        size = [ROWS]
        return Step(
            obs=State(**data["obs"], batch_size=size),
            next=State(**data["next"], batch_size=size),
            policy=Policy(**data["policy"], batch_size=size),
            info=Info(**data["info"], batch_size=size),
            reward=data["reward"],
            done=data["done"],
            batch_size=size,
        )

    return build


def jobs():
    data, ours, theirs = nested(), _classes(NestedBatch), _classes(TensorClass)
    typed, plain = ours(data), NestedBatch(data)
    contenders = {OURS: lambda: ours(data), "`TensorClass`": lambda: theirs(data)}
    yield Job("construct, checked", contenders)
    rows, typed_rows, plain_rows = torch.randint(ROWS, (64,)), typed.unbind(), plain.unbind()
    for name, on_typed, on_plain in (
        ("`b[i]`", lambda: typed[7], lambda: plain[7]),
        ("`b[tensor of 64]`", lambda: typed[rows], lambda: plain[rows]),
        ("`stack` of 256 rows", lambda: typed.stack(typed_rows), lambda: plain.stack(plain_rows)),
        ("`clone`", typed.clone, plain.clone),
    ):
        yield Job(name, {OURS: on_typed, "untyped": on_plain})
    contenders = {OURS: lambda: typed.reward, "untyped": lambda: plain["reward"]}
    yield Job('`b.reward`, beside `b["reward"]`', contenders)
