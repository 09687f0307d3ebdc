"""`type(batch)(dict(batch))` keeps the batch size and the constants."""

import collections
import io
import json
import pickle

import pytest
import torch
from torch import Tensor, zeros

from tdict import Const, NestedBatch, Ragged

CLASSES = ["a", "b", "c"]


class Loose(NestedBatch):
    x: Tensor
    classes: object = None
    size: tuple[int, int] = (4, 4)


BATCHES = {
    "list": lambda: NestedBatch(x=zeros(3), classes=Const(CLASSES)),
    "number": lambda: NestedBatch(x=zeros(3), rate=Const(8000)),
    "tensor": lambda: NestedBatch(x=zeros(3), weights=Const(torch.arange(3.0))),
    "dict": lambda: NestedBatch(x=zeros(3), meta=Const({"classes": CLASSES})),
    "tuple": lambda: NestedBatch(x=zeros(3), a=Const(tuple(CLASSES)), b=(Const("a"), Const("b"))),
    "structure": lambda: NestedBatch(pair=(zeros(3), Const(CLASSES))),
    "two dimensions": lambda: NestedBatch(x=zeros(8, 2), n=[["a", "b"]] * 8, batch_size=(8, 2)),
    "ragged": lambda: NestedBatch(ids=Ragged([[1], [2, 3]])).reshape(2, 1),
    "sample": lambda: NestedBatch(x=zeros(4), y=zeros(4), batch_size=()),
    "nested sample": lambda: NestedBatch(obs={"y": zeros(4)}, batch_size=()),
    "row": lambda: NestedBatch(x=zeros(2, 3), classes=Const(CLASSES))[0],
    "no rows": lambda: NestedBatch(task="qa", batch_size=3),
    "nested": lambda: NestedBatch(
        a=NestedBatch(x=zeros(3, 2), c=Const(CLASSES), batch_size=(3, 2))
    ),
    "typed": lambda: Loose(x=zeros(3, 2), classes=Const(CLASSES), batch_size=(3, 2)),
}
batches = pytest.mark.parametrize("make", BATCHES.values(), ids=BATCHES)


def check(rebuilt, batch):
    assert type(rebuilt) is type(batch) and rebuilt == batch
    assert {type(key) for key in rebuilt.to_dict()} == {str}


@batches
def test_python_idioms(make):
    batch = make()
    cls = type(batch)
    for rebuilt in (cls(dict(batch)), cls(**batch), cls(collections.OrderedDict(batch.items()))):
        check(rebuilt, batch)
    check(cls(batch.items()), batch)
    if "a" not in batch or not isinstance(batch["a"], NestedBatch):  # a dict has no size
        check(cls(batch.to_dict(), batch.batch_size), batch)
    updated = batch.copy()
    updated.update(dict(batch))
    check(updated, batch)


@pytest.mark.filterwarnings("ignore")
def test_frameworks(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch.plugins")
    accelerate = pytest.importorskip("accelerate.utils")
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(torch.nn.Linear(1, 1), arguments)
    for make in BATCHES.values():
        batch = make()
        check(trainer._prepare_inputs(batch), batch)
        check(accelerate.convert_to_fp32(batch), batch)
        check(lightning.DoublePrecision().convert_input(batch), batch.to(torch.float64))
    steps = NestedBatch(x=zeros(8, 2), batch_size=(8, 2))
    assert accelerate.concatenate([steps, steps]).batch_size == (16, 2)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["list", "number", "two dimensions", "sample"])
def test_compiled_code(name):
    def rebuild(batch):
        return type(batch)({key: value for key, value in batch.items()})  # noqa: C416

    torch.compiler.reset()
    batch = BATCHES[name]()
    check(torch.compile(rebuild, backend="eager", fullgraph=True)(batch), batch)
    as_dict = torch.compile(
        lambda b: (dict(b.items()), b["x"] + 1), backend="eager", fullgraph=True
    )
    check(NestedBatch(as_dict(batch)[0]), batch)
    read = torch.compile(lambda **entries: entries["x"] + 1, backend="eager", fullgraph=True)
    assert read(**batch).equal(batch["x"] + 1)


def test_values_of_other_dimensions_are_new_data():
    rows = NestedBatch(x=zeros(2, 3), rate=Const(8000)).unbind()
    columns = NestedBatch({key: [row[key] for row in rows] for key in rows[0]})
    assert (columns.batch_size, columns[0]["rate"]) == ((2,), 8000)
    steps = NestedBatch(x=zeros(8, 2, 5), batch_size=(8, 2))
    assert NestedBatch({key: value[0] for key, value in steps.items()}).batch_size == (2,)
    assert NestedBatch({**steps, "y": zeros(8)}).batch_size == (8,)
    assert NestedBatch(dict(steps), batch_size=8).batch_size == (8,)


def test_the_keys_are_stored_as_plain_strings():
    entries = dict(NestedBatch({"größe": Const(1), "x": [1, 2]}))
    assert json.loads(json.dumps(entries)) == entries
    file = io.BytesIO()
    torch.save(entries, file)
    file.seek(0)
    for loaded in (pickle.loads(pickle.dumps(entries)), torch.load(file, weights_only=True)):
        assert loaded == entries and set(map(type, loaded)) == {str}
    assert b"tdict" not in pickle.dumps(entries)


def test_keys_are_plain_where_the_values_are_enough():
    batch = NestedBatch(x=zeros(2), ids=Ragged([[1], []]), task="qa", none=None)
    assert set(map(type, batch)) == {str}


def test_joins_keep_no_remembering_keys():
    samples = [dict(row) for row in NestedBatch(x=zeros(2, 3)).rows]
    grown = NestedBatch()
    grown.append(samples[0])
    for joined in (NestedBatch.stack(samples), NestedBatch.collate(samples), grown):
        assert set(map(type, joined)) == {str}
