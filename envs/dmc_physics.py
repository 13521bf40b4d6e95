"""dm_control's model files, simulated by MJX."""

import contextlib
import functools
import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .extras import locate, need


class Motion(NamedTuple):
    """All that one physics step hands to the next."""

    qpos: Float[Array, " joints"]
    qvel: Float[Array, " joints"]
    warm_start: Float[Array, " joints"]
    """The last acceleration, from which the constraint solver starts."""
    touch: Float[Array, " sensors"]
    """The touch sensors' forces during the last physics step: one step old, as dm_control reports them."""


class Physics:
    """One model of dm_control's suite. Its methods are jitted, so that a process traces each only once."""

    def __init__(self, domain: str, colliders: tuple[str, ...] | None) -> None:
        path = locate("dm_control", "control") / "suite" / f"{domain}.xml"
        with contextlib.redirect_stdout(io.StringIO()):  # MJX announces each backend that it lacks.
            mujoco, self._mjx = need("mujoco", "control"), need("mujoco.mjx", "control")
        self.model = model = mujoco.MjModel.from_xml_path(str(path))
        model.opt.enableflags = 0  # Cartpole asks for its energy, which MJX refuses and no task reads.
        for geom in map(model.geom, range(model.ngeom)):
            if colliders is not None and geom.name not in colliders:
                geom.contype = geom.conaffinity = 0
        self._touch = model.sensor_adr[model.sensor_type == mujoco.mjtSensor.mjSENS_TOUCH]
        with jax.ensure_compile_time_eval():
            self._model = self._mjx.put_model(model, impl="jax")
            self._blank = self._mjx.make_data(model, impl="jax")

    def _data(self, motion: Motion) -> Any:
        return self._blank.replace(qpos=motion.qpos, qvel=motion.qvel, qacc_warmstart=motion.warm_start)

    def start(self, qpos: Float[Array, " joints"], qvel: Float[Array, " joints"]) -> Motion:
        """A motion that touches nothing."""
        return Motion(qpos, qvel, jnp.zeros_like(qvel), jnp.zeros(self._touch.size))

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, motion: Motion, control: Float[Array, " actuators"]) -> Motion:
        with jax.default_matmul_precision("highest"):
            data = self._mjx.step(self._model, self._data(motion).replace(ctrl=control.astype(float)))
        return Motion(data.qpos, data.qvel, data.qacc_warmstart, data.sensordata[self._touch])

    @functools.partial(jax.jit, static_argnums=0)
    def collides(self, motion: Motion) -> Bool[Array, ""]:
        with jax.default_matmul_precision("highest"):
            data = self._mjx.collision(self._model, self._mjx.kinematics(self._model, self._data(motion)))
        return (data._impl.contact.dist < 0).any()

    @functools.partial(jax.jit, static_argnums=0)
    def bodies(self, motion: Motion) -> tuple[Float[Array, "bodies 3"], Float[Array, "bodies 3"]]:
        """Each body's centre of mass, and the velocity of the centre of mass of its subtree."""
        data = self._data(motion)
        with jax.default_matmul_precision("highest"):
            for stage in (self._mjx.kinematics, self._mjx.com_pos, self._mjx.com_vel, self._mjx.subtree_vel):
                data = stage(self._model, data)
        return data.xipos, data._impl.subtree_linvel


@functools.cache
def load(domain: str, colliders: tuple[str, ...] | None, x64: bool) -> Physics:
    """`x64` is part of the key because the model's arrays take the precision in force."""
    return Physics(domain, colliders)
