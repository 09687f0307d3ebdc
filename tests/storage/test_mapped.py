import errno
import json
import mmap
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import reduction
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader

from tdict import Const, NestedBatch, Ragged
from tdict._arrays import mapped
from tdict._ops import arithmetic, write

from ..support.oracle import everything
from ..support.typed_classes import Step, step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on /proc and sparse files")

LIKE = {
    "x": torch.zeros(100),
    "a": np.zeros((), "i2"),
    "text": np.zeros((), "U4"),
    "k": Const(np.arange(3)),
}


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "data.safetensors"
    (tmp_path / "data.safetensors").unlink(missing_ok=True)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def row(number):
    return {"x": torch.full((100,), float(number)), "a": number, "text": str(number)}


def allocate_sparse(path, like, rows):
    with mock.patch.object(mapped, "_reserve_disk"):
        return NestedBatch.allocate(path, like, rows)


def test_a_batch_larger_than_memory(path):
    like = {"frame": torch.zeros(4, 84, 84, dtype=torch.uint8), "reward": 0.0}
    allocate_sparse(path, like, 3_600_000).at[-1].reward = 5.0
    assert path.stat().st_size > 100e9
    assert path.stat().st_blocks * 512 < 1e6
    before = resident_bytes()
    batch = NestedBatch.load(path, mmap=True)
    assert not batch.sample_rows(256)["frame"].any()
    assert resident_bytes() - before < 100e6
    batch[0] = batch[-1]
    assert batch["reward"][0] == 5


def test_private_writes_stay_private(path):
    everything(3).save(path)
    batch = NestedBatch.load(path, mmap=True)
    batch[0] = batch[2]
    batch["ndarray"][1] = 9
    assert batch[0] == batch[2]
    assert NestedBatch.load(path) == everything(3)
    with pytest.raises(ValueError, match=r'mmap="r\+"'):
        batch.flush()
    with pytest.raises(ValueError, match="in a file"):
        batch.append(batch[0])


def test_saving_over_a_mapped_file_is_safe(path):
    everything(3).save(path)
    batch = NestedBatch.load(path, mmap=True)
    batch[:1].save(path)
    assert batch == everything(3)
    assert NestedBatch.load(path) == everything(1)


def test_flush_tells_when_the_file_has_been_replaced(path):
    batch = NestedBatch.allocate(path, LIKE, 2)
    batch.save(path)
    batch[0] = row(1)
    with pytest.raises(ValueError, match="replaced or deleted"):
        batch.flush()


def fill(source, rows):
    batch = NestedBatch.load(source, mmap="r+") if isinstance(source, Path) else source
    for number in rows:
        batch[number] = row(number)
    batch.flush()


def test_two_processes_fill_different_rows(path):
    batch = NestedBatch.allocate(path, LIKE, 6)
    jobs = [(path, [0, 2, 4]), (batch, [1, 3, 5])]
    children = [mp.get_context("spawn").Process(target=fill, args=job) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert batch["text"].tolist() == list("012345")
    assert batch["x"][:, -1].tolist() == batch["a"].tolist() == list(range(6))
    assert batch["k"].tolist() == [0, 1, 2]
    assert NestedBatch.load(path) == batch


def test_list_columns_are_not_written_through(path):
    with pytest.raises(TypeError, match=r"'name'.*list column.*U32"):
        NestedBatch.allocate(path, {"x": 1, "name": "a"}, 2)
    assert not path.exists()
    NestedBatch(x=torch.zeros(2), name=["a", "b"]).save(path)
    with pytest.raises(ValueError, match=r"'name'.*cannot be written through"):
        NestedBatch.load(path, mmap="r+")[0] = {"x": 1.0, "name": "z"}
    assert not NestedBatch.load(path)["x"].any()


def test_typed_allocate(path):
    batch = Step.allocate(path, step(), (3, 2))
    batch[1, 1] = step()
    assert (type(batch), batch.obs.shape) == (Step, (3, 2, 4))
    assert Step.load(path) == batch


def test_opening_for_writing_takes_all_the_space(path):
    allocate_sparse(path, LIKE, 10_000)[5] = row(5)
    NestedBatch.load(path, mmap=True)
    assert path.stat().st_blocks * 512 < 1e6
    assert NestedBatch.load(path, mmap="r+")["a"].sum() == 5
    assert path.stat().st_blocks * 512 >= path.stat().st_size


def test_a_file_larger_than_the_disk_is_refused_at_once(path):
    rows = 2 * shutil.disk_usage(path.parent).free // 4096
    with pytest.raises(OSError, match="No space left"):
        NestedBatch.allocate(path, {"x": torch.zeros(1024)}, rows)
    assert not path.exists()
    allocate_sparse(path, {"x": torch.zeros(1024)}, rows)
    with pytest.raises(OSError, match="No space left"):
        NestedBatch.load(path, mmap="r+")
    assert path.stat().st_blocks * 512 < 1e6


def unsupported(*args):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


@pytest.mark.parametrize("is_missing", [False, True], ids=["refused", "macOS"])
def test_without_posix_fallocate(is_missing, path, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", unsupported)
    if is_missing:
        monkeypatch.delattr(os, "posix_fallocate")
    batch = NestedBatch.allocate(path, LIKE, 1000)
    batch[500] = row(5)
    monkeypatch.setattr(shutil, "disk_usage", lambda file: SimpleNamespace(free=100))
    with pytest.raises(OSError, match="No space left"):
        NestedBatch.load(path, mmap="r+")
    assert NestedBatch.load(path)["a"].sum() == 5


def test_without_the_calls_that_windows_lacks(path, monkeypatch):
    for module, name in [(reduction, "DupFd"), (os, "posix_fallocate"), (os, "O_NONBLOCK")]:
        monkeypatch.delattr(module, name)
    monkeypatch.setattr(mapped, "_NO_RESERVE", 0)
    monkeypatch.delattr(mmap, "MADV_RANDOM")
    batch = NestedBatch.allocate(path, LIKE, 1000)
    pickle.loads(ForkingPickler.dumps(batch))[3] = row(3)
    batch.flush()
    assert batch["a"][3] == NestedBatch.load(path, mmap=True)["a"][3] == 3
    message = ForkingPickler.dumps(batch)
    everything(1).save(path)
    with pytest.raises(ValueError, match="was replaced"):
        pickle.loads(message)


def test_an_open_file_leaves_other_batches_their_fast_paths(path, monkeypatch):
    files = [NestedBatch.allocate(f"{path}{i}", LIKE, 2) for i in range(20)]
    monkeypatch.setattr(write, "plan_write", None)
    monkeypatch.setattr(arithmetic, "apply_in_place", None)
    batch = NestedBatch(x=torch.zeros(2), a=np.zeros(4)[2:])
    batch[1] = {"x": 1.0, "a": 2.0}
    batch.select("x").__iadd__(1.0)
    assert batch[1] == {"x": torch.tensor(2.0), "a": np.array(2.0)}
    assert all(mapped.file_of(file["x"]) is mapped.file_of(file["a"]) is not None for file in files)


def test_separate_batches_in_separate_threads(path):
    everything(3).save(path)

    def work(number):
        kept, batch = [], everything(3)
        for _ in range(40):
            kept = [*kept[-5:], NestedBatch.load(path, mmap=True)]
            assert all(mapped.file_of(other["int64"]) is not None for other in kept)
            batch[[0]] = kept[0][[number % 3]]
            batch.to(torch.float64)[1] = batch[0]
        return batch["names"]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert [names[0] for names in pool.map(work, range(4))] == ["n0", "n1", "n2", "n0"]
    finally:
        sys.setswitchinterval(interval)


def test_a_file_that_cannot_be_mapped_says_so(path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
    header += b" " * ((5 - len(header)) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header + np.ones(2, "f4").tobytes())
    with pytest.warns(UserWarning, match="read into memory.*'w'.*save it once"):
        NestedBatch.load(path, mmap=True).save(path)
    assert NestedBatch.load(path, mmap=True)["w"].tolist() == [1, 1]


def test_sending_copies_only_the_pages_that_were_changed(path):
    NestedBatch.allocate(path, LIKE, 100_000)[5] = row(5)
    batch = NestedBatch.load(path, mmap=True)
    batch[70_000] = row(7)
    everything(1).save(path)
    message = ForkingPickler.dumps(batch[5:])
    assert len(message) < 50_000
    received = pickle.loads(message)
    assert not received["x"].is_shared()
    assert received == batch[5:]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_a_huge_mapped_batch(method, path):
    allocate_sparse(path, LIKE, 100_000_000)[-1] = row(9)
    batch = NestedBatch.load(path, mmap=True)
    batch[3] = row(3)
    loader = DataLoader(
        batch.rows, batch_sampler=[[-1, 3, 0]], num_workers=1, multiprocessing_context=method
    )
    assert list(loader) == [batch[[-1, 3, 0]]]


def test_allocate_keeps_a_file_that_exists(path):
    NestedBatch.allocate(path, LIKE, 2)[1] = row(1)
    with pytest.raises(FileExistsError, match=r'mmap="r\+".*delete'):
        NestedBatch.allocate(path, LIKE, 3)
    assert NestedBatch.load(path, mmap="r+")["a"].tolist() == [0, 1]
    path.unlink()
    assert NestedBatch.allocate(path, LIKE, 3).batch_size == (3,)


def opened_for_writing(path):
    NestedBatch(
        x=torch.zeros(2),
        a=np.arange(2),
        obs={"y": torch.ones(2)},
        name=["a", "b"],
        cells=[torch.ones(1), torch.ones(2)],
        objects=np.array([1, "a"], object),
        ids=Ragged([[1], [2, 3]]),
        task="qa",
    ).save(path)
    return NestedBatch.load(path, mmap="r+")


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("b['score'] = torch.ones(2)", "score"),
        ("b['note'] = 'new'", "note"),
        ("b['words'] = ['c', 'd']", "words"),
        ("b['copy'] = b['x']", "copy"),
        ("b['x'] = b['x'] + 1", "x"),
        ("b['a'] = b['a'][::-1]", "a"),
        ("b['obs']['y'] = b['x']", "obs.y"),
        ("b['name'] = ['c', 'd']", "name"),
        ("b['ids'] = b['ids'][::-1]", "ids"),
        ("b['task'] = 'other'", "task"),
        ("del b['x']", "x"),
        ("del b['obs']", "obs.y"),
        ("b = b[:1]; b['score'] = torch.ones(1)", "score"),
        ("b = b[:1]; b['name'] = ['c']", "name"),
    ],
)
def test_flush_names_an_entry_that_the_file_does_not_follow(change, key, path):
    names = {"b": opened_for_writing(path), "torch": torch}
    exec(change, names)
    with pytest.raises(ValueError, match=rf"'{key}'.*save\(\)"):
        names["b"].flush()
    names["b"].save(path)
    again = NestedBatch.load(path, mmap="r+")
    again.flush()
    assert again == names["b"]


def test_flush_accepts_writes_to_rows_and_parts_of_the_batch(path):
    batch = opened_for_writing(path)
    batch.at[:]["x"] = torch.ones(2)
    batch["x"] += 1
    batch["a"] += 1
    sent = pickle.loads(ForkingPickler.dumps(batch))
    for part in (batch, batch[1:], batch[0], batch["obs"], batch.select("x"), sent):
        part.flush()
    NestedBatch.load(path, mmap="r+", keys=["x"]).flush()
    assert NestedBatch.load(path)["x"].tolist() == [2, 2]
