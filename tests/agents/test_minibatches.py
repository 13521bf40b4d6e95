import jax
import numpy as np
import pytest
import scipy.stats

from scst_jax.agents.minibatches import shuffles

shuffled = jax.jit(shuffles, static_argnums=(1, 2))


@pytest.mark.parametrize("size", [1, 7, 64, 101, 360, 2048, 3200])
def test_every_index_appears_once(size):
    orders = np.sort(shuffled(jax.random.key(size), 3, size))
    np.testing.assert_array_equal(orders, np.tile(np.arange(size), (3, 1)))


@pytest.mark.parametrize("size", [64, 2048])
def test_positions_are_uniform_and_neighbours_are_parted(size):
    places = np.argsort(shuffled(jax.random.key(0), 2000, size))
    minibatch = places * 4 // size
    for neighbour in (1, 16, 32):
        counts = np.bincount(4 * minibatch[:, 0] + minibatch[:, neighbour], minlength=16)
        chances = (size / 4 - np.eye(4)).ravel() / (4 * (size - 1))
        assert scipy.stats.chisquare(counts, 2000 * chances).pvalue > 1e-3
