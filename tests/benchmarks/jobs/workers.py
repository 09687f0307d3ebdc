"""Batches through a DataLoader worker: collate 64 samples there, and read every entry here."""

import itertools

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, default_collate

from tdict import NestedBatch

from ..timing import BY_HAND, OURS, Job

MINIBATCHES = 60


def _sample():
    """A camera frame and a robot's state, as an imitation dataset gives them."""
    sizes = {"joints": 7, "speeds": 7, "gripper": 2, "goal": 3, "action": 7, "language": 128}
    return {
        "image": torch.randint(256, (3, 96, 96), dtype=torch.uint8),
        **{key: torch.randn(size) for key, size in sizes.items()},
        "episode": torch.randint(1000, ()),
    }


def _tensordict(samples):
    stacked = {key: torch.stack([s[key] for s in samples]) for key in samples[0]}
    return TensorDict(stacked, [len(samples)]).consolidate(share_memory=True)


def _by_hand(samples):
    """Images go through shared memory. Small entries go down the pipe, which saves descriptors."""
    small = {k: torch.stack([s[k] for s in samples]).numpy() for k in samples[0] if k != "image"}
    return {"image": default_collate([s["image"] for s in samples]), **small}


PEERS = {"`default_collate`": default_collate, "TensorDict": _tensordict, BY_HAND: _by_hand}


def through_workers(scale, peers):
    samples = [_sample() for _ in range(64 * scale)]
    expected = default_collate(samples)

    def receiving(collate_fn):
        sampler = itertools.repeat(range(len(samples)))
        loader = iter(
            DataLoader(samples, batch_sampler=sampler, num_workers=1, collate_fn=collate_fn)
        )
        first = next(loader)
        assert all(np.array_equal(first[key], expected[key]) for key in expected)

        def run():
            for _ in range(MINIBATCHES):  # many, so that the two fetched ahead count for little
                for leaf in next(loader).values():
                    torch.as_tensor(leaf).max()  # a page costs its reader something too

        return run

    collators = {OURS: NestedBatch.collator()} | (PEERS if peers else {})
    contenders = {name: receiving(collate_fn) for name, collate_fn in collators.items()}
    return Job("batches through a DataLoader worker", contenders, per=MINIBATCHES, rounds=9)
