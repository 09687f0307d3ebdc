"""allclose, assert_close, torch.allclose and torch.equal."""

import re
from math import inf, nan

import numpy as np
import pytest
import torch
import torch.distributions as D
from hypothesis import given
from hypothesis import strategies as st

from tdict import Const, NestedBatch, Ragged

from ..support.oracle import (
    DISTRIBUTIONS,
    LEAVES,
    RAGGED,
    Box,
    Pair,
    make,
    numbers,
    recipes,
    shapes,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:ComplexHalf")


def report(first, second, **options):
    """The lines of the message, after checking that both methods agree."""
    assert first.allclose(second, **options) is False
    with pytest.raises(AssertionError, match="the batches differ") as caught:
        first.assert_close(second, **options)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def jagged(rows):
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def objects(cells):
    return np.fromiter(cells, object)


@given(recipes([*LEAVES, *RAGGED]), shapes(min_dims=0), st.integers(0, 64), st.integers(0, 3))
def test_with_no_tolerance_it_agrees_with_equality(recipe, shape, position, change):
    ids = numbers(*shape)
    changed = ids + change * (ids == position % max(ids.numel(), 1))
    first, second = make(recipe, ids), make(recipe, changed)
    assert first.allclose(second, rtol=0, atol=0) is torch.equal(first, second) is (first == second)


@pytest.mark.parametrize("name", [*LEAVES, *RAGGED, *DISTRIBUTIONS])
def test_every_kind_names_the_row_that_differs(name):
    ids = numbers(2, 3)
    first, second = make({"x": name}, ids), make({"x": name}, ids + 3 * (ids == 4))
    first.assert_close(first.clone())
    first[1, 1].assert_close(first.clone()[1, 1])
    first[:0].assert_close(second[:0])
    if first != second:
        assert all("in row (1, 1)" in line for line in report(first, second))
        assert not any("row" in line for line in report(first[1, 1], second[1, 1]))


# Each holds a tensor of shape (3, 2) in its own way.
HOLDERS = {
    "tensor": lambda x: x,
    "grad": lambda x: x.clone().requires_grad_() * 1,
    "ndarray": lambda x: x.numpy(),
    "masked": lambda x: np.ma.masked_array(x.numpy(), [[True, False]] * 3),
    "structured": lambda x: x.numpy().view([("a", "f8"), ("b", "f8")]),
    "complex": lambda x: (x * 1j).conj(),
    "coo": lambda x: x.to_sparse(),
    "hybrid": lambda x: x.to_sparse(1),
    "csr": lambda x: x.to_sparse_csr(),
    "ragged": lambda x: Ragged(list(x)),
    "strided ragged": lambda x: Ragged(list(x.repeat_interleave(2, 0)))[::2],
    "jagged": lambda x: jagged(list(x)),
    "tensors": list,
    "floats": lambda x: x.tolist(),
    "numpy floats": lambda x: [list(row) for row in x.numpy()],
    "objects": lambda x: objects(list(x)),
    "containers": lambda x: [{"a": [Box(None, (row,))]} for row in x],
    "batches": lambda x: [NestedBatch(y=row) for row in x],
    "jagged cells": lambda x: [jagged([row]) for row in x],
    "distributions": lambda x: [D.Normal(row, 1.0, validate_args=False) for row in x],
    "distribution": lambda x: D.Normal(x, 1.0, validate_args=False),
    "pair": lambda x: Pair(x, "text"),
    "nested": lambda x: {"y": {"z": x}},
    "constant": lambda x: Const({"y": x}),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_tolerance_reaches_every_float(name):
    def holding(last):
        x = torch.tensor([[0, 1], [2, 0], [4, last]], dtype=torch.float64)
        return NestedBatch(x=HOLDERS[name](x), batch_size=3)

    batch = holding(5)
    batch.assert_close(holding(5 + 1e-6))
    assert not torch.equal(batch, holding(5 + 1e-6))
    (line,) = report(batch, holding(5.5))
    assert "off by 0.5" in line and ("in row 2" in line) == (name != "constant")
    assert batch.allclose(holding(5.5), atol=0.5)
    with_nan = holding(nan)
    assert not with_nan.allclose(with_nan) and not torch.equal(with_nan, with_nan)
    assert with_nan.allclose(holding(nan), equal_nan=True)
    assert not with_nan.allclose(batch, equal_nan=True)


FLOATS = st.sampled_from([0, 1e-9, 1, 1.00001, 1.25, -1, 2, 1e308, -1e308, inf, -inf, nan])


@given(
    FLOATS, FLOATS, st.sampled_from([0, 1e-5, 0.2]), st.sampled_from([0, 1e-8, 1]), st.booleans()
)
def test_floats_follow_torch(a, b, rtol, atol, equal_nan):
    x, y = torch.tensor([a], dtype=torch.float64), torch.tensor([b], dtype=torch.float64)
    expected = torch.allclose(x, y, rtol, atol, equal_nan)
    assert torch.allclose(NestedBatch(x=x), NestedBatch(x=y), rtol, atol, equal_nan) is expected
    lists = NestedBatch(x=x.tolist()), NestedBatch(x=y.tolist())
    assert torch.allclose(*lists, rtol=rtol, atol=atol, equal_nan=equal_nan) is expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "complex32"])
def test_narrow_floats(dtype):
    a, b = (NestedBatch(x=torch.tensor([1.0, n]).to(getattr(torch, dtype))) for n in (2, 2.25))
    assert a.allclose(b, atol=0.25) and "off by 0.25" in report(a, b, atol=0.2)[0]


@pytest.mark.parametrize(
    "hold",
    [torch.tensor, np.array, list, lambda x: list(np.array(x)), lambda x: Ragged([[n] for n in x])],
)
def test_integers_are_exact_whatever_the_tolerance(hold):
    big = 2**53
    (line,) = report(NestedBatch(x=hold([big])), NestedBatch(x=hold([big + 1])), rtol=1, atol=9)
    assert f"{big} vs {big + 1}" in line
    ends = [-(2**63), 2**63 - 1]
    (line,) = report(NestedBatch(x=hold([0, ends[0]])), NestedBatch(x=hold([2**62, ends[1]])))
    assert "2 differences, the worst in row 1" in line


x = torch.zeros(2, 3)
UNLIKE = [
    (x, x[:, :1], "shape (2, 3)"),
    (x, x[:, 0], "shape (2,)"),
    (x, x.double(), "float64"),
    (x, x.numpy(), "an ndarray"),
    (x, x.to("meta"), "device cpu vs meta"),
    (x.to("meta"), x[:, :1].to("meta"), "shape (2, 1)"),
    (Ragged(x), Ragged(x.to("meta")), "device cpu vs meta"),
    (x, list(x), "a list of 2"),
    (x, Const(x), "the constant"),
    (x, Ragged(list(x)), "Ragged"),
    (x, {"y": x}, "a NestedBatch"),
    (x, None, "None"),
    (x.to_sparse(), x + 1, "6 differences"),
    (x.to_sparse(), (x + 1).to_sparse(1), "6 differences"),
    (["a", "a"], "a", "the constant"),
    ([1, 2], Const([1, 2]), "the constant"),
    ([[0], [0]], [[0], [0, 0]], "in row 1: length 1 vs 2"),
    ([[0], [0]], [[0], (0,)], "a tuple of 1"),
    ([{}, {"a": 1}], [{}, {}], "in row 1 at ['a']"),
    ([x[0], x[0]], [x[0], x[0, :1]], "in row 1"),
    ([0, np.int64(2**53 + 1)], [0, float(2**53)], "in row 1"),
    (np.array([1, 2**64 - 1], "u8"), np.array([1, 2**64 - 2], "u8"), "off by 1"),
    (np.array(["NaT", 1], "M8[D]"), np.array(["NaT", "NaT"], "M8[D]"), "row 1: 1970-01-02 vs NaT"),
    (np.ma.masked_array([1, 2], [0, 1]), np.ma.masked_array([1, 2], [0, 0]), "in row 1"),
    (Ragged([[1, 2], [3]]), Ragged([[1], [2, 3]]), "length 2 vs 1"),
    (Ragged([[1], [2]]), Ragged([[1.0], [2.0]]), "f32"),
    (Ragged(["a", "b"]), Ragged([np.array([n], "u1") for n in b"ab"]), "u8"),
    (Ragged(["a", "xyz"]), Ragged(["a", "abc"]), "'x': in row 1: 'xyz' vs 'abc'"),
    (jagged([torch.ones(3, 3)] * 2), jagged([torch.ones(3, 3)] * 2).transpose(1, 2), "dimension"),
    (Pair(x, x), Box(x, x), "Box"),
    ((x, x), (x, x, x), "'x.2'"),
    (D.Normal(x, 1), D.Laplace(x, 1), "Laplace"),
    ({"y": x}, NestedBatch(y=x, batch_size=(2, 3)), "batch size (2,) vs (2, 3)"),
    ({}, {"y": None}, "'x.y'"),
    (["a" * 999 + "b", ""], ["a" * 999 + "c", ""], "aab' vs '...aaaaaaaaaac'"),
]


@pytest.mark.parametrize(("a", "b", "expected"), UNLIKE, ids=range(len(UNLIKE)))
def test_nothing_is_broadcast_or_skipped(a, b, expected):
    first, second = NestedBatch(x=a, batch_size=2), NestedBatch(x=b, batch_size=2)
    assert expected in report(first, second)[0]
    assert len(report(second, first)) == 1
    first.assert_close(NestedBatch(x=a, batch_size=2))


def test_a_nan_in_a_record_does_not_hide_its_other_fields():
    batch = NestedBatch(x=np.array([(nan, 1), (nan, 2)], [("a", "f4"), ("n", "i4")]))
    assert report(batch[0], batch[1], equal_nan=True) == ["'x': at ['n']: 1 vs 2 (off by 1)"]


def test_only_a_nan_on_both_sides_suggests_equal_nan():
    batch = NestedBatch(x=torch.tensor([nan]))
    with pytest.raises(AssertionError, match="pass equal_nan=True"):
        batch.assert_close(batch)
    with pytest.raises(AssertionError, match=r"nan vs 1\.0$"):
        batch.assert_close({"x": torch.ones(1)})


def test_batch_sizes_must_match():
    batch = NestedBatch(x=torch.zeros(2, 2))
    assert report(batch, batch[:1]) == ["batch size (2,) vs (1,)"]
    assert report(batch, batch.with_batch_size(())) == ["batch size (2,) vs ()"]
    assert report(batch.select(), batch.select()[:0]) == ["batch size (2,) vs (0,)"]
    assert report(batch[:0], batch[:0].to(torch.half))
    assert NestedBatch().allclose({})


def test_the_message_lists_every_entry_with_its_worst_row():
    first = NestedBatch({f"k{i}": torch.zeros(4) for i in range(200)}, old=None)
    second = first.exclude("old") + torch.tensor([0.0, 1, 3, 2])
    second["new"] = None
    assert report(first, second) == [
        *(f"'k{i}': 3 differences, the worst in row 2: 0.0 vs 3.0 (off by 3)" for i in range(200)),
        "'old': the other batch lacks it",
        "'new': only the other batch has it",
    ]


@pytest.mark.parametrize("transposed", [False, True])
def test_the_worst_row_is_found_across_blocks(transposed):
    zeros = torch.zeros(1000, 700)
    other = torch.zeros(700, 1000).T if transposed else zeros.clone()
    other[1, 1], other[900, 650], other[999, 0] = 1, 5, 2
    expected = ["'x': 3 differences, the worst in row 900 at [650]: 0.0 vs 5.0 (off by 5)"]
    assert report(NestedBatch(x=zeros), NestedBatch(x=other)) == expected
    assert report(NestedBatch(x=Ragged(zeros)), NestedBatch(x=Ragged(other))) == expected


def test_many_ragged_rows_and_one_very_long_row():
    lengths = torch.arange(100_000) % 3
    lengths[70_001] = 600_000
    first = NestedBatch(x=Ragged.from_lengths(torch.zeros(int(lengths.sum()), 2), lengths))
    second = first.clone()
    second["x"][70_001][500_000, 1] = 1
    assert "in row 70001 at [500000, 1]:" in report(first, second)[0]
    text = ["abcdefgh"] * 100_000
    first, second = NestedBatch(x=Ragged(text)), NestedBatch(x=Ragged([*text[1:], "abcdefgX"]))
    assert report(first, second) == ["'x': in row 99999: 'abcdefgh' vs 'abcdefgX'"]


def test_sparse_tensors_stay_sparse():
    def huge(value):
        tensor = torch.sparse_coo_tensor([[7], [9]], [value], (10**6, 10**6), check_invariants=True)
        return NestedBatch(x=tensor)

    assert report(huge(1.0), huge(2.0)) == ["'x': in row 7 at [9]: 1.0 vs 2.0 (off by 1)"]
    assert huge(0.0).allclose(huge(0.0))


def test_mappings_and_typed_batches():
    class Step(NestedBatch):
        obs: torch.Tensor

    step = Step(obs=x)
    assert step.allclose({"obs": x}) and torch.allclose(step, NestedBatch(obs=x + 1e-9))
    assert re.search("does not fit.*'obs'", report(step, {"obs": x[:1]})[0])
    tensordict = pytest.importorskip("tensordict")
    assert step.allclose(tensordict.TensorDict(obs=x, batch_size=[2]))
    assert not step.allclose(tensordict.TensorDict(obs=x, batch_size=[2, 3]))


def test_bad_arguments():
    batch = NestedBatch(x=x)
    for function in (torch.allclose, torch.equal):
        for pair in ((batch, x), (x, batch)):
            with pytest.raises(TypeError, match=r"batch\[key\]"):
                function(*pair)
    for value in (-1, nan):
        with pytest.raises(ValueError, match="rtol"):
            batch.allclose(batch, rtol=value)
    with pytest.raises(TypeError, match="atol"):
        batch.assert_close(batch, atol=None)


def test_values_that_cannot_be_read_raise():
    freed, loop = torch.ones(2), []
    freed.untyped_storage().resize_(0)
    loop.append(loop)
    for value, reason in ((freed, "freed"), (Const(loop), "contains itself")):
        batch = NestedBatch(a={"b": value})
        with pytest.raises(ValueError, match=rf"'a\.b'.*{reason}"):
            batch.allclose(batch)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["tensor", "ragged", "jagged", "containers", "distribution"])
def test_devices_may_differ(name):
    host, other = (NestedBatch(x=HOLDERS[name](torch.eye(3) * n)) for n in (1, 2))
    host.assert_close(host.to("cuda"))
    assert torch.equal(host.to("cuda"), host)
    assert report(host.to("cuda"), other.to("cuda")) == report(host, other)


def test_records_with_a_nan_are_equal_only_if_their_other_fields_are():
    records = np.array([(np.nan, 1), (np.nan, 2), (np.nan, 1)], "f8, i8")
    first, second, third = (NestedBatch(x=[record]) for record in records)
    assert first == third
    assert first != second
