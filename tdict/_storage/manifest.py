"""Converting a batch to a manifest and a list of arrays, and back.

Pickles, files and messages all hold a manifest. It is stored data: docs/formats.md describes it,
and a change needs a new format version.
"""

import dataclasses
import pathlib
import re
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, Flag
from functools import cache, lru_cache
from keyword import iskeyword
from math import prod
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Final, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import Array, Ndarray, is_bytewise, object_array
from .._arrays.dtypes import NUMPY_DTYPES, DType, dtype_name
from .._arrays.torch_private import is_jagged
from .._tree.coerce import coerce
from .._tree.errors import MAX_DEPTH, add_path, require, too_deep
from .._tree.kind import KINDS, library_class
from .._tree.node import NO_ROWS, Entries, Node, Path, Struct, build
from .._tree.stored_kind import STORED, TAGGED
from .._tree.structs import build_struct, flatten_struct, is_registered, is_struct, unflatten_struct
from .._tree.values import unbox
from .._typed.rules import with_subclasses

T = TypeVar("T", bound=type)
Manifest = Any  # plain data, which in a pickle may also hold any object

# np.dtype parses a small language. Only the part that tdict writes is accepted from stored data.
_SIMPLE: Final = re.compile(r"[<>|][biufcSUVMm]\d{1,9}(\[\d{0,9}[a-zA-Z]{1,2}\])?")

TORCH_BY_NAME: Final = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not dtype_name(dtype).startswith("q")
}


def describe_dtype(dtype: np.dtype[np.generic]) -> object:
    """Return `dtype` as a string or as nested lists, which `parse_dtype` reads."""
    if dtype.subdtype:
        return ["subarray", describe_dtype(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields = [[n, describe_dtype(dtype.fields[n][0]), dtype.fields[n][1]] for n in dtype.names]
    return ["fields", fields, dtype.itemsize]


def parse_dtype(description: object, depth: int = 0) -> np.dtype[np.generic]:
    """Return the dtype for a result of `describe_dtype`, which may come from a damaged file.

    Dtypes that hold objects are refused.
    """
    if type(description) is str and (simple := _parse_simple(description)) is not None:
        return simple
    if depth > MAX_DEPTH:
        raise too_deep()
    match description:
        case ["subarray", base, list(shape)]:
            return np.dtype((parse_dtype(base, depth + 1), tuple(shape)))
        case ["fields", list(fields), int(itemsize)]:
            names, formats, offsets = zip(*fields, strict=True) if fields else ((), (), ())
            parsed = [parse_dtype(part, depth + 1) for part in formats]
            layout = {"names": names, "formats": parsed, "offsets": offsets, "itemsize": itemsize}
            return np.dtype(layout)  # type: ignore[call-overload, no-any-return]
    raise ValueError(f"{str(description)[:40]!r} is not a known NumPy dtype")


@lru_cache(maxsize=256)
def _parse_simple(description: str) -> np.dtype[np.generic] | None:
    return np.dtype(description) if _SIMPLE.fullmatch(description) else None


def array_over(data: Any, dtype: DType, shape: Sequence[int], offset: int = 0) -> Array:
    """Return an array that views the bytes `data`. It is a tensor if `dtype` is torch's."""
    if not isinstance(dtype, torch.dtype):
        return np.ndarray(shape, dtype, data, offset)
    if not (count := prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.resize_(shape)


def raw_bytes(array: Array) -> Ndarray:
    """Return the values of `array` in C order, as a flat uint8 ndarray.

    The result shares the memory of a contiguous array on the CPU.
    """
    if not array.nbytes:
        return np.empty(0, np.uint8)
    if isinstance(array, Tensor):
        if array.dtype in NUMPY_DTYPES:
            return array.numpy(force=True).ravel().view(np.uint8)
        dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return np.ascontiguousarray(array).ravel().view(np.uint8)


# Stand-ins: classes made for the namedtuples and dataclasses in a file, so none is imported.

MAX_MEMBERS: Final = 256


def name_struct(cls: type, members: list[str]) -> list[str] | None:
    """Return `["namedtuple" or "dataclass", name]` for `cls`, or None for a tuple without fields.

    Raise TypeError if `stand_in` could not make a class with this name and these `members`.
    """
    if issubclass(cls, tuple) and not hasattr(cls, "_fields"):
        return None
    name = ["namedtuple" if issubclass(cls, tuple) else "dataclass", cls.__name__]
    try:
        stand_in(*name, tuple(members))
    except ValueError as error:
        raise TypeError(f"cannot store a {cls.__name__}: {error}. Use a dict") from None
    return name


@lru_cache(maxsize=1024)
def stand_in(kind: str, name: str, members: tuple[str, ...]) -> type:
    """Return a class called `name` with these `members`. `kind` is "namedtuple" or "dataclass".

    The arguments may come from a hostile file, so anything but plain names raises ValueError.
    Classes are cached, so that equal arguments give the same class.
    """
    if len(members) > MAX_MEMBERS or len(set(members)) != len(members):
        raise ValueError(f"it needs distinct members, {MAX_MEMBERS} at most")
    for word in (name, *members):
        is_name = word.isidentifier() and not iskeyword(word)
        if not is_name or word.startswith("__") or word == "_stands_in":
            raise ValueError(f"{word[:40]!r} is not a plain name")
    namespace: dict[str, object] = {"_stands_in": True, "__doc__": name, "__repr__": _show}
    if kind == "dataclass":
        # With init, repr and eq turned off, dataclass generates no code from the names.
        cls = type(name, (), namespace | {"__annotations__": dict.fromkeys(members, object)})
        return dataclasses.dataclass(cls, init=False, repr=False, eq=False)
    if kind != "namedtuple":
        raise ValueError(f"{kind[:40]!r} is not a known kind of structure")
    if any(member.startswith("_") and not member[1:].isdigit() for member in members):
        raise ValueError("a namedtuple's members cannot start with an underscore")
    # Members are numbered and then renamed, so no text from a file reaches namedtuple's eval.
    base = namedtuple("Members", [f"m{i}" for i in range(len(members))])  # type: ignore[misc]
    getters = {member: getattr(base, f"m{i}") for i, member in enumerate(members)}
    return type(name, (base,), {**namespace, **getters, "_fields": members, "__slots__": ()})


def _show(value: object) -> str:
    """Return the `repr` of an instance of a stand-in."""
    members = ", ".join(f"{name}={item!r}" for name, item in flatten_struct(value).items())
    return f"{type(value).__name__}({members})"


FILE_VERSION: Final = 3
PICKLE_VERSION: Final = 2
_PACKED_TAGS: Final = ("ragged", "flat")

_PLAIN_TYPES: Final = frozenset((str, int, float, bool, type(None)))
_COLLECTIONS: Final = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_MAPPINGS: Final = {"dict": dict, "ordered": OrderedDict}
_TAGS: Final = {cls: tag for tag, cls in (_COLLECTIONS | _MAPPINGS).items()}


class Encoder:
    """Converts a batch to a manifest. Classes and unknown objects are left in it for pickle.

    In all methods, `path` is the path of the entry being encoded. `depth` counts the containers
    around the value, so that a cycle raises an error.

    Attributes:
        flattens_registered: Whether to take apart registered types inside cells and constants, such
            as distributions. Otherwise they are left to pickle.
        arrays: The arrays met so far. The manifest refers to them by position.
    """

    flattens_registered = False

    def __init__(self) -> None:
        self.arrays: list[Array] = []

    def node(self, node: Node, path: Path = (), depth: int = 0) -> Manifest:
        """Return the manifest of a batch, a nested batch or a structure."""
        entries = {}
        for key, value in node._data.items():
            try:
                entries[key] = self.entry(value, (*path, key), depth + 1)
            except Exception as error:
                add_path(error, key)
                raise
        if isinstance(node, Struct):
            cls = self.struct_type(node._type, list(entries))
            return ["struct", cls, list(node._shape), entries]
        return ["batch", self.batch_type(type(node)), list(node._shape), entries]

    def entry(self, value: object, path: Path, depth: int) -> Manifest:
        """Return the manifest of a value that a node stores. A leaf's kind encodes the leaf."""
        if type(value) is Tensor:
            return self.array(value, path)
        if isinstance(value, Node):
            return self.node(value, path, depth)

        def encode(part: object, *, is_bulky: bool = False) -> Manifest:
            return (self.bulky if is_bulky else self.value)(part, path, depth)

        return STORED[type(value)].encode(value, encode)

    def bulky(self, rows: object, path: Path, depth: int) -> Manifest:
        """Return the manifest of a part of a leaf that may be large, such as a column's list."""
        return self.value(rows, path, depth)

    def value(self, value: Any, path: Path, depth: int) -> Manifest:
        """Return the manifest of an array or any Python object."""
        cls = type(value)
        if cls in _PLAIN_TYPES:
            return value
        if depth > MAX_DEPTH:
            raise too_deep()
        if cls is Tensor or (cls is np.ndarray and not value.dtype.hasobject):
            return self.array(value, path)
        if cls is Size:
            return ["size", list(value)]
        if is_jagged(value):
            value = coerce(value, NO_ROWS)
        if KINDS[type(value)].is_ragged:
            return self.entry(value, path, depth)
        if isinstance(value, Tensor) or (cls is np.memmap and is_bytewise(value)):
            return self.array(value, path)
        if isinstance(value, Node):
            return self.node(value, path, depth)

        def inner(items: Collection[object]) -> list[Manifest]:
            if _PLAIN_TYPES.issuperset(map(type, items)):
                return list(items)
            return [self.value(item, path, depth + 1) for item in items]

        if cls in _TAGS:
            if cls is not list and cls is not tuple:
                self.check_keys(value)
            values = [inner(value.values())] if isinstance(value, dict) else []
            return [_TAGS[cls], inner(value), *values]
        if is_struct(value) or (self.flattens_registered and is_registered(cls)):
            members = flatten_struct(value)
            names = list(members)
            return ["record", self.struct_type(cls, names), names, inner(members.values())]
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
        return self.other(value, path, depth)

    def array(self, array: Array, path: Path) -> Manifest:
        """Append `array` to `arrays`, and return a manifest that refers to it."""
        self.arrays.append(array)
        return ["array", len(self.arrays) - 1]

    def other(self, value: object, path: Path, depth: int) -> Manifest:
        """Return the manifest of an object whose type `value` does not handle."""
        return ["pickled", value]

    def check_keys(self, keys: Iterable[object]) -> None:
        """Raise if the keys of a dict, or the members of a set, cannot be stored. Here all can."""

    def batch_type(self, cls: type) -> Manifest:
        """Return what the manifest stores for a batch's class. None means an untyped batch."""
        return None if cls is Node._untyped else cls

    def struct_type(self, cls: type, members: list[str]) -> Manifest:
        """Return what the manifest stores for a structure's class. None means a plain tuple."""
        is_stand_in = "_stands_in" in vars(cls)  # which a subclass of one is not
        return None if cls is tuple else name_struct(cls, members) if is_stand_in else cls


class Decoder:
    """Rebuilds a batch from a trusted manifest. `JsonDecoder` adds the checks that files need.

    Attributes:
        array: Returns the array at a position that the manifest refers to.
    """

    def __init__(self, array: Callable[[int], Array]) -> None:
        self.array = array

    def node(self, manifest: Manifest, depth: int = 0) -> Node:
        """Return the batch or structure that `manifest` describes."""
        tag, cls, sizes, entries = manifest
        shape = Size(sizes)
        data = {key: self.entry(value, shape, depth + 1) for key, value in entries.items()}
        data = self.check_entries(data, shape)
        if tag == "struct":
            return build_struct(self.struct_type(cls, list(data)), data, shape)
        return build(cls or Node._untyped, data, shape, depth > 0)

    def entry(self, manifest: Manifest, shape: Size, depth: int) -> object:
        """Return the value to store in a node whose batch size is `shape`."""
        match manifest:
            case ["array", position] if type(position) is int:
                array = self.array(position)
                # Format 1 stored a jagged tensor as an ordinary array.
                return (
                    array if type(array) is Tensor or not is_jagged(array) else coerce(array, shape)
                )
            case ["batch" | "struct", _, _, _] if depth <= MAX_DEPTH:
                return self.node(manifest, depth)
            case [tag, *parts] if type(tag) is str and tag in TAGGED:
                decoded = [self.value(part, depth + (tag in _PACKED_TAGS)) for part in parts]
                return TAGGED[tag].decode(tag, decoded, shape)
        return coerce(self.value(manifest, depth), shape)

    def value(self, manifest: Manifest, depth: int) -> object:
        """Return the array or Python object that `manifest` describes."""
        if type(manifest) in _PLAIN_TYPES:
            return manifest
        if depth > MAX_DEPTH:
            raise too_deep()

        def inner(items: list[Manifest]) -> list[object]:
            if _PLAIN_TYPES.issuperset(map(type, items)):
                return items
            return [self.value(item, depth + 1) for item in items]

        match manifest:
            case ["array", position] if type(position) is int:
                return self.array(position)
            case ["size", list(sizes)]:
                return Size(sizes)
            case ["ragged", *_]:
                return unbox(self.entry(manifest, NO_ROWS, depth))
            case ["batch", _, _, _]:
                return self.node(manifest, depth)
            case ["list" | "tuple" as tag, list(items)]:
                return _COLLECTIONS[tag](inner(items))
            case ["set" | "frozenset" as tag, list(items)]:
                return _COLLECTIONS[tag](self.check_keys(inner(items)))
            case ["dict" | "ordered" as tag, list(keys), list(values)]:
                return _MAPPINGS[tag](zip(self.check_keys(inner(keys)), inner(values), strict=True))
            case ["record", cls, list(names), list(values)]:
                struct = self.struct_type(cls, names)
                return unflatten_struct(struct, dict(zip(names, inner(values), strict=True)))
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
        return self.other(manifest, depth)

    def other(self, manifest: Manifest, depth: int) -> object:
        """Return the object for a tag that `value` does not handle. Here the tag is "pickled"."""
        _, value = manifest
        return value

    def check_entries(self, data: Entries, shape: Size) -> Entries:
        """Return the entries of a node. A subclass may first check that they fit `shape`."""
        return data

    def check_keys(self, keys: list[object]) -> list[object]:
        """Return the keys of a dict or the members of a set. A subclass may first check them."""
        return keys

    def struct_type(self, cls: Manifest, members: list[str]) -> type:
        """Return the class for a result of `Encoder.struct_type`. A name gives a stand-in."""
        if cls is None:
            return tuple
        return cls if isinstance(cls, type) else stand_in(*cls, tuple(members))


# Manifests for paths, enums, dates and similar values in files. Pickles do not need these.

_FROM_TEXT: Final[dict[str, Callable[[str], object]]] = {
    "path": pathlib.Path,
    "posix path": PurePosixPath,
    "windows path": PureWindowsPath,
    "date": date.fromisoformat,
    "decimal": Decimal,
    "uuid": UUID,
}
_zone_names: Final = cache(available_timezones)
_UNITS: Final = ("s", "ms", "us", "ns")


def encode_standard(value: Any) -> Manifest:
    """Return the manifest of a path, enum, date, time, duration, decimal or UUID, or else None.

    pandas' `Timestamp`, `Timedelta`, `NaT` and `NA` are covered too.
    """
    cls = type(value)
    if isinstance(value, Enum):
        member = value.value if isinstance(value, Flag) else value.name
        return ["enum", cls.__module__, cls.__qualname__, member]
    if isinstance(value, PurePath) and cls.__module__.partition(".")[0] == "pathlib":
        pure = "windows path" if isinstance(value, PureWindowsPath) else "posix path"
        return ["path" if isinstance(value, pathlib.Path) else pure, value.as_posix()]
    if cls in (date, Decimal, UUID):
        return [cls.__name__.lower(), str(value)]
    if cls in (datetime, time):
        return [cls.__name__, value.replace(tzinfo=None).isoformat(), value.fold, *_zone_of(value)]
    if cls is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    pandas_types = ("pandas.Timestamp", "pandas.Timedelta", "pandas.NaTType", "pandas.NAType")
    match library_class(cls, pandas_types):
        case "pandas.Timestamp":
            return ["Timestamp", int(value.asm8.view(np.int64)), value.unit, *_zone_of(value)]
        case "pandas.Timedelta":
            return ["Timedelta", int(value.asm8.view(np.int64)), value.unit]
        case "pandas.NaTType" | "pandas.NAType":
            return [cls.__name__.removesuffix("Type")]
    return None


def decode_standard(manifest: Manifest) -> object:
    """Return the value for a result of `encode_standard`. An unknown form raises ValueError."""
    match manifest:
        case [str(tag), str(text)] if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](text)
        case ["enum", str(module), str(name), str() | int() as member]:
            return _member_of(_find_enum(module, name), member)
        case ["datetime" | "time" as tag, str(text), int(fold), name, offset]:
            naive = (time if tag == "time" else datetime).fromisoformat(text)
            return naive.replace(tzinfo=_zone(name, offset), fold=fold)
        case ["timedelta", int(days), int(seconds), int(microseconds)]:
            return timedelta(days, seconds, microseconds)
        case ["Timestamp", int(count), unit, name, offset] if unit in _UNITS:
            moment = require("pandas").Timestamp(np.datetime64(count, unit), tz="UTC")
            return moment.tz_convert(_zone(name, offset))
        case ["Timedelta", int(count), unit] if unit in _UNITS:
            return require("pandas").Timedelta(np.timedelta64(count, unit))
        case ["NaT" | "NA" as name]:
            return getattr(require("pandas"), name)
    raise ValueError(f"{str(manifest)[:60]} is not a known kind of value")


def _zone_of(value: datetime | time) -> tuple[str | None, float | None]:
    """Return the time zone's name in zoneinfo or pytz, and its UTC offset in seconds.

    The offset serves a reader that lacks the named zone.
    """
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    offset = value.utcoffset()
    return name, None if offset is None else offset.total_seconds()


def _zone(name: str | None, offset: float | None) -> tzinfo | None:
    """Return the zone called `name` if this system has it, or else a fixed `offset`, or None."""
    if name is not None and name in _zone_names():
        return ZoneInfo(name)
    return None if offset is None else timezone(timedelta(seconds=offset))


def find_class(known: Iterable[T], module: str, name: str, fix: str) -> T:
    """Return the last `known` class called `name`, preferring one from `module`.

    The module need not match, because a script's module has several names, such as `__main__`.
    `fix` tells the user how to make a missing class known.
    """
    named = [cls for cls in known if cls.__qualname__ == name]
    if not named:
        raise ValueError(f"it needs {name[:60]!r}. {fix}, or leave the entry out with keys=")
    return max(reversed(named), key=lambda cls: cls.__module__ == module)


def _find_enum(module: str, name: str) -> type[Enum]:
    """Return the enum that `module` calls `name`, or else another that this process has defined."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, Enum):
        return found
    oldest_first = reversed(list(with_subclasses(Enum)))
    return find_class(oldest_first, module, name, "Import or define that enum first")


def _member_of(cls: type[Enum], member: str | int) -> Enum:
    """Return the member of `cls` with this name, or the flag with this value."""
    if isinstance(member, int) and issubclass(cls, Flag):
        return cls(member)
    if member not in cls.__members__:
        raise ValueError(f"it holds {cls.__name__}.{str(member)[:60]}. Add that member again")
    return cls[str(member)]
