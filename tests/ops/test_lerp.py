import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from tdict import Const, NestedBatch, Ragged
from tdict._ops import arithmetic

from .test_arithmetic import floats, mixed


def network():
    return torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Linear(4, 4))


@pytest.mark.parametrize("weight", [0, 0.25, 1, -2.5, np.float32(0.5), torch.tensor(0.5)])
def test_every_kind_of_array(weight):
    batch = mixed() | {"ids": Ragged([[1.0, 2.0], [3.0]]), "scale": Const(torch.ones(1))}
    other, view = batch * 3, batch[1:]
    expected = batch * (1 + 2 * float(weight))
    assert batch.lerp_(other, weight) is batch
    assert batch == expected and view == expected[1:]


def test_a_weight_for_each_row_or_element():
    assert mixed().lerp_(mixed() * 3, np.array([0.0, 0.5])) == mixed() * torch.tensor([1, 2])
    assert mixed().lerp_(mixed() + 1, mixed()) == mixed() * 2


def test_a_samples_numbers():
    average = NestedBatch(loss=1.0, task="t")
    assert average.lerp_({"loss": 3.0, "task": "t"}, 0.5)["loss"] == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_a_module_takes_one_call_and_agrees_with_the_general_path(dtype, layout):
    online, target = (network().to(dtype, memory_format=layout) for _ in range(2))
    general = NestedBatch.from_module(copy.deepcopy(target))
    version, ends = target[0].weight._version, dict(reversed(online.state_dict().items()))
    with mock.patch.object(arithmetic, "lerp_each", wraps=torch._foreach_lerp_) as fused:
        NestedBatch.from_module(target).lerp_(ends, 0.3)
    with mock.patch.object(arithmetic, "lerp_directly", return_value=False):
        general.lerp_(ends, 0.3)
    assert fused.call_count == 1 and target[0].weight._version > version
    assert NestedBatch.from_module(target) == general


def test_a_precise_average_of_a_narrow_model():
    average = NestedBatch(x=torch.ones(2))
    average.lerp_(NestedBatch(x=torch.full((2,), 2.0).bfloat16()), 2**-12)
    assert average["x"].tolist() == [1 + 2**-12] * 2


def test_overlapping_tensors_are_read_before_any_is_written():
    a, b = torch.zeros(2), torch.full((2,), 4.0)
    NestedBatch(x=a, y=b).lerp_(NestedBatch(x=b, y=a), 0.25)
    assert (a.tolist(), b.tolist()) == ([1, 1], [3, 3])
    NestedBatch(x=a, tied=a).lerp_(NestedBatch(x=b, tied=b.clone()), 0.5)
    assert a.tolist() == [2, 2]


@pytest.mark.parametrize("side", [0, 1])
def test_it_copies_on_write(side):
    data = NestedBatch(x=torch.zeros(2), y=torch.zeros(2).double())
    pair = [data, data.to(torch.float64)]
    assert pair[1]["y"] is data["y"]
    pair[side].lerp_(pair[side] + 2, 0.5)
    assert (pair[side]["y"].tolist(), pair[1 - side]["y"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_gradients_and_tangents():
    end = torch.ones(2, requires_grad=True)
    NestedBatch(x=torch.zeros(2)).lerp_({"x": end}, 0.25)["x"].sum().backward()
    assert end.grad.tolist() == [0.25, 0.25]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        moved = NestedBatch(x=torch.zeros(2)).lerp_({"x": dual}, 0.25)["x"]
        assert forward_ad.unpack_dual(moved).tangent.tolist() == [0.25, 0.25]


def freed():
    tensor = torch.ones(2)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("start", "end", "error", "text"),
    [
        (torch.ones(2).long(), torch.ones(2).long(), TypeError, "floating.*select"),
        (np.ones(2, bool), np.ones(2, bool), TypeError, "floating.*select"),
        (torch.ones(2), torch.ones(2, 1), ValueError, "shape"),
        (torch.ones(2), torch.ones(2).cfloat(), TypeError, "fit dtype"),
        (torch.ones(2), ["a", "b"], TypeError, "numeric"),
        (torch.ones(2), freed, ValueError, "freed"),
        (torch.ones(2, requires_grad=True), torch.ones(2), (ValueError, RuntimeError), "no_grad"),
        (torch.ones(1).expand(2), torch.ones(2), (ValueError, RuntimeError), "expand"),
        (Const(1), Const(2), ValueError, "constant"),
    ],
)
def test_a_refused_entry_changes_nothing(start, end, error, text):
    batch = NestedBatch(x=torch.ones(2), bad=start)
    with pytest.raises(error, match=f"'bad'.*{text}"):
        batch.lerp_(NestedBatch(x=torch.zeros(2), bad=end() if end is freed else end), 0.5)
    assert batch["x"].tolist() == [1, 1]


def test_refused_arguments_change_nothing():
    batch = floats()
    before = batch.clone()
    for other, weight, error in [
        (floats().select("x"), 0.5, KeyError),
        (floats().rename({"x": "y"}), 0.5, KeyError),
        (floats()[:1], 0.5, ValueError),
        (floats(), torch.ones(40), ValueError),
        (floats(), "half", TypeError),
        (floats(), 1j, TypeError),
        (1.0, 0.5, TypeError),
    ]:
        with pytest.raises(error):
            batch.lerp_(other, weight)
    assert batch == before
