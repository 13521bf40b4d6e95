import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scst_jax import theory

LAWS = theory.three_feature_task().laws


def laws_of(features, *pair_lists):
    return np.stack([theory.pair_law(features, pairs) for pairs in pair_lists])


def test_theorem_3_traps_exactly_inside_the_window(admissible):
    task = theory.construct_trap(*admissible)
    for share in (-0.2, 0.1, 0.9, 1.1):
        result = theory.diagnose(task.laws, [0, share * task.window], task.dim, remedies=False)
        assert result.trapped[0] == (0 < share < 1)
        assert result.proved.all()
        assert set(result.witness[0]) == set(task.witness)
        assert result.margins.feedback[0] == pytest.approx((1 - share) * task.window, abs=1e-7)
        assert result.margins.suboptimality[0] == pytest.approx(share * task.window, abs=1e-7)


@pytest.mark.parametrize("delta", [0.3, 0.6])
def test_margins_and_remedies_of_the_three_feature_task(delta):
    result = theory.diagnose(LAWS, [0, delta], 2)
    assert result.trapped.tolist() == [True, False]
    assert (result.rival[0], result.witness[0]) == (1, ((0, 1),))
    np.testing.assert_allclose(np.array(result.margins)[:, 0], [1, 1 - delta, delta, delta, 1 - delta, delta])
    np.testing.assert_allclose(result.replay_fraction, [theory.critical_replay_fraction(delta), 0], atol=1e-6)
    np.testing.assert_allclose(result.overlap_penalty, [theory.critical_overlap_penalty(delta), 0], atol=1e-6)


def test_proposition_13_lifts_the_replay_threshold():
    task = theory.codimension_one_lift(4)
    result = theory.diagnose(task.laws, [0, 0.5 * task.window], 4)
    assert result.replay_fraction[0] == pytest.approx(2 * 0.435663476749498, abs=1e-6)


@pytest.mark.slow
def test_remedies_of_an_irregular_task_are_where_scipys_best_code_changes_sides(rng, local_optima):
    jitter = np.triu(rng.uniform(0.8, 1.2, (2, 4, 4)), 1)
    laws = theory.with_full_support(theory.construct_trap(4, 3).laws, 0.1) * (jitter + jitter.swapaxes(1, 2))
    result = theory.diagnose(laws, [0, 0.2], 3)
    replay, penalty = result.replay_fraction[0], result.overlap_penalty[0]
    for factor in (0.99, 1.01):
        for change in (replay * (laws.mean(axis=0) - laws[0]), penalty * (1 - np.eye(4)) / 2):
            best = local_optima(laws[0] + factor * change, 3)[0]
            assert (np.sum((laws[1] - laws[0]) * best) > 0.2) == (factor < 1)


def traps_on_a_grid(weights, rewards, grid_overlaps):
    """Definition 1 and the feedback margin at each action, over the best codes of a grid."""
    losses = 2 * grid_overlaps @ weights.T
    adapted = rewards - losses.min(axis=0)
    for action, loss in enumerate(losses.T):
        optimal = loss < loss.min() + 1e-12
        overlaps, returns = grid_overlaps[optimal], rewards - losses[optimal]
        leads = returns[:, [action]] - returns
        feedback = np.delete(leads, action, axis=1).min()
        extra = (weights - weights[action]).clip(0) * (overlaps.min(axis=0) > 4e-3)
        attributed = (2 * overlaps @ extra.T > leads).all(axis=0)
        better = (rewards > rewards[action]) & (adapted > adapted[action])
        yield feedback > 0 and (attributed & better).any(), feedback


@pytest.mark.parametrize("tasks", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_definition_1_matches_a_grid_over_all_codes_in_the_plane(rng, tasks):
    i, j = np.triu_indices(4, 1)
    angles = np.indices((1, 72, 72, 72)).reshape(4, -1).T * np.pi / 72
    grid_overlaps, verdicts = np.cos(angles[:, i] - angles[:, j]) ** 2, set()
    for _ in range(tasks):
        counts = rng.integers(1, 4, (3, 6)) * (rng.random((3, 6)) < 0.4)
        counts[range(3), rng.integers(6, size=3)] += 1
        weights, rewards = counts / counts.sum(axis=1, keepdims=True), 0.3 * rng.random(3)
        laws = np.zeros((3, 4, 4))
        laws[:, i, j] = laws[:, j, i] = weights
        result = theory.diagnose(laws, rewards, 2, remedies=False)
        for action, (trapped, feedback) in enumerate(traps_on_a_grid(weights, rewards, grid_overlaps)):
            assert result.margins.feedback[action] == pytest.approx(feedback, abs=0.05)
            if min(abs(feedback), abs(result.margins.suboptimality[action])) > 0.02:  # the grid's error
                assert result.trapped[action] == trapped
                verdicts.add(bool(trapped))
    assert verdicts == {False, True}


def test_no_penalty_helps_a_code_that_is_already_a_tight_frame():
    result = theory.diagnose(theory.matching_complement(2).laws, [0, 0.5], 2)
    assert result.overlap_penalty[0] == np.inf
    assert result.replay_fraction[0] == pytest.approx(
        1, abs=1e-6
    )  # Theorem 2: the code flips only at p = 1/2


def test_attribution_of_the_four_in_three_case():
    margins = theory.diagnose(theory.four_in_three().laws, [0, 0.01], 3, remedies=False).margins
    assert margins.allocation[0] == pytest.approx(9 / 49)
    assert margins.attribution[0] == pytest.approx(9 / 196 - (5 / 196 - 0.01))


@pytest.mark.parametrize("delta", [0, 1])
def test_a_tie_is_not_a_trap(delta):
    assert not theory.diagnose(LAWS, [0, delta], 2).trapped.any()


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([1, 4, 5]))
def test_no_trap_with_enough_capacity_or_with_one_dimension(seed, dim):
    rng = np.random.default_rng(seed)
    laws = np.triu(rng.random((3, 4, 4)) * (rng.random((3, 4, 4)) < 0.6), 1)
    laws[:, 0, 1] += 0.01
    laws = (laws + laws.swapaxes(1, 2)) / laws.sum(axis=(1, 2), keepdims=True)
    result = theory.diagnose(laws, rng.random(3) / 10, dim)
    assert not result.trapped.any()
    assert result.proved.all()


def test_no_trap_when_only_some_optimal_codes_reverse_the_ranking():
    laws = laws_of(4, [(0, 1), (2, 3)], [(0, 2), (1, 3)])
    assert theory.interference(np.eye(2)[:, [0, 1, 0, 1]], laws).tolist() == [0, 2]
    result = theory.diagnose(laws, [0, 0.01], 2)
    assert not result.trapped.any()
    assert result.proved.all()
    assert result.margins.feedback[0] == pytest.approx(-0.01, abs=1e-8)
    assert result.witness[0] == ()


@pytest.mark.parametrize("link", [1e-6, 1e-9, 1e-15])
def test_a_very_rare_pair_never_leads_to_a_false_proof(link):
    """In the plane, a chain 0-1-2-3 of any positive weights puts 0 and 2 on one line, so S is a trap."""
    chain = theory.pair_law(4, [(0, 1), (1, 2), (2, 3)], [0.5, link, 0.5])
    result = theory.diagnose([chain, theory.pair_law(4, [(0, 2)])], [0, 0.3], 2, remedies=False)
    assert result.trapped[0] or (link < 1e-13 and not result.proved[0])


def test_a_stable_bad_policy_without_a_common_witness_is_not_a_trap():
    """Feature 2 is free under S: it must overlap 0 or 1, but can avoid either one."""
    result = theory.diagnose(laws_of(3, [(0, 1)], [(0, 2), (1, 2)]), [0, 0.3], 2)
    assert result.margins.feedback[0] == pytest.approx(0.7)
    assert result.margins.suboptimality[0] == pytest.approx(0.3)
    assert result.witness[0] == ()
    assert not result.trapped[0]


def test_a_collision_common_to_both_actions_is_no_witness():
    """Appendix C.2, with several pairs active at once."""
    laws = np.zeros((2, 5, 5))
    laws[:, :3, :3] = LAWS
    laws[:, 3, 4] = laws[:, 4, 3] = 1e-2
    laws[:, 3:, 2] = laws[:, 2, 3:] = 1
    result = theory.diagnose(laws, [0, 0.5], 2, remedies=False)
    assert theory.overlaps(result.codes[0])[3, 4] == pytest.approx(1)
    assert result.trapped[0]
    assert result.witness[0] == ((0, 1),)


def test_a_third_action_can_break_the_feedback():
    laws = np.concatenate([LAWS, laws_of(3, [(0, 2)])])
    assert theory.diagnose(laws, [0, 0.5, -0.1], 2).trapped[0]
    result = theory.diagnose(laws, [0, 0.5, 0.1], 2)
    assert result.margins.reversal[0] == pytest.approx(0.5)
    assert result.margins.feedback[0] == pytest.approx(-0.1)
    assert not result.trapped[0]


def test_the_trap_survives_full_support_and_sampling(rng):
    laws = theory.with_full_support(LAWS, 0.1)
    actions = rng.integers(2, size=4000)
    missing = [rng.choice(3, p=laws[action][[1, 0, 0], [2, 2, 1]]) for action in actions]
    estimate = theory.estimate_laws(1 - np.eye(3)[missing], actions)
    result = theory.diagnose(estimate, [0, 0.4], 2, remedies=False)
    assert result.trapped[0]
    assert result.proved[0]
    assert np.isnan(result.replay_fraction[0])


def test_an_unfinished_search_says_so_and_proves_nothing():
    result = theory.diagnose(theory.odd_cycle(7).laws, [0, 0.05], 2, starts=1, steps=1, remedies=False)
    assert not result.converged.any()
    assert not result.proved[0]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"action 'stay', pair \('a', 'c'\)\) is negative"):
        theory.diagnose(-LAWS, [0, 1], 2, feature_names="abc", action_names=["stay", "go"])
    with pytest.raises(ValueError, match=r"base_rewards must have shape \(2,\)"):
        theory.diagnose(LAWS, [0, 1, 2], 2)
    with pytest.raises(ValueError, match="dim must be an integer"):
        theory.diagnose(LAWS, [0, 1], 1.5)
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda laws: theory.diagnose(laws, [0, 1], 2))(LAWS)


def test_the_callers_precision_is_left_alone():
    with jax.enable_x64(False):
        assert theory.diagnose(LAWS.astype(np.float32), [0, 0.5], 2, remedies=False).proved.all()
        assert not jax.config.jax_enable_x64


@pytest.mark.slow
@pytest.mark.parametrize("equal_frequencies", [False, True])
def test_256_features_in_32_dimensions(equal_frequencies):
    task = theory.construct_trap(256, 32, equal_frequencies)
    result = theory.diagnose(task.laws, [0, task.window / 2], 32)
    assert result.trapped.tolist() == [True, False]
    assert set(result.witness[0]) == set(task.witness)
    assert 0 < result.replay_fraction[0] <= 1
    assert np.isinf(result.overlap_penalty[0]) == equal_frequencies
