import dataclasses
import pickle
from typing import Annotated

import pytest
import torch
from torch import Tensor

from tdict import Const, NestedBatch, Spec


class Audio(NestedBatch):
    wav: Tensor
    rate: Annotated[int, Const]
    gain: Annotated[float, Const] = 0.1
    classes: Annotated[list[str], Const] = dataclasses.field(default_factory=lambda: ["a", "b"])
    window: Annotated[Tensor, Spec(2), Const] | None = None


class Clip(NestedBatch):
    audio: "Audio"


def sample(rate=8):
    return {"wav": torch.ones(3), "rate": rate, "gain": 0.1, "window": torch.arange(2.0)}


def entries(rate=8):
    return sample(rate) | {"wav": torch.ones(2, 3)}


def check(audio, rows=2):
    assert type(audio) is Audio and audio.batch_size == (rows,)
    for part in (audio, audio[[1, 0]], audio[0], audio * 2):
        assert (type(part.rate), part.rate, part.gain) == (int, 8, 0.1)
        assert (part.classes, part.window.tolist()) == (["a", "b"], [0, 1])


def first_row():
    return {**entries(), "wav": torch.ones(1, 3)}


BUILDS = {
    "keywords": lambda: Audio(**entries()),
    "wrapped": lambda: Audio(**entries(Const(8))),
    "sized": lambda: Audio.from_dict(entries(), 2),
    "as frameworks rebuild": lambda: Audio(dict(Audio(**entries()))),
    "from a plain batch": lambda: Audio(NestedBatch(entries()), batch_size=2),
    "replace": lambda: dataclasses.replace(Audio(**entries(1)), rate=8),
    "merge": lambda: Audio(**entries(1)) | {"rate": 8},
    "nested": lambda: Clip(audio=entries()).audio,
    "stack": lambda: Audio.stack([sample(), sample()]),
    "stack of batches": lambda: Audio.stack([NestedBatch(sample(), ()), sample()]),
    "stack of tuples": lambda: Audio.stack([(*sample().values(),)] * 2, names=list(sample())),
    "collate": lambda: Audio.collate(iter([sample(), sample()]), pad=0),
    "collate of rows": lambda: Audio.collate(Audio(**entries()).rows),
    "nested collate": lambda: Clip.collate([{"audio": sample()}] * 2).audio,
    "cat": lambda: Audio.cat([first_row(), first_row()]),
    "pad_stack": lambda: Audio.pad_stack([first_row(), first_row()], mask_key=None).flatten(),
    "pickle": lambda: pickle.loads(pickle.dumps(Audio(**entries()))),
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_plain_value_becomes_a_constant(build):
    check(build())


def test_assignment_growth_and_files(tmp_path):
    audio = Audio(**entries(1))
    audio.rate = 8
    row = sample() | {"classes": ["a", "b"]}
    audio[0] = row
    audio.append(row)
    audio.extend([row])
    audio.extend(first_row() | {"classes": ["a", "b"]})
    audio.save(tmp_path / "file")
    check(Audio.load(tmp_path / "file"), 5)
    clip = Clip(audio=entries(1))
    clip.audio = entries()
    check(clip.audio)


def test_the_arguments_are_not_changed():
    given, batch = {"audio": sample()}, NestedBatch(entries())
    Clip.stack([given])
    Audio(batch, batch_size=2)
    assert type(given["audio"]["rate"]) is int and batch.to_dict()["rate"] == 8


def test_a_table_repeats_the_value_and_gives_it_back():
    pytest.importorskip("pyarrow")

    class Row(NestedBatch):
        x: Tensor
        rate: Annotated[int, Const]
        task: Annotated[str, Const]

    rows = Row(x=torch.ones(2), rate=8, task="asr")
    assert Row.from_table(rows.to_table()) == rows


def test_values_that_differ_are_refused():
    with pytest.raises(ValueError, match=r"'rate'.*8.*16"):
        Audio.collate([sample(8), sample(16)])
    with pytest.raises(ValueError, match=r"'rate'.*8 in row 0 and 16 in row 1"):
        Audio(NestedBatch(wav=torch.ones(2), rate=torch.tensor([8, 16])))
    with pytest.raises(ValueError, match=r"'classes'.*'a' in row 0 and 'b' in row 1"):
        Audio(NestedBatch(wav=torch.ones(2), rate=Const(8), classes=["a", "b"]))


@pytest.mark.parametrize(
    "wrong",
    [{"rate": "8"}, {"rate": torch.tensor([8, 8])}, {"classes": [1]}, {"window": torch.ones(3)}],
)
def test_the_type_is_checked(wrong):
    with pytest.raises((TypeError, ValueError), match=f"Audio.{next(iter(wrong))} is declared"):
        Audio(**entries() | wrong)


def test_zeros_needs_a_default():
    class Blank(NestedBatch):
        x: Annotated[Tensor, Spec()]
        rate: Annotated[int, Const] = 8

    class Required(NestedBatch):
        rate: Annotated[int, Const]

    assert Blank.zeros(3) == Blank(x=torch.zeros(3))
    with pytest.raises(ValueError, match=r"Required\.rate.*Give it a default"):
        Required.zeros(3)


@pytest.mark.parametrize("cls", [Audio, NestedBatch])
@pytest.mark.parametrize("join", ["cat", "pad_stack"])
@pytest.mark.parametrize("change", [{"rate": 4}, {"window": None}])
def test_a_join_never_makes_a_column_of_the_field(cls, join, change):
    audio = Audio(**entries())
    options = {"constants": "column"} | ({"mask_key": None} if join == "pad_stack" else {})
    assert getattr(cls, join)([audio, audio], **options)["rate"] == 8
    with pytest.raises(ValueError, match="declared as Const"):
        getattr(cls, join)([audio, audio | change], **options)


def test_errors_show_the_annotation_as_it_was_written():
    with pytest.raises(TypeError, match=r"declared as Annotated\[int, Const\],"):
        Audio(**entries("x"))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch")
def test_compiled_code_can_be_the_first_to_use_a_class(dynamic):
    class Inner(NestedBatch):
        y: Annotated[Tensor, Spec("n")]
        rate: Annotated[int, Const] = 3

    class Outer(NestedBatch):
        x: Annotated[Tensor, Spec(4)]
        inner: Inner
        extra: Tensor | None = None

    def build(x):
        batch = Outer(x=x * 2, inner=Inner(y=x + 1), extra=x)
        batch.x = batch.x + batch.inner.rate
        return batch

    compiled = torch.compile(build, fullgraph=True, backend="eager", dynamic=dynamic)
    assert compiled(torch.ones(3, 4)) == build(torch.ones(3, 4))
