"""One or two centres and a spherical normal, in any dimension: one integral along their axis.

The slice of the cell at height t is a ball, whose moments are noncentral chi-square probabilities.
Slices that contain all the mass form a core in closed form, and quadrature covers the two caps.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdiscrim._numerics.kernels.reductions import sum_together
from jaxdiscrim._numerics.probability.chi_square import compute_cdf_sequence
from jaxdiscrim._numerics.probability.normal import compute_normal_density
from jaxdiscrim._numerics.probability.quadrature import make_legendre_rule
from jaxdiscrim._numerics.regions.cells.moments import (
    INTEGRATION_HALF_WIDTH,
    Moments,
    clip_radius,
    compute_interval_moments,
    compute_safe_sqrt,
)

_NODE_COUNT = 32
_MOMENT_TERMS = (0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (0, 2)  # The (i, j) of t^i F_j.


def integrate_along_axis(
    offset: Float[Array, " p"], deviation: Array, other_centers: Float[Array, "r p"], radius: Array
) -> Moments:
    """Accurate to 1e-8, for any location and scale of the distribution."""
    p, identity = len(offset), np.eye(len(offset), dtype=offset.dtype)
    radius = clip_radius(radius, offset, deviation) / deviation
    other_center = other_centers[0] / deviation if len(other_centers) else 4 * radius * identity[0]
    distance = jnp.linalg.norm(other_center)
    axis = -other_center / distance
    height = axis @ offset / deviation
    transverse_offset = offset / deviation - height * axis
    slices = _Slices.cut(height, transverse_offset @ transverse_offset, distance / 2, radius, p - 1)
    if p == 2:
        normal = jnp.stack([-axis[1], axis[0]])
        mass, axial_first, axial_second, transverse_first, mixed, transverse_second = (
            slices.integrate(*_integrate_segments(slices, transverse_offset @ normal))
        )
        transverse_vector, transverse_moment = normal, transverse_second * jnp.outer(normal, normal)
    else:
        mass, axial_first, axial_second, transverse_first, mixed, offset_coefficient = (
            slices.integrate(*_compute_ball_probabilities(slices, transverse_offset))
        )
        transverse_vector = transverse_offset
        transverse_moment = transverse_first * (
            identity - jnp.outer(axis, axis)
        ) + offset_coefficient * jnp.outer(transverse_offset, transverse_offset)
    second = (
        transverse_moment
        + jnp.outer(axis, axial_second * axis + mixed * transverse_vector)
        + jnp.outer(transverse_vector, mixed * axis)
    )
    return Moments(
        mass,
        deviation * (axial_first * axis + transverse_first * transverse_vector),
        deviation**2 * second,
    )


class _Slices(NamedTuple):
    """The slices of a cell, under the distribution of their height t.

    The boundary hyperplane of the cell is at t = -boundary_distance.

    Attributes:
        core: The integrals of 1, t and t^2 over the slices that contain all the mass.
        t: The nodes on the two caps, where the slices have these `widths` as radii.
        has_caps: Whether either cap has non-negligible mass.
    """

    core: tuple[Array, Array, Array]
    t: Float[Array, " nodes"]
    widths: Float[Array, " nodes"]
    weights: Float[Array, " nodes"]
    has_caps: Bool[Array, ""]

    @classmethod
    def cut(
        cls,
        height: Array,
        noncentrality: Array,
        boundary_distance: Array,
        radius: Array,
        transverse_dimension: int,
    ) -> "_Slices":
        typical_radius = jnp.sqrt(lax.stop_gradient(noncentrality) + transverse_dimension)
        widths = jnp.maximum(
            typical_radius
            + np.array([INTEGRATION_HALF_WIDTH, -INTEGRATION_HALF_WIDTH], boundary_distance.dtype),
            0,
        )
        core, tip = compute_safe_sqrt(1 - (widths / lax.stop_gradient(radius)) ** 2)
        core_moments = compute_interval_moments(
            -jnp.minimum(core * radius, boundary_distance), core * radius, height
        )

        # A cap spans fractions of the radius, and only where the density is non-negligible.
        sides = np.array([-1, 1], boundary_distance.dtype)
        peaks, half_width = lax.stop_gradient(
            (sides * height / radius, INTEGRATION_HALF_WIDTH / radius)
        )
        starts, ends = jnp.maximum(core, peaks - half_width), jnp.minimum(tip, peaks + half_width)
        ends = jnp.where(
            (sides < 0) & (boundary_distance < ends * radius), boundary_distance / radius, ends
        )
        has_cap = starts < ends

        # In u = tan(angle / 2) the tip of a cap is smooth, and no trigonometry is needed.
        bounds = jnp.where(has_cap, jnp.stack([ends, starts]), 0)
        lower, upper = compute_safe_sqrt((1 - bounds) / (1 + bounds))
        u, weights = make_legendre_rule(lower, upper, _NODE_COUNT)
        inverse_denominator = 1 / (1 + u * u)
        t, width = (
            (sides[:, None] * radius * (2 * inverse_denominator - 1)).ravel(),
            2 * radius * u * inverse_denominator,
        )
        weights = (2 * weights * width * inverse_denominator).ravel() * compute_normal_density(
            t - height
        )
        return cls(core_moments, t, width.ravel(), weights, has_cap.any())

    def integrate(self, cap_values: Any, core_values: Any) -> list[Array]:
        """The integrals of F_0, t F_0, t^2 F_0, F_1, t F_1 and F_2, from three functions F_j."""
        # XLA would otherwise evaluate the normal probabilities anew for each integral.
        t, weights, cap_values = lax.optimization_barrier((self.t, self.weights, cap_values))
        powers, terms = (weights, weights * t, weights * t**2), _MOMENT_TERMS
        caps = sum_together(tuple(powers[i] * cap_values[j] for i, j in terms), 0)
        return [
            cap + self.core[i] * core_values[j] for cap, (i, j) in zip(caps, terms, strict=True)
        ]


def _integrate_segments(slices: _Slices, mean: Array) -> tuple[Any, Any]:
    """The moments across each slice for p = 2; 10 times as fast as the chi-square method."""
    return compute_interval_moments(-slices.widths, slices.widths, mean), (1, mean, 1 + mean**2)


def _compute_ball_probabilities(
    slices: _Slices, transverse_offset: Float[Array, " p"]
) -> tuple[Any, Any]:
    """The probability of each slice, with 0, 2 and 4 more degrees of freedom."""
    half_noncentrality = jnp.where(slices.has_caps, transverse_offset @ transverse_offset / 2, 0)
    return compute_cdf_sequence(
        slices.widths**2 / 2, half_noncentrality, (len(transverse_offset) - 1) / 2, 3
    ), (1, 1, 1)
