"""Constants that make robust scatter estimates right for normal data."""

import functools
import math
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammainc, gammaln
from jaxtyping import Array, Float, Int

from jaxdiscrim._numerics.probability.normal import compute_normal_quantile

COVERAGE = 0.975  # The share of normal rows that reweighting keeps.
_NEWTON_STEP_COUNT = 7
# Pison, Van Aelst and Willems (2002), for subsets of 1/2 and 7/8 of the rows; raw, then reweighted.
# The bias is exp(a) / n^b for p = 1 and 2. For more it is a / p^b at n = 2 p^2 and at n = 3 p^2.
_LOW_DIMENSION_BIAS = np.array(
    [
        [
            [[0.262024, 0.604757], [-0.351585, 1.016466]],
            [[0.673293, 0.691366], [0.446538, 1.066908]],
        ],
        [
            [[1.110981, 1.518289], [-0.660468, 0.889396]],
            [[3.111017, 1.914011], [0.794736, 1.100819]],
        ],
    ]
)
_HIGH_DIMENSION_BIAS = np.array(
    [
        [
            [[1.427646, 1.262633], [0.455179, 1.111925]],
            [[1.061411, 1.289080], [0.294241, 1.096493]],
        ],
        [
            [[1.028426, 1.676599], [0.544482, 1.259945]],
            [[0.268003, 1.359686], [0.343791, 1.251590]],
        ],
    ]
)
_MAX_BIAS = 0.8  # The fitted curves pass 1 below about two rows per column.


def tabulate_chi_squared(n_features: int, dtype: np.dtype) -> tuple[Array, ...]:
    """By degrees of freedom: the median, the cutoff, and 1 / the variance truncated at it."""
    return tuple(jnp.asarray(column, dtype) for column in _compute_chi_squared_table(n_features))


@functools.lru_cache(maxsize=32)
def _compute_chi_squared_table(n_features: int) -> tuple[np.ndarray, ...]:
    """In NumPy, since importing SciPy would add a tenth to the time of a first fit."""
    orders = np.arange(n_features + 1).clip(1) / 2
    log_gammas = np.array([math.lgamma(order + 1) for order in orders])
    term_indices = np.arange(1, 50 + 12 * math.isqrt(n_features))

    def evaluate_gamma(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gamma distribution function by its power series, and the first term of that."""
        first_terms = np.exp(orders * np.log(y) - y - log_gammas)
        later_terms = np.cumprod(y[:, None] / (orders[:, None] + term_indices), axis=1)
        return first_terms * (1 + later_terms.sum(axis=1)), first_terms

    def find_quantile(level: float) -> np.ndarray:
        y = _approximate_gamma_quantile(orders, NormalDist().inv_cdf(level))
        for _ in range(_NEWTON_STEP_COUNT):
            mass, first_terms = evaluate_gamma(y)
            y = y - (mass - level) * y / (orders * first_terms)
        return y

    cutoff = find_quantile(COVERAGE)
    return 2 * find_quantile(0.5), 2 * cutoff, COVERAGE / (COVERAGE - evaluate_gamma(cutoff)[1])


def _approximate_gamma_quantile(order: Any, normal_quantile: Any) -> Any:
    """Wilson and Hilferty's approximation."""
    return order * (1 - 1 / (9 * order) + normal_quantile / (3 * order**0.5)) ** 3


def compute_trimming_factor(kept: Float[Array, ""], rank: Int[Array, ""]) -> Float[Array, ""]:
    """One over the variance of a standard normal within the ball that holds the mass `kept`."""
    order, level = jnp.maximum(rank, 1).astype(kept.dtype) / 2, jnp.where(kept < 1, kept, 0.5)

    def compute_log_step(log_y: Array) -> Array:
        return jnp.exp(order * log_y - jnp.exp(log_y) - gammaln(order))

    def run_newton_step(log_y: Array, _: None) -> tuple[Array, None]:
        return log_y - (gammainc(order, jnp.exp(log_y)) - level) / compute_log_step(log_y), None

    start = _approximate_gamma_quantile(order, compute_normal_quantile(level))
    log_y, _ = lax.scan(run_newton_step, jnp.log(start), length=_NEWTON_STEP_COUNT)
    return jnp.where(kept < 1, level / (level - compute_log_step(log_y) / order), 1)


def compute_size_factors(
    size: Float[Array, ""],
    subset_size: Float[Array, ""],
    nominal_share: Float[Array, ""],
    rank: Int[Array, ""],
) -> Float[Array, "2"]:
    """The factors that remove the bias of the raw and reweighted determinants in small samples."""
    p = jnp.maximum(rank, 1).astype(size.dtype)
    low = jnp.asarray(_LOW_DIMENSION_BIAS, size.dtype)[:, jnp.clip(rank, 1, 2) - 1]
    high = _HIGH_DIMENSION_BIAS.astype(size.dtype)
    logs = np.log(high[..., 0]) - high[..., 1] * jnp.log(p)
    position = jnp.log(size / (2 * p * p)) / np.log(1.5).item()
    log_biases = jnp.where(
        p > 2,
        logs[:, 0] + position * (logs[:, 1] - logs[:, 0]),
        low[..., 0] - low[..., 1] * jnp.log(size),
    )
    half = (size + p + 1) // 2
    # The paper's share runs from 1/2, for `half` rows, to 1. A range of it gives `subset_size`.
    step, steps = 0.5 / jnp.maximum(size - half, 1), subset_size - 2 * half + size
    share = jnp.clip(nominal_share, step * steps, step * (steps + 1))
    knots, biases = (
        np.array([0.5, 0.875, 1], size.dtype),
        jnp.pad(jnp.exp(log_biases), ((0, 0), (0, 1))),
    )
    return 1 / (
        1 - jnp.minimum(jax.vmap(jnp.interp, (None, None, 0))(share, knots, biases), _MAX_BIAS)
    )


def solve_biweight_threshold(breakdown: Float[Array, ""], rank: Int[Array, ""]) -> Float[Array, ""]:
    """The c^2 at which a chi-square s has E[1 - (1 - s / c^2)_+^3] = `breakdown`."""
    p = jnp.maximum(rank, 1).astype(breakdown.dtype)
    orders = np.arange(4, dtype=p.dtype)
    moments = jnp.stack([1 + 0 * p, p, p * (p + 2), p * (p + 2) * (p + 4)])

    def run_newton_step(log_threshold: Array, _: None) -> tuple[Array, None]:
        terms = np.array([1, -3, 3, -1], p.dtype) * moments * jnp.exp(-orders * log_threshold)
        terms *= gammainc(p / 2 + orders, jnp.exp(log_threshold) / 2)
        mean_loss = 1 - terms.sum()
        return log_threshold - mean_loss * jnp.log(mean_loss / breakdown) / (orders @ terms), None

    start = jnp.log(p / -jnp.expm1(jnp.log1p(-breakdown) / 3))
    return jnp.exp(lax.scan(run_newton_step, start, length=_NEWTON_STEP_COUNT)[0])
