"""Writes that could mean two things raise, and change nothing."""

import numpy as np
import pytest
import torch
from torch import ones, zeros

from tdict import Const, NestedBatch, Ragged


@pytest.mark.parametrize("done", [[True, False, True, True], [True, False, False, False]])
def test_one_row_beside_several_raises_however_many_are_selected(done):
    batch = NestedBatch(obs=zeros(10, 4, 3), reward=zeros(10, 4), batch_size=(10, 4))
    done, count = torch.tensor(done), sum(done)
    for target, index, value in [
        (batch, 0, {"obs": ones(3), "reward": ones(4)}),
        (batch, np.int64(0), {"obs": ones(4, 3), "reward": 1.0}),
        (batch[0], done, {"obs": ones(3), "reward": ones(count)}),
    ]:
        for write in (target.__setitem__, target.with_rows):
            with pytest.raises(ValueError, match=r"at key '(obs|reward)': one value fills"):
                write(index, value)
    assert not batch["obs"].any()
    batch[0] = {"obs": Const(ones(3)), "reward": ones(4)}
    batch[1] = {"obs": ones(3), "reward": 1.0}
    batch[2][done] = {"obs": ones(count, 3), "reward": 1.0}
    assert (batch["obs"].sum(), batch["reward"].sum()) == (24 + 3 * count, 8 + count)


def test_one_ragged_row_beside_several_raises():
    batch = NestedBatch(ids=Ragged([[1], [2]]), x=zeros(2, 3))
    for value in ({"ids": torch.tensor([5]), "x": ones(2, 3)}, {"ids": [[5], [6]], "x": ones(3)}):
        with pytest.raises(ValueError, match="one value fills"):
            batch[:] = value


@pytest.mark.parametrize("index", [0, np.int64(0), slice(1), [0]])
@pytest.mark.parametrize(
    ("make", "alias"),
    [
        (lambda: zeros(2, dtype=bool), lambda z: z),
        (lambda: zeros(2, dtype=bool), lambda z: z.numpy()),
        (lambda: np.zeros(2, bool), lambda z: z[:]),
        (lambda: [False, False], lambda z: z),
    ],
)
def test_one_element_cannot_get_two_values(make, alias, index):
    z = make()
    batch = NestedBatch(a=z, inner={"b": make()})
    batch[0] = {"a": False, "inner": {"b": True}}
    batch["inner", "b"] = alias(z)
    with pytest.raises(ValueError, match=r"one element two values\. clone"):
        batch[index] = {"a": True, "inner": {"b": False}}
    assert not any(z)
    separate = batch.clone()
    separate[index] = {"a": True, "inner": {"b": False}}
    assert separate["a"][0] and not separate["inner", "b"][0]
    batch[index] = {"a": True, "inner": {"b": True}}
    assert z[0]


def test_a_batch_with_fewer_dimensions_is_expanded_by_hand():
    grid, row = NestedBatch(x=zeros(4, 3), batch_size=(4, 3)), NestedBatch(x=torch.arange(3.0))
    with pytest.raises(ValueError, match=r"write value\.expand\(\(4, 3\)\)"):
        grid[:] = row
    grid[:] = row.expand((4, 3))
    assert grid["x"].tolist() == [[0, 1, 2]] * 4


@pytest.mark.parametrize("size", [2, ()])
def test_copy_writes_the_entries_that_it_is_given_in_place(size):
    x = zeros(2)
    batch = NestedBatch(obs={"x": x, "y": zeros(2)}, batch_size=size)
    assert batch.copy_(NestedBatch(obs={"x": ones(2)}, batch_size=size), non_blocking=True) is batch
    with pytest.raises(KeyError, match="'z'"):
        batch.copy_({"obs": {"x": zeros(2)}, "z": ones(2)})
    assert (x.tolist(), batch["obs", "y"].tolist()) == ([1, 1], [0, 0])


def test_a_frame_and_a_batch_of_its_columns_never_change_each_other():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1, 2], "s": ["x", "y"]})
    batch = NestedBatch(a=frame["a"], s=frame["s"])
    frame.loc[0] = [9, "z"]
    batch[1] = {"a": 7, "s": "w"}
    assert (batch["a"].tolist(), batch["s"]) == ([1, 7], ["x", "w"])
    assert frame.to_dict("list") == {"a": [9, 2], "s": ["z", "y"]}


def test_a_column_of_another_length_raises():
    short = pytest.importorskip("pandas").Series([1, 2])
    with pytest.raises(ValueError, match=r"'a\.y': expected 3 rows.*Const"):
        NestedBatch(x=zeros(3), a={"y": short})
    assert NestedBatch(x=zeros(3), y=Const(short))[0]["y"] is short
