"""Reads a Parquet file, trains on it, and writes the predictions back beside its rows."""

# Needs: pyarrow>=19

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tdict import NestedBatch


def write_orders(path: Path, count: int = 2000) -> None:
    """Made-up orders. One is late if it goes far, or holds item 0."""
    random = np.random.default_rng(0)
    distance = random.random(count)
    items = [random.integers(0, 20, random.integers(1, 6)).tolist() for _ in range(count)]
    table = {
        "order": [f"order-{i}" for i in range(count)],
        "distance": distance,
        "priority": [None if i % 7 == 0 else i % 3 for i in range(count)],
        "items": items,
        "late": (distance > 0.7) | np.array([0 in row for row in items]),
    }
    pq.write_table(pa.table(table), path)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = torch.nn.EmbeddingBag(20, 1, mode="sum", include_last_offset=True)
        self.numbers = torch.nn.Linear(2, 1)

    def forward(self, batch: NestedBatch) -> torch.Tensor:
        numbers = torch.stack([batch["distance"], batch["priority"]], -1).float()
        return (self.numbers(numbers) + self.items(batch["items"].values, batch["items"].offsets))[
            :, 0
        ]


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "orders.parquet"), Path(folder, "predictions.parquet")
        write_orders(source)
        orders = NestedBatch.from_table(pq.read_table(source), fill={"priority": 0}).to_torch()
        print(orders)
        train, test = orders.tensor_split([1500])

        model = Model()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(20):
            for batch in train.minibatches(100, shuffle=True):
                loss = torch.nn.functional.binary_cross_entropy_with_logits(
                    model(batch), batch["late"].float()
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        with torch.no_grad():
            test["predicted"] = model(test) > 0
        pq.write_table(test.select("order", "late", "predicted").to_table(), result)
        written = pq.read_table(result).to_pylist()
    print(written[0])
    print(f"accuracy {np.mean([row['late'] == row['predicted'] for row in written]):.2f}")


if __name__ == "__main__":
    main()
