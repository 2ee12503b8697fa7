"""Types and functions shared by the cell integration methods.

Each takes one cell and one normal distribution, relative to the cell's centre: the `offset` of the
mean, a scale, the `other_centers`, and the radius.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._numerics.probability.normal import (
    compute_normal_density,
    compute_normal_mass,
)

# Standard deviations beyond which a density is ignored. Not a round number, to avoid ties.
INTEGRATION_HALF_WIDTH = 7.4162


class Moments(NamedTuple):
    """E 1(A), E x 1(A) and E x x' 1(A), with any leading axes."""

    mass: Float[Array, "..."]
    first: Float[Array, "... p"]
    second: Float[Array, "... p p"]

    def mapped(self, offset: Float[Array, " p"], factor: Float[Array, "p p"]) -> "Moments":
        """The moments of `offset + factor @ x`."""
        linear_first = factor @ self.first
        first = self.mass * offset + linear_first
        cross = jnp.outer(first, offset) + jnp.outer(offset, linear_first)
        return Moments(self.mass, first, factor @ self.second @ factor.T + cross)


class Factor(NamedTuple):
    """The lower Cholesky factor of a covariance, and its inverse."""

    matrix: Float[Array, "p p"]
    inverse: Float[Array, "p p"]


class WhitenedCell(NamedTuple):
    """A cell in whitened coordinates: {normals @ z <= levels}, within {center + axes @ u}.

    Here u runs over the unit ball, and `inverse` is the inverse of `axes`.
    """

    normals: Float[Array, "r p"]
    levels: Float[Array, " r"]
    center: Float[Array, " p"]
    axes: Float[Array, "p p"]
    inverse: Float[Array, "p p"]


def whiten_cell(offset: Array, factor: Factor, other_centers: Array, radius: Array) -> WhitenedCell:
    slopes = other_centers @ factor.matrix
    lengths = jnp.linalg.norm(slopes, axis=1)
    levels = (other_centers * (other_centers / 2 - offset)).sum(axis=1) / lengths
    radius = clip_radius(radius, offset, jnp.linalg.norm(factor.matrix))
    ellipse = -factor.inverse @ offset, radius * factor.inverse, factor.matrix / radius
    return WhitenedCell(slopes / lengths[:, None], levels, *ellipse)


def clip_radius(radius: Array, offset: Float[Array, " p"], scale: Array) -> Array:
    """`radius`, capped at a value that still encloses all non-negligible mass."""
    max_radius = lax.stop_gradient(2 * jnp.linalg.norm(offset) + (len(offset) ** 0.5 + 40) * scale)
    return jnp.where(radius > max_radius, max_radius, radius)


def compute_interval_moments(lower: Array, upper: Array, mean: Array) -> tuple[Array, Array, Array]:
    """E t^j 1(lower < t < upper) for j = 0, 1, 2, where t is normal with variance 1."""
    mass, at_lower, at_upper = _evaluate_interval(lower - mean, upper - mean)
    first = mean * mass + at_lower - at_upper
    return mass, first, mean * first + mass + lower * at_lower - upper * at_upper


def compute_safe_sqrt(square: Array) -> Array:
    """The square root, and zero with finite derivatives where there is none."""
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


type _IntervalValues = tuple[Array, Array, Array]


@jax.custom_jvp
@jax.custom_batching.custom_vmap
def _evaluate_interval(lower: Array, upper: Array) -> _IntervalValues:
    """The standard normal mass between bounds of one shape, and the density at each.

    They are computed on flat arrays, apart from their neighbours. XLA repeats a fused `erfc` for
    each use, and vectorises it neither with its bounds nor along a short last axis.
    """
    starts, ends = materialize_array((lower.ravel(), upper.ravel()))
    densities = compute_normal_density(starts), compute_normal_density(ends)
    values = materialize_array((compute_normal_mass(starts, ends), *densities))
    return jax.tree.map(lambda value: value.reshape(lower.shape), values)


@_evaluate_interval.fun.def_vmap  # type: ignore[attr-defined]
def _(axis_size: int, in_batched: Any, lower: Array, upper: Array) -> tuple[_IntervalValues, Any]:
    return _evaluate_interval(*jnp.broadcast_arrays(lower, upper)), (True, True, True)


@_evaluate_interval.defjvp
def _(bounds: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    values = _evaluate_interval(*bounds)
    lower_flux, upper_flux = values[1] * tangents[0], values[2] * tangents[1]
    return values, (upper_flux - lower_flux, -bounds[0] * lower_flux, -bounds[1] * upper_flux)
