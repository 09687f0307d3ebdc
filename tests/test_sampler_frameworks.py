"""With the documented settings, Lightning and accelerate do not shard the sampler a second time."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

from tdict import NestedBatch, Ragged
from tdict.data import MinibatchSampler

from .ranks import run_on_ranks

DATA = NestedBatch(n=torch.arange(41), ids=Ragged([[0] * (i % 7) for i in range(41)]))


def new_loader():
    sampler = MinibatchSampler(DATA, 12, by="ids")
    return DataLoader(DATA.rows, batch_sampler=sampler, collate_fn=NestedBatch.collator(pad=0))


def check_epochs(epochs):
    for epoch, minibatches in enumerate(epochs):
        sampler = new_loader().batch_sampler
        sampler.set_epoch(epoch)
        assert [rows.tolist() for rows in minibatches] == list(sampler)
        seen = NestedBatch(n=torch.cat(minibatches)).all_gather()
        assert sorted(seen["n"].tolist()) == list(range(41))


def with_lightning():
    import lightning

    epochs = [[], []]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            epochs[self.current_epoch].append(batch["n"])
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 2, **quiet}
    lightning.Trainer(use_distributed_sampler=False, **options).fit(Module(), new_loader())
    return epochs


def with_accelerate():
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    accelerator, loader = Accelerator(cpu=True), new_loader()
    assert accelerator.num_processes == 2
    loader = prepare_data_loader(
        loader, accelerator.device, num_processes=1, process_index=0, put_on_device=True
    )
    epochs = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([batch["n"] for batch in loader])
    return epochs


def on_rank(rank, count):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update({key: str(value) for key, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # unused: the group exists
    check_epochs(with_accelerate())
    check_epochs(with_lightning())


def test_lightning_and_accelerate_on_two_ranks(tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("lightning")
    run_on_ranks(on_rank, 2, tmp_path)
