import jax
import numpy as np
import pytest
from toys import Walk, small_ppo

import scst_jax as scst

pytestmark = pytest.mark.gpu


def test_seeds_are_vmapped_and_agree_with_the_cpu():
    with jax.default_matmul_precision("highest"):
        ours, cpu = (
            scst.train(small_ppo(), 8, steps=64, devices=devices, progress=False)
            for devices in (jax.devices()[:1], jax.devices("cpu"))
        )
    assert ours.config["environment"]["block_size"] == 8
    for name in ("policy_loss", "value_loss", "gradient_norm"):
        np.testing.assert_allclose(ours.metrics[name], cpu.metrics[name], rtol=1e-4, atol=1e-5)


def test_its_checkpoint_resumes_on_the_cpu(tmp_path):
    scst.train(Walk(), 5, steps=100, out=tmp_path, progress=False)
    moved = scst.resume(tmp_path, Walk(), steps=200, devices=jax.devices("cpu"), progress=False)
    whole = scst.train(Walk(), 5, steps=200, progress=False)
    np.testing.assert_allclose(moved.state["position"], whole.state["position"], atol=1e-4)
