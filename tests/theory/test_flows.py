import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from scst_jax import theory
from scst_jax.theory import Interventions

LAWS = theory.three_feature_task().laws
TIMES = np.linspace(0, 4, 5)
TABLE = np.array([[0, 1, 1], [1, 0, 1], [1, 1, 0], [0.6, 0.6, 0.6]])


def integrate(field, start):
    return solve_ivp(field, TIMES[[0, -1]], start, t_eval=TIMES, rtol=1e-11, atol=1e-12, method="DOP853").y


def final_p(delta, s, interventions, response=theory.three_feature_response, **options):
    rewards, start = jnp.stack([0 * delta, delta]), jnp.stack([1 - s, s])
    return theory.exact_flow(response, rewards, start, TIMES, interventions, **options).policy[-1, 1]


@pytest.mark.parametrize(("actor", "power"), [("replicator", 1), ("logit", 2)])
def test_exact_flow_with_every_intervention_matches_scipy(actor, power, dtype):
    def field(_, s):
        p = 0.1 + 0.8 * s
        gap = 0.3 - theory.order_parameter(0.8 * p + 0.2 * 0.3, 0.4) + 0.1 * np.log((1 - p) / p)
        return 0.8 * (s * (1 - s)) ** power * gap

    interventions = Interventions(0.1, 0.1, 0.4, 0.2, [0.7, 0.3])
    rewards, start = np.array([[0, 0.3], [0.52, 0.48]], dtype)
    path = theory.exact_flow(theory.three_feature_response, rewards, start, TIMES, interventions, actor=actor)
    assert path.policy.dtype == path.returns.dtype == dtype
    expected = 0.1 + 0.8 * integrate(field, [0.48])[0]
    np.testing.assert_allclose(path.policy[:, 1], expected, atol=1e-4 if dtype == np.float32 else 1e-7)


def test_theorem_1_basins_and_fixed_endpoints():
    boundary = float(theory.separator(0.5))
    starts = jnp.array([0, boundary - 1e-4, boundary + 1e-4, 1])

    def end(s):
        return theory.exact_flow(
            theory.three_feature_response, [0, 0.5], jnp.stack([1 - s, s]), [0, 60]
        ).policy[-1, 1]

    np.testing.assert_allclose(jax.vmap(end)(starts), [0, 0, 1, 1], atol=1e-8)


def test_proposition_24_basins_of_a_smooth_envelope():
    """With losses (z + 1)^2 and (z - 1)^2 the envelope's slope is 4 - 8p, so delta = 1 divides at 3/8."""

    def response(weights, _):
        z = weights[1] - weights[0]
        return jnp.stack([(z + 1) ** 2, (z - 1) ** 2])

    ends = [theory.exact_flow(response, [0, 1], [1 - p, p], [0, 20]).policy[-1, 1] for p in (0.374, 0.376)]
    np.testing.assert_allclose(ends, [0, 1], atol=1e-8)


def test_a_pulse_of_replay_matches_its_exact_solution():
    """On the plateau the logit falls at 1 - delta. Under full replay it rises at delta."""

    def pulse(time):
        return Interventions(replay_fraction=jnp.where((time >= 2.5) & (time < 2.51), 1.0, 0.0))

    p = final_p(0.5, 0.2, pulse, jumps=[2.5, 2.51])
    assert np.log(p / (1 - p)) == pytest.approx(np.log(0.25) - 0.5 * 3.99 + 0.5 * 0.01, abs=1e-8)


@jax.jit
@jax.value_and_grad
def summed_ends(x, shifts, floors, stiffness):
    """x holds what the lanes share: delta, the start, a fading entropy bonus and a penalty."""

    def end(shift, floor, stiffness):
        def schedule(time):
            return Interventions(floor, x[2] * jnp.exp(-time) + stiffness, x[3])

        return final_p(x[0], x[1] + shift, schedule, max_steps=256)

    return jnp.nansum(jax.vmap(end)(shifts, floors, stiffness))


SHARED = np.array([0.3, 0.46, 0.2, 1.5])
ALIKE = np.zeros(4), np.full(4, 0.1), np.zeros(4)


def test_gradients_through_a_schedule_match_finite_differences(slope):
    expected = [slope(lambda h, e=e: summed_ends(SHARED + h * e, *ALIKE)[0], 0, 1e-3) for e in np.eye(4)]
    np.testing.assert_allclose(summed_ends(SHARED, *ALIKE)[1], expected, atol=4e-6)


def test_failed_lanes_leave_the_others_and_a_shared_gradient_intact():
    """One lane starts at NaN, one has a negative floor, and one is so stiff that it runs out of steps."""
    lanes = np.array([[0, np.nan, 0, 0], [0.1, 0.1, -1, 0.1], [0, 0, 0, 1e4]])
    for mixed, alike in zip(summed_ends(SHARED, *lanes), summed_ends(SHARED, *ALIKE), strict=True):
        np.testing.assert_allclose(4 * mixed, alike)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_refitting_any_law_matches_the_closed_form(transform):
    solve, interventions = transform(final_p), Interventions(overlap_penalty=1.5)
    numerical = solve(0.3, 0.33, interventions, theory.code_response(LAWS, 2, starts=2))
    np.testing.assert_allclose(numerical, solve(0.3, 0.33, interventions), atol=1e-7)


def test_theorem_22_ascent_with_three_actions():
    rewards, times = np.array([0, 0.1, 0.2]), np.linspace(0, 10, 2001)
    path = theory.exact_flow(theory.table_response(TABLE), rewards, [0.36, 0.33, 0.31], times)
    adapted = np.max(np.asarray(path.policy) @ (rewards - TABLE).T, axis=1)
    rate = jax.vmap(theory.ascent_rate, (None, None, 0))(TABLE, rewards, path.policy)
    assert len(np.unique(path.returns, axis=0)) > 1  # the optimiser switches on the way
    assert (np.diff(adapted) > 0).all()
    assert np.median(np.abs(np.gradient(adapted, times) - rate)) < 1e-6
    assert adapted[-1] - adapted[0] == pytest.approx(np.trapezoid(rate, times), abs=1e-3)


def test_theorem_6_invaders_die_out_at_the_margin_less_the_value_error():
    rewards, value_errors, start = (
        np.array([0, 0.1, 0.2]),
        np.array([0, 0.3, 0.3]),
        np.array([0.9, 0.05, 0.05]),
    )
    times = np.linspace(0, 10, 2001)
    path = theory.exact_flow(theory.table_response(TABLE), rewards + value_errors, start, times)
    slowest = np.log(path.policy[:, 1:] / path.policy[:, :1]).max(axis=1)
    rate = theory.invasion_margins(TABLE, rewards)[0] - 0.3
    np.testing.assert_allclose(slowest, np.log(0.05 / 0.9) - rate * times, atol=1e-7)


def test_corollary_7_bounds_the_odds():
    losses, rewards = np.array([[0, 2], [2, 0], [0.1, 0.1]]), [1, 0]
    path = theory.exact_flow(
        theory.table_response(losses), rewards, [0.02, 0.98], TIMES, Interventions(replay_fraction=0.4)
    )
    np.testing.assert_allclose(path.returns[0], [0.9, -0.1])
    odds = path.policy[:, 1] / path.policy[:, 0]
    assert (odds[1:] < 49 * np.exp(-theory.replay_margin(losses, rewards, 0.2) * TIMES[1:])).all()


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.slow), np.float64])
def test_equation_25_matches_scipy_in_angles_and_in_codes(dtype):
    # A common rotation is free, so the gradient flow of a code is preconditioned in the relative angles.
    metric = np.array([[2.0, 1], [1, 2]])

    def field(_, state):
        first, second, s = state
        p = 0.05 + 0.9 * s
        shared = p * np.sin(2 * (first - second))
        descent = [shared + np.sin(2 * first), -shared + (1 - p) * np.sin(2 * second)]
        gap = 0.3 - np.cos(first - second) ** 2 + np.cos(second) ** 2
        return [*(2 * metric @ descent), 0.9 * s * (1 - s) * gap]

    expected = integrate(field, [1.0, 2.5, 0.4])
    rewards, start, angles = np.array([[0, 0.3], [0.6, 0.4], [1, 2.5]], dtype)
    code = np.stack([np.cos([*angles, 0]), np.sin([*angles, 0])]).astype(dtype)
    in_angles = theory.angle_model()._replace(preconditioner=lambda policy, params: metric)
    for model, params in [(in_angles, angles), (theory.tied_model(LAWS), code)]:
        path = theory.finite_rate_flow(model, rewards, params, start, TIMES, Interventions(0.05), rate=2)
        np.testing.assert_allclose(
            path.policy[:, 1], 0.05 + 0.9 * expected[2], atol=1e-4 if dtype == np.float32 else 1e-8
        )


@pytest.mark.parametrize("by_gradient", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_envelope_can_fall_at_a_finite_rate(by_gradient):
    """The last example of Appendix G.2."""
    model = theory.Model(lambda theta: jnp.stack([(theta - 1) ** 2, (theta + 1) ** 2]))

    def adapted_return(time):
        p = theory.finite_rate_flow(model, [0, 0], -0.5, [0.75, 0.25], jnp.stack([0, time])).policy[-1, 0]
        return -4 * p * (1 - p)

    slope = jax.grad(adapted_return)(1e-7) if by_gradient else (adapted_return(1e-7) + 3 / 4) / 1e-7
    assert slope == pytest.approx(-3 / 4, abs=1e-5)


@pytest.mark.parametrize("rate", [0.1, 1, 30])
def test_proposition_15(rate, dtype):
    def classify(s):
        angles = theory.three_feature_frame(dtype(0.1 + 0.8 * s)).angles
        rewards, state = np.array([[0, 0.5], [1 - s, s]], dtype)
        return theory.linearise(theory.angle_model(), rewards, angles, state, Interventions(0.1), rate=rate)

    low, middle, high = (classify(s) for s in (0, float(theory.separator(0.5, 0.1)), 1))
    assert [tuple(point[1:]) for point in (low, middle, high)] == [
        (3, 0, 0, True),
        (2, 1, 0, True),
        (3, 0, 0, True),
    ]
    expected = np.sort([*np.linalg.eigvalsh(-2 * rate * np.array([[0.9, 0.1], [0.1, 0.8]])), 0.8 * (0.5 - 1)])
    np.testing.assert_allclose(low.eigenvalues, expected, rtol=1e-4)
    assert not classify(0.2).at_rest


def test_proposition_25_with_three_actions():
    angles = 2 * np.pi * np.arange(3) / 3
    centres = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    model = theory.Model(lambda z: jnp.sum((z - centres) ** 2, axis=1))
    vertex = theory.linearise(model, np.zeros(3), centres[0], [1, 0, 0])
    np.testing.assert_allclose(vertex.eigenvalues, [-3, -3, -2, -2])
    assert tuple(theory.linearise(model, np.zeros(3), np.zeros(2), np.ones(3) / 3)[1:]) == (2, 2, 0, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": [0.5, 0.6]}, "start must sum to 1"),
        ({"times": [1, 0]}, "increasing"),
        ({"actor": "ppo"}, "actor must be"),
        ({"interventions": Interventions(floor=0.5)}, r"floor must be in \[0, 1/2\)"),
        ({"response": theory.table_response(TABLE)}, "must have shape"),
        ({"base_rewards": [0, 0, 0], "start": [1, 0, 0]}, "one per base reward"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {
        "response": theory.three_feature_response,
        "base_rewards": [0, 1],
        "start": [0.5, 0.5],
        "times": TIMES,
    }
    with pytest.raises(ValueError, match=message):
        theory.exact_flow(**arguments | change)


def test_a_penalty_is_not_ignored_by_a_model_without_overlaps():
    point = theory.Model(theory.angle_model().losses), [0, 0.3], [1.0, 2.0], [0.5, 0.5], [0, 1]
    with pytest.raises(ValueError, match="overlap_penalty must be 0 unless the Model has an overlap"):
        theory.finite_rate_flow(*point, theory.Interventions(overlap_penalty=1.0))
    assert not theory.finite_rate_flow(*point, lambda time: theory.Interventions(overlap_penalty=time)).solved
