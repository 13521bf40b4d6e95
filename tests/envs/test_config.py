import dataclasses

import jax
import numpy as np
import pytest
from toys import small_ppo

from scst_jax import ConfigError, agents, envs
from scst_jax.envs.config import override, validate


def test_coefficients_are_leaves_and_sizes_are_static():
    def structure(**fields):
        return jax.tree.structure(small_ppo(**fields))

    assert structure(learning_rate=0.1, entropy_coef=1) == structure()
    assert structure(epochs=3) != structure()
    assert jax.tree.leaves(envs.TwoStep(0.25, 0.5)) == [0.25, 0.5]


def test_a_config_can_be_differentiated():
    gradient = jax.grad(lambda env: env.delta * env.noise**2)(envs.TwoStep(2.0, 3.0))
    assert (gradient.delta, gradient.noise) == (9, 12)


def test_override_reaches_nested_fields_and_leaves_the_original():
    ppo = agents.two_step_ppo()
    changed = override(ppo, {"env.delta": 0.4, "interventions.0.floor": 0.2, "learning_rate_scales.route": 1})
    assert changed.env == envs.TwoStep(0.4)
    assert changed.interventions == (agents.VisitationFloor(0.2),)
    assert changed.learning_rate_scales == {"route": 1}
    assert ppo == agents.two_step_ppo()
    with pytest.raises(dataclasses.FrozenInstanceError):
        ppo.epochs = 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network.rank": 0}, "network.rank is 0"),
        ({"network.rank": 65}, "network.rank is 65.*64"),
        ({"learning_rate": np.nan}, "learning_rate is nan"),
        ({"learning_rate": -1.0}, "learning_rate is -1.0"),
        ({"learning_rate": "1e-3"}, "learning_rate is '1e-3'"),
        ({"discount": 1.5}, "discount is 1.5.*from 0 to 1"),
        ({"epochs": 2.5}, "epochs is 2.5.*whole number"),
        ({"epochs": True}, "epochs is True"),
        ({"minibatches": 3}, "minibatches is 3.*2048"),
        ({"sequence_length": 3}, "sequence_length is 3"),
        ({"eval_actions": "best"}, "'best'.*'greedy'"),
        ({"interventions.0.floor": 0.6}, "floor is 0.6.*1/2"),
        ({"lerning_rate": 0.1}, "Did you mean 'learning_rate'"),
        ({"env.delt": 0.1}, "Did you mean 'delta'"),
    ],
)
def test_a_bad_field_is_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        validate(override(agents.two_step_ppo(), changes))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("two_step", "two-step"),
        ("gymnax/cartpole-v1", "gymnax/CartPole-v1"),
        ("Acrobot-v1", "gymnax/Acrobot-v1"),
    ],
)
def test_a_misspelt_environment_gets_a_suggestion(name, meant):
    with pytest.raises(ConfigError, match=f"Did you mean '{meant}'"):
        envs.make(name)
