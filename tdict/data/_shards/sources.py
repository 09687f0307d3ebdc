"""Reading ranges of bytes from many files, without keeping a descriptor open for each.

Python's `mmap` keeps one for as long as a file is mapped, so files are mapped through libc.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Final

import numpy as np

from ..._arrays.backend import Ndarray
from ..._arrays.memory import address
from ..._arrays.segments import offsets_of

# Linux allows a process 65,530 mappings by default, and each shard may split the arena in two.
_MOST_MAPPED: Final = 30_000
# In a larger corpus, read-ahead would load far more than the rows that were asked for.
_LARGE_CORPUS: Final = 1 << 30
# The zeros at the arena's end, which a wide row may run into.
_SLACK: Final = 1 << 16
_MAP_FIXED: Final = 0x10


class ShardFile:
    """A shard that is opened again for each read. Slicing it gives bytes.

    Attributes:
        path: The file.
        stamp: Its size and modification time when its header was read.
    """

    def __init__(self, path: Path, stamp: tuple[int, int]) -> None:
        self.path, self.stamp = path, stamp

    def open(self) -> BinaryIO:
        """Return the open file, after checking that its header still holds."""
        file = open(self.path, "rb")  # noqa: SIM115
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != self.stamp:
            file.close()
            raise ValueError(
                f"the shard {str(self.path)!r} has changed since the dataset was opened. Open the "
                "dataset again"
            )
        return file

    def __getitem__(self, span: slice) -> bytes:
        with self.open() as file:
            file.seek(span.start)
            return file.read(span.stop - span.start)


class Arena:
    """One range of addresses in which the shards lie end to end, so that NumPy can index them all.

    A shard is mapped over its part when it is first read. Until then the part reads as zeros.

    Attributes:
        bases: The offset of each shard in `memory`.
        memory: The whole range, as a read-only array of bytes. Freeing it unmaps the shards.
        _is_mapped: By shard, whether it has been mapped.
    """

    def __init__(self, files: Sequence[ShardFile]) -> None:
        sizes = np.array([file.stamp[0] for file in files], np.int64)
        self._files, self.bases = files, offsets_of(sizes + -sizes % mmap.PAGESIZE)
        size, self._is_mapped = int(self.bases[-1]) + _SLACK, np.zeros(len(files), bool)
        self.memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)

    def map(self, shards: Ndarray) -> None:
        """Make sure that these shards are mapped."""
        if np.count_nonzero(is_mapped := self._is_mapped[shards]) < len(shards):
            for shard in np.unique(shards[~is_mapped]).tolist():
                self._map_one(self._files[shard], int(self.bases[shard]))
                self._is_mapped[shard] = True

    def _map_one(self, shard: ShardFile, base: int) -> None:
        libc, flags = ctypes.CDLL(None, use_errno=True), mmap.MAP_SHARED | _MAP_FIXED
        libc.mmap.restype = ctypes.c_ssize_t
        part = ctypes.c_void_p(address(self.memory) + base), ctypes.c_size_t(shard.stamp[0])
        with shard.open() as file:
            if libc.mmap(*part, mmap.PROT_READ, flags, file.fileno(), ctypes.c_long(0)) == -1:
                code = ctypes.get_errno()
                raise OSError(code, f"Cannot map the shard: {os.strerror(code)}", str(shard.path))
        if len(self.memory) > _LARGE_CORPUS:
            libc.madvise(*part, mmap.MADV_RANDOM)


def arena_for(files: Sequence[ShardFile]) -> Arena | None:
    """Return an arena for `files`, or None if they must be read with system calls."""
    if sys.platform == "win32" or len(files) > _MOST_MAPPED:
        return None
    try:
        return Arena(files)
    except OSError:  # `ulimit -v` leaves too little address space
        return None
