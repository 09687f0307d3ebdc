"""All that a dataset knows: its stored entries, and the transforms that make its samples.

A transform belongs to the dataset that was opened with it, and sees that dataset's entries alone.
Such a dataset is an *origin*. Origins are chained and selected just as shards are. `|` puts one
such selection, a *layer*, on top of another, and a sample is the merge of its layers' samples.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import numpy as np
from torch import Size

from ..._arrays.backend import Ndarray
from ..._kinds.column_storage import filled
from ..._kinds.constant import NONE, Const
from ..._ops.keys import merged
from ..._tree.coerce import as_batch, coerce
from ..._tree.errors import add_place
from ..._tree.node import NO_ROWS, Node, Path, build_like, untyped
from ..._tree.values import describe, is_mapping
from ..._tree.walk import find, leaves, lookup, rebuild, unbind_first
from ..._typed.rules import as_class
from .._row_checker import with_leaves
from .folder import ShardSize, check_size
from .outline import check_agreement, disagreements
from .readers import ConstantReader, ShardFile
from .selection import (
    Chain,
    Requests,
    Rows,
    Selection,
    Shards,
    Stored,
    concatenate,
    concatenate_trees,
    merge_trees,
    size_of,
)

Transform = Callable[[Any], object]
State = dict[str, Any]


class Origin:
    """Entries, the class that their samples have, and the transform of those samples, if any."""

    def __init__(self, tree: Node, cls: type[Node], transform: Transform | None) -> None:
        self.tree, self.cls, self.transform = tree, cls, transform
        self.rows, self.identity = tree._shape[0], self

    def samples(self, rows: Ndarray, whole: Node) -> list[Node]:
        """Return `rows`, not yet transformed. A constant stays one only if it is one in `whole`."""
        batch = Requests(rows).batch(self.tree)
        for path, value in list(leaves(batch)):
            reader = getattr(lookup(whole, path), "reader", None)
            if isinstance(value, Const) and not isinstance(reader, ConstantReader):
                node = find(batch, path[:-1])
                node._data[path[-1]] = coerce(filled(value.value, node._shape), node._shape)
        return unbind_first(as_class(self.cls, batch, "loaded"))


Layer = Selection[Chain[Origin]]


class Table(NamedTuple):
    """A dataset's contents.

    Attributes:
        tree: The stored entries, with a `Stored` for each leaf.
        cls: The class of its batches.
        layers: How its samples are made. There are none unless some row has a transform.
    """

    tree: Node
    cls: type[Node]
    layers: Sequence[Layer] = ()

    @classmethod
    def open(
        cls, sizes: Sequence[tuple[FilePath, ShardSize | None]], keys: Sequence[Path] | None
    ) -> Table:
        """Return all the rows of some shards. Beside each path is the size that it must have."""
        whole = Selection(shards := _open_shards(sizes, keys))
        first = shards.sources[0].tree if shards.sources else untyped({}, Size([0]))
        stored = {path: Stored.at(path, whole) for path, _ in leaves(first)}
        return cls(with_leaves(first, stored, shards.rows), Node._untyped)

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of rows."""
        return self.tree._shape[0]

    def selections(self) -> list[Selection[Shards]]:
        """Return the distinct selections of the stored entries."""
        return list(dict.fromkeys(leaf.selection for _, leaf in leaves(self.tree)))

    def checksum(self, checksum: int) -> int:
        """Return `checksum`, extended by the row numbers of any subset."""
        for selection in self.selections():
            for block in () if selection.is_whole else selection.blocks():
                checksum = zlib.crc32(block.astype("<i8").data, checksum)
        return checksum

    def stored(self, rows: Rows) -> Node:
        """Return a copy of `rows` as they are stored, with no transform."""
        return as_class(self.cls, Requests(rows).batch(self.tree), "loaded")

    def samples(self, rows: Ndarray) -> list[object]:
        """Return the transformed sample for each of `rows`."""
        by_layer = [self._samples_of(layer, rows) for layer in self.layers]
        parts = ([layer[i] for layer in by_layer if i in layer] for i in range(len(rows)))
        return list(map(_merge_samples, parts))

    def _samples_of(self, layer: Layer, rows: Ndarray) -> dict[int, object]:
        """Return the samples that `layer` has for `rows`, by their places in `rows`."""

        def transformed() -> Iterator[tuple[int, object]]:
            # In a generator, a transform's StopIteration cannot pass for the end of an epoch.
            numbers, within = layer.chain.locate(layer.at(rows))
            for number in set(numbers.tolist()):
                origin, places = layer.chain.sources[number], np.flatnonzero(numbers == number)
                samples = origin.samples(within[places], self.tree) if origin.tree._data else []
                for i, sample in zip(places.tolist(), samples, strict=False):
                    try:
                        yield i, sample if origin.transform is None else origin.transform(sample)
                    except Exception as error:
                        where = f"in the transform of row {rows[i]}"
                        if rows[i] != within[i]:
                            where += f" (row {within[i]} of the dataset that was opened)"
                        add_place(error, where, error.args, getattr(error, "__notes__", []))
                        raise

        return dict(transformed())

    def with_transform(self, transform: Transform | None) -> Table:
        """Return these stored entries as one origin."""
        return self._replace(layers=[Selection(Chain([Origin(self.tree, self.cls, transform)]))])

    def _own_layers(self) -> Sequence[Layer]:
        return self.layers or self.with_transform(None).layers

    def subset(self, index: slice | Ndarray) -> Table:
        """Return the rows at a result of `as_index`."""
        subsets = {selection: selection.subset(index) for selection in self.selections()}
        new = {path: Stored(subsets[old.selection], old.reader) for path, old in leaves(self.tree)}
        layers = [layer.subset(index) for layer in self.layers]
        return Table(with_leaves(self.tree, new, size_of(index, self.count)), self.cls, layers)

    def merge(self, other: Table) -> Table:
        """Return the entries of both. As in a batch, the class stays unless it gains keys."""
        schema, tree = self.cls._schema, merge_trees(self.tree, other.tree)
        has_fields = schema is None or other.tree._data.keys() <= schema.fields.keys()
        layers = [*self._own_layers(), *other._own_layers()] if self.layers or other.layers else []
        return Table(tree, self.cls if has_fields else Node._untyped, layers)


def _open_shards(
    sizes: Sequence[tuple[FilePath, ShardSize | None]], keys: Sequence[Path] | None
) -> Shards:
    files: list[ShardFile] = []
    for path, recorded in sizes:
        check_size(path, (file := ShardFile(path, keys)).size, recorded)
        if file.rows:  # a shard with none may only have guessed its keys and dtypes
            files.append(file)
            first = repr(files[0].path.name), files[0].tree
            check_agreement(first, (f"the shard {str(path)!r}", file.tree))
    return Shards(files)


def _merge_samples(samples: Sequence[object]) -> object:
    if len(samples) == 1:
        return samples[0]
    result = untyped({}, NO_ROWS)
    for sample in samples:
        if not is_mapping(sample):
            raise TypeError(
                f"| joins by key, but a transform returned {describe(sample)}. Return a dict"
            )
        result = merged(result, as_batch(sample, NO_ROWS))
    return result


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return the rows of all `tables`, or raise if they cannot be joined.

    Different transforms may make different entries alike. So with those, the result's stored
    entries are just the ones that the tables agree on.
    """
    # A folder with no rows does not know its entries.
    numbered = [(i, table) for i, table in enumerate(tables) if table.tree._data] or [
        (0, tables[0])
    ]
    (number, first), tables = numbered[0], [table for _, table in numbered]
    layers = [table._own_layers() for table in tables]
    transforms = [o.transform for own in layers for layer in own for o in layer.chain.sources]
    are_alike, kept = transforms.count(transforms[0]) == len(transforms), dict(first.tree._data)
    for i, table in numbered:
        if are_alike and table.cls is not first.cls:
            names = f"{table.cls.__name__}, but dataset {number} has {first.cls.__name__}"
            raise TypeError(f"dataset {i} has cls={names}. Open them with the same cls")
        for path, _, _ in disagreements(first.tree, table.tree):
            if are_alike or not path:
                check_agreement((f"dataset {number}", first.tree), (f"dataset {i}", table.tree))
            kept.pop(path[0], None)
    trees = [build_like(first.tree, kept, first.tree._shape), *[t.tree for t in tables[1:]]]
    if are_alike and transforms[0] is None:
        return Table(concatenate_trees(trees), first.cls)
    blanks = [Table(untyped({}, table.tree._shape), first.cls)._own_layers()[0] for table in tables]
    levels = (zip(level, blanks, strict=True) for level in zip_longest(*layers))
    joined = [concatenate([layer or blank for layer, blank in level]) for level in levels]
    return Table(concatenate_trees(trees), first.cls if are_alike else Node._untyped, joined)


# The state in a pickle, which docs/formats.md describes. Parts that are one object stay one.


def dump(table: Table) -> State:
    """Return `table` as plain data that names no private class, and holds no rows."""

    @cache
    def shards(chain: Shards) -> State:
        sizes = [[str(file.path), *file.size] for file in chain.sources]
        checksums = [file.checksum() for file in chain.sources]
        return {"shards": sizes, "checksums": checksums, "keys": list(chain.readers)}

    @cache
    def selection(part: Selection[Shards]) -> State:
        return {"chain": shards(part.chain), "rows": part.rows}

    def entries(part: Table | Origin) -> State:
        selections = [selection(leaf.selection) for _, leaf in leaves(part.tree)]
        return {"tree": rebuild(part.tree, lambda _: NONE), "leaves": selections, "cls": part.cls}

    origin = cache(lambda source: entries(source) | {"transform": source.transform})
    layers = [(list(map(origin, layer.chain.sources)), layer.rows) for layer in table.layers]
    return entries(table) | {"layers": layers}


def restore(state: State) -> Table:
    """Return the table for a result of `dump`, or for the state that 0.3 pickled."""
    made: dict[int, Any] = {}

    def once(make: Callable[[State], object], part: State) -> Any:
        if id(part) not in made:
            made[id(part)] = make(part)
        return made[id(part)]

    def selection(part: State) -> Selection[Shards]:
        return Selection(once(_reopen, part["chain"]), part["rows"])

    def origin(part: State) -> Origin:
        pairs = zip(leaves(part["tree"]), part["leaves"], strict=True)
        stored = {path: Stored.at(path, once(selection, leaf)) for (path, _), leaf in pairs}
        tree = with_leaves(part["tree"], stored, part["tree"]._shape[0])
        return Origin(tree, part["cls"], part.get("transform"))

    if "tree" not in state:
        return Table.open(_sizes_in(state), state["keys"])._replace(cls=state["cls"])
    layers = [
        Selection(Chain([once(origin, s) for s in chain]), rows) for chain, rows in state["layers"]
    ]
    return Table(origin(state).tree, state["cls"], layers)


def _sizes_in(state: Mapping[str, Any]) -> list[tuple[FilePath, ShardSize]]:
    return [(FilePath(path), ShardSize(*size)) for path, *size in state["shards"]]


def _reopen(state: State) -> Shards:
    shards = _open_shards(_sizes_in(state), state["keys"])
    for file, checksum in zip(shards.sources, state["checksums"], strict=True):
        if file.checksum() != checksum:
            # Reading it raises. An error here would only end a worker, with no message.
            file.stamp = (file.stamp[0], -1)
    return shards
