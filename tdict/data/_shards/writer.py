"""The public `ShardWriter`, which decides when a shard is full and writes it."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Size
from typing_extensions import Self

from ..._join.names import NameList
from ..._join.options import Dtypes, Fills
from ..._storage import loading, saving
from ..._storage.saving import FilePath, check_local
from ..._tree.coerce import as_batch, require_rows
from ..._tree.node import NO_ROWS, Node
from ..._tree.values import describe, entries_of, has_keys
from ..._tree.walk import leaves
from .._arguments import at_least
from .._row_checker import Checked, RowChecker
from .draft import Draft
from .folder import ShardSize, WriterFiles, check_size
from .outline import read_outline


class _Progress(NamedTuple):
    """What a writer has accepted. It is replaced whole, so Ctrl-C cannot leave half a row counted.

    Attributes:
        draft: The rows that are not written yet, or None before the first row.
        shards: The size of each shard that has been written.
    """

    draft: Draft | None
    shards: list[ShardSize]


class ShardWriter:
    """A writer that stores rows in a folder of shards, for `ShardedDataset` to read.

    The writer holds one shard in memory. A shard appears in the folder only once it is whole. Any
    number of processes may write to one folder, each with its own writer and `name`. Threads may
    share a writer. The folder counts as unfinished until every writer has closed.

    Use the writer in a `with` block, which calls `close` on success. After an exception or a kill,
    the rows since the last whole shard are lost, and the folder stays unfinished.

    The first value of each entry fixes how the entry is stored:

    - A string or a list of numbers becomes `Ragged`.
    - A Python number becomes `int64`, `float32` or `bool`. The entry widens when a later number
      does not fit, as a float after an `int`, until the first shard is written.
    - An array is dense, so every row must have its shape.
    - A dict becomes a nested batch, so every row must have its keys.
    - An empty list leaves the choice to the first list with items. If a whole shard has none, the
      entry is a `Ragged` of integers.
    - Any other object, such as a date, `bytes` or a list of those, goes in a list column.

    Args:
        folder: The corpus's folder. It is created if it does not exist.
        name: The start of this writer's file names, as in `<name>-000000.safetensors`.
        shard_bytes: The approximate size of each shard.
        dtype: A mapping from keys to the dtypes in which to store them. Name a floating dtype if an
            entry may have only ints in the first shard.
        fill: What to store where a row lacks a key or has None, as in `NestedBatch.collate`. To
            store None itself, pass `as_list="note", fill={"note": None}`.
        as_list: The entries to store as list columns, such as dicts whose keys vary. They are
            named as in `collate`.
        as_ragged: The arrays whose lengths vary.
        resume: Whether to continue after the last whole shard of this `name`. `rows_written` then
            says how many of your rows to skip. This also adds rows to those of a finished writer,
            and starts from 0 in a new folder.

    Raises:
        FileExistsError: The folder already has this `name`, and `resume` is false. Also if a writer
            with this `name` is running, provided that the file system supports locks.
        FileNotFoundError: On a resume, one of the writer's shards is missing.
        ValueError: `name` is empty, starts with a dot or includes a folder. Also if, on a resume, a
            shard is not as the writer recorded it.

    Examples:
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
        as_list: NameList = None,
        as_ragged: NameList = None,
        resume: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name or name[0] == "." or Path(name).name != name:
            raise ValueError(
                f"name is a string that starts the files' names, as 'worker0', got {name!r}"
            )
        check_local(folder)
        self._shard_bytes = min(at_least(1, shard_bytes, "shard_bytes"), 2**62)
        self._checker = RowChecker(as_list, as_ragged, fill, dtype, for_shards=True)
        self._files, self._process = WriterFiles(Path(folder).absolute(), name), os.getpid()
        self._lock = threading.RLock()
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
        sizes = [size for _, size, _ in (read_outline(path, None) for path in paths)]
        for path, size in zip(paths, sizes, strict=True):
            check_size(path, size, recorded.get(path))
        if not paths:
            return _Progress(None, [])
        last = loading.load(paths[-1], mmap=True, keys=None, device=None)
        guesses = dict(leaves(last))  # any dtype may have been one, so none rounds a large number
        return _Progress(Draft.empty(self._checker.tree_like(last, guesses)), sizes)

    @property
    def rows_written(self) -> int:
        """The number of rows that have been accepted under this writer's name.

        The count includes the rows that are still in memory. After a resume, skip this many of
        your rows. Refused rows do not count, so filter your source before you skip.

        Examples:
            >>> samples = [{"x": i} for i in range(5)]
            >>> with ShardWriter("corpus") as writer:
            ...     writer.extend(samples[:3])
            >>> with ShardWriter("corpus", resume=True) as writer:
            ...     writer.extend(samples[writer.rows_written :])
            >>> ShardedDataset("corpus")[:]["x"]
            tensor([0, 1, 2, 3, 4])
        """
        draft, shards = self._progress
        return sum(shard.rows for shard in shards) + (0 if draft is None else draft.rows)

    def append(self, sample: Mapping[str, object]) -> None:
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

        Examples:
            >>> with ShardWriter("corpus", fill={"score": 0.0}) as writer:
            ...     writer.append({"text": "a", "score": 0.5})
            ...     writer.append({"text": "b"})
            >>> ShardedDataset("corpus")[:]["score"]
            tensor([0.5000, 0.0000])
        """
        if type(sample) is not dict and not has_keys(sample):
            raise TypeError(f"expected one row, as a dict or a batch, got {describe(sample)}")
        with self._own_lock():
            draft, checked = self._check(sample, NO_ROWS)
            draft, packed = draft.converted(checked)
            self._progress = _Progress(draft.with_row(packed), self._progress.shards)

    def extend(self, batch: Mapping[str, object] | Iterable[Mapping[str, object]]) -> None:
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

        Examples:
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
        with self._own_lock():
            self._check_open()
            if not entries_of(batch) or not (count := require_rows(node := as_batch(batch))):
                return
            if len(node._shape) > 1:
                raise ValueError(
                    f"expected one batch dimension, got batch size {tuple(node._shape)}. Call "
                    "flatten() on the batch, or with_batch_size() to keep only the first"
                )
            self._add_batch(node, count)

    def _add_batch(self, batch: Node, count: int) -> None:
        """Add the `count` rows of `batch`, and write each shard that they fill."""
        before, checked = self._check(batch, Size([count]))
        draft, packed = before.converted(checked)
        sizes = draft.sizes(packed, count)
        if not self._progress.shards and draft.nbytes + sizes[-1] >= self._shard_bytes:
            # The first shard will be written, so no entry can go on waiting for a type.
            draft, packed = before.converted(self._checker.decide(checked, before.read))
            sizes = draft.sizes(packed, count)
        start = 0
        while start < count:
            if start:
                draft = self._write_shard(draft)
            room = self._shard_bytes - draft.nbytes
            stop = min(max(int(sizes.searchsorted(sizes[start] + room)), start + 1), count)
            draft, start = draft.with_rows(packed, start, stop), stop
            self._progress = _Progress(draft, self._progress.shards)

    def _own_lock(self) -> threading.RLock:
        """Return the lock, unless this is a forked process, in which it may be held for ever."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "a writer belongs to one process. Make one in each, with its own name"
            )
        return self._lock

    def _check_open(self) -> None:
        if self._marker.closed:
            raise ValueError("the writer is closed. To add rows, make another with resume=True")

    def _check(self, value: object, lead: Size) -> tuple[Draft, Checked]:
        """Return the draft and the checked rows of `value`.

        A full shard is written first, so that a failure to write it adds no row.
        """
        self._check_open()
        draft = self._progress.draft
        if draft is None:
            draft = Draft.empty(self._checker.tree_for(value, lead))
        elif draft.nbytes >= self._shard_bytes:
            draft = self._write_shard(draft)
        earlier = None if self._progress.shards else draft.read
        return draft, self._checker.check(draft.tree, value, lead, earlier)

    def _write_shard(self, draft: Draft) -> Draft:
        """Write the rows of `draft`, and return the draft of the next shard."""
        draft, _ = draft.converted(self._checker.decide(Checked(draft.tree, {}, {}), draft.read))
        shards = self._progress.shards
        path = self._files.shard(len(shards))
        try:
            saving.save(draft.as_shard(), path, self._files.name)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they view the columns, which must grow
            if isinstance(error, OSError) and error.errno and not error.filename:
                error.filename = str(path)
            raise
        emptied = draft._replace(rows=0, nbytes=0)
        self._progress = _Progress(emptied, [*shards, ShardSize(draft.rows, path.stat().st_size)])
        return emptied

    def close(self) -> None:
        """Write the last shard, and mark this writer as finished.

        A `with` block calls `close` if it ends without an exception. A second call does nothing.

        Raises:
            OSError: The disk is full. Outside a `with` block, the writer keeps its rows, so you can
                free space and call `close` again.

        Examples:
            >>> writer = ShardWriter("corpus")
            >>> writer.append({"x": 1})
            >>> writer.close()
            >>> len(ShardedDataset("corpus"))
            1
        """
        with self._own_lock():
            if self._marker.closed:
                return
            draft = self._progress.draft
            if draft is not None and draft.rows:
                self._write_shard(draft)
            self._files.write_record(self._progress.shards)
            self._release()
            self._files.marker.unlink()

    def _release(self) -> None:
        self._marker.close()
        self._progress = _Progress(None, self._progress.shards)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        if os.getpid() != self._process:  # a forked child that leaves the block wrote nothing
            return
        with self._lock:
            try:
                if error_type is None:
                    self.close()
            finally:
                self._release()
