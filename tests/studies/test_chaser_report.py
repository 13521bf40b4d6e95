"""The chaser study's floors and tables, on synthetic recordings and results."""

import numpy as np
import pytest
import xarray as xr

from scst_jax import agents
from scst_jax.studies import chaser_claims, chaser_tables
from scst_jax.studies import chaser_measures as measures
from scst_jax.studies.chaser_answers import answers
from scst_jax.studies.chaser_recordings import Players, Recording


def recording(valid, unseen_steps=100, keep_degenerate=False):
    """Ten episodes of 100 steps. The agents share three of four units, and the fourth is dead."""
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(10, 100, 1, 1)) + 0.3 * rng.normal(size=(10, 100, 2, 4))) * [1, 1, 1, 0]
    stuck = np.broadcast_to(np.arange(10)[:, None] >= valid, (10, 100))
    before = {"in_vision": np.broadcast_to(np.arange(100) >= unseen_steps, (10, 100))}
    after = {"chaser_stuck": stuck, "explorer_stuck": stuck}
    return Recording(None, features, None, before, after, keep_degenerate)


@pytest.mark.parametrize(
    ("options", "defined"),
    [
        ((2,), "other_rule"),
        ((7,), "raw report other_rule"),
        ((8, 62), "raw report held_out first_steps other_rule"),
        ((8, 63), "raw report held_out first_steps other_rule unseen"),
        ((1, 100, True), "raw report held_out first_steps unseen"),
    ],
)
def test_sharing_needs_enough_episodes_and_steps(options, defined):
    found = dict(measures.sharing(recording(*options), draws=0))
    assert set(found) == {f"sharing_{name}" for name in defined.split()}


def test_left_out_steps_and_units_are_counted():
    usage = dict(measures.sharing(recording(8, 70), draws=0))["sharing_unseen"]
    assert measures.counts(usage) == [8, 560, 440, 2]


def test_a_control_that_removes_far_less_variance_is_counted_and_not_played(monkeypatch):
    monkeypatch.setattr(measures, "behavior", lambda *_: dict.fromkeys(measures.SCORES, 1.0))
    head = {"kernel": np.ones((2, 4, 4)), "bias": np.ones((2, 4))}
    players = Players(None, agents.PPOState({"heads": {"logits": head}}, *[None] * 8))
    found = dict(measures.removal(players, recording(10), dims=1))
    assert found["control_variance"] < 0.1 < 0.9 < found["shared_variance"]
    assert found["control_unmatched"]
    assert "shared_collisions" in found
    assert "control_collisions" not in found


@pytest.fixture
def results():
    """Three seeds of one architecture. The last social pair has too few episodes for held-out sharing."""
    coords = {"architecture": ["rnn"], "task": [*measures.TASKS], "seed": [0, 1, 2]}
    coords["networks"] = [*measures.NETWORKS]
    found = xr.Dataset({name: xr.DataArray(np.nan, coords, list(coords)) for name in measures.NAMES})
    for (measure, task, networks), values in {
        ("chaser_collisions", "social", "trained"): [3, 6, 9],
        ("chaser_collisions", "non-social", "trained"): [2, 4, 6],
        ("sharing_held_out", "social", "trained"): [0.75, 0.5, np.nan],
        ("sharing_held_out", "social", "yoked"): [0.5, 0.25, np.nan],
        ("sharing_held_out", "social", "untrained"): [0.875, 0.625, 0.5],
        ("sharing_held_out", "social", "no memory"): [0.25, np.nan, 0.5],
        ("sharing_unseen", "social", "trained"): [0.5, 0.75, np.nan],
        ("sharing_unseen", "social", "yoked"): [0.25, 0.5, np.nan],
        ("sharing_unseen", "non-social", "trained"): [0.375, 0.375, 0.375],
        ("sharing_unseen", "non-social", "yoked"): [0.125, 0.125, 0.125],
        ("partner_report", "social", "trained"): [1, 2, 3],
        ("together_collisions", "social", "trained"): [1, 2, 4],
        ("control_unmatched", "social", "trained"): [1, 0, np.nan],
    }.items():
        found[measure].loc["rnn", task, :, networks] = values
    counted = coords | {"analysis": [*measures.ANALYSES], "quantity": [*measures.COUNTS]}
    usage = xr.DataArray(np.nan, counted, list(counted))
    usage.loc["rnn", "social", [0, 1], "trained", "sharing_held_out"] = [20, 10_000, 2_500, 3]
    pairs = {"variant": ["plain"], "seed": [0, 1, 2], "architecture": ["rnn"], "other": ["rnn"]}
    sizes = {"width": ("architecture", [32]), "parameters": ("architecture", [7653])}
    return found.assign(usage=usage, cka=xr.DataArray(np.nan, pairs, list(pairs)), **sizes)


def test_the_answers(results):
    table = answers(results, keep_degenerate=True)
    assert table.title == "Answers (degenerate episodes kept)"
    assert dict(zip(table.columns, *table.rows, strict=True)) == {
        "architecture": "rnn",
        "width; parameters": "32; 7,653",
        "social chasers collide more (ratio)": "yes: 1.50 [1.50, 1.50]",
        "ratio reaches 2": "no",
        "sharing exceeds yoked": "yes: 0.25 [0.25, 0.25] (n=2 of 3)",
        "out of sight, by more than non-social": "not shown: 0.00 [0.00, 0.00] (n=2 of 3)",
        "exceeds untrained": "no: -0.12 [-0.12, -0.12] (n=2 of 3)",
        "exceeds untrained, degenerate episodes left out": "undefined",
        "exceeds no memory": "not shown: 0.50 (n=1 of 3)",
    }


def test_the_ratio_reaches_two_by_its_point_value(results):
    results["chaser_collisions"].loc["rnn", "social", :, "trained"] = [2, 12, 54]  # Ratios of 1, 3 and 9.
    ratio, reaches = answers(results, keep_degenerate=False).rows[0][2:4]
    assert (ratio.split(" [")[0], reaches) == ("not shown: 3.00", "yes")
    verdicts = {claim.id: claim.verdict(True) for claim in chaser_claims.claims(results)}
    assert (verdicts["rnn-collides-more"], verdicts["rnn-collision-ratio"]) == ("inconclusive", "agrees")


def test_the_tables_count_what_is_left_out_and_do_not_correlate_three_seeds(results):
    tables = {table.title: table for table in chaser_tables.tables(results, 25, keep_degenerate=False)}
    counts = ["1 of 3", "20 ± 0", "10,000 ± 0", "2,500 ± 0", "3 ± 0"]
    assert ["rnn", "sharing, held out", "social", "trained", *counts] in tables["Data used and left out"].rows
    removal = tables["Removing shared dimensions (C5)"]
    assert removal.rows[-1][2:4] == ["matched control: pairs left out", "1 of 2"]
    assert "25 of the rnn's 32" in removal.note
    assert "correlation" not in tables["Partner representation (C4)"].note
