import numpy as np
import xarray as xr

from scst_jax.studies.crafter_findings import score


def test_the_score_pools_all_episodes_so_far():
    """Of 4, 0 and 6 episodes, 1 and 3 reach the first achievement, and 0 and 1 the second."""
    rates = [[1 / 4, np.nan, 3 / 6], [0, np.nan, 1 / 6]]
    results = xr.Dataset({"rate": (("achievement", "step"), rates), "episodes": ("step", [4, 0, 6])})
    np.testing.assert_allclose(score(results), np.sqrt([26 * 1, 26 * 1, 41 * 11]) - 1)
