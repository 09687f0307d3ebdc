"""A ring replay buffer of CartPole steps."""

import gymnasium as gym

from tdict import NestedBatch

CAPACITY = 500

env = gym.make("CartPole-v1")
obs, _ = env.reset(seed=0)
buffer = NestedBatch(obs=obs, action=0, reward=0.0, next_obs=obs, done=False).new_zeros(CAPACITY)

for t in range(2000):
    action = env.action_space.sample()
    next_obs, reward, terminated, truncated, _ = env.step(action)
    step = {
        "obs": obs,
        "action": action,
        "reward": reward,
        "next_obs": next_obs,
        "done": terminated,
    }
    buffer[t % CAPACITY] = step
    obs = env.reset()[0] if terminated or truncated else next_obs
    minibatch = buffer[: t + 1].sample_rows(32).to("cpu")  # a learner would train on this

print(minibatch)
