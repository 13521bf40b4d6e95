import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scst_jax.agents.dreamer.resampling import Resample
from scst_jax.agents.dreamer.senses import Encoder, Senses

pytestmark = pytest.mark.unoptimized


def plain(params, images, up):
    if up:
        images = images.repeat(2, 1).repeat(2, 2)
    y = jax.lax.conv_general_dilated(
        images, params["kernel"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return params["bias"] + (y if up else y.reshape(2, 2, 2, 3, 2, -1).max((2, 4)))


def assert_same_value_and_gradients(ours, theirs, *inputs):
    def differentiate(function):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(*x)).sum()))(inputs)

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3),
        differentiate(ours),
        differentiate(theirs),
    )


@pytest.mark.parametrize(("up", "channels"), [(False, 3), (False, 16), (True, 4)])
def test_a_layer_and_its_gradients_equal_the_plain_convolution(up, channels):
    rng = np.random.default_rng(0)
    shapes = {"kernel": (5, 5, channels, 7), "bias": 7}
    params = {name: np.float32(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    assert_same_value_and_gradients(
        lambda params, images: Resample(7, up).apply({"params": params}, images),
        lambda params, images: plain(params, images, up),
        params,
        np.float32(rng.normal(size=(2, 4, 6, channels))),
    )


@pytest.mark.slow
def test_a_few_images_at_a_time_equal_the_whole_batch():
    encoder, images = Encoder(8, 1), np.random.default_rng(0).random((24, 16, 16, 3), np.float32)
    assert_same_value_and_gradients(
        lambda variables, images: encoder.apply(variables, Senses(images, None)),
        lambda variables, images: encoder.apply(variables, Senses(images, None), mutable="intermediates")[0],
        encoder.init(jax.random.key(0), Senses(images[:1], None)),
        images,
    )
