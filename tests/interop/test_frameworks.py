"""Each framework trains a tiny model on batches, and must reach the loss it reaches on dicts."""

from typing import Annotated

import pytest
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from tdict import NestedBatch, Spec

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore")


class Features(NestedBatch):
    x: Annotated[Tensor, Spec(4, dtype=torch.float32)]


class Example(NestedBatch):
    features: Features
    weight: Annotated[Tensor, Spec(dtype=torch.float32)]
    labels: Annotated[Tensor, Spec(dtype=int)] | None = None  # the Trainer may pop it


classes = pytest.mark.parametrize("cls", [NestedBatch, Example])


def dataset():
    torch.manual_seed(0)
    return [
        {"features": {"x": torch.randn(4)}, "weight": torch.rand(()), "labels": torch.tensor(i % 3)}
        for i in range(16)
    ]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layer = nn.Linear(4, 3)

    def forward(self, features, weight, labels=None):
        logits = self.layer(features["x"]) * weight[:, None]
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.seen, self.losses = Model(), set(), []

    def training_step(self, batch):
        self.seen.add(
            (type(batch), batch["features"]["x"].dtype, getattr(batch, "batch_size", None))
        )
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, on_epoch=True)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@classes
@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_lightning(cls, precision):
    def train(collate_fn):
        module = Lit()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            precision=precision,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, DataLoader(dataset(), 4, collate_fn=collate_fn))
        return module

    ours, theirs = train(cls.collate), train(default_collate)
    assert len(ours.losses) == 8
    assert ours.losses == theirs.losses
    assert ours.seen == {(cls, dtype, (4,)) for _, dtype, _ in theirs.seen}


@classes
@pytest.mark.parametrize("dispatch", [False, True])
def test_accelerate(cls, dispatch):
    def train(collate_fn):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator, model = accelerate.Accelerator(cpu=True, dataloader_config=config), Model()
        loader = DataLoader(dataset(), 4, collate_fn=collate_fn)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), loader
        )
        for batch in loader:
            loss = model(**batch)["loss"]
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item(), accelerator.gather(batch)

    (loss, batch), (expected, plain) = train(cls.collate), train(default_collate)
    assert (loss, type(batch), batch.batch_size) == (expected, cls, (4,))
    assert batch == plain
    moved = accelerate.utils.send_to_device(batch, "meta", non_blocking=True)
    assert (type(moved), moved.device.type) == (cls, "meta")


@classes
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_hugging_face_trainer(cls, smoothing, tmp_path):
    def train(collate_fn):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            max_steps=6,
            learning_rate=0.1,
            per_device_train_batch_size=4,
            label_smoothing_factor=smoothing,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        model = Model()
        model.config = transformers.PretrainedConfig()
        trainer = transformers.Trainer(model, arguments, collate_fn, dataset(), dataset())
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]

    assert train(cls.collate) == train(default_collate)


def test_the_trainer_drops_unused_keys_only_from_dicts(tmp_path):
    samples = [{**sample, "unused": torch.ones(1)} for sample in dataset()]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])

    def keys_of(data):
        trainer = transformers.Trainer(Model(), arguments, NestedBatch.collate, data)
        return set(next(iter(trainer.get_train_dataloader())))

    batch = NestedBatch.collate(samples)
    assert keys_of(batch.rows) == keys_of(samples) | {"unused"}
    assert keys_of(batch.exclude("unused").rows) == keys_of(samples)
