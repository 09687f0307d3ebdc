"""Flattening and unflattening structures: tuples, dataclass instances and registered types."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Final

from torch import Size

from .coerce import coerce_entries
from .kind import KINDS
from .node import Entries, Struct, build
from .values import has_keys, is_mapping
from .walk import MISSING

Flatten = Callable[[Any], Mapping[str, object]]
Unflatten = Callable[[Entries], object]
# By exact type, the functions that flatten and unflatten a registered class.
REGISTERED_STRUCTS: Final[dict[type, tuple[Flatten, Unflatten]]] = {}


class MutableStruct(Struct):
    """The node for a dataclass instance, to which the user may assign: `batch["box"].low = x`.

    Every read of the entry gives out the same instance. Whenever `_data` is read, members that the
    user has replaced on that instance are coerced and stored.

    Attributes:
        _instance: That instance, and its members as they were last seen.
    """

    _instance: tuple[object, Entries] | None = None

    @property
    def _data(self) -> Entries:  # type: ignore[override]
        data: Entries = self.__dict__["_data"]
        if self._instance is not None:
            instance, seen = self._instance
            for name, member in flatten_struct(instance).items():
                if seen.get(name, MISSING) is not member:
                    try:
                        data.update(coerce_entries(self, {name: member}, self._shape))
                    except (TypeError, ValueError):  # undo it, so that it is reported once
                        if name in seen:
                            object.__setattr__(instance, name, seen[name])
                        else:
                            object.__delattr__(instance, name)
                        raise
                    seen[name] = member
        return data

    def instance_with(self, members: Entries) -> object:
        """Return the instance that reads give out, after setting `members` on it."""
        if self._instance is None:
            self._instance = (object.__new__(self._type), {})
        instance, seen = self._instance
        for name, member in members.items():
            object.__setattr__(instance, name, member)
        seen.update(members)
        return instance


def is_registered(cls: type) -> bool:
    """Return whether `cls` has its own flatten functions. A kind may register them now."""
    return cls in REGISTERED_STRUCTS or KINDS[cls].register_struct(cls)


def _is_plain_dataclass(cls: type) -> bool:
    is_dataclass = dataclasses.is_dataclass(cls) and not issubclass(cls, tuple)
    return is_dataclass and cls not in REGISTERED_STRUCTS


def build_struct(cls: type, data: Entries, shape: Size) -> Struct:
    """Return the node for an instance of `cls` whose stored members are `data`, without checks."""
    struct = build(MutableStruct if _is_plain_dataclass(cls) else Struct, data, shape, nested=True)
    struct._type = cls
    return struct


def coerce_struct(cls: type, members: Entries, shape: Size, depth: int) -> Struct:
    """Return the node for an instance of `cls`, after checking that its `members` fit `shape`."""
    struct = build_struct(cls, {}, shape)
    struct._data.update(coerce_entries(struct, members, shape, depth + 1))
    return struct


def struct_type(value: object) -> type:
    """Return the user's class of a structure, whether it is stored as a node or not."""
    return value._type if isinstance(value, Struct) else type(value)


def is_struct(value: object) -> bool:
    """Return whether `value` is a structure, whether it is stored as a node or not."""
    return has_keys(value) and not is_mapping(value)


def flatten_struct(value: Any) -> Entries:
    """Return a structure's members by name. Those of a plain tuple are "0", "1" and so on."""
    if type(value) in REGISTERED_STRUCTS:
        members = REGISTERED_STRUCTS[type(value)][0](value)
        if not isinstance(members, Mapping) or not all(type(name) is str for name in members):
            raise TypeError(
                f"flatten must give a {type(value).__name__}'s members as a dict with string keys"
            )
        return dict(members)
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or [str(i) for i in range(len(value))]
        return dict(zip(names, value, strict=True))
    names = [field.name for field in dataclasses.fields(value)]
    members = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {**members, **getattr(value, "__dict__", {})}


def unflatten_struct(cls: Any, members: Entries) -> object:
    """Return an instance of `cls` that has `members`. This reverses `flatten_struct`.

    A dataclass's `__init__` is not called, because it may expect the values of one row.
    """
    if is_registered(cls):
        return REGISTERED_STRUCTS[cls][1](members)
    if issubclass(cls, tuple):
        if hasattr(cls, "_make"):
            return cls._make(members.values())
        if hasattr(cls, "n_fields"):  # a C-level named tuple, such as the result of torch.topk
            return cls(tuple(members.values()))
        return tuple.__new__(cls, members.values())
    if not _is_plain_dataclass(cls):
        raise TypeError(
            f"this process cannot build a {cls.__name__}. Call NestedBatch.register_type here too"
        )
    instance = object.__new__(cls)
    for name, member in members.items():
        object.__setattr__(instance, name, member)
    return instance


def same_struct_type(first: type, second: type) -> bool:
    """Return whether two classes match. Names are enough, so that a stand-in matches its class."""
    return first is second or (
        first.__name__ == second.__name__ and issubclass(first, tuple) == issubclass(second, tuple)
    )
