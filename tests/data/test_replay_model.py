"""Random programs on a replay buffer, compared with a plain list of each environment's history."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch

from tdict import NestedBatch
from tdict._ops import windows
from tdict.data import ReplayBuffer
from tdict.data._replay import contents, episodes

from ..ops.test_windows import walk

RAGGED = ["ids", "next_ids"]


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


def successor_of(n, envs):
    """This is usually the environment's next row, but not for some rows, or after a skip."""
    row = row_for(n + envs + (n % 7 == 0), is_last=False)
    return {"next": row["obs"], "next_ids": row["ids"]}


def as_one(rows):
    """Join rows as a vector environment does."""
    step = {key: [row[key] for row in rows] for key in rows[0]}
    for name in step.keys() & {"obs", "next"}:
        step[name] = {key: np.stack([obs[key] for obs in step[name]]) for key in step[name][0]}
    return step | {key: np.array(step[key]) for key in ("n", "done", "cut")}


def assert_whole(batch):
    batch = batch.flatten().cpu()
    rows = [row_for(n, is_last=False) for n in batch["n"].tolist()]
    assert batch["obs", "pos"].tolist() == [row["obs"]["pos"].tolist() for row in rows]
    assert batch["obs", "frame"][:, -1, -1].tolist() == [row["n"] % 251 for row in rows]
    assert batch["ids"].tolist() == [row["ids"] for row in rows]
    assert (batch["name"], batch["info"]) == tuple([r[k] for r in rows] for k in ("name", "info"))


def assert_successors(batch, envs):
    batch, rows = batch.cpu(), [successor_of(n, envs) for n in batch["n"].tolist()]
    for key in ("pos", "frame"):
        assert np.array_equal(batch["next", key], np.stack([row["next"][key] for row in rows]))
    assert batch["next_ids"].tolist() == [row["next_ids"] for row in rows]


class Program:
    def __init__(self, seed, folder, device=None):
        self.rng = rng = random.Random(seed)
        self.envs, self.length = rng.choice([None, 1, 3]), rng.choice([1, 2, 7, 20])
        self.history = [[] for _ in range(self.envs or 1)]
        self.count, self.ends, self.file = 0, set(), folder / "saved"
        self.priority, self.highest, self.drawn = {}, 1.0, None
        in_file = device is None and rng.random() < 0.2
        self.place = {"path": folder / "scratch"} if in_file else {"device": device}
        self.next_of = rng.choice([None, {"next": "obs", "next_ids": "ids"}])
        self.hidden, self.id_of = {}, {}
        self.buffer = self.new_buffer()

    def new_buffer(self):
        options = {"ends": ["done", "cut"], "as_list": "info", "as_ragged": RAGGED, **self.place}
        options["next_of"] = self.next_of
        capacity = self.length * (self.envs or 1)
        return ReplayBuffer(capacity, envs=self.envs, alpha=0.5, dtype=torch.float32, **options)

    def new_rows(self):
        numbers = range(self.count, self.count + len(self.history))
        self.count = numbers.stop
        self.ends |= {n for n in numbers if self.rng.random() < 0.2}
        more = [successor_of(n, len(numbers)) | {"hidden": -n} for n in numbers]
        return [row_for(n, n in self.ends) | rest for n, rest in zip(numbers, more, strict=True)]

    def record(self, rows, where=None):
        for env, row in enumerate(rows):
            if where is None or where[env]:
                self.id_of[row["n"]] = len(self.history[env]) * len(rows) + env
                self.hidden[row["n"]] = row["hidden"]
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
        batch = NestedBatch.collate(flat, as_list="info", as_ragged=RAGGED)
        self.buffer.extend(batch.reshape(-1, self.envs) if self.envs else batch)
        for rows in steps:
            self.record(rows)

    def extend_one_environment(self):
        env, envs = self.rng.randrange(len(self.history)), range(len(self.history))
        steps = [self.new_rows() for _ in range(self.rng.randint(1, self.length + 2))]
        where = [self.rng.random() < 0.8 for _ in steps]
        rows = [each[env] for each in steps]
        batch = NestedBatch.collate(rows, as_list="info", as_ragged=RAGGED)
        ids = self.buffer.extend(batch, env=env, where=np.array(where))
        for each, is_added in zip(steps, where, strict=True):
            self.record(each, [is_added and other == env for other in envs])
        assert ids.tolist() == [self.id_of.get(row["n"], -1) for row in rows]

    def end_some_episodes(self):
        where = [self.rng.random() < 0.5 for _ in self.history]
        self.buffer.end_episodes("cut", where=where if self.envs else where[0])
        self.ends |= {
            n for each, flag in zip(self.history, where, strict=True) for n in each[-1:] if flag
        }

    def read_by_id(self):
        numbers = self.rng.choices([n for each in self.stored for n in each], k=4)
        ids = torch.tensor([self.id_of[n] for n in numbers])
        assert self.buffer[ids.view(2, 2)]["n"].flatten().tolist() == numbers
        offsets = [self.rng.randint(-25, 25) // self.rng.choice([1, 8]) for _ in numbers]
        later, moved = self.buffer.shift(ids, offsets)
        reached = [self.reach(n, offset)[0] for n, offset in zip(numbers, offsets, strict=True)]
        assert later.tolist() == [self.id_of[n] for n in reached]
        assert torch.equal(moved * len(self.history), later - ids)
        near = self.buffer.take_windows(ids, {"n": offsets})
        assert near["n"].tolist() == [[self.reach(n, k)[0] for k in offsets] for n in numbers]
        for gone in [n for each in self.history for n in each[: -self.length]][-1:]:
            with pytest.raises(IndexError, match="overwritten"):
                self.buffer[self.id_of[gone]]

    def write_by_id(self):
        numbers = self.rng.choices([n for each in self.history for n in each[-25:]], k=5)
        values = [self.rng.randrange(1000) for _ in numbers]
        rows = self.buffer.at[[self.id_of[n] for n in numbers]]
        with pytest.raises(ValueError, match="done"):
            rows.update(hidden=-1, done=True)
        rows["hidden"] = self.rng.choice([torch.tensor, np.array, list])(values)
        self.hidden.update(zip(numbers, values, strict=True))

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
        assert_successors(batch[:3].flatten(), len(self.history))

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
        reads += [self.read_by_id, self.read_by_id, self.write_by_id, self.end_some_episodes]
        others = [self.update_priorities, self.resume, self.extend_one_environment]
        for _ in range(steps):
            self.rng.choice(writes + others + reads * any(self.history))()
            expected = [n for numbers in self.stored for n in numbers]
            assert len(self.buffer) == len(expected)
            if expected:
                everything = self.buffer.to_batch()
                assert everything["n"].tolist() == expected
                assert everything["hidden"].tolist() == [self.hidden[n] for n in expected]
                assert_whole(everything)
                assert_successors(everything, len(self.history))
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
    if request.param == "small blocks":  # so that small buffers have many blocks
        monkeypatch.setattr(episodes, "_BLOCK", 4)
        monkeypatch.setattr(episodes, "_ROWS_AT_ONCE", 6)
        monkeypatch.setattr(contents, "_MOST_UNINDEXED", 1)
        monkeypatch.setattr(windows, "_NEAR", 1)
    if request.param == "no fast path":
        monkeypatch.setattr(contents.StepPacker, "pack", lambda self, step: None)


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
