import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Corridor, Slide, assert_identical, small_sac

import scst_jax as scst
from scst_jax import agents, envs
from scst_jax.agents.interventions import Schedule
from scst_jax.agents.off_policy import Transition
from scst_jax.agents.replaying import Lesson
from scst_jax.envs.config import ConfigError

pytestmark = pytest.mark.unoptimized

BATCH = 32


def as_torch_names(params, targets):
    """Our arrays under Stable-Baselines3's names, in its layout."""

    def linear(name, layer, columns=slice(None)):
        return {f"{name}.weight": layer["kernel"].T[columns], f"{name}.bias": layer["bias"][columns]}

    actor = params["actor"]
    found = linear("actor.mu", actor["head"], slice(2)) | linear("actor.log_std", actor["head"], slice(2, 4))
    for index in range(2):
        found |= linear(f"actor.latent_pi.{2 * index}", actor["encoder"][f"hidden_{index}"])
        for name, critic in (("critic", params), ("critic_target", targets)):
            critic = critic[f"critic_{index}"]
            for depth, layer in enumerate([*critic["trunk"].values(), critic["head"]]):
                found |= linear(f"{name}.qf{index}.{2 * depth}", layer)
    return {name: np.array(value) for name, value in found.items()}


def test_updates_equal_stable_baselines3s(monkeypatch):
    """Three of them, since Adam's first step keeps nothing of a gradient but its sign."""
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    class Spaces(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    ours, theirs = agents.SAC(Slide()), sb3.SAC("MlpPolicy", Spaces(), buffer_size=1, device="cpu")
    theirs.set_logger(Logger(None, []))
    assert (ours.batch_size, ours.warmup_steps) == (theirs.batch_size, theirs.learning_starts)
    first, other = map(
        jax.jit(lambda key: ours.init_model(key, jnp.zeros((1, 2)))), jax.random.split(jax.random.key(0))
    )
    model = first._replace(slow=other.slow)
    before = as_torch_names(model.params, model.slow)
    theirs.policy.load_state_dict({name: torch.tensor(value) for name, value in before.items()})

    @jax.jit
    def learn(model, steps, key):
        batch = agents.Batch(model.params, model.params, None, {}, None, key)
        return ours.learn(model, Lesson(steps, Schedule((), 0, 1), batch, ()), key)

    rng, noises = np.random.default_rng(0), []
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noises.pop(0))
    for key in jax.random.split(jax.random.key(1), 3):
        seen, action, following = rng.uniform(-1, 1, (3, BATCH, 2)).astype(np.float32)
        reward, dead = rng.normal(size=BATCH).astype(np.float32), rng.random(BATCH) < 0.3
        steps = Transition(seen, {}, action, reward, following, dead, dead | (rng.random(BATCH) < 0.3))
        model, metrics = learn(model, jax.tree.map(lambda x: x[None], steps), key)

        noises += list(torch.tensor(np.array(ours.noise(key, (2, BATCH)))))
        sample = ReplayBufferSamples(
            *map(torch.tensor, (seen, action, following, np.float32(dead[:, None]), reward[:, None]))
        )
        monkeypatch.setattr(theirs.replay_buffer, "sample", lambda *_, sample=sample, **__: sample)
        theirs.train(gradient_steps=1, batch_size=BATCH)
        for name in ("actor_loss", "critic_loss"):
            assert metrics[name] == pytest.approx(theirs.logger.name_to_value[f"train/{name}"], rel=1e-5)

    assert model.params["log_temperature"] == pytest.approx(theirs.log_ent_coef.item(), rel=1e-4)
    for name, value in as_torch_names(model.params, model.slow).items():
        moved = theirs.policy.state_dict()[name].numpy() - before[name]
        assert np.linalg.norm(value - before[name] - moved) < 2e-3 * np.linalg.norm(moved), name


class Constant(envs.Env):
    """Reward 1 at each of five steps, with nothing to see."""

    dies: float = 0.0
    action_space = envs.Box(1, -1.0, 1.0)

    def reset(self, key):
        return jnp.int32(0), jnp.ones(1)

    def step(self, key, state, action):
        return state + 1, jnp.ones(1), 1.0, (state == 4) & (self.dies > 0), state == 4


def test_a_time_limit_bootstraps_and_a_termination_does_not():
    sac = small_sac(Constant(), discount=0.9, entropy_coef=0.0, learning_rate=3e-3, target_rate=0.1)
    sac = sac.replace(batch_size=64, buffer_size=100)
    run = scst.train(sac, steps=3_000, sweep={"env.dies": [0.0, 1.0]}, evaluations=4, progress=False)
    values = run.metrics["value"].isel(step=-1, seed=0)
    np.testing.assert_allclose(values, [1 / (1 - 0.9), 1 / (1 - 0.9 * 0.8)], rtol=0.03)


def test_entropy_that_a_fork_restores_begins_at_a_temperature_of_one():
    sac, tuned = small_sac(entropy_coef=0.0), small_sac()
    state = jax.jit(sac.init)(jax.random.key(0))
    worn = jax.tree.map(lambda x: x + 1, state.model)
    adopted = tuned.adopt(state._replace(model=worn), 5, sac).model
    assert adopted.params["log_temperature"] == 0
    assert_identical(
        adopted.optimizers, worn.optimizers | {"temperature": state.model.optimizers["temperature"]}
    )
    assert_identical(tuned.adopt(state._replace(model=worn), 5, tuned).model, worn)


@pytest.mark.parametrize("learner", [agents.SAC, agents.TDMPC2])
@pytest.mark.parametrize(
    ("env", "fields", "message"),
    [
        (Corridor(), {}, "needs continuous actions with finite bounds, but Corridor has Discrete"),
        (Slide(), {"buffer_size": 3, "num_envs": 4}, "buffer_size is 3"),
        (Slide(), {"interventions": [agents.PhaseReplay("height")]}, "Unknown info label 'height'"),
    ],
)
def test_bad_input_is_named(learner, env, fields, message):
    with pytest.raises(ConfigError, match=message):
        scst.train(learner(env, **fields), steps=10)
