"""Reading ranges of bytes from many files, without keeping a descriptor open for each.

Python's `mmap` keeps one for as long as a file is mapped, so files are mapped through libc.
"""

import ctypes
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Final

import numpy as np

from ..._arrays.backend import Ndarray
from ..._arrays.memory import address
from ..._arrays.segments import offsets_of

# Linux allows a process 65,530 mappings by default, and each shard may split an arena in two.
_MOST_MAPPED: Final = 30_000
# The address of each shard that this process has mapped, in any arena.
_MAPPED: Final[set[int]] = set()
# In a larger corpus, read-ahead would load far more than the rows that were asked for.
_LARGE_CORPUS: Final = 1 << 30
# The zeros at the arena's end, which a wide row may run into.
_SLACK: Final = 1 << 16
_MAP_FIXED: Final = 0x10
# A checksum covers a page from each of this many parts of a shard.
_CHECKED_PARTS: Final = 4
_PAGE: Final = 4096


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

    def checksum(self) -> int | None:
        """Return a checksum of a few pages, or None if the file has changed or gone.

        Unlike the stamp, it is the same for a copy of the file, such as another machine has.
        """
        size = self.stamp[0]
        starts = [*range(0, size, max(size // _CHECKED_PARTS, _PAGE)), max(size - _PAGE, 0)]
        try:
            return zlib.crc32(b"".join(self[start : start + _PAGE] for start in starts))
        except (OSError, ValueError):
            return None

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
        _addresses: This arena's part of `_MAPPED`.
    """

    def __init__(self, files: Sequence[ShardFile]) -> None:
        sizes = np.array([file.stamp[0] for file in files], np.int64)
        self._files, self.bases = files, offsets_of(sizes + -sizes % mmap.PAGESIZE)
        size, self._is_mapped = int(self.bases[-1]) + _SLACK, np.zeros(len(files), bool)
        self.memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
        self._addresses: list[int] = []
        weakref.finalize(self, _MAPPED.difference_update, self._addresses)

    def map(self, shards: Ndarray) -> bool:
        """Map those of `shards` that are not mapped yet. Return whether they all are now."""
        if np.count_nonzero(is_mapped := self._is_mapped[shards]) < len(shards):
            for shard in np.unique(shards[~is_mapped]).tolist():
                start = address(self.memory) + int(self.bases[shard])
                if len(_MAPPED) >= _MOST_MAPPED or not self._map_one(self._files[shard], start):
                    return False
                self._is_mapped[shard] = True
                self._addresses.append(start)
                _MAPPED.add(start)
        return True

    def _map_one(self, shard: ShardFile, start: int) -> bool:
        libc, flags = ctypes.CDLL(None), mmap.MAP_SHARED | _MAP_FIXED
        libc.mmap.restype = ctypes.c_ssize_t
        part = ctypes.c_void_p(start), ctypes.c_size_t(shard.stamp[0])
        with shard.open() as file:
            if libc.mmap(*part, mmap.PROT_READ, flags, file.fileno(), ctypes.c_long(0)) == -1:
                # A refused call may leave a hole in the arena, where other data would be put.
                zeros = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
                libc.mmap(*part, mmap.PROT_READ, zeros, -1, ctypes.c_long(0))
                return False
        if len(self.memory) > _LARGE_CORPUS:
            libc.madvise(*part, mmap.MADV_RANDOM)
        return True


def arena_for(files: Sequence[ShardFile]) -> Arena | None:
    """Return an arena for `files`, or None if they must be read with system calls."""
    if sys.platform == "win32" or len(files) > _MOST_MAPPED:
        return None
    try:
        return Arena(files)
    except OSError:  # `ulimit -v` leaves too little address space
        return None
