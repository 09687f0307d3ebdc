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
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from math import prod
from pathlib import Path as FilePath
from typing import Any, BinaryIO, Final, NamedTuple, cast

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray
from ..._arrays.kernels import are_outside
from ..._arrays.memory import address
from ..._arrays.packing import Form, nbytes_of
from ..._arrays.segments import gather_segments, offsets_of
from ..._join.stacking import cat
from ..._kinds.column import unflatten_cells
from ..._kinds.column_storage import filled, nest
from ..._kinds.ragged.array import checked_offsets, from_offsets
from ..._kinds.ragged.storage import TEXT
from ..._ops.sampling import entry_lengths
from ..._ops.take import take
from ..._storage.header import parse_json
from ..._storage.loading import DAMAGE, RecordDecoder, load
from ..._storage.manifest import array_over
from ..._tree.coerce import coerce
from ..._tree.node import Node, Path, untyped
from ..._tree.values import clone_value, same, unwrap
from ..._tree.walk import clone_tree, find
from .outline import Located, read_outline

# Reading ranges of bytes from many files, without keeping a descriptor open for each.
#
# Python's `mmap` keeps one for as long as a file is mapped, so files are mapped through libc.

# Linux allows a process 65,530 mappings by default, and each shard may split an arena in two.
_MOST_MAPPED: Final = 30_000
# The address of each shard that this process has mapped, in any arena.
_MAPPED: Final[set[int]] = set()
_MAP_FIXED: Final = 0x10
# A checksum covers a page from each of this many parts of a shard.
_CHECKED_PARTS: Final = 4
_PAGE: Final = 4096


class ShardFile:
    """A shard that is opened again for each read. Slicing it gives bytes.

    Attributes:
        path: The file.
        tree: Its entries, or those at `keys`, as `read_outline` gives them.
        size: Its rows and bytes.
        rows: The first of those.
        stamp: Its size and modification time when its header was read.
        identity: A key that is the same if the same file was opened again.
    """

    def __init__(self, path: FilePath, keys: Sequence[Path] | None) -> None:
        try:
            self.tree, self.size, modified = read_outline(path, keys)
        except KeyError as error:
            raise KeyError(f"in the shard {str(path)!r}: {error.args[0]}") from None
        self.path, self.rows, self.stamp = path, self.size.rows, (self.size.nbytes, modified)
        self.identity = path, self.stamp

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
        is_large: Whether it is too large to stay in memory. Read-ahead would then load far more
            than the rows that were asked for, and lose it again.
        _is_mapped: By shard, whether it has been mapped.
        _addresses: This arena's part of `_MAPPED`.
    """

    def __init__(self, files: Sequence[ShardFile]) -> None:
        sizes = np.array([file.stamp[0] for file in files], np.int64)
        self._files, self.bases = files, offsets_of(sizes + -sizes % mmap.PAGESIZE)
        size, self._is_mapped = int(self.bases[-1]) + mmap.PAGESIZE, np.zeros(len(files), bool)
        self._range = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.memory = np.frombuffer(self._range, np.uint8)
        self.is_large = size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
        self._addresses: set[int] = set()
        weakref.finalize(self, _MAPPED.difference_update, self._addresses)

    def map(self, shards: Ndarray) -> bool:
        """Map those of `shards` that are not mapped yet. Return whether they all are now."""
        if len(self._addresses) < len(self._files):
            for shard in set(shards[~self._is_mapped[shards]].tolist()):
                start = address(self.memory) + int(self.bases[shard])
                if len(_MAPPED) >= _MOST_MAPPED or not self._map_one(self._files[shard], start):
                    return False
                self._is_mapped[shard] = True
                self._addresses.add(start)
                _MAPPED.add(start)
        return True

    def spans(
        self, shards: Ndarray, starts: Ndarray, sizes: Ndarray | int
    ) -> tuple[Ndarray, Ndarray]:
        """Return the bounds in `memory` of `sizes` bytes from `starts` in each of `shards`."""
        starts = starts + self.bases[shards]
        stops = starts + sizes
        if self.is_large:  # or each page would be fetched alone
            firsts = starts - starts % mmap.PAGESIZE
            for first, size in zip(firsts.tolist(), (stops - firsts).tolist(), strict=True):
                self._range.madvise(mmap.MADV_WILLNEED, first, size)
        return starts, stops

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
        if self.is_large:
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

    def parts(self, starts: Ndarray, sizes: Ndarray | int) -> Sequence[bytes | memoryview]:
        """Return `sizes` bytes from `starts` in each run's file. They may be views of the arena."""
        if self.arena is None:
            spans = np.column_stack([self.shards, starts, starts + sizes]).tolist()
            return [self.files[i][start:stop] for i, start, stop in spans]
        starts, stops = self.arena.spans(self.shards, starts, sizes)
        memory = self.arena.memory.data
        return [memory[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]

    def read(self, starts: Ndarray, sizes: Ndarray | int) -> Ndarray:
        """Return a new array of bytes with those `parts`, back to back."""
        if (arena := self.arena) is None:
            return np.frombuffer(bytearray().join(self.parts(starts, sizes)), np.uint8)
        return gather_segments(arena.memory, *arena.spans(self.shards, starts, sizes))[0]

    def rows(self) -> list[tuple[int, int]]:
        """Return the shard of each row, and the row's number within it."""
        counts = [1] * len(self.shards) if self.counts is None else self.counts.tolist()
        runs = zip(self.shards.tolist(), self.firsts.tolist(), counts, strict=True)
        return [(shard, row) for shard, first, n in runs for row in range(first, first + n)]


class Reader(ABC):
    """One entry of all shards.

    Attributes:
        path: The entry's path.
        description: Its type in words.
        nbytes: The size of its values in all the shards.
        _files: The shards.
        _places: By shard, where the entry lies.
        _starts: By shard, the offset of the entry's values in the file.
        _sizes: By shard, the bytes that those values take.
        _cache: By shard, what a subclass keeps from earlier reads.
    """

    def __init__(self, path: Path, files: Sequence[ShardFile], places: Sequence[Located]) -> None:
        self.path, self._files, self._places = path, files, places
        self.description, self.nbytes = places[0].description, sum(p.nbytes for p in places)
        self._starts = np.array([place.start for place in places])
        self._sizes = np.array([place.nbytes for place in places])
        self._dtype, self._shape = places[0].form or (TEXT, ())
        self._item_bytes = prod(self._shape) * self._dtype.itemsize
        self._cache: dict[int, Any] = {}

    @abstractmethod
    def read(self, request: Request) -> object:
        """Return a copy of the rows, as an entry of a batch."""

    def lengths(self, request: Request) -> Ndarray:
        """Return the number of elements in each row."""
        return entry_lengths(self.read(request), request.size + self._places[0].extra, self.path)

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

    def lengths(self, request: Request) -> Ndarray:
        zero = np.zeros(1, np.int64)
        first = Request(self._files, None, zero, zero, None, Size([1]))
        return np.broadcast_to(super().lengths(first), request.size)


class RaggedReader(Reader):
    """Ragged rows or text. The offsets are read from the files too, so none are kept in memory.

    Attributes:
        _elements: By shard, the number of elements in all its rows.
    """

    def __init__(self, path: Path, files: Sequence[ShardFile], places: Sequence[Located]) -> None:
        super().__init__(path, files, places)
        self._offsets_starts = np.array([place.offsets_start for place in places])
        self._elements = np.array([place.elements for place in places])
        self._dtype = TEXT if places[0].layout == "text" else self._dtype

    def spans(self, request: Request) -> tuple[Ndarray, Ndarray, Ndarray]:
        """Return the first element of each run, the one after its last, and each row's length."""
        counts, shards = request.counts, request.shards
        at = self._offsets_starts[shards] + _OFFSET_BYTES * request.firsts
        offsets = request.read(at, _OFFSET_BYTES * (2 if counts is None else counts + 1))
        offsets = offsets.view(np.int64)
        if counts is None:
            starts, stops = row_starts, row_stops = offsets[::2], offsets[1::2]
        else:
            edges, shards = offsets_of(counts + 1), shards.repeat(counts)
            starts, stops = offsets[edges[:-1]], offsets[edges[1:] - 1]
            row_starts = np.delete(offsets, edges[1:] - 1)  # all but each run's last offset
            row_stops = np.delete(offsets, edges[:-1])  # all but its first
        if np.count_nonzero(is_bad := are_outside(row_starts, row_stops, self._elements[shards])):
            raise self._damaged(shards[is_bad][0], "its ragged offsets are out of order")
        return starts, stops, row_stops - row_starts

    def lengths(self, request: Request) -> Ndarray:
        return self.spans(request)[2]

    def read(self, request: Request) -> object:
        starts, stops, lengths = self.spans(request)
        size, at = self._item_bytes, self._starts[request.shards]
        data = request.read(at + starts * size, (stops - starts) * size)
        offsets = offsets_of(lengths)
        values = array_over(data, self._dtype, (int(offsets[-1]), *self._shape))
        return from_offsets(values, offsets, request.size)


class ListReader(Reader):
    """A list column. With extra batch dimensions, a row is a list of cells."""

    @abstractmethod
    def rows(self, request: Request) -> Iterator[object]:
        """Yield a copy of each row."""

    def read(self, request: Request) -> object:
        rows: list[object] = []  # after an error it has the earlier rows, which locates the damage
        try:
            rows.extend(self.rows(request))
            return coerce(nest(rows, request.size), request.size + self._places[0].extra)
        except DAMAGE as error:
            if str(error).startswith("the shard "):
                raise
            shard, _ = request.rows()[min(len(rows), request.size.numel() - 1)]
            raise self._damaged(shard, error) from None


class RecordsReader(ListReader):
    """A list column with a record of bytes for each row."""

    def __init__(self, path: Path, files: Sequence[ShardFile], places: Sequence[Located]) -> None:
        super().__init__(path, files, places)
        self._bytes = RaggedReader(path, files, places)

    def rows(self, request: Request) -> Iterator[object]:
        starts, stops, lengths = self._bytes.spans(request)
        parts = request.parts(self._starts[request.shards] + starts, stops - starts)
        if request.counts is not None:
            data = memoryview(b"".join(parts))
            parts = [data[start:stop] for start, stop in pairwise(offsets_of(lengths).tolist())]
        return map(RecordDecoder().cell, parts)


class FlatReader(ListReader):
    """A list column of similar arrays, or of lists of numbers. It caches the cells' offsets."""

    def rows(self, request: Request) -> Iterator[object]:
        for shard, row in request.rows():
            file, place = self._files[shard], self._places[shard]
            cells, (dtype, trailing) = prod(place.extra), cast(Form, place.form)
            if shard not in self._cache:
                end = place.offsets_start + _OFFSET_BYTES * file.rows * cells
                lengths = np.frombuffer(file[place.offsets_start : end], np.int64)
                self._cache[shard] = checked_offsets(lengths, place.elements)
            offsets = self._cache[shard][row * cells : (row + 1) * cells + 1]
            start, stop = (place.start + offsets[[0, -1]] * nbytes_of((dtype, trailing))).tolist()
            shape = (int(offsets[-1] - offsets[0]), *trailing)
            values = array_over(bytearray(file[start:stop]), dtype, shape)
            yield nest(unflatten_cells(place.value, values, np.diff(offsets)), place.extra)


class LinesReader(ListReader):
    """A list column of format 2, with a line of JSON for each row. It caches newlines' offsets."""

    def rows(self, request: Request) -> Iterator[object]:
        for shard, row in request.rows():
            file, start = self._files[shard], int(self._starts[shard])
            if shard not in self._cache:
                text = np.frombuffer(file[start : start + int(self._sizes[shard])], np.uint8)
                self._cache[shard] = start + np.flatnonzero(text == ord("\n"))
            before, after = self._cache[shard][row : row + 2].tolist()
            yield RecordDecoder().value(parse_json(file[before:after].rstrip(b",")), depth=2)


class ConstantReader(Reader):
    """A constant that all shards share."""

    def read(self, request: Request) -> object:
        return clone_value(self._places[0].value)


class MixedReader(ListReader):
    """Lists, text and constants, which the shards store in different ways or with other values.

    Attributes:
        _readers: For each layout but "constant", its reader, and by shard whether it has that one.
    """

    def __init__(self, path: Path, files: Sequence[ShardFile], places: Sequence[Located]) -> None:
        super().__init__(path, files, places)
        self.description, self._readers = "a list", []
        for layout, model in {place.layout: place for place in places}.items():
            if layout != "constant":
                alike = [place if place.layout == layout else model for place in places]
                is_own = np.array([place.layout == layout for place in places])
                self._readers.append((_READERS[layout](path, files, alike), is_own))

    def rows(self, request: Request) -> Iterator[object]:
        counts = np.ones_like(request.shards) if request.counts is None else request.counts
        rows_by_layout = {}
        for reader, is_own in self._readers:
            if (runs := is_own[request.shards]).any():
                own = request._replace(shards=request.shards[runs], firsts=request.firsts[runs])
                own = own._replace(counts=None if request.counts is None else counts[runs])
                entry = reader.read(own._replace(size=Size([int(counts[runs].sum())])))
                rows_by_layout[reader._places[0].layout] = iter(unwrap(entry))
        for shard in request.shards.repeat(counts).tolist():
            place = self._places[shard]
            if place.layout == "constant":
                yield filled(unwrap(clone_value(place.value)), place.extra)
            else:
                yield next(rows_by_layout[place.layout])


class WholeReader(Reader):
    """An entry that can only be loaded whole, such as a list of strings that `save` wrote.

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
        order = shards.argsort(kind="stable").argsort().reshape(request.size)
        return clone_tree(take(joined, order))._data[""]


def reader_for(path: Path, files: Sequence[ShardFile]) -> Reader:
    """Return the reader for the entry at `path`, on which the `files` agree."""
    places: list[Located] = [find(file.tree, path) for file in files]
    layouts, first = {place.layout for place in places}, places[0]
    has_constants = layouts == {"constant"}
    if len(layouts) > 1 or (has_constants and not all(same(first.value, p.value) for p in places)):
        return MixedReader(path, files, places)
    return _READERS[first.layout](path, files, places)


_READERS: Final[dict[str, type[Reader]]] = {
    "dense": DenseReader,
    "ragged": RaggedReader,
    "text": RaggedReader,
    "records": RecordsReader,
    "flat": FlatReader,
    "lines": LinesReader,
    "whole": WholeReader,
    "constant": ConstantReader,
}
