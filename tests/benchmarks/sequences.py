"""Editing ragged rows as sequences. A row has 8 to 128 tokens."""

import time
import tracemalloc

import awkward as ak
import numpy as np
import torch

from tdict import Ragged

from .ragged import AWKWARD, element_indices
from .scale import show_bytes
from .timing import BY_HAND, OURS, Job, show_time, table

LOOP = "a loop over tensors"


def tokens(rows):
    lengths = torch.randint(8, 129, (rows,))
    return Ragged.from_lengths(torch.randint(30_000, (int(lengths.sum()),)), lengths)


def as_awkward(rows):
    return ak.unflatten(rows.values.numpy(), rows.lengths.numpy())


def checked(name, contenders):
    """Return the job, once every contender has given the same rows."""
    expected = contenders[OURS]().tolist()
    assert contenders[AWKWARD]().tolist() == expected
    assert [row.tolist() for row in contenders[LOOP]()] == expected
    values, lengths = contenders[BY_HAND]()
    assert Ragged.from_lengths(values, lengths).tolist() == expected
    return Job(name, contenders)


def _join(a, b):
    awkward, lists = [as_awkward(a), as_awkward(b)], [list(a), list(b)]
    values, lengths = [x.values.numpy() for x in (a, b)], [x.lengths.numpy() for x in (a, b)]

    def by_hand():
        is_first = np.tile([True, False], len(a)).repeat(np.stack(lengths, 1).ravel())
        joined = np.empty(len(is_first), np.int64)
        joined[is_first], joined[~is_first] = values
        return torch.from_numpy(joined), lengths[0] + lengths[1]

    contenders = {
        OURS: lambda: Ragged.cat([a, b], dim=1),
        AWKWARD: lambda: ak.concatenate(awkward, axis=1),
        LOOP: lambda: [torch.cat(pair) for pair in zip(*lists, strict=True)],
        BY_HAND: by_hand,
    }
    return checked("join two entries row by row", contenders)


def _slices(a):
    rows, lengths, values = list(a), a.lengths.numpy(), a.values.numpy()
    start, offsets = a.lengths // 3, a.offsets.numpy()
    starts, content = start.numpy(), ak.contents.NumpyArray(values)

    def awkward():  # its indexing has no bounds per row, and making the layout is the fastest way
        bounds = ak.index.Index64(offsets[:-1] + starts), ak.index.Index64(offsets[1:])
        return ak.Array(ak.contents.ListArray(*bounds, content))

    def by_hand():
        kept = lengths - starts
        return torch.from_numpy(values.take(element_indices(offsets[:-1] + starts, kept))), kept

    def loop():
        return [row[i:] for row, i in zip(rows, start.tolist(), strict=True)]

    views = {OURS: lambda: a.slice_rows(start), AWKWARD: awkward, LOOP: loop, BY_HAND: by_hand}
    yield checked("slice by per-row bounds", views)
    copies = {
        OURS: lambda: a.slice_rows(start).values,
        AWKWARD: lambda: ak.to_numpy(ak.flatten(awkward())),
        LOOP: lambda: torch.cat(loop()),
        BY_HAND: lambda: by_hand()[0],
    }
    assert all(make().tolist() == copies[OURS]().tolist() for make in copies.values())
    yield Job("the same, and read the values back to back", copies)


def jobs():
    a, b = tokens(1024), tokens(1024)
    yield _join(a, b)
    yield from _slices(a)


def _cost(function):
    """Return the best time of three calls, and the peak of NumPy's memory, which holds results."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{show_time(min(times))}, {show_bytes(peak)}"


def scale():
    def row(count):
        a, b = tokens(count), tokens(count)
        start = a.lengths // 3
        costs = _cost(lambda: Ragged.cat([a, b], dim=1)), _cost(lambda: a.slice_rows(start))
        return [f"{count:,}", *costs]

    return table(["Rows", "Join", "Slice"], map(row, (10_000, 100_000, 1_000_000)))
