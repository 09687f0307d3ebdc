"""Reading a table as a batch. This module chooses each column's form, and fills its nulls."""

import datetime as dt
from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any, Final, cast

import numpy as np
from torch import Size

from .._arrays.backend import is_array, is_numeric
from .._arrays.dtypes import FLOAT, family, is_number
from .._join.fill import Fills, FillValues
from .._join.names import NameList, Selector
from .._kinds.ragged.kind import as_ragged
from .._tree.casting import fill_value
from .._tree.coerce import coerce_node, nest_paths
from .._tree.errors import add_path, require
from .._tree.node import ATOMIC, Entries, Node, Path
from .._tree.sharing import share_with_table
from .._tree.values import clone_value, types_of
from .._tree.walk import MISSING
from .arrow_to_arrays import as_one_array, may_be_array, to_array, to_text
from .arrow_to_cells import to_cells
from .arrow_types import CONVERSION_ERRORS, arrow, chunks_of, holds_numbers, is_list, is_text
from .cells_to_arrow import from_cells, from_ndarray, typed_array
from .table_sources import ObjectColumn, columns_of, plain_form

# The cells of a pandas object column that may make an ndarray or a `Ragged`.
_ARRAY_CELLS: Final = (int, float, np.number, np.bool_, np.datetime64, dt.datetime)
_LIST_CELLS: Final = (list, tuple, np.ndarray)


class TableReader:
    """Converts tables and their columns, with the options of `NestedBatch.from_table`.

    Attributes:
        fill_values: By path, the values that replace nulls and NaN.
        as_ragged: Matches the paths of the columns that the user wants as a `Ragged`.
        ragged_paths: The paths that a typed class declares to be ragged.
    """

    def __init__(
        self, fill: Fills = None, as_ragged: NameList = None, ragged_paths: Collection[Path] = ()
    ) -> None:
        self.fill_values, self.as_ragged = FillValues(fill), Selector("as_ragged", as_ragged)
        self.ragged_paths = ragged_paths

    def read(self, table: object) -> Node:
        """Return `table` as an untyped batch, which copies a shared array before writing to it."""
        columns, count = columns_of(table)
        outline = dict.fromkeys(str(name) for name, _ in columns)
        for option in (self.fill_values, self.as_ragged):
            option.resolve([outline])
        batch = coerce_node(Node._untyped, self.node(columns, ()), Size([count]))
        for option in (self.fill_values, self.as_ragged):
            option.check([batch])
        share_with_table(batch, batch._data.values())
        return batch

    def node(self, columns: Iterable[tuple[object, object]], path: Path) -> Entries:
        """Return the entries for the `(name, column)` pairs of a table or of a struct."""
        pairs = []
        for name, column in columns:
            # pandas names a column under several headings by a tuple, with "" for unused headings.
            keys = (
                tuple(str(part) for part in name if part != "") if isinstance(name, tuple) else ()
            )
            keys = keys or (str(name),)
            try:
                pairs.append((keys, self.column(plain_form(column), (*path, *keys))))
            except CONVERSION_ERRORS as error:
                add_path(error, *keys)
                raise
        return nest_paths(pairs)

    def column(self, column: Any, path: Path) -> object:
        """Convert a result of `plain_form` to an ndarray, list, dict or `Ragged`, and fill it.

        `path` is the column's path in the batch, by which its options are looked up.
        """
        fill = self.fill_values.value_for(path)
        is_ragged = path in self.ragged_paths or self.as_ragged.matches(path)
        if isinstance(column, dict):
            return self.node(column.items(), path)
        value: Any = column
        if isinstance(column, ObjectColumn):
            value = self._of_objects(column, path, fill, is_ragged)
        elif not isinstance(column, (np.ndarray, list)):
            value = self._of_arrow(column, path, fill, is_ragged)
        if isinstance(value, list) and fill is not MISSING and any(cell is None for cell in value):
            value = _fill_cells(value, fill, path in self.fill_values.by_path)
        elif (
            fill is not MISSING
            and is_numeric(value)
            and family(value.dtype) == FLOAT
            and np.isnan(value).any()
        ):
            filler = np.array(fill_value(fill, value.dtype), cast(Any, value.dtype))
            value = np.where(np.isnan(value), filler, value)
        if is_ragged and not isinstance(value, dict):
            return as_ragged(value, Size([len(value)]))
        return value

    def _is_covered(self, path: Path, fill: object) -> bool:
        """Return whether the user gave a fill value for the struct at `path`, or inside it."""
        return fill is not MISSING or bool(self.fill_values.keys_under(path))

    def _of_objects(self, cells: ObjectColumn, path: Path, fill: object, is_ragged: bool) -> object:
        """Convert a pandas object column. Unless an array holds it exactly, it keeps its cells."""
        classes = types_of(cells)
        has_nulls, classes = type(None) in classes, classes - {type(None)}
        if classes == {str} and is_ragged:
            return self._of_arrow(from_cells(cells), path, fill, is_ragged)
        if classes == {dict}:
            names = dict.fromkeys(chain.from_iterable(filter(None, cells)))
            has_gaps = has_nulls or any(len(cell) < len(names) for cell in cells)
            is_struct = not has_gaps or self._is_covered(path, fill)
            if is_struct and all(isinstance(name, str) for name in names):
                fields = (ObjectColumn.of([(c or {}).get(name) for c in cells]) for name in names)
                return self.node(zip(names, fields, strict=True), path)
        array = None
        if all(issubclass(cls, _ARRAY_CELLS + _LIST_CELLS) for cls in classes):
            with suppress(ImportError, *CONVERSION_ERRORS):  # then the cells stay as they are
                array = typed_array(cells)
        if array is None:
            return list(cells) if classes <= ATOMIC else _copy_cells(cells)
        value = to_array(self._filled(array, path, fill))
        if value is None:
            return self._filled_lists(_copy_cells(cells), array.type, path, fill)
        return value

    def _of_arrow(self, column: Any, path: Path, fill: object, is_ragged: bool) -> object:
        """Convert an Arrow array, which may have chunks, falling back to a list of cells."""
        types, dtype = arrow().types, column.type
        if types.is_struct(dtype) and (not column.null_count or self._is_covered(path, fill)):
            return self.node(((f.name, _field(column, i)) for i, f in enumerate(dtype)), path)
        if is_ragged and is_text(dtype.value_type if types.is_dictionary(dtype) else dtype):
            return to_text(column, fill if isinstance(fill, str) else None)
        if is_ragged and types.is_dictionary(dtype):
            dtype = dtype.value_type
            chunks = [chunk.dictionary_decode() for chunk in chunks_of(column)]
            column = arrow().chunked_array(chunks, dtype)
        column = self._filled(as_one_array(column), path, fill)
        value = to_array(column)
        return self._filled_lists(to_cells(column), dtype, path, fill) if value is None else value

    def _filled(self, column: Any, path: Path, fill: object) -> Any:
        if column.null_count and fill is not MISSING:
            return _fill_nulls(column, fill, path in self.fill_values.by_path)
        return column

    def _filled_lists(self, cells: list[object], dtype: Any, path: Path, fill: object) -> object:
        """Return `cells`, filled as `_fill_nulls` would fill them if `dtype` is a type of list."""
        if fill is MISSING or not _takes_fill(dtype, path in self.fill_values.by_path):
            return cells
        return [_copy_cell(_list_of(fill, dtype)) if cell is None else cell for cell in cells]


def _field(column: Any, index: int) -> Any:
    """Return one field of a struct column, with a null wherever the struct is null."""
    pa, dtype = arrow(), column.type.field(index).type
    chunks = chunks_of(column)
    if not column.null_count:
        return pa.chunked_array([chunk.field(index) for chunk in chunks], dtype)
    if pa.types.is_union(dtype) or pa.types.is_run_end_encoded(dtype):
        # These have no bitmap of nulls, and Arrow ends the process if asked to give them one.
        cells = to_cells(pa.chunked_array([chunk.field(index) for chunk in chunks], dtype))
        nulls = column.is_null().to_pylist()
        return [None if is_null else cell for cell, is_null in zip(cells, nulls, strict=True)]
    return require("pyarrow.compute", "tables").struct_field(column, [index])


def _copy_cells(cells: Iterable[object]) -> list[object]:
    return [cell if type(cell) in ATOMIC else _copy_cell(cell) for cell in cells]


def _copy_cell(cell: Any) -> object:
    """Return a cell of a pandas column with its lists and dicts copied, so that edits stay apart.

    An ndarray of one dimension becomes a list, since that is how pandas holds Arrow's lists.
    """
    cls = type(cell)
    if cls is np.ndarray and cell.ndim == 1:
        is_time = cell.dtype.kind in "mM"  # tolist() would give nanoseconds as ints
        return to_cells(from_ndarray(cell)) if is_time else _copy_cells(cell.tolist())
    if cls in (list, tuple):
        return cls(_copy_cells(cell))
    if cls is dict:
        return dict(zip(cell, _copy_cells(cell.values()), strict=True))
    return cell.copy() if cls in (np.ndarray, set, bytearray) else cell


def _fill_cells(cells: list[object], fill: object, is_named: bool) -> list[object]:
    """Return `cells` with a copy of `fill` in place of each None.

    `is_named` says that the user gave `fill` for this very column, and not for a struct above it. A
    number for a column of other objects raises if `is_named`, and is ignored otherwise.
    """
    model = next((cell for cell in cells if cell is not None), fill)
    if is_number(fill) and not is_number(model) and not isinstance(model, Decimal):
        if is_named:
            name = type(model).__name__
            wanted = 'a string, such as ""' if isinstance(model, str) else f"a value of type {name}"
            raise TypeError(f"fill gives a number for a column of {name}. Give {wanted}")
        return cells  # a number given for a whole struct is not meant for its strings
    return [clone_value(fill) if cell is None else cell for cell in cells]


def _fill_nulls(array: Any, fill: Any, is_named: bool) -> Any:
    """Return an Arrow array with `fill` in place of its nulls, or unchanged for other types.

    `is_named` is as in `_fill_cells`. Without it, booleans are filled with False, and lists are
    filled only if they hold numbers.
    """
    pa, dtype = arrow(), array.type
    if pa.types.is_null(dtype):
        return from_cells([fill.tolist() if is_array(fill) else fill] * len(array))
    if pa.types.is_boolean(dtype):
        return array.fill_null(bool(fill_value(fill if is_named else False, np.dtype(bool))))
    if pa.types.is_integer(dtype):
        return array.fill_null(fill_value(fill, array[:0].to_numpy(zero_copy_only=False).dtype))
    if pa.types.is_timestamp(dtype) and not is_number(fill):
        return array.fill_null(_scalar(fill, dtype))
    if _takes_fill(dtype, is_named) and may_be_array(dtype):
        return array.fill_null(_scalar(_list_of(fill, dtype), dtype))
    return array


def _scalar(value: object, dtype: Any) -> Any:
    """Return `value` as an Arrow scalar. Raise where `pa.scalar` would cut it short to fit."""
    return from_cells([value]).cast(dtype)[0]


def _takes_fill(dtype: Any, is_named: bool) -> bool:
    """Return whether `dtype` is a type of list whose nulls are filled."""
    has_lists = is_list(dtype) or arrow().types.is_fixed_size_list(dtype)
    return has_lists and (is_named or holds_numbers(dtype))


def _list_of(fill: Any, dtype: Any) -> object:
    """Return the Python value that `fill` stands for in a column of the Arrow type `dtype`.

    A number is repeated to fill a list of fixed size. Among lists of any length, a number stands
    for an empty list, since it has no length.
    """
    if not is_number(fill):
        return fill.tolist() if is_array(fill) else fill
    if arrow().types.is_fixed_size_list(dtype):
        return [_list_of(fill, dtype.value_type)] * dtype.list_size
    return [] if is_list(dtype) else fill
