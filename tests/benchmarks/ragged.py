"""Ragged rows: two entries, with rows of 8 to 128 elements."""

import multiprocessing
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import awkward as ak
import datasets
import numpy as np
import pyarrow as pa
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tdict import NestedBatch, Ragged

from .scale import show_bytes
from .timing import FLOOR, OURS, Job, table

TD, JAGGED, AWKWARD = "TensorDict", "tdict, jagged leaves", "Awkward"


def entries(rows, shortest=8, longest=128):
    """The lengths, and the values of each entry."""
    lengths = torch.randint(shortest, longest + 1, (rows,))
    total = int(lengths.sum())
    return lengths, {"ids": torch.randint(30_000, (total,)), "logp": torch.randn(total)}


def as_ragged(lengths, values):
    return NestedBatch({key: Ragged.from_lengths(x, lengths) for key, x in values.items()})


def as_jagged(lengths, values):
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return {key: torch.nested.nested_tensor_from_jagged(x, offsets) for key, x in values.items()}


def as_arrow(lengths, values):
    offsets = np.append(0, lengths.cumsum(0)).astype(np.int32)
    columns = {key: pa.ListArray.from_arrays(offsets, x.numpy()) for key, x in values.items()}
    return pa.table(columns)


def as_dataset(lengths, values, folder):
    """Saved and opened again, so that it is mapped."""
    datasets.disable_progress_bars()
    datasets.Dataset(as_arrow(lengths, values)).save_to_disk(folder)
    return datasets.load_from_disk(folder).with_format("torch")


def element_indices(starts, lengths):
    """Return the index of every element of the rows with these starts and lengths."""
    ends = lengths.cumsum()
    return (starts - ends + lengths).repeat(lengths) + np.arange(ends[-1])


def padded(columns):
    return {key: pad_sequence(list(rows), batch_first=True) for key, rows in columns.items()}


def _operations():
    def holders(rows):
        lengths, values = entries(rows)
        arrays = {key: ak.unflatten(x.numpy(), lengths.numpy()) for key, x in values.items()}
        jagged = as_jagged(lengths, values)
        held = as_ragged(lengths, values), NestedBatch(jagged), TensorDict(jagged, [rows])
        return *held, ak.Array(arrays)

    ours, leaves, td, awkward = holders(1024)
    index = torch.randint(1024, (256,))
    values, offsets = {key: x.values for key, x in ours.items()}, ours["ids"].offsets.numpy()

    def floor():
        starts = offsets[index.numpy()]
        lengths = offsets[index.numpy() + 1] - starts
        places = torch.from_numpy(element_indices(starts, lengths))
        return {key: x.index_select(0, places) for key, x in values.items()}

    def job(name, operation, others=None):
        def read(batch):  # a jagged tensor is made only when its key is read
            return batch["ids"], batch["logp"]

        contenders = {
            OURS: lambda: operation(ours),
            JAGGED: lambda: read(operation(leaves)),
            TD: lambda: operation(td),
        }
        return Job(name, contenders | (others or {}))

    others = {AWKWARD: lambda: ak.to_packed(awkward[index.numpy()]), FLOOR: floor}
    yield job("gather 256 of 1,024", lambda b: b[index], others)
    yield job("slice 256", lambda b: b[256:512], {AWKWARD: lambda: awkward[256:512]})
    yield job("`clone`", lambda b: b.clone(), {AWKWARD: lambda: ak.copy(awkward)})
    yield job("cast to half", lambda b: b.to(torch.float16))
    parts = dict(
        zip(
            map(id, (ours, leaves, td, awkward)),
            zip(*[holders(128) for _ in range(8)], strict=True),
            strict=True,
        )
    )
    others = {AWKWARD: lambda: ak.concatenate(parts[id(awkward)])}
    yield job("`cat` of 8", lambda b: torch.cat(parts[id(b)]), others)

    def round_trip(value):
        return pickle.loads(pickle.dumps(value))

    yield job("pickle round trip", round_trip, {AWKWARD: lambda: round_trip(awkward)})

    cells = list(as_ragged(*entries(10_000))["ids"])
    cells = [cell.clone() for cell in cells]
    column = NestedBatch(ids=cells)
    contenders = {OURS: lambda: round_trip(column), "a plain list": lambda: round_trip(cells)}
    yield Job("pickle round trip of a list of 10,000 tensors", contenders, rounds=5)
    contenders = {
        OURS: lambda: column.to("cpu"),
        "a bare loop": lambda: [x.to("cpu") for x in cells],
    }
    yield Job('`to("cpu")` on that list', contenders)


def _with_text(rows):
    batch = as_ragged(*entries(rows))
    batch["text"] = Ragged([f"document number {i}" for i in range(rows)])
    return batch


def _files(folder):
    lengths, values = entries(200_000)
    as_ragged(lengths, values).save(folder / "corpus")
    rows, dataset = (
        NestedBatch.load(folder / "corpus", mmap=True).rows,
        as_dataset(lengths, values, folder / "dataset"),
    )
    index, collator = torch.randint(200_000, (256,)).tolist(), NestedBatch.collator(pad=0)
    contenders = {
        OURS: lambda: collator(rows.__getitems__(index)),
        "`datasets`": lambda: padded(dataset[index]),
    }
    assert contenders[OURS]() == contenders["`datasets`"]()
    yield Job("a padded minibatch of 256, from 200,000 mapped rows", contenders)

    batch = _with_text(1_000_000)
    parts = {
        f"{key} {part}": getattr(x, part)
        for key, x in batch.items()
        for part in ("values", "offsets")
    }
    dense, paths = NestedBatch(parts, ()), (folder / "ragged", folder / "dense")
    contenders = {OURS: lambda: batch.save(paths[0]), "dense arrays": lambda: dense.save(paths[1])}
    yield Job("save 1,000,000 rows with text", contenders, rounds=3)
    contenders = {
        name: (lambda p=p: NestedBatch.load(p, mmap=True))
        for name, p in zip(contenders, paths, strict=True)
    }
    yield Job("open them mapped", contenders)


def jobs():
    yield from _operations()
    with tempfile.TemporaryDirectory() as folder:
        yield from _files(Path(folder))


def _memory(field):
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _collate_and_measure(samples):
    NestedBatch.collate(samples, pad=0)
    return _memory("Private_Dirty")


def _measure_corpus(path):
    before = _memory("Rss")
    corpus = NestedBatch.load(path, mmap=True)
    added = _memory("Rss") - before
    sampler = np.array_split(
        np.random.default_rng(0).permutation(corpus.numel()), corpus.numel() // 256
    )
    loader = DataLoader(
        corpus.rows,
        batch_sampler=sampler,
        collate_fn=_collate_and_measure,
        num_workers=1,
        multiprocessing_context="fork",
    )
    return added, list(loader)[-1]


def memory():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for count in (100_000, 1_000_000):
            _with_text(count).save(path := Path(folder) / str(count))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                rows.append(
                    [f"{count:,}", *map(show_bytes, fresh.submit(_measure_corpus, path).result())]
                )
    return table(["Rows", "Added by opening", "Private to a forked worker after an epoch"], rows)
