"""The two-step protocol in plain eager PyTorch, batched over episodes, one seed after another on one core."""

import json
import math
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Normal

EPISODES, MINIBATCH, EPOCHS = 2048, 512, 4
DELTA, NOISE, FLOOR = 0.15, 0.3, 0.05


class Agent(nn.Module):
    def __init__(self, rank: int, initial_route: float):
        super().__init__()
        self.encoder = nn.Linear(8, 64)
        self.trunk = nn.Sequential(nn.Linear(66, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.route, self.control, self.value = nn.Linear(64, 2), nn.Linear(64, 3), nn.Linear(64, 1)
        self.log_std = nn.Parameter(torch.full((3,), -0.5))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.route.bias.data[1] = math.log(initial_route / (1 - initial_route))
        basis = torch.linalg.qr(torch.randn(64, 64)).Q[:, :rank]
        self.projector = basis @ basis.T

    def features(self, senses: Tensor, context: Tensor) -> Tensor:
        return self.trunk(torch.cat([self.encoder(senses).tanh() @ self.projector, context], -1))

    def at_root(self, size: int) -> tuple[Bernoulli, Tensor]:
        features = self.features(torch.zeros(size, 8), torch.zeros(size, 2))
        probability = FLOOR + (1 - 2 * FLOOR) * self.route(features).softmax(-1)[:, 1]
        return Bernoulli(probability, validate_args=False), self.value(features)[:, 0]

    def at_control(self, senses: Tensor, branch: Tensor) -> tuple[Normal, Tensor]:
        features = self.features(senses, torch.stack([1 - branch, branch], -1))
        return Normal(self.control(features), self.log_std.exp(), validate_args=False), self.value(features)[
            :, 0
        ]


@torch.no_grad()
def play(agent: Agent, size: int, mean_control: bool = False) -> list[Tensor]:
    route, root_value = agent.at_root(size)
    branch = route.sample()
    silent = torch.where(torch.rand(size) < 0.5, 1, 2 * branch.long())
    active = torch.arange(3) != silent[:, None]
    target = torch.randn(size, 3) * active
    senses = torch.cat([target + NOISE * torch.randn(size, 3), torch.randn(size, 5)], -1)
    control, value = agent.at_control(senses, branch)
    action = control.mean if mean_control else control.sample()
    reward = DELTA * branch - ((action - target) ** 2 * active).sum(-1)
    advantage = reward - value
    root_advantage = value - root_value + 0.95 * advantage
    log_probs = route.log_prob(branch), control.log_prob(action).sum(-1)
    return [reward, senses, branch, action, root_advantage, advantage, *log_probs]


def step_loss(log_ratio: Tensor, advantage: Tensor, value_error: Tensor, entropy: Tensor) -> Tensor:
    ratio, advantage = log_ratio.exp(), (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return -surrogate.mean() + 0.5 * (value_error**2).mean() - 0.01 * entropy.mean()


def train(case: dict[str, Any], seed: int) -> float:
    torch.manual_seed(seed)
    agent = Agent(case["rank"], case["initial_route"])
    others = [value for name, value in agent.named_parameters() if not name.startswith("route")]
    adam = torch.optim.Adam([{"params": others}, {"params": agent.route.parameters(), "lr": 0.9e-4}], lr=3e-4)
    for _ in range(case["steps"] // (2 * EPISODES)):
        batch = play(agent, EPISODES)
        for _ in range(EPOCHS):
            for rows in torch.randperm(EPISODES).split(MINIBATCH):
                reward, senses, branch, action, root_advantage, advantage, root_old, old = (
                    x[rows] for x in batch
                )
                route, root_value = agent.at_root(MINIBATCH)
                control, value = agent.at_control(senses, branch)
                root_ratio, ratio = route.log_prob(branch) - root_old, control.log_prob(action).sum(-1) - old
                loss = step_loss(root_ratio, root_advantage, root_value - reward, route.entropy())
                loss += step_loss(ratio, advantage, value - reward, control.entropy().sum(-1))
                adam.zero_grad()
                loss.backward()
                adam.step()
    return float(play(agent, case["eval_episodes"], mean_control=True)[0].mean())


def main(case: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    train(case | {"steps": 2 * EPISODES}, 0)  # The first optimiser step imports much of PyTorch.
    start = time.perf_counter()
    returns = [train(case, seed) for seed in range(case["seeds"])]
    return {"compile_seconds": 0.0, "run_seconds": time.perf_counter() - start, "outcomes": returns}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
