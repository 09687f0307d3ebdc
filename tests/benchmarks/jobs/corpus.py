"""An epoch of shuffled, padded minibatches of tensors over a memory-mapped corpus.

Each contender saves the corpus at `path`, maps it, and returns a function that starts an epoch.
"""

import tempfile
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import torch

from tdict import NestedBatch

from ..ragged import as_arrow, as_dataset, as_ragged, element_indices, entries
from ..timing import BY_HAND, OURS, Job


def _shuffled_rows(count, size):
    order = np.random.default_rng().permutation(count)
    return (order[start : start + size] for start in range(0, count, size))


def _pad(lengths, values):
    """Pad each entry's concatenated rows with zeros. One mask serves all the entries."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = {}
    for key, elements in values.items():
        array = np.zeros(mask.shape, elements.dtype)
        array[mask] = elements
        padded[key] = torch.from_numpy(array)
    return padded


def _pad_arrow(columns):
    """Pad list arrays with NumPy, which is faster than `list_slice` and `fill_null`."""
    lengths = np.diff(columns["ids"].offsets.to_numpy())
    return _pad(lengths, {key: column.values.to_numpy() for key, column in columns.items()})


def with_tdict(lengths, values, path, size):
    as_ragged(lengths, values).save(path)
    corpus = NestedBatch.load(path, mmap=True)
    return lambda: (part.to_padded(0) for part in corpus.minibatches(size, shuffle=True))


def with_pyarrow(lengths, values, path, size):
    table = as_arrow(lengths, values)
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)  # as one record batch, from which `take` is fastest
    corpus = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)

    def epoch():
        for rows in _shuffled_rows(len(corpus), size):
            part = corpus.take(rows)
            yield _pad_arrow({key: part[key] for key in values})

    return epoch


def with_datasets(lengths, values, path, size):
    corpus = as_dataset(lengths, values, path).with_format("arrow")

    def epoch():
        for rows in _shuffled_rows(len(corpus), size):  # faster than `shuffle().iter()`
            part = corpus[rows.tolist()]
            yield _pad_arrow({key: part[key].combine_chunks() for key in values})

    return epoch


def with_lance(lengths, values, path, size):
    corpus = lance.write_dataset(as_arrow(lengths, values), path)

    def epoch():
        for rows in _shuffled_rows(len(lengths), size):
            part = corpus.take(rows)
            yield _pad_arrow({key: part[key].combine_chunks() for key in values})

    return epoch


def with_litdata(lengths, values, path, size):
    import litdata.streaming

    path.mkdir()
    cache, ends = litdata.streaming.Cache(str(path), chunk_bytes="64MB"), lengths.cumsum(0)[:-1]
    for i, row in enumerate(
        zip(*(np.split(x.numpy(), ends) for x in values.values()), strict=True)
    ):
        cache[i] = dict(zip(values, row, strict=True))
    cache.done()
    cache.merge()
    corpus = litdata.StreamingDataset(str(path), shuffle=True)

    def epoch():
        samples = (sample for sample in corpus)
        while part := list(islice(samples, size)):
            joined = {key: np.concatenate([sample[key] for sample in part]) for key in values}
            yield _pad(np.array([len(sample["ids"]) for sample in part]), joined)

    return epoch


def by_hand(lengths, values, path, size):
    def mapped(name, array):
        np.save(path / f"{name}.npy", array)
        return np.asarray(np.load(path / f"{name}.npy", mmap_mode="r"))

    path.mkdir()
    offsets = mapped("offsets", np.append(0, lengths.cumsum(0)))
    corpus = {key: mapped(key, x.numpy()) for key, x in values.items()}

    def epoch():
        for rows in _shuffled_rows(len(offsets) - 1, size):
            starts = offsets[rows]
            lengths = offsets[rows + 1] - starts
            elements = element_indices(starts, lengths)
            yield _pad(lengths, {key: x.take(elements) for key, x in corpus.items()})

    return epoch


PEERS = {
    "pyarrow": with_pyarrow,
    "`datasets`": with_datasets,
    "Lance": with_lance,
    BY_HAND: by_hand,
}
if find_spec("litdata"):  # not in the `bench` extra, since its torchvision must match torch's build
    PEERS["litdata"] = with_litdata


def _fingerprints(part):
    """Return a number for each padded row that depends on its values and on their positions."""
    weights = torch.arange(1, part["ids"].shape[1] + 1)
    return ((part["ids"] + part["logp"].view(torch.int32)) * weights).sum(1).tolist()


def corpus_epoch(scale, peers):
    name = "a padded epoch over a mapped corpus"
    return _epoch(name, *entries(50_000 * scale), 256, PEERS if peers else {})


def other_sizes():
    peers = {"pyarrow": with_pyarrow, BY_HAND: by_hand}
    for size in (8, 32):
        yield _epoch(f"50,000 rows, {size} at a time", *entries(50_000), size, peers)
    for size in (8, 256):
        yield _epoch(
            f"5,000 rows of 64 to 2,048, {size} at a time", *entries(5000, 64, 2048), size, peers
        )


def _epoch(title, lengths, values, size, peers):
    folder = tempfile.TemporaryDirectory()
    makers = {OURS: with_tdict} | peers
    epochs = {
        name: make(lengths, values, Path(folder.name, make.__name__), size)
        for name, make in makers.items()
    }
    found = [
        sorted(x for part in epoch() for x in _fingerprints(part)) for epoch in epochs.values()
    ]
    assert len(found[0]) == len(lengths)
    assert all(rows == found[0] for rows in found)

    def drain(epoch):
        return lambda keep_alive=folder: sum(1 for _ in epoch())

    contenders = {name: drain(epoch) for name, epoch in epochs.items()}
    return Job(title, contenders, rounds=9)
