"""What tdict asks of MPS. The device is mocked: the calls are recorded, and run on the host."""

import numpy as np
import pytest
import torch

from tdict import NestedBatch, Ragged
from tdict.data._replay import ring


@pytest.fixture
def queued(monkeypatch):
    """For each copy to MPS, whether it was non-blocking."""
    flags, to = [], torch.Tensor.to

    def record(tensor, *args, copy=False, **options):
        args = args[:3] if len(args) == 4 else args
        device, _, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
        if device is None or device.type != "mps":
            return to(tensor, *args, **options)
        flags.append(non_blocking)
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "to", record)
    return flags


def test_copies_to_mps_block(queued):
    rows = Ragged([[1], [2, 3], [4]])[::2]
    NestedBatch(x=np.ones(2, "f4")[::-1], ids=rows).to("mps", non_blocking=True)
    rows.to("mps", non_blocking=True)
    rows.to(torch.device("mps"), torch.float32, True)
    assert queued == [False] * 4


def test_float64_names_the_fix(queued):
    batch = NestedBatch(reward=np.ones(2))
    with pytest.raises(TypeError, match=r"'reward'.*dtype=torch.float32"):
        batch.to("mps")
    batch.to("mps", dtype=torch.float32)
    assert len(queued) == 1


def test_an_mps_generator_draws_without_float64(monkeypatch):
    class OnMps(torch.Generator):
        device = torch.device("mps")

    def on_host(draw):
        def call(*args, device, **options):
            assert options.get("dtype") is not torch.float64
            return draw(*args, **options)

        return call

    monkeypatch.setattr(torch, "rand", on_host(torch.rand))
    monkeypatch.setattr(torch, "randint", on_host(torch.randint))
    generator = OnMps()
    first, second = (ring.integers(generator, 10, 1000).tolist() for _ in range(2))
    assert set(first) == set(range(10)) and first != second
    assert ring.integers(OnMps(), 10, 1000).tolist() == first
