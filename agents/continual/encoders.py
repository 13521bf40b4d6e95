"""What turns inputs into the features that a continual learner's head reads."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped, UInt32

from scst_jax.agents.bert import PAD, Architecture, Bert
from scst_jax.agents.parameters import signature
from scst_jax.envs.config import Config, ConfigError, Count

Inputs = Shaped[Array, "rows ..."]
Variables = Mapping[str, Array | dict]
Salts = UInt32[Array, " rows"] | None
"""A random number for each row's dropout, or None for inference."""


class Encoder(Config):
    """The inputs are their own features, so that only the head learns. Subclasses are networks."""

    room: Count | None = dataclasses.field(default=256, kw_only=True)
    """How many rows one call takes at most; None takes all. It changes results by rounding alone."""

    def init(self, key: PRNGKeyArray, inputs: Inputs) -> dict[str, Any]:
        """Flax variables. The collection `params` is trained, and the others stay fixed."""
        return {}

    def require_fit(self, inputs: np.ndarray) -> None:
        """Raise `ConfigError` if these inputs cannot be encoded."""

    def features(
        self, variables: Variables, inputs: Inputs, live: Bool[Array, " rows"], salts: Salts
    ) -> Float[Array, "rows width"]:
        """Of one group from `fold`. Rows that are not live may get any finite value."""
        return inputs.reshape(len(inputs), -1).astype(jnp.float32)

    def fold[Carry](
        self,
        visit: Callable[[Carry, Int[Array, " group"], Bool[Array, " group"]], Carry],
        initial: Carry,
        inputs: Inputs,
        live: Bool[Array, " rows"],
    ) -> Carry:
        """Call `visit(carry, rows, live)` on groups that fit in one call, until every live row is covered."""
        if self.room is None or len(live) <= self.room:
            return visit(initial, jnp.arange(len(live)), live)
        return _fold(visit, initial, jnp.ones(len(live), jnp.int32), live, self.room, self.room)


def _fold[Carry](
    visit: Callable[..., Carry], initial: Carry, sizes: Array, live: Array, room: int, most: int
) -> Carry:
    """Fill each group with the next live rows: at most `most`, whose `sizes` add up to at most `room`."""
    count = live.sum(dtype=jnp.int32)
    (order,) = jnp.nonzero(live, size=len(live) + most)

    def group(now: tuple[Array, Carry]) -> tuple[Array, Carry]:
        start, carry = now
        rows = jax.lax.dynamic_slice_in_dim(order, start, most)
        fits = (jnp.cumsum(sizes[rows]) <= room) & (start + jnp.arange(most) < count)
        return start + fits.sum(dtype=jnp.int32), visit(carry, rows, fits)

    return jax.lax.while_loop(lambda now: now[0] < count, group, (jnp.int32(0), initial))[1]


def _initial(given: Variables | None, draw: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """Pretrained variables, which must be shaped like drawn ones, or else drawn ones."""
    if given is None:
        return dict(draw())
    found, wanted = signature(given), signature(jax.eval_shape(draw))
    for path in wanted | found:
        if found.get(path) != wanted.get(path):
            raise ConfigError(
                f"The encoder's {path} is {found.get(path, 'absent')}, "
                f"but should be {wanted.get(path, 'absent')}."
            )
    return dict(jax.tree.map(jnp.asarray, given))


class FlaxEncoder(Encoder):
    """Any flax module that maps a batch of inputs to features.

    An argument of its call that is named `train`, `training` or `deterministic` is set for it. Each row is
    encoded alone, with its own `dropout` key, so `nn.BatchNorm` always uses its stored statistics.
    """

    module: nn.Module
    variables: Variables | None = None
    """Pretrained ones. Without them each seed draws its own."""

    def init(self, key: PRNGKeyArray, inputs: Inputs) -> dict[str, Any]:
        return _initial(self.variables, lambda: self.module.init(key, inputs, **self._mode(training=False)))

    def features(self, variables: Variables, inputs: Inputs, live: Array, salts: Salts) -> Array:
        def encode(row: Array, salt: Array | None) -> Array:
            rngs = {} if salt is None else {"dropout": jax.random.key(salt)}
            with nn.intercept_methods(_with_stored_statistics):
                output: Any = self.module.apply(variables, row[None], **self._mode(bool(rngs)), rngs=rngs)  # type: ignore[arg-type]
            if not isinstance(output, jax.Array):
                raise ConfigError(
                    f"The encoder returns a {type(output).__name__}, not one array of features."
                )
            return output.ravel().astype(jnp.float32)

        return jax.vmap(encode)(inputs, salts)

    def _mode(self, training: bool) -> dict[str, Any]:
        flags = {"train": training, "training": training, "deterministic": not training}
        return {
            name: flags[name] for name in inspect.signature(self.module.__call__).parameters if name in flags
        }


def _with_stored_statistics(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if not (isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__"):
        return call(*args, **kwargs)
    object.__setattr__(context.module, "use_running_average", True)
    return call(args[0], **kwargs | {"use_running_average": None})


class BertEncoder(Encoder):
    """`Bert` on rows of tokens, packed so that padding and rows that are switched off cost nothing."""

    room: Count | None = dataclasses.field(default=128, kw_only=True)
    """How many tokens one call takes at most; None takes all rows, padded."""
    architecture: Architecture = Architecture()
    params: Variables | None = None
    """Pretrained ones. Without them each seed draws its own."""

    def init(self, key: PRNGKeyArray, inputs: Inputs) -> dict[str, Any]:
        given = None if self.params is None else {"params": dict(self.params)}
        return _initial(given, lambda: Bert(self.architecture).init(key, inputs))

    def require_fit(self, inputs: np.ndarray) -> None:
        vocabulary, positions = self.architecture.vocabulary, self.architecture.positions
        if inputs.ndim != 2 or inputs.dtype.kind not in "iu" or inputs.shape[1] > positions:
            raise ConfigError(
                f"The inputs are {inputs.dtype}{list(inputs.shape)}, but must be rows of at most {positions} "
                "integer tokens."
            )
        if (wrong := inputs[(inputs < PAD) | (inputs >= vocabulary)]).size:
            raise ConfigError(f"The inputs hold the token {wrong[0]}, but the vocabulary has {vocabulary}.")
        if (
            inputs.shape[1] > 3
            and (padded := np.isin(inputs[:, -1], (0, 1)) & (inputs[:, -1] == inputs[:, -2])).mean() > 0.5
        ):
            raise ConfigError(
                f"Most rows end in a run of the token {inputs[padded, -1][0]}, as a tokenizer pads them. "
                f"Pad with {PAD} instead, as `Pretrained.tokenize` does."
            )
        padding = inputs == PAD
        if padding[:, 0].any() or (padding[:, :-1] > padding[:, 1:]).any():
            raise ConfigError(
                f"Each row of tokens must begin with a token, and be padded with {PAD} at its end."
            )

    def features(self, variables: Variables, inputs: Inputs, live: Array, salts: Salts) -> Array:
        tokens = jnp.where(live[:, None], inputs.astype(jnp.int32), PAD)
        slots = self.room and max(self.room, tokens.shape[1])
        return Bert(self.architecture).apply(variables, tokens, salts, slots, method="features")  # type: ignore[arg-type,return-value]

    def fold[Carry](self, visit: Callable[..., Carry], initial: Carry, inputs: Inputs, live: Array) -> Carry:
        if self.room is None:
            return super().fold(visit, initial, inputs, live)
        slots = max(self.room, inputs.shape[1])
        return _fold(visit, initial, (inputs != PAD).sum(-1), live, slots, most=-(-slots // 8))
