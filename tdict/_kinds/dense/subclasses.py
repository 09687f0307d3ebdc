"""Tensor subclasses in a join, where torch would drop their type or their attributes."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..._arrays.backend import is_tensor
from ..._tree.errors import warn
from ..._tree.node import Path
from ..._tree.values import same


def has_subclass(types: Collection[type]) -> bool:
    """Wrappers such as DTensor and FakeTensor do not count: they see to their own results."""
    return any(
        issubclass(cls, Tensor)
        and cls is not Tensor
        and not issubclass(cls, torch.nn.Parameter)
        and cls.__torch_dispatch__ is Tensor.__torch_dispatch__
        for cls in types
    )


def would_lose_attributes(values: Sequence[object]) -> bool:
    """Whether a stack would lack attributes that the values have."""
    for value in values:
        if is_tensor(value) and has_subclass([type(value)]) and vars(value):
            return not vars(value).keys() <= vars(torch.stack([value])).keys()
    return False


def like_subclass(joined: Tensor, values: Sequence[object], path: Path) -> Tensor:
    """`joined` with the type of `values`, and the attributes that they agree on."""
    tensors = [value for value in values if is_tensor(value) and has_subclass([type(value)])]
    first = tensors[0]
    if type(joined) is type(first) and vars(first).keys() <= vars(joined).keys():
        return joined
    if not all(
        type(tensor) is type(first) and same(vars(tensor), vars(first)) for tensor in tensors
    ):
        warn(
            f"the {type(first).__name__} values differ in their type or attributes, which one "
            "tensor cannot hold. Keep them in a list, or convert them with "
            "as_subclass(torch.Tensor)",
            path,
        )
        return joined.as_subclass(Tensor)
    result = joined.as_subclass(type(first))
    vars(result).update(vars(first))
    return result
