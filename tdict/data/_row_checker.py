"""`RowChecker`, which matches new rows to the keys and types that the first row fixed.

Those are held as a *tree*: a batch with no rows, and an `EntryType` in place of each leaf. A tree
never changes. If new rows widen a type, the checker returns another tree, so nothing happens until
the caller takes the result.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from typing import Any, Final, NamedTuple, cast

import numpy as np
import torch
from torch import Size

from .._arrays.backend import Array, is_array, is_numeric, is_tensor
from .._arrays.dtypes import (
    FLOAT,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    DType,
    family,
    is_number,
    is_number_type,
    numbers_dtype,
    torch_dtype,
)
from .._join.names import NameList, Selector, entries_in
from .._join.options import Casts, Dtypes, Fills, FillValues
from .._kinds.arrays import wider_dtype
from .._kinds.column_storage import LIST_TYPES, nest
from .._kinds.constant import NONE, Const
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._tree.casting import moves_large_numbers
from .._tree.coerce import as_sample_value
from .._tree.errors import MAX_DEPTH, add_path, show_some, suggest, too_deep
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

# Choosing an entry's type from its first rows, and a wider one when later rows do not fit.
#
# A dtype is a *guess* if it came from plain numbers, or is `int64` in a batch, which a join may
# have made from such numbers. An array in a single row states its dtype.


class Hints(NamedTuple):
    """What the options say about one entry. `RowChecker` explains them."""

    path: Path
    for_shards: bool
    is_ragged: bool
    dtype: DType | None
    floats: torch.dtype | None
    is_filled: bool
    may_widen: bool


def type_for(rows: Rows, hints: Hints, *, is_batch: bool) -> EntryType:
    """Return the type that the first `rows` of an entry call for."""
    check_lists(rows)
    may_vary = hints.is_ragged or hints.for_shards
    if are_blank(rows) and (may_vary or isinstance(rows, Ragged)):
        return Undecided(
            is_ragged=hints.is_ragged or not hints.for_shards, is_filled=hints.is_filled
        )
    if _are_strings(rows):
        return Text() if may_vary or isinstance(rows, Ragged) else Objects()
    if isinstance(rows, Ragged) or hints.is_ragged:
        return _numbers(Sequences, _values_of_sequences(rows, hints), rows, hints, is_batch)
    if isinstance(rows, list) and hints.for_shards and all(map(_is_sequence, rows)):
        try:
            return _numbers(Sequences, access.storage_of(as_ragged(rows)), rows, hints, is_batch)
        except (TypeError, ValueError):
            return Objects()
    if isinstance(rows, list) and not _starts_with_number(rows):
        return Objects()
    array = rows if is_array(rows) else stacked(rows, hints.path)
    if is_tensor(array) or array.dtype.newbyteorder("=") in TORCH_DTYPES:
        return _numbers(Dense, array, rows, hints, is_batch)
    if hints.for_shards and array.dtype.kind not in "OUST" and not array.dtype.hasobject:
        native = array.dtype.newbyteorder("=")  # such as a time or a record
        return _of_dtype(Dense, native, array.shape[1:], hints, is_guess=False)
    return Objects()


def _are_strings(rows: Rows) -> bool:
    if isinstance(rows, Ragged):
        return access.is_text(rows)
    return isinstance(rows, list) and all(issubclass(cls, str) for cls in types_of(rows))


def _is_sequence(cell: object) -> bool:
    return isinstance(cell, (*LIST_TYPES, tuple)) or (is_array(cell) and cell.ndim > 0)


def _starts_with_number(cells: list[Any]) -> bool:
    """Return whether the first item inside `cells` is a number, an array or a NumPy scalar."""
    first: Any = cells
    for _ in range(MAX_DEPTH):
        first = first[0] if isinstance(first, LIST_TYPES) and first else first
    return is_number_type(type(first)) or is_array(first) or isinstance(first, np.generic)


def _values_of_sequences(rows: Rows, hints: Hints) -> Array:
    try:
        return access.storage_of(as_ragged(rows))
    except TypeError as error:
        raise TypeError(
            f"as_ragged needs strings, or sequences of numbers that differ only in length, got "
            f"{describe(rows[0])}. Pass as_list={'.'.join(hints.path)!r} in its place"
        ) from error


def _plain_types(rows: Rows) -> set[type]:
    """Return the types of the numbers in nested lists, or nothing if there are arrays inside."""
    items: Any = rows if isinstance(rows, list) else []
    while (types := types_of(items)) and all(issubclass(t, (*LIST_TYPES, tuple)) for t in types):
        items = list(chain.from_iterable(items))
    return types if all(map(is_number_type, types)) else set()


def _natural_dtype(values: Array, plain_types: set[type]) -> torch.dtype:
    """Return the dtype that a join gives to `values`, which were read from these types."""
    dtype = numbers_dtype(plain_types) if plain_types else torch_dtype(values.dtype)
    if plain_types and moves_large_numbers(values, dtype):
        return torch.promote_types(dtype, torch.float64)
    return dtype


def _numbers(
    cls: type[Numbers], values: Array, rows: Rows, hints: Hints, is_batch: bool
) -> Numbers:
    """Return a type of class `cls` for `rows`, whose numbers are `values`."""
    plain_types = _plain_types(rows)
    natural = _natural_dtype(values, plain_types)
    is_numpy = not is_tensor(values) and all(issubclass(t, np.generic) for t in plain_types)
    dtype = NUMPY_DTYPES[natural] if is_numpy and hints.for_shards else natural
    is_guess = bool(plain_types) or (is_batch and natural is torch.int64)
    return _of_dtype(cls, dtype, values.shape[1:], hints, is_guess=is_guess)


def _of_dtype(
    cls: type[Numbers], dtype: DType, shape: tuple[int, ...], hints: Hints, *, is_guess: bool
) -> Numbers:
    """Return a type of class `cls`, with `dtype` unless the options ask for another."""
    if (asked := _asked(dtype, hints)) is not None:
        return cls(hints.path, asked, shape, is_guess=False, is_asked=True)
    return cls(hints.path, dtype, shape, is_guess=is_guess and hints.may_widen, is_asked=False)


def _asked(dtype: DType, hints: Hints) -> DType | None:
    """Return the dtype that the options give to values of `dtype`, or None."""
    if family(dtype) is None:
        return None
    return hints.floats if hints.dtype is None and family(dtype) == FLOAT else hints.dtype


def default_type(example: object, hints: Hints) -> EntryType:
    """Return the type for an entry that has had no value, like `example` if that has a type."""
    entry = type_for(rows_of(example, NO_ROWS), hints, is_batch=False)
    if not isinstance(entry, Undecided):
        return entry
    if example is None:
        return Objects()
    return _of_dtype(Sequences, torch.int64, (), hints, is_guess=False)


def stored_type(entry: object, hints: Hints, *, is_guess: bool) -> EntryType:
    """Return the type of the rows in `entry`, a leaf of a batch that was stored earlier."""
    if isinstance(entry, Const):
        return Constant(entry)
    if isinstance(entry, Ragged) and access.is_text(entry):
        return Text()
    if isinstance(entry, Ragged) and is_guess and not hints.for_shards and are_blank(entry):
        return Undecided(is_ragged=True, is_filled=hints.is_filled)
    values = access.storage_of(entry) if isinstance(entry, Ragged) else entry
    if not is_array(values):
        return Objects()
    cls = Sequences if isinstance(entry, Ragged) else Dense
    dtype, asked = values.dtype, _asked(values.dtype, hints)
    if hints.dtype is not None and asked is not None and torch_dtype(asked) != torch_dtype(dtype):
        message = f"the rows so far hold {dtype}, not {asked}. Resume with the same options"
        raise add_path(ValueError(message), *hints.path)
    return cls(hints.path, dtype, values.shape[1:], is_guess=is_guess, is_asked=asked is not None)


def widened(entry: Numbers, old: Any, new: object, lead: Size, hints: Hints) -> Numbers | None:
    """Return a type like `entry` that holds its `old` rows and the `new` ones, or None."""
    values = entry.numbers_in(new, lead)
    if not is_numeric(values):
        return None
    natural = _natural_dtype(values, _plain_types(rows_of(new, lead)))
    wider = wider_dtype(access.packed(old)[0] if isinstance(old, Ragged) else old, values, natural)
    if wider == torch_dtype(entry.dtype):
        return None
    dtype = wider if isinstance(entry.dtype, torch.dtype) else NUMPY_DTYPES.get(wider, wider)
    return _of_dtype(type(entry), dtype, entry.shape, hints, is_guess=True)


# `RowChecker`, which matches new rows to the keys and types that the first row fixed.

NO_STEPS: Final = Size([0])
# Returns the rows that are stored at a path, as an entry of a batch with one dimension.
Earlier = Callable[[Path], Any]


class Checked(NamedTuple):
    """New rows that are ready to be stored.

    Attributes:
        tree: The tree, with the types that these rows have widened.
        rows: By path, the new rows.
        converted: By the path of each widened entry, the earlier rows in its new type, or None if
            there are none.
    """

    tree: Node
    rows: dict[Path, Any]
    converted: dict[Path, Any]


class RowChecker:
    """The options that decide how entries are stored, and the walks that apply them.

    Args:
        as_list: The entries that hold any object.
        as_ragged: The entries whose lengths vary.
        for_shards: Whether the rows go into files. Strings and lists are then ragged, ndarrays stay
            ndarrays, a string beside the rows of a batch is a constant, and None needs a `fill`.
            Otherwise entries get the types that `collate` gives them.
        dtype: The dtype by key.
        floats: The dtype of all floating entries.
        fill: What a row gets where it lacks a key or has None.
        ends: The flags that end an episode, which never widen.
    """

    def __init__(
        self,
        as_list: NameList,
        as_ragged: NameList,
        *,
        for_shards: bool,
        dtype: Dtypes = None,
        floats: torch.dtype | None = None,
        fill: Fills = None,
        ends: Collection[Path] = (),
    ) -> None:
        self._as_list = Selector("as_list", as_list)
        self._as_ragged = Selector("as_ragged", as_ragged)
        self._dtypes = Casts({} if dtype is None else dtype)
        self._for_shards, self._floats, self._ends = for_shards, floats, ends
        self._fills = FillValues(fill)

    def tree_for(self, first: object, lead: Size, cls: type[Node] = Node) -> Node:
        """Return the tree for the `first` rows. `cls` is a typed class that they must fit."""
        self._resolve_names(first)
        self._fills.check([first], lambda _: True)
        for option in (self._dtypes, self._as_list, self._as_ragged):
            option.check([first], self._is_filled)
        tree = self._node_for(first, lead, (), cls)
        if not tree._data:
            raise ValueError("the row has no entries. Pass a dict such as {'x': x}")
        return tree

    def tree_like(self, stored: Node, guesses: Collection[Path] = ()) -> Node:
        """Return the tree for a batch of `stored` rows, whose types at `guesses` may widen."""
        self._resolve_names(stored)
        types: dict[Path, EntryType] = {}
        for path, value in leaves(stored):
            extra = lookup(stored, path[:-1])._shape[1:]
            if extra and not (is_array(value) or isinstance(value, Const)):
                types[path] = Grouped(value, stored._shape, extra)
            else:
                types[path] = stored_type(value, self._hints(path), is_guess=path in guesses)
        return with_leaves(stored, types)

    def _resolve_names(self, first: object) -> None:
        for option in (self._fills, self._dtypes, self._as_list, self._as_ragged):
            option.resolve([first])

    def _hints(self, path: Path, is_ragged: bool = False) -> Hints:
        is_ragged = is_ragged or self._as_ragged.matches(path)
        asked = None if (dtype := self._dtypes.value_for(path)) is MISSING else dtype
        return Hints(
            path,
            self._for_shards,
            is_ragged,
            asked,
            self._floats,
            is_filled=self._fills.matches(path),
            may_widen=path not in self._ends,
        )

    def _node_for(self, value: object, lead: Size, path: Path, cls: type[Node]) -> Node:
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        data: Entries = {}
        entries = {} if is_none(value) else _entries(_by_key(value, lead), lead)
        ndim = max(len(value._shape), len(lead)) if isinstance(value, Node) else None
        is_typed = cls._schema is not None or getattr(type(value), "_schema", None) is not None
        for key in dict.fromkeys([*entries, *self._fills.keys_under(path)]):
            try:
                member, where = entries.get(key), (*path, key)
                if is_typed and is_none(member) and not self._is_filled(where):
                    data[key] = Constant(NONE)  # an optional field that is absent
                else:
                    data[key] = self._entry_for(member, lead, where, cls, ndim)
            except (TypeError, ValueError) as error:
                add_path(error, key)
                raise
        if is_struct(value):
            return build_struct(struct_type(value), data, NO_STEPS)
        if isinstance(value, Node) and path:
            return build_like(value, data, NO_STEPS, nested=True)
        return untyped(data, NO_STEPS, nested=bool(path))

    def _entry_for(
        self, value: object, lead: Size, path: Path, cls: type[Node], ndim: int | None
    ) -> object:
        """Return the node or the type for one value of the first rows.

        If the value lies in a batch, `ndim` is the number of batch dimensions that come before
        any extra ones of its own.
        """
        if self._as_list.matches(path):
            return Objects()
        is_declared = cls._schema is not None and path in cls._schema.ragged_paths()
        form = form_of_tuple(value, lead)
        hints = self._hints(path, is_declared or form == "sequences")
        is_node = is_mapping(value) or (has_keys(value) and not (hints.is_ragged or form))
        is_named = hints.is_ragged or self._as_ragged.keys_under(path)
        if (
            isinstance(value, Node)
            and ndim is not None
            and len(value._shape) > ndim
            and not is_named
        ):
            return self._with_extra_dims(value, lead, path)
        if is_node or self._fills.keys_under(path):
            return self._node_for(value, lead, path, cls)
        is_filled = self._fills.matches(path)
        if self._for_shards:
            is_constant = isinstance(value, Const) and not (is_filled and is_none(value))
        else:
            is_constant = type(value) is Const and not is_none(value)
        if is_constant:
            return Constant(cast(Const[object], value))
        return self._type_for(rows_of(value, lead), lead, hints)

    def _with_extra_dims(self, nested: Node, lead: Size, path: Path) -> Node:
        """Return the tree for a `nested` batch that has more batch dimensions than its parent."""
        extra = nested._shape[len(lead) :]
        types: dict[Path, EntryType] = {}
        for inner, value in leaves(nested):
            hints = self._hints((*path, *inner))
            if isinstance(value, Const):
                types[inner] = Constant(value)
            elif is_array(value) and isinstance(
                dense := self._type_for(rows_of(value, lead), lead, hints), Dense
            ):
                types[inner] = dense
            else:
                types[inner] = Grouped(value, lead, extra)
        return with_leaves(nested, types, NO_STEPS + extra)

    def _type_for(self, rows: Any, lead: Size, hints: Hints) -> EntryType:
        """Return the type for `rows`, in which a None stands for the entry's fill value."""
        fill = self._fills.value_for(hints.path)
        if isinstance(rows, list) and (self._for_shards or fill is not MISSING):
            rows = [cell for cell in rows if cell is not None]
            if not (rows or fill is MISSING or is_number(fill) or is_blank(fill)):
                rows = rows_of(fill, NO_ROWS)
        entry = type_for(rows, hints, is_batch=bool(lead))
        if hints.path in self._dtypes.by_path and not isinstance(entry, (Numbers, Undecided)):
            raise TypeError("dtype= needs numbers. Leave this key out of it")
        return entry

    def check(self, tree: Node, value: object, lead: Size, earlier: Earlier | None) -> Checked:
        """Check the rows in `value`, whose entries start with the shape `lead`.

        `earlier` reads the stored rows. It is None if their types can no longer change.
        """
        rows, changes = {}, {}
        for path, entry, new in self._pairs(tree, value, lead, ()):
            try:
                try:
                    rows[path] = self._checked(entry, new, lead, path)
                except (TypeError, ValueError):
                    if earlier is None or not entry.is_guess:
                        raise
                    old = earlier(path)
                    if (wider := self._widened(entry, old, new, lead, path)) is None:
                        raise
                    rows[path] = self._checked(wider, new, lead, path)
                    changes[path] = wider, self._converted(entry, wider, old, path)
            except Exception as error:
                add_path(error, *path)
                raise
        return _with_changes(Checked(tree, rows, {}), changes)

    def decide(self, checked: Checked, earlier: Earlier) -> Checked:
        """Give each `Undecided` entry the type of its fill value, or else ragged integers."""
        rows, changes = dict(checked.rows), {}
        for path, entry in leaves(checked.tree):
            if isinstance(entry, Undecided):
                old, new = earlier(path), rows.get(path, [])
                has_lists = entry.is_ragged or any(cell is not None for cell in [*old, *new])
                example = [] if has_lists else self._fills.value_for(path)
                decided = default_type(example, self._hints(path))
                if new:
                    rows[path] = self._converted(entry, decided, new, path)
                changes[path] = decided, self._converted(entry, decided, old, path)
        return _with_changes(checked._replace(rows=rows), changes)

    def _checked(self, entry: EntryType, value: object, lead: Size, path: Path) -> Any:
        try:
            if self._fills.by_path:
                return entry.check(self._filled(entry, value, lead, path), lead)
            return entry.check(value, lead)
        except (TypeError, ValueError):
            if isinstance(entry, (Numbers, Text, Undecided)) and _has_none(value, lead):
                self._require_fill(path)
            raise

    def _filled(self, entry: EntryType, value: object, lead: Size, path: Path) -> object:
        """Return `value` with the fill value in each row that has None, if there is one."""
        fill = self._fills.value_for(path)
        if fill is MISSING or type(entry) in (Constant, Undecided) or not _has_none(value, lead):
            return value
        cells = [entry.filler(fill) if cell is None else cell for cell in cells_of(value, lead)]
        return nest(cells, lead)

    def _require_fill(self, path: Path) -> None:
        fill = self._fills.value_for(path)
        if fill is MISSING or fill is None:
            above = (path[:depth] for depth in range(1, len(path)))
            key = ".".join(next((p for p in above if self._fills.value_for(p) is None), path))
            fix = f"Pass fill={{{key!r}: value}}" if self._for_shards else "Give it a value"
            raise ValueError(f"the value is None. {fix}, or to keep None, pass as_list={key!r}")

    def _widened(
        self, entry: EntryType, old: object, new: object, lead: Size, path: Path
    ) -> EntryType | None:
        """Return a type that holds both the `old` rows and the `new`, or None if none is wider."""
        if isinstance(entry, Undecided):
            return self._type_for(rows_of(new, lead), lead, self._hints(path, entry.is_ragged))
        assert isinstance(entry, Numbers)
        return widened(entry, old, self._filled(entry, new, lead, path), lead, self._hints(path))

    def _converted(self, entry: EntryType, wider: EntryType, rows: Any, path: Path) -> Any:
        """Return `rows`, which were stored with the type `entry`, checked for the type `wider`."""
        if isinstance(entry, Undecided):
            rows = [None if cell is None else wider.filler([]) for cell in rows]
        return self._checked(wider, rows, Size([len(rows)]), path) if len(rows) else None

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
        if is_none(value) and self._is_filled(path):
            return {}
        value = tuple(value) if node._is_struct and type(value) is list else _by_key(value, lead)
        if not (has_keys(value) if node._is_struct else is_mapping(value)):
            message = f"expected a mapping with the keys {list(node._data)}, got {describe(value)}"
            varies = f". If it varies, pass as_list={'.'.join(path)!r}" if path else ""
            raise add_path(TypeError(message + varies), *path)
        return _entries(value, lead)

    def _is_filled(self, path: Path) -> bool:
        return self._fills.matches(path) or bool(self._fills.keys_under(path))

    def _check_keys(self, node: Node, entries: Entries, path: Path) -> None:
        varies = f". If the keys vary, pass as_list={'.'.join(path)!r}" if path else ""
        for key in entries:
            if key not in node._data:
                fix = self._fill_advice((*path, key), entries[key])
                message = f"the first row had no such key. {suggest(key, node._data)}{fix}"
                raise add_path(KeyError(message + varies), *path, key)
        for key, entry in node._data.items():
            where = (*path, key)
            if key not in entries and type(entry) is not Constant and not self._is_filled(where):
                fix = self._fill_advice(where, entry)
                message = f"the row lacks this key. Give every row the same keys{fix}"
                raise add_path(KeyError(message + varies), *where)

    def _fill_advice(self, path: Path, value: object) -> str:
        """Return a sentence with the `fill=` that lets rows lack `value`, which is at `path`."""
        if not self._for_shards:
            return ""
        inner = [(*path, *tail) for tail in _leaf_paths(value)]
        fills = show_some(f"{key[0] if len(key) == 1 else key!r}: value" for key in inner)
        return f". For a key that only some rows have, pass fill={{{fills}}}"


def _leaf_paths(value: object) -> list[Path]:
    """Return the path of each leaf inside `value`. That of a leaf itself is `()`."""
    paths = [path for path, _ in entries_in(value)] if is_mapping(value) else []
    parents = {path[:-1] for path in paths}
    return [path for path in paths if path not in parents] or [()]


def _has_none(value: object, lead: Size) -> bool:
    """Return whether some row of `value` is None."""
    if is_none(value):
        return True
    rows = rows_of(value, lead)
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
    if not lead and isinstance(value, Node) and value._shape:
        return {k: v if isinstance(v, Node) else as_sample_value(v) for k, v in value._data.items()}
    return entries_of(value)


def with_leaves(tree: Node, new: Mapping[Path, object], shape: Size = NO_STEPS) -> Node:
    """Return a copy of `tree` with no rows, in which `new` replaces the leaves at its paths."""
    paths = (path for path, _ in leaves(tree))
    return rebuild(tree, lambda leaf: new.get(next(paths), leaf), shape=shape)


def _with_changes(checked: Checked, changes: dict[Path, tuple[EntryType, Any]]) -> Checked:
    """Return `checked` after some entries have each got a new type, and converted earlier rows."""
    if not changes:
        return checked
    tree = with_leaves(checked.tree, {path: entry for path, (entry, _) in changes.items()})
    converted = {path: rows for path, (_, rows) in changes.items()}
    return Checked(tree, checked.rows, checked.converted | converted)
