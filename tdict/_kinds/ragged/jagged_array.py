"""A jagged tensor as it is stored: as `Ragged` rows, since calls on the tensor are slow."""

from typing import Any, cast

import numpy as np
import torch
from torch import Size, Tensor

from ..._arrays.backend import Array, Ndarray, device_of, is_tensor, to_ndarray
from ..._arrays.torch_private import ragged_dim
from .array import AnyRagged, Ragged, wrap_jagged


class Jagged(Ragged[Tensor]):
    """`_dim` is the place of the ragged dimension in a row. In `_values` it is first.

    If it was made from a tensor, that is taken apart only when an operation needs the rows.
    """

    _dim: int
    _tensor: Tensor | None = None  # what reading its key gives
    _torch_offsets: Tensor | None = None  # the user's own, while the lengths are theirs

    def __getattr__(self, name: str) -> object:
        tensor = self._tensor
        if name not in ("_values", "_starts", "_stops") or tensor is None:
            raise AttributeError(name)
        self._take_apart(tensor)
        return vars(self)[name]

    def _take_apart(self, tensor: Any) -> None:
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
        self._values  # noqa: B018  (which may find that it is packed)
        return super()._packed()

    def _new_like(self) -> AnyRagged:
        return blank_jagged(self._dim)

    def _as_plain(self) -> AnyRagged:
        if self._dim:
            raise ValueError(
                f"Ragged rows differ in their first dimension, and these in dimension {self._dim}. "
                f"Call transpose(1, {self._dim + 1}) on the jagged tensor first"
            )
        plain = Ragged._view(object.__new__(Ragged), self._starts, self._stops, self._values)
        plain._offsets, plain._is_checked = self._offsets, self._is_checked
        plain._read_only_reason = self._read_only_reason
        return plain

    def _with_packed(self, values: Array, offsets: Ndarray, shape: Size | None = None) -> AnyRagged:
        result = cast(Jagged, super()._with_packed(values, offsets, shape))
        original = self._torch_offsets
        if (
            offsets is self._offsets
            and original is not None
            and original.device == device_of(values)
        ):
            result._torch_offsets = original
        return result

    def _row(self) -> object:
        row = cast(Array, super()._row())
        return row.movedim(0, self._dim) if is_tensor(row) else np.moveaxis(row, 0, self._dim)

    def as_torch(self) -> object:
        """torch's form has just one batch dimension, and no ndarrays."""
        if self._tensor is not None:
            return self._tensor
        if not self._size:
            return self._row()
        if len(self._size) > 1 or not is_tensor(self._values):
            return self
        tensor = wrap_jagged(
            cast(Tensor, self._packed()[0]), self._lengths(), self._dim, self._torch_offsets
        )
        if torch.is_grad_enabled() and (
            self._offsets is not None or self._contiguous_offsets() is not None
        ):
            self._tensor = tensor  # a view, and so never out of date
        return tensor


# Users can read a `Jagged` from a batch and pickle it, so its name in pickles must not change.
Jagged.__module__ = "tdict._kinds.jagged_array"


def blank_jagged(dim: int) -> Jagged:
    jagged = object.__new__(Jagged)
    jagged._dim = dim
    return jagged


def from_jagged(tensor: Tensor) -> Jagged:
    jagged = blank_jagged(ragged_dim(tensor) - 1)
    jagged._tensor, jagged._size = tensor, tensor.shape[:1]
    return jagged
