"""A buffer or a writer that threads or processes share works, or raises."""

import copy
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tdict.data import ReplayBuffer, ShardedDataset, ShardWriter

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def row(n):
    return {"n": n, "ids": [n] * (n % 4), "info": [str(n)]}


def test_threads_that_share_a_writer_keep_every_row_whole(tmp_path, eager_threads):
    def write(first):
        for n in range(first, first + 1000, 4):
            writer.append(row(n))
            rows = [row(n + i) for i in (1, 2, 3)]
            writer.extend({key: [each[key] for each in rows] for key in rows[0]})

    with ShardWriter(tmp_path, shard_bytes=20_000) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 4000, 1000)))
    batch = ShardedDataset(tmp_path)[:]
    batch = batch[batch["n"].argsort()]
    assert batch["n"].tolist() == list(range(4000))
    assert batch["ids"].tolist() == [row(n)["ids"] for n in range(4000)]
    assert batch["info"] == [row(n)["info"] for n in range(4000)]


def in_child(function, *arguments, method="fork"):
    process = multiprocessing.get_context(method).Process(target=function, args=arguments)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def sample_and_try_to_write(buffer):
    batch, index, weight = buffer.sample_prioritized(8)
    assert (batch["a"] == batch["b"][:, -1]).all()
    step, state = batch[0], buffer.state_dict()
    for write in (
        lambda: buffer.add(step),
        lambda: buffer.extend(batch),
        lambda: buffer.end_episodes("done"),
        lambda: buffer.update_priorities(index, weight),
        lambda: buffer.load_state_dict(state),
    ):
        with pytest.raises(RuntimeError, match=r"parent would never see.*deepcopy"):
            write()
    copy.deepcopy(buffer).add(step)


def step_for(n):
    return {"a": n, "b": np.full(300, n), "done": False}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_may_sample_but_not_write(method):
    buffer = ReplayBuffer(4, ends="done", alpha=1)
    buffer.add(step_for(1))
    in_child(sample_and_try_to_write, buffer, method=method)
    buffer.add(step_for(2))
    assert len(buffer) == 2


def test_a_fork_while_another_thread_uses_the_buffer_gets_whole_rows(eager_threads):
    buffer, stop = ReplayBuffer(4, ends="done", alpha=1), threading.Event()
    buffer.add(step_for(0))

    def work():
        n = 0
        while not stop.wait(1e-5):
            buffer.add(step_for(n := n + 1))
            buffer.sample(64)

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            for _ in range(10):
                in_child(sample_and_try_to_write, buffer)
        finally:
            stop.set()
    worker.result()


def try_to_write(writer):
    for write in (lambda: writer.append(row(1)), lambda: writer.extend({"n": [1]}), writer.close):
        with pytest.raises(RuntimeError, match="one process"):
            write()


def test_a_forked_child_cannot_use_a_writer_even_if_a_thread_held_it(tmp_path):
    with ShardWriter(tmp_path) as writer, ThreadPoolExecutor(1) as pool:
        writer.append(row(0))
        pool.submit(writer._lock.acquire).result()
        try:
            in_child(try_to_write, writer)
        finally:
            pool.submit(writer._lock.release).result()
    assert len(ShardedDataset(tmp_path)) == 1
