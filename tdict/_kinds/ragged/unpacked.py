"""Unpacked rows: numeric rows that have been read and measured, but not yet laid out.

`as_unpacked` reads the rows once. The caller then uses the measurements to pack, pad or stack them.
Dimensions are counted within a row, so dimension 0 is a row's length.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor

from ..._arrays.backend import (
    ARRAY_TYPES,
    Array,
    Ndarray,
    device_of,
    is_array,
    is_numeric,
    is_tensor,
    to_library_of,
    to_tensor,
)
from ..._arrays.dtypes import (
    FLOAT,
    INTEGER,
    DType,
    family,
    is_number_type,
    numbers_dtype,
    torch_dtype,
)
from ..._arrays.segments import concatenate
from ..._tree.casting import numbers_to_tensor
from ..._tree.errors import MAX_DEPTH, too_deep
from ..._tree.kind import Join
from ..._tree.values import check_lists, types_of
from ..arrays import common_dtype, to_common_library
from ..column_storage import LIST_TYPES

# For samples with this many elements or more, copying each is faster than a cat and a masked write.
LARGE_SAMPLE: Final = 1024


class UnpackedArrays:
    """Unpacked rows that are one array each.

    Invariants:
        - There is at least one array, and all share a library, a device and a dtype.
        - All have the same number of dimensions, which is at least one. The exception is an array
          of shape `(0,)`, which stands for an empty list and fits any trailing shape.

    Attributes:
        arrays: The rows.
        shapes: The shape of each row.
        dtype: The rows' dtype, as a torch dtype even for ndarrays.
        device: The rows' device.
        lengths: The size of each row in dimension 0.
        longest: The largest size in each dimension.
        ragged_dims: The dimensions in which the rows differ.
        is_regular: All the rows have one shape.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays, self.shapes = arrays, [array.shape for array in arrays]
        self.dtype: torch.dtype | None = torch_dtype(arrays[0].dtype)
        self.device = device_of(arrays[0])
        distinct = set(self.shapes)
        ndim = max(map(len, distinct))
        by_dim = list(zip(*[shape for shape in distinct if len(shape) == ndim], strict=True))
        self.longest: tuple[int, ...] = tuple(map(max, by_dim))
        self.lengths = np.fromiter(map(itemgetter(0), self.shapes), np.int64, len(arrays))
        self.ragged_dims = {dim for dim, sizes in enumerate(by_dim) if len(set(sizes)) > 1}
        if any(len(shape) < ndim for shape in distinct):  # an empty list has only one dimension
            self.ragged_dims.add(0)
        self.is_regular = not self.ragged_dims

    def packed(self) -> Array:
        """Concatenate the rows, which must differ only in their first dimension."""
        empty_shape = (0, *self.longest[1:])
        return concatenate([a if a.shape[0] else a.reshape(empty_shape) for a in self.arrays])


class UnpackedLists:
    """Unpacked rows that are nested lists, held as the lengths of the lists and their contents.

    The two rows `[[1, 2], [3]]` and `[[4]]` become:

        lengths_by_depth = [array([2, 1]), array([2, 1, 1])]
        inner = tensor([1, 2, 3, 4])

    Short 1-d tensors are also held in this form, after one `cat`.

    Invariants:
        - `lengths_by_depth[0]` has one item per row.
        - The lengths at each depth add up to the number of lists at the next depth. At the last
          depth, they add up to the number of items in `inner`.

    Attributes:
        lengths_by_depth: For each depth of nesting, the lengths of all the lists there, in order.
        inner: What the innermost lists hold: their numbers in one tensor, or their arrays.
        dtype: The dtype of `inner`. It is None if the lists hold no number to infer it from.
        device: The device of `inner`.
        lengths: The size of each row in dimension 0.
        longest: The largest size in each dimension, including those of inner arrays.
        ragged_dims: The dimensions in which the sizes differ.
        is_regular: The lists hold numbers, and have one length at each depth.
    """

    def __init__(
        self, lengths_by_depth: list[Ndarray], inner: "Tensor | UnpackedArrays | None" = None
    ) -> None:
        self.dtype = None if inner is None else inner.dtype
        self.inner = inner = torch.empty(0, device="cpu") if inner is None else inner
        self.lengths_by_depth, self.lengths = lengths_by_depth, lengths_by_depth[0]
        self.device = inner.device
        self.longest = tuple(int(n[n.argmax()]) if len(n) else 0 for n in lengths_by_depth)
        self.ragged_dims = {d for d, n in enumerate(lengths_by_depth) if _differ(n)}
        # Lists of arrays stay lists unless padding is asked for.
        self.is_regular = not self.ragged_dims and isinstance(inner, Tensor)
        self.longest += tuple(inner.shape[1:]) if isinstance(inner, Tensor) else inner.longest
        if isinstance(inner, UnpackedArrays):
            self.ragged_dims |= {len(lengths_by_depth) + dim for dim in inner.ragged_dims}

    def packed(self) -> Tensor:
        """Return the rows back to back. They must differ only in their first dimension."""
        inner = self.inner if isinstance(self.inner, Tensor) else to_tensor(self.inner.packed())
        shape = (int(self.lengths.sum()), *self.longest[1:])
        return inner if inner.shape == shape else inner.reshape(shape)

    def regular(self) -> Tensor:
        """Return the rows stacked in one dense tensor. They must all have one shape."""
        return self.packed().view(len(self.lengths), *self.longest)


def _differ(lengths: Ndarray) -> bool:
    return lengths.size > 0 and bool(lengths.argmin() != lengths.argmax())


UnpackedRagged = UnpackedArrays | UnpackedLists


def row_join(count: int, floats: torch.dtype | None = None) -> Join:
    """Return a `Join` that stacks `count` rows, for calling `as_unpacked` outside a real join.

    `floats` is the dtype for Python floats, in place of torch's default.
    """
    return Join(0, True, "row", (), Size([count]), False, (), floats)  # noqa: FBT003


def as_unpacked(values: Sequence[Any], types: set[type], join: Join) -> UnpackedRagged | None:
    """Read and measure `values`, which are one row each. `types` is the set of their types.

    Return None unless the rows are arrays, lists or tuples of numbers, all with the same number of
    dimensions, which is at least one.
    """
    if not values:
        return UnpackedLists([np.zeros(0, np.int64)])
    if tuple in types or np.ndarray in types:
        values = list(map(_as_list_if_sequence, values))
        types = types_of(values)
    if _all_are(types, ARRAY_TYPES):
        vectors = _from_short_vectors(values) if types == {Tensor} else None
        return vectors or _from_arrays(values, types, join)
    if _all_are(types, LIST_TYPES):
        return _from_lists(values, join)
    if not _all_are(types, (*ARRAY_TYPES, *LIST_TYPES)):
        return None
    model = max(filter(is_array, values), key=is_tensor)
    arrays = [value if is_array(value) else _as_array(value, join, model) for value in values]
    return None if any(a is None for a in arrays) else _from_arrays(arrays, types_of(arrays), join)


def _as_list_if_sequence(value: object) -> object:
    """Return a tuple as a list, and so an ndarray of objects, which pandas gives for lists."""
    if type(value) is np.ndarray and value.dtype.kind == "O" and value.ndim:
        return value.tolist()
    return list(value) if type(value) is tuple else value


def _all_are(types: set[type], bases: tuple[type, ...]) -> bool:
    return all(issubclass(cls, bases) for cls in types)


def _from_short_vectors(tensors: Sequence[Tensor]) -> UnpackedLists | None:
    """Read short, non-empty 1-d tensors such as token ids, or return None for the general path.

    One `cat` checks their ranks and devices faster than a Python loop can.
    """
    if tensors[0].ndim != 1:
        return None
    lengths = np.fromiter(map(Tensor.numel, tensors), np.int64, len(tensors))
    if not lengths[lengths.argmin()] or lengths[lengths.argmax()] >= LARGE_SAMPLE:
        return None
    try:
        flat = torch.cat(list(tensors))
    except RuntimeError:
        return None
    is_exact = family(flat.dtype) == INTEGER or all(t.dtype is flat.dtype for t in tensors)
    return UnpackedLists([lengths], flat) if is_exact else None


def _as_array(numbers: object, join: Join, model: Array) -> Array | None:
    """Convert rectangular lists of numbers to an array in `model`'s library, or return None."""
    lists = _from_lists([numbers], join)
    return to_library_of(model, lists.regular()[0]) if lists and lists.is_regular else None


def _from_arrays(arrays: Sequence[Any], types: set[type], join: Join) -> UnpackedArrays | None:
    """Bring `arrays` to one library and dtype. Return None unless numeric and of one rank."""
    if types != {Tensor} and not all(map(is_numeric, arrays)):
        return None
    # An empty list has no trailing dimensions, as with the boxes of a picture that has none.
    ranks = {len(shape) for shape in set(map(attrgetter("shape"), arrays)) if shape != (0,)}
    if len(ranks) > 1 or 0 in ranks:
        return None
    if types != {Tensor} or not all(map(attrgetter("is_cpu"), arrays)):
        arrays = to_common_library(arrays, types, join.noun)
    if not all(issubclass(cls, Tensor) or cls is np.ndarray for cls in types):
        arrays = [to_tensor(array) for array in arrays]
    dtype = common_dtype(arrays, join, ignore_empty=True)
    # Cast first: empty arrays must not affect the dtype, and torch cannot promote uint16 or wider.
    return UnpackedArrays([a if a.dtype is dtype else with_dtype(a, dtype) for a in arrays])


def with_dtype(array: Array, dtype: DType) -> Array:
    """Return `array` in `dtype`, which is of the array's own library, with no check."""
    if isinstance(array, Tensor):
        return array.to(torch_dtype(dtype))
    return array.astype(cast("np.dtype[np.generic]", dtype), copy=False)


def _from_lists(lists: Sequence[Any], join: Join) -> UnpackedLists | None:
    """Measure `lists` depth by depth. Return None unless they end in numbers or numeric arrays."""
    lengths_by_depth: list[Ndarray] = []
    while len(lengths_by_depth) <= MAX_DEPTH:
        lengths = list(map(len, lists))
        lengths_by_depth.append(np.array(lengths, np.int64))
        if (integers := _as_integers(lists, lengths)) is not None:
            return UnpackedLists(lengths_by_depth, integers)
        distinct = dict(zip(map(id, lists), lists, strict=True))
        if len(distinct) < len(lists):  # in a cycle, the repeats would multiply at each depth
            check_lists(list(distinct.values()))
        items = list(chain.from_iterable(lists))
        types = types_of(items)
        if not types:
            return UnpackedLists(lengths_by_depth)
        if all(map(is_number_type, types)):
            dtype = join.floats if family(numbers_dtype(types)) == FLOAT else None
            return UnpackedLists(lengths_by_depth, numbers_to_tensor(items, types, dtype))
        if _all_are(types, ARRAY_TYPES):
            inner = _from_arrays(items, types, join)
            return None if inner is None else UnpackedLists(lengths_by_depth, inner)
        if not _all_are(types - {tuple}, LIST_TYPES):
            return None
        lists = items
    raise too_deep()


def _as_integers(lists: Sequence[Sequence[object]], lengths: list[int]) -> Tensor | None:
    """Concatenate lists of ints, such as token ids, into an int64 tensor, or return None.

    `struct` converts them fastest, and refuses everything but integers.
    """
    if type(next(chain.from_iterable(lists), None)) is not int:
        return None
    flat = np.empty(sum(lengths), np.int64)
    memory, offset = flat.data, 0
    with suppress(struct.error, TypeError):
        for numbers, length in zip(lists, lengths, strict=True):
            struct.pack_into(f"{length}q", memory, offset, *numbers)
            offset += flat.itemsize * length
        return torch.from_numpy(flat)
    return None
