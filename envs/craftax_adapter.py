"""Craftax-Classic (Matthews et al. 2024), a JAX port of Crafter, without its automatic resets."""

import contextlib
import functools
import io
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .base import Env, Step
from .config import Count
from .extras import locate, need
from .spaces import Discrete

TIERS = ("none", "wood", "stone", "iron")
ACHIEVEMENTS = (
    *("collect_wood", "place_table", "eat_cow", "collect_sapling", "collect_drink", "make_wood_pickaxe"),
    *("make_wood_sword", "place_plant", "defeat_zombie", "collect_stone", "place_stone", "eat_plant"),
    *("defeat_skeleton", "make_stone_pickaxe", "make_stone_sword", "wake_up", "place_furnace"),
    *("collect_coal", "collect_iron", "collect_diamond", "make_iron_pickaxe", "make_iron_sword"),
)
"""In Craftax's order."""


def _classic(module: str) -> ModuleType:
    with jax.ensure_compile_time_eval():  # Importing makes arrays, which must not belong to a trace.
        return need(f"craftax.craftax_classic.{module}", "crafter")


@functools.cache
def _renderer() -> Callable[[Any], Array]:
    with jax.ensure_compile_time_eval(), contextlib.redirect_stdout(io.StringIO()):
        size = _classic("constants").BLOCK_PIXEL_SIZE_AGENT
        return _classic("renderer").make_craftax_pixel_renderer(size)


class Craftax(Env):
    """Death is `terminated`, and reaching `horizon` is `truncated`."""

    observations: Literal["pixels", "symbolic"] = "pixels"
    """64 x 64 x 3 bytes, or Craftax's vector of 1,345 floats."""
    horizon: Count = 10_000

    action_space = Discrete(17)

    def validate(self) -> None:
        locate("craftax", "crafter")

    @property
    def _settings(self) -> tuple[Any, Any]:
        module = _classic("envs.craftax_state")
        return module.EnvParams(max_timesteps=2**31 - 1), module.StaticEnvParams()

    @jax.jit
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, Array]:
        state = _classic("world_gen").generate_world(key, *self._settings)
        return state, self._observe(state)

    @jax.jit
    def step(self, key: PRNGKeyArray, state: Any, action: Int[Array, ""]) -> Step:
        rules = _classic("game_logic")
        state, reward = rules.craftax_step(key, state, action, *self._settings)
        dead = rules.is_game_over(state, self._settings[0])
        return Step(state, self._observe(state), reward, dead, state.timestep >= self.horizon)

    def info(self, state: Any) -> dict[str, Array]:
        """Each achievement of this episode by name, and as `tier` the best pickaxe or sword that is held."""
        tools = [
            [getattr(state.inventory, f"{tier}_{tool}") for tool in ("pickaxe", "sword")]
            for tier in TIERS[1:]
        ]
        tier = ((jnp.array(tools) > 0).any(1) * jnp.arange(1, len(TIERS), dtype=jnp.int8)).max()
        return dict(zip(ACHIEVEMENTS, state.achievements, strict=True)) | {"tier": tier}

    def _observe(self, state: Any) -> Array:
        if self.observations == "symbolic":
            return _classic("renderer").render_craftax_symbolic(state)
        # Craftax draws 63 x 63. Crafter does too, and adds the same black edge.
        return jnp.pad(
            jnp.clip(_renderer()(state).round(), 0, 255).astype(jnp.uint8), ((0, 1), (0, 1), (0, 0))
        )
