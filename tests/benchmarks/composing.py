"""Datasets that compose: mixes, images and windows, at one size and at ten times that."""

import itertools
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch

from tdict import NestedBatch, Ragged
from tdict.data import ShardedDataset, ShardWriter

from .ragged import as_arrow, as_ragged, entries
from .scale import show_bytes
from .timing import BY_HAND, OURS, Job, show_time, table

IMAGE_BYTES, WINDOW = 100_000, 16


def _save(batch, folder, shards):
    folder.mkdir()
    for i, part in enumerate(batch.chunk(shards)):
        part.save(folder / f"{i:04}.safetensors")
    return ShardedDataset(folder)


def _in_arrow(contents, folder, shards):
    datasets.disable_progress_bars()
    datasets.Dataset(contents).save_to_disk(folder, num_shards=shards)
    return datasets.load_from_disk(folder)


def _in_turn(readers, minibatches):
    """Each call reads the next minibatch, so that the processor's cache does not hold the rows."""
    turns = {name: itertools.cycle(minibatches) for name in readers}
    return {name: lambda n=name: readers[n](next(turns[n])) for name in readers}


def _mix(folder, scale):
    corpora = [entries(100_000 * scale) for _ in range(3)]
    ours = [_save(as_ragged(*c), folder / f"ours{i}", 16) for i, c in enumerate(corpora)]
    theirs = [_in_arrow(as_arrow(*c), folder / f"theirs{i}", 16) for i, c in enumerate(corpora)]
    kept = np.random.default_rng(0).permutation(300_000 * scale)[: 270_000 * scale]
    mixed, plain = ShardedDataset.cat(ours).subset(kept), ShardedDataset(folder.glob("ours*/*"))
    peer = datasets.concatenate_datasets(theirs).select(kept).with_format("arrow")
    minibatches = torch.randint(len(kept), (500, 256)).tolist()
    for key, column in mixed[minibatches[0]].items():
        assert np.array_equal(column.values, peer[minibatches[0]][key].combine_chunks().flatten())
    readers = {
        OURS: lambda rows: [column.values for column in mixed[rows].values()],
        "tdict, one plain dataset": lambda rows: [c.values for c in plain[rows].values()],
        "`datasets`": lambda rows: peer[rows].combine_chunks(),
    }
    return Job(f"256 rows of a subset of a mix of {len(plain):,}", _in_turn(readers, minibatches))


def _write_images(folder, count, *, several):
    """Return the rows, and the size of their images."""
    pool = [os.urandom(IMAGE_BYTES) for _ in range(50)]
    rows = [pool[i % 47 :][: 1 + i % 4] if several else pool[i % 50] for i in range(count)]
    with ShardWriter(folder) as writer:
        writer.extend({"image": row} for row in rows)
    return rows, IMAGE_BYTES * (sum(map(len, rows)) if several else count)


def _images(folder, scale, *, several):
    rows, _ = _write_images(folder / "ours", (400 if several else 1000) * scale, several=several)
    ours = ShardedDataset(folder / "ours")
    shards = len(os.listdir(folder / "ours")) - 1
    peer = _in_arrow(pa.table({"image": rows}), folder / "theirs", shards).with_format("arrow")
    minibatches = torch.randint(len(rows), (500, 32)).tolist()
    readers = {
        OURS: lambda rows: ours[rows]["image"],
        "`datasets`": lambda rows: peer[rows]["image"].to_pylist(),
        "`datasets`, left in one Arrow array": lambda rows: peer[rows].combine_chunks(),
    }
    assert readers[OURS](minibatches[0]) == readers["`datasets`"](minibatches[0])
    name = f"32 of {len(rows):,} rows of {'one to four images' if several else 'one image'}"
    return Job(name, _in_turn(readers, minibatches))


def _windows(folder, scale, shards=8):
    count = 200_000 * scale
    steps = {"obs": torch.randn(count, 32), "action": torch.randn(count, 7)}
    batch = NestedBatch(**steps, episode=torch.arange(count) // 333)
    ours, size = _save(batch, folder / "ours", shards), count // shards

    def mapped(key, parts):
        for i, part in enumerate(batch[key].chunk(parts)):
            np.save(path := folder / f"{key}{i}of{parts}.npy", part.numpy())
            yield np.asarray(np.load(path, mmap_mode="r"))

    files, whole = ({key: list(mapped(key, n)) for key in batch} for n in (shards, 1))

    def from_shards(keys, rows):
        numbers, within = np.divmod(rows, size)
        out = [np.empty((*rows.shape, *batch[k].shape[1:]), whole[k][0].dtype) for k in keys]
        for shard in range(shards):
            picked = within[is_here := numbers == shard]
            for array, key in zip(out, keys, strict=True):
                array[is_here] = files[key][shard].take(picked, 0)
        return out

    def from_one_file(keys, rows):
        return [whole[key][0].take(rows, 0) for key in keys]

    def by_hand(read, base):
        rows = base[:, None] + np.arange(WINDOW)
        (episode,) = read(["episode"], np.minimum(rows, count - 1))
        mask = (episode == episode[:, :1]) & (rows < count)
        rows = np.minimum(rows, (base + mask.sum(1) - 1)[:, None])
        return [torch.from_numpy(x) for x in (*read(list(steps), rows), mask)]

    offsets = dict.fromkeys(steps, range(WINDOW))
    readers = {
        OURS: lambda base: ours.take_windows(base, offsets, episode="episode"),
        BY_HAND: lambda base: by_hand(from_shards, base),
        "by hand, with no shards": lambda base: by_hand(from_one_file, base),
    }
    minibatches = list(np.random.default_rng(0).integers(count, size=(500, 64)))
    expected = readers[OURS](base := np.array([size - 3, 330, count - 1]))
    for read in (from_shards, from_one_file):
        found = zip(("obs", "action", "obs_mask"), by_hand(read, base), strict=True)
        assert all(torch.equal(expected[key], value) for key, value in found)
    return Job(f"64 windows of 16 steps, from {count:,}", _in_turn(readers, minibatches))


def jobs():
    makers = [
        _mix,
        lambda *args: _images(*args, several=False),
        lambda *args: _images(*args, several=True),
        _windows,
    ]
    for make, scale in itertools.product(makers, (1, 10)):
        with tempfile.TemporaryDirectory() as folder:
            job = make(Path(folder), scale)
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                path.read_bytes()  # the first files may have left the page cache by now
            yield job


def _measured(function):
    start = time.perf_counter()
    function()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return show_time(seconds), peak


def _filter(folder, count):
    lengths = np.random.default_rng(0).integers(1, 9, 10**7)
    part = NestedBatch(ids=Ragged.from_lengths(np.zeros(lengths.sum(), np.uint8), lengths))
    for i in range(count // 10**7):
        part.save(folder / f"{i}.safetensors")
    data = ShardedDataset(folder)
    seconds, peak = _measured(lambda: data.subset(data.lengths("ids") <= 7))
    return [f"`lengths` and `subset` on {count:,} rows", seconds, f"{peak / count:.0f} B a row"]


def _reduce(folder, count):
    for i in range(count // 10**6):
        NestedBatch(x=np.ones((10**6, 25), np.float32)).save(folder / f"{i}.safetensors")
    data = ShardedDataset(folder)
    seconds, peak = _measured(lambda: data.reduce("std"))
    return [f'`reduce("std")` of {show_bytes(100 * count)}', seconds, show_bytes(peak)]


def _disk(folder, count):
    _, size = _write_images(folder, count, several=True)
    ratio = sum(path.stat().st_size for path in folder.iterdir()) / size
    return [f"{count:,} rows of one to four images", "", f"{ratio:.4f} of their size, on disk"]


def memory():
    rows = []
    for measure, count in ((_filter, 10**7), (_reduce, 10**6), (_disk, 400)):
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(measure(Path(folder), count * scale))
    return table(["Job", "Time", "Peak memory"], rows)
