"""The public `ShardedDataset`, which finds the shard and the place of each row."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path as FilePath
from typing import Any, Final, Generic, SupportsIndex, cast

import numpy as np
from torch import Size
from torch.utils.data import Dataset
from typing_extensions import TypeVar

from ..._arrays.backend import Array, Ndarray
from ..._arrays.segments import offsets_of
from ..._batch import Key, NestedBatch
from ..._ops.rows import GatheredRows
from ..._ops.sampling import row_lengths
from ..._ops.shapes import reshape
from ..._ops.take import take
from ..._storage.saving import check_local
from ..._tree.coerce import as_path
from ..._tree.index import index_arrays
from ..._tree.node import Node, Path, untyped
from ..._tree.values import clone_value
from ..._tree.walk import find, leaves, rebuild
from ..._typed.rules import as_class
from .._arguments import batch_class
from .._row_checker import with_leaves
from .folder import ShardSize, check_listed, check_size, list_shards
from .outline import Located, check_agreement, read_outline
from .readers import DenseReader, RaggedReader, Reader, Request, ShardFile, arena_for, reader_for

B = TypeVar("B", bound=NestedBatch, default=NestedBatch)
Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# Iterating reads this many rows at a time.
_ROWS_AT_ONCE: Final = 64


class ShardedDataset(Dataset[B], Generic[B]):
    """The rows of many files, as one torch `Dataset`.

    The files are ordered by name, so `worker10` comes before `worker2`. Opening reads and compares
    their headers. It cannot know of a writer that never started.

    - In a `DataLoader`, each minibatch is read at once. A pickle of the dataset holds the paths
      and no rows, so workers do not copy the data.
    - A subclass that overrides `__getitem__` is asked for one row at a time instead, as torch's
      datasets are.
    - Files from `NestedBatch.save` are shards too. Their list columns are loaded a whole shard at a
      time, which makes random reads slow. Call `to_ragged()` before saving, or leave those entries
      out of `keys`.
    - Do not change a shard while it is being read. Truncating a shard in place kills the reading
      process, as with any mapped file.
    - Random reads need a local SSD, or a file system that seeks as quickly. Mount an object
      store, or copy from it.

    Args:
        files: A folder, a file or a list of files, which `ShardWriter` or `NestedBatch.save` wrote.
        keys: The keys or paths of the entries to read. The default is all entries.
        cls: A typed class for the rows. The first row is checked against it on opening.
        partial: Whether to read the shards that are there, although a writer has not finished.

    Raises:
        FileNotFoundError: A shard is missing, or the folder has no shards.
        ValueError: A writer has not finished, or a shard is truncated or damaged. Also if the
            shards differ in their keys, dtypes or shapes, or if a path has a scheme such as
            `s3://`. The error names the file.
        KeyError: A shard lacks one of `keys`.
        TypeError: The entries do not match the fields of `cls`.

    Examples:
        >>> NestedBatch(x=torch.arange(3)).save("a.safetensors")
        >>> NestedBatch(x=torch.arange(3, 5)).save("b.safetensors")
        >>> data = ShardedDataset(["a.safetensors", "b.safetensors"])
        >>> len(data), data[[4, 0]]["x"]
        (5, tensor([4, 0]))
    """

    def __init__(
        self,
        files: Files,
        *,
        keys: Iterable[Key] | None = None,
        cls: type[B] | None = None,
        partial: bool = False,
    ) -> None:
        named = [files] if isinstance(files, (str, os.PathLike)) else list(files)
        for file in named:
            check_local(file)
        if isinstance(files, (str, os.PathLike)) and os.path.isdir(files):
            paths, recorded = list_shards(FilePath(files).absolute(), partial=partial)
        else:
            paths, recorded = [FilePath(file).absolute() for file in named], {}
            check_listed(paths, partial=partial)
        keys = [keys] if isinstance(keys, str) else keys
        self._keys = None if keys is None else [as_path(key) for key in keys]
        self._class = NestedBatch if cls is None else batch_class(cls, "cls")
        self._open(sorted(paths, key=str), recorded)
        self._read(self._request_for_slice(0, min(self._count, 1)))  # checks the typed class

    def _open(self, paths: Sequence[FilePath], recorded: dict[FilePath, ShardSize]) -> None:
        """Read and compare the headers of the shards at `paths`, and make the readers."""
        files, self._sizes = [], []
        first: tuple[FilePath, Node] | None = None
        places: dict[Path, list[Located]] = {}
        for path in paths:
            try:
                tree, size, modified = read_outline(path, self._keys)
            except KeyError as error:
                raise KeyError(f"in the shard {str(path)!r}: {error.args[0]}") from None
            check_size(path, size, recorded.get(path))
            if size.rows:  # a shard with none may only have guessed its keys and dtypes
                first = first or (path, tree)
                check_agreement(first, (path, tree))
                files.append(ShardFile(path, (size.nbytes, modified)))
                self._sizes.append(size)
                for where, place in leaves(tree):
                    if isinstance(place, Located):
                        places.setdefault(where, []).append(place)
        readers = {path: reader_for(path, files, found) for path, found in places.items()}
        self._tree = untyped({}, Size([0])) if first is None else with_leaves(first[1], readers)
        self._files, self._arena = files, arena_for(files)
        self._edges = offsets_of(np.array([size.rows for size in self._sizes], np.int64))
        self._count = int(self._edges[-1])  # a subclass may give `len` another meaning

    def _reads_by_row(self) -> bool:
        """Return whether a subclass has its own `__getitem__`, which expects one row number."""
        return type(self).__getitem__ is not ShardedDataset.__getitem__

    def __len__(self) -> int:
        """Return the number of rows.

        Returns:
            The rows of all the shards together.

        Examples:
            >>> NestedBatch(x=torch.arange(3)).save("a.safetensors")
            >>> len(ShardedDataset(["a.safetensors"]))
            3
        """
        return self._count

    def __repr__(self) -> str:
        keys = [".".join(path) for path, _ in leaves(self._tree)]
        return f"ShardedDataset({len(self)} rows in {len(self._sizes)} shards, keys={keys})"

    def __getitem__(self, index: SupportsIndex | slice | Sequence[int] | Array) -> B:
        """Read the rows at `index`.

        Args:
            index: An int, a slice, a list or array of row numbers, or a boolean mask. Negative
                numbers count from the end.

        Returns:
            A batch with a copy of the rows. An int gives a sample, of batch size `()`. An array of
            row numbers gives a batch size of its own shape.

        Raises:
            IndexError: A row does not exist.
            TypeError: `index` is a key. To read a whole entry, write `data[:][key]`.

        Examples:
            >>> NestedBatch(x=torch.arange(5)).save("a.safetensors")
            >>> data = ShardedDataset(["a.safetensors"])
            >>> data[-1]["x"], data[1:3]["x"], data[[4, 0]]["x"]
            (tensor(4), tensor([1, 2]), tensor([4, 0]))
        """
        if type(index) is slice and index.step is None:
            span = range(self._count)[index]
            return self._read(self._request_for_slice(span.start, max(span.start, span.stop)))
        rows = self._row_numbers(index)
        flat = rows.reshape(-1)
        shards = self._edges[1:].searchsorted(flat, "right")
        arena = self._arena if self._arena is not None and self._arena.map(shards) else None
        firsts = flat - self._edges[shards]
        batch = self._read(Request(self._files, arena, shards, firsts, None, Size(flat.shape)))
        if rows.ndim == 1:
            return batch
        return reshape(batch, [*rows.shape, *batch._shape[1:]]) if rows.ndim else take(batch, 0)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[B]:
        """Read a whole minibatch at once. The DataLoader calls this in place of `__getitem__`."""
        if len(indices) and type(indices[0]) is list:  # type: ignore[comparison-overlap]
            raise TypeError("the sampler yields lists. Pass it to the DataLoader as batch_sampler=")
        return [self[i] for i in indices] if self._reads_by_row() else GatheredRows(self[indices])

    def __iter__(self) -> Iterator[B]:
        """Iterate over the rows in order.

        Yields:
            Each row, as a sample.

        Examples:
            >>> NestedBatch(x=torch.arange(3)).save("a.safetensors")
            >>> [int(row["x"]) for row in ShardedDataset(["a.safetensors"])]
            [0, 1, 2]
        """
        for start in range(0, len(self), _ROWS_AT_ONCE):
            span = slice(start, start + _ROWS_AT_ONCE)
            by_row = (self[row] for row in range(len(self))[span])
            yield from by_row if self._reads_by_row() else self[span].unbind()

    def _row_numbers(self, index: object) -> Ndarray:
        """Return `index` as checked row numbers, counted from 0."""
        if isinstance(index, str):
            raise TypeError(f"a dataset is indexed by rows. For an entry, write data[:][{index!r}]")
        if type(index) in (int, np.ndarray) or (type(index) is list and index):
            rows = np.asarray(index)
            is_plain = rows.dtype == np.int64 and rows.size
            if is_plain and rows.view(np.uint64).max() < self._count:  # negatives become huge
                return rows
        return index_arrays(untyped({}, Size([self._count])), index)[0]

    def _request_for_slice(self, start: int, stop: int) -> Request:
        """Return a run for each shard. They are not read through mappings, to get read-ahead."""
        edges = self._edges.clip(start, stop)
        shards = np.flatnonzero(counts := np.diff(edges))
        firsts = edges[shards] - self._edges[shards]
        return Request(self._files, None, shards, firsts, counts[shards], Size([stop - start]))

    def _read(self, request: Request) -> B:
        def read(entry: object) -> object:
            return entry.read(request) if isinstance(entry, Reader) else clone_value(entry)

        batch = rebuild(self._tree, read, shape=request.size + self._tree._shape[1:])
        return cast(B, as_class(self._class, batch, "loaded"))

    def _lengths_by_shard(self, path: Path) -> Iterator[Ndarray]:
        """Yield the length of the entry at `path` in each row, one shard at a time."""
        entry = find(self._tree, path) if self._count else None
        for start, stop in zip(self._edges[:-1].tolist(), self._edges[1:].tolist(), strict=True):
            end = start + 1 if type(entry) is DenseReader else stop  # dense rows are all as long
            request = self._request_for_slice(start, end)
            if type(entry) is RaggedReader:  # the records of a list column have other lengths
                yield entry.spans(request)[2]
            else:
                yield np.broadcast_to(row_lengths(self._read(request), path), stop - start)

    def __getstate__(self) -> dict[str, object]:
        own = {key: value for key, value in vars(self).items() if key not in _PRIVATE}
        shards = zip(self._files, self._sizes, strict=True)
        sizes = [[str(file.path), *size] for file, size in shards]
        files = {"shards": sizes, "checksums": [file.checksum() for file in self._files]}
        return {**files, "keys": self._keys, "cls": self._class, "attributes": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"], _keys=state["keys"], _class=state["cls"])
        sizes = [(FilePath(path), ShardSize(*size)) for path, *size in state["shards"]]
        self._open([path for path, _ in sizes], dict(sizes))
        for file, checksum in zip(self._files, state.get("checksums", ()), strict=False):
            if file.checksum() != checksum:
                # Reading it raises. An error here would only end a worker, with no message.
                file.stamp = (file.stamp[0], -1)


# What a pickle leaves out. `typing` adds `__orig_class__` to a `ShardedDataset[Step](...)`.
_OPENED: Final = ("_sizes", "_tree", "_files", "_arena", "_edges", "_count")
_PRIVATE: Final = ("_keys", "_class", "__orig_class__", *_OPENED)
