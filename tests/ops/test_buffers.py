import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdict import NestedBatch

from ..support.oracle import (
    EVERYTHING,
    Pair,
    assert_rows,
    everything,
    make,
    numbers,
    recipes,
    shapes,
    shares_memory,
)


@given(
    recipes(),
    shapes(),
    st.lists(
        st.sampled_from(["append", "extend", "double", "shrink", "copy", "view", "swap"]),
        max_size=8,
    ),
)
def test_growth_never_disturbs_a_copy_or_a_view(recipe, shape, steps):
    ids = numbers(*shape)
    batch, others = make(recipe, ids), []
    for i, step in enumerate(steps):
        new = numbers(2, *shape[1:], start=100 + 32 * i)
        if step == "append":
            batch.append(make(recipe, new[0]))
            ids = torch.cat([ids, new[:1]])
        elif step == "extend":
            batch.extend(make(recipe, new))
            ids = torch.cat([ids, new])
        elif step == "double" and len(ids) < 8:
            batch.extend(batch)
            ids = torch.cat([ids, ids])
        elif step == "shrink":
            batch.resize_(len(ids) // 2)
            ids = ids[: len(ids) // 2]
        elif step == "swap" and others:
            (batch, ids), others[-1] = others[-1], (batch, ids)
        else:
            others.append((batch.copy() if step == "copy" else batch[:], ids))
    for each, expected in [(batch, ids), *others]:
        assert_rows(each, recipe, expected)


def test_append_reallocates_rarely_and_keeps_at_most_its_size_spare():
    batch, homes, lists = NestedBatch(), [], []
    for i in range(1000):
        batch.append({"x": torch.full((2,), i), "sub": {"name": str(i), "r": 0.5}})
        storage = batch["x"].untyped_storage()
        assert storage.nbytes() <= max(2 * batch["x"].nbytes, 64 * batch["x"][0].nbytes)
        assert batch["sub", "name"][-1] == str(i)
        homes.append(storage.nbytes())
        lists.append(id(batch["sub", "name"]))
    assert batch["x"][:, 0].tolist() == list(range(1000))
    assert len(set(homes)) <= 11
    assert len(set(lists)) <= 11


def test_growth_leaves_the_users_data_alone():
    names, x = ["a"], torch.zeros(4)
    batch = NestedBatch(names=names, x=x[:1])
    for _ in range(2):
        batch.append({"names": "b", "x": 1.0})
    held = batch["names"]
    batch.append({"names": "c", "x": 1.0})
    assert (names, held, x.sum()) == (["a"], ["a", "b", "b"], 0)


def test_growth_sees_changed_entries():
    batch = NestedBatch()
    batch.extend([{"sub": {"x": i}} for i in range(4)])
    batch.append({"sub": {"x": 4}})
    batch["sub"]["x"] = batch["sub", "x"] * 10
    batch["y"] = list("abcde")
    batch.append({"sub": {"x": 1}, "y": "f"})
    assert (batch["sub", "x"].tolist(), batch["y"]) == ([0, 10, 20, 30, 40, 1], list("abcdef"))


@pytest.mark.parametrize("grown", [0, 1])
def test_a_refused_append_changes_nothing(grown):
    batch = everything(3 - grown)
    batch.extend(everything(3)[3 - grown :])
    bad = everything(1)[0]
    bad["agents", "hp"] = torch.zeros(2)
    with pytest.raises(TypeError, match=r"'agents\.hp'"):
        batch.append(bad)
    assert_rows(batch, EVERYTHING, numbers(3))
    assert batch.resize_(4)[3] == batch.new_zeros(())


def test_an_entry_that_was_none_so_far_becomes_a_column():
    samples = [{"x": i, "sub": {"note": note}} for i, note in enumerate([None, None, "a", None])]
    batch = NestedBatch()
    batch.extend(samples[:2])
    with pytest.raises(TypeError, match="'x'"):
        batch.append({"sub": {"note": "a"}, "x": "text"})
    assert batch["sub", "note"] is None
    for sample in samples[2:]:
        batch.append(sample)
    assert batch == NestedBatch.stack(samples)


@pytest.mark.parametrize(
    "numbers",
    [[1, 0.33, 1], [1, 1, 1, 1, 1, 0.5], [True, 3, 0.5], [0, np.float64(0.1)], [np.int64(1), 0.5]],
)
def test_numbers_widen_as_they_do_in_a_stack(numbers):
    samples = [{"info": {"prob": number}, "step": i} for i, number in enumerate(numbers)]
    stacked = NestedBatch.stack(samples).to_torch()
    appended, extended = NestedBatch(), NestedBatch()
    for sample in samples:
        appended.append(sample)
        extended.extend([sample])
    for batch in (appended.to_torch(), extended.to_torch()):
        assert batch["info", "prob"].is_floating_point()
        assert batch["info", "prob"].tolist() == pytest.approx(stacked["info", "prob"].tolist())
        assert batch["step"].dtype == torch.int64


def test_an_integer_entry_that_the_user_chose_refuses_floats():
    grown, failed = NestedBatch(), NestedBatch()
    grown.append({"x": torch.tensor(1)})
    for batch in (NestedBatch(x=torch.arange(3)), grown):
        with pytest.raises(TypeError, match="'x'"):
            batch.append({"x": 0.5})
    failed.append({"x": 1, "y": torch.ones(2)})
    with pytest.raises(ValueError, match="'y'"):
        failed.append({"x": 0.5, "y": torch.ones(3)})
    assert failed["x"].dtype == torch.int64


def test_what_cannot_grow():
    batch = NestedBatch(sub={"x": torch.zeros(2)})
    given = NestedBatch(x=torch.zeros(2))
    batch["given"] = given
    for nested in (batch["sub"], batch[:1]["sub"], batch.clone()["sub"], given):
        with pytest.raises(ValueError, match="nested"):
            nested.append({"x": 1.0})
    given.copy().append({"x": 1.0})
    shared = NestedBatch(x=np.zeros(2))
    shared.append({"x": 1.0})
    with pytest.raises(ValueError, match=r"'x'.*shared memory"):
        shared.share_memory_().append({"x": 1.0})
    with pytest.raises(ValueError, match="needs rows"):
        NestedBatch(x=1).append({"x": 1})


def test_new_zeros():
    sample = NestedBatch(
        x=torch.ones(3, dtype=torch.int8, device="meta"), r=1.0, a=np.ones(2), name="a"
    )
    zeros = sample.new_zeros((2, 1))
    assert (zeros["x"].shape, zeros["x"].dtype, zeros["x"].is_meta) == ((2, 1, 3), torch.int8, True)
    assert (zeros["r"].tolist(), zeros["a"].sum(), zeros["name"]) == (
        [[0], [0]],
        0,
        [[None], [None]],
    )
    buffer = everything(5).new_zeros(2)
    buffer[:] = everything(2)
    assert_rows(buffer, EVERYTHING, numbers(2))


@given(recipes(), recipes(), st.integers(1, 4))
def test_from_rollout_pairs_each_step_with_the_next(long, short, steps):
    long, short = long | {"z": "int64"}, short | {"z": "int64"}
    data = {"obs": make(long, numbers(steps + 1)), "act": make(short, numbers(steps))}
    rollout = NestedBatch.from_rollout(data)
    order = torch.randperm(steps)
    recipe = {"obs": long, "act": short}
    assert_rows(rollout[order].exclude("next"), recipe, order)
    assert_rows(rollout[order]["next"], {"obs": long}, order + 1)


def test_from_rollout_copies_nothing():
    obs, goal = torch.arange(5), np.arange(5)
    data = {
        "obs": Pair(obs, list("abcde")),
        "info": {"goal": goal, "t": torch.arange(4)},
        "rate": 8,
    }
    tail = NestedBatch.from_rollout(data, next_key="then")[-3:]
    assert (tail["obs"].left.tolist(), tail["info", "t"].tolist()) == ([1, 2, 3], [1, 2, 3])
    assert tail["then", "obs"].right == list("cde")
    assert list(tail["then", "info"]) == ["goal"]
    assert shares_memory(tail["then", "obs"].left, obs) and shares_memory(
        tail["info", "goal"], goal
    )
    assert list(NestedBatch.from_rollout(data, next_key=None)) == ["obs", "info", "rate"]
    with pytest.raises(ValueError, match=r"'obs\.left'.*2 or 3 rows \('r' has 2\), got 5"):
        NestedBatch.from_rollout({**data, "r": [1, 2]})
    with pytest.raises(ValueError, match="taken"):
        NestedBatch.from_rollout(data, next_key="rate")


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_minibatches(shuffle, drop_last):
    def epoch():
        generator = torch.Generator().manual_seed(1)
        return list(
            everything(10).minibatches(4, shuffle=shuffle, drop_last=drop_last, generator=generator)
        )

    parts = epoch()
    seen = [i for part in parts for i in part["int64"].tolist()]
    assert [len(part.rows) for part in parts] == [4, 4, 2][: 3 - drop_last]
    assert len(set(seen)) == len(seen)
    assert (seen != sorted(seen)) == shuffle
    assert parts == epoch()
    for part in parts:
        assert_rows(part, EVERYTHING, part["int64"])


@pytest.mark.parametrize("count", [0, 5, 30])
def test_sample_rows(count):
    batch = everything(30)
    distinct = batch.sample_rows(count, replacement=False)
    assert len(set(distinct["names"])) == count
    for drawn in (distinct, batch.sample_rows(2 * count)):
        assert_rows(drawn, EVERYTHING, drawn["int64"])
    with pytest.raises(ValueError, match="31 rows from 30"):
        batch.sample_rows(31, replacement=False)
    with pytest.raises(ValueError, match="from 0"):
        batch[:0].sample_rows(1)


def test_split_episodes():
    batch = everything(5)
    for flags, lengths in [([0, 1, 1, 0, 0], [2, 1, 2]), ([0, 0, 0, 0, 1], [5]), ([0] * 5, [5])]:
        for done in (torch.tensor(flags).bool()[:, None], flags):
            batch["env", "done"] = done
            episodes = batch.split_episodes(("env", "done"))
            assert [len(episode.rows) for episode in episodes] == lengths
            assert NestedBatch.cat(episodes) == batch
    with pytest.raises(ValueError, match=r"'float32'.*one flag per row"):
        batch.split_episodes("float32")
    with pytest.raises(ValueError, match=r"unbind\(1\)"):
        everything(2, 2).split_episodes("bool")
