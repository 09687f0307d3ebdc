import dataclasses
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch

from tdict import Const, NestedBatch

from ..support.oracle import EVERYTHING, Pair, assert_rows, everything, make, numbers


@pytest.fixture
def batch():
    return NestedBatch(obs={"pos": torch.zeros(2, 3), "vel": torch.ones(2)}, name=["a", "b"])


def test_is_a_mapping_of_top_level_keys(batch):
    assert isinstance(batch, MutableMapping)
    assert (len(batch), list(batch), list(reversed(batch))) == (2, ["obs", "name"], ["name", "obs"])
    assert dict(**batch).keys() == dict(batch).keys() == {"obs", "name"}
    assert ("obs", "pos") in batch
    assert not any(key in batch for key in (0, "pos", ("name", "x"), (), None, ("obs", 0), []))
    assert batch.get(("obs", "vel")) is batch["obs"]["vel"]
    assert batch.get("nope", 5) == batch.get(0, 5) == batch.pop("nope", 5) == 5
    assert batch.pop(("obs", "pos")).shape == (2, 3)
    assert batch.popitem() == ("name", ["a", "b"])
    batch.setdefault("new", {})["x"] = torch.zeros(2)
    assert ("new", "x") in batch
    batch.clear()
    assert (len(batch), batch.batch_size) == (0, (2,))
    with pytest.raises(TypeError, match="unhashable"):
        hash(batch)


def test_nested_assignment_and_paths(batch):
    batch["obs"]["acc"] = torch.ones(2)
    batch["a", "b", "c"] = ["x", "y"]
    batch["a.b"] = Const(3)
    assert batch[1]["obs", "acc"] == 1
    assert batch[1]["a"]["b"]["c"] == "y"
    assert batch["a.b"] == 3


def test_failed_assignments_change_nothing(batch):
    before = batch.clone()
    with pytest.raises(ValueError, match=r"'new\.level\.x'"):
        batch["new", "level", "x"] = torch.zeros(3)
    with pytest.raises(TypeError, match=r"'name' is a list column"):
        batch["name", "x"] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"'obs\.vel'"):
        batch.update({"ok": torch.zeros(2), "obs": {"pos": torch.ones(2), "vel": torch.ones(3)}})
    with pytest.raises(ValueError, match="'bad'"):
        batch.update({"ok": torch.zeros(2)}, bad=[1])
    with pytest.raises(TypeError, match="must be a string"):
        del batch[0]
    assert batch == before


def test_update_merges(batch):
    batch.update(NestedBatch(obs={"acc": torch.ones(2)}, k=Const([1])), extra="x")
    batch.update([(("obs", "pos"), torch.ones(2))])
    assert list(batch["obs"]) == ["pos", "vel", "acc"]
    assert (batch[0]["obs", "pos"], batch[0]["k"], batch["extra"]) == (1, [1], "x")


def test_missing_keys_are_explained(batch):
    with pytest.raises(KeyError, match=r"obs\.poss.*Did you mean 'pos'"):
        batch["obs", "poss"]
    with pytest.raises(KeyError, match="has no keys"):
        batch["name", "x"]
    with pytest.raises(TypeError, match="tuple of strings"):
        batch["obs", 0]
    with pytest.raises(AttributeError, match="Did you mean 'name'"):
        _ = batch.nme


def test_attributes(batch):
    batch.obs.pos = torch.ones(2)
    assert batch["obs", "pos"] is batch.obs.pos
    del batch.name
    assert "name" not in batch
    assert "obs" in dir(batch)
    with pytest.raises(AttributeError, match=r'batch\["split"\]'):
        batch.split = ["a", "b"]
    with pytest.raises(AttributeError, match="with_batch_size"):
        batch.batch_size = (1,)
    batch["split"] = ["a", "b"]
    assert callable(batch.split)


def test_common_field_names_are_free():
    names = "size data mask index mean value state sample next sum std min max count action info"
    assert not [name for name in names.split() if hasattr(NestedBatch, name)]


def test_paths_reach_into_structures():
    batch = NestedBatch(p=Pair(torch.zeros(2), (torch.ones(2),)))
    assert [path for path, _ in batch.leaves()] == [("p", "left"), ("p", "right", "0")]
    assert all(batch[path] is value for path, value in batch.leaves())
    batch["p", "left"] = ["a", "b"]
    assert batch[0]["p"].left == "a"
    with pytest.raises(KeyError, match="cannot gain"):
        batch["p", "middle"] = 1
    with pytest.raises(TypeError, match="cannot remove"):
        del batch["p", "left"]


def test_select_exclude_rename(batch):
    def paths(result):
        assert result.batch_size == (2,)
        return [".".join(path) for path, _ in result.leaves()]

    assert paths(batch.select(("obs", "vel"), "name")) == ["obs.vel", "name"]
    assert paths(batch.select("obs", ("obs", "vel"))) == ["obs.pos", "obs.vel"]
    assert paths(batch.exclude(("obs", "vel"))) == ["obs.pos", "name"]
    assert paths(batch.rename({"obs": "name", "name": "obs"})) == ["name.pos", "name.vel", "obs"]
    assert paths(batch.rename({("obs", "pos"): ("a", "b")})) == ["obs.vel", "name", "a.b"]
    selected = batch.select("obs")
    selected["obs", "new"] = 1
    assert selected["obs", "pos"] is batch["obs", "pos"]
    assert paths(batch) == ["obs.pos", "obs.vel", "name"]
    for use in (batch.select, batch.exclude, lambda key: batch.rename({key: "x"})):
        with pytest.raises(KeyError, match="nope"):
            use("nope")


def test_flatten_keys_round_trip():
    recipe = {key: part for key, part in EVERYTHING.items() if key != "agents"}
    flat = make(recipe, numbers(3)).flatten_keys("/")
    assert "a.b/deep/names" in flat
    assert_rows(flat.unflatten_keys("/"), recipe, numbers(3))


def test_collisions_raise(batch):
    with pytest.raises(ValueError, match="collide at the key 'obs'"):
        batch.rename({"name": "obs"})
    batch["obs.pos"] = 1
    for use in (batch.flatten_keys, batch.unflatten_keys):
        with pytest.raises(ValueError, match=r"collide at the key 'obs\.pos'"):
            use()


def test_equality_is_one_bool():
    nan = float("nan")
    data = {"t": torch.tensor([nan, 1]), "a": np.array([nan, 1]), "l": [nan, torch.tensor(nan)]}
    batch = NestedBatch(data)
    assert (batch == NestedBatch(dict(reversed(data.items()))).clone()) is True
    assert batch == data
    assert everything(2, 2) == everything(2, 2)
    changes = [
        {"t": torch.tensor([1, nan])},
        {"t": data["t"].double()},
        {"t": data["t"].numpy()},
        {"a": np.array([nan, 2])},
        {"l": [nan, torch.tensor(1.0)]},
        {"l": Const(data["l"])},
        {"more": None},
    ]
    for change in changes:
        assert (batch != NestedBatch(data | change)) is True
    assert batch != batch.with_batch_size(())
    assert batch != 3


@pytest.mark.parametrize(
    "key",
    [k for k, r in EVERYTHING.items() if k not in ("empty", "label", "nothing", "classes", "rate")],
)
def test_equality_sees_every_kind(key):
    assert everything(2).select(key) != everything(2, start=1).select(key)


def test_repr_shows_structure_and_no_data():
    batch = NestedBatch(
        obs={"pos": torch.full((256, 3), 12345.0), "id": np.zeros(256, np.uint8)},
        pair=Pair(torch.zeros(256, device="meta"), ["x"] * 256),
        task="reach",
        table=Const(torch.full((2,), 12345.0)),
    )
    assert repr(batch) == (
        "NestedBatch(batch_size=[256])\n"
        "  obs:\n"
        "    pos: f32[256, 3]\n"
        "    id: u8[256] numpy\n"
        "  pair: Pair\n"
        "    left: f32[256] meta\n"
        "    right: list[256]\n"
        "  task: Const('reach')\n"
        "  table: Const(f32[2])"
    )
    assert repr(NestedBatch({str(i): i for i in range(1000)})).endswith("... and 960 more")


def test_dir_lists_only_names_that_exist():
    class Typed(NestedBatch):
        x: torch.Tensor

    class Plain(NestedBatch):
        pass

    for cls in (NestedBatch, Plain, Typed):
        for owner in (cls, cls(x=torch.ones(2))):
            assert [name for name in dir(owner) if not hasattr(owner, name)] == []
        assert dataclasses.is_dataclass(cls) == (cls is Typed)


def test_merging_sets_entries_as_update_does_and_changes_neither_side():
    left = NestedBatch(x=torch.zeros(2), obs={"a": torch.zeros(2)})
    right = NestedBatch(obs={"b": torch.ones(2)}, extra={"c": torch.ones(2)}, x=torch.ones(2))
    before, expected = (left.clone(), right.clone()), left.clone()
    expected.update(right)
    for merged in (left | right, left | dict(right), dict(left) | right):
        assert merged == expected and list(merged) == ["x", "obs", "extra"]
        assert merged["x"] is right["x"] and merged.batch_size == (2,)
        merged["obs", "new"] = merged["extra", "new"] = torch.ones(2)
        assert (left, right) == before
    with pytest.raises(ValueError, match="'bad'"):
        left | {"y": torch.ones(2), "bad": torch.ones(3)}
    with pytest.raises(TypeError, match="unsupported operand"):
        left | 1
    alias = left
    left |= right
    assert alias is left and left == expected


def test_a_write_to_a_merge_copies_on_write():
    data = NestedBatch(x=torch.zeros(2), n=torch.arange(2))
    half = data.to(torch.float16)
    merged = NestedBatch(name=["a", "b"]) | half
    merged[0] = {"name": "z", "x": 9.0, "n": 9}
    assert (data["n"].tolist(), half["n"].tolist(), half["x"].tolist()) == ([0, 1], [9, 1], [9, 0])


def test_a_merge_keeps_a_typed_class_unless_it_adds_keys():
    class Point(NestedBatch):
        x: torch.Tensor

    point = Point(x=torch.zeros(2))
    assert type(point | {"x": torch.ones(2)}) is Point
    assert type(point | {"y": torch.ones(2)}) is NestedBatch
    with pytest.raises(TypeError, match=r"Point\.x is declared"):
        point | {"x": ["a", "b"]}


def test_a_list_is_never_cut_short_by_one():
    assert "more" not in repr(NestedBatch({str(i): i for i in range(41)}))
    for count, end in ((13, "'k12'"), (14, "'k11', and 2 more")):
        with pytest.raises(KeyError, match=f'{end}"$'):
            NestedBatch({f"k{i}": i for i in range(count)})["x"]
