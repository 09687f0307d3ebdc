"""Replay by row id, `next_of`, `fill` and `dtype` by key. The model test covers their mixtures."""

import gc
import io
import pickle
import threading
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from tdict import NestedBatch
from tdict.data import ReplayBuffer

NEXT = {"next_obs": "obs"}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def steps(count, episode=5, **more):
    t = torch.arange(count)
    done = t % episode == episode - 1
    return NestedBatch(obs=t * 1.0, next_obs=torch.where(done, -t, t + 1.0), done=done, **more)


def filled(count=12, capacity=8, **options):
    buffer = ReplayBuffer(capacity, ends="done", as_ragged="ids", as_list="info", **options)
    more = {"h": torch.zeros(count, 2), "inner": {"a": torch.zeros(count, dtype=torch.int32)}}
    ids = buffer.extend(steps(count, ids=[[1]] * count, info=[{}] * count, **more))
    return buffer, ids


def resumed(buffer, folder, **options):
    buffer.save(folder / "buffer")
    torch.save(buffer.state_dict(), file := io.BytesIO())
    other = ReplayBuffer(buffer.capacity, **options)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return [ReplayBuffer.load(folder / "buffer"), pickle.loads(pickle.dumps(buffer)), other]


@pytest.mark.parametrize("offsets", [range(-2, 3), {"obs": [-1, 0], "done": 40}])
def test_sampling_is_drawing_ids_and_taking_windows(offsets):
    buffer, _ = filled()
    ids = buffer.sample_ids(9, generator=np.random.default_rng(0))
    expected = buffer.sample(9, offsets=offsets, generator=np.random.default_rng(0))
    assert ids.dtype == torch.int64 and buffer.take_windows(ids, offsets) == expected


def test_ids_of_any_shape():
    buffer, ids = filled(next_of=NEXT)
    assert buffer[7] == buffer[ids[7]] == buffer[np.int32(7)] == buffer[[7]][0]
    assert buffer[[]].batch_size == (0,) and buffer.shift([], 3)[0].shape == (0,)
    assert buffer.take_windows(6, range(-2, 1))["obs"].tolist() == [5, 5, 6]
    assert [x.tolist() for x in buffer.shift(6, 10**30)] == [9, 3]
    assert [x.tolist() for x in buffer.shift(6, -(10**30))] == [5, -1]
    assert buffer.shift(ids[8:10, None], torch.arange(3)[None])[0].tolist() == [[8, 9, 9], [9] * 3]


def test_writing_every_kind_of_entry():
    buffer, ids = filled()
    buffer.at[ids[-2:]].update(ids=[[7, 8], []], info=[{"a": 1}, None], inner={"a": 3})
    buffer.at[ids[-1]]["h"] = [1, 2]
    buffer.at[ids[-1]].h += 1
    buffer.at[ids[-3:-1].view(1, 2)]["inner"]["a"] = torch.tensor([[5, 6]])
    rows = buffer[ids[-3:]]
    assert rows["ids"].tolist() == [[1], [7, 8], []] and rows["info"] == [{}, {"a": 1}, None]
    assert rows["inner", "a"].tolist() == [5, 6, 3] and rows["h"][2].tolist() == [2, 3]


def test_writing_to_an_entry_whose_rows_were_all_empty():
    unknown, known = (ReplayBuffer(4, as_ragged="x") for _ in range(2))
    unknown.add({"x": []})
    with pytest.raises(TypeError, match=r"'x'.*torch.zeros\(0\)"):
        unknown.at[0]["x"] = [1, 2]
    known.add({"x": torch.zeros(0)})
    known.at[0]["x"] = [1, 2]
    assert known.to_batch()["x"].tolist() == [[1, 2]]


def set_entry(key, value, ids=(10, 11)):
    return lambda buffer: buffer.at[list(ids)].update({"h": torch.ones(2, 2), key: value})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b[3], IndexError, "id 3 has been overwritten"),
        (lambda b: b[[11, 12]], IndexError, "no row has had the id 12"),
        (lambda b: b[-1], IndexError, "id -1"),
        (lambda b: b[np.array([2**64 - 1], np.uint64)], IndexError, "no row"),
        (lambda b: b[torch.tensor([True])], TypeError, "ints"),
        (lambda b: b[5.0], TypeError, "ints"),
        (lambda b: b["obs"], TypeError, "to_batch"),
        (lambda b: b[:], TypeError, "to_batch"),
        (list, TypeError, "not iterable"),
        (reversed, TypeError, "not reversible"),
        (lambda b: b.take_windows([3], 1), IndexError, "overwritten"),
        (lambda b: b.shift([12], 1), IndexError, "no row"),
        (lambda b: b.shift([10, 11], [1, 2, 3]), ValueError, "one for each id"),
        (lambda b: b.shift([[10], [11]], [1, 2]), ValueError, "one for each id"),
        (lambda b: b.shift([10], 0.5), TypeError, "offset"),
        (set_entry("inner", {"a": 1}, ids=(11, 12)), IndexError, "id 12"),
        (set_entry("inner", {"a": torch.ones(3, dtype=torch.int32)}), ValueError, "inner.a"),
        (set_entry("inner", {"a": 0.5}), TypeError, "inner.a"),
        (set_entry("hiden", 1), KeyError, "hiden"),
        (set_entry("done", value=True), ValueError, "'done'.*cannot change"),
        (set_entry("obs", 1.0), ValueError, "'obs'.*cannot change"),
        (set_entry("next_obs", 1.0), ValueError, "'next_obs'.*cannot change"),
        (lambda b: b.extend(b[[10]], env=1), ValueError, "env must be at most 0"),
        (lambda b: b.end_episodes("done", where=[True, False]), ValueError, "where"),
    ],
)
def test_a_bad_call_changes_nothing(call, error, message):
    buffer, _ = filled(next_of=NEXT)
    before = buffer.to_batch()
    with pytest.raises(error, match=message):
        call(buffer)
    assert buffer.to_batch() == before


@pytest.mark.parametrize(
    ("next_of", "error", "message"),
    [
        ("obs", TypeError, "takes a dict"),
        ({"obs": "obs"}, ValueError, "cannot also name"),
        ({"done": "obs"}, ValueError, "cannot also name"),
        ({"next_obs": "obs", "h": "next_obs"}, ValueError, "cannot also name"),
        ({"next": "obs"}, KeyError, "next_obs"),
        ({"next_obs": "ob"}, KeyError, "obs"),
        ({"next_obs": "h"}, ValueError, "shapes of 'h'"),
    ],
)
def test_a_bad_next_of(next_of, error, message):
    with pytest.raises(error, match=message):
        filled(next_of=next_of)


@pytest.mark.parametrize(
    "values",
    [
        [0, 1, 2.5, 3, 2**40 + 0.5, 4],
        [0.0, -0.0, float("nan"), float("nan"), 1.0],
        [torch.full((2,), t, dtype=torch.bfloat16) for t in range(5)],
        [np.full(2, t, np.uint16) for t in range(5)],
        [(np.ones(2) * t, t) for t in range(5)],
        ["a", "", "b", "c"],
    ],
)
@pytest.mark.parametrize("ragged", [False, True])
def test_next_of_changes_no_result_as_types_vary(values, ragged, tmp_path):
    if ragged and not isinstance(values[0], str):
        values = [[], [], [1], [2, 3], [0.5], []]
    options = {"as_ragged": ["obs", "next_obs"] if ragged else None}
    plain, small = ReplayBuffer(3, **options), ReplayBuffer(3, next_of=NEXT, **options)
    for obs, next_obs in pairwise(values):
        for buffer in (plain, small):
            buffer.add({"next_obs": next_obs, "obs": obs})
        for buffer in (small, *resumed(small, tmp_path, next_of=NEXT)):
            assert buffer.to_batch() == plain.to_batch()
            assert list(buffer.to_batch()) == ["next_obs", "obs"]


def test_next_of_saves_memory_only_for_one_dtype():
    buffer, _ = filled(next_of=NEXT, dtype={"obs": torch.float16})
    assert buffer.to_batch() == filled(dtype={"obs": torch.float16})[0].to_batch()
    buffer, _ = filled(next_of=NEXT, dtype=dict.fromkeys(["obs", "next_obs"], torch.float16))
    assert "kept" in buffer.state_dict()


class Step(NestedBatch):
    obs: torch.Tensor
    next_obs: torch.Tensor
    done: torch.Tensor


def test_next_of_with_a_typed_class(tmp_path):
    buffer = ReplayBuffer(8, like=Step, next_of=NEXT)
    ids = buffer.extend(steps(6))
    buffer.save(tmp_path / "buffer")
    loaded = ReplayBuffer.load(tmp_path / "buffer", like=Step)
    for each in (buffer, loaded, pickle.loads(pickle.dumps(buffer))):
        assert type(each[ids]) is Step and each[ids] == steps(6)


def test_next_of_stores_each_frame_once_in_memory_and_in_a_file(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2001, 84, 84), dtype=np.uint8)
    done = np.arange(2000) % 100 == 99
    data = {"obs": frames[:-1], "next_obs": frames[1:] * ~done[:, None, None], "done": done}
    tracemalloc.start()
    buffer = ReplayBuffer(2000, ends="done", next_of=NEXT)
    buffer.extend({key: rows[:1000] for key, rows in data.items()})
    for t in range(1000, 2000):
        buffer.add({key: rows[t] for key, rows in data.items()})
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    buffer.save(tmp_path / "buffer")
    assert max(held, (tmp_path / "buffer").stat().st_size) < 1.05 * frames.nbytes
    assert ReplayBuffer.load(tmp_path / "buffer").to_batch() == NestedBatch(data).to_torch()


def test_a_state_without_next_of_loads_into_a_buffer_with_it_but_not_the_reverse():
    plain, small = filled()[0], ReplayBuffer(8, ends="done", next_of=NEXT)
    small.load_state_dict(plain.state_dict())
    assert small.to_batch() == plain.to_batch()
    assert len(small.state_dict()["kept"]["0"]["slots"]) < 5
    with pytest.raises(ValueError, match="next_of"):
        plain.load_state_dict(small.state_dict())


def test_a_state_that_lacks_the_newest_successor_is_refused():
    buffer = filled(next_of=NEXT)[0]
    state = buffer.state_dict()
    state["kept"]["0"] = state["kept"]["0"][:0]
    with pytest.raises(ValueError, match="damaged"):
        buffer.load_state_dict(state)


def test_the_stored_buffer_with_next_of_opens():
    buffer = ReplayBuffer.load(FIXTURES / "replay_buffer_2_next_of.safetensors")
    assert buffer[torch.arange(4, 12)] == steps(12, score=torch.full((12,), -1))[4:]


@pytest.mark.parametrize("later", [2.5, np.ones(3, np.float32), None])
@pytest.mark.parametrize("fill", [0, -1])
def test_fill_gives_what_collate_gives(later, fill, tmp_path):
    options = {"fill": {"x": fill, "note": "none", "raw": None}, "dtype": {"obs": torch.int16}}
    rows = [{"obs": 1}, {"obs": 2, "note": None}, {"obs": 3, "x": later, "note": "a"}, {"obs": 4}]
    first = ReplayBuffer(8, **options)
    first.add(rows[0])
    assert first.to_batch()["x"].tolist() == [fill]
    expected = NestedBatch.collate(rows, **options)
    for buffer in (*resumed(first, tmp_path, **options), first):
        for row in rows[1:]:
            buffer.add(row)
        found = buffer.to_batch()
        assert found["obs"].dtype == torch.int16 and found["note"] == expected["note"]
        assert found["x"].tolist() == expected["x"].tolist() and found["raw"] == [None] * 4


def test_a_fill_that_is_an_array_survives_a_save(tmp_path):
    options = {"fill": {"x": np.arange(2.0), "tags": []}}
    first = ReplayBuffer(4, **options)
    first.add({"obs": 1})
    for buffer in resumed(first, tmp_path, **options):
        buffer.add({"obs": 2, "tags": [7]})
        rows = buffer.to_batch()
        assert (rows["x"].tolist(), rows["tags"].tolist()) == ([[0, 1]] * 2, [[], [7]])


def test_actors_in_threads_keep_to_their_lanes():
    buffer = ReplayBuffer(4000, envs=4, ends="done", next_of=NEXT)

    def act(env):
        for part in steps(500, episode=50).split(7):
            buffer.at[buffer.extend(part | {"env": part["obs"] * 0}, env=env)]["env"] = env

    threads = [threading.Thread(target=act, args=(env,)) for env in range(4)]
    for each in (threading.Thread.start, threading.Thread.join):
        list(map(each, threads))
    for env, lane in enumerate(buffer.to_batch().chunk(4)):
        assert lane == steps(500, episode=50, env=torch.full((500,), float(env)))


def test_stacks_after_n_steps_are_tianshous():
    tianshou = pytest.importorskip("tianshou.data")
    theirs = tianshou.ReplayBuffer(64, stack_num=4)
    ours = ReplayBuffer(64, ends="terminated", next_of={"obs_next": "obs"})
    ends = np.random.default_rng(0).random(60) < 0.2
    for t, done in enumerate(ends):
        step = {"obs": t, "obs_next": -t if done else t + 1, "terminated": done}
        ours.add(step)
        theirs.add(tianshou.Batch(step, act=0, rew=0.0, truncated=False))
    ids = np.arange(60)
    later, their_later = ours.shift(ids, 2)[0], theirs.next(theirs.next(ids))
    assert later.tolist() == their_later.tolist()
    last = ours.take_windows(later, {"obs": range(-3, 1)})
    assert last["obs"].tolist() == theirs.get(their_later, "obs").tolist()
    found = torch.cat([last["obs"][:, 1:], last["obs_next"][:, None]], 1).numpy()
    expected, is_whole = theirs.get(their_later, "obs_next"), last["obs_mask"][:, 1].numpy()
    is_whole &= last["obs_mask"][:, 0].numpy()
    assert is_whole.any() and np.array_equal(found[is_whole], expected[is_whole])
    # Near an episode's start, tianshou pads with the second frame, where an agent saw the first.
    assert np.array_equal(found[:, -1], expected[:, -1])
