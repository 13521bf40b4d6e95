"""Brax's environments under our contract, without its wrappers for time limits and resets."""

import contextlib
import functools
import inspect
import warnings
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .base import Env, Step
from .config import Count, unknown, validate
from .extras import need
from .spaces import Box

# Written out, so that a misspelt name gets its suggestion without Brax being imported. Swimmer is
# absent: Brax 0.14's fluid forces pass `jnp.clip` an argument that JAX has dropped.
BRAX_NAMES = (
    "brax/ant",
    "brax/halfcheetah",
    "brax/hopper",
    "brax/humanoid",
    "brax/humanoidstandup",
    "brax/inverted_double_pendulum",
    "brax/inverted_pendulum",
    "brax/pusher",
    "brax/reacher",
    "brax/walker2d",
)
_SETTINGS = ("backend", "horizon")


class BraxState(NamedTuple):
    brax: PyTree
    time: Int[Array, ""]


class Brax(Env):
    """Brax's `done` is `terminated`, and reaching `horizon` is `truncated`."""

    name: str
    backend: Literal["generalized", "positional", "spring", "mjx"] = "generalized"
    options: tuple[tuple[str, Any], ...] = ()
    """Other arguments of the environment's constructor."""
    horizon: Count = 1000

    @property
    def _env(self) -> Any:
        return _built(self.name, self.backend, self.options, jax.config.read("jax_enable_x64"))

    @property
    def action_space(self) -> Box:
        return Box(self._env.action_size, -1.0, 1.0)

    def validate(self) -> None:
        _ = self._env  # Building it finds a missing extra and unknown options.

    @jax.jit
    def reset(self, key: PRNGKeyArray) -> tuple[BraxState, PyTree]:
        with jax.default_matmul_precision("highest"):
            state = self._env.reset(key)
        return BraxState(state, jnp.zeros((), jnp.int32)), state.obs

    @jax.jit
    def step(self, key: PRNGKeyArray, state: BraxState, action: Float[Array, " actuators"]) -> Step:
        with jax.default_matmul_precision("highest"):
            stepped = self._env.step(state.brax, action.astype(float))
        # Some environments add entries for Brax's trainers, which would change the state's structure.
        stepped = stepped.replace(info={name: stepped.info[name] for name in state.brax.info})
        time = state.time + 1
        terminated = jnp.asarray(stepped.done) > 0
        return Step(BraxState(stepped, time), stepped.obs, stepped.reward, terminated, time >= self.horizon)

    def info(self, state: BraxState) -> dict[str, Array]:
        """Brax's metrics, such as the parts of the reward."""
        return dict(state.brax.metrics)


@functools.cache
def _built(name: str, backend: str, options: tuple[tuple[str, Any], ...], x64: bool) -> Any:
    """`x64` is part of the key because the model's arrays take the precision in force."""
    brax = need("brax.envs", "brax")
    if name not in brax._envs:
        raise unknown("Brax environment", name, brax._envs)
    known = {*inspect.signature(brax._envs[name]).parameters, *_SETTINGS, "n_frames"} - {"kwargs"}
    for option, _ in options:
        if option not in known:
            raise unknown(f"option of brax/{name}", option, sorted(known))
    mujoco = need("mujoco", "brax")
    with jax.ensure_compile_time_eval(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        # Left to itself, MuJoCo would write its warnings to a file in the working folder.
        stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
        mujoco.set_mju_user_warning(warnings.warn)
        warnings.filterwarnings("ignore", "Brax System, piplines and environments are not actively")
        return brax.get_environment(name, backend=backend, **dict(options))


def make_brax(name: str, **settings: Any) -> Brax:
    """Each setting is `backend`, `horizon` or an argument of the environment's constructor."""
    own = {key: settings.pop(key) for key in _SETTINGS if key in settings}
    options = ((key, tuple(value) if isinstance(value, list) else value) for key, value in settings.items())
    env = Brax(name, options=tuple(sorted(options)), **own)
    validate(env)
    return env
