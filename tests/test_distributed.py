"""Starting ranks is slow, so each test runs many checks on one set of them."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tdict import Const, NestedBatch
from tdict._storage.collectives import wire_device

from .oracle import EVERYTHING, arrays_of, assert_rows, assert_same, everything, numbers
from .ranks import run_on_ranks
from .typed_classes import Info, Step, step


def check_moves(rank, count):
    source = count - 1
    whole = NestedBatch.broadcast(everything(3, 2) if rank == source else None, source)
    assert_rows(whole, EVERYTHING, numbers(3, 2))
    for rows in (7, 1, 0):
        share = NestedBatch.scatter(everything(rows) if rank == 0 else None)
        assert_rows(share, EVERYTHING, numbers(rows).tensor_split(count)[rank])
        assert_rows(share.all_gather(), EVERYTHING, numbers(rows))
    assert_rows(
        (everything(2) if rank == 1 else NestedBatch()).all_gather(), EVERYTHING, numbers(2)
    )
    assert NestedBatch(n=rank).all_gather()["n"].tolist() == list(range(count))
    if rank == 0:
        everything(2).send(1)
    elif rank == 1:
        assert_rows(NestedBatch.recv(0), EVERYTHING, numbers(2))
    mixed = NestedBatch.broadcast(NestedBatch(image=torch.ones(3, 50_000), y=torch.ones(3)), source)
    assert mixed["y"].untyped_storage().nbytes() == 12
    assert all(a.data_ptr() % 64 == 0 for a in arrays_of(whole) if torch.is_tensor(a))
    typed = Step.broadcast(step(2).to_dict() if rank == 0 else None).all_gather()
    assert (type(typed), type(typed.info), typed.batch_size) == (Step, Info, (2 * count,))


def check_reductions(rank, count):
    entries = {
        "x": torch.full((2,), rank).bfloat16(),
        "a": np.array([rank], "i4"),
        "n": rank,
        "flag": rank == 0,
    }
    batch = NestedBatch(dict(reversed(entries.items())) if rank else entries, k=Const("k"))
    total = sum(range(count))
    summed = batch.all_reduce()
    assert_same(summed["x"], torch.full((2,), total).bfloat16())
    assert_same(summed["a"], np.array([total], "i4"))
    assert (summed["n"], summed["flag"], summed["k"], batch["x"][0]) == (total, 1, "k", rank)
    assert batch.all_reduce("mean")["n"] == total / count
    assert (batch.all_reduce("max")["n"], batch.all_reduce("min")["flag"]) == (count - 1, False)


def check_groups(rank, count):
    group = dist.new_group([count - 2, count - 1])
    if rank < count - 2:
        with pytest.raises(ValueError, match="not in the group"):
            everything(1).all_gather(group=group)
        return
    share = NestedBatch.scatter(
        everything(2) if rank == count - 1 else None, count - 1, group=group
    )
    assert share["names"] == [f"n{rank - count + 2}"]
    assert share.all_gather(group=group) == NestedBatch.broadcast(
        everything(2), count - 1, group=group
    )
    assert share.select("int64").all_reduce(group=group)["int64"] == 1


def check_that_all_ranks_raise(rank, count):
    usual = {"x": torch.zeros(2), "k": Const(1)}
    changes = [
        {"y": torch.zeros(2)},
        {"x": torch.zeros(2).double()},
        {"x": torch.zeros(2, 1)},
        {"k": Const(2)},
    ]
    for change in changes:
        batch = NestedBatch(usual | change if rank == 1 else usual)
        for collective in (batch.all_gather, batch.all_reduce):
            with pytest.raises(ValueError, match=f"'{next(iter(change))}'"):
                collective()
    with pytest.raises(ValueError, match="op='max'"):
        NestedBatch(usual).all_reduce("max" if rank else "sum")
    with pytest.raises(TypeError, match=r"on rank 1.*'names'"):
        NestedBatch(usual, names=["a", "b"] if rank == 1 else None).all_reduce()
    with pytest.raises(TypeError, match="on rank 0"):
        NestedBatch.broadcast(NestedBatch(f=lambda: 0) if rank == 0 else None)
    with pytest.raises(TypeError, match="on rank 0"):
        NestedBatch.broadcast(None)
    with pytest.raises(ValueError, match="needs rows"):
        NestedBatch.scatter(NestedBatch(x=1))
    with pytest.raises(ValueError, match="does not fit"):
        NestedBatch(x=torch.tensor([200], dtype=torch.uint8)).all_reduce()


def check_message_counts(rank, count):
    def messages(leaves):
        batch = NestedBatch({str(i): torch.zeros(4) for i in range(leaves)})
        names = ("broadcast", "scatter", "all_gather", "all_reduce")
        spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
        with mock.patch.multiple(dist, **spies):
            NestedBatch.scatter(NestedBatch.broadcast(batch)).all_gather().all_reduce()
        return sum(spy.call_count for spy in spies.values())

    assert messages(1) == messages(50) == 9


def check_collectives(rank, count):
    for check in (
        check_moves,
        check_reductions,
        check_groups,
        check_that_all_ranks_raise,
        check_message_counts,
    ):
        check(rank, count)


@pytest.mark.parametrize("count", [2, 3])
def test_collectives(count, tmp_path):
    run_on_ranks(check_collectives, count, tmp_path)


class Net(nn.Module):
    def __init__(self, wrap, has_unused):
        super().__init__()
        torch.manual_seed(0)
        self.wrap, self.layer = wrap, nn.Linear(4, 1)
        self.unused = nn.Linear(1, 1) if has_unused else None

    def forward(self, batch):
        return self.wrap(cost=self.layer(batch["obs"])[:, 0] - batch["reward"])


def gradients(rank, wrap, **options):
    net = Net(wrap, options.get("find_unused_parameters"))
    model = nn.parallel.DistributedDataParallel(net, **options)
    torch.manual_seed(rank)
    for _ in range(3):
        model.zero_grad()
        batch = step(4)
        model(batch.to_dict() if wrap is dict else batch)["cost"].square().sum().backward()
    return net.layer.weight.grad


def check_ddp(rank, count):
    for options in ({}, {"static_graph": True}, {"find_unused_parameters": True}):
        for cls in (NestedBatch, Info):
            assert_same(gradients(rank, cls, **options), gradients(rank, dict, **options))


def test_ddp(tmp_path):
    run_on_ranks(check_ddp, 2, tmp_path)


@pytest.mark.parametrize("backend", ["gloo", "mpi", "cpu:gloo", "cpu:gloo,cuda:gloo", "unheard of"])
def test_buffers_go_on_the_host_if_the_backend_takes_them_there(backend):
    assert wire_device(backend) == torch.device("cpu")


@pytest.mark.parametrize("backend", ["xccl", "xpu:xccl"])
def test_other_backends_get_them_on_their_own_device(backend, monkeypatch):
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 3)
    assert wire_device(backend) == torch.device("xpu", 3)
