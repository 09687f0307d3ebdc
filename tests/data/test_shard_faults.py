"""Shards under kills, full disks, damage, and limits on memory and descriptors."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from tdict import Const, NestedBatch, Ragged
from tdict.data import ShardedDataset, ShardWriter

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")


def row(i):
    return {"n": i, "ids": [i] * (i % 7)}


def write(folder, count=40, **options):
    with ShardWriter(folder, shard_bytes=300, **options) as writer:
        writer.extend(map(row, range(writer.rows_written, count)))


def assert_has_rows(folder, count, **options):
    batch = ShardedDataset(folder, **options)[:]
    assert batch["n"].tolist() == list(range(count))
    assert batch["ids"].tolist() == [row(i)["ids"] for i in range(count)]


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_writer_that_is_killed_at_random_moments_resumes(tmp_path):
    moments, fork, stops = random.Random(0), multiprocessing.get_context("fork"), set()
    while len(stops) < 8:
        process = fork.Process(target=write, args=(tmp_path, 10**9), kwargs={"resume": True})
        process.start()
        time.sleep(moments.uniform(0.01, 0.1))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        if any(tmp_path.glob("*.safetensors")):
            with pytest.raises(ValueError, match=r"unfinished.*resume=True.*partial=True"):
                ShardedDataset(tmp_path)
            stops.add(len(ShardedDataset(tmp_path, partial=True)))
    write(tmp_path, max(stops) + 25, resume=True)
    assert_has_rows(tmp_path, max(stops) + 25)
    assert {file.suffix for file in tmp_path.iterdir()} == {".safetensors", ".finished"}


def test_an_exception_leaves_whole_shards_and_an_unfinished_folder(tmp_path):
    with pytest.raises(ZeroDivisionError), ShardWriter(tmp_path, shard_bytes=300) as writer:
        writer.extend(row(i + 0 // (30 - i)) for i in range(40))
    assert 0 < writer.rows_written < 30
    assert_has_rows(tmp_path, writer.rows_written, partial=True)
    with pytest.raises(ValueError, match="unfinished"):
        ShardedDataset(tmp_path.glob("*.safetensors"))
    with pytest.raises(ValueError, match="closed"):
        writer.append(row(0))
    write(tmp_path, resume=True)
    write(tmp_path, 50, resume=True)
    assert_has_rows(tmp_path, 50)


def test_a_resumed_writer_keeps_the_types(tmp_path):
    write(tmp_path)
    with pytest.raises(ValueError, match=r"'n'.*same options"):
        ShardWriter(tmp_path, resume=True, dtype={"n": torch.int32})
    assert_has_rows(tmp_path, 40)
    with ShardWriter(tmp_path, resume=True) as writer, pytest.raises(TypeError, match="'n'"):
        writer.append({"n": 0.5, "ids": []})


def test_two_writers_cannot_share_a_name(tmp_path):
    with ShardWriter(tmp_path, "a") as writer, ShardWriter(tmp_path, "a-000000"):
        writer.append(row(0))
        with pytest.raises(FileExistsError, match="named 'a' is writing"):
            ShardWriter(tmp_path, "a")
        with pytest.raises(FileExistsError, match=r"named 'a' is writing"):
            ShardWriter(tmp_path, "a", resume=True)
    with pytest.raises(FileExistsError, match="resume=True"):
        ShardWriter(tmp_path, "a")
    assert_has_rows(tmp_path, 1)
    with pytest.raises(ValueError, match="name"):
        ShardWriter(tmp_path, "../a")


@on_linux
def test_a_disk_that_refuses_a_shard_loses_nothing(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with ShardWriter(tmp_path, shard_bytes=300) as writer:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            with pytest.raises(OSError, match=r"shard-000000\.safetensors") as failure:
                writer.extend(map(row, range(40)))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [file.name for file in tmp_path.iterdir()] == ["shard.unfinished"]
        writer.extend({"n": [writer.rows_written], "ids": [row(writer.rows_written)["ids"]]})
        writer.extend(map(row, range(writer.rows_written, 400)))
    assert failure.value.errno
    assert_has_rows(tmp_path, 400)


@pytest.mark.parametrize("number", [0, 2, -1])
def test_a_missing_shard_is_named(tmp_path, number):
    write(tmp_path)
    (lost := sorted(tmp_path.glob("*.safetensors"))[number]).unlink()
    for call in (ShardedDataset, lambda folder: ShardWriter(folder, resume=True)):
        with pytest.raises(FileNotFoundError, match=lost.name):
            call(tmp_path)


def test_a_truncated_replaced_or_changed_shard_is_named(tmp_path):
    write(tmp_path)
    data, file = ShardedDataset(tmp_path), tmp_path / "shard-000001.safetensors"
    NestedBatch.load(file)[:2].save(file)
    with pytest.raises(ValueError, match=f"{file.name}.*recorded"):
        ShardedDataset(tmp_path)
    for index in (slice(None), list(range(40))):
        with pytest.raises(ValueError, match=f"{file.name}.*has changed"):
            data[index]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{file.name}.*truncated"):
        ShardedDataset(tmp_path)


@pytest.mark.parametrize("offset", [-1, 1, 99, -(2**63)])
def test_damaged_offsets_are_named(tmp_path, offset):
    for name in "ab":
        ids = Ragged.from_lengths(np.zeros(6, "u1"), [2, 1, 3])
        NestedBatch(ids=ids).save(file := tmp_path / f"{name}.safetensors")
    text = file.read_bytes()
    file.write_bytes(text[:-22] + np.int64(offset).tobytes() + text[-14:])
    for index in ([0, 4, 1], slice(None)):
        with pytest.raises(ValueError, match=r"b\.safetensors' is damaged"):
            ShardedDataset(tmp_path)[index]


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.zeros(2, 3).double()},
        {"x": torch.zeros(2, 4)},
        {"x": Ragged([[0.0], []])},
        {"x": {"y": torch.zeros(2, 3)}},
        {"z": [1, 2]},
        {"c": torch.ones(2)},
    ],
)
def test_shards_that_disagree_are_named(tmp_path, change):
    batch = NestedBatch(x=torch.zeros(2, 3), c=Const(1), n=torch.arange(2))
    batch.save(tmp_path / "a.safetensors")
    NestedBatch({**batch.to_dict(), **change}).save(tmp_path / "b.safetensors")
    with pytest.raises(
        ValueError, match=rf"'{next(iter(change))}'.*b\.safetensors.*a\.safetensors"
    ):
        ShardedDataset(tmp_path)
    assert len(ShardedDataset(tmp_path, keys="n")) == 4


def test_a_folder_without_shards(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors"):
        ShardedDataset(tmp_path)
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        ShardedDataset(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="empty"):
        ShardedDataset(tmp_path.glob("*"))


@pytest.mark.parametrize("in_batches", [False, True])
def test_the_writer_holds_about_one_shard(tmp_path, in_batches):
    batch = NestedBatch(ids=Ragged([np.arange(1000)] * 20))
    tracemalloc.start()
    with ShardWriter(tmp_path, shard_bytes=2_000_000) as writer:
        for _ in range(60):
            writer.extend(batch if in_batches else batch.rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000 < 4 * len(ShardedDataset(tmp_path)) * 1000


def run(code, *arguments):
    command = [
        sys.executable,
        "-c",
        f"from tests.data.test_shard_faults import *; {code}",
        *arguments,
    ]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def status(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(name))


def write_and_read_under_a_cap(folder, limit_name, used_name):
    import resource

    torch.set_num_threads(1)
    limit = getattr(resource, limit_name)
    resource.setrlimit(limit, (status(used_name) + 64_000_000, resource.getrlimit(limit)[1]))
    with ShardWriter(folder, shard_bytes=8_000_000, as_ragged="ids") as writer:
        for i in range(3000):
            writer.append({"ids": np.full(10_000 + i % 9, i)})
    data = ShardedDataset(folder)
    for rows in np.random.default_rng(0).permutation(3000).reshape(-1, 30):
        assert data[rows]["ids"].reduce("max").tolist() == rows.tolist()


@on_linux
@pytest.mark.parametrize("names", [("RLIMIT_DATA", "VmData"), ("RLIMIT_AS", "VmSize")])
def test_a_corpus_of_240_mb_under_a_cap_of_64(tmp_path, names):
    run("write_and_read_under_a_cap(*sys.argv[1:])", tmp_path, *names)
    for file in tmp_path.iterdir():
        file.unlink()


@on_linux
def test_ten_thousand_shards_under_a_limit_of_1024_descriptors(tmp_path):
    import resource

    NestedBatch(n=torch.tensor([77]), ids=Ragged([[77, 77]])).save(tmp_path / "model")
    model, marker = (tmp_path / "model").read_bytes(), np.int64(77).tobytes()
    for i in range(10_000):
        (tmp_path / f"{i:05}.safetensors").write_bytes(model.replace(marker, np.int64(i).tobytes()))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        rows = torch.randperm(10_000)
        batch = ShardedDataset(tmp_path)[rows]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert torch.equal(batch["n"], rows) and torch.equal(batch["ids"][:, 1], rows)


def growth_of_an_epoch(data, results):
    data[[0]]
    before = status("RssAnon")
    for start in range(4000):
        data[np.arange(start, len(data), 4000)]
    results.put(status("RssAnon") - before)


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_workers_memory_does_not_grow_with_the_corpus(tmp_path, method):
    with ShardWriter(tmp_path, shard_bytes=2_000_000) as writer:
        writer.extend({"ids": Ragged.from_lengths(np.zeros(2 * 10**6, "i4"), np.full(10**6, 2))})
    context = multiprocessing.get_context(method)
    results = context.SimpleQueue()
    process = context.Process(target=growth_of_an_epoch, args=(ShardedDataset(tmp_path), results))
    process.start()
    process.join()
    assert process.exitcode == 0
    assert results.get() < 2_000_000  # the offsets alone take 8 MB
