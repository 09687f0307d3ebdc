"""from_table, to_table and columns, with the real libraries."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
import torch

from tdict import Const, NestedBatch, Ragged

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
from_table = NestedBatch.from_table

NAIVE = [dt.datetime(2024, 1, day, 12) for day in (1, 2, 3)]
AWARE = [time.replace(tzinfo=dt.timezone.utc) for time in NAIVE]
BIG = 2**53 + 1
# Each is its Arrow type, its cells, and what from_table makes of them.
COLUMNS = {
    "int": (pa.int32(), [1, 2, 3], np.array([1, 2, 3], "i4")),
    "big": (pa.int64(), [BIG, 0, -BIG], np.array([BIG, 0, -BIG])),
    "float": (pa.float32(), [0.5, 1.5, 2.5], np.array([0.5, 1.5, 2.5], "f4")),
    "flag": (pa.bool_(), [True, False, True], np.array([True, False, True])),
    "time": (pa.timestamp("us"), NAIVE, np.array(NAIVE, "M8[us]")),
    "zoned": (pa.timestamp("us", "Europe/Paris"), AWARE, AWARE),
    "date": (pa.date32(), *[[time.date() for time in NAIVE]] * 2),
    "text": (pa.string(), *[["a", "", "né"]] * 2),
    "bytes": (pa.binary(), *[[b"a", b"", b"\0"]] * 2),
    "category": (pa.dictionary(pa.int32(), pa.string()), *[["x", "y", "x"]] * 2),
    "price": (pa.decimal128(5, 2), *[[Decimal("1.10"), Decimal("2.00"), Decimal("3.33")]] * 2),
    "ids": (
        pa.list_(pa.int64()),
        [[1, 2], [], [3]],
        Ragged.from_lengths(np.arange(1, 4), [2, 0, 1]),
    ),
    "words": (pa.list_(pa.string()), *[[["a"], [], ["b", "c"]]] * 2),
    "nested": (pa.list_(pa.list_(pa.int64())), *[[[[1], []], [], [[2, 3]]]] * 2),
    "point": (
        pa.list_(pa.float32(), 2),
        [[0, 1], [2, 3], [4, 5]],
        np.arange(6, dtype="f4").reshape(3, 2),
    ),
    "meta": (
        pa.struct({"n": pa.int64(), "s": pa.string()}),
        [{"n": i, "s": s} for i, s in enumerate("abc")],
        {"n": np.arange(3), "s": list("abc")},
    ),
}
TABLE = pa.table({name: pa.array(cells, kind) for name, (kind, cells, _) in COLUMNS.items()})
EXPECTED = NestedBatch({name: column[2] for name, column in COLUMNS.items()})
GAPPY = pa.table(
    {name: pa.array([cells[0], None, cells[2]], kind) for name, (kind, cells, _) in COLUMNS.items()}
)
READERS = {
    "arrow": pq.read_table,
    "record batch": lambda path: pa.RecordBatch.from_struct_array(
        pq.read_table(path).to_struct_array().combine_chunks()
    ),
    "pandas": lambda path: pd.read_parquet(path, dtype_backend="pyarrow"),
    "nullable pandas": lambda path: pd.read_parquet(path, dtype_backend="numpy_nullable"),
    "polars": pl.read_parquet,
    "datasets": lambda path: datasets.Dataset(pq.read_table(path)),
}


@pytest.fixture(params=READERS)
def read(request, tmp_path):
    def through_parquet(table):
        pq.write_table(table, tmp_path / "table.parquet", row_group_size=2)
        try:
            return READERS[request.param](tmp_path / "table.parquet")
        except pa.ArrowInvalid as error:
            if "Expected all lists to be of size" not in str(error):
                raise
            pytest.skip("this pyarrow cannot read back a null list of fixed size")

    # This one forgets that lists have a fixed size, and makes floats of the ints in a struct.
    through_parquet.lost = ["point", "meta"] * (request.param == "nullable pandas")
    return through_parquet


def test_every_library_gives_the_same_batch(read):
    batch = from_table(read(TABLE))
    assert batch.exclude(*read.lost) == EXPECTED.exclude(*read.lost)
    assert batch["zoned"][0].utcoffset() == dt.timedelta(hours=1)
    assert from_table(batch.to_table()) == batch


def test_gaps_in_every_type(read):
    batch = from_table(read(GAPPY))
    assert np.array_equal(batch.pop("float"), [0.5, np.nan, 2.5], equal_nan=True)
    assert batch == {
        name: [cells[0], None, cells[2]]
        for name, (_, cells, _) in COLUMNS.items()
        if name != "float"
    }
    assert from_table(batch.to_table()) == batch


def test_fill_keeps_arrays(read):
    fill = {
        "big": -1,
        "float": 0,
        "flag": False,
        "text": "?",
        "category": "?",
        "time": NAIVE[0],
        "ids": [],
        "point": 9,
        "meta": -1,
    }
    fill = {key: value for key, value in fill.items() if key not in read.lost}
    batch = from_table(read(GAPPY.select(list(fill))), fill=fill, as_ragged="text")
    expected = NestedBatch(
        big=np.array([BIG, -1, -BIG]),
        float=np.array([0.5, 0, 2.5], "f4"),
        flag=np.array([True, False, True]),
        text=Ragged(["a", "?", "né"]),
        category=["x", "?", "x"],
        time=np.array([NAIVE[0], NAIVE[0], NAIVE[2]], "M8[us]"),
        ids=EXPECTED["ids"],
        point=np.array([[0, 1], [9, 9], [4, 5]], "f4"),
        meta={"n": np.array([0, -1, 2]), "s": ["a", None, "c"]},
    )
    assert batch == expected.exclude(*read.lost)


def test_no_rows(read):
    batch = from_table(read(TABLE.slice(0, 0)))
    assert (batch.batch_size, list(batch), batch["big"].dtype) == ((0,), list(COLUMNS), np.int64)
    assert batch.to_table().shape == (0, len(COLUMNS))


def test_csv(tmp_path):
    from pyarrow import csv

    path = tmp_path / "table.csv"
    path.write_text(f'id,score,name,seen\n{BIG},0.5,"a, b",true\n,,né,false\n', "utf-8")
    expected = {
        "id": [BIG, None],
        "score": np.array([0.5, np.nan]),
        "name": ["a, b", "né"],
        "seen": np.array([True, False]),
    }
    for table in (
        csv.read_csv(path),
        pl.read_csv(path),
        pd.read_csv(path, dtype_backend="numpy_nullable"),
        datasets.Dataset(csv.read_csv(path)),
    ):
        assert from_table(table) == expected


def test_rows_come_in_their_current_order():
    whole = from_table(TABLE, as_ragged=["text", "category"])
    frame = TABLE.to_pandas(types_mapper=pd.ArrowDtype)
    shuffled = datasets.Dataset(TABLE).shuffle(seed=3)
    for table, rows in [
        (TABLE.slice(1), [1, 2]),
        (pa.concat_tables([TABLE.slice(2), TABLE.slice(0, 1)]), [2, 0]),
        (frame[frame["flag"]], [0, 2]),
        (pl.from_arrow(TABLE).reverse(), [2, 1, 0]),
        (shuffled, [n - 1 for n in shuffled["int"]]),
    ]:
        assert from_table(table, as_ragged=["text", "category"]) == whole[rows]


def test_values_are_not_copied():
    batch = from_table(TABLE.slice(1), as_ragged="text")
    for name, array in (
        ("big", batch["big"]),
        ("ids", batch["ids"].values),
        ("text", batch["text"].values),
        ("point", batch["point"]),
    ):
        data = TABLE[name].chunk(0).buffers()[-1]
        assert data.address <= array.ctypes.data < data.address + data.size


def test_a_write_never_reaches_the_table():
    frame = pd.DataFrame({"n": [1, 2], "ids": [[1], [2]], "s": ["a", "b"]})
    for table in (frame, pa.table(frame)):
        batch = from_table(table)
        view = batch[:1]
        batch[0] = batch[1]
        batch *= 2
        assert view.to_table().to_pylist() == [{"n": 4, "ids": [4], "s": "b"}]
        assert from_table(table)["n"].tolist() == [1, 2]


def test_maps_nanoseconds_and_shards_with_gaps_go_back():
    table = pa.table(
        {
            "map": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int64())),
            "span": pa.array([1, 1500, None], pa.duration("ns")),
            "zoned": pa.array([1, 1500, None], pa.timestamp("ns", "UTC")),
            "time": [*NAIVE[:2], None],
            "ids": [[1], [2], None],
        }
    )
    assert NestedBatch.cat([from_table(table[:2]), from_table(table[2:])]).to_table() == table


def test_pandas_names_and_objects():
    frame = pd.DataFrame(
        {
            0: [1, 2],
            "mixed": [1, "a"],
            "month": pd.period_range("2024-01", periods=2, freq="M"),
            "text": ["a", np.nan],
        }
    )
    frame.index = pd.Index([7, 9], name="id")
    assert from_table(frame) == {
        "id": np.array([7, 9]),
        "0": np.array([1, 2]),
        "mixed": [1, "a"],
        "month": list(frame["month"]),
        "text": ["a", None],
    }
    assert list(from_table(frame.reset_index().set_index("id", drop=False))).count("id") == 1
    headed = pd.DataFrame(
        [[1, 2, 3]], columns=pd.MultiIndex.from_tuples([("a", "x"), ("a", "y"), ("b", "")])
    )
    assert [path for path, _ in from_table(headed).leaves()] == [("a", "x"), ("a", "y"), ("b",)]


def test_what_cannot_be_converted_names_its_column():
    for table, options in [
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), {}),
        (pa.table([[1], [2]], ["x", "x"]), {}),
        (pa.table({"x": [1, None]}), {"fill": {"x": 0.5}}),
        (pa.table({"x": ["a", None]}), {"as_ragged": "x"}),
        (pa.table({"x": [1, 2]}), {"as_ragged": "x"}),
        (pa.table({"y": [1]}), {"fill": {"x": 0}}),
    ]:
        with pytest.raises((TypeError, ValueError, KeyError), match="'x'"):
            from_table(table, **options)
    for value in ([object()], torch.ones(1, dtype=torch.complex64), [[1, b"a"]]):
        with pytest.raises(TypeError, match=r"'a\.x'"):
            NestedBatch(a={"x": value}).to_table()


def test_arrays_with_shapes():
    grid = np.arange(12, dtype="f4").reshape(2, 2, 3)
    features = datasets.Features(x=datasets.Array2D((2, 3), "float32"))
    structured = np.array([(row, "a") for row in grid], [("x", "f4", (2, 3)), ("s", "U1")])
    for table in (
        datasets.Dataset.from_dict({"x": grid}, features),
        pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(grid)}),
        pl.DataFrame({"x": grid}),
        structured,
    ):
        assert from_table(table).select("x") == {"x": grid}
    assert from_table(structured)["s"] == ["a", "a"]


def test_to_table_takes_every_kind():
    batch = NestedBatch(
        x=torch.ones(2, 2, 3, requires_grad=True),
        half=torch.ones(2, dtype=torch.bfloat16),
        none=torch.ones(2, 0),
        boxes=Ragged([torch.ones(1, 4), torch.ones(0, 4)]),
        text=Ragged(["né", ""]),
        cells=[torch.arange(2), torch.arange(1)],
        pair=(np.arange(2), np.array(["a", "b"])),
        task="qa",
        classes=Const(["a", "b", "c"]),
        empty={},
    )
    assert from_table(batch.to_table(), as_ragged="text") == {
        **batch.select("x", "half", "none", "boxes", "text", "empty").numpy(),
        "cells": Ragged([np.arange(2), np.arange(1)]),
        "pair": {"0": np.arange(2), "1": ["a", "b"]},
        "task": ["qa"] * 2,
        "classes": [["a", "b", "c"]] * 2,
    }
    assert NestedBatch(batch_size=3).to_table().num_rows == 3


def test_a_typed_class_converts_to_its_fields():
    class Row(NestedBatch):
        big: torch.Tensor
        text: Ragged[str]
        ids: Ragged

    rows = Row.from_table(TABLE.select(["big", "text", "ids"]))
    assert (rows.big.dtype, rows.text[2], rows.ids.values.dtype) == (torch.int64, "né", torch.int64)


def test_the_constructor_points_to_from_table():
    two = {"text": ["a", "b"], "label": [0, 1]}
    for table in (
        pa.table(two),
        pl.DataFrame(two),
        datasets.Dataset.from_dict(two),
        np.zeros(2, "U1,i4"),
    ):
        with pytest.raises(TypeError, match="from_table"):
            NestedBatch(table)
    assert NestedBatch(pd.DataFrame(two))[[1]] == from_table(pa.table(two))[[1]]


MAKERS = [
    lambda cells: pd.Series(cells, index=[5, 3, 9]),
    pd.Index,
    pd.array,
    pl.Series,
    pa.array,
    lambda cells: pa.chunked_array([cells[:1], cells[1:]]),
    lambda cells: datasets.Dataset.from_dict({"y": cells[::-1]}).select([2, 1, 0])["y"],
]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("cells", [[1, 2, 3], ["a", "b", "c"]])
def test_a_column_holds_rows(make, cells):
    column = make(cells)
    batch = NestedBatch(x=torch.arange(3), a={"y": column})
    assert type(batch["a", "y"]) in (np.ndarray, list) and list(batch.a.y) == cells
    assert list(batch[[2, 0]]["a", "y"]) == [cells[2], cells[0]]
    assert NestedBatch(y=column).batch_size == (3,)
    copy = batch[::-1]
    copy.at[:]["a", "y"] = column
    assert copy["a"] == batch["a"]
    batch[1:].at[0]["a", "y"] = cells[0]
    assert list(batch["a", "y"]) == [cells[0], cells[0], cells[2]]
    assert list(NestedBatch(y=column)[:]["y"]) == cells


@pytest.mark.parametrize("make", MAKERS)
def test_a_column_is_an_index_or_a_mask(make):
    batch = NestedBatch(x=torch.arange(3))
    assert batch[make([2, 0, 0])]["x"].tolist() == [2, 0, 0]
    assert batch[make([True, False, True])]["x"].tolist() == [0, 2]
    assert batch.where(make([False, True, False]), 9)["x"].tolist() == [9, 1, 9]


def test_typed_fields_take_columns():
    class Row(NestedBatch):
        array: np.ndarray

    row = Row(array=pd.Series([3, 4]))
    assert (type(row.array), row[1].array) == (np.ndarray, 4)


def test_pandas_columns_need_no_pyarrow():
    code = """
import sys; sys.modules["pyarrow"] = None
import pandas as pd, pytest
from tdict import NestedBatch
batch = NestedBatch(x=pd.Series([1, 2]), s=pd.Series(["a", None]))[[1, 0]]
assert (batch["x"].tolist(), batch["s"]) == ([2, 1], [None, "a"])
with pytest.raises(ImportError, match="'tables' extra"):
    batch.to_table()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_empty_shard_changes_no_column():
    frame = pd.DataFrame({"x": [1.0, 2.0], "ids": [[1], [2, 3]], "name": ["a", "b"]})
    joined = NestedBatch.cat([from_table(pd.DataFrame(columns=frame.columns)), from_table(frame)])
    assert [type(value) for value in joined.values()] == [np.ndarray, Ragged, list]
    assert joined == from_table(frame)


def test_plausible_mistakes_say_what_to_write():
    frame = pd.DataFrame({"text": pd.Categorical(["a", None])})
    with pytest.raises(KeyError, match="Did you mean 'text'"):
        from_table(frame, as_ragged="txet")
    with pytest.raises(TypeError, match='Give a string, such as ""'):
        from_table(frame, fill={"text": 0})
    assert from_table(frame, fill={"text": ""})["text"] == ["a", ""]
    splits = datasets.DatasetDict(test=datasets.Dataset.from_dict({"x": [1]}))
    with pytest.raises(TypeError, match=r"Pick a split.*dataset\['test'\]"):
        from_table(splits)


@pytest.mark.parametrize(
    "column", [pd.cut([1, 2], 2), pd.period_range("2020", periods=2, freq="M")]
)
def test_intervals_and_periods_go_back_as_strings(column):
    frame = pd.DataFrame({"c": column})
    with pytest.raises(TypeError, match="'c': a table cannot hold"):
        from_table(frame).to_table()
    assert from_table(frame.astype(str)).to_table()["c"].to_pylist() == list(map(str, column))
