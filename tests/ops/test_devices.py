import numpy as np
import pytest
import torch
import torch.multiprocessing as mp
from hypothesis import given

from tdict import Const, NestedBatch
from tdict._arrays.backend import is_bytewise
from tdict._arrays.packing import packed_groups
from tdict._tree.walk import batch_arrays

from ..support.oracle import arrays_of, everything, make, numbers, recipes, shapes, shares_memory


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
    assert all(a.data_ptr() % 64 == 0 for a in arrays_of(batch) if torch.is_tensor(a))
    weight = torch.ones(2, requires_grad=True)
    loss = (batch["float32"] * weight).sum()
    batch["int64"].add_(1)
    loss.backward()
    assert weight.grad.tolist() == [3, 3003]


@pytest.mark.parametrize("keys", [None, ("ndarray", "reversed", "big_endian", "text")])
def test_a_packed_batch_is_found_to_be_one_buffer_even_after_a_change(keys):
    batch = (everything(3).select(*keys) if keys else everything(3)).pack()
    batch["ndarray"] = np.full(3, 7.0)
    assert len(packed_groups(batch_arrays(batch, is_bytewise))) == 1


def test_views_that_overlap_or_are_a_small_part_do_not_move_as_one():
    x = torch.arange(1000)
    for batch in (NestedBatch(a=x[:-1], b=x[1:]), NestedBatch(a=x[:1], b=x[1:2])):
        assert not packed_groups(list(batch.values()))


def test_a_packed_leaf_keeps_only_those_of_like_size_alive():
    sizes = [1, 10, 1000, 10_000, 20_000, 1_000_000]
    packed = NestedBatch({str(n): torch.zeros(2, n) for n in sizes}).pack()
    held = [packed[str(n)].untyped_storage().nbytes() // 1000 for n in sizes]
    assert held == [8, 8, 8, 240, 240, 8000]


def test_mps_names_the_key_that_it_has_no_dtype_for():
    with pytest.raises(TypeError, match=r"""'obs\.pos'.*to\("mps", torch.float32\)"""):
        NestedBatch(obs={"pos": np.zeros(2)}).to("mps")


def check_a_device_with_no_addresses(folder):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    host = NestedBatch(a=torch.arange(4.0), b=torch.arange(4.0) + 10, n=torch.arange(4))
    batch = host.pack().to("lazy")
    assert batch.pack().cpu() == batch.apply(lambda x: x + 0).cpu() == host
    for target in (batch, host):
        target[[0, 1]] = target[[3, 2]]
        target[2] = target[0]
        target[1:] = target[:3]
        target += 1
        target.to(torch.float64)[0] = target[1]
    batch.save(folder / "file")
    assert batch.cpu() == NestedBatch.load(folder / "file") == host


def test_a_device_with_no_addresses(tmp_path):
    child = mp.get_context("spawn").Process(
        target=check_a_device_with_no_addresses, args=[tmp_path]
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def test_record_stream_skips_host_tensors_and_needs_a_stream():
    batch = NestedBatch(x=torch.ones(2), y=np.ones(2), name=["a", "b"])
    assert batch.record_stream(torch.Stream("cpu")) is None
    with pytest.raises(TypeError, match=r"expected a stream.*current_stream"):
        batch.record_stream("cuda")
