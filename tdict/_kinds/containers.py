"""The kinds of plain objects, lists, mappings, structures and nested batches."""

import copy
import dataclasses
from abc import abstractmethod
from collections import UserList
from collections.abc import Hashable, Mapping, MutableMapping, Sequence, Set, Sized
from enum import Enum
from typing import Any, Final

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import is_array
from .._arrays.dtypes import NUMBER_TYPES
from .._tree.coerce import (
    check_nesting,
    coerce_node,
    common_rows,
    nest_paths,
    with_batch_size,
)
from .._tree.errors import first_mismatch, not_rows
from .._tree.kind import ANY_LENGTH, KINDS, NOT_A_BATCH, Join, Kind, Memo, V, Visit, register
from .._tree.node import ATOMIC, Entries, Node, Struct, build_like
from .._tree.structs import (
    REGISTERED_STRUCTS,
    Flatten,
    MutableStruct,
    Unflatten,
    coerce_struct,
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
    map_inside,
    same,
    unwrap,
)
from .._tree.walk import clone_tree, unbind_first
from .arrays import join_dense
from .column import coerce_list, coerce_object, join_as_column
from .column_storage import LIST_TYPES, Column, is_flat_list, nest
from .constant import Const, Implied

# These have a length, but never one item for each row.
_SINGLE_VALUES: Final = (str, bytes, bytearray, Size, Set, type, Enum, np.generic, np.dtype)


class ObjectKind(Kind[object]):
    """The kind of None, strings, and any object that has no other kind.

    Beside entries with rows, such an object is stored as an implied constant, unless it could be
    meant as rows. In a sample it is stored as a sample object. None is always a constant.
    """

    def coerce(self, value: object, shape: Size, depth: int) -> object:
        if shape and self.is_collection(value):
            fix = (
                "write list(value). For a table, use NestedBatch.from_table(value), and for a "
                "class that holds arrays, NestedBatch.register_type"
            )
            raise not_rows(type(value), fix)
        return coerce_object(value, shape)

    def is_collection(self, value: object) -> bool:
        if type(value) in ATOMIC or isinstance(value, _SINGLE_VALUES):
            return False
        has_items = hasattr(type(value), "__len__") or hasattr(type(value), "__next__")
        return has_items or issubclass(type(value), tuple(REGISTERED_STRUCTS))

    def describe(self, value: object) -> str:
        return "None" if value is None else super().describe(value)

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        if type(None) in types:
            return KINDS[Const].join(values, types, join)
        return join_dense(values, types, join)

    def equal(self, value: object, other: object, depth: int) -> bool:
        if not isinstance(KINDS[type(other)], ObjectKind):
            return False
        if isinstance(value, np.void):  # a record with one NaN is unequal to itself as a whole
            return same(np.asarray(value), np.asarray(other), depth + 1)
        try:
            return bool(value == other) or bool(value != value and other != other)
        except (TypeError, ValueError, RuntimeError):  # an element-wise ==, as a DataFrame has
            return hasattr(value, "equals") and bool(value.equals(other))


class NumberKind(ObjectKind):
    """The kind of a Python or NumPy number. A number makes the inferred batch size `()`."""

    def count_rows(self, value: object, depth: int) -> int:
        return NOT_A_BATCH


OBJECT: Final = ObjectKind()
register(NumberKind(), bool, *NUMBER_TYPES)
register(OBJECT, str, bytes, type(None), torch.Size, np.timedelta64)
KINDS.other = OBJECT


Members = dict[Any, object]  # the members of a container, by key or by position


class Container(Kind[V]):
    """The base of the kinds that are mapped, cloned and compared member by member."""

    @abstractmethod
    def flatten(self, value: V) -> Members:
        """Return a new dict of the members of `value`, by key or by position."""

    @abstractmethod
    def unflatten(self, value: V, contents: Members) -> object:
        """Return a container like `value` whose members are `contents`."""

    def is_comparable(self, value: V, other: object) -> bool:
        """Return whether `other` would equal `value` if their members were equal."""
        return KINDS[type(other)] is self

    def describe(self, value: V) -> str:
        members = value._data if isinstance(value, Node) else value
        length = f" of {len(members)}" if isinstance(members, Sized) else ""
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


def _contents_of(value: object) -> Members:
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

    def flatten(self, value: List) -> Members:
        return dict(enumerate(value))

    def unflatten(self, value: List, contents: Members) -> object:
        if type(value) is list:
            return list(contents.values())
        result = copy.copy(value)
        result[:] = contents.values()
        return result

    def map_inside(self, value: List, visit: Visit, others: Sequence[object], depth: int) -> object:
        if visit.wants_only_arrays and is_flat_list(value):
            return value
        return super().map_inside(value, visit, others, depth)

    def clone(self, value: List, memo: Memo | None, depth: int) -> object:
        return value.copy() if is_flat_list(value) else super().clone(value, memo, depth)

    def equal(self, value: List, other: object, depth: int) -> bool:
        is_flat_and_equal = is_flat_list(value) and is_flat_list(other) and value == other
        return is_flat_and_equal or super().equal(value, other, depth)

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Join the values as a list column. `join_values` also calls this as the last resort.

        Raises:
            TypeError: Some value is an array or has keys, and none is a list column or None.
        """
        are_objects = all(map(_is_object_type, types)) or all(map(_is_object, values))
        if are_objects or any(isinstance(value, Column) or is_none(value) for value in values):
            return join_as_column(join)
        groups = [(_is_object(value), has_keys(value)) for value in values]
        raise TypeError(
            f"expected one kind, but {join.mismatch(values, first_mismatch(groups))}. "
            "Make them alike, or use NestedBatch.collate to keep them as a list"
        )


def _is_object_type(cls: type) -> bool:
    """Return whether `cls` is a list, a constant, or a type that tdict does not look inside."""
    return isinstance(KINDS[cls], (ObjectKind, ListKind)) or not KINDS[cls].has_rows


def _is_object(value: object) -> bool:
    """Return whether the user reads `value` as a Python object, as with a 0-d string array."""
    return _is_object_type(type(value)) or (is_array(value) and unwrap(value) is not value)


class Keyed(Container[V]):
    """The base of the kinds whose values are nodes, or are stored as nodes."""

    has_keys = True

    def count_rows(self, value: V, depth: int) -> int:
        return common_rows(self.flatten(value).values(), depth + 1)


class MappingKind(Keyed[Mapping[Hashable, object]]):
    """The kind of a dict or any other mapping, which is stored as a nested batch."""

    is_mapping = True

    def coerce(self, value: Mapping[Hashable, object], shape: Size, depth: int) -> object:
        return coerce_node(Node._untyped, value, shape, depth + 1)

    def entries(self, value: Mapping[Hashable, object]) -> Entries:
        for key in value:
            if type(key) is not str:
                return nest_paths(value.items())
        return value if type(value) is dict else self.flatten(value)

    def flatten(self, value: Mapping[Hashable, object]) -> Members:
        return dict(value.items())

    def unflatten(self, value: Mapping[Hashable, object], contents: Members) -> object:
        if type(value) is dict or not isinstance(value, MutableMapping):
            return contents
        # A shallow copy of another mapping might share its inner dict with the original.
        result = copy.copy(value) if isinstance(value, dict) or hasattr(value, "__copy__") else {}
        for key, item in contents.items():
            result[key] = item
        return result

    def clone(self, value: Mapping[Hashable, object], memo: Memo | None, depth: int) -> object:
        if isinstance(value, dict):
            return super().clone(value, memo, depth)
        return copy.deepcopy(value, memo)  # the mapping may have state besides its items

    def is_comparable(self, value: Mapping[Hashable, object], other: object) -> bool:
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
        struct = coerce_struct(type(value), flatten_struct(value), shape, depth)
        # `zip(*samples)` gives rows as tuples, so one without arrays may well be meant as rows.
        is_unclear = shape and type(value) is tuple and not holds_rows(struct)
        if is_unclear and any(map(_has_bare_value, struct._data.values())):
            raise not_rows(tuple)
        return struct

    def flatten(self, value: object) -> Entries:
        return flatten_struct(value)

    entries = flatten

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


# The kinds of nested batches and stored structures.
#
# The walks recurse into nodes themselves, so few operations reach these kinds.


class NodeKind(Keyed[Node]):
    """What the kinds of batches and of stored structures have in common."""

    def count_rows(self, value: Node, depth: int) -> int:
        if value._shape:
            return value._shape[0]
        return ANY_LENGTH if common_rows(value._data.values(), depth) == ANY_LENGTH else NOT_A_BATCH

    def entries(self, value: Node) -> Entries:
        return value._data

    def flatten(self, value: Node) -> Entries:
        return dict(value._data)

    def unflatten(self, value: Node, contents: Entries) -> object:
        return build_like(value, contents, value._shape, value._nested)

    def clone(self, value: Node, memo: Memo | None, depth: int) -> object:
        return clone_tree(value, memo, depth + 1)

    def to_rows(self, value: Node, shape: Size) -> object:
        rows = [clone_tree(value)]
        for _ in shape:
            rows = [row for node in rows for row in unbind_first(node)]
        return nest(list(map(unwrap, rows)), shape)


class BatchKind(NodeKind):
    """The kind of a `NestedBatch` that is an entry of another batch, or lies inside a cell."""

    is_mapping = True

    def coerce(self, value: Node, shape: Size, depth: int) -> object:
        """Keep a batch whose size starts with `shape`, or view a shorter size as `shape`."""
        size = value._shape
        if size[: len(shape)] == shape:
            check_nesting(value, depth + 1)
            return value
        if size == shape[: len(size)]:
            return with_batch_size(value, shape, depth + 1)
        raise ValueError(
            f"expected a batch size that starts with {tuple(shape)}, got a batch of size "
            f"{tuple(size)}. Give it the same rows as its parent"
        )

    def is_comparable(self, value: Node, other: object) -> bool:
        if not (isinstance(other, Node) and is_mapping(other)):
            return is_mapping(other)
        # A constant can equal a sample's object, but never an entry that has rows.
        has_same_constants = not value._shape or _constant_keys(value) == _constant_keys(other)
        return value._shape == other._shape and has_same_constants


def _constant_keys(node: Node) -> set[str]:
    return {key for key, value in node._data.items() if not KINDS[type(value)].has_rows}


class StructKind(NodeKind):
    """The kind of a structure as it is stored: a node that `unwrap` turns into the user's type."""

    def coerce(self, value: Node, shape: Size, depth: int) -> object:
        return with_batch_size(value, shape, depth + 1)

    def unwrap(self, value: Node) -> object:
        members = {name: unwrap(member) for name, member in value._data.items()}
        if isinstance(value, MutableStruct):
            return value.instance_with(members)
        return unflatten_struct(struct_type(value), members)


register(BatchKind(), Node)
register(StructKind(), Struct, MutableStruct)
