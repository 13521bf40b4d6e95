"""Action distributions that sample from noise drawn beforehand.

Inside a step loop, random number generation costs more than a small network. distrax can sample only from
a key, so its two usual distributions are converted to these.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs.config import ConfigError
from scst_jax.envs.spaces import Box, Discrete, RouteAction, Space

from .learner import Actions

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical(NamedTuple):
    """Logits need not be normalised, and minus infinity masks an action."""

    logits: Float[Array, "*batch actions"]

    @property
    def probs(self) -> Float[Array, "*batch actions"]:
        return jax.nn.softmax(self.logits)

    def draw(
        self, gumbel: Float[Array, "*batch actions"], actions: Actions = "sample"
    ) -> Int[Array, "*batch"]:
        return jnp.argmax(self.logits + (0 if actions == "greedy" else gumbel), axis=-1).astype(jnp.int32)

    def log_prob(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        # A masked sum, since the gradient of a gather is a scatter.
        chosen = action[..., None] == jnp.arange(self.logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        log_probs = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_probs) * jnp.where(log_probs == -jnp.inf, 0, log_probs)).sum(-1)


class Gaussian(NamedTuple):
    """Independent normal coordinates."""

    mean: Float[Array, "*batch size"]
    log_std: Float[Array, "*#batch size"]

    def draw(
        self, normal: Float[Array, "*batch size"], actions: Actions = "sample"
    ) -> Float[Array, "*batch size"]:
        return self.mean + jnp.exp(self.log_std) * normal if actions == "sample" else self.mean

    def log_prob(self, action: Float[Array, "*batch size"]) -> Float[Array, "*batch"]:
        return self.log_prob_of_draw((action - self.mean) * jnp.exp(-self.log_std))

    def log_prob_of_draw(self, normal: Float[Array, "*batch size"]) -> Float[Array, "*batch"]:
        """`log_prob(draw(normal))`, without the cancellation."""
        return -0.5 * (normal**2).sum(-1) - (self.log_std + LOG_SQRT_TWO_PI).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return jnp.broadcast_to((self.log_std + LOG_SQRT_TWO_PI + 0.5).sum(-1), self.mean.shape[:-1])


class RouteThenControl(NamedTuple):
    """Both parts are drawn, but likelihood and entropy count only the one that the step uses."""

    route: Categorical
    control: Gaussian
    routing: Bool[Array, "*batch"]

    def draw(self, noise: RouteAction, actions: Actions = "sample") -> RouteAction:
        return RouteAction(self.route.draw(noise.route, actions), self.control.draw(noise.control, actions))

    def log_prob(self, action: RouteAction) -> Float[Array, "*batch"]:
        return jnp.where(
            self.routing, self.route.log_prob(action.route), self.control.log_prob(action.control)
        )

    def entropy(self) -> Float[Array, "*batch"]:
        return jnp.where(self.routing, self.route.entropy(), self.control.entropy())


Distribution = Categorical | Gaussian | RouteThenControl


def draw_noise(space: Space, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree:
    """What `draw` takes, for a batch of this shape."""
    if isinstance(space, Discrete):
        return jax.random.gumbel(key, (*shape, space.size), jnp.float32)
    if isinstance(space, Box):
        return jax.random.normal(key, (*shape, space.size), jnp.float32)
    route_key, control_key = jax.random.split(key)
    return RouteAction(
        draw_noise(Discrete(space.routes), route_key, shape),
        draw_noise(Box(space.controls), control_key, shape),
    )


def as_distribution(output: Any, space: Space, batch: int) -> Distribution:
    """Read a network's output: one of ours, bare logits, or distrax's categorical or diagonal normal."""
    if isinstance(output, jax.Array):
        output = Categorical(output)
    elif not isinstance(output, Distribution):
        import distrax

        if isinstance(output, distrax.Categorical):
            output = Categorical(output.logits)
        elif isinstance(output, distrax.MultivariateNormalDiag | distrax.Normal):
            output = Gaussian(output.mean(), jnp.log(output.stddev()))

    if isinstance(space, Discrete | Box):
        kind = Categorical if isinstance(space, Discrete) else Gaussian
        if isinstance(output, Categorical | Gaussian) and type(output) is kind:
            if output[0].shape == (batch, space.size):
                return output
            found = f"shape {output[0].shape}"
        else:
            found = f"a {type(output).__name__}"
        raise ConfigError(
            f"The network's policy output is {found}, but {space} needs an agents.{kind.__name__} "
            f"(or its distrax twin) of shape ({batch}, {space.size}) for a batch of {batch}."
        )
    if not isinstance(output, RouteThenControl):
        raise ConfigError(f"The network gives a {type(output).__name__}, but {space} needs RouteThenControl.")
    return RouteThenControl(
        as_distribution(output.route, Discrete(space.routes), batch),  # type: ignore[arg-type]
        as_distribution(output.control, Box(space.controls), batch),  # type: ignore[arg-type]
        output.routing,
    )
