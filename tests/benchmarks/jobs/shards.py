"""Random rows from a corpus in many files. Each contender ends with contiguous arrays."""

import tempfile
from pathlib import Path

import datasets
import lance
import numpy as np
import pyarrow as pa
import torch

from tdict.data import ShardedDataset

from ..ragged import as_arrow, as_ragged, entries
from ..timing import BY_HAND, OURS, Job

MINIBATCH = 256


def _cuts(rows, shards):
    edges = np.linspace(0, rows, shards + 1).astype(int).tolist()
    return enumerate(zip(edges, edges[1:], strict=False))  # noqa: RUF007


def with_tdict(lengths, values, shards, folder):
    whole = as_ragged(lengths, values)
    for i, (start, stop) in _cuts(len(lengths), shards):
        whole[start:stop].save(folder / f"{i:05}.safetensors")
    data = ShardedDataset(folder)

    def read(rows):
        batch = data[rows]
        return {key: column.values for key, column in batch.items()}  # which packs them

    return read


def with_datasets(lengths, values, shards, folder):
    datasets.disable_progress_bars()
    datasets.Dataset(as_arrow(lengths, values)).save_to_disk(folder, num_shards=shards)
    data = datasets.load_from_disk(folder).with_format("arrow")
    return lambda rows: data[rows].combine_chunks()


def by_hand(lengths, values, shards, folder):
    """Mapped .npy files, with all the offsets in memory. Each mapping keeps a descriptor open."""
    offsets, mapped = np.append(0, lengths.cumsum(0)), {key: [] for key in values}
    firsts = np.array([start for _, (start, _) in _cuts(len(lengths), shards)])
    for i, (start, stop) in _cuts(len(lengths), shards):
        for key, x in values.items():
            np.save(file := folder / f"{key}{i}.npy", x[offsets[start] : offsets[stop]].numpy())
            mapped[key].append(np.asarray(np.load(file, mmap_mode="r")))

    def read(rows):
        rows = np.array(rows)
        files = firsts.searchsorted(rows, "right") - 1
        starts, stops = (offsets[r] - offsets[firsts[files]] for r in (rows, rows + 1))
        spans = list(zip(files.tolist(), starts.tolist(), stops.tolist(), strict=True))
        joined = {k: np.concatenate([x[i][a:b] for i, a, b in spans]) for k, x in mapped.items()}
        return {"lengths": stops - starts, **{k: torch.from_numpy(x) for k, x in joined.items()}}

    return read


def with_lance(lengths, values, shards, folder):
    rows = -(-len(lengths) // shards)
    data = lance.write_dataset(as_arrow(lengths, values), folder, max_rows_per_file=rows)
    return lambda rows: data.take(rows).combine_chunks()


PEERS = {"Lance": with_lance, "`datasets`": with_datasets, BY_HAND: by_hand}


def _values(result, key):
    if isinstance(result, pa.Table):
        return result[key].combine_chunks().flatten().to_numpy()
    return np.asarray(result[key])


def shard_reads(scale, peers, shards=64):
    folder = tempfile.TemporaryDirectory()
    lengths, values = entries(256_000 * scale)
    minibatches = torch.randint(len(lengths), (200, MINIBATCH)).tolist()
    makers = {OURS: with_tdict} | (PEERS if peers else {})
    if shards > 200:
        makers = {OURS: with_tdict, "`datasets`": with_datasets}  # by hand needs too many files
    expected, contenders = as_ragged(lengths, values)[minibatches[0]], {}
    for name, make in makers.items():
        (place := Path(folder.name, make.__name__)).mkdir()
        read = make(lengths, values, shards, place)
        for key in values:
            assert np.array_equal(_values(read(minibatches[0]), key), expected[key].values), name
        contenders[name] = lambda read=read, keep=folder: sum(1 for _ in map(read, minibatches))
    return Job(f"random reads from {shards:,} shards", contenders, per=len(minibatches), rounds=9)
