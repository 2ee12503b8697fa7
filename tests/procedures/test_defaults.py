"""The default settings give the statistics that they claim."""

import jax
import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.datasets import load_iris

import jaxdiscrim as jd
from experiments.benchmarks.harness import MissingPeer
from experiments.benchmarks.r import load_r_data
from jaxdiscrim import sklearn as estimators


def load_table(name):
    """The columns and class codes of a data set in R's mlbench."""
    try:
        table = load_r_data("mlbench", name, "TRUE")
    except MissingPeer:
        pytest.skip(f"{name} needs R's mlbench")
    return table[:, :-1], table[:, -1].astype(int)


@pytest.mark.optimized
def test_tiny_distant_clusters_are_found_with_any_key():
    true_labels = np.repeat(np.arange(8), [99_970] * 2 + [10] * 6)
    for spacing, key in zip([2000, 2000, 2000, 2000, 500, 9000], range(6), strict=True):
        centers = np.array([[0, 0, 0], [0, 30, 0], *([spacing * j, 0, 0] for j in range(1, 7))])
        noise = np.random.default_rng(key).normal(size=(len(true_labels), 3))
        fit = jd.TrimmedKMeans(8, alpha=0).fit(centers[true_labels] + noise, key=key)
        assert fit.inertia <= (noise**2).sum()


@pytest.mark.parametrize(("n", "p"), [(40, 5), (25, 5)])
def test_robust_lda_is_calibrated_on_small_normal_samples(n, p):
    rng, y, rejected, scales = np.random.default_rng(0), np.arange(n) % 2, [], []
    for _ in range(100):
        x = rng.normal(size=(n, p)) + 2 * y[:, None]
        fit = jd.RobustLDA(shrinkage=0).fit(x, y)
        plain = (np.cov(x[y == 0].T) + np.cov(x[y == 1].T)) / 2
        rejected.append(fit.outliers.mean())
        scales.append((np.linalg.det(fit.covariance) / np.linalg.det(plain)) ** (1 / p))
    assert np.mean(rejected) <= 0.1
    assert 0.88 <= np.mean(scales) <= 1.12


def test_robust_lda_keeps_every_class_and_its_share():
    y = np.repeat([0, 1], [34, 6])
    x = np.random.default_rng(0).normal(size=(40, 5)) + 3 * y[:, None]
    x[:, 0] = np.r_[
        np.zeros(24), np.tile([1, -1], 5), 900, -500, 200, -90, 700, 400
    ]  # Mostly ties.
    fit = jd.RobustLDA(shrinkage=0).fit(x, y)
    np.testing.assert_allclose(fit.priors, [0.85, 0.15])
    assert fit.outliers[y == 1].sum() <= 3


@pytest.mark.optimized
def test_robust_lda_predicts_the_rare_classes_of_shuttle():
    x, y = load_table("Shuttle")
    fit = jd.RobustLDA().fit(x, y)
    np.testing.assert_allclose(fit.priors, np.bincount(y)[1:] / len(y))
    for label in fit.classes:
        assert fit.outliers[y == label].mean() <= 0.5
        assert (fit.predict(x[y == label]) == label).any()


def test_lda_error_has_no_peak_where_row_count_passes_column_count():
    x, y = load_table("Sonar")
    rng, errors = np.random.default_rng(0), {n: [] for n in (61, 62, 70, 121)}
    for _ in range(20):
        ranks = rng.permutation(len(x))
        for n, size_errors in errors.items():
            with pytest.warns(jd.FitWarning, match="shrunk"):
                fit = jd.LDA().fit(x, y, weights=ranks < n)
            size_errors.append((fit.predict(x) != y)[ranks >= n].mean())
    assert max(map(np.mean, errors.values())) < 0.29


def test_shrinkage_counts_only_independent_columns():
    y = np.arange(22) % 2
    x = np.random.default_rng(0).normal(size=(22, 11)) + y[:, None]
    with pytest.warns(jd.FitWarning, match="shrunk"):
        assert jd.LDA().fit(x, y).shrinkage > 0
    assert jd.LDA(shrinkage=0).fit(x, y).shrinkage == 0
    x[:, 10] = x[:, :3].sum(axis=1)
    assert jd.LDA().fit(x, y).shrinkage == 0  # n - c = 2 p.


@pytest.mark.parametrize(
    ("procedure", "n", "p", "distance", "weight"),
    [
        (jd.LDA(), 100, 2, 0, None),
        (jd.LDA(), 40, 10, 1, None),
        (jd.LDA(), 100, 2, 2, 10),
        (jd.Stepwise(), 40, 50, 1, None),
    ],
)
def test_the_interval_covers_the_error_of_the_fitted_rule(procedure, n, p, distance, weight):
    model, y = jd.GaussianMixture(np.outer([0, distance], np.eye(p)[0])), np.arange(n) % 2
    rng, weights, is_covered = np.random.default_rng(0), weight and np.full(n, weight), []
    for _ in range(200):
        sample = jd.Sample(model.means[y] + rng.normal(size=(n, p)), y, weights=weights)
        low, high = jd.cross_validate(procedure, sample).interval
        is_covered.append(low <= jd.error_rate(procedure.fit(sample), model) <= high)
    assert np.mean(is_covered) >= 0.92


@pytest.mark.parametrize(("n", "max_ratio"), [(100, 1.5), (2000, 1.15)])
def test_the_interval_stays_narrow_for_a_stable_rule(n, max_ratio):
    y = np.arange(n) % 2
    x = np.random.default_rng(0).normal(size=(n, 2)) + np.outer(y, [2, 0])
    result = jd.cross_validate(jd.LDA(), x, y)
    wilson = binomtest(round(n * result.error), n).proportion_ci(method="wilson")
    assert np.ptp(wilson) < np.ptp(result.interval) < max_ratio * np.ptp(wilson)


def test_a_class_that_a_training_fold_lacks_is_reported():
    x, y = load_iris(return_X_y=True)
    with pytest.warns(jd.FitWarning, match=r"classes \[7\] lie in one fold"):
        assert jd.cross_validate(jd.LDA(), x, np.r_[7, y[1:]]).unlearned == (7,)
    groups = np.where(y == 2, 99, np.arange(150) % 20)
    with pytest.warns(jd.FitWarning, match=r"classes \[2\] lie in one fold"):
        assert "missing from a training fold" in str(
            jd.cross_validate(jd.LDA(), x, y, groups=groups)
        )


@pytest.mark.parametrize("weight", [0.25, 1e-6, 3])
def test_reported_sums_use_the_weights_as_given(weight):
    x, weights = np.array([[0.0], [2], [10], [14]]), np.full(4, weight)
    estimator = estimators.TrimmedKMeans(2, alpha=0).fit(x, sample_weight=weights)
    assert estimator.inertia_ == pytest.approx(10 * weight)
    halves = [estimator.score(x[rows], sample_weight=weights[rows]) for rows in ([0, 1], [2, 3])]
    np.testing.assert_allclose(halves, [-2 * weight, -8 * weight])
    fits = [jd.TClust(2, alpha=0).fit(x, weights=each) for each in (weights, np.ones(4))]
    assert fits[0].log_likelihood == pytest.approx(weight * fits[1].log_likelihood)


@pytest.mark.parametrize("offset", [0, 1e6 / 3])
def test_equal_class_means_explain_no_variance(offset):
    fit = jd.LDA().fit(np.array([-1, 1, -2, 2]) + offset, list("aabb"))
    np.testing.assert_array_equal(fit.explained_variance_ratio, 0)


def test_the_expansion_is_nan_outside_its_range():
    study = jd.Study(
        np.eye(50)[0], np.eye(50), n0=np.array([5, 10, 5000]), n1=np.array([5, 10, 5000])
    )
    with pytest.warns(jd.FitWarning, match="2 of 3"):
        eager = jd.expansion_error(study)
    for errors in eager, jax.jit(jd.expansion_error)(study):
        np.testing.assert_allclose(errors, [np.nan, np.nan, jd.exact_error(study)[2]], rtol=1e-3)
