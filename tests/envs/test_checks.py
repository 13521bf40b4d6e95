import jax.numpy as jnp
import numpy as np
import pytest
from toys import Corridor

from scst_jax import ConfigError, envs

pytestmark = pytest.mark.unoptimized


def broken(change):
    """A corridor whose `step` passes its result through `change`."""

    class Broken(Corridor):
        def step(self, key, state, action):
            return change(envs.Step(*super().step(key, state, action)))

    return Broken()


@pytest.mark.parametrize("env", [Corridor(), envs.TwoStep(), "gymnax/Pendulum-v1"], ids=str)
def test_a_sound_environment_passes(env):
    assert envs.check(env, steps=16) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda step: step[:4], "returns 4 value"),
        (lambda step: (step[1], step[0], *step[2:]), "state first"),
        (lambda step: step._replace(reward=step.reward[None]), "reward.*scalar"),
        (lambda step: step._replace(terminated=1.0 * step.terminated), "terminated.*boolean"),
        (lambda step: step._replace(state=step.state | {"time": 0.5}), r"time.*int32\[\] from reset"),
        (lambda step: step._replace(reward=1.0 if step.terminated else 0.0), "jnp.where"),
        (lambda step: step._replace(reward=jnp.log(step.state["place"])), "reward is not finite"),
        (lambda step: step._replace(reward=np.random.default_rng().normal()), "two different values"),
    ],
)
def test_a_fault_is_explained(change, message):
    with pytest.raises(ConfigError, match=message):
        envs.check(broken(change), steps=16)


def test_an_unwritten_part_is_named():
    with pytest.raises(ConfigError, match="must define action_space"):
        envs.check(envs.Env())
