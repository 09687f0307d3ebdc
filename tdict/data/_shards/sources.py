"""Reading ranges of bytes from many files, without keeping a descriptor open for each.

Python's `mmap` keeps one for as long as a file is mapped, so files are mapped through libc.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import BinaryIO, Final

import numpy as np

# Linux allows a process 65,530 mappings by default.
_MOST_MAPPED: Final = 30_000
# In a larger corpus, read-ahead would load far more than the rows that were asked for.
_LARGE_CORPUS: Final = 1 << 30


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


Source = memoryview | ShardFile


class Sources(dict[int, Source]):
    """By a shard's number, its mapping, which is made on first use.

    Past the limits on mappings or on address space, the other shards are read with system calls.

    Attributes:
        files: The shards.
        _room: How many more bytes may be mapped.
    """

    def __init__(self, files: Sequence[ShardFile]) -> None:
        self.files, self._room = files, _address_space_to_use()
        self._is_large = sum(file.stamp[0] for file in files) > _LARGE_CORPUS

    def __missing__(self, shard: int) -> Source:
        file = self.files[shard]
        size, source = file.stamp[0], None
        if size <= self._room and len(self) < _MOST_MAPPED:
            with file.open() as opened:
                source = _map(opened.fileno(), size, is_random=self._is_large)
            self._room -= size
        return self.setdefault(shard, file if source is None else source)


def _address_space_to_use() -> float:
    """Return half of the address space that `ulimit -v` leaves, or infinity without a limit."""
    if sys.platform == "linux":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            pages = int(Path("/proc/self/statm").read_text().split()[0])
            return (limit - pages * mmap.PAGESIZE) / 2
    return float("inf")


class _Mapping:
    """A read-only mapping that NumPy can view. It is unmapped with its last view."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


@cache
def _libc() -> ctypes.CDLL:
    libc, pointer, size, number = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes, libc.madvise.argtypes = (pointer, size), (pointer, size, number)
    return libc


def _map(descriptor: int, size: int, *, is_random: bool) -> memoryview | None:
    """Map a whole file for reading. Return None if the system refuses."""
    if sys.platform == "win32":  # which has no low limit on open files
        return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        return None
    if is_random:
        _libc().madvise(address, size, mmap.MADV_RANDOM)
    return np.asarray(_Mapping(address, size)).data
