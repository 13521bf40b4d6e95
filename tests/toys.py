"""Learners and environments as a user would write them, small enough to compile at once."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from scst_jax import agents, envs
from scst_jax.runner.layout import pack


class Walk(agents.Learner):
    """A random walk with drift, so that every update leaves a trace in the state."""

    drift: float = 1.0
    noise: float = 1.0
    size: int = 3
    stride: int = 10
    effort: int = 0
    """Further draws in each update, to slow it down."""
    fails: int = -1
    """The seed that turns NaN in its sixth update."""

    @property
    def steps_per_update(self):
        return self.stride

    def init(self, key):
        return {"position": jnp.zeros(self.size, jnp.float32), "key": key}

    def update(self, state, iteration):
        key = agents.Stream.ACTIONS.key(state["key"], iteration)
        noise = jax.random.normal(key, (self.effort + 1, self.size), jnp.float32).mean(0)
        doomed = (jax.random.key_data(state["key"])[-1].astype(jnp.int32) == self.fails) & (iteration == 5)
        position = state["position"] + jnp.where(doomed, jnp.nan, self.drift + self.noise * noise)
        return state | {"position": position}, {"mean": position.mean(), "iteration": iteration}

    def evaluate(self, state, key):
        return {"first": state["position"][0]}


class Corridor(envs.Env):
    """Walk right to the goal from a random start. Observations are dicts."""

    length: int = 5
    limit: int = 12
    cost: float = 0.1

    action_space = envs.Discrete(2)

    def reset(self, key):
        state = {"place": jax.random.uniform(key, dtype=jnp.float32), "time": jnp.int32(0)}
        return state, self.observe(state)

    def step(self, key, state, action):
        state = {"place": state["place"] + 2 * action - 1, "time": state["time"] + 1}
        arrived = state["place"] >= self.length
        return state, self.observe(state), arrived - self.cost, arrived, state["time"] >= self.limit

    def observe(self, state):
        return {"place": state["place"][None] / self.length, "clock": jnp.float32([state["time"], 1]) / 10}

    def info(self, state):
        return {"place": state["place"]}


class Slide(envs.Env):
    """Push a point to the origin of a plane. It terminates on leaving the arena."""

    limit: int = 10
    arena: float = 2.0

    action_space = envs.Box(2, (-2.0, -1.0), (2.0, 3.0))

    def reset(self, key):
        state = jax.random.uniform(key, (2,), jnp.float32, -1, 1), jnp.int32(0)
        return state, state[0]

    def step(self, key, state, action):
        place, time = state[0] + 0.2 * action, state[1] + 1
        return (
            (place, time),
            place,
            1 - jnp.abs(place).sum(),
            jnp.abs(place).max() > self.arena,
            time >= self.limit,
        )

    def info(self, state):
        return {"phase": (state[0] > 0.5).sum(dtype=jnp.int32)}


def small_sac(env=None, **fields):
    sizes = {"hidden": (8,), "batch_size": 8, "buffer_size": 16, "warmup_steps": 0, "eval_episodes": 2}
    return agents.SAC(env or Slide(), **sizes | fields)


def small_tdmpc2(env=None, **fields):
    sizes = {
        "network": agents.LatentModel(latent=8, simplex=4, encoder_width=8, width=8, critics=3, bins=11),
        "planner": agents.MPPI(iterations=2, candidates=8, elites=4, from_policy=2),
        "horizon": 2,
        "batch_size": 8,
        "buffer_size": 16,
        "warmup_steps": 4,
        "eval_episodes": 2,
    }
    return agents.TDMPC2(env or Slide(), **sizes | fields)


def small_dreamer(env=None, **fields):
    sizes = {
        "network": agents.dreamer.Networks(
            deterministic=8, variables=2, classes=3, width=8, depth=1, blocks=2
        ),
        "objective": agents.dreamer.Objective(horizon=3),
        "batch_size": 2,
        "batch_length": 3,
        "train_ratio": 3,
        "buffer_size": 16,
        "learning_rate": 1e-2,
        "warmup_updates": 2,
        "eval_episodes": 2,
    }
    return agents.DreamerV3(env or Corridor(), **sizes | fields)


class Network(nn.Module):
    @nn.compact
    def __call__(self, observation):
        hidden = nn.tanh(nn.Dense(8, name="encoder")(agents.layers.flatten(observation)))
        return nn.Dense(2, name="actor")(hidden), nn.Dense(1, name="critic")(hidden)


class Memory(nn.Module):
    def initial_carry(self):
        return jnp.zeros(8, jnp.float32)

    @nn.compact
    def __call__(self, carry, observation):
        carry, hidden = nn.GRUCell(8, name="memory")(carry, agents.layers.flatten(observation))
        return carry, nn.Dense(2, name="actor")(hidden), nn.Dense(1, name="critic")(hidden)


def small_ppo(env=None, **fields):
    """64 steps to an update."""
    sizes = {"num_envs": 4, "rollout_steps": 16, "epochs": 2, "minibatches": 2, "eval_episodes": 4}
    return agents.PPO(env or Corridor(), **{"network": agents.MLPPolicy((8,))} | sizes | fields)


def assert_identical(first, second):
    """Two pytrees, bit for bit."""
    first, second = pack(first), pack(second)
    assert first.keys() == second.keys()
    for path, leaf in first.items():
        np.testing.assert_array_equal(leaf, second[path], err_msg=path, strict=True)


def assert_same_run(first, second):
    assert_identical(first.state, second.state)
    assert first.metrics.identical(second.metrics)
