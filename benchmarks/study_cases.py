"""The tied-code studies' cases. Contenders report the final returns of the same few runs."""

from .harness import Case, Contender

CASES = {
    "closed-loop": Case(
        "the basin grid, 779 runs of 8,000 steps at kappa 20, in float64",
        {"study": "closed-loop", "runs": 779, "sample": 5},
        (
            Contender("scst-jax", "tied_runs.py", one_core=True),
            Contender("NumPy loop over 5 runs", "numpy_tied_runs.py", {"runs": 5}, one_core=True),
            Contender("NumPy, batched over runs", "numpy_tied_runs.py", {"batched": True}, one_core=True),
        ),
        lambda settings: settings["runs"] * 8_000,
    ),
    "bridge": Case(
        "one seed, 702 runs of 3,200 steps on shared episodes, in float32",
        {"study": "bridge", "runs": 702, "sample": 9},
        (
            Contender("scst-jax", "tied_runs.py", one_core=True),
            Contender("NumPy loop over 9 runs", "numpy_tied_runs.py", {"runs": 9}, one_core=True),
        ),
        lambda settings: settings["runs"] * 3_200,
    ),
}
