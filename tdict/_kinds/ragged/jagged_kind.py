"""The kinds of torch's jagged tensors, as they are passed in and as they are stored."""

from collections.abc import Sequence
from typing import cast

from torch import Size, Tensor

from ..._arrays.torch_private import is_jagged, is_jagged_type
from ..._tree.coerce import coerce
from ..._tree.kind import KINDS, Join, Kind, Memo, register
from .array import AnyRagged
from .jagged_array import Jagged, from_jagged
from .kind import RaggedKind


class JaggedKind(RaggedKind):
    """The kind of a stored `Jagged`. It acts as a `Ragged`, but is read as a jagged tensor."""

    tags = ()

    def unwrap(self, value: AnyRagged) -> object:
        return cast(Jagged, value).as_torch()

    def unbox(self, value: AnyRagged) -> object:
        return self.unwrap(value) if len(value._size) == 1 else value

    def summary(self, value: AnyRagged) -> str:
        return super().summary(value).replace("Ragged", "jagged")


class JaggedTensorKind(Kind[Tensor]):
    """The kind of a jagged tensor that the user passes in, or that lies in a cell or a constant."""

    is_ragged = True

    def coerce(self, value: Tensor, shape: Size, depth: int) -> object:
        return coerce(from_jagged(value), shape, depth)

    def count_rows(self, value: Tensor, depth: int) -> int:
        return value.shape[0]

    def describe(self, value: Tensor) -> str:
        return f"a jagged tensor of shape {tuple(value.shape)} and dtype {value.dtype}"

    def clone(self, value: Tensor, memo: Memo | None, depth: int) -> Tensor:
        return value.clone()

    def equal(self, value: Tensor, other: object, depth: int) -> bool:
        if not is_jagged(other):
            return False
        ours, theirs = from_jagged(value), from_jagged(cast(Tensor, other))
        return ours._dim == theirs._dim and ours == theirs

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        return KINDS[Jagged].join(values, types, join)


register(JaggedKind(), Jagged)
KINDS.overrides.append((is_jagged_type, JaggedTensorKind()))
