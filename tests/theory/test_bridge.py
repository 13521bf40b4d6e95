import jax
import numpy as np
import pytest
from scipy.optimize import brentq, minimize

from scst_jax.theory.bridge import (
    Schedule,
    Setting,
    first_code,
    free_order_parameter,
    free_separator,
    sampled_loop,
    step_episodes,
)

SCHEDULE = Schedule(steps=12, warmup=3, batch_size=6, actor_rate=0.3, averaging=0.7, noise=0.3)
SETTINGS = Setting(
    0.3, np.array([0.02, 0.4, 0.9]), np.array([0, 0.25, 0.05]), np.array([2, 2, 3]), np.eye(3)[0]
)


def episode_losses(code, batch, p, noise):
    """Pass each episode through the code. Features are numbered from 0."""
    for route, exclusive, values, draws in zip(batch[0], batch[1], batch[2].T, batch[3].T, strict=True):
        active = code[:, ([0, 1] if route < p else [1, 2]) if exclusive else [2, 0]]
        yield np.sum((active.T @ (active @ values + noise * draws[: len(code)]) - values) ** 2)


def one_run(key, delta, start, floor, dim, unit, schedule):
    def project(code):
        return code / np.linalg.norm(code, axis=0) if unit else code

    code, logit, errors = project(np.array(first_code(key))[:dim]), np.log(start / (1 - start)), [0, 0]
    for step in range(schedule.warmup + schedule.steps):
        p = floor + (1 - 2 * floor) / (1 + np.exp(-logit))
        episodes = [np.array(part) for part in step_episodes(key, step, 2, schedule.batch_size)]
        *fitting, last = ([part[..., index, :] for part in episodes] for index in range(3))
        for batch in fitting:
            nudged = code + 1e-20j * np.eye(code.size).reshape(-1, *code.shape)  # complex-step derivatives
            slope = [np.mean([*episode_losses(x, batch, p, schedule.noise)]).imag * 1e20 for x in nudged]
            code = project(code - schedule.code_rate * np.reshape(slope, code.shape))
        losses = np.array([*episode_losses(code, last, p, schedule.noise)])
        for branch, taken in enumerate([last[0] >= p, last[0] < p]):
            if taken.any():
                errors[branch] += (1 - schedule.averaging) * (losses[taken].mean() - errors[branch])
        logit += (step >= schedule.warmup) * schedule.actor_rate * (delta - errors[1] + errors[0])
    return floor + (1 - 2 * floor) / (1 + np.exp(-logit)), code


def branch_losses(code, variance):
    def pair_loss(pair):
        active = code[:, pair]
        return np.sum((active.T @ active - np.eye(2)) ** 2) + variance * np.sum(active**2)

    return np.array([pair_loss([1, 2]) + pair_loss([0, 2]), pair_loss([0, 1]) + pair_loss([0, 2])]) / 2


def test_moments_give_the_runs_that_raw_episodes_do():
    key = jax.random.key(1)
    ends = sampled_loop(key, SETTINGS, SCHEDULE)
    for run, setting in enumerate(zip(*np.broadcast_arrays(*SETTINGS), strict=True)):
        p, code = one_run(key, *setting, SCHEDULE)
        assert ends.policy[run] == pytest.approx(p, abs=1e-10)
        np.testing.assert_allclose(ends.code[run], np.pad(code, ((0, 3 - len(code)), (0, 0))), atol=1e-10)
        np.testing.assert_allclose(
            [ends.loss_s[run], ends.loss_e[run]], branch_losses(code, 0.09), atol=1e-10
        )


def test_sampled_errors_average_to_the_population_losses():
    code = np.array([[1.1, 0.4, -0.2], [0.3, 0.7, 0.8]])
    batch = [np.array(part)[..., 0, :] for part in step_episodes(jax.random.key(0), 0, 0, 20_000)]
    losses, on_e = np.array([*episode_losses(code, batch, 0.3, 0.5)]), batch[0] < 0.3
    assert on_e.mean() == pytest.approx(0.3, abs=0.013)
    for taken, exact in zip([~on_e, on_e], branch_losses(code, 0.25), strict=True):
        assert losses[taken].mean() == pytest.approx(exact, abs=4 * losses[taken].std() / taken.sum() ** 0.5)


def test_the_free_class_matches_scipy():
    starts = np.random.default_rng(0).normal(size=(4, 6))

    def order_parameter(p):
        def loss(flat):
            return branch_losses(flat.reshape(2, 3), 0.01) @ [1 - p, p]

        ends = [minimize(loss, start, jac="cs", options={"gtol": 1e-9}) for start in starts]
        return np.diff(branch_losses(min(ends, key=lambda end: end.fun).x.reshape(2, 3), 0.01))[0]

    p = np.array([0.1, 0.45, 0.48, 0.8])
    np.testing.assert_allclose(free_order_parameter(p, 0.01), [*map(order_parameter, p)], atol=1e-5)
    root = brentq(lambda p: order_parameter(p) - 0.6, 0.3, 0.4, xtol=1e-6)
    found = free_separator(np.array([0.6, 0.9]), 0.25, 0.01)
    np.testing.assert_allclose(found, [(root - 0.25) / 0.5, np.nan], atol=1e-4)


@pytest.mark.parametrize(
    ("setting", "schedule", "message"),
    [
        (Setting(0.3, 0.5, dim=4), SCHEDULE, "dim must be 1, 2 or 3"),
        (Setting(0.3, 0.5, floor=0.5), SCHEDULE, r"floor must be in \[0, 0.5\)"),
        (SETTINGS, Schedule(batch_size=0), "batch_size must be an integer of at least 1"),
        (SETTINGS, Schedule(averaging=1.5), r"averaging must be in \[0, 1\]"),
    ],
)
def test_bad_input_is_named(setting, schedule, message):
    with pytest.raises(ValueError, match=message):
        sampled_loop(jax.random.key(0), setting, schedule)
