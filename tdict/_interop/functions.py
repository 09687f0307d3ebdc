"""The torch functions that accept a batch, and the batch operation that each of them calls."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from .._arrays.backend import Array, to_tensor
from .._inspect.compare import allclose
from .._join.stacking import cat, stack
from .._join.where import where
from .._ops import torch_shape_functions
from .._ops.apply import map_to_copy
from .._tree.node import Entries, Node
from .._tree.values import describe

_SAME_AS_METHODS: Final = [
    "unbind",
    "split",
    "chunk",
    "tensor_split",
    "gather",
    "clone",
    "detach",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "permute",
    "transpose",
    "repeat_interleave",
]
_SHAPE_FUNCTIONS: Final = [
    "flip",
    "roll",
    "narrow",
    "movedim",
    "swapaxes",
    "tile",
    "broadcast_to",
    "index_select",
]
# torch's names for arguments, and the methods' names for them.
_RENAMED: Final = {
    "split_size_or_sections": "size_or_sizes",
    "chunks": "n",
    "sections": "indices_or_sections",
    "indices": "indices_or_sections",
}


def _method(name: str) -> Callable[..., object]:
    """Return a function that takes the arguments of `torch.<name>`, and calls that method."""

    def call(*args: object, **kwargs: object) -> object:
        batch, *rest = (kwargs.pop("input"), *args) if "input" in kwargs else args
        if not isinstance(batch, Node):
            raise TypeError(
                f"torch.{name} takes a batch as its first argument, got {describe(batch)}"
            )
        rest += [kwargs.pop(key) for key in ("shape", "dims") if key in kwargs]
        return getattr(batch, name)(*rest, **{_RENAMED.get(k, k): v for k, v in kwargs.items()})

    return call


def _like(
    torch_fn: Callable[..., Tensor], numpy_fn: Callable[..., object]
) -> Callable[..., object]:
    """Return the batch version of a function such as `torch.zeros_like`.

    An ndarray goes to `numpy_fn`, unless there are keyword options, which only `torch_fn` takes.
    """

    def call(input: Node, **options: Any) -> Node:
        def make(array: Array) -> object:
            if isinstance(array, np.ndarray) and not options:
                return numpy_fn(array)
            return torch_fn(to_tensor(array), **options)

        return map_to_copy(input, make)

    return call


def _where(condition: Array, input: object, other: Node) -> Node:
    if isinstance(input, Node):
        return where(input, condition, other)
    return where(other, ~condition, input)


def _stack(tensors: Iterable[object], dim: int = 0) -> Node:
    return stack(tensors, dim)


def _cat(tensors: Iterable[object], dim: int = 0) -> Node:
    return cat(tensors, dim)


def _allclose(
    input: object, other: object, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    if not isinstance(input, Node):
        raise TypeError(
            f"expected two batches to compare, got {describe(input)} and a batch. To compare one "
            "entry, pass batch[key]"
        )
    return allclose(input, other, rtol, atol, equal_nan)


def _equal(input: object, other: object) -> bool:
    return _allclose(input, other, rtol=0, atol=0)  # as for tensors, NaN does not equal NaN


_FUNCTIONS: Final[dict[object, Callable[..., object]]] = {
    **{getattr(torch, name): _method(name) for name in _SAME_AS_METHODS},
    **{getattr(torch, name): getattr(torch_shape_functions, name) for name in _SHAPE_FUNCTIONS},
    torch.moveaxis: torch_shape_functions.movedim,
    torch.stack: _stack,
    torch.cat: _cat,
    torch.concat: _cat,
    torch.concatenate: _cat,
    torch.where: _where,
    torch.allclose: _allclose,
    torch.equal: _equal,
    torch.zeros_like: _like(torch.zeros_like, np.zeros_like),
    torch.ones_like: _like(torch.ones_like, np.ones_like),
    torch.empty_like: _like(torch.empty_like, np.empty_like),
}


def call_torch_function(function: object, args: Sequence[object], kwargs: Entries | None) -> object:
    """Run the torch `function` on batches, or raise TypeError if it does not accept them."""
    name = getattr(function, "__name__", function)
    if function not in _FUNCTIONS:
        raise TypeError(
            f"torch's {name} does not take a NestedBatch. To call it on each tensor, use "
            f"batch.apply(lambda x: ...)"
        )
    options = {"dim" if key == "axis" else key: value for key, value in (kwargs or {}).items()}
    if options.pop("out", None) is not None:
        raise TypeError(f"torch.{name} takes no out= here. Write out.copy_(torch.{name}(...))")
    return _FUNCTIONS[function](*args, **options)
