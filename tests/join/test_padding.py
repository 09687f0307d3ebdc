"""Pad, cat(pad=...), fill and dtype, against plain loops."""

import dataclasses
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from tdict import Const, NestedBatch, Pad, Ragged

collate, stack, cat = NestedBatch.collate, NestedBatch.stack, NestedBatch.cat


@st.composite
def cases(draw):
    ndim = draw(st.integers(1, 3))
    dims = draw(st.lists(st.integers(0, ndim - 1), min_size=1, unique=True))
    shape = st.tuples(*[st.integers(1, 5) if d in dims else st.just(2) for d in range(ndim)])
    rows = [torch.rand(s) + 1 for s in draw(st.lists(shape, min_size=1, max_size=4))]
    truncate = draw(st.sampled_from([None, "left", "right"]))
    pad = Pad(
        -1,
        dim=[d - ndim * draw(st.booleans()) for d in dims],
        side=draw(st.sampled_from(["left", "right"])),
        length=3 if truncate else draw(st.sampled_from([None, 6])),
        multiple_of=draw(st.sampled_from([None, 4])),
        truncate=truncate,
        mask="real",
    )
    return rows, pad, sorted(dims)


def padded_by_loop(rows, pad, dims):
    for d in dims:
        if pad.truncate:
            kept = [min(row.shape[d], pad.length) for row in rows]
            rows = [
                row.narrow(d, (row.shape[d] - n) * (pad.truncate == "left"), n)
                for row, n in zip(rows, kept, strict=True)
            ]
        size = pad.length or max(row.shape[d] for row in rows)
        size += -size % (pad.multiple_of or 1)
        gaps = [(0, size - row.shape[d])[:: 1 if pad.side == "right" else -1] for row in rows]
        rows = [
            F.pad(row.movedim(d, -1), gap, value=-1).movedim(-1, d)
            for row, gap in zip(rows, gaps, strict=True)
        ]
    data = torch.stack(rows)
    one_place = [slice(None) if d in dims else 0 for d in range(data.ndim - 1)]
    return {"x": data, "real": (data > 0)[(slice(None), *one_place)]}


@given(cases())
def test_every_way_to_pad_matches_a_loop(case):
    rows, pad, dims = case
    expected = padded_by_loop(*case)
    for convert in (lambda row: row, torch.Tensor.numpy, torch.Tensor.tolist):
        assert collate([{"x": convert(row)} for row in rows], pad={"x": pad}) == expected
    assert NestedBatch(x=rows).to_padded(pad) == expected
    assert cat([{"x": row[None]} for row in rows], pad=pad) == expected
    assert cat([{"x": [row]} for row in rows], pad={"x": pad}) == expected
    assert cat([{"x": row[None].numpy()} for row in rows], pad=pad).to_torch() == expected
    wide = [NestedBatch(x=row.expand(2, 1, *row.shape), batch_size=(2, 1)) for row in rows]
    assert cat(wide, 1, pad=pad)[1] == expected
    if dims == [0]:
        assert NestedBatch(x=Ragged(rows)).to_padded(pad) == expected
        assert (
            collate(NestedBatch(x=Ragged(rows)).rows.__getitems__(range(len(rows))), pad=pad)
            == expected
        )
        assert cat([{"x": Ragged([row])} for row in rows], pad=pad) == expected


def test_the_ellipsis_stands_for_the_other_entries():
    samples = [{"a": [1], "b": [2], "n": 1, "s": "x"}, {"a": [1, 1], "b": [2, 2], "n": 2, "s": "y"}]
    batch = collate(samples, pad={"a": -1, ...: Pad(0, side="left")}, pad_side="right")
    assert batch.apply(torch.Tensor.tolist).to_dict() == {
        "a": [[1, -1], [1, 1]],
        "b": [[0, 2], [2, 2]],
        "n": [1, 2],
        "s": ["x", "y"],
    }


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"pad": Pad("0")},
        lambda: {"pad": Pad(dim=(0, 0))},
        lambda: {"pad": Pad(length=-1)},
        lambda: {"pad": Pad(truncate="left")},
        lambda: {"pad": Pad(dim=(0, 1), multiple_of=(8, 8, 8))},
        lambda: {"pad": {"x": "zero"}},
        lambda: {"pad": 0, "mask": ["x"]},
        lambda: {"pad": {"x": -100}, "dtype": {"x": torch.uint8}},
        lambda: {"dtype": torch.float32},
        lambda: {"dtype": {"x": "text"}},
        lambda: {"fill": 0},
        lambda: {"names": "xy"},
        lambda: {"as_ragged": 7},
    ],
)
def test_a_bad_option_is_refused_when_the_collator_is_made(make):
    with pytest.raises((TypeError, ValueError)):
        NestedBatch.collator(**make())


@pytest.mark.parametrize(
    ("odd", "options"),
    [
        (torch.ones(2, 9), {"pad": {"a.x": Pad(dim=-1, length=4)}}),
        (torch.ones(1, 3), {"pad": {"a.x": Pad(dim=-1)}}),
        (torch.ones(3), {"pad": {"a.x": Pad(dim=-1)}}),
        (None, {"pad": {"a.x": 0}}),
        ("text", {"dtype": {("a", "x"): torch.half}}),
        (torch.full((2, 3), 0.5), {"dtype": {("a", "x"): torch.int64}}),
    ],
)
def test_a_bad_sample_is_named(odd, options):
    samples = [{"a": {"x": x}} for x in (torch.ones(2, 3), torch.ones(2, 3), odd)]
    with pytest.raises((TypeError, ValueError), match=r"'a\.x'.*sample 2"):
        collate(samples, **options)


def test_a_collator_with_pads_pickles():
    collator = NestedBatch.collator(pad={"x": Pad(1), ...: 0}, pad_side="left")
    assert pickle.loads(pickle.dumps(collator))([{"x": [5]}, {"x": [6, 7]}])["x"].tolist() == [
        [1, 5],
        [6, 7],
    ]


def test_a_mask_name_needs_one_padded_key():
    samples = [{"a": [1], "b": [1]}, {"a": [1, 2], "b": [1]}]
    assert collate(samples, pad={"a": 0}, mask="real")["real"].tolist() == [[1, 0], [1, 1]]
    with pytest.raises(ValueError, match="names one mask"):
        collate(samples, pad=0, mask="real")
    with pytest.raises(ValueError, match="names one mask"):
        NestedBatch.collator(pad={"a": 0, "b": Pad(required=False)}, mask="real")
    assert list(collate(samples, pad={"a": Pad(mask="real"), "b": 0})) == ["a", "b", "real"]
    assert list(collate(samples, pad=0, mask=True)) == ["a", "b", "a_mask", "b_mask"]


def test_cat_pads_beside_all_else():
    first = NestedBatch(
        x=torch.ones(2, 1, requires_grad=True), n=torch.arange(2), s=["a", "b"], c=Const([1])
    )
    second = NestedBatch(x=torch.ones(1, 3), n=torch.arange(1), s=["c"], c=Const([1]))
    empty = NestedBatch(x=torch.ones(0, 9), n=torch.arange(0), s=[], c=Const([1]))
    joined = cat([NestedBatch(), first, empty, second], pad=0)
    assert joined["x"].tolist() == [[1, 0, 0], [1, 0, 0], [1, 1, 1]]
    assert joined.exclude("x") == cat([first.exclude("x"), second.exclude("x")])
    joined["x"].sum().backward()
    assert first["x"].grad.tolist() == [[1], [1]]


def test_cat_never_calls_earlier_padding_real():
    parts = [collate([{"x": [1] * n} for n in ns], pad=0, mask=True) for ns in ((1, 2), (3,))]
    assert cat(parts, pad=0)["x_mask"].sum(1).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="overwrite"):
        cat(parts, pad={"x": Pad(mask=True), "x_mask": 0})


def test_a_tokenizers_own_mask_gets_advice_that_works():
    samples = [{"ids": [1] * n, "attention_mask": [1] * n} for n in (2, 1)]
    pad = {"ids": Pad(0, mask="attention_mask")}
    with pytest.raises(ValueError, match="adding 'attention_mask': 0 to pad"):
        collate(samples, pad=pad)
    batch = collate(samples, pad=pad | {"attention_mask": 0})
    assert batch["attention_mask"].tolist() == [[1, 1], [1, 0]]


def test_constants_that_differ_become_a_column():
    parts = [
        {"x": torch.ones(n), "task": task, "kind": "same", "ret": float(n)}
        for n, task in ((1, "a"), (2, "b"))
    ]
    with pytest.raises(ValueError, match='constants="column"'):
        cat(parts)
    assert cat(parts, constants="column") == NestedBatch(
        x=torch.ones(3), task=list("abb"), kind="same", ret=[1.0, 2.0, 2.0]
    )
    assert NestedBatch.pad_stack(parts, constants="column")["task"] == [["a", None], ["b", "b"]]


def test_a_gap_in_a_padded_entry_is_filled_and_masked_out():
    options = {"pad": {"x": Pad(0, mask=True)}, "fill": {"x": -1}}
    expected = {"x": torch.tensor([[5, 6, 0], [-1, -1, -1], [7, 8, 9]])}
    expected["x_mask"] = expected["x"] > 0
    assert collate([{"x": [5, 6]}, {}, {"x": [7, 8, 9]}], **options) == expected
    for make in (torch.tensor, list):
        parts = [
            NestedBatch(x=make([[5, 6]])),
            NestedBatch(batch_size=1),
            NestedBatch(x=make([[7, 8, 9]])),
        ]
        assert cat(parts, **options) == expected


@pytest.mark.parametrize("rows", [([1], [2]), ([1], [2, 3]), ([], []), ([1], None), (None, None)])
def test_a_declared_type_does_not_depend_on_the_samples(rows):
    samples, options = [{"x": row} for row in rows], {"fill": {"x": 0}, "dtype": {"x": torch.int32}}
    padded = collate(samples, pad={"x": 0}, **options)["x"]
    assert (padded.dtype, padded.ndim) == (torch.int32, 2)
    ragged = collate(samples, as_ragged="x", **options)["x"]
    assert (ragged.values.dtype, ragged.tolist()) == (torch.int32, [row or [] for row in rows])
    assert collate(samples, as_list="x")["x"] == list(rows)


@pytest.mark.parametrize("join", [stack, collate])
def test_dtype_applies_before_any_rounding(join):
    times = [1700000001.25, 1700000002, np.float64(1e300), torch.tensor(3)]
    samples = [{"t": t, "obs": {"v": [0.1, i], "name": "a"}, "y": 1.0} for i, t in enumerate(times)]
    batch = join(samples, dtype={"t": torch.float64, "obs": torch.float64, "y": torch.uint8})
    assert batch["t"].tolist() == [1700000001.25, 1700000002, 1e300, 3]
    assert batch["obs", "v"].tolist() == [[0.1, i] for i in range(4)]
    assert (batch["obs", "name"], batch["y"].dtype) == (["a"] * 4, torch.uint8)
    assert join(batch.rows.__getitems__([1]), dtype={"y": torch.half})["y"].dtype == torch.half
    for value, dtype in (
        (300, torch.uint8),
        (0.5, torch.int64),
        (1e300, torch.float32),
        (1j, float),
    ):
        with pytest.raises((TypeError, ValueError), match=r"'x': in \w+ 1"):
            join([{"x": 0}, {"x": value}], dtype={"x": dtype})
    with pytest.raises(KeyError, match="Did you mean 'obs'"):
        join(samples, dtype={"ob": torch.half})


def test_a_numpy_dtype_gives_an_ndarray_in_a_stack():
    batch = stack([{"x": 1}, {}], fill={"x": 0.5}, dtype={"x": np.float32})
    assert batch == {"x": np.array([1, 0.5], "f4")}


def test_samples_are_not_taken_for_pairs():
    samples = [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
    kept = NestedBatch()
    for make in (NestedBatch, kept.update):
        with pytest.raises(TypeError, match="stack"):
            make(iter(samples))
    with pytest.raises(ValueError, match="has length 3; 2 is required"):
        kept.update([(1, 2, 3)])


def test_unpad_takes_a_mask_of_integers_and_points_to_to_ragged():
    episodes = [NestedBatch(x=torch.ones(n)) for n in (1, 2)]
    padded = NestedBatch.pad_stack(episodes)
    padded["mask"] = padded["mask"].long()
    assert padded.unpad() == episodes
    with pytest.raises(ValueError, match=r"to_ragged\(mask='x_mask'\)"):
        collate(episodes, pad=0, mask=True).unpad("x_mask")


class Image(torch.Tensor):
    """As in torchvision, operations give plain tensors."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Boxes(Image):
    pass


class Tagged(torch.Tensor):
    pass


def boxes(count, canvas, cls=Boxes):
    made = torch.ones(count, 4).as_subclass(cls)
    made.canvas = canvas
    return made


@pytest.mark.parametrize("cls", [Boxes, Tagged])
@pytest.mark.parametrize("join", [stack, collate, NestedBatch.collator(pad=0)])
def test_a_subclass_keeps_its_type_and_attributes(join, cls):
    samples = [
        {"image": torch.ones(2).as_subclass(Image), "boxes": boxes(2, n, cls)} for n in (5, 6)
    ]
    batch = join(samples)
    assert (type(batch["image"]), batch["image"].shape) == (Image, (2, 2))
    assert [(type(b), b.canvas) for b in batch[[1, 0]]["boxes"]] == [(cls, 6), (cls, 5)]


def test_a_subclass_that_must_be_one_tensor_keeps_what_all_agree_on():
    assert collate([{"b": boxes(n, 5)} for n in (1, 2)], pad={"b": 0})["b"].canvas == 5
    assert cat([{"b": boxes(n, 5)} for n in (1, 2)])["b"].canvas == 5
    with pytest.raises(ValueError, match=r"'b'.*attributes"):
        cat([{"b": boxes(n, n)} for n in (1, 2)])
    assert len(cat([{"b": boxes(n, n).as_subclass(torch.Tensor)} for n in (1, 2)])["b"]) == 3
    assert cat([{"b": [boxes(n, n)]} for n in (1, 2)])["b"][1].canvas == 2


@dataclasses.dataclass
class Span:
    start: int
    stop: int


def test_torchs_collate_map_is_honoured(monkeypatch):
    def lengths(spans, *, collate_fn_map):
        return torch.tensor([span.stop - span.start for span in spans])

    monkeypatch.setitem(default_collate_fn_map, Span, lengths)
    samples = [{"a": {"span": Span(1, n)}} for n in (2, 5)]
    expected = default_collate(samples)
    assert collate(samples) == default_collate([NestedBatch(s) for s in samples]) == expected
    assert collate(samples, as_list="a.span")["a", "span"] == [Span(1, 2), Span(1, 5)]


def test_a_minibatch_of_rows_passes_for_a_list():
    loader = DataLoader(NestedBatch(x=torch.arange(2)).rows, 2, collate_fn=lambda rows: rows)
    (rows,) = loader
    assert isinstance(rows, list)
    assert [int(row["x"]) for row in [*rows, *rows[::-1]]] == [0, 1, 1, 0]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[1:3],
        lambda x: x[::2],
        lambda x: x[:0],
        lambda x: x[2],
        lambda x: x[[3, 0, 3]],
        lambda x: x[torch.arange(4) > 1],
        lambda x: x[None],
        lambda x: x.split(3)[1],
        lambda x: x.unbind()[1],
        lambda x: x.unflatten(0, (2, 2)).transpose(0, 1)[:, 1],
    ],
)
def test_sparse_leaves_follow_their_rows(operation, layout):
    dense = torch.arange(12.0).view(4, 3) % 5
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        batch = NestedBatch(x=dense.clone(), a={"s": dense.to_sparse(layout=layout)})
        result = operation(batch)
    assert torch.equal(result["a", "s"].to_dense(), operation(dense))


def test_a_slice_with_a_sparse_leaf_never_writes_to_its_source():
    batch = NestedBatch(x=torch.zeros(3), s=torch.eye(3).to_sparse())
    for _ in range(2):  # the second takes the quick path
        batch[1:].at[0]["x"] = 1.0
    assert not batch["x"].any()


@pytest.mark.parametrize("join", [stack, collate])
def test_large_ids_stay_exact(join):
    assert join([{"t": 2**53 + 1}, {"t": 2.0}], dtype={"t": torch.int64})["t"].tolist() == [
        2**53 + 1,
        2,
    ]
    assert join([{"t": [[2**63 + 5, 1.0]]}], dtype={"t": np.uint64})["t"].tolist() == [
        [[2**63 + 5, 1]]
    ]


def test_fill_and_dtype_take_dotted_paths_and_keys_that_never_come():
    batch = stack([{"i": {"x": 1}}, {"i": {}}], fill={"i.x": 0}, dtype={"i.x": torch.half})
    assert batch == {"i": {"x": torch.tensor([1, 0], dtype=torch.half)}}
    assert not stack([{"i": {}}], fill={"i": 0}, dtype={("i", "x"): float})["i"]


def test_a_lone_number_is_always_a_column():
    part = {"x": torch.ones(2), "loss": 0.5}
    assert cat([part], constants="column")["loss"] == [0.5, 0.5]
    assert cat([part, {"x": torch.ones(1)}], constants="column", fill={"loss": 0.0})["loss"] == [
        0.5,
        0.5,
        0,
    ]


def test_an_option_of_pad_that_is_given_to_to_padded_names_pad():
    batch = NestedBatch(ids=Ragged([[1], [2, 3]]))
    with pytest.raises(TypeError, match=r"pass Pad\(length=\.\.\.\) in place of the pad value"):
        batch.to_padded(0, length=3)
    assert batch.to_padded(Pad(length=3))["ids"].tolist() == [[1, 0, 0], [2, 3, 0]]


def test_a_padded_cat_of_no_rows_keeps_their_shape():
    empty = NestedBatch(x=torch.zeros(0, 3, 2, dtype=torch.int8))
    joined = NestedBatch.cat([empty, empty], pad={"x": Pad(dim=0)}, mask=True)
    assert (joined["x"].shape, joined["x"].dtype) == ((0, 3, 2), torch.int8)
    assert joined["x_mask"].shape == (0, 3)
