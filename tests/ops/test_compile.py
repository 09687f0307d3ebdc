import pytest
import torch

from tdict import NestedBatch, Ragged

from ..support.typed_classes import Info, Step, step

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def plain(rows):
    return NestedBatch.from_dict(step(rows).to_dict())


def assign(batch):
    batch = batch.copy()
    batch["reward"] = batch["reward"] + 1
    batch.obs = batch.obs * 2
    batch["info", "cost"] = batch.info.cost - 1
    return batch


def write(batch):
    batch = batch.clone()
    batch[0] = batch[1]
    return batch


PROGRAMS = {
    "signs": lambda b: abs(-b.select("obs")),
    "merge": lambda b: b | {"obs": b["obs"] * 2},
    "lerp_": lambda b: b.select("obs").clone().lerp_(b.select("obs") * 2, 0.5),
    "construct": lambda b: NestedBatch(
        x=b["obs"] + 1, sub={"y": b["reward"], "t": (b["obs"], None)}
    ),
    "construct with a size": lambda b: NestedBatch({"x": b["obs"] + 1}, b.batch_size),
    "construct typed": lambda b: Step(obs=b.obs + 1, reward=b.reward, info=Info(cost=b.reward)),
    "read": lambda b: NestedBatch(
        {k: v + 1 for k, v in {**b.exclude("info")}.items()}, c=b.get(("info", "cost"))
    ),
    "assign": assign,
    "int": lambda b: b[1],
    "slice": lambda b: b[1:],
    "tensor": lambda b: b[b["reward"].argsort()],
    "list": lambda b: b[[0, -1]],
    "tuple": lambda b: b[None, ::1],
    "write": write,
    "apply": lambda b: b.apply(torch.sin),
    "apply to two": lambda b: b.apply(torch.add, b),
    "to": lambda b: b.to("cpu", torch.float64).detach(),
    "stack": lambda b: NestedBatch.stack([b, b], 1),
    "torch.cat": lambda b: torch.cat([b, b[1:]]),
    "reshape": lambda b: b.reshape(-1, 1).flatten(),
    "arithmetic": lambda b: b * 2 + b,
}


def compile_counting(function):
    graphs = []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return torch.compile(function, fullgraph=True, backend=backend), graphs


@pytest.mark.parametrize("build", [plain, step])
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_twelve_sizes_compile_at_most_twice(program, build):
    compiled, graphs = compile_counting(lambda batch: (program(batch), batch["reward"] + 1))
    for rows in range(4, 16):
        batch = build(rows)
        (result, _), expected = compiled(batch), program(batch)
        assert type(result) is type(expected)
        assert type(result.batch_size) is torch.Size
        assert result == expected
    assert 1 <= len(graphs) <= 2


def test_assignment_to_an_argument_is_seen_outside():
    def annotate(batch):
        batch["info", "twice"] = batch["reward"] * 2

    batch = plain(3)
    compile_counting(annotate)[0](batch)
    assert torch.equal(batch["info", "twice"], batch["reward"] * 2)


@pytest.mark.parametrize("name", ["assign", "apply", "to", "arithmetic"])
def test_new_strings_do_not_compile_again(name):
    compiled, graphs = compile_counting(lambda batch: (PROGRAMS[name](batch), batch["reward"] + 1))
    for i in range(4):
        batch = plain(3)
        batch["names"] = [f"{i}{row}" for row in range(3)]
        assert compiled(batch)[0] == PROGRAMS[name](batch)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["int", "slice", "stack", "torch.cat", "reshape"])
def test_moving_rows_of_strings_is_right_although_it_compiles_again(name):
    compiled, _ = compile_counting(PROGRAMS[name])
    for i in range(2):
        batch = plain(3)
        batch["names"] = [f"{i}{row}" for row in range(3)]
        assert compiled(batch) == PROGRAMS[name](batch)


@pytest.mark.parametrize("name", ["apply", "to"])
def test_slices_of_strings_do_not_compile_again(name):
    compiled, graphs = compile_counting(lambda batch: (PROGRAMS[name](batch), batch["reward"] + 1))
    batch = plain(12)
    batch["names"] = list("abcdefghijkl")
    assert NestedBatch.cat(compiled(part)[0] for part in batch.split(3))["names"] == batch["names"]
    assert len(graphs) == 1


def test_a_compiled_result_is_never_torn():
    batch = NestedBatch(x=torch.zeros(2), n=torch.arange(2), names=["a", "b"])
    expected = batch.clone().to(torch.float64)
    compiled, _ = compile_counting(lambda batch: batch.to(torch.float64))
    written, kept = compiled(batch), compiled(batch)
    written[0] = written[1]
    assert batch.to(torch.float64) == expected
    batch[1] = batch[0]
    assert (kept, written) == (expected, expected[[1, 1]])


def write_in_place(batch):
    batch[0] = batch[1]
    return batch["x"] + 1


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_compiled_write_copies_on_write(side):
    def pair():
        batch = NestedBatch(x=torch.arange(2.0), n=torch.arange(2), names=["a", "b"])
        return [batch, batch.to(torch.float64)]

    batches, expected = pair(), pair()
    expected[side] = expected[side][[1, 1]]
    torch.compiler.reset()
    torch.compile(write_in_place, backend="eager")(batches[side])
    assert batches == expected
    alone = pair()[side]  # once nothing is borrowed, the whole graph is traced
    if side:
        alone[1] = alone[1]
    compile_counting(write_in_place)[0](alone)
    assert alone == expected[side]


def test_the_default_backend_trains():
    layer = torch.nn.Linear(4, 1)

    def loss(batch):
        both = NestedBatch.cat([batch, batch[1:].apply(torch.tanh)])
        return (layer(both.obs)[:, 0] - both.reward).square().mean()

    torch.compiler.reset()
    batch = step(8)
    compiled = torch.autograd.grad(torch.compile(loss, fullgraph=True)(batch), layer.weight)
    torch.testing.assert_close(compiled, torch.autograd.grad(loss(batch), layer.weight))


@pytest.mark.parametrize("name", ["read", "slice", "apply"])
def test_a_batch_that_is_appended_to_between_calls(name):
    compiled, graphs = compile_counting(PROGRAMS[name])
    batch = plain(3)
    for _ in range(20):
        batch.append(plain(1)[0])
        assert compiled(batch) == PROGRAMS[name](batch) == compiled(batch)
    assert len(graphs) <= 4


def test_an_entry_set_by_compiled_code_outlasts_the_next_append():
    def replace(batch):
        batch["x"] = batch["x"] * 2

    batch = NestedBatch()
    for _ in range(6):
        batch.append({"x": 1.0})
    compile_counting(replace)[0](batch)
    batch.append({"x": 1.0})
    assert batch["x"].tolist() == [2] * 6 + [1]


@pytest.mark.parametrize("op", ["sum", "mean", "max", "std"])
def test_ragged_with_values_and_reduce_compile_to_one_graph(op):
    def fn(rows):
        return rows.with_values(rows.values * 2).reduce(op)

    torch.compiler.reset()
    compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")
    for rows in ([[1.0, 2.0], [3.0, 5.0, 6.0]], [[1.0, 2.0, 4.0], [3.0, 7.0]], [[1.0, 4.0]] * 3):
        for ragged in (Ragged(rows), Ragged(rows)[1:]):
            torch.testing.assert_close(compiled(ragged), fn(ragged))


def test_compiled_code_still_checks_the_values_and_empty_rows():
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    with pytest.raises(RuntimeError, match="one value for each element"):
        torch.compile(lambda rows: rows.with_values(rows.values[1:]), **options)(
            Ragged([[5, 6], []])
        )
    with pytest.raises(RuntimeError, match="empty row has no max"):
        torch.compile(lambda rows: rows.reduce("max"), **options)(Ragged([[5, 6], []]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda rows: (rows * torch.ones(2) + rows).reduce("sum"),
        lambda rows: rows[:, 1:].reduce("sum") + rows[:, -1],
        lambda rows: rows.slice_rows(rows.lengths - 1).values * 2,
        lambda rows: Ragged.cat([rows, 1.0, rows], 1).reduce("sum"),
        lambda rows: rows[rows > 1].reduce("sum"),
        lambda rows: rows.to_padded(0) * 2,
    ],
)
def test_compiled_code_can_edit_ragged_rows(fn):
    torch.compiler.reset()
    compiled = torch.compile(fn, backend="aot_eager")
    for rows in ([[1.0, 2.0], [3.0]], [[4.0], [5.0, 6.0, 7.0]], [[4.0, 1.0, 1.0], [5.0]]):
        torch.testing.assert_close(compiled(Ragged(rows)), fn(Ragged(rows)))


@pytest.mark.parametrize("view_of", [lambda b: b[1:], lambda b: b.flatten_keys()[1:]])
def test_a_write_through_a_compiled_view_leaves_a_later_copy_whole(view_of):
    data = NestedBatch(x=torch.zeros(3), n=torch.arange(3))
    compiled, _ = compile_counting(view_of)
    view = compiled(data)
    half = data.to(torch.float16)
    view[0] = {"x": 9.0, "n": 9}
    assert (data["x"].tolist(), data["n"].tolist()) == ([0, 9, 0], [0, 9, 2])
    assert (half["x"].tolist(), half["n"].tolist()) == ([0, 0, 0], [0, 1, 2])
