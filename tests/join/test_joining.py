from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import Const, NestedBatch

from ..support.oracle import (
    Box,
    Pair,
    arrays_of,
    assert_rows,
    assert_same,
    everything,
    make,
    numbers,
    recipes,
    shapes,
    shares_memory,
)

stack, cat = NestedBatch.stack, NestedBatch.cat


@given(recipes(), shapes(min_dims=0), st.integers(1, 3), st.data())
def test_stack(recipe, shape, count, data):
    dim = data.draw(st.integers(-len(shape) - 1, len(shape)))
    parts = [numbers(*shape, start=64 * i) for i in range(count)]
    assert_rows(stack((make(recipe, p) for p in parts), dim), recipe, torch.stack(parts, dim))


@given(recipes(), shapes(), st.data())
def test_cat(recipe, shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    sizes = data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=3))
    parts = [numbers(*shape[:dim], n, *shape[dim + 1 :], start=64 * i) for i, n in enumerate(sizes)]
    joined = cat([make(recipe, part) for part in parts], dim - len(shape))
    assert_rows(joined, recipe, torch.cat(parts, dim))


@given(recipes(), shapes(), st.integers(1, 5), st.data())
def test_unbind_split_chunk(recipe, shape, size, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    ids = numbers(*shape)
    batch = make(recipe, ids)
    sizes = [shape[dim] // 2, 0, shape[dim] - shape[dim] // 2]
    for name, args in [("unbind", ()), ("split", (size,)), ("split", (sizes,)), ("chunk", (size,))]:
        parts = getattr(batch, name)(*args, dim)
        for part, expected in zip(parts, getattr(ids, name)(*args, dim), strict=True):
            assert_rows(part, recipe, expected)
    assert cat(batch.split(size, dim), dim) == batch
    if shape[dim]:
        assert_rows(stack(batch.unbind(dim), dim), recipe, ids)


def test_joins_share_nothing_with_their_items():
    batch = everything(2, 2)
    for joined in (stack([batch])[0], cat([batch])):
        assert not any(map(shares_memory, arrays_of(joined), arrays_of(batch)))
        assert joined["names"][0] is not batch["names"][0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2], torch.tensor([1, 2])),
        ([True, False], torch.tensor([True, False])),
        ([True, 2], torch.tensor([1, 2])),
        ([1, 2.5], torch.tensor([1, 2.5])),
        ([1, 2j], torch.tensor([1, 2j])),
        ([2**53 + 1, 0], torch.tensor([2**53 + 1, 0])),
        ([np.float32(1), np.float32(2)], np.array([1, 2], np.float32)),
        ([np.int64(1), np.float32(2)], np.array([1, 2], np.float32)),
        ([np.float64(0.1), 2], torch.tensor([0.1, 2], dtype=torch.float64)),
        ([np.uint8(1), 300], torch.tensor([1, 300])),
        ([torch.tensor(1, dtype=torch.uint8), 300], torch.tensor([1, 300])),
        ([torch.tensor(1), 0.5], torch.tensor([1, 0.5])),
        ([np.array(1.0), np.float64(2)], np.array([1.0, 2.0])),
        ([np.zeros(1, "f4"), torch.ones(1)], torch.tensor([[0.0], [1.0]])),
        ([torch.zeros(1), torch.ones(1).double()], torch.tensor([[0.0], [1.0]]).double()),
        ([np.array(["a"]), np.array(["bcd"])], np.array([["a"], ["bcd"]])),
        ([np.datetime64(1, "D")] * 2, np.array([1, 1], "M8[D]")),
        (["p", "p"], ["p", "p"]),
        ([1, "a"], [1, "a"]),
        ([[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        ([None, None], None),
        ([None, 1], [None, 1]),
        ([torch.ones(1), None], [torch.ones(1), None]),
        ([Const([1]), Const([1])], [1]),
        ([(1, "a"), (2, "b")], (torch.tensor([1, 2]), ["a", "b"])),
    ],
    ids=str,
)
def test_what_samples_stack_to(values, expected):
    assert_same(stack({"x": value} for value in values)["x"], expected)
    assert_same(stack(NestedBatch(x=value, batch_size=()) for value in values)["x"], expected)


def test_floats_follow_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(stack([{"x": 0.1}])["x"], torch.tensor([0.1]))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("values", "error", "text"),
    [
        ([torch.zeros(2), torch.zeros(3)], ValueError, r"item 0.*\(2,\).*item 1.*\(3,\).*collate"),
        ([np.zeros(1), np.zeros(())], ValueError, "equal shapes"),
        ([torch.zeros(2), 1.0], ValueError, "equal shapes"),
        ([torch.zeros(1), torch.zeros(1).long()], TypeError, "float32.*item 1.*int64"),
        ([torch.zeros(1).long(), torch.zeros(1)], TypeError, "one kind"),
        ([np.zeros(1, int), np.zeros(1)], TypeError, "one kind"),
        ([np.zeros(1, "u8"), np.zeros(1, "i8")], TypeError, "one kind"),
        ([np.array([1]), np.array(["a"])], TypeError, "one kind"),
        ([torch.zeros(1), torch.zeros(1, device="meta")], ValueError, "item 1 is on meta"),
        ([torch.zeros(1), "a"], TypeError, "item 1 has the str 'a'"),
        ([{"a": 1}, 1], TypeError, "one kind"),
        ([(1,), (1, 2)], ValueError, "tuple of 1.*tuple of 2"),
        ([Pair(1, 2), (1, 2)], ValueError, "Pair of 2.*tuple of 2"),
        ([{"0": 1}, (1,)], ValueError, "one structure"),
        ([Const(1), Const(2)], ValueError, r"constant 1.*constant 2.*batch_size=\(\)"),
        ([1, 2**70], ValueError, "does not fit"),
    ],
    ids=str,
)
def test_what_cannot_be_stacked(values, error, text):
    with pytest.raises(error, match=r"'sub\.x'.*" + text):
        stack({"sub": {"x": value}} for value in values)


def test_kinds_of_sample():
    expected = NestedBatch(left=torch.tensor([1, 3]), right=["a", "b"])
    assert stack([Pair(1, "a"), Pair(3, "b")]) == expected
    assert stack([(1, "a"), (3, "b")], names=["left", "right"]) == expected
    assert stack([expected[0], OrderedDict(right="b", left=3)]) == expected
    assert stack([Box(1, "a"), Box(3, "b")]).rename({"low": "left", "high": "right"}) == expected
    assert stack([expected, expected.to_dict()]).batch_size == (2, 2)
    assert stack([{("a", "b"): 1}, {"a": {"b": 2}}])["a", "b"].tolist() == [1, 2]


def test_a_nested_batch_keeps_extra_dimensions_only_if_all_items_have_them():
    level = {"x": torch.zeros(3), "names": list("abc")}
    deep, flat = (NestedBatch(sub=sub, batch_size=()) for sub in (NestedBatch(level), level))
    assert stack([deep, deep])["sub"].batch_size == (2, 3)
    assert stack([deep, flat]) == stack([flat, deep]) == stack([flat, flat])


def test_list_as_tuple():
    joined = stack([{"x": [1, "a"]}, {"x": [2, "b"]}], list_as_tuple=True)
    assert_same(joined["x"], (torch.tensor([1, 2]), ["a", "b"]))


def test_key_modes():
    items = [{"a": 1, "sub": {"x": 1}}, {"a": 2, "b": 5, "sub": {"x": 2, "y": "s"}}]
    with pytest.raises(ValueError, match="'b': item 1 has this key but item 0 does not"):
        stack(items)
    with pytest.raises(KeyError, match=r"'sub\.y'"):
        stack([{"sub": item["sub"]} for item in items])
    assert [path for path, _ in stack(items, key_mode="intersect").leaves()] == [
        ("a",),
        ("sub", "x"),
    ]
    union = stack(items, key_mode="union")
    assert (union["b"], union["sub", "y"]) == ([None, 5], [None, "s"])
    lazy = defaultdict(int, a=1, c=2)
    with pytest.raises(ValueError, match="'b'"):
        stack([{"a": 1, "b": 2}, lazy])
    assert "b" not in lazy


def test_cat_keeps_rows_of_unlike_kinds_in_a_list():
    full = NestedBatch(x=torch.arange(2), sub={"y": torch.arange(2)})
    joined = cat([full, NestedBatch(x=[torch.zeros(3)])], key_mode="union")
    assert_same(joined["x"], [torch.tensor(0), torch.tensor(1), torch.zeros(3)])
    assert joined["sub"] == [full["sub"][0], full["sub"][1], None]
    assert stack(joined.unbind()) == joined


def test_cat_of_constants():
    def audio(rate):
        return NestedBatch(x=torch.zeros(2), rate=rate, batch_size=2)

    assert cat([NestedBatch(), audio(8), audio(8)])["rate"] == 8
    assert cat([audio(8), audio([1, 2])])["rate"] == [8, 8, 1, 2]
    with pytest.raises(ValueError, match=r"'rate'.*8.*16"):
        cat([audio(8), audio(16)])


def test_masked_arrays_keep_their_masks():
    batch = NestedBatch(x=np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]))
    assert stack(batch.unbind()) == cat(batch.split(1)) == batch.clone()
    assert batch != NestedBatch(x=batch["x"].data)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: stack([]), ValueError, "no items"),
        (lambda: stack(everything(2)), TypeError, "batch.rows"),
        (lambda: stack([(1, 2)]), TypeError, "item 0.*names="),
        (lambda: stack([(1, 2)], names=["a"]), ValueError, "item 0 has 2"),
        (lambda: stack([{"a": 1}], key_mode="all"), ValueError, "key_mode must be one of"),
        (lambda: stack([{"a": 1}], 1), IndexError, "dim 1"),
        (lambda: stack([{1: 1}]), TypeError, "string"),
        (lambda: stack([everything(2), everything(3)]), ValueError, r"item 1 has \(3,\)"),
        (lambda: cat([everything(2, 2), everything(2, 3)]), ValueError, "only in dimension 0"),
        (lambda: cat([{"x": torch.zeros(2, 3)}, {"x": torch.zeros(1)}]), ValueError, "'x'"),
        (lambda: cat([{"x": torch.zeros(2)}, {"x": torch.arange(2)}]), TypeError, "'x'"),
        (lambda: everything(3).split([1, 1]), ValueError, "add up to the 3 rows"),
        (lambda: everything(3).split(0), ValueError, "positive"),
        (lambda: everything(3).chunk(0), ValueError, "positive"),
        (lambda: everything(3).unbind(1), IndexError, "dim 1"),
    ],
)
def test_bad_calls(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize(
    ("values", "fill", "expected"),
    [
        ([torch.ones(2).double(), None], 0, torch.tensor([[1.0, 1], [0, 0]]).double()),
        ([None, np.ones(1, "i1")], -1, np.array([[-1], [1]], "i1")),
        ([np.float32(1), None], 0, np.array([1, 0], "f4")),
        ([True, None], False, torch.tensor([True, False])),
        ([None, None], 0.5, torch.tensor([0.5, 0.5])),
        (["a", None], "", ["a", ""]),
        ([torch.ones(1), None], torch.zeros(1), torch.tensor([[1.0], [0]])),
        ([(1, "a"), None], 0, (torch.tensor([1, 0]), ["a", None])),
    ],
    ids=str,
)
def test_fill(values, fill, expected):
    with_none = [{"sub": {"x": value}} for value in values]
    lacking = [{} if value is None else {"sub": {"x": value}} for value in values]
    for items in (with_none, lacking):
        assert_same(stack(items, fill={("sub", "x"): fill})["sub", "x"], expected)


def test_fill_in_cat_and_what_it_does_not_cover():
    full = NestedBatch(a=torch.ones(1), info={"n": np.ones((1, 2), int), "name": ["a"]})
    joined = cat([full, NestedBatch(a=torch.ones(2))], fill={"info": -1, ("info", "name"): "?"})
    assert joined["info", "n"].tolist() == [[1, 1], [-1, -1], [-1, -1]]
    assert joined["info", "name"] == ["a", "?", "?"]
    with pytest.raises(ValueError, match=r"'info\.name'.*item 1 does not"):
        cat([full, NestedBatch(a=torch.ones(2))], fill={("info", "n"): 0})
    with pytest.raises(ValueError, match=r"'n'.*cannot hold.*0\.5"):
        stack([{"n": 1}, {}], fill={"n": 0.5})
    with pytest.raises(TypeError, match="by key"):
        stack([{"n": 1}], fill=0)


def test_a_list_as_a_fill_value():
    samples = [{"ids": [1, 2]}, {}, {}]
    padded = NestedBatch.collate(samples, fill={"ids": []}, pad={"ids": 0}, mask=True)
    assert padded["ids_mask"].sum(1).tolist() == [2, 0, 0]
    _, first, second = stack(samples, fill={"ids": []})["ids"]
    assert first == second == [] and first is not second
