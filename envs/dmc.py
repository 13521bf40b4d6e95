"""Three tasks of the DeepMind Control Suite (Tassa et al., 2018), as `dm_control.suite` defines them."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .base import Env, Step
from .config import ConfigError, Count
from .dmc_kernel import one_kernel
from .dmc_physics import Controls, Motion, Physics, load
from .dmc_solver import Joints
from .spaces import Box

CONTROL_STEPS = 1000
"""The length of an episode, in every task of the suite."""


class ControlState(NamedTuple):
    motion: Motion
    target: Float[Array, " coordinates"]
    """Finger's target, relative to its hinge. Empty in the other tasks."""
    conditions: Bool[Array, " 2"]
    time: Int[Array, ""]
    """Decisions so far."""


class Reading(NamedTuple):
    """What a task makes of one instant."""

    observation: Float[Array, " features"]
    reward: Float[Array, ""]
    conditions: tuple[Bool[Array, ""], Bool[Array, ""]]


class Control(Env):
    """A decision holds its action for `action_repeat` control steps, and earns the sum of their rewards."""

    action_repeat: Count = 2

    domain: ClassVar[str]
    substeps: ClassVar[int]
    """Physics steps in a control step."""
    conditions: ClassVar[tuple[str, str]]
    """The names of the two booleans in `info`."""
    colliders: ClassVar[tuple[str, ...] | None] = None
    """The geoms that can touch, where that is fewer than the model lets collide."""

    can_terminate = False

    def _start(self, key: PRNGKeyArray) -> tuple[Motion, Float[Array, " coordinates"]]:
        raise NotImplementedError

    def _read(self, motion: Motion, target: Array, action: Controls) -> Reading:
        raise NotImplementedError

    @property
    def physics(self) -> Physics:
        return load(self.domain, self.colliders, jax.config.read("jax_enable_x64"))

    @property
    def action_space(self) -> Box:
        return Box(self.physics.model.nu, -1.0, 1.0)

    @property
    def horizon(self) -> int:
        return CONTROL_STEPS // self.action_repeat

    def validate(self) -> None:
        _ = self.physics  # Loading it finds a missing extra.
        if CONTROL_STEPS % self.action_repeat:
            raise ConfigError(
                f"action_repeat is {self.action_repeat}, but must divide an episode's {CONTROL_STEPS} steps."
            )

    @one_kernel
    def reset(self, key: PRNGKeyArray) -> tuple[ControlState, Float[Array, " features"]]:
        motion, target = self._start(key)
        observation, _, conditions = self._read(motion, target, self.action_space.example())
        state = ControlState(motion, target, jnp.stack(conditions), jnp.zeros((), jnp.int32))
        return state, observation.astype(jnp.float32)

    def step(self, key: PRNGKeyArray, state: ControlState, action: Controls) -> Step:
        shape = (self.action_space.size,)
        if jnp.shape(action) != shape:
            raise ConfigError(f"The action has shape {jnp.shape(action)}, but {self.domain} needs {shape}.")
        return self._decide(state, jnp.asarray(action, float))

    @one_kernel
    def _decide(self, state: ControlState, action: Controls) -> Step:
        def control_step(motion: Motion, _: None) -> tuple[Motion, Reading]:
            motion = jax.lax.fori_loop(0, self.substeps, lambda _, m: self.physics.step(m, action), motion)
            return motion, self._read(motion, state.target, action)

        motion, readings = jax.lax.scan(control_step, state.motion, length=self.action_repeat)
        state = ControlState(motion, state.target, jnp.stack(readings.conditions)[:, -1], state.time + 1)
        observation, reward = readings.observation[-1].astype(jnp.float32), readings.reward.sum()
        return Step(state, observation, reward, jnp.zeros((), bool), state.time >= self.horizon)

    def info(self, state: ControlState) -> dict[str, Array]:
        """The two conditions, and as `phase` their cell in Appendix Q's replay: first + 2 * second."""
        first, second = state.conditions[..., 0], state.conditions[..., 1]
        phase = first.astype(jnp.int32) + 2 * second.astype(jnp.int32)
        return {self.conditions[0]: first, self.conditions[1]: second, "phase": phase}

    def _random_pose(self, key: PRNGKeyArray) -> Joints:
        """Limited joints are uniform in their range, and free hinges on the circle. Free slides stay put."""
        model = self.physics.model
        limited = model.jnt_limited.astype(bool)
        low, high = np.where(limited, model.jnt_range.T, [[-np.pi], [np.pi]])
        drawn = jax.random.uniform(key, low.shape, float, low, high)
        return jnp.where(limited | self.physics.hinges, drawn, model.qpos0)


class FingerTurnHard(Control):
    """A two-link finger turns a hinged body until its tip is within 3 cm of a random target."""

    domain = "finger"
    substeps = 2
    conditions = ("contact", "in_target")
    colliders = ("fingertip", "cap1", "cap2")  # No other pair comes within reach.
    most_attempts = 1000
    target_radius = 0.03

    def _start(self, key: PRNGKeyArray) -> tuple[Motion, Float[Array, " 2"]]:
        target_key, pose_key = jax.random.split(key)
        angle = jax.random.uniform(target_key, (), float, -np.pi, np.pi)
        radius = float(self.physics.model.geom("cap1").size.sum())

        def draw(carry: tuple[Array, Joints, Array]) -> tuple[Array, Joints, Array]:
            attempt = carry[2]
            qpos = self._random_pose(jax.random.fold_in(pose_key, attempt))
            return self.physics.collides(qpos) & (attempt < self.most_attempts), qpos, attempt + 1

        first = (jnp.bool(True), jnp.zeros(3), jnp.int32(1))
        _, qpos, _ = jax.lax.while_loop(lambda carry: carry[0], draw, first)
        return self.physics.at_rest(qpos), radius * jnp.stack([jnp.sin(angle), jnp.cos(angle)])

    def _read(self, motion: Motion, target: Array, action: Controls) -> Reading:
        angle = motion.qpos[2]
        tip = float(self.physics.model.site("tip").pos[2]) * jnp.stack([-jnp.sin(angle), jnp.cos(angle)])
        distance = jnp.linalg.norm(target - tip) - self.target_radius
        parts = [motion.qpos[:2], tip, motion.qvel, jnp.log1p(motion.touch), target, distance]
        inside = distance <= 0
        return Reading(jnp.hstack(parts), inside.astype(float), ((motion.touch > 0).any(), inside))


class HopperHop(Control):
    """A planar one-legged body gets up from a random pose and hops forward at 2 m/s."""

    domain = "hopper"
    substeps = 4
    conditions = ("standing", "at_speed")

    def _start(self, key: PRNGKeyArray) -> tuple[Motion, Float[Array, " 0"]]:
        qpos = self._random_pose(key)
        return self.physics.at_rest(qpos)._replace(touch=self.physics.touch_at_rest(qpos)), jnp.zeros(0)

    def _read(self, motion: Motion, target: Array, action: Controls) -> Reading:
        torso, foot = (self.physics.model.body(name).id for name in ("torso", "foot"))
        centres, velocities = self.physics.centres(motion)
        height, speed = centres[torso, 2] - centres[foot, 2], velocities[torso, 0]
        standing = (height >= 0.6) & (height <= 2)
        observation = jnp.hstack([motion.qpos[1:], motion.qvel, jnp.log1p(motion.touch)])
        return Reading(observation, standing * jnp.clip(speed / 2, 0, 1), (standing, speed >= 2))


class CartpoleSwingup(Control):
    """A cart swings a hanging pole up, and balances it at the middle of the rail."""

    domain = "cartpole"
    substeps = 1
    conditions = ("upright", "centred")

    def _start(self, key: PRNGKeyArray) -> tuple[Motion, Float[Array, " 0"]]:
        qpos, qvel = 0.01 * jax.random.normal(key, (2, 2))
        return self.physics.at_rest(qpos + jnp.array([0, np.pi]))._replace(qvel=qvel), jnp.zeros(0)

    def _read(self, motion: Motion, target: Array, action: Controls) -> Reading:
        cart, angle = motion.qpos
        cosine = jnp.cos(angle)
        upright = (1 + cosine) / 2
        centred = (1 + 0.1 ** jnp.square(cart / 2)) / 2
        small_control = (4 + jnp.maximum(1 - jnp.square(action[0]), 0)) / 5
        small_velocity = (1 + 0.1 ** jnp.square(motion.qvel[1] / 5)) / 2
        return Reading(
            jnp.hstack([cart, cosine, jnp.sin(angle), motion.qvel]),
            upright * centred * small_control * small_velocity,
            (cosine >= 0.995, jnp.abs(cart) <= 0.25),
        )


DMC_TASKS: dict[str, type[Env]] = {
    "dmc/cartpole-swingup": CartpoleSwingup,
    "dmc/finger-turn-hard": FingerTurnHard,
    "dmc/hopper-hop": HopperHop,
}
