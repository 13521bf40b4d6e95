import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scst_jax import theory


def test_estimates_are_the_counted_frequencies(rng):
    masks, actions = rng.random((200, 5)) < 0.5, rng.integers(3, size=200)
    laws, frequencies = theory.estimate_laws(masks, actions), theory.estimate_frequencies(masks, actions)
    theory.check_laws(laws)
    for a, (i, j) in itertools.product(range(3), itertools.permutations(range(5), 2)):
        rows = [mask for mask, action in zip(masks, actions, strict=True) if action == a]
        assert laws[a, i, j] == pytest.approx(sum(row[i] and row[j] for row in rows) / len(rows))
        assert frequencies[a, i] == pytest.approx(sum(row[i] for row in rows) / len(rows))


@pytest.mark.parametrize(
    ("masks", "actions", "message"),
    [
        ([[1, 0.5]], [0], r"masks\[0, 1\] must be 0 or 1"),
        ([[1, 1]], [0, 1], "must have shape"),
        ([[1, 1]], [0.0], "must be integers"),
        ([[1, 1], [1, 1]], [0, -1], r"actions\[1\]"),
        ([[1, 1], [1, 1]], [0, 2], "action 1 was never recorded"),
    ],
)
def test_bad_recordings_are_named(masks, actions, message):
    with pytest.raises(ValueError, match=message):
        theory.estimate_laws(masks, actions)


@pytest.mark.parametrize(
    ("entry", "value", "message"),
    [
        ((1, 0, 2), -0.1, r"laws\[1, 0, 2\] = -0.1 \(action 'explore', pair \('key', 'goal'\)\) is negative"),
        ((0, 1, 2), 0.3, r"laws\[0, 1, 2\] = 0.3 .*'door', 'goal'.* asymmetric.* is 0.5"),
        ((0, 1, 1), 0.2, r"laws\[0, 1, 1\] .*'door', 'door'.* self-pair"),
        ((1, 0, 1), 1.5, r"laws\[1, 0, 1\] = 1.5 .* out of range"),
        ((1, 0, 1), np.nan, r"laws\[1, 0, 1\] = nan .* not finite"),
        (1, 0, "action 'explore' has no pairs"),
    ],
)
def test_bad_laws_name_the_entry(entry, value, message):
    laws = theory.three_feature_task().laws
    laws[entry] = value
    with pytest.raises(ValueError, match=message):
        theory.check_laws(laws, ["key", "door", "goal"], ["stay", "explore"])


@pytest.mark.parametrize(
    ("pairs", "message"),
    [([], "empty"), ([(1, 1)], "different"), ([(0, 3)], "0 to 2"), ([(0, 1), (1, 0)], "twice")],
)
def test_bad_pairs_are_refused(pairs, message):
    with pytest.raises(ValueError, match=message):
        theory.pair_law(3, pairs)


def test_full_support_keeps_equal_frequencies():
    laws = theory.with_full_support(theory.odd_cycle(7).laws, 0.1)
    assert (laws + np.eye(7) > 0).all()
    np.testing.assert_allclose(laws.sum(axis=-1), 2 / 7)


@pytest.mark.parametrize("dim", [2, 3, 5])
def test_proposition_12_for_matchings(dim):
    laws = theory.matching_complement(dim).laws
    matchings = (laws == 0).sum(axis=0) * (1 - np.eye(2 * dim))
    for weights, needed in [(laws[0], dim), (laws.sum(axis=0), 2 * dim), (matchings, 2)]:
        assert theory.dimension_bounds(weights)[:2] == (needed, needed)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=15, max_size=15))
def test_dimension_bounds_bracket_the_dimension_found_by_search(local_optima, edges):
    graph = np.zeros((6, 6))
    graph[np.triu_indices(6, 1)] = edges
    graph += graph.T
    bounds = theory.dimension_bounds(graph)
    code = np.eye(bounds.upper)[:, bounds.axes]
    assert np.sum(graph * (code.T @ code)) == 0
    assert all(graph[pair] for pair in itertools.combinations(bounds.clique, 2))
    if bounds.lower > 1:
        assert np.sum(graph * local_optima(graph, bounds.lower - 1, starts=2)[0]) > 0.1
