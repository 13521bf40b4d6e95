import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scst_jax import theory

pytestmark = pytest.mark.unoptimized

REPLAY_EXAMPLE = np.array([[0, 2], [2, 0], [0.1, 0.1]])  # Appendix G.4


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0.0, 0.1]))
def test_theorems_5_and_6_and_corollary_7_by_enumeration(seed, error):
    rng = np.random.default_rng(seed)
    losses, rewards, policy = rng.integers(5, size=(6, 3)) / 4, 3 * rng.random(3), rng.dirichlet(np.ones(3))
    separate = rewards - losses.min(axis=0)
    least = min(row @ policy for row in losses)
    deficit = float(theory.joint_deficit(losses, policy))
    assert deficit == pytest.approx(least - policy @ losses.min(axis=0))
    assert deficit <= theory.joint_radius(losses) + 1e-12

    bound = np.asarray(theory.ranking_error_bound(losses, policy, error))
    cost = np.asarray(theory.reversal_cost(losses, rewards, policy))
    margin = theory.replay_margin(losses, rewards, policy[separate.argmax()], error)
    for returns in rewards - losses[losses @ policy <= least + error]:
        for i, j in itertools.permutations(range(3), 2):
            assert abs(returns[i] - returns[j] - separate[i] + separate[j]) <= bound[i, j] + 1e-12
            assert returns[i] > returns[j] or deficit + error >= cost[i, j] - 1e-12
            assert i != separate.argmax() or returns[i] - returns[j] >= margin - 1e-12

    worst = [
        min(
            (rewards - row)[i] - np.delete(rewards - row, i).max()
            for row in losses
            if row[i] <= losses[:, i].min() + error
        )
        for i in range(3)
    ]
    np.testing.assert_allclose(theory.invasion_margins(losses, rewards, error), worst)


def test_lemma_21_and_a_strict_inequality_at_a_tie():
    losses, policy = -np.array([[1.0, -1, 0], [2, -2, 0]]), np.ones(3) / 3
    arguments = losses, np.zeros(3), policy
    velocity = np.array([1, -1, 0]) / 3
    assert theory.ascent_rate(*arguments) == pytest.approx(2 / 3)
    for direction, expected in [(velocity, 4 / 3), (-velocity, -2 / 3)]:
        assert theory.envelope_slope(*arguments, direction) == pytest.approx(expected)
        assert theory.envelope_return(losses, np.zeros(3), policy + 0.01 * direction) == pytest.approx(
            expected / 100
        )


@pytest.mark.parametrize("p", [0.2, 0.5, 0.8])
def test_a_flat_envelope_is_stationary(p):
    arguments = np.array([[0, 0], [-1, 1]]), [0, 0], [p, 1 - p]
    assert theory.envelope_return(*arguments) == pytest.approx(max(0, 2 * p - 1))
    assert (theory.ascent_rate(*arguments) == 0) == (p <= 0.5)


def test_a_discounted_return_is_no_envelope():
    """Appendix G.2: stopping with probability p is concave in p, so no table of losses describes it."""
    p, steps = np.array([0, 0.5, 1]), np.arange(400)[:, None]
    returns = np.sum(p * (0.9 * (1 - p)) ** steps, axis=0)
    np.testing.assert_allclose(returns, p / (1 - 0.9 + 0.9 * p))
    assert theory.envelope_return(np.zeros((2, 2)), returns[[0, 2]], [0.5, 0.5]) < returns[1] - 0.4


def test_the_ranking_bound_is_sharp():
    losses, policy = np.array([[0.1, 0.1], [0.1 / 0.25, 0], [0, 1]]), [0.25, 0.75]
    assert theory.joint_radius(losses) == pytest.approx(0.1)
    assert theory.ranking_error_bound(losses, policy)[0, 1] == pytest.approx(0.1 / 0.25)


def test_an_unvisited_action_is_unconstrained():
    losses = np.array([[0, 0], [0, 1]])
    assert theory.joint_radius(losses) == 0
    assert theory.ranking_error_bound(losses, [1, 0])[0, 1] == np.inf
    assert theory.invasion_margins(losses, [0, 0.5])[0] == -0.5


def test_a_hopeless_candidate_changes_no_margin():
    losses = np.array([[0, 2], [0.5, 0], [1e6, 1e6]], np.float32)
    np.testing.assert_allclose(theory.invasion_margins(losses, [0, 0.3]), [1.7, 0.8], rtol=1e-6)
    assert theory.envelope_slope(losses, [0, 0], [1, 0], [-1, 1]) == -2


def test_the_replay_example_of_figure_14(dtype):
    losses, rewards = REPLAY_EXAMPLE.astype(dtype), np.array([1, 0], dtype)
    assert theory.best_response(losses, [0.02, 0.98]).tolist() == [2, 0]
    np.testing.assert_allclose(theory.best_response(losses, [0.212, 0.788]), 0.1)
    margins = jax.vmap(theory.replay_margin, (None, None, 0))(losses, rewards, np.array([0.5, 0.2, 0], dtype))
    assert margins.dtype == dtype
    np.testing.assert_allclose(margins, [0.8, 0.5, -np.inf], rtol=1e-6)
    assert theory.sufficient_replay_fraction(losses, rewards) == pytest.approx(0.2)
    assert np.isnan(theory.sufficient_replay_fraction(losses, rewards, value_error=0.9))
    np.testing.assert_allclose(jax.grad(theory.replay_margin, 2)(losses, rewards, 0.5), 0.4, rtol=1e-6)


def scaled_angle_losses(unit, angles):
    return unit * theory.angle_model().losses(angles)


@pytest.mark.parametrize("unit", [1, 1e-4])
def test_the_three_feature_task_from_its_loss_alone(rng, dtype, unit):
    starts = rng.uniform(0, np.pi, (4, 2)).astype(dtype)
    losses = jax.tree_util.Partial(scaled_angle_losses, dtype(unit))
    table = theory.tabulate(losses, starts, [[0.55, 0.45]]) / unit
    assert table.dtype == dtype
    close = {"abs": 2e-3 if dtype == np.float32 else 1e-5}
    assert theory.joint_radius(table) == pytest.approx(7 / 16, **close)
    assert theory.joint_deficit(table, [0.55, 0.45]) == pytest.approx(
        1.5 - (0.2475 + 1 / 0.2475) / 4, **close
    )
    assert theory.replay_margin(table, [0, 19 / 20], 19 / 40) == pytest.approx(11 / 380, **close)
    assert theory.endpoint_slopes(table).tolist() == pytest.approx([1, -1], **close)  # Corollary 23


def test_theorem_4_from_the_untied_loss(rng):
    laws = theory.three_feature_task().laws

    def losses(params):
        return theory.action_losses(theory.unit_columns(params[0]), laws, 0.5, controller=params[1])

    table = theory.tabulate(losses, rng.normal(size=(3, 2, 2, 3)))
    np.testing.assert_allclose(
        theory.invasion_margins(table, [0, 0.1]), [1 / 1.5**2 - 0.1, 1 / 1.5**2 + 0.1], atol=1e-5
    )


def test_tables_break_ties_for_the_rival_and_have_envelope_gradients():
    def outcome(shift):
        # Action 0 ignores the second parameter, so its optimal set is a line.
        table = theory.tabulate(
            lambda z: jnp.stack([z[0] ** 2, (z[0] - shift) ** 2 + z[1] ** 2]), [[0.3, 2.0]], [[0.5, 0.5]]
        )
        return theory.joint_deficit(table, [0.5, 0.5]), theory.invasion_margins(table, [0, 0], 1e-9)[0]

    gradient, margin = jax.grad(outcome, has_aux=True)(1.0)
    assert gradient == pytest.approx(0.5, abs=1e-6)
    assert margin == pytest.approx(1, abs=1e-5)


def test_a_loss_without_a_minimum_has_no_table():
    assert np.isnan(theory.tabulate(lambda z: jnp.stack([z, -z]), [0.0])).all()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"losses\[0, 1\] must be finite"):
        theory.joint_radius([[0, np.nan]])
    with pytest.raises(ValueError, match="policy must sum to 1"):
        theory.joint_deficit(REPLAY_EXAMPLE, [0.5, 0.1])
    with pytest.raises(ValueError, match=r"base_rewards must have shape \(2,\)"):
        theory.invasion_margins(REPLAY_EXAMPLE, [0, 1, 2])
