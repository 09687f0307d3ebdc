"""Pretrains a small GPT-2 on a mix of the corpora from write_shards.py, and resumes mid-epoch.

torchrun --nproc-per-node 2 examples/train_on_shards.py --steps 10
torchrun --nproc-per-node 3 examples/train_on_shards.py --steps 10   # goes on, with other ranks
"""

# Needs: transformers

import argparse
import json
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from tdict import NestedBatch, Pad
from tdict.data import MinibatchSampler, ShardedDataset

BLOCK, EPOCHS, SAVE_EVERY = 256, 3, 100  # a block has that many tokens
HELD_OUT, IGNORED = 8, -100  # rows of each corpus; the label that the loss skips


def split_and_mix(corpus: Path, weights: dict[str, float]) -> tuple[ShardedDataset, ShardedDataset]:
    """Return the training mix and the held-out rows. A weight counts passes over its corpus."""
    train, held_out = [], []
    for name, weight in weights.items():
        data = ShardedDataset(corpus / name, keys=["ids", "source"])
        data = data.subset(data.lengths("ids") <= BLOCK)
        order = np.random.default_rng(0).permutation(len(data))  # the same on all ranks
        held_out.append(data.subset(order[:HELD_OUT]))
        rest = order[HELD_OUT:]
        train.append(data.subset(np.resize(rest, round(weight * len(rest)))))
    return ShardedDataset.cat(train), ShardedDataset.cat(held_out)


def pack(samples: list[NestedBatch]) -> NestedBatch:
    """Lay the documents end to end in one block. Their positions keep attention inside each."""
    ids = NestedBatch.collate(samples)["ids"].to(torch.int64)
    tokens, positions = ids.values, ids.positions()
    labels = tokens.where(positions > 0, IGNORED)  # nothing predicts a document's first token
    block = {"input_ids": tokens, "position_ids": positions, "labels": labels}
    pads = {key: Pad(IGNORED if key == "labels" else 0, length=BLOCK) for key in block}
    packed = NestedBatch.collate([block], pad=pads)
    return NestedBatch(block=packed, rows=[len(samples)])


def loader_for(data: ShardedDataset, **options: object) -> DataLoader:
    sampler = MinibatchSampler(data, BLOCK, by="ids", **options)
    return DataLoader(data, batch_sampler=sampler, collate_fn=pack, num_workers=1)


class Run:
    def __init__(self, train: ShardedDataset, device: str) -> None:
        self.loader = loader_for(train)
        self.sampler = self.loader.batch_sampler
        config = GPT2Config(n_positions=BLOCK, n_embd=32, n_layer=2, n_head=2, use_cache=False)
        self.model = DistributedDataParallel(GPT2LMHeadModel(config).to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        self.progress = NestedBatch(epoch=0, step=0, rows=0)
        self.device = device

    def train_on(self, batch: NestedBatch) -> float:
        loss = self.model(**batch["block"]).loss
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        totals = NestedBatch(loss=loss.item(), rows=batch["rows"][0]).all_reduce()
        self.progress["step"] += 1
        self.progress["rows"] += int(totals["rows"])
        return float(totals["loss"]) / dist.get_world_size()

    @torch.no_grad()
    def held_out_loss(self, data: ShardedDataset) -> float:
        model = self.model.module.eval()
        blocks = [
            batch["block"].to(self.device) for batch in loader_for(data, world_size=1, rank=0)
        ]
        counts = [int((block["labels"] != IGNORED).sum()) for block in blocks]
        return float(np.average([model(**block).loss.item() for block in blocks], weights=counts))

    def _state(self) -> dict:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {
            "model": model,
            "optimizer": optimizer,
            "progress": self.progress,
            "sampler": self.sampler,
        }

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), checkpoint_id=folder / f"step-{self.progress['step']:09}")

    def resume(self, folder: Path) -> None:
        if finished := sorted(folder.glob("step-*/.metadata")):  # a save writes that file last
            dcp.load(state := self._state(), checkpoint_id=finished[-1].parent)
            set_state_dict(
                self.model,
                self.optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
            report(f"resumed on {dist.get_world_size()} ranks: {self.progress.to_dict()}")

    def train(self, folder: Path, steps: int) -> None:
        stop = self.progress["step"] + steps
        for epoch in range(self.progress["epoch"], EPOCHS):
            self.progress["epoch"] = epoch
            self.sampler.set_epoch(epoch)
            for batch in self.loader:
                loss, step = self.train_on(batch.to(self.device)), self.progress["step"]
                report(f"epoch {epoch}, step {step}, {self.progress['rows']} rows, loss {loss:.2f}")
                if step % SAVE_EVERY == 0 or step == stop:
                    self.save(folder)
                if step == stop:
                    return


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main(corpus: Path, mix: dict[str, float], checkpoints: Path, steps: int) -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu"
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    torch.manual_seed(0)
    train, held_out = split_and_mix(corpus, mix)
    run = Run(train, device)
    run.resume(checkpoints)
    run.train(checkpoints, steps)
    report(f"on {len(held_out)} held-out rows, the loss is {run.held_out_loss(held_out):.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("corpus"))
    parser.add_argument("--mix", type=json.loads, default='{"manual": 1, "code": 2.5}')
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--steps", type=int, default=10, help="the most to take in this run")
    main(**vars(parser.parse_args()))
