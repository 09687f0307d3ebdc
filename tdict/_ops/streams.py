"""`record_stream`: finding every tensor that a batch holds, without reading or copying any."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._arrays.backend import is_tensor
from .._arrays.streams import record_tensor
from .._arrays.to_method import tensors_of_object
from .._tree.errors import add_path
from .._tree.kind import KINDS
from .._tree.node import Node
from .._tree.values import arrays_in, describe, holds_rows, is_numeric_or_moves
from .._tree.walk import leaves


def record_stream(node: Node, stream: object) -> None:
    """Tell the allocator that `stream` uses every tensor of `node` that `to` would move."""
    if not isinstance(stream, torch.Stream):
        raise TypeError(
            f"expected a stream, got {describe(stream)}. Pass the one that will use the batch, "
            "such as torch.cuda.current_stream()"
        )
    for path, leaf in leaves(node):
        try:
            for tensor in _tensors_in(leaf, in_rows=holds_rows(leaf)):
                record_tensor(tensor, stream)
        except Exception as error:
            add_path(error, *path)
            raise


def _tensors_in(value: object, *, in_rows: bool) -> Iterator[Tensor]:
    """Yield the tensors inside `value`. As in `to`, unknown objects count only `in_rows`."""

    def is_holder(item: object) -> bool:
        is_moved = is_numeric_or_moves(item) if in_rows else is_tensor(item)
        return is_moved or _has_more_than_it_maps(item)

    for holder in arrays_in(value, is_holder):
        if is_tensor(holder):
            yield holder
        elif _has_more_than_it_maps(holder):
            yield from _tensors_in(vars(holder), in_rows=False)
        elif hasattr(holder, "to"):
            yield from tensors_of_object(holder)


def _has_more_than_it_maps(value: object) -> bool:
    """Return whether `value` must be searched by its attributes, since a map would miss tensors.

    A map gets a gathered copy of a ragged view, and never a jagged tensor's offsets. Of a
    distribution it gets the arguments, and not what the constructor computed from them.
    """
    return KINDS[type(value)].is_ragged or isinstance(value, Distribution)
