"""Conversions from and to the real TensorDict and tianshou."""

import numpy as np
import pytest
import torch

from tdict import Const, NestedBatch, Ragged

from ..support.oracle import ARRAYS, COLUMNS, assert_rows, make, numbers

td = pytest.importorskip("tensordict")
tianshou = pytest.importorskip("tianshou.data")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_sizes_strings_and_constants_are_kept():
    agents = td.TensorDict(hp=torch.ones(2, 3, 4), batch_size=(2, 3, 4))
    names = td.NonTensorStack(td.NonTensorStack(*"abc"), td.NonTensorStack(*"def"))
    given = td.TensorDict(
        x=torch.ones(2, 3), name=names, task="qa", agents=agents, batch_size=(2, 3)
    )
    given["classes"] = td.NonTensorData([1, 2], batch_size=(2, 3))
    expected = NestedBatch(
        x=given["x"],
        name=[list("abc"), list("def")],
        task="qa",
        classes=Const([1, 2]),
        agents=NestedBatch(hp=agents["hp"], batch_size=(2, 3, 4)),
        batch_size=(2, 3),
    )
    assert NestedBatch(given) == NestedBatch(outer=given)["outer"] == expected
    assert NestedBatch(given)["x"] is given["x"]
    assert NestedBatch.cat([given, given]) == NestedBatch.cat([expected, expected])
    assert NestedBatch.stack(given[0].unbind(0)).select("x", "name") == expected[0].select(
        "x", "name"
    )
    assert NestedBatch(given[0, 1]).batch_size == ()
    assert NestedBatch(expected.to_tensordict()) == expected


def test_a_tensordict_without_a_batch_size_has_one_inferred():
    assert NestedBatch(td.TensorDict(x=torch.ones(3))).batch_size == (3,)


def test_a_lazy_stack_loses_nothing():
    items = [td.TensorDict(x=torch.ones(2), ids=torch.ones(n), name=f"n{n}") for n in (1, 2)]
    items[1]["extra"] = torch.ones(())
    batch = NestedBatch(td.lazy_stack(items))
    assert batch == {
        "x": torch.ones(2, 2),
        "ids": [torch.ones(1), torch.ones(2)],
        "name": ["n1", "n2"],
        "extra": [None, torch.ones(())],
    }
    parts = [td.TensorDict(x=torch.arange(3) + n, task=f"t{n}", batch_size=3) for n in (0, 1)]
    wide = NestedBatch(td.lazy_stack(parts, 1))
    assert wide == NestedBatch(
        x=torch.stack([p["x"] for p in parts], 1), task=[["t0", "t1"]] * 3, batch_size=(3, 2)
    )


def test_tensorclasses():
    @td.tensorclass
    class Step:
        x: torch.Tensor
        name: str
        extra: torch.Tensor | None = None

    steps = torch.stack([Step(torch.tensor(i), name) for i, name in enumerate("ab")])
    expected = NestedBatch(x=torch.arange(2), name=["a", "b"], extra=None)
    assert (
        NestedBatch(steps)
        == NestedBatch(td.TensorDict(step=steps, batch_size=2))["step"]
        == expected
    )


def test_jagged_leaves():
    batch = NestedBatch(ids=Ragged([[1, 2], [], [3]]), text=Ragged(["a", "", "né"]))
    back = NestedBatch(batch.to_tensordict())
    assert back["ids"].is_nested
    assert back[[2, 0]].to_ragged("ids", "text") == batch[[2, 0]]


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3)])
def test_the_way_back(shape):
    tensors = [name for name, make in ARRAYS.items() if torch.is_tensor(make(numbers(1)))]
    recipe = {name: name for name in [*tensors, *COLUMNS, "label", "nothing", "classes"]}
    recipe["agents"] = ("deeper", {"hp": "int64", "who": "names"})
    assert_rows(NestedBatch(make(recipe, numbers(*shape)).to_tensordict()), recipe, numbers(*shape))


def test_tianshou():
    given = tianshou.Batch(
        obs={"pos": np.arange(3), "who": list("abc")}, rew=torch.arange(3.0), info={}, task="qa"
    )
    batch = NestedBatch(given)[[2, 0]]
    assert batch == {
        "obs": {"pos": np.array([2, 0]), "who": np.array(["c", "a"], object)},
        "rew": torch.tensor([2.0, 0]),
        "info": {},
        "task": "qa",
    }
    assert NestedBatch(outer=given)[[2, 0]]["outer"] == batch
    assert NestedBatch.cat([given, given]).batch_size == (6,)


@pytest.mark.parametrize("name", ["set", "update_", "named_apply", "rename_key_", "memmap"])
def test_their_methods_name_ours(name):
    assert hasattr(td.TensorDict, name)
    with pytest.raises(AttributeError, match=r"write batch"):
        getattr(NestedBatch(), name)


@pytest.mark.parametrize("length", [3, 5])
def test_an_unbatched_tensor_is_a_constant(length):
    table = torch.arange(length)
    given = td.TensorDict(x=torch.arange(3), table=td.UnbatchedTensor(table), batch_size=3)
    expected = NestedBatch(x=torch.tensor([2, 0]), table=Const(table))
    for batch in (
        NestedBatch(given),
        NestedBatch(dict(given.items())),
        NestedBatch(td.TensorDict(inner=given, batch_size=3))["inner"],
        NestedBatch(td.lazy_stack(list(given.unbind(0)))),
        NestedBatch.stack(list(given.unbind(0))),
        NestedBatch.collate(list(given.unbind(0))),
        NestedBatch.stack([dict(row.items()) for row in given]),
        NestedBatch(NestedBatch(given).to_tensordict()),
    ):
        assert batch[[2, 0]] == expected
        assert type(batch["table"]) is torch.Tensor
