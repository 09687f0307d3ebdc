"""Reducing the columns of pandas, polars, Arrow and datasets to the forms that `from_table` reads.

`plain_form` lists those forms.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final

import numpy as np

from .._arrays.backend import Ndarray, is_masked
from .._tree.errors import require
from .._tree.kind import library_class
from .._tree.values import describe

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


def arrow() -> Any:
    """Import and return pyarrow, or raise an error that names the extra to install."""
    return require("pyarrow", "tables")


def columns_of(table: Any) -> tuple[list[tuple[object, object]], int]:
    """Return the `(name, column)` pairs of `table`, and its number of rows."""
    match library_class(type(table), _TABLES):
        case "pandas.DataFrame":
            return [*_named_index(table), *table.items()], len(table)
        case "polars.DataFrame":
            return list(zip(table.columns, table.get_columns(), strict=True)), len(table)
        case "datasets.Dataset":
            return [(name, _in_order(table, name)) for name in table.column_names], len(table)
        case "pyarrow.Table" | "pyarrow.RecordBatch":
            return list(zip(table.schema.names, table.columns, strict=True)), len(table)
    if isinstance(table, np.ndarray) and table.dtype.names is not None and table.ndim == 1:
        return [(name, table[name]) for name in table.dtype.names], len(table)
    raise TypeError(
        "expected a pandas or polars DataFrame, an Arrow table or record batch, a datasets.Dataset "
        f"or a structured ndarray of one dimension, got {describe(table)}. Collect a lazy table "
        "first, and give a dict to NestedBatch"
    )


def _named_index(frame: Any) -> Iterator[tuple[object, object]]:
    """Yield the name and values of each named level of a pandas index, unless a column has them."""
    for i, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(i)
        is_repeat = list(frame.columns).count(name) == 1 and values.equals(
            type(values)(frame[name])
        )
        if name is not None and not is_repeat:
            yield name, values


def _in_order(dataset: Any, name: str) -> Any:
    """Return a dataset's column as Arrow data, in the order of any shuffle or selection.

    This reads the private `_indices`. The public way, through a format, makes one Arrow chunk for
    each row of a shuffled dataset.
    """
    column = dataset.data.column(name)
    return column if dataset._indices is None else column.take(dataset._indices.column(0))


def plain_form(column: Any) -> Any:
    """Return a table column or an ndarray in a form that `TableReader.column` reads.

    The forms are an Arrow array without chunks, a list, a read-only ndarray of numbers or times
    with no missing values except NaN, and for a structured ndarray a dict of its fields.
    """
    library = library_class(type(column), COLUMNS)
    if library in PANDAS_COLUMNS:
        return _of_pandas(column)
    if library == "polars.Series":
        needs_objects = str(column.dtype) in ("Object", "Int128", "UInt128")
        return column.to_list() if needs_objects else _of_arrow(column.to_arrow())
    if library == "datasets.Column":
        return _of_datasets(column)
    return _of_ndarray(column) if library is None else _of_arrow(column)


def _of_arrow(column: Any) -> Any:
    """Return an Arrow column as one array, combining its chunks if it has several."""
    if not hasattr(column, "chunks"):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    pa = arrow()
    is_text = pa.types.is_string(column.type)  # its 32-bit offsets may overflow in one array
    return (column.cast(pa.large_string()) if is_text else column).combine_chunks()


def _of_ndarray(array: Ndarray) -> Any:
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    has_missing = is_masked(array) or (array.dtype.kind == "M" and np.isnat(array).any())
    if has_missing and array.ndim == 1 and array.dtype.kind in "biufM":
        return arrow().array(array, from_pandas=True)
    if has_missing or array.dtype.kind not in "biufcM":
        return array.tolist()
    view = array.view()
    view.flags.writeable = False  # as Arrow's are, so that no write reaches the table
    return view


def _of_pandas(column: Any) -> Any:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufcM":
        return _of_ndarray(column.to_numpy())
    with suppress(ImportError, TypeError, ValueError, OverflowError, NotImplementedError):
        array = _of_arrow(arrow().array(column, from_pandas=True))
        # Periods and intervals would come out as bare numbers.
        if "pandas." not in str(array.type):
            return array
    cells = column.tolist()
    missing = [False] * len(cells) if getattr(column, "nlevels", 1) > 1 else column.isna()
    return [None if is_missing else cell for cell, is_missing in zip(cells, missing, strict=True)]


def _of_datasets(column: Any) -> Any:
    dataset = column.source
    is_stored = library_class(type(dataset), _TABLES) and dataset.format["type"] != "custom"
    if not is_stored or getattr(column.features, "decode", False):  # images and audio need decoding
        return list(column)
    return _of_arrow(_in_order(dataset, column.column_name))
