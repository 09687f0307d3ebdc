"""Scores rows on several ranks: torchrun --nproc-per-node 2 examples/distributed.py"""

import os

import torch
import torch.distributed as dist

from tdict import NestedBatch


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu"
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")

    # Only rank 0 knows the data, or even its structure.
    is_first = dist.get_rank() == 0
    data = NestedBatch(x=torch.arange(5.0), name=list("abcde")) if is_first else None
    mine = NestedBatch.scatter(data).to(device)
    mine["score"] = mine["x"] ** 2

    totals = NestedBatch(count=len(mine.rows), score=mine["score"].sum()).all_reduce()
    scored = mine.all_gather()
    if is_first:
        print(dict(zip(scored["name"], scored["score"].tolist(), strict=True)))
        print("mean score:", (totals["score"] / totals["count"]).item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
