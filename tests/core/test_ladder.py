import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Walk

import scst_jax as scst
from scst_jax import agents, envs, ladder, theory
from scst_jax.agents.fresh_actor import FreshActor

MATCHING = theory.matching_complement(2).laws


@pytest.fixture(scope="module")
def supported():
    return ladder.diagnose_tied(MATCHING, 0.5, 2, seeds=4)


def test_the_matching_task_supports_the_chain_with_its_exact_values(supported):
    assert supported.outcome == "chain supported"
    exposed = supported.measurements.sel(phase="exposed", arm=["avoiding", "visiting"]).mean("seed")
    # Two merged features are each other's error, and noise adds 0.09 to both.
    exact = {"collision": [1, 0], "injury": [2.18, 0.18], "gap": [-0.5, 1.5], "effect_norm": [1, 1]}
    for name, values in exact.items():
        np.testing.assert_allclose(exposed[name], values, atol=0.06, err_msg=name)


def test_with_room_for_every_feature_the_chain_breaks_at_the_collision():
    assert ladder.diagnose_tied(MATCHING, 0.5, 4, seeds=4).outcome == "collision"


def test_unmatched_feature_frequencies_are_invalid():
    verdict = ladder.diagnose_tied(theory.three_feature_task().laws, 0.15, 2, seeds=4)
    assert (verdict.outcome, verdict.checks[-1].name) == ("measurement invalid", "matched frequencies")


def test_exposures_that_changed_nothing_are_invalid(supported):
    data = supported.measurements
    assert ladder.climb(data.assign(collision=0 * data["collision"] + 1)).checks[-1].name == "trained"


@pytest.mark.parametrize(
    ("variable", "phase", "value", "outcome"),
    [
        ("gap", "exposed", np.nan, "measurement invalid"),
        ("competence", "exposed", 0.1, "measurement invalid"),
        ("injury", "exposed", 0.0, "injury"),
        ("gap", "exposed", 0.1, "gap"),
        ("early", "released", 0.6, "early motion"),
        ("end", "released", 0.9, "persistence"),
        ("end", "perturbed", 0.9, "restoration"),
        ("collision", "released", 0.0, "intervention on collision"),
        ("return", "released", 9.0, "intervention on return"),
    ],
)
def test_one_broken_link_is_named_whatever_follows_it(supported, variable, phase, value, outcome):
    data = supported.measurements.copy(deep=True)
    data[variable].loc[{"phase": phase, "arm": "avoiding"}] = value
    assert ladder.climb(data).outcome == outcome


class Counters(envs.Env):
    """Pick one of two counters, then read back the two of four dials that it uses."""

    action_space = envs.RouteControl(routes=2, controls=4)
    pairs = np.array([[[0, 2], [0, 3], [1, 2], [1, 3]], [[0, 1], [0, 3], [1, 2], [2, 3]]])

    def reset(self, key):
        state = {"counter": -1, "dials": jnp.zeros(4)}
        return state, {"dials": state["dials"], "routing": True}

    def step(self, key, state, action):
        a, b, c = jax.random.split(key, 3)
        pair = jnp.asarray(self.pairs)[action.route, jax.random.randint(a, (), 0, 4)]
        dials = jnp.zeros(4).at[pair].set(jax.random.normal(b, 2))
        done = state["counter"] >= 0
        reward = 0.3 * (state["counter"] == 1) - misreading(state, action.control)
        seen = {"dials": dials + 0.1 * jax.random.normal(c, 4), "routing": False}
        return {"counter": action.route, "dials": dials}, seen, reward, done, False

    def info(self, state):
        return state


def misreading(info, control):
    return jnp.sum((info["dials"] != 0) * (control - info["dials"]) ** 2)


class Reader(nn.Module):
    width: int
    bias: float

    @nn.compact
    def __call__(self, observation):
        dials, routing = observation["dials"], observation["routing"]
        mean = nn.Dense(4)(nn.Dense(self.width, name="code")(dials))
        logits = self.param("route", lambda _: jnp.float32([0, self.bias])) + jnp.zeros((len(dials), 2))
        control = agents.Gaussian(mean, self.param("log_std", nn.initializers.constant(-1), 4))
        return agents.RouteThenControl(agents.Categorical(logits), control, routing), nn.Dense(1)(dials**2)


LABELS = {"features": lambda info: info["dials"], "branch": lambda info: info["counter"], "error": misreading}


def trained(width, bias, steps=204_800):
    ppo = agents.PPO(Counters(), Reader(width, bias), num_envs=512, rollout_steps=2, learning_rate=3e-3)
    return scst.train(ppo, 6, steps=steps, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "bias", "outcome"),
    [(2, -4, "chain supported"), (4, -30, "collision")],
    ids=["trapped", "unexplored"],
)
def test_a_planted_trap_is_told_apart_from_a_failure_to_explore(width, bias, outcome):
    run = trained(width, bias)
    visits = scst.rollout(run, 200)["action.route"].isel(time=0).mean("episode")
    stuck = visits["seed"].values[visits < 0.1]
    assert len(stuck) >= 4
    verdict = scst.diagnose_agent(run.sel(seed=stuck), **LABELS, progress=False)
    assert verdict.outcome == outcome, str(verdict)


@pytest.mark.slow
def test_an_untrained_agent_is_invalid_and_mistakes_are_named():
    run = trained(2, 0, steps=1_024).sel(seed=[0, 1])
    verdict = scst.diagnose_agent(
        run, **LABELS, layer="code", remedy={"clip": 0.1}, episodes=256, progress=False
    )
    assert (verdict.outcome, verdict.checks[-1].name) == ("measurement invalid", "competence")
    assert verdict.measurements["phase"].values.tolist() == ["exposed"]  # The later phases were not trained.
    starts = verdict.measurements["start"].sel(seed=0, arm=["avoiding", "remedy", "visiting"])
    np.testing.assert_allclose(starts, [0.1, 0.1, 0.9], rtol=1e-5)
    for changes, message in [
        ({"branch": lambda info: 0}, "never gave 1"),
        ({"avoided": 0}, "different routes"),
        ({"out": "folder"}, "Unknown Execution field 'out'"),
    ]:
        with pytest.raises(scst.ConfigError, match=message):
            scst.diagnose_agent(run, **LABELS | changes)
    with pytest.raises(scst.ConfigError, match="RouteControl"):
        scst.diagnose_agent(scst.train(Walk(), steps=10), **LABELS)


def test_the_fresh_actor_keeps_the_memory_of_the_policy_that_it_wraps():
    ppo = agents.PPO(Counters(), FreshActor(agents.RNNPolicy(4)), rollout_steps=2, sequence_length=2)

    def updated(key):
        state, _ = ppo.update(ppo.init(key), jnp.int32(0))
        return state.carry, agents.route_probability(ppo, state, key)

    carry, probability = jax.eval_shape(updated, jax.random.key(0))
    assert (carry.shape, probability.shape) == ((ppo.num_envs, 4), ())
