"""Scoring trimmed partitions: an information criterion, and agreement between two labellings."""

import numpy as np
from jaxtyping import Float, Int

_RANK_TOLERANCE = 1e-10


def compute_bic(
    sizes: Float[np.ndarray, "a b k"],
    scatters: Float[np.ndarray, "a b k p p"],
    size: float,
    widths: Float[np.ndarray, " p"],
) -> Float[np.ndarray, "a b"]:
    """The BIC of each partition as normal clusters among uniform noise. Lower is better.

    Trimmed rows are the noise, uniform on a box with side lengths `widths`. Every partition thus
    accounts for every row, and different trimmed fractions can be compared. The clusters use the
    best of three covariance models: common spherical, common full, or one per cluster.
    """
    from scipy.special import xlogy

    # An extreme outlier that a fit keeps can overflow its scatter. Such a fit is never chosen.
    is_finite = np.isfinite(scatters).all(axis=(2, 3, 4))
    scatters = np.where(is_finite[..., None, None, None], scatters, scatters[0, -1])
    kept_size, k = sizes.sum(axis=-1), (sizes > 0).sum(axis=-1)
    pooled = np.einsum("abk,abkpq->abpq", sizes, scatters) / kept_size[..., None, None]
    columns = _find_independent_columns(pooled[0, -1])
    p, block = len(columns), (..., columns[:, None], columns)
    # Clusters of repeated values would otherwise have an unbounded likelihood.
    variances = np.diagonal(pooled, axis1=-2, axis2=-1)[..., columns]
    floor = _RANK_TOLERANCE * np.maximum(variances, variances[0, -1])[..., None] * np.eye(p)
    scatters, pooled = scatters[block], pooled[block] + floor

    def compute_penalized_deviance(
        covariances: np.ndarray, n_parameters: np.ndarray | int
    ) -> np.ndarray:
        mean_squared_distance = np.einsum("...pq,...pq->...", np.linalg.inv(covariances), scatters)
        per_row = p * np.log(2 * np.pi) + np.linalg.slogdet(covariances)[1] + mean_squared_distance
        return (sizes * per_row).sum(axis=-1) + n_parameters * np.log(size)

    common = pooled[:, :, None]
    spherical = np.trace(common, axis1=-2, axis2=-1)[..., None, None] / max(p, 1) * np.eye(p)
    # Shrinking to the common covariance, with a weight of p + 2 rows, keeps the covariance of a
    # small cluster well-conditioned.
    cluster_weight = (sizes / (sizes + p + 2))[..., None, None]
    per_cluster = cluster_weight * scatters + (1 - cluster_weight) * common
    covariance_entry_count = p * (p + 1) // 2
    cluster_deviance = np.min(
        [
            compute_penalized_deviance(spherical, 1),
            compute_penalized_deviance(common, covariance_entry_count),
            compute_penalized_deviance(per_cluster, k * covariance_entry_count),
        ],
        0,
    )

    trimmed_size = np.maximum(size - kept_size, 0)
    prior_log_likelihood = xlogy(sizes, sizes / size).sum(axis=-1) + xlogy(
        trimmed_size, trimmed_size / size
    )
    noise_cost = trimmed_size * np.log(widths[columns]).sum()
    bic = (
        cluster_deviance
        - 2 * prior_log_likelihood
        + 2 * noise_cost
        + (k * (p + 1) + (trimmed_size > 0.5)) * np.log(size)
    )
    return np.where(is_finite, bic, np.inf)


def estimate_noise_ranges(x: Float[np.ndarray, "n p"]) -> Float[np.ndarray, " p"]:
    """The range of each column, clipped to bound the effect of a few extreme outliers."""
    minimum, low, high, maximum = np.quantile(
        x[:: -(-len(x) // 20_000)], [0, 0.05, 0.95, 1], axis=0
    )
    max_extension = np.where(high > low, 2 * (high - low), np.inf)
    return np.maximum(
        np.minimum(maximum, high + max_extension) - np.maximum(minimum, low - max_extension), 1e-300
    )


def compute_adjusted_rand(first: Int[np.ndarray, " m"], second: Int[np.ndarray, " m"]) -> float:
    """Hubert and Arabie's index: 1 for the same partition, near 0 for unrelated ones."""

    def count_pairs(labels: np.ndarray) -> float:
        counts = np.bincount(labels)
        return float(counts @ (counts - 1))

    expected_pairs = (
        count_pairs(first) * count_pairs(second) / max(len(first) * (len(first) - 1), 1)
    )
    max_excess = (count_pairs(first) + count_pairs(second)) / 2 - expected_pairs
    return (
        (count_pairs(first * (second.max() + 1) + second) - expected_pairs) / max_excess
        if max_excess > 0
        else 1.0
    )


def _find_independent_columns(covariance: Float[np.ndarray, "p p"]) -> Int[np.ndarray, " r"]:
    from scipy.linalg.lapack import dpstrf

    deviations = np.sqrt(np.diag(covariance).clip(1e-300))
    _, pivots, rank, _ = dpstrf(covariance / deviations / deviations[:, None], tol=_RANK_TOLERANCE)
    return np.sort(pivots[:rank] - 1)
