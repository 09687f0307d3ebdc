"""Subsets, mixes, joins and transforms of datasets, against plain lists."""

import copy
import pickle
import pickletools
import random
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from tdict import Const, NestedBatch, Ragged
from tdict.data import MinibatchSampler, ShardedDataset, ShardWriter
from tdict.data._shards import readers, selection

cat = ShardedDataset.cat
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def row(i, source):
    nested = {"x": [float(i), -1.0], "text": "é" * (i % 3)}
    return {"n": i, "ids": [i] * (i % 4), "o": nested, "cell": [b"%d" % i, {}], "source": source}


def write(folder, numbers, source):
    """Return the dataset and its rows. One source is saved, and so has lists in place of text."""
    rows = [row(i, source) for i in numbers]
    for start in range(0, len(rows), 4):
        part = rows[start : start + 4]
        batch = NestedBatch(
            n=torch.tensor([r["n"] for r in part]),
            ids=Ragged([r["ids"] for r in part]),
            o={
                "x": torch.tensor([r["o"]["x"] for r in part]),
                "text": [r["o"]["text"] for r in part],
            },
            cell=[r["cell"] for r in part],
            source=source,
        )
        if source == "saved":
            folder.mkdir(exist_ok=True)
            batch.save(folder / f"{start:03}.safetensors")
        else:
            with ShardWriter(folder, as_list="cell", resume=True) as writer:
                writer.extend(batch)
    return ShardedDataset(folder), rows


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("corpora")


@pytest.fixture(scope="module")
def corpora(root):
    spans = {"web": range(11), "code": range(100, 106), "saved": range(200, 209)}
    return [write(root / name, numbers, name) for name, numbers in spans.items()]


def plain(value):
    if hasattr(value, "keys"):
        return {key: plain(value[key]) for key in value.keys()}  # noqa: SIM118
    return value.tolist() if hasattr(value, "tolist") else value


def add(amount, sample):
    sample["n"] = sample["n"] + amount
    return sample


def merge(left, right):
    return left | right | ({"o": left["o"] | right["o"]} if "o" in right else {})


def random_dataset(rng, root, corpora, depth, transforms):
    """Return a random composition, and the same rows in a list."""
    step = rng.choice(["subset", "subset", "cat", "cat", "or", "pickle"]) if depth else "open"
    if step == "open":
        data, rows = rng.choice(corpora)
        if not (amount := transforms and rng.choice([0, 1000, 2000])):
            return data, rows
        data = ShardedDataset(root / rows[0]["source"], transform=partial(add, amount))
        return data, [add(amount, dict(r)) for r in rows]
    data, rows = random_dataset(rng, root, corpora, depth - 1, transforms)
    if step == "pickle":
        return pickle.loads(pickle.dumps(data)), rows
    if step == "cat":
        others = [random_dataset(rng, root, corpora, depth // 2, transforms) for _ in range(2)]
        parts = [(data, rows), *others[: rng.randrange(3)]]
        return cat(part for part, _ in parts), [r for _, part in parts for r in part]
    if step == "or":
        _, others = rng.choice(corpora)
        key, picks = (
            rng.choice(["n", "ids", "source", ("o", "x")]),
            rng.choices(range(6), k=len(rows)),
        )
        right = ShardedDataset(root / others[0]["source"], keys=[key]).subset(picks)
        new = [{"o": {"x": r["o"]["x"]}} if key == ("o", "x") else {key: r[key]} for r in others]
        return data | right, [merge(r, new[i]) for r, i in zip(rows, picks, strict=True)]
    count, form = len(rows), rng.choice([list, np.array, torch.tensor])
    if (kind := rng.randrange(3)) == 0 or not count:
        index = slice(rng.choice([None, 1, -3]), rng.choice([None, -1]), rng.choice([None, 2, -1]))
        return data.subset(index), rows[index]
    if kind == 1:
        mask = [rng.random() < 0.7 for _ in rows]
        return data.subset(form(mask)), [r for r, kept in zip(rows, mask, strict=True) if kept]
    picks = rng.choices(range(-count, count), k=rng.randrange(1, 2 * count))
    return data.subset(form(picks)), [rows[i] for i in picks]


@pytest.mark.parametrize("transforms", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_compositions_equal_plain_lists(root, corpora, seed, transforms, monkeypatch):
    monkeypatch.setattr(selection.blocks_of, "__defaults__", (5,))
    rng = random.Random(seed)
    data, rows = random_dataset(rng, root, corpora, rng.randrange(1, 6), transforms)
    assert type(data) is ShardedDataset and len(data) == len(rows)
    assert list(map(plain, data)) == rows
    assert data.lengths("ids").tolist() == [len(r["ids"]) for r in rows]
    if rows:
        picks = rng.choices(range(len(rows)), k=6)
        assert plain(data[picks[0]]) == rows[picks[0]]
        assert list(map(plain, data[picks].rows)) == [rows[i] for i in picks]
        assert list(map(plain, data[::-2].rows)) == rows[::-2]
        square = data[np.reshape(picks, (2, 3))]
        assert square.batch_size == (2, 3) and plain(square[1, 0]) == rows[picks[3]]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_compositions_reach_workers(root, corpora, context):
    rng = random.Random(0)
    parts = [random_dataset(rng, root, corpora, 4, transforms=i % 2) for i in range(8)]
    data, rows = cat([part for part, _ in parts]), [r for _, part in parts for r in part]
    options = {"num_workers": 1, "multiprocessing_context": context}
    loader = DataLoader(data, 5, collate_fn=NestedBatch.collate, **options)
    assert [plain(sample) for batch in loader for sample in batch.rows] == rows


def test_nesting_adds_no_shards_and_no_layers(root, corpora):
    data = cat([corpora[0][0], ShardedDataset(root / "code", transform=partial(add, 1))])
    before = list(map(plain, data))
    for _ in range(50):
        data = cat([data.subset(slice(7)), data.subset(slice(7, None))])
    assert list(map(plain, data)) == before
    assert "17 rows in 5 shards" in repr(data) and len(pickle.dumps(data)) < 5000


def test_a_pickle_names_no_private_module(root, corpora):
    data = cat([corpora[0][0].subset([1]), ShardedDataset(root / "code", transform=dict)])
    texts = [arg for _, arg, _ in pickletools.genops(pickle.dumps(data)) if isinstance(arg, str)]
    assert {text for text in texts if text.startswith("tdict")} == {"tdict", "tdict.data"}
    assert plain(copy.deepcopy(data)[3]) == plain(data[3])


def test_a_subset_keeps_its_own_copy_of_the_index(corpora):
    index = np.array([3, 1])
    part = corpora[0][0].subset(index)
    index[0] = 0
    assert part[:]["n"].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("index", "rows"),
    [(range(2, 0, -1), [2, 1]), ([], []), (pd.Series([4, 4]), [4, 4]), (np.uint8([7]), [7])],
)
def test_other_forms_of_index(corpora, index, rows):
    assert corpora[0][0].subset(index)[:]["n"].tolist() == rows


def test_a_constant_stays_one_unless_it_differs(corpora, tmp_path):
    web, code = corpora[0][0], corpora[1][0]
    assert cat([web, web])[[0, 12]]["source"] == "web"
    assert cat([web, code]).subset([0])[:]["source"] == ["web"]
    for name, rate in (("a", Const(8000)), ("b", None), ("c", ["x", "y"])):
        grid = NestedBatch(x=torch.zeros(2, 3), tag=Const(name), batch_size=(2, 3))
        NestedBatch(rate=rate, grid=grid).save(tmp_path / f"{name}.safetensors")
    batch = ShardedDataset(tmp_path)[[5, 0, 2]]
    assert batch["rate"] == ["y", 8000, None]
    assert batch["grid", "tag"] == [["c"] * 3, ["a"] * 3, ["b"] * 3]


def rename(sample):
    return {"n": sample["number"]}


def test_transforms_may_make_different_entries_alike(root, corpora, tmp_path):
    NestedBatch(number=torch.arange(2)).save(tmp_path / "a")
    other = ShardedDataset(tmp_path / "a", transform=rename)
    assert cat([other, ShardedDataset(root / "code", keys=["n"])])[1:3]["n"].tolist() == [1, 100]


def cell_and_ids(sample):
    return {"cell": sample["cell"], "ids": sample["ids"]}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_default_loader_keeps_the_rows_of_a_transforms_lists(corpora, workers):
    data = ShardedDataset(corpora[0][0], transform=cell_and_ids)
    assert next(iter(DataLoader(data, 3, num_workers=workers))) == data[:3]
    assert data[:3]["cell"] == [[b"0", {}], [b"1", {}], [b"2", {}]]


def test_a_composition_opens_again_with_other_options(root, corpora):
    joined = ShardedDataset(root / "web", keys=["ids"]).subset([3]) | corpora[1][0].subset([2])
    assert plain(ShardedDataset(joined, keys=[("o", "x")])[0]) == {"o": {"x": [102, -1]}}
    assert ShardedDataset(joined, keys="n", cls=Typed, transform=lambda row: row.n)[0] == 102
    with pytest.raises(ValueError, match="has a transform"):
        ShardedDataset(ShardedDataset(joined, transform=dict), keys="n")


def test_a_writer_that_failed_before_its_first_shard_can_run_again(tmp_path):
    with pytest.raises(ValueError, match="as_ragged"), ShardWriter(tmp_path) as writer:
        writer.extend({"x": torch.ones(n)} for n in (1, 2))
    with ShardWriter(tmp_path, as_ragged="x") as writer:
        writer.extend({"x": torch.ones(n)} for n in (1, 2))
    assert ShardedDataset(tmp_path).lengths("x").tolist() == [1, 2]


def test_a_transform_may_return_a_tuple(root, corpora):
    data = ShardedDataset(root / "web", transform=lambda s: (s["o", "x"], int(s["n"])))
    inputs, labels = next(iter(DataLoader(data.subset([5, 2]), 2)))
    assert inputs[:, 0].tolist() == labels.tolist() == [5, 2]


@pytest.mark.parametrize("error", [KeyError("k"), OSError(2, "gone"), StopIteration()])
def test_a_failing_transform_names_the_row(root, corpora, error):
    def fail(sample):
        if sample["n"] == 7:
            raise copy.copy(error)
        return sample

    data = ShardedDataset(root / "web", transform=fail).subset([0, 7])
    with pytest.raises((KeyError, OSError, RuntimeError)) as caught:
        list(DataLoader(data, 2))
    cause = caught.value.__cause__ or caught.value
    assert type(cause) is type(error)
    assert "transform of row 1 (row 7 of" in f"{cause} {getattr(cause, '__notes__', '')}"


class Typed(NestedBatch):
    n: torch.Tensor


class Own(ShardedDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


def test_classes_survive(root, corpora):
    class Named(ShardedDataset):
        pass

    data = Named(root / "web", keys=["n"], cls=Typed)
    result = cat([data, data]).subset([1]) | data.subset([2])
    assert type(result) is Named and type(result[0]) is Typed and result[0].n == 2
    assert type((data | corpora[0][0])[0]) is NestedBatch


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d, _: d.subset([11]), IndexError, "row 11 .* 11 rows"),
        (lambda d, _: d.subset([-12]), IndexError, "row -12"),
        (lambda d, _: d.subset(np.array([2**64 - 1], np.uint64)), IndexError, "out of range"),
        (lambda d, _: d.subset(range(10**15)), IndexError, "out of range"),
        (lambda d, _: d.subset([True]), IndexError, "each of the 11 rows"),
        (lambda d, _: d.subset([0.5]), TypeError, "row numbers"),
        (lambda d, _: d.subset(3), TypeError, "row numbers"),
        (lambda d, _: d.subset("ids"), TypeError, "keys="),
        (lambda d, _: d.subset([0])[1], IndexError, "1"),
        (lambda d, _: d | d.subset([0]), ValueError, r"\(11,\).*\(1,\)"),
        (lambda d, _: d | d[:], TypeError, "ShardWriter"),
        (lambda d, _: d.lengths("idz"), KeyError, "Did you mean 'ids'"),
        (lambda d, _: d.lengths("n"), TypeError, "'n'.*length"),
        (lambda d, _: d.lengths("o"), TypeError, "'o'.*length"),
        (lambda d, _: cat([]), ValueError, "at least one"),
        (lambda d, _: cat(d), TypeError, "list of datasets"),
        (lambda d, _: d.cat([d]), TypeError, "write ShardedDataset.cat"),
        (lambda d, at: cat([d, ShardedDataset(at, keys=["n"])]), ValueError, "dataset 1 has no"),
        (lambda d, at: cat([d, ShardedDataset(at, keys="n", cls=Typed)]), TypeError, "same cls"),
        (lambda d, at: (ShardedDataset(at, transform=len) | d)[0], TypeError, "Return a dict"),
        (lambda d, at: ShardedDataset(at, transform="x"), TypeError, "function"),
        (lambda d, at: Own(at).subset([0]), TypeError, "transform="),
    ],
)
def test_errors(root, corpora, call, error, message):
    with pytest.raises(error, match=message):
        call(corpora[0][0], root / "web")


def test_lengths_and_subset_read_no_values_in_16_bytes_a_row(tmp_path, monkeypatch):
    count = 2_000_000
    lengths = np.arange(count) % 3
    NestedBatch(ids=Ragged.from_lengths(np.zeros(lengths.sum(), "B"), lengths)).save(tmp_path / "a")
    data = ShardedDataset(tmp_path / "a")
    monkeypatch.delattr(readers.RaggedReader, "read")
    tracemalloc.start()
    found = data.lengths("ids")
    short = data.subset(found.numpy() <= 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 16 * count and len(short) == count and np.array_equal(found, lengths)


def test_a_samplers_state_belongs_to_one_subset(tmp_path):
    NestedBatch(x=torch.zeros(100)).save(tmp_path / "a")  # so the rows look alike
    data, rows = ShardedDataset(tmp_path / "a"), np.arange(100) < 50
    state = MinibatchSampler(data.subset(rows), 4).state_dict()
    MinibatchSampler(data.subset(slice(50)), 4).load_state_dict(state)
    rows[[3, 50]] = False, True
    with pytest.raises(ValueError, match="other data"):
        MinibatchSampler(data.subset(rows), 4).load_state_dict(state)


@pytest.mark.parametrize("as_source", [lambda d: d, lambda d: d[:]])
def test_a_sampler_adds_lengths_or_takes_them(corpora, as_source):
    data = cat([corpora[0][0], corpora[1][0]])
    totals = data.lengths("ids") + data.lengths(("o", "x"))
    by_keys = list(MinibatchSampler(as_source(data), 9, by=["ids", ("o", "x")]))
    assert max(totals[rows].sum() for rows in by_keys) == 9
    for lengths in (totals, totals.numpy(), totals.tolist(), pd.Series(totals)):
        assert list(MinibatchSampler(range(len(data)), 9, by=lengths)) == by_keys


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ([1, 2], "3 rows"),
        ([1, -2, 1], "from -2"),
        ([1.5] * 3, "an int"),
        ([1, 10, 1], "row 1 has 10"),
    ],
)
def test_bad_lengths(by, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MinibatchSampler(range(3), 9, by=by)
