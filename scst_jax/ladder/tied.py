"""The ladder on the tied code and sampled actor of Appendix L.1."""

import jax
import numpy as np
import xarray as xr

from scst_jax.envs.config import Count, require
from scst_jax.theory.continuations import Design, Schedule, continue_learning, supports_of
from scst_jax.theory.laws import Laws
from scst_jax.theory.losses import unit_columns

from .measurements import Steps, measure
from .rungs import AVOIDING, PHASES, VISITING, Rules, Verdict, climb

BATCH = Design(100, stratified=True)
SCHEDULE = Schedule(
    BATCH,
    BATCH,
    steps=2_000,
    record_every=100,
    code_rate=0.03,
    actor_rate=0.02,
    averaging=0.9,
    logit_limit=40.0,
    floor=0.05,
)
STARTS = ([0.4, 0.6], [0.5, 0.5], [0.4, 0.6])
"""The probability of E in each arm, at the start of each phase. The actor is still in the first."""
ROWS = 20_000


def diagnose_tied(
    laws: Laws,
    delta: float,
    dim: int,
    *,
    noise: float = 0.3,
    seeds: int = 8,
    rules: Rules = Rules(),  # noqa: B008
) -> Verdict:
    """The ladder for two actions that draw uniformly from equally many pairs. E is the avoided one."""
    require("dim", dim, Count)
    require("seeds", seeds, Count)
    supports, features = supports_of(laws), laws.shape[-1]

    def steps(rng: np.random.Generator, code: np.ndarray, policy: float) -> Steps:
        pairs = supports[(rng.random(ROWS) < policy).astype(int), rng.integers(supports.shape[1], size=ROWS)]
        active = np.eye(features)[pairs].sum(1)
        values = active * rng.standard_normal(active.shape)
        latent = values @ code.T + noise * rng.standard_normal((ROWS, dim))
        return Steps(values, latent, (active * (latent @ code - values) ** 2).sum(1), (values**2).sum(1))

    def measured(seed: int, code: np.ndarray, policy: np.ndarray) -> xr.Dataset:
        rng = np.random.default_rng(seed)
        own, on_s, on_e = (steps(rng, code, each) for each in (policy[-1], 0, 1))
        outcomes = {
            "gap": delta - on_e.error.mean() + on_s.error.mean(),
            "return": delta * policy[-1] - own.error.mean(),
        }
        return measure(own, on_s, on_e).assign(**outcomes, start=policy[0], early=policy[1], end=policy[-1])

    def phases(seed: int) -> list[list[xr.Dataset]]:
        code_key, *keys = jax.random.split(jax.random.key(seed), 1 + len(PHASES))
        codes, found = unit_columns(jax.random.normal(code_key, (1, dim, features))).repeat(2, 0), []
        for key, starts, rate in zip(
            keys, STARTS, (0, SCHEDULE.actor_rate, SCHEDULE.actor_rate), strict=True
        ):
            path = continue_learning(
                key, codes, np.array(starts), supports, delta, noise, SCHEDULE._replace(actor_rate=rate)
            )
            codes = path.code[-1]
            arms = zip(np.asarray(codes, float), np.asarray(path.policy, float).T, strict=True)
            found.append([measured(seed, *arm) for arm in arms])
        return found

    together = xr.combine_nested([*map(phases, range(seeds))], ["seed", "phase", "arm"], data_vars="all")
    labels = {"seed": range(seeds), "phase": list(PHASES), "arm": [AVOIDING, VISITING]}
    return climb(together.assign_coords(labels), rules)
