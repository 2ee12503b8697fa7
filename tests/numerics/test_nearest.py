"""Every strategy for the nearest centre, against float64 differences in SciPy."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import jaxdiscrim as jd
from jaxdiscrim._execution.platforms import use_platform
from jaxdiscrim._numerics.neighbors import nearest
from jaxdiscrim._numerics.neighbors.screening import Screen, screen_rows

N, P, K = 3000, 40, 70
pytestmark = pytest.mark.usefixtures("half_precision_at_any_size", "full_precision_products")


@pytest.fixture(scope="module")
def full_precision_products():
    with jax.default_matmul_precision("highest"):
        yield


def make_hard_cases(dtype):
    """Rows and centres, keyed by the cause of rounding error in their matrix product."""
    rng = np.random.default_rng(0)
    x, centers = rng.normal(size=(N, P)), rng.normal(size=(K, P))
    far = 1e3 if dtype == np.float32 else 1e11
    sides = np.arange(N)[:, None] % 2 * far
    first, second = centers[rng.integers(K, size=(2, N))]
    shifts = rng.choice([-1, 1], (N, 1)) * 10 ** rng.uniform(-5, -2, (N, 1))
    cases = {
        "noise": (x, centers),
        "far from zero": (x + far, centers + far),
        "close centres far from their median": (x + sides, centers + sides[:K]),
        "near ties": ((first + second) / 2 + shifts * (first - second), centers),
        "exact ties": (x.round(), centers.round()[np.arange(K) % 50]),
        "beyond float16": (x * 1e12, centers * 1e12),
        "below float16": (x * 1e-12, centers * 1e-12),
        "extreme and inactive": (
            np.r_[x[:1] * 1e30, x[1:]],
            np.r_[centers[2:], x[:1] * 1e30, x[:1] * np.inf],
        ),
    }
    return {name: tuple(array.astype(dtype) for array in case) for name, case in cases.items()}


def assert_is_nearest(actual, x, centers, name=""):
    expected, eps = cdist(x, centers, "sqeuclidean"), np.finfo(x.dtype).eps
    np.testing.assert_array_equal(actual[1], expected.argmin(axis=1), name)
    np.testing.assert_allclose(actual[0], expected.min(axis=1), 200 * eps, err_msg=name)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("k", "p"), [(5, 3), (5, 70), (70, 3)])
def test_every_strategy_finds_the_nearest_centre(platform, dtype, k, p):
    rng = np.random.default_rng(0)
    x, centers = rng.normal(size=(9000, p)).astype(dtype), rng.normal(size=(k, p)).astype(dtype)
    centers[3] = centers[1]

    @jax.jit
    def find_costs_and_labels(x, centers):
        points = nearest.Points.center(x, np.zeros(p, dtype))
        return nearest.find_nearest(points, centers), nearest.find_nearest_center(x, centers)

    with jax.enable_x64(dtype == np.float64), use_platform(platform):
        actual = find_costs_and_labels(x, centers)
    expected, eps = cdist(x, centers, "sqeuclidean"), np.finfo(dtype).eps
    for costs, labels in actual:
        np.testing.assert_allclose(costs, expected.min(axis=1), rtol=200 * eps, atol=200 * eps)
        np.testing.assert_array_equal(labels, expected.argmin(axis=1))


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_screening_is_exact_and_equal_on_both_platforms(dtype):
    find = jax.jit(nearest.find_nearest_center)
    for name, (x, centers) in make_hard_cases(dtype).items():
        with jax.enable_x64(dtype == np.float64), use_platform("gpu"):
            forced = jax.device_get(find(x, centers))
        assert_is_nearest(forced, x, centers, name)
        with jax.enable_x64(dtype == np.float64), use_platform("cpu"):
            default = jax.device_get(find(x, centers))
        np.testing.assert_array_equal(default, forced, name)


@functools.partial(jax.jit, static_argnums=2)
def screen_about_zero(x, centers, is_half_precision):
    return screen_rows(x, centers, 0, Screen.prepare(x, is_half_precision))


@pytest.mark.parametrize("is_half_precision", [False, True])
@given(seed=st.integers(0, 10**6), offset=st.floats(0, 300), exponent=st.integers(-10, 10))
def test_screening_assigns_decided_rows_to_their_nearest_centre(
    is_half_precision, seed, offset, exponent
):
    rng = np.random.default_rng(seed)
    x, centers = (np.float32((rng.normal(size=(m, P)) + offset) * 10.0**exponent) for m in (N, K))
    labels, is_decided = jax.device_get(screen_about_zero(x, centers, is_half_precision))
    np.testing.assert_array_equal(labels[is_decided], cdist(x, centers).argmin(axis=1)[is_decided])


@pytest.mark.parametrize(("is_half_precision", "max_share"), [(False, 0.002), (True, 0.06)])
def test_screening_decides_most_rows(is_half_precision, max_share):
    _, is_decided = screen_about_zero(*make_hard_cases(np.float32)["noise"], is_half_precision)
    assert 1 - is_decided.mean() < max_share


def test_predict_is_exact_for_close_centres_far_from_the_origin():
    x, centers = make_hard_cases(np.float32)["close centres far from their median"]
    expected = cdist(x, centers).argmin(axis=1)
    np.testing.assert_array_equal(jd.NearestCenterRule(centers).predict(x), expected)


def test_screened_costs_have_the_gradient_of_the_squared_distance():
    x, centers = make_hard_cases(np.float32)["noise"]
    gradient = jax.jit(jax.grad(lambda x: nearest.find_nearest_center(x, centers)[0].sum()))(x)
    np.testing.assert_allclose(gradient, 2 * (x - centers[cdist(x, centers).argmin(axis=1)]), 1e-6)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("p", [1, 3, P])
def test_a_traced_row_with_nan_is_predicted_as_minus_one(platform, p):
    x, centers = (array[:K, :p].copy() for array in make_hard_cases(np.float32)["noise"])
    x[5, 0] = np.nan
    with use_platform(platform):
        labels = jax.jit(jd.NearestCenterRule(centers).predict)(x)
    assert np.flatnonzero(labels < 0).tolist() == [5]


@pytest.mark.parametrize(("dtype", "distance"), [(np.float32, 1e4), (np.float64, 1e10)])
def test_a_fit_separates_close_groups_far_from_the_median(dtype, distance):
    groups = np.arange(400) % 4
    means = np.eye(2, P)[[0, 0, 1, 1]] * distance + np.eye(1, P, 2) * [[0], [20], [0], [20]]
    x = (means[groups] + np.random.default_rng(0).normal(size=(400, P))).astype(dtype)
    init = (means + np.eye(1, P, 2) * [[8], [-8], [8], [-8]]).astype(dtype)
    fit = jd.TrimmedKMeans(4, 0, init=init).fit(x)
    np.testing.assert_array_equal(fit.labels, groups)
    expected = [x[groups == j].mean(axis=0, dtype=float) for j in range(4)]
    np.testing.assert_allclose(fit.centers, expected, atol=0.01)
