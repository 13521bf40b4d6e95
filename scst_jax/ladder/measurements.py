"""What the ladder needs to know about one learner, from its control steps alone."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

PARTICULAR = 2.0
"""A pair is particular to the avoided branch if it is this many times as frequent there."""


class Steps(NamedTuple):
    """Control steps of one learner."""

    features: Float[np.ndarray, "steps features"]
    """Each feature's value, and zero where it is inactive."""
    response: Float[np.ndarray, "steps units"]
    """The representation, or the control itself."""
    error: Float[np.ndarray, " steps"]
    idle_error: Float[np.ndarray, " steps"]
    """What the error would have been with a control of zero."""

    @property
    def active(self) -> Float[np.ndarray, "steps features"]:
        return (self.features != 0).astype(float)

    @property
    def coactivation(self) -> Float[np.ndarray, "features features"]:
        """How often two features are active together. The diagonal holds each one's own frequency."""
        return self.active.T @ self.active / len(self.features)


def measure(own: Steps, preferred: Steps, avoided: Steps) -> xr.Dataset:
    """From steps under the learner's own policy, and with each branch forced. What is undefined is NaN.

    A feature's effect is its slope in a linear regression of the response, over both forced branches.
    """
    both = Steps(*map(np.concatenate, zip(preferred, avoided, strict=True)))
    x, y = (each - each.mean(0) for each in (both.features, both.response))
    effects = np.linalg.lstsq(x, y)[0]
    residual, norms = y - x @ effects, np.linalg.norm(effects, axis=1)
    others = 1 - np.eye(len(effects))
    with np.errstate(divide="ignore", invalid="ignore"):
        particular = others * (avoided.coactivation > PARTICULAR * preferred.coactivation)
        weights = particular * avoided.coactivation
        exposed = ((avoided.active @ particular) * avoided.active).any(axis=1)
        directions = effects / norms[:, None]
        scalars = {
            "steps": len(own.features),
            "competence": 1 - own.error.sum() / own.idle_error.sum(),
            "effect_norm": norms.min() / norms.max(),
            "additivity": 1 - (residual**2).sum() / (y**2).sum(),
            "partner_context": _agreement(both, effects, residual),
            "collision": (weights * (directions @ directions.T) ** 2).sum() / weights.sum(),
            "injury": avoided.error[exposed].sum() / exposed.sum(),
        }
        return xr.Dataset(scalars | {"coactivation": (("feature", "partner"), own.coactivation)})


def _agreement(steps: Steps, effects: np.ndarray, residual: np.ndarray) -> float:
    """The mean cosine between a feature's effect overall and its effect beside each partner."""
    active, total = steps.active, 0.0
    weights = steps.coactivation * (1 - np.eye(len(effects)))
    for feature, effect in enumerate(effects):
        rows, partners = active[:, feature] > 0, weights[feature] > 0
        values = steps.features[rows, feature, None] * active[np.ix_(rows, partners)]
        beside = effect + values.T @ residual[rows] / (values**2).sum(0)[:, None]
        cosines = beside @ effect / (np.linalg.norm(beside, axis=1) * np.linalg.norm(effect))
        total += weights[feature, partners] @ cosines
    return float(total / weights.sum())
