"""Values that contain themselves, sizes that no machine has, and masks that would be lost."""

import re
import resource
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch

from tdict import NestedBatch, Pad, Ragged, Spec


class Wave(NestedBatch):
    x: Annotated[torch.Tensor, Spec("time", dtype=torch.float32)]


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a line of code on some small batches, under a cap on memory."""
    names = {
        **{"B": NestedBatch, "Ragged": Ragged, "Pad": Pad, "Wave": Wave, "np": np, "torch": torch},
        "dense": NestedBatch(x=torch.zeros(2, 2)),
        "arrays": NestedBatch(x=np.zeros((2, 2))),
        "ragged": NestedBatch(x=Ragged([np.ones(2), np.ones(2)])),
        "objects": NestedBatch(x=np.array([None, None])),
    }
    before = {name: value.clone() for name, value in names.items() if type(value) is NestedBatch}
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, limits[1]))
    yield lambda code, value: exec(code, {**names, "path": tmp_path / "file", "v": value})
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert {name: names[name] for name in before} == before


WRITES = [
    line.replace("batch", name)
    for name in ("dense", "arrays", "ragged")
    for line in (
        "batch[0] = {'x': v}",
        "batch[:] = {'x': [v, v]}",
        "batch.at[0]['x'] = v",
        "batch.append({'x': v})",
        "batch.extend({'x': [v, v]})",
        "batch.with_rows(0, {'x': v})",
    )
]
JOINS = [
    "Ragged([v, v])",
    "Ragged([torch.ones(2), v])",
    "B(x=[v, v]).to_ragged('x')",
    "B.collate([{'x': v}, {'x': v}])",
    "B.collate([{'x': v}, {'x': [1.0]}], pad={'x': 0})",
    "B.collate([{'x': v}], as_ragged='x')",
    "B.cat([ragged, {'x': [v, v]}])",
]


def cycle(width, wrap=lambda items: items, start=()):
    items = list(start)
    items += [wrap(items)] * width
    return items


@pytest.mark.parametrize(
    "value",
    [cycle(1), cycle(2), cycle(5000), cycle(2, lambda c: (c, c)), cycle(2, start=[[]])],
    ids=["once", "twice", "wide", "tuples", "late"],
)
@pytest.mark.parametrize(
    "code",
    [
        *WRITES,
        *JOINS,
        "Ragged(v)",
        "Ragged.from_lengths(np.ones(2), v)",
        "B.stack([{'x': v}], dtype={'x': torch.int32})",
        "dense[v]",
        "ragged['x'][v]",
        "ragged['x'].slice_rows(v)",
        "dense.take_windows([0], v, ends=[])",
        "dense.repeat_interleave(v)",
        "B(x=[v]).to_table()",
    ],
)
def test_a_list_that_contains_itself(run, code, value):
    with pytest.raises(ValueError, match="contains itself"):
        run(code, value)


@pytest.mark.parametrize(
    "code", ["B(v)", "B(x=v)", "B.stack([v, v])", "B.collate([v, v])", "dense['y'] = v"]
)
def test_a_dict_that_contains_itself(run, code):
    value = {}
    value.update(a=value, b=value)
    with pytest.raises(ValueError, match="contains itself"):
        run(code, value)


@pytest.mark.parametrize("size", [2**40 + 1, 2**62, 10**30])
@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("ragged['x'].to_padded(length=v)", "length"),
        ("Pad(multiple_of=v)", "multiple_of"),
        ("B.collator(pad={'x': 0}, pad_to_multiple_of=v)", "pad_to_multiple_of"),
        ("Wave.zeros(v, time=1)", "batch_size"),
        ("Wave.zeros(1, time=v)", "time"),
        ("B(batch_size=v)", "batch_size"),
        ("dense.new_zeros((2, v // 2 + 1))", "batch_size"),
        ("B.allocate(path, dense[0], v)", "batch_size"),
        ("dense.resize_(v)", "n,"),
        ("dense.sample_rows(v, replacement=True)", "n,"),
        ("dense.repeat(v)", "repeats"),
        ("dense.repeat_interleave(v)", "repeats"),
        ("dense.repeat_interleave([1, v])", "repeats"),
        ("dense.expand(v, 2)", "sizes"),
        ("dense[:0].reshape(0, v)", "shape"),
        ("dense[:0].chunk(v)", "n,"),
        ("dense.tensor_split(v)", "indices_or_sections"),
        ("ragged.balance_rows(v, by='x')", "n,"),
        ("dense.take_windows([0], range(v), ends=[])", "offsets"),
    ],
)
def test_a_size_past_the_limit_is_named(run, code, name, size):
    with pytest.raises(ValueError, match=f"^{re.escape(name)}.* is too large"):
        run(code, size)


def test_sizes_up_to_the_limit_work():
    assert NestedBatch(x=torch.zeros(1)).expand(2**40).batch_size == (2**40,)


@pytest.mark.parametrize(
    "code",
    [
        *WRITES,
        *JOINS,
        "objects[:] = {'x': v}",
        "arrays[0] = {'x': list(v)}",
        "arrays[:] = B(x=v[None].repeat(2, 0))",
        "arrays.append(B(x=v, batch_size=()))",
        "arrays += B(x=v[None].repeat(2, 0))",
        "arrays.apply_(lambda x: x * v)",
        "B.collate([{'x': np.ones(2)}, {}], fill={'x': v})",
        "B.stack([{'x': v}, {'x': torch.ones(2)}])",
        "Ragged.from_lengths(v, [1, 1])",
        "Ragged([[1], [2]]).with_values(v)",
        "ragged['x'] + v",
        "B(x=v[None]).to_ragged('x')",
    ],
)
def test_a_mask_is_never_lost(run, code):
    masked = np.ma.masked_equal([1.0, -9.0], -9.0)
    with pytest.raises(TypeError, match=r"filled\(\)"):
        run(code, masked)
    copies = "dense, arrays, ragged, objects = map(B.clone, (dense, arrays, ragged, objects))"
    run(f"{copies}; {code}", masked.filled(0))


def test_a_masked_entry_takes_the_mask_of_a_written_row():
    row = np.ma.masked_equal([1.0, -9.0], -9.0)
    batch = NestedBatch(x=np.ma.zeros((2, 2)))
    batch[0] = {"x": row}
    batch.at[[1]]["x"] = row[None]
    batch.append({"x": row})
    batch.append({"x": row})
    assert batch["x"].tolist() == [[1.0, None]] * 4
