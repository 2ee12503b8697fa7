"""Quadrature under the standard normal distribution along rays, between moving breakpoints.

Differentiating the breakpoints supplies the boundary terms that a fixed grid omits.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdiscrim._numerics.probability.quadrature import (
    NodesAndWeights,
    make_legendre_rule,
    make_polynomial_rule,
)

RADIAL_NODE_COUNT, RADIAL_PANEL_COUNT = 10, 7
_BISECTION_COUNT = {4: 20, 8: 46}  # By the bytes per float.
_ORIGIN_COUNT = 8
_MIN_CLEARANCE = 0.3  # In standard deviations, between the rays' origin and a boundary.


def get_max_radius(n_features: int) -> float:
    """The length of a ray, beyond which less than 1e-13 of the mass lies."""
    return n_features**0.5 + 7.3


def make_radial_rule(
    breakpoints: Float[Array, " b"],
    origin: Float[Array, " p"],
    direction: Float[Array, " p"],
    node_count: int = RADIAL_NODE_COUNT,
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Distances along one ray, and weights whose mean over all directions integrates to 1."""
    p = len(origin)
    max_radius = get_max_radius(p)
    inner_radius = max(p**0.5 - 4, 0)
    fractions = np.linspace(0, 1, RADIAL_PANEL_COUNT + 1) ** 1.3
    fixed_edges = (inner_radius + (max_radius - inner_radius) * fractions) * (fractions > 0)
    edges = jnp.sort(jnp.concatenate([breakpoints, fixed_edges.astype(origin.dtype)]))
    t, weights = (part.ravel() for part in make_legendre_rule(edges[:-1], edges[1:], node_count))
    log_scale = (1 - p / 2) * math.log(2) - math.lgamma(p / 2)
    log_density = log_scale - (origin @ origin + t * (2 * origin @ direction + t)) / 2
    log_volume = (p - 1) * jnp.log(jnp.where(t > 0, t, 1))
    return t, weights * jnp.exp(log_density + log_volume)


def find_sign_changes(
    compute_levels: Callable[[Array], Float[Array, " m"]], grid: Float[Array, " g"], max_count: int
) -> tuple[Float[Array, " max_count"], Bool[Array, ""]]:
    """The roots of any level, padded with the end of the sorted `grid`, and whether all fit.

    Roots have derivatives of every order in what `compute_levels` closes over. Two roots of one
    level between adjacent grid points are not found.
    """
    grid = lax.stop_gradient(grid)
    is_positive = jax.vmap(compute_levels)(grid) > 0
    counts = jnp.cumsum((is_positive[1:] != is_positive[:-1]).ravel(), dtype=jnp.int32)
    ranks = np.arange(max_count, dtype=np.int32)
    flat_indices = jnp.minimum((counts <= ranks[:, None]).sum(axis=1), len(counts) - 1)
    intervals, levels = jnp.divmod(flat_indices, is_positive.shape[1])
    is_found = ranks < counts[-1]

    def compute_own_levels(points: Array) -> Array:
        return jax.vmap(lambda point, level: compute_levels(point)[level])(points, levels)

    def bisect_intervals(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        left, step = state
        is_same = (compute_own_levels(left + step) > 0) == is_positive[intervals, levels]
        return (jnp.where(is_same, left + step, left), step / 2), None

    start = grid[intervals], jnp.diff(grid)[intervals] / 2
    (roots, _), _ = lax.scan(bisect_intervals, start, length=_BISECTION_COUNT[grid.dtype.itemsize])

    def solve_tangents(differentiate: Callable[[Array], Array], tangents: Array) -> Array:
        slopes = differentiate(jnp.ones_like(tangents))
        is_regular = is_found & (slopes != 0) & jnp.isfinite(slopes)
        return jnp.where(is_regular, tangents / jnp.where(is_regular, slopes, 1), 0)

    roots = lax.custom_root(compute_own_levels, roots, lambda _, roots: roots, solve_tangents)
    return jnp.where(is_found, roots, grid[-1]), counts[-1] <= max_count


def choose_origin(
    compute_levels: Callable[[Array], Float[Array, " m"]], n_features: int, dtype: np.dtype
) -> Float[Array, " p"]:
    """Zero, or a point nearby if a level vanishes there: rays along a boundary miss its motion."""
    candidates = np.random.default_rng(0).normal(size=(_ORIGIN_COUNT, n_features))
    lengths = np.linspace(0, 1, _ORIGIN_COUNT) ** 0.25 * min(n_features**0.5 * 0.7, 1.2)
    candidates *= (lengths / np.linalg.norm(candidates, axis=1))[:, None]

    def estimate_clearance(point: Array) -> Array:
        slopes, levels = jax.jacfwd(lambda z: (compute_levels(z),) * 2, has_aux=True)(point)
        distances = abs(levels) / jnp.linalg.norm(slopes, axis=1)
        return jnp.fmin(distances, _MIN_CLEARANCE).min(initial=_MIN_CLEARANCE)

    points = jnp.asarray(candidates, dtype)
    return points[lax.stop_gradient(jax.vmap(estimate_clearance)(points)).argmax()]


@functools.cache
def make_direction_rule(n_features: int, min_count: int, degree: int = 5) -> NodesAndWeights:
    """Unit vectors and weights: randomly rotated copies of a rule of degree 3 or 5 on the sphere.

    The mean of a polynomial of that degree is exact, and that of any other function converges.
    """
    p = n_features
    if p == 1:
        return np.array([[1.0], [-1.0]]), np.full(2, 0.5)
    if p == 2:
        angles = (np.arange(min_count) + 0.3) * (2 * np.pi / min_count)
        return np.c_[np.cos(angles), np.sin(angles)], np.full(min_count, 1 / min_count)
    nodes, weights = np.r_[np.eye(p), -np.eye(p)], np.ones(2 * p)
    if degree == 5:
        nodes, weights = (part[1:] for part in make_polynomial_rule(p))
        nodes = nodes / (p + 2) ** 0.5
    copy_count = -(-min_count // len(nodes))
    rotations, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(copy_count, p, p)))
    weights = np.tile(weights, copy_count)
    return (nodes @ rotations.mT).reshape(-1, p), weights / weights.sum()


@functools.cache
def make_axial_rule(n_features: int, n_axes: int, count: int, degree: int) -> NodesAndWeights:
    """Directions that are dense in the first `n_axes` coordinates, and of `degree` in the others.

    Around those axes, a problem that is symmetric under rotations is thus integrated exactly.
    """
    from scipy.special import betaincinv, ndtri
    from scipy.stats import qmc

    n_others = n_features - n_axes
    uniforms = qmc.Sobol(n_axes + 1, rng=0).random(count // 2)
    axial = ndtri(uniforms[:, 1:])
    squares = betaincinv(n_axes / 2, n_others / 2, uniforms[:, :1])
    axial *= squares**0.5 / np.linalg.norm(axial, axis=1, keepdims=True)
    axial, squares = np.r_[axial, -axial], np.r_[squares, squares]
    design, weights = make_direction_rule(n_others, 6 if n_others == 2 else 1, degree)
    rotations, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(count, n_others, n_others)))
    transverse = (1 - squares[..., None]) ** 0.5 * (design @ rotations)
    nodes = np.concatenate([np.repeat(axial[:, None], len(design), axis=1), transverse], axis=2)
    return nodes.reshape(-1, n_features), np.tile(weights, count) / count
