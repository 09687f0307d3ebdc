"""An Arrow table of 1,000,000 rows: a number, a list of 8 to 32 numbers, and a string."""

import datasets
import numpy as np
import pyarrow as pa
import torch

from tdict import NestedBatch

from .timing import OURS, Job

ROWS, SIZE = 1_000_000, 256


def jobs():
    random = np.random.default_rng(0)
    offsets = np.cumsum([0, *random.integers(8, 33, ROWS)])
    ids = pa.ListArray.from_arrays(offsets, random.integers(0, 30_000, offsets[-1]))
    text = pa.array(np.arange(ROWS)).cast(pa.string())
    table = pa.table({"score": random.random(ROWS, np.float32), "ids": ids, "text": text})
    readers = {
        OURS: lambda: NestedBatch.from_table(table, as_ragged="text"),
        "tdict, strings as a list": lambda: NestedBatch.from_table(table),
    }
    yield Job("`from_table`", readers, rounds=7)

    batch, dataset = readers[OURS](), datasets.Dataset(table).with_format("torch")

    def ours():
        for part in batch.minibatches(SIZE, shuffle=True):
            part.to_torch()

    def theirs():
        for _ in dataset.shuffle().iter(SIZE):
            pass

    rows = torch.randperm(ROWS)[:SIZE]
    assert torch.equal(batch[rows].to_torch()["ids"].values, torch.cat(dataset[rows]["ids"]))
    yield Job(
        "a shuffled epoch, 256 rows at a time",
        {OURS: ours, "`datasets`": theirs},
        rounds=1,
    )
