"""Files and collectives."""

import json
import os
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from tensordict import TensorDict

from tdict import NestedBatch

from ..support.ranks import run_on_ranks
from .data import ROWS, flat, wide
from .timing import OURS, Job, measure

PEER = "safetensors"


def _sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _files(folder):
    tensors = {f"leaf{i}": torch.rand(ROWS, 65_536) for i in range(16)}
    ours, theirs = folder / "ours", folder / "theirs"

    def save_theirs():
        safetensors.torch.save_file(tensors, folder / "new")
        _sync(folder / "new")
        os.replace(folder / "new", theirs)
        _sync(folder)

    def read_all(loaded):
        return [tensor.sum() for tensor in loaded.values()]

    contenders = {OURS: lambda: NestedBatch(tensors).save(ours), PEER: save_theirs}
    yield Job("save 1 GiB", contenders, rounds=7)
    # By default the package maps the file, so each way of loading is set beside its own twin.
    contenders = {
        OURS: lambda: read_all(NestedBatch.load(ours)),
        PEER: lambda: read_all(safetensors.torch.load_file(theirs, backend="pread")),
        "safetensors, mapped": lambda: read_all(safetensors.torch.load_file(theirs)),
    }
    yield Job("load 1 GiB into memory and read it", contenders, rounds=7)
    contenders = {
        OURS: lambda: read_all(NestedBatch.load(ours, mmap=True)),
        PEER: lambda: read_all(safetensors.torch.load_file(theirs)),
    }
    yield Job("map 1 GiB and read it", contenders, rounds=7)
    tree = wide(100)
    NestedBatch(tree).save(ours)
    TensorDict(tree, [ROWS]).memmap(str(folder / "memmap"))
    contenders = {
        OURS: lambda: NestedBatch.load(ours, mmap=True),
        "TensorDict": lambda: TensorDict.load_memmap(folder / "memmap"),
    }
    yield Job("open a mapped batch of 100 leaves", contenders)


def _broadcasts(rank, count, results):
    tree = wide(100, rows=8)
    leaves, batch, td = flat(tree), NestedBatch(tree), TensorDict(tree, [8])

    def twenty(send):
        def run():
            for _ in range(20):
                send()
            dist.barrier()

        return run

    contenders = {
        OURS: twenty(lambda: NestedBatch.broadcast(batch if rank == 0 else None)),
        "a per-leaf loop": twenty(lambda: [dist.broadcast(leaf, 0) for leaf in leaves.values()]),
        "TensorDict": twenty(lambda: (td if rank == 0 else TensorDict()).broadcast(src=0)),
    }
    job = measure(Job("", contenders, per=20, rounds=9))
    if rank == 0:
        results.write_text(json.dumps(job.seconds))


def jobs():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _files(folder)
        run_on_ranks(_broadcasts, 2, folder, folder / "seconds")
        seconds = json.loads((folder / "seconds").read_text())
    yield Job("broadcast 100 small leaves, 2 ranks", {}, seconds=seconds)
