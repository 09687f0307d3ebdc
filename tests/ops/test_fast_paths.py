"""Each shortcut gives what the plain path gives, be it a result or an error."""

import copy
import pickle
import warnings
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdict import NestedBatch, Pad, Ragged, _batch
from tdict._arrays import segments
from tdict._arrays.backend import copy_array, is_numeric
from tdict._join import joiner
from tdict._kinds.ragged import unpacked
from tdict._ops import apply, arithmetic, growth, sampling, take, write
from tdict._tree import walk
from tdict._tree.index import parse_index
from tdict._tree.kind import Visit
from tdict._tree.node import groups_of
from tdict._tree.sharing import convert, track_sharing
from tdict._typed.rules import ArrayRule

from ..support.oracle import make, numbers, recipes, shapes
from ..support.typed_classes import Step

VALUES = st.sampled_from(
    [
        *[
            torch.ones(shape, dtype=d)
            for shape in [(), (2,), (0,)]
            for d in (torch.float32, torch.float64, torch.int64, torch.bool)
        ],
        *[np.ones(shape, dtype) for shape in [(), (2,)] for dtype in ("f4", "i8", "u1", "U2")],
        *[2, 2**63, 0.1, 1e39, True, np.int64(2), np.float32(2), "a", None, [1, 2]],
    ]
)


def outcome(function):
    try:
        return function()
    except (LookupError, TypeError, ValueError) as error:
        return type(error), str(error)


def assert_agree(function, without_shortcut):
    fast = outcome(function)
    with without_shortcut:
        assert fast == outcome(function)


@given(
    recipes(),
    shapes(),
    st.lists(st.integers(-5, 4), max_size=3),
    st.sampled_from([list, np.array, torch.tensor]),
)
def test_gather(recipe, shape, rows, form):
    batch = make(recipe, numbers(*shape))
    assert_agree(
        lambda: batch[form(rows)], mock.patch.object(take, "_unchecked_gather", return_value=None)
    )


@given(recipes(), shapes(), st.data(), st.sampled_from([np.array, torch.tensor]), st.booleans())
def test_gather_by_several_index_arrays(recipe, shape, data, form, is_strided):
    batch = make(recipe, numbers(*shape))
    batch = batch.transpose(0, -1) if is_strided and shape else batch
    rows = st.lists(st.integers(-1, 2), min_size=2, max_size=2)
    parts = rows | st.lists(rows, min_size=1, max_size=3)
    index = tuple(map(form, data.draw(st.lists(parts, min_size=1, max_size=3))))
    assert_agree(lambda: batch[index], mock.patch.object(take, "_flat_gather", return_value=None))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_selecting_wide_rows_of_strided_tensors(requires_grad):
    whole = torch.arange(1080.0, requires_grad=requires_grad).view(3, 4, 5, 18)
    a, b, every = torch.tensor([[0, 1], [-1, 1]]), torch.tensor([1, 0]), slice(None)
    views = [whole, whole.transpose(0, 2), whole[1:, ::2, :, ::2], whole[:1].expand(2, -1, -1, -1)]
    for x in views:
        for index in [(a,), (a, b), (every, a), (every, a, b), (a, every, b), (a, b, b)]:
            assert torch.equal(NestedBatch(x=x, batch_size=x.shape[:3])[index]["x"], x[index])


STEP_VALUES = VALUES | st.sampled_from(
    [
        *[np.array([x, 0.1]) for x in (1.5, 1e-50, 2.0**24 + 1, 1e39, np.nan, -np.inf)],
        *[np.ones((2, 1)), np.ones(3), np.ones(2, ">f8"), np.ones(4)[::2], np.ones((2, 2))],
        *[torch.ones(4)[::2], torch.ones(2, 2), torch.ones(2, requires_grad=True)],
        *[-1, 300, 2**24 + 1, float("nan"), np.float64(0.1), np.bool_(True)],
    ]
)
WITHOUT_ONE_ROW = mock.patch.object(write, "write_one_row", return_value=False)


def with_warnings(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return outcome(function), [str(warning.message) for warning in caught]


def versions(batch):
    return [leaf._version for _, leaf in batch.leaves() if torch.is_tensor(leaf)]


@pytest.mark.parametrize("index", [1, -2, 2])
@settings(max_examples=300)
@given(like=STEP_VALUES, value=STEP_VALUES, size=st.sampled_from([2, (2, 2)]))
def test_writing_one_row(index, like, value, size):
    def written():
        batch = NestedBatch(first=torch.zeros(()), sub={"x": like}, batch_size=()).new_zeros(size)
        before, step = versions(batch), {"first": 1.0, "sub": {"x": value}}
        result = with_warnings(lambda: batch.__setitem__(index, step))
        return result, batch, [b - a for a, b in zip(before, versions(batch), strict=True)]

    assert_agree(written, WITHOUT_ONE_ROW)


@settings(max_examples=500)
@given(like=STEP_VALUES, value=STEP_VALUES)
def test_appending_one_row(like, value):
    def grown():
        batch = NestedBatch(first=torch.zeros(()), x=like, batch_size=()).new_zeros(4)
        batch["name"] = list("abcd")
        batch.resize_(5)
        result = with_warnings(lambda: batch.append({"first": 1.0, "x": value, "name": "f"}))
        return result, batch.resize_(7)

    fast = outcome(grown)
    with WITHOUT_ONE_ROW, mock.patch.object(growth, "append_to_buffer", return_value=False):
        assert fast == outcome(grown)


def test_a_step_from_an_environment_takes_the_shortcuts():
    step = {"obs": np.ones(17), "frame": np.ones((2, 3)), "reward": 0.5, "done": False}
    batch = NestedBatch.stack([step] * 4).to("cpu", torch.float32).resize_(5)
    with mock.patch.object(write, "plan_write", side_effect=AssertionError):
        batch[4] = step
        batch.append(step)
    assert batch == batch[[0] * 6]


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.share_memory_,
        lambda x: x.set_(torch.zeros(3, 3)),
        lambda x: setattr(x, "data", x.data.view(torch.int32)),
        lambda x: x.resize_(1000, 3).resize_(3, 3),
        torch.Tensor.t_,
        lambda x: x.unsqueeze_(1),
    ],
)
@pytest.mark.parametrize("row", [np.arange(3.0), torch.arange(3.0), np.arange(3)])
def test_a_leaf_that_changed_since_the_last_write(change, row):
    def written():
        batch = NestedBatch(x=torch.zeros(3, 3))
        batch[0] = {"x": torch.ones(3)}
        change(batch["x"])
        return outcome(lambda: batch.__setitem__(1, {"x": row})), batch

    assert_agree(written, WITHOUT_ONE_ROW)


def test_append_follows_storage_that_an_earlier_view_has_moved():
    batch = NestedBatch(x=torch.arange(2.0))
    batch.append({"x": 2.0})
    early = batch["x"]
    batch.append({"x": 3.0})
    early.share_memory_()
    batch.append({"x": 4.0})
    assert batch["x"].tolist() == list(range(5))


def test_append_follows_storage_that_a_view_has_moved():
    batch = NestedBatch()
    for i in range(6):
        batch.append({"x": float(i)})
    batch["x"].share_memory_()
    batch.append({"x": 6.0})
    assert batch["x"].tolist() == list(range(7))


@pytest.mark.parametrize("width", [2, 100_000])
@pytest.mark.parametrize("library", [torch.as_tensor, np.asarray])
def test_a_row_may_be_written_from_itself(width, library):
    batch = NestedBatch(a=library(np.zeros((2, width))), b=library(np.ones((2, width))))
    batch[0] = {"a": batch["b"][0], "b": batch["a"][0]}
    assert batch["a"][:, -1].tolist() == [1, 0]
    assert batch["b"][:, -1].tolist() == [0, 1]


def test_autograd_notices_a_quick_write():
    batch, weight = NestedBatch(x=torch.ones(2)), torch.ones(2, requires_grad=True)
    loss = (batch["x"] * weight).sum()
    batch[0] = {"x": 2.0}
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_rows_appended_since_the_last_read_are_seen_everywhere():
    def grown():
        batch = NestedBatch()
        for i in range(7):
            batch.append({"x": float(i)})
        return batch

    assert pickle.loads(pickle.dumps(grown())) == copy.deepcopy(grown()) == {"x": torch.arange(7.0)}
    batch = grown()
    with torch.no_grad():
        assert len(batch["x"]) == 7
    batch[0] = {"x": torch.ones((), requires_grad=True)}
    assert batch["x"].requires_grad


@given(recipes(), shapes(), st.sampled_from([2, 3]))
def test_cat_of_alike_batches(recipe, shape, count):
    batches = [make(recipe, numbers(*shape))] * count
    assert_agree(
        lambda: NestedBatch.cat(batches),
        mock.patch.dict(joiner.FAST_PATHS, clear=True),
    )


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("join", [NestedBatch.stack, NestedBatch.cat, NestedBatch.collate])
@given(values=st.lists(VALUES, min_size=1, max_size=2), as_batches=st.booleans())
def test_joins(join, values, as_batches):
    items = [{"sub": {"x": value}} for value in values]
    items = list(map(NestedBatch, items)) if as_batches else items
    assert_agree(lambda: join(items), mock.patch.dict(joiner.FAST_PATHS, clear=True))


@given(st.lists(VALUES.filter(torch.is_tensor), min_size=1, max_size=3))
def test_padding_vectors(values):
    samples = [
        {"x": torch.cat([value] * (i + 1)) if value.ndim else value}
        for i, value in enumerate(values)
    ]
    assert_agree(
        lambda: NestedBatch.collate(samples, pad=0),
        mock.patch.object(unpacked, "_from_short_vectors", return_value=None),
    )


@given(
    st.floats(allow_nan=False) | st.integers(),
    st.sampled_from(["__iadd__", "__isub__", "__imul__", "__itruediv__"]),
)
def test_arithmetic_in_place(number, name):
    batch = NestedBatch(x=torch.randn(3, 40), y=torch.randn(3).double())
    if isinstance(number, float) or abs(number) < 2**63:
        assert_agree(
            lambda: getattr(batch.clone(), name)(number),
            mock.patch.object(arithmetic, "scale_directly", return_value=False),
        )


@given(
    VALUES | st.sampled_from([torch.ones(4), torch.ones(2, 4), torch.ones(2, 4).double()]), VALUES
)
def test_typed_fields(obs, reward):
    assert_agree(
        lambda: Step(obs=obs, reward=reward),
        mock.patch.object(ArrayRule, "fits_at_once", return_value=False),
    )


@given(recipes(), shapes())
def test_drawing_rows(recipe, shape):
    batch = make(recipe, numbers(*shape))

    def drawn():
        torch.manual_seed(0)
        return batch.sample_rows(3), list(batch.minibatches(2, shuffle=True))

    assert_agree(drawn, mock.patch.object(sampling, "is_traced", return_value=True))


@pytest.mark.parametrize("dim", [None, 0.0])
def test_cat_refuses_a_dim_that_is_no_int(dim):
    with pytest.raises(TypeError):
        NestedBatch.cat([NestedBatch(x=torch.ones(2))] * 2, dim)


DTYPES = st.sampled_from([torch.int64, torch.uint8, torch.bool, torch.float16, torch.complex64])
WITHOUT_KERNELS = mock.patch.object(segments, "host_view", return_value=None)


@st.composite
def ragged_gathers(draw, trailing=()):
    """A batch with a ragged entry, and some of its row numbers."""
    lengths = draw(st.lists(st.integers(0, 5), min_size=1, max_size=6))
    values = (torch.rand(sum(lengths), *trailing) * 99).to(draw(DTYPES))
    ids = Ragged.from_lengths(values.numpy() if draw(st.booleans()) else values, lengths)
    batch = NestedBatch(ids=ids, **draw(st.sampled_from([{}, {"n": torch.arange(len(lengths))}])))
    return batch, draw(st.lists(st.integers(0, len(lengths) - 1), min_size=1, max_size=6))


@given(ragged_gathers() | ragged_gathers((2,)))
def test_gathering_ragged_rows(case):
    batch, rows = case
    assert_agree(lambda: batch[rows], WITHOUT_KERNELS)
    with mock.patch.object(segments, "_LONG_ROW", 0):
        assert_agree(lambda: batch[rows], WITHOUT_KERNELS)


@settings(max_examples=300)
@given(
    ragged_gathers(), st.sampled_from([0, 1, -1, 0.5, -0.0, Pad(1, mask=True), Pad(side="left")])
)
def test_padding_ragged_rows(case, pad):
    batch, rows = case
    for picked in (batch[rows], batch[::2], batch[1:]):
        assert_agree(partial(picked.to_padded, pad), WITHOUT_KERNELS)
        assert_agree(
            partial(picked.to_padded, pad),
            mock.patch.object(_batch, "pad_plainly", return_value=None),
        )


WRITES = {
    "a row": lambda batch: batch.__setitem__(slice(None), {"x": -batch["x"], "y": batch["y"]}),
    "at": lambda batch: batch.at[:].update(x=-batch["x"]),
    "a leaf": lambda batch: batch["x"].detach()[:].neg_(),
    "arithmetic": lambda batch: batch.__imul__(-1),
    "lerp_": lambda batch: batch.lerp_(batch * -1, 1.0),
    "a new entry": lambda batch: batch.__setitem__("x", -batch["x"]),
    "data": lambda batch: batch["x"].data.neg_(),
    "NumPy": lambda batch: np.negative(batch["x"].numpy(), out=batch["x"].numpy()),
}


@pytest.mark.parametrize("write_to", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("convert_to", [torch.clone, lambda x: torch.from_numpy(x.numpy())])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_shuffled_minibatches_show_a_write(write_to, convert_to, mode):
    with mode():
        batch = NestedBatch(x=convert_to(torch.arange(1.0, 9)), y=torch.ones(8))
        minibatches = batch.minibatches(2, shuffle=True)
        first = next(minibatches)
        write_to(batch)
        values = torch.cat([first["x"], *(-part["x"] for part in minibatches)])
    assert sorted(values.tolist()) == [*range(1, 9)]


def test_shuffled_minibatches_are_independent_copies():
    x, weight = torch.arange(8.0), torch.ones(2, requires_grad=True)
    first, second, *_ = NestedBatch(x=x, again=x).minibatches(2, shuffle=True)
    loss, expected = (first["x"] * weight).sum(), first["x"].clone()
    second["x"].zero_()
    first["again"].zero_()
    loss.backward()
    assert torch.equal(weight.grad, expected)
    assert first["x"].untyped_storage().nbytes() == first["x"].nbytes
    assert x.resize_(9)[:8].tolist() == [*range(8)]


def test_gathered_rows_are_a_copy_that_follows_later_writes():
    values = torch.tensor([1, 2, 3])
    batch = NestedBatch(ids=Ragged.from_lengths(values, [2, 1]))
    padded_later, written, compiled = (batch[[1, 0]] for _ in range(3))
    values.resize_(99).zero_()
    with torch.inference_mode():
        packed = written["ids"].values
    packed += 1
    assert padded_later.to_padded()["ids"].tolist() == [[3, 0], [1, 2]]
    assert written.to_padded()["ids"].tolist() == [[4, 0], [2, 3]]
    total = torch.compile(lambda b: b["ids"].values.sum(), fullgraph=True, backend="eager")
    if torch.__version__ >= "2.13":
        assert (total(compiled), total(written), total(batch[[0, 0]])) == (6, 9, 0)


@given(VALUES, VALUES, st.sampled_from(["__iadd__", "__isub__", "__imul__", "__itruediv__"]))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_arithmetic_in_place_between_batches(first, second, name):
    a, b = (NestedBatch(w=torch.randn(40), x=x, batch_size=()) for x in (first, second))
    assert_agree(
        lambda: getattr(a.clone(), name)(b),
        mock.patch.object(arithmetic, "combine_directly", return_value=False),
    )


def test_a_models_parameters_change_directly():
    net = torch.nn.Linear(2, 2)
    weights, expected = NestedBatch.from_module(net), net.weight.detach() * 0.5 + 1
    with pytest.raises(ValueError, match="no_grad"):
        weights *= 0.5
    with torch.no_grad(), mock.patch.object(arithmetic, "_update", side_effect=AssertionError):
        weights *= 0.5
        weights += weights.apply(torch.ones_like)
    assert torch.equal(net.weight, expected)


@given(recipes(), shapes(), st.integers(-4, 4) | st.slices(4) | st.just([0, 0]))
def test_the_inlined_row_loops(recipe, shape, index):
    batch = make(recipe, numbers(*shape))

    def described(rows):
        tree = [(type(n), n._shape, n._nested, n._groups) for _, n in walk.nodes(rows)]
        lazy = any(group.nodes is not None for group in rows._groups)
        return rows, [each[:3] for each in tree] if lazy else tree

    general = outcome(lambda: described(take.rearrange(batch, parse_index(batch, index))))
    assert outcome(lambda: described(batch[index])) == general
    if type(index) is int and 0 <= index < shape[0]:
        assert described(batch.unbind()[index]) == general


@given(recipes(), shapes(), st.sampled_from([lambda x: x, lambda x: x[...], copy_array]))
def test_the_inlined_loop_of_apply(recipe, shape, function):
    batch = make(recipe, numbers(*shape))

    def described(result):
        return result, batch.numel() and set(result._groups) & set(groups_of(batch))

    mapped = apply._map(batch, function, (), None, False, None)
    general = track_sharing(mapped, batch, Visit(function, is_numeric))
    assert described(batch.apply(function)) == described(general)


@pytest.mark.parametrize("read_every", [1, 7, 1000])
def test_appending_through_several_reserves(read_every):
    steps = [
        {
            "vector": np.full(4, i, "f4")[::2],
            "frame": np.full((2, 2), i),
            "sub": {"tensor": torch.full((2,), i), "reward": i / 2, "done": np.bool_(i % 2)},
            "name": str(i),
        }
        for i in range(300)
    ]
    batch = NestedBatch()
    for i, step in enumerate(steps):
        batch.append(step)
        if i == 13:
            with pytest.raises(KeyError):
                batch.append({key.replace("name", "other"): value for key, value in step.items()})
        if i % read_every == 0:
            assert batch["name"][-1] == str(i)
    assert batch == NestedBatch.stack(steps)


SWITCHED = {
    "plain": lambda: np.arange(4.0),
    "strided": lambda: np.arange(8.0)[::2],
    "reversed": lambda: np.arange(4.0)[::-1],
    "read-only": lambda: np.frombuffer(bytes(32)),
    "big-endian": lambda: np.arange(4, dtype=">i4"),
    "unaligned": lambda: np.frombuffer(bytearray(33), offset=1),
    "field": lambda: np.zeros(4, "f8,i1")["f0"],
    "unsigned long long": lambda: np.arange(4, dtype="Q"),
    "masked": lambda: np.ma.arange(4.0),
    "text": lambda: np.array(list("abcd")),
    "list": lambda: list("abcd"),
    "tensor": lambda: torch.arange(4.0),
    "bfloat16": lambda: torch.ones(4, dtype=torch.bfloat16),
    "gradient": lambda: torch.ones(4, requires_grad=True),
    "conjugate": lambda: torch.ones(4, dtype=torch.complex64).conj(),
}


@pytest.mark.parametrize("entry", SWITCHED)
@pytest.mark.parametrize(("method", "library"), [("numpy", torch), ("to_torch", np)])
def test_switching_libraries(entry, method, library):
    def switch_and_write():
        batch = NestedBatch(x=library.zeros(4), inner={"y": SWITCHED[entry]()})
        result = getattr(batch, method)()
        result.at[0]["x"] = 1.0
        return result, float(batch["x"][0])  # shows whether the result is a view

    assert_agree(switch_and_write, mock.patch.object(_batch, "switch_library", convert))
