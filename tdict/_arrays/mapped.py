"""Files mapped into memory, and which of them an array lives in."""

import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Final

import numpy as np
import torch

from .libraries import Array
from .memory import address, has_address, shared_storage, span

# Without it Linux refuses a private mapping that is larger than memory. Named from Python 3.13.
_NO_RESERVE: Final = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_LARGE_FILE: Final = 1 << 30
_PAGES_PER_READ: Final = 1 << 20

OPEN_FILES: Final[set["weakref.ref[MappedFile]"]] = set()


class MappedFile(mmap.mmap):
    """A whole file, always writable, so that no write can fault. Its arrays keep it open."""

    descriptor: int
    writes_through: bool
    start: int


def map_file(descriptor: int, writes_through: bool) -> MappedFile:
    if writes_through or not _NO_RESERVE:
        access = mmap.ACCESS_WRITE if writes_through else mmap.ACCESS_COPY
        file = MappedFile(descriptor, 0, access=access)
    else:
        file = MappedFile(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if len(file) > _LARGE_FILE and hasattr(mmap, "MADV_RANDOM"):
        file.madvise(mmap.MADV_RANDOM)  # read-ahead would load megabytes for each sampled row
    file.descriptor = os.dup(descriptor)
    weakref.finalize(file, os.close, file.descriptor)
    file.writes_through = writes_through
    file.start = address(np.frombuffer(file, np.uint8))
    OPEN_FILES.add(weakref.ref(file, OPEN_FILES.discard))
    return file


def file_of(array: Array) -> MappedFile | None:
    if not (has_open_files() and has_address(array) and getattr(array, "is_cpu", True)):
        return None
    first = address(array)
    files = (ref() for ref in OPEN_FILES.copy())  # another thread may be opening one
    return next((f for f in files if f is not None and 0 <= first - f.start < len(f)), None)


def reserve(file: MappedFile, spans: Iterable[tuple[int, int]]) -> None:
    """Claim disk space for ranges of addresses. A full disk is then an OSError, not a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        for start, stop in spans:
            if stop > start:
                first = (start - file.start) // mmap.PAGESIZE * mmap.PAGESIZE
                last = min(-(-(stop - file.start) // mmap.PAGESIZE) * mmap.PAGESIZE, len(file))
                os.posix_fallocate(file.descriptor, first, last - first)


def changed_pages(file: MappedFile, start: int, stop: int) -> dict[int, bytes] | None:
    """By offset, the pages of a private mapping that differ from the file. None if unknown."""
    size = mmap.PAGESIZE
    pages = {}
    try:
        with open("/proc/self/pagemap", "rb") as table:
            for first in range(start // size, -(-stop // size), _PAGES_PER_READ):
                table.seek(first * 8)
                count = min(_PAGES_PER_READ, -(-stop // size) - first)
                # The top three bits say: in memory, swapped out, backed by the file.
                state = np.frombuffer(table.read(count * 8), np.uint64, count) >> np.uint64(61)
                for page in np.flatnonzero((state == 0b100) | (state == 0b010)).tolist():
                    offset = (first + page) * size - file.start
                    pages[offset] = file[offset : offset + size]
    except (OSError, ValueError):
        return None
    return pages


def is_file_backed(array: Array) -> bool:
    return (isinstance(array, np.memmap) and array.filename is not None) or bool(file_of(array))


def is_external(array: Array) -> bool:
    """Whether a write to the array may be seen outside this process."""
    file = file_of(array)
    return (
        file.writes_through if file else is_file_backed(array) or shared_storage(array) is not None
    )


def has_open_files() -> bool:
    return not torch.compiler.is_dynamo_compiling() and bool(OPEN_FILES)


def reserve_disk(target: Array, indices: Iterable[tuple[Any, ...]]) -> None:
    """If `target` writes through to a file, make room there for its parts at `indices`."""
    file = file_of(target)
    if file is not None and file.writes_through:
        reserve(file, (span(target[(*index, ...)]) for index in indices))
