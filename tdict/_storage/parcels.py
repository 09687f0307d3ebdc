"""How bytes leave a DataLoader worker: in a *parcel*, which the receiver copies out of at once.

New pages cost the kernel several times as much as the copy into them. So on Linux a worker writes
large parcels to a few *blocks* that it reuses. A block is a file in memory, which the receiver
opens through /proc. Only the worker keeps it open, so it is freed however the worker ends.

A block starts with a unique *ticket* while it holds a parcel, and with zeros once that is read.
"""

import ctypes
import mmap
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from errno import ENOSPC
from itertools import accumulate
from typing import Final, NamedTuple

import numpy as np
from torch import UntypedStorage

from .._arrays.backend import Ndarray
from .._arrays.packing import Buffer

# Fewer bytes than this go down the pipe.
_SMALL: Final = 1 << 14
# A loader needs one block for each minibatch that it fetches ahead.
_MOST_BLOCKS: Final = 16
_FREE: Final = bytes(16)
_BLOCKS: Final[dict[str, mmap.mmap]] = {}  # by their paths
_CHOOSING: Final = threading.Lock()


class InBlock(NamedTuple):
    """A parcel in a block."""

    path: str
    ticket: bytes


Parcel = bytes | InBlock | UntypedStorage | OSError


def send(parts: Sequence[Ndarray]) -> Parcel:
    """Return a parcel, to be pickled, that holds these arrays of bytes back to back.

    An error travels as the parcel. If it were raised in a queue's thread, the loader would hang.
    """
    if (nbytes := sum(map(len, parts))) < _SMALL:
        return b"".join(part.data for part in parts)
    with suppress(OSError):
        return _write_to_block(parts, nbytes)
    try:
        buffer = Buffer.shared(nbytes)
    except RuntimeError as error:
        return OSError(
            ENOSPC,
            f"a DataLoader worker could not get {nbytes} bytes of shared memory ({error}). Enlarge "
            "/dev/shm, as with Docker's --shm-size, or lower batch_size or num_workers",
        )
    np.concatenate(parts, out=buffer.host())
    return buffer.storage


def _write_to_block(parts: Sequence[Ndarray], nbytes: int) -> InBlock:
    """Write `parts` to a free block. Raise OSError if there is none, or this system has none."""
    header, size = len(_FREE), len(_FREE) + nbytes
    with _CHOOSING:
        path = next((p for p, block in _BLOCKS.items() if block[:header] == _FREE), None)
        block = _BLOCKS[path := path or _new_block()]
        if not size <= len(block) <= 2 * size:
            block.resize(size)
        block[:header] = ticket = time.time_ns().to_bytes(header, "little")
    block.seek(header)
    for part in parts:
        block.write(part.data)
    return InBlock(path, ticket)


def _new_block() -> str:
    os.readlink(f"/proc/{os.getppid()}/cwd")  # this fails where processes may not look at others
    create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Python lacks it in `os`
    if len(_BLOCKS) == _MOST_BLOCKS or create is None:
        raise OSError
    descriptor = create(b"tdict", 1)  # the flag closes it on exec
    path = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
    os.ftruncate(descriptor, len(_FREE))
    _BLOCKS[path] = mmap.mmap(descriptor, 0)
    return path


def receive(parcel: Parcel, targets: Sequence[Ndarray]) -> None:
    """Copy the parts of `parcel` to `targets`, which have their sizes. This works only once."""
    if isinstance(parcel, OSError):
        raise parcel
    if isinstance(parcel, InBlock):
        try:
            return _read_block(parcel, targets)
        except (FileNotFoundError, PermissionError, ProcessLookupError) as error:
            raise RuntimeError("the DataLoader worker that sent this batch has ended") from error
    data = np.frombuffer(parcel, np.uint8) if isinstance(parcel, bytes) else Buffer(parcel).host()
    for target, start in zip(targets, accumulate(map(len, targets), initial=0), strict=False):
        target[:] = data[start : start + len(target)]


def _read_block(parcel: InBlock, targets: Sequence[Ndarray]) -> None:
    with open(parcel.path, "r+b") as file:
        if file.read(len(_FREE)) != parcel.ticket:
            raise OSError("this message from a DataLoader worker has been received already")
        for target in targets:
            file.readinto(target.data)
        os.pwrite(file.fileno(), _FREE, 0)
