import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import scst_jax as scst
from scst_jax import agents
from scst_jax.agents.chaser import ARCHITECTURES
from scst_jax.agents.interventions import Batch
from scst_jax.agents.pair import seated
from scst_jax.envs.config import ConfigError, validate

pytestmark = pytest.mark.unoptimized
SLOW = pytest.mark.slow


class Memory(nn.Module):
    def initial_carry(self):
        return np.zeros(8, np.float32)

    @nn.compact
    def __call__(self, carry, observation):
        carry, hidden = nn.GRUCell(8)(carry, observation.dense())
        return carry, nn.Dense(4)(hidden), nn.Dense(1)(hidden)


def small(architecture, recipe="report", **changes):
    sizes = {"num_envs": 6, "rollout_steps": 40, "sequence_length": 40, "env.length": 40, "eval_episodes": 4}
    return agents.chaser_ppo(architecture, recipe, width=8).replace(**sizes | changes)


def random_state(pair):
    """A state with every parameter random, which takes no compilation."""
    rng, shapes = np.random.default_rng(0), jax.eval_shape(pair.init, jax.random.key(0))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes._replace(key=()))
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), state.params)
    return state._replace(params=params, key=jax.random.split(jax.random.key(0)))


@pytest.mark.parametrize(
    "pair",
    [
        *(pytest.param(small(name), id=name, marks=[] if name == "rnn" else SLOW) for name in ARCHITECTURES),
        pytest.param(small("rnn", network=Memory(), interventions=()), id="a user's module", marks=SLOW),
    ],
)
def test_the_first_ratio_is_one_and_both_agents_are_in_the_same_episodes(pair):
    @jax.jit
    def collect(state):
        both = pair.collect_together(state, 0)

        def ratio(params, t):
            output = pair.network.unroll(
                {"params": params}, t.carry, t.observation, t.first, pair.env.action_space
            )
            return jax.numpy.exp(output.distribution.log_prob(t.action.ravel()) - t.log_prob.ravel())

        return both, jax.vmap(ratio)(state.params, both)

    both, ratios = jax.device_get(collect(random_state(pair)))
    np.testing.assert_allclose(ratios, 1, atol=1e-5)
    own, partner = np.moveaxis(both.observation.indices, -1, 0)
    shown = partner >= 0
    assert shown.any()
    np.testing.assert_array_equal(partner[shown] - 100, own[::-1][shown])
    np.testing.assert_array_equal(both.reward[0] == 1, both.reward[1] == -1)
    assert (both.action[0] != both.action[1]).any()


@SLOW
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_update_equals_pytorchs_on_the_same_rollout(architecture):
    torch = pytest.importorskip("torch")
    from scst_jax.benchmarks.peers import torch_chaser

    # Plain descent, since Adam would hide a gradient's scale.
    pair = small(architecture, optimizer=optax.sgd, learning_rate=0.05, cpu_slice=11, num_envs=22)
    pair = pair.replace(network=ARCHITECTURES[architecture](8))
    before = random_state(pair)
    both, (after, _) = jax.jit(lambda s: (pair.collect_together(s, 0), pair.update(s, 0)))(before)

    def in_torch(params):
        p = jax.tree.map(lambda x: torch.tensor(np.array(x)), params)
        layers = {name: p["heads"][name] for name in ("logits", "value")}
        if architecture == "rnn":
            parts = {"ih": p["input"], "hh": p["recurrent"]}
            weights = {f"body.rnn.weight_{name}_l0": layer["kernel"].T for name, layer in parts.items()}
            weights |= {f"body.rnn.bias_{name}_l0": layer["bias"] for name, layer in parts.items()}
        elif architecture == "transformer":
            weights = {"body.positions": p["positions"]["embedding"]}
            layers |= {"body.input": p["input"], "body.norm": p["norm"]}
            for i in range(2):
                block = p[f"block_{i}"]
                block["qkv"] = jax.tree.map(
                    lambda *x: torch.cat(x, -1), *map(block.pop, ("query", "key", "value"))
                )
                layers |= {f"body.block.{i}.{name}": layer for name, layer in block.items()}
        else:
            weights, joint = {}, "." if architecture == "ssm" else "_"
            layers |= {f"body.{name.replace('_', joint)}": p[name] for name in p if name != "heads"}
        for name, layer in layers.items():
            weights[f"{name}.weight"] = layer["kernel"].T if "kernel" in layer else layer["scale"]
            weights[f"{name}.bias"] = layer["bias"]
        return weights

    for role in ("chaser", "explorer"):
        agent, t = torch_chaser.Agent(architecture, 8), seated(both, role)
        agent.load_state_dict(in_torch(seated(before, role).params))
        agent.adam = torch.optim.SGD(agent.parameters(), 0.05)
        batch = t.observation.dense(), np.int64(t.action), t.log_prob, t.value, t.reward
        agent.learn(*(torch.tensor(np.array(x)) for x in batch))
        for name, ours in in_torch(seated(after, role).params).items():
            np.testing.assert_allclose(ours, agent.state_dict()[name], atol=2e-5, err_msg=name)


@SLOW
def test_a_rollout_shows_the_agent_in_the_envs_role_and_forks_take_interventions():
    parent = scst.train(small("rnn", "fast", sequence_length=20), 1, steps=240, progress=False)
    arms = {"explorer": {"env.role": "explorer"}, "frozen": agents.Freeze("input")}
    forks = scst.fork(parent, arms, steps=240, progress=False)
    for arm, seat in (("explorer", 1), ("frozen", 0)):
        run = forks.sel(arm=arm, seed=0)
        first = scst.rollout(run, 2, record=["features"]).isel(time=0)
        p = jax.tree.map(lambda x, seat=seat: x[seat], run.state.params)
        seen = (first["observation.indices"].values[..., None] == np.arange(200)).sum(1)
        expected = seen @ p["input"]["kernel"] + p["input"]["bias"] + p["recurrent"]["bias"]
        np.testing.assert_allclose(first["features"], expected.clip(0), atol=1e-6)
        unchanged = np.array_equal(
            run.state.params["input"]["kernel"], parent.state.params["input"]["kernel"][0]
        )
        assert unchanged == (arm == "frozen")


@pytest.mark.parametrize(("kernel", "norm", "slope"), [([3.0, 4.0], 5, [0.6, 0.8]), ([0.0, 0.0], 0, [0, 0])])
def test_the_weight_penalty_is_the_plain_norm_with_no_slope_at_zero(kernel, norm, slope):
    def penalty(kernel):
        batch = Batch({"recurrent": {"kernel": kernel}}, *[None] * 5)
        return agents.WeightNorm(2.0).losses({}, batch, ())["weight_norm"] / 2

    value, gradient = jax.jit(jax.value_and_grad(penalty))(np.array(kernel))
    np.testing.assert_allclose([value, *gradient], [norm, *slope], atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.length": 50}, "whole episodes"),
        ({"normalize_observations": True}, "one-hot"),
        ({"env": "two-step"}, "of type Chaser"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        validate(small("rnn").replace(**changes))
