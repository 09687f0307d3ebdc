"""Stacking inside a DataLoader worker."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor
from torch.utils.data import get_worker_info

from .._core.arrays import torch_dtype
from .._core.kinds import (
    ARRAYS,
    KINDS,
    Pending,
)
from .._core.node import Node, Path
from .._core.sharing import is_worth_deferring, settle_in_shared_memory
from .._ops.rows import GatheredRows
from .stacking import Stacker, stack
from .walk import KeyMode, types_of


class WorkerStacker(Stacker):
    """Inside a DataLoader worker, puts off large stacks until their shared buffer exists."""

    def __init__(self, key_mode: KeyMode) -> None:
        super().__init__(key_mode, 0)
        self.in_worker = get_worker_info() is not None
        if self.in_worker:
            self.shortcuts = {Tensor: WorkerStacker.join_tensors}

    def defer(self, arrays: Sequence[Any], *, to_torch: bool) -> Pending | None:
        first = arrays[0]
        if not (self.in_worker and KINDS[type(first)] in ARRAYS):
            return None
        shape = (len(arrays), *first.shape)
        if not is_worth_deferring(arrays, shape) or any(
            (type(a), a.dtype, a.shape) != (type(first), first.dtype, first.shape) for a in arrays
        ):
            return None
        if isinstance(first, Tensor):
            return Pending(shape, first.dtype, lambda out: torch.stack(list(arrays), out=out))
        return Pending(
            shape,
            torch_dtype(first.dtype),
            lambda out: np.stack(arrays, out=out.numpy()),
            not to_torch,
        )

    def join_tensors(self, tensors: list[Any]) -> Any:
        return self.defer(tensors, to_torch=True) or super().join_tensors(tensors)

    def join_leaves(
        self, values: Sequence[Any], types: set[type], shapes: list[Size], path: Path
    ) -> Any:
        return self.defer(values, to_torch=False) or super().join_leaves(
            values, types, shapes, path
        )


def default_collate(samples: Any, *, collate_fn_map: object = None) -> Node:
    """What torch's default_collate calls for batches."""
    stacker = WorkerStacker("same")
    if not stacker.in_worker or type(samples) is GatheredRows or len(types_of(samples)) > 1:
        return stack(samples)
    return settle_in_shared_memory(stacker.join_level(samples, types_of(samples)))
