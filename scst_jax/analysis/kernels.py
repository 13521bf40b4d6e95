"""The heavy arithmetic of the nulls, compiled. Inputs are standardised, so float32 is enough."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

UNITS_AT_ONCE = 16
LANCZOS_STEPS = 32
_FORWARD = {"allow_negative_indices": False}

Products = Float[Array, "draws x_units y_units"]


def _dot(subscripts: str, first: ArrayLike, second: ArrayLike) -> Array:
    return jnp.einsum(subscripts, first, second, precision="highest")


@jax.jit
def permuted_products(
    x: Float[Array, "episodes time x_units"],
    y: Float[Array, "episodes time y_units"],
    orders: Int[Array, "draws episodes"],
) -> Products:
    """X'Y for each order of y's episodes, from the product of every pair of episodes, computed once."""
    (episodes, time, x_units), y_units = x.shape, y.shape[2]
    width = min(x_units, UNITS_AT_ONCE)  # So that the pairs' products stay in the cache.
    by_unit, wide = x.transpose(2, 0, 1), y.transpose(1, 0, 2).reshape(time, -1)

    def fill_units(part: Array, products: Array) -> Array:
        first = jnp.minimum(part * width, x_units - width)  # The last part may overlap the one before.
        some = jax.lax.dynamic_slice_in_dim(by_unit, first, width).reshape(-1, time)
        pairs = _dot("at,tb->ab", some, wide).reshape(width, episodes, episodes, y_units)

        def fill_draw(draw: Array, products: Array) -> Array:
            picks = [
                jax.lax.dynamic_slice(pairs, (0, i, orders[draw, i], 0), (width, 1, 1, y_units), **_FORWARD)
                for i in range(episodes)
            ]
            total = functools.reduce(jnp.add, picks).reshape(1, width, y_units)
            return jax.lax.dynamic_update_slice(products, total, (draw, first, 0), **_FORWARD)

        return jax.lax.fori_loop(0, len(orders), fill_draw, products)

    products = jnp.zeros((len(orders), x_units, y_units), x.dtype)
    return jax.lax.fori_loop(0, -(-x_units // width), fill_units, products)


@jax.jit
def flipped_products(
    x: Float[Array, "episodes time x_units"],
    y: Float[Array, "episodes time y_units"],
    signs: Float[Array, "draws episodes"],
) -> Products:
    """X'Y for each choice of a sign for each episode."""
    return _dot("de,epq->dpq", signs, _dot("etp,etq->epq", x, y))


@jax.jit
def shifted_products(
    x: Float[Array, "episodes time x_units"],
    y: Float[Array, "episodes time y_units"],
    offsets: Int[Array, "draws episodes"],
) -> Products:
    """X'Y for each choice of a circular shift for each of y's episodes."""
    tall = x.reshape(-1, x.shape[2]).T

    def draw(shifts: Array) -> Array:
        shifted = jax.vmap(lambda episode, shift: jnp.roll(episode, shift, axis=0))(y, shifts)
        return _dot("pn,nq->pq", tall, shifted.reshape(-1, y.shape[2]))

    return jax.lax.map(draw, offsets)


@jax.jit
def squared_products(
    x: Float[Array, "episodes time x_units"], y: Float[Array, "episodes time y_units"]
) -> tuple[Float[Array, "x_units y_units"], Float[Array, "x_units y_units"]]:
    """Entry by entry: the sum of the squares of the episodes' X'Y, and the square of their sum."""

    def add(sums: tuple[Array, Array], episode: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        product = _dot("tp,tq->pq", *episode)
        return (sums[0] + product**2, sums[1] + product), None

    zero = jnp.zeros((x.shape[2], y.shape[2]), x.dtype)
    squares, total = jax.lax.scan(add, (zero, zero), (x, y))[0]
    return squares, total**2


@jax.jit
def mean_squares(products: Products) -> Float[Array, "x_units y_units"]:
    return jax.lax.scan(lambda total, each: (total + each**2, None), 0 * products[0], products)[0] / len(
        products
    )


def top_singular_values(products: Products, skip: int) -> Float[np.ndarray, " draws"]:
    """The largest singular value of each matrix without its first `skip` rows and columns."""
    if min(products.shape[1:]) - skip <= LANCZOS_STEPS:
        return np.linalg.svd(np.asarray(products)[:, skip:, skip:], compute_uv=False)[:, 0].astype(np.float64)
    start = np.random.default_rng(0).standard_normal(products.shape[2], np.float32)
    diagonal, below = np.asarray(_lanczos(products, start, skip), np.float64)
    identity = np.eye(LANCZOS_STEPS)
    lower = diagonal[:, None] * identity + below[:, None] * np.eye(LANCZOS_STEPS, k=-1)
    return np.sqrt(np.linalg.eigvalsh(lower)[:, -1].clip(0))


@jax.jit
def _lanczos(products: Products, start: Array, skip: int) -> Float[Array, "2 draws steps"]:
    """The tridiagonal form of M'M. Its top eigenvalue converges with no reorthogonalisation (Paige 1980)."""
    rows, columns = (jnp.arange(size) >= skip for size in products.shape[1:])
    start = start * columns / jnp.linalg.norm(start * columns)

    def tridiagonal(matrix: Array) -> Array:
        def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            vector, behind = carry
            image = _dot("pq,q->p", matrix, vector) * rows
            diagonal = jnp.sum(image**2)
            ahead = _dot("p,pq->q", image, matrix) * columns - diagonal * vector - behind
            below = jnp.linalg.norm(ahead)
            return (ahead / jnp.where(below > 0, below, 1), below * vector), jnp.stack([diagonal, below])

        return jax.lax.scan(step, (start, jnp.zeros_like(start)), length=LANCZOS_STEPS)[1]

    return jax.lax.map(tridiagonal, products).transpose(2, 0, 1)
