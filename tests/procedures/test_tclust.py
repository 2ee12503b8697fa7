import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

import jaxdiscrim as jd
from jaxdiscrim._trimming.criterion import Clusters
from jaxdiscrim._trimming.elliptical import Ellipsoids, EllipticalCriterion
from tests.datasets import make_blobs

X, GROUPS = make_blobs()
IRIS, WINE = datasets.load_iris().data, datasets.load_wine().data


def compute_log_densities(fit, x):
    normals = map(stats.multivariate_normal, fit.centers, fit.covariances)
    return np.log(fit.priors) + np.column_stack([normal.logpdf(x) for normal in normals])


def test_eigenvalue_restriction_is_no_worse_than_r_tclust():
    fit = jd.TClust(3, n_trimmed=15).fit(IRIS)
    assert fit.log_likelihood >= -122.87387854615471  # tclust 2.1.2, median at its defaults.
    eigenvalues = np.linalg.eigvalsh(fit.covariances)
    assert eigenvalues.max() / eigenvalues.min() == pytest.approx(12, rel=1e-10)
    best = np.sort(compute_log_densities(fit, IRIS).max(axis=1))
    assert fit.log_likelihood == pytest.approx(best[15:].sum(), rel=1e-12)
    assert fit.score(IRIS) == pytest.approx(fit.log_likelihood, rel=1e-12)
    assert fit.cutoff == pytest.approx(best[15], rel=1e-12)
    np.testing.assert_allclose(fit.priors, fit.sizes / 135)


def test_determinant_restriction_is_no_worse_than_r_tclust_in_any_units():
    procedure = jd.TClust(2, n_trimmed=18, restrict="determinants")
    fit = procedure.fit(WINE)
    assert fit.log_likelihood >= -2489.692672721336  # tclust 2.1.2, median at its defaults.
    assert np.ptp(np.linalg.slogdet(fit.covariances)[1]) <= np.log(12) + 1e-9
    units = 10.0 ** np.arange(-6, 7)
    assert procedure.fit(WINE * units).log_likelihood >= -2489.692672721336


def test_without_a_binding_ratio_the_estimates_are_the_clusters_moments():
    fit = jd.TClust(3, max_ratio=1e6).fit(X)
    for j in range(3):
        rows = X[fit.labels == j]
        np.testing.assert_allclose(fit.centers[j], rows.mean(axis=0))
        np.testing.assert_allclose(fit.covariances[j], np.cov(rows.T, bias=True))


def test_equal_weights_and_ratio_one_give_trimmed_k_means():
    fit = jd.TClust(3, max_ratio=1, equal_weights=True).fit(X)
    round_ = jd.TrimmedKMeans(3).fit(X)
    np.testing.assert_array_equal(fit.labels, round_.labels)
    variance = round_.inertia / (2 * 190)
    assert fit.log_likelihood == pytest.approx(-190 * (np.log(3 * 2 * np.pi * variance) + 1))


def test_tclust_separates_elongated_clusters_where_k_means_fails():
    rng = np.random.default_rng(0)
    groups = np.arange(200) % 3
    x = rng.normal(size=(200, 2)) * [10, 0.5] + np.outer(groups, [0, 5])
    fit = jd.TClust(3, 0, max_ratio=1000).fit(x)
    assert adjusted_rand_score(groups, fit.labels) == 1
    assert adjusted_rand_score(groups, jd.TrimmedKMeans(3, 0).fit(x).labels) < 0.2


@pytest.mark.parametrize("far", [30, 1e300])
def test_the_mixture_fit_is_a_fixed_point_of_trimmed_em(far):
    x = make_blobs(gap=3.5)[0]
    x[0] = far
    fit = jd.TClust(3, likelihood="mixture", max_ratio=1e6, tol=0, max_iter=5000).fit(x)
    assert fit.labels[0] == -1
    kept = x[fit.labels >= 0]
    joint = compute_log_densities(fit, kept)
    posteriors = special.softmax(joint, axis=1)
    assert fit.log_likelihood == pytest.approx(special.logsumexp(joint, axis=1).sum(), rel=1e-12)
    np.testing.assert_allclose(fit.predict_proba(kept), posteriors, atol=1e-12)
    np.testing.assert_allclose(fit.priors, posteriors.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(fit.centers, (posteriors / posteriors.sum(0)).T @ kept, atol=1e-5)


def test_mixture_fit_rejects_differentiation():
    with pytest.raises(NotImplementedError, match="bootstrap"):
        jax.eval_shape(jax.grad(lambda x: jd.TClust(2, likelihood="mixture").fit(x).cutoff), X)


def test_doubt_equals_the_density_ratio():
    fit = jd.TClust(3, n_trimmed=15).fit(IRIS)
    *_, second, best = np.sort(compute_log_densities(fit, IRIS), axis=1).T
    expected = np.exp(np.where(fit.labels >= 0, second - best, best - fit.cutoff))
    np.testing.assert_allclose(fit.doubt(IRIS), expected, rtol=1e-9)


def test_tclust_finds_clusters_of_identical_rows():
    groups = np.arange(200) % 3
    x = np.array([[0.1, 7], [3.3, 1], [9, 4]])[groups]
    with pytest.warns(jd.FitWarning, match="no upper bound"):
        fit = jd.TClust(3, 0).fit(x)
    np.testing.assert_array_equal(fit.labels, groups)
    x[groups > 0] += 0.3 * np.random.default_rng(0).normal(size=(133, 2))
    np.testing.assert_array_equal(jd.TClust(3, 0).fit(x).labels, groups)


@pytest.mark.parametrize("by_determinant", [False, True])
def test_derivatives_at_repeated_eigenvalues_match_finite_differences(by_determinant):
    @jax.jit
    def compute_covariances(scatters):
        clusters = Clusters(np.zeros((3, 2)), np.ones(3), Ellipsoids(scatters, None, None))
        return EllipticalCriterion(12.0, by_determinant).covariances(clusters)

    scatters = np.multiply.outer([1.0, 20, 400], np.eye(2))
    change = np.broadcast_to([[0.3, 1], [1, -0.7]], scatters.shape)
    with jax.enable_x64(True):
        _, slope = jax.jvp(compute_covariances, (scatters,), (change,))
        step = compute_covariances(scatters + 1e-4 * change) - compute_covariances(
            scatters - 1e-4 * change
        )
    np.testing.assert_allclose(slope, np.asarray(step) / 2e-4, atol=1e-6)
