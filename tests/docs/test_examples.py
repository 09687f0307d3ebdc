import multiprocessing
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tdict.data import MinibatchSampler, ShardedDataset

from ..support import loopback

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPECTED = {
    "cartpole.py": ["obs: f32[200, 4] numpy", "they stack back: True"],
    "dqn.py": ["\nsolved"],
    "hindsight.py": ["with hindsight: learnt", "without: did not learn"],
    "detection.py": ["images: f32[", "boxes: list[", "new images: learnt"],
    "imitation.py": [
        "12000 rows in 15 shards",
        "obs: f32[256, 2, 3]",
        "action_mask: bool[256, 4]",
        "episodes: learnt",
    ],
    "ppo.py": ["\nsolved"],
    "text.py": ["'The cat sat on the mat.' is nearest to 'A kitten"],
    "typed_batch.py": ["bright: ['3.jpg', '2.jpg']", "refused: Picture.pixels"],
    "func_transforms.py": ["0.weight: f32[32, 16, 4]", "losses of 5 models"],
    "corpus.py": ["ids: Ragged(i64[1920, *])", "epoch 1: 1920 of 1920 right"],
    "grpo.py": ["ids: Ragged(i64[16, *])", "the loss fell"],
    "finetune.py": ["labels: Ragged(i64[6, *])", "equals the padded loss", "the loss fell"],
    "predictions.py": ["items: Ragged(i64[2000, *])", "accuracy 0.9"],
    "trainer.py": ["labels: Ragged(i64[24, *])", "the test loss fell"],
    "lightning_audio.py": ["Clips(batch_size=[16])", "wrong in 0 of 30 test files"],
    "debugging.py": ["the NaN comes from ['c.csv']", "the batches differ", "the fix passes"],
    "distributed.py": ["'e': 16.0", "mean score: 6.0"],
    "ray_actors.py": ["log_probs: Ragged(f32[128, *])", "the order is restored"],
    "ray_data.py": ["ids: i64[100, 9]", "300 rows, with 1800 of 1800 tokens"],
}
IN_TURN = {"write_shards.py", "train_on_shards.py"}
# The README's first command, and the scripts that start processes of their own.
IN_A_NEW_INTERPRETER = {"cartpole.py", "detection.py", "lightning_audio.py", "write_shards.py"}


def torchrun(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def run_as_main(script, folder):
    os.chdir(folder)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), number)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = [script]
    runpy.run_path(script, run_name="__main__")


def run_forked(script, folder):
    """Run a script in a child of a server that has done the slow imports once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    process = context.Process(target=run_as_main, args=(str(script), folder))
    process.start()
    process.join(600)
    process.kill()
    streams = [(folder / name).read_text("utf-8") for name in ("stdout", "stderr")]
    return subprocess.CompletedProcess(script, process.exitcode, *streams)


def output_of(name, folder, *arguments, ranks=None):
    launcher = torchrun(ranks) if ranks else [sys.executable]
    if name.startswith("ray_"):
        if not loopback.is_available():
            pytest.skip("needs a network namespace")
        launcher = [*loopback.PREFIX, *launcher]
    if (
        launcher == [sys.executable]
        and name not in IN_A_NEW_INTERPRETER
        and sys.platform == "linux"
    ):
        result = run_forked(EXAMPLES / name, folder)
    else:
        interface = "lo0" if sys.platform == "darwin" else "lo"
        env = {**os.environ, "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        command = [*launcher, EXAMPLES / name, *arguments]
        result = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=600
        )
    assert result.returncode == 0, result.stderr
    assert f"{EXAMPLES / name}:" not in result.stderr  # tdict's warnings point at the user's line
    return result.stdout


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_names_the_packages_that_it_imports(path):
    code = path.read_text("utf-8")
    needs = re.findall(r"(?<!\S)[a-z]+", "".join(re.findall(r"(?m)^# Needs: (.*)", code)))
    imported = {*re.findall(r"(?m)^(?:import|from) (\w+)", code)} - sys.stdlib_module_names
    imported = {"pillow" if name == "PIL" else name for name in imported}
    indirect = {"accelerate"} if "Trainer," in code else set()
    assert set(needs) - indirect == imported - {"numpy", "tdict", "torch"}


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - IN_TURN))
def test_example(name, tmp_path):
    output = output_of(name, tmp_path, ranks=2 if name == "distributed.py" else None)
    for text in EXPECTED[name]:
        assert text in output


def test_writing_shards_and_training_on_them(tmp_path):
    assert "keys=['ids', 'text', 'source']" in output_of("write_shards.py", tmp_path)
    first = output_of("train_on_shards.py", tmp_path, "--steps=4", ranks=2)
    second = output_of("train_on_shards.py", tmp_path, "--steps=4", ranks=1)
    steps = re.findall(r"step (\d+), (\d+) rows, loss (.*)", first + second)
    assert f"resumed on 1 ranks: {{'epoch': 0, 'step': 4, 'rows': {steps[3][1]}}}" in second
    assert [int(step) for step, _, _ in steps] == list(range(1, 9))
    assert float(steps[-1][2]) < float(steps[0][2]) - 1
    # Twelve minibatches were taken: the first of the epoch, in one process's order.
    script = runpy.run_path(str(EXAMPLES / "train_on_shards.py"))
    train, held_out = script["split_and_mix"](tmp_path / "corpus", {"manual": 1, "code": 2.5})
    minibatches = list(MinibatchSampler(train, 256, by="ids"))
    assert int(steps[-1][1]) == sum(map(len, minibatches[:12]))
    assert f"on {len(held_out)} held-out rows" in second
    code_rows = len(ShardedDataset(tmp_path / "corpus" / "code")) - len(held_out) // 2
    assert train[:]["source"].count("code") == round(2.5 * code_rows)

    # A packed block gives each document the logits that it has alone.
    config = script["GPT2Config"](n_embd=8, n_layer=1, n_head=1, use_cache=False)
    model, samples = script["GPT2LMHeadModel"](config).eval(), train.__getitems__(minibatches[0])
    block = script["pack"](samples)["block"]
    alone = torch.cat([model(sample["ids"].long()[None]).logits[0] for sample in samples])
    assert block["input_ids"].shape == (1, 256) and len(samples) > 1
    torch.testing.assert_close(model(**block).logits[0, : len(alone)], alone)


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


def test_the_dqn_resumes_from_its_checkpoint(tmp_path, capsys):
    dqn, file = runpy.run_path(str(EXAMPLES / "dqn.py")), tmp_path / "run.pt"
    threads = torch.get_num_threads()
    dqn["main"](file, steps=200)
    before = torch.load(file)["agent"]
    rows = capsys.readouterr().out.split()[-2]
    dqn["main"](file, steps=5)
    torch.set_num_threads(threads)
    assert f"resumed at step 200 with {rows} rows" in capsys.readouterr().out
    after = torch.load(file)["agent"]
    assert after["optimizer"]["state"][0]["step"] == before["optimizer"]["state"][0]["step"] + 5

    agent = dqn["Agent"]()
    agent.load_state_dict(after)
    agent.buffer.end_episodes("truncated")
    steps = agent.buffer.to_batch()
    goes_on = ~(steps["terminated"] | steps["truncated"])[:-1]
    assert torch.equal(steps["next_obs"][:-1][goes_on], steps["obs"][1:][goes_on])
    assert (steps["reward"] == 1).all()  # a reset step has the reward 0


def test_ppo_bootstraps_after_a_time_limit_but_not_after_termination():
    ppo = runpy.run_path(str(EXAMPLES / "ppo.py"))
    rollout, was_cut = ppo["Rollout"].zeros((1, 16)), np.arange(16) == 1
    info = {"final_obs": np.array([None, np.full(4, 7, np.float32), *[None] * 14], object)}
    rollout.done[0, :2] = True
    rollout.lost_value[0] = ppo["lost_value"](lambda obs: obs, was_cut, info)
    ppo["add_advantages"](rollout, torch.full((16,), 3.0))
    assert rollout.advantage[0, :3].tolist() == pytest.approx([0, 0.98 * 7, 0.98 * 3])
