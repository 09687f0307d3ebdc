"""The stored form of a jagged tensor, and both forms of ragged rows as pytree nodes."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Size, Tensor
from typing_extensions import Self

from ..._arrays.backend import Array, Ndarray, device_of, is_array, is_tensor, to_ndarray
from ..._arrays.segments import offsets_of
from ..._arrays.torch_private import ragged_dim
from .array import AnyRagged, Ragged, wrap_jagged


class Jagged(Ragged[Tensor]):
    """A torch jagged tensor, stored as `Ragged` rows, since calls on the tensor are slow.

    It has two representations, the tensor and the rows, and makes either from the other on demand.
    `from_jagged` sets only the tensor. The first read of `_values`, `_starts` or `_stops` then
    *takes it apart*, through `__getattr__`. `as_torch` goes the other way.

    Invariants:
        - `_size` and `_dim` are set even before the tensor is taken apart. `_offsets` is None until
          then, even if the rows are packed.
        - The ragged dimension is first in `_values`, whatever `_dim` is.
        - If both representations are set, they share memory, so neither goes out of date.

    Attributes:
        _dim: Which dimension of a row is ragged, as the user sees it.
        _tensor: What reading the entry gives: the user's tensor, or one that `as_torch` cached.
        _torch_offsets: The offsets of the user's tensor, kept while the lengths and the device stay
            the same. torch combines two jagged tensors only if they share this object.
    """

    _dim: int
    _tensor: Tensor | None = None
    _torch_offsets: Tensor | None = None

    def __getattr__(self, name: str) -> object:
        tensor = self._tensor
        if name not in ("_values", "_starts", "_stops") or tensor is None:
            return object.__getattribute__(self, name)  # raises the usual error, with any hint
        self._take_apart(tensor)
        return vars(self)[name]

    def _take_apart(self, tensor: Any) -> None:
        """Set the storage and the bounds from `tensor`. On a GPU this waits for the offsets."""
        with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
            values = tensor.values().movedim(self._dim, 0) if self._dim else tensor.values()
        offsets = to_ndarray(tensor.offsets()).astype(np.int64)
        starts, stops = offsets[:-1], offsets[1:]
        if tensor.lengths() is not None:
            stops = starts + to_ndarray(tensor.lengths())
        elif offsets[0] == 0 and offsets[-1] == len(values):
            self._offsets, self._torch_offsets = offsets, tensor.offsets()
        self._values, self._starts, self._stops = values, starts, stops

    def _packed(self) -> tuple[Array, Ndarray]:
        self._values  # noqa: B018  (takes the tensor apart, which may set `_offsets`)
        return super()._packed()

    def _new_like(self) -> Self:
        return cast(Self, blank_rows(self._dim))

    def _as_plain(self) -> Self:
        if self._dim:
            raise ValueError(
                f"Ragged rows differ in their first dimension, and these in dimension {self._dim}. "
                f"Call transpose(1, {self._dim + 1}) on the jagged tensor first"
            )
        plain = Ragged._view(object.__new__(Ragged), self._starts, self._stops, self._values)
        plain._offsets, plain._is_checked = self._offsets, self._is_checked
        plain._read_only_reason = self._read_only_reason
        return cast(Self, plain)

    def _with_packed(self, values: Array, offsets: Ndarray, shape: Size | None = None) -> Self:
        result = super()._with_packed(values, offsets, shape)
        original = self._torch_offsets
        has_same_device = original is not None and original.device == device_of(values)
        if has_same_device and offsets is self._offsets:
            result._torch_offsets = original
        return result

    def _row(self) -> object:
        row = cast(Array, super()._row())
        return row.movedim(0, self._dim) if is_tensor(row) else np.moveaxis(row, 0, self._dim)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle under the public name `Ragged`, whose `__setstate__` restores the class."""
        return Ragged, ([],), self.__getstate__()

    def as_torch(self) -> object:
        """Return what the user reads: a jagged tensor, or the only row for the batch size `()`.

        Return `self` if torch cannot represent the rows, because they are ndarrays or have several
        batch dimensions.
        """
        if self._tensor is not None:
            return self._tensor
        if not self._size:
            return self._row()
        if len(self._size) > 1 or not is_tensor(self._values):
            return self
        values = cast(Tensor, self._packed()[0])
        tensor = wrap_jagged(values, self._lengths(), self._dim, self._torch_offsets)
        is_view = self._offsets is not None or self._contiguous_offsets() is not None
        if is_view and torch.is_grad_enabled():
            self._tensor = tensor
        return tensor


def blank_rows(dim: int | None) -> AnyRagged:
    """Return a `Jagged` that is ragged in `dim`, or for None a `Ragged`, with no rows set yet."""
    rows: AnyRagged = object.__new__(Ragged if dim is None else Jagged)
    rows._dim = dim
    return rows


def from_jagged(tensor: Tensor) -> Jagged:
    """Wrap a jagged tensor, without taking it apart yet."""
    jagged = cast(Jagged, blank_rows(ragged_dim(tensor) - 1))
    jagged._tensor, jagged._size = tensor, tensor.shape[:1]
    return jagged


# `Ragged` as a pytree node, whose one child is its values.


@dataclasses.dataclass(eq=False)
class RaggedContext:
    """What a pytree keeps of a `Ragged` besides its values.

    Two contexts are equal if their batch sizes and their rows' lengths are equal.

    Attributes:
        blank: An instance with no rows, which records the class and a `Jagged`'s ragged dimension.
        offsets: The offsets of the packed rows.
        shape: The batch size.
    """

    blank: AnyRagged
    offsets: Ndarray
    shape: Size

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, RaggedContext) and self.shape == other.shape
        return is_alike and np.array_equal(self.offsets, cast(RaggedContext, other).offsets)

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"rows of lengths {np.diff(self.offsets)}"


def flatten_ragged(rows: AnyRagged) -> tuple[list[object], RaggedContext]:
    """Return the packed values as the only child, and the context that rebuilds the rows."""
    context = RaggedContext(rows._new_like(), offsets_of(rows._lengths()), rows._size)
    return [rows._packed()[0]], context


def unflatten_ragged(children: Iterable[object], context: RaggedContext) -> object:
    """Rebuild the rows around the only child.

    A tree map may have replaced the values by anything. Return the child itself unless it is an
    array of the original length.
    """
    (values,) = children
    if is_array(values) and values.shape[:1] == (context.offsets[-1],):
        return context.blank._with_packed(values, context.offsets, context.shape)
    return values


def dump_ragged_context(context: RaggedContext) -> str:
    """Return `context` as JSON, for `torch.export.save`."""
    lengths = np.diff(context.offsets).tolist()
    state = {"version": 1, "shape": context.shape, "lengths": lengths, "dim": context.blank._dim}
    return json.dumps(state)


def load_ragged_context(text: str) -> RaggedContext:
    """Return the context that `dump_ragged_context` wrote as `text`."""
    state = json.loads(text)
    offsets = offsets_of(np.array(state["lengths"], np.int64))
    return RaggedContext(blank_rows(state["dim"]), offsets, Size(state["shape"]))
