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
    """A writer that stores rows in a folder of shards, for `ShardedDataset` to read.

    The writer holds one shard in memory. A shard appears in the folder only once it is whole. Any
    number of processes may write to one folder, each with its own writer and `name`. The folder
    counts as unfinished until every writer has closed.

    Use the writer in a `with` block, which calls `close` on success. After an exception or a kill,
    the rows since the last whole shard are lost, and the folder stays unfinished.

    The first value of each entry fixes how the entry is stored:

    - A string or a list of numbers becomes `Ragged`.
    - A Python number becomes `int64`, `float32` or `bool`.
    - An array is dense, so every row must have its shape.
    - A dict becomes a nested batch, so every row must have its keys.
    - An empty list leaves the choice to the first list with items. If a whole shard has none, the
      entry is a `Ragged` of integers.
    - Any other object, such as a date, goes in a list column, which cannot hold arrays.

    Args:
        folder: The corpus's folder. It is created if it does not exist.
        name: The start of this writer's file names, as in `<name>-000000.safetensors`.
        shard_bytes: The approximate size of each shard.
        dtype: A mapping from keys to the dtypes in which to store them. Name a floating dtype if an
            entry's first value is an `int` and later ones are not.
        fill: What to store where a row lacks a key or has None, as in `NestedBatch.collate`. To
            store None itself, pass `as_list="note", fill={"note": None}`.
        as_list: Regular expressions, as in `collate`, for the entries to store as list columns,
            such as dicts whose keys vary.
        as_ragged: Regular expressions for the arrays whose lengths vary.
        resume: Whether to continue after the last whole shard of this `name`. `rows_written` then
            says how many of your rows to skip. This also adds rows to those of a finished writer,
            and starts from 0 in a new folder.

    Raises:
        FileExistsError: The folder already has this `name`, and `resume` is false. Also if a writer
            with this `name` is running, provided that the file system supports locks.
        FileNotFoundError: On a resume, one of the writer's shards is missing.
        ValueError: `name` is empty, starts with a dot or includes a folder. Also if, on a resume, a
            shard is not as the writer recorded it.

    Example:
        >>> with ShardWriter("corpus", dtype={"ids": torch.int32}) as writer:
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
        """The number of rows that have been accepted under this writer's name.

        The count includes the rows that are still in memory. After a resume, skip this many of
        your rows. Refused rows do not count, so filter your source before you skip.

        Example:
            >>> samples = [{"x": i} for i in range(5)]
            >>> with ShardWriter("corpus") as writer:
            ...     writer.extend(samples[:3])
            >>> with ShardWriter("corpus", resume=True) as writer:
            ...     writer.extend(samples[writer.rows_written :])
            >>> ShardedDataset("corpus")[:]["x"]
            tensor([0, 1, 2, 3, 4])
        """
        return sum(shard.rows for shard in self._progress.shards) + self._progress.rows

    def append(self, sample: Mapping[str, Any]) -> None:
        """Add a copy of one row.

        If any entry is refused, nothing is added, and the writer can still be used.

        Args:
            sample: A dict, or a batch that stands for one row.

        Raises:
            KeyError: The row has a new key, or lacks a key that has no `fill`.
            TypeError: A value does not fit its entry's type or dtype, or a file cannot store it.
            ValueError: An array has the wrong shape, a value is None and has no `fill`, or the
                writer is closed.
            OSError: The disk is full. The writer keeps its earlier rows, so you can free space and
                continue from `rows_written`.
            RuntimeError: Another process made the writer.

        Example:
            >>> with ShardWriter("corpus", fill={"score": 0.0}) as writer:
            ...     writer.append({"text": "a", "score": 0.5})
            ...     writer.append({"text": "b"})
            >>> ShardedDataset("corpus")[:]["score"]
            tensor([0.5000, 0.0000])
        """
        if type(sample) is not dict and not has_keys(sample):
            raise TypeError(f"expected one row, as a dict or a batch, got {describe(sample)}")
        tree, rows, nbytes, shards = self._make_room()
        tree = self._drafter.tree_for(sample, is_sample=True) if tree is None else tree
        tree, size = self._drafter.put_sample(tree, rows, sample)
        self._progress = _Progress(tree, rows + 1, nbytes + size, shards)

    def extend(self, batch: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
        """Add a copy of a batch's rows, or of each sample in an iterable.

        - If any row of a batch is refused, none is added. An iterable is added row by row, so the
          samples before a refused one stay.
        - In a batch, a list of arrays becomes `Ragged`.
        - A constant, such as one string beside the rows, is stored once. It must be the same in all
          batches.

        Args:
            batch: A batch or a dict with one batch dimension, or an iterable of samples. Convert a
                table with `NestedBatch.from_table` first.

        Raises:
            KeyError: The keys differ from those of the earlier rows, as in `append`.
            TypeError: `batch` is a table, or a value does not fit its entry's type or dtype.
            ValueError: The batch does not have exactly one batch dimension, a shape or a constant
                differs from the earlier rows, or the writer is closed.
            OSError: The disk is full. Some of the rows may have been added. Free space, and
                continue from `rows_written`.

        Example:
            >>> with ShardWriter("corpus") as writer:
            ...     writer.extend({"wave": [torch.ones(3), torch.ones(1)], "source": "mic"})
            >>> ShardedDataset("corpus")[:]
            NestedBatch(batch_size=[2])
              wave: Ragged(f32[2, *])
              source: Const('mic')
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
        """Write the last shard, and mark this writer as finished.

        A `with` block calls `close` if it ends without an exception. A second call does nothing.

        Raises:
            OSError: The disk is full. Outside a `with` block, the writer keeps its rows, so you can
                free space and call `close` again.

        Example:
            >>> writer = ShardWriter("corpus")
            >>> writer.append({"x": 1})
            >>> writer.close()
            >>> len(ShardedDataset("corpus"))
            1
        """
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
