"""`reduce` and `Ragged.reduce` against exact arithmetic, whole and in blocks."""

import statistics
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tdict import NestedBatch, Ragged
from tdict._arrays import reductions
from tdict._arrays.reductions import iter_blocks
from tdict._kinds.ragged import array as ragged_array

OPS = {
    "sum": sum,
    "mean": statistics.mean,
    "std": statistics.stdev,
    "min": min,
    "max": max,
    "any": any,
    "all": all,
}
LIBRARIES = pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


@contextmanager
def tiny_blocks():
    with (
        mock.patch.object(reductions, "BLOCK_SIZE", 7),
        mock.patch.multiple(reductions, BLOCK_SIZE=8, _LONG_ROW=8),
        mock.patch.multiple(ragged_array, BLOCK_SIZE=8, _ROWS_AT_ONCE=5),
    ):
        yield


@pytest.fixture(params=["whole", "blocks"])
def either_path(request):
    if request.param == "whole":
        yield
    else:
        with tiny_blocks():
            yield


def samples(*shape):
    """Arrays that a narrow accumulator, a cast to float or a signed comparison would get wrong."""
    rng = np.random.default_rng(0)
    noise, steps = rng.standard_normal(shape), rng.integers(0, 9, shape)
    yield from ((noise + 100).astype("f2"), (noise + 1e6).astype("f4"), noise + 1e9)
    yield from (steps > 3, (steps * 30).astype("u1"), (steps - 128).astype("i1"))
    yield from ((steps * 8000).astype("u2"), (steps << 28).astype("u4"), steps.astype("u8"))
    yield from ((steps + 2**31 - 9).astype("i4"), steps + 2**56, steps - 2**56, steps)


def assert_exact(result, terms, op):
    """`terms` has one column for each element of `result`."""
    result = np.asarray(result).reshape(-1)
    expected = [OPS[op](column) for column in terms.reshape(len(terms), -1).T.tolist()]
    if result.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, max(4 * np.finfo(result.dtype).eps, 1e-6))
    else:
        assert result.tolist() == expected


@LIBRARIES
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dims", [(0,), (2,), (2, 0), (0, 1, 2)])
def test_dense_results_are_exact(op, dims, wrap, either_path):
    for array in samples(5, 3, 4, 2):
        array = array.swapaxes(0, 1)
        result = NestedBatch({"x": wrap(array)}, array.shape[:3]).reduce(op, dims)["x"]
        terms = np.moveaxis(array, dims, range(len(dims)))
        assert result.shape == terms.shape[len(dims) :] and type(result) is type(wrap(array))
        assert_exact(result, terms.reshape(-1, *result.shape), op)
        if wrap is np.asarray:
            is_widened = op == "sum" and array.dtype == "f2"
            assert result.dtype == ("f4" if is_widened else getattr(np, op)(array[:1, :1]).dtype)


@LIBRARIES
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("rows", [slice(None), slice(None, None, 2), slice(1, 6)], ids=str)
def test_ragged_results_are_exact(op, rows, wrap, either_path):
    lengths = [2, 3, 2, 20, 5, 2, 2, 4]
    for array in samples(40, 2):
        ragged = Ragged.from_lengths(wrap(array), lengths)[rows]
        result = ragged.reduce(op)
        assert type(result) is type(wrap(array))
        for found, row in zip(result, ragged, strict=True):
            assert_exact(found, np.asarray(row), op)


@LIBRARIES
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [1, 9])
def test_ragged_blocks_agree_on_empty_rows_nan_and_several_dimensions(op, width, wrap):
    lengths = np.array([[1, 2, 9, 1], [3, 1, 12, 2]]) - (op not in ("min", "max"))
    values = np.arange(lengths.sum() * width, dtype="f4").reshape(-1, width)
    values[5], values[-4] = np.nan, np.inf
    ragged = Ragged.from_lengths(wrap(values), lengths)
    expected = ragged.reduce(op)
    with tiny_blocks():
        torch.testing.assert_close(ragged.reduce(op), expected, equal_nan=True)


def test_an_empty_row_is_named_from_any_block(either_path):
    with pytest.raises(ValueError, match="row 7 is empty"):
        Ragged([[1]] * 7 + [[]]).reduce("min")


@LIBRARIES
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_many_rows(dtype, wrap):
    array = (np.random.default_rng(0).standard_normal((1_000_000, 2)) + 3).astype(dtype)
    wide = array.astype(float)
    for op, expected in (("mean", wide.mean(0)), ("std", wide.std(0, ddof=1))):
        dense = NestedBatch(x=wrap(array)).reduce(op)["x"]
        ragged = Ragged.from_lengths(wrap(array), [len(array)]).reduce(op)[0]
        assert dense.tolist() == ragged.tolist() == expected.astype(dtype).tolist()


@pytest.mark.parametrize("rows", [1000, 100_000, 1_000_000])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_tensors_whose_dimensions_cannot_be_merged(rows, requires_grad, dtype):
    x = torch.full((rows, 3), 0.01, dtype=dtype, requires_grad=requires_grad)[:, :2]
    for batch in (NestedBatch({"x": x}, x.shape), NestedBatch(x=x)):
        total = x.double().sum(tuple(range(len(batch.batch_size))))
        wanted = torch.float32 if dtype == torch.float16 else dtype
        torch.testing.assert_close(batch.reduce("sum")["x"], total.to(wanted))
        assert (batch.reduce("mean")["x"] / x[0, 0] - 1).abs().max() < 1e-6


def reduced_both_ways(array, op):
    yield lambda: NestedBatch(x=array).reduce(op)["x"].item()
    yield lambda: Ragged.from_lengths(array, [len(array)]).reduce(op).item()


@LIBRARIES
def test_extreme_integers(wrap, either_path):
    for values, dtype in (([2**62] * 9, "i8"), ([-(2**63), -1], "i8"), ([2**63] * 9, "u8")):
        for reduce in reduced_both_ways(wrap(np.array(values, dtype)), "sum"):
            with pytest.raises(ValueError, match=r"does not fit.*float64"):
                reduce()
    for values, dtype, ops in (
        ([2**63 - 1] * 5 + [-(2**63)] * 5, "i8", ["sum", "std", "min", "max"]),
        ([2**63 - 1, 0], "i8", ["sum", "mean"]),
        ([2**64 - 1, 1, 2**63] * 3, "u8", ["mean", "std", "min", "max"]),
        ([2**64 - n for n in range(1, 10)], "u8", ["std"]),
    ):
        for op in ops:
            for reduce in reduced_both_ways(wrap(np.array(values, dtype)), op):
                expected = OPS[op](values)
                assert reduce() == (pytest.approx(expected) if op in ("mean", "std") else expected)


def test_unusual_arrays(either_path):
    data = np.random.default_rng(0).standard_normal((5000, 2))
    batch = NestedBatch(
        masked=np.ma.array((data + 9).astype("f2"), mask=data > 9),
        long=data.astype(np.longdouble),
        big_endian=data.astype(">f4"),
        reversed=data[::-1],
        complex=data * 1j,
        tensor=torch.from_numpy(data * 1j),
    )[: 5000 if reductions.BLOCK_SIZE > 7 else 50]
    for key, found in batch.reduce("std").items():
        expected = np.asarray(batch[key].tolist()).std(0, ddof=1)
        np.testing.assert_allclose(np.asarray(found, float), expected.astype(float), 1e-3)
    with pytest.raises(ValueError, match="does not fit"):
        NestedBatch(x=np.ma.array([2**62] * 2)).reduce("sum")


@pytest.mark.parametrize("op", ["sum", "mean", "std", "min", "max"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_large_inputs_keep_gradients_and_tangents(op):
    def function(x):
        ragged = Ragged.from_lengths(x, [2, 10]).reduce(op)
        return torch.cat([NestedBatch(x=x).reduce(op)["x"][None], ragged])

    x = torch.randn(12, 2, dtype=torch.float64, requires_grad=True)
    with tiny_blocks():
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch")
@pytest.mark.parametrize("op", OPS)
def test_compiles_once_for_any_number_of_rows(op):
    def function(x, n):
        return dict(NestedBatch(x=x, n=n).reduce(op))

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    for rows, stance in ((5, "default"), (300_000, "fail_on_recompile")):
        x, n = torch.randn(rows, 2), torch.arange(rows)
        with torch.compiler.set_stance(stance):
            found = compiled(x, n)
        torch.testing.assert_close(found, function(x, n))
    if op == "sum":
        with pytest.raises(RuntimeError, match="does not fit"):
            compiled(x, n + 2**60)
    mapped = torch.vmap(function)(x[None, :9], n[None, :9])
    torch.testing.assert_close(mapped["n"][0], function(x[:9], n[:9])["n"])


def test_blocks_cover_an_array_once_and_follow_its_memory():
    array = np.zeros((6, 10, 4)).transpose(2, 0, 1)
    for place, blocks in iter_blocks(array, [0], 9):
        for block in blocks:
            assert block.shape == (4, 1, 2) and np.shares_memory(
                block, array[(slice(None), *place)]
            )
            block += 1
    assert (array == 1).all()


def peak_bytes(function):
    """A bound on what `function` holds at once: NumPy's peak, plus torch's."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        function()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return peak + np.cumsum([0, *changes]).max()


@pytest.mark.parametrize(
    ("op", "wrap"), [("std", np.asarray), ("mean", torch.from_numpy), ("max", torch.from_numpy)]
)
@pytest.mark.parametrize("rows", [2, 2**11, 2**21])
def test_memory_is_bounded_by_a_block(op, wrap, rows, tmp_path):
    size = 2**23
    values = wrap(np.ones(size, "u1"))
    ragged = Ragged.from_lengths(values, np.full(rows, size // rows))
    NestedBatch(dense=values.reshape(rows, -1), ragged=ragged).save(tmp_path / "file")
    batch = NestedBatch.load(tmp_path / "file", mmap=True)
    results = []
    for reduce in (
        lambda: results.append(batch.select("dense").reduce(op)["dense"]),
        lambda: results.append(batch["ragged"].reduce(op)),
        lambda: results.append(batch[::2]["ragged"].reduce(op)),
    ):
        assert peak_bytes(reduce) - results[-1].nbytes < 24e6


def widened(x, message):
    """Follow the advice in `message`."""
    call = "x.double()" if torch.is_tensor(x) else "np.array(x, float)"
    assert call in str(message)
    return x.with_values(widened(x.values, message)) if isinstance(x, Ragged) else eval(call)


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, list])
def test_the_advice_for_an_integer_overflow_works(wrap):
    x = wrap([2**62] * 4)
    with pytest.raises(ValueError, match="does not fit") as caught:
        NestedBatch(x=x).reduce("sum")
    assert NestedBatch(x=widened(x, caught.value)).reduce("sum")["x"] == 2.0**64
    assert widened(Ragged([x]), caught.value).reduce("sum").item() == 2.0**64


@LIBRARIES
@pytest.mark.parametrize("term", [30000, -30000])
def test_a_float16_sum_is_float32(wrap, term, either_path):
    for reduce in reduced_both_ways(wrap(np.full(10, term, "f2")), "sum"):
        assert reduce() == 10 * term


@LIBRARIES
@pytest.mark.parametrize("dtype", ["i4", "i8", "u8"])
def test_the_mean_and_std_of_integers_are_float64(wrap, dtype, either_path):
    x = wrap(np.array([1700000001, 1700000003] * 5, dtype))
    for op, expected in (("mean", 1700000002), ("std", (10 / 9) ** 0.5)):
        for reduce in reduced_both_ways(x, op):
            assert reduce() == pytest.approx(expected, rel=0, abs=1e-9)


@pytest.mark.parametrize(
    "total",
    [lambda x: NestedBatch(x=x).reduce("sum")["x"], lambda x: Ragged(x[None]).reduce("sum")[0]],
)
def test_a_sum_that_overflows_under_vmap_raises(total):
    assert torch.vmap(total)(torch.tensor([[1, 2], [2**62, 1]])).tolist() == [3, 2**62 + 1]
    for mapped, shape in ((torch.vmap(total), (2, 2)), (torch.vmap(torch.vmap(total)), (1, 2, 2))):
        with pytest.raises(ValueError, match="does not fit"):
            mapped(torch.tensor([[1, 2], [2**62, 2**62]]).view(shape))


def test_a_dimension_outside_the_batch_size_points_to_with_batch_size():
    with pytest.raises(IndexError, match="with_batch_size"):
        NestedBatch(x=torch.ones(2, 3)).reduce("mean", (0, 1))
