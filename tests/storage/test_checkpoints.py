"""`state_dict`, `torch.distributed.checkpoint`, and resuming a training run on other ranks."""

import io
import json
import os
import pickle
import signal
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import assume, given
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torchdata.stateful_dataloader import StatefulDataLoader

from tdict import Const, NestedBatch, Ragged
from tdict.data import MinibatchSampler, ReplayBuffer, ShardedDataset, ShardWriter

from ..support.oracle import assert_rows, make, numbers, recipes, shapes
from ..support.ranks import run_on_ranks
from ..support.stored import version_1, version_2
from ..support.typed_classes import Step, step

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def mixed(n):
    return NestedBatch(
        x=torch.full((2, 3), float(n)),
        inner={"a": np.full(2, n), "pair": (torch.full((2,), n), [n, n])},
        ids=Ragged([[n] * n, []]),
        name=[str(n), None],
        info=[{str(n): n}, {}],
        boxes=[torch.ones(n), torch.ones(1, n)],
        options=Const({"n": n}),
        source=str(n),
    )


@pytest.mark.parametrize("options", [{}, {"allow_partial_load": True}])
def test_a_distributed_checkpoint_restores_a_batch(tmp_path, options):
    dcp.save({"b": mixed(1), "typed": (typed := step(2))}, checkpoint_id=tmp_path)
    state = {"b": (batch := mixed(2)), "typed": step(2).new_zeros(2)}
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(**options))
    assert state["b"] is batch and batch == mixed(1)
    assert type(state["typed"]) is Step and state["typed"] == typed


def test_a_checkpoint_of_a_plain_dict_loads_too(tmp_path):
    """That is also how version 0.2 saved a batch."""
    saved = {"x": torch.ones(2), "inner": {"name": ["a", "b"]}}
    dcp.save({"b": saved}, checkpoint_id=tmp_path)
    batch = NestedBatch(saved).new_zeros(2)
    dcp.load({"b": batch}, checkpoint_id=tmp_path)
    assert batch == saved


def test_a_checkpoint_cannot_load_into_an_empty_batch(tmp_path):
    dcp.save({"b": mixed(1)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="only the keys that a batch already has"):
        dcp.load({"b": NestedBatch()}, checkpoint_id=tmp_path)
    batch = NestedBatch()
    batch.load_state_dict(through_torch_save(NestedBatch().state_dict()))
    assert batch == NestedBatch()


@pytest.mark.parametrize("hold", [lambda b: {"b": b}, lambda b: [b], lambda b: {"a": {"b": b}}])
def test_a_batch_below_the_top_level_is_refused_and_its_state_loads(tmp_path, hold):
    with pytest.raises(dcp.CheckpointException, match=r"below the top level.*state_dict\(\)"):
        dcp.save({"run": hold(mixed(1))}, checkpoint_id=tmp_path)
    dcp.save({"run": hold(mixed(1).state_dict())}, checkpoint_id=tmp_path)
    state = (batch := mixed(2)).state_dict()
    dcp.load({"run": hold(state)}, checkpoint_id=tmp_path)
    batch.load_state_dict(state)
    assert batch == mixed(1)


def test_a_buffer_is_refused_and_its_pickle_loads(tmp_path):
    buffer = ReplayBuffer(8, ends=[])
    buffer.extend({"x": torch.arange(3)})
    with pytest.raises(dcp.CheckpointException, match=r"pickle.dumps\(buffer\)"):
        dcp.save({"replay": buffer}, checkpoint_id=tmp_path)
    dcp.save({"replay": pickle.dumps(buffer)}, checkpoint_id=tmp_path)
    dcp.load(state := {"replay": b""}, checkpoint_id=tmp_path)
    assert pickle.loads(state["replay"]).to_batch() == buffer.to_batch()


def through_torch_save(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


@pytest.mark.parametrize("build", [lambda: mixed(1), version_1, version_2])
@pytest.mark.parametrize("rows", [slice(None), 0])
def test_a_saved_state_loads_with_weights_only(build, rows):
    batch = build()[rows]
    batch["table"] = Const({"mean": np.ones(3), 7: np.float32(1)})
    target = batch.clone()
    target["table"] = Const(None)
    target.load_state_dict(through_torch_save({"b": batch.state_dict()})["b"])
    assert target == batch


def test_a_copy_of_a_state_holds_the_same_values():
    for copy in (through_torch_save, deepcopy, lambda state: pickle.loads(pickle.dumps(state))):
        state, empty = copy(mixed(1).state_dict()), NestedBatch()
        assert type(state["inner"]["a"]) is np.ndarray
        empty.load_state_dict(state)
        assert empty == mixed(1)


@given(recipes(), shapes(min_dims=0))
def test_every_kind_loads(recipe, shape):
    assume(recipe)
    ids = numbers(*shape)
    batch = make(recipe, ids * 0).clone()
    batch.load_state_dict(make(recipe, ids).state_dict())
    assert_rows(batch, recipe, ids)


def test_loading_is_in_place_if_the_sizes_match():
    net, other = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    other(torch.randn(4, 2))
    NestedBatch.from_module(net).load_state_dict(NestedBatch.from_module(other).state_dict())
    assert torch.equal(net.running_mean, other.running_mean)
    batch = NestedBatch(x=torch.zeros(2), name=["a", "b"], c=Const(1))
    view = batch[1:]
    batch.load_state_dict({"x": torch.ones(2), "name": ["c", "d"], "c": 2})
    assert (view["x"], view["name"], batch["c"]) == (1, ["d"], 2)


def test_other_sizes_replace_the_contents_and_a_bad_state_changes_nothing():
    batch, empty, state = mixed(1), NestedBatch(), mixed(2)[:1].state_dict()
    view = batch[:]
    for bad, error in [({"x": 1}, KeyError), (state | {"name": []}, ValueError), ([], TypeError)]:
        with pytest.raises(error):
            batch.load_state_dict(bad)
    assert batch == mixed(1)
    batch.load_state_dict(state), empty.load_state_dict(state)
    state["x"].zero_()
    assert batch == empty == mixed(2)[:1] and view == mixed(1)


class Snapshot(NestedBatch):
    state_dict: Tensor
    load_state_dict: int = 3


def test_a_key_or_a_field_of_the_same_name_wins():
    batch = NestedBatch(x=torch.ones(2))
    assert isinstance(batch, Stateful)
    batch.state_dict = torch.zeros(2)
    assert batch.state_dict is batch["state_dict"]
    snapshot = Snapshot(state_dict=torch.ones(2), batch_size=())
    assert snapshot.state_dict.tolist() == [1, 1] and snapshot.load_state_dict == 3
    with pytest.raises(TypeError, match="state_dict"):
        Snapshot()


def collectives_with_lists_and_dtensors(rank, count):
    whole = NestedBatch(ids=Ragged([[1] * n for n in (5, 1, 1, 3)]))
    parts = [whole[rows] for rows in whole.balance_rows(count, by="ids")]
    assert NestedBatch.scatter(parts if rank == 0 else None) == parts[rank]
    with pytest.raises(ValueError, match="each of 2 ranks, got 1"):
        NestedBatch.scatter(parts[:1] if rank == 0 else None)

    mesh = init_device_mesh("cpu", (count,))
    sharded, replicated = (
        NestedBatch(w={"x": distribute_tensor(torch.arange(4.0), mesh, [placement])})
        for placement in (Shard(0), Replicate())
    )
    calls = (
        NestedBatch.broadcast,
        NestedBatch.scatter,
        NestedBatch.all_gather,
        NestedBatch.all_reduce,
    )
    for call in calls:
        with pytest.raises(TypeError, match=r"'w.x'.*full_tensor"):
            call(sharded)
    assert NestedBatch.broadcast(replicated)["w", "x"].to_local().tolist() == [0, 1, 2, 3]


def test_scatter_takes_a_list_and_a_sharded_dtensor_is_refused_on_all_ranks(tmp_path):
    run_on_ranks(collectives_with_lists_and_dtensors, 2, tmp_path)


def train(rank, count, folder, kill_at):
    """Count how often each row is seen, in a batch that is checkpointed with the loader."""
    data, folder = ShardedDataset(folder / "data"), Path(folder)
    sampler = MinibatchSampler(data, 30, by="ids")
    loader = StatefulDataLoader(
        data, batch_sampler=sampler, num_workers=1, multiprocessing_context="fork"
    )
    seen = NestedBatch(times=torch.zeros(len(data), dtype=torch.int64))
    if (folder / "latest").exists():
        state = {"seen": seen, "loader": b""}
        dcp.load(state, checkpoint_id=folder / (folder / "latest").read_text())
        loader.load_state_dict(pickle.loads(state["loader"]))
    sampler.set_epoch(0)
    for number, batch in enumerate(loader):
        times = batch["n"].bincount(minlength=len(data))
        dist.all_reduce(times)  # as in DDP, a rank with fewer steps would hang here
        seen["times"] += times
        if number == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if number % 3 == 2:
            name = f"{count}-{number}"
            state = {"seen": seen, "loader": pickle.dumps(loader.state_dict())}
            dcp.save(state, checkpoint_id=folder / name)
            if rank == 0:
                (folder / "latest").write_text(name)
    (folder / f"seen{rank}").write_text(json.dumps(seen["times"].tolist()))


def test_a_killed_run_on_two_ranks_resumes_on_three(tmp_path):
    with ShardWriter(tmp_path / "data", shard_bytes=2000) as writer:
        writer.extend({"n": i, "ids": [0] * (i % 10)} for i in range(200))
    with pytest.raises((ProcessExitedException, ProcessRaisedException)):
        run_on_ranks(train, 2, tmp_path, tmp_path, 7)
    assert (tmp_path / "latest").read_text() == "2-5"
    (tmp_path / "store").unlink(missing_ok=True)
    run_on_ranks(train, 3, tmp_path, tmp_path, None)
    assert [json.loads((tmp_path / f"seen{r}").read_text()) for r in range(3)] == [[1] * 200] * 3


def test_a_sample_loads_a_tuple_of_empty_dicts():
    sample = NestedBatch(a=({}, {}), n=torch.tensor(1))
    sample.load_state_dict(NestedBatch(a=({}, {}), n=torch.tensor(2)).state_dict())
    assert sample == NestedBatch(a=({}, {}), n=torch.tensor(2))
