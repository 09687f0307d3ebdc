"""NumPy arrays: of numbers, of text and dates, and of Python objects."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
from torch import Size, Tensor

from ..._arrays.backend import (
    Ndarray,
    check_unmasked,
    is_bytewise,
    is_masked,
    is_numeric,
    object_array,
)
from ..._arrays.mapped import is_external
from ..._arrays.memory import check_writable
from ..._arrays.packing import is_packable
from ..._tree.errors import short_repr
from ..._tree.kind import KINDS, Memo, Visit, register
from ..._tree.rowmaps import RowMap
from ..._tree.values import (
    arrays_in,
    clone_arrays_keeping_grad,
    clone_value,
    copy_arrays_in,
    holds_rows,
    same,
    unwrap,
)
from ..._tree.write_plan import Write
from ..column.nested_lists import LIST_TYPES, checked_cells
from .base import DenseKind, broadcast_to_cells, lengths_of_cells, short_form


class NdarrayKind(DenseKind[Ndarray]):
    """The kind of an ndarray. The elements of an array of objects are treated as cells."""

    def coerce(self, value: Ndarray, shape: Size, depth: int) -> object:
        if type(value) is np.matrix:
            raise TypeError("a row of an np.matrix is a matrix again. Convert it with np.asarray")
        return super().coerce(value, shape, depth)

    def unwrap(self, value: Ndarray) -> object:
        """Return the array, or its one element if it is 0-d and not numeric."""
        return value if value.ndim or is_numeric(value) else value[()]

    def summary(self, value: Ndarray) -> str:
        element = self.unwrap(value)
        if element is not value:
            return short_repr(element)
        return f"{short_form(value.dtype, value.shape)} numpy"

    def take(self, value: Ndarray, rows: RowMap) -> Ndarray:
        return rows.array(value)

    def unbind(self, value: Ndarray, shape: Size) -> Iterable[object]:
        iterates_as_views = value.ndim > 1 and type(value) is np.ndarray
        return value if iterates_as_views else [value[i, ...] for i in range(shape[0])]

    def map_inside(
        self, value: Ndarray, visit: Visit, others: Sequence[object], depth: int
    ) -> object:
        if value.dtype.kind != "O":
            return value
        cells = list(value.flat)
        paired = [list(other.flat) if isinstance(other, np.ndarray) else other for other in others]
        mapped = KINDS[list].map_inside(
            cells, visit, paired if value.ndim else [[o] for o in others], depth
        )
        return value if mapped is cells else object_array(cast(list[object], mapped), value.shape)

    def clone(self, value: Ndarray, memo: Memo | None, depth: int) -> Ndarray:
        if value.dtype.kind != "O":
            return value.copy("K")
        cells = [clone_value(cell, memo, depth + 1) for cell in value.flat]
        return object_array(cells, value.shape)

    def equal(self, value: Ndarray, other: object, depth: int) -> bool:
        if not self.is_like(other, value):
            return False
        if value.dtype.kind == "O":
            return same(list(value.flat), list(other.flat), depth)
        return _same_ndarrays(value, other)

    def plan_write(self, value: Ndarray, new: object, write: Write) -> None:
        if value.dtype.kind != "O":
            return super().plan_write(value, new, write)
        check_writable(value)
        cells = _as_objects(new, (*write.shape, *value.shape[write.ndim :]))
        source = cast(Ndarray, copy_arrays_in(cells)) if write.from_batch else cells
        write.add_array(value, source, not holds_rows(new))

    def lengths(self, value: Ndarray, shape: Size) -> Ndarray | None:
        if value.dtype.kind == "O" and value.ndim == len(shape):
            return lengths_of_cells(value.flat, shape)
        return super().lengths(value, shape)

    def broadcast_rows(self, value: Ndarray, weights: Tensor) -> object:
        if value.dtype.kind != "O":
            return super().broadcast_rows(value, weights)
        return object_array(broadcast_to_cells(value.flat, value.shape, weights), value.shape)

    def ensure_unique_cells(self, value: Ndarray) -> None:
        # An ndarray cannot record who else holds its cells, so their arrays are copied every time.
        # Arrays in a file or in shared memory are exempt: they are meant to be written in place.
        if value.dtype.kind == "O" and not all(map(is_external, arrays_in(value, is_bytewise))):
            check_writable(value)
            value[...] = clone_arrays_keeping_grad(value)

    def freeze_process_local(self, value: Ndarray) -> Ndarray:
        if not is_packable(value):
            value = value.view()
            value.flags.writeable = False
        return value


def _as_objects(new: object, shape: tuple[int, ...]) -> Ndarray:
    """Return `new` as an array of objects to write to cells of `shape`. One object gives 0-d."""
    if isinstance(new, np.ndarray) and (new.dtype.kind == "O" or shape):
        check_unmasked(new)
        return new.astype(object, copy=False)
    value = unwrap(new)
    if shape and isinstance(value, LIST_TYPES) and holds_rows(new):
        return object_array(checked_cells(value, shape), shape)
    return object_array([value], ())


def _same_ndarrays(first: Ndarray, second: Ndarray) -> bool:
    """Compare two ndarrays of one shape and dtype. NaN equals NaN, and masks must match."""
    if first.dtype.names:
        return all(same(first[name], second[name]) for name in first.dtype.names)
    if (is_masked(first) or is_masked(second)) and not np.array_equal(
        np.ma.getmaskarray(first), np.ma.getmaskarray(second)
    ):
        return False
    matches = (first == second) | ((first != first) & (second != second))
    return bool(np.all(np.ma.filled(matches, fill_value=True) if is_masked(matches) else matches))


register(NdarrayKind(), np.ndarray)
