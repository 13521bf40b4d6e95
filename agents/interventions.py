"""Small composable changes to a learner, each of which can start and stop at given steps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from scst_jax.envs import Box, Discrete, Env
from scst_jax.envs.batch import Start, reset_all
from scst_jax.envs.config import Config, ConfigError, Fraction, Natural

from .distributions import Categorical, Distribution, RouteThenControl
from .parameters import map_named

Losses = dict[str, Float[Array, "..."]]
"""Named terms, per sample where they can be. The objective is the sum of their means."""


class Batch(NamedTuple):
    """What a learner shows its interventions."""

    params: PyTree
    old_params: PyTree
    """As they were when this update began."""
    observation: PyTree
    """A batch of the network's inputs."""
    info: dict[str, Array]
    """The environment's labels of the same samples."""
    layer: Callable[[str, PyTree, PyTree], Float[Array, "batch ..."]]
    """`layer(name, params, observation)` is a named layer's output, with any memory cleared."""
    key: PRNGKeyArray
    shares: Callable[[Callable[["Batch"], Array], int], Float[Array, " groups"]] | None = None
    """`shares(label, groups)` is each label's probability under the learner's sampler, if it knows that."""


class Proposals(NamedTuple):
    """A replay's own sampler."""

    draw: Callable[[PRNGKeyArray, int], Int[Array, " count"]]
    """`draw(key, count)` gives positions in the replay."""
    look: Callable[[Int[Array, " count"]], Batch]
    """The data at those positions; of a sequence, its first step."""


def total(losses: Losses) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    """The objective, and each term's mean as a metric."""
    terms = {f"{name}_loss": jnp.mean(term) for name, term in losses.items()}
    return sum(terms.values(), jnp.float32(0)), terms


class Intervention(Config):
    """Base class. Each hook says what changes while the intervention is on; `Schedule` does the switching."""

    start: Natural = dataclasses.field(default=0, kw_only=True)
    """On from this many steps after it is attached..."""
    until: Natural | None = dataclasses.field(default=None, kw_only=True)
    """...until this many. An update counts by the step at which it begins."""
    attached_at: Natural = dataclasses.field(default=0, kw_only=True, repr=False)
    """The update at which it was attached. `scst.fork` sets this."""

    def validate(self) -> None:
        if self.until is not None and self.until < self.start:
            raise ConfigError(f"{type(self).__name__} has until={self.until}, before start={self.start}.")

    def counted_from(self, update: int, steps_per_update: int) -> Self:
        """The same remaining window, restated as if attached at `update`."""
        elapsed = (update - self.attached_at) * steps_per_update
        until = None if self.until is None else max(0, self.until - elapsed)
        return dataclasses.replace(self, start=max(0, self.start - elapsed), until=until, attached_at=update)

    def uses(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Intervention, hook)

    def validate_for(self, env: Env) -> None:
        """Raise `ConfigError` if the intervention does not apply to this environment."""

    def init(self, sample: Callable[[], Batch]) -> PyTree:
        """A slot of fixed state, filled when it is attached. `sample()` gives the learner's current data."""
        return ()

    def starts(self, starts: Start, env: Env, keys: PRNGKeyArray) -> Start:
        """Change where training episodes begin. There is one start, and its key, for each copy of `env`."""
        return starts

    def distribution(self, distribution: Distribution) -> Distribution:
        """Change the policy, in acting, learning and evaluation alike."""
        return distribution

    def samples(
        self, chosen: Int[Array, " batch"], proposals: Proposals, key: PRNGKeyArray
    ) -> Int[Array, " batch"]:
        """Change which positions of a replay make up a batch."""
        return chosen

    def losses(self, losses: Losses, batch: Batch, slot: PyTree) -> Losses:
        """Add or reweight loss terms."""
        return losses

    def mask(self, changes: PyTree) -> PyTree:
        """Applied to the gradients, and again to the optimiser's updates."""
        return changes


def refuse(learner: Config, interventions: Sequence[Intervention], hook: str, reason: str) -> None:
    """Raise `ConfigError` if an intervention works through a hook that `learner` would never call."""
    for each in interventions:
        if each.uses(hook):
            raise ConfigError(f"{type(each).__name__} does not apply to {type(learner).__name__}: {reason}.")


class Schedule:
    """A learner's interventions at one update, applied in order."""

    def __init__(
        self, interventions: Sequence[Intervention], iteration: Int[Array, ""], steps_per_update: int
    ):
        self._entries = [(each, _is_on(each, iteration, steps_per_update)) for each in interventions]

    def starts(self, env: Env, keys: PRNGKeyArray) -> Start:
        starts = reset_all(env.reset, keys)
        for intervention, on in self._entries:
            starts = _switch(on, intervention.starts(starts, env, keys), starts)
        return starts

    def distribution(self, distribution: Distribution) -> Distribution:
        for intervention, on in self._entries:
            distribution = _switch(on, intervention.distribution(distribution), distribution)
        return distribution

    def samples(self, proposals: Proposals, key: PRNGKeyArray, count: int) -> Int[Array, " count"]:
        chosen = proposals.draw(jax.random.fold_in(key, 0), count)
        for index, (intervention, on) in enumerate(self._entries, 1):
            changed = intervention.samples(chosen, proposals, jax.random.fold_in(key, index))
            chosen = _switch(on, changed, chosen)
        return chosen

    def losses(self, losses: Losses, batch: Batch, slots: Sequence[PyTree]) -> Losses:
        for index, ((intervention, on), slot) in enumerate(zip(self._entries, slots, strict=True)):
            own = batch._replace(key=jax.random.fold_in(batch.key, index))
            changed = intervention.losses(dict(losses), own, slot)
            losses = {
                name: _switch(on, changed.get(name, 0.0), losses.get(name, 0.0)) for name in losses | changed
            }
        return losses

    def mask(self, changes: PyTree) -> PyTree:
        for intervention, on in self._entries:
            changes = _switch(on, intervention.mask(changes), changes)
        return changes


def _is_on(
    intervention: Intervention, iteration: Int[Array, ""], steps_per_update: int
) -> Bool[Array, ""] | None:
    """None if always on. Compares updates, since a count of steps could overflow."""

    def update_at(steps: int) -> int:
        return min(intervention.attached_at + -(-steps // steps_per_update), 2**31 - 1)

    if intervention.start == 0 and intervention.until is None:
        return None
    on = iteration >= update_at(intervention.start)
    return on if intervention.until is None else on & (iteration < update_at(intervention.until))


def _switch(on: Bool[Array, ""] | None, changed: PyTree, original: PyTree) -> PyTree:
    if on is None:
        return changed
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(on, a, b), changed, original)


class VisitationFloor(Intervention):
    """Give each of K discrete actions, or routes, probability `floor + (1 - K * floor) * softmax`."""

    floor: Fraction = 0.05

    def validate_for(self, env: Env) -> None:
        space = env.action_space
        if isinstance(space, Box):
            raise ConfigError("VisitationFloor needs discrete actions or routes, but these are continuous.")
        count = space.size if isinstance(space, Discrete) else space.routes
        if not isinstance(self.floor, jax.core.Tracer) and self.floor * count > 1:
            raise ConfigError(f"floor is {self.floor}, but must be at most 1/{count} with {count} actions.")

    def distribution(self, distribution: Any) -> Distribution:
        if isinstance(distribution, RouteThenControl):
            return distribution._replace(route=self._floored(distribution.route))
        return self._floored(distribution)

    def _floored(self, choice: Categorical) -> Categorical:
        allowed = choice.logits != -jnp.inf
        probs = self.floor + (1 - allowed.sum(-1, keepdims=True) * self.floor) * choice.probs
        tiny = jnp.finfo(probs.dtype).tiny
        return Categorical(jnp.where(allowed, jnp.log(jnp.maximum(probs, tiny)), -jnp.inf))


class Freeze(Intervention):
    """Hold named layers fixed, whatever momentum or weight decay the optimiser has.

    Their gradients are dropped first, so they do not count towards gradient clipping.
    """

    layers: str | tuple[str, ...] = "encoder"

    def mask(self, changes: PyTree) -> PyTree:
        return map_named(
            jnp.zeros_like, changes, [self.layers] if isinstance(self.layers, str) else self.layers
        )


class LossTerm(Intervention):
    """Add `coefficient * function(batch)` to the objective. It is reported as `NAME_loss`."""

    name: str
    function: Callable[[Batch], Any]
    coefficient: float = 1.0

    def losses(self, losses: Losses, batch: Batch, slot: PyTree) -> Losses:
        if self.name in losses:
            raise ConfigError(
                f"A loss term is already named {self.name!r}; the names are {', '.join(losses)}."
            )
        return losses | {self.name: self.coefficient * self.function(batch)}
