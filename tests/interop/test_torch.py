import numpy as np
import pytest
import torch
from hypothesis import given
from torch import nn
from torch.func import functional_call, grad, jacrev
from torch.utils import _pytree as pytree

from tdict import Const, NestedBatch, Ragged

from ..support.oracle import (
    EVERYTHING,
    Pair,
    assert_rows,
    everything,
    make,
    numbers,
    recipes,
    shapes,
)
from ..support.typed_classes import Info, Step, step

FUNCTIONS = {
    "stack": lambda x: torch.stack([x, x], dim=1),
    "cat": lambda x: torch.cat((x, x), -1),
    "unbind": lambda x: torch.unbind(x, 1)[2],
    "split": lambda x: torch.split(x, [1, 2], 1)[1],
    "split by name": lambda x: torch.split(x, split_size_or_sections=1, dim=1)[1],
    "chunk": lambda x: torch.chunk(input=x, chunks=2)[1],
    "gather": lambda x: torch.gather(x, 1, torch.tensor([[2], [0]])),
    "where": lambda x: torch.where(torch.eye(2, 3) > 0, x, x[[1, 0]]),
    "clone": torch.clone,
    "reshape": lambda x: torch.reshape(x, shape=(3, 2)),
    "flatten": torch.flatten,
    "unflatten": lambda x: torch.unflatten(x, 0, (1, 2)),
    "squeeze": lambda x: torch.squeeze(torch.unsqueeze(x, 1)),
    "permute": lambda x: torch.permute(x, (1, 0)),
    "transpose": lambda x: torch.transpose(x, 0, 1),
    "repeat_interleave": lambda x: torch.repeat_interleave(x, 2, dim=0),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_torch_functions(function):
    assert_rows(function(everything(2, 3)), EVERYTHING, function(numbers(2, 3)))


def test_like_functions():
    batch = NestedBatch(x=torch.rand(2), a=np.full(2, 3), names=["a", "b"])
    assert torch.zeros_like(batch) == batch * 0 == torch.where(torch.ones(2) > 0, 0, batch)
    assert torch.ones_like(batch) == batch * 0 + 1
    assert torch.empty_like(batch, device="meta")["a"].is_meta


def test_other_functions_point_to_apply():
    batch = NestedBatch(x=torch.ones(2))
    for function in (
        torch.sin,
        torch.nn.functional.relu,
        np.asarray,
        np.mean,
        lambda b: np.stack([b, b]),
    ):
        with pytest.raises(TypeError, match="apply"):
            function(batch)


@given(recipes(), shapes(min_dims=0))
def test_pytree_round_trip(recipe, shape):
    ids = numbers(*shape)
    leaves, spec = pytree.tree_flatten(make(recipe, ids))
    assert_rows(pytree.tree_unflatten(leaves, spec), recipe, ids)


def test_key_paths():
    batch = Step(obs=torch.ones(4), reward=torch.ones(()), info=Info(cost=torch.ones(())))
    pairs, _ = pytree.tree_flatten_with_path(batch)
    assert [pytree.keystr(path) for path, _ in pairs] == [
        "['info']['cost']",
        "['obs']",
        "['reward']",
    ]
    assert all(pytree.key_get(batch, path) is leaf for path, leaf in pairs)


def test_tree_map_pairs_by_key():
    first = NestedBatch(b=torch.ones(2), a=torch.zeros(2), k="x")
    second = NestedBatch(a=torch.full((2,), 10.0), k="x", b=torch.full((2,), 20.0))
    total = pytree.tree_map(torch.add, first, second)
    assert list(total) == ["b", "a", "k"]
    assert (total["a"][0], total["b"][0]) == (10, 21)
    with pytest.raises(ValueError, match="context"):
        pytree.tree_map(torch.add, first, second.rename({"a": "c"}))


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x[:1], (1, 3)),
        (lambda x: x[0], (3,)),
        (lambda x: x[None], (1, 2, 3)),
        (lambda x: x.sum(), ()),
        (lambda x: x.flatten(1), (2,)),
        (lambda x: x.shape[0], ()),
    ],
)
def test_tree_map_claims_only_a_batch_size_that_holds(function, size):
    batch = NestedBatch(
        a=torch.ones(2, 3), sub={"b": (torch.ones(2, 3, 4),)}, hollow={"k": 1}, batch_size=(2, 3)
    )
    result = pytree.tree_map(function, batch)
    assert result.batch_size == result["hollow"].batch_size == size


def test_tree_map_does_not_put_lists_out_of_step():
    batch = NestedBatch(x=torch.ones(3), names=list("abc"))
    assert pytree.tree_map_only(torch.Tensor, lambda x: x[:2], batch).batch_size == ()
    assert pytree.tree_map_only(torch.Tensor, torch.neg, batch)[1]["names"] == "b"


def test_vmap():
    seen = []

    def inside(batch):
        seen.append((type(batch), batch.batch_size, batch.info.batch_size))
        return NestedBatch(
            y=batch.obs * 2, pair=Pair(batch.reward, Const("k")), batch_size=batch.batch_size
        )

    batch = step(2, 3)
    result = torch.vmap(inside, in_dims=1, out_dims=1)(batch)
    assert (result.batch_size, result["pair"].right) == ((2, 3), "k")
    assert torch.equal(result["y"], batch.obs * 2)
    assert torch.vmap(torch.vmap(inside))(batch) == result
    assert seen == [(Step, (2,), (2,)), (Step, (), ())]
    picked = torch.vmap(lambda rows, i: rows[i] * 2)(batch, torch.tensor([[2], [0]]))
    assert picked == batch.gather(1, torch.tensor([[2], [0]])) * 2


def test_grad_and_jacrev():
    batch = step(3)
    gradient = grad(lambda b: (b.obs**2).sum() + b.info.cost.sum())(batch)
    assert (type(gradient), gradient.batch_size) == (Step, (3,))
    assert torch.equal(gradient.obs, 2 * batch.obs)
    jacobian = jacrev(lambda b: b.obs.sum(0)[:2])(batch)
    assert (jacobian.batch_size, jacobian.obs.shape) == ((2, 3), (2, 3, 4))


def test_from_module():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=True)).eval()
    state = NestedBatch.from_module(model)
    assert (state.batch_size, set(state)) == ((), set(model.state_dict()))
    assert state["0.weight"] is model[0].weight
    x = torch.randn(2, 3)
    ensemble = NestedBatch.stack([state, state])
    outputs = torch.vmap(lambda member: functional_call(model, dict(member), x))(ensemble)
    torch.testing.assert_close(outputs[1], model(x))


class Head(nn.Module):
    def forward(self, batch):
        doubled = batch.apply(lambda x: x * 2)
        return NestedBatch(
            y=doubled["obs"].sum(-1), first=doubled[:, None]["reward"], task=Const("t")
        )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch")
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*not writable"
)
def test_export_with_a_dynamic_batch_dimension(typed, strict, tmp_path):
    def inputs(rows):
        return step(rows) if typed else NestedBatch.from_dict(step(rows).to_dict())

    example, sizes, rows = inputs(4), torch.export.ShapesCollection(), torch.export.Dim("rows")
    for _, leaf in example.leaves():
        sizes[leaf] = {0: rows}
    program = torch.export.export(Head(), (example,), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, tmp_path / "head.pt2")
    batch = inputs(7)
    result = torch.export.load(tmp_path / "head.pt2").module()(batch)
    assert result.batch_size == (7,)
    assert result == Head()(batch)


@pytest.mark.parametrize(
    "batch",
    [
        NestedBatch(ids=Ragged([[1, 2], [], [3], [4]]), batch_size=4).reshape(2, 2),
        NestedBatch(ids=Ragged([[1, 2], [], [3], [4]])[::2], text=Ragged(["é", ""])),
        NestedBatch(ids=Ragged([torch.ones(1, 2), torch.ones(3, 2)]).to_jagged()).unsqueeze(0),
    ],
)
def test_a_treespec_with_ragged_rows_is_serialised(batch):
    leaves, spec = pytree.tree_flatten(batch)
    loaded = pytree.treespec_loads(pytree.treespec_dumps(spec))
    assert loaded == spec
    assert pytree.tree_unflatten(leaves, loaded) == batch


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch cannot export a batch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_exported_program_with_ragged_rows_is_saved_and_loaded(tmp_path):
    class Double(nn.Module):
        def forward(self, batch):
            doubled = batch["ids"].with_values(batch["ids"].values * 2)
            return NestedBatch(ids=doubled, total=doubled.reduce("sum"))

    program = torch.export.export(Double(), (NestedBatch(ids=Ragged([[1.0, 2.0], [3.0]])),))
    torch.export.save(program, tmp_path / "double.pt2")
    loaded = torch.export.load(tmp_path / "double.pt2").module()
    result = loaded(NestedBatch(ids=Ragged([[4.0, 5.0], [6.0]])))
    assert (result["ids"].tolist(), result["total"].tolist()) == ([[8, 10], [12]], [18, 12])
    with pytest.raises(ValueError, match="lengths"):  # they are part of the program
        loaded(NestedBatch(ids=Ragged([[4.0], [5.0, 6.0]])))
