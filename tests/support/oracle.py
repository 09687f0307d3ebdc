"""The row-number oracle.

A recipe describes a tree of values, each of which is a function of its row's number. Put a tensor
of row numbers through an operation, and the recipe says what the batch must hold afterwards.
"""

import dataclasses
from collections import namedtuple

import numpy as np
import torch
import torch.distributions as D
from hypothesis import strategies as st

from tdict import Const, NestedBatch, Ragged

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    low: object
    high: object


class Span:
    """A class of the user's own, which only `register_type` opens."""

    def __init__(self, start, name):
        self.parts = start, name


NestedBatch.register_type(
    Span, lambda span: dict(zip("ab", span.parts, strict=True)), lambda m: Span(*m.values())
)


def _nested(ids, cell):
    return cell(ids) if isinstance(ids, int) else [_nested(row, cell) for row in ids]


def _column(cell):
    return lambda ids: _nested(ids.tolist(), cell)


def _array(cell, dtype):
    def make(ids):
        array = np.empty(ids.numel(), dtype)
        for i, number in enumerate(ids.reshape(-1).tolist()):
            array[i] = cell(number)
        return array.reshape(tuple(ids.shape))

    return make


def _wide(ids):
    return torch.stack([ids, ids + 1000], -1)


def _read_only(ids):
    array = _wide(ids).numpy()
    array.flags.writeable = False
    return array


ARRAYS = {
    "int64": lambda ids: ids.clone(),
    "float32": lambda ids: _wide(ids).float(),
    "bfloat16": lambda ids: (ids % 200).to(torch.bfloat16),
    "bool": lambda ids: ids % 2 == 0,
    "uint16": lambda ids: ids.to(torch.uint16, copy=True),
    "strided": lambda ids: torch.stack([ids, ids + 7]).movedim(0, -1),
    "empty": lambda ids: torch.zeros(*ids.shape, 0),
    "ndarray": lambda ids: ids.numpy().astype(np.float64),
    "reversed": lambda ids: _wide(ids).numpy()[..., ::-1],
    "big_endian": lambda ids: _wide(ids).numpy().astype(">i4"),
    "read_only": _read_only,
    "text": _array(lambda n: f"t{n}", "U6"),
    "dates": _array(lambda n: np.datetime64(n, "D"), "M8[D]"),
    "objects": _array(lambda n: {"n": n}, object),
}
COLUMNS = {
    "names": _column(lambda n: f"n{n}"),
    "numbers": _column(lambda n: n),
    "nones": _column(lambda n: None if n % 2 else n),
    "words": _column(lambda n: ["w"] * (n % 3)),
    "infos": _column(lambda n: {"n": n, "pair": (n, [n])}),
    "ragged": _column(lambda n: torch.full((n % 3,), float(n))),
}


def _ragged(row, join=Ragged):
    """Rows have 0 to 2 elements. `join` makes the entry from a list of them."""

    def make(ids):
        flat = join([row(n) for n in [0, *ids.reshape(-1).tolist()]])  # 0 settles the dtype
        return NestedBatch(x=flat)[1:].reshape(ids.shape)["x"]

    return row, make


def _steps(n):
    return torch.arange(n, n + n % 3)


def _jagged(rows):
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


# A row write cannot change their lengths, so they are not in WRITABLE or EVERYTHING.
RAGGED = {
    "ragged ids": _ragged(_steps),
    "ragged uint16": _ragged(lambda n: _steps(n).to(torch.uint16)),
    "ragged vectors": _ragged(lambda n: _wide(_steps(n)).float()),
    "ragged ndarrays": _ragged(lambda n: _wide(_steps(n)).numpy()),
    "ragged text": _ragged(lambda n: chr(0x100 + n) * (n % 3)),
    "jagged": _ragged(lambda n: _steps(n).float(), _jagged),
    "jagged last": _ragged(
        lambda n: _wide(_steps(n)).T.float(),
        lambda rows: _jagged([row.T for row in rows]).transpose(1, 2),
    ),
}


def _positive(ids):
    return _wide(ids).float() + 1


# Each gives the class and its arguments.
DISTRIBUTIONS = {
    "normal": lambda ids: (D.Normal, {"loc": ids.float(), "scale": ids.float() + 1}),
    "categorical": lambda ids: (
        D.Categorical,
        {"logits": _wide(ids % 7) * torch.tensor([1.0, 0.0])},
    ),
    "bernoulli": lambda ids: (D.Bernoulli, {"probs": 1 / (ids + 2)}),
    "beta": lambda ids: (D.Beta, {"concentration1": ids + 1.0, "concentration0": ids + 2.0}),
    "multivariate": lambda ids: (
        D.MultivariateNormal,
        {"loc": _positive(ids), "scale_tril": _positive(ids).diag_embed()},
    ),
    "independent": lambda ids: (
        D.Independent,
        {
            "base_distribution": D.Normal(_positive(ids), _positive(ids)),
            "reinterpreted_batch_ndims": 1,
        },
    ),
}


def distribution(name, ids):
    cls, arguments = DISTRIBUTIONS[name](ids)
    return cls(**arguments)


CONSTANTS = {"label": "same", "nothing": None, "classes": ["cat", "dog"], "rate": 8}
LEAVES = [*ARRAYS, *COLUMNS, *CONSTANTS]
WRITABLE = [name for name in LEAVES if name != "read_only"]

EVERYTHING = {
    **{name: name for name in WRITABLE},
    "a.b": {"": "float32", "deep": {"names": "names"}, "hollow": {}},
    "tuple": ("tuple", "int64", "names"),
    "pair": ("pair", "ndarray", {"x": "text"}),
    "box": ("box", "float32", "label"),
    "agents": ("deeper", {"hp": "int64", "who": "names"}),
}


def recipes(leaves=LEAVES):
    def levels(values):
        return st.dictionaries(st.sampled_from(["a", "b", "c", "d.e", ""]), values, max_size=4)

    def branches(values):
        structures = st.tuples(st.sampled_from(["tuple", "pair", "box"]), values, values)
        return levels(values) | structures | st.tuples(st.just("deeper"), levels(values))

    return levels(st.recursive(st.sampled_from(leaves), branches, max_leaves=5)) | st.just(
        {name: name for name in leaves}
    )


def shapes(min_dims=1, min_side=0):
    return st.lists(st.integers(min_side, 4), min_size=min_dims, max_size=3).map(tuple)


def numbers(*shape, start=0):
    return torch.arange(start, start + int(np.prod(shape))).reshape(shape)


def _deeper(ids):
    return torch.stack([2 * ids, 2 * ids + 1], -1)


_STRUCTURES = {"tuple": lambda *members: members, "pair": Pair, "box": Box, "span": Span}


def _value(recipe, ids):
    if isinstance(recipe, dict):
        return {key: _value(part, ids) for key, part in recipe.items()}
    if isinstance(recipe, tuple) and recipe[0] == "deeper":
        return make(recipe[1], _deeper(ids))
    if isinstance(recipe, tuple):
        return _STRUCTURES[recipe[0]](*[_value(part, ids) for part in recipe[1:]])
    if recipe in DISTRIBUTIONS:
        return distribution(recipe, ids)
    if recipe in CONSTANTS:
        return Const(CONSTANTS[recipe])
    return RAGGED[recipe][1](ids) if recipe in RAGGED else (ARRAYS | COLUMNS)[recipe](ids)


def make(recipe, ids):
    if not ids.ndim:
        return make(recipe, ids[None])[0]
    return NestedBatch(_value(recipe, ids), ids.shape)


def everything(*shape, start=0):
    return make(EVERYTHING, numbers(*shape, start=start))


def assert_same(got, expected):
    """Written without the library's own ==, which is under test too."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor | np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tolist() == expected.tolist()
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_same(got[key], expected[key])
    else:
        assert got == expected


def assert_rows(value, recipe, ids):
    """`value` holds exactly the rows numbered `ids`."""
    if isinstance(recipe, dict):
        assert isinstance(value, NestedBatch)
        assert type(value.batch_size) is torch.Size
        assert value.batch_size == ids.shape
        assert list(value) == list(recipe)
        for key, part in recipe.items():
            assert_rows(value[key], part, ids)
    elif isinstance(recipe, tuple) and recipe[0] == "deeper":
        assert_rows(value, recipe[1], _deeper(ids))
    elif isinstance(recipe, tuple):
        assert type(value).__name__.lower() == recipe[0]
        members = (value.low, value.high) if recipe[0] == "box" else getattr(value, "parts", value)
        for member, part in zip(members, recipe[1:], strict=True):
            assert_rows(member, part, ids)
    elif recipe in RAGGED:
        if ids.ndim:
            is_jagged = "jagged" in recipe and ids.ndim == 1
            assert value.is_nested if is_jagged else isinstance(value, Ragged)
            rows = value.unbind() if is_jagged and len(ids) else [] if is_jagged else value
            for row, number in zip(rows, ids, strict=True):
                assert_rows(row, recipe, number)
        else:
            assert_same(value, RAGGED[recipe][0](ids.item()))
    elif recipe in DISTRIBUTIONS:
        expected = distribution(recipe, ids)
        assert (type(value), value.batch_shape) == (type(expected), ids.shape)
        point = expected.sample()
        got = value.log_prob(point.to(value.entropy().device)).cpu()
        assert torch.allclose(got, expected.log_prob(point), atol=1e-5)
    elif recipe in CONSTANTS:
        assert_same(value, CONSTANTS[recipe])
    else:
        expected = (ARRAYS | COLUMNS)[recipe](ids)
        is_element = recipe in ("text", "dates", "objects") and not ids.ndim
        assert_same(value, expected[()] if is_element else expected)


@st.composite
def indices(draw, shape):
    """An index for a batch of this shape, and a function that applies it to row numbers."""
    length = draw(st.integers(0, 3))
    parts, flips, dim, has_ellipsis, has_mask = [], [], 0, False, False
    gathers = False
    while dim < len(shape) and (not parts or draw(st.booleans())):
        size = shape[dim]
        kinds = ["slice", "backwards", "none"] + ["ellipsis"] * (not has_ellipsis)
        kinds += ["int"] * bool(size) + ["rows"] * bool(size and not has_mask)
        kind = draw(st.sampled_from(kinds + ["mask"] * (not gathers)))
        bound = st.none() | st.integers(-5, 5)
        step = 1
        if kind == "int":
            form = draw(st.sampled_from([int, np.int32, torch.tensor]))
            number = draw(st.integers(-size, size - 1))
            parts.append((form(number), number))
        elif kind == "slice":
            parts.append(
                (slice(draw(bound), draw(bound), draw(st.none() | st.integers(1, 3))),) * 2
            )
        elif kind == "backwards":
            given = slice(draw(bound), draw(bound), draw(st.integers(-2, -1)))
            flips.append((dim, list(range(size)[given])))
            parts.append((given, slice(None)))
        elif kind == "rows":
            rows = draw(st.lists(st.integers(-size, size - 1), min_size=length, max_size=length))
            plain = torch.tensor(rows, dtype=torch.int64)
            forms = [rows, plain, plain.int(), plain.numpy().astype(np.int16), plain[:, None]]
            given = draw(st.sampled_from(forms))
            parts.append((given, plain[:, None] if given is forms[-1] else plain))
            gathers = True
        elif kind == "mask":
            step = draw(st.integers(1, len(shape) - dim))
            count = int(np.prod(shape[dim : dim + step]))
            flags = draw(st.lists(st.booleans(), min_size=count, max_size=count))
            mask = torch.tensor(flags, dtype=torch.bool).reshape(shape[dim : dim + step])
            forms = [mask, mask.numpy()] + [mask.tolist()] * bool(count)
            parts.append((draw(st.sampled_from(forms)), mask))
            gathers = has_mask = True
        elif kind == "none":
            parts.append((None, None))
            step = 0
        else:
            parts.append((..., ...))
            has_ellipsis, step = True, draw(st.integers(0, len(shape) - dim))
        dim += step
    if has_ellipsis:
        parts += [(slice(None), slice(None))] * (len(shape) - dim)

    def on_numbers(ids):
        for flipped, rows in flips:
            ids = ids.index_select(flipped, torch.tensor(rows, dtype=torch.int64))
        plain = []
        for _, part in parts:  # older torch miscounts a mask's dimensions next to an ellipsis
            is_mask = torch.is_tensor(part) and part.dtype == torch.bool
            plain += part.nonzero(as_tuple=True) if is_mask else [part]
        return ids[tuple(plain)]

    given = tuple(part for part, _ in parts)
    return (given[0] if len(given) == 1 and draw(st.booleans()) else given), on_numbers


def arrays_of(batch):
    return [value for _, value in batch.leaves() if isinstance(value, torch.Tensor | np.ndarray)]


def shares_memory(first, second):
    def as_bytes(array):
        if isinstance(array, np.ndarray):
            return array
        return array.detach().view(getattr(torch, f"int{8 * array.itemsize}")).numpy()

    return np.shares_memory(as_bytes(first), as_bytes(second))
