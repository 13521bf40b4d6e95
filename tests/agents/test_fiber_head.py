import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict, freeze

from scst_jax.agents.fiber_head import write_head
from scst_jax.envs.config import ConfigError
from scst_jax.theory import fiber
from scst_jax.theory.fiber import Outcome, Reason

PROTECTED, HISTORY = np.random.default_rng(0).normal(size=(2, 3, 7)).astype(np.float32)
LABELS = np.array([0, 3, 1])


class Classifier(nn.Module):
    temperature: float = 1.0
    dtype: type = jnp.float32
    use_bias: bool = True

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(24)(x))
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        head = nn.Dense(4, self.use_bias, param_dtype=self.dtype, kernel_init=boxed, name="out")
        return head(nn.tanh(x)) / self.temperature


class WithValue(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Classifier(name="policy")(x), nn.Dense(1)(x)


def initial(model):
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), PROTECTED)
    variables = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype), shapes)
    return variables | {"batch_stats": jax.tree.map(abs, variables.get("batch_stats", {}))}


def repair(model, variables, **options):
    return write_head(model, variables, PROTECTED, HISTORY, LABELS, **({"cap": 10.0} | options))


def changed(new, old):
    assert jax.tree.structure(new) == jax.tree.structure(old)
    pairs = list(zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True))
    assert all((a.dtype, a.shape) == (b.dtype, b.shape) for (_, a), b in pairs)
    return [
        jax.tree_util.keystr(path[:3], simple=True, separator="/")
        for (path, a), b in pairs
        if a.tobytes() != b.tobytes()
    ]


def assert_repaired(forward, new, old, tolerance=2.0**-12):
    np.testing.assert_allclose(forward(new, PROTECTED), forward(old, PROTECTED), atol=tolerance)
    logits = np.asarray(forward(new, HISTORY), np.float32)
    assert (logits[range(3), LABELS] - np.sort(logits)[:, -2] >= 1).all()


def test_one_call_repairs_a_classifier_and_touches_only_its_head():
    model = Classifier()
    variables = freeze(initial(model))
    written = repair(model, variables)
    assert written.result.outcome == Outcome.COMMITTED
    assert isinstance(written.variables, FrozenDict)
    assert changed(written.variables, variables) == ["params/out/bias", "params/out/kernel"]
    assert_repaired(model.apply, written.variables, variables)
    assert fiber.audit(written.frame, written.result).passed
    assert repair(model, written.variables).result.outcome == Outcome.SATURATED


@pytest.mark.parametrize(
    ("temperature", "cap", "reason"), [(1.0, 0.01, Reason.CAP), (2.0, 10.0, Reason.NATIVE)]
)
def test_a_rejected_write_leaves_every_bit(temperature, cap, reason):
    model = Classifier(temperature)
    variables = initial(model)
    written = repair(model, variables, cap=cap)
    assert (written.result.outcome, written.result.reason) == (Outcome.REJECTED, reason)
    assert changed(written.variables, variables) == []


def test_saturation_needs_the_models_own_margins_but_no_protected_winner():
    variables = repair(Classifier(), initial(Classifier())).variables
    for temperature in (4.0, 0.0):
        written = repair(Classifier(temperature), variables)
        assert (written.result.outcome, written.result.reason) == (Outcome.REJECTED, Reason.NATIVE)
        assert changed(written.variables, variables) == []

    tied = repair(lambda variables, x: Classifier().apply(variables, x) * (x is HISTORY), variables)
    assert not tied.native.same_predictions
    assert tied.result.outcome == Outcome.SATURATED


def test_a_named_head_in_a_function_of_the_users():
    variables = initial(WithValue())

    def forward(variables, x):
        return WithValue().apply(variables, x)[0]

    assert_repaired(forward, repair(forward, variables, layer="policy/out").variables, variables)
    with pytest.raises(ConfigError, match=r"layer 'Dense_0' turns \(3, 7\) into \(3, 1\). Name the head"):
        repair(forward, variables)
    with pytest.raises(ConfigError, match=r"layer must be one of .*'policy/out'.*got 'out'"):
        repair(forward, variables, layer="out")
    with pytest.raises(ConfigError, match="must return logits, got a tuple"):
        repair(WithValue(), variables)


@pytest.mark.slow
def test_bfloat16_weights_without_a_bias_under_jit():
    model = Classifier(dtype=jnp.bfloat16, use_bias=False)
    variables = initial(model)
    attempt = jax.jit(lambda variables, tolerance: repair(model, variables, tolerance=tolerance))
    strict, loose = attempt(variables, 2.0**-12), attempt(variables, 2.0**-6)
    assert strict.result.reason == Reason.RESIDUAL
    assert changed(strict.variables, variables) == []
    assert changed(loose.variables, variables) == ["params/out/kernel"]
    assert_repaired(model.apply, loose.variables, variables, 2.0**-6)
    assert fiber.audit(loose.frame, loose.result).passed


def test_bare_parameters_of_a_lone_layer():
    rng, model = np.random.default_rng(2), nn.Dense(4)
    params = {"kernel": rng.normal(0, 0.3, (24, 4)).astype(np.float32), "bias": np.zeros(4, np.float32)}
    protected, history = rng.normal(size=(2, 3, 24)).astype(np.float32)
    new = write_head(model, params, (protected,), (history,), LABELS, cap=10.0).variables
    np.testing.assert_array_equal(np.argmax(history @ new["kernel"] + new["bias"], 1), LABELS)


def test_bad_input_is_named():
    model = Classifier()
    variables = initial(model)
    with pytest.raises(ValueError, match=r"labels\[1\] must be a class from 0 to 3, got 4"):
        write_head(model, variables, PROTECTED, HISTORY, [0, 4, 1])
    with pytest.raises(ConfigError, match="flax linen model's dictionary"):
        repair(model, [variables])
    with pytest.raises(ConfigError, match="called no flax linen layer"):
        repair(lambda variables, x: x, variables)
    with pytest.raises(ConfigError, match="runs inside jit"):
        repair(jax.jit(model.apply), variables)
    with pytest.raises(ConfigError, match=r"must have a kernel \(24, 4\) in the variables"):
        repair(lambda _, x: model.apply(variables, x), {"other": variables})
