"""The inner loops, in plain NumPy. Each is the specification of its twin in `_kernels.c`.

The twins replace these functions if the extension was built. Both give the same results. A kernel
allocates no result, but fills the contiguous arrays that it is given. Indices are flat `int64`
arrays, and no array holds objects.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, Final, cast

import numpy as np

from .backend import Ndarray
from .dtypes import FLOAT32_LIMIT

NUMBER_TYPES: Final = frozenset(
    [np.ndarray, bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")]
)
_NARROWED: Final = (np.dtype(np.float64), np.dtype(np.int64))


def pack_step(places: dict[str, memoryview | None], step: dict[str, Any]) -> list[str]:
    """Copy each value of `step` that surely fits to its place, and return the other keys.

    A value fits if it has its place's shape and dtype. A `float32` place also takes `float64` and
    `int64` values below `FLOAT32_LIMIT`. Raise KeyError unless both dicts have the same keys.
    """
    if places.keys() != step.keys():
        raise KeyError("the step has other keys")
    left = []
    for key, place in places.items():
        if place is not None and type(step[key]) in NUMBER_TYPES:
            source, target = np.asarray(step[key]), cast(Ndarray, place.obj)
            narrows = target.dtype == np.float32 and source.dtype in _NARROWED
            if source.shape == target.shape and (
                not np.count_nonzero(np.fabs(source) >= FLOAT32_LIMIT)
                if narrows
                else source.dtype == target.dtype
            ):
                target[...] = source
                continue
        left.append(key)
    return left


def gather_records(
    records: Ndarray, slots: Ndarray, starts: Sequence[int], fields: Sequence[Ndarray]
) -> None:
    """Fill `fields` from the rows of bytes `records[slots]`. They begin at `starts` in a row."""
    rows = records.take(slots, 0)
    for start, field in zip(starts, fields if len(slots) else (), strict=False):
        target = field.reshape(len(slots), -1).view(np.uint8)
        target[...] = rows[:, start : start + target.shape[1]]


# A sum tree is a float64 array whose size is a power of two. Its second half has each slot's
# weight. Node `i` of the first half is the sum of nodes `2 * i` and `2 * i + 1`, so 1 is the root.


def set_weights(tree: Ndarray, slots: Ndarray, weights: Ndarray) -> None:
    """Set the weights of `slots`, in order. Add up their ancestors anew, so that no sum drifts."""
    nodes, lefts, rights = slots + len(tree) // 2, tree[::2], tree[1::2]
    tree[nodes] = weights
    for _ in range(len(tree).bit_length() - 2):
        nodes >>= 1
        tree[nodes] = lefts[nodes] + rights[nodes]


def find_slots(tree: Ndarray, targets: Ndarray, slots: Ndarray) -> None:
    """Fill `slots` with the slot in which the running sum of the weights passes each target."""
    nodes, lefts, rights = np.ones(len(targets), np.int64), tree[::2], tree[1::2]
    for _ in range(len(tree).bit_length() - 2):
        left = lefts[nodes]
        goes_right = (targets >= left) & (
            rights[nodes] > 0
        )  # rounding must not reach an empty slot
        targets = targets - left * goes_right
        nodes = 2 * nodes + goes_right
    slots[:] = nodes - len(tree) // 2


def are_outside(starts: Ndarray, stops: Ndarray, size: Ndarray | int) -> Ndarray:
    """Return whether each row breaks the rule `0 <= start <= stop <= size`."""
    return np.asarray((starts < 0) | (starts > stops) | (stops > size))


def measure_rows(starts: Ndarray, stops: Ndarray, size: int, offsets: Ndarray) -> int:
    """Fill `offsets` with 0 and the running sum of the rows' lengths, and return the longest.

    Return -1 if a row is outside an array of `size` elements.
    """
    if np.count_nonzero(are_outside(starts, stops, size)):
        return -1
    offsets[0], offsets[1:] = 0, (stops - starts).cumsum()
    return int((stops - starts).max(initial=0))


def pack_rows(source: Ndarray, starts: Ndarray, stops: Ndarray, out: Ndarray) -> None:
    """Fill `out` with the rows `source[start:stop]`, back to back."""
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    np.concatenate([source[:0], *[source[start:stop] for start, stop in spans]], out=out)


def pad_rows(
    source: Ndarray, starts: Ndarray, stops: Ndarray, fill: Ndarray, left: bool, out: Ndarray
) -> None:
    """Put `source[starts[i]:stops[i]]` in `out[i]`, with the scalar `fill` on its right or left."""
    lengths, places = (stops - starts)[:, None], np.arange(out.shape[1])
    packed = np.empty((lengths.sum(), *source.shape[1:]), source.dtype)
    pack_rows(source, starts, stops, packed)
    out[...] = fill
    out[(places[::-1] if left else places) < lengths] = packed


IS_COMPILED = False
with suppress(ImportError):
    if not os.environ.get("TDICT_NO_EXTENSION"):
        _twins = import_module("._kernels", __package__)
        _twins.set_number_types(NUMBER_TYPES)
        globals().update({k: v for k, v in vars(_twins).items() if k[0] != "_"}, IS_COMPILED=True)
