import dreamer_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Corridor, Slide, assert_identical, small_dreamer, small_ppo

import scst_jax as scst
from scst_jax import agents, envs
from scst_jax.agents.dreamer.learner import Row, Stored
from scst_jax.agents.dreamer.losses import Arrival, Slow
from scst_jax.agents.dreamer.senses import Senses
from scst_jax.agents.dreamer.windows import Windows
from scst_jax.agents.replay import Replay
from scst_jax.envs.batch import nbytes
from scst_jax.envs.config import ConfigError

pytestmark = pytest.mark.unoptimized

WORLD = {"encoder", "core", "posterior"}


class Screen(envs.Env):
    side: int = 64
    action_space = envs.Discrete(17)

    def reset(self, key):
        return 0, jnp.zeros((self.side, self.side, 3), jnp.uint8)

    def step(self, key, state, action):
        return *self.reset(key), 0.0, False, False


def test_size12m_has_the_published_size_and_a_compact_replay():
    state = jax.eval_shape(agents.DreamerV3(Screen(), network="size12m").init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(state.params)) == 10_498_259
    assert state.replay.shape == (1_000_000, 1)
    assert nbytes(state.replay) < 18e9


@pytest.mark.slow
@pytest.mark.cpu
def test_an_update_touches_only_its_own_rows_of_the_replay():
    learner = small_dreamer(Corridor(), buffer_size=1_000_003)
    state = jax.eval_shape(learner.init, jax.random.key(0))
    program = jax.jit(learner.update, donate_argnums=0).lower(state, np.int32(0)).compile()
    assert program.memory_analysis().temp_size_in_bytes < nbytes(state.replay.rows.latent) / 10


def fixed_case(env):
    """Weights far from their start, and windows that cross episodes."""
    learner, rng = (
        small_dreamer(env, batch_length=5).replace(**{"network.depth": 4}),
        np.random.default_rng(0),
    )
    shape = (6, 3)
    seen = {
        "image": rng.integers(0, 256, (*shape, 16, 32, 3), np.uint8),
        "vector": np.float32(rng.normal(0, 3, (*shape, 4))),
    }
    senses = Senses.of(jax.tree.map(lambda x: x[0, :1], seen))
    shapes = jax.eval_shape(lambda key: learner.network.init(key, senses, learner.space), jax.random.key(0))

    def random(shapes):
        params = jax.tree.map(
            lambda x: np.float32(rng.normal(0, 1 if x.size < 200 else 0.3, x.shape)), shapes
        )
        for head in ("reward", "critic"):  # Without this the outer bins would make every value huge.
            params[head]["output"]["bias"] -= np.float32(np.linspace(-8, 7, 255) ** 2)
        return params

    last = np.zeros(shape, bool)
    last[2, 0] = last[3, 1] = True
    arrival = Arrival(
        seen, {}, np.float32(rng.normal(0, 2, shape)), np.roll(last, 1, 0), last, last & (np.arange(3) == 0)
    )
    action = (
        rng.integers(0, 2, shape) if isinstance(env, Corridor) else np.float32(rng.normal(size=(*shape, 2)))
    )
    latent = Stored(
        rng.normal(size=(*shape, 8)).astype(jnp.bfloat16).view(np.uint16),
        rng.integers(0, 3, (*shape, 2), np.uint8),
    )
    return (
        learner,
        random(shapes),
        Slow(random(shapes)["critic"], np.float32([-1, 2])),
        Row(arrival, action, latent),
    )


@pytest.mark.parametrize("env", [Corridor(), Slide()], ids=["discrete", "continuous"])
def test_each_loss_equals_a_numpy_reference(env):
    learner, params, slow, rows = fixed_case(env)
    key = jax.random.key(1)
    losses, (_, percentiles, _) = jax.jit(learner.losses)(params, slow, rows, key)
    draws = learner.objective.draw(learner.network, learner.space, key, (5, 3))
    params, slow, draws = jax.tree.map(np.float64, (params, slow, draws))
    expected, expected_percentiles = reference.losses(params, slow, rows, draws, 3, isinstance(env, Corridor))
    assert losses.keys() == expected.keys()
    assert expected["dynamics"].max() > 1
    assert isinstance(env, Slide) or expected["dynamics"].min() == 1  # The free nat counts somewhere.
    np.testing.assert_allclose(percentiles, expected_percentiles, rtol=1e-4)
    for name in expected:
        np.testing.assert_allclose(losses[name], expected[name].ravel(), rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_each_loss_reaches_only_its_own_parameters():
    learner, params, slow, rows = fixed_case(Slide())

    @jax.jit
    def gradient(weights):
        def objective(params):
            losses = learner.losses(params, slow, jax.device_put(rows), jax.random.key(1))[0]
            return sum(weights[name] * term.mean() for name, term in losses.items())

        return jax.grad(objective)(params)

    reached = {
        "reconstruction": WORLD | {"decoder"},
        "reward": WORLD | {"reward"},
        "continuation": WORLD | {"continuation"},
        "dynamics": WORLD | {"prior"},  # Through h, which earlier posteriors shaped.
        "representation": WORLD,
        "actor": {"actor"},
        "critic": {"critic"},
        "replay_critic": WORLD | {"critic"},
    }
    for name, parts in reached.items():
        found = gradient({each: np.float32(each == name) for each in reached})
        assert {part for part, tree in found.items() if any(map(np.any, jax.tree.leaves(tree)))} == parts, (
            name
        )


@pytest.mark.slow
def test_the_slow_critic_is_a_fixed_target():
    learner, params, slow, rows = fixed_case(Slide())
    latents = jax.jit(lambda rows: learner.losses(params, slow, rows, jax.random.key(1))[1][0])(rows)
    logits = learner.network.value(params["critic"], latents)

    def loss(latents, logits):
        return learner.objective._critic(learner.network, slow, latents, logits, jnp.zeros(len(logits))).sum()

    by_latents, by_logits = jax.jit(jax.grad(loss, (0, 1)))(latents, logits)
    assert by_logits.any()
    assert not any(map(np.any, jax.tree.leaves(by_latents)))


@pytest.mark.slow
def test_each_divergence_holds_its_target_still():
    """One step from a stored state, so that the posterior's weights can act only as the target."""
    learner, params, _, rows = fixed_case(Slide())
    learner, rows = learner.replace(**{"objective.free_nats": 0}), jax.tree.map(lambda x: x[:2], rows)
    steps = jax.tree.map(lambda x: x[1:], rows.arrival)
    start = jax.tree.map(lambda x: jnp.asarray(x[0]), rows.latent).restored(learner.network)
    draws = learner.objective.draw(learner.network, learner.space, jax.random.key(1), (1, 3))

    def divergences(params):
        losses = learner.objective.world(learner.network, params, 0.9, start, rows.action[:1], steps, draws)[
            0
        ]
        return jnp.stack([losses["dynamics"].sum(), losses["representation"].sum()])

    found = jax.jit(jax.jacrev(divergences))(params)
    moved = {part: found[part]["output"]["kernel"].any((1, 2)).tolist() for part in ("prior", "posterior")}
    assert moved == {"prior": [True, False], "posterior": [False, True]}


@pytest.mark.slow
def test_a_gradient_step_refreshes_its_rows_the_slow_critic_and_the_queue():
    learner = small_dreamer(Slide(), batch_size=1, warmup_updates=0)
    state = jax.jit(learner.init)(jax.random.key(0))
    rows = jax.jit(lambda state: jax.lax.scan(learner._explore, state, jnp.arange(16))[1])(state)
    marked = rows.latent._replace(z=jnp.full_like(rows.latent.z, 9))
    state = state._replace(replay=Replay(rows._replace(latent=marked)), served=jnp.int32(1))
    (model, stored, served), _ = jax.jit(learner.learn)(state, state.params, 15, 0)
    assert np.flatnonzero(stored.z[:, 0, 0] != 9).tolist() == [
        5,
        6,
        7,
    ]  # The second window, less its context.
    assert served == 2
    slow, before, after = (
        each["output"]["bias"] for each in (model.slow.critic, state.params["critic"], model.params["critic"])
    )
    assert np.any(after != before)
    np.testing.assert_allclose(slow, 0.98 * before + 0.02 * after, atol=1e-7)


@pytest.mark.slow
def test_each_forecast_follows_from_the_actions_before_it():
    learner, params, _, rows = fixed_case(Slide())
    seen, actions = jax.tree.map(lambda x: x[:2], rows.arrival.observation), np.clip(rows.action[:5], -1, 1)
    forecast = jax.jit(lambda actions: learner.forecast(params, seen, actions, jax.random.key(0)).vector)
    for step in range(5):
        changed = forecast(actions * np.where(np.arange(5) == step, -1, 1)[:, None, None]) != forecast(
            actions
        )
        assert changed.any((1, 2)).tolist() == [step <= 1 + ahead for ahead in range(4)]
    with pytest.raises(ConfigError, match="each of 2 observations needs one"):
        learner.forecast(params, seen, actions[:1], jax.random.key(0))


@pytest.mark.slow
def test_bfloat16_gives_nearly_the_same_world_losses():
    learner, _, _, rows = fixed_case(Slide())
    senses = Senses.of(jax.tree.map(lambda x: x[0, :1], rows.arrival.observation))
    params = jax.jit(lambda key: learner.network.init(key, senses, learner.space))(jax.random.key(0))
    slow = Slow(params["critic"], np.float32([0, 0]))
    wide, narrow = (
        jax.jit(learner.replace(**{"network.dtype": dtype}).losses)(params, slow, rows, jax.random.key(1))[0]
        for dtype in ("float32", "bfloat16")
    )
    for name in ("reconstruction", "continuation", "dynamics"):
        assert narrow[name].dtype == np.float32
        np.testing.assert_allclose(narrow[name].mean(), wide[name].mean(), rtol=0.05)
    assert np.any(narrow["reconstruction"] != wide["reconstruction"])


def test_the_optimiser_is_laprop_after_adaptive_clipping():
    optimizer, rng = small_dreamer()._optimizer, np.random.default_rng(0)
    param = np.float32([3, 4])
    state, square, momentum = optimizer.init(param), 0, 0
    for step, size in enumerate([0.1, 30, 1, 0.01], 1):
        gradient = np.float32(size * rng.normal(size=2))
        update, state = optimizer.update(gradient, state, param)
        gradient = gradient * min(1, 0.3 * 5 / np.linalg.norm(gradient))
        square = 0.999 * square + 0.001 * gradient**2
        momentum = 0.9 * momentum + 0.1 * gradient / np.sqrt(square / (1 - 0.999**step))
        np.testing.assert_allclose(
            update, -1e-2 * min(1, (step - 1) / 2) * momentum / (1 - 0.9**step), rtol=1e-4
        )


def test_a_gradient_clip_of_zero_sets_no_limit():
    optimizer, param = small_dreamer(gradient_clip=0, warmup_updates=0)._optimizer, np.float32([3, 4])
    np.testing.assert_allclose(
        optimizer.update(np.float32([0, 9]), optimizer.init(param), param)[0], [0, -0.01], 1e-4
    )


@pytest.mark.parametrize(("envs", "ratio", "first"), [(1, 512, 1_087), (4, 128, 319), (16, 96, 127)])
def test_updates_follow_the_train_ratio(envs, ratio, first):
    counts = agents.DreamerV3(Corridor(), num_envs=envs, train_ratio=ratio).gradient_steps(
        np.arange(first + 64)
    )
    assert np.flatnonzero(counts)[0] == first
    assert counts.sum() * 1024 == 64 * envs * ratio


@pytest.mark.parametrize(("written", "served"), [(9, 0), (9, 3), (9, 4), (23, 8), (41, 0)])
def test_each_tiers_expected_fitting_mass_is_appendix_rs(written, served):
    """Every start that the sampler can draw is enumerated, in a ring that may have wrapped."""
    capacity, count, length, size = 12, 2, 4, 5
    tiers = np.random.default_rng(1).choice([0, 1, 3], (written, count), p=[0.7, 0.2, 0.1])
    ring, oldest = np.zeros((capacity, count), np.int32), max(0, written - capacity)
    ring[np.arange(oldest, written) % capacity] = tiers[oldest:]
    queue = [(row, env) for row in range(0, written - length + 1, length) for env in range(count)][served:]
    queue = [each for each in queue if each[0] >= oldest][:size]
    anywhere = [(row, env) for row in range(oldest, written - length + 1) for env in range(count)]
    chances = [1 / size] * len(queue) + [(1 - len(queue) / size) / len(anywhere)] * len(anywhere)
    labels = np.concatenate([tiers[row + 1 : row + length, env] for row, env in queue + anywhere])
    chances = np.repeat(chances, length - 1) / (length - 1)
    labels, chances = labels[chances > 0], chances[chances > 0]

    windows = Windows.following(Replay(ring), written, served, length, size)
    drawn = [(row, env) for row, env in np.transpose(divmod(windows.draw(jax.random.key(0)), count)).tolist()]
    assert drawn[: len(queue)] == [(row % capacity, env) for row, env in queue]

    def shares(_, groups):
        return windows.shares(jnp.ravel(ring), groups)

    batch = agents.Batch(None, None, labels, {"tier": labels}, None, None, shares)
    terms = dict.fromkeys([*agents.ProtectedFitting().terms, "actor", "critic", "replay_critic"], chances)
    weighted = agents.ProtectedFitting().losses(terms, batch, ())
    mu = np.bincount(labels, chances)
    for name, term in weighted.items():
        expected = (
            mu
            if name.endswith(("actor", "critic"))
            else np.where(mu > 0, 0.75 * mu + 0.25 / (mu > 0).sum(), 0)
        )
        np.testing.assert_allclose(np.bincount(labels, term), expected, rtol=1e-5, err_msg=name)


def test_replay_holds_each_episodes_first_and_last_observations():
    learner = small_dreamer(Corridor(limit=3, length=2), buffer_size=200)
    state = jax.jit(learner.init)(jax.random.key(0))
    rows = jax.jit(lambda state: jax.lax.scan(learner._explore, state, jnp.arange(200))[1])(state)
    arrival, action = jax.tree.map(lambda x: np.array(x[:, 0]), (rows.arrival, rows.action))
    time, place, later = (
        np.round(10 * arrival.observation["clock"][:, 0]),
        arrival.info["place"],
        ~arrival.first[1:],
    )
    np.testing.assert_array_equal(arrival.first, [True, *arrival.last[:-1]])
    np.testing.assert_array_equal(time[1:], np.where(later, time[:-1] + 1, 0))
    np.testing.assert_allclose(np.diff(place)[later], 2 * action[:-1][later] - 1, atol=1e-6)
    np.testing.assert_array_equal(arrival.terminal, place >= 2)
    np.testing.assert_array_equal(arrival.last, arrival.terminal | (time == 3))
    np.testing.assert_allclose(arrival.reward, arrival.terminal - 0.1 * ~arrival.first, atol=1e-6)
    assert 0 < arrival.terminal.sum() < arrival.last.sum()


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (lambda: agents.DreamerV3(Screen(side=63)), "sides that 16 divides"),
        (lambda: agents.DreamerV3(Screen(), network="size12"), "Did you mean 'size12m'"),
        (lambda: agents.DreamerV3("two-step"), "needs discrete or bounded actions"),
        (lambda: small_dreamer(Slide(), interventions=[agents.PhaseReplay()]), "ProtectedFitting reweights"),
        (lambda: small_ppo(interventions=[agents.ProtectedFitting("place")]), "applies to DreamerV3"),
    ],
)
def test_bad_input_is_named(learner, message):
    with pytest.raises(ConfigError, match=message):
        scst.train(learner(), steps=10)


@pytest.mark.slow
@pytest.mark.cpu
def test_protection_with_no_mixing_equals_uniform_fitting_bit_for_bit():
    options = {"steps": 30, "evaluations": 1, "progress": False}
    uniform = scst.train(small_dreamer(Slide()), **options).sel(seed=0).state
    protected = small_dreamer(Slide(), interventions=[agents.ProtectedFitting("phase")])
    swept = scst.train(protected, sweep={"interventions.0.mixing": [0.0, 0.25]}, **options).sel(seed=0).state
    assert_identical(jax.tree.map(lambda x: x[0], swept.model), uniform.model)
    assert not jax.tree.all(jax.tree.map(lambda x: np.array_equal(*x), swept.params))
