"""Correct code. Both checkers must accept it, with exactly these types."""

import dataclasses
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import assert_type

from tdict import Const, NestedBatch, Pad, Ragged, Spec
from tdict.data import MinibatchSampler, ReplayBuffer, ShardedDataset


class Info(NestedBatch):
    cost: NDArray[np.float32]


class Step(NestedBatch):
    limit: ClassVar[int] = 3
    info: Info | None = None
    obs: Annotated[Tensor, Spec(4, dtype=torch.float32)]
    names: list[str] = dataclasses.field(default_factory=list)


class Scored(Step):
    score: Tensor


x = torch.zeros(2, 4)
step = Step(obs=x, batch_size=[2], device="cpu")
scored = Scored(obs=x, score=x, batch_size=2)
step.obs = x

assert_type(step.batch_size, torch.Size)
assert_type(step.device, torch.device | None)
assert_type(step[:8].obs, Tensor)
assert_type(step[0].info, Info | None)
assert_type(step[x > 0], Step)
assert_type(step[0, ..., None], Step)
assert_type(step[[0, 1]], Step)
assert_type(step[np.int64(0)], Step)
assert_type(step["obs"], Any)
assert_type(step["info", "cost"], Any)
assert_type(scored.rows[0], Scored)
assert_type(next(iter(step.rows)), Step)
assert_type(Step.stack([step, step]), Step)
assert_type(Step.stack([{"obs": x}]), Step)
assert_type(NestedBatch.stack([step, step]), Step)
assert_type(NestedBatch.cat(step.unbind()), Step)
assert_type(Step.collate([{"obs": x}], pad={"obs": 0}, pad_side="left"), Step)
assert_type(Step.collator(mask=False)([step]), Step)
assert_type(step.unbind(), list[Step])
assert_type(step.clone().apply(torch.neg).to("cpu", torch.float16).reshape(-1) * 2 + step, Step)
assert_type(next(step.minibatches(2)), Step)
assert_type(step.select("obs"), NestedBatch)
assert_type(Step.from_dict({"obs": x}), Step)
assert_type(Step.zeros((2, 3)), Step)
assert_type(Step.load("file"), Step)
assert_type(Step.load("file", keys=["obs"]), NestedBatch)
assert_type(dataclasses.replace(step, obs=x), Step)
assert_type(NestedBatch({"a": x}, 2, b=Const(1)), NestedBatch)
assert_type(step.allclose(scored, rtol=0, atol=1e-3, equal_nan=True), bool)
assert_type(step.assert_close({"obs": x}), None)
print(step.summarize(rows=5, read_all=True))
loader = DataLoader(step.rows, collate_fn=Step.collator())
step.at[0].obs = x


class Text(NestedBatch):
    ids: Annotated[Ragged, Spec(dtype=torch.int64)]
    source: Ragged[str]


text = Text(ids=Ragged([[1, 2], [3]]), source=Ragged(["a", "b"]))
assert_type(text.ids.values, Tensor)
assert_type(text.ids[0], Tensor)
assert_type(text.source[0], str)
assert_type(text.ids[:1].reduce("sum"), Tensor)
assert_type(Ragged.from_lengths(x, [2]).max_length, int)
assert_type(Ragged.cat([text.ids, text.ids, 0], dim=1), Ragged[Tensor])
assert_type(text.ids.slice_rows(start=text.ids.lengths)[:, :-1], Ragged[Tensor])
assert_type(text.ids[:, -1], Tensor)
assert_type(text.ids[text.ids != 0], Ragged[Tensor])
assert_type((2 * text.ids - x > 0).to_padded(0, side="left"), Tensor)
assert_type(text.ids == text.ids, bool)
assert_type(text.to_padded({"ids": Pad(0, side="left"), ...: 0}, pad_side="right"), NestedBatch)
assert_type(Step.cat([step], pad=Pad(dim=-1), pad_side="left", constants="column"), Step)
assert_type(
    Step.stack([step], fill={"obs": 0}, dtype={"obs": torch.half, "info": np.float32}), Step
)
assert_type(abs(-step).lerp_(step, 0.5).lerp_({"obs": x}, x), Step)
assert_type(step | {"extra": x}, NestedBatch)
assert_type({"extra": x} | step, NestedBatch)
step |= {"obs": x}
assert_type(step, Step)
step.record_stream(torch.cuda.current_stream())


class Audio(NestedBatch):
    wav: Tensor
    rate: Annotated[int, Const] = 16000


assert_type(Audio(wav=x, rate=8000)[0].rate, int)

replay = ReplayBuffer(100, like=Step)
assert_type(replay.sample(4, length=2), Step)
assert_type(replay.sample(4, offsets={"obs": range(-3, 1)}), NestedBatch)
assert_type(replay.sample_prioritized(4), tuple[Step, Tensor, Tensor])
assert_type(ReplayBuffer(100, ends=["done"]).to_batch(), NestedBatch)
assert_type(step.take_windows([0], {"obs": [-1, 0]}, ends="done"), NestedBatch)

corpus = ShardedDataset("corpus", cls=Step)
assert_type(corpus[[1, 2]], Step)
assert_type(ShardedDataset(["a", "b"])[0], NestedBatch)
assert_type(next(iter(MinibatchSampler(corpus, 8, by="ids"))), list[int])
assert_type(step.balance_rows(2, by="ids"), list[Tensor])
step.load_state_dict(step.state_dict())
