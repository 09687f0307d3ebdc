"""Files that are mapped into memory: mapping, finding and syncing them."""

import errno
import mmap
import os
import shutil
import sys
import threading
import weakref
from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Final

import numpy as np
from torch.compiler import is_compiling

from .backend import Array, to_ndarray
from .memory import address, allocation_id, byte_strides, has_address, shared_storage

# Mapping files into memory, and finding the mapped file that an array lies in.

# Without this flag, Linux refuses a private mapping larger than memory. Python 3.13 names it.
_NO_RESERVE: Final = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_LARGE_FILE: Final = 1 << 30
_PAGES_PER_READ: Final = 1 << 20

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
    """Map the whole of an open file, and register the mapping for `file_at` to find.

    The caller may close `descriptor` afterwards. `MappedFile` describes the other arguments.
    """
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


def file_at(pointer: int) -> MappedFile | None:
    """Return the mapped file that contains the address `pointer`, or None."""
    starts, files = _files
    i = bisect_right(starts, pointer)
    file = files[i - 1]() if i else None
    return file if file is not None and pointer - file.start < len(file) else None


def has_mapped_files() -> bool:
    """Return whether this process has ever called `map_file`, even for a file now closed."""
    return bool(_files[0])


def file_of(array: Array) -> MappedFile | None:
    """Return the `MappedFile` that `array` lies in, or None. While compiling, return None."""
    if is_compiling() or not _files[0] or allocation_id(array) is not None:
        return None
    is_on_host = has_address(array) and getattr(array, "is_cpu", True)
    return file_at(address(array)) if is_on_host else None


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
    try:
        with open("/proc/self/pagemap", "rb") as table:
            for first in range(start // size, -(-stop // size), _PAGES_PER_READ):
                table.seek(first * 8)
                count = min(_PAGES_PER_READ, -(-stop // size) - first)
                # An entry's top three bits mean: in memory, swapped out, backed by the file.
                state = np.frombuffer(table.read(count * 8), np.uint64, count) >> np.uint64(61)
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
                    return self._mapping_of(path[0]), int(offset, 16) + start - first
        return None

    def _mapping_of(self, path: str) -> MappedFile:
        if path not in self._files:
            with open(path, "rb") as file:
                self._files[path] = map_file(file.fileno(), path, writes_through=False)
        return self._files[path]


# Reserving disk space for writes to mapped files, and syncing files to the disk.
#
# Space is reserved first because a write to a mapped page kills the process if the disk is full.

_UNSUPPORTED: Final = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)
_LARGE_WRITE: Final = 1 << 20
Extent = tuple[int, int]  # a half-open range of byte offsets in a file


def sync(descriptor: int) -> None:
    """Wait until the open file is on the disk. Do nothing if its filesystem cannot sync."""
    if os.name == "posix":
        import fcntl

        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def reserve_disk(parts: Iterable[tuple[Array, Sequence[Array]]]) -> None:
    """Allocate disk space for writes to mapped files, or raise OSError if the disk is too full.

    Args:
        parts: Pairs of an array and the rows that will be written to it. The rows are one index
            array for each leading dimension, or `()` for the whole array. Arrays whose writes reach
            no file are skipped.
    """
    by_file: dict[MappedFile, list[Extent]] = {}
    for array, axes in parts:
        file = file_of(array)
        if file is not None and file.writes_through and array.nbytes:
            by_file.setdefault(file, []).extend(_extents(array, axes, file))
    for file, extents in by_file.items():
        _allocate_on_disk(file, _as_pages(extents, len(file)))


def _extents(array: Array, axes: Sequence[Array], file: MappedFile) -> list[Extent]:
    """Return ranges of `file` that cover the rows of `array` that `axes` index."""
    dims = list(zip(array.shape, byte_strides(array), strict=True))
    starts, length = [address(array) - file.start], array.itemsize
    if axes:
        steps = zip(axes, dims, strict=False)
        starts = np.sum(
            [to_ndarray(a) % n * step for a, (n, step) in steps], 0, initial=starts[0]
        ).tolist()
    for size, step in sorted(dims[len(axes) :], key=lambda dim: abs(dim[1])):
        if abs(step) - length < mmap.PAGESIZE:  # no whole page fits between two extents
            starts = [start + (size - 1) * min(step, 0) for start in starts]
            length += (size - 1) * abs(step)
        else:
            starts = [start + i * step for start in starts for i in range(size)]
    return [(start, start + length) for start in starts]


def _as_pages(extents: list[Extent], size: int) -> list[Extent]:
    """Round `extents` out to whole pages of a file of `size` bytes, and merge any that touch."""
    merged: list[Extent] = []
    for start, stop in sorted(extents):
        start, stop = start - start % mmap.PAGESIZE, min(stop + -stop % mmap.PAGESIZE, size)
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    return merged


def _allocate_on_disk(file: MappedFile, extents: list[Extent]) -> None:
    """Allocate `extents` on the disk. Without `posix_fallocate`, only check the free space."""
    wanted = sum(stop - start for start, stop in extents)
    if wanted > _LARGE_WRITE:  # an allocation that is bound to fail would fill the disk first
        _check_free_space(file, wanted - _bytes_on_disk(file))
    if hasattr(os, "posix_fallocate"):
        try:
            for start, stop in extents:
                os.posix_fallocate(file.descriptor, start, stop - start)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    _check_free_space(file, min(wanted, len(file) - _bytes_on_disk(file)))


def _bytes_on_disk(file: MappedFile) -> int:
    """Return how many bytes of `file` are allocated.

    Windows does not report this, but tdict's files are not sparse there.
    """
    blocks: int | None = getattr(os.fstat(file.descriptor), "st_blocks", None)
    return len(file) if blocks is None else 512 * blocks


def _check_free_space(file: MappedFile, needed: int) -> None:
    if needed > 0 and needed > (free := shutil.disk_usage(file.descriptor).free):
        message = f"No space left: this write needs {needed} more bytes, and the disk has {free}"
        raise OSError(errno.ENOSPC, message, file.path)
