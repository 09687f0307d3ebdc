"""The kinds of value, and what a stored value looks like to the user."""

import dataclasses
from collections import UserList
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from .node import Column, Const, Node, Path
from .structs import Struct, assemble

# Stored in any level.
TENSOR: Final = "tensor"
ARRAY: Final = "ndarray"
BATCH: Final = "nested batch"
STRUCT: Final = "structure"
COLUMN: Final = "list column"
CONST: Final = "constant"
# Stored bare in a sample, as one row's object, and wrapped anywhere else.
LIST: Final = "list"
NUMBER: Final = "number"
OBJECT: Final = "object"
# Never stored: these become a BATCH and a STRUCT.
MAPPING: Final = "mapping"
RECORD: Final = "tuple or dataclass"

ARRAYS: Final = frozenset((TENSOR, ARRAY))
LEVELS: Final = frozenset((BATCH, STRUCT, MAPPING, RECORD))

# Immutable, with nothing inside to visit.
ATOMIC: Final[frozenset[type]] = frozenset((str, bytes, int, float, bool, complex, type(None)))


@dataclasses.dataclass(eq=False, repr=False)
class Pending:
    """A large result, not computed until its place in a worker's shared buffer is known."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Callable[[Tensor], object]
    as_ndarray: bool = False


_BASES: Final[tuple[tuple[Any, str], ...]] = (
    ((Tensor, Pending), TENSOR),
    (np.ndarray, ARRAY),
    (Struct, STRUCT),
    (Node, BATCH),
    (Column, COLUMN),
    (Const, CONST),
    ((torch.Size, np.timedelta64), OBJECT),  # a tuple and a number in name only
    ((int, float, complex, np.number, np.bool_, torch.SymInt, torch.SymFloat), NUMBER),
    ((list, UserList), LIST),
    (Mapping, MAPPING),
    (tuple, RECORD),
)


class _Kinds(dict[type, str]):
    def __missing__(self, cls: type) -> str:
        kind = RECORD if hasattr(cls, "__dataclass_fields__") else OBJECT
        for bases, candidate in _BASES:
            if issubclass(cls, bases):
                kind = candidate
                break
        # Compiled code guards on what it read here, so a new entry would make it compile again.
        if not torch.compiler.is_dynamo_compiling():
            self[cls] = kind
        return kind


KINDS: Final = _Kinds()


def learn_kinds(*classes: type) -> None:
    for cls in classes:
        KINDS[cls]


learn_kinds(*ATOMIC, Tensor, torch.nn.Parameter, np.ndarray, dict, list, tuple, Struct, Column)


def has_dims(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def is_numeric(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.kind in "biufc"


def is_none(value: Any) -> bool:
    return value is None or (isinstance(value, Const) and value._value is None)


def expose(value: Any) -> Any:
    """What reading the key of a stored value gives."""
    kind = KINDS[type(value)]
    if kind == COLUMN:
        return value.rows
    if kind == CONST:
        return value._value
    if kind == ARRAY:
        return value if value.ndim or is_numeric(value) else value[()]
    if kind == STRUCT:
        return _expose_struct(value)
    return value


def _expose_struct(struct: Struct) -> Any:
    members = {name: expose(member) for name, member in struct._data.items()}
    if issubclass(struct._role, tuple):
        return assemble(struct._role, members)
    # The user may assign to a dataclass instance, so the struct keeps an eye on the one it lent.
    if "_lent" not in struct.__dict__:
        struct.__dict__["_lent"] = (assemble(struct._role, members), members)
    return struct.__dict__["_lent"][0]


def stored_leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in node._data.items():
        if isinstance(value, Node):
            yield from stored_leaves(value, (*path, key))
        else:
            yield (*path, key), value


def holds_rows(value: Any) -> bool:
    """False for a constant, and for a level with only constants in it."""
    if isinstance(value, Node):
        return any(holds_rows(member) for member in value._data.values())
    return not isinstance(value, Const)


def describe(value: Any) -> str:
    """A few words for an error message."""
    kind = KINDS[type(value)]
    if kind in ARRAYS:
        usual: dict[type, str] = {Tensor: "a tensor", np.ndarray: "an ndarray"}
        noun = usual.get(type(value), f"a {type(value).__name__}")
        return f"{noun} of shape {tuple(value.shape)} and dtype {value.dtype}"
    if kind == CONST:
        return f"the constant {brief(value._value)}"
    if kind == COLUMN:
        return f"a list column ({brief(value.rows)})"
    if kind in LEVELS or kind == LIST:
        cls, size = (value._role, value._data) if kind == STRUCT else (type(value), value)
        return f"a {cls.__name__}" + (f" of {len(size)}" if hasattr(size, "__len__") else "")
    return "None" if value is None else f"the {type(value).__name__} {brief(value)}"


def brief(value: Any) -> str:
    """A short repr that reads no array, so it never waits for a device."""
    if type(value) in ATOMIC or isinstance(value, np.generic):
        text = repr(value)
        return text if len(text) <= 40 else text[:37] + "..."
    if type(value) is list:
        shown = [brief(item) if type(item) is not list else "[...]" for item in value[:3]]
        return "[" + ", ".join(shown + ["..."] * (len(value) > 3)) + "]"
    return f"<{type(value).__name__}>"
