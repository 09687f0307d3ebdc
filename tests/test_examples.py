import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "cartpole.py": ["obs: f32[200, 4] numpy", "they stack back: True"],
    "replay_buffer.py": ["NestedBatch(batch_size=[32])", "action: i64[32]"],
    "ppo.py": ["\nsolved"],
    "text.py": ["'The cat sat on the mat.' is nearest to 'A kitten"],
    "typed_batch.py": ["bright: ['3.jpg', '2.jpg']", "refused: Picture.pixels"],
    "func_transforms.py": ["0.weight: f32[32, 16, 4]", "losses of 5 models"],
    "corpus.py": ["ids: Ragged(i64[1920, *])", "epoch 1: 1920 of 1920 right"],
    "grpo.py": ["ids: Ragged(i64[16, *])", "the loss fell"],
    "finetune.py": ["labels: Ragged(i64[6, *])", "equals the padded loss", "the loss fell"],
    "predictions.py": ["items: Ragged(i64[2000, *])", "accuracy 0.9"],
    "distributed.py": ["'e': 16.0", "mean score: 6.0"],
}


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", *options]


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_example(name, tmp_path):
    launcher = torchrun() if name == "distributed.py" else []
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [sys.executable, *launcher, EXAMPLES / name],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    for text in EXPECTED[name]:
        assert text in result.stdout
    assert f"{EXAMPLES / name}:" not in result.stderr  # tdict's warnings point at the user's line


def test_the_packed_grpo_loss_equals_the_padded_one():
    grpo = runpy.run_path(str(EXAMPLES / "grpo.py"))
    model = grpo["tiny_model"]()
    rows = grpo["roll_out"](model)
    assert len(set(rows["ids"].lengths.tolist())) > 3
    packed = grpo["accumulate_gradients"](model, rows)

    ids = torch.nn.utils.rnn.pad_sequence(list(rows["ids"]), batch_first=True)
    is_answer = (torch.arange(ids.shape[1]) >= rows["prompt"].lengths[:, None]) & (ids != 0)
    logits = model(ids, attention_mask=ids != 0).logits[:, :-1]
    log_probs = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] * is_answer[:, 1:]
    padded = -(rows["advantage"] * log_probs.sum(1) / is_answer.sum(1)).mean()
    assert packed == pytest.approx(padded.item(), abs=1e-6)
    gradients = torch.autograd.grad(padded, list(model.parameters()))
    torch.testing.assert_close([p.grad for p in model.parameters()], list(gradients))
