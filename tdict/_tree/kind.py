"""What a kind of value must know, and the table that finds the kind of any value.

A kind holds no state, so stored values stay unwrapped. The kinds themselves are in `_kinds`.
"""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any, Final, Generic, Literal, TypeVar, cast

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

# From `count_rows`: the value suits any batch size, or it allows none but ().
ANY_LENGTH: Final = -1
NOT_A_BATCH: Final = -2

# From `sharing`: a result shares all of its source's memory, some or none. Or the operation only
# carried it along.
Sharing = Literal["shared", "partly", "fresh", "idle"]
Wanted = Callable[[object], bool]
Memo = dict[int, object]
# The number that blank rows hold, for each numeric dtype.
Fill = Callable[[DType], complex]


@dataclasses.dataclass
class Visit:
    """`fn` is to be applied to all that is `wanted`, however deep in a value it lies."""

    fn: Callable[..., object]
    wanted: Wanted
    wants_only_arrays: bool = True  # so a list of strings or numbers can be passed over


@dataclasses.dataclass
class Join:
    """How the values under one key are to be joined."""

    dim: int
    stacks: bool  # or else concatenates
    noun: str  # what an error calls one of the items
    shapes: Sequence[Size]  # the batch size around each value
    shape: Size  # that of the result
    from_batches: bool  # whether the values may be some batch's own, which must stay apart
    originals: Sequence[object]  # the values, before `unbox`
    floats: torch.dtype | None = None  # for Python floats, in place of torch's default
    path: Path = ()  # for warnings
    filled: Mapping[int, complex] | None = None  # by position, the numbers that stand for gaps

    def mismatch(self, values: Sequence[object], odd: int, usual: int = 0) -> str:
        return " but ".join(f"{self.noun} {i} has {describe(values[i])}" for i in (usual, odd))


class Kind(ABC, Generic[V]):
    """For any value that a user may give, or that may lie inside a row's object."""

    has_keys = False  # it is a level, or becomes one
    is_mapping = False  # a level that may gain and lose keys
    is_boxed = False  # `unbox` gives something else
    joins_first = False  # it can take in values that other kinds would refuse, or make a list of
    is_public = False  # users hold its stored form, so it may also lie inside a row's object
    has_rows = True  # False if it is the same for all rows
    is_peer = False  # another library's batch, which is stored as a level
    is_foreign = (
        False  # another library's column, which is stored as what `read_table_column` gives
    )

    @abstractmethod
    def coerce(self, value: V, shape: Size, depth: int) -> object:
        """The stored form, for a level of batch size `shape` that is `depth` levels down."""

    def count_rows(self, value: V, depth: int) -> int:
        """Its say in inferring a batch size."""
        return ANY_LENGTH

    def foreign_batch_size(self, value: V) -> Size | None:
        """Its batch size, if it is another library's batch."""
        return None

    def looks_like_rows(self, value: V, count: int) -> str | None:
        """For a constant beside `count` rows: what to do, if it seems to be meant as rows."""
        return None

    def register_struct(self, cls: type) -> bool:
        """Put a class of this kind in `structs.REGISTERED_STRUCTS` if it belongs there, and say whether."""
        return False

    def read_table_column(self, value: V) -> object:
        """If it `is_foreign`, the array, list or dict that it stands for."""
        return value

    def entries(self, value: V) -> Entries:
        """If it `has_keys`. The caller must not change them."""
        raise TypeError(f"expected a batch or a mapping, got {self.describe(value)}")

    def unwrap(self, value: V) -> object:
        """What reading its key gives."""
        return value

    def describe(self, value: V) -> str:
        """A few words for an error message."""
        return f"the {type(value).__name__} {short_repr(value)}"

    def summary(self, value: V) -> str:
        """Its line in a repr. It must not wait for a device."""
        return short_repr(value)

    def map_inside(self, value: V, visit: Visit, others: Sequence[object], depth: int) -> object:
        """`value` with what it contains mapped, or itself if nothing changed.

        From this come `to`, `apply`, `pack`, pinning, `nbytes` and arithmetic.
        """
        return value

    def clone(self, value: V, memo: Memo | None, depth: int) -> object:
        """With deepcopy's `memo`, parameters stay so, and what is in it is not copied again."""
        # Python 3.10 would look a member up by a copy of its value.
        return value if isinstance(value, Enum) else copy.deepcopy(value, memo)

    @abstractmethod
    def equal(self, value: V, other: object, depth: int) -> bool:
        """Whether `other`, which may be of any kind, holds the same data."""

    def unbox(self, value: V) -> object:
        """What a join or a typed field takes it for."""
        return value

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """One value from `values`, of which some are of this kind. None leaves it to the rest."""
        return None

    def to_rows(self, value: V, shape: Size) -> object:
        """New lists, nested as `shape`, of each row's object. No write to `value` reaches them."""
        return value


class StoredKind(Kind[V]):
    """For the values that a level stores, other than further levels."""

    # The tags of its outlines in stored data, if it has its own.
    tags: tuple[str, ...] = ()
    # Whether the user reads it as a list. One may be many rows' objects, or one row's.
    is_list = False

    @abstractmethod
    def take(self, value: V, rows: RowMap) -> object:
        """The rows that `rows` picks: a view if `rows.is_view`, and else a copy."""

    def unbind(self, value: V, shape: Size) -> Iterable[object]:
        return [self.take(value, View(shape, i, NO_ROWS)) for i in range(shape[0])]

    @abstractmethod
    def plan_write(self, value: V, new: object, write: Write) -> None:
        """Check `new`, and add to `write` what puts it in the chosen rows. Change nothing."""

    @abstractmethod
    def blank(self, value: V, ndim: int, shape: Size, fill: Fill) -> object:
        """Like `value`, but with `shape` for its first `ndim` dimensions, and no data."""

    @abstractmethod
    def reserve(self, value: V, capacity: int) -> V:
        """A private copy that can grow to `capacity` rows."""

    @abstractmethod
    def first_rows(self, reserve: V, count: int) -> V:
        """A view of a reserve. Rows that are new to it are blank."""

    def promote_empty(self, value: V, shape: Size, new: object, new_shape: Size) -> object:
        """If no row has anything in it yet, the same in a form that can take `new`. Else None."""
        return None

    def as_array(self, value: V) -> Array | None:
        """All its rows as one array of numbers, if that is what they are."""
        return None

    def lengths(self, value: V, shape: Size) -> Ndarray | None:
        """How many elements each row has, if rows are sequences. `shape` is the level's size."""
        return None

    def as_operand(self, value: V) -> object:
        """The form in which it takes part in arithmetic."""
        return value

    def broadcast_rows(self, value: V, weights: Tensor) -> object:
        """Like `value`, with each element of its arrays replaced by the weight of its row."""
        return map_inside(
            value, Visit(lambda array: expand_trailing(weights, array.shape), is_numeric)
        )

    def to_dict_value(self, value: V, shape: Size) -> object:
        """What `to_dict` gives: a value that `coerce` would take back as this one."""
        return self.unwrap(value)

    def for_sample(self, value: V) -> object:
        """What it becomes when its batch turns out to be one sample."""
        return value

    def sharing(self, value: V, result: object) -> Sharing:
        """How the result of a conversion stands to the value it came from."""
        pairs = zip(backing_arrays(value), backing_arrays(result), strict=False)
        found = {STORED[type(old)].sharing(old, new) for old, new in pairs} - {"idle"}
        return "partly" if len(found) > 1 else next(iter(found), "idle")

    def as_view_of(self, value: V, result: V, convert: Callable[[object], object] | None) -> object:
        """`result`, which is not fresh, in a form that follows writes to `value`. Or else None."""
        return result

    def lazy_copy(self, value: V, borrowed: list[Array] | None) -> object:
        """A copy that no write reaches. If `borrowed` is a list, arrays may go in it instead."""
        return self.map_backing_arrays(
            value, lambda a: cast(Array, STORED[type(a)].lazy_copy(a, borrowed))
        )

    @abstractmethod
    def map_backing_arrays(self, value: V, fn: Callable[[Array], Array]) -> object:
        """`value` with `fn` applied to the arrays that a row write goes into."""

    def to_rows(self, value: V, shape: Size) -> object:
        """New lists, nested as `shape`, of each row's object. No write to `value` reaches them."""
        if not shape:
            return unwrap(clone_value(value))
        return [STORED[type(row)].to_rows(row, shape[1:]) for row in self.unbind(value, shape)]

    def ensure_unique_cells(self, value: V) -> None:
        """Before arrays inside it change in place, see that no copy shares them."""

    def freeze_process_local(self, value: V) -> object:
        """A form that refuses the writes that other processes would not see."""
        return value

    def encode(self, value: V, encode: Callable[[object, bool], object]) -> object:
        """Its outline. `encode(x, is_bulky)` gives that of an array or a Python object."""
        return encode(value, False)

    def decode(self, tag: str, parts: list[object], shape: Size) -> V:
        """The value from an outline with one of its `tags`, whose parts are already decoded."""
        raise NotImplementedError


class _Kinds(dict[type, Kind[Any]]):
    """By exact type. A miss goes by the nearest base class that has a kind."""

    other: Kind[object]  # for all else

    def __init__(self) -> None:
        super().__init__()
        self.registered: dict[type, Kind[Any]] = {}
        # For what no base class tells, such as being a dataclass. The first to agree wins.
        self.tests: list[tuple[Callable[[type], bool], Kind[Any]]] = []
        # For a class that its bases would mistake, and that is not worth importing.
        self.overrides: list[tuple[Callable[[type], bool], Kind[Any]]] = []

    def __missing__(self, cls: type) -> Kind[Any]:
        found = [kind for test, kind in self.overrides if test(cls)]
        found += [self.registered[base] for base in cls.__mro__ if base in self.registered]
        kind = (found or [kind for test, kind in self.tests if test(cls)] or [self.other])[0]
        # Compiled code guards on what it read here, so a new entry would make it compile again.
        if not is_dynamo_compiling():
            self[cls] = kind
        return kind


KINDS: Final = _Kinds()
# The same table, for a value that is known to come from a level and not to be one.
STORED: Final = cast("dict[type, StoredKind[Any]]", KINDS)
TAGGED: Final[dict[str, StoredKind[Any]]] = {}


# By path, the kind that a typed class wants a join to make, whatever the items hold there.
DeclaredKinds = Mapping[Path, Kind[Any]]
NO_KINDS: Final[DeclaredKinds] = {}


def register(kind: Kind[Any], *classes: type) -> None:
    if isinstance(kind, StoredKind):
        TAGGED.update(dict.fromkeys(kind.tags, kind))
    for cls in classes:
        KINDS[cls] = KINDS.registered[cls] = kind


def unwrap(value: object) -> Any:
    return KINDS[type(value)].unwrap(value)


def unbox(value: object) -> object:
    return KINDS[type(value)].unbox(value)


def read_table_column(value: object) -> Any:
    return KINDS[type(value)].read_table_column(value)


def library_class(cls: type, names: Collection[str]) -> str | None:
    """Which of `names`, such as "pandas.Series", the class derives from. It imports nothing."""
    bases = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((name for name in bases if name in names), None)


def describe(value: object) -> str:
    return KINDS[type(value)].describe(value)


def entries_of(node: object) -> Entries:
    return KINDS[type(node)].entries(node)


def has_keys(value: object) -> bool:
    return KINDS[type(value)].has_keys


def is_mapping(value: object) -> bool:
    return KINDS[type(value)].is_mapping


def is_numeric_or_moves(value: object) -> bool:
    """Whether it is an array of numbers, or an object of no known kind with a `to` of its own."""
    return is_numeric(value) or (KINDS[type(value)] is KINDS.other and hasattr(type(value), "to"))


def is_none(value: object) -> bool:
    return value is None or (not holds_rows(value) and unwrap(value) is None)


def holds_rows(value: object) -> bool:
    """False for a constant, and for a level with only constants in it."""
    if isinstance(value, Node):
        return any(holds_rows(member) for member in value._data.values())
    return KINDS[type(value)].has_rows


def same(first: object, second: object, depth: int = 0) -> bool:
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    return first is second or KINDS[type(first)].equal(first, second, depth)


def clone_value(value: object, memo: Memo | None = None, depth: int = 0) -> object:
    if depth > MAX_DEPTH:
        raise too_deep()
    return value if type(value) in ATOMIC else KINDS[type(value)].clone(value, memo, depth)


def map_inside(value: object, visit: Visit, others: Sequence[object] = (), depth: int = 0) -> Any:
    """`value` with the visit's function applied to all that it wants, or itself if no change."""
    if visit.wanted(value):
        result = visit.fn(value, *others)
        lost_array = isinstance(result, np.generic) and isinstance(value, np.ndarray)
        return np.asarray(result) if lost_array else result
    if depth > MAX_DEPTH:
        raise too_deep()
    return KINDS[type(value)].map_inside(value, visit, others, depth)


def note_in(found: list[Array], array: Array) -> Array:
    found.append(array)
    return array


def arrays_in(value: object, wanted: Wanted = is_numeric) -> list[Array]:
    """The arrays that `map_inside` would visit, in the same order."""
    found: list[Array] = []
    map_inside(value, Visit(partial(note_in, found), wanted))
    return found


def copy_arrays_in(value: object) -> object:
    return value if type(value) in ATOMIC else map_inside(value, Visit(copy_array, is_bytewise))


def join_values(values: Sequence[object], types: set[type], join: Join) -> object:
    """Each of the values' kinds is asked in turn. What none of them takes becomes a list."""
    if any(KINDS[cls].is_boxed for cls in types):
        values = list(map(unbox, values))
        types = types_of(values)
    for cls in sorted(types, key=lambda cls: not KINDS[cls].joins_first):
        if (joined := KINDS[cls].join(values, types, join)) is not None:
            return joined
    return KINDS[list].join(values, types, join)


def types_of(values: Iterable[object]) -> set[type]:
    return set(map(type, values))


def summary(value: object) -> str:
    return KINDS[type(value)].summary(value)


def clone_arrays_keeping_grad(value: object) -> object:
    return map_inside(value, Visit(clone_keeping_grad, is_bytewise))


def backing_arrays(value: object) -> list[Array]:
    found: list[Array] = []
    if not isinstance(value, Node):
        STORED[type(value)].map_backing_arrays(value, partial(note_in, found))
    return found
