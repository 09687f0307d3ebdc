"""A DataLoader worker's shared buffers, used again once no process has them.

Fresh pages cost the kernel several times as much as the copy into them. To know when a block is
free, each use opens it anew and locks it. Every storage made from that descriptor, in any process,
holds the lock, and the kernel drops it with the last of them.
"""

import sys
from typing import Final

import torch
from torch import UntypedStorage
from torch.utils.data import get_worker_info

from .backend import Array
from .packing import Buffer, DeferredArray, form_of
from .torch_private import map_shared, new_shared_storage, shared_descriptor

_MIN_POOLED_BYTES: Final = 1 << 20
_MAX_BLOCKS: Final = 8
_MAX_SIZE_RATIO: Final = 1.25
# The worker's own mappings, which nobody else ever sees. The one used last comes first.
_blocks: list[UntypedStorage] = []


class _PooledBuffer(Buffer):
    def __init__(self, storage: UntypedStorage, block: UntypedStorage) -> None:
        super().__init__(storage)
        self._block = Buffer(block)

    def put(self, array: Array | DeferredArray, offset: int) -> Array:
        if getattr(array, "requires_grad", False):
            return super().put(array, offset)
        # Through the old mapping, whose pages are in place.
        return self.cut(form_of(self._block.put(array, offset)), offset)


def outgoing_buffer(nbytes: int) -> Buffer:
    """A shared buffer for what is about to leave this process."""
    if (
        nbytes < _MIN_POOLED_BYTES
        or sys.platform != "linux"
        or get_worker_info() is None
        or torch.multiprocessing.get_sharing_strategy() != "file_descriptor"
    ):
        return Buffer.shared(nbytes)
    for block in _blocks.copy():
        fits = nbytes <= block.nbytes() <= _MAX_SIZE_RATIO * nbytes
        if fits and (buffer := _acquire(block, nbytes)):
            _blocks[:] = [block, *(other for other in _blocks if other is not block)]
            return buffer
    # Those that are free go first, so that a worker needs no more memory than it would without.
    _blocks[:] = [block for block in _blocks[: _MAX_BLOCKS - 1] if not _acquire(block, 1)]
    block = new_shared_storage(nbytes)
    buffer = _acquire(block, nbytes)
    if buffer is None or _acquire(block, 1):  # a system whose locks do not work this way
        return Buffer(block)
    _blocks.insert(0, block)
    return buffer


def _acquire(block: UntypedStorage, nbytes: int) -> _PooledBuffer | None:
    """None if the block is in use."""
    import fcntl

    try:
        with open(f"/proc/self/fd/{shared_descriptor(block)}", "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _PooledBuffer(map_shared(file.fileno(), nbytes), block)
    except OSError:
        return None
