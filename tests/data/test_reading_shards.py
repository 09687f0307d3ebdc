"""Datasets in subclasses, in workers and on file systems that refuse locks or mappings."""

import ctypes
import errno
import fcntl
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from tdict import NestedBatch, Ragged
from tdict.data import ReplayBuffer, ShardedDataset, ShardWriter
from tdict.data._shards import readers
from tdict.data._shards.folder import WriterFiles

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def rows(start, stop):
    numbers = range(start, stop)
    x = torch.tensor([[i, -i] for i in numbers])
    return NestedBatch(x=x, ids=Ragged([[i] * i for i in numbers]), name=list(map(str, numbers)))


@pytest.fixture
def corpus(tmp_path):
    for start in range(0, 8, 2):
        rows(start, start + 2).save(tmp_path / f"{start}.safetensors")
    return tmp_path


class Flipped(ShardedDataset):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return {"x": row["x"].flip(0), "name": row["name"]}


@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: Subset(data, range(8)), lambda d: ConcatDataset([d])]
)
@pytest.mark.parametrize("collate", [None, NestedBatch.collate])
def test_a_subclass_sees_one_row_at_a_time(corpus, wrap, collate):
    (batch,) = DataLoader(wrap(Flipped(corpus)), 8, collate_fn=collate)
    assert batch["x"].tolist() == [[-i, i] for i in range(8)]
    assert list(batch["name"]) == list("01234567")


def test_a_subclass_with_its_own_length_iterates_over_its_own_rows(corpus):
    class Odd(Flipped):
        def __len__(self):
            return super().__len__() // 2

        def __getitem__(self, index):
            return super().__getitem__(2 * index + 1)

    assert [row["x"].tolist() for row in Odd(corpus)] == [[-i, i] for i in (1, 3, 5, 7)]


@pytest.mark.parametrize("form", [str, Path])
@pytest.mark.parametrize("url", ["memory://bucket/c", "memory://", "cache::memory://bucket/c"])
@pytest.mark.parametrize(
    "use",
    [
        ShardedDataset,
        lambda path: ShardedDataset([path]),
        NestedBatch.load,
        rows(0, 2).save,
        lambda path: NestedBatch.allocate(path, {"x": torch.ones(2)}, 2),
        ReplayBuffer.load,
        lambda path: ReplayBuffer(2, ends=[]).save(path),
    ],
)
def test_a_path_with_a_scheme_is_refused(tmp_path, monkeypatch, form, url, use):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"Mount.*or copy"):
        use(form(url))
    assert not os.listdir()


def test_a_colon_in_a_local_path_is_no_scheme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("run:")
    for path in ("at-12:30", tmp_path / "run:" / "a"):
        rows(0, 2).save(path)
        assert ShardedDataset(path)[:] == rows(0, 2)


def test_a_forked_pool_does_not_keep_the_lock(tmp_path):
    with pytest.raises(ZeroDivisionError), ShardWriter(tmp_path):
        pool = FORK.Pool(2)
        raise ZeroDivisionError
    with pool, ShardWriter(tmp_path, resume=True) as writer:
        writer.append({"x": pool.apply(abs, (-1,))})
    assert ShardedDataset(tmp_path)[:]["x"].tolist() == [1]


def test_a_child_cannot_release_its_parents_lock(tmp_path):
    files = WriterFiles(tmp_path, "a")
    with files.lock(resume=False) as marker:
        child = FORK.Process(target=marker.close)
        child.start()
        child.join()
        assert child.exitcode == 0
        with pytest.raises(FileExistsError, match="is writing"):
            files.lock(resume=True)


def test_a_killed_writer_with_a_living_child_resumes(tmp_path):
    ours, theirs = FORK.Pipe()

    def write():
        with ShardWriter(tmp_path):
            if not os.fork():
                os.kill(os.getppid(), signal.SIGKILL)
                ours.close()
                theirs.send(theirs.recv())
                os._exit(0)
            signal.pause()

    writer = FORK.Process(target=write)
    writer.start()
    writer.join()
    with ours:
        assert writer.exitcode == -signal.SIGKILL
        ShardWriter(tmp_path, resume=True).close()
        ours.send("alive")
        assert ours.recv() == "alive"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_writer_goes_on_without_locks(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with ShardWriter(tmp_path) as writer:
        writer.append({"x": 1})
    assert len(ShardedDataset(tmp_path)) == 1


def replace_first_shard(corpus):
    path, other = corpus / "0.safetensors", rows(0, 2)
    size, other["x"] = path.stat().st_size, other["x"] + 9
    other.save(path)
    assert path.stat().st_size == size


def test_a_spawned_worker_refuses_a_replaced_shard(corpus):
    data = ShardedDataset(corpus)
    replace_first_shard(corpus)
    with pytest.raises(ValueError, match=r"0.safetensors' has changed"):
        list(DataLoader(data, 8, num_workers=1, multiprocessing_context="spawn"))


@pytest.mark.parametrize("keys", [["x"], ["name"]])
def test_a_pickle_opens_a_copied_shard_but_not_another(corpus, keys):
    stored = pickle.dumps(ShardedDataset(corpus, keys=keys))
    os.replace(shutil.copy(corpus / "0.safetensors", corpus / "copy"), corpus / "0.safetensors")
    assert pickle.loads(stored)[:] == rows(0, 8).select(*keys)
    replace_first_shard(corpus)
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(stored)[0]


def test_rows_are_read_where_mappings_are_refused(corpus, monkeypatch):
    libc, refused = ctypes.CDLL(None), []
    libc.mmap.restype = ctypes.c_ssize_t

    class Refusing:
        @staticmethod
        def mmap(start, size, protection, flags, descriptor, offset):
            if descriptor == -1:
                return libc.mmap(start, size, protection, flags, descriptor, offset)
            refused.append(descriptor)
            return -1

    monkeypatch.setattr(ctypes, "CDLL", lambda name: Refusing)
    assert ShardedDataset(corpus)[[7, 0, 3]] == rows(0, 8)[[7, 0, 3]]
    assert refused


def test_all_datasets_share_one_limit_on_mappings(corpus, monkeypatch):
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(str(corpus))

    assert mappings() == 0
    monkeypatch.setattr(readers, "_MOST_MAPPED", len(readers._MAPPED) + 6)
    datasets = [ShardedDataset(corpus) for _ in range(3)]
    assert all(data[np.arange(8)] == rows(0, 8) for data in datasets)
    assert mappings() == 6
    del datasets[:2]
    assert mappings() == 0
    assert datasets[0][np.arange(8)] == rows(0, 8)
    assert mappings() == 4


def test_ragged_rows_of_empty_elements_keep_their_lengths(tmp_path):
    NestedBatch(x=Ragged([torch.zeros(3, 0), torch.zeros(2, 0)])).save(tmp_path / "a")
    data = ShardedDataset(tmp_path / "a")
    assert data[:]["x"].lengths.tolist() == [3, 2]
    assert [row.shape for row in data[[1, 0]]["x"]] == [(2, 0), (3, 0)]


@pytest.mark.parametrize(
    "text", ["[" * 200_000, '{"shards":' * 50_000, "[]", '{"shards": [1]}'], ids=len
)
def test_a_damaged_record_is_named(corpus, text):
    (corpus / "a.finished").write_text(text)
    with pytest.raises(ValueError, match=r"a.finished' is damaged"):
        ShardedDataset(corpus)
