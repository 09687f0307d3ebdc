"""Batches between processes: pickle buffers, `ZeroCopy`, queues, Ray, and files in new workers."""

import multiprocessing
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import Const, NestedBatch, Ragged
from tdict._arrays.mapped import file_of
from tdict._kinds.ragged.access import storage_of
from tdict.data import ZeroCopy

from ..support import loopback
from ..support.oracle import assert_rows, make, numbers, recipes, shapes
from ..support.typed_classes import Step, step

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def out_of_band(value, store=bytearray):
    buffers = []
    sent = pickle.dumps(value, 5, buffer_callback=buffers.append)
    buffers = [store(buffer) for buffer in buffers]
    return pickle.loads(sent, buffers=buffers), buffers, sent


@given(recipes(), shapes(min_dims=0), st.sampled_from([2, 4, 5, "buffers"]), st.booleans())
def test_round_trips(recipe, shape, protocol, is_zero_copy):
    ids = numbers(*shape)
    sent = ZeroCopy(make(recipe, ids)) if is_zero_copy else make(recipe, ids)
    if protocol == "buffers":
        assert_rows(out_of_band(sent, bytes)[0], recipe, ids)
    else:
        assert_rows(pickle.loads(pickle.dumps(sent, protocol)), recipe, ids)


@pytest.mark.parametrize(
    "leaf",
    [np.ones((2, 5000)), torch.ones(3, 5000)[1:], Ragged([torch.ones(5000)] * 3)[1:]],
    ids=["ndarray", "slice", "ragged"],
)
def test_arrays_go_out_of_band_and_arrive_private(leaf):
    batch = NestedBatch(x=leaf)
    received, buffers, sent = out_of_band(batch)
    assert len(sent) < 500 and received == batch
    before = list(map(bytes, buffers))
    for _, array in received.leaves():
        (array.values if isinstance(array, Ragged) else array)[...] = 7
    assert buffers == before


def test_a_whole_tensor_keeps_its_identity_and_a_slice_stays_resizable():
    net, whole = torch.nn.BatchNorm1d(2), torch.ones(3)
    (net, weights, _), *_ = out_of_band(
        (net, NestedBatch.from_module(net), NestedBatch(x=whole[1:]))
    )
    assert weights["weight"] is net.weight and weights["running_mean"] is net.running_mean
    assert whole.resize_(99).shape == (99,)


def mixed():
    return NestedBatch(
        x=torch.ones(4, 2),
        nested={"a": np.ones(4), "half": torch.ones(4, dtype=torch.bfloat16)},
        ids=Ragged([torch.ones(n) for n in (1, 2, 0, 3)]),
        cells=[torch.ones(n) for n in range(4)],
        scale=Const(torch.ones(2)),
    )


def floats():
    return NestedBatch(x=torch.ones(4, 2), y=torch.ones(4))


def scale(batch):
    batch *= 2


WRITES = {
    "row": lambda b: b.__setitem__(1, (b * 2)[1].to_dict()),
    "slice": lambda b: b.__setitem__(slice(2), (b * 2)[:2]),
    "at": lambda b: b.at[0].update(x=[5.0, 5.0]),
    "multiply": scale,
    "multiply a view": lambda b: scale(b[1:]),
    "apply_": lambda b: b.apply_(lambda x: x + 1),
    "lerp_": lambda b: b.lerp_(b * 3, 0.5),
    "share": lambda b: b.share_memory_().at[0].update(x=[5.0, 5.0]),
    "append": lambda b: (b.append(b[0]), b.at[0].update(x=[5.0, 5.0])),
    "load": lambda b: b.load_state_dict((b * 2).state_dict()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("make_batch", [mixed, floats])
@pytest.mark.parametrize("derive", [lambda b: b, lambda b: b.detach(), lambda b: b.select("x")])
def test_a_write_through_a_zero_copy_batch_copies_first(make_batch, derive, write):
    received, buffers, _ = out_of_band(ZeroCopy(make_batch()))
    before, received, expected = list(map(bytes, buffers)), derive(received), derive(make_batch())
    write(received), write(expected)
    assert received == expected != derive(make_batch()) and buffers == before


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.numpy()], ids=["torch", "numpy"])
def test_a_batch_rebuilt_over_the_buffers_never_writes_to_them(write, convert):
    received, buffers, _ = out_of_band(ZeroCopy(floats()))
    before = list(map(bytes, buffers))
    try:
        write(NestedBatch({key: convert(value) for key, value in received.items()}))
    except ValueError as error:
        assert "ZeroCopy" in str(error) and "clone()" in str(error)
    assert buffers == before


def test_zero_copy_views_the_buffers_and_keeps_the_class():
    received, buffers, sent = out_of_band(ZeroCopy(mixed()))
    buffers[0][:4] = np.float32(9).tobytes()
    assert received["x"][0, 0] == 9 and b"_zero_copy" not in sent
    assert type(out_of_band(ZeroCopy(step(2)))[0]) is Step
    unaligned = out_of_band(ZeroCopy(floats()), lambda b: memoryview(b"-" + bytes(b))[1:])[0]
    assert unaligned == floats() and unaligned["x"].data_ptr() % 4 == 0
    with pytest.raises(TypeError, match="each batch"):
        ZeroCopy([floats()])


def put_ndarrays(queue):
    queue.put(NestedBatch(x=np.arange(3), ids=[[1], [], [2, 3]], name=list("abc")))


def test_ndarrays_on_a_queue_outlive_their_sender_and_can_grow():
    queue = multiprocessing.get_context("spawn").Queue()
    process = multiprocessing.get_context("spawn").Process(target=put_ndarrays, args=(queue,))
    process.start()
    process.join()
    batch = queue.get(timeout=60)
    batch.append({"x": 3, "ids": [4], "name": "d"})
    assert batch["x"].tolist() == [0, 1, 2, 3] and batch["ids"][2] == [2, 3]


def describe_datasets(datasets, queue):
    for rows in datasets:
        ids = rows._batch["ids"]
        queue.put((file_of(storage_of(ids)) is not None, ids.reduce("sum").tolist()))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_a_spawned_process_maps_scattered_rows_and_memmaps_again(tmp_path):
    values, lengths = np.arange(60_000), np.full(600, 100)
    NestedBatch(ids=Ragged.from_lengths(values, lengths)).save(tmp_path / "a")
    mapped = NestedBatch.load(tmp_path / "a", mmap=True)
    for name in ("kept", "replaced"):
        np.save(tmp_path / name, values)
    kept, private, changed = (np.load(tmp_path / "kept.npy", mmap_mode=mode) for mode in "rcc")
    replaced = np.load(tmp_path / "replaced.npy", mmap_mode="r")
    (tmp_path / "replaced.npy").unlink()
    np.save(tmp_path / "replaced", -values)
    changed[5] = -1
    arrays = kept, torch.from_numpy(private), changed, replaced
    over = [NestedBatch(ids=Ragged.from_lengths(array, lengths)) for array in arrays]
    batches = [mapped[0::2], mapped[100:], over[0][1::2], *over]
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    process = context.Process(target=describe_datasets, args=([b.rows for b in batches], queue))
    process.start()
    found = [queue.get(timeout=120) for _ in batches]
    process.join()
    assert [sums for _, sums in found] == [b["ids"].reduce("sum").tolist() for b in batches]
    assert [is_mapped for is_mapped, _ in found] == [True] * 5 + [False] * 2


def check_on_ray():
    import ray

    loopback.start_ray()
    try:
        big = NestedBatch(x=torch.ones(100_000, 2), ids=Ragged([torch.ones(2)] * 100_000))

        @ray.remote
        def doubled(batch):
            batch *= 2
            return ZeroCopy(batch)

        for reference in (ray.put(ZeroCopy(big)), ray.put(big)):
            for write in WRITES.values():
                write(ray.get(reference))
            assert ray.get(doubled.remote(reference)) == big * 2
            assert ray.get(reference) == big
        reference = ray.put(ZeroCopy(big))
        first, second = ray.get(reference), ray.get(reference)
        assert first["x"].data_ptr() == second["x"].data_ptr()
    finally:
        ray.shutdown()


@pytest.mark.skipif(not loopback.is_available(), reason="needs a network namespace")
def test_rays_object_store_is_read_in_place_and_never_changed():
    code = "from tests.storage.test_transport import check_on_ray; check_on_ray()"
    command = [*loopback.PREFIX, sys.executable, "-W", "error::UserWarning", "-c", code]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
