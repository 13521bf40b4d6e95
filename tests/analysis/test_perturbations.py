"""Degenerate episodes, the neural action space and subspace removal."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from scst_jax import ConfigError, analysis
from scst_jax.benchmarks.plsc_errors import smooth_noise


def test_six_stuck_steps_in_500_are_degenerate_and_five_are_not():
    stuck = np.zeros((4, 500, 2), bool)
    stuck[0, :5, 0] = stuck[1, -6:, 1] = stuck[2, :3, 0] = stuck[2, 3:6, 1] = stuck[3, ::2] = True
    assert analysis.degenerate_episodes(stuck).tolist() == [False, True, False, False]


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.floats(0, 1))
def test_the_rule_is_about_the_longest_run(stuck, fraction):
    longest = max((len(list(run)) for value, run in itertools.groupby(stuck) if value), default=0)
    assert analysis.degenerate_episodes([stuck], fraction=fraction)[0] == (longest / len(stuck) > fraction)


def test_an_agent_that_its_partner_blocks_is_not_stuck():
    positions = [[[0, 0], [0, 0], [0, 1], [0, 1]]]
    assert analysis.stuck_steps(positions, [[False, False, True]]).tolist() == [[True, False, False]]
    with pytest.raises(ConfigError, match=r"time \+ 1"):
        analysis.stuck_steps(positions, [[False] * 4])


def test_episodes_of_unequal_lengths_are_each_treated_by_their_own():
    positions, blocked = [[[0], [0], [0]], [[0], [0], [0], [1], [2]]], [[False] * 2, [False] * 4]
    stuck = analysis.stuck_steps(positions, blocked)
    assert [each.tolist() for each in stuck] == [[True, True], [True, True, False, False]]
    assert analysis.degenerate_episodes(stuck, fraction=0.6).tolist() == [True, False]
    with pytest.raises(ConfigError, match="one step longer"):
        analysis.stuck_steps(positions, [[False] * 4] * 2)
    response = analysis.neural_action_space([np.ones((1, 2)), np.ones((2, 2))], [[2.0], [0.0]])
    assert [each.tolist() for each in response] == [[[4, 0]], [[4, 0], [4, 0]]]


def test_the_action_space_weighs_directions_by_their_drive():
    weights = np.array([[2.0, 0], [0, 1], [0, 0]])
    assert analysis.neural_action_space(np.ones((1, 3)), weights).tolist() == [[4, 1, 0]]


@pytest.mark.parametrize("method", ["held-out", "report", "paper"])
def test_the_partners_share_is_what_only_it_explains(method, rng, key):
    own, private, noise = rng.standard_normal((3, 10, 400, 1))
    response = (own + private + np.sqrt(2) * noise) * [1, -2, 0]
    partner = np.concatenate([own + private, own, np.ones_like(own)], axis=2)
    found = analysis.partner_representation(response, own, partner, key=key, method=method)
    assert found.value == pytest.approx(1 / 4, abs=0.03)
    design, target = np.concatenate([own, partner], axis=2).reshape(4000, 4), response.reshape(4000, 3)
    fit = r2_score(
        target, LinearRegression().fit(design, target).predict(design), multioutput="variance_weighted"
    )
    assert found.full == pytest.approx(fit, abs=1e-9 if method == "report" else 0.005)


def test_an_unrelated_slow_partner_has_a_share_only_by_the_reports_method(rng, key):
    samples = [[smooth_noise(rng, 8, 100, units) for units in (4, 3, 8)] for _ in range(20)]
    held_out, report = (
        np.mean([analysis.partner_representation(*each, key=key, method=method).value for each in samples])
        for method in ("held-out", "report")
    )
    assert abs(held_out) < 0.05 < 0.1 < report


@pytest.fixture
def wide(rng, key):
    """Activity of 60 units, one of them dead, with two shared dimensions, and its PLSC."""
    signal = rng.standard_normal((8, 100, 2))
    x, y = (rng.standard_normal((8, 100, n)) + 0.4 * signal @ rng.standard_normal((2, n)) for n in (60, 20))
    x = x * np.linspace(0, 5, 60) + 3
    return x, analysis.plsc(x, y, key=key, draws=0)


def test_removal_silences_the_shared_scores_and_nothing_else(wide):
    x, found = wide
    subspace = analysis.shared_subspace(x, found, dims=2)
    removed = np.asarray(jax.jit(analysis.remove_subspace)(x, subspace))
    before, after = ((each - x.mean(axis=(0, 1))) / found.x_scale for each in (x, removed))
    np.testing.assert_allclose(after @ found.x_loadings[:, :2], 0, atol=1e-4)
    np.testing.assert_allclose((after - before) @ scipy.linalg.null_space(subspace.basis.T), 0, atol=1e-4)
    assert analysis.variance_removed(x, subspace) == pytest.approx(
        1 - np.sum(after**2) / np.sum(before**2), 1e-4
    )


def test_the_control_avoids_the_shared_dimensions_and_matches_their_variance(wide, key):
    x, found = wide
    shared = analysis.shared_subspace(x, found, dims=2)
    control = analysis.control_subspace(x, shared, key=key)
    both = np.concatenate([shared.basis, control.basis], axis=1)
    np.testing.assert_allclose(both.T @ both, np.eye(both.shape[1]), atol=1e-9)
    assert analysis.variance_removed(x, control) == pytest.approx(
        analysis.variance_removed(x, shared), abs=0.01
    )
    assert not control.basis[0].any()


def test_subspaces_drop_missing_steps_as_a_mask_would(wide, key):
    x, found = wide
    holed, mask = x.copy(), np.ones(x.shape[:2], bool)
    holed[..., 0], holed[2, 5, 7], mask[2, 5] = np.nan, np.nan, False
    shares = []
    for activity, options in ((holed, {"drop_missing": True}), (x, {"mask": mask})):
        shared = analysis.shared_subspace(activity, found, dims=2, **options)
        control = analysis.control_subspace(activity, shared, key=key, **options)
        shares.append([analysis.variance_removed(activity, each, **options) for each in (shared, control)])
    np.testing.assert_allclose(*shares)


def test_a_control_that_cannot_match_says_so(pair, key):
    shared = analysis.shared_subspace(pair[0], analysis.plsc(*pair, key=key, draws=0), dims=9)
    with pytest.warns(UserWarning, match="closest control removes"):
        assert analysis.control_subspace(pair[0], shared, key=key).basis.shape == (12, 3)


def test_the_reports_control_is_the_top_principal_components_of_raw_activity(wide, key):
    x, found = wide
    shared = analysis.shared_subspace(x, found, method="report")
    np.testing.assert_allclose(
        analysis.remove_subspace(x, shared), x - x @ shared.basis @ shared.basis.T, atol=1e-4
    )
    control, live = analysis.control_subspace(x, shared, key=key, method="report"), x.reshape(800, 60)[:, 1:]
    expected = PCA(25, svd_solver="full").fit(live / live.std(axis=0)).components_.T
    assert scipy.linalg.subspace_angles(control.basis[1:], expected).max() < 1e-6
