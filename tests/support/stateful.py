"""Random programs over a pool of live batches: python -m tests.support.stateful STEPS [SEED]

Beside each batch is a model: an ndarray of `Row` objects. A view's model holds the very same
objects, and a copy's holds new ones. After each step, every batch must hold what its model says.

Some batches start from a DataFrame or from a module's buffers, and those owners are checked too.
Batches are dropped at random, some into reference cycles, which only a random step collects.
"""

import copy
import dataclasses
import gc
import io
import pickle
import random
import sys
from collections import Counter

import numpy as np
import pandas as pd
import torch

from tdict import Const, NestedBatch, Ragged
from tdict._tree.node import is_from_module
from tdict._tree.values import arrays_in

from .oracle import Box, Pair

POOL, MOST_ROWS, STEPS_PER_PROGRAM = 7, 24, 40
SHAPES = [(4,), (5,), (3, 2), (2, 2, 2)]
OWNED = ("int", "float")  # the entries that come from a table or a module


@dataclasses.dataclass
class Row:
    number: int
    added: int = 0  # by arithmetic, to all that is numeric


def each(function, rows):
    result = np.empty(rows.shape, object)
    for at in np.ndindex(rows.shape):
        result[at] = function(rows[at])
    return result


def value(row):
    return row.number + row.added


def uneven(row):
    return [value(row)] * (1 + row.number % 3)


def dense(dtype):
    return lambda cells, shape: torch.tensor(cells.tolist(), dtype=dtype).reshape(shape)


def lists(convert):
    return lambda cells, shape: each(convert, cells).tolist()


def ragged(convert, wrap=lambda rows: rows):
    def store(cells, shape):
        rows = Ragged([convert(cell) for cell in [*cells.flat, "" if convert is str else []]])
        return NestedBatch(x=wrap(rows))[:-1].clone().reshape(shape)["x"]

    return store


# By path: one row's value as plain data, and how to store those of many rows.
ENTRIES = {
    ("int",): (value, dense(torch.int64)),
    ("float",): (value, dense(torch.float32)),
    ("name",): (lambda row: f"n{row.number}", lists(str)),
    ("boxes",): (uneven, lists(lambda cell: torch.tensor(cell, dtype=torch.float32))),
    ("ids",): (uneven, lists(lambda cell: np.array(cell))),
    ("tokens",): (
        lambda row: [value(row)] * (row.number % 2),
        ragged(lambda cell: np.array(cell, np.int64)),
    ),
    ("jagged",): (
        lambda row: [value(row)] * (1 + row.number % 2),
        ragged(lambda c: torch.tensor(c, dtype=torch.float32), Ragged.to_jagged),
    ),
    ("sub", "words"): (lambda row: chr(0x100 + row.number % 999) * (row.number % 2), ragged(str)),
    ("sub", "array"): (value, lambda cells, shape: cells.astype(np.float32)),
    ("sub", "text"): (lambda row: f"t{row.number}", lambda cells, shape: cells.astype("U9")),
    ("sub", "objects"): (uneven, lambda cells, shape: each(np.array, cells)),
    ("pair", "left"): (value, lambda cells, shape: cells.astype(np.int64)),
    ("pair", "right"): (lambda row: [row.number, None], lists(list)),
    ("box", "low"): (
        value,
        lambda cells, shape: dense(torch.int64)(cells.T, shape[::-1]).permute(
            *range(len(shape))[::-1]
        ),
    ),
    ("box", "high"): (
        lambda row: {"n": row.number, "x": [value(row)]},
        lists(lambda c: {**c, "x": torch.tensor(c["x"])}),
    ),
}


def build(rows):
    if not rows.ndim:
        return build(rows[None])[0]
    stored = {path: store(each(cell, rows), rows.shape) for path, (cell, store) in ENTRIES.items()}
    batch = NestedBatch(stored, rows.shape)
    batch.update(pair=Pair(**batch["pair"]), box=Box(**batch["box"]), rate=Const(8))
    both = each(lambda row: [f"a{row.number}", f"b{row.number}"], rows).tolist()
    batch["agents"] = NestedBatch(who=both, batch_size=(*rows.shape, 2))
    return batch


def as_data(value):
    if getattr(value, "is_nested", False):
        return Ragged(value).tolist()
    if isinstance(value, list):
        return [as_data(item) for item in value]
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items()}
    return as_data(value.tolist()) if hasattr(value, "tolist") else value


def check(batch, rows, reads_lists):
    """Reading a view's list changes how it is kept, so only some batches are read directly."""
    batch = batch if reads_lists else batch.clone()
    assert batch.batch_size == rows.shape
    for path, (cell, _) in ENTRIES.items():
        assert as_data(batch[path]) == each(cell, rows).tolist(), path
    who = each(lambda row: [f"a{row.number}", f"b{row.number}"], rows).tolist()
    assert (batch["agents", "who"], batch["rate"]) == (who, 8)


@dataclasses.dataclass
class Live:
    batch: NestedBatch
    rows: np.ndarray
    may_refuse: bool = False  # it comes from `expand`
    reads_lists: bool = False

    @property
    def is_module(self):
        return is_from_module(self.batch)


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = iter(range(10**6))
        self.pool, self.log = [], []
        self.owners = []  # each a table or a module's buffers, and the rows that it must hold
        self.random.choice([self.step_start, self.step_start_table, self.step_start_module])(None)

    def fresh(self, shape):
        rows = each(lambda _: Row(next(self.numbers)), np.empty(shape))
        return build(rows), rows

    def add(self, batch, rows, source=None):
        """With a `source`, the batch is a view of it."""
        rows = rows if source else each(copy.copy, rows)
        if rows.size <= MOST_ROWS and rows.ndim <= 3:
            self.pool.append(
                Live(batch, rows, bool(source and source.may_refuse), self.random.random() < 0.5)
            )
        if len(self.pool) > POOL:
            del self.pool[self.random.randrange(POOL)]

    def basic_index(self, shape):
        def part(size):
            start = self.random.randint(0, size // 2)
            spans = slice(
                start, self.random.randint(start + 1, size + 1), self.random.choice([None, None, 2])
            )
            return (
                self.random.randrange(-size, size) if size and self.random.random() < 0.3 else spans
            )

        parts = tuple(map(part, shape[: self.random.randint(1, 2)]))
        return parts[0] if len(parts) == 1 else parts

    def gather_index(self, shape):
        if not shape or not shape[0] or self.random.random() < 0.3:
            flags = [self.random.random() < 0.7 for _ in range(int(np.prod(shape)))]
            return np.array(flags, bool).reshape(shape)
        return self.random.choices(range(-shape[0], shape[0]), k=self.random.randint(1, 4))

    def any_index(self, shape):
        return self.random.choice([self.basic_index, self.basic_index, self.gather_index])(shape)

    def like(self, shape):
        """Some rows of this shape, out of the pool if it has any."""
        found = [(live.batch, live.rows) for live in self.pool if live.rows.shape == shape]
        found += [
            (live.batch[0], live.rows[0, ...])
            for live in self.pool
            if live.rows.shape[1:] == shape and live.rows.shape[:1] > (0,)
        ]
        return (
            self.random.choice(found) if found and self.random.random() < 0.7 else self.fresh(shape)
        )

    # The steps. Each takes one live batch.

    def step_start(self, _):
        self.add(*self.fresh(self.random.choice(SHAPES)))

    def step_start_table(self, _):
        """No write ever reaches the table."""
        rest, rows = self.fresh((4,))
        table = pd.DataFrame({key: rest[key].numpy().copy() for key in OWNED})
        if self.random.random() < 0.5:
            batch = NestedBatch.from_table(table)
        else:
            batch = NestedBatch(dict(table.items()))
        batch.update(rest.exclude(*OWNED).clone())
        self.owners.append((table, rows))
        self.add(batch, rows)

    def step_start_module(self, _):
        """A write reaches the module through this batch and its views, and through nothing else."""
        rest, rows = self.fresh(self.random.choice(SHAPES))
        module = torch.nn.Module()
        for key in OWNED:
            module._buffers[key] = rest[key].clone()
        batch = NestedBatch.from_module(module).with_batch_size(rows.shape)
        batch.update(rest.exclude(*OWNED).clone())
        self.owners.append((module._buffers, rows))
        self.add(batch, rows, Live(batch, rows))

    def step_view(self, live):
        index = self.basic_index(live.rows.shape)
        self.add(live.batch[index], pick(live.rows, index), live)

    def step_shape(self, live):
        batch, rows = live.batch, live.rows
        options = [lambda: (batch.copy(), rows), lambda: (batch.unsqueeze(0), rows[None])]
        options.append(lambda: (batch.rename({"sub": "s"}).rename({"s": "sub"}), rows))
        options.append(lambda: (NestedBatch(batch.select(*batch)), rows))
        if rows.size and rows.ndim:
            options.append(lambda: (batch.transpose(0, -1), rows.swapaxes(0, -1)))
            options.append(lambda: (batch.unbind(-1)[-1], rows[..., -1]))
            options.append(lambda: (batch.chunk(2)[0], rows[: -(-len(rows) // 2)]))
            options.append(
                lambda: (batch.with_batch_size(len(rows)).with_batch_size(rows.shape), rows)
            )
        self.add(*self.random.choice(options)(), live)

    def step_expand(self, live):
        shape = (2, *live.rows.shape)
        self.add(
            live.batch.expand(shape),
            np.broadcast_to(live.rows, shape),
            dataclasses.replace(live, may_refuse=True),
        )

    def step_reshape(self, live):
        shape = self.random.choice([(live.rows.size,), live.rows.shape[::-1]])
        try:
            live.batch.view(shape)
        except ValueError:
            return self.add_apart(live.batch.reshape(shape), live.rows.reshape(shape), live)
        self.add(live.batch.reshape(shape), live.rows.reshape(shape), live)

    def add_apart(self, batch, rows, source):
        """No write may pass between the two, even if they share memory for now."""
        self.add(batch, each(copy.copy, rows), source)

    def step_convert(self, live):
        batch = live.batch
        convert = self.random.choice(
            [batch.detach, batch.numpy, batch.to_torch, batch.contiguous, batch.pack]
            + [lambda dtype=dtype: batch.to(dtype) for dtype in (torch.float32, torch.float64)]
            + [lambda: batch.apply(lambda x: x * 1 if "float" in str(x.dtype) else x)] * batch.ndim
        )
        result = convert()
        # Whether there was anything to convert is seen from a write.
        if live.rows.size and not live.may_refuse:
            at, old = (0,) * live.rows.ndim, live.rows.flat[0]
            batch[at] = build(np.array(Row(old.number + 2)))
            is_view = result["name"] != each(ENTRIES["name",][0], live.rows).tolist()
            batch[at] = build(np.array(old))
            (self.add if is_view else self.add_apart)(result, live.rows, live)
        elif live.rows.size:
            is_single = batch["float"].dtype in (torch.float32, np.float32)
            self.add_apart(batch.to(torch.float64 if is_single else torch.float32), live.rows, live)

    def step_gather(self, live):
        index = self.gather_index(live.rows.shape)
        self.add(live.batch[index], pick(live.rows, index))

    def step_join(self, live):
        other, rows = self.like(live.rows.shape)
        if live.rows.ndim and self.random.random() < 0.6:
            self.add(
                NestedBatch.cat([live.batch, other], -1), np.concatenate([live.rows, rows], -1)
            )
        else:
            self.add(NestedBatch.stack([other, live.batch]), np.stack([rows, live.rows]))

    def step_copy(self, live):
        copier = self.random.choice([NestedBatch.clone, lambda b: pickle.loads(pickle.dumps(b))])
        self.add(copier(live.batch), live.rows)

    def step_pickle_together(self, _):
        """Each comes back independent of the others. Only a module's tensors would stay shared."""
        plain = [live for live in self.pool if not live.is_module]
        chosen = self.random.sample(plain, min(3, len(plain)))
        reload = self.random.choice([lambda x: pickle.loads(pickle.dumps(x)), through_torch_save])
        for batch, live in zip(reload([live.batch for live in chosen]), chosen, strict=True):
            self.add(batch, live.rows)

    def step_calculate(self, live):
        if live.rows.ndim:  # in a sample, the result would hold plain arrays and not cells
            self.add(live.batch + 1, each(lambda row: Row(row.number, row.added + 1), live.rows))

    def step_with_rows(self, live):
        index = self.any_index(live.rows.shape)
        if not live.may_refuse:
            self.add_apart(
                live.batch.with_rows(index, {"name": live.batch[index]["name"]}), live.rows, live
            )

    def step_replace_rows(self, live):
        index, rows = self.any_index(live.rows.shape), each(copy.copy, live.rows)
        targets = pick(rows, index)
        source, new = self.like(targets.shape)
        for target, row in zip(targets.flat, new.flat, strict=True):
            target.number, target.added = row.number, row.added
        self.add(live.batch.with_rows(index, source), rows)

    def step_write(self, live):
        index = self.any_index(live.rows.shape)
        targets = pick(live.rows, index)
        source, rows = self.like(self.random.choice([targets.shape, targets.shape, ()]))
        new = np.broadcast_to(each(copy.copy, rows), targets.shape)
        if any(
            old.number % 2 != row.number % 2
            for old, row in zip(targets.flat, new.flat, strict=True)
        ):
            if self.random.random() < 0.3:  # a ragged row would change its length
                return self.expect_failure(lambda: live.batch.__setitem__(index, source))
            new = each(lambda row: Row(2 * next(self.numbers) + row.number % 2), targets)
            source = build(new)
        if self.attempt(live, lambda: live.batch.__setitem__(index, source)):
            for target, row in zip(targets.flat, new.flat, strict=True):
                target.number, target.added = row.number, row.added

    step_write_again = step_write

    def step_add_in_place(self, live):
        operand = self.random.choice([1, torch.ones(live.rows.shape, dtype=torch.int64)])
        cells = arrays_in(live.batch.select("boxes", "ids", ("sub", "objects")))
        before = as_data(cells)
        if self.attempt(live, lambda: live.batch.__iadd__(operand)):
            for row in live.rows.flat:
                row.added += 1
        assert as_data(cells) == before, "an array in a cell was changed, and not replaced"

    def attempt(self, live, write):
        try:
            write()
        except ValueError as error:
            assert live.may_refuse and "cannot write in place" in str(error)
            return False
        return True

    def step_grow(self, live):
        if not live.rows.ndim or live.rows.size > MOST_ROWS or live.may_refuse:
            return
        before = live.batch["sub", "text"]
        if self.random.random() < 0.2:
            live.batch.resize_(len(live.rows) // 2)
            old, new = live.rows[: len(live.rows) // 2], live.rows[:0]
        else:
            sample, rows = self.like(live.rows.shape[1:])
            old, new = live.rows, each(copy.copy, rows[None])
            live.batch.append(sample) if self.random.random() < 0.7 else live.batch.extend([sample])
        has_moved = not np.shares_memory(before, live.batch["sub", "text"])
        live.rows = np.concatenate([each(copy.copy, old) if has_moved else old, new])

    def step_fail(self, live):
        batch, shape = live.batch, live.rows.shape
        bad = self.fresh(shape[1:])[0].copy()
        bad["box", "low"] = torch.full(shape[1:], 0.5)
        calls = [
            lambda: batch.__setitem__(0, bad),
            lambda: batch.append(bad),
            lambda: batch.__imul__(0.5),
            lambda: batch.apply_(lambda x: x + 1 if "float" in str(x.dtype) else x / 0.5),
            lambda: batch.update(
                {"int": batch["int"] + 1, "name": np.zeros(99)} if shape else {0: 1}
            ),
            lambda: NestedBatch(inner=batch, bad=torch.zeros(99), batch_size=shape[:1] or 1),
            lambda: batch.with_rows(0, bad),
        ]
        if live.rows.size:
            self.expect_failure(self.random.choice(calls))

    def expect_failure(self, call):
        try:
            call()
        except (TypeError, ValueError, IndexError):
            return
        raise AssertionError("the call did not fail")

    def step_forget(self, live):
        if len(self.pool) > 1:
            self.pool = [other for other in self.pool if other is not live]

    def step_forget_in_cycle(self, live):
        """The batch stays alive, out of reach, until the next collection."""
        cycle = [live.batch]
        cycle.append(cycle)
        self.step_forget(live)

    def step_keep_only_a_conversion(self, live):
        self.step_convert(live)
        self.step_forget(live)

    def step_collect_garbage(self, _):
        gc.collect()

    def run(self, counts):
        steps = [name for name in dir(self) if name.startswith("step_")]
        for _ in range(STEPS_PER_PROGRAM):
            name, place = self.random.choice(steps), self.random.randrange(len(self.pool))
            self.log.append((name, place, self.pool[place].rows.shape))
            getattr(self, name)(self.pool[place])
            counts[name] += 1
            for live in self.pool:
                check(live.batch, live.rows, live.reads_lists)
            del live  # so that forgetting a batch frees it
            for owner, rows in self.owners:
                for key in OWNED:
                    assert owner[key].tolist() == each(value, rows).tolist(), f"an owner's {key}"


def through_torch_save(batches):
    torch.save(batches, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def pick(rows, index):
    return rows[(*index, ...) if type(index) is tuple else (index, ...)]


def run(steps, first_seed=0):
    counts = Counter()
    gc.freeze()  # a collection then skips all that was imported, and is quick
    gc.disable()  # a program's own steps decide when, so that a seed repeats
    try:
        for seed in range(first_seed, first_seed + steps // STEPS_PER_PROGRAM):
            gc.collect()
            program = Program(seed)
            try:
                program.run(counts)
            except Exception as error:
                raise AssertionError(f"seed {seed} failed after {program.log}") from error
    finally:
        gc.enable()
        gc.unfreeze()
    return counts


if __name__ == "__main__":
    done = run(*map(int, sys.argv[1:]))
    print(f"{done.total()} steps passed: {dict(done)}")
