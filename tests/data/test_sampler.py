"""`MinibatchSampler`: every row once, equal steps, budgets, and resuming."""

import json
import pickle
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tdict import NestedBatch, Ragged
from tdict.data import MinibatchSampler, ShardedDataset, ShardWriter, _epochs

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


def with_lengths(lengths):
    ids = Ragged.from_lengths(torch.zeros(int(np.sum(lengths)), dtype=torch.uint8), lengths)
    return NestedBatch(n=torch.arange(len(lengths)), ids=ids)


DATA = with_lengths(np.arange(100) * 7 % 11)
FIXTURES = Path(__file__).parents[1] / "fixtures"
# States of samplers over DATA, in the middle of an epoch on two ranks. Never write them again.
STORED = {
    name: stored
    for version in (1, 2)
    for name, stored in json.loads((FIXTURES / f"sampler_{version}.json").read_text()).items()
}
LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=80)
MODES = st.sampled_from([{}, {"by": "ids"}, {"by": "ids", "padded": True}])


def ranks_of(data, size, count, **options):
    return [MinibatchSampler(data, size, rank=r, world_size=count, **options) for r in range(count)]


def flat(by_rank):
    return sorted(chain.from_iterable(chain.from_iterable(by_rank)))


def passes(samplers):
    """Return each rank's minibatches, or None if there are too few rows to go round."""
    try:
        return list(map(list, samplers))
    except ValueError as error:
        assert "without repeating a row" in str(error)
        return None


@settings(max_examples=300)
@given(
    LENGTHS, st.integers(9, 40), st.integers(1, 5), MODES, st.booleans(), st.sampled_from([7, 999])
)
def test_every_row_comes_once_in_equal_steps(lengths, size, count, mode, shuffle, block):
    data = with_lengths(lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_epochs, "_BLOCK", block)
        samplers = ranks_of(data, size, count, shuffle=shuffle, **mode)
        by_rank, alone = (
            passes(samplers),
            len(MinibatchSampler(data, size, shuffle=shuffle, **mode)),
        )
    assert (by_rank is None) == (len(lengths) < alone + -alone % count)
    assume(by_rank is not None)
    assert flat(by_rank) == list(range(len(lengths)))
    assert {*map(len, by_rank), *map(len, samplers)} == {-(-alone // count)}
    for rows in chain(*by_rank):
        sizes = [lengths[row] for row in rows]
        cost = len(rows) * max(sizes) if "padded" in mode else sum(sizes) if mode else len(rows)
        assert rows and cost <= size


def test_blocks_do_not_change_the_cuts(monkeypatch):
    expected = [b["n"].tolist() for b in DATA.minibatches(25, by="ids")]
    monkeypatch.setattr(_epochs, "_BLOCK", 13)
    assert list(MinibatchSampler(DATA, 25, by="ids", shuffle=False)) == expected


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=4), MODES)
def test_resuming_again_and_again_under_any_world_size(runs, mode):
    seen, state = [], None
    for count, steps in [*runs, (1, None)]:
        samplers = ranks_of(DATA, 30 if mode else 6, count, **mode)
        for sampler in samplers:
            sampler.load_state_dict(state) if state else None
            sampler.set_epoch(3)
        assume(passes(map(pickled_copy, samplers)) is not None)
        seen += [list(islice(sampler, steps)) for sampler in samplers]
        state = json.loads(json.dumps(samplers[0].state_dict()))
        assert all(sampler.state_dict() == state for sampler in samplers)
    assert flat(seen) == list(range(100))


def pickled_copy(sampler):
    return pickle.loads(pickle.dumps(sampler))


@given(st.integers(1, 4), st.integers(0, 5), MODES, st.booleans())
def test_resuming_and_skipping_are_exact(count, steps, mode, drop_last):
    whole, first, resumed, skipped = (
        ranks_of(DATA, 20 if mode else 3, count, drop_last=drop_last, **mode)[-1] for _ in range(4)
    )
    whole.set_epoch(2), first.set_epoch(2), skipped.set_epoch(2, skip=steps)
    whole, done = list(whole), list(islice(first, steps))
    resumed.load_state_dict(first.state_dict())
    assert done + list(resumed) == done + list(skipped) == whole


def test_orders_depend_on_the_seed_and_the_epoch_alone():
    def order(seed, epoch):
        sampler = MinibatchSampler(range(10), 10, seed=seed)
        sampler.set_epoch(epoch)
        return next(iter(sampler))

    assert order(0, 0) == [8, 2, 4, 3, 6, 0, 9, 1, 5, 7]  # stored states rely on this order
    assert len({tuple(order(*pair)) for pair in [(0, 0), (0, 1), (1, 0), (-1, 0)]}) == 4


def test_padded_minibatches_waste_little_and_are_shuffled():
    lengths = np.random.default_rng(0).integers(1, 200, 20_000)
    minibatches = list(MinibatchSampler(with_lengths(lengths), 2000, by="ids", padded=True))
    longest = np.array([lengths[rows].max() for rows in minibatches])
    assert lengths.sum() > 0.97 * (longest * list(map(len, minibatches))).sum()
    assert 0.4 < (np.diff(longest) > 0).mean() < 0.6


def test_drop_last():
    by_rank = passes(ranks_of(DATA, 8, 5, drop_last=True))
    assert [list(map(len, steps)) for steps in by_rank] == [[8, 8]] * 5
    data = with_lengths([3, 3, 3, 3, 1])
    assert list(MinibatchSampler(data, 6, by="ids", shuffle=False, drop_last=True)) == [
        [0, 1],
        [2, 3],
    ]


def test_a_sharded_dataset_gives_the_same_epoch_as_its_batch(tmp_path):
    data = DATA | {"dense": torch.zeros(100, 4), "words": [["a"] * (i % 5) for i in range(100)]}
    with ShardWriter(tmp_path, shard_bytes=500) as writer:
        writer.extend(data)
    for by in ("ids", "dense", "words"):
        ours, theirs = (
            MinibatchSampler(x, 25, by=by) for x in (ShardedDataset(tmp_path), data.rows)
        )
        assert list(ours) == list(theirs) and ours.state_dict() == theirs.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [3, 10, None])
def test_a_stateful_dataloader_resumes(workers, stop):
    def new_loader():
        sampler = MinibatchSampler(DATA, 10)
        return StatefulDataLoader(DATA.rows, batch_sampler=sampler, num_workers=workers)

    def epoch_of(loader, epoch, steps=None):
        loader.batch_sampler.set_epoch(epoch)
        return [batch["n"].tolist() for batch in islice(loader, steps)]

    expected = [epoch_of(new_loader(), epoch) for epoch in (1, 2)]
    first, second = new_loader(), new_loader()
    done = epoch_of(first, 1, stop)
    second.load_state_dict(first.state_dict())
    assert done + (epoch_of(second, 1) if stop else []) == expected[0]
    assert epoch_of(second, 2) == expected[1]


def epochs_of(data, size, count, **options):
    sampler = MinibatchSampler(data, size, **options)
    return [sampler.set_epoch(epoch) or list(sampler) for epoch in range(count)]


def rows_of(loader, steps=None):
    return [batch["n"].tolist() for batch in islice(loader, steps)]


EPOCHS = epochs_of(DATA, 10, 4)
LOADERS = pytest.mark.parametrize(
    "new_loader",
    [
        partial(cls, DATA.rows, **options)
        for cls in (DataLoader, StatefulDataLoader)
        for options in ({}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True})
    ],
)


@given(LENGTHS, st.integers(9, 40), st.integers(1, 3), MODES, st.booleans(), st.booleans())
def test_all_epochs_have_the_same_steps(lengths, size, count, mode, drop_last, is_large):
    samplers = ranks_of(with_lengths(lengths), size, count, drop_last=drop_last, **mode)
    with pytest.MonkeyPatch.context() as patch:
        if is_large:  # the count then comes from one epoch, and others are often drawn again
            patch.setattr(_epochs, "_TRIAL_ROWS", 1)
            patch.setattr(_epochs, "_BLOCK", 16)
        assume(passes(samplers) is not None)
        steps = len(samplers[0])
        for by_rank in (passes(samplers) for _ in range(8)):
            assert {*map(len, by_rank), *map(len, samplers)} == {steps}
            assert all(chain(*by_rank)) and len(set(flat(by_rank))) == len(flat(by_rank))
            assert drop_last or flat(by_rank) == list(range(len(lengths)))


def test_an_epoch_that_needs_too_many_steps_is_drawn_again():
    stored = STORED["longest_epoch"]  # 0.3 gave each of two ranks 16 steps
    samplers = ranks_of(DATA, 20, 2, by="ids")
    for sampler in samplers:
        sampler.set_epoch(stored["state"]["epoch"])
    by_rank = passes(samplers)
    assert list(map(len, by_rank)) == [15, 15] and flat(by_rank) == list(range(100))


@LOADERS
def test_only_a_finished_pass_moves_on(new_loader):
    loader = new_loader(batch_sampler=MinibatchSampler(DATA, 10))
    assert rows_of(loader, 1) == EPOCHS[0][:1]
    assert rows_of(loader, 9) == EPOCHS[0][:9]  # workers have fetched the last one too
    assert rows_of(loader) == EPOCHS[0]
    assert rows_of(loader, len(loader)) == EPOCHS[1]  # this never sees the end
    assert rows_of(loader) == EPOCHS[2]
    loader.batch_sampler.set_epoch(1)
    assert rows_of(loader) == EPOCHS[1]


@LOADERS
@pytest.mark.parametrize("stop", [6, 9])
def test_a_state_counts_what_was_received_and_outlasts_a_look(new_loader, stop):
    first, second = (new_loader(batch_sampler=MinibatchSampler(DATA, 10)) for _ in range(2))
    done = rows_of(first, stop)
    second.batch_sampler.load_state_dict(first.batch_sampler.state_dict())
    next(iter(second))
    assert [done + rows_of(second), rows_of(second)] == EPOCHS[:2]


def test_a_state_at_the_end_of_an_epoch_suits_any_loop():
    sampler = MinibatchSampler(DATA, 10)
    list(sampler)
    state = sampler.state_dict()
    assert state["epoch"] == 1
    for epoch, expected in [(None, EPOCHS[1]), (1, EPOCHS[1]), (0, [])]:
        resumed = MinibatchSampler(DATA, 10)
        resumed.load_state_dict(state)
        if epoch is not None:
            resumed.set_epoch(epoch)
        assert list(resumed) == expected


@pytest.mark.parametrize("every", [1, 3, 4, 20])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_stateful_dataloader_moves_on_after_its_last_snapshot(every, persistent):
    options = {"num_workers": 1, "snapshot_every_n_steps": every, "persistent_workers": persistent}
    first, second = (
        StatefulDataLoader(DATA.rows, batch_sampler=MinibatchSampler(DATA, 10), **options)
        for _ in range(2)
    )
    rows_of(first)
    second.load_state_dict(first.state_dict())
    assert [rows_of(second), rows_of(second)] == EPOCHS[1:3]


def test_a_break_ends_the_workers_without_the_garbage_collector():
    iterator = iter(DataLoader(DATA.rows, batch_sampler=MinibatchSampler(DATA, 10), num_workers=1))
    next(iterator)
    [worker] = iterator._workers
    del iterator
    assert not worker.is_alive()


def test_a_state_that_cannot_be_known_needs_steps():
    sampler, resumed = MinibatchSampler(DATA, 10), MinibatchSampler(DATA, 10)
    with ThreadPoolExecutor() as pool:
        fetched = pool.submit(lambda: list(islice(sampler, 5))).result()
    with pytest.raises(ValueError, match="steps="):
        sampler.state_dict()
    with pytest.raises(ValueError, match="steps is 9"):
        sampler.state_dict(steps=9)
    resumed.load_state_dict(sampler.state_dict(steps=3))
    assert fetched[:3] + list(resumed) == EPOCHS[0]
    rows_of(DataLoader(DATA.rows, batch_sampler=sampler, num_workers=1, in_order=False), 3)
    with pytest.raises(ValueError, match="in_order=True"):
        sampler.state_dict()


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_stored_states_resume(name, count):
    stored = STORED[name]
    samplers = ranks_of(DATA, count=count, **stored["options"])
    for sampler in samplers:
        sampler.load_state_dict(stored["state"])
    done = [list(islice(sampler, 2)) for sampler in samplers]
    again = MinibatchSampler(DATA, **stored["options"])
    again.load_state_dict(samplers[0].state_dict())
    assert flat([*done, again]) == stored["remaining"]
    assert flat([again]) == list(range(100))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.skipif(np.__version__ == "1.26.0", reason="it cannot open the pickles of NumPy 2")
def test_pickles_from_0_3_resume(count):
    old = pickle.loads((FIXTURES / "sampler_1.pickle").read_bytes())
    samplers = ranks_of(DATA, 20, count, by="ids")
    for sampler in samplers:
        sampler.load_state_dict(pickled_copy(old["running"]).state_dict())
    assert flat(samplers) == STORED["budget"]["remaining"]
    assert flat([pickled_copy(old["loaded"])]) == STORED["budget"]["remaining"]


def test_a_pickle_goes_on_as_the_sampler_does_and_names_no_private_module():
    sampler = MinibatchSampler(DATA, 20, by="ids")
    sampler.set_epoch(2, skip=3)
    rows_of(DataLoader(DATA.rows, batch_sampler=sampler, num_workers=1), 2)
    assert not re.search(rb"tdict[\w.]*\._", pickle.dumps(sampler))
    copy = pickled_copy(sampler)
    assert copy.state_dict() == sampler.state_dict() and list(copy) == list(sampler)


@pytest.mark.parametrize("name", ["epoch", "origin", "steps", "world_size", "fitted", "version"])
@pytest.mark.parametrize("value", [-3, None, 1.5, "1", [1], np.arange(2)])
def test_a_damaged_state_is_refused_and_changes_nothing(name, value):
    sampler = MinibatchSampler(DATA, 10)
    with pytest.raises(ValueError, match=r"damaged|not a sampler's state"):
        sampler.load_state_dict(sampler.state_dict() | {"epoch": 2, name: value})
    assert list(sampler) == EPOCHS[0]


@pytest.mark.parametrize(
    "damage", [{"world_size": 0}, {"steps": 11}, {"origin": 101}, {"steps": 10**30}]
)
def test_a_place_outside_the_epoch_is_refused(damage):
    sampler = MinibatchSampler(DATA, 10)
    with pytest.raises(ValueError, match="damaged"):
        sampler.load_state_dict(sampler.state_dict() | damage)


@pytest.mark.parametrize("mode", [{}, {"by": "ids"}, {"by": "ids", "padded": True}])
def test_huge_arguments(mode):
    huge = 10**30
    sampler = MinibatchSampler(DATA, huge, seed=huge, **mode)
    sampler.set_epoch(huge)
    sampler.load_state_dict(sampler.state_dict())
    assert len(sampler) == 1 and flat([sampler]) == list(range(100))
    assert list(MinibatchSampler(DATA, 20, rank=0, world_size=huge, drop_last=True, **mode)) == []
    for call in (
        lambda: list(MinibatchSampler(DATA, 20, rank=0, world_size=huge, **mode)),
        lambda: sampler.set_epoch(0, skip=huge),
        lambda: sampler.state_dict(steps=huge),
        lambda: MinibatchSampler(range(huge), 8),
        lambda: MinibatchSampler(range(10**15), 8),
    ):
        with pytest.raises(ValueError):
            call()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA[:99], {}, "other data"),
        (DATA | {"n": -DATA["n"]}, {}, "other data"),
        (DATA.with_rows([1], {"ids": [[]]}), {}, "other data"),
        (DATA, {"seed": 1}, "seed=0"),
        (DATA, {"padded": True}, "padded=False"),
    ],
)
def test_a_state_from_elsewhere_is_refused(data, options, message):
    state = MinibatchSampler(DATA, 30, by="ids").state_dict()
    with pytest.raises(ValueError, match=message):
        MinibatchSampler(data, 30, by="ids", **options).load_state_dict(state)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MinibatchSampler(DATA, 9, by="ids"), ValueError, "'ids'.*row 3 has 10"),
        (lambda: MinibatchSampler(DATA, 9, by="n"), TypeError, "'n'.*sequence"),
        (lambda: MinibatchSampler(DATA, 9, by="id"), KeyError, "Did you mean"),
        (lambda: MinibatchSampler(DATA, 9, padded=True), ValueError, "by="),
        (lambda: MinibatchSampler([1], 9, by="ids"), TypeError, "Pass an array"),
        (lambda: MinibatchSampler(DATA, 20, by=["ids", "n"]), TypeError, "'n'.*have a length"),
        (lambda: MinibatchSampler(DATA, 0), ValueError, "size"),
        (lambda: MinibatchSampler(DATA, 9, rank=2, world_size=2), ValueError, "rank"),
        (lambda: len(MinibatchSampler(DATA, 9, world_size=2)), ValueError, "rank="),
        (lambda: MinibatchSampler(DATA, 50).set_epoch(0, skip=3), ValueError, "has 2"),
        (lambda: MinibatchSampler(DATA, 9).load_state_dict({}), ValueError, "not a sampler"),
        (lambda: MinibatchSampler(DATA, 9).load_state_dict({"version": 3}), ValueError, "Upgrade"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("padded", [False, True])
def test_an_epoch_takes_under_40_bytes_a_row(padded):
    data = with_lengths(np.random.default_rng(0).integers(1, 16, 1_000_000))
    tracemalloc.start()
    next(iter(MinibatchSampler(data, 256, by="ids", padded=padded)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000_000


@given(LENGTHS, st.integers(1, 6), st.booleans())
def test_balance_rows(lengths, count, equal_rows):
    parts = with_lengths(lengths).balance_rows(count, by="ids", equal_rows=equal_rows)
    assert sorted(torch.cat(parts).tolist()) == list(range(len(lengths)))
    totals, sizes = [sum(lengths[i] for i in part) for part in parts], list(map(len, parts))
    assert len(parts) == count and max(totals) - min(totals) <= max(lengths)
    assert not equal_rows or max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("equal_rows", [False, True])
def test_balance_rows_is_within_a_percent_on_long_tailed_lengths(equal_rows):
    lengths = np.random.default_rng(0).lognormal(6, 0.8, 128).astype(int)
    parts = with_lengths(lengths).balance_rows(8, by="ids", equal_rows=equal_rows)
    totals = [lengths[part].sum() for part in parts]
    assert max(totals) < 1.01 * min(totals)


def test_balancing_a_padded_entry_raises():
    with pytest.raises(TypeError, match=r"'ids_mask'.*to_ragged"):
        DATA.to_padded(0, mask=True).balance_rows(2, by="ids_mask")


def test_a_state_between_two_snapshots_needs_the_same_ranks():
    def new_loader(count):
        options = {"num_workers": 1, "snapshot_every_n_steps": 2}
        return StatefulDataLoader(DATA.rows, batch_sampler=ranks_of(DATA, 10, count)[0], **options)

    first, same, other = new_loader(1), new_loader(1), new_loader(2)
    done = [batch["n"].tolist() for batch in islice(first, 3)]
    same.load_state_dict(first.state_dict()), other.load_state_dict(first.state_dict())
    assert flat([done, [batch["n"].tolist() for batch in same]]) == list(range(100))
    with pytest.raises(ValueError, match="snapshot_every_n_steps"):
        iter(other)
