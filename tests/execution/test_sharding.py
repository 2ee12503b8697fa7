"""Sharded fits against fits on one device, in one process and in two."""

import os
import pickle
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxdiscrim as jd
from tests.datasets import make_blobs
from tests.devices import make_cpu_mesh

X, Y = make_blobs(6000, gap=6)
Y %= 3
WEIGHTS = np.random.default_rng(0).integers(0, 3, len(X)).astype(float)


def make_sharding(kind=AxisType.Explicit, shape=(4,), spec=None):
    names = ("a", "b")[: len(shape)]
    mesh = make_cpu_mesh(shape, names, kind)
    return jax.NamedSharding(mesh, jax.P(names) if spec is None else spec)


def assert_same(first, second, tolerance):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("procedure", "weights", "rows"),
    [
        (jd.TrimmedKMeans(3), None, make_sharding()),
        (jd.TClust(3), WEIGHTS, make_sharding(AxisType.Auto, (2, 2))),
        (jd.LDA(), WEIGHTS, make_sharding()),
        (jd.IndicatorRegression(), None, make_sharding(AxisType.Auto)),
        (jd.RobustLDA(), None, make_sharding()),
        (jd.Stepwise(), None, make_sharding()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_fit_on_four_devices_equals_fit_on_one(procedure, weights, rows):
    single = procedure.fit(X, Y, weights=weights)
    with jax.enable_x64(True):
        x = jax.device_put(X, rows)
        fit = procedure.fit(x, Y, weights=weights)
        assert_same(fit.params, single.params, 1e-9)
        np.testing.assert_array_equal(fit.predict(x), single.predict(X))
        assert fit.rule.scores(x).sharding.is_equivalent_to(rows, 2)
    if hasattr(fit, "labels"):
        assert fit.labels.sharding.is_equivalent_to(rows, 1)
        np.testing.assert_array_equal(fit.labels, single.labels)


@pytest.mark.parametrize(
    "procedure", [jd.TrimmedKMeans(3), jd.TClust(3), jd.LDA(), jd.IndicatorRegression()]
)
def test_sharded_fit_communicates_only_small_sums(procedure):
    def lower_fit(n):
        x = jax.ShapeDtypeStruct((n, 2), np.float32, sharding=make_sharding())
        y = jax.ShapeDtypeStruct((n,), np.int32, sharding=make_sharding())
        return jax.jit(lambda x, y: procedure.fit(x, y, classes=[0, 1, 2])).lower(x, y)

    text = lower_fit(4_000_000).compile().as_text()
    assert not re.search(r" (all-gather|all-to-all|collective-permute)", text)
    results = re.findall(r"= (.*?) all-reduce", text)
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    assert 0 < max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes) <= 200_000


def test_fit_rejects_unsupported_shardings():
    by_column = jax.device_put(
        X.astype(np.float32), make_sharding(shape=(2, 2), spec=jax.P("a", "b"))
    )
    with pytest.raises(ValueError, match="only its rows can be split; pass"):
        jd.TrimmedKMeans(3).fit(by_column)


@pytest.mark.parametrize("procedure", [jd.TrimmedKMeans(2), jd.LDA()])
def test_ten_billion_rows_are_counted_in_64_bits(procedure):
    x = jax.ShapeDtypeStruct((10**10, 10), np.float32, sharding=make_sharding())
    y = jax.ShapeDtypeStruct((10**10,), np.int32, sharding=make_sharding())
    fit = jax.jit(lambda x, y: procedure.fit(x, y, classes=[0, 1]))
    with pytest.raises(ValueError, match="enable_x64"):
        fit.eval_shape(x, y)
    with jax.enable_x64(True):
        result = fit.eval_shape(x, y)
    assert {leaf.dtype for leaf in jax.tree.leaves(result.params)} == {np.dtype("float32")}
    assert procedure.supervised or result.sizes.dtype == np.int64


def test_64_bit_counts_give_the_same_fit(monkeypatch):
    monkeypatch.setattr("jaxdiscrim._execution.sharding._MAX_INT32_ROW_COUNT", 5000)
    with jax.enable_x64(True):
        fit = jd.TrimmedKMeans(3, n_init=40).fit(jax.device_put(X, make_sharding()))
    monkeypatch.undo()
    assert fit.sizes.dtype == np.int64
    np.testing.assert_array_equal(fit.labels, jd.TrimmedKMeans(3).fit(X).labels)


WORKER_SCRIPT = """
import pickle, sys
import jax, numpy as np
import jaxdiscrim as jd
from experiments.two_processes import join_processes
from tests.datasets import make_blobs

process = int(sys.argv[2])
sharding = join_processes(sys.argv[1], process)
x, y = (np.split(a, 2)[process] for a in make_blobs(6000, gap=6))
shard_rows = lambda rows: jax.make_array_from_process_local_data(sharding, rows)
x = x.astype(np.float32)
results = [
    jd.TrimmedKMeans(3).fit(shard_rows(x)).params,
    jd.LDA().fit(shard_rows(x), shard_rows(np.int32(y % 3)), classes=[0, 1, 2]).params,
    jd.simulate(jd.LDA(), jd.GaussianMixture([-1, 1]), 20, 7, mesh=sharding.mesh).errors,
    jd.monte_carlo_error(jd.Study([[1.0], [2], [3]], [[1.0]]), 200, mesh=sharding.mesh).mean,
]
if process == 1:
    x[5, 0] = np.nan
try:
    jd.TrimmedKMeans(3).fit(shard_rows(x))
except ValueError as error:
    pickle.dump((jax.device_get(results), str(error)), open(sys.argv[3], "wb"))
"""


def test_two_process_fit_equals_one_process_and_errors_reach_both(tmp_path, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER_SCRIPT, address, str(process), tmp_path / str(process)],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for process in range(2)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    expected = [
        jd.TrimmedKMeans(3).fit(X).params,
        jd.LDA().fit(X, Y).params,
        jd.simulate(jd.LDA(), jd.GaussianMixture([-1, 1]), 20, 7).errors,
        jd.monte_carlo_error(jd.Study([[1.0], [2], [3]], [[1.0]]), 200).mean,
    ]
    for process in range(2):
        results, message = pickle.loads((tmp_path / str(process)).read_bytes())
        assert_same(results, expected, 1e-4)
        assert "NaN" in message
