"""Starting ranks is slow, so each test runs many checks on one set of them."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tdict import Const, NestedBatch, Ragged
from tdict._storage.collectives import wire_device

from ..docs.test_docs import ROOT, blocks
from ..support.oracle import EVERYTHING, arrays_of, assert_rows, assert_same, everything, numbers
from ..support.ranks import run_on_ranks
from ..support.typed_classes import Info, Step, step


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
    large = NestedBatch(n=1700000001, narrow=torch.tensor(1700000001).int(), a=np.int32(2**24 + 1))
    assert [mean.item() for mean in large.all_reduce("mean").values()] == [1700000001] * 2 + [
        2**24 + 1
    ]
    halves = NestedBatch(x=torch.full((1,), 60000).half(), a=np.full(1, 60000, "f2")).all_reduce()
    assert halves["x"].item() == halves["a"].item() == 60000 * count
    assert (
        NestedBatch(t=0.5 if rank else 1767225600.25).all_reduce("max")["t"].item() == 1767225600.25
    )
    assert (batch.all_reduce("max")["n"], batch.all_reduce("min")["flag"]) == (count - 1, False)


def without_data():
    """What a rank may hold when it got no data. Their keys and dtypes are only guesses."""
    return [
        NestedBatch(),
        NestedBatch(batch_size=(0,)),
        NestedBatch(x=[], names=[]),
        NestedBatch(x=torch.tensor([]), other=np.array([])),
        NestedBatch(x=Ragged([]), k=Const("another")),
        NestedBatch(x=torch.zeros(0, 3, dtype=torch.int64)),
    ]


def check_empty_inputs(rank, count):
    rows = NestedBatch(x=torch.full((2, 3), rank + 1), a=np.full(2, -1.0 - rank), k=Const("k"))
    for number, empty in enumerate(without_data()):
        assert NestedBatch.broadcast(empty if rank == 0 else None) == empty
        share = NestedBatch.scatter(empty if rank == 0 else None)
        assert (share.batch_size, list(share)) == ((0,), list(empty))
        assert (empty.all_gather().batch_size, list(empty.all_gather())) == ((0,), list(empty))
        assert empty.all_reduce() == empty
        idle = number % count
        values = np.array([r + 1 for r in range(count) if r != idle])
        mine = empty if rank == idle else rows
        gathered = mine.all_gather()
        assert_same(gathered["x"], torch.tensor(values.repeat(6).reshape(-1, 3)))
        assert (list(gathered), gathered["k"]) == (["x", "a", "k"], "k")
        sample = empty if rank == idle else NestedBatch(n=rank + 1)
        assert sample.all_gather()["n"].tolist() == values.tolist()
        for op in ("sum", "mean", "min", "max"):
            reduced = mine.all_reduce(op)
            assert reduced["x"].tolist() == [[getattr(values, op)()] * 3] * 2
            assert_same(reduced["a"], np.full(2, getattr(-1.0 * values, op)()))
            assert sample.all_reduce(op)["n"] == getattr(values, op)()
    recipe = {}
    exec(blocks(ROOT / "docs/concepts/processes.md", "python")[0], recipe)
    shard = NestedBatch(x=torch.full((rank, 3), rank), a=np.full(rank, rank))
    mean = np.arange(count).repeat(range(count)).mean()
    for empty in (shard[:0], *without_data()[1:]):
        found = recipe["mean_of_all_rows"](shard if rank else empty)
        assert [*found["x"].tolist(), found["a"]] == pytest.approx([mean] * 4)
    nothing = (rows[:0] if rank == 1 else NestedBatch(x=[])).all_gather()
    assert nothing == rows[:0]
    assert rows[:0].all_reduce("mean")["x"].dtype == torch.float64
    info = Info(cost=torch.ones(2))
    total = (info if rank else info[:0]).all_reduce()
    assert (type(total), total.cost.tolist()) == (Info, [count - 1] * 2)
    with pytest.raises(ValueError, match="op='max'"):
        (rows if rank else NestedBatch()).all_reduce("max" if rank else "sum")


def check_extreme_values(rank, count):
    for wrap in (np.asarray, torch.from_numpy):

        def reduced(first, others, dtype, op, wrap=wrap):
            batch = NestedBatch(x=wrap(np.array(others if rank else first, dtype)))
            return batch.all_reduce(op)["x"].tolist()

        top = 2**64 - 1
        assert reduced([top, 1], [1, 2**63], "u8", "max") == [top, 2**63]
        assert reduced([top, 1], [1, 2**63], "u8", "min") == [1, 1]
        assert reduced([2**63 + 2**32 - 1], [1], "u8", "sum") == [2**63 + 2**32 + count - 2]
        assert reduced([-(2**63), -1], [1, -1], "i8", "sum") == [count - 1 - 2**63, -count]
        assert reduced([top], [top], "u8", "mean") == [2.0**64]
        assert reduced([2**62, -3], [2**62, -3], "i8", "mean") == [2.0**62, -3]
        for first, others, dtype in ((top, 1, "u8"), (2**63 - 1, 1, "i8"), (-(2**63), -1, "i8")):
            with pytest.raises(ValueError, match=r"'x'.*does not fit"):
                reduced([first], [others], dtype, "sum")
        for op in ("min", "max"):
            result = reduced([np.nan, 1, np.inf], [1, np.nan, np.inf], "f4", op)
            np.testing.assert_equal(result, [np.nan, np.nan, np.inf])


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
    mine = NestedBatch(n=5) if rank == count - 1 else NestedBatch()
    assert mine.all_reduce("mean", group=group)["n"] == 5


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
        check_empty_inputs,
        check_extreme_values,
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


ENDS_THE_GROUP = """
import time, weakref, torch, torch.distributed as dist
from tdict import NestedBatch
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = weakref.ref(dist.group.WORLD)
batch = NestedBatch.scatter(NestedBatch.broadcast(NestedBatch(x=torch.ones(2))))
batch.all_gather().all_reduce()
time.sleep(0.5)  # torch 2.6 deadlocks if the group ends while one of its threads frees a tensor
dist.destroy_process_group()
assert group() is None
"""


def test_collectives_do_not_keep_the_group_alive():
    """Its threads would outlive it, and could abort the process as Python shuts down."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", ENDS_THE_GROUP]
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=120)


def test_ddp(tmp_path):
    run_on_ranks(check_ddp, 2, tmp_path)


@pytest.mark.parametrize("backend", ["gloo", "mpi", "cpu:gloo", "cpu:gloo,cuda:gloo", "unheard of"])
def test_buffers_go_on_the_host_if_the_backend_takes_them_there(backend):
    assert wire_device(backend) == torch.device("cpu")


@pytest.mark.parametrize("backend", ["xccl", "xpu:xccl"])
def test_other_backends_get_them_on_their_own_device(backend, monkeypatch):
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 3)
    assert wire_device(backend) == torch.device("xpu", 3)
