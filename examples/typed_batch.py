"""A typed batch: mypy and pyright know its fields, and their shapes are checked at run time."""

from typing import Annotated

import torch
from torch import Tensor

from tdict import NestedBatch, Spec


class Target(NestedBatch):
    boxes: Annotated[Tensor, Spec("objects", 4, dtype=float)]
    labels: Annotated[Tensor, Spec("objects", dtype=int)]


class Picture(NestedBatch):
    pixels: Annotated[Tensor, Spec(3, None, None, dtype=torch.uint8)]
    name: list[str]
    target: Target | None = None

    def brightness(self) -> Tensor:
        return self.pixels.float().mean((-3, -2, -1))


samples = [
    {
        "pixels": torch.full((3, 8, 8), 50 * count, dtype=torch.uint8),
        "name": f"{count}.jpg",
        "target": {"boxes": torch.rand(count, 4), "labels": torch.arange(count)},
    }
    for count in (1, 3, 2)
]
pictures = Picture.collate(samples, pad={("target", "boxes"): 0, ("target", "labels"): -1})
print(pictures)
print("bright:", pictures[pictures.brightness() > 75].name)

try:
    pictures.pixels = pictures.pixels / 255
except TypeError as error:
    print("refused:", error)
