"""A linear support vector machine with squared hinge loss, solved exactly by Newton's method."""

import numpy as np
import scipy.linalg
import scipy.optimize
from jaxtyping import Bool, Float

MOST_STEPS = 500


def fit(
    features: Float[np.ndarray, "steps features"],
    positive: Bool[np.ndarray, " steps"],
    costs: Float[np.ndarray, " steps"],
) -> Float[np.ndarray, " features"]:
    """The w that minimises |w|^2 / 2 + sum(costs * max(0, 1 - sign * features @ w)^2).

    The loss is quadratic while the same steps violate their margins, so a Newton step that keeps that set
    lands on the optimum (Keerthi and DeCoste 2005). Only steps that join or leave it update the Hessian.
    """
    root = np.sqrt(2 * costs)
    signed = features * np.where(positive, root, -root)[:, None]
    weights, slack, active = np.zeros(features.shape[1]), root, np.ones(len(root), bool)
    hessian = np.eye(len(weights)) + signed.T @ signed
    for _ in range(MOST_STEPS):
        gradient = weights - (slack * active) @ signed
        direction = -scipy.linalg.cho_solve(scipy.linalg.cho_factor(hessian), gradient)
        change = signed @ direction
        if np.array_equal(slack > change, active) or -gradient @ direction < 1e-14 * (1 + weights @ weights):
            return weights + direction
        length = _line_search(weights, direction, slack, change)
        weights, slack = weights + length * direction, slack - length * change
        joined, left = signed[(slack > 0) & ~active], signed[(slack <= 0) & active]
        hessian += joined.T @ joined - left.T @ left
        active = slack > 0
    raise ArithmeticError(f"The classifier did not converge in {MOST_STEPS} Newton steps.")


def _line_search(weights: np.ndarray, direction: np.ndarray, slack: np.ndarray, change: np.ndarray) -> float:
    def slope(length: float) -> float:
        return float((weights + length * direction) @ direction - (slack - length * change).clip(0) @ change)

    return 4.0 if slope(4.0) <= 0 else scipy.optimize.brentq(slope, 0.0, 4.0)
