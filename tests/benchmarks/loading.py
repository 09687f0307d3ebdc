"""Collation and the DataLoader."""

import itertools

import tensordict
import torch
import torch.nn.functional as F
import transformers
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from tdict import NestedBatch, Pad

from .data import ROWS, mapped, nested
from .timing import OURS, Job


def _from_a_worker(name, sample, batches):
    def stream(collate_fn):
        sampler = itertools.repeat([0] * 32)
        return iter(
            DataLoader([sample], batch_sampler=sampler, num_workers=1, collate_fn=collate_fn)
        )

    def drain(loader):
        for _ in range(batches):  # many, so that the two that were fetched ahead count for little
            for leaf in next(loader).values():
                leaf.sum()  # a page costs its reader something too

    ours, theirs = stream(NestedBatch.collator()), stream(default_collate)
    contenders = {OURS: lambda: drain(ours), "`default_collate`": lambda: drain(theirs)}
    return Job(name, contenders, per=batches, rounds=7)


def clips():
    return [{"audio": torch.randn(2, int(n))} for n in torch.randint(16_000, 80_000, (32,))]


def images():
    return [{"image": torch.randn(3, *size)} for size in torch.randint(300, 513, (16, 2)).tolist()]


AUDIO, IMAGE = Pad(0.0, dim=-1), Pad(0.0, dim=(-2, -1), multiple_of=32)


def _pad_images(samples):
    height, width = (-(-max(s["image"].shape[d] for s in samples) // 32) * 32 for d in (1, 2))
    each = (s["image"] for s in samples)
    return torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in each])


def _modalities(sequences):
    samples = [
        {"input_ids": x.tolist(), "attention_mask": [1] * len(x), "labels": y.tolist()}
        for x, y in zip(sequences, reversed(sequences), strict=True)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    ours = NestedBatch.collator(pad={"labels": Pad(-100, required=False), ...: Pad(0)})
    theirs = transformers.DataCollatorForSeq2Seq(tokenizer)
    assert ours(samples) == theirs(samples)
    contenders = {OURS: lambda: ours(samples), "Hugging Face": lambda: theirs(samples)}
    yield Job("seq2seq collation of 256 samples", contenders)

    audio, pictures = clips(), images()
    contenders = {
        OURS: lambda: NestedBatch.collate(audio, pad=AUDIO)["audio"],
        "`pad_sequence`": lambda: pad_sequence([s["audio"].T for s in audio], True).mT,
    }
    assert torch.equal(*(pad() for pad in contenders.values()))
    yield Job("pad 32 stereo clips of 1 to 5 s", contenders)
    contenders = {
        OURS: lambda: NestedBatch.collate(pictures, pad=IMAGE)["image"],
        "`F.pad` and `stack`": lambda: _pad_images(pictures),
    }
    assert torch.equal(*(pad() for pad in contenders.values()))
    yield Job("pad 16 images of up to 512x512", contenders)


def jobs():
    sequences = [torch.randint(30_000, (int(n),)) for n in torch.randint(8, 129, (ROWS,))]
    samples, lists = [{"ids": x} for x in sequences], [{"ids": x.tolist()} for x in sequences]
    dicts = [TensorDict(sample) for sample in samples]
    padders = {
        OURS: lambda: NestedBatch.collate(samples, pad=0),
        "`pad_sequence`": lambda: pad_sequence([s["ids"] for s in samples], batch_first=True),
        "`tensordict.pad_sequence`": lambda: tensordict.pad_sequence(dicts),
    }
    yield Job("pad 256 tensors of length 8 to 128", padders)
    padders = {
        OURS: lambda: NestedBatch.collate(lists, pad=0),
        "`pad_sequence`": lambda: pad_sequence([torch.tensor(s["ids"]) for s in lists], True),
    }
    yield Job("the same from Python lists", padders)

    yield from _modalities(sequences)

    plain = nested()
    for name, convert in (
        ("collate 256 dicts of 12 tensors", lambda x: x),
        ("the same with ndarrays and numbers", lambda x: x.numpy() if x.ndim else x.item()),
    ):
        rows = [mapped(lambda x, i=i, f=convert: f(x[i].clone()), plain) for i in range(ROWS)]
        contenders = {
            OURS: lambda rows=rows: NestedBatch.collate(rows),
            "`default_collate`": lambda rows=rows: default_collate(rows),
        }
        yield Job(name, contenders)

    small = {f"leaf{i}": torch.randn(8) for i in range(32)}
    yield _from_a_worker("a batch from one worker: 32 samples of 32 small leaves", small, 60)
    yield _from_a_worker(
        "the same, of one 3x224x224 image", {"image": torch.randn(3, 224, 224)}, 40
    )
    both = {"image": torch.randn(3, 224, 224), **{f"leaf{i}": torch.randn(8) for i in range(30)}}
    yield _from_a_worker("the same, of that image beside 30 small leaves", both, 40)

    data = nested(4096)
    rows = [mapped(lambda x, i=i: x[i], data) for i in range(4096)]
    ours, theirs = (DataLoader(d, 256, shuffle=True) for d in (NestedBatch(data).rows, rows))
    contenders = {OURS: lambda: list(ours), "a list of dicts": lambda: list(theirs)}
    yield Job("an epoch over `batch.rows`, 4,096 rows", contenders, rounds=15)
