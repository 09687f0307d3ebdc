"""One rule names entries in every option: exact paths, or compiled patterns."""

import dataclasses
import functools
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tdict import NestedBatch, Pad, Ragged
from tdict._tree.walk import leaves
from tdict.data import ReplayBuffer

from ..data.test_row_types import buffered, written

SAMPLE = {
    "id": 1,
    "id_secret": 2,
    "text": "a",
    "text_ids": [1, 2],
    "price ($)": 0.5,
    "obs": {"a": 1, "ab": 2, "image": [1.0]},
    "a": 3,
    "cam.left": 4,
}


def keys_after(**options):
    return {".".join(path) for path, _ in leaves(NestedBatch.collate([SAMPLE] * 2, **options))}


@pytest.mark.parametrize(
    ("names", "picked"),
    [
        ("id", {"id"}),
        ("text", {"text"}),
        ("price ($)", {"price ($)"}),
        (("obs", "a"), {"obs.a"}),
        ("obs.a", {"obs.a"}),
        ("cam.left", {"cam.left"}),
        ("obs", {"obs.a", "obs.ab", "obs.image"}),
        (["a", ("obs", "ab")], {"a", "obs.ab"}),
        (re.compile("id"), {"id", "id_secret"}),
        ([re.compile(r".*\.a$"), re.compile("nothing"), "id"], {"obs.a", "id"}),
    ],
)
def test_a_name_picks_exactly_its_entries(names, picked):
    assert keys_after(include=names) == picked
    assert keys_after(exclude=names) == keys_after() - picked


def test_a_key_with_dots_comes_before_the_path_that_it_spells():
    sample = {"a.b": 1, "a": {"b": 2, "c.d": 3}}
    assert NestedBatch.collate([sample], include="a.b").keys() == {"a.b"}
    assert NestedBatch.collate([sample], include=("a", "b"))["a", "b"] == 2
    assert NestedBatch.collate([sample], include="a.c.d")["a", "c.d"] == 3
    assert NestedBatch.stack([{"x": 1}], fill={"m.k": 0})["m", "k"] == 0
    assert NestedBatch.stack([{"m.j": 1}], fill={"m.k": 0})["m.k"] == 0


def collate(samples, **options):
    return NestedBatch.collate(samples, **options)


def option_naming(option, name):
    values = {"pad": 0, "fill": 0, "dtype": torch.float32}
    return {option: {name: values[option]} if option in values else name}


OPTIONS = ["include", "exclude", "as_list", "as_ragged", "pad", "fill", "dtype"]


@pytest.mark.parametrize("key_mode", ["same", "union"])
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("text_isd", "text_ids"),
        ("Text_ids", "text_ids"),
        ("text_i", "text_ids"),
        ("image", "obs.image"),
        ("ob.image", "obs.image"),
        (("obs", "imgae"), "obs.image"),
    ],
)
def test_a_near_miss_raises_under_every_option(option, name, meant, key_mode):
    with pytest.raises(KeyError, match=f"{option} names.*Did you mean '{meant}'"):
        collate([SAMPLE], key_mode=key_mode, **option_naming(option, name))
    collate([SAMPLE], key_mode=key_mode, **option_naming(option, meant))


@pytest.mark.parametrize("option", OPTIONS)
def test_a_key_may_be_absent_only_where_an_option_says_so(option):
    options = option_naming(option, "weight")
    if option in ("exclude", "fill"):
        assert "id" in collate([SAMPLE], **options)
        return
    with pytest.raises(KeyError, match=rf"{option} names 'weight'.*The keys are"):
        collate([SAMPLE], **options)
    collate([SAMPLE], key_mode="union", **options)
    collate([SAMPLE], fill={"weight": [0]}, **options)
    if option != "as_list":
        collate([SAMPLE], **{**options, "pad": {"weight": Pad(required=False)}})


@pytest.mark.parametrize("option", OPTIONS[:4])
@pytest.mark.parametrize("text", ["text_.*", ".*_nothing", "^text_ids$", "text_ids|other"])
def test_a_string_that_looks_like_a_pattern_shows_the_fix(option, text):
    with pytest.raises(KeyError, match=re.escape(f"re.compile({text!r})")):
        collate([SAMPLE], **{option: text})
    names = [re.compile(text), "text_ids"]
    assert collate([SAMPLE], **{option: names}) == collate([SAMPLE], **{option: "text_ids"})


@pytest.mark.parametrize("names", [("id", "a"), ("obs", "id"), "id, a"])
def test_several_keys_need_a_list(names):
    with pytest.raises(KeyError, match=r"pass a list: \['\w+', '\w+'\]"):
        collate([SAMPLE], exclude=names)


def test_the_advice_for_a_key_that_is_rightly_absent_works():
    sample = {"labels": 1, "layer1": 2}
    with pytest.raises(KeyError, match=r"as it is, pass re\.compile\('label\$'\)"):
        collate([sample], exclude="label")
    assert collate([sample], exclude=[re.compile("label$"), "layer2"]).keys() == sample.keys()
    with pytest.raises(KeyError, match="name 'labels' in fill too"):
        NestedBatch.stack([sample], fill={"label": 0})
    assert NestedBatch.stack([sample], fill={"label": 0, "labels": 0})["label"] == 0


@pytest.mark.parametrize("name", ["token", "meta.token", "rows.token", "*.token"])
def test_an_exclude_that_would_leave_a_secret_raises(name):
    sample = {"meta": {"auth": {"token": 1}, "n": 1}, "rows": [{"token": 1}]}
    with pytest.raises(KeyError) as caught:
        collate([sample], exclude=name)
    fix = re.search(r"mean ('.*?')|pattern, pass (re.*\))|('rows') has", caught.value.args[0])
    kept = collate([sample], exclude=eval(next(filter(None, fix.groups()))))
    assert "rows" not in kept if name == "rows.token" else "auth" not in kept["meta"]


def test_flags_and_ids_of_episodes_cannot_be_swapped():
    data = NestedBatch(id=torch.tensor([1, 2, 2]), done=torch.tensor([True, False, False]))
    for borders, fix in [({"ends": "id"}, "episode="), ({"episode": "done"}, "ends=")]:
        with pytest.raises(TypeError, match=fix):
            data.take_windows([1], {"id": 1}, **borders)


@dataclasses.dataclass
class User:
    name: str
    password: str


@pytest.mark.parametrize("exclude", ["user.password", re.compile(".*password")])
def test_a_filter_reaches_the_members_of_a_structure(exclude):
    batch = collate([{"user": User("a", "b"), "n": {7: 1}}], exclude=exclude, as_list="n")
    assert batch.to_dict() == {"user": {"name": ["a"]}, "n": [{7: 1}]}


def test_patterns_that_leave_no_key_raise():
    with pytest.raises(ValueError, match="leave no keys"):
        collate([SAMPLE], include=re.compile("image"))


def test_pad_names_all_the_sequences_in_a_nested_batch():
    samples = [{"m": {"a": [1] * n, "b": torch.ones(n), "n": n, "s": "x"}} for n in (1, 2)]
    pad = {"m": -1, "m.b": 0}
    ragged = NestedBatch.collate(samples, as_ragged=["m.a", "m.b"])
    for batch in (
        collate(samples, pad=pad),
        ragged.to_padded(pad),
        NestedBatch.cat([ragged], pad=pad),
    ):
        assert batch["m", "a"].tolist() == [[1, -1], [1, 1]]
        assert batch["m", "b"].tolist() == [[1, 0], [1, 1]] and batch["m", "n"].tolist() == [1, 2]


def test_pad_and_as_list_cannot_name_one_key():
    with pytest.raises(ValueError, match=r"'text_ids'.*both pad and as_list"):
        collate([SAMPLE], pad={"text_ids": 0}, as_list="text_ids")


@pytest.mark.parametrize("route", [collate, buffered, written])
def test_the_buffer_and_the_writer_follow_the_rule(route):
    sample = {"wave": np.ones(2), "wave_fft": np.ones(2), "m": {"x": np.ones(2)}}
    batch = route([sample], as_ragged=["wave", "m"])
    assert [isinstance(value, Ragged) for _, value in leaves(batch)] == [True, False, True]
    with pytest.raises(KeyError, match="Did you mean 'wave'"):
        route([sample], as_list="wvae")


def test_a_table_follows_the_rule():
    table = pd.DataFrame({"text": ["a"], "text_id": ["b"]})
    batch = NestedBatch.from_table(table, as_ragged="text")
    assert isinstance(batch["text"], Ragged) and batch["text_id"] == ["b"]
    with pytest.raises(KeyError, match=r"re\.compile"):
        NestedBatch.from_table(table, as_ragged="text.*")


def test_names_keep_their_meaning_in_new_pickles():
    collators = (
        NestedBatch.collator(include="id"),
        functools.partial(NestedBatch.collate, include="id"),
    )
    for collator in collators:
        assert pickle.loads(pickle.dumps(collator))([SAMPLE]).keys() == {"id"}
    buffer = pickle.loads(pickle.dumps(ReplayBuffer(2, as_list=["id", ("obs", "a")])))
    buffer.add(SAMPLE)
    lists = {path for path, _ in leaves(buffer.to_batch()) if type(buffer.to_batch()[path]) is list}
    assert lists == {("id",), ("text",), ("obs", "a")}


def test_a_stored_buffer_of_version_2_tells_keys_from_patterns():
    buffer = ReplayBuffer.load(
        Path(__file__).parents[1] / "fixtures" / "replay_buffer_2.safetensors"
    )
    buffer.add({**SAMPLE, "tokens": [1]})
    rows = buffer.to_batch()
    assert [type(rows[key]) for key in ("id", "id_secret", "tokens")] == [
        list,
        torch.Tensor,
        Ragged,
    ]
    with pytest.raises(ValueError, match="ends="):
        buffer.sample(1, length=1)


def test_windows_need_the_borders_of_episodes():
    data = NestedBatch(t=torch.arange(4))
    unstated, stated = ReplayBuffer(4, alpha=1), ReplayBuffer(4, alpha=1, ends=[])
    for buffer in (unstated, stated):
        buffer.extend(data)
    for call in (
        lambda: data.take_windows([0], {"t": 1}),
        lambda: unstated.sample(1, length=4),
        lambda: unstated.sample(1, offsets={"t": 1}),
        lambda: unstated.sample_prioritized(1, offsets={"t": 1}),
        lambda: pickle.loads(pickle.dumps(unstated)).sample(1, length=4),
    ):
        with pytest.raises(ValueError, match=r"ends=\[\]"):
            call()
    assert data.take_windows([0], {"t": 1}, ends=[])["t"] == 1
    stated.load_state_dict(unstated.state_dict())
    assert stated.sample(1, length=4)["t"].tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("route", [collate, buffered, written])
def test_a_nested_batch_keeps_its_extra_dimension_in_every_join(route):
    agents = NestedBatch(
        pos=torch.arange(12.0).view(3, 2, 2),
        name=[["a", "b"], ["c", "d"], ["e", "f"]],
        seen=Ragged.from_lengths(torch.arange(6, dtype=torch.uint8), [[1, 0], [2, 1], [0, 2]]),
        team="red",
        batch_size=(3, 2),
    )
    batch = NestedBatch(t=torch.arange(3), agents=agents, batch_size=3)
    assert NestedBatch.stack(batch.unbind()) == batch
    for parts in [batch.unbind(), *([[batch[:1], batch[1:]]] if route is not collate else [])]:
        joined = route(parts)
        assert joined["agents"].batch_size == (3, 2) and joined == batch
    assert collate(batch.rows.__getitems__([0, 1, 2])) == batch
