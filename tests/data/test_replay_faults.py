"""A replay buffer under Ctrl-C, kills, threads and damaged files, and in a scratch file."""

import contextlib
import errno
import gc
import io
import itertools
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from tdict import Const, NestedBatch
from tdict._storage import saving
from tdict.data import ReplayBuffer, ShardWriter
from tdict.data._replay.memory import Memory

from .test_replay_model import as_one, assert_whole, row_for, samples_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = {"ends": ["done", "cut"], "as_list": "info", "as_ragged": "ids", "alpha": 0.5}


def step_for(t):
    return as_one([row_for(2 * t + env, t % 5 == 4) for env in range(2)])


def filled(steps=9, capacity=12, **options):
    buffer = ReplayBuffer(capacity, envs=2, **OPTIONS, **options)
    for t in range(steps):
        buffer.add(step_for(t), where=[True, t != 3])
    return buffer


def interrupt_at(line, action):
    """Run `action` with a Ctrl-C at that line of tdict. Return whether it got so far."""
    lines = itertools.count()

    def trace(frame, event, arg):
        if "tdict" not in frame.f_globals.get("__name__", ""):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    # An interrupt inside an `except` block can leave that error as the one being handled. A
    # generator has its own record of that, so later tests do not inherit it.
    def run():
        sys.settrace(trace)
        try:
            action()
        except KeyboardInterrupt:
            yield True
        finally:
            sys.settrace(None)

    return any(list(run()))


@pytest.mark.parametrize(
    ("steps", "write"),
    [
        (0, lambda buffer: buffer.add(step_for(20))),
        (3, lambda buffer: buffer.add(step_for(20))),
        (9, lambda buffer: buffer.add(step_for(20), where=[False, True])),
        (9, lambda buffer: buffer.add(step_for(20) | {"n": [40.5, 41.5]})),
        (9, lambda buffer: buffer.update_priorities([15, 16], [5, 6])),
    ],
)
def test_ctrl_c_leaves_all_of_a_write_or_none(steps, write):
    def new_buffer():
        buffer = ReplayBuffer(6, envs=2, **OPTIONS)
        for t in range(steps):
            buffer.add(step_for(t) | {"n": [2 * t, 2 * t + 1]})
        return buffer

    def contents(buffer):
        return buffer.to_batch(), len(buffer) and samples_of(buffer)

    done = new_buffer()
    write(done)
    allowed = [contents(new_buffer()), contents(done)]
    for line in itertools.count(0, 1 if steps else 5):
        buffer = new_buffer()
        if not interrupt_at(line, lambda buffer=buffer: write(buffer)):
            break
        assert contents(buffer) in allowed, line
    assert line > 20


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer: buffer.add({"obs": 5, "next": 6, "a": 0, "b": 0, "done": False}),
        lambda buffer: buffer.at[[3, 4]].update(a=1, b=torch.tensor([2, 3])),
    ],
)
def test_ctrl_c_with_next_of_and_at(write):
    def new_buffer():
        buffer = ReplayBuffer(4, ends="done", next_of={"next": "obs"})
        t = torch.arange(5)
        buffer.extend({"obs": t, "next": t + 1, "a": t, "b": t, "done": t == 2})
        return buffer

    def contents(buffer):
        return buffer.to_batch(), [buffer.shift([2, 3], far)[1].tolist() for far in (-99, 99)]

    done = new_buffer()
    write(done)
    allowed = [contents(new_buffer()), contents(done)]
    for line in itertools.count():
        buffer = new_buffer()
        if not interrupt_at(line, lambda buffer=buffer: write(buffer)):
            break
        assert contents(buffer) in allowed, line
    assert line > 20


def test_threads_never_see_a_mixed_row():
    buffer, stop, interval = filled(), threading.Event(), sys.getswitchinterval()

    def add(first):
        for t in range(first, first + 1500):
            buffer.add(step_for(t))

    def sample():
        while not stop.is_set():
            batch, index, weight = buffer.sample_prioritized(4)
            buffer.update_priorities(index, weight)
            assert_whole(batch)
            assert_whole(buffer.sample(2, length=1))

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            samplers = [pool.submit(sample) for _ in range(2)]
            with contextlib.ExitStack() as stack:
                stack.callback(stop.set)
                list(pool.map(add, [100, 10_000]))
    finally:
        sys.setswitchinterval(interval)
    assert [future.result() for future in samplers] == [None, None]
    assert buffer.state_dict()["counts"].tolist() == [3009, 3008]


KILLED = """
import os, signal, sys
from tdict._storage import saving
from tests.data.test_replay_faults import filled
saving.raw_bytes = lambda array: os.kill(os.getpid(), signal.SIGKILL)
filled(20, path=sys.argv[2]).save(sys.argv[1])
"""


def test_a_kill_during_save_leaves_the_old_file_and_a_replaceable_scratch_file(tmp_path):
    file, scratch = tmp_path / "saved", tmp_path / "scratch"
    filled().save(file)
    child = subprocess.run([sys.executable, "-c", KILLED, file, scratch], cwd=FIXTURES.parents[1])
    assert child.returncode == -signal.SIGKILL and scratch.exists()
    assert ReplayBuffer.load(file, path=scratch).to_batch() == filled().to_batch()


def test_a_resumed_buffer_goes_on_as_if_it_had_never_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_PART_BYTES", 40)
    kept, saved = filled(40), filled(40)
    for buffer in (kept, saved):
        buffer.update_priorities([76, 77], [7, 0.5])
    saved.save(tmp_path / "b")
    assert "rows.obs.pos" in safetensors.torch.load_file(tmp_path / "b")
    torch.save(saved.state_dict(), stream := io.BytesIO())
    from_torch = ReplayBuffer(12, envs=2, **OPTIONS)
    from_torch.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    resumed = [ReplayBuffer.load(tmp_path / "b"), from_torch]
    for t in range(40, 50):
        for buffer in (kept, *resumed):
            buffer.add(step_for(t))
        assert [samples_of(buffer) for buffer in resumed] == [samples_of(kept)] * 2


def test_a_state_is_a_copy_and_must_fit():
    buffer = filled()
    state, before = buffer.state_dict(), buffer.to_batch()
    buffer.add(step_for(50))
    other = ReplayBuffer(20, envs=2, **OPTIONS)
    with pytest.raises(ValueError, match="capacity=12"):
        other.load_state_dict(state)
    with pytest.raises(ValueError, match="damaged"):
        buffer.load_state_dict(state | {"counts": torch.tensor([1, 1])})
    assert len(other) == 0 and buffer.to_batch() != before
    buffer.load_state_dict(state)
    assert buffer.to_batch() == before


def test_an_empty_buffer_keeps_its_options(tmp_path):
    filled(0).save(tmp_path / "b")
    for buffer in (ReplayBuffer.load(tmp_path / "b"), pickle.loads(pickle.dumps(filled(0)))):
        buffer.add(step_for(0))
        assert_whole(buffer.sample_prioritized(2)[0])


def with_header(state, **changes):
    return state | {"replay_buffer": Const(state["replay_buffer"] | changes)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["rows"], "not a saved replay buffer.*extend"),
        (lambda s: with_header(s, version=3), "later release"),
        (lambda s: with_header(s, settings={}), "damaged"),
        (lambda s: with_header(s, highest_priority=-1), "damaged"),
        (lambda s: with_header(s) | {"counts": torch.tensor([-1, 9])}, "damaged"),
        (lambda s: with_header(s) | {"rows": s["rows"][:5]}, "damaged"),
        (lambda s: with_header(s) | {"rows": s["rows"].exclude("done")}, "damaged"),
        (lambda s: with_header(s) | {"weights": s["weights"] * np.nan}, "damaged"),
        (lambda s: with_header(s) | {"weights": s["weights"][:1]}, "damaged"),
    ],
)
def test_a_damaged_file_is_named(damage, message, tmp_path):
    NestedBatch(damage(filled().state_dict()), ()).save(tmp_path / "replay")
    with pytest.raises(ValueError, match=f"replay.*{message}"):
        ReplayBuffer.load(tmp_path / "replay")


def test_a_truncated_file_is_named(tmp_path):
    filled().save(file := tmp_path / "replay")
    for size in (file.stat().st_size - 1, 100, 0):
        os.truncate(file, size)
        with pytest.raises(ValueError, match="replay"):
            ReplayBuffer.load(file)


def test_the_stored_buffers_open():
    pickled = pickle.loads((FIXTURES / "replay_buffer_1.pickle").read_bytes())
    for buffer in (ReplayBuffer.load(FIXTURES / "replay_buffer_1.safetensors"), pickled):
        assert samples_of(buffer) == samples_of(filled(capacity=4))


def test_a_scratch_file_holds_the_arrays_and_goes_with_the_buffer(tmp_path):
    buffer = filled(capacity=1000, path=tmp_path / "scratch")
    assert (tmp_path / "scratch").stat().st_size > 1000 * 50 * 50
    later = filled(2, path=tmp_path / "scratch")
    sample = buffer.to_batch()
    del buffer
    gc.collect()
    assert sample == filled(capacity=1000).to_batch() and (tmp_path / "scratch").exists()
    del later
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_scratch_file_never_replaces_another_file(tmp_path):
    filled().save(tmp_path / "saved")
    for path in (tmp_path / "saved", tmp_path):
        with pytest.raises(FileExistsError, match=r"ReplayBuffer\.load"):
            ReplayBuffer(4, path=path)
    assert len(ReplayBuffer.load(tmp_path / "saved")) == 12


def test_a_scratch_file_that_does_not_fit_the_disk_is_refused_at_once(tmp_path):
    buffer = ReplayBuffer(shutil.disk_usage(tmp_path).total // 10**6, path=tmp_path / "scratch")
    with pytest.raises(OSError, match="scratch") as caught:
        buffer.add({"frame": np.zeros(2 * 10**6, np.uint8)})
    assert caught.value.errno == errno.ENOSPC and len(buffer) == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_cannot_write_to_its_parents_scratch_file(tmp_path):
    buffer = filled(path=tmp_path / "scratch")
    if not (child := os.fork()):
        try:
            buffer.add(step_for(50))
        finally:
            os._exit(7 if isinstance(sys.exc_info()[1], RuntimeError) else 0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert buffer.to_batch() == filled().to_batch()


def test_environments_that_caught_up_draw_the_same_rows_after_a_load():
    buffer = ReplayBuffer(20, envs=2, **OPTIONS)
    for t, where in enumerate([[True, False], [False, True], None]):
        buffer.add(step_for(t), where=where)
    assert samples_of(buffer) == samples_of(pickle.loads(pickle.dumps(buffer)))


def test_a_refused_state_changes_neither_the_scratch_file_nor_the_dtype(tmp_path, monkeypatch):
    buffer = filled(path=(scratch := tmp_path / "scratch"))
    before, state = scratch.stat(), buffer.state_dict()
    for other in (filled(capacity=20), filled(dtype=torch.float16)):
        with pytest.raises(ValueError, match="same options"):
            buffer.load_state_dict(other.state_dict())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(OSError, match="No space"):
        buffer.load_state_dict(state)
    gc.collect()
    assert list(tmp_path.iterdir()) == [scratch] and os.path.samestat(before, scratch.stat())
    assert buffer.to_batch() == filled().to_batch()


def test_the_largest_priority_and_flagged_patterns_round_trip():
    buffer = ReplayBuffer(4, alpha=1, as_list=re.compile("INFO", re.IGNORECASE))
    buffer.add({"x": 1, "info": {}})
    buffer.update_priorities([0], [1.00000000000001e280])
    copied = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(buffer))))
    assert copied.state_dict()["replay_buffer"] == buffer.state_dict()["replay_buffer"]
    assert copied.state_dict()["weights"].tolist() == [1.00000000000001e280]


def test_objects_take_memory_as_rows_arrive():
    buffer = ReplayBuffer(10**8, as_ragged="r")
    tracemalloc.start()
    buffer.add({"x": "a", "r": [1]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6 and buffer.sample(1)["x"] == ["a"]


def calls_made(action):
    count = itertools.count()
    sys.setprofile(lambda *_: next(count))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(count)


def test_the_work_of_the_first_step_and_of_a_load_is_linear_in_the_keys():
    def use(keys):
        buffer = ReplayBuffer(4)
        buffer.add({f"k{i}": 0.5 for i in range(keys)})
        pickle.loads(pickle.dumps(buffer))

    assert calls_made(lambda: use(400)) < 4.4 * calls_made(lambda: use(100))


def test_a_scratch_file_where_space_cannot_be_reserved(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    assert filled(path=tmp_path / "a").to_batch() == filled().to_batch()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=6_000_000))
    frame = np.zeros(4000, np.uint8)
    ReplayBuffer(1000, path=tmp_path / "b").add({"x": frame})
    with pytest.raises(OSError, match="No space"):
        ReplayBuffer(1000, path=tmp_path / "b").add({"x": frame, "y": frame})


def test_places_that_cannot_hold_the_rows_name_the_fix(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"dtype=torch\.float32"):
        Memory(torch.device("mps")).tensor((1,), torch.float64)
    with pytest.raises(ValueError, match="scheme"):
        ReplayBuffer(4, path="s3://bucket/scratch")
    with pytest.raises(ValueError, match="scheme"):
        ShardWriter("memory://bucket/c")
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(OSError, match="Linux or macOS"):
        ReplayBuffer(4, path=tmp_path / "scratch")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: ReplayBuffer(10**30), "capacity"),
        (lambda: ReplayBuffer(10**9, envs=10**9), "envs"),
        (lambda: filled().sample(10**30), "n must"),
        (lambda: filled().sample_prioritized(10**30), "n must"),
        (lambda: filled().sample(1, length=10**30), "the length"),
    ],
)
def test_absurd_sizes_are_refused_by_name(call, name):
    with pytest.raises(ValueError, match=name):
        call()


def test_ends_cannot_leave_out_gymnasiums_truncation():
    step, buffer = {"terminated": False, "truncated": False}, ReplayBuffer(4, ends="terminated")
    with pytest.raises(ValueError, match=r'ends=\["terminated", "truncated"\]'):
        buffer.add(step)
    buffer.add({"terminated": False})
    assert len(buffer) == 1


def test_load_on_an_instance_raises_where_it_would_leave_it_empty(tmp_path):
    ReplayBuffer(4).save(file := tmp_path / "buffer")
    with pytest.raises(TypeError, match=r"Write buffer = ReplayBuffer\.load\(file\)"):
        ReplayBuffer(4).load(file)
