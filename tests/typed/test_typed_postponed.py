from __future__ import annotations

import dataclasses
import io
from typing import TYPE_CHECKING, Annotated, ClassVar

import pytest
import torch
from torch import Tensor

from tdict import NestedBatch, Spec

if TYPE_CHECKING:
    from decimal import Decimal


class Early(NestedBatch):
    count: ClassVar[int] = 0
    late: Late
    more: Early | None = None
    price: Decimal | None = None


class Late(NestedBatch):
    x: Annotated[Tensor, Spec(2)]


def test_forward_and_self_references():
    late = {"x": torch.ones(3, 2)}
    early = Early.from_dict({"late": late, "more": {"late": late}, "price": "unchecked"})
    assert (early.batch_size, type(early.more), type(early.more.late)) == ((3,), Early, Late)
    assert [field.name for field in dataclasses.fields(Early)] == ["late", "more", "price"]


def test_classes_defined_in_a_function():
    def define(width):
        class Outer(NestedBatch):
            inner: Inner

        class Inner(NestedBatch):
            x: Annotated[Tensor, Spec(width)]

        return Outer, Inner

    outer, inner = define(3)
    assert type(outer.from_dict({"inner": {"x": torch.ones(2, 3)}}).inner) is inner
    with pytest.raises(ValueError, match=r"Inner\.x"):
        inner(x=torch.ones(2, 4))


def test_defining_a_class_again(monkeypatch):
    for name in "abcdef":
        cls = type(
            "Again", (NestedBatch,), {"__annotations__": {name: "Tensor"}, "__module__": __name__}
        )
        monkeypatch.setitem(globals(), "Again", cls)
        file = io.BytesIO()
        torch.save(cls(**{name: torch.ones(2)}), file)
        file.seek(0)
        assert type(torch.load(file, weights_only=True)) is cls


DIM = 7


def test_class_constants_come_before_the_modules():
    class Base(NestedBatch):
        DIM = 2
        WIDTH: ClassVar[int] = 3
        x: Annotated[Tensor, Spec(DIM * 2, *[DIM for _ in range(0)])]

    class Child(Base):
        y: Annotated[Tensor, Spec(WIDTH)]  # noqa: F821

    assert [value.shape for value in Child.zeros(1).values()] == [(1, 4), (1, 3)]
    with pytest.raises(ValueError, match=r"Base\.x"):
        Base(x=torch.ones(1, 14))


def test_a_spec_with_an_undefined_name_raises_until_it_is_defined(monkeypatch):
    class Lost(NestedBatch):
        x: Annotated[Tensor, Spec(NOWHERE)]  # noqa: F821

    for _ in range(2):
        with pytest.raises(TypeError, match=r"NOWHERE.*Define"):
            Lost(x=torch.ones(1, 2))
    monkeypatch.setitem(globals(), "NOWHERE", 2)
    assert Lost.zeros(1).x.shape == (1, 2)
