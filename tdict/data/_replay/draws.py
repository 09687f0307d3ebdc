"""Random numbers on the host, from a torch or a NumPy generator."""

import numpy as np
import torch

from ..._arrays.backend import Ndarray
from ..._ops.sampling import Random, check_generator


def integers(generator: Random, high: int, count: int) -> Ndarray:
    """Return `count` integers, drawn uniformly from 0 to `high - 1`."""
    # torch.randint takes 32 random bits modulo `high`, which favours low numbers in a large buffer.
    return (fractions(generator, count) * high).astype(np.int64)


def fractions(generator: Random, count: int) -> Ndarray:
    """Return `count` floats, drawn uniformly from 0 up to but not including 1."""
    if generator is None:
        return torch.rand(count, dtype=torch.float64, device="cpu").numpy()
    if isinstance(generator, np.random.Generator):
        return generator.random(count)
    check_generator(generator)
    device = generator.device
    if device.type == "mps":  # it has no float64, so it only seeds a generator on the host
        seed = torch.randint(2**31, (2,), generator=generator, device=device)
        return np.random.default_rng(seed.tolist()).random(count)
    drawn = torch.rand(count, generator=generator, dtype=torch.float64, device=device)
    return drawn.numpy(force=True)
