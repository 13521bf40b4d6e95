"""A chaser and an explorer of each architecture, under the cross-architecture report's recipe."""

from .harness import Case, Contender
from .ppo_cases import OURS, ppo_flops, total_steps

WIDTH, EPISODES, LENGTH = 256, 40, 100
SQUARE = WIDTH * WIDTH
# Multiplications for one agent's step. A one-hot input needs none, nor does a product of two layers that
# read one. Causal attention reads half of an episode on average.
WEIGHTS = {
    "rnn": SQUARE,
    "mlp": SQUARE,
    "ssm": 4 * SQUARE,
    "transformer": 2 * (8 * SQUARE + (LENGTH + 1) * WIDTH),
}
UPDATES = {"rnn": 20, "mlp": 10, "ssm": 8, "transformer": 3}


def _case(architecture: str) -> Case:
    steps = UPDATES[architecture] * EPISODES * LENGTH
    return Case(
        f"two {architecture} agents: 40 episodes of 100 steps, then four full-batch epochs each",
        {"architecture": architecture, "width": WIDTH, "seeds": 1, "steps": steps}
        # The peer does not evaluate, so the runner's one evaluation is as small as it can be.
        | {"learner": "chaser", "num_envs": EPISODES, "eval_episodes": 1, "metric": "explorer_train_return"},
        (
            OURS._replace(one_core=True),
            Contender("eager PyTorch", "peers/torch_chaser.py", one_core=True),
        ),
        total_steps,
        outcome="explorer's return",
        flops=2 * ppo_flops(WEIGHTS[architecture] + 5 * WIDTH, epochs=4),
    )


CASES = {f"chaser-{architecture}": _case(architecture) for architecture in WEIGHTS}
