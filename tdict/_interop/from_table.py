"""Reading a table as a batch. This module chooses each column's form, and fills its nulls."""

import copy
import datetime as dt
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any, Final, cast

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
from .._tree.errors import add_path, require, show_some
from .._tree.kind import KINDS, library_class
from .._tree.node import ATOMIC, Entries, Node, Path
from .._tree.sharing import share_with_table
from .._tree.values import clone_value, describe, types_of
from .._tree.walk import MISSING
from .arrow import (
    CONVERSION_ERRORS,
    arrow,
    as_one_array,
    chunks_of,
    from_cells,
    from_ndarray,
    holds_numbers,
    is_list,
    is_text,
    may_be_array,
    take_rows,
    to_array,
    to_cells,
    to_text,
    typed_array,
)

# Reducing the columns of pandas, polars, Arrow and datasets to the forms that `from_table` reads.
#
# `plain_form` lists those forms.

PANDAS_COLUMNS: Final = frozenset(("pandas.Series", "pandas.Index", "pandas.ExtensionArray"))
ARROW_COLUMNS: Final = frozenset(("pyarrow.Array", "pyarrow.ChunkedArray"))
COLUMNS: Final = PANDAS_COLUMNS | ARROW_COLUMNS | {"polars.Series", "datasets.Column"}
_TABLES: Final = (
    "pandas.DataFrame",
    "polars.DataFrame",
    "pyarrow.Table",
    "pyarrow.RecordBatch",
    "datasets.Dataset",
)


class ObjectColumn(list[Any]):
    """The cells of a pandas column of Python objects, with None for each that is missing."""

    @classmethod
    def of(cls, cells: list[object]) -> "ObjectColumn":
        """Return a column of `cells`, with None for each cell that pandas takes to be missing."""
        missing = sys.modules["pandas"].isna(object_array(cells, [len(cells)]))
        column = cls(cells)
        for row in np.flatnonzero(missing).tolist():
            column[row] = None
        return column


class _SeriesMemory:
    """The base of an ndarray over a Series. While the Series lives, pandas 3 copies on write."""

    def __init__(self, series: Any) -> None:
        self.series, self.array = series, series.to_numpy()
        self.__array_interface__ = self.array.__array_interface__


def columns_of(table: Any) -> tuple[list[tuple[object, object]], int]:
    """Return the `(name, column)` pairs of `table`, and its number of rows.

    No later edit of `table` shows in the columns.
    """
    match library_class(type(table), _TABLES):
        case "pandas.DataFrame":
            pairs = [*_named_index(table), *table.items()]
            return [(name, _snapshot(column)) for name, column in pairs], len(table)
        case "polars.DataFrame":
            return list(zip(table.columns, table.get_columns(), strict=True)), len(table)
        case "datasets.Dataset":
            return [(name, _in_order(table, name)) for name in table.column_names], len(table)
        case "pyarrow.Table" | "pyarrow.RecordBatch":
            return list(zip(table.schema.names, table.columns, strict=True)), len(table)
    if isinstance(table, np.ndarray) and table.dtype.names is not None and table.ndim == 1:
        rows = table.copy() if table.flags.writeable else table
        return [(name, rows[name]) for name in table.dtype.names], len(table)
    if library_class(type(table), ("datasets.DatasetDict",)):
        raise TypeError(
            f"expected one table, got a DatasetDict with the splits {show_some(map(repr, table))}. "
            f"Pick a split, as in from_table(dataset[{next(iter(table), 'train')!r}])"
        )
    raise TypeError(
        "expected a pandas or polars DataFrame, an Arrow table or record batch, a datasets.Dataset "
        f"or a structured ndarray of one dimension, got {describe(table)}. Collect a lazy table "
        "first, and give a dict to NestedBatch"
    )


def _snapshot(column: Any) -> Any:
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


def _in_order(dataset: Any, name: str) -> Any:
    """Return a dataset's column as Arrow data, in the order of any shuffle or selection.

    This reads the private `_indices`. The public way, through a format, makes one Arrow chunk for
    each row of a shuffled dataset.
    """
    column = dataset.data.column(name)
    if dataset._indices is None:
        return column
    return take_rows(column, dataset._indices.column(0).to_numpy().astype(np.int64))


def plain_form(column: Any) -> Any:
    """Return a table column or an ndarray in a form that `TableReader.column` reads.

    The forms are an Arrow array, which may have chunks, a list, an `ObjectColumn`, a read-only
    ndarray of numbers or times with no missing values except NaN, and for a structured ndarray a
    dict of its fields.
    """
    if isinstance(column, list):
        return column
    library = library_class(type(column), COLUMNS)
    if library in PANDAS_COLUMNS:
        return _of_pandas(column)
    if library == "polars.Series":
        needs_objects = str(column.dtype) in ("Object", "Int128", "UInt128")
        return column.to_list() if needs_objects else column.to_arrow()
    if library == "datasets.Column":
        return _of_datasets(column)
    return _of_ndarray(column) if library is None else column


def _of_ndarray(array: Ndarray) -> Any:
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    kind = array.dtype.kind
    has_missing = is_masked(array) or (kind == "M" and np.isnat(array).any())
    if kind == "m" or (has_missing and kind == "M"):  # tolist() would give nanoseconds as ints
        return from_ndarray(array)
    if has_missing and array.ndim == 1 and kind in "biuf":
        return arrow().array(array, from_pandas=True)
    if has_missing or kind not in "biufcM":
        return array.tolist()
    view = array.view()
    view.flags.writeable = False  # as Arrow's are, so that no write reaches the table
    return view


def _of_pandas(column: Any) -> Any:
    if _is_numpy_column(column):
        return _of_ndarray(column.to_numpy())
    if column.dtype == object:
        return ObjectColumn.of(column.tolist())
    # Arrow would guess the type of categories that are objects, and change those that do not fit.
    categories = getattr(column.dtype, "categories", None)
    if categories is None or categories.dtype != object or categories.inferred_type == "string":
        with suppress(ImportError, *CONVERSION_ERRORS):
            array = arrow().array(column, from_pandas=True)
            # Periods and intervals would come out as bare numbers.
            if "pandas." not in str(array.type):
                return array
    return list(ObjectColumn.of(column.tolist()))


def _of_datasets(column: Any) -> Any:
    dataset = column.source
    is_stored = library_class(type(dataset), _TABLES) and dataset.format["type"] != "custom"
    if not is_stored or getattr(column.features, "decode", False):  # images and audio need decoding
        return list(column)
    return _in_order(dataset, column.column_name)


# Reading a table as a batch. This module chooses each column's form, and fills its nulls.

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


# The kind of a table column that is used as a value in a batch.


class TableColumnKind(ObjectKind):
    """The kind of pandas, polars, Arrow and datasets columns.

    Beside rows, a column is stored as `from_table` would convert it. In a sample it is an ordinary
    object.
    """

    is_foreign = True

    def read_table_column(self, value: object) -> object:
        return TableReader().column(plain_form(value), ())

    def coerce(self, value: Any, shape: Size, depth: int) -> object:
        if not shape:
            return super().coerce(value, shape, depth)
        if len(value) != shape[0]:
            raise ValueError(
                f"expected {shape[0]} rows, got a column of {len(value)}. Give it the batch's "
                "rows. If it is the same for all rows, write Const(value)"
            )
        is_editable = library_class(type(value), PANDAS_COLUMNS)
        column = copy.deepcopy(value) if is_editable else value
        return coerce(self.read_table_column(column), shape, depth)


KINDS.overrides.append((lambda cls: bool(library_class(cls, COLUMNS)), TableColumnKind()))
