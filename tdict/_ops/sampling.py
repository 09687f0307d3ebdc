"""Drawing rows for training: minibatches, random samples and whole episodes."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Final, TypeAlias

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from .._arrays.backend import Ndarray, is_array, is_numeric, to_ndarray, to_tensor
from .._arrays.segments import offsets_of
from .._arrays.torch_private import is_traced
from .._tree.coerce import (
    MAX_OBJECTS,
    as_int,
    as_path,
    as_size,
    check_sizes,
    is_empty_batch,
    require_rows,
)
from .._tree.errors import add_path
from .._tree.node import N, Node, Path
from .._tree.rowmaps import Gather
from .._tree.stored_kind import STORED
from .._tree.values import as_ndarray, describe, has_keys, holds_rows, unwrap
from .._tree.walk import find, move_rows
from .shapes import cut
from .take import take

Random: TypeAlias = "torch.Generator | np.random.Generator | None"


def check_generator(generator: object) -> None:
    """Raise TypeError unless `generator` is None, or a torch or NumPy generator."""
    if not (generator is None or isinstance(generator, (torch.Generator, np.random.Generator))):
        raise TypeError(
            f"generator takes a torch.Generator or a np.random.Generator, got {describe(generator)}"
        )


def _torch_generator(generator: Random) -> torch.Generator | None:
    """Return a torch generator or None. A NumPy generator is used to seed a new one."""
    check_generator(generator)
    if isinstance(generator, np.random.Generator):
        return torch.Generator().manual_seed(int(generator.integers(2**63)))
    return generator


def _device_of(generator: torch.Generator | None) -> torch.device | str:
    return "cpu" if generator is None else generator.device


def minibatches(
    node: N, size: int, shuffle: bool, drop_last: bool, generator: Random, by: object
) -> Iterator[N]:
    """Return an iterator over the first dimension, `size` rows at a time.

    Args:
        node: The batch to go through.
        size: The number of rows in a minibatch, or with `by` the most elements.
        shuffle: Whether to take copies of rows in a random order, and not views in order.
        drop_last: Whether to leave out a last minibatch that is not full.
        generator: The source of the random order.
        by: None, or the key or path of the entry whose elements `size` counts.
    """
    size, generator = as_int(size), _torch_generator(generator)
    if size < 1:
        raise ValueError(f"the size of a minibatch must be positive, got {size}")
    if is_empty_batch(node):
        return iter(())
    count = require_rows(node)
    order = None
    if shuffle:
        order = torch.randperm(count, generator=generator, device=_device_of(generator)).cpu()
    edges: Iterable[int]
    if by is not None:
        lengths = row_lengths(node, as_path(by))
        check_lengths(lengths, size, as_path(by))
        in_order = lengths if order is None else lengths[to_ndarray(order)]
        edges = _edges_by_length(in_order, size, drop_last)
    else:
        edges = range(0, count + 1, size) if drop_last else chain(range(0, count, size), [count])
    if order is None:
        return (take(node, slice(start, stop)) for start, stop in pairwise(edges))
    return _gather_each(node, order, edges)


def _gather_each(node: N, order: Tensor, edges: Iterable[int]) -> Iterator[N]:
    """Yield a copy of the rows of `order` between each two `edges`, as `node` has them by then."""
    shape, host = node._shape, None if is_compiling() or is_traced() else order.numpy()
    for start, stop in pairwise(edges):
        if host is None or node._shape != shape:
            yield take(node, order[start:stop])
        else:
            yield move_rows(node, Gather(shape, host[start:stop], trusted=True))


def row_lengths(node: Node, path: Path) -> Ndarray:
    """Return the number of elements in each row of the entry at `path`."""
    return entry_lengths(find(node, path), find(node, path[:-1])._shape, path)


def entry_lengths(value: object, shape: Size, path: Path) -> Ndarray:
    """Do as `row_lengths` does, for the stored `value` at `path` in a node of this `shape`."""
    lengths = None if isinstance(value, Node) else STORED[type(value)].lengths(value, shape)
    if lengths is None:
        message = f"expected rows that have a length, got {describe(value)}. Name a sequence"
        raise add_path(TypeError(message), *path)
    return np.asarray(lengths.sum(tuple(range(1, lengths.ndim))))


def check_lengths(lengths: Ndarray, size: int, path: Path, first_row: int = 0) -> None:
    """Raise if a row is too long for a minibatch. `lengths` are those from `first_row` on."""
    if lengths.max(initial=0) > size:
        message = (
            f"row {first_row + lengths.argmax()} has {lengths.max()} elements, and a minibatch "
            f"holds {size}. Raise the size, or cut or leave out such rows"
        )
        raise add_path(ValueError(message), *path)


def _edges_by_length(lengths: Ndarray, size: int, drop_last: bool) -> list[int]:
    """Return the edges of consecutive runs of rows, each as long as `size` elements allow."""
    offsets, edges = offsets_of(lengths), [0]
    while edges[-1] < len(lengths):
        reach = offsets[edges[-1]] + min(size, offsets[-1])
        edges.append(int(offsets.searchsorted(reach, "right")) - 1)
    if not (drop_last and len(lengths)):
        return edges
    # Few runs reach `size` exactly. The last is full if another is no fuller, or no row would fit.
    totals = np.diff(offsets[edges]).tolist()
    shortest = int(lengths[lengths > 0].min()) if lengths.any() else 0
    is_short = totals[-1] < min(totals[:-1], default=size) and totals[-1] + shortest <= size
    return edges[:-1] if is_short else edges


def sample_rows(node: N, size: int, replacement: bool, generator: Random) -> N:
    """Return a copy of `size` rows of the first dimension, drawn uniformly."""
    count, size, generator = require_rows(node), as_int(size), _torch_generator(generator)
    check_sizes("n, the number of rows,", [size])
    if size < 0 or (size > count and not (replacement and count)):
        fix = "Add rows first" if replacement else "Ask for fewer, or pass replacement=True"
        raise ValueError(f"cannot sample {size} rows from {count}. {fix}")
    device = _device_of(generator)
    if replacement:
        return take(node, torch.randint(count or 1, (size,), generator=generator, device=device))
    if size * size < count:
        # A permutation takes time in proportion to `count`, and so few draws seldom repeat a row.
        while True:
            rows = torch.randint(count, (size,), generator=generator, device=device)
            if len(set(rows.tolist())) == size:
                return take(node, rows)
    return take(node, torch.randperm(count, generator=generator, device=device)[:size])


def split_episodes(node: N, path: Path) -> list[N]:
    """Return views that each end at a row whose flag at `path` is true, and then any tail."""
    flag_entry, count = find(node, path), require_rows(node)
    if len(node._shape) > 1:
        raise ValueError(
            f"expected one batch dimension, got batch size {tuple(node._shape)}. Split each "
            "environment apart: [env.split_episodes(key) for env in batch.unbind(1)]"
        )
    if has_keys(flag_entry) or not holds_rows(flag_entry):
        raise add_path(TypeError(f"expected a flag per row, got {describe(flag_entry)}"), *path)
    done = unwrap(flag_entry)
    flags = to_tensor(done if is_array(done) else as_ndarray(done))
    if flags.numel() != count:
        raise add_path(ValueError(f"expected one flag per row, got {describe(done)}"), *path)
    ends = [i + 1 for i in flags.reshape(-1).nonzero()[:, 0].tolist()]
    return cut(node, sorted({0, *ends, count}))


# Dividing rows into parts of nearly equal total length, as for the ranks of a training step.

# After the greedy pass, rows are swapped at most this many times for each part.
_SWAPS_PER_PART: Final = 8
# The heaviest part looks for a swap in this many of the lightest.
_PARTNERS: Final = 8


def balance_rows(node: Node, count: int, by: Path, equal_rows: bool) -> list[Tensor]:
    """Return the row numbers of `count` parts, each in ascending order."""
    count = as_size(count, "n, the number of parts,", 1, MAX_OBJECTS)
    require_rows(node)
    lengths = row_lengths(node, by)
    if is_numeric(find(node, by)):
        message = (
            "this entry is dense, so all rows are equally long. To count without the padding, call "
            "to_ragged(mask=...) first. For equal numbers of rows, use chunk"
        )
        raise add_path(TypeError(message), *by)
    parts = _longest_first(lengths, count, equal_rows)
    totals = np.array([lengths[part].sum() for part in parts])
    for _ in range(_SWAPS_PER_PART * count):
        heavy, *others = (-totals).argsort(kind="stable").tolist()
        lightest = reversed(others[-_PARTNERS:])
        if not any(_swap(lengths, parts, totals, heavy, light) for light in lightest):
            break
    return [torch.from_numpy(np.sort(part)) for part in parts]


def _longest_first(lengths: Ndarray, count: int, equal_rows: bool) -> list[Ndarray]:
    """Give each row, from the longest on, to the lightest part.

    With `equal_rows`, only the parts with the fewest rows may take it.
    """
    parts: list[list[int]] = [[] for _ in range(count)]
    heap = [(0, 0, 0, i) for i in range(count)]
    order = (-lengths).argsort(kind="stable")
    for row, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        _, total, rows, i = heap[0]
        parts[i].append(row)
        heapq.heapreplace(heap, (rows + 1 if equal_rows else 0, total + length, rows + 1, i))
    return [np.array(part, np.int64) for part in parts]


def _swap(lengths: Ndarray, parts: list[Ndarray], totals: Ndarray, heavy: int, light: int) -> bool:
    """Swap the two rows that bring two parts closest together. Return False if none helps."""
    gap, ours, theirs = totals[heavy] - totals[light], parts[heavy], parts[light]
    if gap < 2 or not len(theirs):
        return False
    theirs[:] = theirs[lengths[theirs].argsort(kind="stable")]
    above = lengths[theirs].searchsorted(lengths[ours] - gap / 2)
    partners = np.stack([above - 1, above]).clip(0, len(theirs) - 1)
    moved = lengths[ours] - lengths[theirs[partners]]
    side, i = np.unravel_index(abs(gap - 2 * moved).argmin(), moved.shape)
    if not 0 < moved[side, i] < gap:
        return False
    j = partners[side, i]
    ours[i], theirs[j] = theirs[j], ours[i]
    totals[heavy] -= moved[side, i]
    totals[light] += moved[side, i]
    return True
