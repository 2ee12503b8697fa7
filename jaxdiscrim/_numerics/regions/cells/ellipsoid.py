"""One quadratic cell in any dimension, by inverting a Laplace transform.

For z standard normal and y = (1, z), the cell is {q <= 0} with q = y' form y. Then
E[y y' (-q)_+^j] = j! / (2 pi i) int s^(-1-j) E[y y' exp(-s q)] ds, and the last mean is that of a
complex normal distribution. The contour leaves the saddle point towards the left, along which the
integrand only decays, so the result has ten digits however little mass the cell holds.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float

from jaxdiscrim._numerics.linalg.factorizations import eigh, invert_matrix

_BEND = np.pi / 8
_SPACING = 0.075
_POSITIONS = _SPACING * (np.arange(76) + 0.5)
_BISECTION_COUNT = 36
_LOG_SADDLE_RANGE = 25.0
_MIN_LOG_MASS = -80.0


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def integrate_ellipsoid(
    form: Float[Array, "q q"], depth: Float[Array, ""], power: int
) -> Float[Array, "q q"]:
    """E[y y' (-q)_+^power]. `depth` bounds -q, and only scales the search for the saddle."""
    weights, _, moments, _ = _tilt_normal(form, depth, power)
    return jnp.tensordot(weights, moments, 1).imag


@integrate_ellipsoid.defjvp
def _differentiate_ellipsoid(power: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Fourth moments by Isserlis's theorem. Summing over the contour first makes tangents cheap."""
    weights, s, moments, squares = _tilt_normal(primals[0], primals[1], power)
    paired, raised = (
        jnp.einsum("sab,scd->abcd", -(weights * s)[:, None, None] * part, part).imag
        for part in (moments, squares)
    )
    fourth = paired + 2 * paired.transpose(0, 2, 1, 3) - 2 * raised
    tangent = (tangents[0] + tangents[0].T) / 2
    return integrate_ellipsoid(*primals, power), jnp.tensordot(fourth, tangent, 2)


def _tilt_normal(
    form: Float[Array, "q q"], depth: Float[Array, ""], power: int
) -> tuple[Complex[Array, " s"], Complex[Array, " s"], Array, Array]:
    """The contour's weights and nodes s, and E[y y'] and E[y] E[y]' under each tilt exp(-s q)."""
    constant, linear, square = form[0, 0], form[0, 1:], form[1:, 1:]
    values, vectors = eigh(lax.stop_gradient(square))
    values = jnp.maximum(values, 0)
    fixed_constant, loadings = lax.stop_gradient((constant, (linear @ vectors) ** 2))

    def compute_log_term(s: Array) -> Array:
        pivots = 1 + 2 * s * values
        terms = 2 * s * loadings * (s / pivots) - jnp.log(pivots) / 2
        return terms.sum() - s * fixed_constant - (1 + power) * jnp.log(s)

    def bisect_interval(low: Array, step: Array) -> tuple[Array, None]:
        trial = low * jnp.exp(step)
        return jnp.where(jax.grad(compute_log_term)(trial) < 0, trial, low), None

    steps = jnp.asarray(_LOG_SADDLE_RANGE * 0.5 ** np.arange(1, _BISECTION_COUNT + 1), form.dtype)
    saddle, _ = lax.scan(bisect_interval, 1 / lax.stop_gradient(depth), steps)
    pivots = 1 + 2 * saddle * values
    curvature = 1 + power + (4 * loadings / pivots + 2 * values**2) @ (saddle / pivots) ** 2
    has_mass = compute_log_term(saddle) + (1 + power) * jnp.log(saddle) > _MIN_LOG_MASS
    width = has_mass * saddle * lax.rsqrt(curvature)
    angles = (_BEND - 1j * _POSITIONS).astype(jnp.result_type(form, 1j))
    s = saddle + width * (math.sin(_BEND) - np.sin(angles))

    identity = np.eye(len(linear), dtype=form.dtype)
    inverses, log_changes = jax.vmap(invert_matrix)(identity + 2 * s[:, None, None] * square)
    means = -2 * s[:, None] * (inverses @ linear)
    log_determinants = jnp.log(1 + 2 * s[:, None] * values).sum(axis=1) + log_changes
    logs = jnp.where(has_mass, -s * (constant + means @ linear) - log_determinants / 2, 0)
    scale = math.factorial(power) * _SPACING / np.pi
    weights = jnp.exp(logs) * (scale * 1j * np.cos(angles) * width / s) / s**power
    means = jnp.pad(means, ((0, 0), (1, 0)), constant_values=1)
    squares = means[:, :, None] * means[:, None]
    return weights, s, squares + jnp.pad(inverses, ((0, 0), (1, 0), (1, 0))), squares
