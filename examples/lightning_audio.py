"""Classify WAV files of different lengths with Lightning, and name the file of each prediction."""

# Needs: lightning

import tempfile
import wave
from pathlib import Path
from typing import Annotated

import lightning
import numpy as np
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, random_split

from tdict import NestedBatch, Pad, Spec

PITCHES = {"low": 400, "middle": 1200, "high": 2400}  # in Hz
CLASSES, RATE, FRAME = list(PITCHES), 8000, 64


def write_recordings(folder: Path, count: int = 40) -> None:
    """Noisy tones of 0.1 to 0.5 seconds, with one folder for each class."""
    random = np.random.default_rng(0)
    for name, pitch in PITCHES.items():
        (folder / name).mkdir()
        for i in range(count):
            time = np.arange(random.integers(RATE // 10, RATE // 2)) / RATE
            tone = np.sin(2 * np.pi * pitch * random.uniform(0.9, 1.1) * time)
            sound = 6000 * (tone + random.normal(0, 0.5, len(time)))
            with wave.open(str(folder / name / f"{name}-{i}.wav"), "wb") as file:
                file.setparams((1, 2, RATE, 0, "NONE", ""))  # mono, 16 bits
                file.writeframes(sound.astype("<i2").tobytes())


class Recordings(Dataset[dict[str, object]]):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*/*.wav"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, object]:
        path = self.paths[index]
        with wave.open(str(path)) as file:
            wav = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
        return {"wav": wav, "label": CLASSES.index(path.parent.name), "file": path.name}


class Clips(NestedBatch):
    wav: Annotated[Tensor, Spec("time", dtype=float)]
    mask: Annotated[Tensor, Spec("time", dtype=bool)]
    label: Annotated[Tensor, Spec(dtype=int)]
    file: list[str]


class Classifier(lightning.LightningModule):
    """A linear layer over a clip's mean spectrum."""

    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(FRAME // 2 + 1, len(CLASSES))

    def forward(self, clips: Clips) -> Tensor:
        spectra = torch.fft.rfft(clips.wav.float().unflatten(1, (-1, FRAME))).abs()
        is_audio = clips.mask[:, ::FRAME, None]  # one flag for each frame
        mean = (spectra * is_audio).sum(1) / is_audio.sum(1)
        return self.head(mean.to(self.dtype))

    def training_step(self, clips: Clips) -> Tensor:
        loss = cross_entropy(self(clips), clips.label)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(clips.rows))
        return loss

    def predict_step(self, clips: Clips) -> NestedBatch:
        return NestedBatch(file=clips.file, label=clips.label, predicted=self(clips).argmax(1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.05)


def loader(data: Dataset[dict[str, object]], *, shuffle: bool) -> DataLoader[dict[str, object]]:
    collator = Clips.collator(pad={"wav": Pad(0.0, dim=-1, multiple_of=FRAME, mask="mask")})
    return DataLoader(
        data, 16, shuffle=shuffle, collate_fn=collator, num_workers=2, persistent_workers=True
    )


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_recordings(Path(folder))
        train, test = random_split(Recordings(Path(folder)), [0.75, 0.25])
        train_loader, test_loader = loader(train, shuffle=True), loader(test, shuffle=False)
        print(next(iter(test_loader)))

        model = Classifier()
        trainer = lightning.Trainer(
            max_epochs=5,
            devices=1,
            logger=CSVLogger(folder),
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, train_loader)
        print(f"the last epoch's loss: {trainer.callback_metrics['loss']:.3f}")
        results = NestedBatch.cat(trainer.predict(model, test_loader))

    for row in results[:3].rows:
        print(f"{row['file']} sounds {CLASSES[row['predicted']]}")
    wrong = results[results["predicted"] != results["label"]]
    print(f"wrong in {len(wrong.rows)} of {len(results.rows)} test files: {wrong['file']}")


if __name__ == "__main__":
    main()
