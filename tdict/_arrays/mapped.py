"""Files that are mapped into memory: mapping, finding and syncing them."""

import errno
import mmap
import os
import shutil
import sys
import threading
import weakref
from bisect import bisect_right, insort
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Final

import numpy as np
from torch.compiler import is_compiling

from .backend import Array
from .memory import address, allocation_id, has_address, shared_storage

# Without this flag, Linux refuses a private mapping larger than memory. Python 3.13 names it.
_NO_RESERVE: Final = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_LARGE_FILE: Final = 1 << 30
_PAGES_PER_READ: Final = 1 << 20
_PAGEMAP_ENTRY_BYTES: Final = 8
_STAT_BLOCK_BYTES: Final = 512
_UNSUPPORTED: Final = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)

# Sorted start addresses, and their files. The pair is replaced whole, so readers need no lock.
_files: tuple[list[int], list["weakref.ref[MappedFile]"]] = [], []
_FILES_LOCK: Final = threading.Lock()


class MappedFile(mmap.mmap):
    """A mapping of a whole file, which stays open as long as an array uses it.

    The mapping is always writable, so that a write to one of its arrays cannot fault.

    Attributes:
        descriptor: A duplicate of the file's descriptor, which is closed with the mapping.
        path: The file's path when it was mapped.
        writes_through: True if writes reach the file, and False if they stay in this process.
        start: The address of the first byte.
    """

    descriptor: int
    path: str
    writes_through: bool
    start: int


def map_file(descriptor: int, path: str, writes_through: bool) -> MappedFile:
    """Map the whole of an open file, and register the mapping for `file_of` to find.

    The caller may close `descriptor` afterwards. `MappedFile` describes the other arguments.
    """
    if writes_through:
        _reserve_disk(descriptor, path)
    if writes_through or not _NO_RESERVE:
        access = mmap.ACCESS_WRITE if writes_through else mmap.ACCESS_COPY
        file = MappedFile(descriptor, 0, access=access)
    else:
        file = MappedFile(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if len(file) > _LARGE_FILE and hasattr(mmap, "MADV_RANDOM"):
        file.madvise(mmap.MADV_RANDOM)  # read-ahead would load megabytes for each sampled row
    file.descriptor = os.dup(descriptor)
    weakref.finalize(file, os.close, file.descriptor)
    file.path, file.writes_through = path, writes_through
    file.start = address(np.frombuffer(file, np.uint8))
    global _files
    with _FILES_LOCK:
        files = [other for ref in _files[1] if (other := ref()) is not None]
        insort(files, file, key=attrgetter("start"))
        _files = [f.start for f in files], [weakref.ref(f) for f in files]
    return file


def _reserve_disk(descriptor: int, path: str) -> None:
    """Allocate the holes in a file, since a write to a mapped hole on a full disk is fatal.

    Raise OSError if they do not fit. Without `posix_fallocate`, only check the free space.
    """
    status = os.fstat(descriptor)
    if not hasattr(status, "st_blocks"):  # Windows, where tdict's files have no holes
        return
    needed = status.st_size - status.st_blocks * _STAT_BLOCK_BYTES
    # An allocation that is bound to fail would fill the disk first.
    if needed > (free := shutil.disk_usage(descriptor).free):
        message = f"No space left: the file needs {needed} more bytes, and the disk has {free}"
        raise OSError(errno.ENOSPC, message, path)
    if needed > 0 and hasattr(os, "posix_fallocate"):
        _if_supported(os.posix_fallocate, descriptor, 0, status.st_size)


def _if_supported(system_call: Callable[..., None], *arguments: int) -> None:
    try:
        system_call(*arguments)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def file_of(array: Array) -> MappedFile | None:
    """Return the `MappedFile` that `array` lies in, or None. While compiling, return None."""
    if is_compiling() or not _files[0] or allocation_id(array) is not None:
        return None
    if not (has_address(array) and getattr(array, "is_cpu", True)):
        return None
    starts, files = _files
    i = bisect_right(starts, pointer := address(array))
    file = files[i - 1]() if i else None
    return file if file is not None and pointer - file.start < len(file) else None


def changed_pages(file: MappedFile, start: int, stop: int) -> dict[int, bytes] | None:
    """Return the pages of a private mapping that have been written to, by offset in the file.

    Only the pages between the addresses `start` and `stop` are examined. Return None if the system
    has no readable `/proc/self/pagemap`.
    """
    addresses = _changed_addresses(start, stop)
    if addresses is None:
        return None
    return {(at := a - file.start): file[at : at + mmap.PAGESIZE] for a in addresses}


def _changed_addresses(start: int, stop: int) -> list[int] | None:
    size, addresses = mmap.PAGESIZE, []
    end_page = (stop + size - 1) // size
    try:
        with open("/proc/self/pagemap", "rb") as table:
            for first in range(start // size, end_page, _PAGES_PER_READ):
                table.seek(first * _PAGEMAP_ENTRY_BYTES)
                count = min(_PAGES_PER_READ, end_page - first)
                entries = np.frombuffer(table.read(count * _PAGEMAP_ENTRY_BYTES), np.uint64, count)
                # An entry's top three bits mean: in memory, swapped out, backed by the file.
                state = entries >> np.uint64(61)
                pages = np.flatnonzero((state == 0b100) | (state == 0b010))
                addresses += ((first + pages) * size).tolist()
    except (OSError, ValueError):
        return None
    return addresses


def is_file_backed(array: Array) -> bool:
    """Return whether `array` lies in a `MappedFile`, or is an `np.memmap` of a file."""
    return (isinstance(array, np.memmap) and array.filename is not None) or bool(file_of(array))


def is_external(array: Array) -> bool:
    """Return whether a write to `array` may be seen outside this process."""
    if file := file_of(array):
        return file.writes_through
    return is_file_backed(array) or shared_storage(array) is not None


class ForeignMappings:
    """The files that other code has mapped, such as `np.memmap`. Only Linux can list them.

    Attributes:
        _lines: The fields of each line of `/proc/self/maps`, which is read on first use.
        _files: By path, tdict's own private mapping of each file that was found.
    """

    def __init__(self) -> None:
        self._lines: list[list[str]] | None = None
        self._files: dict[str, MappedFile] = {}

    def find(self, start: int, stop: int) -> tuple[MappedFile, int] | None:
        """Return a new mapping that has the bytes between these addresses, and their offset in it.

        Return None unless they are those of a file that is still there under its name.
        """
        with suppress(OSError, ValueError):
            if self._lines is None:
                with open("/proc/self/maps", "rb") as table:
                    self._lines = [os.fsdecode(line[:-1]).split(maxsplit=5) for line in table]
            for span, access, offset, _, inode, *path in self._lines:
                first, last = (int(bound, 16) for bound in span.split("-"))
                is_inside = first <= start and stop <= last
                if is_inside and path and os.stat(path[0]).st_ino == int(inode):
                    if access.endswith("p") and _changed_addresses(start, stop) != []:
                        return None
                    if (name := path[0]) not in self._files:
                        with open(name, "rb") as file:
                            self._files[name] = map_file(file.fileno(), name, writes_through=False)
                    return self._files[name], int(offset, 16) + start - first
        return None


def sync(descriptor: int) -> None:
    """Wait until the open file is on the disk. Do nothing if its filesystem cannot sync."""
    if os.name == "posix":
        import fcntl

        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
    _if_supported(os.fsync, descriptor)
