"""Typed batches at module level, where pickle can find them."""

from typing import Annotated

import torch
from torch import Tensor

from tdict import NestedBatch, Spec


class Info(NestedBatch):
    cost: Annotated[Tensor, Spec(dtype=float)]


class Step(NestedBatch):
    obs: Annotated[Tensor, Spec(4, dtype=torch.float32)]
    reward: Tensor
    info: Info | None = None


def step(*shape):
    return Step(
        obs=torch.randn(*shape, 4), reward=torch.randn(shape), info=Info(cost=torch.rand(shape))
    )
