"""Which device runs a call. Without a GPU, the second CPU device emulates one."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim._data.labels import encode_labels
from jaxdiscrim._execution import placement, platforms
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.platforms import is_gpu, target, use_platform
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._execution.threads import create_parallel_map
from tests.devices import make_cpu_mesh, requires_gpu

CPU, OTHER_CPU = jax.devices("cpu")[0], jax.devices("cpu")[2]
ACCELERATOR = jax.devices()[0] if jax.default_backend() == "gpu" else jax.devices()[1]
SMALL_ARRAY = np.ones((4, 2), np.float32)


@pytest.fixture(autouse=True)
def with_accelerator(monkeypatch):
    def get_platform(device):
        return "gpu" if device == ACCELERATOR else "cpu"

    monkeypatch.setattr(os, "process_cpu_count", lambda: 16, raising=False)
    monkeypatch.setattr(placement, "get_accelerator", lambda: ACCELERATOR)
    for module in (placement, platforms):
        monkeypatch.setattr(module, "has_accelerator", lambda: True)
        monkeypatch.setattr(module, "get_platform", get_platform)
    with jax.default_device(None), target(platforms.Target()):
        yield


def observe_call(*args, cpu_seconds):
    """The device that runs a call with these arguments, and whether it takes GPU strategies."""
    observations = []

    def record_device(*_):
        observations.append((jnp.zeros(1).device, is_gpu()))

    with_working_dtype(record_device, lambda *_: cpu_seconds)(*args)
    return observations[0]


def test_host_data_move_to_the_accelerator_only_if_faster():
    large = np.broadcast_to(np.float32(1), (10**9, 10))
    assert observe_call(SMALL_ARRAY, cpu_seconds=1e-3) == (CPU, False)
    assert observe_call(SMALL_ARRAY, cpu_seconds=5) == (ACCELERATOR, True)
    assert observe_call(large, cpu_seconds=5) == (CPU, False)


def test_call_runs_on_the_device_of_its_arrays():
    with jax.default_device(ACCELERATOR):
        uncommitted = jnp.asarray(SMALL_ARRAY)
    for x in (uncommitted, jax.device_put(SMALL_ARRAY, ACCELERATOR)):
        assert observe_call(x, cpu_seconds=0) == (ACCELERATOR, True)
    assert observe_call(jax.device_put(SMALL_ARRAY, OTHER_CPU), cpu_seconds=100) == (
        OTHER_CPU,
        False,
    )


def test_a_key_or_scalar_does_not_move_host_data():
    with jax.default_device(ACCELERATOR):
        extras = jax.random.key(0), jax.random.PRNGKey(0), jnp.float32(0.1)
    assert observe_call(SMALL_ARRAY, *extras, cpu_seconds=0) == (CPU, False)


def test_default_device_and_mesh_override_placement():
    with jax.default_device(OTHER_CPU):
        assert observe_call(SMALL_ARRAY, cpu_seconds=100) == (OTHER_CPU, False)
    with jax.default_device(ACCELERATOR):
        assert observe_call(SMALL_ARRAY, cpu_seconds=0) == (ACCELERATOR, True)
    assert observe_call(SMALL_ARRAY, make_cpu_mesh(), cpu_seconds=100) == (CPU, False)
    with jax.set_mesh(make_cpu_mesh()):
        assert observe_call(SMALL_ARRAY, cpu_seconds=100) == (CPU, False)


@pytest.mark.parametrize("cpu_seconds", [0, 100])
def test_results_of_host_data_return_to_the_host(cpu_seconds):
    double = with_working_dtype(jit(lambda x: 2 * x), lambda _: cpu_seconds)
    assert isinstance(double(SMALL_ARRAY), np.ndarray)
    assert double(jax.device_put(SMALL_ARRAY, ACCELERATOR)).device == ACCELERATOR


def test_worker_threads_inherit_the_device_and_the_platform():
    def observe(_):
        return jnp.zeros(1).device, is_gpu()

    with jax.default_device(OTHER_CPU), use_platform("gpu"), create_parallel_map(observe) as run:
        assert run(range(3)) == [(OTHER_CPU, True)] * 3


def test_block_sizes_under_jit_follow_the_device_of_the_arguments():
    get_size = jax.jit(jit(lambda x: x + choose_block_size(1, 1)))
    assert get_size(jax.device_put(0, CPU)) == 1
    lowered = jax.export.export(get_size, platforms=["cuda"])(0).mlir_module()
    assert "dense<128>" in lowered


class PlacementReached(Exception):
    pass


def make_rows(n, p):
    return np.broadcast_to(np.arange(n, dtype=float)[:, None], (n, p))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: jd.LDA().fit(make_rows(150, 4), np.arange(150) % 3), False),
        (lambda: jd.LDA().fit(make_rows(10**6, 30), np.arange(10**6) % 3), False),
        (lambda: jd.cross_validate(jd.LDA(), make_rows(300, 5), np.arange(300) % 2), False),
        (lambda: jd.TrimmedKMeans(5).fit(make_rows(20_000, 10)), False),
        (lambda: jd.NearestCenterRule(make_rows(5, 10)).predict(make_rows(10**6, 10)), False),
        (lambda: jd.TrimmedKMeans(100).fit(make_rows(10**5, 128)), True),
        (lambda: jd.simulate(jd.LDA(), jd.GaussianMixture([-1, 1]), 100, 10**6), True),
        (lambda: jd.monte_carlo_error(jd.Study(make_rows(8192, 2), np.eye(2)), 20_000), True),
    ],
)
def test_public_calls_estimate_their_cost(call, expected, monkeypatch):
    decide = placement.is_faster_on_accelerator

    def report_decision(cpu_seconds, byte_count):
        if cpu_seconds:
            raise PlacementReached(decide(cpu_seconds, byte_count))

    monkeypatch.setattr(placement, "is_faster_on_accelerator", report_decision)
    with pytest.raises(PlacementReached, match=str(expected)):
        call()


@pytest.mark.parametrize(
    "labels", [np.int32([1, 0, 2, 1]), np.int8([7, 3, 3, 100]), np.int32([-1, 5, 70_000, 5])]
)
def test_labels_encoded_on_the_device_equal_those_on_the_host(labels):
    on_device = jax.device_put(labels, ACCELERATOR)
    for classes in (None, [9, *np.unique(labels)[::-1].tolist()]):
        codes, names, _ = encode_labels(on_device, classes, keep_on_device=True)
        np.testing.assert_array_equal(np.array(names)[codes], labels)
        assert names == encode_labels(labels, classes)[1]
        assert isinstance(codes, jax.Array) == (labels.min() >= 0)


@requires_gpu
def test_a_fit_to_device_arrays_stays_on_the_device():
    sample = jd.GaussianMixture(np.float32([-1, 1])).draw(0, 100)
    x, y = jax.device_put((sample.x, sample.y), ACCELERATOR)
    assert jd.Sample(x, y).y.device == jd.LDA().fit(x, y).means.device == ACCELERATOR
    np.testing.assert_allclose(jd.LDA().fit(x, y).means, jd.LDA().fit(sample).means, 1e-5)
