import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scst_jax.agents import Conv, flatten_images
from scst_jax.envs.config import ConfigError

KEY = jax.random.key(0)


@pytest.mark.parametrize(("window", "sides"), [(1, (3, 4)), (2, (5, 6)), (2, (2, 3)), (3, (4, 7))])
def test_values_and_both_derivatives_are_those_of_flax_for_each_of_several_seeds(window, sides):
    rng = np.random.default_rng(0)
    images, kernel, bias = (
        rng.normal(size=(2, *shape)).astype(np.float32) / 2
        for shape in ((3, *sides, 2), (window, window, 2, 5), (5,))
    )

    def results(apply):
        def one(*inputs):
            gradients = jax.grad(lambda *inputs: (apply(*inputs) ** 2).sum(), (0, 1))(*inputs)
            return jax.jvp(apply, inputs, inputs), gradients

        with jax.default_matmul_precision("highest"):
            return jax.tree.leaves(
                jax.jit(jax.vmap(one))({"params": {"kernel": kernel, "bias": bias}}, images)
            )

    plain = nn.Conv(5, (window, window), padding="VALID")
    expected = results(lambda *inputs: jnp.tanh(plain.apply(*inputs)))
    for ours, theirs in zip(results(Conv(5, window, jnp.tanh).apply), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)


def test_its_filters_begin_orthogonal():
    kernel = Conv(6, gain=2.0).init(KEY, np.zeros((1, 3, 3, 4), np.uint8))["params"]["kernel"]
    filters = np.reshape(np.asarray(kernel), (16, 6))
    np.testing.assert_allclose(filters.T @ filters, 4 * np.eye(6), atol=1e-5)


def test_images_are_flattened_channel_by_channel():
    images = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5)
    np.testing.assert_array_equal(flatten_images(images), np.moveaxis(images, 3, 1).reshape(2, -1))


@pytest.mark.parametrize("shape", [(4, 8), (4, 1, 5, 3)])
def test_an_input_that_is_no_large_enough_image_is_refused(shape):
    with pytest.raises(ConfigError, match="room for a window of 2"):
        Conv(4).init(KEY, np.zeros(shape))
