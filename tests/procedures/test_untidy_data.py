"""Properties that both trimming procedures must have."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdiscrim as jd
from tests.datasets import make_blobs

X, GROUPS = make_blobs()

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.parametrize("procedure", [jd.TrimmedKMeans, jd.TClust]),
]


@pytest.mark.parametrize(
    "change",
    [lambda x: x + 1e9, lambda x: x * 1e-9, lambda x: (x + 1e5).astype(np.float32)],
    ids=["shifted", "tiny", "float32"],
)
def test_labels_are_invariant_to_location_and_scale(procedure, change):
    fit = procedure(3).fit(change(X))
    np.testing.assert_array_equal(fit.labels, procedure(3).fit(X).labels)
    np.testing.assert_array_equal(fit.predict(change(X)), fit.labels)


@pytest.mark.parametrize("code", [1e12, 1e300])
def test_extreme_outlier_does_not_change_the_fit_of_other_rows(procedure, code):
    clean, x = procedure(3).fit(X), X.copy()
    x[np.argmin(clean.labels)] = code
    fit = procedure(3).fit(x)
    np.testing.assert_array_equal(fit.labels, clean.labels)
    np.testing.assert_array_equal(fit.predict(x), clean.labels)
    np.testing.assert_allclose(fit.centers, clean.centers, rtol=1e-10)


def test_integer_weights_equal_repeated_rows(procedure):
    weights = np.random.default_rng(0).multinomial(len(X), np.full(len(X), 1 / len(X)))
    fit, repeated = procedure(3).fit(X, weights=weights), procedure(3).fit(X.repeat(weights, 0))
    np.testing.assert_allclose(fit.centers, repeated.centers, rtol=1e-10)
    np.testing.assert_array_equal(fit.sizes, repeated.sizes)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(0, 100))
def test_fit_to_integer_data_trims_the_exact_row_count(procedure, seed, n_trimmed):
    x = make_blobs(seed=seed)[0].round()
    fit = procedure(3, n_trimmed=n_trimmed).fit(x)
    kept = fit.labels >= 0
    assert (~kept).sum() == n_trimmed
    np.testing.assert_array_equal(fit.predict(x)[kept], fit.labels[kept])
    np.testing.assert_array_equal(fit.sizes, np.bincount(fit.labels[kept]))


def test_the_iteration_limit_is_reported(procedure):
    with pytest.warns(jd.FitWarning, match="max_iter"):
        assert not procedure(3, max_iter=1).fit(X).converged


def test_gradients_hold_the_assignments_fixed(procedure):
    def summarize_fit(x):
        fit = procedure(3).fit(x)
        rest = (
            [fit.inertia, fit.radius]
            if procedure is jd.TrimmedKMeans
            else [
                fit.log_likelihood,
                fit.cutoff,
                fit.covariances[0, 0, 1],
                fit.covariances[2, 1, 1],
            ]
        )
        return [fit.centers[1, 0], *rest]

    x = X * [1, 0.2]  # Flat enough for TCLUST's restriction to bind.
    direction = np.random.default_rng(0).normal(size=X.shape)
    differences = (
        np.subtract(summarize_fit(x + 1e-6 * direction), summarize_fit(x - 1e-6 * direction)) / 2e-6
    )
    with jax.enable_x64(True):
        jacobian = jax.jit(jax.jacrev(summarize_fit))(x)
    slopes = (np.array(jacobian) * direction).sum(axis=(1, 2))
    np.testing.assert_allclose(slopes, differences, rtol=1e-6, atol=1e-8)
