"""What 0.3 stored in fixtures/ must always open and keep its meaning. Never write it again."""

import pickle
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch

from tdict import NestedBatch, Ragged
from tdict.data import ReplayBuffer, ShardedDataset, ShardWriter

FIXTURES = Path(__file__).parents[1] / "fixtures"
CORPUS = {
    "text": ["a", "", "bé\n", "c", "dd"],
    "blob": [b"\x00\xff", b"", b"\n", b"abc", b"\x80"],
    "cell": [{"k": 1}, None, [date(2020, 1, 2), b"x"], "s", {"k": [1.5]}],
    "ids": [[1, 2], [], [3], [4, 5, 6], [7]],
    "points": [[[0.5, 1.0]], [], [[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]], []],
    "x": [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]],
    "obs.pos": [0.0, 0.5, 1.0, 1.5, 2.0],
    "obs.flags.done": [False, True, False, False, True],
}


def plain(entry):
    return entry.tolist() if hasattr(entry, "tolist") else list(entry)


def assert_rows(batch, rows, keys=tuple(CORPUS)):
    for key in keys:
        assert plain(batch[tuple(key.split("."))]) == [CORPUS[key][row] for row in rows], key


@pytest.mark.parametrize("rows", [range(5), [4, 0, 2, 2], [1]])
def test_a_folder_of_shards(rows):
    data = ShardedDataset(FIXTURES / "shards_0_3")
    batch = data[:] if isinstance(rows, range) else data[rows]
    assert_rows(batch, rows)
    assert set(batch.keys()) == {key.split(".")[0] for key in CORPUS} | {"source"}
    assert batch["source"] == "mic"
    dtypes = [batch[key].dtype for key in ("ids", "points", "x", ("obs", "pos"))]
    assert dtypes == [torch.int32, torch.float32, torch.int16, torch.float32]


def test_each_shard_is_a_file_that_loads():
    shards = sorted((FIXTURES / "shards_0_3").glob("*.safetensors"))
    for shard, rows in zip(shards, [[0], [1], [2], [3, 4]], strict=True):
        assert_rows(NestedBatch.load(shard), rows)


def test_a_writer_adds_to_the_folder(tmp_path):
    folder = shutil.copytree(FIXTURES / "shards_0_3", tmp_path / "corpus")
    more = ShardedDataset(folder)[[2, 0]]
    with ShardWriter(folder, "b", as_list="cell", resume=True) as writer:
        assert writer.rows_written == 2
        writer.extend(more)
    assert_rows(ShardedDataset(folder)[[6, 5, 4, 0]], [0, 2, 4, 0])


def test_a_pickled_dataset(monkeypatch):
    monkeypatch.chdir(FIXTURES)  # its paths were made relative, so that it opens in any checkout
    data = pickle.loads((FIXTURES / "dataset_0_3.pickle").read_bytes())
    assert (type(data), len(data), data.split) == (ShardedDataset, 5, "train")
    assert set(data[:].keys()) == {"text", "blob", "ids", "obs"}
    assert list(data[:]["obs"].keys()) == ["pos"]
    assert_rows(data[[3, 0]], [3, 0], ["text", "blob", "ids", "obs.pos"])


@pytest.mark.skipif(np.__version__ == "1.26.0", reason="it cannot open the pickles of NumPy 2")
def test_a_composed_dataset_that_0_4_pickled(monkeypatch):
    monkeypatch.chdir(FIXTURES)  # a mix of two subsets of "ids", and "text" with transform=dict
    data = pickle.loads((FIXTURES / "dataset_0_4.pickle").read_bytes())
    plain = ShardedDataset("shards_0_3", keys=["ids", "text"])
    assert [data[i] for i in range(len(data))] == [plain[i] for i in (3, 0, 1, 2)]


@pytest.mark.parametrize("copies", [0, 1])
def test_a_pickled_collator_reads_its_strings_as_patterns(copies):
    # include=["id", r"obs\.(a|b)$", "note", "wave", "absent"], exclude="id_s", as_list="not",
    # as_ragged="wav.", pad={"ids": -1}, mask=True
    collate = pickle.loads((FIXTURES / "collator_0_3.pickle").read_bytes())
    for _ in range(copies):
        collate = pickle.loads(pickle.dumps(collate))
    samples = [
        {
            "id": n,
            "ids": [7] * n,
            "id_secret": n,
            "obs": {"a": n, "ab": n},
            "notes": n,
            "wave_left": torch.ones(2),
            "valid": n,
        }
        for n in (1, 2)
    ]
    batch = collate(samples)
    assert set(batch.keys()) == {"id", "ids", "ids_mask", "obs", "notes", "wave_left"}
    assert list(batch["obs"].keys()) == ["a"]
    assert batch["ids"].tolist() == [[7, -1], [7, 7]]
    assert batch["ids_mask"].tolist() == [[True, False], [True, True]]
    assert not isinstance(batch["notes"], torch.Tensor)
    assert list(batch["notes"]) == [1, 2]
    assert isinstance(batch["wave_left"], Ragged)


def step(t):
    return {"t": t, "info_a": {f"k{t}": t}, "Tokens": [t] * t, "done": t == 1}


def stored_buffer(name):
    """Each was made with as_list="inf" and as_ragged=re.compile("tok", re.I), and no `ends`."""
    path = FIXTURES / name
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else ReplayBuffer.load(path)


@pytest.mark.parametrize(
    ("name", "stored"),
    [("buffer_0_3.safetensors", 3), ("buffer_0_3.pickle", 3), ("buffer_0_3_empty.safetensors", 0)],
)
def test_a_stored_buffer_keeps_its_patterns_and_has_no_episode_borders(name, stored):
    buffer = stored_buffer(name)
    assert (len(buffer), buffer.capacity) == (stored, 8)
    for t in range(stored, 5):
        buffer.add(step(t))
    rows = buffer.to_batch()
    assert list(rows["info_a"]) == [{f"k{t}": t} for t in range(5)]
    assert isinstance(rows["Tokens"], Ragged)
    assert rows["Tokens"].tolist() == [[t] * t for t in range(5)]
    assert buffer.sample(2, length=5)["t"].tolist() == [[0, 1, 2, 3, 4]] * 2
