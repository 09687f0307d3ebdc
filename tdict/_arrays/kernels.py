"""The inner loops, in plain NumPy. Each is the specification of its twin in `_kernels.c`.

The twins replace these functions if the extension was built. Both give the same results. A kernel
allocates no result, but fills the contiguous arrays that it is given. Indices are flat `int64`
arrays, and no array holds objects.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, Final

import numpy as np

from .backend import Ndarray
from .dtypes import FLOAT32_LIMIT

NUMBER_TYPES: Final = frozenset(
    [np.ndarray, bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")]
)
_FLOAT32: Final = np.dtype(np.float32)
_NARROWED: Final = (np.dtype(np.float64), np.dtype(np.int64))
# An index of every element is faster than a slice for each row, up to this mean length and total.
_SHORT_ROW: Final = 128
_MOST_INDEXED: Final = 1 << 22


def pack_step(places: dict[str, memoryview | None], step: dict[str, Any]) -> list[str]:
    """Copy each value of `step` that surely fits to its place, and return the other keys.

    A value fits if it has its place's shape and dtype. Python's numbers count as 64 bits. A
    `float32` place also takes `float64` and `int64` values below `FLOAT32_LIMIT`. Raise KeyError
    unless both dicts have the same keys.
    """
    if places.keys() != step.keys():
        raise KeyError("the step has other keys")
    left = []
    for key, place in places.items():
        if place is not None and _fits(value := step[key], target := place.obj):
            target[...] = value  # type: ignore[index]
        else:
            left.append(key)
    return left


def _fits(value: object, target: Any) -> bool:
    if type(value) not in NUMBER_TYPES or (source := np.asarray(value)).shape != target.shape:
        return False
    if target.dtype is not _FLOAT32 or source.dtype not in _NARROWED:
        return source.dtype == target.dtype and (type(value) is not int or source.dtype.kind == "i")
    is_small = source.dtype.kind == "f" and np.vdot(source, source) < FLOAT32_LIMIT**2  # a shortcut
    return bool(is_small or not (np.fabs(source) >= FLOAT32_LIMIT).any())


def gather_records(
    records: Ndarray, slots: Ndarray, starts: Sequence[int], fields: Sequence[Ndarray]
) -> None:
    """Fill `fields` from the rows of bytes `records[slots]`. They begin at `starts` in a row."""
    rows = records.take(slots, 0)
    for start, field in zip(starts, fields if len(slots) else (), strict=False):
        item = f"V{field.nbytes // len(slots)}"  # NumPy copies an opaque item whole
        field.reshape(-1).view(item)[:] = np.ndarray(
            len(slots), item, rows, start, rows.strides[:1]
        )


# A sum tree is a float64 array whose size is a power of two. Its second half has each slot's
# weight. Node `i` of the first half is the sum of nodes `2 * i` and `2 * i + 1`, so 1 is the root.


def set_weights(tree: Ndarray, slots: Ndarray, weights: Ndarray) -> None:
    """Set the weights of `slots`, in order. Add up their ancestors anew, so that no sum drifts."""
    nodes = slots + len(tree) // 2
    tree[nodes] = weights
    for _ in range(len(tree).bit_length() - 2):
        sums = tree[nodes] + tree[nodes ^ 1]
        nodes >>= 1
        tree[nodes] = sums


def find_slots(tree: Ndarray, targets: Ndarray, slots: Ndarray) -> None:
    """Fill `slots` with the slot in which the running sum of the weights passes each target."""
    nodes, lefts, rights = np.ones(len(targets), np.int64), tree[::2], tree[1::2]
    for _ in range(len(tree).bit_length() - 2):
        left = lefts[nodes]
        has_right = rights[nodes] > 0  # rounding must not lead to an empty slot
        goes_right = (targets >= left) & has_right
        targets = targets - left * goes_right
        nodes += nodes + goes_right
    slots[:] = nodes - len(tree) // 2


def are_outside(starts: Ndarray, stops: Ndarray, size: Ndarray | int) -> Ndarray:
    """Return whether each row breaks the rule `0 <= start <= stop <= size`."""
    return np.asarray((starts < 0) | (starts > stops) | (stops > size))


def measure_rows(starts: Ndarray, stops: Ndarray, size: int, offsets: Ndarray) -> int:
    """Fill `offsets` with 0 and the running sum of the rows' lengths, and return their total.

    Return -1 if a row is outside an array of `size` elements.
    """
    if np.count_nonzero(are_outside(starts, stops, size)):
        return -1
    offsets[0], offsets[1:] = 0, (stops - starts).cumsum()
    return int(offsets[-1])


def pack_rows(source: Ndarray, starts: Ndarray, stops: Ndarray, out: Ndarray) -> None:
    """Fill `out` with the rows `source[start:stop]`, back to back."""
    lengths = stops - starts
    if len(out) <= min(_SHORT_ROW * len(starts), _MOST_INDEXED):
        shifts = stops - lengths.cumsum()
        index = shifts.repeat(lengths)
        index += np.arange(len(out))
        source.take(index, 0, out, "clip")
    else:
        data, size = source.reshape(-1).view(np.uint8).data, source[:1].nbytes
        spans = zip((starts * size).tolist(), (stops * size).tolist(), strict=True)
        rows = b"".join([data[start:stop] for start, stop in spans])
        out.reshape(-1)[:] = np.frombuffer(rows, out.dtype)


def sequence_mask(lengths: Ndarray, width: int, left: bool) -> Ndarray:
    """Return a mask of shape `(*lengths.shape, width)` that is true on data."""
    # Each row is a window onto a run of ones beside a run of zeros, so it is copied, not computed.
    runs = bytes(width) + b"\1" * width if left else b"\1" * width + bytes(width)
    windows: Ndarray = np.ndarray((width + 1, width), bool, runs, 0, (1, 1))
    return windows[lengths if left else width - lengths]


def pad_rows(
    source: Ndarray, starts: Ndarray, stops: Ndarray, fill: Ndarray, left: bool, out: Ndarray
) -> None:
    """Put `source[starts[i]:stops[i]]` in `out[i]`, with the scalar `fill` on its right or left."""
    lengths = stops - starts
    if len(starts) and np.array_equal(starts[1:], stops[:-1]):
        packed = source[starts[0] : stops[-1]]
    else:
        packed = np.empty((lengths.sum(), *source.shape[1:]), source.dtype)
        pack_rows(source, starts, stops, packed)
    out[...] = fill
    is_data = sequence_mask(lengths, out.shape[1], left).reshape(-1)
    out.reshape(len(is_data), *source.shape[1:])[is_data] = packed


IS_COMPILED = False
with suppress(ImportError):
    if os.environ.get("TDICT_NO_EXTENSION") != "1":
        _twins = import_module("._kernels", __package__)
        _twins.set_number_types(NUMBER_TYPES)
        globals().update({k: v for k, v in vars(_twins).items() if k[0] != "_"}, IS_COMPILED=True)
