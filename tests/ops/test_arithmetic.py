import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import Const, NestedBatch, Ragged

from ..support.oracle import assert_same, make, numbers, shapes

OPERATORS = [
    (operator.add, operator.iadd),
    (operator.sub, operator.isub),
    (operator.mul, operator.imul),
    (operator.truediv, operator.itruediv),
]


def mixed():
    return NestedBatch(
        x=torch.tensor([[1.0, 2], [3, 4]]),
        pair=(np.array([5.0, 6]), {"y": torch.tensor([7.0, 8]).double()}),
        ragged=[torch.ones(1), torch.ones(3)],
        names=["a", "b"],
    )


def floats():
    return NestedBatch(x=torch.rand(5, 40), sub={"y": torch.rand(5, 40).double()})


@pytest.mark.parametrize(("op", "in_place"), OPERATORS)
@pytest.mark.parametrize("build", [mixed, floats])
def test_numbers_and_batches(op, in_place, build):
    batch = build()
    for operand in (3, 0.3, np.float32(2), batch.clone()):
        number = float(operand) if np.isscalar(operand) else None
        expected = batch.apply(lambda x, n=number: op(x, x if n is None else n))
        assert op(batch, operand) == expected
        target = batch.clone()
        leaf = target["x"]
        assert in_place(target, operand) is target
        assert target == expected
        assert target["x"] is leaf
    assert op(3, batch) == batch.apply(lambda x: op(3, x))


@pytest.mark.parametrize("weights", [torch.tensor([10.0, 100]), np.array([10, 100], np.float32)])
def test_one_value_per_row_aligns_on_the_leading_dimension(weights):
    for result in (mixed() * weights, weights * mixed()):
        assert result["x"].tolist() == [[10, 20], [300, 400]]
        assert result["pair"][0].tolist() == [50, 600]
        assert_same(result["ragged"], [torch.full((1,), 10.0), torch.full((3,), 100.0)])


def test_overlapping_leaves_are_updated_once():
    obs = torch.ones(4)
    steps = NestedBatch.from_rollout({"obs": obs}, 3)
    steps *= 2
    steps += steps
    assert obs.tolist() == [4, 4, 4, 4]


def test_in_place_keeps_gradients():
    weight = torch.tensor([2.0, 3], requires_grad=True)
    batch = NestedBatch(x=torch.tensor([5.0, 7]))
    batch *= weight
    batch["x"].sum().backward()
    assert weight.grad.tolist() == [5, 7]


@pytest.mark.parametrize(
    ("leaf", "op", "operand", "error", "text"),
    [
        (torch.ones(2).bool(), operator.iadd, 1, TypeError, r"'bad'.*boolean.*select"),
        (torch.ones(2).long(), operator.imul, 0.5, TypeError, r"'bad'.*floating.*select"),
        (torch.ones(2).byte(), operator.iadd, 300, ValueError, "'bad'.*300 does not fit"),
        (np.ones(2, int), operator.itruediv, 2, TypeError, "floating"),
        (torch.ones(2), operator.iadd, torch.ones(3), ValueError, "one value per row"),
        (torch.ones(2), operator.iadd, "a", TypeError, "unsupported operand"),
        (
            torch.ones(2),
            operator.add,
            NestedBatch(x=torch.ones(1), bad=torch.ones(1)),
            ValueError,
            "expand",
        ),
        (
            torch.ones(2),
            operator.add,
            NestedBatch(x=torch.ones(2), bad=torch.ones(2, 1)),
            ValueError,
            "'bad'",
        ),
        (torch.ones(2), operator.add, NestedBatch(x=torch.ones(2)), KeyError, "'bad'"),
    ],
)
def test_refusals_change_nothing(leaf, op, operand, error, text):
    batch = NestedBatch(x=torch.ones(2), bad=leaf)
    with pytest.raises(error, match=text):
        op(batch, operand)
    assert batch["x"].tolist() == [1, 1]


def test_a_samples_numbers_take_part():
    total = NestedBatch(loss=1.0, sub={"acc": np.float32(0.5)}, task="t")
    other = NestedBatch(loss=3.0, sub={"acc": 1.0}, task="t")
    mean = (total + other) / 2
    total += other
    assert (mean["loss"], mean["sub", "acc"], mean["task"]) == (2, 0.75, "t")
    assert total == mean * 2


def test_different_constants_are_not_dropped():
    slow, fast = (NestedBatch(x=torch.ones(2), rate=rate, batch_size=2) for rate in (8, 16))
    assert (slow + slow)["rate"] == 8
    for op in (operator.add, operator.iadd):
        with pytest.raises(ValueError, match=r"'rate'.*8.*16"):
            op(slow, fast)


def test_negation_and_absolute_values():
    batch = mixed() | {"ids": Ragged([[1, 2], [3]]), "shift": Const(torch.ones(1))}
    assert -batch == batch * -1 != batch
    assert abs(-batch) == batch
    assert abs(NestedBatch(loss=-2.0))["loss"] == 2 == (-NestedBatch(loss=-2.0))["loss"]


@pytest.mark.parametrize("leaf", [torch.ones(2).byte(), np.ones(2, np.uint32), np.ones(2, bool)])
def test_an_entry_without_a_sign(leaf):
    batch = NestedBatch(x=leaf)
    with pytest.raises(TypeError, match=r"'x'.*no negative numbers.*exclude"):
        _ = -batch
    result = abs(batch)
    assert result == batch
    result["x"][0] = 0
    assert batch["x"][0] == 1


def test_integers_stay_integers():
    assert_same((NestedBatch(n=torch.arange(2)) * 2 - 1)["n"], torch.tensor([-1, 1]))


@pytest.mark.parametrize("op", ["sum", "mean", "std", "min", "max", "any", "all"])
@given(shape=shapes(min_side=2), data=st.data())
def test_reduce(op, shape, data):
    dim = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    ids = numbers(*shape)
    recipe = {"t": "int64", "s": ("tuple", "ndarray", "numbers"), "k": "label", "wide": "float32"}
    result = make(recipe, ids).reduce(op, dim)
    options = {"ddof": 1} if op == "std" else {}
    expected = getattr(np, op)(ids.numpy(), dim, **options)
    assert (result.batch_size, result["wide"].shape) == (expected.shape, (*expected.shape, 2))
    for leaf in (result["t"], *result["s"], result["wide"][..., 0]):
        np.testing.assert_allclose(np.asarray(leaf, float), expected, rtol=1e-5)
    assert result["k"] == "same"


def test_reduce_refuses_what_is_not_numbers():
    for column in (["a", "b"], np.array(["a", "b"])):
        with pytest.raises(TypeError, match=r"'names'.*exclude"):
            NestedBatch(names=column).reduce("sum")
    with pytest.raises(ValueError, match="op must be one of"):
        floats().reduce("median")
    with pytest.raises(ValueError, match="no rows"):
        floats()[:0].reduce("max")


@pytest.mark.parametrize(
    "entry",
    [
        torch.ones(2).byte(),
        np.ones(2, "u1"),
        torch.ones(2).bool(),
        [torch.ones(1).byte()],
        Ragged([[1]]),
        1,
    ],
)
def test_the_advice_for_integers_works(entry):
    names = {"batch": NestedBatch(x=entry), "key": "x"}
    with pytest.raises(TypeError, match="convert it to floats first: ") as caught:
        names["batch"] - 0.5
    exec(str(caught.value).partition("first: ")[2], names)
    result = (names["batch"] - 0.5)["x"]
    assert (result[0] if isinstance(entry, (list, Ragged)) else result).reshape(-1)[0] == 0.5


def test_a_batch_of_no_dimensions_applies_to_every_row():
    x = torch.arange(12.0).view(3, 2, 2)
    batch = NestedBatch(x=x.clone(), inner={"y": x.numpy().copy()}, tag="a", batch_size=(3, 2))
    mean, centred = batch.reduce("mean"), x - x.mean((0, 1))
    assert torch.equal((batch - mean)["x"], centred)
    assert np.array_equal((mean - batch)["inner", "y"], -centred)
    with pytest.raises(ValueError, match="batch size"):
        mean -= batch
    batch -= mean
    assert torch.equal(batch["x"], centred) and np.array_equal(batch["inner", "y"], centred)
    assert (NestedBatch(r=torch.ones(3)) * NestedBatch(r=2.0))["r"].tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="'x'"):
        NestedBatch(x=torch.ones(2, 2)) + NestedBatch(x=torch.ones(3), batch_size=())
