"""The `Kind` interface, the table that finds any value's kind, and functions that dispatch on it.

A kind implements every operation for one type of value, such as tensors or list columns. Kinds
hold no state, so values are stored without a wrapper. The implementations are in `_kinds`.
"""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum, IntEnum
from functools import partial
from typing import Any, Final, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import (
    Array,
    Ndarray,
    clone_keeping_grad,
    copy_array,
    expand_trailing,
    is_bytewise,
    is_numeric,
)
from .._arrays.dtypes import DType
from .errors import MAX_DEPTH, short_repr, too_deep
from .node import ATOMIC, NO_ROWS, Entries, Node, Path
from .rowmaps import RowMap, View
from .write_plan import Write

V = TypeVar("V")

# The two special results of `Kind.count_rows`.
ANY_LENGTH: Final = -1
NOT_A_BATCH: Final = -2

Wanted = Callable[[object], bool]  # picks the values that a function is applied to
Memo = dict[int, object]  # the `memo` of `copy.deepcopy`
Fill = Callable[[DType], complex]  # gives the number that new rows of a numeric dtype hold


class Sharing(IntEnum):
    """How much memory a converted value shares with its source.

    Attributes:
        VIEW: All of it.
        PARTIAL_VIEW: Some of it.
        COPY: None of it.
        UNCHANGED: There was nothing to convert, as in a list of strings. Such a value suits both
            a view and a copy, so the batch's other entries decide.
    """

    VIEW, PARTIAL_VIEW, COPY, UNCHANGED = range(4)


# A global is faster to look up than an enum's member, which matters in the loop of `apply`.
VIEW, PARTIAL_VIEW, COPY, UNCHANGED = Sharing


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
        path: The key's path, for warnings.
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
        """Return "item 0 has ... but item 3 has ..." for the values at `usual` and `odd`."""
        return " but ".join(f"{self.noun} {i} has {describe(values[i])}" for i in (usual, odd))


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

    def looks_like_rows(self, value: V, count: int) -> str | None:
        """Return advice for a warning, if this constant seems to be meant as `count` rows."""
        return None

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
        return f"the {type(value).__name__} {short_repr(value)}"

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


class StoredKind(Kind[V]):
    """The further operations on a leaf: a value that a node stores, other than a nested node.

    Attributes:
        tags: The tags that `encode` writes and `decode` reads.
        is_list: The user reads the value as a list. On a write, a list may mean one row's object
            or those of several rows, so such entries are planned after the arrays.
    """

    tags: tuple[str, ...] = ()
    is_list = False

    # Reading and writing rows

    @abstractmethod
    def take(self, value: V, rows: RowMap) -> object:
        """Return the rows that `rows` picks: a view if `rows.is_view`, and otherwise a copy."""

    def unbind(self, value: V, shape: Size) -> Iterable[object]:
        """Return a view of each row of the first dimension."""
        return [self.take(value, View(shape, i, NO_ROWS)) for i in range(shape[0])]

    def to_rows(self, value: V, shape: Size) -> object:
        """Return a clone of each row, in lists that are nested as `shape`."""
        if not shape:
            return unwrap(clone_value(value))
        return [STORED[type(row)].to_rows(row, shape[1:]) for row in self.unbind(value, shape)]

    @abstractmethod
    def plan_write(self, value: V, new: object, write: Write) -> None:
        """Check and cast `new`, and add to `write` the assignments that put it in `write.rows`.

        This must not change `value`, because another entry may still refuse the write.
        """

    # Allocating and growing

    @abstractmethod
    def blank(self, value: V, ndim: int, shape: Size, fill: Fill) -> object:
        """Return a new value like `value`, with `shape` in place of its first `ndim` dimensions.

        Numbers are set to `fill(dtype)`, objects to None, and ragged rows are empty.
        """

    @abstractmethod
    def reserve(self, value: V, capacity: int) -> V:
        """Return a copy of `value` with space for `capacity` rows, for `append` to write into."""

    @abstractmethod
    def first_rows(self, reserve: V, count: int) -> V:
        """Return a view of the first `count` rows of a result of `reserve`. New rows are blank."""

    def promote_empty(self, value: V, shape: Size, new: object, new_shape: Size) -> object:
        """Return `value` in a type that can also hold `new`, if all its rows are None or empty.

        Otherwise return None. `append` tries this after a failed write. `new_shape` is the batch
        size that `new` comes with.
        """
        return None

    # Numbers

    def as_array(self, value: V) -> Array | None:
        """Return all the rows as one numeric array, or None if they are not numbers."""
        return None

    def lengths(self, value: V, shape: Size) -> Ndarray | None:
        """Return the number of elements in each row, or None if rows are not sequences."""
        return None

    def broadcast_rows(self, value: V, weights: Tensor) -> object:
        """Return a value like `value` in which every element of row `i` is `weights[i]`."""
        visit = Visit(lambda array: expand_trailing(weights, array.shape), is_numeric)
        return map_inside(value, visit)

    # Constants

    def to_dict_value(self, value: V, shape: Size) -> object:
        """Return the value for `to_dict`. A constant keeps its `Const` if it could pass as rows."""
        return self.unwrap(value)

    def for_sample(self, value: V) -> object:
        """Return the value to store when a batch is reinterpreted as one sample.

        A string beside rows is an implied constant, but in a sample it is ordinary data.
        """
        return value

    # Sharing, which docs/architecture.md explains

    @abstractmethod
    def map_backing_arrays(self, value: V, fn: Callable[[Array], Array]) -> object:
        """Return `value` with `fn` applied to each array that a row write goes into.

        Unlike `map_inside`, this skips arrays inside cells, and never gathers rows.
        """

    def sharing(self, value: V, result: object) -> Sharing:
        """Return how much memory `result`, a conversion of `value`, shares with it."""
        pairs = zip(backing_arrays(value), backing_arrays(result), strict=False)
        found = {STORED[type(old)].sharing(old, new) for old, new in pairs} - {UNCHANGED}
        return PARTIAL_VIEW if len(found) > 1 else next(iter(found), UNCHANGED)

    def as_view_of(self, value: V, result: V, visit: Visit | None) -> object:
        """Wrap `result` as a view of `value`, so that row writes show on both sides.

        `visit` is the conversion that made `result`, if it can be applied again to rows that are
        written later. Return None if a view is impossible; the caller then copies.
        """
        return result

    def lazy_copy(self, value: V, shared: list[Array] | None) -> object:
        """Return a copy of `value` that no row write to `value` reaches.

        If `shared` is a list, a backing array may be appended to it in place of being copied. The
        caller then copies that array before the first write. With None, all is copied now.
        """
        return self.map_backing_arrays(
            value, lambda array: cast(Array, STORED[type(array)].lazy_copy(array, shared))
        )

    def ensure_unique_cells(self, value: V) -> None:
        """Make sure that no copy holds the arrays in these cells, before they change in place."""

    def freeze_process_local(self, value: V) -> object:
        """Return `value`, made read-only if it cannot live in shared memory or in a file.

        A row write would otherwise reach other processes in some entries, and not in this one.
        """
        return value

    # Storing

    def encode(self, value: V, encode: Callable[..., object]) -> object:
        """Return the value's manifest, `[tag, *parts]`.

        `encode(part)` gives the manifest of an array or a Python object. With `is_bulky=True`, a
        file keeps the part outside its header.
        """
        return encode(value)

    def decode(self, tag: str, parts: list[object], shape: Size) -> V:
        """Rebuild a value from its decoded `parts`. They may come from a damaged file."""
        raise NotImplementedError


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
        self.overrides: list[tuple[Callable[[type], bool], Kind[Any]]] = []
        self.registered: dict[type, Kind[Any]] = {}
        self.tests: list[tuple[Callable[[type], bool], Kind[Any]]] = []

    def __missing__(self, cls: type) -> Kind[Any]:
        found = [kind for test, kind in self.overrides if test(cls)]
        found += [self.registered[base] for base in cls.__mro__ if base in self.registered]
        kind = (found or [kind for test, kind in self.tests if test(cls)] or [self.other])[0]
        # Compiled code guards on what it read here, so a new entry would make it compile again.
        if not is_dynamo_compiling():
            self[cls] = kind
        return kind


KINDS: Final = _Kinds()
# The same table, typed for values that are known to be leaves.
STORED: Final = cast("dict[type, StoredKind[Any]]", KINDS)
TAGGED: Final[dict[str, StoredKind[Any]]] = {}

# By path, the kind that a typed class wants a join to make, whatever the items hold there.
DeclaredKinds = Mapping[Path, Kind[Any]]
NO_KINDS: Final[DeclaredKinds] = {}


def register(kind: Kind[Any], *classes: type) -> None:
    """Make `kind` handle `classes` and their subclasses, and decode its tags."""
    if isinstance(kind, StoredKind):
        TAGGED.update(dict.fromkeys(kind.tags, kind))
    for cls in classes:
        KINDS[cls] = KINDS.registered[cls] = kind


def library_class(cls: type, names: Collection[str]) -> str | None:
    """Return which of `names`, such as "pandas.Series", `cls` derives from. Imports nothing."""
    bases = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((name for name in bases if name in names), None)


def unwrap(value: object) -> Any:
    """Return what the user sees of a stored value."""
    return KINDS[type(value)].unwrap(value)


def unbox(value: object) -> object:
    """Return a sample's object without its box, or a jagged tensor in torch's form."""
    return KINDS[type(value)].unbox(value)


def is_table_column(value: object) -> bool:
    """Return whether `value` is a pandas, polars or Arrow column."""
    return (kind := KINDS[type(value)]).is_foreign and not kind.has_keys


def read_table_column(value: object) -> Any:
    """Convert a table's column as `from_table` would. Return any other value as it is."""
    return KINDS[type(value)].read_table_column(value)


def describe(value: object) -> str:
    """Return a phrase that names `value` in an error message."""
    return KINDS[type(value)].describe(value)


def summary(value: object) -> str:
    """Return the line that shows `value` in a batch's `repr`."""
    return KINDS[type(value)].summary(value)


def entries_of(value: object) -> Entries:
    """Return the entries of a node, mapping or structure. The caller must not change the dict."""
    return KINDS[type(value)].entries(value)


def has_keys(value: object) -> bool:
    """Return whether `value` is a node, or would be stored as one."""
    return KINDS[type(value)].has_keys


def is_mapping(value: object) -> bool:
    """Return whether `value` is a batch or a mapping, as opposed to a structure or a leaf."""
    return KINDS[type(value)].is_mapping


def is_numeric_or_moves(value: object) -> bool:
    """Return whether `value` is a numeric array, or an unknown object with a `to` method."""
    return is_numeric(value) or (KINDS[type(value)] is KINDS.other and hasattr(type(value), "to"))


def is_none(value: object) -> bool:
    """Return whether `value` is None, bare or as a constant."""
    return value is None or (not holds_rows(value) and unwrap(value) is None)


def holds_rows(value: object) -> bool:
    """Return False for a constant, and for a node that holds only constants."""
    if isinstance(value, Node):
        return any(holds_rows(member) for member in value._data.values())
    return KINDS[type(value)].has_rows


def same(first: object, second: object, depth: int = 0) -> bool:
    """Return whether two values of any kinds hold equal data. NaN equals NaN."""
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    return first is second or KINDS[type(first)].equal(first, second, depth)


def clone_value(value: object, memo: Memo | None = None, depth: int = 0) -> object:
    """Return a deep copy of a value of any kind."""
    if depth > MAX_DEPTH:
        raise too_deep()
    return value if type(value) in ATOMIC else KINDS[type(value)].clone(value, memo, depth)


def map_inside(value: object, visit: Visit, others: Sequence[object] = (), depth: int = 0) -> Any:
    """Apply `visit.fn` to `value` if it is wanted, and otherwise to the wanted values inside it.

    Return `value` itself if nothing changed.
    """
    if visit.wanted(value):
        result = visit.fn(value, *others)
        lost_array = isinstance(result, np.generic) and isinstance(value, np.ndarray)
        return np.asarray(result) if lost_array else result
    if depth > MAX_DEPTH:
        raise too_deep()
    return KINDS[type(value)].map_inside(value, visit, others, depth)


def _append_to(found: list[Array], array: Array) -> Array:
    found.append(array)
    return array


def arrays_in(value: object, wanted: Wanted = is_numeric) -> list[Array]:
    """Return the arrays that `map_inside` would visit, in the same order."""
    found: list[Array] = []
    map_inside(value, Visit(partial(_append_to, found), wanted))
    return found


def backing_arrays(value: object) -> list[Array]:
    """Return the arrays that a row write to a leaf goes into. A node has none."""
    found: list[Array] = []
    if not isinstance(value, Node):
        STORED[type(value)].map_backing_arrays(value, partial(_append_to, found))
    return found


def copy_arrays_in(value: object) -> object:
    """Return `value` with a copy of each array inside it. Other objects are not copied."""
    return value if type(value) in ATOMIC else map_inside(value, Visit(copy_array, is_bytewise))


def clone_arrays_keeping_grad(value: object) -> object:
    """Return what `copy_arrays_in` does, but keep the autograd graph even under `no_grad`."""
    return map_inside(value, Visit(clone_keeping_grad, is_bytewise))


def join_values(values: Sequence[object], types: set[type], join: Join) -> object:
    """Join `values` by the first of their kinds that accepts them, or else as a list column."""
    if any(KINDS[cls].is_boxed for cls in types):
        values = list(map(unbox, values))
        types = types_of(values)
    for cls in sorted(types, key=lambda cls: not KINDS[cls].is_ragged):
        if (joined := KINDS[cls].join(values, types, join)) is not None:
            return joined
    return KINDS[list].join(values, types, join)


def types_of(values: Iterable[object]) -> set[type]:
    """Return the set of the values' exact types."""
    return set(map(type, values))
