"""The Fiber write's cases."""

from .harness import Case, Contender

OURS = Contender("scst-jax, certified", "fiber_write.py", {"method": "certified"}, one_core=True)
LSTSQ = Contender("NumPy lstsq, uncertified", "fiber_write.py", {"method": "lstsq"}, one_core=True)
PROJECTOR = Contender(
    "d x d SVD projector, uncertified", "fiber_write.py", {"method": "projector", "count": 1}, one_core=True
)


def _write(classes: int, protected: int, history: int, d: int, count: int, *peers: Contender) -> Case:
    return Case(
        f"one write at {classes} classes, {protected} + {history} rows and d = {d:,}, from NumPy arrays",
        {"classes": classes, "protected": protected, "history": history, "d": d, "count": count},
        (OURS, *peers),
        lambda settings: settings["count"],
        unit="writes",
        outcome="norm",
    )


CASES = {
    "fiber-write": _write(30, 8, 20, 769, 200, LSTSQ, PROJECTOR),
    "fiber-write-wide": _write(150, 32, 100, 4096, 5, LSTSQ),
}
