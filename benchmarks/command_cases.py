"""The command line, from its start to its exit. "Compile" is what a filled compilation cache saves."""

from scst_jax.studies import STUDIES

from .harness import Case, Contender

TRAINING = {
    "ppo": "--env gymnax/CartPole-v1 --steps 2048",
    "sac": "--env gymnax/Pendulum-v1 --steps 110",
    "tdmpc2-small": "--env gymnax/Pendulum-v1 --steps 10 --warmup-steps 4 --eval-episodes 1",
    "dreamerv3": "--env gymnax/CartPole-v1 --steps 150 --network tiny --batch-size 8 --batch-length 16"
    " --train-ratio 32 --buffer-size 1000",
}


def _commands(about: str, lines: dict[str, str]) -> Case:
    contenders = (Contender(name, "command.py", {"arguments": line.split()}) for name, line in lines.items())
    return Case(about, {}, tuple(contenders), lambda _: 1, unit="calls", compared=False)


CASES = {
    "start": _commands(
        "starting up",
        {
            "scst --help": "-m scst_jax --help",
            "import jax": "-c __import__('jax')",
            "import scst_jax.theory": "-c __import__('scst_jax.theory')",
            "scst list": "-m scst_jax list",
        },
    ),
    "train-command": _commands(
        "`scst train` with two seeds and next to no steps, report included",
        {
            name: f"-m scst_jax train {name} {flags} --seeds 2 --evaluations 1 --quiet"
            for name, flags in TRAINING.items()
        },
    ),
    "smoke-studies": _commands(
        "every study's smoke preset. They need every extra",
        {name: f"-m scst_jax run {name} --preset smoke --quiet" for name in STUDIES},
    ),
    "two-step-study": _commands(
        "the two-step study's 400 runs, report included",
        {"scst-jax": "-m scst_jax run two-step --preset paper --comparator-seeds 0 --quiet"},
    ),
}
