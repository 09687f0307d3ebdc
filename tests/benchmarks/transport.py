"""Batches between processes: pickles, and Ray in a network namespace that has only loopback."""

import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from tdict import NestedBatch, Ragged
from tdict.data import ZeroCopy

from ..support import loopback
from .data import mapped, nested
from .timing import OURS, Job, measure

PLAIN = "a dict of ndarrays"


def _there_and_back(value):
    return pickle.loads(pickle.dumps(value, 5))


def _pickles():
    arrays = mapped(torch.Tensor.numpy, nested())
    batch = NestedBatch(arrays)
    contenders = {OURS: lambda: _there_and_back(batch), PLAIN: lambda: _there_and_back(arrays)}
    yield Job("pickle and unpickle 12 ndarrays", contenders)
    tensors = NestedBatch(nested())
    yield Job("the same for 12 tensors", contenders | {OURS: lambda: _there_and_back(tensors)})

    lengths = torch.randint(8, 129, (1024,))
    ids, logp = torch.randint(30_000, (int(lengths.sum()),)), torch.randn(int(lengths.sum()))
    ragged = {key: Ragged.from_lengths(x, lengths) for key, x in {"ids": ids, "logp": logp}.items()}
    shards = NestedBatch(ragged, reward=torch.randn(1024)).chunk(8)
    plain = [
        {
            **{key: shard[key].values.numpy() for key in ragged},
            "lengths": shard["ids"].lengths.numpy(),
            "reward": shard["reward"].numpy(),
        }
        for shard in shards
    ]
    contenders = {
        OURS: lambda: list(map(_there_and_back, shards)),
        PLAIN: lambda: list(map(_there_and_back, plain)),
    }
    yield Job("the same for 8 slices of a ragged batch", contenders)


class Doubler:
    def double(self, shard):
        result = {key: value * 2 for key, value in shard.items()}
        if isinstance(shard, TensorDict):
            return TensorDict(result, shard.batch_size)
        return ZeroCopy(NestedBatch(result)) if isinstance(shard, NestedBatch) else result


def _on_ray(results):
    import ray

    torch.set_num_threads(1)
    tensors = {f"x{i}": torch.rand(1024, 2048) for i in range(4)}
    arrays = {key: x.numpy() for key, x in tensors.items()}
    batch, td = NestedBatch(tensors), TensorDict(tensors, [1024])
    loopback.start_ray()
    actors = [ray.remote(Doubler).remote() for _ in range(2)]

    def collect(shards):
        return ray.get([a.double.remote(s) for a, s in zip(actors, shards, strict=True)])

    def by_hand():
        parts = collect({k: x[i : i + 512] for k, x in arrays.items()} for i in (0, 512))
        return {key: np.concatenate([part[key] for part in parts]) for key in arrays}

    put_and_get = {
        OURS: lambda: ray.get(ray.put(ZeroCopy(batch))),
        "tdict, without `ZeroCopy`": lambda: ray.get(ray.put(batch)),
        PLAIN: lambda: ray.get(ray.put(arrays)),
        "TensorDict": lambda: ray.get(ray.put(td)),
    }
    dispatch = {
        OURS: lambda: torch.cat(collect(map(ZeroCopy, batch.chunk(2)))),
        PLAIN: by_hand,
        # A pickled slice would carry the whole storage.
        "TensorDict": lambda: torch.cat(collect(part.clone() for part in td.chunk(2))),
    }
    try:
        for factor, contenders in ((1, put_and_get), (2, dispatch)):
            assert all(
                np.array_equal(f()["x3"], factor * arrays["x3"]) for f in contenders.values()
            )
        jobs = {
            "Ray: put and get 32 MB": put_and_get,
            "Ray: send halves of it to two actors, and join their results": dispatch,
        }
        seconds = {name: measure(Job(name, each, rounds=21)).seconds for name, each in jobs.items()}
    finally:
        ray.shutdown()
    Path(results).write_text(json.dumps(seconds))


def jobs():
    yield from _pickles()
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "seconds")
        subprocess.run([*loopback.PREFIX, sys.executable, "-m", __name__, results], check=True)
        for name, seconds in json.loads(results.read_text()).items():
            yield Job(name, {}, seconds=seconds)


if __name__ == "__main__":
    _on_ray(sys.argv[1])
