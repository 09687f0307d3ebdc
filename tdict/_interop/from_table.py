"""Reading a table as a batch. This module chooses each column's form, and fills its nulls."""

from __future__ import annotations

import copy
import datetime as dt
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any, Final

import numpy as np
from torch import Size

from .._arrays.backend import Ndarray, is_array, is_masked, is_numeric, object_array
from .._arrays.dtypes import FLOAT, family, is_number
from .._join.names import NameList, Selector
from .._join.options import Fills, FillValues
from .._kinds.containers import ObjectKind
from .._kinds.ragged.kind import as_ragged
from .._tree.casting import fill_value
from .._tree.coerce import coerce, coerce_node, nest_paths
from .._tree.errors import AtKey, require, show_some
from .._tree.kind import KINDS, library_class
from .._tree.node import ATOMIC, Entries, Node, Path
from .._tree.sharing import share_with_table
from .._tree.values import clone_value, describe, types_of
from .._tree.walk import MISSING
from .arrow import (
    CONVERSION_ERRORS,
    ArrowColumn,
    as_one_array,
    chunks_of,
    holds_numbers,
    is_list,
    may_be_array,
    pa,
    take_rows,
    to_array,
    to_cells,
    to_text,
)
from .to_table import from_cells, from_ndarray, plain, typed_array

PANDAS_COLUMNS: Final = frozenset(("pandas.Series", "pandas.Index", "pandas.ExtensionArray"))
ARROW_COLUMNS: Final = frozenset(("pyarrow.Array", "pyarrow.ChunkedArray"))
COLUMNS: Final = PANDAS_COLUMNS | ARROW_COLUMNS | {"polars.Series", "datasets.Column"}
# The cells of a pandas object column that may make an ndarray or a `Ragged`.
_ARRAY_CELLS: Final = (int, float, np.number, np.bool_, np.datetime64, dt.datetime)
_LIST_CELLS: Final = (list, tuple, np.ndarray)
_TEXT_TYPES: Final = ("string", "large_string", "string_view")


class ObjectColumn(list[Any]):
    """The cells of a pandas column of Python objects, with None for each that is missing."""

    def __init__(self, cells: list[object]) -> None:
        objects = object_array(cells, [len(cells)])
        objects[sys.modules["pandas"].isna(objects)] = None
        super().__init__(objects.tolist())


class _SeriesMemory:
    """The base of an ndarray over a Series. While the Series lives, pandas 3 copies on write."""

    def __init__(self, series: Any) -> None:
        self.series, self.array = series, series.to_numpy()
        self.__array_interface__ = self.array.__array_interface__


def columns_of(table: Any) -> list[tuple[object, object]]:
    """Return the `(name, column)` pairs of `table`. No later edit of `table` shows in them."""
    cls = type(table)
    if library_class(cls, {"pandas.DataFrame"}):
        pairs = [*_named_index(table), *table.items()]
        return [(name, _snapshot(column)) for name, column in pairs]
    if library_class(cls, {"polars.DataFrame"}):
        return [(column.name, column) for column in table.get_columns()]
    if library_class(cls, {"datasets.Dataset"}):
        return [(name, _in_order(table, name)) for name in table.column_names]
    if library_class(cls, {"pyarrow.Table", "pyarrow.RecordBatch"}):
        return list(zip(table.schema.names, table.columns, strict=True))
    if isinstance(table, np.ndarray) and table.dtype.names is not None and table.ndim == 1:
        rows = table.copy() if table.flags.writeable else table
        return [(name, rows[name]) for name in table.dtype.names]
    if library_class(cls, {"datasets.DatasetDict"}):
        raise TypeError(
            f"expected one table, got a DatasetDict with the splits {show_some(map(repr, table))}. "
            f"Pick a split, as in from_table(dataset[{next(iter(table), 'train')!r}])"
        )
    raise TypeError(
        "expected a pandas or polars DataFrame, an Arrow table or record batch, a datasets.Dataset "
        f"or a structured ndarray of one dimension, got {describe(table)}. Collect a lazy table "
        "first, and give a dict to NestedBatch"
    )


def _snapshot(column: Any) -> object:
    """Return a pandas column, or its ndarray, in memory that no edit of its frame writes to."""
    pandas = sys.modules["pandas"]
    copies_on_write = int(pandas.__version__.partition(".")[0]) >= 3
    if copies_on_write and isinstance(column, pandas.Series) and _is_numpy_column(column):
        return np.asarray(_SeriesMemory(column))
    return column.copy(deep=True)  # Arrow's buffers never change, so pandas does not copy those


def _is_numpy_column(column: Any) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufcM"


def _named_index(frame: Any) -> Iterator[tuple[object, object]]:
    """Yield the name and values of each named level of a pandas index.

    If a column has a level's name, the level is left out when it only repeats that column or
    counts the rows. Otherwise it gets the name that pyarrow gives it.
    """
    pandas, columns = sys.modules["pandas"], list(frame.columns)
    for i, name in enumerate(frame.index.names):
        if name is None:
            continue
        values = frame.index.get_level_values(i)
        if name not in columns:
            yield name, values
            continue
        column = pandas.Index(frame.iloc[:, columns.index(name)])
        if not values.equals(column) and not values.equals(pandas.RangeIndex(len(frame))):
            yield f"__index_level_{i}__", values


def _in_order(dataset: Any, name: str) -> ArrowColumn:
    """Return a dataset's column as Arrow data, in the order of any shuffle or selection.

    This reads the private `_indices`. The public way, through a format, makes one Arrow chunk for
    each row of a shuffled dataset.
    """
    column: ArrowColumn = dataset.data.column(name)
    if dataset._indices is None:
        return column
    return take_rows(column, dataset._indices.column(0).to_numpy().astype(np.int64))


def plain_form(column: Any) -> Any:
    """Return a table column or an ndarray in a form that `TableReader.column` reads.

    The forms are an Arrow array, which may have chunks, a list, an `ObjectColumn`, a read-only
    ndarray of numbers or times with no missing values except NaN, and for a structured ndarray a
    dict of its fields.
    """
    library = library_class(type(column), COLUMNS)
    if library in PANDAS_COLUMNS:
        return _of_pandas(column)
    if library == "polars.Series":
        needs_objects = str(column.dtype) in ("Object", "Int128", "UInt128")
        return column.to_list() if needs_objects else column.to_arrow()
    if library == "datasets.Column":
        return _of_datasets(column)
    return _of_ndarray(column) if isinstance(column, np.ndarray) else column


def _of_ndarray(array: Ndarray) -> object:
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    kind = array.dtype.kind
    has_missing = is_masked(array) or (kind == "M" and np.isnat(array).any())
    if kind == "m" or (has_missing and kind == "M"):  # tolist() would give nanoseconds as ints
        return from_ndarray(array)
    if has_missing and array.ndim == 1 and kind in "biuf":
        return pa.array(array, from_pandas=True)
    if has_missing or kind not in "biufcM":
        return array.tolist()
    view = array.view()
    view.flags.writeable = False  # as Arrow's are, so that no write reaches the table
    return view


def _of_pandas(column: Any) -> object:
    if _is_numpy_column(column):
        return _of_ndarray(column.to_numpy())
    if column.dtype == object:
        return ObjectColumn(column.tolist())
    # Arrow would guess the type of categories that are objects, and change those that do not fit.
    categories = getattr(column.dtype, "categories", None)
    if categories is None or categories.dtype != object or categories.inferred_type == "string":
        with suppress(ImportError, *CONVERSION_ERRORS):
            array = pa.array(column, from_pandas=True)
            # Periods and intervals would come out as bare numbers.
            if "pandas." not in str(array.type):
                return array
    return list(ObjectColumn(column.tolist()))


def _of_datasets(column: Any) -> object:
    dataset = column.source
    is_field = not library_class(type(dataset), {"datasets.Dataset"})
    if is_field or dataset.format["type"] == "custom" or getattr(column.features, "decode", False):
        return list(column)  # only datasets can run a transform, or decode images and audio
    return _in_order(dataset, column.column_name)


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

    def read(self, table: Any) -> Node:
        """Return `table` as an untyped batch, which copies a shared array before writing to it."""
        columns = columns_of(table)
        outline = dict.fromkeys(str(name) for name, _ in columns)
        for option in (self.fill_values, self.as_ragged):
            option.resolve([outline])
        batch = coerce_node(Node._untyped, self.node(columns, ()), Size([len(table)]))
        for option in (self.fill_values, self.as_ragged):
            option.check([batch])
        share_with_table(batch, batch._data.values())
        return batch

    def node(self, columns: Iterable[tuple[object, object]], path: Path) -> Entries:
        """Return the entries for the `(name, column)` pairs of a table or of a struct."""
        pairs = []
        for name, column in columns:
            # pandas names a column under several headings by a tuple, with "" for unused headings.
            headings = name if isinstance(name, tuple) else ()
            keys = tuple(str(part) for part in headings if part != "") or (str(name),)
            with AtKey(*keys):
                pairs.append((keys, self.column(column, (*path, *keys))))
        return nest_paths(pairs)

    def column(self, column: object, path: Path) -> object:
        """Convert a table's column to an ndarray, list, dict or `Ragged`, and fill it.

        `path` is the column's path in the batch, by which its options are looked up.
        """
        value, fill = plain_form(column), self.fill_values.value_for(path)
        if isinstance(value, dict):
            return self.node(value.items(), path)
        if isinstance(value, ObjectColumn):
            value = self._of_objects(value, path)
        elif not isinstance(value, (np.ndarray, list)):
            value = self._of_arrow(value, path)
        if fill is not MISSING and isinstance(value, list):
            value = _fill_cells(value, fill, path in self.fill_values.by_path)
        elif fill is not MISSING and _has_nan(value):
            filler = np.array(fill_value(fill, value.dtype), value.dtype)
            value = np.where(np.isnan(value), filler, value)
        if self._is_ragged(path) and not isinstance(value, dict):
            return as_ragged(value, Size([len(value)]))
        return value

    def _is_ragged(self, path: Path) -> bool:
        return path in self.ragged_paths or self.as_ragged.matches(path)

    def _of_objects(self, cells: ObjectColumn, path: Path) -> object:
        """Convert a pandas object column. Unless an array holds it exactly, it keeps its cells."""
        classes = types_of(cells) - {type(None)}
        if classes == {str} and self._is_ragged(path):
            return self._of_arrow(from_cells(cells), path)
        if classes == {dict}:
            names = dict.fromkeys(chain.from_iterable(filter(None, cells)))
            has_gaps = any(cell is None or len(cell) < len(names) for cell in cells)
            is_struct = not has_gaps or self.fill_values.touches(path)
            if is_struct and all(isinstance(name, str) for name in names):
                fields = (ObjectColumn([(c or {}).get(name) for c in cells]) for name in names)
                return self.node(zip(names, fields, strict=True), path)
        array = None
        if all(cls in _LIST_CELLS or issubclass(cls, _ARRAY_CELLS) for cls in classes):
            with suppress(ImportError, *CONVERSION_ERRORS):  # then the cells stay as they are
                array = typed_array(plain(list(cells)))
        return _copy_cells(cells) if array is None else self._of_arrow(array, path, cells)

    def _of_arrow(
        self, column: ArrowColumn, path: Path, objects: ObjectColumn | None = None
    ) -> object:
        """Convert Arrow data, falling back to its cells, or to the `objects` it was made from."""
        dtype, fill = column.type, self.fill_values.value_for(path)
        is_named = path in self.fill_values.by_path
        if pa.types.is_struct(dtype) and (not column.null_count or self.fill_values.touches(path)):
            return self.node(((f.name, _field(column, i)) for i, f in enumerate(dtype)), path)
        if self._is_ragged(path):
            dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
            if str(dtype) in _TEXT_TYPES:
                return to_text(column, fill)
            if pa.types.is_dictionary(column.type):
                chunks = [chunk.dictionary_decode() for chunk in chunks_of(column)]
                column = pa.chunked_array(chunks)
        column = as_one_array(column)
        if column.null_count and fill is not MISSING:
            column = _fill_nulls(column, fill, is_named)
        if (array := to_array(column)) is not None:
            return array
        cells = to_cells(column) if objects is None else _copy_cells(objects)
        if fill is MISSING or not _takes_fill(dtype, is_named):
            return cells
        return [_copy_cell(_list_of(fill, dtype)) if cell is None else cell for cell in cells]


def _field(column: ArrowColumn, index: int) -> object:
    """Return one field of a struct column, with a null wherever the struct is null."""
    field = pa.chunked_array([chunk.field(index) for chunk in chunks_of(column)])
    if not column.null_count:
        return field
    if pa.types.is_union(field.type) or pa.types.is_run_end_encoded(field.type):
        # These have no bitmap of nulls, and Arrow ends the process if asked to give them one.
        pairs = zip(to_cells(field), column.is_null().to_pylist(), strict=True)
        return [None if is_null else cell for cell, is_null in pairs]
    return require("pyarrow.compute", "tables").struct_field(column, [index])


def _has_nan(value: object) -> bool:
    return is_numeric(value) and family(value.dtype) == FLOAT and bool(np.isnan(value).any())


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
        if is_named and any(cell is None for cell in cells):
            name = type(model).__name__
            wanted = 'a string, such as ""' if isinstance(model, str) else f"a value of type {name}"
            raise TypeError(f"fill gives a number for a column of {name}. Give {wanted}")
        return cells  # a number given for a whole struct is not meant for its strings
    return [clone_value(fill) if cell is None else cell for cell in cells]


def _fill_nulls(array: Any, fill: object, is_named: bool) -> Any:
    """Return an Arrow array with `fill` in place of its nulls, or unchanged for other types.

    `is_named` is as in `_fill_cells`. Without it, booleans are filled with False, and lists are
    filled only if they hold numbers.
    """
    dtype = array.type
    if pa.types.is_null(dtype):
        return from_cells([_list_of(fill, dtype)] * len(array))
    if pa.types.is_boolean(dtype):
        return array.fill_null(bool(fill_value(fill if is_named else False, np.dtype(bool))))
    if pa.types.is_integer(dtype):
        return array.fill_null(fill_value(fill, np.dtype(str(dtype))))
    is_time = pa.types.is_timestamp(dtype) and not is_number(fill)
    if is_time or (_takes_fill(dtype, is_named) and may_be_array(dtype)):
        # `cast` raises where `pa.scalar` would cut the value short to fit.
        return array.fill_null(from_cells([_list_of(fill, dtype)]).cast(dtype)[0])
    return array


def _takes_fill(dtype: pa.DataType, is_named: bool) -> bool:
    """Return whether `dtype` is a type of list whose nulls are filled."""
    has_lists = is_list(dtype) or pa.types.is_fixed_size_list(dtype)
    return has_lists and (is_named or holds_numbers(dtype))


def _list_of(fill: object, dtype: pa.DataType) -> object:
    """Return the Python value that `fill` stands for in a column of the Arrow type `dtype`.

    A number is repeated to fill a list of fixed size. Among lists of any length, a number stands
    for an empty list, since it has no length.
    """
    if not is_number(fill):
        return fill.tolist() if is_array(fill) else fill
    if pa.types.is_fixed_size_list(dtype):
        return [_list_of(fill, dtype.value_type)] * dtype.list_size
    return [] if is_list(dtype) else fill


class TableColumnKind(ObjectKind):
    """The kind of pandas, polars, Arrow and datasets columns.

    Beside rows, a column is stored as `from_table` would convert it. In a sample it is an ordinary
    object.
    """

    is_foreign = True

    def read_table_column(self, value: object) -> object:
        return TableReader().column(value, ())

    def coerce(self, value: Any, shape: Size, depth: int) -> object:
        if not shape:
            return super().coerce(value, shape, depth)
        if len(value) != shape[0]:
            raise ValueError(
                f"expected {shape[0]} rows, got a column of {len(value)}. Give it the batch's "
                "rows. If it is the same for all rows, write Const(value)"
            )
        column = copy.deepcopy(value) if library_class(type(value), PANDAS_COLUMNS) else value
        return coerce(self.read_table_column(column), shape, depth)


KINDS.overrides.append((lambda cls: bool(library_class(cls, COLUMNS)), TableColumnKind()))
