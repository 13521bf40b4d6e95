import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from toys import Corridor, small_ppo

import scst_jax as scst
from scst_jax import agents, envs
from scst_jax.agents.chaser import ARCHITECTURES
from scst_jax.agents.sequence_layers import gated_recurrence, relu_recurrence
from scst_jax.envs.batch import repeat
from scst_jax.envs.config import ConfigError, validate

pytestmark = pytest.mark.unoptimized

SIZE, TIME, BATCH = 5, 12, 3
SPACE = envs.Discrete(4)
SMALL = {
    "rnn": agents.RNNPolicy(8),
    "mlp": agents.FrameStackPolicy(8, frames=4),
    "ssm": agents.SSMPolicy(8),
    "transformer": agents.TransformerPolicy(8, heads=2, context=9),
}
COUNTS = {"rnn": 118_533, "ssm": 381_701, "mlp": 476_933, "transformer": 1_238_533}


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts_are_the_reports(name):
    assert ARCHITECTURES[name]().parameters(envs.Chaser()) == COUNTS[name]


def test_a_matched_width_is_the_nearest():
    # 1,600 w + w^2 + 2 w + 5 w + 5 parameters.
    nearest = min(range(1, 200), key=lambda w: abs(w * w + 1607 * w + 5 - COUNTS["rnn"]))
    assert agents.chaser_ppo("mlp", matched=True).network.width == nearest


def features(name, p, x):
    """One episode's features in NumPy, from the report's equations."""

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def norm(layer, z):
        return (z - z.mean(-1)[:, None]) / np.sqrt(z.var(-1)[:, None] + 1e-5) * layer["scale"] + layer["bias"]

    def recur(advance, inputs):
        states = [np.zeros(8)]
        for now in inputs:
            states.append(advance(states[-1], now))
        return np.array(states[1:])

    if name == "rnn":
        return recur(lambda h, x: (dense(p["input"], x) + dense(p["recurrent"], h)).clip(0), x)
    if name == "mlp":
        padded = np.vstack([np.zeros((3, SIZE)), x])
        stack = np.array([padded[t : t + 4].ravel() for t in range(len(x))])
        return dense(p["hidden_1"], dense(p["hidden_0"], stack).clip(0)).clip(0)
    if name == "ssm":
        for i in range(2):
            u = dense(p[f"input_{i}"], x)
            gates = zip(1 / (1 + np.exp(-dense(p[f"gate_{i}"], u))), u, strict=True)
            x = dense(p[f"output_{i}"], recur(lambda s, au: au[0] * s + (1 - au[0]) * au[1], gates)).clip(0)
        return x
    if len(x) > 9:  # Past the context, the memory is cleared.
        return np.vstack([features(name, p, x[:9]), features(name, p, x[9:])])
    z = dense(p["input"], x) + p["positions"]["embedding"][: len(x)]
    for b in (p["block_0"], p["block_1"]):
        q, k, v = (
            np.hsplit(dense(b[part], norm(b["attention_norm"], z)), 2) for part in ("query", "key", "value")
        )
        weights = [np.tril(np.exp(q[h] @ k[h].T / 2)) for h in range(2)]
        z = z + dense(b["output"], np.hstack([w / w.sum(1)[:, None] @ v[h] for h, w in enumerate(weights)]))
        z = z + dense(b["contract"], dense(b["expand"], norm(b["feedforward_norm"], z)).clip(0))
    return norm(p["norm"], z)


def logits(name, p, x):
    head = p["heads"]["logits"]
    return features(name, p, x) @ head["kernel"] + head["bias"]


@pytest.mark.parametrize("sparse", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SMALL)
def test_stepping_equals_unrolling_equals_the_equations_and_nothing_reads_the_future(name, sparse):
    policy, rng = SMALL[name], np.random.default_rng(0)

    def observed(indices):
        return envs.OneHot(indices, SIZE) if sparse else envs.OneHot(indices, SIZE).dense()

    indices = rng.integers(-1, SIZE, (TIME, BATCH, 2), np.int32)
    example = jax.eval_shape(observed, indices[0])
    shapes = jax.eval_shape(lambda x: policy.init(jax.random.key(0), x, SPACE), example)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)
    first = np.zeros((TIME, BATCH), bool)
    first[[4, 6, 7], [0, 1, 1]] = True

    def expected(episodes):
        return np.vstack([logits(name, variables["params"], x) for x in episodes])

    @jax.jit
    def run(indices):
        def advance(carry, indices):
            following, output = policy.step(variables, carry, observed(indices), SPACE)
            return following, (carry, output.distribution.logits)

        carries, stepped = jax.lax.scan(advance, repeat(policy.memory(example, TIME), BATCH), indices)[1]
        whole = policy.unroll(variables, None, observed(indices), first, SPACE)
        carry = jax.tree.map(lambda x: x[4], carries)
        window = policy.unroll(variables, carry, observed(indices[4:]), first[4:], SPACE)
        return stepped, *(each.distribution.logits.reshape(-1, BATCH, 4) for each in (whole, window))

    stepped, whole, window = jax.device_get(run(indices))
    for lane in range(BATCH):
        x = (indices[:, lane, :, None] == np.arange(SIZE)).sum(1)
        np.testing.assert_allclose(stepped[:, lane], expected([x]), atol=1e-4)
        np.testing.assert_allclose(whole[:, lane], expected([x]), atol=1e-4)
        restarted = expected(np.split(x, np.flatnonzero(first[:, lane])))
        np.testing.assert_allclose(window[:, lane], restarted[4:], atol=1e-4)

    indices[8:] = (indices[8:] + 1) % SIZE
    for before, after in zip((stepped, whole, window), jax.device_get(run(indices)), strict=True):
        np.testing.assert_array_equal(before[:-4], after[:-4])
        assert not np.allclose(before[-4:], after[-4:])


@pytest.mark.parametrize("name", SMALL)
def test_each_weights_gradient_matches_finite_differences_of_the_equations(name):
    policy, rng = SMALL[name], np.random.default_rng(0)
    indices, weights = rng.integers(-1, SIZE, (TIME, 1, 2), np.int32), rng.normal(size=(TIME, 4))
    shapes = jax.eval_shape(lambda: policy.init(jax.random.key(0), envs.OneHot(indices[0], SIZE), SPACE))
    params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape), shapes["params"])

    def ours(params):
        output = policy.unroll(
            {"params": params}, None, envs.OneHot(indices, SIZE), np.zeros((TIME, 1), bool), SPACE
        )
        return jnp.vdot(output.distribution.logits, weights)

    def expected():
        return np.vdot(logits(name, params, (indices[:, 0, :, None] == np.arange(SIZE)).sum(1)), weights)

    gradients = jax.tree.leaves(jax.jit(jax.grad(ours))(params))
    for leaf, gradient in zip(jax.tree.leaves(params), gradients, strict=True):
        direction, before = rng.normal(size=leaf.shape), expected()
        leaf += 1e-8 * direction
        assert np.vdot(gradient, direction) == pytest.approx((expected() - before) / 1e-8, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("recurrence", [relu_recurrence, gated_recurrence])
def test_a_recurrences_own_derivative_matches_finite_differences(recurrence):
    rng, restarts = np.random.default_rng(0), np.eye(4, 2, -1, bool)
    last = (3, 3) if recurrence is relu_recurrence else (4, 2, 3)
    arguments = tuple(rng.normal(size=shape) for shape in ((2, 3), (4, 2, 3), last))
    with jax.enable_x64():
        check_grads(jax.jit(lambda *x: recurrence(*x, restarts)), arguments, 1, ["rev"], eps=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [Corridor(), "gymnax/Pendulum-v1", "two-step", envs.Chaser(length=6, sparse=True)]
)
@pytest.mark.parametrize("name", SMALL)
def test_the_first_ratio_is_one_in_any_environment_across_windows_and_episode_ends(name, env):
    ppo = small_ppo(env, network=SMALL[name], sequence_length=8, epochs=1, minibatches=1)
    _, metrics = jax.jit(scst.train_fn(ppo.replace(learning_rate=0.0), 128, evaluations=2))(jax.random.key(0))
    assert jnp.abs(metrics["approx_kl"]).max() < 1e-7
    assert (metrics["gradient_norm"] > 0).all()


def test_heads_must_divide_the_width():
    with pytest.raises(ConfigError, match="multiple of heads"):
        validate(agents.TransformerPolicy(30))
