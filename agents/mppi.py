"""Model-predictive path integral planning, as TD-MPC2 does it (Hansen et al. 2024, Section 3.2)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from scst_jax.envs.config import Config, ConfigError, Count, Natural, NonNegative

MANY_ACTIONS = 20
"""From this many action coordinates on, the search takes two more iterations."""

Plans = Float[Array, "horizon plans actions"]
Plan = Float[Array, "horizon actions"]


class MPPI(Config):
    """Refit a Gaussian over action sequences in [-1, 1] to the best of its own samples."""

    iterations: Count = 6
    candidates: Count = 512
    elites: Count = 64
    from_policy: Natural = 24
    """Candidates that are rollouts of the policy."""
    sharpness: NonNegative = 0.5
    """Elites are weighted by softmax(sharpness * value). The authors call it the temperature."""
    min_std: NonNegative = 0.05
    max_std: NonNegative = 2.0

    def validate(self) -> None:
        if self.min_std > self.max_std:
            raise ConfigError(f"min_std is {self.min_std}, but must be at most max_std, {self.max_std}.")
        for name in ("elites", "from_policy"):
            if (count := getattr(self, name)) > self.candidates:
                raise ConfigError(f"{name} is {count}, but must be at most candidates, {self.candidates}.")

    def search(
        self,
        value: Callable[[Plans, PRNGKeyArray], Float[Array, " plans"]],
        mean: Plan,
        rollouts: Plans,
        key: PRNGKeyArray,
    ) -> tuple[Plan, Plan, Plan]:
        """From a first `mean` and the policy's `rollouts`: the final mean and deviation, and one elite.

        The elite is drawn by its weight. A plan whose value is NaN counts as worth 0.
        """
        horizon, size = mean.shape
        iterations = self.iterations + 2 * (size >= MANY_ACTIONS)
        noise_key, value_key, choice_key = jax.random.split(key, 3)

        def refit(
            fit: tuple[Plan, Plan], draws: tuple[Plans, PRNGKeyArray]
        ) -> tuple[tuple[Plan, Plan], tuple[Plans, Array]]:
            (mean, std), (noise, key) = fit, draws
            plans = jnp.concatenate([rollouts, jnp.clip(mean[:, None] + std[:, None] * noise, -1, 1)], axis=1)
            values, best = jax.lax.top_k(jnp.nan_to_num(value(plans, key)), self.elites)
            elites, logits = plans[:, best], self.sharpness * (values - values[0])
            weights = jax.nn.softmax(logits)[:, None]
            mean = (weights * elites).sum(1)
            std = jnp.sqrt((weights * (elites - mean[:, None]) ** 2).sum(1))
            return (mean, jnp.clip(std, self.min_std, self.max_std)), (elites, logits)

        shape = (iterations, horizon, self.candidates - rollouts.shape[1], size)
        draws = jax.random.normal(noise_key, shape, mean.dtype), jax.random.split(value_key, iterations)
        (mean, std), (elites, logits) = jax.lax.scan(refit, (mean, jnp.full_like(mean, self.max_std)), draws)
        return mean, std, elites[-1, :, jax.random.categorical(choice_key, logits[-1])]
