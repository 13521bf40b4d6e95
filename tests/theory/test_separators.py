import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scst_jax import theory
from scst_jax.theory.closed_forms import CentralPhase

# delta, floor, entropy, overlap_penalty, replay_fraction, replay_reference
COMBINED = np.array([0.2, 0.05, 0.1, 0.3, 0.2, 0.4])


def gap(s, delta, floor=0, entropy=0, penalty=0, fraction=0, reference=0.5, log=np.log):
    """The actor's drive, from the formula printed in the proof of Proposition 18."""
    p = floor + (1 - 2 * floor) * s
    r = (1 - fraction) * p + fraction * reference
    b, width, product = 1 + penalty, 1 + 2 * penalty, (r + penalty) * (1 - r + penalty)
    central = (1 - 2 * r) / 4 * (b * width**2 / (product**2 + 1e-200) - 1 / b)
    return delta - np.clip(central, -1, 1) + entropy * log((1 - p) / p)


def scan(*setting, points=20_001):
    """Each sign change on a grid: its bracket, and whether the gap falls there."""
    s = np.linspace(1e-15, 1 - 1e-15, points)
    positive = gap(s, *setting) > 0
    return [(s[i], s[i + 1], positive[i]) for i in np.flatnonzero(np.diff(positive))]


def exact_separator(*setting):
    brackets = [bracket for *bracket, falls in scan(*setting) if not falls]
    if not brackets:
        return np.nan
    with mpmath.workdps(30):
        exact = [mpmath.mpf(float(value)) for value in setting]
        return float(
            mpmath.findroot(lambda s: gap(s, *exact, log=mpmath.log), brackets[0], solver="anderson")
        )


def random_settings(rng, count):
    values = rng.uniform([-1.1, 0, 0, 0, 0, 0], [1.1, 0.3, 1.2, 2, 0.6, 1], (count, 6))
    return values * np.hstack([np.ones((count, 1)), rng.random((count, 5)) < 0.6])


@pytest.mark.parametrize(
    ("delta", "value", "derivative"),
    [
        (0.15, 0.4800677368144638, -0.1319855911040114),
        (0.5, 0.435663476749498, -0.1200672811955967),
        (-0.4, 0.5521061600791879, -0.1244441194506473),
    ],
)
def test_theorem_1_to_thirty_digit_values(delta, value, derivative, dtype, tolerance):
    result = jax.value_and_grad(theory.separator)(dtype(delta))
    assert result[0].dtype == dtype
    np.testing.assert_allclose(result, [value, derivative], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "scale", [[1, 1, 0, 1, 1, 1], [1, 1, 0.1, 0.1, 0.5, 1], [1] * 6], ids=["no entropy", "weak", "any"]
)
def test_any_mix_of_interventions_matches_mpmath(rng, scale, dtype, tolerance):
    values = (random_settings(rng, 200) * scale).astype(dtype)
    exact = [exact_separator(*setting) for setting in values.astype(float)]
    assert 20 < np.isnan(exact).sum() < 180
    arguments = list(values.T)
    arguments[2] = arguments[2] if scale[2] else 0
    np.testing.assert_allclose(theory.separator(*arguments), exact, atol=tolerance, rtol=0)


def test_nested_vmaps_over_several_blocks_of_lanes_give_roots_and_their_slopes():
    """The last entropy is strong, so some blocks need the search for turning points and some do not."""
    delta, entropy = np.linspace(0.01, 0.05, 1500), np.array([[0.1], [1], [1.9]])
    solve = jax.value_and_grad(lambda delta, entropy: theory.separator(delta, entropy=entropy))
    s, slope = map(np.asarray, jax.jit(jax.vmap(jax.vmap(solve, (0, None)), (None, 0)))(delta, entropy[:, 0]))
    np.testing.assert_allclose(gap(s, delta, 0, entropy), 0, atol=1e-13)
    np.testing.assert_allclose(slope[:, 1:-1], np.gradient(s, delta, axis=1)[:, 1:-1], rtol=1e-4)
    assert (slope < 0).all()


def test_a_separator_beside_the_plateau_is_kept_until_entropy_levels_it():
    """One lane at a time, so that each takes its own shortcut or none."""
    lanes = [(-gap(0.385, 0, 0, entropy), 0.0, entropy) for entropy in np.linspace(1.5, 3, 16)]
    exact = [exact_separator(*lane) for lane in lanes]
    assert 8 < np.isfinite(exact).sum() < 14
    np.testing.assert_allclose([theory.separator(*lane) for lane in lanes], exact, atol=1e-10)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.booleans())
def test_equilibria_fraction_and_margin_match_a_scan(seed, many_roots):
    rng = np.random.default_rng(seed)
    setting = random_settings(rng, 1)[0]
    if many_roots:  # an entropy that nearly cancels the order parameter
        setting *= [0.01, 1, 0, 0.5, 0.1, 1]
        setting[2] = -gap(0.4, 0, *setting[1:]) / (gap(0.4, 0, setting[1], 1) - gap(0.4, 0, setting[1]))
        setting[2] = abs(setting[2]) * rng.uniform(1, 1.05)
    crossings = scan(*setting)
    s, stable = (np.asarray(x) for x in theory.equilibria(*setting))
    inside = (s > 1e-15) & (s < 1 - 1e-15)
    np.testing.assert_allclose(s[inside], [low for low, _, _ in crossings], atol=1e-4)
    assert stable[inside].tolist() == [falls for _, _, falls in crossings]
    assert np.diff(stable[np.isfinite(s)]).all()

    starts = np.linspace(1e-15, 1 - 1e-15, 20_001)
    drive = gap(starts, *setting)
    rests = np.array([0, *(low for low, _, _ in crossings), 1])
    ends = rests[np.searchsorted(rests, starts) - (drive < 0)]
    assert theory.trapped_fraction(*setting) == pytest.approx(np.mean(ends < 0.5), abs=2e-4)
    assert theory.escape_margin(*setting) == pytest.approx(drive[:10_001].min(), abs=3e-4)


def test_the_bell_curve_behind_the_root_isolation_has_the_assumed_shape():
    def third_derivative(w, penalty):
        return jax.grad(jax.hessian(lambda w: 1 / CentralPhase.of(penalty).slope(w)))(w)

    w, penalty = np.linspace(1e-3, 1 / 3, 100), np.array([[0], [0.3], [1], [10], [1e6]])
    assert (jax.jit(jnp.vectorize(third_derivative))(w, penalty) > 0).all()


def test_two_separators_and_the_lower_is_returned():
    s, stable = theory.equilibria(0.01, entropy=2)
    assert stable[:7].tolist() == [False, True] * 3 + [False]
    assert theory.separator(0.01, entropy=2) == pytest.approx(s[2])
    assert s[2] == pytest.approx(exact_separator(0.01, 0, 2), abs=1e-9)
    assert s[2] < 0.5 < s[4]


def test_roots_closer_than_any_grid_are_separated():
    """Just short of a fold inside the central phase."""
    fold = -float(theory.escape_margin(0, entropy=0.1, overlap_penalty=2))
    s = np.asarray(theory.equilibria(fold - 1e-11, entropy=0.1, overlap_penalty=2).s)
    assert 0 < s[2] - s[1] < 1e-5
    assert gap((s[1] + s[2]) / 2, fold - 1e-11, 0, 0.1, 2) < 0
    assert np.isnan(theory.separator(fold + 1e-11, entropy=0.1, overlap_penalty=2))


def test_corollary_14_and_propositions_16_and_17():
    plain = exact_separator(0.3)
    assert theory.separator(0.3, floor=0.2) == pytest.approx((plain - 0.2) / 0.6)
    assert theory.separator(0.3, replay_fraction=0.5, replay_reference=0.3) == pytest.approx(
        (plain - 0.15) / 0.5
    )
    assert theory.adapted_return(0.8, 0.3) - theory.adapted_return(0.2, 0.3) == pytest.approx(0.6 * 0.3)
    sinks = theory.equilibria(0.3, entropy=0.8).s[np.array([1, 3])]
    np.testing.assert_allclose(sinks, 1 / (1 + np.exp([0.7 / 0.8, -1.3 / 0.8])))
    assert all(theory.equilibria(delta, entropy=2.5).stable.sum() == 1 for delta in np.linspace(-2, 2, 101))


@pytest.mark.parametrize("entropy", [0, np.float32(0)], ids=["monotone", "general"])
def test_no_separator_at_or_beyond_the_edges(entropy):
    assert np.isnan([theory.separator(delta, entropy=entropy) for delta in (-2, -1, 1, 2)]).all()
    assert np.isnan(theory.separator(0.3, entropy=entropy, replay_fraction=1))
    assert np.isnan(theory.separator(0.3, entropy=entropy, floor=0.47))
    assert theory.separator(0, entropy=entropy) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (theory.separator, COMBINED),
        (lambda delta, floor, _, *rest: theory.separator(delta, floor, 0, *rest), COMBINED),
        pytest.param(theory.escape_margin, COMBINED, marks=pytest.mark.slow),
        pytest.param(theory.escape_margin, COMBINED + np.array([0, 0, 0, 2, 0, 0]), marks=pytest.mark.slow),
    ],
    ids=["separator", "monotone", "margin at a kink", "margin at a fold"],
)
def test_two_derivatives_in_every_argument_match_finite_differences(function, x, slope):
    gradient, hessian = derivatives(function)
    np.testing.assert_allclose(
        gradient(x), [slope(along(lambda x: function(*x), x, i), 0) for i in range(6)], atol=1e-8
    )
    np.testing.assert_allclose(hessian(x), [slope(along(gradient, x, i), 0) for i in range(6)], atol=1e-7)
    for edge in ([0.5, 0, 0, 0, 0, 0], [0.5, 0, 0, 1, 0, 1], [0.5, 0, 0, 2, 0, 0], [1, 0, 0.1, 0, 1, 1]):
        assert np.isfinite(hessian(np.array(edge))).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver",
    [
        lambda delta, x: theory.equilibria(delta, x, 0.1).s[..., 2],
        lambda delta, x: theory.trapped_fraction(delta, x, 0.1),
        lambda delta, x: theory.escape_margin(delta, x, 0.1, 2),
        lambda delta, x: theory.critical_overlap_penalty(delta + x),
        lambda delta, x: theory.critical_entropy(delta + x),
        lambda delta, x: theory.critical_replay_fraction(delta, 0.5 + x),
        lambda delta, x: theory.untied_order_parameter(0.15 + delta, x),
    ],
    ids=["equilibria", "fraction", "margin", "penalty", "entropy", "replay", "untied"],
)
def test_each_solver_has_a_gradient_that_failed_lanes_leave_intact(solver, slope, dtype):
    def total(x, delta):
        return jnp.nansum(jax.vmap(solver, (0, None))(delta, x))

    value, gradient = jax.jit(jax.value_and_grad(total))(dtype(0.1), np.array([0.3, np.nan, np.inf], dtype))
    assert value.dtype == dtype
    assert value == pytest.approx(float(solver(0.3, 0.1)), abs=1e-5)
    assert gradient == pytest.approx(slope(lambda x: solver(0.3, x), 0.1), abs=1e-4)


@functools.cache
def derivatives(function):
    return [jax.jit(transform(lambda x: function(*x))) for transform in (jax.grad, jax.hessian)]


def along(function, x, axis):
    return lambda step: function(x + step * np.eye(len(x))[axis])


@pytest.mark.parametrize("entropy", [0, 0.1])
def test_failed_lanes_leave_a_shared_gradient_intact(entropy):
    def total(floor, delta):
        return jnp.nansum(theory.separator(delta, floor, entropy))

    solve = jax.jit(jax.value_and_grad(total))
    delta = np.array([0.5, 1.5, np.nan, np.inf, 1e30], np.float32)
    np.testing.assert_allclose(solve(0.1, delta), 1 / 5 * np.array(solve(0.1, delta[[0] * 5])), rtol=1e-5)


CRITICAL = [
    ("overlap_penalty", theory.critical_overlap_penalty, 1.1),
    ("entropy", theory.critical_entropy, 0.0),
    ("replay_fraction", theory.critical_replay_fraction, 0.8),
]


@pytest.mark.parametrize(("name", "critical", "start"), CRITICAL)
def test_gradient_descent_on_the_margin_recovers_the_critical_value(name, critical, start):
    delta, optimiser = np.array([0.3, 0.6]), optax.sgd(0.02, momentum=0.9)

    def step(_, state):
        value, memory = state
        gradient = jax.grad(lambda x: jnp.sum(theory.escape_margin(delta, **{name: x}) ** 2))(value)
        update, memory = optimiser.update(gradient, memory)
        return jnp.clip(value + update, 0, 1 if name == "replay_fraction" else None), memory

    start = jnp.full(2, start)
    found, _ = jax.lax.fori_loop(0, 3000, step, (start, optimiser.init(start)))
    np.testing.assert_allclose(found, critical(delta), atol=1e-6)


@pytest.mark.parametrize("delta", [0.01, 0.3, 0.8])
@pytest.mark.parametrize(("name", "critical", "start"), CRITICAL)
def test_the_gap_last_dips_below_zero_at_the_critical_value(name, critical, start, delta):
    position = {"entropy": 2, "overlap_penalty": 3, "replay_fraction": 4}[name]
    for factor in (0.999, 1.001):
        setting = [delta, 0, 0, 0, 0]
        setting[position] = factor * float(critical(delta))
        assert (gap(np.linspace(1e-12, 0.5, 100_001), *setting).min() < 0) == (factor < 1)


def test_critical_values_and_their_limits():
    penalties = theory.critical_overlap_penalty([0.3, 0.6, 1.2, -0.1])
    np.testing.assert_allclose(penalties, [2.797847968417226, 1.5234941105353261, 0, np.nan])
    assert np.isnan(theory.critical_replay_fraction(0.3, replay_reference=0.2))
    # For small delta two sinks above 1/2 outlast the low one.
    hotter = 1.01 * theory.critical_entropy(0.02)
    assert theory.trapped_fraction(0.02, entropy=hotter) == 0
    assert theory.separator(0.02, entropy=hotter) > 0.5


def test_the_margin_is_flat_on_the_collision_plateau():
    gradient = derivatives(theory.escape_margin)[0](np.array([0.3, 0.1, 0, 0.2, 0.1, 0.5]))
    assert gradient[np.array([0, 1, 3, 4, 5])].tolist() == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "bad", [{"floor": 0.5}, {"entropy": -1}, {"replay_fraction": 2}, {"overlap_penalty": "a"}]
)
def test_bad_interventions_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        theory.separator(0.3, **bad)
