import cProfile
import io
import itertools
import pickle
import pstats
from typing import Annotated

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from tdict import Const, NestedBatch, Ragged, Spec

from ..support.oracle import (
    RAGGED,
    assert_rows,
    assert_same,
    indices,
    make,
    numbers,
    shapes,
    shares_memory,
)

ROWS = [[5, 6, 7], [], [8]]
ALL_KINDS = {name: name for name in RAGGED}


def batch():
    return NestedBatch(ids=Ragged(ROWS), reward=torch.arange(3.0))


def jagged(rows):
    return torch.nested.nested_tensor(
        [torch.tensor(row).float() for row in rows], layout=torch.jagged
    )


def as_lists(tensor):
    return [row.tolist() for row in tensor.unbind()]


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        (ROWS, torch.tensor([5, 6, 7, 8])),
        (iter(map(tuple, ROWS)), torch.tensor([5, 6, 7, 8])),
        (
            [torch.tensor(row, dtype=torch.int16) for row in ROWS],
            torch.tensor([5, 6, 7, 8]).short(),
        ),
        ([np.array(row) for row in ROWS], np.array([5, 6, 7, 8])),
        (jagged(ROWS), torch.tensor([5.0, 6, 7, 8])),
        (Ragged(ROWS), torch.tensor([5, 6, 7, 8])),
    ],
    ids=["lists", "tuples", "tensors", "ndarrays", "jagged", "ragged"],
)
def test_what_it_is_made_from_and_what_it_tells(rows, values):
    ragged = Ragged(rows)
    assert_same(ragged.values, values)
    told = [ragged.lengths, ragged.offsets, ragged.positions()]
    assert [array.tolist() for array in told] == [[3, 0, 1], [0, 3, 3, 4], [0, 1, 2, 0]]
    assert all(type(array) is type(values) for array in told)
    assert (ragged.tolist(), [row.tolist() for row in ragged], len(ragged)) == (ROWS, ROWS, 3)
    assert (ragged.max_length, type(ragged.max_length)) == (3, int)
    assert (ragged[[2, 0]].tolist(), ragged[::2].offsets.tolist()) == ([[8], [5, 6, 7]], [0, 3, 4])
    assert shares_memory(ragged[-1], ragged.values) and shares_memory(
        ragged[1:].values, ragged.values
    )
    assert ragged.with_values(values * 2).tolist() == [[10, 12, 14], [], [16]]
    assert (
        ragged == Ragged.from_lengths(values, [3, 0, 1]) != Ragged.from_lengths(values, [3, 1, 0])
    )
    assert as_lists(ragged.to_jagged()) == ROWS


def test_from_lengths_copies_nothing_and_keeps_its_own_lengths():
    values, lengths = torch.zeros(4, 2), np.array([[1, 3]])
    ragged = Ragged.from_lengths(values, lengths)
    lengths[:] = ragged.lengths[:] = 2
    assert ragged.values is values and ragged.lengths.tolist() == [[1, 3]]
    assert NestedBatch(x=ragged, batch_size=(1, 2))[0, 1]["x"].shape == (3, 2)


def test_text():
    rows = ["naïve", "", "a\0", "\ud800🙂"]
    texts = NestedBatch(text=Ragged(rows))
    assert (texts["text"].tolist(), texts[0]["text"], texts["text"].lengths[0]) == (
        rows,
        "naïve",
        6,
    )
    assert texts["text"].values.dtype == np.uint8
    assert texts.to("meta")["text"] == (texts * 2)["text"] == texts["text"]
    assert texts.apply(str.upper, only=str)[0]["text"] == "NAÏVE"
    texts.append({"text": "more"})
    assert texts.with_rows(1, {"text": "x"})["text"].tolist() == ["naïve", "x", *rows[2:], "more"]


def test_no_rows_and_no_elements():
    assert (len(Ragged([])), Ragged([]).max_length, Ragged([[], []]).tolist()) == (0, 0, [[], []])
    floats = NestedBatch(x=Ragged([torch.ones(1, 2)]))
    joined = NestedBatch.cat([{"x": Ragged([[]])}, floats[:0], floats])
    assert_same(joined["x"].values, torch.ones(1, 2))
    assert floats[:0].to_padded()["x"].shape == (0, 0, 2)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: Ragged("abc"), TypeError, "list of rows"),
        (lambda: Ragged([[1], None]), TypeError, "row 1 has None"),
        (lambda: Ragged([1, 2]), TypeError, "row 0 has the int"),
        (lambda: Ragged([[1], "a"]), ValueError, "row 1 has the str"),
        (lambda: Ragged([[], [[1, 2]], [[1]]]), ValueError, "row 1.*row 2"),
        (lambda: Ragged([torch.ones(1, 2), torch.ones(1, 3)]), ValueError, r"row 1.*\(1, 3\)"),
        (lambda: Ragged([torch.ones(1), torch.ones(1).long()]), TypeError, "row 1.*int64"),
        (lambda: Ragged.from_lengths(torch.ones(3), [1, 1]), ValueError, "add up to the 3"),
        (lambda: Ragged.from_lengths(torch.ones(3), [4, -1]), ValueError, "got -1"),
        (
            lambda: Ragged.from_lengths(torch.ones(1), np.array([2**64 - 1, 2], "u8")),
            ValueError,
            "0 to",
        ),
        (lambda: Ragged.from_lengths(torch.ones(3), [1.5, 1.5]), TypeError, "integer"),
        (lambda: Ragged(ROWS).with_values(torch.ones(3)), ValueError, "4 elements"),
        (lambda: Ragged(ROWS).reduce("max"), ValueError, "row 1 is empty"),
        (lambda: Ragged(["a"]).reduce("sum"), TypeError, "text"),
        (lambda: Ragged(ROWS)[3], IndexError, "out of range"),
        (lambda: np.asarray(Ragged(ROWS)), TypeError, "to_padded"),
        (lambda: NestedBatch(ids=Ragged(ROWS), batch_size=2), ValueError, r"'ids'.*\(2,\)"),
        (lambda: batch().apply(lambda x: x[:3]), ValueError, "'ids'.*4 values.*reduce"),
        (lambda: batch() + batch()[[1, 0, 2]], ValueError, "'ids'.*same lengths.*row 0"),
        (lambda: batch().reduce("sum"), TypeError, "'ids'"),
        (
            lambda: NestedBatch.cat([batch(), batch().to_ragged("reward")]),
            TypeError,
            "'reward'.*dense",
        ),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()


@given(shapes(), st.data())
def test_any_index_reads_and_writes(shape, data):
    index, on_numbers = data.draw(indices(shape))
    ids = numbers(*shape)
    rows, selected = make(ALL_KINDS, ids), on_numbers(ids)
    assert_rows(rows[index], ALL_KINDS, selected)
    for shift, write in [
        (100, rows.with_rows),
        (99, lambda *args: rows.__setitem__(*args) or rows),
    ]:
        expected = ids.clone()
        expected.view(-1)[selected.flatten()] += shift
        assert_rows(write(index, make(ALL_KINDS, selected + shift)), ALL_KINDS, expected)


@given(shapes(), st.data())
def test_joins_along_any_dimension(shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    parts = [numbers(*shape, start=start) for start in (0, 70)]
    batches = [make(ALL_KINDS, ids) for ids in parts]
    assert_rows(NestedBatch.cat(batches, dim), ALL_KINDS, torch.cat(parts, dim))
    assert_rows(NestedBatch.stack(batches, dim + 1), ALL_KINDS, torch.stack(parts, dim + 1))


def test_long_rows_are_gathered_by_slices():
    rows = [torch.arange(n) for n in (3000, 0, 2000)]
    assert Ragged(rows)[[2, 1, 0]] == Ragged(rows[::-1])


def test_writes_from_plain_values():
    rows = NestedBatch(x=Ragged([np.zeros(2), np.zeros(2), np.zeros(1)]))
    rows[0] = {"x": [0.1, 2]}
    rows.at[1:]["x"] = [[3, 4], torch.tensor([5])]
    assert rows["x"].tolist() == [[0.1, 2], [3, 4], [5]]
    rows.at[:2]["x"] = np.ones(2)
    assert rows.with_rows([2, 2], {"x": [[], [7, 8]]})["x"].tolist() == [[1, 1], [1, 1], [7, 8]]
    before = batch()
    with pytest.raises(ValueError, match=r"'ids'.*length 3, got one of 1.*with_rows"):
        before[0] = before[2]
    with pytest.raises(TypeError, match=r"'ids'.*int64"):
        before[2] = {"ids": [0.5], "reward": 9.0}
    assert before == batch()


def test_growth_is_amortised_and_spares_earlier_views():
    log, homes = NestedBatch(ids=Ragged([[0]]), n=torch.zeros(1)), set()
    first = log[:1]
    for n in range(1, 400):
        log.append({"ids": [n] * (n % 50), "n": n})
        homes.add(log["ids"].values.untyped_storage().nbytes())
    assert log["ids"].tolist() == [[0], *([n] * (n % 50) for n in range(1, 400))]
    assert len(homes) < 25 and first["ids"].tolist() == [[0]]
    assert log.resize_(2).resize_(3)["ids"].tolist() == [[0], [1], []]


@pytest.mark.parametrize("op", ["sum", "mean", "std", "min", "max", "any", "all"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_reduce_is_torchs_row_by_row(op, dtype):
    rows = [torch.randint(3, (n, 2)).to(dtype) for n in (2, 700, 3)]
    as_float = op in ("mean", "std") and not dtype.is_floating_point
    reduce = getattr(torch, {"min": "amin", "max": "amax"}.get(op, op))
    expected = torch.stack([reduce(row.double() if as_float else row, 0) for row in rows])
    torch.testing.assert_close(Ragged(rows).reduce(op), expected)


def test_reduce_of_empty_rows():
    ragged = Ragged([np.array(row, float) for row in ROWS])
    assert_same(ragged.reduce("sum"), np.array([18.0, 0, 8]))
    assert np.isnan(ragged.reduce("mean")[1]) and np.isnan(ragged.reduce("std")[1:]).all()


WITH_GRADIENTS = {
    "gather": lambda b: b[[2, 0, 2]]["x"],
    "view": lambda b: b[::2]["x"],
    "cat": lambda b: NestedBatch.cat([b, b[:1]])["x"],
    "stack": lambda b: NestedBatch.stack(b.unbind()[::-1])["x"],
    "pad": lambda b: b.to_padded(pad_side="left")["x"],
    "strip": lambda b: b.to_padded(mask=True).to_ragged(mask="x_mask")["x"],
    "with_rows": lambda b: b.with_rows(0, b[2])["x"],
    "weights": lambda b: (b * torch.arange(3.0))["x"],
    **{
        op: lambda b, op=op: Ragged(b["x"]).reduce(op)
        for op in ("sum", "mean", "std", "min", "max")
    },
}


@pytest.mark.parametrize("operation", WITH_GRADIENTS.values(), ids=WITH_GRADIENTS)
@pytest.mark.parametrize("wrap", [Ragged, Ragged.to_jagged])
def test_gradients(operation, wrap):
    def function(values):
        result = operation(NestedBatch(x=wrap(Ragged.from_lengths(values, [3, 2, 2]))))
        return Ragged(result).values if isinstance(result, Ragged) or result.is_nested else result

    assert torch.autograd.gradcheck(
        function, torch.randn(7, 2, dtype=torch.float64, requires_grad=True)
    )


def test_apply_gets_all_the_values_and_a_weight_reaches_its_row():
    seen = []
    batch().select("ids").apply(lambda x: seen.append(x.tolist()) or x)
    assert seen == [[5, 6, 7, 8]]
    assert (batch() * torch.tensor([1, 5, 2]))["ids"].tolist() == [[5, 6, 7], [], [16]]
    rows = batch()
    rows[::2].apply_(lambda x: x.neg_())
    assert rows["ids"].tolist() == [[-5, -6, -7], [], [-8]]


def test_a_conversion_of_a_view_that_skips_rows_is_a_view():
    rows = batch()
    view = rows[::2].numpy()
    view[1] = {"ids": [9], "reward": 9.0}
    assert rows[2] == {"ids": torch.tensor([9]), "reward": torch.tensor(9.0)}


# Jagged tensors


def test_a_jagged_tensor_is_kept_as_given_and_apply_gets_it_whole():
    tensor = jagged(ROWS)
    rows, seen = NestedBatch(x=tensor), []
    assert rows["x"] is tensor and rows == rows.clone() != rows[[0, 2, 1]]
    assert as_lists(rows.apply(lambda x: seen.append(x) or x * 2)["x"]) == [[10, 12, 14], [], [16]]
    rows.apply_(lambda x: seen.append(x) or x + 1)
    assert seen[0] is tensor and seen[1].is_nested and as_lists(tensor)[2] == [9]
    assert as_lists(rows.to(torch.float64)["x"] - tensor) == [[0, 0, 0], [], [0]]
    assert as_lists(pytree.tree_map(lambda x: x - tensor, rows)[2:]["x"]) == [[0]]


def with_lengths():
    padded = torch.tensor([[0.0, 5, 6, 7], [0, 0, 0, 0], [8, 0, 0, 0]])
    return torch.nested.narrow(
        padded, 1, torch.tensor([1, 0, 0]), torch.tensor([3, 0, 1]), torch.jagged
    )


SHARED_OFFSETS = {
    "gather": lambda b: b[[2, 1, 0]][::-1],
    "slice": lambda b: b[:3],
    "cat": lambda b: NestedBatch.cat(b.split(2)),
    "stack": lambda b: NestedBatch.stack(b.rows),
    "clone": NestedBatch.clone,
    "cast": lambda b: b.to(torch.float64),
    "pack": NestedBatch.pack,
    "pickle": lambda b: pickle.loads(pickle.dumps(b)),
    "worker": lambda b: next(iter(DataLoader(b.rows, 3, num_workers=1))),
}


@pytest.mark.parametrize("operation", SHARED_OFFSETS.values(), ids=SHARED_OFFSETS)
@pytest.mark.parametrize("build", [lambda: jagged(ROWS), with_lengths], ids=["offsets", "lengths"])
def test_entries_that_share_offsets_still_add(operation, build):
    tensor = build()
    result = operation(NestedBatch(a=tensor, sub={"b": tensor * 2}))
    assert as_lists(result["a"] + result["sub", "b"]) == [[15, 18, 21], [], [24]]


def test_jagged_tensors_in_constants_and_released_pickles():
    held = NestedBatch(k=Const(jagged(ROWS)), x=torch.zeros(1))
    assert pickle.loads(pickle.dumps(held)) == held.clone()
    old = object.__new__(NestedBatch)
    old.__setstate__(
        {"version": 1, "tree": ["batch", None, [3], {"x": ["array", 0]}], "arrays": [jagged(ROWS)]}
    )
    assert as_lists(old[2:]["x"]) == [[8]]


# To and from other layouts


def test_to_padded():
    rows = NestedBatch(
        batch(), lists=[[0.5], [1, 2], []], names=list("abc"), text=Ragged(list("abc"))
    )
    padded = rows.to_padded(-1, mask=True, pad_side="left")
    assert padded["ids"].tolist() == [[5, 6, 7], [-1, -1, -1], [-1, -1, 8]]
    assert padded["lists_mask"].tolist() == [[False, True], [True, True], [False, False]]
    assert padded.select("reward", "names", "text") == rows.select("reward", "names", "text")
    assert padded.to_ragged("ids", mask="ids_mask")["ids"] == rows["ids"]
    assert rows.to_padded({"ids": 0}, pad_to_multiple_of=8)["ids"].shape == (3, 8)
    assert rows.numpy().reshape(1, 3).to_padded()["ids"].shape == (1, 3, 3)
    padded[0] = padded[1]
    assert rows["reward"][0] == 0
    with pytest.raises(KeyError, match="Did you mean 'ids'"):
        rows.to_padded({"idz": 0})
    with pytest.raises(ValueError, match=r"'names'.*padding needs"):
        rows.to_padded({"names": 0})


def test_to_ragged():
    rows = NestedBatch(lists=ROWS, sub={"j": jagged(ROWS)}, names=list("abc"), x=torch.ones(3, 2))
    result = rows.to_ragged()
    assert (result["lists"], result["sub", "j"]) == (Ragged(ROWS), Ragged(jagged(ROWS)))
    assert result.select("names", "x") == rows.select("names", "x")
    assert rows.to_ragged("names")["names"] == Ragged(list("abc"))
    dense = NestedBatch(x=numbers(2, 3, 2), real=np.array([[0, 1, 1], [1, 0, 0]]), y=torch.ones(2))
    stripped = dense.to_ragged(mask="real")
    assert stripped["x"].tolist() == [[[2, 3], [4, 5]], [[6, 7]]]
    assert stripped.exclude("x") == dense.exclude("x", "real")
    with pytest.raises(ValueError, match=r"'y'.*mask's"):
        dense.to_ragged("y", mask="real")
    with pytest.raises(ValueError, match=r"'x'.*0 and 1"):
        dense.to_ragged(mask="x")


class Sample(NestedBatch):
    ids: Annotated[Ragged, Spec(dtype=torch.int64)]
    text: Ragged[str]


class Outer(NestedBatch):
    sample: Sample


@pytest.mark.parametrize("rows", [ROWS, [[1], [2]], [[], []]])
def test_the_type_does_not_depend_on_the_lengths(rows):
    expected = Sample(ids=Ragged(rows), text=Ragged(["a"] * len(rows)))
    for form in (list, lambda row: np.array(row, int), lambda row: torch.tensor(row).long()):
        samples = [{"ids": form(row), "text": "a"} for row in rows]
        assert NestedBatch.collate(samples, as_ragged=["ids", "text"]) == expected
        assert Sample.collate(samples, pad=0) == Sample.stack(samples) == expected
        assert Outer.collate([{"sample": sample} for sample in samples]).sample == expected
    assert NestedBatch.collate(expected.rows) == Sample.stack(map(dict, expected.rows)) == expected


def test_typed_fields():
    assert Sample.zeros(2) == Sample(ids=Ragged([[], []]), text=Ragged(["", ""]))
    assert Sample(ids=torch.tensor([1]), text="a", batch_size=())[None].ids == Ragged([[1]])
    for ids, error in [
        (ROWS[:1], TypeError),
        (Ragged([[0.5]]), TypeError),
        (Ragged([[[1]]]), ValueError),
    ]:
        with pytest.raises(error, match=r"Sample\.ids"):
            Sample(ids=ids, text=Ragged(["a"]))


def test_gaps():
    joined = NestedBatch.cat([batch(), batch().exclude("ids")], fill={"ids": []})
    assert joined["ids"].tolist() == [*ROWS, [], [], []]
    assert NestedBatch.cat([batch(), batch().exclude("ids")], key_mode="union")["ids"][-1] is None


def test_pytrees_and_compile():
    assert [leaf.tolist() for leaf in pytree.tree_leaves(batch())] == [[5, 6, 7, 8], [0, 1, 2]]
    assert pytree.tree_map(torch.add, batch(), batch()) == batch() * 2
    with pytest.raises(ValueError):
        pytree.tree_map(torch.add, batch(), batch()[::-1])
    if torch.__version__ >= "2.13":
        assert (
            torch.compile(lambda b: b["ids"].values * 2, fullgraph=True, backend="eager")(batch())[
                0
            ]
            == 10
        )


def test_it_is_stored_alone_too():
    file = io.BytesIO()
    torch.save({"alone": Ragged(ROWS)[1:], "batch": batch()}, file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == {"alone": Ragged(ROWS[1:]), "batch": batch()}


# Feeding a model


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("form", [Ragged, list, jagged])
def test_minibatches_by_elements(shuffle, form):
    lengths = torch.randint(9, (60,)).tolist()
    rows = NestedBatch(
        x=form([[1] * n for n in lengths]), row=torch.arange(60), n=torch.tensor(lengths)
    )
    parts = list(rows.minibatches(20, by="x", shuffle=shuffle))
    assert sorted(NestedBatch.cat(parts)["row"].tolist()) == list(range(60))
    assert all(part["n"].sum() <= 20 for part in parts)
    assert all(a["n"].sum() + b["n"][0] > 20 for a, b in itertools.pairwise(parts))
    with pytest.raises(ValueError, match=r"'x'.*8 elements.*holds 7"):
        rows.minibatches(7, by="x")
    with pytest.raises(TypeError, match=r"'row'.*sequence"):
        rows.minibatches(7, by="row")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mapped_corpus_through_a_loader(workers, tmp_path):
    rows = [[n] * (n % 7) for n in range(9000)]
    NestedBatch(ids=Ragged(rows), text=Ragged(list(map(str, rows)))).save(tmp_path / "corpus")
    corpus = NestedBatch.load(tmp_path / "corpus", mmap=True)
    collator = NestedBatch.collator(pad=-1, mask=True)
    (got,) = DataLoader(corpus.rows, 9000, collate_fn=collator, num_workers=workers)
    assert got.exclude("text") == collator([{"ids": row} for row in rows])
    assert got["text"] == corpus["text"]


def python_calls(function):
    with cProfile.Profile() as profile:
        function()
    return pstats.Stats(profile).total_calls


PER_ENTRY = {
    "to": lambda b, path: b.to("meta", torch.float16),
    "clone": lambda b, path: b.clone(),
    "pack": lambda b, path: b.pack(),
    "pickle": lambda b, path: pickle.loads(pickle.dumps(b)),
    "save": lambda b, path: b.save(path) or NestedBatch.load(path, mmap=True),
    "loader": lambda b, path: next(
        iter(
            DataLoader(
                b.rows, batch_sampler=[np.arange(b.numel())], collate_fn=NestedBatch.collator(pad=0)
            )
        )
    ),
}


@pytest.mark.parametrize("job", PER_ENTRY.values(), ids=PER_ENTRY)
def test_work_does_not_grow_with_the_rows(job, tmp_path):
    def calls(count):
        rows = make({"a": "ragged vectors", "b": "ragged text"}, numbers(count)).clone()
        job(rows, tmp_path / "file")
        return python_calls(lambda: job(rows, tmp_path / "file"))

    assert calls(2000) < calls(20) + 30


@pytest.mark.parametrize("row", ["né", [0.5], np.ones((2, 3), "f4")])
def test_an_empty_ragged_takes_its_type_from_the_first_row(row):
    appended, extended = NestedBatch(x=Ragged([])), NestedBatch(x=Ragged([]))
    appended.append({"x": row})
    extended.extend(NestedBatch(x=Ragged([row])))
    assert appended == extended == NestedBatch(x=Ragged([row]))


def test_list_rows_follow_the_library_of_the_arrays_beside_them():
    assert Ragged([np.array([1], "i4"), []]).values.dtype == np.int32
    assert Ragged([np.array([1], "u2"), [7]]).tolist() == [[1], [7]]
    assert Ragged([torch.tensor([1], dtype=torch.uint16), [7]]).tolist() == [[1], [7]]


def test_padded_lists_are_stripped_by_a_mask_of_lists():
    batch = NestedBatch(ids=[[1, 2], [3, 0]], mask=[[1, 1], [1, 0]])
    assert batch.to_ragged(mask="mask")["ids"].tolist() == [[1, 2], [3]]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_strided_nested_tensor_points_to_the_jagged_layout():
    with pytest.raises(TypeError, match=r"'a'.*torch\.jagged"):
        NestedBatch(a=torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))


def test_a_pickled_jagged_entry_names_no_private_module():
    batch = NestedBatch(x=Ragged([[1.0], [2.0, 3.0]]).to_jagged()).reshape(1, 2)
    data = pickle.dumps(batch["x"])
    assert b"tdict._" not in data
    rows = NestedBatch({"x": pickle.loads(data)}, batch_size=(1, 2)).flatten()["x"]
    assert rows.is_nested
    assert rows.values().tolist() == [1.0, 2.0, 3.0]
