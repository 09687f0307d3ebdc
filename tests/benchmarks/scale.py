"""Time and peak memory as a batch grows, and the memory bounds of single operations."""

import compileall
import functools
import itertools
import pickle
import statistics
import subprocess
import sys
import tempfile
import timeit
import tracemalloc
from pathlib import Path

import numpy as np
import torch

import tdict
from tdict import NestedBatch, Ragged

from .data import ROWS, mapped, nested, wide
from .loading import AUDIO, IMAGE, clips, images
from .timing import show_time, table


def peak_bytes(function):
    """The peak of Python's and NumPy's allocations, plus the peak of torch's."""
    tracemalloc.start()
    function()
    python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return python + int(np.cumsum([0, *changes]).max())


def show_bytes(count):
    if count >= 1e9:
        return f"{count / 1e9:.3g} GB"
    return f"{count / 1e6:.3g} MB" if count >= 1e6 else f"{count / 1e3:.3g} kB"


def cost(function, per=1):
    calls = max(1, int(0.02 / timeit.timeit(function, number=1)))
    seconds = (
        statistics.median(timeit.repeat(function, "gc.enable()", number=calls, repeat=5)) / calls
    )
    return f"{show_time(seconds / per)}, {show_bytes(peak_bytes(function))}"


def _operations(tree):
    batch = NestedBatch(tree)
    rows, row = torch.randint(ROWS, (64,)), batch[0].clone()
    samples, parts = batch[:8].unbind(), batch.chunk(8)
    return {
        "construct": lambda: NestedBatch(tree),
        "`b[i]`": lambda: batch[7],
        "`b[16:80]`": lambda: batch[16:80],
        "`b[tensor of 64]`": lambda: batch[rows],
        "`b[i] = row`": lambda: batch.__setitem__(7, row),
        "`clone`": batch.clone,
        "`stack` of 8 rows": lambda: NestedBatch.stack(samples),
        "`cat` of its eighths": lambda: NestedBatch.cat(parts),
        "`pack`": batch.pack,
    }


def _by_size(trees):
    columns = {}
    for title, build in trees.items():
        columns[title] = {name: cost(op) for name, op in _operations(build()).items()}
    names = next(iter(columns.values()))
    return table(
        ["Job", *columns], [[n, *(column[n] for column in columns.values())] for n in names]
    )


def by_leaves():
    return _by_size({f"{n:,} leaves": (lambda n=n: wide(n)) for n in (10, 100, 1000, 10_000)})


def by_rows():
    def tree(rows):
        return {**nested(rows), "name": [str(i) for i in range(rows)]}

    return _by_size({f"{n:,} rows": (lambda n=n: tree(n)) for n in (ROWS, 10 * ROWS, 1_000_000)})


def _column_jobs(batch, path):
    order, parts = torch.randperm(batch.numel()), batch.chunk(8)
    return {
        "gather 256": lambda: batch[order[:256]],
        "shuffle": lambda: batch[order],
        "`clone`": batch.clone,
        "`cat` of 8": lambda: NestedBatch.cat(parts),
        "pickle and back": lambda: pickle.loads(pickle.dumps(batch)),
        "save and load": lambda: (batch.save(path), NestedBatch.load(path)),
    }


def by_column():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for content, cell in {
            "strings": lambda i: f"document number {i}",
            "number lists": lambda i: list(range(i, i + 4 + i % 9)),
        }.items():
            for form, count in itertools.product((list, Ragged), (100_000, 1_000_000)):
                batch = NestedBatch(x=form([cell(i) for i in range(count)]))
                jobs = _column_jobs(batch, Path(folder, "file"))
                rows.append([f"{count:,} {content}, `{form.__name__}`", *map(cost, jobs.values())])
    return table(["Column", *jobs], rows)


_HUGE_FILE = """
import os, sys, time, torch
from tdict import NestedBatch
from tdict._arrays import mapped
mapped._reserve_disk = lambda *_: None  # keeps the file sparse
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
like = {"frame": torch.zeros(4, 84, 84, dtype=torch.uint8), "reward": 0.0}
start = time.perf_counter()
NestedBatch.allocate(sys.argv[1], like, 3_600_000)
allocated, before = time.perf_counter(), resident()
batch = NestedBatch.load(sys.argv[1], mmap=True)
opened = time.perf_counter()
sample = batch.sample_rows(256)
print(allocated - start, opened - allocated, resident() - before)
"""
_IMPORT = """
import gc, time, torch
gc.collect()
start = time.perf_counter()
import tdict
print(time.perf_counter() - start)
"""


def _in_new_process(*args):
    return [float(word) for word in subprocess.check_output([sys.executable, "-c", *args]).split()]


def bounds():
    rows = []
    compileall.compile_dir(Path(tdict.__file__).parent, quiet=1)  # as pip does when it installs

    def add(name, value, show):
        rows.append([name, show(value)])

    def times(ratio):
        return f"{ratio:.2f}x"

    add(
        "`import tdict` after torch",
        statistics.median(_in_new_process(_IMPORT)[0] for _ in range(5)),
        show_time,
    )
    lengths = torch.randint(8, 129, (ROWS,)).tolist()
    for name, make in {
        "int64 tensors": lambda n: torch.ones(n, dtype=torch.int64),
        "uint8 tensors": lambda n: torch.ones(8 * n - 8, dtype=torch.uint8),
        "lists of ints": lambda n: [1] * n,
        "lists of floats": lambda n: [1.0] * n,
    }.items():
        samples = [{"x": make(n)} for n in lengths]
        size = NestedBatch.collate(samples, pad=0).nbytes
        peak = peak_bytes(lambda samples=samples: NestedBatch.collate(samples, pad=0))
        add(f"peak while padding {name}, over the result", peak / size, times)
    for name, samples, pad in (("audio", clips(), AUDIO), ("images", images(), IMAGE)):
        padding = functools.partial(NestedBatch.collate, samples, pad=pad)
        add(
            f"peak while padding {name}, over the result",
            peak_bytes(padding) / padding().nbytes,
            times,
        )
    grown, step, spare = NestedBatch(), mapped(lambda x: x[0], nested(1)), 0
    for _ in range(5000):
        grown.append(step)
        spare = max(spare, grown["reward"].untyped_storage().nbytes() / grown["reward"].nbytes - 1)
    add("most spare capacity in `append`, over the data", spare, times)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        batch = NestedBatch({str(i): torch.ones(2048, 2048).T for i in range(4)})
        peak = peak_bytes(lambda: batch.save(path))
        add(
            "peak while saving transposed leaves, over one leaf",
            peak / batch["0"].nbytes,
            times,
        )
        if sys.platform == "linux":
            allocating, opening, resident = _in_new_process(_HUGE_FILE, str(path))
            add("`allocate` a 100 GB file", allocating, show_time)
            add("open it with `mmap=True`", opening, show_time)
            add("resident memory added by sampling 256 rows of it", resident, show_bytes)
    return table(["Quantity", "Measured"], rows)
