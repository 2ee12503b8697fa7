"""Cells in one dimension, which are intervals."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiscrim._numerics.regions.cells.moments import (
    Moments,
    clip_radius,
    compute_interval_moments,
)


def integrate_on_line(
    offset: Float[Array, " 1"], deviation: Array, other_centers: Float[Array, "r 1"], radius: Array
) -> Moments:
    """In closed form, for any number of centres."""
    upper = clip_radius(radius, offset, deviation)
    lower = -upper
    for boundary in other_centers[:, 0] / 2:
        lower = jnp.where((boundary < 0) & (boundary > lower), boundary, lower)
        upper = jnp.where((boundary > 0) & (boundary < upper), boundary, upper)
    mass, first, second = compute_interval_moments(
        lower / deviation, upper / deviation, offset[0] / deviation
    )
    return Moments(mass, (deviation * first)[None], (deviation**2 * second)[None, None])
