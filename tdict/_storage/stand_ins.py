"""Stand-ins: classes made for the namedtuples and dataclasses in a file, so none is imported."""

import dataclasses
from collections import namedtuple
from functools import lru_cache
from keyword import iskeyword
from typing import Any, Final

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


def is_stand_in(cls: type) -> bool:
    """Return whether `stand_in` made `cls`. A subclass of a stand-in does not count."""
    return vars(cls).get("_stands_in", False)  # type: ignore[no-any-return]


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
    cls: Any
    if kind == "namedtuple":
        # Members are numbered and then renamed, so no text from a file reaches namedtuple's eval.
        base: Any = namedtuple("Members", [f"m{i}" for i in range(len(members))])  # type: ignore[misc]
        if any(member.startswith("_") and not member[1:].isdigit() for member in members):
            raise ValueError("a namedtuple's members cannot start with an underscore")
        getters = {member: getattr(base, f"m{i}") for i, member in enumerate(members)}
        namespace = {**getters, "_fields": members, "__slots__": (), "__repr__": _show}
        cls = type(name, (base,), namespace)
    elif kind == "dataclass":
        # With init, repr and eq turned off, dataclass generates no code from the names.
        annotations = dict.fromkeys(members, Any)
        namespace = {"__annotations__": annotations, "__doc__": name, "__repr__": _show}
        cls = dataclasses.dataclass(type(name, (), namespace), init=False, repr=False, eq=False)
    else:
        raise ValueError(f"{kind[:40]!r} is not a known kind of structure")
    cls._stands_in = True
    return cls  # type: ignore[no-any-return]


def _show(value: Any) -> str:
    """Return the `repr` of an instance of a stand-in."""
    is_tuple = isinstance(value, tuple)
    pairs = zip(value._fields, value, strict=True) if is_tuple else vars(value).items()
    members = ", ".join(f"{name}={item!r}" for name, item in pairs)
    return f"{type(value).__name__}({members})"
