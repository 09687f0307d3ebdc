import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given

from tdict import Const, NestedBatch, Ragged

from ..support.oracle import (
    EVERYTHING,
    arrays_of,
    assert_rows,
    assert_same,
    everything,
    make,
    numbers,
    recipes,
    shapes,
    shares_memory,
)


@given(recipes(), shapes(min_dims=0))
def test_clones_are_equal_and_share_no_memory(recipe, shape):
    ids = numbers(*shape)
    batch = make(recipe, ids)
    for clone in (batch.clone(), copy.deepcopy(batch), batch.pack()):
        assert_rows(clone, recipe, ids)
        assert not any(map(shares_memory, arrays_of(clone), arrays_of(batch)))


@pytest.mark.parametrize("clone", [NestedBatch.clone, copy.deepcopy])
def test_clones_share_nothing_mutable(clone):
    class Custom:
        def __init__(self):
            self.items = []

    cell = [
        (torch.zeros(1),),
        OrderedDict(a=[1]),
        {1},
        Custom(),
        torch.nn.Parameter(torch.zeros(1)),
    ]
    objects = np.empty(1, object)
    objects[0] = [1]
    copied = clone(NestedBatch(column=[cell], const=Const(cell), objects=objects))
    for twin in (copied["column"][0], copied["const"]):
        assert not any(new is old for new, old in zip(twin, cell, strict=True))
        assert not shares_memory(twin[0][0], cell[0][0])
        assert not shares_memory(twin[4], cell[4])
        assert type(twin[1]) is OrderedDict
        assert twin[1]["a"] is not cell[1]["a"]
        assert twin[3].items is not cell[3].items
    assert copied["objects"][0] is not objects[0]


def test_clone_keeps_the_graph_and_deepcopy_keeps_parameters():
    batch = NestedBatch(w=torch.nn.Parameter(torch.ones(2)))
    assert batch.clone()["w"].grad_fn is not None
    assert type(copy.deepcopy(batch)["w"]) is torch.nn.Parameter


def test_a_cycle_inside_a_list_is_an_error():
    cycle = []
    cycle.append(cycle)
    batch = NestedBatch(x=[cycle])
    for use in (batch.clone, batch.cpu):
        with pytest.raises(ValueError, match=r"'x'.*contains itself"):
            use()


@pytest.mark.parametrize("shallow", [NestedBatch.copy, copy.copy])
def test_copy_shares_leaves_but_not_keys(shallow):
    batch = everything(2)
    twin = shallow(batch)
    assert all(a is b for a, b in zip(arrays_of(twin), arrays_of(batch), strict=True))
    twin["a.b", "deep", "new"] = 1
    twin["box"].low = torch.zeros(2)
    del twin["names"]
    assert_rows(batch, EVERYTHING, numbers(2))


@pytest.mark.parametrize(
    ("op", "results"),
    [
        (lambda b: b[3], 0),
        (lambda b: b[3:900], 0),
        (lambda b: b.copy(), 0),
        (lambda b: b.clone(), 1),
        (lambda b: NestedBatch.cat([b, b]), 2),
        (lambda b: NestedBatch.stack([b, b]), 2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_only_the_result_is_allocated(op, results):
    batch = NestedBatch(a=torch.zeros(1000, 8), sub={"b": torch.zeros(1000, 8).long()})
    with torch.profiler.profile(profile_memory=True) as profile:
        op(batch)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == results * batch.nbytes


def test_apply_reaches_numeric_arrays_everywhere():
    batch = NestedBatch(
        t=(torch.ones(2), {"a": np.ones(2)}),
        boxes=[torch.ones(1), {"in": np.ones(2)}],
        text=np.array(["a", "b"]),
        names=["a", "b"],
        k=Const(torch.ones(1)),
    )
    result = batch.apply(lambda x: x * 2)
    assert_same(result["t"][0], torch.full((2,), 2.0))
    assert_same(result["t"][1]["a"], np.full(2, 2.0))
    assert_same(result["boxes"], [torch.full((1,), 2.0), {"in": np.full(2, 2.0)}])
    assert result.select("text", "names", "k") == batch.select("text", "names", "k")
    assert batch["boxes"][0] == 1
    assert batch.apply(lambda x: x)["t"][0] is batch["t"][0]
    assert batch[0].apply(lambda x: x * 2) == result[0]


@given(recipes(), shapes(min_dims=0))
def test_the_fast_path_of_apply_matches_the_general_one(recipe, shape):
    batch = make(recipe, numbers(*shape))
    general = batch.apply(lambda _, x: x == 1, with_path=True)
    assert batch.apply(lambda x: x == 1) == general


def test_apply_options():
    batch = NestedBatch(
        a=torch.ones(2, 3), sub={"b": np.ones((2, 3))}, r=[torch.ones(1), torch.ones(2)]
    )
    other = {
        "r": [torch.ones(1), torch.ones(2)],
        "sub": {"b": np.ones((2, 3))},
        "a": torch.ones(2, 3),
    }
    assert batch.apply(lambda x, y: x + y, other) == batch * 2
    paths = []
    batch.apply(lambda path, x: paths.append(path) or x, with_path=True)
    assert paths == [("a",), ("sub", "b"), ("r",), ("r",)]
    assert batch.exclude("r").apply(lambda x: x.T, batch_size=3).batch_size == (3,)
    assert batch.apply(lambda x: x.sum().item(), batch_size=())["sub", "b"] == 6
    assert batch.apply(torch.neg, only=torch.Tensor)["sub", "b"] is batch["sub", "b"]
    text = NestedBatch(names=["a", "b"], task="t").apply(str.upper, only=str)
    assert text.to_dict() == {"names": ["A", "B"], "task": "T"}


def test_apply_errors():
    batch = NestedBatch(sub={"x": torch.ones(2, 3)}, names=["a", "b"])
    with pytest.raises(ValueError, match=r"'sub\.x'.*\(2,\).*\(3,\).*batch_size="):
        batch.apply(lambda x: x[0])
    with pytest.raises(TypeError, match=r"'sub\.x'.*got None"):
        batch.apply(lambda x: None)
    with pytest.raises(ValueError, match=r"'names'.*list of 1"):
        batch.apply(lambda x: x[:1], batch_size=1)
    with pytest.raises(KeyError, match=r"'sub\.x'.*argument 1 lacks"):
        batch.apply(torch.add, {"sub": {"y": torch.ones(2)}, "names": ["a", "b"]})
    with pytest.raises(ZeroDivisionError, match=r"'sub\.x'.*by zero"):
        batch.apply(lambda x: 1 / 0)

    def fail(x):
        raise OSError(2, "gone")

    with pytest.raises(FileNotFoundError) as caught:
        batch.apply(fail)
    assert (caught.value.args, caught.value.__notes__) == ((2, "gone"), ["at key 'sub.x'"])


def test_apply_in_place():
    x = torch.arange(4.0)
    batch = NestedBatch(
        now=x[:3], then=x[1:], a=np.ones(3), ragged=[torch.ones(n) for n in range(3)]
    )
    leaves = [*arrays_of(batch), *batch["ragged"]]
    assert batch.apply_(lambda v: v + 1) is batch
    assert x.tolist() == [1, 2, 3, 4]
    assert [leaf.sum() for leaf in leaves[2:]] == [6, 0, 1, 2]  # arrays in a list are replaced
    assert [cell.sum() for cell in batch["ragged"]] == [0, 2, 4]


def test_a_failed_apply_in_place_changes_nothing():
    batch = NestedBatch(a=torch.ones(2), n=torch.ones(2, dtype=torch.int64))
    with pytest.raises(TypeError, match="'n'"):
        batch.apply_(lambda x: x / 2)
    with pytest.raises(ValueError, match="'a'"):
        batch.apply_(lambda x: x[:, None])
    assert batch["a"].tolist() == [1, 1]


@pytest.mark.parametrize("method", ["apply", "apply_"])
@pytest.mark.parametrize("wrap", [list, lambda rows: [[row] for row in rows], tuple, np.array])
def test_stop_iteration_in_a_function_propagates(method, wrap):
    rows = [torch.ones(2), torch.ones(2)]
    batch = NestedBatch(
        a=torch.ones(2),
        b=wrap([row.numpy() for row in rows] if wrap is np.array else rows),
        c=torch.ones(2),
    )
    before, factors = batch.clone(), iter([2, 3])
    with pytest.raises(StopIteration):
        getattr(batch, method)(lambda x: x * next(factors))
    assert batch == before


def test_stop_iteration_in_a_function_on_text_propagates():
    names = iter(["x"])
    with pytest.raises(StopIteration):
        NestedBatch(text=Ragged(["a", "b"])).apply(lambda _: next(names), only=str)
