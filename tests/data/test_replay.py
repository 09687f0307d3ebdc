"""What a replay buffer accepts, what it refuses, and how it samples."""

import dataclasses
import gc
import itertools
import tracemalloc
from typing import Annotated

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch import Tensor

from tdict import Const, NestedBatch, Ragged, Spec
from tdict.data import ReplayBuffer
from tdict.data._replay import contents, priorities

from ..support.gpu import counting


def counted(rows, ends=(), **options):
    """Return a buffer that has been given the steps 0 to `rows - 1`."""
    buffer = ReplayBuffer(options.pop("capacity", rows), ends="done", **options)
    t = np.arange(rows)
    buffer.extend({"t": t, "done": np.isin(t, ends)})
    return buffer


def assert_frequencies(drawn, expected):
    """`expected` has a weight for each value that may be drawn."""
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == sorted(expected)
    weights = np.array([expected[value] for value in values.tolist()], float)
    assert chisquare(counts, weights / weights.sum() * counts.sum()).pvalue > 1e-3


GENERATORS = [lambda: torch.Generator().manual_seed(0), lambda: np.random.default_rng(0)]


@pytest.mark.parametrize("generator", GENERATORS)
def test_rows_are_uniform_also_if_environments_were_skipped(generator):
    buffer = ReplayBuffer(30, envs=3)
    for t in range(14):
        buffer.add({"n": np.arange(3) * 100 + t}, where=[True, t % 5 == 0, False])
    drawn = buffer.sample(20_000, generator=generator())["n"]
    assert_frequencies(drawn, dict.fromkeys([*range(4, 14), 100, 105, 110], 1))
    assert torch.equal(drawn, buffer.sample(20_000, generator=generator())["n"])


def test_the_default_generator_is_torchs():
    buffer = counted(1000)
    torch.manual_seed(1)
    first = buffer.sample(8)
    torch.manual_seed(1)
    assert buffer.sample(8) == first != buffer.sample(8)


def test_sequences_are_uniform_also_across_the_seam():
    buffer = counted(50, ends=[12, 14, 30, 33], capacity=40)
    firsts = buffer.sample(20_000, length=4, generator=np.random.default_rng(0))["t"][:, 0]
    assert_frequencies(firsts, dict.fromkeys([*range(15, 28), *range(34, 47)], 1))


def test_rare_sequences_are_uniform():
    ends = np.setdiff1d(np.arange(4, 200_000, 5), [*range(1000, 1050), *range(150_005, 150_054)])
    buffer = counted(200_000, ends=ends)
    firsts = buffer.sample(4000, length=50, generator=np.random.default_rng(0))["t"][:, 0]
    assert_frequencies(firsts, dict.fromkeys([*range(1000, 1006), 150_005], 1))


@pytest.mark.parametrize("capacity", [20, 100_000])
def test_rows_are_drawn_in_proportion_to_their_priorities(capacity):
    buffer, generator = counted(capacity, alpha=0.5), np.random.default_rng(0)
    rows = generator.choice(capacity, 12, replace=False)
    buffer.update_priorities(np.arange(capacity), np.zeros(capacity))
    buffer.update_priorities(rows, np.arange(1.0, 13))
    buffer.add({"t": -1, "done": False})  # which overwrites row 0, and gets the highest priority
    expected = {row: p**0.5 for p, row in enumerate(rows.tolist(), 1) if row} | {-1: 12**0.5}
    batch, _, weight = buffer.sample_prioritized(20_000, beta=1, generator=generator)
    assert_frequencies(batch["t"], expected)
    shares = np.array([expected[t] for t in batch["t"].tolist()])
    np.testing.assert_allclose(weight, shares.min() / shares, rtol=1e-6)


def test_rounding_never_draws_an_empty_row(monkeypatch):
    buffer = counted(3, capacity=100_000, alpha=1)
    monkeypatch.setattr(priorities, "fractions", lambda *_: np.array([1.0, 1.5]))
    assert buffer.sample_prioritized(2)[0]["t"].tolist() == [2, 2]


def test_sums_do_not_drift():
    buffer = counted(2, capacity=100_000, alpha=1)
    for priority in (1e30, 1e-30):
        buffer.update_priorities([0, 1], [priority, 3 * priority])
        drawn = buffer.sample_prioritized(2000, generator=np.random.default_rng(0))[0]["t"]
        assert_frequencies(drawn, {0: 1, 1: 3})


def test_frame_stacks_and_returns_are_tianshous():
    data = pytest.importorskip("tianshou.data")
    algorithm = pytest.importorskip("tianshou.algorithm").Algorithm
    random, gamma = np.random.default_rng(0), 0.9
    theirs = data.VectorReplayBuffer(60, 2, stack_num=4)
    ours = ReplayBuffer(60, envs=2, ends=["terminated", "truncated"])
    for t in range(77):
        flags = {key: random.random(2) < 0.08 for key in ("terminated", "truncated")}
        obs = np.array([t, 100.0 + t])
        step = {
            "obs": obs,
            "act": obs,
            "rew": random.normal(size=2),
            "obs_next": obs + 0.5,
            **flags,
        }
        ours.add(step)
        theirs.add(data.Batch(step))

    def value(buffer, rows):
        return torch.from_numpy(buffer.obs_next[rows])

    expected, rows = theirs.sample(0)
    returns = algorithm.compute_nstep_return(expected, theirs, rows, value, gamma, 3).returns
    offsets = {"obs": range(-3, 1), "rew": range(3), "obs_next": 2, "terminated": 2}
    batch = ours.sample(2000, offsets=offsets, generator=random)
    total = (batch["rew"] * batch["rew_mask"] * gamma ** torch.arange(3.0).double()).sum(1)
    total += gamma ** batch["rew_mask"].double().sum(1) * ~batch["terminated"] * batch["obs_next"]
    same_rows = [expected.act.tolist().index(act) for act in batch["act"].tolist()]
    assert len(set(same_rows)) == 60
    np.testing.assert_array_equal(batch["obs"], expected.obs[same_rows])
    np.testing.assert_allclose(total, returns.reshape(-1)[same_rows])


def test_offsets_inside_sequences_and_for_all_entries():
    buffer = counted(4, ends=[1])
    stacks = buffer.sample(50, length=2, offsets={"t": [-1, 0]})
    assert {str(row) for row in stacks["t"].tolist()} == {"[[0, 0], [0, 1]]", "[[2, 2], [2, 3]]"}
    padded = buffer.sample(50, offsets=range(3))
    assert padded.batch_size == (50, 3)
    assert torch.equal(padded["mask"].sum(1), 2 - padded["t"][:, 0] % 2)


VALUES = [
    *[1, True, 0.1, 2**24 + 1, 2**63, 1e39, float("nan"), -1, 1j, None, "a", [1, 2], [0.5, 1]],
    *[cls(1) for cls in (np.float64, np.float32, np.int64, np.uint8, np.bool_, np.uint64)],
    *[
        np.ones(s, d)
        for s in [(), (2,), (1,), (2, 1)]
        for d in ("f8", "f4", "i8", "u1", "?", ">f4")
    ],
    *[np.array([x, 0.1]) for x in (1e39, -np.inf, 2.0**24 + 1, 1e-50)],
    *[np.array([300, 2**53 + 1]), np.ones(4)[::2], np.ma.masked_array([1.0, 2.0], [0, 1])],
    *[torch.ones(s, dtype=d) for s in [(), (2,)] for d in (torch.float32, torch.int64, torch.bool)],
    *[torch.ones(2, requires_grad=True), torch.full((2,), 0.3).bfloat16(), torch.ones(2).double()],
]


@pytest.mark.parametrize("envs", [None, 2])
def test_the_fast_path_gives_what_the_general_one_does(envs, monkeypatch):
    def outcome(first, value):
        buffer = ReplayBuffer(4, envs=envs)
        try:
            buffer.add({"x": first})
            buffer.add({"x": value})
            buffer.add(NestedBatch(x=value, batch_size=()))
        except (TypeError, ValueError, UserWarning) as error:
            return len(buffer), str(error)
        return buffer.to_batch()

    pairs = list(itertools.product(VALUES, repeat=2))
    fast = list(itertools.starmap(outcome, pairs))
    monkeypatch.setattr(contents.StepPacker, "pack", lambda self, step: None)
    for pair, result in zip(pairs, fast, strict=True):
        assert result == outcome(*pair), pair


def test_a_step_from_an_environment_takes_the_fast_path(monkeypatch):
    step = {"obs": {"x": np.ones(3)}, "act": torch.tensor(1), "rew": 0.5, "done": np.bool_(False)}
    buffer = ReplayBuffer(4, dtype=torch.float32)
    buffer.add(step)
    monkeypatch.setattr(contents.FieldStore, "prepare", None)
    buffer.add(step)
    assert buffer.to_batch()[1] == buffer.to_batch()[0]


def test_steps_and_samples_are_copies():
    obs, info, weight = (
        np.zeros(2),
        {"seen": [0], "x": np.zeros(1)},
        torch.ones(1, requires_grad=True),
    )
    buffer = ReplayBuffer(1, as_list="info", as_ragged="ids")
    buffer.add({"obs": obs, "info": info | {"w": weight * 2}, "w": weight * 2, "ids": obs})
    obs += 1
    info["seen"].append(1)
    info["x"] += 1
    sample = buffer.sample(2)
    assert not (sample["w"].requires_grad or sample["info"][0]["w"].requires_grad)
    assert sample["obs"].is_contiguous() and sample["ids"].tolist() == [[0, 0]] * 2
    kept = sample.clone()
    buffer.sample(1)["info"][0]["seen"].append(2)
    assert buffer.sample(2) == kept and kept["info"][0]["seen"] == [0] == kept["info"][0]["x"]
    buffer.add({"obs": obs, "info": {}, "w": weight, "ids": []})
    assert sample == kept


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtype_casts_only_floating_entries(dtype):
    buffer = ReplayBuffer(4, dtype=dtype, as_ragged="r")
    for _ in range(2):
        buffer.add({"x": np.full(2, 0.1), "y": 0.1, "n": np.uint16(3), "r": torch.full((1,), 0.5)})
    rows = buffer.to_batch()
    assert rows["x"].dtype == rows["y"].dtype == rows["r"].dtype == dtype
    assert rows["y"].tolist() == [torch.tensor(0.1, dtype=dtype).item()] * 2
    assert rows["n"].dtype == torch.uint16 and rows["r"].tolist() == [[0.5]] * 2


def test_a_python_int_becomes_floating_when_a_float_arrives(tmp_path):
    buffer = ReplayBuffer(3)
    for reward in (1, 2, 3, 4):
        buffer.add({"reward": reward, "action": np.array(1)})
    with pytest.raises(TypeError, match="'action'"):
        buffer.add({"reward": 0.5, "action": 0.5})
    assert buffer.to_batch()["reward"].dtype == torch.int64
    buffer.save(tmp_path / "b")
    buffer = ReplayBuffer.load(tmp_path / "b")
    for reward in (0.25, 6):
        buffer.add({"reward": reward, "action": 1})
    assert buffer.to_batch() == {
        "reward": torch.tensor([4, 0.25, 6]),
        "action": torch.ones(3).long(),
    }


@pytest.mark.parametrize("row", [[0.5], [[1, 2]], "text"])
def test_empty_lists_leave_a_ragged_dtype_open(row):
    buffer = ReplayBuffer(4, as_ragged="x")
    for value in ([], [], row, row):
        buffer.add({"x": value})
    assert buffer.to_batch()["x"].tolist() == [row[:0], row[:0], row, row]


def test_a_vector_environments_info_is_split_by_environment():
    buffer = ReplayBuffer(4, envs=2, as_list="info")
    buffer.add({"x": np.zeros(2), "info": {}})
    buffer.add({"x": np.ones(2), "info": {"episode": {"r": np.array([3, 4])}, 7: ["a", "b"]}})
    rows = [{}, {"episode": {"r": 3}, 7: "a"}, {}, {"episode": {"r": 4}, 7: "b"}]
    assert buffer.to_batch()["info"] == rows


@dataclasses.dataclass
class Pose:
    xy: np.ndarray


def test_structures_constants_and_text(tmp_path):
    buffer = ReplayBuffer(2, ends=[], as_ragged="text")
    step = {"obs": (np.ones(2), 3), "pose": Pose(np.ones(2)), "text": "né", "none": None}
    buffer.add(step | {"gamma": Const(0.9)})
    buffer.add(step)
    with pytest.raises(ValueError, match=r"'gamma'.*all rows share"):
        buffer.add(step | {"gamma": 0.5})
    rows = buffer.sample(3, offsets={"obs": [0, 1]})
    assert type(rows["obs"]) is tuple and rows["obs"][1].tolist() == [[3, 3]] * 3
    assert rows[0]["obs"][0].shape == (2, 2) and rows["pose"].xy.shape == (3, 2)
    assert (rows["gamma"], rows["text"].tolist(), rows["none"]) == (0.9, ["né"] * 3, [None] * 3)
    buffer.save(tmp_path / "b")
    loaded = ReplayBuffer.load(tmp_path / "b")
    loaded.add(step)
    assert loaded.to_batch() == buffer.to_batch()


class Transition(NestedBatch):
    obs: Annotated[Tensor, Spec(2)]
    action: Annotated[np.ndarray, Spec(dtype=int)]
    ids: Annotated[Ragged, Spec(dtype=torch.int64)]
    name: list[str]
    cost: Tensor | None = None


class Loose(NestedBatch):
    obs: Tensor
    action: np.ndarray
    ids: Ragged
    name: list[str]
    rate: Annotated[int, Const] = 8


@pytest.mark.parametrize("cls", [Transition, Loose])
def test_typed_classes(cls, tmp_path):
    step = {"obs": np.ones(2), "action": 1, "ids": [3, 4], "name": "a"}
    buffer = ReplayBuffer(4, like=cls, dtype=torch.float32)
    buffer.add(step)
    expected = cls(obs=torch.ones(1, 2), action=np.ones(1, int), ids=Ragged([[3, 4]]), name=["a"])
    assert type(buffer.sample(1)) is cls and buffer.sample(1) == expected
    with pytest.raises(TypeError, match="'action'"):
        buffer.add(step | {"action": 0.5})
    buffer.save(tmp_path / "b")
    loaded = ReplayBuffer.load(tmp_path / "b", like=cls)
    loaded.extend(expected)
    assert type(loaded.sample(1)) is cls and loaded.sample(1) == expected
    from_first_step = ReplayBuffer(4)
    from_first_step.add(expected[0])
    assert type(from_first_step.sample(1)) is cls and from_first_step.sample(1) == expected


def test_like_is_one_environments_step_and_is_not_stored():
    buffer = ReplayBuffer(5, envs=2, like={"obs": np.zeros(3, np.float32)})
    assert (len(buffer), buffer.capacity, buffer.to_batch()["obs"].shape) == (0, 4, (0, 3))
    buffer.add({"obs": np.ones((2, 3))})
    assert buffer.to_batch()["obs"].dtype == torch.float32
    assert repr(buffer) == "ReplayBuffer(2 of 4 rows, envs=2)"


STEP = {"obs": np.zeros((2, 3)), "n": np.zeros(2, np.uint8), "info": {}, "name": ["a", "b"]}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"obs": np.zeros(3)}, ValueError, r"'obs'.*\(2,\) in front"),
        ({"obs": np.zeros((1, 3))}, ValueError, "'obs'"),
        ({"obs": np.zeros((2, 1))}, ValueError, r"'obs'.*\(3,\).*as_ragged"),
        ({"obs": np.full((2, 3), 1e39)}, ValueError, "'obs'.*does not fit"),
        ({"obs": [np.zeros(3), np.zeros(2)]}, ValueError, "'obs'.*as_ragged"),
        ({"n": 1}, ValueError, "'n'.*for each row"),
        ({"n": np.array([1, 256])}, ValueError, "'n'.*256"),
        ({"n": np.array([1, 0.5])}, TypeError, "'n'"),
        ({"name": "ab"}, ValueError, "'name'.*for each row"),
        ({"info": {"lives": np.ones(2)}}, KeyError, "'info.lives'.*as_list='info'"),
        ({"info": None}, TypeError, "'info'.*mapping"),
        ({"ob": np.zeros(2)}, KeyError, "Did you mean 'obs'"),
    ],
)
def test_a_bad_step_changes_nothing(change, error, message):
    buffer = ReplayBuffer(2, envs=2, dtype=torch.float32)
    buffer.add(STEP)
    before = buffer.to_batch()
    with pytest.raises(error, match=message):
        buffer.add(STEP | {"name": ["c", "d"], "obs": np.ones((2, 3))} | change)
    assert buffer.to_batch() == before


def test_a_bad_first_step_fixes_nothing():
    buffer = ReplayBuffer(4, envs=2, ends="done")
    with pytest.raises(KeyError, match="'done'"):
        buffer.add({"x": np.zeros(2)})
    with pytest.raises(ValueError, match=r"'done'.*for each row"):
        buffer.add({"x": np.zeros(2), "done": False})
    buffer.add({"y": np.zeros(2), "done": [False, True]})
    assert list(buffer.to_batch()) == ["y", "done"]


def test_a_timestamp_widens_an_entry_of_python_floats():
    buffer, times = ReplayBuffer(4), [0.5, float("inf"), 1_700_000_001.25]
    for time in times:
        buffer.add({"time": time})
    assert buffer.to_batch()["time"].tolist() == times


def prioritized():
    return counted(4, ends=[1], alpha=1)


def with_no_priority():
    buffer = prioritized()
    buffer.update_priorities(range(4), [0] * 4)
    return buffer


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ReplayBuffer(1e6), TypeError, "with int"),
        (lambda: ReplayBuffer(2, envs=3), ValueError, "capacity must be at least 3"),
        (lambda: ReplayBuffer(2, alpha=-1), ValueError, "alpha"),
        (lambda: ReplayBuffer(2, dtype=torch.uint8), TypeError, "floating"),
        (lambda: ReplayBuffer(2, like=dict), TypeError, "NestedBatch"),
        (lambda: ReplayBuffer(2, device="meta", path="x"), ValueError, "either"),
        (lambda: ReplayBuffer(2).sample(1), ValueError, "empty"),
        (lambda: ReplayBuffer(2, alpha=1).sample_prioritized(1), ValueError, "empty"),
        (lambda: ReplayBuffer(2).add((1, 2)), TypeError, "dict"),
        (lambda: ReplayBuffer(2).add({}), ValueError, "no entries"),
        (lambda: ReplayBuffer(2, ends="d").add({"d": np.ones(8)}), ValueError, "envs="),
        (lambda: ReplayBuffer(2, envs=2).add(STEP, where=[0, 1]), TypeError, "bool"),
        (lambda: ReplayBuffer(2, envs=2).add(STEP, where=True), ValueError, r"\(2,\)"),
        (lambda: ReplayBuffer(2).extend([{"x": 1}]), TypeError, "stack"),
        (lambda: ReplayBuffer(2).extend(NestedBatch(STEP, 2)[None]), ValueError, "envs="),
        (lambda: ReplayBuffer(2).extend({"x": [1, 2], "y": [1]}), ValueError, "1 row in 'y'"),
        (lambda: ReplayBuffer(4, envs=2).extend({"x": np.ones((3, 4))}), ValueError, "'x'"),
        (lambda: prioritized().sample(-1), ValueError, "n must"),
        (lambda: prioritized().sample(1, length=0), ValueError, "length"),
        (lambda: prioritized().sample(1, length=10**12), ValueError, "the longest has 2"),
        (lambda: prioritized().sample(1, offsets={"x": 1}), KeyError, "'x'"),
        (lambda: prioritized().sample(1, generator=0), TypeError, "generator"),
        (lambda: counted(2).sample_prioritized(1), ValueError, "alpha="),
        (lambda: with_no_priority().sample_prioritized(1), ValueError, "priority 0"),
        (lambda: prioritized().update_priorities([0, 1], [1, -1]), ValueError, "position 1"),
        (lambda: prioritized().update_priorities([0], [np.nan]), ValueError, "nan"),
        (lambda: prioritized().update_priorities([0], [np.inf]), ValueError, "inf"),
        (lambda: prioritized().update_priorities([0], [1e300]), ValueError, "too large"),
        (lambda: prioritized().update_priorities([0, 1], [1]), ValueError, "one priority"),
        (lambda: prioritized().update_priorities([0.5], [1]), TypeError, "index"),
        (lambda: prioritized().update_priorities([4], [1]), IndexError, "id 4"),
        (lambda: prioritized().update_priorities([-1], [1]), IndexError, "id -1"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_rows_may_be_sampled_or_added():
    buffer = prioritized()
    buffer.extend(NestedBatch())
    buffer.extend(buffer.to_batch()[:0])
    batch, index, weight = buffer.sample_prioritized(0, offsets={"t": [0, 1]})
    buffer.update_priorities(index, weight)
    assert batch["t"].shape == buffer.sample(0, length=2).batch_size == (0, 2)
    assert ReplayBuffer(2).to_batch().batch_size == (0,)


def test_memory_is_the_data_and_a_little_per_row_and_calls_do_not_scan():
    rows = 1_000_000
    tracemalloc.start()
    buffer = counted(rows, ends=np.arange(9, rows, 10), alpha=0.6)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    buffer.add({"t": 0, "done": False})
    buffer.update_priorities(*buffer.sample_prioritized(32, offsets={"t": [-1, 1]})[1:])
    buffer.sample(32, length=10)
    with pytest.raises(ValueError, match="the longest has 10"):
        buffer.sample(32, length=11)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held < rows * (1.1 * 9 + 32) and peak - held < rows // 4


@pytest.mark.cuda
def test_a_gpu_buffer_takes_steps_from_the_gpu_and_samples_without_a_wait():
    buffer = ReplayBuffer(8, envs=2, device="cuda", alpha=1)
    step = {"x": torch.ones(2, 3, device="cuda"), "n": np.arange(2, dtype=np.uint16)}
    with torch.inference_mode():
        buffer.add(step)
    with counting() as counts:
        buffer.add(step, where=[False, True])
        batch, _, weight = buffer.sample_prioritized(4)
    assert counts.waits == 0 and batch["x"].is_cuda and weight.is_cuda
    assert buffer.to_batch()["n"].tolist() == [0, 1, 1]


@pytest.mark.parametrize("count", [1, 4, 30])
def test_extend_with_where_equals_adds(count):
    random = np.random.default_rng(count)
    steps = NestedBatch(n=np.arange(3 * count).reshape(count, 3), batch_size=(count, 3))
    steps["done"], steps["name"] = steps["n"] % 4 == 0, steps["n"].astype(str).tolist()
    at_once, one_by_one = (ReplayBuffer(15, envs=3, ends="done", alpha=1) for _ in range(2))
    for where in random.random((3, count, 3)) < 0.6:
        at_once.extend(steps, where=where)
        for step, flags in zip(steps.rows, where, strict=True):
            one_by_one.add(step, where=flags)
        assert at_once.to_batch() == one_by_one.to_batch()
    with pytest.raises(ValueError, match=rf"shape \({count}, 3\).*envs=3"):
        at_once.extend(steps, where=where[0])


def test_end_episodes_stops_windows_and_sequences():
    buffer = ReplayBuffer(20, envs=2, ends="done")
    buffer.end_episodes("done")
    for t in (0, 1, 100, 101):
        buffer.add({"t": [t, t], "done": [False, False]}, where=[True, t > 1])
        if t == 1:
            buffer.sample(1, length=2)  # which indexes the rows so far
            buffer.end_episodes("done")
    assert buffer.to_batch()["done"].tolist() == [False, True, *[False] * 4]
    assert buffer.sample(200, length=2)["t"].unique(dim=0).tolist() == [[0, 1], [100, 101]]
    assert buffer.sample(200, offsets={"t": [0, 1]})["t"].diff().max() == 1
    with pytest.raises(KeyError, match=r"'t' is not one of the buffer's ends.*'done'"):
        buffer.end_episodes("t")


def test_the_wrong_one_of_add_and_extend_names_the_other():
    buffer = ReplayBuffer(10, like={"obs": np.zeros(4), "reward": 0.0})
    with pytest.raises(ValueError, match="call extend"):
        buffer.add({"obs": np.zeros((3, 4)), "reward": np.zeros(3)})
    with pytest.raises(ValueError, match="call add"):
        buffer.extend({"obs": np.zeros(4), "reward": 0.0})
