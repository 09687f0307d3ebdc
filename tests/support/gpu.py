"""Counting what happens on a GPU, real or simulated."""

import gc
import sys
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SIMULATOR = sys.modules.get("tests.simcuda.plugin")


class Transfers(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        source = {"_to_copy": 0, "copy_": 1}.get(func.overloadpacket.__name__)
        if source is not None and torch.is_tensor(args[source]) and result.numel():
            self.count += args[source].is_cuda != result.is_cuda
        return result


@contextmanager
def _waits(counts):
    if SIMULATOR:
        before = SIMULATOR.counts()
        yield
        after = SIMULATOR.counts()
        assert after["unrecorded"] == before["unrecorded"]
        counts.waits = after["waits"] - before["waits"]
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.waits = sum("called a synchronizing" in str(warning.message) for warning in caught)


@contextmanager
def counting():
    """Gives `waits` of the host, and `transfers` either way, once the block has ended."""
    counts = SimpleNamespace()
    with _waits(counts), Transfers() as transfers:
        yield counts
    counts.transfers = transfers.count


@contextmanager
def measuring():
    """Gives the `peak` of added device memory, and on the simulator the bytes `transferred`."""
    sizes, held = SimpleNamespace(), bytes_held()
    before = SIMULATOR and SIMULATOR.counts()["transferred_bytes"]
    torch.cuda.reset_peak_memory_stats()
    yield sizes
    sizes.peak = torch.cuda.max_memory_allocated() - held
    sizes.transferred = SIMULATOR and SIMULATOR.counts()["transferred_bytes"] - before


def bytes_held():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


def keep_busy():
    """Delays the copies that follow, as the simulated ones always are."""
    if not SIMULATOR:
        torch.cuda._sleep(200_000_000)
