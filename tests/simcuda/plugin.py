"""Importing this switches the simulated devices on. It must come before torch is imported."""

import ctypes
import itertools
import sys
from contextlib import contextmanager

from .build import TORCH, build

assert "torch" not in sys.modules, "load the simulated GPU before torch"
ctypes.CDLL(str(TORCH / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
library = ctypes.CDLL(str(build()))
library.sim_count.restype = library.sim_last_copy.restype = ctypes.c_long

import torch  # noqa: E402

from . import nccl  # noqa: E402

COUNTERS = ("device_bytes", "pinned_bytes", "waits", "transfers", "unrecorded")
COUNTERS += ("transferred_bytes", "peak_bytes", "unsafe_frees")
# As in torch, side streams come from a small pool.
_SIDE_STREAMS = itertools.cycle(range(1, 33))


def counts():
    """`unrecorded` counts the queued copies that the pinned allocator could not account for.

    `unsafe_frees` counts the freed blocks that another stream had used, without `record_stream`.
    """
    return {name: library.sim_count(i) for i, name in enumerate(COUNTERS)}


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return library.sim_device() if index is None else index


def _set_device(device):
    previous = _index()
    if _index(device) >= 0:
        library.sim_set_device(_index(device))
    return previous


class Stream(torch.Stream):
    def __new__(cls, device=None, *, stream_id=None):
        stream_id = next(_SIDE_STREAMS) if stream_id is None else stream_id
        return super().__new__(cls, stream_id=stream_id, device_index=_index(device), device_type=1)

    def synchronize(self):
        library.sim_wait(self.device_index, self.stream_id)

    def record_event(self):
        return self.stream_id, ctypes.c_long(library.sim_last_copy())

    def wait_event(self, event):
        library.sim_wait_event(self.device_index, self.stream_id, *event)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


def _current_stream(device=None):
    return Stream(device, stream_id=library.sim_stream(_index(device)))


@contextmanager
def _on_stream(stream):
    previous = library.sim_stream(stream.device_index)
    library.sim_set_stream(stream.device_index, stream.stream_id)
    try:
        yield
    finally:
        library.sim_set_stream(stream.device_index, previous)


@contextmanager
def _graph(graph):
    """Refuses the copies that capture does. Kernels run at once, so a replay has nothing to do."""
    library.sim_set_capturing(1)
    try:
        yield
    finally:
        library.sim_set_capturing(0)


class Graph:
    def replay(self):
        pass


def _new_storage(cls, *args, **kwargs):
    """A CPU build of torch has the CUDA case compiled out."""
    device = torch.device(kwargs.get("device") or "cpu")
    if device.type == "cuda":
        size = args[0] if args else 0
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


torch.UntypedStorage.__new__ = _new_storage
vars(torch.cuda).update(
    is_available=lambda: True,
    is_current_stream_capturing=lambda: False,
    device_count=lambda: 2,
    current_device=_index,
    set_device=_set_device,
    synchronize=lambda device=None: library.sim_wait(_index(device), -1),
    memory_allocated=lambda: counts()["device_bytes"],
    max_memory_allocated=lambda: counts()["peak_bytes"],
    reset_peak_memory_stats=library.sim_reset_peak,
    CUDAGraph=Graph,
    graph=_graph,
    Stream=Stream,
    current_stream=_current_stream,
    stream=_on_stream,
    _lazy_init=lambda: None,
    _exchange_device=_set_device,
    _maybe_exchange_device=_set_device,
)
nccl.install()
