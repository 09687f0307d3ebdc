"""Collation of real data, against the libraries that people use for it today."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tdict import NestedBatch, Pad, Ragged

gym = pytest.importorskip("gymnasium")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list")

TEXTS = ["a cat", "the quick brown fox jumps over the lazy dog", "", "naïve café, twice over"]


@pytest.fixture(scope="module")
def distilbert():
    return transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")


@pytest.fixture(params=["right", "left"])
def tokenizer(request, distilbert):
    distilbert.padding_side = distilbert.truncation_side = request.param
    return distilbert


def encoded(tokenizer, task, **options):
    samples = []
    for text in TEXTS:
        ids = tokenizer(text, add_special_tokens=False, **options)["input_ids"]
        target = tokenizer(text + " again", add_special_tokens=False, **options)["input_ids"]
        labels = {
            "Seq2Seq": {"labels": target},
            "TokenClassification": {"labels": [i % 7 for i in ids]},
        }
        samples.append({"input_ids": ids, "attention_mask": [1] * len(ids), **labels.get(task, {})})
    return samples


def their_collator(tokenizer, task, **options):
    return getattr(transformers, f"DataCollatorFor{task}")(tokenizer, **options)


def without_nones(batch):
    return {key: value for key, value in batch.items() if value is not None}


@pytest.mark.parametrize("task", ["Seq2Seq", "TokenClassification"])
@pytest.mark.parametrize(("length", "multiple"), [(None, None), (None, 8), (4, None)])
def test_text_collators(tokenizer, task, length, multiple):
    side = tokenizer.padding_side
    shared = {"side": side, "multiple_of": multiple, "length": length, "truncate": length and side}
    ours = NestedBatch.collator(
        pad={"labels": Pad(-100, required=False, **shared), ...: Pad(0, **shared)}
    )
    fixed = {"padding": "max_length", "max_length": length} if length else {}
    theirs = their_collator(tokenizer, task, pad_to_multiple_of=multiple, **fixed)
    for kind in (task, "unlabelled"):
        cut = encoded(tokenizer, kind, truncation=bool(length), max_length=length)
        assert ours(encoded(tokenizer, kind)) == without_nones(theirs(cut))


@pytest.mark.parametrize("task", ["Seq2Seq", "TokenClassification", None])
@pytest.mark.parametrize("form", [list, Ragged])
def test_their_collators_take_rows(tokenizer, task, form):
    samples = encoded(tokenizer, task)
    batch = NestedBatch({key: form([s[key] for s in samples]) for key in samples[0]})
    theirs = (
        their_collator(tokenizer, task) if task else transformers.DataCollatorWithPadding(tokenizer)
    )
    (result,) = DataLoader(batch.rows, len(samples), collate_fn=theirs)
    assert NestedBatch(result) == theirs(samples)


@pytest.mark.parametrize(
    "options", [{"padding": True}, {"padding": "max_length", "max_length": 500, "truncation": True}]
)
def test_mono_audio(options):
    clips = [np.random.default_rng(n).normal(size=n).astype("f4") for n in (400, 1600, 20_000)]
    extractor = transformers.Wav2Vec2FeatureExtractor(
        do_normalize=False, return_attention_mask=True
    )
    theirs = extractor(clips, sampling_rate=16000, return_tensors="pt", **options)
    length = options.get("max_length")
    pad = Pad(0.0, dim=-1, length=length, truncate=length and "right", mask="attention_mask")
    ours = NestedBatch.collate([{"input_values": clip} for clip in clips], pad=pad)
    assert ours == {**theirs, "attention_mask": theirs["attention_mask"].bool()}


def test_stereo_audio():
    clips = [np.random.default_rng(n).normal(size=(2, n)).astype("f4") for n in (400, 1600, 20_000)]
    extractor = transformers.EncodecFeatureExtractor(feature_size=2)
    theirs = extractor(clips, sampling_rate=24000, padding=True, return_tensors="pt")
    ours = NestedBatch.collate(
        [{"input_values": c} for c in clips], pad=Pad(0.0, dim=-1, mask="padding_mask")
    )
    assert ours == {**theirs, "padding_mask": theirs["padding_mask"].bool()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
def test_images_beside_boxes_and_paths(workers):
    images = [torch.rand(3, h, w) for h, w in ((50, 70), (90, 40), (33, 33))]
    samples = [
        {"pixel_values": image, "boxes": torch.rand(2, 4), "path": f"{i}.jpg"}
        for i, image in enumerate(images)
    ]
    pad = {"pixel_values": Pad(0.0, dim=(-2, -1), multiple_of=32, mask="pixel_mask")}
    (ours,) = DataLoader(
        samples, 3, num_workers=workers, collate_fn=NestedBatch.collator(pad=pad, as_list="boxes")
    )
    processor = transformers.DetrImageProcessor(
        do_resize=False, do_rescale=False, do_normalize=False, pad_size={"height": 96, "width": 96}
    )
    theirs = processor([image.numpy() for image in images], return_tensors="pt")
    assert ours == {
        "pixel_values": theirs["pixel_values"],
        "pixel_mask": theirs["pixel_mask"].bool(),
        "boxes": [sample["boxes"] for sample in samples],
        "path": ["0.jpg", "1.jpg", "2.jpg"],
    }


def _make_env():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Dict(
        state=env.observation_space, parts=gym.spaces.Tuple([gym.spaces.Discrete(2)] * 2)
    )
    return gym.wrappers.TransformObservation(
        env, lambda x: {"state": x, "parts": (int(x[0] > 0), 1)}, space
    )


@pytest.mark.parametrize("batch_size", [(), 3])
def test_vector_environments(batch_size):
    envs = gym.vector.SyncVectorEnv([_make_env] * 3, autoreset_mode="SameStep")
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=0)
    names = ["obs", "reward", "terminated", "truncated", "info"]
    steps = [dict(zip(names, envs.step(np.ones(3, int)), strict=True)) for _ in range(24)]
    assert len({len(step["info"]) for step in steps}) > 1
    rollout = NestedBatch.stack(
        [NestedBatch(step, batch_size) for step in steps], fill={"info": -1}
    )
    rollout = rollout.with_batch_size((24, 3))
    assert np.array_equal(rollout["info", "_episode"], rollout["terminated"])
    for row, step in zip(rollout.rows, steps, strict=True):
        info = step["info"]
        assert row.select("obs") == {"obs": step["obs"]}
        assert row["info", "episode", "l"].tolist() == list(
            info["episode"]["l"] if info else [-1] * 3
        )
        ended = [obs is not None for obs in row["info", "final_obs"]]
        assert ended == step["terminated"].tolist()


@torch.no_grad()
def test_an_evaluation_loop(tokenizer):
    config = transformers.DistilBertConfig(dim=8, n_layers=1, n_heads=1, hidden_dim=8, num_labels=7)
    model = transformers.DistilBertForTokenClassification(config).eval()
    collator = NestedBatch.collator(pad={"labels": -100, ...: 0})
    loader = DataLoader(encoded(tokenizer, "TokenClassification"), 3, collate_fn=collator)
    outputs = [{**model(**batch), "labels": batch["labels"]} for batch in loader]
    collected = NestedBatch.cat(outputs, pad=-100, constants="column")
    from transformers.trainer_pt_utils import nested_concat

    first, second = ({key: out[key] for key in ("logits", "labels")} for out in outputs)
    assert collected.exclude("loss") == nested_concat(first, second)
    assert collected["loss"] == [outputs[0]["loss"]] * 3 + [outputs[1]["loss"]]
