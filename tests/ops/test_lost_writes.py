"""Changing the keys of a temporary raises. Changing those of a batch that is held never does."""

import bdb
import contextlib
import operator
import sys
import weakref

import numpy as np
import pytest
import torch

from tdict import NestedBatch

CHANGES = [
    "{}['x'] = t",
    "{}['new'] = t",
    "{}.x = t",
    "{}['obs', 'pos'] = t",
    "{}['obs']['pos'] = t",
    "{}.obs.pos = t",
    "del {}['x']",
    "del {}.x",
    "{}.update(x=t)",
    "{}.update(dict(x=t))",
]
CALLS = [
    "{}.__setitem__('x', t)",
    "{}.__setattr__('x', t)",
    "{}.__delitem__('x')",
    "NestedBatch.update({}, x=t)",
    "setattr({}, 'x', t)",
    "operator.setitem({}, 'x', t)",
    "weakref.proxy({})['x'] = t",
    "(lambda r: r.update(x=t))({})",
]


def make():
    return NestedBatch(x=torch.zeros(3), obs={"pos": np.zeros(3)}, name=["a", "b", "c"])


def run(*lines, in_function=True):
    names = {"b": make(), "t": torch.ones(2), "NestedBatch": NestedBatch}
    names |= {"operator": operator, "weakref": weakref}
    body = "; ".join(lines)
    # Python specialises code that has run a few times.
    exec(f"def f(): {body}\nfor _ in range(40): f()" if in_function else body, names)


class Stepper(bdb.Bdb):
    def user_line(self, frame):
        self.names = list(frame.f_locals)


@contextlib.contextmanager
def debugger():
    previous, stepper = sys.gettrace(), Stepper()
    stepper.set_trace()
    try:
        yield
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("in_function", [True, False])
@pytest.mark.parametrize("rows", ["b[0]", "b[:2]", "b[[0, 1]]", "b.rows[0]", "b[:2].clone()"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_temporary_raises(change, rows, in_function):
    with pytest.raises(TypeError, match=r"lost.*batch\.at\[index\]\[key\] = value"):
        run(change.format(rows), in_function=in_function)


@pytest.mark.parametrize("in_function", [True, False])
@pytest.mark.parametrize(
    ("keep", "rows"),
    [("r = b[:2]", "r"), ("r = [b[:2]]", "r[0]"), ("r = b[:2]; f = lambda: r", "f()")],
)
@pytest.mark.parametrize("change", CHANGES + CALLS)
def test_a_change_to_rows_that_are_kept_works(change, keep, rows, in_function):
    run(keep, change.format(rows), in_function=in_function)


@pytest.mark.parametrize("change", CHANGES + CALLS)
def test_a_debugger_makes_up_no_lost_write(change):
    names = {"b": make(), "t": torch.ones(2), **globals()}
    exec(f"def f():\n r = b[:2]\n {change.format('r')}\n return r", names)
    with debugger():
        changed = names["f"]()
    assert changed != make()[:2]


def test_the_advice_works():
    batch = make()
    batch.at[0]["x"] = 1
    batch.at[1].update(x=2.0, name="z")
    assert (batch["x"].tolist(), batch["name"]) == ([1, 2, 0], ["a", "z", "c"])


def test_adding_in_place_works_through_a_view_and_raises_on_a_copy():
    batch = make()
    batch[0]["x"] += 1
    batch[:2].x += 1
    batch[1]["obs"]["pos"] += 1
    with pytest.raises(TypeError, match="lost"):
        batch[batch["x"] > 0]["x"] += 1
    with pytest.raises(TypeError, match="lost"):
        batch[0]["name"] += "z"
    assert (batch["x"].tolist(), batch["obs", "pos"].tolist()) == ([2, 1, 0], [0, 1, 0])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_code_may_change_a_row(breaks):
    class Opaque(NestedBatch):
        __setitem__ = torch.compiler.disable(NestedBatch.__setitem__)

    def change(batch):
        row, unused = batch[0], batch[1]
        unused["x"] = batch["x"][0] + 1
        row.x = batch["x"][0] + 2
        row.update(y=row.x)
        return row["y"]

    batch = (Opaque if breaks else NestedBatch)(x=torch.zeros(3))
    assert torch.compile(change, backend="eager", fullgraph=not breaks)(batch) == 2
