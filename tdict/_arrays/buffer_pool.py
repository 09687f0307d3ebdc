"""A DataLoader worker's pool of shared memory blocks, which are reused once no process needs them.

New pages cost the kernel several times as much as the copy into them. To tell when a block is free,
each use opens the block again and locks the new descriptor. Every storage made from that
descriptor, in any process, holds the lock. The kernel releases the lock with the last such storage.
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
# The pool, most recently used first. These mappings never leave the worker.
_blocks: list[UntypedStorage] = []


class _PooledBuffer(Buffer):
    """One use of a block in the pool. Its `storage` holds the block's lock.

    Attributes:
        _block: The same memory through the pool's long-lived mapping, which holds no lock.
    """

    def __init__(self, storage: UntypedStorage, block: UntypedStorage) -> None:
        super().__init__(storage)
        self._block = Buffer(block)

    def put(self, array: Array | DeferredArray, offset: int) -> Array:
        if getattr(array, "requires_grad", False):
            return super().put(array, offset)
        # The pool's mapping already has its pages, so a write through it causes no page faults.
        return self.cut(form_of(self._block.put(array, offset)), offset)


def outgoing_buffer(nbytes: int) -> Buffer:
    """Return a buffer in shared memory, for arrays that are about to leave this process.

    In a DataLoader worker on Linux, a large buffer comes from the pool.
    """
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
    # Drop the free blocks first, so that the pool does not raise the worker's peak memory.
    _blocks[:] = [block for block in _blocks[: _MAX_BLOCKS - 1] if not _acquire(block, 1)]
    block = new_shared_storage(nbytes)
    buffer = _acquire(block, nbytes)
    if buffer is None or _acquire(block, 1):  # this system's locks cannot guard a block
        return Buffer(block)
    _blocks.insert(0, block)
    return buffer


def _acquire(block: UntypedStorage, nbytes: int) -> _PooledBuffer | None:
    """Lock `block` and map its first `nbytes`. Return None if it is in use or cannot be locked.

    Dropping the result releases the lock, so `_acquire(block, 1)` tests whether a block is free.
    """
    import fcntl

    try:
        with open(f"/proc/self/fd/{shared_descriptor(block)}", "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _PooledBuffer(map_shared(file.fileno(), nbytes), block)
    except OSError:
        return None
