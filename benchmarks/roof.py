"""The roof: the best rate of a large float32 matmul on the whole device."""

import json
import time

import jax
import jax.numpy as jnp


def main() -> dict[str, object]:
    device = jax.devices()[0]
    size = 2048 if device.platform == "cpu" else 8192
    x, product, best = jax.random.normal(jax.random.key(0), (size, size)), jax.jit(jnp.matmul), float("inf")
    for _ in range(20):
        start = time.perf_counter()
        product(x, x).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return {"flops": 2 * size**3 / best, "device": device.device_kind, "jax": jax.__version__}


if __name__ == "__main__":
    print(json.dumps(main()))
