"""Trains a small GPT-2 on the output of write_shards.py, and resumes in the middle of an epoch.

torchrun --nproc-per-node 2 examples/train_on_shards.py --steps 10
torchrun --nproc-per-node 3 examples/train_on_shards.py --steps 10   # goes on, with other ranks
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from tdict import NestedBatch
from tdict.data import MinibatchSampler, ShardedDataset

TOKENS_PER_MINIBATCH, EPOCHS, SAVE_EVERY = 256, 3, 100


class Run:
    def __init__(self, corpus: Path, device: str) -> None:
        data = ShardedDataset(corpus, keys=["ids"])
        self.sampler = MinibatchSampler(data, TOKENS_PER_MINIBATCH, by="ids", padded=True)
        collate = NestedBatch.collator(pad=0, mask=True, dtype={"ids": torch.int64})
        self.loader = DataLoader(
            data, batch_sampler=self.sampler, collate_fn=collate, num_workers=1
        )
        config = GPT2Config(n_positions=128, n_embd=32, n_layer=2, n_head=2)
        self.model = DistributedDataParallel(GPT2LMHeadModel(config).to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        self.progress = NestedBatch(epoch=0, step=0, rows=0)
        self.device = device

    def train_on(self, batch: NestedBatch) -> float:
        ids, mask = batch["ids"], batch["ids_mask"]
        loss = self.model(ids, attention_mask=mask, labels=ids.where(mask, -100)).loss
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        totals = NestedBatch(loss=loss.item(), rows=len(batch.rows)).all_reduce()
        self.progress["step"] += 1
        self.progress["rows"] += int(totals["rows"])
        return float(totals["loss"]) / dist.get_world_size()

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


def main(corpus: Path, checkpoints: Path, steps: int) -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu"
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    torch.manual_seed(0)
    run = Run(corpus, device)
    run.resume(checkpoints)
    run.train(checkpoints, steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("corpus"))
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--steps", type=int, default=10, help="the most to take in this run")
    main(**vars(parser.parse_args()))
