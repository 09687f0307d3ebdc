"""Writing a batch to a file, all or nothing."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Size, Tensor

from .._core.arrays import TORCH_DTYPES, dtype_name
from .._core.kinds import KINDS, LIST, MAPPING, describe, stored_leaves
from .._core.layout import Form, form_of, is_packable, lay_out
from .._core.node import Column, Node, Path
from .._core.rearrange import RowOp, rearrange
from .dtypes import describe_dtype, raw_bytes
from .header import CODES, MAX_DIMS, encode_header
from .outline import Encoder
from .stand_ins import name_struct

VERSION: Final = 1
MAX_STRUCT_TYPES: Final = 256

FilePath = str | os.PathLike[str]


def is_simple_key(key: Any) -> bool:
    """Other keys can be chosen to collide, so that a small file takes hours to load."""
    if isinstance(key, int):
        return abs(key) < 2**64
    return key is None or isinstance(key, (str, bytes, float, np.integer))


class PlainEncoder(Encoder):
    """Gives only JSON, and refuses what would need pickle."""

    def __init__(self) -> None:
        super().__init__()
        self._struct_types: set[Any] = set()

    def other(self, value: Any, path: Path, depth: int) -> Any:
        if KINDS[type(value)] in (LIST, MAPPING):
            return self.object(
                list(value) if KINDS[type(value)] == LIST else dict(value), path, depth
            )
        raise TypeError(
            f"a file cannot store {describe(value)}. Convert it to strings, numbers, lists, dicts "
            "or plain arrays, leave it out with exclude(), or use torch.save"
        )

    def check_hashed(self, keys: Any) -> None:
        for key in keys:
            if not is_simple_key(key):
                raise TypeError(
                    f"a file cannot store {describe(key)} as a dict key or in a set. Use a string"
                )

    def batch_type(self, cls: type) -> Any:
        return None

    def struct_type(self, cls: type, members: list[str]) -> Any:
        name = name_struct(cls, members)
        if name is not None:
            self._struct_types.add((*name, *members))
            if len(self._struct_types) > MAX_STRUCT_TYPES:
                raise TypeError(f"a file holds at most {MAX_STRUCT_TYPES} classes. Use dicts")
        return name


class _FileEncoder(PlainEncoder):
    def __init__(self) -> None:
        super().__init__()
        self.names: dict[str, None] = {}

    def array(self, array: Any, path: Path) -> Any:
        if not is_packable(array) or array.ndim > MAX_DIMS or not array.itemsize:
            raise TypeError(
                f"a file stores only plain dense arrays of up to {MAX_DIMS} dimensions, and this "
                f"{type(array).__name__} is not one. Convert it, or use torch.save"
            )
        # Only other programs read these names. The outline refers to arrays by position.
        name = ".".join(path).encode(errors="replace").decode()
        while name in self.names or name == "__metadata__":
            name += f"#{len(self.names)}"
        self.names[name] = None
        return super().array(array, path)

    def column(self, rows: Any, path: Path, depth: int) -> Any:
        # Among the data, so that the header stays small and unwanted columns stay unread.
        text = _to_json(self.object(rows, path, depth))
        return ["json", self.array(np.frombuffer(text.encode(), np.uint8), path)[1]]


def _to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _stored_as(array: Any) -> tuple[Form, list[Any]]:
    """The form that safetensors sees, and what else it takes to get the array back."""
    library = "torch" if isinstance(array, Tensor) else "numpy"
    dtype = array.dtype if library == "torch" else TORCH_DTYPES.get(array.dtype)
    if dtype in CODES:
        return (dtype, tuple(array.shape)), [library]
    name = dtype_name(array.dtype) if library == "torch" else describe_dtype(array.dtype)
    return (torch.uint8, (array.nbytes,)), [library, name, list(array.shape)]


def _plan(node: Node) -> tuple[bytes, list[Any], int]:
    """The header, the arrays in the order they follow it, and their size."""
    encoder = _FileEncoder()
    tree = encoder.level(node)
    arrays, names = encoder.arrays, list(encoder.names)
    offsets, total = lay_out([form_of(array) for array in arrays])
    stored = [_stored_as(array) for array in arrays]
    table = [[name, *rest] for name, (_, rest) in zip(names, stored, strict=True)]
    metadata = {
        "format": "pt",
        "tdict.version": str(VERSION),
        "tdict.outline": _to_json({"tree": tree, "arrays": table}),
    }
    header = encode_header(names, [form for form, _ in stored], offsets, metadata)
    return header, [arrays[i] for i in sorted(range(len(arrays)), key=offsets.__getitem__)], total


@contextmanager
def _replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is whole and on disk."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot save to {os.fspath(path)!r}: create {folder!r} first")
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"cannot save to {os.fspath(path)!r}, which is not a file. Name a file")
    temporary = os.path.join(folder, f".tdict-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def save(node: Node, path: FilePath) -> None:
    header, arrays, _ = _plan(node)
    with _replacing(path) as file:
        file.write(header)
        for array in arrays:
            file.write(raw_bytes(array).data)


class _Blank(RowOp):
    """Arrays of the right dtype and shape that take no memory."""

    def __init__(self, source: Size, shape: Size) -> None:
        self.source, self.shape = source, shape

    def tensor(self, tensor: Tensor) -> Tensor:
        return torch.empty((), dtype=tensor.dtype, device="cpu").expand(self.shape + tensor.shape)

    def array(self, array: NDArray[Any]) -> NDArray[Any]:
        if not is_packable(array):
            raise self._not_an_array(array)
        return np.broadcast_to(np.zeros((), array.dtype), (*self.shape, *array.shape))

    def column(self, column: Column, extra: Size) -> Column:
        raise self._not_an_array(column.rows)

    def _not_an_array(self, value: Any) -> TypeError:
        return TypeError(
            f"{describe(value)} would make a list column, which cannot be written through to a "
            "file. Give an array of fixed size, such as np.zeros((), 'U32') for text, wrap it in "
            "Const, or leave it out"
        )


def save_zeros(sample: Node, shape: Size, path: FilePath) -> None:
    """Write a sparse file for `shape` rows like `sample`."""
    blank = rearrange(sample, _Blank(sample._shape, shape))
    header, arrays, total = _plan(blank)
    offsets, _ = lay_out([form_of(array) for array in arrays])
    rows = {id(value) for _, value in stored_leaves(blank)}
    with _replacing(path) as file:
        file.write(header)
        for array, offset in zip(arrays, offsets, strict=True):
            if id(array) not in rows:  # part of a constant
                file.seek(len(header) + offset)
                file.write(raw_bytes(array).data)
        file.truncate(len(header) + total)
