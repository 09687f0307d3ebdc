"""Imitation with action chunks: from the last two observations, predict the next four actions."""

# Needs: gymnasium>=1.1

import tempfile
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from tdict import NestedBatch
from tdict.data import ShardedDataset, ShardWriter

HISTORY, CHUNK, EXECUTED = 2, 4, 2
WINDOWS = {"obs": range(1 - HISTORY, 1), "action": range(CHUNK)}


def expert(obs: np.ndarray) -> float:
    """Swing the pendulum up by pumping energy into it, and then balance it."""
    cos, sin, speed = obs
    if cos > 0.85:
        return float(np.clip(-10 * np.arctan2(sin, cos) - 2 * speed, -2, 2))
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    return float(np.clip(0.5 * speed * missing_energy, -2, 2))


def record(folder: str, episodes: int) -> None:
    """Write the expert's steps, one episode after another, as robot datasets store them."""
    env = gym.make("Pendulum-v1", max_episode_steps=120)
    # Real shards are best left at their default size. These are small, so episodes cross them.
    with ShardWriter(folder, shard_bytes=20_000, dtype={"obs": torch.float32}) as writer:
        for episode in range(episodes):
            obs, done = env.reset(seed=episode)[0], False
            while not done:
                writer.append({"episode": episode, "obs": obs, "action": (action := expert(obs))})
                obs, _, _, done, _ = env.step([action])


class Normalise(nn.Module):
    def __init__(self, mean: NestedBatch, std: NestedBatch) -> None:
        super().__init__()
        self.mean, self.std = mean["obs"], std["obs"]

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return (obs - self.mean) / self.std


def train(data: ShardedDataset) -> nn.Module:
    normalise = Normalise(data.reduce("mean"), data.reduce("std"))  # in a few megabytes
    layers = [nn.Linear(3 * HISTORY, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    policy = nn.Sequential(normalise, nn.Flatten(-2), *layers, nn.Linear(128, CHUNK))
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    for step in range(2000):
        rows = torch.randint(len(data), (256,))
        batch = data.take_windows(rows, WINDOWS, episode="episode")
        if step == 0:
            print(batch)
        # A chunk that runs past its episode's end repeats the last action. The mask marks that.
        loss = (policy(batch["obs"]) - batch["action"]).abs()[batch["action_mask"]].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return policy


@torch.no_grad()
def stays_up(policy: nn.Module, seed: int) -> bool:
    """Play an episode, with a new chunk every few steps. Return whether it ends upright."""
    env = gym.make("Pendulum-v1")
    # As in the windows, the first observation stands in for those before it.
    history = deque([env.reset(seed=seed)[0]] * HISTORY, maxlen=HISTORY)
    for _ in range(200 // EXECUTED):
        for action in policy(torch.as_tensor(np.stack(history)))[:EXECUTED].tolist():
            history.append(env.step([action])[0])
    return bool(history[-1][0] > 0.95)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        record(folder, episodes=100)
        print(data := ShardedDataset(folder))
        policy = train(data)
    successes = sum(stays_up(policy, seed) for seed in range(1000, 1020))
    verdict = "learnt" if successes >= 16 else "failed"
    print(f"upright after {successes} of 20 new episodes: {verdict}")


if __name__ == "__main__":
    main()
