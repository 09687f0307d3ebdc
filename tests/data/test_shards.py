"""What `ShardWriter` stores, and what `ShardedDataset` reads back."""

import dataclasses
import datetime
import pickle
from typing import Annotated

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch.utils.data import DataLoader

from tdict import Const, NestedBatch, Ragged
from tdict.data import MinibatchSampler, ShardedDataset, ShardWriter
from tdict.data._row_types import Sequences
from tdict.data._shards import readers

from ..support.oracle import everything


def sample(i):
    return {
        "n": i,
        "ids": list(range(i, i + i % 5)),
        "text": "é" * (i % 3) + str(i),
        "meta": {"score": i / 2, "flag": i % 2 == 0, "image": np.full((2, 3), i % 256, np.uint8)},
        "half": torch.full((2,), i % 100, dtype=torch.bfloat16),
        "chat": [{"role": "user", "content": f"line\n{i}"}] * (i % 3),
    }


def expected(rows):
    samples = [sample(i) for i in [1, *rows]]
    whole = NestedBatch.stack(samples)
    whole["ids"], whole["text"] = (Ragged([s[key] for s in samples]) for key in ("ids", "text"))
    return whole[1:]


def write(folder, rows, name="shard", **options):
    with ShardWriter(folder, name, **{"shard_bytes": 700, **options}) as writer:
        writer.extend(map(sample, rows))


def stored(folder, samples, **options):
    with ShardWriter(folder, **options) as writer:
        writer.extend(samples)
    return ShardedDataset(folder)[:]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write(folder, range(40, 100), "b")
    write(folder, range(40), "a")
    return folder


def test_each_shard_is_an_ordinary_file(corpus):
    files = sorted(corpus.glob("*.safetensors"))
    assert len(files) > 10
    assert NestedBatch.cat(map(NestedBatch.load, files)) == expected(range(100))


INDICES = st.one_of(
    st.integers(-100, 99),
    st.slices(100),
    st.lists(st.integers(-100, 99), max_size=8),
    st.lists(st.integers(0, 99), min_size=6, max_size=6).map(lambda x: np.reshape(x, (2, 3))),
    st.lists(st.integers(0, 99), max_size=8).map(lambda x: torch.tensor(x, dtype=torch.int32)),
    st.integers(1, 9).map(lambda n: torch.arange(100) % n == 0),
)
WHOLE = expected(range(100))


@given(index=INDICES, is_mapped=st.booleans())
def test_any_index_gives_what_a_batch_gives(corpus, index, is_mapped):
    data = ShardedDataset(corpus)
    if not is_mapped:
        data._table.selections()[0].chain.arena = None
    assert data[index] == WHOLE[index]


@settings(max_examples=30)
@given(cuts=st.lists(st.integers(0, 30), max_size=6), shard_bytes=st.integers(1, 2000))
def test_batches_give_the_same_rows_as_samples(tmp_path_factory, cuts, shard_bytes):
    folder, edges = tmp_path_factory.mktemp("cuts"), [1, *sorted(n + 1 for n in cuts), 31]
    with ShardWriter(folder, shard_bytes=shard_bytes) as writer:
        for i, (start, stop) in enumerate(zip(edges, edges[1:], strict=False)):  # noqa: RUF007
            samples = [sample(n) for n in range(start, stop)]
            forms = [samples, WHOLE[start:stop], WHOLE[start:stop].rows]
            writer.extend(NestedBatch.stack(samples) if samples and i == 3 else forms[i % 3])
        assert writer.rows_written == 30
    assert ShardedDataset(folder)[:] == WHOLE[1:31]


def test_a_shard_overshoots_by_one_row_at_most(tmp_path):
    with ShardWriter(tmp_path, shard_bytes=10_000) as writer:
        writer.extend({"x": np.zeros((95, 1000), np.uint8)})
    rows = [len(NestedBatch.load(file).rows) for file in sorted(tmp_path.glob("*.safetensors"))]
    assert rows == [10] * 9 + [5]


def test_a_type_does_not_depend_on_a_shards_luck(tmp_path):
    rows = [[1, 2], [3, 4], [], [], [5]]
    batch = stored(tmp_path, [{"ids": ids, "s": "ab"} for ids in rows], shard_bytes=1)
    assert batch == NestedBatch(ids=Ragged(rows), s=Ragged(["ab"] * 5))


@pytest.mark.parametrize("as_batch", [False, True])
def test_empty_and_missing_values_wait_for_a_type(tmp_path, as_batch):
    samples = [
        {"boxes": [], "tags": [], "image": None, "label": None},
        {"boxes": [[0.5, 1]], "tags": ["a"], "image": np.ones(2, "f4"), "label": "x"},
    ]
    with ShardWriter(tmp_path, fill={"image": 0, "label": "", "n": -1}) as writer:
        for each in samples:
            writer.extend({key: [value] for key, value in each.items()} if as_batch else [each])
    batch = ShardedDataset(tmp_path)[:]
    assert batch["boxes"] == Ragged([torch.zeros(0, 2), torch.tensor([[0.5, 1]])])
    assert (batch["tags"], batch["label"].tolist()) == ([[], ["a"]], ["", "x"])
    # A list of arrays is ragged, and a number fills a ragged row with nothing.
    assert batch["image"].tolist() == [[] if as_batch else [0, 0], [1, 1]]
    assert batch["n"].tolist() == [-1, -1]


def test_dtype_as_ragged_and_as_list(tmp_path):
    samples = [
        {"ids": [1, 65535], "m": {"t": 0}, "wave": np.ones(3), "info": {}},
        {"ids": np.array([7]), "m": {"t": 1.7e9 + 0.5}, "wave": torch.ones(1), "info": {1: None}},
    ]
    dtype = {"ids": torch.uint16, "m.t": np.float64, "wave": torch.half}
    batch = stored(tmp_path, samples, dtype=dtype, as_ragged="wave", as_list="info")
    assert (batch["ids"].dtype, batch["ids"].tolist()) == (torch.uint16, [[1, 65535], [7]])
    assert batch["m", "t"].tolist() == [0, 1.7e9 + 0.5]
    assert (batch["wave"].dtype, batch["wave"].lengths.tolist()) == (torch.half, [3, 1])
    assert batch["info"] == [{}, {1: None}]


@dataclasses.dataclass
class Span:
    start: int
    word: str


def test_structures_constants_and_standard_objects(tmp_path):
    day = datetime.date(2024, 1, 2)
    row = {"span": Span(1, "a"), "pair": (1, 2.5), "rate": Const(8000), "day": day, "raw": b"\0"}
    last = stored(tmp_path, [row] * 3, shard_bytes=1)[2]
    assert (last["span"].start, last["span"].word, last["pair"]) == (1, "a", (1, 2.5))
    assert (last["rate"], last["day"], last["raw"]) == (8000, day, b"\0")


def test_the_writer_copies(tmp_path):
    row = {"x": np.zeros(2), "info": [{"a": 0}]}
    with ShardWriter(tmp_path) as writer:
        writer.append(row)
        row["x"] += 1
        row["info"][0]["a"] = 1
    assert ShardedDataset(tmp_path)[0] == {"x": np.zeros(2), "info": [{"a": 0}]}


NUMBERS = st.one_of(
    st.integers(-(2**64), 2**64), st.integers(-300, 300), st.floats(), st.booleans()
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=400)
@given(
    st.lists(NUMBERS, max_size=3),
    st.sampled_from([torch.uint8, torch.int16, torch.int64, torch.float32, torch.float64]),
    st.booleans(),
)
def test_the_fast_path_for_lists_agrees_with_the_general_one(numbers, dtype, is_asked):
    entry = Sequences(("x",), dtype, (), is_guess=not is_asked, is_asked=is_asked)
    fast = entry._pack_quickly(numbers)
    if fast is not None and max(map(abs, numbers), default=0) < 2**63:
        assert fast == bytes(entry.check([numbers], torch.Size([1])).data)


GOOD = {"n": 1, "ids": [1], "x": np.zeros(2, "f4"), "s": "a", "m": {"k": 1}, "c": Const(1)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"n": 0.5}, TypeError, r"'n'.*dtype=\{'n': torch.float64\}"),
        ({"n": None}, ValueError, r"'n'.*fill=\{'n': value\}"),
        ({"n": "1"}, TypeError, "'n'.*the str.*as_list"),
        ({"n": [1]}, ValueError, r"'n'.*shape \(\)"),
        ({"ids": [0.5]}, TypeError, "'ids'.*dtype="),
        ({"ids": "ab"}, ValueError, "'ids'.*as_list"),
        ({"ids": [{"a": 1}]}, TypeError, "'ids'.*as_list"),
        ({"ids": [[1, 2]]}, ValueError, "'ids'.*as_list"),
        ({"x": np.zeros(3, "f4")}, ValueError, "'x'.*as_ragged='x'"),
        ({"s": 1}, TypeError, "'s'.*string"),
        ({"m": 1}, TypeError, "'m'.*keys"),
        ({"m": {}}, KeyError, "'m.k'.*lacks"),
        ({"m": {"k": 1, "j": 2}}, KeyError, "'m.j'.*no such key"),
        ({"c": Const(2)}, ValueError, "'c'.*constant"),
    ],
)
def test_a_refused_row_changes_nothing(tmp_path, change, error, message):
    with ShardWriter(tmp_path, shard_bytes=1) as writer:
        writer.append(GOOD)
        with pytest.raises(error, match=message):
            writer.append(GOOD | {"ids": [7, 7, 7]} | change)
        with pytest.raises(error, match=message.split(".*")[0]):
            writer.extend(NestedBatch.stack([GOOD | change] * 2))
        writer.append(GOOD)
    data = ShardedDataset(tmp_path)
    assert len(data) == 2 and data[0] == data[1]


def test_a_refused_first_row_fixes_no_type(tmp_path):
    with ShardWriter(tmp_path, dtype={"n": torch.uint8}) as writer:
        with pytest.raises(ValueError, match=r"'n'.*300"):
            writer.append({"a": "text", "n": 300})
        with pytest.raises(TypeError, match=r"'a'.*cannot store"):
            writer.append({"a": object(), "n": 1})
        with pytest.raises(KeyError, match="dtype names"):
            writer.append({"m": 1})
        with pytest.raises(ValueError, match="flatten"):
            writer.extend(NestedBatch(n=torch.zeros(2, 2), batch_size=(2, 2)))
        writer.append({"a": 1.5, "n": 3})
    assert ShardedDataset(tmp_path)[0]["a"] == 1.5


def test_saved_files_of_every_kind_are_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_MOST_CACHED", 1)
    for i, part in enumerate(everything(7).split([3, 0, 4])):
        part.save(tmp_path / f"{i}.safetensors")
    whole = NestedBatch.cat([NestedBatch.load(tmp_path / f"{i}.safetensors") for i in (0, 2)])
    data = ShardedDataset(tmp_path)
    for index in (5, [6, 0, 3, 0], slice(2, 5), slice(0)):
        assert data[index] == whole[index]


def test_several_batch_dimensions(tmp_path):
    ids = Ragged([[i] * i for i in range(8)])
    whole = NestedBatch(x=torch.arange(8), ids=ids, name=list("abcdefgh")).reshape(4, 2)
    for i, part in enumerate(whole.chunk(2)):
        part.save(tmp_path / f"{i}.safetensors")
    assert ShardedDataset(tmp_path)[[3, 0]] == whole[[3, 0]]


def test_another_programs_files(tmp_path):
    for i in range(2):
        safetensors.torch.save_file({"x": torch.full((2, 3), i)}, tmp_path / f"{i}.safetensors")
    assert ShardedDataset(tmp_path)[1:3]["x"][:, 0].tolist() == [0, 1]


def test_long_list_columns_are_read_row_by_row(tmp_path):
    cells = [["x" * (i * 7 % 50)] for i in range(60)]
    assert stored(tmp_path, {"words": cells})["words"] == cells


def test_results_are_private_copies(corpus):
    data = ShardedDataset(corpus)
    rows = data[[4, 5]]
    rows["n"].zero_(), rows["ids"].values.zero_()
    rows["chat"][0].clear()
    assert data[[4, 5]] == WHOLE[[4, 5]]


class Row(NestedBatch):
    n: Tensor
    ids: Ragged


class Audio(NestedBatch):
    wave: Tensor
    rate: Annotated[int, Const]


def test_keys_and_typed_classes(corpus, tmp_path):
    keys = [("meta", "score"), "n"]
    assert ShardedDataset(corpus, keys=keys)[3:9] == WHOLE.select(*keys)[3:9]
    data = pickle.loads(pickle.dumps(ShardedDataset(corpus, keys=["n", "ids"], cls=Row)))
    assert type(data[[1]]) is type(data[1]) is Row
    with pytest.raises(TypeError, match="text"):
        ShardedDataset(corpus, cls=Row)
    with pytest.raises(KeyError, match=r"a-000000.*'id'.*Did you mean 'ids'"):
        ShardedDataset(corpus, keys="id")
    audio = Audio(wave=torch.ones(3, 2), rate=8000)
    stored(tmp_path, audio)
    assert ShardedDataset(tmp_path, cls=Audio)[:] == audio


def test_iterating_and_bad_indices(corpus):
    data = ShardedDataset(corpus, keys="n")
    assert [int(row["n"]) for row in data] == list(range(100))
    for index in (100, -101, [0, 100], np.array([2**63 + 1], np.uint64), torch.ones(3, dtype=bool)):
        with pytest.raises(IndexError):
            data[index]
    with pytest.raises(TypeError, match="indexed by rows"):
        data["n"]
    with pytest.raises(TypeError, match="batch_sampler="):
        next(iter(DataLoader(data, sampler=MinibatchSampler(data, 4))))
    assert len(pickle.dumps(data)) < 200 * len(list(corpus.iterdir()))


def test_a_writer_with_no_rows(tmp_path):
    ShardWriter(tmp_path).close()
    data = ShardedDataset(tmp_path)
    assert len(data) == 0 and list(MinibatchSampler(data, 8, by="ids")) == []


def test_too_many_shards_to_map_are_read_with_system_calls(corpus, monkeypatch):
    monkeypatch.setattr(readers, "_MOST_MAPPED", 2)
    data = ShardedDataset(corpus)
    assert data._table.selections()[0].chain.arena is None and data[list(range(100))] == WHOLE


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_dataloader_epoch(corpus, context):
    data = ShardedDataset(corpus, keys=["n", "ids", "text"])
    loader = DataLoader(
        data,
        batch_sampler=MinibatchSampler(data, 16, by="ids"),
        collate_fn=NestedBatch.collator(pad=-1),
        num_workers=int(bool(context)),
        multiprocessing_context=context,
    )
    seen = {int(row["n"]): row["ids"][row["ids"] >= 0].tolist() for b in loader for row in b.rows}
    assert seen == {i: sample(i)["ids"] for i in range(100)}
