import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from scst_jax.envs.dmc_scalars import scalarized

SPARSE = np.array([[0, 1, 0], [2, 0, -1], [0, 0, 0]], np.float32)
ORDER = np.array([2, 0, 2])

FUNCTIONS = {
    "products": lambda x: (x @ SPARSE, jnp.einsum("ij,ik->ikj", x, x), jnp.cross(x, SPARSE), (x > 0) @ x),
    "layout": lambda x: (x.T[::2].ravel(), jnp.tile(x, (2, 1)), jnp.split(x, [1]), jnp.stack([x, SPARSE], 1)),
    "gathers": lambda x: (x[ORDER], x[ORDER, ORDER[::-1]], jax.vmap(jnp.take)(x, ORDER)),
    "scatters": lambda x: (x.at[ORDER].add(x), x.at[:, 1].set(x[0]), x.at[::2].mul(-1)),
    "out of bounds": lambda x: (x[0][ORDER + 1], x.at[ORDER + 1].add(x, mode="drop")),
    "traced indices": lambda x: x[(x[:, 0] > 0).astype(int)],
    "logic": lambda x: (
        jnp.where((x > 0) & (SPARSE > 0), x, 1),
        (x > 0).all(0),
        ((x > 0) | (SPARSE < 0)).any(),
    ),
    "integers": lambda x: ((x > 0) * 2 & 3, (jnp.arange(3) - 7) // 2 * x, jnp.arange(3) % 2 * x),
    "identities": lambda x: (x - x, 0 - x, x / 1, 1 / (9 + x), x**2.0, jnp.power(2.0, x), SPARSE / (9 + x)),
    "long chains": lambda x: jnp.polyval(jnp.linspace(0, 1, 20), jnp.sin(x)),
    "no rule": lambda x: (jnp.sort(x), jax.lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y + x), x)),
}
COMPILED = {name: (jax.jit(function), scalarized(function)) for name, function in FUNCTIONS.items()}


@pytest.mark.parametrize("name", FUNCTIONS)
@given(arrays(np.float32, (3, 3), elements=st.floats(-4, 4, width=32)))
def test_a_scalarized_function_equals_the_original(name, x):
    expected, actual = (jax.tree.leaves(function(x)) for function in COMPILED[name])
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_only_the_arithmetic_that_constants_leave_open_is_traced_and_only_once():
    function = scalarized(lambda x: jnp.sin(SPARSE @ x) + jnp.sin(x @ SPARSE.T))
    (call,) = jax.make_jaxpr(function)(np.zeros(3, np.float32)).eqns
    names = [eqn.primitive.name for eqn in call.params["jaxpr"].eqns]
    assert (names.count("sin"), names.count("dot_general")) == (2, 0)
