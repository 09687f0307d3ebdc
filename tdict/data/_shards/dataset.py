"""The public `ShardedDataset`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final, Generic, SupportsIndex, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import Self, TypeVar

from ..._arrays.backend import Array
from ..._arrays.reductions import Reduction
from ..._arrays.torch_private import COLLATES
from ..._batch import Key, NestedBatch
from ..._inspect.summary import Summary
from ..._kinds.ragged.array import CAT_ON_CLASS, ClassOnly
from ..._ops.keys import select
from ..._ops.rows import GatheredRows
from ..._ops.take import take
from ..._ops.windows import Ends, Offsets
from ..._tree.coerce import as_path
from ..._tree.values import describe
from ..._tree.walk import leaves
from .._arguments import batch_class
from . import scanning
from .folder import Files, find_shards
from .selection import as_index, blocks_of, joined, row_numbers
from .table import Table, concatenate_tables, dump, restore

B = TypeVar("B", bound=NestedBatch, default=NestedBatch)
D = TypeVar("D", bound="ShardedDataset[Any]")
RowNumbers = slice | Sequence[int] | Array

# Iterating reads this many rows at a time.
_ROWS_AT_ONCE: Final = 64


class ShardedDataset(Dataset[B], Generic[B]):
    """The rows of many files, as one torch `Dataset`.

    The files are ordered by name, so `worker10` comes before `worker2`. Opening reads and compares
    their headers. It cannot know of a writer that never started.

    - In a `DataLoader`, each minibatch is read at once. A pickle of the dataset holds the paths
      and no rows, so workers do not copy the data.
    - `subset`, `cat` and `|` give datasets that read as quickly, and compose again.
    - A constant that differs between shards becomes a list column.
    - A subclass that overrides `__getitem__` is asked for one row at a time, as torch's datasets
      are, and cannot be composed. Prefer `transform`.
    - Files from `NestedBatch.save` are shards too. In those, a list column of strings or other
      plain values is loaded a whole shard at a time. Call `to_ragged()` before saving, or leave
      such entries out of `keys`.
    - Do not change a shard while it is being read. Truncating a shard in place kills the reading
      process, as with any mapped file.
    - Random reads need a local SSD, or a file system that seeks as quickly. Mount an object
      store, or copy from it.

    Args:
        files: A folder, a file or a list of files, which `ShardWriter` or `NestedBatch.save` wrote.
            Or a dataset with no transform, to give its rows other `keys`, a `cls` or a `transform`.
        keys: The keys or paths of the entries to read. The default is all entries.
        cls: A typed class for the rows. The first row is checked against it on opening.
        partial: Whether to read the shards that are there, although a writer has not finished.
        transform: A function that gets each sample as it is read, and returns any sample. It runs
            in the loader's workers, so spawned ones need it to pickle. Several samples are joined
            by `NestedBatch.collate`. `lengths` and `summarize` describe what is stored.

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

    @overload
    def __init__(
        self,
        files: Files | ShardedDataset[Any],
        *,
        keys: Iterable[Key] | None = None,
        cls: type[B] | None = None,
        partial: bool = False,
        transform: None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: ShardedDataset[Any],
        files: Files | ShardedDataset[Any],
        *,
        keys: Iterable[Key] | None = None,
        cls: type[NestedBatch] | None = None,
        partial: bool = False,
        transform: Callable[[Any], object],
    ) -> None: ...
    def __init__(
        self,
        files: Files | ShardedDataset[Any],
        *,
        keys: Iterable[Key] | None = None,
        cls: type[NestedBatch] | None = None,
        partial: bool = False,
        transform: Callable[[Any], object] | None = None,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform takes a function of one sample, got {describe(transform)}")
        keys = [keys] if isinstance(keys, str) else keys
        paths = None if keys is None else [as_path(key) for key in keys]
        if not isinstance(files, ShardedDataset):
            table = Table.open(find_shards(files, partial=partial), paths)
        elif (table := _table_of(files)).layers:
            raise ValueError("this dataset has a transform already. Open its files without one")
        elif paths is not None:
            table = Table(select(table.tree, paths), NestedBatch)
        table = table if cls is None else table._replace(cls=batch_class(cls, "cls"))
        self._set_table(table if transform is None else table.with_transform(transform))

    def _set_table(self, table: Table) -> None:
        self._table = table
        if table.cls is not NestedBatch:  # the last row may have another constant than the first
            table.stored(range(0, table.count, max(table.count - 1, 1)))

    def _with_table(self, table: Table) -> Self:
        """Return a dataset of this class, with these attributes, that has other contents."""
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        result._set_table(table)
        return result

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
        return self._table.count

    def __repr__(self) -> str:
        keys = [".".join(path) for path, _ in leaves(self._table.tree)]
        return f"ShardedDataset({self._title()}, keys={keys})"

    def _title(self) -> str:
        chains = {selection.chain for selection in self._table.selections()}
        shards = {file.path for chain in chains for file in chain.sources}
        return f"{len(self)} rows in {len(shards)} shards"

    def __getitem__(self, index: SupportsIndex | RowNumbers) -> B:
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
        table = self._table
        if type(index) is slice:
            return cast(B, scanning.read_rows(table, range(table.count)[index]))
        if (rows := row_numbers(index, table.count)).ndim:
            return cast(B, scanning.read_rows(table, rows))
        return cast(
            B, table.samples(rows[None])[0] if table.layers else take(table.stored(rows[None]), 0)
        )

    def __getitems__(self, indices: Sequence[int]) -> Sequence[B]:
        """Read a whole minibatch at once. The DataLoader calls this in place of `__getitem__`."""
        if len(indices) and type(indices[0]) is list:  # type: ignore[comparison-overlap]
            raise TypeError("the sampler yields lists. Pass it to the DataLoader as batch_sampler=")
        if self._reads_by_row():
            return [self[i] for i in indices]
        if self._table.layers:
            samples = self._table.samples(row_numbers(indices, len(self)))
            return cast(list[B], [_Sample(s) if type(s) is dict else s for s in samples])
        return GatheredRows(self[indices])

    def __iter__(self) -> Iterator[B]:
        """Iterate over the rows in order.

        Yields:
            Each row, as a sample.

        Examples:
            >>> NestedBatch(x=torch.arange(3)).save("a.safetensors")
            >>> [int(row["x"]) for row in ShardedDataset(["a.safetensors"])]
            [0, 1, 2]
        """
        for rows in blocks_of(len(self), _ROWS_AT_ONCE):
            if self._reads_by_row():
                yield from (self[row] for row in rows)
            elif self._table.layers:
                yield from cast(list[B], self._table.samples(np.asarray(rows)))
            else:
                yield from self[rows.start : rows.stop].unbind()

    def subset(self, index: RowNumbers) -> Self:
        """Return a dataset of some of the rows. It reads nothing, and takes 4 bytes a row.

        Args:
            index: Row numbers, which may repeat, a mask with a flag for each row, or a slice.

        Returns:
            A dataset with those rows, in that order.

        Raises:
            IndexError: A row does not exist, or the mask has another length.
            TypeError: `index` is none of those.

        Examples:
            >>> NestedBatch(x=torch.arange(5)).save("a.safetensors")
            >>> data = ShardedDataset("a.safetensors")
            >>> data.subset([4, 0, 4])[:]["x"], data.subset(slice(3, None))[:]["x"]
            (tensor([4, 0, 4]), tensor([3, 4]))
        """
        return self._with_table(_table_of(self).subset(as_index(index, len(self))))

    @staticmethod
    def cat(datasets: Iterable[D]) -> D:
        """Return a dataset with the rows of all `datasets`, in the order given.

        A constant that differs between them becomes a list column. Each row keeps its transform.
        Unless their transforms differ, the datasets must have the same entries and `cls`.

        Args:
            datasets: One or more datasets. To give one more weight, name it or a subset again.

        Returns:
            A dataset that reads a minibatch in one pass over all their shards.

        Raises:
            ValueError: There are no datasets, or they differ in their keys, dtypes or shapes.
            TypeError: An item is not a `ShardedDataset`, or their `cls` differs.

        Examples:
            >>> NestedBatch(x=torch.arange(2), source="web").save("web.safetensors")
            >>> NestedBatch(x=torch.arange(1), source="code").save("code.safetensors")
            >>> web, code = ShardedDataset("web.safetensors"), ShardedDataset("code.safetensors")
            >>> ShardedDataset.cat([web, code, code])[:]["source"]
            ['web', 'web', 'code', 'code']
        """
        if isinstance(datasets, ShardedDataset):
            raise TypeError("cat takes a list of datasets. Write ShardedDataset.cat([a, b])")
        if not (parts := list(datasets)):
            raise ValueError("cat needs at least one dataset")
        table = concatenate_tables(list(map(_table_of, parts)))
        return parts[0]._with_table(table)

    if not TYPE_CHECKING:
        cat = ClassOnly(cat, CAT_ON_CLASS)

    def __or__(self, other: ShardedDataset[Any]) -> ShardedDataset:
        """Return a dataset with the entries of both, for the same rows.

        Nested batches are merged, and where both have a key, `other` wins. Each side's transform
        sees only that side's entries, and must return a mapping.

        Args:
            other: A dataset with as many rows, in the same order.

        Returns:
            A dataset that keeps this one's `cls`, unless `other` has keys that are not its fields.

        Raises:
            ValueError: The numbers of rows differ.

        Examples:
            >>> NestedBatch(x=torch.arange(2)).save("a.safetensors")
            >>> NestedBatch(score=torch.ones(2)).save("scores.safetensors")
            >>> scored = ShardedDataset("a.safetensors") | ShardedDataset("scores.safetensors")
            >>> scored[:].to_dict()
            {'x': tensor([0, 1]), 'score': tensor([1., 1.])}
        """
        return cast(ShardedDataset, self._with_table(_table_of(self).merge(_table_of(other))))

    def lengths(self, key: Key) -> Tensor:
        """Return the length of one stored entry in each row.

        For ragged rows it reads the offsets and no values. The length of text is in UTF-8 bytes.

        Args:
            key: The entry's key or path.

        Returns:
            An `int64` tensor with one number for each row.

        Raises:
            KeyError: There is no such entry.
            TypeError: Its rows have no length.

        Examples:
            >>> NestedBatch(ids=Ragged([[1, 2, 3], [4]])).save("a.safetensors")
            >>> data = ShardedDataset("a.safetensors")
            >>> data.lengths("ids"), len(data.subset(data.lengths("ids") <= 2))
            (tensor([3, 1]), 1)
        """
        blocks = scanning.lengths_in_blocks(_table_of(self), as_path(key))
        return torch.from_numpy(joined(blocks, len(self), np.int64))

    def take_windows(
        self, rows: object, offsets: Offsets, *, ends: Ends = None, episode: Key | None = None
    ) -> NestedBatch:
        """Return some rows, with entries taken from earlier or later in their episode.

        The result is that of `NestedBatch.take_windows` on a batch of all the rows, so an episode
        may span shards. Only the windows, and the borders near them, are read.

        Args:
            rows: The base rows.
            offsets: By key or path, the steps from the base row, or a sequence of steps for all.
            ends: A stored key, or a list of them. An episode ends after a row in which any is true.
            episode: A stored key whose value changes between episodes.

        Returns:
            A copy, with a mask beside each entry that has a sequence of offsets.

        Raises:
            KeyError: A named entry is missing.
            IndexError: A base row is out of range.
            ValueError: Neither `ends` nor `episode` is given, or the data has a mask's key.

        Examples:
            >>> steps = torch.arange(4)
            >>> NestedBatch(action=steps, episode=steps // 2).save("a.safetensors")
            >>> data = ShardedDataset("a.safetensors")
            >>> data.take_windows([0, 1], {"action": range(2)}, episode="episode")["action"]
            tensor([[0, 1], [1, 1]])
        """
        return cast(
            NestedBatch, scanning.take_windows(_table_of(self), rows, offsets, ends, episode)
        )

    def reduce(self, op: Reduction, dim: int | Sequence[int] | None = None) -> B:
        """Reduce each entry over all the rows, as `NestedBatch.reduce` does, in a few megabytes.

        The entries are read one after another, so a transform runs once for each of them.

        Args:
            op: "sum", "mean", "std" (with Bessel's correction), "min", "max", "any" or "all".
            dim: For shards with several batch dimensions, those to reduce, with 0 among them.

        Returns:
            A batch without those dimensions.

        Raises:
            TypeError: An entry is not numbers, or is ragged. Open the dataset with `keys`.
            ValueError: "min" or "max" has no rows, or an integer sum does not fit 64 bits.

        Examples:
            >>> NestedBatch(x=torch.tensor([1.0, 3.0])).save("a.safetensors")
            >>> ShardedDataset("a.safetensors").reduce("mean")["x"]
            tensor(2.)
        """
        return cast(B, scanning.reduce(_table_of(self), op, dim))

    def summarize(self, rows: int = 3, *, read_all: bool = False) -> Summary:
        """Return a report on the stored values, as `NestedBatch.summarize` does.

        Args:
            rows: How many of the first rows to show.
            read_all: Whether to read every row. Otherwise about 130 MB are read, as evenly spaced
                runs of rows. The entries are then marked `*`, and their sizes are estimates.

        Returns:
            The report. In a script, `print` it.

        Examples:
            >>> NestedBatch(x=torch.arange(3)).save("a.safetensors")
            >>> print(ShardedDataset("a.safetensors").summarize())
            ShardedDataset(3 rows in 1 shards): 1 entry, 24 B
            ...
        """
        title = f"ShardedDataset({self._title()})"
        return scanning.summarize(self._table, title, rows, read_all=read_all)

    def __getstate__(self) -> dict[str, object]:
        # `typing` adds `__orig_class__` to a `ShardedDataset[Step](...)`.
        own = {k: v for k, v in vars(self).items() if k not in ("_table", "__orig_class__")}
        return {**dump(self._table), "attributes": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"], _table=restore(state))


class _Sample(dict[object, object]):
    """A transform's dict in a `DataLoader`. By default, torch would transpose the lists in it."""

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


COLLATES[_Sample] = lambda samples, **_: NestedBatch.collate(samples)


def _table_of(data: object) -> Table:
    """Return the contents of a dataset, unless a subclass would read other rows than those."""
    if not isinstance(data, ShardedDataset):
        raise TypeError(
            f"expected a ShardedDataset, got a {type(data).__name__}. Open a path with "
            "ShardedDataset(path). Store other rows with save or a ShardWriter first"
        )
    if data._reads_by_row():
        raise TypeError(
            f"{type(data).__name__} overrides __getitem__, which this call would leave out. Move "
            "that code to a function, and pass it as transform="
        )
    return data._table
