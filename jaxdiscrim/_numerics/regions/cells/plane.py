"""Any number of centres and any covariance in two dimensions: integrals around the boundary.

Green's theorem turns the moments into integrals over the cell's edges and arcs. Their derivatives
are the mass flux through the moving boundary, which stays correct where several corners coincide.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._numerics.probability.normal import compute_normal_density, compute_normal_tail
from jaxdiscrim._numerics.probability.quadrature import make_legendre_rule
from jaxdiscrim._numerics.regions.cells.moments import (
    INTEGRATION_HALF_WIDTH,
    Factor,
    Moments,
    WhitenedCell,
    compute_safe_sqrt,
    whiten_cell,
)

_NODE_COUNT = 32
# The cell is clipped to a square about the mean, so that no piece of its boundary is long.
_QUARTERS = 0.4321 + np.arange(4) * np.pi / 2
_SQUARE = np.stack([np.cos(_QUARTERS), np.sin(_QUARTERS)], axis=1)


class Nodes(NamedTuple):
    """Points on a boundary, and the outward normal at each times the length that it represents."""

    points: Float[Array, "2 n"]
    outward: Float[Array, "2 n"]


def integrate_in_plane(
    offset: Float[Array, " 2"],
    factor: Factor,
    other_centers: Float[Array, "r 2"],
    radius: Array,
) -> Moments:
    """Accurate to 1e-8, for any location and scale of the distribution."""
    cell = whiten_cell(offset, factor, other_centers, radius)
    cell = cell._replace(
        normals=jnp.concatenate([cell.normals, _SQUARE.astype(offset.dtype)]),
        levels=jnp.pad(cell.levels, (0, 4), constant_values=INTEGRATION_HALF_WIDTH),
    )
    return _compute_standard_moments(cell).mapped(offset, factor.matrix)


@jax.custom_jvp
def _compute_standard_moments(cell: WhitenedCell) -> Moments:
    z, outward = _make_boundary_nodes(cell)[0]
    mass = (compute_normal_tail(-z[0]) * compute_normal_density(z[1])) @ outward[0]
    flux = outward * compute_normal_density(z).prod(axis=0)
    return Moments(mass, -flux.sum(axis=1), mass * np.eye(2, dtype=z.dtype) - z @ flux.T)


@_compute_standard_moments.defjvp
def _differentiate_moments(
    primals: tuple[WhitenedCell], tangents: tuple[WhitenedCell]
) -> tuple[Moments, Moments]:
    (cell,), (cell_tangent,) = primals, tangents
    (z, _), area_derivatives = _make_boundary_nodes(cell)
    density = compute_normal_density(z[0]) * compute_normal_density(z[1])
    powers = jnp.stack([density, *(density * z), *(density * z * z[:, None]).reshape(4, -1)])
    # Contracting over the nodes first makes each further tangent direction nearly free.
    edges, arcs = jnp.split(powers, [area_derivatives[0][0].size], axis=1)
    per_edge = jnp.einsum(
        "ajn,bjn->abj", edges.reshape(7, *area_derivatives[0].shape[1:]), area_derivatives[0]
    )
    edge_tangents = jnp.concatenate([cell_tangent.levels[None], -cell_tangent.normals.T])
    ellipse_tangents = jnp.concatenate([cell_tangent.center[:, None], cell_tangent.axes], axis=1)
    moment_tangents = (
        jnp.tensordot(per_edge, edge_tangents, 2)
        + (arcs @ area_derivatives[1].T) @ ellipse_tangents.ravel()
    )
    return _compute_standard_moments(cell), Moments(
        moment_tangents[0], moment_tangents[1:3], moment_tangents[3:].reshape(2, 2)
    )


@jax.jit
def _make_boundary_nodes(cell: WhitenedCell) -> tuple[Nodes, tuple[Array, Array]]:
    """All nodes, and the area derivatives at edge and arc nodes in each parameter of `cell`."""
    points, lengths = _make_edge_nodes(cell)
    edges = Nodes(points.reshape(2, -1), (cell.normals.T[..., None] * lengths).reshape(2, -1))
    directions, angles = _make_arc_nodes(cell)
    tangents = cell.axes @ _rotate_left(directions)
    arcs = Nodes(cell.center[:, None] + cell.axes @ directions, -_rotate_left(tangents) * angles)
    edge_area_derivatives = lengths * jnp.stack([jnp.ones_like(lengths), *points])
    arc_area_derivatives = arcs.outward[:, None] * jnp.stack([jnp.ones_like(angles), *directions])
    nodes = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), edges, arcs)
    return nodes, (edge_area_derivatives, arc_area_derivatives.reshape(6, -1))


def _make_edge_nodes(cell: WhitenedCell) -> tuple[Float[Array, "2 r n"], Float[Array, "r n"]]:
    """Nodes on the segment of each line inside the other half-planes and the ellipse."""
    base_points, tangents = cell.normals.T * cell.levels, _rotate_left(cell.normals.T)
    slopes, slacks = cell.normals @ tangents, cell.levels[:, None] - cell.normals @ base_points
    eps, is_other = jnp.finfo(slopes.dtype).eps, ~np.eye(len(slopes), dtype=bool)
    slopes = jnp.where(abs(slopes) < eps, eps, slopes)
    crossings = slacks / slopes
    lower = jnp.where(is_other & (slopes < 0), crossings, -jnp.inf).max(axis=0)
    upper = jnp.where(is_other & (slopes > 0), crossings, jnp.inf).min(axis=0)

    start, step = cell.inverse @ (base_points - cell.center[:, None]), cell.inverse @ tangents
    squared_step = (step * step).sum(axis=0)
    middle = -(start * step).sum(axis=0) / squared_step
    half = compute_safe_sqrt((1 - ((start + middle * step) ** 2).sum(axis=0)) / squared_step)
    lower, upper = jnp.maximum(lower, middle - half), jnp.minimum(upper, middle + half)
    has_edge = lower < upper
    positions, lengths = make_legendre_rule(
        jnp.where(has_edge, lower, 0), jnp.where(has_edge, upper, 0), _NODE_COUNT
    )
    return (base_points * has_edge)[..., None] + tangents[..., None] * positions, lengths


def _make_arc_nodes(cell: WhitenedCell) -> tuple[Float[Array, "2 n"], Float[Array, " n"]]:
    """Unit vectors and their weights, on those arcs between the lines that lie inside them all."""
    ellipse_normals, slacks = cell.normals @ cell.axes, cell.levels - cell.normals @ cell.center
    cosines = slacks / jnp.linalg.norm(ellipse_normals, axis=1)
    spans = jnp.arccos(jnp.where(abs(cosines) < 1, cosines, 0))
    normal_angles = jnp.arctan2(ellipse_normals[:, 1], ellipse_normals[:, 0])
    quarters = _QUARTERS.astype(slacks.dtype)
    breakpoints = jnp.where(
        abs(cosines) < 1, jnp.stack([normal_angles - spans, normal_angles + spans]), quarters[0]
    )
    breakpoints = jnp.sort(jnp.concatenate([breakpoints.ravel(), quarters]) % (2 * np.pi))
    ends = jnp.append(breakpoints[1:], breakpoints[0] + 2 * np.pi)
    is_inside = (
        ellipse_normals @ _make_unit_vectors((breakpoints + ends) / 2) <= slacks[:, None]
    ).all(axis=0)
    angles, weights = make_legendre_rule(breakpoints, ends, _NODE_COUNT)
    return _make_unit_vectors(angles.ravel()), (weights * is_inside[:, None]).ravel()


def _make_unit_vectors(angles: Float[Array, " n"]) -> Float[Array, "2 n"]:
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def _rotate_left(vectors: Float[Array, "2 n"]) -> Float[Array, "2 n"]:
    """Rotate by 90 degrees counterclockwise."""
    return jnp.stack([-vectors[1], vectors[0]])
