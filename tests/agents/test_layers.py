import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scst_jax import agents
from scst_jax.agents import Dense, RankProjector, cross_talk
from scst_jax.agents.layers import matmul, tanh

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("shape", [(3, 9), (9, 3), (40, 33)])
def test_the_fast_gradients_are_the_plain_ones(shape):
    x, kernel = RNG.normal(size=(2, 17, shape[0])), RNG.normal(size=(2, *shape)) / shape[0]

    def gradients(layer):
        return jax.jit(jax.vmap(jax.grad(lambda x, w: (layer(x, w) ** 2).sum(), (0, 1))))(x, kernel)

    fast, plain = gradients(lambda x, w: tanh(matmul(x, w))), gradients(lambda x, w: jnp.tanh(x @ w))
    for ours, theirs in zip(fast, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_projectors_are_orthogonal_and_nested():
    def matrix(rank):
        return np.asarray(RankProjector(rank).init_with_output(KEY, jnp.eye(8))[0])

    narrow, wide = matrix(2), matrix(5)
    np.testing.assert_allclose(np.linalg.eigvalsh(narrow), [0] * 6 + [1] * 2, atol=1e-5)
    np.testing.assert_allclose(narrow, narrow.T, atol=1e-6)
    np.testing.assert_allclose(wide @ narrow, narrow, atol=1e-5)
    np.testing.assert_array_equal(matrix(8), np.eye(8))


@pytest.mark.parametrize("rank", [2, 20, 24])
def test_a_factored_input_with_context_gives_the_plain_layer(rank):
    x, context = jnp.asarray(RNG.normal(size=(5, 24))), RNG.normal(size=(5, 2))
    factors = RankProjector(rank, factored=True).init_with_output(KEY, x)[0]
    found, variables = Dense(4).init_with_output(KEY, factors, context)
    joined = np.hstack([RankProjector(rank).init_with_output(KEY, x)[0], context])
    np.testing.assert_allclose(found, joined @ variables["params"]["kernel"], atol=1e-5)


def test_cross_talk_is_the_symmetrised_mean_absolute_jacobian():
    weights, x = RNG.normal(size=(5, 3)), RNG.normal(size=(50, 5))
    jacobians = np.abs(np.cos(x @ weights)[:, None, :] * weights[:3]).mean(0)
    found = cross_talk(lambda x: jnp.sin(x @ weights), jnp.asarray(x))
    np.testing.assert_allclose(found, (jacobians + jacobians.T) / 2, rtol=1e-5)


@pytest.mark.cpu
def test_vmapped_seeds_are_initialised_without_a_batch_of_decompositions():
    """Batches of them can deadlock XLA's threads."""
    ppo = agents.PPO("gymnax/CartPole-v1", agents.MLPPolicy(rank=2))
    program = jax.jit(jax.vmap(ppo.init)).lower(jax.random.split(jax.random.key(0), 101)).as_text()
    calls = [line for line in program.splitlines() if "geqrf" in line]
    assert calls
    assert not any("101x" in call for call in calls)
