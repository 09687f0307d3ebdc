"""Transfers and gathers on a GPU. There are no jobs without one."""

import torch
from tensordict import TensorDict

from tdict import NestedBatch

from .data import ROWS, flat, wide
from .timing import OURS, Job


def _job(name, ours, td, leaves, on_batch, on_leaf):
    def finished(work):
        def run():
            work()
            torch.cuda.synchronize()

        return run

    contenders = {
        OURS: finished(lambda: on_batch(ours)),
        "TensorDict": finished(lambda: on_batch(td)),
        "a per-leaf loop": finished(lambda: [on_leaf(leaf) for leaf in leaves.values()]),
    }
    return Job(name, contenders)


def _forms(batch):
    """The same leaves for each contender."""
    tree = batch.to_dict()
    return batch, TensorDict(tree, [ROWS]), flat(tree)


def jobs():
    if not torch.cuda.is_available():
        return

    def up(x):
        return x.to("cuda")

    def down(x):
        return x.to("cpu")

    for count in (12, 200):
        batch = NestedBatch(wide(count))
        sources = {
            "plain": batch,
            "pinned": batch.pin_memory(),
            "packed": batch.pack(),
            "packed and pinned": batch.pack().pin_memory(),
        }
        for name, source in sources.items():
            yield _job(f"to the GPU, {count} leaves, {name}", *_forms(source), up, up)
        job = _job(f"pack, then to the GPU, {count} leaves", *_forms(batch), up, up)
        job.contenders[OURS] = lambda batch=batch: up(batch.pack())
        yield job
        for name in ("plain", "packed"):
            yield _job(
                f"back to the host, {count} leaves, {name}", *_forms(up(sources[name])), down, down
            )
        rows = torch.randint(ROWS, (64,), device="cuda")

        def gather(x, rows=rows):
            return x[rows]

        yield _job(f"gather on the GPU, {count} leaves", *_forms(up(batch)), gather, gather)
