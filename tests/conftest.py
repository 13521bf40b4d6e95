import contextlib
import gc

import jax
import pytest
from compiling import unoptimized
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # As the command line does: tracing makes many objects, and little garbage.


def pytest_runtest_setup(item):
    on_cpu = jax.default_backend() == "cpu"
    if item.get_closest_marker("gpu") and on_cpu:
        pytest.skip("needs an accelerator")
    if item.get_closest_marker("cpu") and not on_cpu:
        pytest.skip("promised on a CPU only")


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """The command line would otherwise write to the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    """Each compiled program holds memory maps, and Linux allows a process only 65,530."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="module", autouse=True)
def compile_quickly(request):
    """A module marked `unoptimized` spends its time compiling, which this makes about three times as fast."""
    with unoptimized() if request.node.get_closest_marker("unoptimized") else contextlib.nullcontext():
        yield


@pytest.fixture
def compilations():
    """The names of the programs that XLA is asked for during a test."""
    names = []

    def listen(event, _, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
