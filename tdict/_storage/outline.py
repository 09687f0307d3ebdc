"""A batch as plain data plus a list of arrays. Pickles, files and messages all carry this.

It is stored data: docs/formats.md describes it, and a change needs a new format version.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final

import numpy as np
from torch import Size, Tensor

from .._core.admit import build_struct
from .._core.columns import object_array
from .._core.errors import MAX_DEPTH, locate, too_deep
from .._core.kinds import BATCH, COLUMN, CONST, KINDS, RECORD, STRUCT
from .._core.node import NESTED, Column, Const, Entries, Implied, Node, Path, build
from .._core.objects import is_plain_array
from .._core.structs import assemble, members_of
from .dtypes import describe_dtype, parse_dtype
from .stand_ins import is_stand_in, name_struct, stand_in

_AS_IS: Final = frozenset((str, int, float, bool, type(None)))
_COLLECTIONS: Final[dict[str, Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: Final[dict[str, Any]] = {"dict": dict, "ordered": OrderedDict}
_TAGS: Final = {cls: tag for tag, cls in (_COLLECTIONS | _MAPPINGS).items()}


class Encoder:
    """Keeps classes and unknown objects as they are, for pickle to deal with."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []

    def level(self, node: Node, path: Path = (), depth: int = 0) -> list[Any]:
        entries = {}
        for key, value in node._data.items():
            try:
                entries[key] = self.entry(value, (*path, key), depth + 1)
            except Exception as error:
                locate(error, key)
                raise
        if KINDS[type(node)] == STRUCT:
            return [
                "struct",
                self.struct_type(node._role, list(entries)),
                list(node._shape),
                entries,
            ]
        return ["batch", self.batch_type(type(node)), list(node._shape), entries]

    def entry(self, value: Any, path: Path, depth: int) -> Any:
        kind = KINDS[type(value)]
        if kind == COLUMN:
            return ["column", self.column(value.rows, path, depth)]
        if kind == CONST:
            return [
                "implied" if type(value) is Implied else "const",
                self.object(value._value, path, depth),
            ]
        return self.object(value, path, depth)

    def column(self, rows: Any, path: Path, depth: int) -> Any:
        return self.object(rows, path, depth)

    def object(self, value: Any, path: Path, depth: int) -> Any:
        cls = type(value)
        if cls in _AS_IS:
            return value
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(value, Tensor) or (cls in (np.ndarray, np.memmap) and is_plain_array(value)):
            return self.array(value, path)
        if KINDS[cls] in (BATCH, STRUCT):
            return self.level(value, path, depth)

        def inner(items: Any) -> list[Any]:
            if _AS_IS.issuperset(map(type, items)):
                return list(items)
            return [self.object(item, path, depth + 1) for item in items]

        if cls in _TAGS:
            if cls is not list and cls is not tuple:
                self.check_hashed(value)
            values = [inner(value.values())] if isinstance(value, dict) else []
            return [_TAGS[cls], inner(value), *values]
        if KINDS[cls] == RECORD:
            members = members_of(value)
            return [
                "record",
                self.struct_type(cls, list(members)),
                list(members),
                inner(members.values()),
            ]
        if cls is np.ndarray and value.dtype.kind in "OT" and not hasattr(value.dtype, "na_object"):
            tag = "objects" if value.dtype.kind == "O" else "strings"
            return [tag, list(value.shape), inner(list(value.flat))]
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            array = np.asarray(value)
            return ["scalar", describe_dtype(array.dtype), array.tobytes().hex()]
        if cls is bytes:
            return ["bytes", value.hex()]
        if cls is complex:
            return ["complex", value.real, value.imag]
        if cls is Size:
            return ["size", list(value)]
        return self.other(value, path, depth)

    def array(self, array: Any, path: Path) -> Any:
        self.arrays.append(array)
        return ["array", len(self.arrays) - 1]

    def other(self, value: Any, path: Path, depth: int) -> Any:
        return ["pickled", value]

    def check_hashed(self, keys: Any) -> None:
        """A hook for the keys of a dict, or the members of a set."""

    def batch_type(self, cls: type) -> Any:
        return None if cls is Node._plain else cls

    def struct_type(self, cls: type, members: list[str]) -> Any:
        return None if cls is tuple else name_struct(cls, members) if is_stand_in(cls) else cls


class Decoder:
    """Trusts its input. The subclass for files does not."""

    def __init__(self, array: Callable[[int], Any]) -> None:
        self.array = array

    def level(self, outline: Any, role: Any = None, depth: int = 0) -> Node:
        tag, cls, sizes, entries = outline
        shape = Size(sizes)
        data = self.checked(
            {key: self.entry(value, depth + 1) for key, value in entries.items()}, shape
        )
        if tag == "struct":
            return build_struct(self.struct_type(cls, list(data)), data, shape)
        return build(self.batch_type(cls), data, shape, role)

    def entry(self, outline: Any, depth: int) -> Any:
        match outline:
            case ["array", int(position)]:
                return self.array(position)
            case ["batch" | "struct", _, _, _] if depth <= MAX_DEPTH:
                return self.level(outline, NESTED, depth)
            case ["column", rows]:
                return Column(self.object(rows, depth))
            case ["const", value]:
                return Const(self.object(value, depth))
            case ["implied", value]:
                return Implied(self.object(value, depth))
        return self.object(outline, depth)

    def object(self, outline: Any, depth: int) -> Any:
        if type(outline) in _AS_IS:
            return outline
        if depth > MAX_DEPTH:
            raise too_deep()

        def inner(items: list[Any]) -> list[Any]:
            if _AS_IS.issuperset(map(type, items)):
                return items
            return [self.object(item, depth + 1) for item in items]

        match outline:
            case ["array", int(position)]:
                return self.array(position)
            case ["batch", _, _, _]:
                return self.level(outline, NESTED, depth)
            case ["list" | "tuple" as tag, list(items)]:
                return _COLLECTIONS[tag](inner(items))
            case ["set" | "frozenset" as tag, list(items)]:
                return _COLLECTIONS[tag](self.hashed(inner(items)))
            case ["dict" | "ordered" as tag, list(keys), list(values)]:
                return _MAPPINGS[tag](zip(self.hashed(inner(keys)), inner(values), strict=True))
            case ["record", cls, list(names), list(values)]:
                return assemble(
                    self.struct_type(cls, names), dict(zip(names, inner(values), strict=True))
                )
            case ["objects", list(shape), list(items)]:
                return object_array(inner(items), shape)
            case ["strings", list(shape), list(items)] if all(type(item) is str for item in items):
                return np.array(items, "T").reshape(shape)
            case ["scalar", dtype, str(digits)]:
                return np.frombuffer(bytearray.fromhex(digits), parse_dtype(dtype)).reshape(())[()]
            case ["bytes", str(digits)]:
                return bytes.fromhex(digits)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["size", list(sizes)]:
                return Size(sizes)
        return self.other(outline, depth)

    def other(self, outline: Any, depth: int) -> Any:
        _, value = outline
        return value

    def checked(self, data: Entries, shape: Size) -> Entries:
        return data

    def hashed(self, keys: list[Any]) -> list[Any]:
        return keys

    def batch_type(self, cls: Any) -> type[Node]:
        return Node._plain if cls is None else cls

    def struct_type(self, cls: Any, members: list[str]) -> Any:
        return (
            tuple
            if cls is None
            else cls
            if isinstance(cls, type)
            else stand_in(*cls, tuple(members))
        )
