"""The options `fill=` and `dtype=`, which change the items' values before they are joined."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Size

from .._arrays.backend import Array, is_array, is_numeric, is_tensor, rows_of, to_tensor
from .._arrays.dtypes import (
    BOOL,
    INTEGER,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    DType,
    family,
    is_number,
    numbers_dtype,
    torch_dtype,
)
from .._arrays.segments import concatenate
from .._kinds.column_storage import LIST_TYPES
from .._kinds.constant import Const
from .._kinds.ragged.array import Ragged
from .._kinds.ragged.unpacked import UnpackedLists, as_unpacked, row_join
from .._ops.shapes import expand
from .._tree.casting import cast_as_asked, fill_value
from .._tree.coerce import as_batch, coerce
from .._tree.kind import KINDS, Visit
from .._tree.node import ATOMIC, NO_ROWS, Node, Path
from .._tree.stored_kind import STORED, StoredKind
from .._tree.values import (
    check_lists,
    clone_value,
    describe,
    holds_rows,
    is_mapping,
    is_none,
    map_inside,
    types_of,
    unbox,
    unwrap,
)
from .._tree.walk import MISSING, rebuild
from .names import Names

# The `fill=` option of a join: what an item gets where it lacks a key or has None.

Fills = Mapping[Any, object] | None
# The form that an option or a typed field asks an entry to take, if any.
Layout = Literal["padded", "ragged"] | None


class FillValues(Names[object]):
    """The `fill=` option of one call, checked."""

    def __init__(self, fill: Fills) -> None:
        if fill is not None and not is_mapping(fill):
            raise TypeError(
                f"fill takes values by key, as in fill={{'reward': 0}}, got {describe(fill)}"
            )
        super().__init__("fill", fill or {})

    def fill(
        self, values: Sequence[object], shapes: Sequence[Size], path: Path, layout: Layout
    ) -> tuple[Sequence[object], dict[int, complex]]:
        """Replace each None among one key's `values`, if a fill value applies to `path`.

        Args:
            values: One value from each item. An item that lacks the key has None.
            shapes: For each value, the batch size of the node that holds it.
            path: The path of the values' key.
            layout: The form that the entry is to take.

        Returns:
            The new values, and `Join.filled`: the fill value by the position of each replaced
                value.
            That dict is empty unless the fill value is a number.
        """
        value = self.value_for(path)
        missing = [is_none(unbox(v)) for v in values]
        if value is MISSING or not any(missing):
            return values, {}
        models = [
            coerce(v, shape)
            for v, shape, is_missing in zip(values, shapes, missing, strict=True)
            if not is_missing
        ]
        filled = (
            {i: value for i, is_missing in enumerate(missing) if is_missing}
            if is_number(value)
            else {}
        )
        if filled and layout and not (layout == "padded" and models and is_numeric(models[0])):
            value, models = [], []  # a number has no length, so the row starts out empty
        ndim = len(shapes[0])
        fillers = {
            shape: _filler(value, models, ndim, shape, path in self.by_path)
            for shape in set(shapes)
        }
        return [
            clone_value(fillers[shape]) if is_missing else v
            for v, shape, is_missing in zip(values, shapes, missing, strict=True)
        ], filled


def _filler(value: object, models: list[object], ndim: int, shape: Size, is_named: bool) -> object:
    """Return what replaces one item's missing value, in the form of the other items' values.

    Args:
        value: The fill value.
        models: The stored values of the items that have one.
        ndim: The number of batch dimensions of the items.
        shape: The batch size of the item that is being filled.
        is_named: Whether `fill=` names this very path, and not just a node above it.
    """
    model = models[0] if models else None
    if isinstance(model, Node):  # the walk fills its entries when it reaches them
        none = coerce(None, shape)
        nested_shape = shape + model._shape[ndim:]
        return rebuild(
            model, lambda leaf: none if holds_rows(leaf) else leaf, shape=nested_shape, nested=True
        )
    if shape and models and not any(map(holds_rows, models)):
        return coerce(value, shape) if type(value) in ATOMIC else _for_all_rows(value, shape)
    kind = KINDS[type(model)]
    if isinstance(kind, StoredKind) and kind.is_ragged:  # ragged rows may be empty
        is_empty = is_number(value) or (isinstance(value, Sized) and not len(value))
        if is_empty:
            return kind.blank(model, ndim, shape, partial(fill_value, 0))
    items = list(map(unbox, models))
    if is_number(value) and items:
        is_flag = isinstance(items[0], (bool, np.bool_)) or (
            is_numeric(items[0]) and family(items[0].dtype) == BOOL
        )
        value = False if is_flag and not is_named else value  # as with a pad value for all keys
        if is_numeric(items[0]):
            return STORED[type(items[0])].blank(items[0], ndim, shape, partial(fill_value, value))
        if all(map(is_number, items)):
            number = fill_value(value, numbers_dtype(types_of(items)))
            return type(items[0])(number) if len(types_of(items)) == 1 else number  # type: ignore[call-arg]
        if isinstance(items[0], list) and items[0]:
            return map_inside(items[0], Visit(lambda _: value, is_number, wants_only_arrays=False))
        if is_named and isinstance(kind, StoredKind) and kind.is_list and shape:
            return coerce(KINDS[type(stored := coerce(value, shape))].to_rows(stored, shape), shape)
        if is_array(items[0]) and items[0].ndim and not is_named:  # objects or text
            return STORED[type(items[0])].blank(items[0], ndim, shape, partial(fill_value, 0))
        is_for_numbers = isinstance(kind, StoredKind) and kind.as_array(model) is not None
        if not is_named and not (is_for_numbers or is_number(unwrap(model))):
            return coerce(None, shape)  # a number for a whole node is not meant for its strings
    return _for_all_rows(value, shape)


def _for_all_rows(value: object, shape: Size) -> object:
    """Return `value` repeated for every row of `shape`."""
    return expand(as_batch({"": value}, NO_ROWS), list(shape))._data[""] if shape else value


# The `dtype=` option of a join, which casts the items' values before they are joined.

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
