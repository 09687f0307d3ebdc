"""The C kernels give what their twins in NumPy give, and stay inside their arrays."""

import importlib.util
import pickle
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from tdict import NestedBatch, Pad, Ragged
from tdict._arrays import kernels
from tdict._arrays.backend import host_view
from tdict.data import ReplayBuffer, ShardedDataset

from .support import fuzz_kernels

needs_extension = pytest.mark.skipif(not kernels.IS_COMPILED, reason="needs the C extension")


@pytest.fixture
def twins(monkeypatch):
    monkeypatch.setenv("TDICT_NO_EXTENSION", "1")
    module = importlib.util.module_from_spec(kernels.__spec__)
    kernels.__spec__.loader.exec_module(module)
    assert not module.IS_COMPILED
    return module


def contents(value):
    if isinstance(value, (list, dict)):
        return [contents(item) for item in (value.values() if isinstance(value, dict) else value)]
    return value.tobytes() if isinstance(value, (np.ndarray, memoryview)) else None


@needs_extension
@pytest.mark.parametrize("make", fuzz_kernels.CALLS)
def test_a_kernel_and_its_twin_write_the_same_bytes(make, twins):
    for seed in range(1000):
        ours, theirs = (make(np.random.default_rng(seed)) for _ in range(2))
        assert getattr(kernels, make.__name__)(*ours) == getattr(twins, make.__name__)(*theirs)
        assert contents(ours) == contents(theirs), seed


def whole_jobs(folder):
    torch.manual_seed(0)
    random, results = np.random.default_rng(0), []
    buffer = ReplayBuffer(300, ends="done", alpha=0.6, dtype={"obs": torch.float32})
    for t in range(400):
        buffer.add({"obs": random.normal(size=5), "reward": t / 7, "done": t % 9 == 0})
        batch, ids, weights = buffer.sample_prioritized(8)
        buffer.update_priorities(ids, torch.rand(8) ** 9)
        results += [batch, NestedBatch(ids=ids, weights=weights)]
    rows = NestedBatch(x=Ragged([torch.randn(n % 13, 2) for n in range(50)]), n=torch.arange(50))
    rows.save(folder / "rows.safetensors")
    read = ShardedDataset(folder)[torch.randperm(50)]
    padded = [m.to_padded(Pad(-1, side="left")) for m in read.minibatches(7, shuffle=True)]
    return [*results, buffer.sample(9, length=4), read, *padded]


@needs_extension
def test_whole_jobs_give_the_same_results_and_draws(twins, monkeypatch, tmp_path):
    compiled = whole_jobs(tmp_path)
    for make in fuzz_kernels.CALLS:
        monkeypatch.setattr(kernels, make.__name__, getattr(twins, make.__name__))
    assert whole_jobs(tmp_path) == compiled


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (3, 2), (0, 6), (-(2**63), 2**63 - 1)])
def test_rows_outside_their_array_are_refused(start, stop):
    starts, stops = np.array([0, start]), np.array([1, stop])
    assert kernels.measure_rows(starts, stops, 5, np.empty(3, np.int64)) == -1
    if kernels.IS_COMPILED:  # which checks again, since a mapped file may have changed
        with pytest.raises(ValueError, match="do not fit"):
            kernels.pack_rows(np.zeros(5), starts, stops, np.empty(7))


@needs_extension
def test_a_large_copy_releases_the_gil():
    source, out, seen = np.ones(1 << 20), np.zeros(1 << 24), []
    starts, started, interval = np.zeros(16, np.int64), threading.Event(), sys.getswitchinterval()
    stops = starts + len(source)
    thread = threading.Thread(target=lambda: started.wait() and seen.append("the thread ran"))
    thread.start()
    sys.setswitchinterval(1000)  # so the thread runs only if this one gives way
    try:
        started.set()
        assert any(kernels.pack_rows(source, starts, stops, out) or seen for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
def test_the_fuzzer_finds_nothing_under_the_sanitizers():
    command = [sys.executable, fuzz_kernels.__file__, "20000"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert 5000 < int(re.search(r"(\d+) damaged", result.stdout)[1]) < 20000


def test_the_c_file_includes_only_python_and_the_c_library():
    headers = re.findall(r"#include <(.*)>", Path(fuzz_kernels.SOURCE).read_text("utf-8"))
    assert headers == ["Python.h", "math.h", "stdint.h", "string.h"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("through_numpy", [False, True])
def test_only_plain_tensors_reach_a_kernel(through_numpy):
    x = torch.tensor([1j, 2j])
    x = torch.from_numpy(x.numpy()) if through_numpy else x
    assert host_view(x).tolist() == [1j, 2j]
    assert x.untyped_storage().resizable() != through_numpy
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    others = [x.conj(), x[:1].conj().imag, x.expand(2, 2), x.to("meta"), x.to_sparse(), freed]
    others += [x.detach().requires_grad_(), x.view(torch.bfloat16), np.ma.array([1])]
    assert [host_view(other) for other in others] == [None] * len(others)
    with forward_ad.dual_level():
        assert host_view(forward_ad.make_dual(x, x)) is None
    torch.vmap(lambda row: row if host_view(row) is None else None)(x[None])


def test_pickling_leaves_a_tensor_resizable():
    batch = NestedBatch(x=torch.ones(2, 2), y=torch.ones(2, 2).T, z=torch.ones(2).bfloat16())
    assert pickle.loads(pickle.dumps(batch)) == batch
    assert all(tensor.untyped_storage().resizable() for tensor in batch.values())
