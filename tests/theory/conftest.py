"""Precision fixtures, and oracles that share no code with the library."""

import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import minimize


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def tolerance(dtype):
    return 1e-5 if dtype == np.float32 else 1e-9


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def search_angles():
    """Minimise f(first, second) over two line angles, on a grid that zooms in on its best point."""

    def search(function):
        centre, reach = np.full(2, np.pi / 2), np.pi / 2
        for points in (401, *[41] * 14):
            grid = np.meshgrid(*(np.linspace(c - reach, c + reach, points) for c in centre))
            best = np.argmin(function(*grid))
            centre = np.array([axis.flat[best] for axis in grid])
            reach *= 12 / points
        return centre

    return search


@pytest.fixture(scope="session")
def local_optima():
    """The squared overlaps at the ends of SciPy descents from random codes, best first."""

    def overlaps(flat, dim):
        code = flat.reshape(dim, -1)
        gram = code.T @ code
        return gram**2 / np.outer(np.diag(gram), np.diag(gram))

    def search(weights, dim, starts=6):
        rng = np.random.default_rng(1)
        ends = [
            minimize(
                lambda flat: np.sum(weights * overlaps(flat, dim)),
                rng.normal(size=dim * len(weights)),
                jac="cs",
                options={"gtol": 1e-10},
            )
            for _ in range(starts)
        ]
        return [overlaps(end.x, dim) for end in sorted(ends, key=lambda end: end.fun)]

    return search


@pytest.fixture(scope="session")
def slope():
    """A fourth-order central difference."""

    def difference(function, x, step=1e-4):
        far, near = (np.asarray(function(x + h)) - np.asarray(function(x - h)) for h in (2 * step, step))
        return (8 * near - far) / (12 * step)

    return difference


def pytest_generate_tests(metafunc):
    """`admissible` runs over every (features, dim, equal_frequencies) of Theorem 3 up to (8, 5)."""
    if "admissible" in metafunc.fixturenames:
        sizes = itertools.product(range(3, 9), range(2, 6), (False, True))
        cases = [(n, d, equal) for n, d, equal in sizes if n > d and (n, equal) != (3, True)]
        metafunc.parametrize("admissible", cases, ids=str)
