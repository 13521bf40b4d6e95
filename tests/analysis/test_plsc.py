import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from sklearn.cross_decomposition import PLSSVD

from scst_jax import ConfigError, analysis
from scst_jax.analysis import kernels, significance
from scst_jax.benchmarks.plsc_errors import Design, simulate, smooth_noise


def flat(values):
    return values.reshape(-1, values.shape[-1])


@pytest.mark.parametrize("residual", [False, True])
def test_the_reports_variant_is_scikit_learns_decomposition(pair, key, residual):
    found = analysis.plsc(*pair, key=key, remove_time_locked=residual, held_out=False, test="report")
    x, y = (scipy.stats.zscore(flat(each - residual * each.mean(axis=0))) for each in pair)
    model = PLSSVD(9, scale=False).fit(x, y)
    a, b = model.transform(x, y)
    assert found.top_correlation == pytest.approx(scipy.stats.pearsonr(a[:, 0], b[:, 0])[0], abs=1e-5)
    np.testing.assert_allclose(found.singular_values, np.mean(a * b, axis=0), atol=1e-5)
    np.testing.assert_allclose(np.abs(found.x_loadings), np.abs(model.x_weights_), atol=1e-4)
    np.testing.assert_allclose(flat(found.x_scores * found.y_scores), a * b, atol=1e-3)
    assert found.significant == np.sum(found.singular_values > np.percentile(found.null, 95, axis=0))


@pytest.mark.parametrize("episodes", [10, 1])
def test_held_out_correlations_are_those_of_separate_regressions_on_each_fold(episodes, rng, key):
    arrays = simulate(rng, Design(episodes, 400 // episodes, masked=True, covariates=2), planted=2)
    mask = arrays["mask"] = rng.permutation(arrays["mask"].ravel()).reshape(arrays["mask"].shape)
    found = analysis.plsc(**arrays, key=key, draws=0)
    episode, step = np.nonzero(np.atleast_2d(mask))
    means = np.eye(40)[step] if episodes > 1 else np.ones((200, 1))
    design = np.column_stack([means, arrays["covariates"][mask]])

    def cleaned(name, chosen):
        values = arrays[name][mask][chosen]
        return values - design[chosen] @ np.linalg.lstsq(design[chosen], values)[0]

    scales, scores = {name: cleaned(name, slice(None)).std(axis=0) for name in "xy"}, []
    for fold in range(5):
        test = episode // 2 == fold if episodes > 1 else np.arange(200) // 40 == fold
        train = ~test if episodes > 1 else (step < step[test][0] - 4) | (step > step[test][-1] + 4)
        x, y, x_test, y_test = (cleaned(n, part) / scales[n] for part in (train, test) for n in "xy")
        left, _, right = np.linalg.svd(x.T @ y, full_matrices=False)
        scores.append([x_test @ left, y_test @ right.T])
    expected = scipy.stats.pearsonr(*np.concatenate(scores, axis=1))[0]
    np.testing.assert_allclose(found.correlations, expected, atol=1e-3)


def test_the_loadings_recover_planted_directions_among_many_units(rng, key):
    shared, directions = rng.standard_normal((30, 40, 3)), np.linalg.qr(rng.standard_normal((2, 40, 3)))[0]
    x, y = rng.standard_normal((2, 30, 40, 40)) + 2 * shared @ directions.swapaxes(1, 2)[:, None]
    found = analysis.plsc(x, y, key=key, draws=99, alpha=0.01)
    assert found.significant == 3
    assert found.p_values[0] == 1 / 100
    assert found.top_correlation == pytest.approx(4 / 5, abs=0.04)
    angles = scipy.linalg.subspace_angles(found.x_loadings[:, :3], directions[0] / found.x_scale[:, None])
    assert angles.max() < 0.2


def test_a_recording_shares_every_dimension_with_itself(pair, key):
    found = analysis.plsc(pair[1], pair[1], key=key)
    assert (found.significant, found.top_correlation) == (9, pytest.approx(1))


def test_copies_of_units_add_no_dimension(pair, key):
    copies = np.tile(pair[0][..., :3], 4)
    assert analysis.plsc(copies, copies[..., :9], key=key).significant == 3


def test_folds_that_their_means_use_up_give_no_correlation(pair, key):
    mask = np.arange(60) % 4 == np.arange(20)[:, None] % 4
    with pytest.warns(UserWarning, match="fewer folds"):
        assert np.isnan(analysis.plsc(*pair, key=key, mask=mask, draws=0).top_correlation)
    assert analysis.plsc(*pair, key=key, mask=mask, draws=0, folds=2).top_correlation > 0.4


def test_a_clock_gives_only_the_raw_variant_a_correlation(rng, key):
    arrays = simulate(rng, Design())
    assert analysis.plsc(**arrays, key=key, draws=0, remove_time_locked=False).top_correlation > 0.8
    assert abs(analysis.plsc(**arrays, key=key, draws=0).top_correlation) < 0.3


@pytest.mark.parametrize("null", ["shift", "episode-shifts"])
def test_the_papers_test_compares_correlations_with_those_of_shifted_data(null, rng, key):
    x, y = smooth_noise(rng, 2, 9, 3), smooth_noise(rng, 2, 9, 2)
    options = {"remove_time_locked": False, "held_out": False, "test": "paper", "draws": 20}
    min_shift = 8 if null == "shift" else 4
    found = analysis.plsc(x, y, key=key, null=null, min_shift=min_shift, **options)
    shifted = [np.roll(flat(y), by, 0) for by in (8, 9)] if null == "shift" else [flat(np.roll(y, 4, 1))]
    scores = [PLSSVD(2).fit_transform(flat(x), each) for each in shifted]
    possible = np.array([scipy.stats.pearsonr(*each)[0] for each in scores])
    assert np.abs(found.null_correlations[:, None] - possible).max(axis=2).min(axis=1).max() < 1e-4


def test_the_kernels_equal_loops(rng):
    x, y = rng.standard_normal((4, 7, 19), np.float32), rng.standard_normal((4, 7, 5), np.float32)
    orders, signs = np.array([rng.permutation(4) for _ in range(3)]), rng.choice([-1.0, 1.0], (3, 4))
    for products, surrogates in [
        (kernels.permuted_products(x, y, orders), y[orders]),
        (kernels.flipped_products(x, y, signs), y * signs[..., None, None]),
        (
            kernels.shifted_products(x, y, orders),
            np.array([[np.roll(each, by, 0) for each, by in zip(y, row, strict=True)] for row in orders]),
        ),
    ]:
        np.testing.assert_allclose(products, [flat(x).T @ flat(each) for each in surrogates], atol=1e-4)


@pytest.mark.parametrize("rank", [0, 2, 90])
@pytest.mark.parametrize("skip", [0, 11])
def test_lanczos_finds_the_top_singular_value(rank, skip, rng):
    matrices = rng.standard_normal((8, 120, rank), np.float32) @ rng.standard_normal(
        (8, rank, 90), np.float32
    )
    expected = np.linalg.norm(matrices[:, skip:, skip:], 2, axis=(1, 2))
    np.testing.assert_allclose(kernels.top_singular_values(matrices, skip), expected, rtol=2e-5)


def test_accepting_dimensions_together_counts_as_testing_them_in_turn(rng):
    products, sizes = rng.standard_normal((99, 10, 8)), (np.full(10, 1e9), np.full(8, 1e9))
    for _ in range(20):
        values = np.sort(rng.uniform(3, 9, 8))[::-1]
        beaten = [np.sum(np.linalg.norm(products[:, k:, k:], 2, axis=(1, 2)) >= values[k]) for k in range(8)]
        expected = next((k for k in range(8) if beaten[k] > 4), 8)
        assert significance.step_down(values, products, sizes, np.ones(8), 0.05).significant == expected


@pytest.mark.parametrize(
    ("episodes", "options", "message"),
    [
        (4, {}, "Too few episodes: the null 'episodes' needs 5"),
        (6, {"null": "signs"}, "needs 7"),
        (3, {"draws": 0}, "held-out correlations need 4"),
        (20, {"mask": np.arange(20) < 4}, r"there are 4 \(16 more are left out\)"),
        (20, {"mask": np.arange(20) < 1}, "only one of 20 is left"),
        (20, {"mask": np.tri(20, 60), "null": "episodes"}, "all have the same steps"),
        (1, {"null": "episodes"}, "needs several episodes"),
        (20, {"draws": 10}, "needs 19 or more"),
        (20, {"draws": 10**7}, "past the limits"),
        (20, {"null": "episode-shifts", "min_shift": 30}, "more than 60 steps"),
        (20, {"test": "best"}, "one of 'step-down'"),
        (20, {"key": 3}, "must be a JAX key"),
    ],
)
def test_what_cannot_be_tested_is_refused(pair, key, episodes, options, message):
    with pytest.raises(ConfigError, match=message):
        analysis.plsc(pair[0][:episodes], pair[1][:episodes], **{"key": key} | options)


def test_few_held_out_steps_are_warned_of(rng, key):
    x, y = rng.standard_normal((2, 4, 3, 5))  # Two folds of 2 x 3 steps, less 3 means each.
    with pytest.warns(UserWarning, match="Few held-out steps .*: 6"):
        analysis.plsc(x, y, key=key, draws=0)
