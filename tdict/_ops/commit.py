"""Making a set of checked writes as if they all happened at once."""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from .._core.arrays import Array
from .._core.mapped import OPEN_FILES, file_of, reserve
from .._core.memory import has_address, may_overlap, span

# Below this, copying a source costs less than finding out whether it has to be copied.
CHEAP_TO_COPY: Final = 1 << 15


def _copy(array: Any) -> Any:
    return array.clone() if isinstance(array, Tensor) else array.copy()


def isolate(sources: Sequence[Any], targets: Sequence[Array]) -> list[Any]:
    """`sources`, with copies of those that a write to one of `targets` might change."""
    if torch.compiler.is_compiling():
        return [_copy(s) if isinstance(s, (Tensor, np.ndarray)) else s for s in sources]
    written = None
    isolated = []
    for source in sources:
        if isinstance(source, Tensor):
            try:
                if written is None:
                    written = {t.untyped_storage() for t in targets if isinstance(t, Tensor)}
                storage = source.untyped_storage()
                # A resizable storage owns its memory, and has never lent it to NumPy.
                if storage in written or not storage.resizable():
                    source = _unless_apart(source, targets)
            except NotImplementedError:  # no storage: sparse, or wrapped by vmap
                source = source.clone()
        elif isinstance(source, np.ndarray):
            source = _unless_apart(source, targets)
        isolated.append(source)
    return isolated


def _unless_apart(source: Array, targets: Sequence[Array]) -> Any:
    if source.nbytes < CHEAP_TO_COPY or not has_address(source):
        return _copy(source)
    return _copy(source) if any(may_overlap(source, target) for target in targets) else source


def has_open_files() -> bool:
    return not torch.compiler.is_dynamo_compiling() and bool(OPEN_FILES)


def reserve_disk(target: Array, indices: Sequence[Any]) -> None:
    """If `target` writes through to a file, make room there for its parts at `indices`."""
    file = file_of(target)
    if file is not None and file.writes_through:
        reserve(file, (span(target[(*index, ...)]) for index in indices))


def overwrite(targets: Sequence[Array], sources: Sequence[Any]) -> None:
    """Each source has the shape, dtype and library of its target."""
    sources = isolate(sources, targets)
    if has_open_files():
        for target in targets:
            reserve_disk(target, [()])
    for target, source in zip(targets, sources, strict=True):
        if isinstance(target, Tensor):
            target.copy_(source)
        else:
            target[...] = source
