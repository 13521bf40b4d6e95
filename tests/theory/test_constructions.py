import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scst_jax import theory


def test_three_feature_task_is_that_of_section_2():
    task = theory.three_feature_task()
    np.testing.assert_array_equal(2 * task.laws[0], [[0, 0, 1], [0, 0, 1], [1, 1, 0]])
    np.testing.assert_array_equal(2 * task.laws[1], [[0, 1, 1], [1, 0, 0], [1, 0, 0]])
    assert (task.dim, task.window, task.witness) == (2, 1, ((0, 1),))


def test_window_and_code_are_those_that_scipy_finds(admissible, local_optima):
    task = theory.construct_trap(*admissible)
    found = local_optima(task.laws[0], task.dim, starts=6 if task.dim == 2 else 2)[0]
    np.testing.assert_allclose((task.code.T @ task.code) ** 2, found, atol=1e-5)
    assert np.sum((task.laws[1] - task.laws[0]) * found) == pytest.approx(task.window, abs=1e-5)
    assert all(found[pair] > 0.1 and task.laws[1][pair] > task.laws[0][pair] for pair in task.witness)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(dim=st.integers(2, 12), extra=st.integers(1, 30), equal=st.booleans())
def test_constructions_are_laws_of_one_pair(dim, extra, equal):
    features = dim + extra
    equal &= features > 3
    task = theory.construct_trap(features, dim, equal)
    theory.check_laws(task.laws)
    np.testing.assert_allclose(task.laws.sum(axis=(1, 2)), 2)
    assert task.code.shape == (dim, features)
    if equal:
        np.testing.assert_allclose(task.laws.sum(axis=-1), 2 / features)
    else:  # Equation 18
        assert task.window == pytest.approx(4 * extra / ((dim - 1) * (2 * features - dim)))


@pytest.mark.parametrize(
    ("task", "window"),
    [
        (theory.matching_complement(4), 1 / 3),
        (theory.codimension_one_lift(5), 4 / (4 * 7)),
        (theory.equal_frequency_partition(16, 2), 2 * 0.21875),  # Table 10 sets delta to half the window
        (theory.equal_frequency_partition(16, 4), 2 * 0.0625),
        (theory.equal_frequency_partition(32, 4), 2 * 0.03646),
    ],
)
def test_windows_are_the_papers(task, window):
    assert task.window == pytest.approx(window, abs=1e-5)


@pytest.mark.parametrize("sizes", [(3, 3, False), (2, 4, False), (5, 1, False), (3, 2, True)])
def test_theorem_3_exclusions(sizes):
    assert not theory.trap_exists(*sizes)
    with pytest.raises(ValueError, match="Theorem 3"):
        theory.construct_trap(*sizes)


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (theory.odd_cycle, (6,), "odd"),
        (theory.equal_frequency_partition, (5, 2), "construct_trap"),
        (theory.equal_frequency_partition, (4, 3), "construct_trap"),
        (theory.matching_complement, (2.0,), "dim must be an integer"),
        (theory.partition_task, ([0, 0, 1], [1, 1, 0]), "the same"),
        (theory.partition_task, ([0, 0, 1], [0, 1, 2]), "same number of groups"),
    ],
)
def test_impossible_constructions_are_refused(build, arguments, message):
    with pytest.raises(ValueError, match=message):
        build(*arguments)
