"""Joining, slicing, indexing and masking inside ragged rows, compared with plain Python lists."""

import math
import operator
import random

import numpy as np
import pytest
import torch

from tdict import NestedBatch, Pad, Ragged


class Drawn:
    """Draws `Ragged` rows of one form, each with the same rows as a flat list of lists."""

    def __init__(self, seed, device="cpu"):
        self.rng = rng = random.Random(seed)
        self.size = rng.choice([(5,), (5,), (1,), (0,), (2, 3), (2, 1, 2)])
        self.trailing = rng.choice([(), (), (2,), (2, 1)])
        self.is_numpy = device == "cpu" and rng.random() < 0.4
        self.count, self.dim, self.device = math.prod(self.size), len(self.size), device

    def array(self, values):
        return values if self.is_numpy else torch.from_numpy(values).to(self.device)

    def numbers(self, *shape):
        drawn = [self.rng.randint(1, 9) for _ in range(math.prod(shape))]
        return np.array(drawn, np.int64).reshape(shape)

    def rows(self, lengths=None, shortest=0):
        if lengths is None:
            lengths = [self.rng.randint(shortest, 4) for _ in range(self.count)]
        plain = [self.numbers(n, *self.trailing) for n in lengths]
        return self.ragged(plain, self.trailing), [row.tolist() for row in plain]

    def ragged(self, plain, trailing):
        """Half of the results are views that skip every other row of their storage."""
        skips = self.rng.random() < 0.5
        if skips:
            plain = [each for row in plain for each in (row, row[:2] * 0)]
        dtype = plain[0].dtype if plain else np.int64
        values = np.concatenate([np.zeros((0, *trailing), dtype), *plain]).astype(dtype)
        lengths = np.array([len(row) for row in plain], np.int64)
        shape = (*self.size[:-1], self.size[-1] * 2) if skips else self.size
        rows = Ragged.from_lengths(self.array(values), lengths.reshape(shape))
        return rows[(*self.every[:-1], slice(None, None, 2))] if skips else rows

    @property
    def every(self):
        return (slice(None),) * self.dim

    def check(self, rows, expected):
        assert type(rows) is Ragged
        assert isinstance(rows.values, np.ndarray if self.is_numpy else torch.Tensor)
        assert rows.device.type == self.device
        assert tuple(rows.lengths.shape) == self.size
        assert rows.lengths.reshape(-1).tolist() == [len(row) for row in expected]
        assert rows.values.tolist() == [element for row in expected for element in row]

    def bound(self):
        if self.rng.random() < 0.5:
            bound = self.rng.choice([None, *range(-6, 7)])
            return bound, [bound] * self.count
        each = [self.rng.randint(-6, 6) for _ in range(self.count)]
        array = np.array(each, np.int64).reshape(self.size)
        return self.rng.choice([array, array.tolist(), torch.from_numpy(array)]), each


def deep(fn, a, b):
    if not isinstance(a, list):
        return fn(a, b)
    others = b if isinstance(b, list) else [b] * len(a)
    return [deep(fn, x, y) for x, y in zip(a, others, strict=True)]


def check_cat(drawn):
    items, expected = [], [[] for _ in range(drawn.count)]
    forms = [
        "ragged",
        *drawn.rng.choices(["ragged", "dense", "number"], k=drawn.rng.choice([1, 9])),
    ]
    drawn.rng.shuffle(forms)
    for form in forms:
        if form == "ragged":
            item, plain = drawn.rows()
        elif form == "dense":
            dense = drawn.numbers(drawn.count, 2, *drawn.trailing)
            item, plain = drawn.array(dense.reshape(*drawn.size, *dense.shape[1:])), dense.tolist()
        else:
            item, plain = 7, [np.full((1, *drawn.trailing), 7).tolist()] * drawn.count
        items.append(item)
        expected = [a + b for a, b in zip(expected, plain, strict=True)]
    drawn.check(Ragged.cat(items, dim=drawn.dim), expected)


def check_cat_of_more_rows(drawn):
    (a, first), (b, second) = drawn.rows(), drawn.rows()
    joined = Ragged.cat([a, b])
    assert joined.tolist() == a.tolist() + b.tolist()
    assert joined.values.tolist() == [element for row in first + second for element in row]


def check_slice_rows(drawn):
    rows, plain = drawn.rows()
    (start, starts), (stop, stops) = drawn.bound(), drawn.bound()
    expected = [row[a:b] for row, a, b in zip(plain, starts, stops, strict=True)]
    drawn.check(rows.slice_rows(start, stop), expected)


def check_slice(drawn):
    rows, plain = drawn.rows()
    ends = [None, *range(-5, 6)]
    part = slice(*drawn.rng.choices(ends, k=2), drawn.rng.choice([None, 1, 2, -1, -3]))
    drawn.check(rows[(*drawn.every, part)], [row[part] for row in plain])


def check_position(drawn):
    (rows, plain), position = drawn.rows(shortest=2), drawn.rng.randint(-2, 1)
    dense = rows[(*drawn.every, position)]
    assert dense.shape == (*drawn.size, *drawn.trailing)
    assert dense.reshape(-1, *drawn.trailing).tolist() == [row[position] for row in plain]


def check_mask(drawn):
    rows, plain = drawn.rows()
    flags = [drawn.numbers(len(row)) > 4 for row in plain]
    expected = [
        [x for x, keep in zip(*pair, strict=True) if keep]
        for pair in zip(plain, flags, strict=True)
    ]
    drawn.check(rows[drawn.ragged(flags, ())], expected)


def check_operator(drawn):
    rows, plain = drawn.rows()
    names = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "and_", "or_", "xor"]
    fn, per_row = getattr(operator, drawn.rng.choice(names)), drawn.numbers(drawn.count)
    other, others = drawn.rng.choice(
        [
            (3, 3),
            (drawn.array(per_row.reshape(drawn.size)), per_row.tolist()),
            drawn.rows([len(row) for row in plain]),
        ]
    )
    drawn.check(fn(rows, other), deep(fn, plain, others))
    drawn.check(fn(other, rows), deep(lambda a, b: fn(b, a), plain, others))
    drawn.check(rows != 3, deep(operator.ne, plain, 3))
    drawn.check(abs(-rows), plain)


def check_torch_functions(drawn):
    rows, plain = drawn.rows()
    other, others = drawn.rows([len(row) for row in plain])
    name = drawn.rng.choice(["eq", "ne", "lt", "le", "gt", "ge"])
    drawn.check(getattr(torch, name)(rows, other), deep(getattr(operator, name), plain, others))
    for filled, number in [
        (torch.full_like(rows, -100), -100),
        (torch.zeros_like(rows), 0),
        (torch.ones_like(rows), 1),
    ]:
        drawn.check(filled, deep(lambda _, b: b, plain, number))


def check_to_padded(drawn):
    rows, plain = drawn.rows()
    length, side = drawn.rng.randint(0, 5), drawn.rng.choice(["left", "right"])
    padded = rows.to_padded(-1, length=length, truncate=side, side=side)
    assert padded.shape == (*drawn.size, length, *drawn.trailing)
    assert isinstance(padded, np.ndarray) == drawn.is_numpy
    fill = np.full((length, *drawn.trailing), -1).tolist()
    expected = [
        (row + fill)[:length] if side == "right" else (fill + row)[len(row) :] for row in plain
    ]
    assert padded.reshape(drawn.count, length, *drawn.trailing).tolist() == expected


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS)
def test_rows_behave_as_lists_do(check):
    for seed in range(300):
        check(Drawn(seed))


@pytest.mark.parametrize(
    ("on_ragged", "on_row"),
    [
        (lambda r: Ragged.cat([r, 1.0, r * 2], 1), lambda x: torch.cat([x, torch.ones(1), x * 2])),
        (lambda r: r.slice_rows(1, -1), lambda x: x[1:-1]),
        (lambda r: r[:, ::-2], lambda x: x.flip(0)[::2]),
        (lambda r: r[r > 0], lambda x: x[x > 0]),
        (lambda r: r * r[:, -1] - r.reduce("mean"), lambda x: x * x[-1] - x.mean()),
        (lambda r: torch.where(r > 0, r, 0.5), lambda x: torch.where(x > 0, x, 0.5)),
        (lambda r: r.to(torch.float64), lambda x: x.double()),
    ],
)
@pytest.mark.parametrize("lengths", [[3, 1, 5], [900, 700]])
def test_gradients_are_those_of_a_loop(on_ragged, on_row, lengths):
    values = torch.randn(sum(lengths), generator=torch.manual_seed(0), requires_grad=True)
    ours = on_ragged(Ragged.from_lengths(values, lengths)).values
    theirs = torch.cat([on_row(row) for row in values.split(lengths)])
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(each.sin().sum(), values) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


IDS, OTHER = Ragged([[5, 6, 7], [], [8]]), Ragged([[1, 2, 3], [4], [5, 6]])
TEXT = Ragged(["code", "né", "", "cod"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: IDS + OTHER, ValueError, "row 1 has 0 elements and in the other operand it has 1"),
        (lambda: IDS[OTHER > 2], ValueError, "row 1 has 0 elements and in the mask"),
        (lambda: NestedBatch(x=IDS) + NestedBatch(x=OTHER), ValueError, "same lengths, but row 1"),
        (lambda: IDS[:, -1], IndexError, "row 1, which has 0 elements"),
        (lambda: Ragged.cat([IDS, OTHER[:2]], 1), ValueError, "row 2 has no partner"),
        (lambda: IDS.slice_rows([1, 2]), ValueError, "row 2 has no partner"),
        (lambda: IDS * torch.ones(4), ValueError, "one value per row"),
        (lambda: IDS * torch.ones(1), ValueError, "one value per row"),
        (lambda: IDS * torch.ones(3, 3), ValueError, "one value per row"),
        (lambda: Ragged.cat([IDS, torch.ones(3)], 1), ValueError, r"x\[:, None\]"),
        (lambda: Ragged.cat([IDS, 1]), TypeError, "dim=1"),
        (lambda: Ragged.cat([IDS, 0.5], 1), (TypeError, ValueError), "0.5"),
        (lambda: Ragged.cat([IDS, IDS], 2), IndexError, "dim 2"),
        (lambda: IDS[IDS], TypeError, "mask != 0"),
        (lambda: IDS.slice_rows(0.5), TypeError, "ints for start"),
        (lambda: bool(IDS > 0), ValueError, "ambiguous"),
        (lambda: bool((IDS == 5)[:1]), ValueError, "ambiguous"),
        (lambda: TEXT[:, :1], TypeError, "cut a character"),
        (lambda: TEXT.slice_rows(1), TypeError, "cut a character"),
        (lambda: TEXT + 1, TypeError, "text"),
        (lambda: IDS.to_padded(0, mask=True), TypeError, "one array"),
        (lambda: IDS.to_padded(0, lenght=3), TypeError, "length"),
        (lambda: torch.median(IDS), TypeError, "with_values"),
        (lambda: IDS.to(torch.uint8) + 300, ValueError, "300"),
        (lambda: -IDS.to(torch.uint64), TypeError, r"rows.to\(torch.int64\)"),
        (lambda: (IDS != OTHER) * IDS, TypeError, r"torch.ne\(a, b\)"),
        (lambda: (IDS > 5) & (IDS == OTHER), TypeError, "one bool"),
        (lambda: operator.setitem(IDS, IDS > 5, 0), TypeError, "torch.where"),
        (lambda: IDS.cat([OTHER]), TypeError, r"Ragged.cat\(\[a, b\]"),
        (lambda: OTHER[:, [2, 0, 1]], IndexError, r"rows\[torch.arange\(len\(rows\)\), positions"),
        (lambda: OTHER[:, [0, 2]], IndexError, "use a slice"),
        (lambda: Ragged.cat([IDS, [1, 2]], 1), TypeError, r"\*suffix"),
        (lambda: Ragged.cat([IDS, torch.tensor([1, 2])], 1), ValueError, r"\*suffix"),
        (lambda: Ragged.cat([IDS, IDS * 0.5], 1), TypeError, "but item 0 has .* and item 1 has"),
        (lambda: Ragged([torch.ones(2, 3)] * 2) * torch.ones(3), ValueError, "per feature"),
        (lambda: NestedBatch(x=IDS).reduce("sum"), TypeError, r"'x'.*Ragged\.reduce"),
        (lambda: IDS.with_values(torch.nn.ReLU()), ValueError, "got an object of type ReLU"),
    ],
)
def test_errors_name_the_row_or_the_fix(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_torch_cat_and_jagged_tensors():
    expected = [[5, 6, 7, 1, 2, 3], [4], [8, 5, 6]]
    assert torch.cat([IDS, OTHER], dim=1).tolist() == expected
    assert Ragged.cat([IDS.to_jagged(), OTHER], -1).tolist() == expected
    assert Ragged.cat([IDS, torch.tensor([[1, 2]])]).tolist() == [[5, 6, 7], [], [8], [1, 2]]


def test_narrow_integers_compare_by_value():
    tokens = Ragged([np.array([1, 65436], np.uint16)])
    assert (tokens != -100).tolist() == [[True, True]]
    assert (Ragged([torch.tensor([156], dtype=torch.uint8)]) == -100).tolist() == [[False]]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_unsigned_rows_do_not_wrap_round(dtype, convert):
    rows = Ragged.from_lengths(convert(np.array([5, 200, 8], dtype)), [2, 1])
    assert (rows * 0 - 100).tolist() == [[-100, -100], [-100]]
    assert (-rows).tolist() == (rows - rows - rows).tolist() == [[-5, -200], [-8]]
    assert (6 - rows).tolist() == [[1, -194], [-2]]
    assert type((-rows).values) is type(rows.values)
    assert (rows - convert(np.float32([0.5, 9]))).tolist() == [[4.5, 199.5], [-1]]
    if dtype != np.uint8:
        assert (rows * 50_000_000).values.max() == 10**10
        assert torch.where(rows > 6, rows, -100).tolist() == [[-100, 200], [8]]
    for call in (rows.to_padded, lambda fill: torch.full_like(rows, fill)):
        with pytest.raises(ValueError, match=r"dtype uint\d+ cannot .*x\.to\(torch\.int64\)"):
            call(-100)
    for wide in (rows.to(torch.int64), rows.to(np.int64), rows.to(dtype=np.dtype("i8"))):
        assert type(wide.values) is type(rows.values)
        assert wide.to_padded(-100).tolist() == [[5, 200], [8, -100]]
    assert torch.full_like(rows, -100, dtype=torch.int64) == rows.to(np.int64) * 0 - 100


def test_one_bool_raises_as_an_index_and_stays_a_value_elsewhere():
    with pytest.raises(TypeError, match=r"one bool.*torch\.eq"):
        IDS[IDS == IDS]
    assert IDS[torch.eq(IDS, IDS)] == IDS
    mask = IDS > 5
    assert operator.eq(mask, False) == ~mask == torch.where(mask, False, True)
    assert (mask & torch.tensor(True)) == mask


def test_values_are_a_view_only_of_rows_that_lie_back_to_back():
    rows = Ragged([[5, 6, 7], [8], [1, 2]])
    rows[:, :2].values[:] = 0
    rows[1:].values[:] = 9
    assert rows.tolist() == [[5, 6, 7], [9], [9, 9]]


def test_text():
    assert (TEXT == "code").tolist() == [True, False, False, False]
    assert (TEXT[::-1] != "").tolist() == [True, False, True, True]
    assert Ragged.cat([TEXT, "é", TEXT], 1).tolist()[1] == "néé" + "né"
    assert TEXT.with_values(TEXT.values.copy()) == TEXT
    assert TEXT.with_values(TEXT.values.astype(np.int64)).tolist()[1] == [110, 195, 169]
    assert Ragged.from_lengths(TEXT.values, TEXT.lengths, text=True) == TEXT
    assert (TEXT.dtype, TEXT.device) == (np.uint8, torch.device("cpu"))


def test_a_write_at_a_comparison_of_text_reaches_only_those_rows():
    batch = NestedBatch(src=TEXT, x=torch.zeros(4))
    batch.at[batch["src"] != "code"]["x"] = 9
    assert batch["x"].tolist() == [0, 9, 9, 9]
    with pytest.raises(TypeError, match="one bool"):
        batch.at[batch["src"] != Ragged(["code"] * 4)]["x"] = 1


def test_two_ragged_still_compare_to_one_bool():
    assert (Ragged(IDS.tolist()) == IDS) is True
    assert (IDS != OTHER) is True
    assert bool(IDS) and not Ragged([])


def test_an_ellipsis_reaches_into_the_rows():
    rows = Ragged([[5, 6, 7], [8]])
    assert rows[..., -1].tolist() == [7, 8]
    assert rows[..., 1:].tolist() == [[6, 7], []]
    assert rows[..., :] == rows[...] == rows
    assert rows[0, ...].tolist() == [5, 6, 7]
    assert rows[0, ..., -1] == 7
    assert NestedBatch(x=rows).reshape(1, 2)["x"][..., -1].tolist() == [[7, 8]]
    vectors = Ragged([torch.eye(2)])
    assert vectors[..., -1, :].tolist() == [[0, 1]]
    with pytest.raises(IndexError, match="with_values"):
        vectors[..., -1]
    assert vectors.with_values(vectors.values[:, -1]).tolist() == [[0, 1]]


def test_dir_lists_only_names_that_exist():
    assert "reduce" in dir(Ragged)
    assert [name for name in dir(Ragged) if not hasattr(Ragged, name)] == []


def test_an_index_on_a_batch_does_not_reach_into_rows():
    with pytest.raises(IndexError):
        NestedBatch(ids=IDS)[:, 0]


def test_index_arrays_pair_up_as_a_tensors_do():
    assert OTHER[[0, 2], [2, 0]].tolist() == [3, 5]
    assert OTHER[torch.arange(3), OTHER.lengths - 1].tolist() == [3, 4, 6]
    assert OTHER[:, [0, -1]].tolist() == [[1, 3], [4, 4], [5, 6]]
    assert OTHER[0, 1:].tolist() == [2, 3]


def test_to_and_to_padded():
    assert IDS.to(torch.float16).dtype == torch.float16
    assert IDS.to("cpu") is IDS
    assert Ragged([np.arange(2)]).to(torch.float32).dtype == np.float32
    assert IDS.to_padded(Pad(9, multiple_of=2)).tolist()[2] == [8, 9, 9, 9]
    assert (IDS > 5).to_padded(value=True).tolist()[1] == [True] * 3


def test_sliced_rows_live_in_a_batch(tmp_path):
    batch = NestedBatch(ids=OTHER[:, 1:], flags=OTHER > 2)
    batch.save(tmp_path / "b.safetensors")
    loaded = NestedBatch.load(tmp_path / "b.safetensors", mmap=True)
    assert loaded["ids"][:, -1:].tolist() == [[3], [], [6]]
    batch.append({"ids": [9], "flags": [True]})
    assert batch["ids"].tolist() == [[2, 3], [], [6], [9]]
    assert OTHER.tolist() == [[1, 2, 3], [4], [5, 6]]


@pytest.mark.parametrize(
    "fn",
    [
        torch.exp,
        torch.nn.functional.logsigmoid,
        torch.nn.functional.relu,
        torch.special.expit,
        lambda x: torch.minimum(x, -x),
        lambda x: torch.max(x, torch.min(-x, x * 2)),
        lambda x: torch.pow(2, x),
        lambda x: torch.add(x, x, alpha=2),
        lambda x: torch.clamp(input=x, max=0.5),
        lambda x: torch.lerp(x, x * 2, 0.5),
        lambda x: x.clamp(-0.5, 1),
        lambda x: x.detach() * x,
    ],
)
def test_elementwise_functions(fn):
    values = torch.linspace(-2, 2, 6, requires_grad=True)
    rows = Ragged.from_lengths(values, [2, 0, 1, 3])[[3, 1, 0]]
    result, expected = fn(rows), fn(values[[3, 4, 5, 0, 1]])
    assert result.lengths.tolist() == [3, 0, 2] and torch.equal(result.values, expected)
    assert torch.equal(
        *[torch.autograd.grad(x.sum(), values)[0] for x in (result.values, expected)]
    )


def test_elementwise_functions_follow_the_operators_rules():
    rows = Ragged([np.array([1, 5], np.uint8), np.array([9], np.uint8)])
    assert type(rows.clamp(2).values) is np.ndarray
    assert rows.clamp(2, torch.tensor([3, 8])).tolist() == [[2, 3], [8]]  # a limit for each row
    assert torch.sub(rows, 2).tolist() == [[-1, 3], [7]]
    with pytest.raises(ValueError, match="same lengths"):
        torch.maximum(rows, rows[[1, 0]])
    with pytest.raises(TypeError, match="inplace="):
        torch.nn.functional.relu(rows, inplace=True)
