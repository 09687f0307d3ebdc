import enum
from collections import OrderedDict, UserList

import numpy as np
import pytest
import torch
from hypothesis import given

from tdict import Const, NestedBatch

from ..support.oracle import Box, Pair, assert_rows, everything, make, numbers, recipes, shapes


@given(recipes(), shapes())
def test_holds_what_it_was_given(recipe, shape):
    ids = numbers(*shape)
    assert_rows(make(recipe, ids), recipe, ids)


def test_arrays_and_lists_are_stored_as_given():
    values = {
        "tensor": torch.zeros(2),
        "parameter": torch.nn.Parameter(torch.zeros(2)),
        "array": np.zeros(2),
        "list": [1, 2],
        "user_list": UserList("ab"),
    }
    batch = NestedBatch(values)
    assert all(batch[key] is value for key, value in values.items())
    assert batch[1]["user_list"] == "b"


@pytest.mark.parametrize(
    ("data", "size"),
    [
        ({"a": torch.zeros(4, 2), "b": {"c": np.zeros((4, 2))}, "d": list("abcd")}, (4,)),
        ({"a": torch.zeros(4), "s": "x", "n": None, "c": Const([1]), "o": len, "e": {}}, (4,)),
        ({"a": (torch.zeros(4), Box(np.zeros(4), "x"))}, (4,)),
        ({"a": NestedBatch(x=torch.zeros(4, 2), batch_size=(4, 2))}, (4,)),
        ({"a": torch.zeros(4), "b": NestedBatch(), "size": torch.Size([3])}, (4,)),
        ({"a": torch.zeros(0)}, (0,)),
        ({"a": torch.zeros(4), "b": torch.zeros(2)}, ()),
        ({"a": torch.zeros(4), "b": 1.0}, ()),
        ({"a": torch.zeros(4), "b": np.float32(1)}, ()),
        ({"a": torch.zeros(4), "b": torch.zeros(())}, ()),
        ({"a": torch.zeros(4), "b": NestedBatch(x=torch.zeros(4), batch_size=())}, ()),
        ({}, ()),
    ],
)
def test_inference(data, size):
    assert NestedBatch(data).batch_size == size


def test_forms_of_input():
    class Key(str, enum.Enum):
        A = "a"

    x = torch.zeros(2)
    expected = NestedBatch({"a": x, "b": {"c": x}})
    assert NestedBatch([("a", x), (("b", "c"), x)]) == expected
    assert NestedBatch(OrderedDict(a=x), b={"c": x}) == expected
    assert NestedBatch({Key.A: x, "b": {"c": x}}, np.int64(2)) == expected
    assert NestedBatch.from_dict({"a": x, "b": {"c": x}}, [2]) == expected
    assert NestedBatch(a=x, device="meta")["a"].is_meta
    assert NestedBatch(data=x, batch_size=torch.tensor([2]))["data"] is x


def test_from_a_batch_keeps_its_size_and_constants_but_not_its_levels():
    batch = everything(2, 3)
    again = NestedBatch(batch)
    assert again == batch
    again["a.b", "new"] = "x"
    assert ("a.b", "new") not in batch


@given(recipes(), shapes())
def test_to_dict_round_trip(recipe, shape):
    batch = make(recipe, numbers(*shape))
    flat = batch.flatten_keys("/")
    if "deeper" not in str(recipe):
        assert NestedBatch.from_dict(batch.to_dict(), shape) == batch
    assert flat.batch_size == shape


def test_to_dict_wraps_only_what_would_be_read_as_rows():
    batch = NestedBatch(x=torch.zeros(2), s="a", n=None, k=8, c=Const([1, 2]), batch_size=2)
    plain = batch.to_dict()
    assert [plain[key] for key in "snkc"] == ["a", None, Const(8), Const([1, 2])]
    assert NestedBatch(plain) == batch


def test_properties():
    batch = NestedBatch(
        x=torch.zeros(2, 3),
        y=np.zeros((2, 3, 2)),
        r=[[torch.zeros(1)] * 3 for _ in "ab"],
        batch_size=(2, 3),
    )
    assert (batch.shape, batch.ndim, batch.numel(), batch.nbytes) == ((2, 3), 2, 6, 24 + 96 + 24)
    assert batch.device == torch.device("cpu")
    assert NestedBatch(x=np.zeros(2)).device is None
    assert NestedBatch(x=torch.zeros(2), y=torch.zeros(2, device="meta")).device is None


def test_with_batch_size():
    batch = NestedBatch(x=torch.zeros(2, 3), sub={"names": [list("abc"), list("def")]})
    assert batch.with_batch_size((2, 3))[1, 0]["sub", "names"] == "d"
    assert batch.with_batch_size((2, 3)).with_batch_size(2) == batch
    assert batch.with_batch_size(()).with_batch_size(2) == batch
    assert batch.batch_size == (2,)
    with pytest.raises(ValueError, match=r"'x'.*\(2, 4\)"):
        batch.with_batch_size((2, 4))


def test_a_sample_that_was_taken_for_a_batch_can_be_put_right():
    samples = [NestedBatch(x=torch.zeros(3), name=name).with_batch_size(()) for name in "ab"]
    assert NestedBatch.stack(samples)["name"] == ["a", "b"]


def test_a_nested_batch_takes_on_its_parents_dimensions():
    inner = NestedBatch(x=torch.zeros(2, 3))
    assert NestedBatch(inner=inner, batch_size=(2, 3))["inner"].batch_size == (2, 3)
    assert inner.batch_size == (2,)


def test_structures_keep_their_type():
    batch = NestedBatch(p=Pair(torch.arange(2), ["a", "b"]), top=torch.eye(2).topk(1))
    assert batch[1]["p"] == Pair(1, "b")
    assert type(batch[1]["p"]) is Pair
    assert batch[1]["top"].indices == 1


def test_assigning_to_a_dataclass_instance_is_seen_and_checked():
    batch = NestedBatch(box=Box(torch.zeros(2), torch.zeros(2)))
    batch["box"].low = torch.arange(2)
    assert batch[1]["box"].low == 1
    batch["box"].low = torch.arange(3)
    with pytest.raises(ValueError, match="low"):
        batch[1]


@pytest.mark.parametrize(
    ("data", "size", "error", "text"),
    [
        ({"a": {"b": torch.zeros(3)}}, 4, ValueError, r"'a\.b'.*\(4,\).*\(3,\).*Const"),
        ({"a.b": {"c": [1]}}, 4, ValueError, r"\('a\.b', 'c'\).*list of 4.*list of 1.*Const"),
        ({"a": [[1, 2], [3]]}, (2, 2), ValueError, "list of 2 at depth 2"),
        ({"a": (torch.zeros(4), torch.zeros(()))}, 4, ValueError, r"'a\.1'"),
        ({"a": NestedBatch(x=torch.zeros(3))}, 4, ValueError, r"'a'.*\(4,\).*\(3,\)"),
        ({"a": {0: 1}}, None, TypeError, "'a'.*string.*int 0"),
        ({"a": 1, ("a", "b"): 2}, None, ValueError, r"'a\.b' collides"),
        ({"a": np.ones((1, 1)).view(np.matrix)}, 1, TypeError, "'a'.*np.asarray"),
        ({}, -1, ValueError, "negative"),
        ({}, 1.5, TypeError, "int or a sequence"),
        (3, None, TypeError, "mapping or an iterable"),
    ],
)
def test_bad_input(data, size, error, text):
    with pytest.raises(error, match=text):
        NestedBatch(data, size)


def test_misaligned_rows_raise_at_the_first_row_operation():
    batch = NestedBatch(a=torch.arange(4), sub={"b": torch.arange(2)})
    uses = [
        lambda: batch[0],
        batch.unbind,
        lambda: len(batch.rows),
        lambda: NestedBatch.cat([batch]),
    ]
    for use in uses:
        with pytest.raises(
            ValueError, match=r"4 rows in 'a'.*2 rows in 'sub\.b'.*batch_size=.*Const"
        ):
            use()
    with pytest.raises(IndexError):
        batch[0]
    with pytest.raises(ValueError, match=r"1 row in 'a'; 2 rows in 'b'.* in Const$"):
        NestedBatch(a=torch.ones(1), b=torch.ones(2))[0]
    with pytest.raises(ValueError, match=r"no rows in 'b'.*constants=.column"):
        NestedBatch.cat([{"a": torch.ones(2), "b": 1.0}])


def test_cycles_and_depth():
    def nested(levels):
        data = {"x": torch.zeros(1)}
        for _ in range(levels - 1):
            data = {"d": data}
        return data

    deepest = NestedBatch(nested(100))
    assert NestedBatch.stack(deepest.clone().unbind()) == deepest
    cycle = {}
    cycle["a"] = cycle["b"] = cycle
    for data in (cycle, nested(101), {"d": deepest}):
        with pytest.raises(ValueError, match="100 levels deep, or contains itself"):
            NestedBatch(data)
    with pytest.raises(ValueError, match="contains itself"):
        NestedBatch.stack([cycle])
    batch = NestedBatch(a={})
    for path in ("self", ("a", "self")):
        with pytest.raises(ValueError, match="contains itself"):
            batch[path] = batch
    assert batch.to_dict() == {"a": {}}
