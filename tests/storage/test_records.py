"""List columns with bytes and arrays inside, in files and in shards."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from tdict import NestedBatch
from tdict._storage.loading import RecordDecoder
from tdict._storage.saving import RecordEncoder
from tdict.data import ShardedDataset, ShardWriter
from tdict.data._shards.readers import ShardFile

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v3_saved.safetensors"


def pictures():
    grid = NestedBatch(jpeg=[[b"a", b"b\n"], [b"", b"c"], [b"d", b"e"]], batch_size=(3, 2))
    return NestedBatch(
        jpeg=[b"\xff\xd8\n", b"", b"\0"],
        images=[[b"a", b"bb"], [], [b"c"]],
        boxes=[[torch.ones(2, 4)], [], [torch.ones(0, 4), {"mask": np.eye(2, dtype=bool)}]],
        flat=[torch.ones(2, 2), torch.ones(0, 2), torch.zeros(1, 2)],
        numbers=[[1, 2], [], [300]],
        grid=grid,
    )


@pytest.mark.parametrize("mmap", [False, True])
def test_the_stored_form_opens(mmap):
    assert NestedBatch.load(FIXTURE, mmap=mmap) == pictures()


@pytest.mark.parametrize("index", [slice(None), [2, 0, 2], 1, np.array([[0], [2]])], ids=str)
def test_a_saved_file_is_read_by_row(tmp_path, index):
    pictures().save(path := tmp_path / "a")
    assert ShardedDataset(path)[index] == NestedBatch.load(path, mmap=True)[index]
    assert ShardedDataset(path)[index] == pictures()[index]


@pytest.mark.parametrize("by_writer", [False, True])
def test_bytes_take_their_own_size_and_a_row_reads_only_its_own(tmp_path, monkeypatch, by_writer):
    batch = NestedBatch(images=[[os.urandom(10_000)] * (1 + i % 4) for i in range(40)])
    if by_writer:
        with ShardWriter(tmp_path) as writer:
            writer.extend(batch)
    else:
        batch.save(tmp_path / "a.safetensors")
    (path,) = tmp_path.glob("*.safetensors")
    assert path.stat().st_size < 1.01 * 1_000_000
    sizes, cell = [], RecordDecoder.cell
    monkeypatch.setattr(RecordDecoder, "cell", lambda s, r: sizes.append(len(r)) or cell(s, r))
    assert ShardedDataset(path)[4] == NestedBatch.load(path, mmap=True)[4] == batch[4]
    assert len(sizes) == 2 and max(sizes) < 10_100


def test_a_row_of_similar_arrays_reads_only_its_own(tmp_path, monkeypatch):
    NestedBatch(x=[torch.zeros(1000 + i) for i in range(50)]).save(tmp_path / "a")
    data, sizes, read = ShardedDataset(tmp_path / "a"), [], ShardFile.__getitem__
    monkeypatch.setattr(
        ShardFile, "__getitem__", lambda f, s: sizes.append(s.stop - s.start) or read(f, s)
    )
    assert len(data[3]["x"]) == 1003 and sizes == [8 * 50, 4 * 1003]


def test_a_mapped_column_acts_as_a_list(tmp_path):
    pictures().save(tmp_path / "a")
    mapped, expected = NestedBatch.load(tmp_path / "a", mmap=True), pictures()
    view = mapped[1:]
    for batch in (mapped, expected):
        batch.at[2]["jpeg"] = b"new"
        batch[0]["images"].append(b"more")
    assert view["jpeg"] == [b"", b"new"] and type(mapped["images"]) is list
    assert mapped == expected == pickle.loads(pickle.dumps(mapped))
    grown = NestedBatch.load(tmp_path / "a", mmap=True)
    grown.append(grown[0])
    assert grown["jpeg"][2:] == [b"\0", b"\xff\xd8\n"]


@pytest.mark.parametrize("cell", [b"", b"a\n", [b"a"], [b"", b'],["raw",1'], [b"a", [b"b"]], []])
def test_the_fast_path_for_bytes_equals_the_plain_one(cell, monkeypatch):
    record = RecordEncoder().record(cell, ())
    for _ in range(2):
        assert RecordDecoder().cell(record) == cell
        for damaged in (record + b"x", record[:-1]):
            with pytest.raises(ValueError, match="record"):
                RecordDecoder().cell(damaged)
        monkeypatch.setattr("tdict._storage.loading._as_bytes", lambda record: None)
