"""Both checkers must flag each line marked "wrong", and no other."""

import torch
from torch import Tensor

from tdict import NestedBatch, Pad, Ragged
from tdict.data import ReplayBuffer


class Step(NestedBatch):
    obs: Tensor
    name: str = ""


x = torch.zeros(2)
step = Step(obs=x)

print(step.obz)  # wrong
print(step[0].obz)  # wrong
print(NestedBatch.stack([step]).to("cpu").obz)  # wrong
print(step.rows[0].obz)  # wrong
step.obz = x  # wrong
step.obs = "text"  # wrong
Step()  # wrong
Step(obs=x, extra=x)  # wrong
Step(obs=1.0)  # wrong
Step(obs=x, batch_size="2")  # wrong
count: int = step.clone().name  # wrong
Step.collate([step], padding=0)  # wrong
Step.stack([step], key_mode="all")  # wrong
step.reduce("median")  # wrong
Pad(0, side="top")  # wrong
Ragged(["a"]).reduce("median")  # wrong
Step.cat([step], constants="list")  # wrong
step.allclose(x)  # wrong
step.assert_close(step, 1e-3)  # wrong
step.summarize(rows="all")  # wrong
step.float()  # wrong
step.keys(True)  # wrong
print(step > 0)  # wrong
print(step | 1)  # wrong
step.lerp_(step, "half")  # wrong
step.record_stream("cuda")  # wrong
torch.cat([step, step])  # wrong
Step({"obs": x})  # wrong
print(ReplayBuffer(100, like=Step).sample(4).missing)  # wrong
ReplayBuffer(100).sample(4, length="all")  # wrong
