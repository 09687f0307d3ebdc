"""Random programs on a replay buffer, compared with a plain list of each environment's history."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch

from tdict import NestedBatch
from tdict.data import ReplayBuffer
from tdict.data._replay import contents, priorities, ring, staging

from ..ops.test_windows import walk


def row_for(n, is_last):
    """Every value is a function of the row's number, so a mixed row shows."""
    return {
        "n": n,
        "obs": {"pos": np.full(3, n / 2), "frame": np.full((50, 50), n % 251, np.uint8)},
        "done": is_last and n % 2 == 0,
        "cut": is_last and n % 2 == 1,
        "ids": [n] * (n % 3),
        "name": f"row {n}",
        "info": {f"key{n % 2}": n},
    }


def as_one(rows):
    """Join rows as a vector environment does."""
    step = {key: [row[key] for row in rows] for key in rows[0]}
    step["obs"] = {key: np.stack([obs[key] for obs in step["obs"]]) for key in step["obs"][0]}
    return step | {key: np.array(step[key]) for key in ("n", "done", "cut")}


def assert_whole(batch):
    batch = batch.flatten().cpu()
    rows = [row_for(n, is_last=False) for n in batch["n"].tolist()]
    assert batch["obs", "pos"].tolist() == [row["obs"]["pos"].tolist() for row in rows]
    assert batch["obs", "frame"][:, -1, -1].tolist() == [row["n"] % 251 for row in rows]
    assert batch["ids"].tolist() == [row["ids"] for row in rows]
    assert (batch["name"], batch["info"]) == tuple([r[k] for r in rows] for k in ("name", "info"))


class Program:
    def __init__(self, seed, folder, device=None):
        self.rng = rng = random.Random(seed)
        self.envs, self.length = rng.choice([None, 1, 3]), rng.choice([1, 2, 7, 20])
        self.history = [[] for _ in range(self.envs or 1)]
        self.count, self.ends, self.file = 0, set(), folder / "saved"
        self.priority, self.highest, self.drawn = {}, 1.0, None
        in_file = device is None and rng.random() < 0.2
        self.place = {"path": folder / "scratch"} if in_file else {"device": device}
        self.buffer = self.new_buffer()

    def new_buffer(self):
        options = {"ends": ["done", "cut"], "as_list": "info", "as_ragged": "ids", **self.place}
        capacity = self.length * (self.envs or 1)
        return ReplayBuffer(capacity, envs=self.envs, alpha=0.5, dtype=torch.float32, **options)

    def new_rows(self):
        numbers = range(self.count, self.count + len(self.history))
        self.count = numbers.stop
        self.ends |= {n for n in numbers if self.rng.random() < 0.2}
        return [row_for(n, n in self.ends) for n in numbers]

    def record(self, rows, where=None):
        for env, row in enumerate(rows):
            if where is None or where[env]:
                self.history[env].append(row["n"])
                self.priority[row["n"]] = self.highest

    @property
    def stored(self):
        return [numbers[-self.length :] for numbers in self.history]

    def reach(self, n, offset):
        numbers = next(numbers for numbers in self.stored if n in numbers)
        place, is_inside = walk([m in self.ends for m in numbers], numbers.index(n), offset)
        return numbers[place], is_inside

    def add(self):
        rows = self.new_rows()
        self.buffer.add(as_one(rows) if self.envs else rows[0])
        self.record(rows)

    def add_some(self):
        rows, where = self.new_rows(), [self.rng.random() < 0.6 for _ in self.history]
        step, flags = (as_one(rows), np.array(where)) if self.envs else (rows[0], where[0])
        self.buffer.add(step, where=flags)
        self.record(rows, where)

    def extend(self):
        steps = [self.new_rows() for _ in range(self.rng.randint(1, 2 * self.length + 1))]
        flat = [row for rows in steps for row in rows]
        batch = NestedBatch.collate(flat, as_list="info", as_ragged="ids")
        self.buffer.extend(batch.reshape(-1, self.envs) if self.envs else batch)
        for rows in steps:
            self.record(rows)

    def add_a_bad_step(self):
        if any(self.history):
            rows = self.new_rows()
            key, value = self.rng.choice([("n", "text"), ("ids", 3), ("cut", 2), ("new", 1)])
            rows = [row | {key: value} for row in rows]
            with pytest.raises((TypeError, ValueError, KeyError), match=key):
                self.buffer.add(as_one(rows) if self.envs else rows[0])

    def sample_windows(self):
        offsets, one = self.rng.sample(range(-4, 5), 3), self.rng.randint(-4, 4)
        batch = self.buffer.sample(5, offsets={"name": offsets, "info": one})
        for row in batch.rows:
            n = int(row["n"])
            reached = [self.reach(n, offset) for offset in offsets]
            assert row["name"] == [f"row {m}" for m, _ in reached]
            assert row["name_mask"].tolist() == [is_inside for _, is_inside in reached]
            assert list(row["info"].values()) == [self.reach(n, one)[0]]

    def sample_sequences(self):
        length = self.rng.randint(1, 6)
        numbers = [n for each in self.stored for n in each]
        firsts = [n for n in numbers if self.reach(n, length - 1)[1]]
        possible = {tuple(self.reach(n, i)[0] for i in range(length)) for n in firsts}
        if not possible:
            longest = max(k for k in range(length) if any(self.reach(n, k)[1] for n in numbers)) + 1
            with pytest.raises(ValueError, match=f"the longest has {longest}"):
                self.buffer.sample(1, length=length)
            return
        batch = self.buffer.sample(20 * len(possible) + 20, length=length)
        assert set(map(tuple, batch["n"].tolist())) == possible
        assert_whole(batch[:3])

    def sample_by_priority(self):
        batch, index, weight = self.buffer.sample_prioritized(6, beta=0.5)
        assert_whole(batch)
        expected = np.array([self.priority[n] for n in batch["n"].tolist()]) ** -0.25
        np.testing.assert_allclose(weight.cpu(), expected / expected.max(), rtol=1e-5)
        self.drawn = batch["n"].tolist(), index

    def update_priorities(self):
        if self.drawn:  # some of these rows may have been overwritten since
            numbers, index = self.drawn
            values = [self.rng.uniform(0.1, 9) for _ in numbers]
            self.buffer.update_priorities(index, values)
            for n, value in zip(numbers, values, strict=True):
                if any(n in each for each in self.stored):
                    self.priority[n], self.highest = value, max(self.highest, value)

    def resume(self):
        old, way = self.buffer, self.rng.randrange(4)
        if way == 0:
            old.save(self.file)
            self.buffer = ReplayBuffer.load(self.file, **self.place)
        elif way == 1:
            self.buffer = self.new_buffer()
            self.buffer.load_state_dict(old.state_dict())
        else:
            self.buffer = pickle.loads(pickle.dumps(old)) if way == 2 else copy.deepcopy(old)
        if len(old):
            assert samples_of(old) == samples_of(self.buffer)

    def run(self, steps):
        writes = [self.add] * 5 + [self.add_some] * 3 + [self.extend, self.add_a_bad_step]
        reads = [self.sample_windows, self.sample_sequences, self.sample_by_priority]
        others = [self.update_priorities, self.resume]
        for _ in range(steps):
            self.rng.choice(writes + others + reads * any(self.history))()
            expected = [n for numbers in self.stored for n in numbers]
            assert len(self.buffer) == len(expected)
            if expected:
                everything = self.buffer.to_batch()
                assert everything["n"].tolist() == expected
                assert_whole(everything)
                assert set(self.buffer.sample(4)["n"].tolist()) <= set(expected)


def samples_of(buffer):
    generator = np.random.default_rng(0)
    batch, index, weight = buffer.sample_prioritized(4, generator=generator)
    drawn = [buffer.sample(4, generator=generator), batch, index.tolist(), weight.tolist()]
    try:
        return [*drawn, buffer.sample(4, length=4, generator=generator)]
    except ValueError as error:
        return [*drawn, str(error)]


@pytest.fixture(params=["as released", "small blocks", "no fast path"])
def variant(request, monkeypatch):
    if request.param == "small blocks":  # so that small buffers have many blocks and levels
        monkeypatch.setattr(ring, "_BLOCK", 4)
        monkeypatch.setattr(ring, "_ROWS_AT_ONCE", 6)
        monkeypatch.setattr(priorities, "_MOST_ON_TOP", 2)
        monkeypatch.setattr(contents, "_MOST_UNINDEXED", 1)
    if request.param == "no fast path":
        monkeypatch.setattr(staging.Stager, "stage", lambda self, step: None)


def test_a_buffer_matches_its_history(variant, tmp_path):
    for seed in range(40):
        torch.manual_seed(seed)
        Program(seed, tmp_path).run(60)


@pytest.mark.cuda
def test_a_buffer_on_a_gpu_matches_its_history(tmp_path):
    for seed in range(8):
        torch.manual_seed(seed)
        program = Program(seed, tmp_path, "cuda")
        program.run(40)
        assert program.buffer.sample(1).device.type == "cuda"
