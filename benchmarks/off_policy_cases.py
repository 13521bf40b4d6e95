"""SAC beside its peers, all with Stable-Baselines3's sizes, and TD-MPC2 and DreamerV3 against the roof."""

from .harness import Case, Contender, Settings
from .ppo_cases import OURS, REJAX, REJAX_SHARDED

PENDULUM = {
    "learner": "sac",
    "batch_size": 256,
    "env": "Pendulum-v1",
    "seeds": 8,
    "steps": 1_100,
    "warmup_steps": 100,
    "buffer_size": 100_000,
    "eval_episodes": 10,
}
ONE_SEED = [
    Contender(f"{name}, one seed", "peers/sb3_sac.py", {"seeds": 1, "library": library}, one_core=True)
    for name, library in (("SBX", "sbx"), ("SB3", "stable_baselines3"))
]
SAC_FLOPS = 16 * 2 * 256**3
"""The hidden products alone. The actor takes 2 forward and 2 backward, and each critic 3 and 3."""


def _updates(settings: Settings) -> float:
    return settings["seeds"] * (settings["steps"] - settings["warmup_steps"])


def _sac(about: str, *contenders: Contender) -> Case:
    return Case(about, PENDULUM, contenders, _updates, "updates", flops=SAC_FLOPS)


def _tdmpc2(part: str, flops: float, outcome: str) -> Case:
    ours = Contender("scst-jax", "tdmpc2.py", one_core=True)
    about = f"one {part} of the 5M TD-MPC2 on finger"
    return Case(
        about, {"part": part, "steps": 20}, (ours,), lambda case: case["steps"], f"{part}s", outcome, flops
    )


# Weights in each network. No gradient is needed for a latent state that is held, and a plan's first
# state is the same for all candidates, which spares a product of LATENT weights each time.
LATENT = 512 * 512
ENCODER, DYNAMICS, HEAD, POLICY = 12 * 256 + 256 * 512, 3 * LATENT, 2 * LATENT + 512 * 101, 2 * LATENT
TARGETS = 3 * (ENCODER + POLICY + 2 * HEAD)
MODEL_STEP = 3 * (ENCODER + 3 * (DYNAMICS + 6 * HEAD))
POLICY_STEP = 4 * (3 * POLICY - LATENT + 2 * (2 * HEAD - LATENT))
PLAN = 6 * 512 * (3 * (DYNAMICS + HEAD) - 2 * LATENT + POLICY + 2 * HEAD)

# size12m, for each replayed step. After upsampling, 9 of a convolution's 25 taps do all the work.
FIRST = 25 * 64**2 * 3 * 32
CONVOLUTIONS = (FIRST + 25 * (32**2 * 32 * 48 + 16**2 * 48 * 64 + 8**2 * 64 * 64)) * (1 + 9 / 25)
CORE, PRIOR, POSTERIOR, DECODER = 4_330_000, 720_000, 917_000, 1_049_000
REWARD, GOES_ON, ACTOR, CRITIC = 720_000, 656_000, 790_000, 852_000
WORLD = 3 * (CONVOLUTIONS + CORE + PRIOR + POSTERIOR + DECODER + REWARD + GOES_ON + CRITIC) - FIRST + CRITIC
IMAGINED = 15 * (CORE + PRIOR + REWARD + GOES_ON + 2 * ACTOR + 3 * CRITIC)

CASES = {
    "sac": _sac("SAC on Pendulum, 8 seeds", OURS, REJAX, REJAX_SHARDED, *ONE_SEED),
    "sac-capacity": _sac(
        "SAC on Pendulum, by the replay's capacity and the number of seeds",
        *(
            Contender(f"{size:,} rows", "training.py", {"buffer_size": size, "seeds": 2})
            for size in (1_000, 1_000_000)
        ),
        Contender(
            "1,000,000 rows, 100 seeds", "training.py", {"buffer_size": 1_000_000, "seeds": 100, "steps": 150}
        ),
    ),
    "tdmpc2-update": _tdmpc2("update", 2 * 256 * (TARGETS + MODEL_STEP + POLICY_STEP), "reward loss"),
    "tdmpc2-plan": _tdmpc2("plan", 2 * PLAN, "action size"),
    "dreamer-update": Case(
        "one update of DreamerV3 size12m on 16 x 64 images",
        {"size": "size12m", "steps": 2},
        tuple(
            Contender(dtype, "dreamer.py", {"dtype": dtype}, one_core=True)
            for dtype in ("float32", "bfloat16")
        ),
        lambda case: 1024 * case["steps"],
        "replayed steps",
        "image loss",
        2 * (WORLD + IMAGINED),
    ),
}
