import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxdiscrim as jd
from tests.analysis.example_procedures import ClassMeans, HostClassMeans, MedianCut, ShuffledHalves
from tests.devices import make_cpu_mesh

N = 2000
MODEL = jd.GaussianMixture([-1, 1])
# A sample without noise: the quantiles of the two classes.
QUANTILES = np.add.outer([-1, 1], stats.norm.ppf((np.arange(N // 2) + 0.5) / (N // 2))).ravel()
LABELLED_SAMPLE = jd.GaussianMixture([[-1, 0], [1, 1]], priors=[0.4, 0.6]).draw(0, 300)
X, Y = LABELLED_SAMPLE.x, LABELLED_SAMPLE.y


def compute_midpoint(fit):
    return fit.centers.mean()


@pytest.mark.parametrize(("alpha", "true"), [(0, 1.455), (0.05, 2.712)])
def test_empirical_influence_includes_the_boundary_terms(alpha, true):
    # The closed form at x = 1.8. Without the boundary terms it would be 0.63 and 0.77.
    influence = jd.empirical_influence(
        jd.TrimmedKMeans(2, alpha, init=MODEL.means), QUANTILES, of=compute_midpoint
    )
    assert influence[abs(QUANTILES - 1.8).argmin()] == pytest.approx(true, rel=0.03)
    assert influence.mean() == pytest.approx(0, abs=1e-12)


def test_empirical_influence_supports_any_field_of_the_fit():
    # Trimming the mean of the costs at their quantile has the influence of winsorising them.
    procedure = jd.TrimmedKMeans(2, init=MODEL.means)
    fit = procedure.fit(QUANTILES)
    capped = np.minimum(((QUANTILES - fit.centers) ** 2).min(axis=0), fit.radius**2)
    influence = jd.empirical_influence(
        procedure, QUANTILES, of=lambda fit: {"cost": fit.inertia / N}
    )
    np.testing.assert_allclose(influence["cost"], capped - capped.mean(), atol=0.05)


def test_standard_errors_scale_with_units_and_ignore_an_outlier():
    def compute_errors(x, unit=1.0, origin=0.0):
        procedure = jd.TrimmedKMeans(2, init=origin + unit * MODEL.means)
        return jd.standard_errors(procedure, origin + unit * x) / unit

    x = np.append(MODEL.draw(0, N - 1).x, 9)
    for same in (
        compute_errors(x, origin=1e8),
        compute_errors(x, unit=1e-9),
        compute_errors(np.append(x[:-1], 1e300)),
    ):
        np.testing.assert_allclose(same, compute_errors(x), rtol=1e-6)


@pytest.mark.parametrize(("k", "p", "n"), [(2, 5, 2000), (3, 2, 500)])
def test_intervals_cover_the_centres_at_the_nominal_rate(k, p, n):
    means = np.zeros((k, p))
    means[:, :2] = [[-1.5, 0], [1.5, 0], [0.3, 2.6]][:k]
    model, procedure = jd.GaussianMixture(means), jd.TrimmedKMeans(k, init=means)

    def run_replicate(key):
        x = model.draw(key, n).x
        return procedure.fit(x).centers, jd.standard_errors(procedure, x)

    centers, errors = jax.lax.map(run_replicate, jax.random.split(jax.random.key(0), 400))
    assert 0.93 <= np.mean(abs(centers - centers.mean(axis=0)) <= 1.96 * errors) <= 0.97


def test_standard_errors_of_error_rates_match_simulation():
    model = jd.GaussianMixture([-1.5, 1.5], priors=[0.3, 0.7])
    procedure = jd.TrimmedKMeans(2, 0, init=model.means)

    def run_replicate(key):
        sample = model.draw(key, N)

        def errors(fit):
            return jd.error_rate(fit, model), jd.error_rate(fit, sample)

        return errors(procedure.fit(sample))[0], jd.standard_errors(procedure, sample, of=errors)

    errors, estimates = jax.lax.map(run_replicate, jax.random.split(jax.random.key(0), 300))
    np.testing.assert_allclose(np.median(estimates, axis=1), errors.std(), rtol=0.15)


@pytest.mark.parametrize("outlier", [3.0, 1e9])
def test_a_median_has_its_known_standard_error(outlier):
    x = np.append(QUANTILES[:-1], outlier)
    error = jd.standard_errors(MedianCut(), x, of=lambda fit: fit.params)
    assert error == pytest.approx(1 / (2 * stats.norm.pdf(1) * N**0.5), rel=0.02)


def test_logistic_standard_errors_equal_the_sandwich_estimator():
    fit, design = jd.Logistic().fit(X, Y), np.c_[np.ones(len(X)), X]
    probability = special.expit(fit.rule.scores(X)[:, 1])
    scores = design * (Y - probability)[:, None]
    bread = np.linalg.inv(design.T * probability * (1 - probability) @ design)
    sandwich = np.sqrt(np.diag(bread @ scores.T @ scores @ bread) * 300 / 299)
    np.testing.assert_allclose(jd.standard_errors(jd.Logistic(), X, Y)[:, 0], sandwich, rtol=1e-6)
    with pytest.raises(ValueError, match="singular"):
        jd.standard_errors(jd.Logistic(), X[:, [0, 0]], Y)


def test_lda_influence_is_the_derivative_in_a_weight():
    def compute_probability(fit):
        return fit.predict_proba(X[:1])[0, 0]

    def fit_reweighted(step):
        weights = np.full(300, 2 - 2 * step) + 600 * step * (np.arange(300) == 7)
        return compute_probability(jd.LDA().fit(X, Y, weights=weights))

    influence = jd.empirical_influence(
        jd.LDA(), X, Y, weights=np.full(300, 2), of=compute_probability
    )
    assert influence[7] == pytest.approx(
        (fit_reweighted(1e-6) - fit_reweighted(-1e-6)) / 2e-6, rel=1e-5
    )


def test_standard_errors_treat_weights_as_row_counts():
    counts = np.arange(300) % 3
    weighted = jd.standard_errors(ClassMeans(), X, Y, weights=counts)
    x, y = X.repeat(counts, axis=0), Y.repeat(counts)
    np.testing.assert_allclose(weighted, jd.standard_errors(ClassMeans(), x, y), rtol=1e-10)
    resampled = jd.bootstrap(ClassMeans(), X, Y, weights=counts, n_replicates=1000)
    np.testing.assert_allclose(resampled.standard_error, weighted, rtol=0.1)


def test_bootstrap_of_means_agrees_on_one_device_a_mesh_and_the_host():
    result = jd.bootstrap(ClassMeans(), X, Y, n_replicates=1000)
    exact = [stats.sem(X[j == Y]) for j in (0, 1)]
    np.testing.assert_allclose(result.standard_error, exact, rtol=0.1)
    lower, upper = result.interval(0.9)
    np.testing.assert_allclose(upper - lower, 2 * 1.645 * np.array(exact), rtol=0.15)
    assert "1000 resamples, 0 failed" in repr(result)
    mesh = make_cpu_mesh()
    for procedure, devices in (ClassMeans(), mesh), (HostClassMeans(), None):
        short_run = jd.bootstrap(procedure, X, Y, n_replicates=5, mesh=devices)
        np.testing.assert_allclose(short_run.values, result.values[:5], rtol=1e-10)


def test_bootstrap_aligns_clusters_with_the_original_fit():
    result = jd.bootstrap(ShuffledHalves(), QUANTILES)
    assert abs(result.values - result.estimate).max() < 0.12


def test_bootstrap_counts_resamples_without_a_class_as_failed():
    with pytest.warns(jd.FitWarning, match="left out"):
        result = jd.bootstrap(jd.LDA(), X, np.arange(300) == 0)
    assert stats.binomtest(int(result.n_failed), 200, np.exp(-1)).pvalue > 1e-3


def test_sensitivity_curve_of_a_class_mean_matches_the_closed_form():
    points = np.array([[0.0, 1.0], [50.0, -3.0]])
    curve = jd.sensitivity_curve(ClassMeans(), X, Y, at=points, label=[0, 1], copies=3)
    for j in (0, 1):
        exact = 303 * (points[j] - X[j == Y].mean(axis=0)) / ((j == Y).sum() + 3)
        np.testing.assert_allclose(curve[j, [j, 1 - j]], [exact, [0, 0]], atol=1e-10)


def test_sensitivity_curve_approaches_the_influence_and_is_bounded_by_trimming():
    procedure = jd.TrimmedKMeans(2, init=MODEL.means)
    curve = jd.sensitivity_curve(
        procedure, QUANTILES, at=[1.8, 9, 1e6], copies=40, of=compute_midpoint
    )
    assert curve[0] == pytest.approx(2.712, rel=0.25)
    assert curve[1] == pytest.approx(curve[2], abs=1e-6)


def compute_min_inertia(x, n_kept, k):
    """The minimum sum of squares of `n_kept` of the points about k <= 2 centres, by brute force."""
    x = np.sort(x)

    def compute_window_inertias(size):
        return size * np.lib.stride_tricks.sliding_window_view(x, size).var(axis=1)

    if k == 1:
        return compute_window_inertias(n_kept).min()
    return min(
        (
            np.minimum.accumulate(compute_window_inertias(size))[: len(x) - n_kept + 1]
            + compute_window_inertias(n_kept - size)[size:]
        ).min()
        for size in range(1, n_kept)
    )


@pytest.mark.parametrize(("small", "trimmed"), [(50, 0), (45, 10), (45, 30), (15, 10), (25, 20)])
def test_breakdown_agrees_with_the_cost_criterion(small, trimmed):
    x = jd.GaussianMixture([-3, 3]).draw(small, [small, 100 - small]).x[:, 0]
    procedure = jd.TrimmedKMeans(2, n_trimmed=trimmed)
    labels = procedure.fit(x).labels
    group = np.flatnonzero(labels == np.bincount(labels[labels >= 0]).argmin())

    def is_breakdown(j):
        rest, kept = np.delete(x, group[:j]), 100 - trimmed
        return j > trimmed or compute_min_inertia(rest, kept - j, 1) < compute_min_inertia(
            rest, kept, 2
        )

    assert jd.breakdown_point(procedure, x) == next(filter(is_breakdown, range(1, 100))) / 100


def test_sample_analyses_reject_invalid_arguments():
    with pytest.raises(ValueError, match="bootstrap"):
        jd.standard_errors(ShuffledHalves(), QUANTILES)
    with pytest.raises(TypeError, match="function of a fit"):
        jd.empirical_influence(ClassMeans(), X, Y, of="centers")
    with pytest.raises(ValueError, match="label"):
        jd.sensitivity_curve(ClassMeans(), X, Y, at=X)
    with pytest.raises(ValueError, match="repeat them"):
        jd.breakdown_point(ShuffledHalves(), jd.Sample(X, weights=Y))
    with pytest.raises(ValueError, match="limit is 5000"):
        jd.standard_errors(ClassMeans(), np.eye(4, 3000), [0, 0, 1, 1])
