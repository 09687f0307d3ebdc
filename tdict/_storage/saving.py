"""Writing a batch to a safetensors file, atomically."""

import errno
import os
import re
import stat
from collections import UserList
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import BinaryIO, Final, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import Array, Ndarray, is_bytewise, is_plain_strided
from .._arrays.dtypes import TORCH_DTYPES, dtype_name
from .._arrays.mapped import sync
from .._arrays.packing import Form, is_packable
from .._ops.growth import new_zeros
from .._ops.shapes import expand
from .._ops.take import take
from .._tree.errors import add_path
from .._tree.node import Node, Path
from .._tree.structs import REGISTERED_STRUCTS
from .._tree.values import describe, holds_rows, unwrap
from .._tree.walk import leaves, lookup
from .header import CODES, FP4_PAIRS, MAX_DIMS, alignment, encode_header, to_json
from .manifest import (
    FILE_VERSION,
    Encoder,
    Manifest,
    describe_dtype,
    encode_standard,
    name_struct,
    raw_bytes,
)

FilePath = str | os.PathLike[str]

MAX_STRUCT_TYPES: Final = 256
_PART_BYTES: Final = 1 << 24
_DEPTH_OF_CELL: Final = 3  # below the batch, the column and its list
# `Path` turns "s3://b" into "s3:/b". One letter before the colon is a Windows drive.
_SCHEME: Final = re.compile(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*:([/\\]|$)")


def check_local(path: FilePath) -> None:
    """Raise ValueError if `path`, as the user gave it, starts with a scheme such as `s3://`."""
    if _SCHEME.match(name := os.fsdecode(path)):
        raise ValueError(
            f"{name!r} starts with a scheme, and tdict uses only local files. Mount the storage, "
            "or copy the data. If it is a local path, make it absolute"
        )


@contextmanager
def replacing(
    path: FilePath, tag: str = "tdict", *, must_be_new: bool = False
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and on the disk.

    If the block raises, the temporary file is deleted. The new file keeps the old file's
    permissions. If `path` is a symbolic link, its target is replaced. The temporary file's name
    starts with a dot and `tag`. With `must_be_new`, a file at `path` raises FileExistsError.
    """
    check_local(path)
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot save to {os.fspath(path)!r}: create {folder!r} first")
    if must_be_new and os.path.exists(target):
        message = 'The file exists. Open it with load(path, mmap="r+"), or delete it first'
        raise FileExistsError(errno.EEXIST, message, os.fspath(path))
    mode = _mode_to_keep(target, os.fspath(path))
    temporary = os.path.join(folder, f".{tag}-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode or 0o666)) as file:
            if mode is not None:
                with suppress(OSError):  # some filesystems have no permissions
                    os.chmod(temporary, mode)
            yield file
            file.flush()
            sync(file.fileno())
        if must_be_new:
            open(target, "xb").close()  # of several processes that got this far, only one goes on
        _rename(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    with suppress(OSError):  # Windows and some filesystems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def _mode_to_keep(target: str, name: str) -> int | None:
    """Return the permissions of `target`, or None if it does not exist.

    Raise if `target` is not a writable file. Errors call the file `name`.
    """
    if not os.path.exists(target):
        return None
    if not os.path.isfile(target):
        raise ValueError(f"cannot save to {name!r}, which is not a file. Name a file")
    mode = stat.S_IMODE(os.stat(target).st_mode)
    if not (mode & 0o222 and os.access(target, os.W_OK)):  # a rename would ignore the mode
        message = "The file is read-only. Make it writable, or save to another path"
        raise PermissionError(errno.EACCES, message, name)
    return mode


def _rename(temporary: str, target: str) -> None:
    try:
        os.replace(temporary, target)
    except PermissionError as error:
        message = (
            "The file cannot be replaced. Windows refuses while it is open or mapped: delete the "
            "batches that were loaded from it with mmap, or save to another path"
        )
        raise PermissionError(errno.EACCES, message, target) from error


def is_simple_key(key: object) -> bool:
    """Return whether a file may hold `key` as a dict key or a set member.

    Other keys can be chosen so that their hashes collide, which makes a small file take hours to
    load.
    """
    if isinstance(key, int):
        return abs(key) < 2**64
    is_named = isinstance(key, (str, bytes, Enum, PurePath)) or type(key) is date
    return key is None or is_named or isinstance(key, (float, np.integer))


class JsonEncoder(Encoder):
    """An encoder whose manifests are JSON. It raises TypeError for what would need pickle.

    Attributes:
        _struct_types: The namedtuples and dataclasses met so far, at most `MAX_STRUCT_TYPES`.
    """

    flattens_registered = True

    def __init__(self) -> None:
        super().__init__()
        self._struct_types: set[tuple[str, ...]] = set()

    def other(self, value: object, path: Path, depth: int) -> Manifest:
        if isinstance(value, (list, UserList, Mapping)):
            plain = dict(value) if isinstance(value, Mapping) else list(value)
            return self.value(plain, path, depth)
        if (manifest := encode_standard(value)) is not None:
            return manifest
        raise TypeError(
            f"a file cannot store {describe(value)}. Convert it to strings, bytes, numbers, lists, "
            "dicts or plain arrays, leave it out with exclude(), or use torch.save"
        )

    def check_keys(self, keys: Iterable[object]) -> None:
        for key in keys:
            if not is_simple_key(key):
                raise TypeError(
                    f"a file cannot store {describe(key)} as a dict key or in a set. Use a string"
                )

    def batch_type(self, cls: type) -> Manifest:
        # A field may declare the base, and then only the name says which subclass it held.
        is_derived = any(getattr(base, "_schema", None) for base in cls.__bases__)
        return cls.__qualname__ if is_derived else None

    def struct_type(self, cls: type, members: list[str]) -> Manifest:
        if cls in REGISTERED_STRUCTS:
            return ["registered", cls.__module__, cls.__qualname__]
        name = name_struct(cls, members)
        if name is not None:
            self._struct_types.add((*name, *members))
            if len(self._struct_types) > MAX_STRUCT_TYPES:
                raise TypeError(f"a file holds at most {MAX_STRUCT_TYPES} classes. Use dicts")
        return name


class RecordEncoder(JsonEncoder):
    """An encoder for one cell of a list column, which can then be read without the others."""

    def record(self, cell: object, path: Path) -> bytes:
        """Return a line of JSON for `cell`, followed by the bytes and arrays inside it."""
        self.arrays = []
        line = to_json(self.value(cell, path, _DEPTH_OF_CELL)).encode()
        return b"".join([line, b"\n", *[raw_bytes(array).data for array in self.arrays]])

    def value(self, value: object, path: Path, depth: int) -> Manifest:
        if type(value) is not bytes:
            return super().value(value, path, depth)
        self.arrays.append(np.frombuffer(value, np.uint8))
        return ["raw", len(value)]

    def array(self, array: Array, path: Path) -> Manifest:
        _check_storable(array)
        self.arrays.append(array)
        return ["raw", array.nbytes, *_true_form(array)]


class Records(NamedTuple):
    """A list column whose cells are encoded already, which `save` takes in place of a leaf."""

    data: Ndarray
    offsets: Ndarray


def _check_storable(array: Array) -> None:
    is_storable = is_plain_strided(array) if isinstance(array, Tensor) else is_packable(array)
    if not is_storable or array.ndim > MAX_DIMS or not array.itemsize:
        raise TypeError(
            f"a file stores only plain dense arrays of up to {MAX_DIMS} dimensions, and this "
            f"{type(array).__name__} is not one. Convert it, or use torch.save"
        )


def _true_form(array: Array) -> list[object]:
    """Return the library, the dtype and the shape of `array`, as plain data."""
    if isinstance(array, Tensor):
        return ["torch", dtype_name(array.dtype), list(array.shape)]
    return ["numpy", describe_dtype(array.dtype), list(array.shape)]


class _FileEncoder(JsonEncoder):
    """A JSON encoder that also names each array, and stores bulky parts as arrays.

    Attributes:
        named: Each of `arrays`, in order, by a unique name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.named: dict[str, Array] = {}

    def entry(self, value: object, path: Path, depth: int) -> Manifest:
        if type(value) is not Records:
            return super().entry(value, path, depth)
        return ["column", ["records", *[self.array(part, path) for part in value]]]

    def array(self, array: Array, path: Path) -> Manifest:
        _check_storable(array)
        # Only other programs read these names. The manifest refers to arrays by position.
        name = ".".join(path).encode(errors="replace").decode()
        while name in self.named or name == "__metadata__":
            name += f"#{len(self.named)}"
        self.named[name] = array
        return super().array(array, path)

    def bulky(self, rows: object, path: Path, depth: int) -> Manifest:
        """Store `rows` outside the header, as JSON, or as records if they hold bytes or arrays.

        So the header stays small, and `load` does not read the columns that it was not asked for.
        """
        encoder = RecordEncoder()
        encoder._struct_types = self._struct_types
        manifest = encoder.value(rows, path, depth)
        if not encoder.arrays:
            return ["json", self.array(np.frombuffer(to_json(manifest).encode(), "B"), path)[1]]
        if not isinstance(rows, (list, UserList)):  # the one cell of a sample
            return self.value(rows, path, depth)
        data, offsets = bytearray(), [0]
        for row in rows:
            data += encoder.record(row, path)
            offsets.append(len(data))
        parts = np.frombuffer(data, np.uint8), np.array(offsets, np.int64)
        return ["records", *[self.array(part, path) for part in parts]]


def _stored_as(array: Array) -> tuple[Form, list[object]]:
    """Return the form for the safetensors header, and the further arguments of `ArrayReader.read`.

    If safetensors lacks the dtype, the form is bytes, and the arguments give the dtype and shape.
    """
    library = "torch" if isinstance(array, Tensor) else "numpy"
    dtype = array.dtype if library == "torch" else TORCH_DTYPES.get(array.dtype)
    if dtype is not None and (dtype in CODES or (dtype is FP4_PAIRS and array.ndim)):
        return (dtype, tuple(array.shape)), [library]
    return (torch.uint8, (array.nbytes,)), _true_form(array)


def _plan(node: Node) -> tuple[bytes, list[Array]]:
    """Return the file's header, and its arrays in the order that they are written.

    The arrays with the largest alignment come first, so no padding is needed between arrays.
    """
    encoder = _FileEncoder()
    tree, arrays = encoder.node(node), encoder.named
    stored = {name: _stored_as(array) for name, array in arrays.items()}
    table = [[name, *arguments] for name, (_, arguments) in stored.items()]
    outline = to_json({"tree": tree, "arrays": table})
    metadata = {"format": "pt", "tdict.version": str(FILE_VERSION), "tdict.outline": outline}
    order = sorted(arrays, key=lambda name: -alignment(arrays[name].dtype))
    header = encode_header({name: stored[name][0] for name in order}, metadata)
    return header, [arrays[name] for name in order]


def save(node: Node, path: FilePath, tag: str = "tdict") -> None:
    """Write `node` to `path`. Any old file stays until the new one is complete and on the disk.

    `tag` goes into the name of the temporary file.
    """
    header, arrays = _plan(node)
    with replacing(path, tag) as file:
        file.write(header)
        file.writelines(raw_bytes(part).data for array in arrays for part in _parts(array))


def _parts(array: Array) -> Iterable[Array]:
    """Return `array` in runs of rows, since a strided or GPU array is copied to be written."""
    if array.nbytes <= _PART_BYTES or not array.ndim:
        return [array]
    step = max(len(array) * _PART_BYTES // array.nbytes, 1)
    return (array[start : start + step] for start in range(0, len(array), step))


def save_zeros(sample: Node, shape: Size, path: FilePath) -> None:
    """Write a new, sparse file of blank rows like `sample`, with the batch size `shape`.

    Constants keep their values. An entry that would become a list column or ragged raises
    TypeError.
    """
    row = new_zeros(sample, Size((1,)))
    for key, value in leaves(row):
        if holds_rows(value) and not is_bytewise(value):
            message = (
                f"{describe(unwrap(lookup(sample, key)))} would make a list column or ragged "
                "rows, which cannot be allocated in a file. "
                "Give an array of fixed size, such as np.zeros((), 'U32') for text or np.zeros((), "
                "'M8[ns]') for a time, wrap it in Const, or leave it out"
            )
            raise add_path(TypeError(message), *key)
    blank = expand(take(row, 0), list(shape))  # takes no memory
    header, arrays = _plan(blank)
    rows = {id(value) for _, value in leaves(blank)}
    with replacing(path, must_be_new=True) as file:
        file.write(header)
        for array in arrays:
            if id(array) in rows:
                file.seek(array.nbytes, os.SEEK_CUR)
            else:  # part of a constant
                file.write(raw_bytes(array).data)
        file.truncate()
