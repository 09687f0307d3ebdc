"""These run unchanged on a real GPU and on the simulated one."""

import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributions import Categorical
from torch.utils.data import DataLoader

from tdict import Const, NestedBatch, Pad, Ragged

from ..kinds.test_ragged_sequences import CHECKS, Drawn
from ..support.gpu import SIMULATOR, bytes_held, counting, keep_busy, measuring
from ..support.oracle import EVERYTHING, arrays_of, assert_rows, everything, numbers
from .test_devices import storages

pytestmark = pytest.mark.cuda


def small(count, rows=3):
    return NestedBatch({f"leaf{i}": torch.full((rows, 1 + i % 3), float(i)) for i in range(count)})


def with_image(count):
    return NestedBatch(small(count), image=torch.ones(3, 100_000), label=torch.arange(3))


def from_a_worker(batch):
    (loaded,) = DataLoader(batch.unbind(), len(batch.rows), num_workers=1, pin_memory=True)
    return loaded


def packed_and_pinned(batch):
    return batch.pack().pin_memory()


PACKERS = [NestedBatch.pack, packed_and_pinned, from_a_worker]
ANY_SOURCE = pytest.mark.parametrize(
    "prepare", [NestedBatch.copy, NestedBatch.pin_memory, *PACKERS]
)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("pin", [False, True])
def test_round_trip(pack, pin):
    batch = everything(64).pack() if pack else everything(64)
    batch = batch.pin_memory() if pin else batch
    assert batch["float32"].is_pinned() == pin
    on_gpu = batch.to("cuda")
    assert on_gpu.device.type == on_gpu["ragged"][1].device.type == "cuda"
    assert not pack or len(storages(on_gpu.select("int64", "float32", "ndarray"))) == 1
    assert on_gpu.cpu() == everything(64).to_torch()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_rows(device):
    host = everything(8).exclude("uint16").to_torch()
    on_gpu, rows = host.cuda(), torch.tensor([5, -1, 0], device=device)
    assert on_gpu[rows].cpu() == host[rows]
    assert NestedBatch.stack(on_gpu.unbind()).cpu() == host
    on_gpu[rows] = host[:3]
    assert on_gpu[rows].cpu() == host[:3]
    ragged = [{"x": torch.ones(n, device="cuda")} for n in (1, 2)]
    assert NestedBatch.collate(ragged, pad=0)["x"].tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize("check", CHECKS)
def test_ragged_rows_behave_as_lists_do(check):
    for seed in range(40):
        check(Drawn(seed, "cuda"))


def test_editing_ragged_rows_waits_only_for_a_mask():
    prompt, response = Ragged([[5, 6], [7]]).to("cuda"), Ragged([[1], [2, 3]]).to("cuda")
    weight = torch.tensor([2, 3], device="cuda")
    with counting() as counts:
        full = Ragged.cat([prompt, response, 0], dim=1)
        tail = full.slice_rows(start=[2, 1])[:, :-1] * weight + response
        results = [tail, full[:, -2], full[:, ::-1], tail.to_padded(9), tail.reduce("sum")]
    assert counts.waits == 0
    expected = [[[3], [8, 12]], [1, 3], [[0, 1, 6, 5], [0, 3, 2, 7]], [[3, 9], [8, 12]], [3, 20]]
    assert [result.tolist() for result in results] == expected
    with counting() as counts:
        kept = full[full > 2]
    assert (counts.waits, kept.tolist()) == (1, [[5, 6], [7, 3]])


def test_changed_lengths_are_read_from_the_device():
    rows = Ragged([[5, 6], [7]]).to("cuda")
    assert rows.slice_rows(rows.lengths.sub_(1)).tolist() == [[6], [7]]


def test_keeps_the_graph():
    x = torch.ones(2, requires_grad=True)
    NestedBatch(x=x, y=x * 2).pack().cuda()["y"].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_the_counters_see_what_torch_does():
    before = SIMULATOR and SIMULATOR.counts()["transfers"]
    with counting() as counts:
        torch.ones(2).cuda().cpu()
        torch.empty(2, device="cuda").copy_(torch.ones(2).pin_memory(), non_blocking=True)
    assert (counts.transfers, counts.waits) == (3, 2)
    assert not SIMULATOR or SIMULATOR.counts()["transfers"] == before + 3


@ANY_SOURCE
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_the_way_there_waits_once_or_never(prepare, non_blocking, dtype):
    ids = Ragged([[1], [], [2, 3]])
    host = NestedBatch(everything(3), ids=ids, jagged=ids.to_jagged(), large=torch.ones(3, 50_000))
    source = prepare(host)[:]
    with counting() as counts:
        moved = source.to("cuda", dtype, non_blocking)
        moved["jagged"], moved["ids"].lengths, moved["ids"].max_length, repr(moved)
    assert counts.waits == (not non_blocking)
    assert moved.cpu() == host.to("cpu", dtype)


def test_a_blocking_move_has_finished_reading_its_source():
    source = small(3).pin_memory()
    keep_busy()
    moved = source.cuda()
    source *= 0
    assert moved.cpu() == small(3)


@pytest.mark.parametrize("prepare", PACKERS)
@pytest.mark.parametrize("count", [4, 200])
def test_small_leaves_travel_together(prepare, count):
    source = prepare(with_image(count))
    with counting() as there:
        moved = source.cuda()
    with counting() as back:
        returned = moved.cpu()
    assert (there.transfers, back.transfers, back.waits) == (2, 2, 2)
    assert returned == with_image(count)


def test_loose_small_leaves_come_back_together_and_stay_loose():
    on_gpu = NestedBatch(small(50), flag=torch.ones(3, dtype=torch.bool)).cuda()
    with counting() as counts:
        returned = on_gpu.cpu()
    assert (counts.transfers, counts.waits, len(storages(returned))) == (1, 1, 51)
    assert returned.exclude("flag") == small(50)
    torch.save(dict(returned), io.BytesIO())


def cut_from_one_tensor(batch):
    parts = torch.cat([leaf.float().flatten() for leaf in batch.values()])
    parts = parts.split([leaf.numel() for leaf in batch.values()])
    return NestedBatch({key: part.view(3, -1) for key, part in zip(batch, parts, strict=True)})


@pytest.mark.parametrize("prepare", [NestedBatch.copy, cut_from_one_tensor, *PACKERS])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_a_leaf_on_the_device_is_aligned_and_holds_little_else(prepare, dtype):
    source, before = prepare(with_image(5)), bytes_held()
    moved = source.to("cuda", dtype)
    assert all(leaf.data_ptr() % 256 == 0 for leaf in moved.values())
    assert bytes_held() - before < moved.nbytes + 5000
    label = moved["label"]
    del moved
    assert bytes_held() - before <= 2048
    assert label.flatten().tolist() == [0, 1, 2]


@pytest.mark.parametrize("prepare", PACKERS)
def test_a_cast_leaves_no_wide_copy_behind(prepare):
    source = prepare(
        NestedBatch(x=torch.ones(4, 10_000), ids=torch.ones(4, 2000, dtype=torch.int64))
    )
    before = bytes_held()
    moved = source.to("cuda", torch.float16)
    assert bytes_held() - before <= moved.nbytes + 1024


@pytest.mark.parametrize("prepare", [NestedBatch.copy, NestedBatch.pack])
def test_a_host_result_is_pinned_only_on_request(prepare):
    on_gpu = prepare(with_image(3)).cuda()
    for result in (on_gpu.cpu(), on_gpu.to("cpu", torch.float16), on_gpu.numpy().to_torch()):
        assert not any(leaf.is_pinned() for leaf in result.values())
    with counting() as counts:
        queued = on_gpu.to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert counts.waits == 0 and queued == with_image(3)


@pytest.mark.parametrize(
    "part",
    [lambda b: b.exclude("obs"), lambda b: b[1:], lambda b: b.to_torch().select("y")],
    ids=["exclude", "slice", "to_torch"],
)
@pytest.mark.parametrize("pin", [packed_and_pinned, lambda b: b.to_torch().pin_memory().numpy()])
def test_pinned_ndarrays_are_not_reused_before_they_are_copied(part, pin):
    def batch(i):
        return NestedBatch(obs=np.full((4, 200), i), y=np.full((4, 2), i))

    keep_busy()
    with counting():
        moved = [part(pin(batch(i))).to("cuda", non_blocking=True) for i in range(8)]
    assert [b.cpu() for b in moved] == [part(batch(i)).to_torch() for i in range(8)]


@pytest.mark.skipif(not SIMULATOR, reason="checks the simulator against torch's Copy.cu")
@pytest.mark.parametrize(("non_blocking", "expected"), [(False, (2, 2)), (True, (8, 10))])
def test_torch_casts_on_the_gpu_only_in_a_non_blocking_copy(non_blocking, expected):
    with measuring() as sizes:
        torch.ones(1, dtype=torch.float64).to("cuda", torch.float16, non_blocking)
    assert (sizes.transferred, sizes.peak) == expected


@ANY_SOURCE
def test_a_blocking_move_casts_on_the_host(prepare):
    x = torch.rand(4, 10_000, dtype=torch.float64)
    host = NestedBatch(x=x, y=x.numpy() * 2, n=x.long(), ids=Ragged(x + 1), name=list("abcd"))
    source = prepare(host)
    with measuring() as sizes, counting() as counts:
        moved = source.to("cuda", torch.float16)
    needed = x.numel() * (3 * 2 + 8)
    assert sizes.peak < needed + 4096
    assert not SIMULATOR or sizes.transferred < needed + 4096
    assert counts.transfers == (1 if prepare in PACKERS else 4)
    assert moved.cpu() == host.to("cpu", torch.float16)


def test_a_row_write_casts_on_the_host():
    batch = NestedBatch(x=torch.zeros(2, 10_000, dtype=torch.float16, device="cuda"))
    with measuring() as sizes:
        batch[0] = {"x": np.ones(10_000)}
    assert sizes.peak < 21_000
    assert batch["x"].sum(1).tolist() == [10_000, 0]


class Doubled:
    def __init__(self, x):
        self.x, self.twice = x, x * 2


class Mover(Doubled):
    def to(self, device):
        return Mover(self.x.to(device))


NestedBatch.register_type(Doubled, lambda d: {"x": d.x}, lambda members: Doubled(**members))


@pytest.mark.parametrize("prepare", [NestedBatch.copy, NestedBatch.pack])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_no_object_is_rebuilt_from_an_unfinished_copy(prepare, dtype):
    def probs():
        return torch.tensor([0.25, 0.75], device="cuda")

    batch = NestedBatch(
        x=probs(),
        constant=Const(Categorical(probs())),
        deep=Const({"a": [Doubled(probs())]}),
        cells=[Categorical(probs()), None],
        movers=[Mover(probs()), None],
        rows=Categorical(torch.stack([probs(), probs()])),
        sample=NestedBatch(d=Const(Categorical(probs())), y=probs()),
    )
    keep_busy()
    host = prepare(batch).to("cpu", dtype, non_blocking=True)
    torch.cuda.synchronize()
    found = [host["x"], host["deep"]["a"][0].twice / 2, host["movers"][0].twice / 2]
    found += [d.probs for d in (host["constant"], host["cells"][0], host["sample"]["d"])]
    for tensor in (*found, host["rows"].probs[1]):
        assert (tensor.tolist(), tensor.device.type) == ([0.25, 0.75], "cpu")
    assert host["constant"].probs.dtype == (dtype or torch.float32)


@pytest.mark.parametrize("prepare", [NestedBatch.copy, NestedBatch.pack])
@pytest.mark.parametrize("options", [{}, {"copy": True}, {"dtype": torch.float16}])
def test_a_queued_fetch_of_arrays_neither_waits_nor_reads_early(prepare, options):
    def batch(device):
        x = torch.arange(6.0, device=device).view(3, 2)
        ids = Ragged([x[0], x[1, :1], x[2]])
        mixed = [x[0] + 1, torch.ones(3), {"a": x[1] + 1}]
        constants = {"k": Const(x + 2), "both": Const([x + 3, torch.ones(2)])}
        others = {"host": torch.ones(3), "mixed": mixed, "views": ids[[2, 0, 1]]}
        return NestedBatch(constants | others, x=x, y=x + 1, ids=ids)

    source = prepare(batch("cuda"))
    keep_busy()
    with counting() as counts:
        host = source.to("cpu", non_blocking=True, **options)
    torch.cuda.synchronize()
    assert counts.waits == 0 and host == batch("cpu").to(**options)


@pytest.mark.parametrize("prepare", [NestedBatch.copy, NestedBatch.pack])
@pytest.mark.parametrize(
    ("device", "move"),
    [
        ("cuda", NestedBatch.cpu),
        ("cuda", lambda b: b.pack().cpu()),
        ("cuda", lambda b: b.to("cpu", torch.float64)),
        ("cpu", NestedBatch.cuda),
        ("cpu", lambda b: b.to("cuda", torch.float64)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_moves_keep_tangents(prepare, device, move):
    plain = prepare(small(4).to(device))
    with forward_ad.dual_level():
        dual = plain.apply(lambda x: forward_ad.make_dual(x, x + 1))
        for leaf in move(dual).values():
            primal, tangent = forward_ad.unpack_dual(leaf)
            assert torch.equal(tangent, primal + 1)


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda b: torch.flip(b, [0]),
        lambda b: torch.flip(b, [1, 0]),
        lambda b: torch.roll(b, 2),
        lambda b: torch.roll(b, (1, -7, 1), (0, 1, 0)),
        lambda b: torch.tile(b, (2, 3)),
        lambda b: b.repeat(2, 1, 2),
        lambda b: b.repeat_interleave(2, 1),
    ],
)
def test_regular_rearrangements_can_be_captured_in_a_graph(rearrange):
    batch, graph = grid().cuda(), torch.cuda.CUDAGraph()
    with counting() as counts:
        rearrange(batch)
    with torch.cuda.graph(graph):
        result = rearrange(batch)
    graph.replay()
    assert counts.transfers == 0
    assert torch.equal(result["b"].cpu(), rearrange(grid()["b"]))


@pytest.mark.skipif(not SIMULATOR, reason="a failed capture can leave a real stream unusable")
def test_graph_capture_refuses_an_uploaded_index():
    batch = grid().cuda()
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        batch[[1, 0]]


@pytest.mark.parametrize("op", ["sum", "mean", "std", "min", "max", "any", "all"])
def test_reductions_never_wait(op):
    n = numbers(6, 5)
    host = NestedBatch(n=n + 2**50, x=n.float() + 1e6, half=n.half(), flag=n > 3)
    batch, ragged = host.cuda(), Ragged(host["n"].cuda())
    with counting() as counts:
        result, by_row = batch.reduce(op), ragged.reduce(op)
    assert counts.waits == 0
    torch.testing.assert_close(dict(result.cpu()), dict(host.reduce(op)))
    torch.testing.assert_close(by_row.cpu(), Ragged(host["n"]).reduce(op))


def grid():
    return NestedBatch({key: numbers(6, 5).float() + i for i, key in enumerate("abcd")}, (6, 5))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("index", [([0, 5, -1, 0], [1, 2, 2, 1]), ([3, -3, 1],)], ids=len)
@pytest.mark.parametrize("value_device", ["cuda", "cpu"])
def test_indexing_never_waits_and_the_last_of_two_writes_wins(device, index, value_device):
    host, on_gpu = grid(), grid().cuda()
    rows = tuple(torch.tensor(part, device=device) for part in index)
    new = host[index].apply(torch.rand_like)
    value = new.to(value_device)
    with counting() as counts:
        picked = on_gpu[rows]
        on_gpu[rows] = value
    assert counts.waits == 0
    assert (counts.transfers == 0) == (device == value_device == "cuda")
    assert picked.cpu() == host[index]
    host[index] = new
    assert on_gpu.cpu() == host


def test_a_row_written_twice_gives_a_gradient_once():
    value = torch.ones(3, device="cuda", requires_grad=True)
    batch = NestedBatch(x=torch.zeros(4, device="cuda"))
    batch[torch.tensor([1, 2, 1], device="cuda")] = {"x": value}
    batch["x"].sum().backward()
    assert value.grad.tolist() == [0, 1, 1]


def test_a_device_index_comes_to_the_host_once_for_all_that_is_there():
    batch = NestedBatch(everything(8), gpu=torch.arange(8, device="cuda"))
    rows = torch.tensor([-1, 7, 2, -1], device="cuda")
    with counting() as counts:
        picked = batch[rows]
    assert counts.waits == 1
    assert_rows(picked.exclude("gpu"), EVERYTHING, torch.tensor([7, 7, 2, 7]))
    batch[rows] = batch[:4].clone()
    assert_rows(batch.exclude("gpu"), EVERYTHING, batch["gpu"].cpu())
    assert batch["gpu"].tolist() == [0, 1, 2, 3, 4, 5, 6, 3]


def test_a_training_loop_never_waits():
    steps = NestedBatch(small(4, 64), ids=Ragged([[i] * (i % 4) for i in range(64)])).cuda()
    steps["name"] = list(map(str, range(64)))
    buffer = steps.exclude("ids").clone()
    step = {**{f"leaf{i}": np.ones(1 + i % 3) for i in range(4)}, "name": "new"}
    with counting() as counts:
        parts = [part.to_padded(mask=True) for part in steps.minibatches(8, shuffle=True)]
        steps.sample_rows(8)["ids"].positions()
        buffer[3] = step
        buffer.append(step)
    assert counts.waits == 0
    assert sorted(name for part in parts for name in part["name"]) == sorted(steps["name"])
    assert buffer[3] == buffer[-1] != buffer[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16])
@pytest.mark.parametrize("width", [(), (2,), (2000,)])
def test_padding(dtype, width):
    rows = [torch.ones(n, *width).to(dtype) for n in (2, 1)]
    host = [{"x": row} for row in ([], *rows, [])]
    on_gpu = [{"x": row} for row in ([], *[row.cuda() for row in rows], [])]
    for pad in (0, Pad(7, dim=0, side="left", mask=True)):
        padded = NestedBatch.collate(on_gpu, pad=pad)
        assert padded.device.type == "cuda"
        assert padded.cpu() == NestedBatch.collate(host, pad=pad)


def test_the_default_device_does_not_move_data(tmp_path):
    host = NestedBatch(everything(3), ids=Ragged([[1], [], [2, 3]]))
    host.save(tmp_path / "file")
    with torch.device("cuda"):
        stored = pickle.dumps(host, 2)
        results = [
            NestedBatch.load(tmp_path / "file"),
            pickle.loads(stored),
            pickle.loads(pickle.dumps(host)),
            host.pack(),
            host.where([True] * 3, host),
            host.gather(0, np.arange(3)),
            NestedBatch.stack(host.unbind()),
            host.clone().share_memory_(),
        ]
    assert b"cuda" not in stored
    assert all(result == host and result.device.type == "cpu" for result in results)


def test_between_two_gpus_or_on_one():
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    on_gpu = with_image(3).pack().to("cuda:0")
    assert on_gpu.to("cuda:0")["label"] is on_gpu["label"]
    assert on_gpu.to(last).device == last and on_gpu.to(last).cpu() == with_image(3)


@pytest.mark.parametrize("backend", ["nccl", None])
def test_nccl(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        batch = NestedBatch(everything(3), large=torch.ones(3, 50_000, device="cuda"))
        batch["gpu"] = torch.ones(3, device="cuda")
        batch["ids"] = Ragged([torch.ones(n, device="cuda") for n in range(3)])
        share = NestedBatch.scatter(batch)
        assert share["gpu"].untyped_storage().nbytes() < 1000
        assert all(
            a.data_ptr() % 256 == 0 for a in arrays_of(share) if getattr(a, "is_cuda", False)
        )
        result = share.all_gather()
        assert result == batch
        assert (result["gpu"].is_cuda, result["int64"].is_cpu) == (True, True)
        assert batch.select("gpu", "ndarray").all_reduce() == batch.select("gpu", "ndarray")
    finally:
        dist.destroy_process_group()
