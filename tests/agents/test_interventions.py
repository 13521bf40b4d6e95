import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import Corridor, Network, assert_identical, small_ppo

import scst_jax as scst
from scst_jax import agents
from scst_jax.agents.interventions import Schedule
from scst_jax.agents.overlap import local_responses, response_overlap

pytestmark = pytest.mark.unoptimized

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def parent():
    optimizer = functools.partial(optax.adamw, weight_decay=0.1)
    ppo = small_ppo(network=Network(), optimizer=optimizer, learning_rate=0.01)
    return scst.train(ppo, 2, steps=256, **QUIET)


def test_the_floor_mixes_in_uniform_visits_to_the_allowed_actions():
    choice = agents.Categorical(jnp.log(jnp.array([[0.75, 0.25, 0], [0.5, 0.5, 1e-30]])))
    floored = agents.VisitationFloor(0.1).distribution(choice)
    np.testing.assert_allclose(floored.probs, [[0.7, 0.3, 0], [0.45, 0.45, 0.1]], rtol=1e-6)


def test_an_update_counts_by_the_step_at_which_it_begins():
    freeze = agents.Freeze("layer", start=15, until=40, attached_at=100)
    frozen = [i for i in range(98, 108) if Schedule([freeze], i, 10).mask({"layer": 1.0})["layer"] == 0]
    assert frozen == [102, 103]
    with pytest.raises(scst.ConfigError, match="until=1, before start=2"):
        scst.train(small_ppo(interventions=[agents.Freeze(start=2, until=1)]), steps=64)


def test_frozen_parameters_ignore_momentum_and_weight_decay(parent):
    arms = {"frozen": agents.Freeze("encoder"), "thawed": agents.Freeze("encoder", until=64)}
    run, before = scst.fork(parent, arms, steps=128, **QUIET), parent.state.params
    frozen, thawed = (run.sel(arm=arm).state.params for arm in arms)
    assert_identical(frozen["encoder"], before["encoder"])
    assert_identical(
        run.sel(arm="frozen").state.optimizer[0].nu["encoder"], parent.state.optimizer[0].nu["encoder"]
    )
    assert (frozen["actor"]["kernel"] != before["actor"]["kernel"]).all()
    assert (thawed["encoder"]["kernel"] != before["encoder"]["kernel"]).all()


def test_loss_terms_act_and_are_reported_only_while_they_are_on(parent):
    def activity(batch):
        return (batch.layer("encoder", batch.params, batch.observation) ** 2).sum(-1)

    terms = [agents.LossTerm("activity", activity, 10.0, start=128), agents.OverlapPenalty(1.0, until=128)]
    metrics = scst.fork(parent, {"both": terms}, steps=512, **QUIET).metrics.sel(arm="both")
    np.testing.assert_array_equal(metrics["overlap_loss"] > 0, [np.arange(8) < 2] * 2)
    np.testing.assert_array_equal(metrics["activity_loss"] > 0, [np.arange(8) >= 2] * 2)
    assert (metrics["activity_loss"][:, -1] < 0.5 * metrics["activity_loss"][:, 2]).all()


def test_a_linear_layers_overlap_is_that_of_its_rows():
    rng = np.random.default_rng(0)
    weights, scales = rng.normal(size=(4, 6)) * [[1], [1], [1], [0]], np.array([1.0, 2, 0.5, 1])
    states = {"a": jnp.ones((3, 1)), "b": jnp.ones(3, bool), "c": jnp.asarray(rng.normal(size=(3, 3)))}
    responses = local_responses(lambda x: jnp.hstack([x["a"], x["c"]]) @ weights, states, scales)
    with jax.default_matmul_precision("highest"):
        overlap, shortfall = response_overlap(responses * np.c_[[0.5, 1, 2, 1]], responses, 0.8)
    np.testing.assert_allclose(responses, [scales[:, None] * weights] * 3, atol=1e-4)
    rows = weights[:3] / np.linalg.norm(weights[:3], axis=1, keepdims=True)
    assert overlap == pytest.approx(np.mean((rows @ rows.T)[np.triu_indices(3, 1)] ** 2), rel=1e-3)
    assert shortfall == pytest.approx(0.3**2 / 3, rel=1e-3)


class Shortcut(Corridor):
    def reset_far(self, key):
        state = {"place": jnp.float32(-100), "time": 0}
        return state, self.observe(state)

    def info(self, state):
        return {"far": state["place"] < -50}


@pytest.mark.parametrize(("per", "tolerance"), [("episode", 0.03), ("environment", 0)])
def test_a_start_mixture_changes_training_starts_only_while_it_is_on(per, tolerance):
    mixture = agents.StartMixture("far", 0.25, per, until=4096)
    ppo = small_ppo(Shortcut(limit=1), num_envs=256, interventions=[mixture], logged_info=["far"])
    run = scst.train(ppo, steps=3 * 4096, **QUIET)
    # The episodes that are in progress when it ends make up the second update's first step.
    np.testing.assert_allclose(run.metrics["train_far"][0], [0.25, 0.25 / 16, 0], atol=tolerance)
    always = scst.fork(run, {"far": agents.StartMixture(Shortcut.reset_far, 1)}, steps=4096, **QUIET)
    assert always.metrics["train_far"] == 15 / 16
    assert not scst.rollout(always)["info.far"].any()
    with pytest.raises(scst.ConfigError, match="Did you mean 'far'"):
        scst.fork(run, {"typo": agents.StartMixture("fa")}, steps=4096)
