"""Padding options that are ambiguous or mistaken raise at once, and the suggested fixes work."""

import pickle
import re

import numpy as np
import pytest
import torch
from torch import ones

from tdict import NestedBatch, Pad, Ragged

collate, cat = NestedBatch.collate, NestedBatch.cat


def by_collate(rows, **options):
    return collate([{"x": row} for row in rows], **options)


def by_lists(rows, **options):
    return by_collate([row.tolist() for row in rows], **options)


def by_cat(rows, **options):
    return cat([{"x": row[None]} for row in rows], **options)


def by_to_padded(rows, **options):
    return NestedBatch(x=rows).to_padded(**options)


def by_loader(rows, **options):
    return collate(NestedBatch(x=rows).rows.__getitems__(list(range(len(rows)))), **options)


PADDERS = pytest.mark.parametrize("padder", [by_collate, by_lists, by_cat, by_to_padded, by_loader])


@PADDERS
@pytest.mark.parametrize("shapes", [[(2, 5), (2, 5)], [(2, 5), (2, 9)], [(3, 5), (2, 5)], [(2, 5)]])
@pytest.mark.parametrize(
    "options",
    [
        {"pad": 0, "mask": True},
        {"pad": {"x": 0}, "pad_to_multiple_of": 8},
        {"pad": {"x": Pad(length=2, truncate="right")}},
        {"pad": Pad(multiple_of=8)},
    ],
)
def test_samples_of_several_dimensions_need_dim_whatever_their_sizes(padder, shapes, options):
    with pytest.raises(ValueError, match=r"'x'.*needs dim"):
        padder([ones(shape) for shape in shapes], **options)


@PADDERS
@pytest.mark.parametrize(
    ("shape", "layout", "meant"),
    [
        ((2, 4), "a sequence", (40, 4)),
        ((2, 30), "(channels, time)", (2, 40)),
        ((3, 30, 20), "(channels, height, width)", (3, 40, 40)),
        ((30, 20, 3), "(height, width, channels)", (40, 40, 3)),
    ],
)
def test_the_error_gives_the_dim_of_each_layout(padder, shape, layout, meant):
    rows = [ones(shape)] * 2
    with pytest.raises(ValueError, match="needs dim") as caught:
        padder(rows, pad={"x": Pad(length=40)})
    dim = eval(re.search(rf"dim=(\([^()]*\)|-?\d) for {re.escape(layout)}", str(caught.value))[1])
    assert padder(rows, pad={"x": Pad(length=40, dim=dim)})["x"].shape[1:] == meant


@PADDERS
def test_the_error_for_another_dimension_gives_a_pad_that_works(padder):
    rows = [ones(3, 4, 5), ones(3, 6, 2)]
    with pytest.raises(ValueError, match="only dim") as caught:
        padder(rows, pad={"x": Pad(dim=-2)})
    pad = eval(re.search(r"Pad\(.*\)", str(caught.value))[0])
    assert padder(rows, pad={"x": pad}, mask=True)["x_mask"].sum((1, 2)).tolist() == [20, 12]


def test_a_dense_entry_needs_dim_and_ragged_rows_do_not():
    pad = {"x": Pad(length=2, truncate="left", mask=True)}
    with pytest.raises(ValueError, match="needs dim"):
        by_to_padded(ones(2, 3, 5), pad=pad)
    assert by_to_padded(Ragged(ones(2, 3, 5)), pad=pad)["x"].shape == (2, 2, 5)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"pad": True}, TypeError, "pad=0"),
        ({"pad": {...: np.False_}}, TypeError, "pad=0"),
        ({"pad": 0, "mask": -100}, TypeError, "pad={key: -100}"),
        ({"pad_side": "left"}, ValueError, "without pad="),
        ({"pad_side": "right"}, ValueError, "without pad="),
        ({"pad": {"x": 0}, "pad_to_multiple_of": True}, TypeError, "Pass an int"),
    ],
)
def test_a_mistaken_option_raises_before_there_is_data(options, error, text):
    with pytest.raises(error, match=re.escape(text)):
        NestedBatch.collator(**options)


@pytest.mark.parametrize("name", ["dim", "length", "multiple_of"])
@pytest.mark.parametrize("flag", [True, (True,)])
def test_a_flag_is_no_size(name, flag):
    with pytest.raises(TypeError, match=f"{name} takes a number"):
        Pad(**{name: flag})


@PADDERS
def test_a_flag_pads_only_booleans(padder):
    with pytest.raises(TypeError, match=r"'x'.*only booleans"):
        padder([torch.tensor([1])], pad={"x": False})
    rows = [torch.tensor([False]), torch.tensor([False, False])]
    assert padder(rows, pad={"x": True})["x"].tolist() == [[False, True], [False, False]]


def test_a_multiple_needs_a_choice_for_the_other_keys():
    with pytest.raises(ValueError, match="Say what") as caught:
        NestedBatch.collator(pad={"labels": -100, ...: 0}, pad_to_multiple_of=8)
    rounds, keeps = map(eval, re.findall(r"Pad\(.*?\)", str(caught.value)))
    for others, width in ((rounds, 8), (keeps, 3)):
        pad = {"labels": -100, ...: others}
        batch = collate([{"ids": ones(3), "labels": ones(3)}], pad=pad, pad_to_multiple_of=8)
        assert (batch["ids"].shape[1], batch["labels"].shape[1]) == (width, 8)


def test_to_ragged_drops_the_mask_that_it_used():
    ids = torch.tensor([[7, 0, 0], [4, 5, 6]])
    batch = NestedBatch(text={"ids": ids, "m": ids > 0}, n=ones(2))
    for keys in ([], [("text", "ids")]):
        ragged = batch.to_ragged(*keys, mask=("text", "m"))
        assert list(ragged["text"]) == ["ids"]
        again = ragged.to_padded(Pad(side="left", mask="m"))["text"]
        assert again["m"].tolist() == (again["ids"] > 0).tolist() == [[0, 0, 1], [1, 1, 1]]
    assert list(batch["text"]) == ["ids", "m"]
    assert batch["text"].to_ragged("ids", "m", mask="m")["m"].lengths.tolist() == [1, 3]
    assert list(NestedBatch(m=ids > 0, n=ones(2)).to_ragged(mask="m")) == ["m", "n"]


def test_a_dense_entry_is_balanced_once_it_is_ragged():
    ids = torch.tensor([[1, 0, 0], [2, 2, 2], [3, 3, 0]])
    batch = NestedBatch(ids=ids, m=ids > 0)
    with pytest.raises(TypeError, match=r"'ids'.*to_ragged"):
        batch.balance_rows(2, by="ids")
    parts = batch.to_ragged(mask="m").balance_rows(2, by="ids")
    assert [part.tolist() for part in parts] == [[1], [0, 2]]


# `[Pad(9), Pad(9, dim=0, side="right")]`, as version 0.3 pickled it.
PICKLED_BY_0_3 = (
    b"\x80\x02]q\x00(ctdict\nPad\nq\x01)\x81q\x02}q\x03(X\x05\x00\x00\x00"
    b"valueq\x04K\tX\x03\x00\x00\x00dimq\x05c__builtin__\n"
    b"long\nq\x06K\x00\x85q\x07Rq\x08X\x04\x00\x00\x00sideq\tc__bui"
    b"ltin__\nunicode\nq\nX\x05\x00\x00\x00rightq\x0b\x85q\x0c"
    b"Rq\rX\x06\x00\x00\x00lengthq\x0eNX\x0b\x00\x00\x00multiple_o"
    b"fq\x0fNX\x08\x00\x00\x00truncateq\x10NX\x04\x00\x00\x00maskq\x11\x89"
    b"X\x08\x00\x00\x00requiredq\x12\x88X\x11\x00\x00\x00_follows_pa"
    b"d_sideq\x13\x88X\x0c\x00\x00\x00_assumes_dimq\x14\x88ubh"
    b"\x01)\x81q\x15}q\x16(h\x04K\th\x05K\x00h\th\x0bh\x0eNh\x0fNh\x10Nh\x11"
    b"\x89h\x12\x88ube."
)


def test_a_pad_of_0_3_keeps_what_was_left_out():
    assert pickle.loads(PICKLED_BY_0_3) == [Pad(9), Pad(9, dim=0, side="right")]
