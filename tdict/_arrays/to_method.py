"""Objects that have a `to` of their own, such as graphs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _MoveInsteadOfCopy(TorchFunctionMode):
    def __init__(self, move: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.move, self.has_moved = move, False

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (Tensor.__deepcopy__, Tensor.clone):  # a parameter clones its data
            return func(*args, **(kwargs or {}))
        moved = self.move(args[0])
        self.has_moved = self.has_moved or moved is not args[0]
        return moved


def move_object(value: Any, device: torch.device, move: Callable[[Tensor], Tensor]) -> object:
    """Many a `to` works in place, so it gets a copy. One with no tensor to move stays as it is."""
    with _MoveInsteadOfCopy(move) as mode:
        copied = copy.deepcopy(value)
    if not mode.has_moved:
        return value
    moved = copied.to(device)
    return copied if moved is None else moved
