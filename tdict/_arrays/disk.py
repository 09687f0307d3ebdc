"""Reserving disk space for writes to mapped files, and syncing files to the disk.

Space is reserved first because a write to a mapped page kills the process if the disk is full.
"""

import errno
import mmap
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Final

import numpy as np

from .backend import Array, to_ndarray
from .mapped import MappedFile, file_of
from .memory import address, byte_strides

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
