"""Windows, reductions and summaries of datasets equal those of a batch with all their rows."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from tdict import Const, NestedBatch, Ragged
from tdict.data import ShardedDataset
from tdict.data._shards import scanning

STEPS = torch.arange(90)
NUMBERS = NestedBatch(
    obs={"pos": torch.randn(90, 3, generator=torch.Generator().manual_seed(0)) + 100},
    stamp=np.arange(90) + 1_700_000_000_000_000,
    half=torch.full((90,), 1000.0).half(),
    episode=STEPS // 37,
    done=STEPS % 37 == 36,
    rate=Const(30),
)
ALL = NUMBERS | {"ids": Ragged([[i] * (i % 3) for i in range(90)]), "jpeg": [b"x"] * 90}


def as_shards(batch, folder, **options):
    for i, part in enumerate(batch.split(7)):
        part.save(folder / f"{i:02}.safetensors")
    return ShardedDataset(folder, **options)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(scanning, "_BLOCK_BYTES", 200)


def twice(sample):
    sample["obs", "pos"] = sample["obs", "pos"] * 2
    return sample


COMPOSE = [lambda d: d, lambda d: ShardedDataset.cat([d.subset(slice(50, None)), d | d])]


@pytest.mark.parametrize("transform", [None, twice])
@pytest.mark.parametrize("compose", COMPOSE)
@pytest.mark.parametrize("borders", [{"episode": "episode"}, {"ends": "done"}, {"ends": []}])
def test_windows(tmp_path, transform, compose, borders):
    data = compose(as_shards(ALL, tmp_path, transform=transform))
    whole = data[:]
    for offsets in (range(-2, 9), {"obs": [-30, 0], "ids": range(2), "jpeg": [1], "stamp": 60}):
        for rows in ([0, 36, 37, -1], 5, np.array([[1, 2], [80, 3]])):
            assert data.take_windows(rows, offsets, **borders) == whole.take_windows(
                rows, offsets, **borders
            )


def test_windows_and_reductions_over_two_batch_dimensions(tmp_path):
    whole = NUMBERS.reshape(30, 3)
    data, rows = as_shards(whole, tmp_path), ([0, 12, 29], [2, 0, 1])
    expected = whole.take_windows(rows, {"obs": range(-1, 3)}, episode="episode")
    assert data.take_windows(rows, {"obs": range(-1, 3)}, episode="episode") == expected
    for dim in (None, 0):
        data.reduce("mean", dim).assert_close(whole.reduce("mean", dim))
    with pytest.raises(ValueError, match="include 0"):
        data.reduce("mean", 1)


def test_a_random_transform_runs_once_for_each_row_of_the_windows(tmp_path):
    data = as_shards(ALL, tmp_path, transform=lambda _: dict.fromkeys("ab", torch.rand(())))
    windows = data.take_windows([3, 4], {"a": range(2)}, episode="episode")
    assert torch.equal(windows["a"][:, 0], windows["b"])


def test_windows_need_borders(tmp_path):
    with pytest.raises(ValueError, match="where episodes end"):
        as_shards(ALL, tmp_path).take_windows([0], range(2))


@pytest.mark.parametrize("op", ["sum", "mean", "std", "min", "max", "any", "all"])
@pytest.mark.parametrize("transform", [None, twice])
@pytest.mark.parametrize("compose", COMPOSE)
def test_reduce(tmp_path, op, transform, compose):
    data = compose(as_shards(NUMBERS, tmp_path, transform=transform))
    data.reduce(op).assert_close(data[:].reduce(op))


def test_what_cannot_be_reduced(tmp_path):
    data = as_shards(ALL, tmp_path)
    with pytest.raises(TypeError, match=r"'ids'.*keys="):
        data.reduce("mean")
    with pytest.raises(ValueError, match="no rows"):
        ShardedDataset(tmp_path, keys=["half"]).subset([]).reduce("max")
    changing = ShardedDataset(tmp_path, transform=lambda s: {"x": 0.5 if s["episode"] else 1})
    with pytest.raises(TypeError, match="one dtype"):
        changing.reduce("sum")


CAPPED = """
import resource, sys, torch
from tdict.data import ShardedDataset
data = ShardedDataset(sys.argv[1])
data.subset(slice(9999)).reduce("std")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 50_000_000,) * 2)
print(data.reduce("mean")["x"][0].item(), data.subset(slice(1, None)).reduce("max")["x"][0].item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reduce_on_a_corpus_six_times_the_memory_that_is_left(tmp_path):
    for i in range(3):
        NestedBatch(x=torch.tensor(float(i)).expand(100_000, 250)).save(
            tmp_path / f"{i}.safetensors"
        )
    output = subprocess.check_output([sys.executable, "-c", CAPPED, tmp_path], text=True)
    assert output.split() == ["1.0", "2.0"]


@pytest.mark.parametrize("compose", COMPOSE)
def test_summarize(tmp_path, compose):
    batch = ALL.clone()
    batch.at[61]["obs", "pos"] = torch.tensor([0, torch.nan, 0])
    data = compose(as_shards(batch, tmp_path))
    ours, theirs = (str(each.summarize()).split(": ", 1)[1] for each in (data, data[:]))
    assert ours == theirs and "first in row" in ours


def test_a_large_dataset_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "MAPPED_BUDGET", 1000)
    data = as_shards(ALL, tmp_path)
    assert "only a sample" in str(data.summarize()) and "f32[90, 3]" in str(data.summarize())
    assert "only a sample" not in str(data.summarize(read_all=True))
    assert "0 rows" in str(data.subset([]).summarize())
