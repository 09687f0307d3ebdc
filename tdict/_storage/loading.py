"""Reading a file. Its contents are not trusted, and nothing that it names is imported."""

import os
import re
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import BinaryIO, Final, Literal

import numpy as np
import torch
from torch import Size

from .._arrays.backend import Array, Ndarray, is_bytewise, to_ndarray
from .._arrays.dtypes import NUMPY_DTYPES
from .._arrays.mapped import file_of, map_file, sync
from .._arrays.memory import address, byte_strides
from .._arrays.packing import Form, form_of, nbytes_of
from .._ops.keys import select
from .._tree.coerce import as_batch, as_path, coerce_node
from .._tree.errors import check_choice, missing_key, show_path, show_some
from .._tree.node import Device, Entries, Node, Path
from .._tree.sharing import freeze_process_local
from .._tree.stored_kind import STORED, TAGGED, backing_arrays
from .._tree.structs import REGISTERED_STRUCTS
from .._tree.values import arrays_in, same, unwrap
from .._tree.walk import leaves, nodes
from .header import Entry, alignment, as_sizes, parse_json, read_header
from .manifest import (
    FILE_VERSION,
    TORCH_BY_NAME,
    Decoder,
    Manifest,
    array_over,
    decode_standard,
    find_class,
    parse_dtype,
    raw_bytes,
)
from .saving import MAX_STRUCT_TYPES, FilePath, check_local, is_simple_key

_NEWLINE: Final = re.compile(b"\n")
_ONLY_BYTES: Final = re.compile(
    rb'\["raw",(\d+)]\n|\["list",\[\["raw",(\d+(?:],\["raw",\d+)*)]]]\n'
)
_DEPTH_OF_CELL: Final = 2  # below the batch and the column
# What decoding raises if the contents are damaged.
DAMAGE: Final = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)

Mmap = bool | Literal["r+"]


class JsonDecoder(Decoder):
    """A decoder for the untrusted output of `JsonEncoder`. It validates what it builds.

    Attributes:
        _struct_types: The stand-ins named so far, of which there may be `MAX_STRUCT_TYPES`.
    """

    def __init__(self, array: Callable[[int], Array]) -> None:
        super().__init__(array)
        self._struct_types: set[tuple[str, ...]] = set()

    def node(self, manifest: Manifest, depth: int = 0) -> Node:
        tag, cls, sizes, entries = manifest
        untyped = [tag, cls if tag == "struct" else None, as_sizes(sizes), entries]
        node = super().node(untyped, depth)
        if type(cls) is str:
            node.__dict__["_saved_class"] = cls
        return node

    def other(self, manifest: Manifest, depth: int) -> object:
        match manifest:
            case ["json", int(position)]:
                return self.value(parse_json(raw_bytes(self.array(position)).tobytes()), depth)
            case ["records", ["array", int(i)], ["array", int(j)]]:
                data, offsets = raw_bytes(self.array(i)), to_ndarray(self.array(j))
                return RecordDecoder().cells(data, offsets)
        return decode_standard(manifest)

    def check_entries(self, data: Entries, shape: Size) -> Entries:
        return coerce_node(Node._untyped, data, shape)._data

    def check_keys(self, keys: list[object]) -> list[object]:
        if not all(map(is_simple_key, keys)):
            raise ValueError("a dict or set has a key that is not a string or a small number")
        return keys

    def struct_type(self, cls: Manifest, members: list[str]) -> type:
        """Return the class that the manifest `cls` describes. None describes a plain tuple.

        Each new named tuple or dataclass takes time and memory to make, so their number is capped.
        """
        if cls is not None and cls[0] == "registered":
            _, module, name = cls
            return find_class(REGISTERED_STRUCTS, module, name, "Call register_type for it first")
        if cls is not None:
            self._struct_types.add((*cls, *members))
            if len(self._struct_types) > MAX_STRUCT_TYPES:
                raise ValueError(f"it names more than {MAX_STRUCT_TYPES} classes")
        elif members != [str(i) for i in range(len(members))]:
            raise ValueError("a tuple's members are not numbered in order")
        return super().struct_type(cls, members)


class RecordDecoder(JsonDecoder):
    """A decoder for the untrusted output of `RecordEncoder`.

    Attributes:
        _unread: The rest of the current record.
    """

    def __init__(self) -> None:
        super().__init__(().__getitem__)  # a record refers to no array outside it
        self._unread = memoryview(b"")

    def cell(self, record: bytes | memoryview) -> object:
        """Return the cell in one `record`."""
        if (images := _as_bytes(record)) is not None:
            return images
        if (newline := _NEWLINE.search(record)) is None:
            raise ValueError("a record has no end of line")
        self._unread = memoryview(record)[newline.end() :]
        cell = self.value(parse_json(bytes(record[: newline.start()])), _DEPTH_OF_CELL)
        if self._unread:
            raise ValueError("a record has bytes that it does not use")
        return cell

    def cells(self, data: Ndarray, offsets: Ndarray) -> list[object]:
        """Return the cell in each record of `data`, which `offsets` cuts up."""
        _check_offsets(data, offsets)
        memory = data.data
        return [self.cell(memory[start:stop]) for start, stop in pairwise(offsets.tolist())]

    def value(self, manifest: Manifest, depth: int) -> object:
        if type(manifest) is not list or manifest[0] != "raw":
            return super().value(manifest, depth)
        _, size, *form = manifest
        if not form:
            return self._take(size).tobytes()
        if form[1] is None:
            raise ValueError("an array in a record has no dtype")
        return array_over(bytearray(self._take(size)), *_true_form((torch.uint8, (size,)), *form))

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._unread):
            raise ValueError("a record is shorter than it says")
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken


def _as_bytes(record: bytes | memoryview) -> bytes | list[bytes] | None:
    """Return the cell if it is `bytes` or a list of them, and otherwise None. It parses no JSON."""
    if (found := _ONLY_BYTES.match(record)) is None:
        return None
    start, (size, sizes) = found.end(), found.groups()
    if size:
        return bytes(record[start:]) if start + int(size) == len(record) else None
    edges = list(accumulate(map(int, sizes.split(b'],["raw",')), initial=start))
    return [bytes(record[a:b]) for a, b in pairwise(edges)] if edges[-1] == len(record) else None


def _check_offsets(data: Ndarray, offsets: Ndarray) -> None:
    is_flat = offsets.dtype == np.int64 and offsets.ndim == 1 and len(offsets) > 0
    spans_data = is_flat and offsets[0] == 0 and offsets[-1] == len(data)
    if not spans_data or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("the offsets of its records are out of order")


class _MappedDecoder(JsonDecoder):
    """A decoder that leaves each record of a list column in the mapped file until it is read."""

    def entry(self, manifest: Manifest, shape: Size, depth: int) -> object:
        match manifest:
            case ["column", ["records", ["array", int(i)], ["array", int(j)]]] if len(shape) == 1:
                data, offsets = raw_bytes(self.array(i)), to_ndarray(self.array(j)).copy()
                _check_offsets(data, offsets)
                if len(offsets) != shape[0] + 1:
                    raise ValueError("a list column needs one record for each row")
                return TAGGED["column"].decode(
                    "stored", [partial(_read_cell, data, offsets)], shape
                )
        return super().entry(manifest, shape, depth)


def _read_cell(data: Ndarray, offsets: Ndarray, row: int) -> object:
    try:
        return RecordDecoder().cell(data.data[offsets[row] : offsets[row + 1]])
    except DAMAGE as error:
        raise ValueError(f"the file is damaged in row {row}: {error}. Restore it") from None


class ArrayReader:
    """Reads or maps the arrays of a file. Each array may be read only once.

    Attributes:
        file: The open file.
        unread: By name, the form and offset of each array that has not been read yet.
        mapped: The file's mapping, or None if arrays are read into memory.
    """

    def __init__(self, file: BinaryIO, entries: dict[str, Entry], mmap: Mmap) -> None:
        self.file, self.unread = file, dict(entries)
        path = os.path.realpath(file.name) if mmap else None
        self.mapped = map_file(file.fileno(), path, mmap == "r+") if path else None

    def locate(
        self, name: str, library: str = "torch", dtype: Manifest = None, shape: Manifest = None
    ) -> tuple[Form, int]:
        """Return an array's form and offset. The arguments are one item of the manifest's "arrays".

        `dtype` and `shape` are present only if safetensors lacks the dtype, and so stores bytes.
        """
        if name not in self.unread:
            raise ValueError(f"the array {str(name)[:60]!r} is missing, or is used twice")
        stored, offset = self.unread.pop(name)
        return _true_form(stored, library, dtype, shape), offset

    def read(self, name: str, library: str = "torch", *true_form: Manifest) -> Array:
        """Return the array that `locate` finds with the same arguments."""
        form, offset = self.locate(name, library, *true_form)
        size = nbytes_of(form)
        if self.mapped is not None and size:
            if not offset % alignment(form[0]):
                return array_over(self.mapped, *form, offset)
            if self.mapped.writes_through:
                raise ValueError(f"{name[:60]!r} is not aligned for r+. Load and save it first")
        memory = np.empty(size, np.uint8)
        self.file.seek(offset)
        if self.file.readinto(memory.data) != size:  # type: ignore[attr-defined]
            raise ValueError("it was truncated while it was being read")
        return array_over(memory, *form)


def _true_form(stored: Form, library: str, dtype: Manifest, shape: Manifest) -> Form:
    """Return an array's form in `library`, checked against the form `stored` in the header."""
    if library not in ("torch", "numpy"):
        raise ValueError(f"{str(library)[:20]!r} is not a known kind of array")
    if dtype is None:
        return stored if library == "torch" else (NUMPY_DTYPES[stored[0]], stored[1])
    form = TORCH_BY_NAME[dtype] if library == "torch" else parse_dtype(dtype), as_sizes(shape)
    is_element = form[0].itemsize and not getattr(form[0], "subdtype", None)
    if nbytes_of(form) != nbytes_of(stored) or not is_element:
        raise ValueError("an array's dtype and shape do not match its bytes")
    return form


class _UnknownKeyError(Exception):
    """Wraps the KeyError for a key in `keys=`, so that `load` does not report a damaged file."""


def pruned(manifest: Manifest, paths: Sequence[Path], at: Path = ()) -> Manifest:
    """Return `manifest` with only the entries that `paths` lead to, so that no others are read.

    `at` is the path of `manifest` itself, for errors.
    """
    if not all(paths) or not isinstance(manifest, list) or manifest[0] != "batch":
        return manifest
    *head, entries = manifest
    kept = {}
    for key in dict.fromkeys(path[0] for path in paths):
        if key not in entries:
            raise _UnknownKeyError(missing_key((*at, key), entries))
        tails = [path[1:] for path in paths if path[0] == key]
        kept[key] = pruned(entries[key], tails, (*at, key))
    return [*head, kept]


def read_manifest(metadata: dict[str, str]) -> tuple[Manifest, list[Manifest]]:
    """Return the manifest in the `metadata` of a file that tdict wrote, and its list of arrays."""
    if (version := metadata["tdict.version"]) not in map(str, range(1, FILE_VERSION + 1)):
        raise ValueError(
            f"it is in format version {version[:20]}, and this release of tdict reads up to "
            f"{FILE_VERSION}. Upgrade tdict"
        )
    manifest = parse_json(metadata["tdict.outline"])
    if manifest["tree"][0] != "batch":
        raise ValueError("its manifest is not that of a batch")
    return manifest["tree"], manifest["arrays"]


def _read(file: BinaryIO, mmap: Mmap, paths: Sequence[Path] | None) -> Node:
    """Return the batch in an open file, or only its entries at `paths`."""
    entries, metadata = read_header(file, os.fstat(file.fileno()).st_size)
    reader = ArrayReader(file, entries, mmap)
    if "tdict.version" not in metadata:
        # Another program wrote this file, so the keys are flat and the batch size is inferred.
        names = entries
        if paths is not None:
            _, names = pruned(["batch", entries], [(".".join(path),) for path in paths])
        batch = as_batch({name: reader.read(name) for name in names})
        unaligned = [name for name, (form, offset) in names.items() if offset % alignment(form[0])]
        if mmap and unaligned:
            shown = show_some(repr(name[:60]) for name in unaligned)
            message = f"arrays that are not aligned were read into memory: {shown}"
            # The level is that of the caller of `NestedBatch.load`.
            warnings.warn(f"{message}. To mend the file, load and save it once", stacklevel=4)
        return batch
    tree, table = read_manifest(metadata)
    decoder = (_MappedDecoder if mmap is True else JsonDecoder)(
        lambda position: reader.read(*table[position])
    )
    node = decoder.node(tree if paths is None else pruned(tree, paths))
    if paths is None and reader.unread:
        raise ValueError(f"its outline leaves out the array {next(iter(reader.unread))[:60]!r}")
    try:
        return node if paths is None else select(node, paths)
    except KeyError as error:
        raise _UnknownKeyError(error) from None


def _open_nonblocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))  # a named pipe would block


@contextmanager
def opened(path: FilePath, mode: Literal["rb", "r+b"] = "rb") -> Iterator[BinaryIO]:
    """Yield the open file. An error from damaged contents becomes a ValueError that names it."""
    check_local(path)
    with open(os.fspath(path), mode, opener=_open_nonblocking) as file:
        problem = f"cannot load {os.fspath(path)!r}"
        try:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("it is not a regular file")
            yield file
        except _UnknownKeyError as error:
            raise error.args[0] from None
        except ValueError as error:
            raise ValueError(f"{problem}: {error}") from None
        except DAMAGE as error:
            raise ValueError(f"{problem}: its outline is malformed ({error!r:.200})") from None


def load(path: FilePath, mmap: Mmap, keys: Iterable[object] | None, device: Device | None) -> Node:
    """Return the untyped batch in a safetensors file. A damaged file raises ValueError.

    Args:
        path: The file, which another program may have written.
        mmap: False to read the arrays, True to map them privately, or "r+" to map them so that
            writes reach the file.
        keys: The keys or paths to load, or None for all.
        device: Where the caller will move the result. Here it is only checked against `mmap`.
    """
    check_choice("mmap", mmap, (False, True, "r+"))
    if mmap == "r+" and device is not None and torch.device(device).type != "cpu":
        raise ValueError(f'writes on {device} cannot reach the file. Drop mmap="r+" or device')
    keys = [keys] if isinstance(keys, str) else keys
    paths = None if keys is None else [as_path(key) for key in keys]
    with opened(path, "r+b" if mmap == "r+" else "rb") as file:
        node = _read(file, mmap, paths)
    if mmap == "r+":
        freeze_process_local(node)
    return node


# Flushing a mapped batch, which first checks that its file holds all that the batch does.


def record_file_entries(batch: Node) -> None:
    """Note what a batch that was just opened with `mmap="r+"` holds, for `flush` to compare."""
    for _, node in nodes(batch):
        node.__dict__["_file_entries"] = dict(leaves(node))


def flush(node: Node) -> None:
    """Wait until the writes to a batch that was loaded with `mmap="r+"` are on the disk.

    Raise ValueError if the batch has data but writes to no file, if its entries are not those of
    the file, or if a file has been replaced or deleted.
    """
    entries = dict(leaves(node))
    by_leaf = [backing_arrays(leaf) or arrays_in(leaf, is_bytewise) for leaf in entries.values()]
    arrays = [array for found in by_leaf for array in found if array.nbytes]
    files = {id(file): file for file in map(file_of, arrays) if file and file.writes_through}
    at_opening = node.__dict__.get("_file_entries")
    if arrays and not files and at_opening is None:
        raise ValueError('this batch writes to no file. Open one with mmap="r+", or use save()')
    for file in files.values():
        if not os.fstat(file.descriptor).st_nlink:
            raise ValueError(
                "the file was replaced or deleted after this batch was opened, so writes no "
                "longer reach it. save() the batch, and load it again"
            )
        file.flush()
        sync(file.descriptor)  # on Windows and macOS, flush() stops short of the disk
    changed = [path for path, leaf in entries.items() if _is_only_in_memory(leaf)]
    if at_opening is not None:
        changed += sorted(at_opening.keys() ^ entries.keys())
        changed += [p for p, old in at_opening.items() if not _is_same(old, entries.get(p, old))]
    if changed:
        raise ValueError(
            f"{show_path(changed[0])} was added, replaced or deleted after the file was opened, "
            "and the file does not follow that. save() the batch, and load it again. To fill an "
            "entry that the file has, write batch.at[:][key] = value"
        )


def _is_only_in_memory(leaf: object) -> bool:
    """Return whether `leaf` has rows that lie in no file, and were not read from one."""
    if STORED[type(leaf)].has_writable_cells(leaf):
        return True
    files = [file_of(a) for a in backing_arrays(leaf) if is_bytewise(a) and a.nbytes]
    return not all(file and file.writes_through for file in files)


def _is_same(old: object, new: object) -> bool:
    """Return whether two leaves are the same memory, or else equal Python objects."""
    if is_bytewise(old) or is_bytewise(new):
        return is_bytewise(old) and is_bytewise(new) and _place(old) == _place(new)
    return old is new or same(unwrap(old), unwrap(new))


def _place(array: Array) -> tuple[object, ...]:
    return address(array), form_of(array), byte_strides(array)
