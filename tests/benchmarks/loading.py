"""Collation and the DataLoader."""

import itertools

import tensordict
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from tdict import NestedBatch

from .data import ROWS, mapped, nested
from .timing import OURS, Job


def _from_a_worker(name, sample, batches, target):
    def stream(collate_fn):
        sampler = itertools.repeat([0] * 32)
        return iter(
            DataLoader([sample], batch_sampler=sampler, num_workers=1, collate_fn=collate_fn)
        )

    def drain(loader):
        for _ in range(batches):  # many, so that the two that were fetched ahead count for little
            next(loader)

    ours, theirs = stream(NestedBatch.collator()), stream(default_collate)
    contenders = {OURS: lambda: drain(ours), "`default_collate`": lambda: drain(theirs)}
    return Job(name, contenders, {"`default_collate`": target}, per=batches, rounds=7)


def jobs():
    sequences = [torch.randint(30_000, (int(n),)) for n in torch.randint(8, 129, (ROWS,))]
    samples, lists = [{"ids": x} for x in sequences], [{"ids": x.tolist()} for x in sequences]
    dicts = [TensorDict(sample) for sample in samples]
    padders = {
        OURS: lambda: NestedBatch.collate(samples, pad=0),
        "`pad_sequence`": lambda: pad_sequence([s["ids"] for s in samples], batch_first=True),
        "`tensordict.pad_sequence`": lambda: tensordict.pad_sequence(dicts),
    }
    yield Job("pad 256 tensors of length 8 to 128", padders, {"`pad_sequence`": 2.5})
    padders = {
        OURS: lambda: NestedBatch.collate(lists, pad=0),
        "`pad_sequence`": lambda: pad_sequence([torch.tensor(s["ids"]) for s in lists], True),
    }
    yield Job("the same from Python lists", padders, {"`pad_sequence`": 4})

    plain = nested()
    for name, convert, target in (
        ("collate 256 dicts of 12 tensors", lambda x: x, 0.9),
        ("the same with ndarrays and numbers", lambda x: x.numpy() if x.ndim else x.item(), 2),
    ):
        rows = [mapped(lambda x, i=i, f=convert: f(x[i].clone()), plain) for i in range(ROWS)]
        contenders = {
            OURS: lambda rows=rows: NestedBatch.collate(rows),
            "`default_collate`": lambda rows=rows: default_collate(rows),
        }
        yield Job(name, contenders, {"`default_collate`": target})

    small = {f"leaf{i}": torch.randn(8) for i in range(32)}
    yield _from_a_worker("a batch from one worker: 32 samples of 32 small leaves", small, 60, 5)
    yield _from_a_worker(
        "the same, of one 3x224x224 image", {"image": torch.randn(3, 224, 224)}, 40, 0.9
    )

    data = nested(4096)
    rows = [mapped(lambda x, i=i: x[i], data) for i in range(4096)]
    ours, theirs = (DataLoader(d, 256, shuffle=True) for d in (NestedBatch(data).rows, rows))
    contenders = {OURS: lambda: list(ours), "a list of dicts": lambda: list(theirs)}
    yield Job(
        "an epoch over `batch.rows`, 4,096 rows", contenders, {"a list of dicts": 5}, rounds=15
    )
