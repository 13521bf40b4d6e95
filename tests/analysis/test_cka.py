import numpy as np
import pytest
import scipy.stats

from scst_jax import ConfigError, analysis
from scst_jax.benchmarks.plsc_errors import Design, simulate


def test_independent_noise_is_near_zero_unless_the_estimate_is_biased(rng):
    pairs = rng.standard_normal((20, 2, 64, 512))
    mean = {
        kind: np.mean([analysis.cka(*p, debias=kind) for p in pairs])
        for kind in ("episodes", "steps", "none")
    }
    assert abs(mean["episodes"]) < 0.02
    assert abs(mean["steps"]) < 0.02
    assert mean["none"] == pytest.approx(512 / (512 + 64), abs=0.01)


@pytest.mark.parametrize("design", [Design(), Design(masked=True, covariates=3), Design(1, 1200)])
def test_autocorrelation_and_a_clock_bias_only_the_stepwise_estimate(design, rng):
    samples = [simulate(rng, design) for _ in range(40)]
    assert abs(np.mean([analysis.cka(**each) for each in samples])) < 0.02
    assert np.mean([analysis.cka(**each, debias="steps") for each in samples]) > 0.1


@pytest.mark.parametrize("debias", ["episodes", "steps", "none"])
def test_a_rotated_and_scaled_copy_is_one(pair, debias):
    copy = 7 * pair[0] @ scipy.stats.ortho_group.rvs(12, random_state=0) + 3
    assert analysis.cka(pair[0], copy, debias=debias) == pytest.approx(1)


def test_the_named_estimators_equal_their_definitions_on_gram_matrices(rng):
    n = 15
    x = rng.standard_normal((n, 40)) + 2
    y = x[:, :6] + rng.standard_normal((n, 6))

    def biased(k, m):
        centring = np.eye(n) - 1 / n
        return np.trace(k @ centring @ m @ centring)

    def unbiased(k, m):
        k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
        return np.trace(k @ m) + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * (k @ m).sum() / (n - 2)

    k, m = x @ x.T, y @ y.T
    for debias, hsic in {"none": biased, "steps": unbiased}.items():
        assert analysis.cka(x, y, debias=debias) == pytest.approx(
            hsic(k, m) / np.sqrt(hsic(k, k) * hsic(m, m))
        )


def test_the_default_estimates_the_populations_value(rng):
    x = rng.standard_normal((10, 300, 8))
    y = np.concatenate([x[..., :4], rng.standard_normal((10, 300, 14))], axis=2)
    assert analysis.cka(x, y) == pytest.approx(4 / np.sqrt(8 * 18), abs=0.02)


def test_what_is_undefined_is_refused(pair):
    x, y = pair
    with pytest.raises(ConfigError, match="Every unit of y is constant"):
        analysis.cka(x, np.ones_like(y))
    with pytest.raises(ConfigError, match="Too few episodes"):
        analysis.cka(x[:3], y[:3])
    with pytest.raises(ConfigError, match="no covariance of y repeats"):
        analysis.cka(x, y * (np.arange(20) == 0)[:, None, None])
