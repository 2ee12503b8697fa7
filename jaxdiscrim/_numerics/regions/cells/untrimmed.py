"""Untrimmed cells in any dimension, whose moments are derivatives of a polytope's mass."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiscrim._numerics.regions.cells.moments import Factor, Moments, whiten_cell
from jaxdiscrim._numerics.regions.polytopes import compute_mass_outside


def integrate_polytope(
    offset: Float[Array, " p"], factor: Factor, other_centers: Float[Array, "r p"], radius: Array
) -> Moments:
    """By Stein's identity, to 1e-9 for up to four centres. `radius` is infinite."""
    normals, levels, *_ = whiten_cell(offset, factor, other_centers, radius)
    identity = jnp.eye(len(offset), dtype=offset.dtype)
    if not len(levels):
        return Moments(identity[0, 0], 0 * offset, identity).mapped(offset, factor.matrix)

    def compute_slopes(levels: Array) -> tuple[Array, tuple[Array, Array]]:
        mass, slopes = jax.value_and_grad(lambda b: 1 - compute_mass_outside(normals, b))(levels)
        return slopes, (mass, slopes)

    hessian, (mass, slopes) = jax.jacfwd(compute_slopes, has_aux=True)(levels)
    second = mass * identity + normals.T @ hessian @ normals
    return Moments(mass, -slopes @ normals, second).mapped(offset, factor.matrix)
