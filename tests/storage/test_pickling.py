import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from hypothesis import given

from tdict import Const, NestedBatch

from ..support.oracle import Box, Pair, assert_rows, everything, make, numbers, recipes, shapes
from ..support.stored import version_1
from ..support.typed_classes import Step, step

FIXTURES = Path(__file__).parents[1] / "fixtures"


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


@given(recipes(), shapes(min_dims=0))
def test_round_trips(recipe, shape):
    ids = numbers(*shape)
    batch = make(recipe, ids)
    assert_rows(pickle.loads(pickle.dumps(batch)), recipe, ids)
    with torch.serialization.safe_globals([Pair, Box]):
        assert_rows(through_torch_save(batch.pack()), recipe, ids)


def test_weights_only_needs_no_set_up():
    checkpoint = {"plain": version_1(), "typed": step(2), "const": Const(1)}
    loaded = through_torch_save(checkpoint)
    assert loaded == checkpoint
    assert type(loaded["typed"]) is Step


def test_map_location():
    assert through_torch_save(step(2), map_location="meta").device.type == "meta"


def test_a_pickle_holds_only_the_rows_in_view():
    data = torch.zeros(1000, 1000)
    batch = NestedBatch(t=data, a=data.numpy(), ragged=list(data), names=["x" * 100] * 1000)
    assert len(pickle.dumps(batch[3])) < 15_000
    assert len(pickle.dumps(batch[3:5].rows)) < 30_000


def test_rows_remember_their_columns():
    batch = everything(2)
    assert NestedBatch.stack(pickle.loads(pickle.dumps(batch.unbind()))) == batch


def test_parameters_stay_parameters():
    loaded = through_torch_save(NestedBatch(w=torch.nn.Parameter(torch.ones(9)[:2])))
    assert (type(loaded["w"]), loaded["w"].requires_grad) == (torch.nn.Parameter, True)


def test_a_pickle_names_no_internals():
    names = [
        arg
        for op, arg, _ in pickletools.genops(pickle.dumps(version_1(), 2))
        if op.name == "GLOBAL"
    ]
    assert [name for name in names if "tdict" in name] == ["tdict NestedBatch"]


def test_a_newer_version_is_refused():
    state = NestedBatch().__getstate__() | {"version": 3}
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        NestedBatch().__setstate__(state)


def test_version_1_still_opens():
    assert pickle.loads((FIXTURES / "v1.pickle").read_bytes()) == version_1()
    assert torch.load(FIXTURES / "v1.pt", weights_only=True) == version_1()


def test_a_pickle_of_a_minibatchs_samples_opens():
    samples = pickle.loads((FIXTURES / "v1_samples.pickle").read_bytes())
    assert [(row["x"], row["name"]) for row in samples] == [(2, "c"), (0, "a")]
    assert list(pickle.loads(pickle.dumps(samples))) == list(samples)
