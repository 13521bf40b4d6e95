import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scst_jax.agents.returns import generalized_advantages

estimate = jax.jit(generalized_advantages)


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 10), (1, 0, 1), (1, 1, 1)])
def test_only_truncation_bootstraps(terminated, truncated, target):
    flags = np.array([[terminated, 0], [truncated, 0]], bool)
    advantage = estimate(np.array([1.0, 99]), np.zeros(2), np.array([10.0, 99]), *flags, 0.9, 0.95)
    assert advantage[0] == pytest.approx(target)


@given(st.integers(0, 2**32), st.floats(0, 1), st.floats(0, 1))
def test_it_is_the_discounted_sum_of_an_episodes_errors(seed, discount, decay):
    rng = np.random.default_rng(seed)
    reward, value, following = rng.normal(size=(3, 12))
    terminated, truncated = rng.random((2, 12)) < 0.2
    errors = reward + discount * following * ~terminated - value
    ends = [*np.flatnonzero(terminated | truncated), 11]
    expected = [
        sum((discount * decay) ** (k - t) * errors[k] for k in range(t, min(e for e in ends if e >= t) + 1))
        for t in range(12)
    ]
    found = estimate(reward, value, following, terminated, truncated, discount, decay)
    np.testing.assert_allclose(found, expected, atol=1e-5)
