"""A conversion from or to a table keeps every value, or raises an error that names the column."""

import datetime as dt
import gc
import pickle
import random
import uuid
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

from tdict import Const, NestedBatch, Ragged

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
from_table = NestedBatch.from_table
DAY, NOON = dt.date(2024, 1, 1), dt.datetime(2024, 1, 2, 12, 30)
UTC = dt.timezone.utc


def exact(value):
    """A form of a cell whose == tells True from 1 and a pair from a list, but not 1 from 1.0."""
    if isinstance(value, np.ndarray):
        value = list(value)
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        name = "list" if isinstance(value, list) else type(value).__name__
        return name, [exact(item) for item in value]
    if value is None or (isinstance(value, float) and value != value):
        return None  # a missing float is NaN in an ndarray
    if isinstance(value, dt.datetime) and value.tzinfo:
        return "instant", value.astimezone(UTC)
    return isinstance(value, bool), value


def exact_cells(cells):
    return [exact(cell) for cell in cells]


def read_back(table):
    column = table["x"]
    return from_table(table)["x"] if isinstance(column.type, pa.JsonType) else column.to_pylist()


def without_pairs(value):
    if isinstance(value, dict):
        return {key: without_pairs(item) for key, item in value.items()}
    return list(map(without_pairs, value)) if isinstance(value, (list, tuple)) else exact(value)


def counts(dtype, low, high, step=1):
    def draw(rng):
        return rng.choice([low, high, 0, rng.randint(low, high), rng.randint(0, 9)]) * step

    return dtype, draw


def choice(dtype, *values):
    return dtype, lambda rng: rng.choice(values)


PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
LEAVES = [
    *(
        counts(pa.from_numpy_dtype(name), int(np.iinfo(name).min), int(np.iinfo(name).max))
        for name in (np.dtype(kind + size) for kind in "iu" for size in "1248")
    ),
    *(
        counts(dtype, -(10**9) * scale, 9 * 10**9 * scale + 1)
        for unit, scale in PER_SECOND.items()
        for dtype in (pa.timestamp(unit), pa.timestamp(unit, "Europe/Paris"), pa.duration(unit))
    ),
    counts(pa.time32("s"), 0, 86_399),
    counts(pa.time32("ms"), 0, 86_399_999),
    counts(pa.time64("us"), 0, 86_399_999_999),
    counts(pa.time64("ns"), 0, 86_399_999_999, 1000),
    counts(pa.date32(), -700_000, 2_000_000),
    counts(pa.date64(), -700_000, 2_000_000, 86_400_000),
    choice(pa.month_day_nano_interval(), (1, 2, 3), (0, -1, 2**62)),
    choice(pa.null(), None),
    choice(pa.bool_(), True, False),
    choice(pa.float16(), np.float16(0.1), np.float16(2)),
    *(choice(t, 0.1, 2.0, -1e30, float("inf")) for t in (pa.float32(), pa.float64())),
    *(
        choice(t, "", "a\0b", "né", "longer than twelve bytes")
        for t in (pa.string(), pa.large_string(), pa.string_view())
    ),
    *(
        choice(t, b"", b"a\0b", b"text", b"\xff" * 13)
        for t in (pa.binary(), pa.large_binary(), pa.binary_view())
    ),
    choice(pa.binary(2), b"ab", b"\0\0"),
    choice(pa.decimal128(38, 4), Decimal("1.5"), Decimal("-" + "9" * 34 + ".0001"), Decimal(0)),
    choice(pa.decimal256(50, 10), Decimal("1e-10"), Decimal("9" * 40)),
]
NESTINGS = ("list", "large", "view", "fixed", "map", "struct", "dictionary", "dense", "sparse")


def random_maker(rng, depth):
    """A function `make(count, nulls)` that gives random arrays, all of one random type."""
    if not depth or rng.random() < 0.15:
        dtype, draw = rng.choice(LEAVES)
        return lambda count, nulls: pa.array(
            [None if rng.random() < nulls else draw(rng) for _ in range(count)], dtype
        )
    nesting, size = rng.choice(NESTINGS), rng.randint(1, 3)
    first, second = random_maker(rng, depth - 1), random_maker(rng, depth - 1)
    key_type, draw_key = rng.choice([leaf for leaf in LEAVES if leaf[0] != pa.null()])
    names = rng.sample("abc", 2)

    def make(count, nulls):
        is_null = np.array([rng.random() < nulls for _ in range(count)], bool)
        mask = pa.array(is_null)
        lengths = np.array([rng.randint(0, 3) for _ in range(count)], "i4")
        offsets = np.cumsum([0, *lengths], dtype="i4")
        total, codes = int(offsets[-1]), pa.array(lengths % 2, pa.int8())
        if nesting in ("list", "large"):
            cls = pa.ListArray if nesting == "list" else pa.LargeListArray
            return cls.from_arrays(pa.array(offsets), first(total, nulls), mask=mask)
        if nesting == "view":  # the rows overlap, and are out of order
            starts = pa.array([rng.randint(0, 2) for _ in range(count)], pa.int32())
            return pa.ListViewArray.from_arrays(starts, lengths, first(5, nulls), mask=mask)
        if nesting == "fixed":
            return pa.FixedSizeListArray.from_arrays(first(count * size, nulls), size, mask=mask)
        if nesting == "map":
            keys = pa.array([draw_key(rng) for _ in range(total)], key_type)
            edges = pa.array(offsets, mask=np.append(is_null, False))
            return pa.MapArray.from_arrays(edges, keys, first(total, nulls))
        if nesting == "dictionary":
            indices = pa.array(lengths, pa.int8(), mask=is_null)
            return pa.DictionaryArray.from_arrays(indices, first(4, nulls))
        children = [first(count, nulls), second(count, nulls)]
        if nesting == "struct":
            return pa.StructArray.from_arrays(children, names, mask=mask)
        if nesting == "sparse":
            return pa.UnionArray.from_sparse(codes, children)
        return pa.UnionArray.from_dense(codes, pa.array(range(count), pa.int32()), children)

    return make


def random_column(rng):
    make, nulls = random_maker(rng, rng.randint(0, 3)), rng.choice([0, 0, 0.3, 0.9])
    chunks = [make(rng.randint(2, 7), nulls) for _ in range(rng.choice([1, 1, 3]))]
    return pa.chunked_array([c.slice(rng.randint(0, 2), rng.randint(0, 7)) for c in chunks])


@pytest.mark.parametrize("seed", range(20))
def test_random_arrow_types_go_there_and_back(seed):
    rng = random.Random(seed)
    for _ in range(40):
        column = random_column(rng)
        batch, expected = from_table(pa.table({"x": column})), column.to_pylist()
        moved = batch.clone()[::-1]
        for result, cells in ((batch, expected), (moved, expected[::-1])):
            try:
                table = result.to_table()
            except TypeError:
                assert "union" in str(column.type)
                continue
            table.validate(full=True)
            if "union" in str(column.type):  # JSON has no pairs
                assert without_pairs(read_back(table)) == without_pairs(cells), column.type
            else:
                assert exact_cells(table["x"].to_pylist()) == exact_cells(cells), column.type


CELLS = [
    *(True, False, 0, 5, -1, 2**53 + 1, 2**63, -(2**70), 0.1, 2.0, np.float32(0.1), np.int8(3)),
    *(np.uint64(2**64 - 1), Decimal("1.10"), Decimal("1e-20"), "a", "a\0b", b"b", b"\xff"),
    *(DAY, NOON, NOON.replace(tzinfo=UTC), dt.datetime(1, 1, 1), pd.Timestamp(1001), NOON.time()),
    *(pd.Timestamp(1, tz="Asia/Tokyo"), dt.timedelta(1), pd.Timedelta(1), dt.timedelta.max),
    *(dt.time(1, tzinfo=UTC), uuid.UUID(int=1), Fraction(1, 3), 1j, None),
]


def random_cells(rng, count, depth):
    """Cells drawn from a few of `CELLS`, some of them in lists or dicts."""
    pool = rng.sample(CELLS, rng.randint(1, 3))
    nestings = [rng.choice([list, dict]) for _ in range(depth)]

    def draw(level):
        if level == depth or rng.random() < 0.05:
            return rng.choice(pool)
        if nestings[level] is dict:
            return {"a": draw(level + 1), "b": draw(level + 1)}
        return [draw(level + 1) for _ in range(rng.randint(0, 2))]

    return [draw(0) for _ in range(count)]


def cells_in(entry):
    if isinstance(entry, NestedBatch):
        fields = {key: cells_in(value) for key, value in entry.items()}
        return [{key: fields[key][row] for key in fields} for row in range(entry.batch_size[0])]
    return list(entry)


@pytest.mark.parametrize("seed", range(10))
def test_random_objects_keep_their_values(seed):
    rng, held = random.Random(seed), 0
    for _ in range(100):
        cells = random_cells(rng, 4, rng.choice([0, 0, 1, 2]))
        series = pd.Series(cells, dtype=object)
        for batch in (from_table(pd.DataFrame({"x": series})), NestedBatch(x=series)[:]):
            assert exact_cells(cells_in(batch["x"])) == exact_cells(cells)
        try:
            table = NestedBatch(x=cells).to_table()
        except TypeError as error:
            assert "'x'" in str(error)
        else:
            held += 1
            assert exact_cells(read_back(table)) == exact_cells(cells)
    assert held > 25


@pytest.mark.parametrize(
    "cells",
    [[DAY, NOON], [NOON, 5], ["a", b"b"], [1.5, True], [2**53 + 1, 0.5], [Decimal(1), 2]],
)
@pytest.mark.parametrize("dtype", [object, "category"])
def test_mixed_cells_stay_the_same_objects(cells, dtype):
    series = pd.Series(cells, dtype=object).astype(dtype)
    result = from_table(pd.DataFrame({"x": series}))["x"]
    assert list(map(repr, result)) == list(map(repr, series))


def test_object_columns_that_an_array_holds_become_arrays():
    columns = {
        "n": [1, 2],
        "mixed": [1, 2.5],
        "gap": [1, None],
        "none": [None, None],
        "ids": [np.ones(2, "f4"), np.ones(1, "f4")],
        "nested": [[[1]], None],
        "meta": [{"a": 1, "b": "x"}, {"b": None, "a": 2}],
    }
    frame = pd.DataFrame({key: pd.Series(cells, dtype=object) for key, cells in columns.items()})
    assert from_table(frame, fill={"gap": -1, "none": 0, "nested": 0}) == {
        "n": np.array([1, 2]),
        "mixed": np.array([1, 2.5]),
        "gap": np.array([1, -1]),
        "none": np.array([0, 0]),
        "ids": Ragged(columns["ids"]),
        "nested": [[[1]], []],
        "meta": {"a": np.array([1, 2]), "b": ["x", None]},
    }


@pytest.mark.parametrize(
    "edit",
    [
        "frame.loc[frame.index[0], ['a', 's', 'masked', 'time']] = [99, 'z', 99, NOON]",
        "frame.iloc[0] = frame.iloc[1]",
        "frame.iat[0, 0] = 99",
        "frame['a'] += 1; frame['masked'] += 1",
        "frame.replace({'a': {1: 99}}, inplace=True)",
        "frame['words'].iloc[0].append('z'); frame['ids'].iloc[0][0] = 99",
    ],
)
def test_editing_a_frame_changes_nothing_in_the_batch(edit):
    frame = pd.DataFrame(
        {
            "a": [1, 2],
            "s": ["x", "y"],
            "masked": pd.array([1, 2]),
            "time": pd.to_datetime([1, 2], unit="s").as_unit("ns"),
            "words": [["a"], []],
            "ids": [np.ones(2), np.ones(1)],
        }
    )
    frame = frame.set_index(frame["a"].rename("index"))
    batch = from_table(frame)
    expected, array = batch.clone(), from_table(frame)["a"][:1]
    gc.collect()
    exec(edit, {"frame": frame, "NOON": NOON})
    assert batch == expected
    assert array.tolist() == [1]


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 writes in place, so it is copied")
def test_pandas_3_is_not_copied():
    frame = pd.DataFrame({"a": [1, 2]})
    array = from_table(frame)["a"]
    assert np.shares_memory(array, frame["a"].to_numpy())
    frame.loc[0, "a"] = 99
    assert array.tolist() == [1, 2]


def test_structured_arrays_keep_their_times_and_do_not_show_edits():
    rows = np.zeros(2, [("n", "i4"), ("span", "m8[ns]"), ("times", "M8[ns]", (1,))])
    rows["span"], rows["times"] = [1, 2], [[1], ["NaT"]]
    batch = from_table(rows)
    rows["n"] = 9
    assert batch == {
        "n": np.zeros(2, "i4"),
        "span": [pd.Timedelta(1), pd.Timedelta(2)],
        "times": [[pd.Timestamp(1)], [None]],
    }


@pytest.mark.parametrize(
    ("value", "cells"),
    [
        (np.array([b"a\0b"]), [b"a\0b"]),
        (np.array([["a\0b"]]), [["a\0b"]]),
        ([np.array(["a\0b"])], [["a\0b"]]),
        (Const(np.array(["a\0b"])), [["a\0b"]]),
        (Const([pd.Timestamp(1)]), [[pd.Timestamp(1)]]),
        (np.array([3], "M8[10s]"), [dt.datetime(1970, 1, 1, 0, 0, 30)]),
        (np.array([3], "m8[h]"), [dt.timedelta(hours=3)]),
        ([[np.float32(0.5), 0.1]], [[0.5, 0.1]]),
        ([[np.ma.array([1, 2], mask=[0, 1])]], [[[1, None]]]),
        ([[(0, 2), (2, 5)]], [[[0, 2], [2, 5]]]),
        ([[("a", 1)]], [[("a", 1)]]),
        ([{"a": torch.tensor(1), "b": pd.NaT}], [{"a": 1, "b": None}]),
    ],
)
def test_to_table_keeps(value, cells):
    assert NestedBatch(x=value, batch_size=1).to_table()["x"].to_pylist() == cells


@pytest.mark.parametrize(
    "value",
    [
        [dt.time(1, tzinfo=UTC)],
        [{b"a": 1}],
        [{1: "a"}],
        [[float("nan"), "a"]],
        [Decimal("NaN")],
        [[dt.datetime(1, 1, 1), pd.Timestamp(1)]],
        [[DAY, NOON]],
        np.array([1], "M8[ps]"),
        np.array([2**40], "M8[D]"),
        np.array([1], "m8[M]"),
    ],
)
def test_to_table_refuses(value):
    with pytest.raises(TypeError, match=r"'x'.*exclude"):
        NestedBatch(x=value).to_table()


@pytest.mark.parametrize(
    ("dtype", "count", "fix"),
    [
        (pa.time64("ns"), 1001, pa.int64()),
        (pa.date64(), 5, pa.timestamp("ms")),
        (pa.timestamp("s", "UTC"), 2**62, pa.int64()),
        (pa.duration("s"), 2**62, pa.int64()),
        (pa.timestamp("ns"), -(2**63), pa.int64()),
    ],
)
def test_times_that_python_cannot_hold_raise_and_the_fix_works(dtype, count, fix):
    times = pa.array([count], pa.int64()).view(dtype)
    for column in (times, pa.ListArray.from_arrays([0, 1], times)):
        with pytest.raises(ValueError, match=r"'x'.*[Cc]ast"):
            from_table(pa.table({"x": column}))
    assert from_table(pa.table({"x": times.cast(fix)}))["x"].view("i8").tolist() == [count]


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (pa.timestamp("s"), NOON.replace(microsecond=1)),
        (pa.list_(pa.int64()), [1.5]),
        (pa.list_(pa.int8(), 2), 0.5),
    ],
)
def test_a_fill_is_not_cut_short(dtype, fill):
    with pytest.raises(ValueError, match="'x'"):
        from_table(pa.table({"x": pa.array([None], dtype)}), fill={"x": fill})


@pytest.mark.parametrize("order", [None, [2, 0, 1], [1, 2, 0], [0, 2, 1]])
def test_tensors_with_a_permutation_and_nulls(order):
    stored = np.arange(72.0).reshape(3, 2, 3, 4)
    dtype = pa.fixed_shape_tensor(pa.float64(), (2, 3, 4), permutation=order)
    rows = stored.reshape(3, -1).tolist()

    def read(**options):
        tensors = pa.ExtensionArray.from_storage(dtype, pa.array(rows, dtype.storage_type))
        table = pa.table({"x": pa.chunked_array([tensors[1:2], tensors[2:]])})
        first, second = (from_table(t, **options) for t in (table, pa.table({"x": tensors[1:]})))
        assert first == second
        return first["x"]

    expected = stored[1:].transpose(0, *[dim + 1 for dim in order or range(3)])
    np.testing.assert_array_equal(read(), expected, strict=True)
    rows[1][5], expected[expected == 29] = None, np.nan
    np.testing.assert_array_equal(read(), expected, strict=True)
    rows[2], expected[1] = None, -1
    np.testing.assert_array_equal(np.array(read()[0], float), expected[0], strict=True)
    assert read()[1] is None
    np.testing.assert_array_equal(read(fill={"x": -1}), np.nan_to_num(expected, nan=-1))


def test_an_integer_tensor_with_a_null_element_is_a_list():
    dtype = pa.fixed_shape_tensor(pa.int8(), (2, 2), permutation=[1, 0])
    tensors = pa.ExtensionArray.from_storage(dtype, pa.array([[1, None, 3, 4]], dtype.storage_type))
    assert from_table(pa.table({"x": tensors}))["x"] == [[[1, 3], [None, 4]]]


def test_an_index_with_a_columns_name():
    frame = pd.DataFrame({"id": [10, 20, 30]})
    for table in (frame.rename_axis("id"), frame.set_index("id", drop=False)):
        assert from_table(table) == {"id": np.array([10, 20, 30])}
    assert from_table(frame.rename_axis("id")[1:]) == {
        "__index_level_0__": np.array([1, 2]),
        "id": np.array([20, 30]),
    }


def shuffled(column, rows):
    """A dataset with these rows of `column`. The fingerprint saves hashing the data."""
    return datasets.Dataset(pa.table({"x": column}), fingerprint="x").select(rows)


def test_chunks_with_more_categories_than_their_index_counts():
    names = [f"name {i}" for i in range(200)]
    codes = pa.array(range(100), pa.int8())
    column = pa.chunked_array(
        [pa.DictionaryArray.from_arrays(codes, part) for part in (names[:100], names[100:])]
    )
    assert from_table(pa.table({"x": column}))["x"] == names
    assert from_table(pa.table({"x": column}), as_ragged="x") == {"x": Ragged(names)}


def test_a_filled_struct_with_a_union():
    codes, members = pa.array([0, 1, 1], pa.int8()), [pa.array([1, 2, 3]), pa.array(list("abc"))]
    fields = [pa.UnionArray.from_sparse(codes, members), members[0]]
    column = pa.StructArray.from_arrays(fields, ["u", "n"], mask=pa.array([False, False, True]))
    assert from_table(pa.table({"x": column}), fill={"x.n": -1})["x"] == {
        "u": [1, "b", None],
        "n": np.array([1, 2, -1]),
    }


def test_a_map_is_still_a_map_after_pickling():
    table = pa.table({"x": pa.array([[("a", "b")], []], pa.map_(pa.string(), pa.string()))})
    assert pickle.loads(pickle.dumps(from_table(table))).to_table() == table


def test_views_with_fill():
    table = pa.table(
        {
            "text": pa.array(["a", None], pa.string_view()),
            "ids": pa.array([[1], None], pa.list_view(pa.int64())),
            "words": pa.array([["a"], None], pa.list_view(pa.string())),
            "views": pa.array([["a"], None], pa.list_(pa.string_view())),
        }
    )
    fill = {"text": "?", "ids": [7], "words": ["?"], "views": 0}
    assert from_table(table, as_ragged="text", fill=fill) == {
        "text": Ragged(["a", "?"]),
        "ids": Ragged([np.array([1]), np.array([7])]),
        "words": [["a"], ["?"]],
        "views": [["a"], []],
    }


@pytest.mark.parametrize("dtype", [pa.string(), pa.binary()])
def test_selected_rows_of_a_column_over_2_gb(dtype):
    chunk = pa.array(["a", "x" * 2**24, "b"], dtype)
    column = pa.chunked_array([chunk] * 130)  # the chunks share 16 MB
    dataset, expected = shuffled(column, [389, 0, 200]), chunk.take([2, 0, 2]).to_pylist()
    assert from_table(dataset)["x"] == NestedBatch(x=dataset["x"])[:]["x"] == expected


@pytest.mark.parametrize("seed", range(3))
def test_rows_are_taken_from_chunks_of_any_type(seed):
    from tdict._interop.arrow import take_rows

    rng = random.Random(seed)
    codes = pa.array(range(100), pa.int8())  # these rows do not fit in one array
    parts = [pa.DictionaryArray.from_arrays(codes, np.arange(100) + start) for start in (0, 100)]
    for column in (pa.chunked_array(parts), *(random_column(rng) for _ in range(60))):
        cells = column.to_pylist()
        rows = rng.choices(range(len(cells)), k=len(cells))
        taken = take_rows(column, np.array(rows, np.int64)).to_pylist()
        assert exact_cells(taken) == exact_cells(cells[row] for row in rows)


def test_to_table_widens_offsets_that_would_overflow(monkeypatch):
    monkeypatch.setattr("tdict._interop.to_table.MAX_OFFSET", 50)
    cells = [{"text": ["a"] * 60, "data": b"b" * 60}]
    column = NestedBatch(x=cells).to_table()["x"]
    assert column.to_pylist() == cells
    assert column.type == pa.struct(
        {"text": pa.large_list(pa.large_string()), "data": pa.large_binary()}
    )


JSON_CELLS = [
    [{"on": True}, {"minutes": 5}],
    [{"a": None}, {}, None],
    [[{"role": "user"}, {"role": "tool", "id": 1}], []],
    [[{"a": {"x": 1}}], [{"a": {"y": 1}}]],
    [1.5, True],
    [1, "1"],
    [[1, "né"], {"a": 2**53 + 1}],
    [2**53 + 1, 0.5],
    [10**80, 1],
]


@pytest.mark.parametrize("cells", JSON_CELLS, ids=str)
def test_cells_that_only_json_holds_come_back_the_same(cells, tmp_path):
    import pyarrow.parquet as pq

    table = NestedBatch(x=cells, inner={"x": cells}).to_table()
    assert table["x"].type == pa.json_()
    pq.write_table(table, tmp_path / "file")
    frame = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
    for source in (table, pq.read_table(tmp_path / "file"), datasets.Dataset(table), frame):
        assert repr(from_table(source)["x"]) == repr(cells)
    assert repr(from_table(table)["inner", "x"]) == repr(cells)


def test_json_features_give_their_values():
    rows = [{"x": {"on": True}, "turns": [{"a": 1}, {"b": "1"}]}, {"x": [1, "a"], "turns": []}]
    features = datasets.Features(x=datasets.Json(), turns=datasets.List(datasets.Json()))
    dataset = datasets.Dataset.from_list(rows, features).select([1, 0])
    batch = from_table(dataset)
    for key in features:
        assert batch[key] == list(dataset[key]) == [row[key] for row in rows[::-1]]


def test_broken_json_names_its_column():
    with pytest.raises(ValueError, match="'x'"):
        from_table(pa.table({"x": pa.array(["{"], pa.json_())}))


def test_union_cells_that_0_3_pickled_open():
    name = b"\x80\x02ctdict._interop.arrow_to_cells\n"
    assert pickle.loads(name + b"UnionList\n)\x81K\x01a.") == [1]
    assert pickle.loads(name + b"UnionStruct\n)\x81K\x01K\x02s.") == {1: 2}
