"""Natural guesses that tdict lacks. Each error gives code to write instead, and that code runs."""

import ast
import functools
import importlib
import inspect
import operator
import pickle
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch import Tensor

from tdict import NestedBatch, Ragged
from tdict._kinds.ragged.array import HINTS as RAGGED_HINTS
from tdict._ops.attributes import CONSTRUCTOR_OPTIONS, HINTS, UPDATE_OPTIONS

PEERS = {"torch": "Tensor", "tensordict": "TensorDict", "tianshou.data": "Batch"}
PEERS["datasets"] = "Dataset"
VERL = {"union", "reorder", "concat"}  # verl's DataProto, which the tests do not install
OPTIONAL = {"to_table": "pyarrow", "pandas": "pandas", "polars": "polars", "parquet": "pyarrow"}


def make():
    x = torch.tensor([3.0, 1.0, 4.0, 2.0])
    return NestedBatch(x=x, obs={"pos": np.arange(1, 9, dtype=np.float32).reshape(4, 2)})


def advice(action, error=AttributeError):
    with pytest.raises(error) as caught:
        action()
    return re.findall(r"write (.*)", caught.value.args[0])


def run(code, /, **names):
    """Run one line of advice. Return its value, or for a statement the batch afterwards."""
    names = {"torch": torch, "NestedBatch": NestedBatch, "batch": make(), "key": "x", **names}
    if isinstance(ast.parse(code).body[0], ast.Expr):
        return eval(code, names)
    exec(code, names)
    return names["batch"]


def follow(name, folder, **names):
    (code,) = advice(lambda: getattr(make(), name))
    modules = {m: pytest.importorskip(m) for word, m in OPTIONAL.items() if word in name + code}
    if "parquet" in code:
        importlib.import_module("pyarrow.parquet")
    make().save(folder / "file")
    placeholders = {
        **{"other": make() * 2, "sample": make()[0], "samples": make().unbind(), "size": 4},
        **{"index": torch.tensor([2, 0]), "mask": make()["x"] > 2, "n": 2, "i": 1},
        **{"value": 7.0 if ".at[" in code else torch.ones(4), "fn": lambda x: x * 2},
        **{"dtype": torch.float64, "tensor": torch.ones(1).double(), "weight": 0.25},
        **{"low": 2, "high": 3, "exponent": 2, "old": "x", "new": "y", "path": folder / "file"},
        "module": torch.nn.ParameterDict({"x": torch.zeros(4)}),
        "table": np.zeros(2, [("x", "f4")]),
    }
    return run(code, **{**placeholders, **modules, **names})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.cuda] * ("pin_" in name)) for name in HINTS]
)
def test_every_hint_runs(name, tmp_path):
    batch = make()
    assert not hasattr(batch, name) and name not in dir(batch)
    batch["x"].requires_grad_(name == "backward")
    batch = batch.select("x") if name == "to_module" else batch
    unused = {"path": tmp_path / "new"} if name == "memmap_like" else {}
    follow(name, tmp_path, batch=batch, **unused)


# By the arguments that they take.
AS_IN_TORCH = {
    (): """float double half bfloat16 long int bool abs neg exp log sqrt square sign round floor
        ceil sigmoid tanh relu nan_to_num isnan isinf isfinite zero_ sum mean std min max any all
        amin amax var prod median nansum nanmean norm t ravel""",
    ("other",): "add sub mul div add_ sub_ mul_ div_ maximum minimum eq ne lt le gt ge",
    ("other", 0.25): "lerp",
    (2, 3): "clamp clip clamp_ clip_",
    (2,): "pow roll tile",
    (0,): "cumsum flip",
    (0, 1, 2): "narrow",
    ("mask", 0): "masked_fill masked_fill_",
    ("mask",): "masked_select",
}


@pytest.mark.parametrize(
    ("name", "args"),
    [(name, args) for args, names in AS_IN_TORCH.items() for name in names.split()],
)
def test_a_hint_gives_what_the_tensor_method_does(name, args, tmp_path):
    x = make()["x"]
    expected = getattr(x, name)(*[{"other": x * 2, "mask": x > 2}.get(a, a) for a in args])
    torch.testing.assert_close(follow(name, tmp_path)["x"], expected)


def test_the_hint_for_to_module_covers_tied_weights_and_every_buffer(tmp_path):
    def model():
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        net[1].weight = net[0].weight
        net.register_buffer("cache", torch.rand(2), persistent=False)
        return net

    source, target = model(), model()
    follow("to_module", tmp_path, batch=NestedBatch.from_module(source), module=target)
    assert target[1].weight.equal(source[0].weight) and target.cache.equal(source.cache)
    assert target[1].weight is target[0].weight and target[0].weight.is_leaf


@pytest.mark.parametrize("option", UPDATE_OPTIONS)
def test_tensordicts_options_for_update_raise(option):
    batch = make()
    (code,) = advice(lambda: batch.update(make() * 2, **{option: True}), TypeError)
    assert batch == make()
    run(code, batch=batch, other=make() * 2)
    assert batch["x"].equal(make()["x"] * 2)
    batch.update({option: True})
    assert batch[option] is True


@pytest.mark.parametrize("option", CONSTRUCTOR_OPTIONS)
def test_tensordicts_options_for_the_constructor_raise(option):
    data = {"x": torch.ones(2)}
    (code,) = advice(lambda: NestedBatch(data, device="cpu", **{option: True}), TypeError)
    assert run(code, data=data, device="cpu") == data
    assert NestedBatch({option: True})[option] is True


def test_torch_functions_take_axis_and_explain_out():
    batch = make()
    assert torch.cat([batch, batch], axis=0) == NestedBatch.cat([batch, batch])
    assert torch.stack([batch, batch], axis=1).batch_size == (4, 2)
    out = batch.new_zeros(8)
    with pytest.raises(TypeError, match=r"out\.copy_\(torch\.cat\("):
        torch.cat([batch, batch], out=out)
    assert out.copy_(torch.cat([batch, batch]))[4:] == batch


def test_every_name_is_a_member_of_a_peer():
    pytest.importorskip("tianshou", minversion="1")  # which needs Python 3.11
    peers = [getattr(pytest.importorskip(module), cls) for module, cls in PEERS.items()]
    assert len(HINTS) >= 80
    assert {name for name in HINTS if not any(hasattr(peer, name) for peer in peers)} <= VERL


def test_a_key_or_field_of_the_same_name_wins():
    batch = NestedBatch(dict.fromkeys(HINTS, torch.ones(2)))
    assert all(getattr(batch, name) is batch[name] for name in HINTS)

    class Stats(NestedBatch):
        mean: Tensor

    stats = Stats(mean=torch.ones(2))
    assert stats.mean is stats["mean"]
    with pytest.raises(AttributeError, match=r"reduce\(\"std\"\).*\n.*'mean'"):
        stats.std  # noqa: B018


def test_a_dicts_methods_point_to_the_leaves():
    batch = make()
    found = {
        name: list(run(*advice(lambda n=name: getattr(batch, n)(True), TypeError), batch=batch))
        for name in ("keys", "values", "items")
    }
    assert found["keys"] == [path for path, _ in found["items"]] == [("x",), ("obs", "pos")]
    assert found["values"][1] is found["items"][1][1] is batch["obs", "pos"]
    assert advice(lambda: batch.keys(include_nested=True), TypeError)


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "pow", "floordiv", "mod"])
def test_operators(name):
    op, x = getattr(operator, name), make()["x"]
    one, every = advice(lambda: op(make(), 2), TypeError)
    assert run(one, value=2).equal(op(x, 2)) and run(every, value=2)["x"].equal(op(x, 2))
    _, paired = advice(lambda: op(make(), make()), TypeError)
    assert run(paired, other=make() + 1)["x"].equal(op(x, x + 1))


def test_reflected_and_unary_operators():
    for left in (0, torch.zeros(4), np.zeros(4)):
        assert advice(lambda n=left: n < make(), TypeError)[0] == "batch[key] > value"
    flags = NestedBatch(x=torch.tensor([True, False]))
    one, every = advice(lambda: ~flags, TypeError)
    assert run(one, batch=flags).tolist() == run(every, batch=flags)["x"].tolist() == [False, True]


def test_an_ordering_of_ones_own_still_works():
    class Ranked(NestedBatch):
        def __lt__(self, other):
            return self["rank"] < other["rank"]

    @functools.total_ordering
    class Ordered(NestedBatch):
        __lt__ = Ranked.__lt__

    assert max(Ranked(rank=1), Ranked(rank=2))["rank"] == 2
    assert Ordered(rank=1) <= Ordered(rank=1) < Ordered(rank=2)
    anything = mock.MagicMock()
    anything.__gt__.return_value = "theirs"
    assert (make() < anything) == "theirs"


@pytest.mark.parametrize("keys", [("x", "obs"), ("obs", "x")])
def test_several_keys_in_brackets_point_to_select(keys):
    assert tuple(run(*advice(lambda: make()[keys], KeyError))) == keys
    with pytest.raises(KeyError, match="Did you mean 'pos'"):
        make()["obs", "poss"]


@pytest.mark.parametrize("index", [[0, 1], range(2), np.arange(2), torch.arange(2)])
def test_row_numbers_in_select_point_to_indexing(index):
    assert run(*advice(lambda: make().select(index), TypeError), index=index) == make()[:2]


def test_a_data_frame_points_to_to_table():
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    with pytest.raises(TypeError) as caught:
        pandas.DataFrame(make())
    code = re.search(r"(\S+) for a DataFrame", str(caught.value))[1]
    assert run(code)["x"].tolist() == [3, 1, 4, 2]


class Text(NestedBatch):
    ids: Tensor


@pytest.mark.parametrize(
    "samples",
    [
        [{"ids": [1, 2]}, {"ids": [3]}],
        [{"ids": torch.tensor([1, 2])}, {"ids": torch.tensor([3])}],
        NestedBatch(ids=Ragged([[1, 2], [3]])).rows,
    ],
)
def test_a_typed_collate_points_to_pad(samples):
    with pytest.raises(TypeError, match=r"Text\.ids .*collate with pad=\{key: 0\}"):
        Text.collate(samples)
    assert Text.collate(samples, pad={"ids": 0}).ids.tolist() == [[1, 2], [3, 0]]
    with pytest.raises(TypeError, match="Change the value or the annotation"):
        Text.collate([{"ids": "a"}, {"ids": "b"}])


@pytest.mark.parametrize("names", [["b", "c", "a"], Ragged(["b", "c", "a"])])
def test_the_hint_for_sort_covers_lists_and_text(names):
    batch = NestedBatch(x=names)
    code = HINTS["sort"].partition("text: ")[2]
    assert list(run(code, batch=batch, np=np)["x"]) == ["a", "b", "c"]


ROWS = [[3.0, 1.0, 4.0], [2.0], [5.0, 0.5]]


def ragged(library):
    return Ragged([library.asarray(row, dtype=library.float32) for row in ROWS])


def follow_for_rows(code, rows):
    names = {"torch": torch, "NestedBatch": NestedBatch, "Ragged": Ragged, "f": torch.exp}
    names |= {"rows": rows, "other": rows * 1, "mask": rows > 2, "value": 0, "low": 2, "high": 3}
    return eval(code.removeprefix("rows = "), names | {"dtype": np.float64})


# Each hint must give what the tensor method of that name gives on each row.
ON_EACH_ROW = {
    "cumsum": lambda x, name: x.cumsum(0),
    "clamp clip": lambda x, name: x.clamp(2, 3),
    "masked_fill masked_fill_": lambda x, name: x.masked_fill(x > 2, 0),
    "eq ne lt le gt ge": lambda x, name: getattr(x, name)(x),
    "astype": lambda x, name: x.double(),
    "copy numpy": lambda x, name: x,
    "shape size": lambda x, name: torch.tensor(len(x)),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("library", [torch, np])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.cuda] * (n == "cuda")) for n in RAGGED_HINTS]
)
def test_every_hint_for_a_ragged_works(name, library):
    rows = ragged(library)
    assert not (hasattr(rows, name) or hasattr(Ragged, name) or name in dir(rows))
    (code,) = advice(lambda: getattr(rows, name))
    result = follow_for_rows(code, rows)
    if name in ("equal", "allclose"):
        assert result is True
    elif name == "stack":
        assert result.tolist() == [ROWS, ROWS]
    elif name in ("view", "reshape"):
        width = max(map(len, ROWS))
        assert result.tolist() == [x for row in ROWS for x in [*row, *[0] * (width - len(row))]]
    elif name in ("flatten", "ravel"):
        assert result.tolist() == [x for row in ROWS for x in row]
    else:
        on_row = next((fn for names, fn in ON_EACH_ROW.items() if name in names.split()), None)
        for ours, row in zip(result, map(torch.tensor, ROWS), strict=True):
            expected = on_row(row, name) if on_row else getattr(row, name)()
            ours = np.asarray(ours) if isinstance(ours, np.generic) else ours
            torch.testing.assert_close(torch.as_tensor(ours), expected, equal_nan=True)
    if name in ("clone", "copy"):
        result.values[:] = 0
        assert rows.tolist() == ROWS


@pytest.mark.parametrize("library", [torch, np])
def test_torch_functions_that_refuse_a_ragged_give_advice(library):
    rows = ragged(library)
    for name, args in {"stack": [[rows, rows]], "equal": [rows] * 2, "sum": [rows]}.items():
        call = functools.partial(getattr(torch, name), *args)
        assert advice(call, TypeError) == [RAGGED_HINTS[name]]
    each_element, each_row = advice(lambda: torch.i0(rows), TypeError)
    for code in (each_element, each_row):
        assert follow_for_rows(code, rows).values.allclose(ragged(torch).values.exp())


def test_the_hints_of_a_ragged_stay_out_of_the_way():
    rows = ragged(torch)
    assert not hasattr(Ragged, "__getattr__")  # it would slow every attribute down
    assert pickle.loads(pickle.dumps(rows)) == rows
    assert "cat" in dict(inspect.getmembers(rows))
    assert advice(lambda: NestedBatch(x=rows.to_jagged()).numpy()["x"].sum)

    @torch.compile(backend="eager", fullgraph=True)
    def double(rows):
        return rows.values * (3 if hasattr(rows, "shape") else 2)

    assert double(rows).equal(rows.values * 2)
    join = torch.compile(lambda a: Ragged.cat([a, a], 1).values, backend="eager")
    assert join(rows).tolist() == [x for row in ROWS for x in row * 2]
