"""The `dtype=` option of a join, which casts the items' values before they are joined."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Size

from .._arrays.backend import Array, is_numeric, is_tensor, rows_of, to_tensor
from .._arrays.dtypes import (
    INTEGER,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    DType,
    family,
    is_number,
    torch_dtype,
)
from .._arrays.segments import concatenate
from .._kinds.column.nested_lists import LIST_TYPES
from .._kinds.constant import Const
from .._kinds.ragged.array import Ragged
from .._kinds.ragged.unpacked import UnpackedLists, as_unpacked, row_join
from .._tree.casting import cast_as_asked, fill_value
from .._tree.coerce import coerce
from .._tree.kind import Visit
from .._tree.node import Path
from .._tree.values import check_lists, describe, is_none, map_inside, types_of, unbox, unwrap
from .._tree.walk import MISSING
from .names import Names

Dtypes = Mapping[Any, "torch.dtype | DTypeLike"] | None


def _parse(dtype: Any) -> DType:
    """Return a torch dtype as it is, and anything else as a NumPy dtype that torch also has."""
    with suppress(TypeError):
        if isinstance(dtype, torch.dtype):
            return dtype
        if dtype is not None and np.dtype(dtype) in TORCH_DTYPES:
            return cast(DType, np.dtype(dtype))
    raise TypeError(f"dtype takes a numeric torch or NumPy dtype for each key, got {dtype!r}")


class Casts(Names[DType]):
    """The `dtype=` option of one call, checked."""

    def __init__(self, dtypes: Dtypes) -> None:
        if not isinstance(dtypes, Mapping):
            raise TypeError(
                f"dtype takes dtypes by key, as in dtype={{'time': torch.float64}}, got {dtypes!r}"
            )
        super().__init__("dtype", {key: _parse(dtype) for key, dtype in dtypes.items()})

    def cast(
        self, values: Sequence[object], shapes: Sequence[Size], path: Path, noun: str
    ) -> Sequence[object]:
        """Return the items' values under `path`, cast to the dtype that applies to it, if any.

        None is left as it is. Any other value that does not hold numbers raises TypeError if the
        option names `path` itself, and is left as it is if the option names a node above.

        Args:
            values: One value from each item.
            shapes: For each value, the batch size of the node that holds it.
            path: The path of the values' key.
            noun: What an error calls an item.
        """
        dtype = self.value_for(path)
        if dtype is MISSING:
            return values
        items = list(map(unbox, values))
        if all(map(is_number, items)):
            with suppress(TypeError, ValueError):  # the loop below names the item at fault
                numbers = cast(Array, _cast(items, dtype))
                return numbers.unbind() if is_tensor(numbers) else rows_of(numbers, numbers.shape)
        results = []
        for i, (value, shape) in enumerate(zip(values, shapes, strict=True)):
            try:
                result = value if is_none(items[i]) else _cast(items[i], dtype)
                if result is None and path in self.by_path and not is_none(items[i]):
                    raise TypeError(
                        f"dtype= needs numbers, got {describe(value)}. Fix it, or leave the key "
                        "out of dtype"
                    )
            except (TypeError, ValueError) as error:
                raise type(error)(f"in {noun} {i}, {error}") from None
            results.append(value if result is None else coerce(result, shape) if shape else result)
        return results


def _cast(value: object, dtype: DType) -> object:
    """Return `value` with its numbers in arrays of `dtype`, or None if it is not numeric.

    A list whose members differ in shape stays a list, and each member is cast.
    """
    if isinstance(value, Ragged) or is_numeric(value):
        return map_inside(value, Visit(partial(cast_as_asked, dtype=dtype), is_numeric))
    if isinstance(value, Const):
        inner = _cast(value.value, dtype)
        return None if inner is None else type(value)(inner)
    item = unwrap(value)
    if is_number(item):
        return cast(Array, _cast([item], dtype))[0, ...]
    if not isinstance(item, (*LIST_TYPES, tuple)):
        return None
    check_lists(item)
    if family(dtype) == INTEGER and (integers := _as_integers(item, dtype)) is not None:
        return integers
    rows = as_unpacked([item], {type(item)}, row_join(1, torch.float64))
    if isinstance(rows, UnpackedLists) and rows.is_regular:
        array = rows.regular()[0]
        return cast_as_asked(array if isinstance(dtype, torch.dtype) else array.numpy(), dtype)
    parts = [_cast(part, dtype) for part in item]
    return None if any(part is None for part in parts) else parts


def _as_integers(numbers: Any, dtype: DType) -> Array | None:
    """Return nested lists of numbers as an integer array, or None if they do not form one.

    The numbers are converted one by one. Converted together, a single float among them would make
    them all floats, which would round the large integers.
    """
    if numbers and not all(map(is_number, numbers)):
        parts = [
            _as_integers(part, dtype) if isinstance(part, (*LIST_TYPES, tuple)) else None
            for part in numbers
        ]
        arrays = [part for part in parts if part is not None]
        if len(arrays) < len(parts) or len({array.shape for array in arrays}) > 1:
            return None
        return concatenate([array[None] for array in arrays])
    if not types_of(numbers) <= {int}:
        numbers = [fill_value(number, dtype, "number") for number in numbers]
    for bound in (min(numbers, default=0), max(numbers, default=0)):
        fill_value(bound, dtype, "number")
    array = np.array(numbers, NUMPY_DTYPES[torch_dtype(dtype)])
    return to_tensor(array) if isinstance(dtype, torch.dtype) else array
