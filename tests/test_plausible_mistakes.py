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

from tdict import Const, NestedBatch, Pad, Ragged

collate, stack, cat = NestedBatch.collate, NestedBatch.stack, NestedBatch.cat


def message_of(call, category=UserWarning):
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


@pytest.mark.parametrize("option", ["as_list", "as_ragged", "exclude", "include"])
@pytest.mark.parametrize("pattern", ["boxes", "box.*", ["ids", "boxes"]])
def test_a_pattern_for_the_end_of_a_path_warns(option, pattern):
    patterns = ["image$", *([pattern] if isinstance(pattern, str) else pattern)]
    message = message_of(lambda: collate(SAMPLES, **{option: patterns}))
    assert message.endswith("write 'target.boxes'")
    assert collate(SAMPLES, **{option: "target.boxes"}) != collate(SAMPLES)


@pytest.mark.parametrize("option", ["as_list", "exclude", "include"])
def test_a_key_that_also_matches_a_longer_key_warns(option):
    message = message_of(lambda: collate(SAMPLES, **{option: "image"}))
    assert "also matches 'image_id'" in message
    alone, both = re.search(r"Write '(.*)' for .* or '(.*)' for", message).groups()
    assert collate(SAMPLES, **{option: alone}) != collate(SAMPLES, **{option: both})
    for meant in (["image", "image_id"], re.compile("image"), "imag"):
        assert collate(SAMPLES, **{option: meant}) == collate(SAMPLES, **{option: both})


def test_a_nested_batch_that_starts_a_longer_key():
    samples = [{"obs": {"a": [1], "b": [2]}, "obs_mask": [1]}]
    message = message_of(lambda: collate(samples, as_ragged="obs"))
    batch = collate(samples, as_ragged=re.search(r"Write '(.*?)' for", message)[1])
    assert [type(value) for _, value in batch.leaves()] == [Ragged, Ragged, torch.Tensor]
    assert list(collate(SAMPLES, include="target")) == ["target"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"exclude": "image_id, ids"}, "as a list: ['image_id', 'ids']"),
        ({"exclude": ("target", "boxes")}, "In place of the whole tuple, write 'target.boxes'"),
        ({"exclude": "_id"}, "write '.*_id'"),
        ({"exclude": "pair.0"}, "kept or dropped whole"),
        ({"as_list": ""}, "matches every key"),
        ({"as_list": "ids", "pad": {"ids": 0}}, "'ids': pad names this key, but as_list"),
        ({"dtype": {"imgae_id": torch.int32}, "key_mode": "union"}, "Did you mean 'image_id'"),
    ],
)
def test_other_plausible_options_warn(options, text):
    assert text in message_of(lambda: collate(SAMPLES, **options))


def test_a_misspelt_fill_key_warns():
    steps = [{"reward": 1.0, "loss_a": 1.0}, {"reward": None, "loss_a": 2.0}]
    assert "Did you mean 'reward'" in message_of(lambda: stack(steps, fill={"rewrd": 0}))
    assert stack(steps, fill={"reward": 0, "loss_b": 0})["loss_b"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"as_list": True}, "as_list takes regular expressions"),
        ({"exclude": [("target", "boxes")]}, "with dots"),
        ({"names": {"a", "b"}}, "in order"),
        ({"names": True}, "list of keys"),
        ({"pad": {"ids": 0}, "pad_to_multiple_of": 8.0}, "must be an int"),
    ],
)
def test_options_of_the_wrong_type_raise(options, text):
    assert text in message_of(lambda: collate(SAMPLES, **options), TypeError)


def test_keys_that_may_be_absent_are_quiet():
    options = {"as_list": "labels", "exclude": "text", "pad": {"labels": Pad(required=False)}}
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


def test_one_row_beside_several_warns_before_it_is_written():
    batch = NestedBatch(obs=torch.zeros(10, 4, 3), reward=torch.zeros(10, 4), batch_size=(10, 4))
    done = torch.tensor([True, False, True, True])
    for target, index, value in [
        (batch, 0, {"obs": ones(3), "reward": ones(4)}),
        (batch, np.int64(0), {"obs": ones(4, 3), "reward": 1.0}),
        (batch[0], done, {"obs": ones(3), "reward": ones(3)}),
    ]:
        for write in (target.__setitem__, target.with_rows):
            with pytest.raises(UserWarning, match=r"at key '(obs|reward)': one value fills"):
                write(index, value)
    assert not batch["obs"].any()
    batch[0] = {"obs": Const(ones(3)), "reward": ones(4)}
    batch[1] = {"obs": ones(3), "reward": 1.0}
    batch[2][done] = {"obs": ones(3, 3), "reward": 1.0}
    assert (batch["obs"].sum(), batch["reward"].sum()) == (33, 11)


def test_one_ragged_row_beside_several_warns():
    batch = NestedBatch(ids=Ragged([[1], [2]]), x=torch.zeros(2, 3))
    for value in ({"ids": torch.tensor([5]), "x": ones(2, 3)}, {"ids": [[5], [6]], "x": ones(3)}):
        with pytest.raises(UserWarning, match="one value fills"):
            batch[:] = value


def test_a_pattern_under_an_excluded_key_is_quiet():
    samples = [{"target": {"boxes": [1], "box": [2], "labels": [3]}, "x": 1}]
    assert list(collate(samples, exclude=("target", "target.boxes"))) == ["x"]


@pytest.mark.parametrize("label", [1, "cat"])
def test_an_optional_pad_is_quiet_beside_what_cannot_be_padded(label):
    assert list(collate([{"label": label}], pad={"labels": Pad(required=False)})) == ["label"]


@pytest.mark.parametrize("option", [{"exclude": "labels"}, {"include": "label$"}])
def test_a_pad_for_a_key_that_was_filtered_out(option):
    samples = [{"label": [1], "labels": [2]}]
    assert list(collate(samples, pad={"labels": Pad(required=False)}, **option)) == ["label"]
    assert "drops it" in message_of(lambda: collate(samples, pad={"labels": 0}, **option), KeyError)


def test_several_lengths_need_several_dimensions():
    message = message_of(lambda: Pad(0, length=(64, 64)), ValueError)
    pad = Pad(0, length=(64, 64), dim=dim_for("the last 2", message))
    assert by_collate([ones(3, 5, 7)], pad={"x": pad})["x"].shape == (1, 3, 64, 64)
