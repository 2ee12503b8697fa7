"""Invariance of linear classifiers to units, redundant columns, devices and transformations."""

import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxdiscrim as jd
from tests.devices import make_cpu_mesh
from tests.procedures.oracles import WEIGHTS, X, Y, fit_ignoring_warnings

NOISY_X = X + np.random.default_rng(0).normal(size=X.shape)  # No class is separated.
ONES = np.ones(150)


@pytest.fixture(params=[jd.LDA, jd.Logistic, jd.IndicatorRegression], scope="module")
def procedure(request):
    return request.param()


def compute_contrasts(procedure, x, weights=ONES, y=Y, new=None):
    scores = fit_ignoring_warnings(procedure, x, y, weights=weights).rule.scores(
        x if new is None else new
    )
    return scores - scores[:, :1]


@given(st.integers(0, 2**32))
def test_contrasts_are_invariant_to_affine_maps(procedure, seed):
    random = np.random.default_rng(seed)
    mixing = np.linalg.qr(random.normal(size=(4, 4)))[0] * 10 ** random.uniform(-9, 9, 4)
    transformed = (NOISY_X + 1e3 * random.normal(size=4)) @ mixing
    assert_allclose(
        compute_contrasts(procedure, transformed), compute_contrasts(procedure, NOISY_X), atol=1e-7
    )


def test_contrasts_are_invariant_to_a_shift_of_1e8(procedure):
    near, far = (
        fit_ignoring_warnings(procedure, x, Y, weights=ONES).predict(x) for x in (X, X + 1e8)
    )
    assert_array_equal(far, near)
    assert_allclose(
        compute_contrasts(procedure, NOISY_X + 1e8),
        compute_contrasts(procedure, NOISY_X),
        atol=1e-4,
    )


@pytest.mark.parametrize("shift", [0, 1e8])
@pytest.mark.parametrize("kind", ["constant", "rounding", "sum"])
def test_contrasts_are_invariant_to_redundant_columns(procedure, kind, shift):
    x = NOISY_X[:, :3] + shift
    extra = {"constant": 0.1 * ONES, "rounding": (X[:, 0] + 0.3) - X[:, 0], "sum": x.sum(axis=1)}
    train, plain = np.c_[x, extra[kind]], np.c_[x, 0 * ONES]
    new = train if kind == "sum" else np.c_[x, 5 * ONES]
    assert_allclose(
        compute_contrasts(procedure, train, new=new), compute_contrasts(procedure, plain), atol=1e-4
    )


def test_class_indicator_column_separates_its_class_without_affecting_others(procedure):
    x = np.c_[X[:, 1:], Y == 0]
    predicted = fit_ignoring_warnings(procedure, x, Y, weights=ONES).predict(x)
    assert_array_equal(predicted == 0, Y == 0)
    assert np.mean(predicted != Y) < 0.15


@pytest.mark.parametrize("kind", [jd.LDA, jd.Logistic])
def test_a_column_equal_to_the_class_code_gives_no_errors(kind):
    x = np.c_[np.random.default_rng(0).normal(size=(150, 3)), Y]
    assert_array_equal(fit_ignoring_warnings(kind(), x, Y, weights=ONES).predict(x), Y)


def test_integer_weights_equal_repeated_rows_and_zero_weight_rows_are_ignored(procedure):
    counts = np.resize([0, 1, 2], 150)
    rows = np.repeat(np.arange(150), counts)
    corrupted = np.where(counts[:, None] > 0, NOISY_X, 1e100)
    expected = compute_contrasts(procedure, NOISY_X[rows], y=Y[rows], new=NOISY_X)
    assert_allclose(
        compute_contrasts(procedure, corrupted, counts, new=NOISY_X), expected, atol=1e-9
    )
    assert_array_equal(
        compute_contrasts(procedure, NOISY_X, ONES / 150), compute_contrasts(procedure, NOISY_X)
    )


def test_a_fit_pickles_and_prints(procedure):
    fit = fit_ignoring_warnings(procedure, NOISY_X, np.array(["<b>", "$x^$", "c"])[Y], weights=ONES)
    copy = pickle.loads(pickle.dumps(fit))
    assert_array_equal(copy.predict(NOISY_X), fit.predict(NOISY_X))
    assert repr(copy) == repr(fit)


def test_sharded_rows_give_the_same_fit(procedure):
    sharding = NamedSharding(make_cpu_mesh(), PartitionSpec("rows"))
    x, y, weights = np.pad(NOISY_X, ((0, 2), (0, 0))), np.pad(Y, (0, 2)), np.pad(WEIGHTS, (0, 2))
    with jax.enable_x64(True):
        fit = fit_ignoring_warnings(procedure, jax.device_put(x, sharding), y, weights=weights)
    expected = fit_ignoring_warnings(procedure, NOISY_X, Y, weights=WEIGHTS)
    for ours, theirs in zip(*map(jax.tree.leaves, (fit, expected)), strict=True):
        assert_allclose(ours, theirs, atol=1e-9)


def test_jitted_fit_is_correct_or_reports_a_failure_status(procedure):
    fit = jax.jit(lambda x: procedure.fit(x, Y))
    for x in NOISY_X, NOISY_X + 1e3, np.c_[NOISY_X[:, :3], 2024 * ONES]:
        expected = fit_ignoring_warnings(procedure, x, Y, weights=ONES).predict(x)
        assert_array_equal(fit(x).predict(x), expected)
    invalid_inputs = {
        jd.Status.PRECISION_LOST: [NOISY_X + 1e8, NOISY_X + np.array([0, 0, 0, 1e9])],
        jd.Status.BAD_DATA: [np.where(NOISY_X > 8, np.nan, NOISY_X)],
    }
    for status, tables in invalid_inputs.items():
        for x in tables:
            assert fit(x).status == status
            assert (fit(x).predict(NOISY_X) == -1).all()


def test_gradients_match_finite_differences_at_a_spherical_covariance(procedure):
    noise = np.random.default_rng(1).normal(size=(3, 50, 4))
    noise = np.linalg.qr((noise - noise.mean(axis=1, keepdims=True)).reshape(150, 4))[0]
    x, move = 12 * noise + np.eye(4)[Y], np.random.default_rng(2).normal(size=X.shape)

    def compute_contrast(x):
        rule = fit_ignoring_warnings(procedure, x, Y, weights=ONES).rule
        return (rule.intercept_at_zero + rule.coef[0]) @ np.array([1.0, -1.0, 0.0])

    expected = (compute_contrast(x + 1e-5 * move) - compute_contrast(x - 1e-5 * move)) / 2e-5
    assert (jax.jit(jax.grad(compute_contrast))(x) * move).sum() == pytest.approx(
        expected, rel=1e-3
    )


def test_kernels_lower_for_cuda(procedure):
    exported = jax.export.export(
        jax.jit(lambda x: procedure.fit(x, Y).rule.coef), platforms=["cuda"]
    )
    assert exported(jax.ShapeDtypeStruct(X.shape, np.float32)).out_avals[0].shape == (4, 3)


def test_fit_rejects_ill_posed_or_oversized_problems(procedure):
    with pytest.raises(ValueError, match="Every class has one row"):
        procedure.fit(X, np.arange(150))
    with pytest.raises(ValueError, match="at most 5000 classes"):
        procedure.fit(np.zeros(6000), np.arange(6000))
    with pytest.raises(ValueError, match="at least two classes"):
        procedure.fit(X, np.zeros(150))
    with pytest.raises(ValueError, match="at most 10000 columns"):
        procedure.fit(np.zeros((2, 10_001)), [0, 1])
