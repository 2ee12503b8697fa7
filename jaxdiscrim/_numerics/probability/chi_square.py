"""The noncentral chi-square distribution, smooth to every order even where it is central.

Write F_a(y, m) for P(X / 2 <= y), where X has 2a degrees of freedom and noncentrality 2m.
Then dF_a/dm = F_(a+1) - F_a and dF_a/dy = F_(a-1) - F_a, so a sequence of consecutive orders a
gives all derivatives, and autodiff never traces the series.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._numerics.probability.normal import compute_normal_tail

# The m, by bytes per float, above which the square root of X is approximated as normal.
_SERIES_LIMIT = {8: 5000.0, 4: 100.0}


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def compute_cdf_sequence(
    y: Float[Array, " n"], m: Float[Array, ""], min_order: float, order_count: int
) -> Float[Array, "orders n"]:
    """F_a(y, m) for a = min_order, min_order + 1, ...; y > 0 and 2 * min_order is an integer."""
    limit = _SERIES_LIMIT[y.dtype.itemsize]
    excess = (2 * (min_order + np.arange(order_count)[:, None]) - 1).astype(y.dtype)
    squared = 2 * jnp.maximum(m, limit) + excess
    z_score = (jnp.sqrt(squared) - jnp.sqrt(2 * y)) * lax.rsqrt(1 - excess / (2 * squared))
    z_score += (
        excess * (2 * jnp.minimum(z_score**2, 100) + 1) / (12 * squared**1.5)
    )  # The skewness.
    series = _sum_poisson_mixture(y, jnp.where(m <= limit, m, 0), min_order, order_count, limit)
    return jnp.where(m <= limit, series, compute_normal_tail(z_score))


@compute_cdf_sequence.defjvp
def _apply_recurrence(
    min_order: float, order_count: int, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    extended = compute_cdf_sequence(*primals, min_order - 1, order_count + 2)
    cdfs = extended[1:-1]
    return cdfs, (extended[:-2] - cdfs) * tangents[0] + (extended[2:] - cdfs) * tangents[1]


def _sum_poisson_mixture(
    y: Array, m: Array, min_order: float, order_count: int, limit: float
) -> Array:
    """The sum over j of Poisson(j; m) F_(a+j)(y, 0), with as many terms as this m needs."""
    base_order = min_order % 1  # F_0 is 1 and F_(1/2) is erf; a recurrence gives the rest.
    first = min(min_order, base_order)
    start_steps = round(min_order - first) + np.arange(order_count)
    orders = first + np.arange(start_steps[-1] + math.ceil(_count_terms(limit)) + 2)
    signs, log_gammas = np.array([_compute_log_gamma(order + 1) for order in orders], y.dtype).T
    log_factorials = np.array([math.lgamma(j + 1) for j in range(len(orders))], y.dtype)
    table = jnp.asarray(np.stack([orders.astype(y.dtype), signs, log_gammas], axis=1))
    log_y, log_m = jnp.log(y), jnp.log(jnp.maximum(m, jnp.finfo(y.dtype).tiny))

    def compute_decrement(order: Array | float, sign: Array, log_gamma: Array) -> Array:
        return sign * jnp.exp(order * log_y - y - log_gamma)

    def add_term(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, central, total = state
        j = jnp.maximum(step - start_steps, 0)
        poisson = jnp.exp(j.astype(y.dtype) * log_m - m - jnp.asarray(log_factorials)[j])
        total += jnp.where(step >= start_steps, poisson, 0)[:, None] * central
        return step + 1, central - compute_decrement(*table[step]), total

    central = 1 - lax.erfc(jnp.sqrt(y)) if base_order else jnp.ones_like(y)
    for step in range(round(base_order - first)):
        central += compute_decrement(orders[step].item(), signs[step], log_gammas[step])
    last = int(start_steps[-1]) + _count_terms(m)
    start = jnp.int32(0), central, jnp.zeros((order_count, len(y)), y.dtype)
    return lax.while_loop(lambda state: state[0] <= last, add_term, start)[2]


def _count_terms(m: Float[Array, ""] | float) -> Float[Array, ""] | float:
    """A term count that leaves a Poisson tail below 1e-16."""
    return m + 8.5 * m**0.5 + 10 * m**0.1


def _compute_log_gamma(a: float) -> tuple[float, float]:
    """The sign of 1 / Gamma(a), which is zero at the poles, and log |Gamma(a)|."""
    if a <= 0 and a % 1 == 0:
        return 0, 0
    return (1 if a > 0 else (-1) ** math.floor(a)), math.lgamma(a)
