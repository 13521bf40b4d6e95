import jax
import numpy as np
import pytest

import scst_jax as scst
from scst_jax import agents

pytestmark = pytest.mark.unoptimized

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("features", "counts"), [(16, [11_268, 22_756]), (32, [17_988, 28_420]), (64, [31_428, 39_748])]
)
@pytest.mark.parametrize("rank", [8, 64])
def test_matching_networks_have_the_papers_parameter_counts(features, counts, rank):
    learners = [agents.matching_ppo(features, rank, controller) for controller in ("linear", "mlp")]
    layers = [jax.tree.leaves(jax.eval_shape(ppo.init, KEY).params) for ppo in learners]
    assert [sum(leaf.size for leaf in leaves) for leaves in layers] == counts


@pytest.mark.parametrize(
    ("ppo", "measure"),
    [
        (agents.sequential_ppo(2, 0.3), agents.measure_sequential),
        (agents.matching_ppo(4, 2, "mlp", 0.3), agents.measure_matching),
    ],
    ids=["sequential", "matching"],
)
def test_an_untrained_agent_routes_as_asked_and_has_the_error_of_silence(ppo, measure):
    found = jax.jit(lambda ppo: measure(ppo, ppo.init(KEY), KEY))(ppo.replace(num_envs=16))
    assert found["route_probability"] == pytest.approx(0.3)
    np.testing.assert_allclose([value for name, value in found.items() if "error" in name], 2, atol=0.15)


@pytest.mark.parametrize("ppo", [agents.sequential_ppo(65), agents.matching_ppo(rank=129)])
def test_a_rank_above_the_width_is_refused(ppo):
    with pytest.raises(scst.ConfigError, match=f"rank is {ppo.network.rank}.*width"):
        scst.train(ppo, steps=1)
