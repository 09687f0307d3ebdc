"""What a field that is declared as `Ragged` accepts."""

from functools import partial
from math import prod
from typing import cast

import numpy as np
from torch import Size, Tensor

from .._arrays.backend import device_of, is_array, is_numeric, to_ndarray, to_tensor
from .._arrays.torch_private import is_jagged
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, Ragged, from_offsets
from .._kinds.ragged.kind import as_ragged
from .._kinds.ragged.storage import TEXT
from .._tree.casting import settle_guess
from .._tree.kind import Visit
from .._tree.node import Device, Path
from .._tree.values import describe, holds_rows, map_inside
from .rules import ArrayRule, Check, MismatchError, Rule, check_spec
from .spec import Spec, accepts_dtype


class RaggedRule(Rule):
    """The rule for `Ragged` and `Ragged[X]`.

    Attributes:
        row: The X, which is `Tensor`, `ndarray` or `str`. None allows all three.
        spec: The dtype and the dimensions that follow the ragged dimension, or None.
    """

    is_batched_form = True

    def __init__(self, row: type | None, spec: Spec | None) -> None:
        self.row, self.spec = row, spec

    def holds(self, cell: object) -> bool:
        return isinstance(cell, Ragged)

    def ragged_paths(self) -> list[Path]:
        return [()]

    def conform(self, value: object, check: Check) -> object:
        # One row of a Ragged reads as a plain array or string, so a sample may pass that form.
        is_row = not check.shape and (isinstance(value, str) or (is_numeric(value) and value.ndim))
        if is_row or is_jagged(value) or (check.origin == "joined" and holds_rows(value)):
            value = access.as_plain(as_ragged(value, check.shape))
        if not isinstance(value, Ragged):
            return self.refuse(value, check)
        if self.spec is not None:
            value = cast(AnyRagged, settle_guess(value, partial(accepts_dtype, self.spec)))
        if check.origin == "joined":
            value = self._converted(value)
        values = access.storage_of(value)
        if check.origin != "rebuilt":
            is_right = self.row is None or (
                access.is_text(value)
                if self.row is str
                else isinstance(values, self.row) and not access.is_text(value)
            )
            spec = None if check.origin == "cast" else self.spec  # a cast may change the dtype
            if not is_right or (spec is not None and not accepts_dtype(spec, values.dtype)):
                raise MismatchError(TypeError, describe(value))
        if self.spec is not None:
            check_spec(self.spec, values, 1, check)
        return value

    def _converted(self, value: AnyRagged) -> AnyRagged:
        """Return the result of a join with its values in the declared array library."""
        blank = self.zeros(access.batch_size_of(value), device_of(access.storage_of(value)), {})
        # If all rows are empty, the join may have guessed the dtype. Use the declared one.
        if blank is not None and not access.lengths_of(value).any():
            return blank
        convert = to_ndarray if self.row is np.ndarray else to_tensor
        return cast(AnyRagged, map_inside(value, Visit(convert, is_numeric)))

    def exact_shape(self, value: object) -> Size | None:
        return access.batch_size_of(value) if isinstance(value, Ragged) else None

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> AnyRagged | None:
        if self.row is str:
            values: object = np.zeros(0, TEXT)
        else:
            values = ArrayRule(self.row or Tensor, None, self.spec).zeros(Size([0]), device, sizes)
        if not is_array(values):
            return None
        return from_offsets(values, np.zeros(prod(shape) + 1, np.int64), shape)
