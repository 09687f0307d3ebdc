"""The options `fill=` and `dtype=`, which change the items' values before they are joined."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Size

from .._arrays.backend import Array, is_array, is_numeric, is_tensor, rows_of, to_ndarray, to_tensor
from .._arrays.dtypes import (
    BOOL,
    FLOAT,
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
from .._ops.shapes import expand
from .._tree.casting import cast_as_asked, fill_value, numbers_to_tensor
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
from .pad_options import FLAG_TYPES

Fills = Mapping[Any, object] | None
# The form that an option or a typed field asks an entry to take, if any.
Layout = Literal["padded", "ragged"] | None


class FillValues(Names[object]):
    """The `fill=` option, checked: what an item gets where it lacks a key or has None."""

    def __init__(self, fill: Fills) -> None:
        if fill is not None and not is_mapping(fill):
            raise TypeError(f"fill takes values by key, as in {{'x': 0}}, got {describe(fill)}")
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
            value. That dict is empty unless the fill value is a number.
        """
        value = self.value_for(path)
        missing = {i for i, each in enumerate(values) if is_none(unbox(each))}
        if value is MISSING or not missing:
            return values, {}
        models = [coerce(each, shapes[i]) for i, each in enumerate(values) if i not in missing]
        filled = dict.fromkeys(sorted(missing), value) if is_number(value) else {}
        if filled and layout and not (layout == "padded" and models and is_numeric(models[0])):
            value, models = [], []  # a number has no length, so the row starts out empty
        is_named = path in self.by_path
        fillers = {shape: _filler(value, models, shape, is_named) for shape in set(shapes)}
        replaced = {i: clone_value(fillers[shapes[i]]) for i in missing}
        return [replaced.get(i, each) for i, each in enumerate(values)], filled


def _filler(value: object, models: list[object], shape: Size, is_named: bool) -> object:
    """Return what replaces one item's missing value, in the form of the other items' values.

    Args:
        value: The fill value.
        models: The stored values of the items that have one.
        shape: The batch size of the item that is being filled.
        is_named: Whether `fill=` names this very path, and not just a node above it.
    """
    model, ndim = models[0] if models else None, len(shape)
    if isinstance(model, Node):  # the walk fills its entries when it reaches them
        none, size = coerce(None, shape), shape + model._shape[ndim:]
        return rebuild(model, lambda v: none if holds_rows(v) else v, shape=size, nested=True)
    if shape and models and not any(map(holds_rows, models)):
        return coerce(value, shape) if type(value) in ATOMIC else _for_all_rows(value, shape)
    is_empty = is_number(value) or (isinstance(value, Sized) and not len(value))
    if is_empty and isinstance(model, Ragged):
        return STORED[type(model)].blank(model, ndim, shape, partial(fill_value, 0))
    if is_number(value) and models:
        return _number_filler(value, models, shape, is_named)
    return _for_all_rows(value, shape)


def _number_filler(value: complex, models: list[object], shape: Size, is_named: bool) -> object:
    """Do as `_filler` does, for a number and at least one model."""
    model, kind, items = models[0], KINDS[type(models[0])], list(map(unbox, models))
    first = items[0]
    is_flag = isinstance(first, FLAG_TYPES) or (is_numeric(first) and family(first.dtype) == BOOL)
    value = False if is_flag and not is_named else value  # as with a pad value for all keys
    if is_numeric(first):
        return STORED[type(first)].blank(first, len(shape), shape, partial(fill_value, value))
    if all(map(is_number, items)):
        number = fill_value(value, numbers_dtype(types := types_of(items)))
        return types.pop()(number) if len(types) == 1 else number
    if isinstance(first, list) and first:
        return map_inside(first, Visit(lambda _: value, is_number, wants_only_arrays=False))
    if is_named and isinstance(kind, StoredKind) and kind.is_list and shape:
        return coerce(KINDS[type(stored := coerce(value, shape))].to_rows(stored, shape), shape)
    if is_array(first) and first.ndim and not is_named:  # objects or text
        return STORED[type(first)].blank(first, len(shape), shape, partial(fill_value, 0))
    is_for_numbers = isinstance(kind, StoredKind) and kind.as_array(model) is not None
    if is_named or is_for_numbers or is_number(unwrap(model)):
        return _for_all_rows(value, shape)
    return coerce(None, shape)  # a number for a whole node is not meant for its strings


def _for_all_rows(value: object, shape: Size) -> object:
    """Return `value` repeated for every row of `shape`."""
    return expand(as_batch({"": value}, NO_ROWS), list(shape))._data[""] if shape else value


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
            raise TypeError(f"dtype takes dtypes by key, as in {{'x': torch.int8}}, got {dtypes!r}")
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
        results = list(values)
        for i, (item, shape) in enumerate(zip(items, shapes, strict=True)):
            try:
                if (result := _cast(item, dtype)) is not None:
                    results[i] = coerce(result, shape) if shape else result
                elif path in self.by_path and not is_none(item):
                    fix = "Fix it, or leave the key out of dtype"
                    raise TypeError(f"dtype= needs numbers, got {describe(values[i])}. {fix}")
            except (TypeError, ValueError) as error:
                raise type(error)(f"in {noun} {i}, {error}") from None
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
    if all(map(is_number, item)):
        array = _cast_numbers(item, dtype)
        return to_tensor(array) if isinstance(dtype, torch.dtype) else to_ndarray(array)
    parts = [_cast(part, dtype) for part in item]
    if any(part is None for part in parts):
        return None
    arrays = [part for part in parts if is_array(part)]
    is_regular = len(arrays) == len(parts) and len({array.shape for array in arrays}) == 1
    if is_regular and not any(map(is_array, item)):  # lists of arrays stay lists
        return concatenate([array[None] for array in arrays])
    return parts


def _cast_numbers(numbers: Sequence[Any], dtype: DType) -> Array:
    """Return `numbers` as an array of `dtype`, in either library.

    Integers are converted one by one. Converted together, a single float among them would make them
    all floats, which would round the large ones.
    """
    types = types_of(numbers) or {float}
    if family(dtype) != INTEGER:
        exact = torch.float64 if family(numbers_dtype(types)) == FLOAT else None
        return cast_as_asked(numbers_to_tensor(numbers, types, exact), dtype)
    if not types <= {int}:
        numbers = [fill_value(number, dtype, "number") for number in numbers]
    for bound in (min(numbers, default=0), max(numbers, default=0)):
        fill_value(bound, dtype, "number")
    return np.array(numbers, NUMPY_DTYPES[torch_dtype(dtype)])
