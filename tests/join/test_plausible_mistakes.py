"""Options that are wrong but plausible, and the fixes that their messages suggest.

Any warning that a test does not expect is an error, so each plain call also shows that it is quiet.
"""

import dataclasses
import pickle
import re

import numpy as np
import pytest
import torch
from torch import ones

from tdict import NestedBatch, Pad

collate, stack, cat = NestedBatch.collate, NestedBatch.stack, NestedBatch.cat


def message_of(call, category):
    with pytest.raises(category) as caught:
        call()
    return str(caught.value)


def dim_for(layout, message):
    return eval(re.search(rf"dim=(\([^()]*\)|-?\d) for {re.escape(layout)}", message)[1])


def by_collate(rows, **options):
    return collate([{"x": row} for row in rows], **options)


def by_to_padded(rows, **options):
    return NestedBatch(x=rows).to_padded(**options)


def test_a_pad_remembers_what_was_left_out():
    pad = dataclasses.replace(Pad(9), mask=True)
    for kept in (pad, pickle.loads(pickle.dumps(pad))):
        assert kept == Pad(9, mask=True)
        assert by_collate([[1], [2, 3]], pad=kept, pad_side="left")["x"][0].tolist() == [9, 1]
    assert b"Default" not in pickle.dumps(pad)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("rows", "options", "shape"),
    [
        ([[[1, 2], [3, 4]], [[5, 6]]], {"length": 0, "dim": 0}, (2, 0, 2)),
        ([[[1, 2], [3]], [[5, 6]]], {"length": 0, "dim": (0, 1)}, (2, 0, 0)),
        ([[[1, 2], [3]], [[5, 6]]], {"length": (3, 0), "dim": (-1, -2)}, (2, 0, 3)),
        ([[[1, 2], [3]], [[5, 6]]], {"length": (2, 0), "dim": (0, 1)}, (2, 2, 0)),
        ([[1, 2], [3]], {"length": 0}, (2, 0)),
    ],
)
def test_lists_that_are_cut_to_nothing_keep_their_form(side, rows, options, shape):
    pad = Pad(0.0, truncate=side, mask=True, **options)
    for padded in (by_collate(rows, pad={"x": pad}), by_to_padded(rows, pad={"x": pad})):
        assert (padded["x"].shape, padded["x"].dtype) == (shape, torch.int64)
        assert padded["x_mask"].shape == (shape if options.get("dim") else shape[:2])


def test_empty_lists_take_their_depth_from_dim():
    assert by_collate([[], []], pad={"x": Pad(dim=(0, 1), length=(2, 3))})["x"].shape == (2, 2, 3)


SAMPLES = [
    {"image": ones(2), "image_id": i, "target": {"boxes": ones(2, 4)}, "pair": (1, 2), "ids": [1]}
    for i in range(2)
]


def test_a_misspelt_fill_key_raises():
    steps = [{"reward": 1.0, "loss_a": 1.0}, {"reward": None, "loss_a": 2.0}]
    assert "Did you mean 'reward'" in message_of(lambda: stack(steps, fill={"rewrd": 0}), KeyError)
    assert stack(steps, fill={"reward": 0, "loss_a": 0, "loss_b": 0})["loss_b"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"as_list": True}, "as_list takes a key"),
        ({"names": {"a", "b"}}, "in order"),
        ({"names": True}, "list of keys"),
        ({"pad": {"ids": 0}, "pad_to_multiple_of": 8.0}, "must be an int"),
    ],
)
def test_options_of_the_wrong_type_raise(options, text):
    assert text in message_of(lambda: collate(SAMPLES, **options), TypeError)


def test_keys_that_may_be_absent_are_quiet():
    options = {"as_ragged": "labels", "exclude": "text", "pad": {"labels": Pad(required=False)}}
    assert collate(SAMPLES, **options) == collate(SAMPLES)


def objects(cells):
    array = np.empty(len(cells), object)
    array[:] = cells
    return array


def test_an_ndarray_of_arrays_is_padded_like_a_list():
    rows = [np.array([1, 2, 3]), np.array([4])]
    batch = NestedBatch(ids=objects(rows), name=objects(["a", "bc"]))
    for padded in (batch.to_padded(0), batch.to_padded({"ids": 0}), cat(batch.chunk(2), pad=0)):
        assert type(padded["ids"]) is np.ndarray
        assert padded["ids"].tolist() == [[1, 2, 3], [4, 0, 0]]
        assert padded["name"].tolist() == ["a", "bc"]
    assert collate(batch.rows, pad=0)["ids"].tolist() == [[1, 2, 3], [4, 0, 0]]
    assert batch.to_ragged()["ids"].tolist() == [[1, 2, 3], [4]]
    assert [len(part.rows) for part in batch.minibatches(3, by="ids")] == [1, 1]
    nested = by_collate([objects(rows), objects(rows[1:])], pad=0)["x"]
    assert nested.tolist() == [[[1, 2, 3], [4, 0, 0]], [[4, 0, 0], [0, 0, 0]]]


@pytest.mark.parametrize(
    ("lengths", "size", "counts"),
    [
        ([3] * 6, 7, [2, 2, 2]),
        ([3] * 5, 7, [2, 2]),
        ([3] * 2, 7, [2]),
        ([3], 7, []),
        ([4, 4, 1, 4], 7, [1, 2, 1]),
        ([0, 0], 7, []),
        ([], 7, []),
    ],
)
def test_drop_last_keeps_a_minibatch_that_is_as_full_as_the_others(lengths, size, counts):
    batch = NestedBatch(ids=[[1] * n for n in lengths])
    assert [len(part.rows) for part in batch.minibatches(size, by="ids", drop_last=True)] == counts


def test_a_pattern_under_an_excluded_key_is_quiet():
    samples = [{"target": {"boxes": [1], "box": [2], "labels": [3]}, "x": 1}]
    assert list(collate(samples, exclude=["target", "target.boxes"])) == ["x"]


@pytest.mark.parametrize("label", [1, "cat"])
def test_an_optional_pad_is_quiet_beside_what_cannot_be_padded(label):
    assert list(collate([{"label": label}], pad={"labels": Pad(required=False)})) == ["label"]


@pytest.mark.parametrize("option", [{"exclude": "labels"}, {"include": "label"}])
def test_a_pad_for_a_key_that_was_filtered_out(option):
    samples = [{"label": [1], "labels": [2]}]
    assert list(collate(samples, pad={"labels": Pad(required=False)}, **option)) == ["label"]
    assert "drops it" in message_of(lambda: collate(samples, pad={"labels": 0}, **option), KeyError)


def test_several_lengths_need_several_dimensions():
    message = message_of(lambda: Pad(0, length=(64, 64)), ValueError)
    pad = Pad(0, length=(64, 64), dim=dim_for("the last 2", message))
    assert by_collate([ones(3, 5, 7)], pad={"x": pad})["x"].shape == (1, 3, 64, 64)


TOKENIZED = [{"ids": [5], "attention_mask": [1]}, {"ids": [5, 6], "attention_mask": [1, 1]}]


@pytest.mark.parametrize("samples", [TOKENIZED, TOKENIZED[:1]])
def test_one_key_on_the_left_needs_a_side_for_the_others(samples):
    pad = {"ids": Pad(0, side="left"), "attention_mask": 0}
    with pytest.raises(ValueError, match='Pass pad_side="left"'):
        NestedBatch.collate(samples, pad=pad)
    batch = NestedBatch.collate(samples, pad=pad, pad_side="left")
    assert torch.equal(batch["ids"] != 0, batch["attention_mask"] == 1)


@pytest.mark.parametrize("samples", [TOKENIZED, TOKENIZED[:1]])
def test_a_token_is_never_padded_into_a_mask(samples):
    ragged = NestedBatch.collate(samples, as_ragged=["ids", "attention_mask"])
    for pad_with in (lambda pad: NestedBatch.collate(samples, pad=pad), ragged.to_padded):
        with pytest.raises(ValueError, match=r"'attention_mask'.*50256 would go into this mask"):
            pad_with(50256)
        for pad in (0, {...: 50256, "attention_mask": 0}):
            assert pad_with(pad)["attention_mask"].sum() == len(ragged["ids"].values)
