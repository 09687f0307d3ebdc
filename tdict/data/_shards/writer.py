"""The public `ShardWriter`, which decides when a shard is full and writes it."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import Self

from ..._join.casts import Dtypes
from ..._join.fill import Fills
from ..._join.filters import Patterns
from ..._storage import loading, saving
from ..._storage.saving import FilePath
from ..._tree.coerce import as_batch, require_rows
from ..._tree.node import Node
from ..._tree.values import describe, entries_of, has_keys
from .._arguments import at_least
from .draft import Drafter, as_shard
from .folder import ShardSize, WriterFiles, check_size
from .outline import read_outline


class _Progress(NamedTuple):
    """What a writer has accepted. It is replaced whole, so Ctrl-C cannot leave half a row counted.

    Attributes:
        tree: The columns of the unwritten rows, or None before the first row.
        rows: The number of unwritten rows.
        nbytes: Their size in a shard.
        shards: The size of each shard that has been written.
    """

    tree: Node | None
    rows: int
    nbytes: int
    shards: list[ShardSize]


class ShardWriter:
    """Writes rows to `folder`, as files of about `shard_bytes` each, and holds one in memory.

    Any number of processes may write to one folder, each under its own `name`. The folder counts as
    unfinished until every writer has closed. After a kill or an exception, `resume=True` goes on
    after the last whole shard, and `rows_written` says how many rows to skip.

    The first value of each entry fixes its type. Strings and lists of numbers become `Ragged`, and
    arrays are dense unless `as_ragged` names them. `dtype`, `fill`, `as_list` and `as_ragged` are
    as in `NestedBatch.collate`.

    >>> with ShardWriter("corpus") as writer:
    ...     writer.append({"ids": [5, 6, 7], "text": "a b c"})
    ...     writer.extend({"ids": [[8], [9, 9]], "text": ["d", "e e"]})
    >>> ShardedDataset("corpus")[[2, 0]]["ids"].tolist()
    [[9, 9], [5, 6, 7]]
    """

    def __init__(
        self,
        folder: FilePath,
        name: str = "shard",
        *,
        shard_bytes: int = 256_000_000,
        dtype: Dtypes = None,
        fill: Fills = None,
        as_list: Patterns = None,
        as_ragged: Patterns = None,
        resume: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name or name[0] == "." or Path(name).name != name:
            raise ValueError(f"name starts the names of the files, as in 'worker0', got {name!r}")
        self._shard_bytes = at_least(1, shard_bytes, "shard_bytes")
        self._drafter = Drafter(dtype, fill, as_list, as_ragged)
        self._files, self._process = WriterFiles(Path(folder).absolute(), name), os.getpid()
        was_finished = self._files.record.exists() and not self._files.marker.exists()
        self._marker = self._files.lock(resume=resume)
        try:
            self._progress = self._earlier_progress()
        except BaseException:
            self._marker.close()
            if was_finished:
                self._files.marker.unlink()
            raise

    def _earlier_progress(self) -> _Progress:
        files = self._files
        files.delete_temporary_files()
        paths, recorded = files.shards(os.listdir(files.folder)), files.recorded()
        sizes = [read_outline(path, None).size for path in paths]
        for path, size in zip(paths, sizes, strict=True):
            check_size(path, size, recorded.get(path))
        last = loading.load(paths[-1], mmap=True, keys=None, device=None) if paths else None
        return _Progress(None if last is None else self._drafter.tree_like(last), 0, 0, sizes)

    @property
    def rows_written(self) -> int:
        """The number of rows under this name so far. After a resume, skip that many of yours."""
        return sum(shard.rows for shard in self._progress.shards) + self._progress.rows

    def append(self, sample: Mapping[str, Any]) -> None:
        """Add a copy of one row. If any of its entries is refused, nothing is added."""
        if type(sample) is not dict and not has_keys(sample):
            raise TypeError(f"expected one row, as a dict or a batch, got {describe(sample)}")
        tree, rows, nbytes, shards = self._make_room()
        tree = self._drafter.tree_for(sample, is_sample=True) if tree is None else tree
        tree, size = self._drafter.put_sample(tree, rows, sample)
        self._progress = _Progress(tree, rows + 1, nbytes + size, shards)

    def extend(self, batch: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
        """Add a copy of a batch's rows, or of each sample in an iterable.

        If any row of a batch is refused, none is added. An iterable is added row by row.
        """
        if hasattr(batch, "columns") and not has_keys(batch):
            raise TypeError(f"expected a batch, got {describe(batch)}. Use NestedBatch.from_table")
        if not has_keys(batch) or type(batch) is tuple:
            for sample in batch:
                self.append(sample)  # type: ignore[arg-type]
            return
        tree, rows, nbytes, shards = self._make_room()
        if not entries_of(batch) or not (count := require_rows(node := as_batch(batch))):
            return
        if len(node._shape) > 1:
            raise ValueError(
                f"expected one batch dimension, got batch size {tuple(node._shape)}. Call "
                "flatten() on the batch, or with_batch_size() to keep only the first"
            )
        tree = self._drafter.tree_for(node, is_sample=False) if tree is None else tree
        tree, columns, total = self._drafter.check_batch(
            tree, rows, node, self._shard_bytes - nbytes
        )
        start = 0
        while start < count:
            _, rows, nbytes, shards = self._make_room()
            stop = min(int(total.searchsorted(total[start] + self._shard_bytes - nbytes)), count)
            for column, checked in columns:
                column.put(rows, checked, start, stop)
            nbytes += int(total[stop] - total[start])
            self._progress, start = _Progress(tree, rows + stop - start, nbytes, shards), stop

    def _make_room(self) -> _Progress:
        """Write the shard if it is full. That comes first, so a failure adds no row."""
        self._check_open()
        if self._progress.nbytes >= self._shard_bytes:
            self._write_shard()
        return self._progress

    def _check_open(self) -> None:
        if self._marker.closed:
            raise ValueError("the writer is closed. To add rows, make another with resume=True")
        if os.getpid() != self._process:
            raise RuntimeError(
                "a writer belongs to one process. Make one in each, with its own name"
            )

    def _write_shard(self) -> None:
        tree, rows, _, shards = self._progress
        assert tree is not None
        tree, path = self._drafter.settle_all(tree, rows), self._files.shard(len(shards))
        try:
            saving.save(as_shard(tree, rows), path, self._files.name)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they view the columns, which must grow
            if isinstance(error, OSError) and error.errno and not error.filename:
                error.filename = str(path)
            raise
        self._progress = _Progress(tree, 0, 0, [*shards, ShardSize(rows, path.stat().st_size)])

    def close(self) -> None:
        """Write the last shard, and mark this writer as finished. `with` calls it on success."""
        if self._marker.closed:
            return
        self._check_open()
        if self._progress.rows:
            self._write_shard()
        self._files.write_record(self._progress.shards)
        self._progress = self._progress._replace(tree=None)
        self._marker.close()
        self._files.marker.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        try:
            if error_type is None:
                self.close()
        finally:
            self._marker.close()
            self._progress = _Progress(None, 0, 0, self._progress.shards)
