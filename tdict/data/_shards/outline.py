"""What a shard's header says: its entries, their types, and where their bytes lie."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path as FilePath
from typing import Final, Literal, NamedTuple

import numpy as np
from torch import Size

from ..._arrays.dtypes import TORCH_DTYPES, DType, dtype_name
from ..._arrays.packing import Form, nbytes_of
from ..._storage.header import read_header
from ..._storage.loading import ArrayReader, JsonDecoder, opened, pruned, read_manifest
from ..._storage.manifest import Manifest
from ..._tree.errors import add_path
from ..._tree.node import Entries, Node, Path
from ..._tree.values import holds_rows
from ..._tree.walk import find, leaves, nodes
from .folder import ShardSize

Layout = Literal["dense", "ragged", "text", "records", "flat", "lines", "whole", "constant"]
# The first bytes of a list column in format 2 that has a line of JSON for each row.
_START_OF_LINES: Final = b'["list",[\n'
# Shards may store one entry in any of these ways. If they differ, it is read as a list column.
_OBJECTS: Final = {"a list", "text", "a constant"}


class Located(NamedTuple):
    """One entry of a shard.

    Attributes:
        layout: How its rows can be read. "records", "flat" and "lines" are forms of a list column.
            A "whole" entry cannot be read row by row.
        description: Its type in words. Shards agree on an entry if they have the same words.
        start: The offset of its values in the file.
        nbytes: The size of its values.
        offsets_start: The offset in the file of the rows' offsets, or for "flat" of their lengths.
        form: The dtype of its values, and their shape after the first dimension.
        elements: The size of that first dimension, if the rows differ in length.
        extra: The batch dimensions that it has after the first.
        value: The `Const` of a constant. For "flat", whether a cell is "arrays" or "lists".
    """

    layout: Layout
    description: str
    start: int = 0
    nbytes: int = 0
    offsets_start: int = 0
    form: Form | None = None
    elements: int = 0
    extra: tuple[int, ...] = ()
    value: object = None


def _in_words(dtype: DType, shape: Sequence[int]) -> str:
    return f"dtype {dtype_name(TORCH_DTYPES.get(dtype, dtype))} and shape {tuple(shape)}"


class _Locator(JsonDecoder):
    """A decoder that reads only the constants, and says where the other entries are."""

    def __init__(self, reader: ArrayReader, table: list[Manifest]) -> None:
        super().__init__(lambda position: reader.read(*table[position]))
        self._reader, self._table = reader, table

    def _locate(self, position: int) -> tuple[Form, int]:
        return self._reader.locate(*self._table[position])

    def check_entries(self, data: Entries, shape: Size) -> Entries:
        return data

    def entry(self, manifest: Manifest, shape: Size, depth: int) -> object:
        if (place := self._place(manifest, shape)) is None:
            value = super().entry(manifest, shape, depth)
            if isinstance(value, Node):
                if value._shape[: len(shape)] != shape:
                    raise ValueError("a nested batch does not fit the batch size")
                return value
            if holds_rows(value):
                raise ValueError("an entry with rows lies in its header")
            place = Located("constant", "a constant", value=value)
        return place._replace(extra=tuple(shape[1:]))

    def _place(self, manifest: Manifest, shape: Size) -> Located | None:
        """Return where an entry's rows lie, or None for a constant or a nested batch."""
        match manifest:
            case ["array", int(position)]:
                (dtype, sizes), start = self._locate(position)
                if sizes[: len(shape)] != shape or not shape:
                    raise ValueError("an array does not fit the batch size")
                form, words = (dtype, sizes[1:]), f"rows of {_in_words(dtype, sizes[1:])}"
                return Located("dense", words, start, nbytes_of((dtype, sizes)), 0, form)
            case ["ragged", form, ["size", list(size)], ["array", int(i)], ["array", int(j)]]:
                return self._ragged(form, size, i, j, shape)
            case ["column", ["records", ["array", int(i)], ["array", int(j)]]]:
                rows = self._ragged(None, [shape[0]], i, j, shape[:1])
                layout: Layout = "records" if rows.form == (np.dtype("uint8"), ()) else "whole"
                return rows._replace(layout=layout, description="a list")
            case ["column", ["json", int(position)]]:
                form, start = self._locate(position)
                self._reader.file.seek(start)
                has_lines = self._reader.file.read(len(_START_OF_LINES)) == _START_OF_LINES
                layout = "lines" if has_lines and len(shape) == 1 else "whole"
                return Located(layout, "a list", start, nbytes_of(form))
            case ["flat", "arrays" | "lists" as cells, ["array", int(i)], ["array", int(j)]]:
                (values, start), (lengths, lengths_start) = self._locate(i), self._locate(j)
                if lengths != (np.dtype("int64"), (shape.numel(),)) or not values[1]:
                    raise ValueError("a flat column needs an int64 length for each row")
                dtype, (elements, *trailing) = values
                place = start, nbytes_of(values), lengths_start, (dtype, tuple(trailing)), elements
                return Located("flat", "a list", *place, value=cells)
            case ["objects" | "strings" as tag, [_, *sizes], items]:  # these lie in the header
                return Located("whole", f"{tag} of shape {tuple(sizes)}", 0, 16 * len(items))
        return None

    def _ragged(self, form: object, size: list[int], i: int, j: int, shape: Size) -> Located:
        """Locate ragged rows whose values are array `i`, and whose offsets are array `j`."""
        ((dtype, sizes), start), (offsets_form, offsets_start) = self._locate(i), self._locate(j)
        element, nbytes = (dtype, sizes[1:]), nbytes_of((dtype, sizes))
        words = "text" if form == "text" else f"ragged rows of {_in_words(*element)}"
        if form not in (None, "text") or len(size) != 1:
            return Located("whole", f"{words} in {(form, size[1:])}", 0, nbytes)
        if (size, offsets_form) != (list(shape), (np.dtype("int64"), (size[0] + 1,))) or not sizes:
            raise ValueError("ragged rows need one more int64 offset than there are rows")
        layout: Layout = "text" if form else "ragged"
        return Located(layout, words, start, nbytes, offsets_start, element, sizes[0])


def read_outline(path: FilePath, keys: Sequence[Path] | None) -> tuple[Node, ShardSize, int]:
    """Return what the header of the shard at `path` says, of all entries or of those at `keys`.

    That is its batch with a `Located` in place of each leaf, its size, and when
    it was last written, in nanoseconds. A damaged file raises ValueError.
    """
    with opened(path) as file:
        status = os.fstat(file.fileno())
        entries, metadata = read_header(file, status.st_size)
        if "tdict.version" in metadata:
            manifest, table = read_manifest(metadata)
        else:  # another program wrote the file
            table = [[name] for name in entries]
            size = [list(form[1][:1]) for form, _ in entries.values()] or [[0]]
            arrays = {name: ["array", i] for i, name in enumerate(entries)}
            manifest = ["batch", None, size[0], arrays]
        if not manifest[2]:
            raise ValueError("it holds one sample, and a shard must have rows")
        locator = _Locator(ArrayReader(file, entries, mmap=False), table)
        tree = locator.node(manifest if keys is None else pruned(manifest, keys))
    for key in keys or ():
        find(tree, key)  # which raises for a path that leads into a leaf
    return tree, ShardSize(tree._shape[0], status.st_size), status.st_mtime_ns


def _facts(tree: Node) -> dict[Path, str]:
    """Return in words what all shards must agree on, by path. Each leaf has a `description`."""
    facts = {path: leaf.description for path, leaf in leaves(tree)}
    for path, node in nodes(tree):
        noun = vars(node)["_type"].__name__ if node._is_struct else "batch"
        facts[path] = f"a {noun} of size {('n', *node._shape[1:])}".replace("'", "")
    return facts


def disagreements(first: Node, other: Node) -> Iterator[tuple[Path, str, str]]:
    """Yield each path at which two trees cannot be joined, and what each has there."""
    ours, theirs = _facts(first), _facts(other)
    for path in sorted(ours | theirs, key=len):
        one, two = ours.get(path, "no such key"), theirs.get(path, "no such key")
        if one != two and not {one, two} <= _OBJECTS:
            yield path, one, two


def check_agreement(first: tuple[str, Node], other: tuple[str, Node]) -> None:
    """Raise ValueError unless two trees, each beside its name, have the same entries."""
    for path, one, two in disagreements(first[1], other[1]):
        message = (
            f"{other[0]} has {two}, but {first[0]} has {one}. Write all shards with the same keys "
            "and dtype=, or leave the entry out with keys="
        )
        raise add_path(ValueError(message), *path)
