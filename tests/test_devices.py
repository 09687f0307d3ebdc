import pickle

import numpy as np
import pytest
import torch
from hypothesis import given

from tdict import Const, NestedBatch
from tdict._ops.devices import move_buffers

from .oracle import arrays_of, everything, make, numbers, recipes, shapes, shares_memory

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def storages(batch):
    return {a.untyped_storage().data_ptr() for a in arrays_of(batch) if torch.is_tensor(a)}


@given(recipes(), shapes(min_dims=0))
def test_every_numeric_array_moves(recipe, shape):
    batch = make(recipe, numbers(*shape))
    for source in (batch, batch.pack()):
        pairs = zip(source.leaves(), source.to("meta").leaves(), strict=True)
        for (_, before), (_, after) in pairs:
            if torch.is_tensor(before) or getattr(before, "dtype", np.dtype("U")).kind in "if":
                assert after.is_meta
                assert after.shape == before.shape
            else:
                assert type(after) is type(before)


def test_ragged_and_constant_tensors_move():
    moved = NestedBatch(boxes=[torch.zeros(1), np.zeros(2)], k=Const(torch.zeros(5))).to("meta")
    assert all(tensor.is_meta for tensor in [*moved["boxes"], moved["k"]])


def test_awkward_ndarrays_become_tensors_with_the_same_values():
    batch = make({name: name for name in ("reversed", "big_endian", "read_only")}, numbers(3))
    batch["field"] = np.zeros(3, "i1,f4")["f1"]
    for key, tensor in batch.to("cpu").items():
        assert tensor.tolist() == batch[key].tolist()


def test_a_dtype_casts_only_floating_leaves():
    batch = NestedBatch(id=torch.tensor([257]), x=torch.ones(1), a=np.ones(1), n=np.array([257]))
    half = batch.to(torch.bfloat16)
    assert (half["id"].item(), half["id"].dtype, half["n"].dtype) == (257, torch.int64, np.int64)
    assert half["x"].dtype == half["a"].dtype == torch.bfloat16
    assert batch.to(torch.float32)["a"].dtype == np.float32
    with pytest.raises(TypeError, match="apply"):
        batch.to(torch.int32)


def test_the_forms_of_tensor_to():
    batch = NestedBatch(x=torch.ones(2, 3, 2, 2), y=torch.ones(2))
    like = torch.ones(1, dtype=torch.float16, device="meta")
    for moved in (
        batch.to(like),
        batch.to("meta", torch.float16),
        batch.to(torch.device("meta"), torch.float16, True),
        batch.to(device="meta", dtype=torch.float16, non_blocking=True),
    ):
        assert (moved["x"].dtype, moved.device) == (torch.float16, like.device)
    assert batch.to("cpu")["x"] is batch["x"]
    assert not shares_memory(batch.to("cpu", copy=True)["x"], batch["x"])
    assert batch.to(memory_format=torch.channels_last)["x"].stride(1) == 1


def test_conversions_share_memory():
    batch = NestedBatch(t=torch.ones(2, requires_grad=True), a=np.ones(2), s=np.array(["a", "b"]))
    for result, cls in ((batch.numpy(), np.ndarray), (batch.to_torch(), torch.Tensor)):
        assert all(
            type(result[key]) is cls and shares_memory(result[key], batch[key]) for key in "ta"
        )
        assert result["s"] is batch["s"]
    assert not batch.detach()["t"].requires_grad
    assert NestedBatch(x=torch.ones(1).bfloat16()).numpy()["x"].dtype == np.float32
    packed = NestedBatch(t=torch.ones(2, 2).T, a=np.ones((2, 2)).T).contiguous()
    assert packed["t"].is_contiguous() and packed["a"].flags.c_contiguous


def test_packed_leaves_are_one_buffer_and_otherwise_ordinary():
    batch = everything(3).pack()
    assert len(storages(batch)) == 1
    assert all(a.data_ptr() % a.itemsize == 0 for a in arrays_of(batch) if torch.is_tensor(a))
    weight = torch.ones(2, requires_grad=True)
    loss = (batch["float32"] * weight).sum()
    batch["int64"].add_(1)
    loss.backward()
    assert weight.grad.tolist() == [3, 3003]


@pytest.mark.parametrize("keys", [None, ("ndarray", "reversed", "text")])
def test_a_packed_batch_moves_as_one_buffer_even_after_a_change(keys):
    batch = (everything(3).select(*keys) if keys else everything(3)).pack()
    batch["ndarray"] = np.full(3, 7.0)
    moves = []
    moved = move_buffers(batch, lambda data: moves.append(data) or data.clone(), to_torch=False)
    assert len(moves) == 1
    assert moved == batch
    assert not shares_memory(moved["reversed"], batch["reversed"])


def test_views_that_overlap_or_are_a_small_part_do_not_move_as_one():
    x = torch.arange(10)
    for batch in (NestedBatch(a=x[:9], b=x[1:]), NestedBatch(a=x[:1], b=x[1:2])):
        assert move_buffers(batch, lambda data: pytest.fail("moved"), to_torch=True) is batch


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


@needs_cuda
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("pin", [False, True])
def test_cuda_round_trip(pack, pin):
    batch = everything(64).pack() if pack else everything(64)
    batch = batch.pin_memory() if pin else batch
    assert batch["float32"].is_pinned() == pin
    on_gpu = batch.to("cuda")
    assert on_gpu.device.type == on_gpu["ragged"][1].device.type == "cuda"
    assert not pack or len(storages(on_gpu.select("int64", "float32", "ndarray"))) == 1
    assert on_gpu.cpu() == everything(64).to_torch()


@needs_cuda
def test_cuda_waits_once_and_the_copy_back_is_complete(monkeypatch):
    waits = []
    wait = torch.cuda.Stream.synchronize
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda s: waits.append(wait(s)))
    batch = NestedBatch({str(i): torch.zeros(1 << 20) for i in range(8)})
    batch.to("cuda", non_blocking=True)
    assert not waits
    on_gpu = batch.cuda()
    assert len(waits) == 1
    for _ in range(200):
        on_gpu += 1
    assert all(leaf[-1] == 200 for leaf in on_gpu.cpu().values())


@needs_cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_cuda_rows(device):
    host = everything(8).exclude("uint16").to_torch()
    on_gpu, rows = host.cuda(), torch.tensor([5, -1, 0], device=device)
    assert on_gpu[rows].cpu() == host[rows]
    assert NestedBatch.stack(on_gpu.unbind()).cpu() == host
    on_gpu[rows] = host[:3]
    assert on_gpu[rows].cpu() == host[:3]
    ragged = [{"x": torch.ones(n, device="cuda")} for n in (1, 2)]
    assert NestedBatch.collate(ragged, pad=0)["x"].tolist() == [[1, 0], [1, 1]]


@needs_cuda
def test_cuda_keeps_the_graph():
    x = torch.ones(2, requires_grad=True)
    NestedBatch(x=x, y=x * 2).pack().cuda()["y"].sum().backward()
    assert x.grad.tolist() == [2, 2]
