"""Tuples, dataclass instances and registered types: taking them apart and putting them together."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Final

from torch import Size

from .coerce import coerce_entries
from .kind import KINDS
from .node import Entries, Struct, build
from .values import has_keys, is_mapping
from .walk import MISSING

Flatten = Callable[[Any], Mapping[str, Any]]
Unflatten = Callable[[dict[str, Any]], object]
# By exact type, for the classes whose instances only their own code can take apart and make.
REGISTERED_STRUCTS: Final[dict[type, tuple[Flatten, Unflatten]]] = {}


class MutableStruct(Struct):
    """A dataclass. It takes in what the user assigns to the instance that a read gave out."""

    # The instance that reads give out, and its members as they were last seen.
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
                    except (TypeError, ValueError):  # reported once, and then undone
                        if name in seen:
                            object.__setattr__(instance, name, seen[name])
                        else:
                            object.__delattr__(instance, name)
                        raise
                    seen[name] = member
        return data

    def instance_with(self, members: Entries) -> object:
        """Always the same instance, so that an assignment to it is never lost."""
        if self._instance is None:
            self._instance = (object.__new__(self._type), {})
        instance, seen = self._instance
        for name, member in members.items():
            object.__setattr__(instance, name, member)
        seen.update(members)
        return instance


def is_registered(cls: type) -> bool:
    return cls in REGISTERED_STRUCTS or KINDS[cls].register_struct(cls)


def _is_plain_dataclass(cls: type) -> bool:
    return (
        cls not in REGISTERED_STRUCTS
        and hasattr(cls, "__dataclass_fields__")
        and not issubclass(cls, tuple)
    )


def build_struct(cls: type, data: Entries, shape: Size) -> Struct:
    struct = build(MutableStruct if _is_plain_dataclass(cls) else Struct, data, shape, True)
    struct._type = cls
    return struct


def struct_type(value: object) -> type:
    return value._type if isinstance(value, Struct) else type(value)


def is_struct(value: object) -> bool:
    """Whether it is a structure, as stored or as given."""
    return has_keys(value) and not is_mapping(value)


def flatten_struct(value: Any) -> Entries:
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
    """The reverse of `flatten_struct`. It skips `__init__`, which may expect one row's values."""
    if cls is tuple:
        return tuple(members.values())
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
    """By name, so that a stand-in made by `load` matches the class it stands for."""
    return first is second or (
        first.__name__ == second.__name__ and issubclass(first, tuple) == issubclass(second, tuple)
    )
