"""The accuracy of results on the device, against references computed in float64 on the host."""

from collections.abc import Callable

import jax
import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

import jaxdiscrim as jd
from experiments.benchmarks.data import make_groups

LIMITS = {np.float64: 1e-9, np.float32: 1e-4}


def check_inertia(dtype: type) -> float:
    x = make_groups(100_000, 10, 5)[0].astype(dtype)
    fit = jax.device_get(jd.TrimmedKMeans(5, 0.1).fit(x))
    costs = ((x.astype(float)[:, None] - fit.centers) ** 2).sum(axis=2).min(axis=1)
    return fit.inertia / np.sort(costs)[:90_000].sum() - 1


def check_screened_labels(dtype: type) -> float:
    """The largest relative excess of a chosen centre's squared distance over the minimum."""
    x = np.random.default_rng(0).normal(size=(2**17, 64)).astype(dtype)
    x[::2] += 100
    labels = np.asarray(jd.NearestCenterRule(x[:50]).predict(x))
    costs = cdist(x, x[:50], "sqeuclidean")[50:]
    return (costs[np.arange(len(costs)), labels[50:]] / costs.min(axis=1)).max() - 1


def check_likelihood(dtype: type) -> float:
    x = make_groups(100_000, 10, 5)[0].astype(dtype)
    fit = jax.device_get(jd.TClust(5, 0.1).fit(x))
    normals = map(stats.multivariate_normal, fit.centers, fit.covariances)
    best = (np.column_stack([normal.logpdf(x) for normal in normals]) + np.log(fit.priors)).max(1)
    return fit.log_likelihood / np.sort(best)[10_000:].sum() - 1


def check_covariance(dtype: type) -> float:
    x, y = make_groups(100_000, 10, 5)
    x = x.astype(dtype)
    pooled = sum(np.cov(x[y == j].T) * ((y == j).sum() - 1) for j in range(5)) / (len(x) - 5)
    return abs(np.asarray(jd.LDA().fit(x, y).covariance) - pooled).max() / pooled.max()


def check_influence(dtype: type) -> float:
    """Against the closed form for 2-means, with classes N(-1, 1) and N(1, 1)."""
    model, density = jd.GaussianMixture(dtype([-1, 1]), variances=1.0), stats.norm.pdf(1)
    center = 2 * stats.norm.cdf(1) - 1 + 2 * density
    expected = density / 4 * ((3 - center) / (0.5 - center * density)) ** 2
    influence = jd.influence(jd.TrimmedKMeans(2, 0), model, dtype([3]), order=2)
    return float(influence[0]) / expected - 1


def check_exact_error(dtype: type) -> float:
    """Against the closed form for the discriminant, with the same classes."""
    misclassification_rates = stats.norm.cdf(-2 / np.sqrt(0.2)), stats.norm.cdf(-1 / np.sqrt(1.05))
    expected = (
        misclassification_rates[0]
        + misclassification_rates[1]
        - 2 * misclassification_rates[0] * misclassification_rates[1]
    )
    study = jd.Study(dtype([2]), dtype([[1]]), n0=10, n1=10)
    return float(jd.exact_error(study)) / expected - 1


CHECKS: dict[str, Callable[[type], float]] = {
    "Trimmed k-means inertia": check_inertia,
    "Screened labels": check_screened_labels,
    "TCLUST likelihood": check_likelihood,
    "LDA covariance": check_covariance,
    "Second-order influence": check_influence,
    "Exact expected error": check_exact_error,
}
