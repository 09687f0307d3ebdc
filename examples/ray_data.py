"""Ray Data with batches: `map_batches` edits ragged rows, and `iter_torch_batches` pads them."""

# Needs: pyarrow>=19 ray[data]

import pyarrow as pa
import ray
from ray.data.collate_fn import ArrowBatchCollateFn

from tdict import NestedBatch, Ragged

END = 1


def join_and_filter(table: pa.Table) -> pa.Table:
    batch = NestedBatch.from_table(table)
    batch["ids"] = Ragged.cat([batch.pop("prompt"), batch.pop("response"), END], dim=1)
    return batch[batch["score"] > 0].to_table()


class Padded(ArrowBatchCollateFn):
    def __call__(self, table: pa.Table) -> NestedBatch:
        return NestedBatch.from_table(table).to_padded(0, mask=True).to_torch()


def main() -> None:
    rows = [
        {"prompt": [2] * (1 + i % 3), "response": [3] * (1 + i % 5), "score": i % 4 / 4}
        for i in range(400)
    ]
    dataset = ray.data.from_items(rows, override_num_blocks=2)
    dataset = dataset.map_batches(join_and_filter, batch_format="pyarrow")
    count = tokens = 0
    for tensors in dataset.iter_torch_batches(batch_size=100, collate_fn=Padded()):
        batch = NestedBatch(tensors)  # Ray moves the tensors, and returns them in a plain dict
        count, tokens = count + len(batch.rows), tokens + int(batch["ids_mask"].sum())
    print(batch)
    expected = sum(len(row["prompt"] + row["response"]) + 1 for row in rows if row["score"])
    print(f"{count} rows, with {tokens} of {expected} tokens")


if __name__ == "__main__":
    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        main()
    finally:
        ray.shutdown()
