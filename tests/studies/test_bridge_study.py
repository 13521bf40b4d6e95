import numpy as np
import pytest

from scst_jax.studies.bridge import crossing
from scst_jax.studies.gates import Gate, gates_table


def test_the_boundary_is_the_first_interpolated_fall_through_a_half():
    shares = np.array([[1, 0.8, 0.2, 0], [1, 0, 1, 0], [1, 1, 0.5, 0.25], [1, 1, 1, 0.6], [0, 0, 0, 0]])
    found = crossing(np.array([0.1, 0.2, 0.4, 0.9]), shares)
    np.testing.assert_allclose(found, [0.3, 0.15, 0.4, np.nan, np.nan])


@pytest.mark.parametrize(
    ("measured", "source_passed", "verdict", "here"),
    [
        (0.1, True, "agrees", "pass"),
        (0.2, True, "disagrees", "fail"),
        (0.1, False, "disagrees", "pass"),
        (0.2, False, "agrees", "fail"),
    ],
)
def test_a_gate_agrees_when_it_ends_as_in_the_source(measured, source_passed, verdict, here):
    gate = Gate("G", "an error", None, measured, most=0.1, source_passed=source_passed)
    assert gate.claim("Table 6").verdict(same_protocol=True) == verdict
    assert gates_table("Table 6", [gate]).rows[0][-1] == here
