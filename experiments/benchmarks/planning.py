"""Errors over grids of Barra's settings, sampling designs and sample sizes."""

import functools
import math

import numpy as np

import jaxdiscrim as jd
from experiments.benchmarks import planning_baselines as baselines
from experiments.benchmarks.harness import Case, extrapolate_time, format_max_difference

N_FEATURES = 8
N_DRAWS = 20_000


def draw_settings(count: int) -> tuple[np.ndarray, ...]:
    """The arguments of a study. Each setting has its own mu, lam, sizes and prior."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(count + 1, N_FEATURES, 3 * N_FEATURES))
    matrices = factors @ factors.mT / (3 * N_FEATURES)
    return (
        draw_mean_differences(rng, matrices[0], count),
        matrices[0],
        matrices[1:],
        *draw_sizes_and_priors(rng, count),
    )


def draw_mean_differences(rng: np.random.Generator, sigma: np.ndarray, count: int) -> np.ndarray:
    """At Mahalanobis distances from 1.5 to 3."""
    z = rng.normal(size=(count, N_FEATURES))
    z *= rng.uniform(1.5, 3, (count, 1)) / np.linalg.norm(z, axis=1, keepdims=True)
    return z @ np.linalg.cholesky(sigma).T


def draw_sizes_and_priors(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
    """Sizes from 20 to 200, and priors from 0.3 to 0.7."""
    return *np.round(20 * 10 ** rng.random((2, count))), rng.uniform(0.3, 0.7, count)


def compare_estimates(ours: jd.MonteCarloError, theirs: tuple[np.ndarray, np.ndarray]) -> str:
    means, standard_errors = theirs
    gaps = abs(ours.mean - means) / np.hypot(ours.standard_error, standard_errors)
    ratios = ours.standard_error / standard_errors
    return (
        f"{ours.n_draws:,} draws; standard errors {np.median(ratios):.2f} of theirs, at worst "
        f"{ratios.max():.2f}; means within {gaps.max():.1f} of them"
    )


def make_monte_carlo_case(arguments: tuple[np.ndarray, ...], n_draws: int, target: float) -> Case:
    return Case(
        lambda: jd.monte_carlo_error(jd.Study(*arguments), n_draws),
        {"NumPy": functools.partial(baselines.estimate_monte_carlo_error, N_DRAWS, *arguments)},
        target,
        compare_estimates,
    )


def make_equal_standard_error_case() -> Case:
    arguments = draw_settings(512)
    pilot = jd.monte_carlo_error(jd.Study(*arguments), N_DRAWS, key=1)
    ratio = np.median(
        pilot.standard_error / baselines.estimate_monte_carlo_error(N_DRAWS, *arguments)[1]
    )
    return make_monte_carlo_case(arguments, math.ceil(N_DRAWS * ratio**2), target=200)


def make_exact_case() -> Case:
    mu, sigma, *rest = draw_settings(10_000)
    peer = extrapolate_time(
        lambda: baselines.compute_exact_error(mu[:100], sigma, *(part[:100] for part in rest)), 100
    )
    return Case(
        lambda: jd.exact_error(jd.Study(mu, sigma, *rest)),
        {"SciPy quad, from 100 settings": peer},
        100,
        lambda ours, theirs: format_max_difference(ours[:100], theirs),
    )


def make_expansion_case() -> Case:
    rng, (_, sigma, (lam,), *_) = np.random.default_rng(1), draw_settings(1)
    n0, n1, prior1 = draw_sizes_and_priors(rng, 10**6)
    study = jd.Study(draw_mean_differences(rng, sigma, 10**6), sigma, lam, 2 * n0, 2 * n1, prior1)
    return Case(
        lambda: jd.expansion_error(study),
        {
            "NumPy": lambda: baselines.compute_expansion_error(
                study.mu, sigma, lam, study.n0, study.n1, prior1
            )
        },
        1,
        format_max_difference,
    )


def make_okamoto_case() -> Case:
    grid = np.linspace(2, 4, 100)[:, None, None], np.arange(1, 101)[:, None], np.arange(2000, 2100)
    peers = {"NumPy": lambda: baselines.compute_okamoto_error(*grid)}
    return Case(lambda: jd.okamoto_error(*grid), peers, 1, format_max_difference)


def make_sample_size_case() -> Case:
    return Case(
        lambda: jd.sample_size(2.0, 10, 0.01).n0,
        {"NumPy simulation": lambda: baselines.find_sample_size(2.0, 10, 0.01)},
        2,
        lambda ours, theirs: f"{ours} rows against {theirs}",
    )


def make_allocation_case() -> Case:
    (mu,), sigma, *_ = draw_settings(1)
    return Case(
        lambda: jd.optimize_design(sigma, mu, budget=200, partial_cost=0.5).error,
        {
            "SciPy, equal classes only": lambda: baselines.compute_min_design_error(
                sigma, mu, 200, 0.5
            )
        },
        1,
        lambda ours, theirs: f"error {ours:.6f} against {theirs:.6f}",
    )


def make_design_case() -> Case:
    sigma, gamma = draw_settings(1)[1], np.linspace(0, 5, 20_000)
    peers = {"NumPy": lambda: baselines.compute_supplement_design(sigma, gamma)}
    return Case(lambda: jd.supplement_design(sigma, gamma), peers, 1, format_max_difference)


def make_comparison_case() -> Case:
    mu, sigma, lam, *_ = draw_settings(20_000)
    study = jd.Study(mu, sigma, lam)
    return Case(
        lambda: jd.compare_designs(study),
        {"NumPy": lambda: baselines.compute_criterion_range(mu, sigma, lam)},
        1,
        lambda ours, theirs: format_max_difference([ours.lowest, ours.highest], theirs),
    )


def make_paradox_case() -> Case:
    sigma = 0.8 + 0.2 * np.eye(N_FEATURES)
    study = jd.Study(draw_mean_differences(np.random.default_rng(0), sigma, 10**6), sigma)
    peers = {"NumPy": lambda: baselines.compute_paradox_threshold(study.mu, sigma)}
    return Case(lambda: jd.paradox_threshold(study), peers, 1, format_max_difference)


def make_missing_values_case() -> Case:
    rng, sigma = np.random.default_rng(0), draw_settings(1)[1]
    x, y = rng.multivariate_normal(np.zeros(N_FEATURES), sigma, 200_000), np.arange(200_000) % 2
    x[rng.random(x.shape) < 0.2] = np.nan
    peers = {"NumPy": lambda: baselines.estimate_gls_means(x, y, sigma)}
    return Case(lambda: jd.estimate_means(x, y, sigma=sigma).means, peers, 1, format_max_difference)


JOBS = {
    "Monte Carlo, 512 settings x 20,000 draws, k = 8": lambda: make_monte_carlo_case(
        draw_settings(512), N_DRAWS, target=5
    ),
    "Monte Carlo, 512 settings, to an equal median standard error": make_equal_standard_error_case,
    "`exact_error`, 10,000 settings, k = 8": make_exact_case,
    "`expansion_error`, 1,000,000 settings, k = 8": make_expansion_case,
    "`okamoto_error`, 1,000,000 settings": make_okamoto_case,
    "`sample_size`, k = 10": make_sample_size_case,
    "`optimize_design`, k = 8, budget 200": make_allocation_case,
    "`supplement_design`, 20,000 designs, k = 8": make_design_case,
    "`compare_designs`, 20,000 settings, k = 8": make_comparison_case,
    "`paradox_threshold`, 1,000,000 settings, k = 8": make_paradox_case,
    "`estimate_means`, 200,000 x 8, a fifth missing": make_missing_values_case,
}
