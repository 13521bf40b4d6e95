import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scst_jax import agents
from scst_jax.envs.features import E, three_features

KEY, COUNT = jax.random.key(0), 200_000
SENSES = three_features(0.3)
WEIGHTS = np.eye(8, 3) + 0.4 * np.random.default_rng(0).normal(size=(8, 3))


def probe(controller, active):
    return agents.interference(controller, lambda key, mask: SENSES.given(mask).pose(key, E)[1], active, KEY)


def test_a_linear_maps_interference_is_in_its_coefficients():
    found = probe(lambda x: x @ WEIGHTS, jnp.tile(jnp.array([True, True, False]), (COUNT, 1)))
    crossed = WEIGHTS[0, 1] ** 2 + WEIGHTS[1, 0] ** 2
    others = 0.09 * (WEIGHTS[2, :2] ** 2).sum() + (WEIGHTS[3:, :2] ** 2).sum()
    expected = [1.09 * crossed, 1.09 * crossed + others, crossed / 2, (WEIGHTS[0, 0] + WEIGHTS[1, 1]) / 2]
    np.testing.assert_allclose(found, expected, rtol=0.02)


def test_equation_40_splits_a_nonlinear_controllers_error():
    problems, seen = jax.vmap(lambda key: SENSES.pose(key, E))(jax.random.split(jax.random.key(1), COUNT))
    active, target, x = (np.asarray(each, float) for each in (problems.active, problems.target, seen))
    # Averaging sin(a + noise) over normal noise of variance v gives sin(a) exp(-v / 2).
    variances = np.hstack([active + 0.09, np.ones((COUNT, 5))])
    averaged = np.sin(x[:, :3] * np.diag(WEIGHTS)) * np.exp(
        -variances @ (WEIGHTS**2 * (1 - np.eye(8, 3))) / 2
    )
    total, own = (
        (active * (output - target) ** 2).sum(1).mean() for output in (np.sin(x @ WEIGHTS), averaged)
    )
    harm = probe(lambda x: jnp.sin(x @ WEIGHTS), problems.active).joint_harm
    assert harm > 0.3
    assert own + harm == pytest.approx(total, rel=0.01)
