import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats
from toys import Corridor, Memory, Network, assert_identical, small_ppo

import scst_jax as scst
from scst_jax import agents
from scst_jax.agents.policies import Policy

pytestmark = pytest.mark.unoptimized

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@jax.jit
def one_update(ppo):
    """The state after collecting, the trajectory, the state after learning, and the metrics."""
    before, trajectory, _ = ppo.collect(ppo.init(KEY), 0)
    return before, trajectory, *ppo.learn(before, trajectory, 0)


def reference_loss(params, t, ppo):
    """PPO's objective over a whole trajectory for `Network`, in NumPy."""

    def dense(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    hidden = np.tanh(dense("encoder", np.concatenate([t.observation["clock"], t.observation["place"]], -1)))
    log_probs, value = scipy.special.log_softmax(dense("actor", hidden), -1), dense("critic", hidden)[..., 0]
    advantage, later = np.zeros(t.reward.shape), 0
    for i in reversed(range(len(advantage))):
        error = t.reward[i] + ppo.discount * t.next_value[i] * ~t.terminated[i] - t.value[i]
        advantage[i] = error + ppo.discount * ppo.gae_lambda * ~(t.terminated | t.truncated)[i] * later
        later = advantage[i]
    scaled = (advantage - advantage.mean()) / advantage.std(ddof=1)
    ratio = np.exp(np.take_along_axis(log_probs, t.action[..., None], -1)[..., 0] - t.log_prob)
    surrogate = np.minimum(ratio * scaled, ratio.clip(1 - ppo.clip, 1 + ppo.clip) * scaled)
    entropy = -(np.exp(log_probs) * log_probs).sum(-1)
    return np.mean(
        ppo.value_coef * (value - advantage - t.value) ** 2 - surrogate - ppo.entropy_coef * entropy
    )


def test_two_epochs_follow_the_clipped_gradient_of_a_numpy_loss():
    settings = {"minibatches": 1, "entropy_coef": 0.1, "clip": 0.02, "max_grad_norm": 0.2}
    ppo = small_ppo(network=Network(), optimizer=optax.sgd, learning_rate=1.0, **settings)
    before, trajectory, after, metrics = one_update(ppo)
    trajectory = jax.tree.map(np.asarray, trajectory)
    start, unravel = jax.flatten_util.ravel_pytree(before.params)
    places = jax.tree.map(lambda x: np.asarray(x, int), unravel(jnp.arange(start.size, dtype=jnp.float32)))

    def loss(flat):
        return reference_loss(jax.tree.map(flat.take, places), trajectory, ppo)

    flat = np.asarray(start, float)
    for _ in range(2):
        gradient = np.array([loss(flat + h) - loss(flat - h) for h in 1e-6 * np.eye(flat.size)]) / 2e-6
        flat -= gradient * min(1, 0.2 / np.linalg.norm(gradient))
    assert metrics["clip_fraction"] > 0.1
    assert metrics["gradient_norm"] > 0.2
    np.testing.assert_allclose(jax.flatten_util.ravel_pytree(after.params)[0], flat, atol=2e-5)


@pytest.mark.parametrize("network", [agents.MLPPolicy((8,)), Network()], ids=["after", "beside"])
def test_a_truncated_step_bootstraps_from_its_true_observation(network):
    ppo = small_ppo(Corridor(limit=3), network=network)
    state, t, *_ = one_update(ppo)
    following = {
        "place": t.info["place"] + 2 * t.action - 1,
        "time": np.tile(np.arange(16) % 3 + 1, (4, 1)).T,
    }
    observation = jax.vmap(ppo.env.observe)(jax.tree.map(np.ravel, following))
    assert t.truncated.sum() == 20
    np.testing.assert_allclose(t.next_value.ravel(), ppo.policy(state, observation)[1].value, atol=1e-6)


@pytest.mark.parametrize(
    "ppo",
    [
        small_ppo(Corridor(limit=5), network=Memory(), sequence_length=8, normalize_observations=True),
        small_ppo("gymnax/Pendulum-v1", sequence_length=4),
        agents.two_step_ppo().replace(num_envs=32),
    ],
    ids=["memory", "continuous", "routes"],
)
def test_learning_sees_the_policy_that_acted(ppo):
    *_, metrics = one_update(ppo.replace(learning_rate=0.0, clip=1e-5))
    assert metrics["clip_fraction"] == 0


@pytest.mark.parametrize("rank", [2, 64])
def test_evaluating_the_root_once_changes_no_output(rank):
    ppo = agents.two_step_ppo(rank, initial_route=0.3).replace(num_envs=8, interventions=())
    state, t, _ = jax.jit(lambda: ppo.collect(ppo.init(KEY), 0))()
    variables, space = {"params": state.params, **state.constants}, ppo.env.action_space
    fast = ppo.network.unroll(variables, (), t.observation, t.first, space)
    plain = Policy.step(ppo.network, variables, (), agents.policies.merge_leading(t.observation), space)[1]
    for ours, theirs in zip(jax.tree.leaves(fast), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    np.testing.assert_allclose(t.value.ravel(), plain.value, atol=1e-6)
    np.testing.assert_allclose(plain.distribution.route.probs[:8, 1], 0.3, rtol=1e-5)


def test_a_schedule_counts_minibatch_steps_and_scales_apply_to_their_layer():
    ppo = small_ppo(network=Network(), optimizer=optax.sgd, epochs=1, minibatches=1, learning_rate=0.1)
    before, _, plain, _ = one_update(ppo)
    first_step_only = optax.piecewise_constant_schedule(0.1, {1: 0.0})
    changed = ppo.replace(epochs=3, learning_rate=first_step_only, learning_rate_scales={"actor": 0.25})
    after = one_update(changed)[2]
    for name, scale in {"actor": 0.25, "critic": 1}.items():
        start, full, found = (state.params[name]["kernel"] for state in (before, plain, after))
        np.testing.assert_allclose(found - start, scale * (full - start), atol=1e-6)


@pytest.mark.parametrize(("over", "axes"), [("rollout", None), ("minibatch", (1, 2)), ("step", 2)])
def test_advantages_are_standardised_over_the_chosen_samples(over, axes):
    advantages = np.random.default_rng(0).normal(3, 2, (3, 2, 5))
    expected = scipy.stats.zscore(advantages, axes, ddof=1)
    np.testing.assert_allclose(agents.Standardize(over)(jnp.asarray(advantages)), expected, atol=1e-5)


@pytest.mark.cpu
def test_evaluating_more_often_changes_no_training():
    rare, often = (scst.train(small_ppo(), steps=256, evaluations=n, progress=False) for n in (1, 4))
    assert_identical(rare.state, often.state)
    assert rare.metrics["eval_return"][0, -1] == often.metrics["eval_return"][0, -1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"network": Memory()}, "sequence_length=1"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.2}, "has its own rate"),
        ({"learning_rate_scales": {"encodr": 0.5}}, "Unknown layer 'encodr'"),
        ({"network": agents.MLPPolicy((8,), rank=9)}, "rank is 9"),
        ({"network": agents.TwoStepPolicy()}, "two-step tasks alone"),
    ],
)
def test_a_misfit_is_explained_before_compilation(fields, message, compilations):
    with pytest.raises(scst.ConfigError, match=message):
        scst.train(small_ppo(**fields), steps=64)
    assert "jit(train)" not in compilations


@pytest.mark.parametrize(
    ("before", "after", "moves"),
    [(0.1, 0.0, False), (optax.linear_schedule(0.1, 0, 4), optax.linear_schedule(0.2, 0, 4), True)],
    ids=["rate", "schedule"],
)
def test_a_forks_learning_rate_overrides_what_the_optimiser_remembers(before, after, moves):
    ppo = small_ppo(network=Network(), optimizer=optax.inject_hyperparams(optax.sgd), learning_rate=before)
    state = one_update(ppo)[2]
    for child, expected in ((ppo.replace(learning_rate=after), moves), (ppo, not moves)):
        moments = child.adopt(state, 1, ppo).optimizer
        updates, moments = child.optimizer(child.learning_rate).update(state.params, moments)
        assert (optax.tree.norm(updates) > 0) == expected
        assert moments.count == 5


def test_the_two_step_shortcut_refuses_other_starts():
    mixture = agents.StartMixture(lambda env, key: env.reset(key))
    with pytest.raises(scst.ConfigError, match="Set sequence_length=1"):
        scst.train(agents.two_step_ppo().replace(interventions=[mixture]), steps=1)
