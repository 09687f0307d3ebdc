"""The `Kind` interface, and the table that finds the kind of any value.

A kind implements every operation for one type of value, such as tensors or list columns. Kinds
hold no state, so values are stored without a wrapper. The implementations are in `_kinds`.
"""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import Any, Final, Generic, TypeVar

import torch
from torch import Size
from torch.compiler import is_dynamo_compiling

from .errors import short_repr
from .node import Entries, Path

V = TypeVar("V")

# The two special results of `Kind.count_rows`.
ANY_LENGTH: Final = -1
NOT_A_BATCH: Final = -2

Wanted = Callable[[object], bool]  # picks the values that a function is applied to
Memo = dict[int, object]  # the `memo` of `copy.deepcopy`


@dataclasses.dataclass
class Visit:
    """A function for `map_inside` to apply, and the values to apply it to.

    Attributes:
        fn: Gets each wanted value, and then its counterparts in any other batches.
        wanted: Picks the values.
        wants_only_arrays: Lets the walk skip lists of strings or numbers without asking `wanted`.
    """

    fn: Callable[..., object]
    wanted: Wanted
    wants_only_arrays: bool = True


@dataclasses.dataclass
class Join:
    """The arguments for joining the values that several items hold under one key.

    Attributes:
        dim: The batch dimension to join along.
        stacks: True to add that dimension, and False to concatenate along it.
        noun: What an error calls an item: "item", "sample" or "row".
        shapes: For each value, the batch size of the node that holds it.
        shape: The batch size of the result.
        from_batches: Whether values may come out of batches. The result must not alias those.
        originals: The values as stored, before `unbox`.
        floats: The dtype for Python floats, in place of torch's default.
        path: The key's path.
        filled: By position, the `fill=` numbers that stand for missing values.
    """

    dim: int
    stacks: bool
    noun: str
    shapes: Sequence[Size]
    shape: Size
    from_batches: bool
    originals: Sequence[object]
    floats: torch.dtype | None = None
    path: Path = ()
    filled: Mapping[int, complex] | None = None

    def mismatch(self, values: Sequence[object], odd: int, usual: int = 0) -> str:
        """Return "item 0 has ... and item 3 has ..." for the values at `usual` and `odd`."""
        phrases = [(i, KINDS[type(values[i])].describe(values[i])) for i in (usual, odd)]
        return " and ".join(f"{self.noun} {i} has {phrase}" for i, phrase in phrases)


class Kind(ABC, Generic[V]):
    """The operations on any value that a user may pass in, or that may lie inside a cell.

    In all members, `shape` is the batch size of the node that holds the value. `depth` counts the
    containers around the value, so that a cycle raises an error. Pass on `depth + 1`.

    Attributes:
        has_rows: False for a constant.
        has_keys: The value is a node, or is stored as one.
        is_mapping: The value has keys and may gain or lose some, unlike a tuple or a dataclass.
        is_ragged: Rows may differ in length. A join asks such a kind before the others.
        is_boxed: The value is a sample's Python object, in a box that `unbox` removes.
        is_foreign: The value is another library's batch or column, and is stored in another form.
    """

    has_rows = True
    has_keys = is_mapping = is_ragged = is_boxed = is_foreign = False

    # Taking a value in

    @abstractmethod
    def coerce(self, value: V, shape: Size, depth: int) -> object:
        """Check that `value` fits the batch size `shape`, and return the form to store."""

    def count_rows(self, value: V, depth: int) -> int:
        """Return the length of the first dimension, from which a batch size is inferred.

        Return `ANY_LENGTH` if any batch size fits, or `NOT_A_BATCH` if the value forces `()`.
        """
        return ANY_LENGTH

    def is_collection(self, value: V) -> bool:
        """Return whether `value` may have parts, so that as a constant it needs its `Const`."""
        return self.has_keys

    def entries(self, value: V) -> Entries:
        """Return the entries of a value that `has_keys`. The caller must not change the dict."""
        raise TypeError(f"expected a batch or a mapping, got {self.describe(value)}")

    # Other libraries' types

    def foreign_batch_size(self, value: V) -> Size | None:
        """Return the batch size that another library's batch declares, if it declares one."""
        return None

    def read_table_column(self, value: V) -> object:
        """Convert a pandas, polars or Arrow column to an array, list, dict or `Ragged`.

        Other kinds return `value` itself.
        """
        return value

    def register_struct(self, cls: type) -> bool:
        """Add `cls` to `REGISTERED_STRUCTS` if this kind can rebuild it. Return whether it can."""
        return False

    # Giving a value out

    def unwrap(self, value: V) -> object:
        """Return what `batch[key]` gives the user, such as the list of a list column."""
        return value

    def unbox(self, value: V) -> object:
        """Return what a join, a pytree or a typed field should see.

        This removes only the wrappers that a user never writes: the box around a sample's number,
        and the stored form of a jagged tensor. Unlike `unwrap`, it keeps constants and list
        columns wrapped, so that they stay distinct from other objects and lists.
        """
        return value

    def to_rows(self, value: V, shape: Size) -> object:
        """Return each row's object in new lists, nested as `shape`, that no later write reaches."""
        return value

    def describe(self, value: V) -> str:
        """Return a phrase for an error message, such as "a tensor of shape (2,)"."""
        name, shown = type(value).__name__, short_repr(value)
        return f"an object of type {name}" if shown == f"<{name}>" else f"the {name} {shown}"

    def summary(self, value: V) -> str:
        """Return the value's line in a batch's `repr`, without waiting for a device."""
        return short_repr(value)

    # Mapping, copying, comparing and joining

    def map_inside(self, value: V, visit: Visit, others: Sequence[object], depth: int) -> object:
        """Apply `visit` to the arrays or objects inside `value`, and return the result.

        Return `value` itself if nothing changed. `others` has the corresponding values of other
        batches. `to`, `apply`, `pack`, `pin_memory`, `nbytes` and arithmetic are built on this.
        """
        return value

    def clone(self, value: V, memo: Memo | None, depth: int) -> object:
        """Return a deep copy. `memo` is None for `clone()`, and deepcopy's own for `deepcopy`."""
        # To copy an enum's member, Python 3.10 would look it up by a copy of its value.
        return value if isinstance(value, Enum) else copy.deepcopy(value, memo)

    @abstractmethod
    def equal(self, value: V, other: object, depth: int) -> bool:
        """Return whether `other`, which may be of any kind, holds the same data."""

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Stack or concatenate `values`, of which at least one is of this kind.

        `types` is the set of their types. Return None to let the other values' kinds try.
        """
        return None


# A test of a class, and the kind of the classes that pass it.
KindTest = tuple[Callable[[type], bool], Kind[Any]]


class _Kinds(dict[type, Kind[Any]]):
    """Kinds by exact type. A missing type is looked up in these, in order, and then cached.

    Attributes:
        overrides: Tests for classes that their bases would misplace, and that are slow to import.
        registered: Kinds by class. The nearest base class wins.
        tests: Tests for what no base class shows, such as being a dataclass.
        other: The kind of any other object.
    """

    other: Kind[object]

    def __init__(self) -> None:
        super().__init__()
        self.overrides: list[KindTest] = []
        self.registered: dict[type, Kind[Any]] = {}
        self.tests: list[KindTest] = []

    def __missing__(self, cls: type) -> Kind[Any]:
        found = [kind for test, kind in self.overrides if test(cls)]
        found += [self.registered[base] for base in cls.__mro__ if base in self.registered]
        kind = (found or [kind for test, kind in self.tests if test(cls)] or [self.other])[0]
        # Compiled code guards on what it read here, so a new entry would make it compile again.
        if not is_dynamo_compiling():
            self[cls] = kind
        return kind


KINDS: Final = _Kinds()

# By path, the kind that a typed class wants a join to make, whatever the items hold there.
DeclaredKinds = Mapping[Path, Kind[Any]]
NO_KINDS: Final[DeclaredKinds] = {}


def register(kind: Kind[V], *classes: type) -> None:
    """Make `kind` handle `classes` and their subclasses."""
    for cls in classes:
        KINDS[cls] = KINDS.registered[cls] = kind


def library_class(cls: type, names: Collection[str]) -> str | None:
    """Return which of `names`, such as "pandas.Series", `cls` derives from. Imports nothing."""
    bases = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((name for name in bases if name in names), None)
