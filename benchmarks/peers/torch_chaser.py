"""The chaser-explorer report's rollout and update in plain eager PyTorch, batched over episodes.

It uses PyTorch's own `nn.RNN` and fused attention, and a key/value cache to act.
"""

import json
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EPISODES, STEPS, EPOCHS, HEADS, FRAMES = 40, 100, 4, 4, 8
MOVES = torch.tensor([(-1, 0), (0, 1), (1, 0), (0, -1)])
COLLISION, NEW_FIELD, OTHER = torch.tensor([(1.0, -1.0), (0.1, 1.0), (-0.1, -0.5)])[..., None]


def linear(inputs: int, outputs: int, gain: float | None = 1.0) -> nn.Linear:
    """With Glorot's start at this gain, or else He's."""
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(layer.weight) if gain is None else nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


# Each network maps (time, episodes, 200) and a memory to features. To act, time is 1 and `memory` is a dict
# that it updates. To train, time is the whole episode and `memory` is empty.


class RNN(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.rnn: Any = nn.RNN(200, width, nonlinearity="relu")
        nn.init.kaiming_uniform_(self.rnn.weight_ih_l0)
        nn.init.orthogonal_(self.rnn.weight_hh_l0, 0.8)
        nn.init.zeros_(self.rnn.bias_ih_l0)
        nn.init.zeros_(self.rnn.bias_hh_l0)

    def forward(self, x: Tensor, memory: dict[Any, Any]) -> Tensor:
        features, memory["state"] = self.rnn(x, memory.get("state"))
        return features


class FrameStack(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.hidden_0, self.hidden_1 = linear(200 * FRAMES, width, None), linear(width, width, None)

    def forward(self, x: Tensor, memory: dict[Any, Any]) -> Tensor:
        history = torch.cat([memory.get("frames", x.new_zeros(FRAMES - 1, *x.shape[1:])), x])
        memory["frames"] = history[len(x) :]
        stack = torch.cat([history[frame : frame + len(x)] for frame in range(FRAMES)], -1)
        return self.hidden_1(self.hidden_0(stack).relu()).relu()


class SSM(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.input = nn.ModuleList([linear(200, width), linear(width, width)])
        self.gate = nn.ModuleList(linear(width, width, 0.5) for _ in range(2))
        self.output = nn.ModuleList(linear(width, width) for _ in range(2))
        for name, parameter in self.gate.named_parameters():
            if name.endswith("bias"):
                nn.init.ones_(parameter)

    def forward(self, x: Tensor, memory: dict[Any, Any]) -> Tensor:
        for layer in range(2):
            drive = self.input[layer](x)
            state, states = memory.get(layer, torch.zeros_like(drive[0])), []
            for a, u in zip(self.gate[layer](drive).sigmoid().unbind(), drive.unbind(), strict=True):
                state = torch.lerp(u, state, a)
                states.append(state)
            memory[layer], x = state, self.output[layer](torch.stack(states)).relu()
        return x


class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.attention_norm, self.feedforward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.output = linear(width, 3 * width), linear(width, width, 0.25)
        self.expand, self.contract = linear(width, 2 * width), linear(2 * width, width, 0.25)

    def forward(self, z: Tensor, memory: dict[Any, Any], now: int) -> Tensor:
        qkv = self.qkv(self.attention_norm(z)).unflatten(-1, (3, HEADS, -1)).permute(2, 1, 3, 0, 4)
        queries, keys, values = qkv.unbind()
        if len(z) == 1:
            if now == 0:
                memory[self] = z.new_empty(2, z.shape[1], HEADS, STEPS, qkv.shape[-1])
            memory[self][:, :, :, now : now + 1] = qkv[1:]
            keys, values = memory[self][:, :, :, : now + 1]
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=len(z) > 1)
        z = z + self.output(mixed.permute(2, 0, 1, 3).flatten(2))
        return z + self.contract(self.expand(self.feedforward_norm(z)).relu())


class Transformer(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.input, self.positions = linear(200, width), nn.Parameter(0.02 * torch.randn(512, width))
        self.block, self.norm = nn.ModuleList(Block(width) for _ in range(2)), nn.LayerNorm(width)

    def forward(self, x: Tensor, memory: dict[Any, Any]) -> Tensor:
        now = memory.get("now", 0)
        memory["now"] = now + len(x)
        z = self.input(x) + self.positions[now : now + len(x), None]
        for block in self.block:
            z = block(z, memory, now)
        return self.norm(z)


class Agent(nn.Module):
    def __init__(self, architecture: str, width: int):
        super().__init__()
        bodies: dict[str, Any] = {"rnn": RNN, "mlp": FrameStack, "ssm": SSM, "transformer": Transformer}
        self.body = bodies[architecture](width)
        self.logits, self.value = linear(width, 4, 0.1), linear(width, 1)
        self.adam = torch.optim.Adam(self.parameters(), lr=3e-4)

    def forward(self, x: Tensor, memory: dict[Any, Any]) -> tuple[Tensor, Tensor]:
        features = self.body(x, memory)
        return self.logits(features).log_softmax(-1), self.value(features)[..., 0]

    def learn(
        self, seen: Tensor, action: Tensor, old_log_prob: Tensor, old_value: Tensor, reward: Tensor
    ) -> None:
        advantage, later, following = torch.empty_like(reward), torch.zeros(()), torch.zeros(())
        for t in reversed(range(len(reward))):
            advantage[t] = later = reward[t] + 0.99 * following - old_value[t] + 0.99 * 0.95 * later
            following = old_value[t]
        target = advantage + old_value
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        for _ in range(EPOCHS):
            log_probs, value = self(seen, {})
            ratio = (log_probs.gather(-1, action[..., None])[..., 0] - old_log_prob).exp()
            loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            loss += 0.25 * ((value - target) ** 2).clamp(max=10).mean()
            loss += 0.01 * (log_probs.exp() * log_probs).sum(-1).mean()
            if isinstance(self.body, RNN):
                loss += 0.3 * self.body.rnn.weight_hh_l0.norm()
            self.adam.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            self.adam.step()


@torch.no_grad()
def play(agents: list[Agent]) -> list[Tensor]:
    """What `learn` takes, each with the leading axes (agents, time, episodes)."""
    cells = torch.multinomial(torch.ones(EPISODES, 100), 2).T
    places, visited = torch.stack([cells // 10, cells % 10], -1), F.one_hot(cells, 100).bool()
    memories: list[dict[Any, Any]] = [{}, {}]
    steps = []
    for _ in range(STEPS):
        own, shown = F.one_hot(cells, 100).float(), (places[0] - places[1]).abs().amax(-1) <= 3
        seen = torch.cat([own, own.flip(0) * shown[:, None]], -1)
        outputs = [agent(x[None], memory) for agent, x, memory in zip(agents, seen, memories, strict=True)]
        log_probs, value = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        action = torch.multinomial(log_probs.exp().flatten(0, 1), 1).view(2, -1)
        targets, collision = (places + MOVES[action]).clamp(0, 9), torch.zeros(EPISODES, dtype=torch.bool)
        for seat in range(2):
            blocked = (targets[seat] == places[1 - seat]).all(-1)
            places[seat] = torch.where(blocked[:, None], places[seat], targets[seat])
            collision |= blocked
        cells = 10 * places[..., 0] + places[..., 1]
        new_field = ~visited.gather(-1, cells[..., None])[..., 0]
        visited.scatter_(-1, cells[..., None], True)
        reward = torch.where(collision, COLLISION, torch.where(new_field, NEW_FIELD, OTHER))
        steps.append((seen, action, log_probs.gather(-1, action[..., None])[..., 0], value, reward))
    return [torch.stack(parts, 1) for parts in zip(*steps, strict=True)]


def main(case: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # As XLA does.
    torch.manual_seed(0)
    Agent(case["architecture"], 4).learn(*(x[0] for x in play([Agent("rnn", 4)] * 2)))  # Loads the optimiser.
    agents, returns = [Agent(case["architecture"], case["width"]) for _ in range(2)], []
    start = time.perf_counter()
    for _ in range(case["steps"] // (EPISODES * STEPS)):
        batch = play(agents)
        returns.append(float(batch[-1][1].sum(0).mean()))
        for seat, agent in enumerate(agents):
            agent.learn(*(x[seat] for x in batch))
    seconds = time.perf_counter() - start
    return {"compile_seconds": 0.0, "run_seconds": seconds, "outcomes": [sum(returns) / len(returns)]}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
