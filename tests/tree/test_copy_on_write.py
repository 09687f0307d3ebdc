"""A lazy copy behaves as a copy, whoever owns its memory and whenever its source is freed."""

import gc
import io
import multiprocessing
import pickle
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

from tdict import Const, NestedBatch
from tdict._arrays import memory

ROW = {"x": 9.0, "n": 9}


def small(**more):
    return NestedBatch(x=torch.zeros(3), n=torch.arange(3), **more)


def frame():
    return pd.DataFrame({"x": np.zeros(3), "n": np.arange(3)})


# Memory that something else owns

FROM_A_TABLE = {
    "from_table": NestedBatch.from_table,
    "columns": lambda df: NestedBatch(x=df["x"], n=df["n"]),
    "nested": lambda df: NestedBatch(all=NestedBatch.from_table(df))["all"],
}
LAZY_COPIES = {
    "to": lambda b: b.to(torch.float16),
    "twice": lambda b: b.to(torch.float16)[:].to(torch.float32),
    "with_rows": lambda b: b.with_rows(1, {"x": 1.0}),
    "to a device": lambda b: b.to("cpu", torch.float16),
    "discarded": lambda b: (b.with_rows(1, {"x": 1.0}), b)[1],
}


@pytest.mark.parametrize("derive", LAZY_COPIES.values(), ids=LAZY_COPIES)
@pytest.mark.parametrize("read", FROM_A_TABLE.values(), ids=FROM_A_TABLE)
def test_a_write_works_and_leaves_the_table_alone(read, derive):
    df = frame()
    batch = derive(read(df))
    gc.collect()
    view = batch[:1]
    batch[0] = ROW
    assert (view["x"][0], view["n"][0]) == (9, 9)
    assert df.equals(frame())


FROM_A_MODULE = {
    "from_module": NestedBatch.from_module,
    "detached": lambda net: NestedBatch.from_module(net).detach(),
    "nested": lambda net: NestedBatch(net=NestedBatch.from_module(net)),
    "shared": lambda net: NestedBatch.from_module(net).share_memory_(),
    "state_dict": lambda net: NestedBatch(net.state_dict(), ()),
    "as ndarrays": lambda net: NestedBatch(net.state_dict(), ()).numpy(),
}


@pytest.mark.parametrize("casts", [1, 2])
@pytest.mark.parametrize("read", FROM_A_MODULE.values(), ids=FROM_A_MODULE)
def test_a_write_leaves_the_module_alone(read, casts):
    net = torch.nn.BatchNorm1d(2).requires_grad_(False)
    batch = read(net).to(torch.float16)
    batch = batch.to(torch.float64) if casts == 2 else batch
    gc.collect()
    batch.apply_(lambda t: t + 5)
    assert net.num_batches_tracked == 0
    assert [value for path, value in batch.leaves() if "num_batches_tracked" in path] == [5]


def test_a_write_leaves_a_parameter_alone():
    weight = torch.nn.Parameter(torch.zeros(3).half())
    batch = NestedBatch(x=torch.zeros(3), w=weight).to(torch.float16)
    with torch.no_grad():
        batch[0] = {"x": 1.0, "w": 1.0}
    assert (weight[0], batch["w"][0]) == (0, 1)


@pytest.mark.parametrize("derive", [LAZY_COPIES["to"], LAZY_COPIES["to a device"]])
def test_a_write_leaves_a_memmap_alone(derive, tmp_path):
    numbers = np.memmap(tmp_path / "file", np.int64, "w+", shape=3)
    batch = derive(NestedBatch(x=np.zeros(3), n=numbers))
    batch[0] = ROW
    assert (numbers[0], batch["n"][0]) == (0, 9)


def test_a_read_only_array_is_copied_when_its_batch_is_gone():
    batch = NestedBatch(x=np.zeros(3), n=np.frombuffer(bytes(24), np.int64)).to(torch.float32)
    batch[0] = ROW
    assert batch["n"].tolist() == [9, 0, 0]


@pytest.mark.parametrize("make", [torch.arange(6).view, np.arange(6).reshape], ids=["torch", "np"])
def test_a_write_leaves_the_users_array_alone_when_the_source_is_gone(make):
    numbers = make(3, 2)
    batch = NestedBatch(x=torch.zeros(3), n=numbers).to(torch.float16)
    batch[0] = {"x": 9.0, "n": [9, 9]}
    assert (numbers[0].tolist(), batch["n"][0].tolist()) == ([0, 1], [9, 9])


def test_a_table_column_that_is_assigned_again_and_again_leaves_no_records():
    batch = small()
    for _ in range(50):
        batch["n"] = (series := pd.Series(np.arange(3)))
        batch[0] = ROW
        assert series[0] == 0
    assert len(batch._groups) == 1


# Shared memory


@pytest.mark.parametrize("moved", [0, 1], ids=["source", "result"])
@pytest.mark.parametrize("written", [0, 1], ids=["source", "result"])
def test_a_storage_that_moves_is_still_known_to_be_shared(moved, written):
    data = small()
    pair = data, data.to(torch.float16)
    pair[moved]["n"].share_memory_()
    pair[written][0] = ROW
    assert [batch[0]["n"] for batch in pair] == [9 * (written == 0), 9 * (written == 1)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["to", "with_rows"])
def test_a_write_by_another_process_does_not_reach_a_result(name):
    data = small().share_memory_()
    result = LAZY_COPIES[name](data)
    child = multiprocessing.get_context("fork").Process(target=data.__setitem__, args=(0, ROW))
    child.start()
    child.join()
    assert (data[0]["n"], result[0]["n"], result[0]["x"]) == (9, 0, 0)


# Pickles


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


RELOADS = [lambda value: pickle.loads(pickle.dumps(value)), through_torch_save]
EXTRAS = {
    "tensors": ({}, {}),
    "list": ({"name": list("abc")}, {"name": "z"}),
    "ndarray": ({"a": np.zeros(3)}, {"a": 9.0}),
}


@pytest.mark.parametrize("reload", RELOADS, ids=["pickle", "torch"])
@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 0, 3, 2)])
@pytest.mark.parametrize("written", range(4))
def test_batches_pickled_together_are_independent(reload, extra, order, written):
    data, row = small(**EXTRAS[extra][0]), ROW | EXTRAS[extra][1]
    changed = data.with_rows(1, {"x": 1.0})
    together = [data, changed, data.copy(), changed.copy()]
    loaded = dict(zip(order, reload([together[i] for i in order]), strict=True))
    loaded[written][0] = row
    for i, batch in loaded.items():
        assert batch == (together[i].with_rows(0, row) if i == written else together[i])


@pytest.mark.parametrize("reload", RELOADS, ids=["pickle", "torch"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_selection_pickled_with_its_source_is_a_copy(reload, step):
    data = small(name=list("abc"))
    data, part = reload([data, data.select("n")][::step])[::step]
    data[0] = ROW | {"name": "z"}
    assert part["n"][0] == 0


@pytest.mark.parametrize("written", [0, 1])
def test_tensors_in_cells_are_not_shared_after_a_pickle(written):
    data = small(cells=[{"t": torch.zeros(1)} for _ in range(3)])
    loaded = RELOADS[0]([data, data[[0, 1, 2]]])
    loaded[written] += 1
    assert (loaded[written], loaded[1 - written]) == (data + 1, data)


def test_a_constant_does_not_link_pickled_batches():
    table = Const(torch.zeros(2))
    first, second = through_unsafe_torch_save([small(table=table), small(table=table)])
    numbers = second["n"]
    second[0] = ROW
    assert second["n"] is numbers and second["table"] is first["table"] and first["n"][0] == 0


def through_unsafe_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("reload", [RELOADS[0], through_unsafe_torch_save])
@pytest.mark.parametrize("step", [1, -1])
def test_only_from_module_comes_back_over_the_modules_tensors(reload, step):
    net = torch.nn.BatchNorm1d(2)
    weights = NestedBatch.from_module(net)
    together = [weights.to(torch.float16), net, weights, NestedBatch(inner=weights.copy())]
    for _ in range(2):
        half, net, weights, outer = together = reload(together[::step])[::step]
        for key, tensor in net.state_dict(keep_vars=True).items():
            assert weights[key] is outer["inner", key] is tensor
        half.select("num_batches_tracked").apply_(lambda count: count + 1)
        assert net.num_batches_tracked == 0


def test_from_module_opens_with_weights_only():
    weights = NestedBatch(inner=NestedBatch.from_module(torch.nn.BatchNorm1d(2)))
    assert through_torch_save(weights) == weights


# Costs


def calls_in(function):
    """How many Python and C functions it calls. Unlike a time, that never varies."""
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def write_to_many_keys(count):
    data = NestedBatch({f"k{i}": torch.zeros(2) for i in range(count)})
    result = data.with_rows(0, {"k0": 1.0})
    return lambda: result.__setitem__(0, data[1])


def add_to_many_keys(count):
    data = NestedBatch({f"k{i}": torch.zeros(2) for i in range(count)})
    result = data.with_rows(0, {"k0": 1.0})
    return lambda: result.__iadd__(data)


def write_to_many_table_columns(count):
    columns = {f"k{i}": pd.Series(np.zeros(2)) for i in range(count)}
    return lambda: NestedBatch(columns).__setitem__(0, dict.fromkeys(columns, 1.0))


def write_to_each_borrowed_key(count):
    data = NestedBatch({f"k{i}": torch.arange(2) for i in range(count)}, x=torch.zeros(2))
    half = data.to(torch.float16)
    return lambda: [half.at[0].__setitem__(key, 1) for key in data]


def write_to_each_table_column(count):
    table = pd.DataFrame({f"k{i}": np.zeros(2) for i in range(count)})
    batch = NestedBatch.from_table(table)
    return lambda: [batch.at[0].__setitem__(key, 1.0) for key in table]


def nest_in_many_parents(count):
    inner = small()
    return lambda: [NestedBatch(inner=inner) for _ in range(count)]


def write_to_a_source_of_many_results(count):
    data = small()
    results = [data.to(torch.float16) for _ in range(count)]
    return lambda: (data.__setitem__(0, ROW), results)


def write_to_each_of_a_chain_of_results(count):
    chain = [small()]
    for _ in range(count):
        chain.append(chain[-1].with_rows(1, {"x": 1.0}))
    return lambda: [batch.__setitem__(0, ROW) for batch in chain[1:]]


@pytest.mark.parametrize(
    "job",
    [
        write_to_many_keys,
        add_to_many_keys,
        write_to_many_table_columns,
        write_to_each_borrowed_key,
        write_to_each_table_column,
        nest_in_many_parents,
        write_to_a_source_of_many_results,
        write_to_each_of_a_chain_of_results,
    ],
)
def test_the_work_is_linear(job):
    assert calls_in(job(200)) < 11 * calls_in(job(20))


def test_writes_are_fast_again_once_nothing_is_borrowed():
    source = small()
    source.to(torch.float16)
    result = small().to(torch.float64)
    result[1] = ROW
    with mock.patch("tdict._ops.write.plan_write", side_effect=AssertionError):
        source[0] = result[0] = ROW
    assert source["n"][0] == result["n"][0] == 9


@pytest.mark.parametrize(
    "step",
    [
        NestedBatch.detach,
        lambda batch: batch[:].detach(),
        lambda batch: batch.apply(torch.detach),
        lambda batch: batch.apply(lambda cell: cell.detach()),
    ],
)
def test_detaching_in_a_loop_takes_constant_memory(step):
    batch = small(cells=[torch.zeros(i) for i in range(3)])
    sizes = []
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(700):
                batch = step(batch)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 10_000


# Tensors that change behind the batch's back

WRITES = {
    "row": lambda batch: batch.__setitem__(0, {"n": 9, "x": torch.ones(4)}),
    "rows": lambda batch: batch.__setitem__([0], {"n": 9, "x": torch.ones(4)}),
    "add": lambda batch: batch.__iadd__(1),
    "add to floats": lambda batch: batch.select("x").__iadd__(1),
}


@pytest.mark.parametrize("was_written", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_freed_storage_raises(write, was_written):
    batch = NestedBatch(n=torch.zeros(3), x=torch.zeros(3, 4))[1:]
    if was_written:
        batch[0] = batch[1]
    batch["x"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'x'.*freed"):
        write(batch)
    assert not batch["n"].any()
    batch["x"].untyped_storage().resize_(48)
    batch[0] = {"n": 9, "x": torch.ones(4)}
    assert batch["x"][0].tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_write_from_a_freed_storage_raises(dtype):
    batch, row = NestedBatch(x=torch.zeros(3, 4)), torch.ones(3, 4, dtype=dtype)[1]
    row.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'x'.*freed"):
        batch[0] = {"x": row}


def test_a_write_beyond_a_shrunken_storage_raises():
    batch = NestedBatch(x=torch.zeros(3, 4))
    batch["x"].untyped_storage().resize_(16)
    with pytest.raises(RuntimeError, match="out of bounds"):
        batch[2] = {"x": torch.ones(4)}


def test_a_leaf_can_be_swapped():
    batch, other = small(), torch.arange(3) + 10
    batch[1] = ROW
    result = batch.to(torch.float16)
    result[:]
    del result
    torch.utils.swap_tensors(batch["n"], other)
    batch[0] = ROW
    assert (batch["n"].tolist(), other.tolist()) == ([9, 11, 12], [0, 9, 2])


CHANGES = {
    "data": lambda x: setattr(x, "data", x + 100),
    "set_": lambda x: x.set_(x + 100),
    "transposed": lambda x: setattr(x, "data", x.mT),
    "narrowed": lambda x: setattr(x, "data", x[:, :1]),
    "reinterpreted": lambda x: setattr(x, "data", x.view(torch.int32)),
    "moved": lambda x: x.share_memory_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("grow", [lambda b: b.append(b[0]), lambda b: b.extend(b[:1])])
def test_growth_keeps_a_change_to_a_leaf(change, grow):
    batch = NestedBatch()
    for i in range(5):
        batch.append({"x": torch.arange(4.0).view(2, 2) + i})
    change(batch["x"])
    expected = batch["x"][[0, 1, 2, 3, 4, 0]]
    grow(batch)
    assert batch == {"x": expected}


def test_address_ranges_merge_what_overlaps():
    numbers = np.zeros(9)
    ranges = memory.AddressRanges([numbers[:3], numbers[2:5], numbers[7:]])
    assert [ranges.find(numbers[i:][:1]) for i in (0, 4, 5, 7)] == [0, 0, None, 1]


def test_the_records_of_sharing_leave_no_cycles():
    def share():
        source = NestedBatch(x=torch.zeros(3), n=torch.arange(3), cells=[[1], [2], [3]])
        return source.to(torch.float16)[1:], source[[0]], NestedBatch(inner=source)

    share()
    gc.collect()
    gc.disable()
    try:
        share()
        assert gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("index", [0, slice(None), [0]])
@pytest.mark.parametrize("key", ["n", ("inner", "n")])
@pytest.mark.parametrize("side", [0, 1])
def test_adding_in_place_through_at_stays_on_its_side(index, key, side):
    source = small(inner={"n": torch.arange(3)})
    both = [source, source.to(torch.float16)]
    both[side].at[index][key] += 5
    assert (both[side][key][0], both[1 - side][key][0]) == (5, 0)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_borrowed_parameter_comes_back_apart_from_its_module(protocol):
    net = torch.nn.Linear(2, 2)
    copy = NestedBatch(bias=net.bias, x=torch.zeros(2).double()).to(torch.float32)
    assert copy["bias"] is net.bias
    net, copy = pickle.loads(pickle.dumps((net, copy), protocol))
    with torch.no_grad():
        copy[0] = {"bias": 99.0, "x": 0.0}
    assert copy["bias"][0] == 99 and net.bias[0] != 99
