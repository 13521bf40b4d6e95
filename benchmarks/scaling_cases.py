"""Every learner from 1 to 100 seeds, and it, the solvers and the analyses at ten times the usual size."""

from .harness import Case, Contender, Settings
from .off_policy_cases import PENDULUM
from .ppo_cases import CARTPOLE, OURS, REJAX, total_steps

SEEDS = [{"seeds": count} for count in (1, 10, 100)]
CHASER = {"learner": "chaser", "architecture": "rnn", "width": 32, "num_envs": 40, "eval_episodes": 1}
DREAMER = {"learner": "dreamer", "env": "CartPole-v1", "batch_size": 8, "batch_length": 16, "num_envs": 16}
CONTINUAL = {"learner": "continual", "examples": 100, "width": 64, "batch_size": 32, "metric": "accuracy"}


def _seeds(
    about: str, settings: Settings, steps: tuple[int, int], larger: Settings, *, rejax: bool = False
) -> Case:
    """`steps` are for a CPU and for an accelerator, where each call has more to pay before it begins."""
    ours = OURS._replace(changes={"series": [*SEEDS, {"seeds": 10} | larger]})
    return Case(
        f"{about}, by the number of seeds",
        settings | {"steps": steps[0]},
        (ours, *[REJAX._replace(changes=REJAX.changes | {"series": SEEDS})] * rejax),
        total_steps,
        outcome=settings.get("metric", "return"),
        # Both sides are timed on a second call. If time runs out, it does for the fewest seeds.
        on_accelerator={"steps": steps[1], "series": SEEDS[::-1], "warm": True},
    )


CASES = {
    "seeds-ppo": _seeds(
        "PPO on CartPole", CARTPOLE, (65_536, 524_288), {"num_envs": 160, "steps": 655_360}, rejax=True
    ),
    "seeds-sac": _seeds(
        "SAC on Pendulum",
        PENDULUM | {"warmup_steps": 1},
        (60, 2_000),
        {"batch_size": 2_560, "steps": 20},
        rejax=True,
    ),
    "seeds-tdmpc2": _seeds(
        "the small TD-MPC2 on Pendulum",
        PENDULUM | {"learner": "tdmpc2", "batch_size": 128, "warmup_steps": 4, "eval_episodes": 1},
        (20, 500),
        {"batch_size": 1_280},
    ),
    "seeds-dreamer": _seeds(
        "the tiny DreamerV3 on CartPole",
        DREAMER | {"train_ratio": 16, "buffer_size": 10_000, "eval_episodes": 1},
        (448, 2_048),
        {"batch_size": 80, "train_ratio": 160, "steps": 1_600},
    ),
    "seeds-chaser": _seeds(
        "a pair of 32-unit RNNs",
        CHASER | {"metric": "explorer_train_return"},
        (40_000, 400_000),
        {"num_envs": 400},
    ),
    "seeds-continual": _seeds(
        "a continual linear classifier with Fiber writes", CONTINUAL, (480, 480), {"width": 640}
    ),
    "calls": Case(
        "solvers and analyses from Python, at a usual size and at ten times it",
        {"series": [{"size": 1}, {"size": 10}]},
        tuple(
            Contender(name, "calls.py", {"call": name})
            for name in ("separator", "fit_code", "exact_flow", "cka", "decode")
        ),
        lambda settings: settings["size"],
        unit="usual sizes",
        outcome="result",
        compared=False,
    ),
}
