"""Views, copies and partly shared results, and the state that a batch keeps between calls."""

import copy
import itertools
import pickle
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from tdict import Const, NestedBatch
from tdict._arrays import memory

from ..support import stateful
from ..support.oracle import Box, shares_memory
from ..support.typed_classes import Info, Step, step

ROW = {"x": 9.0, "i": 9, "name": "z"}


def small():
    return NestedBatch(x=torch.arange(4.0), i=torch.arange(4), name=list("abcd"))


def rows(batch):
    return [(row["x"].item(), row["i"].item(), row["name"]) for row in batch.rows]


def ragged():
    return NestedBatch(x=torch.ones(2), cells=[torch.ones(1), torch.ones(2)])


def test_random_programs_keep_every_live_batch_aligned():
    assert min(stateful.run(3000).values()) > 100


# Views


def test_a_views_list_follows_its_source_and_back():
    batch = small()
    view, row = batch[:2], batch[0]
    names = view["name"]
    batch[0] = ROW
    assert (rows(view), row["name"]) == ([(9, 9, "z"), (1, 1, "b")], "z")
    assert view["name"] is names and type(names) is list and names == ["z", "b"]
    batch[2:][0] = ROW
    assert batch["name"] == list("zbzd")


def test_the_list_that_was_given_is_the_one_that_is_written():
    names = list("ab")
    batch = NestedBatch(name=names)
    batch[1:][0] = {"name": "z"}
    assert batch["name"] is batch.copy()["name"] is names and names == ["a", "z"]


def test_what_the_user_puts_in_a_views_list_stays_there():
    batch = small()
    view = batch[:3]
    view["name"][0] = "mine"
    batch[1] = ROW
    assert (view["name"], view[:1]["name"], view[[0]]["name"]) == (
        ["mine", "z", "c"],
        ["mine"],
        ["mine"],
    )
    view[0] = batch[0]
    assert view["name"][0] == "a"


def test_a_long_chain_of_slices_still_reaches_its_source():
    batch = view = NestedBatch(name=list(range(2000)))
    while len(view["name"]) > 1:
        view = view[1:]
    view[0] = {"name": "z"}
    assert batch["name"][-1] == "z"


@pytest.mark.parametrize("part", [slice(None), slice(1, None)])
def test_a_view_with_other_batch_dimensions(part):
    deep = NestedBatch(x=torch.zeros(2, 2), name=[["a", "b"], ["c", "d"]], batch_size=(2, 2))
    shallow = deep[part].with_batch_size(len(deep[part].rows))
    kept = shallow[[-1]]
    deep[1, 0] = {"x": 1.0, "name": "z"}
    assert (shallow["name"][-1], kept["name"]) == (["z", "d"], [["c", "d"]])
    shallow[-1] = {"x": torch.ones(2), "name": ["p", "q"]}
    assert deep["name"][1] == ["p", "q"]
    with pytest.raises(ValueError, match=r"'name'.*list of 2"):
        shallow[-1] = {"x": torch.zeros(2), "name": ["p"]}
    kept.with_batch_size((1, 2))[0, 0] = {"x": 5.0, "name": "k"}
    assert (kept["name"], deep["name"][1], deep["x"][1, 0]) == ([["k", "d"]], ["p", "q"], 1)


def test_an_expanded_list_refuses_writes():
    with pytest.raises(ValueError, match=r"'name'.*expanded"):
        NestedBatch(name=["a"]).expand(3)[0] = {"name": "z"}


def test_a_samples_own_objects_are_shared_with_its_views():
    sample = NestedBatch(x=torch.zeros(2), name="a", batch_size=())
    twin = sample.copy()
    sample[None][0] = {"x": torch.ones(2), "name": "z"}
    assert (twin["x"].sum(), twin["name"], sample["name"]) == (2, "z", "z")
    sample["n"] = 1.0
    twin = sample.copy()
    twin += 1
    assert (sample["x"].sum(), sample["n"]) == (4, 2)
    sample[None][0] = {"x": torch.zeros(2), "name": "q", "n": 0.0}  # the number had to be copied
    assert (sample["x"].sum(), sample["name"], sample["n"]) == (4, "z", 2)


def test_a_running_total_of_numbers_leaves_its_start_alone():
    first = NestedBatch(loss=1.0)
    total = first.copy()
    total += first
    assert (first["loss"], total["loss"]) == (1.0, 2)


@pytest.mark.parametrize("convert", [NestedBatch.detach, NestedBatch.numpy])
def test_a_batch_whose_list_was_converted_is_a_copy(convert):
    batch = ragged()
    result = convert(batch)
    result *= 2
    assert batch == ragged()
    batch[0] = batch[1]
    assert result == convert(ragged() * 2)


@pytest.mark.parametrize("part", [slice(None), 1])
def test_an_apply_that_gives_views_of_cells_is_a_copy(part):
    batch = ragged()
    result = batch[part].apply(torch.detach)
    result += 1
    assert (batch, result) == (ragged(), (ragged() + 1)[part].apply(torch.detach))


def test_the_inner_lists_of_a_view_are_its_sources():
    batch = NestedBatch(name=[list("ab"), list("cd")], batch_size=(2, 2))
    row = batch[1]
    batch[0]["name"][1] = batch[1:]["name"][0][0] = "z"
    assert (batch["name"], row["name"]) == ([["a", "z"], ["z", "d"]], ["z", "d"])


def test_a_list_that_is_read_and_given_back_is_the_same_column():
    batch = small()
    view = batch[1:]
    batch["name"] = batch.pop("name")
    batch[1] = ROW
    NestedBatch(**view)[1] = ROW
    assert rows(batch)[1:3] == rows(view)[:2] == [(9, 9, "z")] * 2


def test_parameters_in_a_list_are_not_silently_replaced():
    weights = [torch.nn.Parameter(torch.ones(1))]
    with torch.no_grad():
        with pytest.raises(ValueError, match=r"'w'.*tuple"):
            NestedBatch(w=weights, batch_size=()).apply_(lambda w: w * 3)
        NestedBatch(w=tuple(weights), batch_size=()).apply_(lambda w: w * 3)
    assert weights[0] == 3


def test_a_failed_operation_in_place_leaves_the_same_arrays_in_a_list():
    cell = torch.ones(1)
    batch = NestedBatch(cells=[cell], n=torch.arange(1))
    with pytest.raises(TypeError, match="'n'"):
        batch *= 0.5
    assert batch["cells"][0] is cell and cell == 1


# Partly shared


PARTLY_SHARED = {
    "to": lambda b: b.to(torch.float16),
    "apply": lambda b: b.apply(lambda x: x * 1 if x.is_floating_point() else x),
    "apply to a view": lambda b: b.apply(lambda x: x * 1 if x.is_floating_point() else x[:]),
    "with_rows": lambda b: b.with_rows(0, {"x": 0.0}),
    "twice": lambda b: b[:].to(torch.float16).to(torch.float64),
}


@pytest.mark.parametrize("derive", PARTLY_SHARED.values(), ids=PARTLY_SHARED)
def test_copy_on_write(derive):
    batch = small()
    ints, result = batch["i"], derive(batch)
    assert shares_memory(result["i"], ints)
    earlier_view, sibling = result[:2].flatten_keys(), derive(batch)
    result[[0, 1]] = result[[1, 0]]
    assert rows(batch) == rows(sibling) == rows(small())
    assert rows(earlier_view) == rows(result)[:2] == rows(small())[1::-1]
    batch[2:][0] = ROW
    assert rows(sibling) == rows(small())
    assert batch["i"] is ints and ints[2] == 9


def test_the_first_write_copies_all_that_was_borrowed_and_nothing_else():
    batch = small()
    half = batch.to(torch.float16)
    floats = half["x"]
    half.at[0].update(x=1.0, name="z")
    assert half["x"] is floats and not shares_memory(half["i"], batch["i"])


def test_a_file_is_never_written_through_a_partly_shared_result(tmp_path):
    small().exclude("name").save(tmp_path / "file")
    NestedBatch.load(tmp_path / "file", mmap="r+").to(torch.float16)[0] = {"x": 9.0, "i": 9}
    assert NestedBatch.load(tmp_path / "file") == small().exclude("name")


def test_a_reshape_that_copies_some_leaves():
    batch = NestedBatch(a=torch.zeros(2, 2), t=torch.zeros(2, 2).T, batch_size=(2, 2))
    flat = batch.reshape(4)
    flat[0] = {"a": 1.0, "t": 1.0}
    assert (batch["a"].sum(), batch["t"].sum(), flat["a"].sum(), flat["t"].sum()) == (0, 0, 1, 1)


@pytest.mark.parametrize("derive", [PARTLY_SHARED["to"], lambda b: pickle.loads(pickle.dumps(b))])
def test_the_rows_of_an_expanded_batch_come_apart_in_every_entry_or_in_none(derive):
    result = derive(small().expand(2, 4))
    result[0][0] = ROW
    assert rows(result[1]) == rows(small())


def test_a_result_that_is_detached_keeps_its_graph():
    weight = torch.ones(2, requires_grad=True)
    batch = NestedBatch(x=torch.ones(2).double(), y=weight * 2)
    result = batch.to(torch.float32)
    with torch.no_grad():
        batch *= 0
    result["y"].sum().backward()
    assert (result["y"].tolist(), weight.grad.tolist()) == ([2, 2], [2, 2])


def test_share_memory_never_tears_an_earlier_view():
    batch = NestedBatch(x=torch.zeros(2), text=np.array(["a", "b"]))
    earlier = batch.copy()
    batch.share_memory_()
    earlier[0] = {"x": 1.0, "text": "z"}
    assert (batch["x"].tolist(), batch["text"].tolist()) == ([0, 0], ["a", "b"])
    assert batch["x"].is_shared()


# Copies


def appended(batch):
    log = batch.new_zeros(0)
    for row in batch.rows:
        log.append(dict(row))
    return log


def written(batch):
    result = batch.new_zeros(2)
    result[:] = batch
    return result


COPIERS = {
    "gather": lambda b: b[[0, 1]],
    "cat": lambda b: NestedBatch.cat([b]),
    "stack": lambda b: NestedBatch.stack(b.rows),
    "collate": lambda b: NestedBatch.collate(b.rows),
    "growth": lambda b: b.copy().resize_(2),
    "write": written,
    "with_rows": lambda b: b.with_rows(0, {"x": 1.0}),
}


@pytest.mark.parametrize("copier", [*COPIERS.values(), appended], ids=[*COPIERS, "append"])
def test_arithmetic_in_place_on_a_copy_leaves_the_sources_cells(copier):
    batch = ragged()
    result = copier(batch)
    result *= 2
    assert (batch, result) == (ragged(), ragged() * 2)


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_arithmetic_in_place_on_the_source_replaces_its_cells_and_reaches_no_copy(copier):
    batch = ragged()
    cell, result = batch["cells"][0], copier(batch)
    batch *= 2
    assert (batch, result, cell) == (ragged() * 2, ragged(), 1)


def test_one_cell_in_two_rows_is_changed_in_only_one():
    batch = ragged()
    batch[0] = dict(batch[1])
    for each in (batch, ragged()[[1, 1]], pickle.loads(pickle.dumps(ragged()[[1, 1]]))):
        each[:1] *= 2
        assert [cell.tolist() for cell in each["cells"]] == [[2, 2], [1, 1]]


def test_rows_that_a_join_turns_into_cells_are_copies():
    batch = NestedBatch(x=torch.zeros(1), sub={"name": ["a"]})
    joined = NestedBatch.cat([batch, NestedBatch(y=torch.zeros(1))], key_mode="union")
    batch[0] = {"x": 1.0, "sub": {"name": "z"}}
    assert (joined["x"][0], joined["sub"][0]["name"]) == (0, "a")


def test_a_gather_of_a_rollout_has_its_own_inner_lists():
    buffer = NestedBatch(name=[list("ab"), list("cd"), list("ef")], batch_size=(3, 2))
    steps = NestedBatch.from_rollout(buffer, 2)
    kept = steps[[0, 1]]
    buffer[0] = {"name": ["y", "z"]}
    assert (kept["name"][0], steps["name"][0]) == (["a", "b"], ["y", "z"])


@pytest.mark.parametrize("obs", [torch.arange(4.0), list("abcd")], ids=["tensor", "list"])
def test_a_write_that_gives_an_element_of_a_rollout_two_values_is_refused(obs):
    steps = NestedBatch.from_rollout({"obs": obs}, 3)
    before = steps.clone()
    with pytest.raises(ValueError, match=r"two values.*clone"):
        steps[:] = steps[[2, 0, 1]]
    if torch.is_tensor(obs):
        with pytest.raises(ValueError, match="two values"):
            steps *= torch.tensor([1.0, 2, 3])
    steps[:] = before
    assert steps == before


# State


def test_only_a_batch_that_is_really_nested_refuses_to_grow():
    def fails(call):
        with pytest.raises(ValueError, match="'bad'") as caught:
            call()
        return caught  # its traceback keeps the half-made parent alive

    batch, parent = small(), NestedBatch(x=torch.zeros(4))
    held = [fails(lambda: NestedBatch(inner=batch, bad=torch.zeros(3), batch_size=4))]
    held.append(fails(lambda: parent.update(inner=batch, bad=torch.zeros(3))))
    assert parent != {"inner": batch}
    parent["one"] = parent["two"] = batch
    parent.pop("one")
    with pytest.raises(ValueError, match="nested"):
        batch.append(ROW)
    parent["two"] = None
    batch.append(ROW)
    level = NestedBatch(sub=dict(small())).pop("sub")
    level.append(ROW)
    assert level == batch


def boxed():
    return NestedBatch(box=Box(torch.zeros(2), torch.zeros(2)))


@pytest.mark.parametrize("use", [repr, lambda b: b[0], lambda b: b.pop("box")])
def test_a_bad_assignment_to_a_dataclass_is_one_error_and_then_undone(use):
    batch = boxed()
    box = batch["box"]
    box.low = torch.zeros(5)
    with pytest.raises(ValueError, match="low"):
        use(batch)
    assert (batch, box.low.shape) == (boxed(), (2,))


def test_a_dataclass_instance_and_its_path_stay_one_entry():
    batch = boxed()
    box = batch["box"]
    batch["box", "high"] = torch.ones(2)
    box.low = torch.ones(2)
    assert batch[0]["box"] == Box(1, 1) and box.high.sum() == 2


@pytest.mark.parametrize("read", [lambda b: b["name"], lambda b: b["box"], lambda b: b[:2]])
def test_holding_a_list_does_not_make_growth_copy_the_arrays(read):
    batch, held = NestedBatch(), []
    for i in range(9):
        batch.append({"name": str(i), "box": Box(i, "text")})
    home = batch["box"].low
    for i in range(9, 16):
        held.append((read(batch), copy.deepcopy(read(batch))))
        batch.append({"name": str(i), "box": Box(i, "text")})
    assert shares_memory(batch["box"].low, home)
    assert all(NestedBatch(v=Const(now)) == {"v": Const(then)} for now, then in held)


def test_apply_in_place_looks_at_each_array_a_fixed_number_of_times():
    def lookups(count):
        batch = NestedBatch({f"k{i}": torch.from_numpy(np.zeros(8200)) for i in range(count)})
        with mock.patch.object(memory, "address_range", wraps=memory.address_range) as span:
            batch.apply_(lambda x: x + 1)
        return span.call_count

    assert 0 < lookups(50) <= 10 * lookups(5)


def interrupt_at(line, call):
    """Raise KeyboardInterrupt at the library's line of that number. Says whether it got so far."""
    lines = iter(range(10**6))

    def trace(frame, event, arg):
        if not frame.f_globals["__name__"].startswith("tdict."):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("grown", [0, 1])
@pytest.mark.parametrize(
    "call",
    [
        lambda b: b.append(ROW),
        lambda b: b.__setitem__(0, ROW),
        lambda b: b.__setitem__([0, 1], ROW),
    ],
    ids=["append", "row", "rows"],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_leaves_whole_rows(call, grown):
    def start():
        return small().resize_(4 + grown)

    done = start()
    call(done)
    for line in itertools.count():
        batch = start()
        if not interrupt_at(line, partial(call, batch)):
            break
        expected = done.clone() if batch == done else start()
        assert batch == expected
        assert batch.resize_(7) == expected.resize_(7)
    assert line > 20


@pytest.mark.parametrize("store", [pickle.dumps, NestedBatch.save])
def test_a_list_whose_length_was_changed_is_not_stored(store, tmp_path):
    batch, path = small(), tmp_path / "file"
    batch.save(path)
    batch["name"].append("e")
    with pytest.raises(ValueError, match=r"'name'.*list of 4"):
        store(batch, *[path] * (store is NestedBatch.save))
    assert NestedBatch.load(path) == small()


def test_append_raises_when_one_value_fills_several_places():
    batch = NestedBatch(x=torch.zeros(1, 3), batch_size=(1, 3))
    with pytest.raises(ValueError, match=r"'x'.*\(3,\).*Const"):
        batch.append({"x": 1.0})
    batch.append({"x": Const(2.0)})
    batch.append({"x": torch.ones(3)})
    assert batch["x"].sum(1).tolist() == [0, 6, 3]


def test_a_field_that_deepcopy_kept_may_change_only_its_dtype():
    source = step(2)
    result = copy.deepcopy(source, {id(source.obs): source.obs})
    with pytest.raises(TypeError, match=r"Step\.obs"):
        result.obs = "hello"
    result.obs = source.obs.half()
    assert result.obs.dtype == torch.float16


class Scored(NestedBatch):
    x: torch.Tensor
    adv: torch.Tensor | None = None


def test_a_join_never_puts_a_list_in_an_optional_tensor_field():
    items = [Scored(x=torch.ones(1), adv=torch.ones(1).double()), Scored(x=torch.ones(2))]
    samples = [item[0] for item in items]
    calls = [
        lambda **fill: Scored.cat(items, **fill),
        lambda **fill: NestedBatch.stack(samples, **fill),
        lambda **fill: Scored.collate(map(dict, samples), **fill),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=r"'adv'.*fill="):
            call()
        filled = call(fill={"adv": -1})
        assert (type(filled), filled.adv.dtype, filled.adv[:2].tolist()) == (
            Scored,
            torch.float64,
            [1, -1],
        )
    steps = [step(1), Step(obs=torch.ones(1, 4), reward=torch.ones(1))]
    with pytest.raises(TypeError, match=r"'info'.*fill="):
        Step.cat(steps)
    info = Step.cat(steps, fill={"info": 0}).info
    assert (type(info), info.cost[1]) == (Info, 0)


def test_comparing_a_list_does_not_pick_every_row():
    batch = small()
    with pytest.raises(TypeError, match=r"one bool.*asarray"):
        batch.at[batch["name"] != "a"]["x"] = 0.0
    for index in (batch["name"] != "a", (0, True)):
        with pytest.raises(TypeError, match="one bool"):
            batch[index]
    assert batch == small()
    assert batch[np.asarray(batch["name"]) != "a"]["name"] == batch["name"][1:]


def test_an_empty_buffer_has_no_rows():
    assert len(NestedBatch().rows) == len(list(NestedBatch().rows)) == 0
