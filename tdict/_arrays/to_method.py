"""Moving objects that have a `to` method, such as graphs, to a device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _MoveInsteadOfCopy(TorchFunctionMode):
    """A mode in which `copy.deepcopy` calls `move` on each tensor instead of copying it.

    Attributes:
        move: Returns a tensor on the target device.
        has_moved: Whether `move` has returned a different tensor at least once.
    """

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


def tensors_of_object(value: object) -> list[Tensor]:
    """Return the tensors that `move_object` finds in `value`."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with _MoveInsteadOfCopy(note):
        copy.deepcopy(value)
    return found


def move_object(value: Any, device: torch.device, move: Callable[[Tensor], Tensor]) -> object:
    """Return `value` on `device`, and leave the original unchanged.

    Many `to` methods work in place, so `to` is called on a deep copy whose tensors went through
    `move`. If `move` changes no tensor, return `value` itself.
    """
    with _MoveInsteadOfCopy(move) as mode:
        copied = copy.deepcopy(value)
    if not mode.has_moved:
        return value
    moved = copied.to(device)
    return copied if moved is None else moved
