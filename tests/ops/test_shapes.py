import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import NestedBatch

from ..support.oracle import assert_rows, everything, make, numbers, recipes, shapes

dims = st.integers(-4, 3)
sizes = st.lists(st.integers(-1, 4), min_size=1, max_size=4).map(tuple)
CALLS = {
    "reshape": st.tuples(sizes | st.sampled_from([(-1,), (1, -1), (-1, 2), ()])),
    "flatten": st.tuples() | st.tuples(dims, dims),
    "unflatten": st.tuples(dims, st.sampled_from([(1, -1), (2, -1), (2, 2), (-1,)])),
    "squeeze": st.tuples() | st.tuples(dims),
    "unsqueeze": st.tuples(dims),
    "permute": st.integers(1, 3).flatmap(lambda n: st.permutations(range(-1, n - 1))),
    "transpose": st.tuples(dims, dims),
    "expand": st.tuples(sizes) | st.sampled_from([(2, -1), (2, -1, -1), (0, -1, -1, -1)]),
    "repeat": st.lists(st.integers(0, 3), min_size=1, max_size=4),
    "repeat_interleave": st.tuples(
        st.integers(0, 2) | st.just(torch.tensor([2, 0])), st.none() | dims
    ),
}


@pytest.mark.parametrize("name", CALLS)
@given(recipe=recipes(), shape=shapes(), data=st.data())
def test_shape_operations_do_what_torch_does(name, recipe, shape, data):
    args = data.draw(CALLS[name])
    ids = numbers(*shape)
    batch = make(recipe, ids)
    try:
        expected = getattr(ids, name)(*args)
    except (RuntimeError, IndexError):
        with pytest.raises((ValueError, IndexError)):
            getattr(batch, name)(*args)
    else:
        assert_rows(getattr(batch, name)(*args), recipe, expected)


@given(recipes(), shapes(min_side=1), st.data())
def test_gather(recipe, shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    index = torch.randint(shape[dim], [data.draw(st.integers(0, n)) for n in shape])
    ids = numbers(*shape)
    assert_rows(make(recipe, ids).gather(dim, index), recipe, ids.gather(dim, index))


@given(recipes(), shapes(min_dims=0), st.booleans())
def test_where(recipe, shape, one_sample):
    ids = numbers(*shape)
    others = torch.tensor(99) if one_sample else ids + 64
    condition = torch.rand(shape) < 0.5
    result = make(recipe, ids).where(condition, make(recipe, others))
    assert_rows(result, recipe, ids.where(condition, others))


def test_where_with_a_number():
    batch = NestedBatch(x=torch.ones(2, 2), n=np.ones(2, int), names=["a", "b"])
    result = batch.where(np.array([True, False]), 0)
    assert (result["x"].tolist(), result["n"].tolist()) == ([[1, 1], [0, 0]], [1, 0])
    assert result["names"] == ["a", "b"]
    with pytest.raises(ValueError, match=r"'n'.*0\.5"):
        batch.where(np.array([True, False]), 0.5)
    with pytest.raises(ValueError, match="one flag per row"):
        batch.where(torch.tensor([True]), batch)
    with pytest.raises(TypeError, match="boolean"):
        batch.where(torch.ones(2), batch)


@pytest.mark.parametrize("leaf", [torch.zeros(2, 3), np.zeros((2, 3))])
def test_view_never_copies(leaf):
    batch = NestedBatch(x=leaf, batch_size=(2, 3))
    batch.view(6)["x"][4] = 1
    assert leaf[1, 1] == 1
    with pytest.raises(ValueError, match=r"'x'.*reshape"):
        batch.transpose(0, 1).view(6)


def test_bad_shapes_are_explained():
    with pytest.raises(ValueError, match=r"\(2, 3\), which hold 6 rows, to \(4, -1\)"):
        everything(2, 3).reshape(4, -1)
    with pytest.raises(ValueError, match="index with the dimensions"):
        everything(2, 3).gather(0, torch.tensor([0]))
