"""`MinibatchSampler`: every row once, equal steps, budgets, and resuming."""

import json
import pickle
import tracemalloc
from itertools import chain, islice

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tdict import NestedBatch, Ragged
from tdict.data import MinibatchSampler, ShardedDataset, ShardWriter
from tdict.data._sampler import plan

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


def with_lengths(lengths):
    ids = Ragged.from_lengths(torch.zeros(int(np.sum(lengths)), dtype=torch.uint8), lengths)
    return NestedBatch(n=torch.arange(len(lengths)), ids=ids)


DATA = with_lengths(np.arange(100) * 7 % 11)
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
        patch.setattr(plan, "_BLOCK", block)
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
    monkeypatch.setattr(plan, "_BLOCK", 13)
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
    assert done + list(resumed) == done + list(skipped) == whole == list(resumed)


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


def test_a_plain_dataloader_reads_ahead():
    sampler, resumed = MinibatchSampler(DATA, 10), MinibatchSampler(DATA, 10)
    loader = DataLoader(DATA.rows, batch_sampler=sampler, num_workers=1)
    done = [batch["n"].tolist() for batch in islice(loader, 3)]
    with pytest.warns(UserWarning, match=r"steps=.*StatefulDataLoader"):
        sampler.state_dict()
    resumed.load_state_dict(sampler.state_dict(steps=3))
    assert flat([done, resumed]) == list(range(100))
    with pytest.raises(ValueError, match="steps is 9"):
        sampler.state_dict(steps=9)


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
        (lambda: MinibatchSampler([1], 9, by="ids"), TypeError, "by= needs"),
        (lambda: MinibatchSampler(DATA, 0), ValueError, "size"),
        (lambda: MinibatchSampler(DATA, 9, rank=2, world_size=2), ValueError, "rank"),
        (lambda: len(MinibatchSampler(DATA, 9, world_size=2)), ValueError, "rank="),
        (lambda: MinibatchSampler(DATA, 50).set_epoch(0, skip=3), ValueError, "has 2"),
        (lambda: MinibatchSampler(DATA, 9).load_state_dict({}), ValueError, "not a sampler"),
        (lambda: MinibatchSampler(DATA, 9).load_state_dict({"version": 2}), ValueError, "Upgrade"),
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


def test_balancing_a_padded_entry_warns():
    with pytest.warns(UserWarning, match=r"'ids_mask'.*to_ragged"):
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
