"""No rows, no keys and no items, as on a rank that got no data."""

import numpy as np
import pytest
import torch

from tdict import NestedBatch, Pad, Ragged

cat = NestedBatch.cat


class Prediction(NestedBatch):
    ids: torch.Tensor
    scale: float = 1.0


@pytest.mark.parametrize("cls", [NestedBatch, Prediction])
@pytest.mark.parametrize("options", [{}, {"pad": {"ids": 0}, "mask": True}, {"key_mode": "union"}])
@pytest.mark.parametrize("items", [[], [NestedBatch()], [{}, NestedBatch(batch_size=0)]])
def test_a_cat_of_nothing_is_an_empty_batch(cls, options, items):
    empty = cls.cat(iter(items), **options)
    assert (type(empty), empty.batch_size, len(empty), len(empty.rows)) == (cls, (0,), 0, 0)
    for view in (empty.select("ids"), empty.exclude("ids"), empty[:], cat([empty, empty])):
        assert (view.batch_size, len(view)) == ((0,), 0)
    for view in (
        empty.rename({"x": "y"}),
        empty.to_ragged("x", mask="m"),
        empty.to_padded({"x": 0}),
    ):
        assert (view.batch_size, len(view)) == ((0,), 0)
    assert not list(empty.minibatches(4, by="ids"))
    full = Prediction(ids=torch.ones(2, 3))
    joined = cat([empty, full, empty])
    assert type(joined) is Prediction
    assert joined == full


def test_an_empty_batch_can_grow_and_has_no_minibatches():
    batch = cat([])
    batch.append({"x": 1})
    assert batch["x"].tolist() == [1]
    assert not list(NestedBatch().minibatches(3))


def test_select_stays_strict_where_keys_are_known():
    for batch in (NestedBatch(), NestedBatch(x=[]), NestedBatch(batch_size=2)):
        with pytest.raises(KeyError, match="'y'"):
            batch.select("y")


@pytest.mark.parametrize(
    "guess",
    [
        {"x": torch.tensor([]), "sub": {"y": np.array([])}},
        {"x": torch.zeros(0, 9, dtype=torch.int64), "sub": {"y": np.zeros(0, "U1")}},
        {"x": torch.zeros(0, 3, dtype=torch.int64)},
        {"z": torch.zeros(0)},
    ],
)
def test_a_batch_without_rows_need_not_guess_right(guess):
    full = NestedBatch(x=torch.ones(2, 3, dtype=torch.int64), sub={"y": np.array(["a", "b"])})
    assert cat([guess, full, NestedBatch(guess)]) == full
    assert cat([guess, full[:0]]).batch_size == (0,)
    padded = cat([guess, full], pad={"x": 0}, mask=True)
    assert (padded["x"].shape, padded["x_mask"].all()) == ((2, 3), True)


def test_a_batch_without_rows_hides_no_mistake():
    full = NestedBatch(x=torch.ones(2, 3))
    with pytest.raises(ValueError, match="has this key"):
        cat([NestedBatch(y=[]), full, NestedBatch(z=[1])])
    with pytest.raises(ValueError, match=r"item 0 has.*item 2 has"):
        cat([full, full[:0], NestedBatch(x=torch.ones(2, 4))])


@pytest.mark.parametrize("column", [[], Ragged([[1]])[:0]])
def test_a_named_entry_without_rows_is_padded_too(column):
    batch, pad = NestedBatch(ids=column), {"ids": Pad(0, length=4, mask=True)}
    for padded in (batch.to_padded(pad), cat([batch, batch], pad=pad)):
        assert padded["ids"].shape == padded["ids_mask"].shape == (0, 4)


def test_an_empty_batch_is_an_episode_of_no_steps():
    padded = NestedBatch.pad_stack([NestedBatch(), NestedBatch(x=torch.ones(2))])
    assert padded["mask"].tolist() == [[False, False], [True, True]]
    assert NestedBatch.pad_stack([NestedBatch()]).batch_size == (1, 0)


@pytest.mark.parametrize("key_mode", ["same", "intersect", "union"])
@pytest.mark.parametrize(
    "guess",
    [
        {"x": torch.zeros(0, 2)},
        {"sub": {"a": np.zeros(0)}},
        {"y": [], "ids": [], "sub": []},
        {"x": torch.zeros(0, 2), "y": None, "ids": [], "sub": {"a": [], "b": []}, "task": "qa"},
    ],
)
def test_a_batch_without_rows_leaves_the_other_rows_alone(key_mode, guess):
    sub = {"a": np.ones(3), "b": np.array(["a", "b", "c"])}
    ids = Ragged([[1], [], [2, 3]])
    full = NestedBatch(x=torch.ones(3, 2), y=torch.arange(3), ids=ids, sub=sub, task="qa")
    empty = NestedBatch(guess, 0)
    for items in ([full, empty], [empty, full], [full[:1], empty, full[1:]]):
        joined = cat(items, key_mode=key_mode)
        assert joined == full
        assert all(type(joined[path]) is type(leaf) for path, leaf in full.leaves())


def test_what_a_batch_without_rows_still_decides():
    full = NestedBatch(x=torch.ones(2))
    assert cat([full, NestedBatch(z=[])], key_mode="union")["z"] == [None, None]
    assert list(cat([full, NestedBatch(z=[])], key_mode="intersect")) == ["x"]
    collected = NestedBatch(boxes=[])
    for count in (1, 2):
        collected = cat([collected, NestedBatch(boxes=torch.ones(1, count, 4))])
    assert [len(boxes) for boxes in collected["boxes"]] == [1, 2]
