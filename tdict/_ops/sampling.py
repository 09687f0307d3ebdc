"""Drawing rows for training: minibatches, random samples and whole episodes."""

from collections.abc import Iterator

import numpy as np
import torch

from .._arrays.libraries import is_array, to_tensor
from .._tree.admit import as_int, require_rows
from .._tree.errors import locate
from .._tree.kind import describe, expose, has_keys, holds_rows
from .._tree.node import N, Path
from .split import cut
from .take import take


def _draw_on(generator: torch.Generator | None) -> torch.device | str:
    return "cpu" if generator is None else generator.device


def minibatches(
    node: N, size: int, shuffle: bool, drop_last: bool, generator: torch.Generator | None
) -> Iterator[N]:
    count, size = require_rows(node), as_int(size)
    if size < 1:
        raise ValueError(f"the size of a minibatch must be positive, got {size}")
    starts = range(0, count - size + 1 if drop_last else count, size)
    if not shuffle:
        return (take(node, slice(start, min(start + size, count))) for start in starts)
    order = torch.randperm(count, generator=generator, device=_draw_on(generator))
    return (take(node, order[start : start + size]) for start in starts)


def sample_rows(node: N, size: int, replacement: bool, generator: torch.Generator | None) -> N:
    count, size = require_rows(node), as_int(size)
    if size < 0 or (size > count and not (replacement and count)):
        fix = "Add rows first" if replacement else "Ask for fewer, or pass replacement=True"
        raise ValueError(f"cannot sample {size} rows from {count}. {fix}")
    device = _draw_on(generator)
    if replacement:
        return take(node, torch.randint(count or 1, (size,), generator=generator, device=device))
    if size * size < count:
        # A permutation would cost by the batch's size. A repeat in so few draws is unlikely.
        while True:
            rows = torch.randint(count, (size,), generator=generator, device=device)
            if len(set(rows.tolist())) == size:
                return take(node, rows)
    return take(node, torch.randperm(count, generator=generator, device=device)[:size])


def split_episodes(node: N, path: Path, flag_entry: object) -> list[N]:
    count = require_rows(node)
    if len(node._shape) > 1:
        raise ValueError(
            f"expected one batch dimension, got batch size {tuple(node._shape)}. Split each "
            "environment apart: [env.split_episodes(key) for env in batch.unbind(1)]"
        )
    if has_keys(flag_entry) or not holds_rows(flag_entry):
        raise locate(TypeError(f"expected a flag per row, got {describe(flag_entry)}"), *path)
    done = expose(flag_entry)
    flags = to_tensor(done if is_array(done) else np.asarray(done))
    if flags.numel() != count:
        raise locate(ValueError(f"expected one flag per row, got {describe(done)}"), *path)
    ends = [i + 1 for i in flags.reshape(-1).nonzero()[:, 0].tolist()]
    if count and ends[-1:] != [count]:
        ends.append(count)
    return cut(node, [0, *ends])
