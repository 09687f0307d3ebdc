"""The shard that a writer is filling: its keys and types, and the checks of new rows.

The first value of each entry fixes its type. Until an entry has had a value that is not empty or
filled in, its rows wait in a list.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Size

from ..._arrays.backend import Array, Ndarray, is_array, is_numeric
from ..._arrays.dtypes import DType, is_number, numbers_dtype, torch_dtype
from ..._join.casts import Casts, Dtypes
from ..._join.fill import Fills, FillValues, nearest, with_dots_split
from ..._join.filters import Patterns, matcher, paths_in, warn_of_near_miss
from ..._kinds.ragged import access
from ..._kinds.ragged.array import Ragged, from_unpacked
from ..._kinds.ragged.unpacked import as_unpacked, row_join
from ..._storage.saving import JsonEncoder
from ..._tree.coerce import as_sample_value
from ..._tree.errors import MAX_DEPTH, add_path, suggest, too_deep
from ..._tree.node import Entries, Node, Path, build_like, untyped
from ..._tree.structs import build_struct, is_struct, struct_type
from ..._tree.values import (
    clone_value,
    describe,
    entries_of,
    has_keys,
    holds_rows,
    is_mapping,
    is_none,
    same,
    types_of,
    unwrap,
)
from ..._tree.walk import MISSING, leaves, rebuild, unbind_first
from .columns import (
    Checked,
    Column,
    DenseColumn,
    ObjectColumn,
    RaggedColumn,
    Rows,
    TextColumn,
    cells_of,
)

_NO_ROWS_YET: Final = Size([0])
_PLAIN: Final = frozenset((str, int, float, bool, list, torch.Tensor))


class _Waiting(NamedTuple):
    """An entry whose type is not known yet. Each of its `cells` is None, or an empty list."""

    cells: list[object]


class CheckedBatch(NamedTuple):
    """A batch that is ready to be stored.

    Attributes:
        tree: The draft's tree, with the types that this batch has fixed.
        columns: Each column, with its part of the batch.
        total_bytes: The bytes that the first 0, 1, 2 and so on of the rows take in a shard.
    """

    tree: Node
    columns: list[tuple[Column, Checked]]
    total_bytes: Ndarray


class Drafter:
    """Checks rows against a *tree*, and fixes the types of its entries.

    A tree is a batch whose leaves are columns, constants and `_Waiting` entries. Its columns are
    changed in place, but only past the rows that count. If an entry's type changes, a method
    returns a new tree. So nothing happens until the writer takes the result.
    """

    def __init__(self, dtype: Dtypes, fill: Fills, as_list: Patterns, as_ragged: Patterns) -> None:
        self._dtypes = {} if dtype is None else Casts(dtype).by_path
        self._fills = FillValues(fill)
        self._as_list, self._as_ragged = (
            matcher("as_list", as_list),
            matcher("as_ragged", as_ragged),
        )

    # Making a tree

    def tree_for(self, first: object, *, is_sample: bool) -> Node:
        """Return a tree with the keys of the `first` sample or batch, and of `fill=`."""
        self._resolve_dotted_keys(first)
        tree = self._node_for(first, (), is_sample)
        if not tree._data:
            raise ValueError("the sample has no entries. Pass a dict such as {'ids': ids}")
        for path in self._fills.by_path.keys() - set(paths_in(first)):
            warn_of_near_miss(
                "fill", ".".join(path), set(paths_in(first)) - self._fills.by_path.keys()
            )
        for patterns in (self._as_list, self._as_ragged):
            patterns.warn_of_mistakes(lambda: paths_in(first))
        for path in self._dtypes.keys() - {
            p[:n] for p, _ in leaves(tree) for n in range(len(p) + 1)
        }:
            known = suggest(path[-1], [".".join(p) for p, _ in leaves(tree)])
            raise add_path(KeyError(f"dtype names a key that the rows lack. {known}"), *path)
        return tree

    def _resolve_dotted_keys(self, first: object) -> None:
        self._dtypes = with_dots_split(self._dtypes, [entries_of(first)])
        self._fills.by_path = with_dots_split(self._fills.by_path, [entries_of(first)])

    def _node_for(self, value: object, path: Path, is_sample: bool) -> Node:
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        data: Entries = {}
        entries = {} if value is None else _entries(value, is_sample)
        for key in dict.fromkeys([*entries, *self._fills.keys_under(path)]):
            member, where = entries.get(key), (*path, key)
            is_leaf = self._as_list.matches(where) or (
                self._as_ragged.matches(where) and not is_mapping(member)
            )
            is_filled = is_none(member) and self._fills.value_for(where) is not MISSING
            if (has_keys(member) and not is_leaf) or self._fills.keys_under(where):
                data[key] = self._node_for(None if is_none(member) else member, where, is_sample)
            elif member is None or is_leaf or is_filled or holds_rows(member):
                data[key] = ObjectColumn(where) if self._as_list.matches(where) else _Waiting([])
            else:
                data[key] = _storable_constant(member, where)
        if is_struct(value):
            return build_struct(struct_type(value), data, _NO_ROWS_YET)
        return untyped(data, _NO_ROWS_YET, nested=bool(path))

    def tree_like(self, shard: Node) -> Node:
        """Return a tree with the keys and types of a `shard` that was written earlier."""
        self._resolve_dotted_keys(shard)
        paths = (path for path, _ in leaves(shard))

        def column_like(stored: Any) -> object:
            path = next(paths)
            if not holds_rows(stored):
                return clone_value(stored)
            if not (is_array(stored) or isinstance(stored, Ragged)):
                return ObjectColumn(path)
            column = self._column_for(path, stored, may_convert=False)
            values = access.storage_of(stored) if isinstance(stored, Ragged) else stored
            asked = self._asked(path, values)
            if asked is not None and torch_dtype(asked) != torch_dtype(values.dtype):
                raise ValueError(
                    f"the shards so far hold {values.dtype}, and dtype asks for {asked}. Resume "
                    "with the same options"
                )
            return column

        return rebuild(shard, column_like)

    def _asked(self, path: Path, values: Array) -> DType | None:
        """Return the dtype that `dtype=` gives these `values`, or None."""
        dtype = nearest(self._dtypes, path)
        return dtype if dtype is not MISSING and is_numeric(values) else None

    def _column_for(self, path: Path, rows: Rows, *, may_convert: bool = True) -> Column:
        """Return a column of the type that `rows` call for."""
        if isinstance(rows, list) or (is_array(rows) and _holds_cells(rows)):
            rows = _joined_cells(cells_of(rows))
        is_ragged = isinstance(rows, Ragged)
        if isinstance(rows, list) or (isinstance(rows, Ragged) and access.is_text(rows)):
            if path in self._dtypes:
                raise TypeError("dtype= needs numbers. Leave this key out of it")
            return TextColumn(path) if is_ragged else ObjectColumn(path)
        values = access.storage_of(rows) if isinstance(rows, Ragged) else rows
        shape, asked = values.shape[1:], self._asked(path, values)
        if may_convert and not is_ragged and shape and self._as_ragged.matches(path):
            is_ragged, shape = True, shape[1:]
        model = _empty(values.dtype if asked is None else asked, (0, *shape))
        return (RaggedColumn if is_ragged else DenseColumn)(path, model, asked)

    def _settled(self, path: Path, waiting: _Waiting, rows: Rows, count: int) -> Column:
        """Return a column of the type of `rows`, which holds the first `count` waiting rows."""
        column = self._column_for(path, rows)
        for row, cell in enumerate(waiting.cells[:count]):
            column.put_one(row, self._fill_for(column) if cell is None else cell)
        return column

    def settle_all(self, tree: Node, count: int) -> Node:
        """Return `tree` with a column for each waiting entry, of the type of its fill value."""
        paths = (path for path, _ in leaves(tree))

        def settle(entry: object) -> object:
            path = next(paths)
            if not isinstance(entry, _Waiting):
                return entry
            is_sequence = [] in entry.cells[:count] or self._as_ragged.matches(path)
            fill = [] if is_sequence else self._fills.value_for(path)
            return self._settled(path, entry, _as_rows(fill), count)

        return rebuild(tree, settle)

    # Checking rows

    def _fill_value(self, path: Path) -> object:
        value = self._fills.value_for(path)
        if value is MISSING:
            raise ValueError(
                f"the value is None. Give the writer fill={{{'.'.join(path)!r}: value}}, "
                "or to keep None, name the key in as_list"
            )
        return value

    def _fill_for(self, column: Column) -> object:
        if type(column) is ObjectColumn and self._fills.value_for(column.path) is MISSING:
            return None
        return column.filler(self._fill_value(column.path))

    def _pairs(
        self, node: Node, value: object, path: Path, is_sample: bool
    ) -> Iterator[tuple[Path, Any, Any]]:
        """Yield the path of each entry under `node`, the entry, and its part of `value` or None."""
        if type(value) is not dict:
            value = tuple(value) if node._is_struct and type(value) is list else value
            if not (is_none(value) or (has_keys(value) if node._is_struct else is_mapping(value))):
                message = f"expected the keys {list(node._data)}, got {describe(value)}"
                raise add_path(TypeError(f"{message}. If it varies, name it in as_list"), *path)
            value = {} if is_none(value) else _entries(value, is_sample)
        if value.keys() != node._data.keys():
            self._check_keys(node, value, path)
        for key, entry in node._data.items():
            if isinstance(entry, Node):
                yield from self._pairs(entry, value.get(key), (*path, key), is_sample)
            elif isinstance(entry, (Column, _Waiting)):
                yield (*path, key), entry, value.get(key)
            elif key in value and not same(unwrap(entry), unwrap(value[key])):
                message = (
                    f"expected {describe(unwrap(entry))}, the constant of the earlier rows, got "
                    f"{describe(unwrap(value[key]))}. If it varies, give it a value for each row"
                )
                raise add_path(ValueError(message), *path, key)

    def _check_keys(self, node: Node, entries: Entries, path: Path) -> None:
        for key in entries.keys() - node._data.keys():
            message = (
                f"the first row had no such key. {suggest(str(key), node._data)}. Name a key that "
                "only some rows have in fill=, or name the dict around it in as_list"
            )
            raise add_path(KeyError(message), *path, str(key))
        for key in node._data.keys() - entries.keys():
            where = (*path, key)
            is_filled = self._fills.value_for(where) is not MISSING or self._fills.keys_under(where)
            if isinstance(node._data[key], (Column, _Waiting, Node)) and not is_filled:
                message = (
                    f"the row lacks this key. Add it, or pass fill={{{'.'.join(where)!r}: ...}}"
                )
                raise add_path(KeyError(message), *where)

    def put_sample(self, tree: Node, row: int, sample: object) -> tuple[Node, int]:
        """Check `sample` and put it in the columns as `row`. Return the tree and its size."""
        size, settled = 0, {}
        for path, entry, stored in self._pairs(tree, sample, (), is_sample=True):
            try:
                value = stored if type(stored) in _PLAIN else _cell(stored)
                if type(entry) is _Waiting:
                    if _is_blank(value):
                        self._wait(path, entry, row, [value])
                        size += 8
                        continue
                    is_row = isinstance(stored, Ragged) and not access.batch_size_of(stored)
                    rows = access.flatten_rows(stored) if is_row else _as_rows(value)
                    entry = settled[path] = self._settled(path, entry, rows, row)
                size += entry.put_one(row, self._fill_for(entry) if value is None else value)
            except Exception as error:
                add_path(error, *path)
                raise
        return (_with_columns(tree, settled) if settled else tree), size

    def _wait(self, path: Path, entry: _Waiting, row: int, cells: list[object]) -> None:
        if None in cells:
            self._fill_value(path)
        entry.cells[row:] = [None if cell is None else [] for cell in cells]

    def check_batch(self, tree: Node, row: int, batch: Node, room: int) -> CheckedBatch:
        """Check `batch`, whose rows are to follow the first `row` of the shard.

        `room` is the bytes that the shard can still take. If the batch may fill it, no entry goes
        on waiting.
        """
        count, columns, settled, blank = batch._shape[0], [], {}, []
        for path, entry, stored in self._pairs(tree, batch, (), is_sample=False):
            try:
                rows = _rows_of(stored, count)
                if type(entry) is _Waiting:
                    real = [c for c in rows if not _is_blank(c)] if isinstance(rows, list) else rows
                    if not len(real) or _has_no_numbers(rows):
                        self._wait(path, entry, row, [] if len(real) else list(rows))
                        entry.cells.extend([[]] * len(real))
                        blank.append(path)
                        continue
                    entry = settled[path] = self._settled(path, entry, real, row)
                if isinstance(rows, list) and any(cell is None for cell in rows):
                    fill = self._fill_for(entry)
                    rows = [fill if cell is None else cell for cell in rows]
                columns.append((entry, entry.check(rows)))
            except Exception as error:
                add_path(error, *path)
                raise
        tree = _with_columns(tree, settled)
        total = 8 * len(blank) * np.arange(count + 1)
        for column, checked in columns:
            total += column.total_bytes(checked)
        if blank and total[-1] >= room:
            return self.check_batch(self.settle_all(tree, row + count), row, batch, room)
        return CheckedBatch(tree, columns, total)


def as_shard(tree: Node, count: int) -> Node:
    """Return the first `count` rows of a tree that has no waiting entries, for saving."""
    return rebuild(
        tree, lambda e: e.first(count) if isinstance(e, Column) else e, shape=Size([count])
    )


def _with_columns(node: Node, columns: dict[Path, Column], path: Path = ()) -> Node:
    """Return a copy of the tree `node` that has `columns` at their paths."""
    data = {
        key: _with_columns(entry, columns, (*path, key))
        if isinstance(entry, Node)
        else columns.get((*path, key), entry)
        for key, entry in node._data.items()
    }
    return build_like(node, data, node._shape, bool(path))


def _entries(value: object, is_sample: bool) -> Entries:
    """Return the entries of `value`. If a sample has a batch size, that was only inferred."""
    if is_sample and isinstance(value, Node) and value._shape:
        return {k: v if isinstance(v, Node) else as_sample_value(v) for k, v in value._data.items()}
    return entries_of(value)


def _storable_constant(value: object, path: Path) -> object:
    try:
        JsonEncoder().entry(value, path, 1)
    except TypeError as error:
        raise add_path(error, *path) from None
    return deepcopy(value)


def _cell(stored: object) -> Any:
    """Return a sample's value as the user would write it."""
    value = unwrap(stored)
    if isinstance(value, Node):
        return {key: _cell(member) for key, member in value._data.items()}
    is_list = isinstance(value, Ragged) or (is_array(value) and _holds_cells(value))
    return value.tolist() if is_list else value


def _holds_cells(array: Array) -> bool:
    """Return whether `array` holds strings or objects, which are stored as a list's would be."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "OUST"


def _as_rows(value: object) -> Rows:
    """Return one row that holds `value`."""
    return value[None] if is_array(value) else [value]


def _rows_of(stored: Any, count: int) -> Rows:
    """Return an entry of a batch of `count` rows in a form that a column takes."""
    if stored is None or not holds_rows(stored):
        return [unwrap(stored)] * count
    if isinstance(stored, Node):  # `as_list` names it
        return [_cell(row) for row in unbind_first(stored)]
    if isinstance(stored, Ragged):
        is_flat = len(access.batch_size_of(stored)) == 1
        return access.as_plain(stored) if is_flat else stored.tolist()
    if is_array(stored):
        return cells_of(stored) if _holds_cells(stored) else stored
    return list(unwrap(stored))


def _is_blank(cell: object) -> bool:
    """Return whether `cell` says nothing about its entry's type."""
    return cell is None or (isinstance(cell, (list, tuple)) and not cell)


def _has_no_numbers(rows: Rows) -> bool:
    """Return whether `rows` are all empty, and have the dtype that `Ragged` guesses for those."""
    if not isinstance(rows, Ragged):
        return False
    values = access.storage_of(rows)
    return values.dtype is torch.int64 and values.ndim == 1 and not access.lengths_of(rows).any()


def _joined_cells(cells: list[Any]) -> Rows:
    """Return an array or a `Ragged` of the type that holds `cells`, or else `cells` itself."""
    types = types_of(cells)
    if all(issubclass(cls, str) for cls in types):
        return Ragged([""])
    if all(map(is_number, cells)):
        is_numpy = all(issubclass(cls, np.generic) for cls in types)
        return np.array(cells) if is_numpy else _empty(numbers_dtype(types), (0,))
    rows = as_unpacked(cells, types, row_join(len(cells)))
    is_ragged = rows is not None and rows.ragged_dims <= {0}
    return from_unpacked(rows, Size([len(cells)])) if rows and is_ragged else cells


def _empty(dtype: DType, shape: tuple[int, ...]) -> Array:
    if isinstance(dtype, torch.dtype):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return np.empty(shape, dtype)
