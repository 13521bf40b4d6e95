import pytest


@pytest.fixture(autouse=True)
def float64():
    """Writes are float32, so their tests leave JAX as users have it."""
