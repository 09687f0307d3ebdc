"""A guessed dtype widens for a large number. A chosen one rounds, and refuses to overflow."""

from typing import Annotated

import numpy as np
import pytest
import torch

from tdict import NestedBatch, Ragged, Spec

TIME = 1767225600.25


def samples(numbers):
    return [{"x": number} for number in numbers]


def lists(numbers):
    return samples([number] for number in numbers)


def grown(add, rows, batch=None):
    batch = NestedBatch() if batch is None else batch
    for row in rows:
        add(batch, row)
    return batch


def appended(rows, batch=None):
    return grown(NestedBatch.append, rows, batch)


def extended(rows, batch=None):
    return grown(NestedBatch.extend, [[row] for row in rows], batch)


def extended_by_lists(numbers):
    return grown(NestedBatch.extend, lists(numbers[1:]), appended(samples(numbers[:1])))


JOINS = {
    "stack": lambda n: NestedBatch.stack(samples(n))["x"],
    "stack with a tensor": lambda n: NestedBatch.stack(samples([torch.tensor(n[0]), *n[1:]]))["x"],
    "collate": lambda n: NestedBatch.collate(samples(n))["x"],
    "collate lists": lambda n: NestedBatch.collate(lists(n))["x"],
    "collate pad": lambda n: NestedBatch.collate(lists(n), pad=0)["x"],
    "as_ragged": lambda n: NestedBatch.collate(lists(n), as_ragged="x")["x"].values,
    "Ragged": lambda n: Ragged([[number] for number in n]).values,
    "to_padded": lambda n: NestedBatch(x=[[number] for number in n]).to_padded()["x"],
    "to_ragged": lambda n: NestedBatch(x=[n]).to_ragged()["x"].values,
    "append": lambda n: appended(samples(n))["x"],
    "append nested": lambda n: appended({"a": row} for row in samples(n))["a", "x"],
    "append ragged": lambda n: (
        appended(lists([float(n[0]), *n[1:]]), NestedBatch(x=Ragged([])))["x"].values
    ),
    "append to a join": lambda n: appended(
        samples(n[1:]), NestedBatch.stack(samples([n[0] * 1.0]))
    )["x"],
    "append to Ragged": lambda n: (
        appended(lists(n[1:]), NestedBatch(x=Ragged([[n[0] * 1.0]])))["x"].values
    ),
    "append to padded": lambda n: appended(
        lists(n[1:]), NestedBatch.collate(lists([n[0] * 1.0]), pad=0)
    )["x"],
    "extend": lambda n: extended(samples(n))["x"],
    "extend by lists": lambda n: extended_by_lists(n)["x"],
}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([0.5, 1.0, 2.0, TIME], torch.float64),
        ([1, -TIME, 0.5], torch.float64),
        ([0.5, 2**24 + 1], torch.float64),
        ([1, 2**24 + 1, 0.5], torch.float64),
        ([0.5, 1e300], torch.float64),
        ([0.5, 1e9, 2.0**100, float("inf")], torch.float32),
    ],
)
def test_large_numbers_stay_exact(join, numbers, dtype):
    joined = JOINS[join](numbers)
    assert (joined.flatten().tolist(), joined.dtype) == (numbers, dtype)


@pytest.mark.parametrize("join", ["stack", "Ragged", "append", "extend"])
@pytest.mark.parametrize("numbers", [[0.5, 2**53 + 1], [2**53 + 1, 0.5]])
def test_an_integer_that_no_float_holds_raises_beside_floats(join, numbers):
    with pytest.raises((ValueError, TypeError), match=r"would round|fit dtype"):
        JOINS[join](numbers)
    assert JOINS[join](list(map(float, numbers))).tolist() == list(map(float, numbers))


def test_a_fill_value_widens_too():
    assert NestedBatch.stack(samples([0.5, None]), fill={"x": TIME})["x"].tolist() == [0.5, TIME]


@pytest.mark.parametrize("view", [lambda batch: batch, lambda batch: batch[:1]])
def test_a_row_write_cannot_widen_a_guess_and_so_raises(view):
    ragged = NestedBatch(x=Ragged([[0.5], [0.5]]))
    for batch, value in ((NestedBatch.stack(samples([0.5, 0.5])), TIME), (ragged, [TIME])):
        target = view(batch)
        with pytest.raises(ValueError, match=r"'x'.*to\(torch.float64\)"):
            target[0] = {"x": value}
        batch["x"] = batch["x"].to(torch.float64)
        batch[0] = {"x": value}
        assert batch["x"][0].item() == TIME


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch")
def test_compiled_code_widens_too():
    def join(x, number):
        return NestedBatch.stack([{"x": x, "t": number}])["t"]

    for number, dtype in ((TIME, torch.float64), (1e9, torch.float32)):
        joined = torch.compile(join, backend="eager", dynamic=False)(torch.ones(1), number)
        assert (joined.item(), joined.dtype) == (number, dtype)


class Typed(NestedBatch):
    x: Annotated[torch.Tensor, Spec(dtype=torch.float32)]


class TypedRows(NestedBatch):
    x: Annotated[Ragged, Spec(dtype=torch.float32)]


def test_a_declared_ragged_dtype_rounds():
    batch = appended(lists([TIME]), TypedRows.collate(lists([TIME])))
    assert (batch.x.dtype, batch.x.tolist()) == (torch.float32, [[1767225600]] * 2)


def test_a_chosen_dtype_rounds():
    written = NestedBatch(x=torch.zeros(1))
    written[0] = {"x": TIME}
    for batch in (
        written,
        appended(samples([TIME]), NestedBatch(x=torch.zeros(1))),
        appended(samples([0.5, TIME]), Typed.stack(samples([0.5]))),
        NestedBatch.stack(samples([TIME]), dtype={"x": torch.float32}),
        Typed.stack(samples([TIME])),
        Typed.collate(samples([TIME])),
        appended(samples([0.5, TIME]), Typed.stack(samples([TIME]))),
    ):
        assert (batch["x"].dtype, batch["x"][-1].item()) == (torch.float32, 1767225600)


WRITES = {
    "row": lambda batch, x: batch.__setitem__(0, {"x": x[0]}),
    "number": lambda batch, x: batch.__setitem__(0, {"x": x[0].item()}),
    "slice": lambda batch, x: batch.__setitem__(slice(None), NestedBatch(x=x)),
    "gathered": lambda batch, x: batch.__setitem__([0], {"x": x}),
    "with_rows": lambda batch, x: batch.with_rows(0, {"x": x[0]}),
    "append": lambda batch, x: batch.append({"x": x[0]}),
    "extend": lambda batch, x: batch.extend({"x": x}),
    "apply_": lambda batch, x: batch.apply_(lambda _: x),
    "dtype=": lambda batch, x: NestedBatch.stack([{"x": x}], dtype={"x": batch["x"].dtype}),
    "ragged": lambda batch, x: NestedBatch(x=Ragged([batch["x"]])).with_rows(0, {"x": x}),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    ("target", "source"),
    [
        (torch.zeros(1).half(), torch.tensor([1e6])),
        (torch.zeros(1).half(), torch.tensor([-1e6], requires_grad=True)),
        (torch.zeros(1).half(), torch.tensor([1e6]).bfloat16()),
        (torch.zeros(1).half(), torch.tensor([10**6], dtype=torch.int32)),
        (torch.zeros(1).half(), np.array([65535], np.uint16)),
        (np.zeros(1, "f2"), np.array([65520], "f4")),
        (torch.zeros(1).bfloat16(), torch.tensor([torch.finfo().max])),
        (torch.zeros(1).to(torch.float8_e4m3fn), torch.tensor([1000.0])),
        (torch.zeros(1), np.array([1e300])),
        (torch.zeros(1).cfloat(), np.array([1e300j])),
    ],
)
def test_a_finite_number_never_becomes_infinite(write, target, source):
    batch = NestedBatch(x=target)
    with pytest.raises(ValueError, match=r"'x'.*does not fit dtype"):
        WRITES[write](batch, source)
    assert batch["x"].tolist() == [0]


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_numbers_that_round_to_the_limit_or_are_not_finite_are_written(wrap):
    batch = NestedBatch(x=torch.zeros(4).half())
    batch[:] = {"x": wrap([65519.0, -np.inf, np.nan, 1e6]).clip(None, 65519)}
    np.testing.assert_equal(batch["x"].tolist(), [65504, -np.inf, np.nan, 65504])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch")
def test_compiled_code_refuses_to_overflow():
    @torch.compile(backend="eager", fullgraph=True)
    def write(batch, x):
        batch[:] = {"x": x}

    batch = NestedBatch(x=torch.zeros(1).half())
    write(batch, torch.ones(1))
    with pytest.raises(RuntimeError, match="does not fit dtype"):
        write(batch, torch.tensor([1e6]))
    assert batch["x"].tolist() == [1]


def test_extend_keeps_the_digits_that_a_float64_entry_can_hold():
    batch = NestedBatch(t=torch.zeros(1, dtype=torch.float64))
    batch.extend([{"t": 1}, {"t": 0.1}])
    assert batch["t"].tolist() == [0, 1, 0.1]
