"""Corpora in many files: reading, writing, and planning an epoch."""

import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from datasets.arrow_writer import ArrowWriter

from tdict import NestedBatch, Ragged
from tdict.data import MinibatchSampler, ShardWriter

from .jobs.shards import shard_reads
from .ragged import as_arrow, as_ragged
from .scale import show_bytes
from .timing import OURS, Job, show_time, table

SHARD_BYTES, ROWS_IN_BATCH, BATCHES = 256_000_000, 1000, 245


def _documents():
    """Return 1,000 rows of 64 to 960 tokens, which take 4.1 MB."""
    lengths = torch.randint(64, 961, (ROWS_IN_BATCH,))
    return lengths, {"ids": torch.randint(50_000, (int(lengths.sum()),))}


def _write_ours(folder, put):
    with tempfile.TemporaryDirectory(dir=folder) as place, ShardWriter(place) as writer:
        for _ in range(BATCHES):
            put(writer)


def _write_theirs(folder, put):
    """Four files, as ours has, each of which is on the disk before the next begins."""
    with tempfile.TemporaryDirectory(dir=folder) as place:
        for i, batches in enumerate(np.array_split(range(BATCHES), 4)):
            with ArrowWriter(path=(path := f"{place}/{i}.arrow")) as writer:
                for _ in batches:
                    put(writer)
                writer.finalize()
            with open(path, "rb") as file:
                os.fsync(file.fileno())


def _writes(folder):
    lengths, values = _documents()
    batch, arrow = as_ragged(lengths, values), as_arrow(lengths, values)
    lists = batch["ids"].tolist()
    samples = [{"ids": ids} for ids in lists]
    ways = {
        "in batches of arrays": (lambda w: w.extend(batch), lambda w: w.write_table(arrow)),
        "in batches of lists": (
            lambda w: w.extend({"ids": lists}),
            lambda w: w.write_batch({"ids": lists}),
        ),
        "one by one, as lists": (
            lambda w: list(map(w.append, samples)),
            lambda w: list(map(w.write, samples)),
        ),
    }
    for way, (ours, theirs) in ways.items():
        contenders = {
            OURS: lambda put=ours: _write_ours(folder, put),
            "`datasets`": lambda put=theirs: _write_theirs(folder, put),
        }
        yield Job(f"write 1 GB {way}", contenders, rounds=3 if "arrays" in way else 1)


def jobs():
    yield shard_reads(scale=1, peers=True, shards=64)
    yield shard_reads(scale=1, peers=True, shards=1000)
    with tempfile.TemporaryDirectory() as folder:
        yield from _writes(Path(folder))


def _peak(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scale():
    def epoch(rows, padded):
        lengths = np.random.default_rng(0).integers(8, 129, rows)
        data = NestedBatch(ids=Ragged.from_lengths(np.zeros(lengths.sum(), np.uint8), lengths))

        def start():
            return next(iter(MinibatchSampler(data, 4096, by="ids", padded=padded)))

        began = time.perf_counter()
        start()
        seconds = time.perf_counter() - began
        name = f"start an epoch of {rows:,} rows{', `padded=True`' * padded}"
        return [name, show_time(seconds), f"{_peak(start) / rows:.0f} B a row"]

    batch = as_ragged(*_documents())
    peak = _peak(lambda: _write_ours(None, lambda writer: writer.extend(batch)))
    rows = [epoch(10**7, padded) for padded in (False, True)] + [epoch(10**8, False)]
    rows.append([f"write 1 GB in shards of {show_bytes(SHARD_BYTES)}", "", show_bytes(peak)])
    return table(["Job", "Time", "Peak memory"], rows)
