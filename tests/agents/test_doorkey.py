import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import scst_jax as scst
from scst_jax import agents, envs
from scst_jax.agents.doorkey import alignment, panel, patches
from scst_jax.envs.config import ConfigError, override, validate
from scst_jax.envs.doorkey_rules import LOCKED, Board

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 11, (64, 5, 5, 3), np.uint8)
SMALL = override(
    agents.doorkey_ppo(5, rank=3),
    {"network.channels": (4, 6), "network.width": 12, "network.hidden": (8, 5), "rollout_steps": 4},
)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def zeros(shapes):
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


@pytest.fixture(scope="module")
def state():
    """With weights large enough for the policy to be far from uniform."""
    state = zeros(jax.eval_shape(SMALL.init, KEY))
    params = jax.tree.map(lambda x: RNG.normal(0, x.size**-0.35, x.shape).astype("f"), state.params)
    basis = np.linalg.qr(RNG.normal(size=(12, 12)))[0].astype("f")
    return state._replace(params=params, constants={"constants": {"projector": {"basis": basis}}})


def layers_in_numpy(params, basis, images, prefix="", head="actor"):
    """Appendix P.1's network, position by position."""

    def affine(layer, x):
        return x @ layer["kernel"].reshape(x.shape[-1], -1) + layer["bias"]

    x, encoder = np.asarray(images, float), params[f"{prefix}encoder"]
    for name in ("conv_0", "conv_1"):
        side = range(x.shape[1] - 1)
        windows = [[x[:, i : i + 2, j : j + 2].reshape(len(x), -1) for j in side] for i in side]
        x = np.maximum(affine(encoder[name], np.moveaxis(windows, 2, 0)), 0)
    features = np.tanh(affine(encoder["linear"], np.moveaxis(x, 3, 1).reshape(len(x), -1)))
    code = features if basis is None else 2 * features @ basis[:3].T @ basis[:3]
    preactivation = affine(params[head]["linear_1"], np.tanh(affine(params[head]["linear_0"], code)))
    return code, preactivation, affine(params[head]["output"], np.tanh(preactivation))


def actor_in_numpy(state, images, params=None):
    return layers_in_numpy(
        params or state.params, np.asarray(state.constants["constants"]["projector"]["basis"]), images
    )


@pytest.mark.parametrize(("size", "rank", "count"), [(5, 16, 112_232), (8, 4, 456_296), (8, 128, 456_296)])
def test_parameter_counts_are_the_papers(size, rank, count):
    params = jax.eval_shape(agents.doorkey_ppo(size, rank).init, KEY).params
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


def test_the_network_is_the_papers(state):
    _, (distribution, value) = jax.jit(SMALL.policy)(state, IMAGES)
    critic = layers_in_numpy(state.params, None, IMAGES, "critic_", "critic")
    np.testing.assert_allclose(distribution.logits, actor_in_numpy(state, IMAGES)[-1], atol=1e-5)
    np.testing.assert_allclose(value, critic[-1][:, 0], atol=1e-5)


def test_pfo_is_the_mean_squared_move_of_the_last_preactivation_since_the_rollout(state):
    drift = optax.stateless(lambda _, params: optax.tree.full_like(params, 0.01))
    ppo = SMALL.replace(interventions=[agents.PFO(3.0)], epochs=3, minibatches=1, optimizer=drift)
    state = state._replace(slots=((),), optimizer=drift.init(state.params))
    trajectory = zeros(jax.eval_shape(ppo.collect, state, 0)[1])._replace(
        observation=IMAGES.reshape(4, 16, 5, 5, 3)
    )
    _, metrics = jax.jit(ppo.learn)(state, trajectory, 0)
    moved = (jax.tree.map(lambda x, by=by: x + by, state.params) for by in (0, 0.01, 0.02))
    steps = np.array([actor_in_numpy(state, IMAGES, params)[1] for params in moved])
    assert metrics["pfo_loss"] == pytest.approx(3 * np.mean((steps - steps[0]) ** 2), rel=1e-3)


def test_the_probes_follow_their_definitions(state):
    probes = jax.jit(agents.doorkey_probes)(SMALL, state)
    _, images = jax.jit(panel)(SMALL.env)
    code, preactivation, logits = (
        each.reshape(2, 2, 2, -1) for each in actor_in_numpy(state, images.reshape(8, 5, 5, 3))
    )
    probs = scipy.special.softmax(logits, axis=-1)
    optimal = np.stack([probs[:, 0, :, 2], probs[:, 1, :, 5]], axis=1)
    # A turn, or closing the door, must be undone. Any other wrong action wastes one step.
    excess = np.array([[2, 2, 0, 1, 1, 2, 1], [2, 2, 1, 1, 1, 0, 1]])[:, None]
    patched = SMALL.network.decide(state.params, code.mean(2)).probs
    expected = {
        "optimal_probability": optimal.mean(),
        "greedy_correct": (optimal == probs.max(-1)).mean(),
        "excess_steps": (probs * excess).sum(-1).mean(),
        "oracle_regret": 0.9 / 250 * (probs * excess).sum(-1).mean(),
        "key_sensitivity": np.abs(optimal[..., 0] - optimal[..., 1]).mean(),
        "code_alignment": alignment(code),
        "hidden_alignment": alignment(np.tanh(preactivation)),
        "patch_full": (patched[:, 0, 2] + patched[:, 1, 5]).mean() / 2 - optimal.mean(),
    }
    for name, value in expected.items():
        assert probes[name] == pytest.approx(float(value), rel=2e-3, abs=3e-7), name


def test_alignment_and_patches_on_a_code_with_known_directions():
    # The door moves the code along x. The key moves it by (3, 4) when open, and by (3, 0) when closed.
    code = jnp.array([[[[0.0, -2], [3, 2]], [[10, 0], [13, 0]]]])
    assert alignment(code) == pytest.approx((9 / 25 + 1) / 2)
    edited = patches(code)
    np.testing.assert_allclose(edited["parallel"][0], [[[1.5, -2], [1.5, 2]], [[11.5, 0], [11.5, 0]]])
    np.testing.assert_allclose(edited["orthogonal"][0], [[[0, 0], [3, 0]], [[10, 0], [13, 0]]])
    np.testing.assert_allclose(edited["full"][0], [[[1.5, 0], [1.5, 0]], [[11.5, 0], [11.5, 0]]])


@pytest.mark.parametrize(
    ("allowed", "expected"), [(range(7), [1, 1, 1]), ([0, 1, 2, 3, 6], [1, 0, 0]), ([0, 1, 2], [0, 0, 0])]
)
def test_outcomes_count_the_milestones_that_an_agent_passes(allowed, expected):
    class Scripted(agents.Agent):
        """Its state is the actions that it takes."""

        def act(self, state, carry, observation, noise, actions="sample"):
            return carry + 1, state[carry]

        def initial_carry(self):
            return jnp.int32(0)

    class OneBoard(envs.DoorKey):
        def reset(self, key):
            return self.start(Board(2, 1, LOCKED, 1, 2, 1, 1, 1))

    script = jnp.array([action if action in allowed else 6 for action in (3, 0, 5, 2, 2, 1, 2, 2, 6)])
    outcomes = jax.jit(agents.doorkey_outcomes, static_argnums=3)(Scripted(OneBoard(5)), script, KEY, 3)
    assert [outcomes[name] for name in ("pickup", "opening", "success")] == expected
    assert outcomes["return"] == pytest.approx(expected[-1] * (1 - 0.9 * 8 / 250))


@pytest.mark.parametrize(
    ("ppo", "message"),
    [
        (agents.doorkey_ppo(rank=129), "rank is 129, but must be from 1 to the width, 128"),
        (agents.doorkey_ppo(size=7), "size is 7, but must be one of 5, 6, 8"),
        (agents.PPO(envs.TwoStep(), agents.CNNPolicy()), "needs discrete actions"),
    ],
)
def test_bad_settings_are_named(ppo, message):
    with pytest.raises(ConfigError, match=message):
        validate(ppo)


@pytest.mark.slow
def test_ppo_learns_the_small_grid():
    run = scst.train(agents.doorkey_ppo(5), seeds=2, steps=163_840, progress=False)
    assert (run.metrics["eval_return"].max("step") > 0.9).all()
