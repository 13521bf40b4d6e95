import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax
from toys import Slide, small_tdmpc2

from scst_jax import agents, envs
from scst_jax.agents.off_policy import Transition
from scst_jax.agents.replaying import Model
from scst_jax.agents.tdmpc2_model import Dropout, mish
from scst_jax.agents.two_hot import TwoHot

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize(
    ("task", "count"),
    [("finger-turn-hard", 4_939_106), ("hopper-hop", 4_949_094), ("cartpole-swingup", 4_932_704)],
)
def test_the_5m_model_has_the_published_size(task, count):
    learner = agents.TDMPC2(envs.make(f"dmc/{task}"))
    observation = jnp.zeros((1, {"f": 12, "h": 15, "c": 5}[task[0]]))
    params = jax.eval_shape(learner.init_model, jax.random.key(0), observation).params
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


class Reference:
    """The networks and losses in float64 NumPy, one step and one critic at a time."""

    def __init__(self, learner):
        self.learner, self.sizes = learner, learner.network
        self.centres = np.linspace(-10, 10, self.sizes.bins)

    def normed(self, layer, x, keep=1.0):
        x = (x @ layer["linear"]["kernel"] + layer["linear"]["bias"]) * keep
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * layer["scale"] + layer["shift"]

    def network(self, params, *inputs, keep=1.0):
        x = np.concatenate(inputs, 1)
        for name in sorted(params.keys() - {"output"}):
            x, keep = self.normed(params[name], x, keep), 1.0
            x = x * np.tanh(np.log1p(np.exp(x)))
        if "kernel" in params["output"]:
            return x @ params["output"]["kernel"] + params["output"]["bias"]
        x, groups = self.normed(params["output"], x), self.sizes.latent // self.sizes.simplex
        for group in range(groups):
            x[:, group::groups] = softmax(x[:, group::groups], 1)
        return x

    def decode(self, logits):
        x = softmax(logits, 1) @ self.centres
        return np.sign(x) * np.expm1(abs(x))

    def cross_entropy(self, logits, values):
        places = np.sign(values) * np.log1p(abs(values))
        return -np.array(
            [np.interp(x, self.centres, row) for x, row in zip(places, log_softmax(logits, 1), strict=True)]
        )

    def sample(self, params, z, noise):
        mean, spread = np.split(self.network(params["policy"], z), 2, 1)
        log_std = -10 + 6 * (np.tanh(spread) + 1)
        log_density = (-(noise**2) / 2 - log_std - np.log(2 * np.pi) / 2).sum(1)
        return np.tanh(mean + np.exp(log_std) * noise), -noise.shape[1] * log_density

    def critic(self, critics, index, *inputs, keep=1.0):
        return self.network(jax.tree.map(lambda x: x[index], critics), *inputs, keep=keep)

    def draws(self, key, steps, batch, heads):
        """The learner's own random numbers: action noise, the pair of critics, and dropout factors."""
        action_key, pair_key, dropout_key = jax.random.split(key, 3)
        noise = np.float64(jax.random.normal(action_key, (steps, batch, 2)))
        salts = jax.random.bits(dropout_key, (heads,))
        keep = np.array([Dropout(0.2, salt)(jnp.ones((steps * batch, self.sizes.width))) for salt in salts])
        pair = np.array(self.sizes.pair(np.arange(self.sizes.critics) + jnp.int32(0), pair_key))
        assert pair[0] != pair[1]
        return noise, pair, keep.reshape(heads, steps, batch, -1)

    def model_losses(self, params, targets, t, key):
        horizon, batch = t.reward.shape
        noise, pair, keep = self.draws(key, horizon, batch, self.sizes.critics)
        latents, live = [self.network(params["encoder"], t.observation[0])], [np.ones(batch)]
        losses = dict.fromkeys(["consistency", "reward", "value", "termination"], 0)
        for step in range(horizon):
            z, action, weight = latents[-1], t.action[step], live[-1] * 0.5**step / horizon
            encoded = self.network(params["encoder"], t.next_observation[step])
            chosen, _ = self.sample(params, encoded, noise[step])
            later = np.minimum(*(self.decode(self.critic(targets, i, encoded, chosen)) for i in pair))
            target = t.reward[step] + 0.99 * ~t.terminated[step] * later
            latents.append(self.network(params["dynamics"], z, action))
            losses["consistency"] += 20 * weight * ((latents[-1] - encoded) ** 2).mean(1)
            losses["reward"] += (
                0.1 * weight * self.cross_entropy(self.network(params["reward"], z, action), t.reward[step])
            )
            for i in range(self.sizes.critics):
                logits = self.critic(params["critics"], i, z, action, keep=keep[i, step])
                losses["value"] += 0.1 * weight * self.cross_entropy(logits, target) / self.sizes.critics
            ends = expit(self.network(params["termination"], latents[-1])[:, 0])
            losses["termination"] -= live[-1] * np.log(np.where(t.terminated[step], ends, 1 - ends)) / horizon
            live.append(live[-1] * ~t.last[step])
        return losses, np.array(latents), live

    def policy_loss(self, params, scale, latents, live, key):
        noise, pair, keep = self.draws(key, *latents.shape[:2], 2)
        loss = 0
        for step, z in enumerate(latents):
            action, entropy = self.sample(params, z, noise[step])
            logits = [
                self.critic(params["critics"], i, z, action, keep=keep[n, step]) for n, i in enumerate(pair)
            ]
            value = np.mean([*map(self.decode, logits)], 0)
            if step == 0:
                scale = 0.99 * scale + 0.01 * max(1, np.percentile(value, 95) - np.percentile(value, 5))
            loss -= (
                live[step] * 0.5**step * (value / scale + self.learner.entropy_coef * entropy) / len(latents)
            )
        return loss, scale

    def plan_values(self, params, z, plans, key):
        action_key, pair_key = jax.random.split(key)
        z, value, alive = np.repeat(z, plans.shape[1], 0), 0, 1
        for step, action in enumerate(plans):
            value += alive * 0.99**step * self.decode(self.network(params["reward"], z, action))
            z = self.network(params["dynamics"], z, action)
            alive = alive * (expit(self.network(params["termination"], z)[:, 0]) <= 0.5)
        action, _ = self.sample(params, z, np.float64(jax.random.normal(action_key, plans.shape[1:])))
        pair = np.array(self.sizes.pair(jnp.arange(self.sizes.critics), pair_key))
        final = np.mean([self.decode(self.critic(params["critics"], i, z, action)) for i in pair], 0)
        return value + alive * 0.99 ** len(plans) * final


@pytest.fixture(scope="module")
def case():
    """Weights far from their start, where half of the outputs would be zero."""
    learner = small_tdmpc2(horizon=3, entropy_coef=0.01).replace(**{"network.dropout": 0.2})
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(learner.init_model, jax.random.key(0), jnp.zeros((1, 2)))
    params, targets = jax.tree.map(
        lambda x: np.float32(rng.normal(0, 0.6, x.shape)), (shapes.params, shapes.slow.critics)
    )
    seen, action, following = np.float32(rng.uniform(-1, 1, (3, 3, 24, 2)))
    dead = rng.random((3, 24)) < 0.15
    steps = Transition(
        seen,
        {},
        action,
        np.float32(rng.normal(0, 3, (3, 24))),
        following,
        dead,
        dead | (rng.random((3, 24)) < 0.15),
    )
    return learner, params, targets, steps


def test_the_losses_equal_a_numpy_reference(case):
    learner, params, targets, steps = case
    reference, key = Reference(learner), jax.random.key(1)
    wide, wide_targets = jax.tree.map(np.float64, (params, targets))
    losses, latents = jax.jit(learner.model_losses)(params, targets, steps, key)
    expected, expected_latents, live = reference.model_losses(wide, wide_targets, steps, key)
    np.testing.assert_allclose(latents, expected_latents, atol=1e-5)
    assert losses.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(losses[name], expected[name], rtol=1e-4, err_msg=name)

    losses, scale = jax.jit(learner.policy_losses)(params, jnp.float32(3), latents, steps, key)
    expected, expected_scale = reference.policy_loss(wide, 3, expected_latents, live, key)
    assert scale == pytest.approx(expected_scale, rel=1e-5)
    assert expected_scale > 0.99 * 3 + 0.01
    np.testing.assert_allclose(losses["policy"], expected, rtol=1e-3, atol=1e-4)


def test_a_plans_value_equals_a_numpy_reference(case):
    learner, params, _, steps = case
    z, key = softmax(steps.reward[:1, :8], 1), jax.random.key(2)
    expected = Reference(learner).plan_values(
        jax.tree.map(np.float64, params), np.float64(z), steps.action, key
    )
    np.testing.assert_allclose(
        jax.jit(learner.plan_values)(params, z, steps.action, key), expected, rtol=1e-3, atol=1e-4
    )


def test_the_planner_finds_the_optimum_of_a_known_model():
    """A point is pushed towards a goal, at a quadratic cost. Bounded least squares gives the best pushes."""
    from scipy.optimize import lsq_linear

    reach, goal = np.tril(np.ones((3, 3))), np.array([1.6, -0.5])
    design = np.vstack([reach, 0.5 * np.eye(3)])
    best = np.array([lsq_linear(design, [*[each] * 3, 0, 0, 0], (-1, 1)).x for each in goal]).T
    assert best[0, 0] == pytest.approx(1)

    def value(plans, _):
        cost = ((plans.cumsum(0) - goal) ** 2 + 0.25 * plans**2).sum((0, 2))
        return (100 - cost).at[0].set(jnp.nan)

    def search(key):
        return agents.MPPI().search(value, jnp.zeros((3, 2)), jnp.zeros((3, 24, 2)), key)

    mean, std, plan = jax.jit(jax.vmap(search))(jax.random.split(jax.random.key(0), 16))
    assert abs(mean - best).max() < 0.1
    assert abs(plan - best).max() < 0.3
    assert 0.05 <= std.min() <= std.max() < 0.2


@given(st.floats(-20_000, 20_000))
def test_two_hot_decodes_what_it_encoded(value):
    code = TwoHot(101, 10.0)
    weights = code.encode(jnp.float32(value))
    assert (weights > 0).sum() <= 2
    assert code.decode(jnp.log(weights)) == pytest.approx(value, rel=1e-4, abs=1e-5)


def test_mish_and_its_derivative_equal_the_definition():
    x = jnp.float32([-200, -30, -3, -0.5, 0, 0.7, 5, 19, 21, 1e4])
    ours, theirs = (jax.jvp(function, (x,), (jnp.ones_like(x),)) for function in (mish, jax.nn.mish))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)


def test_only_a_task_that_can_terminate_gets_that_head():
    class Endless(Slide):
        can_terminate = False

    for env, expected in ((Slide(), True), (Endless(), False)):
        assert ("termination" in jax.eval_shape(small_tdmpc2(env).init, jax.random.key(0)).params) == expected


@pytest.mark.slow
def test_the_first_updates_come_at_once_and_move_each_part_at_its_own_rate():
    """Adam's first step moves every weight that has a gradient by its learning rate."""
    learner = small_tdmpc2(warmup_steps=6)
    update, first = jax.jit(learner.update), jax.jit(learner.init)(jax.random.key(0))
    state, counts = first, []
    for iteration in np.arange(8, dtype=np.int32):
        state, metrics = update(state, iteration)
        counts.append(int(metrics["reward_loss"].weight))
    assert counts == [0] * 6 + [6, 1]

    after, _ = jax.jit(lambda: learner.learn(first.model, learner.lesson(state, 7, 0), first.key))()

    def largest(new, old):
        return max(jax.tree.leaves(jax.tree.map(lambda a, b: float(abs(a - b).max()), new, old)))

    moves = [largest(after.params[part], first.params[part]) for part in ("encoder", "dynamics", "critics")]
    np.testing.assert_allclose(moves, [9e-5, 3e-4, 3e-4], rtol=2e-3)
    assert largest(after.slow.critics, first.model.slow.critics) == pytest.approx(3e-6, rel=0.05)


def test_a_decision_starts_from_the_shifted_plan_and_explores_only_when_sampling(case, monkeypatch):
    learner, params, _, steps = case
    monkeypatch.setattr(agents.MPPI, "search", lambda _, __, mean, *___: (mean, mean + 0.1, mean - 0.2))
    previous, keys = (
        np.float32([[[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]]),
        jax.random.split(jax.random.key(0), 1),
    )
    (plan, calm), (_, noisy) = (
        learner.choose(Model(params, (), {}), previous, steps.observation[0, :1], keys, mode)
        for mode in ("mean", "sample")
    )
    np.testing.assert_allclose(plan[0], [[0.3, 0.4], [0.5, 0.6], [0, 0]])
    np.testing.assert_allclose(calm[0], [0.1, 0.2], rtol=1e-6)
    assert abs(noisy - calm).min() > 0
