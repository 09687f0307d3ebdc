"""How a batch leaves a DataLoader worker."""

import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from tdict import NestedBatch
from tdict._arrays.packing import Buffer
from tdict._storage import parcels

from ..support.oracle import arrays_of

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:.*worker processes in total"),
]


class Images:
    """Samples whose sizes go up and down, from a few bytes to a megabyte."""

    def __len__(self):
        return 40

    def __getitem__(self, i):
        image = torch.full((8 ** (i % 7),), float(i))
        return {"image": image, "half": image[:3].bfloat16(), "pid": os.getpid(), "name": str(i)}


def blocks_of(pid):
    """Return the sizes of the blocks that a process has open."""
    sizes = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:tdict" in os.readlink(path):
                sizes[path.stat().st_ino] = path.stat().st_size
    return list(sizes.values())


def without_memfd(worker):
    parcels.ctypes = SimpleNamespace(CDLL=lambda name: object())


def with_one_block(worker):
    parcels._MOST_BLOCKS = 1


def images(**options):
    return DataLoader(Images(), num_workers=1, collate_fn=NestedBatch.collate, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"multiprocessing_context": "fork", "pin_memory": True},
        {"multiprocessing_context": "spawn"},
        {"worker_init_fn": without_memfd},
        {"worker_init_fn": with_one_block, "prefetch_factor": 8},
    ],
)
def test_kept_batches_never_change_and_hold_no_descriptor(options):
    before = len(os.listdir("/proc/self/fd"))
    kept = list(images(**options))
    for i, batch in enumerate(kept):
        assert batch.exclude("pid") == NestedBatch.collate([Images()[i]]).exclude("pid")
        assert not any(array.is_shared() for array in arrays_of(batch))
    assert len(os.listdir("/proc/self/fd")) - before < 10


def test_a_worker_reuses_a_few_blocks_however_many_batches_are_kept():
    kept = []
    for batch in images(prefetch_factor=2):
        kept.append(batch)
        sizes = blocks_of(batch["pid"].item())
        assert len(sizes) <= 3 and max(sizes, default=0) < 1_100_000
    assert sizes


def test_only_the_worker_holds_its_blocks_so_killing_it_frees_them():
    loader = iter(images())
    pid = [next(loader) for _ in range(7)][-1]["pid"].item()
    assert blocks_of(pid) and "memfd:tdict" not in Path("/proc/self/maps").read_text()
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        os.kill(pid, signal.SIGKILL)
        time.sleep(0.2)
        list(loader)
    assert not blocks_of("self")
    with suppress(FileNotFoundError, ProcessLookupError):
        assert not blocks_of(pid)


def fill_shared_memory(worker):
    def refuse(nbytes):
        raise RuntimeError("unable to allocate shared memory: No space left on device")

    without_memfd(worker)
    Buffer.shared = refuse


def test_full_shared_memory_is_an_error_and_not_a_hang():
    with pytest.raises(OSError, match=r"could not get \d+ bytes of shared memory.*--shm-size"):
        list(images(worker_init_fn=fill_shared_memory, timeout=30))


def whole(batch, _):
    assert get_worker_info() is not None
    return batch


def test_a_batch_that_the_worker_shares_still_arrives_as_a_copy():
    shared = NestedBatch(x=torch.zeros(3), y=np.zeros(3)).share_memory_()
    (received,) = DataLoader([0], num_workers=1, collate_fn=partial(whole, shared))
    shared += 1
    assert received == NestedBatch(x=torch.zeros(3), y=np.zeros(3))


def test_a_parcel_cannot_be_read_again_once_its_block_holds_another(monkeypatch):
    monkeypatch.setattr(parcels, "_BLOCKS", {})
    ones, target = np.ones(1 << 16, np.uint8), np.zeros(1 << 16, np.uint8)
    first = parcels.send([ones])
    parcels.receive(first, [target])
    assert parcels.send([ones + 1]).path == first.path
    with pytest.raises(OSError, match="received already"):
        parcels.receive(first, [target])
    os.close(int(Path(first.path).name))
    with pytest.raises(RuntimeError, match="worker that sent this batch has ended"):
        parcels.receive(first, [target])
    assert (target == 1).all()
