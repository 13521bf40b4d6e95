import jax
import numpy as np

from scst_jax.envs.randomness import normal


def test_it_matches_jax_under_nested_vmaps_and_is_zero_where_unwanted():
    keys = jax.random.split(jax.random.key(0), (3, 5))
    wanted = np.arange(5) % 2 == 0
    ours = jax.vmap(jax.vmap(lambda key, wanted: normal(key, 7, wanted)), (0, None))(keys, wanted)
    theirs = jax.vmap(jax.vmap(lambda key: jax.random.normal(key, 7)))(keys)
    np.testing.assert_allclose(ours, theirs * wanted[:, None], rtol=1e-6)
    assert not normal(keys[0, 0], 7, False).any()
