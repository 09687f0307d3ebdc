import enum

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import Const, NestedBatch

from ..support.oracle import (
    EVERYTHING,
    WRITABLE,
    Pair,
    assert_rows,
    assert_same,
    everything,
    indices,
    make,
    numbers,
    recipes,
    shapes,
)


def after_writing(ids, selected, new):
    result = ids.clone()
    for place, number in zip(selected.flatten().tolist(), new.flatten().tolist(), strict=True):
        result.view(-1)[place] = number  # the last of any duplicates wins
    return result


@given(recipes(WRITABLE), shapes(), st.booleans(), st.data())
def test_any_index_writes_the_rows_that_a_tensor_would(recipe, shape, one_sample, data):
    index, on_numbers = data.draw(indices(shape))
    ids = numbers(*shape)
    selected = on_numbers(ids)
    new = torch.tensor(100) if one_sample else numbers(*selected.shape, start=100)
    expected = after_writing(ids, selected, new.expand(selected.shape))
    batch = make(recipe, ids)
    assert_rows(batch.with_rows(index, make(recipe, new)), recipe, expected)
    assert_rows(batch, recipe, ids)
    batch[index] = make(recipe, new)
    assert_rows(batch, recipe, expected)


@given(shapes(), st.data())
def test_at_reads_and_writes_each_entry_for_any_index(shape, data):
    index, on_numbers = data.draw(indices(shape))
    ids = numbers(*shape)
    selected = on_numbers(ids)
    new = numbers(*selected.shape, start=100)
    batch, source = everything(*shape), make(EVERYTHING, new)
    proxy = batch.at[index]
    for path, value in batch[index].leaves():
        assert_same(proxy[path], value)
        proxy[path] = source[path]
    assert_rows(batch, EVERYTHING, after_writing(ids, selected, new))


def test_writing_from_plain_values():
    batch = NestedBatch(
        x=torch.zeros(3, 2), n=np.zeros(3, np.int8), r=torch.zeros(3), words=[[], [], []], k="const"
    )
    batch[0] = {"x": [1, 2], "n": 3, "r": np.float64(4), "words": ["a"]}
    batch[1:] = {"x": np.ones(2), "n": True, "r": 5.0, "words": ["b", "c"], "k": "const"}
    assert batch["x"].tolist() == [[1, 2], [1, 1], [1, 1]]
    assert (batch["n"].tolist(), batch["r"].tolist()) == ([3, 1, 1], [4, 5, 5])
    assert batch["words"] == [["a"], ["b", "c"], ["b", "c"]]
    batch[1:] = {"x": np.ones((2, 2)), "n": [7, 8], "r": [0, 1], "words": ["b", "c"]}
    assert batch["words"] == [["a"], "b", "c"]


def test_a_sample_of_only_lists_fills_each_row_with_its_list():
    batch = NestedBatch(words=[["a", "b"], [], []])
    batch[1:] = batch[0]
    assert batch["words"] == [["a", "b"]] * 3


def test_an_array_may_fill_the_rows_of_a_ragged_column():
    batch = NestedBatch(boxes=[torch.ones(1), torch.ones(2)])
    batch.extend(NestedBatch(boxes=torch.zeros(2, 3)))
    assert [len(boxes) for boxes in batch["boxes"]] == [1, 2, 3, 3]
    with pytest.raises(ValueError, match="'boxes'"):
        batch.at[:2].boxes = torch.zeros(3)


def buffer():
    return NestedBatch(
        first=torch.zeros(4),
        names=list("abcd"),
        obs={"pos": torch.zeros(4, 3)},
        action=torch.zeros(4, dtype=torch.int64),
        byte=torch.zeros(4, dtype=torch.uint8),
        flag=np.zeros(4, bool),
        text=np.array(["ab"] * 4),
        day=np.zeros(4, "M8[D]"),
        rate=8,
        batch_size=4,
    )


GOOD = {
    "first": 1.0,
    "names": "z",
    "obs": {"pos": torch.ones(3)},
    "action": 1,
    "byte": 1,
    "flag": True,
    "text": "z",
    "day": np.datetime64("2020-01-01"),
}


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"actoin": 1}, KeyError, "'actoin'.*Did you mean 'action'"),
        ({"obs": {}}, KeyError, r"'obs\.pos'.*lacks.*update"),
        ({"obs": torch.ones(3)}, TypeError, "'obs'.*mapping"),
        ({"obs": {"pos": torch.ones(2)}}, ValueError, r"'obs\.pos'.*3,?\).*got \(2,\)"),
        ({"obs": {"pos": torch.ones(1)}}, ValueError, r"'obs\.pos'"),
        ({"obs": {"pos": 1.0}}, ValueError, r"'obs\.pos'"),
        ({"obs": {"pos": torch.ones(3, device="meta")}}, (ValueError, RuntimeError), r"'obs\.pos'"),
        ({"action": 0.7}, TypeError, "'action'.*int64.*0.7"),
        ({"action": torch.tensor(1.0)}, TypeError, "'action'"),
        ({"action": "1"}, TypeError, "'action'"),
        ({"action": None}, TypeError, "'action'"),
        ({"action": 2**63}, ValueError, "does not fit"),
        ({"byte": 256}, ValueError, "'byte'.*256 does not fit.*0 to 255"),
        ({"byte": torch.tensor(-1)}, ValueError, "-1 does not fit"),
        ({"flag": 2}, ValueError, "'flag'"),
        ({"first": 1j}, TypeError, "'first'"),
        ({"text": "abc"}, ValueError, "'text'.*'abc' does not fit"),
        ({"text": 1}, TypeError, "'text'"),
        ({"day": np.datetime64("2020-01-01T12")}, ValueError, "'day'.*cut short"),
        ({"rate": 16}, ValueError, "'rate'.*8.*16"),
    ],
)
@pytest.mark.parametrize("index", [0, slice(2), [1, 3]], ids=str)
def test_a_refused_write_changes_nothing(change, error, text, index):
    batch = buffer()
    with pytest.raises(error, match=text):
        batch[index] = GOOD | change
    assert batch == buffer()
    batch[index] = GOOD
    assert batch != buffer()


def test_a_batch_is_never_broadcast_across_rows():
    batch = NestedBatch(x=torch.zeros(4, 3))
    for value in (NestedBatch(x=torch.ones(1, 3)), NestedBatch(x=torch.ones(3))):
        with pytest.raises(ValueError, match="batch_size=\\(\\)"):
            batch[:2] = value


def read_only():
    array = np.zeros(2)
    array.flags.writeable = False
    return array


def inference():
    with torch.inference_mode():
        return torch.zeros(2)


@pytest.mark.parametrize(
    "leaf",
    [
        read_only(),
        torch.zeros(1).expand(2),
        torch.nn.Parameter(torch.zeros(2)),
        torch.zeros(3, requires_grad=True)[1:],
        inference(),
    ],
)
def test_leaves_that_cannot_be_written_are_found_first(leaf):
    batch = NestedBatch(a=torch.zeros(2), b=leaf)
    with pytest.raises(ValueError, match=r"'b'.*cannot write in place.*clone"):
        batch[0] = {"a": 1.0, "b": 1.0}
    with pytest.raises(ValueError, match="cannot write in place"):
        batch += 1
    assert not batch["a"].any()


@pytest.mark.parametrize("size", [1, 20_000])
@pytest.mark.parametrize(
    "convert", [torch.clone, lambda x: x.numpy(), lambda x: torch.from_numpy(x.numpy())]
)
def test_values_that_overlap_the_batch(size, convert):
    a, b = numbers(3, 1).repeat(1, size), numbers(3, 1, start=10).repeat(1, size)
    batch = NestedBatch(a=convert(a), b=convert(b), names=list("xyz"))
    batch[1:] = batch[:-1]
    assert (batch["a"][:, -1].tolist(), batch["names"]) == ([0, 0, 1], list("xxy"))
    batch[2] = {"a": batch["b"][2], "b": batch["a"][2], "names": "y"}
    assert (batch["a"][2, -1], batch["b"][2, -1]) == (11, 1)


def test_gathered_rows_do_not_alias():
    batch = everything(2, 2)
    gathered = batch[[1, 1]]
    gathered[0] = everything(2, start=50)
    assert_rows(gathered, EVERYTHING, torch.tensor([[50, 51], [2, 3]]))
    assert_rows(batch, EVERYTHING, numbers(2, 2))


def test_lists_that_alias_their_rows_are_not_written_to():
    batch = NestedBatch(names=[[None] * 2] * 2, batch_size=(2, 2))
    with pytest.raises(ValueError, match="one and the same list"):
        batch[0, 0] = {"names": "a"}
    fresh = batch.clone()
    fresh[0, 0] = {"names": "a"}
    assert fresh["names"] == [["a", None], [None, None]]


DERIVED = {
    "slice": lambda b: b[1:],
    "everything": lambda b: b[...],
    "split": lambda b: b.split(2)[1],
    "reshape": lambda b: b.flatten(),
    "transpose": lambda b: b.transpose(0, -1),
    "copy": lambda b: b.copy(),
    "copy of a slice": lambda b: b[1:].copy(),
    "select": lambda b: b.select(*b),
    "detach": lambda b: b.detach(),
    "cpu": lambda b: b.cpu(),
    "numpy": lambda b: b.numpy(),
    "doubled": lambda b: b * 2,
    "mapped": lambda b: b.apply(torch.clone),
    "packed": lambda b: b.pack(),
    "gathered": lambda b: b[[0, 1]],
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
@pytest.mark.parametrize("shape", [(4,), (4, 2)])
def test_a_write_to_a_derived_batch_reaches_all_of_the_parent_or_none(derive, shape):
    recipe = {"int64": "int64", "sub": {"names": "names", "text": "text"}}
    parent = make(recipe, numbers(*shape))
    derive(parent)[0] = make(recipe, torch.tensor(99))
    assert_rows(parent, recipe, parent["int64"])


def test_a_write_through_a_view_of_arrays_reaches_the_parent():
    batch = NestedBatch(x=torch.zeros(4), text=np.array(list("abcd")))
    batch[2:4][0] = {"x": 1.0, "text": "z"}
    assert batch[2] == {"x": torch.tensor(1.0), "text": "z"}


def test_with_rows_copies_only_what_it_writes():
    batch = buffer()
    result = batch.with_rows(1, {"obs": {"pos": torch.ones(3)}, "names": "z"})
    assert result["first"] is batch["first"]
    assert (result["obs", "pos"].sum(), result["names"]) == (3, list("azcd"))
    assert batch == buffer()


def test_at():
    batch = buffer()
    batch["pair"] = Pair(torch.zeros(4), (list("abcd"),))
    row = batch.at[3]
    row["obs"]["pos"] = [1, 2, 3]
    row.obs.pos += 1
    row["pair"].left = 5
    row["pair"][-1][0] = "z"
    row.update({"action": 7}, names="y")
    batch.at[torch.tensor([True, True, False, False])].first = 0.5
    batch.at[:2]["names"] = Const(["q"])
    assert batch[3]["obs", "pos"].tolist() == [2, 3, 4]
    assert batch[3]["pair"] == (5, ("z",))
    assert (batch["action"][3], batch["first"].tolist()) == (7, [0.5, 0.5, 0, 0])
    assert batch["names"] == [["q"], ["q"], "c", "y"]
    batch[2] = row
    assert batch[2] == batch[3]
    batch["first"] = torch.arange(4.0)
    assert row["first"] == 3


def test_at_refuses_what_a_row_write_refuses():
    batch = buffer()
    with pytest.raises(KeyError, match="Did you mean 'action'"):
        batch.at[0]["acton"] = 1
    with pytest.raises(KeyError, match=r"obs\.nope"):
        batch.at[0]["obs"]["nope"]
    with pytest.raises(AttributeError, match="nope"):
        _ = batch.at[0].nope
    with pytest.raises(TypeError, match="'action'"):
        batch.at[0].update(first=1.0, action=0.5)
    with pytest.raises(ValueError, match=r"'obs\.pos'"):
        batch.at[0].obs.pos = torch.ones(2)
    with pytest.raises(ValueError, match=r"'names'.*list of 2"):
        batch.at[:2].names = ["a"]
    with pytest.raises(IndexError, match="out of range"):
        batch.at[4]["first"]
    with pytest.raises(TypeError, match="rows"):
        list(batch.at)
    assert batch == buffer()


def test_a_string_enum_is_written_as_its_value():
    split = enum.Enum("Split", {"TRAIN": "train"}, type=str)
    batch = NestedBatch(c=np.zeros(3, "U16"))
    batch[0], batch[1:] = {"c": split.TRAIN}, {"c": [split.TRAIN, "x"]}
    assert batch["c"].tolist() == ["train", "train", "x"]


def test_the_times_of_pandas_are_written_whole():
    pd = pytest.importorskip("pandas")
    row = {"at": pd.Timestamp("2020-01-01 00:00:00.123456789"), "took": pd.Timedelta(1500)}
    batch = NestedBatch(at=np.zeros(2, "M8[ns]"), took=np.zeros(2, "m8[ns]"))
    batch[0], batch[1] = row, dict.fromkeys(row, pd.NaT)
    assert all(batch[key][0] == row[key].asm8 and np.isnat(batch[key][1]) for key in row)
    with pytest.raises(ValueError, match="cut short"):
        NestedBatch(at=np.zeros(1, "M8[us]"))[0] = {"at": row["at"]}


def test_another_librarys_warning_names_the_key_when_it_is_an_error():
    with pytest.raises(RuntimeWarning, match=r"^at key 'sub\.x': divide by zero"):
        NestedBatch(sub={"x": np.zeros(2)}).apply(np.log)
