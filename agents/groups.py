"""Give rare groups of samples more of a learner's fitting: Appendices Q and R of the traps paper."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs import Env
from scst_jax.envs.config import ConfigError, Count, Fraction, Range

from .interventions import Batch, Intervention, Losses, Proposals
from .layers import named

MOST_GROUPS = 1_024
"""`ProtectedFitting` takes labels from 0 up to this. Any other makes the loss NaN, which fails the seed."""


def balancing_weights(
    labels: Int[Array, " samples"], mixing: Float[ArrayLike, ""], cap: Float[ArrayLike, ""] | None = None
) -> Float[Array, " samples"]:
    """w = (1 - rho) + rho / (K mu), for a sample whose group is the share mu of them all, among K groups.

    The weights have mean 1. rho is `mixing`, lowered as far as it takes to keep every weight within `cap`.
    """
    ordered = jnp.sort(labels)
    sizes = jnp.searchsorted(ordered, labels, "right") - jnp.searchsorted(ordered, labels, "left")
    groups = 1 + (ordered[1:] != ordered[:-1]).sum(dtype=jnp.float32)
    equalizing = len(labels) / (groups * sizes.astype(jnp.float32))
    if cap is not None:
        mixing = jnp.minimum(mixing, (cap - 1) / jnp.maximum(equalizing.max() - 1, 1e-6))
    return _mixed(equalizing, mixing)


def _mixed(equalizing: Float[Array, " samples"], mixing: Float[ArrayLike, ""]) -> Float[Array, " samples"]:
    return 1 + (equalizing - 1) * mixing


class Grouped(Intervention):
    """Base of the interventions that sort samples into groups."""

    group: str | Callable[[Batch], Any] = "phase"
    """A label in the environment's `info`, or a function that gives each sample of a batch an integer."""
    mixing: Fraction = 0.25
    """The most fitting mass that is shared equally among the occupied groups."""

    def validate_for(self, env: Env) -> None:
        if isinstance(self.group, str):
            named(
                jax.eval_shape(lambda key: env.info(env.reset(key)[0]), jax.random.key(0)),
                self.group,
                "info label",
            )

    def labels(self, batch: Batch) -> Int[Array, " batch"]:
        group = self.group
        labels = jnp.asarray(
            named(batch.info, group, "info label") if isinstance(group, str) else group(batch)
        )
        samples = len(jax.tree.leaves(batch.observation)[0])
        if labels.shape != (samples,) or labels.dtype.kind not in "biu":
            raise ConfigError(
                f"{type(self).__name__}'s group gives {labels.dtype}{list(labels.shape)} for {samples} "
                "samples, but must give each sample one integer or boolean."
            )
        return labels.astype(jnp.int32)


class Balanced(Grouped):
    """Base of those that balance the groups among the samples at hand."""

    cap: Annotated[float, Range(1)] | None = 4.0
    """The most that a sample may count, against a uniform one."""

    def weights(self, batch: Batch) -> Float[Array, " batch"]:
        return balancing_weights(self.labels(batch), self.mixing, self.cap)


class PhaseReplay(Balanced):
    """Draw each batch from a larger pool of the replay's own proposals, in favour of the rare groups.

    No importance weight undoes this: it changes the distribution that is fitted.
    """

    pool: Count = 4
    """Batches in the pool."""

    def samples(
        self, chosen: Int[Array, " batch"], proposals: Proposals, key: PRNGKeyArray
    ) -> Int[Array, " batch"]:
        pool_key, key = jax.random.split(key)
        pool = jnp.concatenate([chosen, proposals.draw(pool_key, (self.pool - 1) * len(chosen))])
        return jax.random.choice(key, pool, chosen.shape, p=self.weights(proposals.look(pool)))


class GroupWeights(Balanced):
    """Multiply each sample's losses by its group's weight within the batch."""

    def losses(self, losses: Losses, batch: Batch, slot: PyTree) -> Losses:
        weights = self.weights(batch)
        return {
            name: weights * term if jnp.shape(term) == weights.shape else term
            for name, term in losses.items()
        }


class ProtectedFitting(Grouped):
    """Weight a world model's losses by each group's share of what replay offers, not of one batch.

    The weights are neither capped nor normalised, so a group's expected mass is (1 - rho) mu + rho / K.
    Every stored step is labelled at each update, so a `group` that reads pixels is slow.
    """

    group: str | Callable[[Batch], Any] = "tier"
    terms: tuple[str, ...] = ("reconstruction", "reward", "continuation", "dynamics", "representation")

    def losses(self, losses: Losses, batch: Batch, slot: PyTree) -> Losses:
        if batch.shares is None:
            raise ConfigError(
                "ProtectedFitting applies to DreamerV3. GroupWeights serves the other learners."
            )
        labels, shares = self.labels(batch), batch.shares(self.labels, MOST_GROUPS)
        share = shares.at[labels].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
        weights = _mixed(1 / ((shares > 0).sum(dtype=jnp.float32) * share), self.mixing)
        return losses | {name: weights * named(losses, name, "loss term") for name in self.terms}
