"""dm_control's model files, simulated by MJX's stages around the solver in `dmc_solver`."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .dmc_scalars import scalarized
from .dmc_solver import Joints, Problem, solve
from .extras import locate, need

Controls = Float[Array, " actuators"]


class Motion(NamedTuple):
    """All that one physics step hands to the next."""

    qpos: Joints
    qvel: Joints
    warm_start: Joints
    """The last acceleration, from which the constraint solver starts."""
    touch: Float[Array, " sensors"]
    """The touch sensors' forces as the last physics step began, which is what dm_control reports."""


class Physics:
    """One model of the suite. Each has only hinges and slides, so positions integrate like velocities."""

    def __init__(self, domain: str, colliders: tuple[str, ...] | None) -> None:
        mujoco, self._mjx = need("mujoco", "control"), need("mujoco.mjx", "control")
        path = locate("dm_control", "control") / "suite" / f"{domain}.xml"
        warnings.filterwarnings("ignore", "np.append", FutureWarning, "mujoco")  # It is about MJX's own code.
        self.model = model = mujoco.MjModel.from_xml_path(str(path))
        model.opt.enableflags = 0  # Cartpole asks for its energy, which MJX refuses and no task reads.
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE  # The dense form would call LAPACK.
        for geom in map(model.geom, range(model.ngeom)):
            if colliders is not None and geom.name not in colliders:
                geom.contype = geom.conaffinity = 0
        self.hinges = model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE)
        self._touch = model.sensor_adr[model.sensor_type == int(mujoco.mjtSensor.mjSENS_TOUCH)]
        self._elliptic = model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
        with jax.ensure_compile_time_eval():
            self._model = self._mjx.put_model(model, impl="jax")
            self._blank = self._mjx.make_data(model, impl="jax")

        runge_kutta = model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4
        self.step = scalarized(self._runge_kutta if runge_kutta else self._euler)
        self.touch_at_rest = scalarized(self._touch_at_rest)
        self.collides = scalarized(self._collides)
        self.centres = scalarized(self._centres)

    def at_rest(self, qpos: Joints) -> Motion:
        return Motion(qpos, jnp.zeros_like(qpos), jnp.zeros_like(qpos), jnp.zeros(self._touch.size))

    def _run(self, stages: str, motion: Motion, **fields: Array) -> Any:
        data = self._blank.replace(qpos=motion.qpos, qvel=motion.qvel, **fields)
        for stage in stages.split():
            data = getattr(self._mjx, stage)(self._model, data)
        return data

    def _forward(self, motion: Motion, control: Controls) -> Any:
        """`mjx.forward`, but for its solver and the sensors of position and velocity."""
        data = self._run("fwd_position fwd_velocity fwd_actuation fwd_acceleration", motion, ctrl=control)
        rows = data._impl
        cones = rows.ncon if self._elliptic else 0
        problem = Problem(
            mass=self._mjx.full_m(self._model, data),
            smooth_force=data.qfrc_smooth,
            jacobian=rows.efc_J.T,
            reference=rows.efc_aref,
            weight=rows.efc_D,
            friction_loss=rows.efc_frictionloss[: rows.nefc - 3 * cones],
            cone_friction=rows.contact.friction[:cones, :2],
        )
        acceleration = solve(problem, motion.warm_start)
        solved = {
            "qacc": acceleration,
            "qfrc_constraint": problem.mass @ acceleration - problem.smooth_force,
            "_impl.efc_force": problem.forces(problem.residual(acceleration)),
        }
        return self._mjx.sensor_acc(self._model, data.tree_replace(solved))

    def _euler(self, motion: Motion, control: Controls) -> Motion:
        data = self._mjx.euler(self._model, self._forward(motion, control))
        return Motion(data.qpos, data.qvel, data.qacc, data.sensordata[self._touch])

    def _runge_kutta(self, motion: Motion, control: Controls) -> Motion:
        """The classical method of order 4. MJX's has its own solver built in."""

        def advance(time: float, velocity: Joints, acceleration: Joints) -> Motion:
            qpos, qvel = motion.qpos + time * velocity, motion.qvel + time * acceleration
            return Motion(qpos, qvel, acceleration, motion.touch)

        accelerate = jax.jit(lambda stage: self._forward(stage, control).qacc)
        timestep = float(self.model.opt.timestep)
        slopes = [(motion.qvel, accelerate(motion))]
        for fraction in (0.5, 0.5, 1.0):
            stage = advance(fraction * timestep, *slopes[-1])
            slopes.append((stage.qvel, accelerate(stage)))
        return advance(timestep, *jnp.tensordot(np.array([1, 2, 2, 1]) / 6, jnp.array(slopes), 1))

    def _touch_at_rest(self, qpos: Joints) -> Float[Array, " sensors"]:
        return self._forward(self.at_rest(qpos), jnp.zeros(self.model.nu)).sensordata[self._touch]

    def _collides(self, qpos: Joints) -> Bool[Array, ""]:
        return (self._run("kinematics collision", self.at_rest(qpos))._impl.contact.dist < 0).any()

    def _centres(self, motion: Motion) -> tuple[Float[Array, "bodies 3"], Float[Array, "bodies 3"]]:
        """Each body's centre of mass, and the velocity of the centre of mass of its subtree."""
        data = self._run("kinematics com_pos com_vel subtree_vel", motion)
        return data.xipos, data._impl.subtree_linvel


@functools.cache
def load(domain: str, colliders: tuple[str, ...] | None, x64: bool) -> Physics:
    """`x64` is part of the key because the model's arrays take the precision in force."""
    return Physics(domain, colliders)
