"""Masks that tell data from padding. `left` says that the padding comes before the data."""

from collections.abc import Sequence

import numpy as np

from ..._arrays.backend import Ndarray


def sequence_mask(lengths: Ndarray, width: int, left: bool) -> Ndarray:
    """Return a mask of shape `(*lengths.shape, width)` that is true on data."""
    # Each row is a window onto a run of ones beside a run of zeros, so it is copied, not computed.
    runs = bytes(width) + b"\1" * width if left else b"\1" * width + bytes(width)
    windows: Ndarray = np.ndarray((width + 1, width), bool, runs, 0, (1, 1))
    return windows[lengths if left else width - lengths]


def nested_mask(lengths_by_depth: list[Ndarray], sizes: Sequence[int], left: bool) -> Ndarray:
    """Return a mask that is true on the data of nested lists that are padded to `sizes`."""
    is_data = sequence_mask(lengths_by_depth[0], sizes[0], left)
    for lengths, size in zip(lengths_by_depth[1:], sizes[1:], strict=False):
        deeper = np.zeros((*is_data.shape, size), bool)
        deeper[is_data] = sequence_mask(lengths, size, left)
        is_data = deeper
    return is_data
