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
