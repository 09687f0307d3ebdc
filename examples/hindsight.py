"""A DQN that flips bits until they match a goal. It learns with hindsight, and not without.

The only reward is for reaching the goal, which random play almost never does. Hindsight replaces
a step's goal by a state that its episode did reach later (Andrychowicz et al., 2017).
"""

import copy

import torch
from torch import Tensor, nn

from tdict import NestedBatch
from tdict.data import ReplayBuffer

BITS, ENVS, GAMMA, ROUNDS = 14, 64, 0.9, 100


def play(net: nn.Module, buffer: ReplayBuffer, epsilon: float) -> float:
    """Store one episode of each environment, and return the share that reached their goals."""
    state, goal = torch.randint(2, (2, ENVS, BITS)).float()
    is_playing = torch.ones(ENVS, dtype=torch.bool)
    for t in range(BITS):
        with torch.no_grad():
            best = net(torch.cat([state, goal], 1)).argmax(1)
        action = best.where(torch.rand(ENVS) > epsilon, torch.randint(BITS, (ENVS,)))
        next_state = (state - nn.functional.one_hot(action, BITS)).abs()
        has_won = (next_state == goal).all(1)
        step = {"state": state, "goal": goal, "action": action, "next_state": next_state}
        buffer.add(step | {"done": has_won | (t == BITS - 1)}, where=is_playing)
        state, is_playing = next_state, is_playing & ~has_won
    return 1 - is_playing.float().mean().item()


def future_goals(buffer: ReplayBuffer, ids: Tensor) -> Tensor:
    """Return for each row a state that it, or a later step of its episode, led to."""
    _, steps_left = buffer.shift(ids, BITS)
    later, _ = buffer.shift(ids, (torch.rand(len(ids)) * (steps_left + 1)).long())
    goals: Tensor = buffer.at[later]["next_state"]
    return goals


def loss_of(batch: NestedBatch, net: nn.Module, target: nn.Module) -> Tensor:
    state, next_state, goal = batch["state"], batch["next_state"], batch["goal"]
    with torch.no_grad():
        later = target(torch.cat([next_state, goal], 1)).amax(1).clamp(0, 1)
        wanted = torch.where((next_state == goal).all(1), 1, GAMMA * later)
    value = net(torch.cat([state, goal], 1)).gather(1, batch["action"][:, None])[:, 0]
    return nn.functional.mse_loss(value, wanted)


def train(relabelled: int) -> float:
    """Train with that many of each 128 rows relabelled, and return the final rate of success."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    target, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters(), 3e-3)
    buffer = ReplayBuffer(100_000, envs=ENVS, ends="done", next_of={"next_state": "state"})
    for _ in range(ROUNDS):
        play(net, buffer, epsilon=0.2)
        for _ in range(25):
            ids = buffer.sample_ids(128)
            batch = buffer[ids]
            batch.at[:relabelled]["goal"] = future_goals(buffer, ids[:relabelled])
            optimizer.zero_grad()
            torch.autograd.backward(loss_of(batch, net, target))
            optimizer.step()
        target.load_state_dict(net.state_dict())
    return play(net, buffer, epsilon=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, relabelled in (("with hindsight", 100), ("without", 0)):
        rate = train(relabelled)
        print(f"{name}: {'learnt' if rate > 0.5 else 'did not learn'}, {rate:.0%} reach the goal")
