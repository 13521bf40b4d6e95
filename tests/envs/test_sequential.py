import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scst_jax import envs
from scst_jax.envs.features import E, S

pytestmark = pytest.mark.unoptimized

ENV, KEYS = envs.Sequential(), jax.random.split(jax.random.key(0), 20_000)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None))
def play(key, exit_stage, error):
    """The return of a policy that takes S at one stage, and controls with exactly this error."""

    def advance(now, key):
        state, running = now
        control = state.problem.target + jnp.sqrt(error / 2)
        step = ENV.step(key, state, envs.RouteAction(jnp.where(state.stage == exit_stage, S, E), control))
        return (step.state, running & ~step.terminated), running * step.reward

    return jax.lax.scan(advance, (ENV.reset(key)[0], True), jax.random.split(key, 40))[1].sum()


@pytest.mark.parametrize("exit_stage", [0, 2, 4])
@pytest.mark.parametrize("error", [0.0, 0.7])
def test_returns_match_dynamic_programming(exit_stage, error):
    @functools.cache
    def value(stage, tries):
        if not tries:
            return 0
        won = 1 + stage / 2 if stage == exit_stage else 3 if stage == 3 else value(stage + 1, tries - 1)
        chance = np.exp(-2 * error)
        return chance * won + (1 - chance) * value(stage, tries - 1) - error - 0.04

    returns = np.asarray(play(KEYS, exit_stage, error), float)
    assert returns.mean() == pytest.approx(value(0, 16), abs=1e-5 + 4 * returns.std() / len(KEYS) ** 0.5)


def test_uniform_starts_route_at_any_stage_with_a_full_budget():
    _, observation = jax.vmap(ENV.reset_uniform)(KEYS)
    np.testing.assert_allclose(observation["context"].mean(0), [0.25] * 4 + [1, 0, 0, 0, 1], atol=0.01)
    assert not observation["senses"].any()


@pytest.mark.parametrize(
    ("name", "shares"), [("balanced", [1, 0.5, 0.5]), ("mask12", [1, 1, 0]), ("mask13", [1, 0, 1])]
)
def test_an_exposure_start_is_one_control_of_e(name, shares):
    state, observation = jax.vmap(getattr(ENV, f"reset_{name}"))(KEYS)
    assert (observation["context"] == np.array([0, 0, 0, 1, 0, 1, 0, 1, 1 / 32])).all()
    np.testing.assert_allclose(state.problem.active.mean(0), shares, atol=0.01)
    assert jax.vmap(ENV.step, (0, 0, None))(KEYS, state, ENV.action_space.example()).terminated.all()
