"""The planning jobs in plain NumPy and SciPy, each from a formula derived for it alone."""

import itertools

import numpy as np
from scipy import integrate, linalg, special, stats


def diagonalise_study(mu: np.ndarray, sigma: np.ndarray, lam: np.ndarray) -> tuple[np.ndarray, ...]:
    """The difference and lam's eigenvalues, where sigma is the identity and lam is diagonal."""
    inverse = linalg.inv(np.linalg.cholesky(sigma))
    spectrum, axes = np.linalg.eigh(inverse @ lam @ inverse.T)
    return np.einsum("si,sij->sj", mu @ inverse.T, axes), spectrum


def estimate_monte_carlo_error(
    n_draws, mu, sigma, lam, n0, n1, prior1
) -> tuple[np.ndarray, np.ndarray]:
    """Plain draws of (4), shared by all settings, as matrix products in cache-sized blocks."""
    z, spectrum = diagonalise_study(mu, sigma, lam)
    s0, s1 = np.sqrt(spectrum / n0[:, None]), np.sqrt(spectrum / n1[:, None])
    a, b = np.random.default_rng(0).normal(size=(2, len(sigma), n_draws))
    aa, ab, bb = a * a, a * b, b * b
    means, deviations = np.empty((2, len(z)))
    for start in range(0, len(z), 8):
        rows = slice(start, start + 8)
        y, u, v, p1 = z[rows], s0[rows], s1[rows], prior1[rows, None]
        zz, z0, z1 = (y * y).sum(axis=1, keepdims=True), (y * u) @ a, (y * v) @ b
        own, other = (u * u) @ aa, zz + 2 * z1 + (v * v) @ bb
        length = np.sqrt(own + other - 2 * (z0 + (u * v) @ ab))
        g = np.log(p1 / (1 - p1)) + (own - other) / 2
        errors = (1 - p1) * special.ndtr(g / length)
        errors += p1 * special.ndtr(-(g + zz + z1 - z0) / length)
        means[rows], deviations[rows] = errors.mean(axis=1), errors.std(axis=1)
    return means, deviations / np.sqrt(n_draws)


def compute_exact_error(mu, sigma, lam, n0, n1, prior1) -> np.ndarray:
    """Gil-Pelaez inversion of the characteristic function, by adaptive quadrature to 1e-9."""

    def compute_class_error(squares, a, b, beta):
        def evaluate_integrand(u):
            t = 1j * u
            delta = 1 + t * (b - a) - t * t * (a + b + a * b)
            psi = beta * t + (squares * (t * t * (1 + a) - t) / delta - np.log(delta)).sum() / 2
            return np.exp(psi).imag / u

        return 0.5 + integrate.quad(evaluate_integrand, 0, np.inf, epsabs=1e-9, epsrel=0)[0] / np.pi

    def compute_error(z, spectrum, n0, n1, p1):
        a, b, beta = spectrum / n0, spectrum / n1, np.log(p1 / (1 - p1))
        return (1 - p1) * compute_class_error(z**2, a, b, beta) + p1 * compute_class_error(
            z**2, b, a, -beta
        )

    return np.array(list(map(compute_error, *diagonalise_study(mu, sigma, lam), n0, n1, prior1)))


def compute_expansion_error(mu, sigma, lam, n0, n1, prior1) -> np.ndarray:
    precision = linalg.inv(sigma)
    slope = mu @ precision
    d = np.sqrt(np.einsum("si,si->s", slope, mu))
    along = np.einsum("si,si->s", slope @ lam, slope) / d**2
    c = np.log(prior1 / (1 - prior1)) / d
    bayes = (1 - prior1) * special.ndtr(c - d / 2) + prior1 * special.ndtr(-c - d / 2)
    density = np.sqrt(prior1 * (1 - prior1) / (2 * np.pi)) * np.exp(-(d**2) / 8 - c**2 / 2)
    weight = d / 2 + 2 * c**2 / d + 2 * c * (n0 - n1) / (n0 + n1)
    across = (precision @ lam).trace() - along
    return bayes + (1 / n0 + 1 / n1) * density / 4 * (2 * across / d + weight * along)


def compute_okamoto_error(d, k, n) -> np.ndarray:
    slope = np.exp(-(d**2) / 8) * (d / 2 + 2 * (k - 1) / d) / (4 * np.sqrt(2 * np.pi))
    return special.ndtr(-d / 2) + slope / n


def find_sample_size(distance: float, k: int, excess: float, n_draws: int = 4096) -> int:
    """Bisection on the mean error of LDA, over Wishart draws that are the same for every size."""

    def compute_error(n: int) -> float:
        rng, mu = np.random.default_rng(0), distance * np.eye(k)[0]
        first, second = rng.normal(size=(2, n_draws, k)) / np.sqrt(n)
        scatter = stats.wishart.rvs(2 * n - 2, np.eye(k), n_draws, rng)
        slope = np.linalg.solve(scatter, (mu + second - first)[..., None])[..., 0]
        slope /= np.linalg.norm(slope, axis=1, keepdims=True)
        threshold = (slope * (mu + first + second)).sum(axis=1) / 2
        return (special.ndtr(-threshold) + special.ndtr(threshold - slope @ mu)).mean() / 2

    low, high = k, 1024
    while high - low > 1:
        middle = (low + high) // 2
        is_sufficient = compute_error(middle) <= special.ndtr(-distance / 2) + excess
        low, high = (low, middle) if is_sufficient else (middle, high)
    return high


def compute_supplement_design(sigma, gamma) -> np.ndarray:
    return np.linalg.inv(linalg.inv(sigma) + np.multiply.outer(gamma, np.diag(1 / np.diag(sigma))))


def compute_min_design_error(sigma, mu, budget: int, partial_cost: float) -> float:
    """The minimum exact error over the class-symmetric designs that use the entire budget."""

    def compute_error(n_complete: int) -> float:
        gamma = (budget / 2 - n_complete) // partial_cost / n_complete
        sizes = np.array([n_complete])
        return compute_exact_error(
            mu[None], sigma, compute_supplement_design(sigma, [gamma]), sizes, sizes, [0.5]
        )[0]

    return min(map(compute_error, range(1, budget // 2 + 1)))


def compute_criterion_range(mu, sigma, lam) -> tuple[np.ndarray, np.ndarray]:
    """Barra's (6) for equal priors, at its minimum and maximum over the directions of mu."""
    inverse = linalg.inv(np.linalg.cholesky(sigma))
    gains = np.linalg.eigvalsh(inverse @ lam @ inverse.T) - 1
    weight = ((mu @ inverse.T) ** 2).sum(axis=1, keepdims=True) / 4 - 1
    extremes = gains.sum(axis=1, keepdims=True) + weight * gains[:, [0, -1]]
    return extremes.min(axis=1), extremes.max(axis=1)


def compute_paradox_threshold(mu, sigma) -> np.ndarray:
    precision, variances = linalg.inv(sigma), np.diag(sigma)
    slope = mu @ precision
    squared = (slope * mu).sum(axis=1)
    along = slope**2 @ variances / squared
    separate = np.diag(precision) @ variances + (squared / 4 - 1) * along
    return np.maximum(separate / (len(sigma) + squared / 4 - 1) - 2, 0)


def estimate_gls_means(x, y, sigma) -> np.ndarray:
    """One inverse for each pattern of missing entries."""
    k, c, is_observed = len(sigma), y.max() + 1, ~np.isnan(x)
    cells = y * 2**k + is_observed @ 2 ** np.arange(k)[::-1]
    counts = np.bincount(cells, minlength=c * 2**k).reshape(c, -1)
    sums = np.array([np.bincount(cells, v, c * 2**k) for v in np.where(is_observed, x, 0).T])
    patterns = np.array(list(itertools.product((0, 1), repeat=k)))
    padding = (1 - patterns[:, None]) * np.eye(k)
    weights = np.linalg.inv(sigma * patterns[:, None] * patterns[..., None] + padding) - padding
    weighted = np.einsum("rij,jcr->ci", weights, sums.reshape(k, c, -1))
    return np.linalg.solve(np.tensordot(counts, weights, 1), weighted[..., None])[..., 0]
