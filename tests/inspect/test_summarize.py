import gc
import re
import sys
import tracemalloc
import unicodedata
import weakref
from html.parser import HTMLParser
from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import Const, NestedBatch, Ragged

from ..support.gpu import measuring
from ..support.oracle import LEAVES, RAGGED, make, numbers, recipes, shapes
from .test_comparing import HOLDERS, objects

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


class Page(HTMLParser):
    """The tags of a report's HTML, and its table by key and by column."""

    def __init__(self, report):
        super().__init__()
        self.tags, self.rows = set(), []
        self.feed(report._repr_html_())
        self.table = {row[0]: dict(zip(self.rows[0], row, strict=True)) for row in self.rows[1:]}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, data):
        if self.rows:
            self.rows[-1][-1] += data


def row_for(value, **options):
    return next(iter(Page(NestedBatch(x=value).summarize(**options)).table.values()))


def stats(row):
    return " ".join(row[name] for name in ("min", "mean", "max", "NaN", "inf"))


def assert_fits(report):
    """The tables fit. The notes are prose, which a terminal wraps."""
    assert str(report).replace("\n", "").isprintable()
    tables = [part for part in str(report).split("\n\n") if part.startswith("key")]
    assert tables or not Page(report).table
    for line in "\n".join(tables).split("\n"):
        visible = [char for char in line if unicodedata.category(char) not in ("Mn", "Me")]
        assert sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in visible) <= 100


@given(recipes([*LEAVES, *RAGGED]), shapes(min_dims=0))
def test_every_kind_and_batch_size(recipe, shape):
    batch = make(recipe, numbers(*shape))
    report = batch.summarize()
    assert_fits(report)
    assert len(Page(report).table) >= len(list(batch.leaves()))
    assert batch == make(recipe, numbers(*shape))


@pytest.mark.parametrize("name", [name for name in HOLDERS if name != "masked"])
def test_it_measures_every_number(name):
    x = torch.tensor([[0, nan], [2, inf], [7, nan]], dtype=torch.float64)
    batch = NestedBatch(x=HOLDERS[name](x), batch_size=3)
    expected = {"complex": "0 3 7 3 0", "distributions": "0 1.667 7 2 1"}.get(name, "0 3 7 2 1")
    assert stats(first(batch)) == expected
    assert "has NaN or infinity" in str(batch.summarize())


def first(batch):
    return next(iter(Page(batch.summarize()).table.values()))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor([1e308, 1e308], dtype=torch.float64), "1e+308 1e+308 1e+308 0 0"),
        (torch.full((5000,), 60000.0).half(), "6e+04 6e+04 6e+04 0 0"),
        (torch.tensor([1, 2]).to(torch.float8_e5m2), "1 1.5 2 0 0"),
        (np.array([2**64 - 1] * 2, "u8"), "1.845e+19 1.845e+19 1.845e+19 0 0"),
        (np.ma.masked_array([1, 99, 3], [0, 1, 0]), "1 2 3 0 0"),
        (torch.tensor([nan]), "   1 "),
        ([True, 2.5, None, "a", np.int8(-2)], "-2 0.5 2.5 0 0"),
        ([0, 10**5000], "0 >1e308 >1e308 0 0"),
        (torch.arange(1_000_001), "0 5e+05 1000000 0 0"),
        (Ragged(torch.arange(900_000).view(-1, 9))[1::2], "9 4.5e+05 899999 0 0"),
        (torch.ones(2, device="meta"), "    "),
    ],
    ids=range(11),
)
def test_statistics(value, expected):
    assert stats(row_for(value)) == expected


@pytest.mark.parametrize(
    ("value", "form", "size", "lengths", "rows"),
    [
        (torch.ones(2, 1).bfloat16(), "bf16[2, 1] cpu", "4 B", "", "[1]\n[1]"),
        (torch.ones(2, device="meta"), "f32[2] meta", "8 B", "", ""),
        (Ragged([[1, 2], []]), "Ragged(i64[2, *]) cpu", "16 B", "0 to 2", "[1, 2]\n[]"),
        (Ragged(["é", "abc"]), "Ragged(str[2, *])", "5 B", "2 to 3", "'é'\n'abc'"),
        (np.array(["a", "bc"]), "<U2[2] numpy", "16 B", "1 to 2", "'a'\n'bc'"),
        (objects(["a", None]), "object[2] numpy of str, None", "16 B", "1", "'a'\nNone"),
        ([torch.ones(1), torch.ones(0)], "list[2] of f32 cpu", "4 B", "0 to 1", "[1]\n[]"),
        (torch.eye(2).to_sparse(), "f32[2, 2] cpu", "16 B", "", "[1, 0]\n[0, 1]"),
        (Const(range(3)), "Const(<range>)", "", "", "range(0, 3)"),
        (0.5, "0.5", "", "", "0.5"),
    ],
    ids=range(10),
)
def test_the_other_columns(value, form, size, lengths, rows):
    row = row_for(value)
    assert [row[k] for k in ("type", "size", "lengths", "first rows")] == [
        form,
        size,
        lengths,
        rows,
    ]


def test_rows():
    assert row_for(list(range(9)), rows=5)["first rows"] == "0\n1\n2\n3\n4"
    assert row_for(list(range(9)), rows=0)["first rows"] == ""
    assert first(NestedBatch(x=numbers(2, 2), batch_size=(2, 2)))["first rows"] == "0\n1\n2"
    for rows, error in ((-1, ValueError), (1.5, TypeError), (None, TypeError)):
        with pytest.raises(error, match="rows"):
            row_for([1], rows=rows)


def test_broken_values():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    assert row_for([Broken()])["first rows"] == "<Broken>"
    freed, loop = torch.ones(2), []
    freed.untyped_storage().resize_(0)
    assert "'x': not read, because its storage was freed" in str(NestedBatch(x=freed).summarize())
    loop.append(loop)
    with pytest.raises(ValueError, match=r"'x'.*contains itself"):
        row_for([loop])


TEXT = st.lists(
    st.sampled_from([*"a .漢\uff57😀\n\t\x1b\u202e\u0301\ud800", "long" * 20]), max_size=60
)


@given(st.dictionaries(TEXT.map("".join), TEXT.map("".join), max_size=4), st.integers(0, 20))
def test_the_table_fits_100_columns(texts, rows):
    wide = torch.tensor([-1.2345e-300, -1.2345e300, nan] * 3, dtype=torch.float64)
    batch = NestedBatch({k: {"s": [v] * 9, k: wide, "c": v} for k, v in texts.items()}, 9)
    batch["shape"] = wide.view(9, *[1] * 30)
    assert_fits(batch.summarize(rows))


def test_200_keys_each_have_a_line_and_the_columns_line_up():
    batch = NestedBatch({f"{'漢' * (i % 5)}{i}": torch.full((2,), float(i)) for i in range(200)})
    batch["150"][1] = nan
    lines = str(batch.summarize()).replace("漢", "..").splitlines()
    measured = [line for line in lines if "f32[2]" in line]
    assert len(measured) == 200 and len(set(map(len, measured))) == 1
    assert lines[-1] == "'150' (first in row 1): has NaN or infinity"


def test_users_text_stays_text():
    markup = '</td><img src=x>&amp;"'
    cls = type(markup, (NestedBatch,), {})
    batch = cls({markup: [markup, type(markup, (), {})(), nan], "c": markup})
    page = Page(batch.summarize())
    assert page.tags == {"div", "b", "table", "thead", "tbody", "tr", "th", "td"}
    assert len(page.table) == 2 and page.table[markup]["first rows"].startswith(repr(markup))


def test_the_report_does_not_keep_the_data_alive():
    batch = NestedBatch(x=torch.ones(2))
    alive, report = weakref.ref(batch["x"]), batch.summarize()
    del batch
    gc.collect()
    assert alive() is None and "f32[2]" in str(report)


def peak_of(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def resident():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmRSS:\s*(\d+)", status.read())[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="relies on /proc and sparse files")
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_mapped_file_of_10_gb_is_sampled(tmp_path, is_ragged, monkeypatch):
    monkeypatch.setattr("tdict._arrays.mapped._reserve_disk", lambda *_: None)  # keeps it sparse
    like = {"x": torch.zeros(2500), "reward": torch.zeros(())}
    batch = NestedBatch.allocate(tmp_path / "big", like, 1_000_000)
    batch.at[-1]["reward"] = nan
    batch["x"][990_000:] = 7.0
    batch = NestedBatch.load(tmp_path / "big", mmap=True)
    if is_ragged:
        batch["x"] = Ragged(batch["x"])
    before = resident()
    report, peak = peak_of(batch.summarize)
    assert peak < 20e6 and resident() - before < 300e6
    table = Page(report).table
    assert (table["x *"]["size"], table["x *"]["max"], table["reward"]["NaN"]) == (
        "10 GB",
        "7",
        "1",
    )
    assert re.search(r"'x': only a sample of the rows was read \(\*\), 0\.6\d%", str(report))
    assert "sample" not in str(batch[:1000].summarize())


def test_read_all_reads_every_row_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("tdict._inspect.summary.MAPPED_BUDGET", 1 << 20)
    batch = NestedBatch.allocate(tmp_path / "file", {"x": torch.zeros(1000)}, 10_000)
    batch["x"][-1, -1] = nan
    assert "only a sample" in str(batch.summarize())
    report, peak = peak_of(lambda: batch.summarize(read_all=True))
    assert Page(report).table["x"]["NaN"] == "1" and "sample" not in str(report) and peak < 10e6
    is_close, peak = peak_of(lambda: batch.allclose(batch, equal_nan=True))
    assert is_close and peak < 20e6


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["tensor", "ragged", "jagged", "containers"])
def test_on_a_gpu(name):
    host = NestedBatch(x=HOLDERS[name](torch.tensor([[1, nan], [2, 6]])))
    expected = first(host)
    assert first(host.to("cuda")) == expected | {"type": first(host.to("cuda"))["type"]}
    assert "cuda:0" in first(host.to("cuda"))["type"]


@pytest.mark.cuda
def test_it_needs_little_gpu_memory():
    batch = NestedBatch(x=torch.ones(2000, 2000)).to("cuda")
    with measuring() as sizes:
        assert stats(first(batch)) == "1 1 1 0 0" and batch.allclose(batch)
    assert sizes.peak < batch.nbytes / 4


def test_notes_name_the_first_row_with_a_nan_and_the_lists_with_none():
    wide = torch.zeros(300_000, 3).T  # read in several blocks, of which the first has row 2
    wide[2, 0] = wide[1, -1] = torch.nan
    ids = Ragged([[1.0, 2.0], [], [3.0, torch.inf]])
    batch = NestedBatch(wide=wide, ids=ids, cells=[1.0, None, torch.nan])
    assert str(batch.summarize()).splitlines()[-2:] == [
        "'wide' (first in row 1), 'ids' (first in row 2), 'cells': has NaN or infinity",
        "'cells': has None",
    ]
    grid = NestedBatch(x=np.array([[0, 0], [np.nan, 0]]), batch_size=(2, 2))
    assert "'x' (first in row (1, 0))" in str(grid.summarize())
