import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "cartpole.py": ["obs: f32[200, 4] numpy", "they stack back: True"],
    "replay_buffer.py": ["NestedBatch(batch_size=[32])", "action: i64[32]"],
    "ppo.py": ["\nsolved"],
    "text.py": ["'The cat sat on the mat.' is nearest to 'A kitten"],
    "typed_batch.py": ["bright: ['3.jpg', '2.jpg']", "refused: Picture.pixels"],
    "func_transforms.py": ["0.weight: f32[32, 16, 4]", "losses of 5 models"],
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
