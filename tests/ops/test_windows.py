"""`take_windows`, compared with a loop that walks from each row one step at a time."""

import random
import tracemalloc

import numpy as np
import pytest
import torch

from tdict import Const, NestedBatch, Ragged
from tdict._ops import windows as windows_module

from ..support.oracle import everything
from ..support.typed_classes import Step, step


def walk(is_last, row, offset):
    """Return the row that `offset` reaches, and whether it got all the way."""
    target = row + offset
    while row < target and row + 1 < len(is_last) and not is_last[row]:
        row += 1
    while row > target and row > 0 and not is_last[row - 1]:
        row -= 1
    return row, row == target


def check_against_a_walk(seed, device="cpu"):
    rng = random.Random(seed)
    steps, envs = rng.randint(1, 12), rng.choice([(), (1,), (3,)])
    count = steps * (envs or (1,))[0]
    flags = [np.array([rng.random() < 0.15 for _ in range(count)]).reshape(steps, -1) for _ in "ab"]
    is_last = flags[0] | flags[1]
    columns = {
        "t": np.arange(steps)[:, None].repeat(count // steps, 1),
        "id": (is_last.cumsum(0) - is_last) % 2,  # an id may come back
        "a": flags[0],
        "b": flags[1].astype(np.float32),
    }
    data = NestedBatch({k: v.reshape(steps, *envs) for k, v in columns.items()}, (steps, *envs))
    data["u"] = data["v"] = data["t"]
    data = data if device == "cpu" and rng.random() < 0.5 else data.to(device)
    rows = [rng.randrange(-steps, steps) for _ in range(rng.randint(0, 6))]
    which = [rng.randrange(count // steps) for _ in rows]
    many, one = rng.sample(range(-7, 8), rng.randint(1, 5)), rng.randint(-14, 14)
    borders = rng.choice([{"ends": ["a", "b"]}, {"episode": "id"}])
    index = (rows, which) if envs else rows

    def expected(offset):
        return [walk(is_last[:, e], t % steps, offset) for t, e in zip(rows, which, strict=True)]

    by_row = list(zip(*map(expected, many), strict=True))
    found = data.take_windows(index, {"u": many, "v": one}, **borders)
    whole = data.take_windows(index, many, **borders)
    assert found.batch_size == (len(rows),) and whole.batch_size == (len(rows), len(many))
    assert list(found) == ["t", "id", "a", "b", "u", "u_mask", "v"]
    assert found["t"].tolist() == [t % steps for t in rows]
    assert found["v"].tolist() == [t for t, _ in expected(one)]
    assert found["u"].tolist() == whole["t"].tolist() == [[t for t, _ in row] for row in by_row]
    masks = [[is_inside for _, is_inside in row] for row in by_row]
    assert found["u_mask"].tolist() == whole["mask"].tolist() == masks
    assert type(found["u_mask"]) is type(data["u"])
    assert isinstance(data["u"], np.ndarray) or found["u_mask"].device == data["u"].device


def test_windows_are_those_of_a_walk():
    for seed in range(400):
        check_against_a_walk(seed)


@pytest.mark.cuda
def test_windows_on_a_gpu():
    for seed in range(40):
        check_against_a_walk(seed, "cuda")


def test_every_kind_of_value_follows():
    data, rows = everything(6), torch.tensor([[0, 0, 1], [4, 5, 5]])
    windows = data.take_windows([0, 5], [-1, 0, 1], ends=[])
    assert windows.exclude("mask") == data[rows]
    for key in data:
        named = data.take_windows([0, 5], {key: [-1, 0, 1]}, ends=[])
        assert named.exclude(key, f"{key}_mask") == data[[0, 5]].exclude(key)
        assert named[[1]].select(key).with_batch_size((1, 3)) == data.select(key)[rows[1:]]


def test_nested_batches_paths_and_names_of_episodes():
    data = NestedBatch(
        obs={"x": torch.arange(4), "name": list("wxyz")},
        next={"done": torch.tensor([[0], [1], [0], [0]])},
        task=list("aabb"),
        text=Ragged(list("aabb")),
    )
    for borders in ({"ends": ("next", "done")}, {"episode": "task"}, {"episode": "text"}):
        nested = data.take_windows([1, 2], {"obs": range(2)}, **borders)
        assert nested["obs"].batch_size == (2, 2)
        assert nested["obs", "name"] == [["x", "x"], ["y", "z"]]
        assert nested["obs_mask"].tolist() == [[True, False], [True, True]]
    inner = data.take_windows([3], {("obs", "x"): [0, 1]}, ends=[])
    assert inner["obs"].to_dict().keys() == {"x", "x_mask", "name"}


def test_a_typed_batch_keeps_its_class_unless_it_gains_a_mask():
    assert type(step(4).take_windows([1], {"obs": 1}, ends=[])) is Step
    assert type(step(4).take_windows([1], {"obs": [1]}, ends=[])) is NestedBatch
    assert type(step(4).take_windows([1], range(2), ends=[])) is NestedBatch


DATA = NestedBatch(x=torch.arange(4.0), wide=torch.ones(4, 2), name=list("abcd"), c=Const(1))


def test_the_result_is_a_copy_for_any_form_of_rows():
    for rows in (1, [1], slice(1, 2), range(1, 2), DATA["x"] == 1, np.array([[1]])):
        windows = DATA.take_windows(rows, {"x": 1, "wide": [0, 1]}, ends=[])
        assert windows["x"].reshape(-1).tolist() == [2]
        windows["x"].zero_()
    assert DATA["x"].tolist() == [0, 1, 2, 3]


def test_gradients_flow():
    x = torch.arange(3.0, requires_grad=True)
    NestedBatch(x=x).take_windows([2], [-1, 0, 1], ends=[])["x"].sum().backward()
    assert x.grad.tolist() == [0, 1, 2]


def test_the_cost_does_not_depend_on_the_size_of_the_data():
    rows = 10**12
    huge = NestedBatch(x=torch.ones(()).expand(rows), done=np.broadcast_to(False, rows))
    tracemalloc.start()
    windows = huge.take_windows([rows - 2], range(3), ends="done", episode="x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert windows["mask"].tolist() == [[True, True, False]] and peak < 100_000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DATA.take_windows([4], [0], ends=[]), IndexError, "out of range"),
        (lambda: DATA.take_windows([0], {"nam": 1}, ends=[]), KeyError, "Did you mean 'name'"),
        (lambda: DATA.take_windows([0], {"x": 0.5}, ends=[]), TypeError, "'x'.*ints"),
        (lambda: DATA.take_windows([0], [1], ends="done"), KeyError, "'done'"),
        (lambda: DATA.take_windows([0], [1], ends=("x", "c")), KeyError, r"\['x', 'c'\]"),
        (lambda: DATA.take_windows([0], [1], ends="wide"), ValueError, "'wide'.*one value for"),
        (lambda: DATA.take_windows([0], [1], ends="name"), TypeError, "episode="),
        (lambda: DATA.take_windows([0], [1], episode="c"), ValueError, "'c'"),
        (
            lambda: DATA.rename({"c": "mask"}).take_windows([0], [1], ends=[]),
            ValueError,
            "'mask'.*Rename",
        ),
        (
            lambda: DATA.rename({"c": "x_mask"}).take_windows([0], {"x": [1]}, ends=[]),
            ValueError,
            "Rename",
        ),
        (lambda: DATA.view(2, 2).take_windows([0], [1], ends=[]), IndexError, r"\(steps, envs\)"),
        (
            lambda: step(2).take_windows([0], {"info": 1, ("info", "cost"): 0}, ends=[]),
            ValueError,
            "also",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("lanes", [(), (3,)])
def test_far_offsets_give_what_looking_at_every_row_gives(lanes, monkeypatch):
    monkeypatch.setattr(windows_module, "_ROWS_AT_ONCE", 50)
    generator = torch.Generator().manual_seed(0)
    for rate in (0, 0.02, 0.3):
        done = torch.rand(120, *lanes, generator=generator) < rate
        n = torch.arange(done.numel()).view(done.shape)
        data = NestedBatch(n=n, done=done, id=done.cumsum(0) - done.long(), batch_size=done.shape)
        rows = tuple(torch.randint(size, (2, 4), generator=generator) for size in done.shape)
        for borders in ({"ends": "done"}, {"episode": "id"}, {"ends": []}):
            for offsets in ([-17, 20], [-60, 3, 500], -(10**30)):
                monkeypatch.setattr(windows_module, "_NEAR", 16)
                found = data.take_windows(rows, {"n": offsets}, **borders)
                monkeypatch.setattr(windows_module, "_NEAR", 1000)
                assert found == data.take_windows(rows, {"n": offsets}, **borders)


def test_a_far_offset_takes_little_memory():
    data = NestedBatch(x=np.arange(100_000), done=np.arange(100_000) == 50_500)
    tracemalloc.start()
    found = data.take_windows(np.arange(1024), {"x": 50_000}, ends="done")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["x"].tolist() == [min(i + 50_000, 50_500) for i in range(1024)]
    assert peak < 1e6
