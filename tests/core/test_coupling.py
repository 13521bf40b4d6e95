"""Every branch is checked against a run of its own from the root."""

import itertools

import numpy as np
import pytest
import xarray as xr

import scst_jax as scst
from scst_jax import coupling
from scst_jax.agents.continual import Continual, Distillation, Fiber, Replay
from scst_jax.coupling import Anchor, Trajectory
from scst_jax.envs.config import override
from scst_jax.studies.fiber_protocol import clusters
from scst_jax.theory.fiber import Outcome

REPLAY = Continual(
    clusters(6, 2, 8),
    batch_size=6,
    epochs=2,
    head_rate=0.02,
    replay=Replay(16, 4, swap=True),
    fiber=Fiber(period=3),
)
LEARNERS = {
    "replay": REPLAY,
    "distillation": REPLAY.replace(distillation=Distillation(), replay=Replay(16, 0)),
}
SEEDS = [0, 1, 2]


def from_root(learner, changes, steps, seeds=SEEDS):
    return scst.train(override(learner, changes), seeds, steps=steps, evaluations=1, progress=False)


def commits(learner):
    outcomes = coupling.consultations(from_root(learner, {}, learner.steps))["outcome"]
    return [outcomes["consultation"].values[each == Outcome.COMMITTED].tolist() for each in outcomes.values]


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("name", LEARNERS)
def test_each_cell_equals_its_own_run_from_the_root(name):
    learner = LEARNERS[name]
    anchors = {"task end": Anchor(11, 11), "second": Anchor(8, 17, 2), "later": Anchor(12, 17)}
    cells = coupling.four_cells(Trajectory(learner, SEEDS, progress=False), anchors, (1, 4))
    for (anchor, rule), (seed, steps) in itertools.product(anchors.items(), enumerate(commits(learner))):
        found = cells.sel(anchor=anchor, seed=seed)
        chosen = [step for step in steps if rule.first <= step <= rule.last][rule.nth - 1 :]
        np.testing.assert_equal(found["step"].item(), chosen[0] if chosen else np.nan)
        for step, horizon, write, on in itertools.product(chosen[:1], (1, 4), (0, 1), (0, 1)):
            changes = {"fiber.until": step + write} | ({} if on else {f"{name}.until": step + 1})
            expected = coupling.by_label(from_root(learner, changes, step + 1 + horizon, [seed]))
            cell = found.sel(horizon=horizon).isel(write=write, continuation=on)
            for readout, values in expected.items():
                np.testing.assert_array_equal(cell[readout], values[0])
    interaction = coupling.contrasts(coupling.scores(cells)["negative_cross_entropy"])["interaction"]
    assert (abs(interaction).max("horizon") > 0).equals(cells["step"].notnull())
    assert cells["step"].count() > 3


@pytest.mark.slow
@pytest.mark.cpu
def test_each_telescoping_prefix_equals_its_own_run_from_the_root():
    learner = override(REPLAY, {"fiber.margin": 1.5})
    nested, made = coupling.telescope(Trajectory(learner, SEEDS, progress=False)), commits(learner)
    assert learner.steps - 1 in itertools.chain(*made)
    for seed, steps in enumerate(made):
        assert nested["step"].sel(seed=seed).dropna("commits").values.tolist() == steps
        for count in nested["commits"].values:
            run = from_root(
                learner, {"fiber.until": [*steps, 99][min(count, len(steps))]}, learner.steps, [seed]
            )
            assert run.metrics["commits"].item() == min(count, len(steps))
            np.testing.assert_array_equal(
                nested["loss"].sel(seed=seed, commits=count), coupling.by_label(run)["loss"][0]
            )


@pytest.mark.slow
def test_nonactivation_is_missing_and_not_zero():
    path = Trajectory(override(REPLAY, {"fiber.cap": 0.0}), SEEDS, progress=False)
    cells = coupling.four_cells(path, {"any": Anchor(0, 11)})
    assert coupling.contrasts(coupling.scores(cells)["correct"]).to_array().isnull().all()
    assert not cells["failed"].any()


@pytest.mark.slow
def test_calibration_picks_the_closest_update_norm_above_the_floor():
    rates = (0.001, 0.01, 0.1, 1.0)
    table = coupling.calibrate(REPLAY, 9, (0.0,), rates, progress=False)

    def norm(changes):
        return from_root(REPLAY, changes, 6, [9]).metrics["head_update_norm"].item()

    gaps = [abs(np.log(norm({"optimizer": "sgdw", "head_rate": rate}) / norm({}))) for rate in rates]
    assert coupling.matched_rates(table, floor=0)["head_rate"] == rates[np.argmin(gaps)]
    with pytest.raises(scst.ConfigError, match="No pair of SGDW rates reaches 9"):
        coupling.matched_rates(table, floor=9)


def test_commuting_shifts_interact_under_a_square():
    x, a, b = 1, 2, 5
    levels = [("write", ["identity", "execute"]), ("continuation", ["off", "on"])]
    found = coupling.contrasts(xr.DataArray(np.square([[x, x + b], [x + a, x + a + b]]), levels))
    assert found["value_off"] == 8
    assert found["interaction"] == found["gain_after_execute"] - found["gain_after_identity"] == 2 * a * b


def test_an_anchor_off_the_schedule_is_refused():
    with pytest.raises(scst.ConfigError, match="every 3 steps from 8 through 17"):
        coupling.four_cells(Trajectory(REPLAY), {"between": Anchor(9, 10)})
    with pytest.raises(scst.ConfigError, match="horizons must increase"):
        coupling.four_cells(Trajectory(REPLAY), {"fine": Anchor(8, 8)}, (4, 2))
