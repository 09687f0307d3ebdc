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

from tdict import NestedBatch, Pad, Ragged

collate, stack, cat = NestedBatch.collate, NestedBatch.stack, NestedBatch.cat


def message_of(call, category=UserWarning):
    with pytest.raises(category) as caught:
        call()
    return str(caught.value)


def suggested_pad(message):
    return eval(re.search(r"Pad\([^()]*(\([^()]*\))?\)", message)[0])


def dim_for(layout, message):
    return eval(re.search(rf"dim=(\([^()]*\)|-?\d) for {re.escape(layout)}", message)[1])


def by_collate(rows, **options):
    return collate([{"x": row} for row in rows], **options)


def by_cat(rows, **options):
    return cat([{"x": row[None]} for row in rows], **options)


def by_to_padded(rows, **options):
    return NestedBatch(x=rows).to_padded(**options)


def by_loader(rows, **options):
    batch = NestedBatch(x=rows)
    return collate(batch.rows.__getitems__(list(range(len(rows)))), **options)


PADDERS = pytest.mark.parametrize("padder", [by_collate, by_cat, by_to_padded, by_loader])


@PADDERS
@pytest.mark.parametrize(
    ("shapes", "multiple", "meant"),
    [
        ([(3, 30, 30)] * 2, 32, (2, 3, 32, 32)),
        ([(1, 10)] * 2, 8, (2, 1, 16)),
        ([(3, 30, 20), (3, 20, 40)], 32, (2, 3, 32, 64)),
        ([(30, 20), (20, 40)], 32, (2, 32, 64)),
        ([(2, 5), (2, 9)], 8, (2, 2, 16)),
    ],
)
def test_a_multiple_for_an_unnamed_dimension_warns(padder, shapes, multiple, meant):
    rows = [ones(shape) for shape in shapes]
    message = message_of(lambda: padder(rows, pad={"x": -1.0}, pad_to_multiple_of=multiple))
    assert "'x'" in message
    layout = "(channels, time)" if len(shapes[0]) == 2 else "(channels, height, width)"
    pad = (
        Pad(-1.0, dim=dim_for(layout, message)) if len(set(shapes)) == 1 else suggested_pad(message)
    )
    padded = padder(rows, pad={"x": pad}, pad_to_multiple_of=multiple)["x"]
    assert padded.shape == meant
    assert padded.min() == -1


@pytest.mark.parametrize("rows", [ones(2, 3, 30, 30), np.ones((2, 3, 30, 30))])
@pytest.mark.parametrize(
    "pad", [Pad(multiple_of=32), Pad(length=32), Pad(length=32, truncate="left")]
)
def test_a_pad_without_dim_warns_on_rows_of_equal_shape(rows, pad):
    for padder in (by_to_padded, by_collate):
        assert "none was named" in message_of(lambda p=padder: p(rows, pad={"x": pad}))
        assert padder(rows, pad={"x": dataclasses.replace(pad, dim=0)})["x"].shape[1] == 32
    assert "none was named" in message_of(lambda: by_collate(rows.tolist(), pad={"x": pad}))


@PADDERS
def test_sequences_of_vectors_need_no_dim(padder):
    rows = [ones(5, 80), ones(9, 80)]
    assert padder(rows, pad={"x": 0}, pad_to_multiple_of=8, mask=True)["x"].shape == (2, 16, 80)
    assert padder(rows, pad={"x": Pad(length=4, truncate="right")})["x"].shape == (2, 4, 80)
    assert padder(rows[:1], pad={"x": 0}, mask=True)["x_mask"].shape == (1, 5)
    ragged = NestedBatch(x=Ragged(rows[:1] * 2))
    assert ragged.to_padded({"x": 0}, pad_to_multiple_of=8)["x"].shape == (2, 8, 80)


@PADDERS
def test_the_advice_for_images_of_unequal_size_works(padder):
    rows = [ones(3, 4, 5), ones(3, 6, 2)]
    warning = message_of(lambda: padder(rows, pad=0, mask=True))
    errors = [
        message_of(lambda pad=pad: padder(rows, pad={"x": pad}), ValueError)
        for pad in (Pad(), Pad(dim=-2))
    ]
    for message in (warning, *errors):
        padded = padder(rows, pad={"x": suggested_pad(message)}, mask=True)
        assert padded["x_mask"].sum((1, 2)).tolist() == [20, 12]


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
        ([[[1, 2], [3, 4]], [[5, 6]]], {"length": 0}, (2, 0, 2)),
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
        assert padded["x_mask"].shape == (shape if "dim" in options else shape[:2])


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
        ({"pad": False}, "pad=False pads with 0"),
        ({"pad": np.True_}, "pad=True pads with 1"),
        ({"pad": {...: False}}, "pad=False pads with 0"),
        ({"pad_side": "left"}, "without pad="),
        ({"pad": {"ids": 0}, "pad_to_multiple_of": True}, "counts as 1"),
        ({"pad": 0, "mask": -100}, "pad={key: -100}"),
        ({"pad": {"idss": Pad(required=False)}}, "Did you mean 'ids'"),
        ({"pad": {"boxes": Pad(required=False)}}, "Did you mean 'target.boxes'"),
        ({"dtype": {"imgae_id": torch.int32}, "key_mode": "union"}, "Did you mean 'image_id'"),
    ],
)
def test_other_plausible_options_warn(options, text):
    assert text in message_of(lambda: collate(SAMPLES, **options))


@pytest.mark.parametrize("name", ["dim", "length", "multiple_of"])
def test_a_flag_in_place_of_a_size_warns(name):
    assert f"{name}=True counts as 1" in message_of(lambda: Pad(**{name: True}))


def test_a_flag_is_a_pad_value_only_for_masks():
    assert "'x': pad takes the value" in message_of(lambda: by_collate([[5]], pad={"x": False}))
    assert by_collate([[1, 1], [1]], pad={"x": False})["x"].tolist() == [[1, 1], [1, 0]]
    assert by_collate([[False], []], pad={"x": True})["x"].tolist() == [[False], [True]]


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


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
@pytest.mark.parametrize("extra", [0, 2])
@pytest.mark.parametrize(
    "pad_again",
    [
        lambda batch, pad: batch.to_padded({"ids": pad}),
        lambda batch, pad: batch[[0, 1]].numpy().to_padded({"ids": pad}),
        lambda batch, pad: collate(batch.rows.__getitems__([0, 1]), pad={"ids": pad}),
        lambda batch, pad: cat(batch.chunk(2), pad={"ids": pad}),
    ],
)
def test_padding_beside_the_mask_of_an_earlier_padding_warns(dtype, extra, pad_again):
    ids = torch.nn.functional.pad(torch.tensor([[0, 0, 7], [4, 5, 6]]), (extra, 0))
    batch = NestedBatch(ids=ids, m=(ids > 0).to(dtype)).to_ragged("ids", mask="m")
    message = message_of(lambda: pad_again(batch, 0))
    assert message.startswith("at key 'm'")
    fixed = pad_again(batch.exclude("m"), suggested_pad(message))
    assert fixed["m"].tolist() == (fixed["ids"] > 0).tolist()
    assert pad_again(batch, Pad(side="left", length=3 + extra))["ids"].tolist() == ids.tolist()


def test_flags_that_are_no_stale_mask_are_quiet():
    ids = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    is_response = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 1]])
    batch = NestedBatch(ids=ids, response=ids, mask=is_response).to_ragged("response", mask="mask")
    assert batch.to_padded()["response"].tolist() == [[3, 4], [8, 0]]
    tags = NestedBatch(ids=Ragged([[0, 2], [1]]), multi_hot=torch.tensor([[1, 0, 1], [0, 1, 0]]))
    assert tags.to_padded(-1)["ids"].tolist() == [[0, 2], [1, -1]]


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


@PADDERS
@pytest.mark.parametrize(
    ("shape", "layout", "meant"),
    [
        ((2, 4), "a sequence", (40, 4)),
        ((2, 30), "(channels, time)", (2, 40)),
        ((30, 20), "(height, width)", (40, 40)),
        ((3, 30, 20), "(channels, height, width)", (3, 40, 40)),
        ((30, 20, 3), "(height, width, channels)", (40, 40, 3)),
    ],
)
def test_the_warning_for_an_unnamed_dimension_covers_each_layout(padder, shape, layout, meant):
    rows = [ones(shape)] * 2
    message = message_of(lambda: padder(rows, pad={"x": Pad(length=40)}))
    assert f"shape {shape}" in message
    pad = Pad(length=40, dim=dim_for(layout, message))
    assert padder(rows, pad={"x": pad})["x"].shape[1:] == meant


@PADDERS
def test_a_mask_over_channels_warns(padder):
    rows = [ones(3, 30, 20)] * 2
    message = message_of(lambda: padder(rows, pad={"x": 0}, mask=True))
    pad = Pad(dim=dim_for("(channels, height, width)", message))
    assert padder(rows, pad={"x": pad}, mask=True)["x_mask"].shape == (2, 30, 20)
    for shape in ((2, 4), (16, 3, 8, 8)):  # boxes, and a video
        assert padder([ones(shape)] * 2, pad={"x": 0}, mask=True)["x_mask"].shape == (2, shape[0])
    unequal = [ones(30, 20, 3), ones(40, 50, 3)]
    assert "dimension 0 and 1," in message_of(lambda: padder(unequal, pad=0, mask=True))


@pytest.mark.parametrize("lengths", [(3, 1), (3, 3)])
@pytest.mark.parametrize(
    "join",
    [
        collate,
        lambda samples, **options: cat([stack([s]) for s in samples], **options),
        lambda samples, **options: collate(samples, as_ragged=".*").to_padded(**options),
    ],
)
def test_a_multiple_that_skips_a_sequence_warns(join, lengths):
    samples = [{"ids": ones(n), "labels": ones(n), "features": ones(5)} for n in lengths]

    def widths(pad):
        batch = join(samples, pad={"labels": -100, ...: 0, **pad}, pad_to_multiple_of=8)
        return [value.shape[1] for value in batch.values()]

    message = message_of(lambda: widths({}))
    assert message.startswith("at key 'ids': pad_to_multiple_of")
    assert widths({"ids": 0}) == [8, 8, 5]
    assert widths({"ids": suggested_pad(message)}) == [3, 8, 5]
    assert widths({...: Pad(multiple_of=8)}) == [8, 8, 8]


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


@pytest.mark.parametrize("options", [{}, {"as_ragged": "label"}])
def test_an_optional_pad_warns_beside_rows_of_unequal_length(options):
    samples, pad = [{"label": [1]}, {"label": [1, 2]}], {"labels": Pad(required=False)}
    assert "Did you mean 'label'" in message_of(lambda: collate(samples, pad=pad, **options))
