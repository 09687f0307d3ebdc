"""Reading some rows of one entry from all shards. There is a *reader* for each layout.

A reader gathers from all shards at once, so the cost does not depend on how many there are.
"""

import ctypes
import mmap
import os
import sys
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from pathlib import Path as FilePath
from typing import Any, BinaryIO, Final, NamedTuple

import numpy as np
import torch
from torch import Size

from ..._arrays.backend import Ndarray
from ..._arrays.dtypes import NUMPY_DTYPES
from ..._arrays.memory import address
from ..._arrays.segments import Segments, gather_wide, offsets_of, pieces
from ..._join.stacking import cat
from ..._kinds.ragged import access
from ..._kinds.ragged.array import from_offsets
from ..._kinds.ragged.storage import TEXT
from ..._ops.take import take
from ..._storage.header import parse_json
from ..._storage.loading import RecordDecoder, load
from ..._storage.manifest import array_over
from ..._tree.coerce import coerce
from ..._tree.node import Node, Path, untyped
from ..._tree.walk import clone_tree, find
from .outline import Located

# Reading ranges of bytes from many files, without keeping a descriptor open for each.
#
# Python's `mmap` keeps one for as long as a file is mapped, so files are mapped through libc.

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

    def __init__(self, path: FilePath, stamp: tuple[int, int]) -> None:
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
    if sys.platform != "win32" and len(files) <= _MOST_MAPPED:
        with suppress(OSError):  # `ulimit -v` leaves too little address space
            return Arena(files)
    return None


_OFFSET_BYTES: Final = 8
# The most stored bytes of an entry that a `WholeReader` keeps loaded.
_MOST_CACHED: Final = 1 << 26


class Request(NamedTuple):
    """Runs of consecutive rows, each within one shard.

    Attributes:
        files: All the shards.
        arena: Where the runs' shards are mapped, if each run has one row. None reads the files.
        shards: The number of each run's shard.
        firsts: The number of each run's first row within its shard.
        counts: The rows in each run, or None if each has one.
        size: The batch size of the result.
    """

    files: Sequence[ShardFile]
    arena: Arena | None
    shards: Ndarray
    firsts: Ndarray
    counts: Ndarray | None
    size: Size

    def read(self, starts: Ndarray, sizes: Ndarray | int) -> Ndarray | bytearray:
        """Return a new buffer with `sizes` bytes from `starts` in each run's file, back to back."""
        if self.arena is None:
            spans = np.column_stack([self.shards, starts, starts + sizes]).tolist()
            return bytearray().join([self.files[i][start:stop] for i, start, stop in spans])
        starts = starts + self.arena.bases[self.shards]
        if isinstance(sizes, int) and sizes:
            return pieces(self.arena.memory, sizes)[starts].view(np.uint8)
        memory = self.arena.memory.data
        ranges = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        return bytearray().join([memory[start:stop] for start, stop in ranges])

    def rows(self) -> list[tuple[int, int]]:
        """Return the shard of each row, and the row's number within it."""
        counts = [1] * len(self.shards) if self.counts is None else self.counts.tolist()
        runs = zip(self.shards.tolist(), self.firsts.tolist(), counts, strict=True)
        return [(shard, row) for shard, first, n in runs for row in range(first, first + n)]


class Reader(ABC):
    """One entry of all shards.

    Attributes:
        path: The entry's path.
        _files: The shards.
        _starts: By shard, the offset of the entry's values in the file.
        _sizes: By shard, the bytes that those values take.
        _cache: By shard, what a subclass keeps from earlier reads.
    """

    def __init__(self, path: Path, files: Sequence[ShardFile], places: Sequence[Located]) -> None:
        self.path, self._files = path, files
        self._starts = np.array([place.start for place in places])
        self._sizes = np.array([place.nbytes for place in places])
        self._dtype, self._shape = places[0].form or (TEXT, ())
        self._item_bytes = prod(self._shape) * self._dtype.itemsize
        self._cache: dict[int, Any] = {}

    @abstractmethod
    def read(self, request: Request) -> object:
        """Return a copy of the rows, as an entry of a batch."""

    def _damaged(self, shard: int, cause: object) -> ValueError:
        file = str(self._files[shard].path)
        return ValueError(f"the shard {file!r} is damaged: {cause}. Restore it, or write it again")


class DenseReader(Reader):
    """Rows that all have one size."""

    def read(self, request: Request) -> object:
        size = self._item_bytes
        starts = self._starts[request.shards] + request.firsts * size
        data = request.read(starts, size if request.counts is None else request.counts * size)
        return array_over(data, self._dtype, (*request.size, *self._shape))


class RaggedReader(Reader):
    """Ragged rows or text. The offsets are read from the files too, so none are kept in memory.

    Attributes:
        _elements: By shard, the number of elements in all its rows.
        _plain_dtype: The dtype in which the arena can be viewed as these elements, or None.
    """

    def __init__(self, path: Path, files: Sequence[ShardFile], places: Sequence[Located]) -> None:
        super().__init__(path, files, places)
        self._offsets_starts = np.array([place.offsets_start for place in places])
        self._elements = np.array([place.elements for place in places])
        dtype = self._dtype = TEXT if places[0].layout == "text" else self._dtype
        is_plain = not (self._shape or (self._starts % dtype.itemsize).any())
        plain = NUMPY_DTYPES.get(dtype) if isinstance(dtype, torch.dtype) else dtype
        self._plain_dtype = plain if is_plain else None

    def spans(self, request: Request) -> tuple[Ndarray, Ndarray, Ndarray]:
        """Return the first element of each run, the one after its last, and each row's length."""
        counts = request.counts
        at = self._offsets_starts[request.shards] + _OFFSET_BYTES * request.firsts
        nbytes = _OFFSET_BYTES * (2 if counts is None else counts + 1)
        offsets = np.frombuffer(request.read(at, nbytes), np.int64)
        if counts is None:
            starts, stops = offsets[::2], offsets[1::2]
            lengths = stops - starts
        else:
            edges = offsets_of(counts + 1)
            starts, stops = offsets[edges[:-1]], offsets[edges[1:] - 1]
            lengths = np.delete(np.diff(offsets), edges[1:-1] - 1)
        is_outside = (starts < 0) | (stops > self._elements[request.shards]) | (stops < starts)
        if is_outside.any() or lengths.min(initial=0) < 0 or offsets.min(initial=0) < 0:
            shard_of_row = request.shards if counts is None else request.shards.repeat(counts)
            damaged = [*request.shards[is_outside], *shard_of_row[lengths < 0], *request.shards]
            raise self._damaged(damaged[0], "its ragged offsets are out of order")
        return starts, stops, lengths

    def read(self, request: Request) -> object:
        starts, stops, lengths = self.spans(request)
        size, at = self._item_bytes, self._starts[request.shards]
        if (arena := request.arena) is not None and self._plain_dtype is not None:
            firsts = (at + arena.bases[request.shards]) // size + starts
            source = arena.memory.view(self._plain_dtype)
            segments = Segments(firsts, firsts + lengths)
            as_tensor = self._dtype is not self._plain_dtype
            if (wide := gather_wide(source, segments, as_tensor=as_tensor)) is not None:
                return access.from_wide_rows(wide)
        data = request.read(at + starts * size, (stops - starts) * size)
        offsets = offsets_of(lengths)
        values = array_over(data, self._dtype, (int(offsets[-1]), *self._shape))
        return from_offsets(values, offsets, request.size)


class RecordsReader(RaggedReader):
    """A list column with a record of bytes for each row."""

    def read(self, request: Request) -> object:
        starts, stops, lengths = self.spans(request)
        data = request.read(self._starts[request.shards] + starts, stops - starts)
        cells: list[object] = []  # after an error it has the earlier rows, which locates the damage
        try:
            cells.extend(RecordDecoder().cells(np.frombuffer(data, np.uint8), offsets_of(lengths)))
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            shard, _ = request.rows()[len(cells)]
            raise self._damaged(shard, error) from None
        return coerce(cells, request.size)


class LinesReader(Reader):
    """A list column of format 2, with a line of JSON for each row. It caches newlines' offsets."""

    def _cell(self, shard: int, row: int) -> object:
        file, start = self._files[shard], int(self._starts[shard])
        if shard not in self._cache:
            text = np.frombuffer(file[start : start + int(self._sizes[shard])], np.uint8)
            self._cache[shard] = start + np.flatnonzero(text == ord("\n"))
        try:
            before, after = self._cache[shard][row : row + 2].tolist()
            return RecordDecoder().value(parse_json(file[before:after].rstrip(b",")), depth=2)
        except (ValueError, LookupError, TypeError) as error:
            raise self._damaged(shard, error) from None

    def read(self, request: Request) -> object:
        return coerce([self._cell(*row) for row in request.rows()], request.size)


class WholeReader(Reader):
    """An entry that can only be loaded whole, such as a list column that `save` wrote.

    It caches a batch with only this entry. The last one in the cache was used last.
    """

    def _entry_of(self, shard: int) -> Node:
        loaded: dict[int, Node] = self._cache
        if (entry := loaded.pop(shard, None)) is None:
            while loaded and self._sizes[[shard, *loaded]].sum() > _MOST_CACHED:
                loaded.pop(next(iter(loaded)), None)
            self._files[shard].open().close()
            batch = load(self._files[shard].path, mmap=False, keys=[self.path], device=None)
            entry = untyped({"": find(batch, self.path)}, find(batch, self.path[:-1])._shape)
        loaded[shard] = entry
        return entry

    def read(self, request: Request) -> object:
        shards, rows = np.array(request.rows(), np.int64).reshape(-1, 2).T
        parts = [take(self._entry_of(s), rows[shards == s]) for s in np.unique(shards).tolist()]
        joined = cat(parts) if parts else take(self._entry_of(0), slice(0))
        return clone_tree(take(joined, shards.argsort(kind="stable").argsort()))._data[""]


def reader_for(path: Path, files: Sequence[ShardFile], places: Sequence[Located]) -> Reader:
    """Return the reader for the entry at `path`, which lies at one of `places` in each file."""
    layout = places[0].layout if len({place.layout for place in places}) == 1 else "whole"
    return _READERS[layout](path, files, places)


_READERS: Final[dict[str, type[Reader]]] = {
    "dense": DenseReader,
    "ragged": RaggedReader,
    "text": RaggedReader,
    "records": RecordsReader,
    "lines": LinesReader,
    "whole": WholeReader,
}
