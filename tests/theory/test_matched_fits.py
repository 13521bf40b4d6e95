import jax
import numpy as np
import pytest

from scst_jax import theory
from scst_jax.theory.continuations import supports_of
from scst_jax.theory.matched_fits import Moments, fit_each, matched_datasets

SUPPORTS = supports_of(theory.equal_frequency_partition(6, 2).laws)


def unit(code):
    return code / np.sqrt(np.sum(code**2, axis=0))


def raw_loss(code, pairs, values, noise):
    """Pass each observation through the code and the tied controller. Complex codes work too."""
    columns = code.T[pairs]
    hidden = np.einsum("nkd,nk->nd", columns, values) + noise
    return np.sum((np.einsum("nkd,nd->nk", columns, hidden) - values) ** 2) / len(pairs)


def raw_tangent(code, batch):
    """The gradient on unit columns, by complex steps."""
    steps = 1e-30j * np.eye(code.size).reshape(-1, *code.shape)
    return np.reshape([raw_loss(unit(code + step), *batch).imag / 1e-30 for step in steps], code.shape)


def pick(observations, *index):
    return jax.tree.map(lambda part: np.asarray(part)[index], observations)


@pytest.fixture
def datasets(rng):
    """Two datasets of three batches."""
    return matched_datasets(rng, [np.tile(support, (3, 2, 1)) for support in SUPPORTS], 2, 0.3)


def test_matched_datasets_share_their_noise_and_each_features_values(datasets):
    first, second = pick(datasets, 0), pick(datasets, 1)
    np.testing.assert_array_equal(first.noise, second.noise)
    assert not np.array_equal(first.pairs, second.pairs)
    for feature in range(6):
        one, other = (each.values[each.pairs == feature] for each in (first, second))
        np.testing.assert_array_equal(np.sort(one), np.sort(other))
        assert not np.array_equal(one, other)


def test_datasets_with_different_feature_counts_are_refused(rng):
    with pytest.raises(ValueError, match="equally often"):
        matched_datasets(rng, [np.array([[0, 1], [0, 2]]), np.array([[0, 1], [1, 2]])], 2, 0.3)


def test_moments_give_the_loss_of_the_raw_observations(rng, datasets):
    code, batch = unit(rng.normal(size=(2, 6))), pick(datasets, 1, 2)
    loss = jax.jit(lambda: Moments.of(batch, 6).loss(code))()
    assert loss == pytest.approx(raw_loss(code, *batch), rel=1e-12)


@pytest.mark.parametrize("adam", [False, True], ids=["sgd", "adam"])
def test_fits_match_a_plain_loop_over_raw_observations(rng, datasets, adam):
    starts, orders, rates = (
        rng.normal(size=(2, 2, 6)),
        rng.integers(3, size=(2, 8)),
        np.linspace(0.1, 0.01, 8),
    )
    fitted = fit_each(starts, datasets, orders, rates, adam=adam)
    for dataset, start in np.ndindex(2, 2):
        code, mean, square = unit(starts[start]), 0, 0
        for t, (index, rate) in enumerate(zip(orders[start], rates, strict=True), 1):
            move = raw_tangent(code, pick(datasets, dataset, index))
            if adam:
                mean, square = 0.9 * mean + 0.1 * move, 0.999 * square + 0.001 * move**2
                move = mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
            code = unit(code - rate * move)
        np.testing.assert_allclose(fitted[dataset, start], code, atol=1e-9)
