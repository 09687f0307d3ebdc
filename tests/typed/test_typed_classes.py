"""Generic classes, subclasses in fields, computed fields and forward references."""

import sys
from dataclasses import InitVar, field
from typing import Annotated, Generic, TypeVar

import pytest
import torch
from torch import Tensor

from tdict import NestedBatch, Spec
from tdict.data import ReplayBuffer, ShardedDataset, ShardWriter

T, U = TypeVar("T"), TypeVar("U")
ONES = torch.ones(2)


class Obs(NestedBatch):
    x: Annotated[Tensor, Spec()]


class Rich(Obs):
    y: Tensor


class Twin(Obs):
    y: Tensor


class Helpful(Obs):
    pass


class Other(NestedBatch):
    x: Tensor


class Step(NestedBatch, Generic[T]):
    obs: T


class Middle(Step[U], Generic[T, U]):
    extra: T | None = None


class Direct(Step[Obs]):
    pass


class Indirect(Middle[Tensor, "Obs"]):
    pass


@pytest.mark.parametrize("cls", [Direct, Indirect, type("Child", (Direct,), {})])
def test_type_arguments_are_substituted(cls):
    made = [cls(obs={"x": ONES}), cls.zeros(2), cls.collate([{"obs": {"x": 1.0}}] * 2)]
    assert [type(batch.obs) for batch in made] == [Obs] * 3
    for wrong in (Other(x=ONES), ONES):
        with pytest.raises(TypeError, match=r"\.obs is declared"):
            cls(obs=wrong)
    assert type(Step(obs=Other(x=ONES)).obs) is Other


def test_type_arguments_of_a_field_and_bounds():
    bounded = TypeVar("bounded", bound=Obs)

    class Outer(NestedBatch, Generic[bounded]):
        step: Step[Obs]
        last: bounded

    outer = Outer(step={"obs": {"x": ONES}}, last={"x": ONES})
    assert (type(outer.step.obs), type(outer.last)) == (Obs, Obs)
    with pytest.raises(TypeError, match=r"Outer\.step"):
        outer.step = Step(obs=ONES)


@pytest.mark.parametrize("obs", [Rich(x=ONES, y=ONES), Twin(x=ONES, y=ONES), Helpful(x=ONES)])
def test_a_subclass_in_a_field_is_loaded(obs, tmp_path):
    Direct(obs=obs).save(tmp_path / "file")
    loaded = Direct.load(tmp_path / "file")
    assert (type(loaded.obs), loaded.obs) == (type(obs), obs)


def test_a_subclass_that_the_file_does_not_name_is_found_by_its_fields(tmp_path):
    class Only(Obs):
        z: Tensor

    NestedBatch(obs={"x": ONES, "z": ONES}).save(tmp_path / "file")
    assert type(Direct.load(tmp_path / "file").obs) is Only
    with ShardWriter(tmp_path / "shards") as writer:
        writer.extend(Direct(obs=Only(x=ONES, z=ONES)))
        writer.extend({"obs": {"x": ONES, "z": ONES}})
    assert type(ShardedDataset(tmp_path / "shards", cls=Direct)[0].obs) is Only


def test_fields_that_fit_several_subclasses_are_refused():
    class Exact(Step[Rich]):
        pass

    samples = [{"obs": {"x": 1.0, "y": 1.0}}]
    with pytest.raises(TypeError, match=r"Rich or Twin\. Declare the field as one"):
        Direct.stack(samples)
    assert type(Exact.stack(samples).obs) is Rich


class Doubled(NestedBatch):
    x: Tensor
    y: Tensor = field(init=False)

    def __post_init__(self):
        self.y = self.x * 2


def test_a_computed_field_is_computed_whenever_the_data_lacks_it(tmp_path):
    plain = NestedBatch(x=ONES)
    plain.save(tmp_path / "file")
    with ShardWriter(tmp_path / "shards") as writer:
        writer.extend(plain)
    buffer = ReplayBuffer(2, ends=[])
    buffer.extend(Doubled(x=ONES))
    for batch in (
        Doubled.stack(plain.rows),
        Doubled.collate(plain.rows),
        Doubled.cat([plain]),
        Doubled(plain),
        Doubled.load(tmp_path / "file"),
        Doubled.stack(list(ShardedDataset(tmp_path / "shards", cls=Doubled))),
        buffer.to_batch(),
    ):
        assert batch.y.tolist() == [2, 2]
    assert Doubled.stack([{"x": 1.0, "y": 5.0}]).y.tolist() == [5]


def test_a_computed_field_from_a_table():
    pa = pytest.importorskip("pyarrow")
    assert Doubled.from_table(pa.table({"x": [1.0]})).y.tolist() == [2]


def test_a_computed_field_that_needs_an_argument_is_refused():
    class Scaled(Doubled):
        factor: InitVar[int]

        def __post_init__(self, factor):
            self.y = self.x * factor

    with pytest.raises(TypeError, match="missing the field 'factor'"):
        Scaled.stack([{"x": 1.0}])


@pytest.mark.parametrize(
    "args", [(ONES,), (ONES, ONES), (ONES, ONES, ONES), (Obs(x=ONES), ONES), (["a", "b"], 2)]
)
def test_fields_by_position(args):
    with pytest.raises(TypeError, match=r"by keyword, as in Rich\(x=\.\.\., y=\.\.\.\)"):
        Rich(*args)
    assert Rich({"x": ONES, "y": ONES}, 2) == Rich(x=ONES, y=ONES)


DEFERRED = """
def define(width):
    class Early[T](NestedBatch):
        DIM = 2
        x: Annotated[Tensor, Spec(DIM * width, dtype=torch.int8 if width > 1 else None)]
        late: Late | dict[str, Tensor] | None = None
        sized: Annotated[Tensor, Spec(LATER + 1)]
        item: T
        scale: InitVar[Late] = None

    class Late(NestedBatch):
        y: Tensor

    class Child(Early[Late]):
        pass

    LATER = 4
    return Child, Late
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_a_forward_reference_leaves_the_other_annotations_checked():
    names = dict(globals())
    exec(DEFERRED, names)
    cls, late = names["define"](3)
    good = {"x": torch.ones(2, 6).char(), "sized": torch.ones(2, 5), "item": {"y": ONES}}
    assert type(cls(**good).item) is late
    for key, value in [("x", good["x"][:, :2]), ("sized", ONES), ("late", ONES), ("item", ONES)]:
        with pytest.raises((TypeError, ValueError), match=rf"\.{key} is declared"):
            cls(**{**good, key: value})
