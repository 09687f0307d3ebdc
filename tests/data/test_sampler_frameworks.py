"""Under each framework, every row comes once in each epoch, also in a resumed run.

A job trains for three epochs, and saves checkpoints in the middle of the second and at its end. It
returns this rank's minibatches, and how many it had trained on at each checkpoint.
"""

import gc
import os
import warnings
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tdict import NestedBatch, Ragged
from tdict.data import MinibatchSampler

from ..support.ranks import run_on_ranks

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore")  # the frameworks' advice about workers and so on

ROWS, EPOCHS = 41, 3
DATA = NestedBatch(n=torch.arange(ROWS), ids=Ragged([[0] * (i * 5 % 13) for i in range(ROWS)]))
BUDGET = {"size": 24, "by": "ids"}


def collate(samples):
    return {"n": torch.stack([sample["n"] for sample in samples])}


def new_loader(workers, options, cls=DataLoader, **more):
    sampler = MinibatchSampler(DATA, **options, **more)
    start = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    return cls(DATA.rows, batch_sampler=sampler, collate_fn=collate, **start)


@dataclass
class Log:
    trained: list = field(default_factory=list)
    validated: list = field(default_factory=list)
    checkpoints: dict = field(default_factory=dict)  # by the number of steps before each


class Model(torch.nn.Module):
    def __init__(self, log):
        super().__init__()
        self.weight, self.record = torch.nn.Parameter(torch.ones(())), log

    def forward(self, n, return_loss=True):
        (self.record.trained if self.training else self.record.validated).append(n.tolist())
        return {"loss": self.weight * 2}


def steps_to_save(loader):
    return len(loader) + 2, 2 * len(loader)


def loop(loader, validation, save, first_epoch=0):
    """Train as a hand-written loop does, which never calls `set_epoch`."""
    log = Log()
    for _ in range(first_epoch, EPOCHS):
        for batch in loader:
            log.trained.append(batch["n"].tolist())
            if len(log.trained) == len(loader) + 2:
                log.checkpoints[len(log.trained)] = save()
        log.validated += [batch["n"].tolist() for batch in validation]
        if len(log.trained) == 2 * len(loader):
            log.checkpoints[len(log.trained)] = save()
    return log


def dataloader(new, folder, checkpoint, done):
    loader = new()
    if checkpoint:
        loader.batch_sampler.load_state_dict(checkpoint)
    next(iter(loader))
    first_epoch = checkpoint["epoch"] if checkpoint else 0
    return loop(loader, new(shuffle=False), loader.batch_sampler.state_dict, first_epoch)


def stateful_dataloader(new, folder, checkpoint, done):
    loader = new(StatefulDataLoader)
    if checkpoint:
        loader.load_state_dict(checkpoint)
    return loop(loader, new(shuffle=False), loader.state_dict, done // len(loader))


def accelerate_with_a_registered_sampler(new, folder, checkpoint, done):
    accelerator, loader = accelerate.Accelerator(cpu=True), new()
    accelerator.register_for_checkpointing(loader.batch_sampler)
    loader, validation = accelerator.prepare(loader, new(shuffle=False))
    if checkpoint:
        accelerator.load_state(checkpoint)
    next(iter(loader))
    paths = (folder / f"{done}-{number}" for number in range(2))

    def save():
        path = accelerator.save_state(next(paths))
        accelerator.wait_for_everyone()
        return path

    return loop(loader, validation, save, done // len(loader))


def accelerate_skipping_batches(new, folder, checkpoint, done):
    accelerator, log = accelerate.Accelerator(cpu=True), Log()
    sampler = (loader := new()).batch_sampler
    loader, validation = accelerator.prepare(loader, new(shuffle=False))
    first_epoch, skip = divmod(done, len(loader))
    sampler.set_epoch(first_epoch)
    for epoch in range(first_epoch, EPOCHS):
        rest = accelerator.skip_first_batches(loader, skip) if epoch == first_epoch else loader
        log.trained += [batch["n"].tolist() for batch in rest]
        log.validated += [batch["n"].tolist() for batch in validation]
    log.checkpoints = dict.fromkeys(steps_to_save(loader))
    return log


class Module(lightning.LightningModule):
    def __init__(self, log):
        super().__init__()
        self.model = Model(log)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(**options):
    if torch.distributed.is_initialized():
        options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False} | options
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", **quiet, **options)


def lightning_fit(new, folder, checkpoint, done, cls=DataLoader):
    log, loader = Log(), new(cls)
    middle, end = steps_to_save(loader)
    save = partial(lightning.pytorch.callbacks.ModelCheckpoint, folder, save_top_k=-1)
    savers = [save("epoch-{step}"), save("step-{step}", every_n_train_steps=middle)]
    saving = {"enable_checkpointing": False} if checkpoint else {"callbacks": savers}
    lightning_trainer(max_epochs=EPOCHS, **saving).fit(
        Module(log), loader, new(shuffle=False), ckpt_path=checkpoint
    )
    log.checkpoints = {
        middle: folder / f"step-step={middle}.ckpt",
        end: folder / f"epoch-step={end}.ckpt",
    }
    return log


def lightning_with_a_stateful_dataloader(*args):
    return lightning_fit(*args, cls=StatefulDataLoader)


def trainer(new, folder, checkpoint, done, prepare=True):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(new()) if prepare else new()

        def get_eval_dataloader(self, dataset=None):
            return self.accelerator.prepare(new(shuffle=False)) if prepare else new(shuffle=False)

    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = not checkpoint and state.global_step in steps

    log, steps = Log(), steps_to_save(new())
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, eval_strategy="epoch", report_to=[], disable_tqdm=True
    )
    Trainer(Model(log), arguments, None, DATA.rows, DATA.rows, callbacks=[Saver]).train(checkpoint)
    log.checkpoints = {step: str(folder / f"checkpoint-{step}") for step in steps}
    return log


def trainer_with_an_unprepared_loader(*args):
    return trainer(*args, prepare=False)


JOBS = [
    dataloader,
    stateful_dataloader,
    accelerate_with_a_registered_sampler,
    accelerate_skipping_batches,
    lightning_fit,
    lightning_with_a_stateful_dataloader,
    trainer,
    trainer_with_an_unprepared_loader,
]
SETTINGS = list(product([0, 1], [{"size": 4}, BUDGET]))


# Once the garbage collector has closed its queues, a loader waits this long for each worker to end.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.25


def rows_on_all_ranks(minibatches):
    rows = NestedBatch(n=torch.tensor(list(chain(*minibatches))))
    return sorted((rows.all_gather() if torch.distributed.is_initialized() else rows)["n"].tolist())


def check(job, workers, options, folder):
    new, case = partial(new_loader, workers, options), (job.__name__, workers, options)
    sampler = new().batch_sampler
    epochs = [sampler.set_epoch(epoch) or list(sampler) for epoch in range(EPOCHS)]
    validation = list(new(shuffle=False).batch_sampler)
    assert len(set(map(str, epochs))) == EPOCHS
    assert all(rows_on_all_ranks(each) == list(range(ROWS)) for each in [*epochs, validation])

    whole = job(new, folder, None, 0)
    assert whole.trained == list(chain(*epochs)), case
    assert whole.validated == validation * EPOCHS, case
    assert len(whole.checkpoints) == 2
    for done, checkpoint in whole.checkpoints.items():
        resumed = job(new, folder, checkpoint, done)
        assert resumed.trained == whole.trained[done:], (*case, done)
        assert resumed.validated == validation * (EPOCHS - done // len(sampler)), (*case, done)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(("workers", "options"), SETTINGS)
def test_on_one_rank(job, workers, options, tmp_path):
    check(job, workers, options, tmp_path)


def on_rank(rank, count, folder):
    warnings.simplefilter("ignore")
    gc.freeze()  # the frameworks collect garbage often
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update({key: str(value) for key, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # unused: the group exists
    for number, (job, (workers, options)) in enumerate(product(JOBS, SETTINGS)):
        check(job, workers, options, folder / str(number))

    # A loader that accelerate is told not to divide is divided by the sampler.
    undivided = accelerate.data_loader.prepare_data_loader(new_loader(0, BUDGET), None, 1, 0)
    assert rows_on_all_ranks(batch["n"].tolist() for batch in undivided) == list(range(ROWS))

    log, defaults = Log(), {"use_distributed_sampler": True, "enable_checkpointing": False}
    with pytest.raises(TypeError, match="use_distributed_sampler=False"):
        lightning_trainer(max_epochs=1, **defaults).fit(Module(log), new_loader(0, BUDGET))
    assert not log.trained


def test_on_two_ranks(tmp_path):
    run_on_ranks(on_rank, 2, tmp_path, tmp_path)


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("saved_by", ["callback", "hand", "step"])
def test_lightning_goes_on_after_each_stop_at_max_steps(cls, workers, saved_by, tmp_path):
    log, checkpoint, sampler = Log(), None, new_loader(0, BUDGET).batch_sampler
    steps = len(sampler)
    for stop in (3, 5, steps + 2, 2 * steps, 2 * steps + 4, 3 * steps):
        every = {"every_n_train_steps": stop} if saved_by == "step" else {}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / str(stop), **every)
        fitter = lightning_trainer(max_steps=stop, callbacks=[saver])
        fitter.fit(Module(log), new_loader(workers, BUDGET, cls), ckpt_path=checkpoint)
        checkpoint = saver.best_model_path
        if saved_by == "hand":
            fitter.save_checkpoint(checkpoint)
    assert log.trained == [*sampler, *sampler, *sampler]


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("when", ["step", "validation"])
def test_lightning_resumes_from_any_checkpoint(cls, workers, when, tmp_path):
    def fit(checkpoint=None, **options):
        log, loader = Log(), new_loader(workers, {"size": 11}, cls)
        fitter = lightning_trainer(max_epochs=3, val_check_interval=2, **options)
        fitter.fit(Module(log), loader, new_loader(0, BUDGET, shuffle=False), ckpt_path=checkpoint)
        return log.trained

    every = {"every_n_train_steps": 2} if when == "step" else {}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
    whole = fit(callbacks=[saver])
    for done in (2, 4, 6, 8):  # an epoch has four steps
        assert fit(tmp_path / f"step={done}.ckpt", enable_checkpointing=False) == whole[done:]


def test_lightning_refuses_to_cut_short_an_epoch_that_fewer_ranks_began(tmp_path):
    def new(count):
        return partial(new_loader, 0, {"size": 4}, rank=0, world_size=count)

    saved = lightning_with_a_stateful_dataloader(new(1), tmp_path, None, 0)
    middle, end = saved.checkpoints.values()
    with pytest.raises((ValueError, RuntimeError)) as raised:  # Lightning's teardown fails too
        lightning_with_a_stateful_dataloader(new(2), tmp_path, middle, 0)
    assert "from the end of an epoch" in str(raised.value.__context__ or raised.value)
    sampler = new(2)().batch_sampler
    sampler.set_epoch(2)
    assert lightning_with_a_stateful_dataloader(new(2), tmp_path, end, 0).trained == list(sampler)


def test_accelerate_may_not_dispatch_minibatches():
    def prepared(dispatch):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        return accelerator.prepare(new_loader(0, BUDGET))

    with pytest.raises(ValueError, match="dispatch_batches=False"):
        next(iter(prepared(True)))
    assert rows_on_all_ranks(batch["n"].tolist() for batch in prepared(False)) == list(range(ROWS))


def test_skipping_batches_needs_the_epoch_and_no_other_position():
    loader = new_loader(0, BUDGET)
    sampler, prepared = loader.batch_sampler, accelerate.Accelerator(cpu=True).prepare(loader)
    with pytest.raises(ValueError, match=r"sampler.set_epoch\(epoch\) before"):
        next(iter(accelerate.skip_first_batches(prepared, 2)))
    sampler.set_epoch(0)
    rest = [batch["n"].tolist() for batch in accelerate.skip_first_batches(prepared, 2)]
    assert rest == list(new_loader(0, BUDGET).batch_sampler)[2:]
    sampler.set_epoch(1, skip=2)
    with pytest.raises(ValueError, match="Leave out skip_first_batches"):
        next(iter(accelerate.skip_first_batches(prepared, 2)))
