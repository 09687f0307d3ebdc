"""Tuples, namedtuples and dataclass instances: taking them apart and putting them together."""

import dataclasses
from typing import Any

from .node import Entries, Node


class Struct(Node):
    """A tuple or dataclass instance in a batch. As a node, it gets every operation for free."""


def members_of(value: Any) -> Entries:
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or [str(i) for i in range(len(value))]
        return dict(zip(names, value, strict=True))
    names = [field.name for field in dataclasses.fields(value)]
    members = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {**members, **getattr(value, "__dict__", {})}


def assemble(cls: Any, members: Entries) -> Any:
    """The reverse of `members_of`. It skips `__init__`, which may expect one row's values."""
    if cls is tuple:
        return tuple(members.values())
    if issubclass(cls, tuple):
        if hasattr(cls, "_make"):
            return cls._make(members.values())
        if hasattr(cls, "n_fields"):  # a C-level named tuple, such as the result of torch.topk
            return cls(tuple(members.values()))
        return tuple.__new__(cls, members.values())
    instance = object.__new__(cls)
    for name, member in members.items():
        object.__setattr__(instance, name, member)
    return instance


def same_struct_type(first: type, second: type) -> bool:
    """By name, so that a stand-in made by `load` matches the class it stands for."""
    return first is second or (
        first.__name__ == second.__name__ and issubclass(first, tuple) == issubclass(second, tuple)
    )
