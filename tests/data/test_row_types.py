"""The first row fixes the types, and every way of collecting rows agrees on them."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import NestedBatch, Ragged
from tdict._arrays.dtypes import dtype_name
from tdict.data import ReplayBuffer, ShardedDataset, ShardWriter


def written(samples, **options):
    with tempfile.TemporaryDirectory() as folder:
        with ShardWriter(folder, **options) as writer:
            for part in samples:
                writer.extend(part if getattr(part, "batch_size", None) else [part])
        return ShardedDataset(folder)[:]


def buffered(samples, **options):
    buffer = ReplayBuffer(64, **options)
    for part in samples:
        (buffer.extend if getattr(part, "batch_size", None) else buffer.add)(part)
    return buffer.to_batch()


def appended(samples, **options):
    """`append` has no options, so the first row says which entries are ragged or lists."""
    batch = NestedBatch()
    batch.append({key: samples[0][key] for key in ("x", "nested")})
    batch.update(NestedBatch.collate(samples[:1], **options).select("ragged", "any"))
    for sample in samples[1:]:
        batch.append(sample)
    return batch


def in_pairs(samples, **options):
    return [NestedBatch.collate(samples[i : i + 2], **options) for i in range(0, len(samples), 2)]


def name_of(dtype):
    return getattr(dtype, "name", None) or dtype_name(dtype)


def facts(batch):
    """The keys, types and values, whichever library holds them."""
    found = {}
    for key, value in batch.items():
        if isinstance(value, NestedBatch):
            found[key] = facts(value)
        elif isinstance(value, list):
            found[key] = value
        else:
            found[key] = isinstance(value, Ragged), name_of(value.dtype), value.tolist()
    return found


SMALL = st.integers(-9, 9)
FLOATS = SMALL.map(lambda n: n / 4)
DTYPES = st.sampled_from(["u1", "i4", ">i4", "i8", "f2", "f4", "f8", "?"])
SHAPES = st.sampled_from([(), (2,), (1, 3), (0,)])


def arrays(dtype, shape, as_tensor):
    array = st.integers(0, 9).map(lambda n: np.full(shape, n, dtype))
    return array.map(torch.from_numpy) if as_tensor and dtype != ">i4" else array


DENSE = st.one_of(
    st.sampled_from([SMALL, FLOATS, st.booleans(), SMALL | FLOATS]),
    st.sampled_from([SMALL.map(cls) for cls in (np.int8, np.int64, np.float32, np.float64)]),
    st.builds(arrays, DTYPES, SHAPES, st.booleans()),
)
RAGGED = st.one_of(
    st.sampled_from([st.lists(n, max_size=3) for n in (SMALL, FLOATS)]),
    st.just(st.text("aé\n", max_size=3)),
    st.builds(
        lambda dtype, tail: st.integers(0, 3).map(lambda n: np.ones((n, *tail), dtype)),
        DTYPES,
        SHAPES,
    ),
)
ANY = st.sampled_from([{"a": 1}, {7: [1, None]}, {}, "text", b"\0\n", [1, "a"], (1, 2)])
OPTIONS = {"as_ragged": "ragged", "as_list": "any"}


@st.composite
def streams(draw):
    nested = st.fixed_dictionaries({"y": draw(DENSE)})
    entries = {"x": draw(DENSE), "nested": nested, "ragged": draw(RAGGED), "any": ANY}
    return draw(st.lists(st.fixed_dictionaries(entries), min_size=2, max_size=6))


@given(streams())
def test_the_same_samples_give_the_same_batch_by_every_route(samples):
    expected = facts(NestedBatch.collate(samples, **OPTIONS))
    for route in (appended, buffered, written):
        assert facts(route(samples, **OPTIONS)) == expected, route.__name__
    for route in (buffered, written):
        assert facts(route(in_pairs(samples, **OPTIONS), **OPTIONS)) == expected, route.__name__


GOOD = {"x": np.ones(2, "i4"), "nested": {"y": 1}, "ragged": [1], "any": {}}
CYCLE, CYCLIC_DICT = [], {}
CYCLE += [CYCLE, CYCLE]
CYCLIC_DICT.update(a=CYCLIC_DICT, b=CYCLIC_DICT)


@pytest.mark.parametrize(
    "change",
    [
        {"x": np.ones(3, "i4")},
        {"x": np.ones(2, "f4")},
        {"x": np.ma.masked_equal(np.array([1, -9], "i4"), -9)},
        {"x": "text"},
        {"x": None},
        {"x": CYCLE},
        {"nested": {"y": 2**70}},
        {"nested": {"y": 1, "z": 1}},
        {"nested": {}},
        {"nested": 3},
        {"ragged": 3},
        {"ragged": "text"},
        {"ragged": [[1, 2]]},
        {"ragged": [np.ma.masked_equal([1, -9], -9)]},
        {"ragged": np.ma.masked_equal([1, -9], -9)},
        {"ragged": CYCLE},
        {"new": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_sample_is_refused_by_every_route(change):
    samples, refusals = [GOOD, GOOD | change], set()
    key = f"key '{next(iter(change))}"
    for route in (buffered, written):
        with pytest.raises((TypeError, ValueError, KeyError), match=key) as caught:
            route(samples, **OPTIONS)
        refusals.add(caught.type)
    assert len(refusals) == 1
    with pytest.raises((TypeError, ValueError, KeyError), match=next(iter(change))):
        appended(samples, **OPTIONS)


@pytest.mark.parametrize("route", [buffered, written])
@pytest.mark.parametrize("options", [{}, {"as_list": "x"}, {"as_ragged": "x"}])
@pytest.mark.parametrize("value", [CYCLE, CYCLIC_DICT, [1, CYCLE]], ids=["list", "dict", "mixed"])
def test_a_value_that_contains_itself_is_refused(route, options, value):
    with pytest.raises((ValueError, TypeError), match=r"contains itself|as_list"):
        route([{"x": value}], **options)


@pytest.mark.parametrize("route", [buffered, written])
@pytest.mark.parametrize("masked", [np.ma.masked_equal([1.0, -9], -9), np.ma.masked])
def test_a_masked_array_is_refused_as_the_first_value(route, masked):
    for value in (masked, [masked]):
        with pytest.raises(TypeError, match=r"'t'.*filled"):
            route([{"t": value}])


@pytest.mark.parametrize("route", [buffered, written])
def test_nothing_looks_inside_an_as_list_entry(route):
    cells = [{7: 1}, {(1, 2): 3} if route is buffered else {}, {"a": {None: 2}}]
    assert route([{"n": cell} for cell in cells], as_list="n")["n"] == cells


@pytest.mark.parametrize("route", [buffered, written])
def test_ragged_rows_of_empty_elements_keep_their_length(route):
    rows = route([{"x": torch.zeros(n, 0)} for n in (3, 0, 2)], as_ragged="x")["x"]
    assert [row.shape for row in rows] == [(3, 0), (0, 0), (2, 0)]


@pytest.mark.parametrize("route", [buffered, written])
def test_a_ragged_inside_one_sample_keeps_its_dtype(route):
    rows = [Ragged([torch.ones(n, dtype=torch.uint8) for n in ns]) for ns in ([1, 2], [2, 2], [3])]
    samples = [{"x": rows[0]}, NestedBatch.stack([{"x": rows[1]}]), {"x": rows[2]}]
    cells = route(samples)["x"]
    assert cells == rows and {cell.dtype for cell in cells} == {torch.uint8}


@pytest.mark.parametrize("route", [buffered, written])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 0.5], torch.float32),
        ([2**24 + 1, 0.5], torch.float64),
        ([0.5, 2**24 + 1], torch.float64),
        ([0.5, 1767225600.25], torch.float64),
        ([1767225600.25, 0.5], torch.float64),
        ([True, 2, 0.5], torch.float32),
    ],
)
def test_a_guessed_dtype_widens_and_loses_nothing(route, values, dtype):
    batch = route([{"x": n, "r": [n]} for n in values], as_ragged="r")
    assert batch["x"].dtype == batch["r"].dtype == dtype
    assert batch["x"].tolist() == batch["r"].values.tolist() == values


@pytest.mark.parametrize("route", [buffered, written])
def test_images_of_different_sizes_get_advice_that_works(route):
    samples = [{"image": np.ones(shape, "u1")} for shape in [(2, 3), (4, 5)]]
    for options in ({}, {"as_ragged": "image"}):
        with pytest.raises(ValueError, match="as_list='image'"):
            route(samples, **options)
    images = route(samples, as_list="image")["image"]
    assert [(x.shape, x.dtype) for x in images] == [((2, 3), np.uint8), ((4, 5), np.uint8)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("absent", [{"x": 0}, {"x": 0, "m": {}}])
def test_a_missing_nested_key_gets_advice_that_works(order, absent):
    samples = [{"x": 0, "m": {"k": 1}}, absent][::order]
    with pytest.raises(KeyError, match=r"fill=\{\('m', 'k'\): value\}"):
        written(samples)
    assert written(samples, fill={("m", "k"): -1})["m", "k"].tolist() == [1, -1][::order]


@pytest.mark.parametrize(
    "rows", [np.array([1, 2], "M8[s]"), np.array([1, 2], "m8[ms]"), np.ones((2, 3), ">i4")]
)
def test_two_writers_store_one_type_by_either_route(tmp_path, rows):
    with ShardWriter(tmp_path, "a") as by_rows, ShardWriter(tmp_path, "b") as by_batch:
        by_rows.extend({"x": row} for row in rows)
        by_batch.extend({"x": rows})
    np.testing.assert_array_equal(ShardedDataset(tmp_path)[:]["x"], np.concatenate([rows, rows]))


def test_a_writer_widens_only_until_its_first_shard(tmp_path):
    with ShardWriter(tmp_path, shard_bytes=1) as writer:
        writer.append({"n": 1, "t": 0.5})
        for row in ({"n": 0.5, "t": 0.5}, {"n": 1, "t": 1767225600.25}):
            with pytest.raises((TypeError, ValueError), match="dtype="):
                writer.append(row)
    with ShardWriter(tmp_path, resume=True) as writer, pytest.raises(ValueError, match="'t'"):
        writer.append({"n": 1, "t": 1767225600.25})
    assert len(ShardedDataset(tmp_path)) == 1


def test_list_columns_of_shards_hold_bytes_and_arrays_raw(tmp_path):
    cell = {"jpeg": bytes(range(256)) * 400, "boxes": [torch.ones(2, 4).bfloat16(), np.zeros(0)]}
    with ShardWriter(tmp_path, as_list="x") as writer:
        writer.extend([{"x": cell}, {"x": None}])
    (file,) = tmp_path.glob("*.safetensors")
    assert file.stat().st_size < 1.02 * len(cell["jpeg"])
    assert ShardedDataset(tmp_path)[[0, 1]] == NestedBatch.load(file) == NestedBatch(x=[cell, None])
    for old, new in [(b'["raw",102400]', b'["raw",902400]'), (b"[2,4]", b"[2,5]"), (b"]\n", b"] ")]:
        (tmp_path / "damaged").write_bytes(file.read_bytes().replace(old, new))
        for read in (NestedBatch.load, lambda path: ShardedDataset(path)[[0]]):
            with pytest.raises(ValueError, match="damaged"):
                read(tmp_path / "damaged")


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}])
def test_extend_widens_a_rollout_of_int_rewards(options):
    rollouts = [NestedBatch.stack([{"r": r, "v": [r, r]}] * 2) for r in (0, 0.5)]
    assert buffered(rollouts, **options)["r"].tolist() == [0, 0, 0.5, 0.5]
    rollouts = [NestedBatch.collate([{"v": [r, r]}]) for r in (0, 0.5)]
    assert buffered(rollouts, **options)["v"].tolist() == [[0, 0], [0.5, 0.5]]


@pytest.mark.parametrize("as_rollout", [False, True])
def test_gymnasiums_tuples_have_an_item_for_each_environment(as_rollout):
    buffer = ReplayBuffer(4, envs=2, as_ragged=["ids", "stack"], as_list="any")
    step = {
        "ids": ([1, 2], [7, 8]),
        "stack": (np.ones((2, 3)), np.zeros((2, 3))),
        "text": ("ab", "cd"),
        "any": ((1, 2), (7, 8)),
        "pair": (np.array([1, 2]), np.array([7, 8])),
    }
    buffer.add(step)
    rollout = {key: [step[key]] for key in step} | {"pair": tuple(x[None] for x in step["pair"])}
    buffer.extend(rollout) if as_rollout else buffer.add(step)
    rows = buffer.to_batch()[1::2]
    assert rows["ids"].tolist() == [[1, 2], [7, 8]] and rows["stack"][1].sum() == 0
    assert (rows["text"], rows["any"]) == (["ab", "cd"], [(1, 2), (7, 8)])
    assert rows[0]["pair"] == (1, 7)
    with pytest.raises(TypeError, match=r"'any'.*a list.*a dict"):
        buffer.add(step | {"any": step["pair"]})


def test_the_stored_file_of_format_3_opens():
    file = Path(__file__).parents[1] / "fixtures" / "v3.safetensors"
    boxes = [torch.ones(1, 2).half(), np.arange(2, dtype="u2")]
    expected = NestedBatch(cell=[b"\0\n", {"boxes": boxes, 7: None}, Ragged([[1], []])])
    assert NestedBatch.load(file) == ShardedDataset(file)[[0, 1, 2]] == expected


def test_text_and_sequence_spaces_need_no_option():
    step = {"text": ("ab", "cd"), "ids": ((1, 2), (7, 8)), "both": (("a", "b"), ("c", "d"))}
    by_step, by_rollout = ReplayBuffer(4, envs=2), ReplayBuffer(4, envs=2)
    by_step.add(step)
    by_rollout.extend(NestedBatch.stack([step]))
    rows = by_step.to_batch()
    assert rows == by_rollout.to_batch()
    assert (rows["text"], rows["ids"].tolist()) == (["ab", "cd"], [[1, 2], [7, 8]])
    assert rows[0]["both"] == ("a", "c")
    by_step.add(step | {"ids": ((), (1, 2, 3))})
    assert by_step.to_batch()["ids"].lengths.tolist() == [2, 0, 2, 3]


def test_a_column_of_dicts_fits_a_nested_entry():
    parts = [{"m": {"k": 1}}, NestedBatch(m=[{"k": 2}, {}, None])]
    for ordered, expected in [(parts, [1, 2, 0, 0]), (parts[::-1], [2, 0, 0, 1])]:
        assert written(ordered, fill={"m.k": 0, "m": 0})["m", "k"].tolist() == expected
    with pytest.raises(ValueError, match=r"as_list=.*dict around it"):
        written([parts[0], {}], fill={"m": None})
