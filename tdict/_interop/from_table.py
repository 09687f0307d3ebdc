"""Reading a table as a batch. This module chooses each column's form, and pyarrow converts it."""

from collections.abc import Collection, Iterable
from decimal import Decimal
from math import prod
from typing import Any, cast

import numpy as np
from torch import Size

from .._arrays.backend import Ndarray, is_array, is_numeric, object_array
from .._arrays.dtypes import FLOAT, family, is_number
from .._join.fill import Fills, FillValues, with_dots_split
from .._join.filters import Patterns, matcher, paths_in
from .._kinds.ragged.array import TEXT, AnyRagged, Ragged, from_offsets
from .._kinds.ragged.kind import as_ragged
from .._tree.casting import fill_value
from .._tree.coerce import coerce_node, nest_paths
from .._tree.errors import add_path
from .._tree.node import Entries, Node, Path
from .._tree.sharing import share_with_table
from .._tree.values import clone_value
from .._tree.walk import MISSING, find
from .table_sources import arrow, columns_of, plain_form


class TableReader:
    """Converts tables and their columns, with the options of `NestedBatch.from_table`.

    Attributes:
        fill_values: By path, the values that replace nulls and NaN.
        as_ragged: Matches the paths of the columns that the user wants as a `Ragged`.
        ragged_paths: The paths that a typed class declares to be ragged.
    """

    def __init__(
        self, fill: Fills = None, as_ragged: Patterns = None, ragged_paths: Collection[Path] = ()
    ) -> None:
        self.fill_values, self.as_ragged = FillValues(fill), matcher("as_ragged", as_ragged)
        self.ragged_paths = ragged_paths

    def read(self, table: object) -> Node:
        """Return `table` as an untyped batch, which copies a shared array before writing to it."""
        columns, count = columns_of(table)
        self.fill_values.by_path = with_dots_split(
            self.fill_values.by_path, [{str(name): None for name, _ in columns}]
        )
        batch = coerce_node(Node._untyped, self.node(columns, ()), Size([count]))
        for path in self.fill_values.by_path:
            find(batch, path)
        self.as_ragged.warn_of_mistakes(lambda: paths_in(batch))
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
            except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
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
        if not isinstance(column, (np.ndarray, list)):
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

    def _of_arrow(self, array: Any, path: Path, fill: object, is_ragged: bool) -> object:
        """Convert an Arrow array, falling back to a list of Python objects."""
        pa, dtype = arrow(), array.type
        if pa.types.is_struct(dtype):
            is_covered = fill is not MISSING or self.fill_values.keys_under(path)
            if is_covered or not array.null_count:
                return self.node(
                    zip([field.name for field in dtype], array.flatten(), strict=True), path
                )
        if pa.types.is_dictionary(dtype):
            if not is_ragged:
                return _categories(array)
            array, dtype = array.dictionary_decode(), dtype.value_type
        if is_ragged and str(dtype) in ("string", "large_string", "string_view"):
            return _text(
                array.fill_null(fill) if array.null_count and isinstance(fill, str) else array
            )
        if array.null_count and fill is not MISSING:
            array = _fill_nulls(array, fill, path in self.fill_values.by_path)
        value: object = _dense(array)
        value = _ragged(array) if value is None else value
        return array.to_pylist() if value is None else value


def _fill_cells(cells: list[object], fill: object, is_named: bool) -> list[object]:
    """Return `cells` with a copy of `fill` in place of each None.

    `is_named` says that the user gave `fill` for this very column, and not for a struct above it. A
    number for a column of other objects raises if `is_named`, and is ignored otherwise.
    """
    model = next((cell for cell in cells if cell is not None), fill)
    if is_number(fill) and not is_number(model) and not isinstance(model, Decimal):
        if is_named:
            raise TypeError(
                f"fill gives a number for a column of {type(model).__name__}. Give one of those"
            )
        return cells  # a number given for a whole struct is not meant for its strings
    return [clone_value(fill) if cell is None else cell for cell in cells]


def _fill_nulls(array: Any, fill: Any, is_named: bool) -> Any:
    """Return an Arrow array with `fill` in place of its nulls, or unchanged for other types.

    `is_named` is as in `_fill_cells`. Without it, booleans are filled with False, and lists are
    filled only if they hold numbers.
    """
    pa, dtype = arrow(), array.type
    if pa.types.is_null(dtype):
        return pa.repeat(fill, len(array))
    if pa.types.is_boolean(dtype):
        return array.fill_null(bool(fill_value(fill if is_named else False, np.dtype(bool))))
    if pa.types.is_integer(dtype):
        return array.fill_null(fill_value(fill, array[:0].to_numpy(zero_copy_only=False).dtype))
    if pa.types.is_timestamp(dtype) and not is_number(fill):
        return array.fill_null(fill)
    is_list = _is_list(dtype) or pa.types.is_fixed_size_list(dtype)
    if is_list and (is_named or _holds_numbers(dtype)):
        return array.fill_null(pa.scalar(_list_of(fill, dtype), dtype))
    return array


def _list_of(fill: Any, dtype: Any) -> object:
    """Return the Python value that `fill` stands for in a column of the Arrow type `dtype`.

    A number is repeated to fill a list of fixed size. Among lists of any length, a number stands
    for an empty list, since it has no length.
    """
    if not is_number(fill):
        return fill.tolist() if is_array(fill) else fill
    if arrow().types.is_fixed_size_list(dtype):
        return [_list_of(fill, dtype.value_type)] * dtype.list_size
    return [] if _is_list(dtype) else fill


def _is_list(dtype: Any) -> bool:
    """Return whether `dtype` is an Arrow type for lists that may differ in length."""
    return str(dtype).startswith(("list<", "large_list<", "list_view<", "large_list_view<"))


def _holds_numbers(dtype: Any) -> bool:
    """Return whether an Arrow type is integer, floating or boolean, or nested lists of those."""
    types = arrow().types
    if _is_list(dtype) or types.is_fixed_size_list(dtype):
        return _holds_numbers(dtype.value_type)
    return bool(types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype))


def _dense(array: Any) -> Ndarray | None:
    """Return an Arrow array as one ndarray, or None if its type or its nulls rule that out."""
    types, dtype = arrow().types, array.type
    if array.null_count and not types.is_floating(dtype):
        return None
    if hasattr(dtype, "permutation"):  # Arrow's tensors
        return cast(Ndarray, array.to_numpy_ndarray()) if len(array) else None
    shape = (dtype.list_size,) if types.is_fixed_size_list(dtype) else getattr(dtype, "shape", None)
    if shape is not None and None not in shape:  # also the Array2D of datasets
        array, count = getattr(array, "storage", array), len(array)
        for _ in shape:
            array = array.flatten()
        inner = _dense(array)
        if inner is None or len(inner) != count * prod(shape):
            return None
        return inner.reshape(count, *shape, *inner.shape[1:])
    is_naive_time = types.is_timestamp(dtype) and dtype.tz is None
    if is_naive_time or (_holds_numbers(dtype) and not _is_list(dtype)):
        return cast(Ndarray, array.to_numpy(zero_copy_only=False))
    return None


def _ragged(array: Any) -> AnyRagged | None:
    """Return an Arrow array of lists of numbers as a `Ragged`, or None if it is anything else."""
    if array.null_count or not (_is_list(array.type) and _holds_numbers(array.type)):
        return None
    values = _dense(array.flatten())
    return None if values is None else Ragged.from_lengths(values, array.value_lengths().to_numpy())


def _text(array: Any) -> AnyRagged:
    """Return an Arrow array of strings as a `Ragged` of text that shares the array's bytes."""
    if array.null_count:
        row = array.is_null().index(True).as_py()
        raise ValueError(
            f'row {row} is missing, and ragged text has no None. Pass fill={{key: ""}}'
        )
    array = array.cast(arrow().large_string())  # widens the offsets, but does not copy the text
    _, offsets, data = array.buffers()
    edges = np.zeros(1, np.int64)
    if len(array):
        edges = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    values = np.frombuffer(memoryview(data or b"").toreadonly(), TEXT)[edges[0] : edges[-1]]
    return from_offsets(values, edges - edges[0], Size([len(array)]))


def _categories(array: Any) -> list[object]:
    """Return an Arrow dictionary array as a list. Rows of one category share one object."""
    names = [*array.dictionary.to_pylist(), None]
    codes = array.indices.cast("int64").fill_null(len(names) - 1).to_numpy()
    return object_array(names, [len(names)])[codes].tolist()  # type: ignore[no-any-return]
