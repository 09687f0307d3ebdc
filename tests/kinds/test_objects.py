"""Distributions, registered types, and objects that only look like rows."""

import collections
import dataclasses
import inspect
import pickle
import pydoc
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributions as D

from tdict import Const, NestedBatch

from ..support.oracle import EVERYTHING, Span, assert_rows, everything, numbers

OTHERS = [
    lambda p: D.Normal(p, 1.0),
    lambda p: D.Categorical(probs=p.softmax(-1)),
    lambda p: D.Categorical(logits=p),
    lambda p: D.OneHotCategorical(logits=p),
    lambda p: D.Bernoulli(logits=p),
    lambda p: D.RelaxedBernoulli(torch.tensor(0.5), logits=p),
    lambda p: D.Beta(p.exp(), 2.0),
    lambda p: D.Dirichlet(p.exp()),
    lambda p: D.LogNormal(p, 1.0),
    lambda p: D.Multinomial(5, logits=p),
    lambda p: D.MultivariateNormal(p, torch.eye(4)),  # as many dimensions as rows
    lambda p: D.MultivariateNormal(p, precision_matrix=p.exp().diag_embed()),
    lambda p: D.Independent(D.Normal(p, p.exp()), 1),
    lambda p: D.MixtureSameFamily(D.Categorical(logits=p), D.Normal(p, 1.0)),
]


@pytest.mark.parametrize("make", OTHERS)
def test_a_distribution_follows_its_rows_with_gradients(make):
    parameters, rows = torch.randn(4, 4, requires_grad=True), [3, 1, 1]
    batch = NestedBatch(id=torch.arange(4), d=make(parameters))
    expected = make(parameters[rows])
    point = expected.sample()
    (wanted,) = torch.autograd.grad(expected.log_prob(point).sum(), parameters)
    for result in (
        batch[rows],
        NestedBatch.collate(batch[rows].unbind()),
        batch.clone().pack()[rows],
    ):
        score = result["d"].log_prob(point)
        torch.testing.assert_close(score, expected.log_prob(point))
        (gradient,) = torch.autograd.grad(score.sum(), parameters, retain_graph=True)
        torch.testing.assert_close(gradient, wanted)


def test_a_distribution_that_cannot_be_rebuilt_raises():
    squashed = D.TransformedDistribution(D.Normal(torch.zeros(3, 2), 1), D.TanhTransform())
    for given in (squashed, D.Independent(squashed, 1)):
        with pytest.raises(TypeError, match=r"'d'.*register_type"):
            NestedBatch(x=torch.zeros(3), d=given)
        assert NestedBatch(x=torch.zeros(3), d=Const(given))[:1]["d"] is given


def test_distributions_without_rows(tmp_path):
    prior = D.Normal(torch.zeros(2), 1)
    for rows in (1, 3):
        with pytest.raises(TypeError, match=r"'d'.*Const"):
            NestedBatch(x=torch.zeros(rows), d=prior)
    assert NestedBatch(x=torch.zeros(3), d=D.Normal(0, 1))[0]["d"].scale == 1
    batch = NestedBatch.stack([{"d": prior}, NestedBatch(d=prior, batch_size=())])
    assert batch["d"] == [prior, prior]
    assert batch.to(torch.float64)["d"][0].loc.dtype == torch.float64
    batch.save(tmp_path / "file")
    assert NestedBatch.load(tmp_path / "file") == batch


def test_a_row_write_takes_a_distribution():
    batch = NestedBatch(d=D.Bernoulli(logits=torch.zeros(2)), batch_size=2)
    assert batch["d"].probs.tolist() == [0.5, 0.5]
    batch[0] = {"d": D.Bernoulli(logits=torch.tensor(100.0))}
    assert batch["d"].probs.tolist() == [1, 0.5]
    with pytest.raises(TypeError, match=r"'d'.*expected a Bernoulli"):
        batch[0] = NestedBatch(d=D.Geometric(logits=torch.zeros(2)), batch_size=2)[0]


def test_registered_types_in_a_list(tmp_path):
    batch = NestedBatch(spans=[Span(torch.ones(n), "a") for n in (1, 2)])
    assert batch.to("meta")["spans"][1].parts[0].is_meta
    assert batch.clone()["spans"][1].parts[0] is not batch["spans"][1].parts[0]
    batch.save(tmp_path / "file")
    assert NestedBatch.load(tmp_path / "file") == pickle.loads(pickle.dumps(batch)) == batch
    code = f"import tdict; tdict.NestedBatch.load({str(tmp_path / 'file')!r})"
    assert (
        "register_type"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_bad_registrations():
    for cls in (list, torch.Tensor, NestedBatch, "Span"):
        with pytest.raises(TypeError):
            NestedBatch.register_type(cls, vars, dict)


class Sized:
    def __len__(self):
        return 5


def _sparse():
    return pytest.importorskip("scipy.sparse").eye(5, format="csr")


COLLECTIONS = {
    "strings": lambda: tuple("abcde"),
    "numbers": lambda: tuple(range(5)),
    "dicts": lambda: ({"name": "a"},) * 5,
    "range": lambda: range(5),
    "deque": lambda: collections.deque("abcde"),
    "generator": lambda: (letter for letter in "abcde"),
    "values": lambda: dict.fromkeys("abcde", 1).values(),
    "frame": lambda: pytest.importorskip("pandas").DataFrame({"a": range(5)}),
    "sized": Sized,
    "sparse": _sparse,
}


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("make", COLLECTIONS.values(), ids=COLLECTIONS)
def test_a_collection_beside_rows_raises_whatever_its_length(make, rows):
    class Typed(NestedBatch):
        x: torch.Tensor
        y: object

    x = torch.zeros(rows)
    batch = NestedBatch(x=x, a={})
    for enter in (
        lambda y: NestedBatch(x=x, y=y, batch_size=rows),
        lambda y: NestedBatch(x=x, y=y, batch_size=()).with_batch_size(rows),
        lambda y: Typed(x=x, y=y, batch_size=rows),
        lambda y: batch.update(a={"y": y}),
    ):
        with pytest.raises(TypeError, match=r"y'.*list\(value\).*Const\(value\)"):
            enter(make())
        enter(Const(make()))
    assert NestedBatch(batch.to_dict()).batch_size == (rows,)


def test_the_advice_for_a_collection_works():
    for name in ("strings", "numbers", "dicts", "range", "deque", "generator", "values"):
        make = COLLECTIONS[name]
        assert NestedBatch(x=torch.zeros(5), y=list(make()))[3:]["y"] == list(make())[3:]
    table = NestedBatch.from_table(COLLECTIONS["frame"]())
    assert NestedBatch(x=torch.zeros(5), y=table)[3]["y", "a"] == 3


def test_single_values_are_constants():
    values = {"size": torch.Size([1, 2]), "s": "ab", "b": b"ab", "tags": {1, 2}, "empty": ()}
    values |= {"state": (None, None), "dtype": np.dtype(int), "cls": list}
    row = NestedBatch(x=torch.zeros(2), **values)[0]
    assert {key: row[key] for key in values} == values


class Graph:
    """As in PyG, `to` works in place."""

    def __init__(self, size):
        self.store = {"x": torch.ones(size)}

    def to(self, device):
        self.store["x"] = self.store["x"].to(device)
        self.place = str(device)
        return self


def test_objects_with_their_own_to_are_moved():
    shared = torch.nn.Linear(1, 1)
    batch = NestedBatch(
        g=[Graph(1), {"inner": Graph(2)}], net=[torch.nn.Linear(1, 1)] * 2, c=Const(shared)
    )
    moved = batch.to("meta")
    assert moved["g"][0].store["x"].is_meta and moved["g"][1]["inner"].place == "meta"
    assert moved["net"][0].weight.is_meta and moved["c"] is shared
    assert batch["g"][0].store["x"].is_cpu and batch["net"][0].weight.is_cpu
    assert batch.to("cpu")["g"][0] is batch["g"][0]


def test_select_and_exclude_may_be_lenient():
    batch = NestedBatch(a={"x": [1]}, b=[2])
    assert batch.select("b", "c", ("a", "y"), ("b", "y"), strict=False) == {"b": [2]}
    assert batch.exclude("b", "c", ("a", "y"), strict=False) == {"a": {"x": [1]}}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.flip(x, [0, -1]),
        lambda x: torch.flip(x, dims=(1,)),
        lambda x: torch.roll(x, 2),
        lambda x: torch.roll(x, (1, -1, 1), (0, 2, 0)),
        lambda x: torch.narrow(x, 1, -2, 2),
        lambda x: torch.movedim(x, 0, 2),
        lambda x: torch.movedim(x, (0, 2), (1, 0)),
        lambda x: torch.swapaxes(x, 0, 2),
        lambda x: torch.tile(x, (2, 1)),
        lambda x: torch.broadcast_to(x, (2, 2, 3, 4)),
        lambda x: torch.index_select(x, 1, torch.tensor([2, 0])),
        lambda x: torch.tensor_split(x, 3, 2)[0],
        lambda x: torch.tensor_split(x, 5)[4],
        lambda x: x.tensor_split([1, -1], dim=2)[1],
    ],
)
def test_torchs_other_shape_functions(function):
    assert_rows(function(everything(2, 3, 4)), EVERYTHING, function(numbers(2, 3, 4)))


def test_a_numpy_generator_draws_rows():
    batch = NestedBatch(x=torch.arange(100))

    def draws(generator):
        return [
            batch.sample_rows(5, generator=generator),
            *batch.minibatches(50, shuffle=True, generator=generator),
        ]

    assert (
        draws(np.random.default_rng(0))
        == draws(np.random.default_rng(0))
        != draws(np.random.default_rng(1))
    )
    with pytest.raises(TypeError, match=r"torch\.Generator"):
        draws(0)


def test_updating_parameters_points_to_no_grad():
    target = NestedBatch.from_module(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"Write under torch\.no_grad\(\)"):
        target.apply_(torch.add, target)


def test_help_shows_the_fields():
    class Step(NestedBatch):
        obs: torch.Tensor
        name: str = "a"

    assert list(inspect.signature(Step).parameters) == ["obs", "name", "batch_size", "device"]
    assert "name: str = 'a'" in pydoc.plain(pydoc.render_doc(Step))


def test_a_plain_batch_is_no_dataclass():
    holder = dataclasses.make_dataclass("Holder", ["batch"])(NestedBatch(x=[1]))
    assert not dataclasses.is_dataclass(holder.batch)
    assert dataclasses.asdict(holder) == {"batch": holder.batch}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_deferred_annotations():
    class Tree(NestedBatch):
        x: torch.Tensor
        child: Tree | None = None  # noqa: F821
        later: Later | None = None  # noqa: F821
        hidden: OnlyForCheckers = None  # noqa: F821

    class Later(NestedBatch):
        y: torch.Tensor

    x = torch.zeros(2)
    tree = Tree(x=x, child={"x": x}, later={"y": x}, hidden="any")
    assert (type(tree.child), type(tree.later)) == (Tree, Later)
    assert "later" in inspect.signature(Tree).parameters
    with pytest.raises(TypeError, match=r"Tree\.x"):
        Tree(x="text")
