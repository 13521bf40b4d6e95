"""The cases of `analysis.plsc`."""

from .harness import Case, Contender


def _plsc(episodes: int, repeats: int, *others: Contender) -> Case:
    return Case(
        f"held-out PLSC with 200 null draws on two recordings of {episodes} x 500 x 256",
        {"episodes": episodes, "time": 500, "units": 256, "draws": 200, "repeats": repeats},
        (Contender("scst-jax", "plsc.py", one_core=True), *others),
        lambda settings: settings["draws"],
        unit="draws",
        outcome="top correlation",
    )


CASES = {
    "plsc": _plsc(25, 5, Contender("NumPy loop", "plsc_numpy.py", one_core=True)),
    "plsc-large": _plsc(250, 1),
}
