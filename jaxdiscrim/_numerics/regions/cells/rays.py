"""Any centres and covariance in three or more dimensions, by quasi-Monte Carlo over directions.

A cell is convex, so each ray from a point inside leaves it once, and the integral up to there has
a closed form. Fixed directions omit the corner terms of second derivatives, which raise an error.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._core.pytree import select_tree
from jaxdiscrim._numerics.probability.normal import (
    compute_normal_density,
    compute_normal_mass,
    compute_normal_tail,
)
from jaxdiscrim._numerics.probability.quadrature import generate_sobol_normals
from jaxdiscrim._numerics.regions.cells.moments import (
    INTEGRATION_HALF_WIDTH,
    Factor,
    Moments,
    WhitenedCell,
    whiten_cell,
)

MAX_FEATURES = 12
_RAY_PAIR_COUNT = 2**13
_DEPTH = 1.0
NO_SECOND_DERIVATIVE = (
    "With three or more features, second derivatives over cells are accurate only for one or two "
    "centres and spherical classes; use `simulate`, or finite differences with steps near 0.01."
)


def integrate_by_rays(
    offset: Float[Array, " p"],
    factor: Factor,
    other_centers: Float[Array, "r p"],
    radius: Array,
) -> Moments:
    """To about 1e-3, and derivatives to 1e-2; exact for two centres with no trimming."""
    if len(offset) > MAX_FEATURES:
        raise ValueError(
            f"Integrals over cells take at most {MAX_FEATURES} features, got {len(offset)}, "
            "unless the classes are spherical or nothing is trimmed; use `simulate`."
        )
    cell = whiten_cell(offset, factor, other_centers, radius)
    moments = _integrate_cell(cell)
    if len(other_centers) == 1:
        exact = _integrate_half_space(cell.normals[0], cell.levels[0])
        moments = select_tree(jnp.isinf(radius), exact, moments)
    return moments.mapped(offset, factor.matrix)


def _integrate_half_space(normal: Float[Array, " p"], level: Array) -> Moments:
    mass, flux = compute_normal_tail(-level), compute_normal_density(level) * normal
    identity = np.eye(len(normal), dtype=normal.dtype)
    return Moments(mass, -flux, mass * identity - level * jnp.outer(flux, normal))


def _integrate_cell(cell: WhitenedCell) -> Moments:
    p, dtype = len(cell.center), cell.center.dtype
    directions = generate_sobol_normals(p, _RAY_PAIR_COUNT, dtype)
    directions /= jnp.linalg.norm(directions, axis=0)
    directions = jnp.concatenate([directions, -directions], axis=1)
    origin = _choose_ray_origin(cell)
    max_distance = lax.stop_gradient(jnp.linalg.norm(origin)) + p**0.5 + INTEGRATION_HALF_WIDTH
    exit_distance = 1 / jnp.maximum(
        _compute_inverse_exit_distance(cell, origin, directions), 1 / max_distance
    )
    mass, first, second = _integrate_radially(
        origin @ directions, origin @ origin, exit_distance, p
    )
    scale = 2 ** (1 - p / 2) / math.gamma(p / 2) / (2 * _RAY_PAIR_COUNT)
    sums = mass.sum(), directions @ first, (directions * second) @ directions.T
    return Moments(*(scale * part for part in sums)).mapped(origin, jnp.eye(p, dtype=dtype))


def _choose_ray_origin(cell: WhitenedCell) -> Float[Array, " p"]:
    """A point well inside the cell and near its mass, about which the mass is nearly isotropic."""
    cell = lax.stop_gradient(cell)
    tiny, inverse = jnp.finfo(cell.center.dtype).tiny, cell.inverse

    def project_point(_: int, point: Array) -> Array:
        ball_point = inverse @ (point - cell.center)
        slope = ball_point @ inverse
        slope_norm = jnp.maximum(jnp.linalg.norm(slope), tiny)
        normals = jnp.concatenate([cell.normals, slope[None] / slope_norm])
        ellipsoid_excess = (ball_point @ ball_point - jnp.linalg.norm(ball_point)) / slope_norm
        excess = jnp.append(cell.normals @ point - cell.levels, ellipsoid_excess) + _DEPTH
        return point - jnp.maximum(excess.max(), 0) * normals[excess.argmax()]

    # A small cell has no point that deep, so the displacement from the centre is shortened.
    displacement = lax.fori_loop(0, 8, project_point, jnp.zeros_like(cell.center)) - cell.center
    exit_fraction = 1 / jnp.maximum(
        _compute_inverse_exit_distance(cell, cell.center, displacement[:, None])[0], tiny
    )
    fraction = exit_fraction - _DEPTH / jnp.maximum(jnp.linalg.norm(displacement), tiny)
    return cell.center + jnp.clip(fraction, 0, 1) * displacement


def _compute_inverse_exit_distance(
    cell: WhitenedCell, start: Array, directions: Float[Array, "p n"]
) -> Array:
    """One over the multiple of each direction at which a ray leaves the cell."""
    ball_point, steps = cell.inverse @ (start - cell.center), cell.inverse @ directions
    projection, slack = ball_point @ steps, 1 - ball_point @ ball_point
    inverse_to_sphere = (
        projection + jnp.sqrt(projection**2 + slack * (steps * steps).sum(axis=0))
    ) / slack
    inverse_to_hyperplanes = (
        cell.normals / (cell.levels - cell.normals @ start)[:, None]
    ) @ directions
    return jnp.concatenate([inverse_to_hyperplanes, inverse_to_sphere[None]]).max(axis=0)


def _integrate_radially(
    projection: Array, squared_norm: Array, exit_distance: Array, p: int
) -> list[Array]:
    """Integrals of s^j exp(-(squared_norm + 2 s projection + s^2) / 2), j = p - 1 to p + 1.

    The variable s runs from 0 to `exit_distance`.
    """
    height = jnp.exp(jnp.minimum(projection**2 - squared_norm, 0) / 2) * (2 * np.pi) ** 0.5
    endpoint_term = jnp.exp(-(squared_norm + exit_distance * (2 * projection + exit_distance)) / 2)
    integrals = [height * compute_normal_mass(projection, projection + exit_distance)]
    integrals.append(jnp.exp(-squared_norm / 2) - endpoint_term - projection * integrals[0])
    for j in range(1, p + 1):
        endpoint_term *= exit_distance
        integrals.append(j * integrals[-2] - projection * integrals[-1] - endpoint_term)
    return integrals[-3:]
