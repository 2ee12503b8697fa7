"""Trimmed 2-means on a line and error rates in plain SciPy, from formulas derived by hand."""

import math

import numpy as np
from scipy import optimize, stats

ALPHA, MEANS, PRIORS = 0.05, (-1.5, 1.5), (0.3, 0.7)
STEP = 1e-6


def compute_normal_pdf(z: float) -> float:
    return math.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def compute_normal_cdf(z: float) -> float:
    return math.erfc(-z / math.sqrt(2)) / 2


def compute_interval_moments(
    lower: float, upper: float, center: float, mean: float
) -> tuple[float, float, float]:
    """E (x - center)^j over an interval, for j = 0, 1, 2 and x normal with variance 1."""
    at_lower, at_upper = compute_normal_pdf(lower - mean), compute_normal_pdf(upper - mean)
    mass = compute_normal_cdf(upper - mean) - compute_normal_cdf(lower - mean)
    first = (mean - center) * mass + at_lower - at_upper
    edges = (lower - center) * at_lower - (upper - center) * at_upper
    return mass, first, (mean - center) * first + mass + edges


def evaluate_contaminated_equations(params: np.ndarray, x: float, epsilon: float) -> list[float]:
    left, right, radius = params.tolist()
    middle = (left + right) / 2
    cells = (
        (left - radius, min(left + radius, middle), left),
        (max(right - radius, middle), right + radius, right),
    )
    residual_sums, kept = [], 0.0
    for lower, upper, center in cells:
        share = epsilon * (lower <= x <= upper)
        weighted_residual, kept = share * (x - center), kept + share
        for mean, prior in zip(MEANS, PRIORS, strict=True):
            mass, first, _ = compute_interval_moments(lower, upper, center, mean)
            weighted_residual += (1 - epsilon) * prior * first
            kept += (1 - epsilon) * prior * mass
        residual_sums.append(weighted_residual)
    return [*residual_sums, kept - (1 - ALPHA)]


def solve_equations(
    start: np.ndarray, x: float = 0, epsilon: float = 0
) -> tuple[np.ndarray, float]:
    """The root next to `start`, and its error under the clean model."""
    params = optimize.fsolve(
        evaluate_contaminated_equations, start, (x, epsilon), full_output=True
    )[0]
    middle = (params[0] + params[1]) / 2
    return params, PRIORS[0] * compute_normal_cdf(MEANS[0] - middle) + PRIORS[
        1
    ] * compute_normal_cdf(middle - MEANS[1])


def find_clean_root() -> tuple[np.ndarray, float]:
    return solve_equations(np.array([*MEANS, 2.0]))


def compute_influence(points: np.ndarray, root: np.ndarray) -> np.ndarray:
    """By finite differences, with one warm-started root per point."""
    root, error = solve_equations(root + 1e-7)
    return np.array([(solve_equations(root, x, STEP)[1] - error) / STEP for x in points.tolist()])


def find_maximum(function) -> float:
    """The maximum of a function of points on the line, over ever finer grids."""
    center = 0
    for half_width in 6 * 0.02 ** np.arange(3):
        points = center + np.linspace(-half_width, half_width, 101)
        center = points[(values := function(points)).argmax()]
    return values.max()


def find_worst_error(epsilon: float) -> float:
    """A local fit at each point, from the clean root."""
    root = find_clean_root()[0]
    return find_maximum(
        lambda points: np.array([solve_equations(root, x, epsilon)[1] for x in points.tolist()])
    )


def compute_nearest_mean_error(means: np.ndarray) -> float:
    """For unit normal classes with equal priors, by SciPy's multivariate normal CDF."""

    def compute_success_rate(j: int) -> float:
        gaps = np.delete(means, j, axis=0) - means[j]
        distribution = stats.multivariate_normal(cov=gaps @ gaps.T, abseps=1e-6, seed=0)
        return distribution.cdf((gaps**2).sum(axis=1) / 2)

    return 1 - np.mean([compute_success_rate(j) for j in range(len(means))])


def compute_closed_form_loss(alpha: float, m: float) -> float:
    """The excess error of trimmed 2-means at means of -m and m, from its symmetric solution."""

    def compute_half_cell_moments(center: float, radius: float) -> list[tuple[float, float, float]]:
        cell = max(0, center - radius), center + radius, center
        return [compute_interval_moments(*cell, m), compute_interval_moments(*cell, -m)]

    def evaluate_equations(params: np.ndarray) -> list[float]:
        near, far = compute_half_cell_moments(*params.tolist())
        return [near[0] + far[0] - (1 - alpha), near[1] + far[1]]

    center, radius = m * (2 * compute_normal_cdf(m) - 1) + 2 * compute_normal_pdf(m), m + 40
    if alpha > 0:
        center, radius = optimize.fsolve(evaluate_equations, [center, 1.3 - alpha]).tolist()
    near, far = compute_half_cell_moments(center, radius)
    variance = (near[2] + far[2]) / 2
    slope = variance + ((center - m) * near[1] + (center + m) * far[1]) / 2
    return m * compute_normal_pdf(m) / 4 * variance / slope**2
