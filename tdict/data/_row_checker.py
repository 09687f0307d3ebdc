"""`RowChecker`, which matches new rows to the keys and types that the first row fixed.

Those are held as a *tree*: a batch with no rows, and an `EntryType` in place of each leaf. A tree
never changes. If new rows widen a type, the checker returns another tree, so nothing happens until
the caller takes the result.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import inf, prod
from typing import Final, NamedTuple, cast

import numpy as np
import torch
from torch import Size

from .._arrays.backend import Array, has_dims, is_array, is_numeric, is_tensor, to_ndarray
from .._arrays.dtypes import (
    FLOAT,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    DType,
    dtype_name,
    family,
    is_number,
    is_number_type,
    numbers_dtype,
    torch_dtype,
)
from .._join.joiner import as_sample_entries
from .._join.names import NameList, Selector, entries_in
from .._join.options import Casts, Dtypes, Fills, FillValues
from .._kinds.arrays import wider_dtype
from .._kinds.column_storage import LIST_TYPES, nest
from .._kinds.constant import NONE, Const
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._ops.shapes import reshape
from .._tree.casting import moves_large_numbers
from .._tree.errors import MAX_DEPTH, AtKey, add_path, show_some, suggest, too_deep
from .._tree.node import NO_ROWS, Entries, Node, Path, build_like, untyped
from .._tree.structs import build_struct, is_struct, struct_type
from .._tree.values import (
    check_lists,
    describe,
    entries_of,
    has_keys,
    is_mapping,
    is_none,
    types_of,
    unwrap,
)
from .._tree.walk import MISSING, leaves, lookup, rebuild
from ._row_types import (
    CheckedRows,
    Constant,
    Dense,
    EntryType,
    Grouped,
    Numbers,
    Objects,
    Rows,
    Sequences,
    Text,
    Undecided,
    are_blank,
    as_ragged,
    cells_of,
    form_of_tuple,
    is_blank,
    rows_of,
    stacked,
)

NO_STEPS: Final = Size([0])
_SEQUENCES: Final = (*LIST_TYPES, tuple)
# An entry's new type, and its earlier rows in that type. Those are None if there are none.
Converted = tuple[EntryType, CheckedRows]
# Returns the rows that are stored at a path, as an entry of a batch with one dimension.
Earlier = Callable[[Path], Rows]


@dataclass
class EntryRule:
    """Chooses one entry's type from its first rows, and a wider one when later rows do not fit.

    A dtype is a *guess* if it came from plain numbers, or is `int64` in a batch, which a join may
    have made from such numbers. An array in a single row states its dtype. The attributes are what
    the options of `RowChecker` say about this entry.
    """

    path: Path
    for_shards: bool
    is_ragged: bool
    fill: object
    dtype: DType | None
    floats: torch.dtype | None
    may_widen: bool

    def type_for(self, value: object, lead: Size) -> EntryType:
        """Return the type that the first rows call for. A None stands for the fill value."""
        rows, may_vary = rows_of(value, lead), self.is_ragged or self.for_shards
        if isinstance(rows, list) and (self.for_shards or self.fill is not MISSING):
            rows = [cell for cell in rows if cell is not None]
            if not (rows or self.fill is MISSING):
                # A buffer's rows may be read at once, so they cannot wait for a real value.
                if not may_vary and is_blank(self.fill):
                    is_list = self.fill is not None
                    return Undecided(is_ragged=True, is_filled=True) if is_list else Objects()
                if not (may_vary and (is_number(self.fill) or is_blank(self.fill))):
                    rows = rows_of(self.fill, NO_ROWS)
        check_lists(rows)
        is_ragged = self.is_ragged or isinstance(rows, Ragged)
        if are_blank(rows) and (may_vary or is_ragged or self.fill is not MISSING):
            return Undecided(is_ragged=self.is_ragged, is_filled=self.fill is not MISSING)
        if _are_strings(rows):
            return Text() if may_vary or is_ragged else Objects()
        if is_ragged or (self.for_shards and _are_sequences(rows)):
            return self._sequences(rows, lead, is_required=is_ragged)
        if isinstance(rows, list) and not _starts_with_number(rows):
            return Objects()
        array = rows if is_array(rows) else stacked(list(rows), ".".join(self.path))
        if is_tensor(array) or array.dtype.newbyteorder("=") in TORCH_DTYPES:
            return self._numbers(Dense, array, rows, lead)
        if self.for_shards and array.dtype.kind not in "OUST" and not array.dtype.hasobject:
            return self._of_dtype(Dense, array.dtype.newbyteorder("="), array.shape[1:])
        return Objects()

    def _sequences(self, rows: Rows, lead: Size, *, is_required: bool) -> EntryType:
        try:
            return self._numbers(Sequences, access.storage_of(as_ragged(rows)), rows, lead)
        except (TypeError, ValueError) as error:
            if not is_required:
                return Objects()
            raise type(error)(
                "as_ragged needs strings, or sequences of numbers that differ only in length, got "
                f"{describe(rows[0])}. Pass as_list={'.'.join(self.path)!r} in its place"
            ) from error

    def _numbers(self, cls: type[Numbers], values: Array, rows: Rows, lead: Size) -> Numbers:
        """Return a type of class `cls` for `rows`, whose numbers are `values`."""
        natural, plain_types = _natural_dtype(values, rows), _plain_types(rows)
        is_numpy = not is_tensor(values) and all(issubclass(t, np.generic) for t in plain_types)
        dtype = NUMPY_DTYPES[natural] if is_numpy and self.for_shards else natural
        is_guess = bool(plain_types) or (bool(lead) and natural is torch.int64)
        return self._of_dtype(cls, dtype, values.shape[1:], is_guess)

    def _of_dtype(
        self, cls: type[Numbers], dtype: DType, shape: Sequence[int], is_guess: bool = False
    ) -> Numbers:
        """Return a type of class `cls`, with `dtype` unless the options ask for another."""
        asked = self.floats if self.dtype is None and family(dtype) == FLOAT else self.dtype
        if asked is not None and family(dtype) is not None:
            return cls(self.path, asked, shape, is_guess=False, is_asked=True)
        return cls(self.path, dtype, shape, is_guess=is_guess and self.may_widen, is_asked=False)

    def default_type(self, *, has_lists: bool) -> EntryType:
        """Return the type for an entry that has had only None, or also empty lists."""
        example = [] if has_lists else self.fill
        entry = Objects() if example is None else self.type_for(example, NO_ROWS)
        return self._of_dtype(Sequences, torch.int64, ()) if type(entry) is Undecided else entry

    def stored_type(self, entry: object, *, is_guess: bool) -> EntryType:
        """Return the type of the rows in `entry`, a leaf of a batch that was stored earlier."""
        if isinstance(entry, Ragged) and access.is_text(entry):
            return Text()
        if isinstance(entry, Ragged) and is_guess and not self.for_shards and are_blank(entry):
            return Undecided(is_ragged=True, is_filled=self.fill is not MISSING)
        values = access.storage_of(entry) if isinstance(entry, Ragged) else entry
        if not is_array(values):
            return Objects()
        cls, dtype = Sequences if isinstance(entry, Ragged) else Dense, values.dtype
        usual = self._of_dtype(cls, dtype, values.shape[1:], is_guess)
        if self.dtype is not None and dtype_name(usual.dtype) != dtype_name(dtype):
            problem = f"the rows so far hold {dtype}, not {self.dtype}"
            raise add_path(ValueError(f"{problem}. Resume with the same options"), *self.path)
        return cls(self.path, dtype, usual.shape, is_guess=usual.is_guess, is_asked=usual.is_asked)

    def check(self, entry: EntryType, value: object, lead: Size) -> CheckedRows:
        """Return the rows of `value` as the type `entry` checks them, after filling them."""
        try:
            filled = value if self.fill is MISSING else self._filled(entry, value, lead)
            return entry.check(filled, lead)
        except (TypeError, ValueError):
            has_no_fill = self.fill is MISSING or self.fill is None
            refuses_none = has_no_fill and isinstance(entry, (Numbers, Text, Undecided))
            if refuses_none and _has_none(value, lead):
                key = ".".join(self.path)
                raise ValueError(
                    f"the value is None. Pass fill={{{key!r}: value}}, or to keep None, pass "
                    f"as_list={key!r} or name the dict around it"
                ) from None
            raise

    def _filled(self, entry: EntryType, value: object, lead: Size) -> object:
        """Return `value` with the fill value in each row that has None."""
        takes_fill = self.fill is not MISSING and type(entry) not in (Constant, Undecided)
        if not (takes_fill and _has_none(value, lead)):
            return value
        cells = cells_of(value, lead)
        return nest([entry.filler(self.fill) if cell is None else cell for cell in cells], lead)

    def widened(self, entry: EntryType, old: Rows, new: object, lead: Size) -> EntryType | None:
        """Return a type that holds both the `old` rows and the `new`, or None if none is wider."""
        if isinstance(entry, Undecided):
            return replace(self, is_ragged=entry.is_ragged).type_for(new, lead)
        if self._is_all_fill(entry, old):
            return self.type_for(new, lead)
        assert isinstance(entry, Numbers)
        new = self._filled(entry, new, lead)
        if not is_numeric(values := entry.numbers_in(new, lead)):
            return None
        earlier = entry.numbers_in(old, Size([len(old)]))
        wider = wider_dtype(earlier, values, _natural_dtype(values, rows_of(new, lead)))
        if wider == torch_dtype(entry.dtype):
            return None
        dtype = wider if isinstance(entry.dtype, torch.dtype) else NUMPY_DTYPES.get(wider, wider)
        return self._of_dtype(type(entry), dtype, entry.shape, is_guess=True)

    def _is_all_fill(self, entry: EntryType, rows: Rows) -> bool:
        """Return whether a buffer's `rows` hold only the fill number, which fits any shape."""
        if self.for_shards or not (type(entry) is Dense and is_number(self.fill)) or entry.shape:
            return False
        values = to_ndarray(cast(Array, rows))
        return bool(np.array_equal(values, np.full_like(values, self.fill), equal_nan=True))

    def converted(self, entry: EntryType, wider: EntryType, rows: Rows) -> Converted:
        """Return `rows`, which were stored with the type `entry`, checked for the type `wider`."""
        if isinstance(entry, Undecided):
            rows = [None if cell is None else wider.filler([]) for cell in rows]
        elif self._is_all_fill(entry, rows):
            rows = [None] * len(rows)
        return wider, self.check(wider, rows, Size([len(rows)])) if len(rows) else None


def _are_strings(rows: Rows) -> bool:
    if isinstance(rows, Ragged):
        return access.is_text(rows)
    return isinstance(rows, list) and all(issubclass(cls, str) for cls in types_of(rows))


def _are_sequences(rows: Rows) -> bool:
    return isinstance(rows, list) and all(isinstance(c, _SEQUENCES) or has_dims(c) for c in rows)


def _starts_with_number(first: object) -> bool:
    """Return whether the first item inside nested lists is a number, an array or a NumPy scalar."""
    while isinstance(first, LIST_TYPES) and first:
        first = first[0]
    return is_number(first) or is_array(first) or isinstance(first, np.generic)


def _plain_types(rows: Rows) -> set[type]:
    """Return the types of the numbers in nested lists, or nothing if there are arrays inside."""
    items = rows if isinstance(rows, list) else []
    while (types := types_of(items)) and all(issubclass(cls, _SEQUENCES) for cls in types):
        items = list(chain.from_iterable(items))
    return types if all(map(is_number_type, types)) else set()


def _natural_dtype(values: Array, rows: Rows) -> torch.dtype:
    """Return the dtype that a join gives to `values`, which were read from `rows`."""
    if not (plain_types := _plain_types(rows)):
        return torch_dtype(values.dtype)
    dtype = numbers_dtype(plain_types)
    is_too_narrow = moves_large_numbers(values, dtype)
    return torch.promote_types(dtype, torch.float64) if is_too_narrow else dtype


class Checked(NamedTuple):
    """New rows that are ready to be stored.

    Attributes:
        tree: The tree, with the types that these rows have widened.
        rows: By path, the new rows.
        converted: By the path of each widened entry, its new type and its earlier rows.
    """

    tree: Node
    rows: dict[Path, CheckedRows]
    converted: dict[Path, Converted]


def _with_types(tree: Node, converted: dict[Path, Converted]) -> Node:
    """Return a copy of `tree` in which the `converted` entries have their new types."""
    return with_leaves(tree, {path: entry for path, (entry, _) in converted.items()})


class RowChecker:
    """The options that decide how entries are stored, and the walks that apply them.

    Args:
        as_list: The entries that hold any object.
        as_ragged: The entries whose lengths vary.
        fill: What a row gets where it lacks a key or has None.
        dtype: The dtype by key, or that of all floating entries.
        for_shards: Whether the rows go into files. Strings and lists are then ragged, ndarrays stay
            ndarrays, a string beside the rows of a batch is a constant, and None needs a `fill`.
            Otherwise entries get the types that `collate` gives them.
        ends: The flags that end an episode, which never widen.
    """

    def __init__(
        self,
        as_list: NameList,
        as_ragged: NameList,
        fill: Fills,
        dtype: Dtypes | torch.dtype,
        *,
        for_shards: bool,
        ends: Collection[Path] = (),
    ) -> None:
        self._as_list = Selector("as_list", as_list)
        self._as_ragged = Selector("as_ragged", as_ragged)
        self._floats = dtype if isinstance(dtype, torch.dtype) and not for_shards else None
        self._dtypes = Casts({} if dtype is self._floats else cast(Dtypes, dtype))
        self._fills, self._for_shards, self._ends = FillValues(fill), for_shards, ends
        self._rules: dict[Path, EntryRule] = {}

    def _resolve_names(self, first: object) -> None:
        self._rules = {}
        for option in (self._fills, self._dtypes, self._as_list, self._as_ragged):
            option.resolve([first])

    def _rule(self, path: Path) -> EntryRule:
        if path not in self._rules:
            is_ragged, fill = self._as_ragged.matches(path), self._fills.value_for(path)
            dtype = self._dtypes.value_for(path) if self._dtypes.matches(path) else None
            options = is_ragged, fill, dtype, self._floats, path not in self._ends
            self._rules[path] = EntryRule(path, self._for_shards, *options)
        return self._rules[path]

    def tree_for(self, first: object, lead: Size, cls: type[Node] = Node) -> Node:
        """Return the tree for the `first` rows. `cls` is a typed class that they must fit."""
        self._resolve_names(first)
        self._fills.check([first], lambda _: True)
        for option in (self._dtypes, self._as_list, self._as_ragged):
            option.check([first], self._fills.touches)
        for path in () if cls._schema is None else cls._schema.ragged_paths():
            self._rule(path).is_ragged = True
        tree = self._node_for(first, lead, (), is_typed=cls._schema is not None)
        if not tree._data:
            raise ValueError("the row has no entries. Pass a dict such as {'x': x}")
        return tree

    def tree_like(self, stored: Node, guesses: Collection[Path] = ()) -> Node:
        """Return the tree for a batch of `stored` rows, whose types at `guesses` may widen."""
        self._resolve_names(stored)
        return self._types_in(stored, stored._shape, (), guesses)

    def _types_in(self, node: Node, lead: Size, at: Path, guesses: Collection[Path] = ()) -> Node:
        """Return the tree for the rows of `node`, a batch at the path `at`, as they are."""
        rows = reshape(node, [prod(lead), *node._shape[len(lead) :]])
        types: dict[Path, EntryType] = {}
        for path, value in leaves(rows):
            shape, where = lookup(rows, path[:-1])._shape, (*at, *path)
            if isinstance(value, Const):
                types[path] = Constant(value)
            elif len(shape) > 1 and not is_numeric(value):
                types[path] = Grouped(value, shape)
            elif at:  # these are the first rows, and the options have yet to be applied
                types[path] = self._rule(where).type_for(value, shape[:1])
            else:
                types[path] = self._rule(where).stored_type(value, is_guess=where in guesses)
        return with_leaves(rows, types)

    def _node_for(self, value: object, lead: Size, path: Path, *, is_typed: bool) -> Node:
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        data: Entries = {}
        entries = {} if is_none(value) else _entries(_by_key(value, lead), lead)
        is_typed = is_typed or getattr(type(value), "_schema", None) is not None
        # Only inside a batch does a nested batch keep extra batch dimensions.
        ndim = max(len(value._shape), len(lead)) if isinstance(value, Node) else inf
        for key in dict.fromkeys([*entries, *self._fills.keys_under(path)]):
            member, where = entries.get(key), (*path, key)
            is_named = self._as_list.touches(where) or self._as_ragged.touches(where)
            with AtKey(key):
                if is_typed and is_none(member) and not self._fills.touches(where):
                    data[key] = Constant(NONE)  # an optional field that is absent
                elif isinstance(member, Node) and len(member._shape) > ndim and not is_named:
                    data[key] = self._types_in(member, lead, where)
                else:
                    data[key] = self._entry_for(member, lead, where, is_typed=is_typed)
        if is_struct(value):
            return build_struct(struct_type(value), data, NO_STEPS)
        model = value if isinstance(value, Node) and path else untyped({}, NO_STEPS)
        return build_like(model, data, NO_STEPS, nested=bool(path))

    def _entry_for(self, value: object, lead: Size, path: Path, *, is_typed: bool) -> object:
        """Return the node or the type for one value of the first rows."""
        if self._as_list.matches(path):
            return Objects()
        rule, form = self._rule(path), form_of_tuple(value, lead)
        rule.is_ragged |= form == "sequences"
        is_structure = has_keys(value) and not (rule.is_ragged or form)
        if is_mapping(value) or is_structure or self._fills.keys_under(path):
            return self._node_for(value, lead, path, is_typed=is_typed)
        is_plain_constant = type(value) is Const and not is_none(value)
        may_be_implied = self._for_shards and not (is_none(value) and self._fills.matches(path))
        if isinstance(value, Const) and (is_plain_constant or may_be_implied):
            return Constant(value)
        entry = rule.type_for(value, lead)
        if path in self._dtypes.by_path and not isinstance(entry, (Numbers, Undecided)):
            raise TypeError("dtype= needs numbers. Leave this key out of it")
        return entry

    def check(self, tree: Node, value: object, lead: Size, earlier: Earlier | None) -> Checked:
        """Check the rows in `value`, whose entries start with the shape `lead`.

        `earlier` reads the stored rows. It is None if their types can no longer change.
        """
        rows, converted = {}, {}
        for path, entry, new in self._pairs(tree, value, lead, ()):
            rule = self._rules.get(path) or self._rule(path)
            try:
                try:
                    rows[path] = rule.check(entry, new, lead)
                except (TypeError, ValueError):
                    if earlier is None or not entry.is_guess:
                        raise
                    if (wider := rule.widened(entry, old := earlier(path), new, lead)) is None:
                        raise
                    rows[path] = rule.check(wider, new, lead)
                    converted[path] = rule.converted(entry, wider, old)
            except Exception as error:
                add_path(error, *path)
                raise
        return Checked(_with_types(tree, converted) if converted else tree, rows, converted)

    def decide(self, checked: Checked, earlier: Earlier) -> Checked:
        """Give each `Undecided` entry the type of its fill value, or else ragged integers."""
        rows, converted = dict(checked.rows), {}
        for path, entry in leaves(checked.tree):
            if isinstance(entry, Undecided):
                rule, old = self._rule(path), earlier(path)
                new = cast(list[object], rows.get(path, []))
                has_lists = entry.is_ragged or any(cell is not None for cell in [*old, *new])
                decided = rule.default_type(has_lists=has_lists)
                rows[path] = rule.converted(entry, decided, new)[1]
                converted[path] = rule.converted(entry, decided, old)
        return Checked(_with_types(checked.tree, converted), rows, checked.converted | converted)

    def _pairs(
        self, node: Node, value: object, lead: Size, path: Path
    ) -> Iterator[tuple[Path, EntryType, object]]:
        """Yield the path of each type under `node`, the type, and its part of `value` or None."""
        entries = value if type(value) is dict else self._members(node, value, lead, path)
        if entries.keys() != node._data.keys():
            entries = entries_of(entries)  # which nests the keys that are paths
            self._check_keys(node, entries, path)
        for key, entry in node._data.items():
            if isinstance(entry, Node):
                yield from self._pairs(entry, entries.get(key), lead, (*path, key))
            elif key in entries or type(entry) is not Constant:
                yield (*path, key), entry, entries.get(key)

    def _members(self, node: Node, value: object, lead: Size, path: Path) -> Entries:
        """Return the entries of the `value` for `node`, if that is not a plain dict."""
        if is_none(value) and self._fills.touches(path):
            return {}
        value = tuple(value) if node._is_struct and type(value) is list else _by_key(value, lead)
        if not (has_keys(value) if node._is_struct else is_mapping(value)):
            message = f"expected a mapping with the keys {list(node._data)}, got {describe(value)}"
            raise add_path(TypeError(message + _list_advice(path)), *path)
        return _entries(value, lead)

    def _check_keys(self, node: Node, entries: Entries, path: Path) -> None:
        """Raise KeyError for a new key in `entries`, or for a missing one that is not filled."""
        for key, value in (node._data | entries).items():
            if key not in node._data:
                problem = f"the first row had no such key. {suggest(key, node._data)}"
            elif key in entries or type(value) is Constant or self._fills.touches((*path, key)):
                continue
            else:
                problem = "the row lacks this key"
            inner = [(*path, key, *tail) for tail in _leaf_paths(value)]
            fills = show_some(f"{each[0] if len(each) == 1 else each!r}: value" for each in inner)
            problem += f". For a key that only some rows have, pass fill={{{fills}}}"
            raise add_path(KeyError(problem + _list_advice(path)), *path, key)


def _list_advice(path: Path) -> str:
    return f". If its keys vary, pass as_list={'.'.join(path)!r}" if path else ""


def _leaf_paths(value: object) -> list[Path]:
    """Return the path of each leaf inside `value`. That of a leaf itself is `()`."""
    paths = [path for path, _ in entries_in(value)] if is_mapping(value) else []
    parents = {path[:-1] for path in paths}
    return [path for path in paths if path not in parents] or [()]


def _has_none(value: object, lead: Size) -> bool:
    """Return whether some row of `value` is None."""
    rows = [None] if is_none(value) else rows_of(value, lead)
    return isinstance(rows, list) and any(cell is None for cell in rows)


def _by_key(value: object, lead: Size) -> object:
    """Return a list with a dict for each row as a dict of lists, and any other value as it is."""
    cells = unwrap(value) if len(lead) == 1 else None
    if not (isinstance(cells, list) and all(cell is None or is_mapping(cell) for cell in cells)):
        return value
    rows = [{} if cell is None else entries_of(cell) for cell in cells]
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(chain(*rows))}


def _entries(value: object, lead: Size) -> Entries:
    """Return the entries of `value`. If one row has a batch size, that was only inferred."""
    inferred = value._shape if isinstance(value, Node) and not lead else NO_ROWS
    return as_sample_entries(entries_of(value), inferred)


def with_leaves(tree: Node, new: Mapping[Path, object], rows: int = 0) -> Node:
    """Return a copy of `tree` with that many `rows`, and the `new` leaves at their paths."""
    paths, shape = (path for path, _ in leaves(tree)), Size([rows, *tree._shape[1:]])
    return rebuild(tree, lambda leaf: new.get(next(paths), leaf), shape=shape)
