"""Lists, mappings and structures, as the user passes them in or as they lie inside a cell."""

import copy
import dataclasses
import operator
from abc import abstractmethod
from collections import UserList
from collections.abc import Mapping, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
from torch import Size, Tensor

from .._arrays.backend import is_array, is_bytewise, is_numeric
from .._tree.coerce import coerce_entries, coerce_node, common_rows, nest_paths
from .._tree.errors import first_mismatch, not_rows
from .._tree.kind import KINDS, Join, Kind, Memo, V, Visit, register
from .._tree.node import ATOMIC, Entries, Node
from .._tree.structs import (
    REGISTERED_STRUCTS,
    Flatten,
    Unflatten,
    build_struct,
    flatten_struct,
    same_struct_type,
    struct_type,
    unflatten_struct,
)
from .._tree.values import (
    clone_value,
    describe,
    has_keys,
    holds_rows,
    is_mapping,
    is_none,
    is_numeric_or_moves,
    map_inside,
    same,
    types_of,
    unwrap,
)
from .column.kind import coerce_list, join_as_column
from .column.nested_lists import LIST_TYPES, is_flat_list
from .column.sample_object import coerce_object
from .column.storage import Column
from .constant import Implied
from .objects import ObjectKind


class Container(Kind[V]):
    """The base of the kinds that are mapped, cloned and compared member by member."""

    @abstractmethod
    def flatten(self, value: V) -> dict[Any, object]:
        """Return a new dict of the members of `value`, by key or by position."""

    @abstractmethod
    def unflatten(self, value: V, contents: dict[Any, object]) -> object:
        """Return a container like `value` whose members are `contents`."""

    def is_comparable(self, value: V, other: object) -> bool:
        """Return whether `other` would equal `value` if their members were equal."""
        return KINDS[type(other)] is self

    def describe(self, value: V) -> str:
        length = f" of {len(value)}" if isinstance(value, Sized) else ""
        return f"a {struct_type(value).__name__}{length}"

    def map_inside(self, value: V, visit: Visit, others: Sequence[object], depth: int) -> object:
        contents, changed = self.flatten(value), False
        paired = [_contents_of(other) for other in others]
        if any(other.keys() != contents.keys() for other in paired):
            raise ValueError(
                f"cannot pair {describe(value)} with {', '.join(map(describe, others))}. "
                "Give the rows the same structure"
            )
        for key, item in contents.items():
            partners = [other[key] for other in paired] if paired else ()
            contents[key] = map_inside(item, visit, partners, depth + 1)
            changed = changed or contents[key] is not item
        return self.unflatten(value, contents) if changed else value

    def clone(self, value: V, memo: Memo | None, depth: int) -> object:
        clones = {k: clone_value(item, memo, depth + 1) for k, item in self.flatten(value).items()}
        return self.unflatten(value, clones)

    def equal(self, value: V, other: object, depth: int) -> bool:
        if not self.is_comparable(value, other):
            return False
        ours, theirs = self.flatten(value), _contents_of(other)
        return ours.keys() == theirs.keys() and all(
            same(unwrap(item), unwrap(theirs[key]), depth + 1) for key, item in ours.items()
        )


def _contents_of(value: object) -> dict[Any, object]:
    """Return the members of a container, or an empty dict for any other value."""
    kind = KINDS[type(value)]
    return kind.flatten(value) if isinstance(kind, Container) else {}


List = list[object] | UserList[object]


class ListKind(Container[List]):
    """The kind of a list or a `UserList`, which is stored as a list column or a sample object."""

    def coerce(self, value: List, shape: Size, depth: int) -> object:
        return coerce_list(value, shape) if shape else coerce_object(value, shape)

    def count_rows(self, value: List, depth: int) -> int:
        return len(value)

    def summary(self, value: List) -> str:
        return f"list[{len(value)}]"

    def flatten(self, value: List) -> dict[int, object]:
        return dict(enumerate(value))

    def unflatten(self, value: List, contents: dict[int, object]) -> object:
        if type(value) is list:
            return list(contents.values())
        result = copy.copy(value)
        result[:] = contents.values()
        return result

    def map_inside(self, value: List, visit: Visit, others: Sequence[object], depth: int) -> object:
        if visit.wants_only_arrays and type(value) is list:
            types = types_of(value)
            if ATOMIC.issuperset(types):
                return value
            if (
                types == {Tensor}
                and not others
                and visit.wanted in (is_numeric, is_bytewise, is_numeric_or_moves)
            ):
                fn = visit.fn  # `list(map(...))` would take its StopIteration for the end
                mapped = [fn(tensor) for tensor in value]
                return value if all(map(operator.is_, mapped, value)) else mapped
        return super().map_inside(value, visit, others, depth)

    def clone(self, value: List, memo: Memo | None, depth: int) -> object:
        if type(value) is not list:
            return super().clone(value, memo, depth)
        if is_flat_list(value):
            return value.copy()
        return [clone_value(item, memo, depth + 1) for item in value]

    def equal(self, value: List, other: object, depth: int) -> bool:
        is_flat_and_equal = is_flat_list(value) and is_flat_list(other) and value == other
        return is_flat_and_equal or super().equal(value, other, depth)

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Join the values as a list column. `join_values` also calls this as the last resort.

        Raises:
            TypeError: Some value is an array or has keys, and none is a list column or None.
        """
        if not all(_is_object_type(cls) for cls in types):
            groups = [(_is_object(value), has_keys(value)) for value in values]
            may_mix = any(isinstance(value, Column) or is_none(value) for value in values)
            if not may_mix and not all(is_object for is_object, _ in groups):
                raise TypeError(
                    f"expected one kind, but {join.mismatch(values, first_mismatch(groups))}. "
                    "Make them alike, or use NestedBatch.collate to keep them as a list"
                )
        return join_as_column(join)


def _is_object_type(cls: type) -> bool:
    """Return whether `cls` is a list, a constant, or a type that tdict does not look inside."""
    return isinstance(KINDS[cls], (ObjectKind, ListKind)) or not KINDS[cls].has_rows


def _is_object(value: object) -> bool:
    """Return whether the user reads `value` as a Python object, as with a 0-d string array."""
    return _is_object_type(type(value)) or (is_array(value) and unwrap(value) is not value)


class Keyed(Container[V]):
    """The base of the kinds whose values `coerce` turns into nodes."""

    has_keys = True

    def count_rows(self, value: V, depth: int) -> int:
        return common_rows(self.flatten(value).values(), depth + 1)


class MappingKind(Keyed[Mapping[Any, object]]):
    """The kind of a dict or any other mapping, which is stored as a nested batch."""

    is_mapping = True

    def coerce(self, value: Mapping[Any, object], shape: Size, depth: int) -> object:
        return coerce_node(Node._untyped, value, shape, depth + 1)

    def entries(self, value: Mapping[Any, object]) -> Entries:
        for key in value:
            if type(key) is not str:
                return nest_paths(value.items())
        return value if type(value) is dict else self.flatten(value)

    def flatten(self, value: Mapping[Any, object]) -> dict[Any, object]:
        return dict(value.items())

    def unflatten(self, value: Mapping[Any, object], contents: dict[Any, object]) -> object:
        if type(value) is dict or not isinstance(value, MutableMapping):
            return contents
        # A shallow copy of another mapping might share its inner dict with the original.
        result = copy.copy(value) if isinstance(value, dict) or hasattr(value, "__copy__") else {}
        for key, item in contents.items():
            result[key] = item
        return result

    def clone(self, value: Mapping[Any, object], memo: Memo | None, depth: int) -> object:
        if isinstance(value, dict):
            return super().clone(value, memo, depth)
        return copy.deepcopy(value, memo)  # the mapping may have state besides its items

    def is_comparable(self, value: Mapping[Any, object], other: object) -> bool:
        return is_mapping(other)


def _has_bare_value(stored: object) -> bool:
    """Return whether `stored` is or holds a constant that the user did not wrap in `Const`."""
    if isinstance(stored, Node):
        return any(map(_has_bare_value, stored._data.values()))
    return type(stored) is Implied


class RecordKind(Keyed[object]):
    """The kind of a structure: a tuple, namedtuple, dataclass instance or registered type.

    This is the user's form. `coerce` turns it into a `Struct` node, which `StructKind` handles.
    """

    def coerce(self, value: object, shape: Size, depth: int) -> object:
        struct = build_struct(type(value), {}, shape)
        struct._data.update(coerce_entries(struct, flatten_struct(value), shape, depth + 1))
        # `zip(*samples)` gives rows as tuples, so one without arrays may well be meant as rows.
        is_unclear = shape and type(value) is tuple and not holds_rows(struct)
        if is_unclear and any(map(_has_bare_value, struct._data.values())):
            raise not_rows(tuple)
        return struct

    def entries(self, value: object) -> Entries:
        return flatten_struct(value)

    def flatten(self, value: object) -> Entries:
        return flatten_struct(value)

    def unflatten(self, value: object, contents: Entries) -> object:
        return unflatten_struct(type(value), contents)

    def is_comparable(self, value: object, other: object) -> bool:
        return super().is_comparable(value, other) and same_struct_type(type(value), type(other))


_MAPPING, _RECORD = MappingKind(), RecordKind()


def register_type(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """Make batches treat instances of `cls`, but not of its subclasses, as structures.

    Args:
        cls: A class that has no built-in kind.
        flatten: Returns the members of an instance, by name.
        unflatten: Builds an instance from such members.
    """
    if not isinstance(cls, type) or not (callable(flatten) and callable(unflatten)):
        raise TypeError("register_type takes a class, and then the functions flatten and unflatten")
    if cls in KINDS.registered or cls is object or issubclass(cls, (Node, Tensor, np.ndarray)):
        raise TypeError(
            f"a batch already knows what to do with a {cls.__name__}. Register a class of your own"
        )
    REGISTERED_STRUCTS[cls] = flatten, unflatten
    KINDS[cls] = _RECORD  # not for subclasses, since `unflatten` would build the base class


register(ListKind(), *LIST_TYPES)
register(_MAPPING, dict)
register(_RECORD, tuple)
KINDS.tests += [
    (lambda cls: issubclass(cls, Mapping), _MAPPING),
    (dataclasses.is_dataclass, _RECORD),
]
