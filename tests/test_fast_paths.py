"""Each shortcut gives what the plain path gives, be it a result or an error."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import NestedBatch
from tdict._join import shortcuts
from tdict._kinds import uneven
from tdict._ops import arithmetic, take, write
from tdict._typed.rules import ArrayRule

from .oracle import make, numbers, recipes, shapes
from .typed_classes import Step

VALUES = st.sampled_from(
    [
        *[
            torch.ones(shape, dtype=d)
            for shape in [(), (2,), (0,)]
            for d in (torch.float32, torch.float64, torch.int64, torch.bool)
        ],
        *[np.ones(shape, dtype) for shape in [(), (2,)] for dtype in ("f4", "i8", "u1", "U2")],
        *[2, 2**63, 0.1, 1e39, True, np.int64(2), np.float32(2), "a", None, [1, 2]],
    ]
)


def outcome(function):
    try:
        return function()
    except (LookupError, TypeError, ValueError) as error:
        return type(error), str(error)


def assert_agree(function, without_shortcut):
    fast = outcome(function)
    with without_shortcut:
        assert fast == outcome(function)


@given(
    recipes(),
    shapes(),
    st.lists(st.integers(-5, 4), max_size=3),
    st.sampled_from([list, np.array, torch.tensor]),
)
def test_gather(recipe, shape, rows, form):
    batch = make(recipe, numbers(*shape))
    assert_agree(
        lambda: batch[form(rows)], mock.patch.object(take, "_unchecked_gather", return_value=None)
    )


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("index", [1, -2, 2])
@given(like=VALUES, value=VALUES, size=st.sampled_from([2, (2, 2)]))
def test_writing_one_row(index, like, value, size):
    def written():
        batch = NestedBatch(first=0.0, sub={"x": like}, batch_size=()).new_zeros(size)
        return outcome(lambda: batch.__setitem__(index, {"first": 1.0, "sub": {"x": value}})), batch

    assert_agree(written, mock.patch.object(write, "write_one_row", return_value=False))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("join", [NestedBatch.stack, NestedBatch.cat, NestedBatch.collate])
@given(values=st.lists(VALUES, min_size=1, max_size=2), as_batches=st.booleans())
def test_joins(join, values, as_batches):
    items = [{"sub": {"x": value}} for value in values]
    items = list(map(NestedBatch, items)) if as_batches else items
    assert_agree(lambda: join(items), mock.patch.object(shortcuts, "SHORTCUTS", {}))


@given(st.lists(VALUES.filter(torch.is_tensor), min_size=1, max_size=3))
def test_padding_vectors(values):
    samples = [
        {"x": torch.cat([value] * (i + 1)) if value.ndim else value}
        for i, value in enumerate(values)
    ]
    assert_agree(
        lambda: NestedBatch.collate(samples, pad=0),
        mock.patch.object(uneven, "_from_short_vectors", return_value=None),
    )


@given(
    st.floats(allow_nan=False) | st.integers(),
    st.sampled_from(["__iadd__", "__isub__", "__imul__", "__itruediv__"]),
)
def test_arithmetic_in_place(number, name):
    batch = NestedBatch(x=torch.randn(3, 40), y=torch.randn(3).double())
    if isinstance(number, float) or abs(number) < 2**63:
        assert_agree(
            lambda: getattr(batch.clone(), name)(number),
            mock.patch.object(arithmetic, "_scale_directly", return_value=False),
        )


@given(
    VALUES | st.sampled_from([torch.ones(4), torch.ones(2, 4), torch.ones(2, 4).double()]), VALUES
)
def test_typed_fields(obs, reward):
    assert_agree(
        lambda: Step(obs=obs, reward=reward),
        mock.patch.object(ArrayRule, "fits_at_once", return_value=False),
    )
