"""Pair laws: `laws[a, i, j]` is the probability that features i and j are both active after action a.

A law is symmetric with a zero diagonal. In the paper's tasks exactly one pair is active, so the upper
triangle sums to one; in general (Appendix C.1) any number of features may be, and it need not.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from ._inputs import PROBABILITY, Range, concrete, require, require_count

Law = Float[np.ndarray, "features features"]
Laws = Float[np.ndarray, "actions features features"]
Pair = tuple[int, int]


def pair_law(features: int, pairs: Iterable[Pair], probabilities: ArrayLike | None = None) -> Law:
    """The law with the given probability on each of `pairs`; by default they are equally likely."""
    require_count("features", features, 2)
    pairs = list(pairs)
    if not pairs:
        raise ValueError("pairs is empty: a law needs at least one pair")
    weights = np.asarray(1 / len(pairs) if probabilities is None else probabilities, float)
    if weights.shape not in ((), (len(pairs),)):
        raise ValueError(
            f"probabilities must have one entry for each of {len(pairs)} pairs, got {weights.shape}"
        )
    require("probabilities", weights, PROBABILITY)
    law = np.zeros((features, features))
    for (i, j), weight in zip(pairs, np.broadcast_to(weights, len(pairs)), strict=True):
        if i == j or not (0 <= i < features and 0 <= j < features):
            raise ValueError(f"pair ({i}, {j}) must be two different features from 0 to {features - 1}")
        if law[i, j]:
            raise ValueError(f"pair ({i}, {j}) is listed twice")
        law[i, j] = law[j, i] = weight
    return law


def uniform_law(features: int) -> Law:
    """One active pair, uniform over all pairs."""
    require_count("features", features, 2)
    return (1 - np.eye(features)) * 2 / (features * (features - 1))


def with_full_support(laws: Laws, mixing: float) -> Laws:
    """Mix a share of the uniform law into each law, so that every pair can occur (Appendix D.4.5)."""
    check_laws(laws)
    require("mixing", mixing, PROBABILITY)
    laws = np.array(laws) if isinstance(laws, list) else laws
    return (1 - mixing) * laws + mixing * uniform_law(laws.shape[-1])


def pairs_of(selected: Bool[np.ndarray, "features features"]) -> tuple[Pair, ...]:
    """The pairs i < j that a symmetric mask selects."""
    return tuple((int(i), int(j)) for i, j in np.argwhere(np.triu(selected, 1)))


def estimate_laws(
    masks: Bool[ArrayLike, "samples features"],
    actions: Int[ArrayLike, " samples"],
    num_actions: int | None = None,
) -> Laws:
    """Empirical laws from recordings: `masks[t, i]` says whether feature i was active after `actions[t]`."""
    together = np.stack([rows.T @ rows / len(rows) for rows in _by_action(masks, actions, num_actions)])
    return together * (1 - np.eye(together.shape[-1]))


def estimate_frequencies(
    masks: Bool[ArrayLike, "samples features"],
    actions: Int[ArrayLike, " samples"],
    num_actions: int | None = None,
) -> Float[np.ndarray, "actions features"]:
    """How often each feature was active after each action: r of Appendix C.1."""
    return np.stack([rows.mean(axis=0) for rows in _by_action(masks, actions, num_actions)])


def _by_action(masks: ArrayLike, actions: ArrayLike, num_actions: int | None) -> Iterable[np.ndarray]:
    masks, actions = np.asarray(masks), np.asarray(actions)
    if masks.ndim != 2 or actions.shape != masks.shape[:1] or not masks.size:
        raise ValueError(
            "masks must have shape (samples, features) and actions (samples,), with at least one sample; "
            f"got {masks.shape} and {actions.shape}"
        )
    require("masks", masks, Range("0 or 1", lambda mask: (mask == 0) | (mask == 1)))
    if actions.dtype.kind not in "biu":
        raise ValueError(f"actions must be integers, got {actions.dtype}")
    count = int(actions.max()) + 1 if num_actions is None else num_actions
    require("actions", actions, Range(f"from 0 to {count - 1}", lambda a: (a >= 0) & (a < count)))
    for action in range(count):
        if action not in actions:
            raise ValueError(f"action {action} was never recorded, so its law cannot be estimated")
        yield masks[actions == action].astype(float)


def check_laws(
    laws: ArrayLike, feature_names: Sequence[str] | None = None, action_names: Sequence[str] | None = None
) -> None:
    """Raise a ValueError that names the first faulty entry. Of traced laws, only the shape is checked."""
    values = concrete(laws)
    shape = np.shape(laws if values is None else values)
    if len(shape) != 3 or shape[1] != shape[2] or shape[0] < 1 or shape[1] < 2:
        raise ValueError(f"laws must have shape (actions, features, features), features >= 2; got {shape}")
    actions = _labels("action_names", action_names, shape[0])
    features = _labels("feature_names", feature_names, shape[1])
    if values is None:
        return
    for a, law in enumerate(values.astype(float)):
        if fault := _first_fault(law, is_probability=True):
            i, j, problem = fault
            entry = f"action {actions[a]}, pair ({features[i]}, {features[j]})"
            raise ValueError(f"laws[{a}, {i}, {j}] = {law[i, j]:g} ({entry}) {problem}")
        if not law.any():
            raise ValueError(f"action {actions[a]} has no pairs: laws[{a}] is all zero")


def check_weights(weights: ArrayLike) -> None:
    """Like `check_laws` for one matrix of pair weights, which may exceed one or all be zero."""
    values = concrete(weights)
    shape = np.shape(weights if values is None else values)
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] < 2:
        raise ValueError(f"weights must have shape (features, features), features >= 2; got {shape}")
    if values is not None and (fault := _first_fault(values.astype(float), is_probability=False)):
        i, j, problem = fault
        raise ValueError(f"weights[{i}, {j}] = {values[i, j]:g} {problem}")


def _first_fault(law: Law, is_probability: bool) -> tuple[int, int, str] | None:
    faults = {
        "is not finite": ~np.isfinite(law),
        "is negative": law < 0,
        "is out of range: a probability is at most 1": (law > 1) & is_probability,
        "is a self-pair: the diagonal must be zero": np.diag(np.diag(law) != 0),
        "is asymmetric: the entry for the reversed pair is {:g}": ~np.isclose(law, law.T, rtol=1e-6, atol=0),
    }
    for problem, faulty in faults.items():
        if faulty.any():
            i, j = np.argwhere(faulty)[0].tolist()
            return i, j, problem.format(law[j, i])
    return None


def _labels(name: str, names: Sequence[str] | None, count: int) -> list[str]:
    if names is None:
        return [str(index) for index in range(count)]
    if len(names) != count:
        raise ValueError(f"{name} must have {count} entries to match laws, got {len(names)}")
    return [repr(str(label)) for label in names]
