"""Tensor subclasses in a join, where torch would drop their type or their attributes."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..._arrays.backend import is_tensor
from ..._tree.values import same


def has_subclass(types: Collection[type]) -> bool:
    """Return whether `types` has a tensor subclass that a join must take care to preserve.

    `Parameter` does not count. Nor do wrappers such as DTensor and FakeTensor, which build their
    own results through `__torch_dispatch__`.
    """
    return any(
        issubclass(cls, Tensor)
        and cls is not Tensor
        and not issubclass(cls, torch.nn.Parameter)
        and cls.__torch_dispatch__ is Tensor.__torch_dispatch__
        for cls in types
    )


def would_lose_attributes(values: Sequence[object]) -> bool:
    """Return whether `torch.stack` would drop the instance attributes of a tensor subclass.

    Only the first value that has such attributes is tested.
    """
    for value in values:
        if is_tensor(value) and has_subclass([type(value)]) and vars(value):
            return not vars(value).keys() <= vars(torch.stack([value])).keys()
    return False


def restore_subclass(joined: Tensor, values: Sequence[object]) -> Tensor:
    """Return `joined` with the tensor subclass and the instance attributes of `values`.

    If torch has already kept both, return `joined` itself. Otherwise the values must agree.
    """
    tensors = [value for value in values if is_tensor(value) and has_subclass([type(value)])]
    first = tensors[0]
    if type(joined) is type(first) and vars(first).keys() <= vars(joined).keys():
        return joined
    if not all(
        type(tensor) is type(first) and same(vars(tensor), vars(first)) for tensor in tensors
    ):
        raise ValueError(
            f"the {type(first).__name__} values differ in their type or attributes, which one "
            "tensor cannot hold. Keep them in a list, or convert them with "
            "as_subclass(torch.Tensor)"
        )
    result = joined.as_subclass(type(first))
    vars(result).update(vars(first))
    return result
