import jax
import numpy as np
import pytest

from scst_jax.benchmarks.plsc_errors import Design, simulate


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def pair(rng):
    """20 episodes of 60 steps, with 12 and 9 units, a clock and two shared dimensions."""
    arrays = simulate(rng, Design(), planted=2)
    return arrays["x"], arrays["y"]
