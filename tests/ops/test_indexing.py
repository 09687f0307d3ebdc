import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import NestedBatch

from ..support.oracle import (
    EVERYTHING,
    arrays_of,
    assert_rows,
    everything,
    indices,
    make,
    numbers,
    recipes,
    shapes,
    shares_memory,
)


@given(recipes(), shapes(), st.data())
def test_any_index_gives_the_rows_that_a_tensor_would(recipe, shape, data):
    index, on_numbers = data.draw(indices(shape))
    ids = numbers(*shape)
    assert_rows(make(recipe, ids)[index], recipe, on_numbers(ids))


@pytest.mark.parametrize(
    "index",
    [
        (0, slice(None), [1, 2]),
        ([0, 1], slice(None), [1, 2]),
        ([0, 1], None, [1, 2]),
        (slice(None), [0, 1], ..., [1, 2]),
        (..., 1),
        (),
        [],
        range(2),
        (range(1, -1, -1), (0, 2)),
        torch.tensor([[0, 1], [1, 0]]),
    ],
    ids=str,
)
def test_awkward_indices(index):
    assert_rows(everything(2, 3, 4)[index], EVERYTHING, numbers(2, 3, 4)[index])


@pytest.mark.parametrize(
    "index", [1, -1, slice(1, 3), slice(None, None, 2), [2, 0], torch.tensor([1, 1])], ids=str
)
def test_the_fast_paths_match_the_general_one(index):
    batch = everything(3, 2)
    assert batch[index] == batch[index, ...]


@pytest.mark.parametrize(
    ("index", "is_view"),
    [
        (1, True),
        (slice(2), True),
        ((None, ..., 1), True),
        ([1], False),
        (slice(None, None, -1), False),
    ],
    ids=str,
)
def test_ints_and_slices_give_views_and_the_rest_copy(index, is_view):
    batch = everything(3, 2).exclude("empty")
    for part, whole in zip(arrays_of(batch[index]), arrays_of(batch), strict=True):
        assert shares_memory(part, whole) == is_view


def test_a_row_of_a_string_array_is_the_element():
    row = NestedBatch(name=np.array(["a", "b"]), x=np.arange(2))[1]
    assert isinstance(row["name"], str)
    assert row["name"] == "b"
    assert row == NestedBatch(name="b", x=np.array(1))


def test_setting_a_key_on_a_result_changes_only_that_result():
    batch = everything(3)
    rows = batch[1:]
    rows["a.b"]["deep"]["names"] = ["x", "y"]
    assert_rows(batch, EVERYTHING, numbers(3))


def test_a_sample_gains_rows_as_stack_would_give_them():
    sample = NestedBatch(x=1.5, n=np.int8(2), name="a", words=["b"], none=None)
    assert sample[None] == sample.unsqueeze(0) == NestedBatch.stack([sample])


def test_every_dtype_can_be_gathered():
    dtypes = [torch.uint32, torch.uint64, torch.complex64, torch.float16, torch.float8_e5m2]
    batch = NestedBatch({str(dtype): torch.tensor([1, 2, 4]).to(dtype) for dtype in dtypes})
    assert [leaf.tolist() for leaf in batch[[2, 0]].values()] == [[4, 1]] * len(dtypes)


@pytest.mark.parametrize(
    ("index", "error", "text"),
    [
        (3, IndexError, r"index 3 is out of range.*\(3, 2\).*-3 to 2"),
        (-4, IndexError, "index -4"),
        ([0, 3], IndexError, "index 3"),
        (np.array([2**64 - 1], np.uint64), IndexError, "out of range"),
        ((0, torch.tensor([-3])), IndexError, "index -3 is out of range for dimension 1"),
        ((0, 0, 0), IndexError, "never reaches past the batch dimensions"),
        (torch.ones(2, dtype=torch.bool), IndexError, r"mask of shape \(3,\)"),
        (([0, 1], [0, 1, 0]), IndexError, "broadcast"),
        ((..., ...), IndexError, "one ellipsis"),
        (slice(None, None, 0), ValueError, "zero"),
        (1.0, TypeError, "cannot index"),
        (slice(0.5), TypeError, "cannot index"),
        (torch.zeros(2), TypeError, "cannot index"),
        (["a", "b"], TypeError, r"select\(\)"),
        (torch.ones(3, dtype=torch.uint8), TypeError, "bool or int64"),
    ],
    ids=str,
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bad_indices(index, error, text, device):
    with pytest.raises(error, match=text):
        NestedBatch(x=torch.zeros(3, 2, 5, device=device), batch_size=(3, 2))[index]


def test_a_list_whose_length_was_changed_is_noticed():
    batch = NestedBatch(x=torch.zeros(2), name=["a", "b"])
    batch["name"].insert(0, "z")
    with pytest.raises(ValueError, match=r"'name'.*list of 2"):
        batch[0]


def test_rows_is_a_sequence():
    batch = everything(3)
    rows = batch.rows
    assert len(rows) == 3
    assert [int(row["int64"]) for row in rows] == [0, 1, 2]
    assert [int(row["int64"]) for row in reversed(rows)] == [2, 1, 0]
    assert [row["names"] for row in rows[1:]] == ["n1", "n2"]
    assert rows[-1] == batch[2]
    assert rows.index(batch[1]) == 1


@pytest.mark.parametrize(
    "op",
    [
        lambda b: b[1],
        lambda b: b[1:],
        lambda b: b[[2, 2, 0]],
        lambda b: b[::-1],
        lambda b: b[torch.tensor([True, False, True])],
        lambda b: b.clone(),
        lambda b: b.to(torch.float32).to(torch.float64),
        lambda b: b.pack(),
        lambda b: NestedBatch.stack(b.unbind()),
        lambda b: NestedBatch.cat([b, b]),
        lambda b: NestedBatch.pad_stack([b, b[:1]]),
        lambda b: NestedBatch.collate([{"x": b["x"][0]}, {"x": b["x"][1, :1]}], pad=0),
        lambda b: b.reshape(1, 3).reduce("mean"),
        lambda b: b.where(torch.tensor([True, False, True]), b * 2),
        lambda b: b.with_rows(0, b[1]),
        lambda b: b.clone().apply_(lambda x: x * x),
    ],
)
def test_gradients_flow(op):
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: op(NestedBatch(x=x))["x"], x, eps=1e-3, atol=1e-3)


def test_parameters_work():
    weight = torch.nn.Parameter(torch.ones(3))
    batch = NestedBatch(w=weight)
    NestedBatch.stack([batch[0], batch[[2]][0]]).clone()["w"].sum().backward()
    assert weight.grad.tolist() == [1, 0, 1]


def test_pickled_proxies_name_no_private_module_and_old_ones_load():
    old = pickle.loads((Path(__file__).parents[1] / "fixtures/proxies_0_3.pickle").read_bytes())
    message = pickle.dumps(old)
    assert b"tdict._" not in message
    for held in (old, pickle.loads(message)):
        assert (held["at"][2]["x"], held["row"]["x"], held["pair"][0]) == (2, 1, 1)
        assert NestedBatch.stack(held["gathered"]) == held["batch"][[2, 0]]
        held["sub"]["y"] = 7.0
        assert held["batch"]["sub", "y"].tolist() == [0, 7, 2]
