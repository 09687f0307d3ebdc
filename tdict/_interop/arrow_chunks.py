"""Selecting rows from a chunked Arrow column that may not fit in one array.

Arrow's `take` first joins all the chunks. That fails if they have more than 2 GB of strings, or
more categories than their index type can count, however few rows are asked for.
"""

from typing import Any

import numpy as np

from .._arrays.backend import Ndarray
from .arrow_types import arrow


def take_rows(column: Any, rows: Ndarray) -> Any:
    """Return the `rows` of a chunked array, in that order, as a chunked array."""
    pa = arrow()
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    try:
        chunks = _take_in_blocks(column.chunks, rows) if len(rows) else []
    except NotImplementedError:  # Arrow cannot take rows of some types, but can slice any
        chunks = [chunk for row in rows.tolist() for chunk in column.slice(row, 1).chunks]
    return pa.chunked_array(chunks, column.type)


def _take_in_blocks(chunks: list[Any], rows: Ndarray) -> list[Any]:
    """Return `rows` as one array if they fit in one, and otherwise split them in halves."""
    pa = arrow()
    try:
        return [_take(chunks, rows)]
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        if len(rows) == 1:
            raise
    half = len(rows) // 2
    return _take_in_blocks(chunks, rows[:half]) + _take_in_blocks(chunks, rows[half:])


def _take(chunks: list[Any], rows: Ndarray) -> Any:
    """Take the rows from each chunk, join only those, and put them in the order of `rows`."""
    if len(chunks) == 1:
        return chunks[0].take(rows)
    order = np.argsort(rows)
    ascending, starts = rows[order], np.cumsum([0, *map(len, chunks)])
    parts = np.split(ascending, np.searchsorted(ascending, starts[1:-1]))
    taken = [
        chunk.take(part - start)
        for chunk, part, start in zip(chunks, parts, starts[:-1], strict=True)
        if len(part)
    ]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return arrow().concat_arrays(taken).take(places)
