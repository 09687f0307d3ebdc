"""PPO on CartPole, with a typed rollout of batch size (steps, environments)."""

# Needs: gymnasium>=1.1

import argparse
import time
from collections import deque
from statistics import mean
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from tdict import NestedBatch, Spec

STEPS, ENVS, GAMMA, LAMBDA, CLIP, GOAL = 64, 16, 0.98, 0.9, 0.2, 195


class Rollout(NestedBatch):
    obs: Annotated[Tensor, Spec(4)]
    action: Annotated[Tensor, Spec(dtype=int)]
    log_prob: Annotated[Tensor, Spec()]
    value: Annotated[Tensor, Spec()]
    reward: Annotated[Tensor, Spec()]
    done: Annotated[Tensor, Spec(dtype=bool)]
    lost_value: Annotated[Tensor, Spec()]
    advantage: Annotated[Tensor, Spec()]


def network(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def lost_value(critic: nn.Module, was_cut: np.ndarray, info: dict[str, Any]) -> Tensor:
    """Return the value of the last state where a time limit cut an episode short, and else 0."""
    value = torch.zeros(ENVS)
    if was_cut.any():  # `step` returned the first observation of the next episode instead
        value[was_cut] = critic(torch.as_tensor(np.stack(info["final_obs"][was_cut])))[:, 0]
    return value


def add_advantages(rollout: Rollout, value: Tensor) -> None:
    advantage = torch.zeros(ENVS)
    for step in reversed(rollout.rows):
        future = GAMMA * torch.where(step.done, step.lost_value, value + LAMBDA * advantage)
        advantage, value = step.reward + future - step.value, step.value
        step.advantage.copy_(advantage)  # a row is a view


def loss(batch: Rollout, actor: nn.Module, critic: nn.Module) -> Tensor:
    ratio = (Categorical(logits=actor(batch.obs)).log_prob(batch.action) - batch.log_prob).exp()
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    error = critic(batch.obs)[:, 0] - (batch.value + batch.advantage)
    return (0.5 * error.square() - gain).mean()


def main(updates: int) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    reset = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", reset)
    actor, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
    rollout = Rollout.zeros((STEPS, ENVS))
    obs = torch.as_tensor(envs.reset(seed=0)[0])
    running, returns, start = torch.zeros(ENVS), deque[float](maxlen=100), time.monotonic()

    for update in range(1, updates + 1):
        with torch.no_grad():
            for t in range(STEPS):
                policy = Categorical(logits=actor(obs))
                action, step = policy.sample(), rollout.at[t]
                step.update(obs=obs, action=action, log_prob=policy.log_prob(action))
                next_obs, reward, terminated, truncated, info = envs.step(action.numpy())
                step.update(value=critic(obs)[:, 0], reward=reward, done=terminated | truncated)
                step.update(lost_value=lost_value(critic, truncated & ~terminated, info))
                obs = torch.as_tensor(next_obs)
                running += step.reward
                returns.extend(running[step.done].tolist())
                running[step.done] = 0
            add_advantages(rollout, critic(obs)[:, 0])
        for _ in range(8):
            for batch in rollout.reshape(-1).minibatches(256, shuffle=True):
                optimizer.zero_grad()
                loss(batch, actor, critic).backward()
                optimizer.step()
        progress = f"{update * STEPS * ENVS:6} steps, {time.monotonic() - start:4.1f} s"
        print(
            f"\r{progress}, mean return of the last 100 episodes {mean(returns):5.1f}",
            end="",
            flush=True,
        )
        if mean(returns) > GOAL:
            break
    print("\nsolved" if mean(returns) > GOAL else "\nnot solved yet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=200, help="the most to run")
    main(parser.parse_args().updates)
