"""The DeepMind Control tasks against dm_control, with no learner."""

from .harness import Case, Contender

CONTENDERS = (
    Contender("scst-jax", "dmc_steps.py", one_core=True),
    Contender("scst-jax, batch of 50", "dmc_steps.py", {"batch": 50}, one_core=True),
    Contender("dm_control", "dm_control_steps.py", one_core=True),
)

CASES = {
    f"dmc-{task.partition('-')[0]}": Case(
        f"100 episodes of {task} under random actions, each held for two control steps",
        {"task": task, "episodes": 100, "batch": 1},
        CONTENDERS,
        lambda settings: 500 * settings["episodes"],
        unit="decisions",
        outcome="mean return",
    )
    for task in ("cartpole-swingup", "finger-turn-hard", "hopper-hop")
}
