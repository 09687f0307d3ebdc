import pickle
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import Const, NestedBatch, Pad

from ..support.oracle import assert_rows, assert_same, make, numbers, recipes, shapes

collate = NestedBatch.collate
t = torch.tensor


def column(values, **options):
    return collate([{"x": value} for value in values], **options)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([t([1]), t([2])], t([[1], [2]])),
        ([np.array([1.0]), np.array([2.0])], t([[1.0], [2.0]]).double()),
        ([np.float32(1), np.float32(2)], t([1.0, 2.0])),
        ([np.int64(1), 2.5], t([1, 2.5])),
        ([t(1), 2], t([1, 2])),
        ([1], t([1])),
        ([[1, 2], [3, 4.5]], t([[1, 2], [3, 4.5]])),
        ([[[True]], [[False]]], t([[[True]], [[False]]])),
        ([[1, 2], np.array([3, 4])], t([[1, 2], [3, 4]])),
        ([["a", "b"], ["c", "d"]], [["a", "b"], ["c", "d"]]),
        ([[1], [2, 3]], [[1], [2, 3]]),
        ([[], []], [[], []]),
        ([[1, None], [2, 3]], [[1, None], [2, 3]]),
        ([[{"a": 1}], [{"a": 2}]], [[{"a": 1}], [{"a": 2}]]),
        ([t([1]), t([2, 3])], [t([1]), t([2, 3])]),
        ([np.array(["a"]), np.array(["b"])], [np.array(["a"]), np.array(["b"])]),
        ([(1, "a"), (2, "b")], (t([1, 2]), ["a", "b"])),
        ([(1,), (2, 3)], [(1,), (2, 3)]),
        ([None, t([1])], [None, t([1])]),
        ([None, None], None),
        ([Const("k"), Const("k")], "k"),
        ([{"a": 1}, "b"], [{"a": 1}, "b"]),
    ],
    ids=str,
)
def test_a_tensor_if_possible_and_else_a_list(values, expected):
    batch = column(values)
    assert batch.batch_size == (len(values),)
    assert_same(batch["x"], expected)


@given(
    st.integers(1, 3).flatmap(
        lambda n: st.lists(
            st.lists(st.integers(0, 3), min_size=n, max_size=n), min_size=1, max_size=5
        )
    ),
    st.booleans(),
    st.sampled_from([torch.int64, torch.uint8, torch.float32, torch.complex128]),
    st.sampled_from(["right", "left"]),
    st.sampled_from([None, 4]),
    st.sampled_from(["tensor", "ndarray", "grad"]),
)
def test_padding_matches_a_plain_loop(sizes, same_within, dtype, side, multiple, form):
    sizes = [[size[0], *sizes[0][1:]] if same_within else size for size in sizes]
    samples = [(numbers(*size, start=1)).to(dtype) for size in sizes]
    longest = [max(column) for column in zip(*sizes, strict=True)]
    longest[0] += -longest[0] % (multiple or 1) if same_within else 0
    expected = torch.full((len(sizes), *longest), 99, dtype=dtype)
    mask = torch.zeros(len(sizes), longest[0], dtype=torch.bool)
    for i, sample in enumerate(samples):
        spans = [
            slice(n) if side == "right" else slice(m - n, m)
            for n, m in zip(sample.shape, longest, strict=True)
        ]
        expected[(i, *spans)], mask[i, spans[0]] = sample, True
    if form == "ndarray":
        samples = [sample.numpy() for sample in samples]
    elif form == "grad":
        samples = [sample.requires_grad_(dtype.is_floating_point) for sample in samples]
    if same_within:
        options = {"pad": {"x": Pad(99, dim=0)}, "pad_to_multiple_of": multiple, "mask": True}
    else:
        options = {"pad": {"x": 99}}
    batch = column(samples, pad_side=side, **options)
    assert_same(batch["x"], expected)
    if same_within:
        assert_same(batch["x_mask"], mask)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([[16777217], []], {}, t([[16777217], [0]])),
        ([t([16777217]), t([])], {}, t([[16777217], [0]])),
        ([np.array([16777217]), np.array([]), []], {}, t([[16777217], [0], [0]])),
        ([[1], [2, 0.5]], {}, t([[1, 0], [2, 0.5]])),
        ([[np.int8(1)], [np.int8(2), np.int8(3)]], {}, t([[1, 0], [2, 3]], dtype=torch.int8)),
        ([[], []], {}, torch.zeros(2, 0, dtype=torch.int64)),
        ([(1,), (2, 3)], {}, t([[1, 0], [2, 3]])),
        ([[[1], [2, 3]], [], [[]]], {}, t([[[1, 0], [2, 3]], [[0, 0]] * 2, [[0, 0]] * 2])),
        ([[[1], [2, 3]], [[4]]], {"pad_side": "left"}, t([[[0, 1], [2, 3]], [[0, 0], [0, 4]]])),
        ([[t([1]), t([2, 3])], [t([4])]], {}, t([[[1, 0], [2, 3]], [[4, 0], [0, 0]]])),
        ([torch.ones(1, 2), []], {}, t([[[1.0, 1]], [[0, 0]]])),
        ([torch.ones(2000), torch.ones(1)], {}, t([[1.0] * 2000, [1.0] + [0.0] * 1999])),
        ([t([1.0]).bfloat16(), t([2.0, 3]).bfloat16()], {}, t([[1.0, 0], [2, 3]]).bfloat16()),
    ],
    ids=range(13),
)
def test_padding(values, options, expected):
    assert_same(column(values, pad={"x": 0}, **options)["x"], expected)


def test_padding_stays_on_the_device():
    batch = column([torch.ones(n, device="meta") for n in (1, 2)], pad=0, mask=True)
    assert batch.device == torch.device("meta")


def test_one_pad_value_for_everything():
    samples = [
        {
            "ids": [1] * n,
            "sub": {"keep": [True] * n},
            "pair": ([0.5] * n, n),
            "label": n,
            "words": ["w"] * n,
        }
        for n in (1, 2)
    ]
    batch = collate(samples, pad=-1, mask=True)
    assert batch["ids"].tolist() == [[1, -1], [1, 1]]
    assert batch["sub", "keep"].tolist() == batch["sub", "keep_mask"].tolist() == [[1, 0], [1, 1]]
    assert batch["pair"][0].tolist() == [[0.5, -1], [0.5, 0.5]]
    assert (batch["label"].tolist(), batch["words"]) == ([1, 2], [["w"], ["w", "w"]])
    assert list(batch) == ["ids", "sub", "pair", "label", "words", "ids_mask", "pair_0_mask"]


def test_tuples_are_padded_only_by_key():
    assert column([(1,), (2, 3)], pad=0)["x"] == [(1,), (2, 3)]
    assert column([(1, 2), (3, 4)], pad={"x": 0})["x"].tolist() == [[1, 2], [3, 4]]


def test_one_pad_value_leaves_scalars_alone():
    for values in ([t(1), t(2)], [np.array(1), 2], [1, 2]):
        assert column(values, pad=0, mask=True) == {"x": t([1, 2])}


def test_the_mask_comes_from_the_lengths():
    assert column([[0], [0, 0]], pad=0, mask=True)["x_mask"].tolist() == [
        [True, False],
        [True, True],
    ]


def test_audio_features():
    samples = [{"audio": {"mel": np.ones((frames, 80), np.float32)}} for frames in (30, 50)]
    batch = collate(
        samples, pad={("audio", "mel"): Pad(-np.inf, dim=0)}, pad_to_multiple_of=16, mask=True
    )
    assert batch["audio", "mel"].shape == (2, 64, 80)
    assert torch.equal(batch["audio", "mel"].isfinite().all(-1), batch["audio", "mel_mask"])
    assert batch["audio", "mel_mask"].sum(1).tolist() == [30, 50]


def test_detection_samples():
    def sample(boxes):
        target = OrderedDict(boxes=torch.ones(boxes, 4), labels=np.arange(boxes))
        return {"image": np.zeros((3, 8, 8), np.uint8), "target": target, "file": f"{boxes}.jpg"}

    samples = [sample(2), dict(reversed(sample(0).items()))]
    batch = collate(samples)
    assert batch["image"].shape == (2, 3, 8, 8)
    assert [len(boxes) for boxes in batch["target", "boxes"]] == [2, 0]
    assert batch[1]["file"] == "0.jpg"
    assert collate(samples, pad={"target.boxes": 0})["target", "boxes"].shape == (2, 2, 4)
    alike = collate([sample(1), sample(1)], as_list=re.compile(r"target\."))
    assert type(alike["target", "boxes"]) is type(alike["target", "labels"]) is list
    assert collate(samples, as_list="target")["target"][0] is samples[0]["target"]


def test_samples_whose_length_was_taken_for_a_batch_size():
    samples = [NestedBatch(ids=torch.ones(n), name=str(n), k=Const(8)) for n in (1, 2)]
    batch = collate(samples, pad=0)
    assert (batch.batch_size, batch["ids"].shape, batch["name"], batch["k"]) == (
        (2,),
        (2, 2),
        ["1", "2"],
        8,
    )


def test_filters():
    samples = [
        {"obs": {"pos": 1, "rgb": 2}, "id": 3},
        {"obs": {"pos": 1, "rgb": 2}, "id": 3, "meta": {"x": 1}},
    ]

    def paths(**options):
        return [".".join(path) for path, _ in collate(samples, **options).leaves()]

    assert paths(exclude="meta") == paths(exclude="meta.x") == ["obs.pos", "obs.rgb", "id"]
    assert paths(include="obs") == ["obs.pos", "obs.rgb"]
    assert paths(include=[re.compile(".*pos"), "id"]) == ["obs.pos", "id"]
    assert paths(include="obs", exclude=re.compile(".*rgb")) == ["obs.pos"]
    assert collate(samples, key_mode="union")["meta"] == [None, {"x": 1}]


@pytest.mark.parametrize(
    ("values", "options", "error", "text"),
    [
        ([[1], [1, 2]], {"ragged": "error"}, ValueError, "'x'.*sample 1 has a list of 2.*Pad"),
        ([t([1]), t([1, 2])], {"ragged": "error"}, ValueError, r"'x'.*sample 1.*\(2,\)"),
        ([[[1], [1, 2]]], {"ragged": "error"}, ValueError, "inside sample 0"),
        ([[1], [1], None], {"pad": {"x": 0}}, ValueError, "'x'.*sample 2 has None"),
        ([[1], ["a"]], {"pad": {"x": 0}}, ValueError, "'x'.*sample 1"),
        ([1, 2], {"pad": {"x": 0}}, ValueError, "sample 0 has the int 1"),
        ([t([1]), t([[1]])], {"pad": {"x": 0}}, ValueError, r"sample 1.*\(1, 1\)"),
        ([t([1]), t([1.0, 2])], {"pad": 0}, TypeError, "'x'.*sample 1.*float32"),
        ([t([1]), t([1.0])], {}, TypeError, "'x'.*sample 1"),
        ([[1], [2**70]], {"pad": 0}, ValueError, "does not fit"),
        ([[1]], {"pad": 0.5}, ValueError, "'x'.*int64 cannot hold.*0.5"),
        ([np.ones(1, "u1")], {"pad": -100}, ValueError, "cannot hold"),
        ([np.ones(1, "f2")], {"pad": -1e9}, ValueError, "cannot hold"),
        ([[True]], {"pad": {"x": -1}}, ValueError, "cannot hold"),
        ([[1]], {"pad": {"y": 0}}, KeyError, "pad names 'y'"),
        ([[1]], {"pad": "0"}, TypeError, "number"),
        ([[1]], {"pad": 0, "pad_to_multiple_of": 8}, ValueError, "by key"),
        ([[1]], {"mask": True}, ValueError, "needs pad"),
        ([[1]], {"pad_side": "top"}, ValueError, "pad_side"),
        ([[1]], {"include": "("}, KeyError, "no key"),
        (
            [{"a": [1], "a_mask": 1}],
            {"pad": 0, "mask": True},
            ValueError,
            r"'x\.a_mask'.*overwrite",
        ),
        ([{"a": 1}, {"a": 1}, {}], {}, ValueError, r"'x\.a'.*sample 2 does not"),
        ([], {}, ValueError, "no items"),
    ],
    ids=str,
)
def test_bad_samples_and_options(values, options, error, text):
    with pytest.raises(error, match=text):
        column(values, **options)


def test_collator_checks_early_and_pickles():
    with pytest.raises(TypeError, match="no option 'padding'"):
        NestedBatch.collator(padding=0)
    collator = NestedBatch.collator(pad=0, names=["ids", "y"], exclude=iter(["y"]))
    for each in (collator, pickle.loads(pickle.dumps(collator))):
        assert each([([1], 0), ([2, 3], 1)]) == {"ids": t([[1, 0], [2, 3]])}


@given(
    recipes(),
    shapes(min_side=1),
    st.sampled_from([{}, {"as_list": "a"}, {"exclude": "b"}, {"pad": 0}]),
)
def test_collating_gathered_rows_matches_collating_each(recipe, shape, options):
    rows = make(recipe, numbers(*shape)).rows

    def outcome(samples):
        try:
            return collate(samples, **options)
        except (ValueError, KeyError) as error:
            return str(error)

    assert outcome(rows.__getitems__([0, -1])) == outcome([rows[0], rows[-1]])


@given(recipes(), st.lists(st.integers(0, 3), min_size=1, max_size=3), st.sampled_from([(), (2,)]))
def test_pad_stack_and_unpad(recipe, lengths, rest):
    parts = [numbers(n, *rest, start=10 * i) for i, n in enumerate(lengths)]
    padded = NestedBatch.pad_stack([make(recipe, part) for part in parts])
    assert padded.batch_size == padded["mask"].shape == (len(lengths), max(lengths), *rest)
    for batch, part in zip(padded.unpad(), parts, strict=True):
        assert_rows(batch, recipe, part)


def test_what_pad_stack_fills_with():
    parts = [NestedBatch(x=torch.ones(n), on=np.ones(n, bool), names=["a"] * n) for n in (1, 2)]
    gap = NestedBatch.pad_stack(parts, -1, "real")[0, 1]
    assert (gap["x"], gap["on"], gap["names"], gap["real"]) == (-1, False, None, False)
    assert NestedBatch.pad_stack(parts)[:, ::-1].unpad() == parts
    with pytest.raises(ValueError, match="taken"):
        NestedBatch.pad_stack(parts, mask_key="x")
    with pytest.raises(ValueError, match="'on'"):
        parts[0].unpad("on")


@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_equals_the_tokenizers_own(side):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        "distilbert/distilbert-base-uncased", padding_side=side
    )
    texts = ["", "Rows stay aligned.", "A longer sentence, with ünïcode and tokenisation in it."]
    pad = dict.fromkeys(tokenizer(""), 0) | {"input_ids": tokenizer.pad_token_id}
    batch = collate(
        [tokenizer(text) for text in texts], pad=pad, pad_side=side, pad_to_multiple_of=8, mask=True
    )
    expected = tokenizer(texts, padding=True, pad_to_multiple_of=8, return_tensors="pt")
    assert_same(dict(batch.exclude(*[f"{key}_mask" for key in pad])), dict(expected))
    assert torch.equal(batch["input_ids_mask"], expected["attention_mask"].bool())
