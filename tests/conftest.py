import contextlib
import gc
import os
import tempfile

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import HealthCheck, settings

from jaxdiscrim._execution.compilation import count_memory_maps
from jaxdiscrim._execution.platforms import use_platform

# Four CPU devices emulate a mesh. Unsharded work still runs on the first.
jax.config.update("jax_num_cpu_devices", 4)

# The suite spends most of its time compiling, so it disables most optimisations. Tests marked
# `optimized` keep LLVM's optimisations, because they run long or depend on exact rounding.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# The workers use all cores, so their idle BLAS threads must not spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share one GPU.
gc.set_threshold(200_000)  # Tracing makes millions of objects, and few cycles.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

matplotlib.use("Agg")


# Each compiled kernel holds memory maps, and Linux allows a process 65,530 by default.
MAX_MEMORY_MAPS = 35_000


def pytest_addoption(parser):
    help_text = "take the GPU's strategies and block sizes in every test, on any device"
    parser.addoption("--gpu-strategies", action="store_true", help=help_text)
    help_text = "store and load the library's executables in every test, as users do"
    parser.addoption("--executable-cache", action="store_true", help=help_text)


def pytest_configure(config):
    """Workers and subprocesses share what they compile, for this run only."""
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory(prefix="jaxdiscrim-tests-")
        config.add_cleanup(directory.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = directory.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
        # Never the user's directory. A worker stops using the library's cache at the first patched
        # constant, whereas JAX's keeps serving, so by default only the cache's own tests use it.
        is_enabled = config.getoption("--executable-cache")
        os.environ["JAXDISCRIM_CACHE_DIR"] = directory.name if is_enabled else "off"


@pytest.fixture(scope="session", autouse=True)
def prefer_gpu():
    # The tests' small inputs would otherwise all run on the CPU.
    if jax.default_backend() == "gpu":
        jax.config.update("jax_default_device", jax.devices()[0])


@pytest.fixture
def on_cpu():
    """For a test of the CPU's own strategies or block sizes."""
    with jax.default_device(jax.devices("cpu")[0]), use_platform("cpu"):
        yield


@pytest.fixture
def half_precision_at_any_size(monkeypatch):
    monkeypatch.setattr("jaxdiscrim._numerics.neighbors.nearest._MIN_HALF_PRECISION_ENTRIES", 0)


@pytest.fixture(autouse=True)
def each_test(request):
    is_optimized = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    is_forced = request.config.getoption("--gpu-strategies")
    with use_platform("gpu") if is_forced else contextlib.nullcontext():
        yield
    plt.close("all")
    if count_memory_maps() > MAX_MEMORY_MAPS:
        jax.clear_caches()
        gc.collect()
