"""Converting from TensorDict and tianshou's `Batch`, and back to TensorDict.

Both types become nodes. They are recognised by name, so that neither library is imported for it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Size, Tensor

from .._arrays.backend import is_numeric, to_tensor
from .._join.joiner import Joiner
from .._kinds.column import join_as_column
from .._kinds.column_storage import Column, filled
from .._kinds.constant import Const
from .._kinds.containers import MappingKind
from .._kinds.dense import TensorKind
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._ops.keys import to_dict
from .._tree.coerce import as_batch, coerce_node, common_rows
from .._tree.errors import AtKey, require
from .._tree.kind import ANY_LENGTH, KINDS, Join, Visit, library_class
from .._tree.node import NO_ROWS, Entries, Node
from .._tree.values import holds_rows, types_of, unwrap


class _LenientJoiner(Joiner):
    """A joiner that makes a list column of the leaves that cannot be stacked."""

    def join_leaves(self, values: Sequence[object], types: set[type], join: Join) -> object:
        try:
            return super().join_leaves(values, types, join)
        except (TypeError, ValueError):
            return join_as_column(join)


def _is_tensordict(cls: type) -> bool:
    is_tensorclass = getattr(cls, "_is_tensorclass", False)
    return bool(is_tensorclass or library_class(cls, {"tensordict.TensorDictBase"}))


def _is_non_tensor(value: object) -> bool:
    return bool(getattr(type(value), "_is_non_tensor", False))


def _is_unbatched(cls: type) -> bool:
    return bool(library_class(cls, {"tensordict.UnbatchedTensor"}))


def _as_constant(unbatched: Any) -> Const[object]:
    """Return the plain tensor in an `UnbatchedTensor` as a constant."""
    if not isinstance(unbatched, Tensor):  # in older versions it is a tensorclass
        return Const(unbatched.data)
    return Const(vars(unbatched).get("_data", unbatched).as_subclass(Tensor))  # `data` is wrapped


def _unwrap(entry: Any, shape: Size) -> object:
    """Convert a TensorDict's non-tensor or unbatched entry to a list or a constant.

    Any other entry is returned as it is. `shape` is the TensorDict's batch size.
    """
    if _is_unbatched(type(entry)):
        return _as_constant(entry)
    if not _is_non_tensor(entry):
        return entry
    if hasattr(entry, "tensordicts"):
        return entry.tolist()
    if 0 in shape and isinstance(entry.data, list) and not entry.data:  # a stack cannot be empty
        return filled(None, shape)
    # In a sample the value becomes a cell, so that a dict does not turn into a nested batch.
    return Const(entry.data) if shape or entry.data is None else Column(entry.data, NO_ROWS)


class TensorDictKind(MappingKind):
    """The kind of TensorDicts and tensorclasses, which are stored as untyped nodes."""

    is_foreign = True

    def foreign_batch_size(self, value: Any) -> Size | None:
        """Return the declared batch size, or None if the size should be inferred.

        TensorDict's default is `()`, whatever rows its tensors have. So `()` counts as declared
        only if there is a non-tensor entry.
        """
        if value.batch_size or any(map(_is_non_tensor, value.values())):
            return Size(value.batch_size)
        return None

    def count_rows(self, value: Any, depth: int) -> int:
        shape = value.batch_size
        return shape[0] if shape else common_rows(self.entries(value).values(), depth + 1)

    def entries(self, value: Any) -> Entries:
        """Return the entries of a TensorDict, a tensorclass or a lazy stack of TensorDicts."""
        if getattr(type(value), "_is_tensorclass", False):
            stored = self.entries(value._tensordict)  # this lacks the fields that are None
            absent = [field.name for field in dataclasses.fields(value) if field.name not in stored]
            return stored | {name: Const(getattr(value, name)) for name in absent}
        if hasattr(value, "tensordicts") and value.tensordicts:
            # A lazy stack hides keys that some items lack, and raises where their shapes differ.
            items = [as_batch(item, Size(item.batch_size)) for item in value.tensordicts]
            joiner = _LenientJoiner(value.stack_dim, stacks=True, key_mode="union")
            stacked = joiner.join_nodes(items, types_of(items))
            return stacked._data if len(stacked._shape) > 1 else to_dict(stacked)
        return {key: _unwrap(entry, value.batch_size) for key, entry in value.items()}

    def coerce(self, value: Any, shape: Size, depth: int) -> object:
        """Return a node of size `shape`, or of the TensorDict's size if that extends `shape`."""
        declared = Size(value.batch_size)
        extends_shape = declared[: len(shape)] == shape
        size = declared if extends_shape else shape
        return coerce_node(Node._untyped, self.entries(value), size, depth + 1)

    def map_inside(self, value: Any, visit: Visit, others: Sequence[object], depth: int) -> object:
        return value if _is_non_tensor(value) else super().map_inside(value, visit, others, depth)


class UnbatchedKind(TensorKind):
    """The kind of TensorDict's `UnbatchedTensor`, which is stored as a constant plain tensor."""

    is_foreign = True

    def coerce(self, value: object, shape: Size, depth: int) -> object:
        return _as_constant(value)

    def count_rows(self, value: object, depth: int) -> int:
        return ANY_LENGTH

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        values = [_as_constant(v) if _is_unbatched(type(v)) else v for v in values]
        return KINDS[Const].join(values, types_of(values), join)


class TianshouKind(MappingKind):
    """The kind of tianshou's `Batch`, which is read as a mapping and stored as an untyped node."""

    is_foreign = True

    def entries(self, value: Any) -> Entries:
        return self.flatten(value)

    def coerce(self, value: Any, shape: Size, depth: int) -> object:
        return super().coerce(self.flatten(value), shape, depth)

    def unflatten(self, value: Any, contents: Entries) -> object:
        return type(value)(contents)


def to_tensordict(node: Node) -> object:
    """Return `node` as a TensorDict over the same tensors.

    Numeric ndarrays become tensors. A non-empty `Ragged` of numbers with one batch dimension
    becomes a jagged tensor. Constants become `NonTensorData`, and other rows a `NonTensorStack`.
    """
    tensordict = require("tensordict", "tensordict")
    shape = node._shape

    def stack_of(rows: Any, shape: Size) -> object:
        if not shape or 0 in shape:
            return tensordict.NonTensorData([] if shape else rows, batch_size=shape)
        return tensordict.NonTensorStack(*[stack_of(row, shape[1:]) for row in rows])

    def convert(value: object) -> object:
        if isinstance(value, Node):
            return to_tensordict(value)
        if not holds_rows(value):
            return tensordict.NonTensorData(unwrap(value), batch_size=shape)
        item = unwrap(value)
        if is_numeric(item) and not isinstance(value, Column):
            return to_tensor(item)
        holds_numbers = isinstance(item, Ragged) and not access.is_text(item)
        if holds_numbers and len(access.batch_size_of(item)) == 1 and len(item):
            return item.to_jagged()
        if isinstance(item, np.ndarray) and item.dtype.kind in "UT":
            return stack_of(item.tolist(), shape)
        return stack_of(KINDS[type(value)].to_rows(value, shape), shape)

    entries = {}
    for key, value in node._data.items():
        with AtKey(key):
            entries[key] = convert(value)
    return tensordict.TensorDict(entries, batch_size=shape)


KINDS.overrides += [
    (_is_tensordict, TensorDictKind()),
    (_is_unbatched, UnbatchedKind()),
    (lambda cls: bool(library_class(cls, {"tianshou.Batch"})), TianshouKind()),
]
