"""Collects CartPole steps as plain dicts, and works with them as one batch."""

# Needs: gymnasium>=1.1

from typing import Any

import gymnasium as gym
import torch

from tdict import NestedBatch


def collect(count: int) -> list[dict[str, Any]]:
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    steps = []
    for _ in range(count):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        steps.append({"obs": obs, "action": action, "reward": reward, "done": done, "info": info})
        obs = env.reset()[0] if done else next_obs
    return steps


def main() -> None:
    # info has an "episode" key only on an episode's last step, so keep the union of the keys.
    batch = NestedBatch.stack(collect(200), key_mode="union")
    print(batch)
    print("rows 10 to 19:", batch[10:20].batch_size)

    endings = batch[batch["done"]]
    print("episode lengths:", [int(episode["l"]) for episode in endings["info", "episode"]])

    edited = batch.clone()
    edited.at[edited["done"]].reward = -1.0
    print("total reward:", batch["reward"].sum().item(), "edited:", edited["reward"].sum().item())

    centred = batch.select("obs", "reward").apply(lambda x: x - x.mean(0))
    print("centred first observation:", centred[0]["obs"])

    device = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    moved = batch.to(device)
    rows = moved.unbind()
    print(f"{len(rows)} rows on {moved.device}; they stack back:", NestedBatch.stack(rows) == moved)


if __name__ == "__main__":
    main()
