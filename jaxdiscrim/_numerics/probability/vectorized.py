"""Elementary functions in forms that a CPU vectorises in float64, with the usual derivatives."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from numpy.polynomial import Chebyshev, Polynomial

from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._execution.platforms import is_gpu

_MAX_ARGUMENT = 26.5  # Beyond it, erfc is subnormal.
_POLE = 4.0
_DEGREE = 20


def compute_rsqrt(x: Array) -> Array:
    """`lax.rsqrt` of finite positive numbers. XLA's own is a scalar loop in float64."""
    if is_gpu() or x.dtype != np.float64:
        return lax.rsqrt(x)
    value = lax.stop_gradient(x)
    return attach_surrogate_derivatives(lax.rsqrt, materialize_array(lax.sqrt(value) / value), x)


def compute_erfc(z: Array) -> Array:
    """`lax.erfc`, to a relative error of 3e-15. XLA's own evaluates three rational functions."""
    if is_gpu():
        return lax.erfc(z)
    evaluate = _evaluate_erfc if z.dtype == np.float64 else lax.erfc
    # Fused with its neighbours, neither form vectorises.
    value = materialize_array(evaluate(materialize_array(z)))
    return attach_surrogate_derivatives(lax.erfc, value, z)


@jax.jit
def _evaluate_erfc(z: Array) -> Array:
    """erfc(x) = exp(-x^2) r P(r) for x >= 0, where r = 1 / (x + pole)."""
    polynomial, x = _fit_erfc_polynomial(), jnp.minimum(abs(z), _MAX_ARGUMENT)
    offset, scale = polynomial.mapparms()
    ratio = 1 / (x + _POLE)
    t = offset + scale * ratio
    # Two independent Horner chains halve the latency.
    even, odd = (
        functools.reduce(lambda total, term: total * (t * t) + term, terms[::-1].tolist())
        for terms in (polynomial.coef[::2], polynomial.coef[1::2])
    )
    tail = jnp.where(x == _MAX_ARGUMENT, 0, jnp.exp(-x * x) * ratio * (even + t * odd))
    return jnp.where(z < 0, 2 - tail, tail)


@functools.cache
def _fit_erfc_polynomial() -> Polynomial:
    """P by least squares at Chebyshev nodes, with one step of iterative refinement."""
    domain = 1 / (_MAX_ARGUMENT + _POLE), 1 / _POLE
    nodes = np.interp(np.polynomial.chebyshev.chebpts1(8 * _DEGREE), (-1, 1), domain)
    x = (1 / nodes - _POLE).astype(np.float32).astype(float)  # So that x * x is exact.
    ratios = 1 / (x + _POLE)
    values = np.array([math.erfc(value) * math.exp(value * value) for value in x]) * (x + _POLE)
    fit = Chebyshev.fit(ratios, values, _DEGREE, domain)
    fit += Chebyshev.fit(ratios, values - fit(ratios), _DEGREE, domain)
    return fit.convert(domain, Polynomial)
