"""python -m tdict"""

import subprocess
import sys

import pytest
import torch

from tdict import NestedBatch
from tdict.__main__ import main
from tdict.data import ShardWriter

ESCAPE = "\x1b]0;title\x07\x9b"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tdict", *map(str, arguments)])
        try:
            main()
        except SystemExit as error:
            assert error.code
            return "failed: " + str(error.code) + capsys.readouterr().err
        return capsys.readouterr().out

    return run


def test_it_runs_as_a_module(tmp_path):
    NestedBatch(x=torch.ones(2), name=["é", "名"]).save(tmp_path / "a")
    command = [sys.executable, "-X", "utf8=0", "-m", "tdict", tmp_path / "a"]
    output = subprocess.check_output(command, env={"PYTHONIOENCODING": "ascii"}, text=True)
    assert "f32[2]" in output and "\\xe9" in output


def test_a_folder_in_each_state(run, tmp_path):
    assert "No such file" in run(tmp_path / "missing") and "has no .safetensors" in run(tmp_path)
    with ShardWriter(tmp_path, shard_bytes=1) as writer:
        writer.extend({"x": torch.arange(3)})
        assert run(tmp_path).startswith("failed: ") and "pass --partial" in run(tmp_path)
        assert "2 rows in 2 shards" in run(tmp_path, "--partial")
    assert "i64[3]" in run(tmp_path, "--read-all")
    shard = tmp_path / "shard-000001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    for path in (tmp_path, shard):
        assert "shard-000001.safetensors': it is truncated" in run(path)


def test_text_sends_no_control_codes(run, tmp_path):
    NestedBatch({ESCAPE: [ESCAPE], "c": ESCAPE}).save(tmp_path / f"{ESCAPE}.safetensors")
    outputs = [run(tmp_path), run(tmp_path / f"{ESCAPE}.safetensors"), run(tmp_path, ESCAPE)]
    NestedBatch(other=[1]).save(tmp_path / f"{ESCAPE}2.safetensors")
    for output in [*outputs, run(tmp_path), run(tmp_path / ESCAPE)]:
        assert "title" in output and output.replace("\n", "").isprintable()
