import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from tdict import NestedBatch, Ragged
from tdict._arrays import packing

from ..support.oracle import arrays_of, everything

LARGE = 10_000_000  # freeing this much gives it back to the system, so that a late read crashes


@pytest.mark.parametrize("prepare", [NestedBatch.copy, NestedBatch.pack])
def test_share_memory(prepare):
    batch = prepare(everything(3))
    held = batch["ndarray"]
    assert batch.share_memory_() is batch
    assert batch == everything(3)
    assert held.tolist() == [0, 1, 2]
    assert all(a.is_shared() for a in arrays_of(batch) if torch.is_tensor(a) and a.numel())
    with pytest.raises(ValueError, match="shared memory"):
        batch.at[0]["names"] = "x"
    pickle.loads(pickle.dumps(batch))[0] = batch[1]


def test_a_tensor_and_its_own_ndarray():
    x = torch.arange(LARGE)
    batch = NestedBatch(x=x, a=x.numpy()).share_memory_()
    assert batch["x"].is_shared() and batch["a"].sum() == x.sum() == LARGE * (LARGE - 1) // 2
    batch["x"][0] = 7
    assert batch["a"][0] == 7


@pytest.mark.parametrize("as_numpy", [NestedBatch.numpy, lambda b: NestedBatch(x=b["x"].numpy())])
def test_ndarrays_of_other_batches_stay_valid(as_numpy):
    batch = NestedBatch(
        x=torch.ones(LARGE), r=Ragged.from_lengths(torch.ones(LARGE), np.ones(LARGE, int))
    )
    other = as_numpy(batch)
    batch.share_memory_()
    assert batch["x"].is_shared() and batch["r"].values.is_shared()
    assert other.clone()["x"].sum(dtype=float) == LARGE


def test_views_follow_tensors_that_move_in_place():
    batch = NestedBatch(x=torch.zeros(3))
    view = batch[1:]
    batch.share_memory_()[1] = {"x": 5.0}
    assert view["x"].is_shared() and view["x"][0] == 5


def test_an_earlier_copy_is_not_torn():
    batch = NestedBatch(x=torch.zeros(2), s=np.array(["a", "b"]))
    earlier = batch.copy()
    batch.share_memory_()
    earlier[0] = {"x": 1.0, "s": "z"}
    assert (batch["x"][0], batch["s"][0], earlier["x"][0], earlier["s"][0]) == (0, "a", 1, "z")


def test_an_earlier_view_is_left_behind_in_entries_that_were_shared_already():
    batch = NestedBatch(x=torch.zeros(2).share_memory_(), a=np.zeros(2), name=["a", "b"])
    before, earlier = batch.clone(), batch[1:]
    batch.share_memory_()
    earlier[0] = {"x": 1.0, "a": 1.0, "name": "z"}
    assert batch == before and batch["x"].is_shared()


def test_a_large_module_keeps_its_own_tensors():
    net = torch.nn.Sequential(*[torch.nn.BatchNorm1d(1) for _ in range(60)])
    weights = NestedBatch.from_module(net).share_memory_()
    for key, tensor in net.state_dict(keep_vars=True).items():
        assert weights[key] is tensor and tensor.is_shared()


@pytest.mark.parametrize("size", [(2,), ()])
def test_arrays_in_a_list_are_not_replaced_in_one_process_only(size):
    batch = NestedBatch(cells=[torch.ones(1), torch.ones(2)], batch_size=size).share_memory_()
    with pytest.raises(ValueError, match=r"'cells'.*shared memory"):
        batch += 1


def test_entries_that_overlap_still_do():
    steps = NestedBatch.from_rollout({"obs": np.arange(4), "r": np.ones(3)}).share_memory_()
    steps.at[1]["obs"] = 9
    assert steps["next", "obs"].tolist() == [9, 2, 3]


def test_parameters_and_inference_tensors_stay_what_they_are():
    with torch.inference_mode():
        frozen = torch.ones(2)
    weight = torch.nn.Parameter(torch.from_numpy(np.ones(2)))
    frozen.numpy()
    batch = NestedBatch(weight=weight, frozen=frozen).share_memory_()
    assert batch["weight"] is weight and weight.is_leaf and weight.is_shared()
    assert batch["frozen"].is_shared() and batch["frozen"].tolist() == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_tensors_take_few_descriptors():
    cells = [torch.full((i % 7,), i) for i in range(2000)]
    before = len(os.listdir("/proc/self/fd"))
    batch = NestedBatch(cells=cells).share_memory_()
    assert len(os.listdir("/proc/self/fd")) - before <= 2
    assert all(cell.is_shared() for cell in batch["cells"] if len(cell))
    assert [cell.tolist() for cell in batch["cells"]] == [[i] * (i % 7) for i in range(2000)]


@pytest.mark.parametrize(("room", "make"), [(0, np.ones), (0, torch.ones), (2, torch.ones)])
def test_running_out_of_shared_memory_changes_nothing(room, make, monkeypatch):
    allocate, left = packing.new_shared_storage, iter(range(room))

    def limited(size):
        if next(left, None) is None:
            raise RuntimeError("unable to allocate shared memory")
        return allocate(size)

    monkeypatch.setattr(packing, "new_shared_storage", limited)
    batch = NestedBatch(x=torch.ones(2), y=torch.ones(2), a=(array := make(2)), name=["a", "b"])
    with pytest.raises(RuntimeError, match="unable to allocate"):
        batch.share_memory_()
    assert not (batch["x"].is_shared() or batch["y"].is_shared()) and batch["a"] is array
    batch[0] = batch[1]


def test_ndarrays_stay_shared_as_tensors():
    batch = NestedBatch(a=np.zeros(2), r=Ragged([np.zeros(1), np.zeros(2)])).share_memory_()
    received = pickle.loads(ForkingPickler.dumps(batch.to("cpu")))
    received += 1
    assert batch["a"].sum() + batch["r"].values.sum() == 5
