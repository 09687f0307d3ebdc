"""Samples with several JPEG images and their boxes: decoded in workers, for a pretrained ResNet.

Each image has one or two white squares. A head on the ResNet learns which of its cells they cover.
"""

# Needs: pillow transformers

import io
import tempfile

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader
from transformers import AutoModel

from tdict import NestedBatch
from tdict.data import ShardedDataset, ShardWriter

SIDE, CELL = 64, 8  # in pixels: an image, and a cell of the ResNet's second stage


def picture(random: np.random.Generator) -> tuple[bytes, torch.Tensor]:
    """Return a JPEG of a random size, and its boxes as (left, top, right, bottom) from 0 to 1."""
    width, height = random.integers(48, 97, 2).tolist()
    image = Image.fromarray(random.integers(0, 160, (height, width, 3), np.uint8))
    corners = random.uniform(0, 0.6, (random.integers(1, 3), 2))
    boxes = np.hstack([corners, corners + 0.4])
    for box in boxes * [width, height, width, height]:
        ImageDraw.Draw(image).rectangle(box.tolist(), "white")
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue(), torch.tensor(boxes, dtype=torch.float32)


def write(folder: str, samples: int) -> None:
    random = np.random.default_rng(0)
    with ShardWriter(folder, as_list=["images", "boxes"]) as writer:
        for number in range(samples):
            pictures = [picture(random) for _ in range(random.integers(1, 5))]
            images, boxes = map(list, zip(*pictures, strict=True))
            writer.append({"id": number, "images": images, "boxes": boxes})


def decode(sample: NestedBatch) -> NestedBatch:
    """Return a batch with one row for each of the sample's images."""
    images = [Image.open(io.BytesIO(jpeg)).resize((SIDE, SIDE)) for jpeg in sample["images"]]
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    return NestedBatch(images=pixels, boxes=sample["boxes"], id=sample["id"].expand(len(images)))


def covered(boxes: torch.Tensor) -> torch.Tensor:
    """Return, for each cell, whether its centre lies in one of `boxes`."""
    centres = (torch.arange(SIDE // CELL) + 0.5) * CELL / SIDE
    left, top, right, bottom = boxes.T[:, :, None, None]
    x, y = centres[None], centres[:, None]
    return ((left <= x) & (x <= right) & (top <= y) & (y <= bottom)).any(0)


def main() -> None:
    torch.manual_seed(0)
    resnet = AutoModel.from_pretrained("microsoft/resnet-50").eval().requires_grad_(False)
    features = torch.nn.Sequential(resnet.embedder, *resnet.encoder.stages[:2])
    head = torch.nn.Conv2d(512, 1, 3, padding=1)
    optimizer = torch.optim.Adam(head.parameters(), 1e-3)

    def logits_and_targets(batch: NestedBatch) -> tuple[torch.Tensor, torch.Tensor]:
        targets = torch.stack([covered(boxes) for boxes in batch["boxes"]])
        return head(features(batch["images"]))[:, 0], targets

    with tempfile.TemporaryDirectory() as folder:
        write(folder, samples=140)
        data = ShardedDataset(folder, transform=decode)
        train, test = data.subset(slice(120)), data.subset(slice(120, None))
        loader = DataLoader(train, 2, shuffle=True, collate_fn=NestedBatch.cat, num_workers=2)
        for step, batch in enumerate(loader):
            if step == 0:
                print(batch)
            logits, targets = logits_and_targets(batch)
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(logits, targets.float()).backward()
            optimizer.step()
        logits, targets = logits_and_targets(NestedBatch.cat(test))
    overlap = float(((logits > 0) & targets).sum() / ((logits > 0) | targets).sum())
    verdict = "learnt" if overlap > 0.7 else "failed"
    print(f"an overlap of {overlap:.2f} with the boxes of {len(targets)} new images: {verdict}")


if __name__ == "__main__":
    main()
