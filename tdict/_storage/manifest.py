"""Converting a batch to a manifest and a list of arrays, and back.

Pickles, files and messages all hold a manifest. It is stored data: docs/formats.md describes it,
and a change needs a new format version.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any, Final

import numpy as np
from torch import Size, Tensor

from .._arrays.backend import Array, is_bytewise, object_array
from .._arrays.torch_private import is_jagged
from .._tree.coerce import coerce
from .._tree.errors import MAX_DEPTH, add_path, too_deep
from .._tree.kind import KINDS
from .._tree.node import NO_ROWS, Entries, Node, Path, Struct, build
from .._tree.stored_kind import STORED, TAGGED
from .._tree.structs import build_struct, flatten_struct, is_registered, is_struct, unflatten_struct
from .._tree.values import unbox
from .dtype_codec import describe_dtype, parse_dtype
from .stand_ins import is_stand_in, name_struct, stand_in

Manifest = Any  # plain data, which in a pickle may also hold any object

FILE_VERSION: Final = 3
PICKLE_VERSION: Final = 2
_PACKED_TAGS: Final = ("ragged", "flat")

_PLAIN_TYPES: Final = frozenset((str, int, float, bool, type(None)))
_COLLECTIONS: Final[dict[str, Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: Final[dict[str, Any]] = {"dict": dict, "ordered": OrderedDict}
_TAGS: Final = {cls: tag for tag, cls in (_COLLECTIONS | _MAPPINGS).items()}


class Encoder:
    """Converts a batch to a manifest. Classes and unknown objects are left in it for pickle.

    In all methods, `path` is the path of the entry being encoded. `depth` counts the containers
    around the value, so that a cycle raises an error.

    Attributes:
        flattens_registered: Whether to take apart registered types inside cells and constants, such
            as distributions. Otherwise they are left to pickle.
        arrays: The arrays met so far. The manifest refers to them by position.
        has_packed_rows: Whether ragged rows or a flat list column have been met.
    """

    flattens_registered = False

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.has_packed_rows = False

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
        if type(value) is Tensor or isinstance(value, Node):
            return self.value(value, path, depth)

        def encode(part: object, *, is_bulky: bool = False) -> Manifest:
            return (self.bulky if is_bulky else self.value)(part, path, depth)

        manifest = STORED[type(value)].encode(value, encode)
        if type(manifest) is list and manifest[0] in _PACKED_TAGS:
            self.has_packed_rows = True
        return manifest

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
        return None if cls is tuple else name_struct(cls, members) if is_stand_in(cls) else cls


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
        return build(self.batch_type(cls), data, shape, depth > 0)

    def entry(self, manifest: Manifest, shape: Size, depth: int) -> object:
        """Return the value to store in a node whose batch size is `shape`."""
        match manifest:
            case ["array", int(position)]:
                array = self.array(position)
                # Format 1 stored a jagged tensor as an ordinary array.
                return coerce(array, shape) if is_jagged(array) else array
            case ["batch" | "struct", _, _, _] if depth <= MAX_DEPTH:
                return self.node(manifest, depth)
            case [str(tag), *parts] if tag in TAGGED:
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
            case ["array", int(position)]:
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

    def batch_type(self, cls: Manifest) -> type[Node]:
        """Return the class for a result of `Encoder.batch_type`."""
        return Node._untyped if cls is None else cls

    def struct_type(self, cls: Manifest, members: list[str]) -> type:
        """Return the class for a result of `Encoder.struct_type`. A name gives a stand-in."""
        if cls is None:
            return tuple
        return cls if isinstance(cls, type) else stand_in(*cls, tuple(members))
