"""Controllers fitted to a frozen code of the three-feature task (Appendix N of the traps paper)."""

import itertools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from scst_jax import theory
from scst_jax.envs.config import Config, ConfigError, Count, Fraction, Natural, NonNegative, Range
from scst_jax.theory.observations import Observations, draw_pairs, observe

from .learner import Learner, Metrics, Stream

FEATURES = 3
CONTROLLERS = ("tied", "OLS", "population linear", "MLP", "Bayes")
"""The order of `measure_controllers`."""


class Layer(NamedTuple):
    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]


Network = tuple[Layer, ...]
"""Two ReLU layers and a linear one."""


class ProbeState(NamedTuple):
    network: Network
    optimizer: optax.OptState
    key: PRNGKeyArray


class ProbeTask(Config):
    """The frozen code that a `ControllerProbe` reads, and the data that it is fitted to."""

    code: tuple[tuple[float, ...], ...] = ((1.0, 1.0, 0.0), (0.0, 0.0, 1.0))
    """A row for each dimension, and a column for each of the three features."""
    exposure: Fraction = 0.1
    """The share of branch E in the fitting data."""

    def validate(self) -> None:
        if {len(row) for row in self.code} != {FEATURES}:
            raise ConfigError(f"code is {self.code}, but must be one or more rows of {FEATURES} numbers.")

    @property
    def law(self) -> Float[Array, "3 3"]:
        policy = jnp.array([1 - self.exposure, self.exposure])
        return theory.fitting_weights(theory.three_feature_task().laws, policy)


class ControllerProbe(Learner):
    """An MLP that learns by Adam to read the active features from the code's output. A step is one minibatch.

    Its datasets are drawn again from the seed for each `update`, which keeps them out of checkpoints.
    """

    task: ProbeTask = ProbeTask()
    noise: Annotated[float, Range(1e-3)] = 0.1
    """The channel's standard deviation."""
    width: Count = 64
    samples: Count = 65_536
    validation_samples: Count = 16_384
    batch_size: Count = 2_048
    """Drawn from the samples with replacement."""
    minibatches: Count = 512
    """In each `update`."""
    learning_rate: NonNegative = 1e-3
    final_learning_rate: NonNegative = 1e-4
    final_from: Natural = 6_144
    """The step from which `final_learning_rate` applies."""

    @property
    def steps_per_update(self) -> int:
        return self.minibatches

    def init(self, key: PRNGKeyArray) -> ProbeState:
        def layer(index: int, inputs: int, outputs: int) -> Layer:
            shape = inputs + 1, outputs
            draws = jax.random.uniform(Stream.NETWORK.key(key, index), shape, jnp.float32, -1, 1)
            return Layer(draws[:-1] * inputs**-0.5, draws[-1] * inputs**-0.5)

        sizes = itertools.pairwise((len(self.task.code), self.width, self.width, FEATURES))
        network = tuple(layer(index, *size) for index, size in enumerate(sizes))
        return ProbeState(network, optax.scale_by_adam().init(network), key)

    def update(self, state: ProbeState, iteration: Int[Array, ""]) -> tuple[ProbeState, Metrics]:
        data = self.fitting_data(state)
        parts = data.hidden(jnp.array(self.task.code)), data.inputs(FEATURES), data.active(FEATURES)
        table = jnp.concatenate(parts, axis=-1).astype(jnp.float32)

        def learn(state: ProbeState, step: Array) -> tuple[ProbeState, Array]:
            key = Stream.MINIBATCHES.key(state.key, step)
            rows = jax.random.randint(key, (self.batch_size,), 0, self.samples)
            batch = jnp.split(table[rows].T, [len(self.task.code), len(self.task.code) + FEATURES])
            loss, gradient = loss_and_gradient(state.network, *batch)
            direction, optimizer = optax.scale_by_adam().update(gradient, state.optimizer)
            rate = jnp.where(step < self.final_from, self.learning_rate, self.final_learning_rate)
            network = jax.tree.map(lambda x, move: x - rate * move, state.network, direction)
            return ProbeState(network, optimizer, state.key), loss

        state, losses = lax.scan(learn, state, iteration * self.minibatches + jnp.arange(self.minibatches))
        return state, {"loss": losses.mean()}

    def evaluate(self, state: ProbeState, key: PRNGKeyArray) -> dict[str, Array]:
        data = self.validation_data(state)
        outputs = predict(state.network, data.hidden(jnp.array(self.task.code)))
        return {"validation_loss": data.errors(outputs).mean()}

    def fitting_data(self, state: ProbeState) -> Observations:
        return self.draw(Stream.ENVIRONMENT.key(state.key, 0), self.task.law, self.samples)

    def validation_data(self, state: ProbeState) -> Observations:
        return self.draw(Stream.ENVIRONMENT.key(state.key, 1), self.task.law, self.validation_samples)

    def draw(self, key: PRNGKeyArray, law: Array, count: int) -> Observations:
        pair_key, value_key = jax.random.split(key)
        return observe(value_key, draw_pairs(pair_key, law, count), len(self.task.code), self.noise)


def predict(network: Network, hidden: Float[Array, "batch dim"]) -> Float[Array, "batch features"]:
    for kernel, bias in network[:-1]:
        hidden = jax.nn.relu(hidden @ kernel + bias)
    return hidden @ network[-1].kernel + network[-1].bias


def loss_and_gradient(
    network: Network,
    hidden: Float[Array, "dim batch"],
    targets: Float[Array, "features batch"],
    active: Float[Array, "features batch"],
) -> tuple[Array, Network]:
    """The mean active-feature error of `predict`, and its gradient.

    Written out, it takes a sixth less time on a CPU than `jax.grad`: products over two or three terms fuse
    into their neighbours, and the first layer is computed in both layouts, which is cheaper than transposing.
    """
    first, second, last = network
    stored = lax.optimization_barrier  # Stops XLA from folding a layout into a slower product.

    def thin(left: Array, right: Array) -> Array:
        return sum(a[:, None] * b for a, b in zip(left, right, strict=True))  # type: ignore[return-value]

    inputs = stored(jnp.concatenate([hidden, jnp.ones_like(hidden[:1])]))
    lower = stored(jax.nn.relu(thin(inputs[:-1], first.kernel) + first.bias))
    lower_by_unit = stored(jax.nn.relu(thin(first.kernel, inputs[:-1]) + first.bias[:, None]))
    upper = stored(jax.nn.relu(lower @ second.kernel + second.bias))
    outputs = jnp.einsum("fu,bu->fb", stored(last.kernel.T), upper) + last.bias[:, None]
    residuals = active * (outputs - targets)

    at_outputs = stored(2 / hidden.shape[1] * residuals)
    at_upper = stored(jnp.where(upper > 0, thin(at_outputs, last.kernel.T), 0))
    at_first = inputs @ stored(jnp.where(lower > 0, at_upper @ stored(second.kernel.T), 0))
    return jnp.sum(residuals**2) / hidden.shape[1], (
        Layer(at_first[:-1], at_first[-1]),
        Layer(lower_by_unit @ at_upper, (inputs @ at_upper)[-1]),
        Layer(stored(at_outputs @ upper).T, at_outputs.sum(axis=1)),
    )


def least_squares(data: Observations, code: Array) -> Float[Array, "dim features"]:
    """For each feature, the linear controller without intercept that fits the samples where it is active."""
    hidden, features = data.hidden(code), code.shape[1]
    moments = jnp.einsum("nf,nd,ne->fde", data.active(features), hidden, hidden)
    return jnp.linalg.solve(moments, (data.inputs(features).T @ hidden)[..., None])[..., 0].T


@jax.default_matmul_precision("highest")
def measure_controllers(
    probe: ControllerProbe, state: ProbeState, key: PRNGKeyArray, samples: int = 65_536
) -> dict[str, Array]:
    """Each controller's `error` (controller, branch) on common fresh samples, and Bayes's validation loss."""
    code, law, variance = jnp.array(probe.task.code), probe.task.law, probe.noise**2
    linear = (
        code,
        least_squares(probe.fitting_data(state), code),
        theory.optimal_controller(code, law, variance),
    )

    def bayes(data: Observations) -> Array:
        return data.errors(theory.bayes_control(code, law, variance, data.hidden(code))).mean()

    def forced(branch: Array) -> Array:
        data = probe.draw(key, branch, samples)
        hidden = data.hidden(code)
        outputs = [*(hidden @ weights for weights in linear), predict(state.network, hidden)]
        return jnp.array([*(data.errors(each).mean() for each in outputs), bayes(data)])

    errors = lax.map(forced, jnp.asarray(theory.three_feature_task().laws))
    return {"error": errors.T, "bayes_validation_loss": bayes(probe.validation_data(state))}
