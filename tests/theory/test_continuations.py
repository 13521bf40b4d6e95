import jax
import numpy as np
import pytest
import scipy.stats
from scipy.special import expit, logit

from scst_jax import theory
from scst_jax.theory.continuations import (
    Design,
    Schedule,
    batch_gradient,
    continue_learning,
    forced_losses,
    sampled_losses,
    supports_of,
)
from scst_jax.theory.losses import tangent
from scst_jax.theory.observations import Observations

pytestmark = pytest.mark.unoptimized

# Appendix L.1, with features counted from 0.
SUPPORTS = np.array([[[0, 2], [0, 3], [1, 2], [1, 3]], [[0, 1], [0, 3], [1, 2], [2, 3]]])
NOISE, DELTA = 0.3, 0.5
KEY = jax.random.key(0)


def unit(code):
    return code / np.sqrt(np.sum(code**2, axis=-2, keepdims=True))


def raw_errors(code, pairs, values, noise):
    """Pass each observation through the code and the tied controller."""
    columns = code.T[pairs]
    hidden = np.einsum("...kd,...k->...d", columns, values) + noise
    return np.sum((np.einsum("...kd,...d->...k", columns, hidden) - values) ** 2, axis=-1)


def branch_losses(code):
    return 2 * np.mean((code.T @ code)[SUPPORTS[..., 0], SUPPORTS[..., 1]] ** 2, axis=1) + 2 * NOISE**2


def on_sphere(loss, code):
    """The gradient on unit columns, by complex steps."""
    steps = 1e-30j * np.eye(code.size).reshape(-1, *code.shape)
    return np.reshape([loss(unit(code + step)).imag / 1e-30 for step in steps], code.shape)


def schedule(training, rewards, **changes):
    return Schedule(training, rewards, 40, 10, 0.1, 0.05, 0.8, 40.0, 0.05)._replace(**changes)


@pytest.fixture
def codes(rng):
    return unit(rng.normal(size=(3, 2, 4)))


def test_supports_list_the_pairs_of_uniform_laws_only():
    np.testing.assert_array_equal(supports_of(theory.matching_complement(2).laws), SUPPORTS)
    with pytest.raises(ValueError, match="same probability"):
        supports_of(theory.four_in_three().laws)


def test_a_stratified_draw_gives_each_pair_of_one_branch_once():
    design = Design(2_000, stratified=True)
    choices = np.reshape(design.choices(KEY, 4), (2, -1, 4))
    seen = np.reshape(design.seen(design.routes(KEY, 4), np.array([0.0, 0.3])), (2, 2, -1, 4))
    assert (choices == np.arange(4)).all()
    assert (seen == seen[..., :1]).all()
    assert (seen.sum(axis=1) == 1).all()
    np.testing.assert_allclose(seen[:, 1].mean(axis=(1, 2)), [0, 0.3], atol=0.04)


def test_the_batch_gradient_is_that_of_the_rows_each_run_sees(rng, codes):
    pairs = SUPPORTS[[[0], [1]], rng.integers(4, size=(2, 7))]
    batch = Observations(pairs, rng.normal(size=(1, 7, 2)), rng.normal(size=(1, 7, 2)))
    takes_e = rng.random((3, 7)) < 0.5
    seen = np.stack([~takes_e, takes_e], axis=1)
    expected = [
        on_sphere(lambda moved, rows=rows: raw_errors(moved, *batch)[rows].mean(), code)
        for code, rows in zip(codes, seen, strict=True)
    ]
    gradient = jax.jit(lambda: tangent(codes, batch_gradient(codes, batch, seen)))()
    np.testing.assert_allclose(gradient, expected, atol=1e-12)


def test_two_normals_give_the_distribution_of_a_full_observations_loss(rng):
    # Strong noise and overlap, so that leaving out the covariance of the two errors would show.
    code, rows, noise = unit(1 + 0.4 * rng.normal(size=(3, 4))), 100_000, 1.0
    choices = rng.integers(4, size=(2, rows))
    short = jax.jit(sampled_losses)(code[None], SUPPORTS, choices, rng.normal(size=(2, 2, rows)), noise)[0]
    for branch in range(2):
        pairs = SUPPORTS[branch, choices[branch]]
        full = raw_errors(code, pairs, rng.normal(size=(rows, 2)), noise * rng.normal(size=(rows, 3)))
        assert scipy.stats.ks_2samp(short[branch], full).pvalue > 0.001


@pytest.mark.parametrize("design", [Design(200_000), Design(50_000, stratified=True)], ids=str)
def test_forced_losses_estimate_each_branchs_expected_loss(codes, design):
    measured = forced_losses(KEY, codes, SUPPORTS, NOISE, design)
    np.testing.assert_allclose(measured, [*map(branch_losses, codes)], rtol=0.015)


@pytest.mark.parametrize(
    "designs",
    [[Design(4_000, stratified=True)] * 2, [Design(16_000), Design(16_000, forced=True)]],
    ids=["matching", "dimensions"],
)
def test_with_large_batches_runs_follow_the_population_updates(codes, designs):
    starts = np.array([0.2, 0.5, 0.8])
    path = continue_learning(KEY, codes, starts, SUPPORTS, DELTA, NOISE, schedule(*designs))
    for run, (code, p) in enumerate(zip(codes, starts, strict=True)):
        u, average = logit((p - 0.05) / 0.9), None
        for step in range(41):
            if step % 10 == 0:
                assert path.policy[step // 10, run] == pytest.approx(p, abs=0.003)
                np.testing.assert_allclose(path.code[step // 10, run], code, atol=0.03)
            code = unit(code - 0.1 * on_sphere(lambda moved, p=p: branch_losses(moved) @ [1 - p, p], code))
            losses = branch_losses(code)
            average = losses if average is None else 0.8 * average + 0.2 * losses
            u += 0.05 * (DELTA - average[1] + average[0])
            p = 0.05 + 0.9 * expit(u)


def test_the_policy_waits_for_both_branches_and_stops_at_its_limit():
    rules = schedule(Design(8), Design(8), floor=0.0, logit_limit=16.0, actor_rate=5.0)
    codes, starts = np.stack([np.eye(4)] * 2), np.array([1e-6, 0.5])
    path = continue_learning(KEY, codes, starts, SUPPORTS, 3.0, NOISE, rules)
    np.testing.assert_allclose(logit(np.asarray(path.policy[-1])), [logit(1e-6), 16], rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"record_every": 7}, "must divide steps"), ({"training": Design(8, forced=True)}, "own draws")],
)
def test_impossible_schedules_are_refused(codes, changes, message):
    rules = schedule(Design(8), Design(8))._replace(**changes)
    with pytest.raises(ValueError, match=message):
        continue_learning(KEY, codes, np.full(3, 0.5), SUPPORTS, DELTA, NOISE, rules)
