"""A prioritized, n-step double DQN on eight CartPoles, which can stop and resume.

python examples/dqn.py --checkpoint run.pt --steps 500   # stops early
python examples/dqn.py --checkpoint run.pt               # goes on from there
"""

# Needs: gymnasium>=1.1

import argparse
import copy
from collections import deque
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from tdict import NestedBatch
from tdict.data import ReplayBuffer

ENVS, N_STEP, GAMMA, GOAL = 8, 3, 0.99, 195
# The rewards of the next three steps, and the state after the last of them. Near an episode's end
# the offsets stop at its last row, and "reward_mask" says how many rewards are real.
OFFSETS = {"reward": range(N_STEP), "next_obs": N_STEP - 1, "terminated": N_STEP - 1}


class Agent:
    def __init__(self) -> None:
        self.net = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 1e-3)
        self.buffer = ReplayBuffer(
            50_000, envs=ENVS, ends=["terminated", "truncated"], alpha=0.6, dtype=torch.float32
        )

    def act(self, obs: np.ndarray, epsilon: float) -> np.ndarray:
        with torch.no_grad():
            best = self.net(torch.as_tensor(obs)).argmax(1)
        return best.where(torch.rand(ENVS) > epsilon, torch.randint(2, (ENVS,))).numpy()

    @torch.no_grad()
    def n_step_return(self, batch: NestedBatch) -> Tensor:
        is_real, next_obs = batch["reward_mask"], batch["next_obs"]
        rewards = (batch["reward"] * is_real) @ GAMMA ** torch.arange(N_STEP)
        value = self.target(next_obs).gather(1, self.net(next_obs).argmax(1, keepdim=True))[:, 0]
        # A truncated episode would have gone on, so only termination cuts off the value.
        return rewards + GAMMA ** is_real.sum(1) * ~batch["terminated"] * value

    def learn(self) -> None:
        batch, index, weight = self.buffer.sample_prioritized(128, beta=0.5, offsets=OFFSETS)
        value = self.net(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        error = value - self.n_step_return(batch)
        self.optimizer.zero_grad()
        (weight * error.square()).mean().backward()
        self.optimizer.step()
        self.buffer.update_priorities(index, error.abs() + 1e-3)
        with torch.no_grad():
            NestedBatch.from_module(self.target).lerp_(NestedBatch.from_module(self.net), 0.02)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in vars(self).items():
            part.load_state_dict(state[name])


def train(agent: Agent, steps: range) -> int:
    """Take these steps in new environments, or fewer if the goal is met. Return the next step."""
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", max_episode_steps=250)
    obs, _ = envs.reset(seed=steps.start)
    was_reset, running, returns = np.zeros(ENVS, bool), np.zeros(ENVS), deque([0.0], maxlen=20)
    for t in steps:
        action = agent.act(obs, epsilon=max(0.03, 1 - t / 1000))
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        running += reward
        done = terminated | truncated
        returns.extend(running[done])
        running[done] = 0
        step = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        # Gymnasium spends the step after an episode's end on the reset. That is no transition.
        agent.buffer.add(step, where=~was_reset)
        obs, was_reset = next_obs, done
        if len(agent.buffer) >= 1000:
            agent.learn()
        is_last = t == steps[-1] or mean(returns) > GOAL
        if t % 100 == 0 or is_last:
            print(f"\rstep {t:5}, mean return {mean(returns):5.1f}", end="", flush=True)
        if is_last:
            print("\nsolved" if mean(returns) > GOAL else "\nnot solved yet")
            return t + 1
    return steps.start


def main(checkpoint: Path | None, steps: int) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    agent, start = Agent(), 0
    if checkpoint and checkpoint.exists():
        state = torch.load(checkpoint)
        agent.load_state_dict(state["agent"])
        agent.buffer.end_episodes("truncated")  # the environments will start new ones
        torch.set_rng_state(state["random"])
        start = state["step"]
        print(f"resumed at step {start} with {len(agent.buffer)} rows")
    stop = train(agent, range(start, start + steps))
    if checkpoint:
        state = {"agent": agent.state_dict(), "random": torch.get_rng_state(), "step": stop}
        torch.save(state, partial := checkpoint.with_suffix(".partial"))
        partial.replace(checkpoint)  # so that a kill during the save leaves the old file
        print(f"saved at step {stop} with {len(agent.buffer)} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="the file to resume from and to save to")
    parser.add_argument("--steps", type=int, default=20_000, help="the most to take in this run")
    main(**vars(parser.parse_args()))
