import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from scst_jax.agents.normalizer import Normalizer


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_pooled_batches_give_the_moments_of_all_samples(seed, count):
    rng = np.random.default_rng(seed)
    batches = (rng.normal(size=(count, 8, 2)) + 3 * rng.normal(size=(count, 1, 2))).astype(np.float32)
    flags = np.arange(8)
    normalizer = Normalizer.init({"x": batches[0], "flag": flags})
    for batch in batches:
        normalizer = normalizer.update({"x": batch, "flag": flags})
    seen, every = normalizer({"x": batches[0], "flag": flags}), batches.reshape(-1, 2)
    np.testing.assert_allclose(seen["x"], (batches[0] - every.mean(0)) / every.std(0), atol=1e-4)
    np.testing.assert_array_equal(seen["flag"], flags)


def test_it_survives_a_nan_and_keeps_counting():
    normalizer = Normalizer.init(jnp.zeros((2, 1)))._replace(batches=jnp.int32(2**24))
    normalizer = normalizer.update(jnp.array([[jnp.nan], [1.0]]))
    assert (normalizer.mean, normalizer.variance, normalizer.batches) == (0, 1, 2**24 + 1)
