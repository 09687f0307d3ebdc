"""A post-training step on Ray actors: balance by tokens, dispatch, collect, restore the order."""

# Needs: ray

import ray
import torch
from torch import nn

from tdict import NestedBatch, Ragged
from tdict.data import ZeroCopy

VOCABULARY, ACTORS, GROUP = 1000, 2, 4


class Scorer:
    """Computes each token's log probability under a model that sees only the token before."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))

    @torch.no_grad()
    def log_probs(self, batch: NestedBatch) -> NestedBatch:
        before, after = batch["ids"][:, :-1], batch["ids"][:, 1:]
        picked = self.model(before.values).log_softmax(1).gather(1, after.values[:, None])
        return NestedBatch(log_probs=after.with_values(picked[:, 0]))

    def log_probs_to_send(self, batch: NestedBatch) -> ZeroCopy:
        return ZeroCopy(self.log_probs(batch))


def rollouts(prompts: int) -> NestedBatch:
    """Return a group of random responses for each prompt, with long-tailed lengths."""
    batch = NestedBatch(prompt=[f"question {i}" for i in range(prompts)]).repeat_interleave(GROUP)
    lengths = torch.empty(len(batch.rows)).log_normal_(4, 0.8).long() + 2
    batch["ids"] = Ragged.from_lengths(torch.randint(VOCABULARY, (int(lengths.sum()),)), lengths)
    batch["reward"] = torch.rand(len(batch.rows))
    return batch


def main() -> None:
    torch.manual_seed(0)
    batch = rollouts(prompts=32)
    actors = [ray.remote(Scorer).remote() for _ in range(ACTORS)]

    parts = batch.balance_rows(ACTORS, by="ids")
    print("tokens for each actor:", [int(batch["ids"].lengths[rows].sum()) for rows in parts])
    pending = [
        actor.log_probs_to_send.remote(ZeroCopy(batch.select("ids")[rows]))
        for actor, rows in zip(actors, parts, strict=True)
    ]
    batch |= NestedBatch.cat(ray.get(pending))[torch.cat(parts).argsort()]

    rewards = batch["reward"].view(-1, GROUP)
    batch["advantage"] = (rewards - rewards.mean(1, keepdim=True)).flatten()
    print(batch)
    batch.select("log_probs").assert_close(Scorer().log_probs(batch), atol=1e-5)
    print("the order is restored: one process gives the same log probabilities")


if __name__ == "__main__":
    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        main()
    finally:
        ray.shutdown()
