import copy
import dataclasses
import pickle
from collections.abc import Callable, Sequence
from dataclasses import InitVar, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Optional

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from tdict import Const, NestedBatch, Spec

from ..support.oracle import Box, Pair
from ..support.typed_classes import Info, Step, step

KEEP_THE_CLASS = {
    "int": lambda s: s[0],
    "slice": lambda s: s[1:],
    "list": lambda s: s[[0]],
    "tuple": lambda s: s[None, ::-1],
    "rows": lambda s: s.rows[0],
    "stack": lambda s: Step.stack(s.rows),
    "plain stack": lambda s: NestedBatch.stack([s, s]),
    "torch.stack": lambda s: torch.stack([s, s]),
    "stack of dicts": lambda s: Step.stack([row.numpy().to_dict() for row in s.rows]),
    "collate": lambda s: Step.collate([row.to_dict() for row in s.rows]),
    "cat": lambda s: NestedBatch.cat([s, s]),
    "unbind": lambda s: s.unbind()[0],
    "split": lambda s: s.chunk(2)[0],
    "clone": lambda s: s.clone(),
    "copy": lambda s: s.copy(),
    "deepcopy": copy.deepcopy,
    "apply": lambda s: s.apply(lambda x: x.long()),
    "to": lambda s: s.to("meta", torch.float16),
    "numpy": lambda s: s.numpy(),
    "pack": lambda s: s.pack(),
    "pickle": lambda s: pickle.loads(pickle.dumps(s)),
    "reshape": lambda s: s.reshape(2, 2),
    "arithmetic": lambda s: s * 2 + s,
    "where": lambda s: s.where(s.reward > 0, s[0].to_dict()),
    "reduce": lambda s: s.reduce("mean"),
    "with_rows": lambda s: s.with_rows(0, {"reward": 1.0}),
    "new_zeros": lambda s: s.new_zeros(2).resize_(3),
    "sample_rows": lambda s: s.sample_rows(2),
    "minibatches": lambda s: next(s.minibatches(2, shuffle=True)),
    "pad_stack": lambda s: NestedBatch.pad_stack([s, s[:1]], mask_key=None),
    "rebuild": lambda s: Step(dict(s.to(torch.float16))),
    "from_dict": lambda s: Step.from_dict(s.to_dict()),
    "replace": lambda s: dataclasses.replace(s, reward=s.reward + 1),
}


@pytest.mark.parametrize("op", KEEP_THE_CLASS.values(), ids=KEEP_THE_CLASS)
def test_operations_that_keep_the_keys_keep_the_class(op):
    result = op(step(4))
    assert (type(result), type(result.info)) == (Step, Info)


def test_operations_that_change_keys_give_a_plain_batch():
    s = step(2)
    results = [
        s.select("info"),
        s.exclude("obs"),
        s.rename({"obs": "o"}),
        NestedBatch.pad_stack([s]),
    ]
    results.append(NestedBatch.collate(s.rows, pad=0, mask=True))
    assert [(type(r), type(r["info"])) for r in results] == [(NestedBatch, Info)] * 5
    assert type(s.flatten_keys()) is type(s.exclude(("info", "cost"))["info"]) is NestedBatch
    with pytest.raises(TypeError, match="Step has no field 'obs_mask'"):
        Step.collate(s.rows, pad=0, mask=True)


def test_a_mask_without_a_field_gets_advice_that_works():
    class Text(NestedBatch):
        ids: Tensor

    class Masked(Text):
        ids_mask: Tensor

    samples = [{"ids": torch.ones(2)}, {"ids": torch.ones(1)}]
    with pytest.raises(TypeError, match=r"declare `ids_mask: Tensor`, or call NestedBatch's"):
        Text.collate(samples, pad=0, mask=True)
    with pytest.raises(TypeError, match="declare `valid: Tensor`"):
        Text.pad_stack([NestedBatch(sample) for sample in samples], mask_key="valid")
    for cls in (Masked, NestedBatch):
        assert cls.collate(samples, pad=0, mask=True)["ids_mask"].tolist() == [[1, 1], [1, 0]]
    typed_samples = [Text(**sample, batch_size=()) for sample in samples]
    assert Masked.collate(typed_samples, pad=0, mask=True).ids_mask.shape == (2, 2)


@pytest.mark.parametrize(
    "name", ["pandas.Series", "pandas.Categorical", "polars.Series", "pyarrow.ChunkedArray"]
)
def test_a_table_column_is_refused_as_an_annotation(name):
    library, attribute = name.split(".")
    column = getattr(pytest.importorskip(library), attribute)
    for hint in (column, column | None, Annotated[column, Spec()]):
        with pytest.raises(TypeError, match=r"Row\.x is declared.*np\.ndarray, or as list\[str\]"):
            type("Row", (NestedBatch,), {"__annotations__": {"x": hint}})


def test_table_columns_fit_the_form_that_they_read_back_as():
    pd = pytest.importorskip("pandas")

    class Row(NestedBatch):
        number: np.ndarray
        text: list[str]
        history: list[pd.Series]
        weights: Annotated[pd.Series, Const]

    series = pd.Series([1.0, 2.0])
    row = Row(number=series, text=pd.Series(["a", "b"]), history=[series] * 2, weights=series)
    assert (row.number.tolist(), row.text) == ([1, 2], ["a", "b"])
    assert type(row.history[0]) is type(row.weights) is pd.Series


def test_specs_make_inference_exact():
    assert [step(*shape).batch_size for shape in [(), (4,), (3, 4)]] == [(), (4,), (3, 4)]

    assert Step(NestedBatch(step(3, 2).to_dict())).batch_size == (3, 2)

    class Outer(NestedBatch):
        info: Info
        x: Tensor
        gamma: float = 0.99

    class Loose(NestedBatch):
        x: Tensor
        gamma: float = 0.99
        tags: list[str] = field(default_factory=list)

    assert Outer.from_dict(
        {"info": {"cost": torch.ones(2, 3)}, "x": torch.ones(2, 3)}
    ).batch_size == (2, 3)
    assert Outer(info=Info(cost=torch.ones(2, 3)), x=torch.ones(2)).batch_size == (2,)
    loose = Loose(x=torch.ones(5))
    assert (loose.batch_size, loose[0].gamma, loose[0].tags) == ((5,), 0.99, [])
    assert Loose(dict(loose)) == dataclasses.replace(loose) == loose


def test_is_a_dataclass():
    s = Step(obs=torch.ones(2, 3, 4), reward=torch.ones(2, 3), batch_size=[2, 3])
    assert [(f.name, f.default) for f in dataclasses.fields(s)][1:] == [
        ("reward", dataclasses.MISSING),
        ("info", None),
    ]
    assert dataclasses.replace(s).batch_size == (2, 3)
    assert s.info is None
    assert list(s) == ["obs", "reward", "info"]


def test_inheritance_methods_and_a_redundant_decorator():
    @dataclasses.dataclass
    class Base(NestedBatch):
        limit: ClassVar[int] = 3
        scale: float = 2.0
        x: Tensor

        def scaled(self):
            return self.x * self.scale

        @property
        def first(self):
            return self.x[0]

        @first.setter
        def first(self, value):
            self.x[0] = value

        @cached_property
        def total(self):
            return self.x.sum()

    class Child(Base):
        scale: float
        x: Annotated[Tensor, Spec()]
        y: Tensor | None = field(default_factory=lambda: None)

    assert Base(x=torch.ones(2), batch_size=2) == Base(x=torch.ones(2))
    assert "Base(batch_size=[2])" in repr(Base(x=torch.ones(2)))
    child = Child(x=torch.ones(2))
    child.first = 5
    assert (child.scaled().tolist(), child.total, child.limit) == ([10, 2], 6, 3)
    assert list(child) == ["scale", "x", "y"]
    with pytest.raises(TypeError, match="missing the field 'x'"):
        Child()


def test_dataclass_options():
    def define(**options):
        cls = type("Mine", (NestedBatch,), {"__annotations__": {"x": Tensor}})
        return dataclasses.dataclass(**options)(cls)

    with pytest.raises(TypeError, match="Remove slots=True"):
        define(slots=True)
    with pytest.raises(TypeError, match="Remove frozen=True"):
        define(frozen=True)(x=torch.ones(2))
    assert define()(x=torch.ones(2)).batch_size == (2,)


def test_a_subclass_without_fields_takes_any_keys():
    class Mine(NestedBatch):
        def hello(self):
            return list(self)

    assert Mine.stack([{"a": 1}])[0].hello() == ["a"]


def test_post_init_runs_only_for_keywords_and_from_dict():
    calls = []

    class Scaled(NestedBatch):
        x: Tensor
        factor: InitVar[int] = 2
        y: Tensor = field(init=False)

        def __post_init__(self, factor):
            calls.append(factor)
            self.y = self.x * factor

    batch = Scaled(x=torch.ones(2), factor=3)
    Scaled.from_dict({"x": torch.ones(2)})
    derived = [
        Scaled(dict(batch)),
        batch[:],
        batch.clone(),
        Scaled.stack(r.to_dict() for r in batch.rows),
    ]
    assert calls == [3, 2]
    assert all(each.y.tolist() == [3, 3] for each in derived)


ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (
            Tensor,
            [ONES, torch.nn.Parameter(ONES), Const(torch.ones(5))],
            [ONES.numpy(), [1, 2], None],
        ),
        (Optional[Tensor], [None, ONES, [None, ONES]], ["a", [1, 2]]),  # noqa: UP045
        (Tensor | np.ndarray, [ONES, ONES.numpy()], [1.0]),
        (NDArray[np.float32], [np.ones(2, "f4")], [np.ones(2), ONES]),
        (NDArray[np.floating[Any]], [np.ones(2, "f2")], [np.ones(2, int)]),
        (
            Annotated[np.ndarray, Spec(None, dtype=torch.int8)],
            [np.ones((2, 5), "i1")],
            [np.ones(2, "i1")],
        ),
        (Annotated[Tensor, "note", Spec(dtype=int)], [ONES.int()], [ONES, ONES.bool()]),
        (Annotated[Tensor | None, Spec(3)], [None, torch.ones(2, 3)], [ONES]),
        (str, ["a", ["a", "b"], np.array(["a", "b"])], [1, ["a", 1], ONES]),
        (float, [1.0, 1, ONES, np.ones(2), [1.0, 2]], ["a", torch.ones(2, 3)]),
        (int, [1, ONES.long()], [1.5, ONES]),
        (list[str], [["a", "b"], [["a"], []], Const(["a"])], ["a", [1, 2]]),
        (list[int], [[1, 2], torch.ones(2, 5).long()], [["a", "b"], ONES]),
        (list[Tensor], [[ONES, ONES[:1]]], [[1, 2]]),
        (Sequence[Tensor], [[ONES, ONES], (ONES,)], [(1,)]),
        (tuple[Tensor, Tensor], [(ONES, ONES)], [(ONES,), (ONES, "a"), ONES]),
        (tuple[Tensor, ...], [(), (ONES,) * 3], [("a",)]),
        (dict[str, Tensor], [{"a": ONES}, [{}, {}]], [{"a": "b"}, ONES]),
        (NestedBatch, [{"a": 1}, step(2)], [ONES]),
        (Info, [{"cost": ONES}], [{"costs": ONES}, step(2), ONES]),
        (Pair, [Pair(ONES, 1)], [(ONES, 1)]),
        (Box, [Box(ONES, 1)], [Pair(ONES, 1)]),
        (Literal["a", "b"], ["a", ["a", "b"]], ["c"]),
        (Float[Tensor, "..."], [ONES], [ONES.long(), ONES.numpy()]),
        (Float[Tensor, "batch 3"], [torch.ones(2, 3)], [torch.ones(2, 4)]),
        (Int[np.ndarray, "3"], [np.ones((2, 3), int)], [np.ones((2, 4), int)]),
        (Callable[[], None], [print], [1]),
        (Any, [ONES, "a", None], [torch.ones(3)]),
    ],
    ids=lambda value: str(value)[:40] if not isinstance(value, list) else "",
)
def test_annotations(hint, good, bad):
    cls = type("Sample", (NestedBatch,), {"__annotations__": {"x": hint}})
    for value in good:
        batch = cls(x=value, batch_size=2)
        if not isinstance(value, Const):
            assert dataclasses.replace(batch[1]) == batch[1]
    before = batch.copy()
    for value in bad:
        with pytest.raises((TypeError, ValueError), match="x"):
            cls(x=value, batch_size=2)
        with pytest.raises((TypeError, ValueError), match="x"):
            batch.x = value
    assert batch == before


def test_joins_give_each_field_its_declared_form():
    class Sample(NestedBatch):
        image: NDArray[np.uint8]
        boxes: list[Tensor]
        label: int
        name: str

    samples = [
        {"image": np.zeros(2, "u1"), "boxes": torch.zeros(1, 4), "label": 1, "name": "a"}
    ] * 2
    for batch in (Sample.collate(samples), Sample.stack(samples)):
        assert [type(value) for value in batch.values()] == [np.ndarray, list, Tensor, list]


def test_errors_name_the_class_the_field_the_declaration_and_the_value():
    s = step(2)
    declared = r"Step\.obs is declared as .*Spec\(4, dtype=torch\.float32\)"
    with pytest.raises(ValueError, match=declared + r".*shape \(2, 3\)"):
        s.obs = torch.ones(2, 3)
    with pytest.raises(ValueError, match=declared + r".*shape \(3, 4\)"):
        s.obs = torch.ones(3, 4)
    with pytest.raises(TypeError, match=declared + r".*torch\.float64"):
        s.update(reward=torch.zeros(2), obs=torch.ones(2, 4).double())
    with pytest.raises(TypeError, match=r"'info'.*Info\.cost"):
        s["info", "cost"] = torch.ones(2).long()
    with pytest.raises(ValueError, match=r"Step\.reward.*\(2,\).*\(3,\)"):
        Step(obs=s.obs, reward=torch.ones(3))
    with pytest.raises(ValueError, match=declared):
        Step({"obs": torch.ones(2, 3), "reward": s.reward})
    hint = "Step has no field 'rewrd'. Did you mean 'reward'"
    with pytest.raises(AttributeError, match=hint):
        s.rewrd = s.reward
    with pytest.raises(KeyError, match=hint):
        s["rewrd"] = s.reward
    with pytest.raises(TypeError, match=hint):
        Step(obs=s.obs, rewrd=s.reward)
    assert s.reward.all()


def test_named_dimensions_must_agree():
    class Text(NestedBatch):
        ids: Annotated[Tensor, Spec("length", dtype=int)]
        mask: Annotated[Tensor, Spec("length", dtype=bool)]

    text = Text.zeros(2, length=3)
    with pytest.raises(ValueError, match=r"Text\.mask.*'ids' makes 'length' 3"):
        Text(ids=text.ids, mask=text.mask[:, :2])
    with pytest.raises(ValueError, match="'mask' makes 'length' 3"):
        text.ids = text.ids[:, :2]
    text.update(ids=text.ids[:, :2], mask=text.mask[:, :2])
    with pytest.raises(ValueError, match=r"Text\.ids.*named sizes"):
        Text.zeros(2)


def test_rows_that_are_all_empty_lists_get_advice_that_works():
    class Targets(NestedBatch):
        boxes: Annotated[Tensor, Spec("n", 4)]

    with pytest.raises(ValueError, match=r"Targets\.boxes.*give torch\.zeros\(0, 4\)"):
        Targets.collate([{"boxes": []}] * 2, pad={"boxes": 0.0})
    samples = [{"boxes": torch.zeros(0, 4)}] * 2
    assert Targets.collate(samples, pad={"boxes": 0.0}).boxes.shape == (2, 0, 4)


def test_zeros():
    class Slot(NestedBatch):
        obs: Annotated[Tensor, Spec(4, dtype=torch.uint8)]
        array: Annotated[NDArray[np.float64], Spec(1)]
        done: bool
        name: str
        info: Info
        extra: Info | None = None

    slots = Slot.zeros((2, 3), device="meta")
    assert (slots.obs.shape, slots.obs.dtype, slots.done.dtype) == (
        (2, 3, 4),
        torch.uint8,
        torch.bool,
    )
    assert (slots.array.dtype, slots.info.cost.is_meta) == (np.float64, True)
    assert (slots.name, slots.extra) == ([[None] * 3] * 2, None)


def test_only_a_field_with_a_default_can_be_removed():
    s = step(2)
    for remove in (s.pop, s.__delitem__, s.__delattr__):
        with pytest.raises(TypeError, match=r"Step\.reward.*exclude\('reward'\).*default None"):
            remove("reward")
    assert list(s.exclude("reward")) == ["obs", "info"]
    assert type(s.pop("info")) is Info
    assert (list(s[0]), s.info) == (["obs", "reward"], None)


@pytest.mark.parametrize("name", ["values", "keys", "batch_size", "shape", "_hidden"])
def test_a_field_cannot_hide_a_method(name):
    with pytest.raises(TypeError, match=rf"Bad\.{name}.*Rename"):
        type("Bad", (NestedBatch,), {"__annotations__": {name: Tensor}})


def test_a_bad_spec():
    with pytest.raises(TypeError, match="one by one"):
        Spec((3, 4))


def test_equal_arguments_give_the_same_batch_size():
    class Clip(NestedBatch):
        wav: torch.Tensor
        rate: int = 16000
        band: tuple[float, float] = (0.5, 8000.0)

    wav = torch.ones(2)
    for equal in (
        {"rate": int("16000")},
        {"rate": np.int64(16000)},
        {"band": (0.5, 2 * wav.sum().item() * 2000)},
    ):
        assert Clip(wav=wav, **equal).batch_size == Clip(wav=wav, rate=16000).batch_size == (2,)


def test_zeros_gives_a_number_field_the_dimensions_of_its_spec():
    class Point(NestedBatch):
        pos: Annotated[float, Spec("d")]

    assert Point.zeros(2, d=3).pos.shape == (2, 3)
