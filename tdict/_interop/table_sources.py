"""Reducing the columns of pandas, polars, Arrow and datasets to the forms that `from_table` reads.

`plain_form` lists those forms.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final

import numpy as np

from .._arrays.backend import Ndarray, is_masked, object_array
from .._tree.errors import show_some
from .._tree.kind import library_class
from .._tree.values import describe
from .arrow_chunks import take_rows
from .arrow_types import CONVERSION_ERRORS, arrow
from .cells_to_arrow import from_ndarray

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
