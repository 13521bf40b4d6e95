import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy.optimize import brentq

from scst_jax.theory.closed_loop import Schedule, Setting, closed_loop, tipping_point

CODE = np.random.default_rng(3).normal(size=(3, 3))


def one_run(code, setting, schedule, number=float, exp=np.exp):
    """The loop in scalar arithmetic of any precision. Returns p and the squared overlaps 12, 13 and 23."""
    delta, _, floor, entropy, penalty, replay, reference = map(number, setting)

    def unit(column):
        return column / (column @ column) ** 0.5

    def policy():
        return floor + (1 - 2 * floor) / (1 + exp(-logit))

    u, v, w = (unit(np.array([number(x) for x in column])) for column in code.T)
    logit = number(np.log(setting.start / (1 - setting.start)))
    for _ in range(schedule.steps):
        r = (1 - replay) * policy() + replay * reference
        for _ in range(schedule.code_steps):
            a, b, c = (r + penalty) * (u @ v), (1 + penalty) * (u @ w), (1 - r + penalty) * (v @ w)
            slopes = v * a + w * b, u * a + w * c, u * b + v * c
            u, v, w = (unit(x - 2 * schedule.code_rate * g) for x, g in zip((u, v, w), slopes, strict=True))
        logit += schedule.actor_rate * (delta - (u @ v) ** 2 + (v @ w) ** 2 - entropy * logit)
    return np.array([policy(), (u @ v) ** 2, (u @ w) ** 2, (v @ w) ** 2], float)


@pytest.mark.parametrize("dim", [2, 3])
def test_every_intervention_follows_a_scalar_loop(dim, dtype, tolerance):
    setting, schedule = Setting(0.3, 0.4, 0.1, 0.2, 0.5, 0.3, 0.7), Schedule(30, 3, 0.04, 0.07)
    starts = np.array([0.1, 0.8], dtype)
    ends = closed_loop(CODE[:dim].astype(dtype), setting._replace(start=starts), schedule)
    assert ends.policy.dtype == dtype
    for run, start in enumerate(starts.tolist()):
        p, g12, g13, g23 = one_run(CODE[:dim], setting._replace(start=start), schedule)
        gram = np.square(ends.code[run].T @ ends.code[run])
        measured = ends.policy[run], ends.loss_s[run], ends.loss_e[run], gram[0, 1]
        np.testing.assert_allclose(measured, [p, g13 + g23, g12 + g13, g12], atol=tolerance)
        expected = p * (0.3 - g12 - g13) - (1 - p) * (g13 + g23)
        assert ends.expected_return(0.3)[run] == pytest.approx(expected, abs=tolerance)


def test_a_run_leaves_a_collision_that_is_closer_than_rounding():
    setting, schedule = Setting(0.8, 0.001, entropy=0.8), Schedule(800, 6, 0.2, 0.05)
    with mpmath.workdps(80):
        exact = one_run(CODE[:2], setting, schedule, mpmath.mpf, mpmath.exp)
    assert one_run(CODE[:2], setting, schedule._replace(steps=40))[2] < 1e-28
    assert exact[0] > 0.8
    assert closed_loop(CODE[:2], setting, schedule).policy == pytest.approx(exact[0], abs=1e-9)


def test_a_fast_code_has_the_separator_of_equation_23():
    deltas, schedule = np.array([0.2, 0.6]), Schedule(300, 200)
    measured = tipping_point(
        lambda start: closed_loop(CODE[:2], Setting(deltas, start), schedule).policy < 0.5, 0.02, 0.98
    )
    exact = [brentq(lambda p, d=d: (1 - 2 * p) / 4 * ((p - p * p) ** -2 - 1) - d, 0.3, 0.5) for d in deltas]
    np.testing.assert_allclose(measured, exact, atol=0.002)


def test_tipping_point_searches_either_way_and_stops_at_the_ends():
    roots, signs = jnp.array([0.3, 0.7, 2.0]), jnp.array([1, -1, 1])
    found = tipping_point(lambda x: signs * (x - roots) < 0, jnp.array([0, 1, 0]), jnp.array([1, 0, 1]), 1e-6)
    np.testing.assert_allclose(found, [0.3, 0.7, 1], atol=5e-7)


@pytest.mark.parametrize(
    ("code", "setting", "schedule", "message"),
    [
        (CODE[:, :2], Setting(0.3, 0.5), Schedule(), r"shape \(dim, 3\)"),
        (CODE * [1, 0, 1], Setting(0.3, 0.5), Schedule(), r"column\[1\]"),
        (CODE, Setting(0.3, np.array([0.5, 1.5])), Schedule(), r"start\[1\] must be in \[0, 1\]"),
        (CODE, Setting(0.3, 0.5), Schedule(steps=-1), "steps must be an integer"),
    ],
)
def test_bad_input_is_named(code, setting, schedule, message):
    with pytest.raises(ValueError, match=message):
        closed_loop(code, setting, schedule)
